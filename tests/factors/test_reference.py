"""Results against reference values from the R packages vsp and gdim."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment

import distfactor
from distfactor.linalg.varimax import compute_array_varimax

OPTIONS_BY_CASE = {
    "default": {},
    "raw": {"degree_normalize": False},
    "renormalize": {"renormalize": True},
    "raw_center_recenter": {"degree_normalize": False, "center": True, "recenter": True},
    "center": {"center": True},
    "center_recenter_renormalize": {"center": True, "recenter": True, "renormalize": True},
}
KINDS = ["undirected", "directed", "bipartite"]
# The combinations that run on a cluster by default, which cover every kind and every case.
CLUSTER_CASES_BY_KIND = {
    "undirected": ("default", "raw_center_recenter"),
    "directed": ("renormalize", "center"),
    "bipartite": ("raw", "center_recenter_renormalize"),
}


@pytest.fixture
def vsp_directory(reference_data_directory):
    return reference_data_directory / "reference" / "vsp"


def read_json(path):
    return json.loads(path.read_text())


def read_reference_graph(directory, kind):
    """Return the reference graph of `kind`, and the expected results for each key of `OPTIONS_BY_CASE`."""
    reference = read_json(directory / f"{kind}_expected.json")
    row_count, column_count = reference["shape"]
    options = {"target_nodes": range(column_count)} if kind == "bipartite" else {}
    graph = distfactor.read_graph(directory / f"{kind}_edges.csv", kind=kind, nodes=range(row_count), **options)
    return graph, reference["cases"]


def extract_loadings(frame):
    """Return the loadings in `frame` as an array, with its rows sorted by node id."""
    return frame.compute().sort_values("node").filter(regex=r"^[zy]\d").to_numpy()


def match_columns(actual, expected):
    """Return the column order that minimises the distance from `actual[:, order]` to `expected`."""
    return linear_sum_assignment(((expected[:, :, None] - actual[:, None, :]) ** 2).sum(axis=0))[1]


@pytest.mark.parametrize(
    ("execution_backend", "kind", "case"),
    [
        pytest.param(
            backend, kind, case, marks=pytest.mark.exhaustive if backend == "cluster" and case not in cases else ()
        )
        for backend in ("in-process", "cluster")
        for kind, cases in CLUSTER_CASES_BY_KIND.items()
        for case in OPTIONS_BY_CASE
    ],
    indirect=["execution_backend"],
)
def test_vsp_matches_reference_for_all_options(vsp_directory, kind, case, execution_backend):
    graph, expected_by_case = read_reference_graph(vsp_directory, kind)
    expected = expected_by_case[case]
    result = distfactor.vsp(graph, expected["rank"], tol=1e-10, **OPTIONS_BY_CASE[case])
    Z = extract_loadings(result.nodes)
    Y = extract_loadings(result.targets)
    order = match_columns(Z, np.array(expected["Z"]))
    assert_allclose(result.singular_values, expected["singular_values"], rtol=1e-8)
    for name, actual in {"Z": Z[:, order], "Y": Y[:, order], "B": result.B[np.ix_(order, order)]}.items():
        assert_allclose(actual, expected[name], rtol=0, atol=1e-5 * np.abs(expected[name]).max(), err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_hubs_localization_and_best_features_match_reference(vsp_directory, kind):
    graph, expected_by_case = read_reference_graph(vsp_directory, kind)
    expected = expected_by_case["default"]
    result = distfactor.vsp(graph, expected["rank"], tol=1e-10)
    order = match_columns(extract_loadings(result.nodes), np.array(expected["Z"]))

    hubs = result.hubs(5).groupby("factor")["node"].agg(list).iloc[order]
    assert hubs.tolist() == expected["z_hubs"]
    cached_hubs = result.hubs(2).groupby("factor")["node"].agg(list).iloc[order]
    assert cached_hubs.tolist() == [nodes[:2] for nodes in expected["z_hubs"]]
    localization = result.localization()
    assert_allclose(localization.ipr_u, expected["ipr_u"], rtol=1e-5)
    assert_allclose(localization.ipr_v, expected["ipr_v"], rtol=1e-5)
    assert_allclose(localization.participation_u, expected["cumulative_participation_u"], rtol=1e-5)
    if kind == "bipartite":
        features = result.best_features(graph, 5).groupby("factor")["feature"].agg(list).iloc[order]
        assert features.tolist() == expected["bff_top5"]


@pytest.mark.parametrize("kaiser", [False, True])
def test_varimax_matches_reference_up_to_signed_permutation(vsp_directory, kaiser):
    expected = read_json(vsp_directory / "varimax_expected.json")[f"normalize_{str(kaiser).lower()}"]
    actual = compute_array_varimax(pd.read_csv(vsp_directory / "varimax_input.csv").to_numpy(), kaiser)
    cosines = np.abs(actual.T @ np.array(expected["converged_rotation"]))
    assert_allclose(cosines, np.rint(cosines), atol=1e-6)


@pytest.mark.parametrize("degree_normalize", [False, True])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_choose_rank_matches_reference(vsp_directory, kind, degree_normalize):
    case = f"{kind}_{'normalized' if degree_normalize else 'raw'}"
    expected = read_json(vsp_directory / "eigcv_expected.json")[case]
    graph, _ = read_reference_graph(vsp_directory, kind)
    options = {"max_rank": 7, "degree_normalize": degree_normalize, "counts": True}  # gdim models weights as counts
    choices = [distfactor.choose_rank(graph, random_state=seed, **options) for seed in range(3)]
    assert [choice.rank for choice in choices] == expected["estimated_rank_three_seeds"]
    assert_allclose(np.mean([choice.z for choice in choices], axis=0), expected["mean_z"], atol=1.5)
    assert distfactor.vsp(graph, "auto", degree_normalize=degree_normalize).rank == choices[0].rank


def test_vsp_preserves_row_order_of_matrix_input(vsp_directory):
    reference = read_json(vsp_directory / "bipartite_expected.json")
    edges = pd.read_csv(vsp_directory / "bipartite_edges.csv")
    matrix = scipy.sparse.coo_array((edges["weight"], (edges["src"], edges["dst"])), reference["shape"])
    expected = np.array(reference["cases"]["default"]["Z"])
    actual = distfactor.vsp(matrix, expected.shape[1], tol=1e-10).Z.compute()
    assert_allclose(actual[:, match_columns(actual, expected)], expected, atol=1e-5 * np.abs(expected).max())
