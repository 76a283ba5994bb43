"""Graph generators and utilities that several test modules use."""

import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import scipy.sparse

COMMAND = [sys.executable, "-m", "distfactor"]
# Options of `LocalCluster`. With `dashboard_address=None`, the scheduler's HTTP server would still bind port 8787.
LOOPBACK_CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}


def run_command(*arguments, **options):
    """Run `distfactor` with `arguments` in a subprocess, capturing its output."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def invoke_command(*arguments):
    """Run `distfactor` with `arguments` in this process, and return a `CompletedProcess`, as `run_command` does."""
    from click.testing import CliRunner

    from distfactor.cli import cli

    result = CliRunner().invoke(cli, list(map(str, arguments)), prog_name="distfactor", catch_exceptions=False)
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until it returns a true value, and return that value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.01)
    return value


def find_free_port():
    """Return a TCP port that is currently unused on loopback."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def is_listening(port):
    """Return whether a server accepts connections on the loopback `port`."""
    with socket.socket() as probe_socket:
        return probe_socket.connect_ex(("127.0.0.1", port)) == 0


def generate_planted_edges(node_count=300, block_count=3, edge_count=4000, seed=0):
    """Return an edge list from a planted partition model, in which node i is in block i % `block_count`.

    The blocks have different densities, so that the singular values are distinct.
    """
    rng = np.random.default_rng(seed)
    source_weights = 2.0 + np.arange(node_count) % block_count
    sources = rng.choice(node_count, edge_count, p=source_weights / source_weights.sum())
    same_block_targets = rng.integers(node_count // block_count, size=edge_count) * block_count + sources % block_count
    targets = np.where(rng.random(edge_count) < 0.8, same_block_targets, rng.integers(node_count, size=edge_count))
    return pd.DataFrame({"src": sources, "dst": targets})


def read_entries(graph):
    """Return `{(source id, target id): weight}` for all entries of the matrix of `graph`."""
    tiles = graph.rows.tiles
    rows, columns, weights = tiles.load_rows(tiles.rows.split(1)[0]).to_coordinates()
    row_ids = _read_ids(graph.rows)
    column_ids = _read_ids(graph.columns)
    weights = [1.0] * len(rows) if weights is None else weights.tolist()
    return {(row_ids[i], column_ids[j]): weight for i, j, weight in zip(rows, columns, weights, strict=True)}


def _read_ids(graph_axis):
    """Return the node ids of `graph_axis` as a list, in index order."""
    return graph_axis.ids.read_rows(0, graph_axis.axis.size)["node"].to_pylist()


def to_symmetric_matrix(edges):
    """Return the unweighted, symmetric adjacency matrix of the edge list `edges`."""
    size = edges.to_numpy().max() + 1
    matrix = scipy.sparse.coo_array((np.ones(len(edges)), (edges["src"], edges["dst"])), (size, size))
    return ((matrix + matrix.T) > 0).astype(float)


def normalize_degrees(dense_adjacency):
    """Return the regularized Laplacian of the array `dense_adjacency`, with the mean degrees as regularizers."""
    row_degrees = np.abs(dense_adjacency).sum(axis=1)
    column_degrees = np.abs(dense_adjacency).sum(axis=0)
    return dense_adjacency / np.sqrt(np.outer(row_degrees + row_degrees.mean(), column_degrees + column_degrees.mean()))


def index_by_id(frame):
    """Return the pandas or Dask node table `frame` in memory, indexed and sorted by node id."""
    frame = frame.compute() if hasattr(frame, "compute") else frame
    return frame.set_index("node").sort_index()
