"""A user's own Lightning script, with shuffling, dropout and a plateau scheduler."""

import importlib

import torch
from torch.utils.data import DataLoader, TensorDataset

from common.frameworks.lightning import SaveCheckpoint

LOSSES = [0.9, 0.5, 0.6, 0.4, 0.7, 0.8, 0.45, 0.85]


def train(
    folder,
    destination,
    epochs=8,
    package="lightning.pytorch",
    workers=0,
    loader=(),
    scores=(),
    trainer=(),
    start="latest",
    has_batch_norm=False,
    lr=0.01,
    **options,
):
    """Resume from `start`, by default from what the destination holds. Returns the weights and the callback."""
    pl = importlib.import_module(package)

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
            )
            if has_batch_norm:
                self.layers.insert(1, torch.nn.BatchNorm1d(8))

        def training_step(self, batch, _):
            loss = (self.layers(batch[0]) - batch[0].sum(1, keepdim=True)).square().mean()
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", LOSSES[self.current_epoch], batch_size=1, sync_dist=True)
            for name in scores:
                self.log(name, LOSSES[self.current_epoch], batch_size=1)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            every = self.trainer.check_val_every_n_epoch
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "frequency": every}]

    options = {"seed": 1, "monitor": "val_loss", "save_top_k": 3, **options}
    saver = SaveCheckpoint(6, path_final_save=destination, **options)
    data = TensorDataset(torch.linspace(-1, 1, 96).reshape(32, 3))
    settings = {
        "logger": pl.loggers.CSVLogger(folder),
        "log_every_n_steps": 1,
        "accelerator": "cpu",
        **dict(trainer),
    }
    callbacks = [saver, *settings.pop("callbacks", ())]
    net = Net()
    pl.Trainer(max_epochs=epochs, callbacks=callbacks, enable_progress_bar=False, **settings).fit(
        net,
        DataLoader(data, 4, shuffle=True, num_workers=workers, **dict(loader)),
        DataLoader(data, 32),
        ckpt_path=saver.fetch_latest() if start == "latest" else start,
    )
    return {name: tensor.tolist() for name, tensor in net.state_dict().items()}, saver
