"""Top-k selection of nodes for all tree vertices. Partitions select candidates, and the client merges them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import TaskExecutor
from ..kernels.buffers import as_read_only, empty
from ..kernels.jit import jit_inline, jit_kernel
from ..storage.arrow import to_arrow, to_numpy
from ..tables.partitioned_table import PartitionedTable, get_id_columns
from ..tables.top_k import take_first_rows

_SORT_KEYS = [("key", "descending"), ("degree", "descending"), ("node", "ascending")]


def to_score_matrix(rows: pa.Table, columns: Sequence[str]) -> Array:
    """Convert `columns` of `rows` to a column-major float32 matrix, with NaN for null."""
    scores = empty((len(rows), len(columns)), np.float32, order="F")
    for index, name in enumerate(columns):
        with np.errstate(over="ignore"):  # keys that overflow are tied, and are then ordered by the exact degree
            scores[:, index] = to_numpy(rows[name])
        if rows[name].null_count:
            scores[:, index][to_numpy(rows[name].is_null())] = np.nan
    return scores


def select_top_nodes(
    table: PartitionedTable, score_columns: Sequence[str], parents: Array, levels: Array, counts: Array
) -> pa.Table:
    """Return the highest-scoring nodes in the subtree of each vertex, as many as its value in `counts`.

    `table` has the ids, `vertex`, `degree` and the `score_columns`, one for each level. Nodes are ranked by their score
    at the vertex's level, then by degree, then by id. The result has the ids, `vertex` and `importance`.

    A first scan finds each vertex's lowest selected key, so the second sends few rows but the selected ones.
    """
    executor = TaskExecutor(entry_count=len(table) * (1 + len(score_columns)))
    row_ranges = table.partition_ranges
    batches = [row_ranges[index :: executor.slot_count] for index in range(min(executor.slot_count, len(row_ranges)))]
    selection = _TopSelection(table, score_columns, parents, levels, counts, np.append(0, counts.cumsum()))
    keys = np.concatenate(executor.map("top-scores", selection.build_heaps, batches))
    order = np.lexsort((-keys, np.tile(np.arange(len(counts)).repeat(counts), len(batches))))
    last_positions = len(batches) * selection.heap_offsets[:-1] + counts - 1
    thresholds = np.where(counts > 0, keys[order].take(last_positions, mode="clip"), np.float32(np.nan))
    candidates = executor.map("top-nodes", functools.partial(selection.select_candidates, thresholds), row_ranges)
    return selection.take_top_rows(pa.concat_tables(candidates)).drop_columns(["key", "degree"])


@dataclass(frozen=True, eq=False)
class _TopSelection:
    """The tasks of `select_top_nodes`, and the arguments that they share."""

    table: PartitionedTable
    score_columns: Sequence[str]
    parents: Array
    levels: Array
    counts: Array
    heap_offsets: Array  # the bounds of each vertex's heap in one array

    def build_heaps(self, row_ranges: Sequence[tuple[int, int]]) -> Array:
        """Return a min-heap for each vertex, of the highest sort keys in `row_ranges`. −∞ fills the rest."""
        heaps = np.full(self.heap_offsets[-1], -np.inf, np.float32)
        for start, stop in row_ranges:
            rows = self.table.read_rows(start, stop, ["vertex", "degree", *self.score_columns])
            _push_keys(*self._get_kernel_arguments(rows), self.heap_offsets, heaps)
        return heaps

    def select_candidates(self, thresholds: Array, row_range: tuple[int, int]) -> pa.Table:
        """Return the top rows in `row_range` among those whose sort keys reach a vertex's value in `thresholds`."""
        rows = self.table.read_rows(*row_range)
        row_indices, vertices, keys = _collect_candidates(*self._get_kernel_arguments(rows), thresholds)
        candidates = (
            rows.select([*get_id_columns(rows), "degree"])
            .take(to_arrow(row_indices))
            .append_column("vertex", to_arrow(vertices))
            .append_column("key", to_arrow(keys))
            .append_column("importance", to_arrow(keys, (self.levels[vertices] > 0) & np.isfinite(keys)))
        )
        return self.take_top_rows(candidates)

    def take_top_rows(self, candidates: pa.Table) -> pa.Table:
        """Return the first of `candidates` for each vertex, sorted by vertex and then by rank."""
        rows = take_first_rows(candidates, _SORT_KEYS, int(self.counts.max()), "vertex")
        vertices = to_numpy(rows["vertex"])
        return rows.filter(to_arrow(np.arange(len(rows)) - vertices.searchsorted(vertices) < self.counts[vertices]))

    def _get_kernel_arguments(self, rows: pa.Table) -> tuple[Array, ...]:
        """Return the vertices, the sort keys by level and row, and the tree's parents and levels."""
        keys = to_score_matrix(rows, ["degree", *self.score_columns]).T
        return as_read_only(to_numpy(rows["vertex"])), np.fmax(keys, -np.inf, out=keys), self.parents, self.levels


@jit_inline
def _replace_heap_minimum(heaps: Array, start: int, stop: int, key: float) -> None:
    """Replace the root of the min-heap `heaps[start:stop]` by `key`, and sift it down."""
    index = start
    while 2 * index - start + 1 < stop:
        child = 2 * index - start + 1
        if child + 1 < stop and heaps[child + 1] < heaps[child]:
            child += 1
        if heaps[child] >= key:
            break
        heaps[index] = heaps[child]
        index = child
    heaps[index] = key


@jit_kernel
def _push_keys(vertices: Array, keys: Array, parents: Array, levels: Array, heap_offsets: Array, heaps: Array) -> None:
    """Offer each row's key at each level to the heap of its ancestor there."""
    minima = np.full(len(parents), np.inf, np.float32)
    for vertex in range(len(parents)):
        if heap_offsets[vertex] < heap_offsets[vertex + 1]:
            minima[vertex] = heaps[heap_offsets[vertex]]
    for row in range(len(vertices)):
        vertex = vertices[row]
        while vertex >= 0:
            key = keys[np.uint64(levels[np.uint64(vertex)]), row]
            if key > minima[np.uint64(vertex)]:
                _replace_heap_minimum(heaps, heap_offsets[vertex], heap_offsets[vertex + 1], key)
                minima[vertex] = heaps[heap_offsets[vertex]]
            vertex = parents[np.uint64(vertex)]


@jit_kernel
def _collect_candidates(
    vertices: Array, keys: Array, parents: Array, levels: Array, thresholds: Array
) -> tuple[Array, Array, Array]:
    """Return the rows, vertices and sort keys of the pairs (row, ancestor) with a key ≥ `thresholds`."""
    # Slicing gives Numba the item types of these empty lists.
    candidate_rows = [0][:0]
    candidate_vertices = [np.int32(0)][:0]
    candidate_keys = [0.0][:0]
    for row in range(len(vertices)):
        vertex = vertices[row]
        while vertex >= 0:
            key = keys[np.uint64(levels[np.uint64(vertex)]), row]
            if key >= thresholds[np.uint64(vertex)]:
                candidate_rows.append(row)
                candidate_vertices.append(vertex)
                candidate_keys.append(np.float64(key))
            vertex = parents[np.uint64(vertex)]
    return np.array(candidate_rows), np.array(candidate_vertices), np.array(candidate_keys)
