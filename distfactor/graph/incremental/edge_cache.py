"""The files of an edge cache: every row of a window, numbered and sorted, with the segment that it came from.

A segment is an input file, or a directory of them, and is reused or dropped as a whole. Unlike a graph store, the
cache keeps duplicate edges apart, so that a segment can be removed exactly.
"""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...errors import DamagedFileError
from ...runtime.partitioning import AxisPartition
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from ...storage.output_directory import DirectoryFormat
from ...storage.section_file import SectionFile, write_sections
from ...tables.partitioned_table import PartitionedTable
from ..ingest.node_index import ID_DIRECTORY_NAMES
from .cache_entries import DROPPED_SEGMENT, mark_live_rows

CACHE_FORMAT = DirectoryFormat("distfactor edge cache", "cache.json", 1)
NO_WEIGHTS = np.empty(0)


class EntryList(NamedTuple):
    """Entries in the encoding of `cache_entries`, and their weights."""

    entries: Array
    weights: Array  # empty if the graph is unweighted


@dataclass(frozen=True)
class CachedStripes:
    """The stripe files of one orientation of a cache: 0 for A and, unless the graph is undirected, 1 for Aᵀ."""

    directory: Location
    entry_counts: tuple[int, ...] = ()  # the length of each stripe, once they have been written

    @classmethod
    def from_cache_directory(cls, directory: Location, orientation: int, entry_counts: Any = ()) -> CachedStripes:
        return cls(directory / f"entries-{orientation}", tuple(entry_counts))

    def write_stripe(self, bucket: int, stripe: EntryList, segment_ends: Array) -> None:
        """Write `stripe`. `segment_ends` has, for each row, one more than its highest segment index, or 0."""
        write_sections(self._get_location(bucket), {**stripe._asdict(), "segment-ends": segment_ends})

    def read_stripe(self, bucket: int) -> EntryList:
        with self._open_stripe(bucket) as file:
            return EntryList(file.read("entries"), file.read("weights"))

    def find_live_rows(self, bucket: int, segment_map: Array) -> Array:
        """Return whether each row of `bucket` has an entry in a segment that `segment_map` keeps.

        Segments are in the order of their paths. If only the first ones are dropped, as when a window slides, each
        row's last segment decides, and the entries are not read.
        """
        is_last_kept = np.append(False, segment_map != DROPPED_SEGMENT)  # indexed by the end of a row's segments
        is_any_kept = np.logical_or.accumulate(is_last_kept)
        with self._open_stripe(bucket) as file:
            segment_ends = file.read("segment-ends")
            is_live = is_last_kept[segment_ends]
            if not np.array_equal(is_live, is_any_kept[segment_ends]):
                mark_live_rows(file.read("entries"), segment_map, is_live)
        return is_live

    @contextmanager
    def _open_stripe(self, bucket: int) -> Iterator[SectionFile]:
        """Open the stripe of `bucket`, and check that it is the one that the manifest describes."""
        with SectionFile(self._get_location(bucket)) as file:
            if "segment-ends" not in file or file.get_bounds("entries")[-1] != self.entry_counts[bucket]:
                raise DamagedFileError(f"{file.location} is damaged: it does not match its manifest.")
            yield file

    def _get_location(self, bucket: int) -> Location:
        return self.directory / f"stripe-{bucket:06d}"


@dataclass(frozen=True)
class EdgeCache:
    """A complete cache in `directory`."""

    directory: Location
    options_key: str  # the fingerprint of everything, other than the files, that determines the entries
    segments: dict[str, int]  # the row count of each segment by its fingerprint, in the order of their indices
    as_of: datetime.date  # the date to which the weights are decayed
    salt: int
    axes: list[AxisPartition]  # for each side
    ids: list[PartitionedTable]  # for each side
    stripes: list[CachedStripes]  # for each orientation

    @classmethod
    def open(cls, directory: Location) -> EdgeCache:
        """Open the cache in `directory`, and verify its manifest."""
        manifest = CACHE_FORMAT.read_manifest(directory, "cache", "checksum")
        record = manifest["cache"]
        if compute_fingerprint(record) != manifest["checksum"]:
            raise DamagedFileError(f"{directory / CACHE_FORMAT.manifest_name} is damaged: it fails its checksum.")
        return cls(
            directory,
            record["options"],
            dict(record["segments"]),
            datetime.date.fromisoformat(record["as_of"]),
            record["salt"],
            [AxisPartition(side["size"], side["bucket_rows"]) for side in record["sides"]],
            [
                PartitionedTable.open(directory / name, side["ids"])
                for name, side in zip(ID_DIRECTORY_NAMES, record["sides"], strict=False)
            ],
            [CachedStripes.from_cache_directory(directory, *item) for item in enumerate(record["stripe_entries"])],
        )

    def write_manifest(self) -> None:
        """Write `cache.json`, which marks the cache as complete."""
        record = {
            "options": self.options_key,
            "segments": list(self.segments.items()),
            "as_of": self.as_of.isoformat(),
            "salt": self.salt,
            "sides": [
                {"size": axis.size, "bucket_rows": axis.bucket_rows, "ids": ids.manifest_entry}
                for axis, ids in zip(self.axes, self.ids, strict=True)
            ],
            "stripe_entries": [stripes.entry_counts for stripes in self.stripes],
        }
        CACHE_FORMAT.write_manifest(self.directory, {"cache": record, "checksum": compute_fingerprint(record)})
