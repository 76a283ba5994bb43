"""A probabilistic bound on the event that block Lanczos has missed an eigenvalue.

Small residuals show that the Ritz pairs are eigenpairs, not that they are the leading ones. For any eigenpair (λ, u)
of S, the Lanczos recurrence gives uᵀX = uᵀQ F(λ), where X is the start block and Q the next block, both with b columns:

    |det F(λ)| = Π |det B| / Π |λ − θ|,

over the coupling matrix B of every step, and over the current Ritz values θ and all that restarts have discarded.
Since ‖uᵀQ‖ ≤ 1, an eigenvalue at λ requires uᵀX to lie in an ellipsoid of that volume. X contains independent noise,
so uᵀX has a bounded density, and density × volume bounds the probability. This holds for warm starts too.
"""

import math

import numpy as np

from ..._typing import Array

MAX_MISS_PROBABILITY = 1e-4


def compute_start_log_volume(noise_fractions: Array, row_count: int) -> float:
    """Return log(maximum density of uᵀX × volume of the unit ball) for an orthonormalized start block X.

    `noise_fractions` has, for each column of X, the norm of its random part over the norm of the column.
    """
    half_width = len(noise_fractions) / 2
    return half_width * math.log(row_count / 2) - math.lgamma(half_width + 1) - float(np.log(noise_fractions).sum())


def compute_coupling_log_volume(coupling: Array, rounding_error: float) -> float:
    """Return log |det `coupling`|, with its singular values clipped from below at `rounding_error`."""
    singular_values = np.linalg.svd(coupling, compute_uv=False)
    return float(np.log(np.maximum(singular_values, max(rounding_error, np.finfo(float).tiny))).sum())


def bound_miss_probability(
    log_volume: float, ritz_values: Array, radii: Array, discarded_values: Array, threshold: float
) -> float:
    """Bound the probability that an eigenvalue of magnitude above `threshold` is not among `ritz_values`.

    Args:
        log_volume: The sum of the log volumes of the start block and of every coupling.
        ritz_values: All Ritz values of the current basis.
        radii: The positive residual norms. Each Ritz value accounts for one eigenvalue within its radius.
        discarded_values: The Ritz values that restarts have discarded.
        threshold: The magnitude below which a missed eigenvalue is ignored.
    """
    # The bound is log-convex between its poles, so its maximum is at a pole or at ±`threshold`.
    is_leading = np.abs(ritz_values) > threshold
    evaluation_points = np.append(ritz_values[is_leading], [threshold, -threshold])[:, None]
    distances = np.abs(evaluation_points - ritz_values)
    log_distances = np.log(np.maximum(distances, np.where(is_leading, radii, radii.min()))).sum(axis=1)
    log_distances += np.log(np.maximum(np.abs(evaluation_points - discarded_values), radii.min())).sum(axis=1)
    return math.exp(min(log_volume - log_distances.min(), 0))


def is_block_saturated(ritz_values: Array, radii: Array, block_width: int, threshold: float) -> bool:
    """Return whether `block_width` Ritz values above `threshold` are equal within their `radii`.

    Lanczos finds at most `block_width` copies of an eigenvalue, so a saturated block may hide a higher multiplicity.
    """
    is_leading = np.abs(ritz_values) > threshold
    values = ritz_values[is_leading]
    radii = radii[is_leading]
    copy_counts = (np.abs(values[:, None] - values) <= radii[:, None] + radii).sum(axis=1)
    return bool((copy_counts >= block_width).any())
