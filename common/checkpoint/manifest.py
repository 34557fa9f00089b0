"""A stored checkpoint's name, manifest and history. See docs/internals/checkpoint-format.md."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from common import files
from common.checkpoint import earlier_formats
from common.checkpoint.record import Record
from common.errors import UserError

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
HISTORY = "run-history.json"
HISTORY_KEYS = ("history", "times", "starts", "curve")  # the keys of a record that lie in that file
FIRST = "-first"
# Format 1 has this pattern too, so older scripts see a newer checkpoint and refuse it by its version.
NAME_PATTERN = rf"\d{{6,}}-[0-9a-f]{{8}}(?:{FIRST})?"
DIGITS = 6
SMALL_HISTORY_BYTES, SMALL_HISTORY_SHARE = 20_000, 0.1  # of the checkpoint's other files

T = TypeVar("T")
FileFacts = dict[str, Any]  # {"size", "sha256"}


class DamagedError(Exception):
    """A checkpoint's bytes are not the ones that were written."""


class IncompleteError(DamagedError):
    """Part of a checkpoint never arrived."""


@dataclass
class Manifest:
    name: str
    files: dict[str, FileFacts]  # the framework's files
    record: Record
    history_file: FileFacts | None = None  # in format 1 the manifest itself holds the history
    content: bytes = b""  # as it is stored

    @property
    def all_files(self) -> dict[str, FileFacts]:
        return {**self.files, HISTORY: self.history_file} if self.history_file else self.files

    @property
    def weights_files(self) -> dict[str, FileFacts]:
        return files_under(self.files, self.record.identity.weights)

    @property
    def may_share_history(self) -> bool:
        """Whether its history is so large that, once it is old, it is read from a later checkpoint."""
        if not (self.history_file and self.record.commit.rows_digest):
            return False
        rest = sum(facts["size"] for facts in self.files.values())
        return bool(self.history_file["size"] > max(SMALL_HISTORY_BYTES, SMALL_HISTORY_SHARE * rest))

    def leads_to(self, later: Record) -> bool:
        """Whether this checkpoint belongs to that record's run, and no rollback has left it behind."""
        own, rollbacks = self.record.identity.rollbacks, later.identity.rollbacks
        if self.record.identity.run_id != later.identity.run_id or rollbacks[: len(own)] != own:
            return False
        return all(age_order(self.name) <= age_order(target) for target in rollbacks[len(own) :])


def files_under(listed: Mapping[str, T], name: str) -> dict[str, T]:
    """Weights are one file or a folder. Each file is known by its ending: "", or such as "/config.json"."""
    return {key[len(name) :]: facts for key, facts in listed.items() if f"{key}/".startswith(f"{name}/")}


def ranking_facts(listed: Mapping[str, FileFacts], name: str) -> dict[str, Any]:
    """What an entry of the ranking says about its weights."""
    found = files_under(listed, name)
    return found.get("") or {"files": found}


def ranked_files(entry: Mapping[str, Any]) -> dict[str, FileFacts]:
    """The files of such an entry, by their endings. Empty if their checksums are not known."""
    if "sha256" in entry:
        return {"": {"size": entry["size"], "sha256": entry["sha256"]}}
    return dict(entry.get("files", {}))


def new_name(sequence: int, is_first: bool, generation: int = 0) -> str:
    # The random part keeps two machines that reached the same numbers from mixing their files.
    numbers = f"{sequence:0{DIGITS}d}{generation:0{DIGITS}d}"
    return f"{numbers}-{secrets.token_hex(4)}{FIRST if is_first else ''}"


def age_order(name: str) -> tuple[int, int, str]:
    """A checkpoint's generation, sequence and name. The newest has the highest."""
    numbers = name.partition("-")[0]
    if len(numbers) < 2 * DIGITS:  # format 1
        return 0, int(numbers), name
    return int(numbers[-DIGITS:]), int(numbers[:-DIGITS]), name


def generation_of(name: str) -> int:
    return age_order(name)[0]


def sequence_of(name: str) -> int:
    return age_order(name)[1]


def newest_first(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=age_order, reverse=True)


def facts_of(content: bytes) -> FileFacts:
    return {"size": len(content), "sha256": files.digest(content)}


def encode_history(record: Record) -> bytes:
    rows, stored = ",\n".join(record.scores.history_lines()), record.to_json()
    head = "".join(f'"{key}": {json.dumps(stored[key])},\n' for key in HISTORY_KEYS[1:])
    return f'{{{head}"history": [\n{rows}\n]}}\n'.encode()


def decode_history(content: bytes, record: Record) -> Record:
    stored = json.loads(content)
    return record.with_history(**{key: stored.get(key, []) for key in HISTORY_KEYS})


def encode_manifest(listed: dict[str, FileFacts], history_file: FileFacts, record: Record) -> bytes:
    # Earlier scripts can go on reading a checkpoint that needs nothing new.
    is_plain = not record.commit.shards and not any("/" in file or file.startswith(".") for file in listed)
    content = {
        "format_version": 2 if is_plain else FORMAT_VERSION,
        "files": listed,
        "history_file": history_file,
    }
    content |= {key: value for key, value in record.to_json().items() if key not in HISTORY_KEYS}
    content["sha256"] = _checksum(content)
    return json.dumps(content).encode()


def decode_manifest(name: str, content: bytes, url: str) -> Manifest:
    try:
        stored = json.loads(content)
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{url} has format version {stored['format_version']}, and these scripts read up to "
                f"{FORMAT_VERSION}: update them, or choose another name."
            )
        if stored.pop("sha256") != _checksum(stored):
            raise DamagedError("its manifest fails its checksum")
        record = Record.from_json(earlier_formats.upgrade(stored))
        manifest = Manifest(name, stored["files"], record, stored.get("history_file"), content)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise IncompleteError("its manifest is unreadable") from None
    # A run may come from a stranger: nothing that it names may lead out of its folder.
    named = [*manifest.files, *record.commit.shards, record.identity.weights, record.identity.best_copy]
    named += [record.identity.weights + ending for ending in record.commit.weights_endings]
    for entry in record.scores.ranking:
        named += [entry["checkpoint"], entry["file"], *entry.get("shards", ())]
        named += [entry["file"] + ending for ending in ranked_files(entry)]
    if outside := [file for file in named if not is_inside(file)]:
        raise DamagedError(f"its manifest names {outside[0]!r}, which is no file inside a checkpoint")
    return manifest


def is_inside(key: str) -> bool:
    """Whether a key stays within the folder that it is joined to, on any system."""
    return not re.search(r"^\w:|\0", key) and {"", ".", ".."}.isdisjoint(re.split(r"[/\\]", key))


def _checksum(content: dict[str, Any]) -> str:
    return files.digest(json.dumps(content, sort_keys=True).encode())
