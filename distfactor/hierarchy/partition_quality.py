"""The modularity and the code length of the communities of a tree's nodes."""

import numpy as np

from .._typing import Array
from ..engine import StoredMatrix
from ..graph.graph import Graph
from ..graph.partition_scores import compute_code_length, compute_entropy, compute_modularity, compute_module_length
from .recursion.assignments import read_full_column
from .recursion.distributed_builder import SMALL_COMPONENTS
from .recursion.stored_subgraph import SortedComponents
from .topology import TreeTopology
from .vertex_statistics import NodeAssignment, VertexStatistics, compute_vertex_statistics


def measure_partition(
    graph: Graph,
    assignment: NodeAssignment,
    statistics: VertexStatistics,
    truncated_components: SortedComponents | None,
) -> dict[str, float]:
    """Return `modularity` and `code_length` of the partition by `community`, given the `statistics` of `assignment`.

    The unplaced nodes of a vertex form one community, and so does each of the small `truncated_components`.
    """
    topology = assignment.topology
    total_volume = graph.facts.degree_sum
    volumes = statistics.volumes * topology.is_leaf
    internal_weights = statistics.internal_weights * topology.is_leaf
    if volumes.sum() < (1 - 1e-9) * total_volume:
        # In a star of all vertices, the unplaced nodes of each are a leaf.
        star = TreeTopology(np.append(-1, np.zeros(len(topology))).astype(np.int32), [])
        star_statistics = compute_vertex_statistics(graph, star, assignment.vertices, first_vertex=1)
        volumes = star_statistics.volumes[1:]
        internal_weights = star_statistics.internal_weights[1:]
    is_community = np.array(topology.kinds) != SMALL_COMPONENTS
    volumes = volumes[is_community]
    cuts = np.maximum(volumes - internal_weights[is_community], 0)
    small_components = truncated_components and (truncated_components.ranks, len(truncated_components.sizes))
    [(degree_entropy, small_modularity, small_length)] = graph.create_executor().map(
        "sum-degrees", _sum_node_terms, [(graph, small_components)]
    )
    return {
        "modularity": compute_modularity(volumes, cuts, total_volume) + small_modularity,
        "code_length": compute_code_length(volumes, cuts, total_volume, degree_entropy) + small_length,
    }


def _sum_node_terms(item: tuple[Graph, tuple[StoredMatrix, int] | None]) -> tuple[float, float, float]:
    """Return the entropy of a graph's degrees, and the small components' terms of modularity and code length.

    `item` has the graph and, if it has small components, each node's component rank and the first small rank.
    """
    graph, small_components = item
    total_volume = graph.facts.degree_sum
    degrees = graph.rows.tiles.read_degrees(graph.rows.axis.split(1)[0])[:, 0]
    volumes: Array = np.zeros(0)
    if small_components:
        ranks, first_rank = small_components
        volumes = np.bincount(read_full_column(ranks) + 1, degrees)[first_rank + 1 :]
    cuts = np.zeros(len(volumes))
    return (
        compute_entropy(degrees, total_volume),
        compute_modularity(volumes, cuts, total_volume),
        compute_module_length(volumes, cuts, total_volume),
    )
