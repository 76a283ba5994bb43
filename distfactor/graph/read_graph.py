"""`read_graph`, which converts any supported input to a stored graph."""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..engine import TaskExecutor, limit_threads_to_memory
from ..errors import InputError, ResourceError
from ..io.column_inference import infer_edge_columns, resolve_column
from ..io.dataframes import is_dataframe
from ..io.detection.declared_kind import find_declared_kind
from ..io.files.file_listing import list_files
from ..io.filtering.filters import Filter
from ..io.formats.documents import Document, load_document
from ..io.formats.registry import GraphFormat
from ..io.input_record import build_input_record
from ..io.lakehouse.open_snapshot import open_snapshot
from ..io.node_lists import add_implied_nodes, open_node_list
from ..io.open_table import list_input, open_table
from ..io.source import TableSource
from ..io.text.dialect import TextOptions
from ..limits import MAX_EDGES, check_limit
from ..options import validate_options
from ..runtime.partitioning import MAX_BUCKET_ROWS
from ..runtime.progress import log
from ..storage.location import Location, PathLike
from .documents import convert_document, wrap_in_memory_graph
from .generators.block_model import GENERATED_FORMAT
from .graph import STORE_FORMAT, Graph
from .ingest.build_store import EdgeList
from .ingest.edge_lists import (
    build_from_tables,
    build_or_resume_store,
    check_id_columns,
    choose_duplicate_policy,
    record_input,
    record_read_options,
)
from .ingest.event_weights import EventWeights
from .ingest.matrices import build_from_matrix, is_matrix
from .ingest.networkx_igraph import GraphTables
from .metadata import Kind
from .node_tables.attributes import store_attributes
from .subgraphs import attach_attributes, check_filter_options, filter_graph

# The total file size in bytes up to which an input is read even if the worst-case memory estimate exceeds the limit.
_MAX_UNCHECKED_INPUT_BYTES = 100_000_000


