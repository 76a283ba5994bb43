"""The communities of one granularity, from scratch or from a previous result, with their tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ...graph.axis import GraphAxis
from ...graph.graph import Graph
from ...runtime.progress import record_timing
from ..multilevel.level_graph import build_input_graph
from ..multilevel.workspace import open_workspace
from ..options import HVSPOptions
from ..recursion.stored_subgraph import SortedComponents
from ..result import HVSPResult
from ..vertex_statistics import NodeAssignment
from .community_tree import build_community_tree
from .description_length import Candidate
from .edge_sketches import compute_sketches, write_node_keys
from .selection import OBJECTIVES, PartitionSearch
from .warm_start import SKETCH_TABLE, build_sketch_table, load_previous_partition, number_leaves, update_partition


@dataclass(frozen=True)
class CommunityTree:
    """The output of `find_communities`."""

    assignment: NodeAssignment
    truncated_components: SortedComponents | None
    sketches: pa.Table  # a row for each leaf of `assignment.topology`
    processed_entry_count: int
    summary: dict[str, Any]


def find_communities(
    graph: Graph, sides: Sequence[GraphAxis], options: HVSPOptions, start: HVSPResult | None, timings: dict[str, float]
) -> CommunityTree:
    """Partition the undirected `graph`, whose rows are the nodes of `sides`, at `options.granularity`.

    `start` is used if it has the same granularity and kind of graph, and most of its edges remain.
    """
    if start is not None and not _is_compatible(start, options, len(sides)):
        start = None
    checkpoint_key = (graph.facts.fingerprint, options.to_json(), start and start.tables["nodes"].token)
    with open_workspace(graph, options.random_state, checkpoint_key) as workspace:
        with record_timing(timings, "split"):
            input_graph = build_input_graph(workspace, graph)
            key_files = write_node_keys(workspace, [side.ids for side in sides])
            search = PartitionSearch(workspace, graph, input_graph, options)
            previous = None
            candidate = None
            if start is not None:
                previous = load_previous_partition(workspace, graph, input_graph, sides, key_files, start)
                method = start.summary["found_by"]
                # The recursion has no incremental form, and its few large communities are stable in any case.
                candidate = update_partition(search, previous, restructures=method == "multilevel")
            if candidate is None:
                previous = None
                candidate, method = _find_new_partition(search)
        with record_timing(timings, "tree"):
            assignment, components = build_community_tree(
                workspace, graph, input_graph, candidate.partition, candidate.community_graph, options
            )
            is_leaf = assignment.topology.is_leaf
            leaf_by_vertex = number_leaves(is_leaf)
            sketches = compute_sketches(workspace, input_graph, key_files, [assignment.vertices], leaf_by_vertex)
            sketch_table = build_sketch_table(workspace, sketches, assignment.vertices, is_leaf, previous)
    summary = {"found_by": method, "warm": previous is not None}
    return CommunityTree(assignment, components, sketch_table, workspace.processed_entry_count, summary)


def _is_compatible(start: HVSPResult, options: HVSPOptions, side_count: int) -> bool:
    """Return whether `start` has the granularity in `options`, and `side_count` sets of nodes."""
    if start.summary.get("found_by") == "recursion" and not start.tree.depth:
        return False  # without a split, there is no fitted model for the moves
    has_same_granularity = start.summary["options"].get("granularity") == options.granularity
    return has_same_granularity and SKETCH_TABLE in start.tables and 1 + ("targets" in start.tables) == side_count


def _find_new_partition(search: PartitionSearch) -> tuple[Candidate, str]:
    """Return the partition of a cold run, and the name of the method that found it."""
    granularity = str(search.options.granularity)
    if granularity in OBJECTIVES:
        return search.optimize_objective(granularity), "multilevel"
    return search.select_best_partition()
