"""The statistics of the test for a sparse component, and their distributions under the null hypothesis."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.linalg
import scipy.sparse

from ..engine import TaskExecutor
from ..options import check_fraction, check_integer
from ..runtime.threads import limit_blas_threads
from .cardinality.bounds import compute_eigenvalue_bound, compute_mdp_bound
from .cardinality.branch_and_bound import find_optimal_support
from .cardinality.deflation import SearchOptions
from .cardinality.truncated_power import search_component
from .cardinality.working_set import find_sparse_components
from .covariance.base import Covariance, MatrixCovariance
from .covariance.row_blocks import MAX_EXPLICIT_COLUMNS, build_table_covariance, compute_scale_factors
from .data.data_table import Block, DataTable
from .penalized.fantope_admm import solve_semidefinite_relaxation

StatisticName = Literal["search", "exact", "mdp", "sdp_l1"]


@dataclass(frozen=True)
class Thresholds:
    """Critical values that a statistic exceeds with probability at most `level`, for Gaussian rows of covariance I.

    Attributes:
        net: For the optimal sparse variance, by a covering argument (Berthet and Rigollet 2013).
        gauss: For the same statistic, from the norm of a Gaussian matrix. It is always smaller than `net`.
        relax: For the upper bounds `sdp_l1` and `mdp`.
    """

    net: float
    gauss: float
    relax: float


def detection_thresholds(*, samples: int, features: int, nonzeros: int, level: float = 0.05) -> Thresholds:
    """Compute the closed-form thresholds of the test for a sparse component. They are conservative.

    Args:
        samples: The number of rows, minus one if their mean was estimated.
        features: The number of columns.
        nonzeros: The maximum number of non-zeros in the component.
        level: The significance level: the probability of a false positive.
    """
    check_integer("samples", samples)
    check_integer("features", features)
    check_integer("nonzeros", nonzeros, maximum=features)
    check_fraction("level", level)
    log_inverse_level = -math.log(level)
    covering_rate = (nonzeros * math.log(9 * math.e * features / nonzeros) + log_inverse_level) / samples
    log_support_count = math.lgamma(features + 1) - math.lgamma(nonzeros + 1) - math.lgamma(features - nonzeros + 1)
    norm_deviation = math.sqrt(2 * (log_support_count + log_inverse_level) / samples)
    diagonal_bound = _compute_chi_square_deviation((math.log(2 * features) + log_inverse_level) / samples)
    return Thresholds(
        net=1 + 4 * math.sqrt(covering_rate) + 4 * covering_rate,
        gauss=(1 + math.sqrt(nonzeros / samples) + norm_deviation) ** 2,
        relax=1 + nonzeros * compute_off_diagonal_bound(samples, features, level) + diagonal_bound,
    )


def compute_off_diagonal_bound(sample_count: int, feature_count: int, level: float) -> float:
    """Return a bound that all off-diagonal entries of a null covariance satisfy with probability ≥ 1 − `level` / 2."""
    return _compute_chi_square_deviation(math.log(4 * feature_count**2 / level) / sample_count)


def _compute_chi_square_deviation(rate: float) -> float:
    """Return the value that χ²ₙ/n − 1 exceeds with probability at most exp(−n · `rate`)."""
    return 2 * math.sqrt(rate) + 2 * rate


@dataclass(frozen=True)
class DetectionStatistic:
    """A test statistic, which is computed in the same way for the data and for every null draw."""

    name: StatisticName
    nonzeros: int
    mdp_thresholds: tuple[float, ...] = ()

    def compute_value(self, covariance: Covariance) -> tuple[float, np.ndarray]:
        """Return the statistic of `covariance`, and the support of the component with the largest variance found."""
        if covariance.size > MAX_EXPLICIT_COLUMNS and self.name == "search":
            # Screening is exact on an explicit Σ and approximate on data. Null draws of this size are always data.
            if isinstance(covariance, MatrixCovariance):
                covariance = _factor_covariance(covariance)
            components = find_sparse_components(covariance, np.array([self.nonzeros]), SearchOptions())
            return components.certificates[0].value, components.columns[components.loadings[0] != 0]
        covariance_matrix = covariance.to_dense()
        candidate = search_component(covariance_matrix, self.nonzeros, [compute_eigenvalue_bound(covariance_matrix)[1]])
        value, support, _ = candidate
        if self.name == "exact":
            support, value = find_optimal_support(covariance_matrix, candidate, np.inf)
        elif self.name == "mdp":
            value = compute_mdp_bound(covariance_matrix, self.nonzeros, self.mdp_thresholds)
        elif self.name == "sdp_l1":
            value = solve_semidefinite_relaxation(covariance_matrix, self.nonzeros).upper_bound
        return value, support


def _factor_covariance(covariance: MatrixCovariance) -> Covariance:
    """Return the same Σ as a table covariance whose data matrix is the pivoted Cholesky factor of `covariance`."""
    upper_triangle, pivots, rank, _ = scipy.linalg.lapack.dpstrf(covariance.matrix)
    factor = np.triu(upper_triangle[: max(rank, 1)])[:, np.argsort(pivots)]
    factored_covariance = build_table_covariance(DataTable(factor * np.sqrt(rank)), center=False, scale=False)
    factored_covariance.seed = covariance.seed
    return factored_covariance


def draw_gaussian_covariance(
    generator: np.random.Generator,
    degrees_of_freedom: int,
    size: int,
    scale: bool,
    noise_variance: float,
    variances: np.ndarray | None = None,
) -> Covariance:
    """Draw the covariance of `degrees_of_freedom` rows of `size` independent Gaussians with `noise_variance`.

    If `variances` is given, the draw is conditional on that diagonal. The sample correlations of independent Gaussian
    columns are independent of their sample variances, so rescaling the columns is exact.
    """
    if degrees_of_freedom >= size:  # Bartlett's factor has the same Gram matrix in distribution, with only `size` rows
        factor = np.triu(generator.standard_normal((size, size)), 1)
        np.fill_diagonal(factor, np.sqrt(generator.chisquare(degrees_of_freedom - np.arange(size))))
    else:
        factor = generator.standard_normal((degrees_of_freedom, size))
    if variances is not None:
        factor *= np.sqrt(variances / np.vecdot(factor.T, factor.T))
        scale = False
        noise_variance = float(degrees_of_freedom)  # cancels the division by degrees_of_freedom below
    if size > MAX_EXPLICIT_COLUMNS:
        factor *= np.sqrt(noise_variance * len(factor) / degrees_of_freedom)
        return build_table_covariance(DataTable(factor), center=False, scale=scale)
    if scale:
        factor *= compute_scale_factors(np.vecdot(factor.T, factor.T), True)
    else:
        factor *= np.sqrt(noise_variance / degrees_of_freedom)
    return MatrixCovariance(factor.T @ factor)


def draw_permuted_covariance(generator: np.random.Generator, data: Block, center: bool, scale: bool) -> Covariance:
    """Return the covariance of `data` after an independent random permutation of each column."""
    if isinstance(data, np.ndarray):
        permuted = generator.permuted(data, axis=0)
    else:
        csc = data.tocsc()
        row_indices = [generator.choice(data.shape[0], count, replace=False) for count in np.diff(csc.indptr)]
        permuted = scipy.sparse.csc_array((csc.data, np.concatenate(row_indices), csc.indptr), data.shape).tocsr()
    return build_table_covariance(DataTable(permuted), center, scale)


def simulate_null_statistics(
    executor: TaskExecutor,
    statistic: DetectionStatistic,
    draw_covariance: Callable[..., Covariance],
    table: DataTable | None,
    draw_count: int,
    seed: int,
) -> np.ndarray:
    """Return `statistic` for `draw_count` null covariances, computed on `executor`.

    Each covariance is `draw_covariance(generator)`, with all rows of `table`, if given, as a second argument.
    """
    # Batches amortize the cost of Dask tasks. In this process a task is one draw, to minimize the latency of Ctrl-C.
    batch_count = min(draw_count, 4 * executor.slot_count) if executor.cluster else draw_count
    batches = np.array_split(np.arange(draw_count), batch_count)
    evaluate_batch = functools.partial(_evaluate_null_draws, statistic, draw_covariance, seed, batches)
    if table is not None and executor.cluster:
        # All tasks depend on one key, so each worker receives the data once and not with every batch.
        shared_block = table.to_delayed_block()
        return np.concatenate(executor.map_partitions("null-draws", evaluate_batch, [shared_block] * batch_count))
    if table is not None:
        evaluate_batch = functools.partial(evaluate_batch, data=table.load_block())
    return np.concatenate(executor.map("null-draws", evaluate_batch, range(batch_count)))


def _evaluate_null_draws(
    statistic: DetectionStatistic,
    draw_covariance: Callable[..., Covariance],
    seed: int,
    batches: list[np.ndarray],
    batch_index: int,
    data: Block | None = None,
) -> list[float]:
    """Return `statistic` for each draw index in `batches[batch_index]`."""
    arguments = () if data is None else (data,)
    # Each draw has its own random stream, so the p-value does not depend on the batching.
    generators = (np.random.default_rng([seed, draw_index]) for draw_index in batches[batch_index])
    with limit_blas_threads():
        return [statistic.compute_value(draw_covariance(generator, *arguments))[0] for generator in generators]
