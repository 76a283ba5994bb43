"""Users' tables of nodes: files, DataFrames, collections of ids, and the node tables of results."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ... import hooks
from ...errors import InputError
from ...io.column_inference import infer_node_columns
from ...io.dataframes import is_dataframe
from ...io.node_lists import open_node_list
from ...io.source import TableSource
from ...io.text.dialect import TextOptions
from ...storage.arrow import combine_chunks
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable

SIDE_NAMES = ("nodes", "targets")  # for each side, its name as an argument and as a table of a result
_RESULT_MANIFEST_NAMES = ("summary.json", "latest.json", "manifest.json")


@dataclass(frozen=True)
class NodeTable:
    """A table whose `id_column` has ids or names of nodes, in any order."""

    source: TableSource
    id_column: str
    partitioned_table: PartitionedTable | None = None  # the same rows, if they come from a result

    @classmethod
    def open(cls, data: Any) -> NodeTable:
        """Open `data`: a `PartitionedTable`, or any input of `open_node_list`."""
        if not isinstance(data, PartitionedTable):
            if not (isinstance(data, Iterable | os.PathLike | Location) or is_dataframe(data)):
                raise InputError(
                    f"Cannot read {type(data).__name__} as a table of nodes. Pass a result, a path or a table."
                )
            source = open_node_list(data, TextOptions(), None)
            return cls(source, infer_node_columns(source)[0])
        splits = [_PartitionSplit(data, range(*bounds)) for bounds in data.partition_ranges]
        return cls(TableSource("the result", {field.name: {field.type} for field in data.schema}, splits), "node", data)

    @property
    def value_columns(self) -> list[str]:
        """The names of the columns other than `id_column`, without unnamed ones such as a saved pandas index."""
        excluded_names = ("__index_level_0__", self.id_column)
        return [name for name in self.source.types if name.strip() and name not in excluded_names]


def get_side_index(side: str) -> int:
    """Return 0 if `side` is "nodes" and 1 if it is "targets". Raises `InputError` for any other value."""
    if side not in SIDE_NAMES:
        raise InputError(f"side must be 'nodes' or 'targets', not {side!r}.")
    return SIDE_NAMES.index(side)


def is_result(data: Any) -> bool:
    """Return whether `data` is a result or a job's run. Those classes are in a higher layer."""
    return hasattr(type(data), "write_files") or hasattr(type(data), "steps")


def open_side_tables(data: Any) -> list[NodeTable]:
    """Open the tables of the nodes and, if there is one, of the targets.

    `data` is a result or its directory, a graph with attributes, a table, or a tuple with a table for each side.
    """
    if isinstance(data, str | os.PathLike | Location):
        location = Location.from_url(data)
        if any((location / name).exists() for name in _RESULT_MANIFEST_NAMES):
            data = hooks.load_result(location)
    if hasattr(type(data), "node_sets"):
        return [NodeTable.open(side.attribute_table) for side in data.node_sets]
    if is_result(data):
        return [NodeTable.open(table) for table in _get_result_tables(data)]
    return [NodeTable.open(table) for table in (data if isinstance(data, tuple) else [data])]


def _get_result_tables(result: Any) -> list[PartitionedTable]:
    """Return the tables `nodes` and `targets` of `result`, which may be a run of one step, if it has them."""
    if len(steps := getattr(result, "steps", [])) > 1:
        raise InputError(f"The run has the steps {', '.join(steps)}. Pass one, as run[{steps[0]!r}] or its directory.")
    tables = result.tables
    if "nodes" not in tables:
        raise InputError(f"A result of {result.method} has no nodes. Pass the result of a method for graphs.")
    return [tables[name] for name in SIDE_NAMES if name in tables]


@dataclass(frozen=True)
class _PartitionSplit:
    """An `InputSplit` over `rows` of `table`."""

    table: PartitionedTable
    rows: range
    label: str = "the result"

    @property
    def row_count(self) -> int:
        return len(self.rows)

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns` as one batch. `numeric_columns` is ignored."""
        rows = self.table.read_rows(self.rows.start, self.rows.stop, columns)
        yield [combine_chunks(column) for column in rows.columns]

    def get_file_split(self) -> _PartitionSplit:
        """Return the split that covers the entire table."""
        return replace(self, rows=range(len(self.table)))
