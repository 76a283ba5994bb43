"""Files that resemble edge lists are never read as one, and the advice of each error gives the right graph."""

import gzip
import logging

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor import read_graph
from tests.graph.expected import build_expected_entries, read_ids, read_names
from tests.io.support import get_content, get_error_message, get_expected_content, list_advised_options
from tests.support import read_entries

EDGES = [(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 5), (5, 3), (0, 5)]
EDGE_TEXT = "".join(f"{source} {target}\n" for source, target in EDGES)
STAR = [(0, 1), (0, 2)]
LETTER_STAR = [("a", "b"), ("a", "c")]
TRIANGLE = [(1, 2), (2, 3), (1, 3)]

# Each text, and the edges that the first advice of its error gives.
CASES = {
    **{f"{counts}\n{EDGE_TEXT}": EDGES for counts in ("6 8", "8 6", "6", "8", "6\n8", "6 6 8", "6 6", "9 8")},
    f"nodes 6\nedges 8\n{EDGE_TEXT}": EDGES,
    f"# A graph\n\n6 8\n{EDGE_TEXT}".replace(" ", ",").replace("#,", "# "): EDGES,
    "3 2\n0 1\n1 0\n0 2\n2 0\n": STAR,
    "4 2\na b\na c\n": LETTER_STAR,
    "node0: node1 node2\nnode1: node0\nnode2: node0\n": [("node0", "node1"), ("node0", "node2")],
    "4 4\n2 4\n1 3\n2 4\n1 3\n": [(1, 2), (2, 3), (3, 4), (1, 4)],
    "3 3\n1 2 3\n2 3\n3\n": TRIANGLE,
    "1|2|3\n2|1|3\n3|1|2\n": TRIANGLE,
    "1,2,3\n2,3,\n3,1,\n": TRIANGLE,
    "1 -> 2 3\n2 -> 3 1\n3 -> 1 2\n": TRIANGLE,
    "1:2,3\n2:3\n3:\n": TRIANGLE,
    'node,neighbors\n1,"2,3"\n2,"3"\n': TRIANGLE,
    "1\t2:0.5,3:4\n2\t3:2\n": [(1, 2, 0.5), (1, 3, 4), (2, 3, 2)],
    "node\tfriends\na\tb;c\nb\ta\nc\ta\n": LETTER_STAR,
    "a\t['b', 'c']\nb\t['a']\nc\t[]\n": LETTER_STAR,
    "A B\tC D,E F\nC D\tA B\nE F\tA B\n": [("A B", "C D"), ("A B", "E F")],
    "# 0\n1 2.5\n2 4\n": [(0, 1, 2.5), (0, 2, 4)],
    "0 1 1\n1 0 0\n1 0 0\n": STAR,
    "0,1,1,\n1,0,0,\n1,0,0,\n": STAR,
    "0 2.5\n2.5 0\n": [(0, 1, 2.5)],
    "a 0 1 1\nb 1 0 0\nc 1 0 0\n": LETTER_STAR,
    '"a" "b" "c"\n"a" 0 1 1\n"b" 1 0 0\n"c" 1 0 0\n': LETTER_STAR,
    ";b;a;c\na;1,5;;1\nb;;1,5;\nc;;1;\n": [("a", "b", 1.5), ("a", "c", 1)],
    '"","V1","V2","V3"\n"1",0,1,1\n"2",1,0,1\n"3",1,1,0\n': TRIANGLE,
    "Friendships\nsep=,\n,a,b,c\na,0,1,1\nb,1,0,0\nc,1,0,0\n": LETTER_STAR,
    'Friendships\nnode,neighbors\na,"b,c"\nb,a\nc,a\n': LETTER_STAR,
    "id,1,2,3\n1,0,1,1\n2,1,0,1\n3,1,1,0\n": TRIANGLE,
    "1,2\n2,3e+00\n3,1\n1,2\n": TRIANGLE,
    "src,dst\n1,2.0\n2,3.0\n1,3.0\n": TRIANGLE,
}


@pytest.mark.parametrize("text", CASES)
def test_advice_gives_expected_graph_and_weight_options_do_not_bypass_it(write_file, text):
    path = write_file(text)
    message = get_error_message(path)
    assert get_error_message(path, weight=False, kind="directed") == message
    assert read_entries(read_graph(path, **list_advised_options(message)[0])) == build_expected_entries(CASES[text])


