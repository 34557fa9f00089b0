"""What one place, the local folder or the destination, holds under a run's name. It only reads."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from common.checkpoint.manifest import (
    HISTORY,
    MANIFEST,
    NAME_PATTERN,
    DamagedError,
    FileFacts,
    IncompleteError,
    Manifest,
    age_order,
    decode_history,
    decode_manifest,
    facts_of,
    newest_first,
)
from common.checkpoint.record import Record
from common.storage import Entry, FolderStore, Store

CHECKPOINT_KEY = re.compile(rf"[^/]+/checkpoints/({NAME_PATTERN})/(.+)")


class StoredRun:
    """One run name in one store, as it was at the last `scan`."""

    def __init__(self, store: Store, run_name: str) -> None:
        self.store, self.run_name = store, run_name
        self.url = f"{store.url}/{run_name}"
        self.entries: dict[str, Entry] = {}  # every file under the name, by key
        self.sizes: dict[str, dict[str, int]] = {}  # checkpoint: file: size
        self.other_files: dict[str, int] = {}  # the visible files beside the checkpoints: their sizes
        self._with_history: list[str] = []  # the checkpoints that have their own, newest first
        self._complete: list[Manifest] | None = None
        # What was learned from a file holds for as long as its entry stays the same.
        self._manifests: dict[str, tuple[Entry | None, Manifest]] = {}
        self._digests: dict[str, tuple[Entry | None, str]] = {}

    def scan(self) -> StoredRun:
        self.entries = self.store.list(self.run_name)
        checkpoints = f"{self.run_name}/checkpoints"
        if isinstance(self.store, FolderStore) and (self.store.root / checkpoints).is_symlink():
            self.entries |= self.store.list(checkpoints)  # the user keeps them on a larger disk
        self.sizes, self.other_files = {}, {}
        for key, entry in self.entries.items():
            if match := CHECKPOINT_KEY.fullmatch(key):
                self.sizes.setdefault(match[1], {})[match[2]] = entry.size
            elif "/." not in key:
                self.other_files[key] = entry.size
        self._complete = None
        self._with_history = newest_first(name for name, sizes in self.sizes.items() if HISTORY in sizes)
        self._manifests = {name: known for name, known in self._manifests.items() if name in self.sizes}
        self._digests = {
            key: known for key, known in self._digests.items() if key in self.entries or "/" not in key
        }
        return self

    @property
    def has_claims(self) -> bool:
        return any(key.startswith(f"{self.run_name}/.jobs/") for key in self.entries)

    def key(self, name: str, file: str) -> str:
        return f"{self.run_name}/checkpoints/{name}/{file}"

    def entry(self, key: str) -> Entry | None:
        """The last weights lie beside the run's folder, where a scan does not look."""
        return self.entries.get(key) if key.startswith(f"{self.run_name}/") else self.store.stat(key)

    def holds(self, key: str, facts: FileFacts) -> bool:
        """Whether a file is here with exactly this content."""
        entry = self.entry(key)
        if not entry or entry.size != facts["size"]:
            return False
        if key not in self._digests or self._digests[key][0] != entry:
            self._digests[key] = entry, self.store.digest(key)
        return bool(self._digests[key][1] == facts["sha256"])

    def twin_of(self, facts: FileFacts) -> str:
        """The key of a checkpoint's file that this process knows to have this content, if there is one."""
        known = (key for key, (_, digest) in list(self._digests.items()) if digest == facts["sha256"])
        return next(filter(CHECKPOINT_KEY.fullmatch, known), "")

    def remember(self, key: str, facts: FileFacts) -> None:
        """Note the content of a file that was just written or verified, which saves reading it again."""
        self._digests[key] = self.store.stat(key), facts["sha256"]

    def remember_manifest(self, manifest: Manifest) -> None:
        key = self.key(manifest.name, MANIFEST)
        self.remember(key, facts_of(manifest.content))
        self._manifests[manifest.name] = self._digests[key][0], manifest

    def manifest(self, name: str) -> Manifest:
        """A checkpoint's manifest. Its record may lack the history: see `with_history`."""
        key = self.key(name, MANIFEST)
        if key not in self.entries:
            raise IncompleteError("it has no manifest, as after a kill during a save or an upload")
        if name not in self._manifests or self._manifests[name][0] != self.entries[key]:
            content = self.store.read(key)
            self._manifests[name] = (
                self.entries[key],
                decode_manifest(name, content, f"{self.store.url}/{key}"),
            )
        return self._manifests[name][1]

    def with_history(self, manifest: Manifest) -> Manifest:
        if self.lacks_history(manifest):
            return self._with_shared_history(manifest)
        if not manifest.history_file:
            return replace(manifest, record=copy.deepcopy(manifest.record))
        content = self.store.read(self.key(manifest.name, HISTORY))
        if facts_of(content) != manifest.history_file:
            raise DamagedError(f"{HISTORY} fails its checksum")
        return replace(manifest, record=decode_history(content, manifest.record))

    def lacks_history(self, manifest: Manifest) -> bool:
        """Whether a later checkpoint must supply it."""
        return manifest.may_share_history and HISTORY not in self.sizes[manifest.name]

    def _with_shared_history(self, manifest: Manifest) -> Manifest:
        own = manifest.record
        for each in self._later_with_history(manifest):
            with suppress(DamagedError):
                later = self.with_history(each).record
                if later.scores.digest_of_rows(own.epoch) == own.commit.rows_digest:
                    starts, generation = later.identity.starts, own.commit.generation
                    record = own.with_history(
                        history=later.history[: own.epoch],
                        times=later.scores.times[: own.epoch],
                        curve=[point for point in later.scores.curve if point["step"] <= own.step],
                        starts=[start for start in starts if start["generation"] <= generation],
                    )
                    return replace(manifest, record=record)
        raise DamagedError(f"no later checkpoint has a good {HISTORY} for it")

    def _later_with_history(self, manifest: Manifest) -> Iterator[Manifest]:
        for name in self._with_history:
            with suppress(DamagedError):
                if age_order(name) > age_order(manifest.name) and manifest.leads_to(
                    self.manifest(name).record
                ):
                    yield self.manifest(name)

    def complete(self, name: str) -> Manifest:
        """The manifest of a checkpoint whose files are all here, at their full size."""
        manifest = self.manifest(name)
        is_shared = self.lacks_history(manifest) and any(self._later_with_history(manifest))
        for file, facts in (manifest.files if is_shared else manifest.all_files).items():
            if self.sizes[name].get(file, -1) < facts["size"]:
                raise IncompleteError(f"{file} is missing or cut short")
        return manifest

    def all_complete(self) -> list[Manifest]:
        """Newest first."""
        if self._complete is None:
            found = []
            for name in newest_first(self.sizes):
                with suppress(DamagedError):
                    found.append(self.complete(name))
            self._complete = found
        return list(self._complete)

    def usable(self, record: Record) -> list[Manifest]:
        """The complete checkpoints of this record's run, newest first."""
        of_run = [each for each in self.all_complete() if each.leads_to(record)]
        return [each for each in of_run if each.name not in record.identity.damaged]

    def head(self) -> Manifest | None:
        """The newest manifest that can be read, which tells whose run this is."""
        for name in newest_first(self.sizes):
            with suppress(DamagedError):
                return self.manifest(name)
        return None

    def epochs_shown(self) -> int:
        """How many epochs the published results speak of, counting any result as at least one."""
        shown = 0
        for file in ("metrics.jsonl", "result.json"):
            if (key := f"{self.run_name}/{file}") not in self.other_files:
                continue
            with suppress(ValueError, KeyError, TypeError, IndexError, RecursionError):
                text = self.store.read(key).decode()
                last = text.splitlines()[-1] if file == "metrics.jsonl" else text
                shown = max(shown, 1, json.loads(last)["epoch"])
        return shown
