"""Identify data by what is stored in it, at a bounded cost. No sample is drawn, since it may be augmented."""

from __future__ import annotations

import hashlib
import math
import os
import weakref
from collections.abc import Mapping, Sized
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.frameworks.generic.in_use import adapter_of, as_array

MOST_VALUES = 2_000_000  # of lists; arrays are quicker, and get ARRAY_FACTOR times as many
ARRAY_FACTOR = 4
MOST_ROWS, MOST_TABLE_ROWS, MOST_FILES = 20_000, 2_000, 2_000
INNER_DATA = ("dataset", "datasets")  # the attributes of a loader, a subset or a concatenation

_first_identities: dict[int, str] = {}  # by the id of a data set


class UnknownData(Exception):
    """Part of the data is made by code, so only its length is known."""


def identify(data: Any) -> str:
    """Empty if the data does not show what it stores."""
    with suppress(Exception):  # a stranger's object may raise anything, which must not end training
        return f"<stored: {Identity(data).hashed.hexdigest()[:32]}>"
    return ""


def identify_as_at_first(data: Any) -> str:
    """A data set may fill a cache in one stage of a script, which a restart skips."""
    if not hasattr(data, "__dict__") or hasattr(data, "shape"):
        return identify(data)
    if id(data) not in _first_identities:
        _first_identities[id(data)] = identify(data)
        weakref.finalize(data, _first_identities.pop, id(data))
    return _first_identities[id(data)]


class Identity:
    def __init__(self, data: Any) -> None:
        self.hashed = hashlib.sha256()
        self._files_left = MOST_FILES
        self._add(data, MOST_VALUES)

    def _add(self, value: Any, budget: int) -> None:
        if value is None or isinstance(value, (int, float, range, np.number, np.bool_)):
            self._note(value.item() if isinstance(value, np.generic) else value)
        elif isinstance(value, (str, bytes)):
            self._add_text(value)
        elif isinstance(value, Path):
            self._add_path(value)
        elif type(value) in (list, tuple) or isinstance(value, dict):
            self._add_items(list(value.values()) if isinstance(value, Mapping) else value, budget)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
            self._add_items(value.reshape(-1) if value.ndim < 2 else value, budget)
        elif hasattr(value, "iloc"):  # a table of pandas
            self._add([len(value), value.iloc[:: _stride(len(value), MOST_ROWS)].to_numpy()], budget)
        elif hasattr(value, "with_format") and isinstance(value, Sized):  # one of Hugging Face
            rows = value.with_format("arrow")[:: _stride(len(value), MOST_TABLE_ROWS)]  # type: ignore[attr-defined]
            self._add([len(value), rows.to_pylist()], budget)
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            self._add_array(value, budget)
        else:
            self._add_items(_stored_in(value), budget)

    def _add_items(self, items: Any, budget: int) -> None:
        chosen = items[:: _stride(len(items), min(max(budget, 8), MOST_ROWS))]
        self._note(len(items))
        if all(type(item) in (int, float) for item in chosen):
            self._note(list(chosen))
            return
        for item in chosen:
            self._add(item, budget // len(chosen))

    def _add_array(self, value: Any, budget: int) -> None:
        stride = _stride(math.prod(value.shape), ARRAY_FACTOR * budget)
        rows = value[::stride] if stride > 1 else value
        array = as_array(rows.float() if str(rows.dtype) == "torch.bfloat16" else rows)
        if array.dtype == object:
            raise UnknownData
        self._note(tuple(value.shape))
        self.hashed.update(array.tobytes())

    def _add_text(self, text: str | bytes) -> None:
        """Where a file lies differs between machines, so its name and its size stand for it."""
        if os.path.isabs(text) and (not self._files_left or os.path.isfile(text)):
            self._add_path(Path(os.fsdecode(text)))
        else:
            self._note(text)

    def _add_path(self, path: Path) -> None:
        is_folder = bool(self._files_left) and path.is_dir()
        self._note("" if is_folder else path.name)
        with suppress(OSError):
            for each in islice(files.visible_files(path) if is_folder else [path], self._files_left):
                self._files_left -= 1
                self._note((each.relative_to(path).as_posix(), each.stat().st_size))

    def _note(self, value: Any) -> None:
        self.hashed.update(ascii(value).encode())


def _stored_in(data: Any) -> list[Any]:
    """A data set's tables that have one entry for each sample, and the data sets inside it."""
    if stored := getattr(adapter_of(data), "stored_in", lambda _: None)(data):
        return stored
    attributes = getattr(data, "__dict__", {})
    inner = [attributes[name] for name in INNER_DATA if name in attributes]
    try:
        length = len(data)
    except (TypeError, NotImplementedError):
        length = 0
    tables = [value for _, value in sorted(attributes.items()) if length and _has_rows(value, length)]
    if not (inner or tables):
        raise UnknownData
    return [*inner, *tables]


def _has_rows(value: Any, length: int) -> bool:
    """Whether it is an array, a list or a table of that length, or a few of them."""
    if type(value) in (list, tuple, dict):
        parts = list(value.values() if isinstance(value, dict) else value) if len(value) < 16 else []
        return len(value) == length or bool(parts and all(_has_rows(part, length) for part in parts))
    if isinstance(value, range):
        return len(value) == length
    return tuple(getattr(value, "shape", ()))[:1] == (length,)


def _stride(length: int, most: int) -> int:
    return max(math.ceil(length / max(most, 1)), 1)
