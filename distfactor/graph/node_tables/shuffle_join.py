"""A distributed hash join that puts a user's table in the row order of a table of ids.

1. Tasks send the ids and names, with their row indices, and the user's rows to join partitions, by hash.
2. Each join partition matches its rows, and sends them to the partitions of the ids.
3. Each of those writes its part of the output, with nulls for the ids that the user's table does not list.
"""

import bisect
import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import ShuffleInput, TaskExecutor, receive_table, route_tables, send_rows
from ...errors import InputError
from ...io.dataframes import DataFrameSplit
from ...io.source import TEXT_TYPE, InputSplit, decode_column, is_numeric_type
from ...io.text.integer_parser import parse_integers
from ...storage.arrow import UUID_STORAGE_TYPE, combine_chunks, format_uuids, to_arrow, to_numpy, write_parquet
from ...storage.location import Location
from ...tables.id_hashing import hash_ids
from ...tables.partitioned_table import PartitionedTable, format_part_name, get_id_columns
from .sources import NodeTable

LISTED_COLUMN = "is_listed"  # the output column if no columns are requested: true or null

_KEY_COLUMN = "__key__"
_JOIN_PARTITION_ROWS = 1 << 20
_SEND_BYTES = 1 << 26  # the size in bytes above which a task sends the batches that it has read
_TEXT_COLUMN_TYPES = (pa.int64(), pa.float64(), pa.large_string())  # each accepts the text of those before it
# Postal codes with leading zeros, and integers too long for a float, stay text.
_FLOAT_PATTERN = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,3})?$"


class AlignedTable(NamedTuple):
    """The columns of a user's table in the row order of the ids, and the rows that could not be aligned."""

    table: PartitionedTable
    matched_count: int = 0
    unmatched_count: int = 0
    unmatched_example: Any = None  # one of the user's values that is neither an id nor a name
    conflict_example: Any = None  # the id of a node that is listed with different values; the first was kept


