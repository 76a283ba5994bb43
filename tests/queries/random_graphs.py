"""Random graphs with names and attributes, each with an independently built NetworkX counterpart."""

from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd

import distfactor


class GraphCase(NamedTuple):
    kind: str
    is_weighted: bool
    has_string_ids: bool
    seed: int

    def __str__(self):
        return f"{self.kind}-{'weighted' if self.is_weighted else 'unweighted'}-{self.seed}"


# Every kind is paired with both weightings and both id types.
GRAPH_CASES = [
    GraphCase(kind, is_weighted, bool((is_weighted + index) % 2), 2 * index + is_weighted)
    for index, kind in enumerate(["undirected", "directed", "bipartite"])
    for is_weighted in (False, True)
]
CLUSTER_CASES = [GRAPH_CASES[1], GRAPH_CASES[2], GRAPH_CASES[5]]


def generate_graph_pair(case, node_count=150, edge_count=420):
    """Return a graph with loops and isolated nodes, and the same in NetworkX. Bipartite sides have disjoint ids."""
    rng = np.random.default_rng(case.seed)
    numbers = rng.choice(10**12, node_count, replace=False) - 10**6
    ids = [f"n<{number}>" for number in numbers] if case.has_string_ids else numbers.tolist()
    source_count = node_count * 3 // 5 if case.kind == "bipartite" else node_count
    sources = rng.integers(source_count - 4, size=edge_count)
    targets = rng.integers(source_count if case.kind == "bipartite" else 0, node_count - 4, edge_count)
    if case.kind != "bipartite":
        targets[:6] = sources[:6]
    nodes = pd.DataFrame({"node": ids, "name": [f"name {index}" for index in range(node_count)]})
    nodes["age"] = rng.integers(90, size=node_count)
    expected = nx.DiGraph() if case.kind == "directed" else nx.Graph()
    for index, record in enumerate(nodes.to_dict("records")):
        side = {"bipartite": int(index >= source_count)} if case.kind == "bipartite" else {}
        expected.add_node(record.pop("node"), **record, **side)
    for source, target in zip(sources, targets, strict=True):
        expected.add_edge(ids[source], ids[target], **({"weight": rng.uniform(0.1, 3)} if case.is_weighted else {}))
    node_lists = {"nodes": nodes[:source_count]}
    if case.kind == "bipartite":
        node_lists["target_nodes"] = nodes[source_count:]
    return distfactor.read_graph(nx.to_pandas_edgelist(expected), kind=case.kind, **node_lists), expected


def select_side(network, side_index):
    """Return the nodes on one side of `network`. All nodes are on side 0 unless it is bipartite."""
    return [node for node, side in network.nodes(data="bipartite", default=0) if side == side_index]


def assert_networks_equal(actual, expected):
    assert actual.is_directed() == expected.is_directed()
    assert dict(actual.nodes(data=True)) == dict(expected.nodes(data=True))
    assert nx.to_dict_of_dicts(actual) == nx.to_dict_of_dicts(expected.copy())
