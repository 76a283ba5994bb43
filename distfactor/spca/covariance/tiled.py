"""The covariance of a tiled sparse matrix or a graph, on the engine: Σ = D(XᵀX/n − μμᵀ)D, never formed."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from ...engine import BlockRows, Session, Tall, compute, inner, sum_columns
from ...errors import InputError, ResourceError
from ...graph.graph import Graph
from ...runtime.partitioning import AxisPartition
from ...storage.location import Location
from . import tiled_blocks
from .base import CovarianceSpectrum, SketchableCovariance
from .row_blocks import MAX_SMALL_MEAN_RATIO, check_row_count
from .spectrum import compute_eigenpairs_iteratively
from .square_block import compute_square_rows, estimate_task_bytes
from .tiled_blocks import IS_DENSE, MEAN, SCALE_FACTOR, VARIANCE
from .vectors import FeatureVectors

MAX_EXTRACTED_FRACTION = 0.25  # fraction of X's entries up to which a product with the extracted columns beats a pass


@dataclass(frozen=True, eq=False)
class _ExtractedColumns:
    """A subset of the columns of X, in one file for each row bucket, and the block of Σ on that subset."""

    columns: np.ndarray
    block: np.ndarray
    shifted_mean: np.ndarray  # the mean of the stored columns, of which the dense ones are already centered
    scale_factors: np.ndarray
    files: list[Location]
    entry_count: int


class TiledCovariance(SketchableCovariance):
    """The covariance of a graph's matrix X, whose rows are the observations and whose columns are the features."""

    def __init__(self, graph: Graph, session: Session, center: bool, scale: bool) -> None:
        self._graph = graph
        self._session = session
        self._center = center
        self._row_count, self.size = graph.shape
        self.sample_count = self._row_count
        check_row_count(self._row_count, center)
        arguments = (graph.columns.tiles, center, scale)
        self._statistics = Tall.build(
            session, graph.columns.axis, tiled_blocks.compute_statistics, *arguments, width=4, dtype=np.float64
        )
        self._mean = self._statistics.slice_columns(MEAN, MEAN + 1)
        scale_factors = self._statistics.slice_columns(SCALE_FACTOR, SCALE_FACTOR + 1)
        variances = self._statistics.slice_columns(VARIANCE, VARIANCE + 1)
        self._scaled_mean = self._mean * scale_factors
        self._matrix = graph.matrix(session).with_scales(None, scale_factors)
        self.variances = FeatureVectors(variances)
        self.standardization = FeatureVectors(self._statistics.slice_columns(MEAN, SCALE_FACTOR + 1))
        trace, self.mean_ratio = compute(
            variances.defer_reduce(sum_columns),
            self._statistics.defer_reduce(tiled_blocks.compute_mean_ratio, merge=max),
        )
        self.trace = float(trace[0])
        self._has_large_means = self.mean_ratio > MAX_SMALL_MEAN_RATIO
        if not np.isfinite(self.trace):
            raise InputError(
                f"The squared values of data overflow (total variance {self.trace}). Divide data by a constant."
            )
        self._extracted: _ExtractedColumns | None = None
        self._square_columns = np.empty(0, np.int64)  # the columns of the last block of Σ²
        self._square_block = np.empty((0, 0))
        session.passes += 1

    @property
    def pass_count(self) -> int:  # type: ignore[override]
        return self._session.passes

    def embed_rows(self, columns: np.ndarray, rows: np.ndarray) -> FeatureVectors:
        axis = self._graph.columns.axis
        return FeatureVectors(
            Tall.build(self._session, axis, tiled_blocks.embed_rows, columns, rows, width=len(rows), dtype=np.float64)
        )

    def compute_scores(self, columns: np.ndarray, rows: np.ndarray) -> Tall:
        """Return (X − 1μᵀ)D[:, columns] @ `rows`ᵀ, without a pass if `columns` are extracted and have few entries."""
        extracted = self._get_extracted_columns(columns)
        if not extracted or extracted.entry_count > MAX_EXTRACTED_FRACTION * self._graph.facts.entry_count:
            return self._multiply_data(self.embed_rows(columns, rows).tall)
        vectors = (rows * extracted.scale_factors).T
        arguments = (extracted.files, vectors, extracted.shifted_mean @ vectors)
        axis = self._graph.rows.axis
        return Tall.build(
            self._session, axis, tiled_blocks.multiply_columns, *arguments, width=len(rows), dtype=np.float64
        )

    def multiply_rows(self, columns: np.ndarray, rows: np.ndarray) -> FeatureVectors:
        return FeatureVectors(self._multiply_scores(self.compute_scores(columns, rows)))

    def multiply_vectors(self, vectors: FeatureVectors) -> FeatureVectors:
        return FeatureVectors(self._multiply_tall(vectors.tall))

    def _multiply_tall(self, vectors: Tall) -> Tall:
        """Return Σ @ `vectors`."""
        return self._multiply_scores(self._multiply_data(vectors))

    def _multiply_data(self, vectors: Tall) -> Tall:
        """Return the scores (X − 1μᵀ)D @ `vectors`."""
        product = self._matrix @ vectors
        return product - inner([self._scaled_mean], [vectors]) if self._center else product

    def _multiply_scores(self, scores: Tall) -> Tall:
        """Return D(X − 1μᵀ)ᵀ @ `scores` / n, for `scores` of the centered data."""
        product = self._matrix.T @ scores
        # The scores sum to zero in exact arithmetic, but a large mean amplifies their rounding errors.
        if self._center and self._has_large_means:
            product = product - self._scaled_mean @ scores.reduce(sum_columns)[None]
        return product / self._row_count

    def _solve_eigenproblem(self, rank: int, precise: bool) -> CovarianceSpectrum:
        allow_float32 = self._graph.is_float32_safe and not self._has_large_means
        values, vectors, residual = compute_eigenpairs_iteratively(
            self, self._session, self._graph.columns.axis, self._multiply_tall, rank, precise, allow_float32
        )
        return CovarianceSpectrum(values, FeatureVectors(vectors), residual)

    def compute_block(self, columns: np.ndarray) -> np.ndarray:
        return self._extract_columns(columns).block

    def compute_square_block(self, columns: np.ndarray) -> np.ndarray:
        # A working set only grows, so the entries of the last block are reused.
        is_cached = np.isin(columns, self._square_columns)
        cached_indices = np.searchsorted(self._square_columns, columns[is_cached])
        square_block = np.empty((len(columns), len(columns)))
        square_block[np.ix_(is_cached, is_cached)] = self._square_block[np.ix_(cached_indices, cached_indices)]
        if not is_cached.all():
            rows = self._compute_square_rows(columns, ~is_cached)
            square_block[~is_cached] = rows
            square_block[:, ~is_cached] = rows.T
        self._square_columns = columns
        self._square_block = square_block
        return square_block

    def _compute_square_rows(self, columns: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        """Return Σ²[columns[is_selected], columns], in one pass after the extraction of `columns`."""
        extracted = self._extract_columns(columns)
        required_bytes = estimate_task_bytes(extracted.entry_count, len(columns))
        available_bytes = self._session.placement.resources.task_bytes
        if required_bytes > available_bytes:
            raise ResourceError(
                f"The entries of the {len(columns):,} columns in the working set need {required_bytes / 1e9:.1f} GB "
                f"in each worker thread, which has {available_bytes / 1e9:.1f} GB. Increase penalty or --memory-limit."
            )
        self._session.passes += 1
        order = np.argsort(~is_selected, kind="stable")
        arguments = (self._graph.columns.tiles, extracted.files, extracted.shifted_mean, order, int(is_selected.sum()))
        rows = self._statistics.reduce(compute_square_rows, BlockRows, *arguments)[:, np.argsort(order)]
        return rows * np.outer(extracted.scale_factors[is_selected], extracted.scale_factors)

    def sketch_columns(self, columns: np.ndarray) -> np.ndarray:
        self._session.passes += 1
        arguments = (self._graph.columns.tiles, columns, self._constant_sketch, self.seed)
        return np.concatenate(self._statistics.reduce(tiled_blocks.sketch_features, BlockRows, *arguments, merge=None))

    @functools.cached_property
    def _constant_sketch(self) -> np.ndarray:
        """The sketch of a column of ones."""
        empty_matrix = self._build_empty_matrix(self._graph.rows.axis)
        return empty_matrix.reduce(tiled_blocks.sketch_constant_column, BlockRows, self.seed)

    def _build_empty_matrix(self, axis: AxisPartition) -> Tall:
        """Return a zero-column matrix, so that `reduce` can call a function once for each block of `axis`."""
        return Tall.build(self._session, axis, tiled_blocks.create_empty_block, width=0, dtype=np.float64)

    def _get_extracted_columns(self, columns: np.ndarray) -> _ExtractedColumns | None:
        """Return the last extraction if it has exactly `columns`."""
        return self._extracted if self._extracted and np.array_equal(self._extracted.columns, columns) else None

    def _extract_columns(self, columns: np.ndarray) -> _ExtractedColumns:
        """Write `columns` of X to files and compute their block of Σ, in one pass. The last result is cached."""
        if extracted := self._get_extracted_columns(columns):
            return extracted
        statistics = FeatureVectors(self._statistics).take_rows(columns)
        # Subtracting μμᵀ afterwards is stable for columns that are mostly zeros. The others are centered first.
        shift = statistics[:, MEAN] * statistics[:, IS_DENSE]
        tiles = self._graph.rows.tiles
        directory = self._session.executor.create_temporary_directory("columns")
        empty_matrix = self._build_empty_matrix(tiles.rows)
        gram, sums, entry_count = empty_matrix.reduce(
            tiled_blocks.write_columns, BlockRows, tiles, columns, shift, directory, merge=tiled_blocks.add_tuples
        )
        self._session.passes += 1
        mean = sums * (self._center / self._row_count)
        scale_factors = statistics[:, SCALE_FACTOR]
        gram = gram.toarray(order="C") if scipy.sparse.issparse(gram) else np.ascontiguousarray(gram)
        block = (gram / self._row_count - np.outer(mean, mean)) * np.outer(scale_factors, scale_factors)
        files = [tiled_blocks.get_bucket_location(directory, bucket) for bucket in range(tiles.rows.bucket_count)]
        self._extracted = _ExtractedColumns(columns, block, mean, scale_factors, files, entry_count)
        return self._extracted
