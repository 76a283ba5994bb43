"""Conversion of a NetworkX or igraph graph, or of a file that one of them read, to tables of edges and nodes."""

import shlex
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...errors import InputError
from ...io.column_names import POSSIBLE_WEIGHT_NAMES, WEIGHT_NAMES, split_words
from ...io.formats.networks import Network
from ..metadata import Kind


@dataclass(frozen=True)
class GraphTables:
    """The arguments of `read_graph` that are equivalent to a graph or a labelled matrix in memory."""

    kind: Kind
    edges: pa.Table  # a table with columns source, target and, if the graph is weighted, weight
    nodes: pa.Table  # a table with columns node and, if any node has a name, name
    targets: pa.Table | None  # the targets of a bipartite graph, with the schema of `nodes`
    origin: str = "a graph"  # the description of the input in the log


def convert_network(network: Network, kind: Kind | None, weight: str | bool | None) -> GraphTables:
    """Convert `network` to tables. `kind` and `weight` are the options of `read_graph`."""
    if not network.endpoints:
        raise InputError("The graph is empty: it has no edges.")
    if kind == "directed" and not network.is_directed:
        raise InputError("kind is 'directed', but the input graph is undirected. Omit kind, or convert the graph.")
    kind = kind or ("bipartite" if network.is_bipartite else "directed" if network.is_directed else "undirected")
    nodes = pa.table({"node": convert_ids(network.ids)})
    endpoints = np.array(network.endpoints)
    if any(name is not None for name in network.names):
        nodes = nodes.append_column("name", pa.array([None if name is None else str(name) for name in network.names]))
    is_target = _compute_target_mask(network, endpoints) if kind == "bipartite" else np.zeros(len(nodes), bool)
    # Each edge of a bipartite graph is oriented from source to target.
    endpoints = np.where(is_target[endpoints[:, :1]], endpoints[:, ::-1], endpoints)
    edges = pa.table({"source": nodes["node"].take(endpoints[:, 0]), "target": nodes["node"].take(endpoints[:, 1])})
    weight_attribute = weight if isinstance(weight, str) else _find_weight_attribute(network, weight)
    weights = network.edge_attributes.get(weight_attribute, [])
    if weight is not False and any(value is not None for value in weights):
        edges = edges.append_column("weight", _convert_weights(weights, weight_attribute))
    elif weight:
        raise InputError(
            f"No edge of the graph has an attribute {weight_attribute!r}. Pass the name of the attribute as weight."
        )
    return GraphTables(kind, edges, nodes.filter(~is_target), nodes.filter(is_target) if is_target.any() else None)


def _find_weight_attribute(network: Network, weight: bool | None) -> str:
    """Return the edge attribute with the weights. The attributes of a file are treated as a table's columns are."""
    if network.label is None or weight is False:
        return "weight"
    if weight_names := [name for name in network.edge_attributes if name.lower() in WEIGHT_NAMES]:
        return weight_names[0]
    for name, values in network.edge_attributes.items():
        if {*split_words(name)} & POSSIBLE_WEIGHT_NAMES and any(isinstance(value, int | float) for value in values):
            if weight:
                return name
            raise InputError(
                f"The edge attribute {name!r} of {network.label} is numeric, and may contain weights. "
                f"Pass --weight {shlex.quote(name)} or --no-weight."
            )
    return "weight"


def convert_ids(ids: Sequence[Any]) -> pa.Array:
    """Convert `ids` to an Arrow array. They must be unique, and all strings, UUIDs or 64-bit integers."""
    ids = [node.item() if isinstance(node, np.generic) else node for node in ids]
    id_types = {type(node) for node in ids}
    if id_types not in ({int}, {str}, {uuid.UUID}):
        type_names = " and ".join(sorted(id_type.__name__ for id_type in id_types))
        raise InputError(
            f"Ids must be all integers or all strings, but the graph's are of type {type_names}. Relabel its nodes."
        )
    if len(set(ids)) < len(ids):
        ((duplicate_id, _),) = Counter(ids).most_common(1)
        raise InputError(f"The ids of the nodes have the duplicate value {duplicate_id!r}. Make them unique.")
    if int not in id_types:
        return pa.array(ids, pa.large_string() if str in id_types else pa.uuid())
    try:
        return pa.array(ids, pa.uint64() if max(ids) >= 2**63 else pa.int64())
    except OverflowError, pa.ArrowInvalid:
        raise InputError(
            f"The ids range from {min(ids)} to {max(ids)}, which fits neither int64 nor uint64. Relabel with strings."
        ) from None


def _compute_target_mask(network: Network, endpoints: Array) -> Array:
    """Return the mask of the target nodes of the bipartite `network`. Each edge must join a source and a target."""
    is_target = np.array([side == 1 for side in network.sides])
    is_within_side = is_target[endpoints[:, 0]] == is_target[endpoints[:, 1]]
    if any(side not in (0, 1) for side in network.sides) or is_within_side.any():
        raise InputError(
            f"A bipartite graph requires the attribute {network.side_attribute!r}, 0 or 1, on every node, and each of "
            "its edges must join both values."
        )
    return is_target


def _convert_weights(values: Sequence[Any], attribute: str) -> pa.Array:
    """Convert the `values` of the edge `attribute` to floats. A missing weight is 1, as in NetworkX."""
    try:
        return pa.array([1.0 if value is None else float(value) for value in values])
    except (TypeError, ValueError) as error:
        raise InputError(f"The edge attribute {attribute!r} must be numeric: {error}.") from None
