"""The connected components of a graph's tiles, by union–find."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .._typing import Array
from ..engine import (
    Hooks,
    StoredMatrix,
    StoredTiles,
    TaskExecutor,
    UnionFindJob,
    flatten_forest,
    union_vertices,
    write_block,
)
from ..kernels.jit import jit_kernel
from ..kernels.simd import prefetch_sequential
from ..kernels.spmm import needs_prefetching, prefetch_column
from ..kernels.tile_block import TileBlock
from ..kernels.tile_encoding import decode_column, decode_row
from ..runtime.partitioning import RowRange
from ..storage.location import Location
from .axis import GraphAxis
from .metadata import Kind

_BUCKETS_PER_LABEL_FILE = 64
_SAMPLED_ROW_STRIDE = 4  # one of this many rows adds the edge to its highest neighbour to the hooks
_ROOT_SAMPLE_SIZE = 1024
_ALL_ROWS = np.empty(0, bool)


class TiledGraph(Protocol):
    """The members of `Graph` that `find_components` uses."""

    @property
    def kind(self) -> Kind: ...

    @property
    def rows(self) -> GraphAxis: ...

    def create_executor(self) -> TaskExecutor: ...


@dataclass(frozen=True)
class ConnectedComponents:
    """The component label of each row and column.

    A label is the lowest vertex index in its component. With two sides, columns are numbered after rows.
    """

    rows: StoredMatrix
    columns: StoredMatrix
    count: int
    largest_label: int  # the label of the largest component
    largest_size: int


def find_components(graph: TiledGraph, *, two_sided: bool) -> ConnectedComponents:
    """Label the connected components of `graph`.

    If `two_sided`, a node's row and its column are different vertices. Otherwise edge direction is ignored.
    """
    executor = graph.create_executor()
    tiles = graph.rows.tiles
    job = _TileUnionFindJob(
        tiles,
        column_offset=tiles.rows.size if two_sided else 0,
        is_symmetric=graph.kind == "undirected" and not two_sided,
        vertex_count=tiles.columns.size + two_sided * tiles.rows.size,
        directory=executor.create_temporary_directory("components"),
        memory_budget=executor.resources.task_bytes // 2,
        can_hook=not two_sided,
    ).build_forests(executor)
    [(component_count, largest_label, largest_size)] = executor.map(
        "join-forests", _TileUnionFindJob.write_labels, [job]
    )
    axes = [tiles.rows, tiles.columns] if two_sided else [tiles.rows]
    labels = []
    for side, axis in enumerate(axes):
        first_buckets = tuple(range(0, axis.bucket_count, _BUCKETS_PER_LABEL_FILE))
        labels.append(StoredMatrix(job.get_label_prefix(side), axis, 1, np.dtype(np.uint32), first_buckets))
    job.remove_files()
    return ConnectedComponents(labels[0], labels[-1], component_count, largest_label, largest_size)


def find_block_components(block: TileBlock) -> tuple[Array, int, int]:
    """Return the component labels, component count and largest component size of `block`, a full symmetric matrix."""
    axis = block.columns
    parents = np.arange(axis.size, dtype=np.uint32)
    for bucket, offsets in enumerate(block.offsets):
        tile_mask = np.arange(axis.bucket_count) >= bucket
        first_row = bucket * axis.bucket_rows
        _union_stripe(parents, offsets, block.entries, tile_mask, _ALL_ROWS, first_row, 0, axis.bucket_rows)
    sizes = np.zeros(axis.size, np.uint32)
    component_count = flatten_forest(parents, sizes[:0])
    _count_labels(parents, sizes)
    return parents, component_count, int(sizes.max())


@dataclass(frozen=True, eq=False)
class _TileUnionFindJob(UnionFindJob):
    """The tasks of `find_components`. A part is a range of rows."""

    tiles: StoredTiles
    column_offset: int  # the vertex index of column 0
    is_symmetric: bool

    def get_label_prefix(self, side: int) -> Location:
        """Return the path prefix of the label files of `side`: 0 for rows, 1 for columns."""
        return self.directory / f"labels-{side}"

    def split_edges(self, part_count: int) -> list[RowRange]:
        return self.tiles.rows.split(part_count)

    def compute_hooks(self, part: RowRange) -> Hooks:
        vertices = np.arange(part.start, part.stop, dtype=np.uint32)
        lowest, highest = vertices.copy(), vertices.copy()
        for stripe in self.tiles.iter_stripes(part):  # as in `union_edges`, since a subclass may filter the entries
            span = slice(stripe.rows.start - part.start, None)
            _hook_stripe(lowest[span], highest[span], stripe.offsets[0], stripe.entries, self.tiles.columns.bucket_rows)
        return Hooks(lowest, vertices[::_SAMPLED_ROW_STRIDE].copy(), highest[::_SAMPLED_ROW_STRIDE].copy())

    def union_edges(self, parents: Array, part: RowRange) -> None:
        row_mask = self._select_rows(parents, part)
        columns = self.tiles.columns
        column_buckets = np.arange(columns.bucket_count)
        for bucket, stripe in zip(part.buckets, self.tiles.iter_stripes(part), strict=True):
            # This parity mask selects one of each pair of mirrored tiles: about half of every stripe.
            tile_mask = (column_buckets + bucket) % 2 == (column_buckets < bucket)
            _union_stripe(
                parents,
                stripe.offsets[0],
                stripe.entries,
                tile_mask | (not self.is_symmetric or len(row_mask) > 0),
                row_mask[stripe.rows.start - part.start :],
                stripe.rows.start,
                self.column_offset,
                columns.bucket_rows,
            )

    def write_labels(self) -> tuple[int, int, int]:
        """Write the labels of each side, and return `(component count, largest label, largest size)`."""
        labels = self.merge_forests()
        sides = [(self.tiles.rows, 0)]
        if self.column_offset:
            sides.append((self.tiles.columns, self.column_offset))
        for side, (axis, offset) in enumerate(sides):
            for first_bucket in range(0, axis.bucket_count, _BUCKETS_PER_LABEL_FILE):
                rows = axis.get_range(first_bucket, min(first_bucket + _BUCKETS_PER_LABEL_FILE, axis.bucket_count))
                block = labels[offset + rows.start : offset + rows.stop, None]
                write_block(block, rows, self.get_label_prefix(side), labels.dtype)
        sizes = self.allocate_vertex_array()
        sizes.fill(0)
        _count_labels(labels, sizes)
        return int(np.count_nonzero(sizes)), int(sizes.argmax()), int(sizes.max())

    def _select_rows(self, parents: Array, rows: RowRange) -> Array:
        """Return a mask of the `rows` outside the giant tree of the flat forest `parents`, or `_ALL_ROWS` without one.

        In a symmetric matrix, the other rows also have every edge that leaves that tree, as in Afforest (Sutton,
        Ben-Nun and Barak, 2018). All tasks start from the same forest, so they agree on the tree.
        """
        sampled_roots = parents[:: max(1, len(parents) // _ROOT_SAMPLE_SIZE)]
        roots, counts = np.unique_counts(sampled_roots)
        if not (self.is_symmetric and self.hook_files) or 2 * counts.max() < len(sampled_roots):
            return _ALL_ROWS
        return parents[rows.start : rows.stop] != roots[counts.argmax()]


@jit_kernel
def _hook_stripe(lowest: Array, highest: Array, offsets: Array, entries: Array, tile_width: int) -> None:
    """For each row of a stripe, lower `lowest` to the first column of its entries, and set `highest` to the last."""
    for tile in range(len(offsets) - 1):
        for index in range(offsets[tile], offsets[tile + 1]):
            entry = entries[np.uint64(index)]
            row = np.uint64(decode_row(entry))
            column = np.uint32(tile * tile_width + decode_column(entry))
            lowest[row] = min(lowest[row], column)
            highest[row] = column


@jit_kernel
def _union_stripe(
    parents: Array,
    offsets: Array,
    entries: Array,
    tile_mask: Array,
    row_mask: Array,
    first_row: int,
    column_offset: int,
    tile_width: int,
) -> None:
    """Merge the endpoints of each entry of a stripe that `tile_mask` and, unless it is empty, `row_mask` select."""
    for tile in range(len(tile_mask)):
        if tile_mask[tile]:
            first_column = column_offset + tile * tile_width
            stop = offsets[tile + 1]
            column_parents = parents[first_column:]
            should_prefetch = needs_prefetching(stop - offsets[tile], tile_width)
            for index in range(offsets[tile], stop):
                entry = entries[np.uint64(index)]
                if len(row_mask) and not row_mask[np.uint64(decode_row(entry))]:
                    continue
                prefetch_sequential(entries, index)
                if should_prefetch:
                    prefetch_column(column_parents, entries, index)
                union_vertices(parents, first_row + decode_row(entry), first_column + decode_column(entry))


@jit_kernel
def _count_labels(labels: Array, counts: Array) -> None:
    """Add the occurrences of each of `labels` to `counts`. `np.bincount` would copy both as int64."""
    for label in labels:
        counts[label] += 1
