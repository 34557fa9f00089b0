"""Tell the gradients that an optimizer has used from those that still wait for its step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from common.frameworks.torch import shards
from common.frameworks.torch.optimizers import held_by

Noted = dict[int, tuple[Any, int]]  # by a parameter's id: a weak reference to its gradient, and its version


class GradientWatch:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        self._at_any_step: Noted = {}
        self._at_own_step: Noted = {}
        # A wrapper such as Lookahead runs no hooks itself, but the optimizer inside it does.
        self._wrappers = {
            id(each): optimizer
            for optimizer in optimizers
            for each in (optimizer, *held_by([optimizer]).values())
        }
        _call_after_each_step(self._note_step)
        for optimizer in optimizers:  # a CUDA graph keeps its gradients, and runs no hooks
            self._note_step(optimizer)

    def are_unused(self) -> bool:
        """Whether a backward pass has run since any optimizer last stepped."""
        return self._differ_from(self._at_any_step)

    def are_carried_over(self) -> bool:
        """Whether a gradient has changed since its own optimizer last stepped."""
        return self._differ_from(self._at_own_step)

    def _note_step(self, stepped: Optimizer) -> None:
        for optimizer in self.optimizers if id(stepped) in self._wrappers else ():
            with_gradients = (p for p in shards.parameters_of(optimizer) if p.grad is not None)
            noted = {id(p): (weakref.ref(p.grad), p.grad._version) for p in with_gradients}
            self._at_any_step |= noted
            if optimizer is self._wrappers[id(stepped)]:
                self._at_own_step |= noted

    def _differ_from(self, noted: Noted) -> bool:
        for parameter in (p for optimizer in self.optimizers for p in shards.parameters_of(optimizer)):
            if (gradient := parameter.grad) is None:
                continue
            then, version = noted.get(id(parameter), (lambda: None, 0))
            if (then() is not gradient or version != gradient._version) and _values(gradient).any():
                return True
        return False


def _call_after_each_step(method: Callable[[Optimizer], None]) -> None:
    """Of any optimizer, for as long as the method's object lives."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, *_: object) -> None:
        if alive := reference():
            alive(optimizer)

    register_optimizer_step_post_hook(hook)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else shards.local(tensor)
