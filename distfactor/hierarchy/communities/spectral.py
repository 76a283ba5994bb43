"""The leaves of the Hvsp recursion, as a candidate partition. They resolve weak structure that node moves miss."""

from dataclasses import replace
from typing import NamedTuple

from ...errors import ConvergenceError
from ...graph.graph import Graph
from ..multilevel.level_graph import InputGraph
from ..multilevel.workspace import Partition, Workspace
from ..options import HVSPOptions
from ..recursion.assignments import read_full_column
from ..recursion.distributed_builder import DistributedTreeBuilder
from ..refinement.node_moves import move_nodes_between_leaves
from ..vertex_statistics import compute_vertex_statistics, merge_assignments
from .description_length import compute_tree_log_likelihood


class SpectralLeaves(NamedTuple):
    """The refined leaves of the recursion."""

    partition: Partition
    split_count: int
    tree_log_likelihood: float


def find_spectral_leaves(
    workspace: Workspace, graph: Graph, input_graph: InputGraph, options: HVSPOptions
) -> SpectralLeaves | None:
    """Run the recursion on `graph`. Return None if it exceeds `options.max_passes` or reaches `options.depth`."""
    partition, values = workspace.run_checkpointed(lambda: _run_recursion(workspace, graph, input_graph, options))
    return SpectralLeaves(partition, *values) if partition else None


def _run_recursion(
    workspace: Workspace, graph: Graph, input_graph: InputGraph, options: HVSPOptions
) -> tuple[Partition | None, list[float] | None]:
    """Return the partition of `SpectralLeaves` and a list of its other fields, or None for both."""
    builder = DistributedTreeBuilder(graph, replace(options, is_assortative=True))
    try:
        builder.build_tree()
    except ConvergenceError:
        return None, None
    finally:
        workspace.processed_entry_count += builder.tree.processed_entry_count
    if "depth" in builder.tree.kinds:
        return None, None
    assignment = merge_assignments(graph, builder.tree, builder.assignment_files, with_scores=False)
    topology = assignment.topology
    vertices = assignment.vertices
    log_likelihood = 0.0
    if split_count := int(topology.is_split.sum()):
        statistics = compute_vertex_statistics(graph, topology, vertices)
        vertices, statistics, round_count = move_nodes_between_leaves(
            graph, assignment, statistics, options.random_state
        )
        workspace.processed_entry_count += (1 + 3 * round_count) * graph.facts.entry_count
        log_likelihood = compute_tree_log_likelihood(input_graph, topology, statistics)
    partition = workspace.compute_partition("label-leaves", read_full_column, vertices)
    return partition, [split_count, log_likelihood]
