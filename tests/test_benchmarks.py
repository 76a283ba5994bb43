"""The benchmark's runner, its generated pages and the tuning of its peers. No test here depends on a speed."""

import json
import re

import numpy as np
import pytest
import scipy.sparse

from tests.benchmarks import matrix, page
from tests.benchmarks.cells.catalog import CELLS
from tests.benchmarks.cells.comparison import Comparison
from tests.benchmarks.reference import svd_solvers, tuning
from tests.benchmarks.reference.threaded_product import ThreadedOperator

LOAD_CELL = "load/20 M/Python"
SVD_CELL = "svd, rank 16/20 M/Python"


@pytest.fixture
def page_root(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/benchmarks.md"):
        (tmp_path / name).write_text(f"before\n{page.START_MARKER}\nstale\n{page.END_MARKER}\nafter\n")
    return tmp_path


def test_default_run_has_each_headline_and_no_large_input():
    names = list(matrix.list_measurements(include_large=False))
    assert len({cell.name for cell in CELLS}) == len(CELLS)
    assert {name for name, _ in page.HEADLINES.values()} <= {cell.name for cell in CELLS if cell.priority == 0}
    assert not [name for name in names if re.search("[12]00 M", name)]
    assert "load/100 M/Python" in matrix.list_measurements(include_large=True)


def test_run_saves_each_result_and_resumes_after_a_failure(tmp_path, monkeypatch):
    calls = []

    def measure(name):
        calls.append(name)
        if calls == ["first", "second"]:
            raise RuntimeError
        return len(calls)

    functions = {name: lambda name=name: measure(name) for name in ("first", "second", "third")}
    missing_counts = []
    monkeypatch.setenv("DISTFACTOR_BENCHMARK_DATA", str(tmp_path))
    monkeypatch.setattr(matrix, "list_measurements", lambda include_large: functions)
    monkeypatch.setattr(page, "write_pages", lambda results, missing_count: missing_counts.append(missing_count))
    with pytest.raises(SystemExit, match="failed: second"):
        matrix.main([])
    matrix.main(["--resume", "--deadline", "0"])
    matrix.main(["--resume"])
    matrix.main(["third"])
    assert calls == ["first", "second", "third", "second", "third"]
    assert json.loads((tmp_path / "matrix.json").read_text()) == {"first": 1, "second": 4, "third": 3}
    assert missing_counts == [2, 1, 1, 1, 0]


def test_pages_show_only_results_and_count_the_fastest_equivalent_peer(page_root):
    results = {
        LOAD_CELL: [
            Comparison(10**7, 2, 8, "slow"),
            Comparison(10**7, 2, 1, "fast"),
            Comparison(10**7, 2, 0.1, "inaccurate", is_equivalent=False),
        ],
        SVD_CELL: [Comparison(10**7, 2.5, 20, "eigsh", is_timed_out=True)],
    }
    page.write_pages(json.loads(json.dumps(results)), 3, page_root)
    text = (page_root / "docs" / "benchmarks.md").read_text()
    assert re.findall("^## (.*)", text, re.MULTILINE) == ["Summary", "Loading", "Factors", "Inputs"]
    assert "ratios is **2.0**, and the minimum is 0.5. Slower than their peer: load on 20 M." in text
    assert "| 2.5 | > 20 | > 8.0 | eigsh |" in text
    assert "did not complete 3 measurements" in text
    assert "stale" not in text and text.startswith("before\n") and text.endswith("\nafter\n")
    assert re.findall(r"\| ([^|]*) \|$", (page_root / "README.md").read_text(), re.MULTILINE)[2:] == [
        "**0.5**",
        "> 8.0",
    ]


@pytest.mark.parametrize("shape", [(40, 25), (1, 3), (7, 7)])
def test_threaded_operator_matches_dense_products(shape):
    rng = np.random.default_rng(0)
    sparse_matrix = scipy.sparse.random_array(shape, density=0.4, format="csr", rng=rng)
    threaded_operator = ThreadedOperator(sparse_matrix)
    dense_matrix = sparse_matrix.toarray()
    for operator, dense in [(threaded_operator, dense_matrix), (threaded_operator.T, dense_matrix.T)]:
        for x in (rng.random(dense.shape[1]), rng.random((dense.shape[1], 3))):
            np.testing.assert_allclose(operator @ x, dense @ x)


def test_svd_peer_meets_the_tolerance_or_reports_its_timeout(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_THREADED_ENTRIES", 0)
    monkeypatch.setattr(tuning, "repeat_fast_call", lambda function, first_run: first_run)
    sparse_matrix = scipy.sparse.random_array((60, 50), density=0.3, format="csr", dtype=np.float32, rng=0)
    expected_values = np.linalg.svd(sparse_matrix.toarray().astype(float), compute_uv=False)[:2]
    trial = svd_solvers.find_fastest_solver(sparse_matrix, False, expected_values)
    assert not trial.is_timed_out
    np.testing.assert_allclose(np.sort(trial.measurement.value[1])[::-1], expected_values, rtol=svd_solvers.TOL)
    assert svd_solvers.find_fastest_solver(sparse_matrix, False, expected_values, timeout_seconds=0).is_timed_out
