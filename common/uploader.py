"""The output diff: send what is new or changed in a folder to a destination. It knows files only.

    upload("output", "obs://bucket/output")

Nothing here deletes a file.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from common import files
from common.errors import JobError, ReplacedError, UserError
from common.report import log
from common.storage import Entry, FolderStore, Store, open_store
from common.storage.threads import in_parallel

GRACE_SECONDS = 10  # a working upload may overrun the time limit by this, rather than lose the results
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 15
WARN_EVERY_SECONDS = 60


def upload(folder: str | Path, destination: str | Path) -> list[str]:
    """Send the files that the destination does not already hold, and return their names."""
    if not files.at(folder).is_dir():
        raise UserError(f"{folder} is not a folder: give the folder that holds the files to upload.")
    local, remote = FolderStore(files.at(folder)), open_store(destination)

    def send(key: str) -> bool:
        is_new = not holds(remote, remote_key(remote, key), local.root / key)
        if is_new:
            remote.put(local.root / key, remote_key(remote, key))
        return is_new

    keys = sorted(files_to_offer(local, remote.url))
    remote.clear_partials(keys)
    return [key for key, is_sent in zip(keys, in_parallel(send, keys)) if is_sent]


def files_to_offer(
    local: FolderStore, remote_url: str, folder: str = "", skip: Callable[[str], bool] = lambda key: False
) -> dict[str, Entry]:
    """The local files that may be sent. Hidden files never are, nor is anything that lies elsewhere."""
    root = Path(os.path.realpath(local.root / folder))
    destination = os.path.relpath(os.path.realpath(remote_url), os.path.realpath(local.root))

    def is_left_out(key: str, path: os.DirEntry[str]) -> bool:
        if path.name.startswith(".") or path.name == "__pycache__" or key == destination or skip(key):
            return True
        if path.is_symlink():
            return root not in Path(os.path.realpath(path)).parents
        is_unreadable = path.is_dir() and not os.access(path, os.R_OK | os.X_OK)  # such as lost+found
        if is_unreadable:
            warn_once(f"cannot read the folder {path.path}, so it is not uploaded")
        return is_unreadable

    return local.list(folder, is_left_out)


def holds(remote: Store, key: str, path: Path) -> bool:
    """Whether the destination has this very file."""
    found = remote.stat(key)
    return bool(found and found.size == path.stat().st_size and remote.digest(key) == files.digest(path))


def remote_key(remote: Store, key: str) -> str:
    """A bucket takes only UTF-8 names, so the bytes of any other name are written as %XX."""
    if isinstance(remote, FolderStore):
        return key
    raw = os.fsencode(key)
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        warn_once(f"the name of {key} is not UTF-8: it is sent as {quote(raw)}")
        return quote(raw)


@functools.cache
def warn_once(text: str) -> None:
    log.warning(text)


class BackgroundUpload:
    """Calls `send` in a thread until it works. Requests collapse into one call, so no queue can grow."""

    def __init__(
        self, send: Callable[[], object], local_url: str, remote_url: str, every_seconds: float | None = None
    ) -> None:
        self.every_seconds = every_seconds  # then it also calls it with no request
        self.send, self.local_url, self.remote_url = send, local_url, remote_url
        self.longest_seconds = 0.0
        self.replaced: ReplacedError | None = None  # the one failure that is not tried again
        self._changed = threading.Condition()
        self._asked = self._done = self._failed_request = 0
        self._waiting_since: float | None = None
        self._error: Exception | None = None
        self._failed_at = 0.0
        self._is_closed = False
        threading.Thread(target=self._work, name="upload", daemon=True).start()

    @property
    def has_waiting_request(self) -> bool:
        return self._waiting_since is not None

    @property
    def lag_seconds(self) -> float:
        """How long a request has been waiting for a slow but working upload to end."""
        since = self._waiting_since
        return 0.0 if since is None or self._error else time.monotonic() - since

    def request(self) -> None:
        with self._changed:
            self._asked += 1
            self._waiting_since = self._waiting_since or time.monotonic()
            self._changed.notify_all()

    def wait(self, patience: float, is_late: Callable[[], bool]) -> None:
        """Wait until all is sent: as long as it takes if it works, `patience` seconds if it fails."""
        began = time.monotonic()
        give_up = began + patience
        grace = began + max(GRACE_SECONDS, 2 * self.longest_seconds)
        with self._changed:
            while self._done < self._asked:
                if self.replaced:
                    raise self.replaced
                has_had_its_tries = self._failed_request == self._asked and self._failed_at > give_up
                is_failing = self._error and (is_late() or has_had_its_tries)
                if is_failing or (is_late() and time.monotonic() > grace):
                    raise JobError(
                        f"results did not reach {self.remote_url}: {self._error or 'time ran out'}. They are "
                        f"in {self.local_url}; run the same command on this machine to send them."
                    )
                self._changed.wait(0.1)

    def wait_at_most(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._done >= self._asked, seconds)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        warned_at = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._is_closed or self._done < self._asked, self.every_seconds
                )
                if self._is_closed:
                    return
                asked, self._waiting_since = self._asked, None
            began = time.monotonic()
            try:
                self.send()
            except ReplacedError as error:
                self.replaced = error
                return
            except Exception as error:
                if not self._error or began - warned_at > WARN_EVERY_SECONDS:
                    log.warning(f"upload failed, and will be tried again: {error}")
                    warned_at = began
                self._error, self._failed_request, self._failed_at = error, asked, time.monotonic()
                with self._changed:
                    self._changed.wait(pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
                continue
            if self._error:
                log.info(f"{self.remote_url} works again, and has caught up.")
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
            with self._changed:
                self._done, self._error, pause = asked, None, FIRST_PAUSE_SECONDS
                self._changed.notify_all()
