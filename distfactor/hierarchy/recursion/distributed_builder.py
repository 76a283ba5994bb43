"""The recursion on the client: subgraphs over a task's memory or load limit are split in sessions, others in tasks."""

import functools
import itertools
import time
from dataclasses import replace
from typing import Any

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix, map_on_subclusters, partition_by_weight, save
from ...graph.graph import Graph
from ...linalg.svd import FLOAT32_MIN_TOL
from ...runtime.config import get_setting
from ...runtime.progress import Progress
from ...runtime.stages import estimate_open_ended
from ...storage.location import Location
from ..options import MAX_UNSPLIT_SIZE, TYPICAL_PASS_COUNT, HVSPOptions
from ..splitting.split_decision import LeafDecision
from ..topology import COMPONENTS, SPLIT, TIED_SPLIT, MutableTree
from .assignments import AssignmentFile
from .session_split import StoredBisection, StoredDecision, StoredSeparation, decide_split_in_session, open_subgraph
from .stored_subgraph import (
    PendingSubgraph,
    SortedComponents,
    StoredSubgraph,
    SubtreeTask,
    build_subtrees,
    extract_subgraphs,
    sort_stored_components,
)

SMALL_COMPONENTS = "small components"  # the kind of the leaf that all small components share

_COMPONENT_TRUNCATION_THRESHOLD = 1000  # above this component count, the small components share one leaf
_FLOAT32_ROW_BYTES = 280  # the bytes per row of a solver's float32 vectors, in a session or a task
_MIN_DISTRIBUTED_ENTRIES = 4_000_000  # the entry count below which session latency exceeds the load-balancing gain
_MAX_BALANCED_SLOTS = 16  # the upper bound of the task slot count that load balancing assumes
_MIN_TASK_BYTES = 1 << 24  # the lower bound of a task's memory budget
_WORKER_RESTART_TIMEOUT_SECONDS = 15.0


