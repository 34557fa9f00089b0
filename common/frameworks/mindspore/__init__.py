"""MindSpore: select the device, join the other ranks, and take steps. It also offers State and Resumable."""

from __future__ import annotations

import gc
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops

from common import files
from common.errors import UserError
from common.frameworks.mindspore.callback import Resumable
from common.frameworks.mindspore.devices import (
    LossScale,
    device,
    loss_scale_if,
    max_pool_3x3,
    one_step,
    run_first_operator,
    select_device,
    use_deterministic_kernels,
    with_precision,
)
from common.frameworks.mindspore.layers import resize_nearest, sum_of_largest
from common.frameworks.mindspore.state import State, assign, read
from common.frameworks.mindspore.steps import FastTrainSteps
from common.report import log
from common.run.machine.launch import PER_DEVICE, Launch, find_launch
from common.run.machine.ranks import Group, join
from common.settings import Settings

__all__ = [
    "FastTrainSteps",
    "LossScale",
    "Resumable",
    "State",
    "TrainStep",
    "device",
    "loss_scale_if",
    "max_pool_3x3",
    "read",
    "resize_nearest",
    "setup",
    "sum_of_largest",
    "with_precision",
]

# The scheduler that msrun would have started. It ends when rank 0 does, and its input closes.
SCHEDULER = """
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
import mindspore
mindspore.set_context(device_target=sys.argv[1], mode=mindspore.GRAPH_MODE)  # 2.0 refuses any other mode
mindspore.communication.init()
"""


def setup(cfg: Settings, card: int = -1, cards: int = 0, fusion: Sequence[int] = ()) -> Group:
    """Select the device in graph mode, and join the other ranks if there are any.

    `card` is the device id of a job with one device, and `cards` is the number of devices that it must have.
    `fusion` says where the exchange of gradients is split.
    """
    gc.freeze()  # the compiler often collects garbage, and need not search the imports each time
    launch = find_launch(cfg)
    if not launch.launcher and os.environ.get("RANK_SIZE", "1") not in ("", "1"):
        raise UserError(
            f"RANK_SIZE is {os.environ['RANK_SIZE']}, but RANK_ID is not set: start the job with msrun."
        )
    if cards not in (0, launch.size):
        raise UserError(
            f"--device_num is {cards}, but the job has {launch.size}: change it, or start {cards} with msrun."
        )
    chosen = select_device(cfg.device_target, card if card >= 0 and launch.size == 1 else launch.device_id)
    if cfg.deterministic:
        use_deterministic_kernels()
    # The mode decides how the ranks' group is made, so it must be set first.
    is_pynative = getattr(cfg, "context_mode", "") == "pynative"
    ms.set_context(mode=ms.PYNATIVE_MODE if is_pynative else ms.GRAPH_MODE)
    if launch.size == 1 and launch.launcher != "msrun":
        return Group(device=chosen)

    has_rank_table = chosen == "Ascend" and launch.launcher == PER_DEVICE and "RANK_TABLE_FILE" in os.environ
    if launch.launcher != "msrun" and not has_rank_table:
        _stand_in_for_msrun(chosen, launch)
    # Our own group forms first, since it can name a rank that is missing. Only msrun tells no rank beforehand.
    group = None if launch.launcher == "msrun" else join(launch, cfg, chosen)
    communication.init()
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        sys.exit(0)
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    if fusion:
        ms.set_auto_parallel_context(all_reduce_fusion_config=list(fusion))
    return group or join(launch._replace(rank=communication.get_rank()), cfg, chosen)


def use_pynative() -> None:
    if ms.get_context("mode") != ms.PYNATIVE_MODE:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    run_first_operator()


def _stand_in_for_msrun(device: str, launch: Launch) -> None:
    """Form MindSpore's group where something other than msrun has started the processes."""
    os.environ.update(MS_WORKER_NUM=str(launch.size), MS_SCHED_HOST=socket.gethostbyname(launch.host))
    os.environ.update(MS_SCHED_PORT=str(launch.port))
    if launch.rank == 0:
        environment = {**os.environ, "MS_ROLE": "MS_SCHED"}
        command = [sys.executable, "-c", SCHEDULER, device]
        scheduler = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
        assert scheduler.stdin
        os.dup(scheduler.stdin.fileno())  # keeps the pipe open until this process is gone
    rank = str(launch.rank)
    os.environ.update(MS_ROLE="MS_WORKER", MS_NODE_ID=rank, RANK_ID=rank, DEVICE_ID=str(launch.device_id))


