"""Ordinary Lightning programs. HABIT names the ones to combine, and the last line tells how the fit ended.

DIE_AT and TERMINATE_AT count the batches of this job.
"""

import csv
import importlib
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils import data

from common.frameworks.generic.in_use import digest_of
from common.frameworks.lightning import SaveCheckpoint

pl = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))
HABITS = os.environ.get("HABIT", "").split()
EPOCHS = int(os.environ.get("EPOCHS", 4))
WORKERS = int("workers" in HABITS)


class Points(data.Dataset):
    def __init__(self, count, noise):
        self.x, self.noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = self.noise * (torch.randn(4) + random.random() + np.random.rand())
        return self.x[index] + noise, (self.x[index].sum() > 0).long()


class Stream(data.IterableDataset):
    def __iter__(self):
        points, buffer = Points(40, 0.1), []
        for index in range(len(points)):
            buffer.append(points[index])
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        points, size = Points(40, 0.1), self.hparams.batch_size
        if "reload" in HABITS:
            points = data.Subset(points, random.sample(range(40), 32 + 2 * self.trainer.current_epoch))
        if "stateful" in HABITS:
            return importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader(
                Counting(), size
            )
        if "stream" in HABITS:
            return data.DataLoader(Stream(), size, num_workers=WORKERS)
        loader = data.DataLoader(
            points, size, shuffle=True, num_workers=WORKERS, persistent_workers=bool(WORKERS)
        )
        return [loader, data.DataLoader(Points(12, 0.1), size, True)] if "two_loaders" in HABITS else loader

    def val_dataloader(self):
        return data.DataLoader(data.Subset(Points(24, 0.05), torch.randperm(24)[:16].tolist()), 8)


class Counting(data.IterableDataset):
    """It goes on from pass to pass."""

    def __init__(self):
        self.points, self.count = Points(97, 0), 0

    def __iter__(self):
        while True:
            self.count += 1
            yield self.points[self.count % 97]
            if self.count % 40 == 0:
                return

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Net(pl.LightningModule):
    def __init__(self, lr=0.01, folder="", num_workers=0):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(
            nn.Linear(4, 8), nn.Identity() if "no_norm" in HABITS else nn.BatchNorm1d(8)
        )
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.best = torchmetrics.MinMetric()
        self.outputs = []
        self.is_first_step, self.folder = False, None
        self.temperature = torch.ones(1, requires_grad=True)
        self.automatic_optimization = "manual" not in HABITS

    def loss_of(self, x, y):
        scores = self.head(self.backbone(x)) * self.temperature
        return nn.functional.cross_entropy(scores, y), scores

    def on_train_start(self):
        self.best.reset()
        self.folder = os.path.join(self.logger.log_dir or ".", str(os.getpid()))
        if "own_hooks" in HABITS:
            os.makedirs(self.folder)
            self.backbone.requires_grad_(False)

    def on_train_epoch_start(self):
        self.weight, self.is_first_step = 1 + random.random(), True
        if "own_hooks" in HABITS and self.current_epoch == 1:
            self.backbone.requires_grad_(True)

    def training_step(self, batch, index):
        x, y = map(torch.cat, zip(*batch)) if "two_loaders" in HABITS else batch
        loss, scores = self.loss_of(x, y)
        self.accuracy(scores, y)
        self.outputs.append(loss.detach())
        if "own_hooks" in HABITS:
            loss, self.is_first_step = loss * (1 + self.is_first_step), False
            self.log("worst", loss, on_epoch=True, reduce_fx=max)
            assert os.path.isdir(self.folder)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(x))
        if self.automatic_optimization:
            return loss * self.weight
        self.manual_backward(loss)
        if index % 3 == 2:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
        return None

    def on_train_epoch_end(self):
        self.log("collected", torch.stack(self.outputs).mean())
        self.outputs.clear()

    def validation_step(self, batch, _):
        loss = self.loss_of(*batch)[0]
        self.best(loss)
        self.log("val_loss", loss, sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("least", self.best.compute())

    def configure_optimizers(self):
        lr, schedulers = self.hparams.lr, torch.optim.lr_scheduler
        if "manual" in HABITS:
            return [torch.optim.Adam(part.parameters(), lr) for part in (self.backbone, self.head)]
        optimizer = torch.optim.Adam((self.head if "finetuning" in HABITS else self).parameters(), lr)
        if "own_hooks" in HABITS:
            optimizer.add_param_group({"params": [self.temperature]})
            return [optimizer], [schedulers.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 4))]
        if "by_step" in HABITS:
            cycle = schedulers.OneCycleLR(optimizer, lr, int(self.trainer.estimated_stepping_batches))
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1, factor=0.5)
        return [optimizer], [{"scheduler": plateau, "monitor": "train_loss_epoch"}]


