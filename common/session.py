"""One process's part in a run: open it, load it on every rank, and close it with the right status."""

from __future__ import annotations

import errno
import logging
import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np

from common import files
from common.errors import JobError, StoreError, UserError
from common.group import Group
from common.job import Job
from common.record import Record
from common.report import describe, journal, log
from common.saver import Saver
from common.settings import Settings
from common.start import Plan, Start
from common.state import State, Weights
from common.stopping import Stopped, Stopper
from common.uploader import Uploader

ASSUMED_WEIGHTS_A_SECOND = 4e6  # with their optimizer state; for the time limit, until a save has been timed


class Session:
    job: Job
    state: State
    start: Start  # this and what follows is rank 0's alone
    saver: Saver | None = None
    uploader: Uploader | None = None

    def __init__(self, cfg: Settings, script: Path, setup: Callable[[Any], Group] | None) -> None:
        self.cfg, self.script, self.setup = cfg, script, setup
        self.group = Group()
        self.stopper = Stopper(cfg.max_minutes)
        self.is_training = False
        self._cleanup = ExitStack()
        self._failure: JobError | None = None  # rank 0's, until the others have heard of it
        self._saving_guess = 0.0

    def open(self) -> None:
        cfg = self.cfg
        if cfg.pretrained and cfg.ckpt_load_name:
            raise UserError(
                "--pretrained starts a new run and --ckpt_load_name continues one: give only one."
            )
        if cfg.mode == "predict" and not cfg.input:
            raise UserError("--mode predict needs something to look at: give --input an image or a folder.")
        if self.setup:
            self.group = self.setup(cfg)
        log.setLevel(logging.ERROR if self.group.rank else logging.INFO)
        self.stopper.is_immediate = self.group.size == 1
        self.stopper.listen()
        self._cleanup.callback(self.stopper.close)
        self.scratch = self._cleanup.enter_context(files.scratch_folder())
        self.job = Job(cfg, self.script, self.group)
        self.job.settle(cfg, self.group.from_rank_0(self._look_up))

    def resume(self, weights: Weights, data: str) -> tuple[Record, bool]:
        """Put every rank in the state that rank 0 chooses. To train, `weights` must be a whole State."""
        state = self.state = cast(State, weights)
        group = self.group
        self.stopper.is_immediate = False
        shapes = state.shapes()
        own = {"data": data, "model": shapes, "settings": self.cfg.of_kind("training", "model")}
        first = group.share(own)
        group.together(lambda: _check_agreement(group.rank, first, own))

        plan = group.together(lambda: None if group.rank else self._decide(data, shapes))
        source = plan and (plan.checkpoint or plan.weights)
        told: Any = plan and [
            asdict(plan.record),
            source and source.name,
            bool(plan.checkpoint),
            plan.partial,
        ]
        stored, name, is_checkpoint, is_partial = group.share(told)
        if name and group.size > 1:
            paths = [] if not source else sorted(source.iterdir()) if is_checkpoint else [source]
            group.share_files(paths, self.scratch)
            source = source or (self.scratch if is_checkpoint else self.scratch / name)
        if source and is_checkpoint:
            state.restore(source)
        elif source:
            state.load_weights(source, is_partial)

        self.is_training = self.cfg.mode == "train"
        if self.is_training:
            group.together(lambda: self._begin_saving(plan) if plan else None)
            self._saving_guess = sum(map(math.prod, shapes.values())) / ASSUMED_WEIGHTS_A_SECOND
        return Record.from_json(stored), bool(source)

    def poll(self, values: np.ndarray) -> tuple[bool, np.ndarray]:
        """Whether any rank has a reason to stop, and the mean of `values` over the ranks."""
        saving = self._saving_guess
        if saver := self.saver:
            self._guard(lambda: saver.wait(block=False))
            saving = max(saving, saver.longest_save + (self.uploader.longest_sync if self.uploader else 0))
        reasons = [self.stopper.signal, self.stopper.is_time_up(saving), self._failure is not None]
        everyone = self.group.gather(np.append(reasons, values))
        self.stopper.signal = self.stopper.signal or int(everyone[:, 0].max())
        return bool(everyone[:, :3].any()), everyone[:, 3:].mean(0).reshape(values.shape)

    def save(self, record: Record, is_ending: bool, score: float | None) -> None:
        if (saver := self.saver) and not self._failure:
            self._guard(lambda: saver.save(record, self.state.capture, is_ending, score))

    def close(self, error: BaseException | None) -> bool:
        """Deliver what there is. Exits unless the status is 0; False lets a script's bug through."""
        self.stopper.is_immediate = False
        error = _explained(error)
        is_stopped = isinstance(error, Stopped)
        is_clean = error is None or is_stopped
        with self._cleanup:
            self._cleanup.callback(journal.write_to, None)
            try:
                if is_clean:  # the ranks wait, or their launcher would end rank 0 in mid-upload
                    self.group.from_rank_0(self._finish)
                elif isinstance(error, JobError):
                    raise error
            except JobError as failure:
                log.error(failure)
                self._salvage(is_delivery_pending=not is_clean or self._failure is not None)
                sys.exit(failure.status)
            if not is_clean:
                self._salvage(is_delivery_pending=True)
        if is_stopped and self.stopper.signal:
            sys.exit(128 + self.stopper.signal)
        return is_stopped

    def _look_up(self) -> dict[str, Any]:
        cfg, job = self.cfg, self.job
        if cfg.mode == "train":
            self._lock()
        try:
            job.check_reachable()
        except StoreError as error:
            raise type(error)(f"{error}: check --train_url, the endpoint and the keys.") from None
        self.start = Start(cfg, job, self.script, self.scratch)
        if cfg.mode != "train":
            self.start.source()
        newest = self.start.own.newest
        if cfg.mode == "train" and not (newest and newest.record.finished):
            job.check_writable()
        if job.remote and cfg.mode != "eval":
            self.uploader = Uploader(job.local, job.remote, cfg.ckpt_save_name if cfg.mode == "train" else "")
            self._cleanup.callback(self.uploader.close)
        return self.start.inherited

    def _lock(self) -> None:
        folder, name = self.job.local.root, self.cfg.ckpt_save_name
        if (folder / name).is_file():
            raise UserError(f"{folder / name} is a file: move it, or choose another --ckpt_save_name.")
        try:
            lock = files.try_lock(folder / f".{name}.lock")
        except OSError as error:
            raise UserError(
                f"cannot write in {folder} ({error.strerror}): choose another --output_dir or --train_url."
            ) from None
        if not lock:
            raise UserError(
                f"another job is training {name!r} in {folder}: stop it, or choose another --ckpt_save_name."
            )
        self._cleanup.enter_context(lock)

    def _decide(self, data: str, shapes: dict[str, list[int]]) -> Plan:
        suffix = Path(self.state.weights_file).suffix
        if self.cfg.mode != "train":
            return self.start.for_inference(shapes, suffix)
        plan = self.start.decide(data, shapes, suffix)
        plan.record.weights, plan.record.best_copy = self.state.weights_file, self.state.best_file
        newest = self.start.own.newest
        if newest and newest.record.finished and not plan.record.finished:
            self.job.check_writable()
        return plan

    def _begin_saving(self, plan: Plan) -> None:
        self.saver = Saver(self.job, self.start.own, plan, self.uploader)

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except JobError as error:
            self._failure = error

    def _finish(self) -> None:
        patience, is_late = self.cfg.upload_wait_seconds, self.stopper.is_late
        if not (saver := self.saver):
            if self.uploader and self.cfg.mode != "train":
                self.uploader.request(None)
                self.uploader.wait(patience, is_late)
            return
        self._guard(saver.wait)
        if self._failure:
            raise self._failure
        saver.publish_ending()
        if record := saver.saved:
            outcome = "Finished" if record.finished else "Stopped and saved"
            log.info(f"{outcome} at epoch {record.epoch}, step {record.step}.")
            for title, key in (("Last", "metrics"), ("Best", "best")):
                if metrics := record.result()[key]:
                    log.info(f"{title}: {describe(metrics)}")
        else:
            log.info("Stopped before the first step. Run the same command to continue.")
        journal.write_to(None)  # the log must not grow after its upload
        saver.deliver(patience, is_late)
        if record:
            again = "" if record.finished else " Run the same command to continue."
            log.info(f"Results are in {self.job.stores[-1].url}/{self.cfg.ckpt_save_name}.{again}")

    def _salvage(self, is_delivery_pending: bool) -> None:
        """After a failure, still deliver the checkpoints that were good."""
        if self.saver and is_delivery_pending:
            with suppress(JobError):
                self.saver.wait()
            try:
                self.saver.deliver(self.cfg.upload_wait_seconds, self.stopper.is_late)
            except JobError as error:
                log.error(error)


def _explained(error: BaseException | None) -> BaseException | None:
    """A full disk can strike any write of the script's or the framework's, and each has its own exception."""
    reason = next(
        (text for text in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)) if text in str(error)), None
    )
    if not reason or isinstance(error, JobError):
        return error
    return JobError(
        f"{reason}. Earlier checkpoints are intact: free some disk space, then run the same command."
    )


def _check_agreement(rank: int, first: dict[str, Any], own: dict[str, Any]) -> None:
    if differing := [name for name in own if own[name] != first[name]]:
        raise UserError(f"rank {rank} and rank 0 differ in their {differing[0]}: give every node the same.")
