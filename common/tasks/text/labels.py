"""Read text regions from ICDAR files and from PaddleOCR or mindocr label files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import files
from common.errors import UserError

UNREADABLE = ("###", "*")  # transcripts of regions that are neither trained on nor scored
COORDINATE = re.compile(r"\s*[-+]?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?\s*", re.ASCII)
GROUPED_DIGITS = re.compile(r"\d{1,3}(,\d{3}){1,2}")
MAX_COORDINATE = 100_000
MAX_POINTS = 1000


class Region(NamedTuple):
    points: np.ndarray  # n x 2, as x and y
    text: str = ""

    @property
    def is_ignored(self) -> bool:
        return self.text in UNREADABLE


def read_icdar(path: Path) -> list[Region]:
    """Rows of x1,y1,...,xn,yn,transcript. A transcript may hold commas and digits."""
    rows = [(where, line.split(",")) for where, line in _lines(path, limit_mb=16)]
    has_transcripts = any(len(fields) % 2 or _leading_numbers(fields) < len(fields) for _, fields in rows)
    regions = []
    for where, fields in rows:
        count = _leading_numbers(fields)
        if GROUPED_DIGITS.fullmatch(",".join(fields[8:])):  # such as 100,000 after a quadrilateral
            count = min(count, 8)
        elif count == len(fields) and has_transcripts:
            count = (count - 1) // 2 * 2 if count != 8 else 7  # the transcript is a number
        elif count == 9:
            count = 8  # the transcript begins with a number and a comma
        regions.append(Region(_points(fields[:count], where), ",".join(fields[count:]).strip()))
    return regions


def read_detections(path: Path) -> list[np.ndarray]:
    """Rows of x1,y1,...,xn,yn. A confidence or a transcript may follow, and is not used."""
    polygons = []
    for where, line in _lines(path, limit_mb=16):
        fields = line.split(",")
        count = _leading_numbers(fields)
        polygons.append(_points(fields[: count - count % 2 if count > 8 else count], where))
    return polygons


def is_paddle(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.search(rb"\.\w{3,4}\s+\[\s*[{\]]", file.read(4096).replace(b"\0", b"")))


def read_paddle(path: Path) -> Iterator[tuple[str, str, list[Region]]]:
    """Rows of an image's path, a tab, and a JSON list. Yields each row's place, path and regions."""
    for where, line in _lines(path, limit_mb=1024):
        name, *rest = re.split(r"\t|(?<=\.\w{3}) +(?=\[)", line, maxsplit=1)
        try:
            is_quoted = rest[0].startswith('"')  # by a spreadsheet
            items = json.loads(rest[0][1:-1].replace('""', '"') if is_quoted else rest[0])
            if not isinstance(items, list) or any(
                len(point) != 2 for item in items for point in item["points"]
            ):
                raise ValueError
            regions = [
                Region(
                    _points([str(value) for point in item["points"] for value in point], where),
                    UNREADABLE[0] if item.get("difficult") else str(item["transcription"]),
                )
                for item in items
            ]
        except (ValueError, IndexError, KeyError, TypeError, RecursionError):
            raise UserError(
                f'{where} is malformed: write an image, a tab, and a JSON list of {{"transcription", "points"}}.'
            ) from None
        yield where, name.strip(' "').replace("\\", "/"), regions


def to_rows(polygons: list[np.ndarray]) -> str:
    return "".join(",".join(map(str, polygon.round().astype(int).ravel())) + "\n" for polygon in polygons)


def _lines(path: Path, limit_mb: int) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(files.read_text(path, limit_mb).split("\n"), 1):
        if line := line.strip("\ufeff\x1a \t"):
            yield f"{path}, line {number}", line


def _leading_numbers(fields: list[str]) -> int:
    return next((index for index, field in enumerate(fields) if not COORDINATE.fullmatch(field)), len(fields))


def _points(fields: list[str], where: str) -> np.ndarray:
    if len(fields) % 2 or not 8 <= len(fields) <= 2 * MAX_POINTS:
        raise UserError(
            f"{where} has {len(fields)} coordinates: write x,y for each of 4 to {MAX_POINTS} corners."
        )
    points = np.array([float(field) for field in fields]).reshape(-1, 2)
    if not (np.abs(points) <= MAX_COORDINATE).all():
        raise UserError(f"{where} has a coordinate beyond {MAX_COORDINATE:,}: give them in pixels.")
    return points.astype(np.float32)
