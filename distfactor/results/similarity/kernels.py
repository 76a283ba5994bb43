"""Kernels of the vector index. A matrix of vectors has one row for each dimension, and one column for each vector."""

import numpy as np

from ..._typing import Array
from ...kernels.jit import jit_inline, jit_kernel

MAX_CELL_ROWS = 512

_SAMPLE_ROWS = 32  # the number of vectors from which a split is chosen
_ROUNDING_MARGIN = 1e-12  # added to each bound, relative to the magnitude of its terms


@jit_inline
def _choose_split(vectors: Array, scales: Array, indices: Array) -> tuple[int, float]:
    """Return the dimension of largest variance in a sample of the scaled `vectors` at `indices`, and its mean."""
    step = len(indices) // _SAMPLE_ROWS
    best_dimension, best_mean, best_variance = 0, 0.0, -1.0
    for dimension in range(len(vectors)):
        total = square_total = 0.0
        for position in range(_SAMPLE_ROWS):
            index = indices[position * step]
            value = vectors[dimension, index] * scales[index]
            total += value
            square_total += value * value
        variance = square_total - total * total / _SAMPLE_ROWS
        if variance > best_variance:
            best_dimension, best_mean, best_variance = dimension, total / _SAMPLE_ROWS, variance
    return best_dimension, best_mean


