"""Construction of a graph store, from an edge list or from coordinates."""

import functools
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ...engine import StoredTiles, TaskExecutor
from ...errors import InputError
from ...io.column_inference import EdgeColumns, infer_node_columns
from ...io.files.file_records import FileRecord, record_files
from ...io.node_lists import build_disjoint_ids_error
from ...io.source import TableSource
from ...limits import MAX_NODES, check_limit
from ...runtime.partitioning import AxisPartition
from ...runtime.progress import record_timing
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location, check_disk_space
from ...tables.id_hashing import KeyCollisionError
from ...tables.partitioned_table import PartitionedTable
from ..axis import GraphAxis
from ..graph import Graph
from ..metadata import GraphMetadata, Kind
from .edge_shuffle import Coordinates, EdgeShuffle, ShuffleOutput, build_stripes
from .encoded_chunks import EncodedChunk, write_chunks
from .event_weights import EventWeights
from .node_index import ID_DIRECTORY_NAMES, NodeIndex, build_node_index, iter_chunk_coordinates
from .stripe_builder import DuplicatePolicy, StripeStatistics
from .validation import ColumnSpec, IdTypeError, list_id_type_candidates

CoordinateSource = Callable[[], Iterable[Coordinates]]  # the input of one map task

_SHUFFLE_BYTES_PER_EDGE = 16  # the shuffle file bytes of an unweighted edge: two 8-byte keys
_CHUNKS_PER_SLOT = 6  # the number of chunks for each task slot in one round of the shuffle
_MIN_EDGES_PER_TASK = 200_000


@dataclass(frozen=True)
class EdgeList:
    """A table of edges, with the options that define its graph."""

    edges: TableSource
    columns: EdgeColumns
    kind: Kind
    duplicate_policy: DuplicatePolicy
    node_lists: dict[int, TableSource]  # the table of nodes for each side index
    event_weights: EventWeights | None = None

    @property
    def is_weighted(self) -> bool:
        """Whether the rows have weights, from a column or from `event_weights`."""
        return bool(self.columns.weight or self.event_weights)

    @property
    def endpoint_columns(self) -> tuple[str, str]:
        """The names of the source and target columns."""
        return self.columns.source, self.columns.target

    @property
    def endpoint_sides(self) -> tuple[int, int]:
        """The side indices of the sources and the targets: (0, 1) for a bipartite graph, and otherwise (0, 0)."""
        return 0, int(self.kind == "bipartite")

    def record_files(self) -> dict[FileRecord, list[Any]]:
        """Return the splits of the edges by the record of their file. A DataFrame has none."""
        return record_files(self.edges, (*self.endpoint_columns, self.columns.weight))

    def describe_input(self) -> dict[str, Any]:
        """Return the fields of `GraphMetadata` that describe this input."""
        return {
            "origin": _describe_columns(self),
            "file_records": tuple(self.record_files()),
            "input_record": self.edges.input_record,
        }


@dataclass(frozen=True)
class IndexedInput:
    """The chunks of an input whose nodes have been numbered."""

    chunks: list[EncodedChunk]
    node_indexes: list[NodeIndex]  # one for each side
    salt: int

    def choose_axes(self, row_count: int, kind: Kind) -> list[AxisPartition]:
        """Return the partition of each side, for a graph of `kind` with `row_count` rows of edges."""
        entry_count = row_count * (2 if kind == "undirected" else 1)
        return [AxisPartition.choose(len(index.ids), entry_count, index.ids.row_bytes) for index in self.node_indexes]

    @property
    def id_tables(self) -> tuple[PartitionedTable, PartitionedTable]:
        """The ids of the rows and of the columns."""
        return self.node_indexes[0].ids, self.node_indexes[-1].ids

    def complete_metadata(self, graph: Graph, row_count: int, timings: dict[str, float], **fields: Any) -> Graph:
        """Return `graph`, which was built from `row_count` rows with these ids, with its metadata and `fields`."""
        # The `duplicate_count` from `assemble_graph` counts only the distinct edges whose merged weight is zero.
        distinct_edge_count = graph.facts.duplicate_count + graph.edges
        metadata = replace(
            graph.facts,
            duplicate_count=row_count - distinct_edge_count,
            salt=self.salt,
            fingerprint=compute_fingerprint(graph.facts.fingerprint, [index.checksum for index in self.node_indexes]),
            **fields,
        )
        return replace(graph, facts=metadata, timings=timings)


