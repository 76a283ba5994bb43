"""Contraction of a level: each community becomes a node. It is a shuffle, with aggregation on both sides."""

import functools

import numpy as np

from ..._typing import Array
from ...engine import ShuffleInput, ShuffleReader, route_sections
from ...kernels.buffers import empty
from ...kernels.jit import jit_kernel
from ...kernels.simd import prefetch
from ...storage.location import Location
from .level_graph import COLOR_COUNT, AdjacencyLists, LevelGraph, choose_shard_count, compute_colors
from .workspace import Partition, Workspace

_PREFETCH_ROWS = 8  # the number of lists between the prefetch of a list's neighbours' labels and their use
_NO_LABELS = np.empty(0, np.uint32)


def contract_graph(workspace: Workspace, graph: LevelGraph, partition: Partition) -> LevelGraph:
    """Return the graph whose node i is community i of `partition`. Internal weight remains only in the volumes."""
    node_count = partition.community_count
    shard_count = choose_shard_count(workspace, node_count, min(graph.entry_count, node_count**2))
    shards = [workspace.create_location("shard") for _ in range(shard_count)]
    workspace.processed_entry_count += graph.entry_count
    if shard_count == len(graph.shards) == 1:
        entry_count = workspace.run_task("contract-graph", _contract_shard, graph, partition, shards[0])
    else:
        node_bounds = workspace.run_task("plan-shards", _choose_node_bounds, partition, shard_count)
        directory = workspace.create_location("shuffle").make_directory()
        messages = [directory.get_sharded_child(f"lists-{index}") for index in range(len(graph.shards))]
        workspace.map_batches("contract-graph", _send_lists, len(messages), graph, partition, node_bounds, messages)
        section_ranges = [range(index, index + 1) for index in range(shard_count)]
        inputs = route_sections(workspace.executor, directory, messages, AdjacencyLists._fields, section_ranges)
        task = functools.partial(_receive_lists, node_count, graph.seed)
        entry_count = sum(workspace.executor.map("merge-lists", task, list(zip(inputs, shards, strict=True))))
        del directory
        workspace.remove_unreferenced_files()
    return LevelGraph(tuple(shards), node_count, entry_count, graph.total_volume, graph.seed)


def merge_lists(lists: AdjacencyLists, labels: Array, label_count: int, seed: int | None = None) -> AdjacencyLists:
    """Replace the nodes and neighbours in `lists` by their `labels`, unless that is empty, and merge equal ones.

    The result is ordered by node or, if `seed` is given, by colour and then by node.
    """
    nodes = labels.take(lists.nodes) if len(labels) else lists.nodes
    # Sorting packed keys is several times as fast as `argsort`.
    keys = nodes.astype(np.uint64) << np.uint64(30) | np.arange(len(nodes), dtype=np.uint64)
    if seed is not None:
        keys |= compute_colors(nodes, seed).astype(np.uint64) << np.uint64(62)
    keys.sort()
    order = (keys & np.uint64(2**30 - 1)).astype(np.uint32)
    capacities = [min(len(nodes), label_count)] * 5 + [len(lists.neighbors) + 1] * 2
    dtypes = [np.uint32, np.uint32, np.float32, np.float32, np.float32, np.uint32, np.float32]
    merged = AdjacencyLists(*map(empty, capacities, dtypes, strict=True))
    node_count, entry_count = _merge_sorted_lists(lists._replace(nodes=nodes), order, labels, label_count, merged)
    # The copies free the unused capacity.
    return AdjacencyLists._make(
        values[: node_count if index < 5 else entry_count].copy() for index, values in enumerate(merged)
    )


def _choose_node_bounds(partition: Partition, shard_count: int) -> Array:
    """Return the bounds of `shard_count` ranges of communities, with about equal numbers of member nodes."""
    member_counts = np.bincount(partition.read_labels()).cumsum()
    inner_bounds = member_counts.searchsorted(np.arange(1, shard_count) * partition.node_count / shard_count)
    return np.array([0, *inner_bounds, partition.community_count])


def _contract_shard(graph: LevelGraph, partition: Partition, location: Location) -> int:
    """Contract `graph`, which has one shard, into one shard at `location`, and return its entry count."""
    lists = merge_lists(graph.read_all(), partition.read_labels(), partition.community_count, graph.seed)
    return _write_shard(lists, graph.seed, location)


