"""An all-to-all exchange of Arrow tables between independent tasks.

Each sender writes a section file with an Arrow IPC stream for each receiver. The client then routes the files
(`shuffle_routing.py`), and passes each receiver its `ShuffleInput`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..kernels.buffers import empty
from ..runtime.partitioning import AxisPartition, RowRange
from ..storage.arrow import to_arrow
from ..storage.location import Location
from ..storage.section_file import write_sections
from .executor import TaskExecutor
from .shuffle_routing import ShuffleInput, ShuffleReader, route_sections

_ARRAY_NAME = "streams"
_MAX_PARTITION_ROWS = 1 << 20
_MAX_PARTITION_ID_BYTES = 1 << 24  # the bytes of node ids per partition, which a sort transfers as tie-breakers


@dataclass(frozen=True)
class TableShuffle:
    """An exchange in which each of `partitions` sends rows to every partition. A `topic` identifies one exchange."""

    directory: Location
    partitions: tuple[RowRange, ...]

    @classmethod
    def from_axis(
        cls, executor: TaskExecutor, directory: Location, axis: AxisPartition, id_bytes: int = 0
    ) -> TableShuffle:
        """Split `axis`, whose ids have a mean size of `id_bytes`, into partitions that each fit in one task."""
        max_rows = min(_MAX_PARTITION_ROWS, max(1, _MAX_PARTITION_ID_BYTES // max(1, id_bytes)))
        partition_count = -(-axis.size // (max_rows * executor.slot_count)) * executor.slot_count
        return cls(directory, tuple(axis.split(partition_count)))

    def list_tasks(self, column_count: int) -> list[tuple[int, int]]:
        """Return every pair `(column index, partition index)`, ordered by column."""
        return list(product(range(column_count), range(len(self.partitions))))

    def send_table(self, topic: str, sender: int, table: pa.Table, bounds: Sequence[int] | Array) -> None:
        """Send rows `bounds[i]` to `bounds[i + 1]` of `table` to partition i."""
        _write_streams(self._get_location(topic, sender), table, bounds)

    def route_topic(self, executor: TaskExecutor, topic: str) -> list[ShuffleInput]:
        """Return each partition's argument of `receive_table`, after every partition has sent `topic`."""
        files = [self._get_location(topic, sender) for sender in range(len(self.partitions))]
        return route_tables(executor, self.directory, files, len(files))

    def route_columns(self, executor: TaskExecutor, topic: str, column_count: int) -> list[tuple[int, ShuffleInput]]:
        """Route `{topic}-{column}` for each column, and return each column with each of its partitions' inputs."""
        return [
            (column, shuffle_input)
            for column in range(column_count)
            for shuffle_input in self.route_topic(executor, f"{topic}-{column}")
        ]

    def _get_location(self, topic: str, sender: int) -> Location:
        return self.directory.get_sharded_child(f"{topic}-{sender}")


def send_rows(file: Location, rows: pa.Table, receivers: Array, receiver_count: int) -> Location:
    """Write `rows` to `file`, grouped by their indices in `receivers` and otherwise in order. Returns `file`."""
    # NumPy's stable sort is a radix sort for indices of up to 16 bits.
    order = np.argsort(receivers.astype(np.min_scalar_type(receiver_count)), kind="stable")
    _write_streams(file, rows.take(to_arrow(order)), receivers[order].searchsorted(np.arange(receiver_count + 1)))
    return file


def route_tables(
    executor: TaskExecutor, directory: Location, files: Sequence[Location], receiver_count: int
) -> list[ShuffleInput]:
    """Return each receiver's argument of `receive_table` for the senders' `files`. Merged files go to `directory`."""
    section_ranges = [range(receiver, receiver + 1) for receiver in range(receiver_count)]
    return route_sections(executor, directory, files, [_ARRAY_NAME], section_ranges)


def receive_table(shuffle_input: ShuffleInput) -> pa.Table:
    """Return the rows of one receiver, in sender order. Column types that differ between senders are promoted."""
    return pa.concat_tables(receive_sender_tables(shuffle_input), promote_options="permissive")


def receive_sender_tables(shuffle_input: ShuffleInput) -> list[pa.Table]:
    """Return the rows of one receiver, as a table for each sender."""
    streams = ShuffleReader(shuffle_input).split_by_sender(_ARRAY_NAME)
    return [pa.ipc.open_stream(pa.py_buffer(stream)).read_all() for stream in streams]


def _write_streams(file: Location, table: pa.Table, row_bounds: Sequence[int] | Array) -> None:
    """Write `table` to `file`, with a section for the rows between each two consecutive `row_bounds`."""
    slices = [table[start:stop] for start, stop in pairwise(map(int, row_bounds))]

    def serialize_slices(sink: pa.NativeFile) -> Array:
        byte_bounds = [0]
        for rows in slices:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(rows)
            byte_bounds.append(sink.tell())
        return np.array(byte_bounds)

    # A buffer that grows would be copied, and could be twice the size that the file cache counts.
    streams = empty(serialize_slices(pa.MockOutputStream())[-1], np.uint8)
    byte_bounds = serialize_slices(pa.FixedSizeBufferWriter(pa.py_buffer(streams)))
    write_sections(file, {_ARRAY_NAME: (streams, byte_bounds)})
