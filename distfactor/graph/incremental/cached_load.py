"""Loading of an edge list through an edge cache, so that only its new and changed files are read.

1. The cache gives the nodes that still have an edge.
2. Those nodes are numbered together with the new files, as in a full load.
3. Each stripe is a merge of the new entries with the renumbered cached ones, so only the new entries are sorted.

The graph is the one that a full load gives, apart from the rounding of weights.
"""

import datetime
import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import StoredTiles, TaskExecutor, partition_by_weight, route_sections
from ...errors import DamagedFileError, InputError
from ...io.source import TableSource
from ...runtime.partitioning import AxisPartition, RowRange
from ...runtime.progress import log, record_timing
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable
from ...tables.vectors import merge_vectors, write_vector
from ..graph import Graph
from ..ingest.build_store import (
    EdgeList,
    IndexedInput,
    assemble_graph,
    build_from_edges,
    check_not_empty,
    check_shuffle_space,
    index_nodes,
    list_inputs,
)
from ..ingest.node_index import ID_DIRECTORY_NAMES
from ..ingest.stripe_builder import StripeStatistics
from ..ingest.validation import IdTypeError
from .cache_entries import DROPPED_SEGMENT
from .carried_ids import IdSplit, create_id_input, split_id_rows, write_new_indices
from .edge_cache import CachedStripes, EdgeCache, EntryList
from .segments import Segment, list_segments
from .stripe_merge import CachedEntries, IndexMap, NewEntries, StripeMerger, scatter_chunk

_INDEX_MAP_BYTES_PER_NODE = 12  # the peak memory of `IndexMap.read`
_MERGE_BYTES_PER_ENTRY = 64  # the peak memory of one stripe's merge, without weights
_MAX_TASK_NEW_ENTRIES = 1 << 24
_MIN_TASK_ENTRIES = 200_000


class _CacheMismatchError(Exception):
    """The cache cannot serve this load. The message is the reason."""


class _InsufficientMemoryError(Exception):
    """A merge needs more memory than a task has."""


@dataclass
class CachedLoader:
    """Builds a store with the help of the cache in `previous_directory`, and writes the cache `next_directory`."""

    previous_directory: Location | None
    next_directory: Location | None
    options: Any  # the JSON values, other than the columns and the files, that affect how rows are read
    record: dict[str, int] = field(default_factory=dict)  # the counts of files and bytes that were read and reused

    def build_store(self, executor: TaskExecutor, directory: Location, edge_list: EdgeList) -> Graph:
        """Build the graph of `edge_list` in `directory`. A cache that is damaged or does not match is ignored."""
        segments = list_segments(edge_list.edges)
        try:
            if segments and self.previous_directory:
                try:
                    cache = self._open_cache(self.previous_directory)
                    return self._load(executor, directory, edge_list, segments, cache)
                except (DamagedFileError, _CacheMismatchError) as error:
                    reason = str(error).partition(". ")[0].rstrip(".")
                    write_log = log.warning if isinstance(error, DamagedFileError) else log.info
                    write_log("Reading every file, because the edge cache cannot be used: %s.", reason)
                    self._remove_partial_output(directory)
            if segments and self.next_directory:
                return self._load(executor, directory, edge_list, segments, None)
        except _InsufficientMemoryError as error:
            log.warning("Loading without the edge cache, because %s. Increase the memory limit to use it.", error)
            self._remove_partial_output(directory)
        return build_from_edges(executor, directory, edge_list)

    def _open_cache(self, directory: Location) -> EdgeCache:
        try:
            return EdgeCache.open(directory)
        except InputError as error:  # it has been removed, or has a later format version
            raise _CacheMismatchError(error) from None

    def _load(
        self,
        executor: TaskExecutor,
        directory: Location,
        edge_list: EdgeList,
        segments: list[Segment],
        cache: EdgeCache | None,
    ) -> Graph:
        """Build the graph from `cache` and the `segments` that it lacks, and update `record`."""
        with executor.open_scratch_directory("shuffle") as scratch:
            options_key = _compute_options_key(edge_list, self.options)
            attempt = _LoadAttempt(executor, scratch, edge_list, segments, options_key, cache, self.next_directory)
            graph = attempt.build_graph(directory)
        is_reused = [cache is not None and segment.key in cache.segments for segment in segments]
        for name, selects_reused in [("read", False), ("reused", True)]:
            files = [
                file
                for segment, is_segment_reused in zip(segments, is_reused, strict=True)
                if is_segment_reused == selects_reused
                for file in segment.files
            ]
            self.record |= {f"files_{name}": len(files), f"bytes_{name}": sum(file.size for file in files)}
        log.info("Read %d files, and reused %d from the cache.", self.record["files_read"], self.record["files_reused"])
        return graph

    def _remove_partial_output(self, directory: Location) -> None:
        """Remove what a failed load wrote to the store `directory` and to `next_directory`."""
        for child in directory.list_children():
            if child.name.startswith((*ID_DIRECTORY_NAMES, "tiles-", "transposed-")):
                child.remove()
        if self.next_directory:
            self.next_directory.remove()


