"""A graph's edges and nodes as tables of ids."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import dask.config
import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...runtime.partitioning import RowRange
from ...storage.arrow import restore_uuids, to_arrow
from ...tables.partitioned_table import PartitionedTable, get_id_columns
from ..node_tables.attributes import join_node_tables
from ..node_tables.sources import open_side_tables

if TYPE_CHECKING:
    from ..graph import Graph

_PARTITION_BYTES = 1 << 27  # the target memory in bytes for one partition of edges
_MIN_EDGE_BYTES = 128


def iter_edges(graph: Graph, rows: RowRange) -> Iterator[tuple[Array, Array, Array | None]]:
    """Yield the row indices, column indices and weights of each stripe of `rows`, with an undirected edge only once.

    The weights are None exactly if `graph` is unweighted.
    """
    for stripe in graph.rows.tiles.iter_stripes(rows):
        row, column, weights = stripe.to_coordinates()
        row += stripe.rows.start
        kept_indices = np.flatnonzero(row <= column) if graph.kind == "undirected" else slice(None)
        if graph.facts.weighted:
            weights = (np.ones(len(row)) if weights is None else weights)[kept_indices].astype(np.float64)
        yield row[kept_indices], column[kept_indices], weights


def plan_edge_partitions(graph: Graph) -> list[RowRange]:
    """Split the rows of `graph` into ranges whose edges, with their ids, fit in one task."""
    edge_bytes = _MIN_EDGE_BYTES + 2 * (graph.rows.id_bytes + graph.columns.id_bytes)
    return graph.rows.axis.split(-(-graph.edges * edge_bytes // _PARTITION_BYTES))


def read_edge_rows(graph: Graph, rows: RowRange, with_names: bool = True) -> pa.Table:
    """Read the edges of `rows` as `source`, `target`, `weight` if there are weights, and the endpoints' names."""
    no_indices = np.empty(0, np.int64)
    batches = list(iter_edges(graph, rows)) or [(no_indices, no_indices, np.empty(0))]
    row, column, weights = zip(*batches, strict=True)
    columns = {}
    name_columns = {}
    for label, side, indices in [("source", graph.rows, row), ("target", graph.columns, column)]:
        ids = side.ids.take_rows(np.concatenate(indices), get_id_columns(side.ids) if with_names else ["node"])
        columns[label] = ids["node"]
        if "name" in ids.column_names:
            name_columns[f"{label}_name"] = ids["name"]
    if graph.facts.weighted:
        columns["weight"] = to_arrow(np.concatenate(weights))
    columns |= name_columns
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def build_edge_frame(graph: Graph) -> Any:
    """Return the edges of `graph` as a lazy Dask DataFrame."""
    import dask.dataframe as dd

    if graph.directory.lease:
        graph.directory.lease.mark_referenced_by_dask()
    reader = _EdgeFrameReader(graph)
    # By default Dask would decode binary ids as text.
    with dask.config.set({"dataframe.convert-string": False}):
        meta = reader(graph.rows.axis.get_range(0, 0))
        return dd.from_map(reader, plan_edge_partitions(graph), meta=meta, label="read-edges")


def build_node_tables(graph: Graph, attributes: Any) -> list[PartitionedTable]:
    """Return a table for each node set of `graph`: its ids and its own attributes, followed by `attributes`.

    `attributes` is None, an input of `open_side_tables`, or a list of those.
    """
    is_list = isinstance(attributes, list if graph.kind == "bipartite" else list | tuple)
    inputs = [] if attributes is None else attributes if is_list else [attributes]
    side_tables = [open_side_tables(data) for data in inputs]
    return [
        join_node_tables(side.attribute_table, [tables[index] for tables in side_tables if index < len(tables)])
        for index, side in enumerate(graph.node_sets)
    ]


@dataclass(frozen=True, eq=False)
class _EdgeFrameReader:
    """Reads the edges of a range of rows of `graph` as a pandas DataFrame."""

    graph: Graph
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, rows: RowRange) -> Any:
        return restore_uuids(read_edge_rows(self.graph, rows)).to_pandas()

    def __dask_tokenize__(self) -> str:
        return self.token
