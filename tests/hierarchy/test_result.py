"""The queries and the stored form of `HVSPResult`, and the `hvsp` command."""

import json

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, is_monotonic, is_valid_linkage

import distfactor
from distfactor.hierarchy.tree import Vertex
from tests.hierarchy.models import assert_same_partition, generate_null_graph, generate_tree_model
from tests.support import index_by_id, run_command

MATRIX, BLOCKS = generate_tree_model(800, 0.25 ** np.arange(4), 40)


@pytest.fixture(scope="module")
def result():
    """The `hvsp` result for `MATRIX`, with default options."""
    return distfactor.hvsp(MATRIX)


@given(
    st.integers(0, 1000),
    st.integers(2, 5),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 6]),
)
def test_tree_statistics_match_node_table(seed, mean_degree, refine, weighted, depth):
    rng = np.random.default_rng(seed)
    dense = (generate_null_graph(240, mean_degree, seed, heavy_tails=True) * (rng.random((240, 240)) < 0.4)).toarray()
    dense += (np.arange(240)[:, None] // 6 == np.arange(240) // 6) * (rng.random((240, 240)) < 0.4)
    dense = np.triu(np.sign(dense) * (rng.uniform(1, 3, dense.shape) if weighted else 1))
    dense = np.maximum(dense, dense.T)
    degrees = dense.sum(axis=1)
    result = distfactor.hvsp(dense, min_size=3, depth=depth, refine=refine)
    tree = result.tree
    nodes = index_by_id(result.nodes)
    paths = nodes["community"].to_numpy(str)

    for vertex in tree:
        is_member = np.char.startswith(paths, vertex.path)
        assert vertex.size == is_member.sum() > 0
        assert (vertex.size if vertex.is_leaf else vertex.unplaced) == (paths == vertex.path).sum()
        assert vertex.volume == pytest.approx(degrees[is_member].sum())
        assert vertex.cut == pytest.approx(dense[is_member][:, ~is_member].sum())
        if vertex.level:
            expected = nodes[f"importance{vertex.level}"][is_member].dropna().nlargest(10).tolist()
            assert [node["importance"] for node in vertex.top[: len(expected)]] == expected
        if refine and not vertex.is_leaf:
            assert tree[vertex.path + "0"].size <= tree[vertex.path + "1"].size

    scores = nodes.filter(regex=r"importance\d").to_numpy()
    for path, importance, node_scores in zip(paths, nodes["importance"], scores, strict=True):
        level = tree[path].level
        assert np.isnan(node_scores[level:]).all()
        assert not (refine and np.isnan(node_scores[:level]).any())
        np.testing.assert_equal(importance, node_scores[level - 1] if level and tree[path].is_leaf else np.nan)


@pytest.mark.parametrize("depth", range(5))
def test_cut_recovers_planted_levels(result, depth):
    level = min(depth, 3)
    nodes = index_by_id(result.cut(depth=depth))
    assert_same_partition(nodes["community"], BLOCKS >> (3 - level))
    pd.testing.assert_frame_equal(nodes, index_by_id(result.cut(communities=2**level)))
    expected_importance = index_by_id(result.nodes)[f"importance{level}"] if level else np.nan
    np.testing.assert_array_equal(nodes["importance"], expected_importance)


def test_cut_at_depth_equals_depth_limited_run():
    actual = index_by_id(distfactor.hvsp(MATRIX, depth=3, refine=False).cut(depth=2))
    expected = index_by_id(distfactor.hvsp(MATRIX, depth=2, refine=False).nodes)
    pd.testing.assert_frame_equal(actual, expected[["community", "importance"]])


@pytest.mark.parametrize(
    "arguments", [{"communities": 9}, {"communities": 0}, {"depth": -1}, {"depth": 1, "communities": 2}]
)
def test_cut_rejects_invalid_arguments(result, arguments):
    with pytest.raises(distfactor.InputError):
        result.cut(**arguments)


def test_linkage_agrees_with_cut(result):
    linkage = result.linkage()
    assert is_valid_linkage(linkage)
    assert is_monotonic(linkage)
    for community_count in range(1, 9):
        cut_paths = [vertex.path for vertex in result.tree.cut(communities=community_count)]
        expected = [next(filter(leaf.path.startswith, cut_paths)) for leaf in result.tree.leaves]
        assert len(cut_paths) == community_count
        assert_same_partition(fcluster(linkage, community_count, "maxclust"), expected)


def test_newick_names_vertices_by_path():
    assert distfactor.hvsp(MATRIX, depth=2).newick() == "((r00,r01)r0,(r10,r11)r1)r;"


def test_top_and_communities_match_node_table_and_networkx(result):
    networkx_graph = nx.from_scipy_sparse_array(MATRIX)
    top_nodes = result.top(15, depth=2)
    communities = result.communities(depth=2).set_index("community")
    for path, members in index_by_id(result.cut(depth=2)).groupby("community"):
        expected = members["importance"].nlargest(15).index.tolist()
        assert top_nodes[top_nodes["community"] == path]["node"].tolist() == expected
        assert communities["top"][path] == expected[:10]
        assert communities["conductance"][path] == pytest.approx(nx.conductance(networkx_graph, set(members.index)))
    assert top_nodes["rank"].tolist() == list(range(1, 16)) * 4


def test_labelled_uses_top_ranked_features(result, rng):
    words = [*(f"topic's {block}" for block in BLOCKS), *rng.choice(["the", "a"], 800)]
    features = pd.DataFrame({"src": np.tile(np.arange(800), 2), "dst": words})
    labelled_result = result.labelled(features, 1)
    for leaf in labelled_result.tree.leaves:
        assert leaf.label == f"topic's {BLOCKS[leaf.top[0]['node']]}"
    assert "'r000 topic''s " in labelled_result.newick()
    assert "topic's" in labelled_result.describe()

    nodes = index_by_id(result.nodes)
    is_member = (nodes["community"] == "r000").to_numpy()
    has_word = np.array(words[800:]) == "the"
    member_mean = np.average(has_word[is_member], weights=nodes["importance"][is_member])
    expected = member_mean**0.5 - has_word[~is_member].mean() ** 0.5
    actual = result.best_features(features, 10).set_index(["community", "feature"])["score"]["r000", "the"]
    assert actual == pytest.approx(expected)


def test_tree_files_agree_and_have_stored_keys(result, tmp_path):
    labels = [None, 'quote " and \\', "line\nbreak\x00", "é€😀", ""] * 3
    tree = result.tree.replace_column("label", pa.array(labels, pa.large_string()))
    result.replace_tree(tree).save(tmp_path / "out")
    records = json.loads((tmp_path / "out" / "tree.json").read_text())["vertices"]
    assert " ".join(records[0]) == (
        "path level kind reason size unplaced volume cut conductance top components label community_id"
    )
    assert [Vertex(**record) for record in records] == tree.vertices == distfactor.load(tmp_path / "out").tree.vertices
    assert [record["label"] for record in records] == labels
    (tmp_path / "out" / "tree.parquet").unlink()
    assert distfactor.load(tmp_path / "out").tree.vertices == tree.vertices


def test_summary_options_have_stored_keys(result):
    assert " ".join(result.summary["options"]) == "granularity tol max_passes random_state"
    recursion_options = distfactor.hvsp(MATRIX, depth=0).summary["options"]
    assert " ".join(recursion_options) == "split stop depth min_size regularize refine tol max_passes random_state"


def test_hvsp_command_prints_tree_and_writes_result(tmp_path):
    sources, targets = scipy.sparse.triu(MATRIX).nonzero()
    pd.DataFrame({"src": sources, "dst": targets}).to_csv(tmp_path / "edges.csv", index=False)
    names = [f"\x1b[2J{node}" for node in range(800)]  # Each name starts with a terminal control sequence.
    pd.DataFrame({"node": range(800), "name": names}).to_parquet(tmp_path / "names.parquet")
    process = run_command(
        "hvsp", "edges.csv", "-o", "out", "--nodes", "names.parquet", "--k-core", 2, "--no-refine", cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    assert "8 communities" in process.stdout
    assert "└─r111" in process.stdout
    assert "\x1b" not in process.stdout

    nodes = pd.read_parquet(tmp_path / "out" / "nodes.parquet")
    assert list(nodes) == ["node", "name", "community", "importance", "importance1", "importance2", "importance3"]
    assert_same_partition(index_by_id(nodes)["community"], BLOCKS)
    loaded_result = distfactor.load(tmp_path / "out")
    assert len(json.loads((tmp_path / "out" / "tree.json").read_text())["vertices"]) == len(loaded_result.tree) == 15
    assert loaded_result.top(1)["name"].tolist() == [leaf.top[0]["name"] for leaf in loaded_result.tree.leaves]
    assert_same_partition(index_by_id(loaded_result.cut(depth=1))["community"], BLOCKS // 4)
