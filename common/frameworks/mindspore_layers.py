"""MindSpore layers that compute what the stock ones do, in a form that trains faster on a CPU."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class ConvPool(nn.Conv2d):
    """A valid convolution with no bias, then 2x2 max pooling. The weights are a plain Conv2d's.

    On a CPU, MindSpore's pooling costs more than the convolution. So training there computes the
    four candidates of each window as channels of one stride-2 convolution, and takes their maximum.
    """

    def __init__(self, in_channels: int, out_channels: int, size: int, **options: Any) -> None:
        super().__init__(in_channels, out_channels, size, pad_mode="valid", **options)
        self.pool = nn.MaxPool2d(2, 2)
        self.is_on_cpu = ms.get_context("device_target") == "CPU"
        self.strided = ops.Conv2D(4 * out_channels, size + 1, stride=2)
        self.shifted_shape = (4 * out_channels, in_channels, size + 1, size + 1)
        taps = np.eye(size * size, dtype=np.float32).reshape(-1, size, size)
        corners = [np.pad(taps, ((0, 0), (y, 1 - y), (x, 1 - x))) for y in (0, 1) for x in (0, 1)]
        self.shifts = ms.Tensor(np.stack(corners).reshape(4, size * size, -1))

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        if not (self.training and self.is_on_cpu):
            return self.pool(self.conv2d(x, self.weight))
        kernels = ops.matmul(self.weight.reshape(-1, self.shifts.shape[1]), self.shifts)
        x = self.strided(x, kernels.reshape(self.shifted_shape))
        for channels in (2 * self.out_channels, self.out_channels):
            a, b = ops.split(x, channels, 1)
            x = a + ops.relu(b - a)  # the maximum, with a cheaper gradient
        return x
