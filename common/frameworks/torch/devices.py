"""Everything in PyTorch that differs between a CPU, a GPU and other accelerators."""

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
from common.run.check.environment import cores, processor_flags
from common.run.machine.launch import find_launch
from common.settings import Settings

# Each adds its maker's card to PyTorch. Newer ones load with PyTorch, whether or not they are named here.
PLUG_INS = ("torch_npu", "torch_mlu", "torch_gcu", "torch_br")
MAX_THREADS_A_CORE = 4  # more would make a resumed run crawl
MOST_WASTED_BYTES = 2**30


def accelerator() -> str:
    """The kind of accelerator that this PyTorch can use, such as "cuda" or "npu", if there is one."""
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():  # from PyTorch 2.6 on
        return str(torch.accelerator.current_accelerator().type)
    plugged_in = getattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")()
    kinds = (plugged_in, "cuda")  # in this order, since Huawei's transfer_to_npu makes an NPU pose as CUDA
    return next((kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()), "")


def device(cfg: Settings) -> torch.device:
    """This process's device."""
    if cfg.device_target == "CPU":
        return torch.device("cpu")
    for name in PLUG_INS:
        with suppress(ImportError):
            importlib.import_module(name)
    kind = accelerator()
    if cfg.device_target not in ("auto", {"": "CPU", "npu": "Ascend"}.get(kind, "GPU")):
        raise UserError(
            f"--device_target is {cfg.device_target}, but PyTorch finds none: use --device_target auto."
        )
    return torch.device(kind, find_launch(cfg).device_id) if kind else torch.device("cpu")


def select(own: torch.device) -> None:
    if is_accelerator(own) and hasattr(module := getattr(torch, own.type), "set_device"):
        module.set_device(own)
    if own.type == "npu":
        torch.npu.set_compile_mode(jit_compile=False)  # else a 910A compiles again for each image size


def name_of(own: torch.device) -> str:
    get_name = getattr(getattr(torch, own.type, None), "get_device_name", None)
    return str(get_name(own)) if get_name else own.type.upper()


def backend_of(own: torch.device) -> str:
    """What carries the gradients between such devices. A plug-in registers its own."""
    registered = getattr(torch.distributed.Backend, "default_device_backend_map", {})
    if not (backend := {"cpu": "gloo", "cuda": "nccl", "npu": "hccl", **registered}.get(own.type)):
        raise UserError(f"this PyTorch cannot connect several {own.type} devices: start the job with one.")
    return str(backend)


def count(model: torch.nn.Module) -> tuple[int, int]:
    """How many accelerators hold a part of the model, and how many this process sees."""
    used = {own for own in map(_computes_on, model.parameters()) if own.type not in ("cpu", "meta")}
    seen = getattr(torch, next(iter(used)).type).device_count() if used else 0
    return len(model.device_ids if isinstance(model, torch.nn.DataParallel) else used), seen


def _computes_on(parameter: torch.Tensor) -> torch.device:
    """With FSDP2's CPUOffloadPolicy, a parameter lies on the CPU between steps."""
    mesh = getattr(parameter, "device_mesh", None)
    return torch.device(mesh.device_type) if mesh is not None and parameter.is_cpu else parameter.device


def environment_of(model: torch.nn.Module) -> dict[str, Any]:
    return environment_on(next(map(_computes_on, model.parameters()), torch.device("cpu")))


def environment_on(own: torch.device) -> dict[str, Any]:
    if own.type == "cpu":
        return {"device": "CPU", "threads": torch.get_num_threads()}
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
    has_bfloat16 = getattr(getattr(torch, own.type), "is_bf16_supported", lambda: True)
    return torch.bfloat16 if has_bfloat16() else torch.float16


def has_fast_bfloat16() -> bool:
    """Whether this CPU has instructions for bfloat16. Without them, it is slower than float32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(processor_flags())


def grad_scaler(own: torch.device) -> Any:
    """A plug-in's own knows how its card reports an overflow, and has the ranks agree about it."""
    of_card = getattr(getattr(getattr(torch, own.type), "amp", None), "GradScaler", None)
    is_built_in = own.type in ("cpu", "cuda") and hasattr(torch.amp, "GradScaler")
    return of_card() if of_card and not is_built_in else torch.amp.GradScaler(own.type)


class UpdateCounter:
    """Tells from a GradScaler's own tensors what became of a step, so that nothing waits for the device."""

    def __init__(self) -> None:
        self._before: tuple[Any, Any] | None = None

    def count(self, scaler: Any) -> tuple[Any, ...]:
        if getattr(scaler, "_scale", None) is None:  # it is turned off, or has not been used yet
            return ()
        scale, good_steps = self._before or (scaler._init_scale, scaler._init_growth_tracker)
        self._before = scaler._scale.clone(), scaler._growth_tracker.clone()
        return scaler._scale < scale, (scaler._scale > scale) | (scaler._growth_tracker > good_steps)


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
        self._busy: set[torch.device] = set()
        self._wasted_bytes = 0

    def copy(self, key: object, tensor: torch.Tensor) -> torch.Tensor:
        """The copy is complete after `wait`."""
        if is_queued := tensor.device.type == "cuda":  # an NPU may claim `is_cuda` too
            self._busy.add(tensor.device)
        buffer = self._buffers.get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            is_pinned = is_queued and self._may_pin(tensor.nbytes)
            buffer = self._buffers[key] = torch.empty_like(tensor, device="cpu", pin_memory=is_pinned)
        return buffer.copy_(tensor.detach(), non_blocking=is_queued)

    def _may_pin(self, size: int) -> bool:
        """PyTorch rounds pinned memory up to a power of two. Other memory is only slower to copy into."""
        waste = 2 ** (size - 1).bit_length() - size
        if is_affordable := self._wasted_bytes + waste <= MOST_WASTED_BYTES:
            self._wasted_bytes += waste
        return is_affordable

    def wait(self) -> None:
        while self._busy:
            torch.cuda.synchronize(self._busy.pop())
