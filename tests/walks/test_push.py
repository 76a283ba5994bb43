"""The push solver of `local_community` against dense solves, planted blocks and the exact solver."""

import functools
import logging

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor import InputError, ResourceError, local_community
from distfactor.graph.lookup.neighbor_index import NeighborIndex
from distfactor.runtime.progress import Progress
from distfactor.walks.community.push import batches, solver
from tests.support import invoke_command
from tests.walks import dense

BLOCK_SIZE = 50


def generate_block_edges(block_count, block_size=BLOCK_SIZE, internal_degree=16, external_degree=3):
    """Return random edges among consecutive blocks of nodes, with the given mean degrees before duplicates merge."""
    rng = np.random.default_rng(0)
    node_count = block_count * block_size
    sources = rng.integers(node_count, size=node_count * (internal_degree + external_degree) // 2)
    is_internal = rng.random(len(sources)) * (internal_degree + external_degree) < internal_degree
    internal_targets = sources // block_size * block_size + rng.integers(block_size, size=len(sources))
    targets = np.where(is_internal, internal_targets, rng.integers(node_count, size=len(sources)))
    return pd.DataFrame({"src": sources, "dst": targets})


def compute_f1(members, block, block_size=BLOCK_SIZE):
    """Return the F1 score of `members` against the nodes of `block`."""
    return 2 * np.sum(np.array(members) // block_size == block) / (len(members) + block_size)


@pytest.fixture(scope="module")
def block_graph():
    """A graph of 700 blocks, which is large enough for the push solver to be the default."""
    return distfactor.read_graph(generate_block_edges(700))


@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(["undirected", "directed", "bipartite"]),
    score=st.sampled_from(["pagerank", "plain-pagerank", "regularized-pagerank"]),
    is_weighted=st.booleans(),
    seed_count=st.integers(1, 7),
)
def test_pagerank_and_cuts_match_dense_definitions(seed, kind, score, is_weighted, seed_count):
    rng = np.random.default_rng(seed)
    matrix = dense.generate_random_graph(rng, kind, 80, 4, is_weighted)
    graph = distfactor.read_graph(matrix, kind=kind)
    if kind == "directed":
        symmetric = matrix + matrix.T - np.diag(matrix.diagonal())
        matrix = symmetric if is_weighted else np.sign(symmetric)
    elif kind == "bipartite":
        matrix = dense.bipartite_to_undirected(matrix)
    degrees = matrix.sum(axis=1)
    seeds = rng.choice(np.flatnonzero(degrees[:80]), seed_count, replace=False)
    result = local_community(graph, seeds, score=score, solver="push")
    side_tables = [result.nodes, result.targets] if kind == "bipartite" else [result.nodes]
    nodes = pd.concat(table.compute() for table in side_tables)
    divisor = {"pagerank": degrees, "plain-pagerank": 1, "regularized-pagerank": degrees + degrees.mean()}[score]
    is_ranked = np.isfinite(nodes["score"].to_numpy())
    with np.errstate(invalid="ignore"):
        errors = (
            nodes["score"].to_numpy()
            - dense.compute_pagerank(np.eye(len(matrix)) * (degrees == 0) + matrix, seeds, 0.85) / divisor
        )
    assert np.abs(errors[is_ranked]).max() <= result.error_bound < 0.1 * nodes["score"].max()
    assert sorted(nodes["rank"]) == [*range(1, len(matrix) + 1)]
    order = np.argsort(nodes["rank"].to_numpy())
    assert order[:seed_count].tolist() == sorted(seeds) and nodes["member"].sum() == result.size
    assert (np.diff(nodes["score"].to_numpy()[order[seed_count : is_ranked.sum()]]) <= 0).all()
    cut, volume = dense.compute_prefix_cuts(matrix, order)
    assert_allclose(result.sweep["cut"], cut[result.sweep["size"] - 1], atol=1e-8)
    assert_allclose(result.sweep["volume"], volume[result.sweep["size"] - 1])


@pytest.mark.parametrize("seeds", [[3], [3, 9], [3, 9, 27], range(0, 36, 3)])
def test_default_solver_recovers_blocks_without_a_pass(block_graph, seeds):
    result = local_community(block_graph, queries={block: np.add(seeds, block * BLOCK_SIZE) for block in range(10)})
    assert np.mean([compute_f1(members, block) for block, members in result.members.items()]) > 0.97
    assert result.passes == 0 and result.error_bound == np.inf and "push solver" in result.describe()


def test_entries_read_do_not_grow_with_the_graph(block_graph, monkeypatch):
    entry_counts = []
    read_neighbors = NeighborIndex.read_neighbors

    def count_entries(*arguments):
        lists = read_neighbors(*arguments)
        entry_counts[-1] += len(lists.neighbors)
        return lists

    monkeypatch.setattr(NeighborIndex, "read_neighbors", count_entries)
    for graph in (distfactor.read_graph(generate_block_edges(70)), block_graph):
        entry_counts.append(0)
        assert compute_f1(local_community(graph, range(5), solver="push").members, 0) > 0.97
    assert entry_counts[1] < min(1.5 * entry_counts[0], block_graph.edges / 20)


def test_push_ranking_is_close_to_exact_ranking():
    graph = distfactor.read_graph(generate_block_edges(10))
    push_nodes, exact_nodes = (
        local_community(graph, range(5), solver=name).nodes.compute() for name in ("push", "exact")
    )
    pd.testing.assert_frame_equal(push_nodes[["node", "seed", "member"]], exact_nodes[["node", "seed", "member"]])
    is_ranked = np.isfinite(push_nodes["score"])
    assert push_nodes["score"][is_ranked].corr(exact_nodes["score"][is_ranked]) > 0.95


@pytest.mark.parametrize("solver_name", ["push", "exact"])
def test_hub_seeds_return_their_block(tmp_path, solver_name):
    distfactor.generate(tmp_path / "edges", nodes=5000, edges=100_000, blocks=5, heavy_tails=True, ratio=0.03)
    graph = distfactor.read_graph(tmp_path / "edges")
    nodes_by_degree = pd.read_parquet(tmp_path / "edges")[["src", "dst"]].stack().value_counts().index
    queries = {block: nodes_by_degree[nodes_by_degree // 1000 == block][: 1 + block % 2 * 2] for block in range(4)}
    members_by_block = local_community(graph, queries=queries, solver=solver_name).members
    assert min(compute_f1(members, block, 1000) for block, members in members_by_block.items()) > 0.95


@pytest.mark.parametrize("solver_name", ["push", "exact"])
@pytest.mark.parametrize("is_attached", [True, False])
def test_seeds_in_a_clique_return_the_clique(solver_name, is_attached):
    clique = np.column_stack(np.triu_indices(100, 1))
    background = 100 + generate_block_edges(1, 1000, 8, 0).to_numpy()
    edges = pd.DataFrame(
        np.vstack([clique, background, [[0, 100]] * is_attached or clique[:1]]), columns=["src", "dst"]
    )
    result = local_community(edges, queries={"three": [5, 6, 7], "one": [5]}, solver=solver_name)
    assert [sorted(members) for members in result.members.values()] == [[*range(100)]] * 2


def test_tree_around_the_seeds_is_not_a_community():
    edges = generate_block_edges(10, 2000, 6, 1)
    adjacent_seeds = [0, *edges.query("src == 0 and dst < 2000")["dst"][:2]]
    result = local_community(edges, queries={0: adjacent_seeds, 1: range(2000, 2005)}, solver="push")
    assert min(compute_f1(members, block, 2000) for block, members in result.members.items()) > 0.8


def test_large_community_is_deferred_to_exact_solver(monkeypatch, tmp_path):
    monkeypatch.setattr(solver, "_MAX_EXACT_ENTRIES", 0)
    small_blocks = generate_block_edges(20, external_degree=1)
    edges = pd.concat([generate_block_edges(3, 1000), 3000 + small_blocks, pd.DataFrame({"src": [0], "dst": [3000]})])
    graph = distfactor.read_graph(edges)
    result = local_community(graph, queries={"large": range(5), "small": range(3050, 3055)})
    assert result.queries["solver"].tolist() == ["exact", "push"] and result.passes > 0
    assert compute_f1(result.members["large"], 0, 1000) > 0.97 and compute_f1(result.members["small"], 61) > 0.97
    assert result.nodes.compute()["query"].tolist() == ["large"] * 4000 + ["small"] * 4000
    result.save(tmp_path / "result")
    assert distfactor.load(tmp_path / "result").members == result.members
    assert sorted(path.name for path in tmp_path.glob("result/*.parquet")) == ["nodes.parquet", "sweep.parquet"]


def test_push_solver_reports_its_limit(monkeypatch):
    graph = distfactor.read_graph(generate_block_edges(2, 2000))
    monkeypatch.setattr(solver, "MAX_ENTRIES", 10_000)
    assert "members may be missing" in local_community(graph, range(5), solver="push").describe()
    monkeypatch.setattr(solver, "MAX_ENTRIES", 10)
    with pytest.raises(ResourceError, match="limit of 10 entries"):
        local_community(graph, range(5), solver="push")


def test_batch_matches_single_queries_and_reports_progress(execution_backend, monkeypatch, caplog):
    monkeypatch.setattr(batches, "_MAX_ROUND_QUERIES", 7)
    monkeypatch.setattr(batches, "Progress", functools.partial(Progress, interval_seconds=0))
    graph = distfactor.read_graph(generate_block_edges(8).astype(str))
    queries = {f"q{index}": range(20 * index, 20 * index + 1 + index % 4) for index in range(18)}
    with caplog.at_level(logging.INFO, "distfactor"):
        result = local_community(graph, queries=queries, solver="push")
    assert "14 of 18 queries" in caplog.text and result.queries["query"].tolist() == [*queries]
    nodes = result.nodes.compute()
    for name in ("q0", "q7", "q17"):
        single_result = local_community(graph, queries[name], solver="push")
        assert result.members[name] == single_result.members
        assert_array_equal(nodes[nodes["query"] == name].drop(columns="query"), single_result.nodes.compute())


def test_size_top_and_rule_apply_to_push_ranking(block_graph):
    members = local_community(block_graph, range(5), size=700).members
    assert len(set(members)) == 700 and compute_f1(members[:BLOCK_SIZE], 0) > 0.97
    assert local_community(block_graph, range(5), top=1500).nodes.compute()["rank"].tolist() == [*range(1, 1501)]
    assert len(local_community(block_graph, range(5), top=7).members) == 7
    for rule in ("window", "first-valley"):
        result = local_community(block_graph, range(5), rule=rule)
        assert result.queries[["rule", "solver"]].to_numpy().tolist() == [[rule, "push"]]
        assert set(result.members) <= set(range(2 * BLOCK_SIZE))


def test_isolated_seeds_small_components_and_ties():
    star = scipy.sparse.coo_array((np.ones(9), (np.zeros(9, int), np.arange(1, 10))), (10, 10))
    graph = distfactor.read_graph(scipy.sparse.block_diag([star + star.T, [[0]], dense.build_path(3000)]))
    result = local_community(
        graph, queries={"star": [0], "isolated": [10], "both": [10, 0], "path": [1500]}, solver="push"
    )
    members = result.members
    assert members["star"] == [*range(10)] and members["isolated"] == [10] and members["both"] == [0, 10, *range(1, 10)]
    assert np.ptp(members["path"]) + 1 == len(members["path"]) < 100
    assert not result.nodes["score"].isna().any().compute()


def test_push_ranking_is_invariant_to_weight_scale(rng):
    edges = generate_block_edges(20)
    weights = rng.uniform(0.1, 5, len(edges))
    graphs = [
        distfactor.read_graph(edges.assign(weight=weights * scale), repeats="sum") for scale in (2.0**-30, 2.0**30)
    ]
    small_scale_members, large_scale_members = (
        local_community(graph, range(3), solver="push").members for graph in graphs
    )
    assert small_scale_members == large_scale_members and compute_f1(small_scale_members, 0) > 0.97


def test_bipartite_community_has_both_sides():
    graph = distfactor.read_graph(generate_block_edges(20, internal_degree=30), kind="bipartite")
    result = local_community(graph, [0, 1], target_seeds=[2], solver="push")
    assert min(compute_f1(result.members, 0), compute_f1(result.target_members, 0)) > 0.97
    top_result = local_community(graph, [0, 1], target_seeds=[2], solver="push", top=4)
    assert (top_result.members, top_result.target_members) == (result.members[:4], result.target_members[:4])


@pytest.mark.parametrize(
    "options",
    [
        {"score": "hitting-time"},
        {"score": "plain-affinity"},
        {"rule": "sweep"},
        {"tol": 1e-3},
        {"discount": 0.999},
        {"symmetrize": False},
    ],
)
def test_options_of_exact_solver_are_rejected_by_push_and_honored_by_auto(monkeypatch, options):
    monkeypatch.setattr(solver, "_MAX_EXACT_ENTRIES", 0)
    graph = distfactor.read_graph(1 - np.eye(5), kind="directed")
    with pytest.raises(InputError, match="solver='push' does not support"):
        local_community(graph, [0], solver="push", **options)
    assert local_community(graph, [0], **options).queries["solver"].tolist() == ["exact"]


def test_command_saves_ranked_nodes_and_keeps_index(block_graph, tmp_path):
    block_graph.save(tmp_path / "store")
    process = invoke_command("local", tmp_path / "store", "--seeds", "0,1,2", "-o", tmp_path / "result")
    assert process.returncode == 0, process.stderr
    nodes = pd.read_parquet(tmp_path / "result" / "nodes.parquet")
    assert list(nodes) == ["node", "score", "rank", "seed", "member"] and len(nodes) < 2000
    assert compute_f1(nodes["node"][nodes["member"]], 0) > 0.97
    assert len([*tmp_path.glob("store/tiles-*/.indexes/neighbors-v1/index.json")]) == 1
    result = distfactor.load(tmp_path / "result")
    assert result.error_bound == np.inf and str(result.size) in result._repr_html_()
