"""The expression graph of tall matrices, and its translation into a plan that each worker executes on its blocks."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from ...runtime.partitioning import AxisPartition
from ..tile_store import Tiles

Merge = Callable[[Any, Any], Any]  # combines two partial results
PlanOutputs = dict[int, dict[int, Any]]  # one worker's results, by expression key and then by block index

_key_counter = itertools.count()


class BlockRows:
    """A placeholder argument of block functions: the class itself is replaced by the block's `RowRange`."""


@dataclass(frozen=True)
class TileFold:
    """Marks an operation as a pass over `tiles`, which folds over the column blocks for each row block."""

    tiles: Tiles
    column_input_count: int  # the number of leading arguments that are partitioned like the columns of `tiles`
    merge: Merge  # combines the fold states of two workers
    # A product takes a list of `(columns, block)` for its only input, and its state has a row for each row of tiles.
    is_product: bool = False


class BlockOperation(NamedTuple):
    """The part of an `Expression` that is sent to the workers: a function to call for each block."""

    key: int
    function: Any
    arguments: list[Any]  # constant arguments, with None at the positions in `input_keys`
    input_keys: dict[int, int]  # maps an argument position to the key of the expression whose block goes there
    tile_fold: TileFold | None


class Expression:
    """A node of the lazy expression graph. Its lineage starts from files, so lost blocks can be recomputed."""

    __slots__ = ("axis", "is_persistent", "key", "operation", "parents")

    def __init__(
        self, axis: AxisPartition, function: Any, arguments: Sequence[Any], tile_fold: TileFold | None = None
    ) -> None:
        self.axis = axis
        self.key = next(_key_counter)
        self.is_persistent = True
        self.set_operation(function, arguments, tile_fold)

    def set_operation(self, function: Any, arguments: Sequence[Any] = (), tile_fold: TileFold | None = None) -> None:
        """Define each block as `function(*arguments)`, where an `Expression` argument stands for its block."""
        self.parents: list[Expression] = []
        constants = list(arguments)
        input_keys = {}
        for position, argument in enumerate(arguments):
            if type(argument) is Expression:
                self.parents.append(argument)
                constants[position] = None
                input_keys[position] = argument.key
        self.operation = BlockOperation(self.key, function, constants, input_keys, tile_fold)


@dataclass
class Stage:
    """Fused operations with no dependency between blocks, so that one task applies all of them to a block."""

    axis: AxisPartition
    level: int  # the length of the chain of tile folds that must finish first
    operations: list[BlockOperation] = field(default_factory=list)
    stored_keys: set[int] = field(default_factory=set)  # results of this stage that are needed after it
    released_keys: list[int] = field(default_factory=list)  # stored results that this stage is the last to read


@dataclass
class ExecutionPlan:
    """The work of one round trip, which every worker executes on the blocks that it owns."""

    stages: list[Stage]
    persistent_keys: set[int]  # results that outlive this plan and the solver's next iteration
    output_merges: dict[int, Merge | None]  # each output's merge function, or None for per-block results
    dropped_keys: list[int]  # results of earlier plans that are no longer needed


def collect_lineage(targets: Iterable[Expression], stored_keys: Collection[int]) -> tuple[list[Expression], set[int]]:
    """Return the expressions to compute for `targets`, in topological order, and the `stored_keys` that they read."""
    pending: dict[int, Expression] = {}
    used_keys: set[int] = set()
    stack = list(targets)
    while stack:
        expression = stack.pop()
        if expression.key in stored_keys:
            used_keys.add(expression.key)
        elif expression.key not in pending:
            pending[expression.key] = expression
            stack += expression.parents
    return [pending[key] for key in sorted(pending)], used_keys


def build_stages(expressions: list[Expression], retained_keys: set[int], expiring_keys: set[int]) -> list[Stage]:
    """Fuse `expressions` into stages that store `retained_keys`, and release `expiring_keys` after their last use."""
    stages: list[Stage] = []
    producers: dict[int, Stage] = {}
    for expression in expressions:
        operation = expression.operation
        level = 0
        for key in operation.input_keys.values():
            if key in producers:  # a tile fold reads other workers' blocks, so it starts a new level
                level = max(level, producers[key].level + (operation.tile_fold is not None))
        for stage in stages:
            if stage.level == level and (stage.axis is expression.axis or stage.axis == expression.axis):
                break
        else:
            stage = Stage(expression.axis, level)
            stages.append(stage)
        stage.operations.append(operation)
        producers[operation.key] = stage
        if operation.key in retained_keys:
            stage.stored_keys.add(operation.key)

    stages.sort(key=attrgetter("level"))
    last_consumers = {
        key: stage for stage in stages for operation in stage.operations for key in operation.input_keys.values()
    }
    for key, consumer in last_consumers.items():
        if key in producers and producers[key] is not consumer:
            producers[key].stored_keys.add(key)
            if key not in retained_keys:
                consumer.released_keys.append(key)
        elif key in expiring_keys:
            consumer.released_keys.append(key)
    return stages
