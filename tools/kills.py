"""Kill a training command at random moments, wipe its machine, and start it again."""

from __future__ import annotations

import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from common.checkpoint.claims import Status, read_statuses
from common.checkpoint.manifest import MANIFEST, DamagedError, Manifest, newest_first
from common.checkpoint.stored import StoredRun
from common.errors import JobError, StoreError
from common.storage import Store

MOMENTS = ("mid-save", "mid-upload", "any moment")


def wipe(disk: Path) -> None:
    shutil.rmtree(disk, ignore_errors=True)


@dataclass
class Kill:
    moment: str
    kept_step: int  # the newest complete checkpoint at the destination after the kill
    resumed_step: int | None = None  # where the next start resumed, by its status file


@dataclass
class Trial:
    """A command, and what to wipe between its starts. The first of `disks` is rank 0's output folder."""

    command: Callable[[int], Sequence[str]]  # by the number of the start
    disks: Sequence[Path]
    store: Store  # the destination
    name: str = "checkpoint"
    env: Mapping[str, str] | None = None
    cwd: Path | None = None
    timeout: float = 3600
    kills: list[Kill] = field(default_factory=list)
    linger: float = 0.2  # "any moment" is within this many seconds
    damaged: set[str] = field(default_factory=set)  # checkpoints that do not count as kept
    wipe: Callable[[Path], None] = wipe
    output: str = ""  # of the latest start
    started_at: int | None = None  # the step at which it began, if it claimed the run

    @property
    def kept_step(self) -> int:
        return self.kills[-1].kept_step if self.kills else 0

    def finish(self) -> Manifest:
        """Run to the end, and return the last checkpoint."""
        self._start(lambda: False, "", random.Random())
        if not (last := self.newest()):
            raise JobError(f"the command left no checkpoint in {self.store.url}: does it use Run?")
        return last

    def kill_after(self, step: int, moment: str, generator: random.Random) -> bool:
        """Start, and SIGKILL once the destination holds `step`. False if the run finished first."""
        return self._count_kill(self._start(lambda: self.holds(step), moment, generator), moment)

    def kill_when(self, is_due: Callable[[], bool], moment: str, flags: Sequence[str] = ()) -> bool:
        """Start with these further flags, and SIGKILL once `is_due`. False if the run finished first."""
        return self._count_kill(self._start(is_due, moment, random.Random(0), flags), moment)

    def run_until_stopped(self, moment: str, was_asked: Callable[[], bool]) -> bool:
        """Start a job that gets a signal from elsewhere. Each launcher has its own status for that."""
        try:
            self._start(lambda: False, "", random.Random())
        except JobError:
            if not (was_asked() and self.jobs()[0].state in ("stopped", "finished")):
                raise
        return self._count_kill(was_asked(), moment)

    def kill_repeatedly(self, kills: int, steps: int, seed: int) -> None:
        """Kill at random steps in the first four fifths of a run, taking the moments in turn."""
        generator = random.Random(seed)
        for number, step in enumerate(sorted(generator.uniform(0, 0.8 * steps) for _ in range(kills))):
            step = max(int(step), self.kept_step + 1)
            if step >= steps or not self.kill_after(step, MOMENTS[(seed + number) % len(MOMENTS)], generator):
                return

    def checkpoints(self, limit: int | None = None) -> list[Manifest]:
        """The complete checkpoints at the destination, newest first."""
        place = StoredRun(self.store, self.name).scan()
        found: list[Manifest] = []
        for name in newest_first(place.sizes):
            if len(found) != limit and name not in self.damaged:
                with suppress(DamagedError):
                    found.append(place.with_history(place.complete(name)))
        return found

    def newest(self) -> Manifest | None:
        return next(iter(self.checkpoints(limit=1)), None)

    def jobs(self) -> list[Status]:
        """The status of the latest jobs, the newest first."""
        return read_statuses(self.store, StoredRun(self.store, self.name).scan().entries)

    def _count_kill(self, is_killed: bool, moment: str) -> bool:
        newest = self.newest()
        if not is_killed and (not newest or newest.record.finished):
            return False
        self.kills.append(Kill(moment if is_killed else "a clean stop", newest.record.step if newest else 0))
        for disk in self.disks:
            self.wipe(disk)
        return True

    def _start(
        self, is_due: Callable[[], bool], moment: str, generator: random.Random, flags: Sequence[str] = ()
    ) -> bool:
        deadline = time.monotonic() + self.timeout
        earlier_jobs = {job.job_id for job in self.jobs()}
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            command = [*self.command(len(self.kills)), *flags]
            process = psutil.Popen(
                command, env=self.env, cwd=self.cwd, stdout=output, stderr=subprocess.STDOUT
            )

            def wait_for(is_so: Callable[[], object], pause: float, seconds: float = self.timeout) -> None:
                until = min(deadline, time.monotonic() + seconds)
                while process.poll() is None and time.monotonic() < until:
                    with suppress(StoreError):  # pruning, under our eyes
                        if is_so():
                            return
                    time.sleep(pause)

            try:
                wait_for(is_due, 0.05)
                family = process.children(recursive=True) if process.poll() is None else []
                if moment == "mid-save":
                    wait_for(self._is_saving, 0.0005, 1)
                elif moment == "mid-upload":
                    wait_for(self._is_uploading, 0.0005, 1)
                else:
                    wait_for(lambda: False, 0.005, generator.uniform(0, self.linger))
                status = process.poll()
                kill_tree(process)
                for member in family:
                    with suppress(psutil.Error):
                        member.kill()
            finally:
                kill_tree(process)
            output.seek(0)
            self.output = output.read()
        new_jobs = [job for job in self.jobs() if job.job_id not in earlier_jobs]
        self.started_at = new_jobs[0].first_step if new_jobs else None
        if self.kills and self.started_at is not None:
            self.kills[-1].resumed_step = self.started_at
        if status or time.monotonic() > deadline:
            ending = f"ended with status {status}" if status else "hung"
            raise JobError(f"the command {ending}:\n{self.output[-3000:]}")
        return status is None

    def holds(self, step: int) -> bool:
        return not step or bool((last := self.newest()) and last.record.step >= step)

    def _is_saving(self) -> bool:
        folders = (self.disks[0] / self.name / "checkpoints").glob("*")
        return any(not (folder / MANIFEST).exists() for folder in sorted(folders)[-1:])

    def _is_uploading(self) -> bool:
        sizes = StoredRun(self.store, self.name).scan().sizes
        return any(MANIFEST not in sizes[name] for name in newest_first(sizes)[:1])


def kill_tree(process: psutil.Popen) -> None:
    """SIGKILL a process and all that it started, as the end of a container does."""
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                member.kill()
    process.wait()
