"""The readers of each format: variants, splits, damaged files, and matrices with node lists."""

import gzip
import sys

import dask.array as da
import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor import read_graph
from distfactor.io.open_table import open_table
from distfactor.io.text.dialect import TextOptions
from distfactor.storage.location import Location
from tests.graph.expected import build_expected_entries, read_names
from tests.io.support import get_content, get_error_message, get_expected_content
from tests.io.writers import WRITERS
from tests.support import index_by_id, invoke_command, read_entries

PATH_EDGES = [(1, 2), (2, 3)]
BANNER = "%%MatrixMarket matrix coordinate"


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("1::2::5\n2::3::4\n", {"delimiter": "::", "weight": "3"}, [(1, 2, 5), (2, 3, 4)]),
        ('src§dst\n"a§b"§c\n', {"delimiter": "§"}, [("a§b", "c")]),
        ("1\x012\n2\x013\n", {}, PATH_EDGES),
        ("P.id|P.id|since\n1|2|x\n2|3|y\n", {"source": "2", "target": "1"}, [(2, 1), (3, 2)]),
        ("#node1\tnode2\tnote\na\tb\tx\nb\tc\ty\n", {"header": True}, [("a", "b"), ("b", "c")]),
        ("# dst src weight\n2 1 5\n3 2 4\n", {}, [(1, 2, 5), (2, 3, 4)]),
        ("# u\tv\ttime\n1\t2\t7\n1\t3\t8\n", {"weight": False}, [(1, 2), (1, 3)]),
        ('src,dst,"long\nname"\n1,2,"x\n\n# y, ""z""\nw"\n2,3,u\n', {}, PATH_EDGES),
        ('src,dst\n"a\r\nb",c\n', {}, [("a\nb", "c")]),
        ('src,dst,note\n1,2,"x\n7,8,y"\n2,3,z\n', {"quotes": True}, PATH_EDGES),
        ("Links, March\n\nfrom,to\na,b\nb,c\n", {}, [("a", "b"), ("b", "c")]),
        ("src;dst\r\nZoë;René\r\n".encode("cp1252"), {"encoding": "cp1252"}, [("Zoë", "René")]),
        ("\ufeffsrc\tdst\nZoë\tRené\n".encode("utf-16-le"), {"encoding": "utf-16-le"}, [("Zoë", "René")]),
        ("001,2.0\n2,3e+00\n", {"numeric_ids": True}, PATH_EDGES),
    ],
)
def test_ordinary_text_is_read(write_file, text, options, rows):
    graph = read_graph(write_file(text), kind="directed", **options)
    assert read_entries(graph) == build_expected_entries(rows, "directed")


