import os

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
from mindspore import nn

from common.frameworks.mindspore import Resumable, setup
from common.run import Run

with Run(setup=setup, epoch_size=3) as run:
    ms.set_seed(4)
    x = np.random.default_rng(1).random((40, 4), np.float32)
    data = ds.NumpySlicesDataset((x, x.sum(1, keepdims=True)), ["x", "y"], shuffle=False)
    if os.environ["KIND"] == "split":
        data, _ = data.split([0.8, 0.2])
    data = data.shuffle(64).batch(4)
    net = nn.Dense(4, 1)
    optimizer = nn.Momentum(net.trainable_params(), 0.05, 0.9)
    resumable = Resumable(run, net, optimizer)
    model = ms.train.Model(net, nn.MSELoss(), optimizer)
    model.train(train_dataset=resumable.batches(data), callbacks=[resumable], **resumable.epochs)
