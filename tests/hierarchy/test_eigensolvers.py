"""The local Lanczos and Krylov–Schur solvers, against dense eigensolvers and the distributed block Lanczos."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.engine import LocalMatrix
from distfactor.hierarchy.recursion.subgraph import DistributedSubgraph, EigenProblem
from distfactor.hierarchy.splitting.spectral_splits import compute_regularized_scale
from distfactor.linalg.eigen import local_lanczos
from distfactor.linalg.eigen.krylov_schur import MAX_BASIS_SIZE, compute_dominant_eigenvalues
from tests.hierarchy.local_subgraphs import build_local_subgraph
from tests.hierarchy.models import (
    build_adjacency,
    build_clique,
    build_disjoint_union,
    generate_null_graph,
    generate_tree_model,
)

# Graphs whose extreme eigenvalues are repeated, opposite or clustered.
DEGENERATE_SPECTRUM_GRAPHS = {
    "clique": build_clique(30),
    "barbell": build_disjoint_union(build_clique(200), build_clique(200)) + build_adjacency([0], [200], 400),
    "two cliques": build_disjoint_union(build_clique(20), build_clique(20)),
    "star": build_adjacency(np.zeros(99, int), np.arange(1, 100)),
    "path": build_adjacency(np.arange(199), np.arange(1, 200)),
    "dense": generate_tree_model(300, [1, 0.9], 200)[0],
    "sparse": generate_null_graph(400, 4, heavy_tails=True),
}


def run_krylov_schur(matrix, start_vector, eigenvalue_count, max_passes=2000):
    """Return the `eigenvalue_count` dominant Ritz values of the dense `matrix`, and the number of products."""
    operands = []

    def apply_operator(vector):
        """Record `vector` in `operands`, and return `matrix` times its column-major flattening, in its shape."""
        operands.append(vector)
        return vector.map(lambda block: (matrix @ block.ravel("F")).reshape(block.shape, order="F"))

    start_vector = LocalMatrix.from_array(np.asfortranarray(start_vector))
    ritz_values = compute_dominant_eigenvalues(
        apply_operator, start_vector, eigenvalue_count, eigenvalue_scale=1.0, tol=1e-9, max_passes=max_passes
    )
    return ritz_values, len(operands)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("name", DEGENERATE_SPECTRUM_GRAPHS)
def test_local_lanczos_matches_dense_eigenpairs(name, thread_count):
    subgraph = build_local_subgraph(DEGENERATE_SPECTRUM_GRAPHS[name], thread_count=thread_count)
    scale = subgraph.degrees.map(compute_regularized_scale, 3.0)
    eigenpairs = subgraph.solve_eigenproblem(EigenProblem(scale, tol=1e-8, max_passes=10_000, seed=0))
    vectors = eigenpairs.vectors.array
    values = eigenpairs.values[:2]
    dense = DEGENERATE_SPECTRUM_GRAPHS[name].toarray() * scale.array * scale.array.T
    assert_allclose(np.abs(values), np.sort(np.abs(np.linalg.eigvalsh(dense)))[:-3:-1], rtol=1e-8)
    assert_allclose(vectors.T @ vectors, np.eye(2), atol=1e-5)
    assert np.abs(dense @ vectors - vectors * values).max() < 1e-7


@pytest.mark.parametrize("heavy_tails", [False, True])
def test_local_lanczos_float32_residuals_meet_tol_without_eigengap(heavy_tails):
    matrix = generate_null_graph(8000, 20, heavy_tails=heavy_tails)
    subgraph = build_local_subgraph(matrix, 3000)
    scale = subgraph.degrees.map(compute_regularized_scale, 20.0)
    eigenpairs = subgraph.solve_eigenproblem(EigenProblem(scale, tol=1e-4, max_passes=10_000, seed=0))
    vectors = eigenpairs.vectors.array
    values = eigenpairs.values[:2]
    assert vectors.dtype == np.float32
    assert_allclose(vectors.T @ vectors, np.eye(2), atol=1e-3)
    residuals = scale.array * (matrix @ (scale.array * vectors)) - vectors * values
    assert (np.linalg.norm(residuals, axis=0) <= 1.1e-4 * np.abs(values)).all()


@pytest.mark.parametrize("offset", [0.0, 0.01])
@pytest.mark.parametrize("which", ["magnitude", "largest"])
def test_local_lanczos_matches_block_lanczos(which, offset):
    # The second eigenvalue by magnitude is negative, so the two values of `which` select different pairs.
    matrix, _ = generate_tree_model(600, [0.5, 0.1, 1], 40)

    def solve_scaled_problem(subgraph):
        """Return two eigenpairs of the degree-normalised adjacency matrix of `subgraph`, for `which` and `offset`."""
        scale = subgraph.degrees.map(compute_regularized_scale, 40.0)
        return subgraph.solve_eigenproblem(EigenProblem(scale, 1e-9, 10_000, 0, which, offset))

    actual = solve_scaled_problem(build_local_subgraph(matrix))
    graph = distfactor.read_graph(matrix)
    with graph.session("test", 1000) as session:
        degrees = graph.rows.load_degrees(session)
        expected = solve_scaled_problem(DistributedSubgraph(graph.rows.tiles, 600, degrees, False, True, None))
        expected_vectors = expected.vectors.to_array()
    assert actual.converged
    assert expected.converged
    assert (actual.values[1] < 0) == (which == "magnitude")
    assert_allclose(actual.values[:2], expected.values[:2], rtol=1e-9)
    assert_allclose(np.abs(actual.vectors.array.T @ expected_vectors), np.eye(2), atol=1e-6)


def test_summary_passes_count_every_local_lanczos_product(monkeypatch):
    matrix, _ = generate_tree_model(600, 0.25 ** np.arange(2), 30)
    extend_basis = local_lanczos._extend_basis
    entry_counts = []

    def extend_basis_and_count_entries(offsets, entries, *arguments):
        """Call `extend_basis`, and append the number of matrix entries that it processed to `entry_counts`."""
        first_step = arguments[-4]
        signed_step_count = extend_basis(offsets, entries, *arguments)
        entry_counts.append((abs(signed_step_count) - first_step) * len(entries))
        return signed_step_count

    monkeypatch.setattr(local_lanczos, "_extend_basis", extend_basis_and_count_entries)
    summary = distfactor.hvsp(matrix, stop="ecv").summary  # ecv also multiplies by subgraphs of training edges
    assert summary["passes"] == np.ceil(sum(entry_counts) / np.count_nonzero(scipy.sparse.csr_array(matrix).data)) > 10


@pytest.mark.parametrize("width", [1, 2, 3])
def test_krylov_schur_finds_complex_eigenvalues_after_restarts(width, rng):
    # A complex pair 0.9 ± 0.8i and the real eigenvalue −1.1, outside a bulk in the unit disc.
    bulk = rng.normal(size=(297, 297)) / 320**0.5
    matrix = scipy.linalg.block_diag([[0.9, 0.8], [-0.8, 0.9]], [[-1.1]], bulk)
    (values, residual_norms), product_count = run_krylov_schur(matrix, rng.normal(size=(300 // width, width)), 3)
    assert product_count > MAX_BASIS_SIZE
    assert (residual_norms <= 1e-9).all()
    assert_allclose(np.sort_complex(values), [-1.1, 0.9 - 0.8j, 0.9 + 0.8j], atol=1e-7)


def test_krylov_schur_stops_at_invariant_subspace():
    (values, residual_norms), product_count = run_krylov_schur(3 * np.eye(16), np.ones((16, 1)), 2)
    assert product_count == 1
    assert_allclose(values, [3])
    assert_allclose(residual_norms, [0])


def test_krylov_schur_reports_residuals_at_max_passes(rng):
    matrix = rng.normal(size=(100, 100)) / 10
    (_, residual_norms), product_count = run_krylov_schur(matrix, rng.normal(size=(100, 1)), 2, max_passes=5)
    assert product_count == 5
    assert (residual_norms > 1e-3).all()
