"""Each script's defaults. Every field is also a flag and a YAML key.

The settings that all scripts share are in common/settings.py. Naming one here changes its default.
"""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass
from typing import Literal

from common.errors import UserError
from common.settings import Settings, setting
from common.tasks.text import nested_yaml

ORIENTATION_HELP = "whether labels fit a rotated photo as a viewer shows it, or its pixels as they are stored"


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

    image_dir: str = setting("", "the images: a folder or a pattern with *; default: found by names", "free")
    mask_dir: str = setting("", "their masks or LabelMe files, likewise, or a COCO file", "free")
    val_image_dir: str = setting("", "the validation images, likewise", "free")
    val_mask_dir: str = setting("", "their masks", "free")
    binary_masks: bool = setting(False, "every mask value but 0 is the same class", earlier=False)
    soft_edges: bool = setting(False, "the masks have anti-aliased edges", earlier=False)
    label_orientation: Literal["auto", "upright", "stored"] = setting(
        "auto", ORIENTATION_HELP, earlier="upright"
    )
    keep_contrast: bool = setting(True, "infer --pixel_range from the training images", earlier=False)
    pixel_range: tuple[float, ...] = setting((), "the 16-bit or float values for black and white", earlier=[])

    num_classes: int = setting(0, "0: infer from the masks", "model", low=0, high=255)
    ignore_index: int = setting(-1, "mask value of unlabelled pixels; -1: infer", low=-1, high=255)
    class_names: tuple[str, ...] = setting(
        (), "their names; for LabelMe and COCO, also their order", "free", in_weights=True
    )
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pixel_range and not (
            len(self.pixel_range) == 2 and self.pixel_range[0] < self.pixel_range[1]
        ):
            raise UserError(
                "--pixel_range takes the value for black and a higher one for white, such as 0,4095."
            )
        folders = ("image_dir", "mask_dir", "val_image_dir", "val_mask_dir")
        if self.image_dir and not self.data_url:  # real data, so no sample and no preset
            for name in filter(lambda name: getattr(self, name), folders):
                path = os.path.expanduser(getattr(self, name))
                if glob.glob(path) or os.path.exists(path):  # else it is under the job's data set
                    setattr(self, name, os.path.abspath(path))
            if os.path.isabs(self.image_dir):
                self.data_url = os.path.dirname(f"{self.image_dir}/*".partition("*")[0])
        if self.data_url:  # new data does not inherit the folders of the old
            self.given.update(folders)


