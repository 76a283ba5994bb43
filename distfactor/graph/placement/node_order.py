"""Sorting a graph's nodes into a new order. It takes one task, whose memory is linear in their number."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import hooks
from ..._typing import Array
from ...engine import StoredTiles, TaskExecutor
from ...runtime.config import get_setting
from ...runtime.partitioning import AxisPartition
from ...storage.arrow import to_numpy
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from ...tables.partitioned_table import PartitionedTable
from ...tables.vectors import read_vectors
from ..graph import Graph
from ..subgraphs import symmetrize_graph
from .locality import BoundarySample, sample_boundary

_MIN_BUCKET_COUNT = 256  # enough buckets to balance 32 workers, unless they would be below `_MIN_BUCKET_ROWS`
_MIN_BUCKET_ROWS = 2048
_SORT_BYTES_PER_NODE = 48


@dataclass(frozen=True)
class NodeOrder:
    """A new order of each node set of a graph. Side 0 has the rows, and the last side the columns."""

    method: str
    positions_file: Location  # a section file whose array `i` has the new index of each node of side i
    axes: tuple[AxisPartition, ...]  # one for each side
    boundary_samples: tuple[BoundarySample, ...]  # one for each stored orientation of the matrix
    is_identity: bool

    def read_positions(self, side: int) -> Array:
        """Read the new index of every node of `side`. Memory is linear in their count, so call this only in tasks."""
        with SectionFile(self.positions_file) as file:
            return file.read(str(side))

    def count_boundary_rows(self, worker_count: int) -> int:
        """Estimate the rows that a pass transfers between `worker_count` workers, as a mean over the orientations."""
        counts = [
            sample.count_boundary_rows(self.axes[-index], self.axes[index - 1], worker_count)
            for index, sample in enumerate(self.boundary_samples)
        ]
        return round(sum(counts) / len(counts))


def has_enough_memory(graph: Graph, executor: TaskExecutor) -> bool:
    """Return whether one task can sort the nodes of `graph`, and every task can hold their new positions."""
    sort_bytes = 0
    for side in graph.node_sets:
        id_bytes = 8 if pa.types.is_integer(side.ids.schema.field("node").type) else max(256, side.id_bytes)
        sort_bytes += side.axis.size * (_SORT_BYTES_PER_NODE + 2 * id_bytes)
    position_bytes = 4 * sum(side.axis.size for side in graph.node_sets)
    return sort_bytes <= executor.resources.usable_bytes and position_bytes <= executor.resources.task_bytes // 2


def compute_order(
    executor: TaskExecutor,
    scratch: Location,
    graph: Graph,
    method: str,
    key_files: Sequence[Sequence[Location]] | None = None,
) -> NodeOrder:
    """Sort the nodes of `graph` by `method`. Communities follow their tree, and their nodes are in id order.

    With `key_files`, the vector files of each side's sort keys, no communities are computed.
    """
    if key_files:
        sorts = [functools.partial(_argsort_vector, files) for files in key_files]
    elif method == "communities":
        tables = hooks.find_communities(
            symmetrize_graph(graph, should_warn=False) if graph.kind == "directed" else graph
        )
        sorts = [functools.partial(_argsort_table, table, ["community", "node"]) for table in tables]
    else:
        sorts = [functools.partial(_argsort_table, side.ids, ["node"]) for side in graph.node_sets]
    axes = tuple(_choose_axis(side.axis) for side in graph.node_sets)
    orientations = list(dict.fromkeys([graph.rows.tiles, graph.columns.tiles]))
    sort_nodes = functools.partial(_sort_nodes, method, sorts, orientations, axes)
    return executor.map("order-nodes", sort_nodes, [scratch / f"positions-{method}"])[0]


def _choose_axis(original_axis: AxisPartition) -> AxisPartition:
    if get_setting("bucket-rows"):
        return original_axis
    bucket_rows = max(_MIN_BUCKET_ROWS, -(-original_axis.size // _MIN_BUCKET_COUNT))
    return AxisPartition(original_axis.size, min(original_axis.bucket_rows, bucket_rows))


def _sort_nodes(
    method: str,
    sorts: Sequence[Callable[[], Array]],
    orientations: list[StoredTiles],
    axes: tuple[AxisPartition, ...],
    positions_file: Location,
) -> NodeOrder:
    """Write the position of each node to `positions_file`. Each of `sorts` returns a side's rows in the new order."""
    positions = []
    is_identity = True
    for sort_rows in sorts:
        sorted_rows = sort_rows()
        row_indices = np.arange(len(sorted_rows), dtype=np.uint32)
        positions.append(np.empty_like(row_indices))
        positions[-1][sorted_rows] = row_indices
        is_identity &= np.array_equal(positions[-1], row_indices)
    write_sections(positions_file, {str(side): values for side, values in enumerate(positions)})
    samples = tuple(
        sample_boundary(tiles, positions[-index], axes[-index], positions[index - 1], axes[index - 1])
        for index, tiles in enumerate(orientations)
    )
    return NodeOrder(method, positions_file, axes, samples, is_identity)


def _argsort_table(table: PartitionedTable, key_columns: list[str]) -> Array:
    keys = table.read_rows(0, len(table), key_columns)
    if len(key_columns) == 1 and pa.types.is_integer(keys.schema.types[0]):
        return np.argsort(to_numpy(keys[0]))  # several times faster than Arrow's sort
    return to_numpy(pc.sort_indices(keys, [(name, "ascending") for name in key_columns]))


def _argsort_vector(files: Sequence[Location]) -> Array:
    """Return the stable argsort of the uint32 vector in `files`. Sorting packed keys is faster than `np.argsort`."""
    keys = read_vectors(files).astype(np.uint64) << np.uint64(32)
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    return keys.astype(np.uint32)
