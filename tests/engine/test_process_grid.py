"""Folds on a process grid in which each worker has several row blocks, against dense products."""

import distributed
import numpy as np
import pytest

import distfactor
from distfactor.engine import Session, Tall, multiply_tiles
from distfactor.engine.execution.process_grid import GridCell
from distfactor.linalg.linear_systems.dirichlet_system import multiply_compensated
from tests.engine.helpers import start_threaded_cluster

NODE_COUNT = 1300  # a full row is above the threshold of a high-degree row


@pytest.mark.parametrize("worker_count", [4, 9])
def test_folds_over_grouped_peer_blocks_match_dense_product(worker_count, rng):
    matrix = rng.random((NODE_COUNT, NODE_COUNT)) * (rng.random((NODE_COUNT, NODE_COUNT)) < 0.01)
    matrix[rng.choice(NODE_COUNT, 20)] = 1
    x = rng.normal(size=(NODE_COUNT, 2))
    with distfactor.configure(bucket_rows=45):
        tiles = distfactor.read_graph(matrix, kind="directed").rows.tiles
    with (
        start_threaded_cluster(worker_count, threads_per_worker=1, memory_limit="4GB") as cluster,
        distributed.Client(cluster),
        Session(500_000_000) as session,  # a block is one bucket
    ):
        cells = [GridCell(tiles, session.placement, index, None) for index in range(worker_count)]
        assert all(max(map(len, cell.peer_block_groups)) > 1 for cell in cells)
        tall = Tall.from_array(session, tiles.columns, x).map(np.ascontiguousarray)
        product = multiply_tiles(tiles, tall).to_array()
        compensated_product = multiply_compensated(tiles, tall).to_array()
    np.testing.assert_allclose(product, matrix @ x, atol=1e-11)
    np.testing.assert_allclose(compensated_product[:, :2], matrix @ x, atol=1e-11)
