"""Hugging Face's Trainer, with the promise:

with Run() as run:
    Resumable(run, trainer).train()
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import TrainOutput

from common.errors import UserError
from common.frameworks.huggingface import arguments
from common.frameworks.huggingface.state import TIMINGS, State
from common.run import Run

__all__ = ["Resumable"]


class Resumable(TrainerCallback):
    """Its `train` stands in for the trainer's. `data` identifies the data set, as in `run.resume`.

    `others` are further modules that training changes, such as a loss with weights of its own.
    A step ends when Trainer asks for the next batches. Only then has it logged, evaluated and closed the epoch.
    """

    def __init__(self, run: Run, trainer: Trainer, data: Any = "", *, others: Sequence[Any] = ()) -> None:
        arguments.check(run, trainer)
        self.run, self.trainer, self.data = run, trainer, data
        self.state = State(trainer, run.scratch / "trainer", others)
        self._step_loss: Any = 0.0
        self._has_stepped = False
        self._evaluations: list[dict[str, Any]] = []  # since the last step

    def train(self, **options: Any) -> TrainOutput:
        """Start or continue. Afterwards the trainer holds the last model, or the best with load_best_model_at_end."""
        run, trainer, state = self.run, self.trainer, self.state
        if options.pop("resume_from_checkpoint", None):
            raise UserError("the same command resumes by itself: leave resume_from_checkpoint out.")
        arguments.add_to_command(run, trainer, state.base_model)
        run.resume(state, self.data)
        run.show_data(trainer.train_dataset)
        self._epochs = run.epochs()
        is_training = next(self._epochs, None) is not None
        if run.cfg.mode == "eval":
            run.epoch_done(**_scores(trainer.evaluate()))
            raise SystemExit  # what follows `train` is for a model that was just trained
        if is_training:
            with ExitStack() as undo:
                self._attach(undo)
                metrics = trainer.train(resume_from_checkpoint=state.stored, **options).metrics
        else:
            state.take_finished()
            self._load_best()
            metrics = {}
        loss = self._mean_loss()  # Trainer's own covers only this job's steps
        return TrainOutput(trainer.state.global_step, loss, {**metrics, "train_loss": loss})

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        run = self.run
        run.count_in_steps(state.max_steps)
        state.compute_steps(args, state.max_steps)  # a resumed Trainer would keep the stored intervals
        self.state.begin(objects["train_dataloader"])
        samples_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        run.compare_restored()
        run.begin_own_batches(self.state.position.samples, samples_per_step)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.state.position.epoch_begins()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._has_stepped, self._evaluations = True, []
        self.run.pause()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self.run.stop_if_asked()

    def on_evaluate(self, *_: Any, metrics: dict[str, Any], **__: Any) -> None:
        self._evaluations.append(metrics)  # a later callback may add to them

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if self.state.stored:  # Trainer divides by this job's steps alone; `train` returns the true mean
            logs.pop("train_loss", None)

    def on_epoch_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.eval_strategy == "no":
            self._evaluations.append({})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end_step(is_last=True)
        self._load_best()

    def _attach(self, undo: ExitStack) -> None:
        trainer = self.trainer
        wrappers: dict[str, Callable[..., Any]] = {
            "call_model_init": self.state.make_model,
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            "_load_from_checkpoint": self.state.load_model,
            "_load_optimizer_and_scheduler": self.state.load_optimizer,
            "_load_rng_state": lambda *_: None,  # the position does that, at the right moment
            "_save_checkpoint": lambda *_, **__: self.run.ask_for_save(),
        }
        for name, wrapper in wrappers.items():
            undo.callback(setattr, trainer, name, getattr(trainer, name))
            setattr(trainer, name, partial(wrapper, getattr(trainer, name)))
        # First, so that the other callbacks begin with their stored state, and end with the best model.
        trainer.callback_handler.callbacks.insert(0, self)
        undo.callback(trainer.remove_callback, self)
        trainer.args.ignore_data_skip = False
        if self.state.stored:
            trainer.args.eval_on_start = False

    def _get_batch_samples(self, fetch: Callable[..., Any], batches: Iterator[Any], *more: Any) -> Any:
        if self._has_stepped and not self.state.position.is_used_up:
            self._end_step()
        fetched = fetch(self.state.position.next_group(batches), *more)
        for batch in fetched[0]:
            self.run.show_batch(batch)
        return fetched

    def _training_step(self, step: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
        loss = step(*args, **options)
        self._step_loss = self._step_loss + loss.detach()
        return self.state.for_the_log(loss)

    def _end_step(self, is_last: bool = False) -> None:
        run, has_row = self.run, is_last or bool(self._evaluations)
        self.state.is_row_pending = has_row
        if self._has_stepped:
            run.step_done(loss=self._step_loss)
        self._step_loss, self._has_stepped, self.state.is_row_pending = 0.0, False, False
        if has_row:
            metrics = {name: value for each in self._evaluations for name, value in _scores(each).items()}
            run.epoch_done(is_last, **metrics)
            next(self._epochs, None)

    def _load_best(self) -> None:
        run = self.run
        if not (self.trainer.args.load_best_model_at_end and run.best):
            return
        run.load_best(self.state)
        self.trainer.state.best_model_checkpoint = str(run.output_dir / run.name / self.state.best_file)
        for tensor in self.trainer.model.state_dict().values() if run.group.size > 1 else ():
            on_device = tensor.to(self.trainer.args.device).contiguous()  # NCCL takes no other
            torch.distributed.broadcast(on_device, 0)
            tensor.copy_(on_device)

    def _mean_loss(self) -> float:
        record = self.run.record
        rows = record.history[record.position.first_epoch :]
        sums = [(row.get("loss") or 0) * (row["step"] - record.step_after(row["epoch"] - 1)) for row in rows]
        return math.fsum(sums) / max(record.step - record.first_step, 1)


def _scores(metrics: dict[str, Any]) -> dict[str, float]:
    names = [name for name in metrics if name not in ("epoch", "step") and not name.endswith(TIMINGS)]
    return {name: metrics[name] for name in names if isinstance(metrics[name], numbers.Real)}
