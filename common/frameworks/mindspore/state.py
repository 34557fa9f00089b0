"""Capture and restore a MindSpore network, its optimizers and any other parameters."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from common.errors import NonFiniteError, UserError
from common.frameworks.generic.digests import AVERAGED, BUFFERS, OPTIMIZER, STATISTICS, WEIGHTS, of_arrays
from common.frameworks.generic.unsaved import Unsaved
from common.frameworks.mindspore import cpu, devices, dropout
from common.frameworks.mindspore.devices import LOSS_SCALE_PREFIX
from common.frameworks.mindspore.rates import NEW_OPTIMIZERS, SCHEDULERS, Rates
from common.run import state
from common.run.machine import launch

# At import, because a user's own loop may run operators before it enters a Run.
IS_ONEDNN_CAPPED = cpu.cap_onednn()

OPTIMIZER_FILE, RATES_FILE, DIFFERING_FILE = "optimizer.ckpt", "rates.ckpt", "parts.ckpt"
MASKS = "dropout_count"
OTHERS = "the other parameters"
NOT_IN_FORMAT_1 = ("learning_rate", "momentum")
AMP_WRAPPER = re.compile(r"(?<![^.])_backbone\.")  # mixed precision puts this into the names of parameters
COPY_MARK = "#"  # tells apart the parameters that share a name


class State(state.State):
    """A network, and optionally its optimizers, schedulers and any other cells or parameters to keep.

    The first network is published, unless `published` is a copy to publish in its place, such as an averaged one.
    """

    weights_file = "weights.ckpt"
    best_file = "best.ckpt"
    restores_in_place = True
    likely_cause = (
        "a parameter, a cell or a counter that was not given to State or Resumable, or a random operator such as "
        "ops.randn, which cannot be restored: draw those numbers with run.random"
    )

    def __init__(
        self, net: nn.Cell, *others: nn.Cell | ms.Parameter | None, published: nn.Cell | None = None
    ) -> None:
        if ms.get_context("mode") == ms.PYNATIVE_MODE:
            devices.run_first_operator()
        others = tuple(other for other in others if not (other is None or isinstance(other, SCHEDULERS)))
        self.weights = self._trained_weights = _weights_of(net)
        if published is not None and published is not net:
            self.weights = _weights_of(published)
            others += (net,)
        cells = [
            cell for each in (net, *others) if isinstance(each, nn.Cell) for _, cell in each.cells_and_names()
        ]
        self.optimizers = [cell for cell in cells if isinstance(cell, nn.Optimizer)]
        self._counters = [cell.updates for cell in cells if isinstance(cell, devices.LossScale)]
        self.has_loss_scale = bool(self._counters)
        self._counted = np.zeros(2)
        self._rates = Rates(cells)
        left_out = set(map(id, (*self.weights.values(), *self._counters, *self._rates.parameters.values())))
        self.reported = np.zeros(2)  # the steps that MindSpore's own loss scale has skipped and applied
        rest = {
            id(parameter): parameter
            for other in others
            for parameter in (other.get_parameters() if isinstance(other, nn.Cell) else [other])
            if id(parameter) not in left_out
        }
        self.rest = by_name(list(rest.values()))
        constants = {**self.weights, **self.rest}.items()  # such as an attention mask of -inf
        self._never_finite = {
            name for name, p in constants if not p.requires_grad and not _is_finite(p.asnumpy())
        }
        self._parts = self._split()
        self._masks, self._first_masks = dropout.take_over(cells), dropout.first_count()
        self._masks_at_start = self._first_masks
        self._cells = cells
        self._has_dropout_layer = any(
            isinstance(child, dropout.Operator) for cell in cells for child in cell.cells()
        )
        self._unsaved = Unsaved((nn.Optimizer, *NEW_OPTIMIZERS, *SCHEDULERS), _progress)
        self._is_restored = False
        self._lost: list[str] = []  # what the restored checkpoint did not hold
        self._out_of_reach = dropout.out_of_reach(cells)
        self._buffers: dict[int, np.ndarray] = {}

    def shapes(self) -> dict[str, list[int]]:
        return _shapes(self.weights)

    def environment(self) -> dict[str, Any]:
        if (device := devices.device()) != "CPU":
            return {"device": device, "deterministic": devices.is_deterministic()}
        return {"oneDNN capped": IS_ONEDNN_CAPPED, "ONEDNN_MAX_CPU_ISA": cpu.users_limit()}

    def count_devices(self) -> tuple[int, int]:
        return int(devices.is_accelerator()), launch.count_cards()

    def count_updates(self) -> tuple[Any, ...]:
        before, self._counted = (
            self._counted,
            self.reported + sum(each.asnumpy() for each in self._counters[:1]),
        )
        return tuple(self._counted - before) if self._counted.any() else ()

    def learning_rate(self) -> float | None:
        """That of the latest step, in the first optimizer's first group."""
        if not self.optimizers:
            return None
        optimizer = self.optimizers[0]
        value = optimizer.learning_rate[0] if optimizer.is_group_lr else optimizer.learning_rate
        if not optimizer.dynamic_lr:
            return float(value.asnumpy().item())
        try:  # a schedule, which the optimizer calls with its count of steps
            return float(
                value(ms.Tensor(np.maximum(optimizer.global_step.asnumpy() - 1, 0))).asnumpy().item()
            )
        except Exception:  # it may run only inside the script's graph, and the log must not end training
            return None

    def seed(self, random: np.random.Generator) -> None:
        """Dropout counts its masks, so this only marks where the loop begins."""
        if self._unsaved.has_begun:
            return
        if self._out_of_reach and not self._is_restored:
            raise UserError(f"{self._out_of_reach[0]}.")
        self._unsaved.begin([*self._cells, *self._rates.schedulers])
        self._lost = []
        assign({MASKS: self._masks}, {MASKS: self._masks_at_start})

    def left_out(self) -> list[str]:
        return self._lost + sorted(set(map(_why_not_saved, self._unsaved.moved()))) + self._out_of_reach

    def digests(self) -> dict[str, str]:
        def array_of(name: str, parameter: ms.Parameter) -> np.ndarray:
            array = parameter.asnumpy()
            # A checkpoint flushes these denormals, and so does the sum.
            return array + np.float32(1e-30) if name in self.rest and array.dtype == np.float32 else array

        found = {
            part: of_arrays(array_of(*each) for each in members) for part, members in self._parts.items()
        }
        if self._used_masks():
            found["the count of dropout masks"] = of_arrays([self._masks.asnumpy()])
        return found

    def capture_differing(self, names: Collection[str]) -> Callable[[Path], None]:
        members = self._members([name for name in self._parts if name in names]) | {MASKS: self._masks}
        copies = {key: parameter.asnumpy().copy() for key, parameter in members.items()}
        return lambda folder: write_arrays(copies, folder / DIFFERING_FILE)

    def restore_differing(self, folder: Path) -> None:
        stored = read(folder / DIFFERING_FILE)
        assign(self._members(self._parts), stored)
        self._restore_masks(stored)

    def holds(self, parameter: ms.Parameter) -> bool:
        own = (self.weights.values(), self.rest.values(), self._rates.parameters.values(), self._counters)
        return parameter is self._masks or any(parameter is each for group in own for each in group)

    def check_has(self, optimizer: nn.Optimizer | None) -> None:
        if optimizer is not None and not any(optimizer is each for each in self._cells):
            raise ValueError("give Resumable the optimizer too: a restart would lose its state")

    def capture(self) -> Callable[[Path], None]:
        groups = {self.weights_file: self.weights, OPTIMIZER_FILE: self.rest | self._used_masks()}
        copies = {file: {name: self._copy(p) for name, p in group.items()} for file, group in groups.items()}
        rates = self._rates.changed()

        def write(folder: Path) -> None:
            for file, arrays in copies.items():
                for name, array in arrays.items():
                    if name not in self._never_finite and not _is_finite(array):
                        raise NonFiniteError(name)
                    if file == OPTIMIZER_FILE and array.dtype == np.float32:
                        # A dead unit's momentum decays to a denormal, which a new process's first steps flush.
                        array[np.abs(array) < np.finfo(np.float32).tiny] = 0
                if arrays:
                    write_arrays(arrays, folder / file)
            if rates:
                write_arrays(rates, folder / RATES_FILE)

        return write

    def _copy(self, parameter: ms.Parameter) -> np.ndarray:
        """Into the last save's memory, which is several times faster than allocating."""
        array = parameter.asnumpy()
        buffer = self._buffers.get(id(parameter))
        if buffer is None or (buffer.shape, buffer.dtype) != (array.shape, array.dtype):
            buffer = self._buffers[id(parameter)] = np.empty(array.shape, array.dtype)
        np.copyto(buffer, array)
        return buffer

    def restore(self, folder: Path) -> None:
        weights = read(folder / self.weights_file)
        assign(self.weights, {AMP_WRAPPER.sub("", name): array for name, array in weights.items()})
        stored = read(folder / OPTIMIZER_FILE) if (folder / OPTIMIZER_FILE).exists() else {}
        self._is_restored = True
        is_dropout_lost = self._has_dropout_layer and MASKS not in stored
        self._lost = (
            ["an earlier release did not store the random state of dropout"] if is_dropout_lost else []
        )
        self._restore_masks(stored)
        if (folder / RATES_FILE).exists():
            assign(self._rates.parameters, self._rates.to_restore(read(folder / RATES_FILE)))
        if not self.rest:
            return
        # A loss scale exists only on some devices, and finds its value again within a few steps.
        scales = {name for name in self.rest.keys() ^ stored.keys() if name.startswith(LOSS_SCALE_PREFIX)}
        stored = {name: array for name, array in stored.items() if name not in scales}
        stored |= {name: self.rest[name].asnumpy() for name in scales & self.rest.keys()}
        # Checkpoints in format 1 left these out.
        lost = [
            name
            for name in self.rest.keys() - stored
            if COPY_MARK in name or name.startswith(NOT_IN_FORMAT_1)
        ]
        if _shapes(stored) != _shapes({name: p for name, p in self.rest.items() if name not in lost}):
            raise UserError(state.OTHER_OPTIMIZER)
        self._lost += [f"the checkpoint does not hold {', '.join(sorted(lost))}"] if lost else []
        assign(self.rest, stored)

    def begin_new_schedule(self) -> None:
        """For training a finished run further. A list of learning rates is read by the optimizer's step count."""
        assign(self._rates.parameters, self._rates.first)
        for optimizer in (each for each in self.optimizers if each.dynamic_lr):
            assign({"step": optimizer.global_step}, {"step": np.zeros(1)})

    def load_weights(self, path: Path, partial: bool) -> None:
        found = read(path)
        names = state.fitting(path, self.shapes(), _shapes(found), partial)
        for weights in (self.weights, self._trained_weights):
            assign(weights, {name: found[name] for name in names})
        if self.rest and not partial:
            is_there = all(name in found and found[name].size == p.size for name, p in self.rest.items())
            assign(self.rest, found if is_there else {})
            state.tell_optimizer(is_there)

    def _used_masks(self) -> dict[str, ms.Parameter]:
        """A network without dropout stores nothing for it."""
        is_used = self._has_dropout_layer or self._masks.asnumpy() != self._first_masks
        return {MASKS: self._masks} if is_used else {}

    def _restore_masks(self, stored: dict[str, np.ndarray]) -> None:
        self._masks_at_start = stored.pop(MASKS, self._first_masks)
        assign({MASKS: self._masks}, {MASKS: self._masks_at_start})

    def _split(self) -> dict[str, list[tuple[str, ms.Parameter]]]:
        """The parameters of each part, by its name for people."""
        trained = set(map(id, self._trained_weights.values()))
        optimized = {id(p) for each in self.optimizers for p in each.parameters}
        of_optimizers = {id(p) for each in self.optimizers for p in each.get_parameters()} - optimized
        published = set(map(id, self.weights.values()))
        parts: dict[str, list[tuple[str, ms.Parameter]]] = {}
        for name, parameter in (*self.weights.items(), *self.rest.items()):
            if id(parameter) in of_optimizers:
                part = OPTIMIZER
            elif "moving_mean" in name or "moving_variance" in name:
                part = STATISTICS
            elif id(parameter) in trained or id(parameter) in optimized:
                part = WEIGHTS if parameter.requires_grad else BUFFERS
            else:
                part = AVERAGED if id(parameter) in published else OTHERS
            parts.setdefault(part, []).append((name, parameter))
        return parts

    def _members(self, parts: Collection[str]) -> dict[str, ms.Parameter]:
        return {f"{part}/{index}": p for part in parts for index, (_, p) in enumerate(self._parts[part])}


