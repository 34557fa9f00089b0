"""Rank 0's saving and uploading, in background threads, so that training only waits for a copy in memory."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from common import files
from common.checkpoint import embedded, owned
from common.checkpoint.manager import CheckpointManager, Writer
from common.checkpoint.record import Record
from common.checkpoint.shards import ShardSource
from common.checkpoint.stored import StoredRun
from common.errors import DivergedError, JobError, NonFiniteError, ReplacedError, StoreError
from common.report import journal, log
from common.run.machine.stopping import Stopper
from common.run.progress import advice, plots
from common.run.saving.fetching import Fetcher
from common.run.saving.heartbeat import Heartbeat
from common.run.saving.output_files import OutputFiles
from common.run.saving.pace import Pace
from common.run.saving.shards import ShardSender
from common.run.start.plan import Plan
from common.storage.threads import in_background
from common.uploader import BackgroundUpload

PLOT_EVERY_SECONDS = 60
PLOT_COST_FACTOR = 400  # plots take at most one part in this many of the time
SENT_BYTES_A_SECOND = 500e6  # of a processor's time, in the threads that a store starts
LAG_WARNING_SECONDS = 5
LAST_STATUS_SECONDS = 3
WRITE_FAILURE = re.compile(r"space|quota|too large|write failed|failed writing|unexpected pos|iostream", re.I)


class Snapshot(NamedTuple):
    """A checkpoint that is still in memory."""

    record: Record
    write: Writer
    seconds_to_copy: float


class Saver:
    def __init__(
        self,
        manager: CheckpointManager,
        plan: Plan,
        outputs: OutputFiles,
        stopper: Stopper,
        pace: Pace,
    ) -> None:
        self.manager, self.plan, self.outputs = manager, plan, outputs
        self.stopper, self.pace, self.cfg = stopper, pace, pace.cfg
        self.patience = self.cfg.upload_wait_seconds
        self.name = manager.found.name
        self.folder = manager.folder.root / self.name
        self.heartbeat = Heartbeat(manager.claim)
        self.upload = None
        if manager.remote:
            self.upload = BackgroundUpload(self._upload, manager.folder.url, manager.remote.store.url)
        self.failure: JobError | None = None
        self._epochs_before = plan.record.epoch
        self._saving: Future[None] | None = None
        self._held: Snapshot | None = None
        self._is_only_for_the_finish = False
        self._lock = threading.RLock()  # a timer or the watchdog may start writing too
        self._longest_save = self._last_save = 0.0
        self._plot_due_at = time.monotonic() + PLOT_EVERY_SECONDS
        self._has_warned_of_lag = False
        self._is_delivery_pending = False

    def begin(self, shards: ShardSender) -> None:
        """Make this machine, and through it the destination, match the checkpoint that is resumed."""
        plan, manager, record = self.plan, self.manager, self.plan.record
        self.shards = shards
        with explaining_failure(record, self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            manager.publish_locally(is_ending=False)
            self.outputs.begin_run(manager.found, plan.source, record)
            for place in manager.found.places:
                self._clear_partials(place)
            if manager.remote:
                self.outputs.remote = manager.remote.store  # which checks the claim before each write
                if plan.source:
                    fetcher = Fetcher(self.outputs, manager.remote.store, plan.source.is_newest_local)
                    fetcher.fetch_all(skip=manager.overwritten_at_destination(record))
        if not self._is_overwriting and not record.finished:
            with explaining_failure(record, self.folder):
                self.outputs.note_changes()  # the list comes first, and marks the log as a job's
            journal.write_to(self.folder / owned.LOG)
        self._is_delivery_pending = True
        if self.upload and manager.newest:
            self.upload.request()  # what the last job did not get to send

    @property
    def seconds_to_save(self) -> float:
        return self._longest_save + (self.upload.longest_seconds if self.upload else 0)

    def poll(self) -> None:
        """Notice what went wrong in the background. That sets `failure`, and the job must then stop."""
        if self._saving and self._saving.done():
            self._wait_for_commit()
        self.failure = self.failure or self.heartbeat.replaced
        if self.upload:
            self.failure = self.failure or self.upload.replaced
        if self.upload and self.upload.lag_seconds > LAG_WARNING_SECONDS and not self._has_warned_of_lag:
            self._has_warned_of_lag = True
            log.warning(
                f"uploads to {self.upload.remote_url} lag behind training, so a kill can lose more than the "
                "work since the last save: save less often, or use a faster destination"
            )

    def make_room(self) -> None:
        """Before the state is copied. There is never more than one copy, so its memory can be used again."""
        with self._lock:
            self._held = None
            self._wait_for_commit()

    def make_room_within(self, seconds: float) -> bool:
        """As `make_room`, but only if a save takes no longer than that. Returns whether it does."""
        with self._lock:
            self._held = None
            if self._saving and self._last_save <= seconds:
                wait([self._saving], seconds)
            return self._last_save <= seconds and not (self._saving and not self._saving.done())

    def hold(self, record: Record, write: Writer, seconds_to_copy: float) -> None:
        """Keep a copy of the state until it is written, or until a newer one takes its room."""
        self._held = Snapshot(record.frozen(), write, seconds_to_copy)
        self._is_only_for_the_finish = False

    def write_only_if_finished(self) -> None:
        self._is_only_for_the_finish = True

    def start_writing(self, only: Snapshot | None = None) -> None:
        """Begin to write the copy that is held."""
        with self._lock:
            held = self._held
            if held and not (self._is_only_for_the_finish or self.failure) and (only is None or only is held):
                self._held = None
                self._saving = in_background(lambda: self._commit(held))

    def start_writing_after(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self.start_writing, [self._held])
        timer.daemon = True
        timer.start()

    def save_as_finished(self, record: Record) -> None:
        """Save the latest boundary's state under this record, whether it is still held or written already."""
        with self._lock:
            held = self._held
            self.make_room()
            if held or self.manager.newest:
                self.hold(record, held.write if held else self.manager.copy_of_newest, 0)
                self.start_writing()

    def wait(self) -> None:
        """Wait until all that was saved has reached the destination."""
        self._wait_for_commit()
        if self.failure:
            return
        if self.upload:
            self.upload.wait(self.patience, self.stopper.is_late)
        self.heartbeat.wait(self.patience)

    def best_weights(self) -> tuple[Path | None, ShardSource | None]:
        self.start_writing()
        record = self.newest_record()
        path = self.manager.best_weights()
        if record and record.best and not path:
            published = record.identity.best_copy
            raise JobError(
                f"the best weights of {self.name!r} are lost: restore {published}, or use the last weights."
            )
        wanted = record.best.get("shards") if record else None
        url = self.manager.found.places[-1].store.url
        return path, ShardSource(url, self.name, wanted) if wanted else None

    def finish(self) -> None:
        """Publish the newest checkpoint as the outcome of this job, and wait for the destination."""
        self.start_writing()
        record = self.newest_record()
        self.poll()
        if self.failure:
            raise self.failure
        if record:
            with explaining_failure(record, self.folder):
                self.manager.publish_locally(is_ending=True)
                self._plot(record)
                self.outputs.note_changes()
        advice.log_outcome(self.cfg, record, self._epochs_before)
        journal.write_to(None)  # the log must not grow after its upload
        self._deliver(is_ending=True, with_older=True)
        self.manager.claim.check()
        self.heartbeat.close("finished" if record and record.finished else "stopped", "", self.patience)
        if record:
            advice.log_results(self.cfg, record, self.manager.found.places[-1].url)

    def newest_record(self) -> Record | None:
        self._wait_for_commit()
        return self.manager.newest.record if self.manager.newest else None

    def salvage(self, reason: str, with_older: bool = False) -> None:
        """After a failure, still deliver the newest checkpoint. `with_older` adds those to go back to."""
        self.start_writing()
        try:
            self._wait_for_commit()
            with suppress(StoreError):
                if self._is_delivery_pending and not self._is_overwriting:
                    self.outputs.note_changes()
            with suppress(ReplacedError):
                if self._is_delivery_pending:
                    self._deliver(is_ending=False, with_older=with_older)
        except JobError as error:
            log.error(error)
        finally:
            self.heartbeat.close("failed", reason, LAST_STATUS_SECONDS)

    def withdraw_if_unused(self) -> None:
        """A job that is refused before its first save must not end the job that was training the run."""
        claim, newest = self.manager.claim, self.manager.newest
        has_saved = newest and newest.record.commit.generation == claim.status.generation
        if claim.is_taken and not (self._held or self._saving or has_saved):
            self.heartbeat.close("failed", "", seconds=LAST_STATUS_SECONDS)
            self._is_delivery_pending = False
            with suppress(StoreError):
                claim.withdraw()

    def close(self) -> None:
        self._held = None
        if self.upload:
            self.upload.close()

    def _clear_partials(self, place: StoredRun) -> None:
        """That also keeps a frozen predecessor from finishing a write later."""
        if self.manager.claim.is_taken:
            sent = [each.sent_as or key for key, each in self.outputs.there.items()]
            place.store.clear_partials([*sent, *self.outputs.results, self.outputs.list_key, *place.entries])

    @property
    def _newest_size(self) -> int:
        newest = self.manager.newest
        stored = {**newest.all_files, **newest.record.commit.shards} if newest else {}
        return sum(facts["size"] for facts in stored.values())

    @property
    def _is_overwriting(self) -> bool:
        """Until the first checkpoint, the folder still belongs to the run that is being overwritten."""
        return not self.manager.newest and bool(
            self.plan.record.identity.replaces or self.manager.found.is_lost
        )

    def _wait_for_commit(self) -> None:
        if saving := self._saving:
            wait([saving])
            try:
                saving.result()
            except JobError as error:
                self.failure = error
            finally:
                self._saving = None

    def _commit(self, snapshot: Snapshot) -> None:
        record, write, seconds_to_copy = snapshot
        began, used = time.monotonic() - seconds_to_copy, time.thread_time() - seconds_to_copy
        is_first = not self.manager.newest

        def write_all(folder: Path) -> None:
            write(folder)
            if self.manager.newest and write == self.manager.copy_of_newest:
                record.commit.shards = self.manager.newest.record.commit.shards
                return
            record.commit.shards = self.shards.collect(self.manager.shards_to_keep)
            settings = self.cfg.for_weights_file() | self.cfg.chosen_in(record.latest_metrics())
            embedded.add(folder / record.identity.weights, settings)
            for file, source in self.plan.carried.items() if is_first else ():
                files.copy(source, folder / file)

        with explaining_failure(record, self.folder):
            self.manager.commit(record, write_all)
            if is_first:
                journal.write_to(self.folder / owned.LOG)
            self.outputs.note_changes()
            if self.upload:
                self.upload.request()
            self._last_save = time.monotonic() - began
            self.pace.measured("commit", self._newest_size, time.thread_time() - used, self._last_save)
            if time.monotonic() > self._plot_due_at:
                self._plot(record)
        self._longest_save = max(self._longest_save, time.monotonic() - began)

    def _plot(self, record: Record) -> None:
        used = time.thread_time()
        plots.write_events(self.folder, record)
        plots.draw_curves(self.folder, record)
        pause = max(PLOT_EVERY_SECONDS, PLOT_COST_FACTOR * (time.thread_time() - used))
        self._plot_due_at = time.monotonic() + pause

    def _deliver(self, is_ending: bool, with_older: bool) -> None:
        if not self.upload or self._is_overwriting:
            return
        self._is_delivery_pending = False
        self.manager.is_hurried = self.stopper.is_urgent or not with_older
        give_up = time.monotonic() + (self.patience if self.manager.is_hurried else math.inf)
        self.manager.is_out_of_time = lambda: self.stopper.is_late() or time.monotonic() > give_up
        self.upload.request()
        self.upload.wait(self.patience, self.stopper.is_late)
        with suppress(StoreError):
            self.manager.publish_locally(is_ending)  # deletes the checkpoints that the upload still needed

    def _upload(self) -> None:
        upload = self.upload
        assert upload
        errors: list[StoreError] = []

        def send_outputs() -> None:
            errors.clear()
            try:
                self.outputs.send()
            except StoreError as error:  # one bad file must not hold up the checkpoint
                errors.append(error)

        if newest := self.manager.newest:
            began, used = time.monotonic(), time.thread_time()
            self.manager.upload(send_outputs, lambda: upload.has_waiting_request)
            if newest.record.commit.generation == self.manager.claim.status.generation:
                size = sum(facts["size"] for facts in newest.files.values())
                cost = time.thread_time() - used + size / SENT_BYTES_A_SECOND
                self.pace.measured("upload", self._newest_size, cost, time.monotonic() - began)
        else:
            send_outputs()
        if errors:
            raise errors[0]


@contextmanager
def explaining_failure(record: Record, folder: Path) -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        raise DivergedError(f"training diverged by step {record.step}: {error} is not finite.") from None
    except (OSError, RuntimeError, StoreError) as error:
        if isinstance(error, StoreError) and str(folder.parent) not in str(error):
            raise  # the destination's failure, not this disk's
        # Each framework has its own RuntimeError for a failed write. Any other is a bug, and keeps its traceback.
        if isinstance(error, RuntimeError) and not WRITE_FAILURE.search(str(error)):
            raise
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise JobError(
            f"cannot save step {record.step} in {folder} ({reason}). Earlier checkpoints are "
            "intact: free some disk space, then run the same command."
        ) from None
