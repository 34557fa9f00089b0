import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from common.frameworks.torch import State, setup
from common.run import Run

with Run(setup=setup) as run:
    torch.manual_seed(3)
    data = torch.randn(64, 8)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 8))
    fully_shard(net, mesh=init_device_mesh("cpu", (run.group.size,)))
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    run.resume(State(net, optimizer))
    for batch in run.steps(loader, total=24, every=8):
        loss = (net(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step_done(loss=loss)
