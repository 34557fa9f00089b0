"""A PyTorch DataLoader whose batches depend only on the seed and the position."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from common.checkpoint.record import Record
from common.errors import UserError
from common.frameworks.generic.in_use import (
    OneThread,
    digest_of,
    keeping_globals,
    seed_devices,
    seed_globals,
)
from common.report import log
from common.run.data.batches import derive_seed, in_bulk
from common.run.data.generators import OF_ORDER, OF_SAMPLES, Generators, are_seeded, find
from common.run.data.seeds import Seeds
from common.run.data.sources import Source

DRAWN_AT_ONCE = 256  # batches of indices
ORDER_CHECKED = 8  # of those, at a resume
SAMPLERS = ("sampler", "batch_sampler")

BatchSeeds = tuple[dict[str, int], list[int]]  # of the global generators, and of those that the data holds

_of_worker = Generators()  # in a worker: those of its copy of the data set


def source_of(loader: Any, seeds: Seeds) -> Source:
    if not isinstance(loader, DataLoader) or _keeps_an_iterator(loader):
        return WrapperSource(loader, seeds)
    is_stream = isinstance(loader.dataset, IterableDataset)
    return (StreamSource if is_stream else MapSource)(loader, seeds)


def restart_workers(loaders: Any) -> None:
    """Persistent workers keep generators that a restart cannot have, so start new ones from the global seed."""
    for loader in _flattened(loaders):
        if isinstance(loader, DataLoader) and loader.persistent_workers:
            _end_workers(loader)
            iter(loader)


def _flattened(loaders: Any) -> list[Any]:
    loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(loaders, (list, tuple)):
        return [loader for each in loaders for loader in _flattened(each)]
    return [loaders]


def held_by(loaders: Any) -> list[Any]:
    """The parts of a loader, or of several, that may hold random generators."""
    names = ("dataset", "collate_fn", *SAMPLERS)
    parts = [getattr(loader, name, None) for loader in _flattened(loaders) for name in names]
    return [*parts, *(loader for loader in _flattened(loaders) if not isinstance(loader, DataLoader))]


def generators_of(loaders: Any) -> list[torch.Generator]:
    """Those of a loader, of several, and of their samplers."""
    found = []
    for loader in _flattened(loaders):
        if isinstance(own := getattr(loader, "generator", None), torch.Generator):
            found.append(own)
        found += generators_of([getattr(loader, name) for name in SAMPLERS if hasattr(loader, name)])
    return found


class WrapperSource(Source):
    """Any other iterable, or a function. The workers of a DataLoader inside it may outlive a pass."""

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        inside = find(lambda each: issubclass(type(each), DataLoader), [loader])
        self._persistent = [each for each in inside if each.persistent_workers]
        has_stream = any(isinstance(each.dataset, IterableDataset) for each in self._persistent)
        self.is_continuous = (has_stream or any(map(_keeps_an_iterator, inside))) and not self.has_state
        if self.is_continuous and not seeds.first_pass:
            log.info("A restart reads all earlier epochs of this loader again, since its workers persist.")

    def begin(self, pass_number: int) -> Iterator[Any]:
        for loader in () if self.is_continuous else self._persistent:
            _end_workers(loader)  # so that new ones begin from this pass's seed
            if getattr(loader.worker_init_fn, "func", None) is not _begin_seeded_worker:
                loader.worker_init_fn = partial(_begin_seeded_worker, loader.worker_init_fn)
        return super().begin(pass_number)


class StreamSource(Source):
    """A DataLoader over an IterableDataset. Its workers are seeded from the pass's seed."""

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        self.deciding_workers = loader.num_workers
        # A stream may count its passes in its workers, as webdataset does.
        self.is_continuous = loader.persistent_workers and not (self.has_state or seeds.is_earlier)
        self._own: Any = None
        if self.is_continuous and not seeds.first_pass:
            log.info("A restart reads all earlier passes of this stream again, since its workers persist.")

    def length(self) -> int:
        return 0  # with workers, the length that a stream states is often wrong

    def begin(self, pass_number: int) -> Iterator[Any]:
        if hasattr(self.loader.dataset, "set_epoch"):
            self.loader.dataset.set_epoch(pass_number)
        if self.has_state:
            return iter(self.loader)
        if not (self.is_continuous and self._own is not None):
            self._own = _private_copy(self.loader, _of_workers(self.seeds, pass_number))
            vars(self._own).update(persistent_workers=self.is_continuous)
        return iter(self._own)


