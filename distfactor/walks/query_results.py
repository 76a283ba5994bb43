"""Result tables of walks, with one row for each query and node, or only for each query's top nodes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import BlockRows, StoredMatrix, Tall, save
from ..errors import InputError
from ..results.result import Result
from ..runtime.partitioning import RowRange
from ..storage.arrow import from_string_buffers, to_arrow
from ..storage.location import Location
from ..tables.partitioned_table import PartitionedTable
from ..tables.sample_sort import round_for_ties
from ..tables.top_k import find_top_candidates, take_first_rows
from .node_lookup import TABLE_NAMES, NodeLookup

# Called with a query's computed columns and its context. Returns the columns of its result table.
DeriveColumns = Callable[[dict[str, Array], Any], dict[str, Array]]
_TopTables = list[list[pa.Table]]  # indexed by query, then by side

_TOP_ORDER = [("sort_key", "ascending"), ("node", "ascending")]
_TARGET_PARTITION_ROWS = 1_000_000
_TRANSPOSE_STRIP_ROWS = 2048  # the number of rows transposed at a time, chosen to fit the CPU cache


class WalkResult(Result):
    """The base class of the results of `hitting_times` and `local_community`."""

    @property
    def targets(self) -> Any:
        """A Dask DataFrame like `nodes`, for the targets of a bipartite graph."""
        self._check_has_targets()
        return self.tables["targets"].to_dask()

    @property
    def error_bound(self) -> float:
        """An upper bound on the absolute error of every value. It is infinite if none is known."""
        error_bound = self.summary["error_bound"]
        return np.inf if error_bound is None else float(error_bound)

    @property
    def passes(self) -> int:
        """The number of passes that the run made over the edges."""
        return int(self.summary["passes"])

    @property
    def queries(self) -> Any:
        """A pandas DataFrame with the summary of each query."""
        import pandas as pd

        return pd.DataFrame(self.summary["queries"])

    def _check_has_targets(self) -> None:
        if "targets" not in self.tables:
            raise InputError("Only the result for a bipartite graph has a targets table. Use nodes.")


class QueryValues(Protocol):
    """The values of one query at all rows of the walk."""

    @property
    def name(self) -> Any: ...

    @property
    def context(self) -> Any:
        """The second argument of `DeriveColumns`."""

    @property
    def directories(self) -> Iterable[Location]:
        """The directories that `read_columns` depends on."""

    def read_columns(self, start: int, stop: int) -> dict[str, Array]:
        """Read the values of rows `start` to `stop`, by result column name."""


@dataclass(frozen=True)
class _StoredQuery:
    """The `QueryValues` in column `column_index` of each of `matrices`."""

    name: Any
    matrices: dict[str, StoredMatrix]
    column_index: int
    context: Any

    @property
    def directories(self) -> Iterable[Location]:
        return (matrix.path_prefix for matrix in self.matrices.values())

    def read_columns(self, start: int, stop: int) -> dict[str, Array]:
        columns = [self.column_index]
        return {name: matrix.read_range(start, stop, columns)[:, 0] for name, matrix in self.matrices.items()}


def _return_columns_unchanged(columns: dict[str, Array], _: Any) -> dict[str, Array]:
    """Return `columns` unchanged. This is the default `derive_columns`."""
    return columns


@dataclass
class QueryResultBuilder:
    """Accumulates the values of batches of queries: for all nodes or, if `top` is set, for `top` nodes per side."""

    nodes: NodeLookup
    top: int | None
    derive_columns: DeriveColumns = _return_columns_unchanged
    stored_queries: list[QueryValues] = field(default_factory=list)
    _top_tables: _TopTables = field(default_factory=list)

    def add_queries(
        self, names: Sequence[Any], columns: Mapping[str, Tall], sort_keys: Tall, contexts: Sequence[Any]
    ) -> None:
        """Add query `names[j]` from column j of each matrix in `columns`. Its top nodes have the lowest `sort_keys`."""
        if self.top is None:
            matrices = dict(zip(columns, save_columns(columns.values(), len(names)), strict=True))
            self.stored_queries += [
                _StoredQuery(name, matrices, index, contexts[index]) for index, name in enumerate(names)
            ]
            return
        select_top_nodes = functools.partial(
            _select_top_nodes_in_block, self.nodes, self.top, self.derive_columns, list(columns), contexts
        )
        merge_top_tables = functools.partial(_merge_top_tables, self.top)
        top_tables = sort_keys.reduce(select_top_nodes, BlockRows, *columns.values(), merge=merge_top_tables)
        for name, side_tables in zip(names, top_tables, strict=True):
            self._top_tables.append([add_query_column(table.drop_columns("sort_key"), name) for table in side_tables])

    def build_tables(self) -> dict[str, PartitionedTable]:
        """Return the result table of each side, by table name."""
        return {TABLE_NAMES[side]: self._build_table(side) for side in range(len(self.nodes.sides))}

    def _build_table(self, side: int) -> PartitionedTable:
        """Return the result table of `side`: the top nodes in memory, or all nodes read lazily from files."""
        if self.top is not None:
            table = pa.concat_tables(side_tables[side] for side_tables in self._top_tables)
            return PartitionedTable.from_arrow(table.combine_chunks())
        queries = self.stored_queries
        ids = self.nodes.sides[side].table()
        path_prefixes = {directory for query in queries for directory in query.directories}
        read_rows = functools.partial(
            _read_query_rows, ids, self.nodes.get_row_offset(side), queries, self.derive_columns
        )
        # Queries share a partition if their combined rows fit `_TARGET_PARTITION_ROWS`.
        queries_per_partition = max(1, _TARGET_PARTITION_ROWS // (len(ids) * (1 + self.nodes.id_bytes // 16)))
        if queries_per_partition == 1:
            partition_lengths = ids.lengths * len(queries)
        else:
            query_counts = np.diff([*range(0, len(queries), queries_per_partition), len(queries)]).tolist()
            partition_lengths = tuple(len(ids) * query_count for query_count in query_counts)
        return PartitionedTable(read_rows, partition_lengths, (*ids.directories, *path_prefixes))


def save_columns(matrices: Iterable[Tall], column_count: int, directory: Location | None = None) -> list[StoredMatrix]:
    """Save the first `column_count` columns of each of the row-major `matrices`."""
    return save(
        [matrix.map(_to_column_major, column_count, width=column_count) for matrix in matrices],
        directory and directory.make_directory(),
    )


def add_query_column(table: pa.Table, name: Any) -> pa.Table:
    """Prepend a constant column `query` with the value `name`, unless `name` is None (a single, unnamed query)."""
    if name is None:
        return table
    if isinstance(name, int):
        return table.add_column(0, "query", to_arrow(np.full(len(table), name)))
    name_bytes = np.frombuffer(name.encode(errors="replace"), np.uint8)
    column = from_string_buffers(np.arange(len(table) + 1) * len(name_bytes), np.tile(name_bytes, len(table)))
    return table.add_column(0, "query", column.cast(pa.large_string()))


def _to_column_major(block: Array, column_count: int) -> Array:
    """Return the first `column_count` columns of `block` in column-major order."""
    if block.shape[1] == 1:
        return block
    columns = np.empty((len(block), column_count), block.dtype, order="F")
    for start in range(0, len(block), _TRANSPOSE_STRIP_ROWS):
        strip = slice(start, start + _TRANSPOSE_STRIP_ROWS)
        columns[strip] = block[strip, :column_count]
    return columns


def append_columns(ids: pa.Table, columns: dict[str, Array]) -> pa.Table:
    return pa.Table.from_arrays([*ids.columns, *map(to_arrow, columns.values())], [*ids.column_names, *columns])


def _read_query_rows(
    ids: PartitionedTable,
    row_offset: int,
    queries: list[QueryValues],
    derive_columns: DeriveColumns,
    start: int,
    stop: int,
    _: Any,
) -> pa.Table:
    """Read rows `start` to `stop` of the table that lists all nodes in `ids` for each of `queries` in sequence."""
    node_count = len(ids)
    first_query = min(start // node_count, len(queries) - 1)
    end_query = max(first_query + 1, -(-stop // node_count))
    tables = []
    for index in range(first_query, end_query):
        query = queries[index]
        node_start = max(start - index * node_count, 0)
        node_stop = min(stop - index * node_count, node_count)
        columns = query.read_columns(row_offset + node_start, row_offset + node_stop)
        table = append_columns(ids.read_rows(node_start, node_stop), derive_columns(columns, query.context))
        tables.append(add_query_column(table, query.name))
    return pa.concat_tables(tables)


def _select_top_nodes_in_block(
    nodes: NodeLookup,
    top: int,
    derive_columns: DeriveColumns,
    column_names: list[str],
    contexts: Sequence[Any],
    sort_keys: Array,
    rows: RowRange,
    *blocks: Array,
) -> _TopTables:
    """Return the `top` nodes with the lowest `sort_keys` in one block, for each query and side. Ids break ties."""
    top_tables: _TopTables = [[] for _ in contexts]
    for side in range(len(nodes.sides)):
        ids = nodes.sides[side].ids.read_rows(*nodes.clip_rows_to_side(side, rows.start, rows.stop))
        offset = max(nodes.get_row_offset(side) - rows.start, 0)
        side_keys = _to_column_major(sort_keys[offset : offset + len(ids)], len(contexts))
        for query_index, context in enumerate(contexts):
            scores = round_for_ties(side_keys[:, query_index])
            candidates = find_top_candidates(np.negative(scores, out=scores), top)
            values = {
                name: block[offset + candidates, query_index] for name, block in zip(column_names, blocks, strict=True)
            }
            columns = {**derive_columns(values, context), "sort_key": -scores[candidates]}
            table = append_columns(ids.take(to_arrow(candidates)), columns)
            top_tables[query_index].append(take_first_rows(table, _TOP_ORDER, top))
    return top_tables


def _merge_top_tables(top: int, left: _TopTables, right: _TopTables) -> _TopTables:
    """Merge the top-node tables `left` and `right`, keeping the first `top` rows for each query and side."""
    return [
        [take_first_rows(pa.concat_tables(pair), _TOP_ORDER, top) for pair in zip(left_sides, right_sides, strict=True)]
        for left_sides, right_sides in zip(left, right, strict=True)
    ]
