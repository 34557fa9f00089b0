"""Pascal VOC's layout, which LabelMe and CVAT export too."""

from __future__ import annotations

from pathlib import Path

from common import files
from common.errors import UserError
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.segmentation.pairs import Labels, Pair, listed_names
from common.tasks.splits import SPLITS

FORMAT = "Pascal VOC"
CLASS_COUNT = 21
MASK_FOLDERS = ("SegmentationClass", "SegmentationClassPNG")  # LabelMe 4 wrote .npy files into the first


def find(paths: list[Path], scan: Scan) -> Labels | None:
    in_mask_folders = [path for path in paths if path.parent.name in MASK_FOLDERS and images.is_image(path)]
    mask_folders = sorted({path.parent for path in in_mask_folders})
    if not mask_folders:
        return None
    root = mask_folders[0].parent
    if other := next((folder.parent for folder in mask_folders if folder.parent != root), None):
        raise UserError(f"{root} and {other} are both VOC data sets: point --data_url at one.")
    image_folder = root / "JPEGImages"
    pictures = {path.stem: path for path in paths if path.parent == image_folder and images.is_image(path)}
    if not pictures:
        return None
    masks = {path.stem: path for path in in_mask_folders if path.parent == mask_folders[0]}
    for name in sorted(masks.keys() - pictures.keys()):
        scan.problem(f"{masks[name]} has no image of the same name: add it, or remove the mask.")
    pairs = {name: Pair(pictures[name], masks[name]) for name in sorted(masks) if name in pictures}

    labels = Labels(FORMAT, {}, names=listed_names(path for path in paths if path.parent == root))
    for word, split in SPLITS.items():
        listing = root / "ImageSets" / "Segmentation" / f"{word}.txt"
        is_new = listing.exists() and split not in labels.splits
        if is_new and (names := _listed(listing, split, masks, scan)):
            labels.splits[split] = [pairs[name] for name in names if name in pairs]
            labels.split_folders |= set() if word == split else {listing.name}
    listed = {pair for each in labels.splits.values() for pair in each}
    labels.splits.setdefault("train", [pair for pair in pairs.values() if pair not in listed])
    return labels


def _listed(listing: Path, split: str, masks: dict[str, Path], scan: Scan) -> list[str]:
    lines = files.read_text(listing, limit_mb=64).split("\n")
    numbered = {line.strip(): number for number, line in enumerate(lines, 1) if line.strip()}
    missing = [name for name in numbered if name not in masks]
    if split == "test" and len(missing) == len(numbered):  # VOC does not publish its test masks
        return []
    for name in missing:
        scan.problem(f"{listing}, line {numbered[name]}: {name!r} has no mask: add it, or drop the line.")
    return sorted(numbered)
