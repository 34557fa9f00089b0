"""The splits of a data set: the names that people give them, and a validation split where there is none."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from common import files
from common.report import log

T = TypeVar("T")

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_WORD = re.compile(rf"(?<![A-Za-z])(?i:{'|'.join(SPLITS)})(?![a-z])")
ALL = "all"  # in --mode eval, every item of a data set that has no splits


def split_in(text: str) -> str:
    """The last split that a name or a path speaks of, or ""."""
    found = SPLIT_WORD.findall(text)
    return SPLITS[found[-1].lower()] if found else ""


def split_of(path: Path, root: Path) -> str:
    """The split that a path's name, or else one of its folders below `root`, speaks of."""
    depth = len(root.parts)
    is_inside = path.parts[:depth] == root.parts
    return split_in("/".join(path.parts[depth:]) if is_inside else path.name)


def with_validation(
    splits: Mapping[str, list[T]], share: float, name: Callable[[T], str], mode: str
) -> dict[str, list[T]]:
    """The splits that have items. If none is for validation, a share of the training split is held out."""
    found = {split: items for split, items in splits.items() if items}
    if mode == "eval" and list(found) == ["train"]:
        found[ALL] = found["train"]  # Run.choose_split takes it if the run was trained on other data
    if "val" not in found and len(items := found.get("train", [])) > 1:
        # Names alone seed the choice, so every run of a data set agrees.
        shuffled = sorted(range(len(items)), key=lambda index: files.digest(os.fsencode(name(items[index]))))
        count = min(max(1, round(share * len(items))), len(items) - 1)
        found["train"] = [items[index] for index in sorted(shuffled[count:])]
        found["val"] = [items[index] for index in sorted(shuffled[:count])]
    return found


def log_sizes(splits: Mapping[str, Sequence[object]]) -> None:
    if ALL not in splits:
        sizes = (f"{len(splits[split])} {split}" for split in ("train", "val", "test") if split in splits)
        log.info(f"Images: {', '.join(sizes)}.")


def log_shares(names: Sequence[str], counts: Sequence[float], unit: str) -> None:
    """A table of each class's share of the training split."""
    log.info(f"Each class's share of the training {unit}:")
    for number, (name, count) in enumerate(zip(names, counts)):
        share = f"{count / sum(counts):7.2%}" if count else "   none"
        log.info(f"  {number:3d}  {share}  {name if name != str(number) else ''}".rstrip())
