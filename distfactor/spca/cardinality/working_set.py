"""Sparse PCA with a fixed number of non-zeros, for any number of features.

Unless Σ is explicit with at most MAX_FULL_PROBLEM_COLUMNS columns, the problem is solved in memory on a working set of
columns. One product with Σ then identifies the other columns that each component would select next, and the set is
expanded until it contains them all. Screening then adds correlated groups that these products do not identify.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...errors import InputError
from ..covariance.base import MAX_BLOCK_COLUMNS, Covariance, CovarianceSpectrum, MatrixCovariance, pad_columns
from ..covariance.screening import screen_features
from ..covariance.vectors import FeatureVectors
from ..explained_variance import decorrelate_scores
from .bounds import Certificate
from .deflation import OutsideBounds, SearchOptions, find_sequential_components
from .joint_refinement import refine_loadings
from .truncated_power import VARIANCE_PIVOT_COUNT, compute_greedy_path

MAX_FULL_PROBLEM_COLUMNS = 1024  # maximum column count of an explicit Σ that is solved without a working set
EXTRA_COLUMN_COUNT = 20  # columns outside a component's support that must be available for swaps
TOP_VARIANCE_COLUMN_COUNT = 200  # columns of largest variance in the initial working set
MIN_RELATIVE_GAIN = 1e-6  # minimum relative gain in variance for the working set to continue growing
MAX_SCREENED_FEATURES = 512  # maximum features added to the working set by one screening
RESCREEN_GAIN = 0.01  # relative gain in a deflated component's variance above which screening is repeated


@dataclass(frozen=True)
class WorkingSetResult:
    """The components found on one working set."""

    columns: np.ndarray  # the sorted working set
    block: np.ndarray  # Σ on `columns`
    loadings: np.ndarray
    certificates: tuple[Certificate, ...]
    unrefined_loadings: np.ndarray
    probes: np.ndarray  # rows whose products with Σ are largest in the columns that would increase the variances
    objective: float  # the sum of the total variances before and after refinement, for comparing working sets


_get_objective = operator.attrgetter("objective")


def compute_principal_components(covariance: Covariance, rank: int) -> tuple[np.ndarray, CovarianceSpectrum]:
    """Return the dense loadings and the spectrum of ordinary PCA with `rank` components."""
    spectrum = covariance.compute_spectrum(rank, precise=True)
    return spectrum.vectors.take_rows(np.arange(covariance.size)).T, spectrum


def find_sparse_components(
    covariance: Covariance, nonzeros: np.ndarray, options: SearchOptions | None, refine: bool = True
) -> WorkingSetResult:
    """Find a maximum-variance component for each count in `nonzeros` sequentially, then refine jointly if `refine`.

    If `options` is None (the fast method), only a varimax rotation of the principal axes is refined.
    """
    spectrum = covariance.compute_spectrum(len(nonzeros))
    needs_rotation = options is None or (refine and len(nonzeros) > 1)
    rotated_axes = _rotate_principal_axes(spectrum) if needs_rotation else None
    solve = functools.partial(_solve_working_set, covariance, spectrum, rotated_axes, nonzeros)
    if _allows_full_solve(covariance) or (options and options.bounds):
        return solve(np.arange(covariance.size), options, None)

    max_nonzeros = int(nonzeros.max())
    directions = spectrum.vectors if rotated_axes is None else rotated_axes
    columns = _select_initial_columns(covariance, directions, max_nonzeros, with_pivots=options is not None)
    incumbent_result = _solve_and_expand_working_set(
        covariance, solve, solve(columns, options, None), options, max_nonzeros
    )
    for _ in range(len(nonzeros) if options else 0):
        columns = _add_screened_features(
            covariance,
            incumbent_result.columns,
            incumbent_result.block,
            incumbent_result.unrefined_loadings,
            max_nonzeros,
        )
        if len(columns) == len(incumbent_result.columns):
            break
        trial_result = solve(columns, options, incumbent_result)
        if trial_result.objective <= incumbent_result.objective * (1 + MIN_RELATIVE_GAIN):
            break
        previous_result = incumbent_result
        incumbent_result = _solve_and_expand_working_set(covariance, solve, trial_result, options, max_nonzeros)
        # Screening deflates all components but the last, so it is repeated only if the variance of one increased.
        certificate_pairs = zip(previous_result.certificates[:-1], incumbent_result.certificates[:-1], strict=True)
        if all(new.value <= old.value * (1 + RESCREEN_GAIN) for old, new in certificate_pairs):
            break
    return incumbent_result


def _add_screened_features(
    covariance: Covariance, columns: np.ndarray, block: np.ndarray, loadings: np.ndarray, nonzeros: int
) -> np.ndarray:
    """Return the union of `columns` and the screened features that may increase the last component's variance."""
    max_features = min(MAX_SCREENED_FEATURES, MAX_BLOCK_COLUMNS - len(columns))
    return np.union1d(columns, screen_features(covariance, columns, block, loadings, nonzeros, max_features))


