"""The settings that every script shares, and how a script declares its own."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

from common import platforms
from common.redaction import without_secrets
from common.storage import is_url

SAMPLE = "sample"
WEIGHT_SUFFIXES = (".ckpt", ".pth", ".keras", ".weights.h5", ".h5", ".hdf5")
LIMITS = "trainer.limits"  # among a trainer's own values: with other ones, a finished run goes on

# What a setting means to a stored run:
#   "training"  shapes the result: inherited, and another value makes another command
#   "model"     the same, but a continued run cannot change it
#   "free"      inherited, and may differ between starts of one command
#   "local"     belongs to this process alone
Kind = Literal["training", "model", "free", "local"]


@dataclass(frozen=True)
class About:
    help: str = ""
    kind: Kind = "training"
    low: float = -math.inf
    high: float = math.inf
    group: str = "model and recipe"
    earlier: Any = None  # the value that describes a run which was stored before this setting existed
    in_weights: bool = False  # a free setting that predicting needs, so the weights file carries it too
    modes: tuple[str, ...] = ()  # the only modes that use it; its flag is refused in the others
    from_metrics: bool = False  # an epoch's metric of this name is the value to use with that epoch's weights


def setting(default: Any, help: str, kind: Kind = "training", **more: Any) -> Any:
    """A dataclass field with help text. `more` are the other fields of About, such as `low` and `high`."""
    return field(default=default, metadata={"about": About(help, kind, **more)})


def _path(default: str, help: str, kind: Kind = "local", modes: tuple[str, ...] = ()) -> Any:
    return setting(default, help, kind, group="data and results", modes=modes)


def _start(default: Any, help: str, modes: tuple[str, ...] = ()) -> Any:
    return setting(default, help, "local", group="starting and resuming", modes=modes)


def _saving(default: float, help: str, kind: Kind = "free", low: float = 0) -> Any:
    return setting(default, help, kind, low=low, group="saving and stopping")


@dataclass
class Settings:
    """Subclass this, adding fields and overriding defaults. Every field becomes a flag."""

    # Replaces the defaults when the data is the built-in sample.
    SAMPLE_PRESET: ClassVar[Mapping[str, Any]] = {}
    # Other YAML keys, nested ones with dots: the setting meant, the only supported values, or None if unused.
    YAML_KEYS: ClassVar[Mapping[str, Any]] = {}
    # The flags that the help leaves out, since the script has no use for them.
    NOT_OFFERED: ClassVar[Collection[str]] = ()

    data_url: str = _path(
        "",
        "The data: a folder, an archive, or an obs:// or s3:// URL. "
        "Default: the job's data set, or else the script's small sample.",
        "free",
    )
    train_url: str = _path(
        "", "The folder or URL where results are kept safe from a lost disk. Default: the job's output."
    )
    output_dir: str = _path(
        "", "The local working folder. Default: the job's output, a --train_url folder, or output/SCRIPT."
    )
    config_path: str = _path("", "A YAML file with any of these settings. A flag overrides the file.")
    input: str = _path("", "The image, or the folder of images, for --mode predict.", modes=("predict",))

    mode: Literal["train", "eval", "predict", "export", "check"] = _start(
        "train", "What to do. Only train changes a run."
    )
    ckpt_save_name: str = _start("checkpoint", "The name of this run.")
    ckpt_load_name: str = _start("", "The name of a run to continue, evaluate, predict with or export.")
    resume_from: str = _start(
        "", "Go back to an earlier checkpoint of the loaded run: best, or the number of a kept step."
    )
    pretrained: str = _start("", "A weights file or its URL, to start a new run from or to predict with.")
    overwrite: bool = _start(False, "Replace another run that has the same name.")
    weights: Literal["best", "last"] = _start(
        "best",
        "Which weights eval, predict and export use. To train on from the best ones, give --resume_from best.",
        modes=("eval", "predict", "export"),
    )
    split: Literal["val", "test", "all"] = _start(
        "val", "Which split eval scores. Use all for data that has no splits.", modes=("eval",)
    )
    device_target: Literal["auto", "CPU", "GPU", "Ascend"] = _start("auto", "The kind of device to use.")
    deterministic: bool = _start(
        False, "Use kernels that give the same bits each time. They are slower on a GPU or NPU."
    )

    epoch_size: int = setting(5, "The number of epochs to train.", low=1)
    batch_size: int = setting(32, "The number of samples in a batch, on each device.", low=1)
    lr: float = setting(0.01, "The base learning rate.", low=0)
    seed: int = setting(
        1, "The seed of the first weights, the order of the data and the augmentation.", low=0, high=2**31 - 1
    )

    save_every_seconds: float = _saving(
        -1.0,
        "Save this often, as well as after each epoch. With -1 the job chooses, and 0 turns it off.",
        low=-1,
    )
    save_every_steps: int = _saving(0, "Also save at every multiple of this step. 0 turns it off.")
    keep_last: int = _saving(2, "How many of the newest checkpoints to keep.", low=1)
    keep_best: int = _saving(1, "How many of the best checkpoints to keep.")
    keep_every_epochs: int = _saving(0, "Also keep the checkpoint of every Nth epoch. 0 turns it off.")
    max_minutes: float = _saving(0.0, "Save, upload and stop within this time. 0 means no limit.", "local")
    stall_minutes: float = _saving(0.0, "End the job if a step takes this long. 0 means an hour.", "local")
    stop_after_steps: int = _saving(0, "Save and stop after this many more steps. 0 means no limit.", "local")
    store_timeout_seconds: float = _saving(
        30.0, "Send a request again if the store has not answered in this time.", "local", low=1
    )
    upload_wait_seconds: float = _saving(
        120.0, "At the end, keep trying to upload to a failing store for this long.", "local"
    )
    prepare_minutes: float = _saving(120.0, "Wait this long for another rank to get its data.", "local")

    skip_bad: bool = setting(
        False, "Leave out damaged or wrongly labelled data, and list it.", "free", group="data and results"
    )
    text_encoding: str = setting(
        "",
        "The encoding of those label files that are not UTF-8, such as gbk or cp1252.",
        "free",
        group="data and results",
    )
    strict_data: bool = setting(
        True,
        "Refuse data whose meaning is unclear. If it is off, the job warns and takes the likeliest meaning.",
        "free",
        group="data and results",
    )

    def __post_init__(self) -> None:
        # What the user chose, which beats a stored run, and what a platform passed besides.
        self.given = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        self.unused_flags: dict[str, str] = {}  # in this mode, each with its refusal
        self.platform_flags: dict[str, str] = {}
        # From a script's own argparse: each value with its kind, and the words that it was given.
        self.own_values: dict[str, tuple[str, Any]] = {}
        self.own_words: list[str] = []
        self.own_names: set[str] = set()  # also those that it shares with these settings
        self.takes_mode = True  # false if the script's own parser would take or refuse --mode
        # A trainer's adapter sets these. With a `run_argument`, which chooses the run, there are no flags to load one.
        self.not_used: Collection[str] = ()
        self.run_argument = ""
        self.may_replace: Callable[[str], bool] | None = None  # another run, by its id

    @property
    def another_run(self) -> str:
        return f"choose another {self.run_argument or '--ckpt_save_name'}"

    def has_other_limits(self, stored: Mapping[str, Any]) -> bool:
        return LIMITS in self.own_values and stored.get(LIMITS) != self.own_values[LIMITS][1]

    def __setattr__(self, name: str, value: Any) -> None:
        """A value that the script sets counts as given, just as a flag does."""
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and "given" in vars(self):
            self.given = self.given | {name}

    def fill_in(self, name: str, value: Any) -> None:
        """Set a value that the user left open."""
        vars(self)[name] = value

    @classmethod
    def about(cls, name: str) -> About:
        """A field's description. Overriding only its default keeps the inherited description."""
        for owner in cls.__mro__:
            declared = getattr(owner, "__dataclass_fields__", {}).get(name)
            if declared and "about" in declared.metadata:
                return declared.metadata["about"]
        return About()

    def of_kind(self, *kinds: Kind) -> dict[str, Any]:
        """The values of these kinds, in the form that JSON stores, and without secrets."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if self.about(f.name).kind in kinds}
        values |= {name: value for name, (kind, value) in self.own_values.items() if kind in kinds}
        return dict(without_secrets(values))

    def to_store(self) -> dict[str, Any]:
        """What people see of a run, and what a later command inherits."""
        unused = [name for name in self.not_used if getattr(self, name) == getattr(Settings, name)]
        return {
            name: each
            for name, each in self.of_kind("training", "model", "free").items()
            if name not in unused
        }

    def for_weights_file(self) -> dict[str, Any]:
        """The values that a weights file carries: the script's own, without paths, names and the schedule."""
        own = {
            f.name: self.about(f.name) for f in fields(self) if f.name not in Settings.__dataclass_fields__
        }
        names = [
            name for name, about in own.items() if about.kind in ("training", "model") or about.in_weights
        ]
        values = self.of_kind("training", "model", "free")
        return {name: values[name] for name in names if name in values}

    def chosen_in(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """The settings among an epoch's metrics, such as thresholds that its validation has chosen."""
        return {name: value for name, value in metrics.items() if self.about(name).from_metrics}

    def inherit(self, stored: Mapping[str, Any], data: str) -> None:
        """Settle every value that was left open. This is the precedence of settings:

            default < sample preset < stored run < given (by the YAML file, then by a flag or the script)

        `data` is the given data, or else the platform's. It beats a stored run's too.
        """
        if not data and platforms.current():  # the sample must never stand in for a job's forgotten data
            data = "" if stored.get("data_url") == SAMPLE else stored.get("data_url", "")
        elif not data:
            data = stored.get("data_url") or SAMPLE
        is_path = data not in ("", SAMPLE) and not is_url(data)
        self.fill_in("data_url", os.path.abspath(os.path.expanduser(data)) if is_path else data)

        preset, on_sample = self.SAMPLE_PRESET, data == SAMPLE
        left_sample = stored.get("data_url") == SAMPLE and not on_sample
        for declared in fields(self):
            name = declared.name
            if name in self.given or name == "data_url" or self.about(name).kind == "local":
                continue
            default = preset.get(name, declared.default) if on_sample else declared.default
            value = stored.get(name, default)
            value = tuple(value) if isinstance(value, list) else value
            if left_sample and name in preset and value == preset[name]:
                value = default
            self.fill_in(name, value)
