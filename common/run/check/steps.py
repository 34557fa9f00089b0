"""The job that wrote a checkpoint went on, and recorded the steps after it. A restart repeats those."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from common.checkpoint.claims import Status
from common.checkpoint.command import Change, changes
from common.run.state import WEIGHTS

STEPS_AFTER_SAVE = 8  # which are all recorded
LONGEST_GAP_STEPS = 1024  # between the later steps that are recorded
MAX_RECORDED = 512
NOISE_A_STEP = 0.005  # how far a loss may drift, as a share, where the kernels are not deterministic


class Step(NamedTuple):
    """What was noted of a step. Each of these is empty if it is not known."""

    batch: str
    losses: dict[str, float]
    digests: dict[str, str]


class Difference(NamedTuple):
    """The first repeated step that went otherwise."""

    step: int
    other_batch: int  # the first step, up to this one, whose batch differed; or 0
    losses: list[Change]
    parts: list[str]  # of the state
    matching: list[str]  # among "the batch", "the losses" and "the weights"


def is_recorded(steps_since_save: int) -> bool:
    """The first steps after a save, and then ever fewer, since lost state may take a while to show."""
    if steps_since_save <= STEPS_AFTER_SAVE:
        return True
    is_power_of_two = steps_since_save & (steps_since_save - 1) == 0
    return is_power_of_two or steps_since_save % LONGEST_GAP_STEPS == 0


def recorded_in(status: Status) -> dict[int, Step]:
    return {
        int(step): Step(status.batches.get(step, ""), losses, status.digests.get(step, {}))
        for step, losses in status.losses.items()
    }


def record_in(status: Status, number: int, step: Step) -> None:
    status.losses = _with(status.losses, number, step.losses)
    if step.batch:
        status.batches = _with(status.batches, number, step.batch)
    if step.digests:
        status.digests = _with(status.digests, number, step.digests)


def have_same_weights(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """False if that is not known."""
    names = [name for name in one if name.endswith(WEIGHTS)]
    return bool(names) and all(one[name] == other.get(name) for name in names)


class Comparison:
    """Of a job's steps with the `recorded` ones. `restored` are the digests of the state at `first_step`."""

    def __init__(
        self, recorded: dict[int, Step], first_step: int, restored: Mapping[str, str], is_deterministic: bool
    ) -> None:
        # Rounding noise grows with each step, until it cannot be told from lost state.
        last_step = math.inf if is_deterministic else first_step + STEPS_AFTER_SAVE
        self.ahead = {number: step for number, step in recorded.items() if first_step < number <= last_step}
        self.first_step, self.restored, self.is_deterministic = first_step, restored, is_deterministic
        self.unsteady: Collection[str] = ()  # the parts whose digests differ even for an equal state
        self.matched = 0
        self.has_matched_update = False
        self._has_matched_state = self._has_seen_noise = False
        self._only_logged: set[str] = set()  # values that differ although the state does not
        self._other_batch = 0  # alone, that is no difference: a batch may hold what no step uses

    def compare(self, number: int, now: Step) -> Difference | None:
        then = self.ahead.pop(number)
        has_batches = bool(then.batch and now.batch)
        if has_batches and then.batch != now.batch:
            self._other_batch = self._other_batch or number
        compared = then.losses.keys() & now.losses.keys() - self._only_logged
        changed = [each for each in changes(then.losses, now.losses) if each.name in compared]
        tolerance = 0 if self.is_deterministic else NOISE_A_STEP * (number - self.first_step)
        losses = [
            each
            for each in changed
            if not math.isclose(each.now, each.then, rel_tol=tolerance, abs_tol=tolerance / 1000)
        ]
        parts = [each.name for each in changes(then.digests, now.digests) if each.name not in self.unsteady]
        is_state_equal = bool(now.digests) and then.digests == now.digests
        if parts or (losses and not is_state_equal):
            matches = {
                "the batch": has_batches and not self._other_batch,
                "the losses": bool(compared) and not losses,
                WEIGHTS: have_same_weights(then.digests, now.digests),
            }
            matching = [name for name in matches if matches[name]]
            return Difference(number, self._other_batch, losses, parts, matching)
        self._only_logged.update(each.name for each in losses)
        self._has_seen_noise |= len(changed) > len(losses)
        self._has_matched_state |= is_state_equal
        if compared or is_state_equal:
            self.matched += 1
            # A loss shows only the updates before its step.
            is_updated = (
                not have_same_weights(now.digests, self.restored) if now.digests else self.matched > 1
            )
            self.has_matched_update |= is_updated
        return None

    def describe_matches(self) -> str:
        steps = "1 repeated step" if self.matched == 1 else f"{self.matched} repeated steps"
        what = "the losses and the state" if self._has_matched_state else "the losses"
        margin = ", within the device's rounding noise" if self._has_seen_noise else " exactly"
        text = f"{steps} matched {what} from before the restart{margin}."
        if self._only_logged:
            text += f" Only the logged {' and '.join(sorted(self._only_logged))} differed."
        return text


def _with(by_step: Mapping[str, Any], step: int, entry: Any) -> dict[str, Any]:
    """A new dict, since a thread may be reading the old one. What an earlier job recorded stays."""
    entries = {str(step): entry, **by_step}
    return {key: entries[key] for key in sorted(entries, key=int)[-MAX_RECORDED:]}
