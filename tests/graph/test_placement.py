"""A placement changes the traffic and the speed of solvers, and nothing else."""

import json

import distributed
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distfactor
from distfactor.cli import cli
from distfactor.engine import Placement, Tall, multiply_tiles
from distfactor.engine.dask_backend.cluster import get_worker_statistics
from distfactor.errors import DamagedFileError, InputError
from distfactor.graph.placement import node_order, selection
from distfactor.runtime.partitioning import AxisPartition, Resources
from tests.engine.helpers import start_threaded_cluster
from tests.support import generate_planted_edges, index_by_id

NODE_COUNT = 1000


def generate_local_edges(node_count=NODE_COUNT, seed=0):
    """Return weighted edges, of which 97 % join nodes at most 12 apart. Low ids have more, and node 0 is a hub."""
    rng = np.random.default_rng(seed)
    sources = np.concatenate([np.arange(node_count), (rng.random(7 * node_count) ** 1.5 * node_count).astype(int)])
    offsets = np.where(
        rng.random(len(sources)) < 0.97,
        rng.integers(13, size=len(sources)),
        rng.integers(node_count, size=len(sources)),
    )
    targets = (sources + offsets) % node_count
    targets[:node_count:20] = 0
    return pd.DataFrame({"src": sources, "dst": targets, "weight": rng.uniform(0.5, 2, len(sources))})


def to_matrix(tiles):
    rows, columns, weights = tiles.load_rows(tiles.rows.split(1)[0]).to_coordinates()
    weights = np.ones(len(rows)) if weights is None else weights
    return scipy.sparse.csr_array((weights, (rows, columns)), (tiles.rows.size, tiles.columns.size))


def count_received_bytes(client):
    return sum(worker["received_bytes"] for worker in client.run(get_worker_statistics).values())


@pytest.fixture(scope="module", params=["undirected", "directed"])
def graphs(request, tmp_path_factory):
    """A graph with locality, and its store with a placement by id. Only the directed graph has weights."""
    kind = request.param
    with distfactor.configure(bucket_rows=48):
        graph = distfactor.read_graph(
            generate_local_edges(), kind=kind, weight="weight" if kind == "directed" else False
        )
        return graph, graph.save(tmp_path_factory.mktemp("store"), placement="id")


@pytest.fixture(autouse=True)
def _use_placement_in_process(monkeypatch):
    monkeypatch.setattr("distfactor.linalg.reordering.MIN_SINGLE_WORKER_ROWS", 0)


@pytest.fixture(scope="module")
def four_workers():
    with start_threaded_cluster(4, threads_per_worker=1, memory_limit=0) as cluster:
        yield cluster


@pytest.fixture
def threaded_client(four_workers):
    with distributed.Client(four_workers) as client, distfactor.configure(bucket_rows=48):
        yield client


def test_placed_tiles_are_the_matrix_in_id_order(graphs):
    graph, store = graphs
    reordering = store.reordering
    order = np.argsort(graph.nodes.compute()["node"].to_numpy())
    expected = to_matrix(graph.rows.tiles)[order][:, order]
    assert (to_matrix(reordering.tiles) != expected).nnz == 0
    assert (to_matrix(reordering.transposed_tiles) != expected.T).nnz == 0
    assert np.array_equal(to_matrix(reordering.permutation).indices, order)
    assert np.array_equal(to_matrix(reordering.inverse_permutation).indices, np.argsort(order))
    assert store.facts.fingerprint == graph.facts.fingerprint
    assert store.nodes.compute().equals(graph.nodes.compute())


@pytest.mark.parametrize("bucket_bytes", [1, 10**9], ids=["one-block-each", "many-blocks"])
def test_product_sends_exactly_the_boundary_rows(graphs, threaded_client, rng, monkeypatch, bucket_bytes):
    reordering = graphs[1].reordering
    monkeypatch.setattr(Resources, "block_bytes", 4 * 10**9)
    matrix = to_matrix(reordering.tiles)
    values = rng.normal(size=(NODE_COUNT, 4))
    with distfactor.engine.Session(bucket_bytes) as session:
        x = reordering.permute_rows(Tall.from_array(session, reordering.original_axis, values))
        permuted_values = x.to_array()
        assert np.array_equal(reordering.restore_rows(x).to_array(), values)
        assert_allclose(multiply_tiles(reordering.tiles, x).to_array(), matrix @ permuted_values, atol=1e-12)
        initial_bytes = count_received_bytes(threaded_client)
        multiply_tiles(reordering.tiles, x).reduce(len)
        worker_rows = session.placement.get_worker_ranges(x.axis)
    owners = np.repeat(range(4), [rows.size for rows in worker_rows])
    expected_rows = sum(
        np.count_nonzero(owners[np.unique(matrix[rows.start : rows.stop].indices)] != worker)
        for worker, rows in enumerate(worker_rows)
    )
    assert count_received_bytes(threaded_client) - initial_bytes == expected_rows * values[0].nbytes
    assert reordering.estimate_boundary_rows(4) == pytest.approx(expected_rows, rel=0.25)


