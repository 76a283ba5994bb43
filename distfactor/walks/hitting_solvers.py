"""Solvers for the hitting time T, the first step at which a walk is on a seed: moments, E[βᵀ] and E[min(T, t)]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._typing import Array
from ..engine import Checkpoints, Tall, compute
from ..errors import ConvergenceError
from ..kernels import cg_updates
from ..kernels.buffers import zeros
from ..linalg.linear_systems.dirichlet_system import DirichletSystem
from ..linalg.linear_systems.iterative_refinement import EPS, ResidualTarget, SystemSolution, solve_system
from ..runtime.progress import Progress
from .random_walk import RandomWalk, defer_true_counts

DEFAULT_TOL = 0.01  # the maximum absolute error of a mean hitting time, in steps
_SINGLE_ROUND_RESIDUAL = 1e-13  # residual / maximum time that the solver reaches without iterative refinement
_MAX_RELATIVE_ERROR = 1e-6  # a solution is rejected if its residual exceeds both this value and its target


@dataclass(frozen=True)
class BoundedValues:
    """A matrix of `values`, and an upper bound on the absolute error in each of its columns."""

    values: Tall
    error_bounds: Array


@dataclass(frozen=True)
class MeanHittingTimes(BoundedValues):
    """The mean hitting times, with 0 in place of infinity. Each array has one element per column."""

    system: DirichletSystem
    finite_mask: Tall
    max_times: Array  # the maximum finite time
    residuals: Array  # upper bounds on the relative error of each time
    unreachable_counts: Array  # the number of nodes without a path to a seed
    infinite_counts: Array


def solve_mean_times(
    walk: RandomWalk, seed_sets: Sequence[Array], *, tol: float | None = None, prune: bool = False
) -> MeanHittingTimes:
    """Return the mean hitting times h of each of `seed_sets`, solving (I − P) h = 1 on the nodes where h is finite."""
    is_seed = walk.build_indicators(seed_sets)
    transitions = walk.transitions
    reaching_mask = walk.find_reaching_nodes(seed_sets)
    finite_mask = reaching_mask
    if walk.graph.kind == "directed" and prune:
        transitions = walk.restrict_transitions(reaching_mask)
    elif walk.graph.kind == "directed":
        # A time is infinite if the walk can enter, before it hits a seed, a node that has no path to a seed.
        checkpoint_key = walk.compute_checkpoint_key("lost", seed_sets)
        infinite_mask = walk.find_ancestor_nodes(reaching_mask.map(np.logical_not), is_seed, checkpoint_key)
        finite_mask = infinite_mask.map(np.logical_not)
    free_mask = finite_mask.map(np.greater, is_seed)  # finite, and not a seed
    system = DirichletSystem(transitions, free_mask, np.ones(len(seed_sets)))

    def compute_residual_target(max_times: Array) -> Array:
        """Return the residuals that bound the absolute error by `tol`, as far as float64 allows."""
        max_times = np.maximum(max_times, 1)
        required_residuals = ((tol or DEFAULT_TOL) - 2 * EPS * max_times) / max_times
        return np.maximum(np.minimum(required_residuals, _SINGLE_ROUND_RESIDUAL * max_times), 8 * EPS)

    solution = _solve_system_or_raise(
        walk,
        system,
        free_mask.map(_mask_to_float64, dtype=np.float64),
        compute_residual_target,
        "mean",
        seed_sets,
        prune,
    )
    residuals = solution.residual_norms
    if (residuals > np.maximum(_MAX_RELATIVE_ERROR, compute_residual_target(solution.max_norms))).any():
        raise ConvergenceError(
            f"float64 cannot certify these hitting times: the maximum residual stagnates at {residuals.max():.1e}. "
            "This happens for times above about 1e15 steps, which result from weights that differ by many orders of "
            "magnitude or from a drift away from the seeds. Pass --discount or --truncate, or narrow the range of the "
            "weights."
        )
    reaching_counts, finite_counts = compute(defer_true_counts(reaching_mask), defer_true_counts(finite_mask))
    node_count = walk.graph.shape[0]
    return MeanHittingTimes(
        values=solution.x.map(np.maximum, free_mask),  # a non-seed's exact time is at least 1, so this reduces errors
        error_bounds=residuals * solution.max_norms / (1 - residuals) + solution.rounding_errors,
        system=system,
        finite_mask=finite_mask,
        max_times=solution.max_norms,
        residuals=residuals,
        unreachable_counts=node_count - reaching_counts,
        infinite_counts=node_count - finite_counts,
    )


def solve_moments(
    walk: RandomWalk, mean_times: MeanHittingTimes, max_order: int, checkpoint_key: str
) -> list[BoundedValues]:
    """Return mₖ = E[Tᵏ] for k = 1 … `max_order`, by solving (I − P) mₖ = 1 + Σⱼ C(k, j) P mⱼ over 0 < j < k."""
    moments: list[BoundedValues] = [mean_times]
    system = mean_times.system
    # The maximum mean time is the infinity norm of (I − P)⁻¹.
    inverse_norms = mean_times.max_times + mean_times.error_bounds
    for order in range(2, max_order + 1):
        binomials = [math.comb(order, lower_order) for lower_order in range(1, order)]
        lower_sum = mean_times.values.map(_sum_weighted_blocks, binomials, *(moment.values for moment in moments[1:]))
        b = (system.transitions @ lower_sum).map(_increment_masked_values, system.free_mask)
        scale = np.maximum(b.reduce(cg_updates.compute_max_norms, merge=np.maximum), 1)
        target = _make_constant_target(scale * np.maximum(mean_times.residuals, _SINGLE_ROUND_RESIDUAL))
        solution = _solve_system_or_raise(walk, system, b, target, checkpoint_key, order)
        b_errors = sum(binomial * moment.error_bounds for binomial, moment in zip(binomials, moments, strict=True))
        error_bounds = (
            inverse_norms * (solution.residual_norms + b_errors + 16 * EPS * scale) + solution.rounding_errors
        )
        moments.append(BoundedValues(solution.x.map(np.maximum, system.free_mask), error_bounds))
    return moments


def compute_variance(mean_times: MeanHittingTimes, second_moment: BoundedValues) -> BoundedValues:
    """Return E[T²] − E[T]², with the errors of both terms propagated."""
    square_errors = (
        mean_times.error_bounds * (2 * mean_times.max_times + mean_times.error_bounds)
        + 2 * EPS * mean_times.max_times**2
    )
    variance = second_moment.values.map(_subtract_squared_mean, mean_times.values)
    return BoundedValues(variance, second_moment.error_bounds + square_errors)


def solve_discounted_payoffs(
    walk: RandomWalk, seed_sets: Sequence[Array], payoffs: Sequence[Array], discounts: Array, tol: Array | float
) -> BoundedValues:
    """Return E[βᵀ × the payoff of the seed that is hit] for β in `discounts`. The payoff is 0 if no seed is hit."""
    seed_payoffs = walk.build_indicators(seed_sets, payoffs)
    free_mask = walk.build_indicators(seed_sets).map(_select_non_seeds_with_edges, walk.degrees)
    b = (walk.transitions @ seed_payoffs).map(_scale_masked_values, discounts, free_mask)
    solution = apply_resolvent(walk, free_mask, b, discounts, tol, "discounted", seed_sets, payoffs)
    return BoundedValues(solution.values.map(np.add, seed_payoffs), solution.error_bounds)


def apply_resolvent(
    walk: RandomWalk, free_mask: Tall, b: Tall, discounts: Array, tol: Array | float, *checkpoint_key: object
) -> BoundedValues:
    """Solve x = b + βPx on the rows in `free_mask`. The error is at most the maximum residual divided by 1 − β."""
    system = DirichletSystem(walk.transitions, free_mask, discounts)
    solution = _solve_system_or_raise(
        walk, system, b, _make_constant_target(tol * (1 - discounts)), *checkpoint_key, discounts
    )
    error_bounds = (solution.residual_norms + 4 * EPS * solution.max_norms) / (1 - discounts) + solution.rounding_errors
    return BoundedValues(solution.x, error_bounds)


@dataclass
class _TruncationState:
    times: Tall  # E[min(T, step_count)]
    step_count: int


def compute_truncated_times(walk: RandomWalk, seed_sets: Sequence[Array], max_steps: int) -> BoundedValues:
    """Return E[min(T, `max_steps`)], exact up to rounding. A node without out-edges is absorbing."""
    is_non_seed = walk.build_indicators(seed_sets).map(np.logical_not)
    progress = Progress(walk.session.name)
    with Checkpoints(walk.session, _TruncationState, walk.compute_checkpoint_key(seed_sets, max_steps)) as checkpoints:
        state = checkpoints.resume() or _TruncationState(is_non_seed.map(_mask_to_float64, dtype=np.float64), 1)
        while state.step_count < max_steps:
            times = (walk.transitions @ state.times).map(_advance_times, state.times, walk.degrees, is_non_seed)
            state = _TruncationState(times, state.step_count + 1)
            times.reduce(len)  # forces the evaluation of this step
            progress.update(f"step {state.step_count} of {max_steps}", state.step_count / max_steps)
            checkpoints.offer(state)
    max_term_count = min(walk.graph.shape[0], walk.graph.facts.entry_count) + 2
    return BoundedValues(state.times, np.full(len(seed_sets), EPS * max_term_count * max_steps * (max_steps - 1) / 2))


def fill_infinite_times(values: Array, finite_mask: Array) -> Array:
    """Return `values` with infinity outside `finite_mask`."""
    return values if finite_mask.all() else np.where(finite_mask, values, np.inf)


def _solve_system_or_raise(
    walk: RandomWalk, system: DirichletSystem, b: Tall, target: ResidualTarget, *checkpoint_key: object
) -> SystemSolution:
    """Solve `system` for `b`. Raises `ConvergenceError` if the residual exceeds `target` after `walk.max_passes`."""
    solution = solve_system(
        system, b, target, max_passes=walk.max_passes, checkpoint_key=walk.compute_checkpoint_key(*checkpoint_key)
    )
    if solution.reached_max_passes and (is_unconverged := solution.residual_norms > target(solution.max_norms)).any():
        raise ConvergenceError(
            f"The solver did not converge after {walk.max_passes:,} passes (maximum residual "
            f"{solution.residual_norms[is_unconverged].max():.1e}). Long paths and ill-scaled weights reduce the "
            "convergence rate. Increase --max-passes, or pass --discount, whose pass count is independent of the "
            "graph size."
        )
    return solution


def _make_constant_target(residuals: Array) -> ResidualTarget:
    """Return a residual target that equals `residuals` for any norm of the solution."""
    return lambda _: residuals


def _mask_to_float64(mask: Array) -> Array:
    values = zeros(mask.shape)
    values += mask
    return values


def _sum_weighted_blocks(first_block: Array, weights: list[int], *other_blocks: Array) -> Array:
    """Return the linear combination of `first_block` and `other_blocks` with the coefficients `weights`."""
    other_terms = (weight * block for weight, block in zip(weights[1:], other_blocks, strict=True))
    return sum(other_terms, weights[0] * first_block)


def _increment_masked_values(values: Array, mask: Array) -> Array:
    """Return 1 + `values` inside `mask`, and 0 outside."""
    return (1 + values) * mask


def _subtract_squared_mean(second_moment: Array, mean: Array) -> Array:
    """Return the variance `second_moment` − `mean`², clipped below at 0."""
    return np.maximum(second_moment - mean**2, 0)


def _select_non_seeds_with_edges(is_seed: Array, degrees: Array) -> Array:
    return ~is_seed & (degrees > 0)


def _scale_masked_values(values: Array, scales: Array, mask: Array) -> Array:
    """Return `values` × `scales` inside `mask`, and 0 outside."""
    return values * scales * mask


def _advance_times(neighbor_means: Array, times: Array, degrees: Array, is_non_seed: Array) -> Array:
    """Return the truncated times for one more step. A node without out-edges is treated as having a self-loop."""
    return (1 + np.where(degrees > 0, neighbor_means, times)) * is_non_seed
