"""Whole captions against one sample a prefix, and memory: python -m benchmarks.captions"""

from __future__ import annotations

import common  # noqa: F401

# isort: split
import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import train_keras
from benchmarks.measure import DATA, python, seconds
from common.frameworks import keras as backend
from config import CaptionConfig
from tasks.captions import data, sample, words

CAPTIONS = 640


class RandomFeatures:
    def __getitem__(self, keys: list[str]) -> np.ndarray:
        return np.random.default_rng(0).random((len(keys), 2048), np.float32)


def per_prefix(cfg: CaptionConfig, ours: keras.Model, rows: np.ndarray) -> Any:
    """The usual recipe at the same sizes: each prefix is a sample, with a one-hot next word."""
    size = ours.output_shape[-1]
    features, ids = keras.Input((2048,)), keras.Input((cfg.max_words + 1,), dtype="int32")
    image = layers.Reshape((1, -1))(layers.Dense(cfg.embedding_size)(features))
    x = layers.Add()([layers.Embedding(size, cfg.embedding_size)(ids), image])
    model = keras.Model([features, ids], layers.Dense(size, "softmax")(layers.LSTM(cfg.hidden_size)(x)))
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
    samples = [(row[:length], row[length]) for row in rows for length in range(1, np.count_nonzero(row))]

    def batches() -> Iterator[Any]:
        for start in range(0, len(samples), cfg.batch_size):
            prefixes, targets = zip(*samples[start : start + cfg.batch_size])
            inputs = RandomFeatures()[list(targets)], keras.utils.pad_sequences(prefixes, cfg.max_words + 1)
            yield inputs, keras.utils.to_categorical(targets, size)

    return lambda: model.fit(batches(), shuffle=False, verbose=0)


def speed() -> None:
    cfg = CaptionConfig()
    backend.setup(cfg)
    photos = data.load(DATA / "flickr8k", "Flickr8k.token.txt")["train"]
    captions = [caption for photo in photos for caption in photo.captions]
    vocabulary = words.vocabulary(captions, cfg.min_count, cfg.max_vocabulary)
    model, decoder = train_keras.networks(cfg, vocabulary)
    train_keras.compile_model(cfg, decoder)
    chosen = np.random.default_rng(0).permutation(len(captions))[:CAPTIONS]
    features: Any = RandomFeatures()
    rows = list(chosen.reshape(-1, cfg.batch_size))
    batches = backend.dataset(train_keras.examples(cfg, photos, model, features)[0], lambda: rows, len(rows))
    ours = partial(decoder.fit, batches, shuffle=False, verbose=0)
    theirs = per_prefix(cfg, decoder, words.encode(captions, vocabulary, cfg.max_words)[chosen])
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(4)][1:]
    fast, slow = (CAPTIONS / statistics.median(times) for times in zip(*pairs))
    print(f"captions a second: {fast:.0f} whole, {slow:.0f} by prefix: {fast / slow:.1f}x")


def memory(folder: Path) -> None:
    os.environ["RESUMABLE_TRAINING_CACHE"] = str(folder / "cache")
    for count in (600, 6000):
        flags = [
            f"--data_url={sample.write(folder / f'data{count}', count)}",
            f"--output_dir={folder}/out{count}",
        ]
        cost = python("train_keras.py", *flags, "--imagenet=false", "--image_size=32", "--epoch_size=1")
        print(f"features and one epoch of {count} images: peak {cost.peak_mb:.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        memory(Path(folder))
    speed()


if __name__ == "__main__":
    main()
