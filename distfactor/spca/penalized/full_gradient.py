"""The gradient of EUSPCA's Lagrangian over all features. The notation is that of `manifold_proximal`."""

from typing import NamedTuple

import numpy as np

from ..covariance.base import Covariance, pad_columns
from ..covariance.vectors import FeatureVectors

SPAN_TOLERANCE = 1e-11  # distance from the cached row space, relative to a row's norm, up to which the cache is used


class _CachedProducts(NamedTuple):
    """The products with Σ and Σ² of `weights` on the sorted `columns`."""

    columns: np.ndarray
    weights: np.ndarray
    products: FeatureVectors
    square_products: FeatureVectors


class GradientOperator:
    """Computes gradients for Σ = `covariance` / `max_eigenvalue`, on a working set that only grows.

    The products of the last V are cached, and serve any V in the same row space. That is the case when several starts
    reach one minimum, and at all penalties that are high enough to select the same single feature for each component.
    """

    def __init__(self, covariance: Covariance, max_eigenvalue: float) -> None:
        self._covariance = covariance
        self._max_eigenvalue = max_eigenvalue
        self._cache: _CachedProducts | None = None

    def compute_gradients(self, columns: np.ndarray, weights: np.ndarray, multipliers: np.ndarray) -> FeatureVectors:
        """Return the rows of (ΛV − VΣ)Σ = (G + 2ΛB) / 2, for V = `weights` on `columns` and Λ = `multipliers`."""
        coefficients = self._find_cache_coefficients(columns, weights)
        if coefficients is None:
            self._cache = None  # the engine stores every matrix that is still referenced
            products = self._covariance.multiply_rows(columns, weights / self._max_eigenvalue)
            self._cache = _CachedProducts(columns, weights, products, self._covariance.multiply_vectors(products))
            coefficients = np.eye(len(weights))
        assert self._cache is not None
        square_term = self._cache.square_products @ (coefficients / self._max_eigenvalue)
        return self._cache.products @ (coefficients @ multipliers.T) - square_term

    def _find_cache_coefficients(self, columns: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
        """Return C with `weights` = Cᵀ @ the cached weights, or None if there is none."""
        if self._cache is None:
            return None
        cached_weights = pad_columns(self._cache.weights, self._cache.columns, columns)
        # Without `rcond`, nearly dependent rows would give coefficients that amplify the products' rounding errors.
        coefficients = np.linalg.lstsq(cached_weights.T, weights.T, rcond=1e-4)[0]
        distances = np.linalg.norm(coefficients.T @ cached_weights - weights, axis=1)
        return coefficients if np.all(distances <= SPAN_TOLERANCE * np.linalg.norm(weights, axis=1)) else None
