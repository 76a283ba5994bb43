"""Estimates, from samples of a graph's rows, of how much an order of its nodes would gain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import StoredTiles
from ...kernels.tile_encoding import INDEX_BITS, INDEX_MASK
from ...runtime.partitioning import AxisPartition
from ...storage.arrow import to_numpy
from ..axis import GraphAxis

_NEAR_FRACTION = 1 / 32  # two ids are near if at most this fraction of all ids lies between them
_MAX_OVERLAP_EDGES = 256
_MAX_SAMPLED_STRIPES = 16
_SAMPLED_ROW_COUNT = 1 << 15


class BoundarySample(NamedTuple):
    """The buckets, in a new order, of sampled nodes and of their neighbours.

    A node has a triple for each bucket of its neighbours. Its row is sent to each other worker that owns such a bucket.
    """

    node_buckets: Array
    previous_buckets: Array  # the preceding bucket of the node's neighbours, or −1
    neighbor_buckets: Array
    node_counts: Array  # the estimated number of nodes of the entire graph that have each triple

    def count_boundary_rows(self, node_axis: AxisPartition, neighbor_axis: AxisPartition, worker_count: int) -> int:
        """Estimate the rows that a pass transfers if `worker_count` workers each own a range of both axes."""
        owners = np.append(_list_bucket_owners(neighbor_axis, worker_count), -1)
        receivers = owners[self.neighbor_buckets]
        senders = _list_bucket_owners(node_axis, worker_count)[self.node_buckets]
        return round(self.node_counts[(receivers != owners[self.previous_buckets]) & (receivers != senders)].sum())


def measure_id_locality(sides: Sequence[GraphAxis]) -> float:
    """Return the fraction of edges whose ids are near in sorted order. It is about 1/16 for unrelated ids.

    The first bucket of each of `sides` is a random sample of its nodes, so this reads only those and their edges.
    """
    sources, targets = _read_first_tile(sides[0].tiles, is_bipartite=len(sides) > 1)
    quantiles = []
    for side in sides:
        size = side.axis.get_range(0, 1).size
        quantiles.append(to_numpy(pc.rank(side.ids.read_rows(0, size, ["node"])["node"])) / size)
    distances = np.abs(quantiles[0][sources] - quantiles[-1][targets])
    return float(np.mean(distances <= _NEAR_FRACTION)) if len(sources) else 0.0


def measure_neighbor_overlap(tiles: StoredTiles, is_bipartite: bool) -> float:
    """Return the mean, over sampled pairs of rows, of their common neighbours over the larger degree.

    A pair is joined by an edge or, if `is_bipartite`, by one common neighbour, which does not count.
    """
    sources, targets = _read_first_tile(tiles, is_bipartite)
    if is_bipartite:  # a tile is sorted by column
        shares_column = targets[:-1] == targets[1:]
        sources, targets = sources[:-1][shares_column], sources[1:][shares_column]
    stride = max(1, len(sources) // _MAX_OVERLAP_EDGES)
    pairs = np.column_stack([sources, targets])[::stride]
    stripe = tiles.load_rows(tiles.rows.get_range(0, 1))
    is_sampled = np.zeros(tiles.rows.bucket_rows, bool)
    is_sampled[pairs] = True
    rows, columns, _ = stripe.select_entries(is_sampled[stripe.entries & INDEX_MASK]).to_coordinates()
    order = np.argsort(rows)
    bounds = np.searchsorted(rows[order], np.arange(len(is_sampled) + 1))
    overlaps = []
    for pair in pairs:
        neighbors = [columns[order[bounds[row] : bounds[row + 1]]] for row in pair]
        common_neighbors = np.intersect1d(neighbors[0], neighbors[1], assume_unique=True)
        common_count = len(common_neighbors) - (1 if is_bipartite else np.isin(common_neighbors, pair).sum())
        overlaps.append(common_count / max(map(len, neighbors)))
    return float(np.mean(overlaps)) if overlaps else 0.0


def sample_boundary(
    tiles: StoredTiles,
    row_positions: Array,
    row_axis: AxisPartition,
    column_positions: Array,
    column_axis: AxisPartition,
) -> BoundarySample:
    """Sample the rows of `tiles`, whose row i moves to `row_positions[i]` of `row_axis`, and likewise the columns."""
    stripes = [
        tiles.rows.get_range(rows.buckets.start, rows.buckets.start + 1)
        for rows in tiles.rows.split(_MAX_SAMPLED_STRIPES)
    ]
    stride = max(1, sum(rows.size for rows in stripes) // _SAMPLED_ROW_COUNT)
    sampled_count = sum(len(range(0, rows.size, stride)) for rows in stripes)
    is_sampled = np.arange(tiles.rows.bucket_rows) % stride == 0
    shape = (row_axis.bucket_count, column_axis.bucket_count + 1, column_axis.bucket_count)
    triples = []
    for rows in stripes:
        stripe = tiles.load_rows(rows)
        nodes, neighbors, _ = stripe.select_entries(is_sampled[stripe.entries & INDEX_MASK]).to_coordinates()
        pairs = np.unique(nodes * column_axis.bucket_count + column_positions[neighbors] // column_axis.bucket_rows)
        nodes, buckets = np.divmod(pairs, column_axis.bucket_count)
        previous_buckets = np.where(np.diff(nodes, prepend=-1) == 0, np.roll(buckets, 1), -1)
        node_buckets = row_positions[rows.start + nodes] // row_axis.bucket_rows
        triples.append(np.ravel_multi_index((node_buckets, previous_buckets + 1, buckets), shape))
    distinct_triples, counts = np.unique(np.concatenate(triples), return_counts=True)
    node_buckets, previous_buckets, buckets = np.unravel_index(distinct_triples, shape)
    return BoundarySample(node_buckets, previous_buckets - 1, buckets, counts * (row_axis.size / sampled_count))


def _list_bucket_owners(axis: AxisPartition, worker_count: int) -> Array:
    bucket_counts = [len(rows.buckets) for rows in axis.split_by_load(worker_count)]
    return np.repeat(np.arange(len(bucket_counts)) * worker_count // len(bucket_counts), bucket_counts)


def _read_first_tile(tiles: StoredTiles, is_bipartite: bool) -> tuple[Array, Array]:
    """Return the rows and columns of the entries within the first buckets, except loops."""
    entries = tiles.load(tiles.rows.get_range(0, 1), [range(1)]).entries
    rows = entries & INDEX_MASK
    columns = entries >> INDEX_BITS
    is_selected = (rows != columns) | is_bipartite
    return rows[is_selected], columns[is_selected]
