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
from common.frameworks.digests import AVERAGED, BUFFERS, OPTIMIZER, STATISTICS, WEIGHTS, of_arrays
from common.frameworks.mindspore import cpu, devices
from common.frameworks.mindspore.devices import LOSS_SCALE_PREFIX
from common.frameworks.unsaved import Unsaved
from common.report import log
from common.run import state

# At import, because a user's own loop may run operators before it enters a Run.
IS_ONEDNN_CAPPED = cpu.cap_onednn()

OPTIMIZER_FILE, DIFFERING_FILE = "optimizer.ckpt", "parts.ckpt"
OTHERS = "the other parameters"
# An optimizer's own parameters of these names come from the settings. A stored value would hide a change.
NOT_RESTORED = ("learning_rate", "momentum")
AMP_WRAPPER = re.compile(r"(?<![^.])_backbone\.")  # mixed precision puts this into the names of parameters
COPY_MARK = "#"  # tells apart the parameters that share a name


class State(state.State):
    """A network, and optionally its optimizers and any other cells or parameters to keep.

    The first network is published, unless `published` is a copy to publish in its place, such as an averaged one.
    """

    weights_file = "weights.ckpt"
    best_file = "best.ckpt"
    restores_in_place = True

    def __init__(
        self, net: nn.Cell, *others: nn.Cell | ms.Parameter | None, published: nn.Cell | None = None
    ) -> None:
        others = tuple(other for other in others if other is not None)
        self.weights = self._trained_weights = _weights_of(net)
        if published is not None and published is not net:
            self.weights = _weights_of(published)
            others += (net,)
        self.has_loss_scale = any(isinstance(other, devices.LossScale) for other in others)
        cells = [
            cell for each in (net, *others) if isinstance(each, nn.Cell) for _, cell in each.cells_and_names()
        ]
        self.optimizers = [cell for cell in cells if isinstance(cell, nn.Optimizer)]
        left_out = {id(parameter) for parameter in self.weights.values()}
        for optimizer in self.optimizers:
            own = {id(p) for p in optimizer.get_parameters() if _is_setting(p.name)}
            left_out |= own - {id(parameter) for parameter in optimizer.parameters}
        rest = {
            id(parameter): parameter
            for other in others
            for parameter in (other.get_parameters() if isinstance(other, nn.Cell) else [other])
            if id(parameter) not in left_out
        }
        self.rest = _by_name(list(rest.values()))
        constants = {**self.weights, **self.rest}.items()  # such as an attention mask of -inf
        self._never_finite = {
            name for name, p in constants if not p.requires_grad and not _is_finite(p.asnumpy())
        }
        self._parts = self._split()
        self._saved_cells = cells
        self._unsaved = Unsaved((nn.Optimizer,), _progress)
        self._lost: list[str] = []  # what the restored checkpoint did not hold
        if others:
            _warn_of_stock_dropout(cells)

    def shapes(self) -> dict[str, list[int]]:
        return _shapes(self.weights)

    def environment(self) -> dict[str, Any]:
        if (device := devices.device()) != "CPU":
            return {"device": device, "deterministic": devices.is_deterministic()}
        return {"oneDNN capped": IS_ONEDNN_CAPPED, "ONEDNN_MAX_CPU_ISA": cpu.users_limit()}

    def learning_rate(self) -> float | None:
        """That of the latest step, in the first optimizer's first group."""
        if not self.optimizers:
            return None
        optimizer = self.optimizers[0]
        value = optimizer.learning_rate[0] if optimizer.is_group_lr else optimizer.learning_rate
        if optimizer.dynamic_lr:  # a schedule, which the optimizer calls with its count of steps
            value = value(ms.Tensor(np.maximum(optimizer.global_step.asnumpy() - 1, 0)))
        return float(value.asnumpy().item())

    def seed(self, random: np.random.Generator) -> None:
        if not self._unsaved.has_begun:
            self._unsaved.begin(self._saved_cells)
            self._lost = []

    def left_out(self) -> list[str]:
        names = sorted({type(each).__name__ for each in self._unsaved.moved()})
        return self._lost + [f"{OPTIMIZER} {name} steps but is not saved: give it to State" for name in names]

    def digests(self) -> dict[str, str]:
        def array_of(name: str, parameter: ms.Parameter) -> np.ndarray:
            array = parameter.asnumpy()
            # A checkpoint flushes these denormals, and so does the sum.
            return array + np.float32(1e-30) if name in self.rest and array.dtype == np.float32 else array

        return {part: of_arrays(array_of(*each) for each in members) for part, members in self._parts.items()}

    def capture_differing(self, names: Collection[str]) -> Callable[[Path], None]:
        copies = {key: parameter.asnumpy().copy() for key, parameter in self._members(names).items()}
        return lambda folder: _write(copies, folder / DIFFERING_FILE)

    def restore_differing(self, folder: Path) -> None:
        assign(self._members(self._parts), read(folder / DIFFERING_FILE))

    def check_has(self, optimizer: nn.Optimizer | None) -> None:
        if optimizer is not None and not any(optimizer is each for each in self.optimizers):
            raise ValueError("give Resumable the optimizer too: a restart would lose its state")

    def capture(self) -> Callable[[Path], None]:
        groups = {self.weights_file: self.weights, OPTIMIZER_FILE: self.rest}
        copies = {
            file: {name: p.asnumpy().copy() for name, p in group.items()} for file, group in groups.items()
        }

        def write(folder: Path) -> None:
            for file, arrays in copies.items():
                for name, array in arrays.items():
                    if name not in self._never_finite and not _is_finite(array):
                        raise NonFiniteError(name)
                    if file == OPTIMIZER_FILE and array.dtype == np.float32:
                        # A dead unit's momentum decays to a denormal, which a new process's first steps flush.
                        array[np.abs(array) < np.finfo(np.float32).tiny] = 0
                if arrays:
                    _write(arrays, folder / file)

        return write

    def restore(self, folder: Path) -> None:
        weights = read(folder / self.weights_file)
        assign(self.weights, {AMP_WRAPPER.sub("", name): array for name, array in weights.items()})
        if not self.rest:
            return
        stored = read(folder / OPTIMIZER_FILE) if (folder / OPTIMIZER_FILE).exists() else {}
        # A loss scale exists only on some devices, and finds its value again within a few steps.
        scales = {name for name in self.rest.keys() ^ stored.keys() if name.startswith(LOSS_SCALE_PREFIX)}
        stored = {name: array for name, array in stored.items() if name not in scales}
        stored |= {name: self.rest[name].asnumpy() for name in scales & self.rest.keys()}
        # Checkpoints in format 1 left these out.
        lost = [
            name for name in self.rest.keys() - stored if COPY_MARK in name or name.startswith(NOT_RESTORED)
        ]
        if _shapes(stored) != _shapes({name: p for name, p in self.rest.items() if name not in lost}):
            raise UserError(state.OTHER_OPTIMIZER)
        self._lost = [f"the checkpoint does not hold {', '.join(sorted(lost))}"] if lost else []
        assign(self.rest, stored)

    def begin_new_schedule(self) -> None:
        """For training a finished run further. A list of learning rates is read by the optimizer's step count."""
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


