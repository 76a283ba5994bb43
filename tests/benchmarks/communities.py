"""The granularities of `hvsp` beside Leiden, PLM and Infomap on real graphs, and from night to night.

`speed:dblp,cnr` selects graphs. `many` generates 200 M edges, and runs only if named.
"""

import datetime
import functools
import gzip
import json
import random
import threading
import time

import numpy as np
import pandas as pd
import psutil
import scipy.sparse
from sklearn.metrics import adjusted_mutual_info_score

import distfactor
from distfactor.pipeline.continuity.community_ids import assign_community_ids
from tests.benchmarks.harness import (
    TWO_2GB_WORKER_OPTIONS,
    copy_without_cache,
    get_cache_directory,
    get_real_graph_path,
    measure_call,
    measure_command,
    open_scratch_directory,
    to_scipy,
    write_job_file,
)
from tests.benchmarks.hierarchy import LABELLED_GRAPHS, load_standard_graph
from tests.benchmarks.nightly import sample_daily_edges
from tests.hierarchy.models import compute_nmi, compute_partition_scores
from tests.support import COMMAND, index_by_id

GRAPH_FILES = LABELLED_GRAPHS | {
    "amazon": ("amazon.tsv.gz", "amazon-top5000-communities.json.gz"),
    "lfr": ("lfr-mu0.5.tsv.gz", "lfr-mu0.5-labels.tsv.gz"),
    "cnr": ("cnr-2000.tsv.gz", None),
    "usroads": ("usroads.tsv.gz", None),
    "wall": ("temporal-facebook-wall.tsv.gz", None),
}
GRANULARITIES = ("auto", "coarse", "fine")
MAX_AMI_NODES = 50_000  # above this, the labels overlap or are too many for AMI, and F1 is reported


def read_pairs(filename):
    """Read the first two columns of a file in the directory of real graphs, as `src` and `dst`."""
    is_csv = filename.startswith("lastfm")
    table = pd.read_csv(
        get_real_graph_path(filename), sep="," if is_csv else r"\s+", comment="#", header=0 if is_csv else None
    )
    return table.iloc[:, :2].set_axis(["src", "dst"], axis=1)


@functools.cache
def load_graph(name):
    """Return the graph `name` without directions and loops, and its node-by-community matrix of true labels or None."""
    if name == "standard":
        graph, blocks = load_standard_graph()
        return graph, to_membership(blocks)
    edge_file, label_file = GRAPH_FILES[name]
    graph = distfactor.read_graph(read_pairs(edge_file).query("src != dst"))
    if label_file is None:
        return graph, None
    if label_file.endswith(".json.gz"):
        lists = json.loads(gzip.decompress(get_real_graph_path(label_file).read_bytes()))["communities"]
        labels = pd.DataFrame({"src": sorted({tuple(sorted(members)) for members in lists})})
        labels = labels.assign(dst=labels.index).explode("src")
    else:
        labels = read_pairs(label_file)
    if name == "wiki":
        labels = labels.assign(dst=labels["dst"].str.split(".").str[1]).drop_duplicates()
    rows = pd.Index(graph.rows.ids.read_rows(0, graph.shape[0])["node"].to_pandas()).get_indexer(labels["src"])
    columns = pd.factorize(labels["dst"][rows >= 0])[0]
    return graph, scipy.sparse.csr_array(
        (np.ones(len(columns)), (rows[rows >= 0], columns)), (graph.shape[0], columns.max() + 1)
    )


def to_membership(labels):
    """Return the sparse node-by-community indicator matrix of the non-negative integer `labels`."""
    return scipy.sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))


def describe_accuracy(truth, labels):
    """Format the AMI of `labels` on the nodes with one label in `truth` or, on a large graph, the best-match F1."""
    if truth is None:
        return ""
    if len(labels) <= MAX_AMI_NODES:
        has_one_label = np.diff(truth.indptr) == 1
        return f"AMI {adjusted_mutual_info_score(truth[has_one_label].indices, labels[has_one_label]):.3f}"
    if truth.shape[1] <= 16:
        return f"NMI {compute_nmi(truth.indices, labels):.3f}"
    overlap = (truth.T @ to_membership(labels)).tocoo()
    best_scores = np.zeros(truth.shape[1])
    np.maximum.at(
        best_scores, overlap.row, 2 * overlap.data / (truth.sum(axis=0)[overlap.row] + np.bincount(labels)[overlap.col])
    )
    return f"F1 {best_scores.mean():.3f}"


