"""Fused SIMD operations on blocks of two columns, for the compiled loop of `local_lanczos`.

A block is a flat row-major array, padded with zeros to a multiple of `ROWS_PER_VECTOR` rows. A 2 × 2 matrix is a
tuple of four values in row-major order.
"""

from typing import Any

import numpy as np

from ..._typing import Array
from ...kernels.jit import jit_inline
from ...kernels.simd import (
    fma,
    load,
    load_spread,
    make_lane_tuple,
    splat_pair,
    store,
    sum_lanes,
    swap_pairs,
    zero_vector,
)

ROWS_PER_VECTOR = 4
ZERO_MATRIX = (0.0, 0.0, 0.0, 0.0)
_LANE_COUNT = 2 * ROWS_PER_VECTOR
_LANES = make_lane_tuple(_LANE_COUNT)
_CHUNK_VALUE_COUNT = 1024  # the values summed in the block's precision before each float64 accumulation


@jit_inline
def _get_address(array: Array, index: int) -> np.int64:
    return np.int64(array.ctypes.data) + index * array.itemsize


@jit_inline
def _load_row_scales(scale: Array, index: int, zero: Any) -> Any:
    """Load the `scale` of the rows that start at flat `index` of a block, repeated for both columns."""
    return load_spread(_get_address(scale, index >> 1), zero, (0, 0))


@jit_inline
def _broadcast_matrix(matrix: Any, sign: float, zero: Any) -> Any:
    """Return the diagonal and the off-diagonal of `sign * matrix` as two SIMD vectors."""
    return splat_pair(sign * matrix[0], sign * matrix[3], zero), splat_pair(sign * matrix[2], sign * matrix[1], zero)


@jit_inline
def _add_matrix_product(addend: Any, rows: Any, matrix_vectors: Any) -> Any:
    """Return addend + rows @ matrix, where `matrix_vectors` comes from `_broadcast_matrix`."""
    return fma(swap_pairs(rows), matrix_vectors[1], fma(rows, matrix_vectors[0], addend))


@jit_inline
def _accumulate_lane_products(lane_sums: Any, left: Any, right: Any) -> Any:
    """Return `lane_sums` plus the lane-wise terms of leftᵀ right: the diagonal ones, then the off-diagonal ones."""
    return fma(left, right, lane_sums[0]), fma(left, swap_pairs(right), lane_sums[1])


@jit_inline
def _add_lane_sums(matrix: Any, lane_sums: Any, zero: Any) -> Any:
    """Return matrix + leftᵀ right, where `lane_sums` comes from `_accumulate_lane_products`."""
    even_mask = splat_pair(1, 0, zero)
    odd_mask = splat_pair(0, 1, zero)
    return (
        matrix[0] + sum_lanes(fma(lane_sums[0], even_mask, zero)),
        matrix[1] + sum_lanes(fma(lane_sums[1], even_mask, zero)),
        matrix[2] + sum_lanes(fma(lane_sums[1], odd_mask, zero)),
        matrix[3] + sum_lanes(fma(lane_sums[0], odd_mask, zero)),
    )


@jit_inline
def scale_block_and_compute_overlaps(
    block: Array, scale: Array, previous: Array, coupling: Any, first: Array, second: Array
) -> Any:
    """Set block = diag(scale) block − previous @ coupling, and return firstᵀ block and secondᵀ block."""
    zero = zero_vector(block, _LANES)
    first_overlap = second_overlap = ZERO_MATRIX
    negated_coupling = _broadcast_matrix(coupling, -1.0, zero)
    for start in range(0, len(block), _CHUNK_VALUE_COUNT):
        first_sums = second_sums = (zero, zero)
        for index in range(start, min(start + _CHUNK_VALUE_COUNT, len(block)), _LANE_COUNT):
            rows = fma(load(_get_address(block, index), zero), _load_row_scales(scale, index, zero), zero)
            rows = _add_matrix_product(rows, load(_get_address(previous, index), zero), negated_coupling)
            store(_get_address(block, index), rows)
            first_sums = _accumulate_lane_products(first_sums, load(_get_address(first, index), zero), rows)
            second_sums = _accumulate_lane_products(second_sums, load(_get_address(second, index), zero), rows)
        first_overlap = _add_lane_sums(first_overlap, first_sums, zero)
        second_overlap = _add_lane_sums(second_overlap, second_sums, zero)
    return first_overlap, second_overlap


@jit_inline
def subtract_overlaps_and_compute_gram(
    block: Array, first: Array, first_overlap: Any, second: Array, second_overlap: Any
) -> Any:
    """Subtract first @ first_overlap + second @ second_overlap from `block`, and return blockᵀ block."""
    zero = zero_vector(block, _LANES)
    gram = ZERO_MATRIX
    negated_first_overlap = _broadcast_matrix(first_overlap, -1.0, zero)
    negated_second_overlap = _broadcast_matrix(second_overlap, -1.0, zero)
    for start in range(0, len(block), _CHUNK_VALUE_COUNT):
        lane_sums = (zero, zero)
        for index in range(start, min(start + _CHUNK_VALUE_COUNT, len(block)), _LANE_COUNT):
            rows = load(_get_address(block, index), zero)
            rows = _add_matrix_product(rows, load(_get_address(first, index), zero), negated_first_overlap)
            rows = _add_matrix_product(rows, load(_get_address(second, index), zero), negated_second_overlap)
            store(_get_address(block, index), rows)
            lane_sums = _accumulate_lane_products(lane_sums, rows, rows)
        gram = _add_lane_sums(gram, lane_sums, zero)
    return gram


@jit_inline
def multiply_and_scale_block(block: Array, matrix: Any, scale: Array, scaled_block: Array) -> None:
    """Set block = block @ matrix, and then scaled_block = diag(scale) block."""
    zero = zero_vector(block, _LANES)
    matrix_vectors = _broadcast_matrix(matrix, 1.0, zero)
    for index in range(0, len(block), _LANE_COUNT):
        rows = _add_matrix_product(zero, load(_get_address(block, index), zero), matrix_vectors)
        store(_get_address(block, index), rows)
        store(_get_address(scaled_block, index), fma(rows, _load_row_scales(scale, index, zero), zero))
