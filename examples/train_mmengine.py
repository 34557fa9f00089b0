"""A hook that makes an mmengine Runner resumable, through public names alone, and a small Runner that uses it.

Copy it beside common/. It needs mmengine. The hook is for a Runner that trains by epochs.

python train_mmengine.py
python train_mmengine.py --epoch_size 10 --train_url obs://bucket/digits
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from common.frameworks.torch import State
from common.run import Run
from common.tasks import mnist


class ResumableHook(Hook):
    priority = "LOWEST"  # a checkpoint must follow the other hooks, such as the one that steps the schedulers

    def __init__(self, run: Run) -> None:
        self.run = run
        self.metrics: dict[str, float] | None = None  # of an epoch that has ended

    def before_train(self, runner: Runner) -> None:
        run, wrapper, loop = self.run, runner.optim_wrapper, runner.train_loop
        scalers = [wrapper.loss_scaler] if hasattr(wrapper, "loss_scaler") else []
        run.resume(State(runner.model, wrapper.optimizer, *scalers, *(runner.param_schedulers or ())))
        # Runner takes its counters only from a file.
        counters = {"epoch": run.record.epoch, "iter": run.record.step}
        no_messages: dict[str, Any] = {"log_scalars": {}, "runtime_info": {}, "resumed_keys": {}}
        content = {"meta": counters, "state_dict": runner.model.state_dict(), "message_hub": no_messages}
        torch.save(content, run.scratch / "counters.pth")
        runner.resume(str(run.scratch / "counters.pth"))
        wrapper.initialize_count_status(runner.model, runner.iter, runner.max_iters)
        loop.dataloader = RestOfEpoch(run, loop.dataloader)
        self.epochs = run.epochs()
        loop.stop_training = next(self.epochs, None) is None

    def before_train_epoch(self, runner: Runner) -> None:
        if self.metrics is not None:  # only now is it known that no validation follows
            self.run.epoch_done(runner.train_loop.stop_training, **self.metrics)
            self.metrics = None
            next(self.epochs, None)

    after_train = before_train_epoch

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        self.run.step_done(loss=outputs["loss"])

    def after_train_epoch(self, runner: Runner) -> None:
        self.metrics = {}

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        self.metrics = metrics


class RestOfEpoch:
    """A loader that leaves the finished batches out. Other hooks still find its length and its sampler."""

    def __init__(self, run: Run, loader: DataLoader) -> None:
        self.run, self.loader = run, loader

    def __iter__(self) -> Iterator[Any]:
        return self.run.iterate(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


class Net(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(32 * 32, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor, mode: str) -> Any:
        logits = self.layers(images)
        if mode == "loss":
            return {"loss": nn.functional.cross_entropy(logits, labels)}
        return (logits.argmax(1) == labels).tolist()


class Accuracy(BaseMetric):
    default_prefix = "val"

    def process(self, data_batch: Any, are_right: list[bool]) -> None:
        self.results += are_right

    def compute_metrics(self, results: list[bool]) -> dict[str, float]:
        return {"accuracy": sum(results) / len(results)}


def main() -> None:
    digits = mnist.load(mnist.SAMPLE, "train")
    samples = list(zip(torch.tensor(digits.pixels) / 255, torch.tensor(digits.labels).long()))
    with Run(epoch_size=3, lr=0.003) as run:
        cfg = run.cfg
        torch.manual_seed(cfg.seed)
        Runner(
            Net(),
            work_dir=str(run.scratch / "mmengine"),
            train_dataloader=DataLoader(samples[:1000], cfg.batch_size, shuffle=True),
            train_cfg={"by_epoch": True, "max_epochs": cfg.epoch_size},
            optim_wrapper={"optimizer": {"type": "Adam", "lr": cfg.lr}, "accumulative_counts": 2},
            param_scheduler={
                "type": "CosineAnnealingLR",
                "convert_to_iter_based": True,
                "end": cfg.epoch_size,
            },
            val_dataloader=DataLoader(samples[1000:1300], cfg.batch_size),
            val_cfg={},
            val_evaluator=[Accuracy()],
            randomness={"seed": cfg.seed},  # or the Runner draws one, and the run follows that
            default_hooks={"checkpoint": None},
            custom_hooks=[ResumableHook(run)],
            log_level="WARNING",
        ).train()


if __name__ == "__main__":
    main()
