"""The neighbours of some nodes as a table, for `Graph.get_neighbors`."""

import itertools
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...options import check_integer
from ...storage.arrow import restore_uuids, to_arrow
from ...tables.top_k import find_top_candidates, take_first_rows
from .id_index import open_id_index
from .id_values import to_id_list
from .neighbor_index import NeighborLists, open_neighbor_index

if TYPE_CHECKING:
    from ..graph import Graph

Direction = Literal["out", "in"]


def read_neighbor_table(graph: Graph, nodes: Any, direction: Direction, count: int | None = None) -> Any:
    """Return a pandas DataFrame of the edges of `nodes` in `direction`, as `Graph.get_neighbors` orders them."""
    if count is not None:
        check_integer("count", count)
    if direction not in ("out", "in"):
        raise InputError(f"direction must be 'out' or 'in', not {direction!r}.")
    is_transposed = direction == "in"
    sides = (graph.rows, graph.columns if graph.kind == "bipartite" else graph.rows)
    node_ids, neighbor_ids = map(open_id_index, reversed(sides) if is_transposed else sides)
    noun = "node" if graph.kind != "bipartite" else "target" if is_transposed else "source"
    rows = np.array([*dict.fromkeys(node_ids.resolve_rows(to_id_list(nodes), noun=noun).tolist())], np.int64)
    lists = open_neighbor_index(graph, transposed=is_transposed).read_neighbors(rows)
    if count is not None:
        lists = _select_heaviest_entries(lists, count)
    node_indices = to_arrow(np.arange(len(rows)).repeat(np.diff(lists.offsets)))
    node_table = node_ids.read_ids(rows).take(node_indices)
    neighbor_table = neighbor_ids.read_ids(lists.neighbors)
    neighbor_names = ["neighbor", "neighbor_name"][: neighbor_table.num_columns]
    weights = np.ones(len(node_table)) if lists.weights is None else lists.weights
    table = pa.Table.from_arrays(
        [node_indices, *node_table.columns, *neighbor_table.columns, to_arrow(weights)],
        ["order", *node_table.column_names, *neighbor_names, "weight"],
    )
    if count is None:
        table = table.sort_by([("order", "ascending"), ("neighbor", "ascending")])
    else:
        table = table.append_column("degree", to_arrow(lists.neighbor_degrees))
        sort_keys = [("weight", "descending"), ("degree", "descending"), ("neighbor", "ascending")]
        table = take_first_rows(table, sort_keys, count, "order").drop_columns("degree")
    return restore_uuids(table.drop_columns("order")).to_pandas()


def _select_heaviest_entries(lists: NeighborLists, count: int) -> NeighborLists:
    """Return the first `count` entries of each of `lists` by weight and neighbour's degree, and any that tie."""
    selections = []
    for start, stop in itertools.pairwise(lists.offsets.tolist()):
        indices = np.arange(start, stop)
        is_settled = np.zeros(len(indices), bool)
        if lists.weights is not None and len(indices) > count:
            indices = indices[find_top_candidates(lists.weights[start:stop], count)]
            is_settled = lists.weights[indices] > lists.weights[indices].min()
        scores = np.where(is_settled, np.inf, lists.neighbor_degrees[indices])
        selections.append(indices[find_top_candidates(scores, count)])
    indices = np.concatenate([np.empty(0, np.int64), *selections])
    return NeighborLists(np.cumsum([0, *map(len, selections)]), lists.words[indices])
