"""The script's own files in the output folder: which to upload, and which to fetch back at a restart."""

from __future__ import annotations

import glob
import json
import shutil
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from common import files
from common.checkpoint.manifest import MANIFEST
from common.checkpoint.newest import FoundRun
from common.settings import WEIGHT_SUFFIXES
from common.storage import Entry, FolderStore, Store, downloaded
from common.storage.threads import in_parallel
from common.uploader import OutputDiff

# At the destination, this lists the files that the run has written outside its own folder.
# In the local folder, it has each of the run's files, with its stamp when it was last sent.
LIST = ".outputs.json"
ROW_SUFFIXES = (".csv", ".tsv", ".jsonl", ".log", ".out", ".txt")
# Nobody appends to these, so a large one is not worth fetching back, and can wait for the checkpoint.
BULK_SUFFIXES = (*WEIGHT_SUFFIXES, ".pt", ".safetensors", ".onnx", ".mindir", ".npz", ".zip", ".png", ".jpg")
SMALL_FILE_BYTES = 8 * files.MB


class OutputFiles:
    """`run_name` is empty for a job that does not train."""

    def __init__(self, local: FolderStore, remote: Store, run_name: str) -> None:
        self.diff = OutputDiff(local, remote)
        self.run_name = run_name
        self.results: Collection[str] = ()  # these are published from the checkpoint instead
        self._list_key = f"{run_name}/{LIST}"
        self._sent_stamps = _read_list(local, self._list_key) if run_name else {}
        self._stamps_on_disk = dict(self._sent_stamps)
        self._listed_there: set[str] = set()
        self._lock = threading.Lock()
        # A file from before this job may be stale or someone else's, so it never replaces another.
        self._before_job = self._changed()

    def note_changes(self) -> None:
        """Record on this disk which files are the run's, in case the destination cannot be reached."""
        with self._lock:
            for key, entry in self._changed().items():
                if self._before_job.get(key) != entry:
                    self._sent_stamps.setdefault(key, "")
            for key, entry in dict(self.diff.settled).items():
                if key in self._sent_stamps:
                    self._sent_stamps[key] = entry.stamp
            if self.run_name and self._sent_stamps != self._stamps_on_disk:
                self.diff.local.write(self._list_key, json.dumps(self._sent_stamps).encode())
                self._stamps_on_disk = dict(self._sent_stamps)

    def send(self, with_bulk: bool = True) -> None:
        to_send = {}
        for key, entry in self._changed().items():
            if self._before_job.get(key) == entry and self.diff.remote.stat(self.diff.remote_key(key)):
                self.diff.settled[key] = entry
            elif with_bulk or not _is_bulk(key, entry):
                to_send[key] = entry
        with self._lock:
            self._sent_stamps = dict.fromkeys(to_send, "") | self._sent_stamps
            outside = {key for key in self._sent_stamps if not key.startswith(f"{self.run_name}/")}
        if self.run_name and not outside <= self._listed_there:
            listed = dict.fromkeys(sorted(outside | self._listed_there), "")
            self.diff.remote.write(self._list_key, json.dumps(listed).encode())
            self._listed_there = set(listed)
        self.diff.send(to_send)
        if to_send:
            self.note_changes()

    def fetch_back(self, source: FoundRun, skip: Collection[str]) -> None:
        """Bring back the files of the run that is resumed, so that those which grow keep their rows."""
        there = source.places[-1]
        if there.store.url != self.diff.remote.url:
            return
        keys = set(_read_list(there.store, f"{source.name}/{LIST}"))
        if source.name == self.run_name:
            self._listed_there = set(keys)
            keys |= {*there.other_files, *self._sent_stamps}
        keys -= {*skip, *self.results}
        keys = {key for key in keys if not key.startswith("/") and ".." not in key.split("/")}
        self._sent_stamps = dict.fromkeys(keys, "") | self._sent_stamps

        def fetch(key: str) -> None:
            here, before = self.diff.local.stat(key), self._before_job.get(key)
            if before and source.is_newest_local and before.stamp != self._sent_stamps[key]:
                del self._before_job[key]  # the last job on this disk did not get to send it
                return
            entry = there.entries.get(key) or there.store.stat(self.diff.remote_key(key))
            if not entry or _is_bulk(key, entry):
                return
            if here == before or key.lower().endswith(ROW_SUFFIXES) or not (here and here.size):
                self._fetch(key, is_changed=here != before, earlier_size=before.size if before else 0)

        in_parallel(fetch, sorted(keys))

    def _fetch(self, key: str, is_changed: bool, earlier_size: int) -> None:
        local, remote, path = self.diff.local, self.diff.remote, self.diff.local.root / key
        new_rows = b""
        if not local.stat(key):
            remote.get(self.diff.remote_key(key), path)
        else:
            with downloaded(remote, self.diff.remote_key(key)) as fetched:
                if is_changed:
                    new_rows = _without_header(path.read_bytes()[earlier_size:], fetched)
                shutil.copyfile(fetched, path)  # in place, since the script may have the file open
            with path.open("ab") as file:
                file.write(new_rows)
        if not new_rows and (entry := local.stat(key)):
            self.diff.settled[key] = entry

    def _changed(self) -> dict[str, Entry]:
        """All but checkpoints, results and other runs' files."""
        root = self.diff.local.root
        runs = {
            Path(path).parts[-4] for path in glob.glob(f"{glob.escape(str(root))}/*/checkpoints/*/{MANIFEST}")
        }
        runs |= {path.name[1 : -len(".lock")] for path in root.glob(".*.lock")}
        skipped = {name + suffix for name in runs - {self.run_name} for suffix in ("", *WEIGHT_SUFFIXES)}
        skipped |= {f"{self.run_name}/checkpoints", *self.results}
        return self.diff.changed(skip=skipped.__contains__)


def _read_list(store: Store, key: str) -> dict[str, str]:
    with suppress(ValueError, TypeError):
        if store.stat(key):
            return dict(json.loads(store.read(key)))
    return {}


def _is_bulk(key: str, entry: Entry) -> bool:
    return entry.size > SMALL_FILE_BYTES and key.lower().endswith(BULK_SUFFIXES)


def _without_header(rows: bytes, earlier: Path) -> bytes:
    """A script that finds no file writes its header again."""
    with earlier.open("rb") as file:
        return b"" if file.read(len(rows)) == rows else rows
