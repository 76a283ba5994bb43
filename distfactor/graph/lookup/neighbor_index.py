"""The neighbour index, which has the entries of each row of a graph's matrix as one record.

An entry is its column (uint32), that column's degree (float32) and, in a weighted graph, its weight (float64). With the
degree in the entry, a local algorithm needs no array with an element for each node.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import StoredTiles, TaskExecutor
from ...kernels.buffers import as_read_only, empty
from ...kernels.jit import jit_kernel
from ...kernels.tile_block import get_kernel_weights
from ...kernels.tile_encoding import decode_column, decode_row
from ...runtime.partitioning import RowRange
from ...storage.location import Location
from ..axis import GraphAxis
from .index_store import IndexLayout, open_index
from .record_files import MAX_PART_COUNT, RecordFiles, Records, write_part

if TYPE_CHECKING:
    from ..graph import Graph

_MIN_PART_ENTRIES = 1_000_000

_open_indexes: weakref.WeakKeyDictionary[GraphAxis, dict[str, NeighborIndex]] = weakref.WeakKeyDictionary()


class NeighborLists(NamedTuple):
    """The entries of some rows. Those of the i-th row are at `offsets[i]:offsets[i + 1]`, in column order."""

    offsets: Array
    words: Array  # a uint32 matrix with one row for each entry, in the stored layout

    @property
    def neighbors(self) -> Array:
        """The column index of each entry."""
        return self.words[:, 0]

    @property
    def neighbor_degrees(self) -> Array:
        """The degree of each entry's column."""
        return self.words.view(np.float32)[:, 1]

    @property
    def weights(self) -> Array | None:
        """The weight of each entry, or None if the graph is unweighted."""
        return self.words.view(np.float64)[:, 1] if self.words.shape[1] > 2 else None


