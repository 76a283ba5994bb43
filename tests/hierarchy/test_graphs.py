"""`hvsp` on graphs whose correct tree is known."""

import logging

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import distfactor
from tests.hierarchy.models import (
    assert_same_partition,
    build_adjacency,
    build_clique,
    build_disjoint_union,
    compute_joint_nmi,
    find_communities,
    generate_null_graph,
    generate_paper_graph,
    generate_tree_model,
)
from tests.support import index_by_id

STOPPING_RULES = ["bethe-hessian", "non-backtracking", "ecv"]
RECURSION = {"stop": "bethe-hessian"}
for_recursion_and_auto = pytest.mark.parametrize("options", [RECURSION, {}], ids=["recursion", "auto"])
SPLITS = ["hvsp", "raw", "hcd-sign", "hcd-spec"]
SINGLE_COMMUNITY_GRAPHS = {
    "star": build_adjacency(np.zeros(299, int), np.arange(1, 300)),
    "clique": build_clique(120),
    "path": build_adjacency(np.arange(299), np.arange(1, 300)),
    "cycle": build_adjacency(np.arange(300), np.arange(1, 301) % 300),
    "too small": generate_tree_model(48, [1, 0.05], 12)[0],
    "one edge": build_clique(2),
    "one loop": np.ones((1, 1)),
}


def generate_similarity_graph(block_sizes, within_mean, between_mean, noise_std, seed=0):
    """Sample a complete graph whose mean weights depend on the blocks, and return its matrix and each node's block."""
    blocks = np.repeat(np.arange(len(block_sizes)), block_sizes)
    means = np.where(blocks[:, None] == blocks, within_mean, between_mean)
    upper_triangle = np.triu(np.abs(np.random.default_rng(seed).normal(means, noise_std)), 1)
    return upper_triangle + upper_triangle.T, blocks


