"""Find what a name holds: a run's newest good checkpoint, a bare weights file, or nothing."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common import files
from common.checkpoint import FIRST, DamagedError, IncompleteError, Manifest, Shelf, newest_first, sequence_of
from common.errors import JobError, UserError
from common.report import log
from common.settings import WEIGHT_SUFFIXES
from common.storage import Store, downloaded


class Holding:
    """What one name holds across some stores, the nearest store first."""

    def __init__(self, name: str, stores: Sequence[Store], scratch: Path) -> None:
        self.name, self.stores = name, stores
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.shelves = [Shelf(store, name).scan() for store in stores]
        self.checkpoints = newest_first(name for shelf in self.shelves for name in shelf.sizes)
        self.sequence = sequence_of(self.checkpoints[0]) if self.checkpoints else 0
        self.heads = {shelf.url: head for shelf in self.shelves if (head := _head(shelf))}
        self.newest: Manifest | None = None  # verified, with its files in `self.path`
        self.damaged: list[str] = []
        self.is_lost = False  # a run got somewhere, and nothing of it can be resumed
        self.is_newest_local = False
        self._choose()

    @property
    def path(self) -> Path:
        assert self.newest
        return self.folder / self.newest.name

    @property
    def where(self) -> str:
        return " and ".join(shelf.url for shelf in self.shelves if shelf.sizes or shelf.other_files)

    def refuse_lost(self) -> None:
        if self.is_lost:
            raise JobError(
                f"the run at {self.where} has no whole checkpoint left, and will not start over by itself: "
                "restore its files, move the folder away, or choose another name."
            )

    def refuse_unrelated(self) -> None:
        records = sorted((head.record for head in self.heads.values()), key=lambda r: r.sequence)
        if records and records[0].run_id not in (records[-1].run_id, *records[-1].replaces):
            both = " and ".join(f"{url} (run {head.record.run_id})" for url, head in self.heads.items())
            raise UserError(
                f"{both} are unrelated runs under one name: move one away, or choose another name."
            )

    def bare_file(self, suffixes: Sequence[str] = WEIGHT_SUFFIXES) -> tuple[Store, str] | None:
        """A weights file of this name with no checkpoint beside it."""
        keys = [] if self.newest else [self.name + suffix for suffix in suffixes]
        return next(((store, key) for key in keys for store in self.stores if store.stat(key)), None)

    def refuse_foreign(self, suffix: str) -> None:
        """Refuse to write the last weights over a file in a store that has nothing else of this run."""
        for shelf in self.shelves:
            is_ours = shelf.sizes or (self.newest and shelf.other_files)
            if not is_ours and shelf.store.stat(self.name + suffix):
                raise UserError(
                    f"{shelf.url}{suffix} belongs to no run and is never replaced: choose another "
                    f"--ckpt_save_name, move the file, or start from it with --ckpt_load_name {self.name}."
                )

    def best_digest(self) -> str | None:
        assert self.newest
        best = self.newest.record.ranking[0]
        for shelf in self.shelves:
            with suppress(DamagedError):
                return str(shelf.manifest(best["checkpoint"]).files[best["file"]]["sha256"])
        return None

    def best_weights(self) -> Path | None:
        """A verified copy of the best weights, from their checkpoint or else the published file."""
        assert self.newest
        record = self.newest.record
        name, file = record.ranking[0]["checkpoint"], record.ranking[0]["file"]
        path = self.folder / name / file
        if name == self.newest.name:
            return path
        for shelf in self.shelves:
            with suppress(DamagedError):
                shelf.fetch(name, path.parent, only=file)
                return path
        published = f"{self.name}/{record.best_copy}"
        for shelf in self.shelves:
            if published in shelf.other_files:
                shelf.store.get(published, path)
                if files.digest(path) == self.best_digest():
                    return path
        log.warning(f"the best weights of {self.name!r}, in checkpoint {name}, are damaged or missing")
        return None

    def _choose(self) -> None:
        got_further = False
        for name in self.checkpoints:
            for shelf in (shelf for shelf in self.shelves if name in shelf.sizes):
                try:
                    self.newest = shelf.fetch(name, self.folder / name)
                except DamagedError as error:
                    log.warning(f"skipping the damaged checkpoint {shelf.url}/checkpoints/{name}: {error}")
                    never_arrived = isinstance(error, IncompleteError)
                    # With no manifest and no results, it was the first to be sent to this store.
                    is_first = name.endswith(FIRST) or not (shelf.url in self.heads or _epochs_shown(shelf))
                    got_further |= not (never_arrived and is_first)
                else:
                    self.is_newest_local = shelf is self.shelves[0]
                    return
            self.damaged.append(name)
        self.is_lost = got_further or (not self.checkpoints and max(map(_epochs_shown, self.shelves)) > 1)


def _head(shelf: Shelf) -> Manifest | None:
    for name in newest_first(shelf.sizes):
        with suppress(DamagedError):
            return shelf.manifest(name)
    return None


def _epochs_shown(shelf: Shelf) -> int:
    """How many epochs the published results speak of, counting any result as at least one."""
    shown = 0
    for key in shelf.other_files.keys() & {f"{shelf.run_name}/{f}" for f in ("metrics.jsonl", "result.json")}:
        with downloaded(shelf.store, key) as path, suppress(ValueError, KeyError, TypeError, IndexError):
            text = path.read_text(encoding="utf-8")
            shown = max(shown, 1, json.loads(text.splitlines()[-1] if key.endswith("l") else text)["epoch"])
    return shown


def names_in(stores: Sequence[Store]) -> list[str]:
    """The runs and weights files that a load name could mean."""
    suffixes = "|".join(map(re.escape, WEIGHT_SUFFIXES))
    pattern = re.compile(rf"([^./][^/]*?)(?:/checkpoints/.*/manifest\.json|{suffixes})")
    return sorted({match[1] for store in stores for key in store.list() if (match := pattern.fullmatch(key))})
