"""What the Solver and the run cost: python -m benchmarks.segmentation"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.measure import python, seconds
from common.frameworks import torch as backend
from common.run import Run
from common.settings import Settings
from common.solver import Solver
from common.storage.threads import in_background
from config import SegmentationConfig
from tasks.segmentation import sample
from train_torch_seg import UNet, criterion


def step_cost(folder: Path) -> None:
    """The two kinds of step take turns on one model, so that the machine's drift cancels."""
    net = UNet(SegmentationConfig(num_classes=11)).to(memory_format=torch.channels_last)
    optimizer, solver = torch.optim.AdamW(net.parameters(), fused=True), Solver(net, "cpu")
    pixels, targets = torch.rand(4, 128, 128, 3).permute(0, 3, 1, 2) * 255, torch.randint(11, (4, 128, 128))
    loss_of = partial(criterion, weights=torch.ones(11), dice=0)

    def bare() -> None:
        loss_of(net(pixels), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    def ours() -> None:
        run.random("step")
        run.fraction()
        loss = solver.cal_loss(solver.forward(pixels), targets, loss_of)
        solver.backward(optimizer, loss)
        run.step_done(loss=loss.item())

    with Run(Settings(output_dir=str(folder / "step"))) as run:
        run.resume(backend.State(net, optimizer, solver))
        run.batches(100_000)
        ratios = [seconds(ours) / seconds(bare) for _ in range(45)][5:]
    print(f"a step costs {statistics.median(ratios):.3f}x the bare loop's (median of {len(ratios)} pairs)")


def save_stall(folder: Path) -> None:
    model = torch.nn.ParameterList([torch.randn(625_000) for _ in range(200)])

    def plain_save() -> None:
        with (folder / "plain.pth").open("wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    plain = statistics.median(seconds(plain_save) for _ in range(5))
    before = peak = psutil.Process().memory_info().rss
    stalls = []
    with Run(Settings(output_dir=str(folder / "stall"), save_every_steps=1)) as run:
        run.resume(backend.State(model))
        run.batches(100_000)
        for _ in range(5):
            stalls.append(seconds(run.step_done))
            saving = in_background(run.wait_until_saved)
            while not saving.done():
                peak = max(peak, psutil.Process().memory_info().rss)
                time.sleep(0.02)
            time.sleep(1)
    median = statistics.median(stalls)
    print(f"500 MB: torch.save with fsync {plain:.3f} s; our stall {median:.3f} s, {median / plain:.2f}x")
    print(
        f"the first stall, which allocates: {stalls[0] / plain:.2f}x; extra memory {(peak - before) / 1e6:.0f} MB"
    )


def memory(folder: Path) -> None:
    for count in (160, 1600):
        data = sample.write(folder / f"data{count}", count)
        flags = ["--imagenet=false", "--crop_size=64", "--epoch_size=1", "--num_workers=0"]
        cost = python("train_torch_seg.py", f"--data_url={data}", f"--output_dir={folder}/out{count}", *flags)
        print(f"one epoch of {count} files: peak {cost.peak_mb:.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        for measure in (memory, step_cost, save_stall):
            measure(Path(name))


if __name__ == "__main__":
    main()
