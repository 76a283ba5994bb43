"""`euspca` against the R package and against its optimality conditions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor.errors import ConvergenceError, DistfactorWarning
from distfactor.spca.covariance.base import MatrixCovariance
from distfactor.spca.penalized import working_set
from distfactor.spca.penalized.manifold_proximal import EUSPCAProblem, find_local_minimum
from tests.spca.data import (
    build_tutorial_covariance,
    compute_covariance,
    generate_covariance,
    generate_synthetic_data,
    get_supports,
)


def compute_objective(weights, covariance, penalty):
    """Return the EUSPCA objective of `weights` for `covariance` and `penalty`."""
    return -np.sum((weights @ covariance) ** 2) + penalty * np.abs(weights).sum()


def compute_constraint_violation(weights, covariance):
    """Return the largest magnitude in VΣVᵀ − I, for V = `weights` and Σ = `covariance`."""
    return np.abs(weights @ covariance @ weights.T - np.eye(len(weights))).max()


def compute_stationarity(weights, covariance, penalty):
    """Return the relative violation of the first-order conditions, with least-squares multipliers on the support."""
    products = weights @ covariance
    gradient = -2 * products @ covariance
    is_nonzero = weights != 0
    constraint_gradients = []
    for i, j in zip(*np.triu_indices(len(weights)), strict=True):
        basis_matrix = np.zeros((len(weights), len(weights)))
        basis_matrix[i, j] = 1
        basis_matrix[j, i] = 1
        constraint_gradients.append(2 * basis_matrix @ products)
    constraint_gradients = np.array(constraint_gradients)
    subgradient = gradient + penalty * np.sign(weights)
    multipliers = np.linalg.lstsq(constraint_gradients[:, is_nonzero].T, -subgradient[is_nonzero])[0]
    lagrangian_gradient = gradient + np.tensordot(multipliers, constraint_gradients, 1)
    violations = np.where(
        is_nonzero, np.abs(lagrangian_gradient + penalty * np.sign(weights)), np.abs(lagrangian_gradient) - penalty
    )
    return violations.max() / max(np.abs(gradient).max(), penalty)


def test_euspca_reproduces_tutorial_example():
    result = distfactor.euspca(build_tutorial_covariance(), rank=2, penalty=1000, covariance=True)
    expected = np.zeros((2, 9))
    expected[0, 3:6] = 3**-0.5
    expected[1, :3] = 3**-0.5
    assert_allclose(result.loadings, expected, atol=1e-6)
    assert_array_equal(result.loadings != 0, expected != 0)
    assert_allclose(result.explained_variance, [901, 871])
    assert_allclose(result.correlations, np.eye(2), atol=1e-12)
    assert result.regression_variance_ratio == pytest.approx(0.9959447, abs=1e-6)
    assert "65.04 %" in str(result) and "33.33 %" in str(result) and "orrelation" in str(result)


@pytest.mark.parametrize("case_index", range(9))
def test_euspca_objective_is_at_most_that_of_r_package(spca_reference, case_index):
    case = spca_reference.read_json("euspca")[case_index]
    covariance = spca_reference.load_covariance(case["data"])
    penalty = case["penalty"]
    expected_objective = case["converged_from_r_objective"]
    result = distfactor.euspca(covariance, rank=case["k"], penalty=penalty, covariance=True)
    assert compute_objective(result.weights, covariance, penalty) <= expected_objective + 1e-6 * abs(expected_objective)
    assert result.objective == pytest.approx(compute_objective(result.weights, covariance, penalty), rel=1e-10)
    assert compute_constraint_violation(result.weights, covariance) <= 1e-10
    assert np.all(np.diff(result.explained_variance) <= 0)

    start = np.zeros(result.weights.shape)
    for row, stored_row in zip(start, case["r_package"]["V"], strict=True):
        row[stored_row["index"]] = stored_row["value"]
    assert compute_objective(start, covariance, penalty) == pytest.approx(case["r_package"]["objective"], rel=1e-8)
    max_eigenvalue = np.linalg.eigvalsh(covariance)[-1]
    problem = EUSPCAProblem(
        covariance / max_eigenvalue, covariance @ covariance / max_eigenvalue**2, penalty / max_eigenvalue**1.5
    )
    minimum = find_local_minimum(problem, start * max_eigenvalue**0.5, 5000)
    assert max_eigenvalue * minimum.objective == pytest.approx(expected_objective, rel=1e-6)


@pytest.mark.parametrize(("name", "rank", "penalty"), [("synth500", 5, 0.5), ("wide300", 3, 2), ("synth100", 1, 3)])
def test_working_set_solution_is_stationary_on_all_columns(name, rank, penalty):
    data = generate_synthetic_data(name)
    result = distfactor.euspca(data, rank=rank, penalty=penalty, starts=2)
    assert compute_stationarity(result.weights, compute_covariance(data), penalty) < 1e-6
    assert_allclose(np.atleast_2d(np.corrcoef(result.scores.T)), np.eye(rank), atol=1e-10)


def test_unbatched_optimality_check_gives_stationary_solution(monkeypatch):
    vector_counts = []
    multiply_vectors = MatrixCovariance.multiply_vectors

    def record_vector_count(covariance, vectors):
        vector_counts.append(vectors.array.shape[1])
        return multiply_vectors(covariance, vectors)

    monkeypatch.setattr(working_set, "_MAX_BATCHED_CHECK_COLUMNS", 0)
    monkeypatch.setattr(MatrixCovariance, "multiply_vectors", record_vector_count)
    covariance_matrix = compute_covariance(generate_synthetic_data("synth500"))
    result = distfactor.euspca(covariance_matrix, rank=5, penalty=2, covariance=True)
    assert compute_stationarity(result.weights, covariance_matrix, 2) < 1e-6
    assert max(vector_counts) == 5


@given(
    st.integers(0, 10**6),
    st.integers(4, 15),
    st.integers(1, 4),
    st.floats(0.1, 10),
    st.sampled_from([6, 50]),
)
def test_euspca_is_feasible_with_objective_at_most_that_of_pca(seed, size, rank, relative_penalty, row_count):
    covariance = generate_covariance(seed, size, row_count)
    values, vectors = np.linalg.eigh(covariance)
    penalty = relative_penalty * values[-rank] ** 1.5
    result = distfactor.euspca(covariance, rank=rank, penalty=penalty, covariance=True, starts=3)
    assert compute_constraint_violation(result.weights, covariance) <= 1e-10
    assert result.stationarity <= 1e-7
    pca_objective = compute_objective((vectors[:, -rank:] / np.sqrt(values[-rank:])).T, covariance, penalty)
    assert result.objective <= pca_objective + 1e-9 * abs(pca_objective)


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_euspca_is_scale_equivariant(factor):
    covariance = compute_covariance(generate_synthetic_data("synth100"))
    unscaled = distfactor.euspca(covariance, rank=3, penalty=5, covariance=True)
    scaled = distfactor.euspca(factor * covariance, rank=3, penalty=5 * factor**1.5, covariance=True)
    assert get_supports(scaled) == get_supports(unscaled)
    assert_allclose(scaled.loadings, unscaled.loadings, atol=1e-6)
    assert scaled.objective == pytest.approx(factor * unscaled.objective)


def test_euspca_converges_with_column_scales_spanning_three_decades():
    data = generate_synthetic_data("synth100")[:, :20] * np.geomspace(300, 0.3, 20)
    result = distfactor.euspca(data, rank=3, penalty=1e4)
    assert compute_constraint_violation(result.weights, compute_covariance(data)) <= 1e-10
    assert compute_stationarity(result.weights, compute_covariance(data), 1e4) < 1e-6


def test_euspca_converges_with_penalty_near_zero():
    covariance = generate_covariance(1, 12)
    result = distfactor.euspca(covariance, rank=3, penalty=0.005, covariance=True, starts=1)
    assert compute_stationarity(result.weights, covariance, 0.005) < 1e-7
    assert np.any(result.weights == 0)  # the smooth term is rotation invariant, so any penalty gives zeros


@pytest.mark.parametrize("penalty", [1e3, 1e6, 1e9, 1e15])
def test_euspca_minimizes_l1_norm_when_penalty_dominates_variance(penalty):
    covariance = np.diag([1.0, 4.0, 2.0, 3.0])
    assert get_supports(distfactor.euspca(covariance, rank=2, penalty=penalty, covariance=True)) == [[1], [3]]
    covariance = generate_covariance(0, 12)
    result = distfactor.euspca(covariance, rank=3, penalty=penalty, covariance=True)
    assert compute_constraint_violation(result.weights, covariance) <= 1e-10
    assert compute_stationarity(result.weights, covariance, penalty) < 1e-6


def test_euspca_without_penalty_equals_pca():
    data = generate_synthetic_data("synth100")
    result = distfactor.euspca(data, rank=3, penalty=0)
    assert_allclose(result.explained_variance, np.linalg.eigvalsh(compute_covariance(data))[:-4:-1])
    assert compute_constraint_violation(result.weights, compute_covariance(data)) <= 1e-10


def test_euspca_path_objectives_are_at_most_those_of_separate_runs():
    data = generate_synthetic_data("synth100")
    penalties = [1, 20, 5]
    path = distfactor.euspca_path(data, rank=4, penalties=penalties)
    assert [result.penalty for result in path] == penalties
    assert path[1].nonzero_share < path[2].nonzero_share < path[0].nonzero_share
    for result in path:
        assert result.objective <= distfactor.euspca(data, rank=4, penalty=result.penalty).objective + 1e-7


@pytest.mark.parametrize("fraction", [0.05, 0.12, 0.4])
def test_euspca_reaches_nonzero_share(fraction):
    data = generate_synthetic_data("synth100")
    result = distfactor.euspca(data, rank=4, nonzero_share=fraction)
    assert np.mean(result.loadings != 0) == pytest.approx(fraction, rel=0.06)
    assert compute_stationarity(result.weights, compute_covariance(data), result.penalty) < 1e-6


def test_adaptive_starts_reach_objective_of_explicit_starts():
    covariance = 0.9 ** np.abs(np.subtract.outer(np.arange(30), np.arange(30)))
    adaptive = distfactor.euspca(covariance, rank=4, penalty=0.1, covariance=True)
    explicit = distfactor.euspca(covariance, rank=4, penalty=0.1, covariance=True, starts=10)
    assert compute_stationarity(adaptive.weights, covariance, 0.1) < 1e-6
    assert adaptive.objective <= explicit.objective + 1e-3 * abs(explicit.objective)


def test_euspca_warns_about_unreachable_nonzero_share():
    with pytest.warns(DistfactorWarning, match="nearest"):
        result = distfactor.euspca(generate_covariance(0, 10), rank=4, nonzero_share=0.1, covariance=True, starts=1)
    assert np.count_nonzero(result.loadings) == 10


def test_euspca_raises_at_max_iterations():
    with pytest.raises(ConvergenceError, match="max_iterations"):
        distfactor.euspca(generate_synthetic_data("synth100"), rank=4, penalty=0.1, max_iterations=2)