@pytest.mark.parametrize("uses_cluster", [False, True])
def test_results_are_those_without_a_placement(graphs, request, uses_cluster):
    graph, store = graphs
    options = {"degree_normalize": True, "center": graph.kind == "directed", "tol": 1e-2}
    expected_svd = distfactor.svd(graph, 3, **options)
    walk_options = {
        "seeds": [0, 500],
        **({"discount": 0.3} if graph.kind == "directed" or uses_cluster else {"moments": 2}),
    }
    expected_times = index_by_id(distfactor.hitting_times(graph, **walk_options).nodes)
    client = request.getfixturevalue("threaded_client") if uses_cluster else None
    initial_bytes = client and count_received_bytes(client)
    actual_svd = distfactor.svd(store, 3, **options)
    if client:
        plan = distfactor.plan(store, 3, tol=1e-2)
        assert (plan.placement, plan.grid) == ("id", (4, 1))
        grid_bytes = distfactor.plan(graph, 3, tol=1e-2).network_per_pass
        actual_bytes = (count_received_bytes(client) - initial_bytes) / actual_svd.passes
        assert actual_bytes < grid_bytes / 2
        assert plan.network_per_pass == pytest.approx(actual_bytes, rel=0.25)
    actual_times = distfactor.hitting_times(store, **walk_options).nodes
    # The iterates are equal up to rounding, so the results agree far more closely than `tol` requires.
    assert actual_svd.passes == expected_svd.passes
    assert_allclose(actual_svd.u.compute(), expected_svd.u.compute(), atol=1e-8)
    assert_allclose(actual_svd.v.compute(), expected_svd.v.compute(), atol=1e-8)
    pd.testing.assert_frame_equal(index_by_id(actual_times), expected_times, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"split": "hcd-spec", "regularize": True}], ids=["hvsp", "regularized"])
@pytest.mark.exhaustive_cases("hvsp")
def test_first_split_is_unchanged_and_moves_fewer_bytes(threaded_client, tmp_path, options):
    second_component = pd.DataFrame({"src": [NODE_COUNT], "dst": [NODE_COUNT + 1]})  # the solver masks these rows
    graph = distfactor.read_graph(pd.concat([generate_local_edges()[["src", "dst"]], second_component]))
    tables, byte_counts = [], []
    for source in (graph, graph.save(tmp_path, placement="id")):
        initial_bytes = count_received_bytes(threaded_client)
        tables.append(index_by_id(distfactor.hvsp(source, depth=1, refine=False, **options).nodes))
        byte_counts.append(count_received_bytes(threaded_client) - initial_bytes)
    assert tables[0]["community"].nunique() == 3
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    assert byte_counts[1] < byte_counts[0] / 2


def test_solver_resumes_on_a_placement_and_accepts_a_warm_start(graphs, tmp_path, monkeypatch, caplog):
    graph, store = graphs
    expected = distfactor.svd(graph, 2, tol=1e-8)
    distfactor.configure(work_dir=tmp_path, checkpoint_seconds=0)

    def interrupt_solver(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distfactor.engine.Session, "rebalance_if_workers_changed", interrupt_solver)
        distfactor.svd(store, 2, tol=1e-8)
    with caplog.at_level("INFO", "distfactor"):
        assert_allclose(distfactor.svd(store, 2, tol=1e-8).u.compute(), expected.u.compute(), atol=1e-6)
    assert "Resuming svd" in caplog.text
    distfactor.configure(checkpoint_seconds=1000)
    assert distfactor.svd(store, 2, start=expected).passes == distfactor.svd(graph, 2, start=expected).passes


