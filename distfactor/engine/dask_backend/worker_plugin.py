"""The worker side of sessions on a Dask cluster: a plugin that owns a worker's sessions and transfers their blocks."""

import asyncio
import pickle
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from types import MethodType
from typing import Any, Literal

import cloudpickle
import distributed

from ...runtime.threads import limit_blas_threads
from ..execution.block_store import BlockStore, SessionAbortedError
from ..execution.placement import Placement
from ..execution.worker_session import WorkerSession
from . import compat
from .channels import Channel, accept_channel, open_channel
from .task_memory import get_worker_memory

type Reply = tuple[Literal["ok", "error", "aborted"], bytes]  # the outcome, and the pickled result or exception

ABORTED_REPLY: Reply = ("aborted", pickle.dumps(SessionAbortedError()))
REQUEST_HANDLER = "distfactor_request"

_OK_REPLY: Reply = ("ok", pickle.dumps(None))
_CHANNEL_HANDLER = "distfactor_channel"
_MAX_PLAN_THREADS = 16  # plans run one at a time, but an aborted plan keeps its thread until its operation returns


class HostedSession:
    """A `WorkerSession` on a Dask worker, with one-way channels to and from its peers at `addresses`."""

    def __init__(
        self,
        worker: Any,
        session_id: str,
        worker_index: int,
        addresses: Sequence[str],
        placement: Placement,
        open_stores: set[BlockStore],
    ) -> None:
        self._worker = worker
        self._session_id = session_id
        self._addresses = addresses
        self._channels: list[Channel] = []  # both directions
        self._outgoing_channels: dict[int, Future[Channel | None]] = {}  # keyed by peer index
        self._activity_end = threading.Event()
        self._lock = threading.Lock()
        self._is_closed = False
        self.session = WorkerSession(
            worker_index, placement, lambda: worker.local_directory, self._send_block, open_stores
        )

    def execute_plan(self, payload: bytes) -> Reply:
        """Execute the pickled plan `payload`. An exception is returned, so that the client reports it once."""
        try:
            with limit_blas_threads():
                return "ok", cloudpickle.dumps(self.session.execute_plan(pickle.loads(payload)))
        except Exception as error:
            if self._is_closed:  # the send threads have stopped too, which raises other exceptions
                return ABORTED_REPLY
            cause = (self.session.store.close_cause or error) if isinstance(error, SessionAbortedError) else error
            return "aborted" if isinstance(cause, SessionAbortedError) else "error", cloudpickle.dumps(cause)

    def wait_for_activity_end(self) -> None:
        """Block until the next call of this method, or until the session closes."""
        with self._lock:
            if self._is_closed:
                return
            self._activity_end.set()
            self._activity_end = activity_end = threading.Event()
        activity_end.wait()

    def close(self) -> None:
        """Free the blocks, and abort the running plan and its transfers, whose peer may be unresponsive.

        Call this on the worker's event loop.
        """
        with self._lock:
            self._is_closed = True
            self._activity_end.set()
        for connection_attempt in self._outgoing_channels.values():
            connection_attempt.cancel()
        for channel in self._channels:
            channel.close()
        self.session.close()

    async def receive_blocks(self, comm: Any, count_bytes: Callable[[int], None]) -> None:
        """Store the blocks that a peer sends over the connection `comm`, and pass the size of each to `count_bytes`.

        Blocks are not acknowledged, so the end of the channel aborts the session: one of them may have been lost.
        """
        try:
            with suppress(OSError), closing(await accept_channel(self._worker, comm)) as channel:
                self._register_channel(channel)
                # Not a thread pool, whose threads would block the interpreter's exit while the channel is open.
                completion: Future[None] = Future()
                completion.set_running_or_notify_cancel()
                arguments = (channel, count_bytes, completion)
                threading.Thread(None, self._store_blocks, "distfactor-receive", arguments, daemon=True).start()
                await asyncio.wrap_future(completion)
        finally:
            self.session.store.close()

    def _send_block(self, peer_index: int, key: Hashable, block_index: int, value: Any) -> None:
        """Send `value` to the block store of worker `peer_index`, and wait until its memory is no longer needed.

        Calling this on the worker's event loop would deadlock.
        """
        buffers: list[pickle.PickleBuffer] = []
        payload = cloudpickle.dumps((key, block_index, value), protocol=5, buffer_callback=buffers.append)
        with self._lock:
            if self._is_closed:
                raise SessionAbortedError
            if peer_index not in self._outgoing_channels:
                self._outgoing_channels[peer_index] = compat.start_on_loop(self._worker, self._connect_peer(peer_index))
        try:
            if (channel := self._outgoing_channels[peer_index].result()) is None:
                raise SessionAbortedError
            channel.send_frames([memoryview(payload), *(buffer.raw() for buffer in buffers)])
        except CancelledError:
            raise SessionAbortedError from None
        except OSError as error:
            raise SessionAbortedError(
                f"Worker {self._worker.address} cannot send to {self._addresses[peer_index]}: {error}"
            ) from None

    async def _connect_peer(self, peer_index: int) -> Channel | None:
        """Open the channel to worker `peer_index`. Returns None if the session is not open there."""
        address = self._addresses[peer_index]
        if channel := await open_channel(self._worker, address, _CHANNEL_HANDLER, session_id=self._session_id):
            self._register_channel(channel)
        return channel

    def _register_channel(self, channel: Channel) -> None:
        """Close `channel` with the session, or immediately if that is closed."""
        self._channels.append(channel)
        if self._is_closed:
            channel.close()

    def _store_blocks(self, channel: Channel, count_bytes: Callable[[int], None], completion: Future[None]) -> None:
        """Store each block from `channel` until that or the session is closed, and then resolve `completion`."""
        try:
            while self._store_next_block(channel, count_bytes):
                pass
        except Exception as error:
            self.session.store.close(error)
        finally:
            completion.set_result(None)

    def _store_next_block(self, channel: Channel, count_bytes: Callable[[int], None]) -> bool:
        """Store the next block that `_send_block` has sent over `channel`. Return False if the channel is closed."""
        try:
            payload, *buffers = channel.receive_frames()
        except OSError:
            return False
        count_bytes(sum(map(len, buffers)))
        self.session.store.put_block(*pickle.loads(payload, buffers=buffers), is_persistent=False)
        return True


