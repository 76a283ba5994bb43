"""Every use of undocumented `distributed` API. tests/engine/test_dask_compat.py has a contract test for each.

pyproject.toml bounds the version of `distributed`. Run those tests before raising the bound.
"""

import asyncio
import concurrent.futures
import socket
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import distributed
from distributed.comm.tcp import TCP
from distributed.core import ConnectionPool, Status, send_recv
from distributed.metrics import time as get_dask_time
from distributed.protocol import to_serialize

# Raised by `Client.gather` if a future is cancelled, or if the connection to the scheduler closes.
GATHER_ABORTED_ERRORS = (concurrent.futures.CancelledError, asyncio.CancelledError, distributed.core.CommClosedError)
_MAX_CONNECTIONS = 1 << 16  # a plan needs a connection to every worker at once, which Dask's limit of 512 would prevent


class WorkerStatus(NamedTuple):
    """The scheduler's view of one worker."""

    thread_count: int
    memory_limit: int  # 0 if the worker has no limit
    silent_seconds: float  # the time since the last heartbeat
    is_paused: bool
    is_executing: bool  # whether a task occupies one of its threads


def is_client_running(client: Any) -> bool:
    """Return whether `client` is connected to its scheduler, and neither reconnecting nor closed."""
    return bool(client.status == "running")


def start_on_loop[Output](owner: Any, coroutine: Coroutine[Any, Any, Output]) -> concurrent.futures.Future[Output]:
    """Start `coroutine` on the event loop of `owner`, a client or a worker, and return its future."""
    return asyncio.run_coroutine_threadsafe(coroutine, owner.loop.asyncio_loop)


async def call_scheduler_handler(client: Any, name: str, **arguments: Any) -> Any:
    """Call handler `name` of the scheduler of `client`. `arguments` and the result must be msgpack values."""
    return await getattr(client.scheduler, name)(**arguments)


def get_worker_statuses(scheduler: Any) -> dict[str, WorkerStatus]:
    """Return the status of each worker of `scheduler` that is not closing, by address."""
    return {
        address: WorkerStatus(
            thread_count=worker.nthreads,
            memory_limit=worker.memory_limit or 0,
            silent_seconds=get_dask_time() - worker.last_seen,
            is_paused=worker.status == Status.paused,
            is_executing=bool(worker.metrics.get("task_counts", {}).get("executing")),
        )
        for address, worker in scheduler.workers.items()
        if not worker.status.name.startswith("clos")
    }


def list_assigned_keys(scheduler: Any, address: str) -> list[Any]:
    """Return the keys of the unfinished tasks that `scheduler` has sent to the worker at `address`."""
    worker = scheduler.workers.get(address)
    return [task.key for task in worker.processing - worker.long_running] if worker else []


async def create_connection_pool(scheduler: Any) -> Any:
    """Return a started pool of connections, with the TLS settings of `scheduler`."""
    return await ConnectionPool(limit=_MAX_CONNECTIONS, connection_args=scheduler.connection_args)


def add_rpc_handler(server: Any, name: str, handler: Callable[..., Any]) -> None:
    """Let other processes call `handler` on `server`, a worker or a scheduler, as Dask's P2P shuffle does.

    The server caches the handler on its first call, so it cannot be replaced. If the first parameter of `handler` is
    named `comm`, it receives the connection.
    """
    server.handlers[name] = handler


async def call_rpc_handler(pool: Any, address: str, name: str, *, payload: Any, **arguments: Any) -> Any:
    """Call handler `name` of the worker at `address` through the connection `pool`.

    `payload` goes through Dask's serializers, and `arguments` must be msgpack values. The result is None if the worker
    has no such handler.
    """
    return await getattr(pool(address), name)(payload=to_serialize(payload), **arguments)


async def connect_to_handler(worker: Any, address: str, name: str, **arguments: Any) -> Any | None:
    """Return a connection from `worker` to handler `name` at `address`, or None unless it calls `accept_connection`."""
    comm = await distributed.comm.connect(address, **worker.connection_args)
    is_accepted = False
    try:
        is_accepted = await send_recv(comm, op=name, **arguments)
    finally:
        if not is_accepted:
            comm.abort()
    return comm if is_accepted else None


async def accept_connection(comm: Any) -> None:
    """Answer the `connect_to_handler` call that created the connection `comm`."""
    await comm.write(True)


def abort_connection(worker: Any, comm: Any) -> None:
    """Close the connection `comm` of `worker` from any thread. Reads and writes at both ends then raise `OSError`."""
    worker.loop.add_callback(comm.abort)


def detach_socket(comm: Any) -> socket.socket | None:
    """Close `comm` but not its TCP or TLS socket, and return that in blocking mode. Other protocols return None.

    Call it on the event loop, before the loop can read any data that is meant for the new owner.
    """
    if not isinstance(comm, TCP):
        return None
    if comm.stream is None or comm.stream.closed():
        raise distributed.core.CommClosedError
    connection = comm.stream.socket
    comm.stream.io_loop.remove_handler(connection)
    comm.stream.socket = socket.socket()  # the stream closes this one instead
    comm.abort()
    connection.setblocking(True)
    return connection


class RestartableLocalCluster(distributed.LocalCluster):
    """A `LocalCluster` without the lost-worker timeout, and with the hooks that a supervisor needs."""

    @property
    def is_running(self) -> bool:
        return bool(self.status == Status.running)

    def handle_started(self) -> None:
        """Run on the cluster's event loop once the cluster has started. Subclasses override this no-op hook."""

    async def replace_closed_nannies(self) -> None:
        """Start a new nanny in place of each one that has closed or failed."""
        closed_names = [name for name, nanny in self.workers.items() if nanny.status in (Status.closed, Status.failed)]
        for name in closed_names:
            del self.workers[name]
        if closed_names:
            await self._correct_state()  # starts a nanny for each name in `worker_spec` that has none

    async def _start(self) -> None:
        await super()._start()
        self.handle_started()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        if op == "remove":  # as the base class does, but without starting the lost-worker timer
            self.scheduler_info["workers"].pop(msg, None)
        else:
            super()._update_worker_status(op, msg)
