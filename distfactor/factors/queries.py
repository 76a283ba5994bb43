"""Queries on the loadings of `svd` and `vsp`: similar nodes, recommended targets, and the members of a factor."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..graph.lookup.id_index import open_id_index
from ..graph.lookup.neighbor_index import open_neighbor_index
from ..graph.new_edges import read_new_edges
from ..options import check_integer
from ..results.indexes.top_lists import TOP_LIST_LENGTH, open_top_lists
from ..results.row_finder import RowFinder
from ..results.similarity.vector_index import Matches
from ..storage.arrow import to_arrow, to_numpy
from ..tables.partitioned_table import PartitionedTable, get_id_columns, to_matrix, to_pandas
from ..tables.sorted_selection import SortedSelection
from ..tables.top_k import take_first_rows
from .labels import get_labels

if TYPE_CHECKING:
    from .svd import SpectralResult


def find_similar(result: SpectralResult, nodes: Any, count: int, left: bool) -> Any:
    """Return the `count` other rows of one side of `result` whose loadings have the highest cosine with `nodes`."""
    check_integer("count", count)
    finder = result.get_row_finder("nodes" if left else "targets")
    rows = finder.resolve_rows(nodes)
    query_ids, vectors = _read_queries(result, left, rows)
    matches = result.get_vector_index(left, is_cosine=True).search(vectors, count, np.arange(len(rows)), rows)
    frame = _build_answer(query_ids, finder, matches, count, "similarity")
    return frame.assign(similarity=frame["similarity"].clip(-1, 1))


def recommend_targets(result: SpectralResult, nodes: Any, count: int, graph: Any) -> Any:
    """Return the `count` targets with the largest fitted entries for `nodes`, without their edges in `graph`."""
    check_integer("count", count)
    rows = result.get_row_finder("nodes").resolve_rows(nodes)
    query_ids, vectors = _read_queries(result, True, rows)
    target_finder = result.get_row_finder("targets")
    self_count = 0 if result.summary["graph"]["kind"] == "bipartite" else len(rows)
    exclusions = [(np.arange(self_count), rows[:self_count])]
    if graph is not None:
        exclusions.append(_find_known_targets(result, graph, query_ids["node"].to_pylist(), target_finder.table))
    excluded_queries, excluded_rows = map(np.concatenate, zip(*exclusions, strict=True))
    index = result.get_vector_index(left=False, is_cosine=False)
    matches = index.search(vectors @ result.get_mixing_matrix(), count, excluded_queries, excluded_rows)
    return _build_answer(query_ids, target_finder, matches, count, "score")


def build_member_table(result: SpectralResult, factor: int, count: int | None, left: bool) -> PartitionedTable:
    """Return the first `count` rows of one side with the label `factor`, by descending magnitude of their loading."""
    check_integer("community", factor, maximum=result.rank)
    table = result.get_axis_table(left)
    columns = dict(enumerate(result.get_loading_columns(left), 1))
    if result.indexes.directory and count is not None:
        check_integer("count", count)
        if count <= TOP_LIST_LENGTH:
            selector = functools.partial(_iter_factor_rows, table, columns)
            index_name = f"{columns[1]}-members"
            lists = open_top_lists(result.indexes, index_name, table.row_group_ranges, lambda: selector, ("magnitude",))
            return PartitionedTable.from_arrow(lists.read_list(factor, count))
    select_rows = functools.partial(_select_factor_rows, table, factor, columns[factor])
    expected_count = result.summary["factor_sizes"][factor - 1] if left else len(table)
    return SortedSelection(table, select_rows, ("magnitude",)).build_table(expected_count, count)


def _select_factor_rows(table: PartitionedTable, factor: int, column: str, start: int, stop: int) -> pa.Table:
    """Return the members of `factor`, whose loadings are in `column`, as `_iter_factor_rows` yields them."""
    return next(_iter_factor_rows(table, {factor: column}, start, stop))[1]


def _iter_factor_rows(
    table: PartitionedTable, columns: dict[int, str], start: int, stop: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yield each factor of `columns`, with the ids, `loading` and `magnitude` of its members from `start` to `stop`."""
    id_columns = get_id_columns(table)
    rows = table.read_rows(start, stop, [*id_columns, "factor", *columns.values()])
    labels = get_labels(rows)
    for factor, column in columns.items():
        members = rows.select([*id_columns, column]).filter(to_arrow(labels == factor))
        members = members.rename_columns({column: "loading"})
        yield factor, members.append_column("magnitude", to_arrow(np.abs(to_numpy(members["loading"]))))


def _read_queries(result: SpectralResult, left: bool, rows: Array) -> tuple[pa.Table, Array]:
    """Return the ids and the loadings of `rows` of one side of `result`."""
    query_rows = result.take_node_rows("nodes" if left else "targets", rows)
    return query_rows.select(get_id_columns(query_rows)), to_matrix(query_rows.select(result.get_loading_columns(left)))


def _find_known_targets(
    result: SpectralResult, edges: Any, query_ids: list[Any], target_ids: PartitionedTable
) -> tuple[Array, Array]:
    """Return an index in `query_ids` and a row of `target_ids` for each of `edges` that joins the two."""
    fitted_graph = result.summary["graph"]
    reading = result.summary.get("reading", {})
    graph = read_new_edges(edges, fitted_graph["kind"], reading, weighted=False)  # the weights are not used
    graph_rows = open_id_index(graph.rows).find_rows(query_ids)
    known_queries = np.flatnonzero(graph_rows >= 0)
    lists = open_neighbor_index(graph).read_neighbors(graph_rows[known_queries])
    target_rows = lists.neighbors.astype(np.int64)
    if graph.facts.fingerprint != fitted_graph["fingerprint"]:  # the fitted graph has the same rows as the result
        neighbors, positions = np.unique(target_rows, return_inverse=True)
        neighbor_ids = open_id_index(graph.node_sets[-1]).read_ids(neighbors)["node"].to_pylist()
        target_rows = RowFinder(target_ids.select_columns(["node"])).find_rows(neighbor_ids)[positions]
    is_fitted = target_rows >= 0
    return known_queries.repeat(np.diff(lists.offsets))[is_fitted], target_rows[is_fitted]


def _build_answer(query_ids: pa.Table, finder: RowFinder, matches: Matches, count: int, score_name: str) -> Any:
    """Return a pandas DataFrame of each query's first `count` `matches` in `finder`, by score and then by id."""
    rows = finder.read_ids(matches.rows)
    rows = rows.append_column(score_name, to_arrow(matches.scores)).append_column("order", to_arrow(matches.queries))
    rows = take_first_rows(rows, [(score_name, "descending"), ("node", "ascending")], count, "order")
    queries = query_ids.take(rows["order"])
    query_names = ["query", "query_name"][: queries.num_columns]
    answer = pa.Table.from_arrays([*queries.columns, *rows.columns], [*query_names, *rows.column_names])
    return to_pandas(answer.drop_columns("order"))