class DistributedTreeBuilder:
    """Builds the community tree of a graph. `build_tree` fills `tree`, and `assignment_files` for the nodes."""

    def __init__(self, graph: Graph, options: HVSPOptions) -> None:
        self.tree = MutableTree.from_root_count(1)
        self.assignment_files: list[AssignmentFile] = []
        self.truncated_components: SortedComponents | None = None  # set if small components share one leaf
        self.root_component_ranks: StoredMatrix | None = None  # set if the graph is disconnected
        self._graph = graph
        self._options = options
        self._progress = Progress("hvsp")
        # Resources are read once, so that losing a worker does not change which subgraphs are distributed.
        self._resources = graph.create_executor().resources
        self._slot_count = self._resources.worker_count * self._resources.thread_count
        self._expected_worker_count = self._resources.worker_count
        self._directory = graph.create_executor().create_temporary_directory("records")
        self._subdirectory_counter = itertools.count()
        uses_float32 = graph.is_float32_safe and options.tol >= FLOAT32_MIN_TOL
        self._row_bytes = _FLOAT32_ROW_BYTES * (1 if uses_float32 else 2)

    def build_tree(self) -> None:
        """Split the graph recursively until every subgraph is a leaf."""
        session_subgraphs: list[PendingSubgraph] = []
        task_subgraphs: list[PendingSubgraph] = []
        new_subgraphs = self.separate_root_components()
        while True:
            for pending in new_subgraphs:
                if reason := self._options.get_stop_reason(pending.size, pending.level):
                    self.tree.kinds[pending.vertex] = reason
                elif self._needs_session(pending):
                    session_subgraphs.append(pending)
                else:
                    task_subgraphs.append(pending)
            # A queued subgraph keeps its parent's tiles on disk, so the queue is flushed at 2 subgraphs per slot.
            if task_subgraphs and (not session_subgraphs or len(task_subgraphs) >= 2 * self._slot_count):
                self._build_subtrees_in_tasks(task_subgraphs)
                self._report_progress(f"{len(self.tree.kinds):,} vertices")
                task_subgraphs = []
            if not session_subgraphs:
                return
            new_subgraphs = self._split_next_subgraphs(session_subgraphs)

    def separate_root_components(self, is_connected: bool = False) -> list[PendingSubgraph]:
        """Add vertices for the graph's connected components, and return a subgraph for each with its own vertex.

        `is_connected` saves the search for components, if the caller knows that there is only one.
        """
        graph = self._graph
        root = PendingSubgraph(
            source=StoredSubgraph(graph, None, graph.rows.axis),
            groups=None,
            group=0,
            vertex=0,
            level=0,
            size=graph.shape[0],
            entry_count=graph.facts.entry_count,
            is_connected=True,
        )
        if is_connected or graph.components.count == 1:
            return [root]
        row_entry_counts = None
        if graph.facts.weighted:
            with graph.session("count-edges", 32) as session:
                (row_entry_counts,) = save([open_subgraph(root, session).pattern.degrees])
        components = self._sort_components(
            root.source,
            graph.components.rows,
            row_entry_counts,
            min_size=1,
            truncation_threshold=_COMPONENT_TRUNCATION_THRESHOLD,
            min_vertex_size=max(MAX_UNSPLIT_SIZE + 1, 2 * self._options.min_size),
        )
        self.root_component_ranks = components.ranks
        if components.total_count == len(components.sizes):
            return self._register_components(root, components, self.tree.add_component_subtree(0, components.sizes))

        if len(components.sizes):
            small_components_leaf, large_components_root = self.tree.add_children(0, COMPONENTS)
            vertices = [
                *self.tree.add_component_subtree(large_components_root, components.sizes),
                small_components_leaf,
            ]
        else:
            small_components_leaf = 0
            vertices = [small_components_leaf]
        self.tree.kinds[small_components_leaf] = SMALL_COMPONENTS
        self.truncated_components = components
        return self._register_components(root, components, np.array(vertices, int))

    def _report_progress(self, message: str) -> None:
        """Show `message`, with a completed fraction that is estimated from the passes so far."""
        pass_count = self.tree.processed_entry_count / max(self._graph.facts.entry_count, 1)
        self._progress.update(message, estimate_open_ended(pass_count, TYPICAL_PASS_COUNT))

    def _sort_components(
        self, source: StoredSubgraph, labels: StoredMatrix, row_entry_counts: StoredMatrix | None, **size_limits: Any
    ) -> SortedComponents:
        """Sort the components of `source` by size, in a `sort_stored_components` task that takes `size_limits`."""
        task = functools.partial(sort_stored_components, source, labels, row_entry_counts, **size_limits)
        directory = self._create_subdirectory()
        (components,) = source.graph.create_executor().map("rank-components", task, [directory])
        # A location that a worker returns has no lease on its directory, so derive it again from the client's.
        ranks = replace(components.ranks, path_prefix=directory / components.ranks.path_prefix.name)
        return replace(components, ranks=ranks)

    def _register_components(
        self, parent: PendingSubgraph, components: SortedComponents, vertices: Array
    ) -> list[PendingSubgraph]:
        """Assign the nodes of `components` to `vertices` by rank, and return a subgraph per item of their `sizes`."""
        if components.total_count > 1:
            self.assignment_files += [file.remap_vertices(vertices) for file in components.assignment_files]
        return [
            PendingSubgraph(
                source=parent.source,
                groups=components.ranks,
                group=rank,
                vertex=int(vertices[rank]),
                level=parent.level,
                size=int(size),
                entry_count=int(components.entry_counts[rank]),
                is_connected=True,
            )
            for rank, size in enumerate(components.sizes)
        ]

    def _register_bisection(self, parent: PendingSubgraph, bisection: StoredBisection) -> list[PendingSubgraph]:
        """Add the two children of `bisection` below the vertex of `parent`, and return their subgraphs."""
        vertices = self.tree.add_children(parent.vertex, TIED_SPLIT if bisection.is_tied else SPLIT)
        self.assignment_files += [file.remap_vertices(np.array(vertices)) for file in bisection.assignment_files]
        return [
            PendingSubgraph(
                source=parent.source,
                groups=bisection.children,
                group=child_index,
                vertex=vertices[child_index],
                level=parent.level + 1,
                size=size,
                entry_count=int(bisection.entry_counts[child_index]),
                is_connected=False,
            )
            for child_index, size in enumerate(bisection.sizes)
        ]

    def _estimate_task_bytes(self, pending: PendingSubgraph) -> int:
        """Estimate a task's memory for the tiles of `pending`, those of its children, and the solver's vectors."""
        return pending.entry_count * (24 if self._graph.facts.weighted else 8) + pending.size * self._row_bytes

    def _compute_free_task_bytes(self, pending: PendingSubgraph) -> int:
        """Return a task's free bytes after it allocates node codes for the source of `pending`."""
        return self._resources.task_bytes - 8 * pending.source.graph.shape[0]

    def _needs_session(self, pending: PendingSubgraph) -> bool:
        """Return whether `pending` exceeds a task's memory, or has too many entries for a balanced task load."""
        if bucket_rows := get_setting("bucket-rows"):
            return pending.size > 4 * int(bucket_rows)
        max_balanced_entries = 1.25 * self._graph.facts.entry_count / min(self._slot_count, _MAX_BALANCED_SLOTS)
        if pending.entry_count > max(_MIN_DISTRIBUTED_ENTRIES, max_balanced_entries):
            return True
        return self._estimate_task_bytes(pending) > max(self._compute_free_task_bytes(pending), _MIN_TASK_BYTES)

    def _build_subtrees_in_tasks(self, subgraphs: list[PendingSubgraph]) -> None:
        """Build the complete subtrees of `subgraphs` in independent tasks, and attach them to the tree."""
        executor = self._graph.create_executor()
        tasks = self._plan_subtree_tasks(subgraphs, executor.slot_count)
        thread_count = -(-executor.resources.thread_count // len(tasks))
        results = executor.map("grow-subtrees", functools.partial(build_subtrees, self._options, thread_count), tasks)
        for task, (forest, file) in zip(tasks, results, strict=True):
            new_indices = self.tree.attach_subtrees([pending.vertex for pending in task.subgraphs], forest)
            self.assignment_files.append(file.remap_vertices(new_indices))

    def _plan_subtree_tasks(self, subgraphs: list[PendingSubgraph], slot_count: int) -> list[SubtreeTask]:
        """Batch siblings among `subgraphs` into tasks for `slot_count` slots, and return the largest task first."""
        tasks = []
        total_bytes = sum(map(self._estimate_task_bytes, subgraphs))
        for _, sibling_iterator in itertools.groupby(subgraphs, lambda pending: id(pending.groups)):
            siblings = list(sibling_iterator)
            byte_counts = [self._estimate_task_bytes(pending) for pending in siblings]
            if len(siblings) > 2:
                # Every task reads all of the parent's tiles, so the siblings get only their share of the slots.
                sibling_slot_count = -(-slot_count * sum(byte_counts) // total_bytes)
                max_batch_bytes = max(self._compute_free_task_bytes(siblings[0]) // 2, _MIN_TASK_BYTES)
                index_ranges = partition_by_weight(byte_counts, sibling_slot_count, max_batch_bytes)
                batches = [siblings[indices.start : indices.stop] for indices in index_ranges]
            else:
                batches = [[pending] for pending in siblings]
            tasks += [SubtreeTask(self._create_subdirectory() / "record", batch) for batch in batches]
        return sorted(tasks, key=lambda task: -sum(pending.entry_count for pending in task.subgraphs))

    def _split_next_subgraphs(self, stack: list[PendingSubgraph]) -> list[PendingSubgraph]:
        """Pop the last subgraphs of `stack`, split each on its share of the workers, and return their children.

        Rounding depends on the assignment of rows to workers. To keep the tree reproducible, the splits are repeated
        once after the loss of a worker, if that restarts within `_WORKER_RESTART_TIMEOUT_SECONDS`.
        """
        self._wait_for_workers()
        count = self._count_concurrent_subgraphs(stack)
        extract_subgraphs(stack, count, self._expected_worker_count)
        self._wait_for_workers()
        batch = stack[-count:]
        del stack[-count:]
        self._report_progress(f"{sum(pending.size for pending in batch):,} nodes at level {batch[-1].level}")
        loads = [pending.source.graph.facts.entry_count for pending in batch]
        decide_split = functools.partial(decide_split_in_session, self._options, self._row_bytes)
        for _ in range(2):
            items = [(pending, self._create_subdirectory()) for pending in batch]
            cluster = self._graph.create_executor().cluster
            outcomes = map_on_subclusters(decide_split, items, loads, self._expected_worker_count)
            # A loss between two batches changes the shares, although no session notices it.
            has_changed_workers = any(outcome.has_changed_workers for outcome in outcomes)
            if not (has_changed_workers or (cluster and cluster.has_worker_changes())) or not self._wait_for_workers():
                break
        children = []
        for pending, outcome in zip(batch, outcomes, strict=True):
            self.tree.processed_entry_count += outcome.processed_entry_count
            children += self._register_decision(pending, outcome.decision)
        return children

    def _count_concurrent_subgraphs(self, stack: list[PendingSubgraph]) -> int:
        """Return how many of the last subgraphs of `stack` fit in the workers' memory together, but at least 1."""
        worker_count = self._expected_worker_count
        budget_bytes = worker_count * self._resources.resident_bytes // 2  # the rest is for transient blocks
        byte_counts = itertools.accumulate(map(self._estimate_task_bytes, reversed(stack[-worker_count:])))
        return max(1, sum(byte_count <= budget_bytes for byte_count in byte_counts))

    def _register_decision(self, pending: PendingSubgraph, decision: StoredDecision) -> list[PendingSubgraph]:
        """Record `decision` for `pending` in the tree, and return the children's subgraphs."""
        if isinstance(decision, StoredBisection):
            return self._register_bisection(pending, decision)
        if isinstance(decision, StoredSeparation):
            components = self._sort_components(
                pending.source, decision.labels, decision.row_entry_counts, min_size=MAX_UNSPLIT_SIZE + 1
            )
            if components.total_count:
                vertices = self.tree.add_component_subtree(pending.vertex, components.sizes)
                return self._register_components(pending, components, vertices)
            decision = LeafDecision("size")
        self.tree.kinds[pending.vertex] = decision.reason
        return []

    def _wait_for_workers(self) -> bool:
        """Wait until lost workers have restarted, and return whether the worker count is the expected one.

        The timeout is `_WORKER_RESTART_TIMEOUT_SECONDS`. The final worker count becomes the expected count.
        """
        expected_count = self._expected_worker_count
        deadline = time.monotonic() + _WORKER_RESTART_TIMEOUT_SECONDS
        while True:
            worker_count = self._graph.create_executor().resources.worker_count
            if worker_count >= expected_count or time.monotonic() >= deadline:
                break
            time.sleep(0.2)
        self._expected_worker_count = worker_count
        return worker_count == expected_count

    def _create_subdirectory(self) -> Location:
        """Create and return the next numbered subdirectory of the builder's temporary directory."""
        return (self._directory / str(next(self._subdirectory_counter))).make_directory()
