"""A session holds the tall matrices of one computation, in this process or on the workers of a Dask cluster."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from ..runtime.partitioning import AxisPartition, RowRange
from ..runtime.progress import log, qualify_with_stage
from ..runtime.threads import limit_blas_threads
from ..storage.temporary_directory import open_local_scratch
from .execution.placement import Placement
from .execution.plan import BlockRows, ExecutionPlan, Expression, Merge, PlanOutputs, build_stages, collect_lineage
from .execution.worker_session import WorkerSession
from .executor import TaskExecutor, limit_threads_to_memory

if TYPE_CHECKING:  # importing `distributed` is slow
    from .dask_backend.session_group import WorkerSessionGroup


class LazyMatrix(Protocol):
    """A user-visible handle on an expression, such as a `Tall`."""

    expression: Expression


class Session:
    """A context manager that evaluates expressions and stores their blocks. Only `save` makes a matrix outlive it.

    Args:
        bucket_bytes: The maximum memory that one operation uses per bucket, tiles included. It sets the block size.
        executor: The task executor. By default it uses the active cluster, or else this process.
        name: The label of the session in messages and on Dask's dashboard.
    """

    def __init__(self, bucket_bytes: int, executor: TaskExecutor | None = None, name: str = "distfactor") -> None:
        self.name = name
        self.executor = executor or TaskExecutor()
        self.passes = 0  # the number of passes over tiles requested so far
        self._bucket_bytes = max(1, bucket_bytes)
        # Not a WeakSet, whose callbacks would suppress a KeyboardInterrupt.
        self._matrix_references: list[weakref.ref[LazyMatrix]] = []
        self._stored_keys: set[int] = set()
        self._local_session: WorkerSession | None = None
        self._remote_sessions: WorkerSessionGroup | None = None
        self._exit_stack = ExitStack()
        self.placement = self._choose_placement()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(limit_blas_threads())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            self._close_worker_sessions()

    @property
    def is_in_process(self) -> bool:
        return self.executor.cluster is None

    def count_free_columns(self, axis: AxisPartition, dtype: DTypeLike) -> int:
        """Return how many `dtype` columns over `axis` fit in a quarter of the workers' block stores."""
        budget_bytes = self.placement.resources.resident_bytes * self.placement.worker_count // 4
        return budget_bytes // (max(1, axis.size) * np.dtype(dtype).itemsize)

    def register_matrix(self, matrix: LazyMatrix) -> None:
        """Retain the blocks of `matrix`, once computed, until it is garbage-collected."""
        self._matrix_references.append(weakref.ref(matrix))

    def list_live_expressions(self) -> list[Expression]:
        """Return the expressions of the registered matrices that are still referenced."""
        matrices = [matrix for reference in self._matrix_references if (matrix := reference()) is not None]
        self._matrix_references = [*map(weakref.ref, matrices)]
        return [matrix.expression for matrix in matrices]

    def evaluate(self, outputs: Mapping[Expression, Merge | None]) -> list[Any]:
        """Compute `outputs` in one round trip. Each result is merged over blocks, or is a list if its merge is None."""
        if self.is_in_process:
            worker_outputs = self._execute_outputs(outputs)
        else:
            from .dask_backend.session_group import retry_on_worker_loss

            worker_outputs = retry_on_worker_loss(lambda: self._execute_outputs(outputs), self._reset_placement)
        results = []
        for expression, merge in outputs.items():
            blocks = {index: value for output in worker_outputs for index, value in output[expression.key].items()}
            values = [blocks[index] for index in sorted(blocks)]
            results.append(values if merge is None else functools.reduce(merge, values))
        return results

    def map_items[Output](self, function: Callable[[Any], Output], items: Sequence[Any]) -> list[Output]:
        """Return `function(item)` for each of `items`, like `TaskExecutor.map`, but in one round trip and no Dask task.

        Use it for a loop of short steps. Every worker receives all `items`, and gets the same range of their indices
        in each call with that many items. `function` must be idempotent, and must not start tasks.
        """
        if self.is_in_process or not items:
            return self.executor.map(self.name, function, items)
        expression = Expression(AxisPartition(len(items), 1), _map_item_range, [BlockRows, function, items])
        (block_outputs,) = self.evaluate({expression: None})
        return [output for outputs in block_outputs for output in outputs]

    def rebalance_if_workers_changed(self) -> None:
        """Redistribute the blocks if workers have joined or left. Blocks are recomputed from the last checkpoint."""
        if self.executor.cluster and self.executor.cluster.has_worker_changes():
            self._reset_placement()
            log.info("The cluster now has %d available workers.", self.executor.resources.worker_count)

    def _execute_outputs(self, outputs: Mapping[Expression, Merge | None]) -> list[PlanOutputs]:
        """Build the execution plan of `outputs`, execute it, and return each worker's results."""
        expressions, used_keys = collect_lineage(outputs, self._stored_keys)
        computed_keys = {expression.key for expression in expressions}
        # Retain the referenced matrices, and the inputs of those that are not computed yet.
        _, needed_keys = collect_lineage(self.list_live_expressions(), self._stored_keys | computed_keys)
        retained_keys = needed_keys & computed_keys
        retained_expressions = [expression for expression in expressions if expression.key in retained_keys]
        plan = ExecutionPlan(
            stages=build_stages(expressions, retained_keys, used_keys - needed_keys),
            persistent_keys={expression.key for expression in retained_expressions if expression.is_persistent},
            output_merges={expression.key: merge for expression, merge in outputs.items()},
            dropped_keys=sorted(self._stored_keys - needed_keys - used_keys),
        )
        worker_outputs = self._execute_plan(plan)
        self._stored_keys = needed_keys
        if self.is_in_process:  # no block can be lost, so the lineage would only accumulate
            for expression in retained_expressions:
                expression.set_operation(None)
        return worker_outputs

    def _execute_plan(self, plan: ExecutionPlan) -> list[PlanOutputs]:
        """Execute `plan` on every worker session. The sessions are opened on first use."""
        if self.executor.cluster is None:
            if self._local_session is None:
                self._local_session = WorkerSession(0, self.placement, self._open_spill_root)
            return [self._local_session.execute_plan(plan)]
        if self._remote_sessions is None:
            from .dask_backend.session_group import WorkerSessionGroup

            self._remote_sessions = WorkerSessionGroup(self.executor.cluster, self.placement)
        return self._remote_sessions.execute_plan(qualify_with_stage(self.name), plan)

    def _open_spill_root(self) -> str:
        """Open a local directory for spill files until the session exits, and return its path."""
        return self._exit_stack.enter_context(open_local_scratch("spill"))

    def _choose_placement(self) -> Placement:
        """Return a placement on the executor's workers, with the thread count limited so that a bucket fits."""
        resources = limit_threads_to_memory(self.executor.resources, self._bucket_bytes, f"The {self.name} session")
        return Placement(resources, self._bucket_bytes)

    def _reset_placement(self) -> None:
        """Drop all blocks, so that they are recomputed from their lineage on the current workers."""
        self._close_worker_sessions()
        self._stored_keys = set()
        if self.executor.cluster:
            # Raises if the scheduler is unreachable, in which case the new executor would run in this process.
            self.executor.cluster.monitor.fetch_status()
        self.executor = TaskExecutor()
        self.placement = self._choose_placement()

    def _close_worker_sessions(self) -> None:
        if self._local_session:
            self._local_session.close()
        if self._remote_sessions:
            self._remote_sessions.close()
        self._local_session = None
        self._remote_sessions = None


def _map_item_range(indices: RowRange, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items[indices.start : indices.stop]]
