"""Keras's three kinds of file. Keras loads only the oldest by layer name, and in silence."""

from __future__ import annotations

import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.saving import saving_lib

from common.errors import UserError
from common.report import log
from common.run import state

WEIGHTS_IN_ZIP = "model.weights.h5"
LARGE_BYTES = 256 * 1024


def load_model(path: Path) -> keras.Model:
    """A complete .keras file, in Keras's safe mode."""
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is not a complete .keras file: to use bare weights, train with --pretrained."
        )
    try:
        return keras.saving.load_model(path, compile=False)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"Keras cannot open {path} ({reason}): check the name, or copy it again.") from None


def load_by_name(model: keras.Model, path: Path, partial: bool, other_words: int = 0) -> None:
    """Fill each layer from the file's layer of that name. Unless `partial`, all, and the optimizer too.

    `other_words` is the size of the file's vocabulary, if that is not the model's. An array with an axis of that
    size may fit, but its rows mean other words.
    """
    with _opened(path) as file, tempfile.TemporaryDirectory() as folder:
        root = file.get("model_weights", file)
        if "layer_names" in root.attrs:
            _load_legacy(model, path, root, partial)
            return
        # Keras's layout follows its classes' insides. So let it write ours, change that, and have it read it.
        own_path = Path(folder, "own.weights.h5")
        model.save_weights(own_path)
        with h5py.File(own_path, "r+") as own:
            (wanted, own_optimizer), (found, optimizer) = _datasets(own), _datasets(file)
            if by_word := [name for name in found if other_words and other_words in found[name].shape]:
                log.info(f"{path} has another vocabulary, so {', '.join(by_word)} cannot be used.")
                found = {name: array for name, array in found.items() if name not in by_word}
            names = state.fitting(path, _shapes(wanted), _shapes(found), partial)
            if not partial:
                is_there = bool(optimizer) and _shapes(optimizer) == _shapes(own_optimizer)
                state.tell_optimizer(is_there)
                names += list(optimizer) if is_there else []
            for name in names:
                {**wanted, **own_optimizer}[name][...] = {**found, **optimizer}[name][...]
        model.load_weights(own_path)


def save_with_values(model: keras.Model, values: list[tuple[keras.Variable, np.ndarray]], path: Path) -> None:
    """Save a model as it was when these values were copied, while another thread goes on training it."""
    # Keras makes a sample optimizer to learn which attributes not to save, and the scope below would forbid
    # that. So fill its cache first. The tests watch these two private names.
    global_state.set_global_attribute(
        "saving_attr_skiplist_Optimizer", saving_lib.get_attr_skipset("Optimizer")
    )
    with keras.device("cpu"), keras.StatelessScope(values):  # both hold for this thread alone
        model.save(path)


def write_variables(path: Path, arrays: Mapping[str, np.ndarray], model_file: Path) -> None:
    """An .npz file, in which a large array that the model's file holds too is only its SHA-256."""
    in_model = {_digest(array) for array in _large_arrays(model_file)}
    stored: dict[str, Any] = dict(arrays)
    for name, array in arrays.items():
        if array.nbytes >= LARGE_BYTES and (digest := _digest(array)) in in_model:
            stored[name] = np.array(digest)
    np.savez(path, **stored)


def read_variables(path: Path, model_file: Path) -> dict[str, np.ndarray]:
    with np.load(path) as stored:
        arrays = dict(stored)
    if digests := {name: str(array) for name, array in arrays.items() if array.dtype.kind == "U"}:
        in_model = {_digest(array): array for array in _large_arrays(model_file)}
        arrays |= {name: in_model[digest] for name, digest in digests.items()}
    return arrays


def _large_arrays(model_file: Path) -> Iterator[np.ndarray]:
    with _opened(model_file) as file:
        keys: list[str] = []
        file.visit(keys.append)
        for item in map(file.get, keys):
            if isinstance(item, h5py.Dataset) and item.nbytes >= LARGE_BYTES and item.dtype.kind == "f":
                yield item[...]


