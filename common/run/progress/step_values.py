"""The values given to `step_done`. Those on a device are read later, so that a step never waits for it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from common.checkpoint.record import Record
from common.errors import DivergedError, JobError
from common.frameworks.generic.in_use import keep_numbers, read_numbers
from common.run.machine.ranks import Group
from common.run.progress.best_epoch import known_direction
from common.run.state import State

READ_EVERY_STEPS = 16
MAX_SKIPPED_IN_A_ROW = 50  # a loss scale that is halved this often is 0


class StepValues:
    """Adds each step's values to the epoch's sums, and counts the steps that a loss scale has skipped."""

    def __init__(self, record: Record, group: Group, state: State) -> None:
        self.record, self.group, self.state = record, group, state
        state.count_updates()  # from here on
        self._updates: list[Any] = []  # for each step, how many were skipped and how many applied
        self._unread: list[dict[str, Any]] = []
        self._unread_steps = self._skipped = 0
        self._has_device_values = False

    @property
    def is_due(self) -> bool:
        return not self._has_device_values or self._unread_steps >= READ_EVERY_STEPS

    def add(self, values: Mapping[str, Any]) -> int:
        """Returns the number of steps: 1, or the length of the values if they are arrays."""
        kept = {name: keep_numbers(value) for name, value in values.items()}
        updates = [keep_numbers(count) for count in self.state.count_updates()]
        self._updates += updates
        self._has_device_values |= not all(isinstance(each, list) for each in (*kept.values(), *updates))
        steps = max(map(len, kept.values()), default=1)
        self._unread.append(kept)
        self._unread_steps += steps
        return steps

    def read(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Each step since the last call, with the ranks' mean of its values. Every rank must call this."""
        unread, self._unread = self._unread, []
        step, self._unread_steps = self.record.step - self._unread_steps, 0
        updates, self._updates = self._updates, []
        numbers = read_numbers([column for values in unread for column in values.values()] + updates)
        self._has_device_values = False
        if self.group.size > 1 and numbers:
            numbers = self.group.gather(numbers).mean(0).tolist()
        means = iter(numbers)
        for values in unread:
            by_name = {name: [next(means) for _ in range(len(column))] for name, column in values.items()}
            for row in zip(*by_name.values()) if by_name else [()]:
                step += 1
                yield step, self._count(step, dict(zip(by_name, row)))
        scores = self.record.scores
        for skipped, applied in zip(means, means):
            scores.skipped_steps += math.ceil(skipped)
            scores.skipped_in_a_row = 0 if applied else scores.skipped_in_a_row + math.ceil(skipped)
            check_steps_land(self.record, MAX_SKIPPED_IN_A_ROW + 1)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.record.scores.sums.items()}

    def _count(self, step: int, values: dict[str, float]) -> dict[str, float]:
        """One step at a time, so that the sums do not depend on when they were read."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        # Another value, such as one batch's IoU, may be undefined while training is sound.
        losses = losses_among(values) if len(finite) < len(values) else {}
        diverged = [name for name in losses if name not in finite and not known_direction(name)]
        self._skipped = self._skipped + 1 if diverged else 0
        if self._skipped > (MAX_SKIPPED_IN_A_ROW if self.state.has_loss_scale else 0):
            name = diverged[0]
            raise DivergedError(f"training diverged at step {step}: {name} is {values[name]}.")
        for name, value in finite.items():
            total, count = self.record.scores.sums.get(name, (0.0, 0))
            self.record.scores.sums[name] = [total + value, count + 1]
        return finite


def losses_among(values: Mapping[str, float]) -> dict[str, float]:
    """Other values, such as a speed, may differ between two runs that are identical."""
    named = {name: value for name, value in values.items() if "loss" in name.lower()}
    return named or dict(list(values.items())[:1])


def check_steps_land(record: Record, among_last: int) -> None:
    if record.scores.skipped_in_a_row >= among_last > 0:
        raise JobError(
            f"the last {record.scores.skipped_in_a_row} steps were all skipped, so the weights do not change: their "
            "gradients were infinite or NaN. Turn mixed precision off, in the shipped scripts with "
            "--mix_precision false. If the loss then diverges, look in it for a root or a logarithm of 0."
        )
