"""The join of a table of nodes to the rows of a graph."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from .._typing import Array
from ..engine import Session, Tall
from ..errors import InputError
from ..runtime.partitioning import RowRange
from ..tables.join import build_lookup
from ..tables.partitioned_table import PartitionedTable
from .axis import GraphAxis


def join_to_graph(
    table: PartitionedTable,
    columns: Sequence[str],
    side: GraphAxis,
    session: Session,
    graph_label: str,
    *,
    strict: bool = True,
    dtype: DTypeLike = np.float64,
) -> Tall:
    """Return the numeric `columns` of `table` in the row order of `side`, followed by an indicator column.

    The indicator is 1 for a node that is in `table`; the row of any other node is 0. A graph read from a matrix
    has no ids, so it is joined by position; if `strict`, it must then have as many rows as `table`. `graph_label`
    names the graph in error messages.
    """
    width = len(columns) + 1
    axis = side.axis
    if side.stored_ids is None:
        if strict and len(table) != axis.size:
            raise InputError(f"{graph_label} must have {len(table):,} entries on the node axis, not {axis.size:,}.")
        return Tall.build(session, axis, _read_by_position, table, columns, width=width, dtype=np.float64).astype(dtype)
    read_block = build_lookup(table, columns, side.ids, graph_label, dtype)
    return Tall.build(session, axis, read_block, width=width, dtype=dtype)


def _read_by_position(rows: RowRange, table: PartitionedTable, columns: Sequence[str]) -> Array:
    """Read `rows` of the `columns` of `table`, and append the indicator column. Rows past the end of `table` are 0."""
    block = np.zeros((rows.size, len(columns) + 1), order="F")
    matched_count = min(rows.stop, len(table)) - rows.start
    if matched_count > 0:
        block[:matched_count, :-1] = table.read_matrix(rows.start, rows.start + matched_count, columns)
        block[:matched_count, -1] = 1
    return block
