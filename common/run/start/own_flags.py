"""Settings for a script that reads its flags with its own argparse."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from typing import Any

from common import platforms
from common.args import check_unknown_flag, command_line, nearest, parse, with_defaults
from common.redaction import is_secret, without_secrets
from common.report import exit_on_error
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
IF_IT_IS_YOURS = "If the script reads that flag itself, put its value into args under the same name."


def settings_from(args: argparse.Namespace, free: Collection[str], defaults: Mapping[str, Any]) -> Settings:
    """The script's own values, and the usual flags that are on the command line beside them."""
    own = {name: storable(value) for name, value in vars(args).items()}
    if unknown := sorted(set(free) - own.keys()):
        raise TypeError(f"free names {unknown[0]!r}, but the Namespace has only {', '.join(own)}")
    config = with_defaults(**defaults)
    config.YAML_KEYS = dict.fromkeys(own)
    names = [declared.name for declared in fields(config)]
    with exit_on_error():
        usual_words, own_words = _split_flags(command_line(), names, own)
    cfg = parse(config, usual_words)
    cfg.own_words, cfg.own_names = _printable(own_words, own), set(own)

    # In a single process, `rank` may be LoRA's.
    is_distributed = isinstance(own.get("world_size"), int) and own["world_size"] > 1
    for name, value in own.items():
        if name in names and name not in AMBIGUOUS and name not in defaults:
            if value is not None and _fits(value, cfg, name):
                setattr(cfg, name, value)
            elif value is not None:
                cfg.own_values[f"args.{name}"] = "free" if name in free else "training", value
        elif name in EPOCH_NAMES and isinstance(value, int) and "epoch_size" not in {*cfg.given, *defaults}:
            cfg.epoch_size = value
        elif name in platforms.added_flags() and (is_distributed or name not in ("rank", "world_size")):
            cfg.platform_flags.update({name: str(value)} if value is not None else {})
        elif not is_secret(name, value):
            kind = "free" if name in free or name in USUALLY_FREE else "training"
            cfg.own_values[f"args.{name}" if name in names else name] = kind, value
    # These may come from the script's flags, so a loaded run must not replace them.
    cfg.given |= defaults.keys()
    return cfg


def _split_flags(words: list[str], names: list[str], own: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The words of a command line that are ours, and those that are the script's."""
    usual: list[str] = []
    own_words: list[str] = []
    while words:
        word, *words = words
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or name in own or name.removeprefix("no_") in own:
            own_words.append(word)
            continue
        if word == "--":  # only positional arguments follow
            return usual, [*own_words, word, *words]
        if not equals and words and not re.match(r"--|-[A-Za-z]", words[0]):
            equals, value, words = "=", words[0], words[1:]
        if name in names or name in platforms.added_flags():
            usual.append(f"--{name}{equals}{value}")
        elif _has_arrived(flag, value, own):
            own_words += [word] if "=" in word else [flag, value]
        else:
            check_unknown_flag(flag, [*names, *own], IF_IT_IS_YOURS)
    return usual, own_words


def _has_arrived(flag: str, value: str, own: Mapping[str, Any]) -> bool:
    """Whether the script's parser took a flag under another name, as it takes --learning-rate for `lr`."""
    meant = nearest(flag, own)
    held = [_comparable(str(item)) for _, item in _leaves("", own[meant] if meant else own)]
    return bool(value) and _comparable(value) in held


def _comparable(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return os.path.abspath(os.path.expanduser(text.lower()))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each plain value at any depth, with the key that it lies under."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(name, item)
    else:
        yield name, value


def _printable(words: list[str], own: Mapping[str, Any]) -> list[str]:
    """The words without any secret and its flag. Secrets are found by value, since a flag may be just -k."""
    secrets = {str(value) for name, value in _leaves("", own) if value and is_secret(name, value)}
    printable: list[str] = []
    for previous, word in zip(["", *words], words):
        if not secrets & {word, word.partition("=")[2], word[2:]}:
            printable.append(without_secrets(word))
        elif not word.startswith("-") and previous.startswith("-") and printable[-1:] == [previous]:
            printable.pop()
    return printable


def _fits(value: Any, cfg: Settings, name: str) -> bool:
    ours, about = getattr(cfg, name), cfg.about(name)
    if not isinstance(value, (int, float) if isinstance(ours, float) else type(ours)):
        return False
    return isinstance(value, str) or about.low <= value <= about.high


def storable(value: Any) -> Any:
    """The value as JSON, in a form that is the same in every process."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if abs(value) < float("inf") else str(value)
    if isinstance(value, (list, tuple)):
        return [storable(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    if isinstance(value, (Mapping, argparse.Namespace)):
        items = value.items() if isinstance(value, Mapping) else vars(value).items()
        return {str(name): storable(item) for name, item in items}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
