"""The parts of a record. Only a part's owner assigns its fields: all others read them, or call its methods.

The names of the fields are the stored keys. docs/internals/checkpoint-format.md describes them.
"""

from __future__ import annotations

import json
import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from common import files
from common.checkpoint.command import Command


@dataclass
class Identity:
    """Which run this is, and what it has replaced. run/start owns it."""

    command: Command
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    settings: dict[str, Any] = field(default_factory=dict)  # what a later command inherits
    inherited: dict[str, Any] = field(default_factory=dict)  # what this command inherited
    starts: list[dict[str, Any]] = field(default_factory=list)  # the jobs that have trained the run

    weights: str = ""  # the file or the folder of a checkpoint that holds the model alone
    best_copy: str = ""  # the name under which the best weights are published
    is_last_inside: bool = False  # someone else's file is where the last weights would go

    replaces: list[str] = field(default_factory=list)  # ids of the runs that this one overwrote
    replaced_files: dict[str, list[str]] = field(default_factory=dict)  # an overwritten run's: key, stamps
    damaged: list[str] = field(default_factory=list)  # checkpoints that must not count as kept
    rollbacks: list[str] = field(default_factory=list)  # each checkpoint that the run has gone back to

    def note_code(self, code: dict[str, str]) -> None:
        """A script may import its modules late."""
        self.command = replace(self.command, code=code)

    def note_epochs(self, total: int) -> None:
        """A trainer may know them only as it trains."""
        self.settings["epoch_size"] = total


@dataclass
class Position:
    """Where the run stands in its schedule and its data, and the seeds that make that data. run/data owns it."""

    epoch: int = 0
    step: int = 0
    first_epoch: int = 0  # where the current schedule began
    # Where that schedule ends, if it counts steps. An "epoch" is then the steps up to an evaluation.
    last_step: int = 0
    finished: bool = False
    ended_early: bool = False  # the script left its loop in the middle of an epoch

    # These count samples, over all ranks. A batch of unknown size counts as one sample on each rank.
    sample: int = 0  # how far this epoch has got
    skipped_samples: int = 0  # in rows of this epoch for which the loop took no step; `sample` lacks them
    samples_per_step: int = 0
    samples_per_batch: int = 1  # under run.iterate, for which a manifest has `sample` in batches
    is_after_last_step: bool = False  # only the epoch's evaluation is left

    loader: dict[str, Any] = field(default_factory=dict)  # the position in what `run.iterate` reads
    seeding: dict[str, Any] = field(default_factory=dict)  # what `Seeds` knows of the script
    seeds_generators: bool = False  # those that the data holds; earlier releases did not

    @property
    def is_at_start(self) -> bool:
        """Of the current schedule."""
        return self.epoch == self.first_epoch and not self.sample

    def end_at(self, step: int) -> None:
        self.last_step = step

    def finish(self, is_early: bool = False) -> None:
        self.finished, self.ended_early = True, is_early

    def extend(self) -> None:
        """The same schedule has a later end."""
        self.finished = False

    def reopen(self) -> None:
        """A run that has reached its end gets a new schedule. The script gives its total of steps again."""
        if self.finished and not self.ended_early:
            self.first_epoch, self.samples_per_step = self.epoch, 0
        self.finished = self.ended_early = False
        self.last_step = 0


