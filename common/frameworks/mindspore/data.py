"""A `mindspore.dataset` pipeline whose batches depend only on the seed and the position.

All parts of a pipeline take one seed. So a pipeline that draws something once must keep the script's.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mindspore.dataset as ds
import numpy as np
from mindspore.dataset.engine.datasets import ShuffleDataset, SkipDataset, TakeDataset, ZipDataset

from common.checkpoint.record import Record
from common.errors import UserError
from common.frameworks.generic.in_use import UNSEEDED_MINDSPORE
from common.report import log
from common.run.data.batches import derive_seed
from common.run.data.seeds import Seeds
from common.run.data.sources import Source

PIPELINE = "the pipeline"


def source_of(loader: Any, seeds: Seeds) -> Source:
    if isinstance(loader, ds.Dataset):
        return PipelineSource(loader, seeds)
    if isinstance(loader, Iterator):
        raise UserError("this iterator has already drawn its shuffle: give run.iterate the dataset itself.")
    return Source(loader, seeds)


def stored_in(dataset: Any) -> list[Any] | None:
    """The objects and the files that a pipeline begins with, or else the pipelines before it."""
    if not isinstance(dataset, ds.Dataset):
        return None
    found = {name: vars(dataset).get(name) for name in ("dataset_dir", "dataset_file", "dataset_files")}
    paths = [Path(path) for each in filter(None, found.values()) for path in np.ravel(each)]
    return dataset.children or paths or ([dataset.source] if hasattr(dataset, "source") else None)


class PipelineSource(Source):
    """`Model.train` reads all epochs from one iterator. A script's own loop makes one for each epoch."""

    is_threaded = True

    def __init__(self, loader: Any, seeds: Seeds, is_one_iterator: bool = False) -> None:
        super().__init__(loader, seeds)
        chains = list(_chains(loader))
        has_split = any(map(_is_split, (part for chain in chains for part in chain)))
        cuts_a_shuffle = any(map(_cuts_a_shuffle, chains))
        # With a seed, each new iterator makes the same cut.
        self._is_constant = (
            cuts_a_shuffle and not is_one_iterator and (has_split or seeds.script_seed is not None)
        )
        self.is_continuous = has_split and not self._is_constant
        # Under one seed, two shuffles would agree, as they do only in a seeded program.
        is_unseeded = seeds.script_seed is None and not has_split
        self._is_left_alone = is_unseeded and sum(map(_zips_a_shuffle, chains)) > 1
        if self._is_left_alone:
            seeds.correct("paired the rows of two shuffles that the script had not seeded")
            seeds.cannot_repeat("it zips shuffles that have no seed: shuffle the pairs after the zip")
        self._iterator: Any = None
        self._rest: Iterator[Any] = iter(())  # of the latest pass
        if self._is_constant or has_split:
            seeds.correct("drew this pipeline's split again in each epoch")
        if self.is_continuous and PIPELINE not in seeds.first_pass:
            log.info(
                "A restart reads all earlier epochs of this pipeline again, since it has a random split."
            )
        if has_split and cuts_a_shuffle and is_one_iterator:
            log.warning(
                "Model.train draws a split of shuffled data again in each epoch: shuffle only after split"
            )

    def find_generators(self, record: Record, state: Any, pass_number: int) -> None:
        super().find_generators(record, state, pass_number)
        if self.is_continuous:
            first = self.seeds.first_pass.get(PIPELINE)
            self.seeds.first_pass[PIPELINE] = self
            self._is_constant = self.seeds.is_made_again(PIPELINE, pass_number, first and first is not self)
            self.is_continuous = not self._is_constant

    def length(self) -> int:
        return int(self.loader.get_dataset_size())

    def begin(self, pass_number: int) -> Iterator[Any]:
        if self._is_left_alone:
            return iter(self.loader.create_tuple_iterator(num_epochs=1))
        # Validation data takes the script's seed too. Without one, its split would not fit this one.
        own = ds.config.get_seed()
        own = self.seeds.seed % 2**31 if own == UNSEEDED_MINDSPORE else own
        if not self.is_continuous:
            # All ranks share this seed, so their shards fit together.
            of_pass = derive_seed(self.seeds.seed, "pass", pass_number) % 2**31
            return self._read(own if self._is_constant else of_pass, own)
        if self._iterator is None:
            ds.config.set_seed(own)
            self._iterator = self.loader.create_tuple_iterator()
        for _ in self._rest:  # the script has left that pass early
            pass
        self._rest = (batch for batch in self._iterator)
        return self._rest

    def _read(self, seed: int, own: int) -> Iterator[Any]:
        # The public call also seeds NumPy, whose numbers must change even if the rows do not.
        (ds.config._config if self._is_constant else ds.config).set_seed(seed)
        for batch in self.loader.create_tuple_iterator(num_epochs=1):
            # Every part has its seed by now. The public call would disturb the threads that draw from NumPy.
            ds.config._config.set_seed(own)
            yield batch


def _chains(dataset: Any) -> Iterator[list[Any]]:
    """For each source of a pipeline, the samplers and operations that its rows pass, in their order."""
    for child in dataset.children:
        yield from ([*chain, dataset] for chain in _chains(child))
    if not dataset.children:
        chain: list[Any] = []
        sampler = getattr(dataset, "sampler", None)
        while sampler is not None:
            chain.insert(0, sampler)
            sampler = getattr(sampler, "child_sampler", None)
        yield chain


def _is_split(part: Any) -> bool:
    return getattr(part, "reshuffle_each_epoch", True) is False


def _is_shuffle(part: Any) -> bool:
    return isinstance(part, (ShuffleDataset, ds.RandomSampler)) and not _is_split(part)


def _zips_a_shuffle(chain: list[Any]) -> bool:
    return any(
        isinstance(part, ZipDataset) and any(map(_is_shuffle, chain[:at])) for at, part in enumerate(chain)
    )


def _cuts_a_shuffle(chain: list[Any]) -> bool:
    """Whether it keeps only some of the rows that it has shuffled, as `take` after `shuffle` does."""
    is_shuffled = False
    for part in chain:
        is_shuffled |= _is_shuffle(part)
        is_cut = isinstance(part, (TakeDataset, SkipDataset)) or getattr(part, "num_samples", None)
        if is_shuffled and is_cut:
            return True
    return False
