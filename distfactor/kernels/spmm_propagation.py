"""Propagation blocking (Beamer, Asanović and Patterson, 2017) for the product with hypersparse tiles.

In such tiles each entry would cause two cache misses, so the product has two phases. The first gathers an input row
for each entry, while one bucket of the input is in the cache. The second adds the gathered rows, while one bucket of
the sums is in the cache. This transfers more rows, but all of them sequentially.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .._typing import Array
from ..runtime.partitioning import RowRange
from .buffers import as_read_only, empty
from .jit import jit_inline, jit_kernel
from .simd import (
    CACHE_LINE_BYTES,
    add_scaled_vector,
    load,
    make_lane_tuple,
    prefetch,
    prefetch_sequential,
    sizeof_vector,
    store_nontemporal,
    zero_vector,
)
from .tile_block import TileBlock
from .tile_encoding import decode_column, decode_row

_MIN_INPUT_BYTES = 1 << 25  # below this size, the dense input fits in the last-level cache and needs no blocking
_MAX_ROW_BYTES = 16  # above this size of a dense row, the direct product's cache line utilization is sufficient
_MIN_COLUMNS_PER_ENTRY = 6  # the minimum ratio of tile width to mean entry count for propagation blocking
_GATHERED_ROWS_PER_OUTPUT_ROW = 4  # the target ratio of buffered input rows to output rows, which bounds memory
_UNROLL_COUNT = 8  # the number of entries processed for each prefetched cache line of the next bucket
_PREFETCH_DISTANCE = 32  # the number of entries between a prefetch and the use of its output row
_GATHERED_PREFETCH_BYTES = 2048  # the prefetch distance in the buffer of gathered rows


def estimate_buffer_bytes(column_count: int) -> int:
    """Return the maximum bytes of gathered rows per output row, for a matrix with `column_count` columns."""
    may_use_propagation = column_count * _MAX_ROW_BYTES >= _MIN_INPUT_BYTES
    return _GATHERED_ROWS_PER_OUTPUT_ROW * _MAX_ROW_BYTES * may_use_propagation


def plan_propagation_ranges(tiles: TileBlock, offsets: Array, row_bytes: int) -> list[tuple[int, int]]:
    """Split the tile columns of `offsets` into `(start, stop)` ranges whose gathered rows fit the memory bound.

    Returns an empty list if propagation blocking would be slower for dense rows of `row_bytes`.
    """
    if row_bytes > _MAX_ROW_BYTES or tiles.columns.size * row_bytes < _MIN_INPUT_BYTES:
        return []
    tile_sizes = np.diff(offsets).astype(np.float64)
    tile_width = tiles.columns.bucket_rows
    entry_count = int(tile_sizes.sum())
    column_entry_counts = tile_sizes.sum(axis=0)
    used_column_count = np.count_nonzero(column_entry_counts)  # a worker has only some of the tile columns
    cache_line_count = (tiles.rows.size + used_column_count * tile_width) * row_bytes // CACHE_LINE_BYTES
    # The mean tile size is weighted by entries, because a mesh's entries are concentrated in near-diagonal tiles.
    if entry_count <= cache_line_count or _MIN_COLUMNS_PER_ENTRY * (tile_sizes**2).sum() > entry_count * tile_width:
        return []
    range_count = -(-entry_count // (_GATHERED_ROWS_PER_OUTPUT_ROW * tiles.rows.size))
    bounds = np.searchsorted(
        column_entry_counts.cumsum(), np.arange(1, range_count) * entry_count / range_count, "right"
    )
    return list(pairwise(sorted({0, *bounds.tolist(), len(column_entry_counts)})))


class DenseInput:
    """The row-major `blocks` of a product's input, each with its columns of the tiles, in ascending order.

    Tiles in the gaps between the blocks must be empty.
    """

    def __init__(self, blocks: Sequence[tuple[RowRange, Array]]) -> None:
        axis = blocks[0][0].axis
        first_bucket = blocks[0][0].buckets.start
        self.columns = axis.get_range(first_bucket, blocks[-1][0].buckets.stop)
        self._arrays = [np.ascontiguousarray(array) for _, array in blocks]  # referenced while the addresses are in use
        self.width: int = self._arrays[0].shape[1]
        self.dtype = self._arrays[0].dtype
        self.row_bytes = self.width * self.dtype.itemsize
        bucket_bytes = axis.bucket_rows * self.row_bytes
        addresses = [0] * (len(self.columns.buckets) + 1)  # the last one is only prefetched
        for (columns, _), array in zip(blocks, self._arrays, strict=True):
            start, stop = columns.buckets.start - first_bucket, columns.buckets.stop - first_bucket
            address = array.ctypes.data
            addresses[start:stop] = range(address, address + (stop - start) * bucket_bytes, bucket_bytes)
        addresses[-1] = addresses[-2]
        self.bucket_addresses = np.array(addresses, np.int64)  # the address of the first row of each column bucket


def gather_source_rows(tiles: TileBlock, offsets: Array, tile_range: tuple[int, int], source: DenseInput) -> Array:
    """Return the row of `source` for each entry in the tile columns `tile_range` of `offsets`, in entry order."""
    start_tile, stop_tile = tile_range
    offsets = offsets[:, start_tile : stop_tile + 1]
    entry_counts = offsets[:, -1] - offsets[:, 0]
    gathered = empty((entry_counts.sum(), source.width), source.dtype)
    _copy_source_rows(
        as_read_only(offsets),
        as_read_only(tiles.entries),
        source.bucket_addresses[start_tile:],
        tiles.columns.bucket_rows,
        make_lane_tuple(source.width),
        entry_counts.cumsum() - entry_counts,
        gathered,
    )
    return as_read_only(gathered)


@jit_kernel
def _copy_source_rows(
    offsets: Array, entries: Array, addresses: Array, bucket_rows: int, row_lanes: Any, cursors: Array, gathered: Array
) -> None:
    """Copy each entry's input row to `gathered`, one tile column at a time, which starts at `addresses[tile]`.

    `cursors[bucket]` is the next row of `gathered` to write for that row bucket, and is advanced.
    """
    zero = zero_vector(gathered, row_lanes)
    row_bytes = sizeof_vector(zero)
    for tile in range(offsets.shape[1] - 1):
        source_address = addresses[tile]
        # Prefetch the next bucket of the input while this one is copied.
        prefetch_address = addresses[tile + 1] or source_address
        prefetch_limit = prefetch_address + bucket_rows * row_bytes
        for bucket in range(len(offsets)):
            start = offsets[bucket, tile]
            stop = offsets[bucket, tile + 1]
            target_address = np.int64(gathered.ctypes.data) + (cursors[bucket] - start) * row_bytes
            cursors[bucket] += stop - start
            next_tile_start = offsets[bucket + 1, tile] if bucket + 1 < len(offsets) else offsets[0, tile + 1]
            unrolled_stop = stop - (stop - start) % _UNROLL_COUNT
            for batch_start in range(start, unrolled_stop, _UNROLL_COUNT):
                prefetch(np.int64(entries.ctypes.data) + (next_tile_start + batch_start - start) * entries.itemsize)
                prefetch_address = min(prefetch_address + CACHE_LINE_BYTES, prefetch_limit)
                prefetch(prefetch_address)
                for step in range(_UNROLL_COUNT):
                    _copy_row(entries, batch_start + step, source_address, target_address, zero)
            for remainder_index in range(unrolled_stop, stop):
                _copy_row(entries, remainder_index, source_address, target_address, zero)


@jit_inline
def _copy_row(entries: Array, entry_index: int, source_address: int, target_address: int, zero: Any) -> None:
    """Copy the row at `source_address` that `entries[entry_index]` reads to row `entry_index` at `target_address`."""
    row_bytes = sizeof_vector(zero)
    column = decode_column(np.int64(entries[np.uint64(entry_index)]))
    store_nontemporal(target_address + entry_index * row_bytes, load(source_address + column * row_bytes, zero))


@jit_inline
def add_gathered_rows(
    entries: Array,
    weights: Array | None,
    entry_bounds: Any,
    source_address: int,
    target_address: int,
    zero: Any,
    bucket_bytes: int,
) -> None:
    """Add each entry's gathered row at `source_address`, times its weight, to its output row at `target_address`.

    `entry_bounds` is `(bucket_start, start, stop)`: the bucket's first entry index, and the range of entries to add.
    """
    bucket_start, start, stop = entry_bounds
    row_bytes = sizeof_vector(zero)
    unrolled_stop = stop - (stop - start) % _UNROLL_COUNT
    for batch_start in range(start, unrolled_stop, _UNROLL_COUNT):
        prefetch_sequential(entries, batch_start)
        if weights is not None:
            prefetch_sequential(weights, batch_start)
        for line_offset in range(0, _UNROLL_COUNT * row_bytes, CACHE_LINE_BYTES):
            prefetch(source_address + batch_start * row_bytes + line_offset + _GATHERED_PREFETCH_BYTES)
        next_bucket_offset = min((batch_start - bucket_start) * (CACHE_LINE_BYTES // _UNROLL_COUNT), bucket_bytes)
        prefetch(target_address + bucket_bytes + next_bucket_offset)
        prefetch_start = min(batch_start + _PREFETCH_DISTANCE, len(entries) - _UNROLL_COUNT)
        for step in range(_UNROLL_COUNT):
            prefetch(target_address + decode_row(np.int64(entries[np.uint64(prefetch_start + step)])) * row_bytes)
        for step in range(_UNROLL_COUNT):
            _add_gathered_row(entries, weights, batch_start + step, source_address, target_address, zero)
    for remainder_index in range(unrolled_stop, stop):
        _add_gathered_row(entries, weights, remainder_index, source_address, target_address, zero)


@jit_inline
def _add_gathered_row(
    entries: Array, weights: Array | None, entry_index: int, source_address: int, target_address: int, zero: Any
) -> None:
    """Add row `entry_index` at `source_address`, times the entry's weight, to its output row at `target_address`."""
    row_bytes = sizeof_vector(zero)
    row = decode_row(np.int64(entries[np.uint64(entry_index)]))
    weight = 1.0 if weights is None else weights[np.uint64(entry_index)]
    add_scaled_vector(target_address + row * row_bytes, weight, source_address + entry_index * row_bytes, zero)
