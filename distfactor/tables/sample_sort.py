"""Ranking of nodes with a distributed sample sort. Tasks exchange files, and each loads only one partition."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..engine import (
    ShuffleInput,
    StoredMatrix,
    TableShuffle,
    TaskExecutor,
    receive_sender_tables,
    receive_table,
    write_block,
)
from ..kernels.buffers import empty
from ..storage.arrow import to_arrow, to_numpy
from ..storage.location import Location

_SAMPLES_PER_PARTITION = 256
_LONG_ID_SAMPLES_PER_PARTITION = 16
_ROUNDED_BIT_COUNT = 12  # the number of low mantissa bits of a float64 that a solver's rounding errors may affect


class TieBreakerSource(Protocol):
    """A source of the node ids that order rows with equal keys."""

    @property
    def id_bytes(self) -> int:
        """The mean size of an id in bytes, or 0 if the id length does not affect memory use."""

    def read_tie_breakers(self, start: int, stop: int) -> pa.Table:
        """Return the columns that order rows `start` to `stop` when their keys are equal."""


def round_for_ties(values: Array) -> Array:
    """Round `values` to about 12 digits, so that structurally equivalent nodes tie despite rounding errors."""
    rounded = np.add(values, 0.0, out=empty(values.shape, np.float64))  # adding 0.0 also turns -0.0 into 0.0
    bits = rounded.view(np.int64)
    bits += 1 << (_ROUNDED_BIT_COUNT - 1)
    bits &= -(1 << _ROUNDED_BIT_COUNT)
    return rounded


def compute_ranks(
    executor: TaskExecutor, shuffle: TableShuffle, keys: StoredMatrix, tie_breakers: TieBreakerSource
) -> list[StoredMatrix]:
    """Return each row's 1-based rank by ascending key, as one matrix per column of `keys`. Ties are broken by id."""
    sample_sort = _SampleSort(shuffle, keys, tie_breakers)
    tasks = shuffle.list_tasks(keys.width)
    partition_count = len(shuffle.partitions)
    samples = executor.map("sample-scores", sample_sort.sample_keys, tasks)
    splitters = [
        _choose_splitters(pa.concat_tables(samples[start : start + partition_count]), partition_count)
        for start in range(0, len(tasks), partition_count)
    ]
    scatter_tasks = [(column, partition, splitters[column]) for column, partition in tasks]
    sent_counts = executor.map("sort-scores", sample_sort.scatter_keys, scatter_tasks)
    received_counts = np.reshape(sent_counts, (keys.width, partition_count, partition_count)).sum(axis=1)
    rank_offsets = received_counts.cumsum(axis=1) - received_counts
    assign_ranks = functools.partial(sample_sort.assign_ranks, rank_offsets)
    executor.map("merge-scores", assign_ranks, shuffle.route_columns(executor, "sorted", keys.width))
    executor.map("collect-ranks", sample_sort.write_ranks, shuffle.route_columns(executor, "ranked", keys.width))
    first_buckets = tuple(rows.buckets.start for rows in shuffle.partitions)
    return [
        StoredMatrix(sample_sort.get_path_prefix(column), keys.axis, 1, np.dtype(np.uint32), first_buckets)
        for column in range(keys.width)
    ]


