"""The speed-up from more threads and worker processes. It needs as many cores as the largest count.

Arguments: the input (`standard`, `fivefold` or `communities`), then configurations such as `t4` for four threads in
this process or `w16` for 16 single-threaded workers, and any of `METHODS`.
"""

import functools
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil

import distfactor
from tests.benchmarks.harness import STANDARD_GRAPH, build_cached_store
from tests.benchmarks.inputs import defer_block_model, defer_edge_table, defer_tree_model, get_tenth_scale_graph_path

DRAWS_PER_NODE = 11.9  # in small communities, about a sixth of the draws repeat an edge


def generate_community_edges(rng, node_count=10**7):
    """Return about ten distinct edges for each node, of which one leaves its community. Ids are in random order.

    As in the LFR benchmark, the sizes of the communities (20 to 1,000) and the degrees have power laws.
    """
    sizes = np.round(1 / rng.uniform(1 / 1000, 1 / 20, node_count // 20)).astype(np.int64)
    bounds = np.unique(np.minimum(np.append(0, sizes.cumsum()), node_count))
    weights = np.minimum(1 + rng.pareto(2.5, node_count), 20)
    sources = np.arange(node_count, dtype=np.int32).repeat(rng.poisson(DRAWS_PER_NODE * weights / weights.mean()))
    communities = bounds.searchsorted(sources, "right")
    # A target is the source of a random edge, so its probability is proportional to its weight.
    edge_bounds = sources.searchsorted(bounds)
    edge_indices = rng.integers(edge_bounds[communities - 1], edge_bounds[communities])
    is_external = rng.random(len(sources)) < 1 / DRAWS_PER_NODE
    edge_indices[is_external] = rng.integers(len(sources), size=is_external.sum())
    ids = rng.permutation(node_count).astype(np.int32)[sources]
    return {"src": ids, "dst": ids[edge_indices]}


INPUTS = {
    "standard": defer_block_model("standard", **STANDARD_GRAPH),
    "fivefold": defer_tree_model("fivefold", nodes=10**7, edges=10**8),
    "communities": defer_edge_table("communities", generate_community_edges),
}
WARM_UP_INPUTS = {  # by default `get_tenth_scale_graph_path`; other kinds of graph need other kernels
    "communities": defer_edge_table("few-communities", functools.partial(generate_community_edges, node_count=200_000))
}
IDLE_SECONDS = 2  # the time over which the CPU rate of idle workers is measured
METHODS = {
    "load": lambda edges, graph: distfactor.read_graph(edges),
    "svd": lambda edges, graph: distfactor.svd(graph, 16, degree_normalize=True),
    # Small communities have nearly equal singular values, for which the default tolerance takes hundreds of passes.
    "rough-svd": lambda edges, graph: distfactor.svd(graph, 16, degree_normalize=True, tol=0.01),
    "hitting": lambda edges, graph: distfactor.hitting_times(graph, graph.rows.ids.read_rows(0, 3)["node"].to_pylist()),
    "hvsp": lambda edges, graph: distfactor.hvsp(graph),
}


class Usage(NamedTuple):
    """The wall time of one run, and the CPU time of each of its parts."""

    wall_seconds: float
    client_seconds: float  # the calling thread
    background_seconds: float  # the other threads: the scheduler and the client's connections, or the thread pool
    worker_seconds: list[float]  # less the rate of an idle worker

    def __str__(self):
        if not self.worker_seconds:
            return f"{self.wall_seconds:.2f} s; CPU {self.client_seconds + self.background_seconds:.1f} s"
        return (
            f"{self.wall_seconds:.2f} s; CPU {max(self.worker_seconds):.2f} s in the busiest worker, "
            f"{sum(self.worker_seconds):.1f} s in all, {self.client_seconds:.2f} s in the client, "
            f"{self.background_seconds:.2f} s in the scheduler"
        )


@contextmanager
def start_configuration(configuration):
    """Start the threads or workers that `configuration` names, and yield the worker processes."""
    count = int(configuration[1:])
    if configuration[0] == "t":
        with distfactor.configure(threads=count):
            yield []
    else:
        with distfactor.configure(threads=count), distfactor.local_cluster(count) as client:
            yield [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]


def measure_method(method, edges, graph, workers):
    """Run `method` in this process and on the processes `workers`, and return its `Usage`."""

    def read_clocks():
        process_seconds = [sum(process.cpu_times()[:2]) for process in workers]
        return np.array([time.perf_counter(), time.thread_time(), time.process_time(), *process_seconds])

    def measure_call(function, *arguments):
        initial_clocks = read_clocks()
        function(*arguments)
        return read_clocks() - initial_clocks

    idle_seconds = measure_call(time.sleep, IDLE_SECONDS if workers else 0)
    seconds = measure_call(METHODS[method], edges, graph)
    if workers:  # with fewer cores than workers, the run is long enough for heartbeats to distort the CPU times
        seconds[3:] -= idle_seconds[3:].mean() * seconds[0] / idle_seconds[0]
    wall_seconds, thread_seconds, process_seconds, *worker_seconds = seconds
    return Usage(wall_seconds, thread_seconds, process_seconds - thread_seconds, worker_seconds)


def main(arguments):
    """Time the methods among `arguments`, by default all, in each configuration, after a run that loads the kernels."""
    name, *options = arguments or ["standard", "t1", "t2", "w1", "w2"]
    methods = [option for option in options if option in METHODS] or list(METHODS)
    edges, warm_up_edges = INPUTS[name](), WARM_UP_INPUTS.get(name, get_tenth_scale_graph_path)()
    store_directory, warm_up_directory = map(build_cached_store, [edges, warm_up_edges])
    for configuration in [option for option in options if option not in METHODS]:
        with start_configuration(configuration) as workers:
            for method in methods:
                METHODS[method](warm_up_edges, distfactor.read_graph(warm_up_directory))
                graph = distfactor.read_graph(store_directory)
                print(f"{name}, {configuration}, {method}: {measure_method(method, edges, graph, workers)}", flush=True)
