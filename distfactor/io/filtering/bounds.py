"""Evaluation of filters on the statistics of a file, without reading its rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from .filters import ORDERINGS, Filter
from .predicates import compute_mask


class ColumnBounds(NamedTuple):
    """The statistics of one column of a file."""

    extremes: pa.Array  # a lower and an upper bound of the non-null values
    may_have_nulls: bool

    @property
    def is_constant(self) -> bool:
        """Whether all non-null values are equal. The bounds of floats omit NaN, so they do not show that."""
        return not pa.types.is_floating(self.extremes.type) and self.extremes[0].equals(self.extremes[1])

    @property
    def is_ordered(self) -> bool:
        """Whether filters order the values as the bounds do. They compare strings as dates or as numbers."""
        return pa.types.is_integer(self.extremes.type) or pa.types.is_temporal(self.extremes.type)


def simplify_filters(filters: Sequence[Filter], bounds: Mapping[str, ColumnBounds]) -> list[Filter] | None:
    """Return the `filters` that may reject a row of a file with the column `bounds`, or None if no row can pass."""
    remaining_filters = []
    for condition in filters:
        column_bounds = bounds.get(condition.column)
        passes = None if column_bounds is None else _evaluate_on_bounds(condition, column_bounds)
        if passes is False:
            return None
        if passes is None or bounds[condition.column].may_have_nulls:
            remaining_filters.append(condition)
    return remaining_filters


def _evaluate_on_bounds(condition: Filter, bounds: ColumnBounds) -> bool | None:
    """Return whether all values within `bounds` pass `condition` (True) or fail it (False), or else None."""
    if not (bounds.is_constant or (bounds.is_ordered and condition.comparison in ORDERINGS)):
        return None
    passes_lower, passes_upper = map(bool, compute_mask(condition, bounds.extremes).to_pylist())
    return passes_lower if passes_lower == passes_upper else None
