"""PyTorch code as other projects write it: python torch_habits.py --habit NAME"""

import argparse
import collections
import copy
import math
import os
import random

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler

from common.frameworks.torch import State, parallel, setup
from common.run import Run
from tests.programs.stops import stop_if_told

X = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)


class Sam(torch.optim.Optimizer):
    """As github.com/davda54/sam: the optimizer inside it is not in its state_dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base_optimizer = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups

    def step(self):
        self.base_optimizer.step()


class Anchored(torch.optim.Optimizer):
    """As pytorch_optimizer's TRAC: only it can restore what it keeps in the optimizer inside it."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, 0.01)
        self.param_groups, self.parameters = self.inner.param_groups, self.inner.param_groups[0]["params"]
        self.inner.state["anchors"] = {p: p.detach().clone() for p in self.parameters}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p in self.parameters:
            self.inner.state["anchors"][p].lerp_(p, 0.1)
            p.lerp_(self.inner.state["anchors"][p], 0.1)

    def state_dict(self):
        return {"anchors": list(self.inner.state["anchors"].values())}

    def load_state_dict(self, state):
        self.inner.state["anchors"] = dict(zip(self.parameters, state["anchors"]))


class PreciseMomentum(torch.optim.Optimizer):
    """Its state has other types than the weights."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            first = {"momentum": torch.zeros(p.shape), "rises": torch.zeros(p.shape, dtype=torch.int64)}
            own = self.state[p] = self.state[p] or {
                **first,
                "norms": collections.deque(maxlen=2),
                "rule": "mean",
            }
            own["momentum"].mul_(0.9).add_(p.grad)
            own["rises"] += p.grad > 0
            own["norms"].append(p.grad.float().norm())
            norm = getattr(torch.stack(list(own["norms"])), own["rule"])()
            p.sub_(0.01 * own["momentum"] / (1 + norm + own["rises"] % 2))


class Memory(nn.Module):
    """Its buffers change their type and their shape, and one has no value at first."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor(0))
        self.register_buffer("queue", torch.empty(0))
        self.register_buffer("first", None)

    def forward(self, x):
        mean = x.detach().mean()
        self.total, self.queue = self.total + mean, torch.cat([self.queue, mean[None]])[-5:]
        self.first = mean if self.first is None else self.first
        return x + (self.total + self.queue.sum() + self.first) / 100


class Tally:
    """Each rank counts in another place, so only the order of the values differs."""

    def __init__(self):
        self.counts = torch.zeros(1000)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


class Rounding(Tally):
    def load_state_dict(self, state):
        self.counts = state["counts"].round()


class Compose:
    """As albumentations', it draws from generators of its own, and shares them with its transforms."""

    def __init__(self, seed=None):
        self.random_generator, self.py_random = np.random.default_rng(seed), random.Random(seed)
        self.transforms = [
            lambda x: x + self.random_generator.normal() / 10,
            lambda x: x * self.py_random.uniform(1, 2),
        ]

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        with open("augmented", "a") as file:
            print(x[0].item(), file=file)
        return x


AUGMENT = Compose()


