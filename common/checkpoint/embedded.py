"""The settings that a weights file carries, as its last line. Reading them needs no framework.

They lie where each framework's own loader does not look: in the comment of a zip file (PyTorch and Keras),
or in an unused field of a protocol buffer (MindSpore). A file in any other format carries none.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.report import log
from common.settings import WEIGHT_SUFFIXES

MARK = b"\nresumable-training settings: "
MAX_BYTES = 0xFFFF  # of a zip file's comment
MINDSPORE_START = b"\x0a"  # field 1, its list of tensors
UNUSED_FIELD = 2000
LENGTH_DELIMITED = 2


def add(path: Path, settings: Mapping[str, Any]) -> None:
    line = MARK + json.dumps(settings).encode()
    if not (settings and path.suffix in WEIGHT_SUFFIXES and path.is_file()):
        return
    if len(line) > MAX_BYTES:
        log.warning("the settings are too long for the weights file: to use it alone, give --config_path too")
        return
    with path.open("rb") as file:
        start = file.read(2)
    if start == b"PK":
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = line
    elif path.suffix == ".ckpt" and start.startswith(MINDSPORE_START):
        with path.open("ab") as file:
            file.write(_varint(UNUSED_FIELD << 3 | LENGTH_DELIMITED) + _varint(len(line)) + line)


def read(path: Path) -> dict[str, Any]:
    """Empty if the file carries none."""
    with suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - MAX_BYTES, 0))
        _, mark, text = file.read().rpartition(MARK)
        if mark:
            return dict(json.loads(text))
    return {}


def _varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. The eighth says that more follow."""
    rest, low = divmod(number, 128)
    return bytes([low | 128]) + _varint(rest) if rest else bytes([low])
