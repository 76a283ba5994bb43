"""Conversion between NumPy and Arrow arrays, and the Parquet files that distfactor writes.

The conversions use the buffers directly, because Arrow's converters import pandas, which takes almost a second.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._typing import Array
from ..errors import DamagedFileError
from .filesystems.store_errors import raise_if_transient
from .location import Location

# Arrow cannot sort, hash or compare its UUID type, so UUIDs have this type except in files and in returned values.
# Other binary ids are `large_binary`.
UUID_STORAGE_TYPE = pa.binary(16)

ROW_GROUP_ROWS = 1 << 17  # the rows per row group of distfactor's Parquet files


def to_arrow(values: Array, valid_mask: Array | None = None) -> pa.Array:
    """Convert numeric or boolean `values` to an Arrow array, which is null where `valid_mask` is false."""
    values = np.ascontiguousarray(values)
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    validity = None if valid_mask is None else pa.py_buffer(np.packbits(valid_mask, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(data)])


def to_numpy(array: pa.Array | pa.ChunkedArray) -> Array:
    """Convert a numeric or boolean Arrow `array` to NumPy. Null elements have arbitrary values."""
    array = combine_chunks(array)
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    kind = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    dtype = np.dtype(f"{kind}{array.type.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def to_filled_numpy(array: pa.Array | pa.ChunkedArray, null_value: float) -> Array:
    """Convert a numeric Arrow `array` to NumPy, with `null_value` for each null element."""
    return np.where(to_numpy(array.is_valid()), to_numpy(array), null_value) if array.null_count else to_numpy(array)


def combine_chunks(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `array` as one contiguous Arrow array, copying only if it has several chunks."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks <= 1:
        return array.chunk(0) if array.num_chunks else pa.nulls(0, array.type)
    return array.combine_chunks()


def get_string_buffers(array: pa.Array) -> tuple[Array, Array]:
    """Return the int64 offsets and the uint8 data of a string or binary `array`."""
    array = combine_chunks(array).cast(pa.large_binary())
    _, offsets, data = array.buffers()
    if not len(array):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    return np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8), np.frombuffer(data or b"", np.uint8)


def from_string_buffers(offsets: Array, data: Array) -> pa.Array:
    """Build a `large_binary` array from int64 `offsets` and uint8 `data`, without copying."""
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def to_string_array(strings: Sequence[str]) -> pa.Array:
    """Convert `strings` to an Arrow array of type `large_string`."""
    encoded = [text.encode() for text in strings]
    offsets = np.cumsum([0, *map(len, encoded)])
    return from_string_buffers(offsets, np.frombuffer(b"".join(encoded), np.uint8)).cast(pa.large_string())


def restore_uuids(table: pa.Table) -> pa.Table:
    """Return `table` with its columns of `UUID_STORAGE_TYPE` as UUIDs."""
    return _cast_columns(table, UUID_STORAGE_TYPE, pa.uuid())


def parse_uuids(text: pa.Array) -> pa.Array | None:
    """Parse the strings `text`, which have no nulls, as `UUID_STORAGE_TYPE`. Returns None if one is not a UUID."""
    import pyarrow.compute as pc

    offsets, data = get_string_buffers(pc.replace_substring(text, "-", ""))
    if not pc.all(pc.match_substring_regex(text, r"^(-?[0-9a-fA-F]){32}$"), min_count=0).as_py():
        return None
    values = bytes.fromhex(data[offsets[0] : offsets[-1]].tobytes().decode())
    return pa.Array.from_buffers(UUID_STORAGE_TYPE, len(text), [None, pa.py_buffer(values)])


def format_uuids(values: pa.Array) -> pa.Array:
    """Return the canonical text of `values`, which have `UUID_STORAGE_TYPE`."""
    import pyarrow.compute as pc

    data = values.buffers()[1] or pa.py_buffer(b"")
    digits = np.frombuffer(data.slice(16 * values.offset, 16 * len(values)).hex().lower(), np.uint8)
    characters = np.insert(digits.reshape(-1, 32), [8, 12, 16, 20], ord("-"), axis=1)
    text = from_string_buffers(36 * np.arange(len(values) + 1), characters.ravel()).cast(pa.large_string())
    return pc.if_else(values.is_valid(), text, None) if values.null_count else text


def _cast_columns(table: pa.Table, old_type: pa.DataType, new_type: pa.DataType) -> pa.Table:
    """Cast the columns of `table` that have `old_type` to `new_type`."""
    for index, field in enumerate(table.schema):
        if field.type == old_type:
            table = table.set_column(index, field.name, table.column(index).cast(new_type))
    return table


def write_parquet(location: Location, table: pa.Table) -> None:
    """Write `table` as a Parquet file with page checksums at `location`, or add it to that location's file cache.

    Numeric columns have high entropy, so they are neither compressed nor dictionary-encoded.
    """
    compressed_columns = [field.name for field in table.schema if not pa.types.is_primitive(field.type)]
    statistics_columns = [field.name for field in table.schema if not pa.types.is_floating(field.type)]

    def write_table(stream: IO[bytes]) -> None:
        pq.write_table(
            restore_uuids(table),
            stream,
            row_group_size=ROW_GROUP_ROWS,
            use_dictionary=False,
            compression={name: "zstd" if name in compressed_columns else "none" for name in table.column_names},
            write_statistics=statistics_columns,
            write_page_checksum=True,
            write_batch_size=1 << 14,
            max_rows_per_page=ROW_GROUP_ROWS,
        )

    location.cache_or_write(table, table.nbytes, write_table)


@contextmanager
def _open_parquet(location: Location) -> Iterator[pq.ParquetFile]:
    """Open the Parquet file at `location` with checksum verification, converting read errors to `DamagedFileError`."""
    try:
        with location.open() as stream:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
    except FileNotFoundError:
        raise DamagedFileError(
            f"{location} is missing. If its directory was replaced after it was opened, open it again."
        ) from None
    except PermissionError:
        raise
    except (pa.ArrowInvalid, OSError) as error:
        raise_if_transient(error, location)
        raise DamagedFileError(f"{location} is damaged: {str(error).splitlines()[0]}") from None


def read_parquet_rows(location: Location, start_row: int, stop_row: int, columns: list[str] | None = None) -> pa.Table:
    """Read `columns` of rows `start_row` to `stop_row` of the Parquet file at `location`, or of its cached table."""
    if (cached_table := location.get_cached_content()) is not None:
        return (cached_table if columns is None else cached_table.select(columns)).slice(
            start_row, stop_row - start_row
        )
    with _open_parquet(location) as file:
        all_group_indices = range(file.num_row_groups)
        row_offsets = np.cumsum([0, *(file.metadata.row_group(index).num_rows for index in all_group_indices)])
        group_indices = [
            index for index in all_group_indices if row_offsets[index] < stop_row and row_offsets[index + 1] > start_row
        ]
        table = _cast_columns(
            file.read_row_groups(group_indices, columns, use_threads=False), pa.uuid(), UUID_STORAGE_TYPE
        )
        return table.slice(start_row - row_offsets[group_indices[0]], stop_row - start_row) if group_indices else table


def read_parquet_schema(location: Location) -> pa.Schema:
    """Return the Arrow schema of the Parquet file at `location`, or of its cached table."""
    if (cached_table := location.get_cached_content()) is not None:
        return cached_table.schema
    with _open_parquet(location) as file:
        return pa.schema(
            field.with_type(UUID_STORAGE_TYPE) if field.type == pa.uuid() else field for field in file.schema_arrow
        )
