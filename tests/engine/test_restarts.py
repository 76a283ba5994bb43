"""Recovery after a worker or the scheduler is killed and restarted."""

import os
import signal
import subprocess
import sys

import distributed
import numpy as np
from numpy.testing import assert_allclose

import distfactor
from tests.engine.helpers import (
    CHECKPOINT_EVERY_STEP_ENV,
    SMALL_BUCKETS_ENV,
    SOLVER_OPTIONS,
    assert_saved_nodes_equal,
    run_power_iteration,
)
from tests.support import (
    COMMAND,
    LOOPBACK_CLUSTER_OPTIONS,
    find_free_port,
    generate_planted_edges,
    is_listening,
    run_command,
    to_symmetric_matrix,
    wait_until,
)


def test_session_detects_a_worker_restarted_at_the_same_address():
    matrix = to_symmetric_matrix(generate_planted_edges(600, 1, 9000))
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, worker_port=find_free_port(), **LOOPBACK_CLUSTER_OPTIONS
        ) as cluster,
        distributed.Client(cluster) as client,
        distfactor.configure(bucket_rows=64),
    ):

        def restart_worker(step, _):
            """At step 5, kill the only worker and wait until it has restarted at the same address."""
            if step == 5:
                ((address, pid),) = client.run(os.getpid).items()
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: not client.nthreads())
                wait_until(lambda: address in client.nthreads() and all(client.who_has().values()))

        eigenvalue = run_power_iteration(distfactor.read_graph(matrix), 30, restart_worker)
    assert_allclose(eigenvalue, np.linalg.eigvalsh(matrix.toarray())[-1])


def test_command_resumes_after_the_scheduler_is_killed(edges, baseline_nodes, two_workers, tmp_path):
    port = find_free_port()
    discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    dask_command = [sys.executable, "-m", "dask"]
    address = f"tcp://127.0.0.1:{port}"
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    arguments = ["vsp", str(edges), *SOLVER_OPTIONS, "-o", str(tmp_path / "out"), "--scheduler"]
    with (
        subprocess.Popen(
            [*dask_command, "scheduler", "--port", str(port), *loopback_options], **discard_output
        ) as scheduler,
        subprocess.Popen(
            [*dask_command, "worker", address, "--no-nanny", *loopback_options], **discard_output
        ) as worker,
    ):
        try:
            wait_until(lambda: is_listening(port))
            popen_options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | CHECKPOINT_EVERY_STEP_ENV}
            with subprocess.Popen([*COMMAND, *arguments, address], **popen_options) as client_process:
                wait_until(lambda: list(tmp_path.glob(".out.work/*/state.json")))
                scheduler.kill()
                stderr = client_process.communicate()[1]
        finally:
            scheduler.kill()
            worker.kill()
    assert "Lost the Dask scheduler" in stderr
    assert "Traceback" not in stderr, stderr
    assert client_process.returncode == 4
    assert not (tmp_path / "out").exists()

    rerun = run_command(*arguments, two_workers.scheduler_address, env=os.environ | SMALL_BUCKETS_ENV)
    assert "Resuming vsp" in rerun.stderr
    assert_saved_nodes_equal(tmp_path / "out", baseline_nodes)
