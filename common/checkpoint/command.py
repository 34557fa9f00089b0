"""What makes two starts the same command, and the values in which two of them differ."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from common import files


@dataclass
class Command:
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


class Change(NamedTuple):
    name: str
    then: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.name} was {self.then!r} and is now {self.now!r}"


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """A value that only one side has is no change, so settings can be added."""
    return [Change(name, then[name], now[name]) for name in now if name in then and then[name] != now[name]]


def in_words(found: Iterable[object]) -> str:
    return "; ".join(map(str, found))
