"""End a job that makes no progress, so that the platform restarts it and no quota is burnt."""

from __future__ import annotations

import faulthandler
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from common.checkpoint.record import Record
from common.files import MB
from common.report import log
from common.run.machine.network import Network
from common.run.machine.stopping import WARNINGS, Stopper
from common.settings import Settings
from common.storage import folder
from common.storage.threads import in_background

TICK_SECONDS = 0.25
STALL_SECONDS = 3600  # unless --stall_minutes says otherwise
IDLE_STOP_SECONDS, BUSY_STOP_SECONDS = 10, 60  # after a signal or the time limit
BUSY_SHARE = 0.1  # of one core
STDERR = 2
SLOWEST_BYTES_A_SECOND, SLOWEST_BYTES_WHEN_STOPPING = MB, 20 * MB  # of a mount that still works


class Watchdog:
    """The training thread calls `beat`. If that stops for too long, the process exits.

    Before that, `on_end` gets the reason and the exit status, which is 1 unless the job only stops as asked.
    """

    def __init__(self, cfg: Settings, stopper: Stopper, on_end: Callable[[str, int], None]) -> None:
        self.cfg, self.stopper, self.on_end = cfg, stopper, on_end
        self._record: Record | None = None
        self._ending = threading.RLock()  # held by whichever thread ends the job
        self._is_ending = False
        self.is_rehearsing = False  # the last checkpoint is taken, so nothing that hangs is a failure
        self._beat_at = time.monotonic()
        self._is_in_step = False
        self._network: Network | None = None
        self._rank = 0
        self._slowest = {True: 0.0, False: 0.0}  # in a step, and in anything else
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._signals, self._wakeup = socket.socketpair()
        self._earlier_wakeup: int | None = None

    def start(self, network: Network | None, record: Record | None) -> None:
        self._record = record
        if network:
            self._network, self._rank = network, network.rank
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
        is_leaving_steps = self._is_in_step and not is_step_next
        self._beat_at, self._is_in_step = time.monotonic(), is_step_next
        if is_leaving_steps and self.cfg.stall_minutes and self._thread.is_alive() and not self._is_ending:
            self._arm_backstop()  # what follows may keep the watchdog's thread from doing so

    def begin_ending(self) -> None:
        """Training is over. Delivering may take any time, so from now on only a silent folder is a stall."""
        self._ending.acquire()  # if the watchdog is ending the job already, this waits for the exit
        self._is_ending = True
        if not self._thread.is_alive():
            self.start(None, None)

    def close(self) -> None:
        self._is_closed.set()
        if self._thread.is_alive():
            self._thread.join()
        self._stop_listening()
        self._signals.close()
        self._wakeup.close()

    @property
    def _limit(self) -> float:
        """In seconds. A short one is only for steps, since a compilation or an evaluation takes longer."""
        chosen = 60 * self.cfg.stall_minutes or STALL_SECONDS
        return chosen if self._is_in_step else max(chosen, STALL_SECONDS)

    @property
    def _rehearsal_limit(self) -> float:
        """The other ranks outlast rank 0's upload, since a launcher ends all ranks when one exits."""
        is_waiting = self._rank and self._network and not self._network.failure
        return math.inf if is_waiting else 0 if self.stopper.is_late() else IDLE_STOP_SECONDS

    @property
    def _status(self) -> int:
        """Of a job that stops as it was asked to."""
        return 128 + self.stopper.signal if self.stopper.signal else 0

    @property
    def _is_stop_asked(self) -> bool:
        return bool(self.stopper.signal) or self.stopper.is_late()

    def _stop_listening(self) -> None:
        if self._earlier_wakeup is not None:
            signal.set_wakeup_fd(self._earlier_wakeup)
            self._earlier_wakeup = None

    def _watch(self) -> None:
        verdict = self._watch_training()
        faulthandler.cancel_dump_traceback_later()
        if verdict:
            in_background(lambda: self._end(*verdict))
        self._watch_folders()

    def _watch_training(self) -> tuple[str, int] | None:
        # Time is counted in ticks, so that a frozen machine looks neither like a stall nor like a slow step.
        beat_at, is_in_step = self._beat_at, self._is_in_step
        silent = idle = stopping = used = alone = rehearsing = 0.0
        while not self._is_closed.wait(TICK_SECONDS) and not self._is_ending:
            self._arm_backstop()
            self._hear_signals()
            if self.is_rehearsing:
                rehearsing += TICK_SECONDS
                if rehearsing > self._rehearsal_limit:
                    return "the extra steps have not ended, so the job stops without them", self._status
                continue
            if self._network and self._network.failure:  # the framework may wait for that rank for ever
                alone += TICK_SECONDS
                if alone > IDLE_STOP_SECONDS:
                    return str(self._network.failure).rstrip("."), 1
            if beat_at != self._beat_at:
                self._slowest[is_in_step] = max(self._slowest[is_in_step], silent)
                beat_at, is_in_step = self._beat_at, self._is_in_step
                silent = idle = stopping = 0.0
                continue
            silent += TICK_SECONDS
            idle += TICK_SECONDS
            if silent % 2 == 0:
                used, before = _processor_seconds(), used
                idle = 0.0 if abs(used - before) > 2 * BUSY_SHARE else idle
            if self._is_stop_asked:
                stopping += TICK_SECONDS
            if verdict := self._judge(silent, idle, stopping):
                reason, status = verdict
                return f"{reason} ({self._network.describe_others()})" if self._network else reason, status
        return None

    def _watch_folders(self) -> None:
        waited = 0.0
        while not self._is_closed.wait(TICK_SECONDS):
            self._hear_signals()
            limit = self.cfg.store_timeout_seconds + self.cfg.upload_wait_seconds
            speed = SLOWEST_BYTES_A_SECOND
            if self._is_stop_asked:
                limit, speed = min(limit, IDLE_STOP_SECONDS), SLOWEST_BYTES_WHEN_STOPPING
            overdue = folder.seconds_overdue(speed)
            waited = waited + TICK_SECONDS if overdue > 0 else 0.0
            if min(waited, overdue) > limit:
                message = (
                    f"error: the folder of --train_url or --output_dir has not answered for {overdue:.0f} s, so "
                    "the results may not have reached it. When it works, run the same command on this machine.\n"
                )
                with suppress(OSError):
                    os.write(STDERR, message.encode())  # not by the log, whose file may lie in that folder
                os._exit(1)

    def _judge(self, silent: float, idle: float, stopping: float) -> tuple[str, int] | None:
        """Why the job must end, and its status. All three times are in seconds since the last progress."""
        slowest = self._slowest[self._is_in_step]
        # Outside a step, a job may wait for its data, or for another rank's evaluation. Rank 0 judges for all.
        is_idle = self._is_in_step and idle >= min(silent, IDLE_STOP_SECONDS) / 2
        has_had_time = (
            stopping > (IDLE_STOP_SECONDS if is_idle else BUSY_STOP_SECONDS) and silent > 3 * slowest
        )
        if has_had_time and (self._is_in_step or not self._rank):
            asked = f"{'a signal' if self.stopper.signal else '--max_minutes'} has asked the job to stop"
            if self._is_in_step:
                return f"{asked}, but it has made no progress for {silent:.0f} s", 1
            return f"{asked}, so the next start repeats the last {silent:.0f} s of work", self._status
        if (silent if self._is_in_step else idle) <= self._limit:
            return None
        step = self._record.step if self._record else 0
        reason = (
            f"training has made no progress for {silent:.0f} s after step {step}: a step, a data loader or "
            "another rank is stuck. If it is only slow, raise --stall_minutes, or iterate over long work with "
            "run.watch"
        )
        return reason, 1

    def _hear_signals(self) -> None:
        with suppress(BlockingIOError):
            for number in self._signals.recv(256):
                if self.stopper.listens_to(number) and number in WARNINGS:
                    self.stopper.hear(number)

    def _arm_backstop(self) -> None:
        """If native code is stuck with the interpreter's lock, this thread cannot run, but that timer can."""
        until_time_limit = max(self.stopper.deadline - time.monotonic(), 0)
        seconds = min(self._limit, until_time_limit + BUSY_STOP_SECONDS) + BUSY_STOP_SECONDS
        faulthandler.dump_traceback_later(seconds, file=STDERR, exit=True)

    def _end(self, reason: str, status: int) -> None:
        if not self._ending.acquire(blocking=False):  # the training thread has just begun to end the job
            return
        self._is_ending = True
        faulthandler.dump_traceback_later(STALL_SECONDS, file=STDERR, exit=True)
        try:
            if status == 1:
                log.error(
                    f"{reason}. Run the same command to resume from the last checkpoint. The threads are here:"
                )
                faulthandler.dump_traceback(STDERR)
            else:
                log.warning(reason)
            self.on_end(reason, status)
        except Exception as error:
            status = 1
            log.error(error)
        finally:
            os._exit(status)


def _processor_seconds() -> float:
    """With the children's, since loaders and compilers work in processes of their own."""
    seconds = time.process_time()
    with suppress(Exception):  # psutil may be absent, and a child may end at any moment
        import psutil

        seconds += sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    return seconds
