"""The update of a previous run's partition. It changes only what the new edges give evidence for.

Any node may move for a margin. A community is *stale* once the fraction of its edges that were replaced, summed over
the runs since it was last examined, exceeds `_MAX_CHURN`. Only stale communities are split or merged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import StoredMatrix, save
from ...graph.alignment import join_to_graph
from ...graph.axis import GraphAxis
from ...graph.graph import Graph
from ...storage.arrow import to_arrow
from ...storage.location import Location
from ...tables.partitioned_table import make_column_names
from ..multilevel.contraction import contract_graph
from ..multilevel.level_graph import InputGraph
from ..multilevel.move_kernels import Objective
from ..multilevel.moves import RoundLimit, move_nodes
from ..multilevel.optimization import COARSENING_LIMIT, REFINEMENT_LIMIT, optimize_partition
from ..multilevel.workspace import Partition, Workspace, read_array, write_array
from ..result import HVSPResult
from .description_length import Candidate, evaluate_candidate
from .edge_sketches import SKETCH_WIDTH, compute_sketches, estimate_replaced_fractions, read_leaves
from .selection import OBJECTIVES, PartitionSearch

SKETCH_TABLE = "leaf_sketches"
_SKETCH_COLUMNS = make_column_names("counter", SKETCH_WIDTH)
_MAX_CHURN = 0.1
_MAX_REPLACED_FRACTION = 0.5  # above this fraction of changed edges, a previous partition is no useful start
_NODE_LIMIT = RoundLimit(max_rounds=4, min_move_fraction=0.0)
_MARGINS = {False: 0.25, True: 0.4}  # `Objective.margin` for one edge, by whether the objective is the map equation


@dataclass(frozen=True)
class PreviousPartition:
    """The leaves of a previous result, on the nodes of the current graph."""

    vertices: list[StoredMatrix]  # for each side: 1 + each node's previous vertex, or 0 for a new node
    leaf_by_vertex: Array  # the index of the leaf for each value in `vertices`, or −1 if it is no single community
    churns: Array  # for each leaf, the replaced fraction of its edges since it was last examined
    replaced_fraction: float  # the fraction of all edges that changed since the previous run

    def read_labels(self) -> Array:
        """Return each node's leaf, or a label of its own if it has none. Call this only in tasks."""
        leaves = read_leaves(self.vertices, self.leaf_by_vertex)
        return np.where(leaves >= 0, leaves, len(self.churns) + np.arange(len(leaves)))

    def compute_mean_churns(self, labels: Array, label_count: int) -> Array:
        """Return the mean churn of the nodes with each of `labels`. A new node counts as 1. Call this only in tasks."""
        node_churns = np.append(self.churns, 1).take(read_leaves(self.vertices, self.leaf_by_vertex))
        return np.bincount(labels, node_churns, label_count) / np.maximum(np.bincount(labels, None, label_count), 1)

    def find_stale_communities(self, labels: Array, label_count: int) -> Array:
        """Return whether the community with each of `labels` is stale. Call this only in tasks."""
        return self.compute_mean_churns(labels, label_count) > _MAX_CHURN

    def count_stale_nodes(self, partition: Partition) -> int:
        """Count the nodes in those stale communities of `partition` that have over two. Call this only in tasks."""
        labels = partition.read_labels()
        is_stale = self.find_stale_communities(labels, partition.community_count)
        sizes = np.bincount(labels)
        return int(sizes[is_stale & (sizes > 2)].sum())


def number_leaves(is_leaf: Array) -> Array:
    """Return the index of each vertex among those that `is_leaf` marks, or −1 for any other vertex."""
    return np.where(is_leaf, is_leaf.cumsum() - 1, -1).astype(np.int32)


def load_previous_partition(
    workspace: Workspace,
    graph: Graph,
    input_graph: InputGraph,
    sides: Sequence[GraphAxis],
    key_files: list[Location],
    start: HVSPResult,
) -> PreviousPartition:
    """Join the leaves of `start` to the nodes of `sides` by id, and estimate how much each leaf's edges changed."""
    with graph.session("warm-start", 64) as session:
        joined_columns = [
            join_to_graph(start.build_assignment_table(name), ["vertex"], side, session, "The graph", strict=False)
            for name, side in zip(("nodes", "targets"), sides, strict=False)
        ]
        vertices = save([joined.map(_encode_vertices, width=1, dtype=np.int32) for joined in joined_columns])
    is_leaf = np.append(False, start.tree.is_leaf)
    leaf_by_vertex = number_leaves(is_leaf)
    sketches = compute_sketches(workspace, input_graph, key_files, vertices, leaf_by_vertex)
    table = start.tables[SKETCH_TABLE]
    stored_values = table.read_matrix(0, len(table), ["churn", *_SKETCH_COLUMNS])
    fractions = estimate_replaced_fractions(sketches, stored_values[:, 1:].astype(np.float32))
    leaf_by_vertex[1:][start.tree.get_column("components") > 0] = -1
    previous_volumes = start.tree.get_column("volume")[start.tree.is_leaf]
    # Edges among new nodes are in no sketch.
    growth = 1 - start.tree.root.size / graph.shape[0]
    replaced_fraction = max(float(np.average(fractions, weights=previous_volumes)), growth)
    return PreviousPartition(vertices, leaf_by_vertex, stored_values[:, 0] + fractions, replaced_fraction)


