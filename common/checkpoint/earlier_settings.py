"""The settings of a run that was stored before some of today's existed, or had today's default."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.settings import Settings

EARLIER_SAVE_SECONDS = 300
GUESSES = ("strict_data", "text_encoding", "label_orientation")  # let a run of 0.1.0 read its data as it did
# For each class of settings, the values that describe a run which lacks them.
ADDED_SINCE: dict[str, dict[str, Any]] = {
    "Settings": {"text_encoding": "gb18030", "strict_data": False},
    "LeNetConfig": {"distortion": 0.0, "label_smoothing": 0.0, "mix_precision": True, "val_share": 0.0},
    "SegmentationConfig": {
        "encoder_lr_factor": 1.0,
        "cpu_bfloat16": False,
        "ema_decay": 0.0,
        "binary_masks": False,
        "soft_edges": False,
        "label_orientation": "upright",
        "keep_contrast": False,
        "pixel_range": [],
        "encoder": "resnet18",
        "imagenet_tag": "a1_in1k",
        "flip_eval": False,
    },
    "DBNetConfig": {
        "label_orientation": "upright",
        "imagenet_tag": "a1_in1k",
        "offset_lr_share": 1.0,
        "ema_decay": 0.0,
        "flip_eval": False,
        "tune_thresholds": False,
    },
    "CaptionConfig": {"attention_grid": 0, "ema_decay": 0.0},
}
# What the readers of release 0.1.0 made of some labels, by the class of the script that has them.
MISREAD = {
    "DBNetConfig": "triangles, quadrilaterals, difficult words, polygons that begin like a box, or infrared bands",
    "SegmentationConfig": "LabelMe quadrilaterals or infrared bands",
    "CaptionConfig": "infrared bands",
}


def earlier_values(cfg: Settings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """What such a run inherits besides its stored settings."""
    values = {name: value for kind in _classes(cfg) for name, value in ADDED_SINCE.get(kind, {}).items()}
    own = {each.name: cfg.about(each.name).earlier for each in fields(cfg)}  # as a user's class may declare
    values |= {name: value for name, value in own.items() if value is not None}
    # LeNet's default was 0, and a run that began with it keeps it.
    kept = ["val_share"] if "LeNetConfig" in _classes(cfg) and stored.get("val_share") == 0 else []
    return {name: value for name, value in values.items() if name not in stored or name in kept}


def as_of_today(cfg: Settings, stored: Mapping[str, Any]) -> dict[str, Any]:
    return {**earlier_values(cfg, stored), **stored}


def to_inherit(cfg: Settings, stored: Mapping[str, Any], version: str, data: str) -> dict[str, Any]:
    """For a command that loads the run. A fork reads new `data` as a new run would."""
    values = as_of_today(cfg, stored)
    if not version and values.get("save_every_seconds") == EARLIER_SAVE_SECONDS:  # the default, and no choice
        del values["save_every_seconds"]
    then, now = Path(stored.get("data_url", "")), Path(data)
    # The same data may lie elsewhere on this machine. If it is not the same, `refuse_guesses` finds that out.
    is_new_data = data and (then.name != now.name or (then.exists() and then.resolve() != now.resolve()))
    is_asked = "strict_data" in cfg.given and cfg.strict_data
    if cfg.mode == "train" and cfg.ckpt_load_name != cfg.ckpt_save_name and (is_new_data or is_asked):
        for name in GUESSES if values["strict_data"] is False else ():
            values.pop(name, None)
    return values


def refuse_guesses(cfg: Settings) -> None:
    """For a fork whose data has turned out to be new."""
    if not cfg.strict_data and "strict_data" not in cfg.given:
        raise UserError(
            f"{cfg.ckpt_load_name!r} guessed what unclear data means, and this is other data: add --strict_data true."
        )


def corrected_reading(cfg: Settings) -> str:
    """What to tell a run of release 0.1.0, whose samples today's readers may change."""
    misread = [MISREAD[kind] for kind in _classes(cfg) if kind in MISREAD]
    if not misread or cfg.strict_data:
        return ""
    return f"Version 0.1.0 misread {misread[0]}. If this run began then, and has any, its samples now differ."


def _classes(cfg: Settings) -> list[str]:
    return [kind.__name__ for kind in type(cfg).__mro__]
