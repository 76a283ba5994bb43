"""Utilities shared by all suites: cached inputs, measurement of time and peak memory, and printed tables."""

import gc
import math
import os
import platform
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import scipy.sparse
import threadpoolctl
from numba.core.event import install_recorder

import distfactor

# Options of `distfactor.generate`.
TREE_MODEL = {"blocks": 16, "model": "tree", "ratio": 0.35, "heavy_tails": True, "ids": "random"}
STANDARD_GRAPH = {"nodes": 2_000_000, "edges": 20_000_000, **TREE_MODEL}
TENFOLD_GRAPH = {"nodes": 20_000_000, "edges": 200_000_000, **TREE_MODEL}

TWO_2GB_WORKER_OPTIONS = ("--workers", 2, "--memory-limit", "2GB")
SLOW_CALL_SECONDS = 5


def get_cache_directory():
    """Return the directory that keeps generated inputs between runs, and create it if necessary."""
    default_directory = Path(tempfile.gettempdir(), "distfactor-benchmarks")
    directory = Path(os.environ.get("DISTFACTOR_BENCHMARK_DATA") or default_directory)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def open_scratch_directory():
    """Yield the path of a temporary directory on the same disk as the cached inputs."""
    with tempfile.TemporaryDirectory(dir=get_cache_directory()) as directory:
        yield Path(directory)


def generate_cached_edges(name, **options):
    """Return the cached edge directory `name`. The first call generates it with `options`."""
    path = get_cache_directory() / name
    if not path.exists():
        distfactor.generate(path, **options)
    return path


def build_cached_store(edge_directory):
    """Return the path of the cached graph store of `edge_directory`. The first call ingests the edges."""
    store = get_cache_directory() / f"{edge_directory.name}-store"
    if not store.exists():
        distfactor.read_graph(edge_directory).save(store, placement="auto")
    return store


def get_real_graph_path(name):
    """Return the path of the real graph `name`, or None if DISTFACTOR_TEST_DATA is not set."""
    directory = os.environ.get("DISTFACTOR_TEST_DATA")
    return Path(directory, "graphs", name) if directory else None


def to_scipy(graph, dtype=np.float32):
    """Return the matrix of `graph` as CSR with 32-bit indices, the fastest input for SciPy's solvers."""
    tiles = graph.rows.tiles
    row, column, weights = tiles.load_rows(tiles.rows.split(1)[0]).to_coordinates()
    data = np.ones(len(row), dtype) if weights is None else weights.astype(dtype)
    return scipy.sparse.csr_array((data, (row.astype(np.int32), column.astype(np.int32))), graph.shape)


def copy_without_cache(graph):
    """Return a copy of `graph` without the connected components that an earlier call cached."""
    return type(graph)(graph.directory, graph.rows, graph.columns, graph.facts)


def read_node_ids(graph, row_indices):
    """Return the node id of each of `row_indices` in `graph`."""
    return [graph.rows.ids.read_rows(row, row + 1)["node"][0].as_py() for row in row_indices]


def write_job_file(directory, edge_path, steps_toml):
    """Write a job file that reads `edge_path`, runs `steps_toml` and publishes to `out`. Return its path."""
    job_path = directory / "job.toml"
    job_path.write_text(f"[input]\npath = '{edge_path}'\n[output]\npath = 'out'\n{steps_toml}\n")
    return job_path


def describe_purity(output_directory, edge_directory, label_column="factor"):
    """Format the purity of the clusters in `label_column`: the fraction of nodes in their cluster's majority block."""
    import duckdb

    query = f"""SELECT sum(majority) / sum(total) FROM (SELECT max(size) majority, sum(size) total FROM (
        SELECT {label_column}, block, count(*) size FROM read_parquet($nodes) JOIN read_parquet($labels) USING (node)
        GROUP BY ALL) GROUP BY {label_column})"""
    files = {
        "nodes": _to_parquet_glob(output_directory / "nodes.parquet"),
        "labels": _to_parquet_glob(edge_directory / "_labels.parquet"),
    }
    return f"purity {duckdb.execute(query, files).fetchone()[0]:.2%}"


def _to_parquet_glob(path):
    """Return a glob for the Parquet files in `path` if it is a directory, and otherwise `path` as a string."""
    return str(path / "*.parquet" if path.is_dir() else path)


def count_lost_workers(command_output):
    """Count the worker losses and restarts that `command_output` reports."""
    return command_output.count("A worker was lost") + command_output.count("Restarting worker")


