"""Degrees as NetworkX and igraph define them: a self-loop counts twice, and weights keep their signs."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import StoredTiles
from ...runtime.partitioning import RowRange
from ...storage.arrow import to_arrow
from ...tables.partitioned_table import PartitionedTable
from ..metadata import GraphMetadata

if TYPE_CHECKING:
    from ..graph import Graph


def compute_degrees(graph: Graph, side_index: int, weighted: bool, rows: RowRange) -> dict[str, Array]:
    """Return `degree` for `rows` of one side, and also `in_degree` and `out_degree` if `graph` is directed.

    If `weighted`, the degrees of a graph with weights are sums of floats. Otherwise they are integer counts.
    """
    if graph.kind != "directed":
        return {"degree": _sum_rows((graph.rows, graph.columns)[side_index].tiles, graph.facts, weighted, rows)}
    row_sums, column_sums = (_sum_rows(side.tiles, graph.facts, weighted, rows) for side in (graph.rows, graph.columns))
    return {"degree": row_sums + column_sums, "in_degree": column_sums, "out_degree": row_sums}


def build_degree_table(graph: Graph, side_index: int, weighted: bool) -> PartitionedTable:
    """Return a lazy table of the ids of one side of `graph`, followed by the columns of `compute_degrees`."""
    ids = (graph.rows, graph.columns)[side_index].table()
    reader = functools.partial(_read_degree_rows, graph, side_index, weighted)
    return ids.append_columns(PartitionedTable(reader, ids.lengths))


def _sum_rows(tiles: StoredTiles, metadata: GraphMetadata, weighted: bool, rows: RowRange) -> Array:
    """Return the sum of the weights if `weighted`, or else the number of entries, in each of `rows` of `tiles`."""
    sums_weights = weighted and metadata.weighted
    doubles_loops = metadata.kind == "undirected" and metadata.loop_count > 0
    sums = np.zeros(rows.size)
    if doubles_loops or (metadata.min_weight < 0 if sums_weights else metadata.weighted):
        for stripe in tiles.iter_stripes(rows):
            row, column, weights = stripe.to_coordinates()
            values = weights if sums_weights and weights is not None else np.ones(len(row))
            if doubles_loops:
                values = values * (1.0 + (row + stripe.rows.start == column))
            offset = stripe.rows.start - rows.start
            sums[offset : offset + stripe.rows.size] = np.bincount(row, values, stripe.rows.size)
    elif rows.size:  # the stored sums of magnitudes are the degrees
        sums = tiles.read_degrees(rows)[:, 0]
    return sums if sums_weights else sums.astype(np.int64)


def _read_degree_rows(graph: Graph, side_index: int, weighted: bool, start: int, stop: int, _columns: Any) -> pa.Table:
    """Read the degree columns of rows `start` to `stop` of one side."""
    axis = (graph.rows, graph.columns)[side_index].axis
    first_bucket = start // axis.bucket_rows
    rows = axis.get_range(first_bucket, -(-stop // axis.bucket_rows) if start < stop else first_bucket)
    columns = compute_degrees(graph, side_index, weighted, rows)
    arrays = [to_arrow(values[start - rows.start : stop - rows.start]) for values in columns.values()]
    return pa.Table.from_arrays(arrays, list(columns))
