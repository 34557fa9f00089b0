"""Lightning's ModelCheckpoint with torchdata's StatefulDataLoader, or SaveCheckpoint, or Run."""

from __future__ import annotations

import importlib
import os
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.peers.task import BATCH, EPOCHS, SAMPLES, SAVE_EVERY, VAL_LOSSES, Witness, X, Y
from common.frameworks import torch as backend
from common.frameworks.lightning import SaveCheckpoint
from common.run import Run


class Net(pl.LightningModule):
    def __init__(self, witness: Witness) -> None:
        super().__init__()
        self.witness, width = witness, witness.width
        hidden = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))

    def training_step(self, ids: Any, _: int = 0) -> torch.Tensor:
        self.ids = ids.tolist()
        return (self.layers(torch.tensor(X[self.ids])) - torch.tensor(Y[self.ids])).square().mean()

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        self.witness.step(self.global_step + 1, self.ids)

    def validation_step(self, *_: Any) -> None:
        self.note(f"epoch {self.current_epoch}")
        self.log("val_loss", VAL_LOSSES[self.current_epoch], batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4, fused=True)

    def note(self, title: str) -> None:
        self.witness.weights(title, self.state_dict().values())


def ours(witness: Witness, net: Net) -> None:
    optimizer = net.configure_optimizers()
    with Run(witness.settings()) as run:
        run.resume(backend.State(net, optimizer))
        for epoch in run.epochs():
            for ids in run.batches(SAMPLES):
                optimizer.zero_grad()
                net.training_step(ids).backward()
                optimizer.step()
                witness.step(run.record.step + 1, ids)
                run.step_done()
            net.note(f"epoch {epoch}")
            run.epoch_done(val_loss=VAL_LOSSES[epoch])
        net.note("last")
        run.load_best(backend.State(net))
        net.note("best")


def main() -> None:
    witness = Witness()
    pl.seed_everything(1)
    net, loader = Net(witness), DataLoader
    if witness.way == "ours":
        ours(witness, net)
        return
    if witness.way == "callback":
        best = SaveCheckpoint(
            EPOCHS, 1, None, witness.saves, "val_loss", save_last=True, dirpath=witness.folder / "local"
        )
        callbacks, plugins, start = [best], [], best.fetch_latest()
    else:
        loader = importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader
        best = pl.callbacks.ModelCheckpoint(witness.folder / "best", monitor="val_loss")
        recent = pl.callbacks.ModelCheckpoint(
            witness.saves, monitor="step", mode="max", save_top_k=2, every_n_train_steps=SAVE_EVERY
        )
        callbacks, plugins = [best, recent], [AsyncCheckpointIO()]
        start = max(map(str, witness.folder.glob("*/*.ckpt")), key=os.path.getmtime, default=None)
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(max_epochs=EPOCHS, callbacks=callbacks, plugins=plugins, **quiet)
    trainer.fit(net, loader(range(SAMPLES), BATCH, shuffle=True), DataLoader([0]), ckpt_path=start)
    net.note("last")
    net.load_state_dict(torch.load(best.best_model_path)["state_dict"])
    net.note("best")


if __name__ == "__main__":
    main()