def align_table(
    ids: PartitionedTable,
    table: NodeTable,
    columns: Sequence[str],
    directory: Location | None = None,
    *,
    parses_floats: bool = True,
) -> AlignedTable:
    """Return `columns` of `table` with a row for each of `ids`, which are matched by id, or else by name.

    The output is stored in `directory`, which is temporary by default. Columns of a text file become integers or, if
    `parses_floats`, floats, if all their values allow it. A name that several nodes have raises `InputError`.
    """
    if columns and directory is None and table.partitioned_table and _has_same_ids(ids, table.partitioned_table):
        return AlignedTable(table.partitioned_table.select_columns(columns), len(ids))
    source = table.source
    executor = TaskExecutor(entry_count=None if source.row_count is None else len(ids) + source.row_count)
    directory = (directory or executor.create_temporary_directory("table")).make_directory()
    with executor.open_scratch_directory("join") as scratch:
        join = _ShuffleJoin(
            ids,
            table.id_column,
            tuple(columns),
            tuple(name for name in columns if TEXT_TYPE in source.types[name]),
            _has_integer_keys(ids.schema.field("node").type, source.types[table.id_column]),
            max(len(ids.lengths), len(source.partitions), -(-(source.row_count or 0) // _JOIN_PARTITION_ROWS)),
            scratch,
        )
        if source.partitions:
            outputs = executor.map_partitions("read-nodes", join.scatter_frame, source.partitions)
        else:
            read_executor = executor.to_in_process() if source.in_memory else executor
            outputs = read_executor.map("read-nodes", join.scatter_split, list(enumerate(source.splits)))
        row_files = [file for files, _ in outputs for file in files]
        if not row_files:
            raise InputError(f"There are no nodes in {source.label}. Pass at least one.")
        type_indices = np.max([indices for _, indices in outputs], axis=0).tolist()
        text_types = [_TEXT_COLUMN_TYPES[-1 if index and not parses_floats else index] for index in type_indices]
        id_files = executor.map("hash-ids", join.scatter_ids, range(len(ids.lengths)))
        side_inputs = [route_tables(executor, scratch, files, join.partition_count) for files in (id_files, row_files)]
        match_rows = functools.partial(join.match_rows, text_types)
        files, matched_counts, unmatched_counts, examples = zip(
            *executor.map("join-nodes", match_rows, list(zip(*side_inputs, strict=True))), strict=True
        )
        token = uuid.uuid4().hex[:12]
        write_part = functools.partial(join.write_part, directory, token)
        conflicts = executor.map("write-nodes", write_part, route_tables(executor, scratch, files, len(ids.lengths)))
    return AlignedTable(
        PartitionedTable.open(directory, {"token": token, "lengths": ids.lengths}),
        sum(matched_counts),
        sum(unmatched_counts),
        next((example for example in examples if example is not None), None),
        next((example for example in conflicts if example is not None), None),
    )


def check_unique_match(aligned: AlignedTable, table: NodeTable) -> None:
    """Raise `InputError` if `table`, as `aligned`, has none of the nodes, or different values for one node."""
    label = table.source.label
    if not aligned.matched_count:
        raise InputError(
            f"No value of column {table.id_column!r} of {label}, such as {aligned.unmatched_example!r}, is the id or "
            "name of a node. Put the ids in a column called node."
        )
    if aligned.conflict_example is not None:
        raise InputError(
            f"Node {aligned.conflict_example!r} has several rows with different values in {label}. Keep one row for "
            "each node."
        )


@dataclass(frozen=True)
class _ShuffleJoin:
    """The tasks of `align_table`, and the arguments that they share."""

    ids: PartitionedTable
    id_column: str
    columns: tuple[str, ...]
    text_columns: tuple[str, ...]  # those of `columns` whose types are inferred
    has_integer_keys: bool  # if False, ids are compared as text, and names are matched too
    partition_count: int
    scratch: Location

    def scatter_frame(self, index: int, frame: Any) -> tuple[list[Location], Array]:
        """Call `scatter_split` on `frame`, which is partition `index` of a Dask DataFrame."""
        return self.scatter_split((index, DataFrameSplit(frame)))

    def scatter_split(self, task: tuple[int, InputSplit]) -> tuple[list[Location], Array]:
        """Send the rows of one split. Returns its files, and the index in `_TEXT_COLUMN_TYPES` of each text column."""
        index, split = task
        files: list[Location] = []
        type_indices = np.zeros(len(self.text_columns), np.int64)
        batches: list[pa.Table] = []

        def send_batches() -> None:
            if batches:
                rows = pa.concat_tables(batches, promote_options="permissive")
                files.append(self._send_by_key(f"rows-{index}-{len(files)}", rows))
                batches.clear()

        for ids, *values in split.iter_batches([self.id_column, *self.columns]):
            if not len(ids):
                continue
            arrays = [self._convert_keys(decode_column(ids), split.label), *map(decode_column, values)]
            rows = pa.Table.from_arrays(arrays, [_KEY_COLUMN, *self.columns])
            if not self.columns:
                rows = rows.append_column(LISTED_COLUMN, to_arrow(np.ones(len(rows), bool)))
            for position, name in enumerate(self.text_columns):
                type_indices[position] = _find_text_type(combine_chunks(rows[name]), type_indices[position])
            batches.append(rows)
            if sum(batch.nbytes for batch in batches) > _SEND_BYTES:
                send_batches()
        send_batches()
        return files, type_indices

    def scatter_ids(self, partition: int) -> Location:
        """Send the ids of one `partition` with their row indices, and its names with the complements of those."""
        start, stop = self.ids.partition_ranges[partition]
        ids = self.ids.read_rows(start, stop, ["node"] if self.has_integer_keys else get_id_columns(self.ids))
        tables = []
        for column, row_indices in zip(ids.columns, [np.arange(start, stop), ~np.arange(start, stop)], strict=False):
            is_valid = column.is_valid()
            keys = self._convert_keys(combine_chunks(column.filter(is_valid)), "the graph")
            tables.append(pa.Table.from_arrays([keys, to_arrow(row_indices[to_numpy(is_valid)])], [_KEY_COLUMN, "row"]))
        return self._send_by_key(f"ids-{partition}", pa.concat_tables(tables))

    def match_rows(
        self, text_types: list[pa.DataType], task: tuple[ShuffleInput, ShuffleInput]
    ) -> tuple[Location, int, int, Any]:
        """Join one partition. Returns its file, the matched and unmatched row counts, and an unmatched key."""
        id_input, row_input = task
        try:
            rows = receive_table(row_input)
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InputError(f"The parts of the table have incompatible types ({error}). Convert them.") from None
        row_indices = _find_row_indices(rows[_KEY_COLUMN], receive_table(id_input))
        is_matched = row_indices >= 0
        unmatched_keys = rows[_KEY_COLUMN].filter(to_arrow(~is_matched))
        rows = rows.set_column(0, _KEY_COLUMN, to_arrow(row_indices)).filter(to_arrow(is_matched))
        for name, data_type in zip(self.text_columns, text_types, strict=True):
            rows = rows.set_column(rows.column_names.index(name), name, rows[name].cast(data_type))
        receivers = np.cumsum(self.ids.lengths).searchsorted(row_indices[is_matched], "right")
        file = self.scratch.get_sharded_child(f"matches-{row_input.receiver}")
        send_rows(file, rows, receivers, len(self.ids.lengths))
        return file, len(rows), len(unmatched_keys), _decode_key(unmatched_keys[0]) if len(unmatched_keys) else None

    def write_part(self, directory: Location, token: str, shuffle_input: ShuffleInput) -> Any:
        """Write one partition of the output. Returns the id of a node with conflicting rows, or None."""
        partition = shuffle_input.receiver
        start, stop = self.ids.partition_ranges[partition]
        rows = receive_table(shuffle_input)
        row_indices = to_numpy(rows[_KEY_COLUMN]) - start
        rows = rows.drop_columns(_KEY_COLUMN)
        first_positions = np.full(stop - start, len(rows))
        np.minimum.at(first_positions, row_indices, np.arange(len(rows)))
        part = rows.take(to_arrow(first_positions, first_positions < len(rows)))
        write_parquet(directory / format_part_name(partition, token), part)
        repeats = np.flatnonzero(first_positions[row_indices] != np.arange(len(rows)))
        if not len(repeats):
            return None
        conflict = _find_first_difference(rows.take(to_arrow(repeats)), part.take(to_arrow(row_indices[repeats])))
        if conflict is None:
            return None
        row = start + int(row_indices[repeats[conflict]])
        return self.ids.read_rows(row, row + 1, ["node"])["node"][0].as_py()

    def _convert_keys(self, ids: pa.Array, label: str) -> pa.Array:
        """Convert `ids`, from the table `label`, to int64 or to bytes. Integers become their decimal text."""
        if ids.null_count:
            raise InputError(f"Column {self.id_column!r} of {label} has null ids. Drop those rows.")
        try:
            if ids.type == UUID_STORAGE_TYPE:
                ids = format_uuids(ids)
            if pa.types.is_floating(ids.type):
                ids = ids.cast(pa.int64())
            if self.has_integer_keys:
                return ids.cast(pa.int64(), safe=not pa.types.is_integer(ids.type))
            return (ids.cast(pa.large_string()) if is_numeric_type(ids.type) else ids).cast(pa.large_binary())
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            raise InputError(
                f"Column {self.id_column!r} of {label} has type {ids.type}, and ids must be integers or strings."
            ) from None

    def _send_by_key(self, filename: str, rows: pa.Table) -> Location:
        """Send each of `rows` to the join partition of its key, through the file `filename`."""
        receivers = hash_ids(combine_chunks(rows[_KEY_COLUMN]), 0) % np.uint64(self.partition_count)
        return send_rows(self.scratch.get_sharded_child(filename), rows, receivers.view(np.int64), self.partition_count)


def _has_same_ids(ids: PartitionedTable, table: PartitionedTable) -> bool:
    """Return whether the column `node` of `table` equals that of `ids`."""
    if len(ids) != len(table):
        return False
    compare_ids = functools.partial(_compare_ids, ids, table)
    return all(TaskExecutor(entry_count=len(ids)).map("compare-ids", compare_ids, ids.partition_ranges))


def _compare_ids(left: PartitionedTable, right: PartitionedTable, row_range: tuple[int, int]) -> bool:
    return bool(left.read_rows(*row_range, ["node"])["node"].equals(right.read_rows(*row_range, ["node"])["node"]))


def _has_integer_keys(id_type: pa.DataType, column_types: set[Any]) -> bool:
    """Return whether ids of `id_type` and a column of `column_types` are equal exactly if their 64 bits are."""
    return pa.types.is_integer(id_type) and all(
        data_type is not TEXT_TYPE
        and (pa.types.is_integer(data_type) or pa.types.is_floating(data_type))
        and (data_type == pa.uint64()) == (id_type == pa.uint64())
        for data_type in column_types
    )


def _find_text_type(column: pa.Array, min_index: int) -> int:
    """Return the first index from `min_index` in `_TEXT_COLUMN_TYPES` of a type that has every value of `column`."""
    values = column.drop_null()
    if min_index == 0 and parse_integers(values, pa.int64()) is not None:
        return 0
    if min_index <= 1 and pc.all(pc.match_substring_regex(values, _FLOAT_PATTERN), min_count=0).as_py():
        return 1
    return 2


def _find_row_indices(keys: pa.ChunkedArray, ids: pa.Table) -> Array:
    """Return the row index of each of `keys` among the `ids` from `scatter_ids`, or −1. An id precedes a name."""
    stored_indices = to_numpy(ids["row"])
    is_name = stored_indices < 0
    order = np.argsort(is_name, kind="stable")
    known_keys = combine_chunks(ids[_KEY_COLUMN].take(to_arrow(order)))
    positions = pc.index_in(keys, known_keys)
    is_matched = to_numpy(positions.is_valid())
    matched_positions = to_numpy(positions)[is_matched]
    matches = stored_indices[order[matched_positions]]
    if (matches < 0).any():
        name_counts = np.bincount(to_numpy(pc.index_in(known_keys, known_keys)))[matched_positions] * (matches < 0)
        if name_counts.max() > 1:
            name = _decode_key(known_keys[int(matched_positions[name_counts.argmax()])])
            raise InputError(f"The name {name!r} is ambiguous: {name_counts.max():,} nodes have it. Pass an id.")
    row_indices = np.full(len(keys), -1)
    row_indices[is_matched] = np.where(matches < 0, ~matches, matches)
    return row_indices


def _find_first_difference(left: pa.Table, right: pa.Table) -> int | None:
    """Return the index of the first row in which `left` and `right` differ, by bisection, or None if they are equal."""
    if left.equals(right):
        return None
    return bisect.bisect(range(len(left)), False, key=lambda index: not left[: index + 1].equals(right[: index + 1]))


def _decode_key(key: pa.Scalar) -> Any:
    """Return `key` as an integer or as text, for an error message."""
    value = key.as_py()
    return value.decode(errors="replace") if isinstance(value, bytes) else value
