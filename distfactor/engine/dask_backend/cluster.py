"""The client's view of a Dask cluster: its workers and their resources, and the execution of independent tasks."""

import functools
import pickle
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from ...errors import ResourceError
from ...runtime.config import get_local_memory_limit
from ...runtime.partitioning import Resources
from ...runtime.progress import log
from ...runtime.system_memory import get_system_memory_limit
from ...runtime.threads import limit_blas_threads
from ...storage.filesystems.store_errors import redact_urls
from ...storage.location import Location, check_disk_space
from .monitor import ClusterMonitor, check_release, create_release_probe
from .task_group import TaskGroup
from .task_memory import run_client_task
from .worker_plugin import find_plugin

CallOutcome = tuple[BaseException | None, Any]  # (exception, None) or (None, result)


class OpaqueValue:
    """A pickled value that Dask neither traverses nor logs, because file systems in it hold credentials."""

    def __init__(self, value: Any) -> None:
        self._payload = cloudpickle.dumps(value)

    def load_value(self) -> Any:
        return pickle.loads(self._payload)


class OpaqueCall(OpaqueValue):
    """A pickled function with its leading `arguments`. Calling it supplies any further ones."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        super().__init__((function, arguments))

    def __call__(self, *further_arguments: OpaqueValue) -> CallOutcome:
        try:
            function, arguments = self.load_value()
            with limit_blas_threads():
                return None, function(*arguments, *(argument.load_value() for argument in further_arguments))
        except Exception as error:  # returned, so that the client reports it once and no worker logs it
            return error, None


@dataclass
class _ProbeCache:
    """The results of one client's probes of its workers, so that each probe runs once per worker."""

    accessible_paths: set[tuple[str, str]] = field(default_factory=set)  # (worker address, parent directory)
    system_memory_limits: dict[str, int | None] = field(default_factory=dict)  # keyed by worker address
    unavailable_addresses: set[str] = field(default_factory=set)  # the workers that the last snapshot excluded


_probe_caches: weakref.WeakKeyDictionary[Any, _ProbeCache] = weakref.WeakKeyDictionary()  # keyed by client


