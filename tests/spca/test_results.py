"""Scores, reconstruction, saving, the commands, and runs on worker processes."""

import json
import re

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor.errors import InputError
from distfactor.spca.data import dataset
from tests.spca.data import (
    build_tutorial_covariance,
    draw_supports,
    generate_dense_rows,
    generate_sparse_rows,
    generate_synthetic_data,
    get_supports,
)
from tests.support import generate_planted_edges, index_by_id, invoke_command, to_symmetric_matrix


@pytest.mark.parametrize("scale", [False, True])
def test_scores_and_reconstruction_are_least_squares(scale):
    data = generate_synthetic_data("synth100") * np.linspace(1, 3, 100) + 50
    result = distfactor.sparse_pca(data, rank=3, nonzeros=8, scale=scale)
    standardized = (data - data.mean(axis=0)) / (data.std(axis=0) if scale else 1)
    assert_allclose(result.scores, standardized @ result.loadings.T, atol=1e-10)
    assert_allclose(result.correlations, np.corrcoef(result.scores.T), atol=1e-12)
    for convert in (np.asarray, scipy.sparse.csr_array, lambda array: da.from_array(array, (3, 40))):
        assert_allclose(np.asarray(result.transform(convert(data[:7]))), result.scores[:7], atol=1e-10)

    design_matrix = np.column_stack([np.ones(len(data)), result.scores])
    fitted = design_matrix @ np.linalg.lstsq(design_matrix, data)[0]
    assert_allclose(result.inverse_transform(result.scores), fitted)
    assert_allclose(result.inverse_transform(da.from_array(result.scores, 99)).compute(), fitted)
    explained_variances = fitted.var(axis=0) / (data.var(axis=0) if scale else 1)
    assert result.regression_variance == pytest.approx(explained_variances.sum())


def test_transform_matches_columns_by_name():
    frame = pd.DataFrame(generate_synthetic_data("synth100")[:, :20]).add_prefix("x")
    result = distfactor.euspca(frame, rank=2, penalty=3)
    reordered = frame.iloc[:, ::-1]
    assert_allclose(result.transform(reordered.assign(note="text")), result.scores)
    assert_allclose(result.transform(distfactor.read_table(reordered)), result.scores)
    with pytest.raises(InputError, match="no column 'x0'"):
        result.transform(frame.drop(columns="x0"))
    with pytest.raises(InputError, match="fitted with 20"):
        result.transform(np.ones((2, 19)))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("function", "options", "attributes"),
    [
        ("sparse_pca", {"nonzeros": 4}, ["certificates"]),
        ("euspca", {"penalty": 3}, ["weights", "objective"]),
        ("fantope_pca", {"penalty": 0.5}, ["projection", "upper_bound"]),
    ],
)
def test_result_round_trips_through_save_and_load(tmp_path, function, options, attributes, lazy):
    data = generate_synthetic_data("synth100")[:, :20]
    result = getattr(distfactor, function)(da.from_array(data, (150, 20)) if lazy else data, rank=2, **options)
    result.save(tmp_path / "out")
    loaded = distfactor.load(tmp_path / "out")
    assert type(loaded) is type(result) and str(loaded) == str(result)
    for name in ["loadings", "explained_variance_ratio", "scores", *attributes]:
        assert_array_equal(np.asarray(getattr(loaded, name)), np.asarray(getattr(result, name)))
    assert_allclose(loaded.inverse_transform(loaded.transform(data)), result.inverse_transform(result.transform(data)))
    assert_array_equal(pd.read_parquet(tmp_path / "out" / "scores.parquet"), np.asarray(result.scores))


def test_graph_result_keeps_node_ids(execution_backend, tmp_path):
    edges = generate_planted_edges(node_count=150, edge_count=1500)
    expected = distfactor.sparse_pca(to_symmetric_matrix(edges).toarray(), rank=2, nonzeros=6, covariance=False)
    graph = distfactor.read_graph(edges.map("n{:03}".format))
    distfactor.sparse_pca(graph, rank=2, nonzeros=6).save(tmp_path / "out")
    result = distfactor.load(tmp_path / "out")
    assert result.table["feature"].tolist() == [f"n{node:03}" for node in expected.table["feature"]]
    assert_allclose(index_by_id(result.nodes), expected.scores, atol=1e-4)
    assert_allclose(result.transform(graph).compute(), result.scores.compute(), atol=1e-12)
    order = graph.nodes["node"].compute().str[1:].astype(int)
    reconstruction = expected.inverse_transform(expected.scores)[np.ix_(order, order)]
    assert_allclose(result.inverse_transform(result.scores).compute(), reconstruction, atol=1e-4)
    with pytest.raises(InputError, match="different graph"):
        result.transform(distfactor.read_graph(edges))


