"""Notice optimizers and schedulers that move on as the script trains, and are in no checkpoint."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any


class Unsaved:
    """`progress` gives a value that changes whenever such an object gains state that a restart would lose.

    Only objects that exist when the loop begins count. One that a step or an epoch makes is made again.
    """

    def __init__(self, kinds: tuple[type, ...], progress: Callable[[Any], object]) -> None:
        self.kinds, self.progress = kinds, progress
        self.has_begun = False
        self._watched: list[tuple[weakref.ref[Any], object]] = []

    def begin(self, saved: Iterable[Any]) -> None:
        self.has_begun = True
        known = set(map(id, saved))
        found = [each for each in instances_of(self.kinds) if id(each) not in known]
        self._watched = [(weakref.ref(each), self.progress(each)) for each in found]

    def moved(self) -> list[Any]:
        alive = [(each, first) for reference, first in self._watched if (each := reference()) is not None]
        return [each for each, first in alive if self.progress(each) != first]


def items_in(value: Any) -> Iterable[Any]:
    """The items of an attribute that is a dict, a list or a tuple. Any other attribute is its own item."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else [value]


def instances_of(kinds: tuple[type, ...]) -> list[Any]:
    classes, waiting = set(), list(kinds)
    while waiting:
        classes.add(kind := waiting.pop())
        waiting += type.__subclasses__(kind)
    identities, was_frozen = set(map(id, classes)), gc.get_freeze_count()
    gc.unfreeze()  # the collector does not list frozen objects
    found = [each for each in gc.get_objects() if id(type(each)) in identities]
    if was_frozen:
        gc.freeze()
    return found