def read(path: Path) -> dict[str, np.ndarray]:
    """The arrays in a .ckpt file."""
    try:
        return {
            name: p.asnumpy() for name, p in ms.load_checkpoint(str(path)).items() if not isinstance(p, str)
        }
    except (ValueError, RuntimeError, TypeError, KeyError):
        raise UserError(
            f"{path} is not a complete MindSpore .ckpt file: check the name, or copy it again."
        ) from None


def assign(parameters: Mapping[str, ms.Parameter], arrays: Mapping[str, np.ndarray]) -> None:
    # By exact name: load_param_into_net guesses at prefixes, and can load moments as weights.
    for name in parameters.keys() & arrays.keys():
        parameter = parameters[name]
        parameter.set_data(ms.Tensor(arrays[name].reshape(parameter.shape), parameter.dtype))


def write_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    ms.save_checkpoint(
        [{"name": name, "data": ms.Tensor.from_numpy(a)} for name, a in arrays.items()], str(path)
    )
    path.chmod(0o644)  # MindSpore's 0400 would hide it from a platform's sync


def _why_not_saved(moved: Any) -> str:
    if isinstance(moved, SCHEDULERS):
        return f"the scheduler {type(moved).__name__} steps but is not saved: make it before State"
    return f"{OPTIMIZER} {type(moved).__name__} steps but is not saved: give it to State"


