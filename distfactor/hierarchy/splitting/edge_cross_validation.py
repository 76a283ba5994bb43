"""Sparse edge cross-validation (Li, Levina and Zhu), which compares rank 2 with rank 1 on held-out node pairs.

A node pair is held out if its *variate*, a seeded hash of its endpoints mapped to (0, 1), is below the holdout
fraction. Holding out a non-edge does not change the fit, so non-edges are sampled for the AUC, and summed in closed
form for squared errors. Formulas call the two fitted eigenvectors u and v.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import Tall
from ...graph.edge_sampling import Holdout, hash_edge, sample_entries, to_unit_interval
from ...kernels.buffers import as_read_only, empty, take, zeros
from ...kernels.jit import jit_kernel
from ...kernels.tile_block import TileBlock
from ...kernels.tile_encoding import decode_column, decode_row
from ...runtime.partitioning import RowRange
from ...storage.arrow import to_arrow, to_numpy
from ..recursion.subgraph import SMALL_SUBGRAPH_MAX_NODES, EigenProblem, Subgraph
from .spectral_splits import compute_regularized_scale, compute_uniform_scale

_HOLDOUT_FRACTION = 0.1
_REPETITION_COUNT = 3  # the number of random holdout sets per decision
_MAX_SAMPLE_SIZE = 200_000  # the limit on the edges, and on the non-edges, sampled for one AUC
# The lower bound of the target number of sampled node pairs, which otherwise equals the number of held-out edges.
_MIN_PAIR_SAMPLE_SIZE = 10_000
# The residual tolerances up to and above `SMALL_SUBGRAPH_MAX_NODES` nodes. Held-out scores do not require convergence.
_SMALL_SUBGRAPH_TOL = 1e-4
_TOL = 3e-3
_MAX_PASSES = 60
_MIN_Z_SCORE = 4.0  # the significance threshold of `has_weight_structure`, in standard errors
_MIN_EFFECT_FRACTION = 0.25  # the minimum held-out effect, as a fraction of the fitted second eigenvalue


class _RankTwoFit(NamedTuple):
    """A rank-2 approximation of the training edges."""

    factors: Tall  # four columns: u, v, the scale of the node's errors, and 1 if the node has edges
    values: Array  # the two eigenvalues, rescaled to include the held-out fraction


def has_cross_validated_structure(subgraph: Subgraph, seed: int) -> bool:
    """Return whether rank 2 has a higher held-out AUC than rank 1, or a lower squared error if weights differ."""
    subgraph = subgraph if has_unequal_weights(subgraph) else subgraph.pattern
    seeds = range(_REPETITION_COUNT * seed, _REPETITION_COUNT * (seed + 1))
    return sum(compute_rank_two_gain(subgraph, holdout_seed) for holdout_seed in seeds) > 0


def has_unequal_weights(subgraph: Subgraph) -> bool:
    """Return whether `subgraph` has two different weights. Stopping rules treat equal weights as weights of 1."""
    if not subgraph.weighted:
        return False
    extremes = np.concatenate(subgraph.collect_from_tiles(_find_weight_extremes, subgraph.degrees))
    return bool(extremes.min() < extremes.max())


def has_weight_structure(subgraph: Subgraph, seed: int) -> bool:
    """Return whether held-out weights of `subgraph` correlate significantly with the second training eigenvector."""
    fit = _fit_training_edges(subgraph, seed, degree_normalize=True)
    if fit is None:
        return False
    inner_product, squared_norm, variance = _compute_second_term_sums(subgraph, fit, seed)
    effect = inner_product * np.sign(fit.values[1])
    # Weights of exactly rank 1 have no variance to test against, so the effect must also exceed `min_effect`.
    min_effect = _MIN_EFFECT_FRACTION * abs(fit.values[1]) * squared_norm
    return bool(effect > _MIN_Z_SCORE * np.sqrt(variance) and effect > min_effect)


def compute_rank_two_gain(subgraph: Subgraph, seed: int) -> float:
    """Return the AUC increase or squared-error decrease from rank 1 to rank 2, on the pairs that `seed` holds out."""
    fit = _fit_training_edges(subgraph, seed, degree_normalize=False)
    if fit is None:
        return 0.0
    first_eigenvalue, second_eigenvalue = fit.values
    if subgraph.weighted:
        inner_product, squared_norm, _ = _compute_second_term_sums(subgraph, fit, seed)
        return float(second_eigenvalue * (2 * inner_product - second_eigenvalue * squared_norm))

    node_count = fit.factors.axis.size
    edge_count = subgraph.degree_sum / 2
    edge_fraction = min(_HOLDOUT_FRACTION, _MAX_SAMPLE_SIZE / edge_count)
    held_out_pair_count = _HOLDOUT_FRACTION * node_count * (node_count - 1) / 2
    target_pair_count = max(_MIN_PAIR_SAMPLE_SIZE, _HOLDOUT_FRACTION * edge_count)
    pair_count = int(min(_MAX_SAMPLE_SIZE, held_out_pair_count, target_pair_count))
    samples = subgraph.collect_from_tiles(_sample_pair_products, fit.factors, seed, edge_fraction, pair_count)
    # Maps (uᵢuⱼ, vᵢvⱼ) to the predictions of rank 1 and of rank 2.
    coefficients = np.array([[first_eigenvalue, first_eigenvalue], [0, second_eigenvalue]])
    edge_scores, non_edge_scores = (np.concatenate(products) @ coefficients for products in zip(*samples, strict=True))
    if not (len(edge_scores) and len(non_edge_scores)):
        return 0.0
    return _compute_auc(edge_scores[:, 1], non_edge_scores[:, 1]) - _compute_auc(
        edge_scores[:, 0], non_edge_scores[:, 0]
    )


def _compute_auc(positive_scores: Array, negative_scores: Array) -> float:
    """Return the area under the ROC curve of `positive_scores` against `negative_scores`. A tie counts as 0.5."""
    positive_scores = np.sort(positive_scores)  # sorted queries make the binary searches cache-friendly
    negative_scores = np.sort(negative_scores)
    lower_counts = negative_scores.searchsorted(positive_scores)
    tied_indices = np.flatnonzero(negative_scores.take(lower_counts, mode="clip") == positive_scores)
    tie_counts = negative_scores.searchsorted(positive_scores[tied_indices], "right") - lower_counts[tied_indices]
    return float((lower_counts.sum() + tie_counts.sum() / 2) / (len(positive_scores) * len(negative_scores)))


def _fit_training_edges(subgraph: Subgraph, seed: int, *, degree_normalize: bool) -> _RankTwoFit | None:
    """Fit a rank-2 model to the edges of `subgraph` that `seed` does not hold out.

    Returns None if fewer than 2 nodes have a training edge.
    """
    holdout = Holdout(seed, _HOLDOUT_FRACTION, weights_are_counts=False, symmetric=True, include_loops=False)
    training_subgraph = subgraph.map_tiles(sample_entries, holdout, False, False, weighted=subgraph.weighted)
    if training_subgraph.active_count < 2:
        return None
    compute_scale = compute_regularized_scale if degree_normalize else compute_uniform_scale
    scale = training_subgraph.degrees.map(compute_scale, training_subgraph.mean_degree)
    tol = _SMALL_SUBGRAPH_TOL if training_subgraph.active_count <= SMALL_SUBGRAPH_MAX_NODES else _TOL
    eigenpairs = training_subgraph.solve_eigenproblem(EigenProblem(scale, tol, _MAX_PASSES, seed))
    error_scale = (
        scale if degree_normalize else subgraph.degrees.map(compute_uniform_scale, training_subgraph.mean_degree)
    )
    factors = eigenpairs.vectors.map(_stack_factors, scale, error_scale, subgraph.degrees, width=4, dtype=np.float64)
    return _RankTwoFit(factors, eigenpairs.values[:2] / (1 - _HOLDOUT_FRACTION))


def _find_weight_extremes(tiles: TileBlock, columns: RowRange, *_: Array) -> Array:
    """Return the minimum and maximum weight in `columns` of each non-empty stripe of `tiles`."""
    spans = [slice(start, stop) for start, stop in tiles.get_offsets(columns)[:, [0, -1]] if start < stop]
    if tiles.weights is None:
        return np.ones(len(spans))
    return np.array([extreme(tiles.weights[span]) for span in spans for extreme in (np.min, np.max)])


def _stack_factors(vectors: Array, scale: Array, error_scale: Array, degrees: Array) -> Array:
    """Stack the four columns of a block of `_RankTwoFit.factors`, in row-major order for efficient row gathers."""
    columns = [vectors * (scale > 0), error_scale, degrees > 0]
    return np.concatenate(columns, axis=1, out=empty((len(vectors), 4), np.float64))


def _compute_second_term_sums(subgraph: Subgraph, fit: _RankTwoFit, seed: int) -> tuple[float, float, float]:
    """Return Σ rg, Σ g² and Σ (rg)² over the held-out pairs, where r is the rank-1 residual and g = vᵢvⱼ."""
    first_eigenvalue = fit.values[0]
    block_sums = subgraph.collect_from_tiles(_sum_edge_terms, fit.factors, first_eigenvalue, seed)
    held_out_edge_sums, zero_weight_edge_sums = np.sum(block_sums, axis=0)
    # The sums over all pairs at weight 0 factorise into sums over nodes. Subtracting the edges leaves the non-edges.
    node_sums, diagonal_sums = fit.factors.reduce(_sum_node_terms)
    all_pair_sums = (node_sums**2 - diagonal_sums) / 2 * [-first_eigenvalue, 1, first_eigenvalue**2]
    non_edge_sums = all_pair_sums - zero_weight_edge_sums
    inner_product, squared_norm, variance = held_out_edge_sums + _HOLDOUT_FRACTION * non_edge_sums
    return inner_product, squared_norm, max(variance, 0.0)


def _sum_node_terms(factors: Array) -> Array:
    """Return the sums of uv, v² and (uv)² over a block of `factors`, and the sums of their squares."""
    products = factors[:, 0] * factors[:, 1]
    terms = np.array([products, factors[:, 1] ** 2, products**2])
    return np.array([terms.sum(axis=1), (terms**2).sum(axis=1)])


def _sum_edge_terms(
    tiles: TileBlock, columns: RowRange, column_factors: Array, row_factors: Array, first_eigenvalue: float, seed: int
) -> Array:
    """Return Σ rg, Σ g² and Σ (rg)² over the held-out edges of `tiles`, and over all of its edges at weight 0."""
    sums = np.zeros((2, 3))
    full_bitmap = np.full(1, 255, np.uint8)
    for row_indices, column_indices, weights, variates in _iter_upper_edges(tiles, columns, seed, 1.0, full_bitmap):
        first_term, second_term, scale = (
            row_factors[row_indices, index] * column_factors[column_indices, index] for index in range(3)
        )
        is_held_out = variates < _HOLDOUT_FRACTION
        residuals = weights * scale - first_eigenvalue * first_term
        sums[0] += _sum_residual_products(residuals[is_held_out], second_term[is_held_out])
        sums[1] += _sum_residual_products(-first_eigenvalue * first_term, second_term)
    return sums


def _sum_residual_products(residuals: Array, second_term: Array) -> tuple[Array, Array, Array]:
    """Return Σ rg, Σ g² and Σ (rg)², where r is `residuals` and g is `second_term`."""
    return residuals @ second_term, second_term @ second_term, (residuals * second_term) @ (residuals * second_term)


def _sample_pair_products(
    tiles: TileBlock,
    columns: RowRange,
    column_factors: Array,
    row_factors: Array,
    seed: int,
    edge_fraction: float,
    pair_count: int,
) -> tuple[Array, Array]:
    """Return (uᵢuⱼ, vᵢvⱼ) for `edge_fraction` of the edges of `tiles`, and for the non-edges among random pairs.

    Every block draws the same `pair_count` pairs from `seed`, and uses those that lie in its rows and `columns`.
    """
    endpoints = np.random.default_rng(seed).integers(columns.axis.size, size=(2, pair_count))
    pair_rows = np.minimum(*endpoints)
    pair_columns = np.maximum(*endpoints)
    is_in_block = (pair_rows < pair_columns) & (tiles.rows.start <= pair_rows) & (pair_rows < tiles.rows.stop)
    is_in_block &= (columns.start <= pair_columns) & (pair_columns < columns.stop)
    pair_rows = pair_rows[is_in_block] - tiles.rows.start
    pair_columns = pair_columns[is_in_block] - columns.start
    pair_variates = _compute_variates(pair_rows, pair_columns, tiles.rows.start, columns.start, np.uint64(seed))

    # Variates also serve as hash keys. Only an edge that hashes to an occupied slot can equal a sampled pair.
    is_occupied = zeros(1 << (16 * len(pair_variates) + 8).bit_length(), bool)
    max_slot = len(is_occupied) - 1
    is_occupied[(pair_variates * max_slot).astype(np.int64)] = True
    bitmap = np.packbits(is_occupied, bitorder="little")
    edge_products = [np.empty((0, 2))]
    colliding_variates = [np.empty(0)]
    for row_indices, column_indices, _, variates in _iter_upper_edges(tiles, columns, seed, edge_fraction, bitmap):
        colliding_variates.append(variates[take(is_occupied, (variates * max_slot).astype(np.int64))])
        sampled_indices = np.flatnonzero(variates < edge_fraction)
        edge_products.append(
            _multiply_factors(
                row_factors, row_indices[sampled_indices], column_factors, column_indices[sampled_indices]
            )
        )
    is_non_edge = ~to_numpy(pc.is_in(to_arrow(pair_variates), to_arrow(np.concatenate(colliding_variates))))
    non_edge_products = _multiply_factors(
        row_factors, pair_rows[is_non_edge], column_factors, pair_columns[is_non_edge]
    )
    return np.concatenate(edge_products), non_edge_products


def _multiply_factors(row_factors: Array, row_indices: Array, column_factors: Array, column_indices: Array) -> Array:
    """Return (uᵢuⱼ, vᵢvⱼ) for the pairs of `row_indices` and `column_indices` in which both nodes have edges."""
    products = row_factors.take(row_indices, axis=0) * column_factors.take(column_indices, axis=0)
    return products.compress(products[:, 3] > 0, axis=0)[:, :2]


def _iter_upper_edges(
    tiles: TileBlock, columns: RowRange, seed: int, edge_fraction: float, slot_bitmap: Array
) -> Iterator[tuple[Array, Array, Array | float, Array]]:
    """Yield the rows, columns, weights and variates of selected edges above the diagonal, one stripe at a time.

    An edge is selected if its variate is below `edge_fraction` or its slot in `slot_bitmap` is set. Indices are
    relative to `tiles.rows` and `columns`.
    """
    first_row = tiles.rows.start
    hash_seed = np.uint64(seed)
    for bucket, offsets in enumerate(tiles.get_offsets(columns)):
        output = empty((3, offsets[-1] - offsets[0]), np.int64)
        geometry = (bucket * tiles.rows.axis.bucket_rows, columns.axis.bucket_rows, first_row, columns.start)
        selected_count = _select_upper_edges(
            offsets, as_read_only(tiles.entries), geometry, hash_seed, edge_fraction, slot_bitmap, output
        )
        row_indices, column_indices, entry_indices = output[:, :selected_count]
        weights = 1.0 if tiles.weights is None else tiles.weights[entry_indices]
        variates = _compute_variates(row_indices, column_indices, first_row, columns.start, hash_seed)
        yield row_indices, column_indices, weights, variates


@jit_kernel
def _select_upper_edges(
    offsets: Array,
    entries: Array,
    geometry: tuple[int, ...],
    seed: np.uint64,
    edge_fraction: float,
    slot_bitmap: Array,
    output: Array,
) -> int:
    """Write the row, column and entry index of a stripe's selected edges to `output`, and return their count."""
    stripe_start, tile_width, first_row, first_column = geometry
    selected_count = np.uint64(0)
    for tile in range(len(offsets) - 1):
        if first_row + stripe_start >= first_column + (tile + 1) * tile_width:  # the tile is below the diagonal
            continue
        for index in range(offsets[tile], offsets[tile + 1]):
            entry = np.int64(entries[np.uint64(index)])
            row = stripe_start + decode_row(entry)
            column = tile * tile_width + decode_column(entry)
            variate = to_unit_interval(hash_edge(row + first_row, column + first_column, seed))
            # Every edge is written, and overwritten unless it is selected, which avoids a branch.
            output[0, selected_count] = row
            output[1, selected_count] = column
            output[2, selected_count] = index
            slot = np.int64(variate * (8 * len(slot_bitmap) - 1))
            is_selected = (variate < edge_fraction) | (slot_bitmap[np.uint64(slot >> 3)] >> (slot & 7) & 1 != 0)
            selected_count += np.uint64(is_selected & (row + first_row < column + first_column))
    return int(selected_count)


@jit_kernel
def _compute_variates(
    row_indices: Array, column_indices: Array, first_row: int, first_column: int, seed: np.uint64
) -> Array:
    """Return the variates of pairs above the diagonal, which `sample_entries` compares with its holdout fraction."""
    variates = np.empty(len(row_indices))
    for index in range(len(row_indices)):
        edge_hash = hash_edge(row_indices[index] + first_row, column_indices[index] + first_column, seed)
        variates[index] = to_unit_interval(edge_hash)
    return variates
