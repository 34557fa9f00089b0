"""Which of a run's files are deleted: old checkpoints, and the files of a run that was overwritten."""

from __future__ import annotations

import re
from collections.abc import Collection

from common.checkpoint.manifest import MANIFEST, DamagedError, Manifest, age_order, ranked_files
from common.checkpoint.record import Record
from common.checkpoint.stored import StoredRun
from common.files import PARTIAL
from common.storage import Store


def delete_old_checkpoints(place: StoredRun, store: Store, anchor: Manifest, keep: Collection[str]) -> None:
    """Delete only what is older than `anchor`, which is complete in this place.

    So a job never deletes a checkpoint of a later generation, even if it has been replaced.
    """
    for name in place.sizes:
        if name not in keep and age_order(name) < age_order(anchor.name):
            for file in files_of(place, name, anchor):
                store.delete(place.key(name, file))


def files_of(place: StoredRun, name: str, anchor: Manifest) -> list[str]:
    """A checkpoint's own files, with the manifest first. A file that the user has put among them stays."""
    present = sorted(place.sizes[name], key=lambda file: file != MANIFEST)
    try:
        listed = {MANIFEST, *place.manifest(name).all_files}
        return [file for file in present if file in listed or file.endswith(PARTIAL)]
    except DamagedError:
        # It was cut short. Its files are named as the anchor's, perhaps with a temporary ending.
        stems = {_stem(file) for file in (MANIFEST, "best", *anchor.all_files)}
        return [file for file in present if _stem(file) in stems or file.endswith(PARTIAL)]


def _stem(file: str) -> str:
    return re.sub(r"(?<=\w)\.[^/]*$", "", file)


def overwritten_files(place: StoredRun, record: Record) -> list[str]:
    """The files of the run that --overwrite replaced, except any that have been written again since."""
    keys = []
    for key, stamps in record.identity.replaced_files.items():
        is_last_weights = "/" not in key and key.startswith(f"{place.run_name}.")
        entry = place.entry(key) if key in place.entries or is_last_weights else None
        if entry and entry.stamp in stamps:
            keys.append(key)
    # Published weights that no longer stand for the run. After an overwrite, a job may have written them late.
    identity = record.identity
    bests = [f"{place.run_name}/{identity.best_copy}{ending}" for ending in record.commit.weights_endings]
    stale = [key for key in bests if key in place.entries and not record.has_whole_best]
    stale += [record.last_copy(place.run_name)] if record.weight_shards else []
    for key in stale:
        is_late = key in bests and (identity.replaces or identity.rollbacks) and not record.best
        if key not in keys and (is_late or _is_from_a_checkpoint(place, key)):
            keys.append(key)
    return sorted(keys, key=lambda key: key.endswith("/config.yaml"))  # it marks the rest as a run's


def _is_from_a_checkpoint(place: StoredRun, key: str) -> bool:
    if not place.entry(key):
        return False
    manifests = place.all_complete()
    known = [facts for each in manifests for facts in each.weights_files.values()]
    bests = [best for each in manifests for best in each.record.scores.ranking]
    known += [facts for best in bests for facts in ranked_files(best).values()]
    return any(place.holds(key, facts) for facts in known)
