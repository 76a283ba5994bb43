"""Dense matrix products on the blocks of tall matrices.

Blocks are column-major. The kernels take the address of each column, so one compiled signature serves any number of
blocks of any width, and reads each of them once. They use eight vector accumulators, which hide the latency of the
arithmetic and fit in the sixteen registers of AVX2.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._typing import Array
from .buffers import empty
from .hashing import splitmix64
from .jit import jit_inline, jit_kernel
from .simd import (
    CACHE_LINE_BYTES,
    REGISTER_BYTES,
    fma,
    load,
    make_register_lanes,
    prefetch,
    sizeof_vector,
    splat,
    store,
    sum_lanes,
    zero_vector,
)

_MIN_KERNEL_ROWS = 1024  # below this row count NumPy is used, because collecting column addresses dominates the time
_CHUNK_BYTES = 4096  # the bytes of a column that are summed in its precision before being added to a float64 total
# `combine_columns` reads its input in panels of this size, which fit in the L1 cache.
_PANEL_COLUMN_BYTES = 1024
_PANEL_COLUMN_COUNT = 16


def inner(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Return the float64 inner products of the columns of two block sequences: hstack(`left`)ᵀ hstack(`right`)."""
    dtype = np.result_type(np.float32, *left, *right)
    if len(left[0]) < _MIN_KERNEL_ROWS:
        return _stack_columns(left, np.float64).T @ _stack_columns(right, np.float64)
    left = _to_column_major(left, dtype)
    right = _to_column_major(right, dtype)
    left_addresses, left_width = _get_column_addresses(left, 4)
    right_addresses, right_width = _get_column_addresses(right, 2)
    sums = np.zeros((len(left_addresses), len(right_addresses)))
    column_bytes = len(left[0]) * dtype.itemsize
    _accumulate_inner_products(
        left_addresses, right_addresses, column_bytes, np.empty(0, dtype), make_register_lanes(dtype), sums
    )
    return sums[:left_width, :right_width]


def combine_columns(blocks: Sequence[Array], coefficients: Array) -> Array:
    """Return hstack(`blocks`) @ `coefficients`, in the precision of `blocks`."""
    dtype = np.result_type(np.float32, *blocks)
    result = empty((len(blocks[0]), coefficients.shape[1]), dtype, order="F")
    if len(result) < _MIN_KERNEL_ROWS:
        result[:] = _stack_columns(blocks, dtype) @ coefficients
        return result
    blocks = _to_column_major(blocks, dtype)
    input_addresses, _ = _get_column_addresses(blocks, 1)
    output_addresses, width = _get_column_addresses([result], 2)
    padded_coefficients = np.empty((len(coefficients), len(output_addresses)), dtype)
    padded_coefficients[:, :width] = coefficients
    padded_coefficients[:, width:] = coefficients[:, -1:]
    column_bytes = len(result) * dtype.itemsize
    _combine_columns(input_addresses, padded_coefficients, column_bytes, make_register_lanes(dtype), output_addresses)
    return result


def generate_random_block(start_row: int, stop_row: int, width: int, seed: int, dtype: DTypeLike) -> Array:
    """Return rows `start_row` to `stop_row` of a uniform random matrix with `width` columns, mean 0 and variance 1.

    Each element depends only on `seed`, its row and its column, so the matrix is independent of the partitioning.
    """
    columns = empty((width, stop_row - start_row), dtype)
    _fill_random_block(columns, start_row, np.uint64(seed % 2**64))
    return columns.T


def _to_column_major(blocks: Sequence[Array], dtype: DTypeLike) -> list[Array]:
    return [np.asfortranarray(block, dtype) for block in blocks]


def _stack_columns(blocks: Sequence[Array], dtype: DTypeLike) -> Array:
    """Return the horizontal concatenation of `blocks`, converted to `dtype`."""
    return np.concatenate(blocks, axis=1, dtype=dtype)


