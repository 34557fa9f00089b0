"""What a run needs from the frameworks that the script has imported. It imports none of them itself.

This belongs to the process and not to a State: any script may load its data with PyTorch's transforms.
"""

from __future__ import annotations

import hashlib
import importlib
import random
import site
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np

FRAMEWORKS = ("mindspore", "torch", "tensorflow", "keras")
# Code that lies in these folders is a library's, and not the script's own.
LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
ADAPTERS = {
    "accelerate": "common.frameworks.torch.prepared",
    "torch": "common.frameworks.torch.data",
    "mindspore": "common.frameworks.mindspore.data",
    "tensorflow": "common.frameworks.keras.data",
}
GLOBAL_GENERATORS = ("python", "numpy", "torch")
SEED_LIMIT = 2**40  # a larger seed is one of ours, or the one that an unseeded generator drew
UNSEEDED_MINDSPORE, UNSEEDED_TENSORFLOW = 5489, 87654321
KERNELS = {
    "torch": "common.frameworks.torch.devices",
    "mindspore": "common.frameworks.mindspore.devices",
    "tensorflow": "common.frameworks.keras",
}


def versions(*modules: str) -> dict[str, str]:
    """The version of each of these modules that is in use."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in modules}
    return {name: str(version) for name, version in found.items() if version}


def has_process_group() -> bool:
    """Whether the script itself has connected its framework to the other ranks."""
    torch, mindspore = sys.modules.get("torch.distributed"), sys.modules.get("mindspore.communication")
    return bool((torch and torch.is_initialized()) or (mindspore and mindspore.GlobalComm.INITED))


def use_deterministic_kernels() -> None:
    for framework in versions(*KERNELS):
        importlib.import_module(KERNELS[framework]).use_deterministic_kernels()


def adapter_of(loader: Any) -> ModuleType | None:
    """The module that knows this kind of loader, if it is a framework's."""
    packages = [kind.__module__.partition(".")[0] for kind in type(loader).__mro__]
    return next((importlib.import_module(ADAPTERS[name]) for name in packages if name in ADAPTERS), None)


def adapter_in_use(framework: str) -> ModuleType | None:
    return importlib.import_module(ADAPTERS[framework]) if framework in sys.modules else None


def global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [
        vars(random)["_inst"],
        vars(np.random.mtrand)["_rand"],
        *([torch.default_generator] if torch else []),
    ]


def given_seed() -> int | None:
    """The seed that the script has given its framework, if any. Several different ones all count."""
    seeds = []
    if torch := sys.modules.get("torch"):
        seeds.append(torch.initial_seed() if torch.initial_seed() < SEED_LIMIT else None)
    if mindspore := sys.modules.get("mindspore"):
        seeds.append(mindspore.get_seed())
    if pipelines := sys.modules.get("mindspore.dataset"):
        seeds.append(
            pipelines.config.get_seed() if pipelines.config.get_seed() != UNSEEDED_MINDSPORE else None
        )
    if tensorflow := sys.modules.get("tensorflow"):
        seeds.append(tensorflow.compat.v1.random.get_seed(1)[0])
    given = [int(seed) for seed in seeds if seed not in (None, UNSEEDED_TENSORFLOW)]
    return zlib.crc32(ascii(given).encode()) if len(set(given)) > 1 else next(iter(given), None)


def seed_globals(seed: int | Mapping[str, int]) -> None:
    """Seed the generators that transforms draw from, alike or each by its name. PyTorch's is that of its CPU."""
    seeds = seed if isinstance(seed, Mapping) else dict.fromkeys(GLOBAL_GENERATORS, seed)
    random.seed(seeds["python"])
    np.random.seed(seeds["numpy"] % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seeds["torch"])


def seed_devices(seed: int) -> None:
    """The generators of the accelerators that PyTorch has begun to use. A loader's worker uses none."""
    for kind in ("cuda", "npu"):
        module = getattr(sys.modules.get("torch"), "__dict__", {}).get(kind)
        if module and getattr(module, "is_initialized", bool)():
            module.manual_seed_all(seed)


def global_states() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None


def set_global_states(states: tuple[Any, ...]) -> None:
    of_python, of_numpy, of_torch = states
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    if of_torch is not None:
        sys.modules["torch"].set_rng_state(of_torch)


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Put those generators back afterwards, so that loading a batch does not change a step's dropout."""
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


def way_back_to_globals() -> Callable[[], None]:
    """A call that puts those generators back, and also the global seed of MindSpore's pipelines."""
    states, pipelines = global_states(), sys.modules.get("mindspore.dataset")
    seed = pipelines.config.get_seed() if pipelines else 0

    def put_back() -> None:
        if pipelines:
            pipelines.config.set_seed(seed)
        set_global_states(states)

    return put_back


class OneThread:
    """Load as a worker does. With more threads, a transform's sums would be rounded differently."""

    def __enter__(self) -> None:
        torch = sys.modules.get("torch")
        self._threads = torch.get_num_threads() if torch else 1
        if self._threads > 1:
            sys.modules["torch"].set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        if self._threads > 1:
            sys.modules["torch"].set_num_threads(self._threads)


def as_array(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "asnumpy"):
        return tensor.asnumpy()
    return np.asarray(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor)


def digest_of(batch: Any) -> str:
    """Identify a batch by its content. Objects that are not plain data are left out."""
    hashed = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, (Mapping, list, tuple)):
            for item in value.values() if isinstance(value, Mapping) else value:
                add(item)
        elif isinstance(value, (str, bytes, int, float)):
            hashed.update(ascii(value).encode())
        elif hasattr(value, "shape"):
            with suppress(TypeError, RuntimeError, ValueError):
                array = as_array(value)
                hashed.update(ascii(array.tolist()).encode() if array.dtype == object else array.tobytes())

    add(batch)
    return hashed.hexdigest()[:16]


def is_on_device(value: Any) -> bool:
    return getattr(getattr(value, "device", None), "type", "cpu") != "cpu"


def keep_numbers(value: Any) -> Any:
    """A list of floats, or for a value on a device a copy there, so that nothing waits for the device."""
    if type(value) is float:
        return [value]
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if is_on_device(value):
        return value.detach().float().clone().reshape(1)
    return [float(value.detach() if type(value).__module__.startswith("torch") else value)]


def read_numbers(kept: list[Any]) -> list[float]:
    """All the numbers that `keep_numbers` has kept, with one wait for the device."""
    on_device = [each for each in kept if not isinstance(each, list)]
    read = iter(sys.modules["torch"].cat(on_device).tolist() if on_device else ())
    return [number for each in kept for number in (each if isinstance(each, list) else [next(read)])]
