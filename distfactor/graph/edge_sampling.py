"""The random split of a matrix A into held-out entries T and training entries A − T, for cross-validation.

An entry's random bits are a hash of its coordinates, so they are the same for its mirror image, in the transpose
and on every worker.
"""

from typing import NamedTuple

import numpy as np

from .._typing import Array
from ..kernels.buffers import empty
from ..kernels.hashing import splitmix64
from ..kernels.jit import jit_inline, jit_kernel
from ..kernels.simd import prefetch_sequential
from ..kernels.tile_block import TileBlock
from ..kernels.tile_encoding import decode_column, decode_row


class Holdout(NamedTuple):
    """The parameters of one random split."""

    seed: int
    fraction: float  # the probability that an entry is held out
    weights_are_counts: bool  # whether a weight is a count whose units are held out independently
    symmetric: bool  # whether an entry and its mirror image get the same random bits
    include_loops: bool = True  # whether diagonal entries may be held out


def sample_entries(tiles: TileBlock, holdout: Holdout, transposed: bool, held_out: bool) -> TileBlock:
    """Return the held-out entries T of `tiles` if `held_out`, else A − T. If `transposed`, `tiles` are those of Aᵀ."""
    entry_count = int(tiles.offsets[-1, -1] - tiles.offsets[0, 0])
    offsets = np.array(tiles.offsets)
    entries = empty(entry_count, np.uint32)
    weights = None if tiles.weights is None else empty(entry_count, tiles.weights.dtype)
    tile_layout = (tiles.rows.start, tiles.rows.axis.bucket_rows, tiles.columns.bucket_rows)
    holdout_parameters = (np.uint64(holdout.seed), *holdout[1:])
    kept_count = _filter_entries(
        offsets, tiles.entries, tiles.weights, tile_layout, holdout_parameters, transposed, held_out, entries, weights
    )
    return tiles._replace(
        offsets=offsets, entries=entries[:kept_count], weights=None if weights is None else weights[:kept_count]
    )


@jit_inline
def hash_edge(source: int, target: int, seed: np.uint64) -> np.uint64:
    """Return 64 pseudorandom bits for the ordered pair of node indices `source` and `target`, under `seed`."""
    return splitmix64(splitmix64(seed + np.uint64(1)) + np.uint64(source << 32 | target))


@jit_inline
def to_unit_interval(bits: np.uint64) -> float:
    """Convert the upper 53 of 64 random `bits` to a uniform variate between 0 and 1."""
    return (np.int64(bits >> np.uint64(11)) + 0.5) / 2.0**53


@jit_inline
def _draw_binomial_variate(trial_count: float, probability: float, bits: np.uint64) -> float:
    """Convert random `bits` to a binomial variate by inversion, or by a normal approximation if P(0) < exp(−200)."""
    if trial_count * -np.log1p(-probability) > 200:
        normal_variate = np.sqrt(-2 * np.log(to_unit_interval(bits))) * np.cos(
            2 * np.pi * to_unit_interval(splitmix64(bits))
        )
        standard_deviation = np.sqrt(trial_count * probability * (1 - probability))
        return min(max(np.rint(trial_count * probability + normal_variate * standard_deviation), 0.0), trial_count)
    remaining_mass = 1 - to_unit_interval(bits)
    mass = (1 - probability) ** trial_count
    success_count = 0.0
    while remaining_mass > mass and success_count < trial_count and mass > 0:
        remaining_mass -= mass
        mass *= (trial_count - success_count) / (success_count + 1) * probability / (1 - probability)
        success_count += 1
    return success_count


@jit_kernel
def _filter_entries(
    offsets: Array,
    entries: Array,
    weights: Array | None,
    tile_layout: tuple[int, int, int],
    holdout: tuple[np.uint64, float, bool, bool, bool],
    transposed: bool,
    held_out: bool,
    kept_entries: Array,
    kept_weights: Array | None,
) -> int:
    """Copy T if `held_out`, else A − T, to `kept_entries` and `kept_weights`. Update `offsets`; return the count."""
    first_row, tile_height, tile_width = tile_layout
    seed, fraction, weights_are_counts, is_symmetric, include_loops = holdout
    kept_count = 0
    # The integer form of `to_unit_interval(bits) < fraction`.
    threshold = np.uint64(np.ceil(fraction * 2.0**53 - 0.5))
    for bucket in range(len(offsets)):
        for tile in range(offsets.shape[1] - 1):
            start = offsets[bucket, tile]
            offsets[bucket, tile] = kept_count
            for index in range(start, offsets[bucket, tile + 1]):
                entry = np.int64(entries[np.uint64(index)])
                prefetch_sequential(entries, index)
                row = first_row + bucket * tile_height + decode_row(entry)
                column = tile * tile_width + decode_column(entry)
                is_swapped = row > column if is_symmetric else transposed
                bits = hash_edge(column if is_swapped else row, row if is_swapped else column, seed)
                is_eligible = include_loops | (row != column)
                is_held_out = is_eligible & (bits >> np.uint64(11) < threshold)
                kept_entries[np.uint64(kept_count)] = entry
                if weights is None or kept_weights is None:
                    kept_count += is_held_out == held_out
                    continue
                weight = weights[np.uint64(index)]
                if weights_are_counts and weight != 1:
                    held_out_weight = is_eligible * _draw_binomial_variate(weight, fraction, bits)
                else:
                    held_out_weight = is_held_out * weight
                kept_weight = held_out_weight if held_out else weight - held_out_weight
                kept_weights[np.uint64(kept_count)] = kept_weight
                kept_count += kept_weight != 0
        offsets[bucket, -1] = kept_count
    return kept_count
