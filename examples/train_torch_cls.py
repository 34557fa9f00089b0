"""An image classifier in PyTorch, for data that has one folder for each class.

Kill it at any moment and run the same command again: it ends with exactly the same model.
This is train_torch_seg.py, copied and edited. Copy it beside common/, and go on from here.

    python train_torch_cls.py --data_url hymenoptera
    python train_torch_cls.py --ckpt_load_name checkpoint --mode predict --input photos

For a new model, edit the Network and Loss sections. For new data, edit the Data section.
"""

from __future__ import annotations

# This import comes first: it sets environment variables that keep the framework's own log quiet.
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

Item = tuple[Path, int]  # an image, and the number of its class

# ---- Settings ----


@dataclass
class Config(Settings):
    """Every field is also a flag. config.py explains the kinds "model" and "free"."""

    # These replace the defaults when the data is the built-in sample.
    SAMPLE_PRESET = {"imagenet": False, "size": 32, "epoch_size": 3, "batch_size": 8}

    epoch_size: int = 4
    batch_size: int = 16
    lr: float = 0.0002
    head_boost: float = setting(30.0, "The last layer's learning rate is --lr times this.", low=0)
    weight_decay: float = setting(0.01, "AdamW's weight decay.", low=0)
    cutmix: float = setting(0.3, "The share of batches that get CutMix.", low=0, high=1)
    mix_precision: bool = setting(True, "Use mixed precision on a GPU or NPU.", earlier=True)
    size: int = setting(224, "The side of the network's input.", low=32, high=4096)
    classes: tuple[str, ...] = setting(
        (), "The names of the classes. Default: those of the folders.", "model"
    )
    val_share: float = setting(0.1, "The share that is held out, if there is no val folder.", low=0, high=1)
    imagenet: bool = setting(True, "Start from ImageNet weights.")
    imagenet_file: str = setting("", "A file or URL with those weights, instead of the model hub.", "free")
    num_workers: int = setting(0, "The number of processes that load data.", "free", low=0, high=256)


# ---- Data ----


def write_sample(folder: Path) -> Path:
    """Noisy red, green and blue squares, for a first try with no --data_url."""
    random = np.random.default_rng(0)
    for number in range(120):
        channel = number % 3
        pixels = random.integers(0, 160, (32, 32, 3), np.uint8)
        pixels[..., channel] += 60
        images.save(Image.fromarray(pixels), folder / ("red", "green", "blue")[channel] / f"{number}.png")
    return folder


def load_data(run: Run, cfg: Config, scan: Scan) -> dict[str, list[Item]]:
    """Read CLASS/*.jpg, perhaps inside train, val and test folders."""
    folder = run.data_dir or write_sample(run.scratch / "sample")
    paths = scan.readable_images(list(scan.images_at(folder).values()))
    # What was inferred from the data is stored with the run, so predicting and exporting need no data.
    cfg.classes = cfg.classes or tuple(sorted({path.parent.name for path in paths if path.parent != folder}))

    splits: dict[str, list[Item]] = {}
    for path in paths:
        if path.parent.name not in cfg.classes or path.parent == folder:
            scan.problem(f"{path} is in no class's folder: move it, or check --classes.")
            continue
        split = split_of(path.parent.parent, folder) or "train"
        label = cfg.classes.index(path.parent.name)
        splits.setdefault(split, []).append((path, label))
    scan.report()  # lists every problem at once
    if cfg.mode != "eval" and (len(cfg.classes) < 2 or "train" not in splits):
        raise UserError(f"{folder} needs a folder of training images for each of two classes or more.")

    splits = with_validation(splits, cfg.val_share, lambda item: item[0].name, cfg.mode)
    log_sizes(splits)
    return splits


def make_sample(cfg: Config, items: list[Item], index: int, random: np.random.Generator) -> list[np.ndarray]:
    """One random crop and its label. Draw random numbers only from `random`, so that a resume repeats them."""
    path, label = items[index]
    image = images.to_rgb(images.upright(path))
    side = min(image.size) * random.uniform(0.6, 1)
    left = random.uniform(0, image.width - side)
    top = random.uniform(0, image.height - side)
    crop = image.resize((cfg.size, cfg.size), box=(left, top, left + side, top + side))
    pixels = np.asarray(crop)  # (size, size, 3)
    if random.random() < 0.5:
        pixels = pixels[:, ::-1]
    return [pixels, np.array(label)]


def check(run: Run, cfg: Config, items: list[Item], scan: Scan) -> None:
    """For --mode check: print the classes, and draw some samples as the network will get them."""
    counts = np.bincount([label for _, label in items])
    log_shares(cfg.classes, counts.tolist(), "images")
    random = np.random.default_rng(cfg.seed)
    pictures = []
    for index in images.spread(len(items), 16):
        pixels, label = make_sample(cfg, items, index, random)
        picture = Image.fromarray(pixels).resize((200, 200))
        pictures.append(images.with_legend(picture, [((255, 255, 255), f"{label} {cfg.classes[label]}")]))
    rows = [pictures[start : start + 4] for start in range(0, len(pictures), 4)]
    path = run.output_dir / f"{run.name}-check.jpg"
    images.save(images.grid(rows, 200), path)
    scan.conclude(path)


