"""Make MindSpore's `Model.train` resumable with one more callback."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
from mindspore import nn

from common.errors import UserError
from common.frameworks.generic import callbacks
from common.frameworks.mindspore.data import PipelineSource
from common.frameworks.mindspore.shown import TrainerState
from common.run import Run


class Resumable(ms.train.Callback):
    """Starts or resumes the run. Give `Model.train` its `batches` and `epochs`, and list it last.

    `others` are the optimizer and any further cells or parameters to keep. `evaluate` returns the metrics
    of an epoch. `sink_size` turns data sink mode on, with that many steps in a sink. `data` is as in
    `Run.resume`.
    """

    def __init__(
        self,
        run: Run,
        net: nn.Cell,
        *others: nn.Cell | ms.Parameter,
        evaluate: Callable[[], Mapping[str, float]] | None = None,
        sink_size: int = 0,
        data: Any = "",
    ) -> None:
        super().__init__()
        self.run, self.evaluate, self.state = run, evaluate, TrainerState(net, *others)
        self.sink_size = sink_size if run.cfg.mode == "train" else 0
        self.state.loads_in_threads = True
        run.resume(self.state, data)
        self._epochs_left = run.epochs()
        self._is_in_epoch = False
        self._dataset: Any = None
        self._batches: Iterator[Any] = iter(())  # of the epoch or the sink that is running

    def batches(self, dataset: ds.Dataset) -> ds.Dataset:
        """The training data, seeded for each epoch and without the batches that are finished."""
        self._dataset, self._steps = dataset, dataset.get_dataset_size()
        if self.sink_size and (self._steps % self.sink_size or self._steps_done % self.sink_size):
            raise UserError(
                f"sink_size is {self.sink_size}, and an epoch has {self._steps} steps: "
                "choose a sink_size that divides them, and keep it for the whole run."
            )
        self.run.show_data(dataset)
        self._source = PipelineSource(dataset, self.run.seeds, is_one_iterator=True)
        given = self._sink_dataset() if self.sink_size and self._steps_left else copy.copy(dataset)
        if self.sink_size and self._steps_left:
            self._all_sinks = given.create_tuple_iterator  # a CPU has no sink, and reads it batch by batch
        given.create_tuple_iterator = lambda *args, **options: self
        return given

    @property
    def epochs(self) -> dict[str, Any]:
        """More arguments for `Model.train`. In data sink mode, it counts each sink as an epoch."""
        record = self.run.record
        if self.run.cfg.mode != "train" or record.finished:
            return {"epoch": 1, "dataset_sink_mode": False}  # it refuses 0, so it gets an empty epoch
        if not self.sink_size:
            return {"epoch": record.last_epoch, "initial_epoch": record.epoch, "dataset_sink_mode": False}
        if not self._dataset:
            raise ValueError("call resumable.batches(dataset) before resumable.epochs")
        if not self._steps_left:
            return {"epoch": 1, "dataset_sink_mode": False}
        return {
            "epoch": self._steps_left // self.sink_size,
            "dataset_sink_mode": True,
            "sink_size": self.sink_size,
        }

    def __next__(self) -> Any:
        """`Model.train` takes its batches from here."""
        return next(self._batches)

    def on_train_begin(self, run_context: ms.train.RunContext) -> None:
        facts = run_context.original_args()
        if self._dataset is None or facts.train_dataset is self._dataset:
            raise ValueError("call model.train(train_dataset=resumable.batches(...), **resumable.epochs)")
        self.state.check_has(facts.optimizer)
        given = facts.list_callback
        if any(map(callbacks.counters_of, given[given.index(self) :])):
            raise ValueError("list Resumable last among the callbacks: it saves what the others have counted")
        self.state.take(facts.train_network, [each for each in given if each is not self])
        self._sinks: Iterator[Any] | None = None
        if not self.sink_size:
            facts.cur_step_num = self.run.record.step  # for the callbacks that count steps
        elif self._begin_epoch() and not self._rows_left:  # the last job stopped during an evaluation
            self._end_epoch(run_context)

    def on_train_epoch_begin(self, run_context: ms.train.RunContext) -> None:
        facts = run_context.original_args()
        self._batches = iter(())
        if not (self._is_in_epoch or self._begin_epoch()):
            return
        if not self.sink_size:
            if facts.dataset_sink_mode:
                raise ValueError("for data sink mode, give Resumable a sink_size")
            if self.run.cfg.mode == "train" and facts.cur_epoch_num != self.run.record.epoch + 1:
                raise ValueError(
                    "give model.train the arguments **resumable.epochs, so that it follows the run"
                )
            self._batches = self.run.iterate(self._source)
        elif not facts.dataset_sink_mode:
            self._sinks = self._sinks or iter(self._all_sinks(num_epochs=1))
            self._batches = itertools.islice(self._sinks, self.sink_size)

    def on_train_step_end(self, run_context: ms.train.RunContext) -> None:
        outputs = run_context.original_args().net_outputs
        if (
            isinstance(outputs, tuple)
            and len(outputs) == 3
            and getattr(outputs[1], "dtype", None) == ms.bool_
        ):
            # MindSpore's own step with a loss scale returns the loss, whether it overflowed, and the scale.
            self.state.reported += (1, 0) if outputs[1].asnumpy().any() else (0, 1)
        if not self.sink_size:
            self.run.step_done(loss=_loss_of(run_context))

    def on_train_epoch_end(self, run_context: ms.train.RunContext) -> None:
        if not self._is_in_epoch:
            return
        if self.sink_size:  # a sink reports only its last loss
            self.run.step_done(loss=np.full(self.sink_size, _loss_of(run_context)))
            self._rows_left -= self.sink_size
        if not self.sink_size or not self._rows_left or run_context.get_stop_requested():
            self._end_epoch(run_context)

    @property
    def _steps_left(self) -> int:
        record = self.run.record
        return 0 if record.finished else (record.last_epoch - record.epoch) * self._steps - self._steps_done

    @property
    def _steps_done(self) -> int:
        return self.run.record.position.sample // self.run.group.size

    def _begin_epoch(self) -> bool:
        self._is_in_epoch = next(self._epochs_left, None) is not None
        if self._is_in_epoch and self.sink_size:
            self._rows_left = len(self.run.batches(self._steps * self.run.group.size, 1))
        return self._is_in_epoch

    def _end_epoch(self, run_context: ms.train.RunContext) -> None:
        of_fit = run_context.original_args().get("metrics") or {}
        metrics = self.evaluate() if self.evaluate else of_fit
        self._is_in_epoch = False
        self.run.epoch_done(run_context.get_stop_requested(), **metrics)

    def _sink_dataset(self) -> ds.Dataset:
        self._source.find_generators(self.run.record, self.state, self.run.record.epoch)
        first = self.run.record.epoch * self._steps + self._steps_done
        remaining = RemainingBatches(self._source, first, self._steps_left)
        names = self._dataset.get_col_names()
        return ds.GeneratorDataset(remaining, names, shuffle=False, python_multiprocessing=False)


class RemainingBatches:
    """The rest of a run as one data set, since a sink reads ahead across the ends of epochs."""

    def __init__(self, source: PipelineSource, first: int, count: int) -> None:
        self.source, self.first, self.count = source, first, count
        self.steps = source.length()

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        first_epoch, finished = divmod(self.first, self.steps)
        for epoch in range(first_epoch, (self.first + self.count) // self.steps):
            for batch in self.source.batches_after(epoch, finished if epoch == first_epoch else 0):
                yield tuple(column.asnumpy() for column in batch)

    def __deepcopy__(self, memo: object) -> RemainingBatches:
        return self  # MindSpore copies a source, and this one has no state to copy


def _loss_of(run_context: ms.train.RunContext) -> float:
    outputs = run_context.original_args().net_outputs
    loss = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
    return float(np.mean(loss.asnumpy()))
