"""EUSPCA in memory: minimize F(V) = −tr(VΣ²Vᵀ) + λ‖V‖₁ subject to VΣVᵀ = I (Kwon, Lu and Zou 2024).

The method is the manifold proximal gradient of Chen, Ma, So and Zhang (2020) with Barzilai–Borwein steps. Once the
signs are stable, Newton's method on the non-zeros completes the solve. `weights` is V, `products` is B = VΣ,
`gradient` is G = −2VΣ², and `multipliers` is Λ, the Lagrange multipliers of the constraint. Σ is scaled so that its
largest eigenvalue is 1.
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from .multipliers import build_packed_indices, solve_proximal_subproblem

STATIONARITY_TOLERANCE = 1e-7
FEASIBILITY_TOLERANCE = 1e-10
ZERO_TOLERANCE = 1e-9  # relative to a row's largest entry
CONTINUATION_AFTER_ITERATIONS = 400  # iterations without convergence after which penalty continuation starts
CONTINUATION_START_PENALTY = 0.02  # maximum λ from which the continuation starts
INITIAL_STEP_SIZE = 0.1
PENALTY_CURVATURE = 0.05  # lower bound on the preconditioner's estimate of Λ_ii, as a multiple of λ‖V_i‖₁
MAX_NEWTON_NONZEROS = 1500  # maximum non-zero count for Newton's method, whose step cost is cubic in that count


@dataclass(frozen=True)
class FeasiblePoint:
    """A feasible V with exact zeros, and its multipliers."""

    weights: np.ndarray
    multipliers: np.ndarray
    objective: float
    iteration_count: int
    stationarity: float  # the violation of the first-order conditions, divided by max(‖G‖∞, λ)
    converged: bool  # whether the violation is within `compute_tolerance`, which decreases with λ


@dataclass(frozen=True)
class EUSPCAProblem:
    """Σ and Σ² on the working set, and the penalty λ."""

    covariance: np.ndarray
    squared_covariance: np.ndarray
    penalty: float

    def compute_objective(self, weights: np.ndarray, gradient: np.ndarray) -> float:
        """Return F at `weights`, given the `gradient` there."""
        return float(np.vdot(weights, gradient)) / 2 + self.penalty * float(np.abs(weights).sum())

    def compute_gradient(self, weights: np.ndarray) -> np.ndarray:
        """Return the gradient G of the smooth term of F at `weights`."""
        return -2 * (weights @ self.squared_covariance)

    def compute_tolerance(self, gradient: np.ndarray) -> float:
        """Return the tolerance for `compute_violation`: at most 1e-4 λ, but not below the rounding error of G."""
        max_gradient = float(np.abs(gradient).max())
        tolerance = min(STATIONARITY_TOLERANCE * max(max_gradient, self.penalty), 1e-4 * self.penalty)
        return max(tolerance, 1e-12 * max_gradient)

    def compute_violation(self, weights: np.ndarray, multipliers: np.ndarray) -> float:
        """Return the largest distance of G + 2ΛB from −λ sign V on the support, and from [−λ, λ] outside it."""
        lagrangian_gradient = self.compute_gradient(weights) + 2 * multipliers @ (weights @ self.covariance)
        violations = np.where(
            weights != 0,
            np.abs(lagrangian_gradient + self.penalty * np.sign(weights)),
            np.abs(lagrangian_gradient) - self.penalty,
        )
        return max(float(violations.max()), 0.0)


def _compute_whitening_matrix(score_covariance: np.ndarray) -> np.ndarray | None:
    """Return (VΣVᵀ)^(−1/2), which maps V onto the constraint manifold, or None if the scores are dependent."""
    values, vectors = np.linalg.eigh(score_covariance)
    return (vectors / np.sqrt(values)) @ vectors.T if values[0] > 1e-10 * values[-1] else None


def find_local_minimum(problem: EUSPCAProblem, start: np.ndarray, max_iterations: int) -> FeasiblePoint | None:
    """Return a local minimum of `problem` near `start`, or None if no sparse feasible point was reached.

    Only the penalty distinguishes rotations of V, so V rotates at a rate proportional to λ. If V has not converged
    after CONTINUATION_AFTER_ITERATIONS, continuation from higher penalties performs most of the rotation first.
    """
    solution = run_proximal_gradient(problem, start, min(CONTINUATION_AFTER_ITERATIONS, max_iterations))
    if solution and solution.converged:
        return solution
    iteration_count = solution.iteration_count if solution else 0
    continuation_steps = int(np.log(max(CONTINUATION_START_PENALTY / problem.penalty, 1.0)) / np.log(3))
    for exponent in range(continuation_steps, -1, -1):
        iteration_limit = max_iterations - iteration_count
        if iteration_limit <= 0:
            break
        if exponent:
            iteration_limit = min(2 * CONTINUATION_AFTER_ITERATIONS, iteration_limit)
        start = solution.weights if solution else start
        scaled_problem = replace(problem, penalty=problem.penalty * 3**exponent)
        solution = run_proximal_gradient(scaled_problem, start, iteration_limit)
        iteration_count += solution.iteration_count if solution else iteration_limit
        if solution and not exponent:
            return replace(solution, iteration_count=iteration_count)
    return None


def run_proximal_gradient(problem: EUSPCAProblem, start: np.ndarray, max_iterations: int) -> FeasiblePoint | None:
    """Minimize `problem` by up to `max_iterations` proximal steps from `start`, and return the last iterate.

    The iterate may not have converged. Returns None if the scores of `start` are dependent, or if the iterate cannot
    be made feasible.
    """
    whitening_matrix = _compute_whitening_matrix(start @ problem.covariance @ start.T)
    if whitening_matrix is None:
        return None
    weights = whitening_matrix @ start
    products = weights @ problem.covariance
    gradient = problem.compute_gradient(weights)
    multipliers = products @ products.T
    packed_indices = build_packed_indices(len(weights))
    penalty = problem.penalty
    variances = np.where(problem.covariance.diagonal() > 0, problem.covariance.diagonal(), 1.0)
    recent_objectives = deque([problem.compute_objective(weights, gradient)], maxlen=5)
    step_size = INITIAL_STEP_SIZE
    subproblem_tolerance = 1e-6
    signs = np.sign(weights)
    stable_iterations = 0
    required_stable_iterations = 3

    for iteration in range(1, max_iterations + 1):
        # The Lagrangian's curvature for entry (i, a) is about Λ_ii Σ_aa. Steps in inverse proportion to it precondition
        # for components of different variance and for columns in different units. If the penalty term dominates
        # the variance term, the penalty determines Λ.
        penalty_curvatures = PENALTY_CURVATURE * penalty * np.abs(weights).sum(axis=1)
        metric = np.outer(np.maximum(np.vecdot(products, products), penalty_curvatures), variances)
        step_sizes = step_size / metric
        gradient_step = weights - step_sizes * gradient
        proximal_point, multipliers = solve_proximal_subproblem(
            gradient_step, products, multipliers, packed_indices, step_sizes, penalty, subproblem_tolerance
        )
        direction = proximal_point - weights
        if np.abs(direction * metric).max() <= step_size * problem.compute_tolerance(gradient):
            solution = _refine_point_by_newton(problem, proximal_point, multipliers, recent_objectives[-1], iteration)
            solution = solution or _restore_feasibility(problem, proximal_point, multipliers, iteration)
            if solution and solution.converged:
                return solution

        previous_signs = signs
        signs = np.sign(proximal_point)
        stable_iterations = stable_iterations + 1 if np.array_equal(signs, previous_signs) else 0
        if stable_iterations >= required_stable_iterations:
            if solution := _refine_point_by_newton(
                problem, proximal_point, multipliers, recent_objectives[-1], iteration
            ):
                return solution
            stable_iterations = 0
            required_stable_iterations = min(2 * required_stable_iterations, 50)

        # Nonmonotone backtracking line search, with whitening as the retraction.
        squared_norm = float(np.vdot(direction, direction * metric))
        product_change = direction @ problem.covariance
        gradient_change = problem.compute_gradient(direction)
        max_objective = max(recent_objectives)
        for backtrack_count in range(40):
            alpha = 0.5**backtrack_count
            trial_weights = weights + alpha * direction
            trial_products = products + alpha * product_change
            whitening_matrix = _compute_whitening_matrix(trial_products @ trial_weights.T)
            if whitening_matrix is None:
                continue
            new_weights = whitening_matrix @ trial_weights
            new_gradient = whitening_matrix @ (gradient + alpha * gradient_change)
            objective = problem.compute_objective(new_weights, new_gradient)
            if objective <= max_objective - 1e-4 * alpha * squared_norm / step_size + 1e-14 * abs(max_objective):
                break
        else:
            break
        new_products = whitening_matrix @ trial_products

        # Alternate the long and the short Barzilai–Borwein step.
        weight_change = new_weights - weights
        lagrangian_change = new_gradient - gradient + 2 * multipliers @ (new_products - products)
        if curvature := abs(float(np.vdot(weight_change, lagrangian_change))):
            if iteration % 2:
                step_size = np.vdot(weight_change, weight_change * metric) / curvature
            else:
                step_size = curvature / np.vdot(lagrangian_change, lagrangian_change / metric)
            step_size = float(min(max(step_size, 1e-5), 1e6))
        subproblem_tolerance = min(max(1e-3 * squared_norm / float(np.vdot(weights, weights * metric)), 1e-13), 1e-6)
        weights = new_weights
        products = new_products
        gradient = new_gradient
        recent_objectives.append(objective)
    return _restore_feasibility(problem, proximal_point, multipliers, iteration)


def _linearize_constraints(weights: np.ndarray, products: np.ndarray, support: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed residual VΣVᵀ − I, and its Jacobian with a row for each entry of V in `support`.

    Packing adds entries (i, j) and (j, i).
    """
    rows, columns = support
    packed_indices = build_packed_indices(len(weights))
    residual = np.bincount(packed_indices.ravel(), (products @ weights.T - np.eye(len(weights))).ravel())
    jacobian = np.zeros((len(rows), len(residual)))
    jacobian[np.arange(len(rows))[:, None], packed_indices[rows]] = 2 * products[:, columns].T
    return residual, jacobian


