"""Randomized block Lanczos with thick restarts, for the extreme eigenpairs of a symmetric operator S.

This module decides when to test for convergence, restart and stop. `krylov_basis` implements the recurrence.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import Checkpoints, Tall, combine
from ...runtime.progress import Progress
from ...runtime.stages import estimate_convergence
from ..operators import Operator
from ..reordering import Reordering
from .completeness import MAX_MISS_PROBABILITY, bound_miss_probability, compute_coupling_log_volume, is_block_saturated
from .krylov_basis import (
    LanczosState,
    advance_block,
    build_identity_block,
    build_start_block,
    estimate_prediction_error,
    extend_basis,
    restart_basis,
)

Which = Literal["magnitude", "largest"]

_MAX_DENSE_ROW_COUNT = 96  # up to this row count, starting from the identity is faster than iterating
_NEAR_CONVERGENCE_FACTOR = 50  # a solve whose residual is within this multiple of tol gets the extended capacity
_MAX_RESIDUAL_REDUCTION = 30  # the assumed maximum factor by which one step reduces the residual norm
_REORTHOGONALIZATION_THRESHOLD = 3e-3  # the inner product with a basis block below which it is not subtracted
_WARM_NOISE_NORM = 0.05  # the norm of the noise added to each warm start column
_CERTIFIED_WARM_NOISE_NORM = 4.0  # the noise norm with `resolution`, which reduces the miss probability bound


@dataclass(frozen=True)
class RitzPairs:
    """Approximate eigenpairs, in `which` order. `values` and `residual_norms` may cover more pairs than `vectors`."""

    values: Array
    residual_norms: Array  # ‖Sv − θv‖, from the recurrence
    vectors: Tall
    converged: bool
    is_saturated: bool = False  # a leading value has as many copies as the block has columns, and may have more


@dataclass(frozen=True)
class _LanczosOptions:
    """The arguments of `compute_eigenpairs` that its helper functions share, with the defaults resolved."""

    count: int
    tol: float
    which: Which
    dtype: Any
    width: int
    seed: int
    stop_callback: Callable[[Array, Array], bool] | None
    resolution: float | None
    absolute_tol: float

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)


class _RitzEstimates(NamedTuple):
    """All Ritz pairs of the current basis V, in `which` order. Their vectors are V @ `coefficients`."""

    values: Array
    coefficients: Array
    residual_norms: Array
    tolerances: Array  # the residual norm at which each pair has converged
    rounding_error: float  # the lower limit of `tolerances`


def choose_block_width(count: int, *, warm: bool = False) -> int:
    """Return the block width for `count` eigenpairs, from a random or a `warm` start.

    A lower width needs fewer matrix-vector products in total, but merges more warm start vectors into each column.
    """
    max_counts = (2, 10, 48) if warm else (4, 24, 64)  # for widths 2, 4 and 8
    return 2 << bisect.bisect_left(max_counts, count)


def choose_basis_size(count: int, width: int) -> int:
    """Return the default number of basis vectors between restarts, for `count` eigenpairs and blocks of `width`."""
    return max(2 * count + 2 * width, count + 4 * width, count + 14)


def compute_eigenpairs(
    operator: Operator,
    count: int,
    *,
    tol: float,
    max_passes: int,
    which: Which = "magnitude",
    dtype: Any = np.float64,
    width: int | None = None,
    start: Tall | None = None,
    seed: int = 0,
    checkpoint_key: Any = None,
    stop_callback: Callable[[Array, Array], bool] | None = None,
    resolution: float | None = None,
    absolute_tol: float = 0.0,
    reordering: Reordering | None = None,
) -> RitzPairs:
    """Return the `count` leading eigenpairs of the symmetric `operator`.

    Iterates until each pair has ‖Sv − θv‖ ≤ tol |θ| or a residual at rounding level, or until `max_passes`.
    At most `width` copies of an eigenvalue are found; see `RitzPairs.is_saturated`.

    Args:
        operator: The symmetric operator S.
        count: The number of eigenpairs.
        tol: The relative residual norm to reach.
        max_passes: The maximum number of passes over the tiles.
        which: Whether to order the eigenvalues by magnitude or algebraically.
        dtype: The dtype of the basis.
        width: The number of columns in a block.
        start: Approximate eigenvectors, in the order of their eigenvalues.
        seed: The seed of the random start block.
        checkpoint_key: Identifies `operator` and `start`, so that a later run can resume.
        stop_callback: Receives the Ritz values and their residual norms, and returns True to stop early.
        resolution: If set, also iterate until no eigenvalue that exceeds the last one by this relative margin can
            have been missed, except with probability `MAX_MISS_PROBABILITY`, or until the block is saturated.
        absolute_tol: A residual norm that is sufficient for any eigenvalue.
        reordering: The permutation that `operator` and `start` have undergone. The random start undergoes it too.
    """
    session = operator.session
    width = width or choose_block_width(count)
    options = _LanczosOptions(count, tol, which, dtype, width, seed, stop_callback, resolution, absolute_tol)
    eps = options.eps
    progress = Progress(session.name)
    checkpoint_options = (count, tol, which, np.dtype(dtype).str, width, seed, resolution)
    with Checkpoints(session, LanczosState, checkpoint_key, checkpoint_options) as checkpoints:
        first_pass = session.passes
        if state := checkpoints.resume():
            session.passes += state.pass_count
        else:
            state = _create_initial_state(operator, options, start, reordering)

        max_residual = np.inf
        min_tolerance = 0.0
        steps_until_ritz_check = 0
        while True:
            product = extend_basis(operator, state, eps, seed)
            state.pass_count = session.passes - first_pass
            if resolution is not None:
                state.log_volume += compute_coupling_log_volume(product.coupling, eps * np.abs(state.projected).max())
            basis_size = len(state.gram)
            capacity, extended_capacity = _choose_basis_capacities(operator, options, state.pass_count)

            # Skip the Ritz pairs if they cannot have converged yet, or if VᵀSV exceeds a quarter of a block's size.
            steps_until_ritz_check -= 1
            can_skip_check = (
                (steps_until_ritz_check > 0 or 4 * basis_size**2 > operator.rows.size * width)
                and basis_size + width <= capacity  # a restart needs the Ritz pairs
                and product.next_block is None
                and state.pass_count < max_passes
            )
            if basis_size >= count and not can_skip_check:
                ritz_estimates = _estimate_ritz_pairs(state, product.coupling, options)
                converged, is_saturated = _check_convergence(state, ritz_estimates, options, operator.rows.size)
                if converged or state.pass_count >= max_passes:
                    vectors = combine(state.basis, ritz_estimates.coefficients[:, :count])
                    return RitzPairs(
                        ritz_estimates.values, ritz_estimates.residual_norms, vectors, converged, is_saturated
                    )
                max_residual = (
                    max((ritz_estimates.residual_norms / ritz_estimates.tolerances)[:count].max(), 1e-3) * tol
                )
                min_tolerance = ritz_estimates.tolerances[:count].min()
                steps_until_ritz_check = 0 if stop_callback else _estimate_min_steps(max_residual, tol)
                progress.update(
                    f"pass {state.pass_count}, max residual {max_residual:.1e}", estimate_convergence(max_residual, tol)
                )

            if max_residual < _NEAR_CONVERGENCE_FACTOR * tol:
                capacity = extended_capacity
            needs_restart = basis_size + width > capacity
            # A restart discards directions, so the next block must have no component along any of them.
            predicted_overlap = advance_block(product, state, 0 if needs_restart else _REORTHOGONALIZATION_THRESHOLD)
            is_prediction_accurate = (
                state.predicted_overlap is None and estimate_prediction_error(product, state, eps) < min_tolerance
            )
            del product
            if needs_restart:
                retained_count = count + (capacity - count) // 3
                restart_basis(state, ritz_estimates.values, ritz_estimates.coefficients, retained_count)
                predicted_overlap = np.zeros((retained_count, width))
            state.predicted_overlap = predicted_overlap if is_prediction_accurate else None
            checkpoints.offer(state)


def solve_rayleigh_ritz(projected: Array, gram: Array, which: Which) -> tuple[Array, Array]:
    """Return the Ritz values in `which` order, and their coefficient vectors, from `projected` VᵀSV and `gram` VᵀV."""
    # SciPy solves this generalised problem in one call, but it holds the GIL, which would block concurrent solves.
    whitening = np.linalg.inv(np.linalg.cholesky(gram).T)
    values, vectors = np.linalg.eigh(whitening.T @ projected @ whitening)
    # Bipartite graphs have eigenvalue pairs ±λ. The bias orders the positive one first, regardless of rounding.
    order = np.argsort(-values if which == "largest" else -np.abs(values) * (1 + 1e-12 * np.sign(values)))
    return values[order], whitening @ vectors[:, order]


def _create_initial_state(
    operator: Operator, options: _LanczosOptions, start: Tall | None, reordering: Reordering | None
) -> LanczosState:
    """Return the state before the first step, from the identity if the row count permits a dense solve."""
    width = options.width
    if operator.rows.size <= max(_MAX_DENSE_ROW_COUNT, choose_basis_size(options.count, width) + width):
        return LanczosState.from_start_block(build_identity_block(operator, options.dtype), 0.0)
    noise_norm = _WARM_NOISE_NORM if options.resolution is None else _CERTIFIED_WARM_NOISE_NORM
    block, log_volume = build_start_block(operator, width, options.dtype, start, options.seed, noise_norm, reordering)
    return LanczosState.from_start_block(block, log_volume)


def _choose_basis_capacities(operator: Operator, options: _LanczosOptions, pass_count: int) -> tuple[int, int]:
    """Return the maximum basis size after `pass_count` passes, and the maximum for a solve that is near convergence.

    Both exceed the default size only if memory is available. The first grows with `pass_count`, for slow convergence.
    """
    width = options.width
    default_size = choose_basis_size(options.count, width)
    free_column_count = operator.session.count_free_columns(operator.rows, options.dtype)
    max_size = min(3 * default_size, operator.rows.size - 2 * width, free_column_count)
    capacity = max(default_size, min(pass_count * width // 4, max_size))
    return capacity, max(capacity, min(default_size + 3 * width, max_size))


def _estimate_ritz_pairs(state: LanczosState, coupling: Array, options: _LanczosOptions) -> _RitzEstimates:
    """Return the Ritz pairs of the basis, with residual norms from the `coupling` to the next block."""
    values, coefficients = solve_rayleigh_ritz(state.projected, state.gram, options.which)
    residual_norms = np.linalg.norm(coupling @ coefficients[-state.block.width :], axis=0)
    rounding_error = max(4 * options.eps * np.abs(values).max(), options.absolute_tol, 1e-300)
    tolerances = np.maximum(options.tol * np.abs(values), rounding_error)
    return _RitzEstimates(values, coefficients, residual_norms, tolerances, rounding_error)


def _check_convergence(
    state: LanczosState, estimates: _RitzEstimates, options: _LanczosOptions, row_count: int
) -> tuple[bool, bool]:
    """Return `(converged, is_saturated)`: test the residuals and then, with a `resolution`, for missed eigenvalues."""
    converged = bool(
        (estimates.residual_norms <= estimates.tolerances)[: options.count].all()
        or (options.stop_callback and options.stop_callback(estimates.values, estimates.residual_norms))
    )
    if not converged or options.resolution is None or len(state.gram) >= row_count:
        return converged, False
    last_magnitude = abs(estimates.values[options.count - 1])
    threshold = last_magnitude + max(options.resolution * last_magnitude, estimates.rounding_error)
    # The cap of 1e-3 reflects that Ritz values are more accurate than the residuals of unconverged vectors suggest.
    cluster_radii = (
        4 * np.minimum(estimates.residual_norms, 1e-3 * np.abs(estimates.values)) + 25 * estimates.rounding_error
    )
    is_saturated = is_block_saturated(estimates.values, cluster_radii, options.width, threshold)
    radii = np.maximum(estimates.residual_norms, estimates.rounding_error)
    miss_probability = bound_miss_probability(
        state.log_volume, estimates.values, radii, state.discarded_values, threshold
    )
    return is_saturated or miss_probability <= MAX_MISS_PROBABILITY, is_saturated


def _estimate_min_steps(residual: float, tol: float) -> int:
    """Return the steps that reduce `residual` to `tol`, assuming a factor of `_MAX_RESIDUAL_REDUCTION` per step."""
    return math.ceil(math.log(min(residual, 1) / tol, _MAX_RESIDUAL_REDUCTION))