# ---- Network ----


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
    """Takes RGB values from 0 to 255. Its layers are named as in timm, so that ImageNet weights load."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(imagenet.MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(imagenet.STD).view(3, 1, 1), persistent=False)
        self.conv1, self.bn1 = conv_bn(3, 64, 7, stride=2)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))
        self.fc = nn.Sequential(nn.Dropout(0.1), nn.Linear(512, classes))

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels - self.mean) / self.std  # (batch, 3, 224, 224)
        x = F.relu(self.bn1(self.conv1(x)), inplace=True)
        x = F.max_pool2d(x, kernel_size=3, stride=2, padding=1)  # (batch, 64, 56, 56)
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = layer(x)
        x = x.mean(dim=(2, 3))  # (batch, 512)
        return self.fc(x)  # (batch, classes)


# ---- Loss ----


def criterion(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels)


# ---- Training ----


def learning_rate(cfg: Config, fraction: float) -> float:
    """A short warm-up, then cosine decay to zero. `fraction` is the share of the training that is done."""
    warmup = min(1, 0.1 + 10 * fraction)
    return cfg.lr * warmup * (1 + math.cos(math.pi * fraction)) / 2


def train(run: Run, cfg: Config, net: ResNet18, splits: dict[str, list[Item]]) -> None:
    device = net.mean.device
    body = [parameter for name, parameter in net.named_parameters() if not name.startswith("fc.")]
    groups = [{"params": body}, {"params": net.fc.parameters(), "boost": cfg.head_boost}]
    optimizer = torch.optim.AdamW(groups, cfg.lr, weight_decay=cfg.weight_decay)
    solver = Solver(backend.parallel(net), device, amp=cfg.mix_precision and backend.is_accelerator(device))

    # State lists everything that training changes. `resume` restores it, if there is a checkpoint.
    has_loaded = run.resume(backend.State(net, optimizer, solver))
    if cfg.imagenet and not has_loaded:
        arrays = run.group.together(lambda: imagenet.resnet("resnet18", cfg.imagenet_file))
        backend.load_timm(net, arrays)

    sample_fn = partial(make_sample, cfg, splits["train"])
    for _ in run.epochs():
        solver.model.train()
        for pixels, labels in run.load(sample_fn, len(splits["train"]), workers=cfg.num_workers):
            x = torch.from_numpy(pixels).permute(0, 3, 1, 2)  # (batch, 3, size, size)
            y = torch.from_numpy(labels)  # (batch,)
            other_y, share = y, 1.0
            random = run.random("step")
            if random.random() < cfg.cutmix:
                x, y, other_y, share = cutmix(x, y, random)
            backend.set_learning_rate(optimizer, learning_rate(cfg, run.fraction()))
            logits = solver.forward(x)
            loss = solver.cal_loss_cutmix(logits, y, other_y, share, criterion)
            solver.backward(optimizer, loss)  # this also steps the optimizer
            run.step_done(loss=loss)  # this may save a checkpoint
        metrics = evaluate(run, cfg, net, splits["val"])
        run.epoch_done(**metrics)  # this saves a checkpoint


# ---- Evaluation ----


@torch.no_grad()
def classify(cfg: Config, net: ResNet18, path: Path) -> Tensor:
    """The probability of each class."""
    net.eval()
    image = images.to_rgb(images.upright(path))
    pixels = np.array(ImageOps.fit(image, (cfg.size, cfg.size)))  # the centre, as (size, size, 3)
    x = torch.from_numpy(pixels[None]).permute(0, 3, 1, 2).to(net.mean.device)
    return net(x)[0].softmax(dim=0)


def evaluate(run: Run, cfg: Config, net: ResNet18, items: list[Item]) -> dict[str, float]:
    """Each rank scores its share of the images."""
    backend.share_buffers(net)
    correct = 0
    for path, label in run.watch(items[run.group.rank :: run.group.size]):
        correct += int(classify(cfg, net, path).argmax()) == label
    return {"accuracy": run.group.gather([correct]).sum() / len(items)}


# ---- Prediction ----


def predict(run: Run, cfg: Config, net: ResNet18) -> None:
    answers = {}
    for name, path in run.watch(Scan(cfg).images_to_predict(run.input).items(), "predicting"):
        probs = classify(cfg, net, path)
        class_name = cfg.classes[int(probs.argmax())]
        confidence = float(probs.max())
        log.info(f"{name}: {class_name} ({confidence:.1%})")
        answers[name] = {"class": class_name, "confidence": confidence}
    files.write(run.output_dir / f"{run.name}-predictions.json", json.dumps(answers, indent=2).encode())


# ---- Export ----


def export(run: Run, net: ResNet18) -> None:
    path = run.output_dir / f"{run.name}.onnx"
    example = torch.zeros(1, 3, 64, 64)
    files.write(path, backend.to_onnx(net.cpu(), example, "pixels", "logits"))
    log.info(f"Wrote {path}.")


# ---- Main ----


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(Config, argv, __doc__)
    # Run finds the newest checkpoint, fills in the settings that are inherited, and uploads the results.
    with Run(cfg, backend.setup) as run:
        scan = Scan(cfg, run.remember)
        splits = load_data(run, cfg, scan) if cfg.mode in ("train", "eval", "check") else {}
        if cfg.mode == "check":
            check(run, cfg, splits["train"], scan)
            return

        torch.manual_seed(cfg.seed)
        net = backend.to_device(ResNet18(len(cfg.classes)), cfg)
        if cfg.mode == "train":
            train(run, cfg, net, splits)
            return

        run.resume(backend.State(net))  # loads the best weights
        if cfg.mode == "eval":
            split = run.choose_split(splits)
            run.report(evaluate(run, cfg, net, splits[split]))
        elif cfg.mode == "predict":
            predict(run, cfg, net)
        else:
            export(run, net)


if __name__ == "__main__":
    main()
