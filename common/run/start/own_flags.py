"""Settings for a script that has its own: an argparse parser or its Namespace, a dataclass, or a mapping."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any, Literal

from common import platforms
from common.args import HELP_FLAGS, add_flags, check_unknown_flag, command_line, parse, with_defaults
from common.errors import UserError
from common.redaction import is_secret, without_secrets
from common.report import exit_on_error, log
from common.run.start.script import Script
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
# The usual flags that do nothing unless the script's code has one of these words.
READ_AS = {
    "data_url": ("data_url", "data_dir"),
    "input": ("run.input", "cfg.input"),
    "split": ("choose_split", "cfg.split"),
    "lr": ("cfg.lr",),
    "batch_size": ("cfg.batch_size", ".batches(", ".blocks(", "run.load("),
    "skip_bad": ("skip_bad", "Scan"),
    "strict_data": ("strict_data", "Scan"),
}
EPOCH_NAMES = ("epochs", "num_epochs", "n_epochs", "max_epochs")
USUALLY_FREE = ("workers", "num_workers", "device", "gpu", "log_interval", "print_freq", "verbose")
GIVE_THE_PARSER = "If it is the script's, give Run the parser in place of its Namespace."
FLAG = re.compile(r"--|-[A-Za-z]")


def config_for(script: Script, defaults: Mapping[str, Any]) -> type[Settings]:
    """The usual flags for a script that declares none of them. Its help offers only those that it may read."""
    config = with_defaults(**defaults)
    if HELP_FLAGS & set(command_line()):
        config.NOT_OFFERED = [name for name, words in READ_AS.items() if not script.mentions(*words)]
        if not script.mentions("cfg.mode"):
            config.__annotations__["mode"] = Literal["train", "eval"]
    return config


def settings_from(
    given: Any, free: Collection[str], config: type[Settings], defaults: Mapping[str, Any]
) -> tuple[Any, Settings]:
    """The script's own settings, and ours: those values with the usual flags that are on the command line."""
    names = [declared.name for declared in fields(config)]
    is_parser = isinstance(given, argparse.ArgumentParser)
    with exit_on_error():
        if is_parser:
            given, usual_words, own_words = _read_with(given, config, names)
        elif isinstance(given, argparse.Namespace):
            usual_words, own_words = _read_beside(vars(given), names)
        elif isinstance(given, Mapping) or is_dataclass(given):  # its library has read the command line
            declared = {*dict(_flattened(given)), "config_path"}  # Hydra has a flag of that name
            usual_words, own_words = _split_flags(
                [*names, "help_all"], lambda flag: _name_of(flag) in declared
            )
        else:
            raise TypeError(
                f"give Run a parser, a Namespace, a dataclass or a mapping, not a {type(given).__name__}"
            )
    own = storable(given) if isinstance(given, argparse.Namespace) else storable(dict(_flattened(given)))
    if unknown := [each for each in free if not any(_lies_in(name, [each]) for name in own)]:
        raise TypeError(f"free names {unknown[0]!r}, but the script's settings are {', '.join(own)}")
    config.YAML_KEYS = dict.fromkeys(own)
    cfg = parse(config, usual_words)
    cfg.own_words, cfg.own_names = _printable(own_words, own), set(own)
    # Argparse takes --mode for a shortened --model, and Hydra takes no flags of ours at all.
    like_mode = [name for name in own if name == "mode" or (name.startswith("mode") and not is_parser)]
    cfg.takes_mode = not like_mode and (isinstance(given, argparse.Namespace) or bool(usual_words))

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
            kind = "free" if _lies_in(name, free) or name.rpartition(".")[2] in USUALLY_FREE else "training"
            cfg.own_values[f"args.{name}" if name in names else name] = kind, value
    # These may come from the script's flags, so a loaded run must not replace them.
    cfg.given |= defaults.keys()
    return given, cfg


def _read_with(
    parser: argparse.ArgumentParser, config: type[Settings], names: list[str]
) -> tuple[argparse.Namespace, list[str], list[str]]:
    """Our flags are taken out first, since a parser may take --mode for its own --model."""
    actions = list(_actions_of(parser))
    declared = {flag for action in actions for flag in action.option_strings}
    targets = {action.dest for action in actions} - set(AMBIGUOUS)  # their values replace ours
    usual, own = _split_flags(names, lambda flag: flag in declared or _name_of(flag) in targets)
    if "--help" in declared and HELP_FLAGS & set(own):
        add_flags(parser, config, own, but=declared)
    args, unknown = parser.parse_known_args(own)
    if unknown and not FLAG.match(unknown[0]):
        raise UserError(f"{unknown[0].partition('=')[0]!r} follows no flag: see --help.")
    long_names = [flag[2:] for flag in sorted(declared) if flag.startswith("--")]
    for word in filter(FLAG.match, unknown):
        check_unknown_flag(word.partition("=")[0], [*long_names, *sorted(set(names) - targets)])
    return args, usual, [word for word in own if word not in unknown]


def _actions_of(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        for command in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from _actions_of(command)


def _read_beside(values: Mapping[str, Any], names: list[str]) -> tuple[list[str], list[str]]:
    """A Namespace tells only the names of its values, and not which flags its parser took."""

    def is_own(flag: str) -> bool:
        return _name_of(flag) in values or _name_of(flag).removeprefix("no_") in values

    usual, words = _split_flags([*names, "help_all"], is_own)
    own: list[str] = []
    while words and words[0] != "--":
        word, *words = words
        flag = word.partition("=")[0]
        if flag.startswith("--") and not is_own(flag):
            check_unknown_flag(flag, [*names, *values], GIVE_THE_PARSER)
            words = words[1:] if flag == word and words and not FLAG.match(words[0]) else words
            continue
        if FLAG.match(flag) and not flag.startswith("--"):
            log.warning(f"it is not known whether the script took {flag[:2]}: give Run the parser itself")
        own.append(word)
    return usual, [*own, *words]


def _split_flags(names: list[str], is_own: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """The words of the command line that are ours, and the others."""
    usual: list[str] = []
    others: list[str] = []
    words = command_line()
    while words and words[0] != "--":  # only positional arguments follow that
        word, *words = words
        flag, equals, value = word.partition("=")
        name = _name_of(flag)
        if not flag.startswith("--") or is_own(flag) or name not in (*names, *platforms.added_flags()):
            others.append(word)
            continue
        if not equals and words and not FLAG.match(words[0]):
            equals, value, words = "=", words[0], words[1:]
        usual.append(f"--{name}{equals}{value}")
    return usual, [*others, *words]


def _name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _flattened(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested mappings and dataclasses under names such as `model.width`."""
    if is_dataclass(settings):
        settings = {each.name: getattr(settings, each.name) for each in fields(settings)}
    for name, value in settings.items():
        if isinstance(value, Mapping) or (is_dataclass(value) and not isinstance(value, type)):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _lies_in(name: str, sections: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{section}.") for section in sections)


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
    if isinstance(value, (list, tuple)) or type(value).__name__ == "ListConfig":  # Hydra's
        return [storable(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    if isinstance(value, (Mapping, argparse.Namespace)):
        items = value.items() if isinstance(value, Mapping) else vars(value).items()
        return {str(name): storable(item) for name, item in items}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
