"""What the benchmarks share: a whole process's time and memory, and the data's place."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("RESUMABLE_TRAINING_DATA", ROOT.parent / "shared" / "data")).resolve()


class Cost(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run(*words: object) -> Cost:
    began = time.monotonic()
    process = subprocess.Popen(
        [str(word) for word in words], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return Cost(time.monotonic() - began, usage.ru_maxrss / 1024, output)


def python(*words: object) -> Cost:
    return run(sys.executable, *words)
