"""The reference script: varimax factors from Parquet to Parquet with pyarrow, pandas, SciPy and NumPy only.

Usage: python -m tests.benchmarks.reference.vsp_script EDGES RANK OUTPUT_DIRECTORY CONFIGURATION [--report]
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
from scipy.sparse.linalg import eigsh

from tests.benchmarks.reference.threaded_product import use_configuration


def read_edges(path):
    """Return the ids and the symmetric float32 CSR matrix of the Parquet edges at `path`."""
    table = pq.read_table(path, columns=["src", "dst"])
    edge_count = len(table)
    endpoints = np.concatenate([chunk.to_numpy() for column in table.columns for chunk in column.chunks])
    del table
    codes, ids = pd.factorize(endpoints, size_hint=edge_count // 8)
    del endpoints
    codes = codes.astype(np.int32)
    coordinates = (codes[:edge_count], codes[edge_count:])
    directed_matrix = scipy.sparse.csr_array((np.ones(edge_count, bool), coordinates), (len(ids), len(ids)))
    return ids, (directed_matrix + directed_matrix.T).astype(np.float32)


def rotate_varimax(loadings):
    """Return the varimax rotation of `loadings`, in the same dtype, with R's default relative tolerance of 1e-5."""
    rotation = np.eye(loadings.shape[1], dtype=loadings.dtype)
    previous_objective = 0
    for _ in range(1000):
        rotated = loadings @ rotation
        gradient = rotated * rotated
        gradient -= np.einsum("ij->j", gradient) / len(loadings)
        gradient *= rotated
        u, singular_values, vt = np.linalg.svd(loadings.T @ gradient)
        rotation = u @ vt
        if singular_values.sum() < previous_objective * (1 + 1e-5):
            break
        previous_objective = singular_values.sum()
    return loadings @ rotation


def write_report(ids, factors, vectors, singular_values, mixing_matrix, directory):
    """Write a hub table to `directory`, and plots of the scree, B, localisation and pairs of factors and vectors."""
    from matplotlib.figure import Figure

    directory.mkdir(exist_ok=True)
    hub_rows = np.concatenate([np.argpartition(-np.abs(column), 10)[:10] for column in factors.T])
    pd.DataFrame(factors[hub_rows], ids[hub_rows]).to_html(directory / "hubs.html")
    figures = [Figure(layout="constrained") for _ in range(4)]
    figures[0].subplots().plot(singular_values, "o-")
    figures[1].colorbar(figures[1].subplots().imshow(mixing_matrix))
    squares = vectors * vectors
    figures[2].subplots().plot(np.vecdot(squares, squares, axis=0), "o")
    sample_rows = np.random.default_rng(0).choice(len(ids), 1000)
    for subfigure, rows in zip(figures[3].subfigures(1, 2), (vectors[sample_rows], factors[sample_rows]), strict=True):
        grid = subfigure.add_gridspec(3, 3)
        for i, j in itertools.combinations(range(4), 2):
            subfigure.add_subplot(grid[j - 1, i]).scatter(rows[:, i], rows[:, j], 4, rasterized=True)
    for index, figure in enumerate(figures):
        figure.savefig(directory / f"{index}.svg")


if __name__ == "__main__":
    ids, matrix = read_edges(sys.argv[1])
    degrees = np.diff(matrix.indptr)
    scale = (1 / np.sqrt(degrees + degrees.mean())).astype(np.float32)
    matrix.data = np.repeat(scale, degrees) * scale[matrix.indices]
    with use_configuration(sys.argv[4]) as to_operator:
        values, vectors = eigsh(to_operator(matrix), int(sys.argv[2]), tol=1e-4)
    del matrix
    factors = rotate_varimax(vectors * np.float32(np.sqrt(len(ids))))
    factors *= np.sign(np.einsum("ij,ij,ij->j", factors, factors, factors))
    columns = {f"z{index + 1}": column for index, column in enumerate(np.ascontiguousarray(factors.T))}
    output_directory = Path(sys.argv[3])
    output_directory.mkdir(exist_ok=True)
    table = pa.table({"node": ids, "factor": np.abs(factors).argmax(axis=1) + 1, **columns})
    pq.write_table(table, output_directory / "nodes.parquet", use_dictionary=False, compression="none")
    if "--report" in sys.argv:
        rotation = vectors.T @ factors
        write_report(ids, factors, vectors, values, rotation.T * values @ rotation, output_directory)