class MapSource(Source):
    """A DataLoader over a data set with indices. A resume skips finished batches without loading them."""

    can_seek = True
    shares_order = False  # all ranks must draw the same order, whatever seeds the script gave them

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        self.batch_size = loader.batch_size or 1
        self.sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._first_drawn: list[Any] = []
        self._of_samples: Generators | None = None  # None for a run that an earlier release left unseeded
        self._of_loader = Generators()

    def find_generators(self, record: Record, state: Any, pass_number: int) -> None:
        loader, seeds = self.loader, self.seeds
        held = Generators(loader.dataset, loader.collate_fn)
        some = list(range(min(self.samples(), ORDER_CHECKED)))
        self._of_loader = Generators(generators_of(loader)).learn(
            seeds, "the loader's generator", pass_number
        )
        if not (self.shares_order or seeds.group.is_same(self._of_loader.differ_by_rank)):
            seeds.correct("gave all ranks one order, although the script had seeded them differently")
        if seeds.group.share(are_seeded(record, held, lambda: [loader.dataset[index] for index in some])):
            self._of_samples = held.learn(seeds, OF_SAMPLES, pass_number)
            others = [loader.dataset, *held.found, *generators_of(loader)]
            self.of_pass = Generators(loader.sampler, loader.batch_sampler, but=others)
            self.of_pass.learn(seeds, OF_ORDER, pass_number)

    def samples(self) -> int:
        return len(self.loader.dataset) if hasattr(self.loader.dataset, "__len__") else 0

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Any]:
        has_workers, held = self.loader.num_workers > 0, self._of_samples or Generators()
        seeds = self.seeds
        # Earlier releases made them differ between ranks.
        courses = [
            (*each[:2], self.rank if seeds.is_earlier else each[2]) for each in held.courses(pass_number)
        ]
        drawn = itertools.islice(self._draw(pass_number), 0 if self.is_past_finished else start, None)

        def of_batch(number: int, seed: int, pass_number: int, rank: int) -> int:
            return derive_seed(seed, "batch", pass_number, number, rank)

        def seeds_of(number: int) -> BatchSeeds:
            of_held = [of_batch(number, *each) for each in courses or [(seeds.seed, pass_number, self.rank)]]
            return seeds.for_rank(partial(of_batch, number, seeds.seed, pass_number)), of_held

        def seeded_indices() -> Iterator[Any]:
            for indices, both in zip(drawn, in_bulk(map(seeds_of, itertools.count(start)))):
                yield SeedsOnArrival(both, indices) if has_workers else _seed_and_return(both, indices, held)

        held.seed([0])  # a worker tells by their states which of them are equal
        loader = _private_copy(self.loader, _of_workers(seeds, pass_number))
        vars(loader)[self.sampler_name] = seeded_indices()  # a DataLoader refuses a plain assignment
        if self._of_samples:
            loader.worker_init_fn = partial(_find_generators, loader.worker_init_fn, loader.collate_fn)
        yield from iter(loader) if has_workers else _in_one_thread(iter(loader))
        held.seed(held.seeds_for("evaluation", pass_number))  # it may use the same transforms

    def check_ranks_differ(self, step: int) -> None:
        group = self.seeds.group
        if step > 1 or self.is_past_finished or not group.is_same(self.order_digest):
            return
        # Equal indices prove nothing yet, since each rank may have a data set of its own.
        is_batched = self.loader.batch_sampler is not None
        indices = itertools.chain.from_iterable(self._first_drawn) if is_batched else self._first_drawn
        with keeping_globals():
            seed_globals(0)
            (self._of_samples or Generators()).seed([0])
            samples = [self.loader.dataset[index] for index in itertools.islice(indices, ORDER_CHECKED)]
        if group.is_same(digest_of(samples)):
            raise UserError(
                f"all {group.size} ranks train on the same samples: give the loader a DistributedSampler."
            )

    def _draw(self, pass_number: int) -> Iterator[Any]:
        """The sampler's indices. It draws in bulk, so that steps cannot disturb it."""
        loader, seeds = self.loader, self.seeds
        self.of_pass.seed_by_rank(self.of_pass.seeds_for("pass", pass_number))
        for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(pass_number)  # type: ignore[union-attr]
        courses = dict(zip(self._of_loader.found, self._of_loader.courses(pass_number)))
        for number, generator in enumerate(generators_of(loader)):
            seed, own_pass, rank = courses.get(generator, (seeds.seed, pass_number, 0))
            generator.manual_seed(
                derive_seed(seed, "sampler", own_pass, number) + rank * (not self.shares_order)
            )
        iterator = None
        for chunk in itertools.count():
            of_chunk = derive_seed(seeds.seed, "order", pass_number, chunk)
            seed_globals(of_chunk if self.shares_order else seeds.shared(of_chunk))
            if held := self._of_samples:  # the sampler may share one
                held.seed_by_rank(held.seeds_for("order", pass_number, chunk))
            iterator = iterator or iter(getattr(loader, self.sampler_name))
            # Copied, since a sampler may fill the same list again.
            drawn = [copy.copy(indices) for indices in itertools.islice(iterator, DRAWN_AT_ONCE)]
            if chunk == 0 and not self.is_past_finished:
                self._first_drawn = drawn[:ORDER_CHECKED]
                self.order_digest = digest_of(self._first_drawn)
            if not drawn:
                return
            yield from drawn


