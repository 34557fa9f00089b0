"""run.iterate against a bare DataLoader loop, and the cost of a late resume: python -m benchmarks.iterate"""

from __future__ import annotations

import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

from common.frameworks.torch import State
from common.report import log
from common.run import Run
from common.settings import Settings

PAIRS = 15
AUGMENT = transforms.Compose(
    [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
)


class Pictures(Dataset):
    """Pictures of CIFAR's size. It counts those that this process loads."""

    def __init__(self, count: int) -> None:
        self.count, self.loaded = count, 0
        self.pixels = np.random.default_rng(0).integers(0, 256, (256, 32, 32, 3), np.uint8)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        self.loaded += 1
        return AUGMENT(Image.fromarray(self.pixels[index % 256])), index % 10


def make_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    layers = [
        nn.Conv2d(3, 32, 3, 2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(3136, 10),
    ]
    model = nn.Sequential(*layers)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def speed(model: nn.Module, loader: DataLoader) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def seconds(batches: Callable[[], Iterable[Any]], step_done: Callable[..., object]) -> float:
        began = time.perf_counter()
        for images, labels in batches():
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step_done(loss=loss.item())
        return time.perf_counter() - began

    ratios = []
    with tempfile.TemporaryDirectory() as folder, Run(Settings(output_dir=folder, epoch_size=PAIRS)) as run:
        log.setLevel(logging.WARNING)
        run.resume(State(model, optimizer))
        for _ in run.epochs():
            bare = seconds(lambda: loader, dict)
            ours = seconds(lambda: run.iterate(loader), run.step_done)
            ratios.append(ours / bare)
            run.epoch_done()
            run.wait_until_saved()
    step = f"{loader.num_workers} workers, {1000 * bare / len(loader):.1f} ms a step"
    print(f"{step}: {statistics.median(ratios):.3f}x the bare loop (median of {PAIRS} pairs)")


def late_resume() -> None:
    """Stop at 90% of a million samples, without training on them, and resume for one step."""
    model, optimizer = make_model()
    data = Pictures(1_000_000)
    loader = DataLoader(data, 64, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        for is_resume in (False, True):
            with Run(Settings(output_dir=folder, stop_after_steps=1)) as run:
                log.setLevel(logging.WARNING)
                run.resume(State(model, optimizer))
                data.loaded, began = 0, time.perf_counter()
                for _ in run.epochs():
                    for _ in run.iterate(loader):
                        waited = time.perf_counter() - began
                        try:
                            run.step_done()
                        finally:
                            if not is_resume:
                                run.record.position.loader["batch"] = int(0.9 * len(loader))
    print(
        f"resuming at 90% of {len(loader)} batches: {data.loaded} samples loaded, first batch after {waited:.2f} s"
    )


def main() -> None:
    small = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    rows = TensorDataset(torch.randn(64_000, 64), torch.randint(10, [64_000]))
    speed(small, DataLoader(rows, 32, shuffle=True))
    for workers in (0, 1):
        speed(make_model()[0], DataLoader(Pictures(64 * 150), 64, shuffle=True, num_workers=workers))
    late_resume()


if __name__ == "__main__":
    main()
