"""Pair images with masks, and sort the pairs into splits, in the layouts that people have."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import images

IMAGE_FOLDER = re.compile(r"(?:^|[_-])(?:images?|imgs?|img_dir)$")
MASK_FOLDER = re.compile(r"(?:^|[_-])(?:masks?|labels?|annotations?|ann_dir|gt)$|annot$")
MASK_SUFFIX = re.compile(r"[_-](?:mask|label|gt|L)$")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val"}


class Pair(NamedTuple):
    image: Path
    mask: Path


def find(folder: Path) -> dict[str, list[Pair]]:
    """The pairs of "train", and of "val" and "test" where the data has them."""
    paths = [path for path in files.visible_files(folder) if images.is_image(path)]
    voc_roots = sorted({path.parent.parent for path in paths if path.parent.name == "SegmentationClass"})
    if len(voc_roots) > 1:
        raise UserError(f"{voc_roots[0]} and {voc_roots[1]} are both VOC data sets: point --data_url at one.")
    return _voc(voc_roots[0], paths) if voc_roots else _by_name(folder, paths)


def _by_name(folder: Path, paths: list[Path]) -> dict[str, list[Pair]]:
    """An image and its mask have the same path, but for the words that say which is which."""
    pictures: dict[tuple[str, ...], Path] = {}
    masks: dict[tuple[str, ...], Path] = {}
    has_mask_folders = any(
        MASK_FOLDER.search(part.lower()) for path in paths for part in path.relative_to(folder).parent.parts
    )
    for path in paths:
        parts = [part.lower() for part in path.relative_to(folder).parent.parts]
        is_mask = (
            any(map(MASK_FOLDER.search, parts)) if has_mask_folders else bool(MASK_SUFFIX.search(path.stem))
        )
        place = [IMAGE_FOLDER.sub("", MASK_FOLDER.sub("", part)) for part in parts]
        key, found = (*filter(None, place), path.stem), masks if is_mask else pictures
        if found.setdefault(key, path) != path:
            raise UserError(f"{found[key]} and {path} have the same name: remove or rename one.")
    masks = {
        key if key in pictures else (*key[:-1], MASK_SUFFIX.sub("", key[-1])): path
        for key, path in masks.items()
    }
    if not masks:
        raise UserError(
            f"there are no masks under {folder}: lay the data out as images/ and masks/, "
            "as train/ and trainannot/, or as Pascal VOC."
        )
    _refuse_unpaired([path for key, path in masks.items() if key not in pictures], "image")

    labelled = {key[:-1] for key in masks}
    splits: dict[str, list[Pair]] = {}
    lonely, unlabelled = [], []
    for key, path in sorted(pictures.items()):
        split = next((SPLITS[part] for part in reversed(key[:-1]) if part in SPLITS), "train")
        if key in masks:
            splits.setdefault(split, []).append(Pair(path, masks[key]))
        elif key[:-1] not in labelled and (split == "test" or path.parent == folder):
            unlabelled.append(path)  # a contest's test images, or a preview
        else:
            lonely.append(path)
    _refuse_unpaired(lonely, "mask")
    if unlabelled:
        log.info(f"Leaving out {len(unlabelled)} images whose folder has no masks, such as {unlabelled[0]}.")
    return splits


def _voc(root: Path, paths: list[Path]) -> dict[str, list[Pair]]:
    pictures = {path.stem: path for path in paths if path.parent == root / "JPEGImages"}
    masks = {path.stem: path for path in paths if path.parent == root / "SegmentationClass"}
    _refuse_unpaired([path for name, path in masks.items() if name not in pictures], "image")
    splits = {}
    for split in ("train", "val", "test"):
        listing = root / "ImageSets" / "Segmentation" / f"{split}.txt"
        lines = files.read_text(listing, limit_mb=64).split("\n") if listing.exists() else []
        numbered = {line.strip(): number for number, line in enumerate(lines, 1) if line.strip()}
        missing = [name for name in numbered if name not in masks]
        if missing and not (split == "test" and len(missing) == len(numbered)):  # VOC keeps its test masks
            raise UserError(
                f"{listing}, line {numbered[missing[0]]}: {missing[0]!r} has no mask: add it, or drop the line."
            )
        if numbered and not missing:
            splits[split] = [Pair(pictures[name], masks[name]) for name in sorted(numbered)]
    listed = {pair for pairs in splits.values() for pair in pairs}
    everything = [Pair(pictures[name], mask) for name, mask in sorted(masks.items())]
    return {"train": [pair for pair in everything if pair not in listed], **splits}


def _refuse_unpaired(paths: list[Path], missing: str) -> None:
    if paths:
        more = f", nor have {len(paths) - 1} more files" if len(paths) > 1 else ""
        raise UserError(f"{paths[0]} has no {missing} of the same name{more}: add it, or remove the file.")
