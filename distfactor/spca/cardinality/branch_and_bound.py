"""Provably optimal supports by branch and bound (Berk and Bertsimas 2019).

A node of the search tree marks each column as excluded, free or included. The search is depth first and tries
inclusion first, so the open nodes fit in a stack with one row for each column.
"""

import time

import numpy as np

from ...kernels.jit import jit_inline, jit_kernel
from .truncated_power import Candidate, compute_leading_eigenpair, estimate_leading_eigenpair, extract_submatrix

MAX_FEATURE_COUNT = 1000
EXCLUDED, FREE, INCLUDED = range(3)
PRUNING_TOLERANCE = 1e-9  # relative excess of a node's bound over the incumbent variance up to which it is pruned


@jit_inline
def _sum_largest_weights(
    weights: np.ndarray, order: np.ndarray, state: np.ndarray, included_columns: np.ndarray, free_count: int
) -> float:
    """Sum the `weights` of `included_columns` and of the first `free_count` free columns in descending `order`."""
    total = 0.0
    for column in included_columns:
        total += weights[column]
    for column in order:
        if free_count == 0:
            break
        if state[column] == FREE:
            total += weights[column]
            free_count -= 1
    return total


@jit_inline
def _find_columns(state: np.ndarray, min_state: int) -> np.ndarray:
    """Return the indices of the columns whose `state` is at least `min_state`."""
    return np.nonzero(state >= min_state)[0].copy()


@jit_inline
def _compute_node_bound(weights: np.ndarray, orders: np.ndarray, state: np.ndarray, nonzeros: int) -> float:
    """Return the smaller of the trace bound and the row bound for the node `state`.

    The last row of `weights` is the diagonal of Σ, and the other rows are |Σ| with a zero diagonal.
    """
    included_columns = _find_columns(state, INCLUDED)
    free_count = nonzeros - len(included_columns)
    row_bound = -np.inf
    for row in range(len(state)):
        if state[row] != EXCLUDED:
            radius = _sum_largest_weights(
                weights[row], orders[row], state, included_columns, free_count - (state[row] == FREE)
            )
            row_bound = max(row_bound, weights[-1, row] + radius)
    return min(row_bound, _sum_largest_weights(weights[-1], orders[-1], state, included_columns, free_count))


@jit_kernel
def _visit_nodes(
    covariance: np.ndarray,
    weights: np.ndarray,
    orders: np.ndarray,
    nonzeros: int,
    stack: np.ndarray,
    parent_bounds: np.ndarray,
    depth: int,
    incumbent_support: np.ndarray,
    incumbent_variance: float,
    max_nodes: int,
) -> tuple[int, float]:
    """Visit up to `max_nodes` nodes of `stack`, and return the new `depth` and `incumbent_variance`.

    `incumbent_support` is overwritten with each support of higher variance.
    """
    for _ in range(max_nodes):
        if depth == 0:
            break
        depth -= 1
        state = stack[depth]
        included_columns = _find_columns(state, INCLUDED)
        allowed_columns = _find_columns(state, FREE)
        if len(included_columns) == nonzeros or len(allowed_columns) == nonzeros:
            support = included_columns if len(included_columns) == nonzeros else allowed_columns
            leaf_variance = compute_leading_eigenpair(extract_submatrix(covariance, support))[0]
            if leaf_variance > incumbent_variance:
                incumbent_variance = leaf_variance
                for index, column in enumerate(support):
                    incumbent_support[index] = column
            continue
        pruning_threshold = incumbent_variance + PRUNING_TOLERANCE * abs(incumbent_variance)
        bound = _compute_node_bound(weights, orders, state, nonzeros)
        if bound <= pruning_threshold:
            continue
        # A lower bound on the eigenvalue suffices to branch on a node, but pruning requires the exact eigenvalue.
        block = extract_submatrix(covariance, allowed_columns)
        eigenvalue, vector = estimate_leading_eigenpair(block, block[np.argmax(weights[-1][allowed_columns])], 1e-2)
        if eigenvalue <= pruning_threshold:
            eigenvalue, vector = compute_leading_eigenpair(block)
            if eigenvalue <= pruning_threshold:
                continue
        branch_column = 0
        max_magnitude = -1.0
        for index, column in enumerate(allowed_columns):
            if state[column] == FREE and abs(vector[index]) > max_magnitude:
                branch_column = column
                max_magnitude = abs(vector[index])
        for column in range(len(state)):
            stack[depth + 1, column] = state[column]
        stack[depth, branch_column] = EXCLUDED
        stack[depth + 1, branch_column] = INCLUDED
        parent_bounds[depth] = bound
        parent_bounds[depth + 1] = bound
        depth += 2
    return depth, incumbent_variance


def find_optimal_support(covariance: np.ndarray, incumbent: Candidate, time_limit: float) -> tuple[np.ndarray, float]:
    """Return the highest-variance support of the size of `incumbent`, and an upper bound on the optimal variance.

    The bound equals the variance of that support, unless the search exceeds `time_limit` seconds.
    """
    size = len(covariance)
    incumbent_variance = incumbent[0]
    incumbent_support = incumbent[1].copy()
    weights = np.vstack([np.abs(covariance), covariance.diagonal()])
    np.fill_diagonal(weights, 0.0)
    orders = np.argsort(-weights, axis=1, kind="stable")
    stack = np.full((size + 2, size), FREE, np.int8)
    parent_bounds = np.full(size + 2, np.inf)  # the bound of each open node's parent
    depth = 1
    deadline = time.monotonic() + time_limit
    max_nodes = max(1, 200_000 // size**2)  # nodes per kernel call; the deadline and Ctrl-C are checked between calls
    while depth > 0 and time.monotonic() < deadline:
        depth, incumbent_variance = _visit_nodes(
            covariance,
            weights,
            orders,
            len(incumbent_support),
            stack,
            parent_bounds,
            depth,
            incumbent_support,
            incumbent_variance,
            max_nodes,
        )

    bound = incumbent_variance
    for state, parent_bound in zip(stack[:depth], parent_bounds, strict=False):
        if parent_bound > bound:
            allowed_columns = np.flatnonzero(state != EXCLUDED)
            bound = max(
                bound, min(parent_bound, np.linalg.eigvalsh(covariance[np.ix_(allowed_columns, allowed_columns)])[-1])
            )
    return incumbent_support, bound
