"""PyTorch's loaders, built from parts."""

import random
from itertools import starmap, zip_longest

import numpy as np
import torch
from torch.utils import data

from tests.harness.pipelines import running
from tests.harness.pipelines.meaning import BATCH, COUNT

PARTS = {
    "source": ["indices", "indices", "stream", "counting stream", "zip"],
    "subset": ["", "split", "fixed"],
    "sampler": ["", "shuffle", "generator", "weighted", "distributed", "own", "drawn again alike"],
    "noise": ["", "torch", "numpy", "python", "own torch", "own numpy", "own python", "cached"],
    "pairs": ["equal", "different"],
    "own seed": ["the script's", "constant"],
    "ranks": ["alike", "apart"],
    "workers": [0, 0, 0, 1, 2],
    "persistent": [False, True],
}
# A stopped job leaves its loader to the garbage collector, which would wait 5 seconds for each worker.
data._utils.MP_STATUS_CHECK_INTERVAL = 0.2
DRAWS = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.rand, "python": random.random}


def is_valid(recipe):
    """The rest are the differences that docs/internals/exactness.md lists."""
    has_own_noise = recipe["noise"].startswith("own")
    repeats_in_workers = has_own_noise and recipe["workers"] and not recipe["persistent"]
    hides_its_seed = recipe["noise"] == "own python" and recipe["own seed"] == "constant"
    is_global_in_workers = recipe["noise"] in DRAWS and recipe["workers"]
    seeds_its_workers = is_global_in_workers and (recipe["sampler"], recipe["own seed"]) == (
        "generator",
        "constant",
    )
    return not (repeats_in_workers or hides_its_seed or seeds_its_workers)


class Noise:
    def __init__(self, kind, seed):
        self.kind = kind
        makers = {"own torch": torch.Generator().manual_seed, "own numpy": np.random.default_rng}
        self.generator = makers.get(kind, random.Random)(seed) if kind.startswith("own") else None
        self.cache = torch.rand(COUNT).tolist() if kind == "cached" else None

    def __call__(self, index):
        if self.kind == "own torch":
            return torch.rand((), generator=self.generator).item()
        if self.generator:
            return self.generator.random()
        return self.cache[index] if self.cache else DRAWS.get(self.kind, float)()


class Pairs(data.Dataset):
    def __init__(self, recipe, seed, rank):
        self.first_id = 1000 * rank
        self.of_image = Noise(recipe["noise"], seed)
        self.of_mask = Noise(recipe["noise"], seed + 100 * (recipe["pairs"] == "different"))

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        own = self.first_id + index
        return torch.tensor([own, own, self.of_image(index), self.of_mask(index)], dtype=torch.float64)


class Stream(data.IterableDataset):
    """It shuffles by the global generator, or as webdataset does, by its count of passes."""

    def __init__(self, samples, counts_passes):
        self.samples, self.counts_passes, self.passes = samples, counts_passes, 0

    def __iter__(self):
        self.passes += 1
        worker = data.get_worker_info()
        own = (
            list(range(len(self.samples)))[worker.id :: worker.num_workers]
            if worker
            else range(len(self.samples))
        )
        shuffler = random.Random(self.passes) if self.counts_passes else random
        return (self.samples[index] for index in shuffler.sample(own, len(own)))


class OwnSampler(data.Sampler):
    def __init__(self, count, seed):
        self.count, self.generator = count, np.random.RandomState(seed)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(self.generator.permutation(self.count).tolist())


class Program:
    def __init__(self, recipe, seed, rank=0):
        self.recipe = recipe
        offset = rank * (recipe["ranks"] == "apart")
        for seed_one in (torch.manual_seed, np.random.seed, random.seed):
            seed_one(seed + offset)
        self.seed = offset + (7 if recipe["own seed"] == "constant" else seed)
        self.samples, self.validation = Pairs(recipe, self.seed, rank), None
        if recipe["subset"] == "split":
            self.samples, held_out = data.random_split(self.samples, [36, 12])
            self.validation = [[[1000 * rank + index] for index in held_out.indices]]
            self.validation = list(map(np.array, self.validation))
        elif recipe["subset"] == "fixed":
            self.samples = data.Subset(self.samples, random.sample(range(COUNT), 32))
        self.options = {"batch_size": BATCH, "num_workers": recipe["workers"]}
        self.options["persistent_workers"] = bool(recipe["workers"] and recipe["persistent"])
        self.loaders = self._make_loaders()

    def loader(self, epoch):
        first = self.loaders[0]
        if isinstance(first.sampler, data.DistributedSampler):
            first.sampler.set_epoch(epoch)
        if self.recipe["sampler"] == "drawn again alike" and self.recipe["source"] == "indices":
            first.sampler.generator.manual_seed(self.seed)
        return first if len(self.loaders) == 1 else lambda: starmap(join_halves, zip_longest(*self.loaders))

    def _make_loaders(self):
        source, count = self.recipe["source"], len(self.samples)
        if source.endswith("stream"):
            return [data.DataLoader(Stream(self.samples, source != "stream"), **self.options)]
        if source == "zip":
            seeds = self.seed, self.seed + 100 * (self.recipe["pairs"] == "different")
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            return [data.DataLoader(self.samples, BATCH, shuffle=True, generator=each) for each in generators]
        generator = torch.Generator().manual_seed(self.seed)
        options = {
            "": {},
            "shuffle": {"shuffle": True},
            "generator": {"shuffle": True, "generator": generator},
            "weighted": {"sampler": data.WeightedRandomSampler(range(1, count + 1), count)},
            "distributed": {"sampler": data.DistributedSampler(self.samples, 2, 0, seed=self.seed)},
            "own": {"sampler": OwnSampler(count, self.seed)},
            "drawn again alike": {"sampler": data.RandomSampler(self.samples, False, 24, generator)},
        }
        return [data.DataLoader(self.samples, **self.options, **options[self.recipe["sampler"]])]


def join_halves(images, masks):
    return torch.stack([images[:, 0], masks[:, 1], images[:, 2], images[:, 3]], 1)


def can_resume(recipe):
    """A stream's own count of passes is in no State, unless it lives in workers that persist."""
    return recipe["source"] != "counting stream" or bool(recipe["workers"])


def plain(recipe, seed, rank):
    return [running.plain_loop(Program(recipe, seed, rank))]


def ours(recipe, seed, rank, stops=()):
    return running.our_loop(lambda: Program(recipe, seed, rank), stops)
