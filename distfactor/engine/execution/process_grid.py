"""The two-dimensional process grid of a pass over tiles.

Each worker holds the tiles at the intersection of its grid row's row blocks and its grid column's column blocks.
Inputs are therefore sent only along grid columns, and partial results only along grid rows.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np

from ...kernels.spmm import PANEL_WIDTH
from ...kernels.tile_block import TileBlock
from ...runtime.partitioning import RowRange, split_evenly
from ..tile_store import Tiles
from .block_store import BlockStore
from .placement import Placement
from .plan import BlockOperation, Merge

SEND_THREAD_COUNT = 2  # for each session of a worker
MAX_PRODUCT_ROW_BYTES = 8 * PANEL_WIDTH  # narrow rows need less, even with the buffer of propagation blocking

# Called with (peer index, key, block index, value). Puts the value in the peer's block store, possibly later.
SendBlock = Callable[[int, Hashable, int, Any], None]


class ColumnBlock(NamedTuple):
    """A range of a fold's columns, and where the block store has the block of each column input for it."""

    columns: RowRange
    keys: Sequence[Hashable]
    block_index: int


def fold_column_blocks(
    operation: BlockOperation,
    store: BlockStore,
    tile_block: TileBlock,
    column_blocks: Sequence[ColumnBlock],
    arguments: Sequence[Any],
) -> Any:
    """Fold `operation` over `column_blocks`, and return its state. `arguments` are those after the column inputs."""
    assert operation.tile_fold is not None
    state = None
    if not operation.tile_fold.is_product:
        for columns, keys, block_index in column_blocks:
            state = operation.function(
                state, tile_block, columns, *(store.get_block(key, block_index) for key in keys), *arguments
            )
        return state
    blocks = []
    for columns, (key,), block_index in sorted(column_blocks, key=lambda block: block.columns.buckets.start):
        blocks.append((columns, store.get_block(key, block_index)))
        if store.is_spilled(key, block_index):  # a memory map counts as memory, so only one is open at a time
            state = operation.function(state, tile_block, blocks, *arguments)
            blocks.clear()
    return operation.function(state, tile_block, blocks, *arguments) if blocks else state


class TileCache:
    """The tiles of a worker's row blocks, which `load_block` loads into `store` on first use."""

    def __init__(self, store: BlockStore, block_count: int, load_block: Callable[[int], TileBlock]) -> None:
        self._store = store
        self._load_block = load_block
        self._locks = [threading.Lock() for _ in range(block_count)]

    def get_block(self, block_index: int) -> TileBlock:
        with self._locks[block_index]:  # the folds of two stages may request this block concurrently
            if not self._store.has_block(self, block_index):
                self._store.put_block(self, block_index, self._load_block(block_index), is_persistent=True)
        return self._store.get_block(self, block_index)


