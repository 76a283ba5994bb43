"""Reads a job file, and validates its tables for one run date."""

import datetime
import inspect
import os
import posixpath
import re
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...errors import InputError
from ...graph.ingest.event_weights import EventWeights
from ...graph.read_graph import DeferredGraph, read_graph
from ...io.filtering.filters import Filter
from ...options import Option, get_options
from ...results.published_run import NODE_CHANGES_DIRECTORY
from ...storage.location import Location, PathLike
from ..gates import Gates
from ..job_settings import ClusterSettings, OutputSettings, SettingsTable
from .dates import check_not_in_future, expand_placeholders, find_range_placeholder, parse_placeholders, substitute_date
from .toml_validation import TOMLTable, suggest_name

MethodResolver = Callable[[str], Callable[..., Any]]  # maps a command name to its public function

_STEP_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_DEFAULT_MIN_DAY_RATIO = 0.1
# The keys of `[input]` that are not keyword arguments of `read_graph`.
_INPUT_OPTIONS = {
    "path": Option("path", (str,), inspect.Parameter.empty),
    "marker": Option("marker", (str,), None),
    "min_day_ratio": Option("min_day_ratio", (float,), _DEFAULT_MIN_DAY_RATIO),
}


@dataclass(frozen=True)
class InputSettings:
    """The `[input]` table of a job file."""

    path: str  # the path or URL, with unexpanded placeholders
    filters: list[str]  # the filter texts, with unexpanded placeholders
    marker_name: str | None  # a file in each directory, or at the table's root, that marks the input as complete
    min_day_ratio: float  # the minimum row count of a day, divided by that of a typical day
    read_options: dict[str, Any]  # keyword arguments of `read_graph`
    storage_options: dict[str, Any] | None


@dataclass(frozen=True)
class JobStep:
    """A `[steps.NAME]` table of a job file: one call of a public function on the job's graph."""

    name: str
    method: str  # the name of the function's command
    function: Callable[..., Any]
    options: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A validated job file, and the date for which it runs."""

    name: str | None
    date: datetime.date
    input: InputSettings
    cluster: ClusterSettings
    output: OutputSettings
    gates: Gates
    steps: list[JobStep]

    @property
    def metrics_label(self) -> str:
        """The value of the `job_name` label in the job's metrics."""
        return self.name or self.output.directory.name


def read_job(path: PathLike, date: datetime.date, method_names: Collection[str], resolve_method: MethodResolver) -> Job:
    """Read the job file at `path` for `date`, and validate its keys, values and steps without reading the input.

    An `InputError` names the line and the key. `resolve_method` imports the function for one of `method_names`.
    """
    check_not_in_future(date)
    root = TOMLTable.from_file(Location.from_url(path))
    root.check_keys(["name", "input", "cluster", "output", "gates", "steps"])
    name = root.values.get("name")
    if not isinstance(name, str | None):
        root.raise_input_error("name", f"name must be a string, not {name!r}.")
    input_settings = _read_input_settings(root.get_table("input"), date)
    cluster = _read_settings(root.get_table("cluster"), ClusterSettings)
    output = _read_settings(root.get_table("output"), OutputSettings)
    gates = _read_settings(root.get_table("gates"), Gates)
    steps_table = root.get_table("steps")
    if not steps_table.values:
        root.raise_input_error(None, "The job has no steps. Add a table such as [steps.vsp] with rank = 8.")
    steps = [_read_step(steps_table.get_table(key), date, method_names, resolve_method) for key in steps_table.values]
    return Job(name, date, input_settings, cluster, output, gates, steps)


def select_path_options(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, str]:
    """Return those keyword arguments of `function` in `values` that are file paths."""
    options = get_options(function)
    return {name: value for name, value in values.items() if _is_path_value(options[name], value)}


def _is_path_value(option: Option, value: Any) -> bool:
    """Return whether `value` is a string, and `option` is annotated as accepting a path."""
    return isinstance(value, str) and any(
        typing.get_origin(annotation) is os.PathLike for annotation in option.alternatives
    )


def _read_option_values(table: TOMLTable, options: Mapping[str, Option], date: datetime.date | None) -> dict[str, Any]:
    """Return the values of `table`, validated against `options`, with paths made absolute.

    `date` is substituted into the placeholders of paths. If it is None, placeholders are rejected.
    """
    values = table.validate_values(options)
    for name, value in values.items():
        if _is_path_value(options[name], value):
            with table.annotate_errors(name):
                if date is None and parse_placeholders(value):
                    raise InputError(f"{name} is the same for every run, so it cannot contain a date placeholder.")
                values[name] = _resolve_relative_path(table.file, substitute_date(value, date) if date else value)
    return values


