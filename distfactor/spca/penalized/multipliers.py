"""The proximal subproblem of EUSPCA: a sparse point in the tangent space of the constraint VΣVᵀ = I.

The notation is that of `manifold_proximal`, with a step size t for each entry of V.
"""

from functools import cache

import numpy as np

from ...kernels.jit import jit_inline, jit_kernel


@cache
def build_packed_indices(rank: int) -> np.ndarray:
    """Return the index of each entry of a symmetric `rank` × `rank` matrix in its packed upper triangle."""
    packed_indices = np.zeros((rank, rank), np.int64)
    rows, columns = np.triu_indices(rank)
    packed_indices[rows, columns] = np.arange(len(rows))
    packed_indices[columns, rows] = np.arange(len(rows))
    return packed_indices


@jit_inline
def _evaluate_dual_objective(
    gradient_step: np.ndarray, products: np.ndarray, multipliers: np.ndarray, step_sizes: np.ndarray, penalty: float
) -> tuple[np.ndarray, float]:
    """Return Y = soft(V − tG − 2tΛB, tλ) and the dual objective φ = ∑ Y²/2t + 2 tr Λ at Λ = `multipliers`."""
    point = np.dot(multipliers, products)
    objective = 0.0
    for i in range(len(point)):
        objective += 2 * multipliers[i, i]
        for a in range(point.shape[1]):
            value = gradient_step[i, a] - 2 * step_sizes[i, a] * point[i, a]
            threshold = step_sizes[i, a] * penalty
            point[i, a] = value - min(max(value, -threshold), threshold)
            objective += point[i, a] * point[i, a] / (2 * step_sizes[i, a])
    return point, objective


@jit_kernel
def solve_proximal_subproblem(
    gradient_step: np.ndarray,
    products: np.ndarray,
    multipliers: np.ndarray,
    packed_indices: np.ndarray,
    step_sizes: np.ndarray,
    penalty: float,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return Y and the symmetric Λ for which ‖YBᵀ + BYᵀ − 2I‖ ≤ `tolerance`, by Newton's method on the convex dual φ.

    `gradient_step` is V − tG, `products` is B = VΣ, and `multipliers` is the initial Λ.
    """
    rank, size = products.shape
    unknown_count = rank * (rank + 1) // 2
    transposed_products = products.T.copy()
    full_curvature = np.dot(step_sizes, transposed_products * transposed_products)
    point, objective = _evaluate_dual_objective(gradient_step, products, multipliers, step_sizes, penalty)
    for _ in range(50):
        inner_products = np.dot(point, transposed_products)
        negative_gradient = np.zeros(unknown_count)
        squared_residual_norm = 0.0
        for i in range(rank):
            for j in range(rank):
                residual = inner_products[i, j] + inner_products[j, i] - 2.0 * (i == j)
                negative_gradient[packed_indices[i, j]] += residual
                squared_residual_norm += residual * residual
        residual_norm = np.sqrt(squared_residual_norm)
        if residual_norm <= tolerance:
            break

        # The support can leave Λ undetermined, so the Hessian gets a ridge that decreases with the residual.
        ridge = max(1e-12, 1e-3 * min(residual_norm, 1.0))
        hessian = np.zeros((unknown_count, unknown_count))
        for i in range(rank):
            support_gram = np.zeros((rank, rank))
            for a in range(size):
                if point[i, a] != 0:
                    for j in range(rank):
                        for m in range(rank):
                            support_gram[j, m] += (
                                step_sizes[i, a] * transposed_products[a, j] * transposed_products[a, m]
                            )
            for j in range(rank):
                support_gram[j, j] += ridge * full_curvature[i, j]
                for m in range(rank):
                    hessian[packed_indices[i, j], packed_indices[i, m]] += 4 * support_gram[j, m]
        direction = np.linalg.solve(hessian, negative_gradient)

        # Backtracking line search with the Armijo condition.
        slope = np.dot(direction, negative_gradient)
        alpha = 1.0
        while True:
            trial_multipliers = multipliers.copy()
            for i in range(rank):
                for j in range(rank):
                    trial_multipliers[i, j] += alpha * direction[packed_indices[i, j]]
            trial_point, trial_objective = _evaluate_dual_objective(
                gradient_step, products, trial_multipliers, step_sizes, penalty
            )
            if trial_objective <= objective - 1e-4 * alpha * slope + 1e-14 * abs(objective):
                break
            alpha /= 2
            if alpha < 1e-10:
                return point, multipliers
        point = trial_point
        multipliers = trial_multipliers
        objective = trial_objective
    return point, multipliers
