"""After concurrent or killed saves, a reader gets one complete version or an error."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import duckdb
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distfactor
from distfactor.storage.location import Location
from distfactor.storage.output_directory import DirectoryFormat
from tests.support import generate_planted_edges, read_entries, wait_until

PARQUET_READERS = [
    lambda directory: pd.read_parquet(directory),
    lambda directory: pq.read_table(directory).to_pandas(),
    lambda directory: duckdb.sql(f"SELECT * FROM '{directory}/part-*.parquet'").df(),
]


def get_sorted_rows(frame):
    """Return the rows of `frame` as sorted tuples of strings, for a comparison that ignores row order."""
    return sorted(map(tuple, frame.astype(str).to_numpy()))


@pytest.fixture(scope="module")
def graphs():
    """Three graphs with 90, 120 and 150 nodes."""
    return [distfactor.read_graph(generate_planted_edges(node_count, seed=node_count)) for node_count in (90, 120, 150)]


@pytest.fixture
def output_kind(request, results, graphs):
    """A tuple of `save(version, path)`, a table's subdirectory, and `load(path)`, which reads all of the output."""

    def generate_graph(version, path):
        """Write a generated edge list to `path`, with a seed and a file count that depend on `version`."""
        distfactor.generate(path, nodes=100, edges=600, files=3 - version, random_state=version)

    def load_result(path):
        """Return the sorted node rows and the documents of the result at `path`."""
        result = distfactor.load(path)
        return get_sorted_rows(result.nodes.compute()), result.documents

    def load_graph(path):
        """Return the matrix entries of the graph at `path`, by node ids."""
        return read_entries(distfactor.read_graph(path))

    def save_result_with_document(version, path):
        """Save `results[version]` to `path`, with a `tree` document that contains `version`."""
        result = results[version]
        type(result)(result.summary, result.tables, {"tree": version}).save(path)

    return {
        "result": (lambda version, path: results[version].save(path), "nodes.parquet", load_result),
        "result-with-document": (save_result_with_document, "nodes.parquet", load_result),
        "store": (lambda version, path: graphs[version].save(path), "nodes", load_graph),
        "generated": (generate_graph, "", load_graph),
    }[request.param]


def write_snapshot(objects, directory):
    """Write the S3 `objects` as files in `directory`, and return the path of its `out` subdirectory."""
    for name, content in objects.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory / "out"


def synchronize_commits(monkeypatch, writer_count):
    """Make each of `writer_count` saves wait for the others after it writes its manifest to its staging directory."""
    barrier = threading.Barrier(writer_count, timeout=60)
    write_manifest = DirectoryFormat.write_manifest

    def write_manifest_and_wait(*arguments):
        write_manifest(*arguments)
        barrier.wait()

    monkeypatch.setattr(DirectoryFormat, "write_manifest", write_manifest_and_wait)


@pytest.mark.parametrize("filesystem", ["s3", "local", "current-directory"])
@pytest.mark.parametrize("output_kind", ["result", "store", "generated"], indirect=True)
@pytest.mark.exhaustive_cases("generated-s3")
def test_concurrent_saves_leave_one_complete_version(output_kind, filesystem, request, tmp_path, monkeypatch):
    save, table_subdirectory, load = output_kind
    expected = []
    for version in (1, 2):
        save(version, tmp_path / str(version))
        expected.append(
            (
                get_sorted_rows(pd.read_parquet(tmp_path / str(version) / table_subdirectory)),
                load(tmp_path / str(version)),
            )
        )
    store = request.getfixturevalue("faulty_s3") if filesystem == "s3" else None
    directory = tmp_path / "parent/out"
    path = f"{store.url}/out" if store else directory
    save(0, path)
    if filesystem == "current-directory":  # the current directory is replaced file by file, like a mount point
        monkeypatch.chdir(directory)
    synchronize_commits(monkeypatch, 2)
    if filesystem == "local":  # each rename onto the output waits for the other save's, unless a lock prevents that
        barrier = threading.Barrier(2)
        rename = os.rename

        def rename_after_barrier(source, target):
            if target == str(directory):
                with suppress(threading.BrokenBarrierError):
                    barrier.wait(0.1)
            rename(source, target)

        monkeypatch.setattr(os, "rename", rename_after_barrier)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda version: save(version, path), (1, 2)))

    if store:
        write_snapshot(store.get_objects(), directory.parent)
    assert (get_sorted_rows(pd.read_parquet(directory / table_subdirectory)), load(directory)) in expected
    assert not list(directory.parent.rglob(".*"))


