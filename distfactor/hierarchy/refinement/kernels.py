"""Numba kernels of the refinement. They sum each node's edge weights by the tree vertices of its neighbours.

For one node, `direct_weights[v]` is its weight to the nodes assigned to vertex v, and `subtree_weights[v]` is its
weight to all nodes in the subtree of v. Both are scratch arrays that are zero between nodes.
"""

from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...kernels.hashing import splitmix64
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.spmm import needs_prefetching, prefetch_column
from ...kernels.tile_block import TileBlock, get_kernel_weights
from ...kernels.tile_encoding import decode_column, decode_row
from ..topology import find_common_ancestor


class NeighbourLists(NamedTuple):
    """The tree vertices and edge weights of the neighbours of each row of a stripe, without self-loops."""

    starts: Array  # row i has the items from `starts[i]` up to `stops[i]`
    stops: Array
    vertices: Array
    weights: Array  # empty if every weight is 1


def build_neighbour_lists(stripe: TileBlock, vertices: Array, is_selected: Array) -> NeighbourLists:
    """List the neighbours' `vertices` for the rows of `stripe` that `is_selected` marks. Other rows get empty lists."""
    tile_arguments = (stripe.offsets[0], stripe.entries, get_kernel_weights(stripe), stripe.columns.bucket_rows)
    return NeighbourLists(*_group_neighbours_by_row(*tile_arguments, stripe.rows.start, vertices, is_selected))


@jit_kernel
def draw_random_mask(start: int, stop: int, seed: int) -> Array:
    """Return a random boolean for each of the rows `start` to `stop`, determined by the row index and `seed`."""
    mask = np.empty(stop - start, np.bool_)
    hashed_seed = splitmix64(np.uint64(seed) + np.uint64(1))
    for row in range(start, stop):
        mask[row - start] = splitmix64(hashed_seed + np.uint64(row)) & np.uint64(1)
    return mask


@jit_kernel
def _group_neighbours_by_row(
    offsets: Array,
    entries: Array,
    weights: Array,
    bucket_rows: int,
    first_row: int,
    vertices: Array,
    is_selected: Array,
) -> tuple[Array, Array, Array, Array]:
    """Counting-sort the entries of a stripe by row, and return the fields of `NeighbourLists`."""
    starts = np.zeros(len(is_selected) + 1, np.uint32)
    for entry in entries:
        starts[np.uint64(decode_row(entry)) + np.uint64(1)] += 1
    for row in range(len(is_selected)):
        starts[row + 1] = starts[row] + starts[row + 1] * is_selected[row]
    # Unselected rows all write to one extra position, which is faster than a branch.
    discard_position = starts[-1]
    cursors = starts[:-1].copy()
    cursors[~is_selected] = discard_position
    neighbour_vertices = np.empty(discard_position + 1, np.int32)
    neighbour_weights = np.empty(discard_position + 1 if len(weights) else 0)
    for tile in range(len(offsets) - 1):
        column_vertices = vertices[tile * bucket_rows :]
        diagonal_shift = first_row - tile * bucket_rows
        should_prefetch = needs_prefetching(offsets[tile + 1] - offsets[tile], bucket_rows)
        for index in range(offsets[tile], offsets[tile + 1]):
            if should_prefetch:
                prefetch_column(column_vertices, entries, index)
            row = decode_row(np.int64(entries[np.uint64(index)]))
            column = decode_column(np.int64(entries[np.uint64(index)]))
            position = cursors[np.uint64(row)]
            if column != row + diagonal_shift:
                neighbour_vertices[position] = column_vertices[np.uint64(column)]
                cursors[np.uint64(row)] = position + (position != discard_position)
                if len(weights):
                    neighbour_weights[position] = weights[np.uint64(index)]
    cursors[~is_selected] = starts[:-1][~is_selected]
    return starts, cursors, neighbour_vertices, neighbour_weights


