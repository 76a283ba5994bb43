"""`hvsp`: a tree of communities, at a chosen granularity or by the recursion of Cai, Yang, Zhao and Zhu."""

import math
import os
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import InputError
from ..graph.graph import Graph
from ..graph.read_graph import as_graph
from ..graph.subgraphs import join_sides, symmetrize_graph
from ..linalg.svd import DEFAULT_MAX_PASSES
from ..options import validate_options
from ..results.load import load
from ..results.result import serialize_options, summarize_graph
from ..runtime.progress import plan_stages, record_timing, track_progress
from ..runtime.stages import Stage
from ..storage.arrow import to_arrow
from ..storage.location import PathLike
from ..tables.partitioned_table import PartitionedTable
from .communities.find_communities import find_communities
from .communities.warm_start import SKETCH_TABLE
from .options import DEFAULT_MIN_SIZE, Granularity, HVSPOptions, SplitName, StopName
from .partition_quality import measure_partition
from .recursion.distributed_builder import DistributedTreeBuilder
from .recursion.stored_subgraph import SortedComponents
from .refinement.node_moves import refine_assignment
from .result import HVSPResult
from .result_tables import build_tree_tables
from .tree.files import TreeDocument
from .vertex_statistics import NodeAssignment, VertexStatistics, compute_vertex_statistics, merge_assignments


class _Recursion(NamedTuple):
    """The output of `_run_recursion`."""

    assignment: NodeAssignment
    statistics: VertexStatistics
    truncated_components: SortedComponents | None
    processed_entry_count: int
    refinement: dict[str, int] | None  # the summary of the refinement


@track_progress("hvsp")
@validate_options
def hvsp(
    graph: Any,
    *,
    granularity: Granularity | None = None,
    start: PathLike | Any | None = None,
    stop: StopName | None = None,
    depth: int | None = None,
    min_size: int | None = None,
    split: SplitName | None = None,
    regularize: bool = False,
    refine: bool = True,
    features: PathLike | Any | None = None,
    tol: float = 1e-4,
    max_passes: int = DEFAULT_MAX_PASSES,
    random_state: int = 0,
) -> HVSPResult:
    """Build a binary tree of communities, with each node's importance to its community at every level.

    Setting any of stop, depth, min_size, split, regularize and refine selects the spectral recursion of the Hvsp paper
    instead of a granularity.

    Args:
        graph: A graph, or any input of `read_graph`. A directed graph is symmetrised. The communities of a bipartite
            graph contain nodes of both sides.
        granularity: The leaves of the tree. auto, the default, is the partition that the data support best; coarse
            maximises modularity; and fine minimises the map equation, which gives small, tight communities.
        start: An earlier result of the same granularity, or its directory. Its communities change only where the new
            edges give evidence. The recursion ignores it.
        stop: The stopping rule of the recursion, which decides whether a community is split further. The default is
            bethe-hessian, or depth if a depth is given.
        depth: The maximum number of levels of splits.
        min_size: A community is split only if it has more than 2 × min_size nodes, or at least
            2 × min_size before the first split. The default is 25.
        split: The bisection method. hvsp, the default, applies varimax to the two leading eigenvectors of the
            degree-normalised adjacency matrix, and raw to those of the unnormalised one. hcd-sign and hcd-spec are from
            hierarchical community detection (HCD), and split by the sign of the second eigenvector and by 2-means on
            both.
        regularize: Add 0.1 times the mean entry of a community's adjacency matrix to each of its entries before
            computing eigenvectors. Requires the split hcd-sign or hcd-spec.
        refine: After the recursion, move each node to the leaf under which its edges are most likely.
        features: A bipartite graph from nodes to features, or any input of `read_graph`. Each community is labelled
            with up to 3 features that have the highest `best_features` scores.
        tol: The maximum residual of each eigenvector of the recursion, relative to its eigenvalue. Exceeding it raises
            an error.
        max_passes: The maximum number of passes over the edges for one split.
        random_state: The random seed.
    """
    recursion_options = {"stop": stop, "depth": depth, "min_size": min_size, "split": split}
    names = [name for name, value in recursion_options.items() if value is not None]
    names += ["regularize"] * bool(regularize) + ["refine"] * (not refine)
    if granularity and names:
        raise InputError(
            f"granularity={granularity!r} cannot be combined with {names[0]}, which selects the recursion. Pass only "
            "one of them. To get fewer communities, cut the tree."
        )
    options = HVSPOptions(
        granularity=None if names else granularity or "auto",
        split=split or "hvsp",
        stop=stop or ("bethe-hessian" if depth is None else "depth"),
        **serialize_options(
            depth=depth,
            min_size=DEFAULT_MIN_SIZE if min_size is None else min_size,
            regularize=regularize,
            refine=refine,
            tol=tol,
            max_passes=max_passes,
            random_state=random_state,
        ),
    )
    if isinstance(start, str | os.PathLike):
        start = load(start)
    if not isinstance(start, HVSPResult | None):
        raise InputError(f"start must be a result of hvsp, or its directory, not a {type(start).__name__}.")
    plan_stages(
        Stage("load", 4),
        Stage("split", 16, ("hvsp",)),
        Stage("tree", 2) if options.granularity else Stage("refine", 4 * refine),
        Stage("describe", 1),
        Stage("label", 4 * (features is not None)),
    )
    input_graph = as_graph(graph)
    if input_graph.facts.min_weight < 0:
        raise InputError(
            f"hvsp needs non-negative weights, but the minimum weight is {input_graph.facts.min_weight:g}. Drop the "
            "negative edges, or pass --no-weight."
        )
    features = None if features is None else as_graph(features, default_kind="bipartite")
    result = _build_result(input_graph, options, start)
    return result if features is None else result.labelled(features)


