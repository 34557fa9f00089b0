"""What `Model.train` shows of itself once it has begun: its callbacks, and its training cell's own parameters."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from common.frameworks.generic import callbacks
from common.frameworks.generic.digests import free_name, of_arrays
from common.frameworks.mindspore.state import State, assign, by_name, read, write_arrays

FILE = "trainer.ckpt"
CELL, BEST = "cell/", "/best/"


class TrainerState(State):
    """A restore comes before `take`, so what it has read waits until then."""

    def __init__(self, net: nn.Cell, *others: Any) -> None:
        super().__init__(net, *(each for each in others if not isinstance(each, ms.train.Callback)))
        self._callbacks: dict[str, Any] = {}
        self._of_cell: dict[str, ms.Parameter] = {}
        self._stored_counters: dict[str, Any] = {}
        self._stored_arrays: dict[str, np.ndarray] = {}

    def take(self, cell: nn.Cell, given: Sequence[Any]) -> None:
        callbacks.name_what_is_not_saved(given)
        self._callbacks = callbacks.by_name([each for each in given if callbacks.counters_of(each)])
        own = [parameter for parameter in cell.get_parameters() if not self.holds(parameter)]
        self._of_cell = {CELL + name: parameter for name, parameter in by_name(own).items()}
        self._apply()

    def digests(self) -> dict[str, str]:
        found = super().digests()
        if self._of_cell:
            found["the parameters of the training cell"] = of_arrays(
                p.asnumpy() for p in self._of_cell.values()
            )
        for callback in self._callbacks.values():
            text = callbacks.as_json(callbacks.counters_of(callback))
            found[free_name(f"the callback {type(callback).__name__}", found)] = of_arrays([], text)
        return found

    def capture(self) -> Callable[[Path], None]:
        write_the_rest = super().capture()
        parameters = dict(self._of_cell)
        for name, callback in self._callbacks.items():
            best = getattr(callback, "best_weights_param_dict", None) or {}
            parameters |= {name + BEST + key: parameter for key, parameter in best.items()}
        arrays = {name: parameter.asnumpy().copy() for name, parameter in parameters.items()}
        counters = {name: callbacks.counters_of(callback) for name, callback in self._callbacks.items()}
        text = callbacks.as_json(counters)

        def write(folder: Path) -> None:
            write_the_rest(folder)
            if arrays:
                write_arrays(arrays, folder / FILE)
            if counters:
                (folder / callbacks.FILE).write_text(text)

        return write

    def restore(self, folder: Path) -> None:
        super().restore(folder)
        if (folder / FILE).exists():
            self._stored_arrays = read(folder / FILE)
        if (folder / callbacks.FILE).exists():
            self._stored_counters = json.loads((folder / callbacks.FILE).read_text())
        self._apply()

    def begin_new_schedule(self) -> None:
        super().begin_new_schedule()
        for counters in self._stored_counters.values():
            callbacks.renew_patience(counters)

    def _apply(self) -> None:
        assign(self._of_cell, self._stored_arrays)
        for name, callback in self._callbacks.items():
            callbacks.set_counters(callback, self._stored_counters.get(name, {}))
            of_callback = {
                key: each for key, each in self._stored_arrays.items() if key.startswith(name + BEST)
            }
            if best := {key.removeprefix(name + BEST): each for key, each in of_callback.items()}:
                callback.best_weights_param_dict = {
                    key: ms.Parameter(ms.Tensor(array), name=key) for key, array in best.items()
                }
