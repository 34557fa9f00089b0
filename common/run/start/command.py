"""What makes two starts the same command, and how to say what differs."""

from __future__ import annotations

import linecache
import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from common import files
from common.checkpoint import earlier_scripts
from common.checkpoint.earlier_formats import CONTENT_FINGERPRINT, is_same_data
from common.checkpoint.record import Command, Record, changes
from common.settings import Settings


class Script:
    """The file that this job was started from."""

    def __init__(self, path: Path, text: bytes = b"") -> None:
        self.name = path.name
        self._text = text or (path.read_bytes() if path.is_file() else b"")

    @classmethod
    def of(cls, caller: FrameType) -> Script:
        """In a notebook, it has the notebook's name, and the text of the cells that led to this call."""
        path = Path(caller.f_code.co_filename)
        frames = [frame for frame, _ in traceback.walk_stack(caller) if "get_ipython" in frame.f_globals]
        cells = [frame.f_code.co_filename for frame in frames if frame.f_globals["__name__"] == "__main__"]
        text = "".join(line for cell in cells for line in linecache.getlines(cell)).encode()
        if caller.f_code.co_filename not in cells:
            return cls(path)
        session = os.environ.get("JPY_SESSION_NAME", "")
        is_named = session.endswith(".ipynb") and "-jvsc-" not in session  # VS Code adds a random part
        return cls(Path(session if is_named else "notebook.ipynb"), text)

    def command(self, cfg: Settings) -> Command:
        """Without the data and the model, which are known only later."""
        digest, settings = earlier_scripts.digest_of(self._text), cfg.of_kind("training", "model")
        return Command(
            self.name, digest, settings, cfg.ckpt_load_name, cfg.overwrite, resume_from=cfg.resume_from
        )

    def is_edited_since(self, then: Command) -> bool:
        return not earlier_scripts.is_same_script(then.script_digest, self._text)


def as_of_today(cfg: Settings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with the values that describe them for each setting that was added since."""
    return {**cfg.earlier_values(stored), **stored}


def differences(record: Record, now: Command, cfg: Settings, script: Script) -> list[str]:
    """Why a stored run is not this command's. Empty if it is."""
    then = record.command
    found = changes(as_of_today(cfg, then.flags()), now.flags())
    if not is_same_data(then.data, now.data):
        used = record.settings.get("data_url") or "other data"
        found.append(f"the data differs ({_data_change(then.data, now.data)}it used {used})")
    if then.shapes != now.shapes:
        found.append(f"the model's parameters differ ({misfit(then.shapes, now.shapes)})")
    if record.finished and script.is_edited_since(then):
        version = "another text of " if then.script == now.script else ""
        found.append(f"it was finished by {version}{then.script}")
    if _is_pretrained_different(then, cfg):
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


def _is_pretrained_different(then: Command, cfg: Settings) -> bool:
    if not cfg.pretrained or not then.pretrained:
        return bool(cfg.pretrained)
    # A restart must not need the file again, and the run itself may have replaced it.
    path = files.at(cfg.pretrained)
    is_own = cfg.ckpt_save_name in (path.stem, path.parent.name)
    return not is_own and path.is_file() and files.digest(path) != then.pretrained


def _data_change(then: str, now: str) -> str:
    before, after = CONTENT_FINGERPRINT.search(then), CONTENT_FINGERPRINT.search(now)
    if not (before and after) or before[0] == after[0]:
        return ""
    if before[2] == after[2]:
        return "the number and size of the files are the same, but their content has changed; "
    return f"it had {before[2]}, and now has {after[2]}; "