def _get_column_addresses(blocks: Sequence[Array], length_multiple: int) -> tuple[Array, int]:
    """Return the address of each column of the column-major `blocks`, and the number of columns.

    The last address is repeated to pad the array's length to a multiple of `length_multiple`.
    """
    addresses: list[int] = []
    for block in blocks:
        base_address = block.ctypes.data
        addresses.extend(range(base_address, base_address + block.nbytes, len(block) * block.itemsize))
    padding = addresses[-1:] * (-len(addresses) % length_multiple)
    return np.array(addresses + padding, np.int64), len(addresses)


@jit_inline
def _load_four_vectors(addresses: Any, offset: int, like: Any) -> Any:
    """Load a vector of the type of `like` from each of the four `addresses` plus `offset`."""
    return (
        load(addresses[0] + offset, like),
        load(addresses[1] + offset, like),
        load(addresses[2] + offset, like),
        load(addresses[3] + offset, like),
    )


@jit_inline
def _accumulate_four_vectors(factor: Any, vectors: Any, sums: Any) -> Any:
    """Return `factor` × `vectors[i]` + `sums[i]` for each i from 0 to 3."""
    return (
        fma(factor, vectors[0], sums[0]),
        fma(factor, vectors[1], sums[1]),
        fma(factor, vectors[2], sums[2]),
        fma(factor, vectors[3], sums[3]),
    )


@jit_inline
def accumulate_dot_products(
    left_addresses: Array,
    i: int,
    right_addresses: Array,
    j: int,
    byte_range: range,
    prefetch_address: int,
    zero: Any,
    out: Array,
) -> None:
    """Add the dot products of four left columns and two right columns to `out[i:i + 4, j:j + 2]`.

    The columns are at `left_addresses[i:i + 4]` and `right_addresses[j:j + 2]`.
    Only `byte_range` of each column is read. The same range of the column at `prefetch_address` is prefetched.
    """
    panel_addresses = (left_addresses[i], left_addresses[i + 1], left_addresses[i + 2], left_addresses[i + 3])
    first_address = right_addresses[j]
    second_address = right_addresses[j + 1]
    first_sums = second_sums = (zero, zero, zero, zero)
    for offset in range(byte_range.start, byte_range.stop, sizeof_vector(zero)):
        prefetch(prefetch_address + offset)
        vectors = _load_four_vectors(panel_addresses, offset, zero)
        first_sums = _accumulate_four_vectors(load(first_address + offset, zero), vectors, first_sums)
        second_sums = _accumulate_four_vectors(load(second_address + offset, zero), vectors, second_sums)
    for row in range(4):
        out[i + row, j] += sum_lanes(first_sums[row])
        out[i + row, j + 1] += sum_lanes(second_sums[row])


@jit_kernel
def _accumulate_inner_products(
    left_addresses: Array,
    right_addresses: Array,
    column_bytes: int,
    dtype_prototype: Array,
    register_lanes: Any,
    out: Array,
) -> None:
    """Add to each `out[i, j]` the dot product of the columns at `left_addresses[i]` and `right_addresses[j]`.

    `dtype_prototype` is an empty array with the dtype of the columns.
    """
    zero = zero_vector(dtype_prototype, register_lanes)
    vectorized_bytes = column_bytes - column_bytes % REGISTER_BYTES
    for i in range(0, len(left_addresses), 4):
        for j in range(0, len(right_addresses), 2):
            remainder_range = range(vectorized_bytes, column_bytes)
            accumulate_dot_products(
                left_addresses, i, right_addresses, j, remainder_range, 0, zero_vector(dtype_prototype, (0,)), out
            )
    for start in range(0, vectorized_bytes, _CHUNK_BYTES):
        chunk_range = range(start, min(start + _CHUNK_BYTES, vectorized_bytes))
        for i in range(0, len(left_addresses), 4):
            for j in range(0, len(right_addresses), 2):
                # Prefetch one of the next four left columns. After the last, wrap around to the next chunk.
                prefetch_index = i + 4 + j // 2 % 4
                prefetch_address = left_addresses[prefetch_index % len(left_addresses)] + _CHUNK_BYTES * (
                    prefetch_index >= len(left_addresses)
                )
                accumulate_dot_products(left_addresses, i, right_addresses, j, chunk_range, prefetch_address, zero, out)


