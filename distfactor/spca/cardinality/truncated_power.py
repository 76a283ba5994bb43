"""Local search for one sparse component: truncated power steps (Yuan and Zhang 2013), then single-column swaps."""

import operator

import numpy as np

from ...kernels.jit import jit_inline, jit_kernel
from ...tables.top_k import find_top_indices
from ..covariance.neighbors import MAX_NEIGHBORS, find_exact_neighbors

# A variance, a sorted support, and the unit vector on that support that has this variance.
Candidate = tuple[float, np.ndarray, np.ndarray]

VARIANCE_PIVOT_COUNT = 10  # number of columns of largest variance that are used as starts
NEIGHBOR_PIVOT_COUNT = 10  # number of columns with the highest neighbor scores that are used as starts
MAX_SWAP_TRIALS = 10  # number of top-ranked swaps that are evaluated in each iteration
MAX_REMOVAL_CANDIDATES = 48  # number of columns with the smallest loadings that a swap may remove
MAX_SWAP_STARTS = 3  # number of distinct results of the power iteration from which the swap search starts
MIN_RELATIVE_GAIN = 1e-12  # relative increase in variance above which a step is accepted
LANCZOS_BASIS_SIZE = 12  # basis vectors per Lanczos restart
RESIDUAL_TOLERANCE = 1e-7  # relative Lanczos residual norm; the relative error in the variance is about its square

_get_variance = operator.itemgetter(0)  # returns the variance of a Candidate


@jit_inline
def select_support(values: np.ndarray, count: int) -> np.ndarray:
    """Return the sorted indices of the `count` largest magnitudes in `values`. Ties go to the lower index."""
    magnitudes = np.abs(values)
    threshold_rank = len(values) - count
    threshold = np.partition(magnitudes, threshold_rank)[threshold_rank]
    tie_count = count
    for magnitude in magnitudes:
        tie_count -= magnitude > threshold
    support = np.empty(count, np.int64)
    selected_count = 0
    for index, magnitude in enumerate(magnitudes):
        if magnitude > threshold or (magnitude == threshold and tie_count > 0):
            tie_count -= magnitude == threshold
            support[selected_count] = index
            selected_count += 1
    return support