def _build_result(input_graph: Graph, options: HVSPOptions, start: HVSPResult | None) -> HVSPResult:
    """Compute the tree of `input_graph`, and its tables and summary."""
    timings = dict(input_graph.timings)
    is_bipartite = input_graph.kind == "bipartite"
    with record_timing(timings, "split"):
        graph = join_sides(input_graph) if is_bipartite else symmetrize_graph(input_graph)
    sides = input_graph.node_sets if is_bipartite else [graph.rows]
    communities = None
    refinement = None
    if options.granularity:
        communities = find_communities(graph, sides, options, start, timings)
        assignment = communities.assignment
        components = communities.truncated_components
        entry_count = communities.processed_entry_count
        with record_timing(timings, "describe"):
            statistics = compute_vertex_statistics(graph, assignment.topology, assignment.vertices)
    else:
        recursion = _run_recursion(graph, replace(options, is_assortative=is_bipartite), timings)
        assignment, statistics, components, entry_count, refinement = recursion
    with record_timing(timings, "describe"):
        is_refined = bool(communities or refinement)
        tree, tables, leaf_order = build_tree_tables(
            graph, sides, assignment, statistics, components, is_refined=is_refined
        )
        quality = measure_partition(graph, assignment, statistics, components)
    if communities:
        tables[SKETCH_TABLE] = PartitionedTable.from_arrow(communities.sketches.take(to_arrow(leaf_order)))
    summary = {
        "graph": summarize_graph(input_graph),
        "reading": input_graph.facts.read_options,
        "options": options.to_json(),
        "symmetrized": input_graph.kind == "directed",
        "communities": int(tree.get_column("components")[tree.is_leaf].clip(1).sum()),
        **quality,
        "depth": tree.depth,
        "unplaced": int(tree.get_column("unplaced").sum()),
        "passes": math.ceil(entry_count / max(graph.facts.entry_count, 1)),
        "refinement": refinement,
        **(communities.summary if communities else {"found_by": "recursion", "warm": False}),
        "timings": timings,
    }
    return HVSPResult(summary, tables, {"tree": TreeDocument(tree)})


def _run_recursion(graph: Graph, options: HVSPOptions, timings: dict[str, float]) -> _Recursion:
    """Split the undirected `graph` recursively, and refine the leaves if `options.refine`."""
    with record_timing(timings, "split"):
        builder = DistributedTreeBuilder(graph, options)
        builder.build_tree()
        assignment = merge_assignments(graph, builder.tree, builder.assignment_files, with_scores=True)
        statistics = compute_vertex_statistics(graph, assignment.topology, assignment.vertices)
    summary = None
    if options.refine and assignment.scores.width:
        with record_timing(timings, "refine"):
            refinement = refine_assignment(graph, assignment, statistics, options)
        assignment = refinement.assignment
        statistics = refinement.statistics
        summary = {"rounds": refinement.round_count, "moved": refinement.moved_count}
    return _Recursion(assignment, statistics, builder.truncated_components, builder.tree.processed_entry_count, summary)