@jit_kernel
def _combine_columns(
    input_addresses: Array, coefficients: Array, column_bytes: int, register_lanes: Any, output_addresses: Array
) -> None:
    """Set the columns at `output_addresses` to the product of the columns at `input_addresses` and `coefficients`."""
    zero = zero_vector(coefficients, register_lanes)
    input_count = len(coefficients)
    vector_offsets = (0, REGISTER_BYTES, 2 * REGISTER_BYTES, 3 * REGISTER_BYTES)
    step_bytes = 4 * REGISTER_BYTES
    vectorized_bytes = column_bytes - column_bytes % step_bytes
    for j in range(len(output_addresses)):
        for offset in range(vectorized_bytes, column_bytes, coefficients.itemsize):
            total = zero_vector(coefficients, (0,))
            for i in range(input_count):
                total = fma(splat(coefficients[i, j], total), load(input_addresses[i] + offset, total), total)
            store(output_addresses[j] + offset, total)
    for start in range(0, vectorized_bytes, _PANEL_COLUMN_BYTES):
        for input_start in range(0, input_count, _PANEL_COLUMN_COUNT):
            input_stop = min(input_start + _PANEL_COLUMN_COUNT, input_count)
            prefetch_stop = input_stop + min(_PANEL_COLUMN_COUNT, input_count)
            for j in range(0, len(output_addresses), 2):
                for offset in range(start, min(start + _PANEL_COLUMN_BYTES, vectorized_bytes), step_bytes):
                    # Each pair of outputs prefetches a different subset of the next panel's columns.
                    for prefetch_index in range(input_stop + j // 2, prefetch_stop, len(output_addresses) // 2):
                        if prefetch_index < input_count:
                            prefetch_address = input_addresses[prefetch_index]
                        else:
                            prefetch_address = input_addresses[prefetch_index - input_count] + _PANEL_COLUMN_BYTES
                        for line_offset in range(0, step_bytes, CACHE_LINE_BYTES):
                            prefetch(prefetch_address + offset + line_offset)
                    first_sums = second_sums = (zero, zero, zero, zero)
                    if input_start:
                        first_sums = _load_four_vectors(vector_offsets, output_addresses[j] + offset, zero)
                        second_sums = _load_four_vectors(vector_offsets, output_addresses[j + 1] + offset, zero)
                    for i in range(np.uint64(input_start), np.uint64(input_stop)):
                        vectors = _load_four_vectors(vector_offsets, input_addresses[i] + offset, zero)
                        first_factor = splat(coefficients[i, np.uint64(j)], zero)
                        first_sums = _accumulate_four_vectors(first_factor, vectors, first_sums)
                        second_factor = splat(coefficients[i, np.uint64(j + 1)], zero)
                        second_sums = _accumulate_four_vectors(second_factor, vectors, second_sums)
                    for vector_index in range(4):
                        store(output_addresses[j] + offset + vector_index * REGISTER_BYTES, first_sums[vector_index])
                        store(
                            output_addresses[j + 1] + offset + vector_index * REGISTER_BYTES, second_sums[vector_index]
                        )


@jit_kernel
def _fill_random_block(columns: Array, first_row: int, seed: np.uint64) -> None:
    """Fill `columns`, a transposed block that starts at `first_row`, with uniform values in [−√3, √3]."""
    for column in range(columns.shape[0]):
        counter = splitmix64(splitmix64(seed) + np.uint64(column + 1)) + np.uint64(first_row)
        for row in range(columns.shape[1]):
            columns[column, row] = np.int64(splitmix64(counter + np.uint64(row))) * (3.0**0.5 / 2.0**63)
