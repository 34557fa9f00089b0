"""The learning rates and momenta of MindSpore's optimizers. The script sets them, and its loop may change them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
from mindspore import nn

NAME = re.compile(r"momentum|learning_rate(_group_\d+)?")


class Rates:
    """A stored value counts only if the script still begins with the same one. Else it would hide a new setting."""

    def __init__(self, optimizers: Sequence[nn.Optimizer]) -> None:
        self.parameters = {}
        for index, optimizer in enumerate(optimizers):
            trained = set(map(id, optimizer.parameters))
            for parameter in optimizer.get_parameters():
                if NAME.fullmatch(parameter.name) and id(parameter) not in trained:
                    self.parameters[f"{index}/{parameter.name}"] = parameter
        self.first = {name: parameter.asnumpy().copy() for name, parameter in self.parameters.items()}

    def changed(self) -> dict[str, np.ndarray]:
        """The first and the present value of each one that the loop has changed."""
        pairs = {name: (first, self.parameters[name].asnumpy()) for name, first in self.first.items()}
        return {name: np.stack(pair) for name, pair in pairs.items() if not np.array_equal(*pair)}

    def to_restore(self, stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        pairs = {name: stored[name] for name in stored.keys() & self.first.keys()}
        return {name: now for name, (first, now) in pairs.items() if np.array_equal(first, self.first[name])}
