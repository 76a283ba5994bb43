"""Iterative refinement for (I − βP) x = b. Each column is a separate system, and all columns share each pass.

In each step, CG, BiCGSTAB, GMRES or a sparse factorisation computes a correction. The true residual is then computed in
twice the working precision, and the next step solves for it. The reported residual is therefore that of the exact sum
of the corrections, and it can be below the rounding error of x.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._typing import Array
from ...engine import Tall, compute
from ...kernels import buffers
from ...runtime.progress import Progress, log
from .approximate_cholesky import can_factorize_in_one_task, solve_with_factorization
from .bicgstab import solve_bicgstab
from .cg import solve_cg
from .columnwise import compute_column_max_norms, create_zero_block, defer_column_max_norms
from .correction_problem import EPS, CorrectionProblem, ResidualTarget
from .dirichlet_system import DirichletSystem
from .gmres import solve_gmres

CorrectionSolver = Callable[[CorrectionProblem], Tall]

GMRES_RESTART = 30  # the number of GMRES iterations between restarts
_FALLBACK_PASS_LIMIT = 400  # the maximum passes for one correction before falling back to a factorisation


@dataclass(frozen=True)
class SystemSolution:
    """The result of `solve_system`. Arrays have one element for each column.

    Within `rounding_errors` of `x` there is a vector whose residual has a max norm of at most `residual_norms`.
    """

    x: Tall
    max_norms: Array  # the max norms of `x`
    residual_norms: Array
    rounding_errors: Array
    reached_max_passes: bool


def solve_system(
    system: DirichletSystem, b: Tall, target: ResidualTarget, *, max_passes: int, checkpoint_key: Any
) -> SystemSolution:
    """Solve `system @ x = b`, refining until every column meets `target` or stagnates, or until `max_passes`.

    Args:
        system: The operator.
        b: The right-hand sides, which must be 0 outside `system.free_mask`.
        target: Maps the max norm of each solution to the residual norm to reach.
        max_passes: The maximum number of passes over the tiles.
        checkpoint_key: Identifies `system` and `b`, so that a later run can resume.
    """
    if reordering := system.transitions.reordering:
        solution = solve_system(
            system.permute_rows(reordering),
            reordering.permute_rows(b).map(buffers.copy),  # the solvers' kernels take row-major blocks
            target,
            max_passes=max_passes,
            checkpoint_key=(checkpoint_key, reordering.fingerprint),
        )
        return replace(solution, x=reordering.restore_rows(solution.x).map(buffers.copy))
    session = b.session
    progress = Progress(session.name)
    solver, *fallbacks = _choose_solvers(system)
    last_pass = session.passes + max_passes
    # In the loop below, b is the residual of x.
    b_norms = compute_column_max_norms(b)
    x = b.map(create_zero_block)
    x_norms = np.zeros(b.width)
    x_rounding_errors = np.zeros(b.width)  # bounds the rounding error of summing the corrections
    b_rounding_errors = np.zeros(b.width)  # bounds the rounding error of the computed residuals
    for step in itertools.count():
        is_unconverged = (b_norms + b_rounding_errors > target(x_norms)) & (b_norms > b_rounding_errors)
        if not is_unconverged.any() or session.passes >= last_pass:
            break
        pass_limit = last_pass
        if solve_with_factorization in fallbacks:
            pass_limit = min(last_pass, session.passes + _FALLBACK_PASS_LIMIT)
        correction = solver(
            CorrectionProblem(system, b, b_norms, x_norms, target, pass_limit, (checkpoint_key, step), progress)
        )
        if pass_limit <= session.passes < last_pass:
            log.info(
                "The iterative solver did not converge in %d passes; switching to a sparse factorisation in one task.",
                _FALLBACK_PASS_LIMIT,
            )
            solver = fallbacks.pop(0)
            continue

        # Apply the correction only to the columns whose residual it reduces.
        residual = system.compute_residual(b, correction)
        residual_norms, correction_norms = compute(defer_column_max_norms(residual), defer_column_max_norms(correction))
        is_improved = residual_norms < b_norms
        is_first_solution = step == 0 and is_improved.all()
        b = residual if is_improved.all() else residual.map(_select_columns, b, is_improved)
        x = correction if is_first_solution else correction.map(_add_selected_columns, x, is_improved)
        del correction, residual
        x_norms = correction_norms if is_first_solution else compute_column_max_norms(x)

        b_rounding_errors += _bound_residual_rounding_error(b_norms, correction_norms, is_improved, system.discounts)
        x_rounding_errors += EPS / 2 * x_norms * (step > 0)
        is_halved = (residual_norms <= b_norms / 2)[is_unconverged]
        b_norms = np.minimum(residual_norms, b_norms)
        if fallbacks and not is_halved.all():
            log.info("The solver did not halve the residual in refinement step %d; switching to a fallback.", step + 1)
            solver = fallbacks.pop(0)
        elif not is_halved.any():
            break
    return SystemSolution(x, x_norms, b_norms + b_rounding_errors, x_rounding_errors, session.passes >= last_pass)


def _choose_solvers(system: DirichletSystem) -> list[CorrectionSolver]:
    """Return the preferred solver for `system`, followed by its fallbacks in order."""
    factorizations = [solve_with_factorization] if can_factorize_in_one_task(system) else []
    if system.transitions.is_reversible:
        return [solve_cg, *factorizations]
    return [solve_bicgstab, *factorizations, functools.partial(solve_gmres, restart=GMRES_RESTART)]


def _bound_residual_rounding_error(
    b_norms: Array, correction_norms: Array, is_applied: Array, discounts: Array
) -> Array:
    """Bound the rounding error that one correction adds to the residual of each column in `is_applied`."""
    applied_norms = np.where(is_applied, correction_norms, 0)
    return 4 * EPS * (b_norms * is_applied + (1 - discounts) * applied_norms) + EPS**1.5 * applied_norms


def _select_columns(selected: Array, default: Array, column_mask: Array) -> Array:
    """Return the columns of `selected` where `column_mask` is True, and those of `default` elsewhere."""
    return np.where(column_mask, selected, default)


def _add_selected_columns(correction: Array, x: Array, column_mask: Array) -> Array:
    """Return `x` plus the columns of `correction` where `column_mask` is True."""
    return x + np.where(column_mask, correction, 0)
