"""Work that is too slow for a request, such as building an index. A page shows it as pending, and reloads."""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

_WAIT_SECONDS = 0.15
_ERROR_RETENTION_SECONDS = 5.0  # a poll and the reload that follows it must both receive the error


class PendingError(Exception):
    """A task has not finished. The message describes it."""


class TaskQueue:
    """Runs tasks one at a time, and keeps the results of the `capacity` most recently requested ones."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._futures: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._error_times: weakref.WeakKeyDictionary[Future[Any], float] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._is_closed = False

    def submit_task[Output](self, key: Hashable, function: Callable[[], Output]) -> Future[Output]:
        """Return the future of the task `key`. If there is none, queue `function` as that task."""
        with self._lock:
            if key not in self._futures:
                self._futures[key] = Future()
                self._queue.put((self._futures[key], function))
            self._futures.move_to_end(key)
            if len(self._futures) > self._capacity:
                self._futures.popitem(last=False)[1].cancel()
            return self._futures[key]

    def get_result[Output](self, key: Hashable, description: str, function: Callable[[], Output]) -> Output:
        """Return the result of the task `key`, or raise `PendingError` with `description`.

        Only the call that submits a task waits for it. A failed task raises its error for at least
        `_ERROR_RETENTION_SECONDS`, and can then run again.
        """
        is_new = key not in self._futures
        future = self.submit_task(key, function)
        wait([future], _WAIT_SECONDS if is_new else 0)
        if not future.done() or future.cancelled():
            raise PendingError(description)
        if future.exception():
            with self._lock:
                now = time.monotonic()
                if now - self._error_times.setdefault(future, now) >= _ERROR_RETENTION_SECONDS:
                    self._futures.pop(key, None)
        return future.result()

    def run_tasks(self) -> None:
        """Run tasks in the calling thread, until `close` is called."""
        while (task := self._queue.get()) and not self._is_closed:
            future, function = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

    def close(self) -> None:
        """Make `run_tasks` return after its current task, and release the results."""
        self._is_closed = True
        self._queue.put(None)
        with self._lock:
            self._futures.clear()
