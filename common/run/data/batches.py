"""Sample order and random streams as pure functions, so that nothing random needs storing."""

from __future__ import annotations

import hashlib
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np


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
        order = stream(self.seed, "order", self.epoch).permutation(self.samples)[start:stop]
        steps = len(order) // (batch_size * ranks)
        return order[: steps * batch_size * ranks].reshape(steps, ranks, batch_size)[:, rank]


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    """A seed that depends only on its arguments. It is much quicker to make than a `stream`."""
    text = f"{seed} {purpose} {position}".encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "big")


def seed_globals(seed: int) -> None:
    """Seed the generators that transforms draw from: those of Python, NumPy and PyTorch's CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Put those generators back afterwards, so that loading a batch does not change a step's dropout."""
    torch = sys.modules.get("torch")
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        if torch:
            torch.set_rng_state(of_torch)
