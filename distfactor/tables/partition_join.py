"""A partition-wise join of the node tables of two runs on their ids."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import TaskExecutor
from ..runtime.partitioning import AxisPartition, RowRange
from ..storage.arrow import to_arrow, to_numpy
from .join import build_lookup
from .partitioned_table import PartitionedTable


def map_joined[Output](
    task_name: str,
    function: Callable[[int, pa.Table, Array, Array], Output],
    left: PartitionedTable,
    left_columns: Sequence[str],
    right: PartitionedTable,
    right_columns: Sequence[str],
) -> list[Output]:
    """Join `right` to each partition of `left` by id, and return the results of `function` on the joined partitions.

    The call is `function(partition_index, left_rows, right_values, is_matched)`. `left_rows` is a table of
    `left_columns`, and `right_values` is an array of `right_columns` that is 0 in the rows that are not matched.
    """
    lookup = build_lookup(right, right_columns, left, "This run")
    task = functools.partial(_apply_to_joined_partition, function, left, left_columns, lookup)
    executor = TaskExecutor(entry_count=len(left) + len(right))
    return executor.map(task_name, task, list(enumerate(left.partition_ranges)))


def select_label_column(table: PartitionedTable, column: str | None) -> PartitionedTable:
    """Return a lazy table of `node` and `label`, which is the positive integer `column` of `table`.

    The label is 0 where `column` is null, and in all rows if `column` is None.
    """
    return PartitionedTable(functools.partial(_read_labels, table, column), table.lengths, table.directories)


def _apply_to_joined_partition[Output](
    function: Callable[..., Output],
    table: PartitionedTable,
    columns: Sequence[str],
    lookup: Callable[[RowRange], Array],
    partition: tuple[int, tuple[int, int]],
) -> Output:
    """Call `function` on `columns` of one `partition` of `table`, and on the joined values from `lookup`."""
    partition_index, (start, stop) = partition
    joined = lookup(AxisPartition(len(table), 1).get_range(start, stop))
    return function(partition_index, table.read_rows(start, stop, columns), joined[:, :-1], joined[:, -1] > 0)


def _read_labels(table: PartitionedTable, column: str | None, start: int, stop: int, columns: Any) -> pa.Table:
    """Read `node` and `label` for rows `start` to `stop` of `table`. The label is `column`, or 0 for a null or None."""
    if columns == ["node"]:
        return table.read_rows(start, stop, columns)
    rows = table.read_rows(start, stop, ["node", column] if column else ["node"])
    labels = to_numpy(rows[column]) * to_numpy(rows[column].is_valid()) if column else np.zeros(len(rows))
    return rows.select(["node"]).append_column("label", to_arrow(labels.astype(np.int64)))
