"""Masks from LabelMe's shapes. Each label is a class, and what no shape covers is the background."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.splits import split_of
from tasks import labelme, outlines
from tasks.segmentation import class_list
from tasks.segmentation.pairs import Labels, Pair, class_number


def find(folder: Path, pictures: list[Path], label_files: list[Path], scan: Scan) -> Labels | None:
    if not (found := labelme.find_files(label_files, pictures)):
        return None
    used = dict(scan.examine(found, partial(_inspect, scan.encoding), found))
    misplaced = [path for path, facts in used.items() for _ in range(facts["misplaced"])]
    outlines.doubt_if_most(misplaced, sum(facts["shapes"] for facts in used.values()), scan)
    listed = list(class_list.find(label_files, scan.encoding).values())
    names = listed or sorted({name for facts in used.values() for name in facts["labels"]})

    labels = Labels("LabelMe", {}, partial(_draw, scan.encoding), names, is_upright=True)
    pairs = sorted(Pair(*pair) for pair in labelme.pair_with_images(found, pictures, folder, scan))
    top = Path(os.path.commonpath([pair.image.parent for pair in pairs] or [folder]))
    for pair in (pair for pair in pairs if pair.mask in used):
        labels.splits.setdefault(split_of(pair.image.parent, top) or "train", []).append(pair)
    return labels


def _inspect(encoding: str, path: Path) -> dict[str, Any]:
    annotation = labelme.read(path, encoding)
    labels = [shape.label for shape in annotation.shapes]
    if "" in labels:
        raise UserError(f"{path}, shape {labels.index('') + 1} has an empty label: give it its class's name.")
    return {
        "labels": sorted(set(labels)),
        "shapes": len(labels),
        "misplaced": sum(outlines.is_misplaced(shape.points, annotation.size) for shape in annotation.shapes),
    }


def _draw(encoding: str, pair: Pair, names: Sequence[str]) -> np.ndarray:
    annotation = labelme.read(pair.mask, encoding)
    size = annotation.size or images.upright(pair.image).size
    if min(size) < 1 or size[0] * size[1] > images.MAX_PIXELS:
        raise UserError(
            f"{pair.mask} gives its image's size as {size[0]}x{size[1]}: save it again in LabelMe."
        )
    numbers = [class_number(shape.label, names, str(pair.mask)) for shape in annotation.shapes]
    return labelme.draw(annotation, size, numbers)