@pytest.mark.parametrize("output_kind", ["result", "result-with-document", "store", "generated"], indirect=True)
def test_save_killed_after_any_request_never_mixes_versions(output_kind, faulty_s3, tmp_path, monkeypatch):
    save, table_subdirectory, load = output_kind
    save(0, f"{faulty_s3.url}/out")
    snapshots = [faulty_s3.get_objects()]

    def record_snapshot(request):
        """Append the bucket's objects to `snapshots` if an object without a leading dot in its key has changed."""
        objects = faulty_s3.get_objects()
        if any(objects.get(name) != snapshots[-1].get(name) for name in {*objects, *snapshots[-1]} if name[0] != "."):
            snapshots.append(objects)

    faulty_s3.after_request = record_snapshot
    save(1, f"{faulty_s3.url}/out")
    faulty_s3.reset_hooks()

    directories = [write_snapshot(objects, tmp_path / str(index)) for index, objects in enumerate(snapshots)]
    complete_versions = directories[0], directories[-1]
    for read_table in PARQUET_READERS:
        expected = [get_sorted_rows(read_table(directory / table_subdirectory)) for directory in complete_versions]
        for directory in directories:
            with suppress(pa.ArrowInvalid, duckdb.InvalidInputException):
                assert get_sorted_rows(read_table(directory / table_subdirectory)) in expected
    expected = [load(directory) for directory in complete_versions]
    for directory in directories:
        try:
            assert load(directory) in expected
        except distfactor.InputError as error:
            assert "interrupted" in str(error) if table_subdirectory == "" else "no summary.json" in str(error)
            assert table_subdirectory == "" or (directory / "tree.json").exists()

    # The next save breaks the lock when its lease has expired, and removes the killed save's files.
    fsspec.filesystem("s3").pipe({f"{faulty_s3.url}/{name}": content for name, content in snapshots[-5].items()})
    monkeypatch.setattr("distfactor.storage.output_lock.has_owner_exited", lambda name: True)
    save(1, f"{faulty_s3.url}/out")
    assert {name for name in faulty_s3.get_objects() if name[0] != "."} == {
        name for name in snapshots[-1] if name[0] != "."
    }


def test_graph_save_omits_orphaned_parts_of_killed_save(graphs, tmp_path):
    graphs[0].save(tmp_path / "store")
    graphs[1].save(tmp_path / "other")
    for part in (tmp_path / "other/nodes").iterdir():
        part.rename(tmp_path / "store/nodes" / part.name)
    distfactor.read_graph(tmp_path / "store").save(tmp_path / "copy")
    assert len(pd.read_parquet(tmp_path / "copy/nodes")) == 90


def test_command_keeps_staging_directory_of_running_save(results, invoke_cli, tmp_path, monkeypatch):
    generate_planted_edges().to_parquet("edges.parquet")
    write_manifest = DirectoryFormat.write_manifest

    def run_command_during_save(*arguments):
        monkeypatch.setattr(DirectoryFormat, "write_manifest", write_manifest)
        assert invoke_cli("svd edges.parquet --rank 1 -o out").exit_code == 0
        write_manifest(*arguments)

    monkeypatch.setattr(DirectoryFormat, "write_manifest", run_command_during_save)
    results[1].save("out")
    assert get_sorted_rows(pd.read_parquet("out/nodes.parquet")) == get_sorted_rows(results[1].nodes.compute())


KILL_BETWEEN_RENAMES_PROGRAM = """
import os, signal, sys, distfactor
rename = os.rename
os.rename = lambda old, new: signal.raise_signal(signal.SIGKILL) if new == sys.argv[1] else rename(old, new)
distfactor.load(sys.argv[1]).save(sys.argv[1])
"""


def test_command_restores_backup_of_killed_save(results, invoke_cli, tmp_path):
    results[0].save("out")
    killed_process = subprocess.run(
        [sys.executable, "-c", KILL_BETWEEN_RENAMES_PROGRAM, tmp_path.resolve() / "out"], timeout=60
    )
    assert killed_process.returncode == -signal.SIGKILL

    assert invoke_cli("svd missing.parquet --rank 1 -o out").exit_code == 7

    assert get_sorted_rows(pd.read_parquet("out/nodes.parquet")) == get_sorted_rows(results[0].nodes.compute())
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_output_lock_is_broken_after_lease_expires(tmp_path, monkeypatch):
    from distfactor.storage import output_lock

    monkeypatch.setattr(output_lock, "_LEASE_SECONDS", 0.2)
    suspended_lock = output_lock.OutputLock(Location.from_url(tmp_path), "lock-")
    suspended_lock._acquire_lock()  # unlike `__enter__`, this starts no heartbeat thread
    with output_lock.OutputLock(Location.from_url(tmp_path), "lock-"):
        assert len(list(tmp_path.iterdir())) == 1
        with pytest.raises(distfactor.ResourceError, match="expired"):
            suspended_lock.check_not_expired()
    assert not list(tmp_path.iterdir())


def test_output_lock_renews_lease_while_acquired(tmp_path, monkeypatch):
    from distfactor.storage import output_lock

    monkeypatch.setattr(output_lock, "_RENEWAL_SECONDS", 0.01)
    with output_lock.OutputLock(Location.from_url(tmp_path), "lock-") as lock:
        (lock_file,) = tmp_path.iterdir()
        initial_content = lock_file.read_bytes()
        wait_until(lambda: lock_file.read_bytes() != initial_content)
        lock.check_not_expired()
