"""Pascal VOC's layout, which LabelMe and CVAT export too."""

from __future__ import annotations

from pathlib import Path

from common.errors import UserError
from common.tasks import images
from common.tasks.scan import Scan
from tasks.names import plain
from tasks.segmentation import class_list, split_lists
from tasks.segmentation.pairs import Labels, Pair

FORMAT = "Pascal VOC"
CLASS_COUNT = 21
IMAGE_FOLDER = "JPEGImages"
MASK_FOLDERS = ("SegmentationClass", "SegmentationClassPNG")  # LabelMe 4 wrote .npy files into the first
OBJECT_FOLDER = "SegmentationObject"


def find(paths: list[Path], scan: Scan) -> Labels | None:
    mask_folders = _mask_folders(paths)
    if not mask_folders:
        return None
    root = mask_folders[0].parent
    if other := next((folder.parent for folder in mask_folders if folder.parent != root), None):
        raise UserError(f"{root} and {other} are both VOC data sets: point --data_url at one.")
    pictures = list(filter(images.is_image, paths))
    photos, masks = _by_name(pictures, root / IMAGE_FOLDER), _by_name(pictures, mask_folders[0])
    if not photos and len(without_object_masks(pictures)) == len(masks):
        raise UserError(
            f"{mask_folders[0]} has masks, but there are no images: put them into {root / IMAGE_FOLDER}. "
            'CVAT exports them only with "Save images".'
        )
    if not photos:
        return None
    for name in sorted(masks.keys() - photos.keys()):
        scan.problem(f"{masks[name]} has no image of the same name: add it, or remove the mask.")
    pairs = [Pair(photos[name], masks[name]) for name in sorted(masks) if name in photos]

    texts = [path for path in paths if not images.is_image(path)]
    names = class_list.find([path for path in texts if path.parent == root], scan.encoding)
    labels = Labels(FORMAT, {"train": pairs}, names=class_list.by_value(names))
    list_folder = root / "ImageSets" / "Segmentation"
    if lists := [path for path in texts if path.parent == list_folder]:
        split_lists.apply(labels, lists, split_lists.Index(root / IMAGE_FOLDER, pairs), scan)
    return labels


def without_object_masks(pictures: list[Path]) -> list[Path]:
    """Beside the masks of classes, those that number the objects are neither images nor labels."""
    folders = {folder.parent / OBJECT_FOLDER for folder in _mask_folders(pictures)}
    unwanted = {path for folder in folders for path in _by_name(pictures, folder).values()}
    return [path for path in pictures if path not in unwanted] if unwanted else pictures


def _mask_folders(paths: list[Path]) -> list[Path]:
    parents = {path.parent for path in paths if MASK_FOLDERS[0] in str(path) and images.is_image(path)}
    return sorted(
        {each for parent in parents for each in (parent, *parent.parents) if each.name in MASK_FOLDERS}
    )


def _by_name(pictures: list[Path], folder: Path) -> dict[str, Path]:
    """CVAT keeps the subfolders that the images came in, so a name may be day1/frame_7."""
    depth = len(folder.parts)
    inside = (path for path in pictures if path.parts[:depth] == folder.parts)
    return {plain("/".join([*path.parts[depth:-1], path.stem])): path for path in inside}
