"""`fit` trains on the same samples with Resumable as without."""

import numpy as np
import pytest

import common  # noqa: F401

# isort: split
import keras
import tensorflow as tf

from common.frameworks.keras import Resumable
from common.run import Run
from common.settings import Settings
from tests.harness.support import Machine

pytestmark = [pytest.mark.xdist_group("keras"), pytest.mark.filterwarnings("ignore")]

IDS = np.arange(18, dtype=np.float32)[:, None]
Dataset = tf.data.Dataset


class Listener(keras.Sequential):
    def train_step(self, data):
        SEEN.append(tuple(column.numpy() for column in data))
        return super().train_step(data)


SEEN = []


def fit(make_data, folder=None, steps=None, stops=()):
    """The batches of three epochs. With a folder, it runs under Resumable."""
    SEEN.clear()
    for stop in (*stops, 0):
        keras.utils.set_random_seed(1)
        model, data = Listener([keras.Input([1]), keras.layers.Dense(1)]), make_data()
        model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
        if not folder:
            arguments = (*data, 4) if isinstance(data, tuple) else [data]
            model.fit(*arguments, epochs=3, steps_per_epoch=steps, verbose=0)
            continue
        with Run(Settings(output_dir=str(folder), epoch_size=3, batch_size=4, stop_after_steps=stop)) as run:
            resumable = Resumable(run, model)
            batches = resumable.batches(data, max_steps=steps or 0)
            model.fit(batches, callbacks=[resumable], verbose=0, **resumable.epochs)
    return [[column.ravel().tolist() for column in batch] for batch in SEEN]


@pytest.mark.long
def test_two_stages_need_a_run_and_a_name_each(tmp_path):
    def stage(run, model, is_frozen):
        model.layers[0].trainable = not is_frozen
        model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
        resumable = Resumable(run, model)
        model.fit(resumable.batches((IDS, IDS)), callbacks=[resumable], verbose=0, **resumable.epochs)

    def make():
        keras.utils.set_random_seed(1)
        return keras.Sequential([keras.Input([1]), keras.layers.Dense(2), keras.layers.Dense(1)])

    def open_run(folder, name, stop=0):
        flags = {"epoch_size": 1, "batch_size": 4, "ckpt_save_name": name, "stop_after_steps": stop}
        return Run(Settings(output_dir=str(tmp_path / folder), **flags))

    def both(folder, stop=0):
        model = make()
        with open_run(folder, "head") as run:
            stage(run, model, is_frozen=True)
        with open_run(folder, "whole", stop) as run:
            stage(run, model, is_frozen=False)
        return [each.tolist() for each in model.get_weights()]

    assert both("broken", stop=2) != both("straight") == both("broken")
    with pytest.raises(SystemExit, match="2"), open_run("one", "both") as run:
        stage(run, model := make(), is_frozen=True)
        stage(run, model, is_frozen=False)


def test_arrays_keep_their_last_batch(tmp_path):
    plain, ours = fit(lambda: (IDS, IDS)), fit(lambda: (IDS, IDS), tmp_path / "straight")
    assert [len(x) for x, _ in ours] == [len(x) for x, _ in plain] == [4, 4, 4, 4, 2] * 3
    assert sorted(each for x, _ in ours[5:10] for each in x) == list(range(18))
    assert fit(lambda: (IDS, IDS), tmp_path / "broken", stops=(4, 3)) == ours


def test_a_short_epoch_goes_on_where_the_last_one_ended(tmp_path):
    def make():
        return Dataset.from_tensor_slices((IDS, IDS)).batch(3)

    assert fit(make, tmp_path, steps=2, stops=[3]) == fit(make, steps=2)


@pytest.mark.parametrize("length", [3, 5, 10**9])
def test_a_generator_is_read_no_further_than_needed(tmp_path, length):
    def make():
        numbers = Dataset.from_generator(lambda: range(length), tf.float32, ())
        return numbers.map(lambda x: (x[None], x[None])).batch(1)

    ours = fit(make, tmp_path, steps=4, stops=[5])
    assert [x for (x,), _ in ours] == [step % length for step in range(3 * min(length, 4))]


def test_a_cached_shuffle_keeps_the_scripts_split(tmp_path):
    def make():
        return Dataset.from_tensor_slices((IDS, IDS)).shuffle(18, seed=5).cache().skip(6).batch(4)

    assert fit(make, tmp_path, stops=[4]) == fit(make)


def test_flips_that_were_seeded_alike_agree_and_change_with_the_epoch(tmp_path):
    def make():
        of_image, of_mask = (keras.layers.RandomFlip("horizontal", seed=42) for _ in range(2))
        pictures = Dataset.from_tensors(tf.constant([[[0.0], [1.0]]])).repeat(32)
        return pictures.map(lambda each: (of_image(each)[0, 0], of_mask(each)[0, 0])).batch(32)

    ours = fit(make, tmp_path / "straight")
    assert all(images == masks and 0 < sum(images) < 32 for images, masks in ours) and ours[0] != ours[1]
    assert fit(make, tmp_path / "broken", stops=[1]) == ours


def test_shuffles_that_were_seeded_alike_agree(tmp_path):
    def make():
        return Dataset.zip(*(Dataset.from_tensor_slices(IDS).shuffle(1024, seed=26) for _ in range(2))).batch(
            18
        )

    ours = fit(make, tmp_path)
    assert all(x == y for x, y in ours) and ours[0] != ours[1]


def test_a_generator_in_a_map_changes_with_the_epoch(tmp_path):
    def make():
        generator = tf.random.Generator.from_seed(5)
        return Dataset.from_tensor_slices(IDS).map(lambda x: (x, generator.normal([1]))).batch(9)

    ours = fit(make, tmp_path / "straight")
    assert len({noise for _, batch in ours for noise in batch}) == 3 * 18
    assert fit(make, tmp_path / "broken", stops=[3]) == ours


def test_a_pipeline_that_changes_a_variable_is_left_alone_and_says_so(tmp_path, capsys):
    def make():
        counter = tf.Variable([0.0])
        return Dataset.from_tensor_slices(IDS).map(lambda x: (x, counter.assign_add([1.0]))).batch(9)

    straight, broken = Machine(tmp_path / "straight"), Machine(tmp_path / "broken")
    assert fit(make, straight.store) == fit(make) and straight.result()["exact"]
    assert "will not be exact: the pipeline uses a tf.Variable" in capsys.readouterr().err
    fit(make, broken.store, stops=[2])
    assert "tf.Variable" in broken.result()["inexact_reason"]
