"""Tests of job files, their input, and the `run` command."""

import datetime
import json
import shutil
from pathlib import Path

import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import distfactor
from distfactor.cli.methods import resolve_method
from distfactor.cli.registry import METHODS
from distfactor.errors import InputError, MissingInputError
from distfactor.pipeline.gates import Gates
from distfactor.pipeline.job_file.dates import expand_placeholders
from distfactor.pipeline.job_file.inputs import resolve_input
from distfactor.pipeline.job_file.job import read_job
from distfactor.pipeline.job_plan import JobPlan
from distfactor.pipeline.job_settings import ClusterSettings, OutputSettings
from distfactor.pipeline.run_job import run_job
from distfactor.storage.location import Location
from tests.pipeline.support import VSP_STEP, get_date, read_nodes, verify_run
from tests.support import generate_planted_edges, invoke_command, run_command, to_symmetric_matrix

EXAMPLE_JOBS_DIRECTORY = Path(__file__).parents[2] / "jobs"
VALID_JOB_TOML = "[input]\npath = 'edges'\n[output]\npath = 'out'\n[steps.vsp]\nrank = 3\n"


def write_day_partitions(root, day_offsets):
    """Write a Hive partition of generated edges under `root` for each of `day_offsets`."""
    for day in day_offsets:
        directory = (Location.from_url(root) / f"day={get_date(day)}").make_directory()
        with (directory / "part.parquet").create() as stream:
            generate_planted_edges(edge_count=150, seed=day + 100).to_parquet(stream)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("rank", "rnak", "line 6: steps.vsp.rnak: Unknown key. Did you mean rank?"),
        ("rank = 3", "", "line 5: steps.vsp: The key rank is required."),
        ("3", "'3'", "line 6: steps.vsp.rank: rank must be 'auto' or an integer"),
        ("3", "1", "line 6: steps.vsp.rank: rank must be an integer from 2 to"),
        ("3", "3\ntol = 5", "line 7: steps.vsp.tol: tol must be a fraction between 0 and 1"),
        ("3", "3\nrecenter = true", "line 7: steps.vsp.recenter: recenter undoes centring"),
        ("3", "3\ndegree-normalize = true", "Did you mean degree_normalize?"),
        ("3", "3\nrun = 'vps'", "line 7: steps.vsp.run: Unknown method 'vps'. Did you mean vsp?"),
        ("steps.vsp", "steps.mine", "line 5: steps.mine: Name the step after its method"),
        ("steps.vsp", "steps.'../up'", "A step's name is also its directory name"),
        ("[steps.vsp]", "[[steps]]", "line 5: steps: Expected a table with the header [steps.NAME]."),
        ("[steps.vsp]\nrank = 3", "", "The job has no steps."),
        ("vsp]\nrank = 3", "hvsp]\nstop = 'bethe'", "line 6: steps.hvsp.stop: stop must be 'bethe-hessian' or"),
        ("vsp]\nrank = 3", "local]\nseeds = 'a,b'", "line 6: steps.local.seeds: seeds must be a list"),
        ("vsp]\nrank = 3", "local]", "line 5: steps.local: There are no seeds."),
        ("vsp]\nrank = 3", "sparse-pca]\nnonzeros = [\n 2, 'x']", "line 6: steps.sparse-pca.nonzeros: nonzeros must"),
        ("[output]", "[ouput]", "line 3: ouput: Unknown key. Did you mean output?"),
        ("'out'", "'out'\nkeep = 0", "line 5: output.keep: keep must be at least 1"),
        ("'out'", "'out/{date}'", "line 4: output.path: path is the same for every run"),
        ("'out'", "''", "line 4: output.path: The path is empty."),
        ("'edges'", "'{data}'", "line 2: input.path: {data} is not a placeholder"),
        ("'edges'", "'{date-1..date-30}'", "ends before it starts"),
        ("'edges'", "'edges'\nkind = 'direct'", "line 3: input.kind: kind must be"),
        ("'edges'", "'edges'\nfilters = ['day']", "line 3: input.filters: Cannot read the filter"),
        ("'edges'", "'edges'\nfilters = ['day = {date-3..date}']", "requires the operator 'in'"),
        ("3", "3\n[gates]\nmax_edge_drop = 50", "line 8: gates.max_edge_drop: max_edge_drop must be a fraction"),
        ("3", "3\n[gates]\nmax_drift = true", "line 8: gates.max_drift:"),
        ("3", "3\n[gates]\nmax_edge_growth = -1", "line 8: gates.max_edge_growth: max_edge_growth must be"),
        ("3", "3\n[cluster]\nworkers = 0", "line 8: cluster.workers: workers must be"),
        ("3", "3\n[cluster]\nworkers = 2\nscheduler = 'x'", "line 9: cluster.scheduler:"),
        ("3", "3\n[cluster]\nmemory_limit = 'lots'", "cluster: 'lots' is not a valid memory size"),
        ("= 3", "3", "is not valid UTF-8 TOML: Expected '=' after a key in a key/value pair (at line 6"),
    ],
)
def test_read_job_error_names_invalid_key(tmp_path, old, new, expected_message):
    job_file = tmp_path / "job.toml"
    job_file.write_text(VALID_JOB_TOML.replace(old, new, 1))
    with pytest.raises(InputError) as exception_info:
        read_job(job_file, get_date(0), METHODS, resolve_method)
    message = str(exception_info.value)
    assert expected_message in message and message.startswith(str(job_file))


