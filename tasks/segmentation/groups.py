"""Sort image files into groups of one kind, such as "the *_mask.png files of this folder", for pairing."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from common.errors import UserError
from common.tasks.splits import SPLITS, split_in
from tasks.names import plain
from tasks.segmentation import masks

IMAGE_FOLDER = re.compile(r"(?:^|[_-])(?:images?|imgs?|img_dir)$")
MASK_FOLDER = re.compile(r"(?:^|[_-])(?:masks?|labels?|annotations?|ann_dir|gt)$|annot$")
MASK_SUFFIX = re.compile(r"[_-](?:mask|label|gt|L)$")
# Anywhere in a name, these are a weaker sign: the word nearest to the file counts.
IMAGE_WORD = re.compile(r"(?<![a-z])(?:images?|imgs?|photos?|pictures?|inputs?)(?![a-z])|图片|图像|原图")
MASK_WORD = re.compile(
    r"(?<![a-z])(?:masks?|labels?|annotations?|gt|ground.?truths?)(?![a-z])|标签|标注|掩[码膜]"
)
TAIL = re.compile(r"[_\-. ][A-Za-z][A-Za-z0-9]*$")
SEPARATORS = re.compile(r"[_\-. ]+|(?<=[A-Za-z])(?=\d)")
ISIC_EXTRA = "_superpixels"  # neither an image nor a mask
LOSSY_SUFFIXES = (".jpg", ".jpeg")
LEAST_TAIL_SHARE = 0.2
FILES_LOOKED_AT = 3
IMAGE, MASK = "image", "mask"


@dataclass(eq=False)
class Group:
    folder: Path
    parts: tuple[str, ...]  # the folder's path inside the data
    tail: str  # what tells these files from the folder's others: a_mask.png has the tail "_mask"
    suffix: str  # likewise, for a.jpg beside a.png
    paths: list[Path] = field(default_factory=list)
    role: str = ""  # IMAGE or MASK, if a flag or a word says so

    @cached_property
    def place(self) -> tuple[str, ...]:
        """The folder without the words that say image or mask. A pair usually has the same place."""
        stripped = (IMAGE_FOLDER.sub("", MASK_FOLDER.sub("", part.lower())) for part in self.parts)
        return tuple(filter(None, stripped))

    @property
    def pattern(self) -> str:
        """The group as a value for --image_dir or --mask_dir."""
        name = f"*{self.tail}{self.suffix or '.*'}" if self.tail or self.suffix else ""
        return "/".join(filter(None, [*self.parts, name])) or "."

    @cached_property
    def names(self) -> list[list[str]]:
        """Three ways to name each file, from its exact stem down to the part that varies within the group."""
        stems = [plain(path.stem) for path in self.paths]
        tails = Counter(match[0] for stem in stems if (match := TAIL.search(stem)))
        tail = self.tail or next((each for each, count in tails.items() if count > len(stems) / 2), "")
        untailed = [stem.removesuffix(tail) if tail else MASK_SUFFIX.sub("", stem) for stem in stems]
        return [stems, untailed, _varying_parts(stems)]

    def split_folder(self, shared_parts: int) -> tuple[str, str]:
        """The split, and the folder that names it. Among the `shared_parts`, only a plain name counts."""
        for depth, part in reversed(list(enumerate(self.parts))):
            stripped = IMAGE_FOLDER.sub("", MASK_FOLDER.sub("", part.lower()))
            if stripped in SPLITS:
                return SPLITS[stripped], stripped
            if depth >= shared_parts and split_in(part):
                return split_in(part), part
        return "", ""

    def looks_like_masks(self) -> bool:
        verdicts = []
        for path in self.paths[:: max(len(self.paths) // FILES_LOOKED_AT, 1)][:FILES_LOOKED_AT]:
            with suppress(UserError):  # the scan reports it
                verdicts.append(path.suffix.lower() not in LOSSY_SUFFIXES and masks.looks_like_mask(path))
        return bool(verdicts) and all(verdicts)


def make_groups(folder: Path, paths: list[Path]) -> list[Group]:
    """The groups of these files, with the roles that their names give them."""
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        if not path.stem.endswith(ISIC_EXTRA):
            by_folder[path.parent].append(path)
    parts = {parent: Path(os.path.relpath(parent, folder)).parts for parent in by_folder}
    shared = shared_start(parts.values())  # an archive's own folder says nothing
    groups = []
    for parent, own in by_folder.items():
        siblings = _split_folder(parent, parts[parent], own)
        _assign_roles(siblings, parts[parent][shared:])
        groups += siblings
    return groups


def shared_start(sequences: Iterable[Sequence[str]]) -> int:
    """How many items all the sequences begin with alike."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences))))


def _split_folder(folder: Path, parts: tuple[str, ...], paths: list[Path]) -> list[Group]:
    """One group, unless the folder has several files for the same name."""
    stems = [path.stem for path in paths]
    tails = [match[0] if (match := TAIL.search(stem)) else "" for stem in stems]
    # Beside cat_a_mask.png, the "_a" of cat_a.png is part of the name.
    extended = {stem.removesuffix(tail) for stem, tail in zip(stems, tails) if tail}
    tails = [
        "" if stem in extended and not MASK_SUFFIX.match(tail) else tail for stem, tail in zip(stems, tails)
    ]
    bases = [stem.removesuffix(tail) for stem, tail in zip(stems, tails)]
    stems_of_base = Counter(dict(zip(stems, bases)).values())
    twinned = Counter(tail for tail, base in zip(tails, bases) if stems_of_base[base] > 1)
    telling = {tail for tail, count in twinned.items() if count >= LEAST_TAIL_SHARE * len(paths)}
    telling |= {tail for tail in twinned if MASK_SUFFIX.fullmatch(tail)}
    has_twin_suffixes = len(paths) - len(set(stems)) >= len(set(stems)) / 2

    groups: dict[tuple[str, str], Group] = {}
    for path, tail in zip(paths, tails):
        kind = tail if tail in telling else "", path.suffix.lower() if has_twin_suffixes else ""
        groups.setdefault(kind, Group(folder, parts, *kind)).paths.append(path)
    return list(groups.values())


def _assign_roles(siblings: list[Group], parts: tuple[str, ...]) -> None:
    names = [part.lower() for part in reversed(parts)]
    by_folder = MASK if any(map(MASK_FOLDER.search, names)) else next(filter(None, map(_role_in, names)), "")
    by_tail = [MASK if MASK_SUFFIX.fullmatch(g.tail) else _role_in(g.tail.lower()) for g in siblings]
    for group, own in zip(siblings, by_tail):
        # Beside better candidates for the masks, a folder's word says nothing about these files.
        is_outdone = by_folder == MASK and (MASK in by_tail or group.suffix in LOSSY_SUFFIXES)
        has_photos_beside = by_folder == IMAGE and len(siblings) > 1
        group.role = own or ("" if is_outdone or has_photos_beside else by_folder)


def _role_in(name: str) -> str:
    return MASK if MASK_WORD.search(name) else IMAGE if IMAGE_WORD.search(name) else ""


def _varying_parts(stems: list[str]) -> list[str]:
    """img_7 and mask_7 both give 7. So do 7_training and 7_manual1, if their groups all end like that."""
    words = [[word for word in SEPARATORS.split(stem) if not _role_in(word.lower())] for stem in stems]
    if len(words) > 1:
        start = shared_start(words)
        end = shared_start(each[start:][::-1] for each in words)
        words = [each[start : len(each) - end] for each in words]
    return ["_".join(each) for each in words]
