"""Fast training steps for a small MindSpore network. The network itself stays as it was written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from common.errors import UserError
from common.frameworks.mindspore import devices
from common.frameworks.mindspore.devices import LossScale
from common.frameworks.mindspore.layers import ConvPool

# A step changes nothing in these but their weights. Within one graph, other state does not pass from step to step.
STATELESS = (
    *(nn.Conv2d, nn.Dense, nn.MaxPool2d, nn.AvgPool2d, nn.Flatten, nn.LayerNorm),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Sigmoid, nn.Tanh),
    *(nn.SoftmaxCrossEntropyWithLogits, nn.CrossEntropyLoss, nn.MSELoss, nn.L1Loss),
)
OPTIMIZERS = (nn.Momentum, nn.SGD, nn.Adam, nn.AdamWeightDecay, nn.RMSProp, nn.Adagrad)


class FastTrainSteps(nn.Cell):
    """Takes one optimizer step for each batch of a block, and is faster in two ways.

    If the network is a chain of stock layers that have no state, a whole block is one call into the graph,
    since for a small network a call costs as much as a step. Any other takes one step at a time.
    On a CPU, each Conv2d, ReLU and MaxPool2d(2, 2) in a row is also computed as one ConvPool.
    """

    def __init__(
        self, net: nn.Cell, loss_fn: nn.Cell, optimizer: nn.Optimizer, loss_scale: LossScale | None = None
    ) -> None:
        super().__init__(auto_prefix=False)
        if optimizer.is_group_lr or optimizer.dynamic_lr:
            raise UserError(
                "FastTrainSteps sets the learning rate itself: give the optimizer one plain number."
            )
        self.takes_blocks = _is_stateless(net) and _is_stateless(loss_fn) and type(optimizer) in OPTIMIZERS
        if not devices.is_accelerator():
            net = _with_conv_pools(net)
        net = devices.with_precision(net, loss_scale)
        self.step = devices.one_step(nn.WithLossCell(net, loss_fn), optimizer, loss_scale)
        self.learning_rate = optimizer.learning_rate

    def construct(self, inputs: ms.Tensor, labels: ms.Tensor, learning_rates: ms.Tensor) -> ms.Tensor:
        losses = []
        for x, y, learning_rate in zip(ops.unstack(inputs), ops.unstack(labels), ops.unstack(learning_rates)):
            ops.assign(self.learning_rate, learning_rate)
            losses.append(self.step(x, y))
        return ops.stack(losses)

    def take(self, inputs: np.ndarray, labels: np.ndarray, learning_rates: Sequence[float]) -> np.ndarray:
        """The first axis of each argument counts the steps. Returns the loss of each."""
        if len(inputs) > 1 and not self.takes_blocks:
            singles = zip(inputs[:, None], labels[:, None], np.array(learning_rates)[:, None])
            return np.concatenate([self.take(*single) for single in singles])
        self.set_train()
        losses = self(ms.Tensor(inputs), ms.Tensor(labels), ms.Tensor(np.array(learning_rates, np.float32)))
        return losses.asnumpy()


class Chain(nn.Cell):
    """As nn.SequentialCell, which would rename the parameters."""

    def __init__(self, layers: list[nn.Cell]) -> None:
        super().__init__(auto_prefix=False)
        self.layers = nn.CellList(layers, auto_prefix=False)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def _is_stateless(cell: nn.Cell) -> bool:
    if type(cell) in STATELESS:
        return all(map(_is_stateless, cell.cells()))  # a Dense layer may hold its activation
    layers = list(cell) if type(cell) is nn.SequentialCell else _layers_in_order(cell)
    return bool(layers) and all(map(_is_stateless, layers))


def _with_conv_pools(net: nn.Cell) -> nn.Cell:
    """A cell that computes the same with the same parameters. That is `net` itself if nothing can be joined."""
    layers = _layers_in_order(net)
    starts = [start for start in range(len(layers) - 2) if _can_join(*layers[start : start + 3])]
    for start in starts:
        conv = layers[start]
        joined = ConvPool(conv.in_channels, conv.out_channels, conv.kernel_size[0], weight_init="zeros")
        joined.weight = conv.weight
        layers[start] = joined
    if not starts:
        return net
    return Chain([layer for index, layer in enumerate(layers) if index - 2 not in starts])


def _layers_in_order(net: nn.Cell) -> list[nn.Cell]:
    """The layers that `construct` calls, if all it does is to give each one the output of the one before."""
    called: list[nn.Cell] = []
    outputs = [object()]

    def stand_in_for(layer: nn.Cell) -> Callable[[object], object]:
        def call(x: object) -> object:
            if x is not outputs[-1]:
                raise TypeError("not the latest output")
            called.append(layer)
            outputs.append(object())
            return outputs[-1]

        return call

    stand_ins = SimpleNamespace(**{name: stand_in_for(layer) for name, layer in net.name_cells().items()})
    try:
        is_chain = type(net).construct(stand_ins, outputs[0]) is outputs[-1]
    except Exception:  # it does something else with its input, or reads some other attribute
        return []
    return called if is_chain else []


def _can_join(conv: nn.Cell, activation: nn.Cell, pool: nn.Cell) -> bool:
    if (type(conv), type(activation), type(pool)) != (nn.Conv2d, nn.ReLU, nn.MaxPool2d):
        return False
    is_plain_conv = (conv.pad_mode, conv.stride, conv.dilation, conv.group) == ("valid", (1, 1), (1, 1), 1)
    is_square = conv.kernel_size[0] == conv.kernel_size[1]
    is_plain_pool = (
        pool.kernel_size in (2, (2, 2)) and pool.stride in (2, (2, 2)) and pool.pad_mode.lower() == "valid"
    )
    return is_plain_conv and is_square and not conv.has_bias and is_plain_pool
