"""SciPy baselines for loading, rank selection, Hvsp and reports. Ranks and depths are given, not estimated.

A parameter `to_operator` turns a CSR matrix into the operator that a solver multiplies by; see `use_configuration`.
"""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, eigs, eigsh

from tests.benchmarks.reference.svd_solvers import normalize_matrix
from tests.benchmarks.reference.vsp_script import write_report


def load_matrix(path, kind, text_format=None):
    """Return the ids and float32 CSR matrix of `path`. A text file needs `text_format`: (delimiter, lines to skip)."""
    if text_format:
        delimiter, skip_rows = text_format
        options = pyarrow.csv.ReadOptions(skip_rows=skip_rows, autogenerate_column_names=True)
        table = pyarrow.csv.read_csv(path, options, pyarrow.csv.ParseOptions(delimiter=delimiter))
    else:
        table = pq.read_table(path)
    edge_count = len(table)
    sources, targets = table.columns[:2]
    weights = (
        table["weight"].to_numpy().astype(np.float32) if "weight" in table.column_names else np.ones(edge_count, bool)
    )
    del table
    if kind == "bipartite":
        row, ids = _factorize_ids(sources)
        column, target_ids = _factorize_ids(targets)
        return ids, scipy.sparse.csr_array((weights, (row, column)), (len(ids), len(target_ids))).astype(np.float32)
    codes, ids = _factorize_ids(pa.chunked_array([*sources.chunks, *targets.chunks]))
    matrix = scipy.sparse.csr_array((weights, (codes[:edge_count], codes[edge_count:])), (len(ids), len(ids)))
    return ids, (matrix + matrix.T if kind == "undirected" else matrix).astype(np.float32)


