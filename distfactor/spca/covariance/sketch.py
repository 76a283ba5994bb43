"""Gaussian random projections of data columns, XᵀG, which preserve the angles between the columns.

G has a row for each observation and is never stored: row i is a slice of one table of normal variates, at an offset
that is a hash of i.
"""

import functools

import numpy as np
import scipy.sparse

from ...kernels.jit import jit_kernel
from .neighbors import SKETCH_WIDTH

OFFSET_BITS = 20  # bits of the hashed offset into the table of normal variates


@functools.lru_cache(maxsize=1)
def _generate_variates() -> np.ndarray:
    """Return the table of normal variates, which is the same for every seed."""
    return np.random.default_rng(0).standard_normal((1 << OFFSET_BITS) + SKETCH_WIDTH, np.float32)


def _hash_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the table offset of each index in `rows`, by the SplitMix64 finalizer."""
    state = rows.astype(np.uint64) + np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    return (state >> np.uint64(64 - OFFSET_BITS)).astype(np.int32)


def generate_projection(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the `rows` of the random projection matrix G for `seed`."""
    return np.lib.stride_tricks.sliding_window_view(_generate_variates(), SKETCH_WIDTH)[_hash_rows(rows, seed)]


def sum_projection_rows(start: int, stop: int, seed: int) -> np.ndarray:
    """Return the sum of rows `start` to `stop` of G, which is the sketch of a constant column."""
    row_count = stop - start
    sketch = np.zeros((1, SKETCH_WIDTH))
    offsets = _hash_rows(np.arange(start, stop), seed)
    _accumulate_sketch(np.array([0, row_count]), offsets, np.ones(row_count), _generate_variates(), sketch)
    return sketch[0]


def sketch_sparse_columns(matrix: scipy.sparse.csc_array, seed: int) -> np.ndarray:
    """Return matrixᵀG, the sketch of each column of `matrix` under the random projection G for `seed`."""
    sketch = np.zeros((matrix.shape[1], SKETCH_WIDTH))
    indptr = matrix.indptr.astype(np.int64)
    values = matrix.data.astype(np.float64, copy=False)
    _accumulate_sketch(indptr, _hash_rows(matrix.indices, seed), values, _generate_variates(), sketch)
    return sketch


@jit_kernel
def _accumulate_sketch(
    indptr: np.ndarray, offsets: np.ndarray, values: np.ndarray, variates: np.ndarray, sketch: np.ndarray
) -> None:
    """Add XᵀG to `sketch`, where X is a CSC matrix whose row indices are hashed to `offsets` into `variates`."""
    for column in range(len(sketch)):
        total = sketch[column]
        for entry in range(indptr[column], indptr[column + 1]):
            value = values[entry]
            projection = variates[offsets[entry] : offsets[entry] + SKETCH_WIDTH]
            for index in range(SKETCH_WIDTH):
                total[index] += value * projection[index]
