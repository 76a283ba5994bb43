"""The assignment of nodes to tree vertices, and each vertex's size, volume and internal edge weight."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from .._typing import Array
from ..engine import StoredMatrix
from ..graph.graph import Graph
from ..kernels.jit import jit_kernel
from ..kernels.simd import prefetch_sequential
from ..kernels.spmm import needs_prefetching, prefetch_column
from ..kernels.tile_block import get_kernel_weights
from ..kernels.tile_encoding import decode_column, decode_row
from ..runtime.partitioning import RowRange
from .recursion.assignments import (
    AssignmentFile,
    StoredMatrixWriter,
    merge_assignment_files,
    read_full_column,
    route_assignment_files,
)
from .topology import MutableTree, TreeTopology, find_common_ancestor

_MAX_TASK_BYTES = 1 << 26  # the target memory in bytes of one row range in `plan_task_ranges`
_MAX_PAIR_TABLE_VERTICES = 768  # the vertex count up to which weights are first summed in a table of vertex pairs


@dataclass(frozen=True)
class NodeAssignment:
    """Each node's vertex in `topology`, and its score at each level."""

    topology: TreeTopology
    vertices: StoredMatrix
    scores: StoredMatrix


@dataclass(frozen=True)
class VertexStatistics:
    """Arrays with a value for each tree vertex. An edge is counted once from each endpoint."""

    sizes: Array  # the number of nodes in the subtree
    volumes: Array  # the sum of their degrees
    internal_weights: Array  # the weight of the edges that lie within the vertex, but within neither child

    def remap_vertices(self, new_indices: Array, vertex_count: int) -> VertexStatistics:
        """Return the statistics after `TreeTopology.rearrange_children`, which gave `new_indices` and `vertex_count`.

        Vertices with the same new index are a parent and its only child, so the maximum is the parent's value.
        """
        is_kept = new_indices >= 0
        sizes = np.zeros(vertex_count, np.int64)
        volumes = np.zeros(vertex_count)
        np.maximum.at(sizes, new_indices[is_kept], self.sizes[is_kept])
        np.maximum.at(volumes, new_indices[is_kept], self.volumes[is_kept])
        internal_weights = np.bincount(new_indices[is_kept], self.internal_weights[is_kept], vertex_count)
        return VertexStatistics(sizes, volumes, internal_weights)


