"""Tests of manifests, step reuse, the latest pointer, retention and gates."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import distfactor
from distfactor.errors import GateError, MissingInputError
from distfactor.pipeline.job_file.inputs import ResolvedInput
from distfactor.pipeline.publishing.latest_pointer import LatestPointer
from distfactor.storage.location import Location
from tests.pipeline.support import VSP_STEP, build_blocks, get_date, read_nodes, sample_block_edges
from tests.support import generate_planted_edges

SECONDS_PER_DAY = 86400


def inject_callback_before_next_swap(monkeypatch, callback):
    """Call `callback` once, immediately before the next compare-and-swap of a pointer."""
    compare_and_swap = LatestPointer.compare_and_swap

    def run_callback_and_swap_pointer(pointer, fields):
        monkeypatch.setattr(LatestPointer, "compare_and_swap", compare_and_swap)
        callback()
        return compare_and_swap(pointer, fields)

    monkeypatch.setattr(LatestPointer, "compare_and_swap", run_callback_and_swap_pointer)


def test_published_run_matches_manifest_and_is_immutable(disk_or_s3_job):
    job = disk_or_s3_job
    first_run = job.run_day(0).run
    first_files = {path: content for path, content in job.read_output_files().items() if "/runs/" in path}
    relative_paths = {path.split(f"{first_run.name}/")[1] for path in first_files}
    assert relative_paths == {*first_run.manifest["checksums"], "manifest.json"}
    job.run_day(1)

    run = job.load_latest_run()
    manifest = run.manifest
    assert first_files.items() <= job.read_output_files().items()
    assert (run.date, run.steps, manifest["previous"]) == (get_date(1), ["vsp"], first_run.name)
    assert manifest["steps"]["vsp"]["options"]["tol"] == 1e-4
    assert manifest["steps"]["vsp"]["residuals"] == run["vsp"].residuals.tolist() == run.residuals.tolist()
    assert manifest["versions"]["distfactor"] == distfactor.__version__
    assert manifest["input"]["fingerprint"] != first_run.manifest["input"]["fingerprint"]
    assert distfactor.load(first_run.folder).changes.empty
    assert "dummy-secret" not in json.dumps(manifest)


def test_run_job_recomputes_only_changed_steps(nightly_job, monkeypatch):
    def run_and_get_reused_flags(**options):
        """Run the job for day 0 with `options`, and return whether each step's result was reused."""
        return [step["reused"] for step in nightly_job.run_day(0, **options).run.manifest["steps"].values()]

    nightly_job.write_job_file(f"{VSP_STEP}[steps.local]\nseeds_file = 'seeds.txt'\n")
    (nightly_job.directory / "seeds.txt").write_text("seed\n3\n6\n9\n")
    assert run_and_get_reused_flags() == [False, False]
    original_files = nightly_job.read_output_files()
    with monkeypatch.context() as patch:
        patch.delattr(ResolvedInput, "load_graph")
        assert not nightly_job.run_day(0, open_cluster=None).is_new
    assert nightly_job.read_output_files() == original_files

    (nightly_job.directory / "seeds.txt").write_text("seed\n3\n6\n12\n")
    assert run_and_get_reused_flags() == [True, False]
    nightly_job.write_job_file(f"{VSP_STEP}tol = 1e-5\n[steps.local]\nseeds_file = 'seeds.txt'\n")
    assert run_and_get_reused_flags() == [False, True]
    assert run_and_get_reused_flags(force=True) == [False, False]
    assert run_and_get_reused_flags(edges=generate_planted_edges(seed=7)) == [False, False]


def test_rerun_reuses_steps_completed_before_failure(nightly_job):
    nightly_job.write_job_file(f"{VSP_STEP}[steps.svd]\nrank = 8\nmax_passes = 2")
    with pytest.raises(distfactor.ConvergenceError):
        nightly_job.run_day(0)
    assert not Path(nightly_job.output_url, "latest.json").exists()
    nightly_job.write_job_file(f"{VSP_STEP}[steps.svd]\nrank = 8")
    assert nightly_job.run_day(0).run.manifest["steps"]["vsp"]["reused"]


def test_backfill_continues_adjacent_run_and_keeps_pointer(nightly_job):
    nightly_job.write_job_file(output_keys="report = false\nkeep = 2")
    first_run = nightly_job.run_day(1).run
    last_run = nightly_job.run_day(5).run
    assert nightly_job.run_day(3).run.manifest["previous"] == first_run.name
    assert nightly_job.run_day(0).run.manifest["previous"] == first_run.name
    assert not nightly_job.run_day(3).is_new
    assert nightly_job.load_latest_run().name == last_run.name and len(nightly_job.list_output_names()) == 4
    assert nightly_job.run_day(6).run.manifest["previous"] == last_run.name
    assert [name[:10] for name in nightly_job.list_output_names()] == [str(get_date(5)), str(get_date(6))]


