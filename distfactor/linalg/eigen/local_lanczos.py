"""Block Lanczos as one compiled loop, for two extreme eigenpairs of a symmetric matrix that is in memory.

A community tree has thousands of small subgraphs, on which Python overhead would dominate `block_lanczos`. This solver
uses only the three-term recurrence. It monitors the overlap of each new block with the first one, because that
loss of orthogonality precedes spurious eigenvalues, and restarts from its Ritz vectors before any appears.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...kernels.buffers import empty, zeros
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import sizeof_vector, zero_vector
from ...kernels.spmm import add_rows, multiply_into, needs_prefetching
from ...kernels.tile_block import TileBlock, get_kernel_weights
from .block_lanczos import Which
from .local_lanczos_kernels import (
    ROWS_PER_VECTOR,
    ZERO_MATRIX,
    multiply_and_scale_block,
    scale_block_and_compute_overlaps,
    subtract_overlaps_and_compute_gram,
)

# Takes the Ritz values, their residual norms and the pass count, and returns whether to stop early.
StopCallback = Callable[[Array, Array, int], bool]

# The range of the maximum number of Lanczos steps between restarts.
_MIN_CYCLE_STEPS = 20
_MAX_CYCLE_STEPS = 60
_BASIS_BUDGET_BYTES = 1 << 27  # determines the steps per cycle, within that range
_MAX_FUSED_PRODUCT_ROWS = 1 << 18  # above this row count, a Python call to the cache-aware `multiply_into` is faster
_RITZ_CHECK_COST = 1_000_000  # the cost of computing the Ritz pairs, in matrix entries of a sparse product
_COMBINE_CHUNK_ROWS = 2048  # the rows of the Ritz vectors that are accumulated at a time
# By itemsize: the relative norm below which a new direction is rounding error.
_BREAKDOWN_THRESHOLDS = {4: 1e-6, 8: 1e-12}
# By itemsize: the relative overlap with the first block above which the solver restarts.
_RESTART_THRESHOLDS = {4: 2e-4, 8: 1e-6}


class LocalRitzPairs(NamedTuple):
    """The result of `compute_two_eigenpairs`, with the requested end of the spectrum first."""

    values: Array  # all Ritz values of the final basis
    residual_norms: Array  # the residual norm of each Ritz value
    vectors: Array  # the Ritz vectors of the first two values, as columns
    converged: bool  # whether the pairs met `tol`, or `stop_callback` returned True
    pass_count: int


def compute_two_eigenpairs(
    tiles: TileBlock,
    scale: Array,
    start: Array,
    *,
    offset: float,
    which: Which,
    tol: float,
    max_passes: int,
    stop_callback: StopCallback | None,
    thread_count: int,
) -> LocalRitzPairs:
    """Compute two extreme eigenpairs of diag(scale) (A + offset) diag(scale), where A is the matrix of `tiles`.

    `offset` is added to every entry. `start` has two columns, and its dtype is the working precision.
    """
    row_count = len(start)
    dtype = start.dtype
    max_steps = max(_MIN_CYCLE_STEPS, min(_MAX_CYCLE_STEPS, _BASIS_BUDGET_BYTES // (2 * dtype.itemsize * row_count)))
    breakdown_threshold = _BREAKDOWN_THRESHOLDS[dtype.itemsize]
    thresholds = (breakdown_threshold, _RESTART_THRESHOLDS[dtype.itemsize])
    check_interval = min(6 if stop_callback else 16, 1 + _RITZ_CHECK_COST // (len(tiles.entries) + 8 * row_count))
    is_product_fused = (thread_count == 1 and row_count <= _MAX_FUSED_PRODUCT_ROWS) or len(tiles.offsets) == 1

    padded_scale = zeros(row_count + -row_count % ROWS_PER_VECTOR, dtype)
    padded_scale[:row_count] = scale.reshape(-1)
    workspace = empty((max_steps + 2, 2 * len(padded_scale)), dtype)
    workspace[:, 2 * row_count :] = 0
    scaled_block = workspace[0]
    basis = workspace[1:]
    projected = np.zeros((2 * max_steps + 2, 2 * max_steps + 2))
    tile_arguments = (tiles.entries, get_kernel_weights(tiles), tiles.columns.bucket_rows)
    kernel_arguments = (*tile_arguments, padded_scale, offset, basis, scaled_block, projected)

    def view_as_matrix(block: Array) -> Array:
        """Return the flat, padded `block` as a `row_count` × 2 view."""
        return block.reshape(-1, 2)[:row_count]

    def run_steps(first_step: int, end_step: int) -> int:
        """Run Lanczos steps from `first_step` up to `end_step`. Return the step count, negated to force a restart."""
        if first_step == 0:
            _orthonormalize_start_block(basis[0], breakdown_threshold, padded_scale, scaled_block)
        if is_product_fused:
            return int(_extend_basis(tiles.offsets, *kernel_arguments, first_step, end_step, *thresholds))
        for step in range(first_step, end_step):
            multiply_into(view_as_matrix(basis[step + 1]), tiles, view_as_matrix(scaled_block), thread_count)
            signed_step_count = _extend_basis(tiles.offsets[:0], *kernel_arguments, step, step + 1, *thresholds)
            if signed_step_count < 0:
                break
        return int(signed_step_count)

    first_block = view_as_matrix(basis[0])
    first_block[:, 0], first_block[:, 1] = start.T
    pass_count = 0
    step_count = 0  # the steps since the last restart
    while True:
        signed_step_count = run_steps(step_count, min(step_count + max(check_interval, step_count // 12), max_steps))
        pass_count += abs(signed_step_count) - step_count
        step_count = abs(signed_step_count)
        values, coefficients, residual_norms = _solve_projected_eigenproblem(
            projected, 2 * step_count, which, breakdown_threshold
        )
        max_residual = max(tol * abs(values[1]), 4 * breakdown_threshold * abs(values[0]))
        meets_tol = residual_norms[1] <= max_residual and residual_norms[0] <= max(max_residual, tol * abs(values[0]))
        converged = bool(meets_tol or (stop_callback and stop_callback(values, residual_norms, pass_count)))
        should_stop = converged or pass_count >= max_passes
        if should_stop or signed_step_count < 0 or step_count == max_steps:
            vectors = empty((2, row_count), dtype)
            _compute_ritz_vectors(basis, coefficients[:, :2].astype(dtype, order="C"), vectors)
            if should_stop:
                return LocalRitzPairs(values, residual_norms, vectors.T, converged, pass_count)
            first_block[:, 0], first_block[:, 1] = vectors
            step_count = 0


def _solve_projected_eigenproblem(
    projected: Array, basis_size: int, which: Which, breakdown_threshold: float
) -> tuple[Array, Array, Array]:
    """Return the Ritz values of a basis of `basis_size` columns, their coefficient vectors and their residual norms."""
    values, coefficients = np.linalg.eigh(projected[:basis_size, :basis_size])
    # The bias sorts λ before −λ regardless of rounding.
    order = np.argsort(-values if which == "largest" else -np.abs(values) - 100 * breakdown_threshold * values)
    coefficients = coefficients[:, order]
    last_coupling = projected[basis_size : basis_size + 2, basis_size - 2 : basis_size]
    return values[order], coefficients, np.hypot(*(last_coupling @ coefficients[-2:]))


@jit_inline
def _add_sparse_product(
    offsets: Array, entries: Array, weights: Array, bucket_rows: int, block: Array, output: Array
) -> None:
    """Add A @ block to `output`, where A has the tiles `offsets`, `entries` and `weights`."""
    zero = zero_vector(output, (0, 0))
    bucket_bytes = bucket_rows * sizeof_vector(zero)
    for bucket in range(len(offsets)):
        target_address = np.int64(output.ctypes.data) + bucket * bucket_bytes
        for tile in range(offsets.shape[1] - 1):
            source_address = np.int64(block.ctypes.data) + tile * bucket_bytes
            start = offsets[bucket, tile]
            stop = offsets[bucket, tile + 1]
            should_prefetch = needs_prefetching(stop - start, bucket_rows, bucket_bytes)
            if len(weights):
                add_rows(entries, weights, start, stop, source_address, target_address, zero, should_prefetch)
            else:
                add_rows(entries, None, start, stop, source_address, target_address, zero, should_prefetch)


@jit_inline
def _orthonormalize_block(block: Array, gram: Any, min_norm: float, scale: Array, scaled_block: Array) -> Any:
    """Replace `block` by Q of its QR factorisation, given its `gram` matrix, and return (r00, r01, r11) of R.

    Also sets scaled_block = diag(scale) Q. A column whose new direction has norm ≤ `min_norm` becomes zero.
    """
    r00 = np.sqrt(gram[0]) if gram[0] > min_norm * min_norm else 0.0
    r01 = gram[1] / r00 if r00 else 0.0
    r11_squared = gram[3] - r01 * r01
    if r11_squared < 1e-3 * gram[3] and r00:  # the subtraction cancelled, so sum the squares directly
        r11_squared = 0.0
        for row in range(len(scale)):
            r11_squared += (block[2 * row + 1] - r01 / r00 * block[2 * row]) ** 2
    r11 = np.sqrt(r11_squared) if r11_squared > min_norm * min_norm else 0.0
    inverse_r00 = 1 / r00 if r00 else 0.0
    inverse_r11 = 1 / r11 if r11 else 0.0
    multiply_and_scale_block(
        block, (inverse_r00, -r01 * inverse_r00 * inverse_r11, 0.0, inverse_r11), scale, scaled_block
    )
    return r00, r01, r11


@jit_kernel
def _orthonormalize_start_block(block: Array, breakdown_threshold: float, scale: Array, scaled_block: Array) -> None:
    """Orthonormalise the first `block` of a cycle in place, and set scaled_block = diag(scale) block."""
    gram = subtract_overlaps_and_compute_gram(block, block, ZERO_MATRIX, block, ZERO_MATRIX)
    _orthonormalize_block(block, gram, breakdown_threshold * np.sqrt(min(gram[0], gram[3])), scale, scaled_block)


@jit_kernel
def _extend_basis(
    offsets: Array,
    entries: Array,
    weights: Array,
    bucket_rows: int,
    scale: Array,
    offset: float,
    basis: Array,
    scaled_block: Array,
    projected: Array,
    first_step: int,
    end_step: int,
    breakdown_threshold: float,
    restart_threshold: float,
) -> int:
    """Run Lanczos steps from `first_step` up to `end_step`, filling `basis` and the lower triangle of `projected`.

    Returns the step count of the cycle, negated if the solver must restart. If `offsets` is empty, the caller has
    already stored A @ scaled_block in the next block of `basis`.
    """
    first_block = basis[0]
    for step in range(first_step, end_step):
        previous_block = basis[max(step - 1, 0)]
        current_block = basis[step]
        next_block = basis[step + 1]
        if len(offsets):
            next_block[:] = 0
            _add_sparse_product(offsets, entries, weights, bucket_rows, scaled_block, next_block)
        for column in range(2 if offset else 0):
            column_sum = 0.0
            for value in scaled_block[column::2]:
                column_sum += value
            next_block[column::2] += offset * column_sum

        row = 2 * step  # the first row of the current block in `projected`
        coupling = ZERO_MATRIX
        if step:
            coupling = (projected[row, row - 2], 0.0, projected[row, row - 1], projected[row + 1, row - 1])
        diagonal_block, overlap = scale_block_and_compute_overlaps(
            next_block, scale, previous_block, coupling, current_block, first_block
        )
        overlap = overlap if step else ZERO_MATRIX  # in step 0, the current block is the first block
        gram = subtract_overlaps_and_compute_gram(next_block, current_block, diagonal_block, first_block, overlap)
        projected[row, row] = diagonal_block[0]
        projected[row + 1, row] = diagonal_block[2]
        projected[row + 1, row + 1] = diagonal_block[3]

        # An estimate of the operator's norm, to which both thresholds are relative.
        operator_norm = max(abs(projected[0, 0]), abs(projected[1, 1]), np.sqrt(gram[0]), np.sqrt(gram[3]))
        r00, r01, r11 = _orthonormalize_block(
            next_block, gram, breakdown_threshold * operator_norm, scale, scaled_block
        )
        projected[row + 2, row] = r00
        projected[row + 2, row + 1] = r01
        projected[row + 3, row + 1] = r11
        max_overlap = max(abs(overlap[0]), abs(overlap[1]), abs(overlap[2]), abs(overlap[3]))
        if (max_overlap > restart_threshold * operator_norm and step >= 2) or not (r00 or r11):
            return -(step + 1)
    return end_step


@jit_kernel
def _compute_ritz_vectors(basis: Array, coefficients: Array, vectors: Array) -> None:
    """Write the two columns of basis @ coefficients to the two rows of `vectors`."""
    for start in range(0, vectors.shape[1], _COMBINE_CHUNK_ROWS):
        first_vector = vectors[0, start : start + _COMBINE_CHUNK_ROWS]
        second_vector = vectors[1, start : start + _COMBINE_CHUNK_ROWS]
        first_vector[:] = 0
        second_vector[:] = 0
        for step in range(len(coefficients) // 2):
            block = basis[step, 2 * start :]
            c00 = coefficients[2 * step, 0]
            c01 = coefficients[2 * step, 1]
            c10 = coefficients[2 * step + 1, 0]
            c11 = coefficients[2 * step + 1, 1]
            for row in range(len(first_vector)):
                first_entry = block[2 * row]
                second_entry = block[2 * row + 1]
                first_vector[row] += first_entry * c00 + second_entry * c10
                second_vector[row] += first_entry * c01 + second_entry * c11
