"""Read the tensors of a PyTorch file as NumPy arrays, on a machine that has no PyTorch. No code in it is run."""

from __future__ import annotations

import pickle
import struct
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from common.errors import UserError

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before PyTorch 1.6
DTYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4"}
MAX_VALUES = 1 << 28  # in one tensor


class _Storage(NamedTuple):
    key: str
    dtype: str


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Builds only dicts and descriptions of tensors."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name.removesuffix("Storage") in DTYPES:
            return DTYPES[name.removesuffix("Storage")]
        raise pickle.UnpicklingError(f"it holds a {module}.{name} object")

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key = identity[:3]
        return self.storages.setdefault(str(key), _Storage(str(key), dtype))


class _Parameter:
    """The tar format pickles a parameter as a call with its tensor, or with its tensor first in a state."""

    def __init__(self, tensor: _Tensor | None = None, *_: Any) -> None:
        self.tensor = tensor

    def __setstate__(self, state: Any) -> None:
        self.tensor = state[0]


class _TarUnpickler(_Unpickler):
    """The tar format describes its tensors apart, and its pickle names each by a number."""

    def __init__(self, file: IO[bytes], tensors: dict[int, _Tensor]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.nn.parameter", "Parameter"):
            return _Parameter
        if module in ("torch", "torch.cuda") and name.removesuffix("Tensor") in DTYPES:
            return name  # its storage has the type too
        return super().find_class(module, name)

    def persistent_load(self, identity: Any) -> Any:
        return self.tensors[int(identity)]


def read(path: Path) -> dict[str, np.ndarray]:
    """A file's state_dict, or the one under its key "state_dict" or "model"."""
    try:
        with path.open("rb") as file:
            is_tar = file.read(262)[257:] == b"ustar"
        if is_tar:  # first, since its last values may look like the end of a zip file
            with tarfile.open(path, "r:") as tar:
                return _read_tar(tar)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return _read_zip(archive)
        with path.open("rb") as file:
            return _read_legacy(file)
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = f" ({error})" if str(error).startswith("it holds") else ""
        raise UserError(
            f"{path} is not a complete file of weights{reason}: download it again. If it holds "
            "a whole model, load it where you trust it and save its state_dict."
        ) from None


def _read_zip(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    folder = archive.namelist()[0].partition("/")[0]
    with archive.open(f"{folder}/data.pkl") as file:
        content = _Unpickler(file).load()
    return _arrays(content, lambda key: archive.read(f"{folder}/data/{key}"))


def _read_legacy(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Five pickles, then each storage's length and values."""
    if _Unpickler(file).load() != LEGACY_MAGIC:
        raise ValueError
    for _ in ("protocol", "system"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content = unpickler.load()
    stored = {}
    for key in _Unpickler(file).load():
        stored[key] = _read_storage(file, unpickler.storages[key].dtype)
    return _arrays(content, stored.__getitem__)


def _read_tar(tar: tarfile.TarFile) -> dict[str, np.ndarray]:
    """PyTorch's first format, which torchvision's older ResNets have. Nothing is unpacked to the disk."""
    tensors: dict[int, _Tensor] = {}

    def member(name: str) -> IO[bytes]:
        if not (file := tar.extractfile(name)):
            raise ValueError
        return file

    def load(file: IO[bytes]) -> Any:
        return _TarUnpickler(file, tensors).load()

    stored, places = {}, {}  # a place is a storage, and an offset in it
    with member("storages") as file:
        for _ in range(load(file)):
            key, _, dtype = load(file)
            stored[str(key)] = _read_storage(file, dtype)
            places[key] = _Storage(str(key), dtype), 0
        for key, whole, start, _ in load(file):  # storages that are a part of another
            places[key] = places[whole][0], places[whole][1] + start
    with member("tensors") as file:
        for _ in range(load(file)):
            key, storage_key, _ = load(file)
            (axes,) = struct.unpack("<i4x", file.read(8))
            *numbers, offset = struct.unpack(f"<{2 * axes + 1}q", file.read(8 * (2 * axes + 1)))
            storage, start = places[storage_key]
            tensors[key] = _Tensor(storage, start + offset, tuple(numbers[:axes]), tuple(numbers[axes:]))
    with member("pickle") as file:
        return _arrays(load(file), stored.__getitem__)


def _read_storage(file: IO[bytes], dtype: str) -> bytes:
    (count,) = struct.unpack("<q", file.read(8))
    return file.read(min(count, MAX_VALUES) * np.dtype(dtype).itemsize)


def _arrays(content: Any, read_storage: Callable[[str], bytes]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in content.get("state_dict", content.get("model", content)).items():
        tensor = value.tensor if isinstance(value, _Parameter) else value
        if isinstance(tensor, _Tensor):
            size = np.dtype(tensor.storage.dtype).itemsize
            strides = [size * stride for stride in tensor.strides]
            # This constructor refuses a view that reaches outside its buffer.
            buffer = read_storage(tensor.storage.key)
            view: np.ndarray = np.ndarray(
                tensor.shape, tensor.storage.dtype, buffer, size * tensor.offset, strides
            )
            if view.size > MAX_VALUES:
                raise ValueError
            arrays[str(name).removeprefix("module.")] = view.copy()
    return arrays
