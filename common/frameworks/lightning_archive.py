"""logs.zip: a Lightning run's logs and checkpoints as one file in a store."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path

from common import files
from common.errors import StoreError
from common.storage import archives, inputs, open_store

NAME = "logs.zip"
LATEST = "latest"  # a file in the archive that names the newest checkpoint
CHECKPOINTS, EARLIER = "checkpoints", "earlier"


class LogArchive:
    def __init__(self, location: str | Path) -> None:
        self.location = location
        open_store(location)  # a malformed URL fails now; the client is not kept, since ranks may be spawned
        self.is_behind = False
        self.fetched: Path | None = None
        self._earlier: dict[str, Path] = {}

    def fetch_latest(self) -> str | None:
        """Unpack the archive in the cache. An unreachable store is an error, never a fresh start."""
        store = open_store(self.location)
        store.list(".probe")  # unlike `stat`, this fails on a bucket that does not exist
        if not (entry := store.stat(NAME)):
            return None

        def unpack(folder: Path) -> None:
            store.get(NAME, folder / NAME)
            archives.unpack(folder / NAME, folder)
            (folder / NAME).unlink()

        folder = inputs.cached((os.path.abspath(store.url), entry), unpack)
        named = (folder / LATEST).read_text(encoding="utf-8") if (folder / LATEST).is_file() else ""
        self.fetched = (folder / CHECKPOINTS / named).resolve()
        if not (self.fetched.is_file() and folder.resolve() in self.fetched.parents):
            raise StoreError(f"{store.url}/{NAME} names no checkpoint: unpack it and give one as ckpt_path.")
        return str(self.fetched)

    def keep(self, checkpoints: Path, logs: Path | None, epoch: int, with_checkpoints: bool) -> None:
        """The next archive replaces the one that these checkpoints came from, so it takes its logs along."""
        old = checkpoints.parent
        is_log_folder = any((old / name).is_file() for name in (LATEST, "hparams.yaml"))
        for path in files.visible_files(old) if is_log_folder and old != logs else ():
            name = path.relative_to(old)
            if name.parts[0] not in (LATEST, NAME) and (with_checkpoints or checkpoints not in path.parents):
                prefix = "" if name.parts[0] == EARLIER else f"{EARLIER}/before-epoch-{epoch}/"
                self._earlier[prefix + name.as_posix()] = path

    def deliver(self, logs: Path | None, checkpoints: Path, latest: Path) -> None:
        """Replace the archive. A store shows the new file only once it is whole."""
        self.is_behind = True
        if not latest.is_file():
            raise StoreError(f"{latest} has gone")
        members = {
            path.relative_to(logs).as_posix(): path
            for path in (files.visible_files(logs) if logs else ())
            if logs and path.suffix != ".ckpt" and path.name not in (NAME, LATEST)
        }
        for path in checkpoints.rglob("*.ckpt"):
            members[f"{CHECKPOINTS}/{path.relative_to(checkpoints).as_posix()}"] = path
        with files.scratch_folder() as scratch:
            try:
                with zipfile.ZipFile(scratch / NAME, "w", strict_timestamps=False) as archive:
                    for name, path in sorted({**self._earlier, **members}.items()):
                        archive.write(
                            path, name, zipfile.ZIP_STORED if path.suffix == ".ckpt" else zipfile.ZIP_DEFLATED
                        )
                    archive.writestr(LATEST, latest.relative_to(checkpoints).as_posix())
            except OSError as error:
                raise StoreError(f"cannot pack it in {scratch} ({error})") from None
            open_store(self.location).put(scratch / NAME, NAME)
        self.is_behind = False
