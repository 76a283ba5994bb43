"""What a placement costs, in CPU seconds: building it, against an SVD; and inheriting it, against a new search."""

import time

import numpy as np
import pandas as pd

import distfactor
from tests.benchmarks.harness import get_real_graph_path, open_scratch_directory
from tests.benchmarks.placement import RANK, generate_web_edges


def measure_cpu_seconds(function, *arguments, **options):
    """Return the result of the call, and its CPU seconds."""
    start_time = time.process_time()
    return function(*arguments, **options), time.process_time() - start_time


def benchmark_build(copy_count=4):
    """Print the seconds of saving a web-like graph and of its SVD, without and with a placement."""
    graph = distfactor.read_graph(pd.DataFrame(generate_web_edges(np.random.default_rng(0), copy_count)))
    distfactor.svd(graph, RANK, tol=0.5)  # loads the kernels
    print(f"{graph.describe()}, {graph.facts.entry_count:,} entries")
    with open_scratch_directory() as scratch:
        for placement in ("none", "auto"):
            store, save_seconds = measure_cpu_seconds(graph.save, scratch / placement, placement=placement)
            result, seconds = measure_cpu_seconds(distfactor.svd, store, RANK)
            print(f"{placement}: saved in {save_seconds:.2f} s, {result.passes} passes in {seconds:.2f} s", flush=True)


def benchmark_append(filename="amazon.tsv.gz"):
    """Print the seconds and the boundary after adding the edges of 1 % of the nodes, by inheritance and by a search."""
    edges = pd.read_csv(get_real_graph_path(filename), sep="\t", comment="#", names=["src", "dst"])
    is_new = (np.random.default_rng(0).random(edges.to_numpy().max() + 1) < 0.01)[edges.to_numpy()].any(axis=1)
    with open_scratch_directory() as scratch:
        old_store = distfactor.read_graph(edges[~is_new]).save(scratch / "old", placement="communities")
        graph = distfactor.add_edges(old_store, edges[is_new])
        for placement in ("auto", "communities"):
            store, seconds = measure_cpu_seconds(graph.save, scratch / placement, placement=placement)
            boundary_rows = store.reordering.estimate_boundary_rows(16)
            print(f"{placement}: saved in {seconds:.2f} s, {boundary_rows:,} boundary rows on 16 workers", flush=True)


CASES = {"build": benchmark_build, "append": benchmark_append}


def main(arguments):
    """Run the `CASES` named in `arguments`, or all of them."""
    for name in arguments or CASES:
        CASES[name]()
