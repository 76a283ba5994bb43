"""Graphs with known hitting times, and dense reference implementations of the definitions."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import shortest_path


def build_path(node_count):
    """Return the sparse adjacency matrix of an undirected path."""
    return scipy.sparse.diags_array([np.ones(node_count - 1)] * 2, offsets=[-1, 1]).tocsr()


def build_cycle(node_count, directed=False):
    """Return the dense adjacency matrix of a cycle."""
    forward = np.roll(np.eye(node_count), 1, axis=1)
    return forward if directed else forward + forward.T


def build_grid(side_length):
    """Return the sparse adjacency matrix of a `side_length` × `side_length` grid."""
    return scipy.sparse.kronsum(build_path(side_length), build_path(side_length)).tocsr()


def build_ill_scaled_graph(size, orders=4, seed=0):
    """Build a path with `size` random chords. All weights are log-uniform from 10**-`orders` to 10**`orders`."""
    rng = np.random.default_rng(seed)
    endpoints = np.hstack([[np.arange(size - 1), np.arange(1, size)], rng.integers(size, size=(2, size))])
    weights = 10 ** rng.uniform(-orders, orders, endpoints.shape[1])
    matrix = scipy.sparse.coo_array((weights, tuple(endpoints)), (size, size))
    return (matrix + matrix.T).tocsr()


def generate_random_graph(rng, kind, size, degree, weighted):
    """Generate a dense matrix with self-loops, and often with several components and nodes without out-edges."""
    shape = (size, size // 2 + 1) if kind == "bipartite" else (size, size)
    matrix = (rng.random(shape) < degree / size) * (rng.uniform(0.1, 5, shape) if weighted else 1.0)
    matrix[0, 1] = 1
    return np.triu(matrix) + np.triu(matrix, 1).T if kind == "undirected" else matrix


def bipartite_to_undirected(matrix):
    """Return [[0, A], [Aᵀ, 0]] for the biadjacency `matrix` A."""
    row_count, column_count = matrix.shape
    return np.block([[np.zeros((row_count, row_count)), matrix], [matrix.T, np.zeros((column_count, column_count))]])


def generate_planted_block(rng, size=2000, block_size=200):
    """Generate a random graph whose first `block_size` nodes form a dense community."""
    is_member = np.arange(size) < block_size
    edge_probabilities = np.where(
        is_member[:, None] & is_member, 0.15, np.where(is_member[:, None] | is_member, 0.005, 0.02)
    )
    upper_triangle = np.triu(rng.random((size, size)) < edge_probabilities, 1)
    return scipy.sparse.csr_array((upper_triangle | upper_triangle.T).astype(float))


def compute_transition_matrix(matrix):
    degrees = matrix.sum(axis=1, keepdims=True)
    return matrix / np.where(degrees > 0, degrees, 1)


def has_path(matrix, destinations):
    """Return a mask of the nodes with a path to one of `destinations`."""
    return np.isfinite(shortest_path(matrix, unweighted=True)[:, destinations]).any(axis=1)


def compute_moments(matrix, seeds, prune=False):
    """Return the first three moments of the hitting time, one per row."""
    matrix = matrix.copy()
    matrix[seeds] = 0
    is_unreachable = ~has_path(matrix, seeds)
    is_infinite = is_unreachable if prune else has_path(matrix, is_unreachable)
    is_free = ~is_infinite & ~np.isin(np.arange(len(matrix)), seeds)
    free_transitions = compute_transition_matrix(matrix * ~is_infinite)[np.ix_(is_free, is_free)]
    system = np.eye(len(free_transitions)) - free_transitions
    moments = np.where(is_infinite, np.inf, np.zeros((3, 1)))
    moments[0, is_free] = first_moment = np.linalg.solve(system, np.ones(len(free_transitions)))
    moments[1, is_free] = second_moment = np.linalg.solve(system, 2 * first_moment - 1)
    moments[2, is_free] = np.linalg.solve(system, 1 + 3 * free_transitions @ (first_moment + second_moment))
    return moments


def compute_discounted_payoffs(matrix, seeds, payoffs, discount):
    """Return each node's mean of `discount` ** (hitting time) times the payoff of the seed that is hit."""
    transitions = compute_transition_matrix(matrix)
    transitions[seeds] = 0
    seed_payoffs = np.zeros(len(matrix))
    seed_payoffs[seeds] = payoffs
    return np.linalg.solve(np.eye(len(matrix)) - discount * transitions, seed_payoffs)


def compute_truncated_times(matrix, seeds, max_steps):
    """Return each node's mean hitting time of `seeds`, truncated at `max_steps`."""
    transitions = compute_transition_matrix(matrix) + np.diag(matrix.sum(axis=1) == 0)
    times = np.zeros(len(matrix))
    for _ in range(max_steps):
        times = 1 + transitions @ times
        times[seeds] = 0
    return times


def compute_plain_affinity(matrix, seeds):
    """Return each node's plain-affinity score for `seeds`, with negative infinity for nodes without a path to one."""
    degrees = matrix.sum(axis=1)
    is_reachable = has_path(matrix, seeds)
    active_seeds = [seed for seed in seeds if degrees[seed]]
    values = compute_discounted_payoffs(matrix, active_seeds, 1 / degrees[active_seeds], 0.98)
    means = compute_transition_matrix(matrix) @ np.log(0.01 + values * degrees[is_reachable].sum() / (degrees @ values))
    return np.where(is_reachable, np.where(means > 0, means * degrees ** (1 / 6), means), -np.inf)


def compute_pagerank(matrix, seeds, discount):
    """Return personalized PageRank with the damping factor `discount` and uniform restarts on `seeds`."""
    restart = np.isin(np.arange(len(matrix)), seeds) / len(seeds)
    return np.linalg.solve(
        np.eye(len(matrix)) - discount * compute_transition_matrix(matrix).T, (1 - discount) * restart
    )


def compute_prefix_cuts(matrix, order):
    """Return the cut and the volume of each prefix of `order`."""
    ordered = matrix[np.ix_(order, order)]
    return np.array([ordered[:size, size:].sum() for size in range(1, len(order) + 1)]), ordered.sum(axis=1).cumsum()
