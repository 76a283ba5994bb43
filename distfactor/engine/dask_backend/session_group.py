"""The client side of sessions on a Dask cluster.

An execution plan is one request, which the scheduler relays to each worker. Blocks stay in the workers' block stores
and are sent over Dask's worker-to-worker connections, so the scheduler holds no lineage and the client receives no
block. `Session` recovers from a lost worker by recomputing from its own lineage.
"""

import concurrent.futures
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from ...errors import DistfactorError
from ...runtime.progress import log
from ..execution.block_store import SessionAbortedError
from ..execution.placement import Placement
from ..execution.plan import ExecutionPlan, PlanOutputs
from . import compat
from .cluster import DaskCluster
from .monitor import ClusterLostError
from .scheduler_plugin import CLOSE_HANDLER, RELAY_HANDLER
from .subclusters import SubclusterCancelledError
from .task_group import release_futures
from .worker_plugin import Reply, SessionPlugin, report_activity

_MAX_ATTEMPTS = 5  # the number of executions of one plan, including retries after a worker loss
_RETRY_DELAY_SECONDS = 0.3  # the delay before a retry, in which the scheduler detects the lost worker
_MIN_ACTIVITY_SECONDS = 2.0  # the minimum duration of a `report_activity` task
_ACTIVITY_TASKS_PER_SECOND = 8  # the maximum rate of `report_activity` tasks, over all workers


class WorkerSessionGroup:
    """The client's handle on one `WorkerSession` per worker. They close on `close`, or when the client disconnects."""

    def __init__(self, cluster: DaskCluster, placement: Placement) -> None:
        self._monitor = cluster.monitor
        self._session_id = uuid.uuid4().hex
        self.addresses = cluster.addresses[: placement.worker_count]
        self._activity_name = ""
        self._activity_end_time = 0.0
        self._activity_futures: list[Any] = []
        self._monitor.register_worker_plugin(SessionPlugin(), SessionPlugin.name)
        try:
            self._wait_for_results(self._start_request("open", (self.addresses, placement, cluster.client.id)))
        except BaseException:
            self.close()
            raise

    def execute_plan(self, name: str, plan: ExecutionPlan) -> list[PlanOutputs]:
        """Execute `plan` on each worker, and return each worker's results. The dashboard shows it as `name`."""
        request = self._start_request("execute", plan)
        if name != self._activity_name or time.monotonic() > self._activity_end_time:
            self._submit_activity_tasks(name)
        return self._wait_for_results(request)

    def close(self) -> None:
        """Close the session on the remaining workers, and wait until the responsive ones have freed its blocks."""
        with suppress(DistfactorError, SubclusterCancelledError):
            self._monitor.call_scheduler(CLOSE_HANDLER, session_id=self._session_id)
        release_futures(self._activity_futures)
        self._activity_futures.clear()

    def _start_request(self, operation: str, argument: Any) -> concurrent.futures.Future[list[Reply] | None]:
        """Start `operation` with `argument` on every worker of the session."""
        self._monitor.check_not_cancelled()
        client = self._monitor.client
        payload = cloudpickle.dumps(argument)
        session = {"client_id": client.id, "session_id": self._session_id, "addresses": self.addresses}
        return self._monitor.start_coroutine(
            compat.call_scheduler_handler(client, RELAY_HANDLER, operation=operation, payload=payload, **session)
        )

    def _wait_for_results(self, request: concurrent.futures.Future[list[Reply] | None]) -> list[Any]:
        """Return each worker's result of `request`. Raise a worker's exception, or else `SessionAbortedError`."""
        replies = self._monitor.wait_for_reply(request, self.addresses, self._session_id) or ()
        for outcome, payload in replies:
            if outcome == "error":
                raise pickle.loads(payload)
        if sum(outcome == "ok" for outcome, _ in replies) < len(self.addresses):
            abort_errors = (pickle.loads(payload) for outcome, payload in replies if outcome == "aborted")
            raise next((error for error in abort_errors if error.args), SessionAbortedError())
        return [pickle.loads(payload) for _, payload in replies]

    def _submit_activity_tasks(self, name: str) -> None:
        """Start a `report_activity` task called `name` on each worker, which ends the previous one."""
        worker_count = len(self.addresses)
        # The dashboard records a task only if its future is still held when it ends, so the previous ones are kept.
        release_futures(self._activity_futures[:-worker_count])
        del self._activity_futures[:-worker_count]
        task_name = f"{name}-{uuid.uuid4().hex}"
        self._monitor.check_connected()
        self._activity_futures += [
            self._monitor.client.submit(report_activity, self._session_id, key=(task_name, index), workers=[address])
            for index, address in enumerate(self.addresses)
        ]
        self._activity_name = name
        self._activity_end_time = time.monotonic() + max(
            _MIN_ACTIVITY_SECONDS, worker_count / _ACTIVITY_TASKS_PER_SECOND
        )


def retry_on_worker_loss[Output](attempt: Callable[[], Output], recover: Callable[[], None]) -> Output:
    """Return `attempt()`. After each `SessionAbortedError`, call `recover` and retry, up to `_MAX_ATTEMPTS` in all."""
    cause = ""
    for _ in range(_MAX_ATTEMPTS):
        try:
            return attempt()
        except SessionAbortedError as error:
            cause = str(error) or cause
            time.sleep(_RETRY_DELAY_SECONDS)
            recover()
            log.warning("A worker was lost. Its blocks are being recomputed from the last checkpoint.")
    if cause:
        raise ClusterLostError(
            f"One step failed {_MAX_ATTEMPTS} times. {cause}. Check that the workers can connect to each other, and "
            "see their logs. If they ran out of memory, increase --memory-limit."
        )
    raise ClusterLostError(
        f"Workers were lost {_MAX_ATTEMPTS} times in one step. See their logs for the cause. "
        "If they ran out of memory, increase --memory-limit."
    )