@pytest.mark.exhaustive_cases("s3")
def test_run_realigns_with_concurrently_published_run(disk_or_s3_job, monkeypatch, rng):
    job = disk_or_s3_job.write_job_file("[steps.hvsp]", output_keys="report = false\nkeep = 1")
    job.run_day(0, sample_block_edges(rng, build_blocks(300, 300), 12_000))
    # Both days have a new community, and each run would assign it the first unused id.
    job.write_edges(1, sample_block_edges(rng, build_blocks(200, 100, 300), 12_000))
    job.write_edges(2, sample_block_edges(rng, build_blocks(300, 200, 100), 12_000))
    concurrent_nodes = []
    inject_callback_before_next_swap(
        monkeypatch, lambda: concurrent_nodes.append(read_nodes(job.run_day(1).run["hvsp"]))
    )

    run = job.run_day(2).run

    assert run.manifest["previous"].startswith(str(get_date(1)))
    assert job.list_output_names() == [job.load_latest_run().name] == [run.name]
    assert read_nodes(run["hvsp"])["community_id"][550] not in set(concurrent_nodes[0]["community_id"])


@pytest.mark.parametrize("concurrent_day", [1, 2])
def test_run_with_failed_pointer_swap_neither_duplicates_nor_replaces_concurrent_run(
    disk_or_s3_job, monkeypatch, concurrent_day
):
    job = disk_or_s3_job
    job.write_edges(1)
    concurrent_runs = []
    inject_callback_before_next_swap(monkeypatch, lambda: concurrent_runs.append(job.run_day(concurrent_day).run))
    assert job.run_day(1).is_new == (concurrent_day == 2)
    assert job.load_latest_run().name == concurrent_runs[0].name
    assert len(job.list_output_names()) == concurrent_day and job.list_output_names("pending") == []


def test_pointer_swap_with_lost_response_counts_as_published(nightly_job, monkeypatch):
    compare_and_swap = LatestPointer.compare_and_swap

    def swap_pointer_and_report_conflict(pointer, fields):
        compare_and_swap(pointer, fields)
        return False

    monkeypatch.setattr(LatestPointer, "compare_and_swap", swap_pointer_and_report_conflict)
    outcome = nightly_job.run_day(0)
    assert outcome.is_new and nightly_job.load_latest_run().name == outcome.run.name


def test_concurrent_pointer_swaps_lose_no_update(tmp_path):
    directory = Location.from_url(tmp_path)

    def increment_counter(_):
        """Increment `counter` in the pointer by compare-and-swap, and retry after each conflict."""
        while True:
            pointer = LatestPointer.from_directory(directory)
            if pointer.compare_and_swap({"counter": pointer.content.get("counter", 0) + 1}):
                return

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(60)))
    assert LatestPointer.from_directory(directory).content["counter"] == 60


def test_retention_preserves_user_files(disk_or_s3_job):
    job = disk_or_s3_job.write_job_file(output_keys="report = false\nkeep = 1")
    first_run = job.run_day(0).run
    root = Location.from_url(job.output_url)
    manifest = (first_run.folder / "manifest.json").read_json()
    user_files = [first_run.folder / "vsp/notes.json", root / "notes.json", root / "pending/notes.json"]
    user_files += [root / f"runs/{name}/manifest.json" for name in ("kept", "2020-01-01-0123456789ab")]
    for file in user_files:
        file.parent.make_directory()
        file.write_json(manifest)

    latest_run = job.run_day(1).run

    remaining_paths = {
        path for path in job.read_output_files() if latest_run.name not in path and "latest" not in Path(path).name
    }
    assert remaining_paths == {file.path for file in user_files}


def test_pending_run_of_other_host_is_removed_after_one_week(nightly_job):
    first_run = nightly_job.run_day(0).run
    run_name = f"{get_date(1)}-{'0' * 12}"
    directory = first_run.folder.parent / run_name
    marker_file = Path(nightly_job.output_url, f"pending/{run_name}.json")
    shutil.copytree((first_run.folder / "vsp").path, (directory / "vsp").path)
    for day, age_days in [(2, 6), (3, 8)]:
        owner = {"host": "elsewhere", "time": time.time() - age_days * SECONDS_PER_DAY}
        marker_file.write_text(json.dumps({"run": run_name, "owner": owner, "steps": {}, "paths": ["vsp"]}))
        nightly_job.run_day(day)
        assert directory.exists() == marker_file.exists() == (age_days < 7)


