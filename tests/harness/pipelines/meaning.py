"""What a pipeline means, as facts that do not depend on its random numbers."""

from collections import Counter
from typing import NamedTuple

COUNT, BATCH, EPOCHS = 48, 4, 3


class Trace(NamedTuple):
    """A row is a sample's id, the id of its partner, and the noise that each of the two got."""

    epochs: list  # the rows that were trained on
    held_out: list  # the ids that each epoch validated on


def columns(rows):
    ids = [row[0] % 1000 for row in rows]  # the thousands tell the ranks' data apart
    return {"samples": sorted(ids), "order": ids, "noise": [row[2] for row in rows]}


def meaning(trace, of_other_seed, of_other_rank=None):
    rows = [row for epoch in trace.epochs for row in epoch]
    by_epoch = list(map(columns, trace.epochs))
    trained = {row[0] for row in rows}
    facts = {
        "the rows of each epoch": list(map(len, trace.epochs)),
        "no sample repeats": [max(Counter(each["samples"]).values()) == 1 for each in by_epoch],
        "validation is trained on": any(trained.intersection(ids) for ids in trace.held_out),
        "validation is constant": all(sorted(ids) == sorted(trace.held_out[0]) for ids in trace.held_out),
        "partners stay together": all(row[0] == row[1] for row in rows),
        "partners get the same noise": all(row[2] == row[3] for row in rows),
    }
    for name, first in by_epoch[0].items():
        facts[f"{name} by epoch"] = [each[name] != first for each in by_epoch[1:]]
        facts[f"{name} by seed"] = columns(of_other_seed.epochs[0])[name] != first
        if of_other_rank:
            facts[f"{name} by rank"] = columns(of_other_rank.epochs[0])[name] != first
    return facts


def differences(plain, ours):
    return [
        f"{name}: {ours[name]}, but {value} without us"
        for name, value in plain.items()
        if ours[name] != value
    ]
