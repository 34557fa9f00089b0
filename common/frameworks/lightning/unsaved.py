"""What training changes and a Lightning checkpoint lacks. Each rank has its own."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np
import torch

from common.errors import UserError
from common.frameworks.generic import plain
from common.frameworks.lightning.ending import layers_of, restore_layers
from common.frameworks.lightning.ranking import PACKAGES
from common.frameworks.torch import shards
from common.frameworks.torch.digests import digests_of
from common.uploader import warn_once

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
OF_PYTHON = {"Python's max": max, "Python's min": min, "Python's sum": sum}
DEEPEST = 6


class Unsaved:
    """Logged totals, buffers, and each attribute with plain data that has changed since this was made.

    Those attributes are the states of torchmetrics, and the lists in which a module collects an epoch's outputs.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._at_first = self._attributes()  # the very objects
        self._first_digests = {place: _digest(value) for place, value in self._at_first.items()}
        self._small_at_first = {at: copy.copy(each) for at, each in self._at_first.items() if _is_small(each)}
        self._classes = plain.classes_in(self._at_first)

    def state_dict(self) -> dict[str, Any]:
        module = self.module
        results = self.trainer.fit_loop.epoch_loop._results
        # Under manual optimization, the script may sum the gradients of several batches.
        parameters = () if module.automatic_optimization else module.named_parameters()
        return {
            "attributes": dict(self._changed()),
            "no_longer_plain": sorted(self._small_at_first.keys() - self._attributes().keys()),
            "layers": layers_of(module),
            "buffers": {name: each for name, each in module.named_buffers() if not shards.is_dtensor(each)},
            "gradients": {name: each.grad for name, each in parameters if not shards.is_dtensor(each)},
            "results": [_describe(each) for each in results.values()],
            "logging": {name: getattr(self.trainer._logger_connector, name) for name in LOGGING},
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        module, owners = self.module, self._owners()
        for place, (value, is_first_object) in stored["attributes"].items():
            whose, _, name = place.rpartition("/")
            if whose in owners:
                first = self._at_first.get(place) if is_first_object else None
                vars(owners[whose])[name] = _filled(first, plain.decode(value, self._at_first.get(place)))
        # These were as at first, but a hook that was repeated may have set them.
        for place in self._small_at_first.keys() - {*stored["attributes"], *stored["no_longer_plain"]}:
            whose, _, name = place.rpartition("/")
            vars(owners[whose])[name] = _filled(self._at_first[place], self._small_at_first[place])
        restore_layers(module, stored["layers"])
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
            options["reduce_fx"] = OF_PYTHON.get(options["reduce_fx"], options["reduce_fx"])
            # Lightning must make the entry, but its ranks have already reduced this value.
            results.log(value=value, batch_size=1, **{**options, "sync_dist": False})
            result = results[f"{options['fx']}.{options['name']}"]
            result.meta.sync.should = options["sync_dist"]
            vars(result).update(totals)
        vars(self.trainer._logger_connector).update(stored["logging"])

    def _changed(self) -> Iterator[tuple[str, tuple[Any, bool]]]:
        """Each value, and whether it is still the first object."""
        for place, value in self._attributes().items():
            is_first_object = place in self._at_first and value is self._at_first[place]
            if _digest(value) == self._first_digests.get(place):
                continue
            try:
                plain.check_classes(plain.encode(value, lambda _, tensor: tensor), self._classes)
            except UserError:
                warn_once(f"a restart will not have {place.strip('/')}: store it in on_save_checkpoint")
            else:
                yield place, (value, is_first_object)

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
            if not (isinstance(value, str) and os.sep in value)  # a path belongs to this machine
        }


def _filled(first: Any, value: Any) -> Any:
    """An object that training has changed in place stays the same, since others may hold it."""
    if isinstance(first, torch.Tensor) and first.shape == value.shape:
        first.data.copy_(value)
    elif isinstance(first, (list, np.ndarray)):
        first[:] = value
    elif isinstance(first, (dict, set)):
        first.clear()
        first.update(value)
    else:
        return value
    return first


def _describe(result: Any) -> list[Any]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in LOG_OPTIONS}
    options["reduce_fx"] = "Python's " * (meta.reduce_fx in OF_PYTHON.values()) + meta.reduce_fx.__name__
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


def _is_small(value: Any) -> bool:
    return value is None or isinstance(value, Number) or (isinstance(value, (list, dict, set)) and not value)


def _is_meter(value: Any) -> bool:
    is_own = type(value).__module__.partition(".")[0] not in ("builtins", "functools", "torch")
    return is_own and not isinstance(value, type) and _is_plain(getattr(value, "__dict__", None) or value)


def _digest(value: Any) -> Any:
    return repr(value) if value is None or isinstance(value, (Number, str)) else digests_of({"": value})
