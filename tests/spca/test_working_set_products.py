"""Blocks of Σ² and products with Σ on a growing working set, and the optimality checks that EUSPCA omits."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.spca.covariance import row_blocks, square_block
from distfactor.spca.data.dataset import open_dataset
from distfactor.spca.penalized.full_gradient import GradientOperator
from distfactor.spca.penalized.working_set import EUSPCASolver
from tests.spca.data import compute_covariance


def generate_heavy_tailed_data(seed, is_weighted=False):
    """Generate a sparse 500 × 300 matrix with heavy-tailed row and column counts, a dense column and an empty one."""
    generator = np.random.default_rng(seed)
    probabilities = np.outer(generator.pareto(1.5, 500) + 1, generator.pareto(1.5, 300) + 1) / 400
    probabilities[:, 7] = 0.9
    probabilities[:, 8] = 0
    data = (generator.random(probabilities.shape) < probabilities).astype(float)
    return data * generator.normal(1, 2, data.shape) if is_weighted else data


def check_growing_working_set(data, center, scale):
    """Compare the blocks of Σ² and the products of tiled `data` with NumPy's, on a sequence of working sets."""
    centered = data - center * data.mean(axis=0)
    deviations = np.sqrt(np.mean(centered**2, axis=0))
    centered = centered / np.where(deviations > 0, deviations, 1) if scale else centered
    expected = centered.T @ centered / len(data)
    generator = np.random.default_rng(0)
    features = generator.permutation(300)
    with open_dataset(distfactor.read_graph(scipy.sparse.csr_array(data)), None, center, scale, 0, {}) as dataset:
        for start, stop in [(0, 1), (0, 40), (0, 41), (0, 170), (20, 60), (0, 300)]:
            columns = np.sort(features[start:stop])
            actual = dataset.covariance.compute_square_block(columns)
            assert_allclose(actual, expected[columns] @ expected[:, columns], rtol=1e-10, atol=1e-13)
            rows = generator.standard_normal((3, len(columns)))
            products = dataset.covariance.multiply_rows(columns, rows).take_rows(np.arange(300))
            assert_allclose(products, expected[:, columns] @ rows.T, atol=1e-12)


@pytest.mark.parametrize(("center", "scale"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("max_basis_rows", "panel_row_count"), [(1024, 512), (5, 3)])
def test_tiled_products_match_numpy(monkeypatch, max_basis_rows, panel_row_count, is_weighted, center, scale):
    monkeypatch.setattr(square_block, "MAX_BASIS_ROWS", max_basis_rows)
    monkeypatch.setattr(square_block, "PANEL_ROW_COUNT", panel_row_count)
    distfactor.configure(bucket_rows=128)
    check_growing_working_set(generate_heavy_tailed_data(max_basis_rows, is_weighted), center, scale)


def test_tiled_products_match_numpy_on_a_cluster(client):
    distfactor.configure(bucket_rows=128)
    check_growing_working_set(generate_heavy_tailed_data(0, is_weighted=True), center=True, scale=True)


def test_product_with_extracted_columns_takes_one_pass():
    columns = np.arange(10, 30)
    graph = distfactor.read_graph(scipy.sparse.csr_array(generate_heavy_tailed_data(0)))
    with open_dataset(graph, None, True, False, 0, {}) as dataset:
        dataset.covariance.compute_block(columns)
        initial_pass_count = dataset.covariance.pass_count
        dataset.covariance.multiply_rows(columns, np.ones((1, 20))).take_rows(columns)
        assert dataset.covariance.pass_count == initial_pass_count + 1


@pytest.mark.parametrize("mean", [5, 1e6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dense_product_matches_numpy_for_any_mean(monkeypatch, dtype, mean):
    monkeypatch.setattr(row_blocks, "MAX_EXPLICIT_COLUMNS", 0)
    data = np.random.default_rng(0).normal(mean, 1, (50, 40)).astype(dtype)
    expected = np.cov(data.T.astype(np.float64), bias=True)
    with open_dataset(data, None, True, False, 0, {}) as dataset:
        assert_allclose(dataset.covariance.multiply_rows(np.arange(40), np.eye(40)).array, expected, atol=1e-12)


def test_gradient_takes_no_pass_in_the_cached_row_space(monkeypatch):
    monkeypatch.setattr(row_blocks, "MAX_EXPLICIT_COLUMNS", 0)
    generator = np.random.default_rng(0)
    data = generator.standard_normal((50, 40))
    covariance = compute_covariance(data) / 3
    weights = np.zeros((2, 40))
    weights[:, :5] = generator.standard_normal((2, 5))
    rotated_weights = generator.standard_normal((2, 2)) @ weights
    perturbed_weights = rotated_weights + 1e-8 * np.eye(2, 40)
    multipliers = np.array([[2, 0.5], [0.5, 1]])
    with open_dataset(data, None, True, False, 0, {}) as dataset:
        operator = GradientOperator(dataset.covariance, 3.0)
        for rows, column_count, pass_count in [(weights, 5, 2), (rotated_weights, 8, 0), (perturbed_weights, 8, 2)]:
            initial_pass_count = dataset.covariance.pass_count
            actual = operator.compute_gradients(np.arange(column_count), rows[:, :column_count], multipliers)
            assert_allclose(actual.array.T, (multipliers @ rows - rows @ covariance) @ covariance, atol=1e-13)
            assert dataset.covariance.pass_count == initial_pass_count + pass_count


def test_penalty_search_reaches_the_same_objective_in_fewer_passes(monkeypatch):
    graph = distfactor.read_graph(scipy.sparse.csr_array(generate_heavy_tailed_data(1)))
    actual = distfactor.euspca(graph, 2, nonzero_share=0.05, starts=2)
    monkeypatch.setattr(EUSPCASolver, "_is_violation_unlikely", lambda *_: False)
    expected = distfactor.euspca(graph, 2, nonzero_share=0.05, starts=2)
    assert actual.objective == pytest.approx(expected.objective, rel=1e-9)
    assert actual.passes < expected.passes


def test_solution_is_checked_even_if_every_prediction_is_wrong(monkeypatch):
    monkeypatch.setattr(EUSPCASolver, "_is_violation_unlikely", lambda solver, _: solver._last_check is not None)
    data = np.random.default_rng(0).standard_normal((100, 300))
    covariance = compute_covariance(data)
    result = distfactor.euspca(data, 1, nonzero_share=0.15, starts=1)
    (weights,) = result.weights
    gradient = -2 * weights @ covariance @ covariance
    multiplier = -(weights @ gradient + result.penalty * np.abs(weights).sum()) / 2
    lagrangian_gradient = gradient + 2 * multiplier * weights @ covariance
    assert np.abs(lagrangian_gradient).max() == pytest.approx(result.penalty, rel=1e-5)
