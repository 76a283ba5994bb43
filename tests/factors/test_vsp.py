"""The factors, labels, projections, rank selection and option checks of `vsp`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.errors import DistfactorWarning, InputError
from tests.support import generate_planted_edges, index_by_id, normalize_degrees, to_symmetric_matrix


def compute_purity(labels, true_labels):
    """Return the fraction of nodes whose true label is the most common one in their cluster of `labels`."""
    return pd.crosstab(np.asarray(labels), np.asarray(true_labels)).max(axis=1).sum() / len(true_labels)


@pytest.mark.parametrize("row_count", [300, 200])
def test_vsp_factors_reconstruct_truncated_svd(row_count):
    matrix = to_symmetric_matrix(generate_planted_edges()).toarray()[:row_count]
    u, values, vt = np.linalg.svd(normalize_degrees(matrix))
    result = distfactor.vsp(matrix, 3, tol=1e-10)
    assert_allclose(result.Z.compute() @ result.B @ result.Y.compute().T, u[:, :3] * values[:3] @ vt[:3], atol=1e-9)


@pytest.mark.parametrize("labels", ["argmax", "kmeans"])
def test_vsp_leaves_two_node_components_unlabeled(execution_backend, labels):
    isolated_edges = pd.DataFrame({"src": 1000 + 2 * np.arange(50), "dst": 1001 + 2 * np.arange(50)})
    result = distfactor.vsp(pd.concat([generate_planted_edges(), isolated_edges]), 3, labels=labels)
    nodes = index_by_id(result.nodes)
    assert nodes.loc[1000:, "factor"].isna().all()
    assert (nodes.loc[1000:, "z1":] == 0).all(axis=None)
    assert compute_purity(nodes.loc[:299, "factor"], np.arange(300) % 3) > 0.99
    assert result.summary["unlabelled"] == 100
    assert result.summary["factor_sizes"] == nodes["factor"].value_counts().sort_index().tolist()


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_vsp_warns_when_rank_splits_equal_singular_values(rank):
    cliques = [1 - np.eye(size) for size in (40, 20, 20, 20, 20, 20)]
    matrix = scipy.sparse.block_diag([to_symmetric_matrix(generate_planted_edges(200, 3, 900)), *cliques], "csr")
    with pytest.warns(DistfactorWarning, match=f"Singular values {rank} and {rank + 1} are nearly equal"):
        distfactor.vsp(matrix, rank)


def test_vsp_recovers_blocks_with_outlying_weight():
    matrix = to_symmetric_matrix(generate_planted_edges()).toarray()
    matrix[3, 7] = matrix[7, 3] = 1e8
    result = distfactor.vsp(matrix, 5)
    assert_allclose(result.singular_values, np.linalg.svd(normalize_degrees(matrix), compute_uv=False)[:5], rtol=1e-4)
    assert compute_purity(index_by_id(result.nodes)["factor"].fillna(0), np.arange(300) % 3) > 0.98


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"degree_normalize": False},
        {"center": True},
        {"center": True, "recenter": True, "renormalize": True},
        {"kaiser_normalize_u": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("row_count", [300, 200])
def test_transform_reproduces_factors_of_fitted_rows_and_columns(row_count, options, tmp_path):
    matrix = scipy.sparse.csr_array(to_symmetric_matrix(generate_planted_edges(300, 4, 6000)))[:row_count]
    distfactor.vsp(matrix, 3, tol=1e-10, **options).save(tmp_path / "out")
    result = distfactor.load(tmp_path / "out")
    actual = result.transform(matrix[:40]).compute()
    assert_allclose(actual.loc[:, "z1":], result.Z.compute()[:40], atol=1e-7)
    actual = result.transform(matrix[:, :40], side="targets").compute()
    assert_allclose(actual.loc[:, "y1":], result.Y.compute()[:40], atol=1e-7)


def test_transform_matches_targets_by_id(execution_backend):
    edges = generate_planted_edges().drop_duplicates().astype(str)
    result = distfactor.vsp(distfactor.read_graph(edges, kind="bipartite"), 3, tol=1e-10)
    copied_edges = edges[edges["src"] == "5"].assign(src="new")
    unknown_target_edges = pd.DataFrame({"src": ["new", "unmatched"], "dst": "unknown"})
    actual = index_by_id(result.transform(pd.concat([copied_edges, unknown_target_edges])))
    assert_allclose(actual.loc["new"].astype(float), index_by_id(result.nodes).loc["5"].astype(float), atol=1e-7)
    assert pd.isna(actual.loc["unmatched", "factor"])


def test_vsp_recovers_forty_blocks():
    nodes = index_by_id(distfactor.vsp(generate_planted_edges(4000, 40, 200_000), 40).nodes)
    assert compute_purity(nodes["factor"], nodes.index % 40) > 0.99


def test_localization_sweep_max_ipr_decreases_with_tau():
    pendant_edges = pd.DataFrame({"src": [0, 1000, 1001, 1002, 1000], "dst": [1000, 1001, 1002, 1003, 1003]})
    sweep = distfactor.localization_sweep(pd.concat([generate_planted_edges(), pendant_edges]), 3, taus=[0.01, 20])
    max_ipr = sweep.groupby("tau")["ipr_u"].max()
    assert max_ipr[0.01] > 0.1
    assert max_ipr[20] < 3 / 100


@pytest.mark.parametrize("weights", ["none", "counts", "real"])
@pytest.mark.parametrize("kind", ["undirected", "directed"])
def test_choose_rank_exceeds_initial_pair_count_for_all_weight_types(rng, kind, weights):
    edges = generate_planted_edges(1200, 12, 60_000)
    if weights != "none":
        edges["weight"] = 1 if weights == "counts" else rng.uniform(0.5, 1.5, len(edges))
    graph = distfactor.read_graph(edges, kind=kind, repeats=None if weights == "none" else "sum")
    assert distfactor.choose_rank(graph, repeats=3).rank == 12


def test_vsp_rank_auto_raises_for_graph_without_structure():
    with pytest.raises(InputError, match="no structure"):
        distfactor.vsp(generate_planted_edges(2000, 1, 30_000), "auto")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "rank must be .* from 2 to 1,024"),
        ({"rank": 5000}, "rank must be .* from 2 to 1,024"),
        ({"rank": 300}, "at most 299"),
        ({"rank": 2.5}, "rank must be 'auto' or .*, not 2.5"),
        ({"rank": 3, "tol": 0}, "tol"),
        ({"rank": 3, "recenter": True}, "requires center"),
        ({"rank": 3, "tau_row": -1}, "tau_row"),
        ({"rank": 3, "tau_col": 1, "degree_normalize": False}, "tau_col=1 requires degree_normalize"),
        ({"rank": 3, "max_passes": 0}, "max_passes must be .*, not 0"),
        ({"rank": 3, "random_state": -1}, "random_state must be .*, not -1"),
    ],
)
def test_vsp_error_names_invalid_option(options, message):
    with pytest.raises(InputError, match=message):
        distfactor.vsp(generate_planted_edges(), **options)


def test_vsp_warning_reports_caller_filename(monkeypatch):
    monkeypatch.setattr("distfactor.linalg.varimax.MAX_ITERATIONS", 1)
    with pytest.warns(DistfactorWarning, match="Varimax did not converge") as warnings:
        distfactor.vsp(generate_planted_edges(), 3)
    assert [warning.filename for warning in warnings] == [__file__]
