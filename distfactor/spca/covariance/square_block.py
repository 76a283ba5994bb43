"""Rows of Σ² on a working set J, from the tiles of a sparse data matrix X.

Σ²[J, J] is SᵀS for S = Σ[:, J], which has a row for each feature and is never stored. A row of S is a combination of
the rows of X[:, J] and their mean. The mean and the longest rows (a graph's hubs) would make it dense, so they form a
basis B, and a row of S is written as [b, r] @ [B; I] with sparse coefficients b and a sparse remainder r. The outer
products of the rows [b, r] are accumulated entry by entry, and B is multiplied in once, at the end.

Rows that are dense even so are formed in full and multiplied by BLAS. So are those of features that are mostly
non-zero, where the mean nearly cancels the other terms.
"""

import numpy as np

from ...engine import StoredTiles
from ...kernels.buffers import as_read_only
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch
from ...kernels.tile_block import get_kernel_weights
from ...kernels.tile_encoding import decode_column, decode_row
from ...runtime.partitioning import RowRange
from ...storage.location import Location
from .tiled_blocks import IS_DENSE, MEAN, SCALE_FACTOR, read_columns

MAX_BASIS_ROWS = 1024  # rows of X[:, J] in the basis; more would move the accumulated products out of the cache
BASIS_ROWS_PER_COLUMN = 3  # limits the basis of a small working set, whose cost it would otherwise dominate
MIN_BASIS_ROW_LENGTH = 4  # entry count below which a row is cheaper outside the basis
MAX_SPARSE_DENSITY = 0.25  # terms per column in a row of S above which BLAS is faster than a sparse outer product
PANEL_ROW_COUNT = 512  # dense rows of S in one BLAS call
_LENGTH_BITS = 16  # a span is start << _LENGTH_BITS | length, and delimits one row of X[:, J] in its CSR arrays
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1
_PREFETCH_DISTANCE = 8  # the number of spans between a prefetch and the use of its row


def estimate_task_bytes(entry_count: int, column_count: int) -> int:
    """Return the memory that `compute_square_rows` needs for `column_count` columns with `entry_count` entries."""
    return 32 * entry_count + max(32 * column_count**2, 16 * (column_count + _get_max_basis_rows(column_count)) ** 2)


def _get_max_basis_rows(column_count: int) -> int:
    return min(MAX_BASIS_ROWS, BASIS_ROWS_PER_COLUMN * column_count)


def _select_basis_rows(lengths: np.ndarray, max_count: int) -> tuple[np.ndarray, int]:
    """Return the indices of all `lengths` that reach a threshold, at most `max_count`, and that threshold."""
    counts_at_least = np.cumsum(np.bincount(lengths)[::-1])[::-1]
    min_length = max(MIN_BASIS_ROW_LENGTH, int(np.count_nonzero(counts_at_least > max_count)))
    return np.flatnonzero(lengths >= min_length), min_length


