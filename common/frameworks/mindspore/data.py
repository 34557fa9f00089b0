"""A `mindspore.dataset` pipeline whose batches depend only on the seed and the position."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mindspore.dataset as ds

from common.errors import UserError
from common.run.data.batches import derive_seed
from common.run.data.sources import Source


def source_of(loader: Any, seed: int, rank: int) -> Source:
    if isinstance(loader, ds.Dataset):
        return PipelineSource(loader, seed, rank)
    if isinstance(loader, Iterator):
        raise UserError("this iterator has already drawn its shuffle: give run.iterate the dataset itself.")
    return Source(loader, seed, rank)


class PipelineSource(Source):
    is_threaded = True

    def length(self) -> int:
        return int(self.loader.get_dataset_size())

    def begin(self, pass_number: int) -> Iterator[Any]:
        # A pipeline takes this seed when its iterator is made. All ranks share it, so their shards fit together.
        ds.config.set_seed(derive_seed(self.seed, "pass", pass_number) % 2**31)
        return iter(self.loader.create_tuple_iterator(num_epochs=1))
