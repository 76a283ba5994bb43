"""Tests of warm starts, factor alignment and stable community ids across consecutive runs."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles

import distfactor
from distfactor.pipeline.continuity.factor_alignment import (
    SignedPermutation,
    align_factors,
    match_columns,
    permute_factor_columns,
)
from tests.pipeline.support import build_blocks, read_nodes, sample_block_edges
from tests.support import generate_planted_edges

HVSP_STEP = "[steps.hvsp]\n"
NEW_COMMUNITY_DAY = 4  # the day on which a community of new nodes appears


def generate_daily_graphs(rng):
    """Yield the edges and the true blocks for seven days.

    Each day, 1 % of the edges are resampled, 8 nodes are removed, 8 are added, and 2 move from block 1 to block 0.
    """
    blocks = build_blocks(500, 504, 600, 700, 800, 300)
    edges = sample_block_edges(rng, blocks, 45_000)
    next_node_id = 10_000
    for day in range(7):
        if day:
            removed_nodes = rng.choice(blocks.index, 8, replace=False)
            blocks = blocks.drop(removed_nodes)
            moved_nodes = rng.choice(blocks.index[blocks == 1], 2, replace=False)
            blocks[moved_nodes] = 0  # block 0 eventually becomes larger than block 1
            added_nodes = next_node_id + np.arange(8)
            next_node_id += 8
            blocks = pd.concat([blocks, pd.Series(rng.integers(6, size=8), added_nodes)])
            edges = edges[~edges.isin([*removed_nodes, *moved_nodes]).any(axis=1) & (rng.random(len(edges)) > 0.01)]
            resampled_edges = sample_block_edges(rng, blocks, 450)
            incident_edges = sample_block_edges(rng, blocks, 260, source_nodes=[*added_nodes, *moved_nodes])
            edges = pd.concat([edges, resampled_edges, incident_edges])
        if day == NEW_COMMUNITY_DAY:
            new_block = pd.Series(6, 20_000 + np.arange(150))
            blocks = pd.concat([blocks, new_block])
            edges = pd.concat([edges, sample_block_edges(rng, blocks, 4000, 0.99, source_nodes=new_block.index)])
        yield edges, blocks.copy()


def read_left_vectors(result):
    """Return the left singular vectors of `result`, with rows sorted by node id."""
    table, columns = result.singular_vectors(left=True)
    return table.read_rows(0, len(table)).to_pandas().set_index("node").sort_index()[columns].to_numpy()


def select_factor_columns(nodes):
    """Return the columns z1, z2, … of the DataFrame `nodes`."""
    return nodes.filter(regex=r"^z\d")


def find_mode(values):
    return values.mode()[0]


def assert_run_matches_cold_start(run, edges, is_warm_start):
    """Assert that the `svd` and `vsp` steps of `run` agree with a cold start on `edges`."""
    cold_result = distfactor.vsp(edges, 6)
    exact_result = distfactor.svd(edges, 7, degree_normalize=True, tol=1e-9)
    exact_values = exact_result.singular_values
    for step in ("vsp", "svd"):
        assert run.manifest["steps"][step]["warm"] == is_warm_start
        assert run[step].residuals.max() <= 1e-4
        assert_allclose(np.sort(run[step].singular_values)[::-1], cold_result.singular_values, rtol=1e-4)
        angle = subspace_angles(read_left_vectors(run[step]), read_left_vectors(exact_result)[:, :6]).max()
        assert angle <= 3e-4 * exact_values[5] / (exact_values[5] - exact_values[6])
    actual = select_factor_columns(read_nodes(run["vsp"])).to_numpy()
    expected = select_factor_columns(read_nodes(cold_result)).to_numpy()
    assert_allclose((actual.T @ expected / len(actual)).max(axis=1), 1, atol=1e-4)


def assert_node_changes_recorded(run, nodes, previous_nodes):
    """Assert that the change tables of `run` list exactly the differences between `nodes` and `previous_nodes`."""
    changes = pd.read_parquet((run.folder / "node-changes/hvsp.parquet").path).set_index("node").sort_index()
    common_ids = nodes.index.intersection(previous_nodes.index)
    expected_ids_by_kind = {
        "added": nodes.index.difference(previous_nodes.index),
        "gone": previous_nodes.index.difference(nodes.index),
        "moved": common_ids[nodes["community_id"][common_ids] != previous_nodes["community_id"][common_ids]],
    }
    node_counts = run.changes.query("step == 'hvsp'").set_index("event")["nodes"]
    for kind, expected_ids in expected_ids_by_kind.items():
        assert changes.index[changes["change"] == kind].tolist() == sorted(expected_ids)
        assert node_counts[f"nodes_{kind}"] == len(expected_ids) > 0
    for column, expected_nodes in [("after", nodes), ("before", previous_nodes)]:
        labels = changes[column].dropna()
        assert (labels == expected_nodes["community_id"][labels.index]).all()


def test_factors_and_community_ids_stay_stable_for_seven_days(nightly_job, rng):
    nightly_job.write_job_file(f"[steps.vsp]\nrank = 6\n[steps.svd]\nrank = 6\ndegree_normalize = true\n{HVSP_STEP}")
    previous_nodes = None
    previous_factor_blocks = None
    have_paths_changed = False
    for day, (edges, blocks) in enumerate(generate_daily_graphs(rng)):
        run = nightly_job.run_day(day, edges).run
        assert_run_matches_cold_start(run, edges, is_warm_start=day > 0)

        factors = read_nodes(run["vsp"])
        nodes = pd.DataFrame({"block": blocks, "factor": factors["factor"]})
        nodes = nodes.join(read_nodes(run["hvsp"])).dropna(subset="community")
        # The true block of the node with the largest loading, for each factor.
        factor_blocks = pd.Series(
            {name: nodes["block"][factors[name].idxmax()] for name in select_factor_columns(factors)}
        )
        if previous_nodes is not None:
            common_ids = nodes.index.intersection(previous_nodes.index)
            unmoved_ids = common_ids[nodes["block"][common_ids] == previous_nodes["block"][common_ids]]
            assert (nodes["community_id"][unmoved_ids] == previous_nodes["community_id"][unmoved_ids]).mean() >= 0.98
            has_new_path = nodes["community"][unmoved_ids] != previous_nodes["community"][unmoved_ids]
            have_paths_changed |= has_new_path.mean() > 0.1
            assert_node_changes_recorded(run, nodes, previous_nodes)
            new_factor_blocks = factor_blocks[factor_blocks != previous_factor_blocks].tolist()
            assert new_factor_blocks == ([6] if day == NEW_COMMUNITY_DAY else [])
            event_counts = run.changes.groupby(["step", "event"]).size()
            assert event_counts.get(("vsp", "factor_born"), 0) == len(new_factor_blocks)
            assert event_counts.get(("hvsp", "community_born"), 0) == len(new_factor_blocks)
        assert nodes.groupby("block")["community_id"].agg(find_mode).is_unique
        previous_nodes = nodes
        previous_factor_blocks = factor_blocks
    assert have_paths_changed


@pytest.mark.parametrize("is_connected", [False, True])
def test_warm_start_finds_new_singular_value_two_percent_above_cutoff(is_connected):
    edges = sample_block_edges(np.random.default_rng(1), build_blocks(*[10_000] * 4), 400_000)
    previous_result = distfactor.svd(edges, 4)
    clique_nodes = 10**6 + np.arange(21)
    new_pairs = [(source, target) for source in clique_nodes for target in clique_nodes if source < target]
    if is_connected:
        new_pairs.append((clique_nodes[0], 0))
    # The largest eigenvalue of a clique of 21 nodes is 20 times its edge weight.
    weight = 1.02 * previous_result.singular_values[-1] / 20
    new_edges = pd.DataFrame(new_pairs, columns=["src", "dst"]).assign(weight=weight)
    graph = distfactor.read_graph(pd.concat([edges.drop_duplicates().assign(weight=1.0), new_edges]), repeats="max")
    warm_result = distfactor.svd(graph, 4, start=previous_result)
    cold_result = distfactor.svd(graph, 4)
    assert np.abs(warm_result.singular_values / (20 * weight) - 1).min() < 5e-3
    assert_allclose(warm_result.singular_values, cold_result.singular_values, rtol=1e-4)


def test_warm_start_takes_fewer_passes_than_cold_start(rng):
    edges = sample_block_edges(rng, build_blocks(*[500] * 16), 100_000, intra_block_probability=0.5)
    previous_result = distfactor.vsp(edges[1000:], 16)
    assert distfactor.vsp(edges[:-1000], 16, start=previous_result).passes < distfactor.vsp(edges[:-1000], 16).passes


class CommunitySnapshot(NamedTuple):
    """The community ids and events of one run."""

    block_ids: list[int]  # the most frequent community id in each true block
    events: list[tuple]
    root_id: int


def test_community_splits_and_merges_are_reported_and_ids_are_never_reused(nightly_job, rng):
    nightly_job.write_job_file(HVSP_STEP)
    merged_blocks = build_blocks(500, 400, 300)
    split_blocks = build_blocks(320, 180, 400, 300)

    def run_job_on_blocks(day, blocks):
        """Run the job for `day` on edges sampled from `blocks`, and return the run's `CommunitySnapshot`."""
        run = nightly_job.run_day(day, sample_block_edges(rng, blocks, 24_000)).run
        tree = run["hvsp"].tree
        nodes = read_nodes(run["hvsp"])
        for path, community_id in nodes[["community", "community_id"]].values:
            assert tree[path].community_id == community_id
        changes = run.changes[run.changes["event"].str.startswith("community")]
        events = [(row.event, row.id, list(row.others)) for row in changes.itertuples()]
        block_ids = nodes["community_id"].groupby(split_blocks).agg(find_mode).tolist()
        return CommunitySnapshot(block_ids, events, tree.root.community_id)

    initial_snapshot = run_job_on_blocks(0, merged_blocks)
    first_id, _, second_id, third_id = initial_snapshot.block_ids
    assert initial_snapshot.block_ids[1] == first_id and {first_id, second_id, third_id} == {1, 2, 3}

    split_snapshot = run_job_on_blocks(1, split_blocks)
    smaller_part_id = split_snapshot.block_ids[1]
    assert split_snapshot.block_ids == [first_id, smaller_part_id, second_id, third_id] and smaller_part_id > 5
    assert split_snapshot.events == [("community_split", first_id, [first_id, smaller_part_id])]
    assert split_snapshot.root_id == initial_snapshot.root_id

    merged_snapshot = run_job_on_blocks(2, merged_blocks)
    assert merged_snapshot.block_ids == [first_id, first_id, second_id, third_id]
    assert merged_snapshot.events == [("community_merged", first_id, [first_id, smaller_part_id])]

    newest_id = run_job_on_blocks(3, split_blocks).block_ids[1]
    assert newest_id > smaller_part_id

    # A backfill allocates ids from the same counter as the runs after it.
    backfill_ids = run_job_on_blocks(-1, split_blocks).block_ids
    assert backfill_ids[0] == first_id and backfill_ids[1] > newest_id
    assert run_job_on_blocks(4, merged_blocks).block_ids[0] == first_id
    assert run_job_on_blocks(5, split_blocks).block_ids[1] > backfill_ids[1]


