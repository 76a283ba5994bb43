"""Block Lanczos derives its residual norms from the recurrence, so these tests check them against the matrix."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distfactor
from distfactor.linalg.eigen.block_lanczos import compute_eigenpairs


def compute_verified_eigenvalues(matrix, count, dtype, tol):
    """Return the `count` largest eigenvalues, after asserting that their vectors are orthonormal and meet `tol`."""
    graph = distfactor.read_graph(matrix)
    with graph.session("test", 1000) as session:
        ritz_pairs = compute_eigenpairs(
            graph.matrix(session), count, tol=tol, max_passes=5000, which="largest", dtype=dtype
        )
        vectors = ritz_pairs.vectors.to_array().astype(float)
    values = ritz_pairs.values[:count]
    assert ritz_pairs.converged
    assert_allclose(vectors.T @ vectors, np.eye(count), atol=tol)
    assert (np.linalg.norm(matrix @ vectors - vectors * values, axis=0) <= 1.2 * tol * values).all()
    return values


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 1e-4), (np.float64, 1e-10)])
def test_lanczos_matches_path_graph_closed_form_after_many_restarts(dtype, tol):
    node_count = 1100
    path_adjacency = scipy.sparse.diags_array([np.ones(node_count - 1)] * 2, offsets=[-1, 1]).tocsr()
    expected = 2 * np.cos(np.pi * np.arange(1, 6) / (node_count + 1))
    assert_allclose(compute_verified_eigenvalues(path_adjacency, 5, dtype, tol), expected, rtol=tol)


@given(
    count=st.integers(1, 30),
    outlier=st.sampled_from([1, 3, 10, 30]),
    use_float32=st.booleans(),
    seed=st.integers(0, 99),
)
def test_lanczos_residuals_meet_tol_with_outlying_eigenvalue(count, outlier, use_float32, seed):
    diagonal = np.random.default_rng(seed).random(1500) ** 2
    diagonal[0] = outlier
    dtype, tol = (np.float32, 1e-4) if use_float32 else (np.float64, 1e-10)
    actual = compute_verified_eigenvalues(scipy.sparse.diags_array(diagonal).tocsr(), count, dtype, tol)
    assert_allclose(actual, np.sort(diagonal)[::-1][:count], rtol=10 * tol)
