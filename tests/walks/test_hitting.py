"""`hitting_times` against closed forms, dense solves and exact rational arithmetic."""

import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor import ConvergenceError, DistfactorWarning, InputError, hitting_times
from tests.support import index_by_id
from tests.walks import dense

KINDS = ["undirected", "directed", "bipartite"]


def read_column(result, name="hitting_time"):
    """Return the column `name` for all nodes, followed by all targets."""
    return np.concatenate([table.read_matrix(0, len(table), [name])[:, 0] for table in result.tables.values()])


def test_path_matches_closed_form(execution_backend):
    i = np.arange(71)
    assert_allclose(read_column(hitting_times(dense.build_path(71), [0])), i * (140 - i), rtol=1e-10)


def test_cycle_matches_closed_form(execution_backend):
    n = 67
    i = np.arange(n)
    result = hitting_times(dense.build_cycle(n), [0], moments=2)
    assert_allclose(read_column(result), i * (n - i), rtol=1e-10)
    assert_allclose(read_column(result, "variance"), i * (n - i) * (i**2 + (n - i) ** 2 - 2) / 3, rtol=1e-9)


def test_directed_cycle_matches_closed_form(execution_backend):
    n = 12 if execution_backend else 150
    with distfactor.configure(bucket_rows=5):
        result = hitting_times(dense.build_cycle(n, directed=True), [0], moments=2)
    assert_allclose(read_column(result), -np.arange(n) % n, rtol=1e-10)
    assert_allclose(read_column(result, "variance"), 0, atol=1e-6)


def test_complete_graph_matches_closed_form(execution_backend):
    graph = distfactor.read_graph(1 - np.eye(150))
    seeds = [0, 1, 2]
    q = 3 / 149  # the probability that one step hits a seed
    result = hitting_times(graph, seeds, moments=2)
    assert_allclose(read_column(result)[3:], 1 / q)
    assert_allclose(read_column(result, "variance")[3:], (1 - q) / q**2)
    discounted = read_column(hitting_times(graph, seeds, discount=0.9), "discounted")
    assert_allclose(discounted, [1] * 3 + [0.9 * q / (1 - 0.9 * (1 - q))] * 147)


def test_star_matches_closed_form(execution_backend):
    times = index_by_id(hitting_times(pd.DataFrame({"src": 0, "dst": range(1, 201)}), [1]).nodes)["hitting_time"]
    assert_allclose(times, [399, 0, *[400] * 199])


def test_self_loop_counts_once(execution_backend):
    edges = pd.DataFrame({"src": ["v", "v"], "dst": ["v", "s"], "weight": [0.7, 0.2]})
    assert_allclose(index_by_id(hitting_times(edges, ["s"]).nodes)["hitting_time"], [0, 4.5])


def test_sink_node_gives_infinite_times_and_warning_names_alternatives(execution_backend):
    graph = distfactor.read_graph(pd.DataFrame({"src": list("aab"), "dst": list("szs")}), kind="directed")
    with pytest.warns(DistfactorWarning, match="--symmetrize.*--discount.*--prune"):
        result = hitting_times(graph, ["s"])
    assert result.infinite == 2 and "no path to a seed" in result.describe()
    for options, name, expected in [
        (None, "hitting_time", [np.inf, 1, 0, np.inf]),
        ({"prune": True}, "hitting_time", [1, 1, 0, np.inf]),
        ({"symmetrize": True}, "hitting_time", [3, 1, 0, 4]),
        ({"discount": 0.8}, "discounted", [0.4, 0.8, 1, 0]),
    ]:
        assert_allclose(
            index_by_id((hitting_times(graph, ["s"], **options) if options else result).nodes)[name], expected
        )


def test_mean_times_satisfy_volume_identity(execution_backend, rng):
    matrix = dense.generate_random_graph(rng, "undirected", 400, 6, weighted=True)
    seeds = [3, 90, 250]
    times = read_column(hitting_times(matrix, seeds))
    is_free = np.isfinite(times) & (times > 0)
    assert_allclose(times[is_free] @ matrix[is_free][:, seeds].sum(axis=1), matrix[is_free].sum(), rtol=1e-10)


