"""A few steps of a tiny convolution, which check_platform.py kills and resumes on the job's device."""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np

from common.run import Run

IMAGES = np.random.default_rng(0).random((32, 4, 8, 8), np.float32)
KILL_AT_STEP = 7

Step = Callable[[np.ndarray], float]


def with_mindspore(run: Run, backend: Any) -> tuple[Any, Step]:
    import mindspore as ms

    ms.set_seed(1)
    net = ms.nn.Conv2d(4, 4, 3)
    optimizer = ms.nn.Momentum(net.trainable_params(), 0.1, 0.9)
    step = backend.TrainStep(ms.nn.WithLossCell(net, ms.nn.MSELoss()), optimizer)
    return backend.State(net, optimizer), lambda images: step.take(0.1, images, images)


def with_torch(run: Run, backend: Any) -> tuple[Any, Step]:
    import torch

    torch.manual_seed(1)
    device = backend.device(run.cfg)
    net = torch.nn.Conv2d(4, 4, 3, padding=1).to(device)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)

    def step(images: np.ndarray) -> float:
        inputs = torch.from_numpy(images).to(device)
        loss = (net(inputs) - inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return backend.State(net, optimizer), step


def with_keras(run: Run, backend: Any) -> tuple[Any, Step]:
    import keras

    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), keras.layers.Conv2D(8, 3, padding="same")])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")

    def step(images: np.ndarray) -> float:
        model.reset_metrics()
        return float(model.train_on_batch(images, images))

    return backend.State(model), step


def main() -> None:
    sys.modules["matplotlib"] = sys.modules["tensorboard"] = None  # type: ignore[assignment]  # no plots
    probe = json.loads(os.environ["PROBE"])
    name = "keras" if probe["framework"] == "tensorflow" else probe["framework"]
    backend = importlib.import_module(f"common.frameworks.{name}")
    make = {"mindspore": with_mindspore, "torch": with_torch, "keras": with_keras}[name]
    with Run(setup=backend.setup, epoch_size=3, batch_size=8, deterministic=True) as run:
        state, step = make(run, backend)
        run.resume(state)
        for _ in run.epochs():
            for indices in run.batches(len(IMAGES)):
                run.step_done(loss=step(IMAGES[indices]))
                if probe["is_killed"] and run.record.step == KILL_AT_STEP:
                    run.wait_until_saved()
                    os.kill(os.getpid(), signal.SIGKILL)
            run.epoch_done()


if __name__ == "__main__":
    main()
