"""Variable-length records that are read by number, in time independent of their count.

The records are divided evenly among a few part files. A part is the bytes of its records, followed by a table of
int64: each record's byte offset and checksum, and finally the offset of the table itself.
"""

import errno
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numba import types

from ..._typing import Array
from ...errors import DamagedFileError
from ...kernels.buffers import as_read_only
from ...kernels.hashing import splitmix64
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import load_bytes, prefetch
from ...storage.filesystems.store_errors import translate_store_errors
from ...storage.location import Location

MAX_PART_COUNT = 64  # a reader keeps a descriptor open for each part

_TABLE_ENTRY_BYTES = 16
_MAX_RESIDENT_BYTES = 1 << 26  # up to this total size, parts are memory-mapped or, if remote, downloaded
_MAX_REQUEST_GAP_BYTES = 1 << 16  # remote byte ranges that are closer than this share a request
_MAX_CONCURRENT_REQUESTS = 32

# The status of a read.
_SUCCESS, _INVALID_NUMBER, _INVALID_OFFSET, _INVALID_CHECKSUM, _LIMIT_EXCEEDED, _READ_FAILED = range(6)

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.int64))
_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, types.intp))


class ReadLimitError(Exception):
    """The requested records exceed the caller's limit on their size."""


class Records(NamedTuple):
    """Records in memory. Record i is `data[offsets[i]:offsets[i + 1]]`, in bytes."""

    offsets: Array
    data: Array


@dataclass(frozen=True)
class RecordFiles:
    """The `record_count` records in `directory`. It can be sent to a task, which opens the files on its first read."""

    directory: Location
    record_count: int
    records_per_part: int
    part_bytes: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFiles, (self.directory, self.record_count, self.records_per_part, self.part_bytes)

    def read(self, numbers: Array, max_bytes: float = np.inf) -> Records:
        """Read and verify the records `numbers`, in that order, or raise `ReadLimitError` above `max_bytes`."""
        numbers = np.array(numbers, np.int64)
        arguments = (numbers, self.record_count, self.records_per_part, self._table_offsets, float(max_bytes))
        if parts := self._open_parts:
            status, offsets, data = _read_records(parts.handles, parts.is_resident, *arguments)
        else:
            status, offsets, data = _request_records(self.directory, *arguments)
        if status == _INVALID_NUMBER:
            raise IndexError(
                f"Record numbers {numbers.min()} to {numbers.max()} are not all in range({self.record_count})."
            )
        if status in (_INVALID_OFFSET, _INVALID_CHECKSUM):
            raise build_damage_error(self.directory, "fails its checksum")
        if status == _LIMIT_EXCEEDED:
            raise ReadLimitError
        if status == _READ_FAILED:
            with translate_store_errors(self.directory):
                raise OSError(errno.EIO, "A read from the index failed or was incomplete")
        return Records(offsets, data)

    @property
    def data_bytes(self) -> int:
        """The total size of the records."""
        return int(self._table_offsets.sum())

    @functools.cached_property
    def _table_offsets(self) -> Array:
        """The byte offset of the table in each part."""
        first_numbers = self.records_per_part * np.arange(len(self.part_bytes))
        record_counts = np.minimum(self.records_per_part, self.record_count - first_numbers)
        return np.array(self.part_bytes) - _TABLE_ENTRY_BYTES * record_counts - 8

    @functools.cached_property
    def _open_parts(self) -> _OpenParts | None:
        """The parts that a kernel can read, or None if they need range requests."""
        is_resident = sum(self.part_bytes) <= _MAX_RESIDENT_BYTES
        return (
            _OpenParts(self.directory, self.part_bytes, is_resident) if self.directory.is_local or is_resident else None
        )


def write_part(directory: Location, part: int, first_number: int, iter_batches: Callable[[], Iterator[Records]]) -> int:
    """Write the records that `iter_batches()` yields, numbered from `first_number`, and return the file's size."""

    def write_content(stream: IO[bytes]) -> int:
        tables = []
        byte_count = 0
        number = first_number
        for batch in iter_batches():
            batch = Records(batch.offsets - batch.offsets[0], batch.data[batch.offsets[0] : batch.offsets[-1]])
            numbers = np.arange(number, number + len(batch.offsets) - 1)
            tables.append(np.column_stack([byte_count + batch.offsets[:-1], _compute_checksums(batch, numbers)]))
            stream.write(batch.data.data)
            byte_count += len(batch.data)
            number += len(numbers)
        for table in [*tables, np.array([byte_count])]:
            stream.write(table.astype("<i8", copy=False).tobytes())
        return byte_count + _TABLE_ENTRY_BYTES * (number - first_number) + 8

    return _get_part_location(directory, part).write_file(write_content)


