"""Extraction of the tiles of induced subgraphs from the tiles of their parent graph.

Rows keep their order, so entries are only scattered to their new tiles, each of which receives sorted runs.

A *group* is the node set of one subgraph. A *node code* has 64 bits. From the high end, they hold the node's group
counted from 1, or 0 for none (32 bits), its bucket in the subgraph (16 bits), and its row in that bucket (16 bits).
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ..._typing import Array
from ...kernels.buffers import empty
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch_sequential
from ...kernels.spmm import needs_prefetching, prefetch_column
from ...kernels.tile_block import TileBlock, get_kernel_weights
from ...kernels.tile_encoding import INDEX_BITS, INDEX_MASK, decode_column, decode_row, encode_entry
from ...runtime.partitioning import AxisPartition, RowRange
from ...runtime.threads import run_parallel

# A function that returns one thread's part of the parent's tiles. `extract_subgraph_tiles` calls it twice.
TileLoader = Callable[[], Iterable[TileBlock]]

_CODE_GROUP_SHIFT = 2 * INDEX_BITS
# A row target packs a row's group, the index of the first tile of its new stripe, and its row in the new bucket.
_TARGET_TILE_BITS = 24
_TARGET_TILE_MASK = (1 << _TARGET_TILE_BITS) - 1
_TARGET_GROUP_SHIFT = _TARGET_TILE_BITS + INDEX_BITS
# The distance in entries between the threads' slots for discarded entries, which puts them in different cache lines.
_DISCARD_SLOT_STRIDE = 32
_EMPTY_ENTRIES = np.empty(0, np.uint32)
_EMPTY_WEIGHTS = np.empty(0)
_EMPTY_ROWS = np.empty(0, np.int64)


def compute_node_codes(groups: Array, axes: list[AxisPartition]) -> Array:
    """Return the node codes for `groups`, which has each node's index into the subgraphs' `axes`, or −1."""
    codes = empty(len(groups), np.int64)
    _assign_node_codes(groups, np.array([1, *(axis.bucket_rows for axis in axes)]), codes)
    return codes


def split_values_by_group(groups: Array, values: Array, axes: list[AxisPartition]) -> list[Array]:
    """Split `values`, one per node, into an array for each group. `axes` gives the sizes of the `groups`."""
    offsets = list(accumulate((axis.size for axis in axes), initial=0))
    sorted_values = _sort_values_by_group(groups, values, np.array(offsets))
    return [sorted_values[start:stop] for start, stop in pairwise(offsets)]


def extract_subgraph_tiles(
    loaders: Sequence[TileLoader], node_codes: Array, row_ranges: list[RowRange], weighted: bool
) -> list[TileBlock]:
    """Return, for each group in `node_codes`, the tiles of its induced subgraph in its range of `row_ranges`.

    Each of the `loaders` runs in its own thread, once to count the entries of each new tile and once to copy them.
    """
    thread_count = len(loaders)
    # For each group: the index that its tile (0, 0) would have, its tiles per stripe, and its first and end bucket.
    layout = np.zeros((len(row_ranges) + 1, 4), np.int64)
    tile_count = 1  # tile 0 receives the discarded entries
    for group, rows in enumerate(row_ranges, 1):
        stripe_tile_count = rows.axis.bucket_count
        base_tile = tile_count - rows.buckets.start * stripe_tile_count
        layout[group] = (base_tile, stripe_tile_count, rows.buckets.start, rows.buckets.stop)
        tile_count += len(rows.buckets) * stripe_tile_count

    def scatter_entries(initial_cursors: Array, output_entries: Array, output_weights: Array) -> Array:
        """Scatter all tiles from `initial_cursors`, which has a row per thread, and return the final cursors."""

        def scatter_thread_entries(thread_index: int) -> Array:
            """Scatter the entries of the tiles of `loaders[thread_index]`, and return that thread's final cursors."""
            cursors = initial_cursors[thread_index].copy()
            for block in loaders[thread_index]():
                _scatter_entries_to_subgraphs(
                    block.offsets,
                    block.entries,
                    get_kernel_weights(block),
                    block.rows.start,
                    block.columns.bucket_rows,
                    node_codes,
                    layout,
                    cursors,
                    output_entries,
                    output_weights,
                )
            return cursors

        return np.array(run_parallel(thread_count, scatter_thread_entries, range(thread_count)))

    entry_counts = scatter_entries(np.zeros((thread_count, tile_count), np.int64), _EMPTY_ENTRIES, _EMPTY_WEIGHTS)
    tile_offsets = entry_counts.sum(axis=0).cumsum()  # the end offset of each tile
    write_offsets = tile_offsets - entry_counts[::-1].cumsum(axis=0)[::-1]
    write_offsets[:, 0] = tile_offsets[-1] + _DISCARD_SLOT_STRIDE * np.arange(thread_count)
    entries = empty(write_offsets[-1, 0] + 1, np.uint32)
    weights = np.ones(len(entries)) if weighted else _EMPTY_WEIGHTS
    scatter_entries(write_offsets, entries, weights)
    return _slice_tile_blocks(row_ranges, tile_offsets, entries, weights if weighted else None)


def compute_row_sums(tiles: TileBlock, *, ignore_weights: bool = False) -> Array:
    """Return the sum of the weights in each row of `tiles`, or its entry count if `ignore_weights`."""
    sums = np.zeros(tiles.rows.size)
    weights = _EMPTY_WEIGHTS if ignore_weights else get_kernel_weights(tiles)
    _accumulate_row_sums(tiles.offsets, tiles.entries, weights, tiles.rows.axis.bucket_rows, sums)
    return sums


