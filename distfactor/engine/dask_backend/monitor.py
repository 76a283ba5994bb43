"""Waiting for a Dask cluster with a bounded delay: every wait polls the health of the scheduler and the workers."""

import concurrent.futures
import importlib.metadata
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...errors import InputError, ResourceError
from ...runtime.config import get_setting
from ...runtime.progress import log
from ..execution.block_store import SessionAbortedError
from . import compat
from .scheduler_plugin import STATUS_HANDLER, RelayPlugin
from .subclusters import SubclusterCancelledError, current_subcluster

POLL_SECONDS = 1.0

_UNRESPONSIVE_TIMEOUT_FRACTION = 1 / 4  # the fraction of `worker-timeout` after which a silent worker is not used
_MIN_UNRESPONSIVE_SECONDS = 3.0  # several heartbeat intervals
_MESSAGE_DELAY_SECONDS = 5.0  # the duration of a wait before its cause is logged
_MESSAGE_INTERVAL_SECONDS = 30.0
_SCHEDULER_LOST_MESSAGE = "Lost the Dask scheduler. Restart it, and run the same command to resume."

_verified_clients: weakref.WeakSet[Any] = weakref.WeakSet()  # the clients whose scheduler has this release


class ClusterLostError(ResourceError):
    """The scheduler is unreachable, or no worker can make progress. Checkpoints remain valid."""

    can_resume = True


@dataclass(frozen=True)
class ClusterStatus:
    """The health of the workers at one time."""

    workers: dict[str, compat.WorkerStatus]
    waiting_session_ids: Collection[str]  # the sessions whose workers are executing another session's plan
    unresponsive_seconds: float  # the time without a heartbeat after which a worker counts as unresponsive

    @property
    def responsive_addresses(self) -> set[str]:
        return {
            address for address, worker in self.workers.items() if worker.silent_seconds < self.unresponsive_seconds
        }

    @property
    def available_addresses(self) -> set[str]:
        """The workers that may be given new work."""
        return {address for address in self.responsive_addresses if not self.workers[address].is_paused}

    @property
    def stalled_addresses(self) -> set[str]:
        """The workers that make no progress on their tasks. A paused worker finishes those that it has started."""
        executing_addresses = {address for address in self.responsive_addresses if self.workers[address].is_executing}
        return self.workers.keys() - self.available_addresses - executing_addresses

    def describe_workers(self, addresses: Collection[str]) -> str:
        """Return a clause that says why the workers at `addresses` are unavailable."""
        address = max(addresses, key=lambda address: self.workers[address].silent_seconds)
        worker = self.workers[address]
        cause = f"has not responded for {worker.silent_seconds:.0f} s"
        if worker.is_paused and address in self.responsive_addresses:
            cause = "is paused, because its memory is nearly full"
        return f"worker {address} {cause}" + (f" ({len(addresses)} workers are affected)" if len(addresses) > 1 else "")


