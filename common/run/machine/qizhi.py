"""Qizhi (OpenI): let c2net prepare the inputs, then check them, since it swallows its errors."""

from __future__ import annotations

import io
import json
import os
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path

from common import files
from common.errors import UserError
from common.report import log
from common.storage import archives, inputs, is_url, open_store

FAILURE_MARK = "\u274c"  # all that c2net says when a transfer or an unpacking fails

# The prefix of c2net's variables: its JSON keys' prefix, and the marker of a finished preparation.
INPUTS = {
    "DATASET": ("dataset", ".dataset_cache_file"),
    "PRETRAIN_MODEL": ("model", ".pretrainmodel_cache_file"),
}


def is_moxing() -> bool:
    return os.environ["DATA_DOWNLOAD_METHOD"] == "MOXING"


def folder(kind: str) -> Path:
    if not (path := os.environ.get(f"LOCAL_{kind}_PATH")):
        raise UserError(f"LOCAL_{kind}_PATH is not set: set it as Qizhi does, or unset DATA_DOWNLOAD_METHOD.")
    return Path(path)


def destination(model_url: str) -> str:
    """Where the platform expects the job's results. It is empty if a MOXING job was given no such URL."""
    if not is_moxing():
        return str(folder("OUTPUT"))
    return next(filter(is_url, [os.environ.get("OUTPUT_URL", ""), model_url]), "")


def selected(kind: str) -> dict[str, str]:
    """The names and URLs of the data sets or models that a MOXING job was given."""
    key = INPUTS[kind][0]
    try:
        listed = json.loads(os.environ.get(f"{kind}_URL") or "[]") if is_moxing() else []
        return {item[f"{key}_name"]: item[f"{key}_url"] for item in listed}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{kind}_URL is not a JSON list of {key}_name and {key}_url: correct it.") from None


def prepare() -> None:
    """Call this once per node."""
    log.info("Qizhi: preparing the job's inputs.")
    said = io.StringIO()
    try:
        from c2net.context import prepare as prepare_inputs

        with redirect_stdout(said):
            prepare_inputs()
    except ValueError as error:
        raise UserError(f"c2net cannot prepare this job: {str(error).lstrip(FAILURE_MARK + ' ')}") from None
    except (ImportError, OSError) as error:  # not installed, or a read-only mount
        said.write(f"\n{FAILURE_MARK} {error}")
    failures = [line for line in said.getvalue().splitlines() if FAILURE_MARK in line]
    if failures:
        log.warning("c2net could not prepare everything, so the inputs are checked and fetched directly")
    for kind in INPUTS:
        sources = selected(kind)
        if not is_moxing():
            sources = {path.name: str(path) for path in folder(kind).glob("*") if archives.is_archive(path)}
        for name, source in sources.items():
            _mend(kind, name, source, has_failed=any(archives.stem(name) in line for line in failures))


def _is_garbled(name: str) -> bool:
    """c2net reads a zip file's unmarked names as CP437, which turns Chinese into letters such as ╓╨╬─."""
    with suppress(UnicodeEncodeError):
        return not name.encode("cp437").isascii()
    return False


def _mend(kind: str, name: str, source: str, has_failed: bool) -> None:
    target = folder(kind) / archives.stem(Path(name).name)
    present = {
        path.relative_to(target).as_posix(): path.stat().st_size for path in files.visible_files(target)
    }
    is_garbled = name.lower().endswith(".zip") and any(map(_is_garbled, present))
    if present and not has_failed and not is_garbled:
        is_folder = not archives.is_archive(Path(name))
        expected = open_store(source).list() if is_folder else {}
        if all(present.get(key) == entry.size for key, entry in expected.items() if "/." not in f"/{key}"):
            return
    with suppress(OSError):  # else a restart in this container would trust what c2net left
        (folder(kind) / INPUTS[kind][1]).unlink()
    path = inputs.local_path(source, f"the job's {INPUTS[kind][0]}")
    if archives.is_archive(path):
        path = inputs.local_folder(str(path), f"the job's {INPUTS[kind][0]}")
    if not is_moxing() and not os.access(folder(kind), os.W_OK):
        return  # a read-only folder of archives is unpacked in the cache when it is used
    shutil.rmtree(target, ignore_errors=True)
    if path.is_dir():
        shutil.copytree(path, target)
    else:
        files.copy(path, target)
