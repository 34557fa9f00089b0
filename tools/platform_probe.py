"""A few steps of a tiny convolution in mixed precision, which check_platform.py kills and resumes."""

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
from common.run.check import environment
from common.run.machine.ranks import idle_devices
from common.run.state import WEIGHTS

STEPS_AN_EPOCH, BATCH_SIZE = 4, 8
OVERFLOW_AT_STEP, KILL_AT_STEP = 3, 7
BRIGHTEST = 0.1  # so small that no other step overflows
HUGE = 60000  # float16 holds this, so the overflow happens inside the card's own sums

Step = Callable[[np.ndarray], float]


def with_mindspore(run: Run, backend: Any) -> tuple[Any, Step]:
    import mindspore as ms

    ms.set_seed(1)
    net, loss_scale = ms.nn.Conv2d(4, 4, 3), backend.LossScale()
    optimizer = ms.nn.Momentum(net.trainable_params(), 0.1, 0.9)
    state = backend.State(net, optimizer, loss_scale)
    loss = ms.nn.WithLossCell(backend.with_precision(net, loss_scale), ms.nn.MSELoss())
    step = backend.TrainStep(loss, optimizer, loss_scale)
    return state, lambda images: step.take(0.1, images, images)


def with_torch(run: Run, backend: Any) -> tuple[Any, Step]:
    import torch

    from common.solver import Solver

    torch.manual_seed(1)
    device = backend.device(run.cfg)
    net = backend.to_device(torch.nn.Conv2d(4, 4, 3, padding=1, bias=False), run.cfg)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, fused=backend.can_fuse(device))
    can_scale = backend.is_accelerator(device) or hasattr(torch.amp, "GradScaler")
    solver = Solver(backend.parallel(net), device, amp=can_scale)
    usual_type = solver.dtype
    if can_scale:  # even with bfloat16, which needs none
        solver.scaler = backend.devices.grad_scaler(device)

    def step(images: np.ndarray) -> float:
        solver.dtype = (
            torch.float16 if images.max() > BRIGHTEST else usual_type
        )  # bfloat16 would not overflow
        inputs = torch.from_numpy(images)
        loss = solver.cal_loss(solver.forward(inputs), inputs, torch.nn.functional.mse_loss)
        solver.backward(optimizer, loss)
        return float(loss.item())

    return backend.State(net, optimizer, solver), step


def with_keras(run: Run, backend: Any) -> tuple[Any, Step]:
    import keras

    keras.utils.set_random_seed(1)
    keras.mixed_precision.set_global_policy("mixed_float16")
    with backend.strategy().scope():
        model = keras.Sequential([keras.Input((4, 8, 8)), keras.layers.Conv2D(8, 3, padding="same")])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")

    def step(images: np.ndarray) -> float:
        model.reset_metrics()
        return float(model.train_on_batch(images, images))

    return backend.State(model), step


def facts_of(run: Run, state: Any) -> dict[str, Any]:
    """Every rank must call this."""
    group, record, own = run.group, run.record, state.digests()[WEIGHTS]
    return {
        "weights": [group.share(own, rank) for rank in range(group.size)],
        "idle": idle_devices(group, run.cfg, *state.count_devices()),
        "has_loss_scale": state.has_loss_scale,
        "skipped_steps": record.scores.skipped_steps,
        "environment": environment.describe(state, group.size),
        "history": record.history,
        "inexact": record.exactness.inexact,
    }


def main() -> None:
    sys.modules["matplotlib"] = sys.modules["tensorboard"] = None  # type: ignore[assignment]  # no plots
    probe = json.loads(os.environ["PROBE"])
    name = "keras" if probe["framework"] == "tensorflow" else probe["framework"]
    backend = importlib.import_module(f"common.frameworks.{name}")
    make = {"mindspore": with_mindspore, "torch": with_torch, "keras": with_keras}[name]
    with Run(setup=backend.setup, epoch_size=3, batch_size=BATCH_SIZE, deterministic=True) as run:
        group = run.group
        shape = STEPS_AN_EPOCH * BATCH_SIZE * group.size, 4, 8, 8
        images = BRIGHTEST * np.random.default_rng(0).random(shape, np.float32)
        state, step = make(run, backend)
        has_resumed = run.resume(state)
        overflows = state.has_loss_scale and group.rank == group.size - 1
        for _ in run.epochs():
            for indices in run.batches(len(images)):
                is_huge = overflows and run.record.step + 1 == OVERFLOW_AT_STEP
                run.step_done(loss=step(images[indices] + HUGE * is_huge))
                if probe["is_killed"] and run.record.step == KILL_AT_STEP:
                    run.wait_until_saved()
                    Path(probe["facts"]).write_text("{}")  # it got as far as it should
                    group.gather([0])  # no rank dies before the upload has ended
                    os.kill(os.getpid(), signal.SIGKILL)
            run.epoch_done()
        facts = {**facts_of(run, state), "has_resumed": has_resumed}
        if os.environ.get("LOCAL_RANK", "0") == "0":  # `setup` may have started several for this node
            Path(probe["facts"]).write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
