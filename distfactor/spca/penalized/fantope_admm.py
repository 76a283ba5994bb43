"""Semidefinite relaxations on the Fantope {0 ⪯ P ⪯ I, tr P = k}, by the alternating direction method of multipliers.

The penalized estimator is that of Vu, Cho, Lei and Rohe (2013); the bound is that of d'Aspremont, El Ghaoui, Jordan and
Lanckriet (2007).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from ..cardinality.bounds import compute_eigenvalue_bound, soft_threshold
from ..covariance.base import compute_top_eigenpairs

MAX_FEATURE_COUNT = 1000  # maximum column count, since every iteration is a full eigendecomposition
MAX_ITERATIONS = 5000
GAP_CHECK_INTERVAL = 10  # iterations between evaluations of the duality gap
MAX_ADAPTIVE_ITERATIONS = 1000  # iterations after which the ADMM parameter rho is fixed


@dataclass(frozen=True)
class RelaxationSolution:
    """A sparse near-optimal point, with lower and upper bounds on the optimal objective."""

    projection: np.ndarray
    lower_bound: float
    upper_bound: float
    iteration_count: int
    converged: bool


def project_to_fantope(matrix: np.ndarray, rank: int) -> np.ndarray:
    """Return the point of the Fantope with trace `rank` that is nearest to the symmetric `matrix`."""
    values, vectors = np.linalg.eigh(matrix)
    # The sum of clip(values − shift, 0, 1) is linear in the shift between these knots. The solution is at least
    # values[-rank] − 1, so smaller knots are dropped.
    knots = np.concatenate([values, values - 1])
    knots = np.unique(knots[knots >= values[-rank] - 1])[::-1]
    sums = np.clip(values - knots[:, None], 0, 1).sum(axis=1)
    weights = np.clip(values - np.interp(rank, sums, knots), 0, 1)
    factor = vectors[:, weights > 0] * np.sqrt(weights[weights > 0])
    return factor @ factor.T


def _project_to_l1_ball(matrix: np.ndarray, radius: float) -> np.ndarray:
    """Return the point nearest to `matrix` whose entrywise 1-norm is at most `radius`."""
    magnitudes = np.sort(np.abs(matrix), axis=None)[::-1]
    thresholds = (np.cumsum(magnitudes) - radius) / np.arange(1, magnitudes.size + 1)
    return soft_threshold(matrix, max(thresholds.max(), 0.0))


def _run_admm(
    covariance: np.ndarray,
    rank: int,
    apply_proximal_operator: Callable[[np.ndarray, float], np.ndarray],
    compute_primal_value: Callable[[np.ndarray], float],
    compute_dual_cost: Callable[[np.ndarray], float],
    tol: float,
    max_iterations: int,
) -> RelaxationSolution:
    """Maximize ⟨`covariance`, P⟩ minus a sparsity term over the Fantope with trace `rank`, by ADMM.

    The Fantope projection alternates with `apply_proximal_operator(point, rho)` until the relative duality gap is at
    most `tol`.
    """
    sparse_point = np.zeros_like(covariance)
    scaled_dual = np.zeros_like(covariance)
    max_eigenvalue = compute_eigenvalue_bound(covariance)[0]
    rho = max_eigenvalue
    lower_bound = -np.inf
    upper_bound = np.inf
    for iteration in range(1, max_iterations + 1):
        projection = project_to_fantope(sparse_point - scaled_dual + covariance / rho, rank)
        previous_point = sparse_point
        sparse_point = apply_proximal_operator(projection + scaled_dual, rho)
        scaled_dual += projection - sparse_point
        if iteration % GAP_CHECK_INTERVAL and iteration < max_iterations:
            continue
        dual = rho * scaled_dual
        dual_value = float(compute_top_eigenpairs(covariance - dual, rank)[0].sum()) + compute_dual_cost(dual)
        upper_bound = min(upper_bound, dual_value)
        lower_bound = max(lower_bound, compute_primal_value(projection))
        objective_scale = max(abs(upper_bound), 1e-3 * max_eigenvalue)  # a penalized optimum can be zero
        if upper_bound - lower_bound <= tol * objective_scale:
            return RelaxationSolution(sparse_point, lower_bound, upper_bound, iteration, True)
        if iteration <= MAX_ADAPTIVE_ITERATIONS:
            primal_residual = np.linalg.norm(projection - sparse_point)
            dual_residual = np.linalg.norm(sparse_point - previous_point)
            if primal_residual > 10 * dual_residual:
                rho *= 2
                scaled_dual /= 2
            elif dual_residual > 10 * primal_residual:
                rho /= 2
                scaled_dual *= 2
    return RelaxationSolution(sparse_point, lower_bound, upper_bound, max_iterations, False)


def solve_penalized_fantope(
    covariance: np.ndarray, rank: int, penalty: float, tol: float, max_iterations: int
) -> RelaxationSolution:
    """Maximize ⟨`covariance`, P⟩ − `penalty` · ‖P‖₁ on the Fantope with trace `rank`."""
    return _run_admm(
        covariance,
        rank,
        apply_proximal_operator=lambda point, rho: soft_threshold(point, penalty / rho),
        compute_primal_value=lambda point: float(np.vdot(covariance, point) - penalty * np.abs(point).sum()),
        compute_dual_cost=lambda dual: 0.0,
        tol=tol,
        max_iterations=max_iterations,
    )


def extract_loadings(projection: np.ndarray, covariance: np.ndarray, rank: int) -> np.ndarray:
    """Return `rank` leading eigenvectors of `projection` as rows, by descending variance under Σ = `covariance`.

    The eigenvalues of `projection` are often exactly 1, so the vectors are not unique. Each is confined to one
    connected component of the non-zeros, and those that still tie are rotated to the principal axes of Σ.
    """
    from scipy.sparse.csgraph import connected_components

    component_labels = connected_components(scipy.sparse.csr_array(projection != 0), directed=False)[1]
    eigenpairs: list[tuple[float, np.ndarray]] = []
    for label in np.unique(component_labels):
        member_columns = np.flatnonzero(component_labels == label)
        values, vectors = compute_top_eigenpairs(
            projection[np.ix_(member_columns, member_columns)], min(rank, len(member_columns))
        )
        tied_vectors = vectors[:, values > 1 - 1e-3]
        _, rotation = np.linalg.eigh(tied_vectors.T @ covariance[np.ix_(member_columns, member_columns)] @ tied_vectors)
        vectors[:, : tied_vectors.shape[1]] = tied_vectors @ rotation
        rows = np.zeros((len(values), len(covariance)))
        rows[:, member_columns] = vectors.T
        eigenpairs += zip(values, rows, strict=True)
    loadings = np.array([row for _, row in sorted(eigenpairs, key=lambda eigenpair: -eigenpair[0])[:rank]])
    return loadings[np.argsort(-np.vecdot(loadings @ covariance, loadings), kind="stable")]


def solve_semidefinite_relaxation(
    covariance: np.ndarray, nonzeros: int, max_iterations: int = MAX_ITERATIONS
) -> RelaxationSolution:
    """Maximize ⟨`covariance`, P⟩ over P ⪰ 0 with tr P = 1 and ‖P‖₁ ≤ `nonzeros`."""

    def compute_feasible_objective(point: np.ndarray) -> float:
        """Return ⟨`covariance`, P⟩, where P is `point` shrunk towards its diagonal until ‖P‖₁ ≤ `nonzeros`."""
        # The diagonal has 1-norm 1, so it satisfies the constraint.
        norm = np.abs(point).sum()
        weight = 1.0 if norm <= nonzeros + 1e-14 else (nonzeros - 1) / (norm - 1)
        return float(
            weight * np.vdot(covariance, point) + (1 - weight) * np.dot(covariance.diagonal(), point.diagonal())
        )

    return _run_admm(
        covariance,
        1,
        apply_proximal_operator=lambda point, rho: _project_to_l1_ball(point, nonzeros),
        compute_primal_value=compute_feasible_objective,
        compute_dual_cost=lambda dual: nonzeros * float(np.abs(dual).max()),
        tol=5e-7,
        max_iterations=max_iterations,
    )
