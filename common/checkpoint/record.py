"""What a checkpoint says about its run: the five parts, and what follows from several of them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from common.checkpoint.command import Command
from common.checkpoint.parts import Commit, Exactness, Identity, Position, Scores
from common.report import log

T = TypeVar("T")


@dataclass
class Record:
    identity: Identity
    position: Position = field(default_factory=Position)
    scores: Scores = field(default_factory=Scores)
    exactness: Exactness = field(default_factory=Exactness)
    commit: Commit = field(default_factory=Commit)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Record:
        stored = {**stored, "command": _filled(Command, stored["command"])}
        stored["sample"] *= stored.get("samples_per_batch", 1)
        identity, position = _filled(Identity, stored), _filled(Position, stored)
        return cls(
            identity, position, _filled(Scores, stored), _filled(Exactness, stored), _filled(Commit, stored)
        )

    def to_json(self) -> dict[str, Any]:
        stored = {name: value for part in vars(self).values() for name, value in vars(part).items()}
        del stored["_lines"]
        stored["sample"] //= self.position.samples_per_batch
        return {**stored, "command": vars(self.identity.command)}

    # Scripts read these four.

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def finished(self) -> bool:
        return self.position.finished

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.scores.history

    @property
    def last_epoch(self) -> int:
        """0 if that is unknown."""
        return self.position.first_epoch + int(self.identity.settings.get("epoch_size", 0))

    @property
    def first_step(self) -> int:
        """Where the current schedule began."""
        return self.step_after(self.position.first_epoch)

    @property
    def is_schedule_done(self) -> bool:
        last_step = self.position.last_step
        return self.step >= last_step if last_step else self.epoch >= self.last_epoch > 0

    @property
    def unit(self) -> str:
        """What people count this run in. It is a key of each row of the history."""
        return "step" if self.position.last_step else "epoch"

    @property
    def place(self) -> str:
        epoch = self.epoch + bool(self.position.sample)  # the one under way
        return f"step {self.step}" if self.position.last_step else f"epoch {epoch}, step {self.step}"

    @property
    def is_milestone(self) -> bool:
        """Whether this is the end of an epoch that --keep_every_epochs keeps."""
        every = self.identity.settings.get("keep_every_epochs")
        return bool(every and self.epoch and not self.position.sample and self.epoch % every == 0)

    @property
    def best(self) -> dict[str, Any]:
        """The first entry of the ranking. It is empty if there is none."""
        return next(iter(self.scores.ranking), {})

    @property
    def has_best_checkpoint(self) -> bool:
        """False if there is no best, or if only its weights came along from another run."""
        return self.best.get("file") == self.identity.weights

    @property
    def has_whole_best(self) -> bool:
        return bool(self.best) and "shards" not in self.best

    @property
    def weight_shards(self) -> dict[str, dict[str, Any]]:
        """With these, the weights file is not the whole model, and so is not published."""
        shards = self.commit.shards.items()
        return {shard: facts for shard, facts in shards if shard.split("/")[2] == "weights"}

    @property
    def warning(self) -> str:
        """Why the result is no plain success, if it is not."""
        where = f"at {self.place}" if self.position.last_step else f"inside epoch {self.epoch + 1}"
        return self.divergence or (f"it ended early, {where}" if self.position.ended_early else "")

    @property
    def divergence(self) -> str:
        row = self.history[-1] if self.history else {}
        deciding = [name for name in row if "loss" in name.lower() or name == self.scores.monitor]
        names = [name for name in deciding if row[name] is None]
        return f"{' and '.join(names)} of {self.unit} {row[self.unit]} is infinite or NaN" if names else ""

    @property
    def settings_in_force(self) -> dict[str, Any]:
        """For people. The run may follow the script's seed in place of the setting."""
        settings = self.identity.settings
        seed = self.position.seeding.get("seed")
        is_followed = "seed" in settings and settings["seed"] == self.position.seeding.get("setting")
        return {**settings, "seed": seed} if is_followed else settings

    def step_after(self, epoch: int) -> int:
        return self.history[epoch - 1]["step"] if epoch else 0

    def shown(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row of the history, for people. A run that counts steps has no epochs to speak of."""
        return {name: value for name, value in row.items() if name != "epoch" or self.unit == "epoch"}

    def latest_metrics(self) -> dict[str, Any]:
        """The row of the latest epoch that had a validation."""
        return next((row for row in reversed(self.history) if self.scores.monitor in row), {})

    def mark_inexact(self, reason: str, advice: str = "", step: int = 0) -> None:
        """Say that the run differs from an unbroken one, since `step` or else since now."""
        reason = f"at step {step or self.step}, {reason}"
        log.warning(f"this run is no longer exact: {reason}. {advice and advice + '. '}Training goes on.")
        self.exactness.note_inexact(reason)

    def with_history(
        self, history: list[Any], times: list[float], curve: list[Any], starts: list[Any]
    ) -> Record:
        """A copy with the lists that lie beside a manifest."""
        copied = self._copy()
        scores = replace(copied.scores, history=history, times=times, curve=curve, _lines=[])
        return replace(copied, scores=scores, identity=replace(copied.identity, starts=starts))

    def frozen(self) -> Record:
        """A copy for a checkpoint, which later steps do not change.

        The ranking's entries stay shared, so that this record learns where they were stored.
        """
        scores = self.scores
        del scores.ranking[self.identity.settings["keep_best"] :]
        scores = replace(
            scores,
            sums=copy.deepcopy(scores.sums),
            milestones=copy.deepcopy(scores.milestones),
            history=list(scores.history),
            times=list(scores.times),
            curve=list(scores.curve),
            ranking=list(scores.ranking),
            _lines=list(scores.history_lines()),
        )
        position = replace(self.position, seeding=dict(self.position.seeding))
        return replace(self._copy(), scores=scores, position=position)

    def last_copy(self, name: str) -> str:
        """Where the last weights are published, relative to the output folder."""
        suffix = Path(self.identity.weights).suffix  # a folder has none
        return name + ("/last" if self.identity.is_last_inside or not suffix else "") + suffix

    def result(self) -> dict[str, Any]:
        """The content of result.json."""
        row, exactness = self.history[-1] if self.history else {}, self.exactness
        result = {
            "status": "finished" if self.finished else "stopped",
            "epoch": self.epoch,
            "step": self.step,
            "metrics": {name: value for name, value in row.items() if name not in ("epoch", "step")},
            "best": self.best.get("row", {}),
        }
        if "trainer.max_steps" in self.identity.settings and "epoch_size" not in self.identity.settings:
            result["evaluations"] = result.pop("epoch")  # under Hugging Face's Trainer
        if self.commit.generation:  # a result from format 1 stays as it was published
            result["exact"] = not exactness.inexact
            if self.warning:
                result["warning"] = self.warning
        if self.scores.skipped_steps:
            result["skipped_steps"] = self.scores.skipped_steps
        if exactness.resumes:
            result["resumes"] = exactness.resumes
        if exactness.inexact:
            result["inexact_reason"] = exactness.inexact
        return result

    def _copy(self) -> Record:
        return Record(*map(copy.copy, vars(self).values()))


def _filled(kind: type[T], stored: Mapping[str, Any]) -> T:
    """A key that it does not know is ignored, and a missing one gets its default."""
    names = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: stored[name] for name in names if name in stored})
