"""Follow a job's steps, and say whether its resume is checked, unchecked or not exact."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from common.checkpoint.claims import Status, read_statuses
from common.checkpoint.command import changes
from common.report import log
from common.run.check import environment, known, steps
from common.run.check.digests import Digests, of_batch
from common.run.check.steps import STEPS_AFTER_SAVE, Comparison, Difference, Step
from common.run.progress.step_values import losses_among
from common.run.start.plan import Plan

DIGEST_PATIENCE_SECONDS = 2
OF_THE_DATA = (
    "data that keeps state from earlier epochs, or that draws random numbers in threads or from a generator "
    "which cannot be seeded"
)


class ResumeCheck:
    """Compares this job's steps with its predecessor's, and records its own in `status`."""

    def __init__(
        self,
        plan: Plan,
        digests: Digests,
        status: Status,
        write_status: Callable[[], None],
        restored: dict[str, str],
    ) -> None:
        """`restored` are the digests of the state as it is now."""
        self.plan, self.record, self.exactness = plan, plan.record, plan.record.exactness
        self.digests, self.status, self.write_status = digests, status, write_status
        self.predecessor = _predecessor(plan)
        self.data = known.DataCheck(plan, self.predecessor, status)
        self._saved_step: int | None = None  # of this job's latest checkpoint
        self._awaits_update = False  # the weights are still those of that checkpoint
        self._last_step = self.record.step
        self._batch: list[str] = []  # the digests of what the next step has taken
        self._unread: dict[int, Step] = {}  # steps whose losses are still on a device
        self._said: set[str] = set()

        if plan.is_resume:
            # An older checkpoint may lack something.
            self.exactness.left_out = self.exactness.left_out or digests.state.left_out()
            known.check_restored(self.record, restored)
        self._comparison = self._begin_comparison()
        self._counts_before = self.exactness.resumes = self.exactness.resumes or {
            "checked": 0,
            "unchecked": 0,
        }
        self._inexact_before = plan.source_record.exactness.inexact if plan.source_record else ""
        # "checked" or "unchecked". A new run counts as neither, and so does a resume that is known to differ.
        self._outcome = ""
        self._is_told = False
        self._count("unchecked" if plan.is_resume else "")
        self._give_up_if_inexact()
        if not self._comparison.ahead:
            self.conclude()

    def compare_restored(self, restored: dict[str, str]) -> None:
        """For a trainer that restores itself only after `run.resume`."""
        if self.plan.is_resume:
            known.check_restored(self.record, restored)

    def batch_taken(self, batch: Any) -> None:
        step = self.record.step + 1
        if step in self._comparison.ahead or self._is_recorded(step):
            self._batch.append(of_batch(batch))

    def wants_digests(self, is_rehearsal: bool) -> bool:
        """Of the step that has just been counted."""
        step = self.record.step
        if not self._comparison.is_deterministic:
            return False
        if is_rehearsal or self._has_recorded_digests(step):
            return True
        if self._saved_step is None:  # they would be evidence for no checkpoint of this job
            return False
        # Until the optimizer has stepped, a digest shows nothing of what decides its update.
        is_first = self._awaits_update and self._last_step - self._saved_step < STEPS_AFTER_SAVE
        return is_first or (self._is_recorded(step) and self.digests.is_affordable)

    def step_done(self, is_rehearsal: bool, takes_digests: bool) -> None:
        """At the boundary itself. The step's values may follow later."""
        step, before, self._last_step = self.record.step, self._last_step, self.record.step
        if before == self._comparison.first_step:
            self._note_left_out()
        self.status.made_again = self.record.position.seeding.get("made_again", [])
        if not is_rehearsal:
            self.status.step = step
        # A restart may group the steps of a block differently.
        batch = " ".join(self._batch[-STEPS_AFTER_SAVE:]) if all(self._batch) and step == before + 1 else ""
        digests = self._take_digests(step, is_rehearsal) if takes_digests else {}
        self._batch = []
        if batch or digests:
            self._unread[step] = Step(batch, {}, digests)

    def values_read(self, number: int, values: Mapping[str, float]) -> None:
        step, status = self._unread.pop(number, Step("", {}, {})), self.status
        self._give_up_if_inexact()
        if number in self._comparison.ahead:
            self._compare(number, step._replace(losses=dict(values)))
        if not (step.digests or (values and self._is_recorded(number))):
            return
        if status.inexact != self.exactness.inexact:  # the earlier steps were those of another course
            status.losses, status.digests, status.batches = {}, {}, {}
            status.inexact = self.exactness.inexact
        steps.record_in(status, number, step._replace(losses=losses_among(values)))
        self.write_status()

    def saved(self) -> None:
        self._give_up_if_inexact()
        self._note_left_out()
        self._saved_step, self._awaits_update = self.record.step, True

    def resumed_epoch_cut_short(self) -> None:
        """No step shows whether an unbroken run would have ended the epoch at the same place."""
        if self._outcome:
            self._count("unchecked")
            self._is_told = True
            log.info(
                f"Resume unchecked: the script ended the resumed epoch at step {self.record.step}, before its last "
                "batch had a step. If a count of enumerate decides that, use run.index, which goes on at a restart."
            )

    def run_finishes(self) -> None:
        if (last_recorded := max(self._comparison.ahead, default=0)) > self.record.step:
            reason = f"the run ends, but it took step {last_recorded} before the restart"
            self.record.mark_inexact(reason, "The data may not have gone on from where it was")
            self._give_up()

    def conclude(self) -> None:
        """Say what the resume is known to be. Nothing more is compared."""
        comparison = self._comparison
        comparison.ahead = {}
        if self._is_told or not self._outcome:
            return
        self._is_told = True
        if not comparison.matched:
            log.info("Resume unchecked: no step after this checkpoint was recorded, so none can be compared.")
        elif not comparison.has_matched_update:
            log.info("Resume unchecked: the repeated steps matched, but none of them updated the weights.")
        elif self.plan.is_script_edited:
            matches = comparison.describe_matches()
            log.info(f"Resume unchecked: the script was edited, which may show later. So far, {matches}")
        else:
            log.info(f"Resume checked: {comparison.describe_matches()}")

    def _begin_comparison(self) -> Comparison:
        record, exactness, earlier, status = self.record, self.exactness, self.predecessor, self.status
        then, now = map(environment.deciding_part, (earlier.environment, exactness.environment))
        is_same_course = earlier.inexact == exactness.inexact and not changes(then, now)
        comparison = Comparison(
            steps.recorded_in(earlier) if is_same_course else {},
            record.step,
            record.commit.digests,
            environment.is_deterministic(exactness.environment),
        )
        has_digests = any(step.digests for step in comparison.ahead.values())
        if has_digests and not record.commit.digests and self.plan.source:
            comparison.unsteady = self.digests.unsteady_files(self.plan.source.path)
        for (
            number,
            step,
        ) in comparison.ahead.items():  # if this job saves and dies, the next can still compare
            steps.record_in(status, number, step)
        status.environment, status.inexact = exactness.environment, exactness.inexact
        self.write_status()
        return comparison

    def _is_recorded(self, step: int) -> bool:
        saved_step = self._comparison.first_step if self._saved_step is None else self._saved_step
        return steps.is_recorded(step - saved_step)

    def _has_recorded_digests(self, step: int) -> bool:
        return step in self._comparison.ahead and bool(self._comparison.ahead[step].digests)

    def _take_digests(self, step: int, is_rehearsal: bool) -> dict[str, str]:
        is_needed = is_rehearsal or self._has_recorded_digests(step)
        found = self.digests.take(DIGEST_PATIENCE_SECONDS) if is_needed else self.digests.take()
        self._awaits_update &= steps.have_same_weights(found, self.record.commit.digests)
        return found

    def _compare(self, number: int, step: Step) -> None:
        may_be_checked = self._outcome and not (self.plan.is_script_edited or self._is_told)
        if difference := self._comparison.compare(number, step):
            first_step = difference.other_batch or number
            self.record.mark_inexact(_describe(difference), self._advice(difference), first_step)
            self._give_up()
        elif may_be_checked and self._comparison.has_matched_update:
            self._count("checked")
        if not self._comparison.ahead:
            self.conclude()

    def _advice(self, difference: Difference) -> str:
        of_state = self.digests.state.likely_cause
        if self.plan.is_script_edited:
            return "The likely cause is the edit of the script"
        if difference.other_batch:
            return f"The likely cause is {OF_THE_DATA}"
        if "the batch" in difference.matching:
            return f"The likely cause is {of_state}"
        return f"The batches could not be compared. The cause may be {of_state}. It may also be {OF_THE_DATA}"

    def _give_up(self) -> None:
        self._inexact_before = self.exactness.inexact
        self._count("")
        self.conclude()

    def _give_up_if_inexact(self) -> None:
        """Any part of the run may have found that."""
        if self.exactness.inexact != self._inexact_before:
            self._give_up()

    def _count(self, outcome: str) -> None:
        self._outcome = outcome
        self.exactness.resumes = {
            name: count + (name == outcome) for name, count in self._counts_before.items()
        }

    def _note_left_out(self) -> None:
        self.exactness.left_out = self.digests.state.left_out()
        for reason in set(self.exactness.left_out) - self._said:
            self._said.add(reason)
            log.warning(f"a resume of this run will not be exact: {reason}.")


def _describe(difference: Difference) -> str:
    """It begins with what differed first."""
    facts = [
        f"{each.name} is {each.now!r}, but it was {each.then!r} before the restart"
        for each in difference.losses[:1]
    ]
    if difference.parts:
        facts.append(f"the state differs in {' and '.join(difference.parts)}")
    if difference.other_batch:
        return f"the batch is not the one from before the restart. At step {difference.step}, {facts[0]}"
    matching = f", although {' and '.join(difference.matching)} matched" if difference.matching else ""
    return ", and ".join(facts) + matching


def _predecessor(plan: Plan) -> Status:
    """The job that wrote the resumed checkpoint, if it trained on just as this one will.

    A job that was itself resumed from there proves nothing: it may have lost the same state.
    """
    if not (plan.source and (resumed := plan.source_record)):
        return Status()
    place, command = plan.source.places[-1], plan.record.identity.command
    recipe = {name: value for name, value in command.summary().items() if name not in command.start_flags()}
    for status in read_statuses(place.store, place.entries):
        is_writer = (status.run_id, status.generation) == (resumed.identity.run_id, resumed.commit.generation)
        if is_writer and not changes(status.command, recipe):
            return status
    return Status()
