"""Plain or compressed text input. Ids stay strings, unless they are integers in canonical form."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from ...errors import InputError
from ...runtime.threads import read_ahead
from ...storage.arrow import combine_chunks
from ...storage.location import Location
from ..files.file_listing import InputFile
from ..source import TEXT_TYPE, TableSource
from .block_parser import normalize_lines, parse_block, parse_floats
from .dialect import Dialect, TextOptions
from .dialect_detection import detect_dialect
from .integer_parser import parse_integer_rows
from .numeric_ids import canonicalize_numbers, check_integer_notation
from .quoted_newlines import iter_masked_blocks
from .streams import BLOCK_BYTES, SPLIT_BYTES, LineSplit, TextSample, read_sample

_BLOCK_BYTES = BLOCK_BYTES
_SPLIT_BYTES = SPLIT_BYTES


@dataclass(frozen=True)
class TextSplit(LineSplit):
    """An `InputSplit` over lines of a delimited text file."""

    first_dialect: Dialect  # the dialect of the first file; other files may reorder the columns or omit the header
    min_field_count: int
    file_dialect: Dialect | None  # the dialect of `file`, or None if it has not been detected yet
    allows_integer_columns: bool = False  # whether a block of only canonical integers is yielded as int64 columns
    prefetch: bool = False  # whether a second thread decompresses the next block while the current one is parsed

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns` for each block of lines: `numeric_columns` as float64, and the others as strings."""
        if (dialect := self.file_dialect or self._detect_file_dialect()) is None:
            return
        file_columns = self._resolve_columns(columns, dialect)
        # Each block has a fixed cost per column, so the block size is at least 2,048 bytes per column.
        block_bytes = min(max(_BLOCK_BYTES, 2048 * len(file_columns)), 2 * _SPLIT_BYTES)
        blocks = self._iter_normalized_blocks(dialect, block_bytes)
        for block, is_checked in read_ahead(blocks) if self.prefetch else blocks:
            # Most edge lists contain only integers, which parse three times as fast without intermediate strings.
            if self.allows_integer_columns:
                arrays = parse_integer_rows(block.encode(), ord(dialect.delimiter), len(dialect.column_names))
                if arrays:
                    yield [arrays[dialect.column_names.index(name)] for name in file_columns]
                    continue
            table = parse_block(block, dialect, file_columns, self.label, is_checked)
            yield [
                parse_floats(combine_chunks(table[name]), dialect, name, self.label)
                if requested_name in numeric_columns
                else combine_chunks(table[name])
                for name, requested_name in zip(file_columns, columns, strict=True)
            ]

    def normalize_ids(self, ids: pa.Array, column: str, id_type: pa.DataType) -> pa.Array:
        """Apply the option `numeric_ids` to `ids`, a batch of `column` that will be cast to `id_type`."""
        dialect = self.first_dialect
        label = f"column {column!r} of {self.label}"
        if self.options.numeric_ids and not pa.types.is_integer(ids.type):
            return canonicalize_numbers(ids, label)
        is_integer_column = column in dialect.numeric_columns - dialect.float_formatted_columns
        if self.options.numeric_ids is None and is_integer_column and not pa.types.is_integer(id_type):
            check_integer_notation(ids, label)
        return ids

    def _resolve_columns(self, columns: Sequence[str], dialect: Dialect) -> list[str]:
        """Return the name in `dialect` of each of `columns`, ignoring case if there is no exact match."""
        names = {name.lower(): name for name in dialect.column_names} | {name: name for name in dialect.column_names}
        file_columns = [names.get(name, names.get(name.lower(), "")) for name in columns]
        if not all(file_columns):
            raise InputError(
                f"{self.label} has the columns {', '.join(dialect.column_names)}, and the first file has "
                f"{', '.join(self.first_dialect.column_names)}. Use the same header in all files."
            )
        return file_columns

    def _iter_normalized_blocks(self, dialect: Dialect, block_bytes: int) -> Iterator[tuple[str, bool]]:
        """Yield the data rows in normalised, non-empty blocks, and whether each block's quotes have been checked."""
        blocks = map(self.options.shorten_delimiters, self.iter_blocks(dialect.skipped_line_count, block_bytes))
        for block, is_checked in iter_masked_blocks(blocks, dialect, self.label):
            block = normalize_lines(block, dialect, self.label)
            if re.search(r"[^\n]", block):
                yield block, is_checked

    def _detect_file_dialect(self) -> Dialect | None:
        """Detect the dialect of `file`, using the delimiter, and any missing names, of `first_dialect`."""
        first_dialect = self.first_dialect
        delimiter = first_dialect.delimiter
        options = replace(self.options, delimiter=self.options.delimiter or delimiter)
        sample = read_sample(self.file, options).text
        header_names = {name.lower() for name in first_dialect.header or ()}
        nonblank_lines = [options.shorten_delimiters(line) for line in sample.split("\n", 100)[:100] if line.strip()]
        initial_lines = nonblank_lines[: max(1, first_dialect.skipped_line_count)]
        if any(
            {name.lower() for name in options.split_line(line, delimiter)} == header_names for line in initial_lines
        ):
            options = replace(options, header=True)
        if (dialect := detect_dialect(sample, self.label, options, self.min_field_count, is_strict=False)) is None:
            return None
        if dialect.header is None or (dialect.is_header_commented and first_dialect.header is None):
            dialect = replace(dialect, column_names=first_dialect.column_names)
        return replace(dialect, decimal_separator=dialect.decimal_separator or first_dialect.decimal_separator)


