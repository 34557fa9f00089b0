"""Background calls in daemon threads.

Python joins the threads of a ThreadPoolExecutor at exit, so there a request that hangs would hang the job.
The ThreadPool of multiprocessing makes a script's later call of `set_start_method` fail.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(work: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # from Python 3.12 on, no thread starts while the process exits
        run()
    return future


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = 8) -> list[R]:
    """`work` over `items`, results in order. After a failure no further item is begun."""
    waiting = list(enumerate(items))
    if len(waiting) <= 1:
        return [work(item) for _, item in waiting]
    results: dict[int, R] = {}
    turns = iter(waiting)  # the threads share it, and it ends for all when the list is cleared

    def drain() -> None:
        try:
            for index, item in turns:
                results[index] = work(item)
        finally:
            waiting.clear()

    for future in wait([in_background(drain) for _ in range(min(threads, len(waiting)))]).done:
        future.result()
    return [results[index] for index in sorted(results)]
