"""Read anyone's PyTorch file without running code from it, and load what fits into a model."""

from __future__ import annotations

import copy
import io
import math
import pickle
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from common.errors import UserError
from common.frameworks.generic import plain
from common.frameworks.torch import shards
from common.run import state

COMPILED = "_orig_mod."  # torch.compile puts this before the names of whatever it wraps
PARALLEL = "module."  # and DataParallel and DDP put this
UNSAFE = re.compile(r"(?:GLOBAL|Unsupported class) (\S+)")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP or torch.compile."""
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    while isinstance(model, wrappers) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    return model


def portable(value: Any, name: str = "") -> Any:
    """The same data in the types that anyone's `torch.load(weights_only=True)` reads."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.astype(np.int64) if value.dtype == np.uint32 else value.copy())
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, Mapping):
        items = {portable(key): portable(item, f"{name}/{key}") for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items  # MultiStepLR needs its own type
    if isinstance(value, (list, tuple)):
        parts = [portable(item, f"{name}/{index}") for index, item in enumerate(value)]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, (str, Path)):
        return sys.intern(str(value))  # so that equal states pickle to equal bytes
    if value is None or isinstance(value, (bool, int, float)):
        return value
    raise TypeError(
        f"{name} is a {type(value).__name__}, which cannot be loaded safely: store plain data instead"
    )


def allowing_numbers() -> AbstractContextManager[Any]:
    """Inside it, the restricted reader takes NumPy's numbers, which a schedule may have computed."""
    scalar = np.float64(0).__reduce__()[0]
    numbers = [scalar, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefd"}]
    if torch.__version__ >= "2.6":  # NumPy 1 and 2 spell it differently
        numbers += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    if torch.__version__ < "2.4":  # MultiStepLR holds one, and there is no public way to allow it
        torch._weights_only_unpickler._get_allowed_globals()["collections.Counter"] = Counter
    return getattr(torch.serialization, "safe_globals", nullcontext)(numbers)


def _load(file: Path | io.BytesIO) -> Any:
    with allowing_numbers():
        return torch.load(file, map_location="cpu", weights_only=True)


def read(path: Path) -> Any:
    """A .pth file's content, on the CPU. No code in it is ever run."""
    try:
        return _load(path)
    except FileNotFoundError:
        raise
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        KeyError,
        IndexError,
        ValueError,
    ) as error:
        if found := UNSAFE.search(str(error)):
            raise UserError(
                f"{path} holds a {found[1]} object, and loading that could run code: where you trust "
                "the file, save its state_dict alone, and use that."
            ) from None
        raise UserError(f"{path} is not a complete PyTorch file: check the name, or copy it again.") from None


def try_way_back(name: str, content: Any) -> None:
    """Refuse now what the restricted reader would refuse at a restart. Ordinary tensors travel with no bytes."""
    emptied = {id(each): torch.empty(0) for each in tensors_in(content)}
    with io.BytesIO() as file:
        try:
            torch.save(copy.deepcopy(content, emptied), file)
            file.seek(0)
            _load(file)
        except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
            found = UNSAFE.search(str(error))
            reason = f"it holds a {found[1]} object" if found else str(error).partition("\n")[0]
            raise UserError(f"a restart could not load {name}, since {reason}: store plain data.") from None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The ordinary ones."""
    if (
        type(value) in (torch.Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not value.is_quantized
    ):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def load_fitting(model: nn.Module, path: Path, content: Any, partial: bool) -> None:
    """Load a file's `state_dict` entry, or the file itself if it is one, whatever wrapped the model."""
    entries = content.get("state_dict", content.get("model", content)) if isinstance(content, dict) else {}
    found = _by_own_names(entries if isinstance(entries, dict) else {}, list(model.state_dict()))
    if not partial:  # a buffer of one value or none, such as a quantization observer's, grows in training
        large = {name for name, shape in shapes_of(model.state_dict()).items() if math.prod(shape) > 1}
        make_room_in_buffers(model, {name: entry for name, entry in found.items() if name not in large})
    wanted = model.state_dict()
    shapes = shapes_of(wanted)
    # A lazy layer takes any shape, and extra state has none.
    shapeless = [name for name in wanted if name in found and name not in shapes]
    shapes |= shapes_of({name: found[name] for name in shapeless})
    names = state.fitting(path, shapes, shapes_of(found), partial)
    loaded = {
        name: shards.like(wanted[name], plain.decode(found[name], wanted[name]))
        for name in {*names, *shapeless}
    }
    model.load_state_dict(loaded, strict=False)


def load_all(model: nn.Module, content: Mapping[str, Any]) -> None:
    """A layer may write entries that it does not load, as bitsandbytes' do. Those are filled in place."""
    if type(model).load_state_dict is not nn.Module.load_state_dict:
        model.load_state_dict(content)
        return
    live = model.state_dict()
    missing, unexpected = model.load_state_dict(content, strict=False)
    if misfits := [*missing, *(name for name in unexpected if name not in live)]:
        raise UserError(f"the checkpoint and the model differ in {misfits[0]}: make the model as before.")
    for name in unexpected:
        if isinstance(live[name], torch.Tensor) and live[name].shape == content[name].shape:
            live[name].copy_(content[name])


def make_room_in_buffers(model: nn.Module, stored: Mapping[str, Any]) -> None:
    """Training may have given a buffer another type or shape, or its first value. Loading would not."""
    device = next((p.device for p in model.parameters()), None)
    for prefix, layer in model.named_modules():
        for name, buffer in layer._buffers.items():
            value = stored.get(f"{prefix}.{name}".lstrip("."))
            if not isinstance(value, torch.Tensor) or isinstance(
                buffer, nn.parameter.UninitializedTensorMixin
            ):
                continue
            if buffer is None or (buffer.dtype, buffer.shape) != (value.dtype, value.shape):
                layer._buffers[name] = torch.empty_like(
                    value, device=device if buffer is None else buffer.device
                )


def shapes_of(entries: Mapping[str, Any]) -> dict[str, list[int]]:
    """Of the entries that have a fixed shape."""
    return {
        name: list(entry.shape)
        for name, entry in entries.items()
        if isinstance(entry, torch.Tensor) and not isinstance(entry, nn.parameter.UninitializedTensorMixin)
    }


def _by_own_names(entries: Mapping[Any, Any], own_names: list[str]) -> dict[str, Any]:
    """Remove as many wrappers' prefixes as makes the most names fit. A model's own layer may be named "module"."""
    own = {name.replace(COMPILED, ""): name for name in own_names}
    renamed = {str(name).replace(COMPILED, ""): entry for name, entry in entries.items()}
    choices = [renamed]
    while any(name.startswith(PARALLEL) for name in choices[-1]):
        choices.append({name.removeprefix(PARALLEL): entry for name, entry in choices[-1].items()})
    best = max(choices, key=lambda choice: len(choice.keys() & own.keys()))
    return {own.get(name, name): entry for name, entry in best.items()}
