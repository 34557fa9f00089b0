"""Read a mask's values, whether it is grey, has a palette, or is in colours that a table explains."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from common import files
from common.errors import UserError
from common.tasks import images

IGNORE = 255  # what the loss and the scores skip, whatever the files call it
TABLE_NAMES = ("class_dict.csv", "label_colors.txt", "labelmap.txt", "colors.csv", "colors.txt")
VOID_NAMES = ("void", "ignore", "unlabeled", "unlabelled")


@dataclass
class ColorTable:
    path: Path
    names: list[str]
    classes: dict[int, int]  # 0xRRGGBB: class, or IGNORE


def read_color_table(path: Path) -> ColorTable:
    """One class on each line: its name and R, G, B, in either order or in the columns that a header names."""
    table = ColorTable(path, [], {})
    header: list[str] = []
    for number, line in enumerate(files.read_text(path, limit_mb=1).split("\n"), 1):
        line = line.replace('"', "").strip()
        if not line.strip(",; \t") or line.startswith("#"):
            continue
        if not header and not table.classes and not re.search(r"\d", line):
            header = [cell.strip().lower() for cell in re.split(r"[,;\t]", line)]
            continue
        if not (row := _table_row(line, header)):
            raise UserError(f"{path}, line {number} is not a class: write a name and R,G,B from 0 to 255.")
        name, code = row[0] or str(len(table.names)), int.from_bytes(bytes(row[1]), "big")
        if code in table.classes or len(table.names) == IGNORE:
            raise UserError(f"{path}, line {number}: give each colour once, and at most {IGNORE} classes.")
        table.classes[code] = IGNORE if name.lower() in VOID_NAMES else len(table.names)
        table.names += [] if name.lower() in VOID_NAMES else [name]
    if not table.names:
        raise UserError(f"{path} holds no classes: write a name and R,G,B on each line.")
    return table


def _table_row(line: str, header: list[str]) -> tuple[str, list[int]] | None:
    cells = dict(zip(header, re.split(r"[,;\t]", line)))
    if len(cells) > 4 and {"name", "r", "g", "b"} <= cells.keys():
        line = ",".join(cells[column] for column in ("name", "r", "g", "b"))
    line = " ".join(line.split()).strip(",;: ")
    rgb, gap = r"(?P<rgb>\d{1,3}(?:\.0+)?(?:[ ,;]+\d{1,3}(?:\.0+)?){2})", r"[ ,;:]+"
    for pattern in (rf"(?P<name>.*?){gap}{rgb}", rf"{rgb}(?:{gap}(?P<name>.*))?"):
        if len(line) < 300 and (match := re.fullmatch(pattern, line)):
            color = [int(float(value)) for value in re.split(gap, match["rgb"])]
            return (match["name"] or "", color) if max(color) <= 255 else None
    return None


def read(path: Path, table: ColorTable | None) -> np.ndarray:
    """A mask's values, from 0 to 255."""
    mask = images.load(path)
    if mask.format == "JPEG":  # compression blurs the values, and only black and white survive that
        grey = np.asarray(mask.convert("L"))
        if table or 0 < grey.max() < 128 or np.mean((grey > 40) & (grey < 215)) > 0.05:
            raise UserError(f"{path} is a JPEG, which changes class numbers: save the masks as PNG.")
        return (grey > 127).astype(np.uint8) * 255
    if mask.mode in ("RGB", "RGBA") or (mask.mode == "P" and table):
        rgb = np.asarray(mask.convert("RGB")).astype(np.int32)
        codes = rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]
        if table:
            known = np.array(sorted(table.classes))
            places = np.searchsorted(known, codes).clip(max=len(known) - 1)
            unknown = known[places] != codes
            if not unknown.any():
                return np.array([table.classes[code] for code in known.tolist()], np.uint8)[places]
            if mask.mode != "P":
                raise UserError(f"{path} has the colour {rgb[unknown][0].tolist()}: add it to {table.path}.")
        elif (codes != rgb[..., 0] * 0x010101).any():
            raise UserError(
                f"{path} is in colour: give --color_table a file with a name and R,G,B on each line."
            )
    # A palette's indices are the classes. Converting it to grey would destroy them.
    values = np.asarray(mask.convert("L") if mask.mode == "1" else mask)
    values = values[..., 0] if values.ndim == 3 else values
    if values.min() < 0 or values.max() > 255:
        raise UserError(f"{path} holds the class {values.max()}: number the classes from 0 to {IGNORE - 1}.")
    return values.astype(np.uint8)


def palette() -> np.ndarray:
    """Pascal VOC's colours for 256 classes."""
    index = np.arange(256)[:, None]
    bits = [(index >> (3 * level + np.arange(3)) & 1) << (7 - level) for level in range(3)]
    return np.sum(bits, 0).astype(np.uint8)


def to_image(classes: np.ndarray) -> Image.Image:
    """A palette image: it shows as colours, and reads back as class numbers."""
    image = Image.fromarray(classes.astype(np.uint8))
    image.putpalette(palette().tobytes())
    return image


def overlay(picture: Image.Image, classes: np.ndarray) -> Image.Image:
    return Image.blend(picture, to_image(classes).convert("RGB"), 0.55)
