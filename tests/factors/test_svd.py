"""The accuracy guarantees of `svd`, on random and degenerate matrices."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distfactor
from distfactor.errors import ConvergenceError, InputError
from tests.support import generate_planted_edges, index_by_id, normalize_degrees, to_symmetric_matrix


def assert_accurate_svd(matrix, result, tol, expected_values=None):
    """Assert that `result` has true residuals within `tol`, orthonormal vectors, and the leading singular values."""
    u = result.u.compute()
    v = result.v.compute()
    values = result.singular_values
    if expected_values is None:
        expected_values = np.linalg.svd(scipy.sparse.coo_array(matrix).toarray(), compute_uv=False)
    rounding_floor = 1e-12 * expected_values[0]
    assert_allclose(values, expected_values[: len(values)], rtol=tol, atol=rounding_floor)
    for residuals in (matrix @ v - u * values, matrix.T @ u - v * values):
        assert (np.linalg.norm(residuals, axis=0) <= tol * values + rounding_floor).all()
    assert (result.residuals <= tol).all()
    for vectors in (u, v):
        assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=max(tol, 1e-10))


@given(
    shape=st.tuples(st.integers(2, 260), st.integers(2, 260)),
    rank=st.integers(1, 12),
    symmetric=st.booleans(),
    log_weight_std=st.sampled_from([0, 1, 4]),
    tol=st.sampled_from([1e-4, 1e-9]),
    seed=st.integers(0, 1000),
)
def test_svd_matches_dense_svd_on_random_matrices(shape, rank, symmetric, log_weight_std, tol, seed):
    rng = np.random.default_rng(seed)
    shape = (shape[0], shape[0]) if symmetric else shape
    matrix = (rng.random(shape) < 0.05) * rng.normal(size=shape) * np.exp(log_weight_std * rng.normal(size=shape))
    matrix[0, 1] = 1
    matrix = scipy.sparse.csr_array(matrix + matrix.T if symmetric else matrix)
    assert_accurate_svd(matrix, distfactor.svd(matrix, min(rank, *shape), tol=tol), tol)


@pytest.mark.parametrize("kind", ["symmetric", "directed", "bipartite"])
def test_svd_float32_residuals_meet_tol(kind):
    edges = generate_planted_edges(30_000, 5, 400_000)
    matrix = scipy.sparse.csr_array((np.ones(len(edges)), (edges["src"], edges["dst"])), (30_000, 30_000))
    matrix = {"symmetric": matrix + matrix.T, "directed": matrix, "bipartite": matrix[:12_000]}[kind]
    expected_values = scipy.sparse.linalg.svds(matrix, 5, return_singular_vectors=False, rng=0)[::-1]
    assert_accurate_svd(matrix, distfactor.svd(matrix, 5), 1e-4, expected_values)


def test_svd_matches_dense_centering_and_normalization(execution_backend):
    matrix = to_symmetric_matrix(generate_planted_edges()).toarray()[:200]
    scaled = normalize_degrees(matrix)
    centered = scaled - scaled.mean(axis=0) - scaled.mean(axis=1, keepdims=True) + scaled.mean()
    assert_accurate_svd(centered, distfactor.svd(matrix, 3, degree_normalize=True, center=True, tol=1e-8), 1e-8)


@pytest.mark.parametrize("size", [30, 1500])
def test_svd_and_vsp_find_twenty_identical_components(size):
    component = to_symmetric_matrix(generate_planted_edges(size, 1, 8 * size))
    matrix = scipy.sparse.block_diag([component] * 20, "csr")
    max_eigenvalue = scipy.sparse.linalg.eigsh(component, 1, return_eigenvectors=False, rng=0)
    assert_accurate_svd(matrix, distfactor.svd(matrix, 20), 1e-4, np.repeat(max_eigenvalue, 20))
    labels = index_by_id(distfactor.vsp(matrix, 20).nodes)["factor"].to_numpy(int).reshape(20, size)
    assert (labels == labels[:, :1]).all()
    assert len(set(labels[:, 0])) == 20


@pytest.mark.parametrize("leaf_count", [10, 500, 50_000])
def test_svd_reports_zeros_beyond_rank_of_star_graph(leaf_count):
    edges = pd.DataFrame({"src": 0, "dst": np.arange(1, leaf_count + 1)})
    matrix = to_symmetric_matrix(edges)
    result = distfactor.svd(matrix, 5)
    assert_accurate_svd(matrix, result, 1e-4, np.sqrt([leaf_count, leaf_count, 0, 0, 0]))
    assert (result.singular_values[2:] == 0).all()
    with pytest.raises(InputError, match="has rank 2"):
        distfactor.vsp(edges, 5)


@pytest.mark.parametrize("symmetric", [True, False])
def test_svd_meets_tol_with_outlying_weight(execution_backend, symmetric):
    matrix = to_symmetric_matrix(generate_planted_edges()).toarray()
    matrix[3, 7] = 1e8
    matrix[7, 3] = 1e8 if symmetric else 0
    assert_accurate_svd(matrix, distfactor.svd(matrix, 5), 1e-4)


def test_svd_is_accurate_or_raises_for_weights_near_underflow():
    matrix = to_symmetric_matrix(generate_planted_edges()).toarray()[:200]
    expected_values = np.linalg.svd(matrix, compute_uv=False)[:3]
    assert_allclose(distfactor.svd(matrix * 1e-59, 3).singular_values, expected_values * 1e-59, rtol=1e-4)
    assert_accurate_svd(normalize_degrees(matrix), distfactor.svd(matrix * 1e-200, 3, degree_normalize=True), 1e-4)
    with pytest.raises(InputError, match="Multiply all weights"):
        distfactor.svd(matrix * 1e-200, 3)


def test_svd_finds_both_eigenvalue_signs_of_undirected_bipartite_graph():
    biadjacency = to_symmetric_matrix(generate_planted_edges())[:200]
    matrix = scipy.sparse.block_array([[None, biadjacency], [biadjacency.T, None]]).tocsr()
    for rank in (3, 6):
        assert_accurate_svd(matrix, distfactor.svd(matrix, rank, tol=1e-8), 1e-8)


def test_svd_warm_start_reduces_passes_and_finds_new_component():
    edges = generate_planted_edges(6000, 6, 60_000)
    previous_result = distfactor.svd(edges, 6, degree_normalize=True)
    reduced_edges = edges.iloc[300:]
    cold_result, warm_result = (
        distfactor.svd(reduced_edges, 6, degree_normalize=True, start=start) for start in (None, previous_result)
    )
    assert warm_result.passes < cold_result.passes
    assert_allclose(warm_result.singular_values, cold_result.singular_values, rtol=1e-4)

    clique = pd.DataFrame(np.transpose(np.triu_indices(60, 1)) + 10_000, columns=["src", "dst"])
    extended_edges = pd.concat([reduced_edges, clique])
    cold_result, warm_result = (
        distfactor.svd(extended_edges, 6, degree_normalize=True, start=start) for start in (None, previous_result)
    )
    assert_allclose(warm_result.singular_values, cold_result.singular_values, rtol=1e-4)


def test_svd_raises_convergence_error_naming_tol_and_max_passes():
    ring = pd.DataFrame({"src": np.arange(5000), "dst": (np.arange(5000) + 1) % 5000})
    with pytest.raises(ConvergenceError, match=r"exceed tol=1e-08 after \d+ passes.*max_passes"):
        distfactor.svd(ring, 4, tol=1e-8, max_passes=20)


def test_vsp_result_is_independent_of_worker_count(request):
    edges = generate_planted_edges(600, 3, 9000)
    with distfactor.configure(threads=1):
        expected = index_by_id(distfactor.vsp(edges, 3, tol=1e-9).nodes)
    request.getfixturevalue("client")
    actual = index_by_id(distfactor.vsp(edges, 3, tol=1e-9).nodes)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("decay", "tol"),
    [
        pytest.param(decay, tol, marks=() if tol == default_tol else pytest.mark.exhaustive)
        for decay, default_tol in [(0, 1e-2), (0.5, 1e-10), (1.5, 1e-4)]
        for tol in (1e-2, 1e-4, 1e-10)
    ],
)
def test_svd_meets_tol_at_high_rank_with_many_restarts(decay, tol):
    """Lanczos skips reorthogonalisations and Ritz checks, while early-converging vectors cause orthogonality loss."""
    rng = np.random.default_rng(0)
    scale = scipy.sparse.diags_array(np.arange(1.0, 2501) ** -decay)
    matrix = scipy.sparse.random_array((2500, 2500), density=0.004, rng=rng, data_sampler=rng.standard_normal) @ scale
    expected_values = np.sqrt(np.linalg.eigvalsh((matrix.T @ matrix).toarray())[:-121:-1])
    assert_accurate_svd(matrix, distfactor.svd(matrix, 120, tol=tol), tol, expected_values)
