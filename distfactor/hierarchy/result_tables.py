"""Construction of a result's `Tree` and lazy node tables from the final node assignment."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..engine import StoredMatrix
from ..graph.axis import GraphAxis
from ..graph.graph import Graph
from ..kernels.buffers import release_unused_memory
from ..storage.arrow import combine_chunks, from_string_buffers, restore_uuids, to_arrow, to_numpy, to_string_array
from ..tables.partitioned_table import PartitionedTable, get_id_columns, make_column_names
from .recursion.distributed_builder import SMALL_COMPONENTS
from .recursion.stored_subgraph import SortedComponents
from .top_nodes import select_top_nodes
from .topology import COMPONENTS, TIED_SPLIT, TreeTopology
from .tree import Tree
from .tree.vertex import COLUMN_TYPES, TOP_COLUMNS
from .vertex_statistics import NodeAssignment, VertexStatistics

TABLE_NAMES = {"nodes": "node_vertices", "targets": "target_vertices"}  # the vertex table of each side's node table

_TOP_NODE_COUNT = 10  # the maximum length of `Vertex.top`
_MAX_TOP_RECORDS = 300_000  # the lists are shortened to about this total length, to bound the size of the tree
_FULL_TOP_LIST_COUNT = 5000  # the number of vertices, the largest, whose lists are never shortened
_MIN_RELEASE_VERTICES = 50_000
_PARTITION_BYTES = 1 << 26  # the target size in bytes of one partition of a node table


class _SmallComponents(NamedTuple):
    """The connected components below the minimum size for a tree vertex, which share one leaf of the tree."""

    vertex: int  # the index of that leaf
    ranks: StoredMatrix  # for each node, the rank of its component by size
    first_rank: int  # the rank of the largest component in the leaf
    component_count: int


class TreeTables(NamedTuple):
    """A result's tree and tables."""

    tree: Tree
    tables: dict[str, PartitionedTable]
    leaf_order: Array  # for each of `tree.leaves`, its position among the leaves of the assignment's topology


