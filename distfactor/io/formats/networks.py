"""The content of a NetworkX or igraph graph, independent of its library. Neither library is imported."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Network:
    """The nodes and edges of a graph in memory. A missing attribute value is None."""

    is_directed: bool
    ids: list[Any]
    names: list[Any]
    side_attribute: str  # the name of the node attribute that `sides` was read from
    sides: list[Any]
    endpoints: list[tuple[int, int]]  # indices into `ids`
    edge_attributes: dict[str, list[Any]]
    is_bipartite: bool = False  # whether its file declares two sides
    label: str | None = None  # the name of its file in messages


def is_network(data: Any) -> bool:
    """Return whether `data` is a NetworkX or igraph graph."""
    return hasattr(data, "is_directed") and (hasattr(data, "adj") or hasattr(data, "vs"))


def extract_network(graph: Any) -> Network:
    """Extract the nodes and edges of the NetworkX or igraph `graph`."""
    return _extract_igraph_network(graph) if hasattr(graph, "vs") else _extract_networkx_network(graph)


def parse_integer_labels(labels: Sequence[Any]) -> list[Any]:
    """Return `labels` as integers if all are canonical decimal text within 64 bits, as for the ids of a text file."""
    if all(isinstance(label, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,19}", label) for label in labels):
        integers = list(map(int, labels))
        minimum, maximum = min(integers, default=0), max(integers, default=0)
        if minimum >= -(2**63) and maximum < 2 ** (63 if minimum < 0 else 64):
            return integers
    return list(labels)


def _extract_networkx_network(graph: Any) -> Network:
    index_by_id = {node: index for index, node in enumerate(graph)}
    edges = list(graph.edges(data=True))
    node_attributes = list(graph.nodes.values())
    attribute_names = dict.fromkeys(name for _, _, attributes in edges for name in attributes)
    return Network(
        is_directed=graph.is_directed(),
        ids=list(index_by_id),
        names=[attributes.get("name", attributes.get("label")) for attributes in node_attributes],
        side_attribute="bipartite",
        sides=[attributes.get("bipartite", attributes.get("type")) for attributes in node_attributes],
        endpoints=[(index_by_id[source], index_by_id[target]) for source, target, _ in edges],
        edge_attributes={name: [attributes.get(name) for _, _, attributes in edges] for name in attribute_names},
    )


def _extract_igraph_network(graph: Any) -> Network:
    def get_vertex_values(attribute: str) -> list[Any]:
        """Return `attribute` for each vertex, or all None if it is not defined."""
        return list(graph.vs[attribute]) if attribute in graph.vs.attributes() else [None] * graph.vcount()

    return Network(
        is_directed=graph.is_directed(),
        ids=get_vertex_values("name") if "name" in graph.vs.attributes() else list(range(graph.vcount())),
        names=get_vertex_values("label"),
        side_attribute="type",
        sides=get_vertex_values("type"),
        endpoints=graph.get_edgelist(),
        edge_attributes={name: graph.es[name] for name in graph.es.attributes()},
    )
