"""A selection of a table's rows in descending order of a score, sorted by a distributed sample sort."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..engine import ShuffleInput, TaskExecutor, receive_table, route_tables, send_rows
from ..options import check_integer
from ..storage.arrow import to_arrow, to_numpy
from ..storage.location import Location
from .partitioned_table import PartitionedTable
from .top_k import find_top_candidates, take_first_rows

PARTITION_ROWS = 1 << 19  # the target row count of a partition of the sorted table
_SAMPLES_PER_PARTITION = 64


@dataclass(frozen=True)
class SortedSelection:
    """The rows that `select_rows` returns for the partitions of `table`, by descending `score_columns`, then by id."""

    table: PartitionedTable
    select_rows: Callable[[int, int], pa.Table]  # maps a range of rows to the selected ones, with their scores
    score_columns: tuple[str, ...]  # float columns without nulls or NaN, which the output omits

    def build_table(self, expected_count: int, count: int | None = None) -> PartitionedTable:
        """Return the first `count` rows, or all of them. `expected_count` estimates the number of selected rows."""
        executor = TaskExecutor(entry_count=len(self.table))
        row_ranges = self.table.partition_ranges
        if count is not None:
            check_integer("count", count)
            candidates = executor.map("top-members", functools.partial(self._select_top_rows, count), row_ranges)
            top_rows = take_first_rows(pa.concat_tables(candidates), self._sort_keys, count)
            return PartitionedTable.from_arrow(top_rows.drop_columns(list(self.score_columns)))
        splitters = self._choose_splitters(executor, -(-expected_count // PARTITION_ROWS))
        directory = executor.create_temporary_directory("members")
        files = [directory.get_sharded_child(f"rows-{index}") for index in range(len(row_ranges))]
        tasks = list(zip(files, row_ranges, strict=True))
        counts = executor.map("sort-members", functools.partial(self._scatter_rows, splitters), tasks)
        lengths = tuple(np.sum(counts, axis=0).tolist())
        empty_table = splitters.slice(0, 0).drop_columns(list(self.score_columns))
        inputs = route_tables(executor, directory, files, len(lengths))
        return PartitionedTable(_SortedReader(inputs, lengths, self._sort_keys, empty_table), lengths, (directory,))

    @property
    def _sort_keys(self) -> list[tuple[str, str]]:
        return [*((name, "descending") for name in self.score_columns), ("node", "ascending")]

    def _select_top_rows(self, count: int, row_range: tuple[int, int]) -> pa.Table:
        """Return the first `count` selected rows of `row_range`."""
        rows = self.select_rows(*row_range)
        candidates = rows.take(to_arrow(find_top_candidates(to_numpy(rows[self.score_columns[0]]), count)))
        return take_first_rows(candidates, self._sort_keys, count)

    def _choose_splitters(self, executor: TaskExecutor, partition_count: int) -> pa.Table:
        """Return selected rows that divide the sorted selection into up to `partition_count` similar parts."""
        if partition_count <= 1:
            return self.select_rows(0, 0)
        samples = pa.concat_tables(executor.map("sample-members", self._sample_rows, self.table.partition_ranges))
        indices = np.unique(len(samples) * np.arange(1, partition_count) // partition_count)
        return samples.sort_by(self._sort_keys).take(to_arrow(indices[indices > 0]))

    def _sample_rows(self, row_range: tuple[int, int]) -> pa.Table:
        """Return evenly spaced selected rows of `row_range`."""
        rows = self.select_rows(*row_range)
        return rows.take(to_arrow(np.arange(0, len(rows), max(1, PARTITION_ROWS // _SAMPLES_PER_PARTITION))))

    def _scatter_rows(self, splitters: pa.Table, task: tuple[Location, tuple[int, int]]) -> Array:
        """Send the selected rows of `task` to the partitions between `splitters`, and return the count for each."""
        file, row_range = task
        rows = self.select_rows(*row_range)
        receivers = np.zeros(len(splitters) + len(rows), np.int64)
        if len(splitters):
            order = to_numpy(pc.sort_indices(pa.concat_tables([splitters, rows]), self._sort_keys))
            receivers[order] = np.cumsum(order < len(splitters))
        receivers = receivers[len(splitters) :]
        send_rows(file, rows, receivers, len(splitters) + 1)
        return np.bincount(receivers, minlength=len(splitters) + 1)


@dataclass(frozen=True, eq=False)
class _SortedReader:
    """A `RowReader` that receives partitions from `inputs`, and sorts them."""

    inputs: Sequence[ShuffleInput]
    lengths: tuple[int, ...]
    sort_keys: list[tuple[str, str]]
    empty_table: pa.Table  # has the output columns

    def __call__(self, start: int, stop: int, _columns: list[str] | None) -> pa.Table:
        tables = [self.empty_table]
        for index, (length, end) in enumerate(zip(self.lengths, accumulate(self.lengths), strict=True)):
            first_row = max(start, end - length)
            if first_row < min(stop, end):
                rows = receive_table(self.inputs[index]).sort_by(self.sort_keys).select(self.empty_table.column_names)
                tables.append(rows.slice(first_row - (end - length), stop - first_row))
        return pa.concat_tables(tables)