@pytest.mark.parametrize(
    ("name", "text", "kind", "node_count", "rows"),
    [
        ("g.graph", "% c\n4 2 11\n5 2 3\n6 1 3 3 1\n% x\n7 2 1\n8\n", "undirected", 4, [(1, 2, 3), (2, 3, 1)]),
        ("g.graph", "4 1\n\n3\n2\n", "undirected", 4, [(2, 3)]),
        ("g.col", "c x\np edge 4 2\nn 1 9\ne 1 2\ne 2 1\ne 2 3\ne 3 2\n", "undirected", 4, PATH_EDGES),
        ("g.gr", "p tw 3 2\n1 2\n2 3\n", "undirected", 3, PATH_EDGES),
        ("g.net", "*Vertices 3\n\n*Arcs\n1 2 3\n2 3\n*Edges\n", "directed", 3, [(1, 2, 3), (2, 3, 1)]),
        ("g.net", '*Vertices 3\n1 "x"\n2 "x"\n*Edgeslist\n2 1 3\n', "undirected", 3, PATH_EDGES),
        ("g.net", "*Vertices 3 1\n*Edges\n1 2\n3 1", "bipartite", 1, [(1, 2), (1, 3)]),
        (
            "g.gml",
            'graph [ node [ id 0 label "&#233;" ] node [ id 1 label "b" ] edge [ source 0 target 1 ] ]',
            "undirected",
            2,
            [("é", "b")],
        ),
        (
            "g.jsonl",
            '{"src":"2027-01-01","dst":"b","weight":1}\n\n{"dst":"c","src":"b","weight":0.5}',
            "undirected",
            3,
            [("2027-01-01", "b", 1), ("b", "c", 0.5)],
        ),
        ("g.adjlist", "1\t2,3\n4\t\\N\n", "undirected", 4, [(1, 2), (1, 3)]),
        ("g.mtx", f"{BANNER} integer general\n3 3 2\n1 2 2.5\n2 3 1e3\n", "directed", 3, [(0, 1, 2.5), (1, 2, 1000)]),
        ("g.mtx", f"{BANNER[1:]} pattern symmetric \r\n3 3 1\r\n2 1", "undirected", 3, [(0, 1)]),
    ],
)
def test_format_variants_are_read(write_file, name, text, kind, node_count, rows):
    graph = read_graph(write_file(gzip.compress(text.encode()), f"{name}.gz"))
    assert (graph.kind, graph.shape[0], read_entries(graph)) == (kind, node_count, build_expected_entries(rows, kind))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.txt", "1\t2\n3\t\\N\n4\t\\N\n", "2 null id(s)"),
        ("g.txt", "\\N\t\\N\n1\t2\n", "1 null id(s)"),
        ("g.txt", "src,dst\nZoë,a\n".encode("cp1252"), "--encoding cp1252"),
        ("g.graph", "3 2\n2\n1 3\n", "not listed at both"),
        ("g.graph", "3 3\n2\n1 3\n2\n", "declares 3 edges"),
        ("g.graph", "2 1\n2\n1\n1\n", "not listed at both"),
        ("g.graph", "2 1 1\n2 5\n1\n", "no weight"),
        ("g.gr", "p sp 3 3\na 1 2 5\na 2 3 5\n", "declares 3 edges"),
        ("g.gr", "p sp 3 2\na 1 2 5\ne 2 3 5\n", "does not match"),
        ("g.gr", "p sp 3 1\na 1 4 5\n", "node 4 is not in 1 to 3"),
        ("g.net", "*Vertices 3\n*Arcs\n1 2\n*Edges\n2 3\n", "both *Arcs and *Edges"),
        ("g.net", "1 2\n", "--format"),
        ("g.gml", "graph [ node [ id 1 ] node [ id 2 ] edge [ source 1 target 2 value 4 ] ]", "--weight value"),
        ("g.graphml", "<graphml", "as GraphML"),
        ("g.json", '[{"src": 1, "dst": 2}]', "not JSON Lines"),
        ("g.jsonl", '{"src":1,"dst":2}\n{"src":1}\n', "1 null id(s)"),
        ("g.orc", "xx", "as ORC"),
        ("g.arrow", "xx", "as Arrow IPC"),
        ("g.mtx", f"{BANNER} pattern symmetric\n% 3 3 2\n2 1\n3 2\n", "commented out"),
        ("g.mtx", f"{BANNER} real general\n3 3 1\n2 1 1,5\n", "'2 1 1,5'"),
        ("g.mtx", f"{BANNER} pattern general\n3 3 1\n2 1 7\n", "'2 1 7'"),
        ("g.mtx", f"{BANNER} real symmetric\n3 3 2\n2 1 1\n1 2 1\n", "would be doubled"),
    ],
)
def test_invalid_files_raise_input_error(write_file, name, text, message):
    assert message in get_error_message(write_file(text, name))


def test_suffix_of_a_directory_is_not_a_format(write_file):
    assert read_graph(write_file("1,2\n", "example.net/part-0.csv").parent).edges == 1


def test_missing_library_names_the_extra(write_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "igraph", None)
    assert "distfactor[formats]" in get_error_message(write_file("*Vertices 1\n", "g.net"))


def write_orc_stripes(network, path):
    pyarrow.orc.write_table(pa.table(nx.to_pandas_edgelist(network)), path, batch_size=40, stripe_size=1)


def write_ipc_batches(network, path):
    pyarrow.feather.write_feather(nx.to_pandas_edgelist(network), path, chunksize=40)


@pytest.mark.parametrize("name", ["metis", "dimacs", "nx adjlist", "jsonl", "feather", "orc"])
def test_splittable_formats_are_read_in_several_splits(tmp_path, monkeypatch, execution_backend, name):
    monkeypatch.setattr("distfactor.io.text.streams.SPLIT_BYTES", 301)
    monkeypatch.setattr("distfactor.io.parquet._SPLIT_ROWS", 50)
    suffix, write, limitations = WRITERS[name]
    network = nx.gnm_random_graph(150, 200, 0)
    {"feather": write_ipc_batches, "orc": write_orc_stripes}.get(name, write)(network, path := tmp_path / f"g{suffix}")
    assert len(open_table(Location.from_url(path), TextOptions(), 2).splits) > 2
    relabel = {node: node + 1 for node in network} if "from-1" in limitations else None
    assert get_content(read_graph(path)) == get_expected_content(network, relabel, "isolates" not in limitations)


