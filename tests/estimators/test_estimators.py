"""The estimators on matrices: scikit-learn conformance, input formats, pickling and use with dask-ml."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
from dask_ml.cluster import KMeans
from dask_ml.model_selection import GridSearchCV
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import Pipeline
from sklearn.utils.estimator_checks import check_estimator

import distfactor
from distfactor.estimators import EUSPCA, HVSP, SVD, VSP, SparsePCA
from distfactor.storage.temporary_directory import remove_temporary_directories
from tests.support import generate_planted_edges, normalize_degrees, to_symmetric_matrix

pytestmark = [
    pytest.mark.filterwarnings("ignore::distfactor.DistfactorWarning"),
    pytest.mark.usefixtures("interpreted_sparse_kernels"),
]

BLOCK_LABELS = np.arange(300) % 3
ADJACENCY = to_symmetric_matrix(generate_planted_edges(edge_count=9000)).tocsr()
BIADJACENCY = ADJACENCY[:, :90]
TRANSFORMERS = [SVD(3, degree_normalize=True), VSP(3), SparsePCA(3, nonzeros=25), EUSPCA(3, starts=2)]
FORMAT_CONVERTERS = {
    "dense": lambda matrix: matrix.toarray(),
    "coo": scipy.sparse.coo_matrix,
    "pydata": sparse.COO.from_scipy_sparse,
    "dask-dense": lambda matrix: da.from_array(matrix.toarray(), (110, 50)),
    "dask-sparse": lambda matrix: da.from_array(sparse.COO.from_scipy_sparse(matrix), (110, 50)),
}


def get_class_name(estimator):
    return type(estimator).__name__


def find_failed_or_skipped_checks(estimator, **options):
    """Run scikit-learn's checks on `estimator`, and return the names of those that failed or were skipped."""
    outcomes = check_estimator(estimator, on_skip=None, **options)
    return {outcome["check_name"] for outcome in outcomes if outcome["status"] != "passed"}


@pytest.mark.parametrize("estimator", [SVD(), VSP(), SparsePCA(), EUSPCA()], ids=get_class_name)
def test_transformer_passes_all_scikit_learn_checks(estimator):
    assert find_failed_or_skipped_checks(estimator) <= {"check_array_api_input"}  # this check is skipped by default


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("degree_normalize", [False, True])
def test_svd_scores_match_dense_svd(center, degree_normalize):
    dense = normalize_degrees(BIADJACENCY.toarray()) if degree_normalize else BIADJACENCY.toarray()
    if center:
        dense = dense - dense.mean(axis=0) - dense.mean(axis=1, keepdims=True) + dense.mean()
    left_vectors, values, _ = np.linalg.svd(dense)
    model = SVD(2, center=center, degree_normalize=degree_normalize, tol=1e-9)
    scores = model.fit_transform(BIADJACENCY)
    assert_allclose(np.abs(scores), np.abs(left_vectors[:, :2] * values[:2]), atol=1e-7)
    assert_allclose(model.transform(BIADJACENCY[:7]), scores[:7], atol=1e-7)


@pytest.mark.parametrize("matrix", [ADJACENCY, BIADJACENCY], ids=["square", "wide"])
@pytest.mark.parametrize("options", [{}, {"center": True}, {"degree_normalize": False}, {"tau_row": 1.0}], ids=str)
def test_vsp_estimator_matches_function(matrix, options):
    model = VSP(2, tol=1e-9, **options).fit(matrix)
    expected = distfactor.vsp(matrix, 2, tol=1e-9, **options)
    assert_allclose(model.transform(matrix), expected.Z.compute(), atol=1e-6)
    assert_allclose(model.components_.T, expected.Y.compute(), atol=1e-6)


def test_vsp_selects_rank_of_graph_automatically():
    graph = distfactor.read_graph(generate_planted_edges(edge_count=9000))
    model = VSP("auto")
    factors = model.fit_transform(graph)
    assert isinstance(factors, da.Array)
    assert isinstance(model.components_, da.Array)
    assert list(model.get_feature_names_out()) == ["vsp0", "vsp1", "vsp2"]
    assert adjusted_rand_score(graph.nodes["node"].compute() % 3, factors.compute().argmax(axis=1)) > 0.95


@pytest.mark.parametrize("matrix_format", FORMAT_CONVERTERS)
@pytest.mark.parametrize(
    "estimator", [SVD(3, degree_normalize=True, center=True, tol=1e-9), *TRANSFORMERS[1:3]], ids=get_class_name
)
def test_scores_are_independent_of_matrix_format(estimator, matrix_format):
    expected = clone(estimator).fit_transform(BIADJACENCY)
    matrix = FORMAT_CONVERTERS[matrix_format](BIADJACENCY)
    model = clone(estimator).fit(matrix)
    scores = model.transform(matrix)
    assert isinstance(scores, da.Array if matrix_format.startswith("dask") else np.ndarray)
    assert_allclose(scores, expected, atol=2e-3)
    in_memory_scores = model.transform(BIADJACENCY)
    assert isinstance(in_memory_scores, np.ndarray)
    assert_allclose(in_memory_scores, expected, atol=2e-3)


