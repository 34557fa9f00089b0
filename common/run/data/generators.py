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
    digest_of,
    global_generators,
    keeping_globals,
    seed_globals,
)
from common.run.data.batches import derive_seed
from common.run.saving.exactness import mark_inexact

DEEPEST = 24
MOST_WITHOUT_ANY = 100  # items in a row, after which a list is taken to hold samples
PROBES = 6
PACKAGE = __name__.partition(".")[0]
PLAIN = (str, bytes, int, float, np.ndarray, np.generic, type(None), types.ModuleType, random.SystemRandom)


class Generators:
    """All that these objects refer to, in an order that is the same in every process."""

    def __init__(self, *owners: Any, but: Iterable[Any] = ()) -> None:
        self.found: list[Any] = []
        seen = {id(each): each for each in (*global_generators(), *but)}
        for owner in owners:
            self._search(owner, seen, DEEPEST)
        self._ranks = [0] * len(self.found)

    def seed(self, seed: int) -> None:
        for number, generator in enumerate(self.found):
            _seed(generator, derive_seed(seed, "generator", number))

    def compare_ranks(self, share: Callable[[Any], Any], rank: int) -> None:
        """Every rank calls this before `seed_alike`. `share` returns rank 0's value."""
        own = [digest_of(_state_of(generator)) for generator in self.found]
        first = share(own)
        self._ranks = [0 if first[at : at + 1] == [state] else rank for at, state in enumerate(own)]

    def seed_alike(self, seed: int) -> None:
        """One that the script made equal on all ranks, as for a shared shuffle, stays so. Any other differs."""
        for number, (generator, rank) in enumerate(zip(self.found, self._ranks)):
            _seed(generator, derive_seed(seed, "shared generator", number, rank))

    def change_result_of(self, load: Callable[[], Any]) -> bool:
        states, results = [_state_of(generator) for generator in self.found], set()
        for seed in range(PROBES if self.found else 0):
            self.seed(seed)
            with keeping_globals():
                seed_globals(0)
                results.add(digest_of(load()))
        for generator, state in zip(self.found, states):
            _set_state(generator, state)
        return len(results) > 1

    def _search(self, value: Any, seen: dict[int, Any], depth: int) -> None:
        if issubclass(type(value), PLAIN) or id(value) in seen or not depth:
            return
        seen[id(value)] = value
        if _is_generator(value):
            self.found.append(value)
            return
        is_container, without_any = issubclass(type(value), (list, tuple, dict)), 0
        for part in _parts_of(value, is_owner=depth == DEEPEST):
            before = len(self.found)
            self._search(part, seen, depth - 1)
            without_any = without_any + 1 if len(self.found) == before else 0
            if is_container and without_any > MOST_WITHOUT_ANY:
                break


def are_seeded(record: Record, generators: Generators, load: Callable[[], Any]) -> bool:
    """Earlier releases left them alone. Such a run changes only if they decide the samples that `load` gives."""
    if not record.seeds_generators and generators.change_result_of(load):
        record.seeds_generators = True
        reason = f"from step {record.step}, the data's own random generators give other samples"
        mark_inexact(record, reason, "An earlier release neither seeded nor stored them")
    return record.seeds_generators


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
