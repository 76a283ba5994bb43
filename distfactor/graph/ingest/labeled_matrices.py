"""Conversion of a matrix whose rows or columns have labels to tables of edges and nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...io.formats.dense_matrix import LabeledMatrix
from ...io.formats.networks import parse_integer_labels
from ...io.node_lists import read_axis_labels
from ...io.text.dialect import TextOptions
from ...storage.arrow import combine_chunks, to_arrow, to_numpy
from ..metadata import Kind
from .matrices import check_matrix, choose_kind, to_canonical_csr
from .networkx_igraph import GraphTables, convert_ids
from .symmetry import symmetrize_if_close
from .validation import check_weight_range

AxisLabels = tuple[pa.Table | None, pa.Table | None]  # the columns node and, optionally, name of the rows and columns


def get_axis_labels(
    matrix: LabeledMatrix, nodes: Any, target_nodes: Any, options: TextOptions, storage_options: dict[str, Any] | None
) -> AxisLabels:
    """Return the labels of the rows and columns of `matrix`: its own, or else `nodes` and `target_nodes`.

    `nodes` labels the columns instead if it has their length, and not that of the rows.
    """
    rows, columns = map(_convert_labels, (matrix.row_labels, matrix.column_labels))
    if nodes is None and target_nodes is None:
        return rows, columns
    if rows is not None or columns is not None:
        raise InputError("The matrix has labels of its own. Omit nodes and target_nodes, or remove the labels.")
    if hasattr(matrix.values, "dask") or len(matrix.values.shape) != 2:
        raise InputError("nodes and target_nodes require a 2-D matrix in memory. Compute the array, or omit them.")
    row_count, column_count = matrix.values.shape
    if target_nodes is not None:
        columns = read_axis_labels(target_nodes, {column_count}, options, storage_options)
    if nodes is not None:
        lengths = {row_count} if columns is not None else {row_count, column_count}
        rows = read_axis_labels(nodes, lengths, options, storage_options)
    return (None, rows) if rows is not None and len(rows) != row_count else (rows, columns)


def convert_labeled_matrix(values: Any, labels: AxisLabels, kind: Kind | None) -> GraphTables:
    """Convert the matrix `values` to tables. If only one axis of a square matrix has `labels`, both get them."""
    check_matrix(values, kind or "bipartite")
    matrix = to_canonical_csr(values).astype(np.float64)
    check_weight_range(matrix.data, "The matrix")
    rows, columns = labels
    is_square = matrix.shape[0] == matrix.shape[1] and kind != "bipartite"
    if kind != "bipartite" and rows is not None and columns is not None:
        row_ids, column_ids = (table["node"].cast(pa.large_string()) for table in (rows, columns))
        order = pc.index_in(row_ids, combine_chunks(column_ids))
        has_common_names = order.null_count < len(order) and not pa.types.is_integer(rows["node"].type)
        if is_square and not order.null_count:
            matrix = matrix[:, to_numpy(order)]
        elif is_square or has_common_names:
            raise InputError(
                "The rows and the columns of the matrix have different labels. Pass --kind bipartite if they are two "
                "sets of nodes, and otherwise give them the same labels."
            )
    symmetric_matrix = symmetrize_if_close(matrix, values.dtype) if is_square and kind != "directed" else None
    kind = choose_kind(kind, is_square, is_symmetric=symmetric_matrix is not None)
    if is_square:
        rows = columns = columns if rows is None else rows
    rows, columns = (
        pa.table({"node": to_arrow(np.arange(length))}) if table is None else table
        for table, length in zip((rows, columns), matrix.shape, strict=True)
    )
    entries = (matrix if symmetric_matrix is None else symmetric_matrix).tocoo()
    is_kept = entries.row <= entries.col if kind == "undirected" else slice(None)
    # Dictionary arrays avoid a copy of the labels for each entry.
    edges = {
        name: pa.DictionaryArray.from_arrays(to_arrow(indices[is_kept]), combine_chunks(table["node"]))
        for name, indices, table in (("source", entries.row, rows), ("target", entries.col, columns))
    }
    if (entries.data != 1).any():
        edges["weight"] = to_arrow(entries.data[is_kept])
    return GraphTables(kind, pa.table(edges), rows, None if is_square else columns, "a matrix")


def _convert_labels(labels: Sequence[Any] | None) -> pa.Table | None:
    """Return `labels` as a table of ids, or None."""
    return None if labels is None else pa.table({"node": convert_ids(parse_integer_labels(labels))})