def open_text(
    label: str,
    files: Sequence[InputFile],
    options: TextOptions,
    min_field_count: int,
    samples: dict[Location, TextSample] | None = None,
) -> TableSource:
    """Detect the dialect of `files` and return a `TableSource`. `samples` has any samples that were already read."""
    first_dialect, file_dialects = _detect_first_dialect(files, options, min_field_count, samples or {})
    if first_dialect is None:
        return TableSource(label, {}, [])
    is_splittable = not (first_dialect.has_multiline_rows or options.quotes)  # a range could start inside quotes
    splits = []
    for file in files:
        split = TextSplit(file, options, first_dialect, min_field_count, file_dialects.get(file.location))
        splits += split.divide(_SPLIT_BYTES) if is_splittable else [split]
    return TableSource(
        label,
        {name: {TEXT_TYPE} for name in first_dialect.column_names},
        splits,
        has_column_names=first_dialect.header is not None,
        numeric_columns=first_dialect.numeric_columns,
        leading_comments=first_dialect.leading_comments,
        float_formatted_columns=first_dialect.float_formatted_columns,
    )


def _detect_first_dialect(
    files: Sequence[InputFile], options: TextOptions, min_field_count: int, samples: dict[Location, TextSample]
) -> tuple[Dialect | None, dict[Location, Dialect]]:
    """Return the dialect of the first of `files` that has data rows, or None, and the reusable dialects by location.

    A preceding file without data rows may contain the only header, and then provides the column names.
    """
    header_dialect = None
    for file in files:
        sample = samples.get(file.location) or read_sample(file, options)
        label = repr(file.location)
        dialect = detect_dialect(sample.text, label, options, min_field_count, is_strict=not header_dialect)
        if dialect and dialect.has_rows:
            skipped_comments = (line.strip("#% \t\n") for line in sample.skipped_lines)
            dialect = replace(dialect, leading_comments=(*skipped_comments, *dialect.leading_comments))
            if dialect.header or not header_dialect:
                return dialect, {file.location: dialect}
            return _merge_dialects(header_dialect, dialect), {}
        header_dialect = header_dialect or dialect
    return None, {}


def _merge_dialects(header_dialect: Dialect, data_dialect: Dialect) -> Dialect:
    """Return `header_dialect` with the column types and decimal separator of the headerless `data_dialect`."""
    numeric_columns = frozenset(
        name for index, name in enumerate(header_dialect.column_names) if str(index + 1) in data_dialect.numeric_columns
    )
    return replace(
        header_dialect, has_rows=True, numeric_columns=numeric_columns, decimal_separator=data_dialect.decimal_separator
    )
