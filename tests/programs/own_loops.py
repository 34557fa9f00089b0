"""PyTorch programs as users write them: python own_loops.py --program NAME

DIE_AT kills a program after that step, once what it saved is uploaded.
"""

import argparse
import collections
import dataclasses
import enum
import itertools
import os
import random
import signal

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import transforms

from common.frameworks.torch import State, parallel, setup
from common.run import Run
from common.solver import Solver

COUNT = 26
PIXELS = np.random.default_rng(0).integers(0, 256, (COUNT, 8, 8, 3), np.uint8)
AUGMENT = transforms.Compose(
    [transforms.RandomResizedCrop(4), transforms.ColorJitter(0.3, 0.3), transforms.ToTensor()]
)


def sample(index):
    """It draws from all three global generators."""
    with open("loaded", "a") as file:
        print(index, file=file)
    image = AUGMENT(Image.fromarray(PIXELS[index])).flatten()
    return image + random.random() / 10 + np.random.rand() / 10, index % 3


class Images(data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return sample(int(index))


class Ragged(Images):
    def __getitem__(self, index):
        image, label = sample(int(index))
        return {"values": image[: 40 + index % 8], "label": label}


def pad(samples):
    values = [nn.functional.pad(each["values"], (0, 48 - len(each["values"]))) for each in samples]
    return torch.stack(values) * random.uniform(0.9, 1), torch.tensor([each["label"] for each in samples])


class Stream(data.IterableDataset):
    def __iter__(self):
        order = random.sample(range(COUNT), COUNT)
        worker = data.get_worker_info()
        return map(sample, order[worker.id :: worker.num_workers] if worker else order)


class Shard(data.IterableDataset):
    """A stream that keeps its own place."""

    place = 0

    def __iter__(self):
        while self.place < COUNT:
            self.place += 1
            yield sample(self.place - 1)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class UsedUpShard(Shard):
    """It gives batches, and never starts again."""

    def __iter__(self):
        while self.place < 7:
            self.place += 1
            yield data.default_collate([sample(self.place), sample(self.place + 7)])


class Buckets:
    def __init__(self):
        self.batches = np.arange(24).reshape(6, 4).tolist()

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class Prefetcher:
    """As timm's: it wraps a loader, and holds one batch back."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        held = None
        for batch in self.loader:
            yield from [held] if held else []
            held = batch
        yield held


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class InfiniteLoader(data.DataLoader):
    """As Ultralytics': one iterator, made at once, serves all epochs."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        object.__setattr__(self, "batch_sampler", Repeated(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))


def seed_with_its_number(worker):
    random.seed(worker)
    np.random.seed(worker)
    torch.manual_seed(worker)


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.optimizer, self.after = optimizer, after


def endless_batches():
    while True:
        yield data.default_collate([sample(random.randrange(COUNT)) for _ in range(4)])


def own_generator_batches():
    for _ in range(7):
        yield data.default_collate([sample(random.SystemRandom().randrange(COUNT)) for _ in range(4)])


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Statistics:
    calls: int = 0
    recent: collections.deque = dataclasses.field(default_factory=lambda: collections.deque(maxlen=3))


class Unusual(nn.Module):
    """A lazy layer, a layer that never runs, a mask of -inf, and extra state of many types."""

    def __init__(self):
        super().__init__()
        self.lazy, self.unused = nn.LazyLinear(3), nn.LazyLinear(2)
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        self.extra = {"phase": Phase.EARLY, "statistics": Statistics(), "seen": set(), "scale": np.ones(1)}
        self.extra["generator"] = np.random.default_rng(0)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def forward(self, x):
        extra = self.extra
        extra["statistics"].calls += 1
        extra["statistics"].recent.append(extra["generator"].random())
        extra["seen"].add(extra["statistics"].calls % 5)
        extra["phase"] = Phase.LATE if extra["statistics"].calls > 8 else extra["phase"]
        extra["scale"] = extra["scale"].astype(np.float64) * 0.99
        shift = sum(extra["statistics"].recent) + len(extra["seen"]) + extra["phase"].value
        return nn.functional.pad(self.lazy(x * float(extra["scale"][0]) + shift / 10), (0, 1)) + self.mask


class Trainer:
    """It keeps its own position, and the generator that its dropout draws from."""

    done = 0

    def state_dict(self):
        return {"done": self.done, "generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.done = state["done"]
        torch.set_rng_state(state["generator"])


class TrainerState(State):
    keeps_position = True


class Program:
    def __init__(self, run, args):
        self.run, self.args = run, args
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(48, 8), nn.Dropout(0.2), nn.Linear(8, 3))
        self.optimizer = torch.optim.Adam(self.net.parameters(), args.lr)

    def loader(self, **options):
        return data.DataLoader(Images(), 4, shuffle=True, num_workers=self.args.workers, **options)

    def loss(self, batch):
        inputs, labels = map(torch.as_tensor, batch)
        return nn.functional.cross_entropy(self.net(inputs * np.random.uniform(0.9, 1)), labels)

    def step(self, *batches):
        self.optimizer.zero_grad()
        for batch in batches:
            loss = self.loss(batch) / len(batches)
            loss.backward()
        self.optimizer.step()
        return loss.item()

    def done(self, loss):
        self.run.step_done(loss=loss)
        if str(self.run.record.step) == os.environ.get("DIE_AT"):
            self.run.wait_until_saved()
            os.killpg(0, signal.SIGKILL)
        if str(self.run.record.step) == os.environ.get("TERMINATE_AT"):
            os.killpg(0, signal.SIGTERM)

    def train(self, batches_of_epoch, *others):
        self.run.resume(State(self.net, self.optimizer, *others))
        for _ in self.run.epochs():
            for batch in batches_of_epoch():
                self.done(self.step(batch))
            self.run.epoch_done(val_loss=torch.rand(1).item())

    def iterate(self, loader, **options):
        self.train(lambda: self.run.iterate(loader, **options))

    # The programs:

    def shuffled(self):
        self.iterate(self.loader())

    def own_generator_and_persistent_workers(self):
        self.args.workers = 2
        self.iterate(self.loader(generator=torch.Generator(), persistent_workers=True, drop_last=True))

    def wrapped_persistent_workers(self):
        self.args.workers = 1
        self.iterate(Prefetcher(self.loader(persistent_workers=True, worker_init_fn=seed_with_its_number)))

    def one_iterator_for_all_epochs(self):
        workers = 1 if self.args.variant else 0
        options = {"generator": torch.Generator().manual_seed(7), "num_workers": workers}
        self.iterate(InfiniteLoader(Images(), 4, shuffle=True, **options))

    def weighted_and_ragged(self):
        sampler = data.WeightedRandomSampler(range(1, COUNT + 1), COUNT)
        self.iterate(
            data.DataLoader(Ragged(), 4, sampler=sampler, collate_fn=pad, num_workers=self.args.workers)
        )

    def distributed(self):
        self.net = parallel(self.net)
        self.iterate(data.DataLoader(Images(), 2, sampler=data.DistributedSampler(Images())))

    def no_distributed_sampler(self):
        """In the variant, each rank has a data set of its own."""
        self.net = parallel(self.net)
        images = data.Subset(Images(), range(self.run.group.rank if self.args.variant else 0, COUNT, 2))
        self.iterate(data.DataLoader(images, 2, shuffle=True))

    def rows_as_sampler(self):
        def loader():
            return data.DataLoader(Images(), batch_sampler=self.run.batches(COUNT, 4), num_workers=2)

        self.train(lambda: self.run.iterate(loader()) if self.args.variant else loader())

    def no_iterate(self):
        loader = self.loader()
        self.train(lambda: loader)

    def load(self):
        def make_sample(index, _):
            return dict(zip(("image", "label"), sample(index)))

        self.train(
            lambda: (batch.values() for batch in self.run.load(make_sample, COUNT, 4, self.args.workers))
        )

    def stream(self):
        self.iterate(data.DataLoader(Stream(), 4, num_workers=2 if self.args.variant else self.args.workers))

    def stateful(self):
        self.iterate(StatefulDataLoader(Shard(), 4), steps=6 if self.args.variant else 0)

    def counted_in_steps(self):
        self.iterate(self.loader() if self.args.variant else endless_batches, steps=6)

    def own_generator(self):
        self.iterate(own_generator_batches)

    def accumulate(self):
        loader = data.DataLoader(Images(), 1, shuffle=True)
        self.run.resume(State(self.net, self.optimizer))
        for _ in self.run.epochs():
            for group in self.run.iterate(loader, accumulate=4):
                self.done(self.step(*group))
            self.run.epoch_done()

    def accumulate_by_hand(self):
        loader = data.DataLoader(Images(), 1, shuffle=True)
        self.run.resume(State(self.net, self.optimizer))
        for _ in self.run.epochs():
            for count, batch in enumerate(itertools.chain(self.run.iterate(loader), [None]), 1):
                if batch:
                    (loss := self.loss(batch)).backward()
                is_last = count == len(loader) if self.args.variant else not batch
                if is_last or (batch and count % 4 == 0):
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                    self.done(loss.item())
            self.run.epoch_done()

    def solver_that_carries_gradients_over(self):
        solver, loader = Solver(self.net, "cpu", accumulate=3), self.loader()
        self.run.resume(State(self.net, self.optimizer, solver))
        for _ in self.run.epochs():
            for batch in self.run.iterate(loader):
                solver.backward(self.optimizer, loss := self.loss(batch))
                self.done(loss.item())
            self.run.epoch_done()

    def unfreeze_and_decay_at_an_epochs_start(self):
        self.net[0].requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.net[2].parameters(), self.args.lr)

        def batches():
            self.optimizer.param_groups[0]["lr"] *= 0.5
            if self.run.record.epoch == 1:
                self.net[0].requires_grad_(True)
                self.optimizer.add_param_group({"params": self.net[0].parameters(), "lr": 0.002})
            return self.run.iterate(self.loader())

        self.train(batches)

    def stateful_made_anew(self):
        self.train(lambda: self.run.iterate(UsedUpShard()))

    def prefetched(self):
        def batches():
            ahead, behind = itertools.tee(self.run.iterate(self.loader()))
            next(ahead, None)
            return (batch for batch, _ in itertools.zip_longest(behind, ahead))

        self.train(batches)

    def nested_scheduler_and_eval_mode(self):
        scheduler = WarmUp(self.optimizer, lr_scheduler.ExponentialLR(self.optimizer, 0.5))

        def batches():
            items = self.run.iterate(self.loader())
            scheduler.after.step()
            if self.run.record.epoch == 1:
                self.net.eval()
            return items

        self.train(batches, scheduler)

    def two_optimizers(self):
        first, second = (torch.optim.SGD(self.net[place].parameters(), 0.1) for place in (0, 2))
        self.run.resume(State(self.net, first, second))
        for _ in self.run.epochs():
            for batch in self.run.iterate(self.loader()):
                for optimizer in (first, second):  # each pass also leaves gradients for the other
                    (loss := self.loss(batch)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                self.done(loss.item())
            self.run.epoch_done()

    def own_position(self):
        trainer = Trainer()
        self.run.resume(TrainerState(self.net, self.optimizer, trainer))
        for epoch in self.run.epochs():
            while trainer.done < 7 * (epoch + 1):
                self.optimizer.zero_grad()
                (loss := self.net(torch.randn(4, 48)).square().mean()).backward()
                self.optimizer.step()
                trainer.done += 1
                generator = torch.get_rng_state()
                self.done(loss.item())
                assert torch.equal(generator, torch.get_rng_state())
            self.run.epoch_done()

    def breaks(self):
        self.run.resume(State(self.net, self.optimizer))
        for epoch in self.run.epochs():
            for batch in self.run.iterate(self.loader()):
                self.done(self.step(batch))
                if self.run.record.step == 10:
                    break
            self.run.epoch_done()
            if epoch == 1:
                break

    def shuffled_in_place(self):
        self.iterate(data.DataLoader(Images(), batch_sampler=Buckets()))

    def unusual_state(self):
        self.net = Unusual()
        self.optimizer = torch.optim.Adam(self.net.parameters(), self.args.lr)
        self.shuffled()

    def one_cycle_and_average(self):
        loader = self.loader()
        scheduler = lr_scheduler.OneCycleLR(self.optimizer, 0.01, total_steps=self.run.cfg.epoch_size * 7)
        averaged = torch.optim.swa_utils.AveragedModel(self.net)
        self.run.resume(State(self.net, self.optimizer, scheduler, published=averaged))
        for _ in self.run.epochs():
            for batch in self.run.iterate(loader):
                loss = self.step(batch)
                scheduler.step()
                averaged.update_parameters(self.net)
                self.done(loss)
            self.run.epoch_done(fid=averaged.module[2].bias.sum().item(), rate=scheduler.get_last_lr()[0])


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--program")
parser.add_argument("--variant", action="store_true")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--ema-decay", type=float, default=0.9)
parser.add_argument("-j", dest="workers", type=int, default=0)
arguments = parser.parse_known_args()[0]
with Run(arguments, setup) as opened:
    getattr(Program(opened, arguments), arguments.program)()
