"""What PyTorch's `state_dict` and `load_state_dict` lose of an optimizer or a scheduler."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from common.errors import UserError
from common.frameworks.generic.unsaved import instances_of, items_in
from common.frameworks.torch.digests import digests_of

SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
KINDS = (Optimizer, *SCHEDULERS)
MOST_IN_A_LIST = 16


def held_by(owners: Iterable[Any]) -> dict[str, Any]:
    """The optimizers and schedulers inside these objects, by their place. SAM has one, which it does not save."""
    waiting = [(str(number), owner) for number, owner in enumerate(owners)]
    seen, found = {id(owner) for _, owner in waiting}, {}
    for place, owner in waiting:
        for name, value in getattr(owner, "__dict__", {}).items():
            for index, item in enumerate(islice(items_in(value), MOST_IN_A_LIST)):
                if isinstance(item, KINDS) and id(item) not in seen:
                    seen.add(id(item))
                    found[f"{place}.{name}.{index}"] = item
                    waiting.append((f"{place}.{name}.{index}", item))
    return found


def forgotten_schedulers(owners: Collection[Any]) -> dict[str, Any]:
    """PyTorch's own schedulers that drive one of these objects and are not among them, by their class."""
    known = {id(each) for each in (*owners, *held_by(owners).values())}
    found = [
        each
        for each in instances_of(SCHEDULERS)
        if type(each).__module__ == lr_scheduler.__name__ and id(getattr(each, "optimizer", None)) in known
    ]
    known |= {id(part) for each in found for part in getattr(each, "_schedulers", ())}  # as in SequentialLR
    found = [each for each in found if id(each) not in known]
    kinds = list(map(type, found))
    # Two of one class could change places at a restart.
    return {type(each).__name__: each for each in found if kinds.count(type(each)) == 1}


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def add_groups(
    optimizer: Optimizer, stored: Mapping[str, Any], names: Iterator[list[str]], parameters: Mapping[str, Any]
) -> None:
    """Add the groups that the script added as it trained. `names` gives the parameters of each stored group."""
    for number, _ in enumerate(stored.get("param_groups", optimizer.param_groups)):
        members = next(names, [""])
        if number < len(optimizer.param_groups):
            continue
        if not set(members) <= parameters.keys():
            raise UserError(
                "the stored optimizer has a group of parameters that belong to no module in State: "
                "add that group before run.resume."
            )
        optimizer.add_param_group({"params": [parameters[name] for name in members]})
        _ignore_adding_again(optimizer, optimizer.param_groups[-1]["params"])


def undo_casts(optimizer: Optimizer, stored: Mapping[str, Any]) -> None:
    """`load_state_dict` casts each tensor to the type of its parameter, and garbles text."""
    if not {"state", "param_groups"} <= stored.keys():
        return
    for group, stored_group in zip(optimizer.param_groups, stored["param_groups"]):
        for parameter, index in zip(group["params"], stored_group["params"]):
            loaded = optimizer.state.get(parameter, {})
            for key in loaded.keys() & stored["state"].get(index, {}).keys() - {"step"}:
                loaded[key] = _uncast(loaded[key], stored["state"][index][key])


def update(entries: dict[str, Any], values: Mapping[str, Any]) -> None:
    """A tensor is filled and not replaced, since the script or a CUDA graph may hold it by its address."""
    for key, value in values.items():
        own: Any = entries.get(key)
        are_tensors = type(own) is type(value) is torch.Tensor and own.layout == value.layout == torch.strided
        if are_tensors and (own.shape, own.dtype) == (value.shape, value.dtype):
            own.detach().copy_(value)
        else:
            entries[key] = value


@contextmanager
def keeping_addresses(optimizer: Optimizer) -> Iterator[None]:
    """Around `load_state_dict`, which makes new groups and new tensors."""
    groups, states = list(optimizer.param_groups), dict(getattr(optimizer, "state", {}))
    yield
    for number, group in enumerate(groups):
        update(group, optimizer.param_groups[number])
        optimizer.param_groups[number] = group
    for parameter in states.keys() & getattr(optimizer, "state", {}).keys():
        own, loaded = states[parameter], optimizer.state[parameter]
        if isinstance(own, dict) and isinstance(loaded, dict):
            kept = {key: own[key] for key in loaded if key in own}
            update(kept, loaded)
            loaded.update(kept)


def fit_to_device(optimizer: Any) -> None:
    """After a move between devices: a fused step needs its count beside each parameter, and one memory layout."""
    for group in (group for group in getattr(optimizer, "param_groups", ()) if "fused" in group):
        for parameter in group["params"]:
            entries = getattr(optimizer, "state", {}).get(parameter, {})
            for key, value in entries.items():
                if type(value) is not torch.Tensor or value.layout != torch.strided:
                    continue
                if key == "step":
                    is_beside = group["fused"] or group.get("capturable")
                    entries[key] = value.to(parameter.device if is_beside else "cpu")
                elif value.shape == parameter.shape and value.stride() != parameter.stride():
                    entries[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def progress(each: Any) -> object:
    """It changes with the state that a restart would lose. Plain SGD has none."""
    if isinstance(each, Optimizer):
        return digests_of({"state": list(getattr(each, "state", {}).values())})
    return getattr(each, "last_epoch", 0)


def needs_its_count(scheduler: Any) -> bool:
    """Not if each step multiplies the learning rate alike."""
    kind = type(scheduler)
    return not (
        kind is lr_scheduler.ExponentialLR or (kind is lr_scheduler.StepLR and scheduler.step_size == 1)
    )


def _ignore_adding_again(optimizer: Optimizer, restored: list[torch.Tensor]) -> None:
    """A resume inside an epoch runs the script's code for the start of that epoch a second time."""
    add_group = optimizer.add_param_group

    def add_unless_restored(group: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
        if [id(each[1] if isinstance(each, tuple) else each) for each in given] != list(map(id, restored)):
            add_group({**group, "params": given})

    optimizer.add_param_group = add_unless_restored


def _uncast(loaded: Any, stored: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(stored, torch.Tensor):
        return loaded if loaded.dtype == stored.dtype else stored.to(loaded.device)
    if type(loaded) is not type(stored):  # the optimizer's own load_state_dict has chosen that
        return loaded
    if type(stored) in (list, tuple) and len(loaded) == len(stored):
        return type(stored)(map(_uncast, loaded, stored))
    if type(stored) is dict and loaded.keys() == stored.keys():
        return {key: _uncast(loaded[key], stored[key]) for key in stored}
    if type(stored) is deque:
        return deque(map(_uncast, loaded, stored), stored.maxlen)
    return stored if isinstance(stored, str) else loaded
