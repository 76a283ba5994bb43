"""Cells for queries on saved results and on graphs. The peers read the same Parquet files."""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from scipy.spatial import KDTree

import distfactor
from tests.benchmarks.cells.comparison import Comparison
from tests.benchmarks.harness import get_cache_directory, measure_fastest_call, open_scratch_directory
from tests.benchmarks.inputs import INPUTS, load_input_graph
from tests.benchmarks.reference import baselines

RANK = 16
QUERY_COUNT = 10
BATCH_SIZE = 1000
NEIGHBOR_COUNT = 10
LOADING_COLUMNS = [f"z{index + 1}" for index in range(RANK)]


@functools.cache
def _get_result_directory():
    """Return the temporary directory of saved results, which is removed when the process exits."""
    return tempfile.TemporaryDirectory(dir=get_cache_directory())


@functools.cache
def save_result(input_name, method_name):
    """Save the result of `vsp` or `hvsp` on `input_name`, once in each run, and return its path."""
    path = Path(_get_result_directory().name, f"{input_name}-{method_name}")
    graph = load_input_graph(input_name)
    (distfactor.vsp(graph, RANK) if method_name == "vsp" else distfactor.hvsp(graph)).save(path)
    return path


def sample_nodes(input_name, count=QUERY_COUNT):
    """Return the ids of `count` random nodes of `input_name` that have a factor."""
    table = pq.read_table(save_result(input_name, "vsp") / "nodes.parquet", columns=["node", "factor"]).drop_null()
    return np.random.default_rng(0).choice(table["node"].to_numpy(), count, replace=False).tolist()


def measure_median_call(function, arguments):
    """Return the median seconds of `function` over `arguments`, after one untimed call, and its last value."""
    function(arguments[0])
    durations = []
    for argument in arguments[1:]:
        start_time = time.perf_counter()
        value = function(argument)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations), value


def compare_with_duckdb(input_name, query_function, sql, directory, arguments, column):
    """Time `query_function` against `sql` on the Parquet files of `directory`, and check that `column` agrees."""
    connection = duckdb.connect()
    connection.execute("SET parquet_metadata_cache = true")
    connection.read_parquet(str(directory / "part-*.parquet")).create_view("source")
    seconds, answer = measure_median_call(query_function, arguments)
    peer_seconds, peer_answer = measure_median_call(lambda value: connection.execute(sql, [value]).df(), arguments)
    np.testing.assert_allclose(np.sort(answer[column]), np.sort(peer_answer[column]), rtol=1e-5)
    return [Comparison(load_input_graph(input_name).edges, seconds, peer_seconds, "DuckDB", "same answer")]


def compare_node_lookup(input_name, interface):
    """Time `get_nodes` for one node of a `vsp` result."""
    path = save_result(input_name, "vsp")
    sql = "SELECT * FROM source WHERE node = $1"
    nodes = sample_nodes(input_name)
    return compare_with_duckdb(input_name, distfactor.load(path).get_nodes, sql, path / "nodes.parquet", nodes, "z1")


def compare_member_lookup(input_name, interface):
    """Time `get_members` for the 100 most important members of a leaf of an `hvsp` result."""
    path = save_result(input_name, "hvsp")
    result = distfactor.load(path)
    leaf_paths = [leaf.path for leaf in result.tree.leaves[:QUERY_COUNT]]
    sql = "SELECT node, importance FROM source WHERE community = $1 ORDER BY importance DESC LIMIT 100"

    def get_members(leaf_path):
        return result.get_members(leaf_path, 100).compute()

    return compare_with_duckdb(input_name, get_members, sql, path / "nodes.parquet", leaf_paths, "importance")


def compare_neighbor_lookup(input_name, interface):
    """Time `get_neighbors` for one node, once the graph has its index."""
    sql = "SELECT DISTINCT if(src = $1, dst, src) AS neighbor FROM source WHERE src = $1 OR dst = $1"
    get_neighbors = load_input_graph(input_name).get_neighbors
    edge_directory = INPUTS[input_name].get_path()
    return compare_with_duckdb(input_name, get_neighbors, sql, edge_directory, sample_nodes(input_name), "neighbor")


