"""Which files are a run's: those that one of its jobs created or changed.

Only such files are uploaded, fetched back, replaced or deleted. Each place keeps a list of them.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from common.checkpoint import earlier_formats
from common.checkpoint.manifest import files_under, is_inside
from common.checkpoint.newest import FoundRun
from common.checkpoint.record import Record
from common.checkpoint.results import CONFIG, result_keys
from common.checkpoint.stored import StoredRun
from common.errors import UserError
from common.storage import Store

LIST = ".written.json"
LOG, CURVES, EVENTS = "train.log", "curves.png", "events.out.tfevents.0.run"
SAMPLE_PREDICTIONS = ("predictions.png", "predictions.jpg", "predictions.html")


@dataclass
class Written:
    """One file that the script or the job wrote, apart from the checkpoints and the results."""

    run_id: str = ""
    size: int = 0
    sent_as: str = ""  # its key at the destination, once that is chosen
    version: str = ""  # in the local list: what was last sent
    is_certain: bool = True  # False if an earlier release listed it: then it is never deleted or written over


WrittenFiles = dict[str, Written]  # by their keys in the local folder


def read_list(store: Store, key: str) -> WrittenFiles:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        if store.stat(key):
            listed = {name: Written(**fields) for name, fields in json.loads(store.read(key)).items()}
            # A run may come from a stranger.
            return {
                name: each
                for name, each in listed.items()
                if _stays_inside(name) and _stays_inside(each.sent_as or name)
            }
    return {}


def _stays_inside(key: str) -> bool:
    """On this system, where a script may well write `c:drive.csv`."""
    path = PurePath(key)
    return bool(path.parts) and not (path.anchor or ".." in path.parts or "\0" in key)


def encode_list(listed: WrittenFiles) -> bytes:
    return json.dumps({name: vars(each) for name, each in sorted(listed.items())}).encode()


def written_in(place: StoredRun) -> WrittenFiles:
    """The files that jobs have written under this place's name, for whichever of its runs."""
    key = f"{place.run_name}/{LIST}"
    if key in place.entries:
        return read_list(place.store, key)
    if not (head := place.head()):
        return {}
    # An earlier release stored this run, or it was copied without its hidden files.
    ours = published_keys(place.run_name, head.record)
    outside = earlier_formats.listed_outputs(place.store, place.run_name, place.entries)
    entries = {name: place.entry(name) for name in filter(is_inside, [*place.other_files, *outside])}
    return {
        name: Written(head.record.identity.run_id, entry.size, is_certain=name in ours)
        for name, entry in entries.items()
        if entry and name not in result_keys(place.run_name, head.record)
    }


def published_keys(run_name: str, record: Record) -> set[str]:
    """Every fixed name under which a training job writes."""
    inside = (LOG, CURVES, EVENTS, *SAMPLE_PREDICTIONS)
    return result_keys(run_name, record) | {f"{run_name}/{file}" for file in inside}


def files_to_delete_with(place: StoredRun, old: Record | None, new: Record) -> list[str]:
    """What goes when the run in this place is overwritten. Its files outside its own folder stay."""
    listed = written_in(place).items()
    written = {
        each.sent_as or name
        for name, each in listed
        if each.is_certain and each.run_id != new.identity.run_id
    }
    return sorted(published_keys(place.run_name, old or new) | (written & place.entries.keys()))


def refuse_foreign_results(found: FoundRun, record: Record) -> None:
    """Refuse a run that would publish over a file that no run of this name wrote."""
    for place in found.places:
        names = sorted(published_keys(found.name, record))
        keys = [key for key in names if place.entry(key)]
        if not place.head():  # the files of a folder of weights are not known yet
            keys += [name + ending for name in names for ending in files_under(place.entries, name) if ending]
        if not _foreign(found, place, record, keys):
            continue
        # Another job may have begun to publish them since the place was scanned.
        if keys := _foreign(found, StoredRun(place.store, found.name).scan(), record, keys):
            raise foreign_file_error(place.store, keys[0], "choose another --ckpt_save_name")


def foreign_file_error(store: Store, key: str, advice: str) -> UserError:
    return UserError(f"{store.url}/{key} belongs to no run and is never replaced: move it, or {advice}.")


def _foreign(found: FoundRun, place: StoredRun, record: Record, keys: Iterable[str]) -> list[str]:
    head = place.head()
    # Without a manifest, the files are a run's if its checkpoints were lost, or are kept in another place.
    if keys and not head and (place.sizes or ((found.newest or found.is_lost) and _has_our_settings(place))):
        return []
    ours = {each.sent_as or name for name, each in written_in(place).items()}
    if head:
        ours |= published_keys(found.name, head.record) | head.record.identity.replaced_files.keys()
    elif place.has_claims or f"{found.name}/{LIST}" in place.entries:  # killed before its first save
        ours |= published_keys(found.name, record) - result_keys(found.name, record)
    return [key for key in keys if key not in ours]


def _has_our_settings(place: StoredRun) -> bool:
    key = f"{place.run_name}/{CONFIG}"
    return key in place.entries and all(
        word in place.store.read(key) for word in (b"keep_last:", b"keep_best:")
    )
