"""Joint refinement: increase the total adjusted variance of all components, each keeping its number of non-zeros."""

from typing import NamedTuple

import numpy as np

from ...kernels.jit import jit_kernel
from ..explained_variance import decorrelate_scores
from .truncated_power import multiply_sparse_vector, select_support

MAX_ITERATIONS = 200
MIN_STEP_SIZE = 1e-3
MIN_RELATIVE_GAIN = 1e-8  # relative increase in the total adjusted variance below which the ascent stops


class RefinedLoadings(NamedTuple):
    """Loadings with a row for each component, and the sum of their adjusted variances."""

    loadings: np.ndarray
    total_variance: float


@jit_kernel
def _truncate_rows(covariance: np.ndarray, rows: np.ndarray, nonzeros: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit loadings L that keep the `nonzeros[j]` largest entries of `rows[j]`, and L @ `covariance`."""
    loadings = np.zeros(rows.shape)
    products = np.empty(rows.shape)
    for j in range(len(rows)):
        support = select_support(rows[j], nonzeros[j])
        vector = rows[j][support]
        vector /= max(np.sqrt(np.dot(vector, vector)), 1e-300)
        for index, column in enumerate(support):
            loadings[j, column] = vector[index]
        for column, entry in enumerate(multiply_sparse_vector(covariance, support, vector)):
            products[j, column] = entry
    return loadings, products


def refine_loadings(covariance: np.ndarray, start: np.ndarray, nonzeros: np.ndarray) -> RefinedLoadings | None:
    """Maximize the total adjusted variance by truncated gradient ascent from `start`, keeping `nonzeros` per row.

    Returns None if the scores of the truncated start are dependent.
    """
    loadings, products = _truncate_rows(covariance, start, nonzeros)
    adjusted_variances, coefficients = decorrelate_scores(products @ loadings.T)
    if not adjusted_variances.all():
        return None
    total_variance = adjusted_variances.sum()
    for _ in range(MAX_ITERATIONS):
        gradient = (coefficients.T @ coefficients) @ products
        direction = (gradient - np.vecdot(gradient, loadings)[:, None] * loadings) / adjusted_variances[:, None]
        step_size = 1.0
        while True:
            trial_loadings, products = _truncate_rows(covariance, loadings + step_size * direction, nonzeros)
            adjusted_variances, coefficients = decorrelate_scores(products @ trial_loadings.T)
            gain = adjusted_variances.sum() - total_variance
            if gain > 0 and adjusted_variances.all():
                break
            step_size /= 2
            if step_size < MIN_STEP_SIZE:
                return RefinedLoadings(loadings, total_variance)
        loadings = trial_loadings
        total_variance += gain
        if gain < MIN_RELATIVE_GAIN * total_variance:
            break
    return RefinedLoadings(loadings, total_variance)
