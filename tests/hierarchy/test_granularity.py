"""`hvsp` at the granularities auto, coarse and fine."""

import logging
import os
import signal

import igraph
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import distfactor
from distfactor.hierarchy.communities import find_communities as search_module
from distfactor.hierarchy.communities import selection
from distfactor.hierarchy.multilevel import moves
from tests.hierarchy.models import (
    assert_same_partition,
    build_adjacency,
    build_clique,
    build_disjoint_union,
    compute_nmi,
    compute_partition_scores,
    find_communities,
    generate_null_graph,
    generate_paper_graph,
    generate_planted_table,
)
from tests.support import index_by_id, to_symmetric_matrix

for_each_granularity = pytest.mark.parametrize("granularity", ["auto", "coarse", "fine"])


@pytest.fixture(params=["small graph", "large graph"])
def search_mode(request, monkeypatch):
    """Both search strategies of `auto`: every candidate, and the one that graphs above the size limit get."""
    if request.param == "large graph":
        monkeypatch.setattr(selection, "_MAX_EXHAUSTIVE_ENTRIES", 0)


def build_ring_of_cliques(clique_count, clique_size):
    """Return the matrix of cliques in a ring, each joined to the next by one edge."""
    first_nodes = np.arange(clique_count) * clique_size
    links = build_adjacency(first_nodes, np.roll(first_nodes, 1) + 1, clique_count * clique_size)
    return scipy.sparse.kron(scipy.sparse.eye_array(clique_count), build_clique(clique_size)) + links


@for_each_granularity
@given(seed=st.integers(0, 10_000), is_weighted=st.booleans())
def test_result_is_consistent_with_its_graph(granularity, seed, is_weighted):
    rng = np.random.default_rng(seed)
    node_count = rng.integers(2, 150)
    upper_triangle = np.triu(rng.random((node_count, node_count)) < rng.uniform(1, 6) / node_count).astype(float)
    upper_triangle[0, 1] = 1
    if is_weighted:
        upper_triangle *= rng.lognormal(0, 2, upper_triangle.shape)
    matrix = upper_triangle + np.triu(upper_triangle, 1).T
    result = distfactor.hvsp(matrix, granularity=granularity, random_state=seed)
    nodes = result.tables["nodes"].read_rows(0, node_count).to_pandas()
    paths = nodes["community"].to_numpy(str)
    degrees = matrix.sum(axis=1)
    scores = [result.summary["modularity"], result.summary["code_length"]]
    np.testing.assert_allclose(scores, compute_partition_scores(matrix, paths), atol=1e-6)
    assert set(paths[degrees == 0]) <= {"r"}
    for vertex in result.tree:
        members = np.flatnonzero(np.char.startswith(paths, vertex.path) & (degrees > 0))
        submatrix = matrix[np.ix_(members, members)]
        if vertex.is_leaf:
            assert scipy.sparse.csgraph.connected_components(submatrix > 0)[0] == 1
        if vertex.level:
            expected = (submatrix - np.diag(submatrix.diagonal())) @ (1 / degrees[members])
            np.testing.assert_allclose(nodes[f"importance{vertex.level}"][members], expected, rtol=1e-5)
            actual_top = [node["importance"] for node in vertex.top]
            np.testing.assert_allclose(actual_top, np.sort(expected)[::-1][:10], rtol=1e-5)


@pytest.mark.parametrize("options", [{"refine": False, "min_size": 5}, {"stop": "bethe-hessian"}, {}], ids=str)
def test_summary_scores_count_unplaced_nodes_and_small_components(options):
    triangles = scipy.sparse.kron(scipy.sparse.eye_array(1100), build_clique(3))
    matrix = build_disjoint_union(
        generate_null_graph(600, 3, heavy_tails=True), build_ring_of_cliques(12, 8), triangles
    )
    result = distfactor.hvsp(matrix, **options)
    expected = compute_partition_scores(matrix, index_by_id(result.nodes)["community"].to_numpy(str))
    np.testing.assert_allclose([result.summary["modularity"], result.summary["code_length"]], expected, rtol=1e-9)