class StallTimer:
    """Measures a period without progress, logs its cause, and raises `ClusterLostError` after `timeout_seconds`."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.reset()

    def reset(self) -> None:
        """Record that there was progress."""
        self._start_time = time.monotonic()
        self._next_message_time = self._start_time + _MESSAGE_DELAY_SECONDS

    def log_cause(self, cause: str) -> None:
        """Log the clause `cause`, unless the stall is recent or its cause was logged recently."""
        if time.monotonic() >= self._next_message_time:
            self._next_message_time = time.monotonic() + _MESSAGE_INTERVAL_SECONDS
            log.warning("Waiting, because %s.", cause)

    def check_timeout(self, cause: str, remedy: str) -> None:
        """Log `cause` or, after the timeout, raise `ClusterLostError` with `cause` and the sentence `remedy`."""
        if time.monotonic() - self._start_time > self._timeout_seconds:
            raise ClusterLostError(
                f"The run made no progress for {self._timeout_seconds:g} s, because {cause}. {remedy} To wait longer, "
                "increase the setting worker_timeout (DASK_DISTFACTOR__WORKER_TIMEOUT)."
            )
        self.log_cause(cause)

    def check_workers(self, status: ClusterStatus) -> None:
        """Call `check_timeout` for a cluster in which, according to `status`, no worker can make progress."""
        if not status.workers:
            self.check_timeout("the cluster has had no worker", "Start a worker, and rerun the command.")
        else:
            cause = status.describe_workers(status.workers.keys() - status.available_addresses)
            self.check_timeout(cause, "Restart that worker or free its memory, and rerun the command.")


class ClusterMonitor:
    """Makes the requests of `client` to its cluster. The constructor checks that the scheduler has this release."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.timeout_seconds = _get_timeout_seconds()
        self.subcluster = current_subcluster.get()
        if client not in _verified_clients:
            check_release("The Dask scheduler", self._wait_for_scheduler(self._fetch_scheduler_release()))
            _verified_clients.add(client)
        self._wait_for_scheduler(self._register_plugin(RelayPlugin(), RelayPlugin.name))  # it may have restarted

    def check_connected(self) -> None:
        """Raise `ClusterLostError` if the client has lost its scheduler. This needs no round trip."""
        if not compat.is_client_running(self.client):
            raise ClusterLostError(_SCHEDULER_LOST_MESSAGE)

    def check_not_cancelled(self) -> None:
        """Raise if the subcluster is cancelled. Its thread gets no `KeyboardInterrupt`, so steps and waits poll."""
        if self.subcluster and self.subcluster.is_cancelled:
            raise SubclusterCancelledError

    def start_coroutine[Output](self, coroutine: Coroutine[Any, Any, Output]) -> concurrent.futures.Future[Output]:
        """Start `coroutine` on the client's event loop, and return its future."""
        if not compat.is_client_running(self.client):
            coroutine.close()
            raise ClusterLostError(_SCHEDULER_LOST_MESSAGE)
        return compat.start_on_loop(self.client, coroutine)

    def call_scheduler(self, handler_name: str, **arguments: Any) -> Any:
        """Return the result of a handler of `RelayPlugin` that does not wait for the workers indefinitely."""
        return self._wait_for_scheduler(compat.call_scheduler_handler(self.client, handler_name, **arguments))

    def fetch_status(self) -> ClusterStatus:
        """Return the current status of the workers, or raise `ClusterLostError`."""
        self.check_not_cancelled()
        if (reply := self.call_scheduler(STATUS_HANDLER)) is None:  # the client has reconnected to a new scheduler
            raise ClusterLostError(_SCHEDULER_LOST_MESSAGE)
        records, waiting_session_ids = reply
        return ClusterStatus(
            {address: compat.WorkerStatus(*fields) for address, fields in records.items()},
            waiting_session_ids,
            max(_MIN_UNRESPONSIVE_SECONDS, _UNRESPONSIVE_TIMEOUT_FRACTION * self.timeout_seconds),
        )

    def select_addresses(self, status: ClusterStatus) -> list[str]:
        """Return the sorted addresses of the workers that are available in `status`, or the subcluster's share."""
        addresses = sorted(status.available_addresses)
        return self.subcluster.select_addresses(addresses) if self.subcluster else addresses

    def wait_for_available_workers(self) -> ClusterStatus:
        """Poll until a worker is available, and return that status."""
        status = self.fetch_status()
        if status.available_addresses:
            return status
        # An adaptive cluster starts a worker only if a task is waiting for one.
        demand = self.client.submit(int, key=f"wait-for-worker-{uuid.uuid4().hex}")
        try:
            stall = StallTimer(self.timeout_seconds)
            while not (status := self.fetch_status()).available_addresses:
                stall.check_workers(status)
                time.sleep(POLL_SECONDS / 5)
        finally:
            demand.release()
        return status

    def wait_for_reply[Output](
        self, reply: concurrent.futures.Future[Output], addresses: Collection[str], session_id: str | None = None
    ) -> Output:
        """Return the result of `reply`, which needs the workers at `addresses` and may be a plan of `session_id`.

        Raises `SessionAbortedError` if one of those workers is lost, or becomes unresponsive.
        """
        stall = StallTimer(self.timeout_seconds)
        while not _wait_until_done(reply):
            status = self.fetch_status()
            if not status.workers.keys() >= set(addresses):
                raise SessionAbortedError
            if unresponsive_addresses := set(addresses) - status.responsive_addresses:
                log.warning("Abandoning the current step: %s.", status.describe_workers(unresponsive_addresses))
                raise SessionAbortedError
            max_silent_seconds = status.unresponsive_seconds / 2
            if silent := [
                address for address in addresses if status.workers[address].silent_seconds > max_silent_seconds
            ]:
                stall.log_cause(status.describe_workers(silent))
            elif session_id in status.waiting_session_ids:
                stall.log_cause("the workers are executing a step of another run")
        try:
            return reply.result()
        except (OSError, *compat.GATHER_ABORTED_ERRORS):
            self.fetch_status()  # raises ClusterLostError if the scheduler is unreachable
            raise SessionAbortedError from None

    def run_on_workers(
        self, addresses: Collection[str], function: Callable[..., Any], *arguments: Any
    ) -> dict[str, Any]:
        """Return `function(*arguments)` from each of `addresses`. After a failure, results are omitted."""

        async def run_function() -> dict[str, Any]:
            options = {"workers": list(addresses), "on_error": "ignore"}
            return await self.client.run(function, *arguments, **options)

        with suppress(SessionAbortedError):
            return self.wait_for_reply(self.start_coroutine(run_function()), addresses) if addresses else {}
        return {}

    def register_worker_plugin(self, plugin: Any, name: str) -> None:
        """Install the idempotent `plugin` on all workers. An unresponsive worker installs it when it recovers."""
        registration = self.start_coroutine(self._register_plugin(plugin, name))
        with suppress(SessionAbortedError):
            self.wait_for_reply(registration, () if _wait_until_done(registration) else self.fetch_status().workers)

    async def _register_plugin(self, plugin: Any, name: str) -> None:
        await self.client.register_plugin(plugin, name=name)

    async def _fetch_scheduler_release(self) -> Any:
        return await self.client.run_on_scheduler(create_release_probe())

    def _wait_for_scheduler[Output](self, request: Coroutine[Any, Any, Output]) -> Output:
        """Return the result of `request`, which only the scheduler handles, or raise `ClusterLostError`."""
        reply = self.start_coroutine(request)
        stall = StallTimer(self.timeout_seconds)
        while not _wait_until_done(reply):
            self.check_connected()
            self.check_not_cancelled()
            stall.check_timeout("the Dask scheduler does not respond", "Restart it, and rerun the command.")
        self.check_connected()
        try:
            return reply.result()
        except (OSError, *compat.GATHER_ABORTED_ERRORS):
            raise ClusterLostError(_SCHEDULER_LOST_MESSAGE) from None


