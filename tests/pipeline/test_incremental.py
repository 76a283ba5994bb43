"""A job that loads through its edge cache gets the graph that a full load of the same window gives."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import distfactor
from distfactor.graph.incremental import segments
from distfactor.graph.incremental.edge_cache import EdgeCache
from distfactor.io import parquet
from distfactor.pipeline.job_file.inputs import ResolvedInput
from distfactor.pipeline.publishing.edge_caches import prune_edge_caches
from distfactor.pipeline.publishing.pending_runs import begin_run
from distfactor.pipeline.run_job import run_job
from distfactor.storage.location import Location
from tests.pipeline.support import NightlyJob, get_date
from tests.support import read_entries

SVD_STEP = "[gates]\nmax_nodes_gone = false\n[steps.svd]\nrank = 1\n"
WINDOW_DAYS = 4
WINDOW_PATH = f"day={{date-{WINDOW_DAYS}..date-1}}"
SAMPLE_CACHE = Path(__file__).parent / "edge-cache-v1"


def generate_events(day, seed=0, row_count=250):
    """Return the events of `day`. The range of ids moves every day, so that nodes enter and leave the window."""
    rng = np.random.default_rng([day + 100, seed])
    seconds = pd.to_timedelta(rng.integers(86400, size=row_count), "s")
    return pd.DataFrame(
        {
            "src": rng.integers(40, size=row_count) + 3 * day,
            "dst": rng.integers(40, size=row_count) + 3 * day,
            "ts": pd.Timestamp(get_date(day), tz="UTC") + seconds,
            "action": rng.choice(["view", "buy"], row_count),
            "price": rng.integers(1, 9, row_count) * 1.0,
        }
    )


class WindowJob(NightlyJob):
    """A job on the day partitions in `edges_url`, whose runs are compared with full loads."""

    def configure(self, edges_url, monkeypatch, **read_options):
        self.edges = Location.from_url(edges_url)
        self.graphs = []
        load_graph = ResolvedInput.load_graph

        def load_and_record_graph(*arguments):
            self.graphs.append(load_graph(*arguments))
            return self.graphs[-1]

        monkeypatch.setattr(ResolvedInput, "load_graph", load_and_record_graph)
        return self.set_options(**read_options)

    def set_options(self, path=WINDOW_PATH, output_keys="", **read_options):
        self.read_options = {name: value for name, value in read_options.items() if name != "filters"}
        lines = [
            f"path = '{self.edges}/{path}'",
            *(f"{name} = {json.dumps(value)}" for name, value in read_options.items()),
        ]
        return self.write_job_file(SVD_STEP, input_keys="\n".join(lines), output_keys=f"report = false\n{output_keys}")

    def get_file(self, day, name="part.parquet"):
        return (self.edges / f"day={get_date(day)}").make_directory() / name

    def write_day(self, day, events=None, name="part.parquet"):
        events = generate_events(day) if events is None else events
        content = events.to_csv(index=False).encode() if name.endswith("csv") else events.to_parquet(index=False)
        self.get_file(day, name).write_bytes(content)

    def run_and_compare(self, day, filters=None, **options):
        """Run `day`, assert that its graph equals a full load, and return the number of files that it read."""
        run = self.run_day(day, **options).run
        graph = self.graphs.pop()
        filters = filters or [f"day>={get_date(day - WINDOW_DAYS)}", f"day<{get_date(day)}"]
        date_option = {"as_of": get_date(day)} if "half_life" in self.read_options else {}
        expected = distfactor.read_graph(self.edges, filters=filters, **self.read_options, **date_option)
        assert read_entries(graph) == pytest.approx(read_entries(expected), rel=1e-13)
        for axis, expected_axis in [(graph.rows, expected.rows), (graph.columns, expected.columns)]:
            assert axis.ids.read_rows(0, len(axis.ids)) == expected_axis.ids.read_rows(0, len(expected_axis.ids))
        assert graph.facts.duplicate_count == expected.facts.duplicate_count
        assert date_option or graph.facts.fingerprint == expected.facts.fingerprint
        self.last_graph = graph
        return run.manifest["cache"] and run.manifest["cache"]["files_read"]

    def run_day(self, day, **options):
        return run_job(self.read_job(day), **options)

    def open_cache(self):
        (directory,) = self.read_job(0).output.cache_directory.list_children()
        return EdgeCache.open(directory)


@pytest.fixture
def window_job(tmp_path, monkeypatch):
    """A job on disk whose first window, and the day after it, have been written."""
    job = WindowJob(tmp_path, str(tmp_path / "out")).configure(tmp_path / "edges", monkeypatch)
    for day in range(-WINDOW_DAYS, 2):
        job.write_day(day)
    return job


def kill_job_while_it_writes_cache(job, day):
    """Run `job` for `day` in a new process, which receives SIGKILL when it has written one stripe of its cache."""
    arguments = ["run", str(job.job_file), "--date", str(get_date(day)), "-q"]
    script = (
        "from tests.pipeline.crashing_job import *; distfactor.configure(bucket_rows=32); "
        f"install_crash_hooks('cache/.*stripe-000001', 2); cli({arguments!r})"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr


@pytest.mark.parametrize(("store", "night_count"), [("disk", 30), ("s3", 2), ("s3", 5)])
@pytest.mark.exhaustive_cases("s3-5")
def test_consecutive_nights_equal_full_loads(request, tmp_path, monkeypatch, store, night_count):
    """The first five nights have every kind of incident. DISTFACTOR_TEST_NIGHTS overrides `night_count`."""
    root = tmp_path if store == "disk" else request.getfixturevalue("s3")
    options = {"time": "ts", "half_life": "2d", "event": "action", "event_weights": "view=1,buy=5"}
    job = WindowJob(tmp_path, f"{root}/out").configure(f"{root}/edges", monkeypatch, output_keys="keep = 2", **options)
    distfactor.configure(bucket_rows=32)
    for day in range(-WINDOW_DAYS, -1):
        job.write_day(day)
    for day in range(int(os.environ.get("DISTFACTOR_TEST_NIGHTS", night_count))):
        job.write_day(day - 1)
        expected_read_count = 1 if day else WINDOW_DAYS
        if day % 7 == 1:  # late data
            job.write_day(day - 3, generate_events(day - 3, seed=1, row_count=30), "late.parquet")
            expected_read_count += 1
        if day % 7 == 2:  # a rewritten partition
            job.write_day(day - 2, generate_events(day - 2, seed=2))
            expected_read_count += 1
        if day % 14 == 3:  # a backfill leaves the cache of the latest run
            cache_name = job.open_cache().directory.name
            job.run_and_compare(day - 2, force=True)
            assert job.open_cache().directory.name == cache_name
        if day == 4:
            kill_job_while_it_writes_cache(job, day)
            assert len(job.list_output_names("cache")) == 2
        assert job.run_and_compare(day) == expected_read_count
        cached_ids = job.open_cache().ids[0]
        graph_ids = job.last_graph.rows.ids
        assert cached_ids.read_rows(0, len(cached_ids)) == graph_ids.read_rows(0, len(graph_ids))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repeats": "sum", "k_core": 2},
        {"kind": "directed", "weight": "price"},
        {"kind": "bipartite", "weight": "price", "repeats": "max"},
    ],
    ids=str,
)
def test_kinds_and_duplicate_policies_with_changing_bucket_sizes(window_job, options):
    window_job.set_options(**options)
    for day, bucket_rows, expected_read_count in [(0, 7, WINDOW_DAYS), (1, 25, 1), (2, 6, 1)]:
        with distfactor.configure(bucket_rows=bucket_rows):
            assert window_job.run_and_compare(day) == expected_read_count


def test_cluster_loads_strings_with_names(window_job, client, tmp_path):
    (tmp_path / "names.csv").write_text("node,name\nuser-3,Ann\nisolated,Bob\n")
    window_job.set_options(nodes=str(tmp_path / "names.csv"), kind="directed")
    for day in range(-WINDOW_DAYS, 1):
        events = generate_events(day)[["src", "dst"]]
        window_job.write_day(day, events.map(lambda number: f"user-{number * 3 % 200}"))
    assert [window_job.run_and_compare(day) for day in (0, 1)] == [WINDOW_DAYS, 1]


def test_mirrored_list_counts_once_until_a_day_is_not_mirrored(window_job):
    window_job.set_options(weight="price")
    for day in range(-WINDOW_DAYS, 1):
        events = generate_events(day)
        window_job.write_day(day, pd.concat([events, events.rename(columns={"src": "dst", "dst": "src"})]))
    assert [window_job.run_and_compare(day) for day in (0, 1)] == [WINDOW_DAYS, 1]
    with pytest.raises(distfactor.InputError, match="listed in both directions"):
        window_job.run_day(2)
    assert window_job.open_cache().directory.name.startswith(str(get_date(1)))


@pytest.mark.parametrize("string_day", [-WINDOW_DAYS, 0])
def test_text_ids_change_type_when_a_string_enters_or_leaves(window_job, string_day):
    shutil.rmtree(window_job.edges.path)
    for day in range(-WINDOW_DAYS, 2):
        events = generate_events(day)[["src", "dst"]].astype(str)
        if day == string_day:
            events.loc[200, "src"] = "guest"
        window_job.write_day(day, events, "part.csv")
    read_counts = []
    for day in range(3):
        # Runs whose ids differ in type cannot be aligned, so each night has a new step.
        window_job.job_file.write_text(
            window_job.job_file.read_text().split("[steps")[0] + f"[steps.s{day}]\nrun = 'svd'\nrank = 1"
        )
        read_counts.append(window_job.run_and_compare(day))
    assert read_counts == [WINDOW_DAYS, WINDOW_DAYS, 1]


def test_window_on_column_reads_only_new_files_and_those_that_its_bounds_divide(window_job, monkeypatch):
    window_job.set_options("", filters=["ts >= {date-3}", "ts < {date}"])
    window_job.run_day(0)
    read_paths = set()
    iter_batches = parquet.ParquetSplit.iter_batches

    def record_and_iter_batches(split, *arguments):
        read_paths.add(split.file.location.path)
        return iter_batches(split, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(parquet.ParquetSplit, "iter_batches", record_and_iter_batches)
        window_job.run_day(1)
    assert read_paths == {window_job.get_file(0).path}
    window_job.set_options("", filters=["ts >= {date-3}T12:00", "ts < {date}"])
    assert window_job.run_and_compare(2, [f"ts>={get_date(-1)}T12:00", f"ts<{get_date(2)}"]) == 2


def test_segments_are_directories_if_there_are_too_many_files(window_job, monkeypatch):
    monkeypatch.setattr(segments, "MAX_SEGMENT_COUNT", WINDOW_DAYS)
    for day in range(-WINDOW_DAYS, 1):
        window_job.write_day(day, generate_events(day, seed=1), "second.parquet")
    assert [window_job.run_and_compare(day) for day in (0, 1)] == [2 * WINDOW_DAYS, 2]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("cache.json", "modified"),
        ("nodes/*", "truncated"),
        ("*/stripe-000001", "modified"),
        ("*/stripe-000000", "deleted"),
    ],
)
def test_damaged_cache_is_rebuilt(window_job, pattern, damage):
    distfactor.configure(bucket_rows=16)
    window_job.run_day(0)
    file = next(Path(window_job.open_cache().directory.path).glob(pattern))
    content = file.read_bytes()
    file.unlink()
    if damage == "truncated":
        file.write_bytes(content[: len(content) // 2])
    elif damage == "modified":
        index = content.index(b'"salt": 0') + 8 if pattern == "cache.json" else 300
        file.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
    assert [window_job.run_and_compare(day) for day in (1, 2)] == [WINDOW_DAYS, 1]


@pytest.mark.parametrize("options", [{"source": "dst", "target": "src"}, {"filters": ["action = buy"]}], ids=str)
def test_cache_of_other_options_is_not_used(window_job, options):
    window_job.set_options(kind="directed").run_day(0)
    window_job.set_options(kind="directed", **options)
    filters = [f"day>={get_date(1 - WINDOW_DAYS)}", f"day<{get_date(1)}", *options.get("filters", [])]
    assert window_job.run_and_compare(1, filters, enforce_gates=False) == WINDOW_DAYS


def test_cache_can_be_moved_or_disabled(window_job, tmp_path):
    window_job.run_day(0)
    assert window_job.run_and_compare(0, fresh=True) == WINDOW_DAYS
    assert window_job.set_options(output_keys="cache = 'caches'").run_and_compare(1) == WINDOW_DAYS
    assert window_job.list_output_names("cache") == []
    assert len(list(tmp_path.glob("caches/*/*/cache.json"))) == 1
    assert window_job.set_options().run_and_compare(1, force=True) == WINDOW_DAYS
    assert window_job.set_options(output_keys="cache = false").run_and_compare(2) is None
    assert window_job.list_output_names("cache") == []


def test_insufficient_memory_falls_back_to_full_load(window_job, monkeypatch, caplog):
    window_job.run_day(0)
    monkeypatch.setattr("distfactor.graph.incremental.cached_load._MERGE_BYTES_PER_ENTRY", 1 << 40)
    assert window_job.run_and_compare(1) is None
    assert "without the edge cache" in caplog.text and window_job.list_output_names("cache") == []


def test_cache_of_run_in_progress_is_kept(window_job):
    window_job.run_day(0)
    output = window_job.read_job(1).output
    run_name = begin_run(output.directory, get_date(1), {}, None).name
    partial_cache = (output.cache_directory / run_name).make_directory()
    assert prune_edge_caches(output.cache_directory, output.directory).name.startswith(str(get_date(0)))
    assert partial_cache.exists()


def test_delta_job_records_snapshot_and_reads_changed_files(window_job):
    path = window_job.edges.path
    shutil.rmtree(path)

    def append_day(day):
        rows = pa.Table.from_pandas(generate_events(day).assign(day=get_date(day)))
        write_deltalake(path, rows, mode="append", partition_by=["day"])

    for day in range(-WINDOW_DAYS, 0):
        append_day(day)
    window_job.set_options("", filters=[f"day in {{date-{WINDOW_DAYS}..date-1}}"])
    assert window_job.run_and_compare(0) == WINDOW_DAYS
    assert window_job.load_latest_run().manifest["input"]["snapshot"] == {"format": "delta", "id": WINDOW_DAYS - 1}
    assert not window_job.run_day(0).is_new
    with pytest.raises(distfactor.MissingInputError, match=f"day={get_date(0)}"):
        window_job.run_day(1)
    append_day(0)
    assert window_job.run_and_compare(0) == 0
    DeltaTable(path).delete(f"day = '{get_date(-2)}' and src < 10")
    assert window_job.run_and_compare(1) == 2


def test_sample_cache_of_version_1_has_documented_layout():
    """The sample has the rows (1, 2, 0.5) and (2, 2, 3) in one file, and (1, 3, 2) in another."""
    cache = EdgeCache.open(Location.from_url(SAMPLE_CACHE))
    ids = cache.ids[0].read_rows(0, 3)["node"].to_pylist()
    entries, weights = cache.stripes[0].read_stripe(0)
    rows = {
        (ids[entry >> 17 & 0xFFFF], ids[entry >> 33], bool(entry >> 16 & 1), entry & 0xFFFF, weight)
        for entry, weight in zip(entries.tolist(), weights.tolist(), strict=True)
    }
    assert rows == {
        (1, 2, False, 0, 0.5),
        (2, 1, True, 0, 0.5),
        (2, 2, False, 0, 3),
        (1, 3, False, 1, 2),
        (3, 1, True, 1, 2),
    }
    assert list(cache.segments.values()) == [2, 1]
    is_live = cache.stripes[0].find_live_rows(0, np.array([0xFFFF, 0], np.uint16))
    assert set(np.array(ids)[is_live]) == {1, 3}