def build_from_edges(executor: TaskExecutor, directory: Location, edge_list: EdgeList) -> Graph:
    """Number the nodes of `edge_list`, shuffle its edges, and write the ids and tiles to `directory`."""
    timings: dict[str, float] = {}
    with executor.open_scratch_directory("shuffle") as scratch:
        check_shuffle_space(scratch, edge_list)
        indexed_input = index_nodes(executor, scratch, directory, *list_inputs(edge_list), timings)
        row_count = sum(chunk.edge_count for chunk in indexed_input.chunks)
        check_not_empty(row_count, edge_list.edges)
        axes = indexed_input.choose_axes(row_count, edge_list.kind)
        shuffle = EdgeShuffle(scratch, axes[0], axes[-1], edge_list.kind == "undirected")
        with record_timing(timings, "shuffle"):
            outputs = _scatter_chunks(executor, shuffle, indexed_input.chunks, indexed_input.node_indexes)
        with record_timing(timings, "sort"):
            duplicate_policy = edge_list.duplicate_policy
            graph = build_graph_store(
                executor, directory, shuffle, outputs, edge_list.kind, duplicate_policy, indexed_input.id_tables
            )
    return indexed_input.complete_metadata(graph, row_count, timings, **edge_list.describe_input())


def check_shuffle_space(scratch: Location, edge_list: EdgeList) -> None:
    """Raise `ResourceError` if the shuffle of `edge_list` certainly exceeds the free space of a local `scratch`."""
    edge_table = edge_list.edges
    if scratch.is_local and edge_table.is_row_count_exact:
        row_bytes = _SHUFFLE_BYTES_PER_EDGE * (2 if edge_list.is_weighted else 1)
        check_disk_space(scratch.parent.path, row_bytes * (edge_table.row_count or 0), f"Loading {edge_table.label}")


def check_not_empty(count: int, edge_table: TableSource) -> None:
    """Raise `InputError` if `count`, a number of rows or chunks that were read from `edge_table`, is 0."""
    if not count:
        raise InputError(f"The graph is empty: {edge_table.label} has no edges.")


def scatter_edges(
    executor: TaskExecutor, shuffle: EdgeShuffle, sources: Sequence[CoordinateSource], first_task_index: int = 0
) -> list[ShuffleOutput]:
    """Run the map stage of `shuffle`, with a task for each of `sources`. Files are numbered from `first_task_index`."""
    tasks = list(enumerate(sources, first_task_index))
    task_outputs = executor.map("shuffle-edges", functools.partial(_scatter_source, shuffle), tasks)
    return [output for outputs in task_outputs for output in outputs]


def build_graph_store(
    executor: TaskExecutor,
    directory: Location,
    shuffle: EdgeShuffle,
    outputs: Sequence[ShuffleOutput],
    kind: Kind,
    duplicate_policy: DuplicatePolicy,
    ids: tuple[PartitionedTable | None, PartitionedTable | None] = (None, None),
) -> Graph:
    """Sort the `outputs` of `scatter_edges` into tiles in `directory`, and return their graph.

    `ids` has the id tables of the rows and of the columns. The manifest is not written.
    """
    if not outputs:
        raise InputError("The graph is empty: it has no edges.")

    def build_tiles(tiles: StoredTiles, orientation: int) -> StripeStatistics:
        return build_stripes(executor, shuffle.scratch, tiles, outputs, orientation, duplicate_policy)

    return assemble_graph(directory, kind, (shuffle.rows, shuffle.columns), ids, build_tiles)


