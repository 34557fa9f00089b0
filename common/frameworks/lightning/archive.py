"""logs.zip: a Lightning run's logs and checkpoints as one file in a store."""

from __future__ import annotations

import os
import threading
import zipfile
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from common import files
from common.errors import StoreError, UserError
from common.report import log
from common.storage import Entry, Store, archives, inputs, open_store
from common.storage.threads import in_background

NAME = "logs.zip"
PREVIOUS = "logs.previous.zip"  # in case logs.zip gets damaged
LATEST = "latest"  # a file in the archive that names the newest checkpoint
CHECKPOINTS, EARLIER = "checkpoints", "earlier"


class NoCheckpointError(StoreError):
    """An archive that was cut short may still open, since each checkpoint in it is a zip file too."""


class LogArchive:
    def __init__(self, location: str | Path) -> None:
        self.location = location
        open_store(location)  # a malformed URL fails now; the client is not kept, since ranks may be spawned
        self.fetched: Path | None = None
        self._is_damaged = False
        self._earlier: dict[str, Path] = {}
        self._sender: Sender | None = None

    @property
    def is_behind(self) -> bool:
        """Whether the store needs another archive, even with no new checkpoint."""
        return bool(self._sender.error) if self._sender else self._is_damaged

    def fetch_latest(self) -> str | None:
        """Unpack the archive in the cache. An unreachable store is an error, never a fresh start."""
        store = open_store(self.location)
        store.list(".probe")  # unlike `stat`, this fails on a bucket that does not exist
        if not (entry := store.stat(NAME)):
            return None
        try:
            self.fetched = _newest_in(store, NAME, entry)
        except (UserError, NoCheckpointError) as error:
            if not (entry := store.stat(PREVIOUS)):
                raise
            log.warning(f"{store.url}/{NAME} is damaged, so the run goes on from {PREVIOUS}: {error}")
            self.fetched, self._is_damaged = _newest_in(store, PREVIOUS, entry), True
        return str(self.fetched)

    def keep(self, checkpoints: Path, logs: Path | None, epoch: int, with_checkpoints: bool) -> None:
        """The next archive replaces the one that these checkpoints came from, so it takes its logs along."""
        old = checkpoints.parent
        is_log_folder = any((old / name).is_file() for name in (LATEST, "hparams.yaml"))
        for path in files.visible_files(old) if is_log_folder and old != logs else ():
            name = path.relative_to(old)
            if name.parts[0] not in (LATEST, NAME, PREVIOUS) and (
                with_checkpoints or checkpoints not in path.parents
            ):
                prefix = "" if name.parts[0] == EARLIER else f"{EARLIER}/before-epoch-{epoch}/"
                self._earlier[prefix + name.as_posix()] = path

    def deliver(self, logs: Path | None, checkpoints: Path, latest: Path) -> None:
        """Pack an archive now, and send it in the background. A failure gives a warning."""
        sender = self._sender = self._sender or Sender(self.location)
        try:
            self._pack(sender.packing, logs, checkpoints, latest)
        except OSError as error:
            sender.fail(StoreError(f"cannot pack it in {sender.folder} ({error})"))
        else:
            sender.send()

    def close(self) -> None:
        """Wait for the last archive, and raise StoreError if it did not arrive."""
        if sender := self._sender:
            self._sender, self._is_damaged = None, False
            sender.close()

    def _pack(self, target: Path, logs: Path | None, checkpoints: Path, latest: Path) -> None:
        members = {
            path.relative_to(logs).as_posix(): path
            for path in (files.visible_files(logs) if logs else ())
            if logs and path.suffix != ".ckpt" and path.name not in (NAME, PREVIOUS, LATEST)
        }
        for path in (latest, *checkpoints.rglob("*.ckpt")):
            members[f"{CHECKPOINTS}/{path.relative_to(checkpoints).as_posix()}"] = path
        with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
            for name, path in sorted({**self._earlier, **members}.items()):
                archive.write(
                    path, name, zipfile.ZIP_STORED if path.suffix == ".ckpt" else zipfile.ZIP_DEFLATED
                )
            archive.writestr(LATEST, latest.relative_to(checkpoints).as_posix())


class Sender:
    """Sends archives from a thread. One that is still waiting when the next is packed is never sent."""

    def __init__(self, location: str | Path) -> None:
        self._store = open_store(location)
        self._cleanup = ExitStack()
        self.folder = self._cleanup.enter_context(files.scratch_folder())
        # An archive moves through these, in this order.
        self.packing, self._waiting, self._sending, self._sent = (self.folder / str(n) for n in range(4))
        self.error: StoreError | None = None
        self._lock = threading.Lock()
        self._work: Future[None] | None = None
        self._is_working = False

    def send(self) -> None:
        with self._lock:
            self.packing.replace(self._waiting)
            self.error = None
            if not self._is_working:
                self._is_working = True
                self._work = in_background(self._send_while_any_waits)

    def fail(self, error: StoreError) -> None:
        self.error = error
        log.warning(f"{NAME} was not delivered, and will be tried again: {error}")

    def close(self) -> None:
        with self._cleanup:
            if self._work:
                self._work.result()
        if self.error:
            raise self.error

    def _send_while_any_waits(self) -> None:
        while self._take_next():
            try:
                self._store.put(self._sending, NAME)
                # The first time it is the same archive, since the store's previous one may be another run's.
                self._store.put(self._sent if self._sent.exists() else self._sending, PREVIOUS)
                self._sending.replace(self._sent)
            except StoreError as error:
                if not self._waiting.exists():
                    self.fail(error)

    def _take_next(self) -> bool:
        with self._lock:
            self._is_working = self._waiting.exists()
            if self._is_working:
                self._waiting.replace(self._sending)
            return self._is_working


def _newest_in(store: Store, name: str, entry: Entry) -> Path:
    """Unpack an archive in the cache, and return its newest checkpoint."""

    def unpack(folder: Path) -> None:
        store.get(name, folder / name)
        archives.unpack(folder / name, folder)
        (folder / name).unlink()

    folder = inputs.cached((os.path.abspath(store.url), name, entry), unpack).resolve()
    named = (folder / LATEST).read_text(encoding="utf-8") if (folder / LATEST).is_file() else ""
    newest = (folder / CHECKPOINTS / named).resolve()
    if not (newest.is_file() and folder in newest.parents):
        raise NoCheckpointError(
            f"{store.url}/{name} names no checkpoint: unpack it and give one as ckpt_path."
        )
    return newest
