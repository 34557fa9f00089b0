"""A resume that checks itself. A killed job knew the losses of the steps that the next job repeats."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from common.checkpoint.claims import Status, read_statuses
from common.checkpoint.record import Record, changes
from common.errors import UserError
from common.report import log
from common.run.machine import environment
from common.run.start.plan import Plan

STEPS_AFTER_SAVE = 8  # whose losses are recorded
LONGEST_GAP_STEPS = 1024  # between the later steps that are recorded
MAX_RECORDED = 512
NOISE_A_STEP = 0.005  # how far a loss may drift, as a share, where the kernels are not deterministic
LIKELY_CAUSES = (
    "The likely cause is state that was not given to State, such as a scheduler, a counter or a random "
    "generator of your own. Data that is not taken from run.iterate or run.batches does this too, and so "
    "does an edited script"
)

Losses = dict[str, float]


def mark_inexact(record: Record, reason: str, advice: str = "") -> None:
    log.warning(f"this run is no longer exact: {reason}. {advice + '. ' if advice else ''}Training goes on.")
    record.inexact = record.inexact or reason


def check_environment(record: Record, now: dict[str, Any]) -> None:
    """Name what has changed since the checkpoint, and record the present environment."""
    deciding = changes(environment.deciding_part(record.environment), environment.deciding_part(now))
    harmless = [change for change in changes(record.environment, now) if change not in deciding]
    if harmless:
        log.info(f"Since the checkpoint: {'; '.join(harmless)}.")
    if deciding:
        mark_inexact(
            record, f"at step {record.step}, {'; '.join(deciding)}", "That changes how sums are rounded"
        )
    record.environment = now


def _earlier_jobs(plan: Plan) -> list[Status]:
    """The jobs that trained on from the resumed checkpoint just as this one will, the earliest first."""
    if not (plan.source and plan.source.newest):
        return []
    place, resumed = plan.source.places[-1], plan.source.newest.record
    command = plan.record.command
    recipe = {name: value for name, value in command.summary().items() if name not in command.start_flags()}
    # Before a rollback, a job that began later may have gone on from steps with other settings.
    latest_first_step = resumed.step if command.resume_from and not plan.is_same_command else math.inf
    return [
        status
        for status in reversed(read_statuses(place.store, place.entries))
        if status.run_id == resumed.run_id
        and status.generation >= resumed.generation
        and status.first_step <= latest_first_step
        and status.inexact == resumed.inexact
        and not changes(status.command, recipe)
    ]


class ResumeCheck:
    """Compares this job's losses with the recorded ones, and records its own in `status`."""

    def __init__(self, plan: Plan, status: Status, write_status: Callable[[], None]) -> None:
        record, earlier = plan.record, _earlier_jobs(plan)
        self.record, self.status, self.write_status = record, status, write_status
        self._is_same_command = plan.is_same_command
        then = plan.source.newest.record.command if plan.source and plan.source.newest else record.command
        now = record.command
        self._is_other_batch_size = then.settings.get("batch_size") != now.settings.get("batch_size")
        # With the same files and the same script, only the script itself can change the number of samples.
        self._is_data_proven = bool(now.data) and then.script_digest == now.script_digest
        self._samples_seen = {job.samples for job in earlier}
        self.first_step = self._saved_step = record.step
        self._is_deterministic = environment.is_deterministic(record.environment)
        self._expected: dict[int, Losses] = {}
        own_part = environment.deciding_part(record.environment)
        for job in earlier:
            if not changes(environment.deciding_part(job.environment), own_part):
                self._expected = {int(step): losses for step, losses in job.losses.items()} | self._expected
        # Rounding noise grows with each step, until it cannot be told from lost state.
        last_step = math.inf if self._is_deterministic else record.step + STEPS_AFTER_SAVE
        self._expected = {
            step: each for step, each in self._expected.items() if record.step < step <= last_step
        }
        self._matched = 0
        self._has_seen_noise = False
        status.environment, status.inexact = record.environment, record.inexact
        # If this job dies too, the next one can still compare with the first.
        status.losses = {str(step): losses for step, losses in self._expected.items()}
        write_status()

    def epoch_begins(self, samples: int, samples_per_step: int) -> None:
        """Check the size of the data and of a step, which no fingerprint of files can cover."""
        record = self.record
        is_first_epoch_here = record.step == self.first_step
        if samples and record.samples not in (0, samples):
            change = f"the data had {record.samples} samples and now has {samples}"
            # A script may change the number itself, but only between epochs.
            is_known_to_vary = record.samples_vary or self._is_data_proven or samples in self._samples_seen
            if not is_first_epoch_here or (is_known_to_vary and not record.sample):
                record.samples_vary = True
            elif self._is_same_command:
                raise UserError(
                    f"the data differs: {change}. Restore the data, or train on with the new data by "
                    "giving this run's name to --ckpt_load_name, with a new --ckpt_save_name."
                )
            elif record.sample:
                mark_inexact(record, f"at step {record.step}, {change}")
        is_regrouped = is_first_epoch_here and (record.sample or self._is_other_batch_size)
        if is_regrouped and record.samples_per_step not in (0, samples_per_step):
            change = f"a step now takes {samples_per_step} samples, not {record.samples_per_step}"
            log.warning(
                f"{change}: continuing from the same sample and the same point of the schedule, "
                "but no longer exactly"
            )
            record.inexact = record.inexact or f"at step {record.step}, {change}"
            self._expected = {}
        record.samples = self.status.samples = samples

    def saved(self) -> None:
        self._saved_step = self.record.step

    def step_done(self, step: int, values: Mapping[str, float]) -> None:
        self.status.step = step
        if step in self._expected:
            self._compare(step, values)
        if _is_recorded(step - self._saved_step) and (losses := losses_among(values)):
            is_same_course = self.status.inexact == self.record.inexact
            recorded = [*(self.status.losses.items() if is_same_course else ()), (str(step), losses)]
            self.status.losses = dict(recorded[-MAX_RECORDED:])  # a new dict: a thread may be reading the old
            self.status.inexact = self.record.inexact
            self.write_status()

    def report(self) -> None:
        """Say how many steps matched, once there are no more to compare."""
        if self._matched:
            steps = "1 repeated step" if self._matched == 1 else f"{self._matched} repeated steps"
            margin = ", within the device's rounding noise" if self._has_seen_noise else " exactly"
            log.info(f"Resume checked: {steps} matched the losses from before the restart{margin}.")
        self._matched = 0
        self._expected = {}

    def _compare(self, step: int, values: Mapping[str, float]) -> None:
        tolerance = 0 if self._is_deterministic else NOISE_A_STEP * (step - self.first_step)
        for name, then in self._expected.pop(step).items():
            now = values.get(name, then)
            if not math.isclose(now, then, rel_tol=tolerance, abs_tol=tolerance / 1000):
                reason = f"at step {step}, {name} is {now!r}, but it was {then!r} before the restart"
                mark_inexact(self.record, reason, LIKELY_CAUSES)
                self._matched, self._expected = 0, {}
                return
            self._has_seen_noise |= now != then
        self._matched += 1
        if not self._expected:
            self.report()


def _is_recorded(steps_since_save: int) -> bool:
    """The first steps after a save, and then ever fewer, since lost state may take a while to show."""
    if steps_since_save <= STEPS_AFTER_SAVE:
        return True
    is_power_of_two = steps_since_save & (steps_since_save - 1) == 0
    return is_power_of_two or steps_since_save % LONGEST_GAP_STEPS == 0


def losses_among(values: Mapping[str, float]) -> Losses:
    """Other values, such as a speed, may differ between two runs that are identical."""
    return {name: value for name, value in values.items() if "loss" in name.lower()} or dict(
        list(values.items())[:1]
    )
