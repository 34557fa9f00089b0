"""PyTorch: select the device, join the other ranks, and export. It also offers State."""

from __future__ import annotations

import atexit
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import distributed, nn

from common.errors import UserError
from common.frameworks.torch import devices
from common.frameworks.torch.devices import can_fuse, device, has_fast_bfloat16, is_accelerator
from common.frameworks.torch.state import State
from common.frameworks.torch.weights_files import read
from common.run.machine.launch import PER_NODE, Launch, devices_on_node, find_launch
from common.run.machine.ranks import Group, join
from common.settings import Settings

__all__ = ["State", "can_fuse", "device", "has_fast_bfloat16", "is_accelerator", "read", "setup"]

Model = TypeVar("Model", bound=nn.Module)


def setup(cfg: Settings) -> Group:
    """Select the device, and join the other ranks if there are any."""
    launch = find_launch(cfg)
    if launch.launcher in ("", PER_NODE) and devices_on_node(cfg) > 1 and cfg.mode == "train":
        _become_torchrun(launch, devices_on_node(cfg))
    if cfg.deterministic:
        devices.use_deterministic_kernels()
    own = device(cfg)
    devices.select(own)
    group = join(launch, cfg, devices.name_of(own))  # first, since it can name a rank that is missing
    if launch.size > 1 and not distributed.is_initialized():
        address = "env://" if launch.launcher == "torchrun" else f"tcp://{launch.host}:{launch.port}"
        backend = devices.backend_of(own)
        distributed.init_process_group(backend, address, rank=launch.rank, world_size=launch.size)
        atexit.register(distributed.destroy_process_group)
    return group


def _become_torchrun(node: Launch, devices: int) -> None:
    """ModelArts starts one process on each node, however many devices it has."""
    options = [f"--nnodes={node.size}", f"--node_rank={node.rank}", f"--nproc_per_node={devices}"]
    options += [f"--master_addr={node.host}", f"--master_port={node.port}"]
    # Its default is 30 seconds from SIGTERM to SIGKILL. An older torchrun would refuse the flag for this.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *options, *sys.argv])


def parallel(model: nn.Module) -> nn.Module:
    """The model, averaging its gradients over the ranks if there are several."""
    if not distributed.is_initialized():
        return model
    # By default DDP regroups its gradients after a process's first step. With three or more
    # ranks that reorders sums, so a resumed run would differ. This option turns regrouping off.
    is_deterministic = distributed.get_backend() == "gloo" or torch.are_deterministic_algorithms_enabled()
    is_exact = distributed.get_world_size() > 2 and is_deterministic
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=is_exact)


def share_buffers(model: nn.Module) -> None:
    """Give every rank the batch statistics that rank 0 will save, before they all evaluate."""
    for buffer in model.buffers() if distributed.is_initialized() else ():
        distributed.broadcast(buffer, 0)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """A group of parameters that has a "boost" gets that many times the learning rate."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("boost", 1)


def to_device(model: Model, cfg: Settings) -> Model:
    """Move a convolutional network to this process's device, in the memory layout that is fastest there."""
    own = device(cfg)
    model.to(own)
    return model.to(memory_format=torch.channels_last) if own.type in ("cpu", "cuda") else model


@torch.no_grad()
def update_average(averaged: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move an exponential moving average (EMA) towards the model. `step` counts the steps before this one."""
    decay = min(decay, step / (step + 10))  # so that the first weights are soon forgotten
    for average, current in zip(averaged.state_dict().values(), model.state_dict().values()):
        if average.is_floating_point():
            average.lerp_(current, 1 - decay)
        else:
            average.copy_(current)


def load_timm(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Load every one of these tensors. The model may have more, such as a new head."""
    model.load_state_dict({**model.state_dict(), **{name: torch.from_numpy(a) for name, a in arrays.items()}})


class ToEightBits(nn.Module):
    """Scales 16-bit or float pixels inside an exported model, just as common/tasks/pixels.py does."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return ((pixels.clamp(self.low, self.high) - self.low) * (255 / (self.high - self.low))).round()


def to_torchscript(model: nn.Module, example: torch.Tensor) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(_trace(model, example), buffer)
    return buffer.getvalue()


@torch.no_grad()
def _trace(model: nn.Module, example: torch.Tensor) -> torch.jit.ScriptModule:
    """A trace may take the example's height and width for constants, so it is tried at another size."""
    traced = torch.jit.trace(model, example, check_trace=False)
    if example.dim() != 4 or model.training:
        return traced
    _, channels, height, width = example.shape
    generator = torch.Generator().manual_seed(0)
    other = (255 * torch.rand(2, channels, height + 37, width + 71, generator=generator)).to(example)
    try:
        expected = model(other)
    except (AssertionError, RuntimeError, ValueError):
        return traced  # the model itself takes only one size
    try:
        torch.testing.assert_close(traced(other), expected, rtol=1e-2, atol=1e-2)
    except (AssertionError, RuntimeError):
        raise UserError(
            f"an export of this model would work only on images of {width}x{height}: use --mode predict, or "
            "train a network whose code does not depend on the size, such as a convolutional one."
        ) from None
    return traced


def to_onnx(model: nn.Module, example: torch.Tensor, input_name: str, output_name: str) -> bytes:
    """ONNX for an image model, at any batch size, height and width."""
    if not importlib.util.find_spec("onnx"):
        raise UserError("--mode export needs the onnx package: pip install onnx.")
    axes, buffer = {0: "batch", 2: "height", 3: "width"}, io.BytesIO()
    exporter = {"dynamo": False} if torch.__version__ >= "2.5" else {}  # the one that every version has
    has_pixels = model.eval()(example).dim() == 4
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _trace(model, example)  # the exporter traces too, and no runtime for ONNX need be installed
        torch.onnx.export(
            model,
            (example,),
            buffer,
            input_names=[input_name],
            output_names=[output_name],
            dynamic_axes={input_name: axes, output_name: axes if has_pixels else {0: "batch"}},
            opset_version=13,
            **exporter,
        )
    return buffer.getvalue()