def compute_square_rows(
    statistics: np.ndarray,
    features: RowRange,
    transposed_tiles: StoredTiles,
    files: list[Location],
    shifted_mean: np.ndarray,
    order: np.ndarray,
    row_count: int,
) -> np.ndarray:
    """Return the contribution of `features` to the first `row_count` rows of SᵀS, with J permuted by `order`.

    S = D(XᵀX_J/n − μμ_Jᵀ), where X_J is stored in `files` and μ_J is `shifted_mean`.
    """
    column_count = len(order)
    extracted_columns = read_columns(files, column_count)
    extracted_columns.data /= transposed_tiles.columns.size
    indptr = extracted_columns.indptr.astype(np.int64)
    basis_rows, min_basis_length = _select_basis_rows(np.diff(indptr), _get_max_basis_rows(column_count))
    basis = np.vstack([shifted_mean, extracted_columns[basis_rows].toarray()]).take(order, axis=1)
    basis_size = len(basis)
    basis_indices = np.zeros(extracted_columns.nnz, np.uint16)  # by the offset of a row's first entry
    basis_indices[indptr[basis_rows]] = np.arange(1, basis_size)
    indices = np.argsort(order).astype(np.uint16)[extracted_columns.indices]
    sample_rows = (indices, extracted_columns.data, basis_indices, min_basis_length, basis[0])
    del extracted_columns

    # The Gram matrix of the rows [b, r]. Its leading square block holds half of each product until it is symmetrized.
    gram = np.zeros((basis_size + row_count, basis_size + column_count))
    remainder_gram = gram[basis_size:, basis_size:]
    panel = np.empty((PANEL_ROW_COUNT, column_count))
    for stripe in transposed_tiles.iter_stripes(features):
        bucket = stripe.rows
        bucket_statistics = statistics[bucket.start - features.start : bucket.stop - features.start].copy()
        tile_arrays = map(as_read_only, (stripe.offsets[0], stripe.entries, get_kernel_weights(stripe)))
        feature_rows = _group_spans_by_feature(*tile_arrays, stripe.columns.bucket_rows, bucket.size, indptr)
        next_feature = 0
        while next_feature < bucket.size:
            next_feature, dense_row_count = _accumulate_outer_products(
                next_feature, bucket_statistics, *feature_rows, *sample_rows, gram, panel
            )
            if dense_row_count:
                leading_columns, trailing_columns = np.hsplit(panel[:dense_row_count], [row_count])
                remainder_gram[:, :row_count] += leading_columns.T @ leading_columns / 2
                remainder_gram[:, row_count:] += leading_columns.T @ trailing_columns
    gram[:, : len(gram)] += gram[:, : len(gram)].T
    products = basis[:, :row_count].T @ gram[:basis_size]
    products += gram[basis_size:]
    square_rows = products[:, :basis_size] @ basis
    square_rows += products[:, basis_size:]
    return square_rows


