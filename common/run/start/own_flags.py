"""Settings for a script that reads its flags with its own argparse."""

from __future__ import annotations

import argparse
import difflib
import os
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import fields
from enum import Enum
from typing import Any

from common.args import PLATFORM_FLAGS, parse, with_defaults
from common.report import log
from common.settings import Settings

# In a user's script, these names often mean something else than here.
AMBIGUOUS = (
    "mode",
    "weights",
    "pretrained",
    "input",
    "split",
    "overwrite",
    "config_path",
    "skip_bad",
    "resume_from",
)
EPOCH_NAMES = ("epochs", "num_epochs", "n_epochs", "max_epochs")
USUALLY_FREE = ("workers", "num_workers", "device", "gpu", "log_interval", "print_freq", "verbose")
SECRET = re.compile(r"(^|_)(api_?key|(access|secret|wandb)_key|secret|password|(hf|hub|auth|access)_token)$")


def settings_from(args: argparse.Namespace, free: Collection[str], defaults: Mapping[str, Any]) -> Settings:
    """The script's own values, and the usual flags that are on the command line beside them."""
    own = {name: _storable(value) for name, value in vars(args).items()}
    if unknown := sorted(set(free) - own.keys()):
        raise TypeError(f"free names {unknown[0]!r}, but the Namespace has only {', '.join(own)}")
    config = with_defaults(**defaults)
    config.YAML_KEYS = dict.fromkeys(own)
    names = [declared.name for declared in fields(config)]
    usual_words, own_words = _split_flags(sys.argv[1:], names, own)
    cfg = parse(config, usual_words)
    cfg.own_words = own_words

    is_distributed = (
        isinstance(own.get("world_size"), int) and own["world_size"] > 1
    )  # else `rank` may be LoRA's
    for name, value in own.items():
        if name in names and name not in AMBIGUOUS and name not in defaults:
            if value is not None and _fits(value, cfg, name):
                setattr(cfg, name, value)
            elif value is not None:
                cfg.own_values[f"args.{name}"] = "free" if name in free else "training", value
        elif name in EPOCH_NAMES and isinstance(value, int) and "epoch_size" not in {*cfg.given, *defaults}:
            cfg.epoch_size = value
        elif name in PLATFORM_FLAGS and (is_distributed or name not in ("rank", "world_size")):
            cfg.platform_flags.update({name: str(value)} if value is not None else {})
        elif not SECRET.search(name):
            kind = "free" if name in free or name in USUALLY_FREE else "training"
            cfg.own_values[f"args.{name}" if name in names else name] = kind, value
    cfg.given |= (
        defaults.keys()
    )  # they may come from the script's flags, so a loaded run must not replace them
    return cfg


def _split_flags(
    words: list[str], names: Collection[str], own: Collection[str]
) -> tuple[list[str], list[str]]:
    """The words of a command line that are ours, and the script's own that are safe to print."""
    usual, own_words = [], []
    is_ours, is_printable = False, True
    for word in words:
        if word.startswith("--"):
            name = word[2:].partition("=")[0]
            spelled = name.replace("-", "_")
            is_taken = spelled in own or spelled.removeprefix("no_") in own
            is_ours = not is_taken and (spelled in names or name in PLATFORM_FLAGS)
            is_printable = is_taken and not SECRET.search(spelled)  # an unknown flag may carry a key too
            if is_ours:
                usual.append(word if name in PLATFORM_FLAGS else word.replace(name, spelled, 1))
                is_ours = "=" not in word
            elif not is_taken and (meant := difflib.get_close_matches(spelled, [*own, *names], 1, 0.85)):
                log.warning(f"the flag --{name} may have been ignored: did you mean --{meant[0]}?")
        elif is_ours:
            usual.append(word)
            is_ours, is_printable = False, True
            continue
        if is_printable:
            own_words.append(word)
    return usual, own_words


def _fits(value: Any, cfg: Settings, name: str) -> bool:
    ours, about = getattr(cfg, name), cfg.about(name)
    if not isinstance(value, (int, float) if isinstance(ours, float) else type(ours)):
        return False
    return isinstance(value, str) or about.low <= value <= about.high


def _storable(value: Any) -> Any:
    """The value as JSON, in a form that is the same in every process."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if abs(value) < float("inf") else str(value)
    if isinstance(value, (list, tuple)):
        return [_storable(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    if isinstance(value, (Mapping, argparse.Namespace)):
        items = value.items() if isinstance(value, Mapping) else vars(value).items()
        return {str(name): _storable(item) for name, item in items}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
