"""The names that people give to the splits of a data set."""

from __future__ import annotations

import re
from pathlib import Path

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_WORD = re.compile(rf"(?<![A-Za-z])(?i:{'|'.join(SPLITS)})(?![a-z])")


def split_of(path: Path, root: Path) -> str:
    """The split that a path's name, or else one of its folders below `root`, speaks of."""
    found = SPLIT_WORD.findall(path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name)
    return SPLITS[found[-1].lower()] if found else ""
