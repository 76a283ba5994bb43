"""The size, volume, cut and number of connected components of each community of a partition."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix, StoredTiles, TileBlock
from ...kernels.buffers import as_read_only
from ...kernels.jit import jit_kernel
from ...kernels.spmm import prefetch_column
from ...kernels.tile_block import get_kernel_weights
from ...kernels.tile_encoding import decode_column, decode_row
from ...runtime.partitioning import RowRange
from ..axis import GraphAxis
from ..components import find_components
from ..graph import Graph
from ..partition_scores import compute_entropy, compute_modularity, compute_module_length
from .partitions import Partition


class CommunityStatistics(NamedTuple):
    """Sums over nodes: for each community, and for the unlabelled nodes as communities of one."""

    sizes: Array
    volumes: Array
    cuts: Array
    component_counts: Array
    degree_entropy: float
    unlabelled_count: int
    unlabelled_cut: float
    unlabelled_modularity: float
    unlabelled_module_length: float


def compute_community_statistics(graph: Graph, partition: Partition, total_volume: float) -> CommunityStatistics:
    """Compute the statistics of `partition` of the undirected or bipartite `graph`, whose volume is `total_volume`."""
    tiles = graph.rows.tiles
    internal_tiles = _InternalTiles(tiles.directory, tiles.rows, tiles.columns, partition)
    components = find_components(
        replace(graph, rows=GraphAxis(internal_tiles, None)), two_sided=graph.kind == "bipartite"
    )
    executor = graph.create_executor()
    tasks = [
        (side_index, rows)
        for side_index, side in enumerate(graph.node_sets)
        for rows in side.axis.split(2 * executor.slot_count)
    ]
    sum_rows = functools.partial(_sum_rows, graph, partition, (components.rows, components.columns), total_volume)
    return functools.reduce(_add_statistics, executor.map("score-communities", sum_rows, tasks))


@dataclass(frozen=True)
class _InternalTiles(StoredTiles):
    """Tiles whose `iter_stripes` omits the edges that leave a community of `partition`."""

    partition: Partition

    def iter_stripes(self, rows: RowRange) -> Iterator[TileBlock]:
        column_codes = self.partition.read_codes(-1)
        for stripe in super().iter_stripes(rows):
            row_codes = self.partition.codes[0].read(stripe.rows)[:, 0]
            yield stripe.select_entries(_classify_stripe(stripe, row_codes, column_codes)[0])


def _sum_rows(
    graph: Graph,
    partition: Partition,
    component_labels: tuple[StoredMatrix, StoredMatrix],
    total_volume: float,
    task: tuple[int, RowRange],
) -> CommunityStatistics:
    """Return the statistics of the nodes in `task`, which is a side index and rows of that side."""
    side_index, rows = task
    column_codes = partition.read_codes(side_index - 1)  # the other side, or the only one
    has_loops = graph.kind == "undirected" and graph.facts.loop_count > 0

    def sum_stripe(stripe: TileBlock) -> CommunityStatistics:
        """Return the statistics of the nodes of `stripe`."""
        codes = partition.codes[side_index].read(stripe.rows)[:, 0]
        _, degrees, cuts = _classify_stripe(stripe, codes, column_codes)
        is_labelled = codes >= 0
        if has_loops:
            row, column, weights = stripe.to_coordinates()
            is_loop = row + stripe.rows.start == column
            loop_weights = np.bincount(row[is_loop], None if weights is None else weights[is_loop], len(codes))
            degrees += loop_weights
            cuts = np.maximum(cuts - loop_weights * ~is_labelled, 0)
        # A component's label is its lowest vertex, and the columns are numbered after the rows.
        vertices = side_index * graph.shape[0] + np.arange(stripe.rows.start, stripe.rows.stop)
        is_root = component_labels[side_index].read(stripe.rows)[:, 0] == vertices
        sizes, volumes, community_cuts, component_counts = (
            np.bincount(codes + 1, values, len(partition.labels) + 1)[1:] for values in (None, degrees, cuts, is_root)
        )
        singletons = (degrees[~is_labelled], cuts[~is_labelled], total_volume)
        return CommunityStatistics(
            sizes=sizes,
            volumes=volumes,
            cuts=community_cuts,
            component_counts=component_counts,
            degree_entropy=compute_entropy(degrees, total_volume),
            unlabelled_count=int(np.count_nonzero(~is_labelled)),
            unlabelled_cut=float(cuts[~is_labelled].sum()),
            unlabelled_modularity=compute_modularity(*singletons),
            unlabelled_module_length=compute_module_length(*singletons),
        )

    return functools.reduce(_add_statistics, map(sum_stripe, graph.node_sets[side_index].tiles.iter_stripes(rows)))


def _add_statistics(left: CommunityStatistics, right: CommunityStatistics) -> CommunityStatistics:
    return CommunityStatistics._make(map(operator.add, left, right, strict=True))


def _classify_stripe(stripe: TileBlock, row_codes: Array, column_codes: Array) -> tuple[Array, Array, Array]:
    """Return whether each entry of `stripe` is inside a community, and each row's total and outgoing weight."""
    is_internal = np.empty(len(stripe.entries), bool)
    row_weights = np.zeros((stripe.rows.size, 2))
    inputs = (stripe.offsets[0], stripe.entries, get_kernel_weights(stripe), row_codes, column_codes)
    _classify_entries(*map(as_read_only, inputs), stripe.columns.bucket_rows, is_internal, row_weights)
    return is_internal, row_weights.sum(axis=1), row_weights[:, 0]


@jit_kernel
def _classify_entries(
    offsets: Array,
    entries: Array,
    weights: Array,
    row_codes: Array,
    column_codes: Array,
    tile_width: int,
    is_internal: Array,
    row_weights: Array,
) -> None:
    """Set `is_internal` for each entry of a stripe, and add its weight to `row_weights[row, is_internal]`."""
    for tile in range(len(offsets) - 1):
        tile_codes = column_codes[tile * tile_width :]
        for index in range(offsets[tile], offsets[tile + 1]):
            prefetch_column(tile_codes, entries, index)
            entry = entries[np.uint64(index)]
            row = np.uint64(decode_row(entry))
            is_equal = (row_codes[row] == tile_codes[np.uint64(decode_column(entry))]) & (row_codes[row] >= 0)
            is_internal[np.uint64(index)] = is_equal
            row_weights[row, np.uint64(is_equal)] += weights[np.uint64(index)] if len(weights) else 1.0
