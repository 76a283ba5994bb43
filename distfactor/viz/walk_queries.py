"""Selection of the queries and nodes of a random-walk result that a plot or a view shows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..errors import InputError
from ..storage.arrow import to_arrow, to_numpy
from ..tables.partitioned_table import PartitionedTable, to_pandas
from ..walks.query_results import WalkResult

MAX_QUERIES = 6  # the maximum number of queries that a view, or by default a plot, shows


def get_value_column(result: WalkResult) -> str:
    """Return the name of the column by which `result` ranks its nodes."""
    return next(name for name in ("score", "hitting_time", "discounted") if name in result.tables["nodes"].schema.names)


def select_query_records(result: WalkResult, queries: Sequence[Any] | None) -> list[dict[str, Any]]:
    """Return the summary records of the named `queries` of `result`. None selects the first `MAX_QUERIES`."""
    records = {record["query"]: record for record in result.summary["queries"]}
    if queries is None:
        return list(records.values())[:MAX_QUERIES]
    queries = [queries] if isinstance(queries, str | int) else list(queries)
    if not queries or not set(queries) <= set(records):
        raise InputError(f"queries must name queries of the result, such as {next(iter(records))!r}, not {queries}.")
    return [records[name] for name in queries]


def find_nearest_nodes(result: WalkResult, table: PartitionedTable, count: int) -> list[Any]:
    """Return a DataFrame of the `count` top-ranked non-seed nodes of `table` for each query, up to `MAX_QUERIES`.

    For a local community, up to `count` seeds precede them.
    """
    queries = [record["query"] for record in select_query_records(result, None)]
    select_rows = functools.partial(_select_nearest_rows, queries, get_value_column(result), count)
    partition_results = table.map_partitions("top-nodes", select_rows)
    frames = []
    for index in range(len(queries)):
        candidates = pa.concat_tables(tables[index] for tables in partition_results)
        frames.append(to_pandas(select_rows(candidates)[index]))
    return frames


def compute_query_mask(rows: pa.Table, query: Any) -> Array:
    """Return a mask of the `rows` that belong to `query`. None, the name of an unnamed query, selects all rows."""
    return np.ones(len(rows), bool) if query is None else to_numpy(pc.equal(rows["query"], query))


def compute_reachable_mask(rows: pa.Table, column: str) -> Array:
    """Return a mask of the non-seed `rows` that can reach a seed, according to their values in `column`."""
    seed_and_unreachable_values = [0, np.inf] if column == "hitting_time" else [1, 0]
    return ~np.isin(to_numpy(rows[column]), seed_and_unreachable_values)


def _select_nearest_rows(queries: list[Any], column: str, count: int, rows: pa.Table) -> list[pa.Table]:
    """Return the rows of `find_nearest_nodes` among `rows`, for each of `queries`. Ties are broken by id."""
    if column == "score":
        is_seed = to_numpy(rows["seed"])
        group_masks = [is_seed, ~is_seed & to_numpy(rows["member"])]
        sort_key = ("rank", "ascending")
    else:
        group_masks = [compute_reachable_mask(rows, column)]
        sort_key = (column, "ascending" if column == "hitting_time" else "descending")

    def select_top_rows(mask: Array) -> pa.Table:
        table = rows.filter(to_arrow(mask))
        # Arrow's partial selection avoids sorting an entire partition.
        return (
            table.take(pc.select_k_unstable(table, count, [sort_key, ("node", "ascending")])) if len(table) else table
        )

    query_masks = (compute_query_mask(rows, query) for query in queries)
    return [pa.concat_tables(select_top_rows(mask & query_mask) for mask in group_masks) for query_mask in query_masks]
