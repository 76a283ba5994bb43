"""Matrix input and output, and graphs from NetworkX and igraph."""

import gzip

import dask.array as da
import igraph
import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import sparse
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor import InputError, read_graph
from distfactor.graph import adjacency as adjacency_module
from tests.graph.expected import build_expected_entries, read_ids, read_names
from tests.support import generate_planted_edges, read_entries

pytestmark = pytest.mark.usefixtures("interpreted_sparse_kernels")


def generate_random_matrix(shape, seed=0):
    """Return a dense array with 10 % non-zeros, whose last two rows and columns are empty."""
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 9, shape) * (rng.random(shape) < 0.1) * 1.0
    dense[-2:] = 0
    dense[:, -2:] = 0
    return dense


def compute_dense_adjacency(graph):
    return graph.adjacency.compute().todense()


MATRIX_CONVERTERS = {
    "NumPy": np.asarray,
    "uint8 CSR": lambda dense: scipy.sparse.csr_matrix(dense.astype(np.uint8)),
    "float32 CSC": lambda dense: scipy.sparse.csc_array(dense.astype(np.float32)),
    "COO": scipy.sparse.coo_array,
    "LIL": scipy.sparse.lil_matrix,
    "DOK": scipy.sparse.dok_array,
    "BSR": lambda dense: scipy.sparse.bsr_array(dense, blocksize=(2, 2)),
    "pydata": sparse.COO.from_numpy,
    "Dask, dense": lambda dense: da.from_array(dense, (13, 7)),
    "Dask, pydata": lambda dense: da.from_array(dense, (13, 7)).map_blocks(sparse.COO.from_numpy),
    "Dask, SciPy": lambda dense: da.from_array(dense, (13, 7)).map_blocks(scipy.sparse.csr_array),
}


@pytest.mark.parametrize("matrix_format", MATRIX_CONVERTERS)
def test_matrix_input_keeps_its_entries_and_infers_kind(matrix_format):
    square = generate_random_matrix((20, 20))
    for kind, dense in {"undirected": square + square.T, "directed": square, "bipartite": square[:, :14]}.items():
        graph = read_graph(MATRIX_CONVERTERS[matrix_format](dense))
        assert (graph.kind, graph.shape) == (kind, dense.shape)
        assert read_entries(graph) == {(i, j): dense[i, j] for i, j in zip(*dense.nonzero(), strict=True)}


@pytest.mark.parametrize("matrix_format", ["COO", "Dask, pydata"])
def test_results_keep_matrix_row_order(execution_backend, matrix_format):
    dense = generate_random_matrix((150, 90))
    matrix = MATRIX_CONVERTERS[matrix_format](dense)
    result = distfactor.svd(matrix.rechunk(50) if hasattr(matrix, "dask") else matrix, 3, tol=1e-9)
    u, singular_values, vt = np.linalg.svd(dense)
    actual = result.u.compute() * result.singular_values @ result.v.compute().T
    assert_allclose(actual, u[:, :3] * singular_values[:3] @ vt[:3], atol=1e-6)
    assert result.nodes["node"].compute().tolist() == list(range(150))


def test_duplicate_coordinates_are_summed_without_modifying_input():
    matrix = scipy.sparse.csr_array((np.ones(256, np.uint8), np.ones(256, int), [0, 256, 256]), (2, 2))
    for matrix_input in (matrix, matrix.tocoo()):
        assert read_entries(read_graph(matrix_input)) == {(0, 1): 256}
        assert matrix_input.nnz == 256


def test_symmetry_detection_ignores_stored_zeros_and_duplicates():
    matrix = scipy.sparse.coo_array(([1.0, 1.0, 2.0, 0.0], ([0, 0, 1, 0], [1, 1, 0, 2])), (3, 3))
    for matrix_input in (matrix, matrix.tocsr()):
        assert read_graph(matrix_input).kind == "undirected"


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (np.triu(np.ones((3, 3))), {"kind": "undirected"}, "not symmetric"),
        (np.ones((3, 4)), {"kind": "directed"}, "not square"),
        (np.ones((3, 3)), {"weight": False}, "weight does not apply to a matrix"),
        (np.zeros((3, 3)), {}, "empty"),
        (np.zeros((0, 0)), {}, "empty"),
        (np.ones(3), {}, "2-D"),
        (np.ones((3, 3), complex), {}, "real"),
        (np.array([[np.nan, 1], [1, np.inf]]), {}, "2 NaN or infinite"),
        (np.array([[0, 1], [1, 2], [2, 3], [3, 0]]), {}, "may be a list of edges"),
        (sparse.full((3, 3), 1.0), {}, "fill value"),
        (scipy.sparse.coo_array((3 * 10**9, 3)), {}, "above the limit"),
    ],
)
def test_read_graph_rejects_invalid_matrices(matrix, options, message):
    with pytest.raises(InputError, match=message):
        read_graph(matrix, **options)