@jit_inline
def extract_submatrix(matrix: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Return the rows and columns `support` of `matrix`."""
    block = np.empty((len(support), len(support)))
    for i, row in enumerate(support):
        for j, column in enumerate(support):
            block[i, j] = matrix[row, column]
    return block


@jit_inline
def multiply_sparse_vector(matrix: np.ndarray, support: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `matrix` @ x for a symmetric matrix, where x equals `vector` on `support` and is zero elsewhere."""
    product = np.zeros(len(matrix))
    for i, row in enumerate(support):
        weight = vector[i]
        for column in range(len(matrix)):
            product[column] += weight * matrix[row, column]
    return product


@jit_inline
def compute_leading_eigenpair(block: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the leading eigenpair of `block` from a full eigendecomposition."""
    values, vectors = np.linalg.eigh(block)
    return values[-1], vectors[:, -1].copy()


@jit_inline
def estimate_leading_eigenpair(block: np.ndarray, start: np.ndarray, tolerance: float) -> tuple[float, np.ndarray]:
    """Return the leading eigenpair of `block` by restarted Lanczos iteration, to a relative residual of `tolerance`.

    The value is never below the Rayleigh quotient of `start`.
    """
    if len(block) <= LANCZOS_BASIS_SIZE:
        return compute_leading_eigenpair(block)
    value = 0.0
    vector = start if np.dot(start, start) > 0 else np.ones(len(block))
    basis = np.empty((LANCZOS_BASIS_SIZE, len(block)))
    projected_block = np.zeros((LANCZOS_BASIS_SIZE, LANCZOS_BASIS_SIZE))
    for _ in range(200):
        norm = np.sqrt(np.dot(vector, vector))
        basis_size = 0
        while basis_size < LANCZOS_BASIS_SIZE:
            for i in range(len(block)):
                basis[basis_size, i] = vector[i] / norm
            vector = np.dot(block, basis[basis_size])
            initial_norm = np.sqrt(np.dot(vector, vector))
            for j in range(basis_size, -1, -1):
                inner_product = np.dot(basis[j], vector)
                projected_block[basis_size, j] = inner_product
                projected_block[j, basis_size] = inner_product
                for i in range(len(block)):
                    vector[i] -= inner_product * basis[j, i]
            norm = np.sqrt(np.dot(vector, vector))
            basis_size += 1
            if norm <= 1e-5 * initial_norm:  # cancellation has made the remainder non-orthogonal
                break
        value, coefficients = compute_leading_eigenpair(extract_submatrix(projected_block, np.arange(basis_size)))
        vector = np.dot(coefficients, basis[:basis_size])
        if norm * abs(coefficients[-1]) <= tolerance * abs(value):
            break
        if basis_size == 1:  # Lanczos breaks down near the eigenvector, but a power step still converges
            vector = np.dot(block, vector)
    return value, vector / np.sqrt(np.dot(vector, vector))


@jit_inline
def _fit_support_inline(covariance: np.ndarray, support: np.ndarray, direction: np.ndarray) -> Candidate:
    """Return the unit vector on `support` with the largest variance. Kernels call this, not `fit_support`."""
    block = extract_submatrix(covariance, support)
    variance, vector = estimate_leading_eigenpair(block, direction[support], RESIDUAL_TOLERANCE)
    return variance, support, vector


@jit_kernel
def fit_support(covariance: np.ndarray, support: np.ndarray, direction: np.ndarray) -> Candidate:
    """Return the unit vector on `support` with the largest variance, iterating from `direction[support]`."""
    return _fit_support_inline(covariance, support, direction)


@jit_kernel
def run_truncated_power(covariance: np.ndarray, direction: np.ndarray, nonzeros: int) -> Candidate:
    """Return a local maximum of the variance with `nonzeros` non-zeros, by truncated power steps from `direction`.

    Each step multiplies by `covariance`, keeps the largest entries and refits the vector on that support.
    """
    variance, support, vector = _fit_support_inline(covariance, select_support(direction, nonzeros), direction)
    while True:
        direction = multiply_sparse_vector(covariance, support, vector)
        candidate = _fit_support_inline(covariance, select_support(direction, nonzeros), direction)
        if candidate[0] <= variance + MIN_RELATIVE_GAIN * abs(variance):
            return variance, support, vector
        variance, support, vector = candidate


@jit_kernel
def _rank_swaps(
    covariance: np.ndarray, variance: float, support: np.ndarray, vector: np.ndarray, product: np.ndarray
) -> np.ndarray:
    """Return MAX_SWAP_TRIALS swaps as rows (index into `support`, new column), by descending score, padded with -1.

    Removing a column leaves a unit vector u. The score is the largest variance in the span of u and the new column.
    """
    variances = np.empty(len(covariance))
    for column in range(len(covariance)):
        variances[column] = covariance[column, column]
    is_in_support = np.zeros(len(covariance), np.bool_)
    for column in support:
        is_in_support[column] = True
    scores = np.full(MAX_SWAP_TRIALS, -np.inf)
    swaps = np.full((MAX_SWAP_TRIALS, 2), -1)
    for index in select_support(2 - np.abs(vector), min(len(support), MAX_REMOVAL_CANDIDATES)):  # smallest loadings
        removed_column = support[index]
        weight = vector[index]
        squared_norm = 1 - weight * weight
        normalizer = 1 / squared_norm if squared_norm > 1e-12 else 0.0
        u_variance = (
            variance - 2 * weight * product[removed_column] + weight * weight * variances[removed_column]
        ) * normalizer
        for column in range(len(covariance)):
            coupling = product[column] - weight * covariance[removed_column, column]
            half_gap = (u_variance - variances[column]) / 2
            score = u_variance - half_gap + np.sqrt(half_gap * half_gap + coupling * coupling * normalizer)
            if score > scores[-1] and not is_in_support[column]:
                slot = MAX_SWAP_TRIALS - 1
                while slot > 0 and score > scores[slot - 1]:
                    scores[slot] = scores[slot - 1]
                    swaps[slot, 0] = swaps[slot - 1, 0]
                    swaps[slot, 1] = swaps[slot - 1, 1]
                    slot -= 1
                scores[slot] = score
                swaps[slot, 0] = index
                swaps[slot, 1] = column
    return swaps


def _increase_variance_by_swaps(covariance: np.ndarray, candidate: Candidate) -> Candidate:
    """Replace single columns of the support of `candidate` while that increases its variance."""
    while True:
        variance, support, vector = candidate
        product = vector @ covariance[support]
        for index, column in _rank_swaps(covariance, variance, support, vector, product).tolist():
            if index < 0:
                return candidate
            new_support = support.copy()
            new_support[index] = column
            new_support.sort()
            trial = fit_support(covariance, new_support, product)
            if trial[0] > variance + MIN_RELATIVE_GAIN * abs(variance):
                candidate = trial
                break
        else:
            return candidate


def _search_component_from_pivots(covariance: np.ndarray, pivots: list[int], nonzeros: int) -> Candidate:
    """Run the truncated power iteration from each row `pivots` of `covariance`. Return the highest-variance result."""
    return max((run_truncated_power(covariance, row, nonzeros) for row in covariance[pivots]), key=_get_variance)


def search_component(covariance: np.ndarray, nonzeros: int, directions: list[np.ndarray]) -> Candidate:
    """Return the candidate of largest variance with `nonzeros` non-zeros, from multistart power steps and swaps.

    The starts are `directions`, the variances, and the rows with the largest variances or neighbor scores.
    """
    variances = covariance.diagonal().copy()
    pivots = find_top_indices(variances, VARIANCE_PIVOT_COUNT)
    starts = [variances] if nonzeros == 1 else [*directions, variances, *covariance[pivots]]
    candidates = (run_truncated_power(covariance, np.ascontiguousarray(start), nonzeros) for start in starts)
    candidates_by_support = {candidate[1].tobytes(): candidate for candidate in candidates}
    swap_starts = sorted(candidates_by_support.values(), key=_get_variance, reverse=True)[:MAX_SWAP_STARTS]
    if nonzeros > 1:
        visited_columns = {column for _, support, _ in candidates_by_support.values() for column in support.tolist()}
        neighbor_pivots = find_exact_neighbors(covariance, nonzeros).select_pivots(NEIGHBOR_PIVOT_COUNT)
        # A pivot in a support found above usually converges to it again. The highest-scoring one is always tried.
        neighbor_pivots[1:] = [pivot for pivot in neighbor_pivots[1:] if pivot not in visited_columns]
        neighbor_candidate = _search_component_from_pivots(covariance, neighbor_pivots, nonzeros)
        if neighbor_candidate[0] > swap_starts[-1][0] and neighbor_candidate[1].tobytes() not in candidates_by_support:
            swap_starts.append(neighbor_candidate)
    return max((_increase_variance_by_swaps(covariance, start) for start in swap_starts), key=_get_variance)


def compute_greedy_path(covariance: np.ndarray, max_nonzeros: int) -> list[Candidate]:
    """Return a maximum-variance candidate for each support size up to `max_nonzeros`, by forward selection and swaps.

    Each step also restarts from the neighbor pivots, since the optimal support need not contain the previous one.
    """
    variances = covariance.diagonal()
    path = [search_component(covariance, 1, [])]
    for nonzeros in range(2, max_nonzeros + 1):
        variance, support, vector = path[-1]
        product = vector @ covariance[support]
        scores = (variance + variances) / 2 + np.hypot((variance - variances) / 2, product)
        scores[support] = -np.inf
        extended_candidate = fit_support(covariance, np.sort(np.append(support, np.argmax(scores))), product)
        extended_candidate = _increase_variance_by_swaps(covariance, extended_candidate)
        if nonzeros <= MAX_NEIGHBORS + 1:  # the neighbor scores are the same for all larger supports
            pivots = find_exact_neighbors(covariance, nonzeros).select_pivots(NEIGHBOR_PIVOT_COUNT)
        restarted_candidate = _search_component_from_pivots(covariance, pivots, nonzeros)
        has_higher_variance = restarted_candidate[0] > extended_candidate[0] + MIN_RELATIVE_GAIN * abs(
            extended_candidate[0]
        )
        path.append(
            _increase_variance_by_swaps(covariance, restarted_candidate) if has_higher_variance else extended_candidate
        )
    return path
