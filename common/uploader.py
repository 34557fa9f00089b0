"""The output diff: what is new in the local folder goes to --train_url, in the background."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from common import files
from common.checkpoint import MANIFEST, Manifest, Shelf, retained
from common.errors import JobError
from common.leftovers import Leftovers
from common.record import Record
from common.report import log
from common.settings import WEIGHT_SUFFIXES
from common.storage import Entry, FolderStore, Store
from common.threads import in_parallel

GRACE_SECONDS = 10  # a working upload may overrun the time limit by this, rather than lose the results
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 15
WARN_EVERY_SECONDS = 60


class Uploader:
    """Requests collapse into one sync of the folder as it then is, so no queue can grow."""

    def __init__(self, local: FolderStore, remote: Store, run_name: str) -> None:
        self.local, self.remote, self.run_name = local, remote, run_name
        self.shelves = Shelf(local, run_name), Shelf(remote, run_name)
        self.at_start = self._plain_files()
        self.trust_local = False  # whether files from before this process beat the destination's
        self.published: set[str] = set()  # files that the saver has checked against the checkpoint
        self.leftovers: Leftovers | None = None  # of the run that --overwrite replaces

        self.pinning = threading.Lock()  # local pruning holds this, and spares `pinned`
        self.pinned: Collection[str] = ()
        self.has_checkpoint = False  # one of this run is whole at the destination
        self.longest_sync = 0.0

        self._held: dict[str, Entry] = {}  # local versions that the destination is known to hold
        self._theirs: set[str] = set()
        self._record: Record | None = None
        self._spare: Collection[str] = ()
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._error: Exception | None = None
        self._failed_at = 0.0
        self._closed = False
        threading.Thread(target=self._work, daemon=True).start()

    def request(self, record: Record | None, spare: Collection[str] = ()) -> None:
        """Ask for a sync that deletes none of the `spare` checkpoints. With no record, none is touched."""
        with self._changed:
            self._record, self._spare = record, spare
            self._asked += 1
            self._changed.notify_all()

    def wait(self, patience: float, is_late: Callable[[], bool]) -> None:
        """Wait until all is sent: as long as it takes if it works, `patience` seconds if it fails."""
        began = time.monotonic()
        give_up, grace = began + patience, began + max(GRACE_SECONDS, 2 * self.longest_sync)
        with self._changed:
            while self._done < self._asked:
                is_failing = self._error and (is_late() or self._failed_at > give_up)
                if is_failing or (is_late() and time.monotonic() > grace):
                    raise JobError(
                        f"results did not reach {self.remote.url}: {self._error or 'time ran out'}. They are "
                        f"in {self.local.url}; run the same command on this machine to send them."
                    )
                self._changed.wait(0.1)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def sync(self, record: Record | None) -> None:
        # Listed first, so that no result is sent ahead of the checkpoint that it came from.
        plain_files = self._plain_files()
        if record:
            self._send_checkpoints(record)
            if not self.has_checkpoint and record.replaces:
                return  # the name still belongs to the old run
        result = f"{self.run_name}/result.json"
        in_parallel(self._send_plain, [item for item in plain_files.items() if item[0] != result])
        # Last, since it says that the rest is there. If it has changed, another sync is on its way.
        if result in plain_files and self.local.stat(result) == plain_files[result]:
            self._send_plain((result, plain_files[result]))
        if record and self.has_checkpoint:
            if self.leftovers:
                self.leftovers.drop(is_wanted=self.local.stat)
            self.shelves[1].prune(record, self._spare)

    def _work(self) -> None:
        pause, warned = FIRST_PAUSE_SECONDS, -float(WARN_EVERY_SECONDS)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._done < self._asked)
                if self._closed:
                    return
                asked, record = self._asked, self._record
            began = time.monotonic()
            try:
                self.sync(record)
            except Exception as error:
                if not self._error or began - warned > WARN_EVERY_SECONDS:
                    log.warning(f"upload failed, and will be tried again: {error}")
                    warned = began
                self._error, self._failed_at = error, time.monotonic()
                with self._changed:
                    self._changed.wait(pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
                continue
            if self._error:
                log.info(f"{self.remote.url} works again, and has caught up.")
            self.longest_sync = max(self.longest_sync, time.monotonic() - began)
            with self._changed:
                self._done, self._error, pause = asked, None, FIRST_PAUSE_SECONDS
                self._changed.notify_all()

    def _send_checkpoints(self, record: Record) -> None:
        here, there = self.shelves
        arrived = there.scan().usable(record)
        with self.pinning:
            ready = here.scan().usable(record)
            wanted = retained(ready + arrived, record.settings["keep_last"])
            self.pinned = wanted
        try:
            # The newest goes first, except for the best ones, which its manifest points to.
            best = {entry["checkpoint"] for manifest in ready[:1] for entry in manifest.record.ranking}
            for manifest in sorted(ready, key=lambda manifest: manifest.name not in best):
                if manifest.name in wanted and self._send_checkpoint(manifest, record):
                    self.has_checkpoint = True
            self.has_checkpoint |= bool(arrived)
        finally:
            self.pinned = ()
            self._held = {key: entry for key, entry in self._held.items() if self.local.stat(key)}

    def _send_checkpoint(self, manifest: Manifest, record: Record) -> bool:
        here, there = self.shelves
        for file in [*manifest.files, MANIFEST]:
            key = here.key(manifest.name, file)
            if file not in there.sizes.get(manifest.name, {}):
                self._held.pop(key, None)
            entry = self.local.stat(key)
            if entry and self._held.get(key) == entry:
                continue
            # One from an earlier process may have rotted here, and must not replace a good copy.
            is_old = manifest.record.sequence < record.sequence or manifest.name in there.sizes
            expected = manifest.files.get(file, {}).get("sha256")
            if not entry or (is_old and expected and self.local.digest(key) != expected):
                return False
            self._send(key, entry)
        return True

    def _send_plain(self, item: tuple[str, Entry]) -> None:
        key, entry = item
        if self._held.get(key) == entry:
            return
        # A file from before this process must not replace another machine's, nor anyone's weights.
        is_doubtful = not self.trust_local or ("/" not in key and key.endswith(WEIGHT_SUFFIXES))
        is_doubtful = is_doubtful and key not in self.published and self.at_start.get(key) == entry
        if is_doubtful and (key in self._theirs or self.remote.stat(key)):
            self._theirs.add(key)
        elif self.local.stat(key):  # it may be gone by now
            self._send(key, entry)

    def _send(self, key: str, entry: Entry) -> None:
        found = self.remote.stat(key)
        if not (found and found.size == entry.size and self.remote.digest(key) == self.local.digest(key)):
            self.remote.put(self.local.root / key, key)
        self._held[key] = entry

    def _plain_files(self) -> dict[str, Entry]:
        """All but checkpoints, hidden files, other runs' files, and a destination inside the folder."""
        root = self.local.root
        runs = {path.parent.name for path in root.glob("*/checkpoints") if any(path.glob(f"*/{MANIFEST}"))}
        runs |= {path.name[1 : -len(".lock")] for path in root.glob(".*.lock")}
        others = {name + suffix for name in runs - {self.run_name} for suffix in ("", *WEIGHT_SUFFIXES)}
        found = {}
        for path in files.visible_files(root):
            key = path.relative_to(root).as_posix()
            is_ours = key.partition("/")[0] not in others and not key.startswith(
                f"{self.run_name}/checkpoints/"
            )
            is_destination = (
                Path(self.remote.url) in path.parents and Path(self.remote.url) not in root.parents
            )
            if is_ours and not is_destination and (entry := self.local.stat(key)):
                found[key] = entry
        return found