def _write(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    ms.save_checkpoint(
        [{"name": name, "data": ms.Tensor.from_numpy(a)} for name, a in arrays.items()], str(path)
    )
    path.chmod(0o644)  # MindSpore's 0400 would hide it from a platform's sync


def _progress(optimizer: nn.Optimizer) -> int:
    """Its count of steps, unless it is plain SGD at a fixed learning rate, which has no state to lose."""
    is_plain = type(optimizer) in (nn.SGD, nn.Momentum) and not optimizer.momentum.asnumpy().any()
    return 0 if is_plain and not optimizer.dynamic_lr else int(optimizer.global_step.asnumpy().item())


def _weights_of(net: nn.Cell) -> dict[str, ms.Parameter]:
    return {AMP_WRAPPER.sub("", name): parameter for name, parameter in net.parameters_and_names()}


def _by_name(parameters: list[ms.Parameter]) -> dict[str, ms.Parameter]:
    """Two optimizers name their parameters alike. The last keeps the plain name, as in format 1."""
    left = Counter(parameter.name for parameter in parameters)
    named = {}
    for parameter in parameters:
        left[parameter.name] -= 1
        mark = f"{COPY_MARK}{left[parameter.name]}" if left[parameter.name] else ""
        named[parameter.name + mark] = parameter
    return named


def _is_setting(name: str) -> bool:
    return bool(re.fullmatch(r"momentum|learning_rate(_group_\d+)?", name))


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all())


def _shapes(tensors: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _warn_of_stock_dropout(cells: list[nn.Cell]) -> None:
    for cell in cells:
        kinds = [kind for kind in type(cell).__mro__ if kind.__module__.startswith("mindspore.")]
        is_dropout = "Dropout" in kinds[0].__name__
        keeps_all = (
            cell.p == 0 if getattr(cell, "p", None) is not None else getattr(cell, "keep_prob", 0) == 1
        )
        if is_dropout and not keeps_all:
            log.warning(
                f"MindSpore cannot restore the random state of its {kinds[0].__name__} layer, so a resumed run "
                "will differ: use common.frameworks.mindspore.Dropout in its place"
            )
            return
