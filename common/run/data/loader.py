"""Make batches in worker processes. A sample depends on (seed, epoch, index), never on its worker."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from common.checkpoint.record import Record
from common.errors import JobError, UserError
from common.frameworks.generic.in_use import OneThread, keeping_globals, seed_globals
from common.run.data.batches import derive_seed, stream
from common.run.data.generators import OF_SAMPLES, Generators, are_seeded
from common.run.data.seeds import Seeds
from common.storage.threads import in_background

Batch = Any  # a tuple or a dict of arrays, like a sample
MakeSample = Callable[[int, np.random.Generator], Any]
MakeBatch = Callable[[np.ndarray], Batch]


def load(
    make_sample: MakeSample, rows: np.ndarray, seeds: Seeds, record: Record, workers: int
) -> Iterator[Batch]:
    """One batch for each row of indices, in order."""
    held, epoch = Generators(make_sample), record.epoch
    if not are_seeded(record, held, lambda: make_sample(0, np.random.default_rng(0))):
        held = Generators()
    held.learn(seeds, OF_SAMPLES, epoch)

    def batches() -> Iterator[Batch]:
        yield from _in_workers(partial(_make_batch, make_sample, held, seeds.seed, epoch), rows, workers)
        held.seed(held.seeds_for("evaluation", epoch))  # it may use the same transforms

    return batches()


def _in_workers(make_batch: MakeBatch, rows: np.ndarray, workers: int) -> Iterator[Batch]:
    if not workers or not hasattr(os, "fork"):
        for row in rows:
            with keeping_globals(), OneThread():
                batch = make_batch(row)
            yield batch
        return
    # Each worker has a pipe of its own. Python's pools share one, and hang if a worker dies while writing to it.
    pipes: dict[int, Connection] = {}
    try:
        for number in range(workers):
            pipes.update([_start_worker(make_batch, rows[number::workers])])
        readers = list(pipes.values())
        arriving = [in_background(reader.recv) for reader in readers]
        for place in range(len(rows)):
            number = place % workers
            try:
                batch, error, trace = arriving[number].result()
            except (EOFError, OSError):
                raise JobError(
                    "a loader worker died, perhaps for lack of memory: lower --num_workers."
                ) from None
            if error:
                raise error from RuntimeError(f"in a loader worker:\n{trace}")
            arriving[number] = in_background(readers[number].recv)
            yield batch
    finally:
        for pid in pipes:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _make_batch(make_sample: MakeSample, held: Generators, seed: int, epoch: int, row: np.ndarray) -> Batch:
    samples = []
    for index in row.tolist():
        seed_globals(derive_seed(seed, "sample", epoch, index))
        held.seed(held.seeds_for("sample", epoch, index))
        samples.append(make_sample(index, stream(seed, "sample", epoch, index)))
    if isinstance(samples[0], Mapping):
        return {name: _stack([sample[name] for sample in samples]) for name in samples[0]}
    return tuple(_stack(column) for column in zip(*samples))


def _stack(column: Sequence[Any]) -> np.ndarray:
    if len(shapes := {tuple(np.shape(item)) for item in column}) > 1:
        raise UserError(
            f"the samples of a batch have different shapes, {sorted(shapes)[:2]}: make them equal, or give "
            "run.iterate a DataLoader with a collate_fn."
        )
    return np.stack(column)


def _start_worker(make_batch: MakeBatch, rows: np.ndarray) -> tuple[int, Connection]:
    reader, writer = Pipe(duplex=False)
    parent = os.getpid()
    sys.stdout.flush()  # or the worker would print the same text again
    if pid := os.fork():
        writer.close()  # so that the pipe ends when the worker does
        return pid, reader
    try:
        with OneThread():  # its thread pool does not survive a fork
            _work(make_batch, rows, writer, parent)
    finally:
        os._exit(0)


def _work(make_batch: MakeBatch, rows: np.ndarray, writer: Connection, parent: int) -> None:
    # A signal to the whole job must leave the trainer time to save. Workers follow it out.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    in_background(follow_parent)
    try:
        for row in rows:
            batch = make_batch(row)
            sys.stdout.flush()
            writer.send((batch, None, ""))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            writer.send((None, error, trace))
        except Exception:  # not every error can be pickled
            writer.send((None, RuntimeError(repr(error)), trace))
