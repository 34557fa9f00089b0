"""A ModelCheckpoint whose top k move along to another machine."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import files
from common.frameworks.lightning.logs import CHECKPOINTS, is_same
from common.report import log

PATH_KEYS = ("best_model_path", "kth_best_model_path", "last_model_path")


def _installed() -> list[Any]:
    """Lightning under both of its names, which have distinct classes. One that is in use comes first."""
    names = [
        name
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.split(".")[0])
    ]
    names.sort(key=lambda name: name not in sys.modules)
    return [importlib.import_module(name) for name in names or ["lightning.pytorch"]]


PACKAGES = _installed()


class Ranking(*(package.callbacks.ModelCheckpoint for package in PACKAGES)):  # type: ignore[misc]
    best_k_models: dict[str, Any]
    best_model_path: str
    last_model_path: str

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._written: set[str] = set()  # the checkpoints that are this run's
        self._newest = ""

    @property
    def state_key(self) -> str:
        return f"SaveCheckpoint({self.monitor}, {self.mode})"  # another cadence keeps the ranking

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "files": sorted(self._own_files()),
            "newest": self._name_of(self._newest),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning drops the ranking if the folder has changed."""

        def moved(path: str) -> str:
            return path and os.path.join(self.dirpath, os.path.relpath(path, state_dict["dirpath"]))

        ranking = {moved(path): score for path, score in state_dict["best_k_models"].items()}
        paths = {key: moved(state_dict[key]) for key in PATH_KEYS}
        super().load_state_dict({**state_dict, **paths, "dirpath": self.dirpath, "best_k_models": ranking})

    def _own_files(self) -> dict[str, Path]:
        """By their names in logs.zip."""
        paths = [path for path in self._written if _is_file_in(Path(self.dirpath), Path(path))]
        return {f"{CHECKPOINTS}/{self._name_of(path)}": Path(path) for path in paths}

    def _name_of(self, path: str) -> str:
        return path and Path(os.path.relpath(path, self.dirpath)).as_posix()

    def _rank(self, trainer: Any) -> str:
        """Save this epoch if it is among the top, and return its file."""
        self._last_checkpoint_saved = ""
        super().on_train_epoch_end(trainer, trainer.lightning_module)
        is_due = self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0
        if saved := self._last_checkpoint_saved:
            self._written.add(saved)
        elif is_due and self.verbose and self.monitor in trainer.callback_metrics and trainer.is_global_zero:
            scores = sorted(map(float, self.best_k_models.values()), reverse=self.mode == "max")
            own, top = float(trainer.callback_metrics[self.monitor]), ", ".join(f"{s:.5g}" for s in scores)
            log.info(f"Epoch {trainer.current_epoch}: {self.monitor} {own:.5g} is not among the top: {top}.")
        return saved

    def _save_as(self, trainer: Any, name: str) -> str:
        path: str = trainer.strategy.broadcast(self._free_path(name))
        self._written.add(path)
        trainer.save_checkpoint(path, weights_only=False)
        return path

    def _take_over(
        self,
        trainer: Any,
        source: Path | None,
        stored: dict[str, Any],
        archive: Path | None,
        spare_best: Callable[[], Path | None],
    ) -> None:
        """Bring the run's files from beside the checkpoint that fit was given, or else from the archive."""
        ranked = {*self.best_k_models, self.best_model_path, self.last_model_path} - {""}
        names = {self._name_of(path) for path in ranked}
        folders = [archive / CHECKPOINTS] if archive else []
        if source:
            newest = next((name for name in names if source.as_posix().endswith(f"/{name}")), source.name)
            folders.insert(0, source.parents[len(Path(newest).parts) - 1])  # a file's name may hold a slash
        else:
            newest = stored.get("newest", "")
            names |= {name.removeprefix(f"{CHECKPOINTS}/") for name in stored.get("files", ())}
        places: dict[str, str] = {}
        for name in sorted({*names, newest} - {""}) if trainer.is_global_zero else ():
            found = next((each / name for each in folders if _is_file_in(each, each / name)), None)
            if not found and name == self._name_of(self.best_model_path):
                found = spare_best()
            if not found or os.pardir in Path(name).parts:
                log.warning(f"{name} is no longer there, and leaves the ranking")
                continue
            place = places[name] = self._free_path(name, content=found)
            if found != Path(place).resolve():
                files.copy(found, Path(place))
        places = trainer.strategy.broadcast(places)
        self._written.update(places.values())

        def moved(path: str) -> str:
            return places.get(self._name_of(path), "")

        self.best_k_models = {moved(path): score for path, score in self.best_k_models.items() if moved(path)}
        self.best_model_path, self.last_model_path = moved(self.best_model_path), moved(self.last_model_path)
        if top := sorted(self.best_k_models, key=self.best_k_models.__getitem__, reverse=self.mode == "max"):
            self.best_model_path, self.kth_best_model_path = top[0], top[-1]
            self.best_model_score, self.kth_value = self.best_k_models[top[0]], self.best_k_models[top[-1]]
        self._newest = places.get(newest, self.best_model_path)

    def _free_path(self, name: str, content: Path | None = None) -> str:
        """Where to write a checkpoint. As in Lightning, its name gets a number if another file has it."""
        stem, suffix = os.path.splitext(os.path.join(self.dirpath, name))

        def is_free(path: str) -> bool:
            if path in self._written or not os.path.lexists(path):
                return True
            return bool(
                content and _is_file_in(Path(self.dirpath), Path(path)) and is_same(Path(path), content)
            )

        numbered = (f"{stem}-v{number}{suffix}" for number in itertools.count(1))
        return next(filter(is_free, itertools.chain([stem + suffix], numbered)))


def _is_file_in(folder: Path, path: Path) -> bool:
    """A link that leaves the folder is not."""
    return path.is_file() and folder.resolve() in path.resolve().parents
