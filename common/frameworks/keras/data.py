"""A `tf.data.Dataset`, a `PyDataset` or arrays, as batches that depend only on the seed and the position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from common.errors import UserError
from common.frameworks.generic.in_use import seed_globals
from common.frameworks.keras.pipeline import Pipeline
from common.run.data.batches import derive_seed
from common.run.data.generators import Generators
from common.run.data.seeds import Seeds
from common.run.data.sources import Source

MakeBatch = Callable[[np.ndarray], Any]


def source_of(loader: Any, seeds: Seeds) -> Source:
    return (DatasetSource if isinstance(loader, tf.data.Dataset) else Source)(loader, seeds)


def stored_in(dataset: Any) -> list[Any] | None:
    """The tensors and the names of files that a pipeline begins with, or else the pipelines before it."""
    if not isinstance(dataset, tf.data.Dataset):
        return None
    stored = getattr(dataset, "_tensors", getattr(dataset, "_filenames", None))
    if stored is None:
        return dataset._inputs()
    return [np.asarray(each) if isinstance(each, tf.Tensor) else each for each in tf.nest.flatten(stored)]


class DatasetSource(Source):
    is_threaded = True

    def __init__(self, loader: Any, seeds: Seeds, spans_epochs: bool = False) -> None:
        super().__init__(loader, seeds)
        pipeline = Pipeline(loader)
        self._bases = seeds.bases("the pipeline", pipeline.given_seeds(seeds.script_seed is not None))
        self._is_left_alone = pipeline.needs_own_variables(spans_epochs)
        was_misseeded = self._is_left_alone or pipeline.was_misseeded()
        self._seeds_all_operators = seeds.is_earlier and not was_misseeded
        if was_misseeded:
            seeds.correct("changed what this pipeline's random numbers or variables mean")
        if self._is_left_alone:
            seeds.cannot_repeat(
                "the pipeline uses a tf.Variable that can change: use it in the model instead"
            )
        elif pipeline.has_unseeded_shuffle():
            seeds.cannot_repeat(
                "a fixed or nested shuffle has no seed: call keras.utils.set_random_seed first"
            )

    def length(self) -> int:
        return max(int(self.loader.cardinality()), 0)

    def begin(self, pass_number: int) -> Iterator[Any]:
        if self._is_left_alone:
            return iter(self.loader)
        return iter(Pipeline(self.loader).seeded(self._bases, pass_number, self._seeds_all_operators))


def from_arrays(arrays: Any) -> tuple[MakeBatch, int]:
    """For (inputs, targets), each an array or a structure of them. Also returns the number of samples."""
    arrays = keras.tree.map_structure(np.asarray, arrays)
    lengths = {len(array) for array in keras.tree.flatten(arrays)}
    if len(lengths) != 1:
        raise UserError(f"the arrays have {sorted(lengths)} samples: give each the same number.")
    arrays = keras.tree.lists_to_tuples(arrays)
    return lambda indices: keras.tree.map_structure(lambda array: array[indices], arrays), lengths.pop()


class PyDatasetEpochs:
    """Calls a PyDataset's hooks for each epoch, and after a restart for the finished ones, since they shuffle."""

    def __init__(self, dataset: keras.utils.PyDataset, seed: int) -> None:
        self.dataset, self.seed = dataset, seed
        self._next_epoch = 0

    def make_batch(self, row: np.ndarray) -> Any:
        return keras.tree.lists_to_tuples(keras.tree.map_structure(np.asarray, self.dataset[int(row[0])]))

    def begin(self, epoch: int, held: Generators) -> None:
        for number in range(self._next_epoch, epoch + 1):
            seed_globals(derive_seed(self.seed, "pass", number))
            held.seed(held.seeds_for("pass", number))
            if number:
                self.dataset.on_epoch_end()
            self.dataset.on_epoch_begin()
        self._next_epoch = epoch + 1
