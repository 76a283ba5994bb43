"""The explorer's start, response times and memory on synthetic results of `hvsp` and `vsp`, with 20 million nodes.

The graph is a sparse planted hierarchy, with a name for each node. Its results are not fitted: they are written in the
real format from the planted communities, with random importances and loadings.
"""

import argparse
import functools
import itertools
import re
import statistics
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import distfactor
from distfactor.hierarchy.tree import Tree
from distfactor.hierarchy.tree.files import TreeDocument
from distfactor.hierarchy.tree.vertex import COLUMN_TYPES
from distfactor.results.result import summarize_graph
from distfactor.tables.partitioned_table import PartitionedTable, append_matrix, make_column_names
from tests.benchmarks.harness import get_cache_directory, open_scratch_directory
from tests.support import COMMAND

RANK = 16
MIN_LEAF_SIZE = 200
SAMPLE_COUNT = 10
PARTITION_BYTES = 1 << 26  # as in the tables of both methods
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
WORDS = pa.array(["".join(word).capitalize() for word in itertools.product(SYLLABLES, repeat=3)], pa.large_string())


def get_depth(node_count):
    return int(np.log2(node_count / MIN_LEAF_SIZE))


def make_names(ids):
    """Return a name of two words for each of `ids`."""
    words = [WORDS.take(ids * multiplier % modulus) for multiplier, modulus in [(7919, 4999), (104729, len(WORDS))]]
    return pc.binary_join_element_wise(*words, pa.scalar(" ", pa.large_string()))


