"""Digests of a batch, and of the parts of the state. Losses miss what they do not depend on."""

from __future__ import annotations

import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from common import files
from common.errors import JobError
from common.frameworks.generic.in_use import as_array, digest_of, is_on_device
from common.run.state import State, write_parts

COST_FACTOR = 400  # digests that are not needed take at most one part in this many of the time
QUICK_SAVE_SECONDS = 0.1
MOST_ARRAYS, MOST_VALUES = 64, 4096  # of a batch, and of each array


class Digests:
    """A State with no `digests` of its own is written out instead, and each of its files is a part.

    `make_room` frees the memory of the last save's copy, if that takes less than some seconds.
    """

    def __init__(self, state: State, make_room: Callable[[float], bool], can_write: bool) -> None:
        self.state, self.make_room, self.can_write = state, make_room, can_write
        self._affordable_at = 0.0

    @property
    def is_affordable(self) -> bool:
        return time.monotonic() >= self._affordable_at

    def take(self, patience: float = QUICK_SAVE_SECONDS) -> dict[str, str]:
        """Empty if they cannot be had now."""
        began = time.monotonic()
        found = self.state.digests()
        if not found and self.can_write and self.make_room(patience):
            with suppress(JobError, OSError), tempfile.TemporaryDirectory() as folder:  # a save reports those
                write_parts(self.state.parts(0), Path(folder))
                found = of_files(Path(folder))
        self._affordable_at = began + COST_FACTOR * (time.monotonic() - began)
        return found

    def unsteady_files(self, checkpoint: Path) -> set[str]:
        """Right after a restore: the files that an equal state writes differently, as if they held a date."""
        stored = of_files(checkpoint)
        return {name for name, digest in self.take().items() if stored.get(name) != digest}


def of_batch(batch: Any) -> str:
    """From some of its numbers. Empty if it has none, or if reading them would wait for a device."""
    found = list(islice(_numbers_in(batch), MOST_ARRAYS))
    if not found or any(map(is_on_device, found)):
        return ""
    with suppress(TypeError, RuntimeError, ValueError):  # NumPy has no such type
        return digest_of([array.flat[:: array.size // MOST_VALUES + 1] for array in map(as_array, found)])[:8]
    return ""


def _numbers_in(value: Any) -> Iterator[Any]:
    """Text is left out, since a path differs between machines."""
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers_in(item)
    elif isinstance(value, (int, float)) or hasattr(value, "dtype"):
        yield value


def of_files(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {f"the file {path.relative_to(folder).as_posix()}": _digest(path)[:16] for path in paths}


def _digest(path: Path) -> str:
    if not zipfile.is_zipfile(path):
        return files.digest(path)
    with zipfile.ZipFile(path) as archive:  # without its dates and its comment
        return files.digest(ascii([(each.filename, each.CRC) for each in archive.infolist()]).encode())
