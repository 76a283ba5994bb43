"""A left join of two node tables on their ids, evaluated for one range of rows at a time.

Node tables are sorted by the keys of their ids, or by row index, so a row range overlaps only adjacent partitions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from .._typing import Array
from ..errors import InputError
from ..kernels.buffers import empty
from ..kernels.jit import jit_kernel
from ..runtime.partitioning import RowRange
from ..storage.arrow import ROW_GROUP_ROWS, combine_chunks, to_numpy
from .id_hashing import hash_ids
from .partitioned_table import PartitionedTable


class _IdBounds(NamedTuple):
    """The minimum and maximum of the keys of a set of ids, and of the ids themselves if they are integers."""

    keys: tuple[int, int]
    integer_ids: tuple[int, int]  # (0, 0) for string ids

    def overlaps(self, other: _IdBounds) -> bool:
        """Return whether both intervals intersect those of `other`. False implies that the id sets are disjoint."""
        return all(left[0] <= right[1] and right[0] <= left[1] for left, right in zip(self, other, strict=True))


def build_lookup(
    table: PartitionedTable, columns: Sequence[str], ids: PartitionedTable, label: str, dtype: DTypeLike = np.float64
) -> Callable[[RowRange], Array]:
    """Return a function that maps a range of rows of `ids` to the `columns` of `table` for the same ids.

    The function returns a column-major array of `dtype`, whose extra last column is 1 for each id in `table`. The
    rows of unmatched ids are 0. `label` names `ids` in error messages.
    """
    left_type = ids.schema.field("node").type
    right_type = table.schema.field("node").type
    if pa.types.is_integer(left_type) != pa.types.is_integer(right_type):
        raise InputError(f"{label} has ids of type {left_type}, which cannot be matched with ids of type {right_type}.")
    partition_bounds = table.map_partitions("find-ids", _compute_id_bounds, ["node"])
    return functools.partial(_join_rows, ids, table, partition_bounds, columns, dtype)


def normalize_ids(table: pa.Table) -> pa.Array:
    """Return the `node` column of `table` as int64 or binary, so that ids of different types can be compared."""
    column = combine_chunks(table["node"])
    return column.cast(pa.int64(), safe=False) if pa.types.is_integer(column.type) else column.cast(pa.large_binary())


def _compute_id_bounds(table: pa.Table) -> _IdBounds | None:
    """Return the bounds of the `node` column of `table`, or None if it is empty."""
    if not len(table):
        return None
    ids = normalize_ids(table)
    keys = hash_ids(ids, 0)
    integer_ids = to_numpy(ids) if pa.types.is_integer(ids.type) else np.zeros(1, int)
    return _IdBounds((int(keys.min()), int(keys.max())), (int(integer_ids.min()), int(integer_ids.max())))


def _join_rows(
    left: PartitionedTable,
    right: PartitionedTable,
    right_bounds: list[_IdBounds | None],
    columns: Sequence[str],
    dtype: DTypeLike,
    rows: RowRange,
) -> Array:
    """Return `columns` of `right`, and a match indicator, for the ids in `rows` of `left`.

    `right_bounds` has the id bounds of each partition of `right`. Only overlapping partitions are read.
    """
    block = empty((rows.size, len(columns) + 1), dtype, "F")
    block[:] = 0
    left_ids = left.read_rows(rows.start, rows.stop, ["node"])
    left_bounds = _compute_id_bounds(left_ids)
    for (start, stop), partition_bounds in zip(right.partition_ranges, right_bounds, strict=True):
        if not (left_bounds and partition_bounds and left_bounds.overlaps(partition_bounds)):
            continue
        left_indices, right_indices = _match_ids(
            normalize_ids(left_ids), normalize_ids(right.read_rows(start, stop, ["node"]))
        )
        block[left_indices, -1] = 1
        for offset in range(0, stop - start, ROW_GROUP_ROWS):
            match_indices = np.flatnonzero((offset <= right_indices) & (right_indices < offset + ROW_GROUP_ROWS))
            if not (len(match_indices) and columns):
                continue
            row_group = right.read_rows(start + offset, min(start + offset + ROW_GROUP_ROWS, stop), columns)
            source_indices = right_indices[match_indices] - offset
            destination_indices = left_indices[match_indices]
            for column_index, values in enumerate(row_group.columns):
                _copy_rows(to_numpy(values), source_indices, block[:, column_index], destination_indices)
    return block


def _match_ids(left_ids: pa.Array, right_ids: pa.Array) -> tuple[Array, Array]:
    """Return the indices in `left_ids` and in `right_ids` of the ids that occur in both."""
    if pa.types.is_integer(right_ids.type):
        key_arrays = [hash_ids(ids, 0) for ids in (left_ids, right_ids)]
        if all((keys[:-1] < keys[1:]).all() for keys in key_arrays):
            return _intersect_sorted_keys(*key_arrays)
    right_indices = pc.index_in(left_ids, right_ids)
    left_indices = np.flatnonzero(to_numpy(pc.is_valid(right_indices)))
    return left_indices, to_numpy(right_indices)[left_indices].astype(np.int64)


@jit_kernel
def _intersect_sorted_keys(left_keys: Array, right_keys: Array) -> tuple[Array, Array]:
    """Return the indices of the common keys in `left_keys` and in `right_keys`, which are both strictly increasing."""
    left_indices = np.empty(len(left_keys), np.int64)
    right_indices = np.empty(len(left_keys), np.int64)
    match_count = 0
    right_index = 0
    for left_index in range(len(left_keys)):
        while right_index < len(right_keys) and right_keys[right_index] < left_keys[left_index]:
            right_index += 1
        if right_index < len(right_keys) and right_keys[right_index] == left_keys[left_index]:
            left_indices[match_count] = left_index
            right_indices[match_count] = right_index
            match_count += 1
    return left_indices[:match_count], right_indices[:match_count]


@jit_kernel
def _copy_rows(source: Array, source_indices: Array, destination: Array, destination_indices: Array) -> None:
    """Assign `source[source_indices]` to `destination[destination_indices]`, without a temporary array."""
    for index in range(len(destination_indices)):
        destination[destination_indices[index]] = source[source_indices[index]]
