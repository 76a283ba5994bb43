"""The multilevel scheme of the Leiden algorithm (Traag, Waltman and van Eck), with moves after each projection."""

from .contraction import contract_graph
from .level_graph import LevelGraph
from .move_kernels import Objective
from .moves import RoundLimit, move_nodes
from .workspace import Partition, Workspace

# The limits before a contraction are loose, because the moves after the projection finish the work.
COARSENING_LIMIT = RoundLimit(max_rounds=20, min_move_fraction=0.05)
_SUBCLUSTER_LIMIT = RoundLimit(max_rounds=1, min_move_fraction=0.0)
REFINEMENT_LIMIT = RoundLimit(max_rounds=20, min_move_fraction=0.001)


def optimize_partition(
    workspace: Workspace,
    graph: LevelGraph,
    objective: Objective,
    start: Partition | None = None,
    parents: Partition | None = None,
    uses_subclusters: bool = True,
) -> Partition:
    """Improve the partition `start`, by default the singletons, by moves of nodes and then of ever larger clusters.

    No community extends beyond one of `parents`. If `uses_subclusters`, the clusters of this level are connected parts
    of the communities, which can move separately. Otherwise they are the communities, which takes fewer passes.
    """
    partition = move_nodes(workspace, graph, objective, COARSENING_LIMIT, start, parents)
    clusters = partition
    if uses_subclusters and partition.community_count < graph.node_count:
        subcluster_objective = objective._replace(joins_only=True, margin=0.0)
        subclusters = move_nodes(workspace, graph, subcluster_objective, _SUBCLUSTER_LIMIT, parents=partition)
        if subclusters.community_count < graph.node_count:
            clusters = subclusters
    if clusters.community_count == graph.node_count:
        return partition
    cluster_partition = optimize_partition(
        workspace,
        contract_graph(workspace, graph, clusters),
        objective,
        start=None if clusters is partition else workspace.lift_partition(clusters, partition),
        parents=parents and workspace.lift_partition(clusters, parents),
    )
    partition = workspace.project_partition(clusters, cluster_partition)
    return move_nodes(workspace, graph, objective, REFINEMENT_LIMIT, partition, parents)
