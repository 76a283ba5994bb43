"""The sparse product in double-double arithmetic, for residuals that rounding error would otherwise dominate.

A compensated sum is two float64 values: the rounded sum, and a compensation that accumulates the rounding errors
(from Knuth's TwoSum, and from a fused multiply-add for products). A block of compensated sums has the columns of the
rounded sums, followed by those of the compensations.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from .._typing import Array
from ..runtime.partitioning import RowRange
from .buffers import as_read_only, zeros
from .cg_updates import flatten_block
from .jit import jit_inline, jit_kernel
from .numba_compat import declare_llvm_function
from .simd import CACHE_LINE_BYTES, load, make_lane_tuple, prefetch, prefetch_sequential, splat, store, zero_vector
from .spmm import needs_prefetching
from .spmm_propagation import DenseInput, gather_source_rows, plan_propagation_ranges
from .tile_block import TileBlock
from .tile_encoding import decode_column, decode_row

_PREFETCH_DISTANCE = 96  # the number of entries between a prefetch and the use of its row


def accumulate_compensated_product(sums: Array | None, tiles: TileBlock, columns: RowRange, block: Array) -> Array:
    """Add `tiles[:, columns] @ block` to the compensated `sums` (zeros if None) in place, and return the result."""
    width = block.shape[1]
    if sums is None:
        sums = zeros((tiles.rows.size, 2 * width))
    offsets = tiles.get_offsets(columns)
    entries = flatten_block(tiles.entries)
    weights = None if tiles.weights is None else flatten_block(tiles.weights)
    common_arguments = (make_lane_tuple(width), sums, tiles.rows.axis.bucket_rows, columns.axis.bucket_rows)
    tile_ranges = plan_propagation_ranges(tiles, offsets, width * block.itemsize)
    for tile_range in tile_ranges:
        gathered = flatten_block(gather_source_rows(tiles, offsets, tile_range, DenseInput([(columns, block)])))
        _accumulate_tiles(as_read_only(offsets[:, tile_range]), entries, weights, gathered, True, *common_arguments)
        del gathered  # so that the next range reuses its memory
    if not tile_ranges:
        _accumulate_tiles(offsets, entries, weights, flatten_block(block), False, *common_arguments)
    return sums


def merge_compensated_sums(first: Array, second: Array) -> Array:
    """Return the compensated sum of `first` and `second`, which are blocks of compensated sums."""
    a, a_compensation = np.hsplit(first, 2)
    b, b_compensation = np.hsplit(second, 2)
    total = a + b
    b_rounded = total - a
    return np.hstack([total, a_compensation + b_compensation + ((a - (total - b_rounded)) + (b - b_rounded))])


def compute_residual(b: Array, x: Array, sums: Array, degrees: Array, free_mask: Array, discounts: Array) -> Array:
    """Return the residual `b` − (`x` − `discounts` × `sums` / `degrees`), which is 0 outside `free_mask`.

    `sums` and `degrees` are compensated sums. `degrees` has either one column, or one for each column of `x`.
    """
    residual = zeros(b.shape)
    _fill_residual(
        flatten_block(b),
        flatten_block(x),
        flatten_block(sums),
        flatten_block(degrees),
        degrees.shape[1] // 2,
        flatten_block(free_mask),
        flatten_block(discounts),
        residual,
    )
    return residual


@intrinsic
def _compute_fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left` × `right` + `addend` with a single rounding on every processor, for float64 scalars or vectors."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value_type = arguments[0].type
        name = f"llvm.fma.v{value_type.count}f64" if isinstance(value_type, ir.VectorType) else "llvm.fma.f64"
        function = declare_llvm_function(builder.module, ir.FunctionType(value_type, [value_type] * 3), name)
        return builder.call(function, arguments)

    return addend(left, right, addend), generate_ir


@jit_inline
def _add_vectors(a: Any, b: Any) -> Any:
    """Return `a` + `b`."""
    return _compute_fma(splat(1.0, a), b, a)


@jit_inline
def _subtract_vectors(a: Any, b: Any) -> Any:
    """Return `a` − `b`."""
    return _compute_fma(splat(-1.0, a), b, a)


@jit_kernel
def _accumulate_tiles(
    offsets: Array,
    entries: Array,
    weights: Array | None,
    block: Array,
    is_gathered: bool,
    row_lanes: Any,
    sums: Array,
    tile_height: int,
    tile_width: int,
) -> None:
    """Add the product of the tiles at `offsets` and the flat row-major `block` to the compensated `sums`.

    If `is_gathered`, `block` has a row for each entry, and `offsets` describes all entries of a bucket as one tile.
    """
    zero = zero_vector(sums, row_lanes)
    row_bytes = 8 * len(row_lanes)
    last_index = len(entries) - 1
    processed_count = 0
    for bucket in range(len(offsets)):
        target_address = np.int64(sums.ctypes.data) + bucket * tile_height * 2 * row_bytes
        for tile in range(offsets.shape[1] - 1):
            source_address = np.int64(block.ctypes.data) + tile * tile_width * row_bytes
            start = offsets[bucket, tile]
            stop = offsets[bucket, tile + 1]
            should_prefetch = needs_prefetching(stop - start, tile_width, tile_height * 2 * row_bytes)
            for entry_index in range(start, stop):
                prefetch_sequential(entries, entry_index)
                if should_prefetch:
                    prefetch_entry = np.int64(entries[np.uint64(min(entry_index + _PREFETCH_DISTANCE, last_index))])
                    prefetch_row = (
                        processed_count + 4 * _PREFETCH_DISTANCE if is_gathered else decode_column(prefetch_entry)
                    )
                    for line_offset in range(0, row_bytes, CACHE_LINE_BYTES):
                        prefetch(source_address + prefetch_row * row_bytes + line_offset)
                    for line_offset in range(0, 2 * row_bytes, CACHE_LINE_BYTES):
                        prefetch(target_address + decode_row(prefetch_entry) * 2 * row_bytes + line_offset)
                entry = np.int64(entries[np.uint64(entry_index)])
                sum_address = target_address + decode_row(entry) * 2 * row_bytes
                source_row = processed_count if is_gathered else decode_column(entry)
                term = load(source_address + source_row * row_bytes, zero)
                processed_count += 1
                previous_total = load(sum_address, zero)
                compensation = load(sum_address + row_bytes, zero)
                if weights is not None:
                    prefetch_sequential(weights, entry_index)
                    weight = splat(weights[np.uint64(entry_index)], zero)
                    unweighted_term = term
                    term = _compute_fma(weight, unweighted_term, zero)
                    product_error = _compute_fma(weight, unweighted_term, _subtract_vectors(zero, term))
                    compensation = _add_vectors(compensation, product_error)
                # Knuth's TwoSum gives the rounded total and its exact rounding error.
                total = _add_vectors(previous_total, term)
                rounded_term = _subtract_vectors(total, previous_total)
                store(sum_address, total)
                total_error = _subtract_vectors(previous_total, _subtract_vectors(total, rounded_term))
                term_error = _subtract_vectors(term, rounded_term)
                store(sum_address + row_bytes, _add_vectors(compensation, _add_vectors(total_error, term_error)))


@jit_kernel
def _fill_residual(
    b: Array, x: Array, sums: Array, degrees: Array, degree_width: int, free_mask: Array, discounts: Array, out: Array
) -> None:
    """Set `out` to `b` − (`x` − `discounts` × `sums` / `degrees`) where `free_mask` is true.

    The inputs are flat row-major arrays. `degrees` has `degree_width` columns of compensated sums.
    """
    row_count, width = out.shape
    for row in range(row_count):
        for column in range(width):
            index = np.uint64(row * width + column)
            sum_index = 2 * row * width + column
            if free_mask[index]:
                degree_index = 2 * row * degree_width + min(column, degree_width - 1)
                degree = degrees[np.uint64(degree_index)]
                degree_compensation = degrees[np.uint64(degree_index + degree_width)]
                # degree × x − sum has catastrophic cancellation, so it is computed in double-double arithmetic.
                high_part = _compute_fma(degree, x[index], -sums[np.uint64(sum_index)])
                low_part = degree_compensation * x[index] - sums[np.uint64(sum_index + width)]
                out[row, column] = (
                    b[index]
                    - (1 - discounts[column]) * x[index]
                    - discounts[column] * (high_part + low_part) / (degree + degree_compensation)
                )
