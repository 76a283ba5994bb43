"""The index of the members of a tree's communities.

It is a copy of the node table in the order of the tree, where each community is a range of rows. A small community is
ranked when it is read, and the first members of each large one are stored.
"""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ..results.indexes.block_table import BlockTable, open_block_table, sort_selected_rows
from ..results.indexes.top_lists import TOP_LIST_LENGTH, open_top_lists, take_top_rows
from ..storage.arrow import to_arrow, to_filled_numpy, to_numpy
from ..tables.partitioned_table import PartitionedTable, get_id_columns
from .tree import Tree

if TYPE_CHECKING:
    from .result import HVSPResult

SCORE_COLUMNS = ("score", "degree_score")  # the sort keys of members, which `score_members` adds

_MAX_SMALL_COMMUNITY_SIZE = 1 << 15


def score_members(rows: pa.Table, level: int) -> pa.Table:
    """Return the ids, `community`, `importance` at `level` and `degree` of `rows`, followed by `SCORE_COLUMNS`."""
    columns = [*get_id_columns(rows), "community"]
    degrees = rows["degree"]
    importance = rows[f"importance{level}"] if level else pa.nulls(len(rows), pa.float64())
    scores = to_arrow(to_filled_numpy(importance, -np.inf)) if level else degrees
    arrays = [*rows.select(columns).columns, importance, degrees, scores, degrees]
    return pa.Table.from_arrays(arrays, [*columns, "importance", "degree", *SCORE_COLUMNS])


def read_indexed_members(result: HVSPResult, index: int, count: int | None, side: str) -> pa.Table | None:
    """Read the first `count` members of `side` in the vertex `index`, or return None if fewer are indexed."""
    (vertex,) = result.tree.get_vertices([index])
    is_small = vertex.size <= _MAX_SMALL_COMMUNITY_SIZE
    if not is_small and (count is None or count > TOP_LIST_LENGTH):
        return None
    nodes = result.get_node_table(side).append_columns(result.get_vertex_table(side))
    select_rows = functools.partial(_read_rows_with_sort_key, nodes)
    table = open_block_table(
        result.indexes, f"{side}-by-vertex", lambda: sort_selected_rows(nodes, select_rows, ("key",))
    )
    subtree = result.tree.get_subtree_bounds(index)
    if is_small:
        rows = score_members(
            table.read_rows(*(table.search_sorted("vertex", bound) for bound in subtree)), vertex.level
        )
        return take_top_rows(rows, SCORE_COLUMNS, count or vertex.size).drop_columns(list(SCORE_COLUMNS))
    assert count is not None
    lists = open_top_lists(
        result.indexes,
        f"{side}-members",
        list(pairwise(table.offsets)),
        lambda: functools.partial(_iter_large_communities, table, _list_large_subtrees(result.tree)),
        SCORE_COLUMNS,
    )
    return lists.read_list(index, count)


def _read_rows_with_sort_key(nodes: PartitionedTable, start: int, stop: int) -> pa.Table:
    """Read the rows of `nodes` from `start` to `stop`, with a column `key` that descends in the order of the tree."""
    rows = nodes.read_rows(
        start, stop, [name for name in nodes.schema.names if name not in ("importance", "community_id")]
    )
    return rows.append_column("key", to_arrow(-to_numpy(rows["vertex"]).astype(np.float64)))


def _list_large_subtrees(tree: Tree) -> list[tuple[int, int, int]]:
    """Return the bounds of the subtree, and the level, of each vertex that is not small."""
    indices = np.flatnonzero(tree.get_column("size") > _MAX_SMALL_COMMUNITY_SIZE)
    columns = (*tree.get_subtree_bounds(indices), tree.get_column("level")[indices])
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _iter_large_communities(
    table: BlockTable, subtrees: list[tuple[int, int, int]], start: int, stop: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yield the first vertex of each of `subtrees` that has members from `start` to `stop`, and those members."""
    rows = table.read_rows(start, stop).combine_chunks()
    vertices = to_numpy(rows["vertex"])
    for first_vertex, end_vertex, level in subtrees:
        first_row, end_row = vertices.searchsorted([first_vertex, end_vertex]).tolist()
        if first_row < end_row or first_vertex == 0:
            yield first_vertex, score_members(rows.slice(first_row, end_row - first_row), level)
