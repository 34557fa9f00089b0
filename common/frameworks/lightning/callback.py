"""A ModelCheckpoint that delivers its logs, and resumes exactly from an epoch's end."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from common import files
from common.errors import JobError, StoreError, UserError
from common.frameworks.generic.in_use import seed_globals
from common.frameworks.lightning.archive import CHECKPOINTS, LATEST, NAME, PREVIOUS, RUN, LogArchive, is_same
from common.frameworks.lightning.writer import BackgroundWriter
from common.frameworks.torch.data import generators_of, held_by, restart_workers
from common.report import log
from common.run.data.batches import stream
from common.run.data.generators import OF_SAMPLES, Generators
from common.run.data.seeds import Seeds
from common.run.machine.ranks import Group
from common.run.progress.best_epoch import known_direction
from common.settings import Settings

OLDEST_EXACT = Version("2.5.6")  # 2.2 to 2.5.2 resume with other results
UNRANKED, AVERAGED = "unranked.ckpt", "averaged.ckpt"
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


class SaveCheckpoint(*(package.callbacks.ModelCheckpoint for package in PACKAGES)):  # type: ignore[misc]
    """Keeps the top k epochs, and delivers the log folder to `path_final_save` as logs.zip at each new one.

    Make it before the network, which it seeds. Training may go on past `max_epochs`.
    Training only waits for a copy in memory: the files are written and delivered in the background.
    With `save_last`, every epoch is also kept as last.ckpt and delivered. `more` goes to ModelCheckpoint.
    """

    best_k_models: dict[str, Any]

    def __init__(
        self,
        max_epochs: int,
        seed: int | None = None,
        every_n_epochs: int | None = None,
        path_final_save: str | Path | None = None,
        monitor: str | None = None,
        save_top_k: int | None = None,
        verbose: bool = False,
        mode: str | None = None,
        no_save_before_epoch: int = 0,
        *,
        save_last: bool = False,
        **more: Any,
    ) -> None:
        if more.get("every_n_train_steps") or more.get("train_time_interval"):
            raise ValueError("SaveCheckpoint saves at an epoch's end: use every_n_epochs")
        higher_is_better = known_direction(monitor) if monitor else False
        self._is_direction_known = bool(mode) or higher_is_better is not None
        self._writer = BackgroundWriter()
        super().__init__(
            monitor=monitor,
            verbose=verbose,
            save_top_k=1 if save_top_k is None else save_top_k,
            mode=mode or ("max" if higher_is_better else "min"),
            every_n_epochs=every_n_epochs,
            save_on_train_epoch_end=True,
            **more,
        )
        self.max_epochs, self.no_save_before_epoch = max_epochs, no_save_before_epoch
        self.path_final_save, self.keeps_last = path_final_save, save_last
        self.archive = LogArchive(path_final_save) if path_final_save else None
        self.seed = seed
        self._seeding: dict[str, Any] | None = None  # of the run that is resumed
        if seed is not None:
            PACKAGES[0].seed_everything(seed)
        self._run = secrets.token_hex(8)  # tells this run's archive from another's, and is kept at a resume
        self._is_strict = True  # a run that began before a refusal existed is spared it
        self._seeds_generators = True  # those that the data holds; a run from before that keeps its samples
        self._seeds: Seeds | None = None
        self._learning_rates: list[Any] = []  # to put back once the first epoch has begun
        self._written: set[str] = set()  # the checkpoints that are this run's
        self._logs_before: dict[Path, int] | None = None  # what was in the log folder, and is not this run's
        self._newest = ""  # the file to resume from
        self._ending: dict[str, Any] = {}  # what Lightning does after it has saved an epoch
        self._layers: dict[str, Any] = {}  # what fine-tuning changes, and Lightning does not save
        self._restored: dict[str, Any] = {}
        self._resumed_epoch: int | None = None  # until its files have been brought here
        self._is_first_epoch = self._is_delivered = True
        self._has_validated = self._has_saved = self._is_inside_epoch = False

    @property
    def state_key(self) -> str:
        return f"SaveCheckpoint({self.monitor}, {self.mode})"  # another cadence keeps the ranking

    @property
    def best_model_path(self) -> str:
        self._writer.wait()  # whoever asks is about to open it
        return self._best_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_path = path

    def fetch_latest(self) -> str | None:
        """For `trainer.fit(ckpt_path=...)`: the newest checkpoint in the delivered logs.zip, or None."""
        return self.archive.fetch_latest() if self.archive else None

    def state_dict(self) -> dict[str, Any]:
        own = {
            "run": self._run,
            "is_strict": self._is_strict,
            "seed": self._seeds.seed if self._seeds else self.seed,
        }
        own["seeds_generators"] = self._seeds_generators
        own["seeding"] = dict(self._seeds.stored) if self._seeds else {}
        return {**super().state_dict(), **own, "ending": self._ending, "layers": self._layers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning drops the ranking if the folder has changed. Here it moves along."""

        def moved(path: str) -> str:
            return path and os.path.join(self.dirpath, os.path.relpath(path, state_dict["dirpath"]))

        ranking = {moved(path): score for path, score in state_dict["best_k_models"].items()}
        paths = {key: moved(state_dict[key]) for key in PATH_KEYS}
        super().load_state_dict({**state_dict, **paths, "dirpath": self.dirpath, "best_k_models": ranking})

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._logs_before is None and self.archive:
            self._logs_before = _changed_at(_log_folder(trainer))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._has_saved = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """The run goes on as it would have, even under another monitor."""
        states = checkpoint.get("callbacks", {})
        ours = [state for key, state in states.items() if str(key).startswith("SaveCheckpoint(")]
        self._resumed_epoch = checkpoint["epoch"]
        self._restored = stored = states.get(self.state_key, ours[0] if ours else {})
        self._run, self.seed = stored.get("run", self._run), stored.get("seed", self.seed)
        self._seeding = stored.get("seeding", {}) if stored else None
        self._is_strict = stored.get("is_strict", not stored)
        self._seeds_generators = stored.get("seeds_generators", not stored)
        if stored and stored["monitor"] == self.monitor and self.state_key not in states:
            log.warning(
                f"this run ranked {self.monitor} the other way, so its kept checkpoints are ranked again"
            )
            self.load_state_dict(stored)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._begin(trainer)  # even if no epoch is left

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.strategy.restore_checkpoint_after_setup:
            self._begin(trainer)
        _restore_layers(pl_module, self._restored.get("layers", {}))
        ending, self._restored, self._is_first_epoch = self._restored.get("ending", {}), {}, True
        self._is_inside_epoch = ending.get("is_cut_short", False)
        trainer.should_stop = trainer.should_stop or ending.get("stopped_early", False)
        for config, value in zip(_plateaus(trainer), ending.get("plateaus", ())):
            if value is not None:  # Lightning saves before this step, and does not make up for it
                pl_module.lr_scheduler_step(config.scheduler, value)
        averaging = _averaging(trainer)
        if averaging and averaging._scheduler_state:
            # It is about to make its scheduler again, which takes a step.
            self._learning_rates = [group["lr"] for group in trainer.optimizers[0].param_groups]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_inside_epoch:
            self._refuse(
                f"{trainer.ckpt_path} is from an epoch that was cut short, and Lightning cannot go on from "
                "there exactly: give fit the checkpoint of a complete epoch, or load its weights into a new run."
            )
        for number, rate in enumerate(self._learning_rates):
            trainer.optimizers[0].param_groups[number]["lr"] = rate
        self._learning_rates = []
        assert self._seeds
        seed_epoch = _seeding_of_epoch(trainer, self._seeds, self._seeds_generators)
        seed_epoch()
        restart_workers(trainer.train_dataloader, self._seeds, self._is_first_epoch)
        seed_epoch()  # again, so that the shuffle does not depend on what that has drawn
        if self._is_first_epoch:  # its loader was started before any hook could seed it
            iter(trainer.fit_loop._data_fetcher)
        self._is_first_epoch = self._is_inside_epoch = self._has_validated = self._is_delivered = False

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._has_validated = True

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        epoch, metrics = trainer.current_epoch, trainer.callback_metrics
        if trainer.fast_dev_run or epoch < self.no_save_before_epoch:
            return
        stopped_early = any(getattr(each, "stopped_epoch", 0) == epoch > 0 for each in trainer.callbacks)
        plateaus = [None if (epoch + 1) % c.frequency else metrics.get(c.monitor) for c in _plateaus(trainer)]
        is_ending = trainer.should_stop or trainer.global_step == trainer.max_steps
        is_cut_short = is_ending and not trainer.is_last_batch
        self._ending = {"stopped_early": stopped_early, "plateaus": plateaus, "is_cut_short": is_cut_short}
        self._layers = _describe_layers(pl_module)
        is_stale = self.monitor and trainer.enable_validation and not self._has_validated
        is_logged = not self.monitor or self.monitor in {"epoch", "step", *metrics}
        is_unknown = not (is_logged or is_stale or self.best_k_models)
        with self._writer.deferring(trainer.strategy):
            saved = ""
            if is_unknown:
                saved = self._save_as(trainer, self._free_path(UNRANKED))
            elif is_logged and not is_stale:
                saved = self._rank(trainer, pl_module)
                self._written.add(saved)
            if self.keeps_last:
                self.last_model_path = trainer.strategy.broadcast(self._free_path("last.ckpt"))
                saved = self._save_as(trainer, self.last_model_path)
            self._ending, self._newest = {}, saved or self._newest
            # A restart from the last epoch would take no step, and so never reach the average.
            is_average_next = _averaging(trainer) and epoch + 1 == trainer.max_epochs
            if not is_average_next and (saved or (self._newest and self.archive and self.archive.is_behind)):
                self._writer.add(self._delivery(trainer))
        if is_unknown:
            self._refuse(
                f"nothing is logged as {self.monitor!r}: set monitor to one of "
                f"{', '.join(metrics) or 'the names given to self.log'}, or set no_save_before_epoch to the "
                f"first epoch that logs it. This epoch is saved as {Path(saved).name}."
            )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if _averaging(trainer) and trainer.current_epoch >= trainer.max_epochs > 0:
            self._save_average(trainer)
        self._close_seeds()
        self._writer.close()
        trainer.strategy.barrier()  # any rank may open the best file from here on
        for logger in trainer.loggers if self._newest and trainer.is_global_zero else ():
            logger.after_save_checkpoint(self)  # it was told before the last file existed

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if not self.archive:
            return
        if self._newest and (self.archive.is_behind or not self._is_delivered):
            self._delivery(trainer)()
        try:
            self.archive.close()
        except JobError as error:
            raise StoreError(
                f"logs.zip was not delivered: {error}. Everything is in {self.dirpath}."
            ) from None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Ctrl-C and SIGTERM end here too. What has been saved is still delivered."""
        with suppress(OSError, RuntimeError):  # that may be the very exception
            self._writer.close()
        super().on_exception(trainer, pl_module, exception)
        self._close_seeds()
        if self.archive:
            with suppress(JobError):  # it has given a warning
                self.archive.close()

    def _rank(self, trainer: Any, pl_module: Any) -> str:
        """Save this epoch if it is among the top, and return its file."""
        self._has_saved = False
        super().on_train_epoch_end(trainer, pl_module)
        if self._has_saved:
            entries = self.best_k_models.items()
            return next(
                (path for path, score in entries if score is self.current_score), self.best_model_path
            )
        is_due = self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0
        if is_due and self.verbose and self.monitor in trainer.callback_metrics and trainer.is_global_zero:
            self._report_miss(trainer)
        return ""

    def _save_average(self, trainer: Any) -> None:
        """StochasticWeightAveraging has just put its average in place of the weights."""
        with self._writer.deferring(trainer.strategy):
            path = trainer.strategy.broadcast(self._free_path(AVERAGED))
            if not self.monitor:
                self.best_model_path = path
            self._newest = self._save_as(trainer, path)
            if self.keeps_last and self.last_model_path:
                self._save_as(trainer, self.last_model_path)
            self._writer.add(self._delivery(trainer))

    def _report_miss(self, trainer: Any) -> None:
        scores = sorted(map(float, self.best_k_models.values()), reverse=self.mode == "max")
        own, top = float(trainer.callback_metrics[self.monitor]), ", ".join(f"{s:.5g}" for s in scores)
        log.info(f"Epoch {trainer.current_epoch}: {self.monitor} {own:.5g} is not among the top: {top}.")

    def _save_as(self, trainer: Any, path: str) -> str:
        path = trainer.strategy.broadcast(path)
        self._written.add(path)
        trainer.save_checkpoint(path)
        return path

    def _find_seeds(self, trainer: Any) -> None:
        """Without a seed of its own, the callback follows the script's."""
        group = Group(trainer.global_rank, trainer.world_size, Broadcasts(trainer.strategy))  # type: ignore[arg-type]
        seed = Settings.seed if self.seed is None else self.seed
        stored = (
            Seeds.of_new_run(seed, self.seed is not None, group) if self._seeding is None else self._seeding
        )
        self._seeds = Seeds(
            stored, seed, group, lambda reason, _: log.warning(f"this run is not exact: {reason}.")
        )

    def _close_seeds(self) -> None:
        """A later fit must find the script's seed, and not ours."""
        if self._seeds:
            self._seeds.close()

    def _refuse(self, problem: str) -> None:
        if self._is_strict:
            raise UserError(problem)
        log.warning(problem)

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

    def _begin(self, trainer: Any) -> None:
        if Version(PACKAGES[0].__version__) < OLDEST_EXACT:
            self._refuse(
                f"this version of Lightning does not resume exactly: install {OLDEST_EXACT} or newer."
            )
        self._find_seeds(trainer)
        if not self._is_direction_known:
            self._refuse(
                f"it is not known whether a higher {self.monitor} is better: give SaveCheckpoint "
                'mode="max" or mode="min".'
            )
        first_epoch = trainer.current_epoch if self._resumed_epoch is None else self._resumed_epoch + 1
        resumed = None if self._resumed_epoch is None else Path(trainer.ckpt_path).resolve()
        archive = self.archive if trainer.is_global_zero and not trainer.fast_dev_run else None
        if archive:
            archive.claim(self._run, resumed)
        taken = self._take_over(trainer, resumed) if resumed else ()
        if archive:
            archive.keep_earlier(first_epoch, taken)
        self._resumed_epoch, self._is_delivered = None, True

    def _take_over(self, trainer: Any, source: Path) -> list[str]:
        """Bring the ranked files from beside the resumed checkpoint, or from the archive. Returns their names."""
        own = Path(self.dirpath)
        ranked = {*self.best_k_models, self.best_model_path, self.last_model_path} - {""}
        names = {os.path.relpath(path, own) for path in ranked}
        resumed = next((name for name in names if source.as_posix().endswith(f"/{name}")), source.name)
        folders = [source.parents[len(Path(resumed).parts) - 1]]  # a file's name may hold a slash
        if self.archive and self.archive.continued:
            folders.append(self.archive.continued / CHECKPOINTS)
        places: dict[str, str] = {}
        for name in sorted({*names, resumed}) if trainer.is_global_zero else ():
            found = next((each / name for each in folders if _is_file_in(each, each / name)), None)
            if not found or os.pardir in Path(name).parts:
                log.warning(f"{name} is not in {folders[0]}, and leaves the ranking")
                continue
            place = places[name] = self._free_path(name, content=found)
            if found != Path(place).resolve():
                files.copy(found, Path(place))
        places = trainer.strategy.broadcast(places)
        self._written.update(places.values())

        def moved(path: str) -> str:
            return path and places.get(os.path.relpath(path, own), "")

        self.best_k_models = {moved(path): score for path, score in self.best_k_models.items() if moved(path)}
        self.best_model_path, self.last_model_path = moved(self.best_model_path), moved(self.last_model_path)
        if top := sorted(self.best_k_models, key=self.best_k_models.__getitem__, reverse=self.mode == "max"):
            self.best_model_path, self.kth_best_model_path = top[0], top[-1]
            self.best_model_score, self.kth_value = self.best_k_models[top[0]], self.best_k_models[top[-1]]
        self._newest = places[resumed]
        return list(places)

    def _delivery(self, trainer: Any) -> Callable[[], None]:
        """A call that packs this run's files and begins to send them."""
        archive, logs, own = self.archive, _log_folder(trainer), Path(self.dirpath)
        if not (archive and trainer.is_global_zero):
            return lambda: None
        for logger in trainer.loggers:
            logger.save()
        written, newest = set(map(Path, self._written - {""})), Path(self._newest).relative_to(own)

        def deliver() -> None:
            members = {
                path.relative_to(logs).as_posix(): path
                for path, time in _changed_at(logs).items()
                if logs and time != (self._logs_before or {}).get(path)
            }
            for path in (path for path in written if _is_file_in(own, path)):
                members[f"{CHECKPOINTS}/{path.relative_to(own).as_posix()}"] = path
            archive.deliver(self._run, members, newest.as_posix())

        return deliver


