"""The files that the script writes in the output folder: notice them, upload them, and fetch them back."""

from __future__ import annotations

import glob
import itertools
import math
import mimetypes
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import STARTED_NS, files
from common.checkpoint import owned
from common.checkpoint.manifest import MANIFEST
from common.checkpoint.newest import FoundRun
from common.checkpoint.owned import Written, WrittenFiles
from common.checkpoint.record import Record
from common.checkpoint.results import result_keys
from common.errors import StoreError
from common.settings import WEIGHT_SUFFIXES
from common.storage import Entry, FolderStore, Store, downloaded
from common.storage.threads import in_background, in_parallel
from common.uploader import files_to_offer, holds, remote_key, warn_once

ROW_SUFFIXES = (".csv", ".tsv", ".jsonl", ".log", ".out", ".txt")
# Nobody appends to these, so a large one is not worth fetching back, and can wait for the checkpoint.
BULK_SUFFIXES = (
    *WEIGHT_SUFFIXES,
    *(".pt", ".bin", ".safetensors", ".onnx", ".mindir", ".npy", ".npz", ".pkl"),
    *(".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"),
)
SMALL_FILE_BYTES = 8 * files.MB
FILES_BEFORE_CHECKPOINT = 8  # they travel side by side, so they cost about one upload
FILES_AT_A_TIME = 64


