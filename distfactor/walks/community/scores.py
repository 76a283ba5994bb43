"""Scores of proximity to a seed set that need one solve: mean hitting time, plain affinity and PageRank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..._typing import Array
from ...engine import Tall, compute
from ...kernels.buffers import empty
from ...kernels.cg_updates import compute_weighted_sums
from ..hitting_solvers import (
    BoundedValues,
    apply_resolvent,
    fill_infinite_times,
    solve_discounted_payoffs,
    solve_mean_times,
)
from ..random_walk import RandomWalk, defer_true_counts, gather_values

Score = Literal["affinity", "plain-affinity", "hitting-time", "pagerank", "plain-pagerank", "regularized-pagerank"]

VALUE_FLOOR = 0.01  # the offset added to each discounted value / mean, which bounds its logarithm from below
_DEFAULT_RELATIVE_TOL = 1e-6  # the solver's maximum error, relative to the mean of the solution
_AFFINITY_DISCOUNTS = {"affinity": 0.9, "plain-affinity": 0.98}
_PAGERANK_DISCOUNT = 0.85
_PLAIN_AFFINITY_DEGREE_EXPONENT = 1 / 6


@dataclass(frozen=True)
class ScoreOptions:
    """A score and its options. None selects the score's default."""

    score: Score
    discount: float | None
    degree_exponent: float | None
    prune: bool
    tol: float | None

    @property
    def relative_tol(self) -> float:
        return self.tol or _DEFAULT_RELATIVE_TOL

    @property
    def effective_discount(self) -> float:
        return float(self.discount or _AFFINITY_DISCOUNTS.get(self.score, _PAGERANK_DISCOUNT))

    def get_discounts(self, column_count: int) -> Array:
        """Return the effective discount, once for each of `column_count` columns."""
        return np.full(column_count, self.effective_discount)

    def to_json(self) -> dict[str, Any]:
        """Return the options under their keys in `summary.json`."""
        return {
            "score": self.score,
            "discount": self.discount,
            "degree_exponent": self.degree_exponent,
            "prune": self.prune,
            "tol": self.tol,
        }


@dataclass(frozen=True)
class ReachableSet:
    """The nodes with a finite score, seeds included. Each array has one element per column of `mask`."""

    mask: Tall
    node_counts: Array
    volumes: Array

    @classmethod
    def from_mask(cls, walk: RandomWalk, mask: Tall) -> ReachableSet:
        """Build the set that `mask` selects, computing the node count and the volume of each column."""
        return cls(mask, *compute(defer_true_counts(mask), mask.defer_reduce(compute_weighted_sums, walk.degrees)))


@dataclass(frozen=True)
class NodeScores:
    """The scores of all nodes, with one column per seed set."""

    values: Tall
    distances: Tall  # the sort keys of the ranking: ascending, and infinite outside `reachable`
    reachable: ReachableSet
    error_bounds: Array

    @classmethod
    def from_similarities(cls, values: Tall, reachable: ReachableSet, error_bounds: Array) -> NodeScores:
        """Wrap `values` that increase with proximity to the seeds. Nodes outside `reachable` get negative infinity."""
        values = values.map(_fill_unreachable_scores, reachable.mask)
        return cls(values, values.map(np.negative), reachable, error_bounds)


def compute_scores(walk: RandomWalk, seed_sets: Sequence[Array], options: ScoreOptions) -> NodeScores:
    """Compute `options.score`, which may be any but "affinity", for each of `seed_sets`."""
    if options.score == "hitting-time":
        mean_times = solve_mean_times(walk, seed_sets, tol=options.tol, prune=options.prune)
        values = mean_times.values.map(fill_infinite_times, mean_times.finite_mask)
        return NodeScores(values, values, ReachableSet.from_mask(walk, mean_times.finite_mask), mean_times.error_bounds)
    reachable = ReachableSet.from_mask(walk, walk.find_reaching_nodes(seed_sets))
    compute_similarities = _compute_plain_affinity if options.score == "plain-affinity" else _compute_pagerank
    similarities = compute_similarities(walk, seed_sets, options, reachable.volumes)
    return NodeScores.from_similarities(similarities.values, reachable, similarities.error_bounds)


def solve_degree_normalized_hitting(
    walk: RandomWalk, seed_sets: Sequence[Array], options: ScoreOptions, volumes: Array
) -> tuple[BoundedValues, Array]:
    """Solve discounted hitting with payoffs 1 / degree, which equalizes the influence of the seeds.

    Also returns each column's degree-weighted mean over its reachable set, whose volume is in `volumes`.
    """
    payoffs = [_compute_reciprocals(degrees) for degrees in gather_values(walk.degrees, seed_sets)]
    # The contribution of the seeds is a lower bound on the mean.
    seed_counts = np.array([max(np.count_nonzero(seed_payoffs), 1) for seed_payoffs in payoffs])
    min_means = seed_counts * _compute_reciprocals(volumes, 1.0)
    discounts = options.get_discounts(len(seed_sets))
    solution = solve_discounted_payoffs(walk, seed_sets, payoffs, discounts, options.relative_tol * min_means)
    means = solution.values.reduce(compute_weighted_sums, walk.degrees) * _compute_reciprocals(volumes)
    return solution, np.maximum(means, min_means)


