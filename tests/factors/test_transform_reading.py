"""`transform` reads new edges with the options of the fitted graph, so a fitted row reproduces its factors."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor.errors import InputError
from tests.support import generate_planted_edges, index_by_id

EDGES = generate_planted_edges(90, 3, 3000)
EDGES["amount"] = np.random.default_rng(0).integers(1, 9, len(EDGES)) / 4
UNWEIGHTED_EDGES = EDGES[["src", "dst"]]
WEIGHTED_EDGES = EDGES.rename(columns={"amount": "weight"})


def assert_transform_matches_fit(result, edges, side="nodes"):
    """Assert that transforming `edges` reproduces the fitted factors of `side`."""
    expected = index_by_id(getattr(result, side)).astype(float)
    actual = index_by_id(result.transform(edges, side=side)).astype(float)
    assert_allclose(actual.loc[expected.index], expected, atol=1e-6)


def fit_vsp(edges, **options):
    """Read `edges` with the `read_graph` keyword arguments `options`, and return the rank 3 `vsp` result."""
    return distfactor.vsp(distfactor.read_graph(edges, **options), 3, tol=1e-9)


@pytest.mark.parametrize(
    ("edges", "options"),
    [
        (UNWEIGHTED_EDGES, {"kind": "bipartite", "repeats": "sum"}),
        (UNWEIGHTED_EDGES, {"kind": "undirected"}),
        (UNWEIGHTED_EDGES, {"kind": "undirected", "repeats": "sum", "k_core": 2}),
        (UNWEIGHTED_EDGES, {"kind": "directed", "source": "dst", "target": "src"}),
        (WEIGHTED_EDGES, {"kind": "directed", "repeats": "max"}),
        (WEIGHTED_EDGES, {"kind": "directed", "weight": False}),
        (EDGES.rename(columns={"amount": "price"}), {"kind": "bipartite", "weight": "price"}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_transform_applies_options_from_saved_store_and_result(edges, options, tmp_path):
    distfactor.read_graph(edges, **options).save(tmp_path / "store")
    fit_vsp(tmp_path / "store").save(tmp_path / "result")
    for side in ("nodes", "targets"):
        assert_transform_matches_fit(distfactor.load(tmp_path / "result"), edges, side)


def test_transform_applies_text_options(tmp_path):
    path = tmp_path / "edges.txt"
    path.write_text("! a comment\n" + EDGES.to_csv(sep=":", decimal=",", header=False, index=False))
    assert_transform_matches_fit(
        fit_vsp(path, kind="directed", delimiter=":", decimal=",", comments="!", weight="3"), path
    )


def test_transform_applies_column_filters_to_files_and_rejects_dataframes(tmp_path):
    edges = UNWEIGHTED_EDGES.assign(lang=np.where(EDGES["amount"] > 1, "en", "de"))
    edges.to_parquet(tmp_path / "edges.parquet")
    result = fit_vsp(tmp_path / "edges.parquet", kind="directed", filters=["lang=en"])
    assert_transform_matches_fit(result, tmp_path / "edges.parquet")
    assert_transform_matches_fit(result, edges.query("lang == 'en'").drop(columns="lang"))
    with pytest.raises(InputError, match="filtered on column 'lang'"):
        result.transform(edges)


def test_transform_applies_partition_filters_unless_path_names_partition(tmp_path):
    UNWEIGHTED_EDGES.assign(day=np.arange(len(UNWEIGHTED_EDGES)) % 3).to_parquet(
        tmp_path / "edges", partition_cols=["day"]
    )
    result = fit_vsp(tmp_path / "edges", kind="directed", filters=["day<2"])
    assert_transform_matches_fit(result, tmp_path / "edges")
    expected = result.transform(UNWEIGHTED_EDGES[2::3]).compute()
    pd.testing.assert_frame_equal(result.transform(tmp_path / "edges" / "day=2").compute(), expected)


def test_transform_applies_networkx_weight_attribute():
    network = nx.from_pandas_edgelist(EDGES, "src", "dst", "amount")
    assert_transform_matches_fit(fit_vsp(network, weight="amount"), network)


def test_transform_infers_standard_columns_and_requires_weights():
    result = fit_vsp(EDGES, kind="directed", weight="amount")
    assert_transform_matches_fit(result, WEIGHTED_EDGES.rename(columns={"src": "source", "dst": "target"}))
    with pytest.raises(InputError, match="no column 'weight'"):
        result.transform(UNWEIGHTED_EDGES)


def test_transform_ignores_endpoint_order_of_undirected_edges(execution_backend):
    result = fit_vsp(UNWEIGHTED_EDGES)
    edges = UNWEIGHTED_EDGES.query("(src == 5) != (dst == 5)").replace({5: 1000})
    actual = index_by_id(result.transform(edges))
    assert actual.index.tolist() == [1000]
    expected = result.transform(edges.assign(src=1000, dst=edges.min(axis=1)))
    pd.testing.assert_frame_equal(actual, index_by_id(expected))


def test_transform_rejects_duplicate_edges_without_repeats_option():
    matrix = pd.crosstab(UNWEIGHTED_EDGES["src"], UNWEIGHTED_EDGES["dst"]).to_numpy(float)
    result = distfactor.vsp(matrix, 3, tol=1e-9)
    with pytest.raises(InputError, match="repeats='sum'"):
        result.transform(UNWEIGHTED_EDGES)
    assert_transform_matches_fit(result, distfactor.read_graph(UNWEIGHTED_EDGES, kind="bipartite", repeats="sum"))