@jit_inline
def _sum_weights_by_vertex(
    neighbours: NeighbourLists,
    row: int,
    parents: Array,
    direct_weights: Array,
    subtree_weights: Array,
    adjacent_vertices: Array,
) -> int:
    """Sum the edge weights of `row` by vertex into `direct_weights` and `subtree_weights`.

    Writes the distinct vertices of the row's neighbours to `adjacent_vertices`, and returns their count.
    """
    adjacent_count = 0
    for index in range(neighbours.starts[row], neighbours.stops[row]):
        vertex = np.uint64(neighbours.vertices[np.uint64(index)])
        adjacent_vertices[np.uint64(adjacent_count)] = vertex
        adjacent_count += direct_weights[vertex] == 0
        direct_weights[vertex] += neighbours.weights[np.uint64(index)] if len(neighbours.weights) else 1.0
    for index in range(adjacent_count):
        vertex = adjacent_vertices[index]
        weight = direct_weights[vertex]
        while vertex >= 0:
            subtree_weights[np.uint64(vertex)] += weight
            vertex = parents[np.uint64(vertex)]
    return adjacent_count


@jit_inline
def _clear_weights(
    adjacent_count: int, parents: Array, direct_weights: Array, subtree_weights: Array, adjacent_vertices: Array
) -> None:
    """Reset to zero the scratch weights that `_sum_weights_by_vertex` has set."""
    for index in range(adjacent_count):
        vertex = adjacent_vertices[index]
        direct_weights[vertex] = 0
        while vertex >= 0 and subtree_weights[np.uint64(vertex)]:
            subtree_weights[np.uint64(vertex)] = 0
            vertex = parents[np.uint64(vertex)]


@jit_inline
def _compute_log_likelihood(
    leaf: int, parents: Array, subtree_weights: Array, log_rate_ratios: Array, expected_weights: Array
) -> float:
    """Return the log-likelihood, up to a constant, of a node's `subtree_weights` if the node were in `leaf`."""
    log_likelihood = -subtree_weights[0] * expected_weights[leaf]
    vertex = leaf
    while vertex > 0:
        log_likelihood += subtree_weights[np.uint64(vertex)] * log_rate_ratios[np.uint64(vertex)]
        vertex = parents[np.uint64(vertex)]
    return log_likelihood


@jit_kernel
def move_to_most_likely_leaves(
    neighbours: NeighbourLists,
    row_vertices: Array,
    parents: Array,
    disassortative_ancestors: Array,
    sibling_leaves: Array,
    log_rate_ratios: Array,
    expected_weights: Array,
) -> int:
    """Set `row_vertices` to the most likely leaf of each row that has `neighbours`, and return how many rows moved.

    The candidates are the row's current leaf, its neighbours' leaves, and the `sibling_leaves` of their
    `disassortative_ancestors`.
    """
    vertex_count = len(parents)
    direct_weights = np.zeros(vertex_count)
    subtree_weights = np.zeros(vertex_count)
    adjacent_vertices = np.empty(vertex_count + 1, np.int32)
    moved_count = 0
    for row in range(len(row_vertices)):
        if neighbours.starts[row] == neighbours.stops[row]:
            continue
        adjacent_count = _sum_weights_by_vertex(
            neighbours, row, parents, direct_weights, subtree_weights, adjacent_vertices
        )
        most_likely_leaf = current_leaf = row_vertices[row]
        max_log_likelihood = _compute_log_likelihood(
            current_leaf, parents, subtree_weights, log_rate_ratios, expected_weights
        )
        max_log_likelihood += 1e-9 * subtree_weights[0]  # a margin against rounding error
        for index in range(adjacent_count):
            leaf = adjacent_vertices[index]
            ancestor = disassortative_ancestors[leaf]
            while True:
                if leaf != current_leaf:
                    log_likelihood = _compute_log_likelihood(
                        leaf, parents, subtree_weights, log_rate_ratios, expected_weights
                    )
                    if log_likelihood > max_log_likelihood:
                        most_likely_leaf = leaf
                        max_log_likelihood = log_likelihood
                if ancestor < 0:
                    break
                leaf = sibling_leaves[ancestor]
                ancestor = disassortative_ancestors[parents[ancestor]]
        _clear_weights(adjacent_count, parents, direct_weights, subtree_weights, adjacent_vertices)
        row_vertices[row] = most_likely_leaf
        moved_count += most_likely_leaf != current_leaf
    return moved_count


