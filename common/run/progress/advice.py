"""A job's last lines: how it ended, where the results are, and the command to run next."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from common.checkpoint.command import changes
from common.checkpoint.record import Record
from common.report import describe, log
from common.settings import Settings

# The loaded run supplies the stored settings. Of the others, these belong to one command alone.
NOT_REPEATED = {"mode", "ckpt_save_name", "ckpt_load_name", "resume_from", "pretrained", "overwrite"}
NOT_REPEATED |= {"weights", "input", "config_path", "stop_after_steps"}
OWN_LEARNING_RATE_NAMES = ("learning_rate", "base_lr")
LEARNING_RATE_CUT = 10


def log_outcome(cfg: Settings, record: Record | None, epochs_before: int) -> None:
    """This job has already logged the scores of each epoch after `epochs_before`."""
    if not record:
        log.info("Stopped before the first step. Run the same command to continue.")
        return
    outcome = "Finished" if record.finished else "Stopped and saved"
    log.info(f"{outcome} at {record.place}.")
    last, best = record.history[-1] if record.history else {}, record.best.get("row", {})
    if last and record.finished and record.epoch == epochs_before:
        log.info(f"{'Last and best' if last == best else 'Last'}: {describe(record.shown(last))}")
    if best and best != last:
        log.info(f"Best: {describe(record.shown(best))}")
    if record.scores.skipped_steps:
        log.info(
            f"Mixed precision skipped {record.scores.skipped_steps} of these steps, whose gradients overflowed."
        )
    if record.exactness.inexact:
        log.info(f"This run may differ from an unbroken one: {record.exactness.inexact}.")
    if record.divergence:
        log.warning(
            f"{record.divergence}, so training has probably diverged. {lower_learning_rate(cfg, record)}"
        )
    elif record.position.ended_early:
        name = cfg.ckpt_save_name
        where = f"inside epoch {record.epoch + 1} of {record.last_epoch}"
        if record.position.last_step:
            where = f"at step {record.step} of {record.position.last_step}"
        log.warning(
            f"the script left its loop {where}, so the run has ended early. If a caught error did that, "
            f"remove its cause. To train the {record.unit}s that are left, run:\n"
            f"  {command(cfg, ckpt_load_name=name, ckpt_save_name=f'{name}-continued')}"
        )


def log_results(cfg: Settings, record: Record, url: str) -> None:
    """`url` is the run's folder at the destination."""
    if record.weight_shards:
        place, _, name = url.rpartition("/")
        log.info("The weights are in shards. To get them as one file, run:")
        log.info(f"  {shlex.join(['training-runs', 'pull', place, name, 'weights'])}")
    elif record.scores.ranking and not cfg.takes_mode:
        log.info(f"The best weights are in {url}/{record.identity.best_copy}.")
    elif record.scores.ranking:
        how = f"run:\n  {command(cfg, ckpt_load_name=cfg.ckpt_save_name, mode='eval')}"
        if cfg.own_words and not (cfg.ckpt_load_name or cfg.pretrained):
            how = f"add --ckpt_load_name {shlex.quote(cfg.ckpt_save_name)} --mode eval to the same command."
        log.info(f"The best weights are in {url}/{record.identity.best_copy}. To evaluate them, {how}")
    again = "" if record.finished else " Run the same command to continue."
    log.info(f"Results are in {url}.{again}")


def lower_learning_rate(cfg: Settings, newest: Record | None) -> str:
    """How to go on after training has diverged. `newest` is the record of the run's newest checkpoint."""
    if cfg.run_argument:
        return f"Lower the learning rate, and {cfg.another_run}."
    flag, value = _learning_rate_flag(cfg)
    lower = f"{value / LEARNING_RATE_CUT:.3g}"
    if not newest:
        return f"Nothing has been saved yet: run the same command with --{flag} {lower}."
    name = cfg.ckpt_save_name
    # The checkpoint may be from an earlier command, so this one's own settings are repeated.
    stored = cfg.of_kind("training", "model", "free")
    flags = {
        key: value for key, value in stored.items() if key in cfg.given - {flag} and value not in ("", [])
    }
    flags |= {"ckpt_load_name": name, "ckpt_save_name": name, "resume_from": newest.step, flag: lower}
    place = f"step {newest.step}"
    is_this_command = (
        not changes(newest.identity.command.settings, stored)
        and newest.identity.command.load_name == cfg.ckpt_load_name
    )
    if (
        newest.has_best_checkpoint
        and is_this_command
        and newest.best["row"]["epoch"] > newest.position.first_epoch
    ):
        flags["resume_from"], place = (
            "best",
            f"the best {newest.unit}, {newest.best['row'][newest.unit]},",
        )
    return f"To go back to {place} with a lower learning rate, run:\n  {command(cfg, **flags)}"


def command(cfg: Settings, **flags: Any) -> str:
    """This script's command for a shell, with the same places and device, and with these flags."""
    repeated = cfg.given - NOT_REPEATED - cfg.own_names  # the script's own words have those
    local = {name: value for name, value in cfg.of_kind("local").items() if name in repeated}
    words = [*_program(), *cfg.own_words]
    for name, value in {**local, **flags}.items():
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
        words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return shlex.join(words)


def _program() -> list[str]:
    script = sys.argv[0]
    return [_short(sys.executable), script] if script.endswith(".py") else [_short(script)]


def _short(program: str) -> str:
    name = Path(program).name
    return name if shutil.which(name) == program else program


def _learning_rate_flag(cfg: Settings) -> tuple[str, float]:
    """A script with its own argparse may have another name for it, with either kind of dash."""
    for name in OWN_LEARNING_RATE_NAMES:
        _, value = cfg.own_values.get(name, ("", None))
        if isinstance(value, float):
            has_dashes = any(
                word.startswith("--") and "-" in word[2:].partition("=")[0] for word in cfg.own_words
            )
            return name.replace("_", "-") if has_dashes else name, value
    return "lr", cfg.lr
