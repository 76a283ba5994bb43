"""Stores, results and published runs in format version 1 open with all their content, and a run can be continued."""

import json
import shutil
import stat

import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor.storage.fingerprint import compute_fingerprint
from tests.support import index_by_id, invoke_command, normalize_degrees, read_entries

STORE_INPUTS = {"store": ("edges.csv", "undirected"), "bipartite-store": ("integer-edges.csv", "bipartite")}
RESULT_NAMES = ["svd", "vsp", "hvsp", "hitting-times", "local", "sparse-pca", "euspca"]


@pytest.fixture
def samples(reference_data_directory, tmp_path):
    """The directory of a writable copy of the stores, results and published runs in format version 1."""
    directory = shutil.copytree(reference_data_directory / "format-v1", tmp_path / "samples")
    for path in [directory, *directory.rglob("*")]:
        path.chmod(path.stat().st_mode | stat.S_IWUSR)
    return directory


def read_json(path):
    return json.loads(path.read_text())


def read_stripes(store_directory):
    """Return the sorted `(file name, content)` pairs of the stripes in `store_directory`."""
    return sorted((path.name, path.read_bytes()) for path in store_directory.rglob("stripe-*"))


def assert_result_matches_files(result, directory):
    """Assert that the tables, documents and summary of `result` equal what pandas and json read from `directory`."""
    stored_summary = read_json(directory / "summary.json")
    assert type(result).__name__ == stored_summary["type"]
    for key in stored_summary.keys() - {"format", "version", "type", "tables", "documents", "files", "timings"}:
        assert result.summary[key] == stored_summary[key]
    assert set(result.tables) == {path.stem for path in directory.glob("*.parquet")}
    for name, table in result.tables.items():
        expected = pd.read_parquet(directory / f"{name}.parquet")
        actual = table.to_dask().compute().reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_exact=True)
    assert result.documents == {name: read_json(directory / f"{name}.json") for name in stored_summary["documents"]}


@pytest.mark.parametrize("name", STORE_INPUTS)
def test_store_has_every_input_edge(samples, name):
    filename, kind = STORE_INPUTS[name]
    edges = pd.read_csv(samples / filename)
    expected = {(row.src, row.dst): float(getattr(row, "weight", 1)) for row in edges.itertuples()}
    if kind == "undirected":
        expected |= {(target, source): weight for (source, target), weight in expected.items()}
    assert read_entries(distfactor.read_graph(samples / name)) == expected


@pytest.mark.parametrize("name", STORE_INPUTS)
def test_ingest_reproduces_stored_metadata_and_stripes(samples, tmp_path, name):
    filename, kind = STORE_INPUTS[name]
    distfactor.read_graph(samples / filename, kind=kind).save(tmp_path / "new")
    expected = read_json(samples / name / "graph.json")
    actual = read_json(tmp_path / "new" / "graph.json")
    # The first reader of version 1 fails on any additional key in "graph", and verifies exactly this checksum.
    assert actual["graph"] == expected["graph"]
    assert actual["checksum"] == compute_fingerprint({key: actual[key] for key in ("graph", "rows", "columns")})
    for axis in ("rows", "columns"):
        assert actual[axis].keys() == expected[axis].keys()
    assert read_stripes(tmp_path / "new") == read_stripes(samples / name) != []


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_result_opens_renders_and_round_trips(samples, tmp_path, name):
    result = distfactor.load(samples / name)
    assert_result_matches_files(result, samples / name)
    assert repr(result) == result.describe() != result.method
    assert result.method in result._repr_html_()
    result.save(tmp_path / "copy")
    assert_result_matches_files(distfactor.load(tmp_path / "copy"), samples / name)


def test_stored_vsp_matches_dense_solve_and_new_run(samples):
    edges = pd.read_csv(samples / "edges.csv")
    ids = sorted({*edges["src"], *edges["dst"]})
    adjacency = (
        edges.pivot(index="src", columns="dst", values="weight").reindex(index=ids, columns=ids).fillna(0).to_numpy()
    )
    expected = np.linalg.svd(normalize_degrees(adjacency + adjacency.T), compute_uv=False)[:4]
    stored_result = distfactor.load(samples / "vsp")
    np.testing.assert_allclose(stored_result.singular_values, expected, rtol=1e-4)
    new_result = distfactor.vsp(samples / "store", 4, start=stored_result)
    pd.testing.assert_series_equal(index_by_id(new_result.nodes)["factor"], index_by_id(stored_result.nodes)["factor"])
    assert set(stored_result.hubs(3)["node"]) == set(new_result.hubs(3)["node"])


def test_stored_tree_can_be_cut(samples):
    stored_result = distfactor.load(samples / "hvsp")
    assert index_by_id(stored_result.cut(communities=2))["community"].nunique() == 2


def test_published_runs_open(samples):
    for run_directory in (samples / "published" / "runs").iterdir():
        published_run = distfactor.load(run_directory)
        assert published_run.steps == ["factors", "hvsp"]
        assert len(published_run.changes) == len(pd.read_parquet(run_directory / "changes.parquet"))
        for step in published_run:
            assert_result_matches_files(published_run[step], run_directory / step)


def test_next_run_keeps_ids_of_published_run(samples):
    previous_run = distfactor.load(samples / "published")
    previous_ids = index_by_id(previous_run["hvsp"].nodes)["community_id"]
    previous_factors = index_by_id(previous_run["factors"].nodes)["factor"]

    process = invoke_command("run", samples / "job.toml", "--date", "2025-03-03")

    assert process.returncode == 0, process.stderr
    current_run = distfactor.load(samples / "published")
    assert str(current_run.date) == "2025-03-03"
    assert current_run.manifest["previous"] == previous_run.name
    current_ids = index_by_id(current_run["hvsp"].nodes)["community_id"]
    assert set(current_ids) == set(previous_ids)
    assert (current_ids.reindex(previous_ids.index) == previous_ids).mean() > 0.95
    current_factors = index_by_id(current_run["factors"].nodes)["factor"]
    assert (current_factors.reindex(previous_factors.index) == previous_factors).mean() > 0.95
