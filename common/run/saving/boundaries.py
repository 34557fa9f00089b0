"""Carry out what `policy.decide` says at the end of each step and epoch. Every rank acts alike.

The state is copied at the boundary. That copy is written only once the script shows that it goes on: if it
leaves its loop instead, a restart from the copy would train further than the unbroken run did.

After a signal or the time limit, a job rehearses: it takes a few steps past its last checkpoint, for the next
start to compare its own with. They leave what a kill there would have left.
"""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from types import FrameType
from typing import NamedTuple, TypeVar

from common.checkpoint.claims import NO_STEP_LEFT
from common.checkpoint.record import Record
from common.report import log
from common.run.data.position import Position
from common.run.job import Job
from common.run.machine.stopping import Stopped
from common.run.progress.step_values import check_steps_land
from common.run.saving import parts
from common.run.saving.check import STEPS_AFTER_SAVE
from common.run.saving.policy import LONGEST_DELAY_STEPS, Boundary, Decision, Save, decide
from common.run.state import State

MOMENT_SECONDS = 1  # so little work is not worth a checkpoint, and so short an evaluation is not interrupted
SYNCED_SAVE_GAP_SECONDS = 60
REHEARSAL_SECONDS = 3

T = TypeVar("T")


class Rehearsal(NamedTuple):
    first_step: int
    ends_at: float


