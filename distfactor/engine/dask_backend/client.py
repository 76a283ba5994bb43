"""Finding or starting a Dask cluster. `distributed` is slow to import, so an in-process run never imports it."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask.config

from ...errors import ResourceError
from ...runtime.config import get_local_memory_limit, get_local_thread_count, parse_byte_count
from ...runtime.progress import notebook_status
from ...storage.filesystems.store_errors import redact_urls
from ...storage.temporary_directory import open_local_scratch

# By default, each process samples its threads 100 times a second, runs the event loop's timer 50 times, and parses
# /proc twice. These take the GIL, and the cores that the workers need.
_LOCAL_CLUSTER_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
}

_configured_client: Any = None  # a strong reference, because Dask references its default client weakly


def has_configured_scheduler() -> bool:
    """Return whether Dask's configuration names a scheduler address or a scheduler file."""
    return bool(dask.config.get("scheduler-address", None) or dask.config.get("scheduler-file", None))


def get_active_client() -> Any | None:
    """Return the default client, or else a client of the configured scheduler.

    Returns None if neither exists, or if the caller is a Dask task.
    """
    global _configured_client
    is_configured = has_configured_scheduler()
    if "distributed" not in sys.modules and not is_configured:
        return None
    import distributed

    if _is_inside_task():
        return None
    try:
        client = distributed.default_client()
    except ValueError:
        if not is_configured:
            return None
        client = connect_client(None)
        _configured_client = client
    if notebook_status:
        notebook_status.attach_client(client)
    return client


def register_worker_setup(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` on the active cluster's workers, present and future, once for each `name`."""
    if client := get_active_client():
        import distributed

        class SetupPlugin(distributed.WorkerPlugin):
            idempotent = True

            def setup(self, worker: Any) -> None:
                callback()

        from .monitor import ClusterMonitor

        ClusterMonitor(client).register_worker_plugin(SetupPlugin(), name)


def connect_client(address: str | None) -> Any:
    """Connect to the scheduler at `address` or, if it is None, to the one in Dask's configuration."""
    import distributed

    try:
        return distributed.Client(address, scheduler_file=None if address else dask.config.get("scheduler-file", None))
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise ResourceError(
            f"Cannot reach the Dask scheduler at {redact_urls(address or 'the configured address')}: "
            f"{redact_urls(str(error))}. Check that `dask scheduler` is listening at that address."
        ) from None


@contextmanager
def local_cluster(workers: int, memory_limit: str | int | None = None) -> Iterator[Any]:
    """Start worker processes that share this machine's cores and listen on loopback only, and yield their client.

    A worker that dies is replaced.

    Args:
        workers: The number of worker processes.
        memory_limit: The memory limit of each process. By default they share the machine's memory.
    """
    import distributed

    from .supervised_cluster import SupervisedCluster

    security = distributed.Security()
    is_encrypted = bool(security.require_encryption or security.tls_ca_file)
    with (
        dask.config.set(_LOCAL_CLUSTER_SETTINGS),
        open_local_scratch("workers") as scratch_directory,
        SupervisedCluster(
            n_workers=workers,
            threads_per_worker=max(1, get_local_thread_count() // workers),
            memory_limit=parse_byte_count(memory_limit) if memory_limit else get_local_memory_limit() // workers,
            protocol="tls" if is_encrypted else "tcp",
            security=security if is_encrypted else None,
            worker_dashboard_address="127.0.0.1:0",
            local_directory=scratch_directory,
            silence_logs=logging.CRITICAL,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def _is_inside_task() -> bool:
    """Return whether the calling thread is executing a Dask task."""
    import distributed

    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True
