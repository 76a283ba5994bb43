"""The choice of a graph's placement: by id, by community, inherited from an earlier graph, or none.

Each candidate order is tested on a sample before any tile is written, and most graphs without locality are recognised
from one stripe.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...engine import Placement, TaskExecutor
from ...errors import InputError, ResourceError
from ...linalg.reordering import MIN_SINGLE_WORKER_ROWS, Reordering
from ...runtime.partitioning import Resources
from ...runtime.progress import log
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable
from ..graph import Graph
from ..metadata import InheritedPlacement, PlacementName
from .inherited_order import build_position_table, inherit_sort_keys
from .locality import measure_id_locality, measure_neighbor_overlap
from .node_order import NodeOrder, compute_order, has_enough_memory
from .permuted_tiles import write_reordering

_MIN_NODES = 100_000  # below this count, an input block fits in the CPU cache and is sent in a millisecond
_MIN_ID_LOCALITY = 0.5
_MIN_NEIGHBOR_OVERLAP = 0.04
_MAX_SPARSE_DEGREE = 4  # up to this mean degree a graph may have small cuts but no triangles, as a road network does
# Orders are compared by the rows that a pass moves on this many workers, over those that the process grid moves.
_REFERENCE_WORKER_COUNT = 16
_MAX_TRAFFIC_RATIO = 1 / 3  # above this ratio, an order is not worth a second copy of the tiles
_SUFFICIENT_TRAFFIC_RATIO = 1 / 12  # below this ratio for the ids, communities are not computed
# The costs that decide whether a placement pays within one run. The unit is one entry of a product without it.
_BUILD_COST_PER_ENTRY = 24
_BUILD_COST_PER_NODE = 100
_TRANSFER_COST_PER_ROW = 4
_CACHE_SAVING_PER_ENTRY = 0.4

# Returns an order by communities, or None. Its arguments are an executor and a scratch directory.
type _CommunityOrderSource = Callable[[TaskExecutor, Location], NodeOrder | None]


def place_graph(graph: Graph, placement: PlacementName) -> Graph:
    """Return `graph` with the reordering that `placement` selects, which is in a temporary directory if it is new."""
    reordering = _get_reordering(graph)
    if placement == "none":
        reordering = None
    elif placement != "auto":
        if reordering is None or reordering.method != placement:
            reordering = _build_requested_reordering(graph, placement)
    elif reordering is None:
        if graph.inherited_placement:
            reordering = _build_inherited_reordering(graph, graph.inherited_placement)
        else:
            reordering = _build_best_reordering(graph, functools.partial(_find_community_order, graph))
    return replace(graph, reordering=reordering, inherited_placement=None)


def inherit_placement(old_graph: Graph, graph: Graph) -> Graph:
    """Return `graph`, which has the nodes of `old_graph`, with what `place_graph` needs to keep that one's placement.

    An inherited order degrades as edges are added, so it is dropped whenever the edge count passes a power of two.
    """
    reordering = _get_reordering(old_graph)
    if (source := reordering or old_graph.inherited_placement) is None:
        return graph
    key_files = None
    is_recent = old_graph.edges.bit_length() == graph.edges.bit_length()
    if reordering and source.method == "communities" and is_recent:
        executor = graph.create_executor()
        tables = [
            build_position_table(side.ids, side_order.inverse_permutation)
            for side, side_order in zip(old_graph.node_sets, (reordering, reordering.column_order), strict=False)
        ]
        if has_enough_memory(graph, executor):
            key_files = inherit_sort_keys(executor, executor.create_temporary_directory("placement"), graph, tables)
    return replace(graph, inherited_placement=InheritedPlacement(source.method, key_files))


def place_for_passes(graph: Graph, pass_count: int, earlier_tables: Sequence[PartitionedTable] | None) -> Graph:
    """Return `graph` with a placement, if `pass_count` passes on the current workers would save more than it costs.

    The order is by id, or by `earlier_tables` as for `inherit_sort_keys`. Communities are never computed.
    """
    if _get_reordering(graph) or not pass_count:
        return graph
    placement = Placement(graph.create_executor().resources, 1)
    node_count = _count_nodes(graph)
    entry_count = graph.facts.entry_count
    stored_entry_count = entry_count * (1 if graph.kind == "undirected" else 2)
    build_cost = _BUILD_COST_PER_ENTRY * stored_entry_count + _BUILD_COST_PER_NODE * node_count
    cache_saving = _CACHE_SAVING_PER_ENTRY * entry_count * (max(graph.shape) >= MIN_SINGLE_WORKER_ROWS)

    def saves_time(boundary_rows: int) -> bool:
        saved_rows = _count_grid_rows(graph, placement) - boundary_rows
        return pass_count * (cache_saving + _TRANSFER_COST_PER_ROW * saved_rows) > build_cost

    def inherit_order(executor: TaskExecutor, scratch: Location) -> NodeOrder | None:
        key_files = inherit_sort_keys(executor, scratch, graph, earlier_tables) if earlier_tables else None
        return compute_order(executor, scratch, graph, "communities", key_files) if key_files else None

    if not saves_time(0):
        return graph
    reordering = _build_best_reordering(
        graph, inherit_order, lambda order: saves_time(order.count_boundary_rows(placement.worker_count))
    )
    return replace(graph, reordering=reordering)


def find_reordering(graph: Graph, placement: Placement) -> Reordering | None:
    """Return the reordering with which a solver on `graph` is fastest under `placement`, if there is one."""
    reordering = _get_reordering(graph)
    return reordering if reordering and reordering.is_faster(placement) else None


def _get_reordering(graph: Graph) -> Reordering | None:
    """Return the reordering of the tiles of `graph`. A graph that is derived from another may have a stale one."""
    reordering = graph.reordering
    return reordering if reordering and reordering.original_tiles == graph.rows.tiles else None


def _build_best_reordering(
    graph: Graph, find_community_order: _CommunityOrderSource, is_acceptable: Callable[[NodeOrder], bool] = bool
) -> Reordering | None:
    """Return the reordering of `graph` with the least traffic, or None if no candidate is worth its cost."""
    if _count_nodes(graph) < _MIN_NODES or not has_enough_memory(graph, executor := graph.create_executor()):
        return None
    estimate_ratio = functools.partial(_estimate_traffic_ratio, graph)
    # A matrix may already be in a good order, and its first bucket is not a random sample.
    has_id_locality = not graph.rows.stored_ids or _has_id_locality(graph, executor)
    with executor.open_scratch_directory("shuffle") as scratch:
        orders = [compute_order(executor, scratch, graph, "id")] if has_id_locality else []
        is_sufficient = bool(orders) and estimate_ratio(orders[0]) <= _SUFFICIENT_TRAFFIC_RATIO
        if not is_sufficient and (community_order := find_community_order(executor, scratch)):
            orders.append(community_order)
        order = min(orders, key=estimate_ratio, default=None)
        if order is None or estimate_ratio(order) > _MAX_TRAFFIC_RATIO or not is_acceptable(order):
            return None
        log.info("Placing the nodes by %s, which keeps neighbours together.", order.method)
        return write_reordering(executor, scratch, graph, order)


def _build_requested_reordering(graph: Graph, method: str) -> Reordering:
    """Return the reordering of `graph` by `method`, or raise an error that says why there can be none."""
    if method == "communities" and graph.facts.min_weight < 0:
        raise InputError("placement='communities' requires non-negative weights. Omit it, or pass --placement id.")
    if reordering := _build_reordering(graph, method):
        return reordering
    raise ResourceError(
        f"placement={method!r} needs more memory for {_count_nodes(graph):,} nodes. Increase --memory-limit, or "
        "omit it."
    )


def _build_inherited_reordering(graph: Graph, inherited: InheritedPlacement) -> Reordering | None:
    """Return the reordering of `graph` that continues `inherited`, or None if there can be none."""
    if not inherited.key_files and inherited.method == "communities" and graph.facts.min_weight < 0:
        log.warning("The placement by communities is dropped, because the graph now has negative weights.")
        return None
    if (reordering := _build_reordering(graph, inherited.method, inherited.key_files)) is None:
        log.warning("The placement is dropped, because it needs more memory. Increase --memory-limit to keep one.")
    return reordering


def _build_reordering(
    graph: Graph, method: str, key_files: Sequence[Sequence[Location]] | None = None
) -> Reordering | None:
    """Return the reordering of `graph` in the order of `compute_order`, or None if there is too little memory."""
    executor = graph.create_executor()
    if not has_enough_memory(graph, executor):
        return None
    with executor.open_scratch_directory("shuffle") as scratch:
        return write_reordering(executor, scratch, graph, compute_order(executor, scratch, graph, method, key_files))


def _find_community_order(graph: Graph, executor: TaskExecutor, scratch: Location) -> NodeOrder | None:
    return compute_order(executor, scratch, graph, "communities") if _may_have_communities(graph, executor) else None


def _has_id_locality(graph: Graph, executor: TaskExecutor) -> bool:
    return executor.map("sample-ids", measure_id_locality, [graph.node_sets])[0] >= _MIN_ID_LOCALITY


def _may_have_communities(graph: Graph, executor: TaskExecutor) -> bool:
    """Return whether a sample of `graph` suggests communities with few edges between them."""
    if graph.facts.min_weight < 0:
        return False
    if 2 * graph.edges <= _MAX_SPARSE_DEGREE * _count_nodes(graph):
        return True
    measure_overlap = functools.partial(measure_neighbor_overlap, is_bipartite=graph.kind == "bipartite")
    return executor.map("sample-edges", measure_overlap, [graph.rows.tiles])[0] >= _MIN_NEIGHBOR_OVERLAP


def _estimate_traffic_ratio(graph: Graph, order: NodeOrder) -> float:
    placement = Placement(Resources(_REFERENCE_WORKER_COUNT, 1, 0), 1)
    return order.count_boundary_rows(_REFERENCE_WORKER_COUNT) / _count_grid_rows(graph, placement)


def _count_grid_rows(graph: Graph, placement: Placement) -> int:
    """Count the rows that a pass over `graph` transfers on the process grid of `placement`."""
    axes = (graph.rows.axis, graph.columns.axis)
    return placement.count_rows_moved(*axes, placement.choose_grid_width(*axes))


def _count_nodes(graph: Graph) -> int:
    return sum(side.axis.size for side in graph.node_sets)