@pytest.mark.parametrize("stop", STOPPING_RULES)
def test_hvsp_recovers_assortative_tree(stop):
    matrix, blocks = generate_tree_model(2048, [1, 0.3, 0.09], 50)
    result = distfactor.hvsp(matrix, stop=stop)
    assert compute_joint_nmi(index_by_id(result.cut(depth=2))["community"], blocks) > 0.99
    assert len(result.tree.leaves) == 4 or stop == "ecv"  # ecv has no margin; its false split rate is 0.5
    assert_same_partition(index_by_id(result.cut(communities=2))["community"], blocks // 2)


def test_hvsp_recovers_root_split_of_disassortative_tree():
    matrix, blocks = generate_tree_model(2048, [0.09, 0.3, 1], 50)
    result = distfactor.hvsp(matrix, **RECURSION)
    assert_same_partition(index_by_id(result.cut(depth=1))["community"], blocks // 2)
    assert len(result.tree.leaves) == 4


@pytest.mark.parametrize("heavy_tails", [False, True])
@pytest.mark.parametrize(("node_count", "mean_degree"), [(100, 10), (1000, 30), (5000, 30), (20_000, 6)])
def test_hvsp_does_not_split_null_graph(node_count, mean_degree, heavy_tails):
    for seed in range(4):
        matrix = generate_null_graph(node_count, mean_degree, seed, heavy_tails)
        graph = distfactor.read_graph(matrix, largest_component=True)
        assert [vertex.reason for vertex in distfactor.hvsp(graph, **RECURSION).tree] == ["bethe-hessian"]
        assert seed or len(distfactor.hvsp(graph).tree) == 1


@pytest.mark.parametrize("stop", ["bethe-hessian", "ecv", None])
@pytest.mark.parametrize(
    ("block_sizes", "within_mean", "between_mean", "noise_std"),
    [([75] * 4, 0.8, 0.2, 0.1), ([60, 120, 300], 0.6, 0.4, 0.1), ([100] * 3, 1.0, 0.1, 0.0), ([400], 0.5, 0, 0.2)],
)
def test_hvsp_recovers_blocks_of_similarity_graph(block_sizes, within_mean, between_mean, noise_std, stop):
    matrix, blocks = generate_similarity_graph(block_sizes, within_mean, between_mean, noise_std)
    assert_same_partition(find_communities(matrix, stop=stop), blocks)


@pytest.mark.parametrize("weight_scale", [1e-30, 1e30])
@for_recursion_and_auto
def test_hvsp_is_invariant_to_weight_scale(weight_scale, options):
    matrix, blocks = generate_similarity_graph([75] * 4, 0.8, 0.2, 0.1)
    assert_same_partition(find_communities(matrix * weight_scale, **options), blocks)


@pytest.mark.parametrize("is_complete", [False, True])
@for_recursion_and_auto
def test_hvsp_does_not_split_rank_one_weights(is_complete, options, rng):
    strengths = rng.uniform(1, 3, 500)
    pattern = np.triu(1 - np.eye(500) if is_complete else generate_null_graph(500, 30).toarray())
    for noise in (1.0, rng.lognormal(0, 1, pattern.shape), rng.poisson(1, pattern.shape) + 1):
        upper_triangle = pattern * noise * np.outer(strengths, strengths)
        assert len(distfactor.hvsp(upper_triangle + upper_triangle.T, **options).tree) == 1


@pytest.mark.parametrize("name", SINGLE_COMMUNITY_GRAPHS)
@for_recursion_and_auto
def test_hvsp_returns_one_leaf_for_single_community(name, options):
    if name == "too small" and not options:
        pytest.skip("Only the recursion has a minimum size.")
    matrix = SINGLE_COMMUNITY_GRAPHS[name]
    result = distfactor.hvsp(matrix, **options)
    nodes = result.nodes.compute()
    assert set(nodes["community"]) == {"r"}
    assert nodes["importance"].isna().all()
    assert result.newick() == "r;"
    assert result.linkage().shape == (0, 4)
    assert result.top(1)["node"].tolist() == [1 if name == "path" else matrix.sum(axis=0).argmax()]


@pytest.mark.parametrize("name", SINGLE_COMMUNITY_GRAPHS)
@pytest.mark.parametrize(
    "options", [{"depth": 3, "split": split} for split in SPLITS] + [{"stop": stop} for stop in STOPPING_RULES], ids=str
)
def test_hvsp_forced_split_keeps_every_node(name, options):
    result = distfactor.hvsp(SINGLE_COMMUNITY_GRAPHS[name], min_size=5, **options)
    actual = result.nodes.compute()["community"].value_counts().to_dict()
    node_counts = {vertex.path: vertex.size if vertex.is_leaf else vertex.unplaced for vertex in result.tree}
    assert actual == {path: count for path, count in node_counts.items() if count}
    assert all(leaf.size for leaf in result.tree.leaves)


@pytest.mark.parametrize("within_rate", [0, 0.03])
def test_hvsp_splits_bipartite_graph_into_sides(within_rate):
    matrix, sides = generate_tree_model(600, [within_rate, 1], 20)
    assert_same_partition(find_communities(matrix, **RECURSION), sides)


def test_hvsp_splits_bipartite_communities_before_sides():
    matrix, blocks = generate_tree_model(1200, [0, 1, 0.1], 30)
    matrix = matrix * (blocks[:, None] % 2 != blocks % 2)
    result = distfactor.hvsp(matrix, **RECURSION)
    assert_same_partition(index_by_id(result.cut(depth=1))["community"], blocks // 2)
    assert_same_partition(index_by_id(result.nodes)["community"], blocks)


@for_recursion_and_auto
def test_hvsp_bisects_grid_with_low_conductance(options):
    path_graph = SINGLE_COMMUNITY_GRAPHS["path"][:30, :30]
    result = distfactor.hvsp(scipy.sparse.kronsum(path_graph, path_graph), **options)
    assert max(vertex.conductance for vertex in result.tree.cut(depth=1)) < 0.1


def test_hvsp_separates_components_before_splitting(execution_backend):
    matrix = build_disjoint_union(
        generate_tree_model(400, [1, 0.05], 20)[0],
        generate_tree_model(300, [1, 0.05], 20)[0],
        build_clique(5),
        build_clique(3),
        build_clique(3),
        np.ones((1, 1)),
        np.zeros((2, 2)),
    )
    expected = np.repeat(np.arange(9), [200, 200, 150, 150, 5, 3, 3, 1, 2])
    for options in ({}, RECURSION, {"depth": 1, "refine": False}):
        result = distfactor.hvsp(matrix, **options)
        nodes = index_by_id(result.nodes)
        assert_same_partition(nodes["community"], expected)
        assert nodes["community"][-2:].tolist() == ["r", "r"]
        assert result.tree.root.unplaced == 2
        assert nodes["importance"].notna().tolist() == (expected < 4).tolist()
        assert len(result.tree.cut(depth=0)) == 6


@pytest.mark.parametrize("has_giant_component", [True, False])
@for_recursion_and_auto
def test_hvsp_small_components_share_one_leaf_but_keep_distinct_paths(has_giant_component, options):
    if has_giant_component:
        matrix, blocks = generate_tree_model(400, [1, 0.05], 20)
    else:
        matrix = build_clique(2)
        blocks = np.zeros(2, int)
    disjoint_edges = scipy.sparse.kron(scipy.sparse.eye_array(5000), build_clique(2))
    result = distfactor.hvsp(build_disjoint_union(matrix, disjoint_edges), **options)
    expected = np.append(blocks, 2 + np.arange(10_000) // 2)
    actual = index_by_id(result.nodes)["community"]
    assert_same_partition(actual, expected)
    assert result.summary["communities"] == len(set(expected))
    assert len(result.tree) == (5 if has_giant_component else 1)
    assert actual.iloc[-1].startswith(result.tree.leaves[-1].path)
    assert index_by_id(result.cut(depth=1))["community"].tolist() == actual.tolist()


def test_hvsp_separates_subgraph_components_in_one_step(execution_backend):
    clique_sizes = 10 + np.arange(40) % 20
    # Identical cliques would have equal eigenvalues, so that rounding error would decide the splits.
    cliques = build_disjoint_union(*(build_clique(size) * (1 + index / 400) for index, size in enumerate(clique_sizes)))
    hub_index = clique_sizes.sum()
    hub_edges = build_adjacency(np.full(40, hub_index), clique_sizes.cumsum() - 1, hub_index + 1)
    result = distfactor.hvsp(build_disjoint_union(cliques, np.zeros((1, 1))) + hub_edges, min_size=10)
    assert compute_joint_nmi(index_by_id(result.nodes)["community"][:-1], np.repeat(np.arange(40), clique_sizes)) > 0.97
    assert result.tree.depth <= 10


def test_refinement_increases_nmi():
    nmi_gains = []
    for seed in range(5):
        matrix, blocks = generate_paper_graph(16, 45, seed)
        unrefined_nmi = compute_joint_nmi(find_communities(matrix, refine=False), blocks)
        refined_nmi = compute_joint_nmi(find_communities(matrix, **RECURSION), blocks)
        nmi_gains.append(refined_nmi - unrefined_nmi)
    assert min(nmi_gains) > 0
    assert np.mean(nmi_gains) > 0.015


def test_refinement_changes_importance_of_moved_nodes_only():
    matrix, _ = generate_paper_graph(16, 45, 0)
    result = distfactor.hvsp(matrix, **RECURSION)
    refined = index_by_id(result.nodes)
    unrefined = index_by_id(distfactor.hvsp(matrix, refine=False).nodes)
    majority_paths = refined.groupby(unrefined["community"])["community"].transform(lambda paths: paths.mode()[0])
    is_moved = refined["community"] != majority_paths
    assert is_moved.sum() == result.summary["refinement"]["moved"] > 0
    pd.testing.assert_series_equal(refined["importance"][~is_moved], unrefined["importance"][~is_moved])
    assert 0 < refined["importance"][is_moved].mean() < refined["importance"][~is_moved].mean()


def test_hvsp_symmetrizes_directed_graph_with_warning(caplog):
    matrix, blocks = generate_tree_model(300, [1, 0.05], 20)
    with caplog.at_level(logging.WARNING, "distfactor"):
        result = distfactor.hvsp(scipy.sparse.triu(matrix))
    assert "symmetrised" in caplog.text
    assert "symmetrised" in result.describe()
    assert_same_partition(index_by_id(result.nodes)["community"], blocks)


@pytest.mark.parametrize("refine", [False, True])
def test_hvsp_orders_equal_size_children_by_lowest_id(refine):
    sources, targets = scipy.sparse.triu(generate_tree_model(200, [1, 0.02], 30)[0]).nonzero()
    for prefixes in ("ab", "ba"):
        ids = np.array([f"{prefixes[node // 100]}{node}" for node in range(200)])
        result = distfactor.hvsp(pd.DataFrame({"src": ids[sources], "dst": ids[targets]}), refine=refine)
        assert {node[0] for node, path in index_by_id(result.nodes)["community"].items() if path == "r0"} == {"a"}


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (-build_clique(3), {}, "non-negative weights, but the minimum weight is -1"),
        ("missing", {"granularity": "fine", "depth": 2}, "cannot be combined with depth"),
        ("missing", {"granularity": "auto", "refine": False}, "cannot be combined with refine"),
        ("missing", {"start": 3}, "start must be a result of hvsp"),
        ("missing", {"stop": "depth"}, "needs a depth"),
        ("missing", {"stop": "never"}, "'bethe-hessian' or"),
        ("missing", {"depth": -1}, "depth must be .* 0 to 256"),
        ("missing", {"min_size": 0}, "at least 1"),
        ("missing", {"regularize": True}, "hcd-sign"),
        ("missing", {"tol": 2.0}, "between 0 and 1"),
        ("missing", {"max_passes": 0}, "max_passes must be .* at least 1"),
        ("missing", {"random_state": -1}, "random_state must be .* at least 0"),
    ],
)
def test_hvsp_rejects_invalid_input(graph, options, message):
    with pytest.raises(distfactor.InputError, match=message):
        distfactor.hvsp(graph, **options)


def test_hvsp_raises_convergence_error_at_max_passes():
    with pytest.raises(distfactor.ConvergenceError, match="max_passes"):
        distfactor.hvsp(generate_null_graph(3000, 20), depth=1, max_passes=3)
