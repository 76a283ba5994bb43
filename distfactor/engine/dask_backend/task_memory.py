"""Sharing a worker's memory between one client's tasks and the sessions of other clients.

A task is sized for all of a worker's usable memory, and so is a session. While a task runs, the sessions of other
clients therefore keep their blocks on the worker's disk. Neither waits for the other, so they cannot deadlock.
"""

import weakref
from collections.abc import Callable
from typing import Any

import distributed

from ...kernels.buffers import release_unused_memory
from ...runtime.buffer_cache import buffer_cache
from ..execution.block_store import BlockStore


class WorkerMemory:
    """The running tasks and the block stores of one worker, by client."""

    def __init__(self) -> None:
        self._task_clients: dict[object, str] = {}  # keyed by a token of each running task
        self._store_clients: weakref.WeakKeyDictionary[BlockStore, str] = weakref.WeakKeyDictionary()

    def register_store(self, store: BlockStore, client_id: str) -> None:
        """Make `store` spill its blocks while a task of a client other than `client_id` runs."""
        store.is_displaced = lambda: bool(set(self._task_clients.copy().values()) - {client_id})
        self._store_clients[store] = client_id

    def run_task[Output](self, client_id: str, function: Callable[..., Output], *arguments: Any) -> Output:
        """Return `function(*arguments)`, after the blocks of clients other than `client_id` have been spilled."""
        self._task_clients[token := object()] = client_id
        try:
            stores = [store for store, owner in self._store_clients.copy().items() if owner != client_id]
            if stores:
                buffer_cache.clear()  # it uses the free part of their budget
            if sum(store.spill_excess_blocks() for store in stores):
                release_unused_memory()
            return function(*arguments)
        finally:
            del self._task_clients[token]


# Not in the session plugin, because tasks may start before any client registers that.
_worker_memories: weakref.WeakKeyDictionary[Any, WorkerMemory] = weakref.WeakKeyDictionary()


def get_worker_memory(worker: Any) -> WorkerMemory:
    return _worker_memories.setdefault(worker, WorkerMemory())


def run_client_task[Output](client_id: str, function: Callable[..., Output], *arguments: Any) -> Output:
    """Call `WorkerMemory.run_task` on the worker that is executing this task."""
    return get_worker_memory(distributed.get_worker()).run_task(client_id, function, *arguments)
