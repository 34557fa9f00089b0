"""Everything in MindSpore that differs between a CPU, a GPU and an Ascend NPU."""

from __future__ import annotations

import functools
import io
import os
from contextlib import redirect_stderr
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from common.errors import UserError

LOSS_SCALE_PREFIX = "loss_scale"
GROW_EVERY_STEPS = 2000


def device() -> str:
    return str(ms.get_context("device_target"))


def is_accelerator() -> bool:
    return device() != "CPU"


def select_device(wanted: str, device_id: int) -> str:
    found = device()  # MindSpore starts on the best device whose plug-in loaded
    if wanted not in ("auto", "CPU", found):
        raise UserError(
            f"--device_target is {wanted}, but MindSpore finds only a {found}: use --device_target auto."
        )
    chosen = found if wanted == "auto" else wanted
    if found == "CPU":  # nothing to choose, and MindSpore refuses any choice once a tensor has been computed
        return chosen
    place = {} if chosen == "CPU" else {"device_id": device_id}
    if hasattr(ms, "set_device"):
        ms.set_device(chosen, **place)
    else:
        ms.set_context(device_target=chosen, **place)
    return chosen


@functools.cache
def run_first_operator() -> None:
    """Under NumPy 2, the first operator outside a graph may fail. This one only prints a harmless traceback."""
    with redirect_stderr(io.StringIO()):
        one = ms.Tensor(np.ones(3, np.float32))
        (one - one).asnumpy()


def use_deterministic_kernels() -> None:
    os.environ["HCCL_DETERMINISTIC"] = "true"  # for the sums between Ascend devices
    if hasattr(ms, "set_deterministic"):
        ms.set_deterministic(True)
    else:
        ms.set_context(deterministic="ON")


def is_deterministic() -> bool:
    return os.environ.get("HCCL_DETERMINISTIC") == "true" and ms.get_context("deterministic") == "ON"


def max_pool_3x3(for_export: bool = False) -> nn.Cell:
    """ResNet's first pooling, for use before a ReLU: that makes padding with zeros equal to no padding."""
    if not (is_accelerator() or for_export):
        return nn.MaxPool2d(3, 2, "pad", 1)
    # That mode would run on Ascend's slow AICPU, and an exported graph could take only one size.
    return nn.SequentialCell(nn.Pad(((0, 0), (0, 0), (1, 1), (1, 1))), nn.MaxPool2d(3, 2))


class LossScale(nn.Cell):
    """A dynamic loss scale for mixed precision. Give it to State, so that a resume keeps it.

    It is halved at each step that overflows, and doubled after many that do not.
    """

    def __init__(self, first: float = 2.0**15) -> None:
        super().__init__(auto_prefix=False)
        self.scale = ms.Parameter(ms.Tensor(first, ms.float32), LOSS_SCALE_PREFIX, requires_grad=False)
        self.good_steps = ms.Parameter(
            ms.Tensor(0, ms.float32), f"{LOSS_SCALE_PREFIX}_steps", requires_grad=False
        )
        # The steps that this process has skipped and applied. The run keeps the total.
        self.updates = ms.Parameter(
            ms.Tensor([0, 0], ms.int32), f"{LOSS_SCALE_PREFIX}_updates", requires_grad=False
        )

    def construct(self, is_finite: ms.Tensor) -> ms.Tensor:
        kept = is_finite.astype(ms.float32).reshape(())
        ops.assign(self.updates, self.updates + ops.stack([1 - kept, kept]).astype(ms.int32))
        good_steps = (self.good_steps + 1) * kept
        grows = (good_steps >= GROW_EVERY_STEPS).astype(ms.float32)
        factor = 0.5 + 0.5 * kept + grows  # 0.5, 1 or 2
        ops.assign(self.good_steps, good_steps * (1 - grows))
        return ops.assign(
            self.scale, ops.clip_by_value(self.scale * factor, ms.Tensor(1.0), ms.Tensor(2.0**24))
        )


class ScaledStep(nn.TrainOneStepCell):
    """A step with a dynamic loss scale. Unlike MindSpore's own, it also runs on a CPU, where it is tested."""

    def __init__(self, loss: nn.Cell, optimizer: nn.Optimizer, loss_scale: LossScale) -> None:
        super().__init__(loss, optimizer)
        self.loss_scale = loss_scale
        self.scaled_grad = ops.GradOperation(get_by_list=True, sens_param=True)
        self.each = ops.HyperMap()
        self.sum_over_ranks = ops.AllReduce() if self.reducer_flag else nn.Identity()

    def construct(self, *batch: ms.Tensor) -> Any:
        loss = self.network(*batch)
        scale = self.loss_scale.scale * 1
        gradients = self.scaled_grad(self.network, self.weights)(*batch, ops.ones_like(loss) * scale)
        gradients = self.grad_reducer(gradients)
        # On an Ascend 910A values saturate, and only the card that overflowed knows it.
        overflows = 1 - ms.amp.all_finite(gradients).astype(ms.float32).reshape(1)
        is_finite = self.sum_over_ranks(overflows).reshape(()) < 1
        if is_finite:
            loss = ops.depend(loss, self.optimizer(self.each(ops.partial(_unscale, scale), gradients)))
        return ops.depend(loss, self.loss_scale(is_finite))


def _unscale(scale: ms.Tensor, gradient: ms.Tensor) -> ms.Tensor:
    return gradient / scale.astype(gradient.dtype)


def loss_scale_if(is_wanted: bool) -> LossScale | None:
    """A loss scale if mixed precision is wanted and the device gains from it."""
    return LossScale() if is_wanted and is_accelerator() else None


def with_precision(net: nn.Cell, loss_scale: LossScale | None) -> nn.Cell:
    """The network in float16, except for its BatchNorms, if there is a loss scale."""
    return net if loss_scale is None else ms.amp.auto_mixed_precision(net, "O2")


def one_step(loss: nn.Cell, optimizer: nn.Optimizer, loss_scale: LossScale | None) -> nn.Cell:
    """A cell that takes one optimizer step on a batch, and returns its loss."""
    return (
        nn.TrainOneStepCell(loss, optimizer)
        if loss_scale is None
        else ScaledStep(loss, optimizer, loss_scale)
    )
