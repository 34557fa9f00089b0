"""logs.zip: a Lightning run's logs and checkpoints as one file in a store."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from common import files
from common.errors import JobError, ReplacedError, StoreError, UserError
from common.report import log
from common.storage import Entry, Store, archives, downloaded, inputs, open_store
from common.uploader import BackgroundUpload

NAME = "logs.zip"
PREVIOUS = "logs.previous.zip"  # in case logs.zip gets damaged
LATEST, RUN = "latest", "run"  # files in the archive, which name the newest checkpoint and the run
CHECKPOINTS, EARLIER = "checkpoints", "earlier"
ADVICE = "give this run another path_final_save, or move that file away"


class LogArchive:
    def __init__(self, location: str | Path) -> None:
        self.location = location
        open_store(location)  # a malformed URL fails now; the client is not kept, since ranks may be spawned
        self.continued: Path | None = None  # the delivered archive that this run replaces, unpacked
        self.is_behind = False  # the store needs another archive, even with no new checkpoint
        self._entry: Entry | None = None  # logs.zip, as it was when this run last read or wrote it
        self._is_damaged = False
        self._earlier: dict[str, Path] = {}
        self._sender: Sender | None = None

    def fetch_latest(self) -> str | None:
        """Unpack the archive in the cache. An unreachable store is an error, never a fresh start."""
        folder = self._fetch()
        return str(_newest_in(folder)) if folder else None

    def claim(self, run: str, resumed: Path | None) -> None:
        """Refuse to go on, unless the destination is free or holds the run that is being continued."""
        store = open_store(self.location)
        try:
            folder = self._fetch()
        except UserError as error:
            raise UserError(f"{store.url}/{NAME} is not this run's archive: {ADVICE}. ({error})") from None
        if not folder and store.stat(PREVIOUS):
            raise UserError(f"{store.url}/{PREVIOUS} is from another run: {ADVICE}.")
        if folder and _text_of(folder / RUN) != run and not (resumed and _holds(folder, resumed)):
            raise UserError(
                f"{store.url}/{NAME} is from another run: to continue that one, give fit "
                f"ckpt_path=saver.fetch_latest(). Otherwise {ADVICE}."
            )
        self.continued = folder
        self.is_behind = self._is_damaged or not (folder and resumed and is_same(_newest_in(folder), resumed))

    def keep_earlier(self, epoch: int, taken: Collection[str]) -> None:
        """Take along what the continued archive holds, except for the checkpoints that have been `taken`."""
        if not (folder := self.continued):
            return
        left_out = {LATEST, RUN, *(f"{CHECKPOINTS}/{name}" for name in taken)}
        names = {path.relative_to(folder).as_posix(): path for path in files.visible_files(folder)}
        prefix = f"{EARLIER}/before-epoch-{epoch}/"
        while any(name.startswith(prefix) for name in names):  # an earlier job resumed from there too
            prefix += "again/"
        self._earlier = {
            name if name.startswith(f"{EARLIER}/") else prefix + name: path
            for name, path in names.items()
            if name not in left_out
        }

    def deliver(self, run: str, members: Mapping[str, Path], latest: str) -> None:
        """Pack an archive now, and send it in the background. A failure gives a warning."""
        if not self._sender:
            self._sender = Sender(open_store(self.location), run, self._entry, self._is_damaged)
        try:
            with zipfile.ZipFile(self._sender.packing, "w", strict_timestamps=False) as archive:
                for name, path in sorted({**self._earlier, **members}.items()):
                    method = zipfile.ZIP_STORED if path.suffix == ".ckpt" else zipfile.ZIP_DEFLATED
                    archive.write(path, name, method)
                archive.writestr(LATEST, latest)
                archive.writestr(RUN, run)
        except OSError as error:
            log.warning(f"cannot pack {NAME} in {self._sender.folder}, and it will be tried again: {error}")
            self.is_behind = True
        else:
            self._sender.send()
            self.is_behind = False

    def close(self) -> None:
        """Wait for the last archive, and raise StoreError if it did not arrive."""
        if sender := self._sender:
            self._sender = None
            sender.close()
            if self.is_behind:
                raise StoreError("it could not be packed")

    def _fetch(self) -> Path | None:
        store = open_store(self.location)
        store.list(".probe")  # unlike `stat`, this fails on a bucket that does not exist
        self._entry, was_damaged, self._is_damaged = store.stat(NAME), self._is_damaged, False
        if not self._entry:
            return None
        try:
            return _unpacked(store, NAME, self._entry)
        except UserError as error:
            if not (entry := store.stat(PREVIOUS)):
                raise
            if not was_damaged:
                log.warning(f"{store.url}/{NAME} is damaged, so the run goes on from {PREVIOUS}: {error}")
            self._is_damaged = True
            return _unpacked(store, PREVIOUS, entry)


class Sender:
    """Sends archives from a thread. One that is still waiting when the next is packed is never sent."""

    def __init__(self, store: Store, run: str, replaced: Entry | None, is_damaged: bool) -> None:
        self._store, self._run, self._replaced, self._is_damaged = store, run, replaced, is_damaged
        self._cleanup = ExitStack()
        self.folder = self._cleanup.enter_context(files.scratch_folder())
        # An archive moves through these, in this order.
        self.packing, self._waiting, self._sending, self._sent = (self.folder / str(n) for n in range(4))
        self._upload = BackgroundUpload(self._send_newest, str(self.folder), store.url)
        self._cleanup.callback(self._upload.close)
        self._error: JobError | None = None

    def send(self) -> None:
        self.packing.replace(self._waiting)
        self._upload.request()

    def close(self) -> None:
        with self._cleanup:
            self._upload.request()  # it ends the pause after a failure
            try:
                self._upload.wait(patience=0, is_late=lambda: False)
            except JobError as error:  # its advice is for a Run
                raise StoreError(str(self._error or error)) from None

    def _send_newest(self) -> None:
        with suppress(FileNotFoundError):
            self._waiting.replace(self._sending)
        if not self._sending.exists():
            return
        try:
            self._make_room()
            has_sent = self._sent.exists()
            if has_sent:
                self._keep_as_previous(self._sent)
            self._store.put(self._sending, NAME)
            self._replaced = self._store.stat(NAME)
            if not has_sent:
                self._keep_as_previous(self._sending)
        except JobError as error:
            self._error = error
            raise
        self._sending.replace(self._sent)

    def _keep_as_previous(self, sent: Path) -> None:
        """A bucket copies its logs.zip by itself, if that is still the file that was sent."""
        store = self._store
        if not (store.stat(NAME) == self._replaced and store.duplicate(NAME, PREVIOUS, sent.stat().st_size)):
            store.put(sent, PREVIOUS)

    def _make_room(self) -> None:
        """Make sure that nothing is lost when logs.zip is replaced."""
        store, entry = self._store, self._store.stat(NAME)
        if entry and self._is_damaged:  # nobody can tell whose it is
            with downloaded(store, NAME) as path:
                store.put(path, f"logs.damaged-{files.digest(path)[:8]}.zip")
        elif entry and entry != self._replaced:  # an upload of ours that seemed to fail, or another run's
            with suppress(UserError):
                if _text_of(_unpacked(store, NAME, entry) / RUN) == self._run:
                    return
            log.warning(problem := f"another run has put its own {NAME} in {store.url}, and that one stays")
            raise ReplacedError(problem)
        self._is_damaged = False


def is_same(one: Path, other: Path) -> bool:
    if one.stat().st_size != other.stat().st_size:
        return False
    return one.samefile(other) or files.digest(one) == files.digest(other)


def _holds(folder: Path, checkpoint: Path) -> bool:
    return any(is_same(path, checkpoint) for path in folder.rglob("*.ckpt"))


def _unpacked(store: Store, name: str, entry: Entry) -> Path:
    def unpack(folder: Path) -> None:
        store.get(name, folder / name)
        archives.unpack(folder / name, folder)
        (folder / name).unlink()

    folder = inputs.cached((os.path.abspath(store.url), name, entry), unpack).resolve()
    # An archive that was cut short may still open, since each checkpoint in it is a zip file too.
    if not (_newest_in(folder).is_file() and folder in _newest_in(folder).parents):
        raise UserError(f"{store.url}/{name} names no checkpoint: unpack it and give one as ckpt_path.")
    return folder


def _newest_in(folder: Path) -> Path:
    return (folder / CHECKPOINTS / _text_of(folder / LATEST)).resolve()


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
