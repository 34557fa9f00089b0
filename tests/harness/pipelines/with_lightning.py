"""PyTorch's loaders under Lightning's Trainer, with and without SaveCheckpoint."""

import logging
import tempfile

import lightning.pytorch as pl
import torch

from common.frameworks.lightning import SaveCheckpoint
from tests.harness.pipelines import running, with_torch
from tests.harness.pipelines.meaning import EPOCHS, Trace

PARTS = with_torch.PARTS | {
    "sampler": [each for each in with_torch.PARTS["sampler"] if each != "drawn again alike"],
    "ranks": ["alike"],
}
is_valid = with_torch.is_valid
logging.disable(logging.INFO)


class Reader(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.epochs = [[] for _ in range(EPOCHS)]

    def training_step(self, batch, _):
        rows = batch[0] if len(batch) == 1 else with_torch.join_halves(*batch)
        self.epochs[self.current_epoch] += rows.tolist()
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(recipe, seed, make_callbacks):
    program, reader = with_torch.Program(recipe, seed), Reader()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        callbacks = make_callbacks()
        trainer = pl.Trainer(
            max_epochs=EPOCHS,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            default_root_dir=folder,
            accelerator="cpu",
            **quiet,
        )
        trainer.fit(reader, program.loaders)
    return Trace(reader.epochs, [running.held_out(program)] * EPOCHS)


def can_resume(recipe):
    return False  # tests/frameworks/test_lightning.py does that


def plain(recipe, seed, rank):
    return [fit(recipe, seed, list)]


def ours(recipe, seed, rank):
    return fit(recipe, seed, lambda: [SaveCheckpoint(EPOCHS)])
