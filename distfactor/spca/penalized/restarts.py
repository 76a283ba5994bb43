"""EUSPCA starts that replace the component with the highest objective term by one feature or a correlated group.

Rotations of the principal axes do not reach a minimum whose features are absent from those axes.
"""

import numpy as np

from ..covariance.neighbors import find_exact_neighbors
from .manifold_proximal import EUSPCAProblem

STARTS_PER_RANKING = 2  # number of starts from the top-ranked single features, and from the top-ranked groups
MIN_GROUP_SIZE = 3  # minimum support size of the search for a correlated group
MIN_RESIDUAL_RATIO = 1e-8  # minimum fraction of a feature's variance after deflation, for independent scores


def sort_components_by_objective_term(problem: EUSPCAProblem, weights: np.ndarray) -> np.ndarray:
    """Return the rows of `weights` sorted by ascending term λ‖v‖₁ − vΣ²vᵀ in the minimized objective."""
    objective_terms = problem.penalty * np.abs(weights).sum(axis=1) - np.vecdot(
        weights @ problem.squared_covariance, weights
    )
    return weights[np.argsort(objective_terms, kind="stable")]


def choose_group_size(weights: np.ndarray) -> int:
    """Return the support size at which to search for a replacement for the last row of `weights`."""
    return max(MIN_GROUP_SIZE, int(np.count_nonzero(weights[-1])))


def build_replacement_starts(problem: EUSPCAProblem, weights: np.ndarray) -> list[np.ndarray]:
    """Return copies of `weights` with the last row replaced by a single feature or by a correlated group.

    Single features are ranked by their term in the objective, and groups by their neighbor score.
    """
    retained_weights = weights[:-1]
    # The retained rows have uncorrelated scores of variance 1.
    deflation_factor = problem.covariance @ retained_weights.T
    variances = problem.covariance.diagonal() - np.vecdot(deflation_factor, deflation_factor)
    is_eligible = variances > MIN_RESIDUAL_RATIO * problem.covariance.diagonal()
    variances = np.where(is_eligible, variances, 1.0)

    # The objective's term for each feature alone, after regression on the retained scores.
    cross_products = problem.squared_covariance @ retained_weights.T
    square_diagonal = problem.squared_covariance.diagonal() - np.vecdot(
        deflation_factor, 2 * cross_products - deflation_factor @ (retained_weights @ cross_products)
    )
    ranked_features = np.argsort(problem.penalty / np.sqrt(variances) - square_diagonal / variances, kind="stable")
    supports = [[feature] for feature in ranked_features[is_eligible[ranked_features]][:STARTS_PER_RANKING]]

    neighbors = find_exact_neighbors(problem.covariance, choose_group_size(weights), deflation_factor)
    for pivot in neighbors.select_pivots(STARTS_PER_RANKING):
        if is_eligible[pivot]:
            supports.append([pivot, *neighbors.indices[pivot][neighbors.indices[pivot] >= 0]])

    starts = []
    for support in supports:
        row = np.zeros(len(variances))
        row[support] = (
            problem.covariance[support[0], support] - deflation_factor[support] @ deflation_factor[support[0]]
        )
        row -= (row @ deflation_factor) @ retained_weights
        if (variance := row @ problem.covariance @ row) > 0:
            starts.append(np.vstack([retained_weights, row / np.sqrt(variance)]))
    return starts