@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=get_class_name)
def test_pickled_estimator_transforms_without_work_directory(estimator):
    model = clone(estimator).fit(FORMAT_CONVERTERS["dask-sparse"](BIADJACENCY))
    expected = model.transform(BIADJACENCY)
    pickled = pickle.dumps(model)
    remove_temporary_directories()
    assert_allclose(pickle.loads(pickled).transform(BIADJACENCY), expected)


@pytest.mark.parametrize("use_dask", [False, True])
def test_sparse_pca_records_and_checks_feature_names(rng, use_dask):
    frame = pd.DataFrame(rng.normal(size=(50, 4)) * [1, 9, 1, 1], columns=list("abcd"))
    model = SparsePCA(1, nonzeros=1).fit(dd.from_pandas(frame, 2) if use_dask else frame)
    assert model.result_.table["feature"].tolist() == ["b"]
    assert_allclose(model.inverse_transform(model.transform(frame))[:, 1], frame["b"])
    with pytest.raises(ValueError, match="feature names"):
        model.transform(dd.from_pandas(frame[list("dcba")], 2))


@pytest.mark.parametrize("estimator", [SVD("two"), VSP(0), VSP(91), SparsePCA(method="best"), EUSPCA(penalty=-1.0)])
def test_fit_rejects_invalid_parameters(estimator):
    with pytest.raises(distfactor.InputError):
        estimator.fit(BIADJACENCY)


def build_kmeans_pipeline(estimator):
    """Return a pipeline of a clone of `estimator` and dask-ml's k-means with three clusters."""
    return Pipeline(
        [
            ("factors", clone(estimator)),
            ("clusters", KMeans(3, oversampling_factor=20, init_max_iter=1, random_state=0)),
        ]
    )


@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=get_class_name)
def test_kmeans_pipeline_recovers_blocks(estimator):
    matrix = FORMAT_CONVERTERS["dask-sparse"](BIADJACENCY)
    labels = build_kmeans_pipeline(estimator).fit(matrix).predict(matrix)
    assert isinstance(labels, da.Array)
    assert adjusted_rand_score(BLOCK_LABELS, labels.compute()) > 0.8


@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=get_class_name)
def test_grid_search_selects_planted_rank(estimator):
    pipeline = build_kmeans_pipeline(estimator)
    search = GridSearchCV(pipeline, {"factors__n_components": [1, 3]}, scoring="adjusted_rand_score", cv=2)
    search.fit(
        FORMAT_CONVERTERS["dask-sparse"](BIADJACENCY) if isinstance(estimator, VSP) else BIADJACENCY, BLOCK_LABELS
    )
    assert search.best_params_ == {"factors__n_components": 3}
    assert adjusted_rand_score(BLOCK_LABELS, np.asarray(search.predict(BIADJACENCY))) > 0.8


def test_hvsp_passes_scikit_learn_checks_except_clustering():
    expected_failures = {"check_clustering": "It passes 2-D points, although the tags require a square matrix."}
    assert find_failed_or_skipped_checks(HVSP(), expected_failed_checks=expected_failures) <= {
        *expected_failures,
        "check_array_api_input",
    }


@pytest.mark.parametrize("matrix_format", ["coo", "dask-sparse"])
def test_hvsp_labels_fitted_and_new_nodes(matrix_format):
    model = HVSP()
    labels = model.fit_predict(FORMAT_CONVERTERS[matrix_format](ADJACENCY[:240, :240]))
    assert adjusted_rand_score(BLOCK_LABELS[:240], np.asarray(labels)) > 0.95
    assert np.array(model.communities_)[np.asarray(labels)].tolist() == list(model.result_.nodes["community"])
    new_labels = pickle.loads(pickle.dumps(model)).predict(FORMAT_CONVERTERS[matrix_format](ADJACENCY[240:, :240]))
    assert adjusted_rand_score(BLOCK_LABELS, np.concatenate([np.asarray(labels), np.asarray(new_labels)])) > 0.95
    assert model.predict(np.zeros((1, 240))).tolist() == [-1]


def test_hvsp_recovers_blocks_in_pipeline_and_distributed_grid_search(two_workers):
    pipeline = build_kmeans_pipeline(HVSP())
    assert adjusted_rand_score(BLOCK_LABELS, np.asarray(pipeline.fit(ADJACENCY).predict(ADJACENCY))) > 0.95
    search = GridSearchCV(HVSP(), {"n_clusters": [1, 2, 3]}, scoring="adjusted_rand_score", cv=3)
    with two_workers.get_client():
        assert search.fit(ADJACENCY, BLOCK_LABELS).best_params_ == {"n_clusters": 3}
