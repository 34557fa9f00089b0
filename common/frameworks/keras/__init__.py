"""Keras on TensorFlow: select the devices, and make `model.fit` resumable with one more callback."""

from __future__ import annotations

import inspect
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from common import files
from common.errors import UserError
from common.frameworks.generic import callbacks
from common.frameworks.generic.in_use import seed_globals
from common.frameworks.keras import data
from common.frameworks.keras.data import MakeBatch
from common.frameworks.keras.state import Saved, State
from common.report import log
from common.run import Run
from common.run.data.batches import NO_SAMPLE, derive_seed
from common.run.data.generators import OF_SAMPLES, Generators, are_seeded
from common.run.machine.launch import find_launch
from common.run.machine.ranks import Group
from common.settings import Settings

__all__ = ["Resumable", "Saved", "State", "dataset", "export", "load_timm", "setup", "strategy"]


def setup(cfg: Settings, cpu_devices: int = 1) -> Group:
    """Select the devices. One process drives them all; `cpu_devices` splits a CPU into several."""
    if keras.backend.backend() != "tensorflow":
        raise UserError(f"Keras is set to {keras.backend.backend()}: set KERAS_BACKEND=tensorflow.")
    if find_launch(cfg).size > 1 or os.environ.get("RANK_SIZE", "1") not in ("", "1"):
        raise UserError("Keras uses all GPUs from one process: start this job as one, with no launcher.")
    gpus = [] if cfg.device_target == "CPU" else tf.config.list_physical_devices("GPU")
    if cfg.device_target not in ("auto", "GPU" if gpus else "CPU"):
        raise UserError(
            f"--device_target is {cfg.device_target}, but TensorFlow finds none: use --device_target auto."
        )
    tf.get_logger().setLevel("ERROR")
    if cfg.deterministic or not gpus:
        use_deterministic_kernels()
    if not gpus:
        if tf.config.list_physical_devices("GPU"):
            tf.config.set_visible_devices([], "GPU")
        if cpu_devices > 1:
            parts = [tf.config.LogicalDeviceConfiguration()] * cpu_devices
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    return Group(device="GPU" if gpus else "CPU")


def use_deterministic_kernels() -> None:
    tf.config.experimental.enable_op_determinism()
    State.is_deterministic = True


def strategy() -> tf.distribute.Strategy:
    """Build and compile a model in this strategy's scope, and it trains on every device."""
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy(devices) if len(devices) > 1 else tf.distribute.get_strategy()