def average_over_neighbors(walk: RandomWalk, logarithms: Tall, degree_exponent: float) -> Tall:
    """Return each node's mean of `logarithms` over its neighbours, times degree ** `degree_exponent` if positive.

    Averaging logarithms limits the influence of a single neighbour with a high value.
    """
    return (walk.transitions @ logarithms).map(scale_positive_means_by_degree, walk.degrees, degree_exponent)


def bound_logarithm_error(walk: RandomWalk, relative_errors: Array, degree_exponent: float) -> Array:
    """Bound the absolute error of an affinity score, given the discounted values' errors relative to their mean."""
    return relative_errors * (1 + 1 / VALUE_FLOOR) * max(walk.max_degree**degree_exponent, 1)


def _compute_plain_affinity(
    walk: RandomWalk, seed_sets: Sequence[Array], options: ScoreOptions, volumes: Array
) -> BoundedValues:
    """Compute the cohesive affinity from one solve for all seeds of a set, without folds."""
    exponent = _PLAIN_AFFINITY_DEGREE_EXPONENT if options.degree_exponent is None else options.degree_exponent
    solution, means = solve_degree_normalized_hitting(walk, seed_sets, options, volumes)
    values = average_over_neighbors(walk, solution.values.map(_compute_log_ratio, means), exponent)
    return BoundedValues(values, bound_logarithm_error(walk, solution.error_bounds / means, exponent))


def _compute_pagerank(
    walk: RandomWalk, seed_sets: Sequence[Array], options: ScoreOptions, volumes: Array
) -> BoundedValues:
    """Solve for personalized PageRank divided by degree (mean 1 / volume), and rescale it for `options.score`."""
    discounts = options.get_discounts(len(seed_sets))
    tol = options.relative_tol * _compute_reciprocals(volumes, 1.0)
    restart_weights = [
        _compute_reciprocals(degrees) / max(np.count_nonzero(degrees), 1)
        for degrees in gather_values(walk.degrees, seed_sets)
    ]
    b = walk.build_indicators(seed_sets, [weights * (1 - discounts[0]) for weights in restart_weights])
    free_mask = b.map(_select_nodes_with_edges, walk.degrees, dtype=bool)
    solution = apply_resolvent(walk, free_mask, b, discounts, tol, "pagerank", seed_sets)
    mean_degree = walk.graph.facts.degree_sum / walk.graph.shape[0]
    values = solution.values.map(rescale_pagerank, walk.degrees, options.score, mean_degree)
    max_scale = walk.max_degree if options.score == "plain-pagerank" else 1
    return BoundedValues(values, solution.error_bounds * max_scale)


def _compute_reciprocals(values: Array, fill_value: float = 0.0) -> Array:
    """Return `1 / values`, with `fill_value` where a value is not positive."""
    return np.divide(1, values, out=np.full(len(values), fill_value), where=values > 0)


def _compute_log_ratio(values: Array, means: Array) -> Array:
    """Return log(`VALUE_FLOOR` + `values` / `means`), with negative `values` clipped to 0."""
    return np.log(VALUE_FLOOR + np.maximum(values, 0) / means)


def scale_positive_means_by_degree(means: Array, degrees: Array, degree_exponent: float) -> Array:
    """Return `means` with the positive elements multiplied by `degrees` ** `degree_exponent`."""
    scaled = np.maximum(means, 0, out=empty(means.shape, np.float64))
    scaled *= degrees**degree_exponent
    return np.add(scaled, np.minimum(means, 0), out=scaled)


def _select_nodes_with_edges(block: Array, degrees: Array) -> Array:
    """Return a mask, with the shape of `block`, of the rows with a positive degree."""
    return (degrees > 0).repeat(block.shape[1], axis=1)


def rescale_pagerank(pagerank_per_degree: Array, degrees: Array, score: Score, mean_degree: float) -> Array:
    """Convert PageRank divided by degree to the normalization of `score`."""
    values = np.maximum(pagerank_per_degree, 0)
    if score == "pagerank":
        return values
    return values * (degrees if score == "plain-pagerank" else degrees / (degrees + (mean_degree or 1)))


def _fill_unreachable_scores(values: Array, reachable_mask: Array) -> Array:
    """Return `values` with negative infinity outside `reachable_mask`."""
    return np.where(reachable_mask, values, -np.inf)