def assert_hitting_times_match_dense_solves(rng, kind, node_count, mean_degree, weighted):
    """Assert that the moments, discounted values and truncated times on a random graph match the dense solves."""
    matrix = dense.generate_random_graph(rng, kind, node_count, mean_degree, weighted)
    graph = distfactor.read_graph(matrix, kind=kind)
    matrix = dense.bipartite_to_undirected(matrix) if kind == "bipartite" else matrix
    seeds = rng.choice(len(matrix), rng.integers(1, 4), replace=False)
    seed_options = {"seeds": seeds[seeds < node_count], "target_seeds": seeds[seeds >= node_count] - node_count}
    for prune in [False, True] if kind == "directed" else [False]:
        with warnings.catch_warnings(action="ignore", category=DistfactorWarning):
            result = hitting_times(graph, **seed_options, moments=3, prune=prune)
        expected = dense.compute_moments(matrix, seeds, prune)
        for name, values in zip(("hitting_time", "moment2", "moment3"), expected, strict=True):
            assert_allclose(read_column(result, name), values, rtol=1e-8)
        assert result.infinite == np.isinf(expected[0]).sum()
        assert_allclose(read_column(result), expected[0], rtol=0, atol=1e-8)
    discounted = read_column(hitting_times(graph, **seed_options, discount=0.95), "discounted")
    assert_allclose(discounted, dense.compute_discounted_payoffs(matrix, seeds, 1, 0.95), rtol=0, atol=1e-9)
    assert_allclose(
        read_column(hitting_times(graph, **seed_options, truncate=6)), dense.compute_truncated_times(matrix, seeds, 6)
    )


@pytest.mark.parametrize("kind", KINDS)
@given(
    seed=st.integers(0, 2**32),
    size=st.integers(3, 60),
    degree=st.floats(0.5, 8),
    weighted=st.booleans(),
)
def test_random_graphs_match_a_dense_solve(kind, seed, size, degree, weighted):
    assert_hitting_times_match_dense_solves(np.random.default_rng(seed), kind, size, degree, weighted)


@pytest.mark.parametrize("kind", KINDS)
def test_random_graphs_match_a_dense_solve_in_tiles_on_workers(client, rng, kind):
    assert_hitting_times_match_dense_solves(rng, kind, 140, 12, weighted=kind != "bipartite")


def test_discounted_values_apply_seed_payoffs(rng):
    matrix = dense.generate_random_graph(rng, "directed", 40, 4, weighted=True)
    discounted = read_column(hitting_times(matrix, {3: 2.5, 9: -1}, discount=0.9), "discounted")
    assert_allclose(discounted, dense.compute_discounted_payoffs(matrix, [3, 9], [2.5, -1], 0.9), atol=1e-9)


@pytest.mark.parametrize("kind", ["undirected", "directed"])
def test_batched_queries_share_passes_and_match_dense_solves(rng, kind):
    matrix = dense.generate_random_graph(rng, kind, 120, 5, weighted=True)
    queries = {f"q{index}": rng.choice(120, 1 + index % 3) for index in range(19)}
    result = hitting_times(matrix, queries=queries, prune=True)
    top_nodes = hitting_times(matrix, queries=queries, prune=True, top=6).nodes.compute()
    assert result.passes < 4 * hitting_times(matrix, queries["q2"], prune=True).passes
    for name, rows in result.nodes.compute().groupby("query"):
        assert_allclose(rows["hitting_time"], dense.compute_moments(matrix, queries[name], prune=True)[0], rtol=1e-9)
        nearest = rows.round(8).sort_values(["hitting_time", "node"])["node"][:6]
        assert_array_equal(top_nodes["node"][top_nodes["query"] == name], nearest)


def test_error_bound_holds_on_path_of_10000_nodes():
    result = hitting_times(dense.build_path(10_000), [0])
    i = np.arange(10_000)
    assert np.abs(read_column(result) - i * (19_998 - i)).max() <= result.error_bound <= 0.01


def test_error_bound_holds_on_250_by_250_grid():
    matrix = dense.build_grid(250)
    result = hitting_times(matrix, [0])
    times = read_column(result)
    assert result.error_bound <= 0.01 and result.passes > 400  # the solver has switched to a factorization
    assert abs(times[1] + times[250] - (matrix.sum() - 2)) <= 2 * result.error_bound
    assert np.abs(times.reshape(250, 250) - times.reshape(250, 250).T).max() <= 2 * result.error_bound


