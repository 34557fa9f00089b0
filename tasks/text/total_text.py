"""Total-Text's polygons, from its text files or its MATLAB files."""

from __future__ import annotations

import re
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from common import files
from common.errors import UserError
from tasks.text.labels import LEAST_CORNERS, UNREADABLE, Region, to_points

PREFIX = "poly_gt_"
LIMIT_MB = 16
DO_NOT_CARE = "#"
MAT_HEADER_BYTES, MAT_COMPRESSED = 128, 15
# NumPy printed these, so a long list goes on in the next line.
RECORD_START = re.compile(r"^[\ufeff \t]*x *: *\[", re.MULTILINE)
RECORD = re.compile(
    r"\W*x *: *\[+(?P<x>[^\[\]]*)\]+\s*,\s*y *: *\[+(?P<y>[^\[\]]*)\]+\s*,"
    r"(?:\s*ornt *: *\[[^\[\]]*\]\s*,)?\s*transcriptions *: *\[(?P<text>.*)\][\s,\x1a]*",
    re.DOTALL,
)


def is_total_text(text: str) -> bool:
    return bool(RECORD_START.search(text))


def parse(path: Path, text: str) -> list[Region]:
    """Records such as: x: [[1 9 9 1]], y: [[1 1 5 5]], ornt: [u'h'], transcriptions: [u'word']"""
    starts = [match.start() for match in RECORD_START.finditer(text)]
    if text[: starts[0]].strip():
        raise UserError(f"{path}, line 1 is not a Total-Text record: remove it.")
    regions = []
    line = text.count("\n", 0, starts[0]) + 1
    for start, end in zip(starts, [*starts[1:], len(text)]):
        where, record = f"{path}, line {line}", RECORD.fullmatch(text, start, end)
        if not record or "transcriptions" in record["text"]:
            raise UserError(f"{where} is malformed: write x: [[...]], y: [[...]], transcriptions: [u'...'].")
        xs, ys = (record[axis].replace(",", " ").split() for axis in "xy")
        word = re.sub(r"""(?s)^\s*u?(['"])(.*)\1\s*$""", r"\2", record["text"])
        regions += _region(xs, ys, word, where)
        line += text.count("\n", start, end)
    return regions


def read_mat(path: Path) -> list[Region]:
    """A cell array with a row for each word: "x:", the xs, "y:", the ys, the word, and its orientation."""
    from scipy.io import loadmat  # MindSpore depends on SciPy

    limit = LIMIT_MB * files.MB
    if path.stat().st_size > limit or _unpacks_to_over(path.read_bytes(), limit):
        raise UserError(f"{path} is over the limit of {LIMIT_MB} MB: check that it is the right file.")
    try:
        content = loadmat(path)
        table = content["polygt"] if "polygt" in content else content["gt"]
        rows = [(np.ravel(row[1]), np.ravel(row[3]), "".join(np.ravel(row[4]))) for row in table if len(row)]
    except Exception:  # SciPy has many for a damaged file
        raise UserError(f"{path} is not a Total-Text polygon file: download it again.") from None
    regions = []
    for number, (xs, ys, word) in enumerate(rows, 1):
        regions += _region(list(map(str, xs)), list(map(str, ys)), word, f"{path}, row {number}")
    return regions


def _unpacks_to_over(content: bytes, limit: int) -> bool:
    """MATLAB compresses each variable, so a small file may hold gigabytes."""
    tag = struct.Struct(">II" if content[126:128] == b"MI" else "<II")
    start, total = MAT_HEADER_BYTES, 0
    while start + tag.size <= len(content) and total <= limit:
        kind, size = tag.unpack_from(content, start)
        start += tag.size
        if kind == MAT_COMPRESSED:
            with suppress(zlib.error):  # SciPy reports the damage
                total += len(zlib.decompressobj().decompress(content[start : start + size], limit + 1))
        start += size
    return total > limit


def _region(xs: list[str], ys: list[str], word: str, where: str) -> list[Region]:
    if len(xs) != len(ys):
        raise UserError(f"{where} has {len(xs)} values of x and {len(ys)} of y: give each corner both.")
    if len(xs) < LEAST_CORNERS:  # the published files have a few single points
        return []
    points = to_points([value for corner in zip(xs, ys) for value in corner], where)
    return [Region(points, UNREADABLE[0] if word == DO_NOT_CARE else word)]
