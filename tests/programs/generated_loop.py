"""A PyTorch loop that is built from parts. It calls `point` wherever the harness may stop it."""

import copy
import queue
import random
import threading

import torch

from common.frameworks.torch import State

# The first of each is the plainest, and is chosen most often.
PARTS = {
    "data": ["loader", "indices", "generator", "a wrapped loader"],
    "prefetch": ["none", "inside", "outside", "in a thread"],
    "accumulate": ["none", "by run", "by index", "by step"],
    "scheduler": [
        *("none", "each step", "after step_done", "epoch start"),
        *("before evaluation", "after evaluation", "after epoch_done"),
    ],
    "leave": ["never", "after an epoch", "inside an epoch", "the epoch only", "by an error"],
    "skipped": ["nothing", "a bad batch", "the first batch"],
    "optimizer": ["the same", "another group", "a second one", "a new one"],
    "forgotten": ["nothing", "scheduler", "counter", "generator"],
    "averaged": [False, True],
    "smooth_loss": [False, True],
    "save_every_steps": [0, 3, 4],
}
SAMPLES, BATCH, LAST_STEP = 48, 4, 9


class Count:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def read_ahead(items):
    items = iter(items)
    current = next(items, None)
    while current is not None:
        following = next(items, None)
        yield current
        current = following


def in_a_thread(items):
    """The thread takes all items at once, so that it draws no random numbers beside a step."""
    taken = queue.Queue()
    thread = threading.Thread(target=lambda: taken.put(list(items)))
    thread.start()
    thread.join()
    yield from taken.get()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def with_noise(samples):
    return torch.stack(samples) + torch.rand(1) / 10


def loader_of(loop, data):
    if loop["data"] == "generator":
        return lambda: iter(data[torch.randperm(len(data))].split(BATCH))
    if loop["data"] == "a wrapped loader":
        options = {"num_workers": 1, "persistent_workers": True, "collate_fn": with_noise}
        return Wrapper(torch.utils.data.DataLoader(data, BATCH, shuffle=True, **options))
    return torch.utils.data.DataLoader(data, BATCH, shuffle=True)


def batches_of(loop, run, data, loader):
    """Each item is the list of batches for one pass of the loop's body."""

    def prefetched():
        return read_ahead(loader() if callable(loader) else loader)

    given = prefetched if loop["prefetch"] == "inside" else loader
    if loop["data"] == "indices":
        items = ([data[row]] for row in run.batches(len(data)))
    elif loop["accumulate"] == "by run":
        items = run.iterate(given, accumulate=2)
    else:
        items = ([each] for each in run.iterate(given))
    return {"outside": read_ahead, "in a thread": in_a_thread}.get(loop["prefetch"], iter)(items)


def gives_state_everything(loop):
    """A scheduler of PyTorch's own is saved even if it is forgotten, but not a step that follows the boundary."""
    is_late = loop["scheduler"] in ("after step_done", "after epoch_done")
    return loop["forgotten"] in ("nothing", "scheduler") and loop["optimizer"] != "a new one" and not is_late


def train(loop, run, point):
    torch.manual_seed(1)
    data = torch.randn(SAMPLES, 4)
    loader = loader_of(loop, data)
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.2))
    net.append(torch.nn.Linear(6, 4))
    first = net[:3] if loop["optimizer"] == "another group" else net
    optimizer = torch.optim.SGD(first.parameters(), 0.05, momentum=0.9)
    second = torch.optim.Adam(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7) if loop["scheduler"] != "none" else None
    averaged = copy.deepcopy(net) if loop["averaged"] else None
    count, generator, smooth = Count(), random.Random(1), 0.0
    kept = {"optimizer": optimizer, "second": second, "scheduler": scheduler, "counter": count}
    others = [each for name, each in kept.items() if each and name != loop["forgotten"]]
    run.resume(State(net, *others, published=averaged))

    def schedule(place):
        if loop["scheduler"] == place:
            scheduler.step()

    for epoch in run.epochs():
        point("epoch begins")
        schedule("epoch start")
        if epoch == 1 and loop["optimizer"] == "another group":
            optimizer.add_param_group({"params": list(net[3].parameters())})
        if epoch and loop["optimizer"] == "a second one":
            optimizer = second
        if epoch and loop["optimizer"] == "a new one":
            optimizer = (
                torch.optim.Adam(net.parameters(), 0.01) if epoch == 1 or optimizer in others else optimizer
            )
        net.train()
        is_leaving = False
        try:
            for group in batches_of(loop, run, data, loader):
                point("step begins")
                if loop["leave"] == "by an error" and run.record.step == LAST_STEP:
                    raise MemoryError
                if loop["skipped"] == "a bad batch" and group[0][0, 0] > 1:
                    continue
                if loop["skipped"] == "the first batch" and run.index == 0:
                    continue
                count.value += 1
                shift = generator.random() if loop["forgotten"] == "generator" else 1 / count.value
                loss = sum((net(batch) - batch + shift).square().mean() for batch in group)
                loss.backward()
                point("after backward")
                if loop["accumulate"] == "by index" and run.index % 2 == 0:
                    continue
                if loop["accumulate"] != "by step" or run.record.step % 2:
                    optimizer.step()
                    net.zero_grad()
                    schedule("each step")
                for mean, value in zip(averaged.parameters(), net.parameters()) if averaged else ():
                    mean.data.lerp_(value.data, 0.1)
                smooth = 0.9 * smooth + 0.1 * loss.item()
                point("before step_done")
                run.step_done(loss=loss.item(), **({"smooth_loss": smooth} if loop["smooth_loss"] else {}))
                schedule("after step_done")
                point("after step_done")
                if run.record.step == LAST_STEP and loop["leave"] in ("inside an epoch", "the epoch only"):
                    is_leaving = loop["leave"] == "inside an epoch"
                    break
        except MemoryError:
            is_leaving = True
        if is_leaving:
            break
        schedule("before evaluation")
        net.eval()
        errors = []
        for batch in run.watch(data[:8].split(BATCH)):
            point("in evaluation")
            errors.append((net(batch) - batch).square().mean().item())
        schedule("after evaluation")
        point("before epoch_done")
        run.epoch_done(val_loss=sum(errors))
        schedule("after epoch_done")
        point("after epoch_done")
        if epoch == 1 and loop["leave"] == "after an epoch":
            break
    point("after the loop")
    run.load_best(State(net))
