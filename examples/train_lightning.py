"""An ordinary Lightning program, which classifies digits. The lines that end in "# new" make it resumable.

python train_lightning.py --train_url output/digits
MNIST=mnist python train_lightning.py --train_url obs://bucket/digits

The variable MNIST names a folder with the data set. Without it, a few digits are used.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from common.frameworks.lightning import SaveCheckpoint  # new
from common.tasks import mnist

EPOCHS = 3


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 0.01, dropout: float = 0.2) -> None:
        super().__init__()
        self.save_hyperparameters()
        layers: list[nn.Module] = []
        for inputs, outputs in ((1, 16), (16, 32)):  # each block halves the height and the width
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(32 * 8 * 8, 10))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor], _: int) -> None:
        images, labels = batch
        self.accuracy(self.net(images), labels)
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"])
        steps = int(self.trainer.estimated_stepping_batches)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams["lr"], steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def make_loaders() -> tuple[DataLoader, DataLoader]:
    """The last tenth of the training digits is held out."""
    digits = mnist.load(Path(os.environ.get("MNIST", mnist.SAMPLE)), "train")
    images, labels = torch.tensor(digits.pixels)[:, None] / 255, torch.tensor(digits.labels).long()
    cut = len(labels) * 9 // 10
    train, val = TensorDataset(images[:cut], labels[:cut]), TensorDataset(images[cut:], labels[cut:])
    return DataLoader(train, 32, shuffle=True), DataLoader(val, 256)


def main() -> None:
    saver = SaveCheckpoint(EPOCHS, seed=1, monitor="val_accuracy", read_flags=True)  # new
    trainer = pl.Trainer(max_epochs=EPOCHS, default_root_dir="output", callbacks=[saver])  # new: callbacks
    trainer.fit(Classifier(), *make_loaders(), ckpt_path=saver.fetch_latest())  # new: ckpt_path
    print(f"The best checkpoint is {saver.best_model_path}.")


if __name__ == "__main__":
    main()
