"""The tensors that are spread over the ranks: those under `fully_shard`, and the state of ZeRO's optimizer.

Each rank stores its own pieces, with an index in JSON. PyTorch's own format would need a pickle for that.
"""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from common.errors import NonFiniteError, UserError
from common.frameworks.generic import plain
from common.frameworks.generic.digests import leaves
from common.frameworks.torch.devices import HostCopies, is_finite

INDEX_FILE, PIECES_FILE = "index.json", "pieces.pth"
WEIGHTS = "weights"  # the folder of the published model's pieces
UNSUPPORTED = {
    "FullyShardedDataParallel": "use torch.distributed.fsdp.fully_shard in its place",
    "DeepSpeedEngine": "use torch.distributed.fsdp.fully_shard, or ZeroRedundancyOptimizer",
}

Fetchers = Mapping[str, Callable[[], Path]]


def _kinds(value: Any) -> set[str]:
    """By name, since importing these classes is slow, and not every version has them."""
    return {kind.__name__ for kind in type(value).__mro__}


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def is_zero(owner: Any) -> bool:
    return "ZeroRedundancyOptimizer" in _kinds(owner)


def local(tensor: Any) -> Any:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def is_sharded(owner: Any) -> bool:
    """It refuses what could not be saved."""
    for part in owner.modules() if isinstance(owner, nn.Module) else [owner]:
        for name in UNSUPPORTED.keys() & _kinds(part):
            raise UserError(f"the state of {name} cannot be saved: {UNSUPPORTED[name]}.")
    if isinstance(owner, nn.Module):
        pieces = list(filter(is_dtensor, owner.state_dict().values()))
        is_of_fsdp = any("FSDPModule" in _kinds(part) for part in owner.modules())
        is_split_twice = any(not place.is_replicate() for each in pieces for place in each.placements[:-1])
        if pieces and (is_split_twice or not is_of_fsdp):
            raise UserError(
                "under tensor parallel, several ranks need the same batch: use fully_shard alone."
            )
        if pieces and torch.__version__ < "2.7":
            raise UserError(f"PyTorch {torch.__version__} cannot load shards again: use 2.7 or later.")
        return bool(pieces)
    if isinstance(owner, Optimizer):
        return is_zero(owner) or any(map(is_dtensor, parameters_of(owner)))
    if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
        raise UserError(
            f"State cannot save a {type(owner).__name__}: give it state_dict and load_state_dict."
        )
    encoded = plain.encode(owner.state_dict(), lambda _, each: each, type(owner).__name__)
    if any(is_dtensor(leaf) for _, leaf in leaves(encoded)):
        raise UserError(
            f"the sharded tensors in {type(owner).__name__} cannot be saved: keep them in a module or an optimizer."
        )
    return False


def split(owner: Any) -> tuple[Any, dict[str, Any]]:
    """An object's `state_dict` without its sharded entries, and those entries by name."""
    if is_zero(owner):
        own = {index: owner.optim.state.get(p, {}) for index, p in enumerate(parameters_of(owner))}
        pieces = {f"{index}/{key}": value for index, state in own.items() for key, value in state.items()}
        return {**Optimizer.state_dict(owner), "state": {}}, pieces
    stored = owner.state_dict()
    if isinstance(owner, nn.Module):
        pieces = {name: entry for name, entry in stored.items() if is_dtensor(entry)}
        whole = {name: entry for name, entry in stored.items() if name not in pieces}
        return whole if pieces else stored, pieces
    if not (isinstance(owner, Optimizer) and any(map(is_dtensor, parameters_of(owner)))):
        return stored, {}
    rest, pieces = {}, {}
    for index, state in stored["state"].items():
        rest[index] = {key: value for key, value in state.items() if not is_dtensor(value)}
        pieces |= {f"{index}/{key}": value for key, value in state.items() if is_dtensor(value)}
    return {**stored, "state": rest}, pieces


