"""Run: the one object that a training script talks to.

with Run(cfg) as run:
    run.resume(state)
    for epoch in run.epochs():
        for indices in run.batches(len(train)):
            run.step_done(loss=step(*train[indices]))
        run.epoch_done(accuracy=evaluate(net, test))
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from common import archives, batches, files, inputs, loader
from common.args import parse, with_defaults
from common.errors import JobError, UserError
from common.group import Group
from common.record import Record
from common.report import Progress, describe, log, print_metrics
from common.session import Session
from common.settings import Settings
from common.state import Weights
from common.stopping import Stopped
from common.storage import Store

T = TypeVar("T")


class Run:
    """Saves, uploads, stops and continues a loop. Entering it fills inherited values into `cfg`.

    With no `cfg` it reads the command line itself, and the keywords are the flags' `defaults`.
    `setup` is a framework's function that selects the device and joins the other ranks.
    `monitor` names the metric that chooses the best epoch, by default the first one given to
    `epoch_done`. Lower is better if its name ends in "loss", else higher.
    """

    record: Record  # the position and the history, from `resume` on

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
        self.cfg, self.monitor = cfg, monitor
        self._session = Session(cfg, Path(sys._getframe(1).f_code.co_filename), setup)
        self._samples = 0  # in this epoch, and the steps that are left of it
        self._steps_left = 0
        self._steps_here = 0
        self._is_unsaved = False
        self._saved_at = self._epoch_began = time.monotonic()
        self._progress = Progress("", 0, "step")
        self._progress.close()

    def __enter__(self) -> Run:
        try:
            self._session.open()
        except BaseException as error:
            self._session.close(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._progress.close()
        if self._session.is_training and (error is None or isinstance(error, Stopped)):
            is_left_by_break = error is None and self._steps_here and not self.record.finished
            if is_left_by_break:
                self.record.finished = self._is_unsaved = True
            if self._is_unsaved:
                self._save(is_ending=True)
        return self._session.close(error)

    @property
    def group(self) -> Group:
        return self._session.group

    @property
    def output_dir(self) -> Path:
        """Files that the script writes anywhere in here reach --train_url too."""
        return self._session.job.local.root

    @property
    def destination(self) -> Store:
        """The place that outlives this machine: --train_url, else the output folder."""
        return self._session.job.stores[-1]

    @property
    def name(self) -> str:
        return self.cfg.ckpt_save_name if self.cfg.mode == "train" else self.cfg.ckpt_load_name

    @property
    def scratch(self) -> Path:
        """A folder of this process's own, which is neither kept nor uploaded."""
        return self._session.scratch

    @property
    def best(self) -> dict[str, Any]:
        """The metrics of the best epoch so far, if any."""
        return dict(self.record.result()["best"])

    @cached_property
    def data_dir(self) -> Path | None:
        """The data as a local folder, or None if the script should use its sample."""
        return self.group.together(self._session.job.fetch_data, self.cfg.prepare_minutes)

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
            data = inputs.fingerprint(filter(self._session.job.is_data(folder), files.visible_files(folder)))
        self.record, has_loaded = self._session.resume(state, data)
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
        if record.samples_per_step not in (0, per_step):
            log.warning(
                f"a step now takes {per_step} samples, not {record.samples_per_step}: continuing from the "
                "same sample and the same point of the schedule, but no longer exactly"
            )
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
        should_stop, table = self._session.poll(table)
        for column in table.T:  # one step at a time, so the sums do not depend on the blocks
            record.step += 1
            record.sample += record.samples_per_step
            for name, value in zip(values, column.tolist()):
                if not math.isfinite(value):
                    raise JobError(f"training diverged at step {record.step}: {name} is {value}. Lower --lr.")
                total, count = record.sums.get(name, (0.0, 0))
                record.sums[name] = [total + value, count + 1]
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

    def watch(self, items: Collection[T], title: str = "evaluating") -> Iterator[T]:
        """Iterate with progress, and let a signal or the time limit interrupt.

        For work that is safe to repeat, such as evaluation before any state has been changed.
        """
        self._progress.close()
        with closing(Progress(title, len(items), "batch")) as progress:
            for item in items:
                if self.group.size == 1 and self._session.poll(np.empty(0))[0]:
                    raise Stopped
                yield item
                progress.advance()

    def is_due(self, every: int) -> bool:
        """Whether this epoch is an `every`-th one, or the last."""
        return (self.record.epoch + 1) % every == 0 or self.record.epoch + 1 == self.record.last_epoch

    def epoch_done(self, is_last: bool = False, /, **metrics: float) -> None:
        """Record an epoch's metrics, and save. A first argument of True finishes the run early."""
        record = self.record
        self._progress.close()
        metrics = self.group.share({name: float(value) for name, value in metrics.items()})
        values = {**self._means(), **metrics}
        record.epoch, record.sample, record.sums = record.epoch + 1, 0, {}
        record.finished = self.group.share(is_last) or record.epoch >= record.last_epoch
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        record.history.append({"epoch": record.epoch, "step": record.step, **row})
        record.times.append(time.time())

        monitor = self.monitor or next(iter(metrics), "")
        score = row.get(monitor)
        if score is not None and monitor.endswith("loss"):
            score = -score
        seconds = time.monotonic() - self._epoch_began
        log.info(
            f"epoch {record.epoch}/{record.last_epoch}  step {record.step}  {describe(values)}  {seconds:.1f} s"
        )
        should_stop = self._session.poll(np.empty(0))[0] or self._is_at_step_limit()
        self._save(is_ending=record.finished or should_stop, score=score)
        if should_stop and not record.finished:
            raise Stopped

    def load_best(self, state: Weights) -> None:
        """After the last epoch, load the best weights into a state with no optimizer, on rank 0."""
        if self._session.saver and (path := self._session.saver.best_weights()):
            state.load_weights(path, partial=False)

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
        if seed := getattr(self._session.state, "seed", None):
            seed(self.random("framework"))

    def _means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.record.sums.items()}

    def _is_at_step_limit(self) -> bool:
        return 0 < self.cfg.stop_after_steps <= self._steps_here

    def _save(self, is_ending: bool = False, score: float | None = None) -> None:
        self._session.save(self.record, is_ending, score)
        self._is_unsaved, self._saved_at = False, time.monotonic()
