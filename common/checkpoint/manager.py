"""Commit checkpoints in the local folder, publish their results, and upload both in a safe order."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from common import __version__, files
from common.checkpoint import delete, shards
from common.checkpoint.claims import Claim
from common.checkpoint.manifest import (
    HISTORY,
    MANIFEST,
    DamagedError,
    Manifest,
    decode_manifest,
    encode_history,
    encode_manifest,
    facts_of,
    files_under,
    generation_of,
    new_name,
    newest_first,
    ranking_facts,
    sequence_of,
)
from common.checkpoint.newest import FoundRun
from common.checkpoint.publish import OWN_HISTORIES, Publisher
from common.checkpoint.record import Record
from common.checkpoint.results import (
    WantedFile,
    wanted_best,
    wanted_checkpoints,
    wanted_files,
    wanted_until_synced,
)
from common.errors import JobError, ReplacedError, StoreError, UserError
from common.storage import FolderStore

Writer = Callable[[Path], None]


def write_checkpoint(
    store: FolderStore, folder_key: str, write: Writer, record: Record, guard: Callable[[], None]
) -> Manifest:
    """Have `write` fill a new folder, then add the manifest that makes it a checkpoint."""
    name = folder_key.rpartition("/")[2]
    with store.new_folder(folder_key) as folder:
        write(folder)
        store.flush(folder_key)
        listed = {
            key.removeprefix(f"{folder_key}/"): {"size": entry.size, "sha256": store.digest(key)}
            for key, entry in store.list(folder_key).items()
        }
        weights = record.identity.weights
        record.commit.weights_endings = list(files_under(listed, weights))
        missing = set() if record.commit.weights_endings else {weights}
        if wrong := missing | (listed.keys() & {MANIFEST, HISTORY}):
            raise UserError(
                f"the State must write {weights}, and neither {MANIFEST} nor {HISTORY}: "
                f"check what it does with {min(wrong)}."
            )
        for entry in record.scores.ranking:
            if not entry["checkpoint"]:
                entry.update(ranking_facts(listed, entry["file"]), checkpoint=name)
                if entry["file"] == weights and record.weight_shards:
                    entry["shards"] = record.weight_shards
        history = encode_history(record)
        record.commit.rows_digest = record.scores.digest_of_rows(record.epoch)
        store.write(f"{folder_key}/{HISTORY}", history)
        content = encode_manifest(listed, facts_of(history), record)
        try:
            decode_manifest(name, content, folder_key)  # a checkpoint that cannot be read back is none
        except DamagedError as error:
            raise UserError(f"cannot save this State, since {error}: give that file another name.") from None
        store.guarded(guard).write(f"{folder_key}/{MANIFEST}", content)
    return Manifest(name, listed, record, facts_of(history), content)


class Published(NamedTuple):
    """What the local folder holds, and so what the destination should hold."""

    newest: Manifest
    is_ending: bool
    kept: list[Manifest]


class CheckpointManager:
    """One thread may commit and publish while another uploads."""

    def __init__(
        self, found: FoundRun, claim: Claim, newest: Manifest | None, is_synced: bool = False
    ) -> None:
        self.found, self.claim, self.newest, self.is_synced = found, claim, newest, is_synced
        self.folder = cast(FolderStore, found.places[0].store)
        has_remote = len(found.places) > 1
        # Beside a destination, the local folder belongs to this job alone.
        self.local = Publisher(found.places[0], (lambda: None) if has_remote else claim.check, self._source)
        self.remote = Publisher(found.places[1], claim.check, self._source) if has_remote else None
        self.is_hurried = False  # the job must end soon, so only the newest and the milestones matter
        self.is_out_of_time: Callable[[], bool] = lambda: False  # even for the milestones
        self.restored: set[str] = set()  # may be read where it lies, so it stays until training has begun

        self.shards_to_keep: shards.Retention | None = None

        self._sequence = max(map(sequence_of, found.checkpoints), default=0)
        self._lock = threading.Lock()
        self._published: Published | None = None
        self._uploading: set[str] = set()  # local checkpoints that must outlive the current upload
        self._has_uploaded = False

    def commit(self, record: Record, write: Writer) -> None:
        """Write a checkpoint, and publish it in the local folder."""
        self._sequence = max(self._sequence, record.commit.sequence) + 1
        generation = self.claim.status.generation
        record.commit = replace(
            record.commit,
            version=__version__,
            generation=generation,
            sequence=self._sequence,
            saved_at=time.time(),
        )
        name = new_name(self._sequence, is_first=self.newest is None, generation=generation)
        folder_key = f"{self.found.name}/checkpoints/{name}"
        self.newest = write_checkpoint(self.folder, folder_key, write, record, self.local.check)
        self.local.place.remember_manifest(self.newest)
        self.publish_locally(is_ending=False)

    def copy_of_newest(self, folder: Path) -> None:
        """A Writer that saves the newest checkpoint once more."""
        assert self.newest
        for file, facts in self.newest.files.items():
            source = self._source(WantedFile(facts, None, self.newest.name, file), may_download=True)
            if not source:
                raise JobError(f"the checkpoint {self.newest.name} was damaged or deleted during this job.")
            self.folder.put(source, (folder / file).relative_to(self.folder.root).as_posix())

    def forget_restored(self, carried: Collection[Path]) -> None:
        """Training has begun, so what was fetched for it can go. The first checkpoint needs the `carried` files."""
        downloads, ranking = self.found.downloads, self.newest.record.scores.ranking if self.newest else []
        keys = [key for key in downloads.list() if downloads.root / key not in carried]
        wanted = [each for entry in ranking[:1] for each in wanted_best(entry).values()]
        best = {self.local.place.key(each.checkpoint, each.file) for each in wanted}.intersection(keys)
        for key in keys:
            if key not in best and not key.endswith(files.PARTIAL):
                downloads.delete(key)
        self.restored = set()
        if best and self.remote:  # only now is there room for their local copy
            with suppress(StoreError):  # the first save reports a full disk
                self.publish_locally(is_ending=False)
        for key in best:
            downloads.delete(key)

    def overwritten_at_destination(self, record: Record) -> list[str]:
        return delete.overwritten_files(self.found.places[-1], record)

    def publish_locally(self, is_ending: bool) -> None:
        if not (newest := self.newest):
            return
        if is_ending:
            self.restored = set()
        place = self.local.place
        with self._lock, self._repairing(self.local):
            place.scan()
            spare = self._uploading | self._spare(self.local, is_ending)
            if self.remote and not self._has_uploaded:  # an overwritten run stays until the new one is safe
                spare |= place.sizes.keys() - {each.name for each in self.local.usable(newest)}
            self.local.match(newest, is_ending, spare, is_destination=not self.remote)
            being_sent = newest_first(self._uploading)[:OWN_HISTORIES]
            self.local.share_histories(newest, {*being_sent, *self._spare(self.local, is_ending)})
            usable = self.local.usable(newest)
            wanted = wanted_checkpoints(usable, newest.record.identity.settings["keep_last"])
            if not self.remote:
                self._delete_old_shards(self.local, newest, usable)
            self._published = Published(newest, is_ending, [each for each in usable if each.name in wanted])

    def best_weights(self) -> Path | None:
        if not (self.newest and self.newest.record.scores.ranking):
            return None
        best = self.newest.record.best
        path = self.folder.root / self.local.place.key(best["checkpoint"], best["file"])
        sources = {
            ending: self._source(each, may_download=False) for ending, each in wanted_best(best).items()
        }
        is_here = sources and all(source == Path(f"{path}{ending}") for ending, source in sources.items())
        return path if is_here else self.found.best_weights(self.newest)

    def upload(self, send_outputs: Callable[[], None], has_newer: Callable[[], bool]) -> None:
        """Make the destination match what was last published here.

        `send_outputs` sends the script's own files.
        `has_newer` says that another upload is waiting.
        """
        assert self.remote
        with self._lock:
            published = self._published
            if not published:
                return
            self._uploading = wanted_checkpoints(published.kept, len(published.kept))
        try:
            with self._repairing(self.remote):
                self._upload(self.remote, published, send_outputs, has_newer)
        finally:
            self._uploading = set()

    def _upload(
        self,
        remote: Publisher,
        published: Published,
        send_outputs: Callable[[], None],
        has_newer: Callable[[], bool],
    ) -> None:
        newest, is_ending, kept = published
        place, record = remote.place.scan(), newest.record
        is_overwriting = bool(delete.overwritten_files(place, record))

        is_from_here = newest.name in (each.name for each in kept)  # else it came from the destination
        if is_from_here:
            # The manifest points to the best weights, so they must arrive before it.
            for best in (entry for entry in record.scores.ranking[:1] if entry["checkpoint"] != newest.name):
                for wanted in wanted_best(best).values():
                    remote.put(place.key(wanted.checkpoint, wanted.file), wanted)
            if not remote.put_data(newest, should_stop=lambda _: self.is_hurried and has_newer()):
                if has_newer():
                    return
                raise JobError(f"the checkpoint {newest.name} was damaged or deleted before its upload")
            if not is_overwriting:  # so that no checkpoint is ahead of the script's files
                send_outputs()
            remote.put_manifest(newest)
            place.scan()
        self._has_uploaded = True
        remote.delete_overwritten(newest)
        if is_overwriting or not is_from_here:
            send_outputs()
        wanted_there = wanted_checkpoints(
            [*kept, *remote.usable(newest)], record.identity.settings["keep_last"]
        )
        older = [each for each in kept if each.name in wanted_there and each.name != newest.name]
        # Part of an older checkpoint may have arrived already, and the rest is about to follow.
        spare = self._spare(remote, is_ending) | {each.name for each in older}
        remote.match(newest, is_ending, spare, is_destination=True)

        has_sent = False

        def should_stop(each: Manifest) -> bool:
            if each.record.is_milestone:  # one goes in any case, or slow uploads would never send any
                return self.is_out_of_time() or (has_sent and has_newer())
            return self.is_hurried or has_newer()

        milestones = [each for each in reversed(older) if each.record.is_milestone]  # the oldest first
        for each in [*milestones, *(each for each in older if not each.record.is_milestone)]:
            is_old = all(each is not recent for recent in kept[:OWN_HISTORIES])
            has_sent |= remote.put_data(each, should_stop, is_old) and remote.put_manifest(each)
        if has_sent:
            place.scan()
            remote.match(newest, is_ending, self._spare(remote, is_ending), is_destination=True)
        remote.share_histories(newest, self._spare(remote, is_ending))
        self._delete_old_shards(remote, newest, kept)
        remote.check()

    def _delete_old_shards(self, destination: Publisher, newest: Manifest, kept: list[Manifest]) -> None:
        """`kept` are this machine's checkpoints, whose manifests may still be on their way."""
        place = destination.place
        if not any(map(shards.SHARD_KEY.fullmatch, place.entries)):
            return
        complete = place.scan().all_complete()
        if newest.name in (each.name for each in complete):
            waiting = kept if self.remote else []
            self.shards_to_keep = shards.retention(newest, [*complete, *waiting])
            for key in shards.unwanted(place.entries, self.shards_to_keep):
                destination.store.delete(key)

    def _spare(self, publisher: Publisher, is_ending: bool) -> set[str]:
        """The checkpoints that stay for now, although retention may drop them."""
        if not self.is_synced or publisher is not (self.remote or self.local):
            return self.restored
        return self.restored | wanted_until_synced(publisher.place.all_complete(), time.time(), is_ending)

    def _source(self, wanted: WantedFile, may_download: bool) -> Path | None:
        """A verified copy of a checkpoint's file on this machine."""
        key = self.local.place.key(wanted.checkpoint, wanted.file)
        # An earlier process's file may have been damaged here, and must not replace a good copy.
        is_own = self.claim.is_taken and generation_of(wanted.checkpoint) == self.claim.status.generation
        # While the download takes its room on the disk, no local result is copied from it.
        is_restoring = self.restored and not may_download
        for store in (self.folder,) if is_restoring else (self.folder, self.found.downloads):
            if store.stat(key) and (is_own or store.digest(key) == wanted.facts["sha256"]):
                return store.root / key
        if may_download and self.remote:
            return self.found.download(self.remote.place, key, wanted.facts)
        return None

    @contextmanager
    def _repairing(self, publisher: Publisher) -> Iterator[None]:
        """Checking and writing are not atomic, so a replaced job's last write may have landed too late.

        The next start would repair that, but the successor may have finished already. So do it now.
        """
        try:
            yield
        except ReplacedError:
            if key := publisher.unconfirmed:
                with suppress(JobError, DamagedError):
                    self._repair(publisher, key)
            raise

    def _repair(self, publisher: Publisher, key: str) -> None:
        place = publisher.place
        unguarded = Publisher(place, lambda: None, self._source)
        while True:  # the successor may save again meanwhile
            complete = place.scan().all_complete()
            if not complete or complete[0].record.commit.generation <= self.claim.status.generation:
                return
            results = wanted_files(place.run_name, place.with_history(complete[0]), True, True)
            if key not in results or not unguarded.put(key, results[key], may_download=True):
                return