def _solve_and_expand_working_set(
    covariance: Covariance,
    solve: Callable[..., WorkingSetResult],
    initial_result: WorkingSetResult,
    options: SearchOptions | None,
    nonzeros: int,
) -> WorkingSetResult:
    """Expand the working set of `initial_result` and re-solve, until no added column increases the objective."""
    current_result = initial_result
    # While the set grows, the components are only warm-started. The full search is repeated once, on the final set.
    warm_start_options = replace(options, warm_start_only=True) if options else None
    while (
        columns := _expand_working_set(covariance, current_result.columns, current_result.probes, nonzeros)
    ) is not None:
        previous_result = current_result
        current_result = solve(columns, warm_start_options, previous_result)
        if current_result.objective <= previous_result.objective * (1 + MIN_RELATIVE_GAIN):
            current_result = current_result if options else max(previous_result, current_result, key=_get_objective)
            break
    if options and current_result is not initial_result:
        current_result = solve(current_result.columns, options, current_result)
    return max(initial_result, current_result, key=_get_objective)


def compute_variance_path(covariance: Covariance, max_nonzeros: int) -> list[tuple[float, np.ndarray]]:
    """Return the variance and the support of a first component with 1, 2, …, `max_nonzeros` non-zeros."""
    spectrum = covariance.compute_spectrum(1)
    if _allows_full_solve(covariance):
        return [(value, support) for value, support, _ in compute_greedy_path(covariance.to_dense(), max_nonzeros)]

    columns = _select_initial_columns(covariance, spectrum.vectors, max_nonzeros, with_pivots=True)
    # Screening ranks groups of one size, so it runs for `max_nonzeros` and then for a support size of 3.
    screening_sizes = sorted({min(3, max_nonzeros), max_nonzeros})
    while True:
        block = covariance.compute_block(columns)
        path = compute_greedy_path(block, max_nonzeros)
        probes = np.zeros((min(max_nonzeros, 8), len(columns)))
        for probe, index in zip(probes, np.linspace(0, max_nonzeros - 1, len(probes)).astype(int), strict=True):
            _, support, vector = path[index]
            probe[support] = vector
        new_columns = _expand_working_set(covariance, columns, probes, max_nonzeros)
        while new_columns is None and screening_sizes:
            nonzeros = screening_sizes.pop()
            _, support, vector = path[nonzeros - 1]
            loading = np.zeros((1, len(columns)))
            loading[0, support] = vector
            screened_columns = _add_screened_features(covariance, columns, block, loading, nonzeros)
            new_columns = screened_columns if len(screened_columns) > len(columns) else None
        if new_columns is None:
            return [(value, columns[support]) for value, support, _ in path]
        columns = new_columns


def _allows_full_solve(covariance: Covariance) -> bool:
    """Return whether `covariance` is explicit and within MAX_FULL_PROBLEM_COLUMNS, so that it needs no working set."""
    return isinstance(covariance, MatrixCovariance) and covariance.size <= MAX_FULL_PROBLEM_COLUMNS


def _rotate_principal_axes(spectrum: CovarianceSpectrum) -> FeatureVectors:
    """Return the vectors of `spectrum` after varimax rotation, by descending variance."""
    rotation = spectrum.vectors.compute_varimax() if len(spectrum.values) > 1 else np.eye(1)
    return spectrum.vectors @ rotation[:, np.argsort(-(spectrum.values @ rotation**2), kind="stable")]


