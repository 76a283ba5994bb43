"""Screening of all features for correlated groups that a working set lacks.

Products with Σ identify only the features that are correlated with the current components. A group that is independent
of those components, and whose variance is below the leading eigenvalues, is detectable only in pairwise covariances.
"""

import numpy as np

from ..explained_variance import decorrelate_scores
from .base import Covariance, MatrixCovariance, SketchableCovariance
from .neighbors import SKETCH_WIDTH, find_approximate_neighbors, find_exact_neighbors
from .vectors import FeatureVectors

MAX_CANDIDATES = 1 << 21  # maximum number of features that are screened, which bounds time and client memory
MAX_EXACT_CANDIDATES = 2048  # maximum number of features whose block of Σ is computed from data and not sketched
SKETCH_BATCH_SIZE = 1 << 15  # number of features per sketch batch, whose float64 sketch occupies 64 MiB


def screen_features(
    covariance: Covariance,
    columns: np.ndarray,
    block: np.ndarray,
    loadings: np.ndarray,
    nonzeros: int,
    max_features: int,
) -> np.ndarray:
    """Return up to `max_features` features outside `columns` that may increase the last component's adjusted variance.

    `block` is Σ on the working set `columns`, and `loadings` has a row for each component. All rows but the last are
    removed from Σ by Schur deflation, so that the features which they explain do not outrank a group of lower variance.
    `nonzeros` is the target support size.
    """
    no_features = np.empty(0, np.int64)
    if nonzeros < 2 or max_features < 1 or len(columns) == covariance.size:
        return no_features
    adjusted_variances, coefficients = decorrelate_scores(loadings @ block @ loadings.T)
    # The variance on a support is at most its trace, so features below min_variance contribute less than half of the
    # variance of any component that exceeds the lowest adjusted variance.
    min_variance = adjusted_variances.min() / (2 * nonzeros)
    if np.isin(covariance.variances.find_entries_above(min_variance, len(columns) + 1)[0], columns).all():
        return no_features

    independent_components = np.flatnonzero(adjusted_variances[:-1] > 0)
    whitened_loadings = (
        coefficients[independent_components] @ loadings / np.sqrt(adjusted_variances[independent_components, None])
    )
    deflation_factor = None
    variances = covariance.variances
    if len(whitened_loadings):
        # The deflated covariance is Σ − FFᵀ, where F is deflation_factor.
        deflation_factor = covariance.multiply_rows(columns, whitened_loadings)
        variances = variances.map_blocks(_deflate_variances, deflation_factor, 1)
    candidates, candidate_variances = variances.find_entries_above(min_variance, MAX_CANDIDATES)
    outside_candidates = np.setdiff1d(candidates, columns, assume_unique=True)
    if len(outside_candidates) <= max_features:
        return outside_candidates

    if isinstance(covariance, MatrixCovariance):
        candidates = np.arange(covariance.size)  # scanning Σ in memory is cheaper than copying a block of it
    if isinstance(covariance, SketchableCovariance) and len(candidates) > MAX_EXACT_CANDIDATES:
        signatures = _compute_signatures(covariance, candidates, columns, whitened_loadings, deflation_factor)
        neighbors = find_approximate_neighbors(signatures, candidate_variances, nonzeros, covariance.seed)
    else:
        candidate_factor = None if deflation_factor is None else deflation_factor.take_rows(candidates)
        neighbors = find_exact_neighbors(covariance.compute_block(candidates), nonzeros, candidate_factor)
    return np.setdiff1d(candidates[neighbors.select_groups(max_features)], columns, assume_unique=True)


def _deflate_variances(variances: np.ndarray, deflation_factor: np.ndarray) -> np.ndarray:
    """Return the diagonal of Σ − FFᵀ for F = `deflation_factor`, given the `variances` of Σ."""
    return variances - np.vecdot(deflation_factor, deflation_factor)[:, None]


def _compute_signatures(
    covariance: SketchableCovariance,
    candidates: np.ndarray,
    columns: np.ndarray,
    whitened_loadings: np.ndarray,
    deflation_factor: FeatureVectors | None,
) -> np.ndarray:
    """Return the packed signs of each candidate's sketch, after regression on the scores of `whitened_loadings`."""
    if deflation_factor is not None:
        support = np.flatnonzero(whitened_loadings.any(axis=0))
        score_sketch = whitened_loadings[:, support] @ covariance.sketch_columns(columns[support])
    signatures = np.empty((len(candidates), SKETCH_WIDTH // 8), np.uint8)
    for start in range(0, len(candidates), SKETCH_BATCH_SIZE):
        batch = candidates[start : start + SKETCH_BATCH_SIZE]
        sketch = covariance.sketch_columns(batch)
        if deflation_factor is not None:
            sketch -= deflation_factor.take_rows(batch) @ score_sketch
        signatures[start : start + len(batch)] = np.packbits(sketch > 0, axis=1)
    return signatures
