"""`distfactor.run_job`, `--check`, and the documented DuckDB queries."""

import datetime
import re
import shutil
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from click.testing import CliRunner

import distfactor
from distfactor.cli import cli
from distfactor.cli.registry import METHODS
from distfactor.pipeline.job_file.step_methods import METHOD_FUNCTIONS
from distfactor.pipeline.publishing.latest_pointer import LatestPointer
from distfactor.storage.location import Location
from tests.pipeline.support import NightlyJob, get_date
from tests.support import generate_planted_edges, read_entries

SVD_STEP = "[steps.svd]\nrank = 1\n"


def test_every_method_command_is_a_step():
    assert list(METHOD_FUNCTIONS) == METHODS


def test_run_job_returns_run_and_keeps_callers_graphs(nightly_job, tmp_path):
    with distfactor.configure(work_dir=tmp_path / "work"):
        graph = distfactor.read_graph(generate_planted_edges())
    entries = read_entries(graph)
    nightly_job.write_job_file(SVD_STEP).write_edges(0)
    run = distfactor.run_job(nightly_job.job_file, date=str(get_date(0)), metrics=tmp_path / "job.prom")
    assert (run.name, run.date) == (nightly_job.load_latest_run().name, get_date(0))
    assert re.search(r"attempt_published\S* 1", (tmp_path / "job.prom").read_text())
    timestamp = datetime.datetime.combine(get_date(0), datetime.time(2), datetime.UTC)
    assert distfactor.run_job(nightly_job.job_file, date=timestamp).name == run.name
    other_run = distfactor.run_job(nightly_job.job_file, date=get_date(0), output=tmp_path / "other")
    assert other_run.name == distfactor.load(tmp_path / "other").name != run.name
    assert read_entries(graph) == entries


def test_run_job_raises_typed_errors(nightly_job):
    path = nightly_job.write_job_file(f"[gates]\nmin_edges = 1000000\n{SVD_STEP}").job_file
    with pytest.raises(distfactor.MissingInputError):
        distfactor.run_job(path, date=get_date(0))
    nightly_job.write_edges(0)
    with pytest.raises(distfactor.GateError):
        distfactor.run_job(path, date=get_date(0))
    for options in ({"date": "28.02.2024"}, {"workers": 0}):
        with pytest.raises(distfactor.InputError):
            distfactor.run_job(path, **options)
    assert distfactor.run_job(path, date=get_date(0), ignore_gates=True).date == get_date(0)


def test_unsupported_output_store_is_named_in_error():
    with pytest.raises(distfactor.InputError, match="only for local or mounted file systems and for S3"):
        LatestPointer.from_directory(Location.from_url("memory://bucket/out"))


DECAY_KEYS = "half_life = '7d'\ntime = "


@pytest.mark.parametrize(
    ("input_keys", "steps", "message"),
    [
        ("source = 'user'", SVD_STEP, "no column 'user'"),
        ("source = 'src'\ntarget = 'action'\nkind = 'directed'", SVD_STEP, "all integers or all strings"),
        ("weight = 'action'", SVD_STEP, "weights must be numbers"),
        ("weight = 'price'", SVD_STEP, "b.parquet has no column 'price'"),
        ("filters = ['lang = en']", SVD_STEP, "no column 'lang'"),
        ("filters = ['src > yesterday']", SVD_STEP, "Cannot compare column 'src'"),
        (f"{DECAY_KEYS}'action'", SVD_STEP, "Times must be"),
        (f"{DECAY_KEYS}'ts'\nas_of = '2024-01-01'", SVD_STEP, "line 6: input.as_of"),
        ("event = 'action'\nevent_weights = {buy = 5}", SVD_STEP, "without a weight"),
        ("half_life = '7d'", SVD_STEP, "line 4: input.half_life: half_life requires time"),
        ("snapshot = 3", SVD_STEP, "snapshot applies only"),
        ("k_core = 0", SVD_STEP, "k_core must be"),
        ("kind = 'directed'", "[steps.local]\nseeds = [1]\nscore = 'pagerank'\nsymmetrize = false", "symmetrize"),
    ],
)
def test_check_rejects_what_run_rejects(nightly_job, input_keys, steps, message):
    directory = nightly_job.directory / "events"
    directory.mkdir()
    edges = pd.DataFrame({"src": [1, 2], "dst": [2, 3], "action": "view", "ts": pd.Timestamp("2024-01-01")})
    for name in "abc":
        (edges if name == "b" else edges.assign(price=1.5)).to_parquet(directory / f"{name}.parquet")
    nightly_job.write_job_file(steps, input_keys=f"path = 'events'\n{input_keys}")
    for options in (["--check"], []):
        result = CliRunner().invoke(cli, ["run", str(nightly_job.job_file), *options])
        assert result.exit_code == 2 and message in result.output, result.output


def test_check_rejects_other_id_type_than_previous_run_and_output_below_file(nightly_job):
    def check(*options):
        return CliRunner().invoke(
            cli, ["run", str(nightly_job.job_file), "--check", "--date", str(get_date(1)), *options]
        )

    nightly_job.write_job_file(SVD_STEP).run_day(0)
    nightly_job.write_edges(1, generate_planted_edges().astype(str))
    assert "cannot be matched" in check().output
    assert check("--fresh").exit_code == 0
    assert "not a writable directory" in check("--fresh", "--work-dir", f"{nightly_job.job_file}/work").output


def test_documented_queries_select_one_published_run_for_each_date(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/nightly.md").read_text()
    latest_query, history_query = re.findall(r"^```sql\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    job = NightlyJob(tmp_path, str(tmp_path / "published")).write_job_file(SVD_STEP)
    job.run_day(-1)  # a run from before the step existed
    job.write_job_file("[steps.factors]\nrun = 'vsp'\nrank = 2")
    runs = {}
    for seed, day in enumerate([0, 2, 2, 0, 1]):  # with a rerun of the latest date, and two backfills
        runs[get_date(day)] = job.run_day(
            day, generate_planted_edges(60, edge_count=600, seed=seed), enforce_gates=False
        ).run
    # A run that was killed after it wrote its manifest has a pending marker.
    latest_run = runs[get_date(2)]
    killed_name = f"{get_date(3)}-{'0' * 12}"
    manifest = latest_run.manifest | {"run": killed_name, "date": str(get_date(3))}
    shutil.copytree(latest_run.folder.path, tmp_path / "published/runs" / killed_name)
    Location.from_url(tmp_path / "published/runs" / killed_name / "manifest.json").write_json(manifest)
    for name in (killed_name, latest_run.name):  # the latest run's marker remains if it was killed after publishing
        (tmp_path / f"published/pending/{name}.json").write_text("{}")
    monkeypatch.chdir(tmp_path)

    def get_loadings(frame):
        return frame.set_index("node")["z1"].to_dict()

    expected = {date: get_loadings(run.nodes.compute()) for date, run in runs.items()}
    assert get_loadings(duckdb.connect().execute(latest_query).df()) == expected[get_date(2)]
    history = duckdb.connect().execute(history_query).df()
    assert not history.duplicated(["date", "node"]).any()
    assert {date.date(): get_loadings(rows) for date, rows in history.groupby("date")} == expected
