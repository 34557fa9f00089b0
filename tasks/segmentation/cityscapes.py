"""Cityscapes: leftImg8bit with gtFine or gtCoarse. Its label ids become the 19 train ids of its benchmark."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.report import log
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.splits import split_in
from tasks.segmentation import masks
from tasks.segmentation.color_table import IGNORE
from tasks.segmentation.pairs import Labels, Pair

IMAGE_ENDING = "_leftImg8bit"
MASK_NAME = re.compile(r"(.+)(_gt(?:Fine|Coarse)_label(?:Train)?Ids)")
MASK_ENDINGS = ("_gtFine_labelIds", "_gtFine_labelTrainIds", "_gtCoarse_labelIds", "_gtCoarse_labelTrainIds")
# The label id of each class, in the order of the train ids. All other ids are ignored.
LABEL_IDS = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
TRAIN_IDS = np.full(256, IGNORE, np.uint8)
TRAIN_IDS[list(LABEL_IDS.values())] = range(len(LABEL_IDS))


def find(pictures: list[Path], label_files: list[Path], scan: Scan) -> Labels | None:
    by_ending: dict[str, dict[str, Path]] = {}
    for path in label_files:
        if (match := MASK_NAME.fullmatch(path.stem)) and images.is_image(path):
            by_ending.setdefault(match[2], {})[match[1]] = path
    frames = {p.stem.removesuffix(IMAGE_ENDING): p for p in pictures if p.stem.endswith(IMAGE_ENDING)}
    if not (by_ending and frames):
        return None
    ending = min(by_ending, key=MASK_ENDINGS.index)
    labelled = by_ending[ending]
    labels = Labels("Cityscapes", {}, _train_ids, list(LABEL_IDS))
    for name, mask in sorted(labelled.items()):
        if name in frames:
            labels.splits.setdefault(_split_of(mask), []).append(Pair(frames[name], mask))
        elif _split_of(mask) != "test":
            scan.problem(f"{mask} has no {name}{IMAGE_ENDING}.png: add it, or remove the mask.")

    cities = {pair.image.parent for pairs in labels.splits.values() for pair in pairs}
    unlabelled = [path for name, path in frames.items() if name not in labelled]
    for path in (path for path in unlabelled if path.parent in cities):
        scan.problem(f"{path} has no mask that ends in {ending}.png: add it, or remove the image.")
    if others := [path for path in unlabelled if path.parent not in cities]:
        log.info(f"Leaving out {len(others)} images whose folder has no masks, such as {others[0]}.")
    return labels


def _split_of(mask: Path) -> str:
    """The folders are SPLIT/CITY."""
    return split_in(f"{mask.parent.parent.name}/{mask.parent.name}") or "train"


def _train_ids(pair: Pair, names: Sequence[str]) -> np.ndarray:
    values = masks.read(pair.mask, None)
    return values if pair.mask.stem.endswith("TrainIds") else TRAIN_IDS[values]