@pytest.mark.parametrize("kind", ["undirected", "bipartite"])
def test_adjacency_is_lazy_array_in_node_order(execution_backend, monkeypatch, rng, kind):
    monkeypatch.setattr(adjacency_module, "_CHUNK_ROW_BYTES", 1 << 9)
    edges = generate_planted_edges(150, edge_count=1500).assign(weight=rng.integers(1, 5, 1500))
    with distfactor.configure(bucket_rows=64):
        graph = read_graph(edges, kind=kind, repeats="sum")
    matrix_by_id = scipy.sparse.coo_array((edges["weight"], (edges["src"], edges["dst"]))).toarray()
    if kind == "undirected":
        matrix_by_id = matrix_by_id + matrix_by_id.T - np.diag(matrix_by_id.diagonal())
    dense = matrix_by_id[np.ix_(graph.nodes["node"].compute(), graph.targets["node"].compute())]

    adjacency = graph.adjacency
    vectors = rng.normal(size=(150, 2))
    assert isinstance(adjacency, da.Array) and adjacency.numblocks[0] > 1
    assert isinstance(adjacency.blocks[0, 0].compute(), sparse.COO)
    assert_array_equal(adjacency.compute().todense(), dense)
    assert_array_equal(adjacency.sum(axis=1).compute().todense(), dense.sum(axis=1))
    assert float(adjacency.sum().compute()) == dense.sum()
    assert_array_equal(adjacency[50:70, 3::2].compute().todense(), dense[50:70, 3::2])
    assert_allclose((adjacency @ vectors).compute(), dense @ vectors, atol=1e-12)
    result = distfactor.svd(2 * adjacency, 2, tol=1e-8)
    assert_allclose(result.singular_values, 2 * np.linalg.svd(dense, compute_uv=False)[:2])
    assert_allclose(2 * dense @ result.v.compute(), result.u.compute() * result.singular_values, atol=1e-5)


def test_fill_value_is_serialized_by_worker_that_read_no_chunk(client):
    client.restart()
    assert read_graph(np.eye(3)).adjacency.shape == (3, 3)
    assert float(client.submit(sparse.full, (), 3.0).result()) == 3


def test_adjacency_outlives_its_graph():
    adjacency = read_graph(np.eye(3)).adjacency
    assert_array_equal(adjacency.compute().todense(), np.eye(3))


MATRIX_MARKET_TEXT = "%%MatrixMarket matrix coordinate pattern symmetric\n% a path\n4 4 2\n2 1\n3 2\n"


def test_read_graph_reads_mtx_and_npz_files(write_file, tmp_path):
    for path in (
        write_file(MATRIX_MARKET_TEXT, "a.mtx"),
        write_file(gzip.compress(MATRIX_MARKET_TEXT.encode()), "a.MTX.gz"),
    ):
        graph = read_graph(path)
        assert (graph.kind, graph.shape) == ("undirected", (4, 4))
        assert read_entries(graph) == build_expected_entries([(0, 1), (1, 2)])
    dense = generate_random_matrix((20, 12))
    matrix = scipy.sparse.csr_array(dense)
    scipy.io.mmwrite(tmp_path / "b.mtx", matrix)
    scipy.sparse.save_npz(tmp_path / "b.npz", matrix)
    for name in ("b.mtx", "b.npz"):
        assert_array_equal(compute_dense_adjacency(read_graph(tmp_path / name)), dense)


