"""A PyTorch loop that can leave one kind of state out of State, or act like a device that adds noise."""

import os
import random

import torch

from common.frameworks.torch import State
from common.run import Run

FORGET = os.environ.get("FORGET")
IS_NOISY = "NOISY" in os.environ


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class NoisyState(State):
    def environment(self):
        return {"device": "a noisy GPU"}


torch.set_num_threads(int(os.environ.get("THREADS", 1)))
torch.manual_seed(1)
x = torch.randn(40, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
kept = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), "counter": Counter()}
own_generator = random.Random(1)

with Run(epoch_size=2, batch_size=4) as run:
    others = [each for name, each in kept.items() if name != FORGET]
    run.resume((NoisyState if IS_NOISY else State)(net, optimizer, *others))
    for _ in run.epochs():
        for indices in run.batches(len(x)):
            if str(run.record.step + 1) == os.environ.get("DIE_AT"):
                run.wait_until_saved()
                os.kill(os.getpid(), 9)
            kept["counter"].count += 1
            shift = own_generator.random() if FORGET == "generator" else 0
            noise = random.SystemRandom().uniform(-1e-5, 1e-5) if IS_NOISY else 0
            loss = (net(x[indices]) - y[indices] + shift + 1 / kept["counter"].count).square().mean()
            loss = loss * (1 + noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            kept["scheduler"].step()
            run.step_done(seconds=random.SystemRandom().random(), loss=loss.item())
        run.epoch_done()