def _compute_options_key(edge_list: EdgeList, options: Any) -> str:
    """Return the fingerprint of `options` and of what was inferred about `edge_list`, except for the decay's date."""
    event_options = edge_list.event_weights.to_options() | {"as_of": None} if edge_list.event_weights else None
    # A text file without a header takes its columns from the first file of the window.
    dialect = getattr(edge_list.edges.splits[0], "first_dialect", None)
    text_layout = dialect and (dialect.column_names, dialect.delimiter, dialect.decimal_separator == ",")
    columns = (*edge_list.endpoint_columns, edge_list.columns.weight)
    return compute_fingerprint(options, columns, edge_list.kind, event_options, text_layout)


class _LoadAttempt:
    """One attempt to build the graph of `segments`, with those that `cache` lacks read from `edge_list`."""

    def __init__(
        self,
        executor: TaskExecutor,
        scratch: Location,
        edge_list: EdgeList,
        segments: list[Segment],
        options_key: str,
        cache: EdgeCache | None,
        next_directory: Location | None,
    ) -> None:
        self._executor = executor
        self._scratch = scratch
        self._edge_list = edge_list
        self._segments = segments
        self._options_key = options_key
        self._cache = cache
        self._next_directory = next_directory
        self._as_of = edge_list.event_weights.as_of if edge_list.event_weights else datetime.date.min
        self._timings: dict[str, float] = {}
        cached_row_counts = cache.segments if cache else {}
        self._row_counts = {segment.key: cached_row_counts.get(segment.key, 0) for segment in segments}
        segment_indices = {segment.key: index for index, segment in enumerate(segments)}
        self._segment_map = np.array(
            [segment_indices.get(key, DROPPED_SEGMENT) for key in cached_row_counts], np.uint16
        )
        self._new_splits = [
            (index, split)
            for index, segment in enumerate(segments)
            if segment.key not in cached_row_counts
            for split in segment.splits
        ]
        self._next_stripes: list[CachedStripes] = []

    def build_graph(self, directory: Location) -> Graph:
        """Write the store to `directory`, and write the next cache."""
        edge_list = self._edge_list
        new_table = replace(edge_list.edges, splits=[split for _, split in self._new_splits])
        check_shuffle_space(self._scratch, replace(edge_list, edges=new_table))
        indexed_input, index_maps = self._index_nodes(directory, new_table)
        tasks = []
        for chunk_index, chunk in enumerate(indexed_input.chunks):
            if chunk.edge_count:
                split_segments = [self._new_splits[split_index][0] for split_index in chunk.split_row_counts]
                for segment_index, count in zip(split_segments, chunk.split_row_counts.values(), strict=True):
                    self._row_counts[self._segments[segment_index].key] += count
                chunk_indexes = [node_index.get_chunk_index(chunk_index) for node_index in indexed_input.node_indexes]
                tasks.append((chunk, chunk_indexes, split_segments))
        row_count = sum(self._row_counts.values())
        check_not_empty(row_count, edge_list.edges)
        axes = indexed_input.choose_axes(row_count, edge_list.kind)
        with record_timing(self._timings, "shuffle"):
            is_undirected = edge_list.kind == "undirected"
            scatter = functools.partial(scatter_chunk, self._scratch, axes, is_undirected)
            new_entries = self._executor.map("shuffle-edges", scatter, tasks)
            for chunk in indexed_input.chunks:
                chunk.file.remove()
        with record_timing(self._timings, "sort"):
            build_tiles = functools.partial(self._build_tiles, new_entries, index_maps)
            graph = assemble_graph(directory, edge_list.kind, axes, indexed_input.id_tables, build_tiles)
            if self._next_directory:
                self._complete_next_cache(self._next_directory, indexed_input, axes)
        return indexed_input.complete_metadata(graph, row_count, self._timings, **edge_list.describe_input())

    def _index_nodes(self, directory: Location, new_table: TableSource) -> tuple[IndexedInput, list[IndexMap]]:
        """Number the nodes of `new_table` and those that remain in the cache. Also return each side's renumbering."""
        inputs, id_type_candidates = list_inputs(replace(self._edge_list, edges=new_table))
        index = functools.partial(index_nodes, self._executor, self._scratch, directory, timings=self._timings)
        if (cache := self._cache) is None:
            return index(inputs, id_type_candidates), []
        self._check_cache_matches(cache)
        id_types = [ids.schema.field("node").type for ids in cache.ids]
        type_error = _CacheMismatchError("the type or the hash of the ids has changed")
        if not all(id_type in candidates for id_type, candidates in zip(id_types, id_type_candidates, strict=True)):
            raise type_error
        # Earlier candidates are tried too, because the ids that ruled them out may have left the window.
        id_type_candidates = [
            candidates[: candidates.index(id_type) + 1]
            for id_type, candidates in zip(id_types, id_type_candidates, strict=True)
        ]
        with record_timing(self._timings, "number"):
            side_splits = [self._select_live_ids(cache, side) for side in range(len(cache.ids))]
        try:
            id_inputs = [
                create_id_input(splits, side, sorted_under=(id_types[side], cache.salt))
                for side, splits in enumerate(side_splits)
            ]
            indexed_input = index([*inputs, *id_inputs], id_type_candidates)
        except IdTypeError:
            raise type_error from None
        new_types: list[pa.DataType] = [index.ids.schema.field("node").type for index in indexed_input.node_indexes]
        if (new_types, indexed_input.salt) != (id_types, cache.salt):
            raise type_error
        with record_timing(self._timings, "number"):
            return indexed_input, [
                IndexMap(
                    cache.axes[side],
                    merge_vectors(
                        self._executor, self._scratch, [split.mask_file for split in splits if split.mask_file]
                    ),
                    write_new_indices(self._executor, self._scratch, indexed_input, len(inputs) + side, side),
                )
                for side, splits in enumerate(side_splits)
            ]

    def _check_cache_matches(self, cache: EdgeCache) -> None:
        """Raise an error unless `cache` has rows that this load can reuse."""
        if cache.options_key != self._options_key:
            raise _CacheMismatchError("it was made with other options, columns or another release")
        if cache.as_of > self._as_of:  # its rows have not been checked against the earlier date
            raise _CacheMismatchError(f"its weights are decayed to the later date {cache.as_of}")
        if not any(self._row_counts.values()):
            raise _CacheMismatchError("none of its files is in the input, unchanged")
        if _INDEX_MAP_BYTES_PER_NODE * sum(axis.size for axis in cache.axes) > self._executor.resources.task_bytes // 2:
            raise _InsufficientMemoryError("a task cannot hold the new index of every node")

    def _select_live_ids(self, cache: EdgeCache, side: int) -> list[IdSplit]:
        """Find the nodes of `side` of `cache` that have an entry in a segment that is kept."""
        # The nodes of a directed graph are the rows of both orientations.
        stripes = cache.stripes if len(cache.ids) == 1 else [cache.stripes[side]]
        row_ranges = split_id_rows(cache.axes[side], cache.ids[side], self._executor.slot_count)
        tasks = [(rows, self._scratch.get_sharded_child(f"live-{side}-{rows.start}")) for rows in row_ranges]
        write_mask = functools.partial(_write_live_mask, stripes, self._segment_map)
        live_counts = self._executor.map("find-live-nodes", write_mask, tasks)
        return [
            IdSplit(cache.ids[side], rows, live_count, mask_file)
            for (rows, mask_file), live_count in zip(tasks, live_counts, strict=True)
        ]

    def _build_tiles(
        self, new_entries: list[list[NewEntries]], index_maps: list[IndexMap], tiles: StoredTiles, orientation: int
    ) -> StripeStatistics:
        """Write `tiles`, and the same `orientation` of the next cache."""
        edge_list = self._edge_list
        outputs = [chunk_outputs[orientation] for chunk_outputs in new_entries]
        new_counts = sum((output.bucket_counts for output in outputs), np.zeros(tiles.rows.bucket_count, np.int64))
        cached = None
        cached_counts: tuple[int, ...] = (0,)
        if cache := self._cache:
            scale = 1.0
            if event_weights := edge_list.event_weights:
                scale = replace(event_weights, as_of=cache.as_of).compute_decay_to(self._as_of)
            row_map, column_map = (index_maps[-1], index_maps[0]) if orientation else (index_maps[0], index_maps[-1])
            cached = CachedEntries(cache.stripes[orientation], row_map, column_map, self._segment_map, scale)
            cached_counts = cached.stripes.entry_counts
        resources = self._executor.resources
        entry_bytes = _MERGE_BYTES_PER_ENTRY * (2 if edge_list.is_weighted else 1)
        if entry_bytes * (max(cached_counts) + int(new_counts.max())) > resources.task_bytes:
            raise _InsufficientMemoryError("a task cannot hold the entries of one stripe")

        # Every task reads the index maps, so there are only as many tasks as the new entries require.
        max_task_entries = min(_MAX_TASK_NEW_ENTRIES, 2 * resources.task_bytes // entry_bytes)
        task_count = max(self._executor.slot_count, -(-int(new_counts.sum()) // max_task_entries))
        bucket_weights = new_counts + sum(cached_counts) // len(new_counts) + 1
        max_weight = -(-int(bucket_weights.sum()) // task_count)
        bucket_ranges = partition_by_weight(bucket_weights, 1, max(max_weight, _MIN_TASK_ENTRIES))
        tiles.directory.make_directory()
        next_stripes = None
        if self._next_directory:
            next_stripes = CachedStripes.from_cache_directory(self._next_directory, orientation)
            next_stripes.directory.make_directory()
        new_files = [output.file for output in outputs]
        inputs = route_sections(self._executor, self._scratch, new_files, EntryList._fields, bucket_ranges)
        merger = StripeMerger(tiles, edge_list.duplicate_policy, edge_list.is_weighted, cached, next_stripes)
        task_statistics = self._executor.map("merge-tiles", merger.build_stripes, inputs)
        statistics = [stripe_statistics for task in task_statistics for stripe_statistics in task]
        if next_stripes:
            self._next_stripes.append(
                replace(next_stripes, entry_counts=tuple(item.input_count for item in statistics))
            )
        return sum(statistics, StripeStatistics())

    def _complete_next_cache(self, directory: Location, indexed_input: IndexedInput, axes: list[AxisPartition]) -> None:
        """Write the ids and the manifest of the next cache, whose stripes are in `directory`."""
        id_tables = []
        for name, node_index in zip(ID_DIRECTORY_NAMES, indexed_input.node_indexes, strict=False):
            ids = replace(node_index.ids, read=functools.partial(_read_ids_without_names, node_index.ids))
            id_tables.append(PartitionedTable.open(directory / name, ids.write(directory / name)))
        salt = indexed_input.salt
        EdgeCache(
            directory, self._options_key, self._row_counts, self._as_of, salt, axes, id_tables, self._next_stripes
        ).write_manifest()


def _write_live_mask(stripes: list[CachedStripes], segment_map: Array, task: tuple[RowRange, Location]) -> int:
    """Write which rows of `task` have an entry in `stripes` that `segment_map` keeps, and return their number."""
    rows, file = task
    masks = [np.concatenate([item.find_live_rows(bucket, segment_map) for bucket in rows.buckets]) for item in stripes]
    is_live = np.logical_or.reduce(masks)
    write_vector(file, is_live)
    return int(np.count_nonzero(is_live))


def _read_ids_without_names(ids: PartitionedTable, start: int, stop: int, _: Any) -> pa.Table:
    return ids.read_rows(start, stop, ["node"])
