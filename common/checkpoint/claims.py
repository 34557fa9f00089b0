"""One owner for each run. A job claims the run by writing its status file at the destination.

The claim with the highest generation owns the run. Nothing waits for a lease, and no write is conditional.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from common import files
from common.errors import ReplacedError, StoreError
from common.storage import Store

FOLDER = ".jobs"
CLAIM_KEY = re.compile(rf"[^/]+/{re.escape(FOLDER)}/\.(\d{{6,}})-[0-9a-f]{{8}}\.json")
HEARTBEAT_SECONDS = 30
ALIVE_SECONDS = 4 * HEARTBEAT_SECONDS
START_KEYS = ("generation", "started_at", "host", "first_step", "step", "state", "error", "had_no_step")
STARTS_KEPT = 1000
CLAIMS_KEPT = 5


def process_space() -> str:
    """Equal for two processes that can see each other's process ids."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


@dataclass
class Status:
    """What a job says about itself. It is stored as JSON under these names, and unknown keys are ignored."""

    generation: int = 0
    job_id: str = field(default_factory=lambda: secrets.token_hex(4))
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    process_space: str = ""
    started_at: float = field(default_factory=time.time)
    updated_at: float = 0.0  # by the store's clock, which all machines share
    state: str = "running"  # or "finished", "stopped" or "failed"
    error: str = ""
    had_no_step: bool = False  # its script failed in a resumed epoch that had no step left

    run_id: str = ""
    command: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    inexact: str = ""
    origin_step: int = -1  # where the run's first job began, which in a fork is a step of its source
    first_step: int = 0
    step: int = 0
    samples: int = 0
    data: str = ""  # what identifies the data that it was shown last
    made_again: list[str] = field(default_factory=list)  # the parts of the data that each epoch sets back
    losses: dict[str, dict[str, float]] = field(default_factory=dict)  # by step, for the next job to check
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # of the state, at some of those steps
    batches: dict[str, str] = field(default_factory=dict)  # a digest of each of their batches
    earlier_starts: list[dict[str, Any]] = field(default_factory=list)  # those that no checkpoint lists yet

    def key(self, run_name: str) -> str:
        return f"{run_name}/{FOLDER}/.{self.generation:06d}-{self.job_id}.json"

    def describe(self) -> str:
        started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.started_at))
        return f"job {self.generation} (host {self.host}, process {self.pid}, started {started})"


def claim_generations(keys: Iterable[str]) -> dict[str, int]:
    """The generation of each claim among these keys, the highest first."""
    found = {key: int(match[1]) for key in keys if (match := CLAIM_KEY.fullmatch(key))}
    return dict(sorted(found.items(), key=lambda item: item[1], reverse=True))


def with_starts(starts: Iterable[dict[str, Any]], statuses: Sequence[Status]) -> list[dict[str, Any]]:
    """A record's list of starts, brought up to date from status files. Only the latest of those are kept."""
    starts = [*starts, *(start for status in statuses for start in status.earlier_starts)]
    by_generation = {start["generation"]: start for start in starts}
    for status in statuses:
        by_generation[status.generation] = {name: getattr(status, name) for name in START_KEYS}
    return [by_generation[generation] for generation in sorted(by_generation)][-STARTS_KEPT:]


def read_statuses(store: Store, keys: Iterable[str]) -> list[Status]:
    """The status in each claim among these keys, the newest first. Unreadable ones are left out."""
    statuses = []
    for key in claim_generations(keys):
        try:
            stored = json.loads(store.read(key))
            status = Status()
            for name, default in vars(status).items():
                setattr(status, name, type(default)(stored.get(name, default)))
        except (ValueError, TypeError, AttributeError, RecursionError):
            continue
        except StoreError:
            if store.stat(key):  # else its job has withdrawn it
                raise
            continue
        statuses.append(status)
    return statuses


def live_job(store: Store, run_name: str, statuses: Sequence[Status]) -> Status | None:
    """The newest of these jobs, if it seems to be alive. The safety of checkpoints never depends on this guess."""
    if not statuses or (job := statuses[0]).state != "running":
        return None
    if job.process_space == process_space() and (job.pid == os.getpid() or not files.is_running(job.pid)):
        return None
    # Earlier releases wrote their own time, which may lie in the future.
    return job if abs(store.now(f"{run_name}/{FOLDER}") - job.updated_at) <= ALIVE_SECONDS else None


class Claim:
    """This job's claim on a run. Until `take` succeeds, it only watches for higher claims."""

    def __init__(self, store: Store, run_name: str, status: Status) -> None:
        self.store, self.run_name, self.status = store, run_name, status
        self.key = status.key(run_name)
        self.is_taken = False
        self._clock_error = 0.0  # how far the store's clock is ahead of this machine's

    def take(self) -> bool:
        """Write the claim, then look for rivals. Of two jobs that tie, at least one sees the other."""
        self.write()
        rivals = [generation for key, generation in self._list().items() if key != self.key]
        if max(rivals, default=0) >= self.status.generation:
            self.withdraw()
            return False
        self.is_taken = True
        return True

    def withdraw(self) -> None:
        self.is_taken = False
        self.store.delete(self.key)

    def write(self) -> None:
        """The file's own date would not do for `updated_at`, since a copy of a dead run gets a new one."""
        for _ in range(2):
            self.status.updated_at = began = time.time() + self._clock_error
            self.store.write(self.key, json.dumps(vars(self.status)).encode())
            entry, ended = self.store.stat(self.key), time.time() + self._clock_error
            if not entry or began - HEARTBEAT_SECONDS < entry.modified < ended + HEARTBEAT_SECONDS:
                return
            # Counted from the end, a slow write cannot put this job's time in the future.
            self._clock_error += entry.modified - ended

    def check(self) -> None:
        """Raise ReplacedError if a later job has claimed the run."""
        higher = [key for key, generation in self._list().items() if generation > self.status.generation]
        if not higher:
            return
        successor = "a later job"
        with suppress(StoreError, IndexError):
            successor = read_statuses(self.store, higher[:1])[0].describe()
        raise ReplacedError(
            f"{successor} has taken over the run at {self.store.url}/{self.run_name}, so this job stops "
            "and leaves the run to it. To train twice, give each job its own --ckpt_save_name."
        )

    def delete_old_claims(self, resumed_generation: int) -> None:
        """The claim of the job that wrote the resumed checkpoint stays: it has the losses to check."""
        earlier = {key: each for key, each in self._list().items() if each < self.status.generation}
        for key in list(earlier)[CLAIMS_KEPT - 1 :]:
            if earlier[key] != resumed_generation:
                self.store.delete(key)

    def _list(self) -> dict[str, int]:
        return claim_generations(self.store.list(f"{self.run_name}/{FOLDER}"))
