"""Lazy tables with a row for each node. Each partition is read on demand, by the task that uses it."""

import functools
import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import dask.config
import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import TaskExecutor
from ..kernels.buffers import empty
from ..runtime.threads import run_parallel
from ..storage.arrow import (
    ROW_GROUP_ROWS,
    read_parquet_rows,
    read_parquet_schema,
    restore_uuids,
    to_arrow,
    to_numpy,
    write_parquet,
)
from ..storage.location import Location

# `reader(start, stop, columns)` returns any range of rows. It may return more columns than were requested.
RowReader = Callable[[int, int, list[str] | None], pa.Table]


@dataclass(frozen=True, eq=False)
class PartitionedTable:
    """A lazy Arrow table, defined by a function that reads ranges of rows and by the lengths of its partitions."""

    read: RowReader
    lengths: tuple[int, ...]  # the row count of each partition
    directories: tuple[Location, ...] = ()  # the directories that `read` depends on
    token: str = field(default_factory=lambda: uuid.uuid4().hex[:12])  # identifies the table in file and task names
    row_bytes: int = 0  # the mean size of a row in bytes, or 0 if the id length does not affect memory use

    @classmethod
    def open(cls, directory: Location, manifest_entry: dict[str, Any]) -> PartitionedTable:
        """Open the table in `directory`, given the `manifest_entry` that `write` returned."""
        lengths = tuple(manifest_entry["lengths"])
        token = manifest_entry["token"]
        reader = _ParquetPartitionReader(directory, lengths, token)
        return cls(reader, lengths, (directory,), token, manifest_entry.get("row_bytes", 0))

    @classmethod
    def from_arrow(cls, table: pa.Table) -> PartitionedTable:
        """Wrap the in-memory `table` as a single partition, which is serialised with each task that reads it."""
        return cls(functools.partial(_slice_table, table), (len(table),))

    def __bool__(self) -> bool:
        return True  # an empty table is also truthy

    def __len__(self) -> int:
        return sum(self.lengths)

    def __dask_tokenize__(self) -> str:
        return f"{self.token}-{id(self)}"

    @property
    def partition_ranges(self) -> list[tuple[int, int]]:
        """The start and stop row of each partition."""
        return _compute_row_ranges(self.lengths)

    @property
    def row_group_ranges(self) -> list[tuple[int, int]]:
        """The start and stop row of each row group that `write` creates."""
        return [
            (group_start, min(group_start + ROW_GROUP_ROWS, stop))
            for start, stop in self.partition_ranges
            for group_start in range(start, stop, ROW_GROUP_ROWS)
        ]

    @property
    def manifest_entry(self) -> dict[str, Any]:
        """The JSON metadata that `open` needs."""
        entry = {"token": self.token, "lengths": list(self.lengths)}
        return entry | {"row_bytes": self.row_bytes} if self.row_bytes else entry

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.read(0, 0, None).schema

    def read_rows(self, start: int, stop: int, columns: Sequence[str] | None = None) -> pa.Table:
        """Read the rows from `start` to `stop`, with exactly `columns`. None selects all columns."""
        table = self.read(start, stop, None if columns is None else list(columns))
        return table if columns is None else table.select(list(columns))

    def take_rows(self, indices: Array, columns: Sequence[str] | None = None, thread_count: int = 1) -> pa.Table:
        """Read `columns` of the rows at `indices`, in that order. Only the row groups that contain them are read."""
        is_ascending = bool((indices[:-1] < indices[1:]).all())
        distinct_indices, positions = (indices, None) if is_ascending else np.unique(indices, return_inverse=True)
        group_starts = [start for start, _ in self.row_group_ranges]
        groups = np.split(distinct_indices, distinct_indices.searchsorted(group_starts))

        def read_group(group: Array) -> pa.Table:
            return self.read_rows(int(group[0]), int(group[-1]) + 1, columns).take(to_arrow(group - group[0]))

        tables = run_parallel(thread_count, read_group, [group for group in groups if len(group)])
        rows = pa.concat_tables(tables) if tables else self.read_rows(0, 0, columns)
        return rows.combine_chunks() if positions is None else rows.take(to_arrow(positions))

    def read_matrix(self, start: int, stop: int, columns: Sequence[str]) -> Array:
        """Read the numeric `columns` of the rows from `start` to `stop` as a column-major float64 matrix."""
        return to_matrix(self.read_rows(start, stop, columns))

    def map_rows(self, function: Callable[..., pa.Table], *arguments: Any) -> PartitionedTable:
        """Return a lazy table that applies `function(rows, *arguments)` to each range of rows that is read.

        `function` must preserve the row count, and the `node` column if its output has one.
        """
        reader = functools.partial(_read_mapped_rows, self, function, arguments)
        return PartitionedTable(reader, self.lengths, self.directories)

    def select_columns(self, columns: Sequence[str]) -> PartitionedTable:
        """Return a lazy table of `columns`."""
        reader = functools.partial(_read_renamed_columns, [(self, {name: name for name in columns})])
        return PartitionedTable(reader, self.lengths, self.directories)

    def append_columns(self, other: PartitionedTable, columns: Sequence[str] | None = None) -> PartitionedTable:
        """Return a lazy table with these columns, followed by `columns` of `other`, which has the same rows.

        A name that is already in use gets a suffix, as in `name_2`.
        """
        names = list(self.schema.names)
        other_names = {}
        for name in other.schema.names if columns is None else columns:
            candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
            names.append(next(candidate for candidate in candidates if candidate not in names))
            other_names[names[-1]] = name
        sources = [(self, {name: name for name in self.schema.names}), (other, other_names)]
        reader = functools.partial(_read_renamed_columns, sources)
        return PartitionedTable(reader, self.lengths, (*self.directories, *other.directories))

    def map_partitions[Output](
        self, task_name: str, function: Callable[[pa.Table], Output], columns: Sequence[str] | None = None
    ) -> list[Output]:
        """Apply `function` to `columns` of each partition in parallel, and gather the results on the client."""
        task = functools.partial(_apply_to_partition, self, function, columns)
        return TaskExecutor(entry_count=len(self)).map(task_name, task, self.partition_ranges)

    def write(self, directory: Location) -> dict[str, Any]:
        """Write each partition as a Parquet file in `directory`, and return `manifest_entry`.

        The file names contain `token`, so an open table never reads the files of a later table in `directory`.
        """
        directory.make_directory()
        task = functools.partial(_write_partition, self, directory)
        TaskExecutor(entry_count=len(self)).map("write-table", task, list(enumerate(self.partition_ranges)))
        return self.manifest_entry

    def to_dask(self, nullable_columns: Sequence[str] = ()) -> Any:
        """Return the table as a Dask DataFrame, indexed by row number. `nullable_columns` is as in `to_pandas`."""
        import dask.dataframe as dd

        self._mark_referenced_by_dask()
        row_ranges = [(start, stop) for start, stop in self.partition_ranges if start < stop] or [(0, 0)]
        divisions = [*(start for start, _ in row_ranges), max(len(self) - 1, 0)]
        reader = _DataFrameReader(self, tuple(nullable_columns))
        # By default Dask would convert every column of objects to text, such as binary ids, dates and lists.
        has_objects = not all(map(_has_pandas_dtype, self.schema.types))
        with dask.config.set({"dataframe.convert-string": False} if has_objects else {}):
            return dd.from_map(reader, row_ranges, meta=reader((0, 0)), divisions=divisions, label="read-nodes")

    def to_dask_array(self, columns: Sequence[str]) -> Any:
        """Return the numeric `columns` as a float64 Dask array with a chunk for each partition."""
        import dask.array as da

        self._mark_referenced_by_dask()
        name = f"read-{columns[0].rstrip('0123456789')}-{uuid.uuid4().hex}"
        tasks = {
            (name, index, 0): (functools.partial(self.read_matrix, start, stop, columns),)
            for index, (start, stop) in enumerate(self.partition_ranges)
        }
        return da.Array(tasks, name, (self.lengths, (len(columns),)), meta=np.empty((0, 0)))

    def _mark_referenced_by_dask(self) -> None:
        """Record on the lease of each temporary directory that a Dask collection may outlive this table."""
        for directory in self.directories:
            if directory.lease:
                directory.lease.mark_referenced_by_dask()


