"""Restarted GMRES. It is slower than BiCGSTAB and needs more memory, but its residual norm never increases."""

from dataclasses import dataclass

import numpy as np

from ...engine import Checkpoints, Tall, compute
from .columnwise import add_scaled_blocks, compute_dots, create_zero_block, defer_column_max_norms, divide_where
from .correction_problem import CorrectionProblem
from .dirichlet_system import DirichletSystem


@dataclass
class _GMRESState:
    """The checkpointed solution at the end of a GMRES cycle."""

    x: Tall


def solve_gmres(problem: CorrectionProblem, restart: int) -> Tall:
    """Return an approximate solution of `problem` by GMRES, restarted after every `restart` iterations."""
    b = problem.b
    with Checkpoints(b.session, _GMRESState, problem.checkpoint_key) as checkpoints:
        state = checkpoints.resume() or _GMRESState(b.map(create_zero_block))
        previous_squared_norms = np.full(b.width, np.inf)
        while True:
            r = b.map(np.subtract, problem.system @ state.x)
            (squared_norms,), residual_norms, x_norms = compute(
                r.defer_reduce(compute_dots, r), defer_column_max_norms(r), defer_column_max_norms(state.x)
            )
            tolerances = 4 * problem.compute_tolerances(x_norms) * (x_norms > 0)
            is_unconverged = residual_norms > tolerances
            is_improving = squared_norms < previous_squared_norms * (1 - 1e-9)
            if not (is_unconverged & is_improving).any():
                return state.x
            problem.report_progress(residual_norms, tolerances)
            if not problem.has_passes_remaining():
                return state.x
            state = _GMRESState(_run_gmres_cycle(problem.system, state.x, r, restart))
            previous_squared_norms = squared_norms
            checkpoints.offer(state)


def _run_gmres_cycle(system: DirichletSystem, x: Tall, r: Tall, iteration_count: int) -> Tall:
    """Return the vector of minimum residual in the span of `x` and a Krylov space of its residual `r`.

    The span includes `x` because it approximates the slowest-converging eigenvector, which a restart would discard.
    """
    directions = [x]
    images: list[Tall] = []  # an orthonormal basis of system @ directions
    triangular_factor = np.zeros((iteration_count, iteration_count, x.width))
    coefficients = np.zeros((iteration_count, x.width))
    for index in range(iteration_count):
        image = system @ directions[index]
        *overlaps, initial_squared_norms = image.reduce(compute_dots, *images, image)
        image = image.map(add_scaled_blocks, np.negative(overlaps), *images)
        squared_norms, residual_dots = image.reduce(compute_dots, image, r)
        is_independent = squared_norms > 1e-12 * initial_squared_norms
        scale = divide_where(np.ones(x.width), np.sqrt(squared_norms), is_independent)
        triangular_factor[: index + 1, index] = [*overlaps, np.where(is_independent, np.sqrt(squared_norms), np.inf)]
        coefficients[index] = residual_dots * scale
        images.append(image.map(np.multiply, scale))
        r = r.map(add_scaled_blocks, [-coefficients[index]], images[-1])
        directions.append(r if index == 0 else images[-1])
    # Back substitution converts the coefficients of `images` into those of `directions`.
    for index in reversed(range(iteration_count)):
        coefficients[index] /= triangular_factor[index, index]
        coefficients[:index] -= triangular_factor[:index, index] * coefficients[index]
    return x.map(add_scaled_blocks, coefficients, *directions[:-1])