def test_read_graph_rejects_damaged_matrix_files(write_file, tmp_path):
    np.savez(tmp_path / "dense.npz", np.eye(2))
    np.savez(tmp_path / "index_out_of_bounds.npz", format="csr", shape=(2, 2), data=[1], indices=[9], indptr=[0, 1, 1])
    content_by_filename = {
        "truncated.mtx": MATRIX_MARKET_TEXT[:-4],
        "index_out_of_bounds.mtx": MATRIX_MARKET_TEXT[:-4] + "9 1\n",
        "missing_header.mtx": "1 2\n",
        "text.npz": "1 2",
    }
    paths = [write_file(text, name) for name, text in content_by_filename.items()]
    for path in [*paths, tmp_path / "dense.npz", tmp_path / "index_out_of_bounds.npz"]:
        with pytest.raises(InputError, match="damaged, or is not a sparse matrix"):
            read_graph(path)
    with pytest.raises(InputError, match="does not exist"):
        read_graph(tmp_path / "absent.mtx")


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
def test_networkx_input_matches_networkx_adjacency(graph_class):
    network = graph_class()
    network.add_weighted_edges_from([("a", "b", 2), ("b", "a", 0.5), ("c", "c", 3), ("a", "b", 4)])
    network.add_edge("b", "c")
    network.add_node("isolated", label="Nobody")
    graph = read_graph(network)
    assert graph.kind == ("directed" if network.is_directed() else "undirected")
    assert_array_equal(compute_dense_adjacency(graph), nx.to_numpy_array(network, read_ids(graph.rows)))
    assert read_names(graph.rows) == {"a": None, "b": None, "c": None, "isolated": "Nobody"}
    assert set(read_entries(read_graph(network, weight=False)).values()) == {1}


def test_igraph_input_matches_igraph_adjacency():
    network = igraph.Graph(5, [(0, 1), (1, 0), (2, 1), (0, 1)], directed=True, edge_attrs={"calls": [1, 2, 3, 4]})
    dense = network.get_adjacency_sparse("calls").toarray()
    graph = read_graph(network, weight="calls")
    order = read_ids(graph.rows)
    assert_array_equal(compute_dense_adjacency(graph), dense[np.ix_(order, order)])
    network.vs["name"] = list("abcde")
    network.to_undirected(False)
    assert read_entries(read_graph(network, weight="calls")) == build_expected_entries([("a", "b", 7), ("b", "c", 3)])


def test_bipartite_network_sides_follow_node_attribute():
    network = nx.Graph([("x", "ann"), ("bob", "x"), ("bob", "y")])
    network.add_node("z")
    nx.set_node_attributes(network, {node: int(len(node) == 1) for node in network}, "bipartite")
    igraph_network = igraph.Graph.Bipartite([1, 0, 0, 1, 1], [(0, 1), (2, 0), (2, 3)])
    igraph_network.vs["name"] = list(network)
    for graph_input in (network, igraph_network):
        graph = read_graph(graph_input, kind="bipartite")
        assert (graph.shape, read_entries(graph)) == ((2, 3), {("ann", "x"): 1, ("bob", "x"): 1, ("bob", "y"): 1})


def test_svd_accepts_networkx_graph():
    network = nx.karate_club_graph()
    expected = np.linalg.svd(nx.to_numpy_array(network), compute_uv=False)[:2]
    assert_allclose(distfactor.svd(network, 2, tol=1e-8).singular_values, expected)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (nx.grid_2d_graph(2, 2), {}, "of type tuple"),
        (nx.Graph([(1, "1")]), {}, "int and str"),
        (nx.Graph([(-1, 2**63)]), {}, "neither int64 nor uint64"),
        (nx.empty_graph(3), {}, "empty"),
        (nx.path_graph(3), {"weight": "calls"}, "attribute 'calls'"),
        (nx.Graph([(1, 2, {"weight": "heavy"})]), {}, "must be numeric"),
        (nx.path_graph(3), {"kind": "directed"}, "input graph is undirected"),
        (nx.path_graph(3), {"kind": "bipartite"}, "attribute 'bipartite'"),
        (nx.path_graph(3), {"source": "a"}, "does not apply"),
        (igraph.Graph(2, [(0, 1)], vertex_attrs={"name": ["a", "a"]}), {}, "duplicate value 'a'"),
    ],
)
def test_read_graph_rejects_invalid_networks(network, options, message):
    with pytest.raises(InputError, match=message):
        read_graph(network, **options)
