"""Flags and YAML into a Settings object. A stored run's values are filled in later, by Run."""

from __future__ import annotations

import argparse
import difflib
import json
import math
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from common import files, platforms
from common.errors import UserError
from common.report import exit_on_error, log
from common.settings import WEIGHT_SUFFIXES, Settings

S = TypeVar("S", bound=Settings)

# What other projects call our settings.
SYNONYMS = {
    "data_url": "data data_dir data_path data_root data_folder dataset dataset_dir dataset_path train_dir root",
    "output_dir": "out out_dir output_path save_dir save_path work_dir log_dir "
    "ckpt_dir ckpt_save_dir save_ckpt_dir checkpoint_dir model_dir",
    "ckpt_save_name": "name run_name exp_name save_name",
    "ckpt_load_name": "resume load load_name ckpt checkpoint",
    "pretrained": "ckpt_path checkpoint_path checkpoint_url model_path weights_path load_from init_from",
    "config_path": "c cfg config_file yaml",
    "input": "image images img source image_path",
    "mode": "e train eval evaluate eval_only test test_only predict infer inference export check phase",
    "epoch_size": "epochs num_epochs n_epochs max_epochs num_train_epochs",
    "batch_size": "b bs bsz train_batch_size per_device_train_batch_size",
    "lr": "learning_rate base_lr init_lr",
    "seed": "random_seed manual_seed",
    "device_target": "device gpu cuda cpu npu",
    "num_workers": "j workers",
    "weight_decay": "wd",
    "optimizer": "opt optim",
    "mix_precision": "amp fp16",
    "eval_every": "val_interval eval_interval",
    "encoder": "a arch model backbone",
    "backbone": "a arch model encoder",
}
# Programs that run a script's code under a command line of their own.
HOST_PROGRAM = re.compile(r"(kernel_launcher|ipykernel|pytest|py\.test|unittest)(\.py|\.exe|.__main__\.py)?$")
# --help lists these, and --help_all the others too.
COMMON_FLAGS = (
    *("data_url", "train_url", "ckpt_save_name", "ckpt_load_name", "mode", "input"),
    *("epoch_size", "batch_size", "lr", "config_path"),
)
HELP_FLAGS = {"-h", "--help", "--help_all", "--help-all"}
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def parse(config: type[S], argv: Sequence[str] | None = None, description: str | None = None) -> S:
    """Read the command line, and the YAML file that it names. Bad input exits with status 2."""
    names = [declared.name for declared in fields(config)]
    with exit_on_error():
        words = command_line() if argv is None else argv
        known, unknown = _parser(config, description, words).parse_known_args(words)
        _check_unknown(unknown, names)
        flags = vars(known)
        texts = {name: (f"--{name}", text) for name, text in flags.items() if name in names}
        if flags.get("config_path"):
            encoding = flags.get("text_encoding", "")
            texts = {**_read_yaml(files.at(flags["config_path"]), names, config.YAML_KEYS, encoding), **texts}
        hints = get_type_hints(config)
        values = {
            name: _convert(config, name, hints[name], text, where)
            for name, (where, text) in texts.items()
            if text.strip() or hints[name] is str  # platforms send a blank field as --name=
        }
        cfg = config(**values)
        _check_mode(cfg, [name for name in values if flags.get(name)])
        cfg.given |= {name for name, value in values.items() if value != "" or name != "data_url"}
        cfg.platform_flags = {name: text for name, text in flags.items() if name not in names and text}
        cfg.ckpt_save_name = _run_name("ckpt_save_name", cfg.ckpt_save_name or config.ckpt_save_name)
        cfg.ckpt_load_name = _run_name("ckpt_load_name", cfg.ckpt_load_name)
    return cfg


def command_line() -> list[str]:
    """The words after the script's name. Those of a notebook's kernel or of a test runner are not for us."""
    program, *words = sys.argv or [""]
    if not HOST_PROGRAM.search(program):
        return words
    # A notebook may have added our flags to the kernel's.
    ours = [word.partition("=")[0].removeprefix("--") in Settings.__dataclass_fields__ for word in words]
    return words[ours.index(True) :] if "kernel" in program and any(ours) else []


def nearest(flag: str, names: Collection[str]) -> str | None:
    """The name that was probably meant, by its spelling or by a usual synonym."""
    word = flag.lstrip("-").lower().replace("-", "_")
    meanings = {other: name for name in names for other in SYNONYMS.get(name, "").split()}
    meanings |= {name: name for name in names}
    alike = [
        name for name in names if sorted(name) == sorted(word) or (len(word) > 3 and name.startswith(word))
    ]
    found = [*difflib.get_close_matches(word, meanings, 1, cutoff=0.8), *alike]
    return meanings[found[0]] if found else None


