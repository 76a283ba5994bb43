"""Construction of one stripe: the entries of a row bucket are sorted, duplicates are merged, and the file is written.

Entries arrive as 64-bit shuffle keys. From the highest bits down, a key has the column bucket, the 32-bit tile entry,
and one flag that marks the mirror image of an input row.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from ..._typing import Array
from ...engine import StoredTiles, Stripe
from ...kernels.buffers import empty
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch, prefetch_sequential
from ...kernels.tile_encoding import INDEX_BITS, INDEX_MASK, decode_column, decode_row

# "once": duplicates are one edge of weight 1.
# "mirror": duplicates are summed, but an edge list that has every edge in both directions counts each once.
DuplicatePolicy = Literal["once", "sum", "max", "mirror"]

# Keys are uint64, and Numba keeps that type only if the other operand has it too.
MIRROR_FLAG = np.uint64(1)
_FLAG_BITS = np.uint64(1)
_ROW_BITS = np.uint64(INDEX_BITS)
_ROW_MASK = np.uint64(INDEX_MASK)
_ENTRY_BITS = np.uint64(2 * INDEX_BITS)
_KEY_COLUMN_SHIFT = _FLAG_BITS + _ROW_BITS
_KEY_TILE_SHIFT = _FLAG_BITS + _ENTRY_BITS

_MIN_TILE_SORT_ENTRIES = 500  # the minimum mean number of entries per tile for sorting each tile separately


@dataclass(frozen=True)
class StripeStatistics:
    """Statistics of one or more stripes. `+` combines those of disjoint sets of stripes."""

    input_count: int = 0  # the number of entries before duplicates are merged
    distinct_count: int = 0
    entry_count: int = 0  # the number of distinct non-zero entries
    loop_count: int = 0
    distinct_loop_count: int = 0  # the number of distinct loops, including those of weight 0
    degree_sum: float = 0.0
    min_weight: float = np.inf
    max_magnitude: float = 0.0
    has_integer_weights: bool = True
    is_weighted: bool = False
    max_stripe_bytes: int = 0
    total_bytes: int = 0
    checksum: int = 0
    # Counts of off-diagonal entries, which are computed only under the policy "mirror".
    mirrored_count: int = 0  # entries that the input has in both directions, with equal weights
    mismatched_count: int = 0  # entries that the input has in both directions, with different weights
    unmirrored_count: int = 0  # entries that the input has in only one direction

    def __add__(self, other: StripeStatistics) -> StripeStatistics:
        reducers: dict[str, Callable[[Any, Any], Any]] = {
            "min_weight": min,
            "max_magnitude": max,
            "has_integer_weights": min,
            "is_weighted": max,
            "max_stripe_bytes": max,
            "checksum": lambda left, right: (left + right) % 2**64,
        }
        combined = {
            name: reducers.get(name, operator.add)(value, getattr(other, name)) for name, value in vars(self).items()
        }
        return StripeStatistics(**combined)


@jit_inline
def encode_shuffle_key(row_offset: Any, column_bucket: Any, column_offset: Any) -> Any:
    """Pack `column_bucket` and an entry's offsets within its tile into a key whose mirror flag is clear."""
    return column_bucket << _KEY_TILE_SHIFT | column_offset << _KEY_COLUMN_SHIFT | row_offset << _FLAG_BITS


