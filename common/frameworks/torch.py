"""PyTorch: select the device, join the other ranks, and export. It also offers State."""

from __future__ import annotations

import atexit
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import distributed, nn

from common.errors import UserError
from common.frameworks.torch_files import load_fitting, portable, read, unwrap
from common.frameworks.torch_state import TRAINER_FILE, State, seed
from common.run.ranks import Group
from common.settings import Settings

__all__ = ["TRAINER_FILE", "State", "load_fitting", "portable", "read", "seed", "setup", "unwrap"]

DEVICE_TYPES = {"GPU": "cuda", "Ascend": "npu", "CPU": "cpu"}
BACKENDS = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}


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
                return torch.device(
                    kind, int(os.environ.get("LOCAL_RANK") or os.environ.get("ASCEND_DEVICE_ID") or 0)
                )
    raise UserError(
        f"--device_target is {cfg.device_target}, but PyTorch finds none: use --device_target auto."
    )


def setup(cfg: Settings) -> Group:
    """Select the device, and join the other ranks if there are any."""
    own = device(cfg)
    rank, size, address = _place(cfg)
    if own.type != "cpu":
        getattr(torch, own.type).set_device(own)
    if size == 1:
        return Group()
    distributed.init_process_group(BACKENDS[own.type], address, rank=rank, world_size=size)
    atexit.register(distributed.destroy_process_group)

    def all_gather(words: np.ndarray) -> np.ndarray:
        parts = [torch.tensor(words, device=own) for _ in range(size)]
        distributed.all_gather(parts, parts[rank].clone())
        return torch.cat(parts).cpu().numpy()

    def broadcast(words: np.ndarray, source: int) -> np.ndarray:
        tensor = torch.tensor(words, device=own)
        distributed.broadcast(tensor, source)
        return tensor.cpu().numpy()

    return Group(rank, size, all_gather, broadcast)


def _place(cfg: Settings) -> tuple[int, int, str]:
    """This process's rank, the number of ranks, and where they meet."""
    environment, flags = os.environ, cfg.platform_flags
    if "RANK" in environment and "WORLD_SIZE" in environment:  # torchrun
        return int(environment["RANK"]), int(environment["WORLD_SIZE"]), "env://"
    host = environment.get("MASTER_ADDR") or environment.get("VC_WORKER_HOSTS", "127.0.0.1").split(",")[0]
    address = flags.get("init_method", f"tcp://{host}:{environment.get('MASTER_PORT', 29500)}")
    if "RANK_ID" in environment:  # the platform has started one process for each card
        return int(environment["RANK_ID"]), int(environment.get("RANK_SIZE", 1)), address
    # ModelArts starts one process on each node, and its flags count nodes.
    node, nodes = int(flags.get("rank", 0)), int(flags.get("world_size", 1))
    cards = int(environment.get("MA_NUM_GPUS") or flags.get("num_gpus") or 1)
    if cards > 1 and cfg.mode == "train":
        master = urlsplit(address)
        options = f"--nnodes={nodes} --node_rank={node} --nproc_per_node={cards} "
        options += f"--master_addr={master.hostname} --master_port={master.port}"
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *options.split(), *sys.argv])
    return node, nodes, address


def parallel(model: nn.Module) -> nn.Module:
    """The model, averaging its gradients over the ranks if there are several."""
    if not distributed.is_initialized():
        return model
    # By default DDP regroups its gradients after a process's first step. With three or more
    # ranks that reorders sums, so a resumed run would differ. This option turns regrouping off.
    is_exact = distributed.get_world_size() > 2 and distributed.get_backend() == "gloo"
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=is_exact)


def share_buffers(model: nn.Module) -> None:
    """Give every rank the batch statistics that rank 0 will save, before they all evaluate."""
    for buffer in model.buffers() if distributed.is_initialized() else ():
        distributed.broadcast(buffer, 0)


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """A group of parameters that has a "boost" gets that many times the rate."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("boost", 1)


def load_timm(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Load every one of these tensors. The model may have more, such as a new head."""
    model.load_state_dict({**model.state_dict(), **{name: torch.from_numpy(a) for name, a in arrays.items()}})


def can_fuse(own: torch.device) -> bool:
    """Whether Adam has a fused step here. On a CPU it is several times faster."""
    return own.type == "cuda" or (own.type == "cpu" and torch.__version__ >= "2.4")


def to_onnx(model: nn.Module, example: torch.Tensor, input_name: str, output_name: str) -> bytes:
    """ONNX for an image model, at any batch size, height and width."""
    if not importlib.util.find_spec("onnx"):
        raise UserError("--mode export needs the onnx package: pip install onnx.")
    axes, buffer = {0: "batch", 2: "height", 3: "width"}, io.BytesIO()
    exporter = {"dynamo": False} if torch.__version__ >= "2.5" else {}  # the one that every version has
    has_pixels = model.eval()(example).dim() == 4
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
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
