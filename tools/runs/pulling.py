"""The command `pull`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from common import files
from common.args import to_yaml
from common.checkpoint import embedded, shards
from common.checkpoint.manifest import DamagedError, Manifest
from common.checkpoint.newest import FoundRun
from common.errors import JobError, UserError
from common.report import describe
from common.storage import FolderStore, is_url
from tools.runs import text
from tools.runs.summary import READ_TRIES, RunSummary, has_moved_on, read_one

SCRIPTS_THAT_PREDICT = ("train_lenet_ms.py", "train_dbnet_ms.py", "train_keras.py", "train_torch_seg.py")


def pull(place: str, name: str, folder: str, which: str, overwrite: bool) -> None:
    """fetch a run's best or last weights, with their settings"""
    if is_url(folder):
        raise UserError("FOLDER is a URL: give a folder on this machine.")
    for tries_left in reversed(range(READ_TRIES)):
        run = read_one(place, name)
        try:
            return _pull(run, folder, which, overwrite)
        except JobError as error:  # a live job may have deleted those weights
            if isinstance(error, UserError) or not (tries_left and has_moved_on(run.place)):
                raise


def _pull(run: RunSummary, folder: str, which: str, overwrite: bool) -> None:
    newest, own_name = run.need_checkpoint(), run.place.run_name
    record, target = newest.record, files.at(folder)
    if (target / own_name / "checkpoints").exists():
        raise UserError(
            f"{target} holds a run named {own_name!r}, which would be loaded instead: choose another folder."
        )
    weights_path = target / (own_name + Path(record.identity.weights).suffix)
    settings_path = target / f"{own_name}.yaml"

    is_best = which == "best" and bool(record.scores.ranking)
    with files.scratch_folder() as scratch:
        weights = _download(run, newest, is_best, FolderStore(scratch))
        if not embedded.read(weights):  # from checkpoint format 1
            embedded.add(
                weights, {key: value for key, value in record.identity.settings.items() if key != "data_url"}
            )
        # With any that validation chose for these weights.
        settings = record.settings_in_force | embedded.read(weights)
        files.write(scratch / "settings", to_yaml(settings).encode(errors="backslashreplace"))
        sources = {weights_path / path.relative_to(weights): path for path in (weights, *weights.rglob("*"))}
        sources = {path: source for path, source in sources.items() if source.is_file()}
        _copy_all({**sources, settings_path: scratch / "settings"}, overwrite)

    title = f"best weights ({describe(record.shown(record.best['row']))})" if is_best else "last weights"
    print(
        text.printable(
            f"The {title} are in {weights_path}, and all of the run's settings in {settings_path}."
        )
    )
    if (script := record.identity.command.script) in SCRIPTS_THAT_PREDICT:
        command = ["python", script, "--output_dir", str(target), f"--ckpt_load_name={own_name}"]
        print("To predict with them, run:")
        print(text.printable(f"  {shlex.join(command)} --mode predict --input YOUR_IMAGES"))


def _download(run: RunSummary, newest: Manifest, is_best: bool, scratch: FolderStore) -> Path:
    place, record = run.place, newest.record
    found = FoundRun(place.run_name, [place], scratch, newest=newest)
    if is_best:
        path = found.best_weights()
    else:
        path = found.download_weights(place.key(newest.name, record.identity.weights), newest.weights_files)
    if not path:
        raise JobError(
            f"the weights of {place.url} are damaged or missing: see what the command verify says."
        )
    wanted = record.best.get("shards") if is_best else record.weight_shards
    return _joined(path, found.source_of(wanted), scratch.root) if wanted else path


def _joined(path: Path, source: shards.ShardSource, scratch: Path) -> Path:
    """One ordinary weights file, from the ranks' shards."""
    import torch  # only here, so that the other commands start quickly

    from common.frameworks.torch import read
    from common.frameworks.torch.shards import whole_weights

    joined = scratch / path.name
    try:
        torch.save(whole_weights(read(path), shards.fetchers(source, scratch)), joined)
    except DamagedError as error:
        raise JobError(f"the shard {error} fails its checksum: see what the command verify says.") from None
    embedded.add(joined, embedded.read(path))
    return joined


def _copy_all(sources: dict[Path, Path], overwrite: bool) -> None:
    try:
        for path, source in sources.items():
            is_same = path.is_file() and files.digest(path) == files.digest(source)
            if os.path.lexists(path) and not (is_same or overwrite):
                raise UserError(
                    f"{path} exists and is another file: choose another folder, or add --overwrite."
                )
        for path, source in sources.items():
            files.copy(source, path)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}): choose another folder.") from None
