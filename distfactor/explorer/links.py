"""The weights of the edges between communities, from a stored contraction of the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..graph.graph import Graph
from ..graph.lookup.neighbor_index import NeighborIndex, open_neighbor_index
from ..results.indexes.store import IndexStore
from ..storage.arrow import to_arrow, to_numpy
from ..storage.location import Location
from ..tables.partitioned_table import PartitionedTable

LabelRange = tuple[int, int]  # the bounds of the consecutive integer labels of a community

_BATCH_ROWS = 256


@dataclass(frozen=True)
class LinkIndex:
    """A contracted `graph`, whose ids are integer labels."""

    graph: Graph
    labels: Array  # of each row
    neighbor_indexes: list[NeighborIndex]  # of the rows and, if the graph is directed, of the columns

    @classmethod
    def open(cls, store: IndexStore, name: str, graph: Graph, get_labels: Callable[[], Any]) -> LinkIndex:
        """Return the index `name` of `store`, which is `graph.contract_communities(get_labels())`."""

        def write_index(directory: Location) -> None:
            graph.contract_communities(get_labels()).save(directory / "graph", placement="none")

        def load_index(directory: Location, _: None) -> LinkIndex:
            contracted = Graph.open(directory / "graph")
            labels = to_numpy(contracted.rows.ids.read_rows(0, contracted.shape[0], ["node"])["node"])
            orientations = (False, True) if contracted.kind == "directed" else (False,)
            return cls(contracted, labels, [open_neighbor_index(contracted, transposed=flag) for flag in orientations])

        return store.open_index(f"{name}-{graph.facts.fingerprint}", write_index, load_index)

    def open_coarse_index(self, store: IndexStore, bounds: Array) -> LinkIndex:
        """Return the contraction in which each label is rounded down to one of the ascending `bounds`."""
        coarse_labels = bounds[bounds.searchsorted(self.labels, "right") - 1]
        labels = pa.Table.from_arrays([to_arrow(self.labels), to_arrow(coarse_labels)], ["node", "label"])
        return LinkIndex.open(store, "coarse-links", self.graph, lambda: PartitionedTable.from_arrow(labels))

    def sum_weights(self, label_ranges: Sequence[LabelRange]) -> Array:
        """Return the symmetric matrix of the weights between the disjoint `label_ranges`, with a zero diagonal."""
        count = len(label_ranges)
        codes = np.full(len(self.labels), count)  # the last code is for all other labels
        for code, (start, stop) in enumerate(label_ranges):
            codes[(start <= self.labels) & (self.labels < stop)] = code
        weights = np.zeros((count + 1) ** 2)
        selected_rows = np.flatnonzero(codes < count)
        for rows in np.split(selected_rows, range(_BATCH_ROWS, len(selected_rows), _BATCH_ROWS)):
            lists = self.neighbor_indexes[0].read_neighbors(rows)
            pairs = (codes[rows] * (count + 1)).repeat(np.diff(lists.offsets)) + codes[lists.neighbors]
            weights += np.bincount(pairs, lists.weights, len(weights))
        matrix = weights.reshape(count + 1, count + 1)[:count, :count] * (1 - np.eye(count))
        return matrix + matrix.T if self.graph.kind == "directed" else matrix

    def find_linked_labels(self, label: int) -> Array:
        """Return the other labels that have an edge to or from `label`, by descending weight."""
        weights = np.zeros(len(self.labels))
        for index in self.neighbor_indexes:
            lists = index.read_neighbors(np.flatnonzero(self.labels == label))
            weights += np.bincount(lists.neighbors, lists.weights, len(weights))
        rows = np.flatnonzero((weights != 0) & (self.labels != label))
        return self.labels[rows[np.lexsort((self.labels[rows], -weights[rows]))]]
