"""Checkpoints as folders of files: commit, verify and prune. See docs/checkpoint-format.md."""

from __future__ import annotations

import json
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError
from common.record import Record
from common.storage import Store, downloaded

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FIRST = "-first"
NAME_PATTERN = rf"\d{{6,}}-[0-9a-f]{{8}}(?:{FIRST})?"


class DamagedError(Exception):
    """A checkpoint's bytes are not the ones that were written."""


class IncompleteError(DamagedError):
    """Part of a checkpoint never arrived."""


@dataclass
class Manifest:
    name: str
    files: dict[str, dict[str, Any]]  # file name: {"size", "sha256"}
    record: Record


def new_name(sequence: int, is_first: bool) -> str:
    # The random part keeps two machines that reached the same sequence from mixing their files.
    return f"{sequence:06d}-{secrets.token_hex(4)}{FIRST if is_first else ''}"


def sequence_of(name: str) -> int:
    return int(name.partition("-")[0])


def newest_first(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (sequence_of(name), name), reverse=True)


def commit(folder: Path, write: Callable[[Path], None], record: Record) -> Manifest:
    """Have `write` fill a new folder, then add the manifest that makes it a checkpoint."""
    try:
        folder.mkdir(parents=True)
        write(folder)
        listed = {}
        for path in sorted(folder.iterdir()):
            files.fsync(path)
            listed[path.name] = {"size": path.stat().st_size, "sha256": files.digest(path)}
        content = {"format_version": FORMAT_VERSION, "files": listed, **asdict(record)}
        content["sha256"] = _checksum(content)
        files.write(folder / MANIFEST, json.dumps(content).encode())
        files.fsync(folder.parent)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Manifest(folder.name, listed, record)


def retained(manifests: Iterable[Manifest], keep_last: int) -> set[str]:
    """The newest checkpoints, and the best ones according to each, since any may be resumed."""
    by_name = {manifest.name: manifest for manifest in manifests}
    last = newest_first(by_name)[:keep_last]
    return {*last, *(entry["checkpoint"] for name in last for entry in by_name[name].record.ranking)}


def _checksum(content: dict[str, Any]) -> str:
    return files.digest(json.dumps(content, sort_keys=True).encode())


class Shelf:
    """The checkpoints under one run name in one store, as they were at the last `scan`."""

    def __init__(self, store: Store, run_name: str) -> None:
        self.store, self.run_name = store, run_name
        self.url = f"{store.url}/{run_name}"
        self.sizes: dict[str, dict[str, int]] = {}  # checkpoint: file: size
        self.other_files: dict[str, int] = {}  # key: size
        self._manifests: dict[str, Manifest] = {}

    def scan(self) -> Shelf:
        self.sizes, self.other_files = {}, {}
        for key, entry in self.store.list(self.run_name).items():
            if match := re.fullmatch(rf"[^/]+/checkpoints/({NAME_PATTERN})/(.+)", key):
                self.sizes.setdefault(match[1], {})[match[2]] = entry.size
            elif "/." not in key:
                self.other_files[key] = entry.size
        return self

    def key(self, name: str, file: str) -> str:
        return f"{self.run_name}/checkpoints/{name}/{file}"

    def manifest(self, name: str) -> Manifest:
        if MANIFEST not in self.sizes.get(name, {}):
            raise IncompleteError("it has no manifest")
        if name not in self._manifests:
            with downloaded(self.store, self.key(name, MANIFEST)) as path:
                self._manifests[name] = self._parse(name, path.read_bytes())
        return self._manifests[name]

    def complete(self, name: str) -> Manifest:
        """The manifest of a checkpoint whose files are all here, at their full size."""
        manifest = self.manifest(name)
        for file, expected in manifest.files.items():
            if self.sizes[name].get(file, -1) < expected["size"]:
                raise IncompleteError(f"{file} is missing or cut short")
        return manifest

    def fetch(self, name: str, folder: Path, only: str = "") -> Manifest:
        """Copy a checkpoint, or `only` one of its files, into a folder, and verify the copy."""
        manifest = self.complete(name)
        for file in [only] if only else manifest.files:
            self.store.get(self.key(name, file), folder / file)
            if files.digest(folder / file) != manifest.files[file]["sha256"]:
                raise DamagedError(f"{file} fails its checksum")
        return manifest

    def usable(self, record: Record) -> list[Manifest]:
        """This run's complete checkpoints, newest first."""
        found = []
        for name in newest_first(self.sizes.keys() - set(record.damaged)):
            try:
                manifest = self.complete(name)
            except DamagedError:
                continue
            if manifest.record.run_id == record.run_id:
                found.append(manifest)
        return found

    def prune(self, record: Record, spare: Collection[str] = ()) -> None:
        """Delete what retention drops, but only what is older than a checkpoint complete here."""
        usable = self.scan().usable(record)
        keep = retained(usable, record.settings["keep_last"]) | set(spare)
        for name in self.sizes.keys() - keep:
            if usable and sequence_of(name) < sequence_of(usable[0].name):
                for file in sorted(self.sizes[name], key=lambda file: file != MANIFEST):
                    self.store.delete(self.key(name, file))
                self._manifests.pop(name, None)

    def _parse(self, name: str, raw: bytes) -> Manifest:
        try:
            content = json.loads(raw)
            version = content["format_version"]
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{self.store.url}/{self.key(name, MANIFEST)} has format version {version}, and these "
                    f"scripts read up to {FORMAT_VERSION}: update them, or choose another name."
                )
            if content.pop("sha256") != _checksum(content):
                raise DamagedError("its manifest fails its checksum")
            del content["format_version"]
            manifest = Manifest(name, content.pop("files"), Record.from_json(content))
        except (ValueError, KeyError, TypeError):
            raise IncompleteError("its manifest is unreadable") from None
        record = manifest.record
        # A run may come from a stranger: nothing that it names may lead out of its folder.
        named = [
            *manifest.files,
            record.weights,
            record.best_copy,
            *(entry["file"] for entry in record.ranking),
        ]
        if not all(re.fullmatch(r"\w[\w.-]*", file) for file in named):
            raise DamagedError("its manifest names a file outside the checkpoint")
        return manifest
