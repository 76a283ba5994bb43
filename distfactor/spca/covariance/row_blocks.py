"""The covariance of dense or sparse data that is partitioned into blocks of complete rows."""

import zlib
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from ...engine import Session, Tall, TaskExecutor
from ...errors import InputError
from ...runtime.partitioning import AxisPartition
from ..data.data_table import BLOCK_VALUE_COUNT, Block, DataTable
from .base import Covariance, CovarianceSpectrum, LocalCovariance, MatrixCovariance, SketchableCovariance
from .neighbors import SKETCH_WIDTH
from .sketch import generate_projection, sketch_sparse_columns, sum_projection_rows
from .spectrum import compute_eigenpairs_iteratively
from .vectors import FeatureVectors

MAX_EXPLICIT_COLUMNS = 2048  # maximum column count at which forming Σ in one pass is faster than a pass per product
CHUNK_VALUE_COUNT = 1 << 19  # values of a dense block that are centered at a time, so that the copy stays in cache
MAX_SMALL_MEAN_RATIO = 10  # |mean| / deviation up to which centering after a product loses little precision
MIN_BLAS_DENSITY = 0.05  # fraction of non-zeros above which BLAS is faster than a sparse product


@dataclass(frozen=True)
class ColumnMoments:
    """The row count, column means and centered sums of products of a set of rows."""

    row_count: int
    mean: np.ndarray
    scatter: np.ndarray  # a matrix or only its diagonal; exactly zero for a constant column

    def __add__(self, other: ColumnMoments) -> ColumnMoments:
        """Combine two sets of rows by Chan, Golub and LeVeque's update, which is stable for large means."""
        if not self.row_count or not other.row_count:
            return self if self.row_count else other
        row_count = self.row_count + other.row_count
        with np.errstate(invalid="ignore", over="ignore"):
            mean_difference = other.mean - self.mean
            weight = self.row_count * other.row_count / row_count
            between_scatter = _compute_gram(mean_difference[None], self.scatter.ndim == 2) * weight
            mean = self.mean + mean_difference * (other.row_count / row_count)
            return ColumnMoments(row_count, mean, self.scatter + other.scatter + between_scatter)

    def compute_second_moments(self, center: bool) -> np.ndarray:
        """Return the covariance with divisor n if `center`, and otherwise the raw second moments."""
        covariance = self.scatter / self.row_count
        return covariance if center else covariance + _compute_gram(self.mean[None], covariance.ndim == 2)


def _compute_gram(dense: np.ndarray, full_matrix: bool) -> np.ndarray:
    """Return denseᵀ dense if `full_matrix`, and otherwise its diagonal."""
    return dense.T @ dense if full_matrix else np.einsum("ij,ij->j", dense, dense)


