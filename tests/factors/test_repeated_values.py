"""Cold and warm starts find every leading singular value when values are equal or nearly equal.

DISTFACTOR_TEST_CASES sets the number of seeded cases, for a longer run.
"""

import os

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.errors import ConvergenceError, InputError
from tests.support import generate_planted_edges, normalize_degrees

CASE_COUNT = int(os.environ.get("DISTFACTOR_TEST_CASES", "6"))
REGRESSION_SEEDS = (8, 15, 21)  # stopping at small residuals alone misses a leading value with these seeds
pytestmark = pytest.mark.filterwarnings("ignore::distfactor.errors.DistfactorWarning")


def build_power_law_graph(node_count, seed):
    """Return the dense adjacency matrix of a Barabási–Albert graph with `node_count` nodes."""
    return nx.to_numpy_array(nx.barabasi_albert_graph(node_count, 2, seed=seed))


def build_clique(node_count):
    """Return the dense adjacency matrix of a clique with `node_count` nodes."""
    return np.ones((node_count, node_count)) - np.eye(node_count)


def attach_components(base_matrix, components, edge_counts, rng):
    """Return the block diagonal of `base_matrix` and `components`, joining component i by `edge_counts[i]` edges."""
    matrix = scipy.linalg.block_diag(base_matrix, *components)
    offsets = np.cumsum([len(base_matrix), *map(len, components)])
    for offset, edge_count in zip(offsets, edge_counts, strict=False):
        targets = rng.integers(len(base_matrix), size=edge_count)
        matrix[offset, targets] = matrix[targets, offset] = 1
    return matrix


def draw_components(rng):
    """Draw groups of cliques, bicliques or random components, whose weights are equal or differ by up to 1 %."""
    components = []
    size = int(rng.integers(8, 24))
    for _ in range(rng.integers(1, 4)):
        component_type = rng.choice(["clique", "biclique", "random"], p=[0.6, 0.2, 0.2])
        component = build_clique(size)
        if component_type == "biclique":
            component *= np.add.outer(np.arange(size), np.arange(size)) % 2
        elif component_type == "random":
            component = np.triu(component * (rng.random((size, size)) < 0.8))
            component += component.T
        weight_range = rng.choice([0, 10 ** rng.uniform(-6, -2)])
        components += [component * (1 + weight_range * rng.random()) for _ in range(rng.choice([1, 2, 3, 4, 5, 6, 9]))]
        size -= int(rng.integers(2))
    return components


def draw_matrices_and_rank(seed):
    """Return `(matrix, previous_matrix, rank)`. In `previous_matrix`, some components are replaced with paths."""
    rng = np.random.default_rng(seed)
    base_matrix = build_power_law_graph(int(rng.integers(120, 400)), seed)
    components = draw_components(rng)
    edge_counts = rng.integers(rng.integers(1, 4), size=len(components)) + rng.integers(2)
    previous_components = [
        component if rng.random() < 0.7 else np.eye(len(component), k=1) + np.eye(len(component), k=-1)
        for component in components
    ]
    matrices = [
        attach_components(base_matrix, component_list, edge_counts, np.random.default_rng(seed))
        for component_list in (components, previous_components)
    ]
    if rng.random() < 0.3:  # make the graph directed
        mask = np.ones_like(matrices[0])
        mask[: len(base_matrix), : len(base_matrix)] = rng.random(base_matrix.shape) < 0.8
        matrices = [matrix * mask for matrix in matrices]
    return *matrices, int(rng.integers(2, len(components) + 4))


