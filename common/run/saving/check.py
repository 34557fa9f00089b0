"""A resume that checks itself. The job that wrote a checkpoint went on, and recorded the steps after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from common.checkpoint.claims import Status, read_statuses
from common.checkpoint.record import changes
from common.report import log
from common.run.machine import environment
from common.run.saving.digests import Digests
from common.run.saving.exactness import SampleCheck, check_restored, differing_parts, mark_inexact
from common.run.start.plan import Plan
from common.run.state import WEIGHTS

STEPS_AFTER_SAVE = 8  # whose losses are recorded
LONGEST_GAP_STEPS = 1024  # between the later steps that are recorded
MAX_RECORDED = 512
NOISE_A_STEP = 0.005  # how far a loss may drift, as a share, where the kernels are not deterministic
DIGEST_PATIENCE_SECONDS = 2
LIKELY_CAUSES = (
    "The likely cause is state that was not given to State, such as a scheduler, a counter or a random "
    "generator of your own. So is a count of enumerate, in place of run.index. Data that is not taken from "
    "run.iterate or run.batches does this too, and so does an edited script"
)


class ResumeCheck:
    """Compares this job's steps with the recorded ones, and records its own in `status`. Rank 0 has it."""

    def __init__(
        self, plan: Plan, digests: Digests, status: Status, write_status: Callable[[], None]
    ) -> None:
        record, writer = plan.record, _writer_of(plan)
        self.record, self.digests, self.status, self.write_status = record, digests, status, write_status
        self._samples = SampleCheck(plan, writer)
        if writer.made_again:  # a job's first epoch cannot tell
            record.seeding["made_again"] = writer.made_again
        self._first_step = self._saved_step = self._last_step = record.step
        self._is_deterministic = environment.is_deterministic(record.environment)
        self._is_script_edited = plan.is_script_edited
        self._said: set[str] = set()
        self._only_logged: set[str] = set()  # values that differ although the state does not
        self._own_digests: dict[str, dict[str, str]] = {}
        self._unsteady: set[str] = set()
        self._matched = 0
        self._restored_digests = record.digests
        self._has_matched_state = self._has_matched_update = self._has_seen_noise = False
        self._has_saved = self._awaits_update = False
        self._is_open = False  # its outcome has not been told yet
        self._resumes_before = record.resumes = record.resumes or {"checked": 0, "unchecked": 0}

        self._is_restored_unchanged = plan.is_resume
        if plan.is_resume:
            record.left_out = record.left_out or digests.state.left_out()  # what an older checkpoint lacks
            # Other ranks hold other shards, for example.
            is_comparable = record.digests and not record.inexact
            check_restored(record, digests.state.digests() if is_comparable else {})
        is_same_course = writer.inexact == record.inexact and not changes(
            environment.deciding_part(writer.environment), environment.deciding_part(record.environment)
        )
        self._losses = self._still_ahead(writer.losses if is_same_course else {})
        self._digests = self._still_ahead(writer.digests if is_same_course and self._is_deterministic else {})
        if self._digests and not record.digests and plan.source:
            self._unsteady = digests.unsteady_files(plan.source.path)
        # If this job saves and dies, the next one can still compare with the first.
        status.losses, status.digests = dict(self._losses), dict(self._digests)
        status.environment, status.inexact = record.environment, record.inexact
        write_status()
        if plan.is_resume and plan.source and plan.source.newest:
            self._is_open = record.inexact == plan.source.newest.record.inexact
        if self._is_open:
            self._count("unchecked")
        if not self._losses:
            self.report()

    def compare_restored(self) -> None:
        """For a trainer that restores itself only after `run.resume`."""
        if self._is_restored_unchanged and not self.record.inexact:
            check_restored(self.record, self.digests.state.digests())
            if self.record.inexact:
                self._give_up()

    def epoch_begins(self, samples: int, samples_per_step: int) -> None:
        before = self.record.inexact
        self._samples.epoch_begins(samples, samples_per_step)
        self.status.samples = samples
        if self.record.inexact != before:
            self._give_up()

    def data_shown(self, identity: str) -> None:
        before = self.record.inexact
        self._samples.data_shown(identity)
        self.status.data = self.record.data_seen
        if self.record.inexact != before:
            self._give_up()

    def step_done(self, is_rehearsal: bool) -> None:
        """At the boundary itself. The step's values may follow later."""
        step, before, self._last_step = self.record.step, self._last_step, self.record.step
        if before == self._first_step:
            self.note_left_out()
        self.status.made_again = self.record.seeding.get("made_again", [])
        if not is_rehearsal:
            self.status.step = step
        is_needed = is_rehearsal or str(step) in self._digests
        # Until the optimizer has stepped, a digest shows nothing of what decides its update.
        is_first = self._awaits_update and before - self._saved_step < STEPS_AFTER_SAVE
        is_welcome = _is_recorded(step - self._saved_step) and self.digests.is_affordable
        is_evidence = self._has_saved and (is_first or is_welcome)  # only for a checkpoint of this job
        if self._is_deterministic and (is_needed or is_evidence):
            found = self.digests.take(DIGEST_PATIENCE_SECONDS) if is_needed else self.digests.take()
            self._awaits_update &= _have_same_weights(found, self.record.digests)
            if found:
                self._own_digests[str(step)] = found

    def values_read(self, step: int, values: Mapping[str, float]) -> None:
        digests = self._own_digests.pop(str(step), {})
        if str(step) in self._losses:
            self._compare(step, values, digests)
        if not (digests or _is_recorded(step - self._saved_step)):
            return
        status = self.status
        if status.inexact != self.record.inexact:  # the earlier steps were those of another course
            status.losses, status.digests, status.inexact = {}, {}, self.record.inexact
        if digests:
            status.digests = _with(status.digests, step, digests)
        if digests or values:
            status.losses = _with(status.losses, step, losses_among(values))
            self.write_status()

    def run_finishes(self) -> None:
        last_recorded = max(map(int, self._losses), default=0)
        if last_recorded > self.record.step:
            reason = f"it ends at step {self.record.step}, but took step {last_recorded} before the restart"
            mark_inexact(self.record, reason, "The data may not have gone on from where it was")
            self._give_up()

    def note_left_out(self) -> None:
        self.record.left_out = self.digests.state.left_out()
        for reason in set(self.record.left_out) - self._said:
            self._said.add(reason)
            log.warning(f"a resume of this run will not be exact: {reason}.")

    def saved(self) -> None:
        self.note_left_out()
        self._saved_step = self.record.step
        self._has_saved = self._awaits_update = True

    def report(self) -> None:
        """Say what the resume is known to be, once there is nothing more to compare."""
        if self._is_open and not self._matched:
            log.info("Resume unchecked: no step after this checkpoint was recorded, so none can be compared.")
        elif self._is_open and not self._has_matched_update:
            log.info("Resume unchecked: the repeated steps matched, but none of them updated the weights.")
        elif self._is_open:
            steps = "1 repeated step" if self._matched == 1 else f"{self._matched} repeated steps"
            what = "the losses and the state" if self._has_matched_state else "the losses"
            margin = ", within the device's rounding noise" if self._has_seen_noise else " exactly"
            text = f"{steps} matched {what} from before the restart{margin}."
            if self._only_logged:
                text += f" Only the logged {' and '.join(sorted(self._only_logged))} differed."
            if self._is_script_edited:
                log.info(f"Resume unchecked: the script was edited, which may show later. So far, {text}")
            else:
                log.info(f"Resume checked: {text}")
        self._is_open, self._losses, self._digests = False, {}, {}

    def _still_ahead(self, by_step: Mapping[str, Any]) -> dict[str, Any]:
        # Rounding noise grows with each step, until it cannot be told from lost state.
        last_step = math.inf if self._is_deterministic else self._first_step + STEPS_AFTER_SAVE
        return {step: each for step, each in by_step.items() if self._first_step < int(step) <= last_step}

    def _compare(self, step: int, values: Mapping[str, float], digests: Mapping[str, str]) -> None:
        losses, recorded = self._losses.pop(str(step)), self._digests.pop(str(step), {})
        tolerance = 0 if self._is_deterministic else NOISE_A_STEP * (step - self._first_step)
        found = {name: values[name] for name in losses if name in values and name not in self._only_logged}
        differing = [
            name
            for name, value in found.items()
            if not math.isclose(value, losses[name], rel_tol=tolerance, abs_tol=tolerance / 1000)
        ]
        parts = differing_parts({k: v for k, v in recorded.items() if k not in self._unsteady}, digests)
        is_state_equal = bool(digests) and recorded == digests
        if parts or (differing and not is_state_equal):
            facts = [
                f"{name} is {found[name]!r}, but it was {losses[name]!r} before the restart"
                for name in differing[:1]
            ]
            facts += [f"the state differs in {parts}"] if parts else []
            mark_inexact(self.record, f"at step {step}, {', and '.join(facts)}", LIKELY_CAUSES)
            self._give_up()
            return
        self._only_logged.update(differing)
        self._has_seen_noise |= any(found[name] != losses[name] for name in found if name not in differing)
        self._has_matched_state |= is_state_equal
        if found or is_state_equal:
            self._matched += 1
            self._has_matched_update |= not _have_same_weights(digests, self._restored_digests)
        if self._is_open and self._has_matched_update and not self._is_script_edited:
            self._count("checked")
        if not self._losses:
            self.report()

    def _count(self, outcome: str) -> None:
        self.record.resumes = {**self._resumes_before, outcome: self._resumes_before[outcome] + 1}

    def _give_up(self) -> None:
        """A resume that is known to differ counts neither as checked nor as unchecked."""
        if self._is_open:
            self.record.resumes = self._resumes_before
        self._is_open = False
        self.report()