def assemble_graph(
    directory: Location,
    kind: Kind,
    axes: Sequence[AxisPartition],
    ids: tuple[PartitionedTable | None, PartitionedTable | None],
    build_tiles: Callable[[StoredTiles, int], StripeStatistics],
) -> Graph:
    """Return the graph in `directory` whose tiles `build_tiles(tiles, orientation)` writes: 0 for A, and 1 for Aᵀ.

    The first of `axes` partitions the rows, and the last the columns.
    """
    token = uuid.uuid4().hex[:12]  # prevents an open graph from reading the tiles of its replacement
    tiles = StoredTiles(directory / f"tiles-{token}", axes[0], axes[-1])
    statistics = build_tiles(tiles, 0)
    if statistics.mismatched_count or (statistics.mirrored_count and statistics.unmirrored_count):
        reciprocal_count = (statistics.mirrored_count + statistics.mismatched_count) // 2
        raise InputError(
            f"{reciprocal_count:,} weighted edge(s) are listed in both directions, but the edge list is not "
            "symmetric. Pass --repeats sum to add the two weights, --repeats max to keep the larger, or "
            "--kind directed."
        )
    if not statistics.entry_count:
        raise InputError("The graph is empty: all of its weights are zero.")
    rows = GraphAxis(tiles, ids[0])
    if kind == "undirected":
        columns = rows
        store_statistics = statistics
        edge_count = (statistics.entry_count + statistics.loop_count) // 2
        distinct_count = (statistics.distinct_count + statistics.distinct_loop_count) // 2
    else:
        columns = GraphAxis(StoredTiles(directory / f"transposed-{token}", axes[-1], axes[0]), ids[1])
        store_statistics = statistics + build_tiles(columns.tiles, 1)
        edge_count = statistics.entry_count
        distinct_count = statistics.distinct_count
    metadata = GraphMetadata(
        kind=kind,
        edge_count=edge_count,
        entry_count=statistics.entry_count,
        loop_count=0 if kind == "bipartite" else statistics.loop_count,
        duplicate_count=distinct_count - edge_count,
        weighted=statistics.is_weighted,
        has_integer_weights=statistics.has_integer_weights,
        min_weight=statistics.min_weight,
        max_magnitude=statistics.max_magnitude,
        degree_sum=statistics.degree_sum,
        stored_bytes=store_statistics.total_bytes,
        largest_stripe_bytes=store_statistics.max_stripe_bytes,
        fingerprint=compute_fingerprint(
            kind, axes[0].fingerprint_token, axes[-1].fingerprint_token, statistics.checksum
        ),
    )
    return Graph(directory, rows, columns, metadata)


