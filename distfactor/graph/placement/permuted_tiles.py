"""Writing a graph's tiles, and the permutation itself, in a new order of the nodes."""

import functools
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._typing import Array
from ...engine import ClusteredTiles, StoredTiles, TaskExecutor
from ...kernels.buffers import empty
from ...kernels.jit import jit_kernel
from ...kernels.tile_block import get_kernel_weights
from ...kernels.tile_encoding import decode_column, decode_row
from ...linalg.reordering import Reordering
from ...runtime.partitioning import AxisPartition, RowRange
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from ..graph import Graph
from ..ingest.build_store import scatter_edges
from ..ingest.edge_shuffle import Coordinates, EdgeShuffle, ShuffleOutput, build_stripes
from ..ingest.stripe_builder import DuplicatePolicy
from .node_order import NodeOrder

# The worker counts for which a store records the size of the boundary: powers of two, and those times 3/2.
_RECORDED_WORKER_COUNTS = sorted({(factor << power) // 2 for factor in (2, 3) for power in range(11)})
_BATCH_BYTES_PER_ENTRY = 160  # four times the memory of a weighted entry while it is loaded, permuted and scattered
_MAX_BATCH_ENTRIES = 1 << 24
_MAX_BUCKET_SORT_BYTES_PER_ENTRY = 72


def write_reordering(executor: TaskExecutor, scratch: Location, graph: Graph, order: NodeOrder) -> Reordering | None:
    """Write the tiles of `graph` in `order`. Return None if that concentrates more entries than a task can sort."""
    is_undirected = graph.kind == "undirected"
    batch_entries = min(_MAX_BATCH_ENTRIES, executor.resources.task_bytes // _BATCH_BYTES_PER_ENTRY)
    batch_count = max(executor.slot_count, -(-graph.facts.entry_count // batch_entries))

    def scatter_rows(shuffle: EdgeShuffle, axis: AxisPartition, iter_batches: Any) -> list[ShuffleOutput]:
        """Scatter `iter_batches(row_ranges)` in one task for each slot, since every task reads all positions."""
        batches = axis.split(batch_count)
        task_count = min(executor.slot_count, len(batches))
        shuffle.scratch.make_directory()
        sources = [functools.partial(iter_batches, batches[index::task_count]) for index in range(task_count)]
        return scatter_edges(executor, shuffle, sources)

    edge_shuffle = EdgeShuffle(scratch / "edges", order.axes[0], order.axes[-1], is_undirected)
    iter_entries = functools.partial(
        _iter_permuted_entries, graph.rows.tiles, order, is_undirected, graph.facts.weighted
    )
    edge_outputs = scatter_rows(edge_shuffle, graph.rows.axis, iter_entries)
    # For each orientation, the entry count of each bucket.
    entry_counts = [
        np.sum(counts, axis=0) for counts in zip(*(output.bucket_counts for output in edge_outputs), strict=True)
    ]
    if max(map(np.max, entry_counts)) * _MAX_BUCKET_SORT_BYTES_PER_ENTRY > executor.resources.task_bytes:
        return None
    if graph.kind == "directed":
        entry_counts = [np.mean(entry_counts, axis=0)]
    order = replace(order, axes=tuple(map(_add_bucket_loads, order.axes, entry_counts, strict=True)))

    directory = executor.create_temporary_directory("placement")
    token = uuid.uuid4().hex[:12]
    row_axis, column_axis = order.axes[0], order.axes[-1]
    tiles = transposed_tiles = ClusteredTiles(directory / f"placed-{token}", row_axis, column_axis)
    if not is_undirected:
        transposed_tiles = ClusteredTiles(directory / f"placed-transposed-{token}", column_axis, row_axis)
    policy: DuplicatePolicy = "sum" if graph.facts.weighted else "once"
    _sort_orientations(executor, edge_shuffle, edge_outputs, [tiles, transposed_tiles], policy)
    permutations = []
    checksums = []
    for side, (node_set, axis) in enumerate(zip(graph.node_sets, order.axes, strict=True)):
        name = ("permutation", "permutation-columns")[side]
        permutation = ClusteredTiles(directory / f"{name}-{token}", axis, node_set.axis)
        permutations.append((permutation, ClusteredTiles(directory / f"{name}-inverse-{token}", node_set.axis, axis)))
        shuffle = EdgeShuffle(scratch / name, axis, node_set.axis, undirected=False)
        outputs = scatter_rows(shuffle, node_set.axis, functools.partial(_iter_permutation_entries, order, side))
        checksums += [axis.bucket_rows, _sort_orientations(executor, shuffle, outputs, permutations[-1], "once")]
    return Reordering(
        method=order.method,
        original_tiles=graph.rows.tiles,
        tiles=tiles,
        transposed_tiles=transposed_tiles,
        permutation=permutations[0][0],
        inverse_permutation=permutations[0][1],
        boundary_rows={count: order.count_boundary_rows(count) for count in _RECORDED_WORKER_COUNTS},
        is_identity=order.is_identity,
        fingerprint=compute_fingerprint(*checksums),
        column_permutations=permutations[1] if graph.kind == "bipartite" else None,
    )


def _add_bucket_loads(axis: AxisPartition, entry_counts: Array) -> AxisPartition:
    """Return `axis` with the loads of buckets that have `entry_counts`."""
    # A row's share of the dense work costs about as much as the entries of a mean row.
    row_counts = np.array([rows.size for rows in axis.split(axis.bucket_count)])
    loads = entry_counts + row_counts * (entry_counts.sum() / axis.size)
    return replace(axis, bucket_loads=tuple(np.ceil(loads).astype(int).tolist()))


def _sort_orientations(
    executor: TaskExecutor,
    shuffle: EdgeShuffle,
    outputs: Sequence[ShuffleOutput],
    orientations: Sequence[StoredTiles],
    policy: DuplicatePolicy,
) -> int:
    """Sort `outputs` into the tiles of each orientation that `shuffle` has, and return the checksum of the first."""
    statistics = [
        build_stripes(executor, shuffle.scratch, tiles, outputs, orientation, policy)
        for orientation, tiles in enumerate(orientations[: 1 if shuffle.undirected else 2])
    ]
    return statistics[0].checksum


def _iter_permuted_entries(
    tiles: StoredTiles, order: NodeOrder, is_undirected: bool, is_weighted: bool, batches: Sequence[RowRange]
) -> Iterator[Coordinates]:
    """Yield the entries of each of `batches` in `order`. If `is_undirected`, those below the diagonal are omitted."""
    row_positions = order.read_positions(0)
    positions = (row_positions, order.read_positions(1) if len(order.axes) > 1 else row_positions)
    for rows in batches:
        first_bucket = rows.buckets.start if is_undirected else 0
        block = tiles.load(rows, [range(first_bucket, tiles.columns.bucket_count)])
        weights = get_kernel_weights(block)
        if is_weighted and block.weights is None:  # a stripe whose weights are all 1 stores none
            weights = np.ones(len(block.entries))
        new_rows, new_columns = empty((2, len(block.entries)), np.uint32)
        new_weights = empty(len(weights), np.float64)
        layout = (rows.start, tiles.rows.bucket_rows, tiles.columns.bucket_rows, is_undirected)
        count = _permute_entries(
            block.offsets, block.entries, weights, layout, positions, new_rows, new_columns, new_weights
        )
        del block, weights
        yield Coordinates(new_rows[:count], new_columns[:count], new_weights[:count] if len(new_weights) else None)


def _iter_permutation_entries(order: NodeOrder, side: int, batches: Sequence[RowRange]) -> Iterator[Coordinates]:
    """Yield the entries of the permutation matrix of `side` of `order`, in the columns of each of `batches`."""
    positions = order.read_positions(side)
    for rows in batches:
        yield Coordinates(positions[rows.start : rows.stop], np.arange(rows.start, rows.stop, dtype=np.uint32), None)


@jit_kernel
def _permute_entries(
    offsets: Array,
    entries: Array,
    weights: Array,
    layout: tuple[int, int, int, bool],
    positions: tuple[Array, Array],
    new_rows: Array,
    new_columns: Array,
    new_weights: Array,
) -> int:
    """Write the coordinates of the tiles at `offsets`, mapped by `positions`, with any `weights`. Return their count.

    `layout` is the first row, the height and width of a tile, and whether to omit the entries below the diagonal.
    `positions` has those of the rows and of the columns.
    """
    first_row, bucket_rows, bucket_columns, omits_lower_triangle = layout
    row_positions, column_positions = positions
    count = 0
    for bucket in range(len(offsets)):
        row_start = first_row + bucket * bucket_rows
        for tile in range(row_start // bucket_rows if omits_lower_triangle else 0, offsets.shape[1] - 1):
            for index in range(offsets[bucket, tile], offsets[bucket, tile + 1]):
                entry = np.int64(entries[np.uint64(index)])
                row = row_start + decode_row(entry)
                column = tile * bucket_columns + decode_column(entry)
                new_rows[np.uint64(count)] = row_positions[np.uint64(row)]
                new_columns[np.uint64(count)] = column_positions[np.uint64(column)]
                if len(weights):
                    new_weights[np.uint64(count)] = weights[np.uint64(index)]
                count += row <= column or not omits_lower_triangle
    return count
