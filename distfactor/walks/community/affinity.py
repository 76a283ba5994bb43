"""Affinity, the default score: proximity to many of the seeds, in a variant chosen by cross-validation.

Each fold of seeds has a separate solve. A power mean of the folds with exponent 1/4 is dominated by no single fold,
so an outlier seed does not add its entire neighbourhood. Holding a fold out of that mean needs no further solve.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import Tall
from ...kernels.buffers import empty
from ..random_walk import RandomWalk, gather_values, pad_to_supported_width
from .scores import (
    VALUE_FLOOR,
    NodeScores,
    ReachableSet,
    ScoreOptions,
    average_over_neighbors,
    bound_logarithm_error,
    solve_degree_normalized_hitting,
)
from .seed_folds import SeedFold, assign_folds, group_ranks_by_query, rank_held_out_seeds

_SQUARE_ROOT_COUNT = 2  # the number of successive square roots that raise a value to `_MEAN_EXPONENT`
_MEAN_EXPONENT = 0.5**_SQUARE_ROOT_COUNT  # the exponent of the power mean over folds
_REDUNDANCY_EXPONENT = 1 / 4  # a fold's weight is divided by this power of its proximity to the other folds
COHESIVE_DEGREE_EXPONENT = 0.2
_SCATTERED_DEGREE_EXPONENT = 0.8
# The scattered variant is chosen only if all three of these conditions hold.
_SCATTERED_MIN_SEED_COUNT = 3  # the minimum number of ranked held-out seeds
_SCATTERED_MAX_RANK_RATIO = 0.85  # the limit on their geometric mean rank, relative to the cohesive variant's
_SCATTERED_MAX_RANK_FRACTION = 0.01  # the limit on their geometric mean rank, relative to the reachable node count


class AffinityScores(NamedTuple):
    """The scores of a batch of queries, and the outcome of each query's cross-validation."""

    scores: NodeScores
    held_out_ranks: list[Array]
    is_scattered: Array


def compute_affinity(
    walk: RandomWalk, seed_sets: Sequence[Array], options: ScoreOptions, allows_scattered: Array
) -> AffinityScores:
    """Compute the affinity of all nodes to each of `seed_sets`. All their folds together must fit one pass.

    The *cohesive* variant scores a node by the proximity of its neighbours to the seeds. The *scattered* variant scores
    it by its own proximity and its degree, which suits communities such as one journal's authors among all authors.
    It is considered for the queries that the mask `allows_scattered` selects.
    """
    query_count = len(seed_sets)
    degree_exponent = COHESIVE_DEGREE_EXPONENT if options.degree_exponent is None else options.degree_exponent
    reachable = ReachableSet.from_mask(walk, walk.find_reaching_nodes(pad_to_supported_width(seed_sets)))
    folds = assign_folds(walk, seed_sets)
    column_folds = pad_to_supported_width(range(len(folds)))  # the fold of each column
    column_queries = np.array([folds[index].query_index for index in column_folds])
    fold_queries = column_queries[: len(folds)]
    folds_by_query = [np.flatnonzero(fold_queries == query) for query in range(query_count)]

    solution, fold_means = solve_degree_normalized_hitting(
        walk, [folds[index].rows for index in column_folds], options, reachable.volumes[column_queries]
    )
    query_means = np.array([fold_means[fold_indices].mean() for fold_indices in folds_by_query])
    normalized_roots = solution.values.map(_compute_normalized_roots, query_means[column_queries])
    proximity = _compute_fold_proximity(solution.values, folds, folds_by_query) / query_means[fold_queries]

    def compute_variant_scores(fold_sets: Sequence[Array]) -> tuple[Tall, Tall]:
        """Return the cohesive and the scattered scores, with one column for each of `fold_sets`."""
        is_in_set = np.column_stack([np.isin(range(len(folds)), fold_indices) for fold_indices in fold_sets])
        weights = np.zeros((normalized_roots.width, len(fold_sets)))
        weights[: len(folds)] = compute_fold_weights(proximity, is_in_set)
        log_means = normalized_roots.map(compute_log_power_mean, weights, width=len(fold_sets))
        return average_over_neighbors(walk, log_means, degree_exponent), log_means.map(add_log_degree, walk.degrees)

    held_out_ranks = [np.empty(0, np.int64)] * query_count
    is_scattered = np.zeros(query_count, bool)
    if len(folds) > query_count:
        # A query's only fold is its own training set, but yields no ranks, because no other fold reaches it.
        training_sets = [
            np.setdiff1d(folds_by_query[column_queries[index]], index if len(folds[index].training_rows) else ())
            for index in column_folds
        ]
        training_mask = walk.find_reaching_nodes([folds[index].training_rows for index in column_folds])
        cohesive_ranks, scattered_ranks = (
            group_ranks_by_query(
                rank_held_out_seeds(scores.map(_scores_to_distances, training_mask), folds, seed_sets),
                folds,
                query_count,
            )
            for scores in compute_variant_scores(training_sets)
        )
        if options.degree_exponent is None:
            reachable_counts = reachable.node_counts[:query_count]
            is_scattered = allows_scattered & np.array(
                [*map(should_use_scattered_variant, cohesive_ranks, scattered_ranks, reachable_counts, strict=True)]
            )
        held_out_ranks = [
            scattered_ranks[query] if is_scattered[query] else cohesive_ranks[query] for query in range(query_count)
        ]
        del training_mask

    cohesive_scores, scattered_scores = compute_variant_scores(pad_to_supported_width(folds_by_query))
    is_column_scattered = np.array(pad_to_supported_width(is_scattered.tolist()))
    values = cohesive_scores.map(_select_variant, scattered_scores, is_column_scattered)
    max_errors = np.array([solution.error_bounds[fold_indices].max() for fold_indices in folds_by_query])
    # The factor 2 covers the error in the folds' weights, which is smaller than that in their values.
    error_bounds = 2 * bound_logarithm_error(walk, max_errors / query_means, degree_exponent)
    return AffinityScores(NodeScores.from_similarities(values, reachable, error_bounds), held_out_ranks, is_scattered)


