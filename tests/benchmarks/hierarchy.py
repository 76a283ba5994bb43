"""Hvsp: speed against a SciPy recursion, real graphs, and the paper's simulation. `tenfold` runs only if named."""

import gzip
import json
import random
import warnings

import numpy as np
import pandas as pd
import scipy.sparse

import distfactor
from tests.benchmarks.harness import (
    STANDARD_GRAPH,
    TENFOLD_GRAPH,
    TWO_2GB_WORKER_OPTIONS,
    build_cached_store,
    count_lost_workers,
    describe_purity,
    generate_cached_edges,
    get_real_graph_path,
    measure_call,
    measure_command,
    open_scratch_directory,
    print_table,
    to_scipy,
)
from tests.benchmarks.reference.baselines import bisect_recursively
from tests.hierarchy.models import (
    BETAS,
    build_clique,
    build_disjoint_union,
    compute_joint_nmi,
    compute_nmi,
    find_communities,
    generate_paper_graph,
)
from tests.support import COMMAND

# The edge file and the label file of each real graph.
LABELLED_GRAPHS = {
    "email": ("email-Eu-core.txt", "email-Eu-core-department-labels.txt"),
    "polblogs": ("polblogs-edges.tsv", "polblogs-labels.tsv"),
    "lastfm": ("lastfm-asia-edges.csv", "lastfm-asia-target.csv"),
    "wiki": ("wikispeedia-links.tsv.gz", "wikispeedia-categories.tsv"),
    "cora": ("cora-full.edges.gz", "cora-full.clusters"),
    "citeseer": ("citeseer-doc-term.tsv.gz", "citeseer-doc-labels.tsv"),
    "dblp": ("dblp.csv.gz", "dblp-communities.json.gz"),
}
# The block count and mean degree of each simulation.
SIMULATION_SETTINGS = [(block_count, 50) for block_count in BETAS]
SIMULATION_SETTINGS += [(16, degree) for degree in range(5, 61, 5) if degree != 50]
# The numbers of simulated graphs per setting. The second applies if a mean NMI deviates from its reference.
GRAPH_SAMPLE_COUNTS = (5, 20)


def load_standard_graph():
    """Return the standard graph, and the true block of each of its rows."""
    edges = generate_cached_edges("standard", **STANDARD_GRAPH)
    graph = distfactor.read_graph(build_cached_store(edges))
    blocks = pd.read_parquet(edges / "_labels.parquet").set_index("node")["block"]
    return graph, blocks[graph.rows.ids.read_rows(0, graph.shape[0])["node"].to_numpy()].to_numpy()


def measure_hvsp(graph, repeat_count, **options):
    """Measure the time and memory of `hvsp` on `graph`. Each call reopens the store, so no components are cached."""
    return measure_call(lambda: distfactor.hvsp(distfactor.read_graph(graph.directory), **options), repeat_count)


def encode_communities(result):
    """Return an integer code for the community of each node of `result`."""
    return pd.factorize(result.nodes["community"].compute())[0]


def benchmark_standard_graph():
    """Compare the time and NMI of three `hvsp` configurations and the SciPy recursion on the standard graph."""
    graph, blocks = load_standard_graph()
    rows = []
    for name, options in [
        ("depth 4", {"depth": 4, "refine": False}),
        ("default rule", {"refine": False}),
        ("default rule, refined", {"stop": "bethe-hessian"}),
    ]:
        run = measure_hvsp(graph, 3 if "depth" in options else 2, **options)
        nmi = compute_nmi(encode_communities(run.value), blocks)
        rows.append((name, run, f"NMI {nmi:.4f}, {len(run.value.tree.leaves)} leaves"))
    matrix = to_scipy(graph)
    peer_run = measure_call(lambda: bisect_recursively(matrix, 4), 2)
    rows.append(("SciPy float32, depth 4", peer_run, f"NMI {compute_nmi(peer_run.value, blocks):.4f}"))
    print_table("The standard graph", rows)


