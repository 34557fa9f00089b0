"""Each script's settings and their defaults. Every field is also a flag and a YAML key.

The settings that all scripts share are in common/settings.py. Naming one of them here changes its default.

`setting(default, help, kind)` declares a new one. Its kind says what it means to a stored run:

    "training"  It shapes the result. This is the default kind.
    "model"     It shapes the network, so a continued run cannot change it.
    "free"      It cannot change the trained weights, so it may differ at a restart.
    "local"     It belongs to this process alone, and is not stored.

`modes` are the only modes that use it, and the others refuse its flag. `for_training` and `for_data` fill that in.
"""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass
from functools import partial
from typing import Literal

from common.errors import UserError
from common.settings import Settings, setting

# The mode check takes every flag of training, since it says whether that command would start.
for_training = partial(setting, modes=("train", "check"))
for_data = partial(setting, modes=("train", "check", "eval"))
for_boxes = partial(setting, modes=("train", "check", "eval", "predict"))

ORIENTATION_HELP = (
    "Whether the labels fit a rotated photo as a viewer shows it, or its pixels as they are stored."
)
VAL_SHARE_HELP = "The share of the training data that is held out, if the data has no validation split."
IMAGENET_FILE_HELP = "A file or URL with those weights, to use instead of the model hub."
IMAGENET_TAG_HELP = "Which ImageNet weights the built-in ResNet gets: timm's own (a1_in1k) or torchvision's."
EMA_HELP = "Evaluate and publish a moving average (EMA) of the weights with this decay, such as 0.99. 0 turns it off."
FLIP_EVAL_HELP = "Average the predictions for an image and its mirror image. It takes twice as long."
EVAL_EVERY_HELP = "Validate after every Nth epoch. The last epoch is always validated."
WORKERS_HELP = "The number of processes that load data."


@dataclass
class LeNetConfig(Settings):
    epoch_size: int = 5
    batch_size: int = 32
    lr: float = 0.01
    momentum: float = for_training(0.9, "The optimizer's momentum.", low=0, high=1)
    hold: float = for_training(
        0.7, "The share of the steps at the full learning rate, before it falls to zero.", low=0, high=1
    )
    steps_per_call: int = for_training(
        10, "How many steps are compiled into one graph. It changes only the speed.", "free", low=1, high=100
    )
    distortion: float = for_training(
        0.0, "How strongly training digits are shifted, rotated and bent, such as 0.7.", low=0, high=5
    )
    label_smoothing: float = for_training(0.0, "The loss's label smoothing.", low=0, high=1)
    mix_precision: bool = for_training(True, "Use mixed precision on an Ascend NPU.")
    val_share: float = for_training(
        0.1,
        "The share of the training digits that is held out for validation. With 0, the test digits are used.",
        low=0,
        high=0.9,
    )


