"""The random generators that a data set, its transforms or a sampler hold, as albumentations' do."""

from __future__ import annotations

import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from common.checkpoint.record import Record
from common.frameworks.generic.in_use import (
    LIBRARY_FOLDERS,
    SEED_LIMIT,
    digest_of,
    global_generators,
    keeping_globals,
    seed_globals,
)
from common.run.data.batches import derive_seed
from common.run.data.seeds import Seeds

OF_SAMPLES, OF_ORDER = "the generators of its samples", "the generators of its order"
DEEPEST = 24
MOST_WITHOUT_ANY = 100  # items in a row, after which a list is taken to hold samples
PROBES = 6
PACKAGE = __name__.partition(".")[0]
PLAIN = (str, bytes, int, float, np.ndarray, np.generic, type(None), types.ModuleType, random.SystemRandom)


class Generators:
    """All that these objects refer to."""

    def __init__(self, *owners: Any, but: Iterable[Any] = ()) -> None:
        self.found = find(_is_generator, owners, but=(*global_generators(), *but))
        self._states = [digest_of(_state_of(generator)) for generator in self.found]
        self._numbers = [self._states.index(state) for state in self._states]  # equal ones get one number
        self._bases = [0] * len(self.found)
        self._ranks = [0] * len(self.found)  # 0 for each one that is as on rank 0
        self._is_set_back = False  # the script gives them their first state again for each pass

    @property
    def differ_by_rank(self) -> bool:
        return any(self._ranks)

    @property
    def has_twins(self) -> bool:
        return len(set(self._numbers)) < len(self._numbers)

    def learn(self, seeds: Seeds, part: str, pass_number: int) -> Generators:
        """See how the script has made them. All ranks call this together, before a pass seeds them."""
        found, states = self.found, self._states
        for each, state in zip(found, states):
            seeds.first_states.setdefault(
                id(each), (state, functools.partial(_set_state, each, _state_of(each)))
            )
        first = [seeds.first_states[id(each)][0] for each in found]
        self._numbers = [first.index(state) for state in first]
        self._bases = seeds.bases(part, [state * _is_seeded(each) for each, state in zip(found, first)])
        of_rank_0 = seeds.group.share(first)
        self._ranks = [seeds.group.rank * (of_rank_0[at : at + 1] != [each]) for at, each in enumerate(first)]
        if self.has_twins:
            seeds.correct("gave different seeds to generators that the script had made equal")

        is_first_pass = part not in seeds.first_pass
        is_as_at_first = bool(found) and states == seeds.first_pass.setdefault(part, states)
        is_so = None if is_first_pass else seeds.group.share(is_as_at_first)
        self._is_set_back = seeds.is_made_again(part, pass_number, is_so)
        if is_first_pass:  # from now on, only the script can give them that state
            self.seed([0])
        return self

    def courses(self, pass_number: int) -> list[tuple[int, int, int]]:
        """The seed, the pass and the rank from which each one's seeds are made."""
        pass_number = 0 if self._is_set_back else pass_number
        return [(base, pass_number, rank) for base, rank in zip(self._bases, self._ranks)]

    def seeds_for(self, purpose: str, pass_number: int, *position: int) -> list[int]:
        return [
            derive_seed(base, purpose, number, *position) for base, number, _ in self.courses(pass_number)
        ]

    def seed(self, seeds: list[int]) -> None:
        """In a worker, the script may have made more generators than there are seeds."""
        for generator, number in zip(self.found, self._numbers):
            _seed(generator, derive_seed(seeds[number % len(seeds)], "generator", number))

    def seed_by_rank(self, seeds: list[int]) -> None:
        """One that the script made equal on all ranks, as for a shared shuffle, stays so. Any other differs."""
        for generator, number, rank in zip(self.found, self._numbers, self._ranks):
            _seed(generator, derive_seed(seeds[number], "shared generator", number, rank))

    def seed_directly(self, seeds: list[int]) -> None:
        """As `seed_by_rank`, but the first one of rank 0 gets its very seed."""
        for generator, number, rank in zip(self.found, self._numbers, self._ranks):
            seed = seeds[number]
            _seed(generator, derive_seed(seed, "loader", number, rank) if number or rank else seed)

    def change_result_of(self, load: Callable[[], Any]) -> bool:
        states, results = [_state_of(generator) for generator in self.found], set()
        for seed in range(PROBES if self.found else 0):
            self.seed([seed])
            with keeping_globals():
                seed_globals(0)
                results.add(digest_of(load()))
        for generator, state in zip(self.found, states):
            _set_state(generator, state)
        return len(results) > 1


