"""The graph whose nodes are the communities of a partition."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...runtime.partitioning import AxisPartition, RowRange
from ...storage.arrow import to_arrow
from ...storage.fingerprint import compute_fingerprint
from ...tables.aggregation import sum_by_pair
from ...tables.id_hashing import hash_ids
from ...tables.partitioned_table import PartitionedTable
from ..export.tables import iter_edges
from ..graph import Graph
from ..ingest.edge_shuffle import Coordinates
from ..metadata import Kind
from ..subgraphs import NodeSet, build_derived_graph
from .partitions import Partition, read_partition


def contract_communities(graph: Graph, labels: Any) -> Graph:
    """Return the graph of the communities in `labels`, whose weights are the sums over the edges of `graph`."""
    partition = read_partition(graph, labels)
    ids = partition.labels if pa.types.is_integer(partition.labels.type) else partition.labels.cast(pa.large_string())
    keys = hash_ids(ids, graph.facts.salt)
    order = np.argsort(keys)  # nodes are numbered in the order of their keys
    executor = graph.create_executor()
    tasks = [
        (side_index, rows)
        for side_index, side in enumerate(graph.node_sets)
        for rows in side.axis.split(executor.slot_count)
    ]
    sizes = np.sum(executor.map("count-members", functools.partial(_count_members, partition), tasks), axis=0)
    node_set = NodeSet(
        AxisPartition.choose(len(ids), min(graph.facts.entry_count, len(ids) ** 2)),
        PartitionedTable.from_arrow(pa.Table.from_arrays([ids.take(to_arrow(order))], ["node"])),
        PartitionedTable.from_arrow(pa.Table.from_arrays([to_arrow(sizes[order])], ["size"])),
    )
    iter_batches = functools.partial(_iter_community_edges, graph, partition, np.argsort(order))
    kind: Kind = "directed" if graph.kind == "directed" else "undirected"
    contracted = build_derived_graph(graph, iter_batches, kind, "sum", [node_set], "communities")
    fingerprint = compute_fingerprint(contracted.facts.fingerprint, int(keys.sum()))
    return replace(
        contracted,
        facts=replace(contracted.facts, fingerprint=fingerprint, duplicate_count=0, read_options={}, file_records=()),
    )


def _count_members(partition: Partition, task: tuple[int, RowRange]) -> Array:
    """Count each community's nodes in `task`, which is a side index and rows of that side."""
    side_index, rows = task
    return np.bincount(partition.codes[side_index].read(rows)[:, 0] + 1, minlength=len(partition.labels) + 1)[1:]


def _iter_community_edges(
    graph: Graph, partition: Partition, new_indices: Array, rows: RowRange
) -> Iterator[Coordinates]:
    """Yield the summed weights between communities, for each stripe of `rows`. `new_indices` maps codes to rows."""
    row_codes = partition.codes[0].read(rows)[:, 0]
    column_codes = partition.read_codes(-1)
    for row, column, weights in iter_edges(graph, rows):
        sources, targets = row_codes[row - rows.start], column_codes[column]
        is_labelled = (sources >= 0) & (targets >= 0)
        weights = None if weights is None else weights[is_labelled]
        sources, targets, sums = sum_by_pair(sources[is_labelled], targets[is_labelled], len(new_indices), weights)
        yield Coordinates(new_indices[sources], new_indices[targets], sums)
