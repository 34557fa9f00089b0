"""Each rank uploads its own shards. Rank 0 says when, and waits for them before the manifest."""

from __future__ import annotations

import shutil
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from common.checkpoint import shards
from common.checkpoint.claims import Claim, Status
from common.checkpoint.shards import Retention, Shards
from common.errors import JobError, NonFiniteError, StoreError, UserError
from common.report import log
from common.run.machine.places import Places
from common.run.machine.ranks import Group
from common.run.machine.stopping import Stopper
from common.run.state import Part, write_parts
from common.storage import FolderStore, Store, open_store

RETRY_PAUSE_SECONDS = 2


class ShardSender:
    """Every rank has one. The copy that it holds is written only if rank 0 asks for it."""

    def __init__(
        self, group: Group, places: Places, scratch: Path, generation: int, stopper: Stopper
    ) -> None:
        self.group, self.places, self.cfg, self.stopper = group, places, places.cfg, stopper
        self._outbox = FolderStore(scratch / "shards")
        self._generation, self._count = generation, 0
        self._parts: Sequence[Part] = ()
        if group.network:
            group.network.answer = self._answer

    def hold(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def check_place(self) -> None:
        """Before training, on every rank, so that a destination that cannot work costs no step."""
        claims = self._store.list(f"{self.cfg.ckpt_save_name}/.jobs")
        if not (claims or self.places.is_synced):
            raise UserError(
                f"rank {self.group.rank} does not see this run in {self._store.url}, where it must put its "
                "shards: give --train_url a bucket, or a folder that all machines share."
            )

    def collect(self, keep: Retention | None) -> Shards:
        """On rank 0, in the thread that commits: have every rank send what it holds, and wait for all."""
        if not self._parts:
            return {}
        self._count += 1
        question = {"set": shards.set_name(self._generation, self._count), "keep": keep}
        network = self.group.network
        answers = network.ask(question) if network else [self._answer(question)]
        for answer in answers:
            if "not finite" in answer:
                raise NonFiniteError(answer["not finite"])
            if "error" in answer:
                raise JobError(answer["error"])
        return {shard: facts for answer in answers for shard, facts in answer["shards"].items()}

    @cached_property
    def _store(self) -> Store:
        return open_store(self.places.destination_url, self.cfg.store_timeout_seconds)

    def _answer(self, question: Mapping[str, Any]) -> dict[str, Any]:
        folder = f"{question['set']}/{self.group.rank}"
        try:
            write_parts(self._parts, self._outbox.root / folder)
            return {"shards": self._send(folder, question["keep"])}
        except NonFiniteError as error:
            return {"not finite": str(error)}
        except Exception as error:  # rank 0 is waiting, and ends the job with this
            return {"error": f"rank {self.group.rank} cannot save its shard: {error}"}
        finally:
            shutil.rmtree(self._outbox.root, ignore_errors=True)

    def _send(self, folder: str, keep: Sequence[Any] | None) -> Shards:
        name = self.cfg.ckpt_save_name
        store = self._store.guarded(Claim(self._store, name, Status(self._generation)).check)
        if keep and self.places.is_synced:  # rank 0 cannot see this machine's folder
            for key in shards.unwanted(store.list(f"{name}/shards"), Retention(*keep)):
                store.delete(key)
        began = time.monotonic()
        while True:
            try:
                return shards.put_all(self._outbox, store, name, folder)
            except StoreError as error:
                patience = self.cfg.upload_wait_seconds
                if self.stopper.signal:  # every rank's devices are held meanwhile
                    patience = min(patience, self.cfg.store_timeout_seconds)
                if time.monotonic() > began + patience or self.stopper.is_late():
                    raise JobError(
                        f"{error}. If the store is only slow to return, raise --upload_wait_seconds."
                    ) from None
                log.warning(f"upload failed, and will be tried again: {error}")
                time.sleep(RETRY_PAUSE_SECONDS)