@validate_options
def read_graph(
    edges: Any,
    *,
    format: GraphFormat | None = None,
    kind: Kind | None = None,
    source: str | None = None,
    target: str | None = None,
    weight: str | bool | None = None,
    repeats: Literal["sum", "max"] | None = None,
    nodes: PathLike | Any | None = None,
    target_nodes: PathLike | Any | None = None,
    first_id: int | None = None,
    filters: Sequence[str] = (),
    time: str | None = None,
    half_life: str | datetime.timedelta | None = None,
    as_of: str | datetime.date | None = None,
    time_unit: Literal["s", "ms", "us", "ns"] | None = None,
    event: str | None = None,
    event_weights: str | Mapping[Any, float] | None = None,
    catalog: str | None = None,
    snapshot: int | str | None = None,
    min_degree: int | None = None,
    max_degree: int | None = None,
    k_core: int | None = None,
    largest_component: bool = False,
    delimiter: str | None = None,
    header: bool | None = None,
    comments: str | None = None,
    decimal: Literal[".", ","] | None = None,
    quotes: bool | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    numeric_ids: bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Graph:
    """Read a graph, number its nodes and tile its matrix.

    Args:
        edges: The path or URL of a file, a directory or a glob in any `format`, of a Delta or Iceberg table, or of a
            saved store; a pandas, Polars, Arrow or Dask table of edges; a NetworkX or igraph graph; or a SciPy, NumPy,
            Dask or labelled pandas matrix.
        format: The format of the input; by default that of its extension, or else csv, which is any delimited text.
            edgelist is csv without the check that the file may have another format.
        kind: The kind of graph. By default an edge list is undirected, unless its file declares it directed.
        source: The column of the edges' first endpoints, by name or by position from 1.
        target: The column of the edges' second endpoints.
        weight: The column of the edges' weights. By default, a column called weight is used if it exists.
        repeats: How duplicate edges are merged. By default they are summed if there are weights, and otherwise count
            once.
        nodes: A table of ids, and optionally names and other attributes, that also adds nodes without edges. For a
            matrix, it has the id and any name of each row, in order.
        target_nodes: A table like `nodes`, for the targets of a bipartite graph.
        first_id: The id of the first row of a node list that has only names, such as 0 or 1.
        filters: Conditions on Hive partitions or Parquet columns, such as 'day>=2027-01-01' or 'lang in en,de'.
        time: The column or partition key with each row's date or timestamp, for `half_life`.
        half_life: The age at which a row has half of its weight, such as 12h or 7d.
        as_of: The date from whose start in UTC ages are measured; by default today. Later dates are rejected.
        time_unit: The unit of a numeric `time`, which counts from 1970.
        event: The column or partition key with each row's type of event, for `event_weights`.
        event_weights: The weight of every type of event, such as view=1,buy=5. It multiplies any weight column.
        catalog: The Iceberg catalog, from pyiceberg's configuration, in which the edges are the table NAMESPACE.TABLE.
        snapshot: The version or timestamp of a Delta table, or the snapshot id, tag or branch of an Iceberg table. By
            default the current one.
        min_degree: Keep only the nodes with at least this many edges in the input, before any k-core.
        max_degree: Keep only the nodes with at most this many edges in the input, before any k-core.
        k_core: Keep only the largest subgraph in which every node has at least this many neighbours.
        largest_component: Keep only the largest connected component, after any k-core.
        delimiter: The field separator of a text file.
        header: Whether a text file's first row names its columns.
        comments: The characters that start a comment line; by default # and %.
        decimal: The decimal mark of weights in a text file.
        quotes: Whether quotation marks enclose fields in a text file, as they do by default.
        encoding: The encoding of a text file, such as utf-16 or cp1252; by default UTF-8.
        skip_rows: The number of lines to skip at the start of each text file.
        numeric_ids: Whether the ids 7, 7.0, 007 and 7e+00 of a text file are the same node.
        storage_options: Options for the fsspec file system.
    """
    text_options = TextOptions(delimiter, header, comments, decimal, quotes, encoding, skip_rows, numeric_ids, format)
    table_options: dict[str, Any] = {
        "source": source,
        "target": target,
        "weight": weight,
        "repeats": repeats,
        "nodes": nodes,
        "target_nodes": target_nodes,
        "first_id": first_id,
        "filters": filters or None,
        "time": time,
        "half_life": half_life,
        "as_of": as_of,
        "time_unit": time_unit,
        "event": event,
        "event_weights": event_weights,
        "catalog": catalog,
        "snapshot": snapshot,
        **asdict(text_options),
    }
    if first_id is not None and nodes is None and target_nodes is None:
        raise InputError("first_id numbers the rows of a node list. Pass --nodes, or omit first_id.")
    check_filter_options(min_degree, max_degree, k_core)
    if min_degree or max_degree or k_core or largest_component:
        table_options["filters"] = filters
        full_graph = read_graph(edges, kind=kind, storage_options=storage_options, **table_options)
        return filter_graph(full_graph, min_degree, max_degree, k_core, largest_component)

    build_graph = build_or_resume_store
    if isinstance(edges, CustomBuild):
        edges, build_graph = edges.edges, edges.build_graph
    weighting = EventWeights.from_options(table_options)
    conditions = [Filter.parse(condition) for condition in ([filters] if isinstance(filters, str) else filters)]
    if isinstance(edges, str | os.PathLike) and catalog is None:
        edges = Location.from_url(edges, storage_options)
    if catalog is not None or snapshot is not None:
        edges = open_snapshot(edges, conditions, snapshot, catalog, storage_options)
    if isinstance(edges, Location) and is_graph_store(edges):
        store = _log_graph(Graph.open(edges), repr(edges))
        edges = record_input(store, store.facts.input_record or build_input_record(edges))
    passed_options = [name for name, value in table_options.items() if value is not None]
    if isinstance(edges, Graph):
        _check_stored_graph_options(edges, kind, passed_options)
        return edges
    if (document := load_document(edges, text_options, kind) or wrap_in_memory_graph(edges)) is not None:
        is_file = isinstance(edges, Location)
        used_options = asdict(text_options) if is_file else ["format"] * is_dataframe(edges)
        options = {name: table_options[name] for name in passed_options if name not in used_options}
        graph = _read_document(document, kind, options, text_options, storage_options)
        graph = record_input(graph, build_input_record(edges, list_files(edges).files) if is_file else None)
        is_logged = is_file or graph.rows.stored_ids  # methods also pass plain matrices of their own
        return _log_graph(graph, repr(edges) if is_file else f"the {type(edges).__name__}") if is_logged else graph
    if kind is None and _is_generated_bipartite_graph(edges):
        kind = "bipartite"

    table = open_table(edges, text_options, 2, conditions)
    if not (table.splits or table.partitions):
        raise InputError(f"The graph is empty: {table.label} has no edges.")
    check_limit(table.row_count or 0, MAX_EDGES, "rows")
    weighting = weighting and weighting.resolve_columns(table)
    edge_columns = table
    if weighting:  # positions refer to `table`, before any column is hidden
        source = source and resolve_column(table, source)
        target = target and resolve_column(table, target)
        weight = resolve_column(table, weight) if isinstance(weight, str) else weight
        edge_columns = weighting.hide_columns(table, (source, target, weight))
    columns = infer_edge_columns(edge_columns, source, target, weight, kind)
    kind = kind or find_declared_kind(table) or "undirected"
    if target_nodes is not None and kind != "bipartite":
        raise InputError(f"target_nodes requires kind='bipartite', not {kind!r}. Pass --nodes, or --kind bipartite.")
    node_inputs = {side: node_input for side, node_input in enumerate((nodes, target_nodes)) if node_input is not None}
    opened_lists = {
        side: open_node_list(data, text_options, storage_options, first_id) for side, data in node_inputs.items()
    }
    node_lists = {side: node_list for side, node_list in opened_lists.items() if node_list.row_count != 0}
    duplicate_policy = repeats or ("sum" if weighting else choose_duplicate_policy(columns, kind))
    edge_list = EdgeList(table, columns, kind, duplicate_policy, add_implied_nodes(node_lists, table), weighting)
    if numeric_ids is None:
        check_id_columns(edge_list)
    graph = record_read_options(
        _store_node_attributes(build_graph(edge_list), node_lists),
        source=columns.source,
        target=columns.target,
        weight=columns.weight or False,
        repeats=repeats,
        filters=[(condition.column, condition.comparison, condition.value) for condition in conditions],
        **asdict(text_options),
        **(weighting.to_options() if weighting else {}),
    )
    return _log_graph(graph, table.label)


@dataclass(frozen=True)
class DeferredGraph:
    """The arguments of a deferred `read_graph` call, so that a method can validate its options before any I/O."""

    edges: Any
    options: dict[str, Any]


@dataclass(frozen=True)
class CustomBuild:
    """An input of `read_graph` whose edge list, once opened and validated, is passed to `build_graph`."""

    edges: Any
    build_graph: Callable[[EdgeList], Graph]


def as_graph(graph_input: Any, *, row_bytes: int = 0, default_kind: Kind | None = None) -> Graph:
    """Convert `graph_input`, the graph argument of a method, to a `Graph`.

    Raises `ResourceError` before reading files above `_MAX_UNCHECKED_INPUT_BYTES` in total, if `row_bytes` for each
    node of a bucket cannot fit in memory.
    `default_kind` applies to DataFrames, to matrices that are not square, and to paths other than stores.
    """
    edges = graph_input.edges if isinstance(graph_input, DeferredGraph) else graph_input
    options = graph_input.options if isinstance(graph_input, DeferredGraph) else {}
    is_path = isinstance(edges, str | os.PathLike | Location)
    if is_path and row_bytes and not options.get("catalog"):
        try:
            limit_threads_to_memory(TaskExecutor().resources, row_bytes * MAX_BUCKET_ROWS, "The requested method")
        except ResourceError:
            if sum(file.size for file in list_input(Location.from_url(edges)).files) > _MAX_UNCHECKED_INPUT_BYTES:
                raise
    is_non_square_matrix = not is_dataframe(edges) and is_matrix(edges) and len(set(edges.shape)) > 1
    if default_kind and (
        is_dataframe(edges) or is_non_square_matrix or (is_path and not is_graph_store(Location.from_url(edges)))
    ):
        options = {"kind": default_kind, **options}
    return read_graph(edges, **options)


def is_graph_store(location: Location) -> bool:
    """Return whether `location` is a directory with the manifest of a graph store."""
    return (location / STORE_FORMAT.manifest_name).exists()


def _is_generated_bipartite_graph(edges: Any) -> bool:
    """Return whether `edges` is a directory to which `generate` wrote a bipartite graph."""
    return (
        isinstance(edges, Location)
        and GENERATED_FORMAT.matches_directory(edges)
        and bool(GENERATED_FORMAT.read_manifest(edges)["targets"])
    )


def _check_stored_graph_options(graph: Graph, kind: Kind | None, passed_options: list[str]) -> None:
    """Reject `passed_options`, or a different `kind`, for a `graph` that is already stored."""
    if passed_options or kind not in (None, graph.kind):
        option = passed_options[0] if passed_options else "kind"
        raise InputError(
            f"The stored graph is {graph.describe()}, and {option} cannot change it. Read the edges again."
        )


def _read_document(
    document: Document,
    kind: Kind | None,
    options: dict[str, Any],
    text_options: TextOptions,
    storage_options: dict[str, Any] | None,
) -> Graph:
    """Build a graph from the matrix or network `document`. `options` has the passed options that are still unused."""
    converted = convert_document(document, kind, options, text_options, storage_options)
    if not isinstance(converted, GraphTables):
        return build_from_matrix(converted, kind)
    graph = build_from_tables(converted, options.get("repeats"))
    return record_read_options(graph, weight=weight) if isinstance(weight := options.get("weight"), str) else graph


def _store_node_attributes(graph: Graph, node_lists: dict[int, TableSource]) -> Graph:
    """Return `graph` with the other columns of `node_lists`, which has a table for some side indices."""
    tables = [
        store_attributes(side.ids, node_lists[index], index) if index in node_lists else None
        for index, side in enumerate(graph.node_sets)
    ]
    return attach_attributes(graph, tables)


def _log_graph(graph: Graph, input_label: str) -> Graph:
    """Log a summary of the `graph` that was read from `input_label`, and return the graph."""
    duplicate_count_text = f"{graph.facts.duplicate_count:,}"
    log.info(
        "Read %s (%s): %s, %s repeats merged.", input_label, graph.facts.origin, graph.describe(), duplicate_count_text
    )
    return graph
