"""`distfactor explore`: a local page for a saved result or a job's output."""

from contextlib import suppress
from typing import Any

import click

from ..explorer.server import Explorer, explore
from ..graph.read_graph import DeferredGraph, read_graph
from ..options import parse_docstring
from ..pipeline.execution_context import open_execution_context
from ..runtime.config import configure, get_setting
from .parameters import build_input_argument, build_parameters, pop_explicit_options
from .run_context import build_execution_options, report_progress_and_errors

_HELP_TEXT = """Serve a local page that searches and maps a result, until Ctrl-C. It needs the extra `explorer`.

DIR is the output directory of a method, that of a job, or the directory of one run. It is only read."""


def build_explore_command(name: str) -> click.Command:
    """Build the `explore` command."""
    help_texts = parse_docstring(explore)[1]
    graph_help = f"{help_texts['graph']} The input options apply to it."
    parameters = [
        build_input_argument("directory", "DIR"),
        click.Option(["--graph"], type=click.Path(readable=False), metavar="EDGES", help=graph_help),
        click.Option(["--features"], type=click.Path(readable=False), metavar="EDGES", help=help_texts["features"]),
        click.Option(["--port"], type=click.IntRange(0, 65535), default=0, help=help_texts["port"]),
        click.Option(["--index-dir"], type=click.Path(readable=False), metavar="DIR", help=help_texts["index_dir"]),
        *build_parameters(read_graph),
        *build_execution_options(),
    ]
    return click.Command(name, params=parameters, callback=_serve_explorer, help=_HELP_TEXT)


def _serve_explorer(
    directory: str, graph: str | None, features: str | None, port: int, index_dir: str | None, **values: Any
) -> None:
    """Serve the explorer of `directory`, and print its address."""
    read_options = pop_explicit_options(read_graph, values)
    if read_options and graph is None:
        dashed_name = next(iter(read_options)).replace("_", "-")
        raise click.UsageError(f"--{dashed_name} applies to the edges of --graph. Also pass --graph.")
    with (
        report_progress_and_errors(values["quiet"]),
        open_execution_context(values),
        Explorer(directory, graph and DeferredGraph(graph, read_options), features, port, index_dir) as explorer,
        configure(memory_limit=get_setting("memory-limit") or explorer.choose_memory_limit()),
        suppress(KeyboardInterrupt),
    ):
        click.echo(f"Open {explorer.url}\nPress Ctrl-C to stop.")
        explorer.build_indexes()  # in the main thread, where an interrupt stops a build
