"""The process's thread pool, and the limit that stops BLAS from oversubscribing the cores that the pool uses."""

import collections
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from .interrupts import defer_interrupt

# The threads persist between calls, so their per-thread memory is reused.
_thread_pool = ThreadPoolExecutor(4 * (os.cpu_count() or 1), "distfactor")
_blas_limit_lock = threading.Lock()
_blas_limit_reference_count = 0
_blas_limiter: Any = None


def _get_blas_controller() -> ThreadpoolController:
    """Return a threadpoolctl controller for the BLAS libraries that are currently loaded."""
    return _create_blas_controller(is_scipy_loaded="scipy.linalg" in sys.modules)


@functools.cache
def _create_blas_controller(is_scipy_loaded: bool) -> ThreadpoolController:
    """Return a threadpoolctl controller from a scan of the process's loaded libraries.

    The scan is slow, so it is cached. `is_scipy_loaded` is the cache key, because SciPy loads a separate BLAS.
    """
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside the `with` block.

    The limit is process-wide, so it is reference-counted, and removed when the last block exits in any thread.
    """
    global _blas_limit_reference_count, _blas_limiter
    has_reference = False
    try:
        with defer_interrupt(), _blas_limit_lock:
            if not _blas_limit_reference_count:
                _blas_limiter = _get_blas_controller().limit(limits=1, user_api="blas")
                _release_limit_ownership()
            _blas_limit_reference_count += 1
            has_reference = True
        yield
    finally:
        with defer_interrupt(), _blas_limit_lock:
            _blas_limit_reference_count -= has_reference
            if has_reference and not _blas_limit_reference_count:
                _blas_limiter.restore_original_limits()
                _release_limit_ownership()


def _release_limit_ownership() -> None:
    """Allow other threads to change the BLAS limit that this thread has set.

    After one thread sets OpenBLAS's limit, threadpoolctl ignores the others until that thread exits a `limit` block.
    """
    with _get_blas_controller().limit():
        pass


def run_parallel[Item, Output](
    thread_count: int,
    function: Callable[[Item], Output],
    items: Sequence[Item],
    on_failure: Callable[[], None] | None = None,
) -> list[Output]:
    """Apply `function` to each of `items` on up to `thread_count` threads, and return the results in order.

    After an exception or an interrupt no further call starts, and the first exception is raised. `on_failure` is
    called to unblock the calls that are still running.

    The calling thread is one of the `thread_count`, because two context switches can take as long as one call of
    `function`. That thread waits only for pool tasks that have started, so nested calls cannot deadlock.
    """
    if min(thread_count, len(items)) <= 1 and not on_failure:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending_indices = collections.deque(range(len(items)))
    errors: list[BaseException] = []

    def record_failure(error: BaseException) -> None:
        """Store `error`, discard the pending items, and call `on_failure`."""
        errors.append(error)
        pending_indices.clear()
        if on_failure:
            on_failure()

    def process_items() -> None:
        """Apply `function` to pending items until none remains or a call raises."""
        try:
            while (index := _pop_index(pending_indices)) is not None:
                results[index] = function(items[index])
        except BaseException as error:
            record_failure(error)

    with defer_interrupt(pending_indices.clear):
        futures = [_thread_pool.submit(process_items) for _ in range(min(thread_count, len(items)) - 1)]
        process_items()
        for future in futures:
            if not future.cancel():
                future.result()  # a call that is still running could write to a directory that is being removed
    if errors:
        del errors[1:]
        raise errors.pop()
    return results


def _pop_index(indices: collections.deque[int]) -> int | None:
    """Atomically remove and return the first of `indices`, or return None if there is none."""
    try:
        return indices.popleft()
    except IndexError:
        return None


def read_ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing the next item on the thread pool while the caller processes the current item.

    No item may be None.
    """
    item = next(items, None)
    while item is not None:
        with defer_interrupt():
            next_item_future = _thread_pool.submit(next, items, None)
        try:
            yield item
        finally:
            with defer_interrupt():
                if not (is_cancelled := next_item_future.cancel()):
                    next_item_future.exception()  # wait, so that the read finishes before its file is closed
        item = next(items, None) if is_cancelled else next_item_future.result()
