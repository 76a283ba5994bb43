"""Neighbor search: for each feature, the other features of which it explains the most variance.

Feature i explains Σᵢⱼ² / Σᵢᵢ of the variance of feature j. The score of i, Σᵢᵢ plus those terms for its neighbors,
is a lower bound on the largest eigenvalue of Σ on those features. The features of a correlated group therefore rank
first even when the variances and the leading eigenvectors of Σ are dominated by noise.
"""

from dataclasses import dataclass

import numpy as np

from ...kernels.jit import jit_inline, jit_kernel

MAX_NEIGHBORS = 8  # neighbors stored for each feature
SKETCH_WIDTH = 256  # random projections for each feature; a signature holds their signs
MIN_SIGN_EXCESS = 28  # matching signs above SKETCH_WIDTH / 2: 3.5 standard deviations, or a correlation of 0.34
MAX_ALL_PAIRS_FEATURES = 1 << 14  # feature count above which locality-sensitive hashing selects the pairs to compare
HASH_TABLE_COUNT = 48
MIN_WINDOW_FEATURES = 32  # minimum number of successors in hash order with which each feature is compared
PAIRS_PER_TABLE = 1 << 22  # comparisons per hash table, unless MIN_WINDOW_FEATURES requires more
PANEL_VALUE_COUNT = 1 << 18  # entries of Σ that are deflated and scanned at a time
ZERO_VARIANCE_TOLERANCE = 1e-12  # relative to the largest variance; deflation leaves rounding errors below it


@dataclass(frozen=True)
class Neighbors:
    """The neighbors and the neighbor score of each feature."""

    indices: np.ndarray  # by descending explained variance, padded with -1
    scores: np.ndarray

    def rank_features(self) -> np.ndarray:
        """Return the feature indices by descending score."""
        return np.argsort(-self.scores, kind="stable")

    def select_pivots(self, max_count: int) -> list[int]:
        """Return up to `max_count` highest-scoring features, skipping the neighbors of those already selected."""
        pivots: list[int] = []
        excluded_features: set[int] = set()
        for feature in self.rank_features()[: max_count * (MAX_NEIGHBORS + 1)].tolist():
            if feature not in excluded_features and len(pivots) < max_count:
                pivots.append(feature)
                excluded_features.update(self.indices[feature].tolist())
        return pivots

    def select_groups(self, max_features: int) -> np.ndarray:
        """Return the sorted indices of the highest-scoring features and their neighbors, at most `max_features`."""
        ranked_features = self.rank_features()[:max_features]
        members = np.column_stack([ranked_features, self.indices[ranked_features]]).ravel()
        members = members[members >= 0]
        first_occurrences = np.sort(np.unique(members, return_index=True)[1])
        return np.sort(members[first_occurrences[:max_features]])


