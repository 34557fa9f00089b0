"""One job of benchmarks.gpu: the README's loop around an ordinary model."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common.frameworks import torch as backend
from common.frameworks.torch import devices
from common.run import Run

WORKLOADS = ("dense", "dense-graph", "dense-compiled", "convolution", "convolution-fp16", "lstm", "attention")
BATCH, BATCHES, WIDTH = 32, 12, 256


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.3, batch_first=True)

    def forward(self, x: Tensor) -> Any:
        return self.lstm(x)[0]


def model_and_shape(kind: str) -> tuple[nn.Module, tuple[int, ...]]:
    """Each model gives outputs of its inputs' shape."""
    if kind == "convolution":
        blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(6)]
        return nn.Sequential(*(layer for block in blocks for layer in block)), (32, 32, 32)
    if kind == "lstm":
        return Recurrent(), (35, WIDTH)
    if kind == "attention":
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 512, batch_first=True), 2), (
            64,
            WIDTH,
        )
    return nn.Sequential(nn.Linear(WIDTH, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, WIDTH)), (WIDTH,)


def captured(step: Callable[[Tensor], Tensor], inputs: Tensor) -> Callable[[Tensor], Tensor]:
    """The whole step as a CUDA graph, which holds each tensor by its address."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(inputs)

    def replay(batch: Tensor) -> Tensor:
        inputs.copy_(batch)
        graph.replay()
        return loss

    return replay


def seconds_a_step(batches: Iterable[Tensor], step: Callable[[Tensor], object]) -> float:
    wait: Callable[[], object] = torch.cuda.synchronize if torch.cuda.is_available() else int
    wait()
    began = time.perf_counter()
    count = len([step(batch) for batch in batches])
    wait()
    return (time.perf_counter() - began) / count


def train(run: Run) -> None:
    cfg: Any = run.cfg
    (kind, _, option), device = cfg.workload.partition("-"), backend.device(cfg)
    is_graph, is_fp16 = (option == each and device.type == "cuda" for each in ("graph", "fp16"))
    torch.manual_seed(0)
    model, shape = model_and_shape(kind)
    net: Any = torch.compile(model.to(device)) if option == "compiled" else model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, capturable=is_graph)
    scaler = torch.amp.GradScaler(device.type, growth_interval=5, enabled=is_fp16)
    samples: Any = torch.randn(BATCH * BATCHES, *shape)
    loader = DataLoader(samples, BATCH, shuffle=True, pin_memory=device.type == "cuda")

    def eager_step(batch: Tensor) -> Tensor:
        x = batch.to(device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=is_fp16):
            loss = (net(x + 0.1 * torch.randn_like(x)) - x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    step = captured(eager_step, samples[:BATCH].to(device)) if is_graph else eager_step
    run.resume(backend.State(model, optimizer, scaler), data=samples)
    seconds = {}
    for _ in run.epochs():  # the last epoch's times count, since the first warms up
        seconds["run"] = seconds_a_step(run.iterate(loader), lambda batch: run.step_done(loss=step(batch)))
        run.epoch_done()
    if cfg.timed:
        run.wait_until_saved()
        seconds["bare"] = min(seconds_a_step(loader, step) for _ in range(2))
        devices.use_deterministic_kernels()
        seconds["deterministic"] = min(seconds_a_step(loader, step) for _ in range(2))
        print(json.dumps(seconds))


if __name__ == "__main__":
    os.environ.setdefault(
        "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
    )  # deterministic kernels need it from the start
    with Run(setup=backend.setup, epoch_size=3, workload="dense", timed=False) as opened:
        train(opened)
