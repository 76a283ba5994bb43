"""The in-memory tiles of one block of rows."""

from typing import NamedTuple

import numpy as np

from .._typing import Array
from ..runtime.partitioning import AxisPartition, RowRange
from .buffers import as_read_only
from .jit import jit_kernel
from .tile_encoding import decode_column, decode_row

# An empty array with the weight dtype that kernels are compiled for.
_NO_WEIGHTS = np.empty(0)


class TileBlock(NamedTuple):
    """The tiles of a block of rows. Tile (i, j) is `entries[offsets[i, j]:offsets[i, j + 1]]`."""

    rows: RowRange
    columns: AxisPartition
    offsets: Array
    entries: Array
    weights: Array | None  # None if all weights are 1
    high_degree_rows: Array  # the rows that need a float64 accumulator, relative to `rows.start`

    def get_offsets(self, columns: RowRange) -> Array:
        """Return the part of `offsets` that delimits the tiles in `columns`."""
        return as_read_only(self.offsets[:, columns.buckets.start : columns.buckets.stop + 1])

    def split(self, block_count: int) -> list[TileBlock]:
        """Split this block, which must cover every row of its axis, into at most `block_count` views of row ranges."""
        if min(block_count, len(self.offsets)) == 1:
            return [self]
        return [self.slice_rows(rows) for rows in self.rows.axis.split(block_count)]

    def slice_rows(self, rows: RowRange) -> TileBlock:
        """Return a view of `rows`, which must be among the rows of this block."""
        high_degree_rows = self.high_degree_rows + (self.rows.start - rows.start)
        return self._replace(
            rows=rows,
            offsets=self.offsets[rows.buckets.start - self.rows.buckets.start :][: len(rows.buckets)],
            high_degree_rows=high_degree_rows[(high_degree_rows >= 0) & (high_degree_rows < rows.size)],
        )

    def to_coordinates(self, columns: RowRange | None = None) -> tuple[Array, Array, Array | None]:
        """Return the row indices, column indices and weights of the entries in `columns`, or of all entries.

        The indices are relative to `self.rows.start` and `columns.start`.
        """
        offsets = self.get_offsets(columns or self.columns.get_range(0, self.columns.bucket_count))
        entry_count = int((offsets[:, -1] - offsets[:, 0]).sum())
        row_indices = np.empty(entry_count, np.int64)
        column_indices = np.empty(entry_count, np.int64)
        _decode_entries(
            offsets, self.entries, self.rows.axis.bucket_rows, self.columns.bucket_rows, row_indices, column_indices
        )
        if self.weights is None:
            return row_indices, column_indices, None
        weights = np.concatenate([self.weights[start:stop] for start, stop in offsets[:, [0, -1]]])
        return row_indices, column_indices, weights

    def select_entries(self, mask: Array, weights: Array | None = None) -> TileBlock:
        """Return a block with the entries where `mask` is true, optionally with replacement `weights`.

        `mask` and `weights` have one element for each entry, in the order of `to_coordinates()`.
        """
        first_offset = self.offsets[0, 0]
        selected_indices = np.flatnonzero(mask)
        if weights is None and self.weights is not None:
            weights = self.weights[first_offset:]
        return self._replace(
            offsets=np.searchsorted(selected_indices, self.offsets - first_offset),
            entries=self.entries[first_offset:][selected_indices],
            weights=None if weights is None else weights[selected_indices],
        )


def to_absolute_weights(tiles: TileBlock) -> TileBlock:
    """Return `tiles` with each weight replaced by its absolute value."""
    return tiles if tiles.weights is None else tiles._replace(weights=np.abs(tiles.weights))


def get_kernel_weights(tiles: TileBlock) -> Array:
    """Return the weights of `tiles` as float64, or an empty array if unweighted, so that kernels have one signature."""
    return _NO_WEIGHTS if tiles.weights is None else tiles.weights.astype(np.float64, copy=False)


@jit_kernel
def _decode_entries(
    offsets: Array, entries: Array, tile_height: int, tile_width: int, row_indices: Array, column_indices: Array
) -> None:
    """Fill `row_indices` and `column_indices` with the coordinates of the entries of the tiles at `offsets`."""
    position = 0
    for bucket in range(len(offsets)):
        for tile in range(offsets.shape[1] - 1):
            for entry_index in range(offsets[bucket, tile], offsets[bucket, tile + 1]):
                row_indices[position] = bucket * tile_height + decode_row(entries[entry_index])
                column_indices[position] = tile * tile_width + decode_column(entries[entry_index])
                position += 1
