"""Semantic segmentation with a U-Net, in PyTorch.

Kill it at any moment and run the same command again: it ends with exactly the same model.

    python train_torch_seg.py --data_url camvid --mode check
    python train_torch_seg.py --data_url camvid --config_path examples/camvid-cpu.yaml
    python train_torch_seg.py --ckpt_load_name checkpoint --mode eval --split test
    python train_torch_seg.py --ckpt_load_name checkpoint --mode predict --input photos

For a new model, edit the Network and Loss sections. For new data, edit the Data section.
The settings are in SegmentationConfig, in config.py. The manual's page is docs/segmentation.md.
"""

from __future__ import annotations

# This import comes first: it sets environment variables that keep the framework's own log quiet.
import common  # noqa: F401

# isort: split
import copy
import importlib.util
import io
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from common import files
from common.args import parse
from common.errors import UserError
from common.frameworks import imagenet
from common.frameworks import torch as backend
from common.report import describe, log
from common.run import Run
from common.solver import Solver, cutmix
from common.tasks import images, splits
from common.tasks.scan import Scan
from config import SegmentationConfig
from tasks.segmentation import augment, masks, package, preview, sample, scores
from tasks.segmentation.data import Data, Options, load
from tasks.segmentation.timm_encoder import TimmEncoder

# ---- Data ----


def load_data(run: Run, cfg: SegmentationConfig, scan: Scan) -> Data:
    """Find the pairs of images and masks, and check them."""
    folder = run.data_dir or sample.write(run.scratch / "sample")
    options = Options.of(cfg)
    data = load(folder, cfg.num_classes, cfg.ignore_index, cfg.color_table, cfg.val_share, options, scan)

    # What was inferred from the data is stored with the run, so predicting and exporting need no data.
    cfg.num_classes = len(data.class_names)
    cfg.ignore_index = data.ignore_index
    cfg.pixel_range = data.pixel_range
    if len(cfg.class_names) != cfg.num_classes:
        cfg.class_names = tuple(data.class_names)
    return data


def make_sample(
    cfg: SegmentationConfig, data: Data, index: int, random: np.random.Generator
) -> list[np.ndarray]:
    """One augmented crop and its mask. Draw random numbers only from `random`, so that a resume repeats them."""
    image, mask = data.read(data.splits["train"][index])
    scale = cfg.scale * cfg.scale_jitter ** random.uniform(-1, 1)
    spot = None
    if random.random() < cfg.class_crops:  # so that rare classes are seen more often
        spot = augment.spot_of_any_class(mask, random)
    image, mask = augment.scaled_crop(image, mask, random, scale, cfg.crop_size, spot)
    pixels = np.asarray(augment.recolor(image, random, cfg.color_jitter))
    if cfg.flip and random.random() < 0.5:
        pixels, mask = pixels[:, ::-1], mask[:, ::-1]
    return [pixels, mask]  # (crop, crop, 3) and (crop, crop)


def check(run: Run, cfg: SegmentationConfig, data: Data, scan: Scan) -> None:
    """For --mode check: print the classes, and draw some samples as the network will get them."""
    splits.log_shares(cfg.class_names, data.pixels.tolist(), "pixels")
    random = np.random.default_rng(cfg.seed)
    samples = [make_sample(cfg, data, index, random) for index in data.indices_to_show(12)]
    path = run.output_dir / f"{run.name}-check.jpg"
    images.save(preview.sheet(samples, cfg.class_names), path)
    scan.conclude(path)


# ---- Network ----


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=False)


