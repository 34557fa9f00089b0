"""The loggers' files, and logs.zip, which holds them together with the top checkpoints."""

from __future__ import annotations

import csv
import os
import shutil
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError
from common.storage import Store, archives, inputs
from common.uploader import warn_once

NAME = "logs.zip"
PREVIOUS = "logs.previous.zip"  # earlier releases kept one, in case logs.zip got damaged
LATEST, RUN = "latest", "run"  # files in the archive, which name the newest checkpoint and the run
CHECKPOINTS, EARLIER = "checkpoints", "earlier"


class LoggerFiles:
    """A file is the run's if it has changed in a logger's folder. `skipped` folders hold the run itself."""

    def __init__(self, loggers: list[Any], skipped: Collection[Path]) -> None:
        self.loggers, self.skipped = loggers, skipped
        # Not `trainer.log_dir`: with no logger, that is the working directory, data and all.
        self.folders = list(dict.fromkeys(Path(each.log_dir).resolve() for each in loggers if each.log_dir))
        self._before = {path: time for each in self.folders for path, time in self._scan(each).items()}

    def copy_to(self, target: Path) -> list[int]:
        """Each logger's folder gets a number there. Returns how many rows each table has."""
        for logger in self.loggers:
            logger.save()
            if logger.log_dir and hasattr(logger.experiment, "flush"):
                logger.experiment.flush()
        for number, folder in enumerate(self.folders):
            for path, time in self._scan(folder).items():
                copy = target / str(number) / path.relative_to(folder)
                if time != self._before.get(path) and not (copy.exists() and copy.stat().st_mtime_ns == time):
                    with suppress(FileNotFoundError), files.replacing(copy, is_durable=False) as temporary:
                        shutil.copy2(path, temporary)
        return [len(_rows_of(Path(table.metrics_file_path))) for table in self._tables()]

    def bring_back(self, source: Path, counts: list[int]) -> None:
        """A table goes on after the rows that it had at the checkpoint. No other file is replaced."""
        tables = {Path(each.metrics_file_path).resolve(): each for each in self._tables()}
        for number, folder in enumerate(self.folders):
            for copy in self._scan(source / str(number)):
                path = folder / copy.relative_to(source / str(number))
                if path in tables or not os.path.lexists(path):
                    with files.replacing(path, is_durable=False) as temporary:
                        shutil.copy2(copy, temporary)
                    self._before.pop(path, None)
        for (path, table), count in zip(tables.items(), counts):
            rows = _rows_of(path)[:count]
            path.unlink(missing_ok=True)
            if rows:
                table.metrics_keys = rows[0]
                with path.open("w", newline="") as file:
                    csv.writer(file).writerows(rows)

    def _tables(self) -> list[Any]:
        """The writers of CSVLoggers."""
        writers = [logger.experiment for logger in self.loggers if logger.log_dir]
        return [each for each in writers if hasattr(each, "metrics_keys")]

    def _scan(self, folder: Path) -> dict[Path, int]:
        """When each file last changed. No link is followed."""
        times = {}
        for parent, folders, names in os.walk(folder):
            folders[:] = [
                each for each in folders if each[0] != "." and Path(parent, each) not in self.skipped
            ]
            for path in (Path(parent, name) for name in names if name not in (NAME, PREVIOUS, LATEST, RUN)):
                if not (path.name.startswith(".") or path.suffix == ".ckpt" or path.is_symlink()):
                    with suppress(FileNotFoundError):
                        times[path] = path.stat().st_mtime_ns
        return times


class Delivered:
    """The logs.zip in a store, unpacked. An unreachable store is an error, never a fresh start."""

    def __init__(self, store: Store, run_name: str) -> None:
        store.list(".probe")  # unlike `stat`, this fails on a bucket that does not exist
        self.store = store
        self.folder: Path | None = None
        self.damage: UserError | None = None
        try:
            self.folder = self._unpacked(NAME)
        except UserError as error:
            self.damage, self.folder = error, self._unpacked(PREVIOUS)
            if not (self.folder or store.list(f"{run_name}/checkpoints")):
                raise UserError(f"{error} If it is your own file, choose another path_final_save.") from None
            warn_once(f"{store.url}/{NAME} is damaged, so the run goes on without it: {error}")
        self.run = _text_of(self.folder / RUN) if self.folder else ""
        self.newest = _newest_in(self.folder) if self.folder else None

    def ends_with(self, name: str) -> bool:
        return bool(self.newest and self.newest.name == name)

    def holds(self, checkpoint: Path | None) -> bool:
        paths = self.folder.rglob("*.ckpt") if self.folder and checkpoint else ()
        return any(checkpoint and is_same(path, checkpoint) for path in paths)

    def to_keep(self, epoch: int, taken: Collection[str], has_own_logs: bool) -> dict[str, Path]:
        """What a new archive would lose, by a name under earlier/. The `taken` checkpoints are the run's."""
        if not (folder := self.folder):
            return {}
        members = {path.relative_to(folder).as_posix(): path for path in files.visible_files(folder)}
        kept = {name: members.pop(name) for name in list(members) if name.startswith(f"{EARLIER}/")}
        prefix = f"{EARLIER}/before-epoch-{epoch}/"
        while any(name.startswith(prefix) for name in kept):  # an earlier job began there too
            prefix += "again/"
        for name, path in members.items():
            is_checkpoint = name.startswith(f"{CHECKPOINTS}/") and name.endswith(".ckpt")
            if not (name in (LATEST, RUN, *taken) or (has_own_logs and not is_checkpoint)):
                kept[prefix + name] = path
        return kept

    def _unpacked(self, name: str) -> Path | None:
        def unpack(folder: Path) -> None:
            store.get(name, folder / name)
            archives.unpack(folder / name, folder)
            (folder / name).unlink()

        store = self.store
        if not (entry := store.stat(name)):
            return None
        folder = inputs.cached((os.path.abspath(store.url), name, entry), unpack).resolve()
        # An archive that was cut short may still open, since each checkpoint in it is a zip file too.
        if not (_newest_in(folder).is_file() and folder in _newest_in(folder).parents):
            raise UserError(f"{store.url}/{name} names no checkpoint: unpack it and give one as ckpt_path.")
        return folder


def pack(path: Path, members: Mapping[str, Path], latest: str, run: str) -> None:
    with (
        files.replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", strict_timestamps=False) as archive,
    ):
        for name, member in sorted(members.items()):
            archive.write(
                member, name, zipfile.ZIP_STORED if member.suffix == ".ckpt" else zipfile.ZIP_DEFLATED
            )
        archive.writestr(LATEST, latest)
        archive.writestr(RUN, run)


def is_same(one: Path, other: Path) -> bool:
    if one.stat().st_size != other.stat().st_size:
        return False
    return one.samefile(other) or files.digest(one) == files.digest(other)


def _rows_of(table: Path) -> list[list[str]]:
    with suppress(FileNotFoundError), table.open(newline="") as file:
        return list(csv.reader(file))
    return []


def _newest_in(folder: Path) -> Path:
    return (folder / CHECKPOINTS / _text_of(folder / LATEST)).resolve()


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