def test_only_coarse_merges_cliques_below_the_resolution_limit(search_mode):
    matrix = build_ring_of_cliques(400, 6)
    for granularity in ("fine", "auto"):
        assert_same_partition(find_communities(matrix, granularity=granularity), np.arange(2400) // 6)
    # A ring of k equal arcs has modularity 1 − k/m − 1/k, which is highest at k = √m.
    assert distfactor.hvsp(matrix, granularity="coarse").summary["modularity"] > 1 - 2 / 6400**0.5 - 0.002


def test_coarse_and_fine_match_leiden_and_infomap(reference_data_directory):
    edges = pd.read_csv(reference_data_directory / "graphs" / "lastfm-asia-edges.csv").set_axis(["src", "dst"], axis=1)
    matrix = to_symmetric_matrix(edges)
    reference_graph = igraph.Graph(edges.to_numpy().tolist())
    expected_modularity, _ = compute_partition_scores(matrix, reference_graph.community_leiden("modularity").membership)
    _, expected_length = compute_partition_scores(matrix, reference_graph.community_infomap(trials=1).membership)
    assert distfactor.hvsp(edges, granularity="coarse").summary["modularity"] > expected_modularity - 0.005
    assert distfactor.hvsp(edges, granularity="fine").summary["code_length"] < 1.005 * expected_length


@pytest.mark.parametrize(("block_count", "mean_degree"), [(8, 50), (64, 50), (16, 10)])
def test_auto_is_as_accurate_as_the_recursion_on_planted_trees(block_count, mean_degree, search_mode):
    matrix, blocks = generate_paper_graph(block_count, mean_degree, 1)
    expected = compute_nmi(find_communities(matrix, stop="bethe-hessian"), blocks)
    assert compute_nmi(find_communities(matrix), blocks) > expected - 0.015


@pytest.mark.parametrize("clique_count", [2, 10])
def test_auto_keeps_blocks_whole_beside_cliques(clique_count, search_mode):
    blocks = np.arange(4000) % 4
    cliques = scipy.sparse.kron(scipy.sparse.eye_array(clique_count), build_clique(60))
    links = build_adjacency(np.arange(clique_count), 4000 + 60 * np.arange(clique_count), 4000 + 60 * clique_count)
    for seed in range(3):
        matrix = (
            build_disjoint_union(to_symmetric_matrix(generate_planted_table(blocks, 20, seed=seed)), cliques) + links
        )
        assert_same_partition(find_communities(matrix), np.append(blocks, 4 + np.arange(60 * clique_count) // 60))


def test_auto_finds_many_small_communities_and_none_in_noise(search_mode):
    blocks = np.repeat(np.arange(120), np.arange(120) % 40 + 15)
    assert compute_nmi(find_communities(generate_planted_table(blocks, mixing=0.3)), blocks) > 0.99
    assert len(distfactor.hvsp(distfactor.read_graph(generate_null_graph(3000, 8), largest_component=True)).tree) == 1


def test_tree_is_shallow_and_cuts_open_large_communities():
    # Cliques that all hang on one hub would form a chain under plain average linkage.
    clique_count = 1500
    cliques = scipy.sparse.kron(scipy.sparse.eye_array(clique_count), build_clique(5))
    links = build_adjacency(np.zeros(clique_count - 1, int), 5 * np.arange(1, clique_count), 5 * clique_count)
    tree = distfactor.hvsp(cliques + links, granularity="fine").tree
    assert len(tree.leaves) >= clique_count
    assert tree.depth <= 17
    for community_count in (30, 300):
        assert (
            max(vertex.size for vertex in tree.cut(communities=community_count)) < 5 * tree.root.size / community_count
        )


def test_top_nodes_are_hubs_rather_than_a_clique():
    edges = generate_planted_table(np.arange(2000) // 500, 8)
    hub_edges = pd.DataFrame({"src": np.arange(300) % 10, "dst": np.arange(200, 500)})  # fewer edges than in the clique
    clique_edges = pd.DataFrame(np.transpose(np.triu_indices(50, 1)) + 100, columns=["src", "dst"])
    tree = distfactor.hvsp(pd.concat([edges, hub_edges, clique_edges]), granularity="coarse").tree
    assert [{node["node"] for node in leaf.top} for leaf in tree.leaves].count(set(range(10))) == 1


@pytest.mark.parametrize("options", [{}, {"granularity": "coarse"}, {"granularity": "fine"}, {"depth": 2}], ids=str)
def test_bipartite_communities_contain_both_sides(options, tmp_path, rng):
    users = np.arange(400).repeat(12)
    items = np.where(rng.random(4800) < 0.05, rng.integers(120, size=4800), rng.integers(30, size=4800) * 4 + users % 4)
    graph = distfactor.read_graph(pd.DataFrame({"src": users, "dst": [f"i{item}" for item in items]}), kind="bipartite")
    distfactor.hvsp(graph, **options).save(tmp_path / "out")
    result = distfactor.load(tmp_path / "out")
    nodes = result.nodes.compute()
    targets = result.targets.compute()
    expected = np.append(nodes["node"], targets["node"].str[1:].astype(int)) % 4
    assert_same_partition(np.append(nodes["community"], targets["community"]), expected)
    assert result.tree.root.size == 520
    assert result.summary["modularity"] == pytest.approx(distfactor.evaluate_partition(graph, result).modularity)
    assert set(result.cut(depth=1, side="targets").compute()["community"]) == {"r0", "r1"}
    for leaf, (path, top) in zip(result.tree.leaves, result.top(10, side="targets").groupby("community"), strict=True):
        assert [node["node"] for node in leaf.top_targets] == top["node"].tolist()
        assert set(result.get_members(path, side="targets").compute()["node"]) >= set(top["node"])
    assert distfactor.plot.adjacency(result, graph) is not None


@pytest.mark.parametrize("granularity", ["coarse", "fine"])
def test_result_is_independent_of_row_order_threads_and_workers(granularity, request):
    edges = generate_planted_table(np.arange(400) % 16, 8, mixing=0.4)
    with distfactor.configure(bucket_rows=64, threads=1):
        expected = distfactor.hvsp(edges, granularity=granularity)
    with distfactor.configure(bucket_rows=64, threads=3):
        results = [distfactor.hvsp(edges.sample(frac=1, random_state=0), granularity=granularity)]
    request.getfixturevalue("client")
    results.append(distfactor.hvsp(edges, granularity=granularity))
    for actual in results:
        assert actual.documents == expected.documents
        pd.testing.assert_frame_equal(index_by_id(actual.nodes), index_by_id(expected.nodes))


def test_multilevel_result_is_identical_after_worker_kill(client, tmp_path, monkeypatch):
    edges = generate_planted_table(np.arange(300) % 10)
    with distfactor.configure(bucket_rows=64):
        graph = distfactor.read_graph(edges)
    expected = distfactor.hvsp(graph, granularity="fine")
    marker_path = tmp_path / "killed"
    client_pid = os.getpid()

    def kill_worker_or_propose_moves(move_log, batches, shard_indices):
        """Kill this worker in the sixth step, once, so that its replacement has to replay the log."""
        assert os.getpid() != client_pid
        if len(move_log.log) == 5 and shard_indices.start == 0 and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        from distfactor.hierarchy.multilevel.moves import _propose_moves

        return _propose_moves(move_log, batches, shard_indices)

    monkeypatch.setattr(moves, "_propose_moves", kill_worker_or_propose_moves)
    actual = distfactor.hvsp(graph, granularity="fine")
    client.wait_for_workers(2, timeout=120)
    assert marker_path.exists()
    assert actual.documents == expected.documents


@pytest.mark.parametrize("is_damaged", [False, True])
def test_interrupted_run_resumes_from_checkpoint(is_damaged, tmp_path, monkeypatch, caplog):
    edges = generate_planted_table(np.arange(400) % 16, 8, mixing=0.3)

    def interrupt(*_):
        raise KeyboardInterrupt

    with distfactor.configure(bucket_rows=64, work_dir=str(tmp_path)), caplog.at_level(logging.INFO, "distfactor"):
        graph = distfactor.read_graph(edges)
        expected = distfactor.hvsp(graph)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(search_module, "build_community_tree", interrupt)
            distfactor.hvsp(graph)
        (step_file,) = tmp_path.glob("distfactor-checkpoint-*/step-2")
        if is_damaged:
            step_file.write_bytes(step_file.read_bytes()[:-4])
        actual = distfactor.hvsp(graph)
    assert "Resuming hvsp" in caplog.text
    assert actual.documents == expected.documents
    assert actual.summary["passes"] < expected.summary["passes"]
    assert not list(tmp_path.glob("distfactor-checkpoint-*"))


def test_graph_without_structure_stays_one_community_when_it_grows():
    edges = generate_planted_table(np.zeros(500, int))
    previous = distfactor.hvsp(edges.query("src < 495 and dst < 495"))
    assert len(distfactor.hvsp(edges, start=previous).tree) == len(previous.tree) == 1
