"""A binary tree above the communities, from average linkage on their contracted graph.

The affinity of two clusters is their weight divided by the product of their volumes, as in Paris (Bonald and others).
Each round links the clusters of nearly maximal affinity to their nearest neighbours. The links order the communities,
with a link time for each gap. The tree divides that order at late gaps, within bounds on its depth and balance.
"""

import math

import numpy as np

from ..._typing import Array
from ...kernels.jit import jit_inline, jit_kernel
from ...storage.location import Location
from ..multilevel.contraction import merge_lists
from ..multilevel.level_graph import AdjacencyLists, LevelGraph
from ..multilevel.workspace import Workspace

MAX_PATH_LENGTH = 24  # the depth that a tree does not exceed, unless it has millions of leaves
_MAX_EXTRA_DEPTH = 6  # the levels beyond those of a balanced tree
_MAX_AFFINITY_ENTRIES = 2_000_000  # above this entry count, each community keeps only its nearest neighbours
_MIN_NEIGHBOR_COUNT = 8
_ROUND_AFFINITY_RATIO = 1.5  # a round links the clusters whose affinity is within this factor of the maximum
_MIN_LINKED_FRACTION = 0.05  # a round links at least this fraction of the clusters
_MIN_CHILD_VOLUME_FRACTION = 0.1