def export(net: nn.Cell, example: np.ndarray, path: Path, free_axes: Sequence[int] = ()) -> None:
    """Write MindIR for inputs shaped like the example. The axes in `free_axes` may have any length."""
    shape = [None if axis in free_axes else length for axis, length in enumerate(example.shape)]
    inputs = ms.Tensor(example)
    if free_axes:
        inputs = ms.Tensor(shape=shape, dtype=inputs.dtype)
    with tempfile.TemporaryDirectory() as folder:
        ms.export(net.set_train(False), inputs, file_name=f"{folder}/model", file_format="MINDIR")
        files.copy(Path(folder, "model.mindir"), path)
    log.info(f"Wrote {path}, for inputs of shape ({', '.join(str(length or 'any') for length in shape)}).")


class TrainStep(nn.Cell):
    """One optimizer step at a given learning rate. With a `loss_scale`, it skips steps that overflow.

    A group of parameters that has an `lr` of its own gets `group_share` times the given rate.
    """

    def __init__(
        self,
        loss: nn.Cell,
        optimizer: nn.Optimizer,
        loss_scale: LossScale | None = None,
        group_share: float | None = None,
    ) -> None:
        super().__init__(auto_prefix=False)
        if optimizer.dynamic_lr:
            raise UserError("TrainStep sets the learning rate itself: give the optimizer one plain number.")
        if optimizer.is_group_lr and group_share is None:
            raise UserError("a group of the optimizer has its own lr, so give TrainStep a group_share.")
        run_first_operator()
        rates = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate]
        by_name = {rate.name: rate for rate in rates}  # the optimizer lists a rate once for each parameter
        self.rates = ms.ParameterTuple(by_name.values())
        self.shares = tuple(group_share if "_group_" in name else 1.0 for name in by_name)
        self.step = one_step(loss, optimizer, loss_scale)

    def construct(self, rate: ms.Tensor, *batch: ms.Tensor) -> Any:
        for parameter, share in zip(self.rates, self.shares):
            ops.assign(parameter, rate * share)  # in PyNative mode the optimizer would not notice set_data
        return self.step(*batch)

    def take(self, rate: float, *batch: np.ndarray) -> float:
        """Step on a batch of arrays, and return the loss."""
        result = self.set_train()(ms.Tensor(rate, ms.float32), *map(ms.Tensor, batch))
        return float((result[0] if isinstance(result, tuple) else result).asnumpy())


class MovingAverage(nn.Cell):
    """Keeps `averaged` an exponential moving average (EMA) of `net`. Both are built in the same way."""

    def __init__(self, averaged: nn.Cell, net: nn.Cell, decay: float) -> None:
        super().__init__(auto_prefix=False)
        averaged.update_parameters_name("averaged.")  # the parameters of one graph need distinct names
        self.averages = ms.ParameterTuple(averaged.get_parameters())
        self.currents = ms.ParameterTuple(net.get_parameters())
        self.decay = decay
        self.each = ops.HyperMap()

    def construct(self, share: ms.Tensor) -> Any:
        self.each(ops.partial(_move_towards, share), self.averages, self.currents)
        return share

    def update(self, step: int) -> None:
        """`step` counts the steps before this one."""
        decay = min(self.decay, step / (step + 10))  # so that the first weights are soon forgotten
        self(ms.Tensor(1 - decay, ms.float32))


def _move_towards(share: ms.Tensor, average: ms.Parameter, current: ms.Parameter) -> ms.Tensor:
    return ops.assign_add(average, share * (current - average))


def share_statistics(net: nn.Cell, group: Group) -> None:
    """Give every rank the batch statistics that rank 0 will save, before they all evaluate."""
    statistics = {name: p for name, p in net.parameters_and_names() if not p.requires_grad}
    if group.size > 1 and statistics:
        first = group.gather(np.concatenate([p.asnumpy().ravel() for p in statistics.values()]))[0]
        ends = np.cumsum([p.size for p in statistics.values()])
        assign(statistics, dict(zip(statistics, np.split(first, ends))))


def load_timm(net: nn.Cell, arrays: Mapping[str, np.ndarray]) -> None:
    """Fill every parameter from PyTorch's tensors, which differ only in BatchNorm's names.

    They have no offsets for a deformable convolution, which then begins as a plain one.
    """
    theirs = {
        "gamma": "weight",
        "beta": "bias",
        "moving_mean": "running_mean",
        "moving_variance": "running_var",
    }
    parameters = dict(net.parameters_and_names())
    split = {name: name.rpartition(".") for name in parameters if ".offsets." not in name}
    assign(
        parameters,
        {name: arrays[f"{layer}.{theirs.get(kind, kind)}"] for name, (layer, _, kind) in split.items()},
    )