def _send_lists(
    graph: LevelGraph, partition: Partition, node_bounds: Array, messages: list[Location], shard_indices: range
) -> None:
    """Contract each of `shard_indices`, and write it to its file in `messages`, with a section per output shard."""
    labels = partition.read_labels()
    for index, lists in zip(shard_indices, graph.iter_shards(shard_indices), strict=True):
        merged = merge_lists(lists, labels, partition.community_count)
        merged.write(messages[index], merged.nodes.searchsorted(node_bounds.astype(np.uint32)))


def _receive_lists(node_count: int, seed: int, item: tuple[ShuffleInput, Location]) -> int:
    """Merge the input of `item` into the shard at its location, and return the shard's entry count."""
    shuffle_input, location = item
    lists = AdjacencyLists._make(map(ShuffleReader(shuffle_input).read_by_sender, AdjacencyLists._fields))
    return _write_shard(merge_lists(lists, _NO_LABELS, node_count, seed), seed, location)


def _write_shard(lists: AdjacencyLists, seed: int, location: Location) -> int:
    """Write `lists`, which are ordered by colour, as a shard at `location`, and return their entry count."""
    lists.write(location, compute_colors(lists.nodes, seed).searchsorted(np.arange(COLOR_COUNT + 1, dtype=np.uint8)))
    return len(lists.neighbors)


@jit_kernel
def _merge_sorted_lists(
    lists: AdjacencyLists, order: Array, labels: Array, label_count: int, merged: AdjacencyLists
) -> tuple[int, int]:
    """Merge the `lists` of equal nodes, which are adjacent in `order`, into `merged`. Return the list and entry counts.

    Neighbours are replaced by their `labels`, unless that is empty.
    """
    nodes, counts, volumes, sizes, _, neighbors, weights = lists
    merged_neighbors = merged.neighbors
    if len(labels):
        # A separate pass overlaps its cache misses, unlike the traversal in `order`.
        labeled_neighbors = np.empty(len(neighbors), np.uint32)
        for position in range(len(neighbors)):
            labeled_neighbors[position] = labels[neighbors[position]]
        neighbors = labeled_neighbors
    starts = np.empty(len(nodes), np.int64)
    position = 0
    for row in range(len(nodes)):
        starts[row] = position
        position += counts[row]
    weight_sums = np.zeros(label_count)
    node_count = 0
    entry_count = 0
    first_entry = 0
    volume = 0.0
    size = 0.0
    for index in range(len(order)):
        upcoming_start = 4 * starts[order[min(index + _PREFETCH_ROWS, len(order) - 1)]]
        prefetch(np.int64(neighbors.ctypes.data) + upcoming_start)
        prefetch(np.int64(neighbors.ctypes.data) + upcoming_start + 64)
        prefetch(np.int64(weights.ctypes.data) + upcoming_start * (len(weights) > 0))
        row = order[index]
        node = nodes[row]
        volume += volumes[row]
        size += sizes[row]
        weight_sums[node] = 1  # keeps the node out of its own list
        for position in range(starts[row], starts[row] + counts[row]):
            neighbor = neighbors[np.uint64(position)]
            merged_neighbors[np.uint64(entry_count)] = neighbor
            entry_count += weight_sums[neighbor] == 0
            weight_sums[neighbor] += weights[np.uint64(position)] if len(weights) else 1.0
        if index + 1 == len(order) or nodes[order[index + 1]] != node:
            weight_sums[node] = 0
            cut = 0.0
            for position in range(first_entry, entry_count):
                neighbor = merged_neighbors[np.uint64(position)]
                merged.weights[np.uint64(position)] = weight_sums[neighbor]
                cut += weight_sums[neighbor]
                weight_sums[neighbor] = 0
            merged.nodes[node_count] = node
            merged.counts[node_count] = entry_count - first_entry
            merged.volumes[node_count] = volume
            merged.sizes[node_count] = size
            merged.cuts[node_count] = cut
            node_count += 1
            first_entry = entry_count
            volume = 0.0
            size = 0.0
    return node_count, entry_count
