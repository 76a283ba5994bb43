"""The two measures of variance explained by components whose scores may be correlated."""

import numpy as np

from ..kernels.jit import jit_kernel

DEPENDENCE_TOLERANCE = 1e-12  # a score that retains less than this fraction of its variance is linearly dependent


@jit_kernel
def decorrelate_scores(score_covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonalize the scores by Gram–Schmidt, given their covariance LΣLᵀ.

    Returns each score's adjusted variance (Zou, Hastie and Tibshirani 2006), which is its residual variance after
    regression on the earlier scores, and the unit lower triangular W whose rows map the scores to those residuals.
    """
    rank = len(score_covariance)
    adjusted_variances = np.zeros(rank)
    coefficients = np.zeros((rank, rank))
    for j in range(rank):
        coefficients[j, j] = 1.0
        residual_variance = score_covariance[j, j]
        for k in range(j):
            if adjusted_variances[k] > 0:
                cross_covariance = 0.0
                for i in range(k + 1):
                    cross_covariance += coefficients[k, i] * score_covariance[j, i]
                slope = cross_covariance / adjusted_variances[k]
                residual_variance -= slope * cross_covariance
                for i in range(k + 1):
                    coefficients[j, i] -= slope * coefficients[k, i]
        if residual_variance > DEPENDENCE_TOLERANCE * abs(score_covariance[j, j]):
            adjusted_variances[j] = residual_variance
    return adjusted_variances, coefficients


def compute_generalized_inverse(score_covariance: np.ndarray) -> np.ndarray:
    """Return a generalized inverse of `score_covariance` = LΣLᵀ, with a scale-invariant test for dependent scores."""
    adjusted_variances, coefficients = decorrelate_scores(score_covariance)
    independent_rows = coefficients[adjusted_variances > 0]
    return independent_rows.T @ (independent_rows / adjusted_variances[adjusted_variances > 0, None])


def compute_correlations(score_covariance: np.ndarray) -> np.ndarray:
    """Return the correlation matrix of the scores, with zeros for a score of variance 0."""
    variances = np.diag(score_covariance)
    deviations = np.sqrt(np.where(variances > 0, variances, 1.0))
    return score_covariance / np.outer(deviations, deviations)
