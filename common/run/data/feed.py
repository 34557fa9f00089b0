"""Hand out an epoch's batches, seed each step, and keep the position from which a restart makes the rest."""

from __future__ import annotations

import math
import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from common.checkpoint.record import Record
from common.frameworks.generic import plain
from common.frameworks.generic.in_use import seed_globals
from common.report import log
from common.run.data.batches import BULK, Order, derive_seed, stream
from common.run.data.reader import Reader
from common.run.data.rows import Follow, followed
from common.run.data.seeds import Seeds
from common.run.data.sources import source_of
from common.run.state import State

NO_ITEMS = "the loop takes its batches from neither run.iterate nor run.batches"

StepSeeds = tuple[dict[str, int], np.random.Generator]  # for the global generators, and for the framework


@dataclass
class Epoch:
    """What this job has handed out of one epoch. An item is a row of `rows`, or what `iterate` yields."""

    was_resumed: bool
    steps_left: float = 0  # infinite if the data has no length
    samples: int = 0  # in all of it; 0 if unknown
    rows: np.ndarray | None = None
    earlier_children: set[Any] = field(default_factory=set)  # processes that cannot be loading those rows
    is_iterating: bool = False
    batches_read: int | None = None  # by `iterate`, unless the rows hold the position

    index: int = 0  # of the item that the script has, or at first of the one that it gets next
    next_index: int = 0
    items_since_step: int = 0
    readings: int = 0  # how often the script has begun to take the items
    has_ended: bool = False  # it has asked for one after the last
    first_extras: list[int] = field(default_factory=list)  # the items that two steps took beyond their own
    doubt: str = ""  # why it may be holding items for a later step


