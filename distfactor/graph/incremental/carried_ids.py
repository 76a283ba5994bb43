"""Renumbering: the ids of an earlier graph are numbered together with a new input, which maps their row indices.

Rows are in the order of their ids' keys, so the map is increasing if the id type and the salt are unchanged.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ...engine import TaskExecutor
from ...io.source import TableSource
from ...runtime.partitioning import AxisPartition, RowRange
from ...storage.arrow import combine_chunks, to_arrow
from ...storage.location import Location
from ...storage.section_file import SectionFile
from ...tables.partitioned_table import PartitionedTable
from ...tables.vectors import merge_vectors, read_vectors, write_vector
from ..ingest.build_store import IndexedInput
from ..ingest.node_index import ChunkIndex
from ..ingest.validation import ColumnSpec

_SPLIT_ROWS = 1 << 20
_MAX_SPLIT_ID_BYTES = 1 << 24


@dataclass(frozen=True)
class IdSplit:
    """An `InputSplit` over `rows` of an id table."""

    ids: PartitionedTable
    rows: RowRange
    row_count: int  # the number of selected rows
    mask_file: Location | None = None  # a vector that selects among `rows`
    as_strings: bool = False  # whether integer ids are converted to their decimal form
    label: str = "the ids of the earlier graph"

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns` of the selected rows, omitting those in which one of `columns` is null."""
        table = self.ids.read_rows(self.rows.start, self.rows.stop, columns)
        if self.mask_file:
            table = table.filter(to_arrow(read_vectors([self.mask_file])))
        arrays = [combine_chunks(column) for column in table.drop_null().columns]
        yield [array.cast(pa.large_string()) for array in arrays] if self.as_strings else arrays

    def get_file_split(self) -> IdSplit:
        return self


def split_id_rows(axis: AxisPartition, ids: PartitionedTable, slot_count: int) -> list[RowRange]:
    """Split `axis` into at least `slot_count` ranges if it has that many buckets, each with a bounded size of `ids`."""
    max_rows = min(_SPLIT_ROWS, _MAX_SPLIT_ID_BYTES // max(1, ids.row_bytes))
    return axis.split(max(slot_count, -(-axis.size // max_rows)))


def create_id_input(splits: Sequence[IdSplit], side: int, **spec_options: Any) -> tuple[TableSource, ColumnSpec]:
    """Return the input of `index_nodes` that adds the ids of `splits` to `side`, with `spec_options` in its spec."""
    return TableSource(splits[0].label, {}, splits), ColumnSpec(("node",), (side,), **spec_options)


def write_new_indices(
    executor: TaskExecutor, scratch: Location, indexed_input: IndexedInput, input_index: int, side: int
) -> list[Location]:
    """Write the new row index of each id of input `input_index`, in order, and return the vectors' files."""
    tasks = [
        (
            indexed_input.node_indexes[side].get_chunk_index(index),
            chunk.file,
            scratch.get_sharded_child(f"indices-{index}"),
        )
        for index, chunk in enumerate(indexed_input.chunks)
        if chunk.input_index == input_index
    ]
    files = executor.map("renumber-ids", functools.partial(_write_chunk_indices, side), tasks)
    return merge_vectors(executor, scratch, files)


def _write_chunk_indices(side: int, task: tuple[ChunkIndex, Location, Location]) -> Location:
    """Write the row indices of a chunk's ids. They are distinct, so their codes are in the order of the input."""
    chunk_index, chunk_file, output_file = task
    with SectionFile(chunk_file) as file:
        key_positions = file.read(f"key-positions-{side}") if f"key-positions-{side}" in file else None
    return write_vector(output_file, chunk_index.read_row_indices(key_positions))
