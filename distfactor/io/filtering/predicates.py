"""Evaluation of a filter on partition values and on Arrow columns.

Strings that represent dates or numbers compare as dates or numbers. Operands of different kinds are rejected.
"""

import datetime
import operator
import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..source import decode_column
from .filters import ORDERINGS, Filter
from .periods import parse_period

_ORDERING_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ARROW_FUNCTIONS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_NUMBER_PATTERN = re.compile(r"[+-]?(?:\d+|\d*\.\d+(?:[eE][+-]?\d{1,3})?)")
_MONTH_NAME = (
    "(?:(?:jan|febr?)(?:uary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|oct(?:ober)?"
    "|(?:sept?|nov|dec)(?:ember)?)"
)
# Dates whose lexicographic order is not chronological, such as 03/01/2027.
_UNSORTABLE_DATE_PATTERN = re.compile(
    rf"\d\d?[-/._](?:\d\d?[-/._])?(?:19|20)\d\d(?!\d)|\d+\W?{_MONTH_NAME}\W?\d+|{_MONTH_NAME}\W\d\d?\W+\d{{4}}",
    re.IGNORECASE,
)
_DATE_FORMAT_HINT = "Use a date such as 2027-01-03, or a timestamp such as 2027-01-03T06:00."
_SAMPLE_SIZE = 64  # the number of leading values that are inspected to detect a date column


def select_values(condition: Filter, values: Collection[str | None]) -> set[str]:
    """Return the distinct non-null `values` of one column that satisfy `condition`."""
    distinct_values = sorted({value for value in values if value is not None})
    literals = [str(literal) for literal in condition.literals]
    compare = _choose_comparator(condition, distinct_values)
    if condition.comparison in ORDERINGS:
        ordering_operator = _ORDERING_OPERATORS[condition.comparison]
        return {value for value in distinct_values if ordering_operator(compare(value, literals[0]), 0)}
    matches = {value for value in distinct_values if any(compare(value, literal) == 0 for literal in literals)}
    return set(distinct_values) - matches if condition.is_negated else matches


def compute_mask(condition: Filter, column: pa.Array) -> pa.Array:
    """Return a boolean mask of the rows of `column` that satisfy `condition`. A null in the mask means false."""
    column = decode_column(column)
    if column.null_count == len(column):
        return pa.repeat(False, len(column))
    try:
        if pa.types.is_timestamp(column.type):
            return _compare_timestamps(condition, column)
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            literals = pa.array([str(literal) for literal in condition.literals], column.type)
            if _is_bytewise_comparable(condition, column):
                return _compare_with_arrow(condition, column, literals)
            return _compare_distinct_values(condition, column)
        if pa.types.is_date(column.type):
            return _compare_distinct_values(condition, column)
        # Arrow would cast a date literal to its number of days since the epoch.
        if any(isinstance(literal, datetime.date) for literal in condition.literals):
            raise pa.ArrowTypeError
        return _compare_with_arrow(condition, column, pa.array(condition.literals).cast(column.type))
    except pa.ArrowException:
        raise InputError(
            f"Cannot compare column {condition.column!r}, of type {column.type}, with {condition.value!r}."
        ) from None


def _compare_with_arrow(condition: Filter, column: pa.Array, literals: pa.Array) -> pa.Array:
    """Return the mask of `condition` on `column` with Arrow compute functions, given its `literals` in Arrow form."""
    if condition.comparison in ORDERINGS:
        return pc.call_function(_ARROW_FUNCTIONS[condition.comparison], [column, literals[0]])
    is_match = pc.equal(column, literals[0]) if len(literals) == 1 else pc.is_in(column, literals)
    return pc.and_(pc.invert(is_match), pc.is_valid(column)) if condition.is_negated else is_match


def _compare_distinct_values(condition: Filter, column: pa.Array) -> pa.Array:
    """Return the mask of `condition` on `column`, evaluating `condition` in Python once for each distinct value."""
    encoded_column = column.dictionary_encode()
    values = encoded_column.dictionary.cast(pa.large_string()).to_pylist()
    selected_values = select_values(condition, values)
    return pa.array([value in selected_values for value in values]).take(encoded_column.indices)


