"""What SaveCheckpoint adds to an unbroken Lightning fit: python -m benchmarks.lightning

Fits with it and with the stock ModelCheckpoint alternate in one process. Both write into a local folder.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from benchmarks.peers.long_epoch import torch_loss, torch_model
from common.frameworks.lightning import SaveCheckpoint

EPOCHS = 3


class Model(pl.LightningModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.net, self.adam = torch_model(args.megabytes)
        self.step_seconds = args.step_seconds

    def training_step(self, *_: Any) -> Any:
        time.sleep(self.step_seconds)
        loss = torch_loss(self.net)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def configure_optimizers(self) -> Any:
        return self.adam


def seconds_to_fit(args: argparse.Namespace, is_ours: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        saver: Any = pl.callbacks.ModelCheckpoint(monitor="loss")
        if is_ours:
            saver = SaveCheckpoint(EPOCHS, path_final_save=Path(folder, "store"), monitor="loss")
        quiet: dict[str, Any] = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(max_epochs=EPOCHS, default_root_dir=folder, callbacks=[saver], **quiet)
        samples: Any = torch.arange(args.steps)
        trainer.fit(Model(args), DataLoader(samples, shuffle=True))
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="in each of three epochs")
    parser.add_argument("--step_seconds", type=float, default=0.1, help="of sleep, as if a device worked")
    parser.add_argument("--megabytes", type=int, default=1, help="of the weights and the optimizer")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    pairs = [(seconds_to_fit(args, False), seconds_to_fit(args, True)) for _ in range(args.rounds)]
    stock, ours = map(statistics.median, zip(*pairs))
    print(f"Stock: {stock:.1f} s. Ours: {ours:.1f} s, which is {ours / stock:.3f} times as long.")


if __name__ == "__main__":
    main()
