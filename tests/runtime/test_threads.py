"""The thread pool and the BLAS thread limit, including failures and interrupts."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from distfactor.runtime.threads import limit_blas_threads, read_ahead, run_parallel


def get_blas_thread_counts():
    """Return the set of thread counts of the loaded BLAS libraries, other than serial builds such as SCS's."""
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    return {library["num_threads"] for library in libraries if library.get("threading_layer") != "disabled"}


@pytest.fixture
def two_blas_threads():
    """Two BLAS threads instead of the test suite's one, so that a limit of one is observable."""
    limiter = threadpool_limits(2, "blas")
    with threadpool_limits():  # until a `limit` block exits, threadpoolctl ignores the limits of other threads
        pass
    yield
    limiter.restore_original_limits()


@pytest.mark.usefixtures("two_blas_threads")
def test_blas_limit_can_be_set_and_restored_by_different_threads():
    assert get_blas_thread_counts() == {2}
    with limit_blas_threads():
        assert get_blas_thread_counts() == {1}
    limit_context = limit_blas_threads()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit_context.__enter__).result()
        assert get_blas_thread_counts() == {1}
        limit_context.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}


def test_run_parallel_nests_deeper_than_thread_count():
    def count_leaves(depth):
        """Count the leaves of a ternary tree of `depth`, with one nested `run_parallel` call per internal node."""
        return sum(run_parallel(3, count_leaves, [depth - 1] * 3)) if depth else 1

    assert run_parallel(4, count_leaves, range(7)) == [3**depth for depth in range(7)]


def test_run_parallel_raises_first_error_and_skips_pending_items():
    blocked = threading.Event()
    released = threading.Event()
    started_items = []

    def process_item(item):
        """Raise the root cause for any `item` but 0, which blocks until `released` and then raises a second error."""
        started_items.append(item)
        if item == 0:
            blocked.set()
            assert released.wait(60)
            raise KeyError("secondary error")
        assert blocked.wait(60)
        raise ValueError("root cause")

    with pytest.raises(ValueError, match="root cause"):
        run_parallel(2, process_item, range(100), released.set)
    assert sorted(started_items) == [0, 1]


def test_run_parallel_releases_locks_and_threads_after_interrupt_at_any_call():
    lock = threading.Lock()

    def acquire_and_release_lock(_):
        with lock:
            pass

    def interrupt_at_event(*_):
        """Raise SIGINT at the profiler event with index `interrupt_index`."""
        if next(event_counter) == interrupt_index:
            signal.raise_signal(signal.SIGINT)

    barrier = threading.Barrier(2)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for interrupt_index in itertools.count():
            event_counter = itertools.count()
            is_interrupted = False
            try:
                sys.setprofile(interrupt_at_event)
                run_parallel(2, acquire_and_release_lock, range(4))
                sys.setprofile(None)
            except KeyboardInterrupt:
                is_interrupted = True
            assert is_interrupted == (next(event_counter) > interrupt_index) and not lock.locked()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert sorted(run_parallel(2, lambda _: barrier.wait(10), range(2))) == [0, 1]
            if not is_interrupted:
                break
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous_handler)
    assert interrupt_index > 50


def test_read_ahead_preserves_order_and_propagates_errors():
    def generate_items():
        yield from range(50)
        raise ValueError("invalid row")

    actual = []
    with pytest.raises(ValueError, match="invalid row"):
        actual.extend(read_ahead(read_ahead(generate_items())))
    assert actual == [*range(50)]
