"""The tree of a partition, with each node's leaf and its importance at every level.

A node's importance to a community is Σ wᵢⱼ / dⱼ over its neighbours j in that community: the expected number of
arrivals if a random walker takes one step from each member. It is about 1 in a clique, and far higher for a hub.
"""

import functools

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix
from ...graph.graph import Graph
from ...kernels.buffers import empty, take
from ...kernels.jit import jit_kernel
from ...kernels.simd import prefetch
from ...storage.location import Location
from ..multilevel.connectivity import split_disconnected
from ..multilevel.level_graph import AdjacencyLists, InputGraph, LevelGraph
from ..multilevel.workspace import Partition, Workspace, read_array, write_array
from ..options import HVSPOptions
from ..recursion.assignments import StoredMatrixWriter, read_full_column
from ..recursion.distributed_builder import SMALL_COMPONENTS, DistributedTreeBuilder
from ..recursion.stored_subgraph import SortedComponents
from ..topology import SPLIT, MutableTree, TreeTopology
from ..vertex_statistics import NodeAssignment
from .dendrogram import build_forest, write_nearest_neighbors

_PATH_BITS = 32  # the width of a path code, which bounds the levels below a component's root
_PREFETCH_ENTRIES = 32


def build_community_tree(
    workspace: Workspace,
    graph: Graph,
    input_graph: InputGraph,
    partition: Partition,
    community_graph: LevelGraph,
    options: HVSPOptions,
) -> tuple[NodeAssignment, SortedComponents | None]:
    """Build a tree whose leaves are the connected communities of `partition`, given its `community_graph`.

    Connected components are separated first, as in the recursion. Also returns them if the small ones share a leaf.
    """
    builder = DistributedTreeBuilder(graph, options)
    one_group = workspace.compute_partition("label-nodes", np.zeros, community_graph.node_count, np.uint32)
    is_connected = split_disconnected(workspace, community_graph, one_group).community_count == 1
    components = builder.separate_root_components(is_connected)
    tree = builder.tree
    root_vertices = [component.vertex for component in components]
    component_ranks = builder.root_component_ranks
    depths = [0]
    for parent in tree.parents[1:]:
        depths.append(depths[parent] + 1)
    leaf_file = workspace.create_location("leaves")
    neighbor_files = write_nearest_neighbors(workspace, community_graph)
    arguments = (partition, neighbor_files, component_ranks, np.array(depths)[root_vertices], leaf_file)
    parents = workspace.run_task("build-tree", _write_forest_leaves, *arguments)
    is_internal = np.bincount(parents + 1, minlength=len(parents) + 1)[1:] > 0
    kinds = [SPLIT if has_children else str(options.granularity) for has_children in is_internal.tolist()]
    forest_vertices = tree.attach_subtrees(root_vertices, MutableTree(parents.tolist(), kinds))
    small_leaf = tree.kinds.index(SMALL_COMPONENTS) if builder.truncated_components else 0
    topology, new_indices = TreeTopology.from_mutable_tree(tree)

    directory = workspace.executor.create_temporary_directory("result")
    row_ranges = list(input_graph.row_ranges)
    depth = int(topology.levels.max())
    vertex_writer = StoredMatrixWriter.from_ranges(directory / "vertices", row_ranges, 1, np.int32)
    score_writer = StoredMatrixWriter.from_ranges(directory / "scores", row_ranges, depth, np.float32)
    # The last two items are for the nodes in small components, and for those without edges.
    vertex_by_leaf = np.append(new_indices[forest_vertices], [new_indices[small_leaf], 0]).astype(np.int32)
    is_second_child = topology.is_split_child & (np.arange(len(topology)) != topology.parents + 1)
    path_codes = topology.accumulate_from_root(is_second_child << (_PATH_BITS - topology.levels.astype(np.int64)))
    write_scores = functools.partial(_write_scores, input_graph, partition, leaf_file, vertex_by_leaf, path_codes)
    workspace.map_batches("score-nodes", write_scores, len(row_ranges), topology.levels, vertex_writer, score_writer)
    workspace.processed_entry_count += input_graph.entry_count
    return NodeAssignment(topology, vertex_writer.matrix, score_writer.matrix), builder.truncated_components