def _compute_fold_proximity(values: Tall, folds: list[SeedFold], folds_by_query: list[Array]) -> Array:
    """Return the matrix of the means of column i of `values` on fold j's seeds, for distinct folds of one query."""
    sibling_rows = [[folds[index].rows for index in folds_by_query[fold.query_index]] for fold in folds]
    proximity = np.zeros((len(folds), len(folds)))
    for index, seed_values in enumerate(gather_values(values, [np.concatenate(rows) for rows in sibling_rows])):
        bounds = np.cumsum([len(rows) for rows in sibling_rows[index]])[:-1]
        means = [fold_values.mean() for fold_values in np.split(np.maximum(seed_values, 0), bounds)]
        proximity[index, folds_by_query[folds[index].query_index]] = means
    np.fill_diagonal(proximity, 0)
    return proximity


def compute_fold_weights(proximity: Array, is_in_set: Array) -> Array:
    """Return each fold's coefficient in the power mean over each set of folds, a column of the mask `is_in_set`.

    A coefficient decreases with the fold's `proximity` to the other folds of the set.
    """
    set_sizes = is_in_set.sum(axis=0)
    weights = is_in_set * ((proximity.T + VALUE_FLOOR) @ is_in_set) ** -_REDUNDANCY_EXPONENT
    return (weights * set_sizes / weights.sum(axis=0)) ** _MEAN_EXPONENT / set_sizes


def should_use_scattered_variant(cohesive_ranks: Array, scattered_ranks: Array, reachable_count: int) -> bool:
    """Return whether the held-out seeds' geometric mean scattered rank is below both `_SCATTERED_MAX_*` limits."""
    if len(cohesive_ranks) < _SCATTERED_MIN_SEED_COUNT:
        return False
    # The offset of 5 damps differences among ranks below about 5, whose order is mostly noise.
    cohesive_mean = np.exp(np.log(cohesive_ranks + 5).mean())
    scattered_mean = np.exp(np.log(scattered_ranks + 5).mean())
    return bool(
        scattered_mean < _SCATTERED_MAX_RANK_RATIO * cohesive_mean
        and scattered_mean < _SCATTERED_MAX_RANK_FRACTION * reachable_count
    )


def _compute_normalized_roots(values: Array, means: Array) -> Array:
    """Return `(VALUE_FLOOR + values / means) ** _MEAN_EXPONENT`, with negative `values` clipped to 0."""
    roots = np.maximum(values, 0, out=empty(values.shape, np.float64))
    roots /= means
    roots += VALUE_FLOOR
    return raise_to_mean_exponent(roots)


def raise_to_mean_exponent(values: Array) -> Array:
    """Raise `values` to `_MEAN_EXPONENT` in place, and return them."""
    for _ in range(_SQUARE_ROOT_COUNT):  # several times faster than `np.power`
        np.sqrt(values, out=values)
    return values


def compute_log_power_mean(roots: Array, weights: Array) -> Array:
    """Return the logarithm of the power mean of the folds' `roots`, for each column of `weights`."""
    means = np.matmul(roots, weights, out=empty((len(roots), weights.shape[1]), roots.dtype))
    return np.multiply(np.log(means, out=means), 1 / _MEAN_EXPONENT, out=means)


def add_log_degree(logarithms: Array, degrees: Array) -> Array:
    """Return `logarithms` + `_SCATTERED_DEGREE_EXPONENT` × log(`degrees`), treating a degree of 0 as 1."""
    return logarithms + _SCATTERED_DEGREE_EXPONENT * np.log(np.where(degrees > 0, degrees, 1))


def _scores_to_distances(scores: Array, reachable_mask: Array) -> Array:
    """Return the negated `scores`, with infinity outside `reachable_mask`."""
    distances = np.negative(scores, out=empty(scores.shape, np.float64))
    np.copyto(distances, np.inf, where=~reachable_mask)
    return distances


def _select_variant(cohesive_scores: Array, scattered_scores: Array, is_scattered: Array) -> Array:
    """Return `scattered_scores` in the columns where `is_scattered`, and `cohesive_scores` in the others."""
    return np.where(is_scattered, scattered_scores, cohesive_scores)