def build_tree_tables(
    graph: Graph,
    sides: Sequence[GraphAxis],
    assignment: NodeAssignment,
    statistics: VertexStatistics,
    truncated_components: SortedComponents | None,
    *,
    is_refined: bool,
) -> TreeTables:
    """Return the `Tree` of `assignment`, and two tables for each of `sides`, whose nodes are the rows of `graph`.

    `truncated_components` is None unless the small components of `graph` share one leaf.
    """
    topology, new_indices = _sort_children(graph, assignment, statistics.sizes, is_refined)
    statistics = statistics.remap_vertices(new_indices, len(topology))
    paths = topology.build_paths()
    directories = [graph.directory, assignment.vertices.path_prefix, *(side.tiles.directory for side in sides)]
    small_components = None
    if truncated_components is not None:
        large_component_count = len(truncated_components.sizes)
        small_components = _SmallComponents(
            vertex=topology.kinds.index(SMALL_COMPONENTS),
            ranks=truncated_components.ranks,
            first_rank=large_component_count,
            component_count=truncated_components.total_count - large_component_count,
        )
        directories.append(small_components.ranks.path_prefix)
    leaf_levels = topology.levels * topology.is_leaf
    top_counts = np.full(len(topology), np.clip(_MAX_TOP_RECORDS // len(topology), 1, _TOP_NODE_COUNT))
    top_counts[np.argsort(-statistics.sizes, kind="stable")[:_FULL_TOP_LIST_COUNT]] = _TOP_NODE_COUNT
    score_columns = make_column_names("importance", assignment.scores.width)
    # Arrow and NumPy cannot reuse each other's free pages, which matters only for a large tree.
    release_memory = release_unused_memory if len(topology) > _MIN_RELEASE_VERTICES else lambda: None
    tables = {}
    top_lists = []
    first_row = 0
    for side, (node_name, vertex_name) in zip(sides, TABLE_NAMES.items(), strict=False):
        reader = _NodeTableReader(
            graph,
            side.ids,
            first_row,
            assignment.vertices,
            assignment.scores,
            new_indices,
            paths,
            leaf_levels,
            small_components,
        )
        first_row += side.axis.size
        partition_lengths = _plan_partition_lengths(side, assignment.scores.width)
        tables[node_name] = PartitionedTable(reader.read_nodes, partition_lengths, tuple(directories))
        tables[vertex_name] = PartitionedTable(reader.read_node_vertices, partition_lengths, tuple(directories))
        ranking_reader = replace(reader, paths=to_string_array(["r"]))  # the paths would be most of each task's payload
        ranking_table = PartitionedTable(ranking_reader.read_ranking_columns, partition_lengths)
        release_memory()
        top_nodes = select_top_nodes(ranking_table, score_columns, topology.parents, topology.levels, top_counts)
        top_lists.append(_group_rows_by_vertex(top_nodes, len(topology)))
        release_memory()
    tree = Tree(_build_vertex_table(topology, paths, statistics, top_lists, small_components))
    return TreeTables(tree, tables, np.argsort(new_indices[assignment.topology.is_leaf]))


def _plan_partition_lengths(side: GraphAxis, level_count: int) -> tuple[int, ...]:
    """Return the row count of each partition of the table of `side` with `level_count` score columns."""
    axis = side.axis
    row_bytes = 8 * level_count + 96 + 4 * side.id_bytes
    partition_count = -(-axis.size * row_bytes // _PARTITION_BYTES)
    if axis.size > 100_000:
        partition_count += partition_count % 2
    return tuple(rows.size for rows in axis.split(partition_count))


def _group_rows_by_vertex(top_nodes: pa.Table, vertex_count: int) -> pa.Array:
    """Return the rows of `top_nodes`, which is sorted by `vertex`, as a list of structs for each vertex."""
    offsets = to_numpy(top_nodes["vertex"]).searchsorted(np.arange(vertex_count + 1)).astype(np.int32)
    rows = restore_uuids(top_nodes.select(get_id_columns(top_nodes)))
    rows = rows.append_column("importance", top_nodes["importance"].cast(pa.float64()))
    records = pa.StructArray.from_arrays(list(map(combine_chunks, rows.columns)), rows.column_names)
    return pa.ListArray.from_arrays(to_arrow(offsets), records)


def _build_vertex_table(
    topology: TreeTopology,
    paths: pa.Array,
    statistics: VertexStatistics,
    top_lists: list[pa.Array],
    small_components: _SmallComponents | None,
) -> pa.Table:
    """Return a row for each vertex of `topology`, with its `statistics` and its `top_lists` of each side."""
    sizes = statistics.sizes
    volumes = statistics.volumes
    cut_weights = np.maximum(volumes - topology.aggregate_subtrees(statistics.internal_weights), 0)
    cut_weights[cut_weights < 1e-12 * volumes] = 0  # rounding error
    smaller_volumes = np.minimum(volumes, volumes[0] - volumes)
    has_conductance = smaller_volumes > 0
    conductances = np.minimum(cut_weights / np.where(has_conductance, smaller_volumes, 1), 1)
    is_leaf = topology.is_leaf
    component_counts = np.zeros(len(topology), np.int64)
    if small_components:
        component_counts[small_components.vertex] = small_components.component_count
    columns = {
        "path": paths,
        "level": to_arrow(topology.levels),
        "kind": to_string_array([COMPONENTS, "split", "leaf"]).take(to_arrow(np.where(is_leaf, 2, topology.is_split))),
        "reason": to_string_array(topology.kinds).take(to_arrow(np.arange(len(topology)), is_leaf)),
        "size": to_arrow(sizes),
        "unplaced": to_arrow(np.where(is_leaf, 0, sizes - sizes[topology.children].sum(axis=1))),
        "volume": to_arrow(volumes),
        "cut": to_arrow(cut_weights),
        "conductance": to_arrow(conductances, has_conductance),
        "components": to_arrow(component_counts, component_counts > 0),
        **{name: pa.nulls(len(topology), COLUMN_TYPES[name]) for name in ("label", "community_id")},
        **dict(zip(TOP_COLUMNS, top_lists, strict=False)),
    }
    names = [*COLUMN_TYPES, *TOP_COLUMNS[1 : len(top_lists)]]
    return pa.Table.from_arrays([columns[name] for name in names], names)


def _sort_children(
    graph: Graph, assignment: NodeAssignment, sizes: Array, is_refined: bool
) -> tuple[TreeTopology, Array]:
    """Sort each vertex's children by ascending size, and return the topology and the new index of each vertex.

    Of two equal children, the one with the lowest node id is first. Unless `is_refined`, the sides of a split are
    compared by their sizes at the time of the split, by which they are already sorted.
    """
    topology = assignment.topology
    uses_final_sizes = ~topology.is_split | is_refined
    first_sizes, second_sizes = sizes[topology.children.T]
    is_tied_split = np.array(topology.kinds) == TIED_SPLIT
    is_tied = np.where(uses_final_sizes, first_sizes == second_sizes, is_tied_split) & ~topology.is_leaf
    should_swap = uses_final_sizes & (first_sizes > second_sizes)
    if is_tied.any():
        id_ranks = _rank_lowest_ids(graph, assignment, topology.accumulate_from_root(is_tied, np.maximum))
        first_ranks, second_ranks = id_ranks[topology.children.T]
        should_swap = np.where(is_tied, first_ranks > second_ranks, should_swap)
    return topology.rearrange_children(np.where(should_swap[:, None], topology.children[:, ::-1], topology.children))


def _rank_lowest_ids(graph: Graph, assignment: NodeAssignment, is_selected: Array) -> Array:
    """Return, for each vertex that `is_selected` marks, an integer that sorts like the lowest id in its subtree."""
    table = graph.rows.table((["vertex"], assignment.vertices))
    lowest_ids = pa.concat_tables(table.map_partitions("lowest-ids", functools.partial(_find_lowest_ids, is_selected)))
    vertices_by_id = to_numpy(lowest_ids["vertex"])[to_numpy(pc.sort_indices(lowest_ids["node"]))]
    ranks = np.full(len(assignment.topology), len(lowest_ids))
    np.minimum.at(ranks, vertices_by_id, np.arange(len(lowest_ids)))
    return assignment.topology.aggregate_subtrees(ranks, np.minimum)


def _find_lowest_ids(is_selected: Array, rows: pa.Table) -> pa.Table:
    """Return the `node` with the lowest id among `rows` for each `vertex` that `is_selected` marks."""
    rows = rows.filter(to_arrow(is_selected[to_numpy(rows["vertex"])]))
    order = to_numpy(pc.sort_indices(rows["node"]))
    first_indices = np.unique(to_numpy(rows["vertex"])[order], return_index=True)[1]
    return rows.select(["node", "vertex"]).take(to_arrow(order[first_indices]))


@dataclass(frozen=True, eq=False)
class _NodeTableReader:
    """The `read` functions of a result's node tables, which join the graph's ids with the stored assignment."""

    graph: Graph
    ids: PartitionedTable
    first_row: int  # the row of `graph` that has the first of `ids`
    vertices: StoredMatrix
    scores: StoredMatrix
    new_indices: Array  # maps the values of `vertices` to indices in the final tree
    paths: pa.Array
    leaf_levels: Array  # 0 for an internal vertex
    small_components: _SmallComponents | None  # the components that share one leaf, if any

    def read_nodes(self, start: int, stop: int, columns: list[str] | None) -> pa.Table:
        """Read the ids, `community` and scores of rows `start` to `stop`. Skip the scores if `columns` omits them."""
        table = self.ids.read_rows(start, stop)
        vertices = self._read_vertex_indices(start, stop)
        table = table.append_column("community", self._build_community_column(vertices, start, stop))
        if columns is not None and set(columns) <= set(table.column_names):
            return table
        scores = self._read_matrix(self.scores, start, stop)
        levels = self.leaf_levels[vertices]
        leaf_scores = np.full(len(vertices), np.nan, np.float32)
        scored_rows = np.flatnonzero(levels)
        leaf_scores[scored_rows] = scores[scored_rows, levels[scored_rows] - 1]
        score_names = ["importance", *make_column_names("importance", scores.shape[1])]
        score_arrays = [to_arrow(column.astype(np.float64), ~np.isnan(column)) for column in (leaf_scores, *scores.T)]
        return pa.Table.from_arrays([*table.columns, *score_arrays], [*table.column_names, *score_names])

    def read_node_vertices(self, start: int, stop: int, _: Any) -> pa.Table:
        """Read the `vertex` and `degree` of rows `start` to `stop`."""
        arrays = [to_arrow(self._read_vertex_indices(start, stop)), to_arrow(self._read_degrees(start, stop))]
        return pa.Table.from_arrays(arrays, ["vertex", "degree"])

    def read_ranking_columns(self, start: int, stop: int, columns: list[str] | None) -> pa.Table:
        """Read what `select_top_nodes` needs for rows `start` to `stop`, with the ids only if `columns` is None."""
        ids = self.ids.read_rows(start, stop) if columns is None else pa.Table.from_arrays([], [])
        node_vertices = self.read_node_vertices(start, stop, None)
        scores = [to_arrow(column) for column in self._read_matrix(self.scores, start, stop).T]
        names = [*ids.column_names, *node_vertices.column_names, *make_column_names("importance", len(scores))]
        return pa.Table.from_arrays([*ids.columns, *node_vertices.columns, *scores], names)

    def _read_vertex_indices(self, start: int, stop: int) -> Array:
        """Read the vertices of rows `start` to `stop`, as indices in the final tree."""
        return self.new_indices[self._read_matrix(self.vertices, start, stop)[:, 0]]

    def _read_matrix(self, matrix: StoredMatrix, start: int, stop: int) -> Array:
        """Read the rows of `matrix`, which has a row for each node of `graph`, for rows `start` to `stop` of `ids`."""
        return matrix.read_range(self.first_row + start, self.first_row + stop)

    def _read_degrees(self, start: int, stop: int) -> Array:
        """Read the degrees of rows `start` to `stop`. An empty range still reads one stripe."""
        axis = self.vertices.axis
        start += self.first_row
        stop += self.first_row
        first_bucket = min(start // axis.bucket_rows, axis.bucket_count - 1)
        rows = axis.get_range(first_bucket, max(first_bucket + 1, -(-stop // axis.bucket_rows)))
        return self.graph.rows.tiles.read_degrees(rows)[start - rows.start : stop - rows.start, 0]

    def _build_community_column(self, vertices: Array, start: int, stop: int) -> pa.Array:
        """Return the community paths of rows `start` to `stop`, whose tree vertices are `vertices`."""
        paths = self.paths
        if self.small_components:
            small_component_rows = np.flatnonzero(vertices == self.small_components.vertex)
            ranks = (
                self._read_matrix(self.small_components.ranks, start, stop)[small_component_rows]
                - self.small_components.first_rank
            )
            prefix = paths[self.small_components.vertex].as_py()
            vertices = vertices.copy()
            vertices[small_component_rows] = len(paths) + np.arange(len(small_component_rows))
            paths = pa.concat_arrays(
                [paths, _format_component_paths(prefix, ranks, self.small_components.component_count)]
            )
        return paths.take(to_arrow(vertices))


def _format_component_paths(prefix: str, ranks: Array, component_count: int) -> pa.Array:
    """Return `prefix` followed by each of `ranks` in binary, zero-padded to the width of `component_count` − 1."""
    shifts = np.arange((component_count - 1).bit_length())[::-1]
    characters = np.empty((len(ranks), len(prefix) + len(shifts)), np.uint8)
    characters[:, : len(prefix)] = list(prefix.encode())
    characters[:, len(prefix) :] = (ranks >> shifts & 1) + ord("0")
    offsets = np.arange(len(ranks) + 1) * characters.shape[1]
    return from_string_buffers(offsets, characters.ravel()).cast(pa.large_string())
