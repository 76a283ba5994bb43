"""A session's state on one worker: it stores blocks and executes plans on them. An in-process session has only one."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...kernels.buffers import release_unused_memory
from ...runtime.buffer_cache import buffer_cache
from ...runtime.threads import run_parallel
from ..tile_store import ClusteredTiles, Tiles
from .block_store import BlockStore
from .boundary_exchange import BoundaryCell, BoundaryFold
from .placement import Placement
from .plan import BlockOperation, BlockRows, ExecutionPlan, PlanOutputs, Stage
from .process_grid import SEND_THREAD_COUNT, GridCell, GridFold, SendBlock


def _reject_send(peer: int, key: Hashable, block_index: int, value: Any) -> None:
    raise RuntimeError(f"Cannot send block {block_index} to worker {peer}: the session was given no send_block.")


class WorkerSession:
    """The blocks, tiles and send threads of worker `worker_index` in one session."""

    def __init__(
        self,
        worker_index: int,
        placement: Placement,
        get_spill_root: Callable[[], str | None],
        send_block: SendBlock = _reject_send,
        open_stores: set[BlockStore] | None = None,
    ) -> None:
        self.worker_index = worker_index
        self.placement = placement
        transient_fraction = 1 / 2 if placement.worker_count > 1 else 1 / 4  # blocks from peers are transient too
        self.store = BlockStore(placement.resources.resident_bytes, get_spill_root, transient_fraction, open_stores)
        self.send_block = send_block
        self.send_pool = ThreadPoolExecutor(SEND_THREAD_COUNT, "distfactor-send")
        self._grid_cells: dict[Tiles, GridCell] = {}
        self._boundary_cells: dict[Tiles, BoundaryCell] = {}

    def execute_plan(self, plan: ExecutionPlan) -> PlanOutputs:
        """Execute `plan`, and return this worker's blocks of each output. A merged output has one entry."""
        for key in plan.dropped_keys:
            self.store.drop_key(key)
        outputs: PlanOutputs = {key: {} for key in plan.output_merges}
        executions: list[_StageExecution] = []
        previous_marker = None
        for stage in plan.stages:
            executions.append(_StageExecution(self, stage, plan, outputs, previous_marker))
            previous_marker = executions[-1].completion_marker
        # A task waits only for earlier tasks, so all stages can share one FIFO queue without deadlock.
        tasks = [task for execution in executions for task in execution.list_tasks()]
        max_task_count = max((execution.task_count for execution in executions), default=1)
        thread_count = min(self.placement.resources.thread_count, max_task_count)
        on_error = self.store.close if thread_count > 1 or self.placement.worker_count > 1 else None
        with buffer_cache.run_step(self.store.free_bytes):
            run_parallel(thread_count, operator.call, tasks, on_error)
        self.store.drop_key(previous_marker)
        for key, merge in plan.output_merges.items():
            if merge is not None and (block_indices := sorted(outputs[key])):
                merged = functools.reduce(merge, (outputs[key][index] for index in block_indices))
                outputs[key] = {block_indices[0]: merged}
        return outputs

    def create_fold(self, operation: BlockOperation) -> GridFold | BoundaryFold:
        """Return this worker's part of the tile fold `operation`. The first fold over some tiles creates their cell."""
        assert operation.tile_fold is not None
        tiles = operation.tile_fold.tiles
        worker = (self.placement, self.worker_index, self.store)
        if isinstance(tiles, ClusteredTiles) and self.placement.worker_count > 1:
            if tiles not in self._boundary_cells:
                self._boundary_cells[tiles] = BoundaryCell(tiles, *worker, self.send_block, f"boundary-{operation.key}")
            return BoundaryFold(self._boundary_cells[tiles], operation, self.send_block)
        if tiles not in self._grid_cells:
            self._grid_cells[tiles] = GridCell(tiles, *worker)
        return GridFold(self._grid_cells[tiles], operation, self.send_block)

    def close(self) -> None:
        """Free the blocks, stop the send threads, and release unused memory if over 1/32 of the budget was used."""
        # Reallocating released memory is slow, so keep it for the next session if at most 1/32 of the budget is used.
        should_release_memory = self.store.resident_bytes > self.placement.resources.resident_bytes // 32
        self.store.close()
        self.send_pool.shutdown(wait=False, cancel_futures=True)
        buffer_cache.clear()
        if should_release_memory:
            release_unused_memory()


