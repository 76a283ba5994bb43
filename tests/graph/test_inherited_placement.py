"""Placements that continue an earlier one, and placements of bipartite graphs."""

import distributed
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor.engine import Placement, multiply_tiles
from distfactor.engine.tall import Tall
from distfactor.graph.placement import selection
from distfactor.runtime.partitioning import Resources
from tests.engine.helpers import start_threaded_cluster
from tests.graph.test_placement import count_received_bytes, to_matrix
from tests.pipeline.support import NightlyJob, read_nodes
from tests.support import invoke_command

BLOCK_COUNT = 16
NODE_COUNT = 20 * BLOCK_COUNT


def generate_block_edges(rng, sources, target_count=NODE_COUNT, degree=4):
    """Return `degree` edges from each of `sources` to the targets in its block. Node i is in block i % 16."""
    sources = np.repeat(sources, degree)
    targets = rng.integers(target_count // BLOCK_COUNT, size=len(sources)) * BLOCK_COUNT + sources % BLOCK_COUNT
    return pd.DataFrame({"src": sources, "dst": targets})


def read_placed_ids(side, reordering):
    """Return the ids of `side` in the order of `reordering`."""
    return side.ids.read_rows(0, side.axis.size)["node"].to_numpy()[to_matrix(reordering.permutation).indices]


def assert_blocks_are_contiguous(graph):
    for side, order in zip(graph.node_sets, (graph.reordering, graph.reordering.column_order), strict=False):
        assert np.count_nonzero(np.diff(read_placed_ids(side, order) % BLOCK_COUNT)) == BLOCK_COUNT - 1


@pytest.fixture
def searches(monkeypatch):
    """The list of graphs whose communities were requested. The answer is the planted blocks."""
    searches = []

    def find_communities(graph):
        searches.append(graph)
        return [
            side.ids.map_rows(lambda rows: rows.append_column("community", [rows["node"].to_numpy() % BLOCK_COUNT]))
            for side in graph.node_sets
        ]

    monkeypatch.setattr(distfactor.hooks, "find_communities", find_communities)
    monkeypatch.setattr(selection, "_MIN_NODES", 0)
    distfactor.configure(bucket_rows=20)
    return searches


@pytest.mark.parametrize("kind", [pytest.param("undirected", marks=pytest.mark.exhaustive), "directed", "bipartite"])
def test_added_nodes_are_placed_beside_their_neighbors_without_a_search(searches, rng, tmp_path, kind):
    old_store = distfactor.read_graph(generate_block_edges(rng, range(NODE_COUNT)), kind=kind).save(
        tmp_path, placement="communities"
    )
    old_ids = read_placed_ids(old_store.rows, old_store.reordering)
    new_nodes = np.arange(NODE_COUNT, NODE_COUNT + BLOCK_COUNT)
    distant_edges = pd.DataFrame({"src": new_nodes, "dst": new_nodes + BLOCK_COUNT})  # their targets have no old edge
    graph = distfactor.add_edges(old_store, pd.concat([generate_block_edges(rng, new_nodes), distant_edges]))
    store = graph.save(tmp_path)
    assert len(searches) == 1
    assert_blocks_are_contiguous(store)
    ids = read_placed_ids(store.rows, store.reordering)
    assert np.array_equal(ids[ids < NODE_COUNT], old_ids)
    assert graph.save(tmp_path / "copy").reordering.fingerprint == store.reordering.fingerprint


@pytest.mark.parametrize("growth", ["edges", "nodes"])
def test_communities_are_found_again_after_much_growth(searches, rng, tmp_path, growth):
    graph = distfactor.read_graph(generate_block_edges(rng, range(NODE_COUNT)))
    new_edges = {
        "edges": generate_block_edges(rng, range(NODE_COUNT), degree=20),
        "nodes": generate_block_edges(rng, range(NODE_COUNT, 2 * NODE_COUNT), degree=1),
    }[growth]
    assert_blocks_are_contiguous(
        distfactor.add_edges(graph.save(tmp_path, placement="communities"), new_edges).save(tmp_path)
    )
    assert len(searches) == 2


def test_append_keeps_the_placement_of_the_store(searches, rng, tmp_path):
    def ingest(name, *options):
        generate_block_edges(rng, range(NODE_COUNT)).to_parquet(path := tmp_path / f"{name}.parquet")
        invoke_command("ingest", path, "-o", tmp_path / "store", *options)
        reordering = distfactor.read_graph(tmp_path / "store").reordering
        return reordering and reordering.method

    assert ingest("a", "--placement", "none") is None and not searches
    assert ingest("b", "--append", "--placement", "id") == "id"
    assert ingest("c", "--append") == "id"
    assert ingest("d", "--append", "--placement", "none") is None


@pytest.mark.parametrize(
    "shape", [(NODE_COUNT, 2 * NODE_COUNT), pytest.param((2 * NODE_COUNT, NODE_COUNT), marks=pytest.mark.exhaustive)]
)
def test_bipartite_placement_moves_fewer_rows_and_changes_no_result(searches, rng, tmp_path, shape):
    edges = generate_block_edges(rng, range(shape[0]), shape[1], degree=10)
    edges.loc[::20, "dst"] = rng.integers(shape[1], size=len(edges[::20]))
    graph = distfactor.read_graph(edges.assign(weight=rng.random(len(edges))), kind="bipartite")
    store = graph.save(tmp_path, placement="auto")
    reordering = store.reordering
    assert_blocks_are_contiguous(store)
    row_order, column_order = (to_matrix(order.permutation).indices for order in (reordering, reordering.column_order))
    expected_matrix = to_matrix(graph.rows.tiles)[row_order][:, column_order]
    assert (to_matrix(reordering.tiles) != expected_matrix).nnz == 0
    assert (to_matrix(reordering.transposed_tiles) != expected_matrix.T).nnz == 0
    options = {"degree_normalize": True, "center": True, "tol": 0.1}
    expected = distfactor.svd(graph, 2, **options)
    with (
        start_threaded_cluster(2, threads_per_worker=1, memory_limit=0) as cluster,
        distributed.Client(cluster) as client,
    ):
        with distfactor.engine.Session(1) as session:
            assert selection.find_reordering(store, session.placement)
            for tiles in (reordering.tiles, reordering.transposed_tiles):
                multiply_tiles(tiles, Tall.random(session, tiles.columns, 1, 0, np.float64)).reduce(len)
        # Each boundary row is one float64, after its uint32 index.
        assert count_received_bytes(client) / 12 / 2 == pytest.approx(reordering.estimate_boundary_rows(2), rel=0.05)
        actual = distfactor.svd(store, 2, **options)
    assert actual.passes == expected.passes
    assert_allclose(actual.u.compute(), expected.u.compute(), atol=1e-8)
    assert_allclose(actual.v.compute(), expected.v.compute(), atol=1e-8)


def test_bipartite_graph_without_locality_gets_no_search(searches, rng, tmp_path):
    edges = pd.DataFrame(rng.integers(1000, size=(8000, 2)), columns=["src", "dst"])
    distfactor.configure(bucket_rows=250)
    assert distfactor.read_graph(edges, kind="bipartite").save(tmp_path, placement="auto").reordering is None
    assert not searches


def test_job_places_by_the_previous_communities_only_if_that_pays(searches, rng, tmp_path, monkeypatch):
    job = NightlyJob(tmp_path, str(tmp_path / "out")).write_job_file("[steps.svd]\nrank = 2\ntol = 0.01\n[steps.hvsp]")
    edges = generate_block_edges(rng, range(NODE_COUNT), degree=8)
    distfactor.configure(bucket_rows=None)
    monkeypatch.setattr("distfactor.graph.placement.node_order._MIN_BUCKET_ROWS", 10)
    monkeypatch.setattr(selection, "_TRANSFER_COST_PER_ROW", 100)
    assert job.run_day(0, edges).run.manifest["placement"] is None
    edges = pd.concat([edges, generate_block_edges(rng, range(NODE_COUNT, NODE_COUNT + BLOCK_COUNT))])
    assert job.run_day(1, edges).run.manifest["placement"] is None  # one process sends nothing
    monkeypatch.setattr(selection, "Placement", lambda *_: Placement(Resources(16, 1, 10**10), 1))
    monkeypatch.setattr("distfactor.linalg.reordering.MIN_SINGLE_WORKER_ROWS", 0)
    edges = pd.concat([edges, generate_block_edges(rng, range(NODE_COUNT + BLOCK_COUNT, NODE_COUNT + 2 * BLOCK_COUNT))])
    run = job.run_day(2, edges).run
    assert run.manifest["placement"] == "communities" and not searches
    assert len(read_nodes(run["svd"])) == NODE_COUNT + 2 * BLOCK_COUNT
    assert_allclose(np.sort(run["svd"].singular_values)[::-1], distfactor.svd(edges, 2).singular_values, rtol=0.01)
