"""One eager MindSpore `Dropout` on a million values, under `State` against the stock layer.

python -m benchmarks.dropout
"""

from __future__ import annotations

import statistics

import mindspore as ms
import numpy as np
from mindspore import nn

from benchmarks.measure import seconds
from common.frameworks.mindspore import State

PAIRS = 100


def main() -> None:
    ms.set_context(mode=ms.PYNATIVE_MODE)
    stock, ours = (nn.SequentialCell(nn.Dropout(p=0.3), nn.Dense(2, 2)).set_train() for _ in range(2))
    State(ours)
    values = ms.Tensor(np.ones((1000, 1000), np.float32))

    def median_of(layer: nn.Cell) -> float:
        return statistics.median(seconds(lambda: layer(values).asnumpy()) for _ in range(5))

    pairs = [(median_of(stock[0]), median_of(ours[0])) for _ in range(PAIRS)]
    ratio = statistics.median(own / bare for bare, own in pairs)
    print(f"{ratio:.2f}x the stock layer (median of {PAIRS} pairs)")


if __name__ == "__main__":
    main()