class DaskCluster:
    """A snapshot of the available workers of `client`. The constructor waits until there is at least one.

    Within `map_on_subclusters`, `addresses` and the worker count of `resources` are those of the subcluster.
    """

    def __init__(self, client: Any) -> None:
        self.client = client
        self.monitor = ClusterMonitor(client)
        self._probe_cache = _probe_caches.setdefault(client, _ProbeCache())
        self._status = self.monitor.wait_for_available_workers()
        self.addresses = sorted(self._status.available_addresses)
        self._log_unavailable_workers()
        self._probe_new_workers()
        thread_count = min(self._status.workers[address].thread_count for address in self.addresses)
        memory_limit = min(map(self._get_memory_limit, self.addresses))
        self.addresses = self.monitor.select_addresses(self._status)  # the probes and limits above cover all workers
        self.resources = Resources(len(self.addresses), thread_count, memory_limit)

    def has_worker_changes(self) -> bool:
        """Return whether one of `addresses` is gone or unresponsive or, outside a subcluster, a worker has joined.

        A worker that pauses continues to execute plans, so that is not a change.
        """
        status = self.monitor.fetch_status()
        has_new_workers = not (self.monitor.subcluster or status.available_addresses <= set(self.addresses))
        return has_new_workers or not set(self.addresses) <= status.responsive_addresses

    def check_path_accessible(self, location: Location, description: str, hint: str) -> None:
        """Raise `ResourceError`, with `description` and `hint`, if a worker cannot access `location`."""
        accessible_paths = self._probe_cache.accessible_paths
        parent = repr(location.parent)
        if unchecked_addresses := [address for address in self.addresses if (address, parent) not in accessible_paths]:
            outcomes = self.monitor.run_on_workers(
                unchecked_addresses, invoke_call, OpaqueCall(Location.exists, location)
            )
            for address, (error, exists) in outcomes.items():
                if not exists:
                    cause = f" ({redact_urls(str(error))})" if error else ""
                    raise ResourceError(f"Worker {address} cannot access {description} {location}{cause}. {hint}")
                accessible_paths.add((address, parent))

    def check_spill_space(self, required_bytes: int, description: str) -> None:
        """Raise `ResourceError`, naming `description`, if a worker's local disk has under `required_bytes` free."""
        outcomes = self.monitor.run_on_workers(self.addresses, _check_worker_disk_space, required_bytes, description)
        for address, (error, _) in outcomes.items():
            if error:
                raise ResourceError(f"Worker {address}: {error}")

    def wrap_task[Output](self, function: Callable[..., Output]) -> Callable[..., Output]:
        """Return `function` as the function of a task, for which the sessions of other clients free their memory."""
        return functools.partial(run_client_task, self.client.id, function)

    def map(self, name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Return `function(item)` for each of `items`, as tasks that run again if their worker dies or stalls."""

        def submit_calls(indices: Sequence[int], options: dict[str, Any]) -> list[Any]:
            token = uuid.uuid4().hex
            # All tasks refer to one copy of `function`, which may hold arrays as large as a result's tree.
            calls = [OpaqueCall(self.wrap_task(function))] * len(indices)
            arguments = [OpaqueValue(items[index]) for index in indices]
            keys = [(f"{name}-{token}", index) for index in indices]
            return self.client.map(invoke_call, calls, arguments, key=keys, **options)

        return TaskGroup(self.monitor, name, len(items), submit_calls).gather_results(self._status, _unpack_outcome)

    def compute_delayed(
        self, name: str, task_count: int, build_tasks: Callable[[Sequence[int]], list[Any]]
    ) -> list[Any]:
        """Like `map`, but compute the delayed objects that `build_tasks` returns, with new keys, for task indices."""

        def submit_tasks(indices: Sequence[int], options: dict[str, Any]) -> list[Any]:
            return self.client.compute(build_tasks(indices), **options)

        group = TaskGroup(self.monitor, name, task_count, submit_tasks)
        return group.gather_results(self._status, lambda result: result)

    def _log_unavailable_workers(self) -> None:
        """Warn about the excluded workers, unless the client's previous snapshot excluded them too."""
        unavailable_addresses = self._status.workers.keys() - self.addresses
        if not unavailable_addresses <= self._probe_cache.unavailable_addresses:
            cause = self._status.describe_workers(unavailable_addresses)
            log.warning("Using %d of %d workers: %s.", len(self.addresses), len(self._status.workers), cause)
        self._probe_cache.unavailable_addresses = unavailable_addresses

    def _probe_new_workers(self) -> None:
        """Check that the workers that are new to the client have this release, and fetch their system memory limits."""
        system_limits = self._probe_cache.system_memory_limits
        new_addresses = [address for address in self.addresses if address not in system_limits]
        releases = self.monitor.run_on_workers(new_addresses, create_release_probe())
        for address, release in releases.items():
            check_release(f"Worker {address}", release)
        outcomes = self.monitor.run_on_workers(releases, invoke_call, OpaqueCall(get_system_memory_limit))
        system_limits |= {address: limit for address, (_, limit) in outcomes.items()}

    def _get_memory_limit(self, address: str) -> int:
        """Return a worker's Dask memory limit, capped by its cgroup. Dask reads only the root cgroup's limit."""
        limit = self._status.workers[address].memory_limit or get_local_memory_limit()
        return min(limit, self._probe_cache.system_memory_limits.get(address) or limit)


def invoke_call(call: OpaqueCall, *arguments: OpaqueValue) -> CallOutcome:
    """Run `call`. This is the function of the tasks of `DaskCluster.map`."""
    return call(*arguments)


def get_worker_statistics(dask_worker: Any) -> dict[str, int]:
    """Return a worker's count of open sessions, and the bytes of blocks received and resident. For `Client.run`."""
    plugin = find_plugin(dask_worker)
    hosted_sessions = list(plugin.sessions.values()) if plugin else []
    return {
        "received_bytes": plugin.received_bytes if plugin else 0,
        "sessions": len(hosted_sessions),
        "resident_bytes": sum(hosted.session.store.resident_bytes for hosted in hosted_sessions),
    }


def _unpack_outcome(outcome: CallOutcome) -> Any:
    """Return the result in `outcome`, or raise its exception."""
    error, result = outcome
    if error is not None:
        raise error
    return result


def _check_worker_disk_space(required_bytes: int, description: str, dask_worker: Any) -> CallOutcome:
    """Check that the local directory of `dask_worker` has `required_bytes` free, and return any error as a value."""
    return OpaqueCall(check_disk_space, dask_worker.local_directory, required_bytes, description)()