@dataclass
class Scores:
    """What the script has reported, and the ranking of the epochs. run/progress owns it."""

    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl
    times: list[float] = field(default_factory=list)  # when each row was made, for TensorBoard
    curve: list[dict[str, Any]] = field(default_factory=list)  # some steps' losses and learning rate
    sums: dict[str, list[float]] = field(default_factory=dict)  # this epoch's [total, count]
    skipped_steps: int = 0  # by a loss scale, since their gradients overflowed
    skipped_in_a_row: int = 0  # since the last one that changed the weights

    monitor: str = ""  # the metric that ranks the epochs
    higher_is_better: bool | None = None  # of that metric; None while it is unknown
    # Best first: {"checkpoint", "file", "size", "sha256", "score", "row"}. A higher score is better.
    ranking: list[dict[str, Any]] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)  # checkpoints that were the best before an edit
    milestones: list[list[int]] = field(default_factory=list)  # the kept epochs, as [first, last, every]

    _lines: list[str] = field(default_factory=list, repr=False, compare=False)

    def add_epoch(self, step: int, values: Mapping[str, float], keep_every: int) -> None:
        epoch = len(self.history) + 1
        row: dict[str, Any] = {"epoch": epoch, "step": step}
        for name, value in values.items():
            key = f"logged_{name}" if name in ("epoch", "step") else name
            row[key] = value if math.isfinite(value) else None
        self.history.append(row)
        self.times.append(time.time())
        self.sums = {}
        if keep_every and epoch % keep_every == 0:
            if self.milestones and self.milestones[-1][1:] == [epoch - keep_every, keep_every]:
                self.milestones[-1][1] = epoch
            else:
                self.milestones.append([epoch, epoch, keep_every])

    def rank_epoch(self, score: float, file: str) -> None:
        """Enter the epoch that just ended among the best. Its checkpoint is named when it is committed."""
        self.ranking.append({"checkpoint": "", "file": file, "score": score, "row": self.history[-1]})
        self.ranking.sort(key=lambda entry: -entry["score"])

    def begin_new_ranking(self, keeps_best: bool) -> None:
        """The scores so far may mean something else. The best may stay published until a new epoch is ranked."""
        self.ranking = [{**entry, "is_outdated": True} for entry in self.ranking if keeps_best]

    def stand_alone(self, best_file: str) -> None:
        """A fork has none of its source's checkpoints. Its first one carries the best weights, if any."""
        self.milestones, self.retired = [], []
        self.ranking = [{**entry, "checkpoint": "", "file": best_file} for entry in self.ranking[:1]]

    def history_lines(self) -> list[str]:
        """Each row of the history as JSON. A row is converted once, so long runs save quickly."""
        self._lines += map(json.dumps, self.history[len(self._lines) :])
        return self._lines

    def digest_of_rows(self, epochs: int) -> str:
        return files.digest("\n".join(self.history_lines()[:epochs]).encode())


@dataclass
class Exactness:
    """Whether the run equals an unbroken one, and what a restart compares to tell. run/check owns it."""

    inexact: str = ""  # the first known reason why the run differs from an unbroken one
    left_out: list[str] = field(default_factory=list)  # known reasons why a resume from here will differ
    resumes: dict[str, int] = field(default_factory=dict)  # how many were "checked", and "unchecked"
    environment: dict[str, Any] = field(default_factory=dict)
    running_means: dict[str, str] | None = None  # metric: the step value whose mean it has always been

    samples: int = 0  # in the latest epoch's data
    samples_vary: bool = False  # the script itself changes that number between epochs
    data_seen: str = ""  # identifies the data that the loop was given, if the script did not
    data_sketch: list[str] | None = None  # digests of some of the data's files

    def note_inexact(self, reason: str) -> None:
        self.inexact = self.inexact or reason


@dataclass
class Commit:
    """The facts of one checkpoint. run/saving and the manager, which write it, own them."""

    generation: int = 0  # of the job that wrote it; 0 in format 1
    sequence: int = 0
    version: str = ""  # of the package that wrote it; empty before 0.2.0
    saved_at: float = 0.0

    digests: dict[str, str] = field(default_factory=dict)  # of each part of the state
    rows_digest: str = ""  # of the history, so that a later checkpoint's can stand in for it
    weights_endings: list[str] = field(default_factory=lambda: [""])  # of the files of a folder of weights
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)  # the size and checksum of each
    weights_differ_by_rank: bool = False  # and are no shards, so other ranks cannot take them over
