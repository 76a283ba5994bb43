"""Upper bounds, branch and bound, and the Fantope relaxation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distfactor
from distfactor.errors import ConvergenceError, DistfactorWarning
from distfactor.spca.cardinality.bounds import compute_row_bounds, compute_split_bound
from distfactor.spca.cardinality.branch_and_bound import find_optimal_support
from distfactor.spca.penalized.fantope_admm import project_to_fantope, solve_semidefinite_relaxation
from tests.spca.data import (
    compute_covariance,
    find_optimum_by_enumeration,
    generate_covariance,
    generate_synthetic_data,
)

BOUNDS = ["mdp", "soc_l1", "sdp_l1", "soc_strong", "sdp_strong"]


def test_bounds_match_reference_values(spca_reference):
    for case in spca_reference.read_table("cardinality").itertuples():
        covariance = spca_reference.load_covariance(case.data)
        result = distfactor.sparse_pca(covariance, nonzeros=case.s, covariance=True, method="exact", bounds=BOUNDS)
        (certificate,) = result.certificates
        assert certificate.value == pytest.approx(case.optimum, abs=1e-8)
        assert certificate.gap < 1e-9 and not certificate.numerical
        assert certificate.bounds["branch_and_bound"] == pytest.approx(case.optimum, abs=1e-8)
        assert certificate.bounds["row"] == pytest.approx(case.row_bound, abs=1e-5)
        for name in BOUNDS:
            assert certificate.bounds[name] == pytest.approx(getattr(case, name), abs=1e-5), (case.data, case.s, name)


@given(
    st.integers(0, 10**6),
    st.integers(1, 8),
    st.sampled_from([4, 30]),
    st.sampled_from([1e-4, 1.0, 1e4]),
)
def test_bounds_are_valid_and_ordered(seed, nonzeros, row_count, scale_factor):
    covariance = scale_factor * generate_covariance(seed, 9, row_count)
    optimum = find_optimum_by_enumeration(covariance, nonzeros)
    bounds = distfactor.sparse_pca(covariance, nonzeros=nonzeros, covariance=True, bounds=BOUNDS).certificates[0].bounds
    assert min(bounds.values()) >= optimum * (1 - 1e-12)
    bound_pairs = ["sdp_strong sdp_l1", "sdp_l1 mdp", "sdp_l1 soc_l1", "sdp_strong soc_strong", "soc_strong soc_l1"]
    for tighter, looser in map(str.split, bound_pairs):
        assert bounds[tighter] <= bounds[looser] * (1 + 1e-5)
    assert solve_semidefinite_relaxation(covariance, nonzeros, max_iterations=2).upper_bound >= optimum * (1 - 1e-12)
    assert compute_split_bound(
        compute_row_bounds(covariance[:5, :5], nonzeros), covariance.diagonal()[5:]
    ) >= optimum * (1 - 1e-12)


@pytest.mark.parametrize("deflation", ["schur", "projection", "hotelling"])
def test_later_components_are_certified_in_the_deflated_covariance(deflation):
    covariance = generate_covariance(5, 10)
    options = {"deflation": deflation, "refine": False, "method": "exact", "bounds": ["mdp", "sdp_l1"]}
    result = distfactor.sparse_pca(covariance, rank=4, nonzeros=3, covariance=True, **options)
    for loading, certificate in zip(result.loadings, result.certificates, strict=True):
        assert certificate.value == pytest.approx(find_optimum_by_enumeration(covariance, 3))
        assert min(certificate.bounds.values()) >= certificate.value * (1 - 1e-12)
        product = covariance @ loading
        projector = np.eye(10) - np.outer(loading, loading)
        covariance = {
            "schur": covariance - np.outer(product, product) / (loading @ product),
            "projection": projector @ covariance @ projector,
            "hotelling": covariance - (loading @ product) * np.outer(loading, loading),
        }[deflation]


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_branch_and_bound_finds_optimum_from_arbitrary_incumbent(seed, nonzeros):
    covariance = np.corrcoef(np.random.default_rng(seed).standard_normal((16, 20)))
    incumbent = (np.linalg.eigvalsh(covariance[:nonzeros, :nonzeros])[-1], np.arange(nonzeros), None)
    support, bound = find_optimal_support(covariance, incumbent, np.inf)
    assert bound == pytest.approx(find_optimum_by_enumeration(covariance, nonzeros), rel=1e-9)
    assert np.linalg.eigvalsh(covariance[np.ix_(support, support)])[-1] == pytest.approx(bound)


def test_branch_and_bound_timeout_returns_valid_bound():
    covariance = np.corrcoef(np.random.default_rng(0).standard_normal((150, 200)))
    with pytest.warns(DistfactorWarning, match="time_limit"):
        result = distfactor.sparse_pca(covariance, nonzeros=20, covariance=True, method="exact", time_limit=0.05)
    (certificate,) = result.certificates
    assert (
        1.01 * certificate.value < certificate.bounds["branch_and_bound"] <= np.linalg.eigvalsh(covariance)[-1] + 1e-9
    )


def test_iterative_eigenvalue_bound_is_valid_and_marked_numerical():
    data = generate_synthetic_data("synth500")
    (certificate,) = distfactor.sparse_pca(data, nonzeros=100).certificates
    assert certificate.bound_name == "eigenvalue" and certificate.numerical
    assert 1 - 1e-14 <= certificate.upper_bound / np.linalg.eigvalsh(compute_covariance(data))[-1] < 1 + 1e-5


def test_fantope_pca_matches_reference_values(spca_reference):
    covariance = spca_reference.read_table("pitprops")
    for case in spca_reference.read_json("fantope"):
        options = {"rank": case["k"], "penalty": case["penalty"], "covariance": True}
        assert distfactor.fantope_pca(covariance, **options).objective == pytest.approx(case["objective"], abs=1e-5)
        result = distfactor.fantope_pca(covariance, tol=1e-9, **options)
        assert_allclose(result.projection.diagonal(), case["diagonal"], atol=1e-3)
        is_unused = result.projection.diagonal() == 0
        assert not result.loadings[:, is_unused].any()
        assert case["k"] > 1 or is_unused.tolist() == [entry == 0 for entry in case["diagonal"]]


def test_fantope_pca_without_penalty_equals_pca():
    covariance = generate_covariance(2, 8)
    result = distfactor.fantope_pca(covariance, rank=3, penalty=0, covariance=True)
    assert_allclose(result.explained_variance, np.linalg.eigvalsh(covariance)[:-4:-1], rtol=1e-6)
    with pytest.raises(ConvergenceError, match="max_iterations"):
        distfactor.fantope_pca(covariance, rank=3, penalty=0.5, covariance=True, max_iterations=2)


@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([0.0, 0.1, 10.0]))
def test_project_to_fantope_returns_nearest_point(seed, rank, scale_factor):
    covariance = scale_factor * generate_covariance(seed, 6)
    point = project_to_fantope(covariance, rank)
    values = np.linalg.eigvalsh(point)
    assert values.sum() == pytest.approx(rank) and values[0] > -1e-12 and values[-1] < 1 + 1e-12
    # No point of the Fantope lies further along the residual.
    assert np.linalg.eigvalsh(covariance - point)[-rank:].sum() == pytest.approx(
        np.vdot(covariance - point, point), abs=1e-9
    )
