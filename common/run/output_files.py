"""The script's own files in the output folder: which to upload, and which to fetch back at a restart."""

from __future__ import annotations

import json
import shutil
from collections.abc import Collection
from contextlib import suppress

from common import files
from common.checkpoint.manifest import MANIFEST
from common.checkpoint.newest import FoundRun
from common.settings import WEIGHT_SUFFIXES
from common.storage import Entry, FolderStore, Store, downloaded
from common.storage.threads import in_parallel
from common.uploader import OutputDiff

OUTSIDE_LIST = ".outputs.json"  # names the files that the run has written outside its own folder
# Nobody appends to these, so a large one is not worth fetching back.
WRITTEN_AT_ONCE = (
    *WEIGHT_SUFFIXES,
    ".pt",
    ".safetensors",
    ".onnx",
    ".mindir",
    ".npz",
    ".zip",
    ".png",
    ".jpg",
)
SMALL_FILE_BYTES = 8 * files.MB


class OutputFiles:
    """`run_name` is empty for a job that does not train."""

    def __init__(self, local: FolderStore, remote: Store, run_name: str) -> None:
        self.diff = OutputDiff(local, remote)
        self.run_name = run_name
        self.results: Collection[str] = ()  # these are published from the checkpoint instead
        self._outside: set[str] = set()
        self._outside_stored: set[str] = set()
        # A file from before this job may be stale or someone else's, so it never replaces another.
        self._before_job = self._changed()

    def send(self) -> None:
        changed = self._changed()
        for key, entry in list(changed.items()):
            if self._before_job.get(key) != entry:
                self._outside.update([] if self._is_inside(key) else [key])
            elif self.diff.remote.stat(self.diff.remote_key(key)):
                self.diff.settled[key] = changed.pop(key)
        if self.run_name and self._outside != self._outside_stored:
            listed = json.dumps(sorted(self._outside)).encode()
            self.diff.remote.write(f"{self.run_name}/{OUTSIDE_LIST}", listed)
            self._outside_stored = set(self._outside)
        self.diff.send(changed)

    def fetch_back(self, source: FoundRun, skip: Collection[str]) -> None:
        """Bring back the files of the run that is resumed, so that those which grow keep their rows."""
        there = source.places[-1]
        if there.store.url != self.diff.remote.url:
            return
        is_own = source.name == self.run_name
        listed = []
        if (list_key := f"{source.name}/{OUTSIDE_LIST}") in there.entries:
            with suppress(ValueError, TypeError):
                listed = [str(key) for key in json.loads(there.store.read(list_key))]
        self._outside = set(listed)
        self._outside_stored = set(listed if is_own else ())
        keys = {*listed, *(there.other_files if is_own else ())} - {*skip, *self.results}

        def fetch(key: str) -> None:
            if key.startswith("/") or ".." in key.split("/"):
                return
            if source.is_newest_local and self.diff.local.stat(key):  # this disk is at least as new
                self._before_job.pop(key, None)
            elif entry := there.entries.get(key) or there.store.stat(self.diff.remote_key(key)):
                self._fetch(key, entry)

        in_parallel(fetch, sorted(keys))

    def _fetch(self, key: str, entry: Entry) -> None:
        if entry.size > SMALL_FILE_BYTES and key.lower().endswith(WRITTEN_AT_ONCE):
            return
        local, remote, remote_key = self.diff.local, self.diff.remote, self.diff.remote_key(key)
        if local.stat(key) not in (None, self._before_job.get(key)):
            with downloaded(remote, remote_key) as path:  # in place, since the script may have it open
                shutil.copyfile(path, local.root / key)
        else:
            remote.get(remote_key, local.root / key)
        if fetched := local.stat(key):
            self.diff.settled[key] = fetched

    def _is_inside(self, key: str) -> bool:
        return key.startswith(f"{self.run_name}/")

    def _changed(self) -> dict[str, Entry]:
        """All but checkpoints, results and other runs' files."""
        root = self.diff.local.root
        runs = {path.parent.name for path in root.glob("*/checkpoints") if any(path.glob(f"*/{MANIFEST}"))}
        runs |= {path.name[1 : -len(".lock")] for path in root.glob(".*.lock")}
        skipped = {name + suffix for name in runs - {self.run_name} for suffix in ("", *WEIGHT_SUFFIXES)}
        skipped |= {f"{self.run_name}/checkpoints", *self.results}
        return self.diff.changed(skip=skipped.__contains__)
