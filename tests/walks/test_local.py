"""`local_community` against dense implementations of its scores and size rules."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor import InputError, local_community
from tests.support import generate_planted_edges, index_by_id, to_symmetric_matrix
from tests.walks import dense

SCORES = ["affinity", "plain-affinity", "hitting-time", "pagerank", "plain-pagerank", "regularized-pagerank"]


def read_nodes(result):
    """Return the `nodes` table of `result` as a pandas DataFrame, in row order."""
    return result.tables["nodes"].read_rows(0, len(result.tables["nodes"])).to_pandas()


def compute_dense_affinity(matrix, seeds):
    """Return the cohesive affinity, for a connected graph and up to five seeds."""
    degrees = matrix.sum(axis=1)
    fold_values = np.array([dense.compute_discounted_payoffs(matrix, [seed], 1 / degrees[seed], 0.9) for seed in seeds])
    fold_values /= (fold_values @ degrees).mean() / degrees.sum()
    weights = (fold_values[:, seeds].sum(axis=0) - fold_values[:, seeds].diagonal() + 0.01 * len(seeds)) ** -0.25
    power_means = (((0.01 + fold_values) * (weights / weights.mean())[:, None]) ** 0.25).mean(axis=0) ** 4
    means = dense.compute_transition_matrix(matrix) @ np.log(power_means)
    return np.where(means > 0, means * degrees**0.2, means)


@pytest.mark.parametrize("score", SCORES)
def test_scores_match_dense_definitions(rng, score):
    matrix = dense.generate_random_graph(rng, "undirected", 150, 9, weighted=True)
    seeds = [5, 70, 130]
    degrees = matrix.sum(axis=1)
    pagerank = dense.compute_pagerank(matrix, seeds, 0.85)
    expected = {
        "affinity": compute_dense_affinity(matrix, seeds),
        "plain-affinity": dense.compute_plain_affinity(matrix, seeds),
        "hitting-time": dense.compute_moments(matrix, seeds)[0],
        "pagerank": pagerank / degrees,
        "plain-pagerank": pagerank,
        "regularized-pagerank": pagerank / (degrees + degrees.mean()),
    }[score]
    result = local_community(matrix, seeds, score=score)
    nodes = read_nodes(result)
    assert np.abs(nodes["score"] - expected).max() <= result.error_bound + 1e-11 < 1e-3 * np.abs(expected).max()
    non_seeds = [node for node in np.argsort(expected if score == "hitting-time" else -expected) if node not in seeds]
    assert_array_equal(np.argsort(nodes["rank"]), seeds + non_seeds)


def compute_dense_size(matrix, order, seeds, rule):
    """Return the size that `rule` chooses for the ranking `order`, by its definition."""
    reachable_count = dense.has_path(matrix, seeds).sum()
    cut, volume = dense.compute_prefix_cuts(matrix, order)
    total_volume = volume[reachable_count - 1]
    sizes = [size for size in range(len(seeds) + 1, reachable_count) if volume[size - 1] <= total_volume / 2]
    if rule != "window":
        minimum = (np.inf, len(seeds))
        for size in sizes:
            if rule == "first-valley" and cut[size - 1] / volume[size - 1] > 1.1 * minimum[0]:
                break
            minimum = min(minimum, (cut[size - 1] / volume[size - 1], size))
        return minimum[1]
    ranks = []
    for fold in range(5):
        scores = dense.compute_plain_affinity(matrix, [seed for seed in seeds if seed not in seeds[fold::5]])
        ranks += [1 + (np.delete(scores, seeds) > scores[seed] + 1e-9).sum() for seed in seeds[fold::5]]
    rank = int(np.median(ranks))

    def find_minimum_normalized_cut(min_size, max_size):
        """Return the minimum pair (normalized cut, size) over the sizes `min_size` to `max_size`."""
        window_sizes = range(min(min_size, reachable_count - 1), min(max_size, reachable_count - 1) + 1)
        return min(
            (cut[size - 1] / (volume[size - 1] * (1 - volume[size - 1] / total_volume)), size) for size in window_sizes
        )

    minimum = find_minimum_normalized_cut(len(seeds) + rank, len(seeds) + 3 * rank)
    while (extended := find_minimum_normalized_cut(minimum[1], 2 * minimum[1]))[0] < 0.75 * minimum[0]:
        minimum = extended
    return minimum[1]


def assert_rule_matches_dense_definition(matrix, seeds, rule):
    """Assert that the sweep table, size, members and conductance under `rule` match the dense definitions."""
    result = local_community(matrix, seeds, score="plain-affinity", rule=rule)
    nodes = read_nodes(result)
    sweep = result.sweep
    order = np.argsort(nodes["rank"].to_numpy())
    cut, volume = dense.compute_prefix_cuts(matrix, order)
    assert_allclose(sweep["cut"], cut[sweep["size"] - 1], atol=1e-8)
    assert_allclose(sweep["volume"], volume[sweep["size"] - 1])
    assert result.size == compute_dense_size(matrix, order, seeds, rule)
    assert result.members == order[: result.size].tolist()
    member_volume = volume[result.size - 1]
    total_volume = matrix[dense.has_path(matrix, seeds)].sum()
    assert result.conductance == pytest.approx(cut[result.size - 1] / min(member_volume, total_volume - member_volume))


@pytest.mark.parametrize("rule", ["window", "first-valley", "sweep"])
@given(seed=st.integers(0, 2**32), seed_count=st.integers(3, 8), tiled=st.booleans())
def test_size_rules_match_dense_definitions(rule, seed, seed_count, tiled):
    rng = np.random.default_rng(seed)
    matrix = dense.generate_random_graph(rng, "undirected", 60, 4, weighted=True) + dense.build_path(60).toarray()
    with distfactor.configure(bucket_rows=16 if tiled else None, threads=3 if tiled else 1):
        assert_rule_matches_dense_definition(
            np.pad(matrix, (0, 3)), rng.choice(60, seed_count, replace=False).tolist(), rule
        )


@pytest.mark.parametrize("rule", ["window", "first-valley", "sweep"])
def test_size_rules_match_dense_definitions_on_workers(client, rule):
    assert_rule_matches_dense_definition(to_symmetric_matrix(generate_planted_edges()).toarray(), [0, 3, 6, 9], rule)


def test_local_community_recovers_planted_block(rng):
    matrix = dense.generate_planted_block(rng)
    queries = {index: rng.choice(200, 5, replace=False) for index in range(100)}
    members_by_query = local_community(matrix, queries=queries).members
    f1 = [2 * (np.less(members, 200).sum() - 5) / (len(members) + 190) for members in members_by_query.values()]
    assert np.mean(f1) >= 0.98 and np.median(f1) >= 0.99


def test_outlier_seed_does_not_add_its_block():
    members = local_community(generate_planted_edges(), [0, 3, 6, 9, 1], size=101).members
    assert sum(node % 3 == 0 for node in members) >= 97


@pytest.mark.parametrize("score", ["affinity", "hitting-time"])
@pytest.mark.exhaustive_cases("cluster-hitting-time")
def test_batched_queries_match_single_queries(execution_backend, score):
    graph = distfactor.read_graph(generate_planted_edges())
    queries = {"a": [0, 3, 6], "b": [1], "c": [2, 5, 8, 11, 14, 17, 20], "d": [4, 7], "e": [3, 9, 12, 15, 18], "f": [5]}
    batched_result = local_community(graph, queries=queries, score=score)
    top_result = local_community(graph, queries=queries, score=score, top=8)
    nodes = batched_result.nodes.compute()
    for name in "cf" if execution_backend else queries:
        single_result = local_community(graph, queries[name], score=score)
        rows = index_by_id(nodes[nodes["query"] == name]).drop(columns="query")
        pd.testing.assert_frame_equal(rows, index_by_id(single_result.nodes), atol=1e-4)
        assert (
            batched_result.members[name] == single_result.members
            and top_result.members[name] == single_result.members[:8]
        )
    assert batched_result.queries["rule"].tolist() == ["window", "modularity"] * 3
    assert len(top_result.nodes) == 48 and "--size" in batched_result.describe()


@pytest.mark.parametrize("make_id", [lambda index: 5000 - 7 * index, lambda index: f"leaf-{index * 37 % 300}"])
def test_ranking_breaks_ties_by_id(execution_backend, make_id):
    hub, seed, *leaves = map(make_id, range(300))
    result = local_community(pd.DataFrame({"src": hub, "dst": [seed, *leaves]}), [seed], score="hitting-time", size=300)
    assert result.members == [seed, hub, *sorted(leaves)]


def test_ranking_is_invariant_to_weight_scale(rng):
    matrix = dense.generate_random_graph(rng, "undirected", 100, 8, weighted=True)
    small_scale_nodes, large_scale_nodes = (
        read_nodes(local_community(matrix * scale, [1, 2, 3])) for scale in (1e-9, 1e9)
    )
    pd.testing.assert_frame_equal(small_scale_nodes.drop(columns="score"), large_scale_nodes.drop(columns="score"))


@pytest.mark.parametrize("score", SCORES)
def test_local_community_accepts_duplicate_isolated_and_disconnected_seeds(score):
    block = to_symmetric_matrix(generate_planted_edges(90, edge_count=2000))
    matrix = scipy.sparse.block_diag([block, block, dense.build_cycle(5), [[0]]])
    result = local_community(matrix, [0, 3, 3, 6, 90, 93, 96, 185], score=score, size=1000)
    nodes = read_nodes(result)
    assert set(result.members) == {*range(180), 185} and nodes["seed"].sum() == 7 and result.conductance == 0
    assert np.isinf(nodes["score"][180:185]).all() and not nodes["score"].isna().any()
    assert "Fewer nodes than --size" in result.describe()
    assert local_community(matrix, [185], score=score).members == [185]
    assert local_community(matrix, [0, 90, 180], score=score).queries["rule"][0] == "modularity"
    if score != "plain-pagerank":
        members = local_community(matrix, [0, 3, 6, 90, 93, 96, 185], score=score, size=61).members
        assert len({*members} ^ {*range(0, 180, 3), 185}) <= 8


def test_directed_graph_is_symmetrized_by_default(rng):
    matrix = dense.generate_random_graph(rng, "directed", 80, 3, weighted=True)
    np.fill_diagonal(matrix, 0)
    assert local_community(matrix, [1, 2, 3]).members == local_community(matrix + matrix.T, [1, 2, 3]).members
    directed_result = local_community(matrix, [1, 2, 3], score="hitting-time", symmetrize=False, prune=True)
    nodes = read_nodes(directed_result)
    assert_allclose(nodes["score"], dense.compute_moments(matrix, [1, 2, 3], prune=True)[0])
    assert_allclose(
        directed_result.sweep["cut"],
        dense.compute_prefix_cuts(matrix, np.argsort(nodes["rank"]))[0][directed_result.sweep["size"] - 1],
    )
    is_reachable = np.isfinite(read_nodes(local_community(matrix, [1, 2, 3], symmetrize=False))["score"])
    assert_array_equal(is_reachable, dense.has_path(matrix, [1, 2, 3]))


def test_bipartite_sides_share_one_ranking(execution_backend, rng):
    matrix = dense.generate_random_graph(rng, "bipartite", 100, 12, weighted=True)
    result = local_community(matrix, [0, 1], target_seeds=[1], size=40)
    expected = local_community(dense.bipartite_to_undirected(matrix), [0, 1, 101], size=40)
    assert_array_equal(
        [*result.nodes.compute()["rank"], *result.targets.compute()["rank"]], read_nodes(expected)["rank"]
    )
    assert {*result.members, *np.add(result.target_members, 100)} == {*expected.members}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 1}, "at least 2"),
        ({"score": "nearness"}, "score must be"),
        ({"score": "hitting-time", "discount": 0.5}, "no discount"),
        ({"score": "pagerank", "degree_exponent": 0.5}, "Only affinity"),
        ({"score": "pagerank", "symmetrize": False}, "both directions"),
        ({"degree_exponent": float("nan")}, "degree_exponent must be .*0 (and|to) 1"),
        ({"prune": True}, "prune requires"),
    ],
)
def test_local_community_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        local_community(dense.build_cycle(5, directed=True), [0, 1], **options)


def test_outlier_seeds_select_under_80_percent_of_nodes(reference_data_directory):
    """Without a volume limit, one query returns 7,564 of the 7,624 nodes, whose cut equals that of the other 60."""
    users = pd.read_csv(reference_data_directory / "graphs/lastfm-asia-target.csv").groupby("target")["id"]
    draws = [(country, seed) for country in (17, 10, 0, 6, 14, 3, 8, 5) for seed in range(12)]
    queries = {str(draw): users.get_group(draw[0]).sample(5, random_state=draw[1]).tolist() for draw in draws}
    result = local_community(reference_data_directory / "graphs/lastfm-asia-edges.csv", queries=queries, top=1)
    assert max(query["size"] for query in result.summary["queries"]) < 0.8 * 7624
