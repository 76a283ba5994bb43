"""One client's tasks and another client's blocks share the memory of a worker."""

import dask
import distributed
import numpy as np
import pytest

from distfactor.engine import Session, Tall, TaskExecutor, sum_columns
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from distfactor.engine.dask_backend.task_memory import get_worker_memory
from distfactor.runtime.partitioning import AxisPartition
from tests.engine.helpers import start_threaded_cluster

BUDGET_BYTES = 1 << 20
ROW_COUNT = BUDGET_BYTES // 16


@pytest.fixture
def clients(monkeypatch):
    """Two clients of a cluster with one worker. The first is the default."""
    monkeypatch.setattr("distfactor.runtime.partitioning.Resources.resident_bytes", BUDGET_BYTES)
    with (
        start_threaded_cluster(1) as cluster,
        distributed.Client(cluster) as client,
        distributed.Client(cluster, set_as_default=False) as other_client,
    ):
        yield client, other_client


def build_indices(session):
    """Return a stored matrix of the row indices, which fills half of the budget."""
    axis = AxisPartition(ROW_COUNT, ROW_COUNT // 4)
    matrix = Tall.build(
        session, axis, lambda rows: np.arange(rows.start, rows.stop, 1.0)[:, None], width=1, dtype=float
    )
    matrix.reduce(len)
    return matrix


def get_resident_bytes(*_):
    return get_worker_statistics(distributed.get_worker())["resident_bytes"]


@pytest.mark.parametrize("uses_partitions", [False, True])
def test_blocks_are_spilled_before_a_task_of_another_client_only(clients, uses_partitions):
    def run_task():
        executor = TaskExecutor()
        if uses_partitions:
            return executor.map_partitions("measure", get_resident_bytes, [dask.delayed(0)])
        return executor.map("measure", get_resident_bytes, [0])

    with Session(8) as session:
        matrix = build_indices(session)
        assert run_task() == [BUDGET_BYTES // 2]
        with clients[1].as_current():
            assert run_task() == [0]
        assert np.array_equal(matrix.to_array()[:, 0], np.arange(ROW_COUNT))


def test_session_continues_on_disk_while_a_task_of_another_client_runs(clients):
    client, other_client = clients
    (worker,) = client.cluster.workers.values()
    memory = get_worker_memory(worker)

    def measure_session():
        with Session(8) as session:
            matrix = build_indices(session)
            assert matrix.reduce(sum_columns) == ROW_COUNT * (ROW_COUNT - 1) / 2
            return get_worker_statistics(worker)["resident_bytes"]

    assert memory.run_task(other_client.id, measure_session) == 0
    assert measure_session() == BUDGET_BYTES // 2