def test_format_edgelist_disables_the_check(write_file):
    path = write_file(f"6 8\n{EDGE_TEXT}")
    assert list_advised_options(get_error_message(path)) == [{"skip_rows": 1}, {"format": "edgelist"}]
    assert read_entries(read_graph(path, format="edgelist")) == build_expected_entries([(6, 8), *EDGES])


@pytest.mark.parametrize("layout", ["count line", "adjlist", "metis"])
def test_regular_graph_longer_than_the_sample_is_recognized(write_file, monkeypatch, layout):
    monkeypatch.setattr("distfactor.io.text.streams._SAMPLE_BYTES", 4000)
    network = nx.relabel_nodes(nx.random_regular_graph(2, 1500, 0), lambda node: node + 1)
    rows = {
        "count line": [(1500, 1500), *network.edges],
        "adjlist": [(node, *network[node]) for node in sorted(network)],
        "metis": [(1500, 1500), *(network[node] for node in sorted(network))],
    }[layout]
    path = write_file(gzip.compress("".join(" ".join(map(str, row)) + "\n" for row in rows).encode()), "graph.gz")
    options = list_advised_options(get_error_message(path, weight=False))[0]
    assert get_content(read_graph(path, **options)) == get_expected_content(network)


@pytest.mark.parametrize(("last_row", "option"), [("1,1e+05", "--numeric-ids"), ("9999,2;3", "--format adjlist")])
def test_ambiguous_id_below_the_sample_is_rejected(write_file, last_row, option):
    path = write_file("".join(f"{index},{index + 1}\n" for index in range(1200)) + last_row)
    assert option in get_error_message(path)
    assert last_row.partition(",")[2] in read_ids(read_graph(path, numeric_ids=False).rows)


def test_ordinary_edge_lists_raise_no_question(write_file):
    for seed in range(12):
        network = nx.random_labeled_tree(40, seed=seed) if seed % 2 else nx.gnm_random_graph(15, 40, seed)
        rows = [(source, target, 1 + (source + seed) % 4) for source, target in network.edges]
        path = write_file("".join("{} {} {}\n".format(*row) for row in rows))
        assert read_entries(read_graph(path, weight="3")) == build_expected_entries(rows)


def test_weight_question_offers_other_readings(write_file):
    assert "--kind bipartite" in get_error_message(write_file("1\t1\t5\t900000001\n1\t2\t3\t900000002\n"))
    message = get_error_message(write_file("1 2 5\n2 3 6\n3 1 9\n"))
    assert "--format adjlist" in message and "--format matrix" in message


@pytest.mark.parametrize("name", ["_c2", "_COL_2", "_col2", "f0_", "$3", "?column?"])
def test_placeholder_column_may_be_weights(name):
    frame = pd.DataFrame({"src": [1], "dst": [2], name: [5]})
    assert read_entries(read_graph(frame, **list_advised_options(get_error_message(frame))[0]))[1, 2] == 5


@pytest.mark.parametrize(
    "header", ["#Interaction ID\tGene A\tGene B", "# id\tgene_a\tgene_b", "# EdgeID\tBait\tPrey", "%no\tbait\tprey"]
)
def test_commented_header_keeps_row_ids_from_becoming_nodes(write_file, header):
    path = write_file(f"{header}\n900\t1\t2\n901\t2\t3\n902\t1\t3\n")
    assert header.split("\t")[1] in get_error_message(path, weight=False)
    assert read_entries(read_graph(path, source="2", target="3", kind="undirected")) == build_expected_entries(TRIANGLE)


@pytest.mark.parametrize("header", ["src,dst,a,a,b", "p,q,r,s,t"])
def test_header_with_too_many_names_is_rejected(write_file, header):
    assert "5 names over 4 columns" in get_error_message(write_file(f"{header}\n1,2,0,3\n1,3,1,2\n"), weight=False)


def test_unrecognized_header_above_dotted_ids_is_a_question(write_file):
    assert "--header" in get_error_message(write_file("Bait.X,Prey.Y\n9606.P1,9606.P2\n9606.P2,9606.P3\n"))


@pytest.mark.parametrize(
    ("edge_name", "other_names"),
    [
        ("edges.csv", ["nodes.csv"]),
        ("g.e", ["g.v"]),
        ("edges/part-0.csv", ["vertices/part-0.csv"]),
        ("out.g", ["ent.g.name", "meta.g", "README.g"]),
        ("mail.txt", ["departments.txt"]),
    ],
)
def test_directory_with_nodes_and_edges_names_the_edges(write_file, tmp_path, edge_name, other_names):
    write_file(EDGE_TEXT, edge_name)
    for name in other_names:
        write_file("".join(f"{node} 7\n" for node in range(6)), name)
    assert f"such as {tmp_path / edge_name.partition('/')[0]}," in get_error_message(tmp_path)


