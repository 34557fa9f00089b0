"""Hugging Face's Trainer with resume_from_checkpoint, or with Resumable."""

from __future__ import annotations

from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from benchmarks.peers.task import BATCH, EPOCHS, SAMPLES, SAVE_EVERY, VAL_LOSSES, Witness, X, Y
from common.frameworks.huggingface import Resumable
from common.run import Run


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.ids = labels.tolist()
        output = self.layers(torch.tensor(X[self.ids]))
        return (output - torch.tensor(Y[self.ids])).square().mean(), output


def main() -> None:
    witness = Witness()
    set_seed(1)
    net = Net(witness.width)

    class Watch(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            witness.step(state.global_step, net.ids)

    def score(_: Any) -> dict[str, float]:
        epoch = round(trainer.state.epoch) - 1
        witness.weights(f"epoch {epoch}", net.state_dict().values())
        return {"error": VAL_LOSSES[epoch]}

    arguments = TrainingArguments(
        str(witness.saves),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-4,
        eval_strategy="steps",  # by epochs, a resume from an epoch's last step would skip its evaluation
        eval_steps=SAMPLES // BATCH,
        save_steps=SAVE_EVERY,
        save_total_limit=3,
        metric_for_best_model="error",
        greater_is_better=False,
        report_to="none",
    )
    samples = [{"labels": index} for index in range(SAMPLES)]
    trainer = Trainer(net, arguments, None, samples, samples[:2], compute_metrics=score, callbacks=[Watch()])
    if witness.way == "ours":
        with Run(witness.settings()) as run:
            Resumable(run, trainer).train()
        best = witness.saves / "checkpoint" / "best"
    else:
        trainer.train(resume_from_checkpoint=get_last_checkpoint(witness.saves))
        best = trainer.state.best_model_checkpoint
    witness.weights("last", net.state_dict().values())
    net.load_state_dict(load_file(f"{best}/model.safetensors"))
    witness.weights("best", net.state_dict().values())


if __name__ == "__main__":
    main()