class Augmented(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(X[index]), Y[index]


class OwnShuffle(torch.utils.data.Sampler):
    def __init__(self):
        self.random = np.random.RandomState(3)

    def __iter__(self):
        return iter(self.random.permutation(len(X)).tolist())


class OwnStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator = torch.Generator()
        self.generator.seed()

    def __iter__(self):
        return ((X[index], Y[index]) for index in torch.randperm(len(X), generator=self.generator))


class Habits:
    def __init__(self, run):
        self.run = run
        torch.manual_seed(1)
        self.use(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)))

    def use(self, net):
        self.net, self.optimizer = net, torch.optim.Adam(net.parameters(), 0.01)

    def step(self, x, y):
        self.net.zero_grad()
        loss = (self.net(x.to(next(self.net.parameters()).dtype)) - y).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def done(self, **values):
        self.run.step_done(**values)
        stop_if_told(self.run)

    def train(self, *others, after_step=dict, state=None, batches=None):
        self.run.resume(state or State(self.net, self.optimizer, *others))
        for _ in self.run.epochs():
            for batch in batches() if batches else ((X[rows], Y[rows]) for rows in self.run.batches(len(X))):
                loss = self.step(*map(torch.as_tensor, batch))
                self.done(loss=loss, **(after_step() or {}))
            scores = {"error": self.net.eval()(X).sum().item()} if "EVALUATE" in os.environ else {}
            self.run.epoch_done(**scores)

    def iterate(self, dataset, **options):
        loader = torch.utils.data.DataLoader(dataset, 4, **options)
        self.train(batches=lambda: self.run.iterate(loader))

    # These end identical:

    def transform_with_generators(self):
        workers = int(os.environ.get("WORKERS", 0))
        self.iterate(Augmented(Compose(seed=7)), num_workers=workers, persistent_workers=bool(workers))

    def global_transform_and_own_sampler(self):
        self.iterate(Augmented(lambda x: AUGMENT(x)), sampler=OwnShuffle())

    def global_transform_in_load(self):
        self.train(batches=lambda: self.run.load(lambda index, _: (AUGMENT(X[index]), Y[index]), len(X)))

    def stream_with_a_generator(self):
        self.iterate(OwnStream())

    def unused_generator(self):
        self.iterate(Augmented(lambda x, unused=AUGMENT: x))

    def inner_optimizer(self):
        self.optimizer = Sam(self.net.parameters())
        self.train()

    def wrapper_that_restores(self):
        self.optimizer = Anchored(self.net.parameters())
        self.train()

    def lookahead(self):
        from timm.optim import create_optimizer_v2

        self.optimizer = create_optimizer_v2(self.net, "lookahead_adam", lr=0.01)
        self.train()

    def timm_plateau(self):
        """Its state_dict leaves out how long it has waited."""
        from timm.scheduler import PlateauLRScheduler

        scheduler = PlateauLRScheduler(self.optimizer, decay_rate=0.5, patience_t=6)
        self.train(scheduler, after_step=lambda: scheduler.step(self.run.record.step + 1, 1.0))

    def precise_momentum(self):
        self.optimizer = PreciseMomentum(self.net.bfloat16().parameters())
        self.train()

    def changing_buffers(self):
        self.use(nn.Sequential(Memory(), self.net))
        self.train()

    def quantization_aware(self):
        from torch.ao import quantization

        net = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))
        net.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        self.use(quantization.prepare_qat(net))
        self.train()

    def lazy_and_averaged(self):
        self.use(nn.Sequential(nn.Linear(6, 8), nn.LazyBatchNorm1d(), nn.LazyLinear(1)))
        averaged = copy.deepcopy(self.net[0])

        def average():
            averaged.weight.data.lerp_(self.net[0].weight.data, 0.1)

        self.train(averaged, after_step=average)

    def nothing_to_lose(self):
        """None of these is in State, and none needs to be."""
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.01)
        saved, unused = (torch.optim.Adam(self.net[place].parameters(), 0.01) for place in (0, 3))
        decay, told = (
            lr_scheduler.ExponentialLR(saved, 0.9),
            lr_scheduler.CosineAnnealingWarmRestarts(saved, 5),
        )
        unused.step()

        def more():
            saved.step()
            decay.step()
            told.step(self.run.record.step)
            torch.optim.Adam(self.net[3].parameters(), 0.001).step()

        self.train(state=State(self.net, saved), after_step=more)

    def undefined_iou(self):
        self.train(after_step=lambda: {"iou": math.nan if self.run.record.step % 3 else 0.5})

    def running_mean(self):
        means = [0.0]

        def smoothed():
            means.append(0.9 * means[-1] + 0.1 * self.net[0].bias.sum().item())
            return {"smooth_loss": means[-1]}

        self.train(after_step=smoothed)

    def samples_by_index(self, count=lambda run, _: run.index):
        """DCGAN draws pictures in training mode, which moves the statistics of BatchNorm."""
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 4, shuffle=True)
        self.run.resume(State(self.net, self.optimizer))
        for _ in self.run.epochs():
            for number, batch in enumerate(self.run.iterate(loader)):
                loss = self.step(*batch)
                if count(self.run, number) % 7 == 0:
                    self.net(X)
                self.done(loss=loss)
            self.run.epoch_done()

    def own_on_each_rank(self):
        tally, rank = Tally(), self.run.group.rank
        self.net = parallel(self.net)

        def count():
            tally.counts[rank] += 1
            return {"count": tally.counts[rank].item()}

        self.train(tally, after_step=count)

    def forgotten_scheduler(self):
        self.train(after_step=lr_scheduler.StepLR(self.optimizer, 5).step)

    def forgotten_warm_up(self):
        parts = [lr_scheduler.LinearLR(self.optimizer, 0.1, end, 6) for end in (1, 0.5)]
        self.train(after_step=lr_scheduler.SequentialLR(self.optimizer, parts, [6]).step)

    # These cannot:

    def samples_by_enumerate(self):
        self.samples_by_index(lambda _, number: number)

    def forgotten_optimizer(self):
        self.train(state=State(self.net))

    def scheduler_after_the_state(self):
        state = State(self.net, self.optimizer)
        self.train(state=state, after_step=lr_scheduler.StepLR(self.optimizer, 20).step)

    def optimizer_made_in_the_loop(self):
        """It steps at every fourth batch, so the first steps after a restart do not depend on it."""
        self.run.resume(State(self.net))
        for _ in self.run.epochs():
            optimizer = torch.optim.Adam(self.net.parameters())
            for rows in self.run.batches(len(X)):
                loss = (self.net(X[rows]) - Y[rows]).square().mean()
                loss.backward()
                if self.run.index % 4 == 3:
                    optimizer.step()
                    optimizer.zero_grad()
                self.done(loss=loss)
            self.run.epoch_done()

    def lossy_restore(self):
        tally = Rounding()
        tally.counts += 0.25
        self.train(tally)

    def batch_drawn_ahead(self):
        """As nanoGPT."""

        def get_batch():
            rows = torch.randint(len(X), (4,))
            return X[rows], Y[rows]

        self.run.resume(State(self.net, self.optimizer))
        batch = get_batch()
        for _ in self.run.epochs():
            for _ in self.run.batches(len(X)):
                loss = self.step(*batch)
                batch = get_batch()
                self.done(loss=loss)
            self.run.epoch_done()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--habit")
    arguments = parser.parse_known_args()[0]
    with Run(arguments, setup, epoch_size=2, batch_size=4) as opened:
        getattr(Habits(opened), arguments.habit)()
