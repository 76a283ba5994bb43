"""Conversion of a whole matrix or graph in memory, with its options, to the input of the ingestion."""

from typing import Any

from ..errors import InputError
from ..io.dataframes import is_dataframe
from ..io.formats.dense_matrix import LabeledMatrix
from ..io.formats.documents import Document
from ..io.formats.networks import Network, extract_network, is_network
from ..io.text.dialect import TextOptions
from .ingest.labeled_matrices import convert_labeled_matrix, get_axis_labels
from .ingest.matrices import is_matrix
from .ingest.networkx_igraph import convert_network
from .metadata import Kind


def wrap_in_memory_graph(data: Any) -> Document | None:
    """Return `data` as `load_document` would return its file, if it is an array or a NetworkX or igraph graph."""
    if not is_dataframe(data) and is_matrix(data):
        return LabeledMatrix(data)
    return extract_network(data) if is_network(data) else None


def convert_document(
    document: Document,
    kind: Kind | None,
    options: dict[str, Any],
    text_options: TextOptions,
    storage_options: dict[str, Any] | None,
) -> Any:
    """Return `document` as `GraphTables` or, if it is a matrix without labels, as an array.

    `options` has the other options that were passed to `read_graph`. Those that do not apply are rejected.
    """
    if isinstance(document, Network):
        _check_options(options, ("weight", "repeats"), "a graph that lists its own nodes and edges")
        return convert_network(document, kind, options.get("weight"))
    _check_options(options, ("nodes", "target_nodes"), "a matrix")
    nodes, target_nodes = options.get("nodes"), options.get("target_nodes")
    labels = get_axis_labels(document, nodes, target_nodes, text_options, storage_options)
    if all(table is None for table in labels):
        return document.values
    return convert_labeled_matrix(document.values, labels, kind or (None if target_nodes is None else "bipartite"))


def _check_options(options: dict[str, Any], supported_names: tuple[str, ...], description: str) -> None:
    """Raise `InputError` unless `options`, for the input `description`, are among `supported_names`."""
    if name := next((name for name in options if name not in supported_names), None):
        raise InputError(f"The option {name} does not apply to {description}. Omit it, or change the input.")