@pytest.mark.parametrize(
    ("settings_class", "values"),
    [
        (ClusterSettings, {"scheduler": None, "workers": 2, "memory_limit": "1GB", "work_dir": "work"}),
        (
            OutputSettings,
            {"path": "out", "keep": 3, "report": False, "metrics": "job.prom", "cache": False, "storage_options": {}},
        ),
        (
            Gates,
            {
                "min_edges": 5,
                "max_edge_drop": 0.1,
                "max_edge_growth": 0.2,
                "max_node_drop": 0.3,
                "max_node_growth": 0.4,
                "max_nodes_gone": 0.5,
                "max_nodes_moved": 0.6,
                "max_drift": 0.7,
            },
        ),
    ],
)
def test_settings_round_trip_documented_keys(settings_class, values):
    assert settings_class.from_json(values).to_json() == values
    assert list(settings_class.get_key_options()) == list(values)


def test_job_plan_keys_match_format_v1(nightly_job, monkeypatch):
    """The plan's fingerprints equal those in the manifest that release 0.1.0 published for this job and date."""
    monkeypatch.setattr("distfactor.pipeline.job_plan.__version__", "0.1.0")
    nightly_job.write_job_file(
        "[steps.factors]\nrun = 'vsp'\nrank = 4\n[steps.hvsp]", input_keys="path = 'sample://day={date-3..date-1}'"
    )
    plan = JobPlan.from_job(read_job(nightly_job.job_file, datetime.date(2025, 3, 1), METHODS, resolve_method))
    assert plan.input.record["fingerprint"] == "7dc9df1e9aff4843b26a011cee7c522b"
    assert plan.step_keys == {"factors": "b02858578d5e94e65e63c1150e16e60d", "hvsp": "8ff0b366db643fa62deb4242fd3d093b"}
    assert plan.key == "a70832b4e56a48edcc35f23bce98ad32"


def test_read_job_accepts_windows_encoding_and_resolves_relative_paths(tmp_path):
    job_file = tmp_path / "job.toml"
    job_file.write_text(VALID_JOB_TOML, encoding="utf-8-sig", newline="\r\n")
    assert read_job(job_file, get_date(0), METHODS, resolve_method).output.path == str(tmp_path / "out")
    with pytest.raises(InputError, match="in the future"):
        read_job(job_file, datetime.date(2999, 1, 1), METHODS, resolve_method)


def test_expand_placeholders_applies_ranges_and_formats():
    expected = ["a/2024-02-28/202402", "a/2024-02-29/202402", "a/2024-03-01/202402"]
    assert expand_placeholders("a/{date-1..date+1}/{date:%Y%m}", get_date(1)) == expected
    assert expand_placeholders("{ date - 40 .. date :%Y/%m}", get_date(2)) == ["2024/01", "2024/02", "2024/03"]


