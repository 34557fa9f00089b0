"""Dropout that resumes exactly. MindSpore's generators cannot be restored, so each mask is a hash of a count.

`take_over` puts it behind the stock layers and functions, so a network need not change.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.ops.function import nn_func

HASH_BITS, MULTIPLIER = 24, 73244475
CACHED_VALUES = 2**15  # so many fit into the cache of a core
# How many of the last axes share one random number.
SHARED_AXES = {ops.Dropout: 0, ops.Dropout2D: 2, ops.Dropout3D: 3}
OPERATOR_IN_PLACE = re.compile(r"^[^#]*\bDropout([23]D)?\([^()]*\)\(")

COUNT: Any = None  # of the masks that stock dropout has drawn. A compiled function can only find a global.
RANK = 0
IS_ON_CPU = False


class Operator(nn.Cell):
    """Stands in for `ops.Dropout` and its like, which return the mask too."""

    def __init__(self, p: float, shared_axes: int) -> None:
        super().__init__(auto_prefix=False)
        self.rate, self.shared_axes = _rate(p), shared_axes

    def construct(self, x: ms.Tensor) -> tuple[ms.Tensor, ms.Tensor]:
        return _drop(x, self.rate, self.shared_axes, COUNT, RANK)


def take_over(cells: Iterable[nn.Cell]) -> ms.Parameter:
    """Replace stock dropout in these cells, and its functions everywhere. Returns the count of masks."""
    global COUNT, RANK, IS_ON_CPU
    IS_ON_CPU = ms.get_context("device_target") == "CPU"
    is_parallel = ms.get_auto_parallel_context("parallel_mode") != "stand_alone"
    RANK = int(ms.communication.get_rank()) if is_parallel else 0
    if COUNT is None:
        COUNT = ms.Parameter(ms.Tensor(first_count()), name="dropout_count", requires_grad=False)
        # Under every name, as after `from mindspore.ops import dropout`.
        for module in list(sys.modules.values()):
            _replace_functions(getattr(module, "__dict__", {}))
    for cell in cells:
        _replace_functions(vars(cell))
        for name, value in list(vars(cell).items()):
            if type(value) in SHARED_AXES and (p := 1 - value.keep_prob):
                delattr(cell, name)
                setattr(cell, name, Operator(p, SHARED_AXES[type(value)]))
    return COUNT


def first_count() -> np.ndarray:
    """As stock dropout, it follows `ms.set_seed`."""
    return np.random.default_rng(ms.get_seed() or 0).integers(2**30, size=1, dtype=np.int32)


def out_of_reach(cells: Iterable[nn.Cell]) -> list[str]:
    """The lines whose dropout cannot be replaced, each with what to write there."""
    found = []
    for kind in {type(cell) for cell in cells}:
        with suppress(OSError, TypeError):  # it has no source
            lines, first = inspect.getsourcelines(kind.construct)
            found += [
                f"line {number} of {inspect.getsourcefile(kind.construct)} makes a dropout operator whose random "
                "state cannot be saved: write ops.dropout(x, p, self.training) there"
                for number, line in enumerate(lines, first)
                if OPERATOR_IN_PLACE.search(line)
            ]
    return sorted(found)


# These keep the names of the stock functions' arguments.


def dropout(input: ms.Tensor, p: float = 0.5, training: bool = True, seed: int | None = None) -> ms.Tensor:
    return _drop(input, _rate(p), 0, COUNT, RANK)[0] if training and p else input


def dropout1d(input: ms.Tensor, p: float = 0.5, training: bool = True) -> ms.Tensor:
    return _drop(input, _rate(p), 1, COUNT, RANK)[0] if training and p else input


def dropout2d(input: ms.Tensor, p: float = 0.5, training: bool = True) -> ms.Tensor:
    return _drop(input, _rate(p), 2, COUNT, RANK)[0] if training and p else input


def dropout3d(input: ms.Tensor, p: float = 0.5, training: bool = True) -> ms.Tensor:
    return _drop(input, _rate(p), 3, COUNT, RANK)[0] if training and p else input


@functools.cache
def _replacements() -> dict[int, tuple[Any, Any]]:
    """Each stock function and ours, by the id of the first. The last is that of `nn.MultiheadAttention`."""
    ours = {each.__name__: each for each in (dropout, dropout1d, dropout2d, dropout3d)}
    ours["_inner_dropout"] = dropout
    return {id(stock): (stock, ours[name]) for name, stock in vars(nn_func).items() if name in ours}


def _replace_functions(names: dict[str, Any]) -> None:
    replacements = _replacements()
    for name in [name for name, value in list(names.items()) if id(value) in replacements]:
        names[name] = replacements[id(names[name])][1]


@ops.constexpr
def _rate(p: float) -> tuple[int, float]:
    """The hash below which a value is dropped, and the factor for the others."""
    return round(p * 2**HASH_BITS), 1 / (1 - p) if p < 1 else 0.0


def _drop(
    x: ms.Tensor, rate: tuple[int, float], shared_axes: int, count: ms.Parameter, rank: int
) -> tuple[ms.Tensor, ms.Tensor]:
    """What is left of `x`, and which of its values are kept."""
    threshold, scale = rate
    shape = x.shape[: x.ndim - shared_axes] + (1,) * shared_axes
    size = 1
    for length in shape:
        size *= length
    if IS_ON_CPU and ops.isconstant(count):  # in compiled code, it is not
        factors, is_kept = _draw_in_numpy(shape, size, rate, count, rank, x.dtype)
    else:
        key = _scramble(_scramble(count) + rank)
        ops.assign(count, ops.depend(count + 1, key))
        places = ops.arange(size, dtype=ms.int32)
        numbers = _scramble(ops.bitwise_xor(_scramble(places + key), key))
        is_kept = (ops.bitwise_and(numbers, 2**HASH_BITS - 1) >= threshold).reshape(shape)
        factors = is_kept.astype(x.dtype) * scale
    mask = ops.broadcast_to(is_kept, x.shape) if shared_axes else is_kept
    return x * factors, mask


def _draw_in_numpy(
    shape: tuple[int, ...], size: int, rate: tuple[int, float], count: ms.Parameter, rank: int, dtype: Any
) -> tuple[ms.Tensor, ms.Tensor]:
    """The same mask. On a CPU, MindSpore's operators for integers are many times slower."""
    threshold, scale = rate
    number = count.asnumpy().astype(np.uint32)
    count.set_data(ms.Tensor((number + 1).view(np.int32)))
    key = _scramble_in_place(_scramble_in_place(number) + np.uint32(rank))
    is_kept = np.empty(size, bool)
    for start in range(0, size, CACHED_VALUES):
        places = np.arange(start, min(start + CACHED_VALUES, size), dtype=np.uint32)
        numbers = _scramble_in_place(_scramble_in_place(places + key) ^ key)
        is_kept[start : start + CACHED_VALUES] = numbers & (2**HASH_BITS - 1) >= threshold
    mask = ms.Tensor(is_kept.reshape(shape))
    if dtype != ms.float32:
        return mask.astype(dtype) * scale, mask
    return ms.Tensor(is_kept.reshape(shape) * np.float32(scale)), mask


def _scramble_in_place(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers ^= numbers >> 16
        numbers *= MULTIPLIER
    numbers ^= numbers >> 16
    return numbers


def _scramble(numbers: ms.Tensor) -> ms.Tensor:
    """An integer hash: each bit of the result depends on every bit of the input."""
    for _ in range(2):
        numbers = ops.bitwise_xor(numbers, ops.bitwise_and(numbers // 65536, 65535)) * MULTIPLIER
    return ops.bitwise_xor(numbers, ops.bitwise_and(numbers // 65536, 65535))
