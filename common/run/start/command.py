"""What makes two starts the same command, and how to say what differs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from common import files
from common.checkpoint.earlier_formats import CONTENT_FINGERPRINT, is_same_data
from common.checkpoint.record import Command, Record, changes
from common.errors import JobError
from common.run.machine.places import Places
from common.run.start.script import Script
from common.settings import Settings
from common.storage import is_url, open_store


def as_of_today(cfg: Settings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with the values that describe them for each setting that was added since."""
    return {**cfg.earlier_values(stored), **stored}


def differences(record: Record, now: Command, places: Places, script: Script) -> list[str]:
    """Why a stored run is not this command's. Empty if it is."""
    then, cfg = record.command, places.cfg
    found = changes(as_of_today(cfg, then.flags()), now.flags())
    if not is_same_data(then.data, now.data) and now.data.startswith("<stored:"):
        found.append("the data differs (if the script draws or splits it at random, seed that first)")
    elif not is_same_data(then.data, now.data):
        used = record.settings.get("data_url") or "other data"
        found.append(f"the data differs ({_data_change(then.data, now.data)}it used {used})")
    if then.shapes != now.shapes:
        found.append(f"the model's parameters differ ({misfit(then.shapes, now.shapes)})")
    if record.finished and (edits := script.edits_since(record)):
        is_other_script = edits[0] == now.script != then.script
        found.append(
            f"it was finished by {then.script if is_other_script else f'another text of {edits[0]}'}"
        )
    if _is_pretrained_different(record, places):
        found.append("it began from other weights than --pretrained")
    return found


def hints(record: Record, now: Command, cfg: Settings, found: list[str]) -> str:
    """Further ways on for a command that is refused because of the differences `found`."""
    text = ""
    changed = [name for name in cfg.own_values if any(each.startswith(f"{name} was") for each in found)]
    for name in changed[:1]:
        if "." not in (flag := name.removeprefix("args.")):  # other values are a trainer's
            text += f" If {flag} cannot change the result, write Run(args, free=[{flag!r}])."
    if not record.finished and not is_same_data(record.command.data, now.data):
        instead = ", in place of --pretrained" if record.command.pretrained else ""
        instead += ", and without --resume_from" if now.resume_from else ""
        text += (
            "\nIf you have only removed or repaired bad files, run the same command with --ckpt_load_name "
            f"{cfg.ckpt_save_name}{instead}. It goes on from step {record.step} with the data as it is now, "
            "and the run is marked as not exact."
        )
    return text


def misfit(then: Mapping[str, list[int]], now: Mapping[str, list[int]]) -> str:
    name = next(name for name in {**then, **now} if then.get(name) != now.get(name))
    return f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"


def _is_pretrained_different(record: Record, places: Places) -> bool:
    cfg, then = places.cfg, record.command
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
