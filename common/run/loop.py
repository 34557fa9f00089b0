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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from common import files
from common.args import parse
from common.checkpoint import earlier_formats
from common.checkpoint.record import Record
from common.errors import JobError, UserError
from common.report import Progress, log, print_metrics
from common.run.boundaries import Boundaries
from common.run.check.known import check_running_means
from common.run.data import batches, loader
from common.run.data.feed import Feed
from common.run.data.identity import identify_as_at_first
from common.run.data.seeds import Seeds
from common.run.data.sources import Source
from common.run.data.splits import choose_split
from common.run.experiment import Experiment
from common.run.job import Job
from common.run.machine import process
from common.run.machine.ranks import Group
from common.run.machine.stopping import Stopped
from common.run.phases import Phase
from common.run.progress.best_epoch import BestEpoch
from common.run.progress.step_values import StepValues
from common.run.progress.training_log import TrainingLog
from common.run.start import own_flags
from common.run.start.script import Script
from common.run.state import as_state, restore_parts
from common.settings import Kind, Settings
from common.storage import Store, archives, inputs

EXIT_INSIDE = (
    "sys.exit inside the with block leaves the run unfinished. If training is over, leave that block first. "
    "To end only this job, call run.wait_until_saved() first, or give --max_minutes."
)

T = TypeVar("T")