def _write_forest_leaves(
    partition: Partition,
    neighbor_files: list[Location],
    component_ranks: StoredMatrix | None,
    root_depths: Array,
    leaf_file: Location,
) -> Array:
    """Build a tree for each large component, write each community's leaf to `leaf_file`, and return the parent array.

    The leaf of a community in a small component is −2, and that of a node without edges is −1.
    """
    ranks = np.zeros(partition.community_count, np.int32)
    if component_ranks is not None:
        ranks[partition.read_labels()] = read_full_column(component_ranks)
    is_small = ranks >= len(root_depths)
    parents, leaves = build_forest(neighbor_files, np.where(is_small, -1, ranks), root_depths)
    leaves[is_small] = -2
    write_array(leaf_file, leaves)
    return parents


def _write_scores(
    input_graph: InputGraph,
    partition: Partition,
    leaf_file: Location,
    vertex_by_leaf: Array,
    path_codes: Array,
    levels: Array,
    vertex_writer: StoredMatrixWriter,
    score_writer: StoredMatrixWriter,
    shard_indices: range,
) -> None:
    """Write the tree vertex and the importance at each level of the nodes in `shard_indices`."""
    vertices = take(vertex_by_leaf[read_array(leaf_file)], partition.read_labels())
    # One cache line then has both values of a neighbour.
    node_records = empty((len(vertices), 2), np.uint32)
    node_records[:, 0] = take(path_codes.astype(np.uint32), vertices)
    node_records[:, 1] = input_graph.read_volumes().view(np.uint32)
    for index, lists in zip(shard_indices, input_graph.iter_shards(shard_indices), strict=True):
        rows = input_graph.row_ranges[index]
        row_vertices = vertices[rows.start : rows.stop].copy()
        scores = empty((score_writer.matrix.width, rows.size), np.float32)
        scores.fill(np.nan)
        _compute_importance(lists, node_records.ravel(), levels.take(row_vertices), rows.start, scores)
        vertex_writer.write_rows(rows, row_vertices)
        score_writer.write_rows(rows, scores.T)


@jit_kernel
def _compute_importance(
    lists: AdjacencyLists, node_records: Array, row_levels: Array, first_row: int, scores: Array
) -> None:
    """Set `scores[level − 1, row]` for the nodes of `lists`, at each level up to their value in `row_levels`.

    `node_records` has two values for each node: its path below its component's root, left-aligned, and its degree.
    """
    nodes, counts, _, _, _, neighbors, weights = lists
    degrees = node_records.view(np.float32)
    arrivals = np.zeros(_PATH_BITS + 1)  # by the length of the prefix that the two paths share
    stop = 0
    for index in range(len(nodes)):
        start = stop
        stop += counts[index]
        row = np.uint64(nodes[index] - first_row)
        level = row_levels[row]
        if not level:
            continue
        path_code = node_records[2 * np.int64(nodes[index])]
        importance = 0.0
        for position in range(start, stop):
            upcoming_neighbor = neighbors[np.uint64(min(position + _PREFETCH_ENTRIES, len(neighbors) - 1))]
            prefetch(np.int64(node_records.ctypes.data) + 8 * np.int64(upcoming_neighbor))
            record = np.uint64(2 * np.int64(neighbors[np.uint64(position)]))
            weight = weights[np.uint64(position)] if len(weights) else np.float32(1)
            probability = weight / degrees[record + np.uint64(1)]
            difference = node_records[record] ^ path_code
            if difference:
                # The exponent of a float is the position of its highest bit.
                highest_bit = (np.float64(difference).view(np.int64) >> 52) - 1023
                arrivals[np.uint64(_PATH_BITS - 1 - highest_bit)] += probability
            else:
                importance += probability
        for prefix_length in range(level - 1, -1, -1):
            scores[np.uint64(prefix_length), row] = importance
            importance += arrivals[np.uint64(prefix_length)]
            arrivals[np.uint64(prefix_length)] = 0
