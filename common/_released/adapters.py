"""Released classes and functions whose jobs are now split, built from today's parts."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from common import files
from common.checkpoint.delete import delete_old_checkpoints
from common.checkpoint.manager import write_checkpoint
from common.checkpoint.manifest import DamagedError, Manifest
from common.checkpoint.publish import Publisher
from common.checkpoint.record import Record
from common.checkpoint.results import RESULT, WantedFile, wanted_checkpoints
from common.checkpoint.stored import StoredRun
from common.run.output_files import OutputFiles
from common.storage import FolderStore, Store
from common.uploader import BackgroundUpload


def commit(folder: Path, write: Callable[[Path], None], record: Record) -> Manifest:
    return write_checkpoint(FolderStore(folder.parent), folder.name, write, record, guard=lambda: None)


class Shelf(StoredRun):
    """A StoredRun whose manifests always have their history, and which can also download and delete."""

    def scan(self) -> Shelf:
        super().scan()
        return self

    def manifest(self, name: str) -> Manifest:
        return self.with_history(super().manifest(name))

    def fetch(self, name: str, folder: Path, only: str = "") -> Manifest:
        manifest = self.complete(name)
        for file in [only] if only else manifest.files:
            self.store.get(self.key(name, file), folder / file)
            if files.digest(folder / file) != manifest.files[file]["sha256"]:
                raise DamagedError(f"{file} fails its checksum")
        return manifest

    def prune(self, record: Record, spare: Collection[str] = ()) -> None:
        if usable := self.scan().usable(record):
            keep = wanted_checkpoints(usable, record.settings["keep_last"]) | set(spare)
            delete_old_checkpoints(self, self.store, usable[0], keep)


class Uploader:
    """Uploads a folder together with one run's checkpoints."""

    def __init__(self, local: FolderStore, remote: Store, run_name: str) -> None:
        self.local, self.remote, self.run_name = local, remote, run_name
        self._outputs = OutputFiles(local, remote, run_name)
        self._there = Shelf(remote, run_name)
        self._publisher = Publisher(self._there, lambda: None, self._verified)
        self._request: tuple[Record | None, Collection[str]] = None, ()
        self._background = BackgroundUpload(lambda: self.sync(self._request[0]), local.url, remote.url)

    def request(self, record: Record | None, spare: Collection[str] = ()) -> None:
        self._request = record, spare
        self._background.request()

    def wait(self, patience: float, is_late: Callable[[], bool]) -> None:
        self._background.wait(patience, is_late)

    def close(self) -> None:
        self._background.close()

    def sync(self, record: Record | None) -> None:
        if record:
            ready = StoredRun(self.local, self.run_name).scan().usable(record)
            wanted = wanted_checkpoints(
                ready + self._there.scan().usable(record), record.settings["keep_last"]
            )
            for manifest in (each for each in ready if each.name in wanted):
                if self._publisher.put_data(manifest, should_stop=lambda: False):
                    self._publisher.put_manifest(manifest)
        for last in ([f"{self.run_name}/{RESULT}"], []):  # the result says that the rest is there
            self._outputs.results = last
            self._outputs.send()
        if record:
            self._there.prune(record, self._request[1])

    def _verified(self, wanted: WantedFile, may_download: bool) -> Path | None:
        key = self._there.key(wanted.checkpoint, wanted.file)
        is_good = self.local.stat(key) and self.local.digest(key) == wanted.facts["sha256"]
        return self.local.root / key if is_good else None
