"""Keep this job's status file up to date from a thread, so that no step ever waits for the store."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from common.checkpoint.claims import HEARTBEAT_SECONDS, Claim
from common.errors import ReplacedError, StoreError
from common.report import without_url_keys

PAUSE_SECONDS = 0.05  # between writes, so that the losses of quick steps travel together


class Heartbeat:
    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.replaced: ReplacedError | None = None
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._is_closed = not claim.is_taken  # a job that only confirms a finished run writes nothing
        threading.Thread(target=self._work, name="heartbeat", daemon=True).start()

    def request(self) -> None:
        """The status has changed: write it soon."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._done >= self._asked, seconds)

    def close(self, state: str, error: str, seconds: float) -> None:
        """Write how the job ended. If that fails, it will look like a job that was killed."""
        self.claim.status.state, self.claim.status.error = state, without_url_keys(error)
        self.request()
        self.wait(seconds)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                is_asked = self._changed.wait_for(
                    lambda: self._is_closed or self._done < self._asked, HEARTBEAT_SECONDS
                )
                if self._is_closed:
                    return
                asked = self._asked
            try:
                with suppress(StoreError, OSError):  # the saves report an outage or a full disk
                    self.claim.write()
                    if not is_asked:
                        self.claim.check()
            except ReplacedError as error:
                self.replaced = error
            with self._changed:
                self._done = asked
                self._changed.notify_all()
            time.sleep(PAUSE_SECONDS)
