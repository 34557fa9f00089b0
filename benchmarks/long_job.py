"""Start peers/long_epoch.py on an empty disk, watch its steps, and kill it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import ROOT

SCRIPT = ROOT / "benchmarks/peers/long_epoch.py"


class Life(NamedTuple):
    seconds: float
    steps: dict[int, float]  # when each began, in seconds since the start of the process

    @property
    def seconds_to_first_step(self) -> float:
        return min(self.steps.values())


def command(way: str, folder: Path, *words: object) -> list[str]:
    return [str(word) for word in (sys.executable, SCRIPT, way, folder, *words)]


def live(
    way: str,
    folder: Path,
    *words: object,
    seconds: float = 0,
    code: Path = ROOT,
    watch: Callable[[], object] = int,
) -> Life:
    """Kill the job after `seconds`, or else at its first step. `watch` is called again and again meanwhile."""
    for disk in (folder / "disk", folder / "tmp"):
        shutil.rmtree(disk, ignore_errors=True)
    (folder / "tmp").mkdir(parents=True)
    trace, output = folder / "trace.txt", folder / "output.txt"
    trace.write_text("")
    environment = os.environ | {"PYTHONPATH": str(code), "TMPDIR": str(folder / "tmp")}
    began = time.monotonic()
    with output.open("w") as file:
        job = subprocess.Popen(
            command(way, folder, *words),
            cwd=folder,
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        while time.monotonic() < began + seconds if seconds else not trace.stat().st_size:
            if job.poll():
                raise RuntimeError(f"{way} has failed:\n{output.read_text()}")
            watch()
            time.sleep(0.05)
    finally:
        lived = time.monotonic() - began
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    rows = map(str.split, trace.read_text().splitlines())
    return Life(lived, {int(step): float(at) - began for step, at in rows})
