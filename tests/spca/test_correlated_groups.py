"""Correlated groups of three features that are absent from the leading eigenvectors and from the largest variances."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import distfactor
from tests.spca.data import compute_covariance, draw_supports, get_supports


def generate_grouped_data(seed, row_count, feature_count, group_count=1):
    """Generate unit noise, with groups of three features whose correlations are 0.9 in magnitude."""
    generator = np.random.default_rng([seed, 1])
    data = generator.standard_normal((row_count, feature_count))
    supports = draw_supports(feature_count, group_count, 3, seed)
    for support in supports:
        shared_factor = generator.standard_normal((row_count, 1))
        data[:, support] = (np.sqrt(0.9) * shared_factor + np.sqrt(0.1) * data[:, support]) * [1, -1, 1]
    return data, supports


def compute_support_variance(data, support, scale=True):
    """Return the largest eigenvalue of the correlations (covariances without `scale`) of the columns `support`."""
    covariance = np.corrcoef(data[:, support].T) if scale else compute_covariance(data[:, support])
    return np.linalg.eigvalsh(covariance)[-1]


def add_dominant_factor(data, supports, seed):
    """Add a common factor that gives 600 features outside `supports` more variance than the features in them."""
    generator = np.random.default_rng([seed, 2])
    loadings = np.ones(data.shape[1])
    other_columns = np.setdiff1d(np.arange(data.shape[1]), supports)
    loadings[other_columns[:600]] = 10
    loadings[other_columns[:3]] = 300
    return data + np.outer(generator.standard_normal(len(data)), loadings)


@pytest.mark.parametrize(("shape", "draw_count"), [((100, 1000), 20), ((300, 2500), 6)])
def test_search_reaches_the_planted_variance(shape, draw_count):
    for seed in range(draw_count):
        data, (support,) = generate_grouped_data(seed, *shape)
        scale = bool(seed % 2)
        result = distfactor.sparse_pca(data, nonzeros=3, scale=scale)
        assert result.explained_variance[0] >= compute_support_variance(data, support, scale) * (1 - 1e-9)


def test_planted_group_in_csv_file_is_found_and_detected(reference_data_directory):
    path = reference_data_directory / "cases" / "files" / "spca-hidden-triple.csv"
    result = distfactor.sparse_pca(path, nonzeros=3, scale=True)
    expected = compute_support_variance(np.loadtxt(path, delimiter=",", skiprows=1), [10, 11, 12])
    assert result.explained_variance[0] == pytest.approx(expected)
    detection = distfactor.detect_sparse_component(path, nonzeros=3, scale=True, draws=19)
    assert detection.detected and detection.features == ["x10", "x11", "x12"]


INPUT_FORMATS = {
    "array": np.asarray,
    "dask": lambda data: da.from_array(data, chunks=(40, -1)),
    "sparse": scipy.sparse.csr_array,
    "tiled": lambda data: distfactor.read_graph(scipy.sparse.csr_array(data)),
    "covariance": compute_covariance,
}


@pytest.mark.parametrize("feature_count", [1000, 2300])  # exact and approximate neighbors
@pytest.mark.parametrize("input_format", INPUT_FORMATS)
@pytest.mark.exhaustive_cases("(dask|sparse|tiled)-1000|covariance-2300")
def test_later_components_are_found_after_a_dominant_factor(input_format, feature_count):
    distfactor.configure(bucket_rows=1024)
    data, supports = generate_grouped_data(0, 100, feature_count, group_count=2)
    source = INPUT_FORMATS[input_format](add_dominant_factor(data, supports, 0) + 5)
    result = distfactor.sparse_pca(source, 3, nonzeros=3, covariance=input_format == "covariance", refine=False)
    assert sorted(np.flatnonzero(row).tolist() for row in result.loadings[1:]) == sorted(supports.tolist())


@pytest.mark.parametrize("input_format", ["dask", "tiled"])
def test_group_is_found_on_a_cluster(client, input_format):
    distfactor.configure(bucket_rows=1024)
    data, supports = generate_grouped_data(0, 100, 2300)
    result = distfactor.sparse_pca(INPUT_FORMATS[input_format](data), nonzeros=3, scale=True)
    assert get_supports(result) == supports.tolist()


def test_group_is_found_by_hashing_above_all_pairs_limit():
    data, supports = generate_grouped_data(0, 100, 34_000)
    assert get_supports(distfactor.sparse_pca(data, nonzeros=3, scale=True)) == supports.tolist()


def test_pairs_with_higher_correlation_do_not_outrank_a_group():
    data, (support,) = generate_grouped_data(0, 100, 2500)
    pairs = np.setdiff1d(np.arange(2500), support)[:1200].reshape(-1, 2)
    data[:, pairs[:, 0]] = data[:, pairs[:, 1]]
    assert get_supports(distfactor.sparse_pca(data, nonzeros=3, scale=True)) == [support.tolist()]


@pytest.mark.parametrize("shape", [(100, 400), (100, 2300)])
def test_path_reaches_the_planted_variance(shape):
    data, (support,) = generate_grouped_data(0, *shape)
    path = distfactor.sparse_pca_path(data, max_nonzeros=5, scale=True)
    assert path.features[2] == support.tolist()
    assert path.explained_variance[2] == pytest.approx(compute_support_variance(data, support))
    assert path.explained_variance.is_monotonic_increasing


@pytest.mark.parametrize("is_covariance", [False, True])
def test_detection_finds_the_group_in_wide_data(is_covariance):
    data, (support,) = generate_grouped_data(0, 60, 2100)
    source = np.cov(data.T) if is_covariance else data
    options = {"covariance": True, "samples": 60} if is_covariance else {}
    detection = distfactor.detect_sparse_component(source, nonzeros=3, scale=True, draws=4, level=0.2, **options)
    assert detection.detected and detection.features == support.tolist()
    assert detection.statistic == pytest.approx(compute_support_variance(data, support))


@pytest.mark.parametrize(("shape", "draw_count"), [((100, 1000), 5), ((300, 2500), 2)])
def test_euspca_objective_is_at_most_that_of_the_planted_component(shape, draw_count):
    penalty = 4
    for seed in range(draw_count):
        data, (support,) = generate_grouped_data(seed, *shape)
        standardized = (data - data.mean(axis=0)) / data.std(axis=0)
        covariance_rows = standardized[:, support].T @ standardized / len(data)
        values, vectors = np.linalg.eigh(covariance_rows[:, support])
        weights = vectors[:, -1] / np.sqrt(values[-1])
        expected = penalty * np.abs(weights).sum() - np.sum((weights @ covariance_rows) ** 2)
        assert distfactor.euspca(data, 1, penalty=penalty, scale=True).objective <= expected + 1e-9


def test_euspca_finds_the_group_as_a_later_component():
    data, (support,) = generate_grouped_data(0, 300, 2500)
    dominant_columns = np.setdiff1d(np.arange(2500), support)[:20]
    data[:, dominant_columns] += 3 * np.random.default_rng(0).standard_normal((300, 1))
    result = distfactor.euspca(data, 2, penalty=3, scale=True)
    assert np.sum(result.loadings[1, support] ** 2) > 0.9
