"""Lightning's loop over epochs and batches, made of its own pieces. Its way back into an epoch is not exact."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from common.frameworks.lightning.batches import Batches
from common.frameworks.lightning.job import Job


def fit(trainer: Any, batches: Batches, job: Job | None, before_new_epoch: Callable[[], None]) -> None:
    """In place of `trainer.fit_loop.run`. With no `job`, nothing is saved."""
    loop, is_restored = trainer.fit_loop, bool(job and job.is_restored)
    if job and is_restored:
        job.restore_after_search()
        batches.stored = job.state.stored_rest["position"]
    _forget_restart(loop)
    batches.make_loaders(batches.first_epoch)
    if not is_restored and loop.skip:
        return
    is_inside_epoch = is_unfinished(loop.epoch_progress.state_dict())
    loop.reset()
    loop.on_run_start()
    if job and is_restored and not is_inside_epoch:
        job.restore_again()
        _forget_restart(loop)
    is_done = not is_inside_epoch and loop.done
    while not is_done:
        if not is_inside_epoch:
            before_new_epoch()
        _train_epoch(trainer, batches, job, is_inside_epoch)
        is_inside_epoch, is_done = False, loop.done
        if job:
            job.epoch_done(is_done)
    batches.seed("end")
    loop.on_run_end()


def is_unfinished(epoch_progress: dict[str, Any]) -> bool:
    return bool(epoch_progress["current"]["ready"] > epoch_progress["current"]["processed"])


def _train_epoch(trainer: Any, batches: Batches, job: Job | None, is_resumed: bool) -> None:
    loop, steps, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.current_epoch
    batches.make_loaders(epoch)
    batches.seed("epoch", epoch)
    loop.on_advance_start()
    steps.reset()
    if job and is_resumed:  # the hooks have set this epoch up again, and may have changed what was stored
        job.restore_again()
        _forget_restart(loop)
    batches.begin_pass(is_resumed, job.run.stop_if_asked if job else lambda: None)
    fetcher = loop._data_fetcher
    if job:
        job.epoch_begins(batches)

    def after_step() -> None:
        if steps._should_check_val_fx(fetcher):
            batches.seed("validation", epoch, steps.batch_idx)
        steps.on_advance_end(fetcher)

    if is_resumed:
        after_step()
    with suppress(StopIteration):
        while not steps.done:
            steps.advance(fetcher)
            if job and not steps._should_accumulate():
                job.step_done(is_last=steps._is_training_done)
            after_step()
    batches.seed("epoch's end", epoch)
    loop.on_advance_end()


def _forget_restart(loop: Any) -> None:
    """Lightning counts an epoch as completed only after its checkpoints have been written."""
    for progress in (loop.epoch_progress.total, loop.epoch_progress.current):
        progress.completed = progress.processed
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()
