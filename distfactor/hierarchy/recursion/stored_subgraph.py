"""Subgraphs in tile files, which exceed one task's memory or load limit, and the tasks that read and write them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix, StoredTiles, Stripe, map_on_subclusters
from ...graph.axis import GraphAxis
from ...graph.graph import Graph
from ...kernels.buffers import take
from ...kernels.tile_block import TileBlock
from ...runtime.partitioning import AxisPartition, RowRange, split_evenly
from ...storage.location import Location
from ..options import HVSPOptions
from ..topology import MutableTree
from .assignments import AssignmentFile, StoredMatrixWriter, read_full_column, write_assignment_file
from .induced_tiles import compute_node_codes, compute_row_sums, extract_subgraph_tiles
from .local_builder import LocalTreeBuilder, sort_components_by_size

_EXTRACTION_BATCH_ENTRIES = 8_000_000  # the number of matrix entries that a task extracts at a time
# A component with at least this fraction of its source's entries is masked rather than extracted.
_GIANT_COMPONENT_FRACTION = 0.8
_LABEL_BATCH_BUCKETS = 16  # the number of buckets of component labels that a task reads at a time


@dataclass(frozen=True)
class StoredSubgraph:
    """A graph in tile files, with the map from its rows to the rows of the full graph."""

    graph: Graph
    original_rows: StoredMatrix | None  # None if `graph` is the full graph
    original_axis: AxisPartition

    def read_original_rows(self, rows: RowRange) -> Array:
        """Return the row indices in the full graph of this subgraph's `rows`."""
        if self.original_rows is None:
            return np.arange(rows.start, rows.stop, dtype=np.uint32)
        return self.original_rows.read(rows)[:, 0]


@dataclass(frozen=True)
class PendingSubgraph:
    """The subgraph of an unprocessed tree vertex: the rows of `source` whose value in `groups` is `group`."""

    source: StoredSubgraph
    groups: StoredMatrix | None  # each row's child index or component rank; None selects all rows
    group: int
    vertex: int
    level: int
    size: int
    entry_count: int  # an upper bound on the number of matrix entries
    is_connected: bool  # whether the subgraph is known to be one component of `source`


@dataclass(frozen=True)
class SortedComponents:
    """The components of a stored subgraph, in descending order of size.

    The first `len(sizes)` components are *large*, and each gets its own tree vertex. The *small* ones share one leaf.
    """

    ranks: StoredMatrix  # for each node, the rank of its component, or −1 if the component was dropped
    total_count: int  # the number of large and small components
    sizes: Array  # the node count of each large component
    entry_counts: Array  # the matrix entry count of each large component
    assignment_files: list[AssignmentFile]  # the vertex index is the rank, or `len(sizes)` for a small component


class SubtreeTask(NamedTuple):
    """The input of one `build_subtrees` task."""

    output_location: Location  # the location of the assignment file
    subgraphs: Sequence[PendingSubgraph]  # siblings, which have the same `source`, `groups` and `level`


class _SubgraphOutput(NamedTuple):
    """The files of one subgraph that `_write_subgraphs` extracts."""

    tiles: StoredTiles
    row_writer: StoredMatrixWriter  # writes the original rows
    row_ranges: list[RowRange]  # the rows of each batch, which may be none


def extract_subgraphs(stack: list[PendingSubgraph], count: int, worker_count: int) -> None:
    """Give the last `count` subgraphs of `stack` their own tiles if they need them, two siblings in one pass."""

    def needs_own_tiles(pending: PendingSubgraph) -> bool:
        min_giant_entries = _GIANT_COMPONENT_FRACTION * pending.source.graph.facts.entry_count
        return pending.groups is not None and not (pending.is_connected and pending.entry_count >= min_giant_entries)

    spans = []
    last = len(stack) - 1
    while last >= len(stack) - count:
        first = last
        if needs_own_tiles(stack[last]):
            if last > 0 and stack[last - 1].groups is stack[last].groups and needs_own_tiles(stack[last - 1]):
                first = last - 1
            spans.append(slice(first, last + 1))
        last = first - 1
    sibling_lists = [stack[span] for span in spans]
    loads = [siblings[0].source.graph.facts.entry_count for siblings in sibling_lists]
    for span, sources in zip(
        spans, map_on_subclusters(_write_subgraphs, sibling_lists, loads, worker_count), strict=True
    ):
        stack[span] = [
            replace(pending, source=source, groups=None) for pending, source in zip(stack[span], sources, strict=True)
        ]