class OutputFiles:
    """A file is this job's if it differs from what the folder held when the job began."""

    _earlier_job_ended_ns = 0  # in this process

    def __init__(self, local: FolderStore, remote: Store | None, run_name: str, list_key: str) -> None:
        self.local, self.remote, self.run_name, self.list_key = local, remote, run_name, list_key
        self.run_id = ""
        self.here: WrittenFiles = {}
        self.there: WrittenFiles = {}
        self._results: Collection[str] = ()  # these are published from the checkpoint instead
        self._fixed_names: Collection[str] = ()  # these were found free at the start
        self._stored_lists = {"here": b"", "there": b""}
        self._left_unsent: set[str] = set()  # by the last job on this disk
        self._other_history: set[str] = set()  # the destination's file has rows that the local one lacks
        self._failed: set[str] = set()
        # While steps are taken only to be thrown away, the folder counts as it was before them.
        self._frozen: dict[str, Entry] | None = None
        self._frozen_copies: dict[tuple[str, Entry], Path] = {}
        # What those steps left, and what was there before.
        self._thrown_away: dict[str, tuple[Entry, Entry | None]] = {}
        self._fetching: Future[object] | None = None
        self._is_closed = False
        self._lock = threading.RLock()
        found = self._scan()
        self._written_early = set(filter(self._is_just_written, found))
        self._before_job = {key: entry for key, entry in found.items() if key not in self._written_early}
        is_project = any(local.root.glob("*.py")) or local.root == Path.cwd().resolve()
        self._opened = _watch_writes(local.root) if is_project else None

    def begin_run(self, own: FoundRun, source: FoundRun | None, record: Record) -> None:
        """Read the lists of the run. A fork goes on with its source's files outside the source's folder."""
        self.run_id = record.run_id
        self._results = result_keys(self.run_name, record)
        self._fixed_names = owned.published_keys(self.run_name, record)
        self.here = owned.written_in(own.places[0])
        if self.remote:
            self.there = owned.written_in(own.places[-1])
        self._stored_lists = {"here": owned.encode_list(self.here), "there": owned.encode_list(self.there)}
        if not own.newest:  # even an empty list tells a later job that nothing else is the run's
            self._stored_lists = {"here": b"", "there": b""}
        for key, each in list(self.there.items()):
            if each.run_id != self.run_id and each.is_certain and key.startswith(f"{self.run_name}/"):
                del self.there[key]  # it goes with the run that is being overwritten
        if source and source.newest and source.name != self.run_name:
            for place in source.places:
                listed = {own.places[-1].store.url: self.there, self.local.url: self.here}
                for key, each in owned.written_in(place).items() if place.store.url in listed else ():
                    if each.run_id == source.newest.record.run_id and not key.startswith(f"{source.name}/"):
                        listed[place.store.url][key] = replace(each, run_id=self.run_id)
        if not source or source.is_newest_local:
            self._left_unsent = {key for key, each in self.here.items() if self._is_ours(each)}

    def note_changes(self) -> dict[str, Entry]:
        """Record on this disk which files are the run's. Returns those that the destination still needs."""
        with self._lock:
            found, unsent = self._scan(), {}
            for key, entry in found.items():
                earlier = self.here.get(key, Written())
                if self._before_job.get(key) != entry and self._may_have_written(key):
                    self.here[key] = Written(self.run_id, entry.size, version=earlier.version)
                elif key not in self._left_unsent:
                    continue
                if earlier.version != _version(entry) or key not in self.there:
                    unsent[key] = entry
            # A file that has gone is forgotten, or a user's new file of its name would count as the run's.
            self.here = {key: each for key, each in self.here.items() if key in found}
            self._store_local_list()
            return unsent

    def send(
        self, is_before_checkpoint: bool = False, should_yield: Callable[[], bool] = lambda: False
    ) -> None:
        """Upload what has changed. A file that fails does not hold up the others; its error comes last."""
        assert self.remote
        unsent = self.note_changes()
        keys = self._by_urgency(unsent)
        if is_before_checkpoint:
            keys = [key for key in keys if not _is_bulk(key, unsent[key].size)][:FILES_BEFORE_CHECKPOINT]
        errors: list[StoreError] = []
        for start in range(0, max(len(keys), 1), FILES_AT_A_TIME):
            batch = keys[start : start + FILES_AT_A_TIME]
            for key, target in zip(batch, in_parallel(self._choose_target, batch)):
                size = self.there[key].size if key in self.there else unsent[key].size
                self.there[key] = Written(self.run_id, size, target, self._version_there(key))
            # First, so that no file of ours is ever unlisted.
            self.store_list("there", self.remote, self.there)
            failures = in_parallel(lambda key: self._send_one(key, unsent[key]), batch)
            errors += filter(None, failures)
            if all(failures) or should_yield():
                break
        with self._lock:
            self._store_local_list()
        if errors:
            raise errors[0]

    def fetch_back(self, source: FoundRun, skip: Collection[str]) -> None:
        """Bring back the files of the run that is resumed, so that those which grow keep their rows."""
        keys = [
            key
            for key, each in self.there.items()
            if each.run_id == self.run_id
            and not _is_bulk(key, each.size)
            and key not in {*self._results, *skip}
        ]
        # Training seldom reads its pictures, and there may be thousands.
        pictures = {key for key in keys if _is_media(key) and not os.path.lexists(self.local.root / key)}
        in_parallel(lambda key: self._fetch(key, source.is_newest_local), sorted(set(keys) - pictures))
        self._fetching = in_background(lambda: in_parallel(self._fetch_picture, sorted(pictures)))

    def wait_for_pictures(self) -> None:
        """What follows the last epoch may read them, to make a film for example."""
        if self._fetching:
            self._fetching.result()

    def freeze(self, folder: Path) -> None:
        """From now on, upload the files only as they are now. Copies of the first few go into `folder`."""
        with self._lock, suppress(StoreError, OSError):
            self._frozen = self._scan()
            unsent = self.note_changes() if self.remote else {}
            small = [key for key in self._by_urgency(unsent) if unsent[key].size <= SMALL_FILE_BYTES]
            for key in small[:FILES_AT_A_TIME]:
                (folder / key).parent.mkdir(parents=True, exist_ok=True)
                self._frozen_copies[key, unsent[key]] = Path(
                    shutil.copyfile(self.local.root / key, folder / key)
                )

    def thaw(self, restored: Collection[Path]) -> None:
        """A file that has changed since `freeze` is not uploaded, unless it was `restored` or changes again."""
        with self._lock, suppress(StoreError):
            frozen, self._frozen = self._frozen, None
            for key, entry in self._scan().items() if frozen is not None else ():
                before = frozen.get(key) if frozen else None
                if entry != before and key != f"{self.run_name}/{owned.LOG}":
                    is_restored = (self.local.root / key).resolve() in restored
                    if not is_restored:
                        self._thrown_away[key] = entry, before
                    elif self._before_job.get(key) == before:  # it is still not the run's
                        self._before_job[key] = entry

    def store_list(self, side: str, store: Store, listed: WrittenFiles) -> None:
        content = owned.encode_list(listed)
        if content != self._stored_lists[side]:
            store.write(self.list_key, content)
            self._stored_lists[side] = content

    def close(self) -> None:
        with self._lock:  # no picture is left half written
            self._is_closed = True
        OutputFiles._earlier_job_ended_ns = time.time_ns()

    def _version_there(self, key: str) -> str:
        return ""

    def _store_local_list(self) -> None:
        self.store_list("here", self.local, self.here)

    def _by_urgency(self, keys: Collection[str]) -> list[str]:
        return sorted(keys, key=lambda key: (key in self._failed, not _has_rows(key), key not in self.there))

    def _is_ours(self, written: Written) -> bool:
        return written.is_certain and written.run_id == self.run_id

    def _may_have_written(self, key: str) -> bool:
        """In a project's folder, people save files while a job runs. Native code writes only weights and media."""
        is_own_kind = key.startswith(f"{self.run_name}/") or _is_bulk(key, math.inf) or "tfevents" in key
        if self._opened is None or is_own_kind or key in self.here or key in self._written_early:
            return True
        return str(self.local.root / key) in self._opened

    def _is_just_written(self, key: str) -> bool:
        """A script may write before it opens its Run. In a notebook, that time is the user's."""
        began = max(STARTED_NS, self._earlier_job_ended_ns)
        with suppress(OSError):
            is_recent = began <= (self.local.root / key).stat().st_mtime_ns <= time.time_ns()
            return is_recent and hasattr(sys.modules["__main__"], "__file__")
        return False

    def _scan(self) -> dict[str, Entry]:
        """All but checkpoints, results and other runs' files."""
        if self._frozen is not None:
            return self._frozen
        root, name = self.local.root, self.run_name
        manifests = glob.glob(f"{glob.escape(str(root))}/*/checkpoints/*/{MANIFEST}")
        runs = {Path(path).parts[-4] for path in manifests}
        runs |= {path.name[1 : -len(".lock")] for path in root.glob(".*.lock")}
        skipped = {run + suffix for run in runs - {name} for suffix in ("", *WEIGHT_SUFFIXES)}
        skipped |= {name, f"{name}/checkpoints", *self._results}
        url = (self.remote or self.local).url
        skipped |= {f"{name}/shards/{path.name}" for path in root.glob(f"{glob.escape(name)}/shards/0*-0*")}
        found = files_to_offer(self.local, url, skip=skipped.__contains__)
        # Apart, since the run's own folder may be a link to a larger disk.
        found |= files_to_offer(self.local, url, name, skipped.__contains__)
        for key, (left, before) in self._thrown_away.items():
            if found.get(key) == left:
                del found[key]
                found |= {key: before} if before else {}
        return found

    def _choose_target(self, key: str) -> str:
        """The file's key at the destination. If someone else's file has that key, ours gets another."""
        remote = self.remote
        assert remote
        plain = remote_key(remote, key)
        if key in self._fixed_names:
            return plain
        if key in self.there and key not in self._other_history:
            target = self.there[key].sent_as or plain
            if target == plain or target.startswith(f"{self.run_name}/"):  # else a fork's source keeps it
                return target
        folders = (
            f"{self.run_name}/files{f'-{number}' if number > 1 else ''}/" for number in itertools.count(1)
        )
        target = next(each + plain for each in itertools.chain([""], folders) if self._is_free(each + plain))
        self._other_history.discard(key)
        if target != plain:
            warn_once(
                f"{remote.url}/{plain} is another file and stays as it is: this run's is sent as {target}"
            )
        return target

    def _is_free(self, key: str) -> bool:
        remote = self.remote
        assert remote
        if isinstance(remote, FolderStore):
            return not (os.path.lexists(remote.root / key) or remote.is_behind_link(key, self.run_name))
        return not remote.stat(key)

    def _send_one(self, key: str, entry: Entry) -> StoreError | None:
        assert self.remote
        path, target = self._frozen_copies.get((key, entry), self.local.root / key), self.there[key].sent_as
        is_in_doubt = self._frozen is not None or key in self._thrown_away
        if is_in_doubt and (key, entry) not in self._frozen_copies and self.local.stat(key) != entry:
            return None
        try:
            with tempfile.TemporaryDirectory() as folder:
                if not _is_bulk(key, entry.size):  # it may grow while it travels
                    path = Path(shutil.copyfile(path, Path(folder, "snapshot")))
                if not (key in self._left_unsent and holds(self.remote, target, path)):
                    self.remote.put(path, target)
        except (StoreError, OSError) as error:
            if not self.local.stat(key):  # the script has deleted it since
                return None
            self._failed.add(key)
            return error if isinstance(error, StoreError) else StoreError(f"cannot read {path} ({error})")
        with self._lock:
            self._left_unsent.discard(key)
            self.here[key] = Written(self.run_id, entry.size, version=_version(entry))
        return None

    def _fetch(self, key: str, is_local_newest: bool) -> None:
        path, own = self.local.root / key, self.here.get(key)
        now, before = self.local.stat(key), self._before_job.get(key)
        if path.is_symlink() or self.local.is_behind_link(key, self.run_name):
            return
        is_as_sent = bool(own and before and own.is_certain and own.version == _version(before))
        if not now:
            self._download(key)
        elif own and is_local_newest and not (is_as_sent and _has_rows(key)):
            return  # this disk has the latest
        elif before and not (own and own.is_certain):
            # Someone else's file is in its place. If the script appends to that, both are kept.
            if _has_rows(key) and not holds(*self._source_of(key), path):
                self._other_history.add(key)
        elif own and before and _has_rows(key) and not is_as_sent and self._was_edited(key, own):
            self._other_history.add(key)
        elif _has_rows(key) or not now.size or (is_as_sent and now == before):
            known_size = before.size if before else own.size if own else 0
            self._download(key, new_rows=path.read_bytes()[known_size:] if now != before else b"")

    def _was_edited(self, key: str, own: Written) -> bool:
        """A job only appends to such a file, so what it had sent of it is still at its start."""
        size = int(own.version.partition("-")[0] or 0)
        with suppress(StoreError), downloaded(*self._source_of(key)) as fetched:
            return fetched.read_bytes()[:size] != (self.local.root / key).read_bytes()[:size]
        return False

    def _fetch_picture(self, key: str) -> None:
        if self._is_closed or self.local.is_behind_link(key, self.run_name):
            return
        path = self.local.root / key
        with suppress(StoreError, OSError), downloaded(*self._source_of(key)) as fetched, self._lock:
            if self._is_closed:
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:  # never over one that the script has drawn meanwhile
                file.write(fetched.read_bytes())
            self._note_fetched(key)

    def _source_of(self, key: str) -> tuple[Store, str]:
        assert self.remote
        return self.remote, self.there[key].sent_as or remote_key(self.remote, key)

    def _download(self, key: str, new_rows: bytes = b"") -> None:
        """`new_rows` is what this job has written to the file already."""
        path, (remote, source) = self.local.root / key, self._source_of(key)
        try:
            if path.exists():
                with downloaded(remote, source) as fetched:
                    new_rows = _without_header(new_rows, fetched)
                    shutil.copyfile(fetched, path)  # in place, since the script may have the file open
                with path.open("ab") as file:
                    file.write(new_rows)
            else:
                remote.get(source, path)
        except StoreError:
            if remote.stat(source):
                raise
            return  # a kill came between its listing and its upload
        if not new_rows:
            self._note_fetched(key)

    def _note_fetched(self, key: str) -> None:
        if entry := self.local.stat(key):
            with self._lock:
                self._before_job[key] = entry
                self._left_unsent.discard(key)
                self.here[key] = replace(
                    self.there[key], size=entry.size, sent_as="", version=_version(entry)
                )


def _watch_writes(root: Path) -> set[str]:
    """A set that gains each path under `root` that this process has open, or opens for writing from now on."""
    opened = {os.path.realpath(link) for link in glob.glob("/proc/self/fd/*")}

    def note(event: str, args: tuple[Any, ...]) -> None:
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(args[0], int)
        if is_write or event == "os.rename":
            path = os.path.realpath(os.fsdecode(args[0 if is_write else 1]))
            if path.startswith(str(root)):
                opened.add(path)

    sys.addaudithook(note)
    return opened


def _version(entry: Entry) -> str:
    return f"{entry.size}-{entry.stamp}"


def _has_rows(key: str) -> bool:
    return key.lower().endswith(ROW_SUFFIXES)


def _is_media(key: str) -> bool:
    return (mimetypes.guess_type(key)[0] or "").startswith(("image", "audio", "video"))


def _is_bulk(key: str, size: float) -> bool:
    return size > SMALL_FILE_BYTES and (_is_media(key) or key.lower().endswith(BULK_SUFFIXES))


def _without_header(rows: bytes, earlier: Path) -> bytes:
    """A script that finds no file writes its header again."""
    with earlier.open("rb") as file:
        return b"" if file.read(len(rows)) == rows else rows