class Feed:
    """The loop stands at the items that it had been handed when its step ended.

    If it may be holding some of them for a later step, the position is in doubt, and the run is saved only
    between epochs. `on_batch` gets each item. `on_pause` is called once the loop has left its steps.
    """

    def __init__(
        self,
        record: Record,
        seeds: Seeds,
        state: State,
        on_batch: Callable[[Any], None],
        on_pause: Callable[[], None],
    ) -> None:
        self.record, self.position, self.seeds, self.state = record, record.position, seeds, state
        self.on_batch, self.on_pause = on_batch, on_pause
        self.seed, self.group = seeds.seed, seeds.group
        # Threads that load data share the global generators, so then a step must not seed those.
        self._loads_in_threads = state.loads_in_threads
        self._reader: Reader | None = None
        self._loader: Any = None  # as the script gave it to that reader
        self._has_warned = False
        self._seeds_ahead: dict[tuple[str, int], StepSeeds] = {}
        self._last_steps = 0  # how many were counted at once
        self._thread = threading.get_ident()
        self.position.seeds_generators |= self.position.is_at_start
        self.epoch = self._new_epoch()

    @property
    def is_known(self) -> bool:
        """Whether a restart could make the rest of this epoch's batches again."""
        epoch = self.epoch
        may_read_ahead = len(epoch.first_extras) == 1 and epoch.first_extras[0]  # the second step will tell
        return (self._has_items or self.state.keeps_position) and not (epoch.doubt or may_read_ahead)

    @property
    def is_cut_short(self) -> bool:
        """Whether the script is ending the epoch before its last batch has had a step."""
        epoch = self.epoch
        has_items_left = self._has_items and epoch.steps_left > 0 and not epoch.has_ended
        return has_items_left or bool(epoch.items_since_step and self.state.has_unused_gradients())

    def share_done(self, steps_ahead: int) -> float:
        """Of this epoch."""
        done = self.position.sample + steps_ahead * self.position.samples_per_step
        return min(done / (self.epoch.samples or math.inf), 1)

    def begin_epoch(self) -> None:
        self.epoch = self._new_epoch()
        if self._reader and self._reader.is_exhausted and not self._reader.source.is_continuous:
            self._loads_in_threads = self.state.loads_in_threads  # the last pass's have ended
        seeds = self.seeds.shared(derive_seed(self.seed, "epoch", self.position.epoch))
        self._seed(seeds, np.random.default_rng(seeds["torch"]))

    def set_step_size(self, samples: int) -> None:
        self.position.samples_per_step = samples

    def rows(self, samples: int, batch_size: int, steps: int, follow: Follow) -> np.ndarray:
        """This rank's sample indices for the rest of an epoch of `steps` steps, or else of all full rows."""
        position, epoch, group = self.position, self.epoch, self.group
        epoch.samples = steps * position.samples_per_step or samples
        start, position.samples_per_batch = position.sample + position.skipped_samples, 1
        order = Order(self.seed, position.epoch, samples)
        rows = order.batches(start, epoch.samples, batch_size, group.rank, group.size)
        epoch.rows = followed(rows, lambda items: follow(self.hand_out(items)))
        epoch.steps_left, epoch.readings = len(rows), 0
        epoch.index = epoch.next_index = start // position.samples_per_step
        epoch.earlier_children = set(multiprocessing.active_children())
        self._seed_step()
        return epoch.rows

    def hand_out(self, items: Iterable[Any], rows_in: Callable[[Any], int] = lambda _: 1) -> Iterator[Any]:
        """The rows, or what is made of them. As the sampler of `iterate`'s loader, they are counted there."""
        epoch = self.epoch
        epoch.readings += 1
        if epoch.readings > 1:
            epoch.doubt = "the script reads the rows of run.batches twice"
        for item in items:
            if not epoch.is_iterating:
                self._count_item(item, rows_in(item))
            yield item
        epoch.has_ended |= not epoch.is_iterating

    def has_rows_as_sampler(self, loader: Any) -> bool:
        return self.epoch.rows is not None and getattr(loader, "batch_sampler", None) is self.epoch.rows

    def reader_of(self, loader: Any, is_stream: bool, on_skip: Callable[[], None]) -> Reader:
        """A stream's reader lasts from epoch to epoch. Any other begins a new pass with each epoch."""
        position, reader = self.position, self._reader
        if self.epoch.is_iterating:
            raise RuntimeError(
                "call run.iterate once in an epoch, for the training data. For two loaders, give it "
                "lambda: zip(a, b). A validation loader needs no run.iterate."
            )
        if not reader or self._loader is not loader:
            source, stored = source_of(loader, self.seeds), position.loader
            if reader:  # the script has made another loader, which need not give the same batches
                stored = {"pass": stored.get("pass", 0), "batch": stored.get("batch", 0)} if is_stream else {}
            reader = Reader(source, stored, on_skip, self.record.mark_inexact)
        elif isinstance(loader, Iterator) and not is_stream and not reader.source.has_state:
            raise RuntimeError(
                "this iterator was already read in the last epoch: give run.iterate steps=..., to go on "
                "in it, or the function that makes it, to start it again."
            )
        if not is_stream and not (position.sample and position.loader):
            reader.begin_pass(position.epoch)
        if reader is not self._reader or not is_stream:
            reader.source.find_generators(self.record, self.state, reader.pass_number)
        self._reader, self._loader, self._loads_in_threads = reader, loader, reader.source.is_threaded
        return reader

    def iterate(
        self, reader: Reader, steps: int, accumulate: int, before_item: Callable[[], None]
    ) -> Iterator[Any]:
        position, epoch, group_size = self.position, self.epoch, accumulate or 1
        epoch.is_iterating = True
        if self.has_rows_as_sampler(reader.source.loader):  # they hold the position already
            reader.source.is_past_finished = True
            reader.index = epoch.index
            return self._seeded(reader.rest_of_pass(), accumulate, before_item)
        if position.sample and not position.loader:
            self.record.mark_inexact("this epoch began with other data loading than run.iterate")
        # An epoch of so many steps stays as long, even if the size of a batch has changed.
        done = epoch.batches_read = position.sample // position.samples_per_batch if steps else reader.index
        position.samples_per_batch = reader.source.samples_per_batch
        position.sample = done * position.samples_per_batch
        length = steps * group_size or reader.source.length()
        epoch.samples, left = length * position.samples_per_batch, max(length - done, 0)
        epoch.steps_left = math.ceil(left / group_size) if length else math.inf
        epoch.index = epoch.next_index = done // group_size
        batches = islice(reader.endless(), left) if steps else reader.rest_of_pass()
        return self._seeded(batches, accumulate, before_item)

    def count_steps(self, steps: int) -> None:
        """Move on by finished steps."""
        position, epoch = self.position, self.epoch
        extra, epoch.items_since_step = max(epoch.items_since_step - steps, 0), 0
        position.step += steps
        self._last_steps = steps
        if steps > 1:
            self._seeds_ahead.clear()
        if len(epoch.first_extras) < 2:
            self._judge_first_steps(extra)
        if epoch.doubt and not self._has_warned:
            self._has_warned = True
            advice = ". To save inside one too, write: for batch in run.iterate(loader)"
            advice = "" if self.state.keeps_position else advice
            log.warning(f"{epoch.doubt}, so the run is saved only at the end of an epoch{advice}")
        if self._reader and self.group.size > 1 and position.step <= 2:  # only a new run is refused
            self._reader.source.check_ranks_differ(position.step)
        if self._reader and epoch.batches_read is not None:
            position.sample = epoch.batches_read * position.samples_per_batch
            position.loader = self._reader.position()
        elif self._has_items or self.state.keeps_position:
            position.sample += steps * (position.samples_per_step or 1)
            position.skipped_samples += extra * position.samples_per_step
        epoch.steps_left -= steps + extra
        position.is_after_last_step = epoch.steps_left <= 0

    def seed_next_step(self) -> None:
        """Once a step is counted. `iterate` seeds a step later, when its batch is loaded."""
        if not self.epoch.is_iterating:
            self._seed_step()

    def end_epoch(self) -> None:
        position = self.position
        if self._reader and self.epoch.batches_read is not None:
            position.loader = self._reader.position()
        position.epoch += 1
        position.sample = position.skipped_samples = 0
        position.is_after_last_step = False
        self.epoch = self._new_epoch()

    def add_loader_state(self) -> None:
        """Before a save, on every rank: a loader that has a `state_dict` is resumed from that."""
        if self._reader and self._reader.source.has_state:
            own = plain.to_json(self._reader.own_state())
            states = [self.group.share(own, rank) for rank in range(self.group.size)]
            self.position.loader = {**self._reader.position(), "states": states}

    @property
    def _has_items(self) -> bool:
        return self.epoch.is_iterating or self.epoch.rows is not None

    def _new_epoch(self) -> Epoch:
        was_resumed = bool(self.position.sample or self.record.scores.sums)
        return Epoch(was_resumed, steps_left=math.inf if self.state.keeps_position else 0)

    def _seeded(
        self, batches: Iterator[Any], accumulate: int, before_item: Callable[[], None]
    ) -> Iterator[Any]:
        """Seed each step after its batch is loaded, since loading uses the same generators."""
        epoch = self.epoch
        try:
            before_item()
            while group := list(islice(batches, accumulate or 1)):
                self._seed_step(epoch.items_since_step)
                self._count_item(group)
                if epoch.batches_read is not None:
                    epoch.batches_read += len(group)
                yield group if accumulate else group[0]
                before_item()
            epoch.has_ended = True
            self._seed_step()  # for the evaluation
        finally:
            if epoch.has_ended:
                epoch.steps_left = 0
            if epoch is self.epoch:  # after a `break`, this may run much later
                self.on_pause()

    def _count_item(self, item: Any, rows: int = 1) -> None:
        epoch = self.epoch
        epoch.index, epoch.next_index = epoch.next_index, epoch.next_index + rows
        epoch.items_since_step += rows
        if threading.get_ident() == self._thread:
            self.on_batch(item)
        else:
            epoch.doubt = "another thread takes the loop's batches"

    def _judge_first_steps(self, extra: int) -> None:
        """A prefetcher takes more items for the first step than for the second. So may a loop that skips some."""
        epoch = self.epoch
        epoch.first_extras.append(extra)
        has_new_workers = bool(set(multiprocessing.active_children()) - epoch.earlier_children)
        if len(epoch.first_extras) == 2:
            if epoch.first_extras[0] > extra and not epoch.doubt:
                epoch.doubt = "something reads ahead of the loop, or the loop skips its first batch"
        elif not (self._has_items or self.state.keeps_position):
            epoch.doubt = NO_ITEMS
            if epoch.was_resumed:
                self.record.mark_inexact(f"it was resumed inside an epoch, and {NO_ITEMS}")
        elif epoch.rows is not None and not epoch.is_iterating and has_new_workers:
            epoch.doubt = "worker processes load the rows of run.batches, and nothing seeds them"

    def _seed_step(self, part: int = 0) -> None:
        """`part` counts the batches of one step, if the script sums their gradients itself."""
        step, purpose = self.position.step, f"framework {part}" if part else "framework"
        if self.state.keeps_position:
            return
        if (purpose, step) not in self._seeds_ahead:
            # In bulk, as `in_bulk` explains, but not for a loop that jumps over steps.
            count = BULK if self._last_steps == 1 and not part else 1
            self._seeds_ahead |= {
                (purpose, at): self._seeds_of(purpose, at) for at in range(step, step + count)
            }
        self._seed(*self._seeds_ahead.pop((purpose, step)))

    def _seeds_of(self, purpose: str, step: int) -> StepSeeds:
        of_globals = self.seeds.for_rank(lambda rank: derive_seed(self.seed, purpose, step, rank))
        return of_globals, stream(self.seed, purpose, step, self.seeds.peer_of("torch"))

    def _seed(self, of_globals: dict[str, int], of_framework: np.random.Generator) -> None:
        if self.state.keeps_position:
            return
        if not self._loads_in_threads:
            seed_globals(of_globals)
        self.state.seed(of_framework)
