"""Find a folder's captions, match them to its images, and split them."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import images
from common.tasks.captions import formats, words
from common.tasks.splits import SPLIT_WORD, SPLITS, split_of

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
    sources, album = _choose(folder, paths, chosen), _Album(folder, paths)
    log.info(f"Captions: {', '.join(path.name for path in sources)}")
    lists = [
        path
        for path in paths
        if path.suffix == ".txt" and split_of(path, folder) and album.is_listed_in(path)
    ]
    problems: list[str] = []
    found: dict[str, dict[Path, Photo]] = defaultdict(dict)
    owners: dict[Path, str] = {}
    for place, split, path, caption in _captions(folder, sources, lists, album, problems):
        if owners.setdefault(path, split) != split:
            problems.append(f"{place}: {path.name} is in both the {owners[path]} and the {split} split")
        else:
            found[split].setdefault(path, Photo(path)).captions.append(caption)
    splits = {
        split: readable
        for split, photos in found.items()
        if (readable := [photo for photo in photos.values() if _is_readable(photo, problems, skip_bad)])
    }
    _report(problems, skip_bad)
    if not splits:
        raise UserError(f"{sources[0]} holds no captions: check --captions.")
    if "val" not in splits and len(splits.get("train", ())) > 1:
        splits["train"], splits["val"] = images.hold_out(splits["train"], val_share, lambda p: p.path.name)
    log.info("Images: " + ", ".join(f"{len(photos)} {split}" for split, photos in splits.items()))
    return splits


def fingerprint(splits: Splits) -> str:
    """Identifies what training sees, wherever the files lie and whatever their format."""
    seen = ([photo.digest, photo.captions] for split in ("train", "val") for photo in splits[split])
    return files.digest("".join(files.digest(json.dumps(photo).encode()) for photo in seen).encode())


def _choose(folder: Path, paths: list[Path], chosen: str) -> list[Path]:
    """The files of one set: those whose names differ only in the split, and perhaps in a date."""
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    candidates = [path for path in paths if formats.has_captions(path) and ".lemma." not in path.name]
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
        self.folder_names = {path.parent.name for path in paths}
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        for path in filter(images.is_image, paths):
            self.by_name[images.plain(path.name)].append(path)
            self.by_name[images.plain(path.stem)].append(path)

    def is_listed_in(self, path: Path) -> bool:
        """Whether a text file is a list of these images."""
        with suppress(UserError):
            return any(_stem(line) in self.by_name for _, line in islice(formats.lines_of(path), 100))
        return False

    def find(self, name: str, split: str) -> list[Path]:
        parts = images.plain(name).replace("\\", "/").split("/")
        found = self.by_name.get(parts[-1], [])
        for depth in range(2, len(parts) + 1):
            inside = [path for path in found if path.parts[-depth:-1] == tuple(parts[-depth:-1])]
            # A folder that is not here was another machine's. One that is here must hold the image.
            found = inside if inside or (depth == 2 and parts[-2] in self.folder_names) else found
        if len(found) > 1:
            found = [path for path in found if split_of(path.parent, self.folder) == split] or found
        return found


def _captions(
    folder: Path, sources: list[Path], lists: list[Path], album: _Album, problems: list[str]
) -> Iterator[tuple[str, str, Path, list[str]]]:
    """Each good caption's place, split, image and words."""
    listed: dict[str, str] = {}
    uncaptioned: dict[str, str] = {}
    for path in lists:
        for place, line in formats.lines_of(path):
            name, meant = _stem(line), split_of(path, folder)
            if listed.setdefault(name, meant) != meant:
                problems.append(f"{place}: {name} is in both the {listed[name]} and the {meant} split")
            uncaptioned[name] = place
    has_training_list = "train" in listed.values()

    for source in sources:
        own = split_of(source, folder)
        for place, image, text, said in formats.read(source):
            uncaptioned.pop(_stem(image), None)
            split = SPLITS.get(said.lower()) if said else listed.get(_stem(image), own)
            if not image:
                problems.append(f"{place}: this should be {text}")
            elif split is None:
                problems.append(f"{place}: the split {said!r} is not train, val or test")
            elif not split and has_training_list:
                continue  # the lists leave it out
            elif len(paths := album.find(image, split)) != 1:
                problems.append(f"{place}: there is {'more than one' if paths else 'no'} image {image!r}")
            elif not (caption := words.split(text)):
                problems.append(f"{place}: a caption of {image} is empty")
            else:
                yield place, split or split_of(paths[0].parent, folder) or "train", paths[0], caption
    if not any(split_of(source, folder) for source in sources):  # else the lists may be another set's
        problems += [f"{place}: {name!r} has no caption" for name, place in uncaptioned.items()]


def _stem(name: str) -> str:
    last = images.plain(name).replace("\\", "/").rpartition("/")[2]
    return re.sub(rf"{formats.IMAGE_SUFFIX}$", "", last)


def _is_readable(photo: Photo, problems: list[str], is_thorough: bool) -> bool:
    """Also fills in the digest. Decoding is slow, so damage past the header may only show in the encoder."""
    try:
        (images.load if is_thorough else images.check)(photo.path)
    except UserError as error:
        problems.append(str(error))
        return False
    photo.digest = files.digest(photo.path)
    return True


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
