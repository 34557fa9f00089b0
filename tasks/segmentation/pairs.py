"""What every format gives: pairs of an image and the file with its labels, and a way to make a mask of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError
from common.tasks.scan import Scan
from tasks.names import plain
from tasks.segmentation.color_table import IGNORE

BACKGROUND_NAMES = ("background", "_background_", "__background__", "背景")
IGNORE_NAME = "__ignore__"


class Pair(NamedTuple):
    image: Path
    mask: Path  # an image, a LabelMe file, or a COCO file that many pairs share


@dataclass
class Labels:
    """A data set as its format describes it."""

    format: str
    splits: dict[str, list[Pair]]
    # From a pair and the class names to a mask. Without it, the masks are images that hold the classes.
    draw: Callable[[Pair, Sequence[str]], np.ndarray] | None = None
    names: list[str] = field(default_factory=list)  # of the classes, if the format has them
    is_upright: bool = False  # its tool always shows a photo upright
    # Such as dev/, val2017/ and Test.txt; see Data.reading.
    split_folders: set[str] = field(default_factory=set)


def class_order(found: Iterable[str], given: Sequence[str], scan: Scan) -> list[str]:
    """For formats that name each object's class. The background is class 0, and `given` fixes the others."""
    names = [name for name in dict.fromkeys(map(plain, given or found)) if name != IGNORE_NAME]
    backgrounds = [name for name in names if name.lower() in BACKGROUND_NAMES] or ["background"]
    names = [backgrounds[0], *(name for name in names if name not in backgrounds)]
    spellings: dict[str, str] = {}
    for name in () if given else names:
        if (first := spellings.setdefault(" ".join(name.casefold().split()), name)) != name:
            scan.doubt(
                f"the labels have both {first!r} and {name!r}: if they are one class, correct the labels. "
                "If they are two, list all classes in --class_names."
            )
    if len(names) > IGNORE:
        raise UserError(
            f"the labels have {len(names)} classes, such as {names[-1]!r}, and the limit is {IGNORE}: "
            "merge some, or give --binary_masks true."
        )
    return names


def class_number(name: str, names: Sequence[str], where: str) -> int:
    """With no `names`, every object is class 1."""
    if name == IGNORE_NAME:
        return IGNORE
    if name.lower() in BACKGROUND_NAMES:
        return 0
    if names and name not in names:
        raise UserError(
            f"{where} has the label {name!r}, but the classes are {', '.join(names[:30])}: "
            "correct the label, or train with it in --class_names."
        )
    return names.index(name) if names else 1
