"""Fetch the script's own files at a restart. Where two versions cannot be joined, both are kept."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from common import files
from common.errors import JobError
from common.run.machine import process
from common.run.saving.output_files import OutputFiles, version_of
from common.storage import Store, downloaded
from common.storage.threads import in_parallel
from common.uploader import holds, remote_key, warn_once


class Fetcher:
    """`is_disk_newest` says that this disk holds the checkpoint that is resumed."""

    def __init__(self, outputs: OutputFiles, remote: Store, is_disk_newest: bool) -> None:
        self.outputs, self.local, self.remote = outputs, outputs.local, remote
        self.is_disk_newest = is_disk_newest

    def fetch_all(self, skip: Collection[str]) -> None:
        outputs, local = self.outputs, self.local
        keys = [key for key, each in sorted(outputs.there.items()) if each.run_id == outputs.run_id]
        keys = [key for key in keys if key not in outputs.results and key not in skip]
        keys = [
            key
            for key in keys
            if not ((local.root / key).is_symlink() or local.is_behind_link(key, outputs.run_name))
        ]
        found = zip(keys, in_parallel(lambda key: self.remote.stat(self._source_of(key)), keys))
        sizes = {key: entry.size for key, entry in found if entry}  # a kill may have come before an upload
        needed = sum(size for key, size in sizes.items() if not local.stat(key))
        if needed > (free := shutil.disk_usage(local.root).free):
            raise JobError(
                f"the script's own files need {needed / 1e6:.0f} MB, and {local.root} has {free / 1e6:.0f} MB "
                f"free: free some disk space, or delete those that you do not need from {self.remote.url}."
            )
        in_parallel(self._fetch, sizes)

    def _source_of(self, key: str) -> str:
        return self.outputs.there[key].sent_as or remote_key(self.remote, key)

    def _fetch(self, key: str) -> None:
        outputs, path, source = self.outputs, self.local.root / key, self._source_of(key)
        own, now = outputs.here.get(key), self.local.stat(key)
        is_as_sent = bool(own and now and own.version == version_of(now))
        is_from_this_job = now != outputs.before_job.get(key)
        if not now:
            self.remote.get(source, path)
        elif own and self.is_disk_newest and not (is_as_sent or is_from_this_job):
            return  # this disk has the latest
        elif holds(self.remote, source, path):
            pass
        elif not is_from_this_job and not (own and own.is_certain):
            outputs.other_history.add(key)
            return
        else:
            with downloaded(self.remote, source) as fetched:
                if not is_from_this_job:
                    self._replace_older(key, fetched, is_as_sent)
                elif not self._join(key, fetched, own.size if own else 0):
                    return
        outputs.note_fetched(key)

    def _replace_older(self, key: str, fetched: Path, is_as_sent: bool) -> None:
        path = self.local.root / key
        is_ours = key in self.outputs.fixed_names
        if not (is_ours or is_as_sent or _begins_with(fetched, path)):  # someone may have edited it
            self._set_aside(key, path, "this disk's")
        shutil.copyfile(fetched, path)  # in place, since the script may have the file open

    def _join(self, key: str, fetched: Path, earlier_size: int) -> bool:
        """The script has written this file before `run.resume`. Returns whether it is now the destination's."""
        path = self.local.root / key
        if _begins_with(path, fetched):
            return False
        mode = process.open_files().get(str(path))
        if mode in ("a", "a+"):
            with path.open("rb") as file:
                file.seek(earlier_size)
                appended = file.read()
            with fetched.open("rb") as file:  # a script that finds no file writes its header again
                is_header = appended.endswith(b"\n") and file.read(len(appended)) == appended
            shutil.copyfile(fetched, path)
            with path.open("ab") as file:
                file.write(b"" if is_header else appended)
            return is_header or not appended
        if not mode and _begins_with(fetched, path):
            shutil.copyfile(fetched, path)
            return True
        self._set_aside(key, fetched, "the earlier job's")
        return False

    def _set_aside(self, key: str, content: Path, whose: str) -> None:
        def is_free(spare: str) -> bool:
            return not os.path.lexists(self.local.root / spare) and self.outputs.is_free_there(spare)

        spare = next(filter(is_free, self.outputs.spare_keys(key)))
        files.copy(content, self.local.root / spare)
        warn_once(f"there are two versions of {key}: {whose} is kept as {spare}")


def _begins_with(path: Path, start: Path) -> bool:
    with path.open("rb") as whole, start.open("rb") as part:
        return all(whole.read(len(block)) == block for block in iter(lambda: part.read(files.MB), b""))
