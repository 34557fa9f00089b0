"""Capture and restore a PyTorch model, and anything else that has a `state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from common.errors import UserError
from common.frameworks.generic import plain
from common.frameworks.generic.digests import AVERAGED, BUFFERS, OPTIMIZER, STATISTICS, WEIGHTS, free_name
from common.frameworks.generic.unsaved import Unsaved
from common.frameworks.torch import devices, frozen, optimizers, shards
from common.frameworks.torch.copies import TRAINER_FILE, Copier, own_copy
from common.frameworks.torch.digests import digests_of
from common.frameworks.torch.first_settings import FirstSettings
from common.frameworks.torch.gradients import GradientWatch
from common.frameworks.torch.weights_files import (
    load_all,
    load_fitting,
    make_room_in_buffers,
    read,
    shapes_of,
    try_way_back,
    unwrap,
)
from common.run import state

DIFFERING_FILE = "parts.pth"
GRADIENTS = "the gradients"
OF_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


class State(state.State):
    """A model, and anything else with `state_dict` and `load_state_dict`: optimizer, Solver, scheduler.

    `published` is a copy of the model, such as an averaged one, that is published in its place.
    With `trainable_only`, tensors that are still as the script made them are left out of each checkpoint.
    """

    weights_file = "weights.pth"
    best_file = "model_best.pth"
    restores_in_place = True

    def __init__(
        self, model: nn.Module, *others: Any, published: nn.Module | None = None, trainable_only: bool = False
    ) -> None:
        others = tuple(other for other in others if other is not None)
        self.has_shards = bool(
            [each for each in (model, *others, published) if each is not None and shards.is_sharded(each)]
        )
        if self.has_shards and trainable_only:
            raise UserError("a sharded state is always stored whole: leave trainable_only out.")
        self._fetchers: shards.Fetchers = {}
        self.model = self.published = unwrap(model)
        self.others = others
        if published is not None and unwrap(published) is not self.model:
            is_wrapper = isinstance(published, torch.optim.swa_utils.AveragedModel)
            self.published = unwrap(published.module if is_wrapper else published)
            self.others += (self.model,)
            if is_wrapper and not any(other is published for other in others):
                self.others += (published,)  # it counts the models that it has averaged
        self.optimizers = [other for other in others if isinstance(other, Optimizer)]
        self._given_others = len(self.others)
        for scaler in {getattr(optimizer, "scaler", None) for optimizer in self.optimizers} - {None}:
            self.others += () if any(scaler is other for other in others) else (scaler,)  # accelerate's
        modules = (self.published, *self._modules()) if trainable_only else ()
        self._frozen = {id(module): frozen.Frozen(module) for module in dict.fromkeys(modules)}
        if self.optimizers and not trainable_only:
            frozen.suggest_leaving_out(self._modules())
        scalers = [getattr(other, "scaler", other) for other in others]  # a Solver has one inside
        self._scaler = next(
            (each for each in scalers if hasattr(each, "unscale_") and each.is_enabled()), None
        )
        self.has_loss_scale = self._scaler is not None
        self._updates = devices.UpdateCounter()
        self._wrapped = model
        forgotten = optimizers.forgotten_schedulers([self.model, *self.others]) if self.optimizers else {}
        self._holders = [self.model, *self.others, SimpleNamespace(**dict(sorted(forgotten.items())))]
        schedulers = [other for other in others if isinstance(getattr(other, "optimizer", None), Optimizer)]
        schedulers += [each for each in self._inner().values() if self._is_driven_by(each)]
        self._first = FirstSettings(self.optimizers, schedulers)
        self._copier = Copier(self.weights_file, self.published, self.others)
        self._gradient_watch = GradientWatch(self.optimizers)
        self._unsaved = Unsaved(optimizers.KINDS, optimizers.progress)
        self._stored_first: tuple[Any, Any] = (
            [],
            [],
        )  # the options and schedules that the stored run began with
        self._has_same_precision = True
        self._differing: dict[str, Any] = {}  # this rank's own parts, by their names
        self._classes: dict[str, type] = {}  # of the objects that a restart finds in the state
        self._restored: tuple[Any, ...] = ()  # a checkpoint, and how this state stood after its restore

    def shapes(self) -> dict[str, list[int]]:
        return shapes_of(self.published.state_dict())

    def seed(self, random: np.random.Generator) -> None:
        if not self._unsaved.has_begun:
            self._unsaved.begin([*self.others, *optimizers.held_by(self._holders).values()])
            self._has_plug_in = devices.accelerator() not in ("", "cuda")
        number = int(random.bit_generator.random_raw()) >> 1  # as integers(2**63), but quicker
        if self._has_plug_in or torch.cuda.is_initialized():
            torch.manual_seed(number)
        else:  # for devices that are not in use, that would queue work and take a stack trace each time
            torch.default_generator.manual_seed(number)

    def environment(self) -> dict[str, Any]:
        return devices.environment_of(self.model)

    def count_devices(self) -> tuple[int, int]:
        return devices.count(self._wrapped)

    def count_updates(self) -> tuple[Any, ...]:
        return self._updates.count(self._scaler)

    def restore_environment(self, stored: Mapping[str, Any]) -> None:
        devices.restore_threads(stored, self.environment())

    def learning_rate(self) -> float | None:
        """That of the first group of parameters."""
        return next((float(group["lr"]) for group in self._groups() if group.get("lr") is not None), None)

    def has_unused_gradients(self) -> bool:
        return self._gradient_watch.are_unused()

    def left_out(self) -> list[str]:
        moved = self._unsaved.moved()
        lost = [each for each in moved if isinstance(each, Optimizer)]
        lost += [each for each in moved if self._is_driven_by(each) and optimizers.needs_its_count(each)]
        reasons = {f"{_name_of(each)} steps but is not saved: give it to State" for each in lost}
        optimized = (p for group in self._groups() for p in group["params"])
        if any(map(shards.is_dtensor, optimized)) and self._gradient_watch.are_carried_over():
            reasons.add("sharded gradients are not saved: call step_done only after the optimizer's step")
        return sorted(reasons)

    def try_way_back(self) -> None:
        contents = {name: content for name, (_, content) in self._parts().items()}
        self._classes = self._classes or plain.classes_in(contents)
        for name, content in contents.items():
            stored = plain.encode(content, lambda _, tensor: _as_stored(tensor), name)
            try_way_back(name, stored)
            plain.check_classes(stored, self._classes)

    def digests(self) -> dict[str, str]:
        parts = {name: content for name, (_, content) in self._parts().items()}
        for owner in self._owners().values() if self.has_shards else ():
            if pieces := {name: shards.local(piece) for name, piece in shards.split(owner)[1].items()}:
                whose = WEIGHTS if isinstance(owner, nn.Module) else _name_of(owner)
                parts[free_name(f"the shard of {whose}", parts)] = pieces
        return digests_of(parts)

    def parts(self, rank: int) -> list[state.Part]:
        found, host = super().parts(rank), self._copier.host
        for folder, owner in self._owners().items() if self.has_shards else ():
            if pieces := shards.split(owner)[1]:
                found.append(state.Part(shards.capture(pieces, host, folder), folder, is_shard=True))
        host.wait()
        return found

    def use_shards(self, fetchers: shards.Fetchers) -> None:
        self._fetchers = fetchers

    def capture_differing(self, names: Collection[str]) -> Callable[[Path], None]:
        parts = {name: content for name, (_, content) in self._parts().items() if name in names}
        copies = plain.encode(parts, lambda _, tensor: own_copy(tensor))
        return lambda folder: torch.save(copies, folder / DIFFERING_FILE)

    def expect_differing(self, folder: Path) -> None:
        self._differing = read(folder / DIFFERING_FILE)

    def restore_differing(self, folder: Path) -> None:
        stored, self._differing = self._differing, {}
        for name, (owner, _) in self._parts().items():
            if isinstance(owner, nn.Module) and name in stored:
                self._load_into(owner, {**owner.state_dict(), **stored[name]})
            elif owner is not None and name in stored:
                self._load_if_other(owner, stored[name])
        self._set_gradients(stored.get(GRADIENTS, {}))
        self._use_changed_settings()

    def capture(self) -> Callable[[Path], None]:
        parameters = self._parameters()
        names = {id(parameter): name for name, parameter in parameters.items()}
        weights, *others = map(self._to_store, (self.published, *self.others))
        trainer = {
            "others": [other["state_dict"] for other in others],
            "options": self._first.options,
            "first_schedules": self._first.schedules,
            "groups": [[names.get(id(p), "") for p in group["params"]] for group in self._groups()],
            **self._modes(),
        }
        if gradients := self._gradients():
            trainer["gradients"] = gradients
        if inner := self._inner():
            trainer["inner"] = {place: each.state_dict() for place, each in inner.items()}
        if self._frozen:
            trainer[frozen.KEY] = [other.get(frozen.KEY, {}) for other in others]
        contents = {self.weights_file: weights, TRAINER_FILE: trainer}
        return self._copier.capture(contents, inner, self.has_loss_scale)

    def restore(self, folder: Path) -> None:
        """A resume inside an epoch restores twice. Usually nothing has changed in between."""
        if self._restored and self._restored == (folder, self._modes(), self.digests()):
            return
        self._read_back(folder)
        if not self.has_shards:  # there, all ranks must act alike
            self._restored = folder, self._modes(), self.digests()

    def begin_new_schedule(self) -> None:
        self._first.begin_again(self._load_into)

    def load_weights(self, path: Path, partial: bool) -> None:
        content = read(path)
        if isinstance(content, dict) and "all_names" in content:
            if not self._fetchers:
                raise UserError(
                    f"{path} is one part of a sharded run: get the whole weights with training-runs pull."
                )
            whole = shards.completed(self.published, content["state_dict"], self._fetchers, shards.WEIGHTS)
            content = {"state_dict": whole}
        for model in {self.model, self.published}:
            load_fitting(model, path, content if partial else frozen.completed(model, content), partial)
        if self.optimizers and not partial:
            try:
                self.optimizers[0].load_state_dict(content["optimizer"])
                state.tell_optimizer(is_loaded=True)
            except (KeyError, ValueError, TypeError):
                state.tell_optimizer(is_loaded=False)
            self._first.use_options()
            optimizers.fit_to_device(self.optimizers[0])

    def _read_back(self, folder: Path) -> None:
        trainer = read(folder / TRAINER_FILE)
        # After the given objects comes accelerate's loss scale, which exists only on some devices.
        given, added = trainer["others"][: self._given_others], trainer["others"][self._given_others :]
        is_alike = len(given) == self._given_others and all(map(_is_loss_scale, added))
        if not is_alike or len(trainer["options"]) != len(self._first.options):
            raise UserError(state.OTHER_OPTIMIZER)
        weights = frozen.completed(self.published, read(folder / self.weights_file))["state_dict"]
        self._has_same_precision = all(
            getattr(weights.get(name), "dtype", p.dtype) == p.dtype
            for name, p in self.published.named_parameters()
        )
        self._load_into(self.published, weights)
        parameters = self._parameters()
        if "frozen" in trainer:  # format 1 did not store this
            for name, parameter in parameters.items():
                if parameter.is_floating_point() or parameter.is_complex():
                    parameter.requires_grad = name not in trainer["frozen"]
            for name, module in self._layers().items():
                module.training = name not in trainer["evaluating"]
        group_names = iter(trainer.get("groups", ()))
        for other, stored in zip(self.others, trainer["others"]):
            if isinstance(other, Optimizer):
                optimizers.add_groups(other, stored, group_names, parameters)
        for number, (other, stored) in enumerate(zip(self.others, trainer["others"])):
            left_out = trainer[frozen.KEY][number] if frozen.KEY in trainer else {}
            whole = frozen.completed(other, {"state_dict": stored, frozen.KEY: left_out})
            self._load_into(other, self._of_this_rank(other, whole["state_dict"]))
        for place, each in self._inner().items():
            if place in trainer.get("inner", ()):
                with suppress(ValueError):  # it has other groups now, which its digest shows
                    self._load_if_other(each, trainer["inner"][place])
        self._set_gradients(trainer.get("gradients", {}))
        self._stored_first = trainer["options"], trainer.get("first_schedules", [])
        self._use_changed_settings()

    def _of_this_rank(self, owner: Any, stored: Any) -> Any:
        for name, (each, _) in self._parts().items() if self._differing else ():
            if each is owner and name in self._differing:
                own = self._differing[name]
                stored = {**stored, **own} if isinstance(owner, nn.Module) else own
        return stored

    def _to_store(self, owner: Any) -> dict[str, Any]:
        if not (of_owner := self._frozen.get(id(owner))):
            stored, pieces = shards.split(owner)
            is_part = pieces and owner is self.published
            return {"state_dict": stored} | ({"all_names": list(owner.state_dict())} if is_part else {})
        unchanged = of_owner.unchanged()
        return {"state_dict": of_owner.without(unchanged), frozen.KEY: unchanged}

    def _use_changed_settings(self) -> None:
        self._first.use_changed(*self._stored_first, self._load_into)
        for each in (*self.optimizers, *optimizers.held_by(self.optimizers).values()):
            optimizers.fit_to_device(each)

    def _load_if_other(self, owner: Any, stored: Any) -> None:
        """A wrapper that restores the object inside it knows best how to."""
        live = owner.state_dict()
        if digests_of({"": live}) != digests_of({"": plain.decode(stored, live)}):
            self._load_into(owner, stored)

    def _load_into(self, owner: Any, stored: Any) -> None:
        live = Optimizer.state_dict(owner) if shards.is_zero(owner) else owner.state_dict()
        content = plain.decode(stored, live)
        if self.has_shards or self._fetchers:
            folder = next((name for name, each in self._owners().items() if each is owner), "")
            content = shards.completed(owner, content, self._fetchers, folder)
        if isinstance(owner, nn.Module):
            # The layers' versions, without which some expect an old layout.
            content._metadata = live._metadata
            for name, tensor in live.items():
                if isinstance(tensor, nn.parameter.UninitializedTensorMixin) and not content[name].numel():
                    content[name] = tensor
            if self._has_same_precision:
                make_room_in_buffers(owner, content)
        # The scaler of another kind of device may have stored fewer keys, or none.
        if hasattr(owner, "unscale_"):
            content = live | content
        if isinstance(owner, nn.Module):
            load_all(owner, content)
        elif not isinstance(owner, Optimizer):
            owner.load_state_dict(content)
        else:
            with optimizers.keeping_addresses(owner):
                owner.load_state_dict(content)
                if shards.is_zero(owner):
                    owner.state.clear()  # a second copy, beside that of the optimizer inside it
                elif self._has_same_precision:
                    optimizers.undo_casts(owner, content)

    def _parts(self) -> dict[str, tuple[Any, Any]]:
        """Each part's owner and its content, by a name for people."""
        parts: dict[str, tuple[Any, Any]] = {}
        owners = self.model, self.published, *self.others, *self._inner().values()
        for owner in {id(each): each for each in owners}.values():
            if not isinstance(owner, nn.Module):
                parts[free_name(_name_of(owner), parts)] = owner, shards.split(owner)[0]
                continue
            whose = AVERAGED if owner is self.published else type(owner).__name__
            by_kind: dict[str, dict[str, Any]] = {}
            weights = {name for name, _ in owner.named_parameters(remove_duplicate=False)}
            for name, entry in shards.split(owner)[0].items():
                kind = WEIGHTS if name in weights else STATISTICS if name.endswith(OF_BATCH_NORM) else BUFFERS
                by_kind.setdefault(kind, {})[name] = entry
            for kind, entries in by_kind.items():
                label = kind if owner is self.model else f"{kind} in {whose}"
                parts[free_name(label, parts)] = owner, entries
        if gradients := self._gradients():
            parts[GRADIENTS] = None, gradients
        return parts

    def _owners(self) -> dict[str, Any]:
        """By the folder of their shards."""
        return {shards.WEIGHTS: self.published} | {f"other-{n}": each for n, each in enumerate(self.others)}

    def _inner(self) -> dict[str, Any]:
        in_shards = [each.optim for each in self.others if shards.is_zero(each)]
        held = optimizers.held_by(self._holders)
        return {place: each for place, each in held.items() if each not in in_shards}

    def _is_driven_by(self, scheduler: Any) -> bool:
        driven = None if isinstance(scheduler, Optimizer) else getattr(scheduler, "optimizer", None)
        return any(
            driven is each for each in (*self.optimizers, *optimizers.held_by(self.optimizers).values())
        )

    def _modes(self) -> dict[str, list[str]]:
        return {
            "frozen": [name for name, p in self._parameters().items() if not p.requires_grad],
            "evaluating": [name for name, module in self._layers().items() if not module.training],
        }

    def _gradients(self) -> dict[str, torch.Tensor]:
        """Those that the script carries over to a later step."""
        parameters = self._parameters() if self._gradient_watch.are_carried_over() else {}
        return {
            name: p.grad for name, p in parameters.items() if not (p.grad is None or shards.is_dtensor(p))
        }

    def _set_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        parameters = self._parameters()
        for name, gradient in gradients.items():
            own = {"grad": parameters[name].grad}
            optimizers.update(own, {"grad": gradient.to(parameters[name].device)})
            parameters[name].grad = own["grad"]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(each for each in (self.model, *self.others) if isinstance(each, nn.Module)))

    def _parameters(self) -> dict[str, nn.Parameter]:
        modules = enumerate(self._modules())
        return {f"{number}.{name}": p for number, each in modules for name, p in each.named_parameters()}

    def _layers(self) -> dict[str, nn.Module]:
        modules = enumerate(self._modules())
        return {f"{number}.{name}": layer for number, each in modules for name, layer in each.named_modules()}


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Of the type that a checkpoint would have, but without its bytes if it is an ordinary one."""
    is_ordinary = nn.parameter.is_lazy(tensor) or type(tensor.detach()) is torch.Tensor
    return torch.empty(0) if is_ordinary else own_copy(tensor)


def _is_loss_scale(stored: Any) -> bool:
    return isinstance(stored, Mapping) and "growth_factor" in stored


def _name_of(owner: Any) -> str:
    if isinstance(owner, Optimizer):
        return f"{OPTIMIZER} {type(owner).__name__}"
    is_scheduler = isinstance(owner, optimizers.KINDS) or "Scheduler" in type(owner).__name__
    return f"the {'scheduler' if is_scheduler else 'object'} {type(owner).__name__}"
