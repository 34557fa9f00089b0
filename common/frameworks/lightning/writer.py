"""Let Lightning write its checkpoints from a thread, so that training only waits for a copy in memory."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from common.frameworks.torch.devices import HostCopies
from common.storage.threads import in_background


class BackgroundWriter:
    """Stands in for a strategy's CheckpointIO. What it is asked to do runs later, in the same order."""

    def __init__(self) -> None:
        self._io: Any = None
        self._tasks: list[Callable[[], None]] = []
        self._running: Future[None] | None = None
        self._host = HostCopies()
        self._copies: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a callback is pickled for each rank that is spawned

    @contextmanager
    def deferring(self, strategy: Any) -> Iterator[None]:
        """Collect the saves and deletions of this block, and start them as it ends."""
        self.wait()
        own = strategy.checkpoint_io
        self._io = getattr(own, "checkpoint_io", own)  # not AsyncCheckpointIO, whose end nobody can wait for
        strategy.checkpoint_io = self
        try:
            yield
        finally:
            strategy.checkpoint_io = own
            tasks, self._tasks, self._copies = self._tasks, [], {}
        self._host.wait()
        self._running = in_background(partial(_run_all, tasks)) if tasks else None

    def add(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        copies = {id(tensor): self._copy(tensor) for tensor in _plain_tensors(checkpoint)}
        frozen = copy.deepcopy(checkpoint, copies)
        self.add(partial(self._io.save_checkpoint, frozen, path, storage_options=storage_options))

    def remove_checkpoint(self, path: Any) -> None:
        self.add(partial(self._io.remove_checkpoint, path))

    def wait(self) -> None:
        """Raises whatever the thread did."""
        running, self._running = self._running, None
        if running:
            running.result()

    def close(self) -> None:
        self._host = HostCopies()  # frees the memory
        self.wait()

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """The best and the last checkpoint of one epoch share their copies."""
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._copies:
            # While the tensor is held, no other gets its address.
            self._copies[key] = tensor, self._host.copy(len(self._copies), tensor)
        return self._copies[key][1]


def _run_all(tasks: list[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _plain_tensors(item)
