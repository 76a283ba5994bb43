"""The strengthened relaxations of Bertsimas, Cory-Wright and Pauphilet (2022), which need CVXPY."""

import warnings

import numpy as np

from ...errors import ConvergenceError, InputError
from .bounds import compute_comparison_bound, compute_eigenvalue_bound, compute_trace_bounds

MAX_SEMIDEFINITE_COLUMNS = 80  # maximum column count p of the semidefinite program, whose steps cost O(p⁶)
MAX_CONE_COLUMNS = 300  # maximum column count of the second-order-cone program


def compute_strengthened_bound(covariance: np.ndarray, nonzeros: int, semidefinite: bool) -> tuple[float, np.ndarray]:
    """Return a variance bound for `nonzeros` non-zeros from a conic relaxation, and each column's indicator z_i.

    The relaxation is semidefinite if `semidefinite`, and otherwise a second-order-cone program.

    The constraint ‖P_i‖² ≤ P_ii z_i puts row i in the ball of radius z_i/2 about z_i e_i/2, which implies the other
    two that the paper states. The bound is evaluated from the solver's multipliers and not taken from its objective,
    so it is valid for any multipliers.
    """
    try:
        import cvxpy as cp
    except ImportError:
        raise InputError("The bounds sdp_strong and soc_strong need CVXPY: pip install 'distfactor[conic]'.") from None

    size = len(covariance)
    max_magnitude = np.abs(covariance).max()
    covariance = covariance / max_magnitude
    point = cp.Variable((size, size), symmetric=True)
    indicators = cp.Variable(size)
    # The 1-norm and the row constraints apply to copies of P, so that each group has one matrix of multipliers.
    norm_copy = cp.Variable((size, size))
    row_copy = cp.Variable((size, size))
    copy_constraints = [point == norm_copy, point == row_copy]
    constraints = [
        cp.trace(point) == 1,
        cp.sum(cp.abs(norm_copy)) <= nonzeros,
        indicators <= 1,
        cp.sum(indicators) <= nonzeros,
        cp.SOC(indicators / 2, row_copy - cp.diag(indicators) / 2, axis=1),
    ]
    if semidefinite:
        constraints.append(point >> 0)
    elif size > 1:
        i, j = np.triu_indices(size, 1)
        constraints.append(cp.SOC(point[i, i] + point[j, j], cp.vstack([2 * point[i, j], point[i, i] - point[j, j]])))
    problem = cp.Problem(cp.Maximize(cp.sum(cp.multiply(covariance, point))), copy_constraints + constraints)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Solution may be inaccurate")  # the bound is still valid
            problem.solve(solver=cp.CLARABEL)
    except cp.SolverError as error:
        raise ConvergenceError(f"The conic solver failed ({error}). Set bounds to sdp_l1 or soc_l1.") from error

    norm_multipliers, row_multipliers = (np.asarray(constraint.dual_value) for constraint in copy_constraints)
    remainder = covariance - norm_multipliers - row_multipliers
    remainder = (remainder + remainder.T) / 2
    row_costs = (row_multipliers.diagonal() + np.linalg.norm(row_multipliers, axis=1)) / 2
    bound = compute_eigenvalue_bound(remainder)[0] if semidefinite else compute_comparison_bound(remainder)
    bound += nonzeros * np.abs(norm_multipliers).max() + compute_trace_bounds(row_costs, nonzeros)[-1]
    return float(max_magnitude * bound), np.asarray(indicators.value)
