"""Builds command-line options from the keyword arguments of public functions."""

import csv
import os
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import click

from ..options import Option, get_options, parse_docstring

_NO_VALUE_SENTINEL = "(the numeric one)"  # the value of an option such as --weight when no column follows it


def build_parameters(function: Callable[..., Any], *, exclude: Collection[str] = ()) -> list[click.Parameter]:
    """Build Click options for the keyword arguments of `function`, except those in `exclude`."""
    _, help_texts = parse_docstring(function)
    return [
        parameter
        for option in get_options(function).values()
        if option.name not in exclude
        for parameter in _build_click_options(option, help_texts.get(option.name, ""))
    ]


def pop_explicit_options(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of `function` from `values`, and return those that were set on the command line.

    Options that were not set are omitted, so that the defaults of `function` apply.
    """
    context = click.get_current_context()
    explicit_options = {}
    for name in get_options(function):
        value = values.pop(name, None)
        is_disabled = values.pop(f"no_{name}", False)
        is_explicit = context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        if is_explicit and is_disabled:
            raise click.UsageError(f"Pass --{name} or --no-{name}, not both.")
        if is_explicit or is_disabled:
            explicit_options[name] = value if is_explicit else False
    return explicit_options


def build_input_argument(name: str, metavar: str) -> click.Argument:
    """Build a positional argument that the shell completes as a path.

    The input readers check that the path exists, instead of Click, because the path may be a URL or a glob.
    """
    return click.Argument([name], metavar=metavar, type=click.Path(readable=False))


def build_output_option(help_text: str) -> click.Option:
    """Build the required `-o`/`--output` option."""
    return click.Option(
        ["-o", "--output"], required=True, metavar="DIR", type=click.Path(readable=False), help=help_text
    )


class _ChoiceOrScalarType(click.ParamType):
    """A parameter type that accepts one of `choices` or a value of `scalar_type`, such as `--rank auto` or 8."""

    def __init__(self, choices: Sequence[str], scalar_type: click.ParamType) -> None:
        self._choices = choices
        self._scalar_type = scalar_type
        self.name = "|".join([scalar_type.name, *choices])

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return `value` unchanged if it is one of the choices, and otherwise convert it to the scalar type."""
        try:
            return value if value in self._choices else self._scalar_type.convert(value, param, ctx)
        except click.BadParameter:
            message = f"{value!r} is neither a valid {self._scalar_type.name} nor {' or '.join(self._choices)}."
            self.fail(message, param, ctx)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join([self._scalar_type.name.upper(), *self._choices])

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return click.Choice(self._choices).shell_complete(ctx, param, incomplete)


def _build_click_options(option: Option, help_text: str) -> Iterator[click.Option]:
    """Yield the Click options for the type annotation of `option`, or none if that type has no command-line form."""
    name = option.name
    dashed_name = name.replace("_", "-")
    declarations = [f"--{dashed_name}", name]
    allowed_types = [annotation for annotation in option.alternatives if annotation is not type(None)]
    sequence_types = [
        annotation for annotation in allowed_types if typing.get_origin(annotation) in (Sequence, list, tuple)
    ]
    scalar_type = next(
        (click.types.convert_type(annotation) for annotation in (float, int, str) if annotation in allowed_types), None
    )
    click_settings: dict[str, Any] = {"help": help_text, "required": option.required}
    if not option.required and option.default not in (None, ()):
        click_settings |= {"default": option.default, "show_default": True}

    if allowed_types == [bool]:
        click_settings.setdefault("default", None)
        yield click.Option([f"--{dashed_name}/--no-{dashed_name}", name], **click_settings)
    elif bool in allowed_types:
        click_settings |= {"is_flag": False, "flag_value": _NO_VALUE_SENTINEL, "callback": _convert_optional_value}
        yield click.Option(declarations, metavar="[COLUMN]", **click_settings)
        yield click.Option([f"--no-{dashed_name}", f"no_{name}"], is_flag=True, help=f"Use no {name}.")
    elif name == "filters":
        yield click.Option(["--filter", "--filters", name], multiple=True, metavar="CONDITION", **click_settings)
    elif name == "snapshot":  # a number or a name, which the reader tells apart
        yield click.Option(declarations, metavar="VERSION", **click_settings)
    elif sequence_types:
        element_class = typing.get_args(sequence_types[0])[0]
        element_type = click.types.convert_type(element_class if element_class in (int, float) else str)
        parse_list = _create_list_parser(element_type, accepts_scalar=scalar_type is not None)
        if not option.required:
            click_settings["default"] = None
        yield click.Option(declarations, multiple=True, metavar="A,B,…", callback=parse_list, **click_settings)
    elif option.choices:
        choice_type = _ChoiceOrScalarType(option.choices, scalar_type) if scalar_type else click.Choice(option.choices)
        yield click.Option(declarations, type=choice_type, **click_settings)
    elif any(typing.get_origin(annotation) is os.PathLike for annotation in allowed_types):
        yield click.Option(declarations, type=click.Path(), **click_settings)
    elif scalar_type:
        yield click.Option(declarations, type=scalar_type, **click_settings)


def _convert_optional_value(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
    """Return True if the option was passed without a value, and otherwise its `value`."""
    return True if value == _NO_VALUE_SENTINEL else value


def _create_list_parser(element_type: click.ParamType, accepts_scalar: bool) -> Callable[..., Any]:
    """Return a Click callback that parses comma-separated values of `element_type`, with CSV quoting.

    If `accepts_scalar` is true, a single number is returned as a scalar instead of a list.
    """

    def parse_list(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> Any:
        """Split the comma-separated `texts` into fields, and convert each field to `element_type`."""
        fields = [field for row in csv.reader(texts or (), skipinitialspace=True) for field in row]
        values = [element_type.convert(field, parameter, context) for field in fields]
        return values[0] if accepts_scalar and len(values) == 1 and element_type is not click.STRING else values

    return parse_list
