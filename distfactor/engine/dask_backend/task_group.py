"""Gathering the results of independent Dask tasks, despite workers that are paused or unresponsive."""

import concurrent.futures
import queue
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import distributed

from ...runtime.progress import Progress, log
from . import compat
from .monitor import POLL_SECONDS, ClusterLostError, ClusterMonitor, ClusterStatus, StallTimer
from .scheduler_plugin import TASK_KEYS_HANDLER

# Called with the indices of the tasks to submit, and Dask's options that select workers. Returns their futures.
SubmitTasks = Callable[[Sequence[int], dict[str, Any]], list[Any]]


class TaskGroup:
    """`task_count` idempotent tasks. Dask reruns those of a dead worker, and this class those of a stalled one.

    A task that is submitted again keeps its earlier attempt, and the first result is used.
    """

    def __init__(self, monitor: ClusterMonitor, name: str, task_count: int, submit_tasks: SubmitTasks) -> None:
        self._monitor = monitor
        self._name = name
        self._task_count = task_count
        self._submit_tasks = submit_tasks
        self._futures: list[Any] = []
        self._latest_futures: dict[int, Any] = {}  # the last attempt of each task that has no result yet
        self._finished_gathers: queue.SimpleQueue[tuple[int, concurrent.futures.Future[Any]]] = queue.SimpleQueue()
        self._stall = StallTimer(monitor.timeout_seconds)
        self._has_warned = False

    def gather_results(self, status: ClusterStatus, unpack_result: Callable[[Any], Any]) -> list[Any]:
        """Run the tasks on a cluster in `status`, and return `unpack_result` of each. The first exception is raised."""
        results: list[Any] = [None] * self._task_count
        progress = Progress(self._name)
        try:
            self._start_attempts(range(self._task_count), status)
            next_poll_time = time.monotonic() + POLL_SECONDS
            while self._latest_futures:
                with suppress(queue.Empty):
                    index, gather = self._finished_gathers.get(timeout=POLL_SECONDS)
                    if self._latest_futures.pop(index, None) is not None:
                        results[index] = unpack_result(self._get_gathered_value(gather))
                        self._stall.reset()
                finished_count = self._task_count - len(self._latest_futures)
                progress.update(f"{finished_count} of {self._task_count} tasks", finished_count / self._task_count)
                if self._latest_futures and time.monotonic() >= next_poll_time:
                    self._handle_stalled_workers(self._monitor.fetch_status())
                    next_poll_time = time.monotonic() + POLL_SECONDS
        finally:
            release_futures(self._futures)
        return results

    def _start_attempts(self, indices: Sequence[int], status: ClusterStatus) -> None:
        """Submit the tasks at `indices`, preferring the available workers of `status`, and start gathering them."""
        options: dict[str, Any] = {}
        addresses = self._monitor.select_addresses(status)
        if len(addresses) < len(status.workers):
            options = {"workers": addresses, "allow_other_workers": True}
        self._monitor.check_connected()
        futures = self._submit_tasks(indices, options)
        self._futures += futures
        put_finished = self._finished_gathers.put
        for index, future in zip(indices, futures, strict=True):
            self._latest_futures[index] = future
            gather = self._monitor.start_coroutine(_gather_future(self._monitor.client, future))
            gather.add_done_callback(lambda done, index=index: put_finished((index, done)))  # type: ignore[misc]

    def _get_gathered_value(self, gather: concurrent.futures.Future[Any]) -> Any:
        """Return the result of `gather`, converting Dask's errors to `ClusterLostError`."""
        try:
            return gather.result()
        except distributed.KilledWorker as error:
            raise ClusterLostError(
                f"Every worker that ran {error.task} died, probably from memory exhaustion. Increase --memory-limit."
            ) from None
        except compat.GATHER_ABORTED_ERRORS:
            self._monitor.fetch_status()  # raises if the scheduler is unreachable
            raise ClusterLostError(f"The cluster cancelled the {self._name} tasks. Rerun the command.") from None

    def _handle_stalled_workers(self, status: ClusterStatus) -> None:
        """Resubmit the tasks that stalled workers hold. Raise `ClusterLostError` if they block the group too long."""
        stalled_addresses = status.stalled_addresses
        if stalled_addresses == status.workers.keys():
            self._stall.check_workers(status)
            return
        if not stalled_addresses or not status.available_addresses:
            self._stall.reset()
            return
        stalled_keys = set(self._monitor.call_scheduler(TASK_KEYS_HANDLER, addresses=sorted(stalled_addresses)) or ())
        # Dask gathers results in batches, so one result on an unresponsive worker delays the others.
        may_block_gathers = bool(stalled_addresses - status.responsive_addresses) and self._finished_gathers.empty()
        indices = [
            index
            for index, future in self._latest_futures.items()
            if future.key in stalled_keys or (may_block_gathers and future.done())
        ]
        if indices:
            if not self._has_warned:
                log.warning(
                    "Moving %s tasks to other workers: %s.", self._name, status.describe_workers(stalled_addresses)
                )
            self._has_warned = True
            self._start_attempts(indices, status)
        if any(worker.is_executing for address, worker in status.workers.items() if address not in stalled_addresses):
            self._stall.reset()
        else:  # the tasks may depend on a task or a value that a stalled worker holds
            self._stall.check_workers(status)


def release_futures(futures: Sequence[Any]) -> None:
    """Release `futures` now, although a traceback may still reference them. This cancels their pending tasks."""
    for future in futures:
        future.release()


async def _gather_future(client: Any, future: Any) -> Any:
    return await client.gather(future, asynchronous=True)