def build_stripe(
    tiles: StoredTiles,
    bucket: int,
    keys: Array,
    weights: Array | None,
    duplicate_policy: DuplicatePolicy,
    is_sorted: bool = False,
) -> StripeStatistics:
    """Sort and merge the shuffle `keys` and `weights` of `bucket`, and write its stripe. `keys` is overwritten.

    If `is_sorted`, the keys are already in order, apart from their mirror flags.
    """
    offsets = np.zeros(tiles.columns.bucket_count + 1, np.int64)
    entries = empty(len(keys), np.uint32)
    row_counts = np.zeros(tiles.rows.get_range(bucket, bucket + 1).size, np.uint32)
    merged_weights: Array | None = None
    if duplicate_policy == "once" or (duplicate_policy == "max" and weights is None):
        (_split_into_tiles if is_sorted else _sort_into_tiles)(keys, offsets, entries)
        entry_count, loop_count = _remove_duplicates(bucket, offsets, entries, row_counts)
        distinct_count = entry_count
        distinct_loop_count = loop_count
        mirror_counts = (0, 0, 0)
        degrees = row_counts.astype(np.float64)
        min_weight = 1.0 if entry_count else np.inf
        max_magnitude = 1.0 if entry_count else 0.0
        has_integer_weights = True
    else:
        weights = np.ones(len(keys)) if weights is None else weights
        weights, index_bit_count = (weights, 0) if is_sorted else _sort_weighted_keys(keys, weights)
        merged_weights = empty(len(keys), np.float64)
        degrees = np.zeros(len(row_counts))
        entry_count, distinct_count, loop_count, distinct_loop_count, mirror_counts = _merge_duplicates(
            keys,
            index_bit_count,
            weights,
            bucket,
            duplicate_policy == "max",
            duplicate_policy == "mirror",
            offsets,
            entries,
            merged_weights,
            row_counts,
            degrees,
        )
        merged_weights = merged_weights[:entry_count]
        min_weight, max_magnitude, has_integer_weights, is_float32_exact = _summarize_weights(merged_weights)
        if not entry_count or min_weight == max_magnitude == 1:
            merged_weights = None
        elif is_float32_exact:
            merged_weights = merged_weights.astype(np.float32)
    stripe = Stripe(np.maximum.accumulate(offsets), entries[:entry_count], merged_weights, row_counts, degrees)
    stripe_bytes = stripe.entries.nbytes + (0 if merged_weights is None else merged_weights.nbytes)
    file_checksum = stripe.write(tiles.get_stripe_location(bucket))
    mirrored_count, mismatched_count, unmirrored_count = mirror_counts
    return StripeStatistics(
        input_count=len(keys),
        distinct_count=distinct_count,
        entry_count=entry_count,
        loop_count=loop_count,
        distinct_loop_count=distinct_loop_count,
        degree_sum=float(degrees.sum()),
        min_weight=min_weight,
        max_magnitude=max_magnitude,
        has_integer_weights=has_integer_weights,
        is_weighted=merged_weights is not None,
        max_stripe_bytes=stripe_bytes,
        total_bytes=stripe_bytes,
        checksum=file_checksum * (2 * bucket + 1) % 2**64,
        mirrored_count=mirrored_count,
        mismatched_count=mismatched_count,
        unmirrored_count=unmirrored_count,
    )


def _sort_into_tiles(keys: Array, offsets: Array, entries: Array) -> None:
    """Fill `entries` with the tile entries of `keys` in sorted order, and `offsets` with the bounds of the tiles.

    A 32-bit entry sorts twice as fast as a 64-bit key, which amortises one sort call per tile if the mean tile size
    is at least `_MIN_TILE_SORT_ENTRIES`.
    """
    should_sort_per_tile = len(keys) >= _MIN_TILE_SORT_ENTRIES * len(offsets)
    if not should_sort_per_tile:
        keys.sort()
    _scatter_to_tiles(keys, offsets, entries)
    if should_sort_per_tile:
        for start, stop in pairwise(offsets.tolist()):
            entries[start:stop].sort()


def _sort_weighted_keys(keys: Array, weights: Array) -> tuple[Array, int]:
    """Sort `keys` in place, with each key's original index packed into its low bits to avoid an argsort.

    Returns `(weights, index_bit_count)`. If key and index need more than 64 bits, falls back to argsort and
    returns the permuted weights with `index_bit_count = 0`.
    """
    index_bit_count = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bit_count > 64:
        order = np.argsort(keys)
        keys[:] = keys[order]
        return weights[order], 0
    _pack_indices(keys, np.uint64(index_bit_count))
    keys.sort()
    return weights, index_bit_count


@jit_kernel
def _pack_indices(keys: Array, bit_count: np.uint64) -> None:
    """Shift each of `keys` left by `bit_count`, and store its index in the low bits."""
    for index in range(len(keys)):
        keys[index] = keys[index] << bit_count | np.uint64(index)


@jit_kernel
def _scatter_to_tiles(keys: Array, offsets: Array, entries: Array) -> None:
    """Group `keys` by tile into `entries` with a stable counting sort, and fill `offsets` with the tile bounds."""
    cursors = np.zeros(len(offsets), np.uint64)
    for index in range(len(keys)):
        prefetch_sequential(keys, index)
        offsets[(keys[index] >> _KEY_TILE_SHIFT) + np.uint64(1)] += 1
    for tile in range(1, len(offsets)):
        offsets[tile] += offsets[tile - 1]
        cursors[tile] = offsets[tile]
    for key in keys:
        tile = key >> _KEY_TILE_SHIFT
        position = cursors[tile]
        cursors[tile] = position + np.uint64(1)
        entries[position] = key >> _FLAG_BITS
        prefetch(entries.ctypes.data + np.uint64(4) * position + np.uint64(128))


@jit_kernel
def _split_into_tiles(keys: Array, offsets: Array, entries: Array) -> None:
    """Fill `entries` with the tile entries of the sorted `keys`, and `offsets` with the tile bounds."""
    for index in range(len(keys)):
        entries[index] = keys[index] >> _FLAG_BITS
    for tile in range(len(offsets)):
        offsets[tile] = np.searchsorted(keys, np.uint64(tile) << _KEY_TILE_SHIFT)


