"""The scheduler side of sessions: a plugin that relays a client's requests to the workers, and reports their health.

A step of a solver is one request, not one task per worker, because tasks take about 25 ms to schedule and gather. The
scheduler relays it because a client may be unable to connect to the workers.
"""

import asyncio
import weakref
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

import distributed

from . import compat
from .worker_plugin import ABORTED_REPLY, REQUEST_HANDLER, Reply

RELAY_HANDLER = "distfactor_relay"
CLOSE_HANDLER = "distfactor_close"
STATUS_HANDLER = "distfactor_status"
TASK_KEYS_HANDLER = "distfactor_task_keys"

_ROOT_CAUSE_TIMEOUT_SECONDS = 0.5  # after a worker aborts, the time to wait for the error of the peer that caused it
_CLOSE_TIMEOUT_SECONDS = 2.0  # the time to wait for the workers to free a session, since one may be unresponsive


@dataclass
class _SessionRecord:
    """The owner of an open session, the addresses of its workers, and its requests that they have not answered."""

    client_id: str
    addresses: Sequence[str]
    requests: set[asyncio.Task[Reply]] = field(default_factory=set)
    is_waiting: bool = False  # whether its plan waits for that of another session


class RelayPlugin(distributed.SchedulerPlugin):
    """Relays the requests of all clients' sessions, and closes the sessions of a client that disconnects.

    A worker executes one plan at a time, because each plan uses all of its threads and working memory.
    """

    name = "distfactor-relay"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pool = await compat.create_connection_pool(scheduler)
        self._sessions: dict[str, _SessionRecord] = {}
        self._plan_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()  # by address
        self._background_tasks: set[asyncio.Task[Any]] = set()  # asyncio references tasks weakly
        compat.add_rpc_handler(scheduler, RELAY_HANDLER, self._relay_request)
        compat.add_rpc_handler(scheduler, CLOSE_HANDLER, self._close_session)
        compat.add_rpc_handler(scheduler, STATUS_HANDLER, self._report_status)
        compat.add_rpc_handler(scheduler, TASK_KEYS_HANDLER, self._list_task_keys)

    async def close(self) -> None:
        await self._pool.close()

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._pool.remove(worker)

    def remove_client(self, scheduler: Any, client: str) -> None:
        for session_id, session in self._sessions.items():
            if session.client_id == client:
                self._retain_task(asyncio.create_task(self._close_session(session_id)))

    def _report_status(self) -> tuple[dict[str, tuple[Any, ...]], list[str]]:
        """Return the fields of each `WorkerStatus` by address, and the ids of the sessions whose plans are waiting."""
        statuses = compat.get_worker_statuses(self._scheduler)
        waiting_ids = [session_id for session_id, session in self._sessions.items() if session.is_waiting]
        return {address: tuple(status) for address, status in statuses.items()}, waiting_ids

    def _list_task_keys(self, addresses: Sequence[str]) -> list[Any]:
        """Return the keys of the unfinished tasks of the workers at `addresses`."""
        return [key for address in addresses for key in compat.list_assigned_keys(self._scheduler, address)]

    async def _relay_request(
        self, client_id: str, session_id: str, addresses: Sequence[str], operation: str, payload: bytes
    ) -> list[Reply]:
        """Send `operation` to the workers at `addresses`. Return all replies, or only those so far after a failure."""
        if operation == "open":
            self._sessions[session_id] = _SessionRecord(client_id, addresses)
        async with AsyncExitStack() as locks:
            if operation == "execute" and (session := self._sessions.get(session_id)):
                session.is_waiting = True
                for address in sorted(addresses):  # one order for all sessions, so that they cannot deadlock
                    await locks.enter_async_context(self._plan_locks.setdefault(address, asyncio.Lock()))
                session.is_waiting = False
            if (session := self._sessions.get(session_id)) is None:
                return [ABORTED_REPLY]
            requests = self._start_requests(session_id, addresses, operation, payload)
            session.requests.update(requests)
            try:
                return await _collect_replies(requests)
            finally:
                session.requests.difference_update(request for request in requests if request.done())

    async def _close_session(self, session_id: str) -> None:
        """Abort the requests of `session_id`, and free its blocks. An unresponsive worker does so when it recovers."""
        if session := self._sessions.pop(session_id, None):
            for request in session.requests:
                request.cancel()
            addresses = compat.get_worker_statuses(self._scheduler).keys() & session.addresses
            if requests := self._start_requests(session_id, list(addresses), "close", b""):
                await asyncio.wait(requests, timeout=_CLOSE_TIMEOUT_SECONDS)

    def _start_requests(
        self, session_id: str, addresses: Sequence[str], operation: str, payload: bytes
    ) -> list[asyncio.Task[Reply]]:
        """Start a request for `operation` to each of `addresses`."""

        async def send_request(worker_index: int, address: str) -> Reply:
            arguments = {"session_id": session_id, "worker_index": worker_index, "operation": operation}
            try:
                reply = await compat.call_rpc_handler(
                    self._pool, address, REQUEST_HANDLER, payload=payload, **arguments
                )
            except OSError:
                return ABORTED_REPLY
            return reply or ABORTED_REPLY

        return [self._retain_task(asyncio.create_task(send_request(*worker))) for worker in enumerate(addresses)]

    def _retain_task[Output](self, task: asyncio.Task[Output]) -> asyncio.Task[Output]:
        """Reference `task` until it is done, and return it."""
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task


async def _collect_replies(requests: list[asyncio.Task[Reply]]) -> list[Reply]:
    """Return the replies to `requests`. After a failure, the other workers may wait for ever, so they are omitted."""

    def get_reply(request: asyncio.Task[Reply]) -> Reply:
        return ABORTED_REPLY if request.cancelled() else request.result()

    pending = set(requests)
    outcomes: set[str] = set()
    while pending and "error" not in outcomes:
        timeout = _ROOT_CAUSE_TIMEOUT_SECONDS if "aborted" in outcomes else None
        done, pending = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            break
        outcomes.update(get_reply(request)[0] for request in done)
    return [get_reply(request) for request in requests if request.done()]