@pytest.mark.parametrize("seed", sorted({*range(CASE_COUNT), *REGRESSION_SEEDS}))
def test_singular_values_match_dense_svd_from_cold_and_warm_starts(seed, monkeypatch):
    matrix, previous_matrix, rank = draw_matrices_and_rank(seed)
    if seed % 2:  # force float32, which is otherwise used only on large graphs
        monkeypatch.setattr("distfactor.linalg.svd._FLOAT32_MIN_ELEMENTS", 0)
    graph, previous_graph = (
        distfactor.read_graph(scipy.sparse.csr_array(dense)) for dense in (matrix, previous_matrix)
    )
    for method, dense in [(distfactor.svd, matrix), (distfactor.vsp, normalize_degrees(matrix))]:
        expected = np.linalg.svd(dense, compute_uv=False)[:rank]
        previous_result = distfactor.svd(previous_graph, rank, degree_normalize=method is distfactor.vsp)
        for start in (None, previous_result):
            actual = method(graph, rank, start=start, random_state=seed).singular_values
            assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_vsp_finds_singular_values_of_three_equal_cliques(seed):
    cliques = [build_clique(size) for size in (30, 30, 30, 29, 29)]
    matrix = attach_components(build_power_law_graph(1000, seed), cliques, [1] * 5, np.random.default_rng(seed))
    expected = np.sort(np.abs(np.linalg.eigvalsh(normalize_degrees(matrix))))[::-1][:3]
    assert_allclose(distfactor.vsp(scipy.sparse.csr_array(matrix), 3).singular_values, expected, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_svd_separates_leading_value_from_nearly_equal_repeated_value(seed):
    diagonal = np.concatenate([[1.0005], np.ones(400), np.linspace(0, 0.5, 2000)])
    matrix = scipy.sparse.diags_array(diagonal).tocsr()
    assert_allclose(distfactor.svd(matrix, 1, random_state=seed).singular_values, [1.0005], rtol=1e-4)


def test_svd_warm_start_finds_new_component_among_existing_nodes():
    planted_edges = generate_planted_edges(20_000, 8, 300_000)
    isolated_edges = pd.DataFrame(20_000 + np.arange(200).reshape(-1, 2), columns=["src", "dst"])
    previous_result = distfactor.svd(pd.concat([planted_edges, isolated_edges]), 8, degree_normalize=True)
    clique_size = 24
    clique_edges = pd.DataFrame(20_000 + np.transpose(np.triu_indices(clique_size, 1)), columns=["src", "dst"])
    graph = distfactor.read_graph(pd.concat([planted_edges, isolated_edges[clique_size // 2 :], clique_edges]))
    clique_value = (clique_size - 1) / (clique_size - 1 + graph.facts.degree_sum / graph.shape[0])

    warm_result = distfactor.svd(graph, 8, degree_normalize=True, start=previous_result)

    assert np.abs(warm_result.singular_values / clique_value - 1).min() <= 1e-4
    assert_allclose(
        warm_result.singular_values, distfactor.svd(graph, 8, degree_normalize=True).singular_values, rtol=1e-4
    )


def test_svd_raises_at_max_passes_if_missed_value_is_possible():
    diagonal = np.concatenate([[1.0003], np.ones(2000), np.linspace(0, 0.1, 1000)])
    with pytest.raises(ConvergenceError, match=r"may have been missed.*max_passes"):
        distfactor.svd(scipy.sparse.diags_array(diagonal).tocsr(), 1, max_passes=8)


@pytest.mark.parametrize("shape", [(20, 30), (30, 20), (25, 25), (150, 400)])
@pytest.mark.parametrize("value", [1, 0.1, 3e20])
def test_centered_constant_matrix_has_rank_zero(shape, value):
    matrix = np.full(shape, float(value))
    assert distfactor.svd(matrix, 2, center=True).singular_values.tolist() == [0, 0]
    with pytest.raises(InputError, match="has rank 0"):
        distfactor.vsp(matrix, 2, center=True)


@pytest.mark.parametrize("interaction", [0, 1e-5])
def test_centered_additive_matrix_keeps_only_its_interaction(rng, interaction):
    row_effects = rng.normal(size=150)
    column_effects = rng.normal(size=400)
    matrix = 5 + rng.random((150, 1)) + rng.random(400) + interaction * np.outer(row_effects, column_effects)
    expected = (
        interaction
        * np.linalg.norm(row_effects - row_effects.mean())
        * np.linalg.norm(column_effects - column_effects.mean())
    )
    assert_allclose(distfactor.svd(matrix, 3, center=True).singular_values, [expected, 0, 0], rtol=1e-4)
