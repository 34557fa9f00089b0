"""Where a job runs (a laptop, Qizhi or ModelArts), and so where its inputs and results are."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from common import files, platforms
from common.errors import JobError, StoreError, UserError
from common.report import log
from common.run.machine import process, qizhi
from common.run.machine.ranks import Group
from common.settings import SAMPLE, WEIGHT_SUFFIXES, Settings
from common.storage import FolderStore, Store, archives, inputs, is_url, open_store, split_url
from common.storage.threads import in_background

FIRST_CONTACT_SECONDS = 5
HOW_TO_ADD_AN_OUTPUT = {
    platforms.QIZHI: "OUTPUT_URL is not set, so give --train_url a URL or a mounted folder",
    platforms.MODELARTS: "add an output named train_url, or give --train_url a URL or a mounted folder",
}
# What the scripts add to a run's name for the files and folders that each mode writes.
ENDINGS = {
    "check": ("-check.jpg", "-check.png", "-check.html"),
    "predict": ("-predictions", "-predictions.json", "-predictions.html"),
    "export": (".onnx", ".mindir", ".mindir.json", "-package", "-savedmodel"),
}
RESULT_ENDINGS = ("", *WEIGHT_SUFFIXES, *(ending for each in ENDINGS.values() for ending in each))


class Places:
    """Where this job's data, pretrained models, local folder and destination are."""

    def __init__(self, cfg: Settings, script: Path, group: Group) -> None:
        self.cfg = cfg
        self._argument = "--train_url" if cfg.run_argument[:1] in "-" else cfg.run_argument
        self.platform = platforms.current()
        self.data = ""  # the platform's own, if it supplies any
        self.models = list(filter(None, [cfg.platform_flags.get("ckpt_url")]))
        urls = [cfg.data_url, cfg.train_url, cfg.pretrained, cfg.input, *self.models]
        urls += [value for value in vars(cfg).values() if str(value).lower().startswith(("s3:", "obs:"))]
        for url in filter(is_url, map(str, urls)):
            split_url(url)  # refuse keys in a URL before anything can store it
        if is_url(cfg.output_dir):
            raise UserError("--output_dir must be a local folder: give the URL to --train_url.")

        destination, platform_output = cfg.train_url, None
        if self.platform == platforms.QIZHI:
            platform_output = qizhi.folder("OUTPUT")
            destination = destination or qizhi.destination(cfg.platform_flags.get("model_url", ""))
        elif self.platform == platforms.MODELARTS:  # its inputs and outputs come as flags or as variables
            self.data = os.environ.get("data_url", "")  # noqa: SIM112
            destination = destination or os.environ.get("train_url", "")  # noqa: SIM112
        if self.platform and not destination and cfg.mode == "train":
            raise UserError(
                f"this {self.platform} job has no output, so its results would be lost with its disk: "
                f"{HOW_TO_ADD_AN_OUTPUT[self.platform]}."
            )
        if self.platform == platforms.QIZHI and not cfg.run_argument:  # such a script fetches its own inputs
            self._prepare_qizhi(group)

        folder = None if is_url(destination) else destination
        output = Path(cfg.output_dir or platform_output or folder or Path("output", script.stem))
        self.local = FolderStore(files.at(output).resolve())
        self.destination = str(files.at(folder).resolve()) if folder else destination
        self.destination_url = self.destination or self.local.url
        is_elsewhere = self.destination not in ("", self.local.url)
        self.remote = (
            open_store(self.destination, cfg.store_timeout_seconds)
            if is_elsewhere and not group.rank
            else None
        )
        self.stores: list[Store] = [self.local, self.remote] if self.remote else [self.local]
        # The platform carries the last folder away, at a time and in an order that we do not know.
        self.is_synced = bool(self.platform) and not is_url(self.destination)

        selected = self.models[0] if self.models else ""
        is_fresh = cfg.mode == "train" and not cfg.ckpt_load_name and not cfg.pretrained
        if is_fresh and "ckpt_url" in cfg.platform_flags and selected.endswith(WEIGHT_SUFFIXES):
            cfg.fill_in("pretrained", selected)

    def settle(self, cfg: Settings, stored: Mapping[str, Any], data: str = "") -> None:
        """Fill in the settings that the user left open. `data` stands in for a given --data_url."""
        data = data or (cfg.data_url if "data_url" in cfg.given else "")
        if self.platform == platforms.QIZHI and data in qizhi.selected("DATASET").values():
            data = self.data  # the platform passed the URL of what c2net has already fetched
        cfg.inherit(stored, data or self.data)

    def fetch_data(self) -> Path | None:
        cfg = self.cfg
        if cfg.data_url == SAMPLE:
            log.info("Data: the small built-in sample. Give --data_url to use your own.")
            return None
        if not cfg.data_url:
            raise UserError(f"this {self.platform} job has no data: select a data set, or set --data_url.")
        log.info(f"Data: {cfg.data_url}")
        return inputs.local_folder(cfg.data_url, "--data_url", cfg.store_timeout_seconds)

    def is_data(self, folder: Path) -> Callable[[Path], bool]:
        """Tells the files of a data folder from results, which may be written inside it."""
        real = folder.resolve()
        roots = self.local.root, Path(self.destination)
        results = {folder / root.relative_to(real) for root in roots if real in root.parents}
        if real in roots:
            names = {self.cfg.ckpt_save_name, self.cfg.ckpt_load_name} - {""}
            names |= {path.parents[2].name for path in folder.glob("*/checkpoints/*/manifest.json")}
            results |= {folder / (name + ending) for name in names for ending in RESULT_ENDINGS}
        return lambda path: not results or (path not in results and results.isdisjoint(path.parents))

    def holds_the_script(self, script: Path | None) -> bool:
        """Without a script of the user's own, as in a notebook, the working directory counts."""
        return self.local.root in script.parents if script else self.local.root == process.STARTED_IN

    def lock_local_folder(self) -> IO[bytes]:
        """An open file that keeps other jobs from training under the same name in this folder."""
        folder, name = self.local.root, self.cfg.ckpt_save_name
        if (folder / name).is_file():
            raise UserError(f"{folder / name} is a file: move it, or choose another --ckpt_save_name.")
        try:
            lock = files.try_lock(folder / f".{name}.lock")
        except OSError as error:
            raise UserError(
                f"cannot write in {folder} ({error.strerror}): choose another --output_dir or --train_url."
            ) from None
        if not lock:
            raise UserError(
                f"another job is training {name!r} in {folder}: stop it, or choose another --ckpt_save_name."
            )
        return lock

    def check_reachable(self) -> None:
        if not self.remote:
            return
        try:  # with little patience, so that a wrong address costs seconds
            open_store(self.destination, FIRST_CONTACT_SECONDS).list(".probe")
        except StoreError as error:
            raise StoreError(f"{error}: check {self._argument}, the endpoint and the keys.") from None

    def check_writable(self) -> None:
        if not self.remote:
            return
        key = f".{self.cfg.ckpt_save_name}.probe"
        try:
            self.remote.write(key, b"")
        except StoreError as error:
            kind = StoreError if is_url(self.destination) else UserError
            raise kind(f"{error}: check {self._argument}, and that this job may write there.") from None
        with suppress(StoreError):
            self.remote.delete(key)

    def model_stores(self) -> Iterator[Store]:
        """Each folder among the job's pretrained models that holds a run or a weights file."""
        for location in self.models:
            root = inputs.local_path(location, "the job's pretrained model", self.cfg.store_timeout_seconds)
            folders = {root.parent} if root.is_file() or (root / "checkpoints").is_dir() else set()
            if archives.is_archive(root) or any(map(archives.is_archive, files.visible_files(root))):
                root = inputs.local_folder(str(root), "the job's pretrained model")
            for path in files.visible_files(root):
                if path.parent.parent.name == "checkpoints":
                    folders.add(path.parents[3])
                elif path.name.endswith(WEIGHT_SUFFIXES) and not (path.parent / "checkpoints").is_dir():
                    folders.add(path.parent)
            # A complete run beats a bare copy of its weights.
            has_run = {
                folder: (folder / self.cfg.ckpt_load_name / "checkpoints").is_dir() for folder in folders
            }
            yield from (FolderStore(folder) for folder in sorted(folders, key=lambda f: (not has_run[f], f)))

    def _prepare_qizhi(self, group: Group) -> None:
        data, models = qizhi.folder("DATASET"), qizhi.folder("PRETRAIN_MODEL")
        is_first = group.is_first_on_node(str(data))
        minutes = self.cfg.prepare_minutes
        if group.size > 1:
            group.together(lambda: qizhi.prepare() if is_first else None, minutes)
        else:
            preparing = in_background(qizhi.prepare)
            if not wait([preparing], 60 * minutes).done:
                raise JobError(
                    f"c2net has not prepared the inputs in {minutes:g} minutes: raise --prepare_minutes."
                )
            preparing.result()
        if any(files.visible_files(data)):
            self.data = str(data)
        if any(files.visible_files(models)):
            self.models.append(str(models))