def capture(pieces: Mapping[str, Any], host: HostCopies, folder_name: str) -> Callable[[Path], None]:
    """The copies are complete after `host.wait`."""
    index = {name: _describe(name, piece) for name, piece in pieces.items()}
    tensors = {name: piece for name, piece in pieces.items() if isinstance(piece, torch.Tensor)}
    copies = {name: host.copy((folder_name, name), local(tensor)) for name, tensor in tensors.items()}

    def write(folder: Path) -> None:
        for name, tensor in copies.items():
            if not is_finite(tensor):
                raise NonFiniteError(f"{folder_name}/{name}")
        (folder / INDEX_FILE).write_text(json.dumps(index))
        torch.save(copies, folder / PIECES_FILE)

    return write


def like(wanted: Any, whole: Any) -> Any:
    """This rank's piece of a whole tensor, if the model's own is sharded."""
    if not (is_dtensor(wanted) and isinstance(whole, torch.Tensor)) or is_dtensor(whole):
        return whole
    if whole.shape != wanted.shape:
        return whole  # such as an optimizer's count of steps
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, wanted.device_mesh, wanted.placements, src_data_rank=None)


def completed(owner: Any, stored: Any, fetchers: Fetchers, folder_name: str) -> Any:
    """What `split` left of a state, with the rest read from the shards. The ranks may be others now."""
    if not isinstance(owner, (nn.Module, Optimizer)):
        return stored
    reader = _reader(fetchers, folder_name)
    if isinstance(owner, nn.Module):
        live = owner.state_dict()
        whole = {name: like(live.get(name), entry) for name, entry in stored.items()}
        names = [name for name in (reader.index if reader else ()) if name in live and name not in whole]
        return OrderedDict(whole | (reader.read({name: live[name] for name in names}) if names else {}))
    if not (reader or is_sharded(owner)):
        return stored
    parameters = parameters_of(owner)
    own = {id(p) for p in parameters_of(owner.optim if is_zero(owner) else owner)}
    states = {
        index: {key: like(parameters[index], value) for key, value in state.items()}
        for index, state in stored["state"].items()
    }
    wanted = {name: parameters[int(name.partition("/")[0])] for name in (reader.index if reader else ())}
    wanted = {name: parameter for name, parameter in wanted.items() if id(parameter) in own}
    for name, value in reader.read(wanted).items() if wanted else ():
        index, _, key = name.partition("/")
        states.setdefault(int(index), {})[key] = value
    return {**stored, "state": states}


def whole_weights(stored: Mapping[str, Any], fetchers: Fetchers) -> dict[str, Any]:
    """The content of an ordinary weights file, from that of a sharded checkpoint's."""
    reader = _reader(fetchers, WEIGHTS)
    entries = {**stored["state_dict"], **reader.read(dict.fromkeys(reader.index))}
    return {"state_dict": {name: entries[name] for name in stored["all_names"]}}


def _reader(fetchers: Fetchers, folder_name: str) -> Any:
    ranks = sorted(
        int(key.partition("/")[0]) for key in fetchers if key.endswith(f"/{folder_name}/{INDEX_FILE}")
    )
    if not ranks:
        return None
    from common.frameworks.torch.resharding import Reader  # its imports take a second

    return Reader(
        ranks, lambda rank, file: fetchers[f"{rank}/{folder_name}/{file}"](), INDEX_FILE, PIECES_FILE
    )


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _describe(name: str, piece: Any) -> dict[str, Any]:
    if not isinstance(piece, torch.Tensor):
        return {"value": piece}
    facts = {"shape": list(piece.shape), "dtype": str(piece.dtype).removeprefix("torch.")}
    if not is_dtensor(piece):
        return {**facts, "offsets": [0] * piece.dim(), "sizes": list(piece.shape)}
    if any(placement.is_partial() for placement in piece.placements):
        raise UserError(
            f"{name} is only a partial sum on each rank, which cannot be saved: use another optimizer."
        )
    (chunk,) = piece.__create_chunk_list__()
    dimensions = [getattr(placement, "dim", None) for placement in piece.placements]
    return {**facts, "offsets": list(chunk.offsets), "sizes": list(chunk.sizes), "split": dimensions}