@given(st.dates(datetime.date(2000, 1, 1), datetime.date(2100, 1, 1)), st.integers(1, 400))
def test_date_range_is_consecutive_and_ends_yesterday(date, day_count):
    days = map(datetime.date.fromisoformat, expand_placeholders(f"{{date-{day_count}..date-1}}", date))
    assert [(date - day).days for day in days] == list(range(day_count, 0, -1))


@pytest.mark.parametrize(
    "input_keys",
    [
        "path = 'edges/day={date-30..date-1}'",
        "path = 'edges/day={date-30..date-1}/*.parquet'",
        "path = 'edges'\nfilters = ['day in {date-30..date-1}']",
        "path = 'edges'\nfilters = ['day >= {date-30}', 'day < {date}']",
    ],
)
@pytest.mark.parametrize("missing_day", [-30, -12, -1])
def test_resolve_input_requires_every_day_of_window(nightly_job, input_keys, missing_day):
    write_day_partitions(nightly_job.directory / "edges", range(-32, 2))
    job = nightly_job.write_job_file(input_keys=input_keys).read_job(0)
    actual_days = [file.partition["day"] for file in resolve_input(job).edges.files]
    assert actual_days == [str(get_date(day)) for day in range(-30, 0)]
    part_file = nightly_job.directory / f"edges/day={get_date(missing_day)}/part.parquet"
    for remove_data in (lambda: part_file.write_bytes(b""), part_file.unlink, part_file.parent.rmdir):
        remove_data()
        with pytest.raises(MissingInputError, match=f"1 of 30 days.*{get_date(missing_day)}"):
            resolve_input(job)


def test_resolve_input_requires_marker_for_every_day(nightly_job):
    write_day_partitions(nightly_job.directory / "edges", [-2, -1])
    job = nightly_job.write_job_file(input_keys="path = 'edges/day={date-2..date-1}'\nmarker = '_SUCCESS'").read_job(0)
    for day in (-2, -1):
        with pytest.raises(MissingInputError, match=f"{get_date(day)} has no _SUCCESS"):
            resolve_input(job)
        (nightly_job.directory / f"edges/day={get_date(day)}/_SUCCESS").touch()
    assert resolve_input(job).record["files"] == 2


@pytest.mark.parametrize("condition", ["time >= {date-1}", "time in {date-1..date}"])
def test_job_filters_rows_by_date_column(nightly_job, condition):
    edges = generate_planted_edges().assign(time=lambda frame: [get_date(-(row % 4)) for row in range(len(frame))])
    run = nightly_job.write_job_file(input_keys=f"filters = ['{condition}']").run_day(0, edges).run
    assert run.manifest["graph"]["edges"] == distfactor.read_graph(edges[edges["time"] >= get_date(-1)]).edges


def test_job_reads_matrix_file(nightly_job):
    scipy.sparse.save_npz(nightly_job.directory / "matrix.npz", to_symmetric_matrix(generate_planted_edges()))
    run = nightly_job.write_job_file(input_keys="path = 'matrix.npz'").run_day(0).run
    assert run.manifest["graph"]["shape"] == [300, 300]


def test_job_reads_daily_partitions_from_s3(nightly_job, s3):
    write_day_partitions(f"{s3}/edges", range(-3, 0))
    nightly_job.write_job_file(input_keys=f"path = '{s3}/edges/day={{date-3..date-1}}'")
    assert nightly_job.run_day(0).run.manifest["input"]["files"] == 3 and not nightly_job.run_day(0).is_new
    with pytest.raises(MissingInputError, match="1 of 3 days"):
        nightly_job.run_day(1)


