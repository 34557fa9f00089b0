"""Facts about this process, which may run a script or a notebook."""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from pathlib import Path

from common import STARTED_NS
from common.args import HOST_PROGRAM
from common.frameworks.generic.unsaved import instances_of
from common.report import optional

STARTED_IN = Path.cwd().resolve()
job_began_ns = STARTED_NS  # later, if the script has had another Run before


def is_script() -> bool:
    """False in a notebook or under a test runner, where one process does unrelated things."""
    path = getattr(sys.modules["__main__"], "__file__", "")
    return bool(path) and not HOST_PROGRAM.search(path)


def has_reached_its_end() -> bool:
    """At exit. Python removes a script's `__file__` after its last line, and `sys.exit` comes before that."""
    return not hasattr(sys.modules["__main__"], "__file__") and not hasattr(sys, "last_value")


def open_files() -> dict[str, str]:
    """The mode of each file that is open for writing, by its path."""
    psutil = optional("psutil", "flush of files that the script leaves open")
    found = (
        {each.path: getattr(each, "mode", "w") for each in psutil.Process().open_files()} if psutil else {}
    )
    return {path: mode for path, mode in found.items() if mode != "r"}


def flush_files_in(folder: Path) -> None:
    """Python flushes a file that the script never closes, but only after the last upload."""
    if any(folder in Path(path).parents for path in open_files() if not Path(path).name.startswith(".")):
        for file in instances_of((io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(OSError, ValueError):
                file.flush()
