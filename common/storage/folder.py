"""A store in a local or mounted folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common import files
from common.errors import StoreError
from common.storage.base import Entry, check_size

ABSENT = (FileNotFoundError, NotADirectoryError)


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def list(self, folder: str = "") -> dict[str, Entry]:
        def fail_unless_absent(error: OSError) -> None:
            if not isinstance(error, ABSENT):
                raise error  # an unreadable folder is not an empty one

        entries = {}
        with self._failing_to("list", folder):
            for parent, _, names in os.walk(self.root / folder, onerror=fail_unless_absent):
                for name in names:
                    key = Path(parent, name).relative_to(self.root).as_posix()
                    if entry := self.stat(key):
                        entries[key] = entry
        return entries

    def stat(self, key: str) -> Entry | None:
        with self._failing_to("read", key), suppress(*ABSENT):
            found = (self.root / key).stat()
            if stat.S_ISREG(found.st_mode):
                return Entry(found.st_size, f"{found.st_mtime_ns}-{found.st_ino}")
        return None

    def digest(self, key: str) -> str:
        with self._failing_to("read", key):
            return files.digest(self.root / key)

    def get(self, key: str, target: Path) -> None:
        with self._failing_to("copy", key):
            files.copy(self.root / key, target)

    def put(self, source: Path, key: str) -> None:
        with self._failing_to("write", key):
            size = source.stat().st_size
            files.copy(source, self.root / key)
            check_size((self.root / key).stat().st_size, size)

    def delete(self, key: str) -> None:
        with self._failing_to("delete", key), suppress(*ABSENT):
            (self.root / key).unlink()
        with suppress(OSError):  # as in a bucket, a folder goes with its last file
            for parent in list(Path(key).parents)[:-1]:
                (self.root / parent).rmdir()

    @contextmanager
    def _failing_to(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {verb} {self.root / key} ({error.strerror or error})") from None
