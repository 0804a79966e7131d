"""Runs many units at once on threads, so that the model never waits for a stimulus."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice

import numpy as np

MAX_THREADS = 256
MMAP_THRESHOLD_BYTES = 31 * 2**20


def count_usable_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_max_concurrency(model_capacity: int = 1, core_count: int | None = None) -> int:
    """Return the maximum number of units in flight.

    This is `core_count` (at most 16) plus `model_capacity` (at least 2), capped at `MAX_THREADS`.
    """
    return min(min(core_count or count_usable_cores(), 16) + max(2, model_capacity), MAX_THREADS)


def run_in_threads[Item, Result](
    items: Iterable[Item],
    function: Callable[[Item], Result],
    on_result: Callable[[Result], None],
    on_error: Callable[[], None],
    max_in_flight: Callable[[], int] = get_max_concurrency,
) -> None:
    """Apply `function` to `items` on threads, with a bounded number in flight.

    Args:
        items: The inputs, which are consumed lazily.
        function: Processes one item.
        on_result: Called on this thread with each result, including those that follow an error.
        on_error: Called on the first error. It must make blocked calls raise `InterruptedError`.
        max_in_flight: Returns the current limit.
    """
    # Freeing a block of this size raises glibc's dynamic mmap threshold. Below that threshold
    # arrays reuse heap pages, and avoid page faults that cost a tenth of a probe's time.
    np.empty(MMAP_THRESHOLD_BYTES, np.uint8)
    queue = iter(items)
    running: set[Future[Result]] = set()
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        try:
            while True:
                free_count = max(0, max_in_flight() - len(running))
                running |= {pool.submit(function, item) for item in islice(queue, free_count)}
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    running.remove(future)
                    # `InterruptedError` is caused by another thread's error, which is reported.
                    if not isinstance(future.exception(), InterruptedError):
                        on_result(future.result())
        except BaseException:
            on_error()
            for future in running:
                if future.exception() is None:
                    on_result(future.result())
            raise