@dataclass
class SegmentationConfig(Settings):
    # These replace the defaults when the data is the built-in sample.
    SAMPLE_PRESET = {"epoch_size": 8, "crop_size": 64, "imagenet": False, "lr": 0.002, "num_workers": 0}

    # The optimizer
    epoch_size: int = 60
    batch_size: int = 8
    lr: float = 0.001
    encoder_lr_factor: float = for_training(1.0, "The encoder's learning rate is --lr times this.", low=0)
    weight_decay: float = for_training(0.01, "AdamW's weight decay.", low=0)
    warmup: float = for_training(
        0.05, "The share of the steps over which the learning rate rises.", low=0, high=1
    )
    accumulate: int = for_training(1, "Add up the gradients of this many batches for each step.", low=1)
    clip_norm: float = for_training(0.0, "Clip the gradients to this norm. 0 turns it off.", low=0)
    mix_precision: bool = for_training(True, "Use mixed precision on a GPU or NPU.")
    cpu_bfloat16: bool = for_training(
        False, "Train in bfloat16 on a CPU that has instructions for it. Others use float32."
    )
    ema_decay: float = for_training(0.0, EMA_HELP, low=0, high=0.99999)

    # The files
    image_dir: str = for_data(
        "", "The images: a folder, or a pattern with *. Default: they are found by their names.", "free"
    )
    mask_dir: str = for_data("", "Their masks or LabelMe files, in the same way, or a COCO file.", "free")
    val_image_dir: str = for_data("", "The validation images, as in --image_dir.", "free")
    val_mask_dir: str = for_data("", "Their masks, as in --mask_dir.", "free")
    binary_masks: bool = for_data(False, "Read every mask value except 0 as the same class.")
    soft_edges: bool = for_data(False, "The masks have anti-aliased edges.")
    label_orientation: Literal["auto", "upright", "stored"] = for_data("auto", ORIENTATION_HELP)
    keep_contrast: bool = for_training(True, "Infer --pixel_range from the training images.")
    pixel_range: tuple[float, ...] = setting(
        (), "The values that mean black and white in 16-bit or float images."
    )

    # The classes
    num_classes: int = setting(
        0, "The number of classes. With 0, it is inferred from the masks.", "model", low=0, high=255
    )
    ignore_index: int = for_data(
        -1, "The mask value of unlabelled pixels. With -1, it is inferred.", low=-1, high=255
    )
    class_names: tuple[str, ...] = setting(
        (),
        "The names of the classes. For LabelMe and COCO, this is also their order.",
        "free",
        in_weights=True,
    )
    color_table: str = for_data("", "A file of class names and R,G,B values, for masks in colour.", "free")
    val_share: float = for_data(0.1, VAL_SHARE_HELP, low=0, high=1)

    # The network
    encoder: str = setting(
        "resnet18",
        "The built-in resnet18, or the name of any timm model with feature maps. That needs the timm extra.",
        "model",
    )
    decoder_channels: tuple[int, ...] = setting(
        (256, 128, 64, 32),
        "The channels of up to four decoder stages. Each doubles the resolution.",
        "model",
        low=1,
    )
    imagenet: bool = for_training(True, "Start the encoder from pretrained weights.")
    imagenet_file: str = for_training("", IMAGENET_FILE_HELP, "free")
    imagenet_tag: Literal["a1_in1k", "tv_in1k"] = for_training("a1_in1k", IMAGENET_TAG_HELP)

    # The augmentation and the loss
    scale: float = setting(1.0, "The network sees each image scaled by this factor.", low=0.01, high=8)
    scale_jitter: float = for_training(1.5, "Training also scales up or down by at most this factor.", low=1)
    crop_size: int = for_training(320, "The side of a training crop, after scaling.", low=64, high=4096)
    class_crops: float = for_training(
        0.5, "The share of crops that are placed on a class, with every class as likely.", low=0, high=1
    )
    flip: bool = for_training(True, "Mirror half of the crops.")
    color_jitter: float = for_training(
        0.3, "How much brightness, contrast and saturation vary.", low=0, high=1
    )
    cutmix: float = for_training(0.0, "The share of batches that get CutMix.", low=0, high=1)
    class_balance: float = for_training(
        0.25, "A class's weight in the loss is its share of the pixels to minus this power.", low=0, high=1
    )
    dice: float = for_training(
        0.0, "The weight of the Dice loss, which is added to the cross-entropy.", low=0
    )

    # The evaluation
    eval_every: int = for_training(1, EVAL_EVERY_HELP, low=1)
    flip_eval: bool = setting(False, FLIP_EVAL_HELP)
    num_workers: int = for_training(2, WORKERS_HELP, "free", low=0, high=256)
    deliver_package: bool = for_training(False, "Write the ModelArts model package at each new best.", "free")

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


# The keys of the nested YAML files that MindSpore's DBNet example uses. A text is the setting that takes the
# value, and a tuple lists the only supported values. None changes nothing here.
# docs/internals/label-formats.md says why.
DBNET_YAML_KEYS: dict[str, str | tuple[str, ...] | None] = {
    "eval_iter": "eval_every",
    "backbone.initializer": "backbone",
    "backbone.pretrained": "imagenet",
    "backbone.pretrained_ckpt": "imagenet_file",
    "segdetector.in_channels": None,
    "segdetector.inner_channels": "inner_channels",
    "segdetector.k": "k",
    "segdetector.bias": "bias",
    "segdetector.adaptive": ("true",),
    "segdetector.serial": ("false",),
    "loss.eps": "eps",
    "loss.l1_scale": "l1_scale",
    "loss.bce_scale": "bce_scale",
    "loss.bce_replace": ("bceloss",),
    "optimizer.type": "optimizer",
    "optimizer.momentum": "momentum",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.lr.value": "lr",
    "optimizer.lr.base_lr": "lr",
    "optimizer.lr.target_lr": "target_lr",
    "optimizer.lr.warmup_epoch": "warmup_epochs",
    "optimizer.lr.factor": "lr_power",
    "dataset.class": None,
    "dataset.is_show": None,
    "dataset.is_icdar2015": None,
    "dataset.num_workers": "num_workers",
    "dataset.prefetch_size": None,
    "dataset.short_side": None,
    "dataset.random_angle": "angle_range",
    "dataset.random_crop.max_tries": None,
    "dataset.random_crop.min_crop_side_ratio": None,
    "train.img_dir": "img_dir",
    "train.gt_dir": "gt_dir",
    "train.img_format": None,
    "train.output_dir": "output_dir",
    "train.log_filename": None,
    "train.start_epoch_num": ("0",),
    "train.total_epochs": "epoch_size",
    "train.batch_size": "batch_size",
    "train.save_steps": "save_every_steps",
    "train.max_checkpoints": "keep_last",
    "train.is_transform": "augment",
    "train.is_eval_before_saving": None,
    "train.pretrained_ckpt": "pretrained",
    "train.shrink_ratio": "shrink_ratio",
    "train.min_text_size": "min_text_size",
    "train.thresh_min": "thresh_min",
    "train.thresh_max": "thresh_max",
    "train.dataset_sink_mode": None,
    "eval.img_dir": "test_img_dir",
    "eval.gt_dir": "test_gt_dir",
    "eval.img_format": None,
    "eval.eval_size": "eval_size",
    "eval.show_images": None,
    "eval.image_dir": None,
    "eval.thresh": "thresh",
    "eval.box_thresh": "box_thresh",
    "eval.max_candidates": "max_candidates",
    "eval.unclip_ratio": "unclip_ratio",
    "eval.polygon": "polygon",
    "eval.dest": ("binary",),
}


