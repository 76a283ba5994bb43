"""After any failure, a run returns the baseline result or reports an error that names the cause."""

import contextlib
import os
import resource
import signal
import subprocess
import threading
import time

import distributed
import pytest
from llvmlite.binding import ExecutionEngine

import distfactor
from distfactor.engine.execution.worker_session import WorkerSession
from distfactor.errors import DamagedFileError
from distfactor.kernels.jit import jit_kernel
from tests.engine.helpers import CHECKPOINT_EVERY_STEP_ENV, SOLVER_OPTIONS, assert_saved_nodes_equal
from tests.support import COMMAND, invoke_command, run_command, wait_until


class WorkerKillPlugin(distributed.WorkerPlugin):
    """Kills the first worker that starts `task_count` tasks named `task_prefix`, and creates `marker_path`.

    The name of a session as the prefix counts its execution plans, which are not tasks.
    """

    name = "killer"

    def __init__(self, task_prefix, task_count, marker_path):
        self.task_prefix = task_prefix
        self.counts_plans = task_prefix in ("vsp", "hitting-times", "local")
        self.remaining_count = task_count
        self.marker_path = marker_path

    def setup(self, worker):
        self.execute_plan = WorkerSession.execute_plan
        if self.counts_plans:
            WorkerSession.execute_plan = lambda *arguments: self.count_task() or self.execute_plan(*arguments)

    def teardown(self, worker):
        WorkerSession.execute_plan = self.execute_plan

    def transition(self, key, start, finish, **_):
        if finish == "executing" and not self.counts_plans and key[0].startswith(self.task_prefix):
            self.count_task()

    def count_task(self):
        self.remaining_count -= 1
        if self.remaining_count == 0:
            # Workers reach the count simultaneously; the exclusive create selects exactly one.
            with contextlib.suppress(FileExistsError):
                self.marker_path.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("task_prefix", "task_count", "checkpoint_seconds"),
    [("shuffle-edges", 1, 5), ("vsp", 14, 0), ("vsp", 8, 1000), ("write-table", 1, 5)],
)
def test_vsp_result_is_unchanged_after_a_worker_is_killed(
    client, edges, baseline_nodes, tmp_path, task_prefix, task_count, checkpoint_seconds
):
    marker_path = tmp_path / "killed"
    client.register_plugin(WorkerKillPlugin(task_prefix, task_count, marker_path))
    try:
        with distfactor.configure(checkpoint_seconds=checkpoint_seconds):
            distfactor.vsp(edges, 4, tol=1e-9).save(tmp_path / "out")
    finally:
        client.wait_for_workers(2, timeout=120)
        client.unregister_worker_plugin("killer")
    assert marker_path.exists()
    assert_saved_nodes_equal(tmp_path / "out", baseline_nodes)


def send_signal_after_checkpoint(arguments, work_directory, signal_number):
    """Run the command, send it `signal_number` after its first checkpoint, and return its stderr and exit code."""
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | CHECKPOINT_EVERY_STEP_ENV}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **options) as process:
        wait_until(lambda: list(work_directory.glob("*/state.json")))
        process.send_signal(signal_number)
        return process.communicate()[1], process.returncode


@pytest.mark.parametrize("backend", ["in-process", "cluster"])
def test_command_resumes_after_the_client_is_killed(request, edges, baseline_nodes, tmp_path, backend):
    arguments = ["vsp", edges, *SOLVER_OPTIONS, "-o", tmp_path / "out"]
    if backend == "cluster":
        arguments += ["--scheduler", request.getfixturevalue("two_workers").scheduler_address]
    assert send_signal_after_checkpoint(arguments, tmp_path / ".out.work", signal.SIGKILL)[1] == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    with distfactor.configure(bucket_rows=64):
        rerun = invoke_command(*arguments)
    assert "Reusing the tiles" in rerun.stderr
    assert "Resuming vsp" in rerun.stderr
    assert_saved_nodes_equal(tmp_path / "out", baseline_nodes)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_sigint_writes_no_result_and_other_options_ignore_its_checkpoint(edges, tmp_path):
    arguments = ["svd", edges, *SOLVER_OPTIONS, "-o", tmp_path / "out"]
    stderr, exit_code = send_signal_after_checkpoint(arguments, tmp_path / ".out.work", signal.SIGINT)
    assert exit_code == 130
    assert "Interrupted. The same command resumes" in stderr
    assert "Traceback" not in stderr
    assert not (tmp_path / "out").exists()
    with distfactor.configure(bucket_rows=64, checkpoint_seconds=0):
        other_run = invoke_command(*arguments, "--center")
    assert other_run.returncode == 0
    assert "Resuming" not in other_run.stderr


def test_sigint_during_kernel_compilation_raises_keyboard_interrupt(monkeypatch, tmp_path):
    find_module_pointer = ExecutionEngine._find_module_ptr

    def interrupt_and_find_pointer(engine, pointer):  # runs inside LLVM's callback
        """Send SIGINT to the main thread once, then look up the module pointer."""
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        return find_module_pointer(engine, pointer)

    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore SIGINT
    double_value = jit_kernel(lambda x: 2 * x)
    monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", interrupt_and_find_pointer)
    with pytest.raises(KeyboardInterrupt):
        double_value(1)
    assert double_value(2) == 4


@pytest.mark.parametrize("max_file_bytes", [20_000, 90_000], ids=["loading", "saving"])
def test_full_disk_reports_one_error_and_preserves_the_previous_result(edges, tmp_path, max_file_bytes):
    graph = distfactor.read_graph(edges)
    distfactor.vsp(graph, 4, tol=1e-9).save(tmp_path / "out")
    with distfactor.configure(bucket_rows=64):
        input_path = edges
        if max_file_bytes > 20_000:
            input_path = distfactor.read_graph(edges).save(tmp_path / "store").directory.path
    initial_files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    file_size_limits = (max_file_bytes, max_file_bytes)
    process = run_command(
        "vsp",
        input_path,
        *SOLVER_OPTIONS,
        "-o",
        tmp_path / "out",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits),
    )
    assert process.returncode == 4
    assert "The disk is full" in process.stderr
    assert "Traceback" not in process.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == initial_files


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_damaged_stripe_error_names_the_file(execution_backend, edges, tmp_path, damage):
    with distfactor.configure(bucket_rows=500):
        graph = distfactor.read_graph(edges).save(tmp_path / "store")
    stripe_path = min((tmp_path / "store").glob("tiles-*/stripe-*"))
    content = bytearray(stripe_path.read_bytes())
    content[len(content) // 2] ^= 1
    stripe_path.unlink()
    if damage != "missing":
        stripe_path.write_bytes({"flipped": content, "truncated": content[:1000]}[damage])
    with pytest.raises(DamagedFileError, match=stripe_path.name):
        distfactor.svd(graph, 3)
