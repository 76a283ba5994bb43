"""An eager, single-block counterpart of `Tall`, for matrices that one task holds in memory."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._typing import Array
from ..runtime.partitioning import MAX_BUCKET_ROWS, AxisPartition, RowRange
from .execution.plan import BlockRows, Merge


class LocalMatrix:
    """A tall matrix of one block. It accepts the same block functions as `Tall`, and runs them immediately."""

    def __init__(self, array: Array, rows: RowRange) -> None:
        self.array = array
        self.rows = rows

    @classmethod
    def from_array(cls, array: Array) -> LocalMatrix:
        """Wrap a 2-D `array` whose rows do not belong to a graph axis."""
        (rows,) = AxisPartition(len(array), MAX_BUCKET_ROWS).split(1)
        return cls(array, rows)

    @property
    def axis(self) -> AxisPartition:
        return self.rows.axis

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def map(self, function: Callable[..., Array], *arguments: Any, **_: Any) -> LocalMatrix:
        """Return `function(block, *arguments)` as a matrix. The `width` and `dtype` hints of `Tall.map` are ignored."""
        return LocalMatrix(self.reduce(function, *arguments), self.rows)

    def reduce(self, function: Callable[..., Any], *arguments: Any, merge: Merge | None = operator.add) -> Any:
        """Return `function(block, *arguments)`, in a one-element list if `merge` is None."""
        block_arguments = [
            argument.array if type(argument) is LocalMatrix else self.rows if argument is BlockRows else argument
            for argument in arguments
        ]
        result = function(self.array, *block_arguments)
        return [result] if merge is None else result

    def __matmul__(self, coefficients: Array) -> LocalMatrix:
        return LocalMatrix(self.array @ coefficients, self.rows)

    def __sub__(self, other: LocalMatrix) -> LocalMatrix:
        return LocalMatrix(self.array - other.array, self.rows)
