"""An ordinary PyTorch program: its own flags, an ImageFolder, a DataLoader, a scheduler and an averaged model.

The lines that end in "# new" make it resumable. Copy it beside common/. It needs torchvision.

python train_torch_loader.py
python train_torch_loader.py --data photos --epochs 10 --train_url obs://bucket/photos

--data holds train/ and val/, each with one folder for each class. Without it, a few digits are used.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from common.frameworks.torch import State, device  # new
from common.run import Run  # new
from common.tasks import mnist


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, help="the folder of images")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=0.01, help="the highest learning rate")
    parser.add_argument("--ema-decay", type=float, default=0.9)
    parser.add_argument("--workers", type=int, default=0, help="processes that load images")
    return parser.parse_known_args()[0]  # new: this leaves flags such as --train_url to Run


def write_sample(folder: Path) -> Path:
    """Some of the built-in digits, as one folder of pictures for each class."""
    digits = mnist.load(mnist.SAMPLE, "train")
    for split, indices in (("train", range(1000)), ("val", range(1000, 1300))):
        for index in indices:
            class_folder = folder / split / str(digits.labels[index])
            class_folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(digits.pixels[index]).save(class_folder / f"{index}.png")
    return folder


def make_network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):  # each block halves the height and the width
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 4 * 4, classes))


@torch.no_grad()
def error_rate(model: nn.Module, loader: DataLoader, place: torch.device) -> float:
    model.eval()
    mistakes = sum(
        (model(images.to(place)).argmax(1).cpu() != labels).sum().item() for images, labels in loader
    )
    return mistakes / len(loader.dataset)


def train(args: argparse.Namespace, folder: Path) -> None:
    augment = [transforms.RandomResizedCrop(32, scale=(0.7, 1)), transforms.ColorJitter(0.2, 0.2)]
    train_set = ImageFolder(folder / "train", transforms.Compose([*augment, transforms.ToTensor()]))
    val_set = ImageFolder(
        folder / "val", transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    )
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True, num_workers=args.workers)
    val_loader = DataLoader(val_set, args.batch_size, num_workers=args.workers)

    with Run(args, free=["data", "workers"]) as run:  # new
        place = device(run.cfg)  # new
        torch.manual_seed(1)
        model = make_network(len(train_set.classes)).to(place)
        averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(args.ema_decay), use_buffers=True)
        optimizer = torch.optim.AdamW(model.parameters())
        steps = args.epochs * len(train_loader)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=steps)
        run.resume(State(model, optimizer, scheduler, published=averaged), data=folder)  # new

        for _ in run.epochs():  # new
            model.train()
            for images, labels in run.iterate(train_loader):  # new
                logits = model(images.to(place))  # (batch, classes)
                loss = nn.functional.cross_entropy(logits, labels.to(place))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                averaged.update_parameters(model)
                run.step_done(loss=loss)  # new
            run.epoch_done(val_error=error_rate(averaged, val_loader, place))  # new


def main() -> None:
    args = parse_flags()
    with tempfile.TemporaryDirectory() as temporary:
        train(args, args.data or write_sample(Path(temporary)))


if __name__ == "__main__":
    main()
