"""Find a folder's captions, match them to its images, and split them."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.splits import SPLIT_WORD, SPLITS, log_sizes, split_of, with_validation
from tasks.album import Album
from tasks.captions import formats, words
from tasks.names import plain


@dataclass
class Photo:
    path: Path
    captions: list[list[str]] = field(default_factory=list)  # each as its words
    digest: str = ""  # of the file's content


Splits = dict[str, list[Photo]]


def load(folder: Path, chosen: str = "", val_share: float = 0.1, scan: Scan | None = None) -> Splits:
    """The photos of each split. `chosen` is --captions. All that is wrong is reported at once."""
    scan = scan or Scan()
    paths = scan.data_files(folder)
    sources, album = _choose(folder, paths, chosen, scan), Album(folder, paths)
    log.info(f"Captions: {', '.join(path.name for path in sources)}")
    lists = [
        path
        for path in paths
        if path.suffix == ".txt" and split_of(path, folder) and _is_list(path, album, scan)
    ]
    found: dict[str, dict[Path, Photo]] = defaultdict(dict)
    owners: dict[Path, str] = {}
    for place, split, path, caption in _captions(folder, sources, lists, album, scan):
        if owners.setdefault(path, split) != split:
            scan.problem(f"{place}: {path.name} is in both the {owners[path]} and the {split} split")
        else:
            found[split].setdefault(path, Photo(path)).captions.append(caption)
    examined = scan.examine(list(owners), images.inspect, list(owners))
    readable = {path: facts for path, facts in examined if not scan.refuses_image(path, facts)}
    scan.report()
    if not readable:
        raise UserError(f"{sources[0]} holds no captions: check --captions.")
    splits: Splits = {split: [] for split in found}
    for path, facts in readable.items():
        photo = found[owners[path]][path]
        photo.digest = files.digest(path)
        if facts["has_extra_band"]:  # the features are those of the other bands
            photo.digest = files.digest(f"{photo.digest} without its extra band".encode())
        splits[owners[path]].append(photo)
    splits = with_validation(splits, val_share, lambda photo: photo.path.name, scan.mode)
    log_sizes(splits)
    return splits


def log_words(photos: list[Photo], vocabulary: list[str], max_words: int) -> None:
    captions = [caption for photo in photos for caption in photo.captions]
    known = set(vocabulary)
    is_unknown = [word not in known for caption in captions for word in caption]
    log.info(
        f"{len(captions)} training captions, of {len(is_unknown) / len(captions):.1f} words on average. "
        f"{sum(len(caption) > max_words for caption in captions)} are longer than --max_words, and are cut."
    )
    log.info(
        f"The vocabulary has {len(vocabulary) - len(words.SPECIAL)} words. "
        f"{sum(is_unknown) / len(is_unknown):.1%} of the words in the captions are rarer, and become unknown."
    )


def fingerprint(splits: Splits) -> str:
    """Identifies what training sees, wherever the files lie and whatever their format."""
    seen = ([photo.digest, photo.captions] for split in ("train", "val") for photo in splits.get(split, []))
    return files.digest("".join(files.digest(json.dumps(photo).encode()) for photo in seen).encode())


def _choose(folder: Path, paths: list[Path], chosen: str, scan: Scan) -> list[Path]:
    """The files of one set: those whose names differ only in the split, and perhaps in a date."""
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    candidates = [path for path in paths if formats.has_captions(path) and ".lemma." not in path.name]
    if not scan.is_strict:  # rather than ask which set is meant
        candidates = [path for path in candidates if not formats.is_karpathy(path)] or candidates
    named = [path for path in paths if chosen in (names[path], path.name)]
    if chosen and not named and files.at(chosen).is_file():
        return [files.at(chosen)]
    matching = named or [path for path in candidates if fnmatch(names[path], f"*{chosen}*")]
    if not matching:
        others = ", ".join(names[path] for path in candidates[:20])
        if others:
            raise UserError(
                f"no caption file in {folder} matches {chosen!r}: set --captions to one of {others}."
            )
        raise UserError(
            f"found no captions in {folder}: add AI Challenger, COCO or Karpathy JSON, a Flickr token file "
            "or an image,caption CSV, or name the file with --captions."
        )
    for varying in (f"{SPLIT_WORD.pattern}|\\d+", SPLIT_WORD.pattern):
        families = {re.sub(varying, "*", names[path]) for path in matching}
        family = [
            p for p in dict.fromkeys(matching + candidates) if re.sub(varying, "*", names[p]) in families
        ]
        if len(families) == 1 and len({split_of(path, folder) for path in family}) == len(family):
            return sorted(family)
    if "*" in chosen:
        return matching
    sets = sorted({SPLIT_WORD.sub("*", names[path]) for path in matching})
    raise UserError(
        f"{folder} has several sets of captions: choose with --captions among {', '.join(sets[:20])}."
    )


def _lines(path: Path, scan: Scan) -> Iterator[tuple[str, str]]:
    return formats.lines_of(path, files.read_text(path, formats.LIMIT_MB, scan.encoding))


def _is_list(path: Path, album: Album, scan: Scan) -> bool:
    """Whether a text file is a list of these images."""
    try:
        return any(album.find(_stem(line)) for _, line in islice(_lines(path, scan), 100))
    except UserError as error:  # nothing tells whether an unreadable file is a list
        scan.doubt(str(error))
        return False


def _captions(
    folder: Path, sources: list[Path], lists: list[Path], album: Album, scan: Scan
) -> Iterator[tuple[str, str, Path, list[str]]]:
    """Each good caption's place, split, image and words."""
    listed: dict[str, str] = {}
    uncaptioned: dict[str, str] = {}
    for path in lists:
        for place, line in _lines(path, scan):
            name, meant = _stem(line), split_of(path, folder)
            if listed.setdefault(name, meant) != meant:
                scan.problem(f"{place}: {name} is in both the {listed[name]} and the {meant} split")
            uncaptioned[name] = place
    has_training_list = "train" in listed.values()

    for source in sources:
        own = split_of(source, folder)
        rejected = 0
        for place, image, text, said, is_rejected in formats.read(source, scan):
            uncaptioned.pop(_stem(image), None)
            split = SPLITS.get(said.lower()) if said else listed.get(_stem(image), own)
            if not image:
                scan.problem(f"{place}: this should be {text}")
            elif is_rejected:
                rejected += 1
            elif split is None:
                scan.problem(f"{place}: the split {said!r} is not train, val or test")
            elif not split and has_training_list:
                continue  # the lists leave it out
            elif len(paths := album.find(image, split)) != 1:
                scan.problem(f"{place}: there is {'more than one' if paths else 'no'} image {image!r}")
            elif not (caption := words.split(text)):
                scan.problem(f"{place}: a caption of {image} is empty")
            else:
                yield place, split or split_of(paths[0].parent, folder) or "train", paths[0], caption
        if rejected:
            marks = " or ".join(formats.REJECTION_MARKS)
            log.info(f"Leaving out {rejected} captions that {source.name} marks as {marks}.")
    if not any(split_of(source, folder) for source in sources):  # else the lists may be another set's
        for name, place in uncaptioned.items():
            scan.problem(f"{place}: {name!r} has no caption")


def _stem(name: str) -> str:
    last = plain(name).replace("\\", "/").rpartition("/")[2]
    return re.sub(rf"{formats.IMAGE_SUFFIX}$", "", last)
