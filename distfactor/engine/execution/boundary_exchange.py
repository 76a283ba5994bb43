"""A pass over `ClusteredTiles`, in which a worker receives only the input rows that its tiles read.

Each worker holds the entire stripes of its row blocks. Its *boundary* is the set of other workers' columns in which it
has an entry. It sends each peer its part of that list once, and receives those rows in every pass. Its tiles are
renumbered to a local column axis, which has its own columns and the boundary in their original order.
"""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...kernels.buffers import empty, take_rows
from ...kernels.tile_block import TileBlock
from ...runtime.partitioning import AxisPartition, RowRange
from ...runtime.threads import run_parallel
from ..tile_store import ClusteredTiles
from .block_store import BlockStore
from .column_compaction import compact_columns, list_columns, sort_unique
from .placement import Placement
from .plan import BlockOperation
from .process_grid import (
    MAX_PRODUCT_ROW_BYTES,
    SEND_THREAD_COUNT,
    ColumnBlock,
    SendBlock,
    TileCache,
    fold_column_blocks,
)


class _InputSegment(NamedTuple):
    """A range of the local column axis: a block of this worker, or one message from the peer `sender`."""

    sender: int
    block_index: int  # the index of the block, or the index of the message
    columns: RowRange


class _Message(NamedTuple):
    """The input rows that one transfer sends to `peer`."""

    peer: int
    message_index: int  # among the messages to `peer`
    row_indices: Array  # sorted, and all local