class Run:
    """Saves, uploads, stops and continues a loop. Entering it fills inherited values into `cfg`.

    `cfg` is a Settings object, or the script's own: its ArgumentParser, a Namespace, a dataclass or a mapping.
    The names in `free` are those of its own that cannot change the result. With no Settings object, Run reads
    the usual flags from the command line, and the other keywords are their `defaults`.
    `setup` is a framework's function that selects the device and joins the other ranks.
    `monitor` names the metric that chooses the best epoch, by default the first one given to `epoch_done`.
    `higher_is_better` is needed unless its name is a usual one, such as a loss or an accuracy.
    """

    record: Record  # the position and the history, from `resume` on
    seeds: Seeds
    args: Any  # the script's own settings; from a parser, its Namespace

    def __init__(
        self,
        cfg: Any = None,
        setup: Callable[[Any], Group] | None = None,
        monitor: str = "",
        *,
        higher_is_better: bool | None = None,
        free: Collection[str] = (),
        **defaults: Any,
    ) -> None:
        script = Script.of(sys._getframe(1))
        if cfg is None:
            cfg = parse(own_flags.config_for(script, defaults))
        elif not isinstance(cfg, Settings):
            config, free = own_flags.config_for(script, defaults), [free] if isinstance(free, str) else free
            self.args, cfg = own_flags.settings_from(cfg, free, config, defaults)
        elif defaults:
            raise TypeError(f"set {', '.join(defaults)} in cfg: keywords are for a Run without one")
        self.cfg = cfg
        cfg.takes_mode &= "ckpt_save_name" not in defaults  # one load name cannot serve several folds
        self._has_seed_keyword = "seed" in defaults
        self._best_epoch = BestEpoch(monitor, higher_is_better)
        self._job = Job(cfg, script, setup, self._best_epoch)
        self._checkpoint_to_rejoin: Path | None = None
        self._is_only_evaluating = False  # inside the one epoch of --mode eval
        self._is_resumed = self._is_unranked = False
        self._progress = Progress("", 0, "step")
        self._progress.close()

    def __enter__(self) -> Run:
        try:
            self._job.open()
        except BaseException as error:
            self._job.close(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._progress.close()
        self._job.watchdog.begin_ending()
        if not self._is_resumed:
            return self._job.close(error)
        if isinstance(error, SystemExit) and not error.code:
            if self.record.finished or self.cfg.mode != "train":
                error = None
            else:
                log.warning(EXIT_INSIDE)
        try:
            ending = self._boundaries.leave(error)
            if not ending:
                self._experiment.refuse_if_in_doubt()
        except JobError as failure:  # a loss that was read only now, or a rank that has died
            ending = failure
        except BaseException as bug:
            self._job.close(bug)
            raise
        epoch = self._feed.epoch
        is_past_its_steps = self.record.position.is_after_last_step or (epoch.was_resumed and epoch.has_ended)
        had_no_step = is_past_its_steps and not self._has_stepped
        return self._job.close(ending, had_no_step and isinstance(error, Exception))

    @property
    def monitor(self) -> str:
        return self._best_epoch.monitor

    @property
    def group(self) -> Group:
        """This process's rank, and the number of ranks."""
        return self._job.group

    @property
    def scratch(self) -> Path:
        """A folder of this process's own, which is neither kept nor uploaded."""
        return self._job.scratch

    @property
    def output_dir(self) -> Path:
        """Files that the script writes anywhere in here reach --train_url too."""
        return self._job.places.local.root

    @property
    def destination(self) -> Store:
        """The place that outlives this machine: --train_url, else the output folder."""
        return self._job.places.stores[-1]

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def best(self) -> dict[str, Any]:
        """The metrics of the best epoch so far, if any."""
        return dict(self.record.result()["best"])

    @property
    def index(self) -> int:
        """The present batch's number in its epoch, from 0. Unlike `enumerate`, it goes on after a restart."""
        return self._feed.epoch.index

    @cached_property
    def data_dir(self) -> Path | None:
        """The data as a local folder, or None if the script should use its sample."""
        return self.group.together(self._job.places.fetch_data, self.cfg.prepare_minutes)

    @cached_property
    def data_fingerprint(self) -> str:
        """Identifies the files of `data_dir`. It is empty for the sample."""
        return self._fingerprint(self.data_dir) if self.data_dir else ""

    @property
    def loaded_weights(self) -> Path | None:
        """Before `resume`, on rank 0: the weights file of the run that --ckpt_load_name continues."""
        return self._job.lookup.loaded_weights()

    @cached_property
    def input(self) -> Path:
        """--input as a local file or folder."""
        path = inputs.local_path(self.cfg.input, "--input")
        return inputs.local_folder(str(path), "--input") if archives.is_archive(path) else path

    def remember(self, paths: Sequence[Path], options: object, compute: Callable[[], Any]) -> Any:
        """The JSON value that `compute` gives, such as the statistics of a data set. Call it before `resume`.

        It is kept with the run. A restart computes it again only if the files or the `options` have changed.
        """
        cache = self._job.scan_cache
        return self.group.from_rank_0(lambda: cache.remember(paths, options, compute) if cache else compute())

    def resume(self, state: Any, data: Any = "") -> bool:
        """Start or continue, loading `state`. False means that it still has its initial weights.

        `data` identifies the data set: a Path, arrays, a list, a table, a data set that holds those, or any
        text. It defaults to `data_dir`, if that was used.
        """
        folder = data if isinstance(data, Path) else self.__dict__.get("data_dir")
        if not (data is None or isinstance(data, (str, Path))):
            data = self.group.from_rank_0(partial(identify_as_at_first, data))
        if isinstance(data, Path):
            if data != self.__dict__.get("data_dir"):
                log.info(f"Data: {data}")
            data = self._fingerprint(data)
        elif not data and "data_dir" in self.__dict__:
            data = self.data_fingerprint
        self._data = data = data or ""
        self._state = state = as_state(state)
        restored = self._job.resume(self._state, data)
        self.record = restored.record
        has_own_seed = self._has_seed_keyword or "seed" in self.cfg.given or self.cfg.seed != Settings.seed
        is_identified = (
            bool(self.record.identity.command.data) or "data_dir" in self.__dict__
        )  # or it is the sample
        self._experiment = Experiment(self._job, self.record, has_own_seed, is_identified)
        self.seeds = self._experiment.seeds
        if folder:
            self._experiment.note_files(folder)
        self._feed = Feed(self.record, self.seeds, state, self.show_batch, self.pause)
        self._values = StepValues(self.record, self.group, state)
        self._log = TrainingLog(self.record, state)
        if self.record.position.sample and state.restores_in_place:
            self._checkpoint_to_rejoin = restored.checkpoint
        self._boundaries = Boundaries(self._job, self.record, state, self._feed, self._read_values)
        self._is_resumed = True
        return restored.has_loaded

    def epochs(self) -> Iterator[int]:
        """The epochs that are left, counted from 0. Each must end with `epoch_done`.

        Leaving the loop with `break` finishes the run. In --mode eval there is one epoch with no batches,
        so that only the loop's evaluation runs.
        """
        if self.cfg.mode == "eval":
            self._is_only_evaluating = True
            yield max(self.record.epoch - 1, 0)
            return
        if self.cfg.mode != "train":
            raise UserError(f"this script has no --mode {self.cfg.mode}: use --mode train or --mode eval.")
        self._experiment.refuse_if_in_doubt()
        with closing(self._boundaries.epochs()) as epochs:
            for epoch in epochs:
                self._log.epoch_begins()
                self._feed.begin_epoch()
                yield epoch
                if self.record.epoch == epoch:
                    raise RuntimeError("end each epoch with run.epoch_done()")

    def iterate(self, loader: Any, steps: int = 0, accumulate: int = 0) -> Iterator[Any]:
        """The rest of this epoch's batches from your own loader, or from a function that makes one.

        With `steps`, an epoch has that many steps, and the next epoch goes on where this one ended.
        With `accumulate`, each item is a list of that many batches for one step. The last may be shorter.
        """
        if self._is_only_evaluating:
            return iter(())
        self.show_data(loader.loader if isinstance(loader, Source) else loader)
        feed, follow = self._feed, self._boundaries.follow
        reader = feed.reader_of(loader, is_stream=bool(steps), on_skip=self.stop_if_asked)
        if feed.has_rows_as_sampler(loader):
            return follow(feed.iterate(reader, steps, accumulate, self._rejoin_epoch))
        self._begin_data(reader.source.samples(), reader.source.samples_per_batch * (accumulate or 1))
        self._log.speed_unit = "samples" if reader.source.batch_size > 1 else "batches"  # 1 if it is unknown
        items = feed.iterate(reader, steps, accumulate, self._rejoin_epoch)
        self._show_progress()
        return follow(items)

    def steps(
        self,
        loader: Any,
        total: int,
        every: int = 0,
        evaluate: Callable[[], Mapping[str, float]] | None = None,
        accumulate: int = 0,
    ) -> Iterator[Any]:
        """The batches that are left of `total` steps, with no epochs. A loader that ends starts again.

        `evaluate` returns what `epoch_done` takes. It runs after each `every` steps, and after the last.
        """
        record = self.record
        if record.finished:  # no epoch will show it
            self.show_data(loader)
        self.count_in_steps(total)
        for _ in self.epochs():
            began = record.step_after(record.epoch)
            end = min(began + (every or total), record.position.last_step)
            for step, item in enumerate(self.iterate(loader, end - began, accumulate), record.step + 1):
                yield item
                if record.step != step:
                    raise RuntimeError(
                        "call run.step_done once for each item of run.steps. "
                        "For several batches in a step, give run.steps accumulate=..."
                    )
            metrics = evaluate() if evaluate else {}
            if not isinstance(metrics, Mapping):
                raise TypeError(f"evaluate must return a dict such as {{'val_loss': 0.5}}, not {metrics!r}")
            self.epoch_done(**metrics)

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
        size = size or self.cfg.batch_size
        steps = 0 if self._is_only_evaluating else self.count_steps(samples, size, max_steps)
        return self.rows(samples, size, steps if steps == max_steps else 0)

    def blocks(self, samples: int, steps: int) -> Iterator[np.ndarray]:
        """As `batches`, but up to `steps` rows at a time, for a loop that runs several in one call.

        A block is full or a single row, so a compiler sees two shapes. None runs past a save or a stop.
        """
        if steps > 1 and self.seeds.is_earlier and earlier_formats.has_wrong_statistics(self.record):
            self.seeds.correct("gave BatchNorm wrong statistics in each block of steps")
        blocks = self._blocks(np.asarray(self.batches(samples)), steps)
        return self._boundaries.follow(self._feed.hand_out(blocks, len))

    def load(
        self, make_sample: loader.MakeSample, samples: int, size: int = 0, workers: int = 0
    ) -> Iterator[loader.Batch]:
        """As `batches`, but stacks `make_sample(index, random)` for each index, in worker processes."""
        rows = np.asarray(self.batches(samples, size))
        loaded = loader.load(make_sample, rows, self.seeds, self.record, workers)
        return self._boundaries.follow(self._feed.hand_out(loaded))

    def fraction(self, ahead: int = 0) -> float:
        """How much of the schedule is done before the next step, or the one `ahead` of it: 0 to 1."""
        record, position = self.record, self.record.position
        if position.last_step:
            return min(
                (record.step + ahead - record.first_step) / (position.last_step - record.first_step), 1
            )
        return (record.epoch - position.first_epoch + self._feed.share_done(ahead)) / self.cfg.epoch_size

    def random(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend only on the seed, the step and the rank."""
        return batches.stream(self.seeds.seed, purpose, self.record.step, self.group.rank)

    def step_done(self, **values: Any) -> None:
        """Count a finished step, or a block if the values are arrays. May save, or leave the loop."""
        feed, boundaries = self._feed, self._boundaries
        if self._is_only_evaluating:
            raise UserError("--mode eval must not train: take the loop's batches from run.iterate.")
        if not self._has_stepped:
            self._checkpoint_to_rejoin = None
            self._job.forget_source()
            self._experiment.note_code()
        boundaries.go_on()
        steps = self._values.add(values)
        if not self._has_stepped and 0 < feed.epoch.items_since_step < steps:
            raise UserError(f"step_done got an array of {steps} numbers for one step: give it their mean.")
        feed.count_steps(steps)
        is_last = self.record.position.is_after_last_step
        self._log.step_done(is_last)
        check, is_rehearsal = self._job.check, boundaries.phase is Phase.REHEARSING
        takes_digests = self.group.share(bool(check and check.wants_digests(is_rehearsal)))
        if check:
            check.step_done(is_rehearsal, takes_digests)
        elif takes_digests:
            self._state.digests()  # rank 0 may be waiting in a collective `state_dict`
        if self._values.is_due:
            self._read_values()
        feed.seed_next_step()
        self._progress.advance(steps, self._values.means)
        boundaries.step_done(steps)
        self._job.watchdog.beat(is_step_next=not is_last)

    def watch(self, items: Collection[T], title: str = "evaluating") -> Iterator[T]:
        """Iterate with progress, and let a signal or the time limit interrupt.

        A restart repeats all that follows the last `step_done` or `epoch_done`.
        """
        self._progress.close()
        with closing(Progress(title, len(items), "batch")) as progress:
            for item in items:
                self.stop_if_asked()
                yield item
                progress.advance()

    def is_due(self, every: int) -> bool:
        """Whether this epoch is an `every`-th one, or the last."""
        record = self.record
        is_last = (
            record.is_schedule_done if record.position.last_step else record.epoch + 1 == record.last_epoch
        )
        return (record.epoch + 1) % every == 0 or is_last

    def epoch_done(self, is_last: bool = False, /, **metrics: float) -> None:
        """Record an epoch's metrics, and save. With `is_last=True`, the run finishes early."""
        record = self.record
        is_last = bool(metrics.pop("is_last", is_last))
        self._progress.close()
        self.pause()
        metrics = self.group.share({name: float(value) for name, value in metrics.items()})
        if self._is_only_evaluating:
            if not metrics:
                raise UserError(
                    "this script gives epoch_done no metrics, so --mode eval has nothing to report."
                )
            self.report(metrics)
            return
        self._boundaries.stop_if_rehearsing()
        self._read_values()
        feed, means = self._feed, self._values.means()
        if check := self._job.check:
            check_running_means(record, metrics, means, feed.epoch.was_resumed)
            if feed.epoch.was_resumed and feed.is_cut_short:
                check.resumed_epoch_cut_short()
        self._experiment.note_code()
        is_position_known = feed.is_known
        record.scores.add_epoch(record.step, means | metrics, self.cfg.keep_every_epochs)
        feed.end_epoch()
        if self.group.share(is_last) or record.is_schedule_done:
            record.position.finish()
        is_ranked, self._is_unranked = not self._is_unranked, False
        if is_ranked:
            self._best_epoch.rank(record, metrics)
        self._log.epoch_done(means | metrics)
        refusal = self._best_epoch.refusal(record, metrics) if is_ranked else None
        self._boundaries.epoch_done(is_position_known, is_refused=bool(refusal))
        if refusal:
            raise refusal

    def load_best(self, state: Any) -> None:
        """After the last epoch, load the best weights into a state with no optimizer: on rank 0, or into each shard."""
        self._experiment.refuse_if_in_doubt()
        self._boundaries.stop_if_rehearsing()
        self._boundaries.finish_if_left()
        self._boundaries.copy_before_changes()
        if self.cfg.mode == "train":
            self._job.load_best(as_state(state))

    def wait_until_saved(self) -> None:
        """Wait until the latest checkpoint has reached the destination. Training never needs this."""
        self.pause()
        if self.group.size == 1:
            self._read_values()
            self._boundaries.finish_if_left()
        if self._job.saver:
            self._boundaries.start_writing()
            self._job.saver.wait()
        self._job.watchdog.beat(is_step_next=self._has_stepped and self._feed.epoch.steps_left > 0)

    def choose_split(self, splits: Collection[str], data: str = "") -> str:
        """The split for --mode eval: --split if the data has it, else the one that it has.

        A data set with no splits has the key "all". That is chosen, unless the run was trained on this very
        data, as `resume` or else `data` identifies it.
        """
        return choose_split(splits, self.cfg, self.record, data or self._data, self.__dict__.get("data_dir"))

    def report(self, metrics: Mapping[str, float]) -> None:
        """Print the outcome of --mode eval: one JSON object, on the last line."""
        if self.group.rank == 0:
            print_metrics(metrics)

    # The further calls that a trainer's adapter may need.

    def add_to_command(self, values: Mapping[str, Any], kind: Kind = "training") -> None:
        """Before `resume`: the trainer's own settings, which are stored and compared as the script's are."""
        self.cfg.own_values |= {name: (kind, own_flags.storable(value)) for name, value in values.items()}

    def rank_by(self, monitor: str, higher_is_better: bool | None = None) -> None:
        """Before `resume`: the metric that chooses the best epoch, and its direction if the trainer knows it."""
        self._best_epoch.monitor = monitor
        if higher_is_better is not None:
            self._best_epoch.higher_is_better = higher_is_better

    def show_data(self, data: Any) -> None:
        """The training data. It identifies the data, if the script did not."""
        self._experiment.see(data)

    def show_batch(self, batch: Any) -> None:
        """A batch of the next step, so that the check of a resume can tell whether it differs."""
        if self._job.check:
            self._job.check.batch_taken(batch)

    def count_in_steps(self, total: int) -> None:
        """The schedule ends after this many steps, and each `epoch_done` is an evaluation."""
        record = self.record
        if record.finished or self.cfg.mode != "train":
            return
        done = record.step - record.first_step
        if total < done + (not record.position.sample):  # the evaluation after the last step may still be due
            raise UserError(f"this run has already trained {done} steps: make the total larger than that.")
        record.position.end_at(record.first_step + total)

    def rows(self, samples: int, size: int, steps: int) -> np.ndarray:
        """As `batches`, for an epoch of `steps` steps. Where the samples run out, a row is filled with -1."""
        if self._is_only_evaluating:
            return np.empty((0, size), np.int64)
        self._begin_data(samples, size * self.group.size)
        self._rejoin_epoch()
        rows = self._feed.rows(samples, size, steps, self._boundaries.follow)
        self._show_progress()
        return rows

    def count_in_epochs(self, total: int) -> None:
        """The schedule ends after this many epochs. With 0, only `is_last` ends it."""
        self.record.identity.note_epochs(total)

    def compare_restored(self) -> None:
        """A trainer that restores itself has done so."""
        digests = self._state.digests() if self.record.step else {}
        if self._job.check:
            self._job.check.compare_restored(digests)

    def begin_own_batches(self, samples: int, samples_per_step: int, doubt: str = "") -> None:
        """A trainer that `keeps_position` is about to train. A `doubt` says why it cannot in this epoch."""
        self._progress.line_time = math.inf  # it shows its own progress
        self._feed.epoch.doubt = doubt
        self._begin_data(samples, samples_per_step)

    def expect_last_step(self) -> None:
        """The next `step_done` is the last of its epoch."""
        self._feed.epoch.steps_left = 1

    def leave_unranked(self) -> None:
        """The next `epoch_done` cannot be the best."""
        self._is_unranked = True

    def take_over_file(self, key: str) -> None:
        """On rank 0: the run's file may replace the one that the destination has under this name."""
        self._job.take_over_file(key)

    @property
    def is_rerun(self) -> bool:
        """Whether the run was finished before this job, which is known to be no restart of its script."""
        return self._experiment.is_rerun or (self.record.finished and not process.is_script())

    def ask_for_save(self) -> None:
        """At the next `step_done`. Every rank must ask alike."""
        self._boundaries.ask_for_save()

    def pause(self) -> None:
        """What follows is no ordinary step, so it may take very long."""
        self._job.watchdog.beat(is_step_next=False)

    def stop_if_asked(self) -> None:
        """In long work between two steps, as `watch` does. It also pauses."""
        self.pause()
        if self._is_resumed:
            self._boundaries.stop_if_asked()
        elif self.group.size == 1 and self._job.poll().should_stop:
            raise Stopped

    def _fingerprint(self, location: Path) -> str:
        paths = files.visible_files(location) if location.is_dir() else [location]
        return inputs.fingerprint(filter(self._job.places.is_data(location), paths))

    def _rejoin_epoch(self) -> None:
        """The script has run the start of a resumed epoch again, perhaps with a scheduler's step in it."""
        if folder := self._checkpoint_to_rejoin:
            self._checkpoint_to_rejoin = None
            restore_parts(self._state, folder, self.group.rank)

    @property
    def _has_stepped(self) -> bool:
        return bool(self._boundaries.steps_here)

    def _blocks(self, rows: np.ndarray, steps: int) -> Iterator[np.ndarray]:
        every, limit = self.cfg.save_every_steps, self.cfg.stop_after_steps
        while len(rows):
            room = min(
                every - self.record.step % every if every else steps,
                limit - self._boundaries.steps_here if limit else steps,
            )
            block, rows = np.split(rows, [steps if min(room, len(rows)) >= steps else 1])
            yield block

    def _begin_data(self, samples: int, samples_per_step: int) -> None:
        self._boundaries.go_on()
        if self._state.keeps_position and not self.record.step:  # a trainer has only now made its optimizer
            self._state.try_way_back()
        if self._job.check:
            self._job.check.data.epoch_begins(samples, samples_per_step)
        self._feed.set_step_size(samples_per_step)
        self._job.watchdog.beat(is_step_next=self._has_stepped)  # a process's first step may compile

    def _show_progress(self) -> None:
        self._progress.close()
        record, epoch = self.record, self._feed.epoch
        if last_step := record.position.last_step:
            self._progress = Progress("step", last_step, "step", record.step)
        else:
            steps = int(epoch.index + epoch.steps_left) if epoch.samples else 0
            self._progress = Progress(
                f"epoch {record.epoch + 1}/{record.last_epoch}", steps, "step", epoch.index
            )

    def _read_values(self) -> None:
        for step, values in self._values.read():
            self._log.values_read(step, values)
            if self._job.check:
                self._job.check.values_read(step, values)
