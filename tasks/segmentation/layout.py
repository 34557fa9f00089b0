"""Tell which format a data set has, and where its images and labels are."""

from __future__ import annotations

import glob
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from common import files
from common.errors import UserError
from common.tasks import images
from common.tasks.scan import Scan
from tasks import labelme
from tasks.segmentation import cityscapes, class_list, coco, labelme_masks, split_lists, voc
from tasks.segmentation.groups import IMAGE, MASK, make_groups, shared_start
from tasks.segmentation.pairing import Pairing
from tasks.segmentation.pairs import Labels

JSON_FILES_GLANCED_AT = 20


def detect(folder: Path, paths: list[Path], scan: Scan) -> Labels:
    """The labels among a folder's files, with no flag to go by."""
    pictures = list(filter(images.is_image, paths))
    if labels := voc.find(paths, scan) or cityscapes.find(pictures, pictures, scan):
        return labels
    labels = _by_names(folder, voc.without_object_masks(pictures), paths, scan)
    split_lists.find_and_apply(labels, folder, paths, scan)
    return labels


def _by_names(folder: Path, pictures: list[Path], paths: list[Path], scan: Scan) -> Labels:
    pairing = Pairing(make_groups(folder, pictures), scan)
    if not pairing.by_words() and (labels := _from_json(folder, pictures, paths, scan)):
        if labels.format == "LabelMe":
            _doubt_other_labels(labels, list(filter(coco.is_coco, _shared_json(pictures, paths))), scan)
        return labels
    if not pairing.by_content():
        raise pairing.refuse(folder)
    labels = pairing.labels()
    labels.names = class_list.by_value(class_list.find(paths, scan.encoding, class_list.MASK_LISTS))
    json_files = [path for path in paths if path.suffix.lower() == ".json"]
    _doubt_other_labels(labels, json_files, scan)
    return labels


def from_flags(folder: Path, train: Sequence[str], val: Sequence[str], scan: Scan) -> Labels:
    """`train` is --image_dir and --mask_dir, and `val` is their twins for validation."""
    labels = _named(folder, train, "", scan)
    if any(val):
        val_labels = _named(folder, val, "val_", scan)
        if val_labels.format != labels.format:
            raise UserError(
                f"--mask_dir has {labels.format}, but --val_mask_dir has {val_labels.format}: use one."
            )
        val_pairs = [pair for pairs in val_labels.splits.values() for pair in pairs]
        val_images = {pair.image for pair in val_pairs}
        for split, pairs in labels.splits.items():  # one folder may lie inside the other
            labels.splits[split] = [pair for pair in pairs if pair.image not in val_images]
        labels.splits["val"] = val_pairs
        labels.names += [name for name in val_labels.names if name not in labels.names]
        if (draw_train := labels.draw) and (draw_val := val_labels.draw):
            labels.draw = lambda pair, names: (draw_val if pair.image in val_images else draw_train)(
                pair, names
            )
    return labels


def _named(folder: Path, values: Sequence[str], prefix: str, scan: Scan) -> Labels:
    flags = f"--{prefix}image_dir", f"--{prefix}mask_dir"
    if not all(values):
        raise UserError(f"{flags[0]} and {flags[1]} go together: give both.")
    image_files, label_files = (_files_at(folder, value, flag, scan) for value, flag in zip(values, flags))
    if image_files == label_files:
        return detect(Path(os.path.commonpath([path.parent for path in image_files])), image_files, scan)
    # Where one folder lies inside the other, its files belong to the inner one.
    if set(image_files) <= set(label_files):
        label_files = sorted(set(label_files) - set(image_files))
    pictures = sorted(filter(images.is_image, set(image_files) - set(label_files)))
    if not pictures:
        raise UserError(f"there are no images at {values[0]}: check {flags[0]}.")
    if not (labels := _between(folder, pictures, label_files, scan)):
        raise UserError(
            f"the files of {flags[0]} and {flags[1]} have no matching names, as in {pictures[0].name} and "
            f"{label_files[0].name}: give each mask the name of its image."
        )
    if len(labels.splits) == 1:  # the flags say what these are for, whatever their folder is called
        labels.splits = {"train": next(iter(labels.splits.values()))}
    return labels


def _between(folder: Path, pictures: list[Path], label_files: list[Path], scan: Scan) -> Labels | None:
    mask_images = [path for path in label_files if images.is_image(path)]
    if labels := cityscapes.find(pictures, mask_images, scan):
        return labels
    groups = []
    for role, paths in ((IMAGE, pictures), (MASK, mask_images)):
        for group in make_groups(folder, paths):
            group.role = role
            groups.append(group)
    pairing = Pairing(groups, scan)
    if pairing.by_words():
        return pairing.labels()
    top = Path(os.path.commonpath([path.parent for path in pictures]))
    return _from_json(top, pictures, label_files, scan)


def _files_at(folder: Path, value: str, flag: str, scan: Scan) -> list[Path]:
    """A folder, a file or a pattern with *, under --data_url or else in the working folder."""
    for base in (folder, Path.cwd()):
        location = base / files.at(value)
        pattern = os.path.join(glob.escape(str(base)), os.path.expanduser(value))
        matches = [location] if location.exists() else map(Path, sorted(glob.glob(pattern)))
        found = [
            path for match in matches for path in (scan.data_files(match) if match.is_dir() else [match])
        ]
        if found:
            return [Path(os.path.normpath(path)) for path in found]
    raise UserError(f"there are no files at {value!r}, under {folder} or here: check {flag}.")


def _from_json(folder: Path, pictures: list[Path], paths: list[Path], scan: Scan) -> Labels | None:
    shared_files = _shared_json(pictures, paths)
    is_named_alone = paths == shared_files[:1]
    coco_files = shared_files if is_named_alone else list(filter(coco.is_coco, shared_files))
    if labels := labelme_masks.find(folder, pictures, paths, scan):
        return labels
    return coco.find(folder, pictures, coco_files, scan) if coco_files else None


def _shared_json(pictures: list[Path], paths: list[Path]) -> list[Path]:
    """The JSON files that are not named after one image."""
    stems = {path.stem for path in pictures}
    return [path for path in paths if path.suffix.lower() == ".json" and path.stem not in stems]


def _doubt_other_labels(labels: Labels, json_files: list[Path], scan: Scan) -> None:
    pairs = [pair for each in labels.splits.values() for pair in each]
    if not (pairs and any(map(_has_labels, json_files[:JSON_FILES_GLANCED_AT]))):
        return
    others = list(filter(labelme.is_labelme, json_files)) or list(filter(coco.is_coco, json_files))
    image_dir = _pattern([pair.image for pair in pairs])
    choices = (
        shlex.join(["--image_dir", image_dir, "--mask_dir", _pattern(paths)])
        for paths in ([pair.mask for pair in pairs], others)
    )
    scan.doubt("the data has two sets of labels. Choose one:" + "".join(f"\n  {each}" for each in choices))


def _has_labels(path: Path) -> bool:
    return labelme.is_labelme(path) or coco.is_coco(path)


def _pattern(paths: list[Path]) -> str:
    """A value for --image_dir or --mask_dir that finds these files in every split."""
    if len({len(path.parts) for path in paths}) > 1:
        return os.path.commonpath(paths)
    parts = []
    for names in map(set, zip(*(path.parts for path in paths))):
        length, example = shared_start(name[::-1] for name in names), min(names)
        ending = example[len(example) - length :]
        parts.append(("*" if len(names) > 1 else "") + glob.escape(ending))
    return os.path.join(*parts)