def find(is_wanted: Callable[[Any], bool], owners: Iterable[Any], but: Iterable[Any] = ()) -> list[Any]:
    """The wanted objects that these refer to, in an order that is the same in every process."""
    found: list[Any] = []
    seen = {id(each): each for each in but}

    def search(value: Any, depth: int) -> None:
        if issubclass(type(value), PLAIN) or id(value) in seen or not depth:
            return
        seen[id(value)] = value
        if is_wanted(value):
            found.append(value)
            return
        is_container, without_any = issubclass(type(value), (list, tuple, dict)), 0
        for part in _parts_of(value, is_owner=depth == DEEPEST):
            before = len(found)
            search(part, depth - 1)
            without_any = without_any + 1 if len(found) == before else 0
            if is_container and without_any > MOST_WITHOUT_ANY:
                break

    for owner in owners:
        search(owner, DEEPEST)
    return found


def are_seeded(record: Record, generators: Generators, load: Callable[[], Any]) -> bool:
    """Earlier releases left them alone. Such a run changes only if they decide the samples that `load` gives."""
    if not record.position.seeds_generators and generators.change_result_of(load):
        record.position.seeds_generators = True
        reason = "the data's own random generators begin to give other samples"
        record.mark_inexact(reason, "An earlier release neither seeded nor stored them")
    return record.position.seeds_generators


def _parts_of(value: Any, is_owner: bool) -> Iterator[Any]:
    kind = type(value)  # unlike isinstance, this runs no code of a proxy
    if issubclass(kind, (list, tuple, dict)):
        yield from list(dict.values(value)) if issubclass(kind, dict) else value
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif kind is types.FunctionType:
        yield from _used_by(value)
    elif kind is types.GeneratorType:
        yield value.gi_frame and dict(value.gi_frame.f_locals)
    elif issubclass(kind, type):
        yield from (each for own in value.__mro__ if _is_own(own) for each in vars(own).values())
    elif is_owner or str(kind.__module__).partition(".")[0] != PACKAGE:  # a Run leads to everything
        with suppress(AttributeError, TypeError):  # it has no attributes, or is a proxy
            yield from list(object.__getattribute__(value, "__dict__").values())
        yield kind


def _used_by(function: types.FunctionType) -> Iterator[Any]:
    """Its closure and defaults, and if it is the script's own, the globals that it names."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)
    if not _is_own(function):
        return
    names = _names_in(function.__code__)
    for used in (function.__globals__.get(name) for name in names):
        is_own_module = type(used) is types.ModuleType and _is_own(used)
        yield from (vars(used).get(name) for name in names) if is_own_module else [used]


def _is_own(code: Any) -> bool:
    """Whether a module, class or function is the script's. A library's would lead to its internals."""
    module = code.__name__ if type(code) is types.ModuleType else str(code.__module__)
    home = str(getattr(sys.modules.get(module), "__file__", ""))
    return module.partition(".")[0] not in (PACKAGE, "builtins") and not home.startswith(LIBRARY_FOLDERS)


def _names_in(code: types.CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _is_generator(value: Any) -> bool:
    kind = type(value)
    is_of_torch = kind.__name__ == "Generator" and kind.__module__.startswith("torch")
    return is_of_torch or issubclass(kind, (random.Random, np.random.Generator, np.random.RandomState))


def _is_seeded(generator: Any) -> bool:
    """Python's own generators do not tell."""
    if isinstance(generator, np.random.Generator):
        entropy = getattr(getattr(generator.bit_generator, "_seed_seq", None), "entropy", SEED_LIMIT)
        return max(np.ravel(entropy).tolist()) < SEED_LIMIT
    if isinstance(generator, np.random.RandomState):
        return getattr(generator._bit_generator, "_seed_seq", SEED_LIMIT) is None
    return not isinstance(generator, random.Random) and generator.initial_seed() < SEED_LIMIT


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, (random.Random, np.random.RandomState)):
        generator.seed(seed % 2**32)
    else:
        generator.manual_seed(seed)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
