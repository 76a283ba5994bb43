"""Array operations for NumPy, SciPy and Dask input. The result is a Dask array if the input is one."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from ..graph.ingest.matrices import to_canonical_csr
from ..tables.partitioned_table import PartitionedTable


def is_dask_array(matrix: Any) -> bool:
    """Return whether `matrix` is a Dask array."""
    return isinstance(matrix, da.Array)


def read_columns_like(X: Any, table: PartitionedTable, columns: Sequence[str]) -> Any:
    """Return `columns` of `table` as a Dask array if `X` is one, and otherwise as a NumPy array."""
    return table.to_dask_array(columns) if is_dask_array(X) else table.read_matrix(0, len(table), columns)


def multiply_by_dense_matrix(matrix: Any, dense_matrix: Any) -> Any:
    """Return `matrix` @ `dense_matrix`. If `matrix` is a Dask array, its chunks may be dense or of any sparse type."""
    if not is_dask_array(matrix):
        return matrix @ np.asarray(dense_matrix)
    dense_matrix = da.asarray(dense_matrix).rechunk((matrix.chunks[1], -1))
    partial_products = da.blockwise(
        _multiply_chunk, "ijk", matrix, "ij", dense_matrix, "jk", adjust_chunks={"j": 1}, meta=np.empty((0, 0, 0))
    )
    return partial_products.sum(axis=1)


def compute_row_degrees(matrix: Any) -> Any:
    """Return the sum of the absolute values in each row of `matrix`, as a column."""
    shape = (matrix.shape[1], 1)
    if is_dask_array(matrix):
        return multiply_by_dense_matrix(matrix.map_blocks(abs, meta=matrix._meta), da.ones(shape))
    return multiply_by_dense_matrix(abs(matrix), np.ones(shape))


def _multiply_chunk(chunk: Any, dense_matrix: np.ndarray) -> np.ndarray:
    """Return `chunk` @ `dense_matrix`, with a middle axis of length 1 along which partial products are summed."""
    matrix = chunk if isinstance(chunk, np.ndarray) else to_canonical_csr(chunk)
    return np.asarray(matrix @ dense_matrix)[:, None, :]
