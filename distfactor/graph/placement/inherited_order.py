"""An order of a graph's nodes that follows that of an earlier graph, with each new node beside its neighbours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import StoredTiles, TaskExecutor
from ...kernels.tile_encoding import INDEX_MASK
from ...runtime.partitioning import RowRange
from ...storage.arrow import to_arrow
from ...storage.location import Location
from ...tables.join import build_lookup
from ...tables.partitioned_table import PartitionedTable
from ...tables.vectors import merge_vectors, read_vectors, write_vector
from ..graph import Graph

KEY_COLUMN = "key"

_NO_KEY = np.iinfo(np.uint32).max  # sorts last
_MAX_NEW_FRACTION = 0.25  # above this fraction of new nodes, the earlier order is not used
_MAX_UNPLACED_FRACTION = 0.001  # the fraction of nodes without a key at which the rounds stop
_MAX_ROUND_COUNT = 3
_MAX_TASK_ROWS = 1 << 20


def build_position_table(ids: PartitionedTable, inverse_permutation: StoredTiles) -> PartitionedTable:
    """Return a lazy table of each `node` in `ids`, with its position in a placement as `KEY_COLUMN`."""
    return PartitionedTable(functools.partial(_read_positions, ids, inverse_permutation), ids.lengths, ids.directories)


def inherit_sort_keys(
    executor: TaskExecutor, directory: Location, graph: Graph, earlier_tables: Sequence[PartitionedTable]
) -> list[list[Location]] | None:
    """Write a sort key for every node of `graph` to `directory`, and return the vector files of each node set.

    A node in `earlier_tables`, which has a table of `node` and `KEY_COLUMN` for each node set, keeps its key. Any other
    gets the median key of its neighbours. Returns None if more than `_MAX_NEW_FRACTION` of the nodes are new.
    """
    sides = graph.node_sets
    node_count = sum(side.axis.size for side in sides)
    key_files = []
    new_counts = []

    def write_keys(name: str, side_index: int, compute_keys: Callable[[RowRange], Array], task_count: int) -> Any:
        tasks = [
            (rows, directory.get_sharded_child(f"{name}-{side_index}-{rows.start}"))
            for rows in sides[side_index].axis.split(task_count)
        ]
        counts = executor.map("inherit-order", functools.partial(_write_keys, compute_keys), tasks)
        return merge_vectors(executor, directory, [file for _, file in tasks]), sum(counts)

    for index, (side, table) in enumerate(zip(sides, earlier_tables, strict=True)):
        lookup = functools.partial(_look_up_keys, build_lookup(table, [KEY_COLUMN], side.ids, "The graph"))
        files, new_count = write_keys("keys", index, lookup, max(executor.slot_count, side.axis.size // _MAX_TASK_ROWS))
        key_files.append(files)
        new_counts.append(new_count)
    if sum(new_counts) > _MAX_NEW_FRACTION * node_count:
        return None
    for round_index in range(_MAX_ROUND_COUNT):
        if sum(new_counts) <= (_MAX_UNPLACED_FRACTION * node_count if round_index else 0):
            break
        for index, side in enumerate(sides):
            orientations = [graph.rows.tiles, graph.columns.tiles] if graph.kind == "directed" else [side.tiles]
            spread_keys = functools.partial(_spread_keys, orientations, key_files[index], key_files[-1 - index])
            key_files[index], new_counts[index] = write_keys(
                f"keys-{round_index}", index, spread_keys, executor.slot_count
            )
    return key_files


def _read_positions(ids: PartitionedTable, inverse_permutation: StoredTiles, start: int, stop: int, _: Any) -> pa.Table:
    axis = inverse_permutation.rows
    positions = np.empty(0, np.int64)
    if start < stop:
        rows = axis.get_range(start // axis.bucket_rows, -(-stop // axis.bucket_rows))
        row_indices, column_indices, _weights = inverse_permutation.load_rows(rows).to_coordinates()
        positions = np.empty(rows.size, np.int64)
        positions[row_indices] = column_indices
        positions = positions[start - rows.start : stop - rows.start]
    return ids.read_rows(start, stop, ["node"]).append_column(KEY_COLUMN, to_arrow(positions))


def _write_keys(compute_keys: Callable[[RowRange], Array], task: tuple[RowRange, Location]) -> int:
    """Write the keys of the rows of `task` to its file, and return the number of rows without a key."""
    rows, file = task
    write_vector(file, keys := compute_keys(rows))
    return int(np.count_nonzero(keys == _NO_KEY))


def _look_up_keys(lookup: Callable[[RowRange], Array], rows: RowRange) -> Array:
    keys, is_matched = lookup(rows).T
    return np.where(is_matched, keys, _NO_KEY).astype(np.uint32)


def _spread_keys(
    orientations: Sequence[StoredTiles], row_files: list[Location], column_files: list[Location], rows: RowRange
) -> Array:
    """Return the keys of `rows`. A row without one gets the median of those of its neighbours in `orientations`."""
    keys = read_vectors(row_files)[rows.start : rows.stop].copy()
    column_keys = read_vectors(column_files)
    for bucket in rows.buckets:
        stripe_rows = rows.axis.get_range(bucket, bucket + 1)
        stripe_keys = keys[stripe_rows.start - rows.start : stripe_rows.stop - rows.start]
        if not (is_new := stripe_keys == _NO_KEY).any():
            continue
        pair_lists = []
        for tiles in orientations:
            stripe = tiles.load_rows(stripe_rows)
            row_indices, column_indices, _ = stripe.select_entries(is_new[stripe.entries & INDEX_MASK]).to_coordinates()
            neighbor_keys = column_keys[column_indices]
            pair_lists.append((row_indices << 32 | neighbor_keys)[neighbor_keys != _NO_KEY])
        pairs = np.sort(np.concatenate(pair_lists))
        row_indices, starts, counts = np.unique(pairs >> 32, return_index=True, return_counts=True)
        stripe_keys[row_indices] = pairs[starts + counts // 2] & _NO_KEY
    return keys
