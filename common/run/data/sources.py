"""The batches of a user's own loader, as a function of the seed and the position."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import closing, suppress
from typing import Any

from common.checkpoint.record import Record
from common.errors import UserError
from common.frameworks.generic.in_use import (
    adapter_in_use,
    adapter_of,
    digest_of,
    global_states,
    seed_devices,
    seed_globals,
    set_global_states,
)
from common.report import Progress, log
from common.run.data.batches import derive_seed
from common.run.data.generators import OF_ORDER, Generators
from common.run.data.seeds import Seeds


class Source:
    """Any iterable, or a function that returns one. A pass is one iteration over all of it."""

    is_threaded = False  # it loads in threads of this process, which share the global generators
    can_seek = False  # it skips batches without loading them
    is_past_finished = False  # the loader itself leaves the finished batches out
    order_digest = ""  # if it can seek: identifies the start of this pass's order
    deciding_workers = 0  # their number, if the batches depend on it
    batch_size = 1  # where that is known
    is_continuous = False  # it is left alone from pass to pass, so a restart reads the earlier passes again

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        self.loader, self.seeds, self.rank = loader, seeds, seeds.group.rank
        self.of_pass = Generators()  # the loader's own, which are seeded once in a pass
        self.passes_begun = 0
        self._second_batch = ""  # its digest; the ranks share the seed of the first

    @property
    def has_state(self) -> bool:
        is_stateful = hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict")
        return is_stateful and not self.can_seek

    @property
    def samples_per_batch(self) -> int:
        """Over all ranks."""
        return self.batch_size * self.seeds.group.size

    def find_generators(self, record: Record, state: Any, pass_number: int) -> None:
        """All ranks call this together. It leaves alone those that a checkpoint holds."""
        if record.position.seeds_generators and not self.has_state:
            if Generators(self.loader).found:
                self.of_pass = Generators(self.loader, but=Generators(state).found)
            self.of_pass.learn(self.seeds, OF_ORDER, pass_number)

    def length(self) -> int:
        """The batches in a pass, or 0 if that is unknown."""
        with suppress(TypeError):
            return len(self.loader) if isinstance(self.loader, Sized) else 0
        return 0

    def samples(self) -> int:
        return self.length()

    def begin(self, pass_number: int) -> Iterator[Any]:
        """An iterator at the start of a pass. The global generators have just been seeded."""
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(pass_number)
        is_function = callable(self.loader) and not isinstance(self.loader, Iterable)
        return iter(self.loader() if is_function else self.loader)

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Any]:
        """One pass, with its batches counted from `start`. Only a source that `can_seek` skips to there."""
        seeds = self.seeds
        of_pass = derive_seed(seeds.seed, "pass", pass_number)
        if not (self.is_threaded and self.is_continuous and self.passes_begun):  # its threads are drawing
            seed_globals(seeds.shared(of_pass))
            self.of_pass.seed_by_rank(self.of_pass.seeds_for("pass", pass_number))
        iterator = self.begin(pass_number)
        self.passes_begun = pass_number + 1
        # A stream may seed them itself, for a fixed split, so they go on from its last batch if a restart can.
        goes_on = not (self.is_threaded or self.has_state or seeds.is_earlier)
        states: tuple[Any, ...] = ()
        for index in itertools.count(start):
            if states and (index > 1 or seeds.are_ranks_settled):
                set_global_states(states)
            elif not self.is_threaded:
                self._seed_batch(of_pass, index)
            seed_devices(of_pass + index * seeds.group.size + seeds.peer_of("torch"))
            try:
                batch = next(iterator)
            except StopIteration:
                return
            states = global_states() if goes_on else ()
            if (pass_number, index) == (0, 1) and seeds.group.size > 1:
                self._second_batch = digest_of(batch)
            yield batch

    def batches_after(
        self, pass_number: int, finished: int, on_skip: Callable[[int, Any], None] | None = None
    ) -> Iterator[Any]:
        """The rest of a pass. Unless it can seek, the `finished` batches are read again and dropped."""
        if self.is_continuous and self.passes_begun < pass_number:
            log.info(f"Fast-forwarding over {pass_number} finished passes through the data.")
            for number in range(self.passes_begun, pass_number):
                for batch in self.batches(number):
                    if on_skip:
                        on_skip(-1, batch)
        if self.can_seek or not finished:
            return self.batches(pass_number, finished)
        log.info(f"Fast-forwarding over {finished} finished batches.")
        batches = self.batches(pass_number)
        with closing(Progress("fast-forwarding", finished, "batch")) as progress:
            for number, batch in enumerate(itertools.islice(batches, finished)):
                progress.advance()
                if on_skip:
                    on_skip(number, batch)
        if progress.done < finished:
            raise UserError(
                f"the data differs: {finished} batches were finished, but the loader now ends after "
                f"{progress.done}. Restore the data, or start a new run."
            )
        return batches

    def check_ranks_differ(self, step: int) -> None:
        """Notice a loader that gives every rank the same samples. All ranks call this after a run's first steps."""
        if step == 2 and self.seeds.group.is_same(self._second_batch) and self._second_batch:
            log.warning(
                "all ranks train on the same batches: give each rank its own part of the data, or add the "
                "rank to the script's seed once the model is made"
            )

    def _seed_batch(self, of_pass: int, index: int) -> None:
        if index:
            seed_globals(self.seeds.for_rank(lambda rank: derive_seed(of_pass, "batch", index, rank)))
        else:  # a generator shuffles only when its first batch is asked for
            seed_globals(self.seeds.shared(derive_seed(of_pass, "batch", 0, 0)))


def source_of(loader: Any, seeds: Seeds) -> Source:
    if isinstance(loader, Source):
        return loader
    # Anything else may have a DataLoader inside.
    adapter = adapter_of(loader) or adapter_in_use("torch")
    return adapter.source_of(loader, seeds) if adapter else Source(loader, seeds)
