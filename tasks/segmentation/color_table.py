"""A colour table: a text file that names the class of each colour in the masks."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from common import files
from common.errors import UserError

IGNORE = 255  # what the loss and the scores skip, whatever the files call it
TABLE_NAMES = ("class_dict.csv", "label_colors.txt", "labelmap.txt", "colors.csv", "colors.txt")
VOID_NAMES = ("void", "ignore", "unlabeled", "unlabelled")
NAME_COLUMNS = ("name", "class_name", "class_names", "class", "label", "category")
CHANNELS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
MAX_LINE = 300
NUMBER = r"\d{1,3}(?:\.\d+)?(?:[eE]\+?\d{1,2})?"  # NumPy saves 128 as 1.28e+02
CVAT_ROW = re.compile(r"([^:]+:\d+,\d+,\d+):[^:]*:[^:]*")  # then come a class's parts and actions
FOURTH_NUMBER = re.compile(rf".*[,;] ?{NUMBER}")

Row = tuple[str, list[float]]


@dataclass
class ColorTable:
    path: Path
    names: list[str]
    classes: dict[int, int]  # 0xRRGGBB: class, or IGNORE
    is_reordered: bool = False  # its header gives the channels in another order than R, G, B

    def name_of(self, code: int) -> str:
        return VOID_NAMES[0] if self.classes[code] == IGNORE else self.names[self.classes[code]]

    @property
    def is_grey(self) -> bool:
        return all(code == (code >> 16) * 0x010101 for code in self.classes)


def read(path: Path, encoding: str = "") -> ColorTable:
    """One class on each line: its name and R, G, B, in either order or in the columns that a header names."""
    table = ColorTable(path, [], {})
    header: list[str] = []
    for number, line in enumerate(files.read_text(path, limit_mb=1, encoding=encoding).split("\n"), 1):
        line = line.strip().lstrip("\ufeff")
        if not line.strip('",; \t\x1a'):
            continue
        if not header and not table.classes and not re.search(r"\d", line):
            cells = re.split(
                r"[\s,;:]+", line.lower().replace('"', "").replace("class name", "name").strip("# ")
            )
            header = cells if len(_channel_order(cells)) == 3 else []
            continue
        if line.startswith("#"):
            continue
        row = _row(line, header)
        if not row or any(value not in range(256) for value in row[1]):
            raise UserError(
                f"{path}, line {number} is not a class: write a name and R,G,B from 0 to 255. "
                "More columns need a header, such as name,r,g,b,a."
            )
        name, code = row[0] or str(len(table.names)), int.from_bytes(bytes(map(int, row[1])), "big")
        if code in table.classes or len(table.names) == IGNORE:
            raise UserError(f"{path}, line {number}: give each colour once, and at most {IGNORE} classes.")
        table.classes[code] = IGNORE if name.lower() in VOID_NAMES else len(table.names)
        table.names += [] if name.lower() in VOID_NAMES else [name]
    if not table.names:
        raise UserError(f"{path} holds no classes: write a name and R,G,B on each line.")
    table.is_reordered = _channel_order(header) not in ([], [0, 1, 2])
    return table


def check_agreement(table: ColorTable, other: ColorTable) -> None:
    """Exports that were put into one folder may have given one colour to different classes."""
    for code in sorted(table.classes.keys() & other.classes.keys()):
        if table.name_of(code) != other.name_of(code):
            raise UserError(
                f"{table.path} and {other.path} give one colour to {table.name_of(code)!r} and "
                f"{other.name_of(code)!r}: export both with the same colours, or choose with --color_table."
            )


def _channel_order(header: list[str]) -> list[int]:
    return [CHANNELS[column] for column in header if column in CHANNELS]


def _row(line: str, header: list[str]) -> Row | None:
    if cvat_row := CVAT_ROW.fullmatch(line):
        line = cvat_row[1]
    if len(line) >= MAX_LINE:
        return None
    name_column = next((column for column in NAME_COLUMNS if column in header), "")
    for delimiter in ",;\t" if name_column else "":
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
        if len(cells) < len(header) or any(cells[len(header) :]):
            continue
        row = dict(zip(header, cells))
        channels = {CHANNELS[column]: cell for column, cell in row.items() if column in CHANNELS}
        if len(channels) < 3 or not all(re.fullmatch(NUMBER, cell) for cell in channels.values()):
            return None
        return " ".join(row[name_column].split()), [float(channels[place]) for place in range(3)]
    return _row_by_pattern(line, header)


def _row_by_pattern(line: str, header: list[str]) -> Row | None:
    line = line.replace('"', "")
    line = re.sub(r"^([\d\s]+\t[^\d\t][^\t]*)\t\D*$", r"\1", line)  # a column of remarks after the name
    line = " ".join(line.split()).strip(",;: ")
    rgb, gap = rf"(?P<rgb>{NUMBER}(?:[ ,;]+{NUMBER}){{2}})", r"[ ,;:]+"
    for pattern in (rf"(?P<name>.*?){gap}{rgb}", rf"{rgb}(?:{gap}(?P<name>.*))?"):
        if match := re.fullmatch(pattern, line):
            if FOURTH_NUMBER.fullmatch(match["name"] or "") and match.start("rgb"):
                return None  # only a header could tell an id from an opacity
            values = [float(value) for value in re.split(gap, match["rgb"])]
            channels = dict(zip(_channel_order(header) or range(3), values))
            return match["name"] or "", [channels.get(place, 256) for place in range(3)]
    return None
