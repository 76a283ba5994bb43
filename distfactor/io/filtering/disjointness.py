"""A test of whether two sets of filters can select the same row."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from ...errors import InputError
from .filters import ORDERINGS, Filter
from .predicates import select_values


def are_disjoint(left_filters: Sequence[Filter], right_filters: Sequence[Filter]) -> bool:
    """Return True only if no row can pass both `left_filters` and `right_filters`."""
    for left, right in product(left_filters, right_filters):
        with suppress(InputError):  # literals that cannot be compared prove nothing
            if left.column == right.column and (_excludes(left, right) or _excludes(right, left)):
                return True
    return False


def _excludes(condition: Filter, other: Filter) -> bool:
    """Return whether the literals of `condition` prove that none of the values that it accepts passes `other`."""
    if condition.comparison in ORDERINGS:
        if {condition.comparison[0], other.comparison[0]} != {"<", ">"}:
            return False
    elif condition.is_negated:
        return False
    return not select_values(other, list(map(str, condition.literals)))
