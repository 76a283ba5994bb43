"""Construction of stripes by merging new entries with those of an edge cache, which are already sorted."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import ShuffleInput, ShuffleReader, StoredTiles
from ...kernels.buffers import empty, take
from ...runtime.partitioning import AxisPartition, RowRange
from ...storage.location import Location
from ...storage.section_file import write_sections
from ...tables.vectors import read_vectors
from ..ingest.encoded_chunks import EncodedChunk
from ..ingest.node_index import ChunkIndex, iter_chunk_coordinates
from ..ingest.stripe_builder import DuplicatePolicy, StripeStatistics, build_stripe
from .cache_entries import (
    convert_to_shuffle_keys,
    expand_index_map,
    group_entries_by_bucket,
    merge_renumbered_entries,
)
from .edge_cache import NO_WEIGHTS, CachedStripes, EntryList


class NewEntries(NamedTuple):
    """The file of one orientation of a chunk's entries, which has a section for each row bucket."""

    file: Location
    bucket_counts: Array


@dataclass(frozen=True)
class IndexMap:
    """The files of the map from the cache's row indices on one side to the new ones."""

    old_axis: AxisPartition
    mask_files: list[Location]  # whether each old node is still in the window
    index_files: list[Location]  # the new index of each such node

    def read(self) -> Array:
        """Return the new index of each old node. A node that has left the window has that of a neighbouring row."""
        index_map = empty(self.old_axis.size, np.uint32)
        expand_index_map(read_vectors(self.mask_files), read_vectors(self.index_files), index_map)
        return index_map


@dataclass(frozen=True)
class CachedEntries:
    """One orientation of an edge cache, and how its entries change."""

    stripes: CachedStripes
    row_map: IndexMap
    column_map: IndexMap
    segment_map: Array
    weight_scale: float


def scatter_chunk(
    scratch: Location,
    axes: Sequence[AxisPartition],
    is_undirected: bool,
    task: tuple[EncodedChunk, list[ChunkIndex], list[int]],
) -> list[NewEntries]:
    """Write the entries of a chunk by row bucket, for each orientation.

    `task` has the chunk, its index on each side, and the segment index of each of its splits.
    """
    chunk, chunk_indexes, split_segments = task
    ((row, column, weights),) = iter_chunk_coordinates(chunk_indexes, chunk.file, slice(None))
    weights = NO_WEIGHTS if weights is None else np.require(weights, requirements=["C", "W"])
    segments = np.repeat(np.array(split_segments, np.uint16), list(chunk.split_row_counts.values()))
    orientations = [(row, column, axes[0]), (column, row, axes[-1])][: 1 if is_undirected else 2]
    outputs = []
    for orientation, (row_indices, column_indices, axis) in enumerate(orientations):
        capacity = len(row) * (2 if is_undirected else 1)
        bounds = np.zeros(axis.bucket_count + 1, np.int64)
        grouped = EntryList(empty(capacity, np.uint64), empty(capacity if len(weights) else 0, np.float64))
        bucket_rows = np.uint32(axis.bucket_rows)
        group_entries_by_bucket(
            row_indices, column_indices, segments, weights, bucket_rows, is_undirected, bounds, *grouped
        )
        file = scratch.get_sharded_child(f"entries-{orientation}-{chunk.file.name}")
        write_sections(
            file, {name: (data[: bounds[-1]], bounds) for name, data in grouped._asdict().items() if len(data)}
        )
        outputs.append(NewEntries(file, np.diff(bounds)))
    return outputs


@dataclass(frozen=True)
class StripeMerger:
    """Writes one orientation of `tiles`, and of the next cache, from new entries and the `cached` ones."""

    tiles: StoredTiles
    duplicate_policy: DuplicatePolicy
    is_weighted: bool
    cached: CachedEntries | None
    next_stripes: CachedStripes | None  # None if no cache is written

    def build_stripes(self, new_entries: ShuffleInput) -> list[StripeStatistics]:
        """Write the stripes of the buckets that are the sections of `new_entries`, and return their statistics."""
        reader = self.cached and _CachedEntryReader(self.cached, self.is_weighted)
        statistics = []
        for bucket, stripe in zip(new_entries.sections, self._iter_sorted_entries(new_entries), strict=True):
            rows = self.tiles.rows.get_range(bucket, bucket + 1)
            if reader:
                stripe = reader.merge_into(stripe, rows)
            keys = empty(len(stripe.entries), np.uint64)
            segment_ends = np.zeros(rows.size, np.uint16)
            convert_to_shuffle_keys(stripe.entries, np.uint64(self.tiles.columns.bucket_rows), keys, segment_ends)
            if self.next_stripes:
                self.next_stripes.write_stripe(bucket, stripe, segment_ends)
            weights = stripe.weights if self.is_weighted else None
            statistics.append(build_stripe(self.tiles, bucket, keys, weights, self.duplicate_policy, is_sorted=True))
        return statistics

    def _iter_sorted_entries(self, new_entries: ShuffleInput) -> Iterator[EntryList]:
        """Yield the entries of each section of `new_entries`, sorted."""
        if not new_entries.files:
            yield from (EntryList(empty(0, np.uint64), NO_WEIGHTS) for _ in new_entries.sections)
            return
        reader = ShuffleReader(new_entries)
        if self.is_weighted:
            for entries, weights in zip(reader.iter_sections("entries"), reader.iter_sections("weights"), strict=True):
                order = np.argsort(entries)
                yield EntryList(take(entries, order), take(weights, order))
        else:
            for entries in reader.iter_sections("entries"):
                entries.sort()
                yield EntryList(entries, NO_WEIGHTS)


class _CachedEntryReader:
    """Reads and renumbers the `cached` entries of consecutive new buckets, each of which overlaps a few old ones."""

    def __init__(self, cached: CachedEntries, is_weighted: bool) -> None:
        self._cached = cached
        self._is_weighted = is_weighted
        self._column_map = cached.column_map.read()
        self._row_map = self._column_map if cached.row_map == cached.column_map else cached.row_map.read()
        # Consecutive new buckets share one old stripe.
        self._read_stripe = functools.lru_cache(maxsize=3)(cached.stripes.read_stripe)

    def merge_into(self, stripe: EntryList, rows: RowRange) -> EntryList:
        """Return the sorted `stripe` of the new bucket `rows`, merged with the cached entries of those rows."""
        old_bucket_rows = self._cached.row_map.old_axis.bucket_rows
        start, stop = np.searchsorted(self._row_map, np.array([rows.start, rows.stop], np.uint32)).tolist()
        overlaps = {
            bucket: range(max(start, bucket * old_bucket_rows), min(stop, (bucket + 1) * old_bucket_rows))
            for bucket in range(start // old_bucket_rows, -(-stop // old_bucket_rows))
        }
        # Each merge copies the entries so far, so the largest overlap comes last.
        for bucket in sorted(overlaps, key=lambda bucket: len(overlaps[bucket])):
            old_stripe = self._read_stripe(bucket)
            first_old_row = bucket * old_bucket_rows
            capacity = len(old_stripe.entries) + len(stripe.entries)
            merged = EntryList(empty(capacity, np.uint64), empty(capacity if self._is_weighted else 0, np.float64))
            count = merge_renumbered_entries(
                *old_stripe,
                (overlaps[bucket].start - first_old_row, overlaps[bucket].stop - first_old_row),
                self._row_map[first_old_row:],
                rows.start,
                self._column_map,
                self._cached.segment_map,
                self._cached.weight_scale,
                *stripe,
                *merged,
            )
            stripe = EntryList(merged.entries[:count], merged.weights[:count])
        return stripe