class Boundaries:
    """`read_values` brings the record up to date with the values that are still on a device."""

    def __init__(
        self, job: Job, record: Record, state: State, position: Position, read_values: Callable[[], None]
    ) -> None:
        self.job, self.record, self.state, self.position = job, record, state, position
        self.read_values = read_values
        self.steps_here = 0  # in this process
        self.index = 0  # in this epoch, of the item that the script has or gets next
        self.rehearsal: Rehearsal | None = None
        self._thread = threading.get_ident()
        self._saved_at = self._boundary_at = self._step_began = time.monotonic()
        self._step_seconds = 0.0
        self._longest_evaluation = -math.inf  # none has been timed yet
        self._steps_delayed = 0
        self._left_at: list[tuple[FrameType, int]] = []
        self._needs_a_step = any(start["error"].startswith(NO_STEP_LEFT) for start in record.starts)
        self._followed = 0  # the open iterators that tell when the script goes on
        self._is_copied = True  # the latest boundary is in a checkpoint, or in the copy that is held
        self._is_save_due = self._is_release_due = self._is_stop_pending = self._may_rehearse = False
        self._has_begun = self._is_in_epoch = self._has_steps_left = False
        self._is_in_loop = self._has_left_loop = self._is_over = False

    def epochs(self) -> Generator[int, None, None]:
        """Each epoch that is left. If the script drops this iterator, it has left its loop."""
        self._is_in_loop, self._has_left_loop = True, False
        try:
            while not self.record.finished:
                self.go_on()
                self._has_begun = self._is_in_epoch = True
                yield self.record.epoch
        except GeneratorExit:
            self._leave_loop()
            raise
        finally:
            self._is_in_loop = False

    def follow(self, items: Iterable[T]) -> Iterator[T]:
        """An epoch's items. By asking for the next one, the script shows that it goes on."""
        if threading.get_ident() != self._thread:  # a prefetcher shows nothing
            yield from items
            return
        epoch = self.record.epoch
        self._followed += 1
        is_outermost = self._followed == 1  # the rows of `batches` may be the sampler of a loader
        try:
            for item in items:
                yield item
                self.index += is_outermost
                self.go_on()
            if self.rehearsal and is_outermost:
                self._stop()
        except GeneratorExit:
            if self.record.epoch == epoch and self._has_steps_left and not self.rehearsal:
                self.position.is_cut_short = True
                self._keep_back()
            raise
        finally:
            self._followed -= 1

    def go_on(self) -> None:
        if threading.get_ident() != self._thread:
            return
        self.release()
        if self._is_stop_pending:
            self._rehearse_or_stop()

    def release(self) -> None:
        """Have the copy written, if it is more than a spare one."""
        if self._is_release_due and self.job.saver:
            self.job.saver.release()
        self._is_release_due = False

    def ask_for_save(self) -> None:
        """At the next boundary. Every rank must ask alike."""
        self._is_save_due = True

    def step_done(self, steps: int) -> None:
        """Call it once the record and the position have moved on by these steps."""
        cfg, step, position = self.job.cfg, self.record.step, self.position
        self.steps_here += steps
        self._has_begun = self._is_in_epoch = True
        self._has_steps_left = position.steps_left > 0
        if self.rehearsal:
            self._go_on_rehearsing(self.rehearsal)
            return
        unsaved_seconds = time.monotonic() - self._saved_at
        self._step_seconds = time.monotonic() - self._step_began
        poll = self.job.poll(
            bool(self.job.saver and self.job.saver.pace.is_due(unsaved_seconds)),
            unsaved_seconds > MOMENT_SECONDS,
            0 <= self._longest_evaluation <= MOMENT_SECONDS,
            self._step_seconds < self._seconds_to_rehearse,
        )
        is_time_to_save, has_much_unsaved, is_evaluation_quick, has_time = poll.answers
        every = cfg.save_every_steps
        self._is_save_due |= is_time_to_save or bool(every and step // every > (step - steps) // every)
        at = Boundary(
            is_position_known=position.is_known and (self._has_steps_left or not self._needs_a_step),
            has_steps_left=self._has_steps_left,
            is_stop_asked=poll.should_stop,
            is_at_step_limit=0 < cfg.stop_after_steps <= self.steps_here,
            is_save_due=self._is_save_due,
            steps_delayed=self._steps_delayed,
            has_much_unsaved=has_much_unsaved,
            is_evaluation_quick=is_evaluation_quick,
        )
        if decide(at).save is not Save.NO:  # only then, since asking may wait for a device
            at = at._replace(has_unused_gradients=self._has_unused_gradients())
        decision = decide(at)
        can_go_on = has_time and self._has_steps_left and decision.save is Save.NOW
        self._may_rehearse = can_go_on and not (poll.has_failed or at.is_at_step_limit)
        self._carry_out(decision, can_wait=bool(self._followed))
        if decision.save is Save.SPARE and self.job.saver and not self._was_synced_just_now():
            self.job.saver.release_after(MOMENT_SECONDS)

    def epoch_done(self, is_position_known: bool, is_refused: bool) -> None:
        """Call it once the epoch is in the history. If the script `is_refused`, its work is saved at once."""
        cfg, record = self.job.cfg, self.record
        if record.finished:
            self._check_finish()
        self._longest_evaluation = max(self._longest_evaluation, time.monotonic() - self._boundary_at)
        self._has_begun, self._is_in_epoch, self._has_steps_left = True, False, False
        is_ranked = any(entry["row"] is record.history[-1] for entry in record.ranking)
        is_wanted = is_ranked or is_refused or record.finished or record.is_milestone
        poll = self.job.poll(
            self._was_synced_just_now() and not is_wanted,
            self._step_seconds < self._seconds_to_rehearse,
        )
        at = Boundary(
            is_epoch_end=True,
            is_position_known=is_position_known,
            is_stop_asked=poll.should_stop and not record.finished,
            is_at_step_limit=0 < cfg.stop_after_steps <= self.steps_here and not record.finished,
            is_throttled=poll.answers[0],
        )
        self._may_rehearse = poll.answers[1] and not (poll.has_failed or at.is_at_step_limit or is_refused)
        self._carry_out(decide(at), can_wait=self._is_in_loop)
        if record.finished:
            self.go_on()

    def stop_if_asked(self) -> None:
        """Between two boundaries. Nothing is copied here, so the restart repeats the work since the last."""
        is_long = time.monotonic() - self._boundary_at > MOMENT_SECONDS
        if is_long and self.job.group.size == 1 and not self.rehearsal and self.job.poll().should_stop:
            self.finish_if_left()
            self._stop()

    def end_rehearsal(self) -> None:
        if self.rehearsal:
            self._stop()

    def finish_if_left(self) -> None:
        self.end_rehearsal()
        if self._has_left_loop and not sys.exc_info()[1]:  # an exception may yet end the job as failed
            self.finish()

    def finish(self) -> None:
        """The script has left its loop for good, so the run is finished."""
        record, saver = self.record, self.job.saver
        if record.finished or self._is_over or not self._has_begun:
            return
        if not self._is_copied:
            self._copy()
        self._check_finish()
        record.finished, record.ended_early = True, self._is_in_epoch
        if saver:
            saver.save_as_finished(record)

    def leave(self, error: BaseException | None) -> BaseException | None:
        """The script leaves its Run. Returns why the job ends, or None if the script is done."""
        try:
            if self.rehearsal and (error is None or self.job.group.size == 1):
                return Stopped()  # whatever happened in those steps is thrown away with them
            is_after_break = error and self._has_left_loop and not self._has_left_by(error)
            if error is None or (is_after_break and isinstance(error, SystemExit) and not error.code):
                self.finish()
                return None
            if is_after_break:
                self._keep_back()
            return error
        finally:
            self._is_over = True

    def _check_finish(self) -> None:
        check_steps_land(self.record, self.record.step - self.record.first_step)
        if self.job.check:
            self.job.check.run_finishes()

    def _has_left_by(self, error: BaseException) -> bool:
        """If an exception ended the loop, it passed through the very line at which the loop was left."""
        lines = dict(traceback.walk_tb(error.__traceback__))
        return next((lines[frame] == line for frame, line in self._left_at if frame in lines), False)

    @property
    def _seconds_to_rehearse(self) -> float:
        return min(REHEARSAL_SECONDS, self.job.stopper.seconds_to_spare(self.job.seconds_to_save))

    def _carry_out(self, decision: Decision, can_wait: bool) -> None:
        self._is_copied = False
        if decision.save in (Save.NOW, Save.SPARE):
            self._copy()
        if decision.save is Save.NOW:
            self._saved_at = time.monotonic()
            self._is_save_due, self._steps_delayed = False, 0
        self._is_release_due = decision.save is Save.NOW
        self._is_stop_pending = decision.should_stop
        self._boundary_at = self._step_began = time.monotonic()
        if (decision.should_stop or self.state.keeps_position) and not can_wait:
            self.go_on()

    def _rehearse_or_stop(self) -> None:
        if not self._may_rehearse:
            self._stop()
        self._is_stop_pending = False
        if self.job.check:
            self.job.check.report()  # whatever it found from now on would reach no checkpoint
        step = self.record.step
        log.info(
            f"Stopping at step {step}. A few more steps let the next start check itself, and are not kept."
        )
        self.rehearsal = Rehearsal(step, time.monotonic() + self._seconds_to_rehearse)
        self.job.watchdog.is_rehearsing = True

    def _go_on_rehearsing(self, rehearsal: Rehearsal) -> None:
        self.read_values()
        has_enough = self.record.step - rehearsal.first_step >= STEPS_AFTER_SAVE
        is_late = time.monotonic() + self._step_seconds > rehearsal.ends_at
        if self.job.group.share(has_enough or is_late or not self._has_steps_left):
            self._stop()

    def _copy(self) -> None:
        job = self.job
        job.watchdog.beat(is_step_next=False)
        self.read_values()
        self.position.add_loader_state()
        self.record.is_after_last_step = self._is_in_epoch and not self._has_steps_left
        self.release()
        if job.saver:
            job.saver.make_room()
        began = time.monotonic()
        write = parts.capture(self.state, job.group, self.record, job.shards)
        if job.check:
            job.check.saved()
        if job.saver:
            job.saver.hold(self.record, write, time.monotonic() - began)
        self._is_copied = True

    def _stop(self) -> None:
        self._is_over = True
        raise Stopped

    def _leave_loop(self) -> None:
        """By `break` or by an exception: which one, only the end of the Run can tell."""
        self._has_left_loop = True
        self._left_at = list(traceback.walk_stack(sys._getframe()))
        self.copy_before_changes()

    def copy_before_changes(self) -> None:
        """The script has left an epoch's steps for good. Other ranks may not have, so several ranks wait."""
        is_alone = self.job.group.size == 1
        if self._is_in_epoch and is_alone and not (self._is_copied or self.rehearsal or self._is_over):
            with suppress(Exception):  # `finish` tries again, and reports it
                self._copy()
            self._keep_back()

    def _keep_back(self) -> None:
        """The copy that is held may only ever become the run's last checkpoint."""
        self._is_release_due = self._is_stop_pending = False
        if self.job.saver and not (self._is_over or self.rehearsal):
            self.job.saver.keep_back()

    def _has_unused_gradients(self) -> bool:
        has_any = bool(self.job.group.gather([bool(self.state.has_unused_gradients())]).any())
        self._steps_delayed = self._steps_delayed + 1 if has_any else 0
        if self._steps_delayed == LONGEST_DELAY_STEPS + 1:
            log.info(
                f"A save has waited {LONGEST_DELAY_STEPS} steps for the optimizer to use its gradients. "
                "From now on, they are saved too."
            )
        return has_any

    def _was_synced_just_now(self) -> bool:
        """In a folder that the platform syncs, each checkpoint may count against a quota for good."""
        is_recent = time.monotonic() - self._saved_at < SYNCED_SAVE_GAP_SECONDS
        return self.job.places.is_synced and is_recent and not self.job.cfg.save_every_steps
