"""What training changes and a Lightning checkpoint lacks. Each rank has its own."""

from __future__ import annotations

from collections import deque
from numbers import Number
from typing import Any

import numpy as np
import torch

from common.frameworks.generic import plain
from common.frameworks.lightning.ranking import PACKAGES
from common.frameworks.torch import shards
from common.frameworks.torch.digests import digests_of

INTERNAL = vars(PACKAGES[0].LightningModule()).keys()
LOG_OPTIONS = (
    "fx",
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
)
TOTALS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")
LOGGING = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
DEEPEST = 6


class Unsaved:
    """Logged totals, buffers, and each attribute with plain data that has changed since this was made.

    Those attributes are the states of torchmetrics, and the lists in which a module collects an epoch's outputs.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._at_first = {place: _digest(value) for place, value in self._attributes().items()}

    def state_dict(self) -> dict[str, Any]:
        module, found = self.module, self._attributes()
        results = self.trainer.fit_loop.epoch_loop._results
        # Under manual optimization, the script may sum the gradients of several batches.
        parameters = () if module.automatic_optimization else module.named_parameters()
        return {
            "attributes": {at: each for at, each in found.items() if _digest(each) != self._at_first.get(at)},
            "buffers": {name: each for name, each in module.named_buffers() if not shards.is_dtensor(each)},
            "gradients": {name: each.grad for name, each in parameters if not shards.is_dtensor(each)},
            "results": [_describe(each) for each in results.values()],
            "logging": {name: getattr(self.trainer._logger_connector, name) for name in LOGGING},
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        module, owners = self.module, self._owners()
        for place, value in stored["attributes"].items():
            whose, _, name = place.rpartition("/")
            if whose in owners:
                now = vars(owners[whose]).get(name)
                value = plain.decode(value, now)
                if not (_is_plain(now) and _digest(now) == _digest(value)):  # it may be another's alias
                    vars(owners[whose])[name] = value
        for name, buffer in stored["buffers"].items():
            whose, _, name = name.rpartition(".")
            buffers = module.get_submodule(whose)._buffers
            if buffers.get(name) is not None and buffers[name].shape == buffer.shape:
                buffers[name].data.copy_(buffer)
            else:
                buffers[name] = buffer
        for name, gradient in stored["gradients"].items():
            module.get_parameter(name).grad = gradient
        results = self.trainer.fit_loop.epoch_loop._results
        results.clear()
        for options, totals, metric in stored["results"]:
            value = module.get_submodule(metric) if metric else totals["value"]
            options = {**options, "sync_dist_fn": self.trainer.strategy.reduce, "metric_attribute": metric}
            # Lightning must make the entry, but its ranks have already reduced this value.
            results.log(value=value, batch_size=1, **{**options, "sync_dist": False})
            result = results[f"{options['fx']}.{options['name']}"]
            result.meta.sync.should = options["sync_dist"]
            vars(result).update(totals)
        vars(self.trainer._logger_connector).update(stored["logging"])

    def _owners(self) -> dict[str, Any]:
        libraries = ("lightning.", "pytorch_lightning.", __name__.rpartition(".")[0])
        callbacks = [
            each for each in self.trainer.callbacks if not type(each).__module__.startswith(libraries)
        ]
        owners = {f"callback {number} {type(each).__name__}": each for number, each in enumerate(callbacks)}
        return owners | dict(self.module.named_modules())

    def _attributes(self) -> dict[str, Any]:
        """An object such as a meter counts too, if it holds only plain data."""
        return {
            f"{whose}/{name}": value
            for whose, owner in self._owners().items()
            for name, value in vars(owner).items()
            if name not in INTERNAL and (_is_plain(value) or _is_meter(value))
        }


def _describe(result: Any) -> list[Any]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in LOG_OPTIONS}
    options["reduce_fx"] = meta.reduce_fx.__name__
    options |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
    totals = {name: vars(result)[name] for name in TOTALS if _is_plain(vars(result).get(name, result))}
    return [options, totals, None if result.is_tensor else meta.metric_attribute]


def _is_plain(value: Any, depth: int = DEEPEST) -> bool:
    if isinstance(value, (dict, list, tuple, deque, set)):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(each, depth - 1) for each in items)
    is_random = isinstance(value, (torch.Generator, np.random.Generator, np.random.RandomState))
    is_array = type(value) is torch.Tensor or (isinstance(value, np.ndarray) and value.dtype != object)
    return value is None or is_random or is_array or isinstance(value, (Number, str))


def _is_meter(value: Any) -> bool:
    is_own = type(value).__module__.partition(".")[0] not in ("builtins", "functools", "torch")
    return is_own and not isinstance(value, type) and _is_plain(getattr(value, "__dict__", None) or value)


def _digest(value: Any) -> Any:
    return repr(value) if value is None or isinstance(value, (Number, str)) else digests_of({"": value})
