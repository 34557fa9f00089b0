"""Read text regions from ICDAR files and from PaddleOCR or mindocr label files."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from shapely.geometry import Polygon

from common import files
from common.errors import UserError
from common.report import log
from common.tasks.scan import Scan
from tasks.names import is_true

# Transcripts of regions that are neither trained on nor scored. The last two are ### and # after a WORD_PREFIX.
UNREADABLE = ("###", "*", "#######", "#####")
WORD_PREFIX = "####"  # begins each transcript in the scoring files of Total-Text and CTW1500
COORDINATE = re.compile(r"\s*[-+]?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?\s*", re.ASCII)
FIRST_SEPARATOR = re.compile(r"[^,;\t]*([;\t])(?!\s*,)")
THOUSANDS_POINT = re.compile(r'\d\.\d{3}"?;')  # where semicolons separate, 1.376 may mean 1376
GROUPED_DIGITS = re.compile(r"\d{1,3}(,\d{3}){1,2}")
MAX_COORDINATE = 100_000
LEAST_CORNERS, MAX_POINTS = 3, 1000
LIMIT_MB, PADDLE_LIMIT_MB = 16, 1024
CTW_NUMBERS = 32
LEAST_CORNER_SINE = 0.7  # a box has corners of 45 to 135 degrees


class Region(NamedTuple):
    points: np.ndarray  # n x 2, as x and y
    text: str = ""

    @property
    def is_ignored(self) -> bool:
        return self.text in UNREADABLE


def read_icdar(path: Path, encoding: str = "") -> list[Region]:
    return parse_icdar(path, files.read_text(path, LIMIT_MB, encoding), Scan())


def parse_icdar(path: Path, text: str, scan: Scan) -> list[Region]:
    """Rows of x1,y1,...,xn,yn,transcript. A transcript may hold commas and digits."""
    rows = [(where, _fields(line)) for where, line in lines_of(path, text)]
    if len(rows) > 1 and all(len(fields) > 9 and not fields[-1] for _, fields in rows):
        rows = [(where, fields[:-1]) for where, fields in rows]  # a spreadsheet's empty last column
    numbers = [_leading_numbers(fields) for _, fields in rows]
    has_transcripts = any(len(fields) % 2 or count < len(fields) for (_, fields), count in zip(rows, numbers))
    counts = [_count_coordinates(fields, count, has_transcripts) for (_, fields), count in zip(rows, numbers)]
    longer = [fields for (_, fields), count in zip(rows, counts) if count > 8]
    if 8 in counts and has_transcripts and all(map(_may_be_four_corners, longer)):
        counts = [_corners_or_text(*row, count, scan) for row, count in zip(rows, counts)]
    regions = []
    for (where, fields), count in zip(rows, counts):
        if ",".join(fields[count:]).strip() == WORD_PREFIX:
            scan.doubt(
                f"{where} has only {WORD_PREFIX}: write ### if the word is unreadable, or else the word."
            )
        regions.append(Region(_leading_points(fields, count, where), _transcript(fields[count:])))
        if _is_box_with_offsets(regions[-1].points):
            scan.doubt(
                f"{where} has a box and 14 offsets, as in CTW1500: add the box's first two numbers to each "
                "offset, and write only those corners, as x1,y1,x2,y2 and so on."
            )
    return regions


def read_detections(path: Path, encoding: str = "") -> list[np.ndarray]:
    """Rows of x1,y1,...,xn,yn. A confidence or a transcript may follow, and is not used."""
    polygons = []
    for where, line in lines_of(path, files.read_text(path, LIMIT_MB, encoding)):
        fields = _fields(line)
        count = _leading_numbers(fields)
        has_confidence = count > 8 or (count == 7 and 0 <= float(fields[6]) <= 1)
        polygons.append(_leading_points(fields, count - count % 2 if has_confidence else count, where))
    return polygons


def is_paddle(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.search(rb'\.\w{3,4}"?\s+"?\[\s*[{\]]', file.read(4096).replace(b"\0", b"")))


def parse_paddle_row(where: str, line: str) -> tuple[str, list[Region]]:
    """An image's path, a tab, and a JSON list. Words marked "difficult" are legible, and PaddleOCR trains on them."""
    name, *rest = re.split(r"\t|(?:(?<=\.\w{3})|(?<=\.\w{4})) +(?=\[)", line, maxsplit=1)
    try:
        is_quoted = rest[0].startswith('"')  # by a spreadsheet
        items = json.loads(rest[0][1:-1].replace('""', '"') if is_quoted else rest[0])
        if not isinstance(items, list) or any(len(point) != 2 for item in items for point in item["points"]):
            raise ValueError
        regions = [
            Region(
                to_points([str(value) for point in item["points"] for value in point], where),
                UNREADABLE[0] if is_true(item.get("illegibility")) else str(item["transcription"]),
            )
            for item in items
        ]
    except (ValueError, IndexError, KeyError, TypeError, RecursionError):
        raise UserError(
            f'{where} is malformed: write an image, a tab, and a JSON list of {{"transcription", "points"}}.'
        ) from None
    return name.strip(' "').replace("\\", "/"), regions


