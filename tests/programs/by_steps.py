"""A loop that counts steps. DIE_AT kills it after that step, and DIE_IN_EVALUATION in the evaluation there."""

import os
import signal

import torch
from torch.utils.data import DataLoader

from common.frameworks.torch import State, set_learning_rate
from common.run import Run


def die_if(variable):
    if str(run.record.step) == os.environ.get(variable):
        run.wait_until_saved()
        os.killpg(0, signal.SIGKILL)


def evaluate():
    die_if("DIE_IN_EVALUATION")
    return {"val_loss": net(x).square().mean().item(), "is_last": run.record.step == run.cfg.enough}


torch.manual_seed(1)
x = torch.randn(28, 4)
net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(net.parameters())

with Run(total=25, enough=0) as run:
    run.resume(State(net, optimizer))
    for batch in run.steps(DataLoader(x, 4, shuffle=True), run.cfg.total, 10, evaluate):
        fraction = run.fraction()
        set_learning_rate(optimizer, 0.05 * (1 - fraction))
        loss = net(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step_done(loss=loss, fraction=fraction)
        die_if("DIE_AT")
