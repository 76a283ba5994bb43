"""Conjugate gradients (CG) for reversible random walks.

The inner product is weighted by the degrees, which is equivalent to Jacobi preconditioning. The norm of the next
residual is predicted from the inner products of the current iteration, so an iteration takes one round trip.
"""

import itertools
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from ..._typing import Array
from ...engine import Checkpoints, Reduction, Tall, compute
from ...kernels import buffers, cg_updates
from .columnwise import (
    add_scaled_blocks,
    compute_column_max_norms,
    create_zero_block,
    defer_column_max_norms,
    divide_where,
)
from .correction_problem import EPS, CorrectionProblem

_RESIDUAL_CHECK_FACTOR = 3  # the residual-to-tolerance ratio below which convergence is tested before each pass


@dataclass
class _CGState:
    """The checkpointed iterates of CG."""

    x: Tall  # the solution
    z: Tall  # the residual
    p: Tall  # the search direction


def solve_cg(problem: CorrectionProblem) -> Tall:
    """Return an approximate solution of `problem` by conjugate gradients. The random walk must be reversible."""
    system = problem.system
    rounding_errors = EPS * problem.b_norms
    b, volumes = _remove_negligible_means(problem)
    with Checkpoints(b.session, _CGState, problem.checkpoint_key) as checkpoints:
        state = checkpoints.resume() or _CGState(b.map(create_zero_block), b.map(buffers.copy), b)
        tolerances = np.zeros(b.width)
        is_near_convergence = False
        for iteration in itertools.count():
            if is_near_convergence:
                residual_norms = _compute_reduction_and_iterates(defer_column_max_norms(state.z), state.x, state.p)
                if (residual_norms <= tolerances).all():
                    break
            q, deferred_measurements = system.multiply_with_reductions(state.p, state.z)
            measurements = _compute_reduction_and_iterates(deferred_measurements, state.x)
            residual_norms = measurements[-1]
            # The tolerances depend on the norm of x, which costs a round trip, so they are updated periodically.
            if iteration % 16 == 4 or (residual_norms <= np.maximum(tolerances, rounding_errors)).all():
                tolerances = problem.compute_tolerances(compute_column_max_norms(state.x))

            column_arguments = zip(measurements.T.tolist(), tolerances.tolist(), volumes.tolist(), strict=True)
            coefficients = np.array([_compute_step_coefficients(*arguments) for arguments in column_arguments])
            if not coefficients[residual_norms > tolerances, 0].any():  # no unconverged column has a nonzero alpha
                break
            problem.report_progress(residual_norms, tolerances)
            if not problem.has_passes_remaining():
                break
            iterates = state.x.map(cg_updates.update_iterates, state.z, state.p, q, system.free_mask, coefficients)
            state = _CGState(*(iterates.map(itemgetter(index)).mark_transient() for index in range(3)))
            is_near_convergence = bool((residual_norms <= _RESIDUAL_CHECK_FACTOR * tolerances).all())
            del iterates, q
            checkpoints.offer(state)
    return state.x


def _remove_negligible_means(problem: CorrectionProblem) -> tuple[Tall, Array]:
    """Return `problem.b` without its negligible column means, and the volume of the free rows of each column.

    If b is constant, every later residual has mean 0 up to rounding, and so has the b of a later refinement step. That
    rounding error is far below the target, but it lies along the eigenvector of the smallest eigenvalue, and solving
    for it would take at least 50 % more iterations. With a discount β < 1, every eigenvalue is at least 1 − β, and
    leaving b unchanged keeps exact zeros at the nodes far from its support.
    The volume is infinite for columns whose residuals must not be corrected for their mean.
    """
    b = problem.b
    system = problem.system
    volumes, weighted_sums, is_varying = b.reduce(
        _measure_right_hand_side, system.free_mask, system.transitions.degrees, problem.b_norms
    )
    tolerances = problem.compute_tolerances(np.zeros(b.width))
    is_negligible = (np.abs(weighted_sums) < volumes * tolerances / 4) & (system.discounts == 1)
    volumes[(is_varying > 0) & ~is_negligible] = np.inf
    if is_negligible.any():
        b = b.map(add_scaled_blocks, [-divide_where(weighted_sums, volumes, is_negligible)], system.free_mask)
    return b, volumes


def _measure_right_hand_side(b: Array, free_mask: Array, degrees: Array, b_norms: Array) -> Array:
    """Return three rows: the free rows' volume, the degree-weighted sum of `b`, and whether `b` varies on free rows."""
    is_varying = np.einsum("ij->j", (b == b_norms) != free_mask, dtype=bool)
    volumes = cg_updates.compute_weighted_sums(free_mask, degrees)
    return np.array([volumes, cg_updates.compute_weighted_sums(b, degrees), is_varying])


def _compute_step_coefficients(
    measurements: list[float], tolerance: float, volume: float
) -> tuple[float, float, float]:
    """Return `(alpha, mean_correction, beta)` for one column, or zeros if it has converged or broken down.

    The step is x ← x + alpha p, z ← z − alpha q − mean_correction, p ← z + beta p.
    """
    zp, pq, zz, zq, qq, z_sum, q_sum, residual_norm = measurements
    if not (residual_norm > tolerance / 16 and pq > 0 and zz > 0):
        return 0.0, 0.0, 0.0
    alpha = zp / pq
    mean = (z_sum - alpha * q_sum) / volume if volume else 0.0
    mean_correction = mean if abs(mean) < tolerance / 4 else 0.0
    beta = (zz - 2 * alpha * zq + alpha * alpha * qq) / zz
    return alpha, mean_correction, max(beta, 0.0)


def _compute_reduction_and_iterates(reduction: Reduction, *iterates: Tall) -> Array:
    """Return the result of `reduction`, and evaluate `iterates` in the same round trip.

    One block function produces x, z and p as a tuple. If all three are evaluated together, the tuple is not stored.
    """
    return compute(reduction, *(iterate.defer_reduce(len) for iterate in iterates))[0]
