"""How a stored run differs from a command. The differences are values, and become sentences last."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from common import files
from common.checkpoint.command import Change, Command, changes, in_words
from common.checkpoint.earlier_formats import CONTENT_FINGERPRINT, is_same_data
from common.checkpoint.earlier_settings import as_of_today
from common.checkpoint.record import Record
from common.errors import JobError
from common.run.machine.places import Places
from common.run.start.script import Script
from common.settings import Settings
from common.storage import is_url, open_store


class Differences(NamedTuple):
    """If it has none of these, the stored run is this command's."""

    flags: list[Change]
    is_other_data: bool
    shapes: list[Change]
    edits: list[str]  # the files that have changed since it was finished
    is_other_pretrained: bool


def differences(record: Record, now: Command, places: Places, script: Script) -> Differences:
    then = record.identity.command
    return Differences(
        flags=changes(as_of_today(places.cfg, then.flags()), now.flags()),
        is_other_data=not is_same_data(then.data, now.data),
        shapes=misfits(then.shapes, now.shapes),
        edits=script.edits_since(record) if record.finished else [],
        is_other_pretrained=_is_other_pretrained(then, places),
    )


def misfits(then: Mapping[str, list[int]], now: Mapping[str, list[int]]) -> list[Change]:
    absent = dict.fromkeys({**then, **now}, "absent")
    return changes({**absent, **then}, {**absent, **now})


def describe(found: Differences, record: Record, now: Command) -> str:
    then, clauses = record.identity.command, list(map(str, found.flags))
    if found.is_other_data and now.data.startswith("<stored:"):
        clauses.append("the data differs (if the script draws or splits it at random, seed that first)")
    elif found.is_other_data:
        used = record.identity.settings.get("data_url") or "other data"
        clauses.append(f"the data differs ({_data_change(then.data, now.data)}it used {used})")
    if found.shapes:
        clauses.append(f"the model's parameters differ ({found.shapes[0]})")
    for edited in found.edits[:1]:
        is_other_script = edited == now.script != then.script
        clauses.append(
            f"it was finished by {then.script if is_other_script else f'another text of {edited}'}"
        )
    if found.is_other_pretrained:
        clauses.append("it began from other weights")
    return in_words(clauses)


def ways_on(found: Differences, record: Record, cfg: Settings) -> str:
    """For a command that is refused."""
    if cfg.run_argument:
        free = [change.name.rpartition(".")[2] for change in found.flags[:1]]
        hint = f" If that cannot change the result, give SaveCheckpoint free={free}." if free else ""
        return f"Choose another {cfg.run_argument}.{hint}"
    text = (
        f"Choose another --ckpt_save_name, continue it with --ckpt_load_name {cfg.ckpt_save_name}, or replace it "
        "with --overwrite true."
    )
    changed = [change.name for change in found.flags if change.name in cfg.own_values]
    for name in changed[:1]:
        if "." not in (flag := name.removeprefix("args.")):  # other values are a trainer's
            text += f" If {flag} cannot change the result, write Run(args, free=[{flag!r}])."
    if found.is_other_data and not record.finished:
        instead = ", in place of --pretrained" if record.identity.command.pretrained else ""
        instead += ", and without --resume_from" if cfg.resume_from else ""
        text += (
            "\nIf you have only removed or repaired bad files, run the same command with --ckpt_load_name "
            f"{cfg.ckpt_save_name}{instead}. It goes on from step {record.step} with the data as it is now, "
            "and the run is marked as not exact."
        )
    return text


def _is_other_pretrained(then: Command, places: Places) -> bool:
    cfg = places.cfg
    if not cfg.pretrained or not then.pretrained:
        return bool(cfg.pretrained)
    # A restart must not need the file again, and the run itself may have replaced it.
    location = cfg.pretrained if is_url(cfg.pretrained) else str(files.at(cfg.pretrained).resolve())
    folder, _, name = location.rpartition("/")
    url = f"{open_store(folder or '/').url.rstrip('/')}/{name}"
    own = [f"{store.url}/{cfg.ckpt_save_name}" for store in places.stores]
    is_own = any(url.startswith(f"{each}/") or url.rpartition(".")[0] == each for each in own)
    return not is_own and _digest_of(folder or "/", name) not in ("", then.pretrained)


def _digest_of(folder: str, name: str) -> str:
    with suppress(JobError):
        store = open_store(folder)
        return store.digest(name) if store.stat(name) else ""
    return ""


def _data_change(then: str, now: str) -> str:
    before, after = CONTENT_FINGERPRINT.search(then), CONTENT_FINGERPRINT.search(now)
    if not (before and after) or before[0] == after[0]:
        return ""
    if before[2] == after[2]:
        return "the number and size of the files are the same, but their content has changed; "
    return f"it had {before[2]}, and now has {after[2]}; "
