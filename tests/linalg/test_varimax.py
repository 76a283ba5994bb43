"""Varimax, against planted factors and a reference iteration."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.engine import Session, Tall
from distfactor.linalg.varimax import compute_varimax
from distfactor.runtime.partitioning import AxisPartition


def compute_reference_varimax(x):
    """Return the rotation of `x` and the iteration count, from the standard varimax iteration without extrapolation."""
    rotation = np.eye(x.shape[1])
    for iteration_count in range(1, 5000):
        rotated = x @ rotation
        left_vectors, _, right_vectors_transposed = np.linalg.svd(
            x.T @ (rotated**3 - rotated * (rotated**2).mean(axis=0))
        )
        previous_rotation = rotation
        rotation = left_vectors @ right_vectors_transposed
        if np.abs(rotation - previous_rotation).max() <= 1e-10:
            return rotation, iteration_count
    raise AssertionError(f"The reference varimax did not converge in {iteration_count} iterations.")


@pytest.mark.parametrize(("rank", "seed"), [(3, 0), (5, 1), (8, 2), (12, 3), (33, 4)])
def test_varimax_extrapolation_reaches_reference_optimum_in_fewer_iterations(rank, seed):
    rng = np.random.default_rng(seed)
    x = np.linalg.qr(rng.laplace(size=(2000, rank)) @ rng.normal(size=(rank, rank)))[0]
    expected, reference_iteration_count = compute_reference_varimax(x)
    with Session(x.nbytes) as session:
        actual = compute_varimax(Tall.from_array(session, AxisPartition(2000, 2000), x))
    assert actual.converged
    assert actual.iteration_count < 0.8 * reference_iteration_count
    assert_allclose(actual.matrix, expected, atol=1e-8)


@pytest.mark.parametrize(("row_count", "rank"), [(3000, 2), (3000, 7), (3000, 40), (90_000, 34)])
def test_varimax_inverts_rotation_of_disjoint_factors(rng, row_count, rank):
    planted_factors = np.eye(rank)[np.arange(row_count) % rank] * rng.exponential(size=(row_count, 1))
    planted_factors /= np.linalg.norm(planted_factors, axis=0)
    rotation = np.linalg.qr(rng.normal(size=(rank, rank)))[0]
    graph = distfactor.read_graph(scipy.sparse.eye_array(row_count))
    with graph.session("test", 16 * rank) as session:
        actual = compute_varimax(Tall.from_array(session, graph.rows.axis, planted_factors @ rotation))
    assert actual.converged
    assert_allclose(np.abs(rotation @ actual.matrix).max(axis=0), 1, atol=1e-6)
