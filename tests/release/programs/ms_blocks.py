import mindspore as ms
import numpy as np
from mindspore import nn

from common.frameworks import mindspore as backend
from common.run import Run

with Run(setup=backend.setup, epoch_size=3, batch_size=4) as run:
    ms.set_seed(1)
    x = np.random.default_rng(1).random((32, 4), np.float32)
    y = x.sum(1, keepdims=True)
    net = nn.SequentialCell(nn.Dense(4, 4), nn.BatchNorm1d(4), nn.Dense(4, 1))
    optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
    run.resume(backend.State(net, optimizer))
    steps = backend.FastTrainSteps(net, nn.MSELoss(), optimizer)
    for _ in run.epochs():
        for indices in run.blocks(len(x), 4):
            run.step_done(loss=steps.take(x[indices], y[indices], [0.01] * len(indices)))
        run.epoch_done()