@pytest.mark.parametrize("deleted_path", ["latest.json", "runs/{}/vsp/nodes.parquet", "runs/{}"])
def test_rerun_restores_deleted_output(nightly_job, deleted_path):
    nightly_job.run_day(0)
    run_name = nightly_job.run_day(1).run.name
    Location.from_url(f"{nightly_job.output_url}/{deleted_path.format(run_name)}").remove()
    assert nightly_job.run_day(1).is_new == (deleted_path != "latest.json")
    assert nightly_job.load_latest_run().date == get_date(1)


def test_damaged_previous_run_error_suggests_fresh(nightly_job):
    part_file = next(Path(nightly_job.run_day(0).run.folder.path).glob("vsp/nodes.parquet/*"))
    content = part_file.read_bytes()
    part_file.write_bytes(content[:4000] + b"damage" + content[4006:])
    with pytest.raises(distfactor.DamagedFileError) as exception_info:
        nightly_job.run_day(1)
    assert "--fresh" in exception_info.value.__notes__[0]
    assert nightly_job.run_day(1, fresh=True).is_new


def test_invalid_output_or_output_of_other_job_is_rejected(nightly_job):
    nightly_job.write_job_file(root_keys="name = 'one'").run_day(0)
    with pytest.raises(distfactor.InputError, match="belongs to job 'one'"):
        nightly_job.write_job_file(root_keys="name = 'two'").run_day(1)
    pointer_file = Path(nightly_job.output_url, "latest.json")
    pointer_file.write_text('{"unrelated": 1}')
    with pytest.raises(distfactor.InputError, match="not written by distfactor"):
        nightly_job.run_day(1)
    assert pointer_file.read_text() == '{"unrelated": 1}'
    for output_url, expected_message in [
        ("job.toml", "is a file"),
        ("edges/out", "inside the input"),
        ("memory://out", "compare-and-swap"),
    ]:
        nightly_job.output_url = output_url
        with pytest.raises(distfactor.InputError, match=expected_message):
            nightly_job.write_job_file(input_keys="path = 'edges'").run_day(0)


@pytest.mark.parametrize(
    ("edges", "gate_keys", "expected_message"),
    [
        (generate_planted_edges(edge_count=2000), "", "max_edge_drop is 0.25"),
        (generate_planted_edges(edge_count=9000), "", "max_edge_growth"),
        (generate_planted_edges(node_count=210), "", "max_node_drop"),
        (generate_planted_edges(node_count=600), "", "max_node_growth"),
        (generate_planted_edges() + 3000, "", "max_nodes_gone"),
        (
            generate_planted_edges().map(lambda node: node // 3 + node % 3 * 100),
            "max_nodes_moved = 0.3",
            "max_nodes_moved",
        ),
        (generate_planted_edges(), "max_drift = 0.001", "max_drift"),
        (generate_planted_edges(edge_count=3500), "min_edges = 3400", "min_edges"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failed_gate_publishes_nothing(nightly_job, edges, gate_keys, expected_message):
    nightly_job.write_job_file(f"{VSP_STEP}[gates]\n{gate_keys}").run_day(0)
    original_files = nightly_job.read_output_files()
    with pytest.raises(GateError, match=expected_message):
        nightly_job.run_day(1, edges)
    assert nightly_job.read_output_files() == original_files and len(nightly_job.list_output_names()) == 1
    records = nightly_job.run_day(1, enforce_gates=False).run.manifest["gates"]
    expected_gate = expected_message.split()[0]
    assert expected_gate in [record["gate"] for record in records if not record["passed"]]


def test_disabled_gate_does_not_block_publication(nightly_job):
    nightly_job.write_job_file(f"{VSP_STEP}[gates]\nmax_edge_drop = false").run_day(0)
    assert nightly_job.run_day(1, generate_planted_edges(edge_count=2000)).is_new


def test_input_modified_during_read_is_not_published(nightly_job, monkeypatch):
    load_graph = ResolvedInput.load_graph

    def load_graph_and_modify_input(resolved_input):
        graph = load_graph(resolved_input)
        nightly_job.write_edges(0, generate_planted_edges())
        return graph

    monkeypatch.setattr(ResolvedInput, "load_graph", load_graph_and_modify_input)
    with pytest.raises(MissingInputError, match="changed while"):
        nightly_job.run_day(0)
    assert nightly_job.list_output_names() == []
