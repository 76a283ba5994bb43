"""`local_cluster` replaces every worker that it loses."""

import os
import signal

import dask.config
import distributed
import pytest

import distfactor
from tests.support import wait_until


@pytest.fixture(scope="module")
def client():
    # Every restart exceeds this timeout, which simulates a restart beyond Dask's default of 15 s on a loaded machine.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"}),
        distfactor.local_cluster(1, "2GB") as client,
    ):
        yield client


def kill_worker(client, pid):
    os.kill(pid, signal.SIGKILL)


def disconnect_worker(client, pid):
    """Break the worker's connection to the scheduler, which makes it shut down and close its nanny."""
    client.run_on_scheduler(lambda dask_scheduler: [comm.abort() for comm in dask_scheduler.stream_comms.values()])


def kill_worker_and_fail_first_restart(client, pid):
    """Kill the worker after making its `nthreads` invalid, and wait until the failed restart closes its nanny."""
    (nanny,) = client.cluster.workers.values()
    nanny.process.worker_kwargs["nthreads"] = "not an integer"
    kill_worker(client, pid)
    wait_until(lambda: nanny.status == distributed.Status.closed)


@pytest.mark.parametrize("stop_worker", [kill_worker, disconnect_worker, kill_worker_and_fail_first_restart])
def test_local_cluster_replaces_a_lost_worker(client, stop_worker):
    client.wait_for_workers(1, timeout=60)
    (old_pid,) = client.run(os.getpid).values()
    (old_id,) = get_worker_ids(client)
    stop_worker(client, old_pid)
    wait_until(lambda: get_worker_ids(client) - {old_id})
    wait_until(
        lambda: [nanny.status for nanny in list(client.cluster.workers.values())] == [distributed.Status.running]
    )
    assert client.submit(os.getpid, pure=False).result(timeout=60) != old_pid


def get_worker_ids(client):
    return set(
        client.run_on_scheduler(lambda dask_scheduler: [worker.server_id for worker in dask_scheduler.workers.values()])
    )