class GridCell:
    """One worker's position in the process grid of a matrix: its peers, and the tiles that it multiplies."""

    def __init__(self, tiles: Tiles, placement: Placement, worker_index: int, store: BlockStore) -> None:
        self.placement = placement
        self.worker_index = worker_index
        self.store = store
        self._tiles = tiles
        self.row_blocks = placement.get_blocks(tiles.rows)
        self.column_blocks = placement.get_blocks(tiles.columns)
        self._tile_cache = TileCache(store, len(self.row_blocks), self._load_tile_block)
        grid_width = placement.choose_grid_width(tiles.rows, tiles.columns)
        peers = [peer for peer in range(placement.worker_count) if peer != worker_index]
        self.row_peers = [peer for peer in peers if peer // grid_width == worker_index // grid_width]
        self.column_peers = [peer for peer in peers if peer % grid_width == worker_index % grid_width]
        self.peer_block_groups = self._group_peer_blocks(worker_index - worker_index % grid_width, grid_width)
        self._group_by_first_block = {group.start: group for group in self.peer_block_groups}
        # Local column blocks come first, so that they are processed while those of the peers are in transit.
        self.column_block_indices = placement.list_owned_blocks(
            [worker_index, *self.column_peers], len(self.column_blocks)
        )

    def get_tile_block(self, block_index: int) -> TileBlock:
        """Return this cell's tiles in the local row block, or the group of peers' blocks, at `block_index`."""
        return self._tile_cache.get_block(block_index)

    def _group_peer_blocks(self, first_worker: int, grid_width: int) -> list[range]:
        """Divide the row blocks of the row peers into ranges, each of which is one task.

        A product scans its input once for each task, and a block has only 1 / `grid_width` of its rows' entries here.
        """
        placement = self.placement
        peer_ranges = [range(first_worker, self.worker_index), range(self.worker_index + 1, first_worker + grid_width)]
        block_lists = [placement.list_owned_blocks(workers, len(self.row_blocks)) for workers in peer_ranges]
        max_sum_bytes = MAX_PRODUCT_ROW_BYTES * max(1, *(rows.size for rows in self.row_blocks))
        max_length = min(
            grid_width,
            placement.resources.block_bytes // max_sum_bytes,
            sum(map(len, block_lists)) // placement.resources.thread_count,
        )
        return [
            range(blocks[0] + positions.start, blocks[0] + positions.stop)
            for blocks in block_lists
            if blocks
            for positions in split_evenly(len(blocks), -(-len(blocks) // max(1, max_length)))
        ]

    def _load_tile_block(self, block_index: int) -> TileBlock:
        column_ranges = [range(self._tiles.columns.bucket_count)]
        if self.row_peers:
            worker_columns = self.placement.get_worker_ranges(self._tiles.columns)
            column_ranges = [worker_columns[worker].buckets for worker in [self.worker_index, *self.column_peers]]
        last_index = self._group_by_first_block.get(block_index, [block_index])[-1]
        buckets = range(self.row_blocks[block_index].buckets.start, self.row_blocks[last_index].buckets.stop)
        return self._tiles.load(RowRange(self._tiles.rows, buckets), column_ranges)


class GridFold:
    """One worker's part of one tile fold: it exchanges inputs and partial results with the peers of its `cell`."""

    def __init__(self, cell: GridCell, operation: BlockOperation, send_block: SendBlock) -> None:
        assert operation.tile_fold is not None
        self.cell = cell
        self.operation = operation
        self._tile_fold = operation.tile_fold
        self._store = cell.store
        self._send_block = send_block
        positions = range(self._tile_fold.column_input_count)
        self._column_blocks = [
            ColumnBlock(
                cell.column_blocks[index], [self._get_input_key(position, index) for position in positions], index
            )
            for index in cell.column_block_indices
        ]

    def send_inputs(self, send_pool: Executor) -> list[Future[None]]:
        """Start sending this worker's input blocks to the peers that read them, and return the transfers."""
        cell = self.cell
        transfers = []
        for position, key in self.operation.input_keys.items():
            is_column_input = position < self._tile_fold.column_input_count
            peers = cell.column_peers if is_column_input else cell.row_peers
            blocks = cell.column_blocks if is_column_input else cell.row_blocks
            if peers:
                transfers += [
                    send_pool.submit(self._send_input, peer, position, key, block_index)
                    for block_index in cell.placement.list_owned_blocks([cell.worker_index], len(blocks))
                    for peer in peers
                ]
        return transfers

    def send_partial_results(self, block_indices: range) -> None:
        """Fold this worker's tiles in one of `peer_block_groups`, and send each block's state to its owner."""
        cell = self.cell
        tile_block = cell.get_tile_block(block_indices.start)
        sums = self._fold_tiles(tile_block, block_indices.start) if self._tile_fold.is_product else None
        for index in block_indices:
            rows = cell.row_blocks[index]
            if sums is None:
                state = self._fold_tiles(tile_block.slice_rows(rows), index)
            else:
                state = sums[rows.start - tile_block.rows.start : rows.stop - tile_block.rows.start]
            owner = cell.placement.get_owner(index, len(cell.row_blocks))
            self._send_block(owner, self._format_partial_result_key(cell.worker_index), index, state)

    def compute_block(self, block_index: int) -> Any:
        """Fold this worker's tiles in its row block `block_index`, and merge in the states from its row peers."""
        state = self._fold_tiles(self.cell.get_tile_block(block_index), block_index)
        for peer in self.cell.row_peers:
            peer_state = self._store.get_block(self._format_partial_result_key(peer), block_index)
            if state is None:
                state = peer_state
            elif peer_state is not None:
                state = _merge_states(self._tile_fold.merge, state, peer_state)
        return state

    def get_receive_keys(self) -> list[Hashable]:
        """Return the block store keys under which peers send their inputs and partial results."""
        if self.cell.placement.worker_count == 1:
            return []
        input_keys = map(self._format_input_key, self.operation.input_keys)
        return [*input_keys, *map(self._format_partial_result_key, self.cell.row_peers)]

    def _send_input(self, peer: int, position: int, key: int, block_index: int) -> None:
        """Send block `block_index` of expression `key` to `peer`, as the fold's argument at `position`."""
        try:
            receive_key = self._format_input_key(position)
            self._send_block(peer, receive_key, block_index, self._store.get_block(key, block_index))
        except BaseException as error:
            self._store.close(error)  # aborts the threads that wait for blocks from this peer
            raise

    def _fold_tiles(self, tile_block: TileBlock, block_index: int) -> Any:
        """Fold over `tile_block`, with the row inputs' block `block_index`. Returns None if the cell has no column."""
        column_input_count = self._tile_fold.column_input_count
        arguments = list(self.operation.arguments)
        for position in self.operation.input_keys:
            if position >= column_input_count:
                arguments[position] = self._store.get_block(self._get_input_key(position, block_index), block_index)
        return fold_column_blocks(
            self.operation, self._store, tile_block, self._column_blocks, arguments[column_input_count:]
        )

    def _get_input_key(self, position: int, block_index: int) -> Hashable:
        """Return the block store key of a block of the argument at `position`, which may come from a peer."""
        cell = self.cell
        blocks = cell.column_blocks if position < self._tile_fold.column_input_count else cell.row_blocks
        is_local = cell.placement.get_owner(block_index, len(blocks)) == cell.worker_index
        return self.operation.input_keys[position] if is_local else self._format_input_key(position)

    def _format_input_key(self, position: int) -> str:
        return f"input-{self.operation.key}-{position}"

    def _format_partial_result_key(self, sender: int) -> str:
        return f"fold-{self.operation.key}-{sender}"


def _merge_states(merge: Merge, state: Any, peer_state: Any) -> Any:
    """Return `merge(state, peer_state)`. A ufunc overwrites `state`, because a new array would cause page faults."""
    if isinstance(merge, np.ufunc) and isinstance(state, np.ndarray) and state.flags.writeable:
        return merge(state, peer_state, out=state)
    return merge(state, peer_state)
