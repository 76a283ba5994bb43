"""Matrix-free linear operators that multiply tall matrices."""

import functools
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from .._typing import Array
from ..engine import Session, Tall, Tiles, combine, inner, multiply_chain, multiply_tiles, sum_columns
from ..runtime.partitioning import AxisPartition, RowRange


class Operator(Protocol):
    """A linear map from tall matrices over `columns` to tall matrices over `rows`."""

    @property
    def session(self) -> Session: ...

    @property
    def rows(self) -> AxisPartition: ...

    @property
    def columns(self) -> AxisPartition: ...

    @property
    def symmetric(self) -> bool: ...

    @property
    def T(self) -> Operator: ...

    def __matmul__(self, x: Tall) -> Tall: ...


@dataclass(frozen=True, eq=False)
class SparseOperator:
    """The operator diag(row_scale) A diag(column_scale), where `tiles` stores A and `transposed_tiles` stores Aᵀ."""

    session: Session
    tiles: Tiles
    transposed_tiles: Tiles
    row_scale: Tall | None = None
    column_scale: Tall | None = None
    _scale_cache: dict[Any, Tall] = field(default_factory=dict)  # keyed by (scale, dtype); shared with `T`

    @property
    def rows(self) -> AxisPartition:
        return self.tiles.rows

    @property
    def columns(self) -> AxisPartition:
        return self.tiles.columns

    @property
    def symmetric(self) -> bool:
        return self.tiles == self.transposed_tiles and self.row_scale is self.column_scale

    @property
    def T(self) -> SparseOperator:
        return SparseOperator(
            self.session, self.transposed_tiles, self.tiles, self.column_scale, self.row_scale, self._scale_cache
        )

    def with_scales(self, row_scale: Tall | None, column_scale: Tall | None) -> SparseOperator:
        """Return an operator on the same tiles, with `row_scale` and `column_scale` replacing the current scales."""
        return SparseOperator(self.session, self.tiles, self.transposed_tiles, row_scale, column_scale)

    def __matmul__(self, x: Tall) -> Tall:
        row_scale = self._cast_scale(self.row_scale, x.dtype)
        column_scale = self._cast_scale(self.column_scale, x.dtype)
        return multiply_tiles(self.tiles, x, row_scale, column_scale)

    def multiply_gram(self, x: Tall) -> Tall:
        """Return `self.T @ (self @ x)`, keeping the intermediate product in the kernels' packed layout."""
        column_scale = self._cast_scale(self.column_scale, x.dtype)
        squared_row_scale = self._cast_scale(self._squared_row_scale, x.dtype)
        return multiply_chain(x, column_scale, [(self.tiles, squared_row_scale), (self.transposed_tiles, column_scale)])

    @functools.cached_property
    def _squared_row_scale(self) -> Tall | None:
        return None if self.row_scale is None else self.row_scale * self.row_scale

    def _cast_scale(self, scale: Tall | None, dtype: np.dtype[Any]) -> Tall | None:
        """Return `scale` as `dtype`, cached so that its blocks are converted only once."""
        return None if scale is None else self._scale_cache.setdefault((scale, dtype), scale.astype(dtype))


@dataclass(frozen=True, eq=False)
class OperatorWrapper:
    """Base class of operators that are defined in terms of a `base` operator, whose session and axes they forward."""

    base: Operator

    @property
    def session(self) -> Session:
        return self.base.session

    @property
    def rows(self) -> AxisPartition:
        return self.base.rows

    @property
    def columns(self) -> AxisPartition:
        return self.base.columns


@dataclass(frozen=True, eq=False)
class CenteredOperator(OperatorWrapper):
    """The operator (I − 11ᵀ/n) L (I − 11ᵀ/d): the `base` L minus its row and column means, plus its overall mean."""

    @property
    def symmetric(self) -> bool:
        return self.base.symmetric

    @property
    def T(self) -> CenteredOperator:
        return CenteredOperator(self.base.T)

    def __matmul__(self, x: Tall) -> Tall:
        return _subtract_column_means(self.base @ _subtract_column_means(x))

    def compute_mean_norm(self) -> float:
        """Return the maximum of the spectral norms of the row mean matrix and the column mean matrix of `base`."""
        norms = []
        for operator in [self.base] if self.symmetric else [self.base, self.base.T]:
            means = compute_row_means(operator)
            norms.append(np.sqrt(inner([means], [means]).item() * operator.columns.size))
        return float(max(norms))


@dataclass(frozen=True, eq=False)
class SymmetricOperator(OperatorWrapper):
    """Base class of symmetric operators whose rows and columns are both the columns of `base`."""

    symmetric = True

    @property
    def rows(self) -> AxisPartition:
        return self.columns

    @property
    def T(self) -> Any:
        return self


@dataclass(frozen=True, eq=False)
class GramOperator(SymmetricOperator):
    """The operator MᵀM, for the `base` M."""

    def __matmul__(self, x: Tall) -> Tall:
        if isinstance(self.base, SparseOperator):
            return self.base.multiply_gram(x)
        return self.base.T @ (self.base @ x)


@dataclass(frozen=True, eq=False)
class DeflatedOperator(SymmetricOperator):
    """The operator (I − VVᵀ) S (I − VVᵀ), for a symmetric `base` S and orthonormal `locked_vectors` V."""

    locked_vectors: Tall

    def __matmul__(self, x: Tall) -> Tall:
        return self._deflate_block(self.base @ self._deflate_block(x))

    def _deflate_block(self, x: Tall) -> Tall:
        """Project `x` onto the orthogonal complement of `locked_vectors`."""
        # Project twice, because the locked eigenvalues amplify the rounding error of a single projection.
        for _ in range(2):
            overlap = inner([self.locked_vectors], [x])
            x = combine([self.locked_vectors, x], np.vstack([-overlap, np.eye(x.width)]))
        return x


def compute_row_means(operator: Operator) -> Tall:
    """Return the mean of each row of `operator`, as one column."""
    return operator @ build_constant_column(operator.session, operator.columns, 1 / operator.columns.size)


def build_constant_column(session: Session, axis: AxisPartition, value: float) -> Tall:
    """Return a float64 column over `axis` in which every entry is `value`."""
    return Tall.build(session, axis, _build_constant_block, value, width=1, dtype=np.float64)


def compute_inverse_sqrt(degrees: Array, tau: float) -> Array:
    """Return 1/√(`degrees` + `tau`) for one block, with 0 where the sum is 0."""
    regularized_degrees = degrees + tau
    return np.divide(
        1, np.sqrt(regularized_degrees), out=np.zeros_like(regularized_degrees), where=regularized_degrees > 0
    )


def _build_constant_block(rows: RowRange, value: float) -> Array:
    return np.full((rows.size, 1), value, np.float64)


def _subtract_column_means(x: Tall) -> Tall:
    return x - x.reduce(sum_columns) / x.axis.size
