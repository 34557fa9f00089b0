"""A Trainer as a run's State: Lightning's own checkpoint, and each rank's rest."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.serialization import default_restore_location

from common.errors import NonFiniteError, UserError
from common.frameworks.generic import plain
from common.frameworks.generic.digests import OPTIMIZER, WEIGHTS
from common.frameworks.torch import devices, shards
from common.frameworks.torch.digests import digests_of
from common.frameworks.torch.weights_files import tensors_in, try_way_back
from common.run import state

REST_FILE = "rest.pth"
HYPERPARAMETERS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)


class State(state.State):
    """Lightning restores itself from `path`. Once it has, `rest` tells what its checkpoint lacks."""

    weights_file = "weights.ckpt"
    best_file = "model_best.ckpt"
    keeps_position = True
    has_loss_scale = True  # a module may drop the gradients of a loss that is NaN
    likely_cause = "state of the module or of a callback that is no plain data: add it in on_save_checkpoint"

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.path: Path | None = None
        self.offered: Path | None = None
        self.is_restricted = True  # Lightning's reader runs no code
        self.stored_rest: dict[str, Any] = {}
        self.rest: Callable[[], dict[str, Any]] | None = None
        self.before_commit: Callable[[], None] = lambda: None
        self._host = devices.HostCopies()

    def shapes(self) -> dict[str, list[int]]:
        parameters = self.module.named_parameters()
        return {name: list(each.shape) for name, each in parameters if not torch.nn.parameter.is_lazy(each)}

    def load_weights(self, path: Path, partial: bool) -> None:
        """Lightning loads the checkpoint that fit was given. The run's best is only copied."""
        self.offered = path

    def restore(self, folder: Path) -> None:
        self.path = folder / self.weights_file
        self.restore_rank(folder / state.RANKS_FOLDER / "0")  # for a rank that is new

    def restore_rank(self, folder: Path) -> None:
        device = self.trainer.strategy.root_device

        def place(storage: Any, where: str) -> Any:
            return (
                storage
                if where == "cpu" or device.type == "cpu"
                else default_restore_location(storage, str(device))
            )

        self.stored_rest = torch.load(folder / REST_FILE, place, weights_only=True)

    def parts(self, rank: int) -> list[state.Part]:
        assert self.rest
        checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(False)
        rest = plain.encode(self.rest(), lambda _, tensor: tensor.detach().clone())
        own = state.Part(lambda folder: torch.save(rest, folder / REST_FILE), is_per_rank=True)
        return [own] if rank else [own, state.Part(partial(self._write, self._copied(checkpoint)))]

    def try_way_back(self) -> None:
        checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(False)
        checkpoint |= checkpoint.pop("callbacks")
        for key, content in checkpoint.items() if self.is_restricted else ():
            if key not in HYPERPARAMETERS:
                try_way_back(f"the checkpoint's {key}, unless fit has weights_only=False", content)

    def digests(self) -> dict[str, str]:
        """Of this rank's own pieces, since a sharded `state_dict` would wait for the others."""
        if not self.rest:
            return {}
        parts: dict[str, Any] = {WEIGHTS: [shards.local(each) for each in self.module.parameters()]}
        for number, optimizer in enumerate(self.trainer.optimizers):
            states = [optimizer.state.get(p, {}) for group in optimizer.param_groups for p in group["params"]]
            values = [{name: shards.local(value) for name, value in each.items()} for each in states]
            rates = [group.get("lr") for group in optimizer.param_groups]
            parts[f"{OPTIMIZER} {number + 1}"] = values, rates
        return digests_of(parts)

    def environment(self) -> dict[str, Any]:
        return devices.environment_on(self.trainer.strategy.root_device)

    def restore_environment(self, stored: Mapping[str, Any]) -> None:
        devices.restore_threads(stored, self.environment())

    def learning_rate(self) -> float | None:
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        return next((float(group["lr"]) for group in groups if group.get("lr") is not None), None)

    def _copied(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        # A resume needs none of these, and must not run code to load them.
        content = {
            key: each for key, each in checkpoint.items() if key not in HYPERPARAMETERS or _is_safe(each)
        }
        by_memory: dict[tuple[Any, ...], torch.Tensor] = {}  # tied weights are stored once
        copies = {}
        for tensor in tensors_in(content):
            key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if key not in by_memory:
                by_memory[key] = self._host.copy(len(by_memory), tensor)
            copies[id(tensor)] = by_memory[key]
        self._host.wait()
        return copy.deepcopy(content, copies)

    def _write(self, checkpoint: dict[str, Any], folder: Path) -> None:
        weights = checkpoint.get("state_dict", {})
        for name in self.shapes().keys() & weights.keys():
            if not devices.is_finite(weights[name], may_be_infinite=True):
                raise NonFiniteError(name)
        torch.save(checkpoint, folder / self.weights_file)
        self.before_commit()


def _is_safe(value: Any) -> bool:
    with suppress(UserError):
        try_way_back("", value)
        return True
    return False
