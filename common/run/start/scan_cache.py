"""What a scan of the data learned, kept with the run so that a restart need not open every file again."""

from __future__ import annotations

import gzip
import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import files
from common.errors import StoreError
from common.report import log
from common.storage import Store

FILE = ".data-scan.json.gz"  # gzip, for its checksum too


class ScanCache:
    """Only rank 0 uses it. A missing or damaged file costs a new scan, and nothing else."""

    def __init__(self, store: Store, run_names: Sequence[str]) -> None:
        self._store, self._run_names = store, run_names
        self._stored: list[dict[str, Any]] | None = None  # under each of the names
        self._used: dict[str, Any] = {}

    def remember(self, paths: Sequence[Path], options: object, compute: Callable[[], Any]) -> Any:
        if self._stored is None:
            self._stored = [self._read(name) for name in self._run_names]
        names = [path.name for path in paths]
        key = files.digest(ascii([names, options, files.content_fingerprint(paths)]).encode())
        while key in self._used:  # another call with the same paths and options computes something else
            key += "+"
        if known := [each[key] for each in self._stored if key in each]:
            log.info(f"{len(paths)} data files are unchanged since this run checked them.")
        # Through JSON, so that the first start gets just what a restart will.
        self._used[key] = known[0] if known else json.loads(json.dumps(compute()))
        return self._used[key]

    def save(self) -> None:
        """Store what this job has used under the first name, once the job owns that run."""
        if self._stored and self._used.keys() != self._stored[0].keys():
            content = gzip.compress(json.dumps(self._used).encode(), compresslevel=1)
            with suppress(StoreError):
                self._store.write(f"{self._run_names[0]}/{FILE}", content)
                self._stored[0] = dict(self._used)

    def _read(self, run_name: str) -> dict[str, Any]:
        key = f"{run_name}/{FILE}"
        with suppress(StoreError, OSError, EOFError, zlib.error, ValueError, TypeError, RecursionError):
            if self._store.stat(key):
                return dict(json.loads(gzip.decompress(self._store.read(key))))
        return {}
