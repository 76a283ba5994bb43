"""Contract tests of the undocumented `distributed` API that `dask_backend/compat.py` uses."""

import asyncio
import socket
import threading

import dask.config
import distributed
import numpy as np
import pytest

from distfactor.engine import get_active_client
from distfactor.engine.dask_backend import compat
from tests.engine.helpers import pause_worker, start_threaded_cluster
from tests.support import LOOPBACK_CLUSTER_OPTIONS, wait_until


@pytest.fixture
def client():
    with start_threaded_cluster(2) as cluster, distributed.Client(cluster) as client:
        yield client


def test_is_client_running_is_false_after_close(client):
    assert compat.is_client_running(client)
    client.close()
    assert not compat.is_client_running(client)


def test_start_on_loop_can_await_asynchronous_client_calls(client):
    async def gather_with_addresses(future):
        """Return the result of `future` and the set of worker addresses."""
        return await client.gather(future, asynchronous=True), set(await client.nthreads(asynchronous=True))

    actual = compat.start_on_loop(client, gather_with_addresses(client.submit(abs, -1))).result()
    assert actual == (1, set(client.nthreads()))


def test_worker_statuses_and_assigned_keys_follow_the_workers(client):
    scheduler = client.cluster.scheduler
    busy_worker, paused_worker = client.cluster.workers.values()
    event = distributed.Event()
    future = client.submit(event.wait, 60, key=("blocked", 0), workers=[busy_worker.address])
    wait_until(lambda: compat.get_worker_statuses(scheduler)[busy_worker.address].is_executing)
    assert compat.list_assigned_keys(scheduler, busy_worker.address) == [future.key]
    event.set()
    pause_worker(paused_worker, scheduler)
    statuses = compat.get_worker_statuses(scheduler)
    assert {address: status.thread_count for address, status in statuses.items()} == client.nthreads()
    assert [address for address, status in statuses.items() if status.is_paused] == [paused_worker.address]
    assert all(status.memory_limit > 0 and 0 <= status.silent_seconds < 60 for status in statuses.values())


def test_scheduler_handler_reaches_a_worker_through_a_new_pool(client):
    scheduler = client.cluster.scheduler
    worker = client.cluster.workers[0]

    async def relay_value(handler_name):
        async with await compat.create_connection_pool(scheduler) as pool:
            return await compat.call_rpc_handler(pool, worker.address, handler_name, payload=b"ab")

    compat.add_rpc_handler(scheduler, "relay", relay_value)
    compat.add_rpc_handler(worker, "repeat", lambda payload: 2 * payload)

    def call_relay(handler_name):
        return compat.call_scheduler_handler(client, "relay", handler_name=handler_name)

    assert compat.start_on_loop(client, call_relay("repeat")).result() == b"abab"
    assert compat.start_on_loop(client, call_relay("absent")).result() is None


def test_gather_of_a_cancelled_future_raises_an_aborted_error(client):
    future = client.submit(abs, -1, workers=["absent-worker"])
    future.cancel()
    with pytest.raises(compat.GATHER_ABORTED_ERRORS):
        client.gather(future)


def test_detached_socket_outlives_its_connection(client):
    sender, receiver = client.cluster.workers.values()
    accepted_sockets = []

    async def accept_socket(comm):
        await compat.accept_connection(comm)
        accepted_sockets.append(compat.detach_socket(comm))

    async def connect_socket():
        assert await compat.connect_to_handler(sender, receiver.address, "absent") is None
        comm = await compat.connect_to_handler(sender, receiver.address, "accept")
        connection = compat.detach_socket(comm)
        assert comm.closed()
        return connection

    compat.add_rpc_handler(receiver, "accept", accept_socket)
    with compat.start_on_loop(sender, connect_socket()).result() as sending_socket:
        sending_socket.sendall(b"payload")
        wait_until(lambda: accepted_sockets)
        with accepted_sockets[0] as receiving_socket:
            assert receiving_socket.getblocking()
            assert receiving_socket.recv(7, socket.MSG_WAITALL) == b"payload"


def test_abort_connection_ends_the_read_at_the_other_end(client):
    sender, receiver = client.cluster.workers.values()
    errors = []

    async def read_message(comm):
        await compat.accept_connection(comm)
        try:
            await comm.read()
        except OSError as error:
            errors.append(error)

    compat.add_rpc_handler(receiver, "read", read_message)
    comm = compat.start_on_loop(sender, compat.connect_to_handler(sender, receiver.address, "read")).result()
    compat.abort_connection(sender, comm)
    wait_until(lambda: errors)
    assert comm.closed()


def test_rpc_handler_receives_arrays_from_another_worker(client):
    async def double_payload(payload, label):
        return label, (2 * payload).tolist(), payload.dtype.str

    sender, receiver = client.cluster.workers.values()

    async def call_receiver():
        payload = np.arange(3, dtype="<f4")
        return await compat.call_rpc_handler(sender.rpc, receiver.address, "double", payload=payload, label="x")

    compat.add_rpc_handler(receiver, "double", double_payload)
    label, values, dtype = compat.start_on_loop(sender, call_receiver()).result()
    assert (label, list(values), dtype) == ("x", [0, 2, 4], "<f4")


def test_get_active_client_is_none_only_inside_a_task(client):
    assert client.submit(lambda: get_active_client() is None).result()
    assert get_active_client() is client


def test_restartable_cluster_calls_its_start_hook_and_replaces_closed_workers():
    started = threading.Event()

    class HookedCluster(compat.RestartableLocalCluster):
        def handle_started(self):
            asyncio.get_running_loop()
            started.set()

    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"}),
        HookedCluster(n_workers=1, processes=False, protocol="tcp", **LOOPBACK_CLUSTER_OPTIONS) as cluster,
    ):
        assert started.is_set()
        assert cluster.is_running
        (old_worker,) = cluster.workers.values()
        cluster.sync(old_worker.close)
        wait_until(lambda: not cluster.scheduler_info["workers"])
        cluster.sync(asyncio.sleep, 0.2)
        assert list(cluster.workers.values()) == [old_worker]  # the lost-worker timer would have removed it
        cluster.sync(cluster.replace_closed_nannies)
        (new_worker,) = cluster.workers.values()
        assert new_worker is not old_worker
    assert not cluster.is_running
