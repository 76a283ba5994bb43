"""The building blocks of the multilevel scheme, against dense calculations."""

import numba
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import distfactor
from distfactor.hierarchy.communities import dendrogram
from distfactor.hierarchy.multilevel import moves, replicas
from distfactor.hierarchy.multilevel.connectivity import split_disconnected
from distfactor.hierarchy.multilevel.contraction import contract_graph
from distfactor.hierarchy.multilevel.entropy_terms import sum_xlogx
from distfactor.hierarchy.multilevel.level_graph import build_input_graph
from distfactor.hierarchy.multilevel.move_kernels import Objective
from distfactor.hierarchy.multilevel.workspace import open_workspace
from tests.hierarchy.models import (
    assert_same_partition,
    compute_partition_scores,
    find_communities,
    generate_tree_model,
)

XLOGX_COEFFICIENTS = (1.0, -0.5, 2.0, -1.0)


@numba.njit
def call_sum_xlogx(values):
    return sum_xlogx(values, XLOGX_COEFFICIENTS)


def generate_weighted_matrix(seed):
    """Sample a sparse symmetric matrix with loops and isolated nodes, whose largest weight needs no scaling."""
    rng = np.random.default_rng(seed)
    node_count = rng.integers(20, 120)
    upper_triangle = np.triu(
        rng.integers(1, 4, (node_count, node_count)) * (rng.random((node_count, node_count)) < 0.05)
    )
    upper_triangle[0, 1] = 3
    return (upper_triangle + np.triu(upper_triangle, 1).T) / 4


@given(values=st.lists(st.floats(-1, 1e12, allow_subnormal=False), min_size=4, max_size=4))
def test_sum_xlogx_matches_scipy(values):
    terms = scipy.special.xlogy(np.maximum(values, 0), np.maximum(values, 0)) * XLOGX_COEFFICIENTS
    assert abs(call_sum_xlogx(tuple(values)) - terms.sum()) <= 4 * np.finfo(float).eps * np.abs(terms).sum()


@pytest.mark.parametrize(("bucket_rows", "thread_count"), [(None, 3), (4, 3), (4, 5)])  # 5 tasks hook the nodes first
@given(seed=st.integers(0, 1000))
def test_contraction_and_components_match_dense_calculation(bucket_rows, thread_count, seed):
    matrix = generate_weighted_matrix(seed)
    random_labels = np.random.default_rng(seed).integers(12, size=len(matrix))
    with distfactor.configure(bucket_rows=bucket_rows, threads=thread_count):
        graph = distfactor.read_graph(matrix)
        with open_workspace(graph, seed) as workspace:
            level = build_input_graph(workspace, graph)
            partition = workspace.compute_partition("labels", np.copy, random_labels)
            labels = partition.read_labels()
            lists = contract_graph(workspace, level, partition).read_all()
            components = split_disconnected(workspace, level, partition).read_labels()
    membership = np.eye(partition.community_count)[labels]
    expected = membership.T @ matrix @ membership
    np.testing.assert_array_equal(lists.volumes, expected.sum(axis=1)[lists.nodes])
    np.testing.assert_array_equal(lists.sizes, (matrix.any(axis=1) @ membership)[lists.nodes])
    np.fill_diagonal(expected, 0)
    actual = np.zeros_like(expected)
    actual[lists.nodes.repeat(lists.counts), lists.neighbors] = lists.weights
    np.testing.assert_array_equal(actual, expected)
    assert len(lists.neighbors) == np.count_nonzero(expected)
    assert_same_partition(
        components, scipy.sparse.csgraph.connected_components(matrix * (labels[:, None] == labels))[1]
    )


@pytest.mark.parametrize("uses_map_equation", [False, True])
@pytest.mark.parametrize("thread_count", [1, 3])  # three tasks each have fewer nodes than there are communities
@given(seed=st.integers(0, 1000))
@pytest.mark.exhaustive_cases("^1-")
def test_concurrent_moves_keep_exact_totals_and_never_worsen_objective(uses_map_equation, thread_count, seed):
    matrix = generate_weighted_matrix(seed)
    scores = []

    def synchronize_and_check(definition):
        """Return the replica of `definition`, after comparing its totals with a recount and recording its score."""
        state = replicas.synchronize_replica(definition)
        membership = np.eye(len(matrix))[state.labels]
        contracted = membership.T @ matrix @ membership
        cuts = contracted.sum(axis=1) - contracted.diagonal()
        np.testing.assert_array_equal(state.totals[:-1, 0], contracted.sum(axis=1))
        np.testing.assert_array_equal(
            state.totals[:-1, 1], cuts if uses_map_equation else matrix.any(axis=1) @ membership
        )
        modularity, code_length = compute_partition_scores(matrix, state.labels)
        scores.append(-code_length if uses_map_equation else modularity)
        return state

    with distfactor.configure(bucket_rows=4, threads=thread_count), pytest.MonkeyPatch.context() as patch:
        patch.setattr(moves, "synchronize_replica", synchronize_and_check)
        graph = distfactor.read_graph(matrix)
        with open_workspace(graph, seed) as workspace:
            start = workspace.compute_partition("labels", np.floor_divide, np.arange(len(matrix)), 2)
            level = build_input_graph(workspace, graph)
            moves.move_nodes(workspace, level, Objective(uses_map_equation), moves.RoundLimit(3, 0), start)
    assert np.diff(scores).min() > -1e-12
    assert scores[-1] > scores[0]
    assert not replicas._replicas


def test_tree_from_shortened_lists_recovers_planted_groups(monkeypatch):
    matrix, blocks = generate_tree_model(1280, [1, 0.05, 0.02, 0.005, 0.001, 0.0002], 30)
    monkeypatch.setattr(dendrogram, "_MAX_AFFINITY_ENTRIES", 1)
    result = distfactor.hvsp(matrix, granularity="fine")
    assert_same_partition(find_communities(matrix, granularity="fine"), blocks)
    assert_same_partition(result.cut(depth=2).compute().sort_values("node")["community"], blocks // 8)
