"""MindSpore: select the device, join the other ranks, and capture and restore state."""

from __future__ import annotations

import gc
import io
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops

from common import files
from common.errors import NonFiniteError, UserError
from common.frameworks import mindspore_cpu, state
from common.report import log
from common.run.ranks import Group
from common.settings import Settings

# At import, because a user's own loop may run operators before it enters a Run.
IS_ONEDNN_CAPPED = mindspore_cpu.cap_onednn()

OPTIMIZER_FILE = "optimizer.ckpt"
# These come from the settings and the step. A stored value would hide a changed setting.
NOT_RESTORED = ("learning_rate", "momentum")

# The scheduler that msrun would have started. It ends when rank 0 does, and its input closes.
SCHEDULER = """
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
import mindspore
mindspore.set_context(device_target=sys.argv[1])
mindspore.communication.init()
"""


def setup(cfg: Settings, card: int = -1, cards: int = 0, fusion: Sequence[int] = ()) -> Group:
    """Select the device in graph mode, and join the other ranks if there are any.

    Optionally: the `card` of a one-card job, how many `cards` there must be, and all-reduce `fusion` splits.
    """
    gc.freeze()  # the compiler often collects garbage, and need not search the imports each time
    size = int(os.environ.get("MS_WORKER_NUM") or os.environ.get("RANK_SIZE") or 1)
    if cards not in (0, size):
        raise UserError(
            f"--device_num is {cards}, but the job has {size}: change it, or start {cards} with msrun."
        )
    device = _select_device(cfg.device_target, card if size == 1 else -1)
    ms.set_context(mode=ms.GRAPH_MODE)
    if size == 1 and "MS_ROLE" not in os.environ:
        return Group()
    if "MS_ROLE" not in os.environ and not (device == "Ascend" and "RANK_TABLE_FILE" in os.environ):
        _stand_in_for_msrun(device, size)
    communication.init()
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        sys.exit(0)
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    if fusion:
        ms.set_auto_parallel_context(all_reduce_fusion_config=list(fusion))
    return Group(
        communication.get_rank(),
        communication.get_group_size(),
        lambda words: ops.AllGather()(ms.Tensor(words)).asnumpy(),
        lambda words, source: ops.Broadcast(source)((ms.Tensor(words),))[0].asnumpy(),
    )


def use_pynative() -> None:
    ms.set_context(mode=ms.PYNATIVE_MODE)
    with redirect_stderr(io.StringIO()):  # under NumPy 2, the first operator prints a harmless traceback
        one = ms.Tensor(np.ones(3, np.float32))
        (one - one).asnumpy()


def device() -> str:
    return str(ms.get_context("device_target"))


def _select_device(wanted: str, wanted_card: int) -> str:
    found = device()  # MindSpore starts on the best device whose plug-in loaded
    if wanted not in ("auto", "CPU", found):
        raise UserError(
            f"--device_target is {wanted}, but MindSpore finds only a {found}: use --device_target auto."
        )
    chosen = found if wanted == "auto" else wanted
    card = (
        str(wanted_card)
        if wanted_card >= 0
        else os.environ.get("ASCEND_DEVICE_ID") or os.environ.get("DEVICE_ID")
    )
    place = {"device_id": int(card)} if card and chosen != "CPU" else {}
    if hasattr(ms, "set_device"):
        ms.set_device(chosen, **place)
    else:
        ms.set_context(device_target=chosen, **place)
    return chosen


def _stand_in_for_msrun(device: str, size: int) -> None:
    """Form the group from RANK_ID and RANK_SIZE, where a platform starts one process for each card."""
    if "RANK_ID" not in os.environ:
        raise UserError(f"RANK_SIZE is {size}, but RANK_ID is not set: start the job with msrun.")
    host = os.environ.get("MASTER_ADDR") or os.environ.get("VC_WORKER_HOSTS", "127.0.0.1").split(",")[0]
    os.environ.update(MS_WORKER_NUM=str(size), MS_SCHED_HOST=socket.gethostbyname(host))
    os.environ.update(MS_SCHED_PORT=os.environ.get("MASTER_PORT", "8118"))
    if os.environ["RANK_ID"] == "0":
        environment = {**os.environ, "MS_ROLE": "MS_SCHED"}
        command = [sys.executable, "-c", SCHEDULER, device]
        scheduler = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
        assert scheduler.stdin
        os.dup(scheduler.stdin.fileno())  # keeps the pipe open until this process is gone
    os.environ.update(MS_ROLE="MS_WORKER", MS_NODE_ID=os.environ["RANK_ID"])


def export(net: nn.Cell, example: np.ndarray, path: Path) -> None:
    """Write MindIR for inputs shaped like the example."""
    with tempfile.TemporaryDirectory() as folder:
        ms.export(net.set_train(False), ms.Tensor(example), file_name=f"{folder}/model", file_format="MINDIR")
        files.copy(Path(folder, "model.mindir"), path)
    log.info(f"Wrote {path}, for inputs of shape {list(example.shape)}.")


