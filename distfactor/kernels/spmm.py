"""The sparse-dense matrix product (SpMM) on tiles.

The product is bound by memory latency, so the dense rows are packed, aligned and prefetched.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._typing import Array
from ..runtime.partitioning import RowRange
from ..runtime.threads import run_parallel
from .buffers import as_read_only, as_writable, empty, zeros
from .jit import jit_inline, jit_kernel
from .simd import (
    CACHE_LINE_BYTES,
    add_scaled_vector,
    fma,
    load,
    make_lane_tuple,
    prefetch,
    prefetch_sequential,
    sizeof_vector,
    splat,
    store,
    zero_vector,
)
from .spmm_propagation import DenseInput, add_gathered_rows, gather_source_rows, plan_propagation_ranges
from .tile_block import TileBlock
from .tile_encoding import decode_column, decode_row

PANEL_WIDTH = 16  # the maximum number of dense columns in one pass
_PREFETCH_DISTANCE = 64  # the number of entries between a prefetch and the use of its row
_L2_CACHE_BYTES = 1 << 19  # the approximate size of one core's private cache
_UNROLL_COUNT = 8  # the number of entries in one iteration of the inner loop, which the compiler unrolls
# The maximum bytes of the sums of one group of buckets, for wide rows (above 16 bytes) and for narrow rows. Multiple
# narrow rows share each fetched cache line, which outweighs the cost of exceeding the L2 cache.
_WIDE_GROUP_BYTES = 1 << 20
_NARROW_GROUP_BYTES = 1 << 22
_MAX_UNGROUPED_BUCKET_BYTES = _L2_CACHE_BYTES // 2  # the maximum size of the sums of a bucket that is processed alone
_DENSE_TILE_INPUT_BYTES = 32  # the maximum input bytes per entry that a bucket of dense tiles reads
_NO_SCALE = np.empty(0)


def pack_block(block: Array, scale: Array | None) -> Array:
    """Return diag(`scale`) `block` in row-major order, with its width padded with zeros to a power of two."""
    width = 1 << (block.shape[1] - 1).bit_length()
    allocate = zeros if width > block.shape[1] else empty
    packed = allocate((len(block), width), block.dtype)
    _pack_rows(as_read_only(block.T), _to_scale_vector(scale, block.dtype), make_lane_tuple(width), packed.reshape(-1))
    return packed


def unpack_block(packed: Array, scale: Array | None, width: int) -> Array:
    """Return the first `width` columns of diag(`scale`) `packed`, in column-major order."""
    columns = empty(packed.shape[::-1], packed.dtype)
    row_lanes = make_lane_tuple(packed.shape[1])
    _unpack_rows(as_read_only(packed.reshape(-1)), _to_scale_vector(scale, packed.dtype), row_lanes, columns)
    return columns[:width].T


def scale_rows_in_place(sums: Array, scale: Array) -> Array:
    """Return diag(`scale`) `sums`. This overwrites `sums`, which must have no other references."""
    scaled = as_writable(sums)
    _scale_rows(_to_scale_vector(scale, sums.dtype), make_lane_tuple(sums.shape[1]), scaled)
    return scaled


def accumulate_product(sums: Array | None, tiles: TileBlock, columns: RowRange, packed: Array) -> Array:
    """Add `tiles[:, columns] @ packed` to `sums` in place, and return `sums`. If `sums` is None, return the product."""
    return accumulate_block_products(sums, tiles, [(columns, packed)])


def accumulate_block_products(sums: Array | None, tiles: TileBlock, blocks: Sequence[tuple[RowRange, Array]]) -> Array:
    """Like `accumulate_product` for each `(columns, packed)` of `blocks`, which must be a valid `DenseInput`.

    One call for all blocks scans `sums` once instead of once for each, and holds the GIL for less time.
    """
    source = DenseInput(blocks)
    if sums is None:
        return _multiply_block(empty((tiles.rows.size, source.width), source.dtype), tiles, source, overwrite=True)
    return _multiply_block(sums, tiles, source, overwrite=False)


def multiply_into(sums: Array, tiles: TileBlock, packed: Array, thread_count: int) -> None:
    """Set `sums` to `tiles @ packed` on `thread_count` threads. `tiles` must be an entire square matrix."""
    source = DenseInput([(tiles.rows, packed)])

    def multiply_row_block(row_block: TileBlock) -> None:
        _multiply_block(sums[row_block.rows.start : row_block.rows.stop], row_block, source, overwrite=True)

    run_parallel(thread_count, multiply_row_block, tiles.split(thread_count))


def _multiply_block(sums: Array, tiles: TileBlock, source: DenseInput, overwrite: bool) -> Array:
    """Add the product of `tiles` and `source` to `sums`, which is first zeroed if `overwrite`, and return `sums`."""
    columns = source.columns
    offsets = tiles.get_offsets(columns)
    row_bytes = source.row_bytes
    common_arguments = (
        as_read_only(tiles.entries),
        None if tiles.weights is None else as_read_only(tiles.weights),
        as_read_only(tiles.high_degree_rows),
        make_lane_tuple(source.width),
        sums,
        tiles.rows.axis.bucket_rows,
        columns.axis.bucket_rows,
    )
    tile_ranges = plan_propagation_ranges(tiles, offsets, row_bytes)
    for tile_range in tile_ranges:
        gathered = gather_source_rows(tiles, offsets, tile_range, source)
        range_offsets = as_read_only(offsets[:, tile_range])
        _accumulate_tiles(range_offsets, None, gathered, overwrite and tile_range[0] == 0, 1, *common_arguments)
        del gathered  # so that the next range reuses its memory
    if not tile_ranges:
        group_size = _choose_group_size(tiles, row_bytes)
        _accumulate_tiles(offsets, source.bucket_addresses, None, overwrite, group_size, *common_arguments)
    return sums


def _choose_group_size(tiles: TileBlock, row_bytes: int) -> int:
    """Return the number of row buckets to process together, so that each input bucket is fetched once per group.

    A bucket of dense tiles whose sums fit in `_MAX_UNGROUPED_BUCKET_BYTES` is processed alone, so that the sums stay in
    the L2 cache. Grouping saves more memory traffic per entry as the tile density decreases.
    """
    bucket_bytes = tiles.rows.axis.bucket_rows * row_bytes
    entry_count = int(tiles.offsets[-1, -1] - tiles.offsets[0, 0])
    input_bytes_per_entry = len(tiles.offsets) * tiles.columns.size * row_bytes / max(entry_count, 1)
    if bucket_bytes <= _MAX_UNGROUPED_BUCKET_BYTES and input_bytes_per_entry <= _DENSE_TILE_INPUT_BYTES:
        return 1
    return max(1, (_WIDE_GROUP_BYTES if row_bytes > 16 else _NARROW_GROUP_BYTES) // bucket_bytes)


def _to_scale_vector(scale: Array | None, dtype: DTypeLike) -> Array:
    """Return `scale` as a read-only 1-D array of `dtype`, which is empty if `scale` is None."""
    return as_read_only((_NO_SCALE if scale is None else scale).astype(dtype, copy=False).reshape(-1))


@jit_kernel
def _pack_rows(columns: Array, scale: Array, row_lanes: Any, packed: Array) -> None:
    """Transpose `columns` into the flat row-major `packed`, multiplying row i by `scale[i]` unless `scale` is empty."""
    width = len(row_lanes)
    row_count = columns.shape[1]
    if len(columns) == width:  # a constant trip count lets the compiler transpose in registers
        for row in range(row_count):
            for column in range(width):
                value = columns[column, row]
                packed[np.uint64(row * width + column)] = value * scale[row] if len(scale) else value
        return
    for row in range(row_count):
        factor = scale[row] if len(scale) else 1
        for column in range(len(columns)):
            packed[np.uint64(row * width + column)] = columns[column, row] * factor


@jit_kernel
def _unpack_rows(packed: Array, scale: Array, row_lanes: Any, columns: Array) -> None:
    """Transpose the flat row-major `packed` into `columns`, multiplying row i by `scale[i]` unless `scale` is empty."""
    width = len(row_lanes)
    row_count = columns.shape[1]
    if len(scale):
        for row in range(row_count):
            for column in range(width):
                columns[column, row] = packed[np.uint64(row * width + column)] * scale[row]
        return
    for row in range(row_count):
        for column in range(width):
            columns[column, row] = packed[np.uint64(row * width + column)]


@jit_kernel
def _scale_rows(scale: Array, row_lanes: Any, block: Array) -> None:
    """Multiply each row of the row-major `block` by its element of `scale`, in place."""
    zero = zero_vector(block, row_lanes)
    base_address = np.int64(block.ctypes.data)
    for row in range(len(scale)):
        address = base_address + row * sizeof_vector(zero)
        store(address, fma(splat(scale[row], zero), load(address, zero), zero))


@jit_inline
def needs_prefetching(entry_count: int, column_count: int, sum_bytes: int = 0) -> bool:
    """Return whether software prefetching speeds up a tile with `entry_count` entries in `column_count` columns.

    The hardware prefetcher is faster, unless the output's `sum_bytes` exceed `_L2_CACHE_BYTES`, or the tile has fewer
    than one entry per four columns.
    """
    return sum_bytes > _L2_CACHE_BYTES or 4 * entry_count < column_count


@jit_inline
def prefetch_column(values: Array, entries: Array, entry_index: int) -> None:
    """Prefetch `values[column]` for the entry at index `entry_index + _PREFETCH_DISTANCE` of `entries`."""
    prefetch_entry = np.int64(entries[np.uint64(min(entry_index + _PREFETCH_DISTANCE, len(entries) - 1))])
    prefetch(np.int64(values.ctypes.data) + decode_column(prefetch_entry) * values.itemsize)


@jit_inline
def _add_entry_product(entry: int, weight: Any, source_address: int, target_address: int, zero: Any) -> None:
    """Add `weight` times row j at `source_address` to row i at `target_address`, where `entry` encodes (i, j)."""
    row_bytes = sizeof_vector(zero)
    add_scaled_vector(
        target_address + decode_row(entry) * row_bytes, weight, source_address + decode_column(entry) * row_bytes, zero
    )


@jit_inline
def add_rows(
    entries: Array,
    weights: Array | None,
    start: int,
    stop: int,
    source_address: int,
    target_address: int,
    zero: Any,
    should_prefetch: bool,
) -> None:
    """Add the product of a tile's `entries[start:stop]` and the rows at `source_address` to those at `target_address`.

    Each dense row is one vector of the type of `zero`. If `weights` is None, every weight is 1.
    """
    row_bytes = sizeof_vector(zero)
    unrolled_stop = stop - (stop - start) % _UNROLL_COUNT
    for batch_start in range(start, unrolled_stop, _UNROLL_COUNT):
        prefetch_sequential(entries, batch_start)
        if weights is not None:
            prefetch_sequential(weights, batch_start)
        if should_prefetch and row_bytes > 4:
            prefetch_start = min(batch_start + _PREFETCH_DISTANCE, len(entries) - _UNROLL_COUNT)
            for step in range(_UNROLL_COUNT):
                prefetch_entry = np.int64(entries[np.uint64(prefetch_start + step)])
                for line_offset in range(0, row_bytes, CACHE_LINE_BYTES):
                    prefetch(source_address + decode_column(prefetch_entry) * row_bytes + line_offset)
                    prefetch(target_address + decode_row(prefetch_entry) * row_bytes + line_offset)
        for step in range(_UNROLL_COUNT):
            entry_index = np.uint64(batch_start + step)
            entry = np.int64(entries[entry_index])
            _add_entry_product(
                entry, 1.0 if weights is None else weights[entry_index], source_address, target_address, zero
            )
    for remainder_index in range(unrolled_stop, stop):
        entry = np.int64(entries[remainder_index])
        _add_entry_product(
            entry, 1.0 if weights is None else weights[remainder_index], source_address, target_address, zero
        )


@jit_kernel
def _accumulate_tiles(
    offsets: Array,
    bucket_addresses: Array | None,
    gathered: Array | None,
    overwrite: bool,
    group_size: int,
    entries: Array,
    weights: Array | None,
    high_degree_rows: Array,
    row_lanes: Any,
    sums: Array,
    bucket_rows: int,
    column_bucket_rows: int,
) -> None:
    """Add the product of the tiles at `offsets` and a dense block to `sums`, which is first zeroed if `overwrite`.

    The dense block is either at `bucket_addresses`, with a row for each column, or `gathered`, with a row for each
    entry. With `gathered`, `offsets` describes all entries of a bucket as one tile.
    """
    zero = zero_vector(sums, row_lanes)
    row_bytes = sizeof_vector(zero)
    bucket_bytes = bucket_rows * row_bytes
    processed_count = 0
    # Float32 rounding error grows with the term count, so high-degree rows are flushed to float64 periodically.
    flushed_sums = np.zeros((len(high_degree_rows), len(row_lanes)))
    high_degree_offsets = np.zeros(len(offsets) + 1, np.int64)
    for row in high_degree_rows:  # with `np.searchsorted`, loading this kernel would import SciPy
        high_degree_offsets[row // bucket_rows + 1] += 1
    for bucket in range(len(offsets)):
        high_degree_offsets[bucket + 1] += high_degree_offsets[bucket]
    entries_until_flush = np.zeros(len(offsets), np.int64)
    for group_start in range(0, len(offsets), group_size):
        group_stop = min(group_start + group_size, len(offsets))
        if overwrite:
            sums[group_start * bucket_rows : group_stop * bucket_rows].reshape(-1)[:] = 0
        for tile in range(offsets.shape[1] - 1):
            for bucket in range(group_start, group_stop):
                target_address = np.int64(sums.ctypes.data) + bucket * bucket_rows * row_bytes
                start = offsets[bucket, tile]
                tile_stop = offsets[bucket, tile + 1]
                flush_indices = range(high_degree_offsets[bucket], high_degree_offsets[bucket + 1])
                while start < tile_stop:
                    if entries_until_flush[bucket] == 0:
                        flush_interval = max(2048, 128 * len(flush_indices)) if len(flush_indices) else len(entries)
                        entries_until_flush[bucket] = flush_interval
                        for index in flush_indices:
                            for lane in range(len(row_lanes)):
                                flushed_sums[index, lane] += sums[high_degree_rows[index], lane]
                                sums[high_degree_rows[index], lane] = 0
                    stop = min(tile_stop, start + entries_until_flush[bucket])
                    if gathered is not None:
                        source_address = np.int64(gathered.ctypes.data) + (processed_count - start) * row_bytes
                        bounds = (offsets[bucket, 0], start, stop)
                        add_gathered_rows(entries, weights, bounds, source_address, target_address, zero, bucket_bytes)
                        processed_count += stop - start
                    if bucket_addresses is not None:
                        source_address = bucket_addresses[tile]
                        entry_count = tile_stop - offsets[bucket, tile]
                        should_prefetch = needs_prefetching(entry_count, column_bucket_rows, bucket_bytes)
                        add_rows(entries, weights, start, stop, source_address, target_address, zero, should_prefetch)
                    entries_until_flush[bucket] -= stop - start
                    start = stop
    for index in range(len(high_degree_rows)):
        for lane in range(len(row_lanes)):
            sums[high_degree_rows[index], lane] += flushed_sums[index, lane]
