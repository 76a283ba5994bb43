"""The graph of one level, as adjacency lists in files. Level 0 is the input, and each further level is a contraction.

A *shard* is one file with the lists of a range of nodes. Each node has one of `COLOR_COUNT` pseudo-random colours, and
a shard has a section for each colour, because the nodes of one colour choose their moves concurrently.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import StoredTiles
from ...graph.graph import Graph
from ...kernels.buffers import empty
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.tile_block import get_kernel_weights
from ...kernels.tile_encoding import decode_column, decode_row
from ...runtime.config import get_setting
from ...runtime.partitioning import RowRange
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from .workspace import Workspace

COLOR_COUNT = 4
_MAX_SHARD_ENTRIES = 4_000_000
_MAX_SERIAL_ENTRIES = 300_000  # up to this entry count, synchronising tasks takes longer than one task's work
_MIN_WEIGHT = 1e-30  # the lower bound of a scaled weight, so that none underflows in float32
_NO_WEIGHTS = np.empty(0, np.float32)


class AdjacencyLists(NamedTuple):
    """The adjacency lists of a set of nodes, without self-loops. Integers are uint32, and other values float32."""

    nodes: Array
    counts: Array  # the length of each node's list
    volumes: Array  # the sum of the degrees of the input nodes that each node represents
    sizes: Array  # the number of input nodes with edges that each node represents
    cuts: Array  # the sum of the weights in each node's list
    neighbors: Array  # the concatenated lists
    weights: Array  # a value for each of `neighbors`, or empty if every weight is 1

    @classmethod
    def concatenate(cls, parts: Sequence[AdjacencyLists]) -> AdjacencyLists:
        """Return the lists of all `parts`, in order."""
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def read(cls, location: Location, sections: range | None = None) -> AdjacencyLists:
        """Read `sections`, by default all, of the file at `location`."""
        with SectionFile(location) as file:
            arrays = [file.read(name, sections) for name in cls._fields[:-1]]
            return cls._make([*arrays, file.read("weights", sections) if "weights" in file else _NO_WEIGHTS])

    def write(self, location: Location, node_bounds: Array, weighted: bool = True) -> None:
        """Write the lists to `location`, with a section for each range of consecutive `node_bounds`."""
        entry_bounds = np.append(0, self.counts.cumsum(dtype=np.int64))[node_bounds]
        arrays = {name: (values, node_bounds) for name, values in zip(self._fields[:5], self, strict=False)}
        arrays["neighbors"] = (self.neighbors, entry_bounds)
        if weighted:
            arrays["weights"] = (self.weights, entry_bounds)
        write_sections(location, arrays)


@dataclass(frozen=True, eq=False)
class LevelGraph:
    """An undirected graph in shards. Within a colour, the nodes ascend through each shard and across the shards."""

    shards: tuple[Location, ...]
    node_count: int
    entry_count: int
    total_volume: float
    seed: int  # determines the colours

    @property
    def is_serial(self) -> bool:
        """Whether one task moves all nodes. This does not depend on the workers, and so neither does the result."""
        return is_serial_size(self.node_count, self.entry_count)

    def read_color(self, shard_index: int, color: int) -> AdjacencyLists:
        """Read the lists of the nodes of one `color` in the shard `shard_index`."""
        return AdjacencyLists.read(self.shards[shard_index], range(color, color + 1))

    def iter_shards(self, shard_indices: range) -> Iterator[AdjacencyLists]:
        """Read the shards `shard_indices`, one at a time."""
        for index in shard_indices:
            yield AdjacencyLists.read(self.shards[index])

    def iter_fields(self, names: Sequence[str], shard_indices: range | None = None) -> Iterator[list[Array]]:
        """Read only the fields `names` of the shards `shard_indices`, by default all, one shard at a time."""
        for index in range(len(self.shards)) if shard_indices is None else shard_indices:
            with SectionFile(self.shards[index]) as file:
                arrays = [*map(file.read, names)]
            yield arrays

    def read_all(self) -> AdjacencyLists:
        """Read every list, ordered by colour and then by node. Call this only in tasks."""
        if len(self.shards) == 1:
            return AdjacencyLists.read(self.shards[0])
        shard_indices = range(len(self.shards))
        return AdjacencyLists.concatenate(
            [self.read_color(index, color) for color in range(COLOR_COUNT) for index in shard_indices]
        )

    def read_volumes(self) -> Array:
        """Read the volumes of all nodes, in node order. Call this only in tasks."""
        volumes = empty(self.node_count, np.float32)
        for nodes, shard_volumes in self.iter_fields(["nodes", "volumes"]):
            volumes[nodes] = shard_volumes
        return volumes


@dataclass(frozen=True, eq=False)
class InputGraph(LevelGraph):
    """Level 0: the input graph, with its weights scaled by a power of two."""

    row_ranges: tuple[RowRange, ...]  # the rows of each shard
    evidence_unit: float  # the weight that carries as much evidence as one edge of a sparse, unweighted graph

    @property
    def effective_edge_count(self) -> float:
        """The number of unweighted edges that carry as much evidence as the edges of this graph."""
        return self.total_volume / self.evidence_unit / 2


def is_serial_size(node_count: int, entry_count: int) -> bool:
    """Return whether one task moves all nodes of a level with `node_count` nodes and `entry_count` entries."""
    if bucket_rows := get_setting("bucket-rows"):
        return node_count <= 2 * int(bucket_rows)
    return entry_count <= _MAX_SERIAL_ENTRIES


def choose_shard_count(workspace: Workspace, node_count: int, entry_count: int) -> int:
    """Return the number of shards of a level with `node_count` nodes and at most `entry_count` entries."""
    slot_count = 1 if is_serial_size(node_count, entry_count) else workspace.executor.slot_count
    return max(1, -(-(entry_count + 4 * node_count) // (_MAX_SHARD_ENTRIES * slot_count))) * slot_count


def build_input_graph(workspace: Workspace, graph: Graph) -> InputGraph:
    """Convert the tiles of the undirected `graph` to adjacency lists, in one pass."""
    facts = graph.facts
    node_count = graph.shape[0]
    row_ranges = graph.rows.axis.split(choose_shard_count(workspace, node_count, facts.entry_count))
    shards = [workspace.create_location("shard") for _ in row_ranges]
    exponent = -math.frexp(facts.max_magnitude)[1] if facts.weighted else 0
    task = functools.partial(_convert_tiles, graph.rows.tiles, facts.weighted, exponent, workspace.seed)
    sums = workspace.executor.map("list-neighbors", task, list(zip(row_ranges, shards, strict=True)))
    workspace.processed_entry_count += facts.entry_count
    entry_count, active_count, weight_sum, squared_weight_sum = np.sum(sums, axis=0).tolist()
    # The ratio of variance to mean over all pairs of nodes, which is 1 for Poisson counts.
    dispersion = squared_weight_sum / weight_sum - weight_sum / active_count**2 if weight_sum else 1.0
    return InputGraph(
        shards=tuple(shards),
        node_count=node_count,
        entry_count=int(entry_count),
        total_volume=math.ldexp(facts.degree_sum, exponent),
        seed=workspace.seed,
        row_ranges=tuple(row_ranges),
        evidence_unit=float(np.float32(dispersion)),  # rounded, because the sums depend on the shard count
    )


@jit_inline
def get_color(node: int, seed: int) -> Any:
    """Return the colour of `node`. The colours cycle within each 64 nodes, from an offset that depends on `seed`."""
    offset = ((np.int64(node) >> 6) + 1) * (2 * seed + 0x9E3779B1) * 0x2C1B3C6D >> 40
    return (np.int64(node) + offset) & (COLOR_COUNT - 1)


@jit_kernel
def compute_colors(nodes: Array, seed: int) -> Array:
    """Return the colour of each of `nodes`."""
    colors = np.empty(len(nodes), np.uint8)
    for index in range(len(nodes)):
        colors[index] = get_color(nodes[index], seed)
    return colors


def _convert_tiles(
    tiles: StoredTiles, weighted: bool, exponent: int, seed: int, item: tuple[RowRange, Location]
) -> tuple[float, ...]:
    """Write the rows of `item` as a shard, with weights scaled by 2**`exponent`.

    Returns the numbers of entries and of nodes with edges, the sum of the weights, and the sum of their squares.
    """
    rows, location = item
    block = tiles.load_rows(rows)
    nodes = np.arange(rows.start, rows.stop, dtype=np.uint32)
    colors = compute_colors(nodes, seed)
    order = np.argsort(colors, kind="stable")
    tile_weights = get_kernel_weights(block)
    if weighted:
        tile_weights = np.ldexp(tile_weights if len(tile_weights) else np.ones(len(block.entries)), exponent)
    counts = np.zeros(rows.size, np.uint32)
    cuts = np.zeros(rows.size)
    neighbors = empty(len(block.entries), np.uint32)
    weights = empty(len(block.entries), np.float32) if weighted else _NO_WEIGHTS
    entry_count = _group_entries_by_row(
        block.offsets,
        block.entries,
        tile_weights,
        rows.axis.bucket_rows,
        rows.start,
        order,
        counts,
        cuts,
        neighbors,
        weights,
    )
    weights = weights[:entry_count]
    degrees = tiles.read_degrees(rows)[:, 0].take(order)
    sizes = (degrees > 0).astype(np.float32)
    volumes = np.maximum(np.ldexp(degrees, exponent).astype(np.float32), sizes * _MIN_WEIGHT)
    counts = counts.take(order)
    cuts = (cuts.take(order) if weighted else counts).astype(np.float32)
    lists = AdjacencyLists(nodes.take(order), counts, volumes, sizes, cuts, neighbors[:entry_count], weights)
    lists.write(location, np.append(0, np.bincount(colors, minlength=COLOR_COUNT).cumsum()), weighted)
    weight_sums = [np.sum(values, dtype=np.float64) for values in (weights, weights * weights)]
    return entry_count, float(np.count_nonzero(sizes)), *(weight_sums if weighted else [entry_count] * 2)


@jit_kernel
def _group_entries_by_row(
    offsets: Array,
    entries: Array,
    tile_weights: Array,
    bucket_rows: int,
    first_row: int,
    row_order: Array,
    counts: Array,
    cuts: Array,
    neighbors: Array,
    weights: Array,
) -> int:
    """Counting-sort the off-diagonal tile entries into `neighbors` and `weights`, with the rows in `row_order`.

    Fills each row's entry count in `counts` and, if weighted, its weight in `cuts`. Returns the total entry count.
    """
    for bucket in range(len(offsets)):
        for tile in range(offsets.shape[1] - 1):
            diagonal_shift = first_row + (bucket - tile) * bucket_rows
            for entry in entries[offsets[bucket, tile] : offsets[bucket, tile + 1]]:
                row = np.int64(decode_row(entry))
                counts[np.uint64(bucket * bucket_rows + row)] += decode_column(entry) != row + diagonal_shift
    cursors = np.empty(len(counts), np.uint32)
    entry_count = 0
    for row in row_order:
        cursors[row] = entry_count
        entry_count += counts[row]
    for bucket in range(len(offsets)):
        for tile in range(offsets.shape[1] - 1):
            for index in range(offsets[bucket, tile], offsets[bucket, tile + 1]):
                entry = entries[np.uint64(index)]
                row = bucket * bucket_rows + np.int64(decode_row(entry))
                column = tile * bucket_rows + np.int64(decode_column(entry))
                if column != first_row + row:
                    position = cursors[np.uint64(row)]
                    cursors[np.uint64(row)] = position + 1
                    neighbors[position] = column
                    if len(weights):
                        weights[position] = max(tile_weights[np.uint64(index)], _MIN_WEIGHT)
                        cuts[np.uint64(row)] += weights[position]
    return entry_count
