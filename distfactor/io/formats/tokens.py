"""Vectorised splitting of lines of varying length, for the formats that are not tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...storage.arrow import to_arrow, to_numpy
from ..source import InputSplit, TableSource
from .registry import build_format_error

_SPLIT_IDS = 1 << 20  # the number of ids in one split of a range


class Tokens(NamedTuple):
    """The non-empty tokens of consecutive lines."""

    text: pa.Array
    line_indices: Array  # the line of each token
    positions: Array  # the index of each token within its line
    line_lengths: Array  # the number of tokens on each line

    def select(self, mask: Array) -> pa.Array:
        """Return the tokens at which `mask` is true."""
        return self.text.filter(to_arrow(mask))


@dataclass(frozen=True)
class IdRangeSplit:
    """An `InputSplit` of a node list, over the consecutive integers `ids`."""

    label: str
    ids: range

    @property
    def row_count(self) -> int:
        return len(self.ids)

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield the ids as the first of `columns`."""
        yield pad_with_nulls(to_arrow(np.arange(self.ids.start, self.ids.stop)), len(columns))

    def get_file_split(self) -> IdRangeSplit:
        return self


def tokenize(lines: pa.Array, separator: str = " ", padding: str = " ") -> Tokens:
    """Split `lines` at `separator`, and trim the characters `padding`. A space stands for any whitespace."""
    lists = pc.ascii_split_whitespace(lines) if separator == " " else pc.split_pattern(lines, separator)
    text = lists.flatten() if separator == padding else pc.utf8_trim(lists.flatten(), padding)
    is_token = to_numpy(pc.binary_length(text)) > 0
    line_indices = to_numpy(pc.list_parent_indices(lists))[is_token]
    line_lengths = np.bincount(line_indices, minlength=len(lines))
    positions = np.arange(len(line_indices)) - (np.cumsum(line_lengths) - line_lengths)[line_indices]
    return Tokens(text.filter(to_arrow(is_token)), line_indices, positions, line_lengths)


def parse_node_numbers(text: pa.Array, node_count: int, label: str, format_name: str) -> pa.Array:
    """Parse the tokens `text` of the file `label` as node numbers from 1 to `node_count`."""
    numbers = parse_numbers(text, pa.int64(), label, format_name)
    values = to_numpy(numbers)
    if len(invalid_numbers := values[(values < 1) | (values > node_count)]):
        raise build_format_error(label, format_name, f"node {invalid_numbers[0]} is not in 1 to {node_count:,}")
    return numbers


def parse_numbers(text: pa.Array, data_type: pa.DataType, label: str, format_name: str) -> pa.Array:
    """Parse the tokens `text` of the file `label` as `data_type`."""
    try:
        return text.cast(data_type)
    except pa.ArrowInvalid as error:
        raise build_format_error(label, format_name, str(error)[:200]) from None


def pad_with_nulls(ids: pa.Array, column_count: int) -> list[pa.Array]:
    """Return `ids` and null names, as a batch of a node list with `column_count` columns."""
    return [ids, *[pa.nulls(len(ids), pa.large_string())] * (column_count - 1)]


def build_numbered_graph(
    label: str, splits: Sequence[InputSplit], node_count: int, is_weighted: bool, kind: str
) -> TableSource:
    """Return the table of the edges in `splits`, which belong to a `kind` graph on the nodes 1 to `node_count`."""
    ids = range(1, node_count + 1)
    id_splits = [IdRangeSplit(label, ids[start : start + _SPLIT_IDS]) for start in range(0, node_count, _SPLIT_IDS)]
    types = {"source": {pa.int64()}, "target": {pa.int64()}} | ({"weight": {pa.float64()}} if is_weighted else {})
    nodes = TableSource(label, {"node": {pa.int64()}}, id_splits)
    return TableSource(label, types, splits, numeric_columns=frozenset(types), declared_kind=kind, implied_nodes=nodes)