class Broadcasts:
    """Lets a Group talk over the trainer's strategy."""

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy

    def all_gather(self, content: bytes) -> bytes:
        ranks = range(getattr(self.strategy, "world_size", 1))
        return b"".join(self.strategy.broadcast(content, rank) for rank in ranks)


def _seeding_of_epoch(trainer: Any, seeds: Seeds, seeds_generators: bool) -> Callable[[], None]:
    epoch, loaders = trainer.current_epoch, trainer.train_dataloader
    of_loaders = Generators(generators_of(loaders)).learn(seeds, "the loader's generator", epoch)
    held = Generators(*held_by(loaders), but=of_loaders.found) if seeds_generators else Generators()
    held.learn(seeds, OF_SAMPLES, epoch)
    if len(of_loaders.found) > 1 and not of_loaders.has_twins:
        seeds.correct("gave one seed to all loaders")

    def seed_of(seed: int, epoch: int, *_: int) -> int:
        return int(stream(seed, "epoch", epoch).integers(2**63))

    def seed_epoch() -> None:
        of_globals = seeds.shared(seed_of(seeds.seed, epoch))
        seed_globals(of_globals)
        torch.manual_seed(of_globals["torch"])  # the devices too
        held.seed_by_rank([seed_of(*course) for course in held.courses(epoch)])
        of_loaders.seed_directly([seed_of(*course) for course in of_loaders.courses(epoch)])

    return seed_epoch


