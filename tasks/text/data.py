"""A text detection data set: every image checked once, and its regions placed on the upright image."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.splits import log_shares, log_sizes, with_validation
from tasks import orientation, outlines
from tasks.text import labels, layout, maps
from tasks.text.layout import Labelled

OVERHANG = 0.02  # how far a polygon may reach beyond its image, as a share of the side


class LabelledImage(NamedTuple):
    image: Path
    regions: list[labels.Region]
    has_extra_band: bool = False

    def pixels(self) -> np.ndarray:
        return np.asarray(images.read(self.image))


def load(
    folder: Path,
    train: tuple[str, str],
    test: tuple[str, str],
    val_share: float,
    label_orientation: str = "upright",
    scan: Scan | None = None,
) -> dict[str, list[LabelledImage]]:
    """The splits, with a "val" to train by. `train` and `test` may each name images and labels outright."""
    scan = scan or Scan()
    found = {} if any(train) else layout.find(folder, scan)
    for split, names in (("train", train), ("test", test)):
        if any(names):
            if absent := [name for name in names if not name or not (folder / name).exists()]:
                flags = "--img_dir and --gt_dir" if split == "train" else "--test_img_dir and --test_gt_dir"
                raise UserError(
                    f"there is nothing at {absent[0]!r}, here or under {folder}: set both {flags}."
                )
            found[split] = layout.pair(folder / names[0], folder / names[1], scan)
    splits = _checked(found, label_orientation, scan)
    if val_share or "test" not in splits:
        splits = with_validation(splits, val_share, lambda item: item.image.name, scan.mode)
    log_sizes(splits)
    if "val" not in splits and "test" in splits:
        if val_share and scan.mode != "eval":
            scan.doubt(f"{folder} has too few training images to hold one out: give it at least two.")
        log.info("Nothing is held out, so the test split serves for validation too.")
        splits["val"] = splits["test"]
    if "val" not in splits and not (splits and scan.mode == "eval"):
        raise UserError(f"{folder} has too few labelled images: give it at least two.")
    return splits


def fingerprint(splits: dict[str, list[LabelledImage]]) -> str:
    parts = (
        (
            split,
            item.image.name,
            item.image.stat().st_size,
            [(r.points.tolist(), r.is_ignored) for r in item.regions],
            *(["without its extra band"] if item.has_extra_band else []),
        )
        for split in ("train", "val")
        for item in splits.get(split, [])
    )
    of_labels = files.digest("".join(files.digest(ascii(part).encode()) for part in parts).encode())
    paths = [item.image for split in ("train", "val") for item in splits.get(split, [])]
    return of_labels + files.content_fingerprint(paths)


def log_regions(items: Sequence[LabelledImage]) -> None:
    ignored = [region.is_ignored for item in items for region in item.regions]
    log_shares(["text", "marked as unreadable"], [len(ignored) - sum(ignored), sum(ignored)], "regions")
    log.info(f"{len(ignored)} regions in all. {sum(not item.regions for item in items)} images have none.")


def _checked(found: dict[str, list[Labelled]], setting: str, scan: Scan) -> dict[str, list[LabelledImage]]:
    """Open every image, and count the regions that training will have to ignore."""
    items = [(split, each) for split, group in found.items() for each in group]
    regions = [region for _, each in items for region in each.regions]
    of_labels = files.digest(
        b"".join(region.points.tobytes() + bytes([region.is_ignored]) for region in regions)
    )
    counts = [len(each.regions) for _, each in items]
    paths = [each.image for _, each in items]
    examined = scan.examine(items, lambda item: _inspect(item[1]), paths, [of_labels, counts])
    photos = [
        orientation.Photo(each.image, facts["turn"], _drawn_on(each, facts, setting))
        for (_, each), facts in examined
        if facts["turn"] != 1
    ]
    turns = orientation.choose(photos, setting, scan)

    splits: dict[str, list[LabelledImage]] = {}
    unusable: dict[str, list[Path]] = {split: [] for split in found}
    for (split, each), facts in examined:
        if scan.refuses_image(each.image, facts):
            continue
        turn, size = turns.get(each.image, 1), tuple(facts["size"])
        if each.size and orientation.turned_size(each.size, turn) != size:
            sizes = "{}x{}, but it was labelled at {}x{}".format(*size, *each.size)
            scan.problem(f"{each.image} is {sizes}: restore the image, or label it again.")
            continue
        item = LabelledImage(each.image, _turned(each.regions, turn, size), facts["has_extra_band"])
        splits.setdefault(split, []).append(item)
        count = facts["unusable"] if turn == 1 else _count_unusable(item.regions, size)
        unusable[split] += [item.image] * count
    scan.report()
    for split, group in splits.items():
        _doubt_labels(split, group, unusable[split], scan)
    if places := [path for paths in unusable.values() for path in paths]:
        log.warning(
            f"training ignores {len(places)} flat, self-crossing or off-image polygons, such as one in {places[0]}"
        )
    return splits


def _doubt_labels(split: str, items: list[LabelledImage], unusable: list[Path], scan: Scan) -> None:
    """Most regions may be marked as unreadable, as in ICDAR 2015, but not all of them."""
    legible = sum(not region.is_ignored for item in items for region in item.regions)
    outlines.doubt_if_most(unusable, legible, scan)
    if not legible and (split != "test" or scan.mode == "eval"):
        scan.doubt(
            f"the {split} split, with images such as {items[0].image}, has no legible word. Give each word "
            "its corners and a transcript other than ### or *, such as 10,10,90,10,90,40,10,40,word."
        )


def _inspect(labelled: Labelled) -> dict[str, Any]:
    facts = images.inspect(labelled.image)
    return {**facts, "unusable": _count_unusable(labelled.regions, facts["size"])}


def _count_unusable(regions: list[labels.Region], size: tuple[int, ...]) -> int:
    return sum(
        not region.is_ignored and not maps.is_usable(region.points, (size[0], size[1])) for region in regions
    )


def _drawn_on(labelled: Labelled, facts: dict[str, Any], setting: str) -> str:
    """Which way up a rotated photo was labelled, if its labels tell."""
    size, turn = facts["size"], facts["turn"]
    if labelled.size:
        by_tool = orientation.UPRIGHT if setting == "auto" else ""
        return orientation.told_by_size(labelled.size, size, turn) or by_tool
    if setting != "auto" or not labelled.regions:
        return ""
    reach = np.concatenate([region.points for region in labelled.regions]).max(0) / (1 + OVERHANG)
    frames = {orientation.UPRIGHT: size, orientation.STORED: orientation.turned_size(size, turn)}
    fitting = [frame for frame, limits in frames.items() if (reach <= limits).all()]
    return fitting[0] if len(fitting) == 1 else ""


def _turned(regions: list[labels.Region], turn: int, size: tuple[int, ...]) -> list[labels.Region]:
    if turn == 1:
        return regions
    return [region._replace(points=orientation.turn_points(region.points, turn, size)) for region in regions]
