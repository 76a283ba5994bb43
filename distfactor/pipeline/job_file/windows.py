"""Determines the days that a job's filters select, and maps the values of a date column to those days."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...errors import InputError
from ...io.filtering.filters import ORDERINGS, Filter
from ...io.filtering.predicates import compute_mask, select_values
from .dates import DatePlaceholder, expand_placeholders, parse_placeholders

_REFERENCE_DAY_COUNT = 6  # the number of days before the last day, in a window without a lower bound
_MAX_PERIOD_DAYS = 366  # the length in days of a year, the longest period that a date format denotes


@dataclass(frozen=True)
class WindowDay:
    """One day of a `DateWindow`, or one month or year if that is the resolution of the date format."""

    literal: str  # the day, in the filter's date format
    end_literal: str | None  # the literal of the next day, if the filters are inequalities
    is_complete: bool  # whether the day ends before the run's date
    is_required: bool = True  # false if the day is only a reference for the typical row count


@dataclass(frozen=True)
class DateWindow:
    """The days that the filters on one column select."""

    column: str
    days: list[WindowDay]  # in ascending order, if they have an `end_literal`

    def assign_days(self, values: pa.Array, is_partition: bool = False) -> Array:
        """Return the index in `days` of each of the column's `values`, or -1 for a value outside the window."""
        evaluate_filter = _compute_partition_mask if is_partition else compute_mask

        def compare_values(comparison: str, literal: str | None, indices: Array) -> Array:
            """Return a mask of the `values` at `indices` that satisfy `comparison` with `literal`. Nulls are false."""
            mask = evaluate_filter(Filter(self.column, comparison, literal), values.take(indices))
            return np.asarray(mask.fill_null(False).to_numpy(zero_copy_only=False), bool)

        day_indices = np.full(len(values), -1)
        indices = np.arange(len(values))
        if self.days[0].end_literal is None:
            for day_index, day in enumerate(self.days):
                day_indices[compare_values("=", day.literal, indices)] = day_index
            return day_indices
        # Bisect the days, because a column of timestamps may have as many distinct values as rows.
        stack = [(0, len(self.days), indices[compare_values(">=", self.days[0].literal, indices)])]
        while stack:
            start, stop, indices = stack.pop()
            if stop - start == 1:
                day_indices[indices[compare_values("<", self.days[start].end_literal, indices)]] = start
            elif len(indices):
                middle = (start + stop) // 2
                is_in_upper_half = compare_values(">=", self.days[middle].literal, indices)
                stack += [(start, middle, indices[~is_in_upper_half]), (middle, stop, indices[is_in_upper_half])]
        return day_indices


def resolve_filter(text: str, date: datetime.date) -> Filter:
    """Parse the filter `text` for `date`. A date range becomes a list of values."""
    filters = [Filter.parse(expansion) for expansion in expand_placeholders(text, date)]
    if len(filters) == 1:
        return filters[0]
    values = list(dict.fromkeys(value for condition in filters for value in condition.value))
    return Filter(filters[0].column, filters[0].comparison, values)


def find_windows(filter_texts: Sequence[str], date: datetime.date) -> list[DateWindow]:
    """Return a window for each column that `filter_texts` compare with a date placeholder."""
    filters = {text: resolve_filter(text, date) for text in filter_texts}
    windows = []
    for column in dict.fromkeys(condition.column for condition in filters.values()):
        column_filters = {text: condition for text, condition in filters.items() if condition.column == column}
        date_filters = {
            text: condition
            for text, condition in column_filters.items()
            if parse_placeholders(text) and not condition.is_negated
        }
        days = _list_enumerated_days(date_filters, date) or _list_bounded_days(date_filters, date)
        for text, condition in column_filters.items():
            if text not in date_filters or condition.comparison not in ORDERINGS:
                days = [day for day in days if _is_entire_day_selected(condition, day)]
            elif condition.comparison in ("<", ">"):  # a month or year literal may equal the exclusive bound
                days = [day for day in days if day.literal != condition.value]
        if days:
            windows.append(DateWindow(column, days))
    return windows


def is_complete_period(literal: str, placeholder: DatePlaceholder, date: datetime.date) -> bool:
    """Return whether `literal`, an expansion of `placeholder`, denotes a period that ends before `date`."""
    incomplete_offsets = range(max(placeholder.last_offset, 0) + 1)
    return not any(placeholder.format_day(date, offset) in literal for offset in incomplete_offsets)


def _is_entire_day_selected(condition: Filter, day: WindowDay) -> bool:
    """Return whether all of `day` passes the filter `condition`."""
    try:
        return bool(select_values(condition, [day.literal]))
    except InputError:  # `condition` has a time of day, or a wrong type that is rejected when it is applied
        return False


def _list_enumerated_days(filters: dict[str, Filter], date: datetime.date) -> list[WindowDay]:
    """Return the days in the `=` and `in` conditions of `filters`, which is keyed by unexpanded filter text."""
    days = {}
    for text, condition in filters.items():
        if condition.comparison not in ORDERINGS:
            placeholders = parse_placeholders(text)
            for literal in condition.literals:
                is_complete = all(is_complete_period(literal, placeholder, date) for placeholder in placeholders)
                days[literal] = WindowDay(literal, None, is_complete)
    return list(days.values())


def _list_bounded_days(filters: dict[str, Filter], date: datetime.date) -> list[WindowDay]:
    """Return the days that satisfy the inequalities in `filters`, which is keyed by unexpanded filter text.

    Without an upper bound, the window ends on the day before `date`. Without a lower bound, only the last day is
    required.
    """
    if not filters:
        return []
    # Each bound is an inclusive day offset, paired with its filter's text.
    lower_bounds = []
    upper_bounds = []
    for text, condition in filters.items():
        offset = parse_placeholders(text)[0].first_offset
        if condition.comparison in (">", ">="):
            lower_bounds.append((offset + 1 if condition.comparison == ">" else offset, text))
        else:
            upper_bounds.append((offset - 1 if condition.comparison == "<" else offset, text))
    last_offset = min(upper_bounds)[0] if upper_bounds else -1
    if lower_bounds:
        first_offset, template = max(lower_bounds)
    else:
        first_offset = last_offset - _REFERENCE_DAY_COUNT
        _, template = min(upper_bounds)
    template_offset = parse_placeholders(template)[0].first_offset

    def format_day_literal(offset: int) -> str:
        """Format the day `offset` days after `date`, in the date format of the filter `template`."""
        return str(resolve_filter(template, date + datetime.timedelta(offset - template_offset)).value)

    incomplete_literals = {format_day_literal(offset) for offset in range(max(last_offset, 0) + 1)}
    days = {}
    for offset in range(first_offset, last_offset + 1):
        literal = format_day_literal(offset)
        if literal not in days:
            next_literals = map(format_day_literal, range(offset + 1, offset + _MAX_PERIOD_DAYS + 1))
            end_literal = next((next_literal for next_literal in next_literals if next_literal != literal), literal)
            is_required = bool(lower_bounds) or literal == format_day_literal(last_offset)
            days[literal] = WindowDay(literal, end_literal, literal not in incomplete_literals, is_required)
    return list(days.values())


def _compute_partition_mask(condition: Filter, values: pa.Array) -> pa.Array:
    """Return whether each of the Hive partition `values` passes the filter `condition`."""
    texts = values.to_pylist()
    selected_texts = select_values(condition, texts)
    return pa.array([text in selected_texts for text in texts], pa.bool_())
