"""Contract tests for the undocumented `distributed` API in `runtime.dask_compat`."""

import sys

import distributed
import pytest

from distfactor.runtime.dask_compat import get_pending_future_states, is_future_pending
from tests.engine.helpers import start_threaded_cluster
from tests.support import wait_until


@pytest.fixture
def in_process_client():
    """A client of a loopback cluster with one worker in this process."""
    with start_threaded_cluster() as cluster, distributed.Client(cluster) as client:
        yield client


def submit_unschedulable_task(client):
    """Submit a task that requires a resource that no worker has, and return its permanently pending future."""
    return client.submit(int, resources={"absent": 1})


def test_pending_future_states_are_empty_without_client():
    assert get_pending_future_states() == [], "default_client() no longer raises ValueError without a client"


def test_pending_future_states_do_not_import_distributed(monkeypatch):
    monkeypatch.delitem(sys.modules, "distributed")
    assert get_pending_future_states() == []
    assert "distributed" not in sys.modules


def test_future_state_is_pending_until_task_finishes(in_process_client):
    event = distributed.Event()
    future = in_process_client.submit(lambda name: distributed.Event(name).wait(60), event.name)
    states = get_pending_future_states()
    assert len(states) == 1, "Client.futures no longer maps each unfinished key to a state with status 'pending'"
    event.set()
    future.result()
    assert not is_future_pending(states[0]), "the state in Client.futures is no longer updated in place"
    assert get_pending_future_states() == []


def test_future_state_stops_pending_when_future_is_released(in_process_client):
    """A state that stayed pending would keep a temporary directory until the process exits."""
    future = submit_unschedulable_task(in_process_client)
    (state,) = get_pending_future_states()
    del future
    wait_until(lambda: not is_future_pending(state))
