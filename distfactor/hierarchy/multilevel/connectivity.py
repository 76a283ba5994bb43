"""Division of communities into their connected parts, by union–find."""

from dataclasses import dataclass

import numpy as np

from ..._typing import Array
from ...engine import Hooks, UnionFindJob, union_vertices
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch
from ...runtime.partitioning import split_evenly
from .level_graph import AdjacencyLists, LevelGraph
from .workspace import Partition, Workspace

_BUFFER_EDGES = 2048
_PREFETCH_ENTRIES = 24
_MAX_HOOK_ENTRIES = 8  # the neighbours of a node that are searched for its hook, each of which is a cache miss


def split_disconnected(workspace: Workspace, graph: LevelGraph, partition: Partition) -> Partition:
    """Return the partition into the connected components of each community of `partition`."""
    job = _InternalEdgeJob(
        graph,
        partition,
        vertex_count=graph.node_count,
        directory=workspace.create_location("forests").make_directory(),
        memory_budget=workspace.executor.resources.task_bytes // 2,
    ).build_forests(workspace.executor)
    workspace.processed_entry_count += graph.entry_count
    return workspace.compute_partition("join-forests", job.merge_forests)


@dataclass(frozen=True, eq=False)
class _InternalEdgeJob(UnionFindJob):
    """Union–find over the edges of `graph` that lie within a community of `partition`. A part is a range of shards."""

    graph: LevelGraph
    partition: Partition

    def split_edges(self, part_count: int) -> list[range]:
        return split_evenly(len(self.graph.shards), part_count)

    def compute_hooks(self, part: range) -> Hooks:
        labels = self.partition.read_labels()
        return Hooks(np.concatenate([_find_hooks(lists, labels) for lists in self.graph.iter_shards(part)]))

    def union_edges(self, parents: Array, part: range) -> None:
        labels = self.partition.read_labels()
        for lists in self.graph.iter_shards(part):
            _union_internal_edges(lists, labels, parents)


@jit_kernel
def _find_hooks(lists: AdjacencyLists, labels: Array) -> Array:
    """Return, in node order, a lower neighbour with the same label for each node of a shard, or else that node."""
    nodes, counts, _, _, _, neighbors, _ = lists
    hooks = np.empty(len(nodes), np.uint32)
    first_node = nodes.min() if len(nodes) else np.uint32(0)
    stop = 0
    for row in range(len(nodes)):
        start = stop
        stop += counts[row]
        node = nodes[row]
        hook = node
        for position in range(start, min(stop, start + _MAX_HOOK_ENTRIES)):
            neighbor = neighbors[np.uint64(position)]
            if neighbor < node and labels[neighbor] == labels[node]:
                hook = neighbor
                break
        hooks[node - first_node] = hook
    return hooks


@jit_kernel
def _union_internal_edges(lists: AdjacencyLists, labels: Array, parents: Array) -> None:
    """Merge, in the forest `parents`, the endpoints of each edge of `lists` whose endpoints have equal `labels`.

    Edges are filtered in a buffer, so that each loop has predictable branches and can prefetch.
    """
    nodes, counts, _, _, _, neighbors, _ = lists
    edges = np.zeros((_BUFFER_EDGES + _PREFETCH_ENTRIES, 2), np.uint32)
    edge_count = 0
    stop = 0
    for row in range(len(nodes)):
        start = stop
        stop += counts[row]
        node = nodes[row]
        for position in range(start, stop):
            neighbor = neighbors[np.uint64(position)]
            edges[np.uint64(edge_count), 0] = node
            edges[np.uint64(edge_count), 1] = neighbor
            # Each edge is in two lists. The parity selects one of them, which balances the shards.
            edge_count += (neighbor < node) == ((neighbor ^ node) & 1)
            if edge_count == _BUFFER_EDGES:
                _union_buffered_edges(edges, edge_count, labels, parents)
                edge_count = 0
    _union_buffered_edges(edges, edge_count, labels, parents)


@jit_inline
def _union_buffered_edges(edges: Array, edge_count: int, labels: Array, parents: Array) -> None:
    """Merge the endpoints of those of the first `edge_count` `edges` that have equal `labels`. Overwrites `edges`."""
    internal_count = 0
    for index in range(edge_count):
        prefetch(np.int64(labels.ctypes.data) + 4 * np.int64(edges[np.uint64(index + _PREFETCH_ENTRIES), 1]))
        node, neighbor = edges[np.uint64(index), 0], edges[np.uint64(index), 1]
        edges[np.uint64(internal_count), 0] = node
        edges[np.uint64(internal_count), 1] = neighbor
        internal_count += labels[node] == labels[neighbor]
    for index in range(internal_count):
        prefetch(np.int64(parents.ctypes.data) + 4 * np.int64(edges[np.uint64(index + _PREFETCH_ENTRIES), 1]))
        union_vertices(parents, edges[np.uint64(index), 0], edges[np.uint64(index), 1])
