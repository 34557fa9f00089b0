"""A classifier for one folder a class, in PyTorch. Kill it anywhere: the same command continues exactly.

This is train_torch_seg.py, copied and edited. Copy it beside common/ and go on from here.

python train_torch_cls.py --data_url hymenoptera
python train_torch_cls.py --ckpt_load_name checkpoint --mode predict --input photos
"""

from __future__ import annotations

import common  # noqa: F401

# isort: split
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

from common import files
from common.args import parse
from common.errors import UserError
from common.frameworks import imagenet
from common.frameworks import torch as backend
from common.report import log
from common.run import Run
from common.settings import Settings, setting
from common.solver import Solver, cutmix
from common.tasks import images
from common.tasks.scan import Scan
from common.tasks.splits import log_shares, log_sizes, split_of, with_validation

Item = tuple[Path, int]


@dataclass
class Config(Settings):
    SAMPLE_PRESET = {"imagenet": False, "size": 32, "epoch_size": 3, "batch_size": 8}

    epoch_size: int = 4
    batch_size: int = 16
    lr: float = 0.0002
    head_boost: float = setting(30.0, "the new last layer learns this many times as fast", low=0)
    weight_decay: float = setting(0.01, "AdamW's decay", low=0)
    cutmix: float = setting(0.3, "share of batches with CutMix", low=0, high=1)
    size: int = setting(224, "side of the network's input", low=32, high=4096)
    classes: tuple[str, ...] = setting((), "default: the names of the folders", "model")
    val_share: float = setting(0.1, "share held out if the data has no val folder", low=0, high=1)
    imagenet: bool = setting(True, "start from ImageNet weights")
    imagenet_file: str = setting("", "those weights as a file or URL, instead of the model hub", "free")
    num_workers: int = setting(0, "loader processes", "free", low=0, high=256)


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
    """From RGB values of 0 to 255 to logits. Named as in timm, so that its weights load."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(imagenet.MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(imagenet.STD).view(3, 1, 1), persistent=False)
        self.conv1, self.bn1 = conv_bn(3, 64, 7, stride=2)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))
        self.fc = nn.Sequential(nn.Dropout(0.1), nn.Linear(512, classes))

    def forward(self, pixels: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1((pixels - self.mean) / self.std)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def make_sample(cfg: Config, items: list[Item], index: int, random: np.random.Generator) -> list[np.ndarray]:
    path, label = items[index]
    image = images.to_rgb(images.upright(path))
    side = min(image.size) * random.uniform(0.6, 1)
    left, top = (random.uniform(0, length - side) for length in image.size)
    pixels = np.asarray(image.resize((cfg.size, cfg.size), box=(left, top, left + side, top + side)))
    return [pixels[:, ::-1] if random.random() < 0.5 else pixels, np.array(label)]


def learning_rate(cfg: Config, fraction: float) -> float:
    """A short rise, then half a cosine down to zero."""
    return cfg.lr * min(1, 0.1 + 10 * fraction) * (1 + math.cos(math.pi * fraction)) / 2


@torch.no_grad()
def classify(cfg: Config, net: ResNet18, path: Path) -> Tensor:
    """Each class's probability."""
    pixels = np.array(ImageOps.fit(images.to_rgb(images.upright(path)), (cfg.size, cfg.size)))
    return net.eval()(torch.from_numpy(pixels[None]).permute(0, 3, 1, 2).to(net.mean.device))[0].softmax(0)


def evaluate(run: Run, cfg: Config, net: ResNet18, items: list[Item]) -> dict[str, float]:
    """The ranks share the images out."""
    backend.share_buffers(net)
    own = items[run.group.rank :: run.group.size]
    hits = sum(int(classify(cfg, net, path).argmax()) == label for path, label in run.watch(own))
    return {"accuracy": run.group.gather([hits]).sum() / len(items)}


def train(run: Run, cfg: Config, net: ResNet18, splits: dict[str, list[Item]]) -> None:
    body = [parameter for name, parameter in net.named_parameters() if not name.startswith("fc.")]
    groups = [{"params": body}, {"params": net.fc.parameters(), "boost": cfg.head_boost}]
    optimizer = torch.optim.AdamW(groups, cfg.lr, weight_decay=cfg.weight_decay)
    solver = Solver(backend.parallel(net), net.mean.device, amp=net.mean.device.type != "cpu")
    if not run.resume(backend.State(net, optimizer, solver)) and cfg.imagenet:
        backend.load_timm(net, run.group.together(lambda: imagenet.resnet("resnet18", cfg.imagenet_file)))
    sampler = partial(make_sample, cfg, splits["train"])

    for _ in run.epochs():
        solver.model.train()
        for batch in run.load(sampler, len(splits["train"]), workers=cfg.num_workers):
            random, (pixels, labels) = run.random("step"), map(torch.from_numpy, batch)
            pixels, others, share = pixels.permute(0, 3, 1, 2), labels, 1.0
            if random.random() < cfg.cutmix:
                pixels, labels, others, share = cutmix(pixels, labels, random)
            backend.set_rate(optimizer, learning_rate(cfg, run.fraction()))
            loss = solver.cal_loss_cutmix(solver.forward(pixels), labels, others, share, F.cross_entropy)
            solver.backward(optimizer, loss)
            run.step_done(loss=loss)
        run.epoch_done(**evaluate(run, cfg, net, splits["val"]))


