"""Pictures of masks on their images, with a legend."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from common.tasks import images
from tasks.segmentation import masks
from tasks.segmentation.color_table import IGNORE

PAIRS_IN_A_ROW = 3


def with_legend(picture: Image.Image, shown: Sequence[np.ndarray], names: Sequence[str]) -> Image.Image:
    """The picture, above the colour and the name of each class that the `shown` masks hold."""
    present = sorted({int(value) for mask in shown for value in np.flatnonzero(np.bincount(mask.ravel()))})
    labels = {number: f"{number} {name}" for number, name in enumerate(names) if name != str(number)}
    labels[IGNORE] = "unlabelled"
    colors = masks.palette().tolist()
    return images.with_legend(
        picture, [(tuple(colors[each]), labels.get(each, str(each))) for each in present]
    )


def sheet(samples: Sequence[Sequence[np.ndarray]], names: Sequence[str]) -> Image.Image:
    """Each sample's pixels, beside the same pixels under their mask."""
    pictures = []
    for pixels, mask in samples:
        image = Image.fromarray(np.ascontiguousarray(pixels))
        pictures += [image, masks.overlay(image, mask)]
    per_row = 2 * PAIRS_IN_A_ROW
    rows = [pictures[start : start + per_row] for start in range(0, len(pictures), per_row)]
    return with_legend(images.grid(rows, 256), [mask for _, mask in samples], names)


def comparison(
    rows: Sequence[tuple[Image.Image, np.ndarray, np.ndarray]], names: Sequence[str]
) -> Image.Image:
    """Each image, beside itself under its true mask and under the predicted one."""
    pictures = [[image, *(masks.overlay(image, mask) for mask in both)] for image, *both in rows]
    return with_legend(images.grid(pictures), [mask for row in rows for mask in row[1:]], names)
