"""Everything that deletes a run's files: old checkpoints, an overwritten run's files, and old claims."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from common.checkpoint.manifest import MANIFEST, Manifest, age_order
from common.checkpoint.record import Record
from common.checkpoint.stored import StoredRun
from common.storage import Store

CLAIMS_KEPT = 5


def delete_old_checkpoints(place: StoredRun, store: Store, anchor: Manifest, keep: Collection[str]) -> None:
    """Delete only what is older than `anchor`, which is complete in this place.

    So a job never deletes a checkpoint of a later generation, even if it has been replaced.
    """
    for name, sizes in place.sizes.items():
        if name not in keep and age_order(name) < age_order(anchor.name):
            for file in sorted(sizes, key=lambda file: file != MANIFEST):  # the manifest goes first
                store.delete(place.key(name, file))


def overwritten_files(place: StoredRun, record: Record) -> list[str]:
    """The files of the run that --overwrite replaced, except any that have been written again since."""
    keys = []
    for key, stamps in record.replaced_files.items():
        is_last_weights = "/" not in key and key.startswith(f"{place.run_name}.")
        entry = place.entry(key) if key in place.entries or is_last_weights else None
        if entry and entry.stamp in stamps:
            keys.append(key)
    best = f"{place.run_name}/{record.best_copy}"
    if (
        (record.replaces or record.rollbacks)
        and not record.ranking
        and best in place.entries
        and best not in keys
    ):
        keys.append(best)  # it is from after the rollback's step, or the overwritten run's job wrote it late
    return sorted(keys, key=lambda key: key.endswith("/config.yaml"))  # it marks the rest as a run's


def delete_overwritten_file(place: StoredRun, store: Store, key: str) -> None:
    store.delete(key)
    place.entries.pop(key, None)


def delete_old_claims(store: Store, keys: Sequence[str], keep: Collection[str]) -> None:
    """`keys` are the claims of earlier jobs, newest first."""
    for key in keys[CLAIMS_KEPT - 1 :]:
        if key not in keep:
            store.delete(key)


def withdraw_claim(store: Store, key: str) -> None:
    store.delete(key)
