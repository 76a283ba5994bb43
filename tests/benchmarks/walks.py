"""Hitting times at scale and on ill-conditioned graphs; and the F1 of local communities."""

import functools
import threading
import time

import numpy as np
import psutil

import distfactor
from tests.benchmarks import local_queries
from tests.benchmarks.harness import (
    TENFOLD_GRAPH,
    TWO_2GB_WORKER_OPTIONS,
    build_cached_store,
    generate_cached_edges,
    get_real_graph_path,
    measure_call,
    measure_command,
    open_scratch_directory,
    read_node_ids,
)
from tests.support import COMMAND
from tests.walks.dense import build_grid, build_ill_scaled_graph, build_path
from tests.walks.labelled import FILES, LabelledGraph, measure_quality


def compute_volume_identity_error(graph, seed_rows, result):
    """Return the relative difference of Σ h over the seeds' edges from vol{0 < h < ∞}, for the hitting times h."""
    tiles = graph.rows.tiles
    times = result.tables["nodes"].read_rows(0, graph.shape[0], ["hitting_time"])["hitting_time"].to_numpy()
    time_sum = 0.0
    volume = 0.0
    for rows in tiles.rows.split(tiles.rows.bucket_count):
        bucket_times = times[rows.start : rows.stop]
        volume += tiles.read_degrees(rows)[np.isfinite(bucket_times) & (bucket_times > 0)].sum()
        seed_offsets = seed_rows[(rows.start <= seed_rows) & (seed_rows < rows.stop)] - rows.start
        if seed_offsets.size:
            row, column, _ = tiles.load_rows(rows).to_coordinates()
            time_sum += times[column[np.isin(row, seed_offsets)]].sum()
    return abs(time_sum / volume - 1)


def kill_worker_after_checkpoint(work_directory):
    """Wait for a checkpoint in `work_directory`, then kill the running command's child with the highest RSS."""
    while not any(work_directory.glob("*checkpoint*/state.json")):
        time.sleep(0.2)
    time.sleep(3)
    (command_process,) = psutil.Process().children()
    max(command_process.children(recursive=True), key=lambda process: process.memory_info().rss).kill()


def benchmark_tenfold_graph(kill_worker=False):
    """Time the `hitting-times` command on 200 M edges with two 2 GB workers. If `kill_worker`, one is killed."""
    store = build_cached_store(generate_cached_edges("tenfold", **TENFOLD_GRAPH))
    graph = distfactor.read_graph(store)
    seed_rows = np.random.default_rng(0).choice(graph.shape[0], 5, replace=False)
    with open_scratch_directory() as scratch:
        output_directory = scratch / "out"
        work_directory = scratch / "work"
        if kill_worker:
            threading.Thread(target=kill_worker_after_checkpoint, args=[work_directory], daemon=True).start()
        seeds = ",".join(map(str, read_node_ids(graph, seed_rows)))
        options = ["--work-dir", work_directory, "--seeds", seeds, *TWO_2GB_WORKER_OPTIONS]
        run = measure_command([*COMMAND, "hitting-times", store, "-o", output_directory, *options])
        result = distfactor.load(output_directory)
        print(
            f"tenfold, two 2 GB workers: {run.seconds:.0f} s, {run.value.count('A worker was lost')} workers lost, "
            f"client {run.main_peak_bytes / 1e6:.0f} MB, total {run.peak_bytes / 1e9:.1f} GB, volume identity error "
            f"{compute_volume_identity_error(graph, seed_rows, result):.1e}\n  {result}"
        )


def benchmark_ill_conditioned_graphs():
    """Print the time of `hitting_times` on a path, a grid, and a graph with ill-scaled weights."""
    matrices = {
        "path": build_path(10_000),
        "grid": build_grid(500),
        "ill-scaled weights": build_ill_scaled_graph(20_000),
    }
    for name, matrix in matrices.items():
        run = measure_call(functools.partial(distfactor.hitting_times, distfactor.read_graph(matrix), [0]))
        print(f"{name}: {run.seconds:.1f} s, {run.value}", flush=True)


def benchmark_community_quality(score_specs):
    """Print precision / F1 on the stored trials for each of `score_specs`, of the form `score[:discount[:rule]]`.

    `affinity` alone measures the defaults. Any other spec uses the exact solver.
    """
    directory = get_real_graph_path(".")
    if not directory:
        print("Skipping the trials: DISTFACTOR_TEST_DATA is not set.")
        return
    datasets = [LabelledGraph.from_files(directory, name) for name in FILES]
    graphs = [distfactor.read_graph(dataset.matrix) for dataset in datasets]
    print(f"| score | {' | '.join(FILES)} | mean |\n{'| --- ' * (len(FILES) + 2)}|")
    for spec in score_specs or ["affinity"]:
        score, discount, rule = [*spec.split(":"), "", ""][:3]
        options = {"score": score, "discount": float(discount) if discount else None, "rule": rule or None}
        options["solver"] = "auto" if spec == "affinity" else "exact"
        qualities = [
            measure_quality(dataset, graph, dataset.read_trials(directory), **options)
            for dataset, graph in zip(datasets, graphs, strict=True)
        ]
        cells = [f"{precision:.3f} / {f1:.3f}" for precision, f1 in [*qualities, np.mean(qualities, axis=0)]]
        print(f"| {spec} | {' | '.join(cells)} |")


CASES = {
    "queries": local_queries.benchmark_query_quality,
    "batch": local_queries.benchmark_query_batch,
    "stores": local_queries.benchmark_query_scale,
    "tenfold": benchmark_tenfold_graph,
    "killed": functools.partial(benchmark_tenfold_graph, kill_worker=True),
    "hard": benchmark_ill_conditioned_graphs,
}


def main(arguments):
    """Run the `CASES` named in `arguments` or, if the first argument is `trials`, the community quality benchmark."""
    if arguments[:1] == ["trials"]:
        benchmark_community_quality(arguments[1:])
        return
    for name in arguments or ["hard"]:
        CASES[name]()
