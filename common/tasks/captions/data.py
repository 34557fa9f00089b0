"""Find a folder's captions, match them to its images, and split them."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import images
from common.tasks.captions import formats, words

SPLITS = {"train": "train", "training": "train", "test": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_WORD = re.compile(rf"(?<![A-Za-z])(?i:{'|'.join(SPLITS)})(?![a-z])")
PROBLEMS_SHOWN = 10


@dataclass
class Photo:
    path: Path
    captions: list[list[str]] = field(default_factory=list)  # each as its words
    digest: str = ""  # of the file's content


Splits = dict[str, list[Photo]]


def load(folder: Path, chosen: str = "", val_share: float = 0.1, skip_bad: bool = False) -> Splits:
    """The photos of each split. `chosen` is --captions. All that is wrong is reported at once."""
    paths = list(files.visible_files(folder))
    kinds = {path: formats.kind(path) for path in paths}
    sources = _choose(folder, kinds, chosen)
    log.info(f"Captions: {', '.join(path.name for path in sources)}")
    lists = [path for path in paths if kinds[path] == "list" and split_of(path, folder)]
    problems: list[str] = []
    found: dict[str, dict[Path, Photo]] = defaultdict(dict)
    owners: dict[Path, str] = {}
    for place, split, path, caption in _captions(folder, sources, lists, _Album(folder, paths), problems):
        if owners.setdefault(path, split) != split:
            problems.append(f"{place}: {path.name} is in both the {owners[path]} and the {split} split")
        else:
            found[split].setdefault(path, Photo(path)).captions.append(caption)
    _report(problems, skip_bad)
    splits = {split: list(photos.values()) for split, photos in found.items()}
    if not splits:
        raise UserError(f"{sources[0]} holds no captions: check --captions.")
    if "val" not in splits and len(splits.get("train", ())) > 1:
        splits["train"], splits["val"] = images.hold_out(splits["train"], val_share, lambda p: p.path.name)
    log.info("Images: " + ", ".join(f"{len(photos)} {split}" for split, photos in splits.items()))
    for photo in (photo for photos in splits.values() for photo in photos):
        photo.digest = files.digest(photo.path)
    return splits


def fingerprint(splits: Splits) -> str:
    """Identifies what training sees, wherever the files lie and whatever their format."""
    seen = ([photo.digest, photo.captions] for split in ("train", "val") for photo in splits[split])
    return files.digest("".join(files.digest(json.dumps(photo).encode()) for photo in seen).encode())


def split_of(path: Path, folder: Path) -> str:
    """The split that a file's name, or else one of its folders, speaks of."""
    found = SPLIT_WORD.findall(os.path.relpath(path, folder) if folder in path.parents else path.name)
    return SPLITS[found[-1].lower()] if found else ""


def _choose(folder: Path, kinds: dict[Path, str], chosen: str) -> list[Path]:
    """The files of one set: those whose names differ only in the split, and perhaps in a date."""
    names = {path: path.relative_to(folder).as_posix() for path in kinds}
    candidates = [path for path in kinds if kinds[path] == "captions"]
    named = [path for path in kinds if chosen in (names[path], path.name)]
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
            f"found no captions in {folder}: add AI Challenger or COCO JSON, a Flickr token file or an "
            "image,caption CSV, or name the file with --captions."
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


class _Album:
    """Finds the image that a record means, by the end of its path, with or without the suffix."""

    def __init__(self, folder: Path, paths: list[Path]) -> None:
        self.folder = folder
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        for path in filter(images.is_image, paths):
            self.by_name[images.plain(path.name)].append(path)
            self.by_name[images.plain(path.stem)].append(path)

    def find(self, name: str, split: str) -> list[Path]:
        parts = images.plain(name).replace("\\", "/").split("/")
        found = self.by_name.get(parts[-1], [])
        for depth in range(2, len(parts) + 1):
            found = [path for path in found if path.parts[-depth:-1] == tuple(parts[-depth:-1])] or found
        if len(found) > 1:
            found = [path for path in found if split_of(path.parent, self.folder) == split] or found
        return found


def _captions(
    folder: Path, sources: list[Path], lists: list[Path], album: _Album, problems: list[str]
) -> Iterator[tuple[str, str, Path, list[str]]]:
    """Each good caption's place, split, image and words."""
    listed: dict[str, str] = {}
    uncaptioned: dict[str, str] = {}
    for path in lists if not any(split_of(source, folder) for source in sources) else ():
        for place, line in formats.lines_of(path):
            name, split = _last_part(line), split_of(path, folder)
            if listed.setdefault(name, split) != split:
                problems.append(f"{place}: {name} is in both the {listed[name]} and the {split} split")
            uncaptioned[name] = place
    unlisted = "" if "train" in listed.values() else "train"

    for source in sources:
        own = split_of(source, folder)
        for place, image, text, said in formats.read(source):
            uncaptioned.pop(_last_part(image), None)
            split = SPLITS.get(said.lower()) if said else own or listed.get(_last_part(image), unlisted)
            if not image:
                problems.append(f"{place}: this should be {text}")
            elif split is None:
                problems.append(f"{place}: the split {said!r} is not train, val or test")
            elif not split:
                continue  # the lists leave it out
            elif len(paths := album.find(image, split)) != 1:
                problems.append(f"{place}: there is {'more than one' if paths else 'no'} image {image!r}")
            elif not (caption := words.split(text)):
                problems.append(f"{place}: a caption of {image} is empty")
            else:
                yield place, split, paths[0], caption
    problems += [f"{place}: {name!r} has no caption" for name, place in uncaptioned.items()]


def _last_part(name: str) -> str:
    return images.plain(name).replace("\\", "/").rpartition("/")[2]


def _report(problems: list[str], skip_bad: bool) -> None:
    lines = problems[:PROBLEMS_SHOWN]
    lines += [f"and {len(problems) - len(lines)} more"] if problems[len(lines) :] else []
    shown = "".join(f"\n  {line}" for line in lines)
    if problems and not skip_bad:
        raise UserError(
            f"some captions cannot be used: mend them, or leave them out by --skip_bad true.{shown}"
        )
    if problems:
        log.warning(f"leaving out {len(problems)} captions:{shown}")
