"""The push solver of `local_community`: its peers, its F1 by seed count, batches, and stores of different sizes."""

import functools
import gzip
import json
import sys
import time

import numpy as np
import pandas as pd

import distfactor
from tests.benchmarks.communities import GRAPH_FILES
from tests.benchmarks.harness import (
    get_cache_directory,
    get_real_graph_path,
    measure_command,
    open_scratch_directory,
    to_scipy,
)
from tests.support import COMMAND

FILES = {name: GRAPH_FILES[name] for name in ("dblp", "amazon", "lfr")}
TRIAL_COUNT = 100
PLANTED_BLOCK_SIZE = 5000


def sample_communities(name, count):
    """Return `count` communities of 10 to 1,000 nodes of the graph `name`, each as its ids in random order.

    They have odd indices. The solver's constants were chosen on those with even indices.
    """
    path = get_real_graph_path(FILES[name][1])
    if name == "lfr":
        communities = pd.read_csv(path, sep="\t", header=None).groupby(1)[0].agg(list)
    else:
        communities = json.loads(gzip.decompress(path.read_bytes()))["communities"]
    eligible = [np.array(members, np.int64) for members in communities if 10 <= len(members) <= 1000][1::2]
    rng = np.random.default_rng(0)
    return [rng.permutation(eligible[index]) for index in rng.permutation(len(eligible))[:count]]


def measure_queries(find_members, communities, seed_count):
    """Return the F1 (seeds counted) and the milliseconds of `find_members(seeds)` for each of `communities`."""
    find_members(communities[0][-seed_count:])  # builds the indexes, and loads the kernels
    measurements = []
    for community in communities:
        start_time = time.perf_counter()
        members = list(find_members(community[:seed_count]))
        milliseconds = 1000 * (time.perf_counter() - start_time)
        measurements.append((2 * np.isin(members, community).sum() / (len(members) + len(community)), milliseconds))
    return np.array(measurements)


def build_peers(graph):
    """Return the peer methods for `graph` by name. Each maps seed rows to member rows."""
    import networkit

    from tests.benchmarks.reference.push_pagerank import PushPageRank

    matrix = to_scipy(graph, np.float64)
    rows, columns = (indices.astype(np.uint64) for indices in matrix.nonzero())
    network = networkit.Graph(graph.shape[0])
    network.addEdges((rows[rows < columns], columns[rows < columns]))
    detectors = {
        "NetworKit LocalTightnessExpansion": networkit.scd.LocalTightnessExpansion(network),
        "NetworKit GCE": networkit.scd.GCE(network, "M"),
        "NetworKit PageRankNibble": networkit.scd.PageRankNibble(network, 0.1, 1e-5),
    }
    peers = {"push PageRank, first valley": PushPageRank(matrix).find_members}
    return peers | {
        name: lambda seeds, detector=detector: detector.expandOneCommunity(seeds.tolist())
        for name, detector in detectors.items()
    }


def find_local_members(graph, seeds):
    """Return the ids of the local community of `seeds`, with the default options."""
    return distfactor.local_community(graph, seeds).members


def benchmark_query_quality():
    """Print the mean F1 and milliseconds with 5, 3 and 1 seeds."""
    for name, (edge_file, _) in FILES.items():
        find_members = functools.partial(find_local_members, distfactor.read_graph(get_real_graph_path(edge_file)))
        communities = sample_communities(name, TRIAL_COUNT)
        for seed_count in (5, 3, 1):
            f1, milliseconds = measure_queries(find_members, communities, seed_count).T
            standard_error = f1.std() / len(f1) ** 0.5
            latency = f"mean {milliseconds.mean():.1f} ms, median {np.median(milliseconds):.1f} ms"
            print(f"{name}, {seed_count} seeds: F1 {f1.mean():.3f} ± {standard_error:.3f}, {latency}", flush=True)


def benchmark_query_batch():
    """Time the `local` command for 1,000 five-seed queries on the DBLP edge file."""
    seed_sets = [community[:5] for community in sample_communities("dblp", 1000)]
    with open_scratch_directory() as scratch:
        queries = pd.DataFrame({"query": np.arange(len(seed_sets)).repeat(5), "seed": np.concatenate(seed_sets)})
        queries.to_csv(scratch / "queries.csv", index=False)
        options = ["--queries", scratch / "queries.csv", "-o", scratch / "out"]
        run = measure_command([*COMMAND, "local", get_real_graph_path(FILES["dblp"][0]), *options])
        result = distfactor.load(scratch / "out")
        print(f"{run.value}\n{run.seconds:.1f} s, peak {run.peak_bytes / 1e6:.0f} MB, {result.summary['timings']}")
        print(f"largest community: {result.queries['size'].max():,}; passes: {result.passes}")


def build_planted_store(edge_count):
    """Return the cached store of `edge_count` edges in blocks of `PLANTED_BLOCK_SIZE` nodes.

    The mean degree is 20, and a quarter of each block's edges leave it.
    """
    store = get_cache_directory() / f"planted-{edge_count}-store"
    if not store.exists():
        block_count = edge_count // 10 // PLANTED_BLOCK_SIZE
        with open_scratch_directory() as scratch:
            model = {"blocks": block_count, "ratio": 1 / (3 * (block_count - 1))}
            distfactor.generate(scratch / "edges", nodes=edge_count // 10, edges=edge_count, **model)
            distfactor.read_graph(scratch / "edges").save(store)
    return store


def benchmark_query_scale(edge_counts=(10_000_000, 200_000_000)):
    """Time the same queries on planted stores of each of `edge_counts`, in a process with a memory limit of 1 GB."""
    for edge_count in edge_counts:
        store = build_planted_store(edge_count)
        for label in ("with any index build", "again"):
            run = measure_command([sys.executable, "-m", __name__, store])
            totals = f"process {run.seconds:.0f} s, peak {run.peak_bytes / 1e6:.0f} MB"
            print(f"{edge_count:,} edges, {label}: {run.value.splitlines()[-1]}; {totals}", flush=True)


def query_planted_store(store, query_count=40):
    """Print the mean F1 and latency of five-seed queries for the first `query_count` blocks of `store`."""
    rng = np.random.default_rng(0)
    communities = rng.permuted(np.arange(query_count * PLANTED_BLOCK_SIZE).reshape(query_count, -1), axis=1)
    with distfactor.configure(memory_limit="1GB"):
        graph = distfactor.read_graph(store)
        measurements = measure_queries(functools.partial(find_local_members, graph), communities, 5)
    print("F1 {:.3f}, mean {:.1f} ms".format(*measurements.mean(axis=0)))


if __name__ == "__main__":
    query_planted_store(sys.argv[1])
