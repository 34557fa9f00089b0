"""Seed a `tf.data` pipeline for one pass. It takes its seeds when it is built, so a copy of its graph is edited.

Only what changes with each pass in the plain program gets a new seed, and equal seeds stay equal.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from common.errors import UserError
from common.frameworks.generic.in_use import digest_of
from common.run.data.batches import derive_seed

# The place of each one's first seed among its inputs, and the attribute that makes it change with each pass.
SEEDED = {
    "ShuffleDatasetV3": (2, "reshuffle_each_iteration"),
    "ShuffleAndRepeatDatasetV2": (2, "reshuffle_each_iteration"),
    "RandomDataset": (0, ""),
    "RandomDatasetV2": (0, "rerandomize_each_iteration"),
}
GENERATORS = {
    "SeedGenerator": "seed_generator_state",
    "Generator": "StateVar",
}  # the names of their variables
UNSEEDED = (0, 0)


class Draw(NamedTuple):
    """One use of random numbers in a graph."""

    kind: str  # "dataset", "operator", or the class of a generator
    node: Any
    given: Hashable | None  # equal where the script's numbers are equal; None if it gave no seed
    varies: bool  # from pass to pass
    caller: Any = None  # of an operator: the map or the filter
    use: int = 1  # of a data set that the pipeline reads more than once


class Pipeline:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset
        try:
            ignoring = tf.data.experimental.ExternalStatePolicy.IGNORE
            serialized = dataset._as_serialized_graph(external_state_policy=ignoring).numpy()
        except tf.errors.OpError as error:
            raise UserError(
                f"cannot seed this tf.data.Dataset ({error.message.splitlines()[0][:200]}). If it holds more "
                "than 2 GB of arrays, give the arrays themselves."
            ) from None
        self.graph = tf.compat.v1.GraphDef.FromString(serialized)
        self.nodes = {node.name: node for node in self.graph.node}
        self.variables = self._of("AssignVariableOp")
        self.draws = list(self._find_draws())

    def given_seeds(self, is_keras_seeded: bool) -> list[str]:
        """For each draw, a text that stands for the script's seed. An unseeded Keras draws one for each layer."""
        is_known = [each.given and (is_keras_seeded or each.kind != "SeedGenerator") for each in self.draws]
        return [digest_of(each.given) if known else "" for each, known in zip(self.draws, is_known)]

    def needs_own_variables(self, spans_epochs: bool) -> bool:
        """A copy has copies of the variables. That will not do if they can change during a pass."""
        seeded = {each.node.name for each in self.draws if each.node.op == "AssignVariableOp"}
        others = {node.name for node in self.variables} - seeded
        if others and (spans_epochs or self.dataset.cardinality() == tf.data.INFINITE_CARDINALITY):
            return True
        handles = {node.name for node in self._of("Identity") if others & set(_inputs(node))}
        users = [node for node in self.graph.node if handles & set(_inputs(node))]
        operators = [each.op for node in users for each in self._operators_of(node)]
        return any("Assign" in name or "Scatter" in name for name in operators)

    def has_unseeded_shuffle(self) -> bool:
        """One that we cannot seed: the validation data may share it, or it lies inside a function."""
        if any(each.node.op.startswith("Shuffle") and not (each.given or each.varies) for each in self.draws):
            return True
        for function in self.graph.library.function:
            zeros = {each.name for each in function.node_def if _is_zero(each)}
            shuffles = [each for each in function.node_def if each.op.startswith("Shuffle")]
            if any(zeros >= set(_inputs(each)[2:4]) for each in shuffles):
                return True
        return False

    def was_misseeded(self) -> bool:
        """Whether an earlier release, which gave everything a new seed, changed what this pipeline means."""
        given = [each.given for each in self.draws if each.given]
        return len(set(given)) < len(given) or any(
            each.kind == "Generator"
            or (each.kind == "operator" and each.given and each.caller.op == "FilterDataset")
            or (each.node.op == "RandomDataset" and not each.given)
            for each in self.draws
        )

    def seeded(self, bases: list[int], pass_number: int, seeds_all_operators: bool) -> tf.data.Dataset:
        """The copy, with each draw's seeds made from its base. The graph is edited in place, so call it once."""

        @functools.cache
        def numbers(base: int, pass_number: int) -> np.random.Generator:
            return np.random.default_rng(derive_seed(base, "pass", pass_number))

        cached = self._cached()
        twins: dict[Hashable, list[int]] = {}
        for draw, base in zip(self.draws, bases):
            is_shared = draw.node.op.startswith("Shuffle") and not draw.varies
            if is_shared or (draw.given and not draw.varies and not (seeds_all_operators and draw.caller)):
                continue
            is_cached = draw.given and draw.kind == "dataset" and draw.node.name in cached
            if is_cached and draw.use == 1 and not seeds_all_operators:
                self._set(draw, list(self._seeds_of(draw.node)))  # the validation data may share the cache
                continue
            count = 2 if draw.kind in ("dataset", "operator") else 1
            drawn = {
                n: [int(numbers(base, n).integers(1, 2**31)) for _ in range(count)] for n in {0, pass_number}
            }
            is_constant = (draw.caller or draw.node).name in cached or not (draw.varies or draw.given)
            seeds = drawn[0 if is_constant else pass_number]
            self._set(draw, twins.setdefault(draw.given, seeds) if draw.given else seeds)
        variant = tf.raw_ops.DatasetFromGraph(graph_def=self.graph.SerializeToString())
        copy = tf.data.experimental.from_variant(variant, self.dataset.element_spec)
        return copy.with_options(self.dataset.options())

    def _find_draws(self) -> Iterator[Draw]:
        """In the pipeline's order: the names of functions only count what this process has traced."""
        generators = Counter(_generators_in(self.dataset).values())
        uses: Counter[Hashable] = Counter()  # a generator that is used twice gives other numbers each time
        for node in self.graph.node:
            if node.op in SEEDED:
                flag, seeds = SEEDED[node.op][1], self._seeds_of(node)
                varies = bool(flag) and node.attr[flag].b
                handle = self._value(node.input[-1]).SerializeToString() if varies else node.name
                uses[handle] += 1
                given = None if seeds == UNSEEDED else (node.op, seeds, varies, uses[handle])
                yield Draw("dataset", node, given, varies, use=uses[handle])
            elif node.op == "AssignVariableOp":
                state = tf.make_ndarray(self._value(node.input[1])).tobytes()
                for (kind, known), count in generators.items():
                    if known == state:
                        uses[state] += 1
                        yield Draw(kind, node, (state, (uses[state] - 1) // count), True)
                        break
            for operator in (each for each in self._operators_of(node) if "seed2" in each.attr):
                seeds = operator.attr["seed"].i, operator.attr["seed2"].i
                # With a seed, an operator begins again in each pass.
                yield Draw(
                    "operator", operator, None if seeds == UNSEEDED else seeds, seeds == UNSEEDED, node
                )

    def _set(self, draw: Draw, seeds: list[int]) -> None:
        node = draw.node
        if draw.kind == "operator":
            node.attr["seed"].i, node.attr["seed2"].i = seeds
        elif node.op == "AssignVariableOp":
            state = tf.make_ndarray(self._value(node.input[1]))
            # A Keras layer has a seed and a counter. TensorFlow's generator has its key last.
            node.input[1] = self._add_constant(np.array([seeds[0], 0, seeds[0]][: len(state)], state.dtype))
        else:
            for place, seed in enumerate(seeds, SEEDED[node.op][0]):
                node.input[place] = self._add_constant(np.int64(seed))
            if node.op != "RandomDataset":
                node.input[-1] = self._add("DummySeedGenerator").name

    def _cached(self) -> set[str]:
        """The nodes that run only in the first pass. A cache that is not read to its end keeps nothing."""
        cut = {name for node in self._of("TakeDataset") for name in self._before(node)}
        caches = [node for node in self._of("CacheDatasetV2") if node.name not in cut]
        return {name for node in caches for name in self._before(node)}

    def _before(self, node: Any) -> set[str]:
        return {each for name in _inputs(node) for each in (name, *self._before(self.nodes[name]))}

    def _of(self, op: str) -> list[Any]:
        return [node for node in self.graph.node if node.op == op]

    def _value(self, name: str) -> Any:
        return self.nodes[name.partition(":")[0]].attr["value"].tensor

    def _seeds_of(self, node: Any) -> tuple[int, ...]:
        place = SEEDED[node.op][0]
        return tuple(int(tf.make_ndarray(self._value(name))) for name in node.input[place : place + 2])

    def _add(self, op: str) -> Any:
        return self.graph.node.add(name=f"seeded_{len(self.graph.node)}", op=op)

    def _add_constant(self, value: Any) -> str:
        node = self._add("Const")
        node.attr["dtype"].type = tf.as_dtype(value.dtype).as_datatype_enum
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
        return str(node.name)

    def _operators_of(self, node: Any) -> Iterator[Any]:
        """Those of the functions that a node calls, and of the functions that they call."""
        for _, attribute in sorted(node.attr.items()):
            for called in (attribute.func, *attribute.list.func):
                for function in self.graph.library.function:
                    if function.signature.name == called.name:
                        yield from function.node_def
                        for inner in function.node_def:
                            yield from self._operators_of(inner)


def _inputs(node: Any) -> list[str]:
    return [name.lstrip("^").partition(":")[0] for name in node.input]


def _is_zero(node: Any) -> bool:
    return node.op == "Const" and list(node.attr["value"].tensor.int64_val) == [0]


def _generators_in(dataset: Any) -> dict[int, tuple[str, bytes]]:
    """The class and the state of each, by its id. A graph shows only the values of its variables."""
    found = {}
    for variable in (each for wrapper in dataset._functions() for each in wrapper.function.variables):
        for kind, name in GENERATORS.items():
            if name in variable.name:
                found[id(variable)] = kind, variable.numpy().tobytes()
    for source in dataset._inputs():
        found |= _generators_in(source)
    return found
