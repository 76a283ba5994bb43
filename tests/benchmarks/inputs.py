"""The input graphs of the benchmark matrix. Synthetic graphs are cached as Parquet; real graphs are existing files."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import distfactor
from tests.benchmarks.harness import (
    STANDARD_GRAPH,
    TENFOLD_GRAPH,
    TREE_MODEL,
    generate_cached_edges,
    get_cache_directory,
    get_real_graph_path,
    to_scipy,
)


@dataclass(frozen=True)
class BenchmarkInput:
    """An edge list, and the kind of graph that it is read as."""

    description: str
    get_path: Callable[[], Path | None]  # generates the edges if they are not cached
    kind: str = "undirected"
    is_available: bool = True
    text_format: tuple[str, int] | None = None  # a text file's delimiter, and the number of lines before its edges

    def read_graph(self):
        options = {"weight": False} if self.text_format else {}  # a third column is a time
        return distfactor.read_graph(self.get_path(), kind=self.kind, **options)


def defer_block_model(name, **options):
    """Return a function that generates the cached edges `name` by passing `options` to `distfactor.generate`."""
    return functools.partial(generate_cached_edges, name, **options)


def defer_tree_model(name, **options):
    """Return a function that generates the cached edges `name`, with `options` overriding `TREE_MODEL`."""
    return defer_block_model(name, **TREE_MODEL | options)


def defer_edge_table(name, generate_edges):
    """Return a function that caches the table `generate_edges(rng)` as `name`, shuffled and in four files."""

    def get_path():
        """Return the cached edge directory `name`. The first call writes it."""
        directory = get_cache_directory() / name
        if not directory.exists():
            edges = pd.DataFrame(generate_edges(np.random.default_rng(0))).sample(frac=1, random_state=0)
            directory.mkdir()
            for part_index in range(4):
                edges.iloc[part_index::4].to_parquet(directory / f"part-{part_index}.parquet", index=False)
        return directory

    return get_path


get_tenth_scale_graph_path = defer_tree_model("tenth", nodes=200_000, edges=2_000_000)


def generate_weighted_edges(rng):
    """Return the distinct edges of the 2 M graph, with log-normal weights."""
    edges = np.unique(np.sort(pd.read_parquet(get_tenth_scale_graph_path()).to_numpy(), axis=1), axis=0)
    return {"src": edges[:, 0], "dst": edges[:, 1], "weight": rng.lognormal(0, 0.5, len(edges))}


def generate_rmat_edges(rng, scale=18, edge_count=4_000_000):
    """Return R-MAT edges on 2**`scale` nodes, with the quadrant probabilities of Graph500."""
    source, target = np.zeros((2, edge_count), np.int64)
    for _ in range(scale):
        quadrant = rng.choice(4, edge_count, p=[0.57, 0.19, 0.19, 0.05])
        source = 2 * source + quadrant // 2
        target = 2 * target + quadrant % 2
    return {"src": source, "dst": target}


def generate_mesh_edges(rng, height=500, width=700):
    """Return the edges of a triangulated `height` × `width` grid."""
    nodes = np.arange(height * width).reshape(height, width)
    pairs = [(nodes[:-1], nodes[1:]), (nodes[:, :-1], nodes[:, 1:]), (nodes[:-1, :-1], nodes[1:, 1:])]
    return {
        "src": np.concatenate([source.ravel() for source, _ in pairs]),
        "dst": np.concatenate([target.ravel() for _, target in pairs]),
    }


def generate_disconnected_edges(rng, component_count=100_000):
    """Return the edges of the 2 M graph, and of `component_count` components of up to four nodes."""
    base_ids = -4 * np.arange(1, component_count + 1).repeat(4)
    source = base_ids + rng.integers(2, size=len(base_ids))
    target = base_ids + rng.integers(1, 4, len(base_ids))
    return pd.concat([pd.read_parquet(get_tenth_scale_graph_path()), pd.DataFrame({"src": source, "dst": target})])


def define_real_input(filename, description, kind="undirected", text_format=("\t", 0)):
    """Return the input for the real graph in `filename`, which is available if DISTFACTOR_TEST_DATA is set."""
    get_path = functools.partial(get_real_graph_path, filename)
    return BenchmarkInput(description, get_path, kind, bool(get_path()), text_format)


INPUTS = {
    "1 k": BenchmarkInput("4 blocks, 100 nodes", defer_block_model("thousand", nodes=100, edges=1000)),
    "100 k": BenchmarkInput(
        "16 blocks on a tree, 10,000 nodes", defer_tree_model("hundred-thousand", nodes=10_000, edges=100_000)
    ),
    "2 M": BenchmarkInput("the standard graph at a tenth of its size", get_tenth_scale_graph_path),
    "20 M": BenchmarkInput("the standard graph", defer_tree_model("standard", **STANDARD_GRAPH)),
    "100 M": BenchmarkInput(
        "the standard graph at five times its size", defer_tree_model("fivefold", nodes=10**7, edges=10**8)
    ),
    "200 M": BenchmarkInput("the standard graph at ten times its size", defer_tree_model("tenfold", **TENFOLD_GRAPH)),
    "strings": BenchmarkInput(
        "like 2 M, with URLs as ids", defer_tree_model("urls", nodes=200_000, edges=2_000_000, ids="strings")
    ),
    "weighted": BenchmarkInput("2 M, with log-normal weights", defer_edge_table("weighted", generate_weighted_edges)),
    "directed": BenchmarkInput("2 M, read as directed", get_tenth_scale_graph_path, "directed"),
    "bipartite": BenchmarkInput(
        "500,000 × 20,000", defer_tree_model("tall", nodes=500_000, targets=20_000, edges=4_000_000), "bipartite"
    ),
    "R-MAT": BenchmarkInput(
        "scale 18, with the probabilities of Graph500", defer_edge_table("rmat", generate_rmat_edges)
    ),
    "mesh": BenchmarkInput("500 × 700, triangulated", defer_edge_table("mesh", generate_mesh_edges)),
    "disconnected": BenchmarkInput(
        "2 M, and 100,000 components of up to four nodes", defer_edge_table("disconnected", generate_disconnected_edges)
    ),
    **{
        f"{count} blocks": BenchmarkInput(
            "flat, 100,000 nodes",
            defer_block_model(f"flat-{count}", nodes=100_000, edges=2_000_000, blocks=count, ratio=1 / count),
        )
        for count in (64, 128)
    },
    "DBLP": define_real_input("dblp.csv.gz", "co-authors: SNAP's com-DBLP (Yang and Leskovec)"),
    "Amazon": define_real_input("amazon.tsv.gz", "co-purchases: SNAP's com-Amazon (Yang and Leskovec)"),
    "cnr": define_real_input("cnr-2000.tsv.gz", "the web crawl cnr-2000 (Boldi and Vigna), directed", "directed"),
    "cnr, undirected": define_real_input("cnr-2000.tsv.gz", "cnr, read as undirected"),
    "roads": define_real_input("usroads.tsv.gz", "roads of the United States (Gleich)"),
    "wall": define_real_input("temporal-facebook-wall.tsv.gz", "Facebook wall posts (Viswanath et al.)"),
    "LFR": define_real_input("lfr-mu0.5.tsv.gz", "NetworKit's LFR model: 100,000 nodes, 366 blocks, mixing 0.5"),
    "Cora": define_real_input("cora-full.edges.gz", "citations (Šubelj and Bajec)"),
    "LastFM": define_real_input("lastfm-asia-edges.csv", "followers (Rozemberczki and Sarkar)", text_format=(",", 1)),
    "CiteSeer": define_real_input("citeseer-doc-term.tsv.gz", "documents × terms (Sen et al.)", "bipartite"),
    "email": define_real_input("email-Eu-core.txt", "SNAP's email-Eu-core, directed", "directed", (" ", 0)),
    "blogs": define_real_input("polblogs-edges.tsv", "political blogs (Adamic and Glance), directed", "directed"),
}


@functools.lru_cache(1)
def load_input_graph(input_name):
    """Return the graph of `INPUTS[input_name]`. The most recently loaded graph is cached."""
    return INPUTS[input_name].read_graph()


@functools.lru_cache(1)
def load_peer_matrix(input_name):
    """Return the float32 CSR matrix of `INPUTS[input_name]`, and the id of each of its rows.

    Ids may have locality, which speeds up a peer's products, so rows and columns are in id order. Sorting is skipped
    from 10 million edges on, where all inputs have random ids.
    """
    graph = load_input_graph(input_name)
    matrix = to_scipy(graph)
    row_ids, column_ids = (
        side.ids.read_rows(0, side.axis.size)["node"].to_numpy() for side in (graph.rows, graph.columns)
    )
    if graph.edges >= 10**7:
        return matrix, row_ids
    row_order = np.argsort(row_ids)
    return matrix[row_order][:, np.argsort(column_ids)].sorted_indices(), row_ids[row_order]