def compare_similar_node(input_name, interface):
    """Time `find_similar` for one node, once the result has its index."""
    path = save_result(input_name, "vsp")
    dot_product = " + ".join(f"a.{column} * b.{column}" for column in LOADING_COLUMNS)
    squared_norm = " + ".join(f"{column} * {column}" for column in LOADING_COLUMNS)
    sql = f"""WITH normed AS NOT MATERIALIZED (SELECT *, sqrt({squared_norm}) AS norm FROM source)
        SELECT a.node, ({dot_product}) / (a.norm * b.norm) AS similarity
        FROM normed a, (SELECT * FROM normed WHERE node = $1) b
        WHERE a.node != $1 AND a.norm > 0 ORDER BY similarity DESC LIMIT {NEIGHBOR_COUNT}"""
    find_similar = distfactor.load(path).find_similar
    nodes = sample_nodes(input_name)
    return compare_with_duckdb(input_name, find_similar, sql, path / "nodes.parquet", nodes, "similarity")


def compare_similar_batch(input_name, interface):
    """Time `load` and `find_similar` for `BATCH_SIZE` nodes against reading the loadings into SciPy's k-d tree."""
    path = save_result(input_name, "vsp")
    nodes = sample_nodes(input_name, BATCH_SIZE)

    def find_peer_similarities():
        """Return the cosines of each node's nearest neighbours, from Euclidean distances between unit vectors."""
        loadings = pd.read_parquet(path / "nodes.parquet", columns=["node", *LOADING_COLUMNS]).set_index("node")
        directions = np.ascontiguousarray(loadings, np.float64)
        directions /= np.sqrt(np.maximum(np.vecdot(directions, directions), 1e-300))[:, None]
        tree = KDTree(directions, leafsize=64, compact_nodes=False, balanced_tree=False)
        distances, _ = tree.query(directions[loadings.index.get_indexer(nodes)], NEIGHBOR_COUNT + 1, workers=-1)
        return 1 - distances[:, 1:].ravel() ** 2 / 2

    run = measure_fastest_call(lambda: distfactor.load(path).find_similar(nodes, NEIGHBOR_COUNT))
    peer_run = measure_fastest_call(find_peer_similarities)
    np.testing.assert_allclose(run.value["similarity"], peer_run.value, atol=1e-6)
    edge_count = load_input_graph(input_name).edges
    return [Comparison(edge_count, run.seconds, peer_run.seconds, "pandas and SciPy's KDTree", "same answer")]


def measure_recommendations(input_name, interface):
    """Time `recommend_targets` for one node, without its neighbours."""
    graph = load_input_graph(input_name)
    recommend = functools.partial(distfactor.load(save_result(input_name, "vsp")).recommend_targets, graph=graph)
    return [Comparison(graph.edges, measure_median_call(recommend, sample_nodes(input_name))[0])]


def measure_partition_scores(input_name, interface):
    """Time `evaluate_partition` for an `hvsp` result, with the planted labels."""
    graph = load_input_graph(input_name)
    result = distfactor.load(save_result(input_name, "hvsp"))
    truth_path = INPUTS[input_name].get_path() / "_labels.parquet"
    run = measure_fastest_call(lambda: distfactor.evaluate_partition(graph, result, truth_path))
    return [Comparison(graph.edges, run.seconds)]


def measure_subgraph_extraction(input_name, interface):
    """Time `extract_subgraph` for the first leaf of an `hvsp` result."""
    graph = load_input_graph(input_name)
    result = distfactor.load(save_result(input_name, "hvsp"))
    members = result.get_members(result.tree.leaves[0].path)
    run = measure_fastest_call(lambda: graph.extract_subgraph(members))
    return [Comparison(graph.edges, run.seconds, accuracy=f"{run.value.shape[0]:,} nodes")]


def compare_report(input_name, interface):
    """Compare the time of `report` on a saved vsp result with that of pandas and Matplotlib."""
    path = save_result(input_name, "vsp")
    with open_scratch_directory() as scratch:
        run = measure_fastest_call(lambda: distfactor.report(path, scratch / "report.html"))
        peer_run = measure_fastest_call(lambda: baselines.write_vsp_report(path, scratch / "peer"))
    edge_count = load_input_graph(input_name).edges
    return [Comparison(edge_count, run.seconds, peer_run.seconds, "pandas and Matplotlib", "same plot types")]
