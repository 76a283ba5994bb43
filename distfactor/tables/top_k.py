"""Top-k selection on arrays, Arrow tables and partitioned tables."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..options import check_integer
from ..storage.arrow import to_arrow, to_numpy
from .partitioned_table import PartitionedTable, get_id_columns


def select_top_rows(
    table: PartitionedTable, columns: Sequence[str], count: int, value_name: str, *, by_magnitude: bool
) -> pa.Table:
    """Return the `count` rows of `table` with the largest value in each of `columns`. Ties are broken by id.

    The result has the columns `factor` (the one-based index in `columns`), `rank`, `node`, `name` if `table` has it,
    and `value_name`. With `by_magnitude`, rows are ordered by absolute value.
    """
    check_integer("count", count)
    task = functools.partial(_select_partition_top_rows, columns=columns, count=count, by_magnitude=by_magnitude)
    partition_results = table.map_partitions("top-nodes", task)
    column_results = []
    for index in range(len(columns)):
        candidates = pa.concat_tables(tables[index] for tables in partition_results)
        top_rows = _select_top_rows_by_value(candidates, count, by_magnitude).rename_columns({"value": value_name})
        top_rows = top_rows.add_column(0, "rank", to_arrow(np.arange(1, len(top_rows) + 1)))
        column_results.append(top_rows.add_column(0, "factor", to_arrow(np.full(len(top_rows), index + 1))))
    return pa.concat_tables(column_results)


def _select_partition_top_rows(
    partition: pa.Table, columns: Sequence[str], count: int, by_magnitude: bool
) -> list[pa.Table]:
    """Return the ids and the `value` of the top `count` rows of `partition`, for each of `columns`."""
    ids = partition.select(get_id_columns(partition))
    return [
        _select_top_rows_by_value(ids.append_column("value", partition[name]), count, by_magnitude) for name in columns
    ]


def _select_top_rows_by_value(rows: pa.Table, count: int, by_magnitude: bool) -> pa.Table:
    """Return the top `count` of `rows` by descending `value`, or its magnitude. Ties are broken by `node`."""
    scores = np.abs(to_numpy(rows["value"])) if by_magnitude else to_numpy(rows["value"])
    candidate_indices = find_top_candidates(scores, count)
    rows = rows.take(to_arrow(candidate_indices)).append_column("score", to_arrow(scores[candidate_indices]))
    return take_first_rows(rows, [("score", "descending"), ("node", "ascending")], count).drop_columns("score")


def find_top_candidates(scores: Array, count: int) -> Array:
    """Return the ascending indices of the `count` largest `scores`, including ties with the smallest of those."""
    if len(scores) <= count:
        return np.arange(len(scores))
    # A threshold from a prefix rejects most scores, which avoids partitioning the whole array.
    threshold = np.partition(scores[: max(count, len(scores) // 32)], -count)[-count]
    candidate_indices = np.flatnonzero(scores >= threshold)
    return candidate_indices[scores[candidate_indices] >= np.partition(scores[candidate_indices], -count)[-count]]


def find_top_indices(scores: Array, count: int) -> Array:
    """Return the indices of the `count` largest `scores`, in descending order of score. Ties are broken by index."""
    candidate_indices = find_top_candidates(scores, count)
    return candidate_indices[np.argsort(-scores[candidate_indices], kind="stable")[:count]]


def take_first_rows(
    table: pa.Table, sort_keys: Sequence[tuple[str, str]], count: int, group_column: str | None = None
) -> pa.Table:
    """Return the first `count` rows of `table` by `sort_keys`, for each value of the numeric `group_column` if set."""
    if group_column is None:
        return table.take(pc.sort_indices(table, sort_keys)[:count])
    order = to_numpy(pc.sort_indices(table, [(group_column, "ascending"), *sort_keys]))
    sorted_group_values = to_numpy(table[group_column])[order]
    return table.take(
        to_arrow(order[np.arange(len(order)) - sorted_group_values.searchsorted(sorted_group_values) < count])
    )
