"""A store in a local or mounted folder."""

from __future__ import annotations

import io
import os
import secrets
import shutil
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from common import files
from common.errors import StoreError
from common.storage.base import Entry, Store, check_size

ABSENT = (FileNotFoundError, NotADirectoryError)
WRITE_TRIES = 3

Skip = Callable[[str, "os.DirEntry[str]"], bool]

# A call on a mount has no timeout, so the watchdog looks here. By thread: when its call began, and its bytes.
_open_calls: dict[int, tuple[float, int]] = {}


def seconds_overdue(bytes_a_second: float) -> float:
    """How long a folder has left a call unanswered, beyond the time that a copy takes at this speed."""
    calls = list(_open_calls.values())
    if not calls:
        return 0.0
    began, sizes = zip(*calls)
    return float(time.monotonic() - min(began) - max(sizes) / bytes_a_second)


def _partial_prefix(path: Path) -> str:
    return f".{files.digest(os.fsencode(path.name))[:16]}"


def _entry(found: os.stat_result) -> Entry | None:
    is_file = stat.S_ISREG(found.st_mode)
    return Entry(found.st_size, f"{found.st_mtime_ns}-{found.st_ino}", found.st_mtime) if is_file else None


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def list(self, folder: str = "", skip: Skip | None = None) -> dict[str, Entry]:
        """A link to a folder is not followed, unless it is `folder` itself or lies above it.

        `skip` leaves out a file, or a folder with all that is in it.
        """
        with self._failing_to("list", folder):
            return dict(self._walk(folder, skip))

    def stat(self, key: str) -> Entry | None:
        with self._failing_to("read", key), suppress(*ABSENT):
            return _entry(os.stat(os.path.join(self.root, key)))
        return None

    def inside(self, folder: str) -> Store:
        return FolderStore(self.root / folder)

    def is_behind_link(self, key: str, folder: str = "") -> bool:
        """Whether the way to a key leads through a link. Only `folder` may be one."""
        return any(
            (self.root / parent).is_symlink()
            for parent in list(Path(key).parents)[:-1]
            if str(parent) != folder
        )

    def digest(self, key: str) -> str:
        with self._failing_to("read", key, self._size(key)):
            return files.digest(self.root / key)

    def read(self, key: str) -> bytes:
        with self._failing_to("read", key):
            return (self.root / key).read_bytes()

    def get(self, key: str, target: Path) -> None:
        with self._failing_to("copy", key, self._size(key)):
            files.copy(self.root / key, target)

    def link(self, source: Path, key: str) -> None:
        """Make a key stand for a file that stays where it is."""
        with self._failing_to("write", key):
            (self.root / key).parent.mkdir(parents=True, exist_ok=True)
            (self.root / key).unlink(missing_ok=True)
            (self.root / key).symlink_to(source.absolute())

    def write(self, key: str, content: bytes) -> None:
        with self._failing_to("write", key):
            self._replace(key, io.BytesIO(content))

    def put(self, source: Path, key: str) -> None:
        with self._failing_to("write", key):
            size = source.stat().st_size
        with self._failing_to("write", key, size), source.open("rb") as file:
            self._replace(key, file)

    def delete(self, key: str) -> None:
        self.before_change()
        with self._failing_to("delete", key), suppress(*ABSENT):
            (self.root / key).unlink()
        with suppress(OSError):  # as in a bucket, a folder disappears with its last file
            for parent in list(Path(key).parents)[:-1]:
                (self.root / parent).rmdir()

    def clear_partials(self, keys: Iterable[str]) -> None:
        prefixes: dict[Path, set[str]] = defaultdict(set)
        for path in (self.root / key for key in keys):
            prefixes[path.parent].add(_partial_prefix(path))
        for folder, wanted in prefixes.items():
            with suppress(OSError):
                for partial in folder.glob(f".*-*{files.PARTIAL}"):
                    if partial.name.partition("-")[0] in wanted:
                        partial.unlink()

    @contextmanager
    def new_folder(self, key: str) -> Iterator[Path]:
        """An empty folder to write files into. If that fails, the folder is removed again."""
        folder = self.root / key
        try:
            folder.mkdir(parents=True)
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def flush(self, key: str) -> None:
        """Force a folder that other code has filled onto the disk."""
        folder = self.root / key
        for path in (*folder.rglob("*"), folder, folder.parent):
            files.fsync(path)

    def _walk(self, folder: str, skip: Skip | None) -> Iterator[tuple[str, Entry]]:
        try:
            children = sorted(os.scandir(os.path.join(self.root, folder)), key=lambda child: child.name)
        except ABSENT:  # other errors count: an unreadable folder is not an empty one
            return
        for child in children:
            _open_calls[threading.get_ident()] = time.monotonic(), 0  # a long listing is not overdue
            key = f"{folder}/{child.name}" if folder else child.name
            if skip and skip(key, child):
                continue
            if child.is_dir(follow_symlinks=False):
                yield from self._walk(key, skip)
                continue
            try:
                entry = _entry(child.stat())
            except OSError as error:
                if isinstance(error, ABSENT) or child.is_symlink():
                    continue
                raise
            if entry:
                yield key, entry

    def _replace(self, key: str, source: IO[bytes]) -> None:
        for tries_left in reversed(range(WRITE_TRIES)):
            try:
                source.seek(0)
                return self._write_and_rename(self.root / key, source)
            except FileNotFoundError:  # another job has just removed the folder or the temporary file
                if not tries_left:
                    raise

    def _write_and_rename(self, path: Path, source: IO[bytes]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f"{_partial_prefix(path)}-{secrets.token_hex(4)}{files.PARTIAL}")
        try:
            with temporary.open("wb") as file:
                shutil.copyfileobj(source, file, files.MB)
            files.fsync(temporary)
            check_size(temporary.stat().st_size, source.tell())
            self.before_change()
            os.replace(temporary, path)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise
        files.fsync(path.parent)

    def _size(self, key: str) -> int:
        return entry.size if (entry := self.stat(key)) else 0

    @contextmanager
    def _failing_to(self, verb: str, key: str, size: int = 0) -> Iterator[None]:
        thread = threading.get_ident()
        outer = _open_calls.get(thread)
        _open_calls[thread] = time.monotonic(), size
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {verb} {self.root / key} ({error.strerror or error})") from None
        finally:
            if outer:  # a guard has asked the folder, in the middle of a write
                _open_calls[thread] = time.monotonic(), outer[1]
            else:
                del _open_calls[thread]
