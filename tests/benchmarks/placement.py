"""What a placement gains: the traffic of real graphs on 16 workers, and the SVD of a web-like graph in one process."""

import time

import numpy as np
import pandas as pd
import scipy.sparse

import distfactor
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from tests.benchmarks.harness import get_real_graph_path, open_scratch_directory
from tests.benchmarks.inputs import defer_edge_table
from tests.benchmarks.reference.svd_solvers import find_fastest_solver

RANK = 16
TRAFFIC_GRAPHS = ("cnr-2000.tsv.gz", "amazon.tsv.gz", "dblp.csv.gz", "lfr-mu0.5.tsv.gz")


def generate_web_edges(rng, copy_count=16):
    """Return copies of cnr-2000 that each keep 60 to 100 % of its links, of which 3 % go to another copy's page."""
    links = pd.read_csv(get_real_graph_path("cnr-2000.tsv.gz"), sep="\t", comment="#", header=None).to_numpy()
    page_count = links.max() + 1
    copies = []
    for index, kept_fraction in enumerate(np.linspace(1, 0.6, copy_count)):
        kept_links = links[rng.random(len(links)) < kept_fraction]
        is_redirected = rng.random(len(kept_links)) < 0.03
        target_copies = (index + is_redirected * rng.integers(1, copy_count, len(kept_links))) % copy_count
        copies.append(kept_links + page_count * np.column_stack([np.full(len(kept_links), index), target_copies]))
    return dict(zip(("src", "dst"), np.concatenate(copies).T, strict=True))


def time_call(function, *arguments, **options):
    """Return the result of the call, and its seconds."""
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def measure_bytes_per_pass(client, graph):
    """Return the bytes that all workers receive in an SVD of `graph`, divided by its passes."""

    def count_received_bytes():
        return sum(worker["received_bytes"] for worker in client.run(get_worker_statistics).values())

    initial_bytes = count_received_bytes()
    passes = distfactor.svd(graph, RANK).passes
    return (count_received_bytes() - initial_bytes) / passes


def benchmark_traffic():
    """Print the bytes per pass of each real graph's placed store, with its plan, and those without a placement."""
    with open_scratch_directory() as scratch:
        stores = {}
        for filename in TRAFFIC_GRAPHS:
            graph = distfactor.read_graph(get_real_graph_path(filename))
            stores[filename] = graph, *time_call(graph.save, scratch / filename, placement="auto")
        with distfactor.local_cluster(16) as client:
            for filename, (graph, store, seconds) in stores.items():
                grid_bytes, placed_bytes = (measure_bytes_per_pass(client, source) for source in (graph, store))
                plan = distfactor.plan(store, RANK)
                print(
                    f"{filename}: placement {plan.placement}, saved in {seconds:.1f} s; {placed_bytes / 1e6:.2f} MB "
                    f"per pass (plan {plan.network_per_pass / 1e6:.2f}), against {grid_bytes / 1e6:.2f} on the grid: "
                    f"{grid_bytes / placed_bytes:.1f} times less",
                    flush=True,
                )


def benchmark_web_svd():
    """Print the seconds of the web-like graph's SVD from a store, without a placement and with it, and of its peers.

    The peers get the matrix in crawl order: with SciPy's own product, and then with one on every core.
    """
    edge_directory = defer_edge_table("web", generate_web_edges)()
    graph = distfactor.read_graph(edge_directory, kind="directed")
    with open_scratch_directory() as scratch:
        for placement in ("none", "auto"):
            store, save_seconds = time_call(graph.save, scratch / placement, placement=placement)
            distfactor.svd(store, RANK, tol=0.1)  # loads the kernels
            result, seconds = time_call(distfactor.svd, store, RANK)
            values, passes = result.singular_values, result.passes
            print(
                f"placement {placement}: saved in {save_seconds:.1f} s, {passes} passes in {seconds:.1f} s", flush=True
            )
    edges = pd.read_parquet(edge_directory).to_numpy(np.int32)
    size = edges.max() + 1
    matrix = scipy.sparse.csr_array((np.ones(len(edges), np.float32), tuple(edges.T)), (size, size)).sign()
    for configuration in ("threaded BLAS", "threaded product"):
        trial = find_fastest_solver(matrix, False, values, configuration=configuration)
        peer_seconds = trial.measurement.seconds
        print(f"{trial.name}: {peer_seconds:.1f} s, {peer_seconds / seconds:.1f} times as long", flush=True)


CASES = {"traffic": benchmark_traffic, "web": benchmark_web_svd}


def main(arguments):
    """Run the `CASES` named in `arguments`, or all of them."""
    for name in arguments or CASES:
        CASES[name]()
