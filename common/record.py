"""What a checkpoint says about its run: the command, the position and the results so far."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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

    def flags(self) -> dict[str, Any]:
        return {**self.settings, "ckpt_load_name": self.load_name, "overwrite": self.overwrite}


@dataclass
class Record:
    command: Command
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    sequence: int = 0
    replaces: list[str] = field(default_factory=list)  # ids of the runs that this one overwrote
    damaged: list[str] = field(default_factory=list)  # checkpoints that must not count as kept

    settings: dict[str, Any] = field(default_factory=dict)  # what a later command inherits
    inherited: dict[str, Any] = field(default_factory=dict)  # what this command inherited
    weights: str = ""  # the file of a checkpoint that holds the model alone
    best_copy: str = ""  # the name under which the best weights are published
    is_last_inside: bool = False  # someone else's file is where the last weights would go

    finished: bool = False
    first_epoch: int = 0  # where the current schedule began
    epoch: int = 0
    step: int = 0
    sample: int = 0  # how far this epoch's order has been used
    samples_per_step: int = 0  # over all ranks
    sums: dict[str, list[float]] = field(default_factory=dict)  # this epoch's [total, count]

    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl
    times: list[float] = field(default_factory=list)  # when each row was made, for TensorBoard
    # Best first: {"checkpoint", "file", "score", "row"}. A higher score is better.
    ranking: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Record:
        return cls(**{**stored, "command": Command(**stored["command"])})

    @property
    def last_epoch(self) -> int:
        return self.first_epoch + int(self.settings["epoch_size"])

    def last_copy(self, name: str) -> str:
        """Where the last weights are published, relative to the output folder."""
        return name + ("/last" if self.is_last_inside else "") + Path(self.weights).suffix

    def result(self) -> dict[str, Any]:
        """The content of result.json."""
        row = self.history[-1] if self.history else {}
        return {
            "status": "finished" if self.finished else "stopped",
            "epoch": self.epoch,
            "step": self.step,
            "metrics": {name: value for name, value in row.items() if name not in ("epoch", "step")},
            "best": self.ranking[0]["row"] if self.ranking else {},
        }
