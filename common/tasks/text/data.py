"""A text detection data set: find the images and their labels, and check them all."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import files
from common.errors import UserError
from common.report import Progress, log
from common.tasks import images
from common.tasks.text import labels, maps

SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


class Page(NamedTuple):
    image: Path
    regions: list[labels.Region]

    def pixels(self) -> np.ndarray:
        return np.asarray(images.to_rgb(images.upright(self.image)))


def load(
    folder: Path, train: tuple[str, str], test: tuple[str, str], val_share: float
) -> dict[str, list[Page]]:
    """The splits, always with a "val". `train` and `test` may each name images and labels outright."""
    splits = {} if any(train) else _find(folder)
    for split, names in (("train", train), ("test", test)):
        if any(names):
            if absent := [name for name in names if not name or not (folder / name).exists()]:
                flags = "--img_dir and --gt_dir" if split == "train" else "--test_img_dir and --test_gt_dir"
                raise UserError(
                    f"there is nothing at {absent[0]!r}, here or under {folder}: set both {flags}."
                )
            splits[split] = _pair(folder / names[0], folder / names[1])
    splits = {split: pages for split, pages in splits.items() if pages}
    if "val" not in splits and len(splits.get("train", [])) > 1 and (val_share or "test" not in splits):
        splits["train"], splits["val"] = images.hold_out(
            splits["train"], val_share, lambda page: page.image.name
        )
    _check(splits)
    if "val" not in splits:
        if "test" not in splits:
            raise UserError(f"{folder} has too few labelled images: give it at least two.")
        log.info("Nothing is held out, so the test split serves for validation too.")
        splits["val"] = splits["test"]
    return splits


def _find(folder: Path) -> dict[str, list[Page]]:
    """The splits under a folder, which the words train, val and test in paths tell apart."""
    paths = list(files.visible_files(folder))
    pictures = [path for path in paths if images.is_image(path)]
    texts = [path for path in paths if path.suffix.lower() == ".txt"]
    splits: dict[str, list[Page]] = {}
    truths = [path for path in texts if path.name.startswith("gt_")]
    for split in sorted({_split_of(path.parent, folder) for path in truths}):
        own = [
            [path for path in group if _split_of(path.parent, folder) == split]
            for group in (pictures, truths)
        ]
        splits[split] = _from_icdar(*own)
    for path in [] if truths else filter(labels.is_paddle, texts):
        splits.setdefault(_split_of(path, folder), []).extend(_from_paddle(path, pictures, folder))
    if not splits:
        raise UserError(f"there are no gt_*.txt or PaddleOCR label files under {folder}: check --data_url.")
    return splits


def _pair(image_folder: Path, truth: Path) -> list[Page]:
    """One split, from a folder of images and either a folder of ICDAR files or one PaddleOCR file."""
    pictures = list(images.find(image_folder).values())
    if truth.is_file():
        return _from_paddle(truth, pictures, image_folder)
    return _from_icdar(
        pictures, [path for path in files.visible_files(truth) if path.suffix.lower() == ".txt"]
    )


def _check(splits: dict[str, list[Page]]) -> None:
    """Open every image, and count the regions that training will have to ignore."""
    pages = [page for pages in splits.values() for page in pages]
    with closing(Progress("checking", len(pages), "image")) as progress:

        def unusable(page: Page) -> int:
            size = images.upright(page.image).size
            progress.advance()
            return sum(
                not region.is_ignored and not maps.is_usable(region.points, size) for region in page.regions
            )

        with ThreadPoolExecutor(4) as pool:
            counts = list(pool.map(unusable, pages))
    log.info("Images: " + ", ".join(f"{len(pages)} {split}" for split, pages in sorted(splits.items())) + ".")
    if any(counts):
        example = pages[np.flatnonzero(counts)[0]].image
        log.warning(
            f"training ignores {sum(counts)} flat, self-crossing or off-image polygons, such as one in {example}"
        )


def fingerprint(splits: dict[str, list[Page]]) -> str:
    parts = (
        (
            split,
            page.image.name,
            page.image.stat().st_size,
            [(r.points.tolist(), r.is_ignored) for r in page.regions],
        )
        for split in ("train", "val")
        for page in splits.get(split, [])
    )
    of_labels = files.digest("".join(files.digest(ascii(part).encode()) for part in parts).encode())
    paths = [page.image for split in ("train", "val") for page in splits.get(split, [])]
    return of_labels + files.content_fingerprint(paths)


def by_image(paths: list[Path], prefix: str) -> dict[str, Path]:
    """Label files by their image's stem: gt_img_1.txt, img_1.txt and img_1.jpg.txt all give img_1."""
    found: dict[str, Path] = {}
    for path in paths:
        stem = path.stem.removeprefix(prefix)
        stem = Path(stem).stem if images.is_image(Path(stem)) else stem
        if found.setdefault(stem, path) != path:
            raise UserError(f"{found[stem]} and {path} are for the same image name: remove or rename one.")
    return found


def _split_of(path: Path, folder: Path) -> str:
    words = SPLIT_WORD.findall(path.relative_to(folder).as_posix().lower())
    return words[-1] if words else "train"


def _from_icdar(pictures: list[Path], truths: list[Path]) -> list[Page]:
    images_by_stem, truths_by_stem = by_image(pictures, ""), by_image(truths, "gt_")
    for stem, path in images_by_stem.items():
        if stem not in truths_by_stem:
            raise UserError(
                f"{path} has no gt_{stem}.txt: add one, empty if there is no text, or remove the image."
            )
    for stem, path in truths_by_stem.items():
        if stem not in images_by_stem and path.name.startswith("gt_"):
            raise UserError(f"{path} has no image named {stem}: add it, or remove the file.")
    return [
        Page(path, labels.read_icdar(truths_by_stem[stem])) for stem, path in sorted(images_by_stem.items())
    ]


def _from_paddle(path: Path, pictures: list[Path], folder: Path) -> list[Page]:
    named: dict[str, list[Path]] = {}
    for picture in pictures:
        named.setdefault(picture.name, []).append(picture)
    pages = []
    for where, name, regions in labels.read_paddle(path):
        # The path may start anywhere, so take the image that shares the most of its end, then its split.
        parts = name.split("/")[::-1]
        fits = {
            picture: (
                sum(a == b for a, b in zip(parts, picture.parts[::-1])),
                _split_of(picture.parent, folder) == _split_of(Path(path.name), Path()),
            )
            for picture in named.get(parts[0], [])
        }
        best = [picture for picture, fit in fits.items() if fit == max(fits.values())]
        if len(best) != 1:
            raise UserError(f"{where}: {len(best)} images under {folder} match {name}: mend the path.")
        pages.append(Page(best[0], regions))
    return pages
