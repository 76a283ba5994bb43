"""How much of each community's edges changed between two runs, from a CountSketch that the earlier result stores.

A community's sketch adds the weight of each edge of its members to one of `SKETCH_WIDTH` counters, with a sign. Both
depend only on the ids of the endpoints, so 1 − the cosine of two sketches estimates the fraction of replaced edges.
"""

from collections.abc import Sequence

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix
from ...kernels.buffers import concatenate, zeros
from ...kernels.hashing import splitmix64
from ...kernels.jit import jit_kernel
from ...kernels.simd import prefetch
from ...storage.location import Location
from ...tables.id_hashing import hash_ids
from ...tables.join import normalize_ids
from ...tables.partitioned_table import PartitionedTable
from ..multilevel.level_graph import AdjacencyLists, InputGraph
from ..multilevel.workspace import Workspace, read_array, write_array
from ..recursion.assignments import read_full_column

SKETCH_WIDTH = 32
_PREFETCH_ENTRIES = 32


def write_node_keys(workspace: Workspace, id_tables: Sequence[PartitionedTable]) -> list[Location]:
    """Write a 32-bit hash of each id in `id_tables`, one table for each side, and return the files in row order."""
    parts = [(side, table, rows) for side, table in enumerate(id_tables) for rows in table.partition_ranges]
    locations = [workspace.create_location("keys") for _ in parts]
    workspace.executor.map("hash-ids", _write_keys, list(zip(parts, locations, strict=True)))
    return locations


def compute_sketches(
    workspace: Workspace,
    graph: InputGraph,
    key_files: list[Location],
    vertices: Sequence[StoredMatrix],
    leaf_by_vertex: Array,
) -> Array:
    """Return the sketch of each leaf. `vertices` has each node's index into `leaf_by_vertex`; −1 is no leaf."""
    batches = workspace.split_range(len(graph.shards))
    locations = {batch: workspace.create_location("sketches") for batch in batches}
    arguments = (graph, key_files, vertices, leaf_by_vertex, locations)
    workspace.map_batches("sketch-edges", _write_partial_sketches, len(graph.shards), *arguments)
    workspace.processed_entry_count += graph.entry_count
    return workspace.run_task("sum-sketches", _sum_sketches, list(locations.values()))


def estimate_replaced_fractions(sketches: Array, previous_sketches: Array) -> Array:
    """Return 1 − the cosine of each row of `sketches` and the same row of `previous_sketches`."""
    norms = np.linalg.norm(sketches, axis=1) * np.linalg.norm(previous_sketches, axis=1)
    cosines = np.einsum("ij,ij->i", sketches, previous_sketches) / np.where(norms > 0, norms, 1)
    return np.where((sketches == previous_sketches).all(axis=1), 0, np.clip(1 - cosines, 0, 1))


def read_leaves(vertices: Sequence[StoredMatrix], leaf_by_vertex: Array) -> Array:
    """Return each node's item of `leaf_by_vertex`, given its `vertices` on each side. Call this only in tasks."""
    return np.concatenate([leaf_by_vertex.take(read_full_column(matrix)) for matrix in vertices])


def _write_keys(item: tuple[tuple[int, PartitionedTable, tuple[int, int]], Location]) -> None:
    """Write the keys of one part of one side's id table to its location."""
    (side, table, (start, stop)), location = item
    keys = hash_ids(normalize_ids(table.read_rows(start, stop, ["node"])), 0)
    write_array(location, (keys >> np.uint64(32 * side)).astype(np.uint32))


def _write_partial_sketches(
    graph: InputGraph,
    key_files: list[Location],
    vertices: Sequence[StoredMatrix],
    leaf_by_vertex: Array,
    locations: dict[range, Location],
    shard_indices: range,
) -> None:
    """Write the sketches of the edges in `shard_indices` to their file in `locations`."""
    keys = concatenate([read_array(location) for location in key_files])
    leaves = read_leaves(vertices, leaf_by_vertex)
    sketches = zeros((leaf_by_vertex.max() + 1, SKETCH_WIDTH))
    for lists in graph.iter_shards(shard_indices):
        _add_to_sketches(lists, keys, leaves, sketches)
    write_array(locations[shard_indices], sketches.ravel())


def _sum_sketches(locations: list[Location]) -> Array:
    """Return the sum of the sketches in `locations`, as a float32 matrix."""
    return np.asarray(sum(map(read_array, locations)), np.float32).reshape(-1, SKETCH_WIDTH)


@jit_kernel
def _add_to_sketches(lists: AdjacencyLists, keys: Array, leaves: Array, sketches: Array) -> None:
    """Add each entry of `lists` to the row of `sketches` for its node's leaf, unless that is negative."""
    nodes, counts, _, _, _, neighbors, weights = lists
    stop = 0
    for row in range(len(nodes)):
        start = stop
        stop += counts[row]
        leaf = leaves[nodes[row]]
        if leaf < 0:
            continue
        node_key = np.uint64(keys[nodes[row]]) << np.uint64(32)
        for position in range(start, stop):
            upcoming_neighbor = neighbors[np.uint64(min(position + _PREFETCH_ENTRIES, len(neighbors) - 1))]
            prefetch(np.int64(keys.ctypes.data) + 4 * np.int64(upcoming_neighbor))
            edge_hash = splitmix64(node_key | np.uint64(keys[neighbors[np.uint64(position)]]))
            weight = weights[np.uint64(position)] if len(weights) else np.float32(1)
            sign = 1 - 2 * np.int64(edge_hash >> np.uint64(63))
            sketches[np.uint64(leaf), edge_hash % np.uint64(SKETCH_WIDTH)] += sign * weight
