"""Vectors that are costly to compute: kept by key in small files, on this machine and with the results."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from common import files
from common.errors import StoreError
from common.report import log
from common.run.loop import Run
from common.storage import FolderStore, inputs
from common.storage.threads import in_parallel

T = TypeVar("T")

FOLDER = "feature-cache"
BATCH = 16
FILE_ROWS = 8 * BATCH  # what a kill can cost


class Features(Generic[T]):
    """The vector of each item, by a key that is the SHA-256 of its content. Only an index is in memory.

    `maker` names whatever else the vectors depend on. `compute` turns some items into their vectors.
    """

    def __init__(
        self, run: Run, maker: str, items: Mapping[str, T], compute: Callable[[list[T]], np.ndarray]
    ) -> None:
        is_passing = run.cfg.mode == "predict"  # a few new images are not worth the whole cache
        self.prefix, self.store = (
            f"{FOLDER}/{maker}",
            FolderStore(run.scratch) if is_passing else run.destination,
        )
        self.folder = (run.scratch if is_passing else inputs.cache_dir()) / self.prefix
        self.is_training = run.cfg.mode == "train"
        self._places: dict[str, tuple[Path, int, int]] = {}  # key: file, offset, length
        self._stored: set[str] = set()  # the files that the destination holds
        with inputs.locked(self.folder):
            self._index(items)
            missing = [key for key in items if key not in self._places]
            if len(missing) < len(items):
                log.info(f"Features of {len(items) - len(missing)} of {len(items)} images are cached.")
            keys: list[str] = []
            vectors: list[np.ndarray] = []
            batches = [missing[start : start + BATCH] for start in range(0, len(missing), BATCH)]
            for batch in run.watch(batches, "features"):
                keys += batch
                vectors += list(compute([items[key] for key in batch]))
                if len(keys) == FILE_ROWS or batch is batches[-1]:
                    self._send({self._write(keys, np.stack(vectors))})
                    keys, vectors = [], []
            self._send({self._places[key][0] for key in items})

    def __getitem__(self, keys: list[str]) -> np.ndarray:
        rows = []
        for path, offset, length in map(self._places.__getitem__, keys):
            with path.open("rb", buffering=0) as file:
                file.seek(offset)
                rows.append(np.frombuffer(file.read(length), "<f4"))
        return np.stack(rows)

    def _index(self, items: Mapping[str, T]) -> None:
        listed = {Path(key).name: entry.size for key, entry in self.store.list(self.prefix).items()}
        self._stored = {name for name in listed if re.fullmatch(r"[0-9a-f]{64}\.npy", name)}
        for path in sorted(self.folder.glob("*.npy")):
            if self._add(path) and listed.get(path.name) != path.stat().st_size:
                self._stored.discard(path.name)
        if any(key not in self._places for key in items):
            absent = [
                self.folder / name for name in sorted(self._stored) if not (self.folder / name).exists()
            ]
            in_parallel(lambda path: self.store.get(f"{self.prefix}/{path.name}", path), absent)
            self._stored -= {path.name for path in absent if not self._add(path)}

    def _add(self, path: Path) -> bool:
        """Index a file, if its name is still its checksum."""
        content = path.read_bytes()
        if files.digest(content) != path.stem:
            log.warning(f"the cached features {path.name} are damaged, and will be replaced")
            path.unlink()
            return False
        table = np.load(io.BytesIO(content))
        first, length = (
            len(content) - table.nbytes + table.dtype["key"].itemsize,
            table.dtype["vector"].itemsize,
        )
        for row, key in enumerate(table["key"]):
            self._places.setdefault(key.decode(), (path, first + row * table.itemsize, length))
        return True

    def _write(self, keys: list[str], vectors: np.ndarray) -> Path:
        table, buffer = (
            np.empty(len(keys), [("key", "S64"), ("vector", "<f4", vectors.shape[1:])]),
            io.BytesIO(),
        )
        table["key"], table["vector"] = keys, vectors
        np.save(buffer, table)
        path = self.folder / f"{files.digest(buffer.getvalue())}.npy"
        files.write(path, buffer.getvalue())
        self._add(path)
        return path

    def _send(self, paths: set[Path]) -> None:
        try:
            for path in sorted(paths) if self.is_training else ():
                if path.name not in self._stored:
                    self.store.put(path, f"{self.prefix}/{path.name}")
                    self._stored.add(path.name)
        except StoreError as error:
            log.warning(f"a restart on another machine may compute some features again: {error}")
