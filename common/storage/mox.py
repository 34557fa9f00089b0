"""A store in OBS, through the moxing that Qizhi and ModelArts preinstall."""

from __future__ import annotations

import functools
import importlib
import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from common import files
from common.errors import StoreError
from common.storage.base import Entry, Store, check_size, downloaded_digest, retried
from common.storage.threads import in_background, in_parallel

T = TypeVar("T")

SLOWEST_BYTES_A_SECOND = files.MB  # moxing shows no progress, so a slower copy counts as hung


@functools.cache
def real_moxing() -> Any:
    """Huawei's `moxing.file`, or None. The package of that name on PyPI is unrelated."""
    try:
        file = importlib.import_module("moxing").file
    except Exception:
        return None
    return file if callable(getattr(file, "copy_parallel", None)) else None


def _is_absent(error: Exception) -> bool:
    return type(error).__name__ == "MoxFileNotExistsException"


class MoxingStore(Store):
    """Uses single-file calls only: copy_parallel can hang, and hides what it skipped."""

    def __init__(self, moxing: Any, url: str, timeout: float) -> None:
        self.moxing, self.url, self.timeout = moxing, url, timeout
        self._listed_sizes: dict[str, int] = {}  # a listing has asked for each, so a download need not

    def list(self, folder: str = "") -> dict[str, Entry]:
        def names(url: str) -> Any:
            is_folder = self.moxing.exists(url) and self.moxing.is_directory(url)
            return self.moxing.list_directory(url, recursive=True) if is_folder else []

        # moxing shows no progress, so a listing that times out may only be large: each try waits longer.
        limits = (self.timeout * 4**tries for tries in itertools.count())
        url = f"{self.url}/{folder}"
        listed = retried(
            f"list {url}", lambda: in_background(lambda: names(url)).result(next(limits)), 6 * self.timeout
        )
        keys = [f"{folder}/{name}".strip("/") for name in listed]
        entries = {key: entry for key, entry in zip(keys, in_parallel(self.stat, keys)) if entry}
        self._listed_sizes.update((key, entry.size) for key, entry in entries.items())
        return entries

    def stat(self, key: str) -> Entry | None:
        def look(url: str) -> Entry | None:
            try:
                found = self.moxing.stat(url)
            except Exception as error:
                if _is_absent(error):
                    return None
                raise
            if found.is_directory:
                return None
            return Entry(found.length, str(found.mtime_nsec), found.mtime_nsec / 1e9)

        return self._call("read", key, look)

    def inside(self, folder: str) -> Store:
        return MoxingStore(self.moxing, f"{self.url}/{folder}", self.timeout)

    def digest(self, key: str) -> str:
        return downloaded_digest(self, key)  # moxing reports no checksum

    def get(self, key: str, target: Path) -> None:
        absent = StoreError(f"cannot download {self.url}/{key} (there is no such file)")

        def size() -> int:
            if not (entry := self.stat(key)):
                raise absent
            return entry.size

        expected = self._listed_sizes.pop(key, 0) or size()

        def download(url: str) -> None:
            # Each try has its own folder: one that hung may wake up and go on writing.
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
                try:
                    self.moxing.copy(url, str(Path(folder, "file")))
                except Exception as error:
                    raise absent if _is_absent(error) else error from None
                if (arrived := Path(folder, "file").stat().st_size) != expected:
                    check_size(arrived, size())  # the file may have been replaced since
                Path(folder, "file").replace(target)

        self._call("download", key, download, expected)

    def put(self, source: Path, key: str) -> None:
        def upload(url: str) -> None:
            size = source.stat().st_size
            self._listed_sizes.pop(key, None)
            self.before_change()
            self.moxing.copy(str(source), url)
            check_size(entry.size if (entry := self.stat(key)) else None, size)

        self._call("write", key, upload, source.stat().st_size)

    def duplicate(self, source_key: str, key: str, size: int) -> bool:
        self.before_change()
        with suppress(Exception):  # the upload that follows has its retries, and reports what is wrong
            copying = in_background(lambda: self.moxing.copy(f"{self.url}/{source_key}", f"{self.url}/{key}"))
            copying.result(self.timeout + size / SLOWEST_BYTES_A_SECOND)
            return bool((entry := self.stat(key)) and entry.size == size)
        return False

    def delete(self, key: str) -> None:
        def remove(url: str) -> None:
            if self.stat(key):
                self.before_change()
                self.moxing.remove(url, recursive=False)

        self._call("delete", key, remove)

    def _call(self, verb: str, key: str, call: Callable[[str], T], size: int = 0) -> T:
        url = f"{self.url}/{key}"
        limit = self.timeout + size / SLOWEST_BYTES_A_SECOND
        return retried(f"{verb} {url}", lambda: in_background(lambda: call(url)).result(limit), limit)