class Interrupt(pl.Callback):
    def __init__(self):
        self.batches = iter(range(1, 10**6))  # an iterator is no plain data, so a restart counts anew

    def on_train_batch_start(self, trainer, *_):
        batch = str(next(self.batches))
        if batch == os.environ.get("DIE_AT") and trainer.is_global_zero:
            trainer.checkpoint_callback._job.run.wait_until_saved()
            os.killpg(0, signal.SIGKILL)
        if batch == os.environ.get("TERMINATE_AT") and trainer.is_global_zero:
            os.kill(os.getpid(), signal.SIGTERM)


def averaging():
    return pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))


OPTIONS = {
    "accumulation": {"accumulate_grad_batches": 3},
    "often_validated": {"val_check_interval": 3},
    "max_steps": {"max_epochs": -1, "max_steps": 34},
    "limited": {"limit_train_batches": 8},
    "reload": {"reload_dataloaders_every_n_epochs": 2},
    "two_ranks": {"devices": 2, "strategy": "ddp"},
    "bfloat16": {"precision": "bf16-mixed"},
}
CALLBACKS = {
    "early_stopping": lambda: pl.callbacks.EarlyStopping("val_loss", min_delta=1, patience=2),
    "swa": lambda: pl.callbacks.StochasticWeightAveraging(0.05, 2, annealing_epochs=5),
    "ema": averaging,
    "finetuning": lambda: pl.callbacks.BackboneFinetuning(1),
    "growing_batches": lambda: pl.callbacks.GradientAccumulationScheduler({1: 2}),
    "lr_finder": lambda: pl.callbacks.LearningRateFinder(num_training_steps=25),
}


def main():
    saver = SaveCheckpoint(
        EPOCHS,
        1,
        monitor="val_loss",
        save_top_k=2,
        free=["num_workers"],
        read_flags=True,
        save_on_train_epoch_end=None,
    )
    pl.seed_everything(1, workers=bool(WORKERS))
    options = {
        "max_epochs": EPOCHS,
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "log_every_n_steps": 1,
    }
    for habit in HABITS:
        options |= OPTIONS.get(habit, {})
    callbacks = [saver, Interrupt(), *(CALLBACKS[habit]() for habit in HABITS if habit in CALLBACKS)]
    logger = pl.loggers.CSVLogger("disk")
    trainer = pl.Trainer(callbacks=callbacks, logger=logger, enable_model_summary=False, **options)
    net, module = (
        Net(float(os.environ.get("LR", 0.01)), logger.log_dir, os.getpid()),
        Data(4 // trainer.world_size),
    )
    if "lr_find" in HABITS:
        pl.tuner.Tuner(trainer).lr_find(net, module, num_training=25)
    trainer.fit(net, module, ckpt_path=None if "no_path" in HABITS else saver.fetch_latest())
    if "second_fit" in HABITS:
        trainer.fit_loop.max_epochs += 2
        trainer.fit(net, module)
    if trainer.is_global_zero:
        with open(logger.experiment.metrics_file_path) as file:
            rows = [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]
        top = {
            Path(path).name: digest_of(torch.load(path, weights_only=False)["state_dict"])
            for path in saver.best_k_models
        }
        print(json.dumps({"weights": digest_of(net.state_dict()), "top": top, "rows": rows}, sort_keys=True))


if __name__ == "__main__":
    main()