def format_part_name(index: int, token: str) -> str:
    """Return the file name of partition `index` of the table with `token`."""
    return f"part-{index:05d}-{token}.parquet"


def get_id_columns(table: PartitionedTable | pa.Table) -> list[str]:
    """Return the names of the id columns, `node` and `name`, that are present in `table`."""
    return [name for name in ("node", "name") if name in table.schema.names]


def to_matrix(table: pa.Table) -> Array:
    """Convert the numeric `table` to a column-major float64 matrix."""
    matrix = empty((len(table), table.num_columns), np.float64, "F")
    for index, column in enumerate(table.columns):
        matrix[:, index] = to_numpy(column)
    return matrix


def append_matrix(table: pa.Table, names: Sequence[str], matrix: Array) -> pa.Table:
    """Return `table` with the columns of `matrix` appended as `names`. Floats are converted to float64."""
    is_float = matrix.dtype.kind == "f"
    columns = [to_arrow(column.astype(np.float64, copy=False) if is_float else column) for column in matrix.T]
    return pa.Table.from_arrays([*table.columns, *columns], [*table.column_names, *names])


def make_column_names(prefix: str, count: int) -> list[str]:
    """Return `count` names that consist of `prefix` and a number from 1, such as `u1` and `u2`."""
    return [f"{prefix}{number}" for number in range(1, count + 1)]