def update_partition(search: PartitionSearch, previous: PreviousPartition, restructures: bool) -> Candidate | None:
    """Return the communities that result from `previous` on the graph of `search`, or None if a cold run is needed.

    Unless `restructures`, only single nodes move, and `min_size` nodes in stale communities need a cold run.
    """
    if previous.replaced_fraction > _MAX_REPLACED_FRACTION:
        return None
    workspace = search.workspace
    graph = search.input_graph
    start = workspace.compute_partition("read-labels", previous.read_labels)
    objective = OBJECTIVES.get(str(search.options.granularity)) or evaluate_candidate(workspace, graph, start).objective
    objective = objective._replace(margin=_MARGINS[objective.uses_map_equation] * graph.evidence_unit**0.5)
    partition = move_nodes(workspace, graph, objective, _NODE_LIMIT, start)
    if restructures:
        partition = _restructure_stale_communities(workspace, graph, previous, partition, objective)
    elif workspace.run_task("find-stale", previous.count_stale_nodes, partition) >= search.options.min_size:
        return None
    return search.connect_communities(partition, objective._replace(size_prior=0.0) if restructures else objective)


def build_sketch_table(
    workspace: Workspace, sketches: Array, vertices: StoredMatrix, is_leaf: Array, previous: PreviousPartition | None
) -> pa.Table:
    """Return the table of each leaf's churn and its row of `sketches`. `vertices` has each node's tree vertex."""
    churns = np.zeros(len(sketches))
    if previous is not None:
        churns = workspace.run_task("average-churn", _compute_vertex_churns, previous, vertices, len(is_leaf))[is_leaf]
        churns[churns > _MAX_CHURN] = 0
    columns = [to_arrow(np.ascontiguousarray(column)) for column in (churns, *sketches.T)]
    return pa.Table.from_arrays(columns, ["churn", *_SKETCH_COLUMNS])


def _restructure_stale_communities(
    workspace: Workspace, graph: InputGraph, previous: PreviousPartition, partition: Partition, objective: Objective
) -> Partition:
    """Partition each stale community afresh, keep the splits that gain the margin of `objective`, and then merge."""
    stale_nodes = workspace.create_location("stale")
    start = workspace.compute_partition("dissolve-stale", _dissolve_stale_communities, previous, partition, stale_nodes)
    # The size prior only resists splits. It would also merge small communities that a cold run keeps apart.
    free_objective = objective._replace(margin=0.0, size_prior=0.0)
    clusters = move_nodes(workspace, graph, free_objective, COARSENING_LIMIT, start, partition, stale_nodes)
    cluster_graph = contract_graph(workspace, graph, clusters)
    stale_clusters = workspace.create_location("stale")
    workspace.run_task("lift-stale", _lift_flags, stale_nodes, clusters, stale_clusters)
    cluster_parents = workspace.lift_partition(clusters, partition)
    if not objective.size_prior:  # moves of entire clusters keep the objective from drifting over many runs
        cluster_parents = move_nodes(
            workspace, cluster_graph, objective, _NODE_LIMIT, cluster_parents, movable=stale_clusters
        )
    pieces = optimize_partition(workspace, cluster_graph, free_objective, parents=cluster_parents)
    piece_graph = contract_graph(workspace, cluster_graph, pieces)
    piece_parents = workspace.lift_partition(pieces, cluster_parents)
    kept_pieces = move_nodes(workspace, piece_graph, objective, REFINEMENT_LIMIT, piece_parents, piece_parents)
    communities = workspace.project_partition(clusters, workspace.project_partition(pieces, kept_pieces))

    stale_communities = workspace.create_location("stale")
    workspace.run_task("lift-stale", _lift_flags, stale_nodes, communities, stale_communities)
    community_graph = contract_graph(workspace, piece_graph, kept_pieces)
    merge_objective = objective._replace(size_prior=0.0)
    groups = move_nodes(workspace, community_graph, merge_objective, _NODE_LIMIT, movable=stale_communities)
    partition = workspace.project_partition(communities, groups)
    return move_nodes(workspace, graph, objective, _NODE_LIMIT, partition, movable=stale_nodes)


def _encode_vertices(joined: Array) -> Array:
    """Return 1 + the vertex in the first column of `joined`, or 0 where the second column marks no match."""
    return (joined[:, :1] + joined[:, 1:]).astype(np.int32)


def _dissolve_stale_communities(previous: PreviousPartition, partition: Partition, flag_file: Location) -> Array:
    """Return the labels of `partition` with stale communities as singletons, and flag their nodes in `flag_file`."""
    labels = partition.read_labels()
    is_stale = previous.find_stale_communities(labels, partition.community_count).take(labels)
    write_array(flag_file, is_stale)
    return np.where(is_stale, partition.community_count + np.arange(len(labels)), labels)


def _lift_flags(node_flags: Location, partition: Partition, flag_file: Location) -> None:
    """Write to `flag_file` whether most nodes of each community of `partition` are set in `node_flags`."""
    labels = partition.read_labels()
    write_array(flag_file, 2 * np.bincount(labels, read_array(node_flags)) > np.bincount(labels))


def _compute_vertex_churns(previous: PreviousPartition, vertices: StoredMatrix, vertex_count: int) -> Array:
    """Return the mean churn of the nodes at each tree vertex, given each node's vertex in `vertices`."""
    return previous.compute_mean_churns(read_leaves([vertices], np.arange(vertex_count)), vertex_count)
