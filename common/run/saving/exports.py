"""The files of the modes that do not train. A prediction or an export never replaces someone else's file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from common.checkpoint import owned
from common.checkpoint.owned import Written
from common.errors import StoreError
from common.run.machine.places import ENDINGS
from common.run.saving.output_files import OutputFiles
from common.storage import FolderStore, Store

UNFINISHED = "unfinished"
EARLIER_DIGESTS = 3


class Exports(OutputFiles):
    def __init__(self, local: FolderStore, remote: Store | None, run_name: str, mode: str) -> None:
        super().__init__(local, remote, run_name, f".{run_name}{owned.LIST}")
        self._names = [run_name + ending for ending in ENDINGS.get(mode, ())]
        self.here = owned.read_list(local, self.list_key)
        self.there = owned.read_list(remote, self.list_key) if remote else {}
        self._stored_lists = {"here": owned.encode_list(self.here), "there": owned.encode_list(self.there)}
        advice = "choose another --output_dir or --train_url"
        for key in self._in_the_way(local):
            if not self._is_as_written(key):
                raise owned.foreign_file_error(local, key, advice)
        sent = {each.sent_as or name: each.version.split() for name, each in self.there.items()}
        for key in self._in_the_way(remote) if remote else ():
            if remote and not (key in sent and remote.digest(key) in sent[key]):
                raise owned.foreign_file_error(remote, key, advice)
        if remote:
            remote.clear_partials(sent)
        self._digests = {key: each for key, each in self.here.items() if each.version != UNFINISHED}
        with suppress(StoreError):  # so that the next job may replace what a kill leaves
            self.store_list(
                "here", local, self.here | dict.fromkeys(self._names, Written(version=UNFINISHED))
            )

    def close(self) -> None:
        """Record each file's content, since a user may correct a prediction by hand."""
        with suppress(StoreError):
            listed = {key: Written(version=self.local.digest(key)) for key in self._in_the_way(self.local)}
            self.store_list("here", self.local, self._digests | listed)

    def _version_there(self, key: str) -> str:
        """The digests of the file that may still be there after a kill, and of the one that replaces it."""
        earlier = self.there.get(key, Written()).version.split()
        return " ".join([*earlier[-EARLIER_DIGESTS:], self.local.digest(key)])

    def _store_local_list(self) -> None:
        """Only `close` does, since the list must have each file's digest."""

    def _in_the_way(self, store: Store) -> Iterator[str]:
        for name in self._names:
            if isinstance(store, FolderStore) and (store.root / name).is_symlink():
                raise owned.foreign_file_error(store, name, "choose another --output_dir or --train_url")
            yield from [name] if store.stat(name) else (key for key in store.list(name) if "/." not in key)

    def _is_as_written(self, key: str) -> bool:
        if self.here.get(key.partition("/")[0], Written()).version == UNFINISHED:
            return True
        return key in self.here and self.here[key].version in ("", self.local.digest(key))
