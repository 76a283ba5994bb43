"""Turning an opened edge list into a temporary store, which a rerun of an interrupted command reuses."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

from ...engine import TaskExecutor
from ...errors import DamagedFileError, InputError
from ...io.column_inference import EdgeColumns, check_id_formatting, infer_node_columns
from ...io.dataframes import open_dataframe
from ...io.input_record import InputRecord
from ...runtime.config import get_setting
from ...runtime.progress import log, track_progress
from ...runtime.stages import Stage
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from ..graph import STORE_FORMAT, Graph
from ..metadata import Kind
from .build_store import EdgeList, build_from_edges
from .networkx_igraph import GraphTables
from .stripe_builder import DuplicatePolicy


def build_from_tables(tables: GraphTables, repeats: Literal["sum", "max"] | None = None) -> Graph:
    """Build a graph from `tables`, whose columns need no inference."""
    weight = "weight" if "weight" in tables.edges.column_names else None
    columns = EdgeColumns("source", "target", weight, ())
    if not len(tables.edges):
        raise InputError("The graph is empty: it has no edges.")
    sides = enumerate((tables.nodes, tables.targets))
    node_lists = {side: open_dataframe(table) for side, table in sides if table is not None}
    policy = repeats or choose_duplicate_policy(columns, tables.kind)
    graph = build_or_resume_store(EdgeList(open_dataframe(tables.edges), columns, tables.kind, policy, node_lists))
    graph = replace(graph, facts=replace(graph.facts, origin=tables.origin))
    return record_read_options(graph, source="source", target="target", weight=weight or False, repeats=repeats)


def choose_duplicate_policy(columns: EdgeColumns, kind: Kind) -> DuplicatePolicy:
    """Return the policy for duplicate edges that applies if `repeats` is not passed."""
    if not columns.weight:
        return "once"
    return "mirror" if kind == "undirected" else "sum"


def check_id_columns(edge_list: EdgeList) -> None:
    """Check that all id columns on the same side of `edge_list` format their ids consistently."""
    source = (edge_list.edges, edge_list.columns.source)
    target = (edge_list.edges, edge_list.columns.target)
    for side, id_columns in enumerate([[source], [target]] if edge_list.kind == "bipartite" else [[source, target]]):
        if side in edge_list.node_lists:
            node_list = edge_list.node_lists[side]
            id_columns.append((node_list, infer_node_columns(node_list)[0]))
        check_id_formatting(id_columns)


@track_progress(
    "load",
    Stage("read", 4, ("read-edges",)),
    Stage("number", 1, ("number-ids",)),
    Stage("shuffle", 2, ("shuffle-edges",)),
    Stage("sort", 3, ("sort-tiles", "merge-tiles")),
)
def build_or_resume_store(
    edge_list: EdgeList, build_store: Callable[[TaskExecutor, Location, EdgeList], Graph] = build_from_edges
) -> Graph:
    """Build a temporary store from `edge_list`, or reuse the one that an interrupted run built from the same input."""
    sources = [edge_list.edges, *edge_list.node_lists.values()]
    row_counts = [source.row_count for source in sources]
    executor = TaskExecutor(entry_count=None if None in row_counts else sum(count or 0 for count in row_counts))
    identities = [source.identity for source in sources]
    build_options = (
        edge_list.columns,
        edge_list.kind,
        edge_list.duplicate_policy,
        edge_list.event_weights,
        list(edge_list.node_lists),
        get_setting("bucket-rows"),
    )
    fingerprint = compute_fingerprint(STORE_FORMAT.version, identities, build_options) if all(identities) else None
    directory = executor.create_temporary_directory("graph", fingerprint)
    try:
        if directory.lease.resumable:
            try:
                graph = Graph.open(directory)
                log.info("Reusing the tiles of an interrupted run.")
                return graph
            except InputError, DamagedFileError:
                for child in directory.list_children():
                    if child.name != "owner.json":
                        child.remove()
        graph = build_store(executor, directory, edge_list)
        if directory.lease.resumable:
            graph.write_manifest(directory)
        return graph
    except BaseException:
        directory.lease.remove()
        raise


def record_read_options(graph: Graph, **options: Any) -> Graph:
    """Return `graph` with `options` added to its `read_options` as JSON values, for `read_new_edges`."""
    options_json = json.dumps(options, default=lambda value: list(value) if isinstance(value, Iterable) else str(value))
    return replace(graph, facts=replace(graph.facts, read_options=graph.facts.read_options | json.loads(options_json)))


def record_input(graph: Graph, input_record: InputRecord | None) -> Graph:
    """Return `graph` with `input_record` as the name and date of its input."""
    if input_record == graph.facts.input_record:
        return graph
    return replace(graph, facts=replace(graph.facts, input_record=input_record))
