"""A segmentation data set: every file checked once, the classes settled, and only paths kept."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from common import files
from common.errors import UserError
from common.report import Progress, log
from common.tasks import images
from common.tasks.segmentation import layout, masks
from common.tasks.segmentation.masks import IGNORE

CAMVID_NAME = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_")
CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
VOC_CLASS_COUNT = 21


@dataclass
class Data:
    splits: dict[str, list[layout.Pair]]
    table: masks.ColorTable | None
    class_names: list[str]
    ignore_index: int  # the files' value for unlabelled pixels, or -1
    classes: np.ndarray  # the class of each value that a file may hold
    pixels: np.ndarray  # how many each class has in the training split

    def read(self, pair: layout.Pair) -> tuple[Image.Image, np.ndarray]:
        return images.to_rgb(images.upright(pair.image)), self.classes[masks.read(pair.mask, self.table)]


def load(folder: Path, num_classes: int, ignore_index: int, color_table: str, val_share: float) -> Data:
    """`num_classes` 0 and `ignore_index` -1 are inferred, where the masks leave no doubt."""
    splits = layout.find(folder)
    if "val" not in splits and len(splits.get("train", [])) > 1:
        splits["train"], splits["val"] = images.hold_out(
            splits["train"], val_share, lambda pair: pair.image.name
        )
    if not splits.get("train") or "val" not in splits:
        raise UserError(f"{folder} has too few training images: give it at least two.")
    tables = [path for path in files.visible_files(folder) if path.name.lower() in masks.TABLE_NAMES]
    if color_table:
        tables = [Path(color_table) if Path(color_table).exists() else folder / color_table]
    table = masks.read_color_table(tables[0]) if tables else None

    counts, examples = _survey(splits, table)
    values = sorted(examples)
    names = table.names if table else []
    is_binary = values == [0, 255] and not table and num_classes in (0, 2) and ignore_index != 255
    if CAMVID_NAME.match(splits["train"][0].image.name) and values[-1] == 11 and num_classes in (0, 11):
        names, ignore_index = CAMVID_CLASSES.split(), 11 if ignore_index < 0 else ignore_index
    if ignore_index < 0 and 255 in values and not is_binary:
        ignore_index = 255
    classes = np.arange(256, dtype=np.uint8)
    classes[255] = 1 if is_binary else IGNORE
    if ignore_index >= 0:
        classes[ignore_index] = IGNORE
    found = {int(classes[value]): value for value in values if classes[value] != IGNORE}

    is_voc = examples[values[0]].parent.name == "SegmentationClass"
    num_classes = num_classes or len(names) or _count_classes(found, examples, ignore_index, is_voc)
    if unknown := [value for index, value in found.items() if index >= num_classes]:
        raise UserError(
            f"{examples[unknown[0]]} holds the class {unknown[0]}, but there are {num_classes} classes: "
            "raise --num_classes, set --ignore_index, or mend the mask."
        )
    names = names if len(set(names)) == num_classes else [str(index) for index in range(num_classes)]
    sizes = ", ".join(f"{len(pairs)} {split}" for split, pairs in sorted(splits.items()))
    note = "; 255 is class 1" if is_binary else f"; {ignore_index} is ignored" if ignore_index >= 0 else ""
    log.info(f"Images: {sizes}. Classes: {num_classes}{note}.")
    return Data(splits, table, names, ignore_index, classes, np.bincount(classes, counts, 256)[:num_classes])


def _survey(
    splits: dict[str, list[layout.Pair]], table: masks.ColorTable | None
) -> tuple[np.ndarray, dict[int, Path]]:
    """Open everything. Returns the training masks' count of each value, and a mask for each value."""

    def count(pair: layout.Pair) -> np.ndarray:
        (width, height), values = images.upright(pair.image).size, masks.read(pair.mask, table)
        if values.shape != (height, width):
            raise UserError(
                f"{pair.image} is {width}x{height}, but {pair.mask} is {values.shape[1]}x{values.shape[0]}: "
                "make them the same size."
            )
        return np.bincount(values.ravel(), minlength=256)

    counts = np.zeros(256)
    examples: dict[int, Path] = {}
    total = sum(map(len, splits.values()))
    with closing(Progress("checking", total, "image")) as progress, ThreadPoolExecutor(4) as pool:
        for split, pairs in splits.items():
            for start in range(0, len(pairs), 64):
                part = pairs[start : start + 64]
                for pair, own in zip(part, pool.map(count, part)):
                    counts += own * (split == "train")
                    examples = {**dict.fromkeys(np.flatnonzero(own).tolist(), pair.mask), **examples}
                progress.advance(len(part))
    return counts, examples


def _count_classes(found: dict[int, int], examples: dict[int, Path], ignore_index: int, is_voc: bool) -> int:
    top = max(found, default=0)
    gaps = sorted(set(range(top)) - found.keys() - {ignore_index})
    if gaps and is_voc and top < VOC_CLASS_COUNT:
        return VOC_CLASS_COUNT
    if gaps:
        raise UserError(
            f"{examples[found[top]]} holds the class {top}, but no mask holds {gaps[0]}: "
            "set --num_classes, and --ignore_index if a value means unlabelled."
        )
    if top == 0:
        raise UserError(
            f"{next(iter(examples.values()))} and all other masks hold one class: check the masks."
        )
    return top + 1
