"""Degrees, subgraphs, attributes and exports, against NetworkX and igraph."""

import datetime

import dask.dataframe as dd
import igraph
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import distfactor
from distfactor import DistfactorWarning, InputError, ResourceError
from tests.queries.random_graphs import GRAPH_CASES, assert_networks_equal, generate_graph_pair, select_side
from tests.support import index_by_id

TRIANGLE_WITH_TAIL = pd.DataFrame({"source": [1, 2, 3, 3], "target": [2, 3, 1, 4]})


def test_graph_operations_match_networkx(graph_pair, rng, tmp_path):
    graph, expected = graph_pair
    assert_networks_equal(graph.to_networkx(), expected)
    check_degrees(graph, expected)
    check_edge_table(graph, expected)
    check_igraph(graph, expected)
    check_graphml(graph, expected, tmp_path / "graph.graphml")

    selected = [[node for node in select_side(expected, side) if rng.random() < 0.6] for side in (0, 1)]
    names = [expected.nodes[node]["name"] for node in selected[1]] or None
    subgraph = graph.extract_subgraph(dd.from_pandas(pd.DataFrame({"node": selected[0]}), 2), names)
    assert_networks_equal(subgraph.to_networkx(), expected.subgraph(selected[0] + selected[1]))

    filtered = distfactor.read_graph(graph, min_degree=3, max_degree=7)
    kept_nodes = [node for node, degree in expected.degree if 3 <= degree <= 7]
    assert_networks_equal(filtered.to_networkx(), expected.subgraph(kept_nodes))


def check_degrees(graph, expected):
    for side_index, side in enumerate(["nodes", "targets"][: len(graph.node_sets)]):
        nodes = select_side(expected, side_index)
        for weighted in (False, True):
            degrees = index_by_id(graph.get_degrees(weighted=weighted, side=side))
            assert sorted(nodes) == list(degrees.index)
            for column in ["degree", "in_degree", "out_degree"][: 3 if expected.is_directed() else 1]:
                expected_degrees = dict(getattr(expected, column)(nodes, weight="weight" if weighted else None))
                assert degrees[column].to_dict() == pytest.approx(expected_degrees)


def check_edge_table(graph, expected):
    edges = graph.to_edge_table().compute()
    assert len(edges) == expected.number_of_edges()
    weight = "weight" if "weight" in edges else None
    actual = nx.from_pandas_edgelist(edges, edge_attr=weight, create_using=type(expected))
    assert nx.to_dict_of_dicts(actual) == nx.to_dict_of_dicts(expected.subgraph(actual).copy())
    for endpoint in ("source", "target"):
        assert list(edges[f"{endpoint}_name"]) == [expected.nodes[node]["name"] for node in edges[endpoint]]


def check_igraph(graph, expected):
    converted = graph.to_igraph()
    ids = converted.vs["name"]
    assert dict(zip(ids, converted.vs["label"], strict=True)) == dict(expected.nodes(data="name"))
    assert dict(zip(ids, converted.vs["age"], strict=True)) == dict(expected.nodes(data="age"))
    assert (converted.ecount(), converted.is_directed()) == (expected.number_of_edges(), expected.is_directed())
    assert all(edge.attributes() == expected.edges[ids[edge.source], ids[edge.target]] for edge in converted.es)


def check_graphml(graph, expected, path):
    graph.to_graphml(path)
    prefixes = {None: "", 0: "nodes:", 1: "targets:"}
    graphml_ids = {node: f"{prefixes[side]}{node}" for node, side in expected.nodes(data="bipartite")}
    assert_networks_equal(nx.read_graphml(path), nx.relabel_nodes(expected, graphml_ids))
    assert igraph.Graph.Read_GraphML(str(path)).ecount() == expected.number_of_edges()


def test_degrees_keep_signs_of_weights():
    graph = distfactor.read_graph(TRIANGLE_WITH_TAIL.assign(weight=[1, -2, 4, -8]))
    assert index_by_id(graph.get_degrees())["degree"].to_dict() == {1: 5, 2: -1, 3: -6, 4: -8}


def test_omitted_side_of_subgraph_has_the_neighbors():
    graph, expected = generate_graph_pair(GRAPH_CASES[5])
    for side_index, argument in enumerate(["nodes", "targets"]):
        nodes = select_side(expected, side_index)[:10]
        expected_subgraph = expected.subgraph([*nodes, *nx.node_boundary(expected, nodes)])
        assert_networks_equal(graph.extract_subgraph(**{argument: nodes}).to_networkx(), expected_subgraph)


def test_subgraph_of_matrix_keeps_row_indices_as_ids():
    graph = distfactor.read_graph(scipy.sparse.csr_array(nx.to_numpy_array(nx.path_graph(8))))
    subgraphs = [graph.extract_subgraph(range(1, 4)), graph.extract_subgraph(np.arange(4, 7))]
    assert list(subgraphs[1].to_networkx().edges) == [(4, 5), (5, 6)]
    assert list(subgraphs[1].extract_subgraph([6, 5]).to_networkx().edges) == [(5, 6)]
    assert subgraphs[0].facts.fingerprint != subgraphs[1].facts.fingerprint


def test_subgraph_accepts_local_community():
    graph = distfactor.read_graph(nx.barbell_graph(8, 0))
    community = distfactor.local_community(graph, seeds=[0, 1], size=8)
    assert sorted(graph.extract_subgraph(community).to_networkx()) == list(range(8))


