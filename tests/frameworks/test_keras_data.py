"""Resumable with the kinds of data that Keras users have."""

import numpy as np
import pytest

import common  # noqa: F401

# isort: split
import keras
import tensorflow as tf

from common.frameworks import keras as backend
from common.run import Run
from common.settings import Settings
from tests.harness.support import Machine

pytestmark = pytest.mark.xdist_group("keras")

X = np.random.default_rng(0).random((16, 3), np.float32)
Y = X.sum(1, keepdims=True)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("common.run.progress.plots.optional", lambda module, output: None)


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(len(X))

    def __len__(self):
        return 4

    def __getitem__(self, number):
        indices = self.order[4 * number : 4 * number + 4]
        return X[indices] + np.random.rand() / 10, Y[indices]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def pipeline():
    tf.random.set_seed(None)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16).filter(lambda x, y: y[0] > 0)
    return data.map(lambda x, y: (x + tf.random.uniform([3]) / 10, y)).batch(4)


ENDLESS = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
DATA = {
    "tf.data": lambda: (pipeline(), {}),
    "endless tf.data": lambda: (pipeline().repeat().apply(ENDLESS), {"max_steps": 4}),
    "PyDataset": lambda: (Shuffling(), {}),
    "arrays": lambda: ((X, Y), {}),
}


def fit(machine, kind, **settings):
    machine.wipe()
    cfg = Settings(
        output_dir=str(machine.local), train_url=str(machine.store), epoch_size=3, batch_size=4, **settings
    )
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, name="head")])
    model.compile(keras.optimizers.Adam(0.1, use_ema=kind == "arrays", ema_momentum=0.5), "mse")
    with Run(cfg) as run:
        others = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] if kind == "arrays" else []
        resumable = backend.Resumable(run, model, others)
        data, options = DATA[kind]()
        batches = resumable.batches(data, **options)
        model.fit(
            batches,
            validation_data=(X, Y),
            callbacks=[*others, resumable],
            shuffle=False,
            verbose=0,
            **resumable.epochs,
        )
    return model.get_weights()


@pytest.mark.parametrize("kind", DATA)
def test_a_stop_inside_an_epoch_and_at_its_end(tmp_path, kind):
    straight, broken = Machine(tmp_path / "straight"), Machine(tmp_path / "broken")
    expected = fit(straight, kind)
    fit(broken, kind, stop_after_steps=6)
    fit(broken, kind, stop_after_steps=2)
    assert all(map(np.array_equal, fit(broken, kind), expected))
    assert broken.outcome() == straight.outcome()


def test_an_averaging_optimizer_publishes_its_average(tmp_path, capsys):
    machine = Machine(tmp_path)
    after_fit = fit(machine, "arrays")
    published = keras.saving.load_model(machine.store / "checkpoint.keras")
    assert all(map(np.array_equal, published.get_weights(), after_fit))
    assert all(map(np.array_equal, fit(machine, "arrays"), after_fit))
    fit(machine, "arrays", mode="eval", ckpt_load_name="checkpoint")
    assert '"val_loss"' in capsys.readouterr().out.splitlines()[-1] and machine.result()["step"] == 12
