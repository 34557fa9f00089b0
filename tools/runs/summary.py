"""Find the runs in a place, and tell how each one stands. This reads manifests and status files, no weights."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from common import files
from common.checkpoint.claims import CLAIM_KEY, Status, live_job, read_statuses, with_starts
from common.checkpoint.manifest import DamagedError, Manifest, newest_first
from common.checkpoint.newest import add_best_checksums
from common.checkpoint.record import Record
from common.checkpoint.results import RESULT
from common.checkpoint.stored import CHECKPOINT_KEY, StoredRun
from common.errors import StoreError, UserError
from common.settings import WEIGHT_SUFFIXES
from common.storage import Store, is_url, open_store
from common.storage.threads import in_parallel

T = TypeVar("T")

READ_TRIES = 100
NAMES_SHOWN = 20
PRUNED = ".pruned.json"  # the epoch up to which `prune` has deleted the kept checkpoints


@dataclass
class RunSummary:
    """`name` is the run's path under the place, such as "job-7/checkpoint"."""

    name: str
    place: StoredRun
    newest: Manifest | None = None  # complete, and with its history
    jobs: list[Status] = field(default_factory=list)  # the newest first
    live_job: Status | None = None
    result: dict[str, Any] = field(default_factory=dict)  # as it is published
    problem: str = ""  # why the run cannot be read

    @property
    def record(self) -> Record | None:
        return self.newest.record if self.newest else None

    def status(self) -> tuple[str, str]:
        """One of running, finished, stopped, failed and killed, with a reason if there is one."""
        record, job = self.record, next(iter(self.jobs), None)
        if self.live_job:
            return "running", ""
        if self.problem:
            return "failed", self.problem
        is_published = record and self.result.get("step") == record.step
        # A start that only completes a finished run's upload writes no status file.
        is_from_last_job = record and not (
            job and job.generation > record.commit.generation and job.state != "stopped"
        )
        if record and record.finished and is_from_last_job and self.result.get("status") == "finished":
            return "finished", record.warning or (job.error if job else "")
        if not job:  # checkpoint format 1, or a copy without the hidden files
            return (
                ("stopped", "") if is_published else ("killed", "it has no status file, so it may be running")
            )
        if job.state == "failed":
            return "failed", job.error
        return ("killed", "") if job.state == "running" else ("stopped", record.warning if record else "")

    @property
    def is_exact(self) -> bool | None:
        """None if that is unknown, as in checkpoint format 1."""
        return not self.inexact_reason if self.record and self.record.commit.generation else None

    @property
    def inexact_reason(self) -> str:
        return (self.record.exactness.inexact if self.record else "") or (
            self.live_job.inexact if self.live_job else ""
        )

    @property
    def best_score(self) -> tuple[str, float, int] | None:
        """The metric that ranks the epochs, its best value, and the epoch of that."""
        if not (self.record and self.record.scores.ranking):
            return None
        best, name = self.record.best, self.record.scores.monitor or "score"
        return name, best["row"].get(name, best["score"]), best["row"]["epoch"]

    @property
    def last_seen(self) -> float:
        if self.jobs:
            return max(job.updated_at for job in self.jobs)
        return max([self.record.commit.saved_at, *self.record.scores.times[-1:]]) if self.record else 0.0

    def size(self) -> int:
        """In bytes, with the last weights, which lie beside the run's folder."""
        total = sum(entry.size for entry in self.place.entries.values())
        if self.record and not self.record.identity.is_last_inside:
            last = self.place.entry(self.record.last_copy(self.place.run_name))
            total += last.size if last else 0
        return total

    def starts(self) -> list[dict[str, Any]]:
        """Each job that has trained the run, the earliest first."""
        run_id = self.record.identity.run_id if self.record else self.jobs[0].run_id if self.jobs else ""
        of_run = [job for job in self.jobs if job.run_id == run_id]
        return with_starts(self.record.identity.starts if self.record else [], of_run)

    def lost_epochs(self) -> list[int]:
        """The epochs that --keep_every_epochs kept, and whose checkpoints are neither here nor pruned."""
        record, place = self.record, self.place
        if not (record and record.scores.milestones) or self.live_job:  # a live job may yet send them
            return []
        pruned = {}
        if (key := f"{place.run_name}/{PRUNED}") in place.entries:
            with suppress(ValueError, TypeError):
                pruned = dict(json.loads(place.store.read(key)))
        kept = {each.record.epoch for each in place.usable(record) if not each.record.position.sample}
        wanted = (
            epoch
            for first, last, every in record.scores.milestones
            for epoch in range(first, last + 1, every)
        )
        return [
            epoch for epoch in wanted if epoch not in kept and epoch > pruned.get(record.identity.run_id, 0)
        ]

    def need_checkpoint(self) -> Manifest:
        if not self.newest:
            raise UserError(
                f"{self.place.url} has no checkpoint to use: {self.problem or 'none is saved yet'}."
            )
        return self.newest