@jit_kernel
def split_into_cells(vectors: Array, scales: Array, indices: Array) -> Array:
    """Reorder `indices` into the leaves of a k-d tree over `vectors` × `scales`, and return the leaves' bounds."""
    is_cell_start = np.zeros(len(indices) + 1, np.bool_)
    is_cell_start[-1] = True
    upper_indices = np.empty_like(indices)
    stack = [(0, len(indices))]
    while stack:
        start, stop = stack.pop()
        is_cell_start[start] = True
        if stop - start <= MAX_CELL_ROWS:
            continue
        cell = indices[start:stop]
        dimension, threshold = _choose_split(vectors, scales, cell)
        values = vectors[dimension]
        lower_count = upper_count = 0
        for position in range(len(cell)):  # a stable partition without branches
            index = cell[position]
            is_lower = values[index] * scales[index] < threshold
            cell[lower_count] = index
            upper_indices[upper_count] = index
            lower_count += is_lower
            upper_count += not is_lower
        for position in range(upper_count):
            cell[lower_count + position] = upper_indices[position]
        # Any division is correct, and one this uneven, as of equal vectors, would make the tree too deep.
        middle = start + (lower_count if 64 * min(lower_count, upper_count) > len(cell) else len(cell) // 2)
        stack.append((start, middle))
        stack.append((middle, stop))
    return np.flatnonzero(is_cell_start)


@jit_kernel
def gather_cells(vectors: Array, scales: Array, indices: Array, bounds: Array, cells: Array, boxes: Array) -> None:
    """Write the `vectors` of each cell to `cells` as a matrix, and their scaled minima and maxima to `boxes`."""
    width = len(vectors)
    sorted_scales = scales[indices]
    for dimension in range(width):
        values = vectors[dimension]
        for cell in range(len(bounds) - 1):
            start, row_count = bounds[cell], bounds[cell + 1] - bounds[cell]
            output = cells[start * width + dimension * row_count :]
            minimum, maximum = np.inf, -np.inf
            for position in range(row_count):
                value = values[indices[start + position]]
                output[position] = value
                value *= sorted_scales[start + position]
                minimum = min(minimum, value)
                maximum = max(maximum, value)
            boxes[0, dimension, cell] = minimum
            boxes[1, dimension, cell] = maximum


@jit_kernel
def compute_score_bounds(queries: Array, boxes: Array, is_cosine: bool) -> Array:
    """Return an upper bound on the score of each row of `queries` with any vector in each of `boxes`.

    The cosine of unit vectors is 1 − distance² / 2, which gives a tighter bound than their inner product.
    """
    score_bounds = np.full((len(queries), boxes.shape[2]), 1.0 + _ROUNDING_MARGIN if is_cosine else 0.0)
    for query in range(len(queries)):
        query_bounds = score_bounds[query]
        for dimension in range(queries.shape[1]):
            value = queries[query, dimension]
            minima, maxima = boxes[0, dimension], boxes[1, dimension]
            if is_cosine:
                for cell in range(len(query_bounds)):
                    distance = max(max(minima[cell] - value, value - maxima[cell]), 0.0)
                    query_bounds[cell] -= 0.5 * distance * distance
            else:
                corners = maxima if value > 0 else minima
                for cell in range(len(query_bounds)):
                    term = value * corners[cell]
                    query_bounds[cell] += term + _ROUNDING_MARGIN * abs(term)
    return score_bounds


@jit_inline
def _compute_inner_products(query: Array, cell: Array, products: Array) -> None:
    """Set `products` to the inner products of `query` with the columns of `cell`, four dimensions at a time."""
    products[:] = 0.0
    unrolled_width = len(query) // 4 * 4
    for first in range(0, unrolled_width, 4):
        q0, q1, q2, q3 = query[first], query[first + 1], query[first + 2], query[first + 3]
        x0, x1, x2, x3 = cell[first], cell[first + 1], cell[first + 2], cell[first + 3]
        for row in range(len(products)):
            products[row] += (q0 * x0[row] + q1 * x1[row]) + (q2 * x2[row] + q3 * x3[row])
    for dimension in range(unrolled_width, len(query)):
        for row in range(len(products)):
            products[row] += query[dimension] * cell[dimension, row]


@jit_inline
def _ranks_below(score: float, key: int, other_score: float, other_key: int) -> bool:
    return score < other_score or (score == other_score and key > other_key)


@jit_inline
def _replace_heap_root(scores: Array, keys: Array, score: float, key: int) -> None:
    """Replace the lowest-ranked item of the heap in `scores` and `keys` by `score` and `key`, and sift it down."""
    index = 0
    while 2 * index + 1 < len(scores):
        child = 2 * index + 1
        if child + 1 < len(scores) and _ranks_below(scores[child + 1], keys[child + 1], scores[child], keys[child]):
            child += 1
        if not _ranks_below(scores[child], keys[child], score, key):
            break
        scores[index], keys[index] = scores[child], keys[child]
        index = child
    scores[index], keys[index] = score, key


@jit_inline
def _contains_value(sorted_values: Array, value: int) -> bool:
    low, high = 0, len(sorted_values)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sorted_values[middle] < value else (low, middle)
    return low < len(sorted_values) and sorted_values[low] == value


@jit_kernel
def scan_cells(
    queries: Array,
    cells: Array,
    keys: Array,
    bounds: Array,
    is_cosine: bool,
    is_selected: Array,
    score_bounds: Array,
    excluded_pairs: Array,
    top_scores: Array,
    top_keys: Array,
) -> None:
    """Update each query's heap in `top_scores` and `top_keys` from its cells in `is_selected[query]`.

    A cell is skipped if its bound in `score_bounds` is below the heap. The low 32 bits of a key are the vector's row,
    and `excluded_pairs` has the sorted values query × 2³² + row that must not be returned.
    """
    width = queries.shape[1]
    product_buffer = np.empty(MAX_CELL_ROWS)
    scale_buffer = np.ones(MAX_CELL_ROWS)
    for cell_index in range(len(bounds) - 1):
        start, row_count = bounds[cell_index], bounds[cell_index + 1] - bounds[cell_index]
        cell = cells[start * width : (start + row_count) * width].reshape(width, row_count)
        products, scales = product_buffer[:row_count], scale_buffer[:row_count]
        needs_scales = is_cosine
        for query in range(len(queries)):
            if not is_selected[query, cell_index] or score_bounds[query, cell_index] < top_scores[query, 0]:
                continue
            if needs_scales:
                needs_scales = False
                scales[:] = 0.0
                for dimension in range(width):
                    for row in range(row_count):
                        scales[row] += np.float64(cell[dimension, row]) ** 2
                for row in range(row_count):
                    scales[row] = 1 / np.sqrt(scales[row])
            _compute_inner_products(queries[query], cell, products)
            threshold = top_scores[query, 0]
            candidate_count = 0
            for row in range(row_count):
                products[row] *= scales[row]
                candidate_count += products[row] >= threshold
            for row in range(row_count if candidate_count else 0):
                if products[row] >= threshold:
                    key = keys[start + row]
                    is_better = _ranks_below(threshold, top_keys[query, 0], products[row], key)
                    if is_better and not _contains_value(excluded_pairs, (query << 32) | (key & 0xFFFFFFFF)):
                        _replace_heap_root(top_scores[query], top_keys[query], products[row], key)
                        threshold = top_scores[query, 0]
