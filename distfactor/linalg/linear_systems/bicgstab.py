"""Van der Vorst's BiCGSTAB, for random walks that are not reversible."""

import itertools
from dataclasses import dataclass

import numpy as np

from ..._typing import Array
from ...engine import Checkpoints, Tall, compute
from .columnwise import add_scaled_blocks, compute_dots, create_zero_block, defer_column_max_norms, divide_where
from .correction_problem import CorrectionProblem

# A column stops at iteration 2k + _MAX_STAGNANT_ITERATIONS, where iteration k gave its smallest residual.
_MAX_STAGNANT_ITERATIONS = 100
_DIVERGENCE_FACTOR = 1e14  # the ratio of the residual norm to the initial one at which a column stops


@dataclass
class _BiCGSTABState:
    """The checkpointed iterates of BiCGSTAB."""

    x: Tall  # the solution
    r: Tall  # the residual
    p: Tall  # the search direction
    rho: Array  # the dot products of r with the shadow residual


def solve_bicgstab(problem: CorrectionProblem) -> Tall:
    """Return an approximate solution of `problem` by BiCGSTAB. Columns that stagnate or diverge stop early."""
    b = problem.b
    system = problem.system
    # The shadow residual is random, because the usual choice of b breaks down immediately on regular graphs.
    shadow_residual = (Tall.random(b.session, b.axis, 1, 0, np.float64) + 1.0).map(
        np.multiply, system.free_mask, width=b.width
    )
    with Checkpoints(b.session, _BiCGSTABState, problem.checkpoint_key) as checkpoints:
        state = checkpoints.resume()
        if state is None:
            state = _BiCGSTABState(b.map(create_zero_block), b, b, b.reduce(compute_dots, shadow_residual)[0])
        is_active = problem.b_norms > 0
        min_residual_norms = problem.b_norms
        min_residual_iterations = np.zeros(b.width)
        for iteration in itertools.count():
            v = system @ state.p
            alpha = divide_where(state.rho, v.reduce(compute_dots, shadow_residual)[0], is_active)
            s = state.r.map(add_scaled_blocks, [-alpha], v)
            t = system @ s
            t_dot_s, t_dot_t = t.reduce(compute_dots, s, t)
            omega = divide_where(t_dot_s, t_dot_t, is_active)
            x = state.x.map(add_scaled_blocks, [alpha, omega], state.p, s)
            r = s.map(add_scaled_blocks, [-omega], t)
            (rho,), residual_norms, x_norms = compute(
                r.defer_reduce(compute_dots, shadow_residual), defer_column_max_norms(r), defer_column_max_norms(x)
            )

            min_residual_iterations = np.where(residual_norms < min_residual_norms, iteration, min_residual_iterations)
            min_residual_norms = np.minimum(min_residual_norms, residual_norms)
            tolerances = problem.compute_tolerances(x_norms)
            is_active &= residual_norms > tolerances
            is_active &= omega * rho * alpha != 0  # a zero is a breakdown
            is_active &= residual_norms < _DIVERGENCE_FACTOR * problem.b_norms
            is_active &= iteration < 2 * min_residual_iterations + _MAX_STAGNANT_ITERATIONS
            if not is_active.any():
                break
            problem.report_progress(residual_norms, tolerances)
            if not problem.has_passes_remaining():
                break

            beta = divide_where(rho * alpha, state.rho * omega, is_active)
            state = _BiCGSTABState(x, r, r.map(add_scaled_blocks, [beta, -beta * omega], state.p, v), rho)
            del v, s, t
            checkpoints.offer(state)
    return x
