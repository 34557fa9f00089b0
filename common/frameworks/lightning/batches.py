"""The seeds of a fit, and its training batches as a function of the seed and the position."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch

from common.checkpoint.command import Command
from common.checkpoint.parts import Identity, Position
from common.checkpoint.record import Record
from common.frameworks.generic import plain
from common.frameworks.generic.in_use import keeping_globals, seed_globals
from common.frameworks.torch.data import generators_of, held_by, restart_workers
from common.run.data.batches import derive_seed, stream
from common.run.data.generators import OF_SAMPLES, Generators
from common.run.data.reader import Reader
from common.run.data.seeds import Seeds
from common.run.data.sources import source_of

NEW_RUN = Record(Identity(Command("", "", {}, "", False)), Position(seeds_generators=True))


class Batches:
    """It fills Lightning's fetcher. `first_epoch` is the one in which an unbroken fit made its loaders."""

    seeds_generators = True  # those that the data holds; the first releases did not

    def __init__(self, trainer: Any, seeds: Seeds, first_epoch: int) -> None:
        self.trainer, self.loop, self.seeds, self.first_epoch = trainer, trainer.fit_loop, seeds, first_epoch
        self.reader: Reader | None = None
        self.stored: dict[str, Any] = {}  # the position to go on from
        self._combined: Any = None
        self._before_latest: dict[str, Any] = {}  # the position before the batch that is read ahead

    def seed(self, purpose: str, *position: int) -> None:
        seeds = self.seeds
        if purpose in ("loaders", "validation loaders", "epoch"):  # the ranks may shuffle there
            of_globals = seeds.shared(derive_seed(seeds.seed, purpose, *position))
        else:
            of_globals = seeds.for_rank(lambda rank: derive_seed(seeds.seed, purpose, *position, rank))
        seed_globals(of_globals)
        if self.trainer.strategy.root_device.type != "cpu":
            torch.manual_seed(of_globals["torch"])

    def make_loaders(self, epoch: int) -> None:
        """Those that an unbroken fit has in this epoch. The script may choose them by `current_epoch`."""
        every, progress = self.trainer.reload_dataloaders_every_n_epochs, self.loop.epoch_progress.current
        made_in = epoch - (epoch - self.first_epoch) % every if every else self.first_epoch
        if made_in > self.first_epoch:
            self.seed("loaders", made_in)
        now, progress.completed = progress.completed, made_in
        self.loop.setup_data()
        progress.completed = now

    def make_validation_loaders(self, noted: dict[str, Any], setup_data: Callable[[], None]) -> None:
        """In place of Lightning's `setup_data`, since a script may draw its subset there.

        `noted` is stored, so that a restart first makes the loaders that the last job had.
        """
        loop, progress = self.loop.epoch_loop.val_loop, self.loop.epoch_progress.current
        if noted and loop._combined_loader is None:
            now, progress.completed = progress.completed, noted["epoch"]
            self._make_seeded(setup_data)
            progress.completed, loop._last_val_dl_reload_epoch = now, noted["reloaded_in"]
        before = loop._combined_loader
        self._make_seeded(setup_data)
        if loop._combined_loader is not before:
            noted.update(epoch=progress.completed, reloaded_in=loop._last_val_dl_reload_epoch)

    def _make_seeded(self, setup_data: Callable[[], None]) -> None:
        with keeping_globals():
            self.seed("validation loaders", self.trainer.current_epoch)
            setup_data()

    def epoch_begins(self) -> None:
        """Among the callbacks' hooks."""

    def begin_pass(self, is_resumed: bool, on_skip: Callable[[], None]) -> None:
        fetcher, epoch = self.loop._data_fetcher, self.trainer.current_epoch
        if self._combined is not self.loop._combined_loader:
            self._open(on_skip)
        reader = self.reader
        assert reader
        if not is_resumed:
            reader.begin_pass(epoch)
        reader.source.find_generators(NEW_RUN, None, epoch)
        fetcher.iterator, fetcher.fetched = self._seeded(reader, epoch), reader.index
        if fetcher.length is not None:  # it may change from epoch to epoch
            fetcher.length = len(self._lightnings_iterator)
        fetcher.done = fetcher.length is not None and fetcher.fetched >= fetcher.length
        if hasattr(fetcher, "batches"):  # with no length, it reads one ahead to know which batch is the last
            fetcher.batches = list(islice(fetcher.iterator, int(fetcher.length is None)))

    def position(self) -> dict[str, Any]:
        return self._before_latest if getattr(self.loop._data_fetcher, "batches", None) else self._position()

    def _position(self) -> dict[str, Any]:
        if not (reader := self.reader):
            return self.stored
        states = (
            [plain.to_json(reader.own_state())] * self.trainer.world_size if reader.source.has_state else []
        )
        return {**reader.position(), "states": states}

    def _open(self, on_skip: Callable[[], None]) -> None:
        """Lightning has already begun to read these loaders, but with no seed of ours."""
        fetcher, combined = self.loop._data_fetcher, self.loop._combined_loader
        loader = combined.iterables
        if loader is not combined.flattened[0]:
            loader = _batches_of(combined)
        elif isinstance(loader, Iterator):  # it cannot begin again
            loader = chain([batch for batch, *_ in getattr(fetcher, "batches", ())], loader)
        self._lightnings_iterator = combined._iterator
        combined.reset()
        self._combined, fetcher._combined_loader = combined, None
        # With seed_everything(workers=True), each rank's workers draw other numbers.
        is_apart = os.environ.get("PL_SEED_WORKERS") == "1" and bool(getattr(loader, "num_workers", 0))
        source = source_of(loader, self.seeds.apart() if is_apart else self.seeds)
        self.reader, self.stored = Reader(source, self.stored, on_skip, self.seeds.mark_inexact), {}

    def _seeded(self, reader: Reader, epoch: int) -> Iterator[Any]:
        """Each step is seeded after its batch is loaded, since loading uses the same generators."""
        batches, fetcher = reader.rest_of_pass(), self.loop._data_fetcher
        while reader.index < max(self._combined.limits):
            if fetcher.length is None:
                self._before_latest = self._position()
            batch = next(batches, batches)
            self.seed("batch", epoch, reader.index + (batch is batches))
            if batch is batches:
                return
            yield batch, reader.index - 1, 0
        self.seed("batch", epoch, reader.index + 1)