def losses_among(values: Mapping[str, float]) -> dict[str, float]:
    """Other values, such as a speed, may differ between two runs that are identical."""
    named = {name: value for name, value in values.items() if "loss" in name.lower()}
    return named or dict(list(values.items())[:1])


def _have_same_weights(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """False if that is not known."""
    names = [name for name in one if name.endswith(WEIGHTS)]
    return bool(names) and all(one[name] == other.get(name) for name in names)


def _writer_of(plan: Plan) -> Status:
    """The job that wrote the resumed checkpoint, if it trained on just as this one will.

    A job that was itself resumed from there proves nothing: it may have lost the same state.
    """
    if not (plan.source and plan.source.newest):
        return Status()
    place, resumed = plan.source.places[-1], plan.source.newest.record
    command = plan.record.command
    recipe = {name: value for name, value in command.summary().items() if name not in command.start_flags()}
    for status in read_statuses(place.store, place.entries):
        is_writer = (status.run_id, status.generation) == (resumed.run_id, resumed.generation)
        if is_writer and not changes(status.command, recipe):
            return status
    return Status()


def _is_recorded(steps_since_save: int) -> bool:
    """The first steps after a save, and then ever fewer, since lost state may take a while to show."""
    if steps_since_save <= STEPS_AFTER_SAVE:
        return True
    is_power_of_two = steps_since_save & (steps_since_save - 1) == 0
    return is_power_of_two or steps_since_save % LONGEST_GAP_STEPS == 0


def _with(by_step: Mapping[str, Any], step: int, entry: Any) -> dict[str, Any]:
    """A new dict, since a thread may be reading the old one. What an earlier job recorded stays."""
    entries = {str(step): entry, **by_step}
    return {key: entries[key] for key in sorted(entries, key=int)[-MAX_RECORDED:]}
