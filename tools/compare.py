"""Say where two runs part: the first step and its cause, the first epoch, and the tensors."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.checkpoint.manifest import Manifest

NAMES_SHOWN = 8
# In the order in which a step uses them, so the first that differs is the cause.
PARTS = {
    "order": "data order. It takes other samples",
    "batches": "data order or the data's random numbers. Its batch holds other values",
    "random": "random numbers. It draws another amount from the global generators",
    "losses": "random numbers, or other state. With the same batch and the same weights, its loss differs",
    "optimizer": "optimizer. Its loss is the same, but the optimizer's or a scheduler's state then differs",
    "weights": "weights. Its loss is the same, but its update differs: an optimizer or scheduler lost its state",
}

Steps = dict[int, dict[str, Any]]  # what tools/traced.py noted, by step


def outcome(last: Manifest) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """The digests of a checkpoint's files, and every epoch's metrics. Equal means identical."""
    # A .keras file holds the date, and its variables are in another file too.
    names = [name for name in last.files if not name.startswith("best") and not name.endswith(".keras")]
    digests = {name: last.files[name]["sha256"] for name in names}
    digests |= {
        f"shard {shard.partition('/')[2]}": facts["sha256"]
        for shard, facts in last.record.commit.shards.items()
    }
    return digests, last.record.history


def first_difference(*runs: dict[Path, Manifest]) -> str:
    """Compare two runs, each given as its checkpoints by folder. Empty if they are identical."""
    ends = [
        {m.record.epoch: (path, m) for path, m in run.items() if not m.record.position.sample} for run in runs
    ]
    lasts = [max(run.items(), key=lambda item: item[1].record.commit.sequence) for run in runs]
    rows, other_rows = (manifest.record.history for _, manifest in lasts)
    for end, last in zip(ends, lasts):  # a loop left by `break` ends within an epoch
        end[len(rows) + 1] = last
    found: list[str] = []
    for epoch in range(1, len(rows) + 2):
        row, other = (history[epoch - 1] if epoch <= len(history) else {} for history in (rows, other_rows))
        metrics = [
            f"{k} {row.get(k)} and {other.get(k)}" for k in {**row, **other} if row.get(k) != other.get(k)
        ]
        tensors = list(_differing(*(end[epoch] for end in ends))) if all(epoch in end for end in ends) else []
        if not found and (metrics or tensors):
            found = [f"The runs first differ in epoch {epoch}.", *(f"  {line}" for line in metrics)]
        if tensors:
            found += [
                f"{len(tensors)} values differ after epoch {epoch}:",
                *(f"  {t}" for t in tensors[:NAMES_SHOWN]),
            ]
            break
    return "\n".join(found)


def first_differing_step(one: Steps, other: Steps) -> str:
    for step in sorted(one.keys() & other.keys()):
        # A script that runs several steps in one call may have grouped them differently.
        parts = PARTS if one[step]["steps"] == other[step]["steps"] else ("optimizer", "weights")
        for part in parts:
            if part in one[step] and part in other[step] and one[step][part] != other[step][part]:
                return f"The runs first differ at step {step}, in the {PARTS[part]}."
    if max(one, default=0) != max(other, default=0):
        return f"The runs differ in their data order: they take {max(one)} and {max(other)} steps."
    return "Every step is the same, so the difference is in the evaluation or in state that no step uses."


def _differing(*checkpoints: tuple[Path, Manifest]) -> Iterator[str]:
    digests, others = (outcome(manifest)[0] for _, manifest in checkpoints)
    for file in sorted(digests.keys() | others.keys(), key=lambda name: not name.startswith("weights")):
        if digests.get(file) != others.get(file) and file.startswith("shard "):
            yield file
        elif digests.get(file) != others.get(file):
            one, other = (dict(_flat(_read(folder / file), file)) for folder, _ in checkpoints)
            for name in {**one, **other}:
                a, b = np.asarray(one.get(name)), np.asarray(other.get(name))
                if a.shape == b.shape and a.dtype.kind == b.dtype.kind == "f":
                    yield from (
                        [f"{name}, by up to {np.abs(a - b).max():.3g}"] if a.tobytes() != b.tobytes() else []
                    )
                elif not np.array_equal(a, b):
                    yield name


def _read(path: Path) -> Any:
    if not path.exists():
        return None
    if path.suffix == ".npz":
        return dict(np.load(path))
    content = path.read_bytes()
    if content.startswith(b"{"):
        return json.loads(content)
    if path.name == "rest.pth":  # a Lightning module's attributes may hold a time
        return None
    if path.suffix == ".ckpt" and content.startswith(b"PK"):  # Lightning's callbacks hold paths and times
        return importlib.import_module("common.frameworks.torch").read(path) | {"callbacks": None}
    framework = {".pth": "torch", ".ckpt": "mindspore"}.get(path.suffix)
    return importlib.import_module(f"common.frameworks.{framework}").read(path) if framework else content


def _flat(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, name if key == "state_dict" else f"{name}/{key}")
    else:
        yield name, value.detach().double().numpy() if hasattr(value, "detach") else value