@dataclass(frozen=True)
class _SampleSort:
    """The four phases of the sort. Each `task` starts with a column of `keys`, and a partition or its input."""

    shuffle: TableShuffle
    keys: StoredMatrix
    tie_breakers: TieBreakerSource

    def get_path_prefix(self, column: int) -> Location:
        """Return the path prefix of the files that store the ranks for `column` of `keys`."""
        return self.shuffle.directory / f"ranks-{column}"

    def sample_keys(self, task: tuple[int, int]) -> pa.Table:
        """Return evenly spaced rows of the partition's keys and tie breakers."""
        table = self._read_sort_keys(*task)
        sample_count = _LONG_ID_SAMPLES_PER_PARTITION if self.tie_breakers.id_bytes else _SAMPLES_PER_PARTITION
        return table.take(to_arrow(np.linspace(0, len(table) - 1, sample_count).astype(np.int64)))

    def scatter_keys(self, task: tuple[int, int, pa.Table]) -> Array:
        """Sort the partition, send each range between two splitters to its receiver, and return the range sizes."""
        column, partition, splitters = task
        table = self._read_sort_keys(column, partition)
        order = _argsort_table(pa.concat_tables([table, splitters]))
        is_splitter = order >= len(table)
        bounds = np.array([0, *(np.flatnonzero(is_splitter) - np.arange(len(splitters))), len(table)])
        row_indices = to_arrow(order[~is_splitter])
        self.shuffle.send_table(
            f"sorted-{column}", partition, table.take(row_indices).append_column("row", row_indices), bounds
        )
        return np.diff(bounds)

    def assign_ranks(self, rank_offsets: Array, task: tuple[int, ShuffleInput]) -> None:
        """Merge the received keys, rank them after their `rank_offsets`, and return the ranks to their senders."""
        column, shuffle_input = task
        partition = shuffle_input.receiver
        sender_tables = receive_sender_tables(shuffle_input)
        received_keys = pa.concat_tables(sender_tables)
        ranks = np.empty(len(received_keys), np.uint32)
        order = _argsort_table(received_keys.drop_columns("row"), "stable")
        ranks[order] = np.arange(1, len(received_keys) + 1) + rank_offsets[column, partition]
        del order
        sender_bounds = np.cumsum([0, *map(len, sender_tables)])
        rank_table = received_keys.select(["row"]).append_column("rank", to_arrow(ranks))
        self.shuffle.send_table(f"ranked-{column}", partition, rank_table, sender_bounds)

    def write_ranks(self, task: tuple[int, ShuffleInput]) -> None:
        """Write the ranks that the partition has received, in its original row order."""
        column, shuffle_input = task
        rank_table = receive_table(shuffle_input)
        ranks = np.empty((len(rank_table), 1), np.uint32)
        ranks[to_numpy(rank_table["row"]), 0] = to_numpy(rank_table["rank"])
        write_block(ranks, self.shuffle.partitions[shuffle_input.receiver], self.get_path_prefix(column), ranks.dtype)

    def _read_sort_keys(self, column: int, partition: int) -> pa.Table:
        """Return the partition's rounded keys as the column `key`, followed by its tie breakers."""
        rows = self.shuffle.partitions[partition]
        keys = to_arrow(round_for_ties(self.keys.read(rows, [column])[:, 0]))
        return self.tie_breakers.read_tie_breakers(rows.start, rows.stop).add_column(0, "key", keys)


def _choose_splitters(samples: pa.Table, partition_count: int) -> pa.Table:
    """Return the `partition_count - 1` evenly spaced quantiles of `samples`."""
    splitter_indices = len(samples) * np.arange(1, partition_count) // partition_count
    return samples.take(to_arrow(_argsort_table(samples)[splitter_indices]))


def _argsort_table(table: pa.Table, kind: Any = None) -> Array:
    """Return the indices that sort `table` by its float64 column `key`, then by its other columns.

    Each row's index is packed into the low bits of its key, because NumPy's sort (of this `kind`) is several times
    faster than an argsort. Only rows with equal high bits are then ordered by Arrow's slower multi-key sort.
    """
    bits = to_numpy(table["key"]).view(np.int64)
    index_mask = (1 << len(table).bit_length()) - 1
    # As integers, negative floats sort in reverse, so flip all their bits except the sign.
    packed_keys = (bits ^ ((bits >> 63) & (2**63 - 1))) & ~index_mask
    packed_keys |= np.arange(len(packed_keys))
    packed_keys.sort(kind=kind)
    order = packed_keys & index_mask
    packed_keys |= index_mask
    equals_previous = np.zeros(len(packed_keys) + 1, bool)
    np.equal(packed_keys[1:], packed_keys[:-1], out=equals_previous[1:-1])
    tied_indices = np.flatnonzero(equals_previous[1:] | equals_previous[:-1])
    tied_rows = order[tied_indices]
    tie_order = pc.sort_indices(table.take(to_arrow(tied_rows)), [(name, "ascending") for name in table.column_names])
    order[tied_indices] = tied_rows[to_numpy(tie_order)]
    return order
