"""Detection of matrices that are symmetric up to rounding errors, as a computed similarity matrix is."""

import functools
from typing import Any

import numpy as np

from ...engine import TaskExecutor

# A float64 matrix has often been computed in float32, or printed with eight digits.
_MIN_RELATIVE_TOLERANCE = 5e-7
_RELATIVE_ULPS = 64
_CANCELLATION_ULPS = 4  # the tolerated error of a small entry, in units in the last place of the largest entry


def symmetrize_if_close(matrix: Any, dtype: np.dtype) -> Any | None:
    """Return the mean of the square CSR `matrix` and its transpose if they agree to the precision of `dtype`."""
    if not np.array_equal(np.diff(matrix.indptr), np.bincount(matrix.indices, minlength=matrix.shape[0])):
        return None  # much cheaper than a transpose, and nearly always decisive for a directed graph
    transposed = matrix.T.tocsr()
    return average_blocks(matrix, transposed) if are_blocks_close(matrix, transposed, dtype) else None


def symmetrize_dask_array_if_close(executor: TaskExecutor, matrix: Any, to_csr: Any) -> Any | None:
    """Return the mean of the square Dask array `matrix` and its transpose if they agree up to rounding, or None.

    `to_csr` converts one chunk to a canonical CSR array.
    """
    import dask.array as da

    def map_pairs(function: Any) -> Any:
        """Return the array of `function(chunk, transposed chunk)`, for all chunks of `matrix`."""
        apply = functools.partial(_apply_to_pair, function, to_csr)
        return da.blockwise(apply, "ij", matrix, "ij", matrix, "ji", meta=np.empty((0, 0)))

    comparisons = list(map_pairs(functools.partial(are_blocks_close, dtype=matrix.dtype)).to_delayed().ravel())
    for partitions in (comparisons[:1], comparisons[1:]):  # the first chunk is decisive for most directed graphs
        if partitions and not all(executor.map_partitions("compare-transpose", _get_value, partitions)):
            return None
    return map_pairs(average_blocks)


def are_blocks_close(block: Any, other: Any, dtype: np.dtype) -> bool:
    """Return whether the CSR arrays `block` and `other` have the same pattern, and values that differ by rounding."""
    block, other = block.sorted_indices(), other.sorted_indices()
    if not (np.array_equal(block.indptr, other.indptr) and np.array_equal(block.indices, other.indices)):
        return False
    values, other_values = block.data.astype(np.float64), other.data.astype(np.float64)
    is_different = values != other_values
    if not is_different.any():
        return True
    if dtype.kind != "f" or not (values % 1).any():  # counts are exact
        return False
    epsilon = float(np.finfo(dtype).eps)
    tolerance = min(max(_MIN_RELATIVE_TOLERANCE, _RELATIVE_ULPS * epsilon), 2e-3)
    return np.allclose(values, other_values, rtol=tolerance, atol=_CANCELLATION_ULPS * epsilon * np.abs(values).max())


def average_blocks(block: Any, other: Any) -> Any:
    """Return the mean of `block` and `other` in float64. Addition commutes, so the result is exactly symmetric."""
    return (block.astype(np.float64) + other.astype(np.float64)) / 2


def _apply_to_pair(function: Any, to_csr: Any, chunk: Any, mirror_chunk: Any) -> Any:
    return function(to_csr(chunk), to_csr(mirror_chunk).T.tocsr())


def _get_value(_index: int, value: Any) -> Any:
    return value
