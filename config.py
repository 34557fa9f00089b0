"""Each script's defaults. Every field is also a flag and a YAML key.

The settings that all scripts share are in common/settings.py. Naming one here changes its default.
"""

from __future__ import annotations

from dataclasses import dataclass

from common.settings import Settings, setting


@dataclass
class LeNetConfig(Settings):
    epoch_size: int = 5
    batch_size: int = 32
    lr: float = 0.01
    momentum: float = setting(0.9, "the optimizer's momentum", low=0, high=1)
    hold: float = setting(0.7, "share of the steps at the full rate, before it falls to 0", low=0, high=1)
    steps_per_call: int = setting(
        10, "steps compiled into one graph; changes speed only", "free", low=1, high=100
    )


@dataclass
class SegmentationConfig(Settings):
    SAMPLE_PRESET = {"epoch_size": 8, "crop_size": 64, "imagenet": False, "lr": 0.002, "num_workers": 0}

    epoch_size: int = 60
    batch_size: int = 8
    lr: float = 0.001
    weight_decay: float = setting(0.01, "AdamW's decay of the convolutions", low=0)
    warmup: float = setting(0.05, "share of the steps over which the rate rises", low=0, high=1)
    accumulate: int = setting(1, "batches whose gradients make one step", low=1)
    clip_norm: float = setting(0.0, "largest gradient norm; 0: any", low=0)
    mix_precision: bool = setting(True, "mixed precision, on a GPU or Ascend")

    num_classes: int = setting(0, "0: infer from the masks", "model", low=0, high=255)
    ignore_index: int = setting(-1, "mask value of unlabelled pixels; -1: infer", low=-1, high=255)
    class_names: tuple[str, ...] = setting((), "names for the scores and the model package", "free")
    color_table: str = setting("", "file of class names and R,G,B, for masks in colour", "free")
    val_share: float = setting(0.1, "share held out if the data has no validation split", low=0, high=1)

    decoder_channels: tuple[int, ...] = setting(
        (256, 128, 64, 32), "up to four decoder stages, each at twice the resolution", "model", low=1
    )
    imagenet: bool = setting(True, "start the encoder from ImageNet weights")
    imagenet_file: str = setting("", "those weights as a file or URL, instead of the model hub", "free")

    scale: float = setting(1.0, "factor from an image's size to the network's", low=0.01, high=8)
    scale_jitter: float = setting(1.5, "training also scales by up to this factor, either way", low=1)
    crop_size: int = setting(320, "side of a training crop, after scaling", low=64, high=4096)
    class_crops: float = setting(0.5, "share of crops placed on a class chosen evenly", low=0, high=1)
    flip: bool = setting(True, "mirror half of the crops")
    color_jitter: float = setting(0.3, "change of brightness, contrast and saturation", low=0, high=1)
    cutmix: float = setting(0.0, "share of batches with CutMix", low=0, high=1)
    class_balance: float = setting(0.25, "weigh classes by frequency to minus this power", low=0, high=1)
    dice: float = setting(0.0, "weight of the Dice loss beside cross-entropy", low=0)

    eval_every: int = setting(1, "epochs between validations; the last epoch always has one", low=1)
    num_workers: int = setting(2, "loader processes", "free", low=0, high=256)
    deliver_package: bool = setting(False, "write the ModelArts package at each new best", "free")
