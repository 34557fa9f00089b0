"""Turn whatever a `state_dict` holds into plain data and back, so that loading it runs no code.

Plain data is None, numbers, text, lists, tuples, dicts and tensors. Anything else becomes a dict that
names its type.
"""

from __future__ import annotations

import argparse
import base64
import datetime
import functools
import os
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from common.errors import UserError
from common.frameworks.generic.in_use import LIBRARY_FOLDERS

TYPE = "__type__"
# Each of these is rebuilt from its text.
FROM_TEXT: dict[type, Callable[[str], Any]] = {
    complex: complex,
    Decimal: Decimal,
    Fraction: Fraction,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
}
ALWAYS_SAFE = (argparse.Namespace, types.SimpleNamespace)
LARGE_BYTES = 2**20  # a larger array is stored as a tensor, and not as text
DEEPEST = 100

KeepTensor = Callable[[str, Any], Any]  # given a tensor and its place in the state


def encode(value: Any, keep_tensor: KeepTensor, place: str = "") -> Any:
    def inner(item: Any, name: object = "") -> Any:
        return encode(item, keep_tensor, f"{place}/{name}")

    def tagged(kind: str, content: Any) -> dict[str, Any]:
        return {TYPE: sys.intern(kind), "value": inner(content)}

    kind, torch = type(value), sys.modules.get("torch")
    if place.count("/") > DEEPEST:
        part = "/".join([each for each in place.split("/") if each][:4])
        raise UserError(f"cannot save {part}, which refers back to itself: leave that link out of the state.")
    if kind is str:
        return sys.intern(value)  # so that equal states pickle to equal bytes
    if value is None or kind in (bool, int, float):
        return value
    if torch and isinstance(value, torch.Tensor):
        return keep_tensor(place, value)
    if kind in (list, tuple):
        return kind(inner(item, index) for index, item in enumerate(value))
    if kind in (dict, OrderedDict, Counter) and all(type(key) in (str, int) and key != TYPE for key in value):
        items = {inner(key): inner(item, key) for key, item in value.items()}
        return Counter(items) if kind is Counter else items
    if isinstance(value, Enum):
        return tagged("enum", [_path_of(kind), value.name])
    if isinstance(value, Mapping):
        return tagged("mapping", [_path_of(kind), [list(pair) for pair in value.items()]])
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        if torch and array.nbytes > LARGE_BYTES and not array.dtype.hasobject:
            flat = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
            return tagged("array", _described(array, torch.from_numpy(flat)))
        content = array.ravel().tolist() if array.dtype == object else array.tobytes()
        return tagged("array" if isinstance(value, np.ndarray) else "scalar", _described(array, content))
    if isinstance(value, (bytes, bytearray)):
        return tagged(kind.__name__, base64.b64encode(value).decode())
    if kind in (set, frozenset):
        return tagged(kind.__name__, sorted(value, key=repr))
    if kind is deque:
        return tagged("deque", [list(value), value.maxlen])
    if kind in (range, slice):
        return tagged(kind.__name__, [value.start, value.stop, value.step])
    if kind is datetime.timedelta:
        return tagged("timedelta", [value.days, value.seconds, value.microseconds])
    if kind in FROM_TEXT or isinstance(value, PurePath):
        return tagged(kind.__name__ if kind in FROM_TEXT else "path", str(value))
    if kind is random.Random:
        return tagged("random", value.getstate())
    if kind is np.random.RandomState:
        return tagged("numpy random", value.get_state())
    if kind is np.random.Generator:
        return tagged("numpy generator", value.bit_generator.state)
    if torch and isinstance(value, torch.Generator):
        return tagged("torch generator", [str(value.device), value.get_state()])
    if torch and isinstance(value, (torch.dtype, torch.qscheme, torch.device)):
        return tagged("torch device" if kind is torch.device else "torch constant", str(value))
    if torch and isinstance(value, torch.optim.Optimizer):  # a scheduler's reference to the one in State
        return tagged("code", None)
    if torch and isinstance(value, torch.nn.Module):
        return tagged("module", value.state_dict())
    if isinstance(value, (list, tuple)):
        return tagged("sequence", [_path_of(kind), list(value)])
    if isinstance(
        value, (type, functools.partial, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
    ):
        return tagged("code", None)  # the script makes its code again
    if (attributes := _attributes(value)) is not None:
        return tagged("object", [_path_of(kind), attributes])
    raise UserError(
        f"cannot save {place.strip('/')}, which is a {kind.__name__}: store plain data in its place."
    )


def decode(stored: Any, live: Any) -> Any:
    """`live` is the same state as the script has just made it. It supplies functions and classes.

    An object that it holds is restored in place, since the script may refer to it elsewhere.
    """
    known = classes_in(live)

    def build(value: Any, now: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(build(item, _part(now, index)) for index, item in enumerate(value))
        if not isinstance(value, dict):
            return value
        if TYPE not in value:
            items = {key: build(item, _part(now, key)) for key, item in value.items()}
            is_ordered = type(now) is OrderedDict
            return (OrderedDict if is_ordered else type(value))(items)
        kind, content = value[TYPE], value["value"]
        if kind == "code":
            return now
        if kind == "module":
            now.load_state_dict(build(content, now.state_dict()))
            return now
        if kind in ("enum", "mapping", "sequence", "object"):
            path, parts = content
            if kind == "mapping":
                keys = [build(key, None) for key, _ in parts]
                items = {key: build(item, _part(now, key)) for key, (_, item) in zip(keys, parts)}
                return _mapping(path, items, now)
            return _instance(kind, _class_at(path, known), build(parts, now), now)
        return _simple(kind, build(content, None))

    return build(stored, live)


def classes_in(live: Any) -> dict[str, type]:
    return {_path_of(type(each)): type(each) for each in _everything_in(live)}


def check_classes(stored: Any, known: Mapping[str, type]) -> None:
    """Raise what `decode` would, for a live state with the `known` classes. It changes no object."""
    for each in _everything_in(stored):
        if isinstance(each, dict) and each.get(TYPE) in ("enum", "sequence", "object"):
            _class_at(each["value"][0], known)


def to_json(value: Any) -> Any:
    """For a small state that is kept in a manifest."""

    def spell(item: Any) -> Any:
        if isinstance(item, dict):
            return {
                "counter" if isinstance(item, Counter) else "dict": [[key, spell(item[key])] for key in item]
            }
        if isinstance(item, (list, tuple)):
            parts = [spell(part) for part in item]
            return parts if isinstance(item, list) else {"tuple": parts}
        return item

    def keep_tensor(place: str, tensor: Any) -> Any:
        array = tensor.detach().cpu().numpy()
        described = encode(_described(array, array.tobytes()), keep_tensor)
        return {TYPE: "tensor", "value": {TYPE: "array", "value": described}}

    return spell(encode(value, keep_tensor))


def from_json(stored: Any, live: Any) -> Any:
    def read(item: Any) -> Any:
        if not isinstance(item, dict):
            return [read(part) for part in item] if isinstance(item, list) else item
        ((kind, parts),) = item.items()
        if kind == "tuple":
            return tuple(map(read, parts))
        return (Counter if kind == "counter" else dict)({key: read(part) for key, part in parts})

    return decode(read(stored), live)


def _described(array: np.ndarray, content: Any) -> list[Any]:
    return [np.lib.format.dtype_to_descr(array.dtype), list(array.shape), content]


def _simple(kind: str, content: Any) -> Any:
    if kind in ("array", "scalar"):
        dtype, shape, data = np.lib.format.descr_to_dtype(content[0]), content[1], content[2]
        data = data.numpy() if hasattr(data, "numpy") else data
        flat = np.empty(len(data), object) if dtype.kind == "O" else np.frombuffer(data, dtype).copy()
        if dtype.kind == "O":
            flat[:] = data
        return flat.reshape(shape) if kind == "array" else flat[0]
    torch: Any = sys.modules.get("torch")
    builders: dict[str, Callable[[Any], Any]] = {
        "bytes": base64.b64decode,
        "bytearray": lambda text: bytearray(base64.b64decode(text)),
        "set": set,
        "frozenset": frozenset,
        "deque": lambda parts: deque(*parts),
        "range": lambda parts: range(*parts),
        "slice": lambda parts: slice(*parts),
        "timedelta": lambda parts: datetime.timedelta(*parts),
        "path": Path,
        "tensor": lambda array: torch.from_numpy(array),
        "torch device": lambda name: torch.device(name),
        "torch constant": lambda name: _torch_constant(torch, name),
        "torch generator": lambda parts: torch.Generator(parts[0]).set_state(parts[1]),
        "random": lambda state: _with_state(random.Random(), "setstate", state),
        "numpy random": lambda state: _with_state(np.random.RandomState(), "set_state", state),
        "numpy generator": _numpy_generator,
    }
    builders |= {each.__name__: from_text for each, from_text in FROM_TEXT.items()}
    return builders[kind](content)


def _with_state(generator: Any, setter: str, state: Any) -> Any:
    getattr(generator, setter)(state)
    return generator


def _numpy_generator(state: dict[str, Any]) -> np.random.Generator:
    bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _torch_constant(torch: Any, name: str) -> Any:
    constants = {
        str(each): each for each in vars(torch).values() if type(each) in (torch.dtype, torch.qscheme)
    }
    return constants[name]


def _mapping(path: str, items: dict[Any, Any], now: Any) -> Any:
    if isinstance(now, defaultdict):
        return defaultdict(now.default_factory, items)
    if isinstance(now, dict) and _path_of(type(now)) == path:
        return type(now)(items)
    return Counter(items) if path == _path_of(Counter) else items


def _instance(kind: str, cls: Any, content: Any, now: Any) -> Any:
    if kind == "enum":
        return cls[content]
    if kind == "sequence":
        return cls(*content) if hasattr(cls, "_fields") else cls(content)
    instance = now if type(now) is cls else cls.__new__(cls)  # without its __init__
    for name, value in content.items():
        object.__setattr__(instance, name, value)
    return instance


def _class_at(path: str, known: Mapping[str, type]) -> type:
    """A checkpoint may come from a stranger, so it can only name the script's own classes, and no library's."""
    if path in known:
        return known[path]
    module_name, _, name = path.partition(":")
    module = sys.modules.get(module_name)
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    if isinstance(found, type):
        home = getattr(sys.modules.get(found.__module__), "__file__", None) or ""
        is_own = found.__module__ == "__main__" or (
            home and not os.path.abspath(home).startswith(LIBRARY_FOLDERS)
        )
        if is_own or found in ALWAYS_SAFE or issubclass(found, Enum) or path == "torch:Size":
            return found
    raise UserError(
        f"the state holds an object of the class {path}, which is not the script's own: "
        "put one such object in the state before run.resume, or store plain data."
    )


def _path_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _attributes(value: Any) -> dict[str, Any] | None:
    """An ordinary object's attributes, or None if it keeps its state elsewhere, as a file or a lock does."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    is_python_class = type(value).__new__ is object.__new__ or isinstance(value, ALWAYS_SAFE)
    if not is_python_class or not (hasattr(value, "__dict__") or slots):
        return None
    in_slots = {
        name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **in_slots}


def _part(value: Any, key: Any) -> Any:
    if isinstance(value, Mapping):
        return value.get(key)
    if isinstance(value, (list, tuple)):
        return value[key] if isinstance(key, int) and key < len(value) else None
    return getattr(value, key, None) if isinstance(key, str) and value is not None else None


def _everything_in(value: Any) -> Iterator[Any]:
    waiting, seen = [value], {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, (list, tuple, set, frozenset, deque)):
            waiting += value
        else:
            waiting += (value if isinstance(value, Mapping) else _attributes(value) or {}).values()
