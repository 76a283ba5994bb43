"""The graphon limit of hitting times, and the sampling of graphons."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor import InputError, graphon_hitting_times, sample_graphon
from tests.support import invoke_command

FORMULA = "0.5 if max(x, y) < 0.2 else 0.05 if min(x, y) < 0.2 else 0.1 + 0.4 * x * y"
GOAL = (0, 0.05)  # the interval of seed positions


def evaluate_graphon(x, y):
    """Evaluate `FORMULA` with NumPy."""
    return np.where((x < 0.2) & (y < 0.2), 0.5, np.where((x < 0.2) | (y < 0.2), 0.05, 0.1 + 0.4 * x * y))


def compute_relative_errors(limit, node_count, seed):
    """Return the RMS and the maximum relative error of `limit` for the hitting times on one sample."""
    matrix, positions = sample_graphon(evaluate_graphon, node_count, random_state=seed)
    is_in_goal = limit.in_goal(positions)
    times = (
        distfactor.hitting_times(matrix, np.flatnonzero(is_in_goal))
        .tables["nodes"]
        .read_matrix(0, node_count, ["hitting_time"])
    )
    errors = times[~is_in_goal, 0] / limit(positions[~is_in_goal]) - 1
    return np.sqrt(np.mean(errors**2)), np.abs(errors).max()


@pytest.mark.exhaustive_cases("cluster")
def test_limit_matches_reference_values_and_samples_converge_to_it(execution_backend):
    with distfactor.configure(bucket_rows=execution_backend and 1000):  # the limit's dense matrix has 2,000 rows
        limit = graphon_hitting_times(FORMULA, GOAL)
    assert_allclose(limit([0.1, 0.3, 0.6, 0.9]), [27.451, 40.755, 41.162, 41.390], atol=5e-4)
    assert limit(0.01) == 0
    expected_errors = {250: (0.078, 0.24), 1000: (0.021, 0.105), 4000: (0.009, 0.059)}
    sample_counts = {250: 10} if execution_backend else {250: 10, 1000: 10, 4000: 3}
    for node_count, sample_count in sample_counts.items():
        errors = np.mean([compute_relative_errors(limit, node_count, seed) for seed in range(sample_count)], axis=0)
        assert_allclose(errors, expected_errors[node_count], rtol=0.35)  # actual and expected are sample means


def test_limit_matches_closed_form_for_constant_and_block_graphons():
    assert_allclose(graphon_hitting_times(0.3, [(0, 0.1), (0.85, 1)], points=100)([0.5, 1]), [4, 0])
    # Outside the first half, a step enters the goal with probability 0.1 / (0.1 + 0.4).
    assert_allclose(graphon_hitting_times([[0.9, 0.1], [0.1, 0.4]], (0, 0.5), points=50)(0.7), 5)


def test_limit_is_invariant_to_graphon_scale():
    limits = [graphon_hitting_times(formula, GOAL, points=200) for formula in (FORMULA, f"({FORMULA}) / 1000")]
    assert_allclose(limits[0].times, limits[1].times)


def test_limit_is_infinite_on_a_disconnected_block():
    assert_allclose(graphon_hitting_times(np.eye(2), (0, 0.25), points=40)([0.1, 0.4, 0.9]), [0, 2, np.inf])


@pytest.mark.parametrize("positions", ["midpoints", "uniform"])
def test_sample_has_expected_edge_count_for_each_block_pair(positions):
    block_probabilities = np.array([[0.9, 0.01, 0], [0.01, 0.3, 0.1], [0, 0.1, 0.02]])
    matrix, x = sample_graphon(block_probabilities, 30_000, density=0.004, positions=positions)
    assert matrix.max() == 1 and not matrix.diagonal().any()
    block_indicators = np.eye(3)[(x * 3).astype(int)]
    expected = 0.004 * block_probabilities * np.outer(block_indicators.sum(axis=0), block_indicators.sum(axis=0))
    assert (np.abs(block_indicators.T @ matrix @ block_indicators - expected) <= 5 * np.sqrt(expected)).all()
    assert_allclose(block_indicators.mean(axis=0), 1 / 3, atol=0.01)


@pytest.mark.parametrize(
    "outside", ["0.05", "0.2 * x * y", "0.02 + 0.3 * (abs(x - y) < 0.03)", "0.15 * ((x < 0.6) != (y < 0.6))"]
)
def test_local_community_recovers_goal_block_for_any_background(outside):
    matrix, x = sample_graphon(f"0.3 if max(x, y) < 0.1 else 0.005 if min(x, y) < 0.1 else {outside}", 1500)
    members = distfactor.local_community(matrix, [3, 40, 77, 101, 140]).members
    assert 2 * (x[members] < 0.1).sum() / (len(members) + 150) > 0.97


def test_generate_sample_is_independent_of_file_count(execution_backend, tmp_path):
    distfactor.generate(tmp_path / "edges", nodes=400, graphon=evaluate_graphon, density=0.5, files=3, random_state=7)
    matrix, positions = sample_graphon(FORMULA, 400, density=0.5, random_state=7)
    edges = pd.read_parquet(tmp_path / "edges")
    assert 2 * len(edges) == matrix.nnz and matrix[edges["src"].to_numpy(), edges["dst"].to_numpy()].all()
    assert_allclose(pd.read_parquet(tmp_path / "edges" / "_labels.parquet")["position"], positions)


def test_generate_command_approximates_requested_edge_count(tmp_path):
    process = invoke_command(
        "generate", "-o", tmp_path / "edges", "--graphon", FORMULA, "--nodes", 100_000, "--edges", 40_000
    )
    assert process.returncode == 0, process.stderr
    assert abs(len(pd.read_parquet(tmp_path / "edges")) - 40_000) < 1000


@pytest.mark.parametrize(
    ("graphon", "message"),
    [
        ("x", "symmetric"),
        ("2 * x * y", "from 0 to 1"),
        ("sqrt(x + y - 1)", "not nan"),
        ("x.real", "not supported"),
        ("print(x)", "not supported"),
        ("x ^ y", "operator"),
        ("x *", "Cannot parse"),
        (lambda x, y: 0.5 if x < y else 0.1, "np.where"),
        ([[0.1, 0.2]], "square table"),
    ],
)
def test_sample_graphon_rejects_invalid_graphons(graphon, message):
    with pytest.raises(InputError, match=message):
        sample_graphon(graphon, 10)


def test_graphon_functions_reject_infeasible_options(tmp_path):
    for options, message in [
        ({"graphon": "0.1", "nodes": 100}, "at most about 495 edges"),
        ({"graphon": "0.1", "density": 2}, "density must"),
        ({"graphon": "0.1", "heavy_tails": True}, "graphon cannot be combined"),
        ({"graphon": "0.1", "nodes": 10**9, "density": 1}, "Decrease density"),
        ({"density": 0.5}, "only to a graphon"),
    ]:
        with pytest.raises(InputError, match=message):
            distfactor.generate(tmp_path / "edges", **options)
    for goal, message in [((0.5, 0.2), "goal must be"), ((0, 1e-6), "none of the")]:
        with pytest.raises(InputError, match=message):
            graphon_hitting_times(0.5, goal)
