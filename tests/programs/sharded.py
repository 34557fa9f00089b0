"""A small network under fully_shard or ZeRO. It forks its own ranks, and gives each a folder of its own.

RANKS, SHARDING and FAULT in the environment steer it. A fault is "RANK STEP SIGNAL", or "RANK STEP upload".
"""

import os
import socket
import sys
import time

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from common.checkpoint import shards
from common.frameworks.torch import State, parallel, setup
from common.run import Run


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.1), nn.Linear(7, 1))


def build(sharding, ranks):
    net = network()
    if ranks > 1 and sharding == "fsdp":
        mesh = init_device_mesh("cpu", (ranks,))
        for part in (net[0], net):
            fully_shard(part, mesh=mesh)
        return net, torch.optim.AdamW(net.parameters(), 0.05)
    if sharding == "fsdp1":
        net = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
    if ranks > 1 and sharding == "zero":
        return parallel(net), ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.05)
    return net, torch.optim.AdamW(net.parameters(), 0.05)


def fail_if_due(run):
    rank, step, how = os.environ.get("FAULT", "0 0 0").split()
    if run.record.step + 1 != int(step):
        return
    run.wait_until_saved()
    run.group.gather([0])  # only rank 0 has waited
    if run.group.rank == int(rank) and how == "upload":
        shards.put_all = lambda *_: (time.sleep(0.5), os.kill(os.getpid(), 9))
    elif run.group.rank == int(rank):
        time.sleep(0.5 if how == "9" else 0)
        os.kill(os.getpid(), int(how))


def print_state(run, net, optimizer):
    """A number that depends on each value of the weights and of Adam's moments, and on its place."""
    total = 0.0
    for number, parameter in enumerate(net.parameters(), 1):
        state = getattr(optimizer, "optim", optimizer).state.get(parameter)
        for tensor in (parameter, state["exp_avg"], state["exp_avg_sq"]) if state else ():
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            total += number * (whole.double().flatten() * torch.arange(1, whole.numel() + 1)).sum().item()
    totals = run.group.gather([total])
    print(f"state {totals.sum() if hasattr(optimizer, 'optim') else total:.9f}", flush=True)


def train():
    torch.manual_seed(0)
    x = torch.randn(48, 4)
    y = x.sum(1, keepdim=True)
    with Run(setup=setup, epoch_size=3, batch_size=4) as run:
        net, optimizer = build(os.environ["SHARDING"], run.group.size)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9)
        run.resume(State(net, optimizer, scheduler))
        print_state(run, net, optimizer)
        for epoch in run.epochs():
            net.train()
            for rows in run.batches(len(x)):
                fail_if_due(run)
                loss = (net(x[rows]) - y[rows]).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                run.step_done(loss=loss.item())
            with torch.no_grad():
                error = (net.eval()(x) - y).square().mean().item()
            run.epoch_done(val_loss=[3, 1, 2][epoch % 3], error=error)
        run.load_best(State(net))
        with torch.no_grad():
            print(f"rank {run.group.rank} ends with {(net.eval()(x) - y).square().mean().item()}", flush=True)


def launch(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    children = []
    for rank in range(ranks):
        if child := os.fork():
            children.append(child)
            continue
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        sys.argv = [word.replace("{rank}", str(rank)) for word in sys.argv]
        train()
        if distributed.is_initialized():
            distributed.barrier()
        return
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    sys.exit(1 if min(statuses) < 0 else max(statuses))


if __name__ == "__main__":
    launch(int(os.environ.get("RANKS", 2)))
