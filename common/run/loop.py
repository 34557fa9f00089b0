"""Run: the one object that a training script talks to.

with Run(cfg) as run:
    run.resume(state)
    for epoch in run.epochs():
        for indices in run.batches(len(train)):
            run.step_done(loss=step(*train[indices]))
        run.epoch_done(accuracy=evaluate(net, test))
"""

from __future__ import annotations

import errno
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, cast

import numpy as np

from common import files
from common.args import parse, with_defaults
from common.checkpoint.record import Record
from common.errors import JobError, UserError
from common.frameworks.state import State, Weights
from common.report import Progress, describe, journal, log, print_metrics
from common.run import batches, environment, exactness, loader, takeover
from common.run.output_files import OutputFiles
from common.run.plan import Model, Plan, Planner
from common.run.platform import Places
from common.run.ranks import Group
from common.run.saver import Saver
from common.run.stopping import Stopped, Stopper
from common.run.watchdog import Watchdog
from common.settings import Settings
from common.storage import FolderStore, Store, archives, inputs
from common.uploader import BackgroundUpload

ASSUMED_WEIGHTS_A_SECOND = 4e6  # with their optimizer state; for the time limit, until a save has been timed

T = TypeVar("T")


class Run:
    """Saves, uploads, stops and continues a loop. Entering it fills inherited values into `cfg`.

    With no `cfg` it reads the command line itself, and the keywords are the flags' `defaults`.
    `setup` is a framework's function that selects the device and joins the other ranks.
    `monitor` names the metric that chooses the best epoch, by default the first one given to
    `epoch_done`. Lower is better if its name ends in "loss", else higher.
    """

    record: Record  # the position and the history, from `resume` on
    group: Group  # this process's rank, and the number of ranks
    scratch: Path  # a folder of this process's own, which is neither kept nor uploaded

    def __init__(
        self,
        cfg: Settings | None = None,
        setup: Callable[[Any], Group] | None = None,
        monitor: str = "",
        **defaults: Any,
    ) -> None:
        if cfg and defaults:
            raise TypeError(f"set {', '.join(defaults)} in cfg: keywords are for a Run without one")
        cfg = cfg or parse(with_defaults(**defaults))
        self.cfg, self.monitor, self.group = cfg, monitor, Group()
        self._setup, self._script = setup, Path(sys._getframe(1).f_code.co_filename)
        self._cleanup = ExitStack()
        self._stopper = Stopper(cfg.max_minutes)
        self._watchdog = Watchdog(cfg.stall_minutes, self._stopper, self._salvage)
        # Only rank 0 has these.
        self._outputs: OutputFiles | None = None
        self._saver: Saver | None = None
        self._check: exactness.ResumeCheck | None = None

        self._is_training = False
        self._samples = 0  # in this epoch, and the steps that are left of it
        self._steps_left = 0
        self._steps_here = 0
        self._is_unsaved = False
        self._saved_at = self._epoch_began = time.monotonic()
        self._seconds_to_save = 0.0
        self._progress = Progress("", 0, "step")
        self._progress.close()

    def __enter__(self) -> Run:
        try:
            self._open()
        except BaseException as error:
            self._close(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._progress.close()
        self._watchdog.close()
        if self._is_training and (error is None or isinstance(error, Stopped)):
            is_left_by_break = error is None and self._steps_here and not self.record.finished
            if is_left_by_break:
                self.record.finished = self._is_unsaved = True
            if self._is_unsaved:
                self._save()
        return self._close(error)

    @property
    def output_dir(self) -> Path:
        """Files that the script writes anywhere in here reach --train_url too."""
        return self._places.local.root

    @property
    def destination(self) -> Store:
        """The place that outlives this machine: --train_url, else the output folder."""
        return self._places.stores[-1]

    @property
    def name(self) -> str:
        return self.cfg.ckpt_save_name if self.cfg.mode == "train" else self.cfg.ckpt_load_name

    @property
    def best(self) -> dict[str, Any]:
        """The metrics of the best epoch so far, if any."""
        return dict(self.record.result()["best"])

    @cached_property
    def data_dir(self) -> Path | None:
        """The data as a local folder, or None if the script should use its sample."""
        return self.group.together(self._places.fetch_data, self.cfg.prepare_minutes)

    @cached_property
    def input(self) -> Path:
        """--input as a local file or folder."""
        path = inputs.local_path(self.cfg.input, "--input")
        return inputs.local_folder(str(path), "--input") if archives.is_archive(path) else path

    def resume(self, state: Weights, data: str = "") -> bool:
        """Start or continue, loading `state`. False means that it still has its initial weights.

        `data` identifies the data set. It defaults to a fingerprint of `data_dir`, if that was used.
        """
        if not data and (folder := self.__dict__.get("data_dir")):
            data = inputs.fingerprint(filter(self._places.is_data(folder), files.visible_files(folder)))
        cfg, group = self.cfg, self.group
        self._state = cast(State, state)  # only training needs more than Weights
        self._stopper.is_immediate = False
        model = Model(state.shapes(), state.weights_file, state.best_file)
        settings = cfg.of_kind("training", "model")
        takeover.check_ranks_agree(group, {"data": data, "model": model.shapes, "settings": settings})

        plan = group.together(lambda: None if group.rank else self._plan(data, model))
        self.record, has_loaded = takeover.restore_on_all_ranks(group, plan, self._state, self.scratch)
        self._is_training = cfg.mode == "train"
        if self._is_training:
            if hasattr(state, "restore_environment"):
                state.restore_environment(self.record.environment)
            now = environment.describe(state, group.size)
            group.together(lambda: self._begin_saving(plan, now) if plan else None)
            self._seconds_to_save = sum(map(math.prod, model.shapes.values())) / ASSUMED_WEIGHTS_A_SECOND
            self._watchdog.start(group.rank, group.size)
        self._saved_at = time.monotonic()
        return has_loaded

    def epochs(self) -> Iterator[int]:
        """The epochs that are left, counted from 0. Each must end with `epoch_done`."""
        while not self.record.finished:
            epoch, self._epoch_began = self.record.epoch, time.monotonic()
            yield epoch
            if self.record.epoch == epoch:
                raise RuntimeError("end each epoch with run.epoch_done()")

    def count_steps(self, samples: int, size: int = 0, max_steps: int = 0) -> int:
        """How many rows `batches` gives for a whole epoch."""
        per_step = (size or self.cfg.batch_size) * self.group.size
        if per_step > samples:
            raise UserError(
                f"a step takes {per_step} samples, and the data has {samples}: lower --batch_size."
            )
        return min(samples // per_step, max_steps or samples)

    def batches(self, samples: int, size: int = 0, max_steps: int = 0) -> np.ndarray:
        """This rank's sample indices for the rest of the epoch, one row for each optimizer step.

        A row has `size` indices, by default --batch_size. `max_steps` shortens the epoch.
        """
        record, group = self.record, self.group
        size = size or self.cfg.batch_size
        per_step = size * group.size
        self.count_steps(samples, size)
        if self._check:
            self._check.epoch_begins(samples, per_step)
        record.samples_per_step = per_step
        self._samples = min(samples, max_steps * per_step or samples)
        order = batches.Order(self.cfg.seed, record.epoch, samples)
        rows = order.batches(record.sample, self._samples, size, group.rank, group.size)
        self._steps_left, done = len(rows), record.sample // per_step
        self._progress.close()
        self._progress = Progress(
            f"epoch {record.epoch + 1}/{record.last_epoch}", done + len(rows), "step", done
        )
        self._seed_step()
        self._watchdog.beat(is_step_next=bool(self._steps_here))  # a process's first step may compile
        return rows

    def blocks(self, samples: int, steps: int) -> Iterator[np.ndarray]:
        """As `batches`, but up to `steps` rows at a time, for a loop that runs several in one call.

        A block is full or a single row, so a compiler sees two shapes. None runs past a save or a stop.
        """
        rows = self.batches(samples)
        while len(rows):
            every, limit = self.cfg.save_every_steps, self.cfg.stop_after_steps
            room = min(
                every - self.record.step % every if every else steps,
                limit - self._steps_here if limit else steps,
            )
            block, rows = np.split(rows, [steps if min(room, len(rows)) >= steps else 1])
            yield block

    def load(
        self, make_sample: loader.MakeSample, samples: int, size: int = 0, workers: int = 0
    ) -> Iterator[loader.Batch]:
        """As `batches`, but stacks `make_sample(index, random)` for each index, in worker processes."""
        return loader.load(
            make_sample, self.batches(samples, size), self.cfg.seed, self.record.epoch, workers
        )

    def fraction(self, ahead: int = 0) -> float:
        """How much of the schedule is done before the next step, or the one `ahead` of it: 0 to 1."""
        record = self.record
        within = (record.sample + ahead * record.samples_per_step) / max(self._samples, 1)
        return (record.epoch - record.first_epoch + min(within, 1)) / self.cfg.epoch_size

    def random(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend only on the seed, the step and the rank."""
        return batches.stream(self.cfg.seed, purpose, self.record.step, self.group.rank)

    def step_done(self, **values: Any) -> None:
        """Count a finished step, or a block if the values are arrays. May save, or leave the loop."""
        record, cfg = self.record, self.cfg
        table = np.array([v if isinstance(v, np.ndarray) else float(v) for v in values.values()], np.float64)
        table = table.reshape(len(values), -1) if values else np.empty((0, 1))
        should_stop, table = self._poll(table)
        for column in table.T:  # one step at a time, so the sums do not depend on the blocks
            record.step += 1
            record.sample += record.samples_per_step
            of_step = dict(zip(values, column.tolist()))
            for name, value in of_step.items():
                if not math.isfinite(value):
                    raise JobError(f"training diverged at step {record.step}: {name} is {value}. Lower --lr.")
                total, count = record.sums.get(name, (0.0, 0))
                record.sums[name] = [total + value, count + 1]
            if self._check:
                self._check.step_done(of_step)
        steps = table.shape[1]
        self._steps_here += steps
        self._steps_left -= steps
        self._is_unsaved = True
        self._progress.advance(steps, **self._means())
        self._seed_step()

        if should_stop or (self._steps_left and self._is_at_step_limit()):
            raise Stopped
        is_due = cfg.save_every_steps and record.step % cfg.save_every_steps == 0
        is_due = is_due or 0 < cfg.save_every_seconds <= time.monotonic() - self._saved_at
        if is_due and self._steps_left:  # else the epoch's own save is next
            self._save()
        self._watchdog.beat(is_step_next=self._steps_left > 0)

    def watch(self, items: Collection[T], title: str = "evaluating") -> Iterator[T]:
        """Iterate with progress, and let a signal or the time limit interrupt.

        For work that is safe to repeat, such as evaluation before any state has been changed.
        """
        self._progress.close()
        with closing(Progress(title, len(items), "batch")) as progress:
            for item in items:
                if self.group.size == 1 and self._poll(np.empty(0))[0]:
                    raise Stopped
                self._watchdog.beat(is_step_next=False)
                yield item
                progress.advance()

    def is_due(self, every: int) -> bool:
        """Whether this epoch is an `every`-th one, or the last."""
        return (self.record.epoch + 1) % every == 0 or self.record.epoch + 1 == self.record.last_epoch

    def epoch_done(self, is_last: bool = False, /, **metrics: float) -> None:
        """Record an epoch's metrics, and save. A first argument of True finishes the run early."""
        record = self.record
        self._progress.close()
        self._watchdog.beat(is_step_next=False)
        metrics = self.group.share({name: float(value) for name, value in metrics.items()})
        values = {**self._means(), **metrics}
        record.epoch, record.sample, record.sums = record.epoch + 1, 0, {}
        record.finished = self.group.share(is_last) or record.epoch >= record.last_epoch
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        record.history.append({"epoch": record.epoch, "step": record.step, **row})
        record.times.append(time.time())

        monitor = self.monitor or next(iter(metrics), "")
        if (score := row.get(monitor)) is not None:
            record.rank_epoch(-score if monitor.endswith("loss") else score)
        seconds = time.monotonic() - self._epoch_began
        log.info(
            f"epoch {record.epoch}/{record.last_epoch}  step {record.step}  {describe(values)}  {seconds:.1f} s"
        )
        should_stop = self._poll(np.empty(0))[0] or self._is_at_step_limit()
        self._save()
        if should_stop and not record.finished:
            raise Stopped

    def load_best(self, state: Weights) -> None:
        """After the last epoch, load the best weights into a state with no optimizer, on rank 0."""
        if self._saver and (path := self._saver.best_weights()):
            state.load_weights(path, partial=False)

    def wait_until_saved(self) -> None:
        """Wait until the latest checkpoint has reached the destination. Training never needs this."""
        self._watchdog.beat(is_step_next=False)
        if self._saver:
            self._saver.wait()
        self._watchdog.beat(is_step_next=bool(self._steps_here) and self._steps_left > 0)

    def choose_split(self, splits: Collection[str]) -> str:
        """The split for --mode eval: --split if the data has it, else the one that it has."""
        if not (name := next((name for name in (self.cfg.split, "val", "test") if name in splits), None)):
            raise UserError("the data has no validation or test split: check --data_url.")
        log.info(f"Scoring the {name} split.")
        return name

    def report(self, metrics: Mapping[str, float]) -> None:
        """Print the outcome of --mode eval: one JSON object, on the last line."""
        if self.group.rank == 0:
            print_metrics(metrics)

    def _seed_step(self) -> None:
        if seed := getattr(self._state, "seed", None):
            seed(self.random("framework"))

    def _means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.record.sums.items()}

    def _is_at_step_limit(self) -> bool:
        return 0 < self.cfg.stop_after_steps <= self._steps_here

    def _poll(self, values: np.ndarray) -> tuple[bool, np.ndarray]:
        """Whether any rank has a reason to stop, and the mean of `values` over the ranks."""
        stopper, saver = self._stopper, self._saver
        if saver:
            saver.poll()
        seconds_to_save = max(self._seconds_to_save, saver.seconds_to_save if saver else 0)
        reasons = [stopper.signal, stopper.is_time_up(seconds_to_save), bool(saver and saver.failure)]
        everyone = self.group.gather(np.append(reasons, values))
        stopper.hear(int(everyone[:, 0].max()))
        return bool(everyone[:, :3].any()), everyone[:, 3:].mean(0).reshape(values.shape)

    def _save(self) -> None:
        self._watchdog.beat(is_step_next=False)
        if self._saver and self._check:
            self._saver.save(self.record, self._state.capture)
            self._check.saved()
        self._is_unsaved, self._saved_at = False, time.monotonic()

    def _open(self) -> None:
        cfg = self.cfg
        self._cleanup.callback(self._watchdog.close)
        if cfg.pretrained and cfg.ckpt_load_name:
            raise UserError(
                "--pretrained starts a new run and --ckpt_load_name continues one: give only one."
            )
        if cfg.mode == "predict" and not cfg.input:
            raise UserError("--mode predict needs something to look at: give --input an image or a folder.")
        if self._setup:
            self.group = self._setup(cfg)
        log.setLevel(logging.ERROR if self.group.rank else logging.INFO)
        self._stopper.is_immediate = self.group.size == 1
        self._stopper.listen()
        self._cleanup.callback(self._stopper.close)
        self.scratch = self._cleanup.enter_context(files.scratch_folder())
        self._places = Places(cfg, self._script, self.group)
        self._places.settle(cfg, self.group.from_rank_0(self._look_up))

    def _look_up(self) -> dict[str, Any]:
        """Find the run and check the destination, before any time is spent on data. Returns what is inherited."""
        cfg, places = self.cfg, self._places
        is_training = cfg.mode == "train"
        if is_training:
            self._cleanup.enter_context(places.lock_local_folder())
        places.check_reachable()
        self._planner = Planner(cfg, places, self._script, FolderStore(self.scratch / "downloads"))
        newest = self._planner.own.newest
        if not is_training:
            self._planner.source()
        elif not (newest and newest.record.finished):
            places.check_writable()
        if places.remote and cfg.mode != "eval":
            self._outputs = OutputFiles(
                places.local, places.remote, cfg.ckpt_save_name if is_training else ""
            )
        return self._planner.inherited

    def _plan(self, data: str, model: Model) -> Plan:
        planner = self._planner
        if self.cfg.mode == "train":
            plan, manager = takeover.take_over(planner, lambda: planner.decide(data, model))
            self._saver = Saver(manager, plan, self._outputs, self._stopper, self.cfg.upload_wait_seconds)
            self._cleanup.callback(self._saver.close)
        else:
            plan = planner.for_inference(model)
        for level, text in plan.notes:
            log.log(level, text)
        return plan

    def _begin_saving(self, plan: Plan, now: dict[str, Any]) -> None:
        saver = self._saver
        assert saver
        if not plan.record.finished:
            exactness.check_environment(plan.record, now)
            self._check = exactness.ResumeCheck(plan, saver.manager.claim.status, saver.heartbeat.request)
        saver.begin()

    def _close(self, error: BaseException | None) -> bool:
        """Deliver what there is. Exits unless the status is 0; False lets a script's bug through."""
        self._stopper.is_immediate = False
        error = _explained(error)
        is_stopped = isinstance(error, Stopped)
        with self._cleanup:
            self._cleanup.callback(journal.write_to, None)
            try:
                if error is None or is_stopped:
                    # The ranks wait, or their launcher would end rank 0 in the middle of its upload.
                    self.group.from_rank_0(self._finish)
                elif isinstance(error, JobError):
                    raise error
                else:
                    self._salvage(repr(error))
            except JobError as failure:
                log.error(failure)
                if self._saver and isinstance(failure, UserError):
                    self._saver.withdraw_if_unused()
                self._salvage(str(failure))
                sys.exit(failure.status)
        if is_stopped and self._stopper.signal:
            sys.exit(128 + self._stopper.signal)
        return is_stopped

    def _finish(self) -> None:
        if self._check:
            self._check.report()
        if self._saver:
            self._saver.finish()
        elif self._outputs and self.cfg.mode != "train":
            diff = self._outputs.diff
            with closing(BackgroundUpload(self._outputs.send, diff.local.url, diff.remote.url)) as upload:
                upload.request()
                upload.wait(self.cfg.upload_wait_seconds, self._stopper.is_late)

    def _salvage(self, reason: str) -> None:
        if self._saver:
            self._saver.salvage(reason)


def _explained(error: BaseException | None) -> BaseException | None:
    """A full disk can strike any write of the script's or the framework's, and each has its own exception."""
    reasons = [text for text in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)) if text in str(error)]
    if not reasons or isinstance(error, JobError):
        return error
    return JobError(
        f"{reasons[0]}. Earlier checkpoints are intact: free some disk space, then run the same command."
    )
