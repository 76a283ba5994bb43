"""Concurrent computations on disjoint subsets of a cluster's workers, each driven by a thread of the client.

A pass on fewer workers transfers fewer rows for each entry, and the round trips of the computations overlap.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from ...runtime.interrupts import defer_interrupt

_MAX_LOAD_RATIO = 1.25  # the limit of a worker's load in a batch, relative to the mean


class SubclusterCancelledError(Exception):
    """Another computation of the batch has failed, or the run was interrupted."""


@dataclass
class Subcluster:
    """The workers at `positions` among `worker_count`. Unlike addresses, positions stay valid if a worker restarts."""

    positions: range
    worker_count: int
    is_cancelled: bool = False  # not an event, whose lock a signal handler could acquire twice

    def select_addresses(self, addresses: Sequence[str]) -> list[str]:
        """Return this subcluster's share of the sorted `addresses`, which is at least one."""
        start = self.positions.start * len(addresses) // self.worker_count
        stop = self.positions.stop * len(addresses) // self.worker_count
        return list(addresses[start : max(stop, start + 1)])


current_subcluster: ContextVar[Subcluster | None] = ContextVar("subcluster", default=None)


def map_on_subclusters[Output](
    function: Callable[[Any], Output], items: Sequence[Any], loads: Sequence[int], worker_count: int
) -> list[Output]:
    """Return `function(item)` for each of `items`. Each call sees only a share of the workers, by its item of `loads`.

    The shares depend only on the arguments, so the rounding of the results is reproducible.
    """
    outputs: list[Output] = []
    for worker_counts in plan_batches(loads, worker_count):
        batch = items[len(outputs) : len(outputs) + len(worker_counts)]
        outputs += _run_batch(function, batch, worker_counts) if len(batch) > 1 else map(function, batch)
    return outputs


def plan_batches(loads: Sequence[int], worker_count: int) -> Iterator[list[int]]:
    """Divide `loads` into consecutive batches, each as long as balance permits, and yield each load's worker count."""
    while loads:
        for length in range(min(len(loads), worker_count), 0, -1):
            batch = loads[:length]
            worker_counts = _allocate_workers(batch, worker_count)
            max_load = max(load / count for load, count in zip(batch, worker_counts, strict=True))
            if max_load <= _MAX_LOAD_RATIO * sum(batch) / worker_count:
                break
        yield worker_counts
        loads = loads[length:]


def _allocate_workers(loads: Sequence[int], worker_count: int) -> list[int]:
    """Return the positive worker count of each of `loads` that minimises the maximum load per worker."""
    worker_counts = [1] * len(loads)
    heap = sorted((-float(load), index) for index, load in enumerate(loads))
    for _ in range(worker_count - len(loads)):
        _, index = heap[0]
        worker_counts[index] += 1
        heapq.heapreplace(heap, (-loads[index] / worker_counts[index], index))
    return worker_counts


def _run_batch[Output](
    function: Callable[[Any], Output], items: Sequence[Any], worker_counts: Sequence[int]
) -> list[Output]:
    """Call `function` on all `items` concurrently. The first exception cancels the other calls, and is raised."""
    bounds = [0, *accumulate(worker_counts)]
    subclusters = [Subcluster(range(start, stop), bounds[-1]) for start, stop in pairwise(bounds)]

    def call_on_subcluster(item: Any, subcluster: Subcluster) -> Output:
        current_subcluster.set(subcluster)
        return function(item)

    def cancel_calls() -> None:
        for subcluster in subclusters:
            subcluster.is_cancelled = True

    with defer_interrupt(cancel_calls), ThreadPoolExecutor(len(items), "distfactor-subcluster") as pool:
        try:
            futures = [
                pool.submit(copy_context().run, call_on_subcluster, item, subcluster)
                for item, subcluster in zip(items, subclusters, strict=True)
            ]
            for future in as_completed(futures):
                future.result()
        finally:
            cancel_calls()
    return [future.result() for future in futures]