def _is_bytewise_comparable(condition: Filter, column: pa.Array) -> bool:
    """Return whether Arrow's bytewise comparison evaluates `condition` correctly on the string `column`.

    This fast path covers columns of ids and of ISO timestamps, whose cardinality makes Python evaluation slow.
    """
    literals = [str(literal) for literal in condition.literals]
    sample = set(column.drop_null()[:_SAMPLE_SIZE].to_pylist())
    has_dates = any(map(_is_date, sample)) or all(len(value) >= 8 and parse_period(value) for value in sample)
    if condition.comparison not in ORDERINGS:  # ids are labels, so 007 differs from 7
        return not has_dates
    if not re.search(rf"\d|^{_MONTH_NAME}$", literals[0], re.IGNORECASE):
        return not has_dates
    if not re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?)?", literals[0]) or not parse_period(literals[0]):
        return False
    # A value that starts with the literal compares >= the literal, so >= and < are also correct for longer values.
    suffix = r"(?:[T :]\d\d)*(?:\.\d+)?(?:Z|\+00:00)?" if condition.comparison in (">=", "<") else ""
    pattern = re.sub(r"\d", r"\\d", literals[0])
    return bool(pc.all(pc.match_substring_regex(pc.unique(column), f"^{pattern}{suffix}$")).as_py())


def _compare_timestamps(condition: Filter, column: pa.Array) -> pa.Array:
    """Return the mask of `condition` on the timestamp `column`. Literals default to the time zone of `column`."""
    time_zone = column.type.tz
    instants = []
    for literal in map(str, condition.literals):
        if not (period := parse_period(literal)) or period.field_count < 3:
            _raise_comparison_error(condition, f"{literal!r} is not a timestamp. {_DATE_FORMAT_HINT}")
        if period.has_offset and not time_zone:
            _raise_comparison_error(condition, f"The column has no time zone. Remove the UTC offset from {literal!r}.")
        instant = pa.array([period.start], pa.timestamp("us"))
        if fraction := re.search(r"\.\d{6}(\d{1,3})", literal):
            nanoseconds = pa.scalar(int(fraction[1].ljust(3, "0")), pa.duration("ns"))
            instant = pc.add(instant.cast(pa.timestamp("ns")), nanoseconds)
        if time_zone and not period.has_offset and time_zone != "UTC":
            instant = pc.assume_timezone(instant, time_zone)
        instant = instant.cast(pa.timestamp(instant.type.unit, time_zone))
        if period.field_count == 3 and condition.comparison not in ORDERINGS:
            is_same_day = pc.equal(column.cast(pa.date32()), period.start.date())
            if pc.any(pc.and_(is_same_day, pc.not_equal(column, instant[0]))).as_py():
                _raise_comparison_error(condition, f"{literal!r} may be a day or its midnight. Use >= and < for a day.")
        instants.append(instant)
    if condition.comparison in ORDERINGS:
        return _compare_with_arrow(condition, column, instants[0])
    literals = pa.chunked_array([instant.cast(column.type) for instant in instants], column.type)
    return _compare_with_arrow(condition, column, literals)


