"""Conversion of a graph to NetworkX and igraph, with the attributes that `read_graph` reads back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...errors import InputError, ResourceError
from ...options import check_integer
from ...storage.arrow import restore_uuids
from ..node_tables.sources import SIDE_NAMES
from .tables import build_node_tables, iter_edges

if TYPE_CHECKING:
    from ..graph import Graph


class _Network(NamedTuple):
    """A graph in memory. The targets of a bipartite graph are numbered after its sources."""

    keys: list[Any]  # the ids or, if an id is on both sides, pairs such as ("targets", id)
    node_attributes: list[dict[str, Any]]  # without null values
    side_indices: list[int]
    endpoints: Array  # two node indices for each edge
    weights: list[float] | None


def convert_to_networkx(graph: Graph, attributes: Any, max_size: int) -> Any:
    """Return `graph` as a NetworkX graph, with `attributes` on its nodes."""
    networkx = _import_library("networkx")
    network = _collect_network(graph, attributes, max_size)
    if graph.kind == "bipartite":
        for node_attributes, side_index in zip(network.node_attributes, network.side_indices, strict=True):
            node_attributes["bipartite"] = side_index
    converted = networkx.DiGraph() if graph.kind == "directed" else networkx.Graph()
    converted.add_nodes_from(zip(network.keys, network.node_attributes, strict=True))
    sources, targets = (map(network.keys.__getitem__, indices.tolist()) for indices in network.endpoints.T)
    if network.weights is None:
        converted.add_edges_from(zip(sources, targets, strict=True))
    else:
        converted.add_weighted_edges_from(zip(sources, targets, network.weights, strict=True))
    return converted


def convert_to_igraph(graph: Graph, attributes: Any, max_size: int) -> Any:
    """Return `graph` as an igraph graph, with ids in the vertex attribute `name` and names in `label`."""
    igraph = _import_library("igraph")
    network = _collect_network(graph, attributes, max_size)
    vertex_attributes = {"name": network.keys}
    if graph.kind == "bipartite":
        vertex_attributes["type"] = list(map(bool, network.side_indices))
    names = dict.fromkeys(name for node_attributes in network.node_attributes for name in node_attributes)
    for name in sorted(names, key=lambda name: name != "name"):
        igraph_name = "label" if name == "name" else name
        while igraph_name in vertex_attributes:
            igraph_name += "_2"
        vertex_attributes[igraph_name] = [node_attributes.get(name) for node_attributes in network.node_attributes]
    return igraph.Graph(
        len(network.keys),
        network.endpoints,
        directed=graph.kind == "directed",
        vertex_attrs=vertex_attributes,
        edge_attrs={} if network.weights is None else {"weight": network.weights},
    )


def _import_library(name: str) -> Any:
    """Import the optional library `name`, or raise `InputError`."""
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise InputError(f"to_{name} requires the package {name}. Install it with: pip install {name}") from None


def _collect_network(graph: Graph, attributes: Any, max_size: int) -> _Network:
    """Read `graph` and its node `attributes` into this process, unless it has over `max_size` nodes and edges."""
    check_integer("max_size", max_size)
    if (size := graph.edges + sum(side.axis.size for side in graph.node_sets)) > max_size:
        raise ResourceError(
            f"The graph has {size:,} nodes and edges, above max_size={max_size:,}. Convert a part of it from "
            "extract_subgraph, use to_edge_table or to_graphml, or increase max_size if it fits in memory."
        )
    tables = [table.read_rows(0, len(table)) for table in build_node_tables(graph, attributes)]
    side_indices = [index for index, table in enumerate(tables) for _ in range(len(table))]
    records = [record for table in tables for record in restore_uuids(table).to_pylist()]
    keys = [record.pop("node") for record in records]
    if len(set(keys)) < len(keys):
        keys = [(SIDE_NAMES[index], key) for index, key in zip(side_indices, keys, strict=True)]
    row, column, weights = zip(*iter_edges(graph, graph.rows.axis.split(1)[0]), strict=True)
    target_offset = graph.shape[0] if graph.kind == "bipartite" else 0
    return _Network(
        keys,
        [{name: value for name, value in record.items() if value is not None} for record in records],
        side_indices,
        np.column_stack([np.concatenate(row), np.concatenate(column) + target_offset]),
        np.concatenate(weights).tolist() if graph.facts.weighted else None,
    )
