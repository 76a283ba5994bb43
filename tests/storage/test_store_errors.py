"""A failing store gives exit code 4, and is never reported as invalid input, a missing file or a damaged file."""

import errno
import gc
import gzip
import os
import socket
from pathlib import Path

import dask.config
import fsspec
import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor.storage.location import Location
from tests.support import generate_planted_edges, index_by_id, read_entries

EDGES = generate_planted_edges()
SVD_COMMAND = "svd --rank 2 -o out"


def upload_inputs(store):
    """Upload edge lists in several formats, a data table and a job file to the bucket of `store`."""
    files = {f"edges/day={day}/part.parquet": EDGES.iloc[day::2].to_parquet(index=False) for day in range(2)}
    files["edges.csv"] = EDGES.to_csv(index=False).encode()
    files["edges.csv.gz"] = gzip.compress(files["edges.csv"])
    files["table.parquet"] = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=[*"abc"]).to_parquet()
    files["job.toml"] = b"[input]\npath='edges'\n[output]\npath='runs'\nreport=false\n[steps.svd]\nrank=2\n"
    fsspec.filesystem("s3").pipe({f"{store.url}/{name}": content for name, content in files.items()})


def assert_store_error(outcome):
    """Assert that the command's `outcome` has exit code 4 and reports an unavailable store."""
    assert outcome.exit_code == 4, outcome.output
    assert "is unavailable" in outcome.output


@pytest.fixture
def deferred_finalizers(faulty_s3):
    """Disabled garbage collection.

    The finalizer of a remote work directory sends requests, so it would deadlock on a thread of the server.
    """
    gc.disable()
    yield
    faulty_s3.reset_hooks()
    gc.collect()
    gc.enable()


@pytest.mark.usefixtures("deferred_finalizers")
def test_http_503_gives_exit_code_4_in_every_command(faulty_s3, invoke_cli, results, subtests):
    url = faulty_s3.url
    upload_inputs(faulty_s3)
    distfactor.read_graph(EDGES).save(f"{url}/store")
    results[0].save(f"{url}/result")
    cases = [
        (f"{SVD_COMMAND} {url}/edges", r"GET .*\.parquet"),
        (f"{SVD_COMMAND} {url}/edges", r"GET .*prefix=edges"),
        (f"{SVD_COMMAND} {url}/edges/*/*.parquet", r"GET .*prefix=edges/day=1/&delimiter"),
        (f"{SVD_COMMAND} {url}/edges/day*/*.parquet", r"GET .*prefix=edges/day=1/&delimiter"),
        (f"{SVD_COMMAND} {url}/edges.csv", r"GET .*/edges\.csv"),
        (f"{SVD_COMMAND} {url}/edges.csv.gz", r"GET .*/edges\.csv"),
        (f"{SVD_COMMAND} {url}/store", r"GET .*/graph\.json"),
        (f"{SVD_COMMAND} {url}/store", r"GET .*/store/nodes/"),
        (f"{SVD_COMMAND} {url}/store", r"GET .*/store/tiles-"),
        (f"{SVD_COMMAND} {url}/edges --work-dir {url}/work", r"(PUT|POST) "),
        (f"svd {url}/edges --rank 2 -o {url}/result", r"GET .*/summary\.json"),
        (f"info {url}/edges", r"GET .*\.parquet"),
        (f"ingest {url}/edges -o {url}/new", r"(PUT|POST) "),
        (f"generate --nodes 100 --edges 500 -o {url}/new", r"(PUT|POST) .*\.parquet"),
        (f"sparse-pca {url}/table.parquet --rank 1 --nonzeros 2 -o out", r"GET .*\.parquet"),
        (f"report {url}/result", r"GET .*/summary\.json"),
        (f"run {url}/job.toml", r"HEAD .*/job\.toml"),
        (f"run {url}/job.toml", r"GET .*\.parquet"),
        (f"run {url}/job.toml", r"(PUT|POST) .*/pending/"),
    ]
    for line, request_pattern in cases:
        with subtests.test(line=line.replace(url, ""), pattern=request_pattern):
            faulty_s3.fail_requests(request_pattern)
            assert_store_error(invoke_cli(line))