def benchmark_triangle_components():
    """Print the time of `hvsp` on the standard graph, with and without 100,000 disjoint triangles."""
    standard_matrix = to_scipy(load_standard_graph()[0])
    triangle = build_clique(3).astype(np.float32)
    triangles = scipy.sparse.kron(scipy.sparse.eye_array(100_000), triangle).astype(np.float32)
    rows = []
    with open_scratch_directory() as scratch:
        for name, matrix in [
            ("without triangles", standard_matrix),
            ("with 100,000 triangles", build_disjoint_union(standard_matrix, triangles)),
        ]:
            run = measure_hvsp(distfactor.read_graph(matrix).save(scratch / name), 2, stop="bethe-hessian")
            rows.append((name, run, f"{run.value.summary['communities']:,} communities"))
    print_table("The standard graph with the recursion; the triangles add 15% to its nodes", rows)


def read_labels(graph_name):
    """Return one label for each labelled node of `graph_name`: its first label or, in DBLP, its largest venue."""
    path = get_real_graph_path(LABELLED_GRAPHS[graph_name][1])
    if graph_name == "dblp":
        venues = sorted(json.loads(gzip.decompress(path.read_bytes()))["communities"], key=len)
        return pd.Series({str(node): venue for venue, nodes in enumerate(venues) for node in nodes})
    table = pd.read_csv(path, sep="," if graph_name == "lastfm" else r"\s+", comment="#", header=None, dtype=str)
    labels = table.drop_duplicates(0).set_index(0)[1]
    return labels.str.split(".").str[1] if graph_name == "wiki" else labels