def load_timm(model: keras.Model, arrays: Mapping[str, np.ndarray]) -> None:
    """Fill convolutions and BatchNorms from PyTorch's tensors of the same layer names."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.Conv2D):
            layer.set_weights([arrays[f"{layer.name}.weight"].transpose(2, 3, 1, 0)])
        elif isinstance(layer, keras.layers.BatchNormalization):
            kinds = "weight", "bias", "running_mean", "running_var"
            layer.set_weights([arrays[f"{layer.name}.{kind}"] for kind in kinds])


def pool_to_grid(feature_map: Any, grid: int) -> Any:
    """Average a square map of (batch, side, side, channels) into (batch, grid, grid, channels)."""
    side = feature_map.shape[1]
    if grid > side:
        raise UserError(f"the encoder's map has only {side} by {side} places: lower --attention_grid.")
    stride = side // grid
    return keras.layers.AveragePooling2D(side - (grid - 1) * stride, stride)(feature_map)


def export(
    serve: Callable[[Any], Any], takes: tf.TensorSpec, models: Sequence[keras.Model], path: Path
) -> None:
    """Write a SavedModel of a function that calls these models."""
    archive = keras.export.ExportArchive()
    for model in models:
        archive.track(model)
    archive.add_endpoint("serve", serve, [takes])
    with tempfile.TemporaryDirectory() as folder:
        archive.write_out(folder, verbose=False)
        for file in files.visible_files(Path(folder)):
            files.copy(file, path / file.relative_to(folder))
    log.info(f"Wrote {path}, for inputs of shape {takes.shape}.")


def dataset(make_batch: MakeBatch, rows: Callable[[], Sequence[np.ndarray]], steps: int) -> tf.data.Dataset:
    """`make_batch` of each row of indices."""
    return _prefetched(lambda: map(make_batch, rows()), _signature_of(make_batch(rows()[0])), steps)


def _signature_of(batch: Any) -> Any:
    """Rows of integers, such as words, may vary in length."""

    def describe(example: np.ndarray) -> tf.TensorSpec:
        is_sequence = example.ndim == 2 and example.dtype.kind == "i"
        return tf.TensorSpec([None, *([None] if is_sequence else example.shape[1:])], example.dtype)

    return tf.nest.map_structure(describe, batch)


def _prefetched(batches: Callable[[], Iterator[Any]], signature: Any, steps: int) -> tf.data.Dataset:
    def generate() -> Iterator[Any]:
        batch = None
        given = batches()
        for _ in range(steps):  # Keras prefetches past the end of an epoch that was cut short
            batch = next(given, batch)
            if batch is None:
                return
            yield batch

    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    options = tf.data.Options()
    options.autotune.enabled = False  # an epoch's end would wait for the tuner's thread, up to a minute
    return dataset.apply(tf.data.experimental.assert_cardinality(steps)).prefetch(2).with_options(options)


class Resumable(keras.callbacks.Callback):
    """Starts or continues the run. Give `fit` its `batches` and `epochs`, and list it among the callbacks.

    It saves the other callbacks' counters. `published` is saved in place of the model, if that is part of a larger
    one. `data` is as in `Run.resume`.
    """

    def __init__(
        self,
        run: Run,
        model: keras.Model,
        others: Sequence[keras.callbacks.Callback] = (),
        published: keras.Model | None = None,
        data: Any = "",
    ) -> None:
        super().__init__()
        if not (model.built and model.compiled and model.steps_per_execution == 1):
            raise ValueError(
                "build the model and compile it, with steps_per_execution=1, before Resumable. If it has no "
                "call method, as a GAN may not, set model.built = True"
            )
        self.run, self.state = run, State(model, others, published)
        vars(model)["fit"] = partial(self._fit, model, model.fit)  # Keras shows a callback none of the others
        run.rank_by(run.monitor or "val_loss")
        run.resume(self.state, data)
        record = run.record
        self.epochs = {"initial_epoch": record.epoch, "epochs": record.epoch}
        if run.cfg.mode == "eval":  # one epoch whose steps pass idle, so that only the validation runs
            self.epochs["initial_epoch"] = max(record.epoch - 1, 0)
            self.epochs["epochs"] = max(record.epoch, 1)
        elif not record.finished:
            self.epochs["epochs"] = record.last_epoch
        self._left = run.epochs()
        self._given: list[keras.callbacks.Callback] = []  # to `fit`
        self._plan: tuple[int, ...] = ()  # the samples, the size of a batch, and the steps
        self._prepare_epoch: Callable[[int], None] = lambda epoch: None
        self._rows: Any = ()
        self._read_ahead: deque[Any] = deque()  # the batches that no step has used yet
        self._epoch = self._skipped = 0

    def batches(
        self, make_batch: Any, samples: int = 0, size: int = 0, max_steps: int = 0
    ) -> tf.data.Dataset:
        """The training data, seeded for each epoch and without the batches that are finished.

        Give it a `tf.data.Dataset` or a `PyDataset` of batches, or arrays as `(x, y)`, or a function
        `make_batch(indices)` and the number of `samples`. For arrays and a function, a batch has `size`
        samples for each device, by default --batch_size. `max_steps` shortens an epoch.
        """
        self.run.show_data(make_batch)
        if isinstance(make_batch, tf.data.Dataset):
            return self._batches_of_dataset(make_batch, max_steps)
        size = (size or self.run.cfg.batch_size) * self.state.model.distribute_strategy.num_replicas_in_sync
        held, seeds = Generators(make_batch), self.run.seeds
        is_arrays = not (callable(make_batch) or isinstance(make_batch, keras.utils.PyDataset))
        if isinstance(make_batch, keras.utils.PyDataset):
            epochs = data.PyDatasetEpochs(make_batch, seeds.seed)
            make_batch, samples, size = epochs.make_batch, len(make_batch), 1
            self._prepare_epoch = lambda epoch: epochs.begin(epoch, held)
        elif is_arrays:
            make_batch, samples = data.from_arrays(make_batch)
        if is_arrays and not seeds.is_earlier:  # as in `fit`, the last batch need not be full
            self._steps = min(math.ceil(samples / size), max_steps or samples)
        else:
            self._steps = self.run.count_steps(samples, size, max_steps)
        self._plan = samples, size, self._steps
        first_row = np.arange(min(size, samples))
        if self.run.cfg.mode != "train" or not are_seeded(
            self.run.record, held, lambda: make_batch(first_row)
        ):
            held = Generators()
        held.learn(seeds, OF_SAMPLES, 0)

        def seeded(row: np.ndarray) -> Any:
            seed_globals(derive_seed(seeds.seed, "batch", self._epoch, int(row[0])))
            held.seed(held.seeds_for("batch", self._epoch, int(row[0])))
            return make_batch(row[row != NO_SAMPLE])

        signature = _signature_of(seeded(first_row))
        return self._given_to_fit(lambda: map(seeded, list(self._rows) or [first_row]), signature)

    def on_train_begin(self, logs: Any = None) -> None:
        if any(other.model is None for other in self.state.callbacks):
            raise ValueError("give fit each callback that you gave to Resumable")
        self.state.apply_counters()  # the others have just reset themselves
        callbacks.name_what_is_not_saved(self._given)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._plan or epoch != next(self._left, None):
            raise ValueError(
                "call fit(resumable.batches(...), **resumable.epochs), so that it follows the run"
            )
        if self.params["steps"] != self._steps:
            raise ValueError("shorten an epoch with resumable.batches(max_steps=...), not steps_per_epoch")
        self._epoch = epoch
        self._prepare_epoch(epoch)
        self._rows = np.asarray(self.run.rows(*self._plan))  # `fit` reads ahead, and skips none
        self._skipped = self._steps - len(self._rows)
        if self._skipped:
            self._rejoin_epoch()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch >= self._skipped:
            if self._read_ahead:
                self.run.show_batch(self._read_ahead.popleft())
            total, count = self.run.record.scores.sums.get("loss", (0.0, 0))
            # Keras reports the epoch's mean so far.
            self.run.step_done(**{"loss": logs["loss"] * (count + 1) - total} if "loss" in logs else {})

    def on_test_begin(self, logs: Any = None) -> None:
        if self.model.distribute_strategy.num_replicas_in_sync > 1:
            for variable in self.model.non_trainable_variables:  # each device has its own batch statistics
                variable.assign(variable.numpy())  # and the first one's are what is saved

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = {name: value for name, value in logs.items() if np.ndim(value) == 0}
        self.run.epoch_done(self.model.stop_training, **metrics)

    def _fit(self, model: keras.Model, fit: Callable[..., Any], *args: Any, **options: Any) -> Any:
        call = inspect.signature(fit).bind(*args, **options)
        given = call.arguments.get("callbacks")
        given = list(getattr(given, "callbacks", None) or keras.tree.flatten(given or []))
        if self in given:
            del vars(model)["fit"]
            self._given = [each for each in given if each is not self]
            new = [each for each in self._given if each not in self.state.callbacks]
            self.state.callbacks += filter(callbacks.counters_of, new)
            if not isinstance(call.arguments["callbacks"], keras.callbacks.CallbackList):
                call.arguments["callbacks"] = [*self._given, self]  # it saves what the others have counted
        return fit(*call.args, **call.kwargs)

    def _batches_of_dataset(self, given: tf.data.Dataset, max_steps: int) -> tf.data.Dataset:
        is_endless = given.cardinality() == tf.data.INFINITE_CARDINALITY
        if is_endless and not max_steps:
            raise ValueError(
                "this dataset never ends: give resumable.batches the steps of an epoch as max_steps"
            )
        source = data.DatasetSource(given, self.run.seeds, spans_epochs=bool(max_steps))
        source.find_generators(self.run.record, self.state, 0)
        length = max_steps if is_endless else source.length()
        if not length:  # a generator may never end, so count no further than needed
            length = sum(1 for _ in islice(source.batches(0), max_steps + 1 if max_steps else None))
        is_open_ended = is_endless or (not source.length() and length > max_steps > 0)
        self._steps = self.run.count_steps(length, 1, max_steps)
        self._plan = length, 1, self._steps
        if self._steps < length and self.run.record.epoch:
            self.run.seeds.correct("trained each epoch on the first max_steps batches alone")
        streams: dict[int, Iterator[Any]] = {}  # by the number of its next batch

        def batches_from(first: int) -> Iterator[Any]:
            """As with `steps_per_epoch`, a short epoch goes on where the last one ended."""
            if is_endless:
                yield from source.batches_after(0, first)
            if is_open_ended:
                yield from islice(chain.from_iterable(map(source.batches, count())), first, None)
            first_pass, finished = divmod(first, length)
            for number in count(first_pass):
                yield from islice(source.batches_after(number, finished), length - finished)
                finished = 0

        def rest_of_epoch() -> Iterator[Any]:
            steps_left, end = len(self._rows), (self._epoch + 1) * self._steps
            if not steps_left:  # nothing is trained on this batch
                yield next(source.batches(0))
                return
            batches = streams.pop(end - steps_left, None) or batches_from(end - steps_left)
            yield from islice(batches, steps_left - 1)
            last = next(batches)
            if is_open_ended or end % length:
                streams[end] = batches
            yield last

        return self._given_to_fit(rest_of_epoch, given.element_spec)

    def _given_to_fit(self, batches: Callable[[], Iterator[Any]], signature: Any) -> tf.data.Dataset:
        def noted() -> Iterator[Any]:
            read_ahead = self._read_ahead = deque()
            for batch in batches():
                read_ahead.append(batch)
                yield batch

        self._data = _prefetched(noted, signature, self._steps)
        return self._data

    def _rejoin_epoch(self) -> None:
        """`fit` can only begin an epoch at its first step, so let the steps that are done pass idle."""
        model, step, idle = self.model, self.model.train_function, iter(range(self._skipped))
        if not self.state.has_metrics():  # under a strategy, only a step creates them
            model.evaluate(self._data.take(1), verbose=0)
        if self.run.cfg.mode == "train":
            self.state.apply_all()  # `fit` has cleared the metrics, and a scheduler may have set the rate again

        def step_or_idle(iterator: Any) -> Any:
            return step(iterator) if next(idle, None) is None else model.get_metrics_result()

        model.train_function = step_or_idle
