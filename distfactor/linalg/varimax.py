"""Varimax: the rotation R that maximises Σ_j [mean_i W_ij⁴ − (mean_i W_ij²)²] for W = XR.

The criterion depends on X only through the second and fourth moments of its rows. Up to `_MAX_MOMENT_RANK`, one pass
computes them and the iteration never reads X again. At higher ranks, one pass per iteration is faster.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._typing import Array
from ..engine import BlockRows, Checkpoints, Tall
from ..kernels.dense import generate_random_block, inner
from ..kernels.moments import sum_moments, unpack_moments
from ..runtime.partitioning import RowRange
from ..runtime.progress import Progress
from ..runtime.stages import estimate_convergence

MAX_ITERATIONS = 1000
_MAX_MOMENT_RANK = 32  # the maximum number of columns for iterating on moments
_IN_MEMORY_TOL = 1e-10  # the tolerance of iterations that need no pass over a tall matrix
_NEAR_CONVERGENCE_CHANGE = 1e-3  # the change of a rotation entry below which float64 and extrapolation are used
_SAMPLE_ROW_COUNT = 20_000  # the target row count of the sample that provides the initial rotation
_SAMPLE_TOL = 1e-4  # the tolerance of the iteration on that sample
_CHUNK_ROW_COUNT = 2048  # the rows multiplied at a time, so that the temporaries fit the CPU cache


@dataclass(frozen=True)
class VarimaxRotation:
    """The state of the varimax iteration, which is also its result and its checkpoint."""

    matrix: Array
    iteration_count: int = 0
    converged: bool = False


def compute_varimax(
    x: Tall, *, kaiser: bool = False, tol: float = 1e-10, checkpoint_key: Any = None
) -> VarimaxRotation:
    """Return the varimax rotation of the loadings `x`, starting from the identity matrix.

    Args:
        x: The loadings.
        kaiser: Compute the rotation from rows scaled to unit norm (Kaiser normalisation).
        tol: The maximum change of a rotation entry at convergence. Iteration on moments uses `_IN_MEMORY_TOL` instead.
        checkpoint_key: Identifies `x`, so that a later run can resume.
    """
    row_count, rank = x.shape
    if kaiser:
        x = x.map(_normalize_rows)
    if rank <= _MAX_MOMENT_RANK:
        scale = 1.0 if kaiser else np.sqrt(row_count)  # fourth powers of unit columns would underflow in float32
        return _compute_rotation_from_moments(x.reduce(sum_moments, scale) / row_count, rank)

    second_moments = x.reduce(_compute_gram) / row_count
    state = VarimaxRotation(np.eye(rank))
    with Checkpoints(x.session, VarimaxRotation, checkpoint_key, kaiser) as checkpoints:
        if resumed_state := checkpoints.resume():
            state = resumed_state
        elif row_count > 4 * _SAMPLE_ROW_COUNT:
            sample = x.map(_sample_rows, BlockRows, _SAMPLE_ROW_COUNT / (row_count * second_moments.trace()))
            sample_rotation = _iterate_rotation(
                lambda rotation: sample.reduce(_sum_cubic_term, rotation.astype(x.dtype)) / row_count,
                second_moments,
                state,
                _SAMPLE_TOL,
            )
            state = VarimaxRotation(sample_rotation.matrix)
        return _iterate_rotation(
            lambda rotation: x.reduce(_sum_cubic_term, rotation) / row_count,
            second_moments,
            state,
            tol,
            callback=checkpoints.offer,
            initial_dtype=x.dtype,
        )


def compute_array_varimax(x: Array, kaiser: bool = False) -> Array:
    """Return the varimax rotation matrix of the in-memory loadings `x`."""
    x = np.asarray(_normalize_rows(x) if kaiser else x, np.float64)
    row_count, rank = x.shape
    if rank <= _MAX_MOMENT_RANK:
        return _compute_rotation_from_moments(sum_moments(x, 1.0) / row_count, rank).matrix
    return _iterate_rotation(
        lambda rotation: _sum_cubic_term(x, rotation) / row_count,
        x.T @ x / row_count,
        VarimaxRotation(np.eye(rank)),
        _IN_MEMORY_TOL,
    ).matrix


def compute_planar_rotation(covariance: Array) -> Array:
    """Return the closed-form varimax rotation of two columns, from the `covariance` of (x₁², x₁x₂, x₂²).

    With p = x₁² − x₂² and q = 2x₁x₂, the angle satisfies tan 4θ = 2 cov(p, q) / (var p − var q).
    """
    p = np.array([1.0, 0.0, -1.0])
    q = np.array([0.0, 2.0, 0.0])
    angle = np.arctan2(2 * p @ covariance @ q, p @ covariance @ p - q @ covariance @ q) / 4
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def _iterate_rotation(
    compute_cubic_term: Callable[[Array], Array],
    second_moments: Array,
    state: VarimaxRotation,
    tol: float,
    callback: Callable[[VarimaxRotation], None] = lambda _: None,
    initial_dtype: DTypeLike = np.float64,
) -> VarimaxRotation:
    """Iterate R ← the orthogonal polar factor of Xᵀ(W∘W∘W − W diag(mean W²)), from `state` to a change of `tol`.

    Until the change is below `_NEAR_CONVERGENCE_CHANGE`, the cubic term uses `initial_dtype`. After that, the steps
    form a geometric series, whose remainder is added in one extrapolation. `callback` receives each iteration's state.
    """
    progress = Progress("varimax")
    rotation = state.matrix
    previous_step = None
    max_change = np.inf
    while not state.converged and state.iteration_count < MAX_ITERATIONS:
        rotated_moments = second_moments @ rotation
        is_near_convergence = max_change < _NEAR_CONVERGENCE_CHANGE
        cubic_term = compute_cubic_term(rotation if is_near_convergence else rotation.astype(initial_dtype))
        left_vectors, _, right_vectors_transposed = np.linalg.svd(
            cubic_term - rotated_moments * (rotation * rotated_moments).sum(axis=0)
        )
        next_rotation = left_vectors @ right_vectors_transposed
        step = next_rotation - rotation
        max_change = np.abs(step).max()
        state = VarimaxRotation(next_rotation, state.iteration_count + 1, bool(max_change <= tol))

        step_ratio = 0.0
        if previous_step is not None and max_change < _NEAR_CONVERGENCE_CHANGE:
            step_ratio = _estimate_step_ratio(previous_step, step)
        if step_ratio:
            rotation = next_rotation + step * step_ratio / (1 - step_ratio)
            previous_step = None
        else:
            rotation = next_rotation
            previous_step = step
        progress.update(
            f"iteration {state.iteration_count}, largest change {max_change:.1e}", estimate_convergence(max_change, tol)
        )
        callback(state)
    return state


def _estimate_step_ratio(previous_step: Array, step: Array) -> float:
    """Return the ratio ρ with `step` ≈ ρ × `previous_step`, or 0 unless they fit a convergent geometric series."""
    ratio = float(np.vdot(previous_step, step) / np.vdot(previous_step, previous_step))
    if abs(ratio) < 1 and np.linalg.norm(step - ratio * previous_step) < (1 - ratio) * np.linalg.norm(step) / 4:
        return ratio
    return 0.0


def _compute_rotation_from_moments(moments: Array, rank: int) -> VarimaxRotation:
    """Return the varimax rotation of `rank` columns from their packed second and fourth `moments`."""
    second_moments, fourth_moments = unpack_moments(moments, rank)
    if rank == 2:
        covariance = fourth_moments - np.outer(second_moments, second_moments)
        return VarimaxRotation(compute_planar_rotation(covariance), converged=True)

    # The moments are indexed by pairs of columns (a, b) with a ≤ b.
    a, b = np.triu_indices(rank)
    pair_indices = np.empty((rank, rank), np.intp)
    pair_indices[a, b] = pair_indices[b, a] = np.arange(len(a))
    multiplicities = np.where(a == b, 1.0, 2.0)[:, None]

    def compute_cubic_term(rotation: Array) -> Array:
        """Return Xᵀ(W∘W∘W) / n for W = X @ `rotation`, from `fourth_moments`."""
        pair_means = fourth_moments @ (multiplicities * rotation[a] * rotation[b])  # mean of x_a x_b W_j²
        return np.einsum("abj,bj->aj", pair_means[pair_indices], rotation)

    initial_state = VarimaxRotation(np.eye(rank))
    return _iterate_rotation(compute_cubic_term, second_moments[pair_indices], initial_state, _IN_MEMORY_TOL)


def _compute_gram(block: Array) -> Array:
    return inner([block], [block])


def _sum_cubic_term(block: Array, rotation: Array) -> Array:
    """Return Xᵀ(W∘W∘W) for X = `block` and W = X @ `rotation`, with products in the dtype of `rotation`."""
    sums = np.zeros(rotation.shape)
    for start in range(0, len(block), _CHUNK_ROW_COUNT):
        chunk = block[start : start + _CHUNK_ROW_COUNT].astype(rotation.dtype, copy=False)
        rotated = chunk @ rotation
        sums += chunk.T @ (rotated * rotated * rotated)
    return sums


def _sample_rows(block: Array, rows: RowRange, sampling_rate: float) -> Array:
    """Sample rows with probability `sampling_rate` × squared norm, rescaled to keep fourth moments unbiased."""
    probabilities = np.minimum(sampling_rate * np.einsum("ij,ij->i", block, block, dtype=np.float64), 1)
    uniform_draws = generate_random_block(rows.start, rows.stop, 1, 0, np.float64)[:, 0] / 12**0.5 + 0.5
    is_sampled = uniform_draws < probabilities
    return (block[is_sampled] / probabilities[is_sampled, None] ** 0.25).astype(block.dtype)


def _normalize_rows(block: Array) -> Array:
    """Scale the rows of `block` to unit norm, except those with a squared norm below 1e-10."""
    squared_norms = np.einsum("ij,ij->i", block, block)[:, None]
    return block / np.sqrt(np.where(squared_norms < 1e-10, 1, squared_norms))
