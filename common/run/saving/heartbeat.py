"""Keep this job's status file up to date from a thread, so that no step ever waits for the store."""

from __future__ import annotations

import time
from contextlib import suppress

from common.checkpoint.claims import HEARTBEAT_SECONDS, Claim
from common.errors import ReplacedError, StoreError
from common.redaction import without_url_keys
from common.uploader import BackgroundUpload

PAUSE_SECONDS = 0.05  # between writes, so that the losses of quick steps travel together


class Heartbeat:
    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.replaced: ReplacedError | None = None
        self._written_at = self._checked_at = time.monotonic()
        self._sender = BackgroundUpload(self._write, "", claim.store.url, every_seconds=HEARTBEAT_SECONDS)
        self.request, self.wait = self._sender.request, self._sender.wait_at_most
        if not claim.is_taken:  # a job that only confirms a finished run writes nothing
            self._sender.close()

    def close(self, state: str, error: str, seconds: float) -> None:
        """Write how the job ended. If that fails, it will look like a job that was killed."""
        self.claim.status.state, self.claim.status.error = state, without_url_keys(error)
        self.request()
        self.wait(seconds)
        self._sender.close()

    def _write(self) -> None:
        time.sleep(max(self._written_at + PAUSE_SECONDS - time.monotonic(), 0))
        try:
            with suppress(StoreError, OSError):  # the saves report an outage or a full disk
                self.claim.write()
                if time.monotonic() - self._checked_at >= HEARTBEAT_SECONDS:
                    self._checked_at = time.monotonic()
                    self.claim.check()
        except ReplacedError as error:
            self.replaced = error
        self._written_at = time.monotonic()
