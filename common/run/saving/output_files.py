"""Upload the script's own files. A file is the run's if it has changed in the output folder since the job began."""

from __future__ import annotations

import glob
import itertools
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from common import platforms
from common.checkpoint import owned
from common.checkpoint.manifest import MANIFEST
from common.checkpoint.newest import FoundRun
from common.checkpoint.owned import Written, WrittenFiles
from common.checkpoint.record import Record
from common.checkpoint.results import result_keys
from common.errors import StoreError
from common.run.machine import process
from common.settings import WEIGHT_SUFFIXES
from common.storage import Entry, FolderStore, Store
from common.storage.threads import in_parallel
from common.uploader import files_to_offer, holds, remote_key, warn_once


class OutputFiles:
    """`here` and `there` list the run's files in the output folder and at the destination."""

    def __init__(self, local: FolderStore, remote: Store | None, run_name: str, list_key: str) -> None:
        self.local, self.remote, self.run_name, self.list_key = local, remote, run_name, list_key
        self.run_id = ""
        self.here: WrittenFiles = {}
        self.there: WrittenFiles = {}
        self.of_earlier_runs: WrittenFiles = {}  # at the destination, from this script's earlier folds or stages
        self.results: Collection[str] = ()  # these are published from the checkpoint instead
        self.other_history: set[str] = set()  # the local file is someone else's, so it must not replace ours
        self.bytes_to_send = 0
        self.fixed_names: Collection[str] = ()  # these were found free at the start
        self._stored_lists = {"here": owned.encode_list({}), "there": owned.encode_list({})}
        self._left_unsent: set[str] = set()  # by the last job on this disk
        self._lock = threading.RLock()
        self.before_job = {key: each for key, each in self._scan().items() if not self._is_just_written(key)}

    def begin_run(self, own: FoundRun, source: FoundRun | None, record: Record) -> None:
        """Read the lists of the run. A fork goes on with its source's files outside the source's folder."""
        self.run_id = record.identity.run_id
        self.results = result_keys(self.run_name, record)
        self.fixed_names = owned.published_keys(self.run_name, record)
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
            source_id = source.newest.record.identity.run_id
            for place in source.places:
                listed = {own.places[-1].store.url: self.there, self.local.url: self.here}
                for key, each in owned.written_in(place).items() if place.store.url in listed else ():
                    if each.run_id == source_id and not key.startswith(f"{source.name}/"):
                        listed[place.store.url][key] = replace(each, run_id=self.run_id)
        if not source or source.is_newest_local:
            self._left_unsent = {
                key for key, each in self.here.items() if each.is_certain and each.run_id == self.run_id
            }

    def note_changes(self) -> dict[str, Entry]:
        """Record on this disk which files are the run's. Returns those that the destination still needs."""
        with self._lock:
            found, unsent = self._scan(), {}
            for key, entry in found.items():
                earlier = self.here.get(key, Written())
                if self.before_job.get(key) != entry:
                    self.here[key] = Written(self.run_id, entry.size, version=earlier.version)
                elif key not in self._left_unsent:
                    continue
                if earlier.version != version_of(entry) or key not in self.there:
                    unsent[key] = entry
            # A file that has gone is forgotten, or a user's new file of its name would count as the run's.
            self.here = {key: each for key, each in self.here.items() if key in found}
            self._store_local_list()
            return unsent

    def note_fetched(self, key: str) -> None:
        """The local file is now the same as the destination's."""
        if entry := self.local.stat(key):
            with self._lock:
                self.before_job[key] = entry
                self._left_unsent.discard(key)
                self.here[key] = replace(
                    self.there[key], size=entry.size, sent_as="", version=version_of(entry)
                )

    def send(self, prefix: str = "") -> None:
        """Upload what has changed. A file that fails does not hold up the others; its error comes last."""
        assert self.remote
        unsent = {key: entry for key, entry in self.note_changes().items() if key.startswith(prefix)}
        self.bytes_to_send = sum(entry.size for entry in unsent.values())
        for key, target in zip(unsent, in_parallel(self._choose_target, unsent)):
            size = self.there[key].size if key in self.there else unsent[key].size
            self.there[key] = Written(self.run_id, size, target, self._version_there(key))
        self.store_list("there", self.remote, self.there)  # first, so that no file of ours is ever unlisted
        errors = in_parallel(lambda key: self._send_one(key, unsent[key]), unsent)
        with self._lock:
            self._store_local_list()
        if error := next(filter(None, errors), None):
            raise error

    def store_list(self, side: str, store: Store, listed: WrittenFiles) -> None:
        content = owned.encode_list(listed)
        if content != self._stored_lists[side]:
            store.write(self.list_key, content)
            self._stored_lists[side] = content

    def spare_keys(self, key: str) -> Iterator[str]:
        """Where a file goes if another has its place."""
        for number in itertools.count(1):
            yield f"{self.run_name}/files{f'-{number}' if number > 1 else ''}/{key}"

    def is_free_there(self, key: str) -> bool:
        remote = self.remote
        assert remote
        if isinstance(remote, FolderStore):
            return not (os.path.lexists(remote.root / key) or remote.is_behind_link(key, self.run_name))
        return not remote.stat(key)

    def _version_there(self, key: str) -> str:
        """What shows later that nobody has changed the file. Training replaces its files in any case."""
        return ""

    def _store_local_list(self) -> None:
        with suppress(StoreError):  # a save reports a full disk, and the destination should get the files
            self.store_list("here", self.local, self.here)

    def _is_just_written(self, key: str) -> bool:
        """A script may write before it opens its Run. In a notebook, that time is the user's."""
        with suppress(OSError):
            changed_at = (self.local.root / key).stat().st_mtime_ns
            return process.is_script() and process.job_began_ns <= changed_at <= time.time_ns()
        return False

    def _scan(self) -> dict[str, Entry]:
        """All but checkpoints, results and other runs' files."""
        root, name = self.local.root, self.run_name
        folders = glob.glob(f"{glob.escape(str(root))}/*/checkpoints")
        runs = {Path(each).parent.name for each in folders if any(Path(each).glob(f"*/{MANIFEST}"))}
        runs |= {path.name[1 : -len(".lock")] for path in root.glob(".*.lock")}
        skipped = {run + suffix for run in runs - {name} for suffix in ("", *WEIGHT_SUFFIXES)}
        skipped |= {name, f"{name}/checkpoints", *self.results}
        url = (self.remote or self.local).url
        skipped |= {f"{name}/shards/{path.name}" for path in root.glob(f"{glob.escape(name)}/shards/0*-0*")}
        found = files_to_offer(self.local, url, skip=skipped.__contains__)
        # Apart, since the run's own folder may be a link to a larger disk.
        return found | files_to_offer(self.local, url, name, skipped.__contains__)

    def _choose_target(self, key: str) -> str:
        """The file's key at the destination. If someone else's file has that key, ours gets another."""
        remote = self.remote
        assert remote
        plain = remote_key(remote, key)
        if key in self.fixed_names:
            return plain
        if (listed := self.there.get(key) or self.of_earlier_runs.get(key)) and key not in self.other_history:
            target = listed.sent_as or plain
            if target == plain or target.startswith(f"{self.run_name}/"):  # else a fork's source keeps it
                return target
        target = next(filter(self.is_free_there, itertools.chain([plain], self.spare_keys(plain))))
        self.other_history.discard(key)
        if target != plain:
            warn_once(
                f"{remote.url}/{plain} is another file and stays as it is: this run's is sent as {target}"
            )
        return target

    def _send_one(self, key: str, entry: Entry) -> StoreError | None:
        assert self.remote
        path, target = self.local.root / key, self.there[key].sent_as
        try:
            with tempfile.TemporaryDirectory(dir=platforms.large_disk() or None) as folder:
                # It may grow while it travels, but a full disk has no room for a copy.
                with suppress(OSError):
                    path = Path(shutil.copyfile(path, Path(folder, "snapshot")))
                if not (key in self._left_unsent and holds(self.remote, target, path)):
                    self.remote.put(path, target)
        except (StoreError, OSError) as error:
            if not self.local.stat(key):  # the script has deleted it since
                return None
            return error if isinstance(error, StoreError) else StoreError(f"cannot read {path} ({error})")
        with self._lock:
            self._left_unsent.discard(key)
            self.here[key] = Written(self.run_id, entry.size, version=version_of(entry))
        return None


def version_of(entry: Entry) -> str:
    return f"{entry.size}-{entry.stamp}"