def test_labels_stay_stable_on_cluster_with_string_ids(nightly_job, client, rng):
    nightly_job.write_job_file(f"[steps.vsp]\nrank = 3\n{HVSP_STEP}depth = 2\nrefine = false\nmin_size = 110")
    edges = sample_block_edges(rng, build_blocks(100, 110, 200), 6000).map("page/{}".format)
    first_run = nightly_job.run_day(0, edges[(edges != "page/7").all(axis=1)]).run
    second_run = nightly_job.run_day(1, edges[(edges != "page/9").all(axis=1)]).run
    for step, label_column in [("vsp", "factor"), ("hvsp", "community_id")]:
        changes = pd.read_parquet((second_run.folder / f"node-changes/{step}.parquet").path)
        assert dict(changes[["change", "node"]].values) == {"added": "page/7", "gone": "page/9"}
        actual = read_nodes(second_run[step])[label_column].drop("page/7")
        assert actual.equals(read_nodes(first_run[step])[label_column].drop("page/9"))


@pytest.mark.parametrize(
    ("kind", "method", "options"),
    [
        ("undirected", "vsp", {}),
        ("disassortative", "vsp", {}),
        ("directed", "vsp", {"center": True, "recenter": True, "renormalize": True}),
        ("bipartite", "vsp", {"labels": "argmax"}),
        ("disassortative", "svd", {}),
        ("bipartite", "svd", {}),
    ],
)
def test_align_factors_preserves_factorization(kind, method, options):
    edges = generate_planted_edges(400, 4, 9000)
    if kind == "disassortative":
        edges["dst"] ^= edges["dst"] % 4 // 2  # swaps the targets in blocks 2 and 3
    graph = distfactor.read_graph(edges, kind=kind.replace("disassortative", "undirected"))
    result = getattr(distfactor, method)(graph, 3 if "center" in options else 4, **options)
    permutation = SignedPermutation(np.roll(np.arange(result.rank), 1), np.array([1.0, -1, -1, 1])[: result.rank])
    prefixes = {"nodes": "z", "targets": "y"} if method == "vsp" else {"nodes": "u", "targets": "v"}
    permuted_tables = {
        name: table.map_rows(permute_factor_columns, prefixes[name], permutation)
        for name, table in result.tables.items()
        if name in prefixes
    }
    previous_result = type(result)(result.summary, result.tables | permuted_tables)

    aligned_result, events = align_factors(result, previous_result)

    expected_events = [("factor_kept", [column + 1]) for column in range(result.rank)]
    assert [(event.kind, event.related_ids) for event in events] == expected_events
    assert max(event.drift for event in events) < 1e-9
    for name in permuted_tables:
        pd.testing.assert_frame_equal(read_nodes(aligned_result, name), read_nodes(previous_result, name))
    svd_products = [(svd.u.compute() * svd.singular_values) @ svd.v.compute().T for svd in (result, aligned_result)]
    assert_allclose(*svd_products, atol=1e-12)
    if method == "vsp":
        assert_allclose(*(vsp.Z.compute() @ vsp.B @ vsp.Y.compute().T for vsp in (result, aligned_result)), atol=1e-12)
        assert (
            aligned_result.summary["factor_sizes"]
            == read_nodes(aligned_result)["factor"].value_counts().sort_index().tolist()
        )
        transformed_nodes = aligned_result.transform(graph).compute().set_index("node").sort_index()
        assert_allclose(
            select_factor_columns(transformed_nodes), select_factor_columns(read_nodes(aligned_result)), atol=5e-3
        )