def describe_lost(epochs: list[int]) -> str:
    return f"lost: the checkpoints that --keep_every_epochs kept at epoch {', '.join(map(str, epochs))}"


def names_in(location: str, store: Store) -> list[str]:
    """The runs at any depth, since a platform gives each job a folder of its own."""
    if not is_url(location) and not files.at(location).is_dir():
        raise UserError(f"{location} is not a folder: give the folder or the URL that --train_url named.")
    names = set()
    for key in store.list():
        parts = key.split("/")
        for depth in range(len(parts) - 1):
            rest = "/".join(["name", *parts[depth:]])
            if CHECKPOINT_KEY.fullmatch(rest) or CLAIM_KEY.fullmatch(rest):
                names.add("/".join(parts[:depth]))
                break
    if "" in names:
        raise UserError(f"{location} is a run's own folder: give the folder above it, and the run's name.")
    return sorted(names)


def read_all(location: str, reduce: Callable[[RunSummary], T], threads: int = 8) -> list[T]:
    """What `reduce` makes of each run. The histories of all runs together may not fit in memory."""
    store = open_store(location)
    return in_parallel(lambda name: reduce(_read(store, name)), names_in(location, store), threads)


def read_one(location: str, name: str) -> RunSummary:
    name, store = name.strip("/"), open_store(location)
    if not {"", ".", ".."} & set(name.split("/")):
        # As with --ckpt_load_name, the name of the last weights stands for their run.
        for each in dict.fromkeys([name, *(name.removesuffix(suffix) for suffix in WEIGHT_SUFFIXES)]):
            run = _read(store, each)
            if run.place.sizes or run.jobs or run.problem:
                return run
    names = names_in(location, store)
    shown = ", ".join(names[:NAMES_SHOWN]) + (" and more" if len(names) > NAMES_SHOWN else "")
    raise UserError(f"there is no run named {name!r} in {location}. It holds: {shown or 'no runs'}.")


def has_moved_on(place: StoredRun) -> bool:
    """Scan again, and say whether a job has written or deleted anything since the last scan."""
    before = place.entries
    return place.scan().entries != before


def _read(store: Store, name: str) -> RunSummary:
    folder, _, own_name = name.rpartition("/")
    return read_run(name, StoredRun(store.inside(folder) if folder else store, own_name).scan())


def read_run(name: str, place: StoredRun) -> RunSummary:
    for tries_left in reversed(range(READ_TRIES)):  # a live job may delete what this is reading
        run = RunSummary(name, place)
        try:
            _fill_in(run)
        except StoreError:
            if not (tries_left and has_moved_on(place)):
                raise
        except UserError as error:  # a newer format
            run.problem = str(error)
            break
        else:
            if not (run.problem and has_moved_on(place)):
                break
    return run


def _fill_in(run: RunSummary) -> None:
    place = run.place
    run.jobs = read_statuses(place.store, place.entries)
    run.live_job = live_job(place.store, place.run_name, run.jobs)
    for name in newest_first(place.sizes):
        with suppress(DamagedError):
            run.newest = place.with_history(place.complete(name))
            add_best_checksums(run.newest, [place])
            break
    if (key := f"{place.run_name}/{RESULT}") in place.entries:
        with suppress(ValueError, TypeError):
            run.result = dict(json.loads(place.store.read(key)))
    place.all_complete()  # now, so that nothing is read later, when it may be gone
    if not run.newest and (place.epochs_shown() or place.head()):
        run.problem = "no complete checkpoint is left"
