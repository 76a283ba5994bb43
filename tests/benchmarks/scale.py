"""Graphs larger than memory, as complete commands. The case `billion` needs 45 GB of disk, and runs only if named."""

import os
import shutil
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distfactor
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from tests.benchmarks.harness import (
    STANDARD_GRAPH,
    TENFOLD_GRAPH,
    TREE_MODEL,
    TWO_2GB_WORKER_OPTIONS,
    count_lost_workers,
    describe_purity,
    generate_cached_edges,
    measure_command,
    open_scratch_directory,
)
from tests.support import COMMAND


def run_vsp_command(title, edges, rank, *options):
    """Run the `vsp` command on `edges`, print its time, peak memory and purity, and return its seconds."""
    with open_scratch_directory() as scratch:
        output_directory = scratch / "out"
        run = measure_command([*COMMAND, "vsp", edges, "--rank", rank, "-o", output_directory, *options])
        summary = distfactor.load(output_directory).summary
        stage_timings = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in summary["timings"].items())
        print(
            f"{title}: {run.seconds:.1f} s, {summary['passes']} passes, peak {run.peak_bytes / 1e9:.2f} GB in total, "
            f"{run.main_peak_bytes / 1e9:.2f} GB in the main process, {count_lost_workers(run.value)} workers lost, "
            f"{describe_purity(output_directory, edges)}\n  {stage_timings}",
            flush=True,
        )
    return run.seconds


def benchmark_2gb_workers():
    """Compare the times of the `vsp` command on 20 M and 200 M edges, with two 2 GB workers."""
    edges = generate_cached_edges("standard", **STANDARD_GRAPH)
    standard_seconds = run_vsp_command("standard, two 2 GB workers", edges, 16, *TWO_2GB_WORKER_OPTIONS)
    edges = generate_cached_edges("tenfold", **TENFOLD_GRAPH)
    tenfold_seconds = run_vsp_command("tenfold, two 2 GB workers", edges, 16, *TWO_2GB_WORKER_OPTIONS)
    print(f"ratio {tenfold_seconds / standard_seconds:.1f}")


def benchmark_in_process_vsp():
    """Print the time and peak memory of the `vsp` command on 200 M edges, in one process limited to 4 GB."""
    edges = generate_cached_edges("tenfold", **TENFOLD_GRAPH)
    run_vsp_command("tenfold, in-process within 4 GB", edges, 16, "--memory-limit", "4GB")


def benchmark_billion_edges():
    """Time the `vsp` command on a billion edges in one process limited to 12 GB, and then delete the edge files."""
    edges = generate_cached_edges("billion", nodes=50_000_000, edges=1_000_000_000, **TREE_MODEL | {"blocks": 8})
    try:
        run_vsp_command("a billion edges, in-process within 12 GB", edges, 8, "--memory-limit", "12GB")
    finally:
        shutil.rmtree(edges)


def benchmark_network_traffic():
    """Compare the bytes of blocks that workers receive in each pass of an SVD with the estimate of `plan`."""
    graph = distfactor.read_graph(generate_cached_edges("tenth", **TREE_MODEL, nodes=200_000, edges=2_000_000))
    for worker_count in (4, 16):
        with distfactor.local_cluster(worker_count, "1GB") as client:
            passes = distfactor.svd(graph, 16, degree_normalize=True).passes
            statistics = client.run(get_worker_statistics).values()
            received_mb = [worker["received_bytes"] / passes / 1e6 for worker in statistics]
            planned_mb = distfactor.plan(graph, 16).network_per_worker / 1e6
        print(
            f"{worker_count} workers: {np.mean(received_mb):.2f} MB per pass and worker (max {max(received_mb):.2f}), "
            f"estimated {planned_mb:.2f}"
        )


def benchmark_worst_case_inputs():
    """Time `vsp` with 129 × 129 tiles, 5,000 files or a hub of degree 10 M, against the unmodified inputs."""
    with open_scratch_directory() as scratch:
        baseline_directory = generate_cached_edges("half", **TREE_MODEL, nodes=1_000_000, edges=10_000_000)
        run_vsp_command("1 M nodes, 10 M edges", baseline_directory, 16)
        with mock.patch.dict(os.environ, DASK_DISTFACTOR__BUCKET_ROWS="7752"):
            run_vsp_command("1 M nodes, 10 M edges, 129 × 129 tiles", baseline_directory, 16)

        table = pq.read_table(baseline_directory)
        many_files_directory = shutil.copytree(baseline_directory, scratch / "many-files", copy_function=os.link)
        for file in many_files_directory.glob("part-*"):
            file.unlink()
        for part in range(5000):
            pq.write_table(table.slice(2000 * part, 2000), many_files_directory / f"part-{part}.parquet")
        run_vsp_command("1 M nodes, 10 M edges, 5,000 files", many_files_directory, 16)

        hub_baseline_directory = generate_cached_edges(
            "wide", **TREE_MODEL | {"ids": "sequential"}, nodes=10_000_000, edges=50_000_000
        )
        run_vsp_command("10 M nodes, 50 M edges, two 2 GB workers", hub_baseline_directory, 4, *TWO_2GB_WORKER_OPTIONS)
        hub_directory = shutil.copytree(hub_baseline_directory, scratch / "hub", copy_function=os.link)
        pq.write_table(
            pa.table({"src": np.zeros(10_000_000, int), "dst": np.arange(10_000_000)}), hub_directory / "hub.parquet"
        )
        run_vsp_command("10 M nodes, 50 M edges, plus a hub of degree 10 M", hub_directory, 4, *TWO_2GB_WORKER_OPTIONS)


CASES = {
    "workers": benchmark_2gb_workers,
    "embedded": benchmark_in_process_vsp,
    "traffic": benchmark_network_traffic,
    "awkward": benchmark_worst_case_inputs,
    "billion": benchmark_billion_edges,
}


def main(arguments):
    """Run the `CASES` named in `arguments`, or all except `billion` if `arguments` is empty."""
    for name in arguments or [name for name in CASES if name != "billion"]:
        CASES[name]()
