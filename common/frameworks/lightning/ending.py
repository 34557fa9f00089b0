"""What Lightning still does after it has saved an epoch, and what it leaves out of that checkpoint."""

from __future__ import annotations

from typing import Any

from common.frameworks.lightning.ranking import PACKAGES

FINDERS = ("LearningRateFinder", "BatchSizeFinder")


def callbacks_of(trainer: Any, *kinds: str) -> list[Any]:
    classes = tuple(getattr(package.callbacks, kind) for package in PACKAGES for kind in kinds)
    return [each for each in trainer.callbacks if isinstance(each, classes)]


def describe(trainer: Any) -> dict[str, Any]:
    progress, epoch = trainer.fit_loop.epoch_progress.current, trainer.current_epoch
    is_due = progress.processed > progress.completed and trainer.is_last_batch
    configs = _plateaus(trainer) if is_due else []
    metrics = trainer.callback_metrics if configs else {}
    timers = [timer.time_remaining() for timer in callbacks_of(trainer, "Timer")]
    is_timed_out = any(left is not None and left <= 0 for left in timers)  # a timer stops a restart by itself
    has_no_patience = any(each.stopped_epoch for each in callbacks_of(trainer, "EarlyStopping"))
    is_ending = trainer.should_stop or trainer.global_step == trainer.max_steps
    ending = {
        "stopped_early": trainer.should_stop and (has_no_patience or not is_timed_out),
        "plateaus": [None if (epoch + 1) % each.frequency else metrics.get(each.monitor) for each in configs],
        "is_cut_short": is_ending and not trainer.is_last_batch,
    }
    return {"ending": ending, "layers": layers_of(trainer.lightning_module)}


def layers_of(module: Any) -> dict[str, list[str]]:
    """What fine-tuning changes."""
    modules = dict(module.named_modules())
    return {
        "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
        "evaluating": [name for name, each in modules.items() if not each.training],
        "untracked": [
            name for name, each in modules.items() if not getattr(each, "track_running_stats", True)
        ],
    }


def make_up_for(trainer: Any, stored: dict[str, Any]) -> None:
    module, ending = trainer.lightning_module, stored.get("ending", {})
    trainer.should_stop = trainer.should_stop or ending.get("stopped_early", False)
    for config, value in zip(_plateaus(trainer), ending.get("plateaus", ())):
        if value is not None:
            module.lr_scheduler_step(config.scheduler, value)
    if layers := stored.get("layers"):
        restore_layers(module, layers)


def restore_layers(module: Any, layers: dict[str, list[str]]) -> None:
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point():
            parameter.requires_grad = name not in layers["frozen"]
    for name, each in module.named_modules():
        each.training = name not in layers["evaluating"]
        if hasattr(each, "track_running_stats"):
            each.track_running_stats = name not in layers["untracked"]


def _plateaus(trainer: Any) -> list[Any]:
    configs = trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    return [config for config in configs if config.reduce_on_plateau and config.interval == "epoch"]