def check(run: Run, cfg: Config, items: list[Item], scan: Scan) -> None:
    log_shares(cfg.classes, np.bincount([label for _, label in items]).tolist(), "images")
    random, sheet = np.random.default_rng(cfg.seed), run.output_dir / f"{run.name}-check.jpg"
    pictures = []
    for index in images.spread(len(items), 16):
        pixels, label = make_sample(cfg, items, index, random)
        picture = Image.fromarray(pixels).resize((200, 200))
        pictures.append(images.with_legend(picture, [((255, 255, 255), f"{label} {cfg.classes[label]}")]))
    images.save(
        images.grid([pictures[start : start + 4] for start in range(0, len(pictures), 4)], 200), sheet
    )
    scan.conclude(sheet)


def predict(run: Run, cfg: Config, net: ResNet18) -> None:
    answers = {}
    for name, path in run.watch(Scan(cfg).images_to_predict(run.input).items(), "predicting"):
        confidence, label = classify(cfg, net, path).max(0)
        answers[name] = {"class": cfg.classes[int(label)], "confidence": float(confidence)}
        log.info(f"{name}: {cfg.classes[int(label)]} ({float(confidence):.1%})")
    files.write(run.output_dir / f"{run.name}-predictions.json", json.dumps(answers, indent=2).encode())


def write_sample(folder: Path) -> Path:
    random = np.random.default_rng(0)
    for number in range(120):
        pixels = random.integers(0, 160, (32, 32, 3), np.uint8)
        pixels[..., number % 3] += 60
        images.save(Image.fromarray(pixels), folder / ("red", "green", "blue")[number % 3] / f"{number}.png")
    return folder


def load_data(run: Run, cfg: Config, scan: Scan) -> dict[str, list[Item]]:
    """CLASS/*.jpg, perhaps inside train, val and test folders."""
    folder = run.data_dir or write_sample(run.scratch / "sample")
    paths = scan.readable_images(list(images.find(folder).values()))
    # What was inferred is stored with the run, so predicting and exporting need no data.
    cfg.classes = cfg.classes or tuple(sorted({path.parent.name for path in paths if path.parent != folder}))
    splits: dict[str, list[Item]] = {}
    for path in paths:
        if path.parent.name not in cfg.classes or path.parent == folder:
            scan.problem(f"{path} is in no class's folder: move it, or check --classes.")
            continue
        split = split_of(path.parent.parent, folder) or "train"
        splits.setdefault(split, []).append((path, cfg.classes.index(path.parent.name)))
    scan.report()
    if cfg.mode != "eval" and (len(cfg.classes) < 2 or "train" not in splits):
        raise UserError(f"{folder} needs a folder of training images for each of two classes or more.")
    splits = with_validation(splits, cfg.val_share, lambda item: item[0].name, cfg.mode)
    log_sizes(splits)
    return splits


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(Config, argv, __doc__)
    with Run(cfg, backend.setup) as run:
        scan = Scan(cfg, run.remember)
        splits = load_data(run, cfg, scan) if cfg.mode in ("train", "eval", "check") else {}
        if cfg.mode == "check":
            check(run, cfg, splits["train"], scan)
            return
        torch.manual_seed(cfg.seed)
        net = ResNet18(len(cfg.classes)).to(backend.device(cfg))
        net = net if net.mean.device.type == "npu" else net.to(memory_format=torch.channels_last)
        if cfg.mode == "train":
            train(run, cfg, net, splits)
            return
        run.resume(backend.State(net))
        if cfg.mode == "eval":
            run.report(evaluate(run, cfg, net, splits[run.choose_split(splits)]))
        elif cfg.mode == "predict":
            predict(run, cfg, net)
        else:
            path = run.output_dir / f"{run.name}.onnx"
            files.write(path, backend.to_onnx(net.cpu(), torch.zeros(1, 3, 64, 64), "pixels", "logits"))
            log.info(f"Wrote {path}.")


if __name__ == "__main__":
    main()
