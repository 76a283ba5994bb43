"""`distfactor report`: one HTML page for a saved result or a job's run."""

from typing import Any

import click

from ..graph.read_graph import DeferredGraph, read_graph
from ..pipeline.execution_context import open_execution_context
from ..results.load import load
from ..storage.location import Location
from ..viz.html.page import report
from .parameters import build_parameters, pop_explicit_options
from .run_context import build_execution_options, report_progress_and_errors

_HELP_TEXT = """Write one HTML page with the quality, top nodes, plots and timings of a result. It works offline.

DIR is the output directory of a method, that of a job (for its latest run), or the directory of one run."""


def build_report_command(name: str) -> click.Command:
    """Build the `report` command."""
    parameters = [
        click.Argument(["directory"], metavar="DIR", type=click.Path(file_okay=False)),
        click.Option(
            ["-o", "--output"],
            type=click.Path(),
            metavar="FILE",
            help="The HTML file; by default NAME-report.html in the current directory, where NAME is the name of DIR.",
        ),
        click.Option(["--title"], help="The page's title. By default it names the kind of result and its input."),
        click.Option(
            ["--features"],
            type=click.Path(),
            metavar="EDGES",
            help="Edges from nodes to features, or their store, to label each factor or community with the best three.",
        ),
        click.Option(
            ["--graph"],
            type=click.Path(),
            metavar="EDGES",
            help="The edges or their store, to plot the reordered adjacency matrix. The input options apply to it.",
        ),
        *build_parameters(read_graph),
        *build_execution_options(),
    ]
    return click.Command(name, params=parameters, callback=_write_report, help=_HELP_TEXT)


def _write_report(
    directory: str, output: str | None, title: str | None, features: str | None, graph: str | None, **values: Any
) -> None:
    """Write the report of the result or run in `directory` to the file `output`."""
    with report_progress_and_errors(values["quiet"]):
        result_directory = Location.from_url(directory)
        read_options = pop_explicit_options(read_graph, values)
        if read_options and graph is None:
            dashed_name = next(iter(read_options)).replace("_", "-")
            raise click.UsageError(f"--{dashed_name} applies to the edges of --graph. Also pass --graph.")
        result_or_run = load(result_directory)
        report_file = Location.from_url(output or f"{result_directory.name}-report.html")
        with open_execution_context(values):
            deferred_graph = DeferredGraph(graph, read_options) if graph else None
            report(result_or_run, report_file, title=title, graph=deferred_graph, features=features)
        click.echo(f"written to {report_file}")