def check_unknown_flag(flag: str, names: Collection[str], advice: str = "") -> None:
    """Refuse it. A platform may add flags that we do not know, so there it must resemble one of the names."""
    if platforms.current() and not nearest(flag, names):
        log.warning(f"ignoring the unknown flag {flag}")
        return
    raise UserError(f"there is no flag {flag}: {_hint(flag, names, '--')} {advice}".strip())


def with_defaults(**defaults: Any) -> type[Settings]:
    """The shared settings with other defaults. A new name becomes a new flag."""
    hints = get_type_hints(Settings)
    declared = [(name, hints.get(name, type(value)), value) for name, value in defaults.items()]
    return make_dataclass("Config", declared, bases=(Settings,))


def to_yaml(values: Mapping[str, Any]) -> str:
    """Settings as YAML, without PyYAML: JSON values are valid YAML."""

    def spell(value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return re.sub(r"^(-?\d+)e", r"\1.0e", text)  # YAML 1.1 reads 1e-05 as text

    return "".join(f"{name}: {spell(value)}\n" for name, value in values.items())


def _parser(config: type[Settings], description: str | None, words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--NAME VALUE ...]",
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_flags(parser, config, words)
    for name in platforms.added_flags():
        if name not in config.__dataclass_fields__:
            parser.add_argument(f"--{name}", nargs="?", const="", help=argparse.SUPPRESS)
    return parser


def add_flags(
    parser: argparse.ArgumentParser, config: type[Settings], words: Sequence[str], but: Collection[str] = ()
) -> None:
    """The `words` of the command line decide which of them the help shows."""
    parser.add_argument("--help_all", "--help-all", action="help", help="show every flag and exit")
    shows_all = any(word.startswith(("--help_", "--help-")) for word in words)
    hints = get_type_hints(config)
    groups: dict[str, Any] = {}
    defaults = {declared.name: declared.default for declared in fields(config)}
    for name in dict.fromkeys([*COMMON_FLAGS, *defaults]):
        if f"--{name}" in but:
            continue
        hint, about = hints[name], config.about(name)
        sentences = [about.help if about.help.endswith(".") else f"{about.help}."] if about.help else []
        if "default:" not in about.help.lower() and defaults[name] not in ("", ()):
            sentences.append(f"Default: {json.dumps(defaults[name])}.")
        if name in config.SAMPLE_PRESET:
            sentences.append(f"On the sample: {json.dumps(config.SAMPLE_PRESET[name])}.")
        text = " ".join(sentences)
        options: dict[str, Any] = {"metavar": {int: "N", float: "X", str: "TEXT"}.get(hint, "A,B")}
        if hint is bool:
            options = {"nargs": "?", "const": "true", "metavar": "true|false"}
        elif get_origin(hint) is Literal:
            options = {"metavar": "|".join(get_args(hint))}
        group = "the flags that most people need" if name in COMMON_FLAGS else about.group
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        spellings = [f"--{name}", "-p"] if name == "pretrained" and not but else [f"--{name}"]
        is_shown = (shows_all or name in COMMON_FLAGS) and name not in config.NOT_OFFERED
        options["help"] = text.replace("%", "%%") if is_shown else argparse.SUPPRESS
        groups[group].add_argument(*spellings, **options)


def _hint(word: str, names: Collection[str], prefix: str = "") -> str:
    if meant := nearest(word, names):
        return f"did you mean {prefix}{meant}?"
    closest = difflib.get_close_matches(word.lstrip("-"), names, 1)
    return f"the nearest is {prefix}{closest[0]}; see --help_all." if closest else "see --help_all."


def _check_unknown(words: Sequence[str], names: Sequence[str]) -> None:
    # Values are never echoed: an unknown flag may carry a key.
    after_flag = False
    for word in words:
        flag = word.partition("=")[0]
        if not re.match(r"--?[^\W\d]", word):
            if word and not after_flag:
                raise UserError(f"{flag!r} follows no flag: write each setting as --NAME VALUE.")
            after_flag = False
            continue
        check_unknown_flag(flag, names)
        after_flag = "=" not in word


def _check_mode(cfg: Settings, flags: Iterable[str]) -> None:
    """A flag that the mode does not use betrays a forgotten --mode. A YAML file may serve every mode."""
    for name in flags:
        # Not the inherited description: a script that declares the setting again has its own use for it.
        about = cfg.__dataclass_fields__[name].metadata.get("about")
        if about and about.modes and cfg.mode not in about.modes:
            modes = " or ".join(f"--mode {mode}" for mode in about.modes)
            refusal = (
                f"--mode {cfg.mode} does not use --{name}: give {modes}, or leave --{name} out. "
                f"Its help says: {about.help}"
            )
            if "train" not in about.modes or not cfg.ckpt_load_name:
                raise UserError(refusal)
            cfg.unused_flags[name] = refusal


def check_unused_flags(cfg: Settings, stored: Mapping[str, Any]) -> None:
    """The training command with another --mode is fine, as long as it only repeats the loaded run's recipe."""
    given = cfg.of_kind("training", "model")
    for name, refusal in cfg.unused_flags.items():
        if name in given and given[name] != stored.get(name, given[name]):
            raise UserError(refusal)


def _read_yaml(
    path: Path, names: Sequence[str], other_keys: Mapping[str, Any], encoding: str
) -> dict[str, tuple[str, str]]:
    """Each setting's place in the file and its text, to be converted just as a flag is."""
    try:
        import yaml
    except ImportError:
        raise UserError(f"reading {path} needs PyYAML: pip install PyYAML, or use flags.") from None
    try:
        # Nodes, since BaseLoader's dict would hide a key that is set twice, and mistake "null" for null.
        root = yaml.compose(files.read_text(path, limit_mb=1, encoding=encoding), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", "unreadable")
        raise UserError(f"{where}: this is not valid YAML ({problem}): correct it.") from None
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} holds no settings: write one 'name: value' on each line.")
    texts, unused, size = {}, [], 0
    for key, line, node in _leaves(root, "", other_keys):
        where, meaning = f"{path}, line {line}: {key}", other_keys.get(key, key)
        if key not in names and key not in other_keys:
            raise UserError(f"{where} is no setting: {_hint(key, [*names, *other_keys])}")
        items = node.value if node.id == "sequence" else [node]
        if any(item.id != "scalar" for item in items):
            raise UserError(f"{where} is nested: give it a plain value.")
        size += len(key) + sum(len(item.value) + 1 for item in items)
        if size > 2 * files.MB:
            raise UserError(f"the aliases of {path} make it larger than the limit of 1 MB: write fewer.")
        is_null = node.tag.endswith(":null") or node.value == "None"
        text = "" if is_null else ",".join(item.value for item in items)
        if node.id == "sequence" and any(re.search(r"[][(),]", item.value) for item in items):
            text = json.dumps([item.value for item in items], ensure_ascii=False)
        if meaning is None:
            unused.append(key)
        elif isinstance(meaning, tuple):
            if text and text.lower() not in meaning:
                raise UserError(
                    f"{where} is {text!r}, which is not supported: make it {' or '.join(meaning)}."
                )
        elif meaning in texts:
            raise UserError(f"{where} is set twice: keep one.")
        else:
            texts[meaning] = where, text
    if unused:
        log.info(f"These keys of {path} change nothing here: {', '.join(unused)}.")
    return texts


def _leaves(mapping: Any, prefix: str, known: Iterable[str]) -> Iterator[tuple[str, int, Any]]:
    """Each dotted key, its line and its node. Only known sections are entered, so aliases cannot loop."""
    for key, node in mapping.value:
        name = prefix + (key.value if key.id == "scalar" else "?")
        if node.id == "mapping" and any(other.startswith(f"{name}.") for other in known):
            yield from _leaves(node, f"{name}.", known)
        else:
            yield name, key.start_mark.line + 1, node


def _convert(config: type[Settings], name: str, hint: Any, text: str, where: str) -> Any:
    if hint is str:
        return text
    text = text.strip()
    if get_origin(hint) is tuple:
        return tuple(_convert(config, name, get_args(hint)[0], item, where) for item in _items(text))
    if hint is bool or get_origin(hint) is Literal:
        choices = BOOLEANS if hint is bool else {choice.lower(): choice for choice in get_args(hint)}
        if text.lower() not in choices:
            allowed = "true or false" if hint is bool else "one of " + ", ".join(get_args(hint))
            raise UserError(f"{where} is {text!r}: make it {allowed}.")
        return choices[text.lower()]
    try:
        value = hint(text)
    except ValueError:
        value = math.nan
    about = config.about(name)
    if not (abs(value) < 1e300 and about.low <= value <= about.high):
        bounds = [f"at least {about.low}"] if about.low > -math.inf else []
        bounds += [f"at most {about.high}"] if about.high < math.inf else []
        wanted = ", ".join(["a whole number" if hint is int else "a number", *bounds])
        raise UserError(f"{where} is {text!r}: make it {wanted}.")
    return value


def _items(text: str) -> list[str]:
    """Items between commas, perhaps with brackets around them all. In a JSON list, they may hold commas."""
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    is_bracketed = text[:1] + text[-1:] in ("[]", "()")
    return (text[1:-1] if is_bracketed else text).split(",")


def _run_name(flag: str, name: str) -> str:
    if re.search(r"^\.|[/\\]", name) or not name.isprintable() or len(name.encode()) > 200:
        raise UserError(
            f"--{flag} {name!r} is not a plain name: use up to 200 bytes, with no path separator "
            "or leading dot. Folders go in --train_url, and a weights file in --pretrained."
        )
    return next((name.removesuffix(s) for s in WEIGHT_SUFFIXES if name.endswith(s)), name)
