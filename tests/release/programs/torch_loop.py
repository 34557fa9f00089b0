import os
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from common.frameworks.torch import State
from common.run import Run

KIND = os.environ["KIND"]


class Noisy(Dataset):
    def __init__(self):
        self.rows = torch.randn(32, 4)
        self.of_inputs = random.Random(7)
        self.of_targets = random.Random(7 if KIND == "paired" else 8)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] * np.random.uniform(0.9, 1)
        return row * self.of_inputs.choice([-1, 1]), row.sum(0, keepdim=True) + self.of_targets.choice(
            [-1, 1]
        )


def step(inputs, targets):
    loss = (net(inputs) - targets).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.step_done(loss=loss)


def evaluate():
    return {"val_loss": net[1].weight.square().sum().item()}


torch.manual_seed(42)
loader = DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(5))
net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(net.parameters(), 0.05)

with Run(epoch_size=3) as run:
    run.resume(State(net, optimizer))
    if KIND == "steps":
        for batch in run.steps(loader, total=25, every=10, evaluate=evaluate):
            step(*batch)
    else:
        for _ in run.epochs():
            for batch in run.iterate(loader):
                step(*batch)
            run.epoch_done(**evaluate())