def _digest(array: np.ndarray) -> str:
    hashed = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    hashed.update(np.ascontiguousarray(array).view(np.uint8).data)
    return hashed.hexdigest()


def _load_legacy(model: keras.Model, path: Path, root: h5py.Group, partial: bool) -> None:
    wanted: dict[str, Any] = {}
    found: dict[str, Any] = {}
    stored = {name: root[name] for name in map(_text, root.attrs["layer_names"])}
    for name, layer in _leaves(model):
        wanted |= {
            f"{name}/{n}": v for n, v in enumerate(layer.trainable_weights + layer.non_trainable_weights)
        }
        outer, *inner = name.split("/")
        keys = list(map(_text, stored[outer].attrs["weight_names"])) if outer in stored else []
        # A nested model is one group.
        keys = [key for key in keys if not inner or inner[-1] in key.split("/")]
        found |= {f"{name}/{n}": stored[outer][key] for n, key in enumerate(keys)}
    found = found or dict.fromkeys(stored, np.empty(0))  # for the message
    for name in state.fitting(path, _shapes(wanted), _shapes(found), partial):
        wanted[name].assign(np.asarray(found[name]))


def _leaves(model: keras.Model) -> Iterator[tuple[str, keras.Layer]]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from ((f"{layer.name}/{name}", leaf) for name, leaf in _leaves(layer))
        else:
            yield layer.name, layer


def _datasets(file: h5py.File) -> tuple[dict[str, h5py.Dataset], dict[str, h5py.Dataset]]:
    """The layers' arrays, under the layers' own names instead of their classes', and the optimizer's."""
    layers: dict[str, h5py.Dataset] = {}
    optimizer: dict[str, h5py.Dataset] = {}

    def visit(key: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        parts = key.split("/")
        if parts[0] == "optimizer":
            optimizer[key] = item
        elif not any("metrics" in part or part == "optimizer" for part in parts):
            for at in [at for at in range(1, len(parts)) if parts[at - 1] == "layers"]:
                if (own := file.get("/".join([*key.split("/")[: at + 1], "vars"]))) is not None:
                    parts[at] = _text(own.attrs.get("name", parts[at]))
            layers["/".join(part for part in parts if part not in ("layers", "vars"))] = item

    file.visititems(visit)
    return layers, optimizer


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    def reaches_outside(key: str, link: Any) -> bool | None:
        item = file[key] if isinstance(link, h5py.HardLink) else None
        return (
            item is None
            or (isinstance(item, h5py.Dataset) and bool(item.external or item.is_virtual))
            or None
        )

    try:
        source: Any = path
        if not h5py.is_hdf5(path):
            with zipfile.ZipFile(path) as archive:
                source = io.BytesIO(archive.read(WEIGHTS_IN_ZIP))
        with h5py.File(source, "r") as file:
            if file.visititems_links(reaches_outside):
                raise UserError(
                    f"{path} points to other files: where you trust it, load it and save it again."
                )
            yield file
    except (OSError, KeyError, RuntimeError, zipfile.BadZipFile):
        raise UserError(f"{path} is not a complete Keras file: check the name, or copy it again.") from None


def _shapes(arrays: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in arrays.items()}


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def vocabulary_of(model: keras.Model) -> list[str]:
    lookups = [layer for layer in model.layers if isinstance(layer, keras.layers.StringLookup)]
    return [str(word) for word in lookups[0].get_vocabulary()] if lookups else []


def stored_vocabulary(path: Path | None) -> list[str]:
    """The words of a .keras file's lookup layer, without building the model."""
    if not (path and zipfile.is_zipfile(path)):
        return []
    with zipfile.ZipFile(path) as archive:
        if "config.json" not in archive.namelist():
            return []
        layers = json.loads(archive.read("config.json"))["config"].get("layers", [])
    return next((layer["config"]["vocabulary"] for layer in layers if layer["config"].get("vocabulary")), [])
