"""The binary file format: named arrays, divided into sections that can be read and verified independently.

A file is the magic bytes, the length and XXH3 checksum of its header, the header, and then the arrays. The header
is a line of JSON, `{name: [dtype, section_count]}`, followed for each array by its section bounds (int64, in elements)
and its sections' XXH3 checksums (uint64). All numbers are little-endian.
"""

import functools
import json
import struct
from collections.abc import Mapping
from typing import IO, Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from .._typing import Array
from ..errors import DamagedFileError
from ..kernels.buffers import empty
from .filesystems.range_reader import RangeReader
from .location import Location

_MAGIC = b"DFSECT01"
_FILE_PREFIX_STRUCT = struct.Struct("<8sQQ")  # the magic bytes, and the length and checksum of the header
_EMPTY_CHECKSUM = xxh3_64_intdigest(b"")


class _ArrayDescriptor(NamedTuple):
    """The header's record of one array."""

    dtype: np.dtype
    byte_offset: int
    bounds: Array
    checksums: Array
    data: Array | None = None  # set if the file is in a `FileCache`; only the length of `checksums` is then valid


def write_sections(location: Location, arrays: Mapping[str, Array | tuple[Array, Array]]) -> SectionFileWriter:
    """Write `arrays` as a section file at `location`, or add them to its file cache, and return the writer.

    Each value is a 1-D array that is one section, or a pair of an array and its section bounds. The arrays must not be
    modified afterwards.
    """
    bounded_arrays = {
        name: value if isinstance(value, tuple) else (value, np.array([0, len(value)]))
        for name, value in arrays.items()
    }
    descriptors = {
        name: _ArrayDescriptor(data.dtype, 0, bounds, bounds[1:], data)
        for name, (data, bounds) in bounded_arrays.items()
    }
    writer = SectionFileWriter(bounded_arrays)
    location.cache_or_write(descriptors, sum(data.nbytes for data, _ in bounded_arrays.values()), writer.write)
    return writer


class SectionFileWriter:
    """Serializes `arrays`, which maps each name to an array and its section bounds."""

    def __init__(self, arrays: Mapping[str, tuple[Array, Array]]) -> None:
        self._arrays = arrays

    @property
    def checksum(self) -> int:
        """The checksum of the header, which depends on all data through the section checksums."""
        return xxh3_64_intdigest(self._header)

    def write(self, stream: IO[bytes]) -> None:
        """Write the entire file to `stream`."""
        stream.write(_FILE_PREFIX_STRUCT.pack(_MAGIC, len(self._header), self.checksum) + self._header)
        for data, _ in self._arrays.values():
            stream.write(np.ascontiguousarray(data).view(np.uint8).data)

    @functools.cached_property
    def _header(self) -> bytes:
        """The serialized header."""
        schema = {name: [data.dtype.str, len(bounds) - 1] for name, (data, bounds) in self._arrays.items()}
        header = json.dumps(schema).encode() + b"\n"
        for data, bounds in self._arrays.values():
            header += bounds.astype("<i8").tobytes() + _compute_checksums(np.ascontiguousarray(data), bounds).tobytes()
        return header


def _compute_checksums(data: Array, bounds: Array) -> Array:
    """Return the XXH3 checksum of each section of `data` between consecutive `bounds`."""
    view = data.data
    is_filled = bounds[:-1] < bounds[1:]  # most tiles of a placement are empty
    spans = zip(bounds[:-1][is_filled].tolist(), bounds[1:][is_filled].tolist(), strict=True)
    checksums = np.full(len(is_filled), _EMPTY_CHECKSUM, "<u8")
    checksums[is_filled] = np.array([xxh3_64_intdigest(view[start:stop]) for start, stop in spans], "<u8")
    return checksums


