"""Byte limits for batches of rows. A row limit is insufficient, because an id may have up to `MAX_ID_BYTES` bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..engine import partition_by_weight
from ..limits import MAX_ID_BYTES
from ..storage.arrow import to_numpy

BATCH_BYTES = 1 << 23  # the target size of one decoded batch
_MIN_READ_ROWS = 64  # the minimum row count of one Parquet read


def read_bounded_batches(
    parquet: Any, row_count: int, row_groups: range | None, columns: Sequence[str], memory_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Yield batches of at most about `row_count` rows from the `ParquetFile` `parquet`, decoded within `memory_bytes`.

    The footer does not bound the decoded size, because dictionary and prefix encoding store a repeated string once.
    Each read therefore assumes that every string has `MAX_ID_BYTES` bytes. Reads of under `row_count / 4` rows
    are concatenated.
    """
    schema = parquet.schema_arrow
    string_column_count = sum(_is_variable_width(schema.field(name).type) for name in columns)
    rows_per_read = (
        max(_MIN_READ_ROWS, memory_bytes // (string_column_count * MAX_ID_BYTES)) if string_column_count else row_count
    )
    batches = parquet.iter_batches(min(rows_per_read, row_count), row_groups, columns, use_threads=False)
    if rows_per_read >= row_count // 4:
        yield from batches
        return
    pending_batches: list[pa.RecordBatch] = []
    pending_rows = 0
    pending_bytes = 0
    for batch in batches:
        batch_bytes = batch.get_total_buffer_size()
        if pending_batches and (pending_rows + len(batch) > row_count or pending_bytes + batch_bytes > BATCH_BYTES):
            yield _concatenate_batches(pending_batches)
            pending_batches = []
            pending_rows = 0
            pending_bytes = 0
        pending_batches.append(batch)
        pending_rows += len(batch)
        pending_bytes += batch_bytes
    if pending_batches:
        yield _concatenate_batches(pending_batches)


def split_batches(batches: Iterable[list[pa.Array]]) -> Iterator[list[pa.Array]]:
    """Split `batches` into slices that occupy about `BATCH_BYTES` once dictionaries and views are decoded."""
    for columns in batches:
        column_sizes = [sizes for column in columns if (sizes := _compute_decoded_row_bytes(column)) is not None]
        if not column_sizes:
            yield columns
            continue
        for rows in split_rows(sum(column_sizes[1:], column_sizes[0])):
            yield [column[rows.start : rows.stop] for column in columns]


def split_rows(row_bytes: Array) -> list[range]:
    """Split rows whose sizes are `row_bytes` into contiguous ranges of about `BATCH_BYTES` each."""
    if row_bytes.sum() <= BATCH_BYTES:
        return [range(len(row_bytes))]
    return partition_by_weight(row_bytes, 1, BATCH_BYTES)


def _concatenate_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def _is_variable_width(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a string or binary type, or an extension type that is stored as one."""
    if isinstance(data_type, pa.BaseExtensionType):
        return _is_variable_width(data_type.storage_type)
    return _is_view_type(data_type) or data_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _is_view_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string_view(), pa.binary_view())


def _compute_decoded_row_bytes(column: pa.Array) -> Array | None:
    """Return the decoded size in bytes of each row of a view or dictionary `column`, or None for any other type."""
    if _is_view_type(column.type) and len(column):  # a view is 16 bytes, of which the first 4 are its length
        views = np.frombuffer(column.buffers()[1], np.uint32, 4 * len(column), 16 * column.offset)
        return views[::4].astype(np.int64)
    if pa.types.is_dictionary(column.type) and _is_variable_width(column.type.value_type):
        lengths = pc.binary_length(column.dictionary.cast(pa.large_binary())).take(column.indices)
        return to_numpy(lengths.fill_null(0) if lengths.null_count else lengths)
    return None
