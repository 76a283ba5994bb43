"""Fused vector updates and reductions for the conjugate gradient (CG) solver.

Blocks are row-major, as the sparse product requires, and have one of the `SUPPORTED_WIDTHS`. The kernels traverse a
block as a flat array, in chunks, with each column's coefficient repeated along the chunk, so they vectorize at any
width. Following CG's notation, x is the solution, z the residual, p the search direction, and q the system matrix
times p.
"""

from typing import Any

import numpy as np

from .._typing import Array
from .buffers import as_read_only, as_writable
from .jit import jit_inline, jit_kernel
from .simd import (
    divide,
    fma,
    load,
    load_flags,
    load_spread,
    make_lane_tuple,
    sizeof_vector,
    splat,
    store,
    update_max_magnitude,
    zero_vector,
)

# The allowed column counts of a block, each of which is compiled separately. A local community query has 5 columns.
SUPPORTED_WIDTHS = (1, 2, 4, 5, 8, 16)
_CHUNK_ELEMENT_COUNT = 320  # the elements per chunk of a flat block; a multiple of every supported width
_LANE_COUNT = 4  # the lanes of each of the eight reduction accumulators, chosen so that all fit in registers
_BATCH_ROWS = 256  # the number of rows that are reduced in registers before the totals are updated
_MIN_DEGREE = 5e-324  # replaces a degree of 0 as the divisor; the dividend is then also 0


def flatten_block(block: Array) -> Array:
    """Return `block` as a read-only 1-D array in row-major order."""
    return as_read_only(block).reshape(-1)


def compute_max_norms(block: Array) -> Array:
    """Return the largest magnitude in each column of `block`, or infinity for a column that contains NaN."""
    maxima = np.zeros(_CHUNK_ELEMENT_COUNT)
    _accumulate_max_magnitudes(flatten_block(block), maxima)
    return maxima.reshape(-1, block.shape[1]).max(axis=0)


def compute_weighted_sums(block: Array, degrees: Array) -> Array:
    """Return the column sums of `block`, with each row weighted by the single column of `degrees`."""
    return degrees[:, 0] @ block


def apply_system_and_reduce(sums: Array, p: Array, z: Array, degrees: Array, free_mask: Array, discounts: Array) -> Any:
    """Compute q = p − `discounts` × `sums` / `degrees`, and the reductions that one CG iteration needs.

    q is 0 outside `free_mask`, and overwrites `sums`. Returns `(q, reductions)`. The eight rows of `reductions` are
    the degree-weighted column sums of zp, pq, zz, zq, qq, z and q, and the largest magnitude of z.
    """
    q = as_writable(sums)
    width = p.shape[1]
    reductions = np.zeros((8, width))
    _apply_system_to_block(
        q.reshape(-1),
        flatten_block(p),
        flatten_block(z),
        flatten_block(degrees),
        flatten_block(free_mask),
        discounts,
        make_lane_tuple(width),
        make_lane_tuple(min(width, _LANE_COUNT)),
        make_lane_tuple(_LANE_COUNT),
        reductions,
    )
    return q, reductions


def merge_reductions(first: Array, second: Array) -> Array:
    """Combine the CG reductions of two blocks: add the column sums, and take the maximum of the last row (max |z|)."""
    with np.errstate(over="ignore", invalid="ignore"):  # the solver detects divergence from its residual
        merged = first + second
    merged[-1] = np.maximum(first[-1], second[-1])
    return merged


def update_iterates(x: Array, z: Array, p: Array, q: Array, free_mask: Array, coefficients: Array) -> Any:
    """Return CG's next x, z and p: x + α p, z' = z − α q − μ `free_mask`, and z' + β p.

    `coefficients` has a row (α, μ, β) for each column, where μ is the mean correction.

    The update is bound by memory bandwidth, so the results overwrite x, z and q, which must have no other references.
    p is preserved: when lost blocks are recomputed, other blocks may still read it for their part of the product.
    """
    x = as_writable(x)
    z = as_writable(z)
    q = as_writable(q)
    _update_flat_iterates(
        x.reshape(-1), z.reshape(-1), q.reshape(-1), flatten_block(p), flatten_block(free_mask), coefficients
    )
    return x, z, q


@jit_inline
def _repeat_coefficients(coefficients: Array) -> Array:
    """Return `coefficients` repeated to fill `_CHUNK_ELEMENT_COUNT` elements."""
    repeated = np.empty(_CHUNK_ELEMENT_COUNT)
    for start in range(0, _CHUNK_ELEMENT_COUNT, len(coefficients)):
        for column in range(len(coefficients)):
            repeated[start + column] = coefficients[column]
    return repeated


@jit_inline
def _compute_max_magnitude(maximum: float, value: float) -> float:
    """Return the larger of `maximum` and the magnitude of `value`, treating NaN as infinity."""
    magnitude = abs(value) if value == value else np.inf
    return magnitude if magnitude > maximum else maximum