class SessionPlugin(distributed.WorkerPlugin):
    """Holds the sessions of one Dask worker, for all clients. Their block stores share one memory budget.

    The scheduler installs it on workers that join or restart.
    """

    name = "distfactor-sessions"
    idempotent = True  # registering it again would replace the plugin, and close the sessions of other clients

    def setup(self, worker: Any) -> None:
        self.sessions: dict[str, HostedSession] = {}
        self.received_bytes = 0
        self._counter_lock = threading.Lock()
        self._open_stores: set[BlockStore] = set()
        self._plan_pool = ThreadPoolExecutor(_MAX_PLAN_THREADS, "distfactor-plan")
        self._worker = worker
        # The handlers look up the plugin on each call, because they outlive it if it is unregistered.
        compat.add_rpc_handler(worker, REQUEST_HANDLER, MethodType(_handle_request, worker))
        compat.add_rpc_handler(worker, _CHANNEL_HANDLER, MethodType(_receive_blocks, worker))

    def teardown(self, worker: Any) -> None:
        while self.sessions:
            self.sessions.popitem()[1].close()
        self._plan_pool.shutdown(wait=False)

    async def handle_request(self, session_id: str, worker_index: int, operation: str, payload: bytes) -> Reply:
        """Open the session `session_id`, execute a plan in it, or close it."""
        if operation == "open":
            addresses, placement, client_id = pickle.loads(payload)
            self.sessions[session_id] = HostedSession(
                self._worker, session_id, worker_index, addresses, placement, self._open_stores
            )
            get_worker_memory(self._worker).register_store(self.sessions[session_id].session.store, client_id)
            return _OK_REPLY
        if (session := self.sessions.get(session_id)) is None:
            return ABORTED_REPLY  # the worker has restarted at the same address
        if operation == "close":
            self.sessions.pop(session_id).close()
            return _OK_REPLY
        return await asyncio.wrap_future(self._plan_pool.submit(session.execute_plan, payload))

    def count_received_bytes(self, byte_count: int) -> None:
        with self._counter_lock:
            self.received_bytes += byte_count


def find_plugin(worker: Any) -> SessionPlugin | None:
    """Return the `SessionPlugin` of `worker`, or None if no client has registered it."""
    return worker.plugins.get(SessionPlugin.name)


def report_activity(session_id: str) -> None:
    """Run as a task until the next such task of `session_id` starts, or until the session closes.

    Plans are not tasks. This one shows them on the dashboard, and stops an adaptive cluster from retiring the worker.
    """
    plugin = find_plugin(distributed.get_worker())
    if plugin and (session := plugin.sessions.get(session_id)):
        distributed.secede()
        session.wait_for_activity_end()


async def _handle_request(worker: Any, session_id: str, worker_index: int, operation: str, payload: bytes) -> Reply:
    plugin = find_plugin(worker)
    return await plugin.handle_request(session_id, worker_index, operation, payload) if plugin else ABORTED_REPLY


async def _receive_blocks(worker: Any, comm: Any, session_id: str) -> None:
    """Serve the channel `comm` from a peer in `session_id`, or reject it if that session is not open on `worker`."""
    plugin = find_plugin(worker)
    if plugin and (session := plugin.sessions.get(session_id)):
        await session.receive_blocks(comm, plugin.count_received_bytes)
