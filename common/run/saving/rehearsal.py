"""After a signal or the time limit, a job takes a few steps past its last checkpoint and throws them away.

A kill leaves such steps behind by chance. They are what the next start compares its own with. They
never reach past the epoch's last step, since what follows that is likely to write files.
"""

from __future__ import annotations

import re
import signal
import threading
import time
import traceback
from types import FrameType
from typing import Any

from common.report import log
from common.run.job import Job
from common.run.machine.stopping import Stopped
from common.run.saving.undo import FileUndo

LONGEST_SECONDS = 3
# Calls of Run end the rehearsal by themselves, and a file must not be left half written.
NEVER_INTERRUPTED = re.compile(r"step_done|epoch_done|__exit__|save|dump|write")


def seconds_for_rehearsal(job: Job) -> float:
    return min(LONGEST_SECONDS, job.stopper.seconds_to_spare(job.seconds_to_save))


class Rehearsal:
    def __init__(self, job: Job, first_step: int) -> None:
        self.job, self.first_step = job, first_step
        log.info(
            f"Stopping at step {first_step}. A few more steps let the next start check itself, and are not kept."
        )
        seconds = seconds_for_rehearsal(job)
        self._ends_at = time.monotonic() + seconds
        self._undo = FileUndo(job.places.local.root, self._give_up if job.group.size == 1 else lambda: None)
        if job.saver:
            job.saver.outputs.freeze(job.scratch / "frozen")
        self._undo.begin()
        self._earlier_handler: Any = None
        # The state is thrown away, so one process may be interrupted anywhere. Ranks must stop together.
        self.can_interrupt = job.group.size == 1 and threading.current_thread() is threading.main_thread()
        if self.can_interrupt:
            self._earlier_handler = signal.signal(signal.SIGALRM, self._interrupt)
            self.interrupt_in(self.seconds_left)

    @property
    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def interrupt_in(self, seconds: float) -> None:
        if self.can_interrupt:
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))

    def end(self) -> None:
        """The script is about to unwind, and what it does then is meant to stay."""
        if self.can_interrupt:
            self.can_interrupt = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._earlier_handler)
        if self._undo.is_watching:
            restored = self._undo.undo()
            if self.job.saver:
                self.job.saver.outputs.thaw(restored)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        calls = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
        if any(map(NEVER_INTERRUPTED.search, calls)):
            self.interrupt_in(0.05)
        else:
            self._give_up()

    def _give_up(self) -> None:
        self.end()
        raise Stopped
