"""Choose DBNet's two thresholds on the validation images, with one pass of the network over each."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tasks.text import scores
from tasks.text.labels import Region

PIXEL_THRESHOLDS = (0.2, 0.3, 0.4, 0.5, 0.6)
BOX_THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85)
GRID = (len(PIXEL_THRESHOLDS), len(BOX_THRESHOLDS))

FindBoxes = Callable[[float, float], list[tuple[float, np.ndarray]]]  # from both thresholds to scored boxes


def count_all(truths: list[Region], find_boxes: FindBoxes) -> np.ndarray:
    """One image's `scores.count` for each pair of thresholds."""
    counts = np.zeros((*GRID, 3))
    for row, thresh in enumerate(PIXEL_THRESHOLDS):
        scored = find_boxes(thresh, min(BOX_THRESHOLDS))
        by_length: dict[int, tuple[int, int, int]] = {}  # neighbouring thresholds often keep the same boxes
        for column, box_thresh in enumerate(BOX_THRESHOLDS):
            kept = [polygon for score, polygon in scored if score >= box_thresh]
            if len(kept) not in by_length:
                by_length[len(kept)] = scores.count(truths, kept)
            counts[row, column] = by_length[len(kept)]
    return counts


def best(totals: np.ndarray) -> dict[str, float]:
    """The scores at the best pair, and that pair, from the sum of `count_all` over the images."""
    totals = totals.reshape(*GRID, 3)
    hmeans = np.array([[scores.summary(counts)["hmean"] for counts in row] for row in totals])
    # On a few images a single peak is mostly luck, so a pair's neighbours count too.
    around = np.lib.stride_tricks.sliding_window_view(np.pad(hmeans, 1, mode="edge"), (3, 3)).mean((2, 3))
    row, column = np.unravel_index(np.argmax(hmeans + around), GRID)
    chosen = {"thresh": PIXEL_THRESHOLDS[row], "box_thresh": BOX_THRESHOLDS[column]}
    return {**scores.summary(totals[row, column]), **chosen}
