"""The optimizers' options and the schedulers as the script made them, before any training or restore."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from common.frameworks.generic import plain
from common.frameworks.torch.optimizers import options_of, update

LoadInto = Callable[[Any, Any], None]  # loads plain data into a scheduler


class FirstSettings:
    """A checkpoint stores them too, so a resume can tell what the script now sets differently."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self.optimizers, self.schedulers = optimizers, schedulers
        self._group_counts = [len(optimizer.param_groups) for optimizer in optimizers]
        self.options = _cloned([options_of(group) for group in self._groups()])
        self.schedules = [_encoded(scheduler.state_dict()) for scheduler in schedulers]

    def use_options(self) -> None:
        for group, options in zip(self._groups(), self.options):
            update(group, _cloned(options))

    def begin_again(self, load_into: LoadInto) -> None:
        """Each scheduler starts again, and the optimizers carry on."""
        for scheduler, first in zip(self.schedulers, self.schedules):
            groups = scheduler.optimizer.param_groups
            if len(first.get("base_lrs", groups)) == len(groups):
                load_into(scheduler, copy.deepcopy(first))
        if self.schedulers:
            self.use_options()

    def use_changed(self, stored_options: Any, stored_schedules: Any, load_into: LoadInto) -> None:
        """A value that the script now sets differently beats the stored one."""
        options = plain.decode(stored_options, self.options)
        for group, then, now in zip(self._groups(), options, self.options):
            update(group, _changed(then, now))
        for scheduler, then, now in zip(
            self.schedulers, plain.decode(stored_schedules, None), self.schedules
        ):
            if changed := _changed(then, now):
                load_into(scheduler, {**_encoded(scheduler.state_dict()), **changed})

    def _groups(self) -> list[dict[str, Any]]:
        """Without those that the script has added since."""
        counts = self._group_counts
        return [group for each, count in zip(self.optimizers, counts) for group in each.param_groups[:count]]


def _encoded(value: Any) -> Any:
    return plain.encode(value, lambda _, tensor: tensor.detach().clone())


def _cloned(value: Any) -> Any:
    return plain.decode(_encoded(value), value)


def _changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if plain.to_json(then.get(key)) != plain.to_json(value)}
