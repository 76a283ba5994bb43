"""A sparse product on every core, for SciPy's solvers. SciPy's CSR product uses one thread, but releases the GIL."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator
from threadpoolctl import threadpool_limits

THREAD_COUNT = os.process_cpu_count()
MIN_THREADED_ENTRIES = 200_000  # below this, waking a thread takes longer than its part of the product
# By name: whether the product is threaded, and the limit on BLAS threads, whose spin-waiting slows a threaded product.
CONFIGURATIONS = {"threaded product": (True, 1), "threaded BLAS": (False, None), "both threaded": (True, None)}
_EXECUTOR = ThreadPoolExecutor(THREAD_COUNT)


class ThreadedOperator(LinearOperator):
    """The CSR `matrix` as `THREAD_COUNT` row blocks with equal entry counts, which are multiplied concurrently."""

    def __init__(self, matrix):
        super().__init__(matrix.dtype, matrix.shape)
        self._matrix = matrix
        starts = np.searchsorted(matrix.indptr, np.arange(THREAD_COUNT) * matrix.nnz // THREAD_COUNT)
        self._blocks = [_view_rows(matrix, start, stop) for start, stop in pairwise([*starts, matrix.shape[0]])]

    def _matmat(self, x):
        futures = [_EXECUTOR.submit(block.__matmul__, x) for block in self._blocks[1:]]
        return np.concatenate([self._blocks[0] @ x, *(future.result() for future in futures)])

    _matvec = _matmat

    @functools.cached_property
    def _transposed_blocks(self):
        return [block.T for block in self._blocks]

    def _rmatmat(self, x):
        """Sum the products of the blocks' CSC views, which needs no transposed copy of the matrix."""
        parts = np.split(x, np.cumsum([block.shape[0] for block in self._blocks[:-1]]))
        first_block, *other_blocks = self._transposed_blocks
        futures = [
            _EXECUTOR.submit(block.__matmul__, part) for block, part in zip(other_blocks, parts[1:], strict=True)
        ]
        product = first_block @ parts[0]
        for future in futures:
            product += future.result()
        return product

    _rmatvec = _rmatmat

    def _transpose(self):
        return self.H  # the matrix is real, and the default would conjugate each vector


def _view_rows(matrix, start, stop):
    """Return rows `start` to `stop` of the CSR `matrix`, without copying their entries."""
    entries = slice(matrix.indptr[start], matrix.indptr[stop])
    block = scipy.sparse.csr_array((stop - start, matrix.shape[1]), dtype=matrix.dtype)
    block.data, block.indices = matrix.data[entries], matrix.indices[entries]
    block.indptr = matrix.indptr[start : stop + 1] - matrix.indptr[start]
    return block


@contextmanager
def use_configuration(name):
    """Limit BLAS as in `CONFIGURATIONS[name]`, and yield the function that turns a CSR matrix into its operator."""
    is_threaded, blas_thread_count = CONFIGURATIONS[name]
    with threadpool_limits(blas_thread_count, "blas"):
        yield lambda matrix: ThreadedOperator(matrix) if is_threaded and matrix.nnz >= MIN_THREADED_ENTRIES else matrix
