"""Choose a run's newest good checkpoint, and download or link it into scratch space. No run is changed."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from common.checkpoint import shards
from common.checkpoint.claims import claim_generations, live_job, read_statuses
from common.checkpoint.manifest import (
    FIRST,
    MANIFEST,
    DamagedError,
    FileFacts,
    IncompleteError,
    Manifest,
    age_order,
    newest_first,
    ranked_files,
)
from common.checkpoint.stored import CHECKPOINT_KEY, StoredRun
from common.errors import JobError, StoreError, UserError
from common.report import log
from common.settings import WEIGHT_SUFFIXES
from common.storage import FolderStore, Store
from common.storage.threads import in_parallel

LOOKUP_TRIES = 50


@dataclass
class FoundRun:
    """What one name holds in some places. The local folder is the first place, the destination the last."""

    name: str
    places: list[StoredRun]
    downloads: FolderStore
    needed: Callable[[Manifest], Collection[str]] = lambda manifest: manifest.files  # the files to fetch
    steady: list[StoredRun] = field(default_factory=list)  # folders in which no other job deletes anything
    heads: list[tuple[StoredRun, Manifest]] = field(default_factory=list)  # each place's newest manifest
    newest: Manifest | None = None  # verified, with its needed files in `self.path`
    is_newest_local: bool = False
    skipped: list[str] = field(default_factory=list)  # newer checkpoints that are damaged or stale
    is_lost: bool = False  # a run got somewhere, and nothing of it can be resumed

    @property
    def checkpoints(self) -> list[str]:
        return newest_first(name for place in self.places for name in place.sizes)

    @property
    def path(self) -> Path:
        assert self.newest
        return self.downloads.root / self.places[0].key(self.newest.name, "")

    @property
    def where(self) -> str:
        return " and ".join(place.url for place in self.places if place.sizes or place.other_files)

    def download(self, place: StoredRun, key: str, facts: FileFacts) -> Path | None:
        """One file in scratch space, or None if the place has no good one."""
        return None if self.download_all(place, {key: facts}) else self.downloads.root / key

    def download_all(self, place: StoredRun, wanted: dict[str, FileFacts]) -> list[str]:
        """Returns the keys of which the place has no good file."""

        def arrives(key: str) -> bool:
            if place in self.steady and CHECKPOINT_KEY.fullmatch(key):  # such a file never changes
                if not place.holds(key, wanted[key]):
                    return False
                self.downloads.link(Path(place.store.url, key), key)
            elif place.store.fetch(key, self.downloads.root / key) == wanted[key]["sha256"]:
                place.remember(key, wanted[key])
            else:
                return False
            return True

        if absent := [key for key in wanted if key not in place.entries]:
            return absent
        damaged = [key for key, is_good in zip(wanted, in_parallel(arrives, wanted)) if not is_good]
        for key in damaged:
            self.downloads.delete(key)
        return damaged

    def download_weights(self, key: str, by_ending: Mapping[str, FileFacts]) -> Path | None:
        """A verified copy of a weights file or folder, from whichever place has a good one."""

        def fetch(ending: str) -> bool:
            is_here = CHECKPOINT_KEY.fullmatch(key) and self.downloads.stat(key + ending)
            return bool(is_here) or any(
                self.download(each, key + ending, by_ending[ending]) for each in self.places
            )

        return self.downloads.root / key if by_ending and all(in_parallel(fetch, by_ending)) else None

    def holder_of(self, wanted: shards.Shards) -> StoredRun:
        """The place in which all of these shards lie. Their checksums are left to the ranks that fetch them."""
        for place in reversed(self.places):
            entries = {shard: place.entries.get(shards.key_of(self.name, shard)) for shard in wanted}
            if all(entry and entry.size >= wanted[shard]["size"] for shard, entry in entries.items()):
                return place
        raise IncompleteError("a rank's shard is missing or cut short")

    def source_of(self, wanted: shards.Shards) -> shards.ShardSource:
        try:
            return shards.ShardSource(self.holder_of(wanted).store.url, self.name, wanted)
        except IncompleteError as error:
            raise JobError(
                f"cannot read the weights of {self.where}, since {error}: see `training-runs verify`."
            ) from None

    def best_weights(self, manifest: Manifest | None = None) -> Path | None:
        """A verified copy of the best weights, from their checkpoint or else from the published file."""
        manifest = manifest or self.newest
        assert manifest
        best = manifest.record.best
        own_key = self.places[0].key(best["checkpoint"], best["file"])
        for key in (own_key, f"{self.name}/{manifest.record.identity.best_copy}"):
            if path := self.download_weights(key, ranked_files(best)):
                return path
        log.warning(
            f"the best weights of {self.name!r}, in checkpoint {best['checkpoint']}, are damaged or missing"
        )
        return None

    def bare_file(self, suffixes: Sequence[str] = WEIGHT_SUFFIXES) -> tuple[Store, str] | None:
        """A weights file of this name with no checkpoint beside it."""
        keys = [] if self.newest else [self.name + suffix for suffix in suffixes]
        stores = [place.store for place in self.places]
        return next(((store, key) for key in keys for store in stores if store.stat(key)), None)

    def refuse_lost(self) -> None:
        if self.is_lost:
            raise JobError(
                f"the run at {self.where} has no complete checkpoint left, and will not start over by itself: "
                "restore its files, move the folder away, or choose another name."
            )

    def refuse_unrelated(self) -> None:
        if len(self.heads) < 2:
            return
        one, other = (head.record.identity for _, head in self.heads)
        if one.run_id not in (other.run_id, *other.replaces) and other.run_id not in one.replaces:
            both = " and ".join(
                f"{place.url} (run {head.record.identity.run_id})" for place, head in self.heads
            )
            raise UserError(
                f"{both} are unrelated runs under one name: move one away, or choose another name."
            )


def find_newest(
    name: str,
    stores: Sequence[Store],
    downloads: FolderStore,
    needed: Callable[[Manifest], Collection[str]],
    is_locked: bool = False,
) -> FoundRun:
    """Look a name up. A job that is still running may delete what this is reading: then it looks again.

    `is_locked` says that this job holds the name's lock in the first place.
    """
    places = [StoredRun(store, name).scan() for store in stores]
    for tries_left in reversed(range(LOOKUP_TRIES)):
        found = FoundRun(name, places, downloads, needed)
        try:
            found.steady = _steady_folders(places, is_locked)
            warnings = _choose(found)
        except StoreError:
            if tries_left and has_changed(places):
                continue
            raise
        if not (found.is_lost and tries_left and has_changed(places)):
            break
    for warning in warnings:
        log.warning(warning)
    return found


def has_changed(places: Sequence[StoredRun]) -> bool:
    """Scan again, and say whether the checkpoints are other ones now."""
    before = [place.sizes for place in places]
    return [place.scan().sizes for place in places] != before


def names_in(stores: Sequence[Store]) -> list[str]:
    """The runs and weights files that a load name could mean."""
    suffixes = "|".join(map(re.escape, WEIGHT_SUFFIXES))
    pattern = re.compile(rf"([^./][^/]*?)(?:/checkpoints/.*/manifest\.json|{suffixes})")
    return sorted({match[1] for store in stores for key in store.list() if (match := pattern.fullmatch(key))})


def _steady_folders(places: Sequence[StoredRun], is_locked: bool) -> list[StoredRun]:
    """The places whose checkpoints can be read where they are, since no job is about to delete them."""
    folders = [place for place in places if isinstance(place.store, FolderStore) and place.sizes]
    own = [place for place in folders if is_locked and place is places[0]]
    if folders == own:
        return own
    claimed = [place for place in places if place.has_claims]
    if not claimed:  # the job's claims may lie at a destination that this command does not name
        return [
            place for place in folders if place in own or ((head := place.head()) and head.record.finished)
        ]
    for place in claimed:
        newest_claim = list(claim_generations(place.entries))[:1]
        if live_job(place.store, place.run_name, read_statuses(place.store, newest_claim)):
            return own
    return folders


def _choose(found: FoundRun) -> list[str]:
    """Fill in the newest checkpoint that passes its checksums. Returns warnings about those that do not."""
    found.heads = [(place, head) for place in found.places if (head := place.head())]
    warnings = []
    got_further = False
    for name in _candidates(found):
        for place in (place for place in found.places if name in place.sizes):
            try:
                found.newest = fetch(found, place, name)
            except DamagedError as error:
                kind = "damaged" if MANIFEST in place.sizes[name] else "unfinished"
                warnings.append(f"skipping the {kind} checkpoint {place.url}/checkpoints/{name}: {error}")
                # With no manifest and no results, it was the first to be sent to this place.
                is_first = name.endswith(FIRST) or not (place.head() or place.epochs_shown())
                got_further |= not (isinstance(error, IncompleteError) and is_first)
            else:
                found.is_newest_local = place is found.places[0]
                newer = [other for other in found.checkpoints if age_order(other) > age_order(name)]
                found.skipped = sorted({*found.skipped, *newer})
                return warnings
        found.skipped.append(name)
    has_only_results = not found.checkpoints and any(place.epochs_shown() > 1 for place in found.places)
    found.is_lost = got_further or has_only_results
    return warnings


def _candidates(found: FoundRun) -> list[str]:
    """The highest generation and sequence comes first, unless it is a local one that has trained no further.

    Its numbers can mislead: they may come from format 1, or from starts with no --train_url.
    """
    names = found.checkpoints
    if len(found.heads) < 2:
        return names
    (_, here), (destination, there) = found.heads
    if here.record.identity.run_id == there.record.identity.run_id:
        is_ahead = _progress(here) > _progress(there)
        if not is_ahead and there.name not in here.record.identity.damaged:
            names.sort(key=lambda name: name != there.name)
    elif here.record.identity.run_id in there.record.identity.replaces:  # the local run has been overwritten
        names.sort(key=lambda name: name not in destination.sizes)
    return names


def _progress(manifest: Manifest) -> tuple[int, int, int, bool]:
    """A rollback counts first, so that an old disk cannot undo it."""
    record = manifest.record
    return len(record.identity.rollbacks), record.step, record.epoch, record.finished


def fetch(found: FoundRun, place: StoredRun, name: str) -> Manifest:
    """Download a checkpoint, or raise DamagedError."""
    manifest = place.complete(name)
    found.holder_of(manifest.record.commit.shards)
    manifest = place.with_history(manifest)
    add_best_checksums(manifest, found.places)
    wanted = {place.key(name, file): manifest.files[file] for file in found.needed(manifest)}
    if damaged := found.download_all(place, wanted):
        raise DamagedError(f"{damaged[0].removeprefix(place.key(name, ''))} fails its checksum")
    return manifest


def add_best_checksums(manifest: Manifest, places: Sequence[StoredRun]) -> None:
    """In format 1, only a best checkpoint's own manifest has the checksum of its weights."""
    for entry in manifest.record.scores.ranking:
        for place in places if not ranked_files(entry) else ():
            with suppress(DamagedError, KeyError):
                entry.update(place.manifest(entry["checkpoint"]).files[entry["file"]])
