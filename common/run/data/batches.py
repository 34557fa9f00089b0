"""Sample order and random streams as pure functions, so that nothing random needs storing."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

NO_SAMPLE = -1  # fills a last row that is not full, where that row is kept
BULK = 64

T = TypeVar("T")


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """A generator that depends only on its arguments, such as (seed, "augment", epoch, index)."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), len(position), *map(int, position)])


@dataclass(frozen=True)
class Order:
    """One epoch's shuffle. The few samples that do not fill a last step sit this epoch out."""

    seed: int
    epoch: int
    samples: int

    def batches(self, start: int, stop: int, batch_size: int, rank: int = 0, ranks: int = 1) -> np.ndarray:
        """This rank's indices, one row a step, for the stretch of the order from `start` to `stop`."""
        order = stream(self.seed, "order", self.epoch).permutation(self.samples)
        order = np.pad(order, (0, max(stop - self.samples, 0)), constant_values=NO_SAMPLE)[start:stop]
        steps = len(order) // (batch_size * ranks)
        return order[: steps * batch_size * ranks].reshape(steps, ranks, batch_size)[:, rank]


def in_bulk(items: Iterator[T]) -> Iterator[T]:
    """Make many at a time. After a step has emptied the processor's caches, code is several times slower."""
    while made := list(islice(items, BULK)):
        yield from made


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    """A seed that depends only on its arguments. It is much quicker to make than a `stream`."""
    text = f"{seed} {purpose} {position}".encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "big")
