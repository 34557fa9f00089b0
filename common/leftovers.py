"""The files of an overwritten run. They are listed beside it, so that a kill cannot leave any behind."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from common.storage import Store, downloaded


class Leftovers:
    """In one store, for the run that takes the name over."""

    def __init__(self, store: Store, run_name: str, run_id: str) -> None:
        self.store, self.run_name, self.run_id, self.key = store, run_name, run_id, f"{run_name}/.leftovers"
        self.stamps: dict[str, str] = {}

    def note(self, keys: Iterable[str]) -> None:
        self.stamps = {key: entry.stamp for key in keys if (entry := self.store.stat(key))}
        if self.stamps:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "list").write_text(json.dumps({self.run_id: self.stamps}))
                self.store.put(Path(folder, "list"), self.key)

    def recall(self) -> None:
        if self.store.stat(self.key):
            with downloaded(self.store, self.key) as path, suppress(ValueError, KeyError, TypeError):
                noted = dict(json.loads(path.read_bytes())[self.run_id])
                self.stamps = {k: noted[k] for k in noted if k.startswith(self.run_name) and "/../" not in k}

    def remaining(self) -> list[str]:
        """Those that have not been written anew."""
        return [key for key in self.stamps if (now := self.store.stat(key)) and now.stamp == self.stamps[key]]

    def drop(self, is_wanted: Callable[[str], object] = lambda key: False) -> None:
        if self.stamps:
            for key in [*(key for key in self.remaining() if not is_wanted(key)), self.key]:
                self.store.delete(key)
            self.stamps = {}
