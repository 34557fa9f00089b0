"""Copy a state's tensors for a save, each of them once, and refuse those that training has made infinite.

A tensor is known by its place in the checkpoint, such as "/weights.pth/state_dict/fc.bias".
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from common.errors import NonFiniteError
from common.frameworks.generic import plain
from common.frameworks.torch import devices, shards
from common.frameworks.torch.weights_files import shapes_of

TRAINER_FILE = "trainer.pth"


class Copier:
    def __init__(self, weights_file: str, published: nn.Module, others: tuple[Any, ...]) -> None:
        self.host = devices.HostCopies()
        self._weights_place = f"/{weights_file}/state_dict/"
        self._owners = {self._weights_place: published}
        self._owners |= {f"/{TRAINER_FILE}/others/{number}/": other for number, other in enumerate(others)}
        # Of copies, since a tensor that NumPy has seen can no longer be resized, as quantization does.
        self._never_finite = {
            place for place, tensor in self._tensors().items() if not devices.is_finite(own_copy(tensor))
        }

    def capture(
        self, contents: Mapping[str, Any], inner: Mapping[str, Any], has_loss_scale: bool
    ) -> Callable[[Path], None]:
        """`contents` are those of each file, and `inner` are the objects that lie inside the others."""
        first_places = _first_places(self._tensors())
        copies: dict[str, torch.Tensor] = {}
        places: dict[int, tuple[str, torch.Tensor]] = {}  # it holds each tensor, so that no other gets its id

        def copy_tensor(place: str, tensor: torch.Tensor) -> torch.Tensor:
            if first_places.get(place) in copies:
                return copies[first_places[place]]  # tied weights are stored once
            if id(tensor) in places and place.startswith(f"/{TRAINER_FILE}/inner/"):
                return copies[places[id(tensor)][0]]  # its wrapper has saved it
            place += "+" if place in copies else ""
            copies[place], places[id(tensor)] = self._copy(place, tensor), (place, tensor)
            return copies[place]

        contents = plain.encode(contents, copy_tensor)
        self.host.wait()
        trained = self._trained_places(inner)

        def write(folder: Path) -> None:
            for place, tensor in copies.items():
                if has_loss_scale and place.startswith(f"/{TRAINER_FILE}/gradients/"):
                    continue  # a skipped step leaves its overflow there, until the script clears it
                may_be_infinite = not place.startswith(trained)  # such as a mask, or a best score so far
                if place not in self._never_finite and not devices.is_finite(tensor, may_be_infinite):
                    raise NonFiniteError(place.removeprefix(self._weights_place))
            for file, content in contents.items():
                torch.save(content, folder / file)

        return write

    def _copy(self, place: str, tensor: torch.Tensor) -> torch.Tensor:
        is_lazy = isinstance(tensor, nn.parameter.UninitializedTensorMixin)
        if is_lazy or tensor.layout != torch.strided or tensor.is_quantized:
            return own_copy(tensor)
        return self.host.copy(place, tensor)

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Those of the modules."""
        found: dict[str, torch.Tensor] = {}
        for prefix, owner in self._owners.items():
            entries = shards.split(owner)[0] if isinstance(owner, nn.Module) else {}
            found |= {prefix + name: entries[name] for name in shapes_of(entries)}
        return found

    def _trained_places(self, inner: Mapping[str, Any]) -> tuple[str, ...]:
        """Where the values are that training changes, and that must never be infinite."""
        places = [f"/{TRAINER_FILE}/inner/{place}/" for place in inner if isinstance(inner[place], Optimizer)]
        for prefix, owner in self._owners.items():
            if isinstance(owner, Optimizer):
                places.append(prefix)
            elif isinstance(owner, nn.Module):
                places += [prefix + name for name, _ in owner.named_parameters()]
                places += [prefix + name for name, _ in owner.named_buffers() if "running_" in name]
        return tuple(places)


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
        return torch.empty(0)  # a lazy layer that has not run yet
    return tensor.detach().cpu().clone()


def _first_places(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each place, the first one that holds the very same values in memory."""
    by_memory: dict[tuple[Any, ...], str] = {}
    return {
        place: by_memory.setdefault((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()), place)
        for place, t in tensors.items()
        if type(t) is torch.Tensor and t.layout == torch.strided and not t.is_quantized and t.numel()
    }
