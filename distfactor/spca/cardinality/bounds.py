"""Upper bounds on the variance of a unit vector with a fixed number of non-zeros, from the entries of Σ.

Every threshold gives a valid bound, so each bound holds even if the search for its optimal threshold stops early.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..covariance.base import MAX_DIRECT_EIGENPROBLEM_SIZE, compute_top_eigenpairs
from .truncated_power import fit_support

MDP_GRID_SIZE = 31  # thresholds in the grid search of the minimal dual perturbation bound


@dataclass(frozen=True)
class Certificate:
    """The variance of one sequential component, and upper bounds on the optimum for its number of non-zeros.

    Attributes:
        value: The component's variance, in the covariance deflated by the earlier components.
        bounds: Every upper bound that was computed, by name.
        estimated: The names of the bounds that use an iterative eigenvalue plus its residual, and are not rigorous.
    """

    value: float
    bounds: dict[str, float]
    estimated: tuple[str, ...] = ()

    @property
    def bound_name(self) -> str:
        """The name of the smallest bound."""
        return min(self.bounds, key=self.bounds.__getitem__)

    @property
    def upper_bound(self) -> float:
        """The smallest bound."""
        return self.bounds[self.bound_name]

    @property
    def gap(self) -> float:
        """The relative optimality gap, (upper_bound − value) / value."""
        return max(0.0, (self.upper_bound - self.value) / self.value) if self.value > 0 else np.inf

    @property
    def numerical(self) -> bool:
        """Whether the smallest bound is one of those in `estimated`."""
        return self.bound_name in self.estimated

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `summary.json`, in which an infinite gap is null."""
        return {
            "value": self.value,
            "bounds": dict(self.bounds),
            "estimated": list(self.estimated),
            "upper_bound": self.upper_bound,
            "bound_name": self.bound_name,
            "gap": self.gap if np.isfinite(self.gap) else None,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Certificate:
        """Restore a certificate from the `record` that `to_json` returned."""
        return cls(record["value"], record["bounds"], tuple(record["estimated"]))


def soft_threshold(values: np.ndarray, threshold: float) -> np.ndarray:
    """Shrink `values` towards zero by `threshold`."""
    return values - np.clip(values, -threshold, threshold)


def compute_eigenvalue_bound(matrix: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the largest eigenvalue of `matrix` and its eigenvector.

    Above MAX_DIRECT_EIGENPROBLEM_SIZE rows, the value is a Lanczos estimate plus its residual norm.
    """
    size = len(matrix)
    if size <= MAX_DIRECT_EIGENPROBLEM_SIZE:
        values, vectors = compute_top_eigenpairs(matrix, 1)
        return float(values[0]), vectors[:, 0]
    value, _, vector = fit_support(matrix, np.arange(size), np.random.default_rng(0).standard_normal(size))
    return value + float(np.linalg.norm(matrix @ vector - value * vector)), vector


def _sum_largest_values(values: np.ndarray, count: int) -> np.ndarray:
    """Return the sums of the largest 0, 1, …, `count` non-negative `values` along the last axis."""
    if values.shape[-1] > count + 1:
        values = np.partition(values, -count - 1)[..., -count - 1 :]
    padded = np.concatenate([values, np.zeros((*values.shape[:-1], count + 1))], axis=-1)
    largest = np.sort(padded, axis=-1)[..., : -count - 2 : -1]
    return np.cumsum(largest, axis=-1) - largest


def compute_trace_bounds(variances: np.ndarray, nonzeros: int) -> np.ndarray:
    """Return the trace bounds for 0, 1, …, `nonzeros` non-zeros: the sums of the largest `variances`."""
    return _sum_largest_values(variances, nonzeros)


def _compute_off_diagonal_magnitudes(matrix: np.ndarray) -> np.ndarray:
    """Return the absolute values of `matrix`, with a zero diagonal."""
    magnitudes = np.abs(matrix)
    np.fill_diagonal(magnitudes, 0.0)
    return magnitudes


def compute_row_bounds(covariance: np.ndarray, nonzeros: int) -> np.ndarray:
    """Return Gershgorin's bounds on `covariance` for 0, 1, …, `nonzeros` non-zeros."""
    sums = _sum_largest_values(_compute_off_diagonal_magnitudes(covariance), nonzeros - 1)
    return np.append(0.0, np.max(covariance.diagonal()[:, None] + sums, axis=0))


def compute_split_bound(inside_bounds: np.ndarray, outside_variances: np.ndarray) -> float:
    """Return a variance bound over all columns, from the bounds on a subset and the variances outside that subset.

    `inside_bounds[k]` is the bound on the subset for k non-zeros.
    """
    return float(np.max(inside_bounds[::-1] + compute_trace_bounds(outside_variances, len(inside_bounds) - 1)))


def _minimize_on_interval(function: Callable[[float], float], low: float, high: float, tolerance: float) -> float:
    """Return a locally minimal value of `function` on [`low`, `high`]. `tolerance` is relative to that interval."""
    from scipy.optimize import minimize_scalar

    if high <= low:
        return function(low)
    return float(minimize_scalar(function, bounds=(low, high), options={"xatol": tolerance * (high - low)}).fun)


def compute_mdp_bound(covariance: np.ndarray, nonzeros: int, extra_thresholds: Sequence[float] = ()) -> float:
    """Return the minimal dual perturbation bound (Berthet and Rigollet 2013) on the variance at `nonzeros`.

    The bound is not convex in the threshold, so the search refines the minimum on a grid and tries `extra_thresholds`.
    """

    def evaluate_bound(threshold: float) -> float:
        """Return λ_max of `covariance` soft-thresholded at `threshold`, plus `nonzeros` · `threshold`."""
        return compute_eigenvalue_bound(soft_threshold(covariance, threshold))[0] + nonzeros * threshold

    threshold_grid = np.linspace(0.0, _compute_off_diagonal_magnitudes(covariance).max(), MDP_GRID_SIZE)
    grid_bounds = [evaluate_bound(threshold) for threshold in threshold_grid]
    min_bound_index = int(np.argmin(grid_bounds))
    low_threshold = threshold_grid[max(min_bound_index - 1, 0)]
    high_threshold = threshold_grid[min(min_bound_index + 1, MDP_GRID_SIZE - 1)]
    refined_bound = _minimize_on_interval(evaluate_bound, low_threshold, high_threshold, 1e-4)
    return float(min(grid_bounds[min_bound_index], refined_bound, *map(evaluate_bound, extra_thresholds)))


def compute_comparison_bound(matrix: np.ndarray, threshold: float = 0.0) -> float:
    """Return λ_max of `matrix` after each off-diagonal entry is replaced by max(|entry| − `threshold`, 0)."""
    comparison_matrix = soft_threshold(np.abs(matrix), threshold)
    np.fill_diagonal(comparison_matrix, matrix.diagonal())
    return compute_eigenvalue_bound(comparison_matrix)[0]


def compute_cone_bound(covariance: np.ndarray, nonzeros: int) -> float:
    """Return the second-order-cone bound on the variance with `nonzeros` non-zeros, by minimizing its convex dual."""

    def evaluate_bound(threshold: float) -> float:
        """Return the dual objective of the second-order-cone relaxation at `threshold`."""
        return compute_comparison_bound(covariance, threshold) + (nonzeros - 1) * threshold

    max_threshold = float(_compute_off_diagonal_magnitudes(covariance).max())
    interior_bound = _minimize_on_interval(evaluate_bound, 0.0, max_threshold, 1e-8)
    return float(min(evaluate_bound(0.0), evaluate_bound(max_threshold), interior_bound))
