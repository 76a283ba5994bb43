"""The assignment of blocks to workers, and the shape of the process grid of a product."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from ...runtime.partitioning import AxisPartition, Resources, RowRange

_BLOCKS_PER_THREAD = 4
_MAX_SMALL_BLOCKS = 16  # a product scans its input once for each block, which limits the gain from smaller blocks
_MIN_BLOCK_ROWS = 240_000  # rows per block, unless the memory limit or one block per thread requires fewer


@dataclass(frozen=True)
class Placement:
    """Assigns the blocks of any axis to workers in consecutive ranges, and chooses the process grid of each product."""

    resources: Resources
    bucket_bytes: int  # the memory that one operation uses per bucket

    @functools.cached_property
    def worker_count(self) -> int:
        """The number of participating workers. Up to 10 % are idle, if that lowers the grid's aspect ratio."""
        available_count = self.resources.worker_count
        grid_sizes = (available_count // width * width for width in range(math.isqrt(available_count), 0, -1))
        return next(size for size in grid_sizes if size >= 0.9 * available_count)

    @functools.lru_cache(64)  # noqa: B019  (a cached placement references no block data)
    def get_blocks(self, axis: AxisPartition) -> list[RowRange]:
        """Split `axis` into blocks that fit a thread's memory, with equally many for each thread if possible."""
        slot_count = self.worker_count * self.resources.thread_count
        # Rows are half of a bucket's load, so a block that is balanced by load has up to twice the mean row count.
        max_buckets_per_block = max(
            1, self.resources.block_bytes // self.bucket_bytes // (2 if axis.bucket_loads else 1)
        )
        block_count = math.ceil(axis.bucket_count / max_buckets_per_block)
        # Temporaries have the size of a block, so up to `_BLOCKS_PER_THREAD` blocks per thread reduce page faults.
        block_count = max(
            block_count, min(_BLOCKS_PER_THREAD * slot_count, _MAX_SMALL_BLOCKS, axis.size // _MIN_BLOCK_ROWS)
        )
        block_count = -(-block_count // slot_count) * slot_count
        if axis.bucket_loads and block_count > axis.bucket_count >= self.worker_count:
            block_count = axis.bucket_count // self.worker_count * self.worker_count
        return axis.split_by_load(block_count)

    def get_owner(self, block_index: int, block_count: int) -> int:
        """Return the index of the worker that stores block `block_index` of `block_count`."""
        return block_index * self.worker_count // block_count

    def list_owned_blocks(self, worker_indices: Iterable[int], block_count: int) -> list[int]:
        """Return the indices of the blocks that `worker_indices` own, grouped by worker in that order."""
        first_blocks = self._list_first_blocks(block_count)
        return [index for worker in worker_indices for index in range(first_blocks[worker], first_blocks[worker + 1])]

    def get_worker_ranges(self, axis: AxisPartition) -> list[RowRange]:
        """Return the rows of `axis` that each worker owns, which may be none."""
        blocks = self.get_blocks(axis)
        first_buckets = [*(block.buckets.start for block in blocks), axis.bucket_count]
        bounds = [first_buckets[index] for index in self._list_first_blocks(len(blocks))]
        return [axis.get_range(start, stop) for start, stop in pairwise(bounds)]

    def compute_max_load(self, axis: AxisPartition) -> float:
        """Return the fraction of the work on `axis` that the busiest worker has."""
        loads = axis.bucket_loads or (1,) * axis.bucket_count
        return max(sum(loads[rows.buckets.start : rows.buckets.stop]) for rows in self.get_worker_ranges(axis)) / sum(
            loads
        )

    def choose_grid_width(self, rows: AxisPartition, columns: AxisPartition) -> int:
        """Return the width of the process grid that transfers the fewest rows in a product."""
        widths = [width for width in range(1, self.worker_count + 1) if self.worker_count % width == 0]
        return min(widths, key=lambda width: self.count_rows_moved(rows, columns, width))

    def count_rows_moved(self, rows: AxisPartition, columns: AxisPartition, grid_width: int) -> int:
        """Count the rows that one product transfers: inputs along grid columns, and partial sums along grid rows."""
        return columns.size * (self.worker_count // grid_width - 1) + rows.size * (grid_width - 1)

    def _list_first_blocks(self, block_count: int) -> list[int]:
        """Return the index of each worker's first block, followed by `block_count`."""
        return [-(-worker * block_count // self.worker_count) for worker in range(self.worker_count + 1)]
