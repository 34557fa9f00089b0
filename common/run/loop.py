"""Run: the one object that a training script talks to.

with Run(cfg) as run:
    run.resume(state)
    for epoch in run.epochs():
        for indices in run.batches(len(train)):
            run.step_done(loss=step(*train[indices]))
        run.epoch_done(accuracy=evaluate(net, test))
"""

from __future__ import annotations

import argparse
import errno
import logging
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, cast

import numpy as np

from common import files
from common.args import parse, with_defaults
from common.checkpoint.record import Record
from common.errors import JobError, UserError
from common.frameworks import plain
from common.frameworks.state import State, Weights
from common.report import Progress, describe, journal, log, print_metrics
from common.run import batches, environment, exactness, loader, own_flags, takeover
from common.run.best_epoch import BestEpoch
from common.run.output_files import OutputFiles
from common.run.plan import Model, Plan, Planner
from common.run.platform import Places
from common.run.ranks import Group
from common.run.reader import Reader
from common.run.saver import Saver
from common.run.sources import source_of
from common.run.stopping import Stopped, Stopper
from common.run.watchdog import Watchdog
from common.settings import Settings
from common.storage import FolderStore, Store, archives, inputs
from common.uploader import BackgroundUpload

ASSUMED_WEIGHTS_A_SECOND = 4e6  # with their optimizer state; for the time limit, until a save has been timed

T = TypeVar("T")


@dataclass
class EpochPosition:
    """What is known about the epoch that is running."""

    was_resumed: bool = False
    is_known: bool = False  # a restart can make the rest of its batches again
    is_checked: bool = False
    size: int = 0  # in the unit of `record.sample`; 0 if unknown
    steps_left: float = 0
    is_save_due: bool = False
    # With run.batches:
    rows: np.ndarray | None = None
    children: set[Any] | None = None  # the processes that were there before the rows
    # With run.iterate:
    reader: Reader | None = None
    is_seeded_by_iterate: bool = False
    batches_read: int = 0
    items_since_step: int = 0

    def count_steps(self, steps: int) -> None:
        self.steps_left -= max(steps, self.items_since_step)
        self.items_since_step = 0