class SeedsOnArrival:
    """Indices that seed the worker which unpickles them, just before it loads their batch."""

    def __init__(self, seeds: BatchSeeds, indices: Any) -> None:
        self.seeds, self.indices = seeds, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self.seeds, self.indices)


def _seed_and_return(
    seeds: BatchSeeds, indices: Iterable[int], held: Generators | None = None
) -> Iterable[int]:
    of_globals, of_held = seeds
    seed_globals(of_globals)
    seed_devices(of_globals["torch"])
    (held or _of_worker).seed(of_held)
    return indices


def _find_generators(begin_worker: Callable[[int], None], collate: Any, worker: int) -> None:
    global _of_worker
    begin_worker(worker)
    facts: Any = get_worker_info()
    _of_worker = Generators(facts.dataset, collate)


def _in_one_thread(batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with OneThread():
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch


def _of_workers(seeds: Seeds, pass_number: int) -> int:
    return derive_seed(seeds.seed, "workers", pass_number, seeds.peer_of("torch"))


def _private_copy(loader: Any, seed: int) -> Any:
    """Workers that outlived a pass would keep state that a restart cannot have."""
    own = copy.copy(getattr(loader, "base_dataloader", loader))  # accelerate wraps the real one
    vars(own).update(persistent_workers=False, in_order=True, _iterator=None)
    vars(own).update(_initial_iter_for_state_dict=False)  # or torchdata would expect that iterator
    own.worker_init_fn = partial(_begin_worker, loader.worker_init_fn)
    own.generator = torch.Generator().manual_seed(seed)
    return own


def _keeps_an_iterator(loader: DataLoader) -> bool:
    """Ultralytics' loader, and one of timm's, read all epochs from an iterator that they make at once."""
    return any(
        isinstance(each, _BaseDataLoaderIter) for name, each in vars(loader).items() if name != "_iterator"
    )


def _end_workers(loader: Any) -> None:
    """At once, or the next workers would inherit them as garbage, and fail to end them."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()
    loader._iterator = None


def _begin_seeded_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    """That function was meant to run once. If it sets a fixed seed, each epoch would now repeat the first."""
    _begin_worker(users_function, worker)
    facts: Any = get_worker_info()
    seed_globals(facts.seed)


def _begin_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # a signal to the whole job must leave the trainer time to save; workers follow it out
    if users_function:
        users_function(worker)