def _scatter_chunks(
    executor: TaskExecutor, shuffle: EdgeShuffle, chunks: list[EncodedChunk], node_indexes: list[NodeIndex]
) -> list[ShuffleOutput]:
    """Scatter `chunks` in rounds, deleting each round's chunk files afterwards to bound peak disk usage."""
    edge_chunks = [(chunk_index, chunk) for chunk_index, chunk in enumerate(chunks) if chunk.edge_count]
    round_size = _CHUNKS_PER_SLOT * executor.slot_count
    tasks_per_chunk = max(1, executor.resources.thread_count // len(edge_chunks))
    outputs = []
    for round_start in range(0, len(edge_chunks), round_size):
        round_chunks = edge_chunks[round_start : round_start + round_size]
        sources = []
        for chunk_index, chunk in round_chunks:
            chunk_indexes = [node_index.get_chunk_index(chunk_index) for node_index in node_indexes]
            task_size = max(-(-chunk.edge_count // tasks_per_chunk), _MIN_EDGES_PER_TASK)
            for start in range(0, chunk.edge_count, task_size):
                rows = slice(start, start + task_size)
                sources.append(functools.partial(iter_chunk_coordinates, chunk_indexes, chunk.file, rows))
        outputs += scatter_edges(executor, shuffle, sources, round_start)
        for _, chunk in round_chunks:
            chunk.file.remove()
    return outputs


def _scatter_source(shuffle: EdgeShuffle, task: tuple[int, CoordinateSource]) -> list[ShuffleOutput]:
    """Write the batches of `task`, a task index and its coordinate source, to the files of `shuffle`."""
    task_index, iter_batches = task
    return shuffle.scatter_batches(task_index, iter_batches())


def list_inputs(edge_list: EdgeList) -> tuple[list[tuple[TableSource, ColumnSpec]], list[list[pa.DataType]]]:
    """Return the edges and the node lists of `edge_list` as inputs of `index_nodes`, and the id types to try."""
    node_columns = {side: infer_node_columns(node_list) for side, node_list in edge_list.node_lists.items()}
    edge_spec = ColumnSpec(
        edge_list.endpoint_columns,
        edge_list.endpoint_sides,
        weight_column=edge_list.columns.weight,
        event_weights=edge_list.event_weights,
    )
    inputs = [(edge_list.edges, edge_spec)]
    for side, (id_column, name_column) in node_columns.items():
        inputs.append((edge_list.node_lists[side], ColumnSpec((id_column,), (side,), name_column=name_column)))
    return inputs, _list_side_id_types(edge_list, node_columns)


def index_nodes(
    executor: TaskExecutor,
    scratch: Location,
    directory: Location,
    inputs: Sequence[tuple[TableSource, ColumnSpec]],
    id_type_candidates: Sequence[Sequence[pa.DataType]],
    timings: dict[str, float],
) -> IndexedInput:
    """Encode `inputs` in chunks, number their nodes, and write the id tables to `directory`.

    The input is read again with a side's next id type if an id does not fit, since only a full read shows whether
    text ids are all integers. It is also read again, with the next salt, after a hash collision.
    """
    named_sides = {spec.sides[0] for _, spec in inputs if spec.name_column}
    remaining_types = [list(side_candidates) for side_candidates in id_type_candidates]
    salt = 0
    while True:
        id_types = tuple(side_candidates[0] for side_candidates in remaining_types)
        typed_inputs = [(source, replace(spec, id_types=id_types)) for source, spec in inputs]
        # Tasks of a failed attempt may still be writing, so each attempt has a new directory.
        attempt_directory = (scratch / uuid.uuid4().hex[:8]).make_directory()
        try:
            with record_timing(timings, "read"):
                chunks = write_chunks(executor, attempt_directory, typed_inputs, salt)
            for side in range(len(id_types)):
                check_not_empty(sum(side in chunk.key_range_bytes for chunk in chunks), inputs[0][0])
            is_listed = [inputs[chunk.input_index][0].must_overlap_edges for chunk in chunks]
            with record_timing(timings, "number"):
                node_indexes = [
                    build_node_index(
                        executor, attempt_directory, directory, chunks, side, id_type, side in named_sides, is_listed
                    )
                    for side, id_type in enumerate(id_types)
                ]
            for node_index in node_indexes:
                check_limit(len(node_index.ids), MAX_NODES, "nodes")
            for source, spec in inputs:
                if source.must_overlap_edges and node_indexes[spec.sides[0]].is_list_disjoint:
                    raise build_disjoint_ids_error(source.label)
            return IndexedInput(chunks, node_indexes, salt)
        except IdTypeError as error:
            if len(remaining_types[error.side]) == 1:
                raise
            del remaining_types[error.side][0]
        except KeyCollisionError:
            salt += 1
            for name in ID_DIRECTORY_NAMES:
                (directory / name).remove()


def _list_side_id_types(edge_list: EdgeList, node_columns: dict[int, Any]) -> list[list[pa.DataType]]:
    """Return the id types to try for each side of `edge_list`. `node_columns` has each node list's column names."""
    candidates = []
    for side in sorted(set(edge_list.endpoint_sides)):
        column_types: dict[str, Any] = {
            name: edge_list.edges.types[name]
            for name, column_side in zip(edge_list.endpoint_columns, edge_list.endpoint_sides, strict=True)
            if column_side == side
        }
        if side in node_columns:
            id_column = node_columns[side][0]
            column_types[f"{id_column} of the node list"] = edge_list.node_lists[side].types[id_column]
        candidates.append(list_id_type_candidates(column_types))
    return candidates


def _describe_columns(edge_list: EdgeList) -> str:
    """Return the `origin` of a graph: which columns of `edge_list` were read, and which were ignored."""
    columns = edge_list.columns
    weight_phrases = [f"weight {columns.weight}"] if columns.weight else []
    weight_phrases += [edge_list.event_weights.describe()] if edge_list.event_weights else []
    weight = ", ".join(weight_phrases) or "no weights"
    ignored = f", ignoring {', '.join(columns.ignored[:5])}" if columns.ignored else ""
    return f"columns {columns.source} and {columns.target}, {weight}{ignored}"
