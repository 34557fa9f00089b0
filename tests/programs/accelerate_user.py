"""A plain accelerate loop: python accelerate_user.py --kind plain|stateful|seedable|stream

DIE_AT kills it after that step, once what it saved is uploaded.
"""

import os
import signal

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from common.frameworks.torch import State
from common.run import Run


class Stream(IterableDataset):
    def __iter__(self):
        return (row + torch.randn(4) for row in x)


torch.manual_seed(1)
x = torch.randn(40, 4)
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
run = Run(kind="plain", epoch_size=3)
kind = run.cfg.kind
loading = DataLoaderConfiguration(
    use_stateful_dataloader=kind == "stateful", use_seedable_sampler=kind == "seedable"
)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=loading)
loader = DataLoader(Stream(), 4) if kind == "stream" else DataLoader(x, 4, shuffle=True)
net, optimizer, scheduler, loader = accelerator.prepare(net, optimizer, scheduler, loader)

with run:
    run.resume(State(net, optimizer, scheduler))
    for _ in run.epochs():
        for batch in run.iterate(loader):
            with accelerator.accumulate(net):
                loss = net(batch).square().mean()
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                run.step_done(loss=loss)
                if str(run.record.step) == os.environ.get("DIE_AT"):
                    run.wait_until_saved()
                    os.killpg(0, signal.SIGKILL)
        run.epoch_done()