def benchmark_labelled_graphs(graph_names=LABELLED_GRAPHS):
    """Print the leaf count and NMI of `hvsp`, with and without refinement, on the real graphs `graph_names`."""
    print("\n| graph | leaves | NMI | refined: leaves | NMI |\n| --- | --- | --- | --- | --- |")
    for name in graph_names:
        graph = distfactor.read_graph(get_real_graph_path(LABELLED_GRAPHS[name][0]))
        labels = read_labels(name)
        cells = []
        for refine in (False, True):
            result = distfactor.hvsp(graph, stop="bethe-hessian", refine=refine)
            nodes = result.nodes[["node", "community"]].compute()
            true_labels = nodes["node"].astype(str).map(labels).dropna()
            nmi = compute_nmi(nodes["community"][true_labels.index].to_numpy(str), true_labels.to_numpy(str))
            cells += [f"{result.summary['communities']:,}", f"{nmi:.3f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cluster_with_vsp(matrix, rank):
    """Label each node of `matrix` by its vsp factor of maximum magnitude. Isolated nodes join the smallest cluster."""
    connected_rows = np.flatnonzero(np.diff(matrix.indptr))
    with warnings.catch_warnings(action="ignore", category=distfactor.DistfactorWarning):
        factors = distfactor.vsp(matrix[connected_rows][:, connected_rows], max(rank, 2)).Y.compute()
    connected_labels = np.abs(factors).argmax(axis=1)
    labels = np.full(matrix.shape[0], np.bincount(connected_labels).argmin())
    labels[connected_rows] = connected_labels
    return labels


def cluster_with_leiden(matrix):
    """Label each node of `matrix` by igraph's Leiden algorithm."""
    import igraph

    igraph.set_random_number_generator(random.Random(0))
    upper_triangle = scipy.sparse.triu(matrix).tocoo()
    graph = igraph.Graph(matrix.shape[0], np.column_stack([upper_triangle.row, upper_triangle.col]).tolist())
    return graph.community_leiden("modularity", n_iterations=-1).membership


def score_methods(block_count, degree, seed):
    """Return each method's joint NMI on a simulated graph with `block_count` blocks and mean `degree`."""
    matrix, true_labels = generate_paper_graph(block_count, degree, seed)
    graph = distfactor.read_graph(matrix)
    paper_options = {"stop": "non-backtracking", "refine": False}
    raw_result = distfactor.hvsp(graph, split="raw", **paper_options)
    labels_by_method = {
        "hvsp_normalized": find_communities(graph, **paper_options),
        "hvsp_raw": encode_communities(raw_result),
        "hcd_sign": find_communities(graph, split="hcd-sign", **paper_options),
        "flat_vsp_khat": cluster_with_vsp(matrix, sum(leaf.level > 0 for leaf in raw_result.tree.leaves)),
        "default": find_communities(graph, stop="bethe-hessian"),
        "leiden": cluster_with_leiden(matrix),
    }
    return {method: compute_joint_nmi(labels, true_labels) for method, labels in labels_by_method.items()}


def read_reference_scores():
    """Return the reference NMI by `(block count, degree, method)`: the published mean, or else the R package's."""
    scores = {}
    if directory := get_real_graph_path("../reference/hvsp"):
        for name in ("measured", "published"):
            table = pd.read_csv(directory / f"btsbm_nmi_{name}.csv").drop_duplicates(["K", "degree", "method"])
            scores |= table.set_index(["K", "degree", "method"])["nmi_joint_mean"].to_dict()
    return scores


def benchmark_simulation(setting_indices=None):
    """Run the paper's simulation for `setting_indices`, and fail if a mean NMI deviates from its reference."""
    reference_scores = read_reference_scores()
    print(
        "\nMean joint NMI over graphs of 3,200 nodes. In brackets: the published mean, or for normalised Hvsp, "
        "which was not published, that of the R package.\n"
    )
    print("| blocks | degree | graphs | Hvsp | raw Hvsp | HCD-sign | flat vsp | default | Leiden |")
    print("| --- " * 9 + "|")
    settings = [SIMULATION_SETTINGS[int(index)] for index in setting_indices or range(len(SIMULATION_SETTINGS))]
    failures = []
    for block_count, degree in settings:
        setting = f"{block_count} blocks and degree {degree}"
        expected_nmi = {method: nmi for (*key, method), nmi in reference_scores.items() if key == [block_count, degree]}
        tolerance = 0.03 if degree >= 50 else 0.05
        samples = []
        for graph_count in GRAPH_SAMPLE_COUNTS:
            samples += [score_methods(block_count, degree, seed) for seed in range(len(samples), graph_count)]
            mean_nmi = pd.DataFrame(samples).mean()
            deviating_methods = [
                method for method, mean in mean_nmi.items() if abs(mean - expected_nmi.get(method, mean)) > tolerance
            ]
            if not deviating_methods:
                break
        failures += [f"{method} differs from its reference at {setting}" for method in deviating_methods]
        published_nmi = expected_nmi.get("hvsp_raw", 0)
        if 0.2 < published_nmi < 0.99 and mean_nmi["default"] <= published_nmi:
            failures.append(f"the default does not exceed the published Hvsp at {setting}")
        cells = [
            f"{mean:.3f} ({expected_nmi[method]:.3f})" if method in expected_nmi else f"{mean:.3f}"
            for method, mean in mean_nmi.items()
        ]
        print(f"| {block_count} | {degree} | {len(samples)} | {' | '.join(cells)} |", flush=True)
    if failures:
        raise SystemExit("\n".join(failures))


def benchmark_tenfold_graph():
    """Print the time, client memory and purity of the `hvsp` command on 200 M edges with two 2 GB workers."""
    edges = generate_cached_edges("tenfold", **TENFOLD_GRAPH)
    with open_scratch_directory() as scratch:
        output_directory = scratch / "out"
        run = measure_command(
            [*COMMAND, "hvsp", edges, "-o", output_directory, "--stop", "bethe-hessian", *TWO_2GB_WORKER_OPTIONS]
        )
        summary = distfactor.load(output_directory).summary
        purity = describe_purity(output_directory, edges, "community")
    print(
        f"tenfold, two 2 GB workers: {run.seconds:.0f} s, client {run.main_peak_bytes / 1e6:.0f} MB, "
        f"{count_lost_workers(run.value)} workers lost, {summary['communities']} communities, {purity}\n"
        f"  {summary['timings']}"
    )


CASES = {
    "standard": benchmark_standard_graph,
    "components": benchmark_triangle_components,
    "labelled": benchmark_labelled_graphs,
    "simulation": benchmark_simulation,
    "tenfold": benchmark_tenfold_graph,
}


def main(arguments):
    """Run the cases in `arguments`. A suffix selects a subset, as in `labelled:email,cora` or `simulation:0,1`."""
    for argument in arguments or [name for name in CASES if name != "tenfold"]:
        name, _, subset = argument.partition(":")
        if subset:
            CASES[name](subset.split(","))
        else:
            CASES[name]()
