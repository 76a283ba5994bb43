"""`hvsp` against stored reference results and the published tree of the citation network."""

import json

import numpy as np
import pandas as pd
import pytest

import distfactor
from tests.hierarchy.models import assert_same_partition, compute_joint_nmi, compute_nmi
from tests.support import index_by_id

# The options of each reference run, by the name that it has in the reference files.
OPTIONS_BY_RUN = {
    "spec_nb": {"stop": "non-backtracking"},
    "spec_bh": {},
    "hvsp_depth1": {"depth": 1},
    "hvsp_depth3": {"depth": 3},
    "hcd_sign_nb": {"stop": "non-backtracking", "split": "hcd-sign"},
}


@pytest.fixture
def reference_directory(reference_data_directory):
    return reference_data_directory / "reference" / "hvsp"


@pytest.fixture
def authors(reference_directory):
    """The nodes of the citation network, with their paths and scores in each reference run."""
    return index_by_id(pd.read_csv(reference_directory / "citation_nodes.csv"))


@pytest.mark.parametrize("run_name", OPTIONS_BY_RUN)
@pytest.mark.exhaustive_cases("cluster-(spec_nb|hcd_sign_nb|hvsp_depth3)")
def test_hvsp_matches_reference_on_citation_network(reference_directory, authors, run_name, execution_backend):
    result = distfactor.hvsp(reference_directory / "citation_edges.csv", refine=False, **OPTIONS_BY_RUN[run_name])
    nodes = index_by_id(result.nodes)
    expected_leaves = json.loads((reference_directory / "citation_trees.json").read_text())[run_name]["leaves"]
    assert [leaf.path for leaf in result.tree.leaves] == [leaf["path"] for leaf in expected_leaves]

    expected_paths = authors[f"{run_name}_path"]
    expected_scores = authors.get(f"{run_name}_score")
    placed_ids = authors.index if expected_scores is None else authors.index[expected_scores.fillna(0) != 0]
    assert nodes["community"][placed_ids].tolist() == expected_paths[placed_ids].tolist()
    if expected_scores is not None:
        np.testing.assert_allclose(nodes["importance"][placed_ids], expected_scores[placed_ids], atol=1e-4)
        # The reference assigns unplaced nodes to a leaf by convention, whereas `hvsp` assigns them to an ancestor.
        unplaced_nodes = nodes.drop(placed_ids)
        assert unplaced_nodes["importance"].isna().all()
        for path, reference_path in zip(unplaced_nodes["community"], expected_paths.drop(placed_ids), strict=True):
            assert reference_path.startswith(path)
            assert not result.tree[path].is_leaf


def test_top_nodes_match_published_authors(reference_directory, authors):
    names = authors["author"].rename("name").reset_index()
    graph = distfactor.read_graph(reference_directory / "citation_edges.csv", nodes=names)
    actual = distfactor.hvsp(graph, stop="non-backtracking", refine=False).top(10).groupby("community")["name"].agg(set)
    published_leaves = pd.read_csv(reference_directory / "citation_published.csv")
    expected = published_leaves.query("rule == 'nb'").set_index("leaf")["top10"]
    for path, leaf_number in {"r00": 1, "r010": 2, "r011": 3, "r101": 7, "r1100": 8, "r1101": 9, "r111": 10}.items():
        assert actual[path] == set(expected[leaf_number].split("; "))


@pytest.mark.parametrize("seed", range(3))
def test_cross_validation_tree_matches_reference_in_leaf_count_and_nmi(reference_directory, authors, seed):
    edges_path = reference_directory / "citation_edges.csv"
    result = distfactor.hvsp(edges_path, stop="ecv", min_size=30, refine=False, random_state=seed)
    is_placed = authors["hvsp_ecv_seed100_score"].fillna(0) != 0
    actual = index_by_id(result.nodes)["community"][is_placed]
    assert 10 <= len(result.tree.leaves) <= 15
    assert compute_nmi(actual, authors["hvsp_ecv_seed100_path"][is_placed]) >= 0.9


@pytest.mark.parametrize(
    ("split", "run_name"), [("hvsp", "hvsp_nb"), ("raw", "hvsp_raw_nb"), ("hcd-sign", "hcd_sign_nb")]
)
def test_hvsp_matches_reference_on_block_model(reference_directory, split, run_name):
    expected = index_by_id(pd.read_csv(reference_directory / "btsbm_nodes.csv"))
    edges_path = reference_directory / "btsbm_edges.csv"
    result = distfactor.hvsp(edges_path, stop="non-backtracking", split=split, refine=False)
    actual = index_by_id(result.nodes)["community"]
    assert_same_partition(actual, expected[f"{run_name}_path"])
    assert compute_joint_nmi(actual, expected["block"]) == pytest.approx(0.9933, abs=1e-4)
