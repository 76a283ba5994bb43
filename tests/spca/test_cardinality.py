"""`sparse_pca` against enumeration, reference packages and ordinary PCA."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor.errors import InputError
from distfactor.spca.cardinality import working_set
from distfactor.spca.explained_variance import compute_generalized_inverse, decorrelate_scores
from tests.spca.data import (
    compute_covariance,
    find_optimum_by_enumeration,
    generate_covariance,
    generate_synthetic_data,
    get_supports,
)


def compute_adjusted_variance(loadings, covariance):
    """Return the adjusted variance of each row of `loadings`, from a Cholesky factorization."""
    return np.diag(np.linalg.cholesky(loadings @ covariance @ loadings.T)) ** 2


def test_search_reaches_every_reference_optimum(spca_reference):
    for case in spca_reference.read_table("cardinality").itertuples():
        result = distfactor.sparse_pca(spca_reference.load_covariance(case.data), nonzeros=case.s, covariance=True)
        assert result.explained_variance[0] == pytest.approx(case.optimum, abs=1e-8)
        assert case.s == 1 or get_supports(result) == [list(map(int, case.support.split()))]


def test_deflation_matches_enumeration(spca_reference):
    for case in spca_reference.read_json("deflation"):
        options = {"nonzeros": case["cardinalities"], "deflation": case["deflation"], "refine": False}
        result = distfactor.sparse_pca(spca_reference.read_table("pitprops"), covariance=True, **options)
        assert_allclose(result.loadings, case["loadings"], atol=1e-6)
        assert_allclose(
            [certificate.value for certificate in result.certificates], case["deflated_variance"], atol=1e-6
        )
        assert_allclose(result.explained_variance_ratio, case["adjusted_ratio"], atol=1e-6)
        assert result.regression_variance_ratio == pytest.approx(case["regression_ratio"], abs=1e-6)


def test_variance_measures_match_elasticnet_and_total_is_no_lower(spca_reference):
    published_case, larger_case = spca_reference.read_json("other_packages")["elasticnet"]
    covariance = spca_reference.load_covariance("pitprops")
    loadings = np.array(published_case["loadings"])
    score_covariance = loadings @ covariance @ loadings.T
    assert_allclose(decorrelate_scores(score_covariance)[0] / 13, published_case["adjusted_ratio"], atol=1e-6)
    regression_ratio = (
        np.trace(compute_generalized_inverse(score_covariance) @ loadings @ covariance @ covariance @ loadings.T) / 13
    )
    assert regression_ratio == pytest.approx(published_case["regression_ratio"], abs=1e-6)
    for case in (published_case, larger_case):
        covariance = spca_reference.load_covariance(case["data"])
        result = distfactor.sparse_pca(covariance, nonzeros=case["cardinalities"], covariance=True)
        assert result.explained_variance_ratio.sum() >= case["adjusted_ratio_total"]


@pytest.mark.parametrize("method", ["search", "fast"])
def test_sparse_pca_explained_variance_is_at_least_that_of_scikit_learn(spca_reference, method):
    for case in spca_reference.read_json("other_packages")["scikit_learn"]:
        data = generate_synthetic_data(case["data"])
        result = distfactor.sparse_pca(data, nonzeros=case["cardinalities"], method=method)
        assert np.count_nonzero(result.loadings, axis=1).tolist() == case["cardinalities"]
        assert_allclose(result.explained_variance, compute_adjusted_variance(result.loadings, compute_covariance(data)))
        assert result.explained_variance_ratio.sum() >= case["adjusted_ratio_total"]


@pytest.mark.parametrize("name", ["synth100", "synth500", "wide300"])
def test_sparse_pca_with_all_features_equals_ordinary_pca(name):
    data = generate_synthetic_data(name)
    result = distfactor.sparse_pca(data, rank=4, nonzeros=data.shape[1])
    _, singular_values, axes = np.linalg.svd(data - data.mean(axis=0), full_matrices=False)
    assert_allclose(np.abs(result.loadings @ axes[:4].T), np.eye(4), atol=1e-9)
    assert_allclose(result.explained_variance, singular_values[:4] ** 2 / len(data))
    assert result.regression_variance_ratio == pytest.approx(result.explained_variance_ratio.sum())


@given(
    st.integers(0, 10**6),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([6, 40]),
)
def test_refinement_keeps_nonzero_counts_and_never_decreases_variance(seed, nonzeros, row_count):
    covariance = generate_covariance(seed, 10, row_count)
    sequential = distfactor.sparse_pca(covariance, nonzeros=nonzeros, covariance=True, refine=False)
    assert_allclose(
        sequential.explained_variance, [certificate.value for certificate in sequential.certificates], rtol=1e-8
    )
    refined, fast = (
        distfactor.sparse_pca(covariance, nonzeros=nonzeros, covariance=True, method=method)
        for method in ("search", "fast")
    )
    for result in (refined, fast):
        assert np.all(np.count_nonzero(result.loadings, axis=1) <= nonzeros)
        assert_allclose(np.linalg.norm(result.loadings, axis=1), 1)
        assert np.all(result.loadings.max(axis=1) >= -result.loadings.min(axis=1) - 1e-12)
        assert np.all(result.explained_variance > 0)
    total_variance = refined.explained_variance.sum()
    pca_variance = np.linalg.eigvalsh(covariance)[-len(nonzeros) :].sum()
    assert sequential.explained_variance.sum() * (1 - 1e-9) <= total_variance <= pca_variance * (1 + 1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"method": "fast"}, *({"deflation": name, "refine": False} for name in ("projection", "hotelling"))]
)
def test_working_set_matches_full_problem(monkeypatch, options):
    data = generate_synthetic_data("synth500")
    expected = distfactor.sparse_pca(data, rank=4, nonzeros=12, **options)
    monkeypatch.setattr(working_set, "MAX_FULL_PROBLEM_COLUMNS", 0)
    monkeypatch.setattr(working_set, "TOP_VARIANCE_COLUMN_COUNT", 1)
    monkeypatch.setattr(working_set, "EXTRA_COLUMN_COUNT", 2)
    actual = distfactor.sparse_pca(data, rank=4, nonzeros=12, **options)
    assert get_supports(actual) == get_supports(expected)
    assert_allclose(actual.explained_variance, expected.explained_variance, rtol=1e-6)
    for certificate in actual.certificates:
        assert "split" in certificate.bounds and min(certificate.bounds.values()) >= certificate.value


def test_working_set_matches_full_problem_on_noise_and_obeys_size_limit(monkeypatch):
    data = np.random.default_rng(0).standard_normal((80, 700))
    expected = distfactor.sparse_pca(np.cov(data.T, bias=True), rank=3, nonzeros=60, covariance=True)
    actual = distfactor.sparse_pca(data, rank=3, nonzeros=60)
    assert actual.explained_variance.sum() == pytest.approx(expected.explained_variance.sum(), rel=0.01)
    assert all(certificate.value <= certificate.bounds["split"] for certificate in actual.certificates)

    monkeypatch.setattr(working_set, "MAX_BLOCK_COLUMNS", 300)
    assert distfactor.sparse_pca(data, rank=3, nonzeros=60, method="fast").sparse_loadings.nnz == 180
    with pytest.raises(InputError, match="Decrease nonzeros"):
        distfactor.sparse_pca(data, rank=3, nonzeros=200)


def test_sparse_pca_path_is_close_to_enumerated_optima():
    covariance = generate_covariance(3, 12)
    path = distfactor.sparse_pca_path(covariance, max_nonzeros=12, covariance=True)
    assert_array_equal(path["nonzeros"], np.arange(1, 13))
    optima = np.array([find_optimum_by_enumeration(covariance, count) for count in range(1, 13)])
    assert np.all(path["explained_variance"] <= optima * (1 + 1e-12))
    assert_allclose(path["explained_variance"], optima, rtol=0.02)
    for step in path.itertuples():
        block = covariance[np.ix_(step.features, step.features)]
        assert np.linalg.eigvalsh(block)[-1] == pytest.approx(step.explained_variance)


def test_duplicate_score_has_zero_adjusted_variance():
    loadings = np.eye(5)[[0, 0, 1]]
    score_covariance = loadings @ generate_covariance(0, 5) @ loadings.T
    assert (decorrelate_scores(score_covariance)[0] > 0).tolist() == [True, False, True]
    assert_allclose(
        score_covariance @ compute_generalized_inverse(score_covariance) @ score_covariance, score_covariance
    )
