"""The interface that every kind of tabular input implements, and helpers for Arrow column types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from .input_record import InputRecord

TEXT_TYPE = "text"  # the type of a column that has not been parsed yet


class InputSplit(Protocol):
    """The rows of an input that one task reads."""

    @property
    def label(self) -> str:
        """The name of the file or DataFrame in error messages."""

    @property
    def row_count(self) -> int:
        """The number of rows, which may be an estimate."""

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns` in batches of bounded size. A text file parses `numeric_columns` as numbers."""

    def get_file_split(self) -> InputSplit:
        """Return the split that covers the entire file to which this split belongs."""


@dataclass(frozen=True)
class TableSource:
    """An opened table: its schema, and the splits from which tasks read its rows."""

    label: str  # the name of the input in messages
    types: dict[str, set[Any]]  # maps each column name to its types in all non-empty files
    splits: Sequence[InputSplit]
    has_column_names: bool = True  # if False, the columns are named 1, 2, 3, …
    numeric_columns: frozenset[str] = frozenset()  # the candidates for the weight column
    identity: Any = None  # a value that changes with the content, or None if changes cannot be detected
    in_memory: bool = False
    partitions: Sequence[Any] = ()  # the delayed partitions of a Dask DataFrame, which has no `splits`
    is_row_count_exact: bool = False  # if False, `row_count` is an estimate
    leading_comments: tuple[str, ...] = ()  # the lines above the first row of a text file
    float_formatted_columns: frozenset[str] = frozenset()  # text columns whose integers are formatted like 7.0
    other_readings: tuple[str, ...] = ()  # sentences that offer other formats, for a question about the columns
    declared_kind: str | None = None  # the kind of graph that the file's format or comments state
    implied_nodes: TableSource | None = None  # the nodes that the format lists, which may have no edges
    must_overlap_edges: bool = False  # whether a node list that shares no id with the edges is an error
    input_record: InputRecord | None = None  # the name and date of the files

    @property
    def row_count(self) -> int | None:
        """The total row count of `splits`, or None for a Dask DataFrame."""
        return None if self.partitions else sum(split.row_count for split in self.splits)


def get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the values of `data_type`, without any extension, dictionary or view encoding."""
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.storage_type
    if pa.types.is_dictionary(data_type):
        return get_decoded_type(data_type.value_type)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(data_type, data_type)


def get_column_type(data_type: pa.DataType) -> pa.DataType:
    """Return the entry of `TableSource.types` for `data_type`: its decoded type, unless it is the UUID type."""
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return value_type if value_type == pa.uuid() else get_decoded_type(data_type)


def decode_column(column: pa.Array) -> pa.Array:
    """Return `column` without extension, dictionary or view encoding, which some Arrow functions do not support."""
    if pa.types.is_dictionary(column.type):
        return decode_column(column.dictionary).take(column.indices)
    return column.cast(get_decoded_type(column.type))


def is_numeric_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an integer, floating-point, decimal or boolean type."""
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(predicate(data_type) for predicate in predicates)