def conv_bn(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return conv, nn.BatchNorm2d(outputs)


class Block(nn.Module):
    """ResNet's basic block: two convolutions and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = conv_bn(outputs, outputs, 3)
        self.downsample = nn.Sequential(*conv_bn(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)), inplace=True)
        y = self.bn2(self.conv2(y))
        y += self.downsample(x)
        return F.relu(y, inplace=True)


class ResNet18(nn.Module):
    """The built-in encoder. Its layers are named as in timm, so that ImageNet weights load."""

    channels = [64, 64, 128, 256, 512]  # of the feature maps, at strides 2, 4, 8, 16 and 32
    mean, std = imagenet.MEAN, imagenet.STD

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(3, 64, 7, stride=2)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))

    def forward(self, x: Tensor) -> list[Tensor]:
        x = F.relu(self.bn1(self.conv1(x)), inplace=True)
        features = [x]
        x = F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = layer(x)
            features.append(x)
        return features


class UNet(nn.Module):
    """Takes RGB values from 0 to 255, at any size. Returns a logit for each class and pixel."""

    def __init__(self, cfg: SegmentationConfig) -> None:
        super().__init__()
        self.scale = cfg.scale
        self.flip_eval = cfg.flip_eval
        self.encoder = ResNet18() if cfg.encoder == "resnet18" else TimmEncoder(cfg.encoder)
        self.register_buffer("mean", torch.tensor(self.encoder.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(self.encoder.std).view(3, 1, 1), persistent=False)

        # Each stage of the decoder joins the next finer feature map of the encoder.
        *skip_channels, channels = self.encoder.channels
        self.decoder = nn.ModuleList()
        for skip, outputs in zip(reversed(skip_channels), cfg.decoder_channels):
            self.decoder.append(nn.Sequential(*conv_bn(channels + skip, outputs, 3), nn.ReLU(inplace=True)))
            channels = outputs
        self.head = nn.Conv2d(channels, cfg.num_classes, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels - self.mean) / self.std  # (batch, 3, height, width)
        if self.scale != 1 and not self.training:  # training crops are already scaled
            x = F.interpolate(x, scale_factor=self.scale, mode="bilinear", align_corners=False)
        logits = self.coarse_logits(x)
        if self.flip_eval and not self.training:
            logits = (logits + self.coarse_logits(x.flip(3)).flip(3)) / 2
        return resize(logits, pixels.shape[2:])  # (batch, classes, height, width)

    def coarse_logits(self, x: Tensor) -> Tensor:
        *skips, x = self.encoder(x)
        for stage, skip in zip(self.decoder, reversed(skips)):
            x = resize(x, skip.shape[2:])
            x = stage(torch.cat([x, skip], dim=1))
        return self.head(x).float().contiguous()


def load_pretrained_encoder(cfg: SegmentationConfig, net: UNet) -> None:
    if isinstance(net.encoder, TimmEncoder):
        net.encoder.load_pretrained(cfg.imagenet_file)
    else:
        backend.load_timm(net.encoder, imagenet.resnet("resnet18", cfg.imagenet_file, cfg.imagenet_tag))


# ---- Loss ----


def criterion(logits: Tensor, targets: Tensor, weights: Tensor, dice: float) -> Tensor:
    """Cross-entropy with a weight for each class, plus `dice` times the Dice loss."""
    log_probs = logits.log_softmax(dim=1)  # (batch, classes, height, width)
    is_labelled = targets != masks.IGNORE  # (batch, height, width)
    classes = targets.long() * is_labelled
    target_log_probs = log_probs.gather(1, classes[:, None])[:, 0]
    pixel_weights = weights[classes] * is_labelled
    total_weight = pixel_weights.sum().clamp(min=1e-6)  # a crop may have no labelled pixel
    loss = -(target_log_probs * pixel_weights).sum() / total_weight
    if not dice:
        return loss

    def sum_by_class(values: Tensor) -> Tensor:
        return torch.zeros_like(weights).index_add(0, classes.flatten(), values.flatten())

    intersections = sum_by_class(target_log_probs.exp() * is_labelled)  # (classes,)
    target_areas = sum_by_class(is_labelled.float())
    predicted_areas = (log_probs.exp() * is_labelled[:, None]).sum((0, 2, 3))
    dice_losses = 1 - (2 * intersections + 1) / (predicted_areas + target_areas + 1)
    return loss + dice * dice_losses.mean()


def class_weights(cfg: SegmentationConfig, data: Data) -> Tensor:
    """A rare class weighs more."""
    shares = torch.tensor(data.pixels / max(data.pixels.sum(), 1))
    return (shares.clamp(min=1e-3) ** -cfg.class_balance).float()


# ---- Training ----


def learning_rate(cfg: SegmentationConfig, fraction: float) -> float:
    """A short warm-up, then cosine decay to zero. `fraction` is the share of the training that is done."""
    warmup = min(1, 0.1 + fraction / cfg.warmup) if cfg.warmup else 1
    return cfg.lr * warmup * (1 + math.cos(math.pi * fraction)) / 2


def device_of(net: nn.Module) -> torch.device:
    return next(net.parameters()).device


def make_optimizer(cfg: SegmentationConfig, net: UNet) -> torch.optim.Optimizer:
    """AdamW, with no weight decay for biases and normalisation layers."""
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in net.named_parameters():
        has_own_lr = name.startswith("encoder.") and cfg.encoder_lr_factor != 1
        has_decay = parameter.dim() > 1
        groups.setdefault((has_own_lr, has_decay), []).append(parameter)
    options = []
    for has_own_lr, has_decay in sorted(groups, reverse=True):
        boost = cfg.encoder_lr_factor if has_own_lr else 1.0  # set_learning_rate multiplies by this
        weight_decay = cfg.weight_decay if has_decay else 0.0
        options.append(
            {"params": groups[has_own_lr, has_decay], "boost": boost, "weight_decay": weight_decay}
        )
    return torch.optim.AdamW(options, cfg.lr, fused=backend.can_fuse(device_of(net)))


def train(run: Run, cfg: SegmentationConfig, net: UNet, data: Data) -> None:
    device = device_of(net)
    optimizer = make_optimizer(cfg, net)
    use_amp = cfg.mix_precision
    if not backend.is_accelerator(device):
        use_amp = cfg.cpu_bfloat16 and backend.has_fast_bfloat16()
    solver = Solver(
        backend.parallel(net), device, amp=use_amp, accumulate=cfg.accumulate, clip_norm=cfg.clip_norm
    )
    loss_fn = partial(criterion, weights=class_weights(cfg, data).to(device), dice=cfg.dice)
    # With --ema_decay, an averaged copy of the network is evaluated and published.
    published = copy.deepcopy(net) if cfg.ema_decay else net

    # State lists everything that training changes. `resume` restores it, if there is a checkpoint.
    state = backend.State(net, optimizer, solver, published=published)
    has_loaded = run.resume(state, data=run.data_fingerprint + data.reading)
    if cfg.imagenet and not has_loaded:
        run.group.together(lambda: load_pretrained_encoder(cfg, net))

    sample_fn = partial(make_sample, cfg, data)
    samples_per_step = cfg.batch_size * cfg.accumulate
    for _ in run.epochs():
        solver.model.train()
        for pixels, targets in run.load(
            sample_fn, len(data.splits["train"]), samples_per_step, cfg.num_workers
        ):
            backend.set_learning_rate(optimizer, learning_rate(cfg, run.fraction()))
            random = run.random("step")
            total_loss = 0.0
            pixel_batches = torch.from_numpy(pixels).permute(0, 3, 1, 2).chunk(cfg.accumulate)
            target_batches = torch.from_numpy(targets).chunk(cfg.accumulate)
            for x, y in zip(pixel_batches, target_batches):  # (batch, 3, crop, crop) and (batch, crop, crop)
                if random.random() < cfg.cutmix:
                    x, y, _, _ = cutmix(x, y, random)
                logits = solver.forward(x)
                loss = solver.cal_loss(logits, y, loss_fn)
                solver.backward(optimizer, loss)  # the optimizer steps after the last of these batches
                total_loss += loss.detach()  # it stays on the device, so that no step waits for it
            if cfg.ema_decay:
                backend.update_average(published, net, cfg.ema_decay, run.record.step)
            run.step_done(loss=total_loss / cfg.accumulate)  # this may save a checkpoint

        metrics = validate(run, cfg, published, data) if run.is_due(cfg.eval_every) else {}
        run.epoch_done(**metrics)  # this saves a checkpoint

    if run.group.rank == 0:
        run.load_best(backend.State(published))
        draw_predictions(run, cfg, published, data)
        if cfg.deliver_package:  # once more, in case a kill kept the best one from being uploaded
            write_package(run.output_dir / run.name / "model", cfg, published, run.best)


# ---- Evaluation ----


@torch.no_grad()
def segment(net: UNet, image: Image.Image) -> np.ndarray:
    """The class of each pixel, as (height, width)."""
    net.eval()
    pixels = torch.from_numpy(np.array(image)[None])  # (1, height, width, 3)
    pixels = pixels.permute(0, 3, 1, 2).to(device_of(net))
    logits = net(pixels)[0]  # (classes, height, width)
    return logits.max(dim=0).indices.cpu().numpy()  # on a CPU, this is faster than argmax


def evaluate(run: Run, net: UNet, data: Data, split: str) -> np.ndarray:
    """The confusion matrix, at the masks' full size. Each rank scores its share of the images."""
    backend.share_buffers(net)
    num_classes = len(data.class_names)
    matrix = np.zeros((num_classes, num_classes))
    own_pairs = data.splits[split][run.group.rank :: run.group.size]
    for pair in run.watch(own_pairs):
        image, mask = data.read(pair)
        matrix += scores.confusion(mask, segment(net, image), num_classes)
    return run.group.gather(matrix).sum(axis=0)


def validate(run: Run, cfg: SegmentationConfig, net: UNet, data: Data) -> dict[str, float]:
    """The metrics of an epoch. The first one, mIoU, chooses the best epoch."""
    matrix = evaluate(run, net, data, "val")
    metrics = scores.summary(matrix)
    log.info(describe(scores.per_class(matrix, cfg.class_names)))
    is_best = metrics["miou"] > run.best.get("miou", -1)
    if cfg.deliver_package and is_best and run.group.rank == 0:
        write_package(run.output_dir / run.name / "model", cfg, net, metrics)
    return metrics


def draw_predictions(run: Run, cfg: SegmentationConfig, net: UNet, data: Data) -> None:
    """Four validation images, each beside its mask and the prediction."""
    pairs = data.splits["val"]
    rows = []
    for pair in pairs[:: math.ceil(len(pairs) / 4)]:
        image, mask = data.read(pair)
        rows.append((image, mask, segment(net, image)))
    images.save(preview.comparison(rows, cfg.class_names), run.output_dir / run.name / "predictions.jpg")


# ---- Prediction ----


def predict(run: Run, cfg: SegmentationConfig, net: UNet, scan: Scan) -> None:
    folder = run.output_dir / f"{run.name}-predictions"
    paths = images.by_stem(scan.images_to_predict(run.input))
    for name, path in run.watch(paths.items(), "predicting"):
        image = images.read(path, cfg.pixel_range)
        classes = segment(net, image)
        overlay = preview.with_legend(masks.overlay(image, classes), [classes], cfg.class_names)
        images.save(masks.to_image(classes), folder / f"{name}_mask.png")
        images.save(overlay, folder / f"{name}_overlay.jpg")
    log.info(f"Wrote masks and overlays to {folder}.")


# ---- Export ----


def write_package(folder: Path, cfg: SegmentationConfig, net: UNet, metrics: dict[str, float]) -> None:
    """A ModelArts model package."""
    net = copy.deepcopy(net).cpu().eval()
    example = torch.zeros(1, 3, 64, 64)
    torchscript = backend.to_torchscript(net, example)
    onnx = backend.to_onnx(net, example, "pixels", "logits") if importlib.util.find_spec("onnx") else b""
    weights = io.BytesIO()
    torch.save(net.state_dict(), weights)
    class_names = cfg.class_names or [str(number) for number in range(cfg.num_classes)]
    package.write(folder, torchscript, class_names, metrics, onnx, weights.getvalue(), cfg.pixel_range)


def export(run: Run, cfg: SegmentationConfig, net: UNet) -> None:
    path = run.output_dir / f"{run.name}.onnx"
    model = nn.Sequential(backend.ToEightBits(*cfg.pixel_range), net) if cfg.pixel_range else net
    example = torch.zeros(1, 3, 64, 64)
    files.write(path, backend.to_onnx(model.cpu(), example, "pixels", "logits"))

    folder = run.output_dir / f"{run.name}-package" / "model"
    metrics = run.best if cfg.weights == "best" else run.record.result()["metrics"]
    write_package(folder, cfg, net, metrics)
    log.info(f"Wrote {path} and the model package {folder}.")


# ---- Main ----


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(SegmentationConfig, argv, __doc__)
    # Run finds the newest checkpoint, fills in the settings that are inherited, and uploads the results.
    with Run(cfg, backend.setup) as run:
        scan = Scan(cfg, run.remember)
        data = load_data(run, cfg, scan) if cfg.mode in ("train", "eval", "check") else None
        if data and cfg.mode == "check":
            check(run, cfg, data, scan)
            return
        if not cfg.num_classes:
            raise UserError(f"the weights file {run.name!r} carries no settings: give --num_classes.")

        torch.manual_seed(cfg.seed)
        net = backend.to_device(UNet(cfg), cfg)
        if data and cfg.mode == "train":
            train(run, cfg, net, data)
            return

        run.resume(backend.State(net))  # loads the best weights
        if data:
            split = run.choose_split(data.splits, run.data_fingerprint + data.reading)
            matrix = evaluate(run, net, data, split)
            run.report({**scores.summary(matrix), **scores.per_class(matrix, cfg.class_names)})
        elif cfg.mode == "predict":
            predict(run, cfg, net, scan)
        else:
            export(run, cfg, net)


if __name__ == "__main__":
    main()