@given(st.permutations(range(7)), st.integers(1, 7), st.integers(1, 7), st.randoms())
def test_match_columns_preserves_column_indices_of_matched_factors(order, rank, previous_rank, random):
    signs = np.array([random.choice([-1, 1]) for _ in order])
    cosines = (0.9 * np.eye(7)[list(order)] * signs + 0.05)[:rank, :previous_rank]
    permutation, previous_columns = match_columns(cosines)
    assert sorted(permutation.order) == list(range(rank))
    for column, input_column in enumerate(permutation.order):
        expected_column = order[input_column]
        assert previous_columns[column] == (expected_column if expected_column < previous_rank else -1)
        assert column == expected_column or expected_column >= min(rank, previous_rank)
        assert permutation.signs[column] == (signs[expected_column] if previous_columns[column] >= 0 else 1)


def test_changed_id_type_is_rejected_unless_fresh(nightly_job):
    first_run = nightly_job.run_day(0).run
    with pytest.raises(distfactor.InputError, match=r"ids are of type .*string.* --fresh"):
        nightly_job.run_day(1, generate_planted_edges().map("n{}".format))
    assert nightly_job.load_latest_run().name == first_run.name
    assert nightly_job.run_day(1, fresh=True).run.manifest["previous"] is None


def test_node_changes_cover_both_axes_of_bipartite_graph(nightly_job):
    nightly_job.write_job_file(input_keys="kind = 'bipartite'")
    edges = generate_planted_edges()
    nightly_job.run_day(0, edges.astype("int32"))
    run = nightly_job.run_day(1, edges[(edges["src"] != 1) & (edges["dst"] != 2)]).run
    for table_name, removed_node in [("vsp", 1), ("vsp.targets", 2)]:
        changes = pd.read_parquet((run.folder / f"node-changes/{table_name}.parquet").path)
        assert changes.query("change == 'gone'")["node"].tolist() == [removed_node]
