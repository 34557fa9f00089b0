"""The Run of one fit: its command, its boundaries, and the delivery of logs.zip among its files."""

from __future__ import annotations

import copy
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from common import files
from common.errors import UserError
from common.frameworks.lightning import logs
from common.frameworks.lightning.batches import Batches
from common.frameworks.lightning.ending import FINDERS, callbacks_of
from common.frameworks.lightning.state import State
from common.frameworks.lightning.unsaved import Unsaved
from common.frameworks.torch.weights_files import allowing_numbers
from common.run import Run
from common.run.machine.launch import Launch
from common.run.machine.ranks import Group, join
from common.run.machine.stopping import WARNINGS
from common.settings import LIMITS, Settings
from common.storage import FolderStore, open_store
from common.storage.threads import in_background

OF_TRAINER = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "val_check_interval")


class Job:
    """Only rank 0 has `logger_files`. `number` counts the fits of one callback, since each has its own run."""

    def __init__(
        self, trainer: Any, cfg: Settings, number: int, logger_files: logs.LoggerFiles | None
    ) -> None:
        self.trainer, self.cfg, self.logger_files = trainer, copy.deepcopy(cfg), logger_files
        self.cfg.ckpt_save_name += f"-fit-{number}" if number > 1 else ""
        self.state = State(trainer)
        self.state.before_commit = self.wait_until_packed
        self.delivered: logs.Delivered | None = None
        self.earlier: dict[str, Path] = {}  # what the archive keeps of those before it
        self.load_options: tuple[bool, ...] = ()  # fit's weights_only, which Lightning 2.5 lacks
        self.has_trained = False
        self.ranked_by: tuple[str, bool] | None = None  # if this epoch has entered the top k
        self._loss: Any = None  # of the step so far
        self._packing: Future[None] | None = None
        self._stack = ExitStack()

    @property
    def is_restored(self) -> bool:
        return bool(self.state.path)

    def open(self, given: Any, run_of: Callable[[Path], str | None], free: Collection[str]) -> None:
        """`given` is fit's checkpoint. `run_of` tells which run wrote one, or None if it is from inside an epoch."""
        trainer, cfg = self.trainer, self.cfg
        has_own = cfg.output_dir and Path(cfg.output_dir, logs.NAME).exists()
        cfg.output_dir = cfg.output_dir or str(self._stack.enter_context(files.scratch_folder()))
        if trainer.strategy.root_device.type == "cpu":
            cfg.device_target = "CPU"
        self.run = run = Run(cfg, self._join)
        values = {name: getattr(trainer, name) for name in OF_TRAINER}
        run.add_to_command({f"trainer.{name}": value for name, value in values.items() if name not in free})
        run.add_to_command(hyperparameters(trainer.lightning_module.hparams, "hparams", free))
        run.add_to_command(hyperparameters(getattr(trainer.datamodule, "hparams", {}), "datamodule", free))
        timers = [each._duration for each in callbacks_of(trainer, "Timer")]
        run.add_to_command({LIMITS: [trainer.max_epochs, trainer.max_steps, timers]}, "free")
        self._stack.enter_context(run)
        self._stack.callback(self.wait_until_packed)
        cluster = trainer._accelerator_connector.cluster_environment
        if getattr(cluster, "auto_requeue", False):  # Lightning requeues the job, unless the signal is taken
            trainer._signal_connector._register_signal(cluster.requeue_signal, signal.SIG_DFL)
        store = FolderStore(Path(cfg.output_dir)) if has_own else open_store(cfg.train_url)
        run.group.from_rank_0(lambda: self._choose_start(logs.Delivered(store, run.name), given, run_of))
        run.resume(self.state)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Lightning's own handler would end the job at SIGTERM with no save, and with status 0."""
        trainer = self.trainer
        handlers = trainer._signal_connector._original_handlers
        for number in handlers.keys() & WARNINGS:
            handler = handlers.pop(number)  # it would come back after the run has closed
            if number == signal.SIGTERM:
                trainer._signal_connector._register_signal(number, handler)
        self._unsaved, self._epochs = Unsaved(trainer), self.run.epochs()
        self._stack.callback(setattr, trainer, "num_sanity_val_steps", trainer.num_sanity_val_steps)
        if self.is_restored:
            trainer.num_sanity_val_steps = 0
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
        self.close(None)

    def close(self, error: BaseException | None) -> None:
        """A job that was stopped ends here, since what follows fit is meant for a finished model."""
        try:
            if self._stack.__exit__(type(error) if error else None, error, None):
                sys.exit(0)
        except SystemExit as ending:
            # Lightning kills rank 0 if another rank ends with a signal's status.
            sys.exit(0 if self.trainer.global_rank and int(ending.code or 0) > 128 else ending.code)

    def restore_after_search(self) -> None:
        """A search for a learning rate or a batch size makes Lightning drop the rest of what it was restoring."""
        if callbacks_of(self.trainer, *FINDERS):
            self._let_lightning_restore()

    def restore_again(self) -> None:
        rest = self.state.stored_rest
        self._let_lightning_restore()
        self._unsaved.load_state_dict(rest["unsaved"])
        if self.logger_files:
            self.logger_files.bring_back(self._logs, rest["rows"])
        self.state.rest = dict  # digests can be taken from now on
        self.run.compare_restored()

    def best_checkpoint(self) -> Path | None:
        """On rank 0: the run's own copy, in case logs.zip no longer has it."""
        self.state.offered = None
        if self.is_restored:
            self.run.load_best(self.state)
        return self.state.offered

    def epoch_begins(self, batches: Batches) -> None:
        trainer, run = self.trainer, self.run
        run.show_data(trainer.train_dataloader)
        left = trainer.max_epochs - trainer.current_epoch
        run.count_in_epochs(run.record.epoch + left if trainer.max_epochs > 0 else 0)
        next(self._epochs)
        self.state.rest = lambda: self._rest(batches)
        source = batches.reader.source if batches.reader else None
        samples, size = (source.samples(), source.samples_per_batch) if source else (0, trainer.world_size)
        doubt = "" if source else "an earlier release began this run"
        run.begin_own_batches(samples, size * trainer.accumulate_grad_batches, doubt)

    def batch_done(self, batch: Any, outputs: Any) -> None:
        self.run.show_batch(batch)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, torch.Tensor):
            self._loss = loss.detach().mean() + (0 if self._loss is None else self._loss)

    def step_done(self, is_last: bool) -> None:
        loss, self._loss = self._loss, None
        if is_last:
            self.run.expect_last_step()
        self.run.step_done(**({} if loss is None else {"loss": loss}))

    def epoch_done(self, is_last: bool) -> None:
        self.has_trained = True
        metrics = {name: value for name, value in self.trainer.callback_metrics.items() if name != "is_last"}
        if self.ranked_by:
            self.run.rank_by(*self.ranked_by)
        else:
            self.run.leave_unranked()
        self.ranked_by = None
        self.run.epoch_done(is_last, **metrics)

    def pack(self, checkpoints: Mapping[str, Path], latest: str, run: str) -> None:
        """In the background. The next save uploads it."""
        if not self.logger_files:
            return
        self.wait_until_packed()
        self.logger_files.copy_to(self._logs)
        first = self._logs / "0"
        members = {path.relative_to(first).as_posix(): path for path in first.rglob("*") if path.is_file()}
        members = {**self.earlier, **members, **checkpoints}
        self._packing = in_background(
            lambda: logs.pack(self.run.output_dir / logs.NAME, members, latest, run)
        )

    def wait_until_packed(self) -> None:
        if self._packing:
            self._packing.result()

    def continue_archive(self, run: str, source: Path | None) -> None:
        """Refuse to go on, unless the destination is free or holds the run that is being continued."""
        delivered = self.delivered
        assert delivered
        is_own = delivered.run == run or delivered.holds(source) or self.cfg.overwrite
        if delivered.folder and not is_own:
            raise UserError(
                f"{delivered.store.url}/{logs.NAME} is from another run: to continue that one, give fit "
                "ckpt_path=saver.fetch_latest(). Otherwise choose another path_final_save."
            )
        if delivered.damage:  # nobody can tell whose it is
            delivered.store.get(logs.NAME, path := self.run.scratch / logs.NAME)
            files.copy(path, self.run.output_dir / f"logs.damaged-{files.digest(path)[:8]}.zip")
        if delivered.folder or delivered.damage:
            self.run.take_over_file(logs.NAME)

    @property
    def _logs(self) -> Path:
        return self.run.output_dir / self.run.name / "logs"

    def _let_lightning_restore(self) -> None:
        with allowing_numbers():
            self.trainer._checkpoint_connector.restore(self.state.path, *self.load_options)

    def _rest(self, batches: Batches) -> dict[str, Any]:
        rows = self.logger_files.copy_to(self._logs) if self.logger_files else []
        return {"unsaved": self._unsaved.state_dict(), "position": batches.position(), "rows": rows}

    def _choose_start(
        self, delivered: logs.Delivered, given: Any, run_of: Callable[[Path], str | None]
    ) -> None:
        """The run's newest checkpoint counts, unless one was chosen by hand. That one may replace its own run."""
        self.delivered = delivered
        if not given or (delivered.newest and logs.is_same(delivered.newest, Path(given))):
            return
        if (source := run_of(Path(given))) is not None:
            is_own = bool(source and source == delivered.run) or delivered.holds(Path(given))
            self.cfg.pretrained = str(Path(given).resolve())
            self.cfg.may_replace = lambda run_id: is_own or run_id == source

    def _join(self, cfg: Settings) -> Group:
        trainer = self.trainer
        if trainer.world_size == 1:
            return Group()
        cluster = trainer.strategy.cluster_environment
        address = cluster.main_address, cluster.main_port
        return join(
            Launch("Lightning", trainer.global_rank, trainer.world_size, trainer.local_rank, *address), cfg
        )


def hyperparameters(values: Any, prefix: str, free: Collection[str]) -> dict[str, Any]:
    """Only numbers and booleans, since Hydra puts the time into its paths."""
    values = getattr(values, "keywords", values)  # of a partial, which Hydra makes for an optimizer
    if not isinstance(values, (Mapping, list, tuple)):
        return {prefix: values} if isinstance(values, Real) else {}
    found: dict[str, Any] = {}
    for name in values if isinstance(values, Mapping) else range(len(values)):
        if name not in free:
            found |= hyperparameters(values[name], f"{prefix}.{name}", free)
    return found