def create_release_probe() -> Callable[[], tuple[str | None, str | None]]:
    """Return a function that returns the version of distfactor in its process and its import error, each or None.

    It is a local function, so that it is pickled by value and runs where distfactor is missing.
    """
    module_name = __name__

    def probe_release() -> tuple[str | None, str | None]:
        try:
            importlib.import_module(module_name)
            return importlib.metadata.version("distfactor"), None
        except importlib.metadata.PackageNotFoundError:  # a source tree on the module search path
            return None, None
        except ImportError as error:
            return None, str(error)

    return probe_release


def check_release(process_name: str, release: tuple[str | None, str | None]) -> None:
    """Raise `ResourceError` unless `release`, from the release probe in `process_name`, matches this process."""
    version, import_error = release
    client_version, _ = create_release_probe()()
    if import_error:
        cause = f"cannot import this release of distfactor ({import_error})"
    elif version and client_version and version != client_version:
        cause = f"has distfactor {version}, but the client has {client_version}"
    else:
        return
    raise ResourceError(
        f"{process_name} {cause}. Install the client's release on the scheduler and on every worker, and restart them."
    )


def _get_timeout_seconds() -> float:
    """Return the setting `worker-timeout`, or raise `InputError` unless it is a positive number."""
    timeout = get_setting("worker-timeout")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"The setting worker_timeout must be a positive number of seconds, not {timeout!r}.")
    return float(timeout)


def _wait_until_done(future: concurrent.futures.Future[Any]) -> bool:
    """Wait up to `POLL_SECONDS` for `future`, and return whether it has finished or been cancelled."""
    with suppress(TimeoutError, concurrent.futures.CancelledError):
        future.exception(POLL_SECONDS)
    return future.done()
