"""Truncated SVD of an operator M, with residuals that are measured rather than estimated.

Lanczos runs on MᵀM, over the shorter axis. This includes a symmetric M, whose eigenvalues of largest magnitude then
need slightly more passes but only half as many basis scans. Squaring loses precision when the ratio of the first to
the last singular value is high, so a result that misses its tolerance is retried with the next applicable fallback:
Lanczos on a symmetric M itself, float64, and deflation of the largest values.
Every solve also excludes missed singular values; see `eigen.completeness`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._typing import Array
from ..engine import Tall, column_dots, combine, compute, hstack, inner
from ..errors import ConvergenceError
from ..kernels.buffers import empty
from .eigen.block_lanczos import choose_basis_size, choose_block_width, compute_eigenpairs, solve_rayleigh_ritz
from .operators import CenteredOperator, DeflatedOperator, GramOperator, Operator
from .orthonormal import compute_tall_svd, orthonormalize
from .reordering import Reordering

DEFAULT_MAX_PASSES = 10_000
FLOAT32_MIN_TOL = 2e-5  # the smallest tol that a float32 basis reaches
_FLOAT32_MIN_ELEMENTS = 600_000  # the basis element count below which float32 saves no time
_RESIDUAL_FLOOR = 500 * float(np.finfo(np.float64).eps)  # the rounding level of a residual norm, relative to σ₁
_MAX_CACHED_ROWS = 1 << 20  # above this row count, a block no longer fits the CPU cache
_MAX_ATTEMPTS = 12
_LOCKING_RATIO = 1e-2  # the minimum ratio of a singular value that deflation locks to the largest unlocked one


@dataclass(frozen=True)
class SingularTriplets:
    """A truncated SVD, M ≈ u diag(values) vᵀ."""

    values: Array
    u: Tall
    v: Tall
    residuals: Array  # max(‖Mv − σu‖, ‖Mᵀu − σv‖), divided by σ or by the rounding floor, whichever is larger
    next_value: float  # a lower bound on the next singular value
    signs: Array | None  # for a symmetric M, the signs of its eigenvalues: v = u diag(signs)
    pass_count: int = 0


def choose_itemsize(rank: int, tol: float, row_and_column_count: int = _FLOAT32_MIN_ELEMENTS) -> int:
    """Return the bytes per basis element: 4 (float32) or 8 (float64).

    Float32 needs `tol` ≥ `FLOAT32_MIN_TOL`, and (`rank` + 13) × `row_and_column_count` ≥ `_FLOAT32_MIN_ELEMENTS`.
    """
    has_min_elements = (rank + 13) * row_and_column_count >= _FLOAT32_MIN_ELEMENTS
    return 4 if tol >= FLOAT32_MIN_TOL and has_min_elements else 8


def choose_warm_block_width(rank: int, row_count: int) -> int:
    """Return the block width for a warm start at `rank`, over `row_count` rows.

    A higher width merges fewer start vectors, but above `_MAX_CACHED_ROWS` rows, widths above 4 miss the CPU cache.
    """
    warm_width = choose_block_width(rank, warm=True)
    if row_count <= _MAX_CACHED_ROWS:
        return warm_width
    return max(choose_block_width(rank), min(warm_width, 4))


def estimate_basis_bytes(rank: int, tol: float) -> int:
    """Return the bytes per row that one solver step accesses at `rank` and `tol`."""
    width = choose_block_width(rank, warm=True)
    return (choose_basis_size(rank, width) + 2 * rank + 4 * width) * choose_itemsize(rank, tol)


def compute_truncated_svd(
    operator: Operator,
    rank: int,
    *,
    tol: float = 1e-4,
    max_passes: int = DEFAULT_MAX_PASSES,
    start: Tall | None = None,
    seed: int = 0,
    allow_float32: bool = True,
    strict: bool = True,
    checkpoint_key: Any = None,
    reordering: Reordering | None = None,
) -> SingularTriplets:
    """Return the `rank` leading singular triplets of `operator`, or raise `ConvergenceError` if any misses `tol`.

    Args:
        operator: The operator M.
        rank: The number of triplets.
        tol: The maximum residual norm of each triplet, relative to its singular value.
        max_passes: The maximum number of passes over the tiles.
        start: Approximate singular vectors of the shorter axis: the left ones if M is wide, else the right ones.
        seed: The seed of the random start block.
        allow_float32: Whether the entries of M are well within the range of float32.
        strict: If False, accept one solve with MᵀM, although it may not separate ±λ of a symmetric M.
        checkpoint_key: Identifies `operator` and `start`, so that a later run can resume.
        reordering: The permutation that `operator` has undergone. `start` and the result are in the original order.
    """
    session = operator.session
    is_wide = operator.rows.size < operator.columns.size
    # The orders of the rows and of the columns of `oriented_operator`.
    orders = [reordering, reordering.column_order][:: -1 if is_wide else 1] if reordering else []
    if reordering:
        start = start and orders[1].permute_rows(start)
        checkpoint_key = checkpoint_key and (checkpoint_key, reordering.fingerprint)
    oriented_operator = operator.T if is_wide else operator
    lanczos_operator: Operator = GramOperator(oriented_operator)
    use_float32 = allow_float32 and choose_itemsize(rank, tol, operator.rows.size + operator.columns.size) == 4
    dtype = np.float32 if use_float32 else np.float64
    first_pass = session.passes
    width = choose_block_width(rank) if start is None else choose_warm_block_width(rank, start.axis.size)
    locked_vectors: Tall | None = None
    extract_triplets = _extract_symmetric_triplets if oriented_operator.symmetric else _extract_general_triplets
    # Without `strict`, ±λ may remain mixed, so the extraction adds Mv/λ to v, which divides the residual of v by √2.
    tol_factor = 2**0.5 if oriented_operator.symmetric and not strict else 1
    # Centring causes cancellation, so rounding errors scale with the norm of the subtracted means.
    mean_norm = operator.compute_mean_norm() if isinstance(operator, CenteredOperator) else 0.0

    for attempt in range(_MAX_ATTEMPTS):
        power = 1 if lanczos_operator is oriented_operator else 2  # the eigenvalues have magnitude σ ** power
        locked_count = locked_vectors.width if locked_vectors else 0
        unlocked_count = rank - locked_count
        ritz_pairs = compute_eigenpairs(
            DeflatedOperator(lanczos_operator, locked_vectors) if locked_vectors else lanczos_operator,
            unlocked_count,
            tol=0.9 * tol * tol_factor,
            max_passes=max_passes - (session.passes - first_pass),
            dtype=dtype,
            width=width,
            start=start,
            seed=seed + attempt,
            checkpoint_key=checkpoint_key and (checkpoint_key, attempt),
            resolution=0.9 * power * tol,
            absolute_tol=(10 * float(np.finfo(dtype).eps) * mean_norm) ** power,
            reordering=reordering and orders[1],
        )
        start = ritz_pairs.vectors
        if ritz_pairs.is_saturated:
            values = np.abs(ritz_pairs.values[:unlocked_count]) ** (1 / power)
            # Values at the rounding level look like copies of one value, and a wider block would not separate them.
            if dtype is np.float32 and not _is_resolved_in_float32(values, tol, power, mean_norm):
                dtype = np.float64
            else:
                width = min(4 * width, unlocked_count)
            continue

        vectors = hstack([locked_vectors, start]) if locked_vectors else start
        if locked_vectors:
            vectors = orthonormalize(vectors)
        next_value = np.abs(ritz_pairs.values[unlocked_count:]).max(initial=0.0) ** (1 / power)
        triplets = extract_triplets(oriented_operator, vectors, float(next_value), tol, mean_norm)
        if not ritz_pairs.converged:
            break
        if not strict or _is_within_tolerance(triplets, tol, dtype, power, mean_norm):
            triplets = replace(triplets, pass_count=session.passes - first_pass)
            if reordering:
                triplets = _restore_row_order(triplets, *orders)
            return replace(triplets, u=triplets.v, v=triplets.u) if is_wide else triplets

        # Lanczos converged, but rounding errors dominate the measured residuals. Apply the next fallback.
        if oriented_operator.symmetric and lanczos_operator is not oriented_operator:
            lanczos_operator = oriented_operator
        elif dtype is np.float32:
            dtype = np.float64
        elif (
            not oriented_operator.symmetric
            and (lockable_count := _count_lockable_values(triplets.values, locked_count)) < rank
        ):
            # In MᵀM, singular values far below σ₁ are lost to rounding. Deflate the leading ones, and solve again.
            locked_vectors = triplets.v.slice_columns(0, lockable_count)
            start = None
    raise _build_convergence_error(triplets, ritz_pairs.converged, tol, session.passes - first_pass)


def _restore_row_order(triplets: SingularTriplets, row_order: Reordering, column_order: Reordering) -> SingularTriplets:
    u = row_order.restore_rows(triplets.u)
    return replace(
        triplets, u=u, v=column_order.restore_rows(triplets.v) if triplets.signs is None else u * triplets.signs
    )


def _is_within_tolerance(triplets: SingularTriplets, tol: float, dtype: Any, power: int, mean_norm: float) -> bool:
    """Return whether every residual meets `tol`, and the rounding error of `dtype` is also below `tol`."""
    is_resolved = dtype is not np.float32 or _is_resolved_in_float32(triplets.values, tol, power, mean_norm)
    return is_resolved and bool((triplets.residuals <= tol).all())


def _is_resolved_in_float32(values: Array, tol: float, power: int, mean_norm: float) -> bool:
    """Return whether float32 rounding, in Lanczos on `values` ** `power`, is below `tol` for all singular `values`."""
    eps = float(np.finfo(np.float32).eps)
    is_resolved = tol * values > 10 * eps * max(values[0], mean_norm)
    is_resolved &= power * tol * values**power > 4 * eps * values[0] ** power
    return bool(is_resolved.all())


def _count_lockable_values(values: Array, locked_count: int) -> int:
    """Count the singular `values` that are at least `_LOCKING_RATIO` × `values[locked_count]`."""
    return int((values >= _LOCKING_RATIO * values[locked_count]).sum())


def _extract_symmetric_triplets(
    operator: Operator, vectors: Tall, next_value: float, tol: float, mean_norm: float
) -> SingularTriplets:
    """Return the singular triplets of a symmetric `operator` M, by Rayleigh–Ritz on eigenvectors of M or M²."""
    for is_last_attempt in (False, True):
        image = operator @ vectors
        projected, gram = np.hsplit(inner([vectors], [image, vectors]), 2)
        eigenvalues, rotation = solve_rayleigh_ritz(projected, gram, "magnitude")
        ritz_vectors = vectors @ rotation
        squared_residuals, cube_sums = compute(
            (image @ rotation).defer_reduce(_compute_squared_residuals, ritz_vectors, eigenvalues),
            ritz_vectors.defer_reduce(_sum_cubes),
        )
        values, residuals = _apply_rounding_floor(np.abs(eigenvalues), np.sqrt(squared_residuals), tol, mean_norm)
        signs = _compute_signs(eigenvalues)
        if is_last_attempt or (residuals <= tol).all():
            break
        # M² does not separate λ from −λ. Adding Mv/λ to v cancels its component along the opposite eigenvalue.
        scales = np.maximum(np.sqrt(image.reduce(_compute_squared_norms) @ rotation**2), 1e-3 * values[0] or 1)
        vectors = orthonormalize(combine([image, vectors], np.vstack([rotation * signs / scales, rotation])))
    u = ritz_vectors * _compute_signs(cube_sums)
    return SingularTriplets(values, u, u * signs, residuals, next_value, signs)


def _extract_general_triplets(
    operator: Operator, vectors: Tall, next_value: float, tol: float, mean_norm: float
) -> SingularTriplets:
    """Return the triplets of `operator` by Rayleigh–Ritz on approximate right singular `vectors`.

    Projecting M itself recovers the precision that MᵀM lost.
    """
    image = operator @ vectors
    u, values, rotation = compute_tall_svd(image)
    v = vectors @ rotation
    reductions = (
        (operator.T @ u).defer_reduce(_compute_squared_residuals, v, values),
        (image @ rotation).defer_reduce(_compute_squared_residuals, u, values),
    )
    del image
    transposed_squared_residuals, squared_residuals, cube_sums = compute(*reductions, u.defer_reduce(_sum_cubes))
    values, residuals = _apply_rounding_floor(
        values, np.sqrt(np.maximum(squared_residuals, transposed_squared_residuals)), tol, mean_norm
    )
    signs = _compute_signs(cube_sums)
    return SingularTriplets(values, u * signs, v * signs, residuals, next_value, None)


def _apply_rounding_floor(values: Array, residual_norms: Array, tol: float, mean_norm: float) -> tuple[Array, Array]:
    """Return `values` with those at rounding level set to 0, and the relative residuals.

    A residual norm at rounding level meets `tol` regardless of its singular value.
    """
    floor = _RESIDUAL_FLOOR * max(values[0], mean_norm)
    return np.where(values > floor, values, 0.0), residual_norms / np.maximum(values, max(floor / tol, 1e-300))


def _compute_signs(values: Array) -> Array:
    """Return −1 for negative `values`, and 1 for the others, including 0."""
    return np.where(values < 0, -1.0, 1.0)


def _compute_squared_norms(block: Array) -> Array:
    """Return the squared norm of each column of `block`."""
    return column_dots(block, block)


def _compute_squared_residuals(images: Array, vectors: Array, values: Array) -> Array:
    """Return ‖image − value × vector‖² for each column of one block."""
    # One column at a time, so that each difference stays in the CPU cache.
    residual = empty(len(images), np.result_type(images, vectors))
    squared_norms = []
    for image, vector, value in zip(images.T, vectors.T, values.tolist(), strict=True):
        np.subtract(image, np.multiply(vector, value, out=residual), out=residual)
        squared_norms.append(_compute_squared_norms(residual[:, None]))
    return np.concatenate(squared_norms)


def _sum_cubes(vectors: Array) -> Array:
    """Return each column's sum of cubes. The sign of the sum orients the vector independently of the start block."""
    squares = empty(len(vectors), vectors.dtype)
    return np.array([column @ np.square(column, out=squares) for column in vectors.T], np.float64)