def write_nearest_neighbors(workspace: Workspace, community_graph: LevelGraph) -> list[Location]:
    """Return files with the adjacency lists of `community_graph`, shortened so that one task can hold them."""
    if community_graph.entry_count <= _MAX_AFFINITY_ENTRIES:
        return list(community_graph.shards)
    neighbor_count = max(_MIN_NEIGHBOR_COUNT, _MAX_AFFINITY_ENTRIES // community_graph.node_count)
    locations = [workspace.create_location("nearest") for _ in community_graph.shards]
    workspace.map_batches("shorten-lists", _shorten_lists, len(locations), community_graph, neighbor_count, locations)
    return locations


def build_forest(locations: list[Location], roots: Array, root_depths: Array) -> tuple[Array, Array]:
    """Return the parent array of a forest over the communities, and each community's leaf in it or −1.

    Args:
        locations: The adjacency lists of the communities.
        roots: For each community, the index of its tree, or −1 to omit it. No edge joins two trees.
        root_depths: The depth at which each tree will be attached. Vertex i of the forest is the root of tree i.
    """
    lists = AdjacencyLists.concatenate([AdjacencyLists.read(location) for location in locations])
    volumes = np.empty(len(roots))
    volumes[lists.nodes] = lists.volumes
    order, gap_times = _order_by_linkage(lists, volumes.copy())
    # A stable sort keeps each cluster contiguous, and brings together the clusters of one tree.
    positions = np.flatnonzero(roots[order] >= 0)
    positions = positions[np.argsort(roots[order[positions]], kind="stable")]
    order = order[positions]
    bounds = roots[order].searchsorted(np.arange(len(root_depths) + 1))
    balanced_depths = np.ceil(np.log2(np.diff(bounds))).astype(np.int64)
    max_depths = balanced_depths + np.clip(MAX_PATH_LENGTH - root_depths - balanced_depths, 0, _MAX_EXTRA_DEPTH)
    parents, ordered_leaves = _divide_ranges(
        bounds, max_depths, gap_times[positions], np.append(0, volumes[order].cumsum())
    )
    leaves = np.full(len(roots), -1, np.int32)
    leaves[order] = ordered_leaves
    return parents, leaves


def _shorten_lists(graph: LevelGraph, neighbor_count: int, locations: list[Location], shard_indices: range) -> None:
    """Write the `neighbor_count` entries of highest affinity in each list of `shard_indices` to `locations`."""
    # The perturbation breaks ties independently of the order of a list.
    divisors = graph.read_volumes() * np.random.default_rng(0).uniform(1, 1.01, graph.node_count).astype(np.float32)
    for index, lists in zip(shard_indices, graph.iter_shards(shard_indices), strict=True):
        rows = np.arange(len(lists.nodes), dtype=np.uint64).repeat(lists.counts)
        # The bits of positive floats sort like their values.
        keys = rows << np.uint64(32) | (divisors[lists.neighbors] / lists.weights).view(np.uint32)
        counts = np.minimum(lists.counts, neighbor_count)
        starts = lists.counts.cumsum(dtype=np.int64) - lists.counts
        thresholds = np.sort(keys).take(starts + counts - 1, mode="clip") if len(keys) else keys
        is_kept = keys <= thresholds[rows]
        counts = np.bincount(rows[is_kept].astype(np.int64), minlength=len(counts)).astype(np.uint32)
        lists = lists._replace(counts=counts, neighbors=lists.neighbors[is_kept], weights=lists.weights[is_kept])
        lists.write(locations[index], np.array([0, len(counts)]))


def _order_by_linkage(lists: AdjacencyLists, volumes: Array) -> tuple[Array, Array]:
    """Link the nodes of `lists` until no edge remains. `volumes` is overwritten.

    Returns the nodes in the order of the dendrogram's leaves, and the time of the link after each of them.
    """
    node_count = len(volumes)
    # Each cluster is a linked list that starts at its root.
    roots = np.arange(node_count, dtype=np.uint32)
    tails = roots.copy()
    successors = np.full(node_count, -1)
    link_times = np.full(node_count, node_count)
    time = 0
    while len(lists.neighbors):
        neighbors, affinities = _find_nearest_neighbors(lists, volumes)
        ranked_rows = np.lexsort((lists.nodes, -affinities))[: np.count_nonzero(lists.counts)]
        close_count = np.count_nonzero(affinities * _ROUND_AFFINITY_RATIO >= affinities[ranked_rows[0]])
        rows = ranked_rows[: max(close_count, math.ceil(_MIN_LINKED_FRACTION * len(ranked_rows)))]
        time = _link_clusters(lists.nodes[rows], neighbors[rows], time, roots, tails, successors, link_times, volumes)
        lists = merge_lists(lists, roots, node_count)
        has_entries = lists.counts > 0
        lists = AdjacencyLists._make([*(values[has_entries] for values in lists[:5]), *lists[5:]])
    order = _concatenate_clusters(roots, successors)
    return order, link_times[order]


@jit_kernel
def _find_nearest_neighbors(lists: AdjacencyLists, volumes: Array) -> tuple[Array, Array]:
    """Return the neighbour of highest affinity in each of `lists`, the lowest of equal ones, and that affinity."""
    nodes, counts, _, _, _, neighbors, weights = lists
    nearest = np.zeros(len(nodes), np.uint32)
    affinities = np.zeros(len(nodes))
    stop = 0
    for row in range(len(nodes)):
        start = stop
        stop += counts[row]
        for position in range(start, stop):
            neighbor = neighbors[position]
            affinity = weights[position] / (volumes[nodes[row]] * volumes[neighbor])
            if affinity > affinities[row] or (affinity == affinities[row] and neighbor < nearest[row]):
                nearest[row] = neighbor
                affinities[row] = affinity
    return nearest, affinities


@jit_inline
def _find_root(roots: Array, node: int) -> int:
    """Return the root of `node` in the union–find forest `roots`, halving its path."""
    while roots[node] != node:
        roots[node] = roots[roots[node]]
        node = roots[node]
    return node


@jit_kernel
def _link_clusters(
    sources: Array,
    targets: Array,
    time: int,
    roots: Array,
    tails: Array,
    successors: Array,
    link_times: Array,
    volumes: Array,
) -> int:
    """Link the clusters of each of `sources` and `targets`, the larger volume first. Return the next link's `time`."""
    for index in range(len(sources)):
        first = _find_root(roots, sources[index])
        second = _find_root(roots, targets[index])
        if first != second:
            if volumes[first] < volumes[second]:
                first, second = second, first
            successors[tails[first]] = second
            link_times[tails[first]] = time
            tails[first] = tails[second]
            volumes[first] += volumes[second]
            roots[second] = first
            time += 1
    for node in range(len(roots)):
        roots[node] = _find_root(roots, roots[node])
    return time


@jit_kernel
def _concatenate_clusters(roots: Array, successors: Array) -> Array:
    """Return the nodes of the linked lists that start at the `roots`, one list after another."""
    order = np.empty(len(roots), np.int64)
    length = 0
    for root in range(len(roots)):
        node = root if roots[root] == root else -1
        while node >= 0:
            order[length] = node
            length += 1
            node = successors[node]
    return order


@jit_kernel
def _divide_ranges(bounds: Array, max_depths: Array, gap_times: Array, volume_sums: Array) -> tuple[Array, Array]:
    """Divide each range of consecutive `bounds` recursively, within its value in `max_depths`.

    `gap_times[i]` is the time of the link between leaves i and i + 1, and `volume_sums` has the prefix sums of the
    leaves' volumes. Returns the parent array of the forest, and the vertex of each leaf.
    """
    root_count = len(max_depths)
    vertex_count = 2 * bounds[-1] - root_count
    parents = np.full(vertex_count, -1, np.int32)
    ranges = np.empty((vertex_count, 3), np.int64)  # each vertex's first leaf, end leaf and remaining depth
    for root in range(root_count):
        ranges[root, 0] = bounds[root]
        ranges[root, 1] = bounds[root + 1]
        ranges[root, 2] = max_depths[root]
    leaves = np.empty(bounds[-1], np.int32)
    next_vertex = root_count
    for vertex in range(vertex_count):
        start, stop, depth = ranges[vertex, 0], ranges[vertex, 1], ranges[vertex, 2]
        leaf_count = stop - start
        if leaf_count == 1:
            leaves[start] = vertex
            continue
        # A split may use twice its share of the imbalance that the remaining depth allows.
        max_child_count = min(1 << (depth - 1), math.ceil(leaf_count ** (1 - 0.5 / depth)), leaf_count - 1)
        max_child_count = max(max_child_count, (leaf_count + 1) // 2)
        volume = volume_sums[stop] - volume_sums[start]
        best_middle = start
        best_key = -1.0
        for middle in range(stop - max_child_count, start + max_child_count + 1):
            fraction = (volume_sums[middle] - volume_sums[start]) / volume
            key = min(fraction, 1 - fraction)
            if key >= _MIN_CHILD_VOLUME_FRACTION:
                key = 1.0 + gap_times[middle - 1]
            if key > best_key:
                best_middle = middle
                best_key = key
        for child_start, child_stop in ((start, best_middle), (best_middle, stop)):
            parents[next_vertex] = vertex
            ranges[next_vertex, 0] = child_start
            ranges[next_vertex, 1] = child_stop
            ranges[next_vertex, 2] = depth - 1
            next_vertex += 1
    return parents, leaves