class BoundaryCell:
    """One worker's stripes of a matrix, and its boundary. The constructor sends each peer the list of rows it needs.

    Args:
        name: Identifies the cell. It must be equal on all workers.
    """

    def __init__(
        self,
        tiles: ClusteredTiles,
        placement: Placement,
        worker_index: int,
        store: BlockStore,
        send_block: SendBlock,
        name: str,
    ) -> None:
        self.worker_index = worker_index
        self.store = store
        self.peers = [(worker_index + step) % placement.worker_count for step in range(1, placement.worker_count)]
        self._tiles = tiles
        self._name = name
        self._row_blocks = placement.get_blocks(tiles.rows)
        self._tile_cache = TileCache(store, len(self._row_blocks), self._load_tile_block)
        column_blocks = placement.get_blocks(tiles.columns)
        self.local_blocks = {
            index: column_blocks[index] for index in placement.list_owned_blocks([worker_index], len(column_blocks))
        }
        # A message is at most as large as a block, which bounds the memory that one operation needs.
        self._message_rows = max(len(block.buckets) for block in column_blocks) * tiles.columns.bucket_rows
        self._max_batch_rows = placement.resources.block_bytes // (SEND_THREAD_COUNT * MAX_PRODUCT_ROW_BYTES)

        worker_columns = placement.get_worker_ranges(tiles.columns)
        self._local_buckets = worker_columns[worker_index].buckets
        row_block_indices = placement.list_owned_blocks([worker_index], len(self._row_blocks))
        block_boundaries = run_parallel(placement.resources.thread_count, self._list_boundary, row_block_indices)
        boundary = sort_unique(np.concatenate([np.empty(0, np.uint32), *block_boundaries]))
        del block_boundaries
        bounds = np.searchsorted(boundary, np.array([0, *(columns.stop for columns in worker_columns)], np.uint32))
        self._lay_out_columns(bounds)
        store.put_block(self, 0, boundary, is_persistent=True)
        for peer in self.peers:
            send_block(peer, name, worker_index, boundary[bounds[peer] : bounds[peer + 1]])

    def iter_message_batches(self, peers: Sequence[int]) -> Iterator[list[_Message]]:
        """Yield the messages to `peers` in batches that fit in memory, waiting until each has sent its request."""
        batch: list[_Message] = []
        for peer in peers:
            requested_rows = self.store.get_block(self._name, peer)
            for index, start in enumerate(range(0, len(requested_rows), self._message_rows)):
                row_indices = requested_rows[start : start + self._message_rows]
                if batch and len(row_indices) + sum(len(item.row_indices) for item in batch) > self._max_batch_rows:
                    yield batch
                    batch = []
                batch.append(_Message(peer, index, row_indices))
        yield batch

    def get_tile_block(self, block_index: int) -> TileBlock:
        """Return the tiles of row block `block_index`, over the local column axis."""
        return self._tile_cache.get_block(block_index)

    def _list_boundary(self, block_index: int) -> Array:
        """Return the sorted columns of other workers in which row block `block_index` has an entry."""
        local_buckets = self._local_buckets
        remote_ranges = [range(local_buckets.start), range(local_buckets.stop, self._tiles.columns.bucket_count)]
        return list_columns(self._tiles.load(self._row_blocks[block_index], remote_ranges))

    def _lay_out_columns(self, bounds: Array) -> None:
        """Define the local column axis, given the `bounds` of each worker's part of the boundary."""
        bucket_rows = self._tiles.columns.bucket_rows
        bucket_counts = -(-np.diff(bounds) // bucket_rows)  # each worker's part starts a new bucket
        bucket_counts[self.worker_index] = len(self._local_buckets)
        first_buckets = [0, *bucket_counts.cumsum().tolist()]
        self._local_axis = axis = AxisPartition(first_buckets[-1] * bucket_rows, bucket_rows)
        self._boundary_bounds = bounds
        self._boundary_shifts = np.multiply(first_buckets, bucket_rows)[:-1] - bounds[:-1]
        self._bucket_shift = shift = first_buckets[self.worker_index] - self._local_buckets.start
        # Local blocks come first, so that they are processed while the messages are in transit.
        self.segments = [
            _InputSegment(
                self.worker_index, index, axis.get_range(block.buckets.start + shift, block.buckets.stop + shift)
            )
            for index, block in self.local_blocks.items()
        ]
        message_buckets = self._message_rows // bucket_rows
        for peer in reversed(self.peers):  # the order in which the peers send to this worker
            stop = first_buckets[peer + 1]
            for index, start in enumerate(range(first_buckets[peer], stop, message_buckets)):
                self.segments.append(
                    _InputSegment(peer, index, axis.get_range(start, min(start + message_buckets, stop)))
                )

    def _load_tile_block(self, block_index: int) -> TileBlock:
        boundary = self.store.get_block(self, 0)
        shifts = (self._boundary_bounds, self._boundary_shifts)
        tile_block = self._tiles.load_rows(self._row_blocks[block_index])
        return compact_columns(tile_block, self._local_axis, self._local_buckets, self._bucket_shift, boundary, *shifts)


class BoundaryFold:
    """One worker's part of one tile fold on a `BoundaryCell`. Its methods match those of `GridFold`."""

    def __init__(self, cell: BoundaryCell, operation: BlockOperation, send_block: SendBlock) -> None:
        assert operation.tile_fold is not None
        self.operation = operation
        self._cell = cell
        self._column_input_count = operation.tile_fold.column_input_count
        self._send_block = send_block
        positions = range(self._column_input_count)
        self._column_blocks = [
            ColumnBlock(columns, [self._get_input_key(position, sender) for position in positions], index)
            for sender, index, columns in cell.segments
        ]

    def send_inputs(self, send_pool: Executor) -> list[Future[None]]:
        """Start sending each peer the input rows that it has requested, and return the transfers."""
        peers = self._cell.peers
        return [
            send_pool.submit(self._send_rows, peers[index::SEND_THREAD_COUNT]) for index in range(SEND_THREAD_COUNT)
        ]

    def compute_block(self, block_index: int) -> Any:
        """Fold over all tiles of this worker's row block `block_index`."""
        cell = self._cell
        arguments = list(self.operation.arguments)
        for position, key in self.operation.input_keys.items():
            if position >= self._column_input_count:
                arguments[position] = cell.store.get_block(key, block_index)
        tile_block = cell.get_tile_block(block_index)
        row_arguments = arguments[self._column_input_count :]
        return fold_column_blocks(self.operation, cell.store, tile_block, self._column_blocks, row_arguments)

    def get_receive_keys(self) -> list[Hashable]:
        """Return the block store keys under which peers send their rows."""
        positions = range(self._column_input_count)
        return [self._format_input_key(position, peer) for position in positions for peer in self._cell.peers]

    def _send_rows(self, peers: Sequence[int]) -> None:
        """Send each of `peers` the rows of each column input that it has requested."""
        cell = self._cell
        try:
            for messages in cell.iter_message_batches(peers):
                for position in range(self._column_input_count):
                    key = self._format_input_key(position, cell.worker_index)
                    for message, rows in zip(messages, self._gather_rows(position, messages), strict=True):
                        self._send_block(message.peer, key, message.message_index, rows)
        except BaseException as error:
            cell.store.close(error)  # aborts the threads that wait for blocks from this peer
            raise

    def _gather_rows(self, position: int, messages: Sequence[_Message]) -> list[Array]:
        """Return the rows of the argument at `position` for each of `messages`, fetching each block only once."""
        outputs: list[Array] = []
        for block_index, rows in self._cell.local_blocks.items():
            block = self._cell.store.get_block(self.operation.input_keys[position], block_index)
            outputs = outputs or [empty((len(item.row_indices), block.shape[1]), block.dtype) for item in messages]
            row_bounds = np.array([rows.start, rows.stop], np.uint32)
            for (_, _, row_indices), output in zip(messages, outputs, strict=True):
                span = slice(*row_indices.searchsorted(row_bounds))
                take_rows(block, row_indices[span], rows.start, output[span])
        return outputs

    def _get_input_key(self, position: int, sender: int) -> Hashable:
        is_local = sender == self._cell.worker_index
        return self.operation.input_keys[position] if is_local else self._format_input_key(position, sender)

    def _format_input_key(self, position: int, sender: int) -> str:
        return f"input-{self.operation.key}-{position}-{sender}"
