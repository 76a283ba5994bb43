"""Validation of any input, and the choice of the covariance implementation for it."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from ...engine import TaskExecutor
from ...errors import InputError
from ...graph.graph import Graph
from ...graph.read_graph import read_graph
from ...linalg.svd import estimate_basis_bytes
from ...options import check_integer
from ...runtime.progress import enter_stage, plan_stages
from ...runtime.stages import Stage
from ...runtime.threads import limit_blas_threads
from ...storage.arrow import restore_uuids
from ..cardinality.bounds import compute_eigenvalue_bound
from ..covariance.base import MAX_BLOCK_COLUMNS, Covariance, MatrixCovariance
from ..covariance.row_blocks import MAX_EXPLICIT_COLUMNS, build_table_covariance, compute_scale_factors
from ..covariance.tiled import TiledCovariance
from ..covariance.vectors import FeatureVectors
from .data_table import Block, DataTable, iter_blocks
from .read_table import is_symmetric, read_table
from .staging import stage_table

MIN_TILED_ENTRIES = 2_000_000  # entry count above which tiling an in-memory sparse matrix reduces the run time
_LEADING_SUBMATRIX_ROWS = 128  # row count of the leading submatrix that is tested for symmetry before the full matrix
_ID_BATCH_SIZE = 1 << 17  # node ids per read


@dataclass(frozen=True, eq=False)
class Dataset:
    """A covariance and the input that it was computed from."""

    covariance: Covariance
    source: DataTable | Graph
    graph: Graph | None = None  # the tiled data, if the covariance runs on the engine

    def get_column_names(self, columns: np.ndarray) -> list[Any]:
        """Return the column names or node ids of the sorted `columns`, or the indices if the source has neither."""
        if isinstance(self.source, DataTable):
            return self.source.get_column_names(columns)
        names = []
        for batch in np.split(columns, np.flatnonzero(np.diff(columns // _ID_BATCH_SIZE)) + 1):
            ids = restore_uuids(self.source.columns.ids.read_rows(int(batch[0]), int(batch[-1]) + 1, ["node"]))["node"]
            names += [ids[offset].as_py() for offset in (batch - batch[0]).tolist()]
        return names


def to_data_table(source: DataTable | Graph) -> DataTable:
    """Return `source` itself or, for a graph, its adjacency matrix."""
    return DataTable(source.adjacency) if isinstance(source, Graph) else source


@contextmanager
def open_dataset(
    data: Any,
    is_covariance: bool | None,
    center: bool,
    scale: bool,
    seed: int,
    column_limits: Mapping[str, int],
    rank: int = 1,
    max_nonzeros: int = 1,
) -> Iterator[Dataset]:
    """Validate `data` and yield it as a `Dataset` with its covariance, inside an engine session if it is tiled.

    `column_limits` maps each requested dense method to its maximum column count. Sizes are checked before any pass.
    """
    check_integer("random_state", seed, minimum=0)
    plan_stages(Stage("covariance", 3, ("parse-rows",)), Stage("solve", 6), Stage("tables", 1))
    enter_stage("covariance")
    source = read_table(data)
    column_count = source.shape[1]
    check_integer("rank", rank, maximum=column_count)
    check_integer("nonzeros", max_nonzeros, maximum=column_count)
    for method, max_columns in column_limits.items():
        if column_count > max_columns:
            raise InputError(
                f"{method} needs the full covariance matrix and supports at most {max_columns:,} columns, "
                f"not {column_count:,}. Pass a subset of the columns, or keep the default options."
            )
    if is_covariance is None and isinstance(source, DataTable) and _may_be_covariance(source):
        raise InputError(
            f"The input is square ({column_count:,} × {column_count:,}) and symmetric, "
            "so it may be a covariance matrix and not data. "
            "Pass covariance=True or covariance=False (--covariance or --no-covariance)."
        )

    covariance: Covariance
    if not is_covariance and _needs_tiling(source):
        graph = source if isinstance(source, Graph) else read_graph(source.data)
        with graph.session("sparse-pca", estimate_basis_bytes(rank, 0.0) + 64 * rank + 256) as session:
            covariance = TiledCovariance(graph, session, center, scale)
            covariance.seed = seed
            enter_stage("solve")
            yield Dataset(covariance, source, graph)
        return
    if (
        not is_covariance
        and column_count > MAX_EXPLICIT_COLUMNS
        and isinstance(source, DataTable)
        and source.is_file_backed
    ):
        source = stage_table(source)
    table = to_data_table(source)
    if is_covariance:
        covariance = _load_covariance_matrix(table, scale)
    else:
        covariance = build_table_covariance(table, center, scale)
    covariance.seed = seed
    enter_stage("solve")
    with limit_blas_threads():  # BLAS threads give no speedup at the size of the solvers' matrices
        yield Dataset(covariance, source)


def _needs_tiling(source: DataTable | Graph) -> bool:
    """Return whether `source` needs `TiledCovariance`: it is a graph, or a sparse matrix above the size limits.

    The matrix must have more than MAX_EXPLICIT_COLUMNS columns, and be lazy or exceed MIN_TILED_ENTRIES entries.
    """
    if isinstance(source, Graph):
        return True
    is_wide = source.shape[1] > MAX_EXPLICIT_COLUMNS
    return source.is_sparse and is_wide and (source.is_lazy or source.data.nnz > MIN_TILED_ENTRIES)


def _may_be_covariance(table: DataTable) -> bool:
    """Return whether `table` is square and symmetric, and is not a sparse adjacency matrix.

    The leading submatrix is asymmetric for most data, and is the only part of a lazy table whose values are tested.
    """
    row_count, column_count = table.shape
    if row_count != column_count and not (np.isnan(row_count) and column_count <= MAX_BLOCK_COLUMNS):
        return False
    submatrix = _read_leading_submatrix(table, min(column_count, _LEADING_SUBMATRIX_ROWS))
    is_adjacency_matrix = table.is_sparse and not np.any(submatrix.diagonal() > 0)
    if not is_symmetric(submatrix) or is_adjacency_matrix:
        return False
    return _count_rows(table) == column_count if table.is_lazy else is_symmetric(table.data)


def _read_leading_submatrix(table: DataTable, max_size: int) -> np.ndarray:
    """Return the leading principal submatrix of `table`, with at most `max_size` rows, from its first partition."""
    extract_submatrix = functools.partial(_extract_leading_submatrix, max_size=max_size)
    if not table.is_lazy:
        return extract_submatrix(0, table.data)
    if table.is_file_backed:
        table = table.select_columns(np.arange(max_size))
    return TaskExecutor().map_partitions("leading-submatrix", extract_submatrix, table.to_delayed_partitions()[:1])[0]


def _extract_leading_submatrix(_index: int, partition: Any, max_size: int) -> np.ndarray:
    """Return the dense leading principal submatrix of the first non-empty block of `partition`."""
    for block in iter_blocks(partition):
        if size := min(max_size, block.shape[0]):
            submatrix = block[:size, :size]
            return np.asarray(submatrix if isinstance(submatrix, np.ndarray) else submatrix.toarray(), np.float64)
    return np.empty((0, 0))


def _count_rows(table: DataTable) -> int:
    """Return the row count of `table`, with one pass if it is unknown."""
    row_count = table.shape[0]
    return int(table.sum_over_blocks("row-count", _count_block_rows) if np.isnan(row_count) else row_count)


def _count_block_rows(block: Block) -> int:
    return int(block.shape[0])


def _load_covariance_matrix(table: DataTable, scale: bool) -> Covariance:
    """Load `table` as a covariance matrix, and check that it is finite, symmetric and positive semidefinite."""
    row_count = _count_rows(table)
    column_count = table.shape[1]
    if row_count != column_count:
        raise InputError(
            f"covariance=True requires that data is square, but its shape is {row_count:,} × {column_count:,}. "
            "For a data matrix, omit covariance=True (--covariance)."
        )
    if (table.is_lazy or table.is_sparse) and column_count > MAX_BLOCK_COLUMNS:
        raise InputError(
            f"A covariance matrix is loaded into memory, and {column_count:,} columns exceed the limit of "
            f"{MAX_BLOCK_COLUMNS:,}. Pass the data matrix with covariance=False."
        )
    block = table.load_block()
    # A matrix that was rounded to float32 is symmetric and semidefinite only to that precision.
    tolerance = 1e-6 if block.dtype == np.float32 else 1e-10
    matrix = np.asarray(block if isinstance(block, np.ndarray) else block.toarray(), np.float64)
    if not np.isfinite(matrix).all():
        name_i, name_j = table.get_column_names(np.argwhere(~np.isfinite(matrix))[0])
        raise InputError(
            f"The covariance of {name_i!r} and {name_j!r} is missing or infinite. Impute it, or drop either column."
        )
    asymmetry = np.abs(matrix - matrix.T)
    if asymmetry.max() > 100 * tolerance * np.abs(matrix).max():
        i, j = np.unravel_index(asymmetry.argmax(), matrix.shape)
        name_i, name_j = table.get_column_names(np.array([i, j]))
        raise InputError(
            f"The covariance is not symmetric: it has {matrix[i, j]:.9g} at ({name_i!r}, {name_j!r}) and "
            f"{matrix[j, i]:.9g} at ({name_j!r}, {name_i!r}). "
            "Use the same order for rows and columns, or pass covariance=False for a data matrix."
        )
    matrix = (matrix + matrix.T) / 2
    _check_semidefiniteness(matrix, tolerance)
    scale_factors = compute_scale_factors(matrix.diagonal(), scale)
    matrix *= np.outer(scale_factors, scale_factors)
    if scale:
        _check_semidefiniteness(matrix, tolerance)
    covariance = MatrixCovariance(matrix)
    covariance.standardization = FeatureVectors.from_array(np.column_stack([np.zeros(column_count), scale_factors]))
    return covariance


def _check_semidefiniteness(matrix: np.ndarray, tolerance: float) -> None:
    """Raise `InputError` if `matrix` has an eigenvalue below −`tolerance` times its largest eigenvalue."""

    def has_cholesky_factor(largest_eigenvalue: float) -> bool:
        """Return whether `matrix` + `tolerance` · `largest_eigenvalue` · I is positive definite."""
        shifted = matrix + tolerance * max(largest_eigenvalue, 0.0) * np.eye(len(matrix))
        return not scipy.linalg.lapack.dpotrf(shifted.T, overwrite_a=True, clean=False)[1]

    # The largest variance is a lower bound on the largest eigenvalue, and nearly always gives a sufficient shift.
    if not matrix.any() or has_cholesky_factor(matrix.diagonal().max()):
        return
    if not has_cholesky_factor(compute_eigenvalue_bound(matrix)[0]):
        smallest_eigenvalue = -compute_eigenvalue_bound(-matrix)[0]
        raise InputError(
            f"The covariance is not positive semidefinite: it has an eigenvalue near {smallest_eigenvalue:.3g}. "
            "Rounded entries and pairwise deletion of missing values both cause this. "
            "Pass the data matrix with covariance=False, or clip the eigenvalues at zero."
        )
