"""The change in the cut when each node joins the prefix of a ranking, computed in one pass over the edges."""

import functools

import numpy as np

from ..._typing import Array
from ...engine import Tall, TileBlock, fold_tiles
from ...kernels.buffers import zeros
from ...kernels.cg_updates import flatten_block
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch, prefetch_sequential
from ...kernels.spmm import needs_prefetching
from ...kernels.tile_encoding import decode_column, decode_row
from ...runtime.partitioning import RowRange
from ..random_walk import RandomWalk

_PREFETCH_DISTANCE = 96  # the number of tile entries between a prefetch and the access


def compute_cut_gains(walk: RandomWalk, ranks: Tall) -> Tall:
    """Return, for each column of `ranks`, the change in the cut when each node joins the nodes that rank before it.

    A node's gain is the weight of its edges to later nodes, minus the weight of the edges to it from earlier nodes.
    """
    graph = walk.graph
    if walk.transitions.is_reversible:
        signed_tiles = [(graph.rows.tiles, 1.0, -1.0)]
    else:
        signed_tiles = [(graph.rows.tiles, 1.0, 0.0), (graph.columns.tiles, 0.0, -1.0)]
    partial_gains = [
        fold_tiles(tiles, _fold_gains, [ranks], ranks, later_sign, earlier_sign, width=ranks.width, dtype=np.float64)
        for tiles, later_sign, earlier_sign in signed_tiles
    ]
    return functools.reduce(Tall.__add__, partial_gains)


def _fold_gains(
    gains: Array | None,
    tiles: TileBlock,
    columns: RowRange,
    column_ranks: Array,
    row_ranks: Array,
    later_sign: float,
    earlier_sign: float,
) -> Array:
    """Add each edge's weight to its row of `gains`, times a sign that depends on the ranks of its endpoints.

    The sign is `later_sign` if the column ranks after the row, `earlier_sign` if before, and 0 if they are equal.
    """
    gains = zeros(row_ranks.shape) if gains is None else gains
    _accumulate_gains(
        tiles.get_offsets(columns),
        flatten_block(tiles.entries),
        None if tiles.weights is None else flatten_block(tiles.weights),
        flatten_block(column_ranks),
        flatten_block(row_ranks),
        later_sign,
        earlier_sign,
        gains,
        tiles.rows.axis.bucket_rows,
        columns.axis.bucket_rows,
    )
    return gains


@jit_inline
def _accumulate_tile_gains(
    entries: Array,
    weights: Array | None,
    entry_range: range,
    column_ranks: Array,
    row_ranks: Array,
    signs: Array,
    gains: Array,
    lane_count: int,
    should_prefetch: bool,
) -> None:
    """Add the signed weights of the entries in `entry_range`, which belong to one tile, to `gains`.

    `signs` has the factors for a column whose rank is equal to, greater than and less than the row's, in that order.
    """
    for index in entry_range:
        prefetch_sequential(entries, index)
        if should_prefetch:
            prefetch_entry = np.int64(entries[np.uint64(min(index + _PREFETCH_DISTANCE, len(entries) - 1))])
            prefetch(np.int64(row_ranks.ctypes.data) + 4 * lane_count * decode_row(prefetch_entry))
            prefetch(np.int64(gains.ctypes.data) + 8 * lane_count * decode_row(prefetch_entry))
        entry = np.int64(entries[np.uint64(index)])
        weight = 1.0 if weights is None else weights[np.uint64(index)]
        for lane in range(lane_count):
            row = np.uint64(lane_count * decode_row(entry) + lane)
            column = np.uint64(lane_count * decode_column(entry) + lane)
            row_rank = row_ranks[row]
            column_rank = column_ranks[column]
            gains[row] += weight * signs[np.uint64((column_rank > row_rank) + 2 * (column_rank < row_rank))]


@jit_kernel
def _accumulate_gains(
    offsets: Array,
    entries: Array,
    weights: Array | None,
    column_ranks: Array,
    row_ranks: Array,
    later_sign: float,
    earlier_sign: float,
    gains: Array,
    tile_height: int,
    tile_width: int,
) -> None:
    """Add the signed edge weights of all tiles to `gains`. The ranks are flattened, with one lane per column."""
    lane_count = gains.shape[1]
    signs = np.array([0.0, later_sign, earlier_sign])
    for bucket in range(len(offsets)):
        bucket_ranks = row_ranks[lane_count * bucket * tile_height :]
        bucket_gains = gains.reshape(-1)[lane_count * bucket * tile_height :]
        for tile in range(offsets.shape[1] - 1):
            entry_range = range(offsets[bucket, tile], offsets[bucket, tile + 1])
            tile_ranks = column_ranks[lane_count * tile * tile_width :]
            should_prefetch = needs_prefetching(len(entry_range), tile_width, 12 * lane_count * tile_height)
            if lane_count == 1:  # a constant lane count lets the compiler remove the inner loop
                _accumulate_tile_gains(
                    entries, weights, entry_range, tile_ranks, bucket_ranks, signs, bucket_gains, 1, should_prefetch
                )
            else:
                _accumulate_tile_gains(
                    entries,
                    weights,
                    entry_range,
                    tile_ranks,
                    bucket_ranks,
                    signs,
                    bucket_gains,
                    lane_count,
                    should_prefetch,
                )