def describe_hardware():
    """Return one line with the processor, memory, BLAS kernel, and versions of Python and SciPy."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = [line.split(":")[1].strip() for line in lines if "model name" in line]
    processor = models[0] if models else platform.processor()
    kernels = {library.get("architecture") for library in threadpoolctl.threadpool_info()} - {None}
    memory_gib = psutil.virtual_memory().total / 2**30
    software = f"BLAS kernel {'/'.join(sorted(kernels))}, Python {platform.python_version()}, SciPy {scipy.__version__}"
    return f"{os.cpu_count()} cores of {processor}, {memory_gib:.0f} GiB, {software}"


@dataclass
class Measurement:
    """The time, peak memory and output of a call or a command."""

    seconds: float
    peak_bytes: int  # the peak RSS of all of a command's processes or, for a call, the increase in this process
    value: Any = None
    main_peak_bytes: int = 0  # the peak RSS of a command's main process


def measure_call(function, repeat_count=1, time_limit_seconds=math.inf):
    """Return the minimum time and peak memory of `repeat_count` calls of `function`, with the last return value.

    No call starts after `time_limit_seconds` of measured calls. A call that compiled kernels is discarded and repeated.
    """
    runs = []
    while len(runs) < repeat_count and sum(run.seconds for run in runs) < time_limit_seconds:
        gc.collect()
        initial_bytes = psutil.Process().memory_info().rss
        with (
            _MemoryMonitor(psutil.Process(), include_children=False) as monitor,
            install_recorder("numba:compile") as compile_events,
        ):
            start_time = time.perf_counter()
            value = function()
            seconds = time.perf_counter() - start_time
        if not compile_events.buffer:
            runs.append(Measurement(seconds, max(0, monitor.peak_bytes - initial_bytes)))
    return Measurement(min(run.seconds for run in runs), max(run.peak_bytes for run in runs), value)


def measure_fastest_call(function):
    """Measure the fastest of two to five calls of `function`, or its only call if that takes `SLOW_CALL_SECONDS`."""
    return repeat_fast_call(function, measure_call(function))


def repeat_fast_call(function, first_run):
    """Return the fastest of `first_run` and, unless that was slow, up to four calls of `function` in two seconds."""
    if first_run.seconds >= SLOW_CALL_SECONDS:
        return first_run
    return min(first_run, measure_call(function, 4, max(2 - first_run.seconds, 1e-9)), key=lambda run: run.seconds)


def measure_command(arguments, repeat_count=1):
    """Return the time, peak memory and output of the fastest of `repeat_count` runs of the command `arguments`."""
    runs = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        with _MemoryMonitor(psutil.Process(process.pid), include_children=True) as monitor:
            output = process.communicate()[0]
            seconds = time.perf_counter() - start_time
        if process.returncode:
            raise RuntimeError(f"{process.args} exited with status {process.returncode}:\n{output}")
        runs.append(Measurement(seconds, monitor.peak_bytes, output, monitor.main_peak_bytes))
    return min(runs, key=lambda run: run.seconds)


def print_table(title, rows):
    """Print `rows` of `(name, measurement, accuracy)` as Markdown, with each time's ratio to that of the first row."""
    print(f"\n{title}\n\n| | seconds | peak MB | accuracy | ratio |\n| --- | --- | --- | --- | --- |")
    for name, run, accuracy in rows:
        ratio = run.seconds / rows[0][1].seconds
        print(f"| {name} | {run.seconds:.3g} | {run.peak_bytes / 1e6:,.0f} | {accuracy} | {ratio:.2f} |", flush=True)


class _MemoryMonitor:
    """A context manager that samples the resident memory of `process` in a thread, and keeps the peaks."""

    def __init__(self, process, include_children):
        self._process = process
        self._include_children = include_children
        self._stop_event = threading.Event()
        self.peak_bytes = 0
        self.main_peak_bytes = 0

    def __enter__(self):
        self._thread = threading.Thread(target=self._sample_memory)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()

    def _sample_memory(self):
        """Update `peak_bytes` and `main_peak_bytes` from the RSS every 50 ms, until `_stop_event` is set."""
        while not self._stop_event.wait(0.05):
            with suppress(psutil.Error):
                main_bytes = self._process.memory_info().rss
                children = self._process.children(recursive=True) if self._include_children else []
                self.main_peak_bytes = max(self.main_peak_bytes, main_bytes)
                self.peak_bytes = max(self.peak_bytes, main_bytes + sum(child.memory_info().rss for child in children))
