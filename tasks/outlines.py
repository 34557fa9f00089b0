"""Refuse labels of which most outline nothing, since their format was probably misread."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from common.tasks.scan import Scan


def is_misplaced(points: np.ndarray, size: Sequence[int] | None) -> bool:
    """Whether an outline is off an image of this width and height, or is in shares of the image's sides."""
    return bool(points.max() <= 1 or (size and (points.min(0) >= size).any()))


def doubt_if_most(unusable: Sequence[object], total: int, scan: Scan) -> None:
    """`unusable` has the place of each outline that training can learn nothing from."""
    if 2 * len(unusable) > total:
        scan.doubt(
            f"{len(unusable)} of {total} outlines are unusable, such as one in {unusable[0]}, so the labels "
            "are probably in another form. Give the corners in their order around the shape, as x and y in "
            "pixels of the image, such as 10,10, 90,10, 90,40, 10,40. Shares from 0 to 1 do not work."
        )
