"""What a Trainer's arguments mean to a run: which are refused, and which are part of the command."""

from __future__ import annotations

import re

import torch
from transformers import Trainer

from common.args import command_line
from common.errors import UserError
from common.run import Run

# These cannot change the result.
FREE = re.compile(
    r"_|output_dir|overwrite_output_dir|run_name|project|report_to|trackio_|disable_tqdm|log_|logging_|save_|hub_|"
    r"push_to_hub|do_|local_rank|ddp_timeout|dataloader_pin_memory|dataloader_prefetch_factor|skip_memory_metrics|"
    r"resume_from_checkpoint|ignore_data_skip|restore_callback_states|torch_empty_cache_steps|use_cpu|no_cuda"
)
# Where a base model lies does not matter, since its weights are compared.
FREE_IN_ADAPTER = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")
FLAGS = {
    "lr": "learning_rate",
    "epoch_size": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "seed": "seed",
}


def check(run: Run, trainer: Trainer) -> None:
    cfg, args = run.cfg, trainer.args
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise UserError("a Trainer with FSDP or DeepSpeed cannot be saved yet: train without them.")
    if torch.__version__ < "2.6":
        raise UserError(f"Trainer refuses to resume on PyTorch {torch.__version__}: use 2.6 or later.")
    if args.auto_find_batch_size:
        raise UserError("auto_find_batch_size begins training again by itself: give the batch size instead.")
    if args.world_size != run.group.size:
        raise UserError(
            f"the job has {run.group.size} processes, but Trainer uses {args.world_size}: start it with "
            "torchrun. On a CPU, also give TrainingArguments use_cpu=True."
        )
    if args.load_best_model_at_end and not cfg.keep_best:
        raise UserError("load_best_model_at_end needs the best checkpoint: leave --keep_best 0 out.")
    ours = {word.partition("=")[0] for word in command_line() if word not in cfg.own_words}
    for flag, name in FLAGS.items():
        if flag in cfg.given and f"--{flag}" in ours and getattr(cfg, flag) != getattr(args, name):
            raise UserError(f"Trainer does not use --{flag}: give TrainingArguments {name}=run.cfg.{flag}.")


def add_to_command(run: Run, trainer: Trainer, base_model: str) -> None:
    args = trainer.args
    values = {name: value for name, value in args.to_dict().items() if not FREE.match(name)}
    for adapter, config in getattr(trainer.model, "peft_config", {}).items():
        values |= {f"{adapter}.{k}": v for k, v in config.to_dict().items() if k not in FREE_IN_ADAPTER}
    run.cfg.not_used = [name for name in FLAGS if name not in run.cfg.given]
    run.add_to_command({f"trainer.{name}": value for name, value in values.items()})
    if base_model:
        run.add_to_command({"trainer.base_model": base_model}, "model")
    if name := args.metric_for_best_model:
        run.rank_by(name if name.startswith("eval_") else f"eval_{name}", args.greater_is_better)
