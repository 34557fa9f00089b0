"""MindSpore layers that compute what the stock ones do, but train faster on a CPU."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from common.frameworks.mindspore import devices

BISECTIONS = 18


class ConvPool(nn.Conv2d):
    """A valid convolution with no bias, then 2x2 max pooling. The weights are a plain Conv2d's.

    On a CPU, MindSpore's pooling costs more than the convolution. So training there computes the
    four candidates of each window as channels of one stride-2 convolution, and takes their maximum.
    """

    def __init__(self, in_channels: int, out_channels: int, size: int, **options: Any) -> None:
        super().__init__(in_channels, out_channels, size, pad_mode="valid", **options)
        self.pool = nn.MaxPool2d(2, 2)
        self.is_on_cpu = not devices.is_accelerator()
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


class DeformableConv2d(nn.Conv2d):
    """A 3x3 convolution that learns where to look, and how much each place counts (DCNv2, Zhu et al. 2019).

    It begins as a plain convolution. On a CPU it is about ten times slower than one.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, 3, stride, "pad", 1, weight_init="he_normal")
        self.offsets = nn.Conv2d(
            in_channels, 27, 3, stride, "pad", 1, has_bias=True, weight_init="zeros", bias_init="zeros"
        )
        self.strides = (1, 1, stride, stride)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        offsets = self.offsets(x)  # for each of the 9 places: its x, then its y, then its weight
        offsets = ops.concat([offsets[:, :18], 2 * ops.sigmoid(offsets[:, 18:])], 1)
        return ops.deformable_conv2d(
            x, self.weight.astype(x.dtype), offsets, (3, 3), self.strides, (1, 1, 1, 1)
        )


def resize_nearest(x: ms.Tensor, size: tuple[int, ...]) -> ms.Tensor:
    """Nearest-neighbour resizing, also to a size that is only known when an exported graph runs."""
    if ops.isconstant(size):
        return ops.ResizeNearestNeighbor(size)(x)
    return ops.ResizeNearestNeighborV2()(x, size)


def sum_of_largest(values: ms.Tensor, count: ms.Tensor) -> ms.Tensor:
    """The sum of the `count` largest of some values that are not negative.

    A graph cannot take a top k whose k varies, and sorting is slow. So this bisects for the value at which to cut.
    """
    fixed = ops.stop_gradient(values)
    cut = ops.zeros_like(count)
    stride = fixed.max()
    for _ in range(BISECTIONS):
        stride = stride / 2
        cut = cut + stride * ((fixed > cut + stride).astype(ms.float32).sum() >= count)
    return (ops.relu(values - cut).sum() + count * cut) * (count > 0)