def test_store_keeps_drops_and_verifies_its_placement(graphs, tmp_path):
    store = graphs[1]
    assert store.save(tmp_path / "copy").reordering.fingerprint == store.reordering.fingerprint
    assert "placement           by id" in CliRunner().invoke(cli, ["info", str(tmp_path / "copy")]).output
    manifest = json.loads((tmp_path / "copy" / "graph.json").read_text())
    manifest["placement"]["bucket_rows"] += 1
    (tmp_path / "copy" / "graph.json").write_text(json.dumps(manifest))
    with pytest.raises(DamagedFileError):
        distfactor.read_graph(tmp_path / "copy")
    arguments = ["ingest", store.directory.path, "-o", str(tmp_path / "copy"), "--placement", "none"]
    assert CliRunner().invoke(cli, arguments).exit_code == 0
    assert distfactor.read_graph(tmp_path / "copy").reordering is None
    assert not list((tmp_path / "copy").glob("p*"))


@pytest.mark.parametrize(
    ("structure", "expected"),
    [("integer ids", "id"), ("string ids", "id"), ("matrix", "id"), ("shuffled ids", "communities"), ("none", None)],
)
def test_automatic_placement_is_chosen_only_where_it_pays(tmp_path, monkeypatch, rng, structure, expected):
    monkeypatch.setattr(selection, "_MIN_NODES", 0)
    monkeypatch.setattr(node_order, "_MIN_BUCKET_ROWS", 64)
    monkeypatch.setattr(selection, "_SUFFICIENT_TRAFFIC_RATIO", 1 / 4)
    if expected != "communities":
        monkeypatch.setattr(distfactor.hooks, "find_communities", None)  # computing them would be wasted
    edges = generate_local_edges(2048)[["src", "dst"]]
    graph_input = {
        "integer ids": edges,
        "string ids": edges.map("page/{:05d}".format),
        "matrix": scipy.sparse.coo_array((np.ones(len(edges)), (edges["src"], edges["dst"])), (2048, 2048)),
        "shuffled ids": edges.map(rng.permutation(2048).item),
        "none": generate_planted_edges(2048, 4, 16_000),
    }[structure]
    reordering = distfactor.read_graph(graph_input).save(tmp_path, placement="auto").reordering
    assert (reordering and reordering.method) == expected
    if reordering:
        assert reordering.estimate_boundary_rows(16) < 2 * 2048
        placement = Placement(Resources(4, 1, 10**10), 1)
        assert placement.compute_max_load(reordering.tiles.rows) < 1.15 / 4
        assert reordering.is_faster(placement)
        assert reordering.is_faster(Placement(Resources(1, 1, 10**10), 1)) == (structure != "matrix")


def test_placement_without_locality_is_not_used_on_a_cluster(tmp_path):
    with distfactor.configure(bucket_rows=48):
        store = distfactor.read_graph(generate_planted_edges(1000, 4, 16_000)).save(tmp_path, placement="id")
    assert distfactor.plan(store, 4, workers=16, memory_limit="1GB").placement is None


def test_invalid_placement_is_rejected_without_output(tmp_path):
    edges = generate_planted_edges()
    with pytest.raises(InputError, match="placement must be"):
        distfactor.read_graph(edges).save(tmp_path / "store", placement="hash")
    with pytest.raises(InputError, match="requires non-negative weights"):
        distfactor.read_graph(edges.assign(weight=-1), repeats="max").save(tmp_path / "store", placement="communities")
    assert not (tmp_path / "store").exists()


@given(loads=st.lists(st.integers(1, 1000), min_size=1, max_size=200), worker_count=st.integers(1, 40))
def test_workers_own_consecutive_ranges_of_nearly_equal_load(loads, worker_count):
    axis = AxisPartition(10 * len(loads) - 3, 10, tuple(loads))
    placement = Placement(Resources(worker_count, 2, 10**10), 1)
    worker_rows = placement.get_worker_ranges(axis)
    assert [bucket for rows in worker_rows for bucket in rows.buckets] == list(range(len(loads)))
    blocks = placement.get_blocks(axis)
    for index, block in enumerate(blocks):
        assert block.size and block.buckets.start in worker_rows[placement.get_owner(index, len(blocks))].buckets
    assert placement.compute_max_load(axis) * sum(loads) <= sum(loads) / placement.worker_count + 2 * max(loads)


def test_placement_keeps_weights_if_most_stripes_store_none(tmp_path):
    weights = np.where(np.arange(499) == 250, 2.0, 1.0)
    with distfactor.configure(bucket_rows=48, threads=3):
        graph = distfactor.read_graph(
            pd.DataFrame({"src": np.arange(499), "dst": np.arange(1, 500), "weight": weights})
        )
        placed_matrix = to_matrix(graph.save(tmp_path / "store", placement="id").reordering.tiles)
    assert_allclose(placed_matrix.toarray(), np.diag(weights, 1) + np.diag(weights, -1))
