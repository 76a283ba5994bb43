"""Reading of a table's data files, with its column mapping, partition values and deleted rows applied."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...storage.arrow import to_arrow
from ..files.file_listing import InputFile
from ..filtering.filters import Filter
from ..filtering.predicates import compute_mask
from ..parquet import ParquetSplit, open_parquet, open_parquet_file
from ..source import TableSource, decode_column, is_numeric_type
from .snapshot import SnapshotFile


@dataclass(frozen=True)
class SnapshotSplit(ParquetSplit):
    """An `InputSplit` over row groups of a table's data file."""

    file: SnapshotFile
    first_row: int = 0  # the position in the file of the split's first row

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield the table's `columns` of the rows that are not deleted and that pass `filters`."""
        required_names = [*columns, *(condition.column for condition in self.filters)]
        with open_parquet_file(self.file) as parquet:
            file_schema = parquet.schema_arrow
        stored_names = {name: self.file.find_stored_name(name, file_schema) for name in required_names}
        # If every required column is constant, any stored column gives the row count.
        read_names = sorted(set(filter(None, stored_names.values()))) or file_schema.names[:1]
        position_lists = [read_positions() for read_positions in self.file.deleted_row_readers]
        deleted_rows = np.sort(np.concatenate([np.empty(0, np.int64), *position_lists]))
        start = self.first_row
        stored_split = ParquetSplit(self.file, (), self.row_count, self.row_groups, self.memory_bytes)
        for stored_columns in stored_split.iter_batches(read_names):
            row_count = len(stored_columns[0])
            stored_batch = dict(zip(read_names, stored_columns, strict=True))
            batch = pa.record_batch(
                {
                    name: self._cast_column(name, stored_batch[stored_name])
                    if stored_name
                    else pa.repeat(self.file.get_constant(name), row_count)
                    for name, stored_name in stored_names.items()
                }
            )
            first_deleted, stop_deleted = np.searchsorted(deleted_rows, [start, start + row_count])
            if first_deleted < stop_deleted:
                is_live = np.ones(row_count, bool)
                is_live[deleted_rows[first_deleted:stop_deleted] - start] = False
                batch = batch.filter(to_arrow(is_live))
            start += row_count
            for condition in self.filters:
                batch = batch.filter(compute_mask(condition, batch.column(condition.column)))
            yield [batch.column(name) for name in columns]

    def get_file_split(self) -> SnapshotSplit:
        """Return the split that covers all row groups of the file."""
        return replace(self, row_groups=None, first_row=0)

    def _cast_column(self, name: str, stored_column: pa.Array) -> pa.Array:
        """Cast `stored_column` to the type of the table's column `name`, which may have been widened since."""
        data_type = self.file.columns[name].data_type
        try:
            # Spark's INT96 timestamps are read in nanoseconds.
            return decode_column(stored_column).cast(data_type, safe=not pa.types.is_timestamp(data_type))
        except pa.ArrowException:
            raise InputError(
                f"{self.label} stores column {name!r} as {stored_column.type}, and the table declares {data_type}. "
                "Rewrite the file."
            ) from None


def open_snapshot_files(label: str, files: Sequence[InputFile], filters: Sequence[Filter]) -> TableSource:
    """Return a `TableSource` of the `SnapshotFile`s `files`, with the table's schema and the row `filters`."""
    columns = cast(SnapshotFile, files[0]).columns
    for condition in filters:
        if condition.column not in columns:
            raise InputError(f"{label} has no column {condition.column!r}. Its columns are: {', '.join(columns)}.")
    splits = []
    file_row_counts: Counter[str] = Counter()
    for split in cast(list[ParquetSplit], open_parquet(label, files, ()).splits):
        file = cast(SnapshotFile, split.file)
        first_row = file_row_counts[file.location.path]
        splits.append(SnapshotSplit(file, filters, split.row_count, split.row_groups, first_row=first_row))
        file_row_counts[file.location.path] += split.row_count
    return TableSource(
        label,
        {name: {column.data_type} for name, column in columns.items()},
        splits,
        numeric_columns=frozenset(name for name, column in columns.items() if is_numeric_type(column.data_type)),
        is_row_count_exact=not filters and not any(split.file.deleted_row_readers for split in splits),
    )
