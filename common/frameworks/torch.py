"""PyTorch: select the device, join the other ranks, and capture and restore state."""

from __future__ import annotations

import atexit
import importlib.util
import io
import os
import pickle
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import distributed, nn

from common.errors import NonFiniteError, UserError
from common.frameworks import state
from common.report import log
from common.run.environment import cores
from common.run.ranks import Group
from common.settings import Settings

TRAINER_FILE = "trainer.pth"
MAX_THREADS_A_CORE = 4  # more would make a resumed run crawl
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


def seed(random: np.random.Generator) -> None:
    """Seed dropout and the like. A run does this before each step, which leaves nothing to store."""
    torch.manual_seed(int(random.integers(2**63)))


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


class State:
    """A model, and anything else with `state_dict` and `load_state_dict`: optimizer, Solver, scheduler."""

    weights_file = "weights.pth"
    best_file = "model_best.pth"
    seed = staticmethod(seed)

    def __init__(self, model: nn.Module, *others: Any) -> None:
        self.model, self.others = unwrap(model), others
        self.optimizers = [other for other in others if isinstance(other, torch.optim.Optimizer)]
        self.options = [
            portable({key: value for key, value in group.items() if key != "params"}, lambda _, t: t.clone())
            for group in self._groups()
        ]
        self._buffers: dict[str, torch.Tensor] = {}

    def shapes(self) -> dict[str, list[int]]:
        return _shapes(self.model.state_dict())

    def environment(self) -> dict[str, Any]:
        own = next((p.device for p in self.model.parameters()), torch.device("cpu"))
        if own.type == "cpu":
            return {"threads": torch.get_num_threads()}
        name = torch.cuda.get_device_name(own) if own.type == "cuda" else own.type
        return {"device": name, "deterministic": torch.are_deterministic_algorithms_enabled()}

    def restore_environment(self, stored: Mapping[str, Any]) -> None:
        """On a CPU, the number of threads decides the bits, and the number of cores does not."""
        threads, now = stored.get("threads"), self.environment().get("threads")
        if not (stored.get("device") == "CPU" and threads and now):
            return
        if now != threads and threads <= MAX_THREADS_A_CORE * cores():
            log.info(f"To stay exact, the number of threads is {threads} as before the restart, not {now}.")
            torch.set_num_threads(threads)

    def capture(self) -> Callable[[Path], None]:
        trainer = {"others": [other.state_dict() for other in self.others], "options": self.options}
        contents = {self.weights_file: {"state_dict": self.model.state_dict()}, TRAINER_FILE: trainer}
        contents = portable(contents, self._copy)

        def write(folder: Path) -> None:
            for name, tensor in self._buffers.items():
                if tensor.is_floating_point() and not np.isfinite(tensor.float().numpy()).all():
                    raise NonFiniteError(name.removeprefix(f"/{self.weights_file}/state_dict/"))
            for file, content in contents.items():
                torch.save(content, folder / file)

        return write

    def restore(self, folder: Path) -> None:
        self.model.load_state_dict(read(folder / self.weights_file)["state_dict"])
        trainer = read(folder / TRAINER_FILE)
        if len(trainer["others"]) != len(self.others) or len(trainer["options"]) != len(self.options):
            raise UserError(state.OTHER_OPTIMIZER)
        for other, stored in zip(self.others, trainer["others"]):
            other.load_state_dict(stored)
        for group, then, now in zip(self._groups(), trainer["options"], self.options):
            changed_settings = {key: value for key, value in now.items() if then.get(key) != value}
            group.update(changed_settings)

    def load_weights(self, path: Path, partial: bool) -> None:
        content = read(path)
        load_fitting(self.model, path, content, partial)
        if self.optimizers and not partial:
            try:
                self.optimizers[0].load_state_dict(content["optimizer"])
                state.tell_optimizer(is_loaded=True)
            except (KeyError, ValueError, TypeError):
                state.tell_optimizer(is_loaded=False)
            for group, options in zip(self._groups(), self.options):
                group.update(options)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        # Into the last save's memory, which is several times faster than allocating.
        buffer = self._buffers.get(name)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = self._buffers[name] = torch.empty_like(tensor, device="cpu")
        return buffer.copy_(tensor.detach())


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP or torch.compile."""
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    while isinstance(model, wrappers) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    return model


def portable(value: Any, copy: Callable[[str, torch.Tensor], torch.Tensor], name: str = "") -> Any:
    """The same data in the types that `weights_only=True` loads, with each tensor put through `copy`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.astype(np.int64) if value.dtype == np.uint32 else value.copy())
    if isinstance(value, torch.Tensor):
        return copy(name, value)
    if isinstance(value, Mapping):
        items = {portable(key, copy): portable(item, copy, f"{name}/{key}") for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items  # MultiStepLR needs its own type
    if isinstance(value, (list, tuple)):
        parts = [portable(item, copy, f"{name}/{index}") for index, item in enumerate(value)]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, (str, Path)):
        return sys.intern(str(value))  # so that equal states pickle to equal bytes
    if value is None or isinstance(value, (bool, int, float)):
        return value
    raise TypeError(
        f"{name} is a {type(value).__name__}, which cannot be loaded safely: store plain data instead"
    )


def read(path: Path) -> Any:
    """A .pth file's content, on the CPU. No code in it is ever run."""
    scalar = np.float64(0).__reduce__()[0]
    numbers = [scalar, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefd"}]
    if torch.__version__ >= "2.6":  # NumPy 1 and 2 spell it differently
        numbers += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    allowing = getattr(torch.serialization, "safe_globals", nullcontext)
    try:
        with allowing(numbers):
            return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        KeyError,
        IndexError,
        ValueError,
    ) as error:
        if found := re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error)):
            raise UserError(
                f"{path} holds a {found[1]} object, and loading that could run code: where you trust "
                "the file, save its state_dict alone, and use that."
            ) from None
        raise UserError(f"{path} is not a whole PyTorch file: check the name, or copy it again.") from None


def load_fitting(model: nn.Module, path: Path, content: Any, partial: bool) -> None:
    """Load a file's `state_dict` entry, or the file itself if it is one, whatever wrapped the model."""
    entries = content.get("state_dict", content.get("model", content)) if isinstance(content, dict) else {}
    wanted = model.state_dict()
    found = {
        name if name in wanted else re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): tensor
        for name, tensor in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(tensor, torch.Tensor)
    }
    names = state.fitting(path, _shapes(wanted), _shapes(found), partial)
    model.load_state_dict({name: found[name] for name in names}, strict=False)


def _shapes(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}