def _refine_point_by_newton(
    problem: EUSPCAProblem, point: np.ndarray, multipliers: np.ndarray, max_objective: float, iteration_count: int
) -> FeasiblePoint | None:
    """Solve the first-order conditions by Newton's method, with the support and signs of `point` fixed.

    Returns None unless the method converges with an objective of at most `max_objective`.
    """
    support = np.nonzero(point)
    rows, columns = support
    nonzero_count = len(rows)
    if not 0 < nonzero_count <= MAX_NEWTON_NONZEROS:
        return None
    packed_indices = build_packed_indices(len(point))
    weights = point.copy()
    signs = np.sign(point[support])
    constraint_hessian = 2 * problem.covariance[columns][:, columns]
    objective_hessian = -2 * problem.squared_covariance[columns][:, columns] * (rows[:, None] == rows)
    kkt_matrix = -1e-12 * np.eye(nonzero_count + packed_indices.max() + 1)
    for _ in range(9):
        products = weights @ problem.covariance
        gradient = problem.compute_gradient(weights)
        dual_residual = (gradient + 2 * multipliers @ products)[support] + problem.penalty * signs
        primal_residual, jacobian = _linearize_constraints(weights, products, support)
        is_stationary = np.abs(dual_residual).max() <= 1e-2 * problem.compute_tolerance(gradient)
        if is_stationary and np.abs(primal_residual).max() <= 1e-12:
            break
        kkt_matrix[:nonzero_count, :nonzero_count] = objective_hessian + multipliers[rows][:, rows] * constraint_hessian
        kkt_matrix[:nonzero_count, nonzero_count:] = jacobian
        kkt_matrix[nonzero_count:, :nonzero_count] = jacobian.T
        try:
            correction = np.linalg.solve(kkt_matrix, np.concatenate([dual_residual, primal_residual]))
        except np.linalg.LinAlgError:  # duplicate columns in the support
            return None
        weights[support] -= correction[:nonzero_count]
        multipliers = multipliers - correction[nonzero_count:][packed_indices]
        if not np.all(weights[support] * signs > -ZERO_TOLERANCE * np.abs(weights).max(axis=1)[rows]):
            return None
    solution = _restore_feasibility(problem, weights, multipliers, iteration_count)
    if solution and solution.converged and solution.objective <= max_objective + 1e-12 * abs(max_objective):
        return solution
    return None


