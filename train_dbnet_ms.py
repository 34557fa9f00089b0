"""Text detection with DBNet or DBNet++ (Liao et al., arXiv 1911.08947), in MindSpore.

Kill it at any moment and run the same command again: it ends with exactly the same model.

    python train_dbnet_ms.py --data_url icdar2015 --mode check
    python train_dbnet_ms.py --data_url icdar2015 --config_path examples/icdar2015-cpu.yaml
    python train_dbnet_ms.py --ckpt_load_name checkpoint --mode predict --input photos
    python train_dbnet_ms.py --mode eval --detections results.zip --gt_dir gt.zip

For a new model, edit the Network and Loss sections. For new data, edit the Data section.
The settings are in DBNetConfig, in config.py. The manual's page is docs/dbnet.md.
"""

from __future__ import annotations

# This import comes first: it sets environment variables that keep the framework's own log quiet.
import common  # noqa: F401

# isort: split
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal

from common import files
from common.args import parse
from common.errors import UserError
from common.frameworks import imagenet
from common.frameworks import mindspore as backend
from common.frameworks.mindspore.layers import DeformableConv2d
from common.report import exit_on_error, log, print_metrics
from common.run import Run
from common.storage import inputs
from common.tasks import images
from common.tasks.scan import Scan
from config import DBNetConfig
from tasks.text import augment, boxes, data, labels, maps, sample, scores, thresholds
from tasks.text.data import LabelledImage

# ---- Data ----


def load_data(run: Run, cfg: DBNetConfig, scan: Scan | None = None) -> dict[str, list[LabelledImage]]:
    """Each split's images, with the polygons of their words."""
    folder = run.data_dir or sample.write(run.scratch / "sample")
    train_folders = cfg.img_dir, cfg.gt_dir
    test_folders = cfg.test_img_dir, cfg.test_gt_dir
    scan = scan or Scan(cfg, run.remember)
    splits = data.load(folder, train_folders, test_folders, cfg.val_share, cfg.label_orientation, scan)
    if cfg.mode != "eval" and not splits.get("train"):
        raise UserError(f"there is no training split under {folder}: check --data_url.")
    return splits


def make_sample(
    cfg: DBNetConfig, items: list[LabelledImage], index: int, random: np.random.Generator
) -> list[np.ndarray]:
    """One augmented crop and its targets. Draw random numbers only from `random`, so that a resume repeats them."""
    item = items[index]
    angle = random.uniform(min(cfg.angle_range), max(cfg.angle_range))
    scale = random.uniform(min(cfg.scale_range), max(cfg.scale_range))
    matrix = augment.placement(angle, scale, is_flipped=random.random() < 0.5) if cfg.augment else np.eye(2)
    size = cfg.crop_size // 32 * 32
    is_on_text = random.random() < cfg.text_crops
    pixels, regions = augment.crop(item.pixels(), item.regions, matrix, size, is_on_text, random)
    if cfg.augment:
        pixels = augment.recolor(pixels, random, cfg.color_jitter)

    # Four maps of (size, size): the words' cores and its mask, and the words' borders and its mask.
    targets = maps.targets(
        regions, (size, size), cfg.shrink_ratio, cfg.min_text_size, cfg.thresh_min, cfg.thresh_max
    )
    return [pixels.transpose(2, 0, 1).copy(), *targets]


def check(run: Run, cfg: DBNetConfig) -> None:
    """For --mode check: count the words, and draw some samples as the network will get them."""
    scan = Scan(cfg)
    items = load_data(run, cfg, scan)["train"]
    data.log_regions(items)
    random = np.random.default_rng(cfg.seed)
    indices = images.spread_with_rotated([item.image for item in items], 8)
    samples = [make_sample(cfg, items, index, random) for index in indices]
    path = run.output_dir / f"{run.name}-check.jpg"
    images.save(boxes.sheet(samples), path)
    scan.conclude(path)


# ---- Network ----