def to_pandas(table: pa.Table, nullable_columns: Sequence[str] = ()) -> Any:
    """Convert `table` to a pandas DataFrame, with masked dtypes for int32 labels and for `nullable_columns`.

    Those columns may have nulls, and the dtype must be the same in every partition.
    """
    import pandas as pd

    frame = restore_uuids(table).to_pandas()
    for name, data_type in zip(table.column_names, table.schema.types, strict=True):
        is_nullable = name in nullable_columns or (data_type == pa.int32() and name not in ("node", "query"))
        if is_nullable and (pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)):
            masked_dtype = pd.array(np.empty(0, data_type.to_pandas_dtype())).dtype
            frame[name] = masked_dtype.__from_arrow__(table[name])
    return frame


@dataclass(frozen=True, eq=False)
class _ParquetPartitionReader:
    """A `RowReader` for the files that `PartitionedTable.write` wrote to `directory`."""

    directory: Location
    lengths: tuple[int, ...]
    token: str

    def __call__(self, start: int, stop: int, columns: list[str] | None) -> pa.Table:
        tables = []
        for index, (file_start, file_stop) in enumerate(_compute_row_ranges(self.lengths)):
            read_start = max(start, file_start) - file_start
            read_stop = min(stop, file_stop) - file_start
            if read_start < read_stop:
                tables.append(read_parquet_rows(self._get_file_location(index), read_start, read_stop, columns))
        if not tables:
            schema = read_parquet_schema(self._get_file_location(0))
            return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema.names)
        return pa.concat_tables(tables)

    def _get_file_location(self, index: int) -> Location:
        return self.directory / format_part_name(index, self.token)


@dataclass(frozen=True, eq=False)
class _DataFrameReader:
    """Reads a range of rows of `table` as a pandas DataFrame. Dask passes `columns` for column projection."""

    table: PartitionedTable
    nullable_columns: tuple[str, ...]

    def __call__(self, row_range: tuple[int, int], columns: list[str] | None = None) -> Any:
        frame = to_pandas(self.table.read_rows(*row_range, columns or None), self.nullable_columns)
        return frame.set_axis(range(*row_range))[frame.columns if columns is None else columns]

    def __dask_tokenize__(self) -> str:
        return self.table.__dask_tokenize__()


def _compute_row_ranges(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Return the start and stop of consecutive ranges that have the given `lengths`."""
    return [(stop - length, stop) for stop, length in zip(itertools.accumulate(lengths), lengths, strict=True)]


def _has_pandas_dtype(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a number, a Boolean or text, which pandas does not store as objects."""
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return data_type in (pa.string(), pa.large_string()) or any(predicate(data_type) for predicate in predicates)


def _slice_table(table: pa.Table, start: int, stop: int, _columns: Any) -> pa.Table:
    return table.slice(start, stop - start)


def _read_mapped_rows(
    table: PartitionedTable,
    function: Callable[..., pa.Table],
    arguments: tuple[Any, ...],
    start: int,
    stop: int,
    columns: Any,
) -> pa.Table:
    """Return `function(rows, *arguments)` for the rows of `table` from `start` to `stop`."""
    if columns == ["node"]:  # `function` preserves the ids, so it need not be called
        return table.read_rows(start, stop, columns)
    return function(table.read_rows(start, stop), *arguments)


def _read_renamed_columns(
    sources: Sequence[tuple[PartitionedTable, dict[str, str]]], start: int, stop: int, columns: list[str] | None
) -> pa.Table:
    """Read `columns` from `sources`, in which each table has a map from output names to its column names."""
    arrays: dict[str, pa.ChunkedArray] = {}
    for table, source_names in sources:
        if names := [name for name in source_names if columns is None or name in columns]:
            rows = table.read_rows(start, stop, [source_names[name] for name in names])
            arrays.update(zip(names, rows.columns, strict=True))
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def _apply_to_partition[Output](
    table: PartitionedTable, function: Callable[[pa.Table], Output], columns: Any, row_range: tuple[int, int]
) -> Output:
    """Return the result of `function` on `columns` of the rows of `table` in `row_range`."""
    return function(table.read_rows(*row_range, columns))


def _write_partition(table: PartitionedTable, directory: Location, partition: tuple[int, tuple[int, int]]) -> None:
    """Write one `partition` of `table`, given as its index and row range, to a Parquet file in `directory`."""
    index, (start, stop) = partition
    write_parquet(directory / format_part_name(index, table.token), table.read_rows(start, stop))
