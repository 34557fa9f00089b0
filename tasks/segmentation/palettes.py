"""Notice palette masks whose indices are no classes.

Pillow's `quantize`, a GIF encoder and a PNG optimiser each number the colours anew in every file.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from common.tasks import images
from tasks.segmentation.color_table import IGNORE, ColorTable
from tasks.segmentation.masks import GREY

BLACK = 0

Colors = dict[int, int]  # index: 0xRRGGBB


def read(path: Path) -> list[tuple[int, int]]:
    """Each index that a mask holds, with its colour. Empty for a mask with no palette, or with that of grey."""
    with images.opened(path) as mask:
        if mask.mode != "P":
            return []
        indices = np.flatnonzero(mask.histogram()).tolist()
        palette = bytes(mask.getpalette() or [])
    colors = [(index, int.from_bytes(palette[3 * index : 3 * index + 3], "big")) for index in indices]
    is_grey = len(colors) > 1 and all(code == index * GREY for index, code in colors)
    return [] if is_grey else colors


def conflict(masks: Mapping[Path, Colors], table: ColorTable | None, is_binary: bool) -> str:
    """What speaks against reading the indices as classes, or ""."""
    if table:  # a mask is read by its indices only if the table lacks one of its colours
        by_index = {
            path: colors for path, colors in masks.items() if set(colors.values()) - table.classes.keys()
        }
        return _with_table(by_index, table) or _between(by_index)
    if is_binary:  # all that matters is which colour is the background
        backgrounds = {path: {0: colors[0]} for path, colors in masks.items() if 0 in colors}
        return _between(backgrounds) or _black_object(masks)
    return _between(masks)


def _between(masks: Mapping[Path, Colors]) -> str:
    first_seen: dict[int, tuple[Path, int]] = {}
    for path, colors in masks.items():
        for index, code in colors.items():
            other, other_code = first_seen.setdefault(index, (path, code))
            if code != other_code:
                return (
                    f"the masks have different palettes: the index {index} is {_rgb(other_code)} in {other}, "
                    f"but {_rgb(code)} in {path}. If the colours are the classes, give --color_table a file "
                    "with every colour, on lines such as road,128,64,128, and do not give --binary_masks."
                )
    return ""


def _with_table(masks: Mapping[Path, Colors], table: ColorTable) -> str:
    for path, colors in masks.items():
        if any(table.classes.get(code, index) not in (index, IGNORE) for index, code in colors.items()):
            missing = min(set(colors.values()) - table.classes.keys())
            return f"{path} has the colour {_rgb(missing)}: add it to {table.path}."
    return ""


def _black_object(masks: Mapping[Path, Colors]) -> str:
    for path, colors in masks.items():
        black = [index for index, code in colors.items() if code == BLACK and index != IGNORE]
        if black and colors.get(0, BLACK) != BLACK:
            return (
                f"--binary_masks would take black for the object in {path}, where it has the index {black[0]}. "
                "If black is the background, save the masks as RGB."
            )
    return ""


def _rgb(code: int) -> list[int]:
    return list(code.to_bytes(3, "big"))
