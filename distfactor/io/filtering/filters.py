"""Parsing of filters. A filter is one comparison of one column; any other expression is rejected."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ...errors import InputError

ORDERINGS = ("<", "<=", ">", ">=")  # the comparison operators that require an order on the values
_MEMBERSHIP_OPERATORS = ("in", "not in")
_COMPARISONS = ("=", "==", "!=", *ORDERINGS, *_MEMBERSHIP_OPERATORS)
_FILTER_PATTERN = re.compile(
    r"\s*(?P<column>[^<>=!]+?)(?:\s*(?P<symbol><>|[<>=!]=|[<>=])|\s+(?P<word>not\s+in|in)(?=[\s(\[]))\s*(?P<value>.+?)\s*",
    re.IGNORECASE,
)
_QUOTED_LITERAL_PATTERN = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
_LIST_ITEM_PATTERN = re.compile(rf"\s*({_QUOTED_LITERAL_PATTERN}|[^,]*?)\s*(?:,|$)")
_SECOND_CONDITION_PATTERN = re.compile(r"(?:\s(?:and|or)\s|&&|\|\||\s[&|]\s).*(?:[<>=]|\sin\b)", re.IGNORECASE)
_RESERVED_SYNTAX_PATTERN = re.compile(r"""[<>=,;&|*{}]|\.\.|\s(?:and|or)\s|^['"(\[]|['"]$""", re.IGNORECASE)


@dataclass(frozen=True)
class Filter:
    """The condition `column comparison value`.

    The `repr`, with the class and field names, is part of the fingerprint of a resumable load.
    """

    column: str
    comparison: str  # one of _COMPARISONS
    value: Any  # a list for "in" and "not in"

    @classmethod
    def parse(cls, spec: str | Sequence[Any]) -> Filter:
        """Parse a `spec` such as `("day", ">=", "2027-01-01")`, `"day>=2027-01-01"` or `"lang in en,de"`."""
        if isinstance(spec, str):
            return _parse_filter(spec)
        if len(spec) != 3 or not isinstance(spec[0], str) or spec[1] not in _COMPARISONS:
            _raise_filter_error(spec)
        column, comparison, value = list(spec)
        if comparison in _MEMBERSHIP_OPERATORS:
            value = list(value) if _is_collection(value) else [value]
        condition = cls(column, comparison, value)
        if any(literal is None or _is_collection(literal) for literal in condition.literals):
            _raise_filter_error(spec, "Compare with one value that is not None, or list such values with 'in'.")
        return condition

    @property
    def literals(self) -> list[Any]:
        """The values that the column is compared with."""
        return list(self.value) if self.comparison in _MEMBERSHIP_OPERATORS else [self.value]

    @property
    def is_negated(self) -> bool:
        return self.comparison in ("!=", "not in")

    def __str__(self) -> str:
        return f"{self.column} {self.comparison} {','.join(map(str, self.literals))}"


def _parse_filter(text: str) -> Filter:
    """Parse the string form `text` of a filter, and raise `InputError` unless it is exactly one comparison."""
    if not (match := _FILTER_PATTERN.fullmatch(text)):
        _raise_filter_error(text)
    column = match["column"]
    value = match["value"]
    if _SECOND_CONDITION_PATTERN.search(re.sub(_QUOTED_LITERAL_PATTERN, "''", value)):
        _raise_filter_error(text, "It has multiple conditions. For 'and', pass one filter each; for 'or', use 'in'.")
    if symbol := match["symbol"]:
        # An equality with a misparsed value matches no row, which raises an error later.
        is_strict = symbol not in ("=", "==") or value[0] in "<>="
        return Filter(column, "!=" if symbol == "<>" else symbol, _parse_literal(value, text, is_strict))
    if value[0] + value[-1] in ("()", "[]"):
        value = value[1:-1]
    if not (items := [item for item in _LIST_ITEM_PATTERN.findall(value) if item]):
        _raise_filter_error(text)
    comparison = " ".join(match["word"].lower().split())
    return Filter(column, comparison, [_parse_literal(item, text, is_strict=True) for item in items])


def _parse_literal(literal: str, filter_text: str, is_strict: bool) -> str:
    """Return `literal` without its quotes. If `is_strict`, reject an unquoted `literal` with reserved syntax."""
    if re.fullmatch(_QUOTED_LITERAL_PATTERN, literal):
        return literal[1:-1].replace(literal[0] * 2, literal[0])
    if is_strict and (reserved_match := _RESERVED_SYNTAX_PATTERN.search(literal)):
        _raise_filter_error(
            filter_text,
            f"A filter is one comparison, like 'day>=2027-01-01' or 'lang in en,de'. If {reserved_match[0].strip()!r} "
            f"is part of the value {literal!r}, quote the value.",
        )
    return literal


def _is_collection(value: Any) -> bool:
    """Return whether `value` is an iterable other than `str` or `bytes`."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _raise_filter_error(
    spec: Any, error_hint: str = "Expected a form like 'day>=2027-01-01' or 'lang in en,de'."
) -> NoReturn:
    raise InputError(f"Cannot read the filter {spec!r}. {error_hint}")
