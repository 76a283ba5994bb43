"""Subgraph extraction, stopping rules and splits, each against a dense computation."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score

import distfactor
from distfactor.hierarchy.recursion.induced_tiles import compute_node_codes, extract_subgraph_tiles
from distfactor.hierarchy.splitting.bethe_hessian import BetheHessianTest, estimate_bulk_radius
from distfactor.hierarchy.splitting.edge_cross_validation import compute_rank_two_gain
from distfactor.hierarchy.splitting.non_backtracking import compute_non_backtracking_eigenvalues
from distfactor.runtime.partitioning import AxisPartition
from tests.hierarchy.local_subgraphs import build_local_subgraph
from tests.hierarchy.models import assert_same_partition, find_communities, generate_tree_model
from tests.support import index_by_id, normalize_degrees


def assign_random_weights(adjacency, min_weight, max_weight, rng):
    """Return the symmetric 0/1 `adjacency` with uniform random edge weights from `min_weight` to `max_weight`."""
    upper_triangle = np.triu(adjacency * rng.uniform(min_weight, max_weight, adjacency.shape))
    return upper_triangle + upper_triangle.T


def compute_dominant_eigenpairs(dense_matrix):
    """Return the two eigenvalues of largest magnitude of the symmetric `dense_matrix`, and their eigenvectors."""
    values, vectors = np.linalg.eigh(dense_matrix)
    indices = np.argsort(-np.abs(values))[:2]
    return values[indices], vectors[:, indices]


def compute_dense_rank_two_gain(adjacency, rng):
    """Run the published edge cross-validation on `adjacency`, and return rank 2's gain in AUC or squared error."""
    rows, columns = np.triu_indices(len(adjacency), 1)
    held_out_indices = rng.permutation(len(rows))[: len(rows) // 10]
    rows = rows[held_out_indices]
    columns = columns[held_out_indices]
    training_matrix = adjacency / 0.9
    training_matrix[rows, columns] = training_matrix[columns, rows] = 0
    values, vectors = compute_dominant_eigenpairs(training_matrix)
    rank_one_predictions, rank_two_predictions = (vectors[rows] * vectors[columns] * values).cumsum(axis=1).T
    targets = adjacency[rows, columns]
    if set(np.unique(adjacency)) == {0, 1}:
        return roc_auc_score(targets, rank_two_predictions) - roc_auc_score(targets, rank_one_predictions)
    mean_degree = training_matrix.sum() * 0.9 / len(adjacency)
    return ((targets - rank_one_predictions) ** 2 - (targets - rank_two_predictions) ** 2).sum() / mean_degree**2


@given(
    st.integers(0, 1000),
    st.integers(1, 40),
    st.integers(1, 40),
    st.booleans(),
    st.integers(1, 4),
)
def test_extract_subgraph_tiles_matches_dense_indexing(seed, old_bucket_rows, new_bucket_rows, weighted, thread_count):
    rng = np.random.default_rng(seed)
    dense = np.triu((rng.random((40, 40)) < 0.2) * (rng.random((40, 40)) if weighted else 1.0))
    dense = np.maximum(dense, dense.T)
    groups = rng.permutation(np.arange(40) % 4 - 1).astype(np.int32)
    axes = [AxisPartition(10, new_bucket_rows)] * 3
    tiles = build_local_subgraph(dense, old_bucket_rows).tiles
    loaders = [lambda block=block: [block] for block in tiles.split(thread_count)]
    row_ranges = [axis.split(1)[0] for axis in axes]
    blocks = extract_subgraph_tiles(loaders, compute_node_codes(groups, axes), row_ranges, weighted)
    for group, block in enumerate(blocks):
        rows, columns, weights = block.to_coordinates()
        actual = scipy.sparse.coo_array((weights if weighted else np.ones(len(rows)), (rows, columns)), (10, 10))
        np.testing.assert_array_equal(actual.toarray(), dense[groups == group][:, groups == group])


@given(st.integers(0, 1000), st.floats(0.1, 0.7))
def test_bethe_hessian_rule_matches_dense_second_eigenvalue(seed, rate_ratio):
    matrix, _ = generate_tree_model(150, [1, rate_ratio], 12, seed)
    subgraph = build_local_subgraph(matrix)
    rho = estimate_bulk_radius(subgraph)
    dense = matrix.toarray()
    second_eigenvalue = np.linalg.eigvalsh(np.diag(rho**2 - 1 + dense.sum(axis=1)) - rho * dense)[1]
    assert abs(second_eigenvalue) < 0.1 or BetheHessianTest(subgraph, seed).has_structure() == (second_eigenvalue < 0)


@pytest.mark.parametrize("rates", [(1, 0.2), (0.2, 1)])
def test_non_backtracking_eigenvalues_match_dense(rates):
    dense = generate_tree_model(200, rates, 14)[0].toarray()
    subgraph = build_local_subgraph(dense)
    values = np.linalg.eigvals(np.block([[0 * dense, np.diag(dense.sum(axis=1) - 1)], [-np.eye(200), dense]]))
    actual = compute_non_backtracking_eigenvalues(subgraph, estimate_bulk_radius(subgraph), 0).values
    np.testing.assert_allclose(actual, values[np.argsort(-np.abs(values))[:2]], rtol=1e-4)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("rate_ratio", [0.2, 0.45, 1.0])
def test_rank_two_gain_matches_dense_distribution(rate_ratio, weighted, rng):
    dense = generate_tree_model(200, [1, rate_ratio], 30)[0].toarray()
    if weighted:
        dense = assign_random_weights(dense, 1, 2, rng)
    subgraph = build_local_subgraph(dense)
    actual = np.array([compute_rank_two_gain(subgraph, seed) for seed in range(40)])
    expected = np.array([compute_dense_rank_two_gain(dense, rng) for _ in range(40)])
    assert abs(actual.mean() - expected.mean()) < 3.5 * np.sqrt((actual.var() + expected.var()) / 40)
    assert 0.5 < actual.std() / expected.std() < 2


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("split", ["hvsp", "raw"])
def test_importance_matches_varimax_of_dense_eigenvectors(split, weighted, rng):
    dense = generate_tree_model(240, [1, 0.5, 0.1], 25)[0].toarray()[30:, 30:]
    if weighted:
        dense = assign_random_weights(dense, 1e5, 9e5, rng)
    _, vectors = compute_dominant_eigenpairs(normalize_degrees(dense) if split == "hvsp" else dense)
    # With the two loadings as one complex number, the varimax angle is found by a grid search.
    points = vectors @ [1, 1j] * len(dense) ** 0.5
    rotated_points = points * np.exp(1j * np.linspace(0, np.pi / 2, 20_001))[:, None]
    loadings = rotated_points[((rotated_points.real**2).var(axis=1) + (rotated_points.imag**2).var(axis=1)).argmax()]
    nodes = index_by_id(distfactor.hvsp(dense, depth=1, split=split, refine=False).nodes)
    np.testing.assert_allclose(nodes["importance"].abs(), np.maximum(abs(loadings.real), abs(loadings.imag)), atol=1e-4)
    assert_same_partition(nodes["community"], abs(loadings.real) > abs(loadings.imag))


@pytest.mark.parametrize("regularize", [False, True])
def test_hcd_splits_match_dense_sign_and_kmeans(regularize, execution_backend):
    dense = generate_tree_model(300, [1, 0.25], 14, seed=1)[0].toarray()
    _, vectors = compute_dominant_eigenpairs(dense + regularize * 0.1 * dense.mean())
    options = {"depth": 1, "refine": False, "regularize": regularize}
    assert_same_partition(find_communities(dense, split="hcd-sign", **options), vectors[:, 1] > 0)
    paths = find_communities(dense, split="hcd-spec", **options)
    inertia = sum(vectors[paths == path].var(axis=0).sum() * (paths == path).sum() for path in ("r0", "r1"))
    assert inertia <= KMeans(2, n_init=10, random_state=0).fit(vectors).inertia_ * (1 + 1e-4)