def _progress(optimizer: Any) -> object:
    """It changes with the state that a restart would lose. Plain SGD at a fixed learning rate has none."""
    if isinstance(optimizer, SCHEDULERS):
        return float(vars(optimizer)["last_epoch"].asnumpy())
    if not isinstance(optimizer, nn.Optimizer):
        trained = set(map(id, optimizer.parameters))
        return of_arrays(p.asnumpy() for p in optimizer.get_parameters() if id(p) not in trained)
    is_plain = type(optimizer) in (nn.SGD, nn.Momentum) and not optimizer.momentum.asnumpy().any()
    return 0 if is_plain and not optimizer.dynamic_lr else int(optimizer.global_step.asnumpy().item())


def _weights_of(net: nn.Cell) -> dict[str, ms.Parameter]:
    return {AMP_WRAPPER.sub("", name): parameter for name, parameter in net.parameters_and_names()}


def by_name(parameters: list[ms.Parameter]) -> dict[str, ms.Parameter]:
    """Two optimizers name their parameters alike. The last keeps the plain name, as in format 1."""
    left = Counter(parameter.name for parameter in parameters)
    named = {}
    for parameter in parameters:
        left[parameter.name] -= 1
        mark = f"{COPY_MARK}{left[parameter.name]}" if left[parameter.name] else ""
        named[parameter.name + mark] = parameter
    return named


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all())


def _shapes(tensors: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}
