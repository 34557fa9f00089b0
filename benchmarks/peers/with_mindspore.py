"""ModelCheckpoint with checksums and background saves, or Run. No dropout: MindSpore cannot restore it."""

from __future__ import annotations

import common  # noqa: F401

# isort: split
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import dataset, nn, train

from benchmarks.peers.task import BATCH, EPOCHS, SAMPLES, SAVE_EVERY, VAL_LOSSES, Witness, X, Y
from common.frameworks import mindspore as backend
from common.run import Run


class Loss(nn.WithLossCell):
    def construct(self, x: ms.Tensor, y: ms.Tensor, ids: ms.Tensor) -> ms.Tensor:
        return self._loss_fn(self._backbone(x), y)


def main() -> None:
    witness = Witness()
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(1)
    width = witness.width
    net = nn.SequentialCell(
        nn.Dense(8, width), nn.BatchNorm1d(width), nn.Dense(width, width), nn.Dense(width, 1)
    )
    optimizer, loss = nn.Adam(net.trainable_params(), 1e-4), Loss(net, nn.MSELoss())

    def weights() -> list[np.ndarray]:
        return [parameter.asnumpy() for parameter in net.get_parameters()]

    class Watch(train.Callback):
        def on_train_step_end(self, context: Any) -> None:
            ids = context.original_args().train_dataset_element[2].asnumpy().ravel()
            witness.step(optimizer.global_step.asnumpy().item(), ids)

    if witness.way == "ours":
        step = nn.TrainOneStepCell(loss, optimizer).set_train()
        with Run(witness.settings()) as run:
            run.resume(backend.State(net, optimizer))
            for epoch in run.epochs():
                for ids in run.batches(SAMPLES):
                    step(*map(ms.Tensor, (X[ids], Y[ids], ids))).asnumpy()
                    witness.step(optimizer.global_step.asnumpy().item(), ids)
                    run.step_done()
                witness.weights(f"epoch {epoch}", weights())
                run.epoch_done(val_loss=VAL_LOSSES[epoch])
            witness.weights("last", weights())
            run.load_best(backend.State(net))
            witness.weights("best", weights())
        return

    done = 0
    if saved := sorted(witness.saves.glob("*.ckpt"), key=lambda path: path.stat().st_mtime):
        stored = ms.load_checkpoint(str(saved[-1]), crc_check=True)
        ms.load_param_into_net(net, stored)
        ms.load_param_into_net(optimizer, stored)
        done = optimizer.global_step.asnumpy().item()
    columns = {"x": X, "y": Y, "ids": np.arange(SAMPLES)[:, None]}
    data = dataset.NumpySlicesDataset(columns, shuffle=True).batch(BATCH)
    config = train.CheckpointConfig(SAVE_EVERY, keep_checkpoint_max=2, async_save=True, crc_check=True)
    callbacks = [Watch(), train.ModelCheckpoint("net", str(witness.saves), config)]
    train.Model(loss, optimizer=optimizer).train(
        EPOCHS, data, callbacks, initial_epoch=done * BATCH // SAMPLES
    )
    witness.weights("last", weights())


if __name__ == "__main__":
    main()
