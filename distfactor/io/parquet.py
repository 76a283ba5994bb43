"""Parquet input: the schema and splits from the footers, and filtered batches from the row groups."""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..engine import TaskExecutor, partition_by_weight
from ..errors import InputError, MissingInputError
from ..storage.filesystems.store_errors import raise_if_transient, redact_urls
from ..storage.output_commit import INCOMPLETE_MARKER
from .batching import read_bounded_batches
from .files.file_listing import InputFile
from .filtering.filters import Filter
from .filtering.predicates import compute_mask, select_values
from .formats.registry import get_suffix_format
from .source import TEXT_TYPE, TableSource, decode_column, get_column_type, is_numeric_type

_SPLIT_ROWS = 1 << 20  # the target row count of one split
_NUMERIC_BATCH_ROWS = 1 << 18
_STRING_BATCH_ROWS = 1 << 15
_MAX_BATCH_VALUES = 1 << 22  # the limit on rows × columns, which reduces the rows per batch of a wide table
_ENTRIES_PER_FOOTER = 2000  # the cost of reading one footer, as an equivalent number of matrix entries
_MAX_FOOTERS_PER_TASK = 500
_MIN_FOOTERS_PER_TASK = 8


@dataclass(frozen=True)
class ParquetSplit:
    """An `InputSplit` over `row_groups` of a Parquet file. None selects all row groups."""

    file: InputFile
    filters: Sequence[Filter]
    row_count: int  # the number of rows before filtering
    row_groups: range | None = None
    memory_bytes: int = 1 << 26  # the maximum decoded size of one batch, in bytes

    @property
    def label(self) -> str:
        return repr(self.file.location)

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns` of the rows that pass `filters`, in batches of bounded size.

        A column that the file does not store is filled with its Hive partition value. `numeric_columns` is ignored.
        """
        with self.open_file(self.file, len(columns)) as parquet:
            schema = parquet.schema_arrow
            stored_names = self._resolve_stored_names(columns, schema)
            row_filters = [condition for condition in self.filters if stored_names[condition.column]]
            for condition in self.filters:
                if condition in row_filters:
                    continue
                if not select_values(condition, [self.file.partition[condition.column]]):
                    return
            read_columns = sorted({name for name in stored_names.values() if name is not None})
            batch_rows = _choose_batch_rows(schema, read_columns)
            for batch in self.read_batches(parquet, batch_rows, read_columns):
                if row_filters:  # Arrow cannot filter view types
                    batch = pa.record_batch([decode_column(column) for column in batch.columns], batch.schema.names)
                for condition in row_filters:
                    batch = batch.filter(compute_mask(condition, batch.column(stored_names[condition.column])))
                yield [
                    batch.column(stored_names[name])
                    if stored_names[name]
                    else self._build_partition_column(name, len(batch))
                    for name in columns
                ]

    def get_file_split(self) -> ParquetSplit:
        """Return the split that covers all row groups of the file."""
        return replace(self, row_groups=None)

    # The other columnar formats override these three methods.

    @classmethod
    def open_file(cls, file: InputFile, column_count: int = 1) -> AbstractContextManager[Any]:
        """Open `file` for reading `column_count` columns. The reader has the file's schema as `schema_arrow`."""
        return open_parquet_file(file, column_count)

    @classmethod
    def read_footer(cls, file: InputFile) -> Footer:
        """Read the columns of `file`, and the sizes of its row groups."""
        with open_parquet_file(file) as parquet:
            metadata = parquet.metadata
            sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
            return Footer(list_fields(parquet.schema_arrow), sizes)

    def read_batches(self, reader: Any, batch_rows: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of this split's row groups from `reader`, in batches of at most about `batch_rows`."""
        return read_bounded_batches(reader, batch_rows, self.row_groups, columns, self.memory_bytes)

    def _resolve_stored_names(self, columns: Sequence[str], schema: pa.Schema) -> dict[str, str | None]:
        """Map `columns` and the filtered columns to their names in `schema`, or to None for partition keys."""
        schema_names = dict.fromkeys(schema.names)
        required_names = [*columns, *(condition.column for condition in self.filters)]
        stored_names = {name: _match_column_name(name, schema_names) for name in required_names}
        for name, stored_name in stored_names.items():
            if stored_name is None and name not in self.file.partition:
                raise InputError(f"{self.label} has no column {name!r}. Its columns are: {', '.join(schema.names)}.")
        return stored_names

    def _build_partition_column(self, name: str, row_count: int) -> pa.Array:
        """Return a string column that repeats the file's value of the partition key `name` `row_count` times."""
        return pa.repeat(pa.scalar(self.file.partition[name], pa.string()), row_count)


class Footer(NamedTuple):
    """The metadata of one Parquet file."""

    fields: list[tuple[str, pa.DataType]]  # the name and decoded type of each column
    row_group_sizes: list[int]  # the row count of each row group


def list_fields(schema: pa.Schema) -> list[tuple[str, pa.DataType]]:
    """Return the name and decoded type of each column, omitting internal ones such as pandas' `__index_level_0__`."""
    return [(field.name, get_column_type(field.type)) for field in schema if not field.name.startswith("__")]


def open_parquet(
    label: str, files: Sequence[InputFile], filters: Sequence[Filter], split_type: type[ParquetSplit] = ParquetSplit
) -> TableSource:
    """Read the footers of `files` and return a `TableSource` whose splits apply the row `filters`."""
    # Hive writes an empty bucket as a zero-byte file without a suffix. With a suffix, it is a failed write.
    files = [file for file in files if file.size or get_suffix_format(file.location)]
    types: dict[str, set[Any]] = {}
    splits = []
    for file, footer in zip(files, _read_footers_in_parallel(files, split_type), strict=True):
        if not sum(footer.row_group_sizes):
            continue
        _merge_column_types(types, footer, file.partition)
        for row_groups in partition_by_weight(footer.row_group_sizes, 1, _SPLIT_ROWS):
            row_count = sum(footer.row_group_sizes[row_groups.start : row_groups.stop])
            splits.append(split_type(file, filters, row_count, row_groups))
    numeric_columns = frozenset(
        name
        for name, data_types in types.items()
        if all(data_type is not TEXT_TYPE and is_numeric_type(data_type) for data_type in data_types)
    )
    return TableSource(label, types, splits, numeric_columns=numeric_columns, is_row_count_exact=not filters)


def read_column_bounds(file: InputFile, name: str) -> list[Any] | None:
    """Return the minimum and maximum of column `name` in each row group of `file` that has statistics.

    Returns None if `file` has no such column.
    """
    with open_parquet_file(file) as parquet:
        metadata = parquet.metadata
        paths = [column.path for column in parquet.schema]
        if (stored_name := _match_column_name(name, paths)) is None:
            return None
        column_index = paths.index(stored_name)
        bounds = []
        for row_group_index in range(metadata.num_row_groups):
            statistics = metadata.row_group(row_group_index).column(column_index).statistics
            if statistics is not None and statistics.has_min_max:
                bounds += [statistics.min, statistics.max]
        return bounds


def _choose_batch_rows(schema: pa.Schema, columns: list[str]) -> int:
    """Return the number of rows per batch for reading `columns` of `schema`."""
    is_numeric = all(is_numeric_type(schema.field(name).type) for name in columns)
    max_rows = _NUMERIC_BATCH_ROWS if is_numeric else _STRING_BATCH_ROWS
    return min(max_rows, 1 + _MAX_BATCH_VALUES // max(1, len(columns)))


def _merge_column_types(types: dict[str, set[Any]], footer: Footer, partition_keys: Collection[str]) -> None:
    """Add the columns of `footer` and its file's `partition_keys` to `types`, matching names case-insensitively."""
    stored_types = dict(footer.fields)
    unmatched_names = dict.fromkeys(name for name in types if name not in stored_types)
    partition_fields = [(key, TEXT_TYPE) for key in partition_keys if key not in stored_types]
    for name, data_type in [*footer.fields, *partition_fields]:
        existing_name = name if name in types else _match_column_name(name, unmatched_names)
        types.setdefault(name if existing_name is None else existing_name, set()).add(data_type)


def _match_column_name(name: str, candidates: Collection[str]) -> str | None:
    """Return the exact match for `name` in `candidates`, or else the first case-insensitive match, or None."""
    if name in candidates:
        return name
    return next((candidate for candidate in candidates if candidate.lower() == name.lower()), None)


@contextmanager
def open_parquet_file(file: InputFile, column_count: int = 1) -> Iterator[pq.ParquetFile]:
    """Open `file` for reading `column_count` columns, and translate read errors into `InputError`."""
    location = file.location
    try:
        with location.open() as stream:
            # Each column gets a bounded buffer, because one row group may be larger than memory.
            buffer_bytes = (1 << 25) // max(4, column_count)
            yield pq.ParquetFile(stream, buffer_size=buffer_bytes, pre_buffer=False, page_checksum_verification=True)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {location}: {redact_urls(str(error))}") from None
    except (pa.ArrowInvalid, OSError) as error:
        raise_if_transient(error, location)
        if location.name == INCOMPLETE_MARKER:
            raise MissingInputError(
                f"A save to {location.parent} is in progress or was interrupted. Wait for completion, or save again."
            ) from None
        raise InputError(
            f"{location} is truncated or is not a Parquet file "
            f"({redact_urls(str(error).splitlines()[0]).rstrip('.')}). "
            "Rewrite the file, or remove it from the input."
        ) from None


def _read_footers_in_parallel(files: Sequence[InputFile], split_type: type[ParquetSplit]) -> list[Footer]:
    """Return the footer of each of `files`, read by tasks that each process a contiguous group of files."""
    executor = TaskExecutor(entry_count=len(files) * _ENTRIES_PER_FOOTER)
    file_ranges = partition_by_weight(
        [1] * len(files), executor.slot_count, _MAX_FOOTERS_PER_TASK, _MIN_FOOTERS_PER_TASK
    )
    file_groups = [files[file_range.start : file_range.stop] for file_range in file_ranges]
    read_footers = functools.partial(_read_footers, split_type)
    return [footer for footers in executor.map("read-footers", read_footers, file_groups) for footer in footers]


def _read_footers(split_type: type[ParquetSplit], files: Sequence[InputFile]) -> list[Footer]:
    return list(map(split_type.read_footer, files))