def find_exact_neighbors(
    covariance: np.ndarray, nonzeros: int, deflation_factor: np.ndarray | None = None
) -> Neighbors:
    """Return each feature's neighbors in `covariance` − FFᵀ, where F is `deflation_factor`.

    `nonzeros` is the support size, and must be at least 2.
    """
    size = len(covariance)
    indices, weights = _allocate_neighbors(size, nonzeros)
    variances = covariance.diagonal().copy()
    if deflation_factor is None or not deflation_factor.size:
        _scan_rows(np.ascontiguousarray(covariance), 0, indices, weights)
    else:
        variances -= np.vecdot(deflation_factor, deflation_factor)
        panel_row_count = max(1, PANEL_VALUE_COUNT // size)
        for start in range(0, size, panel_row_count):
            _scan_rows(
                covariance[start : start + panel_row_count]
                - deflation_factor[start : start + panel_row_count] @ deflation_factor.T,
                start,
                indices,
                weights,
            )
    is_varying = variances > ZERO_VARIANCE_TOLERANCE * abs(covariance.diagonal().max())
    ratios = weights / np.where(is_varying, variances, np.inf)[:, None]
    return Neighbors(indices, variances + np.vecdot(ratios, weights))


def find_approximate_neighbors(signatures: np.ndarray, variances: np.ndarray, nonzeros: int, seed: int) -> Neighbors:
    """Return each feature's neighbors, by correlations estimated from `signatures` of SKETCH_WIDTH bits each.

    Two signs differ with probability arccos(correlation) / π. Above MAX_ALL_PAIRS_FEATURES, each hash table sorts
    the features by three bytes of their signatures and compares those within a window, so the cost is O(p log p).
    """
    size = len(signatures)
    indices, weights = _allocate_neighbors(size, nonzeros)
    words = signatures.view(np.uint64)
    squared_correlations = np.cos(np.linspace(0, np.pi, SKETCH_WIDTH + 1)) ** 2
    if size <= MAX_ALL_PAIRS_FEATURES:
        _scan_signatures(words, np.arange(size), size, squared_correlations, variances, indices, weights)
    else:
        generator = np.random.default_rng(seed)
        window = max(MIN_WINDOW_FEATURES, PAIRS_PER_TABLE // size)
        for _ in range(HASH_TABLE_COUNT):
            order = _sort_features_by_hash(signatures, generator.choice(signatures.shape[1], 3, replace=False))
            sorted_words = words.take(order, axis=0)
            _scan_signatures(sorted_words, order, window, squared_correlations, variances, indices, weights)
    return Neighbors(indices, variances + weights.sum(axis=1))


def _allocate_neighbors(size: int, nonzeros: int) -> tuple[np.ndarray, np.ndarray]:
    """Return empty arrays of neighbor indices and weights for `size` features."""
    shape = size, min(nonzeros - 1, MAX_NEIGHBORS)
    return np.full(shape, -1, np.int32), np.zeros(shape)


def _sort_features_by_hash(signatures: np.ndarray, byte_indices: np.ndarray) -> np.ndarray:
    """Return the feature indices sorted by the three bytes of their `signatures` at `byte_indices`."""
    keys = signatures[:, byte_indices].astype(np.int64) @ np.array([1 << 16, 1 << 8, 1])
    keys = np.minimum(keys, keys ^ 0xFFFFFF)  # a feature and its negation get the same key
    return np.sort(keys << 32 | np.arange(len(keys))) & 0xFFFFFFFF


@jit_inline
def _insert_neighbor(indices: np.ndarray, weights: np.ndarray, row: int, neighbor: int, weight: float) -> None:
    """Replace the last neighbor of `row` by `neighbor`, and restore the descending order of `weights`."""
    slot = weights.shape[1] - 1
    while slot > 0 and weight > weights[row, slot - 1]:
        weights[row, slot] = weights[row, slot - 1]
        indices[row, slot] = indices[row, slot - 1]
        slot -= 1
    weights[row, slot] = weight
    indices[row, slot] = neighbor


@jit_kernel
def _scan_rows(panel: np.ndarray, first_row: int, indices: np.ndarray, weights: np.ndarray) -> None:
    """Store the largest off-diagonal magnitudes of each row of `panel` in `weights`, and their columns in `indices`."""
    for offset in range(len(panel)):
        row = first_row + offset
        threshold = 0.0
        for column in range(panel.shape[1]):
            magnitude = abs(panel[offset, column])
            if magnitude > threshold and column != row:
                _insert_neighbor(indices, weights, row, column, magnitude)
                threshold = weights[row, -1]


@jit_inline
def _count_bits(word: np.uint64) -> np.int64:
    """Return the number of set bits in `word`. LLVM compiles this idiom to one population count instruction."""
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56))


@jit_kernel
def _scan_signatures(
    words: np.ndarray,
    order: np.ndarray,
    window: int,
    squared_correlations: np.ndarray,
    variances: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Update the neighbor `indices` and `weights` by comparing each row of `words` with the next `window` rows.

    Row i of `words` is the signature of feature `order[i]`.
    """
    for first_row in range(len(words)):
        for second_row in range(first_row + 1, min(first_row + 1 + window, len(words))):
            hamming_distance = 0
            for word_index in range(SKETCH_WIDTH // 64):
                hamming_distance += _count_bits(words[first_row, word_index] ^ words[second_row, word_index])
            if abs(hamming_distance - SKETCH_WIDTH // 2) < MIN_SIGN_EXCESS:
                continue
            for row, neighbor in ((order[first_row], order[second_row]), (order[second_row], order[first_row])):
                weight = squared_correlations[hamming_distance] * variances[neighbor]
                if weight > weights[row, -1]:
                    is_new = True
                    for slot in range(indices.shape[1]):
                        is_new &= indices[row, slot] != neighbor
                    if is_new:
                        _insert_neighbor(indices, weights, row, neighbor, weight)
