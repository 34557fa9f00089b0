"""Where Trainer stands in its data.

Trainer skips finished batches by itself, but with other random numbers than they had. So its resume differs if
the order or the batches are random, as with group_by_length, masked words or augmentation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from common.frameworks.generic import plain
from common.frameworks.generic.in_use import global_states, set_global_states
from common.report import log


class Position:
    """A group is the batches of one step. `load_generators` sets those that Trainer stored."""

    def __init__(
        self, trainer: Trainer, loader: Any, stored: Any, load_generators: Callable[[], None]
    ) -> None:
        self.loader, self.load_generators = loader, load_generators
        self.group_size = trainer.args.gradient_accumulation_steps
        self.samples = trainer.num_examples(loader) if has_length(loader) else 0
        self._groups_an_epoch = math.ceil(len(loader) / self.group_size) if self.samples else 0
        self.epoch, self.groups = -1, 0
        self._at_epoch = self._at_last_group = global_states()
        self._is_resuming = bool(stored)
        self._own_batches: Iterator[Any] | None = None  # in place of Trainer's, in the epoch that is resumed
        if stored:
            self.epoch, self.groups, self._at_epoch, self._at_last_group = plain.decode(stored, None)
        if stored and self.samples:  # as Trainer counts, also if the batch size has changed
            self.epoch, self.groups = divmod(trainer.state.global_step, self._groups_an_epoch)

    @property
    def is_used_up(self) -> bool:
        """In an epoch that it has resumed, transformers 4 asks for more batches after the last."""
        return 0 < self._groups_an_epoch <= self.groups

    def stored(self) -> Any:
        position = self.epoch, self.groups, self._at_epoch, self._at_last_group
        return plain.encode(position, lambda _, tensor: tensor)

    def epoch_begins(self) -> None:
        if not self._is_resuming:
            self.epoch, self.groups, self._own_batches = self.epoch + 1, 0, None
            self._at_epoch = global_states()

    def next_group(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The iterator to take the next group from. `batches` is Trainer's."""
        if self._is_resuming:
            self._is_resuming, self._own_batches = False, self._resumed()
            self.load_generators()
        elif not self.groups:
            self._set_epoch(self.loader)  # a resumed Trainer counts a stream's passes from 0 again
        self.groups += 1
        self._at_last_group = global_states()
        return batches if self._own_batches is None else self._own_batches

    def _resumed(self) -> Iterator[Any]:
        """The loader reads one batch ahead, so the last finished group is made again with its random numbers."""
        loader, earlier = self.loader, max(self.groups - 1, 0) * self.group_size
        self._set_epoch(loader)
        # A worker's generators move on with each batch, so those batches must be made again.
        is_indexed = isinstance(loader, DataLoaderShard) and not isinstance(loader.dataset, IterableDataset)
        if earlier and is_indexed and not loader.num_workers:
            loader, earlier = skip_first_batches(loader, earlier - 1), 1
            self._set_epoch(loader)
        elif earlier:
            log.info(f"Fast-forwarding over {earlier + self.group_size} finished batches.")
        set_global_states(self._at_epoch)
        batches = iter(loader)
        _drop(batches, earlier)
        if self.groups:
            set_global_states(self._at_last_group)
            _drop(batches, self.group_size)
        return batches

    def _set_epoch(self, loader: Any) -> None:
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self.epoch)


def _drop(batches: Iterator[Any], count: int) -> None:
    for _ in islice(batches, count):
        pass