class TrainStep(nn.Cell):
    """One optimizer step at a given rate. A `loss_scale` needs a card, and skips steps that overflow."""

    def __init__(self, loss: nn.Cell, optimizer: nn.Optimizer, loss_scale: float = 0) -> None:
        super().__init__(auto_prefix=False)
        self.rate = optimizer.learning_rate
        if loss_scale:
            self.step = nn.TrainOneStepWithLossScaleCell(loss, optimizer, ms.Tensor(loss_scale, ms.float32))
        else:
            self.step = nn.TrainOneStepCell(loss, optimizer)

    def construct(self, rate: ms.Tensor, *batch: ms.Tensor) -> Any:
        ops.assign(self.rate, rate)  # in PyNative mode the optimizer would not notice set_data
        return self.step(*batch)

    def take(self, rate: float, *batch: np.ndarray) -> float:
        """Step on a batch of arrays, and return the loss."""
        result = self.set_train()(ms.Tensor(rate, ms.float32), *map(ms.Tensor, batch))
        return float((result[0] if isinstance(result, tuple) else result).asnumpy())


def share_statistics(net: nn.Cell, group: Group) -> None:
    """Give every rank the batch statistics that rank 0 will save, before they all evaluate."""
    statistics = {name: p for name, p in net.parameters_and_names() if not p.requires_grad}
    if group.size > 1 and statistics:
        first = group.gather(np.concatenate([p.asnumpy().ravel() for p in statistics.values()]))[0]
        ends = np.cumsum([p.size for p in statistics.values()])
        _assign(statistics, dict(zip(statistics, np.split(first, ends))))


def load_timm(net: nn.Cell, arrays: Mapping[str, np.ndarray]) -> None:
    """Fill every parameter from PyTorch's tensors, which differ only in BatchNorm's names."""
    theirs = {
        "gamma": "weight",
        "beta": "bias",
        "moving_mean": "running_mean",
        "moving_variance": "running_var",
    }
    parameters = dict(net.parameters_and_names())
    split = {name: name.rpartition(".") for name in parameters}
    _assign(
        parameters,
        {name: arrays[f"{layer}.{theirs.get(kind, kind)}"] for name, (layer, _, kind) in split.items()},
    )


class State:
    """A network, and optionally its optimizer and any other cells or parameters to keep."""

    weights_file = "weights.ckpt"
    best_file = "best.ckpt"

    def __init__(self, net: nn.Cell, *others: nn.Cell | ms.Parameter) -> None:
        self.weights = dict(net.parameters_and_names())
        known = {id(parameter) for parameter in self.weights.values()}
        self.rest = {
            parameter.name: parameter
            for other in others
            for parameter in (other.get_parameters() if isinstance(other, nn.Cell) else [other])
            if id(parameter) not in known and not parameter.name.startswith(NOT_RESTORED)
        }

    def shapes(self) -> dict[str, list[int]]:
        return _shapes(self.weights)

    def environment(self) -> dict[str, Any]:
        if device() != "CPU":
            return {"device": device()}
        return {"oneDNN capped": IS_ONEDNN_CAPPED, "ONEDNN_MAX_CPU_ISA": mindspore_cpu.users_limit()}

    def capture(self) -> Callable[[Path], None]:
        groups = {self.weights_file: self.weights, OPTIMIZER_FILE: self.rest}
        copies = {
            file: {name: p.asnumpy().copy() for name, p in group.items()} for file, group in groups.items()
        }

        def write(folder: Path) -> None:
            for file, arrays in copies.items():
                for name, array in arrays.items():
                    if not np.isfinite(array).all():
                        raise NonFiniteError(name)
                    if file == OPTIMIZER_FILE and array.dtype == np.float32:
                        # A dead unit's momentum decays to a denormal, which a new process's first steps flush.
                        array[np.abs(array) < np.finfo(np.float32).tiny] = 0
                if arrays:
                    tensors = [{"name": name, "data": ms.Tensor.from_numpy(a)} for name, a in arrays.items()]
                    ms.save_checkpoint(tensors, str(folder / file))
                    (folder / file).chmod(0o644)  # MindSpore's 0400 would hide it from a platform's sync

        return write

    def restore(self, folder: Path) -> None:
        _assign(self.weights, read(folder / self.weights_file))
        if self.rest:
            stored = read(folder / OPTIMIZER_FILE) if (folder / OPTIMIZER_FILE).exists() else {}
            if _shapes(stored) != _shapes(self.rest):
                raise UserError(state.OTHER_OPTIMIZER)
            _assign(self.rest, stored)

    def load_weights(self, path: Path, partial: bool) -> None:
        found = read(path)
        names = state.fitting(path, self.shapes(), _shapes(found), partial)
        _assign(self.weights, {name: found[name] for name in names})
        if self.rest and not partial:
            is_there = all(name in found and found[name].size == p.size for name, p in self.rest.items())
            _assign(self.rest, found if is_there else {})
            state.tell_optimizer(is_there)


def read(path: Path) -> dict[str, np.ndarray]:
    """The arrays in a .ckpt file."""
    try:
        return {
            name: p.asnumpy() for name, p in ms.load_checkpoint(str(path)).items() if not isinstance(p, str)
        }
    except (ValueError, RuntimeError, TypeError, KeyError):
        raise UserError(
            f"{path} is not a whole MindSpore .ckpt file: check the name, or copy it again."
        ) from None


def _shapes(tensors: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _assign(parameters: Mapping[str, ms.Parameter], arrays: Mapping[str, np.ndarray]) -> None:
    # By exact name: load_param_into_net guesses at prefixes, and can load moments as weights.
    for name in parameters.keys() & arrays.keys():
        parameter = parameters[name]
        parameter.set_data(ms.Tensor(arrays[name].reshape(parameter.shape), parameter.dtype))
