"""Digests of PyTorch state. Each tensor is summed on its own device, and only the sums are fetched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from common.frameworks.generic import plain
from common.frameworks.generic.digests import COLUMNS, ROW_BYTES, leaves, of_arrays


def digests_of(parts: Mapping[str, Any]) -> dict[str, str]:
    texts = {}
    pieces: dict[str, list[torch.Tensor]] = {name: [] for name in parts}
    for name, part in parts.items():
        lines = []
        for place, leaf in leaves(plain.encode(part, lambda _, tensor: tensor, name)):
            if isinstance(leaf, torch.nn.parameter.UninitializedTensorMixin):
                continue
            if isinstance(leaf, torch.Tensor):
                pieces[name] += _folded(leaf.detach())
                leaf = leaf.dtype, leaf.numel()
            lines.append((place, leaf))
        texts[name] = ascii(lines)
    fetched = iter(_on_host([piece for each in pieces.values() for piece in each]))
    # Joined into a copy, since a tensor that NumPy has seen can no longer be resized.
    joined = {
        name: torch.cat([torch.empty(0, dtype=torch.uint8), *(next(fetched) for _ in pieces[name])])
        for name in parts
    }
    return {name: of_arrays([joined[name].numpy()], texts[name]) for name in parts}


def _folded(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A few thousand bytes at most, which depend on all of the tensor's."""
    if tensor.is_quantized:
        return _folded(tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return _folded(sparse.indices()) + _folded(sparse.values())
    if tensor.is_meta or not tensor.numel():
        return []
    flat = tensor.reshape(-1)
    if flat.storage_offset() * flat.element_size() % 8 or flat.stride() != (1,) or flat.is_conj():
        flat = flat.clone(memory_format=torch.contiguous_format)
    content = flat.view(torch.uint8)
    end = content.numel() - content.numel() % ROW_BYTES
    if not end:
        return [content]
    return [content[:end].view(torch.int64).view(-1, COLUMNS).sum(0).view(torch.uint8), content[end:]]


def _on_host(pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """With one wait for each device."""
    fetched = {}
    for device in {piece.device for piece in pieces if not piece.is_cpu}:
        own = [piece for piece in pieces if piece.device == device]
        fetched[device] = iter(torch.cat(own).cpu().split([piece.numel() for piece in own]))
    return [piece if piece.is_cpu else next(fetched[piece.device]) for piece in pieces]
