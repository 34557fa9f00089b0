"""Tables, sizes and times for a terminal."""

from __future__ import annotations

import time
import unicodedata
from collections.abc import Sequence

from common.report import printable

SECONDS_IN = {"days": 86400, "hours": 3600, "minutes": 60}


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    for row in cells:
        padded = [cell + " " * (width - _width(cell)) for cell, width in zip(row, widths)]
        print(indent + "  ".join(padded).rstrip())


def size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else "unknown"


def ago(seconds: float) -> str:
    if not seconds:
        return "unknown"
    age = max(time.time() - seconds, 0)
    unit = next((unit for unit, length in SECONDS_IN.items() if age >= 2 * length), "seconds")
    if age < 2:
        return "just now"
    return f"{age / SECONDS_IN.get(unit, 1):.0f} {unit} ago"


def _width(text: str) -> int:
    """A Chinese character takes two columns."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
