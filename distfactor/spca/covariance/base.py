"""The interface of a covariance Σ, and its implementation for an explicit matrix.

The solvers work in memory on a subset of the columns. They access the other columns only through products with Σ and
the largest entries of those products, so the client never has to store a row for every feature.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from ...errors import InputError
from .vectors import FeatureVectors

MAX_BLOCK_COLUMNS = 8192  # maximum column count of a block of Σ that is computed from data (512 MiB in float64)
MAX_DIRECT_EIGENPROBLEM_SIZE = 256  # column count above which Lanczos iteration is faster than a direct solver
RANK_TOLERANCE = 1e-13  # an eigenvalue below this fraction of the largest is rounding error


@dataclass(frozen=True)
class CovarianceSpectrum:
    """The leading eigenpairs of Σ, largest first."""

    values: np.ndarray
    vectors: FeatureVectors
    residual: float  # the residual norm of the first pair, or 0 for a direct solver; iteration underestimates values


class Covariance(ABC):
    """A positive semidefinite matrix of shape (`size`, `size`) that need not exist in memory."""

    size: int
    trace: float
    variances: FeatureVectors
    standardization: FeatureVectors  # two vectors: the mean subtracted from each data column, and its scale factor
    sample_count: int | None = None  # None if the input was Σ itself
    pass_count: int = 0  # passes over the data so far
    # The largest |mean| / deviation if centering follows the product, which causes cancellation; otherwise 0.
    mean_ratio: float = 0.0
    seed: int = 0  # the random seed of starting vectors and sketches

    @abstractmethod
    def compute_block(self, columns: np.ndarray) -> np.ndarray:
        """Return Σ[columns, columns] for sorted `columns`. Callers must not modify it."""

    @abstractmethod
    def compute_square_block(self, columns: np.ndarray) -> np.ndarray:
        """Return Σ²[columns, columns] for sorted `columns`, not the square of `compute_block`. Do not modify it."""

    @abstractmethod
    def embed_rows(self, columns: np.ndarray, rows: np.ndarray) -> FeatureVectors:
        """Return one vector per row of `rows`, equal to that row on `columns` and zero elsewhere."""

    @abstractmethod
    def multiply_vectors(self, vectors: FeatureVectors) -> FeatureVectors:
        """Return Σ @ `vectors`."""

    def multiply_rows(self, columns: np.ndarray, rows: np.ndarray) -> FeatureVectors:
        """Return Σ[:, columns] @ `rows`ᵀ for sorted `columns`."""
        return self.multiply_vectors(self.embed_rows(columns, rows))

    @abstractmethod
    def _solve_eigenproblem(self, rank: int, precise: bool) -> CovarianceSpectrum:
        """Return `rank` leading eigenpairs without validating them."""

    def compute_spectrum(self, rank: int, precise: bool = False) -> CovarianceSpectrum:
        """Return `rank` leading eigenpairs, accurate enough for a starting point or, if `precise`, for a result.

        Raises `InputError` if the rank of Σ is lower than `rank`.
        """
        if self.trace <= 0:
            raise InputError(f"Every column is constant: the total variance of data is {self.trace:g}.")
        spectrum = self._solve_eigenproblem(min(rank, self.size), precise)
        numerical_rank = int(np.sum(spectrum.values > RANK_TOLERANCE * spectrum.values[0]))
        if numerical_rank < rank:
            raise InputError(
                f"rank={rank} exceeds the covariance's rank, {numerical_rank}. Pass rank={numerical_rank} or less, "
                "or scale=True if the column variances differ by orders of magnitude."
            )
        return spectrum

    def to_dense(self) -> np.ndarray:
        """Return all of Σ, for a method that reads every entry."""
        return self.compute_block(np.arange(self.size))


class SketchableCovariance(Covariance):
    """A covariance that keeps its data matrix X and does not form Σ."""

    @abstractmethod
    def sketch_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return XᵀG for the sorted, standardized `columns` of X, where G is random and the same in every call."""


class LocalCovariance(Covariance):
    """A covariance whose vectors are NumPy arrays in this process."""

    def embed_rows(self, columns: np.ndarray, rows: np.ndarray) -> FeatureVectors:
        array = np.zeros((self.size, len(rows)))
        array[columns] = rows.T
        return FeatureVectors.from_array(array)


class MatrixCovariance(LocalCovariance):
    """Σ as an explicit matrix in memory."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = np.ascontiguousarray(matrix, dtype=np.float64)
        self.size = len(matrix)
        self.trace = float(np.trace(matrix))
        self.variances = FeatureVectors.from_array(np.diag(self.matrix)[:, None])

    def compute_block(self, columns: np.ndarray) -> np.ndarray:
        return self.matrix if len(columns) == self.size else self.matrix[np.ix_(columns, columns)]

    def compute_square_block(self, columns: np.ndarray) -> np.ndarray:
        rows = self.matrix[columns]
        return rows @ rows.T

    def multiply_vectors(self, vectors: FeatureVectors) -> FeatureVectors:
        return FeatureVectors.from_array(self.matrix @ vectors.array)

    def _solve_eigenproblem(self, rank: int, precise: bool) -> CovarianceSpectrum:
        if precise or self.size <= max(MAX_DIRECT_EIGENPROBLEM_SIZE, 10 * rank):
            values, vectors = compute_top_eigenpairs(self.matrix, rank)
            return CovarianceSpectrum(values, FeatureVectors.from_array(vectors), 0.0)
        from scipy.sparse.linalg import eigsh

        start_vector = np.random.default_rng(self.seed).standard_normal(self.size)
        values, vectors = eigsh(self.matrix / self.trace, rank, which="LA", v0=start_vector, tol=1e-6)
        values = self.trace * values[::-1]
        vectors = vectors[:, ::-1]
        residual = np.linalg.norm(self.matrix @ vectors[:, 0] - values[0] * vectors[:, 0])
        return CovarianceSpectrum(values, FeatureVectors.from_array(vectors), float(residual))


def pad_columns(rows: np.ndarray, columns: np.ndarray, new_columns: np.ndarray) -> np.ndarray:
    """Extend `rows` from the sorted `columns` to their sorted superset `new_columns`, inserting zeros."""
    padded = np.zeros((*rows.shape[:-1], len(new_columns)))
    padded[..., np.searchsorted(new_columns, columns)] = rows
    return padded


def compute_top_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` largest eigenvalues of a symmetric `matrix`, descending, and their vectors as columns."""
    size = len(matrix)
    values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1), check_finite=False)
    if len(values) < count:  # LAPACK's bisection can return fewer if the range ends inside a repeated eigenvalue
        values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:count], np.ascontiguousarray(vectors[:, ::-1][:, :count])
