"""The mapping between node ids and the rows of a walk. A bipartite graph's sources come first, then its targets."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import StoredTiles
from ..graph.axis import GraphAxis
from ..graph.graph import Graph
from ..graph.ingest.build_store import build_graph_store, scatter_edges
from ..graph.ingest.edge_shuffle import Coordinates, EdgeShuffle
from ..graph.lookup.id_index import open_id_index
from ..runtime.partitioning import AxisPartition

TABLE_NAMES = ("nodes", "targets")  # the name of each side's table in a result


@dataclass(frozen=True)
class NodeLookup:
    """The ids of a walk's rows. `sides` has one axis or, for a bipartite graph, the sources and the targets."""

    sides: tuple[GraphAxis, ...]

    @classmethod
    def from_graph(cls, graph: Graph) -> NodeLookup:
        return cls((graph.rows, graph.columns) if graph.kind == "bipartite" else (graph.rows,))

    @property
    def id_bytes(self) -> int:
        return max(side.id_bytes for side in self.sides)

    def get_row_offset(self, side: int) -> int:
        """Return the walk's row index of the first node of `side`."""
        return sum(previous.axis.size for previous in self.sides[:side])

    def clip_rows_to_side(self, side: int, start: int, stop: int) -> tuple[int, int]:
        """Intersect the walk's rows `start` to `stop` with `side`, and return the bounds in that side's indices."""
        bounds = np.clip(np.array([start, stop]) - self.get_row_offset(side), 0, self.sides[side].axis.size)
        return int(bounds[0]), int(bounds[1])

    def find_rows(self, side: int, ids: Sequence[Any], *, should_scan: bool = True) -> Array:
        """Return the walk's row of each id or name in `ids` on `side`, or −1. See `IdIndex.find_rows`."""
        rows = open_id_index(self.sides[side]).find_rows(ids, should_scan=should_scan)
        return np.where(rows < 0, rows, rows + self.get_row_offset(side))

    def read_tie_breakers(self, start: int, stop: int) -> pa.Table:
        """Read the id columns that sort rows `start` to `stop` by side and id: one per side, null on the other side."""
        tables = [
            side.ids.read_rows(*self.clip_rows_to_side(index, start, stop), ["node"]).rename_columns(
                [TABLE_NAMES[index]]
            )
            for index, side in enumerate(self.sides)
        ]
        return pa.concat_tables(tables, promote_options="default")


def bipartite_to_undirected(graph: Graph) -> Graph:
    """Build the undirected graph [[0, A], [Aᵀ, 0]] on the sources and targets of the bipartite `graph`."""
    executor = graph.create_executor()
    tiles = graph.rows.tiles
    axis = AxisPartition.choose(sum(graph.shape), 2 * graph.facts.entry_count, NodeLookup.from_graph(graph).id_bytes)
    directory = executor.create_temporary_directory("graph")
    with executor.open_scratch_directory("shuffle") as scratch_directory:
        shuffle = EdgeShuffle(scratch_directory, axis, axis, undirected=True)
        tasks = [
            functools.partial(_iter_offset_edges, tiles, bucket, graph.facts.weighted)
            for bucket in range(tiles.rows.bucket_count)
        ]
        duplicate_rule: Any = "sum" if graph.facts.weighted else "once"
        return build_graph_store(
            executor, directory, shuffle, scatter_edges(executor, shuffle, tasks), "undirected", duplicate_rule
        )


def _iter_offset_edges(tiles: StoredTiles, bucket: int, is_weighted: bool) -> Iterator[Coordinates]:
    """Yield the edges of row bucket `bucket`, with the targets numbered after all sources."""
    rows = tiles.rows.get_range(bucket, bucket + 1)
    row_indices, column_indices, weights = tiles.load_rows(rows).to_coordinates()
    if is_weighted and weights is None:
        weights = np.ones(len(row_indices))
    yield Coordinates(row_indices + rows.start, column_indices + tiles.rows.size, weights)