def _write_subgraphs(siblings: Sequence[PendingSubgraph]) -> list[StoredSubgraph]:
    """Extract the tiles of `siblings` from their source, and write each subgraph to a temporary directory.

    A batch is the same fraction of each sibling's rows. Hashed ids interleave those rows, so they share its scans.
    """
    source = siblings[0].source
    executor = source.graph.create_executor()
    slot_count = executor.slot_count
    axes = [AxisPartition.choose(subgraph.size, subgraph.entry_count) for subgraph in siblings]
    entry_count = sum(subgraph.entry_count for subgraph in siblings)
    batch_count = max(1, -(-entry_count // (_EXTRACTION_BATCH_ENTRIES * slot_count))) * slot_count
    batch_count = min(batch_count, max(axis.bucket_count for axis in axes))
    outputs = []
    for axis in axes:
        directory = executor.create_temporary_directory("subgraph")
        bounds = [axis.bucket_count * index // batch_count for index in range(batch_count + 1)]
        row_ranges = [*itertools.starmap(axis.get_range, itertools.pairwise(bounds))]
        nonempty_ranges = [rows for rows in row_ranges if rows.buckets]
        row_writer = StoredMatrixWriter.from_ranges(directory / "origin", nonempty_ranges, 1, np.uint32)
        outputs.append(_SubgraphOutput(StoredTiles(directory, axis, axis), row_writer, row_ranges))
    task = functools.partial(_write_batches, siblings, outputs)
    task_sizes = executor.map("divide-tiles", task, split_evenly(batch_count, slot_count))
    stored_subgraphs = []
    for (tiles, row_writer, _), *stripe_sizes in zip(outputs, *task_sizes, strict=True):
        entry_counts, byte_counts = zip(*itertools.chain(*stripe_sizes), strict=True)
        metadata = replace(source.graph.facts, entry_count=sum(entry_counts), largest_stripe_bytes=max(byte_counts))
        graph_axis = GraphAxis(tiles, None)
        graph = Graph(tiles.directory, graph_axis, graph_axis, metadata)
        stored_subgraphs.append(StoredSubgraph(graph, row_writer.matrix, source.original_axis))
    return stored_subgraphs


def build_subtrees(options: HVSPOptions, thread_count: int, task: SubtreeTask) -> tuple[MutableTree, AssignmentFile]:
    """Build the complete subtrees of `task.subgraphs` in this process, and write their nodes' assignments."""
    subgraphs = task.subgraphs
    first_subgraph = subgraphs[0]
    graph = first_subgraph.source.graph
    tiles = graph.rows.tiles
    (all_rows,) = graph.rows.axis.split(1)
    sizes = [subgraph.size for subgraph in subgraphs]
    is_connected = all(subgraph.is_connected for subgraph in subgraphs)
    builder = LocalTreeBuilder(
        sum(sizes), len(subgraphs), options, graph.facts.weighted, graph.is_float32_safe, thread_count
    )
    original_rows = first_subgraph.source.read_original_rows(all_rows)
    if first_subgraph.groups is None:
        builder.build_subtree_from_tiles(tiles.load_rows(all_rows), first_subgraph.level, is_connected)
    else:
        root_indices = _read_sibling_indices(subgraphs)
        original_rows = original_rows[root_indices >= 0]
        loaders = [functools.partial(tiles.iter_stripes, rows) for rows in graph.rows.axis.split(thread_count)]
        builder.build_subtrees_from_groups(loaders, root_indices, sizes, first_subgraph.level, is_connected)
    assignment_file = write_assignment_file(
        task.output_location,
        first_subgraph.source.original_axis,
        original_rows,
        builder.vertices,
        builder.drain_scores(),
    )
    return builder.tree, assignment_file


def sort_stored_components(
    source: StoredSubgraph,
    labels: StoredMatrix,
    row_entry_counts: StoredMatrix | None,
    directory: Location,
    *,
    min_size: int,
    truncation_threshold: int = 0,
    min_vertex_size: int = 0,
) -> SortedComponents:
    """Sort the connected components of `source` by descending size, and write each node's component rank.

    Args:
        source: The subgraph that contains the components.
        labels: The component label of each row.
        row_entry_counts: The entry count of each row, or None if it equals the degree.
        directory: The output directory for the ranks and the assignment files.
        min_size: Components with fewer nodes are dropped.
        truncation_threshold: The maximum number of remaining components for which every one gets its own tree vertex.
        min_vertex_size: The minimum node count of a component with its own vertex, if `truncation_threshold` is
            exceeded.
    """
    axis = labels.axis
    row_ranges = axis.split(-(-axis.bucket_count // _LABEL_BATCH_BUCKETS))
    read_entry_counts = source.graph.rows.tiles.read_degrees if row_entry_counts is None else row_entry_counts.read
    size_by_label = np.zeros(axis.size, np.uint32)
    entry_count_by_label = np.zeros(axis.size)
    for rows in row_ranges:
        row_labels = labels.read(rows)[:, 0]
        entry_counts = read_entry_counts(rows)[:, 0]
        np.add.at(size_by_label, row_labels, (entry_counts > 0).astype(np.uint32))
        np.add.at(entry_count_by_label, row_labels, entry_counts)

    kept_labels, rank_by_label = sort_components_by_size(size_by_label, min_size)
    large_component_labels = kept_labels
    if len(kept_labels) > truncation_threshold:
        large_component_labels = kept_labels[size_by_label[kept_labels] >= min_vertex_size]

    rank_writer = StoredMatrixWriter.from_ranges(directory / "groups", row_ranges, 1, np.int32)
    assignment_files = []
    for rows in row_ranges:
        ranks = rank_by_label[labels.read(rows)[:, 0]]
        rank_writer.write_rows(rows, ranks)
        location = directory / f"record-{rows.buckets.start}"
        vertices = np.minimum(ranks, len(large_component_labels))
        assignment_files.append(
            write_assignment_file(location, source.original_axis, source.read_original_rows(rows), vertices, [])
        )
    sizes = size_by_label[large_component_labels].astype(np.int64)
    return SortedComponents(
        rank_writer.matrix, len(kept_labels), sizes, entry_count_by_label[large_component_labels], assignment_files
    )


def _read_sibling_indices(siblings: Sequence[PendingSubgraph]) -> Array:
    """Return, for each row of the source of `siblings`, the index of the one that contains it, or −1."""
    assert siblings[0].groups is not None
    selected_groups = [subgraph.group for subgraph in siblings]
    index_by_group = np.full(max(selected_groups) + 2, -1, np.int32)  # the last item is for all other groups
    index_by_group[selected_groups] = range(len(siblings))
    groups = read_full_column(siblings[0].groups).view(np.uint32)  # makes −1 the highest group
    return take(index_by_group, np.minimum(groups, len(index_by_group) - 1, out=groups))


def _write_batches(
    siblings: Sequence[PendingSubgraph], outputs: Sequence[_SubgraphOutput], batch_indices: range
) -> list[list[tuple[int, int]]]:
    """Write the batches `batch_indices` of `outputs`. Return the entry and byte count of each sibling's stripes."""
    source = siblings[0].source
    parent_tiles = source.graph.rows.tiles
    sibling_indices = _read_sibling_indices(siblings)
    node_codes = compute_node_codes(sibling_indices, [output.tiles.rows for output in outputs])
    bucket_rows = parent_tiles.rows.bucket_rows
    parent_buckets = np.split(sibling_indices, range(bucket_rows, len(sibling_indices), bucket_rows))
    # For each sibling, the number of its rows before each bucket of the source.
    row_offsets = [
        np.cumsum([0, *(np.count_nonzero(bucket == index) for bucket in parent_buckets)])
        for index in range(len(siblings))
    ]
    stripe_sizes: list[list[tuple[int, int]]] = [[] for _ in siblings]
    for batch_index in batch_indices:
        row_ranges = [output.row_ranges[batch_index] for output in outputs]
        scanned_buckets: set[int] = set()
        for index, (rows, offsets) in enumerate(zip(row_ranges, row_offsets, strict=True)):
            if rows.buckets:
                first_bucket = int(offsets.searchsorted(rows.start, "right")) - 1
                parent_rows = parent_tiles.rows.get_range(first_bucket, int(offsets.searchsorted(rows.stop)))
                scanned_buckets.update(parent_rows.buckets)
                is_member = sibling_indices[parent_rows.start : parent_rows.stop] == index
                original_rows = source.read_original_rows(parent_rows)[is_member][rows.start - offsets[first_bucket] :]
                outputs[index].row_writer.write_rows(rows, original_rows[: rows.size])
        scanned_ranges = [parent_tiles.rows.get_range(bucket, bucket + 1) for bucket in sorted(scanned_buckets)]
        loader = functools.partial(map, parent_tiles.load_rows, scanned_ranges)
        blocks = extract_subgraph_tiles([loader], node_codes, row_ranges, source.graph.facts.weighted)
        for block, output, sizes in zip(blocks, outputs, stripe_sizes, strict=True):
            sizes += _write_stripes(block, output.tiles)
    return stripe_sizes


def _write_stripes(block: TileBlock, tiles: StoredTiles) -> list[tuple[int, int]]:
    """Write `block` to `tiles`, and return each stripe's entry and byte count."""
    rows = block.rows
    entry_counts = compute_row_sums(block, ignore_weights=True)
    degrees = entry_counts if block.weights is None else compute_row_sums(block)
    entry_bytes = 4 if block.weights is None else 12
    stripe_sizes = []
    for index, offsets in enumerate(block.offsets):
        entry_span = slice(offsets[0], offsets[-1])
        row_span = slice(index * rows.axis.bucket_rows, (index + 1) * rows.axis.bucket_rows)
        entries = block.entries[entry_span]
        weights = None if block.weights is None else block.weights[entry_span]
        stripe = Stripe(offsets - offsets[0], entries, weights, entry_counts[row_span], degrees[row_span])
        stripe.write(tiles.get_stripe_location(rows.buckets[index]))
        stripe_sizes.append((len(entries), len(entries) * entry_bytes))
    return stripe_sizes
