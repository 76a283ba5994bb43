"""Introspection and validation of options.

The keyword arguments of a public function are its options in Python, on the command line and in job files.
"""

import datetime
import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .errors import InputError

# For each annotation: the type that a value must be an instance of, and its description in error messages.
_SCALAR_TYPES: dict[type, tuple[type, str]] = {
    int: (numbers.Integral, "an integer"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
    type(None): (type(None), "None"),
}


@dataclass(frozen=True)
class Option:
    """One parameter of a public function."""

    name: str
    alternatives: tuple[Any, ...]  # the members of its annotation if that is a union, or else only the annotation
    default: Any

    @property
    def required(self) -> bool:
        """Whether the parameter has no default."""
        return self.default is inspect.Parameter.empty

    @property
    def choices(self) -> tuple[Any, ...]:
        """The values of the `Literal` types in the annotation."""
        literals = [annotation for annotation in self.alternatives if typing.get_origin(annotation) is Literal]
        return tuple(choice for literal in literals for choice in typing.get_args(literal))

    def check(self, value: Any) -> None:
        """Raise `InputError` if `value` has the wrong type. An annotation with a non-scalar type accepts any value."""
        expected_descriptions = [repr(choice) for choice in self.choices]
        if isinstance(value, str | int) and value in self.choices:
            return
        for annotation in self.alternatives:
            if annotation is bool:
                if type(value).__name__ == "bool":  # also matches np.bool
                    return
                expected_descriptions.append("true or false")
            elif annotation in _SCALAR_TYPES:
                accepted_type, description = _SCALAR_TYPES[annotation]
                if isinstance(value, accepted_type) and not isinstance(value, bool):
                    return
                expected_descriptions.append(description)
            elif typing.get_origin(annotation) is not Literal:
                return
        raise InputError(f"{self.name} must be {' or '.join(expected_descriptions)}, not {value!r}.")


@functools.cache
def get_options(function: Callable[..., Any]) -> dict[str, Option]:
    """Return the options of `function` by name: every parameter except the first, which is the input."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return {
        parameter.name: Option(parameter.name, _get_union_members(parameter.annotation), parameter.default)
        for parameter in parameters
    }


def parse_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Return the description of `function` and that of each argument, from its Google-style docstring."""
    import docstring_parser

    docstring = docstring_parser.parse(inspect.getdoc(function) or "", docstring_parser.DocstringStyle.GOOGLE)
    description = "\n\n".join(filter(None, [docstring.short_description, docstring.long_description]))
    argument_descriptions = {
        argument.arg_name: " ".join((argument.description or "").split()) for argument in docstring.params
    }
    return description, argument_descriptions


def validate_options[**Parameters, Output](function: Callable[Parameters, Output]) -> Callable[Parameters, Output]:
    """Decorate `function` so that each call first checks the options against their annotations."""

    @functools.wraps(function)
    def validate_and_call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Output:
        """Check the type of each passed option, and return the result of calling `function`."""
        options = get_options(function)
        for name, value in [*zip(options, arguments[1:], strict=False), *keywords.items()]:
            if name in options:
                options[name].check(value)
        return function(*arguments, **keywords)

    return validate_and_call


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    """Return the members of `annotation` if it is a union, and otherwise `(annotation,)`."""
    return typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)


def check_integer(name: str, value: Any, minimum: int = 1, maximum: float = np.inf) -> None:
    """Raise `InputError` unless `value`, of the option `name`, is an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        bounds = f"of at least {minimum}" if maximum == np.inf else f"from {minimum} to {maximum:,}"
        raise InputError(f"{name} must be an integer {bounds}, not {value!r}.")


def check_positive(name: str, value: Any, allow_zero: bool = True) -> None:
    """Raise `InputError` unless `value`, of the option `name`, is finite and positive, or is 0 with `allow_zero`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < np.inf or not (value or allow_zero):
        raise InputError(f"{name} must be a finite number {'of at least' if allow_zero else 'above'} 0, not {value!r}.")


def check_fraction(name: str, value: Any, allow_one: bool = False) -> None:
    """Raise `InputError` unless `value`, of the option `name`, is in (0, 1), or is 1 with `allow_one`."""
    if not isinstance(value, numbers.Real) or not (0 < float(value) < 1 or (allow_one and value == 1)):
        raise InputError(f"{name} must be a fraction between 0 and 1, such as 0.05, not {value!r}.")


def parse_date(name: str, value: Any) -> datetime.date:
    """Convert `value`, of the option `name`, to a date. It may be a date, a datetime, or an ISO date as text."""
    if isinstance(value, datetime.date):
        return datetime.date(value.year, value.month, value.day)
    try:
        return datetime.date.fromisoformat(value)
    except ValueError, TypeError:
        raise InputError(f"{name} must be a date such as 2027-01-03, not {value!r}.") from None
