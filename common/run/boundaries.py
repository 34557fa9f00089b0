"""Carry out what `policy.decide` says at the end of each step and epoch. Every rank acts alike.

The state is copied at the boundary, but the decision stays pending until the script shows that it goes on, by
asking for its next batch or epoch. Only then is the copy written, or the job stopped. If the script leaves its
loop instead, the copy can only become the finished checkpoint: a restart from it would train past that `break`.

A copy is also written if the script waits for it, if the job ends with no `break`, or, for a spare one, if the
evaluation takes more than a moment.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from common.checkpoint.record import Record
from common.report import log
from common.run import phases
from common.run.check.steps import STEPS_AFTER_SAVE
from common.run.data.feed import Feed
from common.run.job import Job
from common.run.machine.stopping import Stopped
from common.run.phases import Event, Phase
from common.run.progress.step_values import check_steps_land
from common.run.saving import parts
from common.run.saving.policy import LONGEST_DELAY_STEPS, Boundary, Decision, Save, Then, decide
from common.run.state import State

MOMENT_SECONDS = 1  # so little work is not worth a checkpoint, and so short an evaluation is not interrupted
REHEARSAL_SECONDS = 3

T = TypeVar("T")


class Boundaries:
    """`read_values` brings the record up to date with the values that are still on a device."""

    def __init__(
        self, job: Job, record: Record, state: State, feed: Feed, read_values: Callable[[], None]
    ) -> None:
        self.job, self.record, self.state, self.feed = job, record, state, feed
        self.read_values = read_values
        self.phase = Phase.READY
        self.steps_here = 0  # in this process
        self._pending: Decision | None = None
        self._copied_at = record.epoch, record.step  # the latest state that was copied, or restored
        self._late_error: Exception | None = None
        self._is_save_due = self._has_left = False
        self._steps_delayed = 0
        # A script that has failed in a resumed epoch with no step left is not given another such epoch.
        # Job.close notes that failure, and the next start's Lookup passes over the checkpoint.
        self._needs_a_step = any(start.get("had_no_step") for start in record.identity.starts)

        self._thread = threading.get_ident()
        self._epoch_loops = self._item_loops = 0  # the open iterators, which tell when the script goes on
        self._saved_at = self._boundary_at = time.monotonic()
        self._step_seconds = 0.0
        self._longest_evaluation = -math.inf  # none has been timed yet
        self._rehearsal_end = 0, 0.0  # its last step, and its deadline

    def epochs(self) -> Generator[int, None, None]:
        """Each epoch that is left. If the script drops this iterator, it has left its loop."""
        self._epoch_loops += 1
        try:
            while not self.record.finished:
                self.go_on()
                self._move(Event.TRAINS)
                yield self.record.epoch
        except GeneratorExit:
            if self._has_left:  # an adapter may hold it until Python has dropped its modules
                return
            self._move(Event.LOOP_LEFT)
            self._write_only_if_finished()
            self.copy_before_changes()
            raise
        finally:
            self._epoch_loops -= 1

    def follow(self, items: Iterable[T]) -> Iterator[T]:
        """An epoch's items. By asking for the next one, the script shows that it goes on."""
        if threading.get_ident() != self._thread:  # a prefetcher shows nothing
            yield from items
            return
        epoch = self.record.epoch
        self._item_loops += 1
        is_outermost = self._item_loops == 1  # the rows of `batches` may be the sampler of a loader
        try:
            for item in items:
                yield item
                self.go_on()
            if is_outermost:
                self.stop_if_rehearsing()
        except GeneratorExit:
            if self.record.epoch == epoch and not self.record.position.is_after_last_step:
                self._write_only_if_finished()
            raise
        finally:
            self._item_loops -= 1

    def go_on(self) -> None:
        """The script has shown that it goes on, so the pending decision takes effect. That may stop the job."""
        if not (self._pending or self.phase is Phase.OVER) or threading.get_ident() != self._thread:
            return
        then = self._pending.then if self._pending else Then.GO_ON
        self.start_writing()
        self._pending = None
        if then is Then.STOP or self.phase is Phase.OVER:  # a bare `except` may have caught the first stop
            self._stop()
        if then is Then.REHEARSE:
            self._begin_rehearsal()

    def start_writing(self) -> None:
        """Have the pending copy written, if it is more than a spare one."""
        if self._pending and self._pending.save is Save.NOW and self.job.saver:
            self.job.saver.start_writing()

    def ask_for_save(self) -> None:
        self._is_save_due = True

    def step_done(self, steps: int) -> None:
        """Call it once the position has moved on by these steps."""
        cfg, step, saver = self.job.cfg, self.record.step, self.job.saver
        self.steps_here += steps
        if self.phase is not Phase.IN_EPOCH:
            self._move(Event.TRAINS)
        if self.phase is Phase.REHEARSING:
            self._go_on_rehearsing()
            return
        now = time.monotonic()
        unsaved_seconds, self._step_seconds = now - self._saved_at, now - self._boundary_at
        has_steps_left = not self.record.position.is_after_last_step
        is_time_to_save = bool(saver and saver.pace.is_due(unsaved_seconds))
        poll = self.job.poll(not self.feed.is_known, is_time_to_save, not has_steps_left)
        every = cfg.save_every_steps
        is_at_multiple = bool(every and step // every > (step - steps) // every)
        self._is_save_due |= poll.is_time_to_save or is_at_multiple
        is_at_step_limit = 0 < cfg.stop_after_steps <= self.steps_here
        if not (poll.is_at_end or poll.should_stop or is_at_step_limit or self._is_save_due):
            self._pending, self._boundary_at = None, now  # nearly every step, so it must be quick
            return
        # By rank 0's clock.
        has_much_unsaved, is_evaluation_quick, has_time = self.job.group.share(
            [
                unsaved_seconds > MOMENT_SECONDS,
                0 <= self._longest_evaluation <= MOMENT_SECONDS,
                self._may_rehearse,
            ]
        )
        at = Boundary(
            is_position_known=not poll.is_in_doubt and (has_steps_left or not self._needs_a_step),
            has_steps_left=has_steps_left,
            is_stop_asked=poll.should_stop,
            is_at_step_limit=is_at_step_limit,
            is_save_due=self._is_save_due,
            steps_delayed=self._steps_delayed,
            has_much_unsaved=has_much_unsaved,
            is_evaluation_quick=is_evaluation_quick,
            may_rehearse=has_time and not poll.has_failed,
        )
        decision = decide(at)
        if decision.save is not Save.NO:  # only then, since asking may wait for a device
            decision = decide(at._replace(has_unused_gradients=self._has_unused_gradients()))
        self._carry_out(decision, can_wait=bool(self._item_loops))
        if decision.save is Save.SPARE and saver and not self._was_synced_just_now():
            saver.start_writing_after(MOMENT_SECONDS)

    def epoch_done(self, is_position_known: bool, is_refused: bool) -> None:
        """Call it once the epoch is in the history. If the script `is_refused`, its work is saved at once."""
        cfg, record = self.job.cfg, self.record
        if record.finished:
            self._check_finish()
        self._longest_evaluation = max(self._longest_evaluation, time.monotonic() - self._boundary_at)
        self._move(Event.EPOCH_DONE)
        is_ranked = any(entry["row"] is record.history[-1] for entry in record.scores.ranking)
        is_wanted = is_ranked or is_refused or record.finished or record.is_milestone
        poll = self.job.poll(is_in_doubt=not is_position_known)
        is_throttled, has_time = self.job.group.share(
            [self._was_synced_just_now() and not is_wanted, self._may_rehearse]
        )
        at = Boundary(
            is_epoch_end=True,
            is_position_known=not poll.is_in_doubt,
            is_stop_asked=poll.should_stop and not record.finished,
            is_at_step_limit=0 < cfg.stop_after_steps <= self.steps_here and not record.finished,
            is_throttled=is_throttled,
            may_rehearse=has_time and not (poll.has_failed or is_refused),
        )
        self._carry_out(decide(at), can_wait=bool(self._epoch_loops))
        if record.finished or is_refused:
            self.start_writing()

    def stop_if_asked(self) -> None:
        """Between two boundaries. Nothing is copied here, so the restart repeats the work since the last."""
        is_long = time.monotonic() - self._boundary_at > MOMENT_SECONDS
        is_alone = self.job.group.size == 1
        if is_long and is_alone and self.phase is not Phase.REHEARSING and self.job.poll().should_stop:
            self.finish_if_left()
            self._stop()

    def stop_if_rehearsing(self) -> None:
        if self.phase is Phase.REHEARSING:
            self._stop()

    def copy_before_changes(self) -> None:
        """The script has left an epoch's steps for good. Other ranks may not have, so several ranks wait."""
        saver = self.job.saver
        if (
            self.phase in phases.INSIDE_AN_EPOCH
            and saver
            and self.job.group.size == 1
            and not self._is_copied
        ):
            try:
                self._copy()
            except Exception as error:  # Python would ignore it in a generator that is being closed
                self._late_error = error
            saver.write_only_if_finished()

    def finish_if_left(self) -> None:
        """The script calls its Run again after the loop, so it was left by `break`."""
        if self.phase in phases.LEFT and not sys.exc_info()[1]:  # an exception may yet end the job as failed
            self._finish()

    def leave(self, error: BaseException | None) -> BaseException | None:
        """The script leaves its Run. Returns why the job ends, or None if the script is done."""
        try:
            if self.phase is Phase.REHEARSING and (error is None or self.job.group.size == 1):
                return Stopped()  # whatever happened in those steps is thrown away with them
            if error is None:
                self._finish()
            else:
                self._write_only_if_finished()
            return error
        finally:
            self._move(Event.JOB_ENDS)
            self._has_left = True

    def _move(self, event: Event) -> None:
        self.phase = phases.after(event, self.phase)

    def _carry_out(self, decision: Decision, can_wait: bool) -> None:
        """Unless it `can_wait` for the script to go on, a stop or a trainer's own save takes effect at once."""
        if decision.save in (Save.NOW, Save.SPARE):
            self._copy()
        if decision.save is Save.NOW:
            self._saved_at = time.monotonic()
            self._is_save_due, self._steps_delayed = False, 0
        self._pending = decision
        self._boundary_at = time.monotonic()
        if (decision.then is not Then.GO_ON or self.state.keeps_position) and not can_wait:
            self.go_on()

    @property
    def _is_copied(self) -> bool:
        return self._copied_at == (self.record.epoch, self.record.step)

    def _copy(self) -> None:
        job = self.job
        job.watchdog.beat(is_step_next=False)
        self.read_values()
        self.feed.add_loader_state()
        if self._copied_at == (0, 0):  # the optimizer has its state by now
            self.state.try_way_back()
        self.start_writing()
        if job.saver:
            job.saver.make_room()
        began = time.monotonic()
        write = parts.capture(self.state, job.group, self.record, job.shards)
        if job.check:
            job.check.saved()
        if job.saver:
            job.saver.hold(self.record, write, time.monotonic() - began)
        self._copied_at = self.record.epoch, self.record.step

    def _write_only_if_finished(self) -> None:
        """The script has not gone on, so the pending copy may only ever become the finished checkpoint."""
        if self._pending and self._pending.save in (Save.NOW, Save.SPARE) and self.job.saver:
            self.job.saver.write_only_if_finished()
        self._pending = None

    def _finish(self) -> None:
        """The script has left its loop for good, so the run is finished."""
        record, saver = self.record, self.job.saver
        is_idle = self.phase is Phase.READY and not self.state.keeps_position  # a trainer knows its own end
        if record.finished or is_idle or self.phase is Phase.OVER:
            return
        if self._late_error:
            raise self._late_error
        if not self._is_copied:
            self._copy()
        self._check_finish()
        record.position.finish(is_early=self.phase in phases.INSIDE_AN_EPOCH)
        if saver:
            saver.save_as_finished(record)

    def _check_finish(self) -> None:
        check_steps_land(self.record, self.record.step - self.record.first_step)
        if self.job.check:
            self.job.check.run_finishes()

    def _stop(self) -> None:
        self._pending = None
        self._move(Event.JOB_ENDS)
        raise Stopped

    @property
    def _seconds_to_rehearse(self) -> float:
        return min(REHEARSAL_SECONDS, self.job.stopper.seconds_to_spare(self.job.seconds_to_save))

    @property
    def _may_rehearse(self) -> bool:
        return self._step_seconds < self._seconds_to_rehearse

    def _begin_rehearsal(self) -> None:
        """Those steps leave what a kill there would have left."""
        if self.job.check:
            self.job.check.conclude()  # whatever it found from now on would reach no checkpoint
        step = self.record.step
        log.info(
            f"Stopping at step {step}. A few more steps let the next start check itself, and are not kept."
        )
        self._rehearsal_end = step + STEPS_AFTER_SAVE, time.monotonic() + self._seconds_to_rehearse
        self._move(Event.REHEARSAL_BEGINS)
        self.job.watchdog.is_rehearsing = True

    def _go_on_rehearsing(self) -> None:
        self.read_values()
        last_step, deadline = self._rehearsal_end
        has_enough = self.record.step >= last_step or self.record.position.is_after_last_step
        if self.job.group.share(has_enough or time.monotonic() + self._step_seconds > deadline):
            self._stop()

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
        gap = self.job.saver.pace.synced_seconds if self.job.saver else 0
        return time.monotonic() - self._saved_at < gap and not self.job.cfg.save_every_steps
