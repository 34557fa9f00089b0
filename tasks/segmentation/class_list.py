"""A list of class names: one on each line as LabelMe has it, or numbered, as in Roboflow's _classes.csv."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from common import files
from common.errors import UserError
from tasks.names import plain
from tasks.segmentation.color_table import IGNORE, NAME_COLUMNS
from tasks.segmentation.pairs import BACKGROUND_NAMES, IGNORE_NAME

MASK_LISTS = ("class_names.txt", "_classes.csv", "objectinfo150.txt")  # the last is ADE20K's
# Beside mask images, a labels.txt could be anything.
ALL_LISTS = (*MASK_LISTS, "labels.txt")
NUMBERED = re.compile(r'"?(\d{1,3})(?:\.0)?"? *([,;:\t ])')
MAX_LINE = 1000

Lines = list[tuple[int, str]]  # each with its number


def find(paths: Iterable[Path], encoding: str, file_names: tuple[str, ...] = ALL_LISTS) -> dict[int, str]:
    """The classes of the list that lies nearest to the top. Each split may have its own copy."""
    lists = [path for path in paths if path.name.lower() in file_names]
    if not lists:
        return {}
    nearest = min(lists, key=lambda path: len(path.parts))
    names = read(nearest, encoding)
    for path in lists:
        if path != nearest and path.name == nearest.name and len(path.parts) == len(nearest.parts):
            for number, name in read(path, encoding).items():
                if names.setdefault(number, name) != name:
                    raise UserError(
                        f"class {number} is {names[number]!r} in {nearest}, but {name!r} in {path}: "
                        "export all splits with the same classes."
                    )
    return dict(sorted(names.items()))


def read(path: Path, encoding: str = "") -> dict[int, str]:
    """Each name by its value in the masks."""
    lines = []
    for number, line in enumerate(files.read_text(path, limit_mb=1, encoding=encoding).split("\n"), 1):
        line = plain(line).strip("\ufeff\x1a").strip()
        if len(line) > MAX_LINE:
            raise UserError(f"{path}, line {number} is too long for a name: write one class on each line.")
        if line.strip('",; \t') and not line.startswith("#") and IGNORE_NAME not in line:
            lines.append((number, line))
    numbered = [match for _, line in lines if (match := NUMBERED.match(line))]
    # "1 euro" is a name, so a space counts only in a list that begins with "0 ".
    is_numbered = any(match[2] != " " or match[1] == "0" for match in numbered[:1])
    is_table = path.suffix.lower() == ".csv"
    if is_numbered and (is_table or len(numbered) > len(lines) / 2):
        return _numbered_names(path, lines)
    if lines and is_table:
        raise UserError(f"{path} does not number its classes: write lines such as 0,background.")
    return dict(enumerate(line for _, line in lines))


def by_value(names: dict[int, str]) -> list[str]:
    """A name for each value from 0 up. One that the list leaves out is called by its number."""
    if list(names) == [0, IGNORE]:  # black and white
        return list(names.values())
    if len(names) == 1 and max(names) <= 1:  # it can only be the object
        return [BACKGROUND_NAMES[0], *names.values()]
    top = max((value for value in names if value < IGNORE), default=-1)
    found: list[str] = []
    for value in range(top + 1):
        name = names.get(value, str(value))
        found.append(f"{name} {value}" if name in found else name)
    return found


def _numbered_names(path: Path, lines: Lines) -> dict[int, str]:
    names: dict[int, str] = {}
    header = ""
    for number, line in lines:
        match = NUMBERED.match(line)
        if not match and not names:
            header = line
        elif not match or int(match[1]) in names or not (name := _name_in(line, match[2], header)):
            raise UserError(f"{path}, line {number} is not a new class: write an unused number and a name.")
        else:
            names[int(match[1])] = name
    return names


def _name_in(line: str, separator: str, header: str) -> str:
    """The column that the header calls the name, or else all that follows the number."""
    columns = [column.lower() for column in _cells(header, separator)]
    cells = _cells(line, separator)
    named = [place for place, column in enumerate(columns) if place and column in NAME_COLUMNS]
    if named and separator != " " and len(cells) == len(columns):
        return cells[named[0]]
    return (", " if separator == "," else " ").join(filter(None, cells[1:]))


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line], delimiter=separator, skipinitialspace=separator != " ")
    return [cell.strip() for cell in next(reader)]
