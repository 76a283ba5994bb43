"""Sessions and tasks on a Dask cluster: resource use, scaling, access checks and transport security."""

import gc
import subprocess
from typing import NamedTuple

import dask.config
import distributed
import numpy as np
import psutil
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.engine import Session, TaskExecutor
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from distfactor.errors import ResourceError
from tests.engine.helpers import assert_nodes_equal, run_power_iteration, start_threaded_cluster
from tests.support import generate_planted_edges, to_symmetric_matrix, wait_until


class UsageSample(NamedTuple):
    task_count: int
    resident_bytes: int
    worker_rss: np.ndarray


@pytest.mark.parametrize("step_count", [200, pytest.param(500, marks=pytest.mark.exhaustive)])
def test_session_task_count_and_memory_stay_constant_over_many_steps(client, step_count):
    matrix = to_symmetric_matrix(generate_planted_edges(30_000, 1, 150_000))
    samples = []

    def sample_usage(step, session):
        """At 30 % and 90 % of `step_count`, record the scheduler's task count and the workers' memory use."""
        if step in (step_count * 3 // 10, step_count * 9 // 10):
            worker_rss = client.run(lambda: psutil.Process().memory_info().rss)
            resident_bytes = sum(worker["resident_bytes"] for worker in client.run(get_worker_statistics).values())
            task_count = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            samples.append(UsageSample(task_count, resident_bytes, np.array(sorted(worker_rss.values()))))

    with distfactor.configure(bucket_rows=15_000, checkpoint_seconds=1000):
        eigenvalue = run_power_iteration(distfactor.read_graph(matrix), step_count, sample_usage)
    early_sample, late_sample = samples
    assert_allclose(eigenvalue, scipy.sparse.linalg.eigsh(matrix, 1, rng=0)[0][0])
    assert max(early_sample.task_count, late_sample.task_count) <= 6
    assert late_sample.resident_bytes == early_sample.resident_bytes
    # A leak of one block per step would be 56 MB with 200 steps.
    assert (late_sample.worker_rss < early_sample.worker_rss + 20e6).all()
    wait_until(lambda: all(worker["sessions"] == 0 for worker in client.run(get_worker_statistics).values()))


def test_session_rebalances_when_workers_join_and_leave(client, two_workers):
    matrix = to_symmetric_matrix(generate_planted_edges(600, 1, 9000))
    worker_counts = []

    def scale_cluster(step, session):
        """Record the session's worker count, and scale to 3 workers at step 5 and to 2 at step 15."""
        worker_counts.append(session.placement.worker_count)
        if step in (5, 15):
            target_count = 3 if step == 5 else 2
            two_workers.scale(target_count)
            wait_until(lambda: len(client.nthreads()) == target_count)

    with distfactor.configure(checkpoint_seconds=0):
        eigenvalue = run_power_iteration(distfactor.read_graph(matrix), 30, scale_cluster)
    assert (worker_counts[0], worker_counts[10], worker_counts[-1]) == (2, 3, 2)
    assert_allclose(eigenvalue, np.linalg.eigvalsh(matrix.toarray())[-1])


def test_svd_with_spilled_blocks_matches_in_memory_result():
    edges = generate_planted_edges(200_000, 4, 2_000_000)
    graph = distfactor.read_graph(edges)
    expected = distfactor.svd(graph, 4, tol=1e-6)
    assert distfactor.plan(graph, 4, memory_limit="590MB", tol=1e-6).spilled_per_worker > 0
    with distfactor.configure(memory_limit="590MB"):
        actual = distfactor.svd(edges, 4, tol=1e-6)
    assert_allclose(actual.singular_values, expected.singular_values, rtol=1e-10)
    assert_allclose(actual.u.compute(), expected.u.compute(), atol=1e-6)


def test_resource_errors_name_the_option_to_change(edges, monkeypatch):
    with distfactor.configure(memory_limit="300MB"), pytest.raises(ResourceError, match="Increase --memory-limit"):
        distfactor.svd(edges, 4)
    with pytest.raises(ResourceError, match=r"Rank 1000 needs .* Increase --memory-limit"):
        distfactor.plan(edges, 1000, workers=4, memory_limit="600MB")
    monkeypatch.setattr("shutil.disk_usage", lambda _: psutil.disk_usage("/")._replace(free=100_000))
    with pytest.raises(ResourceError, match=r"needs at least .* of disk .* --work-dir"):
        distfactor.read_graph(edges)


def test_session_memory_error_names_the_session_and_the_sizes():
    expected = r"The hitting-times session needs 4\.72 GiB .* \(1\.00 GiB\), but memory_limit is 2\.00 GiB"
    with distfactor.configure(memory_limit="2GiB"), pytest.raises(ResourceError, match=expected):
        Session(2**30, name="hitting-times")


def test_read_graph_rejects_paths_that_workers_cannot_access(client, edges):
    generate_planted_edges().to_parquet("memory://private/edges.parquet")
    with pytest.raises(ResourceError, match="cannot access the input"):
        distfactor.read_graph("memory://private/edges.parquet")
    with (
        distfactor.configure(work_dir="memory://work"),
        pytest.raises(ResourceError, match="access the work directory"),
    ):
        distfactor.read_graph(edges)


def test_temporary_files_exist_while_a_result_references_them(execution_backend, edges, baseline_nodes, tmp_path):
    with distfactor.configure(work_dir=tmp_path):
        result = distfactor.svd(edges, 4)
        assert list(tmp_path.iterdir())
        del result
        wait_until(lambda: gc.collect() >= 0 and not list(tmp_path.iterdir()))
        nodes = distfactor.vsp(edges, 4, tol=1e-9).nodes
        gc.collect()
        assert_nodes_equal(nodes, baseline_nodes)


def test_loaded_result_can_be_saved_to_its_source_directory(execution_backend, edges, baseline_nodes, tmp_path):
    distfactor.vsp(edges, 4, tol=1e-9).save(tmp_path / "out")
    loaded = distfactor.load(tmp_path / "out")
    loaded.save(tmp_path / "out")
    for result in (loaded, distfactor.load(tmp_path / "out")):
        assert_nodes_equal(result.nodes, baseline_nodes)


def test_local_cluster_listens_on_loopback_and_uses_dask_tls_settings(edges, baseline_nodes, tmp_path):
    key_path = str(tmp_path / "key.pem")
    certificate_path = str(tmp_path / "certificate.pem")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*command, "-keyout", key_path, "-out", certificate_path], check=True, capture_output=True)
    tls_by_role = {role: {"cert": certificate_path, "key": key_path} for role in ("client", "scheduler", "worker")}
    tls_settings = {
        f"distributed.comm.tls.{name}": value for name, value in {"ca-file": certificate_path, **tls_by_role}.items()
    }

    def get_listening_addresses():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        return {connection.laddr for connection in connections if connection.status == "LISTEN"}

    initial_addresses = get_listening_addresses()
    with (
        dask.config.set({"distributed.comm.require-encryption": True, **tls_settings}),
        distfactor.local_cluster(2) as client,
        distfactor.configure(bucket_rows=500),
    ):
        assert all(address.startswith("tls://127.0.0.1") for address in [client.scheduler.address, *client.nthreads()])
        assert {address.ip for address in get_listening_addresses() - initial_addresses} == {"127.0.0.1"}
        assert_nodes_equal(distfactor.vsp(edges, 4, tol=1e-9).nodes, baseline_nodes)


def test_executor_map_times_out_when_no_worker_remains():
    with start_threaded_cluster() as cluster, distributed.Client(cluster) as client:
        executor = TaskExecutor()
        executor.cluster.monitor.timeout_seconds = 0.5
        cluster.scale(0)
        wait_until(lambda: not client.nthreads())
        with pytest.raises(ResourceError, match="has had no worker"):
            executor.map("negate", abs, [1])
