"""The lookup of ids and names in a result's node table."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..engine import TaskExecutor
from ..errors import InputError
from ..graph.lookup.id_index import IdIndex
from ..graph.lookup.id_values import build_id_array, coerce_id, to_id_list
from ..io.dataframes import is_dataframe
from ..options import check_integer
from ..runtime.config import get_local_thread_count
from ..storage.arrow import combine_chunks, to_arrow, to_numpy
from ..tables.id_hashing import hash_ids
from ..tables.partitioned_table import PartitionedTable, get_id_columns
from .indexes.store import IndexStore
from .indexes.text_search import TextIndex, contains_text, get_text_columns, normalize_query

_MAX_DEVIATION = 3  # the bound, in units of √(row count), on a key's distance from its expected row: 6σ or more


@dataclass(frozen=True, eq=False)
class RowFinder:
    """Finds rows of `table`, whose ids are distinct.

    Rows are in the order of their ids' keys, which are uniform, or else they are the rows of a matrix. An id therefore
    predicts its row group, and only that is read. Names, and ids in any other order, are passed to an `IdIndex`.
    If `indexes` are kept, that serves every lookup.
    """

    table: PartitionedTable
    noun: str = "node"  # what a row is called in error messages and in the names of its indexes
    indexes: IndexStore | None = None

    def find_rows(self, values: Sequence[Any]) -> Array:
        """Return the row of each of `values`, which are ids or names, or −1."""
        rows = self._probe_row_groups(values)
        if len(missing := np.flatnonzero(rows < 0)):
            rows[missing] = self._id_index.find_rows(
                [values[index] for index in missing.tolist()], should_scan=self._should_scan
            )
        return rows

    def resolve_rows(self, nodes: Any) -> Array:
        """Return the distinct rows of `nodes`, an input of `read_id_list`, in order. An unknown node is an error."""
        values = read_id_list(nodes)
        rows = self._probe_row_groups(values)
        if len(missing := np.flatnonzero(rows < 0)):
            missing_values = [values[index] for index in missing.tolist()]
            rows[missing] = self._id_index.resolve_rows(
                missing_values, "The result", self.noun, should_scan=self._should_scan
            )
        return rows[np.sort(np.unique(rows, return_index=True)[1])]

    def read_ids(self, rows: Array) -> pa.Table:
        """Read the id columns of `rows`."""
        if self._keeps_indexes:
            return self._id_index.read_ids(rows)
        return self.table.take_rows(rows, get_id_columns(self.table), get_local_thread_count())

    def search_ids(self, text: str, count: int) -> pa.Table:
        """Return the id columns of the first `count` distinct nodes that match `text`, as in `Result.search_nodes`."""
        check_integer("count", count)
        assert self.indexes
        matches = [self._find_exact_id(value) for value in dict.fromkeys([text, text.strip()])]
        node_ids = {node for ids in matches for node in ids["node"].to_pylist()}
        if (normalized_text := normalize_query(text)) and get_text_columns(self.table):
            for rows in TextIndex.open(self.indexes, f"{self.noun}-text", self.table).iter_candidates(normalized_text):
                ids = self.read_ids(rows)
                matches.append(ids.filter(to_arrow(contains_text(ids, normalized_text))))
                node_ids.update(matches[-1]["node"].to_pylist())
                if len(node_ids) >= count:
                    break
        ids = pa.concat_tables(matches)
        first_positions = np.unique(to_numpy(pc.index_in(ids["node"], combine_chunks(ids["node"]))))
        return ids.take(to_arrow(first_positions[:count]))

    def _find_exact_id(self, text: str) -> pa.Table:
        """Return the id columns of the rows whose id is `text`."""
        if "query" in self.table.schema.names:
            return _scan_for_values(self.table, [text], ["node"], get_id_columns(self.table)).slice(0, 1)
        rows = self._probe_row_groups([text])
        if rows[0] < 0:
            rows = self._id_index.find_rows([text], should_scan=not self._keeps_indexes, columns=["node"])
        return self.read_ids(rows[rows >= 0])

    @property
    def _keeps_indexes(self) -> bool:
        return bool(self.indexes and self.indexes.directory)

    @property
    def _should_scan(self) -> bool:
        """Whether a temporary index would have no names. The values that the probes miss then do not justify it."""
        return not self._keeps_indexes and "name" not in self.table.schema.names

    @functools.cached_property
    def _id_index(self) -> IdIndex:
        if self.indexes and self._keeps_indexes:
            marker_file = self.indexes.create_directory(f"{self.noun}-ids") / "ids"
            if not marker_file.exists():
                marker_file.write_bytes(b"")
            return IdIndex(self.table, marker_file)
        # A data file that does not exist makes the index temporary, so a query never writes to a saved result.
        directory = TaskExecutor(entry_count=len(self.table)).create_temporary_directory("index")
        return IdIndex(self.table, directory / "ids")

    def _probe_row_groups(self, values: Sequence[Any]) -> Array:
        """Return the row of each of `values` that is an id in the row group that it predicts, and otherwise −1."""
        id_type = self.table.schema.field("node").type
        coerced_ids = [coerce_id(value, id_type) for value in values]
        rows_by_id = dict.fromkeys({*coerced_ids} - {None}, -1)
        if rows_by_id and not self._keeps_indexes:
            ids = build_id_array(list(rows_by_id), id_type)
            row_count = len(self.table)
            expected_rows = hash_ids(ids, 0) * (row_count / 2**64)
            rows = self._search_near(ids, expected_rows, _MAX_DEVIATION * row_count**0.5)
            if pa.types.is_integer(id_type):
                is_row_index = (rows < 0) & (to_numpy(ids) >= 0) & (to_numpy(ids) < row_count)
                rows = np.maximum(rows, self._search_near(ids, to_numpy(ids)[is_row_index].astype(float), 0))
            rows_by_id = dict(zip(rows_by_id, rows.tolist(), strict=True))
        return np.array([rows_by_id.get(node_id, -1) for node_id in coerced_ids], np.int64)

    def _search_near(self, ids: pa.Array, expected_rows: Array, margin: float) -> Array:
        """Return the row of each of `ids`, or −1, from the row groups within `margin` of any of `expected_rows`."""
        rows = np.full(len(ids), -1)
        expected_rows = np.sort(expected_rows)
        for start, stop in self.table.row_group_ranges:
            if expected_rows.searchsorted(start - margin) < expected_rows.searchsorted(stop + margin):
                group_ids = combine_chunks(self.table.read_rows(start, stop, ["node"])["node"]).cast(ids.type)
                positions = pc.index_in(group_ids, ids)
                matches = np.flatnonzero(to_numpy(positions.is_valid()))
                rows[to_numpy(positions)[matches]] = start + matches
        return rows


def read_id_list(nodes: Any) -> list[Any]:
    """Convert `nodes` to a list. It is an id or a name, a collection of them, or a table with a column `node`."""
    if is_dataframe(nodes):
        column_names = nodes.column_names if isinstance(nodes, pa.Table) else list(nodes.columns)
        if not (id_columns := [name for name in ("node", "name") if name in column_names]):
            raise InputError("A table of nodes requires a column node. Rename its column of ids, or pass that column.")
        nodes = nodes[id_columns[0]]
    return to_id_list(nodes.compute() if hasattr(nodes, "compute") else nodes)


def read_repeated_rows(table: PartitionedTable, nodes: Any, noun: str) -> pa.Table:
    """Read all rows of `nodes` from `table`, which has a row for each query and node, in one scan."""
    values = read_id_list(nodes)
    id_columns = get_id_columns(table)
    rows = _scan_for_values(table, values, id_columns, table.schema.names)
    # The first rows supply the example ids of an error message.
    ids = pa.concat_tables([rows.select(id_columns), table.read_rows(0, min(3, len(table)), id_columns)])
    ids = ids.group_by(id_columns, use_threads=False).aggregate([])
    node_rows = RowFinder(PartitionedTable.from_arrow(ids), noun).resolve_rows(values)
    positions = pc.index_in(rows["node"], combine_chunks(ids["node"].take(to_arrow(node_rows))))
    return rows.take(pc.sort_indices(positions)[: len(rows) - positions.null_count])


def _scan_for_values(
    table: PartitionedTable, values: Sequence[Any], key_columns: list[str], columns: list[str]
) -> pa.Table:
    """Read `columns` of the rows of `table` that have one of `values` in one of `key_columns`."""
    filter_rows = functools.partial(_filter_rows, values, key_columns)
    return pa.concat_tables(table.map_partitions("find-nodes", filter_rows, columns))


def _filter_rows(values: Sequence[Any], key_columns: list[str], rows: pa.Table) -> pa.Table:
    """Return the `rows` that have one of `values` in one of `key_columns`."""
    is_match = np.zeros(len(rows), bool)
    for column in rows.select(key_columns).columns:
        if keys := [*{coerce_id(value, column.type) for value in values} - {None}]:
            key_array = build_id_array(keys, column.type)
            is_match |= to_numpy(pc.is_in(column.cast(key_array.type), key_array))
    return rows.filter(to_arrow(is_match))