def _factorize_ids(ids):
    """Return the int32 code of each of `ids`, and the distinct ids."""
    if pa.types.is_integer(ids.type):
        codes, distinct_ids = pd.factorize(ids.to_numpy(), size_hint=len(ids) // 16)
        return codes.astype(np.int32), distinct_ids
    encoded = ids.dictionary_encode().combine_chunks()
    return encoded.indices.to_numpy(), encoded.dictionary


def split_edges(matrix, rng):
    """Split the symmetric `matrix` into a training matrix with 90 % of its edges, and a test matrix."""
    upper_triangle = scipy.sparse.triu(matrix, format="coo")
    is_test = rng.random(upper_triangle.nnz, np.float32) < 0.1
    test_matrix = scipy.sparse.csr_array(
        (upper_triangle.data[is_test], (upper_triangle.row[is_test], upper_triangle.col[is_test])), matrix.shape
    )
    test_matrix = test_matrix + test_matrix.T
    return matrix - test_matrix, test_matrix


def cross_validate_eigenvalues(matrix, max_rank, split_count, to_operator):
    """Return the z-scores of the leading `max_rank` cross-validated eigenvalues, averaged over `split_count` splits."""
    rng = np.random.default_rng(0)
    z_scores = []
    for _ in range(split_count):
        training_matrix, test_matrix = split_edges(matrix, rng)
        eigenvalues, u = eigsh(to_operator(normalize_matrix(training_matrix)), max_rank, tol=1e-2, rng=0)
        u = u[:, np.argsort(-np.abs(eigenvalues))]
        standard_errors = np.sqrt(0.2 * np.vecdot(u * u, matrix @ (u * u), axis=0))
        z_scores.append(np.vecdot(u, test_matrix @ u, axis=0) / standard_errors)
    return np.mean(z_scores, axis=0)


def compute_bethe_hessian_statistics(matrix, to_operator):
    """Return the two eigenvalues that the Bethe Hessian stopping rule tests on `matrix`."""
    degrees = np.diff(matrix.indptr).astype(np.float32)
    rho = np.sqrt(degrees @ degrees / degrees.sum() - 1)
    scale = scipy.sparse.diags_array((rho**2 - 1 + degrees) ** np.float32(-0.5))
    operator = to_operator(rho * scale @ matrix @ scale)
    return eigsh(operator, 2, which="LA", tol=1e-2, rng=0, return_eigenvectors=False)


def compute_non_backtracking_statistics(matrix, to_operator):
    """Return the two eigenvalues of the non-backtracking operator of `matrix` with the largest real parts."""
    node_count = matrix.shape[0]
    excess_degrees = np.diff(matrix.indptr).astype(np.float32) - 1
    adjacency = to_operator(matrix)

    def apply_operator(x):
        """Return [[A, I − D], [I, 0]] x, the product with the reduced non-backtracking matrix."""
        return np.concatenate([adjacency @ x[:node_count] - excess_degrees * x[node_count:], x[:node_count]])

    operator = LinearOperator((2 * node_count, 2 * node_count), apply_operator, dtype=np.float32)
    return eigs(operator, 2, which="LR", tol=1e-1, rng=0, return_eigenvectors=False)


def compute_cross_validation_statistics(matrix, to_operator):
    """Return the two z-scores that the edge cross-validation stopping rule tests on `matrix`."""
    return cross_validate_eigenvalues(matrix, 2, 3, to_operator)


def bisect_recursively(matrix, depth, to_operator=aslinearoperator):
    """Return the leaf label of each node after `depth` levels of Hvsp splits of `matrix`.

    Each split runs ARPACK in float32 from the scaled degree vector, and uses the exact varimax angle.
    """
    labels = np.zeros(matrix.shape[0], np.int32)
    subgraphs = [(matrix, np.arange(matrix.shape[0], dtype=np.int32))]
    for level in range(depth):
        children = []
        for subgraph, nodes in subgraphs:
            degrees = np.diff(subgraph.indptr)
            scale = (1 / np.sqrt(degrees + degrees.mean())).astype(np.float32)
            data = np.repeat(scale, degrees) * scale[subgraph.indices]
            normalized = scipy.sparse.csr_array((data, subgraph.indices, subgraph.indptr), subgraph.shape)
            start_vector = (degrees * scale).astype(np.float32)
            x, y = eigsh(to_operator(normalized), 2, tol=1e-4, ncv=12, v0=start_vector)[1].T * len(nodes) ** 0.5
            p = x * x - y * y
            p -= p.mean()
            q = 2 * x * y
            q -= q.mean()
            angle = float(np.arctan2(2 * (p @ q), p @ p - q @ q)) / 4
            cos = np.float32(np.cos(angle))
            sin = np.float32(np.sin(angle))
            is_second_child = np.abs(y * cos - x * sin) > np.abs(x * cos + y * sin)
            labels[nodes] = 2 * labels[nodes] + is_second_child
            if level + 1 < depth:
                children += [
                    (subgraph[rows][:, rows], nodes[rows])
                    for rows in map(np.flatnonzero, (is_second_child, ~is_second_child))
                ]
        subgraphs = children
    return labels


def build_tree(matrix, depth, compute_statistics, to_operator):
    """Bisect `matrix` to `depth`, then call `compute_statistics`, if any, at every vertex as a stopping rule would."""
    labels = bisect_recursively(matrix, depth, to_operator)
    subgraphs = [(matrix, labels)]
    for level in range(depth + 1 if compute_statistics else 0):
        for subgraph, _ in subgraphs:
            compute_statistics(subgraph, to_operator)
        if level < depth:
            children = []
            for subgraph, subgraph_labels in subgraphs:
                sides = subgraph_labels >> (depth - 1 - level) & 1
                for side in (0, 1):
                    rows = np.flatnonzero(sides == side)
                    children.append((subgraph[rows][:, rows], subgraph_labels[rows]))
            subgraphs = children
    return labels


def write_vsp_report(result_directory, output_directory):
    """Read the vsp result in `result_directory` with pandas, and plot it with Matplotlib to `output_directory`."""
    summary = json.loads((result_directory / "summary.json").read_text())
    nodes = pd.read_parquet(result_directory / "nodes.parquet")
    factors = nodes.loc[:, "z1":].to_numpy()
    vectors = factors @ np.array(summary["rows"]["rotation"]).T
    write_report(nodes["node"].to_numpy(), factors, vectors, summary["singular_values"], summary["B"], output_directory)
