"""One epoch that never ends, under each way to checkpoint at its defaults: long_epoch.py WAY FOLDER MEGABYTES

FOLDER/disk is the machine's own, and FOLDER/store outlives it. A step sleeps, as if a device were working.
"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

STEP_SECONDS = 0.1
STEPS = 200_000
WIDTH = 256
BYTES_A_WEIGHT = 12  # with Adam's two moments


def begin_step(folder: Path, number: int) -> None:
    with (folder / "trace.txt").open("a") as file:
        print(number, time.monotonic(), file=file)
    time.sleep(STEP_SECONDS)


def torch_model(megabytes: int) -> tuple[Any, Any]:
    import torch

    torch.manual_seed(0)
    layers = max(1, round(megabytes * 1e6 / BYTES_A_WEIGHT / 4e6))
    rows = round(megabytes * 1e6 / BYTES_A_WEIGHT / layers / WIDTH)
    net = torch.nn.ParameterList(torch.full([rows, WIDTH], 0.01) for _ in range(layers))
    return net, torch.optim.Adam(net.parameters(), 1e-4, fused=True)


def torch_loss(net: Any) -> Any:
    import torch

    inputs = torch.randn(WIDTH)
    return sum((weights @ inputs - 1).square().mean() for weights in net.parameters())


def ours(folder: Path, megabytes: int, *flags: str) -> None:
    from common.args import parse
    from common.frameworks import torch as backend
    from common.run import Run
    from common.settings import Settings

    places = [f"--output_dir={folder / 'disk'}", f"--train_url={folder / 'store'}"]
    with Run(parse(Settings, [*places, "--epoch_size=1", "--batch_size=1", *flags])) as run:
        net, optimizer = torch_model(megabytes)
        run.resume(backend.State(net, optimizer))
        for _ in run.epochs():
            for _ in run.batches(STEPS):
                begin_step(folder, run.record.step + 1)
                optimizer.zero_grad()
                (loss := torch_loss(net)).backward()
                optimizer.step()
                run.step_done(loss=loss)
            run.epoch_done()


def plain(folder: Path, megabytes: int, bucket: str, prefix: str) -> None:
    """A download and a load of one of our checkpoints, with no checksum and no claim."""
    import importlib

    import torch

    client = importlib.import_module("boto3").client("s3")
    net, optimizer = torch_model(megabytes)
    (folder / "disk").mkdir()
    for name in ("weights.pth", "trainer.pth"):
        client.download_file(bucket, prefix + name, str(folder / "disk" / name))
    net.load_state_dict(torch.load(folder / "disk/weights.pth")["state_dict"])
    optimizer.load_state_dict(torch.load(folder / "disk/trainer.pth")["others"][0])
    begin_step(folder, 0)


def lightning(folder: Path, megabytes: int, *callbacks: Any) -> None:
    import lightning.pytorch as pl
    from torch.utils.data import DataLoader

    class Model(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.adam = torch_model(megabytes)

        def training_step(self, *_: Any) -> Any:
            begin_step(folder, self.global_step + 1)
            return torch_loss(self.net)

        def configure_optimizers(self) -> Any:
            return self.adam

    root = folder / ("disk" if callbacks else "store")
    newest = max(root.rglob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer = pl.Trainer(
        max_epochs=1,
        default_root_dir=root,
        logger=False,
        enable_progress_bar=False,
        callbacks=list(callbacks),
    )
    samples: Any = range(STEPS)
    trainer.fit(Model(), DataLoader(samples, shuffle=True), ckpt_path=newest)


def ours_in_lightning(folder: Path, megabytes: int) -> None:
    from common.frameworks.lightning import SaveCheckpoint

    lightning(folder, megabytes, SaveCheckpoint(1, path_final_save=folder / "store"))


def keras(folder: Path, megabytes: int) -> None:
    import keras
    import numpy as np

    units = round(megabytes * 1e6 / BYTES_A_WEIGHT / WIDTH)
    model = keras.Sequential([keras.Input([WIDTH]), keras.layers.Dense(units)])
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    witness = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: begin_step(
            folder, int(model.optimizer.iterations.numpy()) + 1
        )
    )
    inputs = np.ones((STEPS, WIDTH), np.float32)
    callbacks = [witness, keras.callbacks.BackupAndRestore(folder / "store")]
    model.fit(inputs, inputs[:, :1], batch_size=1, callbacks=callbacks, verbose=0)


def mindspore(folder: Path, megabytes: int) -> None:
    """Its default saves at every step. A restart takes the weights back, but begins the epoch's data again."""
    import mindspore as ms
    import numpy as np
    from mindspore import dataset, nn, train

    net = nn.Dense(WIDTH, round(megabytes * 1e6 / BYTES_A_WEIGHT / WIDTH))
    optimizer = nn.Adam(net.trainable_params(), 1e-4)
    if newest := max((folder / "store").glob("*.ckpt"), key=os.path.getmtime, default=None):
        stored = ms.load_checkpoint(str(newest))
        ms.load_param_into_net(net, stored)
        ms.load_param_into_net(optimizer, stored)
    witness = train.LambdaCallback(
        on_train_step_begin=lambda _: begin_step(folder, optimizer.global_step.asnumpy().item() + 1)
    )
    inputs = np.ones((STEPS, WIDTH), np.float32)
    data = dataset.NumpySlicesDataset({"x": inputs, "y": inputs[:, :1]}).batch(1)
    callbacks = [witness, train.ModelCheckpoint(directory=str(folder / "store"))]
    train.Model(net, nn.MSELoss(), optimizer).train(1, data, callbacks)


if __name__ == "__main__":
    ways: dict[str, Any] = {
        way.__name__: way for way in (ours, plain, lightning, ours_in_lightning, keras, mindspore)
    }
    ways[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
