"""The stored format of a checkpoint: its name, its manifest and its history. See docs/checkpoint-format.md."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from common import files
from common.checkpoint.record import Command, Record
from common.errors import UserError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
HISTORY = "run-history.json"
FIRST = "-first"
# Format 1 has this pattern too, so older scripts see a newer checkpoint and refuse it by its version.
NAME_PATTERN = rf"\d{{6,}}-[0-9a-f]{{8}}(?:{FIRST})?"
DIGITS = 6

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

    def leads_to(self, later: Record) -> bool:
        """Whether this checkpoint belongs to that record's run, and no rollback has left it behind."""
        own = self.record.rollbacks
        if self.record.run_id != later.run_id or later.rollbacks[: len(own)] != own:
            return False
        return all(age_order(self.name) <= age_order(target) for target in later.rollbacks[len(own) :])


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
    rows = ",\n".join(record.history_lines())
    lists = {"times": record.times, "starts": record.starts, "curve": record.curve}
    head = "".join(f'"{key}": {json.dumps(values)},\n' for key, values in lists.items())
    return f'{{{head}"history": [\n{rows}\n]}}\n'.encode()


def decode_history(content: bytes, record: Record) -> None:
    stored = json.loads(content)
    record.history, record.times = stored["history"], stored["times"]
    record.starts, record.curve = stored.get("starts", []), stored.get("curve", [])


def encode_manifest(listed: dict[str, FileFacts], history_file: FileFacts, record: Record) -> bytes:
    content = {"format_version": FORMAT_VERSION, "files": listed, "history_file": history_file}
    content.update(record_to_json(record))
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
        manifest = Manifest(
            name, stored["files"], record_from_json(stored), stored.get("history_file"), content
        )
    except (ValueError, KeyError, TypeError):
        raise IncompleteError("its manifest is unreadable") from None
    # A run may come from a stranger: nothing that it names may lead out of its folder.
    record = manifest.record
    named = [*manifest.files, record.weights, record.best_copy]
    named += [entry[key] for entry in record.ranking for key in ("checkpoint", "file")]
    if not all(re.fullmatch(r"\w[\w.-]*", file) for file in named):
        raise DamagedError("its manifest names a file outside the checkpoint")
    return manifest


# The two functions below spell out every stored key, so that renaming a field cannot change the format.


def record_to_json(record: Record) -> dict[str, Any]:
    """Everything but the history."""
    command = record.command
    return {
        "command": {
            "script": command.script,
            "script_digest": command.script_digest,
            "settings": command.settings,
            "load_name": command.load_name,
            "overwrite": command.overwrite,
            "pretrained": command.pretrained,
            "data": command.data,
            "shapes": command.shapes,
            "resume_from": command.resume_from,
        },
        "run_id": record.run_id,
        "sequence": record.sequence,
        "replaces": record.replaces,
        "damaged": record.damaged,
        "settings": record.settings,
        "inherited": record.inherited,
        "weights": record.weights,
        "best_copy": record.best_copy,
        "is_last_inside": record.is_last_inside,
        "finished": record.finished,
        "first_epoch": record.first_epoch,
        "epoch": record.epoch,
        "step": record.step,
        "sample": record.sample,
        "samples_per_step": record.samples_per_step,
        "sums": record.sums,
        "ranking": record.ranking,
        "generation": record.generation,
        "saved_at": record.saved_at,
        "replaced_files": record.replaced_files,
        "samples": record.samples,
        "samples_vary": record.samples_vary,
        "loader": record.loader,
        "environment": record.environment,
        "inexact": record.inexact,
        "monitor": record.monitor,
        "rollbacks": record.rollbacks,
    }


def record_from_json(stored: dict[str, Any]) -> Record:
    command = stored["command"]
    return Record(
        command=Command(
            script=command["script"],
            script_digest=command["script_digest"],
            settings=command["settings"],
            load_name=command["load_name"],
            overwrite=command["overwrite"],
            pretrained=command["pretrained"],
            data=command["data"],
            shapes=command["shapes"],
            resume_from=command.get("resume_from", ""),
        ),
        run_id=stored["run_id"],
        sequence=stored["sequence"],
        replaces=stored["replaces"],
        damaged=stored["damaged"],
        settings=stored["settings"],
        inherited=stored["inherited"],
        weights=stored["weights"],
        best_copy=stored["best_copy"],
        is_last_inside=stored["is_last_inside"],
        finished=stored["finished"],
        first_epoch=stored["first_epoch"],
        epoch=stored["epoch"],
        step=stored["step"],
        sample=stored["sample"],
        samples_per_step=stored["samples_per_step"],
        sums=stored["sums"],
        ranking=stored["ranking"],
        # Only in format 1:
        history=stored.get("history", []),
        times=stored.get("times", []),
        # Since format 2:
        generation=stored.get("generation", 0),
        saved_at=stored.get("saved_at", 0.0),
        replaced_files=stored.get("replaced_files", {}),
        samples=stored.get("samples", 0),
        samples_vary=stored.get("samples_vary", False),
        loader=stored.get("loader", {}),
        environment=stored.get("environment", {"oneDNN capped": False}),  # format 1 never capped it
        inexact=stored.get("inexact", ""),
        monitor=stored.get("monitor", ""),
        rollbacks=stored.get("rollbacks", []),
    )


def _checksum(content: dict[str, Any]) -> str:
    return files.digest(json.dumps(content, sort_keys=True).encode())
