"""The commands that query a result or a partition: `query`, `evaluate` and `export`."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import click

from ..errors import InputError
from ..graph.graph import Graph
from ..graph.lookup.id_index import open_id_index
from ..graph.operations.evaluation import evaluate_partition
from ..graph.read_graph import read_graph
from ..hierarchy.tree import escape_unprintable
from ..options import parse_docstring
from ..pipeline.execution_context import open_execution_context
from ..results.load import load
from ..results.published_run import Run
from ..storage.arrow import to_arrow
from ..storage.location import PathLike
from ..tables.partitioned_table import to_pandas
from .parameters import build_input_argument, build_parameters, pop_explicit_options
from .run_context import build_execution_options, report_progress_and_errors

# For each query option: the method of a result that answers it, and the other options that it accepts.
_QUERY_METHODS = {
    "node": ("get_nodes", {"side"}),
    "members": ("get_members", {"side", "count"}),
    "similar": ("find_similar", {"side", "count"}),
    "recommend": ("recommend_targets", {"count"}),
    "predict": ("predict", {"side", "depth", "communities"}),
}


def _declare_query_options(
    directory: str,
    node: Sequence[str] = (),
    members: str | None = None,
    similar: Sequence[str] = (),
    recommend: Sequence[str] = (),
    predict: PathLike | None = None,
    count: int | None = None,
    side: Literal["nodes", "targets"] = "nodes",
    depth: int | None = None,
    communities: int | None = None,
) -> None:
    """Query a saved result, or a job's latest run. Without a query, describe the result.

    Args:
        node: Look up these nodes, by id or name.
        members: List the members of this community, most important first: a path, a community id or a factor.
        similar: List the nodes whose loadings have the highest cosine with those of these nodes.
        recommend: List the targets with the largest fitted entries for these nodes.
        predict: Assign the nodes of this edge list to the communities of a tree.
        count: The number of rows for each query. By default 10, or all members.
        side: The side of a bipartite or directed graph that the query is about.
        depth: With --predict, cut the tree at this depth.
        communities: With --predict, cut the tree into this many communities.
    """


def build_query_command(name: str) -> click.Command:
    """Build the `query` command."""
    graph_help = "The edges or their store. Its node attributes are added, and --recommend omits its edges."
    parameters = [
        build_input_argument("directory", "DIR"),
        *build_parameters(_declare_query_options),
        click.Option(["--step"], metavar="NAME", help="The step to query, if DIR is a job with several."),
        _build_json_option(),
        click.Option(["--graph"], type=click.Path(readable=False), metavar="EDGES", help=graph_help),
        *build_parameters(read_graph),
        *build_execution_options(),
    ]
    return click.Command(name, params=parameters, callback=_run_query, help=parse_docstring(_declare_query_options)[0])


def build_evaluate_command(name: str) -> click.Command:
    """Build the `evaluate` command."""
    label_forms = "a result's directory, a table of ids and labels, or a column of --nodes"
    parameters = [
        build_input_argument("edges_path", "EDGES"),
        click.Option(["--labels"], required=True, type=click.Path(), help=f"The partition: {label_forms}."),
        click.Option(["--truth"], type=click.Path(), help=f"The true labels: {label_forms}."),
        click.Option(["--by-community"], is_flag=True, help="Print each community's scores instead of the totals."),
        _build_json_option(),
        *build_parameters(read_graph),
        *build_execution_options(),
    ]
    return click.Command(name, params=parameters, callback=_print_scores, help=parse_docstring(evaluate_partition)[0])


def build_export_command(name: str) -> click.Command:
    """Build the `export` command."""
    parameters = [
        build_input_argument("edges_path", "EDGES"),
        click.Option(["-o", "--output"], required=True, type=click.Path(), metavar="FILE", help="The GraphML file."),
        click.Option(
            ["--attributes"],
            multiple=True,
            type=click.Path(),
            help="A result's directory or a table of nodes, whose columns become node attributes. May be repeated.",
        ),
        click.Option(
            ["--communities"],
            type=click.Path(),
            help="Export the graph of the communities in this result or table of labels, with their conductance.",
        ),
        *build_parameters(read_graph),
        *build_execution_options(),
    ]
    help_text = "Write a graph, or the graph of its communities, as GraphML."
    return click.Command(name, params=parameters, callback=_export_graph, help=help_text)


def _build_json_option() -> click.Option:
    return click.Option(["--json", "as_json"], is_flag=True, help="Print JSON instead of text.")


def _run_query(directory: str, step: str | None, as_json: bool, graph: str | None, **values: Any) -> None:
    """Answer the query in `values` from the result in `directory`, and print it."""
    options = pop_explicit_options(_declare_query_options, values)
    read_options = pop_explicit_options(read_graph, values)
    query_names = [name for name in _QUERY_METHODS if name in options]
    if len(query_names) > 1:
        raise click.UsageError(f"Pass only one of --{' and --'.join(query_names)}.")
    query_name = next(iter(query_names), None)
    argument: Any = options.pop(query_name) if query_name else None
    method_name, accepted_options = _QUERY_METHODS[query_name] if query_name else ("", set())
    if unused_options := sorted(options.keys() - accepted_options):
        raise click.UsageError(
            f"--{unused_options[0]} does not apply {f'to --{query_name}' if query_name else 'alone'}."
        )
    if read_options and graph is None:
        dashed_name = next(iter(read_options)).replace("_", "-")
        raise click.UsageError(f"--{dashed_name} applies to the edges of --graph. Also pass --graph.")
    with report_progress_and_errors(values["quiet"]), open_execution_context(values):
        result = _select_step(load(directory), step)
        if not query_name:
            click.echo(json.dumps(result.summary) if as_json else result.describe())
            return
        if not hasattr(result, method_name):
            raise InputError(f"--{query_name} does not apply to a result of {result.method}. See the manual's Queries.")
        fitted_kind = result.summary.get("graph", {}).get("kind")
        stored_graph = read_graph(graph, **{"kind": fitted_kind, **read_options}) if graph else None
        if query_name == "recommend":
            options["graph"] = stored_graph
        elif query_name == "members" and argument.isdecimal():
            argument = int(argument)
        answer = getattr(result, method_name)(argument, **options)
        frames: Iterable[Any] = (part.compute() for part in answer.partitions) if hasattr(answer, "dask") else [answer]
        if stored_graph:
            is_target_side = query_name == "recommend" or options.get("side") == "targets"
            frames = (_append_attributes(frame, stored_graph, is_target_side) for frame in frames)
        _print_frames(frames, as_json)


def _select_step(result_or_run: Any, step: str | None) -> Any:
    """Return the result of `step` if `result_or_run` is a run, and otherwise `result_or_run`."""
    if not isinstance(result_or_run, Run):
        if step is not None:
            raise InputError("--step applies only to the output of a job. Omit it.")
        return result_or_run
    if step is None and len(result_or_run.steps) > 1:
        raise InputError(f"The run has several steps. Pass --step with one of: {', '.join(result_or_run.steps)}.")
    return result_or_run[step or result_or_run.steps[0]]


def _append_attributes(frame: Any, graph: Graph, is_target_side: bool) -> Any:
    """Return `frame` with the attributes that `graph` has for its column `node`."""
    side = graph.node_sets[-1 if is_target_side else 0]
    if not side.attributes or frame.empty:
        return frame
    rows = open_id_index(side).find_rows(frame["node"].tolist())
    attributes = side.attributes.take_rows(rows[rows >= 0]).take(to_arrow((rows >= 0).cumsum() - 1, rows >= 0))
    return frame.join(to_pandas(attributes, attributes.column_names).set_axis(frame.index), rsuffix="_2")


def _print_scores(
    edges_path: str, labels: str, truth: str | None, by_community: bool, as_json: bool, **values: Any
) -> None:
    """Print the scores of the partition `labels` of the graph at `edges_path`."""
    with report_progress_and_errors(values["quiet"]), open_execution_context(values):
        evaluation = evaluate_partition(
            read_graph(edges_path, **pop_explicit_options(read_graph, values)), labels, truth
        )
        if by_community:
            _print_frames([evaluation.communities], as_json)
        else:
            click.echo(json.dumps(evaluation.summary) if as_json else evaluation.describe())


def _export_graph(
    edges_path: str, output: str, attributes: Sequence[str], communities: str | None, **values: Any
) -> None:
    """Write the graph at `edges_path`, or the graph of its `communities`, to the file `output`."""
    if not output.lower().endswith((".graphml", ".xml")):  # the file is replaced, so it must not be the edges
        raise click.UsageError(f"The name of the output must end in .graphml or .xml, and it is {output!r}.")
    with report_progress_and_errors(values["quiet"]), open_execution_context(values):
        graph = read_graph(edges_path, **pop_explicit_options(read_graph, values))
        tables: list[Any] = list(attributes)
        if communities:
            tables.append(evaluate_partition(graph, communities).communities.drop(columns="size"))
            graph = graph.contract_communities(communities)
        graph.to_graphml(output, tables)
        click.echo(f"{graph.describe()}\nwritten to {output}")


def _print_frames(frames: Iterable[Any], as_json: bool) -> None:
    """Print the pandas `frames`, which are the parts of one table, as aligned text or as a JSON array of rows."""
    for text in _format_json(frames) if as_json else _format_text(frames):
        click.echo(text, nl=False)


def _format_json(frames: Iterable[Any]) -> Iterator[str]:
    """Yield the pieces of a JSON array with an object for each row of `frames`."""
    yield "["
    separator = "\n"
    for frame in frames:
        records = (dict(zip(frame.columns, map(_to_json_value, row), strict=True)) for row in _iter_rows(frame))
        if lines := [json.dumps(record, default=_to_json_fallback) for record in records]:
            yield separator + ",\n".join(lines)
            separator = ",\n"
    yield "\n]\n"


def _format_text(frames: Iterable[Any]) -> Iterator[str]:
    """Yield a header and the rows of `frames` as columns, which are aligned within each frame."""
    for index, frame in enumerate(frames):
        rows = [[*map(_format_cell, row)] for row in [frame.columns, *_iter_rows(frame)]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows[bool(index) :])
        yield "".join(f"{line}\n" for line in lines)


def _iter_rows(frame: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `frame` as built-in values, with None for a missing value."""
    return frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)


def _to_json_value(value: Any) -> Any:
    """Return `value`, or its text if it is infinite, which JSON cannot represent as a number."""
    return json.dumps(value) if isinstance(value, float) and math.isinf(value) else value


def _to_json_fallback(value: Any) -> Any:
    """Convert `value`, which has no JSON type: bytes to hexadecimal, an array to a list, and anything else to text."""
    return value.hex() if isinstance(value, bytes) else value.tolist() if hasattr(value, "tolist") else str(value)


def _format_cell(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else escape_unprintable(str(value))