@pytest.mark.parametrize("to_input", [list, lambda values: pd.DataFrame({"node": values})], ids=["list", "table"])
def test_subgraph_resolves_ids_before_names_and_rejects_others(to_input):
    graph = distfactor.read_graph(TRIANGLE_WITH_TAIL, nodes={1: "2", 2: "Bo", 3: "Cy", 4: "Cy"})
    assert sorted(graph.extract_subgraph(to_input(["2", "3", "Bo"])).to_networkx()) == [2, 3]
    for values, message in [
        (["Bo", "Cy"], "'Cy' is ambiguous"),
        ([1, 2, 9], "no node 9"),
        (["01", "2"], "no node '01'"),
        ([1, 4], "no edge between the selected nodes"),
        ([], "no node"),
    ]:
        with pytest.raises(InputError, match=message):
            graph.extract_subgraph(to_input(values))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"min_degree": 4}, "Widen"), ({"min_degree": 3, "max_degree": 2}, "max_degree"), ({"min_degree": -1}, "min_deg")],
)
def test_invalid_degree_range_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        distfactor.read_graph(TRIANGLE_WITH_TAIL, **options)


@pytest.mark.parametrize("method_name", ["to_networkx", "to_igraph"])
def test_conversion_is_refused_above_max_size(method_name):
    convert = getattr(distfactor.read_graph(TRIANGLE_WITH_TAIL), method_name)
    assert distfactor.read_graph(convert(max_size=8)).edges == 4
    with pytest.raises(ResourceError, match="8 nodes and edges, above max_size=7"):
        convert(max_size=7)


def test_bipartite_ids_on_both_sides_stay_distinct():
    network = distfactor.read_graph(TRIANGLE_WITH_TAIL, kind="bipartite").to_networkx()
    assert set(network[("nodes", 3)]) == {("targets", 1), ("targets", 4)}
    assert len(network) == 7


def test_text_attributes_get_types_and_survive_saving(write_file, tmp_path):
    nodes = write_file(
        "id,name,zip,age,height,note\n1,Ann,02134,31,1.5,x\n2,Bo,10001,,2,\n2,Again,1,1,1,y\n9,Ida,60601,7,1e0,=1+1\n",
        "nodes.csv",
    )
    distfactor.read_graph(TRIANGLE_WITH_TAIL, nodes=nodes).save(tmp_path / "store")
    graph = distfactor.read_graph(tmp_path / "store")
    assert dict(graph.to_networkx().nodes(data=True)) == {
        1: {"name": "Ann", "zip": "02134", "age": 31, "height": 1.5, "note": "x"},
        2: {"name": "Bo", "zip": "10001", "height": 2.0},
        3: {},
        4: {},
        9: {"name": "Ida", "zip": "60601", "age": 7, "height": 1.0, "note": "=1+1"},
    }
    assert graph.nodes.compute()["age"].dtype == graph.nodes["age"].dtype == pd.Int64Dtype()


def test_added_edges_keep_and_extend_attributes(tmp_path):
    graph = distfactor.read_graph(TRIANGLE_WITH_TAIL, nodes=pd.DataFrame({"node": [1, 2], "age": [10, 20]}))
    new_nodes = pd.DataFrame({"node": [2, 3, 5], "age": [21, 30, 50], "tags": [["a"], None, ["b"]]})
    graph = distfactor.add_edges(graph, pd.DataFrame({"source": [4], "target": [5]}), nodes=new_nodes)
    graph = distfactor.add_edges(graph.save(tmp_path / "store"), pd.DataFrame({"source": [5], "target": [6]}))
    assert dict(graph.to_networkx().nodes(data=True)) == {
        1: {"age": 10},
        2: {"age": 20, "tags": ["a"]},
        3: {"age": 30},
        4: {},
        5: {"age": 50, "tags": ["b"]},
        6: {},
    }
    with pytest.raises(InputError, match="min_degree would apply to the new edges alone"):
        distfactor.add_edges(graph, TRIANGLE_WITH_TAIL, min_degree=2)


def test_unreadable_attribute_does_not_prevent_reading():
    nodes = pd.DataFrame({"node": [1, 5], "name": ["Ann", "Eve"], "mixed": [1, "a"]})
    with pytest.warns(DistfactorWarning, match="Only the ids and names"):
        graph = distfactor.read_graph(TRIANGLE_WITH_TAIL, nodes=nodes)
    assert index_by_id(graph.nodes)["name"].dropna().to_dict() == {1: "Ann", 5: "Eve"}


def test_graphml_keeps_text_and_adds_result_columns(tmp_path):
    ids = ['<script>alert("1")</script>', "a&b\tc\n", "é\x01", "=1+1"]
    nodes = pd.DataFrame({"node": ids, "name": ids[::-1], "tags": [["x"], [], None, ["y", "z"]]})
    nodes["day"] = datetime.date(2027, 1, 2)
    nodes["is_new"] = [True, False, True, False]
    graph = distfactor.read_graph(pd.DataFrame({"source": ids[:2], "target": ids[1:3]}), nodes=nodes)
    assert index_by_id(graph.nodes).loc[ids[3], "day"] == datetime.date(2027, 1, 2)
    times = distfactor.hitting_times(graph, seeds=[ids[0]])
    graph.to_graphml(tmp_path / "new" / "graph.graphml", [times, pd.DataFrame({"node": ids[:1], "day": [7]})])
    network = nx.read_graphml(tmp_path / "new" / "graph.graphml")
    assert set(network) == {ids[0], ids[1], "é\\x01", ids[3]}
    common_attributes = {"day": "2027-01-02", "name": ids[0], "tags": '["y", "z"]', "is_new": False}
    assert network.nodes[ids[3]] == common_attributes | {"hitting_time": np.inf}
    assert network.nodes[ids[1]]["hitting_time"] == pytest.approx(3, abs=1e-2)
    assert nx.get_node_attributes(network, "day_2") == {ids[0]: 7}
