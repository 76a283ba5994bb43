"""The search for a penalty at which EUSPCA has a target number of non-zeros.

That number is discontinuous between local minima. The search therefore tracks a single minimum as the penalty changes,
from one start, and compares all starts only at a penalty where that minimum has the target number.
"""

import numpy as np

from ...errors import ConvergenceError
from .working_set import MAX_WORKING_SET_COLUMNS, EUSPCASolution, EUSPCASolver, TooDenseError

MAX_MULTISTART_ROUNDS = 3


def solve_for_nonzeros(solver: EUSPCASolver, target_count: float) -> EUSPCASolution:
    """Search the penalty for the solution closest to `target_count` non-zeros. Ties go to the latest solution."""
    tracked_solution = _bisect_penalty(solver, target_count, None)
    solutions: list[EUSPCASolution] = []
    for _ in range(MAX_MULTISTART_ROUNDS):
        solver.set_warm_start(tracked_solution)
        multistart_solution = solver.solve(tracked_solution.penalty)
        solutions.append(multistart_solution)
        if _is_near_target(
            multistart_solution, target_count
        ) or multistart_solution.objective >= tracked_solution.objective - 1e-9 * abs(tracked_solution.objective):
            break
        tracked_solution = solver.check_solution(_bisect_penalty(solver, target_count, multistart_solution))
        solutions.append(tracked_solution)
    return min(reversed(solutions), key=lambda solution: _compute_count_error(solution, target_count))


def _compute_count_error(solution: EUSPCASolution, target_count: float) -> float:
    """Return the absolute difference between the non-zero count of `solution` and `target_count`."""
    return abs(solution.nonzero_count - target_count)


def _is_near_target(solution: EUSPCASolution, target_count: float) -> bool:
    """Return whether the non-zero count of `solution` is within 1% or 0.5 of `target_count`."""
    return _compute_count_error(solution, target_count) <= max(0.5, 0.01 * target_count)


def _bisect_penalty(
    solver: EUSPCASolver, target_count: float, nearest_solution: EUSPCASolution | None
) -> EUSPCASolution:
    """Return the solution closest to `target_count` non-zeros, by bracketing the penalty and bisecting its logarithm.

    The search starts from `nearest_solution`, if given.
    """
    low_penalty = 0.0
    high_penalty = np.inf
    has_convergence_failed = False
    penalty = nearest_solution.penalty if nearest_solution else solver.reference_penalty
    growth_factor = 1.1 if nearest_solution else 3.0
    while 1e-7 < penalty / solver.reference_penalty < 1e3 and high_penalty > 1.002 * low_penalty:
        try:
            solution = solver.solve(
                penalty, 2 * target_count + 100 if nearest_solution else np.inf, use_all_starts=False
            )
        except TooDenseError:
            low_penalty = penalty
        except ConvergenceError:  # convergence slows as the penalty decreases, so `penalty` becomes the lower bound
            if nearest_solution is None:
                raise
            if has_convergence_failed:
                break
            low_penalty = penalty
            has_convergence_failed = True
        else:
            count_error = _compute_count_error(solution, target_count)
            if nearest_solution is None or count_error < _compute_count_error(nearest_solution, target_count):
                nearest_solution = solution
            if _is_near_target(solution, target_count):
                break
            if solution.nonzero_count > target_count:
                low_penalty = penalty
            else:
                high_penalty = penalty
        if high_penalty == np.inf:
            penalty = growth_factor * low_penalty
        elif low_penalty == 0:
            penalty = high_penalty / growth_factor
        else:
            penalty = float(np.sqrt(low_penalty * high_penalty))
        growth_factor = min(growth_factor**2, 3.0)
    if nearest_solution is None:
        raise TooDenseError(
            f"No penalty keeps the working set within {MAX_WORKING_SET_COLUMNS:,} columns. Decrease rank."
        )
    return nearest_solution
