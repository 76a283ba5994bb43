"""Fixtures for the entire test suite."""

import json
import os
import re
import subprocess
import sys
import uuid
from collections import Counter
from pathlib import Path

# Set before NumPy and Dask are imported, and inherited by every subprocess.
os.environ.update(
    # Tests run in parallel, so additional BLAS threads only busy-wait.
    OPENBLAS_NUM_THREADS="1",
    OMP_NUM_THREADS="1",
    # With the default diagnostics, an idle cluster of two workers uses a sixth of a core.
    DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED="False",
    DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL="1s",
    DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL="5s",
)

import dask.config
import fsspec
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import distfactor
from tests.sparse_kernels import interpret_sparse_kernels
from tests.support import LOOPBACK_CLUSTER_OPTIONS, find_free_port, is_listening, wait_until

# Files that have few tests but run for a long time, and the test count that they are scheduled as.
SLOW_TEST_PATHS = (
    "tests/deploy/",
    "tests/engine/",
    "tests/hierarchy/test_cluster.py",
    "tests/pipeline/test_crashes.py",
    "tests/test_install.py",
    "tests/viz/",
    "tests/walks/test_quality.py",
)
SLOW_FILE_TEST_COUNT = 25

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the cases marked `exhaustive`")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: an additional case of a test, which runs only with --exhaustive")
    config.addinivalue_line("markers", "exhaustive_cases(pattern): marks the cases whose ids contain `pattern`")


def is_exhaustive_case(item):
    """Return whether `item` runs only with --exhaustive. A pattern can also select by the parameters of fixtures."""
    marker = item.get_closest_marker("exhaustive_cases")
    return bool(item.get_closest_marker("exhaustive") or (marker and re.search(marker.args[0], item.callspec.id)))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if is_exhaustive_case(item)])
        items[:] = [item for item in items if not is_exhaustive_case(item)]
    if hasattr(config, "workerinput"):
        sort_longest_files_first(items)


def sort_longest_files_first(items):
    """Sort `items` by the estimated duration of their file, so that pytest-xdist's workers finish at the same time."""
    test_counts = Counter(item.path for item in items)
    for item in items:
        if item.nodeid.startswith(SLOW_TEST_PATHS):
            test_counts[item.path] = max(test_counts[item.path], SLOW_FILE_TEST_COUNT)
    items.sort(key=lambda item: -test_counts[item.path])


@pytest.fixture
def rng():
    """A random generator with seed 0."""
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference_data_directory():
    """The directory of reference values and real graphs, which are not part of the project."""
    if not (directory := os.environ.get("DISTFACTOR_TEST_DATA")):
        pytest.skip("DISTFACTOR_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def two_workers():
    """A cluster of two single-threaded worker processes on loopback."""
    from distfactor.engine.dask_backend.supervised_cluster import SupervisedCluster

    # The cluster is idle for most of the session, when the default interval of 100 ms doubles its CPU time.
    with dask.config.set({"distributed.worker.memory.monitor-interval": "1s"}):
        cluster = SupervisedCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", **LOOPBACK_CLUSTER_OPTIONS)
    with cluster:
        yield cluster


@pytest.fixture
def client(two_workers):
    """A client of `two_workers`, with `bucket_rows=64` so that test graphs have multiple tiles and use the workers."""
    import distributed

    with distributed.Client(two_workers) as client, distfactor.configure(bucket_rows=64):
        yield client


@pytest.fixture(params=["in-process", "cluster"])
def execution_backend(request):
    """None for an in-process run, and then `client` for a run with 64-row tiles on two worker processes."""
    return request.getfixturevalue("client") if request.param == "cluster" else None


@pytest.fixture
def interpreted_sparse_kernels(request, monkeypatch):
    """The kernels of `sparse` as plain Python, in this process and on the workers of `execution_backend`."""
    if request.config.getoption("exhaustive"):
        return
    interpret_sparse_kernels(monkeypatch.setattr)
    if "execution_backend" in request.fixturenames and (client := request.getfixturevalue("execution_backend")):
        client.run(interpret_sparse_kernels)


@pytest.fixture(autouse=True)
def _isolated_settings():
    """Default distfactor settings, with any changes reverted after the test.

    Dask's `scheduler` setting is restored too, because a test with several clients can leave it at "dask.distributed".
    """
    with dask.config.set({"distfactor": {}, "scheduler": dask.config.get("scheduler", None)}):
        yield


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint URL of moto's S3 server, which runs in a subprocess on loopback."""
    port = find_free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of a new bucket on `s3_server`, with fsspec configured for it in this process and its children."""
    options = {"endpoint_url": s3_server, "key": "dummy-key", "secret": "dummy-secret"}
    options["client_kwargs"] = {"region_name": "eu-west-1"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("FSSPEC_S3", json.dumps(options))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    bucket = f"bucket-{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}"


@pytest.fixture
def write_file(tmp_path):
    """A function that writes `text` verbatim to the file `name` in `tmp_path`, and returns its path."""

    def write_file(text, name="edges.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file