def _is_file_in(folder: Path, path: Path) -> bool:
    """A link that leaves the folder is not."""
    return path.is_file() and folder.resolve() in path.resolve().parents


def _changed_at(logs: Path | None) -> dict[Path, int]:
    """When each log file last changed. No link is followed."""
    times = {}
    for parent, folders, names in os.walk(logs) if logs else ():
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if name not in (NAME, PREVIOUS, LATEST, RUN)):
            if not (path.name.startswith(".") or path.suffix == ".ckpt" or path.is_symlink()):
                with suppress(FileNotFoundError):
                    times[path] = path.stat().st_mtime_ns
    return times


def _describe_layers(pl_module: Any) -> dict[str, Any]:
    modules = dict(pl_module.named_modules())
    return {
        "frozen": [name for name, parameter in pl_module.named_parameters() if not parameter.requires_grad],
        "evaluating": [name for name, module in modules.items() if not module.training],
        "untracked": [
            name for name, each in modules.items() if not getattr(each, "track_running_stats", True)
        ],
    }


def _restore_layers(pl_module: Any, layers: dict[str, Any]) -> None:
    if not layers:
        return
    for name, parameter in pl_module.named_parameters():
        if parameter.is_floating_point():
            parameter.requires_grad = name not in layers["frozen"]
    for name, module in pl_module.named_modules():
        module.training = name not in layers["evaluating"]
        if hasattr(module, "track_running_stats"):
            module.track_running_stats = name not in layers["untracked"]


def _averaging(trainer: Any) -> Any:
    """The trainer's StochasticWeightAveraging, if it has one."""
    kinds = tuple(package.callbacks.StochasticWeightAveraging for package in PACKAGES)
    return next((each for each in trainer.callbacks if isinstance(each, kinds)), None)


def _plateaus(trainer: Any) -> list[Any]:
    configs = trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    return [config for config in configs if config.reduce_on_plateau and config.interval == "epoch"]


def _log_folder(trainer: Any) -> Path | None:
    # Not `trainer.log_dir`: with no logger, that is the working directory, data and all.
    folder = next((logger.log_dir for logger in trainer.loggers if logger.log_dir), None)
    return Path(folder).resolve() if folder else None
