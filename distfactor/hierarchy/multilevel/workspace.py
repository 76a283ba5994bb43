"""The scratch files and tasks of a multilevel run. Arrays with a value per node stay in files, off the client."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._typing import Array
from ...engine import TaskExecutor
from ...errors import DamagedFileError
from ...graph.graph import Graph
from ...kernels.jit import jit_kernel
from ...runtime.config import get_setting
from ...runtime.partitioning import split_evenly
from ...runtime.progress import Progress
from ...runtime.stages import estimate_open_ended
from ...runtime.threads import limit_blas_threads
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from ..options import TYPICAL_PASS_COUNT
from .journal import Journal, open_journal

NO_LABEL = np.iinfo(np.uint32).max


@dataclass(frozen=True, eq=False)
class Partition:
    """A file with each node's community. Communities are numbered from 0, in the order of their first nodes."""

    location: Location
    node_count: int
    community_count: int

    def read_labels(self) -> Array:
        """Read the uint32 labels of all nodes, which must not be modified. Call this only in tasks."""
        return read_array(self.location)


class Workspace:
    """Runs the tasks of one multilevel run, and deletes each scratch file once the client no longer references it."""

    def __init__(
        self, executor: TaskExecutor, directory: Location, seed: int, journal: Journal | None, entry_count: int
    ) -> None:
        self.executor = executor
        self.seed = seed % 2**32
        self.processed_entry_count = 0  # the entries that were read, summed over all passes and levels
        self._progress = Progress("hvsp")
        self._typical_entry_count = TYPICAL_PASS_COUNT * max(entry_count, 1)
        self._directory = directory
        self._journal = journal
        self._counter = itertools.count()
        self._locations: dict[str, weakref.ref[Location]] = {}

    def report_progress(self, message: str) -> None:
        """Show `message`, with a completed fraction that is estimated from the entries read so far."""
        self._progress.update(message, estimate_open_ended(self.processed_entry_count, self._typical_entry_count))

    def create_location(self, kind: str) -> Location:
        """Return a new scratch location. Its file or directory is deleted after the returned object is collected."""
        location = self._directory / f"{next(self._counter)}-{kind}"
        self._locations[location.name] = weakref.ref(location)
        return location

    def remove_unreferenced_files(self) -> None:
        """Delete the files and directories whose locations from `create_location` have been garbage-collected."""
        for name in [name for name, reference in self._locations.items() if reference() is None]:
            (self._directory / name).remove()
            del self._locations[name]

    def run_task[Output](self, name: str, function: Callable[..., Output], *arguments: Any) -> Output:
        """Return `function(*arguments)`, computed in one task."""
        if not self.executor.cluster:
            return function(*arguments)
        return self.executor.map(name, _call_function, [functools.partial(function, *arguments)])[0]

    def map_batches[Output](
        self, name: str, function: Callable[..., Output], item_count: int, *arguments: Any
    ) -> list[Output]:
        """Split `range(item_count)` into a range per task slot, and return `function(*arguments, range)` for each."""
        return self.executor.map(name, functools.partial(function, *arguments), self.split_range(item_count))

    def split_range(self, item_count: int) -> list[range]:
        """Split `range(item_count)` into at most one range per task slot."""
        return split_evenly(item_count, self.executor.slot_count)

    def compute_partition(self, name: str, compute_labels: Callable[..., Array], *arguments: Any) -> Partition:
        """Store the labels `compute_labels(*arguments)`, computed in one task, as a partition."""
        location = self.create_location("labels")
        return Partition(location, *self.run_task(name, _write_labels, location, compute_labels, arguments))

    def run_checkpointed(
        self, compute_step: Callable[[], tuple[Partition | None, Any]]
    ) -> tuple[Partition | None, Any]:
        """Return `compute_step()`, a partition or None and a JSON value, from the checkpoint if it has this step."""
        journal = self._journal
        if journal is None:
            return compute_step()
        if record := journal.peek_record():
            has_partition, value = record
            with suppress(DamagedFileError):
                partition = (
                    self.compute_partition("read-checkpoint", read_array, journal.file) if has_partition else None
                )
                journal.skip_record()
                return partition, value
        partition, value = compute_step()
        if partition:
            self.run_task("write-checkpoint", _copy_labels, partition, journal.file)
        journal.write_record([partition is not None, value])
        return partition, value

    def project_partition(self, clusters: Partition, partition: Partition) -> Partition:
        """Return the partition of the nodes of `clusters` that `partition`, a partition of those clusters, implies."""
        return self.compute_partition("project-labels", _project_labels, clusters, partition)

    def lift_partition(self, clusters: Partition, partition: Partition) -> Partition:
        """Return `partition` as a partition of `clusters`. Each cluster must lie within one of its communities."""
        return self.compute_partition("lift-labels", _lift_labels, clusters, partition)


@contextmanager
def open_workspace(graph: Graph, seed: int, checkpoint_key: Any = None) -> Iterator[Workspace]:
    """Yield a workspace for `graph`, and delete its files afterwards. `checkpoint_key` identifies the run."""
    executor = graph.create_executor()
    with (
        open_journal(executor, (checkpoint_key, get_setting("bucket-rows"))) as journal,
        executor.open_scratch_directory("levels", memory_fraction=1 / 3) as directory,
        limit_blas_threads(),
    ):
        yield Workspace(executor, directory, seed, journal, graph.facts.entry_count)


def write_array(location: Location, values: Array) -> None:
    """Write the 1-D `values`, which must not be modified afterwards, to `location`."""
    write_sections(location, {"values": values})


def read_array(location: Location) -> Array:
    """Read the array that `write_array` wrote to `location`. It must not be modified."""
    with SectionFile(location) as file:
        return file.read("values")


def renumber_labels(labels: Array) -> tuple[Array, int]:
    """Return the non-negative `labels` renumbered from 0 in order of first occurrence, and the number of labels."""
    labels = labels.astype(np.uint32, copy=False)
    new_labels = np.empty(len(labels), np.uint32)
    return new_labels, _renumber(labels, np.full(int(labels.max()) + 1, NO_LABEL, np.uint32), new_labels)


@jit_kernel
def _renumber(labels: Array, new_label_by_label: Array, new_labels: Array) -> int:
    """Fill `new_labels`, and return the label count. `new_label_by_label` must be filled with `NO_LABEL`."""
    label_count = 0
    for node in range(len(labels)):
        new_label = min(np.int64(new_label_by_label[labels[node]]), label_count)
        new_label_by_label[labels[node]] = new_label
        new_labels[node] = new_label
        label_count += new_label == label_count
    return label_count


def _call_function(function: Callable[[], Any]) -> Any:
    return function()


def _write_labels(
    location: Location, compute_labels: Callable[..., Array], arguments: Sequence[Any]
) -> tuple[int, int]:
    """Write the renumbered `compute_labels(*arguments)` to `location`, and return the node and community counts."""
    labels, community_count = renumber_labels(compute_labels(*arguments))
    write_array(location, labels)
    return len(labels), community_count


def _copy_labels(partition: Partition, location: Location) -> None:
    """Write the labels of `partition` to `location`."""
    write_array(location, partition.read_labels())


def _project_labels(clusters: Partition, partition: Partition) -> Array:
    """Return, for each node of `clusters`, the label of its cluster in `partition`."""
    return partition.read_labels().take(clusters.read_labels())


def _lift_labels(clusters: Partition, partition: Partition) -> Array:
    """Return, for each of `clusters`, the label that its nodes have in `partition`."""
    labels = np.empty(clusters.community_count, np.uint32)
    labels[clusters.read_labels()] = partition.read_labels()
    return labels