@jit_kernel
def regress_scores(
    neighbours: NeighbourLists,
    row_vertices: Array,
    scores: Array,
    parents: Array,
    levels: Array,
    taus: Array,
    normal_equations: Array,
    coefficients: Array,
) -> None:
    """Either accumulate `normal_equations` from the known `scores`, or predict the NaN `scores`, in place.

    - If `coefficients` is empty, add each known score's terms to `normal_equations`, and leave `scores` unchanged.
    - Otherwise, overwrite each NaN score with its prediction, clipped to [0, max s], and ignore `normal_equations`.

    Only rows that have `neighbours` are processed. Each vertex with a nonzero value in `levels` has a model s ≈ ax + by
    of the score s, where x and y are a node's weights to its own side of the split and to the other side, divided by
    √(degree + τ). A τ of 0 in `taus` means no division. A row of `normal_equations` is
    (Σxx, Σxy, Σyy, Σxs, Σys, max s), and a row of `coefficients` is (a, b, max s).
    """
    vertex_count = len(parents)
    direct_weights = np.zeros(vertex_count)
    subtree_weights = np.zeros(vertex_count)
    adjacent_vertices = np.empty(vertex_count + 1, np.int32)
    for row in range(len(row_vertices)):
        if neighbours.starts[row] == neighbours.stops[row]:
            continue
        adjacent_count = _sum_weights_by_vertex(
            neighbours, row, parents, direct_weights, subtree_weights, adjacent_vertices
        )
        vertex = row_vertices[row]
        while vertex > 0:
            parent = parents[vertex]
            level = levels[vertex]
            if level:
                scale = 1 / np.sqrt(subtree_weights[parent] + taus[parent]) if taus[parent] else 1.0
                x = subtree_weights[vertex] * scale
                y = (subtree_weights[parent] - subtree_weights[vertex]) * scale
                score = scores[row, level - 1]
                if len(coefficients) and np.isnan(score):
                    prediction = coefficients[vertex, 0] * x + coefficients[vertex, 1] * y
                    scores[row, level - 1] = min(max(prediction, 0), coefficients[vertex, 2])
                elif not len(coefficients) and not np.isnan(score):
                    for index, term in enumerate((x * x, x * y, y * y, x * score, y * score)):
                        normal_equations[vertex, index] += term
                    normal_equations[vertex, 5] = max(normal_equations[vertex, 5], score)
            vertex = parent
        _clear_weights(adjacent_count, parents, direct_weights, subtree_weights, adjacent_vertices)


@jit_kernel
def copy_valid_scores(
    scores: Array, old_vertices: Array, new_vertices: Array, parents: Array, old_levels: Array, new_levels: Array
) -> Array:
    """Return a new score matrix with the `scores` that remain valid after nodes have moved, and NaN elsewhere.

    A node's score at a split remains valid if its vertices in `old_vertices` and `new_vertices` are both below the same
    child v of that split. The score is copied from level `old_levels[v]` to level `new_levels[v]`, or dropped if
    `new_levels[v]` is 0, which marks a removed split.
    """
    new_scores = np.full((new_levels.max(), len(scores)), np.nan, np.float32).T
    for row in range(len(scores)):
        vertex = find_common_ancestor(parents, old_vertices[row], new_vertices[row])
        while vertex > 0:
            if new_levels[vertex]:
                new_scores[row, new_levels[vertex] - 1] = scores[row, old_levels[vertex] - 1]
            vertex = parents[vertex]
    return new_scores
