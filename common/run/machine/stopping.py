"""Reasons to stop early: a signal, or a time limit that must leave room to save and upload."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

IMPORTED = time.monotonic()
EXIT_SECONDS = 1.5  # for the interpreter and a framework to shut down
MARGIN_SECONDS = 4.0


class Stopped(BaseException):
    """Leaves the training loop. Run catches it, and `except Exception` does not."""


def process_start() -> float:
    """When this process began, on the monotonic clock. Importing a framework takes seconds."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return IMPORTED
    start = time.monotonic() - age
    return start if 0 <= IMPORTED - start < 3600 else IMPORTED  # some containers fake the clock


class Stopper:
    def __init__(self, max_minutes: float) -> None:
        self.deadline = process_start() + 60 * max_minutes - EXIT_SECONDS if max_minutes else math.inf
        self.signal = 0
        self.is_immediate = False  # while there is nothing to save, a signal need not wait
        self._previous: dict[int, Any] = {}
        self._handled = 0
        self._signalled = 0.0
        self._was_time_up = False
        self._looked = math.inf
        self._gaps: list[float] = []

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._on_signal)

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def is_time_up(self, saving_seconds: float) -> bool:
        """Whether to stop now, since one more stretch of work and a save might not fit."""
        now = time.monotonic()
        self._gaps = [*self._gaps[-4:], now - self._looked]
        self._looked = now
        stretch = max(0.0, *self._gaps)
        self._was_time_up = now + 1.5 * stretch + 3 * saving_seconds + MARGIN_SECONDS > self.deadline
        return self._was_time_up

    def seconds_to_spare(self, saving_seconds: float) -> float:
        """How much of the time limit a job that is stopping does not need."""
        return self.deadline - time.monotonic() - 3 * saving_seconds - MARGIN_SECONDS / 2

    @property
    def is_urgent(self) -> bool:
        """Whether the job is ending because of a signal or the time limit."""
        return bool(self.signal) or self._was_time_up

    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def hear(self, number: int) -> None:
        if not self.signal:
            self.signal, self._signalled = number, time.monotonic()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # A launcher may repeat a signal at once; a second Ctrl-C after a pause means "now".
        if number == self._handled == signal.SIGINT and time.monotonic() - self._signalled > 1:
            os._exit(128 + number)
        if not self._handled:
            self._handled = number
            self.hear(number)
            if self.is_immediate:
                raise Stopped