@jit_kernel
def _remove_duplicates(bucket: int, offsets: Array, entries: Array, row_counts: Array) -> tuple[int, int]:
    """Deduplicate the sorted `entries` in place, updating `offsets` and `row_counts`. Return entry and loop counts."""
    entry_count = 0
    loop_count = 0
    start = 0
    for tile in range(len(offsets) - 1):
        previous_entry = np.int64(-1)
        stop = offsets[tile + 1]
        for index in range(start, stop):
            entry = np.int64(entries[np.uint64(index)])
            is_new = entry != previous_entry
            previous_entry = entry
            entries[np.uint64(entry_count)] = entry
            entry_count += is_new
            loop_count += is_new & (tile == bucket) & (decode_column(entry) == decode_row(entry))
            row_counts[np.uint64(decode_row(entry))] += is_new
        start = stop
        offsets[tile + 1] = entry_count
    return entry_count, loop_count


@jit_kernel
def _merge_duplicates(
    keys: Array,
    index_bit_count: int,
    weights: Array,
    bucket: int,
    use_max: bool,
    detect_mirrors: bool,
    offsets: Array,
    entries: Array,
    merged_weights: Array,
    row_counts: Array,
    degrees: Array,
) -> tuple[int, int, int, int, tuple[int, int, int]]:
    """Merge the `weights` of equal sorted `keys` by sum or maximum, and drop the entries whose weight is then zero.

    Fills `offsets`, `entries`, `merged_weights`, `row_counts` and `degrees`; the `offsets` of empty tiles stay 0.
    Returns counts of `StripeStatistics`: entries, distinct entries, loops, distinct loops, and the mirrored,
    mismatched and unmirrored entries.
    """
    entry_count = distinct_count = loop_count = distinct_loop_count = 0
    mirrored_count = mismatched_count = unmirrored_count = 0
    key_shift = np.uint64(index_bit_count) + _FLAG_BITS
    index_mask = np.uint64((1 << index_bit_count) - 1)
    diagonal_tile = np.uint64(bucket) << _ROW_BITS
    # The state of the current group of equal keys.
    # Bit 0 of `direction_flags` marks an input row, and bit 1 a mirror image.
    forward_sum = 0.0
    backward_sum = 0.0
    max_weight = -np.inf
    direction_flags = 0
    for index in range(len(keys)):
        prefetch(weights.ctypes.data + np.uint64(8) * (keys[np.uint64(min(index + 32, len(keys) - 1))] & index_mask))
        key = keys[index] >> key_shift
        is_mirror = int(keys[index] >> np.uint64(index_bit_count) & MIRROR_FLAG != 0)
        weight = weights[keys[index] & index_mask if index_bit_count else np.uint64(index)]
        forward_sum += weight * (1 - is_mirror)
        backward_sum += weight * is_mirror
        max_weight = max(max_weight, weight)
        direction_flags |= 1 << is_mirror
        if index + 1 < len(keys) and keys[np.uint64(index + 1)] >> key_shift == key:
            continue
        weight = max_weight if use_max else forward_sum + backward_sum
        row = key & _ROW_MASK
        is_loop = key >> _ROW_BITS == diagonal_tile | row
        if detect_mirrors and not is_loop:
            if direction_flags != 0b11:
                unmirrored_count += 1
            elif abs(forward_sum - backward_sum) <= 1e-12 * abs(weight):  # equal up to the order of summation
                mirrored_count += 1
                weight /= 2
            else:
                mismatched_count += 1
        distinct_count += 1
        distinct_loop_count += is_loop
        if weight != 0:
            entries[np.uint64(entry_count)] = key
            merged_weights[np.uint64(entry_count)] = weight
            entry_count += 1
            loop_count += is_loop
            row_counts[row] += 1
            degrees[row] += abs(weight)
            offsets[(key >> _ENTRY_BITS) + np.uint64(1)] = entry_count
        forward_sum = 0.0
        backward_sum = 0.0
        max_weight = -np.inf
        direction_flags = 0
    mirror_counts = (mirrored_count, mismatched_count, unmirrored_count)
    return entry_count, distinct_count, loop_count, distinct_loop_count, mirror_counts


@jit_kernel
def _summarize_weights(weights: Array) -> tuple[float, float, bool, bool]:
    """Return the minimum of `weights`, the maximum magnitude, and whether all are integers and exact in float32."""
    min_weight = np.inf
    max_magnitude = 0.0
    are_integers = True
    is_float32_exact = True
    for weight in weights:
        min_weight = min(min_weight, weight)
        max_magnitude = max(max_magnitude, abs(weight))
        are_integers &= np.floor(weight) == weight
        is_float32_exact &= np.float32(weight) == weight
    return min_weight, max_magnitude, are_integers, is_float32_exact
