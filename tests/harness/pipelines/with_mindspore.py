"""mindspore.dataset pipelines, built from parts."""

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
from mindspore.dataset import transforms

from tests.harness.pipelines import running
from tests.harness.pipelines.meaning import BATCH, COUNT, EPOCHS

PARTS = {
    "source": ["slices", "indices", "stream"],
    "shuffled source": [False, False, True],
    "subset": ["", "split", "split", "split after map", "split in order", "take", "held out elsewhere"],
    "order": ["", "shuffle", "zip"],
    "noise": ["", "operator", "own"],
    "pairs": ["equal", "different"],
    "made": ["once", "once", "each epoch"],
}
ds.config.set_num_parallel_workers(1)


def is_valid(recipe):
    """Made again, a generator of the script's own would repeat itself beside a shuffle that does not."""
    return not (recipe["noise"] == "own" and recipe["made"] == "each epoch")


class OwnNoise:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, value):
        return self.generator.random(1)


def make_noise(kind, seed):
    if kind == "own":
        return OwnNoise(seed)
    return transforms.RandomApply([transforms.Fill(1.0)]) if kind else transforms.Fill(0.0)


class Program:
    def __init__(self, recipe, seed, rank):
        ms.set_seed(seed)
        self.recipe, self.seed, self.first_id = recipe, seed, 1000 * rank
        self.batches, self.validation = self._build()

    def loader(self, epoch):
        return self._build()[0] if self.recipe["made"] == "each epoch" else self.batches

    def _source(self, names, first_id):
        rows = [(np.array([first_id + index], np.float64), np.zeros(1)) for index in range(COUNT)]
        kind, shuffle = self.recipe["source"], self.recipe["shuffled source"]
        if kind == "slices":
            return ds.NumpySlicesDataset(tuple(map(np.stack, zip(*rows))), names, shuffle=shuffle)
        if kind == "indices":
            return ds.GeneratorDataset(rows, names, shuffle=shuffle)
        stream = ds.GeneratorDataset(lambda: iter(rows), names, shuffle=False)
        return stream.shuffle(COUNT) if shuffle else stream

    def _half(self, names, seed):
        kind, rows, held_out = self.recipe["subset"], self._source(names, self.first_id), None
        if kind == "split after map":
            rows = rows.map(transforms.TypeCast(ms.float64), names[0])
        if kind.startswith("split"):
            rows, held_out = rows.split([36, 12], randomize=kind != "split in order")
        elif kind == "take":
            rows, held_out = rows.take(36), self._source(names, self.first_id).skip(36)
        elif kind == "held out elsewhere":
            held_out = self._source(names, 500).split([36, 12])[1]
        if self.recipe["order"]:
            rows = rows.shuffle(COUNT)
        return rows.map(make_noise(self.recipe["noise"], seed), names[1]), held_out

    def _build(self):
        images, held_out = self._half(["image", "of image"], self.seed)
        other_seed = self.seed + 100 * (self.recipe["pairs"] == "different")
        if self.recipe["order"] == "zip":
            rows = images.zip(self._half(["mask", "of mask"], other_seed)[0])
        else:
            rows = images.map(transforms.Duplicate(), "image", ["image", "mask"])
            rows = rows.map(transforms.Duplicate(), "of image", ["of image", "of mask"])
        rows = rows.project(["image", "mask", "of image", "of mask"])
        return rows.batch(BATCH), held_out and held_out.batch(BATCH)


def can_resume(recipe):
    return True


def plain(recipe, seed, rank):
    """A plain program makes an iterator for each epoch, or one for all, as Model.train does.

    We may read a pipeline in either way, unless the second draws a subset again which the first keeps.
    """
    fresh = running.plain_loop(Program(recipe, seed, rank))
    program = Program(recipe, seed, rank)
    iterator = program.batches.create_tuple_iterator(num_epochs=EPOCHS)
    single = running.plain_loop(program, lambda _: iterator)
    keeps_samples = len({frozenset(row[0] for row in epoch) for epoch in single.epochs}) == 1
    return [fresh, single] if keeps_samples else [fresh, fresh]


def ours(recipe, seed, rank, stops=()):
    return running.our_loop(lambda: Program(recipe, seed, rank), stops)
