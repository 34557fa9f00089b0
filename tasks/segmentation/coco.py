"""Masks from COCO's JSON, with polygons or RLE. pycocotools draws each object."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.splits import split_in, split_of
from tasks import outlines
from tasks.album import Album
from tasks.names import plain
from tasks.segmentation.pairs import Labels, Pair, class_number

LIMIT_MB = 1024
MAX_COORDINATE = 100_000
HIDDEN_SHARE = 0.9  # an object that later ones cover by more than this is drawn on top of them
SAMPLED_IMAGES = 500  # enough to tell the form of the coordinates, and a restart waits for it


class Entry(NamedTuple):
    """One image of a file."""

    where: str
    width: int
    height: int
    objects: list[tuple[str, Any]]  # the category's name, and the "segmentation"


def is_coco(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    text = files.glance(path)
    is_another_task = re.search(rb'"(keypoints|segments_info)"\s*:\s*\[\s*[^\s\]]', text)
    return bool(re.search(rb'"(segmentation|iscrowd)"\s*:', text)) and not is_another_task


def find(folder: Path, pictures: list[Path], sources: list[Path], scan: Scan) -> Labels:
    _pycocotools(sources[0])
    album = Album(folder, pictures)
    entries: dict[Path, Entry] = {}
    owners: dict[Path, Path] = {}
    names: dict[str, Any] = {}
    labels = Labels("COCO", {}, partial(_draw, entries))
    for source in sources:
        for name, entry in _read(source, scan.encoding, names):
            try:
                image = album.find_one(name, source, entry.where)
            except UserError as error:
                scan.problem(str(error))
                continue
            if owners.setdefault(image, source) != source:
                raise UserError(_two_readings(folder, image, owners[image], source))
            if entries.setdefault(image, entry) is not entry:
                scan.problem(f"{entry.where} is listed twice: keep one entry.")
                continue
            split = split_in(source.name) or split_of(source, folder) or split_of(image.parent, folder)
            labels.splits.setdefault(split or "train", []).append(Pair(image, source))
    _doubt_outlines(list(entries.values()), scan)
    if unlisted := [path for path in pictures if path not in entries]:
        log.info(f"Leaving out {len(unlisted)} images that no COCO file lists, such as {unlisted[0]}.")
    labels.names = sorted(names, key=names.__getitem__)
    labels.splits = {split: sorted(pairs) for split, pairs in labels.splits.items()}
    if list(labels.splits) == ["val"]:  # such as val2017 by itself
        labels.splits = {"train": labels.splits["val"]}
    return labels


def _read(path: Path, encoding: str, used_names: dict[str, Any]) -> Iterator[tuple[str, Entry]]:
    """Each image's name and entry. It adds the categories that have objects, with their ids, to `used_names`."""
    content = files.read_json(path, LIMIT_MB, encoding)
    try:
        categories = {int(each["id"]): _name_of(each) for each in content["categories"]}
        objects = defaultdict(list)
        for annotation in content["annotations"]:
            category = int(annotation["category_id"])
            objects[str(annotation["image_id"])].append(
                (categories[category], annotation.get("segmentation"))
            )
            used_names.setdefault(categories[category], category)
        listed = {str(image["id"]): image for image in content["images"]}
        if len(listed) < len(content["images"]):
            raise UserError(f"{path} gives two images the same id: export it again.")
        if orphans := objects.keys() - listed.keys():
            raise UserError(
                f"{path} has objects of the image id {min(orphans)}, which it does not list: add it."
            )
        for key, image in listed.items():
            name, size = str(image["file_name"]), (int(image["width"]), int(image["height"]))
            yield name, Entry(f"{path}, image {name}", *size, objects[key])
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not a COCO file with images, annotations and categories ({reason}): export it again."
        ) from None


def _doubt_outlines(entries: list[Entry], scan: Scan) -> None:
    sample = [entries[index] for index in images.spread(len(entries), SAMPLED_IMAGES)]
    misplaced = []
    for entry in sample:
        for _, segmentation in entry.objects:
            with suppress(LookupError, TypeError, ValueError, OverflowError):  # RLE, or reported when drawn
                points = np.concatenate(_checked_polygons(segmentation)).reshape(-1, 2)
                if outlines.is_misplaced(points, (entry.width, entry.height)):
                    misplaced.append(entry.where)
    outlines.doubt_if_most(misplaced, sum(len(entry.objects) for entry in sample), scan)


