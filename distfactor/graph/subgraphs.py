"""Derived graphs: the symmetrised graph, induced subgraphs, the degree filter, the largest component and the k-core."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import BlockRows, Checkpoints, MappedTiles, StoredMatrix, StoredTiles, Tall, compute, multiply_tiles, save
from ..errors import InputError
from ..kernels.tile_block import TileBlock
from ..limits import MAX_NODES, check_limit
from ..linalg.operators import build_constant_column
from ..options import check_integer
from ..runtime.partitioning import AxisPartition, RowRange
from ..runtime.progress import log
from ..storage.fingerprint import compute_fingerprint
from ..storage.location import Location
from ..tables.partitioned_table import PartitionedTable
from .components import find_components
from .graph import Graph
from .ingest.build_store import build_graph_store, scatter_edges
from .ingest.edge_shuffle import Coordinates, EdgeShuffle
from .ingest.node_index import ID_DIRECTORY_NAMES
from .ingest.stripe_builder import DuplicatePolicy
from .metadata import Kind
from .node_tables.attributes import ATTRIBUTE_DIRECTORY_NAMES
from .node_tables.degrees import compute_degrees

_ID_PART_ROWS = 1 << 20


class NodeSet(NamedTuple):
    """The nodes of one side of a derived graph."""

    axis: AxisPartition
    ids: PartitionedTable | None
    attributes: PartitionedTable | None


@dataclass(frozen=True)
class RowSelection:
    """A subset of the rows of one axis, in their original order."""

    mask: StoredMatrix  # one Boolean column
    bucket_offsets: Array  # the number of selected rows before each bucket, followed by the total

    @classmethod
    def from_mask(cls, mask: Tall) -> RowSelection:
        """Store the Boolean column `mask`, and count its true rows in each bucket."""
        (stored_mask,) = save([mask])
        counts = np.concatenate(mask.reduce(_count_selected_rows_per_bucket, BlockRows, merge=None))
        return cls(stored_mask, np.append(0, counts.cumsum()))

    @property
    def size(self) -> int:
        """The number of selected rows."""
        return int(self.bucket_offsets[-1])

    def read_mask(self, rows: RowRange) -> Array:
        """Return whether each of `rows` is selected, as a 1-D Boolean array."""
        return self.mask.read(rows)[:, 0].astype(bool, copy=False)

    def locate_rows(self, start: int, stop: int) -> tuple[RowRange, Array]:
        """Return the original range that contains selected rows `start` to `stop`, and their indices within it."""
        offsets = self.bucket_offsets
        first_bucket = min(int(np.searchsorted(offsets, start, "right")), len(offsets) - 1) - 1
        end_bucket = max(first_bucket + 1, int(np.searchsorted(offsets, stop)))
        rows = self.mask.axis.get_range(first_bucket, end_bucket)
        skipped_count = offsets[first_bucket]
        return rows, np.flatnonzero(self.read_mask(rows))[start - skipped_count : stop - skipped_count]

    def compute_new_indices(self) -> Array:
        """Return each row's one-based index among the selected rows, or 0 if it is not selected.

        The array takes 4 bytes for each node, so call this method in tasks and not on the client.
        """
        is_selected = self.read_mask(self.mask.axis.split(1)[0])
        indices = np.cumsum(is_selected, dtype=np.uint32)
        indices *= is_selected
        return indices


def symmetrize_graph(graph: Graph, *, should_warn: bool = True) -> Graph:
    """Return `graph` as an undirected graph. Reciprocal weights are summed, unless all weights are equal."""
    if graph.kind == "undirected":
        return graph
    if graph.kind == "bipartite":
        raise InputError(
            "This method requires one set of nodes, and the graph is bipartite. If no id is on both sides, read the "
            "edges with --kind undirected."
        )
    if should_warn:
        log.warning("The graph is directed, so it is symmetrised: each edge counts in both directions.")
    axis = AxisPartition.choose(graph.shape[0], 2 * graph.facts.entry_count, graph.rows.id_bytes)
    duplicate_policy: DuplicatePolicy = "once"
    if graph.facts.weighted:
        has_uniform_weights = graph.facts.min_weight == graph.facts.max_magnitude  # a multiple of a 0/1 matrix
        duplicate_policy = "max" if has_uniform_weights else "sum"
    iter_batches = functools.partial(_iter_coordinates, graph.rows.tiles, graph.facts.weighted)
    sides = [NodeSet(axis, graph.rows.stored_ids, graph.rows.attributes)]
    return build_derived_graph(graph, iter_batches, "undirected", duplicate_policy, sides, "symmetrised")


def join_sides(graph: Graph) -> Graph:
    """Return the bipartite `graph` as an undirected graph without ids, with its rows and then its columns as nodes."""
    axis = AxisPartition.choose(sum(graph.shape), 2 * graph.facts.entry_count)
    check_limit(axis.size, MAX_NODES, "nodes")
    iter_batches = functools.partial(
        _iter_coordinates, graph.rows.tiles, graph.facts.weighted, first_column=graph.shape[0]
    )
    duplicate_policy: DuplicatePolicy = "sum" if graph.facts.weighted else "once"
    return build_derived_graph(
        graph, iter_batches, "undirected", duplicate_policy, [NodeSet(axis, None, None)], "both sides"
    )


def build_induced_subgraph(graph: Graph, selections: Sequence[RowSelection], origin: str) -> Graph:
    """Build the subgraph of `graph` induced by `selections`, one for each node set. Nodes keep their ids."""
    sides = []
    max_entry_count = min(graph.facts.entry_count, selections[0].size * selections[-1].size)
    for side, selection in zip(graph.node_sets, selections, strict=True):
        part_rows = min(_ID_PART_ROWS, side.axis.bucket_rows) if side.id_bytes else _ID_PART_ROWS
        part_lengths = tuple(min(part_rows, selection.size - start) for start in range(0, selection.size, part_rows))
        ids, attributes = (
            table and PartitionedTable(functools.partial(_read_selected_rows, table, selection), part_lengths)
            for table in (side.ids, side.attributes)
        )
        axis = AxisPartition.choose(selection.size, max_entry_count, side.id_bytes)
        sides.append(NodeSet(axis, ids and replace(ids, row_bytes=side.id_bytes), attributes))
    weighted = graph.facts.weighted
    iter_batches = functools.partial(_iter_selected_coordinates, graph.rows.tiles, weighted, graph.kind, selections)
    return build_derived_graph(graph, iter_batches, graph.kind, "sum" if weighted else "once", sides, origin)


def check_filter_options(min_degree: int | None, max_degree: int | None, k_core: int | None) -> None:
    """Raise `InputError` if any of these arguments of `filter_graph` is out of range."""
    for name, value, minimum in [
        ("min_degree", min_degree, 0),
        ("max_degree", max_degree, min_degree or 1),
        ("k_core", k_core, 1),
    ]:
        if value is not None:
            check_integer(name, value, minimum)


def filter_graph(
    graph: Graph, min_degree: int | None, max_degree: int | None, k_core: int | None, largest_component: bool
) -> Graph:
    """Restrict `graph` to a range of degrees, then to its k-core, then to its largest component, as far as requested.

    In that order, a later filter cannot invalidate the k-core or disconnect the component.
    """
    if min_degree or max_degree:
        graph = filter_by_degree(graph, min_degree or 0, max_degree or np.inf)
    if k_core:
        graph = extract_k_core(graph, k_core)
    if largest_component:
        graph = extract_largest_component(graph)
    subject = "largest component" if largest_component else f"{k_core}-core" if k_core else "nodes in the degree range"
    log.info("Kept the %s: %s.", subject, graph.describe())
    return graph


def filter_by_degree(graph: Graph, min_degree: int, max_degree: float) -> Graph:
    """Return the subgraph of the nodes that have from `min_degree` to `max_degree` edges in `graph`."""
    with graph.session("degree-filter", 48) as session:
        masks = [
            Tall.build(session, side.axis, _mask_degrees, graph, index, min_degree, max_degree, width=1, dtype=bool)
            for index, side in enumerate(graph.node_sets)
        ]
        selections = [RowSelection.from_mask(mask) for mask in masks]
    if not all(selection.size for selection in selections):
        raise InputError(f"No edge has endpoints with degrees from {min_degree} to {max_degree}. Widen that range.")
    return build_induced_subgraph(graph, selections, f"degrees {min_degree} to {max_degree}")


def count_selected_neighbors(tiles: StoredTiles, column_mask: Tall) -> Tall:
    """Return the number of entries in each row of `tiles` whose columns the Boolean `column_mask` selects."""
    return multiply_tiles(MappedTiles(tiles, _to_sparsity_pattern, (False,)), column_mask.astype(np.float32))


def extract_largest_component(graph: Graph) -> Graph:
    """Return the connected component of `graph` with the most nodes. Edge direction is ignored."""
    components = find_components(graph, two_sided=False) if graph.kind == "directed" else graph.components
    if components.count == 1:
        return graph
    with graph.session("largest-component", 16) as session:
        side_labels = [components.rows, components.columns][: len(graph.node_sets)]
        masks = [labels.open(session).map(np.equal, components.largest_label, dtype=bool) for labels in side_labels]
        selections = [RowSelection.from_mask(mask) for mask in masks]
    return build_induced_subgraph(graph, selections, "largest component")


@dataclass
class _KCoreState:
    masks: list[Tall]  # for each side: 1 for a node that has not been removed, else 0


def extract_k_core(graph: Graph, k: int) -> Graph:
    """Return the largest subgraph of `graph` whose degrees are at least `k`, ignoring loops, weights and direction."""
    undirected_graph = symmetrize_graph(graph) if graph.kind == "directed" else graph
    drop_loops = graph.kind != "bipartite"
    pattern_tiles = [
        MappedTiles(side.tiles, _to_sparsity_pattern, (drop_loops,)) for side in undirected_graph.node_sets
    ]
    with undirected_graph.session("k-core", 48) as session, Checkpoints(session, _KCoreState) as checkpoints:
        state = _KCoreState(
            [build_constant_column(session, tiles.rows, 1).astype(np.float32) for tiles in pattern_tiles]
        )
        previous_node_count = -1
        node_count = sum(tiles.rows.size for tiles in pattern_tiles)
        while node_count != previous_node_count:
            for side, tiles in enumerate(pattern_tiles):
                # Index `side - 1` is the other side of a bipartite graph, and otherwise the same side.
                state.masks[side] = multiply_tiles(tiles, state.masks[side - 1]).map(_prune_nodes, state.masks[side], k)
            previous_node_count = node_count
            node_count = sum(compute(*(mask.defer_reduce(np.count_nonzero) for mask in state.masks)))
            checkpoints.offer(state)
        if not node_count:
            raise InputError(f"The {k}-core is empty: no subgraph has minimum degree {k}. Decrease k_core.")
        selections = [RowSelection.from_mask(mask.astype(bool)) for mask in state.masks]
    return build_induced_subgraph(graph, selections, f"{k}-core")


def build_derived_graph(
    graph: Graph,
    iter_batches: Callable[[RowRange], Iterator[Coordinates]],
    kind: Kind,
    duplicate_policy: DuplicatePolicy,
    sides: Sequence[NodeSet],
    origin: str,
) -> Graph:
    """Build a new store from the coordinates that `iter_batches` yields for each row range of `graph`.

    `origin` names the operation, and is fingerprinted.
    """
    executor = graph.create_executor()
    directory = executor.create_temporary_directory("graph")
    with executor.open_scratch_directory("shuffle") as scratch:
        shuffle = EdgeShuffle(scratch, sides[0].axis, sides[-1].axis, kind == "undirected")
        row_ranges = graph.rows.axis.split(2 * executor.slot_count)
        outputs = scatter_edges(executor, shuffle, [functools.partial(iter_batches, rows) for rows in row_ranges])
        if not outputs:
            raise InputError(f"There is no edge between the selected nodes ({origin}). Select more nodes.")
        id_tables = [_store_table(side.ids, directory / ID_DIRECTORY_NAMES[index]) for index, side in enumerate(sides)]
        derived_graph = build_graph_store(
            executor, directory, shuffle, outputs, kind, duplicate_policy, (id_tables[0], id_tables[-1])
        )
    metadata = replace(
        derived_graph.facts,
        duplicate_count=graph.facts.duplicate_count,
        salt=graph.facts.salt,
        read_options=graph.facts.read_options,
        file_records=graph.facts.file_records,
        input_record=graph.facts.input_record,
        fingerprint=compute_fingerprint(graph.facts.fingerprint, derived_graph.facts.fingerprint, origin),
        origin=f"{graph.facts.origin}; {origin}",
    )
    attributes = [
        _store_table(side.attributes, directory / ATTRIBUTE_DIRECTORY_NAMES[index]) for index, side in enumerate(sides)
    ]
    return attach_attributes(replace(derived_graph, facts=metadata, timings=graph.timings), attributes)


def attach_attributes(graph: Graph, attributes: Sequence[PartitionedTable | None]) -> Graph:
    """Return `graph` with a stored table of `attributes`, or None, for each of its node sets."""
    rows = replace(graph.rows, attributes=attributes[0])
    columns = rows if graph.kind == "undirected" else replace(graph.columns, attributes=attributes[-1])
    return replace(graph, rows=rows, columns=columns)


def _store_table(table: PartitionedTable | None, directory: Location) -> PartitionedTable | None:
    """Write `table`, unless it is None, to `directory`, and return the stored copy."""
    return table and PartitionedTable.open(directory, table.write(directory))


def _iter_coordinates(
    tiles: StoredTiles, weighted: bool, rows: RowRange, first_column: int = 0
) -> Iterator[Coordinates]:
    """Yield the entries in `rows`, with columns from `first_column`. If `weighted`, missing weights are set to 1."""
    for stripe in tiles.iter_stripes(rows):
        row, column, weights = stripe.to_coordinates()
        if weighted and weights is None:
            weights = np.ones(len(row))
        yield Coordinates(row + stripe.rows.start, column + first_column, weights)


def _iter_selected_coordinates(
    tiles: StoredTiles, weighted: bool, kind: Kind, selections: Sequence[RowSelection], rows: RowRange
) -> Iterator[Coordinates]:
    """Yield the entries in `rows` that have both endpoints in `selections`, with their new indices."""
    new_indices = [selection.compute_new_indices() for selection in selections]
    for old_row, old_column, weights in _iter_coordinates(tiles, weighted, rows):
        row = new_indices[0][old_row]
        column = new_indices[-1][old_column]
        # The upper triangle of an undirected graph suffices, because the shuffle mirrors it.
        is_kept = (row > 0) & (column >= row if kind == "undirected" else column > 0)
        yield Coordinates(row[is_kept] - 1, column[is_kept] - 1, None if weights is None else weights[is_kept])


def _read_selected_rows(table: PartitionedTable, selection: RowSelection, start: int, stop: int, _: Any) -> pa.Table:
    """Read the rows of `table` that are rows `start` to `stop` of `selection`."""
    rows, indices = selection.locate_rows(start, stop)
    return table.take_rows(rows.start + indices)


def _mask_degrees(rows: RowRange, graph: Graph, side_index: int, min_degree: int, max_degree: float) -> Array:
    """Return whether each of `rows` of one side has from `min_degree` to `max_degree` edges, as a column."""
    degrees = compute_degrees(graph, side_index, False, rows)["degree"][:, None]
    return (min_degree <= degrees) & (degrees <= max_degree)


def _count_selected_rows_per_bucket(mask: Array, rows: RowRange) -> Array:
    """Count the true values of the block `mask` in each bucket of `rows`."""
    bucket_rows = rows.axis.bucket_rows
    return np.array([np.count_nonzero(mask[start : start + bucket_rows]) for start in range(0, rows.size, bucket_rows)])


def _to_sparsity_pattern(tiles: TileBlock, drop_loops: bool) -> TileBlock:
    """Return `tiles` without weights and, if `drop_loops`, without diagonal entries."""
    if drop_loops:
        row, column, _ = tiles.to_coordinates()
        tiles = tiles.select_entries(row + tiles.rows.start != column)
    return tiles._replace(weights=None)


def _prune_nodes(neighbor_counts: Array, mask: Array, k: int) -> Array:
    """Clear `mask` for the nodes with fewer than `k` remaining neighbours."""
    return mask * (neighbor_counts >= k)