@dataclass
class DBNetConfig(Settings):
    YAML_KEYS = nested_yaml.KEYS
    SAMPLE_PRESET = {
        "epoch_size": 8,
        "batch_size": 4,
        "optimizer": "adam",
        "lr": 0.003,
        "warmup_epochs": 0.5,
        "imagenet": False,
        "inner_channels": 64,
        "crop_size": 128,
        "scale_range": (0.8, 1.25),
        "eval_size": (160, 256),
        "eval_every": 4,
        "num_workers": 0,
    }

    img_dir: str = setting("", "training images, if not in ICDAR's folders under --data_url", "free")
    gt_dir: str = setting("", "their folder of label files, or a PaddleOCR file", "free")
    test_img_dir: str = setting("", "test images, likewise", "free")
    test_gt_dir: str = setting("", "their labels", "free")
    val_share: float = setting(
        0.1, "share held out if there is no validation split; 0: use test", low=0, high=1
    )
    label_orientation: Literal["auto", "upright", "stored"] = setting(
        "auto", ORIENTATION_HELP, earlier="upright"
    )
    detections: str = setting("", "with --mode eval and --gt_dir: res_*.txt files to score", "local")

    net: Literal["DBnet", "DBnetPP"] = setting("DBnet", "DBnetPP adds adaptive scale fusion", "model")
    backbone: Literal["resnet18", "resnet50"] = setting("resnet18", "the ResNet", "model")
    imagenet: bool = setting(True, "start the backbone from ImageNet weights")
    imagenet_file: str = setting("", "those weights as a file or URL, instead of the model hub", "free")
    inner_channels: int = setting(256, "width of the feature pyramid", "model", low=16)
    bias: bool = setting(False, "biases in the pyramid's convolutions", "model")
    k: float = setting(50.0, "steepness of the differentiable binarisation", low=0)
    bce_scale: float = setting(5.0, "weight of the shrink map's loss", low=0)
    l1_scale: float = setting(10.0, "weight of the threshold map's loss", low=0)
    eps: float = setting(1e-6, "keeps the losses' divisors above zero", low=1e-12)

    epoch_size: int = 1200
    batch_size: int = 16
    lr: float = 0.007
    optimizer: Literal["momentum", "sgd", "adam"] = setting("momentum", "sgd is momentum's other name")
    momentum: float = setting(0.9, "Momentum's momentum", low=0, high=1)
    weight_decay: float = setting(1e-4, "decay of all but bias, beta and gamma", low=0)
    warmup_epochs: float = setting(3.0, "epochs over which the rate rises", low=0)
    lr_power: float = setting(0.9, "power of the rate's polynomial decay", low=0)
    target_lr: float = setting(0.0, "the rate that the decay aims at", low=0)

    augment: bool = setting(True, "flip, rotate, scale and recolour before cropping")
    angle_range: tuple[float, ...] = setting((-10.0, 10.0), "rotation, in degrees", low=-180, high=180)
    scale_range: tuple[float, ...] = setting((0.5, 3.0), "scaling", low=0.05, high=10)
    color_jitter: float = setting(0.2, "change of brightness and contrast", low=0, high=1)
    crop_size: int = setting(640, "side of a training crop", low=64, high=4096)
    text_crops: float = setting(0.875, "share of crops placed on a word", low=0, high=1)
    shrink_ratio: float = setting(0.4, "how far words shrink in the target", low=0.01, high=0.99)
    min_text_size: float = setting(8.0, "thinner words are ignored in training", low=0)
    thresh_min: float = setting(0.3, "the threshold map far from a border", low=0, high=1)
    thresh_max: float = setting(0.7, "the threshold map on a border", low=0, high=1)

    run_eval: bool = setting(True, "validate while training, and keep the best")
    eval_every: int = setting(20, "epochs between validations; the last epoch always has one", low=1)
    eval_size: tuple[int, ...] = setting((736, 1280), "images are scaled to fit this", low=32, high=8192)
    thresh: float = setting(0.3, "probability above which a pixel is text", low=0, high=1)
    box_thresh: float = setting(0.55, "mean probability that a box needs", low=0, high=1)
    unclip_ratio: float = setting(1.5, "how far a found core grows", low=0)
    max_candidates: int = setting(1000, "most boxes in an image", low=1)
    polygon: bool = setting(False, "find polygons instead of rotated rectangles")

    context_mode: Literal["graph", "pynative"] = setting("graph", "MindSpore's mode")
    mix_precision: bool = setting(True, "mixed precision with a dynamic loss scale, on a GPU or Ascend")
    num_workers: int = setting(4, "loader processes", "free", low=0, high=256)
    device_id: int = setting(-1, "the card of a one-card job; -1: the platform's choice", "local", low=-1)
    device_num: int = setting(0, "cards that the job must have; 0: any number", "local", low=0)
    all_reduce_fusion_config: tuple[int, ...] = setting((), "where to split gradient exchanges", "local")

    def __post_init__(self) -> None:
        super().__post_init__()
        folders = ("img_dir", "gt_dir", "test_img_dir", "test_gt_dir")
        for name in folders:  # any other path is taken to be under --data_url
            if os.path.exists(getattr(self, name)):
                setattr(self, name, os.path.abspath(getattr(self, name)))
        if os.path.isabs(self.img_dir) and not self.data_url:  # real data, so no sample and no preset
            self.data_url = self.img_dir
            self.given.add("data_url")
        if self.data_url:  # new data does not inherit the folders of the old
            self.given.update(folders)


@dataclass
class CaptionConfig(Settings):
    SAMPLE_PRESET = {
        "epoch_size": 12,
        "batch_size": 16,
        "lr": 0.01,
        "encoder": "resnet18",
        "imagenet": False,
        "image_size": 64,
        "embedding_size": 64,
        "hidden_size": 64,
        "dropout": 0.1,
        "repeat_penalty": 0.0,
    }

    captions: str = setting("", "a caption file's name, or part of it, if the data has several", "free")
    val_share: float = setting(0.1, "share held out if the data has no validation split", low=0, high=1)
    min_count: int = setting(3, "rarer words of the training split become unknown", "model", low=1)
    max_vocabulary: int = setting(10000, "most words to know", "model", low=5)
    max_words: int = setting(20, "longer captions are cut", low=1, high=1000)

    encoder: Literal["resnet18", "resnet50"] = setting("resnet50", "the frozen ResNet", "model")
    imagenet: bool = setting(True, "give the encoder ImageNet weights", "model")
    imagenet_file: str = setting("", "those weights as a file or URL, instead of the model hub", "free")
    image_size: int = setting(224, "images are scaled to a square of this side", "model", low=32, high=1024)
    embedding_size: int = setting(256, "width of a word and of the image", "model", low=1)
    hidden_size: int = setting(512, "width of the LSTM", "model", low=1)
    dropout: float = setting(0.3, "share of features, inputs and outputs dropped", low=0, high=0.99)

    epoch_size: int = 50
    batch_size: int = 64
    lr: float = 0.001
    patience: int = setting(10, "flat epochs before stopping; a fifth of them cuts the rate", low=1)
    steps_per_epoch: int = setting(0, "shorten an epoch to this many steps; 0: all", low=0)
    validation_steps: int = setting(0, "batches of val_loss; 0: all", low=0)
    cpu_devices: int = setting(1, "with no GPU, mirror over this many logical CPUs", "local", low=1, high=64)

    beam_size: int = setting(
        3, "captions kept at each word of the search", "free", low=1, high=64, in_weights=True
    )
    repeat_penalty: float = setting(
        1.0, "log-probability that saying a word again costs", "free", low=0, in_weights=True
    )
    length_power: float = setting(
        0.7, "above 0, the search favours longer captions", "free", low=0, in_weights=True
    )
