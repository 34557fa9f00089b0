"""Make batches in worker processes. A sample depends on (seed, epoch, index), never on its worker."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import numpy as np

from common.batches import stream
from common.errors import JobError
from common.threads import in_background

Batch = tuple[np.ndarray, ...]
MakeSample = Callable[[int, np.random.Generator], Sequence[np.ndarray]]

_make_batch: Callable[[np.ndarray], Batch]  # set in each worker


def load(make_sample: MakeSample, rows: np.ndarray, seed: int, epoch: int, workers: int) -> Iterator[Batch]:
    """One batch for each row of indices, in order."""
    make_batch = partial(_stack, make_sample, seed, epoch)
    if not workers or "fork" not in multiprocessing.get_all_start_methods():
        yield from map(make_batch, rows)
        return
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _begin, (make_batch, os.getpid())
    )
    ahead: deque[Future[Batch]] = deque()
    try:
        for row in rows:
            ahead.append(pool.submit(_work, row))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    except BrokenProcessPool:
        for worker in list(pool._processes.values()):  # the others ignore the pool's own SIGTERM
            worker.kill()
        raise JobError("a loader worker died, perhaps for lack of memory: lower --num_workers.") from None
    finally:
        pool.shutdown(wait=not ahead, cancel_futures=True)


def _stack(make_sample: MakeSample, seed: int, epoch: int, row: np.ndarray) -> Batch:
    samples = [make_sample(index, stream(seed, "sample", epoch, index)) for index in row.tolist()]
    return tuple(np.stack(column) for column in zip(*samples))


def _begin(make_batch: Callable[[np.ndarray], Batch], parent: int) -> None:
    global _make_batch
    _make_batch = make_batch
    # A signal to the whole job must leave the trainer time to save. Workers follow it out.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    in_background(follow_parent)


def _work(row: np.ndarray) -> Batch:
    return _make_batch(row)