@dataclass(frozen=True)
class NeighborIndex:
    """Random access to the rows of a matrix. It is thread-safe, and can be sent to a task."""

    files: RecordFiles
    is_weighted: bool

    @property
    def entry_count(self) -> int:
        """The number of entries in all rows."""
        return self.files.data_bytes // (4 * _count_entry_words(self.is_weighted))

    def read_neighbors(self, rows: Array, max_entries: float = np.inf) -> NeighborLists:
        """Read the entries of `rows`, in any order and with duplicates. Raises `ReadLimitError` above `max_entries`."""
        word_count = _count_entry_words(self.is_weighted)
        offsets, data = self.files.read(rows, 4 * word_count * max_entries)
        return NeighborLists(offsets // (4 * word_count), data.view(np.uint32).reshape(-1, word_count))


def open_neighbor_index(graph: Graph, *, transposed: bool = False) -> NeighborIndex:
    """Open the index of the rows of `graph`, or of its columns if `transposed`. The first call builds it."""
    side, other_side = (graph.columns, graph.rows) if transposed else (graph.rows, graph.columns)
    return _open_cached_index(graph, side, "neighbors", lambda: (side.tiles, other_side.tiles))


def open_derived_neighbor_index(graph: Graph, name: str, derive_graph: Callable[[Graph], Graph]) -> NeighborIndex:
    """Open the index `name` of the rows of `derive_graph(graph)`, which is kept with `graph`.

    `derive_graph` is called only to build the index, and must preserve an unweighted graph's unit weights.
    """

    def derive_tiles() -> tuple[StoredTiles, StoredTiles]:
        derived_graph = derive_graph(graph)
        return derived_graph.rows.tiles, derived_graph.columns.tiles

    return _open_cached_index(graph, graph.rows, name, derive_tiles)


def _open_cached_index(
    graph: Graph, side: GraphAxis, name: str, get_tiles: Callable[[], tuple[StoredTiles, StoredTiles]]
) -> NeighborIndex:
    """Open the index `name` of `side`. `get_tiles` returns the tiles to index, and those of their transpose."""
    indexes = _open_indexes.setdefault(side, {})
    if name not in indexes:
        facts = graph.facts

        def write_parts(executor: TaskExecutor, directory: Location) -> IndexLayout:
            graph.create_executor()  # raises if a worker cannot access the store
            tiles, transposed_tiles = get_tiles()
            axis = tiles.rows
            part_count = min(MAX_PART_COUNT, -(-facts.entry_count // _MIN_PART_ENTRIES))
            buckets_per_part = -(-axis.bucket_count // part_count)
            row_ranges = [
                axis.get_range(start, min(start + buckets_per_part, axis.bucket_count))
                for start in range(0, axis.bucket_count, buckets_per_part)
            ]
            resources = executor.resources
            max_degree_bytes = resources.task_bytes // 2
            if not executor.cluster and max_degree_bytes < 4 * tiles.columns.size:
                # Degrees that do not fit are read again for each stripe, so one thread with more memory is faster.
                executor = TaskExecutor(resources=replace(resources, thread_count=1))
                max_degree_bytes = max(max_degree_bytes, resources.usable_bytes * 2 // 3)
            iter_batches = functools.partial(
                _iter_stripe_records, tiles, transposed_tiles, facts.weighted, max_degree_bytes
            )
            task = functools.partial(_write_neighbor_part, directory, iter_batches)
            part_bytes = executor.map("index-neighbors", task, list(enumerate(row_ranges)))
            return IndexLayout(axis.size, buckets_per_part * axis.bucket_rows, part_bytes)

        files = open_index(side.tiles.get_stripe_location(0), name, facts.entry_count + sum(graph.shape), write_parts)
        indexes[name] = NeighborIndex(files, facts.weighted)
    return indexes[name]


def _count_entry_words(is_weighted: bool) -> int:
    """Return the number of 4-byte words in an entry."""
    return 4 if is_weighted else 2


def _write_neighbor_part(
    directory: Location, iter_batches: Callable[[RowRange], Iterator[Records]], task: tuple[int, RowRange]
) -> int:
    """Write the part of `task`, a part number and its rows, and return its size in bytes."""
    part, rows = task
    return write_part(directory, part, rows.start, functools.partial(iter_batches, rows))


def _iter_stripe_records(
    tiles: StoredTiles, transposed_tiles: StoredTiles, is_weighted: bool, max_degree_bytes: int, rows: RowRange
) -> Iterator[Records]:
    """Yield the records of each stripe in `rows`, holding at most `max_degree_bytes` of column degrees at a time."""
    columns = tiles.columns
    column_ranges = columns.split(-(-4 * columns.size // max_degree_bytes))
    word_count = _count_entry_words(is_weighted)
    degree_buffer = empty(max(column_range.size for column_range in column_ranges), np.float32)

    @functools.lru_cache(1)
    def read_degrees(column_range: RowRange) -> Array:
        """Read the degrees of `column_range` into `degree_buffer`. Those beyond float32's range become 0 or inf."""
        for bucket in column_range.buckets:
            bucket_range = columns.get_range(bucket, bucket + 1)
            start = bucket_range.start - column_range.start
            with np.errstate(over="ignore"):
                degree_buffer[start : start + bucket_range.size] = transposed_tiles.read_degrees(bucket_range)[:, 0]
        return degree_buffer.view(np.uint32)

    for stripe in tiles.iter_stripes(rows):
        entries = as_read_only(stripe.entries)
        weights = as_read_only(get_kernel_weights(stripe))
        offsets = np.zeros(stripe.rows.size + 1, np.int64)
        _count_row_entries(entries, offsets)
        cursors = offsets.copy()
        words = empty((len(entries), word_count), np.uint32)
        for column_range in column_ranges:
            tile_offsets = stripe.get_offsets(column_range)[0]
            degrees = read_degrees(column_range)
            _scatter_entries(
                tile_offsets, entries, weights, column_range.start, columns.bucket_rows, degrees, cursors, words
            )
        yield Records(4 * word_count * offsets, words.reshape(-1).view(np.uint8))


@jit_kernel
def _count_row_entries(entries: Array, offsets: Array) -> None:
    """Fill the zero array `offsets` with the cumulative entry counts of the rows of one stripe's `entries`."""
    for entry in entries:
        offsets[decode_row(entry) + 1] += 1
    for row in range(1, len(offsets)):
        offsets[row] += offsets[row - 1]


@jit_kernel
def _scatter_entries(
    tile_offsets: Array,
    entries: Array,
    weights: Array,
    first_column: int,
    tile_width: int,
    degrees: Array,
    cursors: Array,
    words: Array,
) -> None:
    """Write each entry of the tiles at `tile_offsets` to the row of `words` at its row's cursor, and advance that.

    `degrees` has the bits of the float32 degrees from `first_column` on. If `weights` is empty, all weights are 1.
    """
    for tile in range(len(tile_offsets) - 1):
        for index in range(tile_offsets[tile], tile_offsets[tile + 1]):
            row = decode_row(entries[index])
            column = tile * tile_width + decode_column(entries[index])
            position = cursors[row]
            cursors[row] = position + 1
            words[position, 0] = first_column + column
            words[position, 1] = degrees[column]
            if words.shape[1] > 2:
                weight_bits = np.float64(weights[index] if len(weights) else 1.0).view(np.uint64)
                words[position, 2] = weight_bits & np.uint64(0xFFFFFFFF)
                words[position, 3] = weight_bits >> np.uint64(32)
