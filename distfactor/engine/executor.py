"""Execution of independent tasks, on the active Dask cluster or on this process's threads."""

import itertools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.utils import format_bytes

from .._typing import Array
from ..errors import ResourceError
from ..runtime.config import get_local_memory_limit, get_local_thread_count, get_setting
from ..runtime.partitioning import Resources
from ..runtime.progress import Progress
from ..runtime.threads import limit_blas_threads, run_parallel
from ..storage.file_cache import FileCache
from ..storage.location import Location, check_disk_space
from ..storage.temporary_directory import create_temporary_directory, is_resumable, open_local_scratch
from .dask_backend.client import get_active_client

if TYPE_CHECKING:  # importing `distributed` is slow
    from .dask_backend.cluster import DaskCluster


IN_PROCESS_MAX_ENTRIES = 200_000  # up to this entry_count, scheduler round trips take longer than the computation
_MIN_BLOCK_BYTES = 16_000_000  # the minimum block memory per thread, in bytes
_FILE_CACHE_MAX_ENTRIES = 10_000_000  # above this entry_count, file I/O is a negligible part of the run time
_FILE_CACHE_MAX_BYTES = 1 << 28


class TaskExecutor:
    """Runs independent tasks on the current workers of the active cluster, or else in this process.

    Args:
        entry_count: The number of input entries, if known. Up to `IN_PROCESS_MAX_ENTRIES`, tasks run in this process
            even if there is a cluster, unless the setting `bucket-rows` is set.
        resources: Run in this process, within these limits. Pass it if the caller is itself a task.
    """

    def __init__(self, *, entry_count: int | None = None, resources: Resources | None = None) -> None:
        prefers_in_process = (
            entry_count is not None and entry_count <= IN_PROCESS_MAX_ENTRIES and not get_setting("bucket-rows")
        )
        self._can_cache_files = entry_count is not None and entry_count <= _FILE_CACHE_MAX_ENTRIES
        self.is_inside_task = resources is not None
        self.cluster: DaskCluster | None = None
        if resources is None and not prefers_in_process and (client := get_active_client()):
            from .dask_backend.cluster import DaskCluster

            self.cluster = DaskCluster(client)
            resources = self.cluster.resources
        self.resources = limit_threads_to_memory(resources or _get_local_resources(), _MIN_BLOCK_BYTES, "Any run")

    @property
    def slot_count(self) -> int:
        """The number of tasks that can run concurrently."""
        return self.resources.worker_count * self.resources.thread_count

    def to_in_process(self) -> TaskExecutor:
        """Return an in-process executor, to avoid transferring local data to the workers."""
        return TaskExecutor(resources=_get_local_resources()) if self.cluster else self

    def map[Output](self, name: str, function: Callable[[Any], Output], items: Sequence[Any]) -> list[Output]:
        """Return `function(item)` for each of `items`, collected in this process. `function` must be idempotent."""
        if self.cluster:
            return self.cluster.map(name, function, items)
        progress = Progress(name)
        finished_counter = itertools.count(1)
        lock = threading.Lock()

        def run_task(item: Any) -> Output:
            result = function(item)
            with lock:
                finished_count = next(finished_counter)
                progress.update(f"{finished_count} of {len(items)} tasks", finished_count / len(items))
            return result

        with limit_blas_threads():
            return run_parallel(self.resources.thread_count, run_task, items)

    def map_partitions[Output](
        self, name: str, function: Callable[[int, Any], Output], partitions: Sequence[Any]
    ) -> list[Output]:
        """Return `function(index, value)` for each of the delayed `partitions` of a Dask collection."""
        import dask

        function = self.cluster.wrap_task(function) if self.cluster else function

        def build_tasks(indices: Sequence[int]) -> list[Any]:
            task_name = f"{name}-{uuid.uuid4().hex}"
            return [
                dask.delayed(function)(index, partitions[index], dask_key_name=(task_name, index)) for index in indices
            ]

        if self.cluster:
            return self.cluster.compute_delayed(name, len(partitions), build_tasks)
        tasks = build_tasks(range(len(partitions)))
        with ThreadPoolExecutor(self.resources.thread_count, "distfactor") as pool:
            return list(dask.compute(*tasks, scheduler="threads", pool=pool))

    def create_temporary_directory(self, kind: str, token: str | None = None) -> Location:
        """Create a temporary directory that all workers can access.

        In a non-resumable in-process run with at most `_FILE_CACHE_MAX_ENTRIES` entries, it has a file cache.
        """
        directory = create_temporary_directory(kind, token)
        self.check_path_accessible(
            directory, "the work directory", "Set --work-dir to a shared file system or an object store."
        )
        if self._can_cache_files and not self.cluster and not is_resumable():
            budget_bytes = min(_FILE_CACHE_MAX_BYTES, self.resources.usable_bytes // 16)
            return replace(directory, file_cache=FileCache.from_shared_budget(budget_bytes))
        return directory

    @contextmanager
    def open_scratch_directory(self, kind: str, memory_fraction: float = 1 / 4) -> Iterator[Location]:
        """Yield a directory for intermediate files, cached in-process in up to `memory_fraction` of usable memory."""
        directory = self.create_temporary_directory(kind)
        file_cache = None if self.cluster else FileCache(int(self.resources.usable_bytes * memory_fraction))
        try:
            yield replace(directory, file_cache=file_cache)
        finally:
            if file_cache:
                file_cache.discard_tree(directory.path)
            directory.lease.remove()

    def check_spill_space(self, required_bytes: int, description: str) -> None:
        """Raise `ResourceError`, naming `description`, if a worker's local disk has under `required_bytes` free."""
        if self.cluster:
            self.cluster.check_spill_space(required_bytes, description)
        else:
            with open_local_scratch("spill") as directory:
                check_disk_space(directory, required_bytes, description)

    def check_path_accessible(self, location: Location, description: str, hint: str) -> None:
        """Raise `ResourceError`, with `description` and `hint`, if a worker cannot access `location`."""
        if self.cluster:
            self.cluster.check_path_accessible(location, description, hint)


def limit_threads_to_memory(resources: Resources, block_bytes: int, description: str) -> Resources:
    """Return `resources` with the thread count reduced until each thread can use `block_bytes`.

    Raises `ResourceError`, naming the computation `description`, if `block_bytes` exceeds the memory of one thread.
    """
    thread_count = min(resources.thread_count, resources.block_bytes * resources.thread_count // block_bytes)
    if thread_count < 1:
        required_bytes = Resources(1, 1, 0).compute_required_memory(block_bytes)
        raise ResourceError(
            f"{description} needs {format_bytes(required_bytes)} of memory per worker to process one bucket of rows "
            f"({format_bytes(block_bytes)}), but memory_limit is {format_bytes(resources.memory_limit)}. "
            "Increase --memory-limit, or use fewer workers with more memory each."
        )
    return Resources(resources.worker_count, thread_count, resources.memory_limit)


def partition_by_weight(
    weights: Sequence[int] | Array, slot_count: int, max_weight: int, min_weight: int = 1
) -> list[range]:
    """Split `weights` into contiguous index ranges of about equal total weight.

    A range's total weight is at most about `max_weight`. There are at least `slot_count` ranges, unless their total
    weights would then be below `min_weight`.
    """
    cumulative_weights = np.cumsum(weights)
    total_weight = int(cumulative_weights[-1]) if len(cumulative_weights) else 0
    range_count = max(1, min(slot_count, total_weight // min_weight), -(-total_weight // max_weight))
    if range_count > slot_count:
        range_count = -(-range_count // slot_count) * slot_count
    midpoints = cumulative_weights - np.asarray(weights) / 2
    split_indices = np.searchsorted(midpoints, total_weight * np.arange(1, range_count) / range_count)
    bounds = sorted({0, *split_indices.tolist(), len(weights)})
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def _get_local_resources() -> Resources:
    return Resources(1, get_local_thread_count(), get_local_memory_limit())
