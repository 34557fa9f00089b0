"""What a person sees of the training: a line for each epoch, and a curve of some of the steps."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from common.checkpoint.record import Record
from common.report import describe, log
from common.run.progress.step_values import losses_among
from common.run.state import State

# Each checkpoint holds the curve, so its points thin out: at step N, they are N / 250 steps apart.
DENSE_STEPS = 250


class TrainingLog:
    """Reads the learning rate only at the steps that show it, since that may wait for a device."""

    def __init__(self, record: Record, state: State) -> None:
        self.record = record
        self._is_on_screen = state.prints_metrics
        self.speed_unit = "samples"
        self._read_learning_rate = state.learning_rate
        self._points_without_losses: dict[int, dict[str, Any]] = {}
        self._last_point_step = record.scores.curve[-1]["step"] if record.scores.curve else 0
        self._seconds_a_unit: list[float] = []
        self.epoch_begins()

    def epoch_begins(self) -> None:
        self._began = self._stepped_at = time.monotonic()
        self._first_step = self.record.step
        self._learning_rate: float | None = None

    def step_done(self, is_last: bool) -> None:
        step = self.record.step
        self._stepped_at = time.monotonic()
        is_point = step - self._last_point_step >= step // DENSE_STEPS
        if is_point or is_last:
            self._learning_rate = self._read_learning_rate()
        if is_point:
            self._last_point_step = step
            point = {"step": step, "time": round(time.time(), 1)}
            if self._learning_rate is not None:
                point["learning_rate"] = _rounded(self._learning_rate)
            self._points_without_losses[step] = point

    def values_read(self, step: int, values: Mapping[str, float]) -> None:
        if point := self._points_without_losses.pop(step, None):
            losses = {name: _rounded(value) for name, value in losses_among(values).items()}
            self.record.scores.curve.append({**losses, **point})

    def epoch_done(self, values: Mapping[str, float]) -> None:
        """Call it once the epoch is in the history, and has been ranked."""
        record, seconds = self.record, time.monotonic() - self._began
        steps = record.step - self._first_step
        total = f"/{record.last_epoch}" if record.last_epoch else ""
        parts = [f"epoch {record.epoch}{total}", f"step {record.step}", describe(values)]
        if record.position.last_step:
            parts[:2] = [f"step {record.step}/{record.position.last_step}"]
        if self._learning_rate is not None and not values.keys() & {"lr", "learning_rate"}:
            parts.append(f"lr {self._learning_rate:.3g}")
        if steps and record.position.samples_per_step and self._stepped_at > self._began:
            speed = steps * record.position.samples_per_step / (self._stepped_at - self._began)
            parts.append(f"{speed:.{0 if speed >= 100 else 1}f} {self.speed_unit}/s")
        parts.append(f"{seconds:.1f} s")
        if steps and (record.last_epoch or record.position.last_step):
            parts.append(f"{self._time_left(seconds / steps)} left")
        if record.best.get("row") is record.history[-1]:
            parts.append("* new best")
        log.info("  ".join(filter(None, parts)), extra={"is_on_screen": self._is_on_screen})
        self.epoch_begins()

    def _time_left(self, seconds_a_step: float) -> timedelta:
        record = self.record
        if record.position.last_step:
            unit_steps, units_left = 1, record.position.last_step - record.step
        else:
            unit_steps = record.step - record.step_after(record.epoch - 1)
            units_left = record.last_epoch - record.epoch
        self._seconds_a_unit.append(seconds_a_step * unit_steps)
        typical = statistics.fmean(self._seconds_a_unit[1:] or self._seconds_a_unit)  # the first one compiles
        return timedelta(seconds=0 if record.finished else round(typical * units_left))


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")  # TensorBoard keeps no more than this
