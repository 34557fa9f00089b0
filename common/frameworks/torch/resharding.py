"""Read the ranks' pieces through torch.distributed.checkpoint, which works out who needs which."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed import checkpoint, tensor
from torch.distributed.checkpoint import metadata


class Reader(checkpoint.StorageReader):
    """It fetches a rank's pieces only if they are needed. With as many ranks as before, those are its own."""

    def __init__(
        self, ranks: Sequence[int], fetch: Callable[[int, str], Path], index_file: str, pieces_file: str
    ) -> None:
        self._index_of = functools.cache(lambda rank: json.loads(fetch(rank, index_file).read_text()))
        self._pieces_of = functools.cache(
            lambda rank: torch.load(fetch(rank, pieces_file), "cpu", weights_only=True, mmap=True)
        )
        is_same_size = distributed.is_initialized() and distributed.get_world_size() == len(ranks)
        self._ranks = list(ranks)
        self._first_ranks = [distributed.get_rank()] if is_same_size else self._ranks
        self._holders: dict[str, dict[tuple[int, ...], int]] = {}  # by a name and a piece's offsets: its rank

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        return {name: facts for rank in self._first_ranks for name, facts in self._index_of(rank).items()}

    def read(self, models: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of these names, each sharded as its model is. That may be None, or an ordinary tensor."""
        values = {name: self.index[name]["value"] for name in models if "value" in self.index[name]}
        targets = {
            name: _empty(self.index[name], model) for name, model in models.items() if name not in values
        }
        self._holders = {name: self._find_pieces(name, target) for name, target in targets.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it loads in one process
            try:
                checkpoint.load(targets, storage_reader=self, no_dist=True)
            except checkpoint.CheckpointException as error:
                raise error.failures[0][0] from None
        return values | targets

    def read_metadata(self, *_: Any, **__: Any) -> metadata.Metadata:
        tensors = {}
        for name, holders in self._holders.items():
            chunks = [
                metadata.ChunkStorageMetadata(
                    torch.Size(offsets), torch.Size(self._index_of(rank)[name]["sizes"])
                )
                for offsets, rank in holders.items()
            ]
            properties = metadata.TensorProperties(getattr(torch, self.index[name]["dtype"]))
            tensors[name] = metadata.TensorStorageMetadata(
                properties, torch.Size(self.index[name]["shape"]), chunks
            )
        return metadata.Metadata(tensors)

    def read_data(self, plan: checkpoint.LoadPlan, planner: checkpoint.LoadPlanner) -> torch.futures.Future:
        for item in plan.items:
            name = item.storage_index.fqn
            piece = self._pieces_of(self._holders[name][tuple(item.storage_index.offset)])[name]
            region = tuple(
                slice(start, start + size) for start, size in zip(item.storage_offsets, item.lengths)
            )
            planner.resolve_tensor(item).detach().copy_(piece[region])
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def reset(self, *_: Any, **__: Any) -> None:
        """The interface asks for this, and for the next two."""

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def _find_pieces(self, name: str, target: Any) -> dict[tuple[int, ...], int]:
        (own,) = target.__create_chunk_list__() if isinstance(target, tensor.DTensor) else [None]
        wanted = (list(own.offsets), list(own.sizes)) if own else ([0] * target.dim(), list(target.shape))
        is_at_hand = (self.index[name]["offsets"], self.index[name]["sizes"]) == wanted
        holders: dict[tuple[int, ...], int] = {}
        for rank in self._first_ranks if is_at_hand else self._ranks:
            facts = self._index_of(rank).get(name)
            if facts and math.prod(facts["sizes"]):
                holders.setdefault(tuple(facts["offsets"]), rank)  # several ranks may hold one piece
        return holders


def _empty(facts: Mapping[str, Any], model: Any) -> torch.Tensor:
    dtype = getattr(torch, facts["dtype"])
    if not (isinstance(model, tensor.DTensor) and "split" in facts):
        return torch.empty(facts["shape"], dtype=dtype)
    if list(model.shape) == facts["shape"]:
        return torch.empty_like(model.detach(), dtype=dtype)
    placements = [tensor.Replicate() if dim is None else tensor.Shard(dim) for dim in facts["split"]]
    return tensor.empty(facts["shape"], dtype=dtype, device_mesh=model.device_mesh, placements=placements)
