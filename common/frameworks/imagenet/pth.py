"""Read the tensors of a PyTorch file as NumPy arrays, on a machine that has no PyTorch. No code in it is run."""

from __future__ import annotations

import pickle
import struct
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


def read(path: Path) -> dict[str, np.ndarray]:
    """A file's state_dict, or the one under its key "state_dict" or "model"."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return _read_zip(archive)
        with path.open("rb") as file:
            return _read_legacy(file)
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = f" ({error})" if str(error).startswith("it holds") else ""
        raise UserError(
            f"{path} is not a complete file of weights{reason}: download it again. If it is from before "
            "PyTorch 0.4, or holds a whole model, load it where you trust it and save its state_dict."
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
        (count,) = struct.unpack("<q", file.read(8))
        stored[key] = file.read(min(count, MAX_VALUES) * np.dtype(unpickler.storages[key].dtype).itemsize)
    return _arrays(content, stored.__getitem__)


def _arrays(content: Any, read_storage: Callable[[str], bytes]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, tensor in content.get("state_dict", content.get("model", content)).items():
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
