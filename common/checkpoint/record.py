"""What a checkpoint says about its run: the command, the position and the results so far."""

from __future__ import annotations

import copy
import json
import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common import files
from common.redaction import without_secrets

DATA_VARIES = "varies"  # in place of what identifies data that the script changes itself


@dataclass
class Command:
    """What makes two starts the same command."""

    script: str
    script_digest: str
    settings: dict[str, Any]  # those that shape the result
    load_name: str
    overwrite: bool
    pretrained: str = ""  # the digest of the weights that the run began from
    data: str = ""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    resume_from: str = ""
    code: dict[str, str] = field(default_factory=dict)  # the digest of each module, by its relative path

    def start_flags(self) -> dict[str, Any]:
        """The flags that say where the command begins."""
        return {
            "ckpt_load_name": self.load_name,
            "overwrite": self.overwrite,
            "resume_from": self.resume_from,
        }

    def flags(self) -> dict[str, Any]:
        return {**self.settings, **self.start_flags()}

    def summary(self) -> dict[str, Any]:
        """The command in a form that is short enough for a status file."""
        data = files.digest(ascii(self.data).encode())
        model = files.digest(ascii(sorted(self.shapes.items())).encode())
        summary = {**self.flags(), "the data": data[:12], "the model": model[:12]}
        return {**summary, "pretrained": self.pretrained[:12]} if self.pretrained else summary


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The values that differ, in words. One that only one side has is no change, so settings can be added."""
    shared = [name for name in now if name in then]
    return [
        f"{name} was {then[name]!r} and is now {now[name]!r}" for name in shared if then[name] != now[name]
    ]


@dataclass
class Record:
    command: Command
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    sequence: int = 0
    replaces: list[str] = field(default_factory=list)  # ids of the runs that this one overwrote
    damaged: list[str] = field(default_factory=list)  # checkpoints that must not count as kept

    settings: dict[str, Any] = field(default_factory=dict)  # what a later command inherits
    inherited: dict[str, Any] = field(default_factory=dict)  # what this command inherited
    weights: str = ""  # the file or the folder of a checkpoint that holds the model alone
    weights_endings: list[str] = field(default_factory=lambda: [""])  # of that folder's files
    best_copy: str = ""  # the name under which the best weights are published
    is_last_inside: bool = False  # someone else's file is where the last weights would go

    finished: bool = False
    first_epoch: int = 0  # where the current schedule began
    # Where that schedule ends, if it counts steps. An "epoch" is then the steps up to an evaluation.
    last_step: int = 0
    epoch: int = 0
    step: int = 0
    sample: int = 0  # how far this epoch's order has been used
    skipped_samples: int = 0  # in rows of this epoch for which the loop took no step; `sample` lacks them
    samples_per_step: int = 0  # over all ranks
    sums: dict[str, list[float]] = field(default_factory=dict)  # this epoch's [total, count]

    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl
    times: list[float] = field(default_factory=list)  # when each row was made, for TensorBoard
    # Best first: {"checkpoint", "file", "size", "sha256", "score", "row"}. A higher score is better.
    ranking: list[dict[str, Any]] = field(default_factory=list)

    retired: list[str] = field(default_factory=list)  # checkpoints that were the best before an edit

    generation: int = 0  # of the job that wrote the checkpoint; 0 in format 1
    version: str = ""  # of the package that wrote the checkpoint; empty before 0.2.0
    saved_at: float = 0.0
    replaced_files: dict[str, list[str]] = field(default_factory=dict)  # an overwritten run's: key, stamps
    samples: int = 0  # in the latest epoch's data
    samples_vary: bool = False  # the script itself changes that number between epochs
    data_seen: str = ""  # identifies the data that the loop was given, if the script did not
    data_sketch: list[str] | None = None  # digests of some of the data's files
    loader: dict[str, Any] = field(default_factory=dict)  # the position in what `run.iterate` reads
    seeds_generators: bool = False  # those that the data holds; earlier releases did not
    seeding: dict[str, Any] = field(default_factory=dict)  # what `Seeds` knows of the script
    environment: dict[str, Any] = field(default_factory=dict)
    inexact: str = ""  # the first known reason why the run differs from an unbroken one
    resumes: dict[str, int] = field(default_factory=dict)  # how many were "checked", and "unchecked"
    digests: dict[str, str] = field(default_factory=dict)  # of each part of the state
    left_out: list[str] = field(default_factory=list)  # known reasons why a resume from here will differ
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)  # the size and checksum of each
    weights_differ_by_rank: bool = False  # and are no shards, so other ranks cannot take them over
    running_means: dict[str, str] | None = None  # metric: the step value whose mean it has always been
    is_after_last_step: bool = False  # only the epoch's evaluation is left
    monitor: str = ""  # the metric that ranks the epochs
    higher_is_better: bool | None = None  # of that metric; None while it is unknown
    ended_early: bool = False  # the script left its loop in the middle of an epoch
    skipped_steps: int = 0  # by a loss scale, since their gradients overflowed
    skipped_in_a_row: int = 0  # since the last one that changed the weights
    rollbacks: list[str] = field(default_factory=list)  # each checkpoint that the run has gone back to
    milestones: list[list[int]] = field(default_factory=list)  # the kept epochs, as [first, last, every]
    rows_digest: str = ""  # of the history, so that a later checkpoint's can stand in for it
    curve: list[dict[str, Any]] = field(default_factory=list)  # some steps' losses and learning rate
    starts: list[dict[str, Any]] = field(default_factory=list)  # the jobs that have trained the run

    _lines: list[str] = field(default_factory=list, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Earlier releases stored keys among the settings.
        self.settings, self.inherited = without_secrets(self.settings), without_secrets(self.inherited)
        self.command.settings = without_secrets(self.command.settings)

    @property
    def last_epoch(self) -> int:
        return self.first_epoch + int(self.settings["epoch_size"])

    @property
    def first_step(self) -> int:
        """Where the current schedule began."""
        return self.step_after(self.first_epoch)

    @property
    def is_schedule_done(self) -> bool:
        return self.step >= self.last_step if self.last_step else self.epoch >= self.last_epoch

    @property
    def unit(self) -> str:
        """What people count this run in. It is a key of each row of the history."""
        return "step" if self.last_step else "epoch"

    @property
    def place(self) -> str:
        epoch = self.epoch + bool(self.sample)  # the one under way
        return f"step {self.step}" if self.last_step else f"epoch {epoch}, step {self.step}"

    @property
    def is_milestone(self) -> bool:
        """Whether this is the end of an epoch that --keep_every_epochs keeps."""
        every = self.settings.get("keep_every_epochs")
        return bool(every and self.epoch and not self.sample and self.epoch % every == 0)

    @property
    def has_best_checkpoint(self) -> bool:
        """False if there is no best, or if only its weights came along from another run."""
        return bool(self.ranking) and self.ranking[0]["file"] == self.weights

    @property
    def weight_shards(self) -> dict[str, dict[str, Any]]:
        """With these, the weights file is not the whole model, and so is not published."""
        return {shard: facts for shard, facts in self.shards.items() if shard.split("/")[2] == "weights"}

    @property
    def has_whole_best(self) -> bool:
        return bool(self.ranking) and "shards" not in self.ranking[0]

    @property
    def warning(self) -> str:
        """Why the result is no plain success, if it is not."""
        where = f"at {self.place}" if self.last_step else f"inside epoch {self.epoch + 1}"
        return self.divergence or (f"it ended early, {where}" if self.ended_early else "")

    @property
    def divergence(self) -> str:
        row = self.history[-1] if self.history else {}
        deciding = [name for name in row if "loss" in name.lower() or name == self.monitor]
        names = [name for name in deciding if row[name] is None]
        return f"{' and '.join(names)} of {self.unit} {row[self.unit]} is infinite or NaN" if names else ""

    def step_after(self, epoch: int) -> int:
        return self.history[epoch - 1]["step"] if epoch else 0

    def shown(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row of the history, for people. A run that counts steps has no epochs to speak of."""
        return {name: value for name, value in row.items() if name != "epoch" or not self.last_step}

    def latest_metrics(self) -> dict[str, Any]:
        """The row of the latest epoch that had a validation."""
        return next((row for row in reversed(self.history) if self.monitor in row), {})

    def history_lines(self) -> list[str]:
        """Each row of the history as JSON. A row is converted once, so long runs save quickly."""
        self._lines += map(json.dumps, self.history[len(self._lines) :])
        return self._lines

    def digest_of_rows(self, epochs: int) -> str:
        return files.digest("\n".join(self.history_lines()[:epochs]).encode())

    def add_epoch(self, values: Mapping[str, float]) -> None:
        self.epoch += 1
        row: dict[str, Any] = {"epoch": self.epoch, "step": self.step}
        for name, value in values.items():
            row[f"logged_{name}" if name in ("epoch", "step") else name] = (
                value if math.isfinite(value) else None
            )
        self.history.append(row)
        self.times.append(time.time())
        every = self.settings.get("keep_every_epochs")
        if every and self.epoch % every == 0:
            if self.milestones and self.milestones[-1][1:] == [self.epoch - every, every]:
                self.milestones[-1][1] = self.epoch
            else:
                self.milestones.append([self.epoch, self.epoch, every])

    def rank_epoch(self, score: float) -> None:
        """Enter the epoch that just ended among the best. Its checkpoint is named when it is committed."""
        self.ranking.append({"checkpoint": "", "file": self.weights, "score": score, "row": self.history[-1]})
        self.ranking.sort(key=lambda entry: -entry["score"])
        del self.ranking[self.settings["keep_best"] :]

    def outdate_ranking(self) -> None:
        """The scores so far may mean something else. The best stays published until a new epoch is ranked."""
        self.ranking = [{**entry, "is_outdated": True} for entry in self.ranking]

    def retire_outdated(self) -> None:
        outdated = [entry for entry in self.ranking if entry.get("is_outdated")]
        self.retired = [*self.retired, *filter(None, (entry["checkpoint"] for entry in outdated[:1]))]
        self.ranking = [entry for entry in self.ranking if entry not in outdated]

    def frozen(self) -> Record:
        """A copy for a checkpoint, which later steps do not change.

        The ranking's entries stay shared, so that this record learns where they were stored.
        """
        del self.ranking[self.settings["keep_best"] :]
        return replace(
            self,
            sums=copy.deepcopy(self.sums),
            seeding=dict(self.seeding),
            milestones=copy.deepcopy(self.milestones),
            history=list(self.history),
            times=list(self.times),
            curve=list(self.curve),
            ranking=list(self.ranking),
            _lines=list(self.history_lines()),
        )

    def last_copy(self, name: str) -> str:
        """Where the last weights are published, relative to the output folder."""
        suffix = Path(self.weights).suffix  # a folder has none
        return name + ("/last" if self.is_last_inside or not suffix else "") + suffix

    def result(self) -> dict[str, Any]:
        """The content of result.json."""
        row = self.history[-1] if self.history else {}
        result = {
            "status": "finished" if self.finished else "stopped",
            "epoch": self.epoch,
            "step": self.step,
            "metrics": {name: value for name, value in row.items() if name not in ("epoch", "step")},
            "best": self.ranking[0]["row"] if self.ranking else {},
        }
        if self.generation:  # a result from format 1 stays as it was published
            result["exact"] = not self.inexact
            if self.warning:
                result["warning"] = self.warning
        if self.skipped_steps:
            result["skipped_steps"] = self.skipped_steps
        if self.resumes:
            result["resumes"] = self.resumes
        if self.inexact:
            result["inexact_reason"] = self.inexact
        return result
