"""Files that record the vertices and scores that splits assign to nodes, and the task that merges them.

Each file has a section for each bucket of the full graph, so a merge task reads only its own rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._typing import Array
from ...engine import ShuffleInput, ShuffleReader, StoredMatrix, TaskExecutor, route_sections, write_block
from ...runtime.partitioning import AxisPartition, RowRange
from ...storage.location import Location
from ...storage.section_file import write_sections


@dataclass(frozen=True)
class AssignmentFile:
    """A file with the vertices and scores of a subset of the nodes. In a merge, later files override earlier ones."""

    location: Location
    buckets: range  # the buckets of the full graph that contain all of the file's rows
    levels: tuple[int, ...]  # the tree levels for which the file has scores
    vertex_map: Array | None = None  # the tree's vertex index for each vertex index in the file

    def remap_vertices(self, new_indices: Array) -> AssignmentFile:
        """Return a copy whose vertex indices are also mapped through `new_indices`."""
        return replace(self, vertex_map=new_indices if self.vertex_map is None else new_indices[self.vertex_map])


def write_assignment_file(
    location: Location, axis: AxisPartition, rows: Array, vertices: Array, scores: Iterable[tuple[int, Array]]
) -> AssignmentFile:
    """Write the `vertices` and `scores` of `rows` to `location`, omitting negative vertices and NaN scores.

    `rows` has ascending indices on the full graph's `axis`, and `scores` yields (level, column) pairs.
    """
    arrays = {}
    levels = []
    bucket_starts = np.minimum(np.arange(axis.bucket_count + 1) * axis.bucket_rows, axis.size).astype(np.uint32)
    rows = rows.astype(np.uint32, copy=False)

    def add_column(name: str, values: Array, is_valid: Array) -> None:
        """Add the `values` that `is_valid` marks, and their row indices, to `arrays` with a section per bucket."""
        valid_rows = rows
        if not is_valid.all():
            valid_rows = rows[is_valid]
            values = values[is_valid]
        section_offsets = valid_rows.searchsorted(bucket_starts)
        arrays[f"rows-{name}"] = (valid_rows, section_offsets)
        arrays[name] = (values, section_offsets)

    add_column("vertices", vertices, vertices >= 0)
    for level, column in scores:
        add_column(str(level), column, ~np.isnan(column))
        levels.append(level)
    write_sections(location, arrays)
    buckets = range(rows[0] // axis.bucket_rows, rows[-1] // axis.bucket_rows + 1) if len(rows) else range(0)
    return AssignmentFile(location, buckets, tuple(levels))


@dataclass(frozen=True)
class StoredMatrixWriter:
    """A `StoredMatrix` that independent tasks write, one row range each."""

    matrix: StoredMatrix  # the output matrix, which is readable once every range has been written

    @classmethod
    def from_ranges(
        cls, path_prefix: Location, row_ranges: list[RowRange], width: int, dtype: type
    ) -> StoredMatrixWriter:
        """Return a writer of a matrix with one file at `path_prefix` for each of `row_ranges`."""
        first_buckets = tuple(rows.buckets.start for rows in row_ranges)
        return cls(StoredMatrix(path_prefix, row_ranges[0].axis, width, np.dtype(dtype), first_buckets))

    def write_rows(self, rows: RowRange, block: Array) -> None:
        """Write `block` as the file of `rows`, which must be one of the writer's ranges."""
        matrix = self.matrix
        write_block(block.reshape(rows.size, matrix.width, order="A"), rows, matrix.path_prefix, matrix.dtype)


def read_full_column(matrix: StoredMatrix) -> Array:
    """Read all rows of a one-column `matrix`. Memory is linear in the node count, so call this only in tasks."""
    return matrix.read(matrix.axis.split(1)[0])[:, 0]


def route_assignment_files(
    executor: TaskExecutor, scratch: Location, files: Sequence[AssignmentFile], row_ranges: Sequence[RowRange]
) -> list[ShuffleInput]:
    """Return the input of `merge_assignment_files` for each of `row_ranges`."""
    columns = ["vertices", *map(str, {level for file in files for level in file.levels})]
    array_names = [*columns, *(f"rows-{name}" for name in columns)]
    locations = [file.location for file in files]
    return route_sections(executor, scratch, locations, array_names, [rows.buckets for rows in row_ranges])


def merge_assignment_files(
    files: Sequence[AssignmentFile],
    vertex_writer: StoredMatrixWriter,
    score_writer: StoredMatrixWriter,
    shuffle_input: ShuffleInput,
) -> None:
    """Write the last vertex that `files` assign to each row of `shuffle_input`, and its score at each level."""
    buckets = shuffle_input.sections
    rows = vertex_writer.matrix.axis.get_range(buckets.start, buckets.stop)
    vertices = np.zeros(rows.size, np.int32)
    scores = np.full((rows.size, score_writer.matrix.width), np.nan, np.float32, order="F")
    has_rows = [buckets.start < file.buckets.stop and file.buckets.start < buckets.stop for file in files]
    if input_files := [file for file in shuffle_input.files if any(has_rows[sender] for sender in file.senders)]:
        reader = ShuffleReader(ShuffleInput(input_files, buckets))
        for sender, indices, values in _iter_sparse_columns(reader, "vertices", rows):
            vertex_map = files[sender].vertex_map
            assert vertex_map is not None
            vertices[indices] = vertex_map[values]
        for level in {level for sender in reader.senders for level in files[sender].levels}:
            for _, indices, values in _iter_sparse_columns(reader, str(level), rows):
                scores[:, level - 1][indices] = values
    vertex_writer.write_rows(rows, vertices)
    score_writer.write_rows(rows, scores)


def _iter_sparse_columns(reader: ShuffleReader, name: str, rows: RowRange) -> Iterator[tuple[int, Array, Array]]:
    """Yield each sender, the indices within `rows` for which it has a value in the column `name`, and those values."""
    columns = zip(reader.senders, reader.split_by_sender(f"rows-{name}"), reader.split_by_sender(name), strict=True)
    for sender, row_indices, values in columns:
        yield sender, row_indices - rows.start, values