class EarlierBatches(Batches):
    """A run that an earlier release began keeps its one seed for each epoch, and so resumes only between two."""

    def seed(self, purpose: str, *position: int) -> None:
        pass

    def epoch_begins(self) -> None:
        seeds, epoch, loaders = self.seeds, self.trainer.current_epoch, self.trainer.train_dataloader
        of_loaders = Generators(generators_of(loaders)).learn(seeds, "the loader's generator", epoch)
        held = Generators(*held_by(loaders), but=of_loaders.found) if self.seeds_generators else Generators()
        held.learn(seeds, OF_SAMPLES, epoch)
        if len(of_loaders.found) > 1 and not of_loaders.has_twins:
            seeds.correct("gave one seed to all loaders")

        def seed_of(seed: int, epoch: int, *_: int) -> int:
            return int(stream(seed, "epoch", epoch).integers(2**63))

        def seed_epoch() -> None:
            seed_globals(seed_of(seeds.seed, epoch))
            torch.manual_seed(seed_of(seeds.seed, epoch))  # the devices too
            held.seed_by_rank([seed_of(*course) for course in held.courses(epoch)])
            of_loaders.seed_directly([seed_of(*course) for course in of_loaders.courses(epoch)])

        seed_epoch()
        restart_workers(loaders)
        seed_epoch()  # again, so that the shuffle does not depend on what that has drawn

    def begin_pass(self, is_resumed: bool, on_skip: Callable[[], None]) -> None:
        iter(self.loop._data_fetcher)


def _batches_of(combined: Any) -> Callable[[], Iterator[Any]]:
    return lambda: (batch for batch, *_ in combined)