@jit_kernel
def _accumulate_max_magnitudes(values: Array, maxima: Array) -> None:
    """Update each `maxima[i]` with the largest magnitude in `values[i::_CHUNK_ELEMENT_COUNT]`."""
    for start in range(0, len(values), _CHUNK_ELEMENT_COUNT):
        chunk = values[start : start + _CHUNK_ELEMENT_COUNT]
        for index in range(len(chunk)):
            maxima[index] = _compute_max_magnitude(maxima[index], chunk[index])


@jit_inline
def _apply_system_to_rows(
    operands: Any, rows: range, column: int, width: int, column_lanes: Any, zero: Any, out: Array
) -> None:
    """Apply the system matrix to p in `rows` and `len(column_lanes)` columns from `column`; add reductions to `out`.

    One vector covers those columns in `rows.step` consecutive rows. `operands` has the blocks' base addresses.
    """
    q_address, p_address, z_address, degree_address, mask_address, negated_discounts, scratch = operands
    negated_discount = load(negated_discounts[column:].ctypes.data, zero)
    zp = pq = zz = zq = qq = z_sum = q_sum = z_max = zero
    for row in rows:
        index = row * width + column
        p = load(p_address + 8 * index, zero)
        z = load(z_address + 8 * index, zero)
        degree = load_spread(degree_address + 8 * row, zero, column_lanes)
        neighbor_mean = divide(
            load(q_address + 8 * index, zero), update_max_magnitude(splat(_MIN_DEGREE, zero), degree)
        )
        q = fma(fma(negated_discount, neighbor_mean, p), load_flags(mask_address + index, zero), zero)
        store(q_address + 8 * index, q)
        weighted_z = fma(degree, z, zero)
        weighted_q = fma(degree, q, zero)
        zp = fma(weighted_z, p, zp)
        pq = fma(weighted_q, p, pq)
        zz = fma(weighted_z, z, zz)
        zq = fma(weighted_z, q, zq)
        qq = fma(weighted_q, q, qq)
        z_sum = fma(degree, z, z_sum)
        q_sum = fma(degree, q, q_sum)
        z_max = update_max_magnitude(z_max, z)
    for out_row, reduction in enumerate((zp, pq, zz, zq, qq, z_sum, q_sum, z_max)):
        store(scratch.ctypes.data, reduction)
        for lane in range(sizeof_vector(zero) // 8):
            out_column = column + lane % len(column_lanes)
            previous_value = out[out_row, out_column]
            value = scratch[lane]
            out[out_row, out_column] = max(previous_value, value) if out_row == 7 else previous_value + value


@jit_kernel
def _apply_system_to_block(
    q: Array,
    p: Array,
    z: Array,
    degrees: Array,
    free_mask: Array,
    discounts: Array,
    row_lanes: Any,
    column_lanes: Any,
    vector_lanes: Any,
    out: Array,
) -> None:
    """Overwrite the flat neighbor sums `q` with the system matrix times `p`, and add CG's reductions to `out`.

    Rows and columns that do not fill a vector use scalar code.
    """
    width = len(row_lanes)
    rows_per_vector = len(vector_lanes) // len(column_lanes)
    vectorized_width = width - width % len(column_lanes)
    negated_discounts = _repeat_coefficients(-discounts)
    addresses = (q.ctypes.data, p.ctypes.data, z.ctypes.data, degrees.ctypes.data, free_mask.ctypes.data)
    operands = (*addresses, negated_discounts, np.empty(len(vector_lanes)))
    for start in range(0, len(degrees), _BATCH_ROWS):
        stop = min(start + _BATCH_ROWS, len(degrees))
        vectorized_stop = stop - (stop - start) % rows_per_vector
        for column in range(0, vectorized_width, len(column_lanes)):
            vectorized_rows = range(start, vectorized_stop, rows_per_vector)
            _apply_system_to_rows(
                operands, vectorized_rows, column, width, column_lanes, zero_vector(q, vector_lanes), out
            )
        for column in range(0 if vectorized_stop < stop else vectorized_width, width):
            scalar_rows = range(vectorized_stop if column < vectorized_width else start, stop)
            _apply_system_to_rows(operands, scalar_rows, column, width, (0,), zero_vector(q, (0,)), out)


@jit_kernel
def _update_flat_iterates(x: Array, z: Array, q: Array, p: Array, free_mask: Array, coefficients: Array) -> None:
    """Update CG's flat x and z in place, and write the next search direction to `q`."""
    alpha = _repeat_coefficients(coefficients[:, 0])
    mean_correction = _repeat_coefficients(coefficients[:, 1])
    beta = _repeat_coefficients(coefficients[:, 2])
    for start in range(0, len(x), _CHUNK_ELEMENT_COUNT):
        stop = start + _CHUNK_ELEMENT_COUNT
        x_chunk = x[start:stop]
        z_chunk = z[start:stop]
        p_chunk = p[start:stop]
        q_chunk = q[start:stop]
        mask_chunk = free_mask[start:stop]
        for index in range(len(x_chunk)):
            x_chunk[index] += alpha[index] * p_chunk[index]
            z_chunk[index] -= alpha[index] * q_chunk[index] + mean_correction[index] * mask_chunk[index]
            q_chunk[index] = z_chunk[index] + beta[index] * p_chunk[index]
