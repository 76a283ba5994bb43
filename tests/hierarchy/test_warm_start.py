"""`hvsp` from a previous result, and the change events of its communities."""

import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor.pipeline.continuity.community_ids import assign_community_ids
from tests.hierarchy.models import assert_same_partition, generate_planted_table
from tests.support import index_by_id

pytestmark = pytest.mark.parametrize("granularity", ["auto", "coarse", "fine"])

BLOCKS = np.arange(3000) // 150


def run_next_night(previous_edges, edges, granularity, **read_options):
    """Run two nights with community ids, and return both results and the second night's events."""
    previous_graph, graph = (distfactor.read_graph(table, **read_options) for table in (previous_edges, edges))
    previous, _, next_id = assign_community_ids(distfactor.hvsp(previous_graph, granularity=granularity), None, 1)
    result = distfactor.hvsp(graph, granularity=granularity, start=previous)
    result, events, _ = assign_community_ids(result, previous, next_id)
    return previous, result, events


@pytest.mark.parametrize("event", ["born", "split", "merged", None])
def test_planted_change_is_reported_in_its_night(granularity, event):
    blocks = {
        "born": np.append(BLOCKS, [20] * 150),
        "split": np.where(np.arange(3000) < 75, 20, BLOCKS),
        "merged": np.maximum(BLOCKS, 1),
        None: BLOCKS,
    }[event]
    previous_edges = generate_planted_table(BLOCKS, 24)
    # Only the edges of the first two blocks, and of the new one, are drawn again. No node's own edge count changes.
    new_edges = generate_planted_table(blocks, 24, seed=1).query("src < 300 or src >= 3000")
    edges = pd.concat([previous_edges.query("src >= 300"), new_edges])
    _, result, events = run_next_night(previous_edges, edges, granularity)
    assert [event.kind for event in events] == ([f"community_{event}"] if event else [])
    assert_same_partition(index_by_id(result.nodes)["community"], blocks)
    assert result.summary["warm"] or result.summary["found_by"] == "recursion"


def test_real_communities_keep_their_ids(granularity, reference_data_directory):
    edges = pd.read_csv(reference_data_directory / "graphs" / "lastfm-asia-edges.csv")
    samples = [edges.sample(frac=0.995, random_state=seed) for seed in (0, 1)]
    previous, result, _ = run_next_night(*samples, granularity)
    previous_ids, ids = (index_by_id(night.nodes)["community_id"] for night in (previous, result))
    assert result.summary["warm"]
    assert (ids == previous_ids.reindex(ids.index)).mean() > 0.98
    cold_modularity = distfactor.hvsp(samples[1], granularity=granularity).summary["modularity"]
    assert result.summary["modularity"] > cold_modularity - 0.015


def test_unchanged_graph_keeps_its_communities_after_saving_and_rescaling(granularity, tmp_path):
    edges = generate_planted_table(np.arange(900) % 30, 8, mixing=0.3).assign(weight=3.0)
    previous = distfactor.hvsp(distfactor.read_graph(edges, repeats="sum"), granularity=granularity)
    previous.save(tmp_path / "out")
    graph = distfactor.read_graph(edges.assign(weight=0.1), repeats="sum")
    result = distfactor.hvsp(graph, granularity=granularity, start=tmp_path / "out")
    assert result.summary["warm"]
    assert result.tables["leaf_sketches"].read_rows(0, len(result.tree.leaves))["churn"].to_numpy().max() < 1e-5
    assert_same_partition(*(index_by_id(night.nodes)["community"] for night in (previous, result)))


def test_start_is_ignored_if_unrelated(granularity):
    edges = generate_planted_table(np.arange(600) % 6)
    expected = distfactor.hvsp(edges, granularity=granularity)
    unrelated_result = distfactor.hvsp(generate_planted_table(np.arange(600) // 60, seed=1), granularity=granularity)
    for start in (unrelated_result, distfactor.hvsp(edges, depth=1)):
        result = distfactor.hvsp(edges, granularity=granularity, start=start)
        assert not result.summary["warm"]
        assert result.documents == expected.documents


@pytest.mark.exhaustive_cases("cluster-(coarse|fine)")
def test_both_sides_share_community_ids(granularity, execution_backend):
    edges = generate_planted_table(np.arange(120) % 4, 24, mixing=0.02).astype({"dst": str})
    previous, result, events = run_next_night(edges[5:], edges[:-5], granularity, kind="bipartite")
    assert result.summary["warm"]
    assert not events
    ids = index_by_id(result.nodes)["community_id"]
    pd.testing.assert_series_equal(ids, index_by_id(previous.nodes)["community_id"])
    targets = result.targets.compute()
    assert targets["community_id"].tolist() == ids[targets["node"].astype(int)].tolist()


def test_new_nodes_with_low_weights_join_a_community(granularity):
    previous_edges = (
        generate_planted_table(np.arange(600) // 60).drop_duplicates().query("src < dst").assign(weight=1000.0)
    )
    new_edges = pd.DataFrame({"src": np.arange(600, 606), "dst": np.arange(6) * 100, "weight": 1.0})
    _, result, events = run_next_night(previous_edges, pd.concat([previous_edges, new_edges]), granularity)
    assert result.summary["warm"]
    assert not events


def test_sparse_community_of_new_nodes_is_found_in_one_night(granularity):
    previous_edges = generate_planted_table(BLOCKS, 24)
    new_edges = generate_planted_table(np.zeros(100, int), 12, mixing=0) + 3000
    _, result, events = run_next_night(previous_edges, pd.concat([previous_edges, new_edges]), granularity)
    assert [event.kind for event in events] == ["community_born"]
    assert len(result.tree.leaves) == 21
