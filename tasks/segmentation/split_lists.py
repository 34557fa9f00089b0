"""Splits from lists of images, such as train.txt and val.txt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from common import files
from common.errors import UserError
from common.report import log
from common.tasks.scan import Scan
from common.tasks.splits import SPLITS
from tasks.album import Album
from tasks.names import plain
from tasks.segmentation.pairs import Labels, Pair

LIMIT_MB = 64


class Index:
    """Finds the pair that a line of a list means."""

    def __init__(self, folder: Path, pairs: Sequence[Pair]) -> None:
        self._folder = folder
        self._pairs = {pair.image: pair for pair in pairs}
        self._album = Album(folder, self._pairs)

    def find(self, line: str) -> Pair | None:
        """A line is an image's name or path, with or without its suffix. More columns may follow."""
        for name in (line, line.replace(",", " ").split()[0]):
            name = name.strip('"')
            found = self._album.find(name)
            if len(found) > 1:  # a.jpg is meant, and not day1/a.jpg
                found = self._album.find(f"{self._folder.name}/{name}")
            if len(found) == 1:
                return self._pairs[found[0]]
        return None


def find_and_apply(labels: Labels, folder: Path, paths: Sequence[Path], scan: Scan) -> None:
    """For data whose folders name no splits. Only lists that name its images count."""
    candidates = [path for path in paths if _word(path) in SPLITS]
    if not candidates or list(labels.splits) != ["train"] or any(labels.split_folders):
        return
    index = Index(folder, labels.splits["train"])
    lists = [path for path in candidates if _names_an_image(path, index, scan)]
    if other := next((path for path in lists if path.parent != lists[0].parent), None):
        scan.doubt(f"{lists[0]} and {other} are in different sets of split lists: keep only one set.")
    elif lists:
        apply(labels, lists, index, scan)
        labels.split_folders |= {path.name for path in lists}


def apply(labels: Labels, lists: Sequence[Path], index: Index, scan: Scan) -> None:
    """Share out the training split. With no list for training, that keeps what the other lists leave."""
    everything = labels.splits.pop("train")
    for word, split in SPLITS.items():
        for path in (path for path in lists if _word(path) == word and split not in labels.splits):
            if members := _listed(path, split, index, scan):
                labels.splits[split] = [pair for pair in everything if pair in members]
                labels.split_folders |= set() if path.name == f"{split}.txt" else {path.name}
                log.info(f"The {split} split is listed in {path}.")
    held_out = {pair for split, pairs in labels.splits.items() if split != "train" for pair in pairs}
    training = labels.splits.setdefault("train", [pair for pair in everything if pair not in held_out])
    if unlisted := sorted(set(everything) - held_out - set(training)):
        log.info(f"Leaving out {len(unlisted)} images that no list names, such as {unlisted[0].image}.")
    _keep_apart(labels, scan)


def _keep_apart(labels: Labels, scan: Scan) -> None:
    """No training image is scored, and no test image chooses the best epoch."""
    for split, other in (("test", "train"), ("val", "train"), ("val", "test")):
        pairs = labels.splits.get(split, [])
        if not (shared := set(pairs) & set(labels.splits.get(other, []))):
            continue
        text = f"{len(shared)} images of the {split} list are in the {other} list too, such as {min(shared).image}"
        if scan.is_strict:
            log.info(f"{text}. They are left out of the {split} split.")
            labels.splits[split] = [pair for pair in pairs if pair not in shared]
            labels.split_folders.add(f"{split} without {other}")
        else:
            scan.doubt(f"{text}, so the scores are too high.")


def _word(path: Path) -> str:
    """PaddleSeg's lists are named like train_list.txt."""
    return path.stem.lower().removesuffix("_list") if path.suffix.lower() == ".txt" else ""


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(files.read_text(path, LIMIT_MB, encoding).split("\n"), 1):
        line = plain(line).strip("\ufeff\x1a").strip()
        if line.replace(",", "").strip():
            yield number, line


def _names_an_image(path: Path, index: Index, scan: Scan) -> bool:
    try:
        return any(index.find(line) for _, line in _lines(path, scan.encoding))
    except UserError as error:  # nothing tells whether an unreadable file is a list
        scan.doubt(str(error))
        return False


def _listed(path: Path, split: str, index: Index, scan: Scan) -> set[Pair]:
    found = [(number, line, index.find(line)) for number, line in _lines(path, scan.encoding)]
    members = {pair for _, _, pair in found if pair}
    if split == "test" and not members:  # VOC does not publish its test masks
        return members
    for number, line, pair in found:
        if not pair and not line.startswith("#"):
            scan.problem(
                f"{path}, line {number}: {line[:200]!r} is not one image with a mask: correct the line, or drop it."
            )
    return members
