"""MindSpore: select the device, join the other ranks, and take steps. It also offers State and Resumable."""

from __future__ import annotations

import gc
import io
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops

from common import files
from common.errors import UserError
from common.frameworks.mindspore_callback import Resumable
from common.frameworks.mindspore_layers import Dropout
from common.frameworks.mindspore_state import NOT_RESTORED, OPTIMIZER_FILE, State, assign, read
from common.report import log
from common.run.ranks import Group
from common.settings import Settings

__all__ = ["NOT_RESTORED", "OPTIMIZER_FILE", "Dropout", "Resumable", "State", "TrainStep", "read", "setup"]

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
        assign(statistics, dict(zip(statistics, np.split(first, ends))))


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
    assign(
        parameters,
        {name: arrays[f"{layer}.{theirs.get(kind, kind)}"] for name, (layer, _, kind) in split.items()},
    )
