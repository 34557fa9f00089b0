"""BackupAndRestore with two backups, a seeded order for each epoch and a remembered best, or Resumable."""

from __future__ import annotations

import common  # noqa: F401

# isort: split
from typing import Any

import keras
import numpy as np
from keras import callbacks, layers

from benchmarks.peers.task import BATCH, EPOCHS, SAMPLES, SAVE_EVERY, VAL_LOSSES, Witness, X, Y
from common.frameworks import keras as backend
from common.run import Run


class Lookup(layers.Layer):
    """Turns sample numbers into inputs, and keeps the last ones for the witness."""

    def build(self, _: Any) -> None:
        self.ids = self.add_weight((BATCH,), "zeros", trainable=False)

    def compute_output_shape(self, _: Any) -> tuple[None, int]:
        return None, X.shape[1]

    def call(self, ids: Any) -> Any:
        self.ids.assign(ids[:, 0])
        return keras.ops.take(X, keras.ops.cast(ids[:, 0], "int32"), axis=0)


def make_batch(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ids[:, None].astype(np.float32), Y[ids]


class Batches(keras.utils.PyDataset):
    epoch = 0

    def __len__(self) -> int:
        return SAMPLES // BATCH

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return make_batch(np.random.default_rng(self.epoch).permutation(SAMPLES).reshape(-1, BATCH)[index])


def main() -> None:
    witness, data, best_loss = Witness(), Batches(), None
    keras.utils.set_random_seed(1)
    hidden = (
        layers.Dense(witness.width),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.Dense(witness.width),
    )
    model = keras.Sequential([keras.Input([1]), Lookup(), *hidden, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-4), "mse")

    class Watch(callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            data.epoch, self.seen = epoch, int(model.optimizer.iterations.numpy())

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            if (step := int(model.optimizer.iterations.numpy())) > self.seen:
                witness.step(step, model.layers[0].ids.numpy())

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            logs["val_loss"] = VAL_LOSSES[epoch]
            witness.weights(f"epoch {epoch}", model.get_weights())

    if witness.way == "ours":
        best = witness.saves / "checkpoint/best.keras"
        with Run(witness.settings(), backend.setup) as run:
            resumable = backend.Resumable(run, model)
            batches = resumable.batches(make_batch, SAMPLES)
            model.fit(batches, callbacks=[Watch(), resumable], shuffle=False, verbose=0, **resumable.epochs)
    else:
        backend.setup(witness.settings())
        best, log = witness.folder / "best.keras", witness.folder / "log.csv"
        if rows := log.read_text().splitlines()[1:] if log.exists() else []:
            best_loss = min(float(row.rpartition(",")[2]) for row in rows)
        stock = [
            callbacks.CSVLogger(log, append=True),
            callbacks.ModelCheckpoint(best, save_best_only=True, initial_value_threshold=best_loss),
            callbacks.BackupAndRestore(witness.saves, save_freq=SAVE_EVERY, double_checkpoint=True),
        ]
        model.fit(data, epochs=EPOCHS, callbacks=[Watch(), *stock], shuffle=False, verbose=0)
    witness.weights("last", model.get_weights())
    model.load_weights(best)
    witness.weights("best", model.get_weights())


if __name__ == "__main__":
    main()
