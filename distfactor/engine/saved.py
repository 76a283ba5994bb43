"""Tall matrices stored in files, which outlive their session and can be read with any block size."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._typing import Array
from ..kernels.buffers import empty
from ..runtime.partitioning import AxisPartition, RowRange
from ..storage.location import Location
from ..storage.section_file import SectionFile, write_sections
from .execution.plan import BlockRows
from .session import Session
from .tall import Tall, compute


@dataclass(frozen=True)
class StoredMatrix:
    """A tall matrix in section files: one file per block, one array per column, and one section per bucket."""

    path_prefix: Location
    axis: AxisPartition
    width: int
    dtype: np.dtype
    first_buckets: tuple[int, ...]  # the first bucket of each file

    def read(self, rows: RowRange, columns: Sequence[int] | None = None) -> Array:
        """Read `columns`, by default all, of the bucket-aligned `rows` into a column-major array."""
        columns = range(self.width) if columns is None else columns
        block = empty((rows.size, len(columns)), self.dtype, order="F")
        bucket = rows.buckets.start
        while bucket < rows.buckets.stop:
            file_index = bisect.bisect(self.first_buckets, bucket) - 1
            first_bucket, end_bucket = (*self.first_buckets, self.axis.bucket_count)[file_index : file_index + 2]
            overlap = self.axis.get_range(bucket, min(end_bucket, rows.buckets.stop))
            sections = range(bucket - first_bucket, overlap.buckets.stop - first_bucket)
            destination = block[overlap.start - rows.start : overlap.stop - rows.start]
            with SectionFile(_get_block_location(self.path_prefix, first_bucket, end_bucket)) as file:
                for index, column in enumerate(columns):
                    file.read(str(column), sections, destination[:, index])
            bucket = overlap.buckets.stop
        return block

    def read_range(self, start: int, stop: int, columns: Sequence[int] | None = None) -> Array:
        """Read `columns` of the rows from `start` to `stop`, which need not be bucket-aligned."""
        first_bucket = start // self.axis.bucket_rows
        end_bucket = -(-stop // self.axis.bucket_rows) if start < stop else first_bucket
        rows = self.axis.get_range(first_bucket, end_bucket)
        return self.read(rows, columns)[start - rows.start : stop - rows.start]

    def open(self, session: Session) -> Tall:
        """Return a lazy matrix in `session` whose blocks are read from these files."""
        return Tall.build(session, self.axis, self.read, width=self.width, dtype=self.dtype)

    def to_json(self) -> list[Any]:
        """Return the file name prefix, partitioning, width, dtype and file boundaries as a JSON list."""
        axis = self.axis
        fields = [self.path_prefix.name, axis.size, axis.bucket_rows, self.width, self.dtype.str, self.first_buckets]
        return [*fields, *axis.bucket_loads]

    @classmethod
    def from_json(cls, directory: Location, fields: list[Any]) -> StoredMatrix:
        """Deserialize `fields`, the output of `to_json`, for a matrix whose files are in `directory`."""
        name, size, bucket_rows, width, dtype, first_buckets, *bucket_loads = fields
        axis = AxisPartition(size, bucket_rows, tuple(bucket_loads))
        return cls(directory / name, axis, width, np.dtype(dtype), tuple(first_buckets))


def save(matrices: Sequence[Tall], directory: Location | None = None) -> list[StoredMatrix]:
    """Write `matrices` to `directory` in one round trip, and return their stored counterparts.

    The default is a temporary directory that exists while a result references it. Saving truncates the lineage of
    `matrices`: a lost block is then read from its file, not recomputed.
    """
    directory = directory or matrices[0].session.executor.create_temporary_directory("result")
    prefixes = [directory / f"tall-{index}" for index in range(len(matrices))]
    write_reductions = [
        matrix.defer_reduce(write_block, BlockRows, prefix, matrix.dtype, merge=None)
        for matrix, prefix in zip(matrices, prefixes, strict=True)
    ]
    stored_matrices = [
        StoredMatrix(prefix, matrix.axis, matrix.width, matrix.dtype, tuple(first_buckets))
        for matrix, prefix, first_buckets in zip(matrices, prefixes, compute(*write_reductions), strict=True)
    ]
    for matrix, stored in zip(matrices, stored_matrices, strict=True):
        matrix.expression.set_operation(stored.read, [BlockRows])
    return stored_matrices


def write_block(block: Array, rows: RowRange, path_prefix: Location, dtype: np.dtype) -> int:
    """Write `block` as the file of a `StoredMatrix` that holds `rows`, and return the index of its first bucket."""
    bounds = np.minimum(np.arange(len(rows.buckets) + 1) * rows.axis.bucket_rows, rows.size)
    columns = {str(column): (block[:, column].astype(dtype, copy=False), bounds) for column in range(block.shape[1])}
    write_sections(_get_block_location(path_prefix, rows.buckets.start, rows.buckets.stop), columns)
    return rows.buckets.start


def _get_block_location(path_prefix: Location, first_bucket: int, end_bucket: int) -> Location:
    return path_prefix.parent / f"{path_prefix.name}-{first_bucket:06d}-{end_bucket:06d}"
