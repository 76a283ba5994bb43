"""The partitioning of a matrix's rows and columns, and the memory budgets that determine block sizes.

A *bucket* is a range of at most 65,536 rows, fixed when a graph is stored. A *block* is a range of buckets, chosen
for each session from its workers and their memory. A *tile* is the entries of one row bucket and one column bucket.
"""

import bisect
import functools
import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from .config import get_setting

MAX_BUCKET_ROWS = 1 << 16  # the rows that a 16-bit index can address; an entry is two such indices
_TARGET_BUCKET_ENTRIES = 2_000_000  # the target entry count of a bucket, because one task sorts an entire bucket
_MAX_BUCKET_ID_BYTES = 1 << 23  # the maximum bytes of a bucket's node ids, because one task reads all of them
_MIN_ENTRIES_PER_THREAD = 200_000  # below this count, the overhead of another thread exceeds its speedup
_USABLE_MEMORY_FRACTION = 0.7  # the fraction of a worker's memory limit above which Dask spills to disk


def split_evenly(item_count: int, range_count: int) -> list[range]:
    """Split `range(item_count)` into at most `range_count` non-empty ranges of nearly equal length."""
    range_count = min(range_count, item_count)
    bounds = (item_count * index // range_count for index in range(range_count + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class AxisPartition:
    """The division of one dimension of a matrix, of length `size`, into buckets of `bucket_rows` indices."""

    size: int
    bucket_rows: int
    bucket_loads: tuple[int, ...] = field(default=(), repr=False)  # the work in each bucket, if it is not uniform

    @classmethod
    def choose(cls, size: int, entry_count: int, id_bytes: int = 0) -> AxisPartition:
        """Return a partition of `size` rows, with a bucket size chosen from `entry_count` and `id_bytes` per id."""
        if configured_rows := get_setting("bucket-rows"):
            return cls(size, min(int(configured_rows), MAX_BUCKET_ROWS))
        index_bucket_count = -(-size // MAX_BUCKET_ROWS)
        # The tile count is the square of the bucket count, so above 1,024 buckets, buckets may exceed the target size.
        sort_bucket_count = min(
            entry_count // _TARGET_BUCKET_ENTRIES, max(1024, entry_count // (16 * _TARGET_BUCKET_ENTRIES))
        )
        thread_bucket_count = min(16, entry_count // _MIN_ENTRIES_PER_THREAD)
        id_bucket_count = -(-size * id_bytes // _MAX_BUCKET_ID_BYTES)
        bucket_count = max(index_bucket_count, sort_bucket_count, thread_bucket_count, id_bucket_count, 1)
        # Round up to a multiple of 16 or to a power of two, which common thread counts divide.
        bucket_count = -(-bucket_count // 16) * 16 if bucket_count > 16 else 1 << (bucket_count - 1).bit_length()
        return cls(size, max(1, -(-size // bucket_count)))

    @property
    def fingerprint_token(self) -> str:
        """The text that represents this partition in a graph's fingerprint. Stored fingerprints depend on it."""
        return f"Axis(size={self.size}, bucket_rows={self.bucket_rows})"

    @property
    def bucket_count(self) -> int:
        """The number of buckets, which is 1 for an empty axis."""
        return max(1, -(-self.size // self.bucket_rows))

    def get_range(self, start_bucket: int, stop_bucket: int) -> RowRange:
        """Return the rows of the buckets in `range(start_bucket, stop_bucket)`."""
        return RowRange(self, range(start_bucket, stop_bucket))

    def split(self, range_count: int) -> list[RowRange]:
        """Split the axis into at most `range_count` ranges with nearly equal numbers of buckets."""
        return [RowRange(self, buckets) for buckets in split_evenly(self.bucket_count, range_count)]

    def split_by_load(self, range_count: int) -> list[RowRange]:
        """Return as many ranges as `split` does, with nearly equal sums of `bucket_loads`."""
        if not self.bucket_loads:
            return self.split(range_count)
        range_count = min(range_count, self.bucket_count)
        load_stops = list(accumulate(self.bucket_loads))
        midpoints = [stop - load / 2 for stop, load in zip(load_stops, self.bucket_loads, strict=True)]
        bounds = [0]
        for index in range(1, range_count + 1):
            bound = max(bounds[-1] + 1, bisect.bisect(midpoints, load_stops[-1] * index / range_count))
            bounds.append(min(bound, self.bucket_count - (range_count - index)))  # no range may be empty
        return [self.get_range(start, stop) for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class RowRange:
    """The rows of a contiguous range of `buckets` of `axis`."""

    axis: AxisPartition
    buckets: range

    @functools.cached_property
    def start(self) -> int:
        """The index of the first row."""
        return min(self.buckets.start * self.axis.bucket_rows, self.axis.size)

    @functools.cached_property
    def stop(self) -> int:
        """The index after the last row."""
        return min(self.buckets.stop * self.axis.bucket_rows, self.axis.size)

    @functools.cached_property
    def size(self) -> int:
        """The number of rows."""
        return self.stop - self.start


@dataclass(frozen=True)
class Resources:
    """The workers available to a run. `thread_count` and `memory_limit` are the minimum over the workers."""

    worker_count: int
    thread_count: int
    memory_limit: int

    process_bytes = 330_000_000  # the baseline memory of Python with Dask, Arrow and Numba imported

    @property
    def usable_bytes(self) -> int:
        """The memory, in bytes, that one worker may use for data."""
        return int(self.memory_limit * _USABLE_MEMORY_FRACTION) - self.process_bytes

    @property
    def resident_bytes(self) -> int:
        """The budget for the blocks that a worker keeps in memory between steps. The excess is spilled to disk."""
        return self.usable_bytes * 2 // 3

    @property
    def block_bytes(self) -> int:
        """The working memory, in bytes, of one thread in one step of a session."""
        return (self.usable_bytes - self.resident_bytes) // self.thread_count

    @property
    def task_bytes(self) -> int:
        """The working memory, in bytes, of one thread outside a session."""
        return self.usable_bytes // self.thread_count

    def compute_required_memory(self, block_bytes: int) -> int:
        """Return the smallest `memory_limit` that gives each thread `block_bytes` of working memory in a session."""
        return math.ceil((3 * block_bytes * self.thread_count + self.process_bytes) / _USABLE_MEMORY_FRACTION)