def _resolve_relative_path(job_file: Location, path: str) -> str:
    """Resolve `path` against the directory of `job_file`, because a scheduler's working directory is arbitrary."""
    if not path.strip():
        raise InputError("The path is empty.")
    if "://" in path:
        return path
    resolved_path = posixpath.normpath(posixpath.join(job_file.parent.path, os.path.expanduser(path)))  # noqa: PTH111
    return (
        resolved_path
        if job_file.is_local or resolved_path.startswith("/")
        else job_file.fs.unstrip_protocol(resolved_path)
    )


def _read_settings[Settings: SettingsTable](table: TOMLTable, settings_class: type[Settings]) -> Settings:
    """Validate `table`, and convert it to an instance of `settings_class`."""
    values = _read_option_values(table, settings_class.get_key_options(), None)
    with table.annotate_errors():
        return settings_class.from_json(values)


def _read_input_settings(table: TOMLTable, date: datetime.date) -> InputSettings:
    """Validate the `[input]` `table` for `date`, including the syntax of its placeholders and filters."""
    if "as_of" in table.values:
        table.raise_input_error("as_of", "A job measures ages from the date of its run. Remove the key.")
    values = _read_option_values(table, _INPUT_OPTIONS | get_options(read_graph), date)
    with table.annotate_errors("path"):
        path = values.pop("path") if "catalog" in values else _resolve_relative_path(table.file, values.pop("path"))
        if any(placeholder.is_range for placeholder in parse_placeholders(path)) and {"catalog", "snapshot"} & {
            *values
        }:
            raise InputError("The path of a table cannot have a date range. Select its days with filters.")
    if isinstance(values.get("snapshot"), str):
        with table.annotate_errors("snapshot"):
            values["snapshot"] = substitute_date(values["snapshot"], date)
    if "half_life" in values:
        values["as_of"] = date.isoformat()
    with table.annotate_errors():
        EventWeights.from_options(values)
    filters = values.pop("filters", [])
    with table.annotate_errors("filters"):
        for text in filters:
            comparison = Filter.parse(expand_placeholders(text, date)[0]).comparison
            if find_range_placeholder(text) and comparison not in ("in", "not in"):
                raise InputError(
                    f"A date range requires the operator 'in', not {comparison!r}, as in 'day in {{date-30..date-1}}'."
                )
    min_day_ratio = values.pop("min_day_ratio", _DEFAULT_MIN_DAY_RATIO)
    if not 0 <= min_day_ratio <= 1:
        table.raise_input_error("min_day_ratio", f"min_day_ratio must be between 0 and 1, not {min_day_ratio}.")
    marker_name = values.pop("marker", None)
    storage_options = values.pop("storage_options", None)
    return InputSettings(path, filters, marker_name, min_day_ratio, values, storage_options)


def _read_step(
    table: TOMLTable, date: datetime.date, method_names: Collection[str], resolve_method: MethodResolver
) -> JobStep:
    """Validate the name, the method and the options in a step's `table` for `date`."""
    name = table.key_path[-1]
    if not _STEP_NAME_PATTERN.fullmatch(name) or name == NODE_CHANGES_DIRECTORY:
        table.raise_input_error(
            None,
            "A step's name is also its directory name. "
            f"Use lowercase letters, digits, - and _, but not {NODE_CHANGES_DIRECTORY}.",
        )
    values = dict(table.values)
    # The key is `run` because some methods have an option called `method`.
    method = values.pop("run", name)
    if not isinstance(method, str) or method not in method_names:
        suggestion = suggest_name(str(method), method_names, "methods")
        if "run" in table.values:
            table.raise_input_error("run", f"Unknown method {method!r}. {suggestion}")
        table.raise_input_error(
            None, f'Name the step after its method, or set the key run, as in run = "vsp". {suggestion}'
        )
    function = resolve_method(method)
    options_table = replace(table, values=values)
    options = _read_option_values(options_table, get_options(function), date)
    with options_table.annotate_errors(), suppress(_GraphAccessedError):
        function(_StubGraph(), **options)
    return JobStep(name, method, function, options)


class _GraphAccessedError(Exception):
    """Raised by `_StubGraph` when a method accesses the graph, after the method has validated its options."""


class _StubGraph(DeferredGraph):
    """A graph that raises `_GraphAccessedError` on access, so that a method call only validates its options."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise _GraphAccessedError

    def __fspath__(self) -> str:  # called by the methods that take a table
        raise _GraphAccessedError