def _center_columns(dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a centered copy of `dense` and its column means. A constant column becomes exactly zero."""
    centered = np.subtract(dense, dense[0], dtype=np.float64)
    offset = np.ones(len(centered)) @ centered / len(centered)
    centered -= offset
    return centered, dense[0] + offset


def _split_rows(block: Block, min_rows: int = 1) -> list[slice]:
    """Split the rows of `block` into slices of CHUNK_VALUE_COUNT values, or of `min_rows` rows if that is more."""
    chunk_row_count = max(min_rows, CHUNK_VALUE_COUNT // block.shape[1])
    return [slice(start, start + chunk_row_count) for start in range(0, block.shape[0], chunk_row_count)]


def shift_columns(block: Block, shift: np.ndarray) -> Block:
    """Subtract `shift` from every row of a sparse `block`. Only columns with a non-zero shift become dense."""
    if not shift.any():
        return block
    return block - scipy.sparse.csr_array(np.ones((block.shape[0], 1))) @ scipy.sparse.csr_array(shift[None])


def _compute_moments(block: Block, columns: np.ndarray | None, full_matrix: bool) -> ColumnMoments:
    """Return the moments of `columns` of `block` (all if None), with a diagonal scatter unless `full_matrix`."""
    block = block if columns is None else block[:, columns]
    row_count, column_count = block.shape
    if not row_count:
        return ColumnMoments(0, np.zeros(column_count), np.zeros(column_count))
    if isinstance(block, np.ndarray) or (full_matrix and block.nnz > MIN_BLAS_DENSITY * row_count * column_count):
        moments = ColumnMoments(0, np.zeros(column_count), np.zeros(column_count))
        for chunk in _split_rows(block, min_rows=2 * column_count if full_matrix else 1):
            centered, mean = _center_columns(block[chunk] if isinstance(block, np.ndarray) else block[chunk].toarray())
            moments += ColumnMoments(len(centered), mean, _compute_gram(centered, full_matrix))
        return moments

    # A column that is mostly zeros has a mean below its deviation, so subtracting its square afterwards is stable.
    # The other columns are centered first, which at most doubles their entries.
    shift = np.zeros(column_count)
    is_dense = np.bincount(block.indices, minlength=column_count) > row_count / 2
    if is_dense.any():
        shift[is_dense] = _center_columns(block[:, is_dense].toarray())[1]
    block = shift_columns(block, shift)
    mean = block.sum(axis=0) / row_count
    products = (block.T @ block).toarray(order="C") if full_matrix else block.power(2).sum(axis=0)
    return ColumnMoments(row_count, shift + mean, products - row_count * _compute_gram(mean[None], full_matrix))


def project_block(block: Block, columns: np.ndarray, mean: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return (block[:, columns] − mean) @ vectors."""
    if not isinstance(block, np.ndarray):
        return block[:, columns] @ vectors - mean @ vectors
    chunks = _split_rows(block) or [slice(0)]
    return np.concatenate([(block[chunk].take(columns, axis=1) - mean) @ vectors for chunk in chunks])


def _multiply_scatter(
    block: Block, mean: np.ndarray, columns: np.ndarray | slice, vectors: np.ndarray, has_large_means: bool
) -> np.ndarray:
    """Return CᵀC[:, columns] @ vectors, where C = block − mean.

    A centered copy takes longer than the product, so a dense float64 `block` is copied only if it `has_large_means`.
    """
    if not isinstance(block, np.ndarray) or (block.dtype == np.float64 and not has_large_means):
        scores = (block if isinstance(columns, slice) else block[:, columns]) @ vectors - mean[columns] @ vectors
        return (scores.T @ block).T - np.outer(mean, scores.sum(axis=0))
    product = np.zeros((len(mean), vectors.shape[1]))
    for chunk in _split_rows(block, min_rows=2 * vectors.shape[1]):
        centered = block[chunk] - mean
        product += centered.T @ (centered[:, columns] @ vectors)
    return product


def _sketch_block(block: Block, columns: np.ndarray, mean: np.ndarray, seed: int) -> np.ndarray:
    """Return (block[:, columns] − mean)ᵀG for a random matrix G."""
    # Blocks need independent rows of G, and their row offsets are unknown, so a checksum of the block seeds them.
    for array in (block,) if isinstance(block, np.ndarray) else (block.data, block.indices, block.indptr):
        seed = zlib.crc32(np.ascontiguousarray(array), seed & 0xFFFFFFFF)
    row_count = block.shape[0]
    if not isinstance(block, np.ndarray):
        sketch = sketch_sparse_columns(block[:, columns].tocsc(), seed)
        sketch -= np.outer(mean, sum_projection_rows(0, row_count, seed))
        return sketch
    sketch = np.zeros((len(columns), SKETCH_WIDTH))
    chunk_row_count = max(SKETCH_WIDTH, CHUNK_VALUE_COUNT // len(columns))
    for start in range(0, row_count, chunk_row_count):
        centered = block[start : start + chunk_row_count].take(columns, axis=1) - mean
        sketch += centered.T @ generate_projection(np.arange(start, start + len(centered)), seed)
    return sketch


def compute_scale_factors(variances: np.ndarray, scale: bool) -> np.ndarray:
    """Return each column's multiplier: 1 / √variance if `scale`, and otherwise 1.

    A constant column gets 0, so that rounding errors cannot give it a variance.
    """
    is_varying = variances > 0
    return is_varying / np.sqrt(np.where(is_varying, variances, 1.0)) if scale else is_varying.astype(np.float64)


def compute_max_mean_ratio(mean: np.ndarray, variances: np.ndarray) -> float:
    """Return the largest |mean| / √variance among the columns that are not constant."""
    return float(np.max(np.abs(mean) * compute_scale_factors(variances, True), initial=0.0))


class TableCovariance(LocalCovariance, SketchableCovariance):
    """The covariance of a table as an operator that does not form Σ. Every product is one pass."""

    def __init__(self, table: DataTable, moments: ColumnMoments, center: bool, scale_factors: np.ndarray) -> None:
        self._table = table
        self._row_count = moments.row_count
        self._center = center
        self._mean = moments.mean * center
        self._scale_factors = scale_factors
        variances = moments.compute_second_moments(center) * scale_factors**2
        self.size = len(variances)
        self.trace = float(variances.sum())
        self.variances = FeatureVectors.from_array(variances[:, None])
        mean_ratio = compute_max_mean_ratio(self._mean * scale_factors, variances)
        self._has_large_means = mean_ratio > MAX_SMALL_MEAN_RATIO
        self.mean_ratio = mean_ratio if table.is_sparse or not self._has_large_means else 0.0

    def compute_block(self, columns: np.ndarray) -> np.ndarray:
        self.pass_count += 1
        scale_factors = self._scale_factors[columns]
        moments = self._table.sum_over_blocks("moments", _compute_moments, columns, True)
        return moments.compute_second_moments(self._center) * np.outer(scale_factors, scale_factors)

    def compute_square_block(self, columns: np.ndarray) -> np.ndarray:
        # Σ[:, columns] has a row for every feature. If it spans several panels, each is multiplied by Σ again.
        panel_count = -(-len(columns) * self.size // (8 * BLOCK_VALUE_COUNT))
        panels = (
            self.multiply_rows(panel_columns, np.eye(len(panel_columns)))
            for panel_columns in np.array_split(columns, panel_count)
        )
        if panel_count == 1:
            return next(panels).compute_gram()
        square_block = np.hstack([self.multiply_vectors(panel).take_rows(columns) for panel in panels])
        return (square_block + square_block.T) / 2

    def sketch_columns(self, columns: np.ndarray) -> np.ndarray:
        self.pass_count += 1
        sketch = self._table.sum_over_blocks("sketch-block", _sketch_block, columns, self._mean[columns], self.seed)
        sketch *= self._scale_factors[columns, None]
        return sketch

    def multiply_vectors(self, vectors: FeatureVectors) -> FeatureVectors:
        self.pass_count += 1
        scale_factors = self._scale_factors[:, None]
        support = np.flatnonzero(vectors.array.any(axis=1))
        columns = support if len(support) < self.size / 4 else slice(None)
        scaled_vectors = vectors.array[columns] * scale_factors[columns]
        product = self._table.sum_over_blocks(
            "multiply-scatter", _multiply_scatter, self._mean, columns, scaled_vectors, self._has_large_means
        )
        product *= scale_factors / self._row_count
        return FeatureVectors.from_array(product)

    def _solve_eigenproblem(self, rank: int, precise: bool) -> CovarianceSpectrum:
        with Session(1, TaskExecutor(entry_count=0).to_in_process(), "covariance") as session:

            def multiply_tall(vectors: Tall) -> Tall:
                """Return Σ @ `vectors` as a `Tall`, and count one pass of `session`."""
                session.passes += 1
                product = self.multiply_vectors(FeatureVectors.from_array(vectors.to_array()))
                return Tall.from_array(session, vectors.axis, product.array)

            axis = AxisPartition.choose(self.size, 0)
            values, vectors, residual = compute_eigenpairs_iteratively(
                self, session, axis, multiply_tall, rank, precise, allow_float32=False
            )
            return CovarianceSpectrum(values, FeatureVectors.from_array(vectors.to_array()), residual)


def build_table_covariance(table: DataTable, center: bool, scale: bool) -> Covariance:
    """Return the covariance of `table` after one pass, as a `MatrixCovariance` or a `TableCovariance`.

    The explicit `MatrixCovariance` is used for at most MAX_EXPLICIT_COLUMNS columns.
    """
    row_count, column_count = table.shape
    # With over four columns per row, Σ is larger than the table and slower to multiply by.
    is_explicit = column_count <= MAX_EXPLICIT_COLUMNS and (table.is_lazy or column_count <= max(512, 4 * row_count))
    moments = table.sum_over_blocks("moments", _compute_moments, None, is_explicit)
    check_row_count(moments.row_count, center)
    second_moments = moments.compute_second_moments(center)
    variances = second_moments.diagonal() if is_explicit else second_moments
    if not np.isfinite(variances).all():
        name = table.get_column_names(np.flatnonzero(~np.isfinite(variances))[:1])[0]
        raise InputError(
            f"Column {name!r} has missing or infinite values, or values whose squares overflow. "
            "Drop or impute them, or exclude the column."
        )
    scale_factors = compute_scale_factors(variances, scale)
    covariance: Covariance
    if is_explicit:
        covariance_matrix = second_moments * np.outer(scale_factors, scale_factors) if scale else second_moments
        covariance = MatrixCovariance(covariance_matrix)
    else:
        covariance = TableCovariance(table, moments, center, scale_factors)
    covariance.sample_count = moments.row_count
    covariance.pass_count = 1
    covariance.standardization = FeatureVectors.from_array(np.column_stack([moments.mean * center, scale_factors]))
    return covariance


def check_row_count(row_count: int, center: bool) -> None:
    """Raise `InputError` if `row_count` is below the minimum for a covariance: 2 if `center`, and otherwise 1."""
    if row_count < 1 + center:
        raise InputError(f"data must have at least two rows to compute a covariance, not {row_count}.")