def _name_of(category: dict[str, Any]) -> str:
    """Categories with the same name are one class, so those with none go by their ids."""
    name = "" if category["name"] is None else str(category["name"]).strip()
    return plain(name) or str(category["id"])


def _draw(entries: dict[Path, Entry], pair: Pair, names: Sequence[str]) -> np.ndarray:
    """A later object covers an earlier one. COCO defines no order, so a plate must not vanish under its table."""
    entry = entries[pair.image]
    if min(entry.width, entry.height) < 1 or entry.width * entry.height > images.MAX_PIXELS:
        raise UserError(f"{entry.where} has the size {entry.width}x{entry.height}: correct it.")
    mask = np.zeros(entry.width * entry.height, np.uint8)  # column by column, as COCO counts
    drawn = []
    for name, segmentation in entry.objects:
        number, places = class_number(name, names, entry.where), _places(segmentation, entry, pair.mask)
        mask[places] = number
        drawn.append((number, places))
    hidden = [each for each in drawn if np.sum(mask[each[1]] != each[0]) > HIDDEN_SHARE * len(each[1])]
    for number, places in sorted(hidden, key=lambda each: -len(each[1])):
        mask[places] = number
    return np.ascontiguousarray(mask.reshape(entry.width, entry.height).T)


def _places(segmentation: Any, entry: Entry, path: Path) -> np.ndarray:
    """The pixels of one object. pycocotools is C code that trusts its input, so that is checked first."""
    tools, shape = _pycocotools(path), [entry.height, entry.width]
    if not segmentation:
        raise UserError(
            f"{entry.where} has an object with only a box: export the labels with their polygons."
        )
    try:
        if isinstance(segmentation, dict):
            rle = _checked_rle(tools, segmentation, shape)
        elif polygons := _checked_polygons(segmentation):
            rle = tools.merge(tools.frPyObjects(polygons, *shape))
        else:
            return np.empty(0, np.int64)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # its own, under NumPy 2
            return np.flatnonzero(tools.decode(rle).ravel(order="F"))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{entry.where} has a malformed segmentation ({error}): export it again.") from None


def _checked_polygons(segmentation: Any) -> list[list[float]]:
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = [np.array(part, np.float64).ravel() for part in parts]
    if any(len(each) % 2 or not (np.abs(each) <= MAX_COORDINATE).all() for each in polygons):
        raise ValueError("a polygon must be a list of x and y in pixels")
    return [each.tolist() for each in polygons if len(each) >= 6]  # a line covers nothing


def _checked_rle(tools: Any, rle: dict[str, Any], shape: list[int]) -> Any:
    if list(rle["size"]) != shape:
        raise ValueError(f"the RLE has the size {rle['size']}, and the image {shape}")
    counts = _expanded(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    if min(counts) < 0 or sum(counts) != shape[0] * shape[1]:
        raise ValueError("the RLE's counts do not add up to the image's size")
    return tools.frPyObjects({"size": shape, "counts": counts}, *shape)


def _expanded(text: str) -> list[int]:
    """The counts of a compressed RLE. Where they are too few, pycocotools would fill the mask with any memory."""
    numbers = re.findall(r"[P-o]{0,6}[0-O]", text)  # five bits a character, and a sixth for "more"
    if sum(map(len, numbers)) != len(text):
        raise ValueError("the RLE's text is damaged")
    counts: list[int] = []
    for number in numbers:
        digits = [(ord(character) - ord("0")) % 32 for character in number]
        value = sum(digit << 5 * place for place, digit in enumerate(digits))
        if digits[-1] >= 16:  # the sign
            value -= 1 << 5 * len(digits)
        counts.append(value + counts[-2] if len(counts) > 2 else value)  # later ones are differences
    return counts


def _pycocotools(path: Path) -> Any:
    try:
        from pycocotools import mask
    except ImportError:
        raise UserError(f"reading {path} needs pycocotools: run pip install pycocotools.") from None
    return mask


def _two_readings(folder: Path, image: Path, *sources: Path) -> str:
    choices = "".join(f"\n  --image_dir {image.parent} --mask_dir {source}" for source in sources)
    return f"two COCO files under {folder} label {image.name}. Choose one:{choices}"
