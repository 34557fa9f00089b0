"""The learning rates of MindSpore's optimizers, with their momenta and schedulers. A loop may change them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from common.frameworks.generic.unsaved import instances_of

NAME = re.compile(r"momentum|learning_rate(_group_\d+)?")

# These follow PyTorch's design, as those of `mint.optim` do. Their learning rates are not among their parameters.
NEW_OPTIMIZERS: tuple[type, ...] = ()
SCHEDULERS: tuple[type, ...] = ()
with suppress(ImportError):  # the oldest versions of MindSpore lack them
    from mindspore.experimental.optim import Optimizer
    from mindspore.experimental.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau, SequentialLR

    NEW_OPTIMIZERS, SCHEDULERS = (Optimizer,), (LRScheduler, ReduceLROnPlateau, SequentialLR)


class Rates:
    """A stored value counts only if the script still begins with the same one. Else it would hide a new setting."""

    def __init__(self, cells: Sequence[nn.Cell]) -> None:
        self.parameters = {}
        for index, optimizer in enumerate(cell for cell in cells if isinstance(cell, nn.Optimizer)):
            trained = set(map(id, optimizer.parameters))
            for parameter in optimizer.get_parameters():
                if NAME.fullmatch(parameter.name) and id(parameter) not in trained:
                    self.parameters[f"{index}/{parameter.name}"] = parameter

        self.schedulers: list[Any] = []
        new_optimizers: list[Any] = [cell for cell in cells if isinstance(cell, NEW_OPTIMIZERS)]
        for index, optimizer in enumerate(new_optimizers):
            for group, parameter in enumerate(optimizer.lrs):
                self.parameters[f"new {index}/group {group}"] = parameter
            for number, scheduler in enumerate(_schedulers_of(optimizer)):
                self.schedulers.append(scheduler)
                for name, value in vars(scheduler).items():
                    if isinstance(value, ms.Parameter):
                        self.parameters[f"new {index}/{type(scheduler).__name__} {number}/{name}"] = value
        self.first = {name: parameter.asnumpy().copy() for name, parameter in self.parameters.items()}

    def changed(self) -> dict[str, np.ndarray]:
        """The first and the present value of each one that the loop has changed."""
        pairs = {name: (first, self.parameters[name].asnumpy()) for name, first in self.first.items()}
        return {name: np.stack(pair) for name, pair in pairs.items() if not np.array_equal(*pair)}

    def to_restore(self, stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        pairs = {name: stored[name] for name in stored.keys() & self.first.keys()}
        return {name: now for name, (first, now) in pairs.items() if np.array_equal(first, self.first[name])}


def _schedulers_of(optimizer: nn.Cell) -> list[Any]:
    """Whether or not the script gave them to State. The order is the same in every process."""

    def by_settings(scheduler: Any) -> str:
        settings = {name: value for name, value in vars(scheduler).items() if isinstance(value, (int, float))}
        return f"{type(scheduler).__name__} {settings}"

    found = [each for each in instances_of(SCHEDULERS) if getattr(each, "optimizer", None) is optimizer]
    return sorted(found, key=by_settings)