def conv(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False) -> nn.Cell:
    return nn.Conv2d(inputs, outputs, size, stride, "pad", size // 2, has_bias=bias, weight_init="he_normal")


def upsample(x: Tensor, like: Tensor) -> Tensor:
    return backend.resize_nearest(x, like.shape[2:])


class Block(nn.Cell):
    """A residual block: ResNet-18's two convolutions, or with `is_deep` ResNet-50's three."""

    def __init__(
        self, inputs: int, width: int, stride: int, is_deep: bool, is_deformable: bool = False
    ) -> None:
        super().__init__()
        self.is_deep = is_deep
        outputs = 4 * width if is_deep else width
        self.conv1 = conv(inputs, width, 1) if is_deep else conv(inputs, width, 3, stride)
        stride2 = stride if is_deep else 1
        self.conv2 = (
            DeformableConv2d(width, width, stride2) if is_deformable else conv(width, width, 3, stride2)
        )
        self.bn1 = nn.BatchNorm2d(width)
        self.bn2 = nn.BatchNorm2d(width)
        if is_deep:
            self.conv3 = conv(width, outputs, 1)
            self.bn3 = nn.BatchNorm2d(outputs)
        shortcut = [conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if inputs != outputs else []
        self.downsample = nn.SequentialCell(shortcut)

    def construct(self, x: Tensor) -> Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        if self.is_deep:
            y = self.bn3(self.conv3(ops.relu(y)))
        return ops.relu(y + self.downsample(x))


class ResNet(nn.Cell):
    """The backbone. Its layers are named as in timm, so that ImageNet weights load."""

    def __init__(self, is_deep: bool, is_deformable: bool = False) -> None:
        super().__init__()
        self.conv1 = conv(3, 64, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        self.pool = backend.max_pool_3x3()
        widths = (64, 128, 256, 512)
        depths = (3, 4, 6, 3) if is_deep else (2, 2, 2, 2)
        self.channels = [4 * width if is_deep else width for width in widths]  # of the four feature maps
        inputs = 64
        for stage, (width, depth, outputs) in enumerate(zip(widths, depths, self.channels)):
            block = partial(Block, is_deep=is_deep, is_deformable=is_deformable and stage > 0)
            blocks = [block(inputs, width, stride=2 if stage else 1)]
            blocks += [block(outputs, width, stride=1) for _ in range(depth - 1)]
            setattr(self, f"layer{stage + 1}", nn.SequentialCell(blocks))
            inputs = outputs

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        x = ops.relu(self.pool(self.bn1(self.conv1(x))))
        c2 = self.layer1(x)  # stride 4
        c3 = self.layer2(c2)  # stride 8
        c4 = self.layer3(c3)  # stride 16
        c5 = self.layer4(c4)  # stride 32
        return c2, c3, c4, c5


class ScaleFusion(nn.Cell):
    """DBNet++'s adaptive scale fusion: each pixel has its own weights for the four scales."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.mix = conv(channels, channels // 4, 3, bias=True)
        self.spatial = nn.SequentialCell(conv(1, 1, 3), nn.ReLU(), conv(1, 1, 1), nn.Sigmoid())
        self.weigh = nn.SequentialCell(conv(channels // 4, 4, 1), nn.Sigmoid())

    def construct(self, scales: Tensor) -> Tensor:
        x = self.mix(scales)
        attention = self.spatial(x.mean(1, True))  # (batch, 1, height, width)
        weights = self.weigh(x + attention)  # (batch, 4, height, width)
        batch = scales.shape[0]
        weighted = scales.reshape(batch, 4, self.channels // 4, -1) * weights.reshape(batch, 4, 1, -1)
        return weighted.reshape(scales.shape)


def head(channels: int, bias: bool) -> nn.Cell:
    """From features at stride 4 to one logit for each pixel."""
    width = channels // 4
    return nn.SequentialCell(
        conv(channels, width, 3, bias=bias),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2dTranspose(width, width, 2, 2, weight_init="he_normal"),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2dTranspose(width, 1, 2, 2, has_bias=True, weight_init=Normal(width**-0.5), bias_init="zeros"),
    )


class DBNet(nn.Cell):
    """Takes RGB values from 0 to 255, as (batch, 3, height, width). Its maps are (batch, height, width).

    In training it returns the logits of text and the threshold map. Otherwise it returns the probability of text.
    """

    def __init__(self, cfg: DBNetConfig) -> None:
        super().__init__()
        width = cfg.inner_channels // 4 * 4
        self.flip_eval = cfg.flip_eval
        self.mean = Tensor(imagenet.MEAN.reshape(3, 1, 1))
        self.std = Tensor(imagenet.STD.reshape(3, 1, 1))
        self.backbone = ResNet(is_deep="resnet50" in cfg.backbone, is_deformable="deformable" in cfg.backbone)
        self.lateral = nn.CellList([conv(each, width, 1, bias=cfg.bias) for each in self.backbone.channels])
        self.smooth = nn.CellList([conv(width, width // 4, 3, bias=cfg.bias) for _ in range(4)])
        self.fusion = ScaleFusion(width) if cfg.net == "DBnetPP" else nn.SequentialCell([])
        self.text = head(width, cfg.bias)
        self.threshold = head(width, cfg.bias)

    def construct(self, pixels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        x = (pixels.astype(ms.float32) - self.mean) / self.std
        if self.training:
            fused = self.pyramid(x)
            return self.text(fused).squeeze(1), ops.sigmoid(self.threshold(fused).squeeze(1))
        probs = self.text_probs(x)
        if self.flip_eval:
            probs = (probs + ops.flip(self.text_probs(ops.flip(x, (3,))), (2,))) / 2
        return probs

    def pyramid(self, x: Tensor) -> Tensor:
        """The feature pyramid (FPN). Returns its four scales side by side, at stride 4."""
        features = self.backbone(x)
        finest = features[0]
        x = self.lateral[3](features[3])
        scales = [upsample(self.smooth[3](x), finest)]
        for level in (2, 1, 0):
            x = self.lateral[level](features[level]) + upsample(x, features[level])
            scale = self.smooth[level](x)
            scales.append(upsample(scale, finest) if level else scale)
        return self.fusion(ops.concat(scales, 1))

    def text_probs(self, x: Tensor) -> Tensor:
        logits = self.text(self.pyramid(x)).squeeze(1)
        return ops.sigmoid(
            logits[:, : x.shape[2], : x.shape[3]]
        )  # the head rounds a size up to a multiple of 4


# ---- Loss ----


class L1BalanceCELoss(nn.Cell):
    """Cross-entropy on the words' cores, L1 on the threshold map, and Dice on their binarisation."""

    def __init__(self, net: nn.Cell, cfg: DBNetConfig) -> None:
        super().__init__(auto_prefix=False)
        self.net = net
        self.k = cfg.k
        self.eps = cfg.eps
        self.bce_scale = cfg.bce_scale
        self.l1_scale = cfg.l1_scale

    def construct(
        self, pixels: Tensor, shrink: Tensor, mask: Tensor, border: Tensor, border_mask: Tensor
    ) -> Tensor:
        shrink = shrink.astype(ms.float32)  # 1 in a word's core
        mask = mask.astype(ms.float32)  # 0 where a word is unreadable
        border_mask = border_mask.astype(ms.float32)
        logits, threshold = self.net(pixels)
        positive = shrink * mask

        binary = ops.sigmoid(self.k * (ops.sigmoid(logits) - threshold))  # the differentiable binarisation
        dice = 1 - 2 * (binary * positive).sum() / ((binary * mask).sum() + positive.sum() + self.eps)
        l1 = (ops.abs(threshold - border) * border_mask).sum() / (border_mask.sum() + self.eps)
        cross_entropies = ops.Softplus()(logits) - logits * shrink
        bce = self.balanced(cross_entropies, positive, mask - positive)
        return self.bce_scale * bce + self.l1_scale * l1 + dice

    def balanced(self, losses: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """Hard negative mining: the mean over all text pixels, and three times as many of the hardest others."""
        count = ops.minimum(negative.sum(), 3 * positive.sum())
        negative_losses = (losses * negative).reshape(-1)
        hardest = backend.sum_of_largest(negative_losses, count)
        return ((losses * positive).sum() + hardest) / (positive.sum() + count + self.eps)


# ---- Training ----


def learning_rate(cfg: DBNetConfig, fraction: float) -> float:
    """A linear warm-up, then polynomial decay. `fraction` is the share of the training that is done."""
    epochs = fraction * cfg.epoch_size
    warmup = min(1, 0.01 + epochs / cfg.warmup_epochs) if cfg.warmup_epochs else 1
    decay = (1 - epochs / (cfg.epoch_size + 1)) ** cfg.lr_power
    return warmup * (cfg.target_lr + (cfg.lr - cfg.target_lr) * decay)


def make_optimizer(cfg: DBNetConfig, net: nn.Cell) -> nn.Optimizer:
    """Biases and BatchNorm's parameters get no weight decay."""
    weights = net.trainable_params()
    # At the full rate, the offsets of a deformable convolution soon point outside its feature map.
    slow = [weight for weight in weights if ".offsets.weight" in weight.name and cfg.offset_lr_share != 1]
    slow_names = {weight.name for weight in slow}
    kernels = [weight for weight in weights if weight.ndim > 1 and weight.name not in slow_names]
    groups = [
        {"params": kernels, "weight_decay": cfg.weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1]},
    ]
    if slow:
        groups.append({"params": slow, "weight_decay": cfg.weight_decay, "lr": cfg.offset_lr_share * cfg.lr})
    groups.append({"order_params": weights})
    if cfg.optimizer == "adam":
        return nn.Adam(groups, cfg.lr)
    return nn.Momentum(groups, cfg.lr, cfg.momentum)


def train(run: Run, cfg: DBNetConfig, net: DBNet) -> None:
    splits = load_data(run, cfg)
    optimizer = make_optimizer(cfg, net)
    loss_scale = backend.loss_scale_if(cfg.mix_precision)  # None on a CPU
    # With --ema_decay, an averaged copy of the network is evaluated and published.
    published = DBNet(cfg) if cfg.ema_decay else net
    average = backend.MovingAverage(published, net, cfg.ema_decay) if cfg.ema_decay else None

    # State lists everything that training changes. `resume` restores it, if there is a checkpoint.
    state = backend.State(net, optimizer, loss_scale, published=published)
    has_loaded = run.resume(state, data=data.fingerprint(splits))
    if cfg.imagenet and not has_loaded:
        name = cfg.backbone.removeprefix("deformable_")
        arrays = run.group.together(lambda: imagenet.resnet(name, cfg.imagenet_file, cfg.imagenet_tag))
        backend.load_timm(net.backbone, arrays)

    loss_cell = L1BalanceCELoss(backend.with_precision(net, loss_scale), cfg)
    train_step = backend.TrainStep(loss_cell, optimizer, loss_scale, group_share=cfg.offset_lr_share)
    sample_fn = partial(make_sample, cfg, splits["train"])
    for _ in run.epochs():
        for batch in run.load(sample_fn, len(splits["train"]), workers=cfg.num_workers):
            loss = train_step.take(learning_rate(cfg, run.fraction()), *batch)
            if average is not None:
                average.update(run.record.step)
            run.step_done(loss=loss)  # this may save a checkpoint

        is_due = cfg.run_eval and run.is_due(cfg.eval_every)
        metrics = validate(run, cfg, published, splits) if is_due else {}
        run.epoch_done(**metrics)  # this saves a checkpoint

    if run.group.rank == 0:
        run.load_best(backend.State(published))
        with_thresholds = replace(cfg, **cfg.chosen_in(run.best))
        draw_predictions(run, with_thresholds, published, splits["val"][:4])


# ---- Evaluation ----


def text_map(cfg: DBNetConfig, net: nn.Cell, pixels: np.ndarray) -> tuple[np.ndarray, float]:
    """The probability of text at each pixel of the scaled image, and the scale."""
    canvas, scale = augment.fit(pixels, cfg.eval_size)  # always one size, so the graph is compiled once
    batch = canvas.transpose(2, 0, 1)[None].astype(np.float32)  # (1, 3, height, width)
    probs = net.set_train(False)(Tensor(batch)).asnumpy()[0]
    height = round(pixels.shape[0] * scale)
    width = round(pixels.shape[1] * scale)
    return probs[:height, :width].astype(np.float32), scale  # OpenCV refuses mixed precision's float16


def box_finder(cfg: DBNetConfig, net: nn.Cell, pixels: np.ndarray) -> thresholds.FindBoxes:
    """Run the network once. The result finds the image's words, with their scores, for any two thresholds."""
    probs, scale = text_map(cfg, net, pixels)
    height, width = pixels.shape[:2]

    def find_boxes(thresh: float, box_thresh: float) -> list[tuple[float, np.ndarray]]:
        found = boxes.find_scored(
            probs, thresh, box_thresh, cfg.unclip_ratio, cfg.max_candidates, cfg.polygon
        )
        return [(score, (polygon / scale).clip(0, (width, height)).round()) for score, polygon in found]

    return find_boxes


def detect(cfg: DBNetConfig, net: nn.Cell, pixels: np.ndarray) -> list[np.ndarray]:
    """The outline of each word, as (corners, 2)."""
    find_boxes = box_finder(cfg, net, pixels)
    return [polygon for _, polygon in find_boxes(cfg.thresh, cfg.box_thresh)]


def evaluate(run: Run, cfg: DBNetConfig, net: nn.Cell, items: list[LabelledImage]) -> dict[str, float]:
    """Precision, recall and hmean, by the ICDAR 2015 protocol. Each rank scores its share of the images."""
    backend.share_statistics(net, run.group)
    counts = np.zeros(3)  # matches, words and detections
    for item in run.watch(items[run.group.rank :: run.group.size]):
        counts += scores.count(item.regions, detect(cfg, net, item.pixels()))
    return scores.summary(run.group.gather(counts).sum(axis=0))


def validate(
    run: Run, cfg: DBNetConfig, net: nn.Cell, splits: dict[str, list[LabelledImage]]
) -> dict[str, float]:
    """As `evaluate`, at the best two thresholds. As metrics of the epoch, they stay with its weights."""
    items = splits["val"]
    if not cfg.tune_thresholds or items is splits.get("test"):  # nothing is ever tuned on the test split
        return evaluate(run, cfg, net, items)
    backend.share_statistics(net, run.group)
    counts = np.zeros((*thresholds.GRID, 3))
    for item in run.watch(items[run.group.rank :: run.group.size]):
        counts += thresholds.count_all(item.regions, box_finder(cfg, net, item.pixels()))
    return thresholds.best(run.group.gather(counts.ravel()).sum(axis=0))


def draw_predictions(run: Run, cfg: DBNetConfig, net: nn.Cell, items: list[LabelledImage]) -> None:
    pictures = []
    for item in items:
        pixels = item.pixels()
        pictures.append(boxes.draw(pixels, detect(cfg, net, pixels)))
    rows = [pictures[:2], pictures[2:] or pictures[:1]]
    images.save(images.grid(rows, 640), run.output_dir / run.name / "predictions.jpg")


def score_files(cfg: DBNetConfig) -> None:
    """For --detections: score anyone's result files, with no model."""
    if cfg.mode != "eval" or not cfg.gt_dir:
        raise UserError("--detections scores result files: give it with --mode eval and --gt_dir.")
    detections = inputs.local_folder(cfg.detections, "--detections")
    truths = inputs.local_folder(cfg.gt_dir, "--gt_dir")
    counts = scores.count_files(detections, truths, Scan(cfg))
    print_metrics(scores.summary(np.sum(list(counts.values()), axis=0)))


# ---- Prediction ----


def predict(run: Run, cfg: DBNetConfig, net: nn.Cell) -> None:
    folder = run.output_dir / f"{run.name}-predictions"
    paths = images.by_stem(Scan(cfg).images_to_predict(run.input))
    for name, path in run.watch(paths.items(), "predicting"):
        pixels = LabelledImage(path, []).pixels()
        polygons = detect(cfg, net, pixels)
        target = folder / name
        files.write(target.with_name(f"res_{target.name}.txt"), labels.to_rows(polygons).encode())
        images.save(boxes.draw(pixels, polygons), folder / f"{name}_overlay.jpg")
    log.info(f"Wrote result files and overlays to {folder}.")


# ---- Export ----


def export(run: Run, cfg: DBNetConfig, net: DBNet) -> None:
    """Write the network for images of any size, and what examples/detect_text.py needs to make boxes."""
    net.backbone.pool = backend.max_pool_3x3(for_export=True)
    example = np.zeros((1, 3, 64, 64), np.float32)
    backend.export(net, example, run.output_dir / f"{run.name}.mindir", free_axes=(2, 3))
    names = ("eval_size", "thresh", "box_thresh", "unclip_ratio")
    settings = {name: getattr(cfg, name) for name in names}
    files.write(run.output_dir / f"{run.name}.mindir.json", json.dumps(settings, indent=2).encode())


# ---- Main ----


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(DBNetConfig, argv, __doc__)
    if cfg.detections:
        with exit_on_error():
            score_files(cfg)
        return
    if cfg.given & {"thresh", "box_thresh"} and "tune_thresholds" not in cfg.given:
        cfg.tune_thresholds = False  # the user has chosen

    setup = partial(
        backend.setup, card=cfg.device_id, cards=cfg.device_num, fusion=cfg.all_reduce_fusion_config
    )
    # Run finds the newest checkpoint, fills in the settings that are inherited, and uploads the results.
    with Run(cfg, setup, monitor="hmean") as run:
        if cfg.mode == "check":
            check(run, cfg)
            return
        if cfg.context_mode == "pynative":
            backend.use_pynative()

        ms.set_seed(cfg.seed)
        net = DBNet(cfg)
        if cfg.mode == "train":
            train(run, cfg, net)
            return

        run.resume(backend.State(net))  # loads the best weights
        if cfg.mode == "eval":
            splits = load_data(run, cfg)
            split = run.choose_split(splits, data.fingerprint(splits))
            run.report(evaluate(run, cfg, net, splits[split]))
        elif cfg.mode == "predict":
            predict(run, cfg, net)
        else:
            export(run, cfg, net)


if __name__ == "__main__":
    main()
