"""The settings that every script shares, and how a script declares its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

SAMPLE = "sample"
WEIGHT_SUFFIXES = (".ckpt", ".pth", ".keras", ".weights.h5", ".h5", ".hdf5")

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


def setting(default: Any, help: str, kind: Kind = "training", **more: Any) -> Any:
    """A dataclass field with help text. `more` are the other fields of About, such as `low` and `high`."""
    return field(default=default, metadata={"about": About(help, kind, **more)})


def _path(default: str, help: str, kind: Kind = "local") -> Any:
    return setting(default, help, kind, group="data and results")


def _start(default: Any, help: str) -> Any:
    return setting(default, help, "local", group="starting and continuing")


def _saving(default: float, help: str, kind: Kind = "free", low: float = 0) -> Any:
    return setting(default, help, kind, low=low, group="saving and stopping")


@dataclass
class Settings:
    """Subclass this, adding fields and overriding defaults. Every field becomes a flag."""

    # Replaces the defaults when the data is the built-in sample.
    SAMPLE_PRESET: ClassVar[Mapping[str, Any]] = {}
    # Other YAML keys, nested ones with dots: the setting meant, the only supported values, or None if unused.
    YAML_KEYS: ClassVar[Mapping[str, Any]] = {}

    data_url: str = _path(
        "", "folder, archive, or obs:// or s3:// URL; default: the job's data set, else 'sample'", "free"
    )
    train_url: str = _path("", "folder or URL where results must end up; default: the job's output")
    output_dir: str = _path(
        "", "local working folder; default: the job's output, a --train_url folder, or output/SCRIPT"
    )
    config_path: str = _path("", "YAML file with any of these settings; flags beat it")
    input: str = _path("", "the image or folder of images for --mode predict")

    mode: Literal["train", "eval", "predict", "export", "check"] = _start(
        "train", "what to do; check only looks at the data"
    )
    ckpt_save_name: str = _start("checkpoint", "this run's name")
    ckpt_load_name: str = _start("", "the run to continue, evaluate, predict with or export")
    resume_from: str = _start("", "go back to the loaded run's best checkpoint ('best'), or to a kept step")
    pretrained: str = _start("", "file or URL of weights to start from or predict with, without a run")
    overwrite: bool = _start(False, "replace another run that holds the save name")
    weights: Literal["best", "last"] = _start("best", "the weights for eval, predict and export")
    split: Literal["val", "test"] = _start("val", "the split for eval, where the data has both")
    device_target: Literal["auto", "CPU", "GPU", "Ascend"] = _start("auto", "the device to use")
    deterministic: bool = _start(
        False, "use kernels that give the same bits each time; slower on a GPU or NPU"
    )

    epoch_size: int = setting(5, "epochs to train", low=1)
    batch_size: int = setting(32, "samples per device in a step", low=1)
    lr: float = setting(0.01, "base learning rate", low=0)
    seed: int = setting(1, "seed of the first weights, order and augmentation", low=0, high=2**31 - 1)

    save_every_seconds: float = _saving(300.0, "save this often, besides each epoch's end; 0: never")
    save_every_steps: int = _saving(0, "also save at every multiple of this step; 0: never")
    keep_last: int = _saving(2, "newest checkpoints to keep", low=1)
    keep_best: int = _saving(1, "best checkpoints to keep")
    keep_every_epochs: int = _saving(0, "also keep every Nth epoch's checkpoint, for --resume_from; 0: none")
    max_minutes: float = _saving(0.0, "stop, saved and uploaded, within this time; 0: never", "local")
    stall_minutes: float = _saving(0.0, "end the job if a step takes this long; 0: choose a limit", "local")
    stop_after_steps: int = _saving(0, "stop after this many steps in this process; 0: never", "local")
    store_timeout_seconds: float = _saving(30.0, "retry a store's request after this silence", "local", 1)
    upload_wait_seconds: float = _saving(120.0, "at the end, wait this long for a failing store", "local")
    prepare_minutes: float = _saving(120.0, "longest wait for another rank's inputs", "local")

    skip_bad: bool = setting(
        False, "leave out damaged or mislabelled data, and list it", "free", group="data and results"
    )

    def __post_init__(self) -> None:
        # What the user chose, which beats a stored run, and what a platform passed besides.
        self.given = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        self.platform_flags: dict[str, str] = {}
        # From a script's own argparse: each value with its kind, and the words that it was given.
        self.own_values: dict[str, tuple[str, Any]] = {}
        self.own_words: list[str] = []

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

    @classmethod
    def earlier_values(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the settings that did not exist yet when a run was stored."""
        earlier = {declared.name: cls.about(declared.name).earlier for declared in fields(cls)}
        return {name: value for name, value in earlier.items() if value is not None and name not in stored}

    def of_kind(self, *kinds: Kind) -> dict[str, Any]:
        """The values of these kinds, in the form that JSON stores."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if self.about(f.name).kind in kinds}
        values |= {name: value for name, (kind, value) in self.own_values.items() if kind in kinds}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    def for_weights_file(self) -> dict[str, Any]:
        """The values that a weights file carries: the script's own, without paths, names and the schedule."""
        own = {
            f.name: self.about(f.name) for f in fields(self) if f.name not in Settings.__dataclass_fields__
        }
        names = [
            name for name, about in own.items() if about.kind in ("training", "model") or about.in_weights
        ]
        values = self.of_kind("training", "model", "free")
        return {name: values[name] for name in names}

    def inherit(self, stored: Mapping[str, Any], on_sample: bool) -> None:
        """Settle every value that the user left open: default < sample preset < stored run."""
        preset = self.SAMPLE_PRESET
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
