"""A run on an unhealthy cluster finishes with the right result, or fails in bounded time with the cause."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import distributed
import numpy as np
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor.cli.run_context import get_exit_code
from distfactor.engine import Session, Tall, TaskExecutor, sum_columns
from distfactor.engine.dask_backend import monitor
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from distfactor.errors import InputError, ResourceError
from distfactor.runtime.partitioning import AxisPartition
from tests.engine.helpers import pause_worker, run_power_iteration, start_threaded_cluster
from tests.support import generate_planted_edges, to_symmetric_matrix, wait_until


@pytest.fixture
def threaded_client():
    with start_threaded_cluster(2) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def freeze_worker(client):
    """A function that stops one worker process of `client` until the end of the test."""
    address, pid = min(client.run(os.getpid).items())
    TaskExecutor().map("import", abs, range(4))  # imports block a worker's heartbeats
    distfactor.configure(worker_timeout=12)
    yield lambda: os.kill(pid, signal.SIGSTOP)
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: address in monitor.ClusterMonitor(client).fetch_status().available_addresses)


def build_ones(session, row_count=40):
    return Tall.build(session, AxisPartition(row_count, row_count // 4), fill_ones, width=1, dtype=float)


def fill_ones(rows):
    return np.ones((rows.size, 1))


def test_solver_and_tasks_continue_without_a_frozen_worker(freeze_worker, caplog):
    matrix = to_symmetric_matrix(generate_planted_edges(600, 1, 9000))
    graph = distfactor.read_graph(matrix)
    stale_executor = TaskExecutor()
    eigenvalue = run_power_iteration(graph, 30, lambda step, _: step == 5 and freeze_worker())
    assert_allclose(eigenvalue, np.linalg.eigvalsh(matrix.toarray())[-1])
    assert "has not responded for" in caplog.text

    assert stale_executor.map("negate", np.negative, range(8)) == [-index for index in range(8)]
    assert "Moving negate tasks to other workers" in caplog.text
    partitions = [dask.delayed(abs)(-index) for index in range(4)]
    assert TaskExecutor().map_partitions("add", np.add, partitions) == [0, 2, 4, 6]


def test_paused_worker_finishes_its_session_and_is_excluded_from_the_next(threaded_client, caplog):
    cluster = threaded_client.cluster
    with Session(8) as session:
        ones = build_ones(session)
        assert ones.reduce(sum_columns) == 40
        pause_worker(cluster.workers[0], cluster.scheduler)
        assert (ones * 2).reduce(sum_columns) == 80
    with Session(8) as session:
        assert build_ones(session).reduce(sum_columns) == 40
        assert session.placement.worker_count == 1
    assert f"Using 1 of 2 workers: worker {cluster.workers[0].address} is paused" in caplog.text


def test_run_reports_and_times_out_when_all_workers_are_paused(threaded_client, caplog, monkeypatch):
    monkeypatch.setattr(monitor, "_MESSAGE_DELAY_SECONDS", 0)
    distfactor.configure(worker_timeout=1.5)
    stale_executor = TaskExecutor()
    for worker in threaded_client.cluster.workers.values():
        pause_worker(worker, threaded_client.cluster.scheduler)
    for start_run in (TaskExecutor, lambda: stale_executor.map("negate", abs, [1])):
        with pytest.raises(ResourceError, match=r"no progress for 1\.5 s, .* is paused.*worker_timeout") as caught:
            start_run()
        assert get_exit_code(caught.value) == 4
    assert "Waiting, because worker" in caplog.text


def test_run_times_out_when_the_scheduler_does_not_respond(threaded_client):
    cluster_monitor = monitor.ClusterMonitor(threaded_client)
    cluster_monitor.timeout_seconds = 0.5
    resumed = threading.Event()
    threaded_client.cluster.scheduler.loop.add_callback(resumed.wait, 60)
    with pytest.raises(ResourceError, match="scheduler does not respond"):
        cluster_monitor.fetch_status()
    resumed.set()


def test_adaptive_cluster_without_workers_is_asked_for_one():
    with start_threaded_cluster(0) as cluster, distributed.Client(cluster):
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with Session(8) as session:
            assert build_ones(session).reduce(sum_columns) == 40


def test_sessions_share_the_budget_of_a_worker_and_execute_one_plan_at_a_time(threaded_client, monkeypatch):
    budget_bytes = 1 << 20
    monkeypatch.setattr("distfactor.runtime.partitioning.Resources.resident_bytes", budget_bytes)

    def measure_interval(block):
        start_time = time.monotonic()
        time.sleep(0.05)
        return start_time, time.monotonic()

    with Session(8) as first_session, Session(8) as second_session, ThreadPoolExecutor(2) as pool:
        # Each matrix fills the persistent half of both workers' budgets.
        matrices = [build_ones(session, budget_bytes // 8) for session in (first_session, second_session)]
        intervals = list(pool.map(lambda matrix: np.array(matrix.reduce(measure_interval, merge=None)), matrices))
        assert [matrix.reduce(sum_columns) for matrix in matrices] == [budget_bytes // 8] * 2
        statistics = threaded_client.run(get_worker_statistics).values()
    assert [worker["resident_bytes"] for worker in statistics] == [budget_bytes // 2] * 2
    earlier_intervals, later_intervals = sorted(intervals, key=np.min)
    assert earlier_intervals.max() < later_intervals.min()


def test_dashboard_shows_a_session_as_tasks(threaded_client):
    with Session(8, name="example") as session:
        build_ones(session).reduce(sum_columns)
        wait_until(lambda: all("example" in str(keys) for keys in threaded_client.processing().values()))
    wait_until(lambda: not threaded_client.cluster.scheduler.tasks)


@pytest.mark.parametrize(
    ("module", "release", "expected"),
    [
        (
            "monitor",
            (None, "No module named 'distfactor'"),
            "The Dask scheduler cannot import this release of distfactor",
        ),
        ("cluster", ("0.0.1", None), r"Worker tcp://.* has distfactor 0\.0\.1, but the client has"),
    ],
)
def test_other_release_is_rejected_on_connecting(threaded_client, monkeypatch, module, release, expected):
    create_probe = monitor.create_release_probe
    probes = iter([lambda: release, create_probe()])
    monkeypatch.setattr(f"distfactor.engine.dask_backend.{module}.create_release_probe", lambda: next(probes))
    with pytest.raises(ResourceError, match=expected):
        TaskExecutor()


@pytest.mark.parametrize("timeout", [0, -1, "2m", None, float("nan")])
def test_invalid_worker_timeout_is_rejected(timeout):
    with distfactor.configure(worker_timeout=timeout), pytest.raises(InputError, match="positive number of seconds"):
        monitor.ClusterMonitor(None)