class SectionFile:
    """A reader of the section file at `location`.

    The reader is a reusable context manager: the file is open inside the `with` block, and the header is read once.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        cached_descriptors = location.get_cached_content()
        self._descriptors: dict[str, _ArrayDescriptor] = cached_descriptors or {}
        self.is_cached = cached_descriptors is not None
        self._stream: Any = None

    def __enter__(self) -> Self:
        if self.is_cached:
            return self
        try:
            if not self.location.is_object_store:
                self._stream = self.location.open()
            elif self._stream is None:
                self._stream = RangeReader(self.location.fs, self.location.path)
        except FileNotFoundError:
            raise self._build_damage_error("is missing") from None
        try:
            if not self._descriptors:
                self._read_header()
        except BaseException:
            self._stream.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if not self.is_cached:
            self._stream.close()

    def __contains__(self, name: str) -> bool:
        return name in self._descriptors

    def get_bounds(self, name: str) -> Array:
        """Return the section bounds of the array `name`, in elements."""
        return self._descriptors[name].bounds

    def get_dtype(self, name: str) -> np.dtype:
        """Return the stored dtype of the array `name`."""
        return self._descriptors[name].dtype

    def read(self, name: str, sections: range | None = None, out: Array | None = None) -> Array:
        """Read and verify consecutive `sections` of the array `name`, or all of them, optionally into `out`.

        Without `out`, the result may be a view of cached data, and must not be modified.
        """
        descriptor = self._descriptors[name]
        if sections is None:
            sections = range(len(descriptor.checksums))
        bounds = descriptor.bounds[sections.start : sections.stop + 1]
        if descriptor.data is not None:
            data = descriptor.data[bounds[0] : bounds[-1]]
        elif out is not None and out.dtype == descriptor.dtype:
            data = out
        else:
            data = empty(bounds[-1] - bounds[0], descriptor.dtype)
        if not self.is_cached and len(data):
            self._stream.seek(descriptor.byte_offset + int(bounds[0]) * descriptor.dtype.itemsize)
            try:
                byte_count = self._stream.readinto(data.view(np.uint8).data)
            except FileNotFoundError:  # an object can be deleted between two requests
                raise self._build_damage_error("is missing") from None
            if byte_count != data.nbytes:
                raise self._build_damage_error("is truncated")
            expected_checksums = descriptor.checksums[sections.start : sections.stop]
            if not np.array_equal(_compute_checksums(data, bounds - bounds[0]), expected_checksums):
                raise self._build_damage_error("fails its checksum")
        if out is not None and out is not data:
            out[:] = data
        return data

    def _read_header(self) -> None:
        """Read and verify the header, and store a descriptor for each array."""
        self._stream.seek(0)
        magic, header_length, expected_checksum = _FILE_PREFIX_STRUCT.unpack(
            self._stream.read(_FILE_PREFIX_STRUCT.size).ljust(_FILE_PREFIX_STRUCT.size)
        )
        header = self._stream.read(header_length) if magic == _MAGIC and header_length < 2**31 else b""
        if xxh3_64_intdigest(header) != expected_checksum:
            raise self._build_damage_error("has an invalid header")
        schema, _, section_tables = header.partition(b"\n")
        unparsed_values = np.frombuffer(section_tables, "<i8")
        byte_offset = _FILE_PREFIX_STRUCT.size + header_length
        for name, (dtype, section_count) in json.loads(schema).items():
            bounds = unparsed_values[: section_count + 1]
            checksums = unparsed_values[section_count + 1 : 2 * section_count + 1]
            unparsed_values = unparsed_values[2 * section_count + 1 :]
            self._descriptors[name] = _ArrayDescriptor(np.dtype(dtype), byte_offset, bounds, checksums.view("<u8"))
            byte_offset += int(bounds[-1]) * np.dtype(dtype).itemsize

    def _build_damage_error(self, reason: str) -> DamagedFileError:
        """Return a `DamagedFileError` for this file. `reason` is a verb phrase, such as "is missing"."""
        return DamagedFileError(
            f"{self.location} is damaged: it {reason}. Delete the store or work directory that contains it, "
            "and run again from the edge list."
        )
