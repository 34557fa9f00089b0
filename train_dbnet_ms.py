"""DBNet and DBNet++ text detection, in MindSpore. Kill it anywhere: the same command continues exactly.

python train_dbnet_ms.py --data_url icdar2015 --mode check
python train_dbnet_ms.py --data_url icdar2015 --config_path examples/icdar2015-cpu.yaml
python train_dbnet_ms.py --ckpt_load_name checkpoint --mode predict --input photos
python train_dbnet_ms.py --mode eval --detections results.zip --gt_dir gt.zip
"""

from __future__ import annotations

import common  # noqa: F401

# isort: split
from collections.abc import Sequence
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
from common.report import exit_on_error, log, print_metrics
from common.run import Run
from common.storage import inputs
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.text import augment, boxes, data, labels, maps, sample, scores
from config import DBNetConfig


def conv(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False) -> nn.Cell:
    return nn.Conv2d(inputs, outputs, size, stride, "pad", size // 2, has_bias=bias, weight_init="he_normal")


def enlarge(x: Tensor, like: Tensor) -> Tensor:
    return ops.ResizeNearestNeighbor(like.shape[2:])(x)


class Block(nn.Cell):
    """ResNet-18's two convolutions, or ResNet-50's three."""

    def __init__(self, inputs: int, width: int, stride: int, is_deep: bool) -> None:
        super().__init__()
        self.is_deep, outputs = is_deep, 4 * width if is_deep else width
        self.conv1 = conv(inputs, width, 1) if is_deep else conv(inputs, width, 3, stride)
        self.conv2 = conv(width, width, 3, stride if is_deep else 1)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        if is_deep:
            self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        shortcut = [conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if inputs != outputs else []
        self.downsample = nn.SequentialCell(shortcut)

    def construct(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(ops.relu(self.bn1(self.conv1(x)))))
        if self.is_deep:
            y = self.bn3(self.conv3(ops.relu(y)))
        return ops.relu(y + self.downsample(x))


class ResNet(nn.Cell):
    """Named as in timm, so that its weights load. Returns features at strides 4 to 32."""

    def __init__(self, is_deep: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.pool = backend.max_pool_3x3()
        self.channels = [width * (4 if is_deep else 1) for width in (64, 128, 256, 512)]
        for stage, count in enumerate((3, 4, 6, 3) if is_deep else (2, 2, 2, 2)):
            blocks = [Block([64, *self.channels][stage], 64 << stage, 2 if stage else 1, is_deep)]
            blocks += [Block(self.channels[stage], 64 << stage, 1, is_deep) for _ in range(count - 1)]
            setattr(self, f"layer{stage + 1}", nn.SequentialCell(blocks))

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        c2 = self.layer1(ops.relu(self.pool(self.bn1(self.conv1(x)))))
        c3 = self.layer2(c2)
        c4 = self.layer3(c3)
        return c2, c3, c4, self.layer4(c4)


class ScaleFusion(nn.Cell):
    """DBNet++: each pixel weighs the four scales for itself."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = conv(channels, channels // 4, 3, bias=True)
        self.spatial = nn.SequentialCell(conv(1, 1, 3), nn.ReLU(), conv(1, 1, 1), nn.Sigmoid())
        self.weigh = nn.SequentialCell(conv(channels // 4, 4, 1), nn.Sigmoid())

    def construct(self, scales: Tensor) -> Tensor:
        x = self.mix(scales)
        weights = self.weigh(x + self.spatial(x.mean(1, True)))
        batch = scales.shape[0]
        weighted = scales.reshape(batch, 4, scales.shape[1] // 4, -1) * weights.reshape(batch, 4, 1, -1)
        return weighted.reshape(scales.shape)


def head(channels: int, bias: bool) -> nn.Cell:
    """From stride 4 to one logit for each pixel."""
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
    """From RGB values of 0 to 255 to text probabilities; in training, to logits and a threshold map."""

    def __init__(self, cfg: DBNetConfig) -> None:
        super().__init__()
        width = cfg.inner_channels // 4 * 4
        self.mean = Tensor(imagenet.MEAN.reshape(3, 1, 1))
        self.std = Tensor(imagenet.STD.reshape(3, 1, 1))
        self.backbone = ResNet(is_deep=cfg.backbone == "resnet50")
        self.lateral = nn.CellList(
            [conv(channels, width, 1, bias=cfg.bias) for channels in self.backbone.channels]
        )
        self.smooth = nn.CellList([conv(width, width // 4, 3, bias=cfg.bias) for _ in range(4)])
        self.fusion = ScaleFusion(width) if cfg.net == "DBnetPP" else nn.SequentialCell([])
        self.text, self.threshold = head(width, cfg.bias), head(width, cfg.bias)

    def construct(self, pixels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        features = self.backbone((pixels.astype(ms.float32) - self.mean) / self.std)
        x = self.lateral[3](features[3])
        scales = [enlarge(self.smooth[3](x), features[0])]
        for level in (2, 1, 0):
            x = self.lateral[level](features[level]) + enlarge(x, features[level])
            scales.append(enlarge(self.smooth[level](x), features[0]) if level else self.smooth[0](x))
        fused = self.fusion(ops.concat(scales, 1))
        if self.training:
            return self.text(fused).squeeze(1), ops.sigmoid(self.threshold(fused).squeeze(1))
        return ops.sigmoid(self.text(fused).squeeze(1))


class L1BalanceCELoss(nn.Cell):
    """Cross-entropy on the shrink map, L1 on the threshold map, and Dice on their binarisation."""

    def __init__(self, net: nn.Cell, cfg: DBNetConfig) -> None:
        super().__init__(auto_prefix=False)
        self.net = net
        self.k, self.eps, self.bce_scale, self.l1_scale = cfg.k, cfg.eps, cfg.bce_scale, cfg.l1_scale

    def construct(
        self, pixels: Tensor, shrink: Tensor, mask: Tensor, border: Tensor, border_mask: Tensor
    ) -> Tensor:
        shrink, mask = shrink.astype(ms.float32), mask.astype(ms.float32)
        border_mask = border_mask.astype(ms.float32)
        logits, threshold = self.net(pixels)
        text = shrink * mask
        binary = ops.sigmoid(self.k * (ops.sigmoid(logits) - threshold))
        dice = 1 - 2 * (binary * text).sum() / ((binary * mask).sum() + text.sum() + self.eps)
        l1 = (ops.abs(threshold - border) * border_mask).sum() / (border_mask.sum() + self.eps)
        losses = ops.Softplus()(logits) - logits * shrink
        return self.bce_scale * self.balanced(losses, text, mask - text) + self.l1_scale * l1 + dice

    def balanced(self, losses: Tensor, text: Tensor, ground: Tensor) -> Tensor:
        """The mean over all text pixels and three times as many of the hardest others."""
        count = ops.minimum(ground.sum(), 3 * text.sum())
        negatives = (losses * ground).reshape(-1)
        # A graph cannot take a varying top `count`, and sorting is slow: bisect for the loss at which to cut.
        fixed = ops.stop_gradient(negatives)
        cut, stride = ops.zeros_like(count), fixed.max()
        for _ in range(18):
            stride = stride / 2
            cut = cut + stride * ((fixed > cut + stride).astype(ms.float32).sum() >= count)
        hardest = (ops.relu(negatives - cut).sum() + count * cut) * (count > 0)
        return ((losses * text).sum() + hardest) / (text.sum() + count + self.eps)


def make_sample(
    cfg: DBNetConfig, pages: list[data.Page], index: int, random: np.random.Generator
) -> list[np.ndarray]:
    angle, scale = (random.uniform(min(ends), max(ends)) for ends in (cfg.angle_range, cfg.scale_range))
    matrix = augment.placement(angle, scale, is_flipped=random.random() < 0.5) if cfg.augment else np.eye(2)
    size, on_text = cfg.crop_size // 32 * 32, random.random() < cfg.text_crops
    pixels, regions = augment.crop(pages[index].pixels(), pages[index].regions, matrix, size, on_text, random)
    pixels = augment.recolor(pixels, random, cfg.color_jitter) if cfg.augment else pixels
    targets = maps.targets(
        regions, (size, size), cfg.shrink_ratio, cfg.min_text_size, cfg.thresh_min, cfg.thresh_max
    )
    return [pixels.transpose(2, 0, 1).copy(), *targets]


def learning_rate(cfg: DBNetConfig, fraction: float) -> float:
    """A linear warm-up, into polynomial decay."""
    epochs = fraction * cfg.epoch_size
    rise = min(1, 0.01 + epochs / cfg.warmup_epochs) if cfg.warmup_epochs else 1
    decay = (1 - epochs / (cfg.epoch_size + 1)) ** cfg.lr_power
    return rise * (cfg.target_lr + (cfg.lr - cfg.target_lr) * decay)


def make_optimizer(cfg: DBNetConfig, net: nn.Cell) -> nn.Optimizer:
    weights = net.trainable_params()
    decayed, plain = [p for p in weights if p.ndim > 1], [p for p in weights if p.ndim == 1]
    groups = [
        {"params": decayed, "weight_decay": cfg.weight_decay},
        {"params": plain},
        {"order_params": weights},
    ]
    return nn.Adam(groups, cfg.lr) if cfg.optimizer == "adam" else nn.Momentum(groups, cfg.lr, cfg.momentum)


def text_map(cfg: DBNetConfig, net: nn.Cell, pixels: np.ndarray) -> tuple[np.ndarray, float]:
    """The probability of text at each pixel of the scaled image, and the scale."""
    canvas, factor = augment.fit(pixels, cfg.eval_size)
    chances = net.set_train(False)(Tensor(canvas.transpose(2, 0, 1)[None].astype(np.float32))).asnumpy()[0]
    chances = chances.astype(np.float32)  # mixed precision gives float16, which OpenCV refuses
    return chances[: round(pixels.shape[0] * factor), : round(pixels.shape[1] * factor)], factor


def detect(cfg: DBNetConfig, net: nn.Cell, pixels: np.ndarray) -> list[np.ndarray]:
    chances, factor = text_map(cfg, net, pixels)
    found = boxes.find(chances, cfg.thresh, cfg.box_thresh, cfg.unclip_ratio, cfg.max_candidates, cfg.polygon)
    return [(polygon / factor).clip(0, pixels.shape[1::-1]).round() for polygon in found]


def evaluate(run: Run, cfg: DBNetConfig, net: nn.Cell, pages: list[data.Page]) -> dict[str, float]:
    """The ICDAR 2015 protocol. The ranks share the images out."""
    backend.share_statistics(net, run.group)
    totals = np.zeros(3)
    for page in run.watch(pages[run.group.rank :: run.group.size]):
        totals += scores.count(page.regions, detect(cfg, net, page.pixels()))
    return scores.summary(run.group.gather(totals).sum(0))


def train(run: Run, cfg: DBNetConfig, net: DBNet) -> None:
    splits = load_data(run, cfg)
    optimizer = make_optimizer(cfg, net)
    loss_scale = backend.loss_scale_if(cfg.mix_precision)
    state = backend.State(net, optimizer, loss_scale)
    if not run.resume(state, data.fingerprint(splits)) and cfg.imagenet:
        arrays = run.group.together(lambda: imagenet.resnet(cfg.backbone, cfg.imagenet_file))
        backend.load_timm(net.backbone, arrays)
    loss = L1BalanceCELoss(backend.with_precision(net, loss_scale), cfg)
    step = backend.TrainStep(loss, optimizer, loss_scale)
    sampler = partial(make_sample, cfg, splits["train"])

    for _ in run.epochs():
        for batch in run.load(sampler, len(splits["train"]), workers=cfg.num_workers):
            run.step_done(loss=step.take(learning_rate(cfg, run.fraction()), *batch))
        is_due = cfg.run_eval and run.is_due(cfg.eval_every)
        run.epoch_done(**evaluate(run, cfg, net, splits["val"]) if is_due else {})

    if run.group.rank == 0:
        run.load_best(backend.State(net))
        shown = [
            boxes.draw(pixels, detect(cfg, net, pixels))
            for pixels in map(data.Page.pixels, splits["val"][:4])
        ]
        images.save(
            images.grid([shown[:2], shown[2:] or shown[:1]], 640),
            run.output_dir / run.name / "predictions.jpg",
        )


def check(run: Run, cfg: DBNetConfig) -> None:
    scan = Scan(cfg)
    pages = load_data(run, cfg, scan)["train"]
    data.log_regions(pages)
    random, sheet = np.random.default_rng(cfg.seed), run.output_dir / f"{run.name}-check.jpg"
    shown = images.spread_with_rotated([page.image for page in pages], 8)
    images.save(boxes.sheet([make_sample(cfg, pages, index, random) for index in shown]), sheet)
    scan.conclude(sheet)


def predict(run: Run, cfg: DBNetConfig, net: nn.Cell) -> None:
    folder = run.output_dir / f"{run.name}-predictions"
    for name, path in run.watch(images.by_stem(Scan(cfg).images_to_predict(run.input)).items(), "predicting"):
        pixels, target = data.Page(path, []).pixels(), folder / name
        polygons = detect(cfg, net, pixels)
        files.write(target.with_name(f"res_{target.name}.txt"), labels.to_rows(polygons).encode())
        images.save(boxes.draw(pixels, polygons), folder / f"{name}_overlay.jpg")
    log.info(f"Wrote result files and overlays to {folder}.")


def load_data(run: Run, cfg: DBNetConfig, scan: Scan | None = None) -> dict[str, list[data.Page]]:
    folder = run.data_dir or sample.write(run.scratch / "sample")
    named = (cfg.img_dir, cfg.gt_dir), (cfg.test_img_dir, cfg.test_gt_dir)
    splits = data.load(folder, *named, cfg.val_share, cfg.label_orientation, scan or Scan(cfg, run.remember))
    if cfg.mode != "eval" and not splits.get("train"):
        raise UserError(f"there is no training split under {folder}: check --data_url.")
    return splits


def score_files(cfg: DBNetConfig) -> None:
    if cfg.mode != "eval" or not cfg.gt_dir:
        raise UserError("--detections scores result files: give it with --mode eval and --gt_dir.")
    found = inputs.local_folder(cfg.detections, "--detections")
    truths = inputs.local_folder(cfg.gt_dir, "--gt_dir")
    print_metrics(scores.summary(np.sum(list(scores.count_files(found, truths).values()), 0)))


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(DBNetConfig, argv, __doc__)
    if cfg.detections:
        with exit_on_error():
            score_files(cfg)
        return
    setup = partial(
        backend.setup, card=cfg.device_id, cards=cfg.device_num, fusion=cfg.all_reduce_fusion_config
    )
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
        run.resume(backend.State(net))
        if cfg.mode == "eval":
            splits = load_data(run, cfg)
            split = run.choose_split(splits, data.fingerprint(splits))
            run.report(evaluate(run, cfg, net, splits[split]))
        elif cfg.mode == "predict":
            predict(run, cfg, net)
        else:
            canvas = augment.fit(np.zeros((1, 2, 3), np.uint8), cfg.eval_size)[0].transpose(2, 0, 1)
            backend.export(net, canvas[None].astype(np.float32), run.output_dir / f"{run.name}.mindir")


if __name__ == "__main__":
    main()
