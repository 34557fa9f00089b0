"""The interface of a store, and the retries that the remote ones share."""

from __future__ import annotations

import copy
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from common import files, platforms
from common.errors import JobError, StoreError
from common.redaction import safe_error_text

T = TypeVar("T")

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.0, 1.0, 1.0, 1.0)


class Entry(NamedTuple):
    size: int
    stamp: str  # changes when the content does
    modified: float = 0.0  # by the store's own clock


class Store(Protocol):
    """Files under one root, by keys such as `a/b.txt`. Every failure is a StoreError."""

    url: str

    def list(self, folder: str = "") -> dict[str, Entry]:
        """Every file under a folder, at any depth. A folder that does not exist is empty."""

    def stat(self, key: str) -> Entry | None:
        """One file's entry, or None if there is no such file."""

    def digest(self, key: str) -> str:
        """A file's SHA-256."""

    def get(self, key: str, target: Path) -> None:
        """Download a file. `target` appears only when it is complete."""

    def fetch(self, key: str, target: Path) -> str:
        """Download a file into scratch space, where it need not survive a crash. Returns its SHA-256."""
        self.get(key, target)
        return files.digest(target)

    def put(self, source: Path, key: str) -> None:
        """Upload a file, and check that all of it arrived."""

    def duplicate(self, source_key: str, key: str, size: int) -> bool:
        """Have the store copy one of its own files, which saves an upload. False if it cannot."""
        return False

    def delete(self, key: str) -> None:
        """Remove a file, if it exists."""

    def clear_partials(self, keys: Iterable[str]) -> None:
        """Delete what a kill has left of earlier writes to these keys. A bucket shows none."""
        return None

    def read(self, key: str) -> bytes:
        """The content of a small file."""
        with downloaded(self, key) as path:
            return path.read_bytes()

    def write(self, key: str, content: bytes) -> None:
        """Create or replace a small file."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "file").write_bytes(content)
            self.put(Path(folder, "file"), key)

    def now(self, folder: str) -> float:
        """The time by the store's own clock, from a file that is written in this folder for a moment."""
        key = f"{folder}/.clock-{secrets.token_hex(4)}"
        with suppress(StoreError):
            self.write(key, b"")
            entry = self.stat(key)
            self.delete(key)
            if entry:
                return entry.modified
        return time.time()  # the place is read-only

    def inside(self, folder: str) -> Store:
        """The store of a subfolder, over the same connection."""

    def guarded(self, guard: Callable[[], None]) -> Store:
        """The same store, which calls `guard` before each change. If that raises, nothing changes."""
        store = copy.copy(self)
        store.before_change = guard  # type: ignore[method-assign]
        return store

    def before_change(self) -> None:
        """Each try at a write or a deletion calls this, as late as it can."""
        return None


def retried(
    action: str,
    call: Callable[[], T],
    patience: float,
    is_final: Callable[[Exception], bool] = lambda _: False,
) -> T:
    """Call with backoff until it works, or fails in a final way, or twice beyond `patience`."""
    deadline = time.monotonic() + patience
    attempt = 0
    while True:
        try:
            return call()
        except JobError:
            raise  # an inner call has had its retries, or a guard has said no
        except Exception as error:
            if is_final(error) or attempt == len(PAUSES) or (attempt and time.monotonic() > deadline):
                reason = safe_error_text(str(error) or type(error).__name__)[:300]
                raise StoreError(f"cannot {action} ({reason})") from None
        time.sleep(PAUSES[attempt])
        attempt += 1


@contextmanager
def downloaded(store: Store, key: str) -> Iterator[Path]:
    """A temporary copy of one file."""
    with tempfile.TemporaryDirectory(dir=platforms.large_disk() or None) as folder:
        store.get(key, Path(folder, "file"))
        yield Path(folder, "file")


def downloaded_digest(store: Store, key: str) -> str:
    with downloaded(store, key) as path:
        return files.digest(path)


def check_size(found: int | None, expected: int) -> None:
    if found != expected:
        raise OSError(f"{found or 0} of {expected} bytes arrived")
