"""Digests of arrays and plain data. They are made of sums, since a real hash is ten times slower than memory."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from common.run import state

# An array's bits are summed in this many columns of 64 bits, so that values which swap places still show.
COLUMNS = 1021
ROW_BYTES = 8 * COLUMNS
WEIGHTS, BUFFERS, OPTIMIZER, AVERAGED = state.WEIGHTS, "the buffers", "the optimizer", "the averaged copy"
STATISTICS = "the buffers of BatchNorm"  # a part of their own, since each rank has to store its own


def of_arrays(arrays: Iterable[np.ndarray], text: str = "") -> str:
    digest = zlib.crc32(text.encode())
    for array in arrays:
        array = np.frombuffer(ascii(array.tolist()).encode(), np.uint8) if array.dtype == object else array
        content = array.ravel().view(np.uint8)
        end = len(content) - len(content) % ROW_BYTES
        if end:
            digest = zlib.crc32(content[:end].view(np.int64).reshape(-1, COLUMNS).sum(0).data, digest)
        digest = zlib.crc32(content[end:].data, digest)
    return f"{digest:08x}"


def leaves(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """What plain data holds. The order of a dict does not count, nor do the types of containers and numbers."""
    if isinstance(value, dict):
        for key in sorted(value, key=str):
            yield from leaves(value[key], f"{place}/{key}")
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{place}/{index}")
    elif value is not None:
        is_whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
        yield place, int(value) if is_whole else value


def free_name(name: str, taken: Iterable[str]) -> str:
    """As "the optimizer", then "the optimizer (2)"."""
    count = sum(each == name or each.startswith(f"{name} (") for each in taken)
    return f"{name} ({count + 1})" if count else name