def build_weighted_path(forward_weights, backward_weights):
    """Return a path's adjacency matrix and its exact mean hitting times of node 0.

    Edge i → i + 1 has the weight `forward_weights[i]`, and edge i + 1 → i has `backward_weights[i]`.
    """
    edge_times = []  # the mean time from i + 1 to i, for descending i
    time = Fraction(0)
    for forward_weight, backward_weight in zip([0, *forward_weights[:0:-1]], backward_weights[::-1], strict=True):
        time = 1 + Fraction(forward_weight) * (1 + time) / Fraction(backward_weight)
        edge_times.append(time)
    return scipy.sparse.diags_array([forward_weights, backward_weights], offsets=[1, -1]), np.cumsum(
        [Fraction(0), *edge_times[::-1]]
    )


def compute_max_error(result, exact_times):
    """Return the maximum absolute difference between the times in `result` and `exact_times`, as a `Fraction`."""
    return max(
        abs(Fraction(actual) - expected) for actual, expected in zip(read_column(result), exact_times, strict=True)
    )


@pytest.mark.parametrize("size", [30, 300])
def test_error_bound_holds_for_weights_over_eight_orders_of_magnitude(rng, size):
    weights = 10 ** rng.uniform(-4, 4, size)
    matrix, exact_times = build_weighted_path(weights, weights)
    result = hitting_times(matrix, [0])
    assert compute_max_error(result, exact_times) <= result.error_bound <= 0.01


def test_error_bound_holds_on_ill_scaled_graph():
    matrix = dense.build_ill_scaled_graph(1000)
    result = hitting_times(matrix, [0])
    assert result.error_bound <= 0.01
    assert_allclose(read_column(result), dense.compute_moments(matrix.toarray(), [0])[0], rtol=1e-6)


@pytest.mark.parametrize("size", [20, 35, 45, 48, 52, 70, 200])
@pytest.mark.parametrize("kind", ["undirected", "directed"])
def test_times_beyond_float64_precision_are_bounded_or_raise(kind, size):
    """A drift away from the seed doubles the times with each node."""
    weights = 2.0 ** np.arange(size)
    matrix, exact_times = (
        build_weighted_path(weights, weights)
        if kind == "undirected"
        else build_weighted_path(np.full(size, 2.0), np.ones(size))
    )
    try:
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            result = hitting_times(matrix, [0])
    except ConvergenceError as error:
        assert size > 35 and "float64 cannot certify" in str(error)
    else:
        assert compute_max_error(result, exact_times) <= result.error_bound and read_column(result)[1:].min() >= 1
        assert (result.error_bound > 0.01) == ("float64 cannot certify" in result.describe()) == bool(caught_warnings)


def test_higher_tol_reduces_pass_count_and_bounds_the_error():
    matrix = dense.build_grid(40)
    loose_result, tight_result = (hitting_times(matrix, [0], tol=tol) for tol in (100, 1e-9))
    assert np.abs(read_column(loose_result) - read_column(tight_result)).max() <= loose_result.error_bound <= 100
    assert tight_result.error_bound <= 1e-9 and loose_result.passes < tight_result.passes


def test_exceeding_max_passes_raises():
    with pytest.raises(ConvergenceError, match=r"after 20 passes.*--max-passes"):
        hitting_times(dense.build_path(500), [0], max_passes=20)


@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_times_are_invariant_to_weight_scale(scale):
    i = np.arange(30)
    assert_allclose(read_column(hitting_times(dense.build_path(30) * scale, [0])), i * (58 - i))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moments": 0}, "moments must"),
        ({"discount": 1}, "discount must"),
        ({"discount": float("nan")}, "discount must"),
        ({"truncate": 0}, "truncate must"),
        ({"discount": 0.5, "truncate": 3}, "discount=0.5 cannot be combined with truncate=3"),
        ({"tol": 0}, "tol must"),
        ({"top": 0}, "top must"),
        ({"target_seeds": [1]}, "bipartite"),
        ({"queries": {"a": [1]}}, "not both"),
    ],
)
def test_hitting_times_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        hitting_times(dense.build_path(5), [0], **options)
