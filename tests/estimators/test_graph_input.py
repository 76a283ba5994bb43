"""Estimators match the columns of a graph or an edge table to the fitted ones by id."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import distfactor
from distfactor.estimators import HVSP, SVD, VSP, SparsePCA
from distfactor.storage.temporary_directory import remove_temporary_directories
from tests.support import generate_planted_edges, to_symmetric_matrix

pytestmark = pytest.mark.usefixtures("interpreted_sparse_kernels")

EDGES = generate_planted_edges(edge_count=9000)
ESTIMATORS = [SVD(2, degree_normalize=True, center=True), VSP(3), HVSP(), SparsePCA(1, nonzeros=3)]
NEW_EDGES = pd.DataFrame({"src": [1000, 1000, 6, 1001, 1001, 1002], "dst": [0, 3, 1000, 1, 2000, 2000]})


def get_class_name(estimator):
    return type(estimator).__name__


def read_node_ids(graph):
    return graph.nodes["node"].compute().tolist()


def build_adjacency_rows(edges, row_ids, column_ids):
    """Return the dense adjacency matrix of the undirected `edges` between `row_ids` and `column_ids`."""
    pairs = {*zip(edges["src"], edges["dst"], strict=True), *zip(edges["dst"], edges["src"], strict=True)}
    return np.array([[(row, column) in pairs for column in column_ids] for row in row_ids], float)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_class_name)
@pytest.mark.parametrize("edges", [NEW_EDGES, EDGES.replace({0: 99_999})], ids=["new-nodes", "renamed-node"])
def test_transform_matches_graph_columns_by_id(estimator, edges):
    with distfactor.configure(bucket_rows=64):
        training_graph = distfactor.read_graph(EDGES)
        graph = distfactor.read_graph(edges)
    model = clone(estimator).fit(training_graph)
    expected = model.transform(build_adjacency_rows(edges, read_node_ids(graph), read_node_ids(training_graph)))
    assert_allclose(model.transform(graph), expected, atol=1e-9)


def test_pickled_estimator_matches_string_ids_without_graph_files():
    model = HVSP().fit(distfactor.read_graph(EDGES.astype(str)))
    labels = dict(zip(model.result_.nodes["node"].compute(), np.asarray(model.labels_), strict=True))
    pickled = pickle.dumps(model)
    remove_temporary_directories()
    graph = distfactor.read_graph(NEW_EDGES.astype(str))
    predicted_labels = dict(zip(read_node_ids(graph), np.asarray(pickle.loads(pickled).predict(graph)), strict=True))
    assert [predicted_labels[node] for node in ("1000", "1001", "1002")] == [labels["0"], labels["1"], -1]


def test_transform_uses_column_indices_as_ids_after_matrix_fit():
    model = VSP(3).fit(to_symmetric_matrix(EDGES))
    graph = distfactor.read_graph(NEW_EDGES)
    expected = model.transform(build_adjacency_rows(NEW_EDGES, read_node_ids(graph), range(300)))
    assert_allclose(model.transform(graph), expected)


@pytest.mark.parametrize("estimator", ESTIMATORS[:3], ids=get_class_name)
@pytest.mark.parametrize(
    "convert_table", [pd.DataFrame, pa.table, lambda edges: dd.from_pandas(edges, 2)], ids=["pandas", "arrow", "dask"]
)
def test_estimator_reads_edge_table_as_graph(estimator, convert_table):
    model = clone(estimator).fit(convert_table(EDGES))
    expected = clone(estimator).fit(distfactor.read_graph(EDGES)).transform(distfactor.read_graph(NEW_EDGES))
    assert model.n_features_in_ == 300
    assert_allclose(model.transform(convert_table(NEW_EDGES)), expected, atol=1e-3)


def test_transform_reads_edges_with_fitted_options():
    edges = EDGES.set_axis(["shop", "buyer"], axis=1)
    graph = distfactor.read_graph(edges, kind="bipartite", source="buyer", target="shop", repeats="sum")
    model = VSP(3, tol=1e-9)
    expected = pd.DataFrame(np.asarray(model.fit_transform(graph)), read_node_ids(graph))
    subset = edges.query("buyer < 5")
    assert_allclose(model.transform(subset), expected.loc[read_node_ids(model.read_edges(subset))], atol=1e-6)


def test_fit_rejects_ambiguous_edge_table():
    with pytest.raises(distfactor.InputError, match="kind bipartite"):
        SVD().fit(EDGES.set_axis(["user_id", "item_id"], axis=1))
    with pytest.raises(distfactor.InputError, match="suggest an edge list"):
        SparsePCA(1).fit(EDGES)
