"""Part of benchmarks.gpu: the segmentation script under kills, the cost of its step, and the stall of a save.

Without a GPU or an NPU, it measures the same on the CPU, with smaller sizes.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import train_torch_seg
from benchmarks.measure import ROOT
from common.frameworks import torch as backend
from common.frameworks.torch.devices import name_of
from common.run import Run
from common.solver import Solver
from common.storage import FolderStore
from config import SegmentationConfig
from tools.compare import outcome
from tools.kills import Trial

DEVICE = backend.device(SegmentationConfig())
IS_ACCELERATOR = backend.is_accelerator(DEVICE)
PAIRS, STEPS = 15, 32 if IS_ACCELERATOR else 4
KILLS = 3


def seconds(work: Callable[[], object], with_device: bool = True) -> float:
    """With `with_device`, the time includes the work that is still queued on the device."""
    began = time.perf_counter()
    work()
    if with_device and IS_ACCELERATOR:
        getattr(torch, DEVICE.type).synchronize()
    return time.perf_counter() - began


def exactness(folder: Path) -> None:
    flags = "--deterministic=true --epoch_size=3 --batch_size=4 --decoder_channels=16,16 --save_every_steps=3"

    def trial(name: str) -> Trial:
        disk, store = folder / name / "disk", folder / name / "store"
        command = [sys.executable, str(ROOT / "train_torch_seg.py"), *flags.split()]
        return Trial(
            lambda _: [*command, f"--output_dir={disk}", f"--train_url={store}"], [disk], FolderStore(store)
        )

    unbroken, killed = trial("unbroken").finish(), trial("killed")
    killed.kill_repeatedly(KILLS, unbroken.record.step, seed=0)
    verdict = "identical" if outcome(killed.finish()) == outcome(unbroken) else "DIFFERENT"
    print(f"segmentation with --deterministic, after {len(killed.kills)} kills: {verdict}")


def step_and_save(folder: Path) -> None:
    cfg = SegmentationConfig(output_dir=str(folder / "speed"), num_classes=11, save_every_seconds=0)
    batch, side = (16, 256) if IS_ACCELERATOR else (2, 96)
    pixels, targets = torch.rand(batch, 3, side, side) * 255, torch.randint(11, (batch, side, side))
    net = train_torch_seg.UNet(cfg).to(DEVICE)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=backend.can_fuse(DEVICE))
    solver = Solver(net, DEVICE, amp=IS_ACCELERATOR)
    criterion = torch.nn.CrossEntropyLoss()

    def bare() -> None:
        for _ in range(STEPS):
            with torch.autocast(
                DEVICE.type, solver.dtype if IS_ACCELERATOR else None, enabled=IS_ACCELERATOR
            ):
                logits = net(pixels.to(DEVICE, non_blocking=True))
            criterion(logits.float(), targets.to(DEVICE, non_blocking=True)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def ours(steps: int = STEPS) -> None:
        for _ in range(steps):
            loss = solver.cal_loss(solver.forward(pixels), targets, criterion)
            solver.backward(optimizer, loss)
            run.step_done(loss=loss)

    def plain_save() -> None:
        with (folder / "plain.pth").open("wb") as file:
            torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    with Run(cfg, backend.setup) as run:
        run.resume(backend.State(net, optimizer, solver))
        run.batches(1_000_000)
        ours()  # the first steps choose kernels and allocate memory
        ratios = [seconds(ours) / seconds(bare) for _ in range(PAIRS)]
        stalls = []
        cfg.save_every_steps = 1
        for _ in range(6):
            stalls.append(seconds(run.step_done, with_device=False))
            run.wait_until_saved()
        plain = statistics.median(seconds(plain_save) for _ in range(5))
    print(f"a step against a bare loop: {statistics.median(ratios):.3f}x (median of {PAIRS} pairs)")
    stall = statistics.median(stalls[1:])
    print(
        f"a save's stall against torch.save with fsync: {stall / plain:.2f}x ({stall:.3f} s and {plain:.3f} s)"
    )


def main() -> None:
    print(f"on {name_of(DEVICE)}")
    with tempfile.TemporaryDirectory() as name:
        exactness(Path(name))
        step_and_save(Path(name))