def write_store(path, node_count):
    """Write the graph. Each node has an edge in its leaf, and half have another, whose tree distance is geometric."""
    rng = np.random.default_rng(0)
    depth = get_depth(node_count)
    with open_scratch_directory() as scratch:
        (scratch / "edges").mkdir()
        (scratch / "nodes").mkdir()
        for start in range(0, node_count, 1 << 20):
            ids = np.arange(start, min(start + (1 << 20), node_count))
            sources = np.append(ids, ids[::2])
            distances = np.append(0 * ids, np.minimum(rng.geometric(0.3, len(ids[::2])) - 1, depth))
            leaves = ((sources << depth) // node_count) ^ rng.integers(1 << distances)
            targets = ((leaves + rng.random(len(sources)) ** 2) * node_count / (1 << depth)).astype(np.int64)
            pq.write_table(pa.table({"source": sources, "target": targets}), scratch / "edges" / f"{start}.parquet")
            pq.write_table(pa.table({"node": ids, "name": make_names(ids)}), scratch / "nodes" / f"{start}.parquet")
        distfactor.read_graph(scratch / "edges", nodes=scratch / "nodes").save(path, placement="none")


def build_node_table(graph, row_bytes, append_columns):
    """Return the lazy table `append_columns(ids, rng)`, in partitions of about `PARTITION_BYTES`."""
    axis = graph.rows.axis
    lengths = tuple(rows.size for rows in axis.split(-(-axis.size * row_bytes // PARTITION_BYTES)))

    def read_rows(start, stop, _):
        return append_columns(graph.rows.ids.read_rows(start, stop), np.random.default_rng(start))

    return PartitionedTable(read_rows, lengths)


def build_tree_result(graph):
    """Return the planted hierarchy of `graph` as a result of `hvsp`."""
    node_count = graph.shape[0]
    depth = get_depth(node_count)
    paths = sorted(
        "r" + "".join(digits) for level in range(depth + 1) for digits in itertools.product("01", repeat=level)
    )
    levels = np.array([len(path) - 1 for path in paths])
    positions = np.array([int("0" + path[1:], 2) for path in paths])
    starts, stops = (-(-(positions + offset) * node_count >> levels) for offset in (0, 1))
    top_ids = (starts[:, None] + np.arange(3)).ravel()
    top_nodes = pa.StructArray.from_arrays(
        [top_ids, make_names(top_ids), 1.0 / (1 + top_ids)], ["node", "name", "importance"]
    )
    columns = {
        "path": paths,
        "level": levels,
        "kind": np.where(levels < depth, "split", "leaf"),
        "size": stops - starts,
        "unplaced": 0 * levels,
        "volume": 3.0 * (stops - starts),
        "cut": 0.7 * (stops - starts),
        "conductance": np.full(len(paths), 0.7 / 3),
        "top": pa.ListArray.from_arrays(3 * np.arange(len(paths) + 1), top_nodes),
    }
    tree = Tree(
        pa.table(
            {
                name: pa.array(columns.get(name, [None] * len(paths)), data_type)
                for name, data_type in COLUMN_TYPES.items()
            }
        )
    )

    def find_vertices(ids):
        return tree.leaves.indices[(ids["node"].to_numpy() << depth) // node_count].astype(np.int32)

    def append_scores(ids, rng):
        scores = rng.random((depth + 1, len(ids)), np.float32).T
        ids = ids.append_column("community", tree.paths.take(find_vertices(ids)))
        return append_matrix(ids, ["importance", *make_column_names("importance", depth)], scores)

    def build_vertex_rows(ids, rng):
        return pa.table({"vertex": find_vertices(ids), "degree": np.floor(1 + rng.pareto(1.5, len(ids)))})

    tables = {
        "nodes": build_node_table(graph, 8 * depth + 96, append_scores),
        "node_vertices": build_node_table(graph, 8 * depth + 96, build_vertex_rows),
    }
    summary = {"graph": summarize_graph(graph), "communities": 1 << depth, "depth": depth}
    return distfactor.HVSPResult(summary, tables, {"tree": TreeDocument(tree)})


def build_factor_result(graph):
    """Return a result of `vsp`, in which a node loads on its planted block, and on the others by a tenth of that."""
    node_count = graph.shape[0]

    def append_loadings(ids, rng):
        blocks = ids["node"].to_numpy() * RANK // node_count
        loadings = rng.standard_normal((RANK, len(ids)), np.float32).T / 10
        loadings[np.arange(len(ids)), blocks] = 0.5 + rng.exponential(0.5, len(ids))
        ids = ids.append_column("factor", pa.array(blocks + 1, pa.int32()))
        return append_matrix(ids, make_column_names("z", RANK), loadings)

    summary = {"graph": summarize_graph(graph), "singular_values": [1.0] * RANK, "rows": {}, "columns": {}}
    summary |= {"factor_sizes": [node_count // RANK] * RANK, "unlabelled": 0}
    return distfactor.VSPResult(summary, {"nodes": build_node_table(graph, 8 * RANK + 32, append_loadings)})


def list_requests(method, node_count):
    """Return the page and the arguments of `SAMPLE_COUNT` + 1 requests, for each kind of request."""
    ids = np.random.default_rng(0).integers(node_count, size=SAMPLE_COUNT + 1)
    names = make_names(ids).to_pylist()
    depth = get_depth(node_count)
    requests = {
        "the overview": [("", {})] * len(ids),
        "a search for the start of a name": [("search", {"q": name[:4]}) for name in names],
        "a search for a second word": [("search", {"q": name.split()[1]}) for name in names],
        "a search for an id": [("search", {"q": node}) for node in ids],
        "a node": [("node", {"id": node}) for node in ids],
        "a local community": [("local", {"seed": [node, node ^ 1, node ^ 2]}) for node in ids],
    }
    if method == "vsp":
        return requests | {"a factor": [("community", {"id": 1 + index}) for index in range(len(ids))]}
    paths = [f"r{(node << depth) // node_count:0{depth}b}" for node in ids]
    for level in (4, depth - 9, depth - 6, depth):
        requests[f"a community of {node_count >> level:,} nodes"] = [
            ("community", {"id": path[: level + 1]}) for path in paths
        ]
    return requests


def request_page(url, page, arguments):
    """Request `page` with `arguments` from the explorer at `url`, and return whether nothing on it is pending."""
    with build_opener(ProxyHandler({})).open(
        url.replace("?", f"{page}?{urlencode(arguments, doseq=True)}&")
    ) as response:
        html = response.read()
    assert b'class="error"' not in html, html.decode()
    return b'class="pending"' not in html


def measure_explorer(arguments, requests, is_first_start):
    """Run `distfactor explore` with `arguments`, and print its times and memory. A first start builds the indexes."""
    start_time = time.perf_counter()
    process = psutil.Popen([*COMMAND, "explore", *map(str, arguments), "-q"], stdout=subprocess.PIPE, text=True)
    label = "first start" if is_first_start else "later start"
    try:
        send_request = functools.partial(request_page, process.stdout.readline().split()[1])

        def time_until(request, poll_seconds, start=None):
            """Return the seconds from `start` until `request` has no pending part, and the explorer's CPU seconds."""
            start, start_cpu_seconds = (start, 0) if start else (time.perf_counter(), sum(process.cpu_times()[:2]))
            while not send_request(*request) and poll_seconds:
                time.sleep(poll_seconds)
            return time.perf_counter() - start, sum(process.cpu_times()[:2]) - start_cpu_seconds

        def print_row(name, samples):
            seconds, cpu_seconds = zip(*samples, strict=True)
            figures = [statistics.median(seconds), max(seconds), statistics.median(cpu_seconds)]
            print(f"| {name} | {' | '.join(f'{1000 * figure:,.0f}' for figure in figures)} |", flush=True)

        print_row(f"{label}, until the overview", [time_until(("", {}), 0, start_time)])
        samples = [time_until(first, 2 if is_first_start else 0.2, start_time) for first, *_ in requests.values()]
        print_row(f"{label}, until every index is ready", samples[-1:])
        for name, (_, *other_requests) in [] if is_first_start else requests.items():
            print_row(name, [time_until(request, 0.02) for request in other_requests])
        # Unlike `ru_maxrss`, this does not include the memory of the parent before the fork.
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        print(f"| {label}, peak memory | | {int(peak_kib) * 1024 / 1e6:,.0f} MB | |", flush=True)
    finally:
        process.terminate()
        process.wait()


def main(arguments):
    """Measure the explorer on the result of each method in `arguments`, by default both."""
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks explorer", description=__doc__)
    parser.add_argument("methods", nargs="*", choices=["hvsp", "vsp"])
    parser.add_argument("--nodes", type=int, default=20_000_000)
    parser.add_argument("--prepare", action="store_true", help="only write the inputs and build the indexes")
    options = parser.parse_args(arguments)
    directory = get_cache_directory() / f"explorer-{options.nodes}"
    if not (directory / "store").exists():
        write_store(directory / "store", options.nodes)
    for method in options.methods or ["hvsp", "vsp"]:
        if not (directory / method).exists():
            build_result = build_tree_result if method == "hvsp" else build_factor_result
            build_result(distfactor.read_graph(directory / "store")).save(directory / method)
        print(f"\n| {method}, {options.nodes:,} nodes | median ms | maximum ms | median CPU ms |\n{'| --- ' * 4}|")
        command_arguments = [directory / method, "--graph", directory / "store", "--index-dir", directory / "indexes"]
        requests = list_requests(method, options.nodes)
        if not (marker_file := directory / f"{method}.indexed").exists():
            measure_explorer(command_arguments, requests, is_first_start=True)
            marker_file.touch()
        if not options.prepare:
            measure_explorer(command_arguments, requests, is_first_start=False)
