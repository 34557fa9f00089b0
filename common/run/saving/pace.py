"""How often to save: as often as the job can afford, by what it has measured."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from common.report import log
from common.settings import Settings

SHARE_OF_TIME = 0.01
SHORTEST_SECONDS = 8
SLOW_SECONDS = 300  # in a folder that the platform syncs, and beside --save_every_steps
LONGEST_FIRST_SECONDS = 60  # a guess must not put off the save that replaces it with a measurement
GUESSED_WEIGHTS_A_SECOND = 12e6  # with their optimizer state
SAVES_REMEMBERED = 3


class Pace:
    """Rank 0 has it, and its answer counts for all ranks."""

    def __init__(
        self, cfg: Settings, is_synced: bool, weights: int, starts: Sequence[Mapping[str, Any]]
    ) -> None:
        """`starts` are the run's jobs, with this one last."""
        self.cfg, self.is_synced = cfg, is_synced
        self._guessed_cost = weights / GUESSED_WEIGHTS_A_SECOND
        self._costs: dict[str, list[float]] = {}
        self._durations: dict[str, float] = {}
        self._told = 0.0
        self._began = math.inf
        self._fruitless = _count_fruitless(starts)
        if self._fruitless > 1:
            remedy = "It now saves sooner." if self._is_automatic else "Lower --save_every_seconds."
            log.warning(
                f"this run is getting nowhere: its last {self._fruitless} jobs ended before their first save. {remedy}"
            )

    @property
    def seconds_to_deliver(self) -> float:
        return sum(self._durations.values())

    def measured(self, stage: str, cost: float, duration: float) -> None:
        """One stage of a save took `duration` seconds, and `cost` seconds of them from training."""
        self._costs = {**self._costs, stage: [*self._costs.get(stage, []), cost][-SAVES_REMEMBERED:]}
        self._durations = {**self._durations, stage: duration}

    def is_due(self, unsaved_seconds: float) -> bool:
        if not self._is_automatic:
            return 0 < self.cfg.save_every_seconds <= unsaved_seconds
        seconds = self._usual_seconds()
        if not self._told / 2 <= seconds <= self._told * 2:
            self._told = seconds
            steps = f", every {self.cfg.save_every_steps} steps" if self.cfg.save_every_steps else ""
            log.info(f"Saving about every {seconds:.0f} s{steps}, and after each epoch or evaluation.")
        if not self._costs and not self._is_slow:
            seconds = min(seconds, LONGEST_FIRST_SECONDS)
        if self._fruitless and not self.cfg.save_every_steps:
            if self._began == math.inf:
                self._began = time.monotonic()
                return True
            # Each stretch is as long as all before it, so a job of any length keeps half of its work.
            saved_seconds = time.monotonic() - self._began - unsaved_seconds
            seconds = min(seconds, max(saved_seconds, self.seconds_to_deliver, 1))
        return unsaved_seconds >= seconds

    @property
    def _is_automatic(self) -> bool:
        return self.cfg.save_every_seconds < 0

    @property
    def _is_slow(self) -> bool:
        return self.is_synced or bool(self.cfg.save_every_steps)

    def _usual_seconds(self) -> float:
        cost = sum(map(statistics.median_low, self._costs.values())) if self._costs else self._guessed_cost
        shortest = SLOW_SECONDS if self._is_slow else SHORTEST_SECONDS
        return max(shortest, cost / SHARE_OF_TIME, self.seconds_to_deliver)


def _count_fruitless(starts: Sequence[Mapping[str, Any]]) -> int:
    """How many jobs in a row were killed or failed, and left the run where this one begins."""
    count = 0
    for start in reversed(starts[:-1]):
        if start["first_step"] != starts[-1]["first_step"] or start["state"] not in ("running", "failed"):
            break
        count += 1
    return count
