"""Leading eigenpairs of a covariance that is available only through matrix products."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...engine import Session, Tall
from ...linalg.svd import compute_truncated_svd
from ...runtime.partitioning import AxisPartition
from .base import Covariance

STARTING_POINT_TOLERANCE = 1e-3  # relative residual norm; the solvers use only the largest entries, and refit those
PRECISE_TOLERANCE = 1e-9  # relative residual norm of eigenpairs that are returned as a result


@dataclass(frozen=True, eq=False)
class _CovarianceOperator:
    """Σ / `max_variance`, as a symmetric operator for `compute_truncated_svd`."""

    session: Session
    rows: AxisPartition
    columns: AxisPartition
    multiply: Callable[[Tall], Tall]
    max_variance: float
    symmetric = True

    @property
    def T(self) -> _CovarianceOperator:
        return self

    def __matmul__(self, x: Tall) -> Tall:
        return self.multiply(x) / self.max_variance


def compute_eigenpairs_iteratively(
    covariance: Covariance,
    session: Session,
    axis: AxisPartition,
    multiply: Callable[[Tall], Tall],
    rank: int,
    precise: bool,
    allow_float32: bool,
) -> tuple[np.ndarray, Tall, float]:
    """Return `rank` leading eigenvalues of `covariance`, their float64 vectors and the first pair's residual norm.

    `multiply` computes the product of Σ with vectors that are partitioned by `axis`.
    """
    _, largest_variances = covariance.variances.find_largest_entries(1)
    max_variance = float(largest_variances[0, 0])
    tolerance = STARTING_POINT_TOLERANCE
    if precise:
        tolerance = min(tolerance, max(PRECISE_TOLERANCE, 1e-14 * covariance.mean_ratio))
    triplets = compute_truncated_svd(
        _CovarianceOperator(session, axis, axis, multiply, max_variance),
        rank,
        tol=tolerance,
        seed=covariance.seed,
        allow_float32=allow_float32,
    )
    values = max_variance * triplets.values
    return values, triplets.u.astype(np.float64), float(values[0] * triplets.residuals[0])
