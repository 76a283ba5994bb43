"""Commands that run one public function on an input, and save its result."""

import inspect
from collections.abc import Callable
from typing import Any

import click

import distfactor

from ..graph.read_graph import DeferredGraph, read_graph
from ..io.files.file_listing import get_input_root
from ..options import get_options, parse_docstring
from ..pipeline.execution_context import open_execution_context
from ..pipeline.job_file.step_methods import resolve_method
from ..results.result import RESULT_FORMAT
from ..runtime.progress import enter_stage, track_progress
from ..runtime.stages import Stage
from ..storage.location import Location
from ..storage.output_commit import remove_stale_staging_directories
from ..storage.output_directory import DirectoryFormat
from .parameters import build_input_argument, build_output_option, build_parameters, pop_explicit_options
from .run_context import build_execution_options, report_progress_and_errors


def build_method_command(name: str) -> click.Command:
    """Build the command `name`, with options from the signatures of its public function and of its input reader."""
    function = resolve_method(name)
    takes_graph = next(iter(inspect.signature(function).parameters)) == "graph"
    read_input: Callable[..., Any] = read_graph if takes_graph else distfactor.read_table

    def run_method(input_path: str, output: str, **values: Any) -> None:
        """Call `function` on the input at `input_path`, and save the result in the directory `output`."""
        with report_progress_and_errors(values["quiet"]):
            method_options = pop_explicit_options(function, values)
            read_options = pop_explicit_options(read_input, values)
            directory = prepare_output_directory(RESULT_FORMAT, output, input_path, *get_node_list_paths(read_options))
            with open_execution_context(values, directory, replaces_output=True):
                with track_progress(name, Stage("read", 1), Stage(name, 15), Stage("write", 1, ("write-table",))):
                    if takes_graph:
                        source = DeferredGraph(input_path, read_options)
                    else:
                        enter_stage("read")
                        source = read_input(input_path, **read_options)
                    result = function(source, **method_options)
                    result.save(directory)
                click.echo(f"{result.describe()}\nwritten to {directory}")

    parameters = [
        build_input_argument("input_path", "EDGES" if takes_graph else "DATA"),
        build_output_option("The directory for the result: new, empty, or containing an earlier result."),
        *build_parameters(function),
        *build_parameters(read_input, exclude=get_options(function)),
        *build_execution_options(),
    ]
    description, _ = parse_docstring(function)
    return click.Command(name, params=parameters, callback=run_method, help=description)


def get_node_list_paths(read_options: dict[str, Any]) -> list[str]:
    """Return the paths of the `nodes` and `target_nodes` options that are set in `read_options`."""
    return [read_options[name] for name in ("nodes", "target_nodes") if read_options.get(name)]


def prepare_output_directory(directory_format: DirectoryFormat, output_path: str, *input_paths: str) -> Location:
    """Validate `output_path` against `directory_format` and `input_paths`, and remove stale staging directories.

    Returns the output directory. Commands call this first, to reject an invalid output before any computation.
    """
    directory = Location.from_url(output_path)
    sources = [Location.from_url(path) for path in input_paths]
    non_glob_sources = [source for source in sources if source == get_input_root(source)]
    directory_format.check_output_directory(directory, non_glob_sources)
    for source in sources:
        directory_format.check_outside_glob(directory, source)
    remove_stale_staging_directories(directory)
    return directory
