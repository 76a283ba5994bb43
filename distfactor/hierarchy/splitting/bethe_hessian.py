"""The Bethe Hessian stopping rule, which also detects disassortative structure.

H = (ρ² − 1)I − ρA + Δ has as many negative eigenvalues as M = ρ E^(−1/2) A E^(−1/2) has eigenvalues above 1, where Δ is
the diagonal matrix of degrees and E = (ρ² − 1)I + Δ. One such eigenvalue indicates only a non-empty graph; a second one
indicates communities. Eigenvalues of M below −1 correspond to H with −ρ, and indicate disassortative structure.
"""

import math

import numpy as np

from ..._typing import Array
from ...linalg.eigen.block_lanczos import RitzPairs, Which
from ...linalg.eigen.local_lanczos import StopCallback
from ..recursion.subgraph import EigenProblem, Subgraph

_TOL = 1e-4  # the eigensolver's residual tolerance
_MAX_PASSES = 120  # the pass limit per solve; an eigenvalue that needs more is too near the bulk for an accurate split
_BULK_EDGE_FLUCTUATION = 1.5  # the 99.8% quantile of the Tracy–Widom law, in units of n^(−2/3)
_BULK_EDGE_DENSITY_SLOPE = 1.2  # the decrease of the bulk edge per unit of edge density
_MIN_PARTICIPATION_FRACTION = 0.4  # the minimum participation ratio, disassortative over leading eigenvector
_LOWER_BOUND_FACTOR = 1.05  # the ratio |lower bound| / upper bound, a margin for the disassortative test


def estimate_bulk_radius(pattern: Subgraph) -> float:
    """Estimate ρ, the radius of the bulk of the non-backtracking spectrum, from the degrees of `pattern`."""
    return math.sqrt(max(pattern.squared_degree_sum / pattern.degree_sum - 1, 0))


class BetheHessianTest:
    """Tests for eigenvalues of M outside its bulk, on the unweighted subgraph `pattern`.

    Ritz values lie within the range of the spectrum, so even an unconverged one beyond a bound decides a test.
    """

    def __init__(self, pattern: Subgraph, seed: int) -> None:
        self._pattern = pattern
        self._seed = seed
        self._rho = estimate_bulk_radius(pattern)
        node_count = pattern.active_count
        # Without structure the bulk edge is near 1, and its random fluctuation would often exceed a bound of 1.
        margin = (
            _BULK_EDGE_FLUCTUATION * node_count ** (-2 / 3)
            - _BULK_EDGE_DENSITY_SLOPE * pattern.mean_degree / node_count
        )
        self._upper_bound = 1 + max(0, margin)
        self._lower_bound = -_LOWER_BOUND_FACTOR * self._upper_bound

    def has_structure(self) -> bool:
        """Return whether the subgraph has assortative or disassortative structure."""
        if self._rho <= 1:  # paths and cycles
            return False
        eigenpairs = self._compute_eigenpairs("magnitude", self._is_either_test_decided)
        if self._has_two_upper_outliers(eigenpairs.values):
            return True
        if eigenpairs.values[:2].min() > 0:
            return False
        if eigenpairs.values.min() < self._lower_bound:
            # High-degree nodes with shared neighbours also give such an eigenvalue, but with a localised eigenvector.
            square_sums, fourth_power_sums = eigenpairs.vectors.reduce(_sum_even_powers)
            participation_ratios = square_sums**2 / fourth_power_sums
            disassortative_ratio, leading_ratio = participation_ratios[np.argsort(eigenpairs.values[:2])]
            if disassortative_ratio >= _MIN_PARTICIPATION_FRACTION * leading_ratio:
                return True
        elif eigenpairs.residual_norms[1] > _TOL or eigenpairs.values[1] > -self._upper_bound:
            return False
        # The solver stopped because of the lower end of the spectrum, so the upper end is undecided.
        return self.has_assortative_structure()

    def has_assortative_structure(self) -> bool:
        """Return whether M has two eigenvalues above the upper bound."""
        if self._rho <= 1:
            return False
        return self._has_two_upper_outliers(
            self._compute_eigenpairs("largest", self._is_assortative_test_decided).values
        )

    def _compute_eigenpairs(self, which: Which, stop_callback: StopCallback) -> RitzPairs:
        """Compute the two eigenpairs of M that `which` selects, stopping early if `stop_callback` returns True."""
        scale = self._pattern.degrees.map(_compute_hessian_scale, self._rho)
        problem = EigenProblem(scale, _TOL, _MAX_PASSES, self._seed, which, stop_callback=stop_callback)
        return self._pattern.solve_eigenproblem(problem)

    def _has_two_upper_outliers(self, values: Array) -> bool:
        """Return whether at least two of `values` exceed the upper bound."""
        return bool(np.count_nonzero(values > self._upper_bound) >= 2)

    def _is_assortative_test_decided(self, values: Array, _: Array, pass_count: int) -> bool:
        """Return whether two Ritz `values` exceed the upper bound, or `pass_count` passes rule out a second outlier."""
        if self._has_two_upper_outliers(values):
            return True
        bulk_min, bulk_max = np.sort(values)[[0, -2]]
        if pass_count < 6 or not bulk_min < bulk_max < self._upper_bound:
            return False
        # A Chebyshev polynomial amplifies an eigenvalue at the bound at this rate per pass.
        log_growth_rate = math.acosh((2 * self._upper_bound - bulk_max - bulk_min) / (bulk_max - bulk_min))
        return pass_count * log_growth_rate >= math.log(20 * self._pattern.active_count**0.5)

    def _is_either_test_decided(self, values: Array, residual_norms: Array, pass_count: int) -> bool:
        """Return whether the Ritz `values` decide the assortative test or the disassortative test.

        The disassortative test is decided when the minimum value is below the lower bound with residual norm < 0.01.
        """
        if values.min() < self._lower_bound:
            return self._has_two_upper_outliers(values) or residual_norms[values.argmin()] < 0.01
        return self._is_assortative_test_decided(values, residual_norms, pass_count)


def _compute_hessian_scale(degrees: Array, rho: float) -> Array:
    """Return the diagonal of √ρ E^(−1/2), with 0 where `degrees` is 0."""
    return (degrees > 0) * np.sqrt(rho / (degrees + (rho * rho - 1)))


def _sum_even_powers(vectors: Array) -> Array:
    """Return the sums of the squares and of the fourth powers of each column of `vectors`."""
    squares = np.square(vectors, dtype=np.float64)
    return np.array([squares.sum(axis=0), np.einsum("ij,ij->j", squares, squares)])