@jit_kernel
def _group_spans_by_feature(
    offsets: np.ndarray,
    entries: np.ndarray,
    weights: np.ndarray,
    tile_width: int,
    feature_count: int,
    indptr: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Counting-sort the `entries` of one stripe of Xᵀ by feature, omitting the samples with an empty row in `indptr`.

    Returns each feature's bounds in the two other arrays: the span of each entry's sample, and the entry's weight.
    The weights are empty if `weights` is.
    """
    bounds = np.zeros(feature_count + 2, np.int64)
    for tile in range(len(offsets) - 1):
        for entry in entries[offsets[tile] : offsets[tile + 1]]:
            sample = tile * tile_width + decode_column(np.int64(entry))
            bounds[decode_row(np.int64(entry)) + 2] += indptr[sample + 1] > indptr[sample]
    for feature in range(feature_count):
        bounds[feature + 2] += bounds[feature + 1]
    spans = np.empty(bounds[-1], np.int64)
    span_weights = np.empty(min(len(spans), len(weights)))
    for tile in range(len(offsets) - 1):
        for entry_index in range(offsets[tile], offsets[tile + 1]):
            entry = np.int64(entries[entry_index])
            sample = tile * tile_width + decode_column(entry)
            length = indptr[sample + 1] - indptr[sample]
            if length:
                span_index = bounds[decode_row(entry) + 1]
                bounds[decode_row(entry) + 1] = span_index + 1
                spans[span_index] = indptr[sample] << _LENGTH_BITS | length
                if len(weights):
                    span_weights[span_index] = weights[entry_index]
    return bounds, spans, span_weights


@jit_inline
def _add_outer_product(
    gram: np.ndarray, indices: np.ndarray, values: np.ndarray, leading_count: int, entry_count: int
) -> None:
    """Add the products of a sparse vector's first `leading_count` entries with its `entry_count` entries to `gram`.

    Each pair of leading entries is added once, or half on either side of the diagonal. Four rows share each load.
    """
    for start in range(0, leading_count, 4):
        last = min(start + 3, leading_count - 1)
        rows = (indices[start], indices[min(start + 1, last)], indices[min(start + 2, last)], indices[last])
        factors = (
            values[start],
            values[start + 1] if start + 1 <= last else 0.0,
            values[start + 2] if start + 2 <= last else 0.0,
            values[start + 3] if start + 3 <= last else 0.0,
        )
        for index in range(start, entry_count):
            column = indices[np.uint64(index)]
            value = values[np.uint64(index)] * (0.5 if index <= last else 1.0)
            gram[rows[0], column] += factors[0] * value
            gram[rows[1], column] += factors[1] * value
            gram[rows[2], column] += factors[2] * value
            gram[rows[3], column] += factors[3] * value


@jit_kernel
def _accumulate_outer_products(
    first_feature: int,
    statistics: np.ndarray,
    bounds: np.ndarray,
    spans: np.ndarray,
    span_weights: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    basis_indices: np.ndarray,
    min_basis_length: int,
    column_means: np.ndarray,
    gram: np.ndarray,
    panel: np.ndarray,
) -> tuple[int, int]:
    """Form the rows of S from `first_feature` on, until `panel` is full. Return the next feature and the panel's rows.

    A dense row is written to `panel`. For any other, the outer product of [b, r] is added to `gram`.
    """
    column_count = len(column_means)
    basis_size = gram.shape[1] - column_count
    sums = np.zeros(column_count)
    last_features = np.full(column_count, -1, np.int32)
    touched_columns = np.empty(column_count + 1, np.uint16)
    row_indices = np.empty(gram.shape[1], np.uint16)
    row_values = np.empty(gram.shape[1])
    indices_address = np.int64(indices.ctypes.data)  # `ctypes` in the loop would count references
    values_address = np.int64(values.ctypes.data)
    dense_row_count = 0
    for feature in range(first_feature, len(statistics)):
        if dense_row_count == len(panel):
            return feature, dense_row_count
        scale_factor = statistics[feature, SCALE_FACTOR]
        mean = statistics[feature, MEAN] * scale_factor
        term_count = 0
        for span_index in range(bounds[feature], bounds[feature + 1]):
            length = spans[span_index] & _LENGTH_MASK
            term_count += length if length < min_basis_length else 1
        is_dense = statistics[feature, IS_DENSE] > 0 or term_count > MAX_SPARSE_DENSITY * column_count
        if is_dense:
            for index in range(column_count):
                panel[dense_row_count, index] = -mean * column_means[index]

        row_indices[0] = 0
        row_values[0] = -mean
        leading_count = 1  # the entries of [b, r] that have a row in `gram`
        touched_count = 0
        for span_index in range(bounds[feature], bounds[feature + 1]):
            prefetch_start = spans[min(span_index + _PREFETCH_DISTANCE, len(spans) - 1)] >> _LENGTH_BITS
            prefetch(indices_address + prefetch_start * indices.itemsize)
            prefetch(values_address + prefetch_start * values.itemsize)
            weight = scale_factor * (span_weights[span_index] if len(span_weights) else 1.0)
            start = spans[span_index] >> _LENGTH_BITS
            length = spans[span_index] & _LENGTH_MASK
            if is_dense:
                for index in range(start, start + length):  # an unsigned index needs no wraparound check
                    panel[dense_row_count, indices[np.uint64(index)]] += weight * values[np.uint64(index)]
            elif length >= min_basis_length:
                row_indices[leading_count] = basis_indices[start]
                row_values[leading_count] = weight
                leading_count += 1
            else:
                for index in range(start, start + length):  # Gustavson's sparse product, without a branch
                    column = indices[np.uint64(index)]
                    sums[column] += weight * values[np.uint64(index)]
                    touched_columns[np.uint64(touched_count)] = column
                    touched_count += last_features[column] != feature
                    last_features[column] = feature
        if is_dense:
            dense_row_count += 1
            continue

        # Append r to b, with the leading entries first.
        entry_count = leading_count + touched_count
        trailing_index = entry_count - 1
        for index in range(touched_count):
            column = touched_columns[index]
            is_leading = basis_size + column < len(gram)
            entry_index = np.uint64(leading_count if is_leading else trailing_index)
            row_indices[entry_index] = basis_size + column
            row_values[entry_index] = sums[column]
            sums[column] = 0.0
            leading_count += is_leading
            trailing_index -= not is_leading
        _add_outer_product(gram, row_indices, row_values, leading_count, entry_count)
    return len(statistics), dense_row_count
