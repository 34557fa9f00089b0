"""tf.data pipelines, built from parts."""

import keras
import tensorflow as tf

from tests.harness.pipelines import running
from tests.harness.pipelines.meaning import BATCH, COUNT

PARTS = {
    "subset": ["", "split", "filter", "take", "mixed"],
    "order": ["", "shuffle", "seeded", "fixed", "zip", "zip of one"],
    "noise": [
        "",
        "operator",
        "seeded operator",
        "generator",
        "layer",
        "shared layer",
        "stateless",
        "counter",
    ],
    "pairs": ["equal", "different"],
    "own seed": ["the script's", "constant"],
    "maps": [1, 2],
    "cache": ["", "", "first", "last"],
}
Dataset = tf.data.Dataset


def is_valid(recipe):
    return True


def make_noise(kind, seed):
    if kind == "generator":
        generator = tf.random.Generator.from_seed(seed)
        return lambda _: generator.uniform([])
    if kind.endswith("layer"):
        layer = keras.layers.GaussianNoise(1.0, seed=seed)
        return lambda _: layer(tf.zeros([1]), training=True)[0]
    if kind == "counter":
        counter = tf.Variable(float(seed))
        return lambda _: counter.assign_add(1.0)
    return {
        "": lambda _: tf.zeros([]),
        "operator": lambda _: tf.random.uniform([]),
        "seeded operator": lambda _: tf.random.uniform([], seed=seed),
        "stateless": lambda index: tf.random.stateless_uniform([], [seed, tf.cast(index, tf.int32)]),
    }[kind]


class Program:
    def __init__(self, recipe, seed):
        keras.utils.set_random_seed(seed)
        seed = 7 if recipe["own seed"] == "constant" else seed
        other_seed = seed + 100 * (recipe["pairs"] == "different")
        ids, held_out = self._select(recipe["subset"], Dataset.range(COUNT, output_type=tf.float32), seed)
        self.validation = held_out and held_out.batch(1).batch(BATCH)
        if recipe["cache"] == "first":
            ids = ids.cache()
        pairs = self._order(recipe["order"], ids, seed, other_seed)
        if recipe["subset"] == "take":
            pairs = pairs.take(32)

        of_image = make_noise(recipe["noise"], seed)
        of_mask = of_image if recipe["noise"] == "shared layer" else make_noise(recipe["noise"], other_seed)
        if recipe["maps"] == 1:
            rows = pairs.map(lambda image, mask: (image, mask, of_image(image), of_mask(mask)))
        else:
            rows = pairs.map(lambda image, mask: (image, mask, of_image(image)))
            rows = rows.map(lambda image, mask, noise: (image, mask, noise, of_mask(mask)))
        self.batches = (rows.cache() if recipe["cache"] == "last" else rows).batch(BATCH)

    def loader(self, epoch):
        return self.batches

    @staticmethod
    def _select(kind, ids, seed):
        if kind == "split":
            fixed = ids.shuffle(COUNT, reshuffle_each_iteration=False)
            return fixed.take(36), fixed.skip(36)
        if kind == "filter":
            trained = ids.filter(lambda _: tf.random.uniform([], seed=seed) < 0.7)
            return trained, ids.filter(lambda _: tf.random.uniform([], seed=seed) >= 0.7)
        if kind == "mixed":
            return Dataset.sample_from_datasets([ids.take(24), ids.skip(24)]), None
        return ids, None

    @staticmethod
    def _order(kind, ids, seed, other_seed):
        if kind == "zip":
            return Dataset.zip((ids.shuffle(1024, seed=seed), ids.shuffle(1024, seed=other_seed)))
        if kind == "zip of one":
            shuffled = ids.shuffle(1024, seed=seed)
            return Dataset.zip((shuffled, shuffled))
        if kind:
            ids = ids.shuffle(
                1024, seed if kind == "seeded" else None, reshuffle_each_iteration=kind != "fixed"
            )
        return ids.map(lambda each: (each, each))


def can_resume(recipe):
    return recipe["noise"] != "counter"  # the run says so


def plain(recipe, seed, rank):
    return [running.plain_loop(Program(recipe, seed))]


def ours(recipe, seed, rank, stops=()):
    return running.our_loop(lambda: Program(recipe, seed), stops)