def build_damage_error(directory: Location, reason: str) -> DamagedFileError:
    """Return a `DamagedFileError` for the index in `directory`. `reason` is a verb phrase."""
    return DamagedFileError(
        f"The index {directory} is damaged: it {reason}. Delete that directory, and open the graph again to rebuild it."
    )


class _OpenParts:
    """The parts in `directory`: in memory if `is_resident`, and otherwise as file descriptors.

    A large index is read with `pread`, because a memory map would add the pages around each record to the resident
    set, until it exceeded the memory limit.
    """

    def __init__(self, directory: Location, part_bytes: tuple[int, ...], is_resident: bool) -> None:
        self._directory = directory
        self.is_resident = is_resident
        self._buffers: list[Array] = []
        try:
            handles = [self._open_part(part, byte_count) for part, byte_count in enumerate(part_bytes)]
        except FileNotFoundError as error:
            raise build_damage_error(directory, f"lacks a part ({error})") from None
        self.handles = np.array(handles, np.int64)

    def _open_part(self, part: int, byte_count: int) -> int:
        """Return the address or the descriptor of `part`, after checking that it has `byte_count` bytes."""
        location = _get_part_location(self._directory, part)
        if location.fs.size(location.path) != byte_count:
            raise build_damage_error(self._directory, f"does not have {byte_count:,} bytes in {location.name}")
        content: Any
        if location.is_local:
            descriptor = os.open(location.path, os.O_RDONLY)
            close_descriptor = weakref.finalize(self, os.close, descriptor)
            if not self.is_resident:
                return descriptor
            content = mmap.mmap(descriptor, byte_count, access=mmap.ACCESS_READ, trackfd=False)
            close_descriptor()
        else:
            content = location.fs.cat_file(location.path)
        self._buffers.append(np.frombuffer(content, np.uint8))
        return self._buffers[-1].ctypes.data


def _get_part_location(directory: Location, part: int) -> Location:
    return directory / f"records-{part:02d}"


def _request_records(
    directory: Location,
    numbers: Array,
    record_count: int,
    records_per_part: int,
    table_offsets: Array,
    max_bytes: float,
) -> tuple[int, Array, Array]:
    """Return a status, and the records' offsets and verified data, by range requests to the remote `directory`."""
    if not ((numbers >= 0) & (numbers < record_count)).all():
        return _INVALID_NUMBER, numbers, numbers
    parts, indices = np.divmod(numbers, records_per_part)
    entry_starts = table_offsets[parts] + _TABLE_ENTRY_BYTES * indices
    entries = _request_ranges(directory, parts, entry_starts, entry_starts + _TABLE_ENTRY_BYTES + 8)
    starts, checksums, stops = entries.data.view(np.int64).reshape(-1, 3).T
    if not ((starts >= 0) & (starts <= stops) & (stops <= table_offsets[parts])).all():
        return _INVALID_OFFSET, numbers, numbers
    if (stops - starts).sum() > max_bytes:
        return _LIMIT_EXCEEDED, numbers, numbers
    records = _request_ranges(directory, parts, starts, stops)
    return _SUCCESS if (_compute_checksums(records, numbers) == checksums).all() else _INVALID_CHECKSUM, *records


def _request_ranges(directory: Location, parts: Array, starts: Array, stops: Array) -> Records:
    """Read the bytes from `starts` to `stops` of the remote `parts`, with concurrent and coalesced range requests."""
    offsets = np.append(0, np.cumsum(stops - starts))
    records = Records(offsets, np.empty(offsets[-1], np.uint8))
    order = np.lexsort((starts, parts))
    order = order[starts[order] < stops[order]]
    is_boundary = (np.diff(parts[order]) != 0) | (starts[order[1:]] - stops[order[:-1]] > _MAX_REQUEST_GAP_BYTES)

    def request_group(indices: Array) -> None:
        """Read the ranges at `indices`, which are adjacent in one part, with one request."""
        location = _get_part_location(directory, parts[indices[0]])
        start, stop = int(starts[indices[0]]), int(stops[indices].max())
        try:
            content = np.frombuffer(location.fs.cat_file(location.path, start=start, end=stop), np.uint8)
        except FileNotFoundError:
            raise build_damage_error(directory, f"lacks the part {location.name}") from None
        if len(content) != stop - start:
            raise build_damage_error(directory, f"has fewer than {stop:,} bytes in {location.name}")
        for index in indices:
            destination = slice(records.offsets[index], records.offsets[index + 1])
            records.data[destination] = content[starts[index] - start : stops[index] - start]

    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        list(pool.map(request_group, np.split(order, np.flatnonzero(is_boundary) + 1) if len(order) else []))
    return records


