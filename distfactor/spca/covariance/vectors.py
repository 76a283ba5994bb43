"""Vectors with one row for each feature, in this process or distributed over the workers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine import BlockRows, LocalMatrix, Tall, inner
from ...linalg.varimax import compute_array_varimax, compute_varimax
from ...runtime.partitioning import RowRange
from ...tables.top_k import find_top_indices

Entries = tuple[np.ndarray, np.ndarray]  # feature indices, and the values at them


@dataclass(frozen=True, eq=False)
class FeatureVectors:
    """Column vectors with one row for each feature. Operands must have the same type of `matrix`."""

    matrix: Tall | LocalMatrix

    @classmethod
    def from_array(cls, array: np.ndarray) -> FeatureVectors:
        """Wrap the columns of a 2-D `array` in this process."""
        return cls(LocalMatrix.from_array(array))

    @property
    def array(self) -> np.ndarray:
        """The vectors as a NumPy array. Requires a `LocalMatrix`."""
        assert isinstance(self.matrix, LocalMatrix)
        return self.matrix.array

    @property
    def tall(self) -> Tall:
        """The vectors as a lazy matrix on the engine. Requires a `Tall`."""
        assert isinstance(self.matrix, Tall)
        return self.matrix

    def __matmul__(self, coefficients: np.ndarray) -> FeatureVectors:
        return FeatureVectors(self.matrix @ coefficients)

    def __sub__(self, other: FeatureVectors) -> FeatureVectors:
        subtrahend: Any = other.matrix
        return FeatureVectors(self.matrix - subtrahend)

    def map_blocks(self, function: Callable[..., np.ndarray], other: FeatureVectors, width: int) -> FeatureVectors:
        """Return the `width` vectors whose blocks are `function(block, the same rows of other)`."""
        return FeatureVectors(self.matrix.map(function, other.matrix, width=width))

    def take_rows(self, features: np.ndarray) -> np.ndarray:
        """Return the rows at the sorted indices `features`."""
        return np.concatenate(self.matrix.reduce(_take_block_rows, BlockRows, features, merge=None))

    def find_largest_entries(self, count: int) -> Entries:
        """Return each vector's `count` entries of largest magnitude, largest first, with a column for each vector."""
        block_entries = self.matrix.reduce(_find_largest_block_entries, BlockRows, count, merge=None)
        if len(block_entries) == 1:
            return block_entries[0]
        features, values = map(np.vstack, zip(*block_entries, strict=True))
        indices, values = _find_largest_array_entries(values, count)
        return np.take_along_axis(features, indices, axis=0), values

    def find_entries_above(self, threshold: float, max_count: int) -> Entries:
        """Return the first vector's `max_count` largest entries above `threshold`, sorted by feature index."""
        merge = functools.partial(_merge_entries, max_count=max_count)
        return self.matrix.reduce(_find_block_entries_above, BlockRows, threshold, max_count, merge=merge)

    def compute_gram(self) -> np.ndarray:
        """Return the inner products of the vectors."""
        if isinstance(self.matrix, Tall):
            return inner([self.matrix], [self.matrix])
        return self.array.T @ self.array

    def compute_varimax(self) -> np.ndarray:
        """Return the varimax rotation matrix. On the engine an iteration can cost a pass, so `tol` is only 1e-4."""
        if isinstance(self.matrix, Tall):
            return compute_varimax(self.matrix, tol=1e-4).matrix
        return compute_array_varimax(self.array)


def find_range_slice(rows: RowRange, features: np.ndarray) -> slice:
    """Return the slice of the sorted indices `features` that lie in `rows`."""
    return slice(*np.searchsorted(features, [rows.start, rows.stop]))


def _take_block_rows(block: np.ndarray, rows: RowRange, features: np.ndarray) -> np.ndarray:
    """Return the rows of `block` at those sorted indices `features` that lie in `rows`."""
    return block[features[find_range_slice(rows, features)] - rows.start]


def _find_largest_array_entries(array: np.ndarray, count: int) -> Entries:
    """Return the row indices and values of the `count` largest magnitudes in each column of `array`."""
    indices = np.column_stack([find_top_indices(magnitudes, count) for magnitudes in np.abs(array.T)])
    return indices, np.take_along_axis(array, indices, axis=0)


def _find_largest_block_entries(block: np.ndarray, rows: RowRange, count: int) -> Entries:
    """Return the feature indices and values of the `count` largest magnitudes in each column of `block`."""
    indices, values = _find_largest_array_entries(block, count)
    return indices + rows.start, values


def _find_block_entries_above(block: np.ndarray, rows: RowRange, threshold: float, max_count: int) -> Entries:
    """Return the `max_count` largest entries above `threshold` in the first column of `block`."""
    indices = np.flatnonzero(block[:, 0] > threshold)
    return _keep_largest_entries(indices + rows.start, block[indices, 0], max_count)


def _merge_entries(left: Entries, right: Entries, max_count: int) -> Entries:
    """Return the `max_count` largest entries of `left` and `right`, sorted by feature index."""
    features, values = map(np.concatenate, zip(left, right, strict=True))
    order = np.argsort(features, kind="stable")
    return _keep_largest_entries(features[order], values[order], max_count)


def _keep_largest_entries(features: np.ndarray, values: np.ndarray, max_count: int) -> Entries:
    """Return the entries with the `max_count` largest `values`, in their original order."""
    selected = np.sort(find_top_indices(values, max_count)) if len(values) > max_count else slice(None)
    return features[selected], values[selected]
