"""Everything in PyTorch that differs between a CPU, a GPU and an Ascend NPU."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from common.errors import UserError
from common.report import log
from common.run.machine.environment import cores, processor_flags
from common.run.machine.launch import find_launch
from common.settings import Settings

DEVICE_TYPES = {"GPU": "cuda", "Ascend": "npu", "CPU": "cpu"}
BACKENDS = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}
MAX_THREADS_A_CORE = 4  # more would make a resumed run crawl


def device(cfg: Settings) -> torch.device:
    """This process's device."""
    with suppress(ImportError):
        if cfg.device_target in ("auto", "Ascend"):
            importlib.import_module("torch_npu")  # adds torch.npu
    for target, kind in DEVICE_TYPES.items():
        if cfg.device_target in ("auto", target):
            if kind == "cpu":
                return torch.device(kind)
            if hasattr(torch, kind) and getattr(torch, kind).is_available():
                return torch.device(kind, find_launch(cfg).device_id)
    raise UserError(
        f"--device_target is {cfg.device_target}, but PyTorch finds none: use --device_target auto."
    )


def name_of(own: torch.device) -> str:
    if own.type in ("cuda", "npu"):
        return str(getattr(torch, own.type).get_device_name(own))
    return own.type.upper()


def environment_of(model: torch.nn.Module) -> dict[str, Any]:
    own = next((p.device for p in model.parameters()), torch.device("cpu"))
    if own.type == "cpu":
        return {"threads": torch.get_num_threads()}
    return {"device": name_of(own), "deterministic": torch.are_deterministic_algorithms_enabled()}


def restore_threads(stored: Mapping[str, Any], environment: Mapping[str, Any]) -> None:
    """On a CPU, the number of threads decides the bits, and the number of cores does not."""
    threads, now = stored.get("threads"), environment.get("threads")
    if not (stored.get("device") == "CPU" and threads and now):
        return
    if now != threads and threads <= MAX_THREADS_A_CORE * cores():
        log.info(f"To stay exact, the number of threads is {threads} as before the restart, not {now}.")
        torch.set_num_threads(threads)


def is_accelerator(own: torch.device) -> bool:
    return bool(own.type != "cpu")


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs this before its first call
    os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)


def can_fuse(own: torch.device) -> bool:
    """Whether Adam has a fused step here. On a CPU it is several times faster."""
    return own.type == "cuda" or (own.type == "cpu" and torch.__version__ >= "2.4")


def low_precision(own: torch.device) -> torch.dtype:
    """bfloat16 where the device has it. It has float32's range, so it needs no loss scale."""
    if own.type == "cuda":  # older GPUs only emulate it
        return torch.bfloat16 if torch.cuda.get_device_capability(own)[0] >= 8 else torch.float16
    if own.type == "npu":
        return torch.bfloat16 if torch.npu.is_bf16_supported() else torch.float16
    return torch.bfloat16


def has_fast_bfloat16() -> bool:
    """Whether this CPU has instructions for bfloat16. Without them, it is slower than float32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(processor_flags())


def grad_scaler(own: torch.device) -> Any:
    if own.type != "npu" and hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(own.type)
    return getattr(torch, own.type).amp.GradScaler()


def to_device(tensor: torch.Tensor, own: torch.device) -> torch.Tensor:
    """Only from pinned memory does a copy to a GPU run beside the previous step."""
    if own.type == "cuda" and tensor.is_cpu and not tensor.is_pinned():
        tensor = tensor.pin_memory()
    return tensor.to(own, non_blocking=True)


def is_finite(tensor: torch.Tensor, may_be_infinite: bool = False) -> bool:
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return True
    # In NumPy, which starts no threads beside those of training.
    array = tensor.detach().cpu().float().numpy()
    return not np.isnan(array).any() if may_be_infinite else bool(np.isfinite(array).all())


class HostCopies:
    """Copies tensors for a save into the last save's memory, which is several times faster than allocating."""

    def __init__(self) -> None:
        self._buffers: dict[object, torch.Tensor] = {}

    def copy(self, key: object, tensor: torch.Tensor) -> torch.Tensor:
        """The copy is complete after `wait`."""
        buffer = self._buffers.get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = self._buffers[key] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return buffer.copy_(tensor.detach(), non_blocking=tensor.is_cuda)

    def wait(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
