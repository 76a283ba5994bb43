"""Seed input formats, the output files of the walk commands, and recovery from a killed worker."""

import json

import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor import InputError, hitting_times, local_community
from tests.engine.test_failures import WorkerKillPlugin
from tests.support import generate_planted_edges, index_by_id, invoke_command
from tests.walks import dense


@pytest.fixture(scope="module")
def graph():
    return distfactor.read_graph(pd.DataFrame({"src": ["007", "7", "a,b", "x"], "dst": ["7", "a,b", "é", "y"]}))


def get_seed_ids(result):
    """Return the ids of the nodes in `result` that have a hitting time of 0."""
    return set(result.nodes.compute().query("hitting_time == 0")["node"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("007\n", {"007"}),
        ("7\n007\n7\n", {"007", "7"}),
        ("x\né\n", {"x", "é"}),
        ('seed\n"a,b"\n', {"a,b"}),
        ("\ufeffnode,note\r\n007,first\r\ny,second\r\n", {"007", "y"}),
        ("# mine\nx\n\n7", {"x", "7"}),
    ],
)
def test_seeds_file_accepts_common_formats(graph, tmp_path, text, expected):
    (file := tmp_path / "seeds.txt").write_bytes(text.encode())
    assert get_seed_ids(hitting_times(graph, seeds_file=file)) == expected


@pytest.mark.parametrize("seeds", [2, "2", [2, 2], {2}, np.array([2]), pd.Series([2], index=[4]), [2.0], range(2, 3)])
def test_seeds_accepts_scalars_and_collections(seeds):
    assert get_seed_ids(hitting_times(dense.build_path(5), seeds)) == {2}


@pytest.mark.parametrize("method", [hitting_times, local_community])
def test_walks_reject_invalid_seeds_and_negative_weights(graph, tmp_path, method):
    (empty_file := tmp_path / "empty.csv").write_text("")
    for options, message in [
        ({"seeds": ["7", "nobody"]}, "no node 'nobody'"),
        ({"queries": {"mine": ["07"]}}, r"'07' \(query 'mine'\)"),
        ({"seeds": []}, "no seeds"),
        ({}, "no seeds"),
        ({"queries": {"mine": []}}, "'mine' has no seeds"),
        ({"seeds_file": empty_file}, "no seeds|empty"),
        ({"queries": pd.DataFrame({"seed": ["7"]})}, "no column query"),
        ({"queries": pd.DataFrame({"query": ["a", "a"], "seed": ["7", None]})}, "has no seed"),
    ]:
        with pytest.raises(InputError, match=message):
            method(graph, **options)
    for seed in (5, -1, "01", 1.5, True):
        with pytest.raises(InputError, match="no node"):
            method(dense.build_path(5), [seed])
    with pytest.raises(InputError, match="weights of at least 0"):
        method(pd.DataFrame({"src": [0, 1], "dst": [1, 2], "weight": [1, -1]}), [0])


def test_hitting_times_ignores_zero_weights_and_accepts_isolated_seeds():
    edges = pd.DataFrame({"src": [0, 1, 3, 5], "dst": [1, 2, 4, 6], "weight": [1, 0, 2, 0]})
    result = hitting_times(edges, [0, 4, 5])
    assert index_by_id(result.nodes)["hitting_time"].tolist() == [0, 1, np.inf, 1, 0, 0, np.inf]
    assert "components without a seed" in result.describe()


def test_walk_commands_write_tables_and_summary(tmp_path):
    generate_planted_edges().to_csv(edges := tmp_path / "edges.csv", index=False)
    process = invoke_command("hitting-times", edges, "--seeds", "0,3", "-o", tmp_path / "times")
    assert process.returncode == 0 and "error at most" in process.stdout, process.stderr
    summary = json.loads((tmp_path / "times" / "summary.json").read_text())
    assert summary["infinite"] == 0 and summary["error_bound"] <= 0.01
    saved_nodes = index_by_id(pd.read_parquet(tmp_path / "times" / "nodes.parquet"))
    pd.testing.assert_frame_equal(saved_nodes, index_by_id(hitting_times(edges, [0, 3]).nodes))

    (queries := tmp_path / "queries.csv").write_text("query,seed\n01,0\n01,3\n1,1\n01,6\n1,4\n1,7\n")
    process = invoke_command("local", edges, "--queries", queries, "--top", 120, "-o", tmp_path / "local")
    assert process.returncode == 0 and "conductance" in process.stdout, process.stderr
    saved_nodes = pd.read_parquet(tmp_path / "local" / "nodes.parquet")
    assert list(saved_nodes) == ["query", "node", "score", "rank", "seed", "member"] and len(saved_nodes) == 240
    members = distfactor.load(tmp_path / "local").members
    assert members == local_community(edges, queries={"01": [0, 3, 6], "1": [1, 4, 7]}).members

    process = invoke_command("local", edges, "--seeds", "0,nobody", "-o", tmp_path / "none")
    assert process.returncode == 2 and "'nobody'" in process.stderr and "Traceback" not in process.stderr
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("method", "task_prefix", "task_count", "checkpoint_seconds"),
    [(hitting_times, "hitting-times", 14, 1000), (local_community, "local", 12, 0), (local_community, "merge", 1, 5)],
)
def test_walk_result_is_unchanged_after_a_worker_is_killed(
    client, tmp_path, method, task_prefix, task_count, checkpoint_seconds
):
    graph = distfactor.read_graph(generate_planted_edges())
    expected = index_by_id(method(graph, [0, 3, 6]).nodes)
    marker_path = tmp_path / "killed"
    client.register_plugin(WorkerKillPlugin(task_prefix, task_count, marker_path))
    try:
        with distfactor.configure(checkpoint_seconds=checkpoint_seconds):
            result = method(graph, [0, 3, 6])
    finally:
        client.wait_for_workers(2, timeout=120)
        client.unregister_worker_plugin("killer")
    assert marker_path.exists()
    pd.testing.assert_frame_equal(index_by_id(result.nodes), expected, atol=1e-5)
