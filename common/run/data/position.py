"""Where an epoch stands in its data, and the seeds that follow from that."""

from __future__ import annotations

import math
import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from common.checkpoint.record import Record
from common.frameworks.generic import plain
from common.frameworks.generic.in_use import seed_globals
from common.report import log
from common.run.data.batches import Order, derive_seed, stream
from common.run.data.reader import Reader
from common.run.data.rows import Follow, followed
from common.run.data.seeds import Seeds
from common.run.data.sources import source_of
from common.run.saving.exactness import mark_inexact


class Position:
    """Keeps `record.sample` and `record.loader`, from which a restart makes the rest of an epoch again.

    The loop stands at the items that it had been handed when its step ended. If it may be holding some of
    them for a later step, the position is in doubt, and the run is saved only between epochs.
    `on_pause` is called whenever the loop is busy with something other than a step.
    """

    def __init__(self, record: Record, seeds: Seeds, state: Any, on_pause: Callable[[], None]) -> None:
        self.record, self.seeds, self.state, self.on_pause = record, seeds, state, on_pause
        self.seed, self.group = seeds.seed, seeds.group
        # Threads that load data share the global generators, so then a step must not seed those.
        self.loads_in_threads: bool = state.loads_in_threads
        self._reader: Reader | None = None
        self._loader: Any = None  # as the script gave it to that reader
        self.has_true_index = False  # the script counts its batches with run.index
        self._steps_after_resume = 0  # in an epoch that was then cut short
        self._has_warned = False
        self._thread = threading.get_ident()
        record.seeds_generators |= record.epoch == record.first_epoch and not record.sample
        self._clear()

    def _clear(self) -> None:
        # A restart can make the rest of this epoch's batches again.
        self.is_known: bool = self.state.keeps_position
        self.size = 0  # of the epoch, in the unit of `record.sample`; 0 if unknown
        self.steps_left: float = math.inf if self.is_known else 0
        self.is_cut_short = False  # the script has left the epoch's items before their end
        self._first_step = self.record.step
        self.was_resumed = bool(self.record.sample or self.record.sums)
        self._is_checked = self.is_known
        self.items_since_step = 0  # each row of a block counts
        self._first_extra: list[int] = []  # the items that the first two steps took beyond their own
        self._doubt = ""
        # With run.batches:
        self._rows: np.ndarray | None = None
        self._extra_rows = 0  # not yet counted as skipped
        self._were_rows_read = False
        self._earlier_children: set[Any] = set()
        # With run.iterate:
        self.is_iterating = False
        self._batches_read: int | None = None
        self._batches_per_step = 0

    def begin_epoch(self) -> None:
        self._clear()
        if self._reader and self._reader.is_exhausted and not self._reader.source.is_continuous:
            self.loads_in_threads = self.state.loads_in_threads  # the last pass's have ended
        seeds = self.seeds.shared(derive_seed(self.seed, "epoch", self.record.epoch))
        self._seed(seeds, np.random.default_rng(seeds["torch"]))

    def rows(self, samples: int, batch_size: int, steps: int, follow: Follow) -> np.ndarray:
        """This rank's sample indices for the rest of an epoch of `steps` steps, or else of all full rows."""
        record, group = self.record, self.group
        self.size = steps * record.samples_per_step or samples
        order = Order(self.seed, record.epoch, samples)
        start = record.sample + record.skipped_samples
        rows = order.batches(start, self.size, batch_size, group.rank, group.size)
        self._rows = followed(rows, lambda items: follow(self.hand_out(items)))
        self.is_known, self.steps_left, self._were_rows_read = True, len(rows), False
        self._earlier_children = set(multiprocessing.active_children())
        self._seed_step()
        return self._rows

    def hand_out(self, items: Iterable[Any], rows_in: Callable[[Any], int] = lambda _: 1) -> Iterator[Any]:
        """The rows, or what is made of them. As the sampler of run.iterate's loader, they are counted there."""
        if self._were_rows_read:
            self._doubt = "the script reads the rows of run.batches twice"
        self._were_rows_read = True
        for item in items:
            if not self.is_iterating:
                self._count_items(rows_in(item))
            yield item

    def share_done(self, steps_ahead: int) -> float:
        """Of this epoch."""
        per_step = self._batches_per_step or self.record.samples_per_step
        return min((self.record.sample + steps_ahead * per_step) / (self.size or math.inf), 1)

    @property
    def rows_done(self) -> int:
        record = self.record
        return (record.sample + record.skipped_samples) // record.samples_per_step

    def has_rows_as_sampler(self, loader: Any) -> bool:
        return self._rows is not None and getattr(loader, "batch_sampler", None) is self._rows

    def reader_of(self, loader: Any, is_stream: bool, on_skip: Callable[[], None]) -> Reader:
        """A stream's reader lasts from epoch to epoch. Any other begins a new pass with each epoch."""
        record, reader = self.record, self._reader
        if self.is_iterating:
            raise RuntimeError(
                "call run.iterate once in an epoch, for the training data. For two loaders, give it "
                "lambda: zip(a, b). A validation loader needs no run.iterate."
            )
        if not reader or self._loader is not loader:
            source, stored = source_of(loader, self.seeds), record.loader
            if reader:  # the script has made another loader, which need not give the same batches
                stored = {"pass": stored.get("pass", 0), "batch": stored.get("batch", 0)} if is_stream else {}
            elif stored.get("workers", source.deciding_workers) != source.deciding_workers:
                self._mark_inexact(
                    f"the stream had {stored['workers']} workers, and now has {source.deciding_workers}"
                )
            reader = Reader(source, stored, on_skip, self._on_other_data)
        elif isinstance(loader, Iterator) and not is_stream and not reader.source.has_state:
            raise RuntimeError(
                "this iterator was already read in the last epoch: give run.iterate steps=..., to go on "
                "in it, or the function that makes it, to start it again."
            )
        if not is_stream and not (record.sample and record.loader):
            reader.begin_pass(record.epoch)
        if reader is not self._reader or not is_stream:
            reader.source.find_generators(record, self.state, reader.pass_number)
        self._reader, self._loader, self.loads_in_threads = reader, loader, reader.source.is_threaded
        return reader

    def iterate(
        self, reader: Reader, steps: int, accumulate: int, before_item: Callable[[], None]
    ) -> Iterator[Any]:
        record, group_size = self.record, accumulate or 1
        self.is_iterating = True
        if self.has_rows_as_sampler(reader.source.loader):  # they hold the position already
            reader.source.is_past_finished = True
            reader.index = self.rows_done
            return self._seeded(reader.rest_of_pass(), accumulate, before_item)
        if record.sample and not record.loader:
            self._mark_inexact("this epoch began with other data loading than run.iterate")
        self.is_known, self._batches_read, self._batches_per_step = True, record.sample, group_size
        self.size = steps * group_size or reader.source.length()
        batches_left = max(self.size - record.sample, 0)
        self.steps_left = math.ceil(batches_left / group_size) if self.size else math.inf
        batches = islice(reader.endless(), batches_left) if steps else reader.rest_of_pass()
        return self._seeded(batches, accumulate, before_item)

    def count_steps(self, steps: int) -> None:
        """Move on by finished steps, which `record.step` already counts."""
        record, extra = self.record, max(self.items_since_step - steps, 0)
        self.items_since_step = 0
        if not self._is_checked:
            self._check_is_known()
        if self._reader and self.group.size > 1 and record.step <= 2:  # only a new run is refused
            self._reader.source.check_ranks_differ(record.step)
        if self.is_iterating or self._rows is not None:
            self._check_reading_ahead(extra)
        if self._reader and self._batches_read is not None:
            record.sample, record.loader = self._batches_read, self._reader.position()
            self.steps_left -= extra
        elif self.is_known or self._rows is not None:  # `run.fraction` must go on in any case
            record.sample += steps * (record.samples_per_step or 1)
            self._skip_rows(extra)
        self.steps_left -= steps
        if not self.is_iterating:
            self._seed_step()

    def end_epoch(self) -> None:
        record = self.record
        self._check_last_group()
        self._check_own_limit()
        if self._reader and self._batches_read is not None:
            record.loader = self._reader.position()
        record.sample, record.skipped_samples, record.sums = 0, 0, {}
        self._clear()

    def add_loader_state(self) -> None:
        """Before a save, on every rank: a loader that has a `state_dict` is resumed from that."""
        if self._reader and self._reader.source.has_state:
            own = plain.to_json(self._reader.own_state())
            states = [self.group.share(own, rank) for rank in range(self.group.size)]
            self.record.loader = {**self._reader.position(), "states": states}

    def _seeded(
        self, batches: Iterator[Any], accumulate: int, before_item: Callable[[], None]
    ) -> Iterator[Any]:
        """Seed each step after its batch is loaded, since loading uses the same generators."""
        epoch = self.record.epoch
        try:
            before_item()
            while group := list(islice(batches, accumulate or 1)):
                self._seed_step(self.items_since_step)
                self._count_items(1)
                if self._batches_read is not None:
                    self._batches_read += len(group)
                yield group if accumulate else group[0]
                before_item()
            self._seed_step()  # for the evaluation
        finally:
            if self.record.epoch == epoch:  # after a `break`, this may run much later
                self.steps_left = 0
                self.on_pause()

    def _seed_step(self, part: int = 0) -> None:
        """`part` counts the batches of one step, if the script sums their gradients itself."""
        step, purpose = self.record.step, f"framework {part}" if part else "framework"
        of_globals = self.seeds.for_rank(lambda rank: derive_seed(self.seed, purpose, step, rank))
        self._seed(of_globals, stream(self.seed, purpose, step, self.seeds.peer_of("torch")))

    def _seed(self, of_globals: dict[str, int], of_framework: np.random.Generator) -> None:
        if self.state.keeps_position:
            return
        if not self.loads_in_threads:
            seed_globals(of_globals)
        self.state.seed(of_framework)

    def _count_items(self, count: int) -> None:
        self.items_since_step += count
        if threading.get_ident() != self._thread:
            self._doubt = "another thread takes the loop's batches"

    def _skip_rows(self, count: int) -> None:
        """The loop has passed over them, as it does with `continue`."""
        self._extra_rows += count
        if self.is_known:
            self.record.skipped_samples += self._extra_rows * self.record.samples_per_step
            self.steps_left -= self._extra_rows
            self._extra_rows = 0

    def _check_is_known(self) -> None:
        """At an epoch's first step. A checkpoint inside the epoch is safe only if the position is known."""
        self._is_checked = True
        if not self.is_known:
            problem = "the loop takes its batches from neither run.iterate nor run.batches"
            if self.was_resumed:
                self._mark_inexact(f"it was resumed inside an epoch, and {problem}")
            self._save_only_between_epochs(problem)
        elif not self.is_iterating and set(multiprocessing.active_children()) - self._earlier_children:
            self._doubt = "worker processes load the rows of run.batches, and nothing seeds them"

    def _check_reading_ahead(self, extra: int) -> None:
        """A prefetcher takes more items for the first step than for the second. So may a loop that skips some."""
        self._first_extra = [*self._first_extra, extra][:2]
        first, *second = self._first_extra
        self.is_known = not first or bool(second)
        if second and first > second[0]:
            self._doubt = (
                self._doubt or "something reads ahead of the loop, or the loop skips its first batch"
            )
        if self._doubt:
            self._save_only_between_epochs(self._doubt)

    def _save_only_between_epochs(self, problem: str) -> None:
        self.is_known = False
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{problem}, so the run is saved only at the end of an epoch. To save inside one too, "
                "write: for batch in run.iterate(loader)"
            )

    def _check_last_group(self) -> None:
        """A script that finds its last batch by counting from 0 misses it in an epoch that was resumed."""
        if self.has_true_index or not (self.was_resumed and self.items_since_step):
            return
        if not self.state.has_unused_gradients():  # the script skips them on purpose
            return
        ends = [0, *(row["step"] for row in self.record.history), self.record.step]
        is_as_long_as_the_last = len(ends) > 2 and ends[-1] - ends[-2] == ends[-2] - ends[-3]
        if not is_as_long_as_the_last:
            self._mark_inexact(
                "the resumed epoch ended with batches that no step followed",
                "A count of batches, such as enumerate, restarts at a resume: use run.iterate(accumulate=...)",
            )

    def _check_own_limit(self) -> None:
        """A script that ends each epoch by a count of its own takes all of those steps again after a restart."""
        steps = self.record.step - self._first_step
        ends = [0, *(row["step"] for row in self.record.history)]
        if not self.is_cut_short or self.has_true_index:
            return
        if self.was_resumed:
            self._steps_after_resume, steps = steps, ends[-1] - ends[-2] if len(ends) > 1 else 0
        if steps and steps == self._steps_after_resume:
            self._steps_after_resume = 0
            self._mark_inexact(
                "the script's own limit on an epoch's steps began again at the restart",
                "Use run.index as the count, or max_steps",
            )

    def _on_other_data(self) -> None:
        self._mark_inexact(
            "the loader's first batch is not the one from before the restart",
            "It may use a random generator of its own, or keep state from earlier epochs",
        )

    def _mark_inexact(self, reason: str, advice: str = "") -> None:
        mark_inexact(self.record, f"at step {self.record.step}, {reason}", advice)
