"""A `tf.data.Dataset`, a `PyDataset` or arrays, as batches that depend only on the seed and the position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from common.errors import UserError
from common.frameworks.generic.in_use import seed_globals
from common.run.data.batches import derive_seed
from common.run.data.generators import Generators
from common.run.data.sources import Source

MakeBatch = Callable[[np.ndarray], Any]
# Their inputs: data, size, two seeds, ..., generator.
SHUFFLES = ("ShuffleDatasetV3", "ShuffleAndRepeatDatasetV2")


def source_of(loader: Any, seed: int, rank: int) -> Source:
    return (DatasetSource if isinstance(loader, tf.data.Dataset) else Source)(loader, seed, rank)


class DatasetSource(Source):
    is_threaded = True

    def length(self) -> int:
        return max(int(self.loader.cardinality()), 0)

    def begin(self, pass_number: int) -> Iterator[Any]:
        return iter(reseeded(self.loader, derive_seed(self.seed, "pass", pass_number)))


def reseeded(dataset: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    """A copy of a pipeline in which every shuffle, random operator and Keras layer has a seed made from `seed`.

    A pipeline takes its seeds when it is built, and then counts its own passes. So its graph must be edited.
    """
    try:
        ignoring = tf.data.experimental.ExternalStatePolicy.IGNORE
        graph = tf.compat.v1.GraphDef.FromString(
            dataset._as_serialized_graph(external_state_policy=ignoring).numpy()
        )
    except tf.errors.OpError as error:
        raise UserError(
            f"cannot seed this tf.data.Dataset ({error.message.splitlines()[0][:200]}). If it holds more than "
            "2 GB of arrays, give the arrays themselves."
        ) from None
    numbers = np.random.default_rng(seed)

    def new_seed() -> int:
        return int(numbers.integers(1, 2**31))

    nodes = {node.name: node for node in graph.node}
    # By their place in the pipeline: the names of functions only count what this process has traced.
    for node in list(graph.node):
        if node.op in SHUFFLES and node.attr["reshuffle_each_iteration"].b:
            for place in (2, 3):
                node.input[place] = _add_constant(graph, np.int64(new_seed()))
            node.input[-1] = graph.node.add(name=f"seeded_{len(graph.node)}", op="DummySeedGenerator").name
        elif node.op == "AssignVariableOp":  # a Keras layer's seed generator is a variable of two integers
            first_value = nodes[node.input[1].partition(":")[0]].attr["value"].tensor
            dtype = tf.as_dtype(first_value.dtype)
            if dtype.is_integer and [each.size for each in first_value.tensor_shape.dim] == [2]:
                node.input[1] = _add_constant(graph, np.array([new_seed(), 0], dtype.as_numpy_dtype))
        for function in _functions_of(node, graph):
            for operator in (each for each in function.node_def if "seed2" in each.attr):
                operator.attr["seed"].i, operator.attr["seed2"].i = new_seed(), new_seed()
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec).with_options(dataset.options())


def _add_constant(graph: Any, value: Any) -> str:
    node = graph.node.add(name=f"seeded_{len(graph.node)}", op="Const")
    node.attr["dtype"].type = tf.as_dtype(value.dtype).as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    return str(node.name)


def _functions_of(node: Any, graph: Any) -> Iterator[Any]:
    """The functions that a node calls, and those that they call."""
    for _, attribute in sorted(node.attr.items()):
        for called in (attribute.func, *attribute.list.func):
            for function in (each for each in graph.library.function if each.signature.name == called.name):
                yield function
                for inner in function.node_def:
                    yield from _functions_of(inner, graph)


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
            seed_globals(of_pass := derive_seed(self.seed, "pass", number))
            held.seed(of_pass)
            if number:
                self.dataset.on_epoch_end()
            self.dataset.on_epoch_begin()
        self._next_epoch = epoch + 1
