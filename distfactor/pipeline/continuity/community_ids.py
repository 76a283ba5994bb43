"""Assigns stable ids to the communities of `hvsp`, because a tree path changes if siblings change their size order.

A community inherits the id of the previous community with which it has the most nodes in common, and an id that is not
inherited is never reused. Leaves are matched first, so that the larger part of a split leaf keeps the id. All other
vertices are matched afterwards.

Throughout, `overlap[i, j]` is the number of nodes that were assigned to vertex i of the previous tree and are assigned
to vertex j of the current tree.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from ..._typing import Array
from ...hierarchy.result import HVSPResult
from ...hierarchy.tree import Tree
from ...kernels.jit import jit_kernel
from ...storage.arrow import to_arrow, to_numpy
from ...tables.partition_join import map_joined
from ...tables.partitioned_table import PartitionedTable
from .change_tables import ChangeEvent

_MIN_JACCARD_SIMILARITY = 0.25  # the minimum similarity for inheriting an id, over the nodes in both runs
_VERTICES_PER_CHUNK = 4096  # the number of previous-tree vertices in one sparse matrix product


def assign_community_ids(
    result: HVSPResult, previous_result: HVSPResult | None, next_id: int
) -> tuple[HVSPResult, list[ChangeEvent], int]:
    """Add a `community_id` to the nodes and the tree of `result`, inherited from `previous_result` where possible.

    New ids start at `next_id`. Returns the new result, the change events, and the first id that is still unused.
    """
    tree = result.tree
    community_ids = np.zeros(len(tree), np.int64)
    if previous_result is not None:
        overlap = _compute_overlap_matrix(previous_result, result)
        community_ids = _inherit_community_ids(overlap, previous_result.tree, tree)
    # Leaves are numbered first, so that a first run numbers them 1, 2, 3, …
    new_vertices = np.flatnonzero(community_ids == 0)
    leaves_first_order = np.argsort(~tree.is_leaf[new_vertices], kind="stable")
    community_ids[new_vertices[leaves_first_order]] = next_id + np.arange(len(new_vertices))
    tree = tree.replace_column("community_id", to_arrow(community_ids))
    events = [] if previous_result is None else list(_iter_community_events(overlap, previous_result.tree, tree))

    tables = dict(result.tables)
    for side in result.side_names:
        nodes = tables[side]
        read_rows = functools.partial(
            _read_rows_with_community_ids, nodes, result.get_vertex_table(side), community_ids
        )
        tables[side] = PartitionedTable(read_rows, nodes.lengths, nodes.directories)
    result = replace(result, tables=tables).replace_tree(tree)
    return result, events, next_id + len(new_vertices)


def _inherit_community_ids(overlap: Any, previous_tree: Tree, tree: Tree) -> Array:
    """Return the id that each vertex of `tree` inherits from `previous_tree`, or 0, by greedy matching on `overlap`."""
    predecessors = np.full(len(tree), -1)
    is_inherited = np.zeros(len(previous_tree), bool)
    old_subtrees = _build_subtree_matrix(previous_tree)
    new_subtrees = _build_subtree_matrix(tree)
    # The number of nodes under each vertex that are in both runs.
    old_common_counts = old_subtrees @ overlap.sum(axis=1)
    new_common_counts = new_subtrees @ overlap.sum(axis=0)
    old_sizes = previous_tree.get_column("size")
    new_sizes = tree.get_column("size")
    for leaves_only in (True, False):
        old_candidates = np.flatnonzero(previous_tree.is_leaf if leaves_only else ~is_inherited)
        new_candidates = np.flatnonzero(tree.is_leaf if leaves_only else predecessors < 0)
        new_membership = new_subtrees[new_candidates].T.tocsr()
        matches = []  # arrays of scores, old vertices and new vertices
        for old_chunk in np.array_split(old_candidates, len(old_candidates) // _VERTICES_PER_CHUNK + 1):
            subtree_overlap = (old_subtrees[old_chunk] @ overlap @ new_membership).tocoo()
            old_vertices = old_chunk[subtree_overlap.row]
            new_vertices = new_candidates[subtree_overlap.col]
            scores = subtree_overlap.data.astype(np.float64)
            union_sizes = old_common_counts[old_vertices] + new_common_counts[new_vertices] - scores
            is_similar = scores >= _MIN_JACCARD_SIMILARITY * union_sizes
            scores, old_vertices, new_vertices = (values[is_similar] for values in (scores, old_vertices, new_vertices))
            if not leaves_only:
                scores /= old_sizes[old_vertices] + new_sizes[new_vertices] - scores
            matches.append((scores, old_vertices, new_vertices))
        scores, old_vertices, new_vertices = map(np.concatenate, zip(*matches, strict=True))
        order = np.lexsort((new_vertices, old_vertices, -scores))
        _match_greedily(old_vertices[order], new_vertices[order], is_inherited, predecessors)
    return np.append(previous_tree.get_column("community_id"), 0)[predecessors]


@jit_kernel
def _match_greedily(old_vertices: Array, new_vertices: Array, is_inherited: Array, predecessors: Array) -> None:
    """Match, in order, each pair of `old_vertices` and `new_vertices` of which neither is matched yet."""
    for index in range(len(old_vertices)):
        if not is_inherited[old_vertices[index]] and predecessors[new_vertices[index]] < 0:
            is_inherited[old_vertices[index]] = True
            predecessors[new_vertices[index]] = old_vertices[index]


def _iter_community_events(overlap: Any, previous_tree: Tree, tree: Tree) -> Iterator[ChangeEvent]:
    """Yield an event for each leaf that split, merged, appeared or disappeared between `previous_tree` and `tree`.

    A leaf is a part of a leaf in the other tree, its container, if that container has over half of the part's nodes.
    """
    overlap_coo = overlap.tocoo()
    is_leaf_pair = previous_tree.is_leaf[overlap_coo.row] & tree.is_leaf[overlap_coo.col]
    old_leaves = overlap_coo.row[is_leaf_pair]
    new_leaves = overlap_coo.col[is_leaf_pair]
    intersection_sizes = overlap_coo.data[is_leaf_pair]
    # The ids that are in both trees, or are part of a split or merge. Any other leaf appeared or disappeared.
    matched_ids = [np.intersect1d(previous_tree.get_column("community_id"), tree.get_column("community_id"))]
    for kind, container_tree, container_indices, part_tree, part_indices in [
        ("community_split", previous_tree, old_leaves, tree, new_leaves),
        ("community_merged", tree, new_leaves, previous_tree, old_leaves),
    ]:
        is_part = 2 * intersection_sizes > part_tree.get_column("size")[part_indices]
        is_part &= np.bincount(container_indices, is_part)[container_indices] > 1
        part_ids = part_tree.get_column("community_id")[part_indices[is_part]]
        pairs = sorted(zip(container_indices[is_part].tolist(), part_ids.tolist(), strict=True))
        container_ids, container_sizes = map(container_tree.get_column, ("community_id", "size"))
        matched_ids += [part_ids, container_ids[container_indices[is_part]]]
        for index, group in itertools.groupby(pairs, itemgetter(0)):
            related_ids = [part_id for _, part_id in group]
            yield ChangeEvent(kind, container_ids.item(index), related_ids, container_sizes.item(index))
    for kind, source_tree in [("community_born", tree), ("community_ended", previous_tree)]:
        ids, sizes = map(source_tree.get_column, ("community_id", "size"))
        for index in np.flatnonzero(source_tree.is_leaf & ~np.isin(ids, np.concatenate(matched_ids))).tolist():
            yield ChangeEvent(kind, ids.item(index), node_count=sizes.item(index))


def _compute_overlap_matrix(previous_result: HVSPResult, result: HVSPResult) -> Any:
    """Return a sparse matrix of the node count for each pair of tree vertices of `previous_result` and `result`."""
    shape = (len(previous_result.tree), len(result.tree))
    count_pairs = functools.partial(_count_vertex_pairs, shape)
    partial_counts = []
    for side in result.side_names:
        assignments = result.build_assignment_table(side)
        previous_assignments = previous_result.build_assignment_table(side)
        partial_counts += map_joined(
            "match-communities", count_pairs, assignments, ["vertex"], previous_assignments, ["vertex"]
        )
    flat_indices, counts = (np.concatenate(arrays) for arrays in zip(*partial_counts, strict=True))
    return scipy.sparse.csr_array((counts, np.unravel_index(flat_indices, shape)), shape)


def _count_vertex_pairs(
    shape: tuple[int, int], _partition_index: int, rows: pa.Table, previous_values: Array, is_matched: Array
) -> tuple[Array, Array]:
    """Return the distinct (previous vertex, vertex) pairs of `rows` as flat indices into `shape`, and their counts."""
    previous_vertices = previous_values[is_matched, 0].astype(np.int64)
    vertices = to_numpy(rows["vertex"])[is_matched]
    return np.unique(np.ravel_multi_index((previous_vertices, vertices), shape), return_counts=True)


def _read_rows_with_community_ids(
    nodes: PartitionedTable, node_vertices: PartitionedTable, vertex_ids: Array, start: int, stop: int, _columns: Any
) -> pa.Table:
    """Read the rows of `nodes` from `start` to `stop`, and set their `community_id` from `vertex_ids`."""
    rows = nodes.read_rows(start, stop)
    vertices = to_numpy(node_vertices.read_rows(start, stop, ["vertex"])["vertex"])
    rows = rows.select([name for name in rows.column_names if name != "community_id"])
    return rows.add_column(rows.column_names.index("community") + 1, "community_id", to_arrow(vertex_ids[vertices]))


def _build_subtree_matrix(tree: Tree) -> Any:
    """Return a sparse matrix whose row i has a 1 for vertex i of `tree` and for each of its descendants."""
    vertex_count = len(tree)
    subtree_sizes = 2 * tree.leaf_counts - 1
    # Vertices are in preorder, so each subtree is a contiguous range that starts at its root.
    row_starts = np.append(0, np.cumsum(subtree_sizes))
    column_indices = np.arange(row_starts[-1]) - np.repeat(row_starts[:-1] - np.arange(vertex_count), subtree_sizes)
    return scipy.sparse.csr_array(
        (np.ones(len(column_indices), np.int64), column_indices, row_starts), (vertex_count, vertex_count)
    )
