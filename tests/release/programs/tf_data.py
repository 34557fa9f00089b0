import os

import keras
import numpy as np
import tensorflow as tf

from common.frameworks.keras import Resumable, setup
from common.run import Run

KIND = os.environ["KIND"]

with Run(setup=setup, epoch_size=3, batch_size=4) as run:
    keras.utils.set_random_seed(9)
    x = np.random.default_rng(1).random((34, 4), np.float32)
    y = x.sum(1, keepdims=True)
    slices = tf.data.Dataset.from_tensor_slices
    if KIND == "paired":
        data = tf.data.Dataset.zip((slices(x).shuffle(64, seed=26), slices(y).shuffle(64, seed=26))).batch(4)
    elif KIND == "arrays":
        data = x, y
    else:
        noise = keras.layers.GaussianNoise(0.1, seed=3)
        data = slices((x, y)).shuffle(64).batch(4)
        data = data.map(lambda x, y: (noise(x, training=True), y + tf.random.uniform([1])))
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    resumable = Resumable(run, model)
    model.fit(resumable.batches(data), validation_data=(x, y), callbacks=[resumable], **resumable.epochs)
