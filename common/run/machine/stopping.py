"""Reasons to stop early: a signal, or a time limit that must leave room to save and upload."""

from __future__ import annotations

import math
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from common.frameworks.generic.in_use import LIBRARY_FOLDERS

NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")
WARNINGS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
PACKAGE = str(Path(__file__).parents[2]) + os.sep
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
        if threading.current_thread() is not threading.main_thread():
            return
        for number in filter(_is_free, WARNINGS):
            self._previous[number] = signal.signal(number, self._on_signal)
        # A signal to the whole group must not end the loaders' workers before the save.
        for worker in multiprocessing.active_children() if hasattr(os, "setpgid") else ():
            if worker.daemon and worker.pid:
                with suppress(OSError):
                    os.setpgid(worker.pid, worker.pid)
        multiprocessing.util.register_after_fork(self, Stopper._in_child)

    def listens_to(self, number: int) -> bool:
        return number in self._previous

    def close(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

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

    def _in_child(self) -> None:
        """A worker leaves the group, and so must notice by itself when its parent has gone."""
        parent = multiprocessing.parent_process()
        if self._previous and parent and multiprocessing.current_process().daemon:
            if self.listens_to(signal.SIGTERM):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that its parent can end it
            os.setpgrp()
            threading.Thread(target=_exit_after, args=[parent], daemon=True).start()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # A launcher may repeat a signal at once; a second Ctrl-C after a pause means "now".
        if number == self._handled == signal.SIGINT and time.monotonic() - self._signalled > 1:
            os._exit(128 + number)
        if not self._handled:
            self._handled = number
            self.hear(number)
            # Slurm sends it to the workers too, and PyTorch would report their end in the middle of a step.
            if number == signal.SIGTERM and hasattr(signal, "SIGCHLD"):
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if self.is_immediate:
                raise Stopped


def _is_free(number: int) -> bool:
    """Not if the script handles or ignores it. A library's handler may not keep SIGTERM or Ctrl-C from saving."""
    handler = signal.getsignal(number)
    if not callable(handler):
        return handler != signal.SIG_IGN
    home = getattr(sys.modules.get(getattr(handler, "__module__", "")), "__file__", None) or ""
    is_foreign = handler is signal.default_int_handler or home.startswith((*LIBRARY_FOLDERS, PACKAGE))
    return is_foreign and number in (signal.SIGTERM, signal.SIGINT)


def _exit_after(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)
