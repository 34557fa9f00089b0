"""Data parallel or FSDP2 training, under any launcher: python launched.py [--sharded true] [--habit NAME]

Rank 0 prints each step, and the digest of the model that it ends with.
"""

import os
import signal
import sys
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

from common.frameworks.generic.in_use import digest_of
from common.frameworks.torch import State, parallel, setup
from common.run import Run

X = torch.linspace(-1, 1, 256).reshape(64, 4)


class OfRank:
    """Its shape differs by rank."""

    def __init__(self, rank):
        self.counts = torch.zeros(rank + 1)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts.copy_(state["counts"])


def build(run):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    if not (run.cfg.sharded or run.cfg.habit == "tensor_parallel"):
        return parallel(net)
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = distributed.init_device_mesh("cpu", (run.group.size,))
    return (
        fully_shard(net, mesh=mesh)
        if run.cfg.sharded
        else parallelize_module(net, mesh, {"0": ColwiseParallel()})
    )


def train(rank=None):
    if rank is not None:  # under mp.spawn
        distributed.init_process_group("gloo", f"file://{os.environ['MEETING']}", rank=rank, world_size=2)
    with Run(setup=setup, epoch_size=3, sharded=False, habit="", pause=0.0) as run:
        group, net = run.group, build(run)
        optimizer, own = torch.optim.Adam(net.parameters(), 0.01), OfRank(group.rank)
        run.resume(State(net, optimizer, own), data=X)
        loader = DataLoader(X, 4, sampler=DistributedSampler(X, group.size, group.rank))
        validation = DataLoader(X, 32, num_workers=1, persistent_workers=True)
        for _ in run.epochs():
            net.train()
            for batch in run.iterate(loader):
                optimizer.zero_grad()
                (loss := (net(batch) - own.counts.sum() / 100).square().mean()).backward()
                optimizer.step()
                own.counts += 1
                with torch.no_grad():
                    net(batch)  # FSDP2 then keeps the whole weights, until a `state_dict` drops them
                if group.rank == 0:
                    print("step", run.record.step + 1, flush=True)
                    warn_if_told(run.record.step + 1)
                time.sleep(run.cfg.pause)
                run.step_done(loss=loss)
            net.eval()
            with torch.no_grad():
                run.epoch_done(val_loss=sum(net(batch).mean().item() for batch in validation))
        weights = [getattr(each, "full_tensor", each.detach)() for each in net.state_dict().values()]
        if group.rank == 0:
            print("ended with", digest_of(weights), run.record.exactness.inexact or "and exact", flush=True)


def warn_if_told(step):
    """WARN is a signal's name and a step. The whole group gets it."""
    name, _, at = os.environ.get("WARN", "").partition(" ")
    if at == str(step):
        os.killpg(0, getattr(signal, name))
        time.sleep(0.5)  # a worker that it has reached is dead by now


if __name__ == "__main__":
    if "--habit=ignoring" in sys.argv:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, lambda *_: print("the script's handler"))
    if "MEETING" in os.environ:
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train()
