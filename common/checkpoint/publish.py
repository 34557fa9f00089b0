"""The one step that makes a place match the newest checkpoint.

A save, a restart and an overwrite all end here, so a kill in any of them needs no recovery code.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from common.checkpoint import delete
from common.checkpoint.manifest import HISTORY, MANIFEST, FileFacts, Manifest, age_order, facts_of
from common.checkpoint.results import RESULT, WantedFile, wanted_checkpoints, wanted_files
from common.checkpoint.stored import StoredRun

OWN_HISTORIES = 2  # the newest checkpoints never share theirs
SMALLEST_COPY_BYTES = 16 * 1024

FindSource = Callable[[WantedFile, bool], "Path | None"]  # the flag: whether it is worth a download


class Publisher:
    """Writes in one place. Before each change it calls `guard`, which raises if the job was replaced."""

    def __init__(self, place: StoredRun, guard: Callable[[], None], find_source: FindSource) -> None:
        self.place, self.find_source = place, find_source
        self.store = place.store.guarded(self.check)
        self.unconfirmed = ""  # a result that was changed after the last check, so perhaps too late
        self._guard = guard

    def check(self) -> None:
        self._guard()
        self.unconfirmed = ""

    def match(self, newest: Manifest, is_ending: bool, spare: Collection[str], is_destination: bool) -> None:
        """Write the results that are missing or wrong, and delete what is no longer wanted.

        The place must have been scanned. The `spare` checkpoints stay, although retention drops them.
        """
        place, record = self.place, newest.record
        self.delete_overwritten(newest)
        has_result = f"{place.run_name}/{RESULT}" in place.entries
        for key, wanted in wanted_files(place.run_name, newest, is_ending, has_result).items():
            # A local copy that is merely absent is not worth a download.
            if self.put(key, wanted, may_download=is_destination or key in place.entries):
                self.unconfirmed = key
        if usable := self.usable(newest):
            keep = wanted_checkpoints(usable, record.identity.settings["keep_last"]) | set(spare)
            delete.delete_old_checkpoints(place, self.store, usable[0], keep)
        if self.unconfirmed:
            self.check()

    def share_histories(self, newest: Manifest, spare: Collection[str]) -> None:
        """With the whole history in each kept checkpoint, a run would grow with the square of its epochs."""
        usable = self.usable(newest)
        if not usable or usable[0].name != newest.name:
            return
        wanted = wanted_checkpoints(usable, newest.record.identity.settings["keep_last"])
        kept = [each for each in usable if each.name in wanted]
        for each in kept[OWN_HISTORIES:]:
            may_go = each.may_share_history and each.name not in spare and not self.place.lacks_history(each)
            if (
                may_go
                and newest.record.scores.digest_of_rows(each.record.epoch) == each.record.commit.rows_digest
            ):
                self.store.delete(self.place.key(each.name, HISTORY))

    def usable(self, newest: Manifest) -> list[Manifest]:
        """The run's complete checkpoints in this place, up to the newest."""
        limit = age_order(newest.name)
        return [each for each in self.place.usable(newest.record) if age_order(each.name) <= limit]

    def delete_overwritten(self, newest: Manifest) -> None:
        for key in delete.overwritten_files(self.place, newest.record):
            self.store.delete(key)
            self.place.entries.pop(key, None)
            self.unconfirmed = key

    def put(self, key: str, wanted: WantedFile, may_download: bool = False) -> bool:
        """Write a file, unless it is right already or has no good source. Returns whether it wrote."""
        if self.place.holds(key, wanted.facts):
            return False
        if wanted.content is not None:
            self.store.write(key, wanted.content)
        elif not self._duplicate(key, wanted.facts):
            if not (source := self.find_source(wanted, may_download)):
                return False
            self.store.put(source, key)
        self.place.remember(key, wanted.facts)
        return True

    def _duplicate(self, key: str, facts: FileFacts) -> bool:
        """Published weights, and a tokenizer in each checkpoint, need not travel twice."""
        twin = self.place.twin_of(facts) if facts["size"] >= SMALLEST_COPY_BYTES else ""
        return twin not in ("", key) and self.store.duplicate(twin, key, facts["size"])

    def put_data(
        self, manifest: Manifest, should_stop: Callable[[Manifest], bool], is_old: bool = False
    ) -> bool:
        """Copy a checkpoint's files here, without its manifest. Returns whether all of them are here.

        An old one goes without a history that it can share with a later one.
        """
        for file, facts in manifest.all_files.items():
            key = self.place.key(manifest.name, file)
            if self.place.holds(key, facts) or (file == HISTORY and is_old and manifest.may_share_history):
                continue
            if should_stop(manifest) or not self.put(key, WantedFile(facts, None, manifest.name, file)):
                return False
        return True

    def put_manifest(self, manifest: Manifest) -> bool:
        wanted = WantedFile(facts_of(manifest.content), manifest.content)
        is_new = self.put(self.place.key(manifest.name, MANIFEST), wanted)
        if is_new:
            self.place.remember_manifest(manifest)
        return is_new
