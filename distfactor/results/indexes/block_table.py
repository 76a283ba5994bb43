"""Tables that are stored in small blocks, for random access and binary search.

Each partition is a section file, with an Arrow schema and a serialised record batch for each block.
"""

import bisect
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import TaskExecutor
from ...storage.arrow import to_arrow
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from ...tables.partitioned_table import PartitionedTable
from ...tables.sorted_selection import PARTITION_ROWS, SortedSelection
from .store import IndexStore

_BLOCK_ROWS = 1024
_SORT_PARTITION_BYTES = 1 << 24  # small, because a sort holds several copies of a partition in each thread


@dataclass(frozen=True, eq=False)
class BlockTable:
    """The table that `write_block_table` wrote to `directory`."""

    directory: Location
    lengths: list[int]  # the row count of each partition

    def __len__(self) -> int:
        return self.offsets[-1]

    @functools.cached_property
    def offsets(self) -> list[int]:
        """The first row of each partition, followed by the row count."""
        return [0, *itertools.accumulate(self.lengths)]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        with SectionFile(_get_part_location(self.directory, 0)) as file:
            return pa.ipc.read_schema(pa.py_buffer(file.read("schema")))

    def read_rows(self, start: int, stop: int) -> pa.Table:
        """Read the rows from `start` to `stop`, which may be beyond the last row."""
        batches = []
        stop = min(stop, len(self))
        while start < stop:
            part = bisect.bisect(self.offsets, start) - 1
            first_block, skipped_count = divmod(start - self.offsets[part], _BLOCK_ROWS)
            part_stop = min(stop, self.offsets[part + 1])
            blocks = range(first_block, -(-(part_stop - self.offsets[part]) // _BLOCK_ROWS))
            with SectionFile(_get_part_location(self.directory, part)) as file:
                content = pa.py_buffer(file.read("blocks", blocks))
            messages = pa.ipc.MessageReader.open_stream(content)
            rows = pa.Table.from_batches([pa.ipc.read_record_batch(message, self.schema) for message in messages])
            batches += rows.slice(skipped_count, part_stop - start).to_batches()
            start = part_stop
        return pa.Table.from_batches(batches, self.schema)

    def take_rows(self, indices: Array) -> pa.Table:
        """Read the rows at `indices`, in that order."""
        distinct_indices, positions = np.unique(indices, return_inverse=True)
        groups = np.split(distinct_indices, np.flatnonzero(np.diff(distinct_indices // _BLOCK_ROWS)) + 1)
        tables = [
            self.read_rows(int(group[0]), int(group[-1]) + 1).take(to_arrow(group - group[0]))
            for group in groups
            if len(group)
        ]
        return pa.concat_tables(tables).take(to_arrow(positions)) if tables else self.read_rows(0, 0)

    def search_sorted(self, column: str, value: Any) -> int:
        """Return the first row whose value in the ascending `column` is at least `value`."""
        return bisect.bisect_left(
            range(len(self)), value, key=lambda row: self.read_rows(row, row + 1)[column][0].as_py()
        )


def open_block_table(store: IndexStore, name: str, build_table: Callable[[], PartitionedTable]) -> BlockTable:
    """Return the index `name` of `store`, which is a copy of `build_table()`."""
    return store.open_index(name, lambda directory: write_block_table(build_table(), directory), BlockTable)


def write_block_table(table: PartitionedTable, directory: Location) -> list[int]:
    """Write `table` to `directory`, and return the lengths of its partitions."""
    task = functools.partial(_write_part, table, directory)
    TaskExecutor(entry_count=len(table)).map("write-index", task, list(enumerate(table.partition_ranges)))
    return list(table.lengths)


def split_row_groups(table: PartitionedTable) -> PartitionedTable:
    """Return `table` with a partition for each row group, which bounds the memory of a task."""
    lengths = tuple(stop - start for start, stop in table.row_group_ranges)
    return PartitionedTable(table.read, lengths or (0,), table.directories)


def sort_selected_rows(
    table: PartitionedTable, select_rows: Callable[[int, int], pa.Table], score_columns: tuple[str, ...] = ()
) -> PartitionedTable:
    """Return all rows of the `SortedSelection` with these arguments, in partitions of about equal size in bytes."""
    sample_count = min(len(table), _BLOCK_ROWS)
    sample = select_rows(0, sample_count)
    partition_count = sample.nbytes * len(table) // (max(sample_count, 1) * _SORT_PARTITION_BYTES) + 1
    return SortedSelection(split_row_groups(table), select_rows, score_columns).build_table(
        partition_count * PARTITION_ROWS
    )


def _get_part_location(directory: Location, part: int) -> Location:
    return directory / f"blocks-{part}"


def _write_part(table: PartitionedTable, directory: Location, task: tuple[int, tuple[int, int]]) -> None:
    """Write the partition of `task`, which is its index and its range of rows."""
    part, row_range = task
    rows = table.read_rows(*row_range).combine_chunks()
    sink = pa.BufferOutputStream()
    byte_bounds = [0]
    for start in range(0, len(rows), _BLOCK_ROWS):
        (batch,) = rows.slice(start, _BLOCK_ROWS).to_batches()
        sink.write(batch.serialize())
        byte_bounds.append(sink.tell())
    sections: dict[str, Any] = {
        "schema": np.frombuffer(rows.schema.serialize(), np.uint8),
        "blocks": (np.frombuffer(sink.getvalue(), np.uint8), np.array(byte_bounds)),
    }
    write_sections(_get_part_location(directory, part), sections)