def _slice_tile_blocks(
    row_ranges: list[RowRange], tile_offsets: Array, entries: Array, weights: Array | None
) -> list[TileBlock]:
    """Return a view of `entries` and `weights` for each of `row_ranges`, whose tiles are stored consecutively."""
    blocks = []
    first_tile = 0
    for rows in row_ranges:
        stripe_count = len(rows.buckets)
        stripe_tile_count = rows.axis.bucket_count
        stripe_starts = first_tile + stripe_tile_count * np.arange(stripe_count)
        offsets = tile_offsets[stripe_starts[:, None] + np.arange(stripe_tile_count + 1)]
        span = slice(tile_offsets[first_tile], tile_offsets[first_tile + stripe_count * stripe_tile_count])
        block_weights = None if weights is None else weights[span]
        blocks.append(TileBlock(rows, rows.axis, offsets - span.start, entries[span], block_weights, _EMPTY_ROWS))
        first_tile += stripe_count * stripe_tile_count
    return blocks


@jit_inline
def _get_code_bucket(code: int) -> int:
    """Return the bucket field of the node code `code`."""
    return (code >> INDEX_BITS) & INDEX_MASK


@jit_kernel
def _assign_node_codes(groups: Array, bucket_rows: Array, codes: Array) -> None:
    """Give the nodes of each group consecutive `codes`, starting a new bucket after `bucket_rows[group + 1]` rows."""
    next_codes = np.arange(len(bucket_rows)) * (1 << _CODE_GROUP_SHIFT)
    for node in range(len(groups)):
        group = np.uint64(groups[node] + 1)
        code = next_codes[group]
        codes[node] = code
        is_bucket_full = (code & INDEX_MASK) + 1 == bucket_rows[group]
        next_code = (code | INDEX_MASK) + 1 if is_bucket_full else code + 1
        next_codes[group] = next_code * (group > 0)  # membership is unpredictable, so nothing branches on it


@jit_kernel
def _sort_values_by_group(groups: Array, values: Array, cursors: Array) -> Array:
    """Counting-sort `values` by `groups`, dropping group −1. `cursors` has the groups' offsets, and is overwritten."""
    sorted_values = np.empty(cursors[-1], values.dtype)
    for node in range(len(groups)):
        group = groups[node]
        if group >= 0:
            sorted_values[cursors[group]] = values[node]
            cursors[group] += 1
    return sorted_values


@jit_kernel
def _scatter_entries_to_subgraphs(
    offsets: Array,
    entries: Array,
    weights: Array,
    first_row: int,
    bucket_rows: int,
    node_codes: Array,
    layout: Array,
    cursors: Array,
    output_entries: Array,
    output_weights: Array,
) -> None:
    """Copy each entry whose endpoints are in the same group to the cursor of its new tile, and advance `cursors`.

    If `output_entries` is empty, only the cursors advance. Whether an entry is kept is unpredictable, so nothing
    branches on it: a discarded entry is written to tile 0, whose cursor does not advance.
    """
    row_targets = np.empty(min(bucket_rows, len(node_codes)), np.int64)
    for bucket in range(len(offsets)):
        row_codes = node_codes[first_row + bucket * bucket_rows : first_row + (bucket + 1) * bucket_rows]
        for row in range(len(row_codes)):
            group = row_codes[row] >> _CODE_GROUP_SHIFT
            new_bucket = _get_code_bucket(row_codes[row])
            first_tile = layout[group, 0] + new_bucket * layout[group, 1]
            target = group << _TARGET_GROUP_SHIFT | first_tile << INDEX_BITS | (row_codes[row] & INDEX_MASK)
            row_targets[row] = target if layout[group, 2] <= new_bucket < layout[group, 3] else -1
        for tile in range(offsets.shape[1] - 1):
            column_codes = node_codes[tile * bucket_rows :]
            should_prefetch = needs_prefetching(offsets[bucket, tile + 1] - offsets[bucket, tile], bucket_rows)
            for index in range(offsets[bucket, tile], offsets[bucket, tile + 1]):
                entry = entries[np.uint64(index)]
                prefetch_sequential(entries, index)
                if should_prefetch:
                    prefetch_column(column_codes, entries, index)
                target = row_targets[np.uint64(decode_row(entry))]
                column_code = column_codes[np.uint64(decode_column(entry))]
                is_kept = np.int64(target >> _TARGET_GROUP_SHIFT == column_code >> _CODE_GROUP_SHIFT)
                first_tile = (target >> INDEX_BITS) & _TARGET_TILE_MASK
                new_tile = np.uint64((first_tile + _get_code_bucket(column_code)) * is_kept)
                position = cursors[new_tile]
                cursors[new_tile] = position + is_kept
                if len(output_entries):
                    output_entries[np.uint64(position)] = encode_entry(target & INDEX_MASK, column_code & INDEX_MASK)
                    if len(weights) and len(output_weights):
                        output_weights[np.uint64(position)] = weights[np.uint64(index)]


@jit_kernel
def _accumulate_row_sums(offsets: Array, entries: Array, weights: Array, bucket_rows: int, sums: Array) -> None:
    """Add each entry's weight, or 1 if `weights` is empty, to its row of `sums`."""
    for bucket in range(len(offsets)):
        bucket_sums = sums[bucket * bucket_rows :]
        for index in range(offsets[bucket, 0], offsets[bucket, -1]):
            prefetch_sequential(entries, index)
            row = np.uint64(decode_row(entries[np.uint64(index)]))
            bucket_sums[row] += weights[np.uint64(index)] if len(weights) else 1.0
