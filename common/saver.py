"""Rank 0's bookkeeping, off the training thread: commit, publish, prune, and wake the uploader."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from common import checkpoint, files, outputs
from common.errors import JobError, NonFiniteError
from common.job import Job
from common.leftovers import Leftovers
from common.lookup import Holding
from common.record import Record
from common.report import journal
from common.start import Plan
from common.storage import Store
from common.threads import in_background, in_parallel
from common.uploader import Uploader

SMALL_FILE_BYTES = 8 * files.MB
PLATFORM_SYNC_SECONDS = 300
PLOT_EVERY_SECONDS = 60

Writer = Callable[[Path], None]


class Saver:
    def __init__(self, job: Job, own: Holding, plan: Plan, uploader: Uploader | None) -> None:
        self.job, self.own, self.plan, self.uploader = job, own, plan, uploader
        self.folder = job.local.root / own.name
        self.shelf = checkpoint.Shelf(job.local, own.name)
        self.saved: Record | None = None  # the newest checkpoint's record
        self.longest_save = 0.0
        self._weights: Path | None = None  # and its weights
        self._saving: Future[None] | None = None
        self._plotted = time.monotonic()
        self._committed: dict[str, float] = {}
        self._leftovers = [Leftovers(store, own.name, plan.record.run_id) for store in job.stores]
        self._is_replacing = not plan.continues_own and bool(plan.record.replaces or own.is_lost)

        with self._explaining_failure(plan.record):
            self.folder.mkdir(parents=True, exist_ok=True)
            if plan.continues_own:
                self._take_over()
            elif self._is_replacing:
                last = [own.newest.record.last_copy(own.name)] if own.newest else []
                for leftovers, shelf in zip(self._leftovers, own.shelves):
                    leftovers.note([*shelf.other_files, *last])
        if not self._is_replacing and not plan.record.finished:
            journal.write_to(self.folder / "train.log")
        if plan.continues_own:
            self._request_upload()  # what the last process did not get to send

    def save(
        self, record: Record, capture: Callable[[], Writer], is_ending: bool, score: float | None
    ) -> None:
        """Begin a checkpoint. Waiting for the previous one first bounds memory to one extra copy."""
        self.wait()
        record.sequence += 1
        name = checkpoint.new_name(record.sequence, is_first=self.saved is None)
        if score is not None:
            record.ranking.append(
                {"checkpoint": "", "file": record.weights, "score": score, "row": record.history[-1]}
            )
        record.ranking.sort(key=lambda entry: -entry["score"])
        del record.ranking[record.settings["keep_best"] :]
        for entry in record.ranking:
            entry["checkpoint"] = entry["checkpoint"] or name
        began, write, frozen = time.monotonic(), capture(), copy.deepcopy(record)
        self._saving = in_background(lambda: self._commit(name, write, frozen, is_ending, began))

    def wait(self, block: bool = True) -> None:
        """Raise the failure of the save in progress, if it has one."""
        if self._saving and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def best_weights(self) -> Path | None:
        self.wait()
        if not (self.saved and self.saved.ranking):
            return None
        published = self.folder / self.saved.best_copy
        return published if published.exists() else self.own.best_weights()

    def publish_ending(self) -> None:
        """Publish the newest checkpoint as the outcome of this process."""
        self.wait()
        if self.saved:
            with self._explaining_failure(self.saved):
                self._publish(self.saved, is_ending=True)
                self._plot(self.saved)

    def deliver(self, patience: float, is_late: Callable[[], bool]) -> None:
        """Wait until the destination has everything."""
        if self.uploader and not self._is_replacing:
            self._request_upload()
            self.uploader.wait(patience, is_late)
            if self.saved:
                self._prune(self.saved)

    def _commit(self, name: str, write: Writer, record: Record, is_ending: bool, began: float) -> None:
        folder = self.folder / "checkpoints" / name

        def fill(folder: Path) -> None:
            write(folder)
            for file, source in self.plan.carried.items() if self.saved is None else ():
                files.copy(source, folder / file)

        with self._explaining_failure(record):
            checkpoint.commit(folder, fill, record)
            self.saved, self._weights = record, folder / record.weights
            self._committed[name] = time.monotonic()
            if self._is_replacing:
                self._drop_leftovers()
                journal.write_to(self.folder / "train.log")
            if record.ranking and record.ranking[0]["checkpoint"] == name:
                files.copy(folder / record.ranking[0]["file"], self.folder / record.best_copy)
            self._publish(record, is_ending)
            self._prune(record)
            self._request_upload()
            if is_ending or time.monotonic() - self._plotted > PLOT_EVERY_SECONDS:
                self._plot(record)
        self.longest_save = max(self.longest_save, time.monotonic() - began)

    @contextmanager
    def _explaining_failure(self, record: Record) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            raise JobError(
                f"training diverged by step {record.step}: {error} is not finite. Lower --lr."
            ) from None
        except (OSError, RuntimeError) as error:  # the frameworks wrap a failed write in their own way
            reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
            raise JobError(
                f"cannot save step {record.step} in {self.folder} ({reason}). Earlier checkpoints are "
                "intact: free some disk space, then run the same command."
            ) from None

    def _publish(self, record: Record, is_ending: bool) -> None:
        assert self._weights
        last = record.last_copy(self.own.name)
        if is_ending and not _is_copy(self.job.local.root / last, self._weights):
            files.copy(self._weights, self.job.local.root / last)
        outputs.write_tables(self.folder, record, is_ending)
        if self.uploader:
            self.uploader.published.update(f"{self.own.name}/{file}" for file in outputs.TABLES)
            self.uploader.published.update([last] if is_ending else [])

    def _plot(self, record: Record) -> None:
        outputs.write_events(self.folder, record)
        outputs.draw_curves(self.folder, record)
        self._plotted = time.monotonic()

    def _prune(self, record: Record) -> None:
        spare, uploader = self._not_yet_synced(), self.uploader
        if record.replaces and uploader and not uploader.has_checkpoint:
            spare |= set(self.own.checkpoints)
        with uploader.pinning if uploader else nullcontext():
            self.shelf.prune(record, {*spare, *(uploader.pinned if uploader else ())})

    def _drop_leftovers(self) -> None:
        """The name passes to this run. The destination's files go once it holds a checkpoint of it."""
        self._leftovers[0].drop()
        if self.uploader:
            self.uploader.leftovers = self._leftovers[-1]
        self._is_replacing = False

    def _request_upload(self) -> None:
        if self.uploader:
            self.uploader.request(self.saved, self._not_yet_synced())

    def _not_yet_synced(self) -> set[str]:
        """In a folder that the platform syncs: all since the newest that has had time to leave."""
        if not self.job.is_synced:
            return set()
        settled = [
            name for name, at in self._committed.items() if time.monotonic() - at > PLATFORM_SYNC_SECONDS
        ]
        for name in settled[:-1]:
            del self._committed[name]
        return {*self._committed, *(() if settled else self.own.checkpoints)}

    def _take_over(self) -> None:
        """Bring the local folder, and through it the destination, in line with the checkpoint."""
        own, plan, local = self.own, self.plan.record, self.job.local
        assert own.newest
        # The plan may change settings, but none of that is true until it has a checkpoint.
        record = replace(own.newest.record, damaged=list(plan.damaged), replaces=plan.replaces)
        self.saved, self._weights = record, own.path / record.weights
        for leftovers in self._leftovers:
            leftovers.recall()
        self._drop_leftovers()
        best = f"{own.name}/{record.best_copy}"
        if record.ranking:
            digest = own.best_digest()
            held = [store.stat(best) and store.digest(best) == digest for store in self.job.stores]
            # A local copy that is merely absent is not worth a second download.
            is_wanted_here = local.stat(best) or record.ranking[0]["checkpoint"] == own.path.name
            if (not held[-1] or (is_wanted_here and not held[0])) and (source := own.best_weights()):
                files.copy(source, local.root / best)
        elif record.replaces:  # any best is the overwritten run's
            for store in self.job.stores:
                store.delete(best)
        if self.uploader:
            self.uploader.trust_local = own.is_newest_local
            self._fetch_small_files(
                self.uploader.remote, {record.last_copy(own.name), best, *self._leftovers[-1].remaining()}
            )
        self._publish(record, is_ending=False)

    def _fetch_small_files(self, remote: Store, skip: set[str]) -> None:
        """So that logs and the script's own files grow on, instead of being replaced by new ones."""
        local = self.job.local
        wanted = [
            key
            for key, size in self.own.shelves[-1].other_files.items()
            if (size <= SMALL_FILE_BYTES or key.endswith(".log"))
            and key not in skip
            and ".." not in key.split("/")
            if not (self.own.is_newest_local and local.stat(key))
        ]
        in_parallel(lambda key: remote.get(key, local.root / key), wanted)


def _is_copy(path: Path, original: Path) -> bool:
    is_alike = path.is_file() and path.stat().st_size == original.stat().st_size
    return is_alike and files.digest(path) == files.digest(original)
