"""Renumbering the columns of tiles, so that only the columns in use need an input row."""

import numpy as np

from ..._typing import Array
from ...kernels.buffers import as_read_only
from ...kernels.jit import jit_kernel
from ...kernels.tile_block import TileBlock
from ...kernels.tile_encoding import INDEX_BITS, decode_column, decode_row, encode_entry
from ...runtime.partitioning import AxisPartition


def sort_unique(values: Array) -> Array:
    """Return the distinct `values` in ascending order. This sorts `values`, and is faster than `np.unique`."""
    values.sort()
    is_new = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_new[1:])
    return values[is_new]


def list_columns(tiles: TileBlock) -> Array:
    """Return the sorted uint32 indices of the columns in which `tiles`, as loaded from their files, have an entry."""
    first_columns = np.arange(tiles.columns.bucket_count, dtype=np.uint32) * np.uint32(tiles.columns.bucket_rows)
    columns = np.tile(first_columns, len(tiles.offsets)).repeat(np.diff(tiles.offsets).ravel())
    columns += tiles.entries >> INDEX_BITS
    return sort_unique(columns)


def compact_columns(
    tiles: TileBlock,
    axis: AxisPartition,
    kept_buckets: range,
    bucket_shift: int,
    columns: Array,
    bounds: Array,
    shifts: Array,
) -> TileBlock:
    """Renumber the columns of `tiles` to those of `axis`, overwriting their entries. The order must be preserved.

    Args:
        tiles: Tiles as loaded from their files.
        axis: The new columns, with the same `bucket_rows`.
        kept_buckets: The column buckets that keep all their columns.
        bucket_shift: The new index of each of `kept_buckets` minus its old index.
        columns: The sorted columns outside `kept_buckets` that may have entries.
        bounds: The bounds of groups of `columns`.
        shifts: For each group, the new index of each of its columns minus that column's position in `columns`.
    """
    tile_sizes = np.zeros((len(tiles.offsets), axis.bucket_count + 1), np.int64)
    start, stop = kept_buckets.start, kept_buckets.stop
    tile_sizes[:, start + bucket_shift + 1 : stop + bucket_shift + 1] = np.diff(tiles.offsets[:, start : stop + 1])
    _renumber_entries(tiles.offsets, tiles.entries, axis.bucket_rows, as_read_only(columns), bounds, shifts, tile_sizes)
    return tiles._replace(columns=axis, offsets=tile_sizes.cumsum().reshape(tile_sizes.shape))


@jit_kernel
def _renumber_entries(
    offsets: Array, entries: Array, tile_width: int, columns: Array, bounds: Array, shifts: Array, tile_sizes: Array
) -> None:
    """Renumber the entries in the tiles that contain any of `columns`, and count them in `tile_sizes[:, tile + 1]`."""
    new_columns = np.zeros(tile_width, np.uint32)  # indexed by the column within the current tile
    position = 0
    group = 0
    while position < len(columns):
        tile = np.int64(columns[position]) // tile_width
        while position < len(columns) and columns[position] < (tile + 1) * tile_width:
            while position >= bounds[group + 1]:
                group += 1
            new_columns[columns[position] - tile * tile_width] = position + shifts[group]
            position += 1
        for bucket in range(len(offsets)):
            for index in range(offsets[bucket, tile], offsets[bucket, tile + 1]):
                entry = np.int64(entries[index])
                new_column = new_columns[decode_column(entry)]
                new_tile = np.int64(new_column // np.uint32(tile_width))
                entries[index] = encode_entry(decode_row(entry), np.int64(new_column) - new_tile * tile_width)
                tile_sizes[bucket, new_tile + 1] += 1