class Run:
    """Saves, uploads, stops and continues a loop. Entering it fills inherited values into `cfg`.

    `cfg` is a Settings object, or the Namespace of the script's own argparse. The names in `free` are those
    of the Namespace that cannot change the result. With no Settings object, Run reads the usual flags from
    the command line, and the other keywords are their `defaults`.
    `setup` is a framework's function that selects the device and joins the other ranks.
    `monitor` names the metric that chooses the best epoch, by default the first one given to `epoch_done`.
    Without `higher_is_better`, lower is better for a loss, an error and the like.
    """

    record: Record  # the position and the history, from `resume` on
    group: Group  # this process's rank, and the number of ranks
    scratch: Path  # a folder of this process's own, which is neither kept nor uploaded

    def __init__(
        self,
        cfg: Settings | argparse.Namespace | None = None,
        setup: Callable[[Any], Group] | None = None,
        monitor: str = "",
        *,
        higher_is_better: bool | None = None,
        free: Collection[str] = (),
        **defaults: Any,
    ) -> None:
        if isinstance(cfg, argparse.Namespace):
            cfg = own_flags.settings_from(cfg, [free] if isinstance(free, str) else free, defaults)
        elif cfg and defaults:
            raise TypeError(f"set {', '.join(defaults)} in cfg: keywords are for a Run without one")
        cfg = cfg or parse(with_defaults(**defaults))
        self.cfg, self.monitor, self.group = cfg, monitor, Group()
        self.loads_in_threads = False  # then they use the global generators, and steps must not seed those
        self._best_epoch = BestEpoch(higher_is_better)
        self._setup, self._script = setup, Path(sys._getframe(1).f_code.co_filename)
        self._cleanup = ExitStack()
        self._stopper = Stopper(cfg.max_minutes)
        self._watchdog = Watchdog(cfg.stall_minutes, self._stopper, self._salvage)
        # Only rank 0 has these.
        self._outputs: OutputFiles | None = None
        self._saver: Saver | None = None
        self._check: exactness.ResumeCheck | None = None

        self._is_training = False
        self._epoch = EpochPosition()
        self._reader: Reader | None = None
        self._checkpoint_to_rejoin: Path | None = None
        self._has_warned_of_position = False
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

    def resume(self, state: Weights, data: str | Path = "") -> bool:
        """Start or continue, loading `state`. False means that it still has its initial weights.

        `data` identifies the data set: any text, or a Path whose files are then fingerprinted. It defaults to
        `data_dir`, if that was used.
        """
        data = data or self.__dict__.get("data_dir") or ""
        if isinstance(data, Path):
            paths = files.visible_files(data) if data.is_dir() else [data]
            data = inputs.fingerprint(filter(self._places.is_data(data), paths))
        cfg, group = self.cfg, self.group
        self._state = cast(State, state)  # only training needs more than Weights
        self._stopper.is_immediate = False
        model = Model(state.shapes(), state.weights_file, state.best_file)
        settings = cfg.of_kind("training", "model")
        takeover.check_ranks_agree(group, {"data": data, "model": model.shapes, "settings": settings})

        plan = group.together(lambda: None if group.rank else self._plan(data, model))
        restored = takeover.restore_on_all_ranks(group, plan, self._state, self.scratch)
        record = self.record = restored.record
        self._is_training = cfg.mode == "train"
        if self._is_training:
            is_new_schedule = record.epoch and record.epoch == record.first_epoch and not record.sample
            if is_new_schedule and hasattr(state, "begin_new_schedule"):
                state.begin_new_schedule()
            if record.sample and getattr(state, "restores_in_place", False):
                self._checkpoint_to_rejoin = restored.checkpoint
            if hasattr(state, "restore_environment"):
                state.restore_environment(record.environment)
            now = environment.describe(state, group.size)
            group.together(lambda: self._begin_saving(plan, now) if plan else None)
            self._seconds_to_save = sum(map(math.prod, model.shapes.values())) / ASSUMED_WEIGHTS_A_SECOND
            self._watchdog.start(group.rank, group.size)
        self._saved_at = time.monotonic()
        return restored.has_loaded

    def epochs(self) -> Iterator[int]:
        """The epochs that are left, counted from 0. Each must end with `epoch_done`.

        In --mode eval there is one epoch with no batches, so that only the loop's evaluation runs.
        """
        if self.cfg.mode == "eval":
            yield max(self.record.epoch - 1, 0)
            return
        if self.cfg.mode != "train":
            raise UserError(f"this script has no --mode {self.cfg.mode}: use --mode train or --mode eval.")
        while not self.record.finished:
            epoch, self._epoch_began = self.record.epoch, time.monotonic()
            self._epoch = EpochPosition(was_resumed=bool(self.record.sums or self.record.sample))
            # Equal on all ranks, for a shuffle that the script makes itself.
            self._seed(batches.derive_seed(self.cfg.seed, "epoch", epoch))
            yield epoch
            if self.record.epoch == epoch:
                raise RuntimeError("end each epoch with run.epoch_done()")

    def iterate(self, loader: Any, steps: int = 0, accumulate: int = 0) -> Iterator[Any]:
        """The rest of this epoch's batches from your own loader, or from a function that makes one.

        With `steps`, an epoch has that many steps, and the next epoch goes on where this one ended.
        With `accumulate`, each item is a list of that many batches for one step. The last may be shorter.
        """
        if self.cfg.mode == "eval":
            return iter(())
        record, epoch = self.record, self._epoch
        if epoch.reader:
            raise RuntimeError(
                "call run.iterate once in an epoch, for the training data. For two loaders, give it "
                "lambda: zip(a, b). A validation loader needs no run.iterate."
            )
        reader = self._reader_of(loader, is_stream=bool(steps))
        source, group_size = reader.source, accumulate or 1
        if epoch.rows is not None and getattr(loader, "batch_sampler", None) is epoch.rows:
            # The rows of run.batches hold the position already.
            cast(Any, source).has_skipped, reader.index = True, record.sample // record.samples_per_step
            epoch.children = None
            return self._seeded_steps(reader.rest_of_pass(), accumulate)
        self._begin_epoch(source.samples(), source.batch_size * group_size * self.group.size)
        if record.sample and not record.loader:
            self._mark_inexact("this epoch began with other data loading than run.iterate")
        epoch.reader, epoch.size = reader, steps * group_size or source.length()
        epoch.batches_read = record.sample
        epoch.steps_left = math.ceil((epoch.size - record.sample) / group_size) if epoch.size else math.inf
        self._show_progress(math.ceil(epoch.size / group_size), record.sample // group_size)
        items = (
            islice(reader.endless(), max(epoch.size - record.sample, 0)) if steps else reader.rest_of_pass()
        )
        return self._seeded_steps(items, accumulate)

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
        if self.cfg.mode == "eval":
            return np.empty((0, size), np.int64)
        self._begin_epoch(samples, per_step)
        epoch = self._epoch
        epoch.size = min(samples, max_steps * per_step or samples)
        order = batches.Order(self.cfg.seed, record.epoch, samples)
        rows = epoch.rows = order.batches(record.sample, epoch.size, size, group.rank, group.size)
        epoch.steps_left, epoch.children = len(rows), set(multiprocessing.active_children())
        done = record.sample // per_step
        self._show_progress(done + len(rows), done)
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
        within = (record.sample + ahead * record.samples_per_step) / (self._epoch.size or math.inf)
        return (record.epoch - record.first_epoch + min(within, 1)) / self.cfg.epoch_size

    def random(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend only on the seed, the step and the rank."""
        return batches.stream(self.cfg.seed, purpose, self.record.step, self.group.rank)

    def step_done(self, **values: Any) -> None:
        """Count a finished step, or a block if the values are arrays. May save, or leave the loop."""
        record, epoch = self.record, self._epoch
        if self.cfg.mode != "train":
            raise UserError(f"--mode {self.cfg.mode} must not train: take the batches from run.iterate.")
        table = np.array([v if isinstance(v, np.ndarray) else float(v) for v in values.values()], np.float64)
        table = table.reshape(len(values), -1) if values else np.empty((0, 1))
        should_stop, is_save_due, table = self._poll(table)
        self._check_position_is_known()
        for column in table.T:  # one step at a time, so the sums do not depend on the blocks
            record.step += 1
            if epoch.is_known:
                record.sample = (
                    epoch.batches_read if epoch.reader else record.sample + record.samples_per_step
                )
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
        epoch.count_steps(steps)
        self._progress.advance(steps, **self._means())
        if not epoch.is_seeded_by_iterate:
            self._seed_step()
        if epoch.reader:
            record.loader = epoch.reader.position()

        every = self.cfg.save_every_steps
        epoch.is_save_due |= is_save_due or bool(
            every and record.step // every > (record.step - steps) // every
        )
        self._is_unsaved = epoch.is_known
        if not epoch.is_known:
            if should_stop:
                raise Stopped
        elif should_stop or (epoch.steps_left > 0 and (epoch.is_save_due or self._is_at_step_limit())):
            self._save_or_stop(should_stop or self._is_at_step_limit())
        self._watchdog.beat(is_step_next=epoch.steps_left > 0 and not self._is_another_rank_saving())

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
        """Record an epoch's metrics, and save. With `is_last`, the run finishes early."""
        record = self.record
        is_last = bool(metrics.pop("is_last", is_last))
        self._progress.close()
        self._watchdog.beat(is_step_next=False)
        metrics = self.group.share({name: float(value) for name, value in metrics.items()})
        if self.cfg.mode == "eval":
            if not metrics:
                raise UserError(
                    "this script gives epoch_done no metrics, so --mode eval has nothing to report."
                )
            self.report(metrics)
            return
        self._check_last_group()
        if reader := self._epoch.reader:
            record.loader = reader.position()
        values = {**self._means(), **metrics}
        record.epoch, record.sample, record.sums = record.epoch + 1, 0, {}
        record.finished = self.group.share(is_last) or record.epoch >= record.last_epoch
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        record.history.append({"epoch": record.epoch, "step": record.step, **row})
        record.times.append(time.time())

        self._best_epoch.rank(record, self.monitor, metrics)
        seconds = time.monotonic() - self._epoch_began
        log.info(
            f"epoch {record.epoch}/{record.last_epoch}  step {record.step}  {describe(values)}  {seconds:.1f} s"
        )
        should_stop = self._poll(np.empty(0))[0] or self._is_at_step_limit()
        self._save()
        self._epoch = EpochPosition()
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
        self._watchdog.beat(is_step_next=bool(self._steps_here) and self._epoch.steps_left > 0)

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

    def _begin_epoch(self, samples: int, samples_per_step: int) -> None:
        if folder := self._checkpoint_to_rejoin:
            # The script has run the start of this epoch a second time, perhaps with a scheduler's step in it.
            self._checkpoint_to_rejoin = None
            self._state.restore(folder)
        if self._check:
            self._check.epoch_begins(samples, samples_per_step)
        self.record.samples_per_step = samples_per_step
        self._epoch.is_known = True
        self._watchdog.beat(is_step_next=bool(self._steps_here))  # a process's first step may compile

    def _show_progress(self, steps: int, done: int) -> None:
        self._progress.close()
        self._progress = Progress(
            f"epoch {self.record.epoch + 1}/{self.record.last_epoch}", steps, "step", done
        )

    def _reader_of(self, loader: Any, is_stream: bool) -> Reader:
        """A stream's reader lasts from epoch to epoch. Any other begins a new pass with each epoch."""
        record, reader = self.record, self._reader
        if reader and reader.source.loader is loader:
            if not is_stream and isinstance(loader, Iterator) and not reader.source.has_state:
                raise RuntimeError(
                    "this iterator was already read in the last epoch: give run.iterate steps=..., to go on "
                    "in it, or the function that makes it, to start it again."
                )
        else:
            source = source_of(loader, self.cfg.seed, self.group.rank)
            is_continued = is_stream or record.sample or (source.has_state and not reader)
            stored = record.loader if is_continued else {}
            reader = self._reader = Reader(source, stored, self._while_skipping, self._on_other_data)
        if not is_stream and not (record.sample and record.loader):
            reader.begin_pass(record.epoch)
        self.loads_in_threads = reader.source.is_threaded
        return reader

    def _while_skipping(self) -> None:
        self._watchdog.beat(is_step_next=False)
        if self.group.size == 1 and self._poll(np.empty(0))[0]:
            raise Stopped

    def _on_other_data(self) -> None:
        self._mark_inexact(
            "the loader's first batch is not the one from before the restart",
            "It may use a random generator of its own, or another number of workers",
        )

    def _seeded_steps(self, items: Iterator[Any], accumulate: int) -> Iterator[Any]:
        """Seed each step after its batch is loaded, since loading uses the same generators."""
        epoch = self._epoch
        epoch.is_seeded_by_iterate = True
        try:
            while group := list(islice(items, accumulate or 1)):
                self._seed_step(epoch.items_since_step)
                epoch.batches_read += len(group)
                epoch.items_since_step += 1
                yield group if accumulate else group[0]
            self._seed_step()  # for the evaluation
        finally:
            epoch.steps_left = 0
            self._watchdog.beat(is_step_next=False)

    def _seed_step(self, part: int = 0) -> None:
        """`part` counts the batches of one step, if the script sums their gradients."""
        record = self.record
        if not self.loads_in_threads:
            batches.seed_globals(
                batches.derive_seed(self.cfg.seed, "step", record.step, part, self.group.rank)
            )
        if seed := getattr(self._state, "seed", None):
            seed(self.random(f"framework {part}" if part else "framework"))

    def _seed(self, seed: int) -> None:
        if not self.loads_in_threads:
            batches.seed_globals(seed)
        if hasattr(self._state, "seed"):
            self._state.seed(np.random.default_rng(seed))

    def _check_position_is_known(self) -> None:
        """A checkpoint inside an epoch is safe only if a restart can make the rest of its batches again."""
        epoch = self._epoch
        problem = (
            "" if epoch.is_known else "the loop takes its batches from neither run.iterate nor run.batches"
        )
        if epoch.children is not None:  # once, at the first step after run.batches
            if set(multiprocessing.active_children()) - epoch.children:
                problem = "a DataLoader's workers load the rows of run.batches, and nothing seeds them"
            epoch.children = None
        if not problem or epoch.is_checked:
            return
        epoch.is_known, epoch.is_checked = False, True
        if epoch.was_resumed:
            self._mark_inexact(f"it was resumed inside an epoch, and {problem}")
        if not self._has_warned_of_position:
            self._has_warned_of_position = True
            log.warning(
                f"{problem}, so it is saved only at the end of an epoch. To save inside one too, "
                "write: for batch in run.iterate(loader)"
            )

    def _check_last_group(self) -> None:
        """A script that finds its last batch by counting from 0 misses it in an epoch that was resumed."""
        epoch, history = self._epoch, self.record.history
        if not (epoch.was_resumed and epoch.items_since_step):
            return
        steps = [0, *(row["step"] for row in history), self.record.step]
        if not history or steps[-1] - steps[-2] != steps[-2] - steps[-3]:
            self._mark_inexact(
                "the resumed epoch ended with batches that no step followed",
                "A count of batches, such as enumerate, restarts at a resume: use run.iterate(accumulate=...)",
            )

    def _mark_inexact(self, reason: str, advice: str = "") -> None:
        exactness.mark_inexact(self.record, f"at step {self.record.step}, {reason}", advice)

    def _save_or_stop(self, should_stop: bool) -> None:
        """Unless gradients are half summed: then the next step asks again."""
        is_half_summed = getattr(self._state, "has_unused_gradients", lambda: False)()
        if self.group.gather([is_half_summed]).any():
            return
        if should_stop:
            raise Stopped
        self._save()

    def _is_another_rank_saving(self) -> bool:
        return self.group.size > 1 and not self._is_unsaved

    def _means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.record.sums.items()}

    def _is_at_step_limit(self) -> bool:
        return 0 < self.cfg.stop_after_steps <= self._steps_here

    def _poll(self, values: np.ndarray) -> tuple[bool, bool, np.ndarray]:
        """Whether any rank has a reason to stop, whether it is time to save, and the ranks' mean of `values`."""
        stopper, saver = self._stopper, self._saver
        if saver:
            saver.poll()
        seconds_to_save = max(self._seconds_to_save, saver.seconds_to_save if saver else 0)
        reasons = [stopper.signal, stopper.is_time_up(seconds_to_save), bool(saver and saver.failure)]
        is_save_due = 0 < self.cfg.save_every_seconds <= time.monotonic() - self._saved_at
        if self.group.size == 1:
            return any(reasons), is_save_due, values
        everyone = self.group.gather(np.append([*reasons, is_save_due], values))
        stopper.hear(int(everyone[:, 0].max()))
        return (
            bool(everyone[:, :3].any()),
            bool(everyone[0, 3]),
            everyone[:, 4:].mean(0).reshape(values.shape),
        )

    def _save(self) -> None:
        self._watchdog.beat(is_step_next=False)
        if self._reader and self._reader.source.has_state:
            own = plain.to_json(self._reader.own_state())
            states = [self.group.share(own, rank) for rank in range(self.group.size)]
            self.record.loader = {**self.record.loader, "states": states}
        if self._saver and self._check:
            self._saver.save(self.record, self._state.capture)
            self._check.saved()
        self._is_unsaved = self._epoch.is_save_due = False
        self._saved_at = time.monotonic()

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
