"""Resumable around a model that is not ours."""

import shutil
import signal

import numpy as np
import pytest

import common  # noqa: F401

# isort: split
import h5py
import keras

from common.errors import UserError
from common.frameworks import keras as backend
from common.run import Run
from common.settings import Settings
from common.storage.threads import in_background
from tests.harness.support import Machine

pytestmark = pytest.mark.xdist_group("keras")

X = np.random.default_rng(0).normal(size=(24, 5, 3)).astype(np.float32)
Y = X.sum((1, 2))[:, None]


def network(outputs=1, prefix=""):
    keras.utils.set_random_seed(outputs)
    model = keras.Sequential(
        [
            keras.Input((5, 3)),
            keras.layers.GRU(4, name=f"{prefix}memory"),
            keras.layers.BatchNormalization(name=f"{prefix}norm"),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(outputs, name=f"{prefix}head"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    return model


class Script(keras.callbacks.Callback):
    """Reports a fixed val_loss, and counts the epochs in a state of its own."""

    epochs = 0

    def on_epoch_end(self, epoch, logs):
        logs["val_loss"] = [0.5, 0.3, 0.4, 0.35, 0.45, 0.1][self.epochs]
        self.epochs += 1

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def fit(machine, stop_after_steps=0):
    machine.wipe()
    cfg = Settings(output_dir=str(machine.local), train_url=str(machine.store), epoch_size=6, batch_size=4)
    cfg.stop_after_steps = stop_after_steps
    model = network()
    others = [
        Script(),
        keras.callbacks.LearningRateScheduler(lambda _, rate: 0.9 * rate),
        keras.callbacks.ReduceLROnPlateau(patience=2),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    ]
    with Run(cfg) as run:
        resumable = backend.Resumable(run, model, others[:1])  # it finds the rest in `fit`
        batches = resumable.batches(lambda indices: (X[indices], Y[indices]), len(X))
        model.fit(batches, callbacks=[resumable, *others], shuffle=False, verbose=0, **resumable.epochs)
    return model.get_weights()


def test_every_kind_of_stop_ends_the_same(tmp_path):
    straight, broken = Machine(tmp_path / "straight"), Machine(tmp_path / "broken")
    expected = fit(straight)
    assert straight.result()["epoch"] == 5 and straight.result()["best"]["epoch"] == 2
    for steps in (8, 10, 3):  # in an epoch, at an epoch's end with the patience running, and again within one
        fit(broken, steps)
    for _ in range(2):  # the second finds it finished, and still hands back the best weights
        assert all(map(np.array_equal, fit(broken), expected))
        assert broken.outcome() == straight.outcome()


@pytest.mark.long
def test_a_signal_on_an_epochs_last_step(tmp_path, monkeypatch):
    straight, broken = Machine(tmp_path / "straight"), Machine(tmp_path / "broken")
    fit(straight)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        signal_at_5 = lambda self, batch, logs: batch == 5 and signal.raise_signal(signal.SIGTERM)  # noqa: E731
        patch.setattr(Script, "on_train_batch_end", signal_at_5)
        fit(broken)
    assert (broken.result()["epoch"], broken.result()["step"]) == (0, 6)
    fit(broken)
    assert broken.outcome() == straight.outcome()


def test_misuse_is_named(tmp_path):
    model, stopping = network(), keras.callbacks.EarlyStopping()
    with Run(Settings(output_dir=str(tmp_path), batch_size=4)) as run:
        resumable = backend.Resumable(run, model, [stopping])
        with pytest.raises(ValueError, match="give fit each callback"):
            model.fit(X, Y, callbacks=[resumable], verbose=0)
        with pytest.raises(ValueError, match=r"resumable\.batches"):
            model.fit(X, Y, callbacks=[stopping, resumable], verbose=0)


def save(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5", "a.h5", "a.hdf5"])
def test_pretrained_goes_by_layer_name(tmp_path, name, capsys):
    model, donor = network(), network(outputs=2)
    head = model.get_layer("head").get_weights()
    backend.State(model).load_weights(save(donor, tmp_path / name), partial=True)
    said = capsys.readouterr().out
    assert "Loaded 7 of 9" in said and "Not loaded: head/" in said
    assert all(map(np.array_equal, model.get_weights(), donor.get_weights()[:7] + head))
    with pytest.raises(UserError, match=r"nothing in .* fits"):
        backend.State(model).load_weights(save(network(prefix="other_"), tmp_path / name), partial=True)


@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_nested_models_go_by_layer_name_too(tmp_path, name):
    def nested(*names):
        inner = [keras.layers.Dense(3, name=each) for each in names]
        base = keras.Sequential(
            [keras.Input([3]), keras.layers.BatchNormalization(name="n"), *inner], name="base"
        )
        model = keras.Sequential([keras.Input([3]), base])
        model.set_weights(
            [np.random.default_rng(len(names)).random(w.shape) + n for n, w in enumerate(model.weights)]
        )
        model.compile("sgd", "mse")
        return model, base

    (donor, theirs), (model, mine) = nested("a", "b"), nested("x", "a", "b")
    theirs.trainable = False
    backend.State(model).load_weights(save(donor, tmp_path / name), partial=True)
    for each in "nab":
        assert all(
            map(np.array_equal, mine.get_layer(each).get_weights(), theirs.get_layer(each).get_weights())
        )


def test_a_bare_file_brings_its_optimizer(tmp_path):
    donor, model = network(), network()
    donor.train_on_batch(X, Y)
    backend.State(model).load_weights(save(donor, tmp_path / "a.keras"), partial=False)
    assert all(map(np.array_equal, model.optimizer.variables, donor.optimizer.variables))


def test_bad_files_are_refused(tmp_path):
    state, whole = backend.State(network()), save(network(), tmp_path / "whole.weights.h5")
    (tmp_path / "cut.h5").write_bytes(whole.read_bytes()[:3000])
    (tmp_path / "page.keras").write_text("<html>")
    with h5py.File(shutil.copy(whole, tmp_path / "link.h5"), "r+") as file:
        file["layers/more"] = h5py.ExternalLink(str(whole), "layers")
    for name in ("cut.h5", "page.keras", "link.h5"):
        with pytest.raises(UserError, match=name):
            state.load_weights(tmp_path / name, partial=True)


def test_a_save_holds_the_values_of_its_moment_and_each_large_array_once(tmp_path):
    model = keras.Sequential([keras.Input((300,)), keras.layers.Dense(300)])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    state, x = backend.State(model), np.ones((2, 300), np.float32)
    model.train_on_batch(x, x)
    expected = [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]
    write = state.capture()
    model.train_on_batch(x, x)
    in_background(lambda: write(tmp_path)).result()

    loaded = keras.saving.load_model(tmp_path / "weights.keras")
    state.restore(tmp_path)
    for each in (loaded, model):
        assert all(map(np.array_equal, (*each.variables, *each.optimizer.variables), expected))
    assert (tmp_path / "variables.npz").stat().st_size < expected[0].nbytes
