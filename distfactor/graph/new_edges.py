"""Ingestion of the edges of new nodes, with the `read_graph` options of the fitted graph."""

import os
from dataclasses import fields
from typing import Any

import pyarrow as pa

from ..errors import InputError
from ..io.dataframes import is_dataframe
from ..io.files.file_listing import get_input_root
from ..io.filtering.filters import Filter
from ..io.formats.documents import get_document_format
from ..io.formats.networks import is_network
from ..io.formats.registry import NETWORK_FORMATS, get_suffix_format
from ..io.open_table import list_input, open_table
from ..io.text.dialect import TextOptions
from ..runtime.progress import log
from ..storage.location import Location
from .graph import Graph
from .ingest.event_weights import EVENT_OPTION_NAMES
from .metadata import Kind
from .read_graph import as_graph, is_graph_store, read_graph


def read_new_edges(edges: Any, kind: Kind, read_options: dict[str, Any], *, weighted: bool) -> Graph:
    """Read `edges` with the `read_options` of a fitted graph. A graph, a store or a matrix is used unchanged.

    Args:
        edges: Any input of `read_graph`.
        kind: The kind of graph that an edge list is read as.
        read_options: The fitted graph's `read_graph` options. Empty if that graph did not record them.
        weighted: Whether the fitted graph has weights other than 1.
    """
    if isinstance(edges, str | os.PathLike):
        edges = Location.from_url(edges)
    document_format = get_document_format(edges) if isinstance(edges, Location) else None
    if is_network(edges) or document_format in NETWORK_FORMATS:
        return read_graph(edges, weight=read_options.get("weight"), repeats=read_options.get("repeats"))
    is_edge_file = isinstance(edges, Location) and not (is_graph_store(edges) or document_format)
    if not (is_edge_file or is_dataframe(edges)):
        return as_graph(edges, default_kind="bipartite")
    if read_options:
        return _read_edge_table(edges, kind, read_options)
    graph = read_graph(edges, kind=kind)
    if weighted and graph.facts.duplicate_count and not graph.facts.weighted:
        raise InputError(
            "The new edges have duplicate edges, and the fitted graph has weights but no record of its repeats option. "
            f"Pass read_graph(edges, kind={kind!r}, repeats='sum'), or repeats='max'."
        )
    return graph


def _read_edge_table(edges: Any, kind: Kind, read_options: dict[str, Any]) -> Graph:
    """Read the files or DataFrame `edges` with those `read_options` that apply to its columns."""
    text_options: dict[str, Any] = {option.name: read_options.get(option.name) for option in fields(TextOptions)}
    text_options["skip_rows"] = None  # it would silently drop edges from a file without the same preamble
    if isinstance(edges, Location) and get_suffix_format(edges):  # it may differ from the fitted graph's format
        text_options["format"] = None
    if is_dataframe(edges) and not hasattr(edges, "iloc"):  # a stream or a lazy frame can be opened only once
        edges = pa.table(edges if hasattr(edges, "__arrow_c_stream__") else edges.collect())
    table = open_table(edges, TextOptions(**text_options), 2)
    column_names = set(table.types)
    # If the recorded column names are absent, the columns are inferred. A weighted fit still requires a weight column.
    endpoint_columns: dict[str, Any] = {name: read_options.get(name) for name in ("source", "target")}
    if not set(endpoint_columns.values()) <= column_names:
        endpoint_columns = {}
    weight = read_options.get("weight")
    if isinstance(weight, str) and weight not in column_names:
        weight = "weight" if table.has_column_names else True
    filters = _select_filters(edges, column_names, read_options.get("filters", []))
    if filters and is_dataframe(edges):
        raise InputError(
            f"The fitted graph was filtered on column {filters[0].column!r}, and filters apply only to files. Filter "
            f"the DataFrame and drop that column, or pass read_graph(edges, kind={kind!r})."
        )
    conditions: list[Any] = [(condition.column, condition.comparison, condition.value) for condition in filters]
    if conditions:
        description = "; ".join(" ".join(map(str, condition)) for condition in conditions)
        log.info("Applying the fitted graph's filters: %s.", description)
    weight_options: dict[str, Any] = {name: read_options.get(name) for name in ("repeats", *EVENT_OPTION_NAMES)}
    return read_graph(
        edges, kind=kind, weight=weight, filters=conditions, **weight_options, **endpoint_columns, **text_options
    )


def _select_filters(edges: Any, column_names: set[str], conditions: list[Any]) -> list[Filter]:
    """Return the filters among `conditions` that refer to `column_names` or to a partition key of `edges`."""
    filters = [Filter.parse(condition) for condition in conditions]
    filterable_names = set(column_names)
    if isinstance(edges, Location):
        filterable_names |= {key for file in list_input(edges).files for key in file.partition}
        # A partition key in the input path takes precedence over a filter on that key.
        filterable_names -= {
            segment.partition("=")[0] for segment in get_input_root(edges).path.split("/") if "=" in segment
        }
    return [condition for condition in filters if condition.column in filterable_names]