def test_planted_supports_are_recovered_from_sparse_matrix(execution_backend, monkeypatch):
    monkeypatch.setattr(dataset, "MIN_TILED_ENTRIES", 0)
    distfactor.configure(bucket_rows=4096)
    supports = draw_supports(20_000, 3, 8)
    data = generate_sparse_rows(10_000, 20_000, 10, supports, 0.02, seed=1)
    result = distfactor.sparse_pca(data, rank=3, nonzeros=8)
    assert get_supports(result) == sorted(supports.tolist())
    certificate = result.certificates[0]
    assert certificate.value <= certificate.bounds["split"] <= certificate.bounds["trace"] and certificate.gap < 0.01
    assert_allclose(result.scores, result.transform(data), atol=1e-10)

    euspca_result = distfactor.euspca(data, rank=3, penalty=0.005)
    assert sorted(np.flatnonzero(np.abs(row) > 0.05).tolist() for row in euspca_result.loadings) == get_supports(result)
    assert_allclose(np.corrcoef(euspca_result.scores.T), np.eye(3), atol=1e-10)


def test_planted_supports_are_recovered_from_dask_array_in_one_pass(client):
    supports = draw_supports(60, 3, 5)
    data = da.concatenate([generate_dense_rows(500, 60, supports, seed) for seed in range(9)]).rechunk((500, 60))
    result = distfactor.sparse_pca(data, rank=3, nonzeros=5)
    assert get_supports(result) == sorted(supports.tolist()) and result.passes == 1


def test_null_draws_on_cluster_match_in_process_draws(two_workers):
    import distributed

    data = generate_synthetic_data("synth100")[:60, 40:55]
    expected = distfactor.detect_sparse_component(data, nonzeros=3, draws=19)
    with distributed.Client(two_workers) as client:
        actual = distfactor.detect_sparse_component(da.from_array(data, 20), nonzeros=3, draws=19)
        logs = client.run(lambda dask_worker: str(dask_worker.state.log))
    assert_allclose(actual.null_statistics, expected.null_statistics)
    assert any(re.search("null-draws", log) for log in logs.values())


def test_commands_write_expected_results(tmp_path):
    names = [f"v{number}" for number in range(1, 10)]
    pd.DataFrame(build_tutorial_covariance(), names, names).to_csv(path := tmp_path / "syn.csv")
    rejected_process = invoke_command("euspca", path, "--rank", 2, "--penalty", 1000, "-o", tmp_path / "out")
    assert (
        rejected_process.returncode == 2
        and "--covariance" in rejected_process.stderr
        and not (tmp_path / "out").exists()
    )

    completed_process = invoke_command(
        "euspca", path, "--rank", 2, "--penalty", 1000, "--covariance", "-o", tmp_path / "out"
    )
    assert "65.04 %" in completed_process.stdout, completed_process.stderr
    loadings = pd.read_parquet(tmp_path / "out" / "loadings.parquet")
    assert list(loadings) == ["component", "feature", "loading"]
    assert loadings.groupby("component")["feature"].apply(sorted).to_dict() == {1: names[3:6], 2: names[:3]}
    assert_allclose(loadings["loading"], 3**-0.5)

    options = ["--nonzeros", "4,2", "--bounds", "mdp,sdp_l1", "--no-covariance", "--exclude", "v9"]
    invoke_command("sparse-pca", path, *options, "-o", tmp_path / "out")
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    expected = distfactor.sparse_pca(build_tutorial_covariance()[:, :8], nonzeros=[4, 2])
    assert_allclose(summary["explained_variance_ratio"], expected.explained_variance_ratio, rtol=1e-6)
    assert "sdp_l1" in summary["certificates"][0]["bounds"]
