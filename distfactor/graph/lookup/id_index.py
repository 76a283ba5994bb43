"""The lookup of rows by id or by name, and of ids by row.

A small table is searched in memory. A larger one gets an index for each id column, with one record per row, and a hash
table with one record per slot. A slot lists, for each id and name in it, 32 more bits of its key and its row.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import ShuffleInput, TableShuffle, TaskExecutor, receive_table
from ...errors import InputError
from ...runtime.partitioning import AxisPartition, RowRange
from ...storage.arrow import combine_chunks, from_string_buffers, get_string_buffers, restore_uuids, to_arrow, to_numpy
from ...storage.location import Location
from ...tables.id_hashing import hash_ids
from ...tables.partitioned_table import PartitionedTable, format_part_name, get_id_columns
from ..axis import GraphAxis
from .id_values import build_id_array, coerce_id, format_id_list
from .index_store import IndexLayout, open_index
from .record_files import MAX_PART_COUNT, RecordFiles, Records, write_part

_MAX_IN_MEMORY_BYTES = 1 << 23  # the estimated size up to which a table needs no index
_MIN_ROW_BYTES = 64  # the estimated size of a row whose table records none
_MIN_PART_ROWS = 1 << 19
_ROWS_PER_SLOT = 8
_HALF_KEY_BITS = np.uint64(32)

_open_indexes: weakref.WeakKeyDictionary[GraphAxis, IdIndex] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class IdIndex:
    """The ids (`node`) and names (`name`, if present) of the rows of `table`.

    Attributes:
        table: A table with distinct ids.
        data_file: A file of the stored data, beside which the indexes are kept. None if the ids are the row indices.
    """

    table: PartitionedTable
    data_file: Location | None

    @classmethod
    def from_stored_table(cls, table: PartitionedTable) -> IdIndex:
        """Return the lookup of `table`, which `PartitionedTable.open` returned. Indexes are kept in its directory."""
        return cls(table, table.directories[0] / format_part_name(0, table.token))

    def find_rows(self, values: Sequence[Any], *, should_scan: bool = False, columns: Sequence[str] = ()) -> Array:
        """Return the row of each of `values`, or −1. It is looked up in `columns`, by default as an id, then a name.

        Integers and their decimal text are equivalent. Raises `InputError` for a name that several nodes have. With
        `should_scan`, one pass over the table replaces the index, which suits a caller that reads the whole graph.
        """
        rows = np.full(len(values), -1)
        for column in columns or get_id_columns(self.table):
            value_type = self.table.schema.field(column).type
            keys = {index: coerce_id(values[index], value_type) for index in np.flatnonzero(rows < 0).tolist()}
            if not (distinct_keys := [*{*keys.values()} - {None}]):
                continue
            rows_by_key: dict[Any, list[int]] = {}
            for key, row in self._find_matches(column, build_id_array(distinct_keys, value_type), should_scan):
                rows_by_key.setdefault(key, []).append(row)
            for index, key in keys.items():
                if len(matching_rows := rows_by_key.get(key, [-1])) > 1:
                    raise self._build_ambiguity_error(values[index], matching_rows)
                rows[index] = matching_rows[0]
        return rows

    def resolve_rows(
        self, values: Sequence[Any], owner: str = "The graph", noun: str = "node", *, should_scan: bool = False
    ) -> Array:
        """Return the row of each id or name in `values`, or raise `InputError`: "`owner` has no `noun` …"."""
        rows = self.find_rows(values, should_scan=should_scan)
        if unknown_labels := [repr(value) for value, row in zip(values, rows, strict=True) if row < 0]:
            raise InputError(f"{owner} has no {noun} {format_id_list(unknown_labels)}. {self.format_example_ids()}")
        return rows

    def format_example_ids(self) -> str:
        """Return a sentence with the first ids, for an error message."""
        example_ids = restore_uuids(self.table.read_rows(0, min(3, len(self.table)), ["node"]))["node"]
        return f"Example ids: {', '.join(map(repr, example_ids.to_pylist()))}."

    def read_ids(self, rows: Array) -> pa.Table:
        """Read the id columns of `rows`, which may be in any order and contain duplicates."""
        columns = get_id_columns(self.table)
        return pa.Table.from_arrays([self._read_column(column, rows) for column in columns], columns)

    def build(self) -> None:
        """Build the indexes that `read_ids` needs, so that tasks which receive this object do not."""
        self.read_ids(np.empty(0, np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_in_memory_table"}

    @property
    def _is_small(self) -> bool:
        return len(self.table) * max(self.table.row_bytes, _MIN_ROW_BYTES) <= _MAX_IN_MEMORY_BYTES

    @functools.cached_property
    def _in_memory_table(self) -> pa.Table:
        return self.table.read_rows(0, len(self.table), get_id_columns(self.table)).combine_chunks()

    @functools.cached_property
    def _column_files(self) -> dict[str, RecordFiles]:
        return {
            column: self._open_index(f"{column}-by-row", functools.partial(_write_column_parts, self.table, column))
            for column in get_id_columns(self.table)
        }

    @functools.cached_property
    def _slot_files(self) -> RecordFiles:
        return self._open_index("row-by-key", functools.partial(_write_slot_parts, self.table))

    def _open_index(self, name: str, write_parts: Callable[[TaskExecutor, Location], IndexLayout]) -> RecordFiles:
        assert self.data_file
        return open_index(self.data_file, name, len(self.table), write_parts)

    def _read_column(self, column: str, rows: Array) -> pa.Array:
        """Read `rows` of the id column `column`."""
        indices = to_arrow(np.asarray(rows, np.int64))
        if self.data_file is None:
            return indices
        if self._is_small:
            return combine_chunks(self._in_memory_table[column].take(indices))
        value_type = self.table.schema.field(column).type
        offsets, data = self._column_files[column].read(rows)
        if pa.types.is_integer(value_type):
            return pa.Array.from_buffers(value_type, len(rows), [None, pa.py_buffer(data)])
        values = from_string_buffers(offsets, data).cast(value_type)
        # Ingestion stores an empty name as null.
        return values.take(to_arrow(np.arange(len(rows)), np.diff(offsets) > 0)) if column == "name" else values

    def _find_matches(self, column: str, keys: pa.Array, should_scan: bool) -> Iterable[tuple[Any, int]]:
        """Return a pair `(key, row)` for each row whose value in `column` is one of `keys`."""
        if self.data_file is None:
            return [(key, key) for key in keys.to_pylist() if 0 <= key < len(self.table)]
        if self._is_small:
            return _match_keys(self._in_memory_table[column], keys, np.arange(len(self.table)))
        if should_scan:
            task = functools.partial(_scan_partition, self.table, column, keys)
            matches = TaskExecutor(entry_count=len(self.table)).map("find-ids", task, self.table.partition_ranges)
            return [match for partition_matches in matches for match in partition_matches]
        slots, tags = _hash_to_slots(keys, self._slot_files.record_count)
        offsets, data = self._slot_files.read(slots)
        entries = data.view(np.uint32).reshape(-1, 2)
        rows = np.unique(entries[entries[:, 0] == tags.repeat(np.diff(offsets) // 8), 1])
        return _match_keys(self._read_column(column, rows), keys, rows)

    def _build_ambiguity_error(self, name: Any, rows: list[int]) -> InputError:
        """Return the `InputError` for `name`, which all of `rows` have."""
        ids = [self.table.read_rows(row, row + 1, ["node"])["node"][0].as_py() for row in rows[:5]]
        id_list_text = format_id_list([*map(repr, sorted(ids))], len(rows))
        return InputError(f"The name {name!r} is ambiguous: it is that of the nodes {id_list_text}. Pass an id.")


def open_id_index(side: GraphAxis) -> IdIndex:
    """Return the lookup of the ids of `side`. Its indexes are built when they are first needed."""
    if side not in _open_indexes:
        _open_indexes[side] = IdIndex(side.ids, side.tiles.get_stripe_location(0) if side.stored_ids else None)
    return _open_indexes[side]


def _match_keys(values: pa.Array | pa.ChunkedArray, keys: pa.Array, rows: Array) -> list[tuple[Any, int]]:
    """Return a pair `(key, row)` for each of `values` that is in `keys`. `rows` has the row of each value."""
    values = combine_chunks(values).cast(keys.type)
    matches = np.flatnonzero(to_numpy(pc.is_in(values, keys)))
    return list(zip(values.take(to_arrow(matches)).to_pylist(), rows[matches].tolist(), strict=True))


def _scan_partition(
    table: PartitionedTable, column: str, keys: pa.Array, bounds: tuple[int, int]
) -> list[tuple[Any, int]]:
    """Return the matches of `keys` in `column` of the rows `bounds` of `table`."""
    return _match_keys(table.read_rows(*bounds, [column])[column], keys, np.arange(*bounds))


def _hash_to_slots(values: pa.Array, slot_count: int) -> tuple[Array, Array]:
    """Return the slot of each of `values`, from the high half of its key, and the low half."""
    keys = hash_ids(values, 0)
    return ((keys >> _HALF_KEY_BITS) % np.uint64(slot_count)).astype(np.uint32), keys.astype(np.uint32)


def _split_rows(table: PartitionedTable) -> list[RowRange]:
    """Return the rows of `table` that belong to each part of its indexes."""
    axis = AxisPartition(len(table), max(_MIN_PART_ROWS, -(-len(table) // MAX_PART_COUNT)))
    return axis.split(axis.bucket_count)


def _iter_column_chunks(table: PartitionedTable, column: str, rows: RowRange) -> Iterator[tuple[int, pa.Array]]:
    """Yield the first row and the values of each piece of `column` in `rows`, one partition of `table` at a time."""
    for start, stop in table.partition_ranges:
        start, stop = max(start, rows.start), min(stop, rows.stop)
        if start < stop:
            yield start, combine_chunks(table.read_rows(start, stop, [column])[column])


def _write_column_parts(
    table: PartitionedTable, column: str, executor: TaskExecutor, directory: Location
) -> IndexLayout:
    """Write the value of `column` in each row of `table` as a record."""
    row_ranges = _split_rows(table)
    part_bytes = executor.map("index-ids", functools.partial(_write_column_part, table, column, directory), row_ranges)
    return IndexLayout(len(table), row_ranges[0].size, part_bytes)


def _write_column_part(table: PartitionedTable, column: str, directory: Location, rows: RowRange) -> int:
    """Write the part for `rows` of `column`, and return its size in bytes."""

    def iter_batches() -> Iterator[Records]:
        for _, values in _iter_column_chunks(table, column, rows):
            if pa.types.is_integer(values.type):
                yield Records(values.type.byte_width * np.arange(len(values) + 1), to_numpy(values).view(np.uint8))
            else:
                yield Records(*get_string_buffers(values.fill_null("") if values.null_count else values))

    return write_part(directory, rows.buckets.start, rows.start, iter_batches)


def _write_slot_parts(table: PartitionedTable, executor: TaskExecutor, directory: Location) -> IndexLayout:
    """Shuffle the keys of the ids and names of `table` by slot, and write each slot as a record."""
    row_ranges = _split_rows(table)
    slots_per_part = -(-row_ranges[0].size // _ROWS_PER_SLOT)
    parts = range(len(row_ranges))
    with executor.open_scratch_directory("shuffle") as scratch_directory:
        shuffle = TableShuffle(scratch_directory, tuple(row_ranges))
        executor.map("hash-ids", functools.partial(_send_keys, table, shuffle, slots_per_part), parts)
        task = functools.partial(_write_slot_part, slots_per_part, directory)
        inputs = shuffle.route_topic(executor, "keys")
        return IndexLayout(slots_per_part * len(parts), slots_per_part, executor.map("index-keys", task, inputs))


def _send_keys(table: PartitionedTable, shuffle: TableShuffle, slots_per_part: int, sender: int) -> None:
    """Send the slot, the tag and the row of each id and name in partition `sender` to the part of the slot."""
    part_count = len(shuffle.partitions)
    chunks = []
    for column in get_id_columns(table):
        for start, values in _iter_column_chunks(table, column, shuffle.partitions[sender]):
            rows = start + np.flatnonzero(to_numpy(values.is_valid()))
            chunks.append((*_hash_to_slots(values.drop_null(), slots_per_part * part_count), rows.astype(np.uint32)))
    columns = [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]
    receivers = (columns[0] // slots_per_part).astype(np.uint8)
    order = np.argsort(receivers, kind="stable")
    keys = pa.Table.from_arrays([to_arrow(values[order]) for values in columns], ["slot", "tag", "row"])
    shuffle.send_table("keys", sender, keys, [0, *np.bincount(receivers, minlength=part_count).cumsum()])


def _write_slot_part(slots_per_part: int, directory: Location, shuffle_input: ShuffleInput) -> int:
    """Write the slots of the part that receives `shuffle_input`, and return its size in bytes."""
    part = shuffle_input.receiver
    slots, tags, rows = map(to_numpy, receive_table(shuffle_input).columns)
    first_slot = part * slots_per_part
    order = np.argsort(slots, kind="stable")
    offsets = 8 * np.searchsorted(slots[order], first_slot + np.arange(slots_per_part + 1))
    records = Records(offsets, np.column_stack([tags[order], rows[order]]).reshape(-1).view(np.uint8))
    return write_part(directory, part, first_slot, lambda: iter([records]))
