"""Graphs and edge tables as estimator input. Their columns are matched to the fitted columns by node id."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import pyarrow as pa
import sparse

from .._typing import Array
from ..engine import save
from ..graph.alignment import join_to_graph
from ..graph.graph import Graph
from ..graph.metadata import Kind
from ..graph.new_edges import read_new_edges
from ..io.column_names import is_standard_header
from ..io.dataframes import is_dataframe
from ..storage.arrow import to_arrow
from ..tables.partitioned_table import PartitionedTable

MAX_EDGE_COLUMNS = 4  # the columns of an edge table: source, target, weight and time
_ID_COLUMN_PATTERN = re.compile(r"(?i:.*[_ .-]id)|.*[a-z]I[dD]")
_MATCH_COLUMNS = ["index", "is_matched"]


def get_column_names(X: Any) -> list[str]:
    """Return the column names of `X` if it is a pandas, Dask, Polars or Arrow table, and otherwise an empty list."""
    if not is_dataframe(X):
        return []
    if hasattr(X, "iloc"):
        return [str(name) for name in X.columns]
    return list(X.collect_schema() if hasattr(X, "collect_schema") else X.schema.names)


def is_edge_table(X: Any) -> bool:
    """Return whether `X` has a standard edge header, or two or more id columns among at most `MAX_EDGE_COLUMNS`."""
    names = get_column_names(X)
    id_column_count = sum(bool(_ID_COLUMN_PATTERN.fullmatch(name)) for name in names)
    return is_standard_header(names) or (id_column_count >= 2 and len(names) <= MAX_EDGE_COLUMNS)


@dataclass(frozen=True, eq=False)
class FittedColumns:
    """The ids of the fitted matrix's columns, and the options with which its graph was read."""

    column_count: int
    ids: PartitionedTable | None = None  # None for a matrix, whose ids are its column indices
    kind: Kind = "bipartite"
    read_options: dict[str, Any] | None = None
    weighted: bool = False
    fingerprint: str | None = None

    @classmethod
    def from_graph(cls, graph: Graph) -> FittedColumns:
        """Record the columns and read options of `graph`."""
        return cls(
            column_count=graph.shape[1],
            ids=graph.columns.stored_ids,
            kind=graph.kind,
            read_options=graph.facts.read_options,
            weighted=graph.facts.weighted,
            fingerprint=graph.facts.fingerprint,
        )

    def load_ids(self) -> FittedColumns:
        """Return a copy with the ids in memory, which does not depend on the graph's files."""
        if self.ids is None:
            return self
        return replace(self, ids=PartitionedTable.from_arrow(self.ids.read_rows(0, self.column_count, ["node"])))

    def has_endpoint_columns(self, X: Any) -> bool:
        """Return whether `X` is a table with the names of the fitted graph's source and target columns."""
        read_options = self.read_options or {}
        return {read_options.get("source"), read_options.get("target")} <= set(get_column_names(X))

    def read_edges(self, edges: Any) -> Graph:
        """Read `edges` as a graph, with the kind and read options of the fitted graph."""
        return read_new_edges(edges, self.kind, self.read_options or {}, weighted=self.weighted)

    def align_adjacency(self, graph: Graph) -> Any:
        """Return `graph.adjacency` with the fitted columns in their fitted order. Edges to other ids are dropped."""
        adjacency = graph.adjacency
        if graph.columns.stored_ids is None or graph.facts.fingerprint == self.fingerprint:
            return adjacency
        fitted_indices = PartitionedTable(
            functools.partial(_read_ids_with_indices, self.ids), self.ids.lengths if self.ids else (self.column_count,)
        )
        with graph.session("align-columns", 32) as session:
            (stored_matches,) = save([join_to_graph(fitted_indices, ["index"], graph.columns, session, "X")])
        matches = graph.columns.table((_MATCH_COLUMNS, stored_matches)).to_dask_array(_MATCH_COLUMNS)
        stripes = da.blockwise(
            _reindex_columns,
            "ik",
            adjacency,
            "ij",
            matches.rechunk((adjacency.chunks[1], -1)),
            "jm",
            column_count=self.column_count,
            new_axes={"k": self.column_count},
            meta=adjacency._meta,
        )
        return stripes.rechunk({1: fitted_indices.lengths})


def _read_ids_with_indices(ids: PartitionedTable | None, start: int, stop: int, _: Any) -> pa.Table:
    """Read rows `start` to `stop` of `ids` with their `index`. If `ids` is None, each index is also the id."""
    indices = to_arrow(np.arange(start, stop))
    return pa.table({"node": ids.read_rows(start, stop, ["node"])["node"] if ids else indices, "index": indices})


def _reindex_columns(chunks: list[sparse.COO], matches: list[list[Array]], column_count: int) -> sparse.COO:
    """Merge one row of `chunks` into an array with the `column_count` fitted columns.

    For each column of each chunk, `matches` has the fitted column index and a flag that is 1 if the id was matched.
    """
    coordinates = []
    weights = []
    for chunk, (match,) in zip(chunks, matches, strict=True):
        indices, is_matched = match[chunk.coords[1]].astype(np.int64).T
        coordinates.append(np.stack([chunk.coords[0], indices])[:, is_matched > 0])
        weights.append(chunk.data[is_matched > 0])
    shape = (chunks[0].shape[0], column_count)
    return sparse.COO(np.hstack(coordinates), np.concatenate(weights), shape, has_duplicates=False)