def prepare_method(method, graph):
    """Return a function that runs `method` on `graph`, and one that converts its output to labels.

    Each peer gets its own graph object beforehand. Leiden runs its default two iterations, and PLM on every core.
    """
    if method in (*GRANULARITIES, "recursion"):
        options = {"stop": "bethe-hessian"} if method == "recursion" else {"granularity": method}
        return (
            lambda: distfactor.hvsp(copy_without_cache(graph), **options),
            lambda result: pd.factorize(result.nodes["community"].compute())[0],
        )
    # The peers run faster in the order of the ids than in that of their hashes, if the ids have locality.
    order = np.argsort(graph.rows.ids.read_rows(0, graph.shape[0])["node"].to_numpy())
    positions = np.argsort(order)
    edges = scipy.sparse.triu(to_scipy(graph)[order][:, order]).tocoo()
    if method == "Leiden":
        import igraph

        igraph.set_random_number_generator(random.Random(0))
        network = igraph.Graph(graph.shape[0], np.column_stack(edges.coords))
        return lambda: network.community_leiden("modularity"), lambda result: np.array(result.membership)[positions]
    if method == "PLM":
        import networkit

        network = networkit.GraphFromCoo(tuple(indices.astype(np.uint64) for indices in edges.coords), graph.shape[0])
        return (
            lambda: networkit.community.PLM(network).run().getPartition(),
            lambda partition: pd.factorize(np.array(partition.getVector()))[0][positions],
        )
    import infomap

    network = infomap.Infomap("--two-level --silent --seed 1")
    network.add_links(np.column_stack(edges.coords))
    return network.run, lambda _: pd.Series(network.get_modules()).sort_index().to_numpy()[positions]


def compare_methods(graph_names, methods, repeat_count):
    """Print the time, size, scores and accuracy of the partition of each of `methods` on each of `graph_names`."""
    print("\n| graph | method | seconds | communities | depth | disconnected | modularity | code length | accuracy |")
    print("| --- " * 9 + "|")
    for name in graph_names:
        graph, truth = load_graph(name)
        matrix = to_scipy(graph, np.float64)
        for method in methods:
            run_method, get_labels = prepare_method(method, graph)
            run = measure_call(run_method, repeat_count, time_limit_seconds=5)
            labels = pd.factorize(get_labels(run.value))[0]
            modularity, code_length = compute_partition_scores(matrix, labels)
            internal_matrix = matrix.copy()
            internal_matrix.data = (labels[matrix.indices] == labels.repeat(np.diff(matrix.indptr))).astype(float)
            internal_matrix.eliminate_zeros()
            extra_part_count = scipy.sparse.csgraph.connected_components(internal_matrix)[0] - labels.max() - 1
            depth = max(len(leaf.path) - 1 for leaf in run.value.tree.leaves) if hasattr(run.value, "tables") else ""
            print(
                f"| {name} | {method} | {run.seconds:.3g} | {labels.max() + 1:,} | {depth} | {extra_part_count} | "
                f"{modularity:.4f} | {code_length:.3f} | {describe_accuracy(truth, labels)} |",
                flush=True,
            )


def benchmark_quality(graph_names=tuple(GRAPH_FILES)):
    """Compare each granularity with Leiden on `graph_names`, in one run each."""
    compare_methods(graph_names, [*GRANULARITIES, "Leiden"], 1)


def benchmark_speed(graph_names=("dblp", "amazon", "cnr", "lfr")):
    """Compare the fastest of three runs of each granularity and of its peers on `graph_names`."""
    compare_methods(graph_names, ["coarse", "Leiden", "PLM", "fine", "Infomap", "auto", "recursion"], 3)


