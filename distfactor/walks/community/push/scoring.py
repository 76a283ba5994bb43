"""The scores of the loaded nodes of an explored subgraph, from all folds and with each fold held out."""

from typing import NamedTuple

import numpy as np

from ...._typing import Array
from ....kernels.jit import jit_kernel
from ..affinity import (
    COHESIVE_DEGREE_EXPONENT,
    add_log_degree,
    compute_fold_weights,
    compute_log_power_mean,
    raise_to_mean_exponent,
    should_use_scattered_variant,
)
from ..scores import VALUE_FLOOR, ScoreOptions, rescale_pagerank, scale_positive_means_by_degree
from ..size_rules import Holdout
from .subgraph import LANE_COUNT, ExploredSubgraph

# Affinity divides by the mean over the graph and adds a floor. Both are raised to these multiples of the push
# threshold, below which the values are not resolved. Scores in a large graph then do not depend on its size.
_MIN_MEAN_PER_THRESHOLD = 0.5
_MIN_FLOOR_PER_THRESHOLD = 0.07
_FLOAT32_RELATIVE_ERROR = 1e-4  # covers the rounding errors that accumulate in a float32 visit count


class WalkStatistics(NamedTuple):
    """The size of the undirected graph that the walk runs on."""

    node_count: int
    entry_count: int
    volume: float

    @property
    def mean_weight(self) -> float:
        return self.volume / self.entry_count


class LoadedScores(NamedTuple):
    """One score for each loaded node, and its evidence about the community's size."""

    values: Array
    holdout: Holdout
    error_bound: float | None = None


def score_loaded_nodes(
    subgraph: ExploredSubgraph, threshold: float, options: ScoreOptions, walk: WalkStatistics
) -> list[LoadedScores]:
    """Score the loaded nodes of `subgraph`, which has been pushed to `threshold`.

    The result has one element, or two if the scattered variant of affinity is preferred: that, then the cohesive one.
    """
    fold_count = subgraph.fold_count
    seed_folds = subgraph.seed_folds
    is_in_fold = seed_folds[:, None] == np.arange(fold_count)
    seed_values = subgraph.estimate_visits(node_count=len(seed_folds))[:, :fold_count].astype(np.float64)
    is_reached = (seed_values * ~is_in_fold).any(axis=1)  # whether another fold has reached the seed
    # Column j holds fold j out, unless it is the only fold. The remaining columns use all folds.
    is_in_set = ~np.eye(fold_count, LANE_COUNT, dtype=bool) | (fold_count == 1)
    weights = np.zeros((LANE_COUNT, LANE_COUNT), np.float32)
    degrees = subgraph.degrees[:, None]
    discount = options.effective_discount

    def rank_held_out_seeds(scores: Array) -> Array:
        """Return the rank among the non-seeds of each reached seed, by its fold's column of `scores`."""
        return _rank_seeds(scores, seed_folds, np.flatnonzero(is_reached))

    if options.score != "affinity":
        scale = (1 - discount) / max(int(np.count_nonzero(degrees[: len(seed_folds)])), 1) / walk.mean_weight
        weights[:fold_count] = is_in_set
        per_degree = scale * (subgraph.estimate_visits()[subgraph.loaded_nodes] @ weights).astype(np.float64)
        errors = scale * threshold * discount / (1 - discount) + _FLOAT32_RELATIVE_ERROR * per_degree[:, [fold_count]]
        scores, errors = (
            rescale_pagerank(values, degrees * walk.mean_weight, options.score, walk.volume / walk.node_count)
            for values in (per_degree, errors)
        )
        return [LoadedScores(scores[:, fold_count], Holdout(rank_held_out_seeds(scores)), float(errors.max()))]

    # Dividing by the seeds' visits to their own fold converts visits / degree to discounted hitting, payoff 1 / degree.
    fold_sizes = is_in_fold.sum(axis=0)
    return_visits = (seed_values * is_in_fold * degrees[: len(seed_folds)]).sum(axis=0) / fold_sizes
    scales = 1 / np.maximum(return_visits, 1)
    scales /= (scales * fold_sizes).mean()
    fold_threshold = threshold / fold_sizes.mean()
    graph_mean = 1 / ((1 - discount) * walk.entry_count)
    mean = max(graph_mean, _MIN_MEAN_PER_THRESHOLD * fold_threshold)
    floor = max(VALUE_FLOOR * graph_mean, _MIN_FLOOR_PER_THRESHOLD * fold_threshold) / mean
    proximity = (seed_values * scales / mean).T @ (is_in_fold / fold_sizes)
    np.fill_diagonal(proximity, 0)
    weights[:fold_count] = compute_fold_weights(proximity, is_in_set)
    log_means = compute_log_power_mean(raise_to_mean_exponent(subgraph.estimate_visits(scales / mean, floor)), weights)
    exponent = COHESIVE_DEGREE_EXPONENT if options.degree_exponent is None else options.degree_exponent
    cohesive = scale_positive_means_by_degree(subgraph.average_over_neighbors(log_means), degrees, exponent)
    cohesive_ranks = rank_held_out_seeds(cohesive)
    variants = [LoadedScores(cohesive[:, fold_count], Holdout(cohesive_ranks, "cohesive"))]
    if options.degree_exponent is None and len(cohesive_ranks):
        scattered = add_log_degree(log_means.take(subgraph.loaded_nodes, axis=0), degrees)
        scattered_ranks = rank_held_out_seeds(scattered)
        if should_use_scattered_variant(cohesive_ranks, scattered_ranks, walk.node_count):
            variants.insert(0, LoadedScores(scattered[:, fold_count], Holdout(scattered_ranks, "scattered")))
    return variants


@jit_kernel
def _rank_seeds(scores: Array, seed_folds: Array, seeds: Array) -> Array:
    """Return the rank of each of `seeds` among the rows of `scores` after all seeds, by the column of its fold."""
    ranks = np.ones(len(seeds), np.int64)
    for index, seed in enumerate(seeds):
        column = scores[:, seed_folds[seed]]
        seed_score = column[seed]
        higher_count = 0
        for score in column[len(seed_folds) :]:
            higher_count += score > seed_score
        ranks[index] += higher_count
    return ranks