def test_unreachable_store_gives_exit_code_4(faulty_s3, invoke_cli, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        monkeypatch.setitem(
            fsspec.config.conf["s3"], "endpoint_url", f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        )
        Path("job.toml").write_text(
            "[input]\npath='s3://bucket/edges'\n[output]\npath='s3://bucket/out'\n[steps.svd]\nrank=2"
        )
        assert_store_error(invoke_cli("run job.toml --metrics metrics.prom"))
        assert_store_error(invoke_cli(f"{SVD_COMMAND} s3://bucket/edges"))
    assert 'distfactor_attempt_exit_code{job_name="out"} 4.0' in Path("metrics.prom").read_text()


def test_http_503_on_worker_gives_exit_code_4(faulty_s3, invoke_cli, client):
    upload_inputs(faulty_s3)
    faulty_s3.fail_requests(r"GET .*\.parquet")
    assert_store_error(invoke_cli(f"{SVD_COMMAND} {faulty_s3.url}/edges --scheduler {client.scheduler.address}"))


def test_http_503_during_arrow_column_read_raises_store_error(faulty_s3):
    edges = generate_planted_edges(node_count=30_000, edge_count=60_000)
    content = edges.to_parquet(index=False)
    fsspec.filesystem("s3").pipe(f"{faulty_s3.url}/edges.parquet", content)
    # Requests for the footer end at the last byte, and succeed.
    faulty_s3.should_fail = lambda request: "bytes=" in request and not request.endswith(f"-{len(content) - 1}")
    with pytest.raises(distfactor.ResourceError, match="is unavailable"):
        distfactor.read_graph(f"{faulty_s3.url}/edges.parquet")


def test_transient_errors_are_retried(faulty_s3, invoke_cli, monkeypatch):
    upload_inputs(faulty_s3)
    monkeypatch.setattr("distfactor.storage.filesystems.store_errors._INITIAL_DELAY_SECONDS", 0.001)
    failed_kinds = set()

    def is_first_request_of_kind(request):
        """Return whether `request` is the first with its method, file name and first query parameter."""
        method, target, *_ = request.split()
        path, _, query = target.partition("?")
        kind = method, path.rpartition("/")[2], query.partition("=")[0]
        is_first = kind not in failed_kinds
        failed_kinds.add(kind)
        return is_first

    monkeypatch.setattr("distfactor.storage.filesystems.atomic_write._MAX_SINGLE_REQUEST_BYTES", 2000)
    faulty_s3.should_fail = is_first_request_of_kind
    with dask.config.set({"distfactor.store-retry-seconds": 60}):
        for line in ("ingest {0}/edges -o {0}/store", "svd {0}/store --rank 2 -o {0}/out"):
            outcome = invoke_cli(line.format(faulty_s3.url))
            assert outcome.exit_code == 0, outcome.output
        actual = index_by_id(distfactor.load(f"{faulty_s3.url}/out").nodes)
    assert {method for method, *_ in failed_kinds} == {"GET", "HEAD", "PUT", "POST", "DELETE"}
    pd.testing.assert_frame_equal(actual, index_by_id(distfactor.svd(EDGES, 2).nodes))


def test_retry_policy_backs_off_and_stops_at_timeout(monkeypatch):
    from distfactor.storage.filesystems import store_errors

    delays = []

    class FakeTime:
        sleep = delays.append
        monotonic = staticmethod(lambda: 1.0 + sum(delays))

    def fail_request():
        with store_errors.translate_store_errors("s3://bucket/key"):
            raise ConnectionResetError

    monkeypatch.setattr(store_errors, "time", FakeTime)
    policy = store_errors.RetryPolicy(60)
    for _ in range(2):  # the circuit breaker is open during the second call
        with pytest.raises(distfactor.StoreError):
            policy.call_with_retries(fail_request)
        assert sum(delays) == pytest.approx(60)
    assert delays[:6] == sorted(delays[:6]) and delays[0] <= 0.25 and 4 <= delays[5] <= 8


@pytest.mark.parametrize(("status", "code"), [("400 Bad Request", "ExpiredToken"), ("403 Forbidden", "AccessDenied")])
def test_rejected_credentials_are_neither_retried_nor_reported_as_damage(faulty_s3, invoke_cli, status, code):
    distfactor.read_graph(EDGES).save(f"{faulty_s3.url}/store")
    faulty_s3.error = status, code
    faulty_s3.fail_requests(r"GET .*/graph\.json")
    with dask.config.set({"distfactor.store-retry-seconds": 60}):
        outcome = invoke_cli(f"{SVD_COMMAND} {faulty_s3.url}/store")
    assert (outcome.exit_code, faulty_s3.failure_count) == (4, 1), outcome.output


def test_remote_inputs_match_local_inputs_and_corrupt_data_gives_exit_code_2(faulty_s3, invoke_cli):
    upload_inputs(faulty_s3)
    expected = read_entries(distfactor.read_graph(EDGES))
    for path in ("edges.csv.gz", "edges.csv", "edges/*/*.parquet", "edges/day*/part.*", "edges/d*", "edges/**"):
        assert read_entries(distfactor.read_graph(f"{faulty_s3.url}/{path}")) == expected, path
    for name in ("corrupt.csv.gz", "corrupt.parquet"):
        fsspec.filesystem("s3").pipe(f"{faulty_s3.url}/{name}", b"not a valid file")
        assert invoke_cli(f"{SVD_COMMAND} {faulty_s3.url}/{name}").exit_code == 2


def test_stale_network_mount_gives_exit_code_4(invoke_cli, results, monkeypatch):
    EDGES.to_parquet("edges.parquet")
    EDGES.to_csv("edges.csv", index=False)
    results[0].save("result")
    saved_result = distfactor.load("result")

    def fail_to_open(*arguments, **options):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(Location, "open", fail_to_open)
    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem._open", fail_to_open)
    for name in ("edges.parquet", "edges.csv"):
        assert invoke_cli(f"{SVD_COMMAND} {name}").exit_code == 4
    with pytest.raises(distfactor.ResourceError):
        saved_result.nodes.compute()


@pytest.mark.parametrize(
    ("path", "unreadable_name", "error_number", "expected_code"),
    [
        ("edges", "day=1", errno.EIO, 4),
        ("edges", "day=1", errno.EACCES, 2),
        ("edges/day=*/*.parquet", "day=1", errno.EACCES, 2),
        ("edges/day=*/*.parquet", "private", errno.EACCES, 0),
        ("edges", "lost+found", errno.EACCES, 0),
    ],
)
def test_unreadable_local_partition_is_not_omitted(
    invoke_cli, monkeypatch, path, unreadable_name, error_number, expected_code
):
    for day in range(2):
        Path(f"edges/day={day}").mkdir(parents=True)
        EDGES.iloc[day::2].to_parquet(f"edges/day={day}/part.parquet", index=False)
    Path("edges", unreadable_name).mkdir(exist_ok=True)
    scan_directory = os.scandir

    def scan_directory_or_raise(directory):
        """Raise `OSError` with `error_number` for the directory `unreadable_name`, and scan any other `directory`."""
        if str(directory).endswith(unreadable_name):
            raise OSError(error_number, os.strerror(error_number), directory)
        return scan_directory(directory)

    monkeypatch.setattr(os, "scandir", scan_directory_or_raise)
    outcome = invoke_cli(f"info {path}")
    assert outcome.exit_code == expected_code, outcome.output