def _build_convergence_error(
    triplets: SingularTriplets, lanczos_converged: bool, tol: float, pass_count: int
) -> ConvergenceError:
    """Return the error for `triplets` that missed `tol`, suggesting a rank at a spectral gap if there is one."""
    rank = len(triplets.values)
    unconverged_count = int((triplets.residuals > tol).sum())
    values = np.append(triplets.values, triplets.next_value)
    relative_gaps = -np.diff(values) / np.maximum(values[:-1], 1e-300)
    suggested_fix = "Increase tol, or decrease rank." if lanczos_converged else "Increase max_passes or tol."
    if rank > 2 and relative_gaps[-1] < 0.01 < relative_gaps[1:].max():
        gap_rank = int(np.flatnonzero(relative_gaps > 0.01)[-1]) + 1
        suggested_fix = (
            f"Singular values {gap_rank + 1} to {rank + 1} are nearly equal, so try rank={gap_rank}. {suggested_fix}"
        )
    if not unconverged_count:
        return ConvergenceError(
            f"The residuals meet tol={tol:g} after {pass_count} passes, but a larger singular value may have been "
            f"missed. {suggested_fix}"
        )
    return ConvergenceError(
        f"{unconverged_count} of {rank} singular vectors exceed tol={tol:g} after {pass_count} passes "
        f"(max residual {triplets.residuals.max():.1e}). {suggested_fix}"
    )
