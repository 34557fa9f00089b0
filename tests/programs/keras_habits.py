"""Keras code as other projects write it: python keras_habits.py --habit NAME"""

import argparse

import numpy as np

import common  # noqa: F401

# isort: split
import keras
import tensorflow as tf

from common.frameworks.keras import Resumable, setup
from common.run import Run
from tests.programs.stops import stop_if_told

X = np.random.default_rng(0).random((48, 6), np.float32)
Y = X.sum(1, keepdims=True)
OUTSIDE = {}


class Noisy(keras.utils.PyDataset):
    """It has a generator of its own."""

    def __init__(self):
        super().__init__()
        self.random, self.order = np.random.default_rng(), np.arange(len(X))

    def __len__(self):
        return 12

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows] + self.random.random(6, np.float32) / 10, Y[rows]

    def on_epoch_end(self):
        self.random.shuffle(self.order)


class TwoOptimizers(keras.Sequential):
    """As the GANs of keras.io, it steps optimizers that Keras does not know of."""

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(batch[0], batch[1], self(batch[0], training=True))
        variables = self.trainable_variables
        gradients = tape.gradient(loss, variables)
        first, second = getattr(self, "optimizers", OUTSIDE).values()
        first.apply(gradients[:2], variables[:2])
        second.apply(gradients[2:], variables[2:])
        self._loss_tracker.update_state(loss)
        return {"loss": self._loss_tracker.result()}


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--habit")
arguments = parser.parse_known_args()[0]
with Run(arguments, setup, "loss", epoch_size=2, batch_size=4) as run:
    keras.utils.set_random_seed(1)
    layers = keras.layers
    model = TwoOptimizers(
        [keras.Input([6]), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)]
    )
    if arguments.habit == "two_optimizers":
        model.optimizers = {"first": keras.optimizers.Adam(0.01), "second": keras.optimizers.RMSprop(0.01)}
    else:
        OUTSIDE.update(first=keras.optimizers.Adam(0.01), second=keras.optimizers.SGD(0.01))
    model.compile(loss="mse")
    others = [
        keras.callbacks.ReduceLROnPlateau("loss"),
        keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
    ]
    resumable = Resumable(run, model, others)
    stop = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: stop_if_told(run))
    callbacks = [stop, *others, resumable]
    model.fit(resumable.batches(Noisy()), callbacks=callbacks, shuffle=False, verbose=0, **resumable.epochs)