def _restore_feasibility(
    problem: EUSPCAProblem, point: np.ndarray, multipliers: np.ndarray, iteration_count: int
) -> FeasiblePoint | None:
    """Project `point` onto VΣVᵀ = I by minimum-norm corrections that keep its zeros. Return None on failure."""
    weights = point.copy()
    for correction_count in range(21):
        weights[np.abs(weights) < ZERO_TOLERANCE * np.abs(weights).max(axis=1, keepdims=True)] = 0.0
        support = np.nonzero(weights)
        residual, jacobian = _linearize_constraints(weights, weights @ problem.covariance, support)
        infeasibility = np.abs(residual).max()
        if infeasibility <= (1e-13 if correction_count < 4 else FEASIBILITY_TOLERANCE):
            gradient = problem.compute_gradient(weights)
            violation = problem.compute_violation(weights, multipliers)
            stationarity = violation / max(float(np.abs(gradient).max()), problem.penalty)
            converged = violation <= problem.compute_tolerance(gradient)
            objective = problem.compute_objective(weights, gradient)
            return FeasiblePoint(weights, multipliers, objective, iteration_count, stationarity, converged)
        if not infeasibility < 1e3:  # also true for NaN
            break
        weights[support] -= np.linalg.lstsq(jacobian.T, residual, rcond=1e-12)[0]
    return None
