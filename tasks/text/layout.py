"""Find a text detection data set's label files, and match each to its image."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from common import files
from common.errors import UserError
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.splits import split_of
from tasks import labelme
from tasks.album import Album
from tasks.names import plain
from tasks.text import labelme_regions, labels, total_text


class Labelled(NamedTuple):
    image: Path
    regions: list[labels.Region]
    size: tuple[int, int] | None = None  # of the image as LabelMe showed it


def find(folder: Path, scan: Scan) -> dict[str, list[Labelled]]:
    """The splits under a folder, which the words train, val and test in paths tell apart."""
    paths = scan.data_files(folder)
    pictures = [path for path in paths if images.is_image(path)]
    texts = [path for path in paths if path.suffix.lower() == ".txt"]
    splits: dict[str, list[Labelled]] = {}

    def by_split(group: list[Path]) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in group:
            found.setdefault(split_of(path.parent, folder) or "train", []).append(path)
        return found

    if truths := _one_for_each_image(paths, lambda path: path.name.startswith(("gt_", total_text.PREFIX))):
        pictures_by_split = by_split(pictures)
        for split, own in sorted(by_split(truths).items()):
            splits[split] = _from_own_files(pictures_by_split.get(split, []), own, scan)
    elif paddle_files := list(filter(labels.is_paddle, texts)):
        splits = _from_paddle_files(folder, pictures, paddle_files, scan)
    else:
        for each in _from_labelme(folder, pictures, paths, scan):
            splits.setdefault(split_of(each.image.parent, folder) or "train", []).append(each)
    if not splits:
        scan.report()
        raise UserError(
            f"there are no gt_*.txt, Total-Text, PaddleOCR or LabelMe files under {folder}: check --data_url, "
            "or name the folders with --img_dir and --gt_dir."
        )
    return splits


def pair(image_folder: Path, truth: Path, scan: Scan) -> list[Labelled]:
    """One split, from a folder of images and either a folder of label files or one PaddleOCR file."""
    pictures = list(scan.images_at(image_folder).values())
    if truth.is_file():
        return _from_paddle(truth, Album(image_folder, pictures), scan)
    paths = scan.data_files(truth)
    from_labelme = _from_labelme(image_folder, pictures, paths, scan)
    return from_labelme or _from_own_files(pictures, _one_for_each_image(paths, lambda _: True), scan)


def by_image(paths: list[Path], prefix: str, scan: Scan | None = None) -> dict[str, Path]:
    """Label files by their image's stem: gt_img_1.txt, img_1.txt and img_1.jpg.txt all give img_1."""
    found: dict[str, Path] = {}
    for path in paths:
        stem = plain(path.stem)
        stem = stem.removeprefix(
            total_text.PREFIX if prefix and stem.startswith(total_text.PREFIX) else prefix
        )
        stem = stem.rpartition(".")[0] if stem.lower().endswith(images.SUFFIXES) else stem
        if found.setdefault(stem, path) != path:
            problem = f"{found[stem]} and {path} are for the same image name: remove or rename one."
            if not scan:
                raise UserError(problem)
            scan.problem(problem)
    return found


def _one_for_each_image(paths: list[Path], is_wanted: Callable[[Path], bool]) -> list[Path]:
    """Total-Text comes as both text and MATLAB files, and one kind is enough."""
    for suffix in (".txt", ".mat"):
        if found := [path for path in paths if path.suffix.lower() == suffix and is_wanted(path)]:
            return found
    return []


def _from_own_files(pictures: list[Path], truths: list[Path], scan: Scan) -> list[Labelled]:
    images_by_stem, truths_by_stem = by_image(pictures, "", scan), by_image(truths, "gt_", scan)
    for stem, path in truths_by_stem.items():
        if stem not in images_by_stem and path.name.startswith(("gt_", total_text.PREFIX)):
            scan.problem(f"{path} has no image named {stem}: add it, or remove the file.")
    prefix = total_text.PREFIX if truths and truths[0].name.startswith(total_text.PREFIX) else "gt_"
    found = []
    for stem, path in sorted(images_by_stem.items()):
        with scan.noting_problems():
            if stem not in truths_by_stem:
                raise UserError(
                    f"{path} has no {prefix}{stem}.txt: add one, empty if there is no text, or remove the image."
                )
            found.append(Labelled(path, read_regions(truths_by_stem[stem], scan)))
    return found


def read_regions(path: Path, scan: Scan) -> list[labels.Region]:
    """One image's own label file."""
    if path.suffix.lower() == ".mat":
        return total_text.read_mat(path)
    text = files.read_text(path, labels.LIMIT_MB, scan.encoding)
    return (
        total_text.parse(path, text)
        if total_text.is_total_text(text)
        else labels.parse_icdar(path, text, scan)
    )


def _from_paddle_files(
    folder: Path, pictures: list[Path], paths: list[Path], scan: Scan
) -> dict[str, list[Labelled]]:
    """PPOCRLabel's Label.txt often stays beside the lists made from it, and must not add their images to training."""
    album = Album(folder, pictures)
    sources = [(split_of(path, folder), _from_paddle(path, album, scan)) for path in paths]
    assigned = {each.image for split, items in sources if split for each in items}
    splits: dict[str, list[Labelled]] = {}
    for split, items in sources:
        kept = [each for each in items if split or each.image not in assigned]
        splits.setdefault(split or "train", []).extend(kept)
    return splits


def _from_paddle(path: Path, album: Album, scan: Scan) -> list[Labelled]:
    found = []
    for where, line in labels.lines_of(path, files.read_text(path, labels.PADDLE_LIMIT_MB, scan.encoding)):
        with scan.noting_problems():
            name, regions = labels.parse_paddle_row(where, line)
            found.append(Labelled(album.find_one(name, path, where), regions))
    return found


def _from_labelme(folder: Path, pictures: list[Path], paths: list[Path], scan: Scan) -> list[Labelled]:
    found = []
    if label_files := labelme.find_files(paths, pictures):
        for image, path in sorted(labelme.pair_with_images(label_files, pictures, folder, scan)):
            with scan.noting_problems():
                annotation = labelme.read(path, scan.encoding)
                found.append(Labelled(image, labelme_regions.regions_of(annotation), annotation.size))
    return found
