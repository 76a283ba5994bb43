"""`add_edges`, which adds new edges to a stored graph without reading its original input again."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...engine import StoredTiles, TaskExecutor
from ...errors import InputError
from ...io.files.file_listing import InputFile
from ...io.lakehouse.open_snapshot import open_snapshot
from ...io.source import TableSource
from ...options import parse_date
from ...runtime.partitioning import RowRange
from ...runtime.progress import log, record_timing
from ...storage.location import Location
from ...tables.vectors import read_vectors
from ..axis import GraphAxis
from ..graph import Graph
from ..ingest.build_store import EdgeList, build_graph_store, index_nodes, scatter_edges
from ..ingest.edge_lists import build_or_resume_store
from ..ingest.edge_shuffle import Coordinates, EdgeShuffle
from ..ingest.event_weights import EventWeights
from ..ingest.stripe_builder import DuplicatePolicy
from ..ingest.validation import ColumnSpec, list_id_type_candidates
from ..node_tables.attributes import merge_attributes
from ..placement.selection import inherit_placement
from ..read_graph import CustomBuild, read_graph
from ..subgraphs import attach_attributes
from .carried_ids import IdSplit, create_id_input, split_id_rows, write_new_indices
from .repeated_rows import check_rows_are_new

# The options that define what a weight means, so that the old and the new edges must agree on them.
_WEIGHT_OPTION_NAMES = ("repeats", "half_life", "event_weights")


class _AlreadyAddedError(Exception):
    """The graph already has the rows of every input file."""


def add_edges(graph: Any, edges: Any, *, assume_new: bool = False, **options: Any) -> Graph:
    """Return `graph` with `edges` added, as if `read_graph` had read both inputs together.

    `graph` is unchanged, and its original input is not read. Files that it already has are never counted twice. In an
    undirected graph, a new weight is added to the stored one whichever endpoint comes first.

    Args:
        graph: A `Graph`, or the path of a store.
        edges: The new edges: files, a table or a DataFrame.
        assume_new: Add a file although it may have rows that `graph` has, as when it was overwritten with new rows.
            By default that is an error if weights are summed.
        **options: Options of `read_graph`. By default they are those of `graph`, and `as_of` is today.
    """
    if not isinstance(graph, Graph):
        graph = Graph.open(Location.from_url(graph, options.get("storage_options")))
    for name in ("min_degree", "max_degree", "k_core", "largest_component"):
        if options.get(name):
            raise InputError(f"{name} would apply to the new edges alone. Omit it, and apply it to the result.")
    if options.get("kind") not in (None, graph.kind):
        raise InputError(f"The graph is {graph.kind}, and kind={options['kind']!r} cannot change it. Omit kind.")
    old_options = graph.facts.read_options
    options = old_options | {"as_of": None} | options | {"kind": graph.kind}
    build_graph = functools.partial(
        _build_new_edges, graph, assume_new, functools.partial(_list_table_files, edges, options)
    )
    try:
        new_graph = read_graph(CustomBuild(edges, build_graph), **options)
    except _AlreadyAddedError:
        log.warning("The graph already has the rows of these files, so nothing was added.")
        return graph
    new_options = new_graph.facts.read_options
    weighting = EventWeights.from_options(new_options)
    is_weighted = bool(new_options.get("weight") or weighting or new_graph.facts.weighted)
    duplicate_policy: DuplicatePolicy = new_options.get("repeats") or ("sum" if is_weighted else "once")
    _check_weights_match(graph, new_options, duplicate_policy)
    if duplicate_policy == "sum" and isinstance(edges, str | os.PathLike) and not new_graph.facts.file_records:
        raise InputError(
            f"{edges} is not an edge list, so adding its weights twice could not be detected. Pass an edge list."
        )
    old_scale = 1.0
    if weighting and weighting.time_column:
        old_date = parse_date("as_of", old_options["as_of"])
        if weighting.as_of < old_date:
            raise InputError(f"The graph is decayed to {old_date}. Pass that date or a later one as as_of.")
        old_scale = replace(weighting, as_of=old_date).compute_decay_to(weighting.as_of)
    merged_graph = _merge_graphs([graph, new_graph], [old_scale, 1.0], duplicate_policy)
    log.info("With the new edges, the graph is %s.", merged_graph.describe())
    attributes = [
        merge_attributes(side.ids, [graph.node_sets[index], new_graph.node_sets[index]], index)
        for index, side in enumerate(merged_graph.node_sets)
    ]
    return inherit_placement(graph, attach_attributes(merged_graph, attributes))


def _build_new_edges(
    graph: Graph, assume_new: bool, list_table_files: Callable[[], Sequence[InputFile]], edge_list: EdgeList
) -> Graph:
    """Build the graph of `edge_list`, unless that could add the weights of rows that `graph` has a second time."""
    new_splits = edge_list.record_files()
    old_records = graph.facts.file_records
    repeated_count = len(new_splits.keys() & old_records)
    if repeated_count and repeated_count == len(new_splits) and not edge_list.node_lists:
        raise _AlreadyAddedError
    if edge_list.duplicate_policy in ("sum", "mirror"):
        label = edge_list.edges.label
        if repeated_count:
            raise InputError(
                f"The graph already has the rows of {repeated_count:,} of the {len(new_splits):,} files of "
                f"{label}, whose weights would count twice. Pass only the new files."
            )
        if not assume_new:
            check_rows_are_new(old_records, new_splits, label, list_table_files)
    return build_or_resume_store(edge_list)


def _list_table_files(table: Any, options: dict[str, Any]) -> Sequence[InputFile]:
    """List all files of the Delta or Iceberg `table` that `read_graph` opens with `options`, ignoring its filters."""
    catalog, storage_options = options.get("catalog"), options.get("storage_options")
    location = table if catalog else Location.from_url(table, storage_options)
    snapshot = open_snapshot(location, (), options.get("snapshot"), catalog, storage_options)
    assert snapshot is not None
    return snapshot.files


def _check_weights_match(graph: Graph, new_options: dict[str, Any], duplicate_policy: DuplicatePolicy) -> None:
    """Raise `InputError` unless weights that were read with `new_options` mean the same as those of `graph`."""
    old_options = graph.facts.read_options
    # A store from release 0.1.0 or from a matrix has no recorded options, and so no decay.
    names = _WEIGHT_OPTION_NAMES if old_options else ("half_life",)
    for name in names:
        if old_options.get(name) != new_options.get(name):
            raise InputError(
                f"The graph was read with {name}={old_options.get(name)!r}, and the new edges with "
                f"{new_options.get(name)!r}. Use the same value, or ingest all edges again."
            )
    has_other_weights = (
        old_options and new_options and bool(old_options.get("weight")) != bool(new_options.get("weight"))
    )
    if has_other_weights or (graph.facts.weighted and duplicate_policy == "once"):
        raise InputError(
            "Only one of the graph and the new edges has weights. Pass the --weight, --no-weight or --repeats that "
            "the graph was read with."
        )


def _merge_graphs(graphs: Sequence[Graph], scales: Sequence[float], duplicate_policy: DuplicatePolicy) -> Graph:
    """Return the union of `graphs`, whose weights are multiplied by `scales` and merged by `duplicate_policy`."""
    old_graph, new_graph = graphs
    kind = old_graph.kind
    executor = TaskExecutor(entry_count=sum(graph.facts.entry_count for graph in graphs))
    for graph in graphs:
        executor.check_path_accessible(graph.directory, "the store", "Use a shared file system or an object store.")
    directory = executor.create_temporary_directory("graph")
    side_axes = [[graph.rows for graph in graphs], [graph.columns for graph in graphs]][
        : 2 if kind == "bipartite" else 1
    ]
    timings = dict(new_graph.timings)
    with executor.open_scratch_directory("shuffle") as scratch:
        id_inputs, name_inputs, id_types = zip(
            *(_list_id_inputs(axes, side, executor.slot_count) for side, axes in enumerate(side_axes)), strict=True
        )
        inputs = [item for side_inputs in (*id_inputs, *name_inputs) for item in side_inputs]
        indexed_input = index_nodes(executor, scratch, directory, inputs, id_types, timings)
        axes = indexed_input.choose_axes(old_graph.edges + new_graph.edges, kind)
        shuffle = EdgeShuffle(scratch, axes[0], axes[-1], kind == "undirected")
        sources = []
        for graph_index, (graph, scale) in enumerate(zip(graphs, scales, strict=True)):
            index_files = [
                write_new_indices(executor, scratch, indexed_input, side * len(graphs) + graph_index, side)
                for side in range(len(side_axes))
            ]
            weight_scale = None if duplicate_policy == "once" else scale
            arguments = (graph.rows.tiles, index_files, shuffle.undirected, weight_scale)
            row_ranges = graph.rows.axis.split(executor.slot_count)
            sources += [functools.partial(_iter_renumbered_coordinates, *arguments, rows) for rows in row_ranges]
        with record_timing(timings, "shuffle"):
            outputs = scatter_edges(executor, shuffle, sources)
        with record_timing(timings, "sort"):
            ids = indexed_input.id_tables
            merged_graph = build_graph_store(executor, directory, shuffle, outputs, kind, duplicate_policy, ids)
    return indexed_input.complete_metadata(
        merged_graph,
        sum(graph.edges + graph.facts.duplicate_count for graph in graphs),
        timings,
        origin=new_graph.facts.origin,
        read_options=new_graph.facts.read_options,
        file_records=tuple(sorted({*old_graph.facts.file_records, *new_graph.facts.file_records})),
    )


def _list_id_inputs(
    axes: Sequence[GraphAxis], side: int, slot_count: int
) -> tuple[list[tuple[TableSource, ColumnSpec]], list[tuple[TableSource, ColumnSpec]], list[pa.DataType]]:
    """Return the inputs with the ids of the old and the new of `axes`, those with their names, and the id types."""
    old_type, new_type = (axis.ids.schema.field("node").type for axis in axes)
    # A text file of string ids is read as integers if all of its ids look like integers.
    needs_strings = pa.types.is_integer(new_type) and not pa.types.is_integer(old_type)
    id_types = list_id_type_candidates(
        {"the graph's id": {old_type}, "the new edges' id": {old_type if needs_strings else new_type}}
    )
    id_inputs = []
    name_inputs = []
    for axis, as_strings in zip(axes, (False, needs_strings), strict=True):
        row_ranges = split_id_rows(axis.axis, axis.ids, slot_count)
        splits = [IdSplit(axis.ids, rows, rows.size, as_strings=as_strings) for rows in row_ranges]
        id_inputs.append(create_id_input(splits, side))
        if "name" in axis.ids.schema.names:
            name_inputs.append(create_id_input(splits, side, name_column="name"))
    return id_inputs, name_inputs, id_types


def _iter_renumbered_coordinates(
    tiles: StoredTiles,
    index_files: Sequence[Sequence[Location]],
    is_undirected: bool,
    weight_scale: float | None,
    rows: RowRange,
) -> Iterator[Coordinates]:
    """Yield the entries in `rows` of `tiles` with the new indices in each side's `index_files`.

    Weights are multiplied by `weight_scale`, or omitted if it is None.
    """
    index_maps = [read_vectors(files) for files in index_files]
    for stripe in tiles.iter_stripes(rows):
        row, column, weights = stripe.to_coordinates()
        row += stripe.rows.start
        selection: Any = column >= row if is_undirected else slice(None)  # the shuffle mirrors the upper triangle
        scaled_weights = None
        if weight_scale is not None:
            scaled_weights = (np.ones(len(row)) if weights is None else weights.astype(float))[selection] * weight_scale
        yield Coordinates(index_maps[0][row[selection]], index_maps[-1][column[selection]], scaled_weights)