def _choose_comparator(condition: Filter, values: Sequence[str]) -> Callable[[str, str], int]:
    """Return a three-way comparator of a value and a literal that treats `values` as numbers, dates or text."""
    is_ordering = condition.comparison in ORDERINGS
    are_numbers = all(_NUMBER_PATTERN.fullmatch(value) for value in values)
    are_dates = all(parse_period(value) and (len(value) >= 6 or not are_numbers) for value in values)

    def compare_to_literal(value: str, literal: str) -> int:
        """Return -1, 0 or 1 if `value` is less than, equal to or greater than `literal`."""
        # 20270103 and 2027010312 are dates, and their order as numbers is meaningless.
        differs_in_precision = are_dates and len(value) != len(literal) and re.fullmatch(r"(19|20)\d{2,12}", literal)
        if _NUMBER_PATTERN.fullmatch(value) and _NUMBER_PATTERN.fullmatch(literal) and not differs_in_precision:
            return _compare_keys(Decimal(value), Decimal(literal))
        if parse_period(value) and parse_period(literal):
            return _compare_periods(condition, value, literal)
        if are_dates or are_numbers:
            error_hint = _DATE_FORMAT_HINT if are_dates else "Use a numeric literal."
            _raise_comparison_error(
                condition,
                f"The literal {literal!r} does not match the type of the column value {value!r}. {error_hint}",
            )
        if is_ordering:
            _check_sortable(condition, value, literal)
        elif _is_date(value) and re.search(r"\d", literal):
            if parse_period(value) or _extract_format(value) != _extract_format(literal):
                _raise_comparison_error(
                    condition, f"The column contains dates such as {value!r}. Write {literal!r} in the same format."
                )
            return _compare_keys(_strip_leading_zeros(value), _strip_leading_zeros(literal))
        elif value.lower() in ("true", "false"):
            return _compare_keys(value.lower(), literal.lower())
        return _compare_keys(value, literal)

    return compare_to_literal


def _compare_periods(condition: Filter, value: str, literal: str) -> int:
    """Compare the dates `value` and `literal` by their start, and raise if containment makes `condition` ambiguous."""
    value_period = parse_period(value)
    literal_period = parse_period(literal)
    assert value_period and literal_period
    if value_period.start != literal_period.start:
        if value_period.contains(literal_period.start):
            _raise_comparison_error(
                condition, f"{literal!r} is inside the value {value!r}. Write it with that precision."
            )
        if literal_period.contains(value_period.start) and condition.comparison not in (">=", "<"):
            _raise_comparison_error(condition, f"The value {value!r} is inside {literal!r}. Use >= and < for a period.")
    return _compare_keys(value_period.start, literal_period.start)


def _check_sortable(condition: Filter, value: str, literal: str) -> None:
    """Raise `InputError` if the lexicographic order of `value` and `literal` may differ from their natural order."""
    operands = (value, literal)
    has_mixed_kinds = _is_date(value) != _is_date(literal) or (
        _NUMBER_PATTERN.fullmatch(literal) and len(value) != len(literal)  # equal lengths may be hexadecimal
    )
    are_months = all(re.fullmatch(_MONTH_NAME, operand, re.IGNORECASE) for operand in operands)
    is_unpadded = False
    if len(value) != len(literal) and re.split(r"\d+", value) == re.split(r"\d+", literal):
        numbers = ([int(digits) for digits in re.findall(r"\d+", operand)] for operand in operands)
        is_unpadded = _compare_keys(*numbers) != _compare_keys(value, literal)
    if has_mixed_kinds or is_unpadded or are_months or any(map(_UNSORTABLE_DATE_PATTERN.match, operands)):
        _raise_comparison_error(
            condition, f"The order of {value!r} and {literal!r} is ambiguous. List values with 'in'."
        )


def _is_date(text: str) -> bool:
    """Return whether `text` can only be a date, and not a number."""
    return not text.isdigit() and bool(parse_period(text) or _UNSORTABLE_DATE_PATTERN.match(text))


def _extract_format(text: str) -> str:
    """Return the format of `text`, with each digit sequence replaced by `0` and each letter sequence by `a`."""
    return re.sub(r"[a-zA-Z]+", "a", re.sub(r"\d+", "0", text))


def _strip_leading_zeros(text: str) -> str:
    """Return `text` in lowercase, without the leading zeros of each digit sequence."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", text.lower())


def _compare_keys(left: Any, right: Any) -> int:
    """Return -1, 0 or 1 if `left` is less than, equal to or greater than `right`."""
    return int(left > right) - int(left < right)


def _raise_comparison_error(condition: Filter, reason: str) -> NoReturn:
    raise InputError(f"Cannot compare {condition.column!r} in the filter {str(condition)!r}. {reason}")