def test_quoted_newlines_may_span_blocks(write_file, monkeypatch):
    monkeypatch.setattr("distfactor.io.text.reader._SPLIT_BYTES", 16)
    frame = pd.DataFrame(
        {"src": range(40), "dst": range(1, 41), "note": ['a "b"\n\n' * (index % 9) for index in range(40)]}
    )
    graph = read_graph(write_file(frame.to_csv(index=False)))
    assert read_entries(graph) == build_expected_entries([(index, index + 1) for index in range(40)])


def test_orc_partitions_and_rows_are_filtered(tmp_path):
    for day in (1, 2):
        (tmp_path / f"day={day}").mkdir()
        pyarrow.orc.write_table(pa.table({"src": [day, 7], "dst": [8, 9]}), tmp_path / f"day={day}/000000_0")
    assert read_entries(read_graph(tmp_path, filters=["day=2", "src<5"])) == build_expected_entries([(2, 8)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("convert", [np.asarray, lambda matrix: da.from_array(matrix, (5, 7))], ids=["NumPy", "Dask"])
def test_matrix_that_is_symmetric_up_to_rounding_is_undirected(rng, dtype, convert):
    factors, scales = rng.normal(size=(12, 30)).astype(dtype), rng.random(30).astype(dtype)
    matrix = (factors * scales) @ factors.T
    assert (matrix != matrix.T).any()
    graph = read_graph(convert(matrix))
    dense = graph.adjacency.compute().todense()
    assert graph.kind == "undirected" and (dense == dense.T).all()
    assert_allclose(dense, matrix, atol=1e-5)
    matrix[11, 6] *= 1.01
    assert read_graph(convert(matrix)).kind == "directed"


def test_large_counts_that_differ_by_one_are_directed():
    assert read_graph(np.array([[0, 1e9], [1e9 + 1, 0]])).kind == "directed"


@pytest.fixture
def count_matrix(tmp_path, write_file, rng):
    """A 9 × 6 matrix of counts, which is also written to `tmp_path` as 10x Genomics' Cell Ranger would write it."""
    counts = rng.poisson(1.0, (9, 6))
    with gzip.open(tmp_path / "matrix.mtx.gz", "wb") as stream:
        scipy.io.mmwrite(stream, scipy.sparse.coo_array(counts))
    write_file("".join(f"ENSG{index}\tG{index // 2}\tGene Expression\n" for index in range(9)), "features.tsv")
    write_file("".join(f"AC{'GT' * index}-1\n" for index in range(6)), "barcodes.tsv")
    return counts


def test_node_lists_label_a_matrix(count_matrix, tmp_path):
    path = tmp_path / "matrix.mtx.gz"
    graph = read_graph(path, nodes=tmp_path / "features.tsv", target_nodes=tmp_path / "barcodes.tsv")
    expected = {(f"ENSG{i}", f"AC{'GT' * j}-1"): count for (i, j), count in np.ndenumerate(count_matrix) if count}
    assert read_entries(graph) == expected
    assert read_names(graph.rows)["ENSG5"] == "G2"
    assert "has 9 rows, and the matrix needs 6" in get_error_message(path, target_nodes=tmp_path / "features.tsv")
    assert f"Pass only that file, {path}" in get_error_message(tmp_path)


def test_node_list_of_indices_names_a_square_matrix_in_any_order():
    graph = read_graph(np.array([[0, 1, 0], [0, 0, 2], [0, 0, 0.0]]), nodes={3: "c", 1: "a", 2: "b"})
    assert (read_entries(graph), read_names(graph.rows)) == ({(1, 2): 1, (2, 3): 2}, {1: "a", 2: "b", 3: "c"})


def test_sparse_pca_reads_a_matrix_file_with_names(count_matrix, tmp_path):
    arguments = [tmp_path / "matrix.mtx.gz", "--nodes", tmp_path / "features.tsv", "--rank", 1, "--nonzeros", 2]
    assert invoke_command("sparse-pca", *arguments, "-o", tmp_path / "rows").returncode == 0
    scores = index_by_id(distfactor.load(tmp_path / "rows").nodes)["score1"]
    assert_allclose(scores, distfactor.sparse_pca(count_matrix, 1, nonzeros=2).scores[:, 0], atol=1e-5)
    assert invoke_command("sparse-pca", *arguments, "--transpose", "-o", tmp_path / "columns").returncode == 0
    (loadings,) = distfactor.sparse_pca(count_matrix.T, 1, nonzeros=2).loadings
    actual = pd.read_parquet(tmp_path / "columns/loadings.parquet").set_index("feature")["loading"].to_dict()
    assert actual == pytest.approx({f"ENSG{index}": loadings[index] for index in np.flatnonzero(loadings)})
