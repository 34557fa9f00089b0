"""MindSpore code as other projects write it: python mindspore_habits.py --habit NAME"""

import argparse

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
from mindspore import nn, ops
from mindspore.experimental import optim
from mindspore.ops import dropout

from common.frameworks.mindspore import Resumable, State, devices, setup
from common.run import Run
from tests.programs.stops import stop_if_told

X = np.random.default_rng(0).random((48, 6), np.float32)
Y = X.sum(1, keepdims=True)


class OwnDropout(nn.Dropout):
    """As in mindcv."""


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Dense(6, 8), nn.BatchNorm1d(8), nn.Dense(8, 1)
        self.layer, self.operator = OwnDropout(p=0.2), ops.Dropout(0.9)

    def construct(self, x):
        x = self.layer(self.norm(self.first(x)))
        return self.last(ops.dropout(self.operator(x)[0], 0.1, self.training))


class OnlyFunction(Net):
    def __init__(self):
        super().__init__()
        del self.layer, self.operator

    def construct(self, x):
        return self.last(dropout(self.first(x), p=0.2))


class OperatorInPlace(Net):
    def construct(self, x):
        return self.last(ops.Dropout(0.9)(self.first(x))[0])


class Noisy:
    """It has a generator of its own."""

    def __init__(self):
        self.random = np.random.default_rng()

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.random.random(6, np.float32) / 10, Y[index]


def model_train(run):
    class Stop(ms.train.Callback):
        def on_train_step_begin(self, _):
            stop_if_told(run)

    net = Net()
    optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
    model = ms.Model(net, nn.MSELoss(), optimizer)
    resumable = Resumable(run, net, optimizer)
    data = ds.GeneratorDataset(Noisy(), ["x", "y"], shuffle=True, python_multiprocessing=False).batch(4)
    model.train(train_dataset=resumable.batches(data), callbacks=[Stop(), resumable], **resumable.epochs)


def loop(run, net, optimizer, state):
    def loss_of(x, y):
        return (net(x) - y).square().mean()

    with_gradients = ms.value_and_grad(loss_of, None, optimizer.parameters)

    @ms.jit
    def step(x, y):
        loss, gradients = with_gradients(x, y)
        optimizer(gradients)
        return loss

    run.resume(state)
    net.set_train()
    for _ in run.epochs():
        for rows in run.batches(len(X)):
            run.step_done(loss=step(ms.Tensor(X[rows]), ms.Tensor(Y[rows])))
            stop_if_told(run)
        run.epoch_done()


def jit_with_a_schedule(run):
    net = OnlyFunction()
    optimizer = nn.Adam(net.trainable_params(), nn.CosineDecayLR(0.001, 0.1, 24))
    loop(run, net, optimizer, State(net, optimizer))


def eager_with_a_falling_rate(run):
    net = OnlyFunction()
    optimizer = nn.Momentum(net.trainable_params(), run.cfg.lr, 0.9)
    with_gradients = ms.value_and_grad(lambda x, y: nn.MSELoss()(net(x), y), None, optimizer.parameters)
    run.resume(State(net, optimizer))
    net.set_train()
    for _ in run.epochs():
        ops.assign(optimizer.momentum, optimizer.momentum * 0.9)
        for rows in run.batches(len(X)):
            loss, gradients = with_gradients(ms.Tensor(X[rows]), ms.Tensor(Y[rows]))
            optimizer(gradients)
            run.step_done(loss=loss)
            stop_if_told(run)
        rate = float(optimizer.learning_rate.asnumpy())
        ops.assign(optimizer.learning_rate, optimizer.learning_rate * 0.5)
        run.epoch_done(val_loss=1.0, rate=rate)


def scheduled(run, net, optimizer, step_scheduler):
    with_gradients = ms.value_and_grad(lambda x, y: nn.MSELoss()(net(x), y), None, optimizer.parameters)
    for _ in run.epochs():
        for rows in run.batches(len(X)):
            loss, gradients = with_gradients(ms.Tensor(X[rows]), ms.Tensor(Y[rows]))
            optimizer(gradients)
            step_scheduler(loss)
            run.step_done(loss=loss)
            stop_if_told(run)
        run.epoch_done()


def pytorch_style(run):
    """One scheduler first acts long after the resume, and State is given only the other."""
    devices.run_first_operator()  # else MindSpore prints a traceback as it makes a scheduler
    net = nn.Dense(6, 1)
    optimizer = optim.AdamW([{"params": [net.weight]}, {"params": [net.bias], "lr": 0.1}], 0.01)
    parts = [optim.lr_scheduler.StepLR(optimizer, size, 0.5) for size in (13, 2)]
    sequence = optim.lr_scheduler.SequentialLR(optimizer, parts, [15])
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    run.resume(State(net, optimizer, plateau))
    scheduled(run, net, optimizer, lambda loss: (sequence.step(), plateau.step(loss)))


def pytorch_style_left_out(run):
    net = nn.Dense(6, 1)
    run.resume(State(net))
    optimizer = optim.Adam(net.trainable_params())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 20)
    scheduled(run, net, optimizer, lambda _: scheduler.step())


def forgotten_optimizer(run):
    net = nn.Dense(6, 1)
    loop(run, net, nn.Adam(net.trainable_params()), State(net))


def plain_sgd(run):
    net = nn.Dense(6, 1)
    loop(run, net, nn.SGD(net.trainable_params(), 0.01), State(net))


def operator_in_place(run):
    net = OperatorInPlace()
    optimizer = nn.Adam(net.trainable_params())
    loop(run, net, optimizer, State(net, optimizer))


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--habit")
arguments = parser.parse_known_args()[0]
is_default_mode = arguments.habit.startswith(("jit_", "eager_", "pytorch_style"))  # it has no setup
with Run(arguments, None if is_default_mode else setup, epoch_size=2, batch_size=4) as opened:
    ms.set_seed(1)
    globals()[arguments.habit](opened)
