"""The approximate Cholesky factor, and the Laplacian solver that it preconditions."""

import numpy as np
import pytest

from distfactor.linalg.linear_systems import approximate_cholesky


def build_dense_system(sources, targets, weights, diagonal_excess):
    """Return L + diag(`diagonal_excess`), for the Laplacian L of the weighted edges."""
    adjacency = np.zeros((len(diagonal_excess),) * 2)
    np.add.at(adjacency, (sources, targets), weights)
    adjacency += adjacency.T
    return np.diag(adjacency.sum(axis=1) + diagonal_excess) - adjacency


@pytest.mark.parametrize("seed", range(5))
def test_factor_of_tree_with_parallel_edges_is_exact(seed):
    rng = np.random.default_rng(seed)
    targets = np.tile(np.arange(1, 60), 2)
    sources = np.tile(rng.integers(targets[:59]), 2)
    weights, diagonal_excess = rng.lognormal(size=len(sources)), rng.random(60)
    order, pivots, offsets, neighbors, multipliers = approximate_cholesky._factorize_laplacian(
        sources, targets, weights.copy(), diagonal_excess.copy()
    )
    lower = np.eye(60)[:, order]
    lower[neighbors, np.arange(60).repeat(np.diff(offsets))] = -multipliers
    assert len(neighbors) == 59
    expected = build_dense_system(sources, targets, weights, diagonal_excess)
    np.testing.assert_allclose(lower * pivots @ lower.T, expected, atol=1e-12)


@pytest.mark.parametrize("edge_count", [0, 30, 300, 3000])
def test_solution_matches_dense_solve_on_multigraph(edge_count):
    rng = np.random.default_rng(edge_count)
    sources = rng.integers(40, size=edge_count)
    targets = (sources + rng.integers(1, 40, edge_count)) % 40
    system = sources, targets, rng.lognormal(0, 2, edge_count), rng.lognormal(-3, 1, 40)
    b = rng.random(40)
    expected = np.linalg.solve(build_dense_system(*system), b)
    np.testing.assert_allclose(approximate_cholesky._solve_laplacian_system(*system, b), expected, rtol=1e-8)
