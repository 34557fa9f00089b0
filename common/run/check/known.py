"""What is known to make a run differ from an unbroken one, without repeating any step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from common.checkpoint.claims import Status
from common.checkpoint.command import changes, in_words
from common.checkpoint.record import Record
from common.errors import UserError
from common.report import log
from common.run.check import environment
from common.run.start.plan import Plan

DATA_VARIES = "varies"  # in place of what identifies data that the script changes itself


def check_environment(record: Record, then: dict[str, Any], now: dict[str, Any]) -> None:
    """Name what has changed since the checkpoint, and record the present environment."""
    deciding = changes(environment.deciding_part(then), environment.deciding_part(now))
    if harmless := [change for change in changes(then, now) if change not in deciding]:
        log.info(f"Since the checkpoint: {in_words(harmless)}.")
    if deciding:
        record.mark_inexact(in_words(deciding), "That changes how sums are rounded")
    record.exactness.environment = now


def check_restored(record: Record, digests: dict[str, str]) -> None:
    """Compare what the objects hold after a restore with what they held at the save."""
    if record.exactness.inexact:  # other ranks hold other shards, for example
        return
    if record.commit.digests and (changed := changes(record.commit.digests, digests)):
        parts = " and ".join(each.name for each in changed)
        advice = "Its load_state_dict probably changes what it is given"
        record.mark_inexact(f"{parts} came back other than it was saved", advice)
    for reason in record.exactness.left_out:
        record.mark_inexact(reason)


def check_running_means(
    record: Record, metrics: Mapping[str, float], means: Mapping[str, float], was_resumed: bool
) -> None:
    """A script's own running total covers only a part of a resumed epoch, and may make it the best.

    A metric may be such a total if it has equalled the mean of a step value in every complete epoch.
    """
    pairs = [(name, of) for name in metrics for of in means if metrics[name]]
    equal = {name: of for name, of in pairs if math.isclose(metrics[name], means[of], rel_tol=1e-5)}
    known, monitor = record.exactness.running_means, record.scores.monitor
    if not was_resumed:
        record.exactness.running_means = equal if known is None else dict(equal.items() & known.items())
    elif known and monitor in (known.keys() & metrics.keys()) - equal.keys():
        advice = f"Let step_done keep that mean, and use Run(monitor={known[monitor]!r})"
        record.mark_inexact(f"{monitor} may cover only the steps since the restart", advice)


class DataCheck:
    """Checks the data that the loop is given, and the size of a step. No fingerprint of files can cover those."""

    def __init__(self, plan: Plan, predecessor: Status, status: Status) -> None:
        """The `predecessor` may have seen the next epoch's data. This job's `status` tells its successor."""
        self.plan, self.record, self.exactness = plan, plan.record, plan.record.exactness
        self.predecessor, self.status = predecessor, status
        self._first_step = plan.record.step
        self._has_seen_data = False

    def files_shown(self, sketch: list[str]) -> None:
        """So that --mode eval can tell whether other data shares images with this."""
        self.exactness.data_sketch = sorted({*(self.exactness.data_sketch or ()), *sketch})

    def data_shown(self, identity: str) -> None:
        exactness = self.exactness
        before, exactness.data_seen = exactness.data_seen, identity
        is_first_here, self._has_seen_data = not self._has_seen_data, True
        if before and identity and before != identity:
            if not is_first_here or self.predecessor.data == DATA_VARIES:
                exactness.data_seen = DATA_VARIES
            elif self.plan.is_resume:
                self.record.mark_inexact("the data is not what it was before the restart")
            else:
                self.record.scores.begin_new_ranking(keeps_best=True)
        self.status.data = exactness.data_seen

    def epoch_begins(self, samples: int, samples_per_step: int) -> None:
        is_first_epoch_here = self.record.step == self._first_step
        if samples and self.exactness.samples not in (0, samples):
            self._check_other_count(samples, is_first_epoch_here)
        if is_first_epoch_here:
            self._check_step_size(samples_per_step)
        self.exactness.samples = self.status.samples = samples

    def _check_other_count(self, samples: int, is_first_epoch_here: bool) -> None:
        plan, exactness, is_inside_epoch = self.plan, self.exactness, bool(self.record.position.sample)
        change = f"the data had {exactness.samples} samples and now has {samples}"
        # With the same files and the same script, only the script itself can change the number.
        is_scripts_doing = bool(self.record.identity.command.data) and not plan.is_script_edited
        is_known_to_vary = exactness.samples_vary or is_scripts_doing or samples == self.predecessor.samples
        if not is_first_epoch_here or (is_known_to_vary and not is_inside_epoch):
            exactness.samples_vary = True
        elif plan.is_same_command:
            raise UserError(f"the data differs: {change}. Restore the data, or {plan.way_to_other_data}.")
        elif is_inside_epoch:
            self.record.mark_inexact(change)

    def _check_step_size(self, samples_per_step: int) -> None:
        """A script may change it itself, but only between epochs."""
        record, position = self.record, self.record.position
        then, now = (each.identity.command.settings for each in (self.plan.source_record or record, record))
        is_regrouped = position.sample or then.get("batch_size") != now.get("batch_size")
        if is_regrouped and position.samples_per_step not in (0, samples_per_step):
            change = f"a step now takes {samples_per_step} samples, not {position.samples_per_step}"
            record.mark_inexact(change, "It goes on from the same sample and the same point of the schedule")
