"""Ingestion and factorisation with the default bucket sizes, which other tests override with `bucket_rows`."""

from contextlib import ExitStack

import distributed
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.sparse.linalg import eigsh

import distfactor
from distfactor.engine import IN_PROCESS_MAX_ENTRIES
from distfactor.runtime.partitioning import MAX_BUCKET_ROWS
from tests.graph.expected import read_ids
from tests.support import generate_planted_edges, to_symmetric_matrix

# Two buckets of the maximum size, so the row and column indices of tile entries use all 16 bits.
NODE_COUNT = 2 * MAX_BUCKET_ROWS
EDGE_COUNT = 200_000
RANK = 4


@pytest.mark.parametrize("worker_count", [0, 2], ids=["in-process", "cluster"])
def test_default_buckets_ingest_and_svd_match_scipy(request, tmp_path, worker_count):
    edges = generate_planted_edges(NODE_COUNT, block_count=2, edge_count=EDGE_COUNT)
    # Two hubs separate the leading singular values from the bulk, which reduces both solvers' iteration counts.
    edges.loc[:2999, "src"] = 0
    edges.loc[3000:3999, "src"] = NODE_COUNT - 1
    edges.to_parquet(tmp_path / "edges.parquet")
    with ExitStack() as stack:
        if worker_count:
            stack.enter_context(distributed.Client(request.getfixturevalue("two_workers")))
        graph = distfactor.read_graph(tmp_path / "edges.parquet", nodes=np.arange(NODE_COUNT))
        assert graph.facts.entry_count > IN_PROCESS_MAX_ENTRIES
        assert graph.create_executor().resources.worker_count == max(worker_count, 1)
        result = distfactor.svd(graph, RANK, tol=1e-8)
        u = result.u.compute()
        v = result.v.compute()
        row, column, _ = graph.rows.tiles.load_rows(graph.rows.axis.split(1)[0]).to_coordinates()
        ids = read_ids(graph.rows)

    assert (graph.rows.axis.bucket_count, graph.rows.axis.bucket_rows) == (2, MAX_BUCKET_ROWS)
    expected_matrix = scipy.sparse.csr_array(to_symmetric_matrix(edges))[ids][:, ids]
    actual_matrix = scipy.sparse.csr_array((np.ones(len(row)), (row, column)), graph.shape)
    assert (expected_matrix != actual_matrix).nnz == 0
    eigenvalues = eigsh(expected_matrix, RANK, return_eigenvectors=False, rng=0)
    assert_allclose(result.singular_values, np.sort(np.abs(eigenvalues))[::-1], rtol=1e-8)
    assert_allclose(expected_matrix @ v, u * result.singular_values, atol=1e-6)
