"""Concurrent computations on disjoint subsets of the workers."""

import signal
import threading

import distributed
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distfactor.engine import Session, TaskExecutor, map_on_subclusters
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from distfactor.engine.dask_backend.subclusters import plan_batches
from tests.engine.helpers import start_threaded_cluster
from tests.support import wait_until

WORKER_COUNT = 3
_barrier = threading.Barrier(WORKER_COUNT)  # the workers are threads of this process


@pytest.fixture(scope="module")
def threaded_client():
    with start_threaded_cluster(WORKER_COUNT, threads_per_worker=1) as cluster, distributed.Client(cluster) as client:
        yield client


def wait_for_all_workers(_):
    _barrier.wait(60)


def get_worker_address(_):
    wait_for_all_workers(_)
    return distributed.get_worker().address


@pytest.mark.parametrize(
    ("loads", "worker_count", "expected"),
    [([5, 5], 16, [[8, 8]]), ([3, 1], 4, [[3, 1]]), ([9, 1], 2, [[2], [2]]), ([1, 1, 1], 2, [[1, 1], [2]])],
)
def test_workers_are_divided_only_if_that_is_balanced(loads, worker_count, expected):
    assert list(plan_batches(loads, worker_count)) == expected


@given(st.lists(st.integers(0, 10**12), max_size=30), st.integers(1, 40))
def test_every_batch_uses_all_workers_with_nearly_equal_loads(loads, worker_count):
    remaining_loads = iter(loads)
    for worker_counts in plan_batches(loads, worker_count):
        batch = [next(remaining_loads) for _ in worker_counts]
        assert sum(worker_counts) == worker_count
        assert all(
            load / count <= 1.25 * sum(batch) / worker_count for load, count in zip(batch, worker_counts, strict=True)
        )
    assert list(remaining_loads) == []


def test_plans_and_tasks_of_all_subclusters_run_concurrently_on_their_own_workers(threaded_client):
    def run_plan_and_tasks(_):
        executor = TaskExecutor()
        assert not executor.cluster.has_worker_changes()
        with Session(8, executor) as session:
            session.map_items(wait_for_all_workers, range(executor.slot_count))
        return sorted(executor.map("get-address", get_worker_address, range(executor.slot_count)))

    addresses = sorted(threaded_client.nthreads())
    assert map_on_subclusters(run_plan_and_tasks, "ab", [2, 1], WORKER_COUNT) == [addresses[:2], addresses[2:]]
    assert TaskExecutor().slot_count == WORKER_COUNT


@pytest.mark.parametrize("expected_type", [ZeroDivisionError, KeyboardInterrupt])
def test_error_or_interrupt_cancels_the_other_subclusters_and_closes_their_sessions(threaded_client, expected_type):
    def run_steps(should_fail):
        with Session(8) as session:
            session.map_items(wait_for_all_workers, [0])
            if should_fail and expected_type is KeyboardInterrupt:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                session.map_items(lambda divisor: 1 / divisor, [not should_fail or expected_type is KeyboardInterrupt])

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore SIGINT
    with pytest.raises(expected_type):
        map_on_subclusters(run_steps, [False, True, False], [1, 1, 1], WORKER_COUNT)
    wait_until(lambda: not any(worker["sessions"] for worker in threaded_client.run(get_worker_statistics).values()))
