"""The k-core, the largest component and symmetrisation, against NetworkX."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor.graph.subgraphs import symmetrize_graph
from tests.support import read_entries


@pytest.fixture
def edges(rng):
    """A sparse random weighted graph, and a separate 5-clique."""
    endpoints = rng.integers(300, size=(2, 520))
    clique = [(1000 + i, 1000 + j) for i in range(5) for j in range(i)]
    pairs = sorted({tuple(sorted(pair)) for pair in [*endpoints.T.tolist(), *clique]})
    return pd.DataFrame([(f"n{i}", f"n{j}", 1.0 + i % 7) for i, j in pairs], columns=["src", "dst", "weight"])


def build_induced_entries(network, nodes):
    """Return `{(source, target): weight}` for the subgraph of `network` on `nodes`."""
    entries = {(i, j): weight for i, j, weight in network.subgraph(nodes).edges(data="weight")}
    if not network.is_directed():
        entries |= {(j, i): weight for (i, j), weight in entries.items()}
    return entries


def compute_k_core(network, k):
    """Return the k-core of `network` without its loops and edge directions."""
    simple_graph = nx.Graph(network)
    simple_graph.remove_edges_from(list(nx.selfloop_edges(simple_graph)))
    return nx.k_core(simple_graph, k)


def test_largest_component_is_taken_after_k_core(edges, execution_backend):
    network = nx.from_pandas_edgelist(edges, "src", "dst", "weight")
    core = compute_k_core(network, 2)
    assert nx.number_connected_components(core) > 1
    graph = distfactor.read_graph(edges, k_core=2, largest_component=True)
    assert read_entries(graph) == build_induced_entries(network, max(nx.connected_components(core), key=len))


@pytest.mark.parametrize("kind", ["undirected", "directed"])
def test_k_core_and_largest_component_each_match_networkx(edges, kind):
    network = nx.from_pandas_edgelist(edges, "src", "dst", "weight", nx.DiGraph if kind == "directed" else nx.Graph)
    core = distfactor.read_graph(edges, kind=kind, k_core=3)
    assert read_entries(core) == build_induced_entries(network, compute_k_core(network, 3))
    component = distfactor.read_graph(edges, kind=kind, largest_component=True)
    expected_nodes = max(nx.connected_components(network.to_undirected()), key=len)
    assert read_entries(component) == build_induced_entries(network, expected_nodes)


def test_bipartite_k_core_keeps_edges_between_equal_ids():
    edges = pd.DataFrame({"src": [1, 1, 2, 2, 3], "dst": [1, 2, 1, 2, 2]})
    graph = distfactor.read_graph(edges, kind="bipartite", k_core=2)
    assert set(read_entries(graph)) == {(1, 1), (1, 2), (2, 1), (2, 2)}


def test_matrix_subgraph_has_original_row_indices_as_ids():
    matrix = np.zeros((5, 5))
    matrix[[0, 2, 3], [1, 3, 4]] = 1
    graph = distfactor.read_graph(matrix + matrix.T, largest_component=True)
    assert graph.nodes.compute()["node"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(("k", "message"), [(0, "at least 1"), (50, "50-core is empty")])
def test_read_graph_rejects_invalid_or_empty_k_core(edges, k, message):
    with pytest.raises(distfactor.InputError, match=message):
        distfactor.read_graph(edges, k_core=k)


def test_symmetrize_graph_sums_weights_and_keeps_unweighted_graph_binary():
    edges = pd.DataFrame({"src": [0, 1, 1], "dst": [1, 0, 2], "weight": [2.0, 3.0, 4.0]})
    weighted_graph = symmetrize_graph(distfactor.read_graph(edges, kind="directed"))
    assert read_entries(weighted_graph) == {(0, 1): 5, (1, 0): 5, (1, 2): 4, (2, 1): 4}
    unweighted_graph = symmetrize_graph(distfactor.read_graph(edges[["src", "dst"]], kind="directed"))
    assert set(read_entries(unweighted_graph).values()) == {1}
