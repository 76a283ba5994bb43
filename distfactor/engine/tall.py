"""Tall matrices: one row per node and one column per vector, partitioned into row blocks stored on the workers.

Operations are lazy, and only build expressions. Requesting a reduction, such as an inner product, evaluates
everything that it depends on, fused, in one round trip.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._typing import Array
from ..kernels import dense
from ..kernels.buffers import empty
from ..runtime.partitioning import AxisPartition, RowRange
from .execution.plan import BlockRows, Expression, Merge
from .session import Session


class Tall:
    """A lazy, row-partitioned tall-skinny matrix.

    Blocks are 2-D arrays, preferably column-major. Block functions must not modify their input blocks.
    """

    __array_ufunc__ = None  # makes NumPy defer `array * tall` to `__rmul__`

    def __init__(self, session: Session, expression: Expression, width: int, dtype: DTypeLike) -> None:
        self.session = session
        self.expression = expression
        self.width = width
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        session.register_matrix(self)

    @classmethod
    def build(
        cls,
        session: Session,
        axis: AxisPartition,
        function: Callable[..., Array],
        *arguments: Any,
        width: int,
        dtype: DTypeLike,
    ) -> Tall:
        """Create a matrix whose block for the `RowRange` `rows` is `function(rows, *arguments)`."""
        return cls(session, Expression(axis, function, (BlockRows, *to_expressions(arguments))), width, dtype)

    @classmethod
    def random(cls, session: Session, axis: AxisPartition, width: int, seed: int, dtype: DTypeLike) -> Tall:
        """Create a random matrix whose values depend on `seed`, but not on the block size."""
        return cls.build(session, axis, _generate_random_block, width, seed, dtype, width=width, dtype=dtype)

    @classmethod
    def from_array(cls, session: Session, axis: AxisPartition, array: Array) -> Tall:
        """Wrap `array` as a matrix over `axis`. On a cluster, every worker receives a copy of the entire array."""
        return cls.build(session, axis, _slice_rows, array, width=array.shape[1], dtype=array.dtype)

    @property
    def axis(self) -> AxisPartition:
        return self.expression.axis

    @property
    def shape(self) -> tuple[int, int]:
        return self.axis.size, self.width

    def map(
        self, function: Callable[..., Array], *arguments: Any, width: int | None = None, dtype: DTypeLike | None = None
    ) -> Tall:
        """Return the matrix with blocks `function(block, *arguments)`. `width` and `dtype` default to this matrix's.

        `Tall` arguments are replaced by their blocks, and the class `BlockRows` by the block's `RowRange`.
        """
        expression = self._build_expression(function, arguments)
        return Tall(self.session, expression, self.width if width is None else width, dtype or self.dtype)

    def defer_reduce(
        self, function: Callable[..., Any], *arguments: Any, merge: Merge | None = operator.add
    ) -> Reduction:
        """Return the lazy reduction of `function` over the blocks. `compute` evaluates several in one round trip."""
        return Reduction(self.session, self._build_expression(function, arguments), merge)

    def reduce(self, function: Callable[..., Any], *arguments: Any, merge: Merge | None = operator.add) -> Any:
        """Call `function` on each block as `map` does, and return the results, combined by `merge` or as a list."""
        return compute(self.defer_reduce(function, *arguments, merge=merge))[0]

    def to_array(self) -> Array:
        """Collect the entire matrix in this process. Use it only in in-process sessions and tests."""
        return np.concatenate(self.reduce(np.asarray, merge=None))

    def mark_transient(self) -> Tall:
        """Mark this matrix as replaced in the next iteration, so that its blocks spill last. Returns `self`."""
        self.expression.is_persistent = False
        return self

    def astype(self, dtype: DTypeLike) -> Tall:
        return self if self.dtype == dtype else self.map(np.asfortranarray, dtype, dtype=dtype)

    def slice_columns(self, start: int, stop: int) -> Tall:
        stop = min(stop, self.width)
        return self if stop - start == self.width else self.map(_slice_columns, start, stop, width=stop - start)

    def __matmul__(self, coefficients: Array) -> Tall:
        return combine([self], coefficients)

    def __add__(self, other: Any) -> Tall:
        return self._map_ufunc(np.add, other)

    def __sub__(self, other: Any) -> Tall:
        return self._map_ufunc(np.subtract, other)

    def __mul__(self, other: Any) -> Tall:
        return self._map_ufunc(np.multiply, other)

    def __truediv__(self, other: Any) -> Tall:
        return self._map_ufunc(np.divide, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def _map_ufunc(self, ufunc: np.ufunc, other: Any) -> Tall:
        """Broadcast `ufunc` with `other`: a `Tall`, a row vector or a scalar. The result keeps this matrix's dtype."""
        width = other.width if isinstance(other, Tall) else np.size(other)
        return self.map(_apply_ufunc, ufunc, other, width=max(self.width, width))

    def _build_expression(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Expression:
        """Return the expression `function(block, *arguments)`, or raise `ValueError` if the partitionings differ."""
        axis = self.expression.axis
        expression = Expression(axis, function, [self.expression, *to_expressions(arguments)])
        for parent in expression.parents:
            if parent.axis is not axis and parent.axis != axis:
                raise ValueError(f"Tall matrices must share one partitioning, but got {axis} and {parent.axis}.")
        return expression


class Reduction:
    """A lazy reduction over blocks. It does not retain its input blocks, so compute it in the next round trip."""

    def __init__(self, session: Session, expression: Expression, merge: Merge | None) -> None:
        self.session = session
        self.expression = expression
        self.merge = merge


def compute(*reductions: Reduction) -> list[Any]:
    """Evaluate `reductions` in one round trip."""
    return reductions[0].session.evaluate({reduction.expression: reduction.merge for reduction in reductions})


def defer_inner(left: Sequence[Tall], right: Sequence[Tall]) -> Reduction:
    """Return `hstack(left).T @ hstack(right)` as a lazy float64 reduction."""
    return left[0].defer_reduce(_compute_block_inner, *left[1:], *right, len(left))


def inner(left: Sequence[Tall], right: Sequence[Tall]) -> Array:
    """Compute `hstack(left).T @ hstack(right)` in float64."""
    return compute(defer_inner(left, right))[0]


def combine(matrices: Sequence[Tall], coefficients: Array) -> Tall:
    """Return `hstack(matrices) @ coefficients`, without materializing the stack."""
    dtype = np.result_type(np.float32, *(matrix.dtype for matrix in matrices))
    return matrices[0].map(_combine_blocks, *matrices[1:], coefficients, width=coefficients.shape[1], dtype=dtype)


def hstack(matrices: Sequence[Tall]) -> Tall:
    """Concatenate the columns of `matrices`."""
    if len(matrices) == 1:
        return matrices[0]
    dtype = np.result_type(*(matrix.dtype for matrix in matrices))
    return matrices[0].map(_stack_blocks, *matrices[1:], width=sum(matrix.width for matrix in matrices), dtype=dtype)


def column_dots(left: Array, right: Array) -> Array:
    """Return the float64 dot product of each column of `left` with the same column of `right`. A block function."""
    panels = [slice(start, start + 4) for start in range(0, left.shape[1], 4)]
    return np.concatenate([dense.inner([left[:, panel]], [right[:, panel]]).diagonal() for panel in panels])


def sum_columns(block: Array) -> Array:
    """Return the float64 sum of each column of `block`. A block function."""
    return block.sum(axis=0, dtype=np.float64)


def to_expressions(arguments: Sequence[Any]) -> list[Any]:
    """Replace each `Tall` in `arguments` by its expression."""
    return [argument.expression if type(argument) is Tall else argument for argument in arguments]


def _generate_random_block(rows: RowRange, width: int, seed: int, dtype: DTypeLike) -> Array:
    return dense.generate_random_block(rows.start, rows.stop, width, seed, dtype)


def _slice_rows(rows: RowRange, array: Array) -> Array:
    return np.asfortranarray(array[rows.start : rows.stop])


def _slice_columns(block: Array, start: int, stop: int) -> Array:
    return block[:, start:stop]


def _apply_ufunc(block: Array, ufunc: np.ufunc, other: Any) -> Array:
    """Return `ufunc(block, other)` as a column-major array with the dtype of `block`."""
    other = np.asarray(other, block.dtype)
    return ufunc(block, other, out=empty(np.broadcast_shapes(block.shape, other.shape), block.dtype, "F"))


def _compute_block_inner(*arguments: Any) -> Array:
    """Return leftᵀ right for one row block. `arguments` is the left blocks, the right blocks, and the left count."""
    *blocks, left_count = arguments
    return dense.inner(blocks[:left_count], blocks[left_count:])


def _combine_blocks(*arguments: Array) -> Array:
    """Return `hstack(blocks) @ coefficients`, where `arguments` is `(*blocks, coefficients)`."""
    return dense.combine_columns(arguments[:-1], arguments[-1])


def _stack_blocks(*blocks: Array) -> Array:
    """Concatenate the columns of `blocks`."""
    return np.concatenate([block.T for block in blocks]).T
