"""The array that `run.batches` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Follow = Callable[[Iterable[Any]], Iterator[Any]]


class Rows(np.ndarray):
    """An ordinary array, but a loop over it goes through `follow`, which sees each step begin."""

    follow: Follow | None = None  # a slice or a copy has none

    def __iter__(self) -> Iterator[Any]:
        plain = np.asarray(self)
        return self.follow(plain) if self.follow else iter(plain)


def followed(rows: np.ndarray, follow: Follow) -> np.ndarray:
    view = rows.view(Rows)
    view.follow = follow
    return view