def test_every_method_runs_as_step_on_stored_graph(nightly_job):
    graph = distfactor.read_graph(generate_planted_edges()).save(nightly_job.directory / "store")
    options_by_method = {
        "vsp": "rank = 3",
        "svd": "rank = 3",
        "hvsp": "",
        "local": "seeds = [3, 6]",
        "hitting-times": "seeds = [3]",
        "sparse-pca": "nonzeros = [5]\nmethod = 'fast'",
        "euspca": "rank = 1\npenalty = 0.01",
    }
    assert set(options_by_method) == set(METHODS)
    step_tables = "\n".join(f"[steps.{name}]\n{option_lines}" for name, option_lines in options_by_method.items())
    nightly_job.write_job_file(step_tables, input_keys="path = 'store'")
    nightly_job.run_day(0)
    run = verify_run(nightly_job.run_day(1, force=True).run)
    assert read_nodes(run["hitting-times"]).equals(read_nodes(distfactor.hitting_times(graph, [3])))
    with pytest.raises(AttributeError, match=r"as in run\['vsp'\].nodes"):
        _ = run.nodes


@pytest.mark.parametrize("name", ["batch", "seeds"])  # tests/deploy runs nightly.toml
def test_example_job_runs_unmodified(tmp_path, name):
    job_file = shutil.copytree(EXAMPLE_JOBS_DIRECTORY, tmp_path / "jobs") / f"{name}.toml"
    run_job(read_job(job_file, get_date(0), METHODS, resolve_method))
    run = verify_run(distfactor.load(tmp_path / "output" / name))
    assert run.name in Path(run.folder.path, "report.html").read_text()
    if name == "batch":
        assert run["vsp"].rank == len(run["hvsp"].tree.leaves) == 8
    else:
        member_ids = read_nodes(run["communities"]).query("member and query == 'first'").index
        assert len(member_ids) > 50 and (member_ids < 500).mean() > 0.9


def test_run_command_reports_logs_metrics_and_exit_codes(nightly_job):
    def run_cli(day, *options, runner=invoke_command):
        """Run `distfactor run` for `day` with `options` through `runner`, and return the completed process."""
        return runner("run", nightly_job.job_file, "--date", get_date(day), *options)

    def read_metrics():
        """Return the values in `job.prom`, by metric name without the `distfactor_` prefix."""
        families = text_string_to_metric_families((nightly_job.directory / "job.prom").read_text())
        samples = [sample for family in families for sample in family.samples]
        return {sample.name.removeprefix("distfactor_"): sample.value for sample in samples}

    write_day_partitions(nightly_job.directory / "edges", range(-30, 1))
    settings = {
        "input_keys": "path = 'edges/day={date-30..date-1}'",
        "output_keys": "report = false\nmetrics = 'job.prom'",
    }
    nightly_job.write_job_file(**settings)
    check_process = run_cli(0, "--check")
    assert check_process.returncode == 0 and "30 files" in check_process.stdout
    assert {path.name for path in nightly_job.directory.iterdir()} == {"edges", "job.toml"}

    run_process = run_cli(0, "--log-format", "json", runner=run_command)
    records = [json.loads(line) for line in run_process.stderr.splitlines()]
    assert (run_process.returncode, run_process.stdout) == (0, "")
    assert [record["event"] for record in records if "event" in record] == ["started", "step", "published"]
    assert records[-1]["run"] == nightly_job.load_latest_run().name
    published_metrics = read_metrics()
    published_files = nightly_job.read_output_files()
    assert published_metrics["attempt_published"] == 1
    assert published_metrics["edges"] == nightly_job.load_latest_run().manifest["graph"]["edges"]

    for day, tables, expected_code, expected_message, runner in [
        (1, VSP_STEP.replace("rank", "rnak"), 2, "steps.vsp.rnak", invoke_command),
        (2, VSP_STEP, 7, f"day={get_date(1)}", invoke_command),
        (1, f"{VSP_STEP}[gates]\nmin_edges = 1_000_000", 6, "gates.min_edges", run_command),
    ]:
        nightly_job.write_job_file(tables, **settings)
        failed_process = run_cli(day, "--quiet", runner=runner)
        (line,) = [line for line in failed_process.stderr.splitlines() if not line.startswith("Compiling kernels")]
        assert failed_process.returncode == expected_code
        assert line.startswith("Error: ") and expected_message in line
        changed_files = nightly_job.read_output_files().items() ^ published_files.items()
        assert all("/out/cache/" in path for path, _ in changed_files)  # loading precedes the gates
    assert read_metrics()["attempt_exit_code"] == 6
    assert read_metrics()["run_timestamp_seconds"] == published_metrics["run_timestamp_seconds"]