def _select_initial_columns(
    covariance: Covariance, directions: FeatureVectors, nonzeros: int, with_pivots: bool
) -> np.ndarray:
    """Return the columns with the largest variances or the largest entries in `directions`.

    If `with_pivots`, add those that have the largest covariances with the columns of largest variance.
    """
    variance_count = max(TOP_VARIANCE_COLUMN_COUNT, nonzeros) if with_pivots else EXTRA_COLUMN_COUNT
    high_variance_columns = covariance.variances.find_largest_entries(variance_count)[0][:, 0]
    columns = np.union1d(directions.find_largest_entries(nonzeros + 2 * EXTRA_COLUMN_COUNT)[0], high_variance_columns)
    if with_pivots:
        pivots = np.sort(high_variance_columns[:VARIANCE_PIVOT_COUNT])
        pivot_covariances = covariance.multiply_rows(pivots, np.eye(len(pivots)))
        columns = np.union1d(columns, pivot_covariances.find_largest_entries(min(nonzeros, 2 * EXTRA_COLUMN_COUNT))[0])
    if len(columns) > MAX_BLOCK_COLUMNS:
        raise InputError(
            f"The components need a working set of {len(columns):,} columns, and the limit is {MAX_BLOCK_COLUMNS:,}. "
            f"Decrease nonzeros or rank, or pass nonzeros={covariance.size} for ordinary PCA."
        )
    return columns


def _expand_working_set(
    covariance: Covariance, columns: np.ndarray, probes: np.ndarray, nonzeros: int
) -> np.ndarray | None:
    """Return the union of `columns` and the columns of the largest entries in `probes` @ Σ.

    Returns None if `columns` already contains the leading candidates, or has reached MAX_BLOCK_COLUMNS.
    """
    candidate_count = nonzeros + 3 * EXTRA_COLUMN_COUNT
    candidates, values = covariance.multiply_rows(columns, probes).find_largest_entries(candidate_count)
    is_missing = ~np.isin(candidates, columns) & (values != 0)
    capacity = MAX_BLOCK_COLUMNS - len(columns)
    if not capacity or not is_missing[: nonzeros + EXTRA_COLUMN_COUNT].any():
        return None
    return np.union1d(columns, candidates[is_missing][:capacity])


def _solve_working_set(
    covariance: Covariance,
    spectrum: CovarianceSpectrum,
    rotated_axes: FeatureVectors | None,
    nonzeros: np.ndarray,
    columns: np.ndarray,
    options: SearchOptions | None,
    previous_result: WorkingSetResult | None,
) -> WorkingSetResult:
    """Find the components on the working set `columns`, warm-started from `previous_result`.

    The components are jointly refined unless `rotated_axes` is None.
    """
    block = covariance.compute_block(columns)
    refined = None
    if rotated_axes is not None:
        refined = refine_loadings(block, np.ascontiguousarray(rotated_axes.take_rows(columns).T), nonzeros)
    if options is None and refined:
        probes = _compute_gradient_probes(block, refined.loadings)
        return WorkingSetResult(columns, block, refined.loadings, (), refined.loadings, probes, refined.total_variance)

    # The fast method also falls back to the sequential search if its truncated start has dependent scores.
    outside_bounds = _compute_outside_bounds(covariance, columns, spectrum, int(nonzeros.max()))
    warm_starts = (
        None
        if previous_result is None
        else pad_columns(previous_result.unrefined_loadings, previous_result.columns, columns)
    )
    sequential = find_sequential_components(block, nonzeros, options or SearchOptions(), outside_bounds, warm_starts)
    objective = sum(certificate.value for certificate in sequential.certificates)
    loadings = sequential.loadings
    probes = sequential.probes
    if rotated_axes is not None:
        refined_sequential = refine_loadings(block, loadings, nonzeros)
        if refined_sequential and (
            not refined or refined.total_variance <= refined_sequential.total_variance * (1 + 1e-9)
        ):
            refined = refined_sequential
        if refined:
            loadings = refined.loadings
            objective += refined.total_variance
            probes = np.vstack([probes, _compute_gradient_probes(block, loadings)])
    return WorkingSetResult(columns, block, loadings, sequential.certificates, sequential.loadings, probes, objective)


def _compute_gradient_probes(block: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return the rows whose product with Σ is half the gradient of the total adjusted variance at `loadings`."""
    _, coefficients = decorrelate_scores(loadings @ block @ loadings.T)
    return coefficients.T @ coefficients @ loadings


def _compute_outside_bounds(
    covariance: Covariance, columns: np.ndarray, spectrum: CovarianceSpectrum, nonzeros: int
) -> OutsideBounds | None:
    """Return the bounds on Σ outside `columns`, or None if `columns` contains every column."""
    if len(columns) == covariance.size:
        return None
    features, variances = covariance.variances.find_largest_entries(len(columns) + nonzeros)
    return OutsideBounds(variances[~np.isin(features, columns)], spectrum.values[0] + spectrum.residual)
