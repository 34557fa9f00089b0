"""Which files should exist for the newest checkpoint. These functions read and write nothing."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from common.args import to_yaml
from common.checkpoint.manifest import FileFacts, Manifest, facts_of, newest_first, ranked_files
from common.checkpoint.record import Record

RESULT, CONFIG = "result.json", "config.yaml"
PLATFORM_SYNC_SECONDS = 300
MAX_UNSYNCED = 6


class WantedFile(NamedTuple):
    """Either its content, or the file of a checkpoint that it is a copy of."""

    facts: FileFacts
    content: bytes | None = None
    checkpoint: str = ""
    file: str = ""


def wanted_files(run_name: str, newest: Manifest, is_ending: bool, has_result: bool) -> dict[str, WantedFile]:
    """A run's results by key, in the order to write them. `has_result` says that a result.json exists."""
    record = newest.record
    is_ending = is_ending or record.finished
    # First, since it shows that the weights beside it are this run's, and not someone else's.
    wanted = {f"{run_name}/{CONFIG}": _text(to_yaml(record.settings_in_force))}
    for ending, best in wanted_best(record.best).items() if record.has_whole_best else ():
        wanted[f"{run_name}/{record.identity.best_copy}{ending}"] = best
    for ending, facts in newest.weights_files.items() if is_ending and not record.weight_shards else ():
        wanted[record.last_copy(run_name) + ending] = WantedFile(
            facts, None, newest.name, record.identity.weights + ending
        )
    wanted[f"{run_name}/metrics.jsonl"] = _text(
        "".join(f"{line}\n" for line in record.scores.history_lines())
    )
    # Last, since it says that the rest is there. An old one must not say "finished" during more training.
    if is_ending or has_result:
        wanted[f"{run_name}/{RESULT}"] = _text(json.dumps(record.result(), indent=2) + "\n")
    return wanted


def wanted_best(entry: Mapping[str, Any]) -> dict[str, WantedFile]:
    """The files of an entry of the ranking, by their endings."""
    found = ranked_files(entry).items()
    return {
        ending: WantedFile(facts, None, entry["checkpoint"], entry["file"] + ending)
        for ending, facts in found
    }


def result_keys(run_name: str, record: Record) -> set[str]:
    """Every key that `wanted_files` can name. For weights that are a folder, that is the folder's key too."""
    weights = (record.last_copy(run_name), f"{run_name}/{record.identity.best_copy}")
    keys = {key + ending for key in weights for ending in ("", *record.commit.weights_endings)}
    return keys | {f"{run_name}/{file}" for file in (CONFIG, "metrics.jsonl", RESULT)}


def wanted_checkpoints(manifests: Iterable[Manifest], keep_last: int) -> set[str]:
    """The newest checkpoints, the milestones and each finished one, with the best ones of each.

    So training a finished run further in place never deletes its results.
    """
    records = {manifest.name: manifest.record for manifest in manifests}
    names = newest_first(records)
    finished = {records[name].step: name for name in reversed(names) if records[name].finished}
    kept = [*names[:keep_last], *finished.values(), *(name for name in names if records[name].is_milestone)]
    best = [entry["checkpoint"] for name in kept for entry in records[name].scores.ranking]
    return {*kept, *best, *(retired for name in kept for retired in records[name].scores.retired)}


def wanted_until_synced(manifests: Sequence[Manifest], now: float, is_ending: bool) -> set[str]:
    """The further checkpoints to keep, out of `manifests` (newest first), in a folder that a platform syncs.

    The sync may carry a deletion before the newer checkpoint, so one that has had time to leave stays.
    """
    recent = [each for each in manifests if now - each.record.commit.saved_at < PLATFORM_SYNC_SECONDS]
    settled = [each for each in manifests if each not in recent]
    kept = settled[:1] or recent[-1:]
    if not is_ending:
        kept += recent[-1:]  # it is the next to settle
        kept += recent[:MAX_UNSYNCED]
    return {name for each in kept for name in wanted_checkpoints([each], keep_last=1)}


def _text(text: str) -> WantedFile:
    content = text.encode(errors="backslashreplace")
    return WantedFile(facts_of(content), content)