def iter_nightly_edges(name):
    """Yield three samples of dblp that differ in 1 % of the edges, or 31 windows of half of wall that slide by 1 %."""
    edges = read_pairs(GRAPH_FILES[name][0])
    if name == "dblp":
        yield from (sample_daily_edges(edges, day_index) for day_index in range(3))
    else:
        window_size = len(edges) // 2
        yield from (edges[night * window_size // 100 :][:window_size] for night in range(31))


def benchmark_nights(graph_names=("dblp", "wall")):
    """Print the fraction of nodes that keep their `community_id`, and the last night's scores beside a cold run's."""
    print(
        "\n| graph | granularity | kept: mean | minimum | modularity | cold | code length | cold |\n"
        + "| --- " * 8
        + "|"
    )
    for name in graph_names:
        graphs = [distfactor.read_graph(edges) for edges in iter_nightly_edges(name)]
        for granularity in GRANULARITIES:
            result, next_id, previous_ids, kept_fractions = None, 1, None, []
            for graph in graphs:
                new_result = distfactor.hvsp(graph, granularity=granularity, start=result)
                result, _, next_id = assign_community_ids(new_result, result, next_id)
                ids = index_by_id(result.tables["nodes"].read_rows(0, graph.shape[0]).to_pandas())["community_id"]
                if previous_ids is not None:
                    kept_fractions.append(np.mean(np.equal(*ids.align(previous_ids, "inner"))))
                previous_ids = ids
            cold_summary = distfactor.hvsp(graphs[-1], granularity=granularity).summary
            scores = [
                summary[key] for key in ("modularity", "code_length") for summary in (result.summary, cold_summary)
            ]
            cells = [
                f"{np.mean(kept_fractions):.1%}",
                f"{min(kept_fractions):.1%}",
                *(f"{score:.4f}" for score in scores),
            ]
            print(f"| {name} | {granularity} | {' | '.join(cells)} |", flush=True)


def benchmark_job_steps(granularities=GRANULARITIES):
    """Print the time of the `hvsp` step of a job on dblp, in its first night and its second."""
    for granularity in granularities:
        with open_scratch_directory() as scratch:
            steps = f"report = false\n[steps.hvsp]\ngranularity = '{granularity}'"
            job = write_job_file(scratch, scratch / "{date}.parquet", steps)
            for day_index, edges in zip(range(2), iter_nightly_edges("dblp"), strict=False):
                date = datetime.date(2024, 1, 1 + day_index)
                edges.to_parquet(scratch / f"{date}.parquet", index=False)
                step = distfactor.run_job(job, date=date).manifest["steps"]["hvsp"]
                print(
                    f"{granularity}, {'warm' if step['warm'] else 'cold'}: {step['seconds']:.2f} s, {step['timings']}"
                )


def write_many_communities(directory, community_count):
    """Write 2,000 edges for each of `community_count` blocks of 200 nodes; node i is in block i // 200.

    The target of a fifth of the edges is uniformly random.
    """
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index, first_node in enumerate(range(0, 200 * community_count, 500_000)):
        sources = np.arange(first_node, min(first_node + 500_000, 200 * community_count)).repeat(10)
        targets = sources // 200 * 200 + rng.integers(200, size=len(sources))
        is_random = rng.random(len(sources)) < 0.2
        targets[is_random] = rng.integers(200 * community_count, size=is_random.sum())
        pd.DataFrame({"src": sources, "dst": targets}).to_parquet(
            directory / f"part-{index}.parquet", use_dictionary=False
        )


def kill_worker_when_moving(work_directory):
    """Kill one worker process of this process's command, once `work_directory` has the tenth step of moves."""
    while not any(work_directory.glob("*/*-moves/moves-10-*")):
        time.sleep(0.2)
    workers = [
        child for child in psutil.Process().children(recursive=True) if "spawn_main" in " ".join(child.cmdline())
    ]
    workers[-1].kill()
    print(f"Killed worker process {workers[-1].pid}.", flush=True)


def benchmark_many_communities(community_counts=(100_000,)):
    """Run the `hvsp` command on planted communities with two 2 GB workers, and kill one worker on the way."""
    for community_count in map(int, community_counts):
        edges = get_cache_directory() / f"many-{community_count}"
        if not edges.exists():
            write_many_communities(edges, community_count)
        with open_scratch_directory() as scratch:
            threading.Thread(target=kill_worker_when_moving, args=[scratch / "work"], daemon=True).start()
            options = ["-o", scratch / "out", "--work-dir", scratch / "work", *TWO_2GB_WORKER_OPTIONS]
            run = measure_command([*COMMAND, "hvsp", edges, *options])
            summary = json.loads((scratch / "out" / "summary.json").read_text())
            nodes = pd.read_parquet(scratch / "out" / "nodes.parquet", columns=["node"])["node"].to_numpy()
            nmi = compute_nmi(
                nodes // 200, pd.read_parquet(scratch / "out" / "node_vertices.parquet")["vertex"].to_numpy()
            )
        print(
            f"{2000 * community_count:,} edges: {run.seconds:.0f} s, client {run.main_peak_bytes / 1e6:.0f} MB, "
            f"{summary['communities']:,} communities, "
            f"depth {summary['depth']}, NMI {nmi:.4f}, {summary['passes']} passes\n  {summary['timings']}"
        )


CASES = {
    "quality": benchmark_quality,
    "speed": benchmark_speed,
    "nights": benchmark_nights,
    "steps": benchmark_job_steps,
    "many": benchmark_many_communities,
}


def main(arguments):
    """Run the cases in `arguments`. A suffix selects a subset, as in `speed:dblp,cnr`."""
    for argument in arguments or [name for name in CASES if name != "many"]:
        name, _, subset = argument.partition(":")
        CASES[name](*([subset.split(",")] if subset else []))