def plan_task_ranges(graph: Graph, row_bytes: int) -> list[RowRange]:
    """Split the rows of `graph` evenly over the task slots, in ranges of about `_MAX_TASK_BYTES` or less.

    `row_bytes` is the memory that a task needs for each row.
    """
    slot_count = graph.create_executor().slot_count
    axis = graph.rows.axis
    ranges_per_slot = -(-axis.size * row_bytes // (_MAX_TASK_BYTES * slot_count))
    return axis.split(ranges_per_slot * slot_count)


def merge_assignments(
    graph: Graph, tree: MutableTree, files: list[AssignmentFile], with_scores: bool
) -> NodeAssignment:
    """Merge the assignment `files` of all splits of `tree` into stored matrices with a row for each node of `graph`."""
    executor = graph.create_executor()
    topology, new_indices = TreeTopology.from_mutable_tree(tree)
    files = [replace(file.remap_vertices(new_indices), levels=file.levels if with_scores else ()) for file in files]
    depth = int(topology.levels.max()) if with_scores else 0
    row_ranges = plan_task_ranges(graph, 4 * depth + 8)
    directory = executor.create_temporary_directory("result")
    vertex_writer = StoredMatrixWriter.from_ranges(directory / "vertices", row_ranges, 1, np.int32)
    score_writer = StoredMatrixWriter.from_ranges(directory / "scores", row_ranges, depth, np.float32)
    task = functools.partial(merge_assignment_files, files, vertex_writer, score_writer)
    with executor.open_scratch_directory("shuffle") as scratch:
        executor.map("gather-splits", task, route_assignment_files(executor, scratch, files, row_ranges))
    return NodeAssignment(topology, vertex_writer.matrix, score_writer.matrix)


def compute_vertex_statistics(
    graph: Graph, topology: TreeTopology, vertices: StoredMatrix, first_vertex: int = 0
) -> VertexStatistics:
    """Compute the statistics of `topology` in one pass over `graph`, from each node's `vertices` + `first_vertex`."""
    task = functools.partial(_compute_partial_statistics, graph, topology.parents, vertices, first_vertex)
    sizes, volumes, internal_weights = np.sum(
        graph.create_executor().map("count-edges", task, plan_task_ranges(graph, 1)), axis=0
    )
    subtree_sizes = topology.aggregate_subtrees(sizes).astype(np.int64)
    return VertexStatistics(subtree_sizes, topology.aggregate_subtrees(volumes), internal_weights)


def _compute_partial_statistics(
    graph: Graph, parents: Array, stored_vertices: StoredMatrix, first_vertex: int, rows: RowRange
) -> Array:
    """Sum the size, volume and internal weight of each vertex over `rows`, excluding the vertex's descendants."""
    vertices = read_full_column(stored_vertices)
    vertices += first_vertex
    tiles = graph.rows.tiles
    vertex_count = len(parents)
    internal_weights = np.zeros(vertex_count)
    pair_weights = np.zeros((vertex_count, vertex_count) if vertex_count <= _MAX_PAIR_TABLE_VERTICES else (0, 0))
    for stripe in tiles.iter_stripes(rows):
        _accumulate_edge_weights(
            stripe.offsets[0],
            stripe.entries,
            get_kernel_weights(stripe),
            rows.axis.bucket_rows,
            vertices[stripe.rows.start :],
            vertices,
            parents,
            pair_weights,
            internal_weights,
        )
    _add_pair_weights(pair_weights, parents, internal_weights)
    row_vertices = vertices[rows.start : rows.stop]
    sizes = np.bincount(row_vertices, None, vertex_count)
    volumes = np.bincount(row_vertices, tiles.read_degrees(rows)[:, 0], vertex_count)
    return np.array([sizes, volumes, internal_weights])


@jit_kernel
def _accumulate_edge_weights(
    offsets: Array,
    entries: Array,
    weights: Array,
    bucket_rows: int,
    row_vertices: Array,
    vertices: Array,
    parents: Array,
    pair_weights: Array,
    internal_weights: Array,
) -> None:
    """Add each edge weight of a stripe to `pair_weights`, indexed by the vertices of the edge's endpoints.

    If `pair_weights` is empty, add the weight to `internal_weights` at the vertices' lowest common ancestor instead.
    """
    for tile in range(len(offsets) - 1):
        column_vertices = vertices[tile * bucket_rows :]
        should_prefetch = needs_prefetching(offsets[tile + 1] - offsets[tile], bucket_rows)
        for index in range(offsets[tile], offsets[tile + 1]):
            if should_prefetch:
                prefetch_column(column_vertices, entries, index)
            entry = entries[np.uint64(index)]
            weight = weights[np.uint64(index)] if len(weights) else 1.0
            prefetch_sequential(entries, index)
            row_vertex = row_vertices[np.uint64(decode_row(entry))]
            column_vertex = column_vertices[np.uint64(decode_column(entry))]
            if len(pair_weights):
                pair_weights[np.uint64(row_vertex), np.uint64(column_vertex)] += weight
            else:
                internal_weights[find_common_ancestor(parents, row_vertex, column_vertex)] += weight


@jit_kernel
def _add_pair_weights(pair_weights: Array, parents: Array, internal_weights: Array) -> None:
    """Add each value of `pair_weights` to `internal_weights` at the pair's lowest common ancestor."""
    for row_vertex in range(len(pair_weights)):
        for column_vertex in range(len(pair_weights)):
            weight = pair_weights[row_vertex, column_vertex]
            if weight:
                internal_weights[find_common_ancestor(parents, row_vertex, column_vertex)] += weight
