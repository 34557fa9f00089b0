"""Keras: capture and restore a model, its optimizer and metrics, and its callbacks' counters."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from common import files
from common.errors import NonFiniteError, UserError
from common.frameworks.generic import callbacks
from common.frameworks.generic.digests import BUFFERS, OPTIMIZER, WEIGHTS, free_name, of_arrays
from common.frameworks.generic.unsaved import Unsaved, items_in
from common.frameworks.keras import weights_files
from common.run import state
from common.run.check.environment import cores

VARIABLES_FILE = "variables.npz"
OTHER = "other optimizer "


class State(state.State):
    """A compiled model. A callback of your own is kept if it has `state_dict` and `load_state_dict`."""

    weights_file = "weights.keras"
    best_file = "best.keras"
    likely_cause = (
        "a callback with no state_dict, or random numbers from tf.random, which cannot be "
        "restored: draw them from keras.random, with a SeedGenerator that the model holds"
    )
    loads_in_threads = True
    is_deterministic = False  # until `use_deterministic_kernels`

    def __init__(
        self, model: keras.Model, callbacks: Sequence[Any] = (), published: keras.Model | None = None
    ) -> None:
        self.model, self.callbacks, self.published = model, list(callbacks), published or model
        if not model.optimizer.built:
            with model.distribute_strategy.scope():
                model.optimizer.build(model.trainable_variables)
        self.first_rate = self.learning_rate()
        self.has_loss_scale = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        self._loss_scale = 0.0
        self._arrays: dict[str, np.ndarray] = {}  # what was restored
        self._counters: dict[str, Any] = {}
        self._are_counters_pending = False  # restored, but not yet given to the callbacks
        self._unsaved = Unsaved((keras.optimizers.Optimizer,), _progress)
        self._frozen = {id(variable) for variable in model.non_trainable_variables}
        constants = {name: each for name, each in self._variables().items() if not each.trainable}
        self._never_finite = {name for name, each in constants.items() if not _is_finite(each.numpy())}
        try:
            self.published.to_json()
        except (NotImplementedError, TypeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(
                f"Keras cannot save this model ({reason}): give its classes a get_config, or give Resumable the "
                "part that you want to keep, as in published=generator."
            ) from None

    def shapes(self) -> dict[str, list[int]]:
        shapes = {
            name: list(variable.shape) for name, variable in _named("model", self.model.variables).items()
        }
        for layer in self.published.layers:  # other words of the same number would fit, and mean nothing
            if hasattr(layer, "get_vocabulary"):
                words = [str(word) for word in layer.get_vocabulary()]
                shapes[f"the vocabulary {files.digest(json.dumps(words).encode())[:8]}"] = [len(words)]
        return shapes

    def environment(self) -> dict[str, Any]:
        found: dict[str, Any] = {"devices": self.model.distribute_strategy.num_replicas_in_sync}
        if tf.config.list_logical_devices("GPU"):
            return {**found, "device": "GPU", "deterministic": self.is_deterministic}
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        threads = threads or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
        return {**found, "threads": threads or cores()}

    def count_devices(self) -> tuple[int, int]:
        seen = len(tf.config.list_logical_devices("GPU"))
        return min(self.model.distribute_strategy.num_replicas_in_sync, seen), seen

    def count_updates(self) -> tuple[Any, ...]:
        if not self.has_loss_scale:
            return ()
        before, self._loss_scale = self._loss_scale, float(self.model.optimizer.dynamic_scale.numpy())
        return self._loss_scale < before, self._loss_scale >= before

    def learning_rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def seed(self, random: np.random.Generator) -> None:
        if not self._unsaved.has_begun:
            self._unsaved.begin([self.model.optimizer])

    def left_out(self) -> list[str]:
        saved = [self.model.optimizer, *self._other_optimizers().values()]
        saved += [getattr(each, "inner_optimizer", None) for each in saved]
        names = sorted({type(each).__name__ for each in self._unsaved.moved() if each not in saved})
        advice = "make it and its variables attributes of the model"
        return [f"{OPTIMIZER} {name} steps but is not saved: {advice}" for name in names]

    def digests(self) -> dict[str, str]:
        parts: dict[str, list[keras.Variable]] = {}
        for name, variable in self._variables().items():
            part = BUFFERS if id(variable) in self._frozen else WEIGHTS
            parts.setdefault(part if name.startswith("model/") else OPTIMIZER, []).append(variable)
        # Unlike `numpy`, this makes no copy on a CPU.
        found = {
            part: of_arrays(np.asarray(v.value.read_value()) for v in each) for part, each in parts.items()
        }
        for callback in () if self._are_counters_pending else self.callbacks:
            text = callbacks.as_json(callbacks.counters_of(callback))
            found[free_name(f"the callback {type(callback).__name__}", found)] = of_arrays([], text)
        return found

    def capture(self) -> Callable[[Path], None]:
        variables = self._variables()
        by_id = {id(each): each for each in (*variables.values(), *self.published.variables)}
        copies = {key: np.asarray(variable.numpy()) for key, variable in by_id.items()}  # `numpy` copies
        arrays: dict[str, Any] = {name: copies[id(variable)] for name, variable in variables.items()}
        counters: dict[str, Any] = {"first_rate": self.first_rate}
        for name, parts in self._metrics().items():
            arrays[name] = np.stack([part.numpy() for part in parts])
        for name, callback in self._callbacks().items():
            counters[name] = callbacks.counters_of(callback)
            for index, array in enumerate(getattr(callback, "best_weights", None) or ()):
                arrays[f"{name}/best_weights/{index}"] = array
        places = {id(variable): place for place, variable in enumerate(self.model.variables)}
        for name, optimizer in self._other_optimizers().items():
            if optimizer.built:  # by its first step, so a restart has to know for which variables
                counters[name] = [places[id(variable)] for variable in optimizer._trainable_variables]
        text = callbacks.as_json(counters)

        def write(folder: Path) -> None:
            for name, array in arrays.items():
                if not (name.startswith("metrics") or name in self._never_finite or _is_finite(array)):
                    raise NonFiniteError(name)
            values = [(variable, copies[key]) for key, variable in by_id.items()]
            weights_files.save_with_values(self.published, values, folder / self.weights_file)
            weights_files.write_variables(folder / VARIABLES_FILE, arrays, folder / self.weights_file)
            (folder / callbacks.FILE).write_text(text)

        return write

    def restore(self, folder: Path) -> None:
        self._arrays = weights_files.read_variables(folder / VARIABLES_FILE, folder / self.weights_file)
        self._counters = json.loads((folder / callbacks.FILE).read_text())
        self._are_counters_pending = True
        for name, optimizer in self._other_optimizers().items():
            if name in self._counters and not optimizer.built:
                with self.model.distribute_strategy.scope():
                    optimizer.build([self.model.variables[place] for place in self._counters[name]])
        wanted = {
            name
            for name in self._variables()
            if not name.startswith(OTHER) or name.split("/")[0] in self._counters
        }
        if {name for name in self._arrays if name.startswith(("model/", "optimizer/", OTHER))} != wanted:
            raise UserError(state.OTHER_OPTIMIZER)
        self._apply_variables()

    def load_weights(self, path: Path, partial: bool) -> None:
        own, stored = weights_files.vocabulary_of(self.published), weights_files.stored_vocabulary(path)
        is_other = bool(own and stored) and own != stored
        weights_files.load_by_name(self.model, path, partial, other_words=len(stored) if is_other else 0)
        self._use_first_rate()

    def begin_new_schedule(self) -> None:
        """For training a finished run further: the full rate and patience again, and the same best."""
        self._use_first_rate()
        for name in self._callbacks().keys() & self._counters.keys():
            callbacks.renew_patience(self._counters[name])

    def has_metrics(self) -> bool:
        return all(name in self._metrics() for name in self._arrays if name.startswith("metrics/"))

    def apply_counters(self) -> None:
        self._are_counters_pending = False
        for name, callback in self._callbacks().items():
            callbacks.set_counters(callback, self._counters.get(name, {}))
            if best := [
                array for key, array in self._arrays.items() if key.startswith(f"{name}/best_weights/")
            ]:
                callback.best_weights = best

    def apply_all(self) -> None:
        """Everything as it was in mid-epoch."""
        self._apply_variables()
        self.apply_counters()
        for name, parts in self._metrics().items():
            values = self._arrays.get(name, np.zeros((1, *parts[0].shape)))
            if len(values) != len(parts):  # another number of devices
                values = np.stack([values.sum(0), *np.zeros((len(parts) - 1, *values.shape[1:]))])
            for part, value in zip(parts, values):
                part.assign(value.astype(part.dtype.name))

    def _apply_variables(self) -> None:
        for name, variable in self._variables().items():
            if name in self._arrays:
                variable.assign(self._arrays[name])
        if self._counters["first_rate"] != self.first_rate:  # a changed --lr
            self._use_first_rate()

    def _use_first_rate(self) -> None:
        if isinstance(self.model.optimizer.learning_rate, keras.Variable):  # else it is a schedule's
            self.model.optimizer.learning_rate = self.first_rate

    def _variables(self) -> dict[str, keras.Variable]:
        # `variables`, unlike `weights`, includes the state of dropout's seed generators.
        variables = _named("model", self.model.variables)
        variables |= _named("optimizer", self.model.optimizer.variables)
        for name, optimizer in self._other_optimizers().items():
            variables |= _named(name, optimizer.variables if optimizer.built else [])
        return variables

    def _other_optimizers(self) -> dict[str, keras.optimizers.Optimizer]:
        """Those that a model with its own `train_step` holds, as a GAN does, or one of the models in it."""
        found = {id(self.model.optimizer): ("", self.model.optimizer)}
        for number, model in enumerate([self.model, *self.model.layers]):
            for name, value in sorted(vars(model).items()):
                for index, item in enumerate(items_in(value)):
                    if isinstance(item, keras.optimizers.Optimizer):
                        found.setdefault(id(item), (f"{OTHER}{number}.{name}.{index}", item))
        own = set(map(id, self.model.variables))
        return {
            name: each
            for name, each in found.values()
            if name and own >= set(map(id, each._trainable_variables))
        }

    def _metrics(self) -> dict[str, Sequence[Any]]:
        """Each device's own sums: adding them up and dividing again would round."""
        parts_of = self.model.distribute_strategy.experimental_local_results
        return {
            name: parts_of(v.value) for name, v in _named("metrics", self.model.metrics_variables).items()
        }

    def _callbacks(self) -> dict[str, Any]:
        return callbacks.by_name(self.callbacks)


class Saved(state.State):
    """For eval, predict and export: `Run.resume` fills `model` from the run's own file."""

    weights_file, best_file = State.weights_file, State.best_file

    def __init__(self, model: keras.Model = None) -> None:
        self.model = model

    def shapes(self) -> dict[str, list[int]]:
        return {}

    def load_weights(self, path: Path, partial: bool) -> None:
        self.model = weights_files.load_model(path)


def _progress(optimizer: keras.optimizers.Optimizer) -> int:
    """Its count of steps, unless all it has is that count and a fixed learning rate, as plain SGD does."""
    is_plain = isinstance(optimizer.learning_rate, keras.Variable) and len(optimizer.variables) <= 2
    return 0 if is_plain else int(optimizer.iterations.numpy())


def _named(kind: str, variables: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    # By position: the number in "dense_3" only counts the layers that this process happens to have made.
    paths = [re.sub(r"_\d+(?=[/_]|$)", "", variable.path) for variable in variables]
    return {f"{kind}/{index}/{paths[index]}": variable for index, variable in enumerate(variables)}


def _is_finite(array: np.ndarray) -> bool:
    return np.asarray(array).dtype.kind != "f" or bool(np.isfinite(array).all())
