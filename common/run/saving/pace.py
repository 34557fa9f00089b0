"""How often to save: as often as the job can afford, by what it has measured."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from common.files import MB
from common.report import log
from common.settings import Settings

SHARE_OF_TIME = 0.01
SHORTEST_SECONDS = 8
FIRST_SECONDS, LONGEST_FIRST_SECONDS = 1, 60  # a guess must not put off the save that measures the cost
BESIDE_STEPS_SECONDS = 300  # with --save_every_steps
SYNC_SECONDS = 30  # how often a platform copies its output folder
SYNCED_BYTES_A_SECOND = 2 * MB  # each save there may count against a quota for good
GUESSED_WEIGHTS_A_SECOND, GUESSED_BYTES_A_WEIGHT = 12e6, 12  # with their optimizer state


class Pace:
    """Rank 0 has it, and its answer counts for all ranks."""

    def __init__(
        self, cfg: Settings, is_synced: bool, weights: int, starts: Sequence[Mapping[str, Any]]
    ) -> None:
        """`starts` are the run's jobs, with this one last."""
        self.cfg, self.is_synced = cfg, is_synced
        guess = weights / GUESSED_WEIGHTS_A_SECOND
        # The median of the last three counts, so one slow save changes nothing.
        self._costs = {"commit": [guess] * 3, "upload": [0.0] * 3}
        self._durations = {"commit": min(guess, LONGEST_FIRST_SECONDS), "upload": 0.0}
        self._size = weights * GUESSED_BYTES_A_WEIGHT
        self._usual_seconds = self._affordable_seconds()
        self._told = self._began = 0.0
        self._fruitless = _count_fruitless(starts)
        if self._fruitless > 1:
            remedy = "It now saves sooner." if cfg.save_every_seconds < 0 else "Lower --save_every_seconds."
            log.warning(
                f"this run is getting nowhere: its last {self._fruitless} jobs ended before their first save. {remedy}"
            )

    @property
    def synced_seconds(self) -> float:
        """The gap between saves that a folder needs if the platform syncs it."""
        return max(SYNC_SECONDS, self._size / SYNCED_BYTES_A_SECOND) if self.is_synced else 0

    def measured(self, stage: str, size: int, cost: float, duration: float) -> None:
        """A stage of a save of `size` bytes took `duration` seconds, and `cost` seconds of them from training."""
        self._costs[stage] = [*self._costs[stage][1:], cost]
        self._durations[stage], self._size = duration, size
        self._usual_seconds = self._affordable_seconds()

    def is_due(self, unsaved_seconds: float) -> bool:
        cfg, seconds = self.cfg, self._usual_seconds
        if cfg.save_every_seconds >= 0:
            return 0 < cfg.save_every_seconds <= unsaved_seconds
        if not self._told / 2 <= seconds <= self._told * 2:
            self._told = seconds
            steps = f"every {cfg.save_every_steps} steps, or else " if cfg.save_every_steps else ""
            log.info(f"Saving {steps}about every {seconds:.0f} s, and after each epoch or evaluation.")
        if cfg.save_every_steps:
            return unsaved_seconds >= seconds
        if not self._began:  # the first step, which may have compiled
            self._began = time.monotonic()
            return bool(self._fruitless)
        # A save arrives before the job is twice as old as at the last one, so any job keeps half of its work.
        age = time.monotonic() - self._began
        unsaved_seconds, to_deliver = min(unsaved_seconds, age), sum(self._durations.values())
        soonest = SYNC_SECONDS if self.is_synced else FIRST_SECONDS
        early = max(age - unsaved_seconds - to_deliver, soonest)
        return unsaved_seconds >= max(min(seconds, early), to_deliver)

    def _affordable_seconds(self) -> float:
        cost = sum(map(statistics.median, self._costs.values()))
        shortest = BESIDE_STEPS_SECONDS if self.cfg.save_every_steps else SHORTEST_SECONDS
        return max(shortest, cost / SHARE_OF_TIME, self.synced_seconds)


def _count_fruitless(starts: Sequence[Mapping[str, Any]]) -> int:
    """How many jobs in a row were killed or failed, and left the run where this one begins."""
    count = 0
    for start in reversed(starts[:-1]):
        if start["first_step"] != starts[-1]["first_step"] or start["state"] not in ("running", "failed"):
            break
        count += 1
    return count
