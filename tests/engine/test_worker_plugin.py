"""The lifecycle of `SessionPlugin` and of the sessions that it holds."""

import distributed
import numpy as np
import pytest

import distfactor
from distfactor.engine import Session, Tall, fold_tiles, multiply_tiles, sum_columns
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from distfactor.engine.dask_backend.worker_plugin import SessionPlugin
from distfactor.errors import ResourceError
from distfactor.runtime.partitioning import AxisPartition
from tests.engine.helpers import start_threaded_cluster
from tests.support import LOOPBACK_CLUSTER_OPTIONS, wait_until

ROW_COUNT = 40


@pytest.fixture
def cluster():
    with start_threaded_cluster(2) as cluster:
        yield cluster


def store_column_of_ones(session):
    """Return a column of ones whose blocks are stored on the workers."""
    matrix = Tall.from_array(session, AxisPartition(ROW_COUNT, 10), np.ones((ROW_COUNT, 1)))
    assert matrix.reduce(sum_columns) == ROW_COUNT
    return matrix


def count_sessions(client):
    """Return the number of open sessions on each worker."""
    return [worker["sessions"] for worker in client.run(get_worker_statistics).values()]


def test_worker_statistics_are_zero_before_the_first_session(cluster):
    with distributed.Client(cluster) as client:
        expected = {"received_bytes": 0, "sessions": 0, "resident_bytes": 0}
        assert list(client.run(get_worker_statistics).values()) == [expected, expected]


def test_plugin_closes_sessions_when_their_client_disconnects(cluster):
    with distributed.Client(cluster, set_as_default=False) as observer:
        with distributed.Client(cluster):
            session = Session(8)  # never closed, as if its process were killed
            store_column_of_ones(session)
            assert count_sessions(observer) == [1, 1]
        wait_until(lambda: count_sessions(observer) == [0, 0])


def test_plugin_registration_by_a_second_client_preserves_open_sessions(cluster, caplog):
    with distributed.Client(cluster) as first_client, Session(8) as first_session:
        matrix = store_column_of_ones(first_session)
        with distributed.Client(cluster), Session(8) as second_session:
            store_column_of_ones(second_session)
            assert count_sessions(first_client) == [2, 2]
        wait_until(lambda: count_sessions(first_client) == [1, 1])
        assert matrix.reduce(sum_columns) == ROW_COUNT
    assert "A worker was lost" not in caplog.text


def test_plugin_is_installed_on_workers_that_join_later(cluster, caplog):
    with distributed.Client(cluster) as client:
        with Session(8) as session:
            store_column_of_ones(session)
        cluster.scale(3)
        client.wait_for_workers(3, timeout=60)
        with Session(8) as session:
            store_column_of_ones(session)
            assert count_sessions(client) == [1, 1, 1]
    assert "A worker was lost" not in caplog.text


def test_session_recovers_after_the_plugin_is_unregistered(cluster):
    with distributed.Client(cluster) as client, Session(8) as session:
        matrix = store_column_of_ones(session)
        client.unregister_worker_plugin(SessionPlugin.name)
        assert count_sessions(client) == [0, 0]
        assert matrix.reduce(sum_columns) == ROW_COUNT
        assert count_sessions(client) == [1, 1]


def test_session_step_submits_no_task(cluster, monkeypatch):
    monkeypatch.setattr("distfactor.engine.dask_backend.session_group._MIN_ACTIVITY_SECONDS", 600)
    calls = []

    def record_calls(client, method_name):
        """Patch the method `method_name` of `client` to append its name to `calls` on each call."""
        method = getattr(client, method_name)
        monkeypatch.setattr(
            client, method_name, lambda *args, **kwargs: calls.append(method_name) or method(*args, **kwargs)
        )

    with distributed.Client(cluster) as client, Session(8) as session:
        matrix = store_column_of_ones(session)
        for name in ("submit", "run", "register_plugin"):
            record_calls(client, name)
        matrix.reduce(sum_columns)
        assert calls == []


@pytest.mark.parametrize("protocol", ["inproc", "tcp", "tls"])
def test_blocks_of_any_order_reach_a_peer_over_every_protocol(protocol, rng, monkeypatch):
    options = {"protocol": protocol, "security": protocol == "tls" or None, **LOOPBACK_CLUSTER_OPTIONS}
    if protocol == "inproc":
        monkeypatch.setattr("distributed.comm.inproc.get_ip", lambda: "127.0.0.1")
        del options["host"]
    values = rng.normal(size=(ROW_COUNT, 3))
    with distfactor.configure(bucket_rows=10):
        tiles = distfactor.read_graph(np.ones((ROW_COUNT, ROW_COUNT))).rows.tiles

    def sum_input_blocks(state, tile_block, columns, block):
        return (0 if state is None else state) + np.tile(block.sum(axis=0), (tile_block.rows.size, 1))

    with (
        distributed.LocalCluster(n_workers=2, processes=False, **options) as cluster,
        distributed.Client(cluster),
        Session(8) as session,
    ):
        column_major = Tall.from_array(session, tiles.columns, values)
        for matrix in (column_major, column_major.map(np.ascontiguousarray)):
            sums = fold_tiles(tiles, sum_input_blocks, [matrix], width=3, dtype=float).to_array()
            np.testing.assert_allclose(sums, np.tile(values.sum(axis=0), (ROW_COUNT, 1)))


@pytest.mark.parametrize(
    ("target", "error", "expected_type", "expected_message"),
    [
        ("channels._SocketChannel.send_frames", MemoryError("no send buffer"), MemoryError, "no send buffer"),
        ("channels._SocketChannel.receive_frames", MemoryError("no receive buffer"), MemoryError, "no receive buffer"),
        ("worker_plugin.open_channel", OSError("Too many open files"), ResourceError, "cannot send to .* open files"),
    ],
    ids=["send", "receive", "connect"],
)
def test_transfer_error_reaches_the_client(cluster, monkeypatch, target, error, expected_type, expected_message):
    def raise_error(*arguments, **options):
        raise error

    with distfactor.configure(bucket_rows=10):
        tiles = distfactor.read_graph(np.ones((ROW_COUNT, ROW_COUNT))).rows.tiles
    monkeypatch.setattr(f"distfactor.engine.dask_backend.{target}", raise_error)
    monkeypatch.setattr("distfactor.engine.dask_backend.session_group._RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr("distfactor.engine.dask_backend.scheduler_plugin._ROOT_CAUSE_TIMEOUT_SECONDS", 60)
    with distributed.Client(cluster), Session(8) as session, pytest.raises(expected_type, match=expected_message):
        multiply_tiles(tiles, store_column_of_ones(session)).to_array()
