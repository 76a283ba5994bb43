"""The commands `query`, `evaluate` and `export`."""

import json

import networkx as nx
import pandas as pd
import pytest

import distfactor
from tests.support import generate_planted_edges

HOSTILE_NAME = "=1+1 \x1b[31m"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with a graph's `store`, the results `vsp`, `hvsp` and `times`, and new edges in `new.csv`."""
    directory = tmp_path_factory.mktemp("queries")
    nodes = pd.DataFrame({"node": range(301), "name": [*(f"n{node}" for node in range(300)), HOSTILE_NAME]})
    nodes["team"] = nodes["node"] % 3
    graph = distfactor.read_graph(generate_planted_edges(), nodes=nodes).save(directory / "store")
    distfactor.vsp(graph, 3).save(directory / "vsp")
    distfactor.hvsp(graph).save(directory / "hvsp")
    distfactor.hitting_times(graph, seeds=[0]).save(directory / "times")
    (directory / "new.csv").write_text("src,dst\n900,0\n900,3\n900,6\n")
    return directory


@pytest.fixture
def run_query(invoke_cli, directory, monkeypatch):
    """A function that runs a command in `directory` with --json, and returns its parsed output."""
    monkeypatch.chdir(directory)
    return lambda command_line: json.loads(invoke_cli(f"{command_line} --json").stdout)


def test_json_output_equals_python_results(run_query):
    factors, hierarchy = distfactor.load("vsp"), distfactor.load("hvsp")
    path = hierarchy.get_nodes(0)["community"][0]
    for command_line, expected in [
        ("vsp --node n5,7", factors.get_nodes([5, 7])),
        ("vsp --similar n5 --count 3", factors.find_similar(5, 3)),
        ("vsp --members 2", factors.get_members(2).compute()),
        (f"hvsp --members {path} --count 4", hierarchy.get_members(path, 4).compute()),
    ]:
        assert run_query(f"query {command_line}") == expected.to_dict("records")
    recommendations = factors.recommend_targets(5, graph="store").assign(team=lambda frame: frame["node"] % 3)
    assert run_query("query vsp --recommend 5 --graph store") == recommendations.to_dict("records")
    assert run_query("query hvsp --predict new.csv --graph store") == [
        {"node": 900, "community": path, "weight_fraction": 1.0, "team": None}
    ]
    assert run_query("query times --node 300") == [{"node": 300, "name": HOSTILE_NAME, "hitting_time": "Infinity"}]
    assert run_query("query vsp --similar 300") == []


def test_text_output_escapes_control_characters(invoke_cli, directory):
    assert invoke_cli("query --node 0,300", directory / "times").stdout.splitlines() == [
        "node  name           hitting_time",
        "0     n0             0",
        "300   =1+1 \\x1b[31m  inf",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--node 1 --members r", "only one of"),
        ("--node 1 --count 3", "--count does not apply to --node"),
        ("--similar 1", "does not apply to a result of hvsp"),
        ("--node nobody", "no node 'nobody'"),
        ("--node 1 --side targets", "has no targets"),
        ("--step tree", "only to the output of a job"),
    ],
)
def test_invalid_query_exits_with_code_2(invoke_cli, directory, options, message):
    assert message in invoke_cli(f"query {options}", directory / "hvsp", expected_code=2).output


def test_evaluate_and_export_communities(run_query, invoke_cli):
    evaluation = distfactor.evaluate_partition("store", "hvsp", "team")
    assert run_query("evaluate store --labels hvsp --truth team") == evaluation.summary
    assert evaluation.nmi > 0.9
    invoke_cli("export store -o communities.graphml --communities hvsp")
    network = nx.read_graphml("communities.graphml")
    expected = evaluation.communities.set_index("community")
    assert dict(network.nodes(data="size")) == expected["size"].to_dict()
    assert dict(network.degree(weight="weight")) == dict(network.nodes(data="volume")) == expected["volume"].to_dict()
    invoke_cli("export store -o graph.graphml --attributes vsp --attributes hvsp")
    assert {"name", "team", "factor", "z1", "community"} <= nx.read_graphml("graph.graphml").nodes["0"].keys()
    invoke_cli("export store -o new.csv", expected_code=2)
