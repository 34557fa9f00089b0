"""SaveCheckpoint: the hooks through which a fit is seeded, saved and resumed."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from common.args import parse
from common.checkpoint.command import changes, in_words
from common.errors import UserError
from common.frameworks.lightning import ending, logs, loop
from common.frameworks.lightning.batches import Batches, EarlierBatches
from common.frameworks.lightning.job import Job, hyperparameters
from common.frameworks.lightning.ranking import PACKAGES, Ranking
from common.frameworks.torch.weights_files import allowing_numbers
from common.report import exit_on_error, log
from common.run.data.seeds import Seeds
from common.run.machine.ranks import Group
from common.run.progress.best_epoch import known_direction
from common.settings import Settings
from common.storage import open_store

OLDEST_EXACT = Version("2.5.6")
UNRANKED, AVERAGED = "unranked.ckpt", "averaged.ckpt"
# The Trainer and the module decide what these flags would.
NOT_USED = {"mode", "ckpt_load_name", "pretrained", "epoch_size", "batch_size", "lr", "seed"}


class SaveCheckpoint(Ranking):
    """Makes a fit resumable from `path_final_save`, and delivers the logs and the top k there as logs.zip.

    Make it before the network, which it seeds. Training may go on past `max_epochs`.
    With `save_last`, every epoch is also kept as last.ckpt and delivered. `free` names the hyperparameters that
    cannot change the result. With `read_flags`, the flags for saving and stopping apply, such as --train_url.
    `more` goes to ModelCheckpoint.
    """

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
        free: Collection[str] = (),
        read_flags: bool = False,
        **more: Any,
    ) -> None:
        if more.get("every_n_train_steps") or more.get("train_time_interval"):
            raise ValueError(
                "SaveCheckpoint ranks whole epochs, and saves inside one by itself: use every_n_epochs"
            )
        higher_is_better = known_direction(monitor) if monitor else False
        self._is_direction_known = bool(mode) or higher_is_better is not None
        super().__init__(
            monitor=monitor,
            verbose=verbose,
            save_top_k=1 if save_top_k is None else save_top_k,
            mode=mode or ("max" if higher_is_better else "min"),
            every_n_epochs=every_n_epochs,
            **{**more, "save_on_train_epoch_end": True},
        )
        self.max_epochs, self.no_save_before_epoch, self.keeps_last = (
            max_epochs,
            no_save_before_epoch,
            save_last,
        )
        self.seed, self.free = seed, [free] if isinstance(free, str) else list(free)
        self.cfg = _settings(str(path_final_save or ""), read_flags)
        self.path_final_save = self.cfg.train_url
        if seed is not None:
            PACKAGES[0].seed_everything(seed)
        self._own: dict[str, Any] = {}  # what its checkpoints hold of the run
        self._stored: dict[str, Any] = {}  # what the restored one held
        self._fits = 0
        self._refusal = ""  # it waits until the epoch is saved
        self._logger_files: logs.LoggerFiles | None = None
        self._job: Job | None = None
        self._batches: Batches | None = None
        self._undo = ExitStack()

    def fetch_latest(self) -> str | None:
        """For `trainer.fit(ckpt_path=...)`: the newest checkpoint in the delivered logs.zip, or None.

        A fit that is given it goes on from the run's last save, which may be later.
        """
        if not self.path_final_save:
            return None
        newest = logs.Delivered(open_store(self.path_final_save), self.cfg.ckpt_save_name).newest
        return str(newest) if newest else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._batches:  # a second restore must not undo the move of the ranked files
            super().load_state_dict(state_dict)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        state = checkpoint["callbacks"].pop(self.state_key)
        if self._own:  # before the first fit, there is no run
            checkpoint["callbacks"][self.state_key] = state | self._own | ending.describe(trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit" or any(each._early_exit for each in ending.callbacks_of(trainer, *ending.FINDERS)):
            return
        if self.path_final_save and not trainer.fast_dev_run:
            if trainer.is_global_zero and not self._logger_files:
                places = [Path(each).resolve() for each in (self.path_final_save, self.cfg.output_dir)]
                self._logger_files = logs.LoggerFiles(trainer.loggers, places)
            with exit_on_error():
                _refuse_folders(trainer.strategy)
            self._job = Job(trainer, self.cfg, self._fits + 1, self._logger_files)
        self._wrap(
            trainer._checkpoint_connector, "_restore_modules_and_callbacks", partial(self._restore, trainer)
        )
        self._wrap(trainer, "_run_stage", partial(self._train, trainer))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        ending.make_up_for(trainer, self._stored)
        self._learning_rates = []
        for averaging in ending.callbacks_of(trainer, "StochasticWeightAveraging"):
            vars(averaging).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)
            if averaging._scheduler_state:  # it is about to make its scheduler again, which takes a step
                self._learning_rates = [group["lr"] for group in trainer.optimizers[0].param_groups]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        for number, rate in enumerate(self._learning_rates):
            trainer.optimizers[0].param_groups[number]["lr"] = rate
        self._learning_rates = []
        assert self._batches
        self._batches.epoch_begins()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._job:
            self._job.batch_done(batch, outputs)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._job:
            self._job.run.stop_if_asked()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._batches and not trainer.sanity_checking:
            self._own["validated_in"] = trainer.current_epoch

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run or trainer.current_epoch < self.no_save_before_epoch:
            return
        metrics = trainer.callback_metrics
        has_validated = self._own.get("validated_in") == trainer.current_epoch
        is_stale = self.monitor and trainer.enable_validation and not has_validated
        is_logged = not self.monitor or self.monitor in {"epoch", "step", *metrics}
        is_unknown = not (is_logged or is_stale or self.best_k_models)
        if self._job:
            self._job.wait_until_packed()  # it reads files that may now be replaced
        saved = self._save_as(trainer, UNRANKED) if is_unknown else ""
        if is_logged and not is_stale:
            saved = self._rank(trainer)
            if saved and self.monitor and self._job:
                self._job.ranked_by = self.monitor, self.mode == "max"
        if self.keeps_last:
            self.last_model_path = trainer.strategy.broadcast(self._free_path("last.ckpt"))
            saved = self._save_as(trainer, "last.ckpt")
        if saved:
            self._newest = saved
            self._deliver()
        if is_unknown:
            self._refusal = (
                f"nothing is logged as {self.monitor!r}: set monitor to one of "
                f"{', '.join(metrics) or 'the names given to self.log'}, or set no_save_before_epoch to the "
                f"first epoch that logs it. This epoch is saved as {Path(saved).name}."
            )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        is_averaged = ending.callbacks_of(trainer, "StochasticWeightAveraging")
        has_news = not self._job or self._job.has_trained
        if is_averaged and trainer.current_epoch >= trainer.max_epochs > 0:
            if self._job:
                self._job.wait_until_packed()
                has_news |= not (self._job.delivered and self._job.delivered.ends_with(AVERAGED))
            self._newest = self._save_as(trainer, AVERAGED)
            self.best_model_path = self.best_model_path if self.monitor else self._newest
            if self.keeps_last:
                self._save_as(trainer, "last.ckpt")
        if has_news:
            self._deliver()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._fits += bool(self._job)
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._end(exception)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._undo.callback(delattr, owner, name)
        setattr(owner, name, partial(wrapper, getattr(owner, name)))

    def _end(self, error: BaseException | None) -> None:
        job, self._job, self._batches = self._job, None, None
        self._undo.close()
        if job:
            job.close(error)

    def _restore(
        self, trainer: Any, restore: Callable[..., None], path: Any, weights_only: Any = None
    ) -> None:
        """Lightning restores itself, from the run's newest checkpoint if that is the one to go on from."""
        job, self._given_path = self._job, path
        options = () if weights_only is None else (weights_only,)
        is_recent = min(Version(PACKAGES[0].__version__), Version(torch.__version__)) >= Version("2.6")
        is_restricted = is_recent if weights_only is None else weights_only
        if job:

            def run_of(given: Path) -> str | None:
                with allowing_numbers():
                    checkpoint = torch.load(given, "cpu", weights_only=is_restricted)
                return None if _is_inside_epoch(checkpoint) else self._state_in(checkpoint).get("run", "")

            job.load_options, job.state.is_restricted = options, is_restricted
            job.open(path, run_of, self.free)
            if not path and job.run.is_rerun:
                raise UserError(
                    f"{self.path_final_save} holds a finished run: to take its model, give fit "
                    "ckpt_path=saver.fetch_latest(). To train again, choose another path_final_save."
                )
        with allowing_numbers():
            restore(job.state.path if job and job.is_restored else path, *options)
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        self._stored = stored = self._state_in(checkpoint)
        if _is_inside_epoch(checkpoint) and not (job and job.is_restored):
            raise UserError(
                f"{path} is from inside an epoch, and Lightning cannot go on from there exactly: give fit "
                "ckpt_path=saver.fetch_latest(), or the checkpoint of a complete epoch."
            )
        if stored and stored["monitor"] == self.monitor and self.state_key not in checkpoint["callbacks"]:
            log.warning(
                f"this run ranked {self.monitor} the other way, so its kept checkpoints are ranked again"
            )
            self.load_state_dict(stored)
        if stored and "options" not in stored:  # an earlier release compared nothing
            then, now = checkpoint.get("hyper_parameters", {}), trainer.lightning_module.hparams
            if changed := changes(*(hyperparameters(each, "hparams", self.free) for each in (then, now))):
                log.warning(f"{in_words(changed)}, but the optimizer goes on as it was stored")

    def _state_in(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The run goes on as it would have, even under another monitor."""
        states = checkpoint.get("callbacks", {})
        ours = [state for key, state in states.items() if str(key).startswith("SaveCheckpoint(")]
        return dict(states.get(self.state_key, ours[0] if ours else {}))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """The optimizers are still as the script has made them."""
        groups = [optimizer.param_groups for optimizer in trainer.optimizers]
        groups = [[{k: v for k, v in group.items() if k != "params"} for group in each] for each in groups]
        is_searched = ending.callbacks_of(trainer, *ending.FINDERS)
        self._options = {} if is_searched else hyperparameters(groups, "optimizer", self.free)

    def _train(self, trainer: Any, run_stage: Callable[[], None]) -> None:
        job = self._job
        with job.training() if job else nullcontext():
            batches = self._batches = self._begin(trainer)
            self._wrap(trainer.fit_loop, "run", lambda _: loop.fit(trainer, batches, job, self._check))
            if not batches.seeds.is_earlier:
                make = partial(batches.make_validation_loaders, self._own["validation_loaders"])
                self._wrap(trainer.fit_loop.epoch_loop.val_loop, "setup_data", make)
            try:
                run_stage()
            finally:
                batches.seeds.close()  # a later fit must find the script's seed, and not ours

    def _begin(self, trainer: Any) -> Batches:
        job, stored = self._job, self._stored
        is_restored = bool(job and job.is_restored)
        source = Path(self._given_path).resolve() if self._given_path and not is_restored else None
        group = Group(trainer.global_rank, trainer.world_size, Broadcasts(trainer.strategy))  # type: ignore[arg-type]
        seed = stored.get("seed", self.seed)
        setting = Settings.seed if seed is None else seed
        seeding = stored.get("seeding", {}) if stored else Seeds.of_new_run(setting, seed is not None, group)
        seeds = Seeds(seeding, setting, group, job.run.record.mark_inexact if job else _warn_inexact)
        run = job.run.record.identity.run_id if job else secrets.token_hex(8)
        self._own = {
            "run": stored.get("run", self._own.get("run", run)),
            "is_strict": stored.get("is_strict", not stored),  # a run from before a refusal is spared it
            "seed": setting,
            "seeds_generators": stored.get("seeds_generators", not stored),
            "seeding": seeds.stored,
            "first_epoch": stored.get("first_epoch", trainer.fit_loop.epoch_progress.current.processed),
            "validated_in": stored.get("validated_in"),
            "validation_loaders": dict(stored.get("validation_loaders", {})),
            "options": self._options,
        }
        self._check_start(stored)
        archive = job and job.delivered and job.delivered.folder
        if job:
            job.run.group.from_rank_0(lambda: job.continue_archive(self._own["run"], source))
        if source or is_restored:
            self._take_over(
                trainer, source, stored, archive or None, job.best_checkpoint if job else lambda: None
            )
        if job and job.delivered:
            epoch = trainer.fit_loop.epoch_progress.current.processed
            job.earlier = job.delivered.to_keep(epoch, self._own_files(), is_restored or bool(self._fits))
        if source and not trainer.fit_loop.skip:
            self._deliver()  # a restart takes the ranked files from there
        batches = (EarlierBatches if seeds.is_earlier else Batches)(trainer, seeds, self._own["first_epoch"])
        batches.seeds_generators = self._own["seeds_generators"]
        return batches

    def _check_start(self, stored: dict[str, Any]) -> None:
        if Version(PACKAGES[0].__version__) < OLDEST_EXACT:
            self._refuse(
                f"this version of Lightning does not resume exactly: install {OLDEST_EXACT} or newer."
            )
        if not self._is_direction_known:
            self._refuse(
                f"it is not known whether a higher {self.monitor} is better: give SaveCheckpoint "
                'mode="max" or mode="min".'
            )
        if changed := changes(stored.get("options", {}), self._options):
            raise UserError(
                f"{in_words(changed)}, and Lightning would go on with the stored value: set it back, or begin a "
                "new run from the weights, in another path_final_save."
            )

    def _check(self) -> None:
        """Before each new epoch."""
        if self._stored.pop("ending", {}).get("is_cut_short"):
            self._refuse(
                "this run's last epoch was cut short, and Lightning cannot go on from there exactly: give fit "
                "the checkpoint of a complete epoch, or load its weights into a new run."
            )
        refusal, self._refusal = self._refusal, ""
        if refusal:
            self._refuse(refusal)

    def _refuse(self, problem: str) -> None:
        if self._own["is_strict"]:
            raise UserError(problem)
        log.warning(problem)

    def _deliver(self) -> None:
        if self._job and self._newest:
            self._job.pack(self._own_files(), self._name_of(self._newest), self._own["run"])


class Broadcasts:
    """Lets a Group talk over the trainer's strategy."""

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy

    def all_gather(self, content: bytes) -> bytes:
        ranks = range(getattr(self.strategy, "world_size", 1))
        return b"".join(self.strategy.broadcast(content, rank) for rank in ranks)


def _settings(destination: str, read_flags: bool) -> Settings:
    cfg = parse(Settings) if read_flags else Settings()
    with exit_on_error():
        if unused := [
            name for name in sorted(cfg.given & NOT_USED) if getattr(cfg, name) not in ("", "train")
        ]:
            raise UserError(f"SaveCheckpoint has no use for --{unused[0]}: leave it out.")
    cfg.train_url = cfg.train_url or destination
    cfg.run_argument = "--ckpt_save_name" if read_flags else "path_final_save"
    cfg.not_used, cfg.takes_mode = NOT_USED, False
    if cfg.train_url:
        open_store(cfg.train_url)  # a malformed URL fails now
    return cfg


def _refuse_folders(strategy: Any) -> None:
    is_sharded = getattr(strategy, "_state_dict_type", "") == "sharded"
    kinds = {each.__name__ for each in type(strategy).__mro__}
    if is_sharded or getattr(strategy, "_save_distributed_checkpoint", False) or "DeepSpeedStrategy" in kinds:
        raise UserError(
            f"{type(strategy).__name__} saves each checkpoint as a folder, which SaveCheckpoint cannot keep: "
            "use DDP, or a strategy that saves one file."
        )


def _is_inside_epoch(checkpoint: dict[str, Any]) -> bool:
    return "loops" in checkpoint and loop.is_unfinished(checkpoint["loops"]["fit_loop"]["epoch_progress"])


def _warn_inexact(reason: str, advice: str) -> None:
    log.warning(f"this run is not exact: {reason}.")
