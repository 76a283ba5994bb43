"""Unit-free edge weights for cross-validation, with outliers winsorised."""

import numpy as np

from ..engine import MappedTiles, Tiles, multiply_tiles, sum_columns
from ..graph.graph import Graph
from ..kernels.tile_block import TileBlock
from ..linalg.operators import build_constant_column

_MAX_ROW_NORM_FRACTION = 0.25  # the maximum ratio of one squared weight to the mean squared row norm
_MIN_SQUARE_RATIO = 4.0  # the minimum ratio of limit² to the mean squared weight; keeps the limit positive
_MAX_ITERATIONS = 100


def normalize_weights(tiles: Tiles, limit: float | None) -> Tiles:
    """Return `tiles` with the weights clipped to ±`limit` and divided by `limit`, or unchanged if `limit` is None."""
    return tiles if limit is None else MappedTiles(tiles, _clip_and_scale_weights, (limit,))


def find_outlier_limit(graph: Graph) -> float:
    """Return the largest weight magnitude at which one edge cannot produce a singular value outside the noise bulk.

    Solves Huber's equation limit² = `square_ratio` · mean(min(w², limit²)) by fixed-point iteration from above. If
    `graph` has no outliers, the result is the magnitude of its largest weight.
    """
    entry_count = graph.facts.entry_count
    limit = graph.facts.max_magnitude
    square_ratio = max(_MAX_ROW_NORM_FRACTION * entry_count / max(graph.shape), _MIN_SQUARE_RATIO)
    for _ in range(_MAX_ITERATIONS):
        with graph.session("outlier-limit", 16) as session:
            squared_tiles = MappedTiles(normalize_weights(graph.rows.tiles, limit), square_weights)
            sum_of_squares = multiply_tiles(
                squared_tiles, build_constant_column(session, squared_tiles.columns, 1)
            ).reduce(sum_columns)[0]
        shrink_factor = float(np.sqrt(square_ratio * sum_of_squares / entry_count))
        if shrink_factor > 0.9:
            break
        limit *= shrink_factor
    return limit


def square_weights(tiles: TileBlock) -> TileBlock:
    """Return `tiles` with each weight squared in float64."""
    return tiles if tiles.weights is None else tiles._replace(weights=tiles.weights.astype(np.float64) ** 2)


def _clip_and_scale_weights(tiles: TileBlock, limit: float) -> TileBlock:
    """Return `tiles` with float32 weights that are divided by `limit` and clipped to ±1."""
    weights = np.ones(len(tiles.entries)) if tiles.weights is None else tiles.weights
    # Rounding to float32 also removes the last-bit differences between units.
    return tiles._replace(weights=np.clip(np.divide(weights, limit, dtype=np.float64), -1, 1).astype(np.float32))
