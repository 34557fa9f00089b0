"""Digests of the parts of the state, for the check of a resume. Losses miss what they do not depend on."""

from __future__ import annotations

import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from common import files
from common.errors import JobError
from common.run.state import State, write_parts

COST_FACTOR = 400  # digests that are not needed take at most one part in this many of the time
QUICK_SAVE_SECONDS = 0.1


class Digests:
    """A State with no `digests` of its own is written out instead, and each of its files is a part.

    `wait_for_save` says whether saves take less than some seconds, and frees the memory of the last one's copy.
    """

    def __init__(self, state: State, wait_for_save: Callable[[float], bool], can_write: bool) -> None:
        self.state, self.wait_for_save, self.can_write = state, wait_for_save, can_write
        self._affordable_at = 0.0

    @property
    def is_affordable(self) -> bool:
        return time.monotonic() >= self._affordable_at

    def take(self, patience: float = QUICK_SAVE_SECONDS) -> dict[str, str]:
        """Empty if they cannot be had now."""
        began = time.monotonic()
        found = self.state.digests()
        if not found and self.can_write and self.wait_for_save(patience):
            with suppress(JobError, OSError), tempfile.TemporaryDirectory() as folder:  # a save reports those
                write_parts(self.state.parts(0), Path(folder))
                found = of_files(Path(folder))
        self._affordable_at = began + COST_FACTOR * (time.monotonic() - began)
        return found

    def unsteady_files(self, checkpoint: Path) -> set[str]:
        """Right after a restore: the files that an equal state writes differently, as if they held a date."""
        stored = of_files(checkpoint)
        return {name for name, digest in self.take().items() if stored.get(name) != digest}


def of_files(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {f"the file {path.relative_to(folder).as_posix()}": _digest(path)[:16] for path in paths}


def _digest(path: Path) -> str:
    if not zipfile.is_zipfile(path):
        return files.digest(path)
    with zipfile.ZipFile(path) as archive:  # without its dates and its comment
        return files.digest(ascii([(each.filename, each.CRC) for each in archive.infolist()]).encode())
