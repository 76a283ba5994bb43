"""Column statistics from the footers of Parquet files, whether they are plain files or the data files of a table."""

from collections.abc import Collection, Sequence
from typing import TypeGuard

import pyarrow as pa

from ...runtime.threads import run_parallel
from ..files.file_listing import InputFile
from ..filtering.bounds import ColumnBounds
from ..parquet import ParquetSplit, open_parquet_file
from ..source import InputSplit, get_decoded_type
from .reader import SnapshotSplit
from .snapshot import SnapshotFile

_REQUEST_THREAD_COUNT = 16  # the number of concurrent requests to a remote file system


def is_parquet_split(split: InputSplit) -> TypeGuard[ParquetSplit]:
    """Return whether `split` reads a Parquet file. The splits of Arrow IPC and ORC files are also `ParquetSplit`s."""
    return type(split) in (ParquetSplit, SnapshotSplit)


def read_file_bounds(splits: Sequence[InputSplit]) -> list[dict[str, ColumnBounds]]:
    """Return, for the file of each of `splits`, the bounds of those filtered columns that have complete statistics."""

    def read_split_bounds(split: InputSplit) -> dict[str, ColumnBounds]:
        if not (is_parquet_split(split) and split.filters):
            return {}
        return _read_bounds(split.file, {condition.column for condition in split.filters})

    is_remote = is_parquet_split(splits[0]) and not splits[0].file.location.is_local
    return run_parallel(_REQUEST_THREAD_COUNT if is_remote else 1, read_split_bounds, splits)


def _read_bounds(file: InputFile, columns: Collection[str]) -> dict[str, ColumnBounds]:
    """Return the bounds of those `columns` of `file` that have statistics in every row group."""
    with open_parquet_file(file) as parquet:
        metadata = parquet.metadata
        schema = parquet.schema_arrow
        paths = [column.path for column in parquet.schema]
    row_groups = [group for group in map(metadata.row_group, range(metadata.num_row_groups)) if group.num_rows]
    bounds = {}
    for name in columns:
        stored_name = file.find_stored_name(name, schema) if isinstance(file, SnapshotFile) else name
        if not row_groups or paths.count(stored_name) != 1:
            continue
        data_type = get_decoded_type(schema.field(stored_name).type)
        is_string = data_type in (pa.string(), pa.large_string())
        if not (is_string or pa.types.is_integer(data_type) or pa.types.is_temporal(data_type)):
            continue
        statistics = [group.column(paths.index(stored_name)).statistics for group in row_groups]
        if all(group is not None and group.has_min_max for group in statistics):
            extremes = pa.array(
                [min(group.min for group in statistics), max(group.max for group in statistics)], data_type
            )
            if isinstance(file, SnapshotFile):
                extremes = extremes.cast(file.columns[name].data_type, safe=False)
            may_have_nulls = any(group.null_count or not group.has_null_count for group in statistics)
            bounds[name] = ColumnBounds(extremes, may_have_nulls)
    return bounds
