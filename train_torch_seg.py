"""Semantic segmentation with a U-Net, in PyTorch. Kill it anywhere: the same command continues exactly.

python train_torch_seg.py --data_url camvid --mode check
python train_torch_seg.py --data_url camvid --config_path examples/camvid-cpu.yaml
python train_torch_seg.py --ckpt_load_name checkpoint --mode eval --split test
python train_torch_seg.py --ckpt_load_name checkpoint --mode predict --input photos
"""

from __future__ import annotations

import common  # noqa: F401

# isort: split
import copy
import importlib.util
import io
import math
import warnings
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
from common.tasks.segmentation import augment, masks, package, preview, sample, scores
from common.tasks.segmentation.data import Data, Options, load
from config import SegmentationConfig


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=False)


def conv_bn(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = conv_bn(outputs, outputs, 3)
        self.downsample = nn.Sequential(*conv_bn(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """Named as in timm, so that its weights load. Returns features at strides 2 to 32."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(3, 64, 7, stride=2)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [self.bn1(self.conv1(x)).relu_()]
        x = F.max_pool2d(features[0], 3, 2, 1)
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = layer(x)
            features.append(x)
        return features


class UNet(nn.Module):
    """From RGB values of 0 to 255, at any size, to logits of that size."""

    def __init__(self, cfg: SegmentationConfig) -> None:
        super().__init__()
        self.scale = cfg.scale
        self.register_buffer("mean", torch.tensor(imagenet.MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(imagenet.STD).view(3, 1, 1), persistent=False)
        self.encoder, self.decoder, channels = ResNet18(), nn.ModuleList(), 512
        for skip, outputs in zip((256, 128, 64, 64), cfg.decoder_channels):
            self.decoder.append(nn.Sequential(*conv_bn(channels + skip, outputs, 3), nn.ReLU(inplace=True)))
            channels = outputs
        self.head = nn.Conv2d(channels, cfg.num_classes, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels - self.mean) / self.std
        if self.scale != 1 and not self.training:  # training crops arrive scaled
            x = F.interpolate(x, scale_factor=self.scale, mode="bilinear", align_corners=False)
        *skips, x = self.encoder(x)
        for stage, skip in zip(self.decoder, reversed(skips)):
            x = stage(torch.cat([resize(x, skip.shape[2:]), skip], 1))
        return resize(self.head(x).contiguous(), pixels.shape[2:])


def criterion(logits: Tensor, targets: Tensor, weights: Tensor, dice: float) -> Tensor:
    log_chances, labelled = logits.log_softmax(1), targets != masks.IGNORE
    classes = targets.long() * labelled
    log_truth, pixel_weights = log_chances.gather(1, classes[:, None])[:, 0], weights[classes] * labelled
    total_weight = pixel_weights.sum().clamp(min=1e-6)  # a crop may be all unlabelled
    loss = -(log_truth * pixel_weights).sum() / total_weight
    if dice:
        per_class = partial(torch.zeros_like(weights).index_add, 0, classes.flatten())
        hits, sizes = per_class((log_truth.exp() * labelled).flatten()), per_class(labelled.flatten().float())
        guesses = (log_chances.exp() * labelled[:, None]).sum((0, 2, 3))
        loss = loss + dice * (1 - (2 * hits + 1) / (guesses + sizes + 1)).mean()
    return loss


def make_sample(
    cfg: SegmentationConfig, data: Data, index: int, random: np.random.Generator
) -> list[np.ndarray]:
    image, mask = data.read(data.splits["train"][index])
    scale = cfg.scale * cfg.scale_jitter ** random.uniform(-1, 1)
    spot = augment.spot_of_any_class(mask, random) if random.random() < cfg.class_crops else None
    image, mask = augment.scaled_crop(image, mask, random, scale, cfg.crop_size, spot)
    pixels = np.asarray(augment.recolor(image, random, cfg.color_jitter))
    return [pixels[:, ::-1], mask[:, ::-1]] if cfg.flip and random.random() < 0.5 else [pixels, mask]


def learning_rate(cfg: SegmentationConfig, fraction: float) -> float:
    """A short rise, then half a cosine down to zero."""
    rise = min(1, 0.1 + fraction / cfg.warmup) if cfg.warmup else 1
    return cfg.lr * rise * (1 + math.cos(math.pi * fraction)) / 2


@torch.no_grad()
def segment(net: UNet, image: Image.Image) -> np.ndarray:
    pixels = torch.from_numpy(np.array(image)[None]).permute(0, 3, 1, 2).to(net.mean.device)
    return net.eval()(pixels)[0].max(0).indices.cpu().numpy()


def evaluate(run: Run, net: UNet, data: Data, split: str) -> np.ndarray:
    """The confusion matrix at the masks' full size. The ranks share the images out."""
    backend.share_buffers(net)
    matrix = np.zeros((len(data.class_names),) * 2)
    for pair in run.watch(data.splits[split][run.group.rank :: run.group.size]):
        image, truth = data.read(pair)
        matrix += scores.confusion(truth, segment(net, image), len(matrix))
    return run.group.gather(matrix).sum(0)


def train(run: Run, cfg: SegmentationConfig, net: UNet, data: Data) -> None:
    device = net.mean.device
    decayed = [p for p in net.parameters() if p.dim() > 1]
    plain = [p for p in net.parameters() if p.dim() == 1]
    groups = [{"params": decayed, "weight_decay": cfg.weight_decay}, {"params": plain, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, cfg.lr, fused=backend.can_fuse(device))
    is_mixed = cfg.mix_precision and backend.is_accelerator(device)
    solver = Solver(
        backend.parallel(net), device, amp=is_mixed, accumulate=cfg.accumulate, clip_norm=cfg.clip_norm
    )
    state = backend.State(net, optimizer, solver)
    if not run.resume(state, run.data_fingerprint + data.reading) and cfg.imagenet:
        arrays = run.group.together(lambda: imagenet.resnet("resnet18", cfg.imagenet_file))
        backend.load_timm(net.encoder, arrays)
    weights = torch.tensor(data.pixels / max(data.pixels.sum(), 1)).clamp(min=1e-3) ** -cfg.class_balance
    loss_of = partial(criterion, weights=weights.float().to(device), dice=cfg.dice)
    sampler, size = partial(make_sample, cfg, data), cfg.batch_size * cfg.accumulate

    for _ in run.epochs():
        solver.model.train()
        for batch in run.load(sampler, len(data.splits["train"]), size, cfg.num_workers):
            random, total = run.random("step"), 0.0
            backend.set_rate(optimizer, learning_rate(cfg, run.fraction()))
            for pixels, targets in zip(*(torch.from_numpy(array).chunk(cfg.accumulate) for array in batch)):
                pixels = pixels.permute(0, 3, 1, 2)
                if random.random() < cfg.cutmix:
                    pixels, targets, _, _ = cutmix(pixels, targets, random)
                loss = solver.cal_loss(solver.forward(pixels), targets, loss_of)
                solver.backward(optimizer, loss)
                total += loss.detach()  # still on the device: reading it here would make each step wait
            run.step_done(loss=total / cfg.accumulate)

        metrics = {}
        if run.is_due(cfg.eval_every):
            matrix = evaluate(run, net, data, "val")
            metrics = scores.summary(matrix)
            log.info(describe(scores.per_class(matrix, cfg.class_names)))
            if cfg.deliver_package and run.group.rank == 0 and metrics["miou"] > run.best.get("miou", -1):
                write_package(run.output_dir / run.name / "model", cfg, net, metrics)
        run.epoch_done(**metrics)

    if run.group.rank == 0:
        run.load_best(backend.State(net))
        pairs = data.splits["val"][:: math.ceil(len(data.splits["val"]) / 4)]
        rows = [(image, truth, segment(net, image)) for image, truth in map(data.read, pairs)]
        images.save(preview.comparison(rows, cfg.class_names), run.output_dir / run.name / "predictions.jpg")
        if cfg.deliver_package:  # again, in case a kill kept the best one from its upload
            write_package(run.output_dir / run.name / "model", cfg, net, run.best)


def check(run: Run, cfg: SegmentationConfig, data: Data, scan: Scan) -> None:
    splits.log_shares(cfg.class_names, data.pixels.tolist(), "pixels")
    random, sheet = np.random.default_rng(cfg.seed), run.output_dir / f"{run.name}-check.jpg"
    samples = [make_sample(cfg, data, index, random) for index in data.indices_to_show(12)]
    images.save(preview.sheet(samples, cfg.class_names), sheet)
    scan.conclude(sheet)


def predict(run: Run, cfg: SegmentationConfig, net: UNet, scan: Scan) -> None:
    folder = run.output_dir / f"{run.name}-predictions"
    for name, path in run.watch(images.by_stem(scan.images_to_predict(run.input)).items(), "predicting"):
        image = images.read(path, cfg.pixel_range)
        classes = segment(net, image)
        overlay = preview.with_legend(masks.overlay(image, classes), [classes], cfg.class_names)
        images.save(masks.to_image(classes), folder / f"{name}_mask.png")
        images.save(overlay, folder / f"{name}_overlay.jpg")
    log.info(f"Wrote masks and overlays to {folder}.")


def write_package(folder: Path, cfg: SegmentationConfig, net: UNet, metrics: dict[str, float]) -> None:
    on_cpu, example, traced = copy.deepcopy(net).cpu().eval(), torch.zeros(1, 3, 64, 64), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.trace(on_cpu, example, check_trace=False), traced)
    onnx = backend.to_onnx(on_cpu, example, "pixels", "logits") if importlib.util.find_spec("onnx") else b""
    class_names = cfg.class_names or [str(number) for number in range(cfg.num_classes)]
    weights = io.BytesIO()
    torch.save(on_cpu.state_dict(), weights)
    package.write(folder, traced.getvalue(), class_names, metrics, onnx, weights.getvalue(), cfg.pixel_range)


def export(run: Run, cfg: SegmentationConfig, net: UNet) -> None:
    path, folder = run.output_dir / f"{run.name}.onnx", run.output_dir / f"{run.name}-package" / "model"
    model = nn.Sequential(backend.ToEightBits(*cfg.pixel_range), net) if cfg.pixel_range else net
    files.write(path, backend.to_onnx(model.cpu(), torch.zeros(1, 3, 64, 64), "pixels", "logits"))
    write_package(folder, cfg, net, run.best if cfg.weights == "best" else run.record.result()["metrics"])
    log.info(f"Wrote {path} and the model package {folder}.")


def load_data(run: Run, cfg: SegmentationConfig, scan: Scan) -> Data:
    folder = run.data_dir or sample.write(run.scratch / "sample")
    options = Options.of(cfg)
    data = load(folder, cfg.num_classes, cfg.ignore_index, cfg.color_table, cfg.val_share, options, scan)
    # What was inferred is stored with the run, so predicting and exporting need no data.
    cfg.num_classes, cfg.ignore_index = len(data.class_names), data.ignore_index
    cfg.pixel_range = data.pixel_range
    if len(cfg.class_names) != cfg.num_classes:
        cfg.class_names = tuple(data.class_names)
    return data


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(SegmentationConfig, argv, __doc__)
    with Run(cfg, backend.setup) as run:
        scan = Scan(cfg, run.remember)
        data = load_data(run, cfg, scan) if cfg.mode in ("train", "eval", "check") else None
        if data and cfg.mode == "check":
            check(run, cfg, data, scan)
            return
        if not cfg.num_classes:
            raise UserError(f"{cfg.ckpt_load_name!r} is a weights file with no settings: give --num_classes.")
        torch.manual_seed(cfg.seed)
        net = UNet(cfg).to(backend.device(cfg))
        net = net if net.mean.device.type == "npu" else net.to(memory_format=torch.channels_last)
        if data and cfg.mode == "train":
            train(run, cfg, net, data)
            return
        run.resume(backend.State(net))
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
