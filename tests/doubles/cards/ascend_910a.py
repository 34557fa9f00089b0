"""Run a MindSpore script as on an Ascend 910A: python ascend_910a.py SCRIPT [FLAGS]

There a value saturates and stays finite, and sets a register of that card alone. As in MindSpore's amp.py,
`all_finite` ignores its argument and reads the register.
"""

import importlib
import runpy
import sys

import common  # noqa: F401

# isort: split
import mindspore as ms
from mindspore import nn, ops

from common.frameworks import mindspore as backend

registers = []


class Saturating(nn.Cell):
    def __init__(self, net, loss_scale):
        super().__init__(auto_prefix=False)
        self.net = net
        self.register = ms.Parameter(ms.Tensor(0.0, ms.float32), "register", requires_grad=False)
        registers.append(self.register)

    def construct(self, x):
        ops.assign(self.register, ops.stop_gradient((x.max() > 1000).astype(ms.float32)))
        return self.net(ops.minimum(x, 1000.0))


def all_finite(gradients):
    return ops.depend(registers[0], gradients) < 1


def install():
    backend.with_precision, ms.amp.all_finite = Saturating, all_finite


if __name__ == "__main__":
    importlib.import_module("tests.doubles.cards.ascend_910a").install()  # the compiler looks its module up
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