def to_rows(polygons: list[np.ndarray]) -> str:
    return "".join(",".join(map(str, polygon.round().astype(int).ravel())) + "\n" for polygon in polygons)


def lines_of(path: Path, text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip("\ufeff\x1a \t")
        if line.strip(',;" \t'):  # a spreadsheet writes an empty row as its separators
            yield f"{path}, line {number}", line


def to_points(fields: list[str], where: str) -> np.ndarray:
    if len(fields) % 2 or not 2 * LEAST_CORNERS <= len(fields) <= 2 * MAX_POINTS:
        raise UserError(
            f"{where} has {len(fields)} coordinates: write x,y for each of {LEAST_CORNERS} to {MAX_POINTS} corners."
        )
    try:
        values = [float(field) for field in fields]
    except ValueError:
        raise UserError(f"{where} has a coordinate that is no number: give them in pixels.") from None
    if not all(abs(value) <= MAX_COORDINATE for value in values):
        raise UserError(
            f"{where} has a coordinate that is no number up to {MAX_COORDINATE:,}: give them in pixels."
        )
    return np.array(values, np.float32).reshape(-1, 2)


def _fields(line: str) -> list[str]:
    """A spreadsheet may separate the numbers by semicolons or tabs, and may quote them."""
    match = FIRST_SEPARATOR.match(line)
    separator = match[1] if match and not THOUSANDS_POINT.search(line) else ","
    if line.startswith('"'):
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=separator))
    return line.split(separator)


def _leading_points(fields: list[str], count: int, where: str) -> np.ndarray:
    if count < len(fields) and (count < 2 * LEAST_CORNERS or count % 2):
        raise UserError(
            f"{where} has {count} coordinates before {fields[count][:30]!r}: "
            "begin each line with x,y for three corners or more, with commas between the numbers."
        )
    return to_points(fields[:count], where)


def _transcript(fields: list[str]) -> str:
    """The mark of unreadable text may be quoted or padded, or may follow a language, as in MLT's Latin,###."""
    filled = [text for field in fields if (text := field.strip('" \t'))]
    if filled[-1:] == [UNREADABLE[0]] or (len(filled) == 1 and filled[0] in UNREADABLE):
        return filled[-1]
    return ",".join(fields).strip().removeprefix(WORD_PREFIX)


def _leading_numbers(fields: list[str]) -> int:
    return next((index for index, field in enumerate(fields) if not COORDINATE.fullmatch(field)), len(fields))


def _count_coordinates(fields: list[str], numbers: int, has_transcripts: bool) -> int:
    """By the row alone, which begins with this many numbers."""
    if GROUPED_DIGITS.fullmatch(",".join(fields[8:])):  # such as 100,000 after a quadrilateral
        return min(numbers, 8)
    if numbers == len(fields) and has_transcripts:  # the transcript is a number
        return (numbers - 1) // 2 * 2 if numbers != 8 else 7
    return 8 if numbers == 9 else numbers  # the transcript may begin with a number and a comma


def _corners_or_text(where: str, fields: list[str], count: int, scan: Scan) -> int:
    """How many numbers are coordinates, in a row that begins with a box, among rows that have four corners."""
    if count <= 8 or fields[count].lstrip().startswith(WORD_PREFIX):
        return count
    points = np.array(fields[: count - count % 2], np.float64).reshape(-1, 2)
    whole, box, rest = Polygon(points), Polygon(points[:4]), ",".join(fields[8:]).strip()
    is_quoted = fields[count].lstrip().startswith('"')
    if count % 2 or (not is_quoted and (not whole.is_valid or whole.equals(box))):
        log.info(f"{where}: reading {rest!r} as text, and not as more corners.")
        return 8
    if len(points) == 5 and not is_quoted:
        text = ",".join(fields[count:]).strip()
        scan.doubt(
            f"{where} may have four corners or five: put its transcript in quotes, as "
            f'"{rest}" or as {",".join(fields[8:count])},"{text}".'
        )
        return 8
    return count


def _is_box_with_offsets(points: np.ndarray) -> bool:
    """Whether the first two points are a box that the others fill, if they are counted from its corner."""
    if points.size != CTW_NUMBERS:
        return False
    box_size, offsets = points[1] - points[0], points[2:]
    return bool(np.allclose([offsets.min(0), offsets.max(0)], [(0, 0), box_size], atol=1))


def _may_be_four_corners(fields: list[str]) -> bool:
    """The first four points of a longer polygon run along one side, so they make no box."""
    corners = np.array(fields[:8], np.float64).reshape(4, 2)
    if _transcript(fields[8:]) in UNREADABLE or np.abs(corners).max() > MAX_COORDINATE:
        return False
    sides = np.roll(corners, -1, 0) - corners
    following = np.roll(sides, -1, 0)
    lengths = np.linalg.norm(sides, axis=1) * np.linalg.norm(following, axis=1)
    sines = (sides[:, 0] * following[:, 1] - sides[:, 1] * following[:, 0]) / np.maximum(lengths, 1e-9)
    return bool((sines > LEAST_CORNER_SINE).all() or (sines < -LEAST_CORNER_SINE).all())