@dataclass
class DBNetConfig(Settings):
    YAML_KEYS = DBNET_YAML_KEYS
    # These replace the defaults when the data is the built-in sample.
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

    # The files
    img_dir: str = for_data(
        "", "The training images, if they are not in ICDAR's folders under --data_url.", "free"
    )
    gt_dir: str = for_data("", "The folder of their label files, or a PaddleOCR file.", "free")
    test_img_dir: str = for_data("", "The test images, as in --img_dir.", "free")
    test_gt_dir: str = for_data("", "Their labels, as in --gt_dir.", "free")
    val_share: float = for_data(0.1, f"{VAL_SHARE_HELP} With 0, the test split is used.", low=0, high=1)
    label_orientation: Literal["auto", "upright", "stored"] = for_data("auto", ORIENTATION_HELP)
    detections: str = setting("", "Score these res_*.txt files. It needs --gt_dir.", "local", modes=("eval",))

    # The network and the loss
    net: Literal["DBnet", "DBnetPP"] = setting("DBnet", "DBnetPP adds adaptive scale fusion.", "model")
    backbone: Literal["resnet18", "resnet50", "deformable_resnet18", "deformable_resnet50"] = setting(
        "resnet18", "The backbone. The deformable ones are slow on a CPU.", "model"
    )
    imagenet: bool = for_training(True, "Start the backbone from ImageNet weights.")
    imagenet_file: str = for_training("", IMAGENET_FILE_HELP, "free")
    imagenet_tag: Literal["a1_in1k", "tv_in1k"] = for_training("a1_in1k", IMAGENET_TAG_HELP)
    inner_channels: int = setting(256, "The channels of the feature pyramid.", "model", low=16)
    bias: bool = setting(False, "Give the pyramid's convolutions a bias.", "model")
    k: float = for_training(50.0, "The steepness of the differentiable binarisation.", low=0)
    bce_scale: float = for_training(5.0, "The weight of the shrink map's loss.", low=0)
    l1_scale: float = for_training(10.0, "The weight of the threshold map's loss.", low=0)
    eps: float = for_training(1e-6, "This is added to each divisor in the loss.", low=1e-12)

    # The optimizer
    epoch_size: int = 1200
    batch_size: int = 16
    lr: float = 0.007
    optimizer: Literal["momentum", "sgd", "adam"] = for_training(
        "momentum", "The optimizer. sgd means momentum."
    )
    momentum: float = for_training(0.9, "The momentum of that optimizer.", low=0, high=1)
    weight_decay: float = for_training(1e-4, "The weight decay. Biases and BatchNorm get none.", low=0)
    warmup_epochs: float = for_training(3.0, "The learning rate rises over this many epochs.", low=0)
    lr_power: float = for_training(0.9, "The power of the learning rate's polynomial decay.", low=0)
    target_lr: float = for_training(0.0, "The learning rate decays towards this value.", low=0)
    offset_lr_share: float = for_training(
        0.1, "A deformable convolution's offsets learn at this share of the rate.", low=0
    )
    ema_decay: float = for_training(0.0, EMA_HELP, low=0, high=0.99999)

    # The augmentation and the targets
    augment: bool = for_training(True, "Flip, rotate, scale and recolour an image before it is cropped.")
    angle_range: tuple[float, ...] = for_training(
        (-10.0, 10.0), "The range of the rotation, in degrees.", low=-180, high=180
    )
    scale_range: tuple[float, ...] = for_training((0.5, 3.0), "The range of the scaling.", low=0.05, high=10)
    color_jitter: float = for_training(0.2, "How much brightness and contrast vary.", low=0, high=1)
    crop_size: int = for_training(640, "The side of a training crop.", low=64, high=4096)
    text_crops: float = for_training(0.875, "The share of crops that are placed on a word.", low=0, high=1)
    shrink_ratio: float = for_training(
        0.4, "The shrink ratio, which turns a word into its core.", low=0.01, high=0.99
    )
    min_text_size: float = for_training(
        8.0, "Training ignores words that are thinner than this, in pixels.", low=0
    )
    thresh_min: float = for_training(
        0.3, "The threshold map's value far from a word's border.", low=0, high=1
    )
    thresh_max: float = for_training(0.7, "The threshold map's value on a word's border.", low=0, high=1)

    # The evaluation
    run_eval: bool = for_training(True, "Validate during training, and keep the best weights.")
    eval_every: int = for_training(20, EVAL_EVERY_HELP, low=1)
    eval_size: tuple[int, ...] = setting(
        (736, 1280), "An image is scaled to fit this height and width.", low=32, high=8192
    )
    flip_eval: bool = setting(False, FLIP_EVAL_HELP)
    tune_thresholds: bool = for_training(
        True, "Choose --thresh and --box_thresh on the validation split. Giving either turns it off."
    )
    thresh: float = setting(0.3, "A pixel is text above this probability.", low=0, high=1, from_metrics=True)
    box_thresh: float = setting(
        0.55, "A box needs at least this mean probability.", low=0, high=1, from_metrics=True
    )
    unclip_ratio: float = setting(1.5, "How far a word's core is grown to make its box.", low=0)
    max_candidates: int = for_boxes(1000, "The most boxes that an image can have.", low=1)
    polygon: bool = for_boxes(False, "Find polygons instead of rotated rectangles.")

    # The devices
    context_mode: Literal["graph", "pynative"] = setting("graph", "MindSpore's execution mode.")
    mix_precision: bool = for_training(True, "Use mixed precision with a dynamic loss scale on a GPU or NPU.")
    num_workers: int = for_training(4, WORKERS_HELP, "free", low=0, high=256)
    device_id: int = setting(
        -1, "The device of a job that uses only one. With -1, the platform chooses.", "local", low=-1
    )
    device_num: int = setting(
        0, "The number of devices that the job must have. 0 allows any.", "local", low=0
    )
    all_reduce_fusion_config: tuple[int, ...] = for_training(
        (), "Where the exchange of gradients between devices is split.", "local"
    )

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
    # These replace the defaults when the data is the built-in sample.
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

    # The captions
    captions: str = for_data("", "A caption file's name, or a part of it, if the data has several.", "free")
    val_share: float = for_data(0.1, VAL_SHARE_HELP, low=0, high=1)
    min_count: int = setting(3, "A word that is rarer in the training split becomes unknown.", "model", low=1)
    max_vocabulary: int = setting(10000, "The largest number of words to know.", "model", low=5)
    max_words: int = setting(20, "A caption is cut after this many words.", low=1, high=1000)

    # The network
    encoder: Literal["resnet18", "resnet50", "dinov2_small"] = setting(
        "resnet50", "The frozen image encoder.", "model"
    )
    attention_grid: int = setting(
        0, "Each word attends to N by N regions of the image. 0 turns it off.", "model", low=0, high=16
    )
    imagenet: bool = setting(True, "Give the encoder pretrained weights. DINOv2 needs them.", "model")
    imagenet_file: str = setting("", IMAGENET_FILE_HELP, "free")
    image_size: int = setting(
        224, "An image is scaled to a square with this side.", "model", low=32, high=1024
    )
    embedding_size: int = setting(
        256, "The size of the vectors for a word and for the image.", "model", low=1
    )
    hidden_size: int = setting(512, "The number of units in the LSTM.", "model", low=1)
    dropout: float = for_training(0.3, "The dropout of the features and around the LSTM.", low=0, high=0.99)

    # The training
    epoch_size: int = 50
    batch_size: int = 64
    lr: float = 0.001
    ema_decay: float = for_training(0.0, EMA_HELP, low=0, high=0.99999)
    patience: int = for_training(
        10,
        "Stop after this many epochs with no better val_loss. After a fifth of them, the learning rate is cut.",
        low=1,
    )
    steps_per_epoch: int = for_training(
        0, "Shorten each epoch to this many steps. 0 uses all of them.", low=0
    )
    validation_steps: int = for_data(0, "Compute val_loss on this many batches. 0 uses all of them.", low=0)
    cpu_devices: int = setting(
        1, "Split the CPU into this many devices, to try several without a GPU.", "local", low=1, high=64
    )

    # The search for a caption
    beam_size: int = setting(
        3, "The beam search keeps this many captions.", "free", low=1, high=64, in_weights=True
    )
    repeat_penalty: float = setting(
        1.0, "The log-probability that a repeated word loses.", "free", low=0, in_weights=True
    )
    length_power: float = setting(
        0.7, "A higher value makes the search prefer longer captions.", "free", low=0, in_weights=True
    )
