"""The entries of the edge cache, and their kernels.

An entry is one row of the input, or its mirror image, in the stripe of its row. From the highest bits down, its 64 bits
are the column index (31), the row's offset in its bucket (16), the mirror flag (1) and the index of the row's segment
(16). Sorted entries are therefore in the order of a stripe's tiles, and stay in it when nodes are renumbered.
"""

from typing import Any

import numpy as np

from ..._typing import Array
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch, prefetch_sequential
from ..ingest.stripe_builder import MIRROR_FLAG, encode_shuffle_key

MAX_SEGMENT_COUNT = 0xFFFF
DROPPED_SEGMENT = 0xFFFF  # in a map from old to new segment indices

# Entries are uint64, and Numba keeps that type only if the other operand has it too.
_FIELD_MASK = np.uint64(0xFFFF)
_MIRROR_SHIFT = np.uint64(16)
_ROW_SHIFT = np.uint64(17)
_COLUMN_SHIFT = np.uint64(33)
_MIRROR_BIT = MIRROR_FLAG << _MIRROR_SHIFT
_COLUMN_PREFETCH_BYTES = np.uint64(2048)  # columns ascend with irregular gaps, which defeats the hardware prefetcher
_WRITE_PREFETCH_BYTES = np.uint64(1024)


@jit_inline
def _encode_entry(column: Any, row_offset: Any, segment: Any) -> Any:
    return np.uint64(column) << _COLUMN_SHIFT | np.uint64(row_offset) << _ROW_SHIFT | np.uint64(segment)


@jit_kernel
def group_entries_by_bucket(
    row: Array,
    column: Array,
    segments: Array,
    weights: Array,
    bucket_rows: np.uint32,
    include_mirrors: bool,
    bounds: Array,
    entries: Array,
    entry_weights: Array,
) -> None:
    """Fill `entries` and `entry_weights` with the coordinates, grouped by row bucket, and `bounds` with the groups.

    `weights` and `entry_weights` are empty if the graph is unweighted.
    """
    for index in range(len(row)):
        bounds[row[index] // bucket_rows + 1] += 1
        if include_mirrors and row[index] != column[index]:
            bounds[column[index] // bucket_rows + 1] += 1
    for bucket in range(1, len(bounds)):
        bounds[bucket] += bounds[bucket - 1]
    cursors = bounds.copy()
    for index in range(len(row)):
        source = row[index]
        target = column[index]
        for is_mirror in range(1 + (include_mirrors and source != target)):
            bucket = source // bucket_rows
            position = cursors[bucket]
            cursors[bucket] = position + 1
            entry = _encode_entry(target, source - bucket * bucket_rows, segments[index])
            entries[position] = entry | _MIRROR_BIT * np.uint64(is_mirror)
            if len(weights):
                entry_weights[position] = weights[index]
            source, target = target, source


@jit_kernel
def mark_live_rows(entries: Array, segment_map: Array, is_live: Array) -> None:
    """Set `is_live` for each row of a stripe that has one of `entries` in a segment that `segment_map` keeps."""
    for index in range(len(entries)):
        prefetch_sequential(entries, index)
        entry = entries[index]
        is_live[entry >> _ROW_SHIFT & _FIELD_MASK] |= segment_map[entry & _FIELD_MASK] != DROPPED_SEGMENT


@jit_kernel
def expand_index_map(is_live: Array, live_indices: Array, index_map: Array) -> None:
    """Fill `index_map` with `live_indices` where `is_live`, and elsewhere with values that keep it sorted."""
    live_count = 0
    for index in range(len(is_live)):
        index_map[index] = live_indices[np.uint64(min(live_count, len(live_indices) - 1))]
        live_count += is_live[index]


@jit_kernel
def merge_renumbered_entries(
    old_entries: Array,
    old_weights: Array,
    old_rows: tuple[int, int],
    row_map: Array,
    first_row: int,
    column_map: Array,
    segment_map: Array,
    weight_scale: float,
    other_entries: Array,
    other_weights: Array,
    entries: Array,
    weights: Array,
) -> int:
    """Merge `other_entries` with the renumbered `old_entries` into `entries`, and return their count.

    Both inputs are sorted. An old entry is kept if its row offset is in the range `old_rows` and `segment_map` keeps
    its segment. `row_map` has the new row index of each old offset, and `first_row` starts the new bucket.
    """
    is_weighted = len(weights) > 0
    start_offset = np.uint64(old_rows[0])
    offset_count = np.uint64(old_rows[1] - old_rows[0])
    end_marker = np.uint64(0xFFFF_FFFF_FFFF_FFFF)
    count = np.uint64(0)
    other_index = np.uint64(0)
    one = np.uint64(1)
    other_count = np.uint64(len(other_entries))
    other_entry = other_entries[0] if other_count else end_marker
    for index in range(len(old_entries)):
        prefetch_sequential(old_entries, index)
        old_entry = old_entries[index]
        old_offset = old_entry >> _ROW_SHIFT & _FIELD_MASK
        if old_offset - start_offset >= offset_count:
            continue
        segment = segment_map[old_entry & _FIELD_MASK]
        if segment == DROPPED_SEGMENT:
            continue
        old_column = old_entry >> _COLUMN_SHIFT
        prefetch(column_map.ctypes.data + np.uint64(4) * old_column + _COLUMN_PREFETCH_BYTES)
        prefetch(entries.ctypes.data + np.uint64(8) * count + _WRITE_PREFETCH_BYTES)
        entry = _encode_entry(column_map[old_column], row_map[old_offset] - first_row, segment)
        entry |= old_entry & _MIRROR_BIT
        while other_entry < entry:
            entries[count] = other_entry
            if is_weighted:
                weights[count] = other_weights[other_index]
            count += one
            other_index += one
            other_entry = other_entries[other_index] if other_index < other_count else end_marker
        entries[count] = entry
        if is_weighted:
            weights[count] = old_weights[index] * weight_scale
        count += one
    for index in range(np.int64(other_index), len(other_entries)):
        entries[count] = other_entries[index]
        if is_weighted:
            weights[count] = other_weights[index]
        count += one
    return int(count)


@jit_kernel
def convert_to_shuffle_keys(entries: Array, tile_width: np.uint64, keys: Array, segment_ends: Array) -> None:
    """Fill `keys` with the shuffle keys of the sorted `entries`, for tiles of `tile_width` columns.

    Also raise `segment_ends`, for each row, to one more than the highest segment index of its entries.
    """
    tile = np.uint64(0)
    first_column = np.uint64(0)
    for index in range(len(entries)):
        prefetch_sequential(entries, index)
        prefetch_sequential(keys, index)
        entry = entries[index]
        column = entry >> _COLUMN_SHIFT
        if column - first_column >= tile_width:
            tile = column // tile_width
            first_column = tile * tile_width
        row_offset = entry >> _ROW_SHIFT & _FIELD_MASK
        segment_ends[row_offset] = max(segment_ends[row_offset], np.uint16((entry & _FIELD_MASK) + np.uint64(1)))
        keys[index] = encode_shuffle_key(row_offset, tile, column - first_column) | entry >> _MIRROR_SHIFT & MIRROR_FLAG