class _StageExecution:
    """One worker's tasks in one stage. The last task to finish drops the blocks that the stage has consumed.

    A tile fold starts as soon as the first block that it reads is present. Other operations may overwrite their inputs,
    so they wait until the previous stage has finished.
    """

    def __init__(
        self,
        session: WorkerSession,
        stage: Stage,
        plan: ExecutionPlan,
        outputs: PlanOutputs,
        previous_marker: str | None,
    ) -> None:
        self._store = session.store
        self._stage = stage
        self._persistent_keys = plan.persistent_keys
        self._outputs = outputs
        self._blocks = session.placement.get_blocks(stage.axis)
        self._previous_marker = previous_marker
        # Completion is signalled through the block store, so that closing it after a failure wakes all waiters.
        self.completion_marker = f"end-{stage.operations[0].key}"
        self._folds = {
            operation.key: session.create_fold(operation) for operation in stage.operations if operation.tile_fold
        }
        folds = self._folds.values()
        self._transfers = [transfer for fold in folds for transfer in fold.send_inputs(session.send_pool)]
        self._last_consumers = {
            key: operation.key for operation in stage.operations for key in operation.input_keys.values()
        }
        # A fold may read any block of its inputs. Other inputs are read by one task, which can drop its block early.
        fold_input_keys = {key for fold in folds for key in fold.operation.input_keys.values()}
        self._early_release_keys = [key for key in stage.released_keys if key not in fold_input_keys]
        self._peer_folds = [
            (fold, group) for fold in folds if isinstance(fold, GridFold) for group in fold.cell.peer_block_groups
        ]
        self._local_block_indices = session.placement.list_owned_blocks([session.worker_index], len(self._blocks))
        self.task_count = len(self._peer_folds) + len(self._local_block_indices)
        self._finished_counter = itertools.count(1)

    def list_tasks(self) -> list[Callable[[], None]]:
        """Return the stage's tasks. Folds for peers come first, because the peers wait for them."""
        peer_tasks = [functools.partial(self._fold_peer_blocks, fold, group) for fold, group in self._peer_folds]
        local_tasks = [functools.partial(self._compute_block, index) for index in self._local_block_indices]
        return [*peer_tasks, *local_tasks] or [self._finish_task]

    def _fold_peer_blocks(self, fold: GridFold, block_indices: range) -> None:
        """Compute this worker's partial results of `fold` for the peers' row blocks `block_indices`, and send them."""
        fold.send_partial_results(block_indices)
        self._finish_task()

    def _compute_block(self, block_index: int) -> None:
        """Run all operations of the stage on one local block, and free each intermediate after its last use."""
        values: dict[int, Any] = {}
        has_waited = False
        for key, function, constants, input_keys, tile_fold in self._stage.operations:
            if tile_fold:
                values[key] = self._folds[key].compute_block(block_index)
            else:
                if not has_waited:
                    self._wait_for_previous_stage()
                    has_waited = True
                arguments = [self._blocks[block_index] if item is BlockRows else item for item in constants]
                for position, input_key in input_keys.items():
                    arguments[position] = (
                        values[input_key] if input_key in values else self._store.get_block(input_key, block_index)
                    )
                values[key] = function(*arguments)
                del arguments
            if key in self._stage.stored_keys:
                self._store.put_block(key, block_index, values[key], is_persistent=key in self._persistent_keys)
            if key in self._outputs:
                self._outputs[key][block_index] = values[key]
            for used_key in (key, *input_keys.values()):
                if self._last_consumers.get(used_key, key) == key:
                    values.pop(used_key, None)
        if not has_waited:
            self._wait_for_previous_stage()
        for key in self._early_release_keys:
            self._store.drop_block(key, block_index)
        self._finish_task()

    def _wait_for_previous_stage(self) -> None:
        if self._previous_marker:
            self._store.get_block(self._previous_marker, 0)

    def _finish_task(self) -> None:
        """Count one finished task. After the last, drop the stage's consumed blocks and signal its completion."""
        if next(self._finished_counter) < self.task_count:
            return
        self._wait_for_previous_stage()
        for transfer in self._transfers:
            transfer.result()
        receive_keys = [key for fold in self._folds.values() for key in fold.get_receive_keys()]
        for key in [*self._stage.released_keys, *receive_keys, self._previous_marker]:
            self._store.drop_key(key)
        self._store.put_block(self.completion_marker, 0, None, is_persistent=False)
