"""Put labels on a photo that has an EXIF rotation.

The network gets the photo upright, as a viewer shows it. Its labels were drawn either on that, or on the
pixels as they are stored. A "turn" is a value of EXIF's orientation tag, and 1 means none.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.report import log
from common.tasks.scan import Scan

UPRIGHT, STORED = "upright", "stored"
# From the stored pixels to upright ones: first swap x and y, then mirror x, then mirror y.
STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class Photo(NamedTuple):
    path: Path
    turn: int
    drawn_on: str  # UPRIGHT or STORED if its files tell, else ""


def turned_size(size: Sequence[int], turn: int) -> tuple[int, int]:
    width, height = size
    return (height, width) if STEPS[turn][0] else (width, height)


def told_by_size(label_size: Sequence[int], upright_size: Sequence[int], turn: int) -> str:
    """Only a quarter turn of a photo that is not square changes its size."""
    sizes = {tuple(upright_size): UPRIGHT, turned_size(upright_size, turn): STORED}
    return sizes.get(tuple(label_size), "") if len(sizes) == 2 else ""


def choose(photos: Sequence[Photo], setting: str, scan: Scan) -> dict[Path, int]:
    """The turn that each photo's labels need, if they need one. `setting` is --label_orientation."""
    rotated = [photo for photo in photos if photo.turn != 1]
    unclear = [photo for photo in rotated if not photo.drawn_on]
    told = {photo.drawn_on for photo in rotated} - {""}
    chosen = setting
    if setting == "auto":
        if unclear:
            scan.doubt(
                f"{len(unclear)} photos have an EXIF rotation, such as {unclear[0].path}, and their files do not "
                "tell which way up they were labelled. Give --label_orientation upright if it was as a viewer "
                "shows them, or --label_orientation stored if not. With either, --mode check draws the labels."
            )
        chosen = STORED if told == {STORED} else UPRIGHT
    turns = {photo.path: photo.turn for photo in rotated if (photo.drawn_on or chosen) == STORED}
    if turns:
        log.info(f"The labels of {len(turns)} photos are turned with them, by their EXIF rotation.")
    return turns


def turn_mask(mask: np.ndarray, turn: int) -> np.ndarray:
    swaps, mirrors_x, mirrors_y = STEPS[turn]
    mask = mask.T if swaps else mask
    return np.ascontiguousarray(mask[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1])


def turn_points(points: np.ndarray, turn: int, upright_size: Sequence[int]) -> np.ndarray:
    swaps, *mirrors = STEPS[turn]
    points = points[:, ::-1] if swaps else points
    return np.where(mirrors, np.subtract(upright_size, 1) - points, points).astype(points.dtype)
