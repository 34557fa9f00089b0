"""What is known to make a run differ from an unbroken one, without repeating any step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from common.checkpoint.claims import Status
from common.checkpoint.record import DATA_VARIES, Record, changes
from common.errors import UserError
from common.report import log
from common.run.machine import environment
from common.run.start.plan import Plan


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


def differing_parts(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    return " and ".join(name for name in then if now.get(name, then[name]) != then[name])


def check_restored(record: Record, digests: Mapping[str, str]) -> None:
    """Compare what the objects hold after a restore with what they held at the save."""
    if parts := differing_parts(record.digests, digests):
        advice = "Its load_state_dict probably changes what it is given"
        mark_inexact(record, f"at step {record.step}, {parts} came back other than it was saved", advice)
    for reason in record.left_out:
        mark_inexact(record, f"at step {record.step}, {reason}")


def check_running_means(
    record: Record, metrics: Mapping[str, float], means: Mapping[str, float], was_resumed: bool
) -> None:
    """A script's own running total covers only a part of a resumed epoch, and may make it the best.

    A metric may be such a total if it has equalled the mean of a step value in every complete epoch.
    """
    pairs = [(name, of) for name in metrics for of in means if metrics[name]]
    equal = {name: of for name, of in pairs if math.isclose(metrics[name], means[of], rel_tol=1e-5)}
    known = record.running_means
    if not was_resumed:
        record.running_means = equal if known is None else dict(equal.items() & known.items())
    elif known and record.monitor in (known.keys() & metrics.keys()) - equal.keys():
        reason = f"at step {record.step}, {record.monitor} may cover only the steps since the restart"
        mark_inexact(
            record, reason, f"Let step_done keep that mean, and use Run(monitor={known[record.monitor]!r})"
        )


class SampleCheck:
    """Checks the size of the data and of a step, which no fingerprint of files can cover."""

    def __init__(self, plan: Plan, writer: Status) -> None:
        """`writer` is the job that wrote the checkpoint, and may have seen the next epoch's data."""
        self.record, self._is_same_command = plan.record, plan.is_same_command
        now = plan.record.command
        then = plan.source.newest.record.command if plan.source and plan.source.newest else now
        self._is_other_batch_size = then.settings.get("batch_size") != now.settings.get("batch_size")
        # With the same files and the same script, only the script itself can change the number of samples.
        self._is_data_proven = bool(now.data) and not plan.is_script_edited
        self._writer, self._first_step = writer, plan.record.step
        self._is_resume = plan.is_resume
        self._has_seen_data = False

    def data_shown(self, identity: str) -> None:
        record = self.record
        before, record.data_seen = record.data_seen, identity
        is_first_here, self._has_seen_data = not self._has_seen_data, True
        if not (before and identity) or before == identity:
            return
        if not is_first_here or self._writer.data == DATA_VARIES:
            record.data_seen = DATA_VARIES
        elif self._is_resume:
            mark_inexact(record, f"at step {record.step}, the data is not what it was before the restart")
        else:
            record.outdate_ranking()

    def epoch_begins(self, samples: int, samples_per_step: int) -> None:
        record = self.record
        is_first_epoch_here = record.step == self._first_step
        if samples and record.samples not in (0, samples):
            change = f"the data had {record.samples} samples and now has {samples}"
            # A script may change the number itself, but only between epochs.
            is_known_to_vary = record.samples_vary or self._is_data_proven or samples == self._writer.samples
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
        record.samples = samples