def test_readme_and_generated_labels_are_skipped_and_logged(write_file, tmp_path, caplog):
    for name in ("out.g", "README.g", "_labels.parquet/part-00000.parquet"):
        write_file(EDGE_TEXT if name == "out.g" else "Some prose.", name)
    with caplog.at_level(logging.INFO, "distfactor"):
        assert read_graph(tmp_path).edges == len(EDGES)
    assert "1 hidden (_labels.parquet/); 1 metadata (README.g)" in caplog.text


@pytest.mark.parametrize("edges", ["1 2\n2 3\n", "3 2\n2\n1 3\n2\n"], ids=["edge list", "metis"])
def test_node_list_of_names_needs_first_id(write_file, edges):
    path = write_file(edges, "g.txt" if edges[0] == "1" else "g.graph")
    nodes = write_file("Page\nAnn Lee\nRoute 66\n", "names.txt")
    options = list_advised_options(get_error_message(path, nodes=nodes))[0]
    assert read_names(read_graph(path, nodes=nodes, **options).rows) == {1: "Page", 2: "Ann Lee", 3: "Route 66"}


def test_node_list_must_share_an_id_unless_it_is_a_collection(write_file):
    path = write_file(EDGE_TEXT)
    assert "shares no id" in get_error_message(path, nodes=write_file("id,name\n11,a\n12,b\n", "nodes.csv"))
    assert read_graph(path, nodes=[11, 12]).shape == (8, 8)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("% asym unweighted\n% 2 2 2\n1 2\n2 1\n", "directed"),
        ("# Directed graph (each unordered pair of nodes is saved once)\n# FromNodeId\tToNodeId\n1\t2\n", "directed"),
        ("Source,Target,Type\n1,2,Directed\n", "directed"),
        ("Source,Target,Type\n1,2,Undirected\n", "undirected"),
        ("Source,Target,Type\n1,2,follows\n", "undirected"),
        ("% sym unweighted\n1 2\n", "undirected"),
        ("# directed: false\n1 2\n", "undirected"),
        ("# The undirected version of a directed graph\n1 2\n", "undirected"),
    ],
)
def test_declared_direction_is_the_default_kind(write_file, text, kind):
    assert read_graph(write_file(text)).kind == kind
    assert read_graph(write_file(text), kind="undirected").kind == "undirected"


def test_mixed_directions_are_a_question(write_file):
    assert "--kind" in get_error_message(write_file("Source,Target,Type\n1,2,Directed\n2,3,Undirected\n"))


def test_labeled_dataframe_is_a_matrix(tmp_path):
    network = nx.les_miserables_graph()
    frame = nx.to_pandas_adjacency(network)
    for labeled_frame in (frame, frame[frame.columns[::-1]], frame.reset_index()):
        assert get_content(read_graph(labeled_frame)) == get_expected_content(network)
    frame.to_parquet(path := tmp_path / "matrix.parquet")
    assert "--format matrix" in get_error_message(path, source="Myriel", target="Napoleon")
    assert get_content(read_graph(path, format="matrix")) == get_expected_content(network)
    unlabeled_frame = pd.DataFrame(frame.to_numpy())
    assert "format='matrix'" in get_error_message(unlabeled_frame, weight=False)
    np.testing.assert_array_equal(read_graph(unlabeled_frame, format="matrix").adjacency.compute().todense(), frame)


@pytest.mark.parametrize("text", [",Ann.Lee,b\nAnn Lee,0,1\nb,1,0\n", ",a,b\na,0,1\nb,1,0\nTotal,1,1\n"])
def test_matrix_with_partly_equal_labels_requires_kind(write_file, text):
    assert "--kind bipartite" in get_error_message(write_file(text), format="matrix")
    assert read_graph(write_file(text), format="matrix", kind="bipartite").shape[1] == 2


def test_long_table_is_not_read_as_features(write_file):
    path = write_file("userId,movieId,rating,timestamp\n1,1,4,900000000\n1,2,3,900000077\n2,1,5,900000999\n")
    with pytest.raises(distfactor.InputError, match="id columns 'userId' and 'movieId'"):
        distfactor.read_table(path)
    assert distfactor.read_table(path, exclude=["userId", "movieId"]).names == ["rating", "timestamp"]
