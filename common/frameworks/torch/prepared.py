"""A loader that accelerate has prepared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset

from common.frameworks.torch.data import MapSource
from common.run.data.seeds import Seeds
from common.run.data.sources import Source


def source_of(loader: Any, seeds: Seeds) -> Source:
    has_indices = isinstance(loader, DataLoaderShard) and not isinstance(loader.dataset, IterableDataset)
    return (PreparedMap if has_indices else PreparedStream)(loader, seeds)


class PreparedStream(Source):
    """It is read again at a resume, since it reads ahead of what its `state_dict` says."""

    has_state = False

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        self.deciding_workers = loader.num_workers


class PreparedMap(MapSource):
    """The DataLoader inside is read as any other, and this does the rest of the wrapper's work."""

    shares_order = True

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        self.batch_size = getattr(loader.batch_sampler, "batch_size", None) or 1

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Any]:
        loader, length = self.loader, self.length()
        loader.set_epoch(pass_number)
        loader.begin()
        try:
            for count, batch in enumerate(super().batches(pass_number, start), start + 1):
                loader.end_of_dataloader = count == length  # there, `accelerator.accumulate` takes a step
                yield batch if loader.device is None else send_to_device(batch, loader.device)
        finally:
            loader.end()
