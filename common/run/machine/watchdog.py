"""End a job that makes no progress, so that the platform restarts it and no quota is burnt."""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from common.report import log
from common.run.machine.network import Network
from common.run.machine.stopping import Stopper

TICK_SECONDS = 0.25
SLOWEST_FACTOR = 20  # a stall lasts at least this many times the slowest stretch so far
IDLE_STEP_SECONDS = 120
LONG_SECONDS = 3600  # for a step that keeps a processor busy, and for anything else that does not
IDLE_STOP_SECONDS, BUSY_STOP_SECONDS = 10, 60  # after a signal or the time limit
BUSY_SHARE = 0.1  # of one core
STDERR = 2


class Watchdog:
    """The training thread calls `beat`. If that stops for too long, `on_stall` runs and the process exits."""

    def __init__(self, stall_minutes: float, stopper: Stopper, on_stall: Callable[[str], None]) -> None:
        self.step_limit, self.stopper, self.on_stall = 60 * stall_minutes, stopper, on_stall
        self._beat_at = time.monotonic()
        self._is_in_step = False
        self._network: Network | None = None
        self._rank, self._ranks = 0, 1
        self._slowest = {True: 0.0, False: 0.0}  # in a step, and in anything else
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._signals, self._wakeup = socket.socketpair()
        self._earlier_wakeup: int | None = None

    def start(self, network: Network | None) -> None:
        if network:
            self._network, self._rank, self._ranks = network, network.rank, network.size
        self._signals.setblocking(False)
        self._wakeup.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            # A handler cannot run while the main thread is stuck in native code. This byte still arrives.
            self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
            os.register_at_fork(after_in_child=self._stop_listening)
        self.beat(is_step_next=False)
        self._thread.start()

    def beat(self, is_step_next: bool) -> None:
        """Note progress. Anything but an ordinary step, such as a compilation, may take very long."""
        now = time.monotonic()
        self._slowest[self._is_in_step] = max(self._slowest[self._is_in_step], now - self._beat_at)
        is_leaving_steps = self._is_in_step and not is_step_next
        self._beat_at, self._is_in_step = now, is_step_next
        if is_leaving_steps and self.step_limit and self._thread.is_alive():
            self._arm_backstop()  # what follows may keep the watchdog's thread from doing so

    def close(self) -> None:
        self._is_closed.set()
        if self._thread.is_alive():
            self._thread.join()
        self._stop_listening()
        self._signals.close()
        self._wakeup.close()

    def _stop_listening(self) -> None:
        if self._earlier_wakeup is not None:
            signal.set_wakeup_fd(self._earlier_wakeup)
            self._earlier_wakeup = None

    def _watch(self) -> None:
        # Time is counted in ticks, so that a frozen or sleeping machine does not look like a stall.
        beat_at, silent, idle, stopping = self._beat_at, 0.0, 0.0, 0.0
        used = alone = 0.0
        while not self._is_closed.wait(TICK_SECONDS):
            self._arm_backstop()
            self._hear_signals()
            if self._network and self._network.failure:  # the framework may wait for that rank for ever
                alone += TICK_SECONDS
                if alone > IDLE_STOP_SECONDS:
                    self._end(str(self._network.failure).rstrip("."))
            if beat_at != self._beat_at:
                beat_at, silent, idle, stopping = self._beat_at, 0.0, 0.0, 0.0
                continue
            silent += TICK_SECONDS
            idle += TICK_SECONDS
            if silent % 2 == 0:
                used, before = _processor_seconds(), used
                idle = 0.0 if abs(used - before) > 2 * BUSY_SHARE else idle
            if self.stopper.signal or self.stopper.is_late():
                stopping += TICK_SECONDS
            if reason := self._judge(silent, idle, stopping):
                self._end(f"{reason} ({self._network.describe_others()})" if self._network else reason)
        faulthandler.cancel_dump_traceback_later()

    def _judge(self, silent: float, idle: float, stopping: float) -> str:
        """Why the job must end, if it must. All three times are in seconds since the last progress."""
        slowest = self._slowest[self._is_in_step]
        # Outside a step, a rank may be waiting for another one's evaluation. Rank 0 then judges for all.
        may_be_waiting = self._ranks > 1 and not self._is_in_step
        is_idle = idle >= min(silent, IDLE_STOP_SECONDS) / 2 and not may_be_waiting
        has_had_time = (
            stopping > (IDLE_STOP_SECONDS if is_idle else BUSY_STOP_SECONDS) and silent > 3 * slowest
        )
        if has_had_time and not (may_be_waiting and self._rank):
            cause = "a signal" if self.stopper.signal else "--max_minutes"
            return f"{cause} has asked the job to stop, but it has made no progress for {silent:.0f} s"
        usual = SLOWEST_FACTOR * slowest
        if not self._is_in_step:
            is_stalled = idle > max(LONG_SECONDS, usual, self.step_limit)
        elif self.step_limit:
            is_stalled = silent > self.step_limit
        else:
            is_stalled = idle > max(IDLE_STEP_SECONDS, usual) or silent > max(LONG_SECONDS, usual)
        if not is_stalled:
            return ""
        return (
            f"training has made no progress for {silent:.0f} s: a step, a data loader or another rank is "
            "stuck. If it is only slow, raise --stall_minutes, or iterate over long work with run.watch"
        )

    def _hear_signals(self) -> None:
        with suppress(BlockingIOError):
            for number in self._signals.recv(256):
                if number in (signal.SIGTERM, signal.SIGINT):
                    self.stopper.hear(number)

    def _arm_backstop(self) -> None:
        """If native code is stuck with the interpreter's lock, this thread cannot run, but that timer can."""
        seconds = max(LONG_SECONDS, SLOWEST_FACTOR * max(self._slowest.values()), self.step_limit)
        if self._is_in_step and self.step_limit:
            seconds = self.step_limit + BUSY_STOP_SECONDS
        seconds = min(seconds, max(self.stopper.deadline - time.monotonic(), 0) + 2 * BUSY_STOP_SECONDS)
        faulthandler.dump_traceback_later(seconds, file=STDERR, exit=True)

    def _end(self, reason: str) -> None:
        faulthandler.dump_traceback_later(LONG_SECONDS, file=STDERR, exit=True)  # the disk may be stuck too
        try:
            log.error(
                f"{reason}. Run the same command to resume from the last checkpoint. The threads are here:"
            )
            faulthandler.dump_traceback(STDERR)
            self.on_stall(reason)
        finally:
            os._exit(1)


def _processor_seconds() -> float:
    """With the children's, since loaders and compilers work in processes of their own."""
    seconds = time.process_time()
    with suppress(Exception):  # psutil may be absent, and a child may end at any moment
        import psutil

        seconds += sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    return seconds