def _compute_checksums(records: Records, numbers: Array) -> Array:
    """Return the checksum of each of `records`, which also covers its number in `numbers`."""
    checksums = np.empty(len(numbers), np.int64)
    _hash_records(records.offsets, records.data.ctypes.data, as_read_only(numbers), checksums)
    return checksums


@jit_inline
def _hash_record(address: int, byte_count: int, number: int) -> np.int64:
    """Return the sum of position-dependent hashes of the 8-byte words of record `number` at `address`."""
    salt = splitmix64(splitmix64(np.uint64(number + 1)) + np.uint64(byte_count))
    checksum = salt
    for offset in range(0, byte_count, 8):
        salt += np.uint64(0x9E3779B97F4A7C15)
        checksum += splitmix64(salt ^ load_bytes(address + offset, byte_count - offset))
    return np.int64(checksum)


@jit_kernel
def _hash_records(offsets: Array, address: int, numbers: Array, checksums: Array) -> None:
    """Write to `checksums` the checksum of each record at `offsets` from `address`."""
    for index in range(len(numbers)):
        checksums[index] = _hash_record(address + offsets[index], offsets[index + 1] - offsets[index], numbers[index])


@jit_inline
def _copy_bytes(handle: int, is_resident: bool, start: int, byte_count: int, destination: int) -> bool:
    """Copy `byte_count` bytes from `start` in the part `handle` to `destination`. Returns False if a read fails."""
    if is_resident:
        _memcpy(destination, handle + start, byte_count)
        return True
    position = 0
    while position < byte_count:
        read_count = _pread(np.int32(handle), destination + position, byte_count - position, start + position)
        if read_count <= 0:
            return False
        position += read_count
    return True


@jit_kernel
def _read_records(
    handles: Array,
    is_resident: bool,
    numbers: Array,
    record_count: int,
    records_per_part: int,
    table_offsets: Array,
    max_bytes: float,
) -> tuple[int, Array, Array]:
    """Return a status and, on success, the offsets and the verified data of the records `numbers` in `handles`."""
    entries = np.empty((len(numbers), 3), np.int64)  # a record's start, checksum and end
    offsets = np.zeros(len(numbers) + 1, np.int64)
    data = np.empty(0, np.uint8)
    for index, number in enumerate(numbers):
        if not 0 <= number < record_count:
            return _INVALID_NUMBER, offsets, data
        part = number // records_per_part
        entry_start = table_offsets[part] + _TABLE_ENTRY_BYTES * (number - part * records_per_part)
        if not _copy_bytes(handles[part], is_resident, entry_start, 24, np.int64(entries.ctypes.data) + 24 * index):
            return _READ_FAILED, offsets, data
    # A separate loop lets the cache misses of the loop above overlap.
    for index, number in enumerate(numbers):
        if not 0 <= entries[index, 0] <= entries[index, 2] <= table_offsets[number // records_per_part]:
            return _INVALID_OFFSET, offsets, data
        offsets[index + 1] = offsets[index] + entries[index, 2] - entries[index, 0]
        if is_resident:
            prefetch(handles[number // records_per_part] + entries[index, 0])
    if offsets[-1] > max_bytes:
        return _LIMIT_EXCEEDED, offsets, data
    data = np.empty(offsets[-1], np.uint8)
    for index, number in enumerate(numbers):
        address = np.int64(data.ctypes.data) + offsets[index]
        byte_count = offsets[index + 1] - offsets[index]
        if not _copy_bytes(handles[number // records_per_part], is_resident, entries[index, 0], byte_count, address):
            return _READ_FAILED, offsets, data
        if _hash_record(address, byte_count, number) != entries[index, 1]:
            return _INVALID_CHECKSUM, offsets, data
    return _SUCCESS, offsets, data
