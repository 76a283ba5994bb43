"""Consecutive daily runs: the time of a warm-started SVD, and the fraction of nodes that keep their community id."""

import datetime
import time
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import distfactor
from tests.benchmarks.harness import (
    STANDARD_GRAPH,
    generate_cached_edges,
    get_cache_directory,
    get_real_graph_path,
    measure_command,
    open_scratch_directory,
    print_table,
    write_job_file,
)
from tests.support import COMMAND, index_by_id


def sample_daily_edges(edges, day_index):
    """Return `edges` without about 1 % of its rows: a sample of nodes and edges that depends on `day_index`."""
    is_dropped = np.random.default_rng(0).integers(125, size=len(edges)) == day_index
    for name in edges.columns[:2]:
        is_dropped |= pd.util.hash_array(edges[name].to_numpy()) % 1000 == day_index
    return edges[~is_dropped]


def write_cached_daily_edges(day_index):
    """Return the cached Parquet file of the standard graph's edges on `day_index`. The first call writes it."""
    edge_path = get_cache_directory() / f"standard-night-{day_index}.parquet"
    if not edge_path.exists():
        edges = sample_daily_edges(pd.read_parquet(generate_cached_edges("standard", **STANDARD_GRAPH)), day_index)
        edges.to_parquet(edge_path, index=False, compression=None, use_dictionary=False)
    return edge_path


def benchmark_warm_start(repeat_count=5):
    """Compare the SVD time of `vsp` with and without `--start`. Each run is a new process that reads Parquet."""
    previous_edges = write_cached_daily_edges(0)
    current_edges = write_cached_daily_edges(1)
    runs_by_mode = {"cold": [], "warm": []}
    with open_scratch_directory() as scratch:
        distfactor.vsp(previous_edges, 16).save(scratch / "previous")
        for _ in range(repeat_count):
            for mode, options in [("cold", []), ("warm", ["--start", scratch / "previous"])]:
                time.sleep(5)  # otherwise a run may reuse pages that a virtual machine has not yet returned to its host
                run = measure_command([*COMMAND, "vsp", current_edges, "--rank", 16, "-o", scratch / "out", *options])
                summary = distfactor.load(scratch / "out").summary
                runs_by_mode[mode].append(replace(run, seconds=summary["timings"]["svd"], value=summary))
    cold_singular_values = np.array(runs_by_mode["cold"][0].value["singular_values"])
    rows = []
    for mode, runs in runs_by_mode.items():
        runs = sorted(runs, key=lambda run: run.seconds)
        median_run = runs[repeat_count // 2]
        max_relative_difference = np.abs(median_run.value["singular_values"] / cold_singular_values - 1).max()
        residual = max(median_run.value["residuals"])
        accuracy = (
            f"{median_run.value['passes']} passes, residual {residual:.1e}, "
            f"relative difference from the cold start {max_relative_difference:.0e}"
        )
        rows.append((f"{mode}, median of {runs[0].seconds:.2f} to {runs[-1].seconds:.2f}", median_run, accuracy))
    print_table("The rank-16 SVD in vsp on the standard graph, with reading and joining the previous vectors", rows)


def benchmark_complete_runs():
    """Print the time and peak memory of two consecutive runs of a job with `vsp`, `hvsp` and the report."""
    for day_index in range(2):
        write_cached_daily_edges(day_index)
    with open_scratch_directory() as scratch:
        edge_path_template = get_cache_directory() / "standard-night-{date-1:%w}.parquet"
        job = write_job_file(scratch, edge_path_template, "[steps.vsp]\nrank = 16\n[steps.hvsp]")
        for date in ("2024-01-01", "2024-01-02"):  # the days before these have weekday numbers 0 and 1
            run = measure_command([*COMMAND, "run", job, "--date", date])
            manifest = distfactor.load(scratch / "out").manifest
            print(f"{run.seconds:.1f} s, peak {run.peak_bytes / 1e9:.2f} GB: {manifest['timings']}")
            for name, step in manifest["steps"].items():
                print(f"  {name}: {step['timings']}, {step['change'] and step['change']['nodes']}")


def benchmark_label_stability():
    """Run a job on three daily samples of DBLP, and print the fraction of nodes that keep their labels."""
    path = get_real_graph_path("dblp.csv.gz")
    if not path:
        print("Skipping DBLP: DISTFACTOR_TEST_DATA is not set.")
        return
    edges = pd.read_csv(path, sep="\t", names=["src", "dst"])
    previous_labels = None
    with open_scratch_directory() as scratch:
        job = write_job_file(
            scratch, scratch / "{date}.parquet", "report = false\n[steps.hvsp]\n[steps.vsp]\nrank = 16"
        )
        for day_index in range(3):
            date = datetime.date(2024, 1, 1 + day_index)
            sample_daily_edges(edges, day_index).to_parquet(scratch / f"{date}.parquet", index=False)
            measure_command([*COMMAND, "run", job, "--date", date])
            run = distfactor.load(scratch / "out")
            current_labels = index_by_id(run["hvsp"].nodes[["node", "community", "community_id"]])
            current_labels["factor"] = index_by_id(run["vsp"].nodes[["node", "factor"]])["factor"].fillna(0)
            if previous_labels is not None:
                _print_label_stability(day_index, previous_labels, current_labels)
            previous_labels = current_labels


def _print_label_stability(day_index, previous_labels, current_labels):
    """Print the fraction of common nodes whose labels are unchanged, and its maximum over community relabellings."""
    common_nodes = current_labels.index.intersection(previous_labels.index)
    fractions = (current_labels.loc[common_nodes] == previous_labels.loc[common_nodes]).mean()
    print(f"day {day_index + 1}: " + ", ".join(f"{fraction:.1%} keep {name}" for name, fraction in fractions.items()))
    overlap = pd.crosstab(
        previous_labels["community"][common_nodes], current_labels["community"][common_nodes]
    ).to_numpy()
    optimal_fraction = overlap[linear_sum_assignment(overlap, maximize=True)].sum() / len(common_nodes)
    print(
        f"  {overlap.shape[1]:,} communities; under the optimal assignment, {optimal_fraction:.1%} would keep their id"
    )


CASES = {"warm": benchmark_warm_start, "whole": benchmark_complete_runs, "dblp": benchmark_label_stability}


def main(arguments):
    """Run the `CASES` named in `arguments`, or all of them if `arguments` is empty."""
    for name in arguments or CASES:
        CASES[name]()
