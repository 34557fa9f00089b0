"""mIoU, per-class IoU and pixel accuracy, from a confusion matrix that adds up over images and ranks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tasks.segmentation.masks import IGNORE


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    labelled = truth != IGNORE
    cells = truth[labelled].astype(np.int64) * classes + predicted[labelled]
    return np.bincount(cells, minlength=classes * classes).reshape(classes, classes)


def summary(matrix: np.ndarray) -> dict[str, float]:
    ious = list(per_class(matrix, [str(index) for index in range(len(matrix))]).values())
    return {
        "miou": sum(ious) / max(len(ious), 1),
        "pixel_accuracy": float(matrix.trace() / max(matrix.sum(), 1)),
    }


def per_class(matrix: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """A class that is neither in the truth nor predicted has no IoU."""
    unions = matrix.sum(0) + matrix.sum(1) - matrix.diagonal()
    return {
        f"iou_{name}": float(hits / union)
        for name, hits, union in zip(names, matrix.diagonal(), unions)
        if union
    }
