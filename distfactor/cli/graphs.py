"""The commands that create and describe graphs: `ingest`, `info` and `generate`."""

from typing import Any

import click
from dask.utils import format_bytes

from ..factors.normalization import check_rank
from ..factors.resource_plan import plan
from ..graph.components import find_components
from ..graph.generators.block_model import GENERATED_FORMAT, LABELS_FILENAME, generate
from ..graph.graph import STORE_FORMAT, Graph
from ..graph.incremental.add_edges import add_edges
from ..graph.metadata import PlacementName
from ..graph.read_graph import is_graph_store, read_graph
from ..options import parse_docstring
from ..pipeline.execution_context import open_execution_context
from .methods import get_node_list_paths, prepare_output_directory
from .parameters import build_input_argument, build_output_option, build_parameters, pop_explicit_options
from .run_context import build_execution_options, report_progress_and_errors

_MAX_ENTRIES_FOR_COMPONENTS = 10**8  # the entry count above which `info` requires --components to count components


def build_ingest_command(name: str) -> click.Command:
    """Build the `ingest` command."""
    parameters = [
        build_input_argument("edges_path", "EDGES"),
        build_output_option("The directory for the store."),
        click.Option(["--append"], is_flag=True, help="Add the edges to the store in the output directory, if any."),
        click.Option(
            ["--assume-new"],
            is_flag=True,
            help="With --append, add files although they may repeat rows of the store, as when they were overwritten.",
        ),
        *build_parameters(Graph.save, exclude=("path", "storage_options")),
        *build_parameters(read_graph),
        *build_execution_options(),
    ]
    help_text = "Index and tile a graph once. Every command accepts the resulting store instead of the edges."
    return click.Command(name, params=parameters, callback=_ingest_graph, help=help_text)


def build_info_command(name: str) -> click.Command:
    """Build the `info` command."""
    parameters = [
        build_input_argument("edges_path", "EDGES"),
        click.Option(["--rank"], type=int, help="Also plan a run of this rank, for --workers and --memory-limit."),
        click.Option(["--tol"], type=float, default=1e-4, show_default=True, help="The tolerance of the planned run."),
        click.Option(
            ["--components/--no-components"],
            default=None,
            help="Count the connected components; by default only for graphs of up to 10⁸ entries.",
        ),
        *build_parameters(read_graph),
        *build_execution_options(),
    ]
    help_text = "Describe a graph and, with --rank, the memory, disk and network traffic that factoring it requires."
    return click.Command(name, params=parameters, callback=_print_graph_info, help=help_text)


def build_generate_command(name: str) -> click.Command:
    """Build the `generate` command."""
    parameters = [
        build_output_option("The directory for the edges."),
        *build_parameters(generate),
        *build_execution_options(),
    ]
    description, _ = parse_docstring(generate)
    return click.Command(name, params=parameters, callback=_generate_graph, help=description)


def _ingest_graph(
    edges_path: str, output: str, append: bool, assume_new: bool, placement: PlacementName, **values: Any
) -> None:
    """Read the graph at `edges_path`, and save it as a store in `output`, together with that store if `append`."""
    if assume_new and not append:
        raise click.UsageError("--assume-new requires --append. Without it, the store would be replaced.")
    with report_progress_and_errors(values["quiet"]):
        directory = prepare_output_directory(STORE_FORMAT, output, edges_path, *get_node_list_paths(values))
        with open_execution_context(values, directory, replaces_output=True):
            options = pop_explicit_options(read_graph, values)
            if append and is_graph_store(directory):
                graph = add_edges(directory, edges_path, assume_new=assume_new, **options)
            else:
                graph = read_graph(edges_path, **options)
            # `add_edges` returns the store itself if it has these edges.
            if graph.directory != directory or placement != "auto":
                graph = graph.save(directory, placement=placement)
            click.echo(f"{graph.describe()}\nwritten to {directory}")


def _print_graph_info(edges_path: str, rank: int | None, tol: float, components: bool | None, **values: Any) -> None:
    """Print the properties of the graph at `edges_path`, and a resource plan if `rank` is set."""
    planned_resources = {}
    if rank is not None:
        # With --rank, --workers and --memory-limit describe the planned run, so they start no cluster.
        planned_resources = {"workers": values["workers"], "memory_limit": values["memory_limit"]}
    execution_values = values | dict.fromkeys(planned_resources)
    with report_progress_and_errors(values["quiet"]), open_execution_context(execution_values):
        if rank is not None:
            check_rank(rank, 1)
        graph = read_graph(edges_path, **pop_explicit_options(read_graph, values))
        if components is None:
            components = graph.facts.entry_count <= _MAX_ENTRIES_FOR_COMPONENTS
        lines = [f"{label:<20}{value}" for label, value in _format_graph_properties(graph, components).items()]
        if rank is not None:
            lines.append(str(plan(graph, rank, tol=tol, **planned_resources)))
        click.echo("\n".join(lines))


def _generate_graph(output: str, **values: Any) -> None:
    """Write a generated graph and its labels to the directory `output`."""
    with report_progress_and_errors(values["quiet"]):
        directory = prepare_output_directory(GENERATED_FORMAT, output)
        with open_execution_context(values):
            generate(output, **pop_explicit_options(generate, values))
        click.echo(f"edges written to {directory}, and their nodes' blocks to {directory / LABELS_FILENAME}")


def _format_graph_properties(graph: Graph, include_components: bool) -> dict[str, str]:
    """Return the properties of `graph` that `info` prints, by label."""
    metadata = graph.facts
    row_count, column_count = graph.shape
    is_bipartite = graph.kind == "bipartite"
    weight_description = "none"
    if metadata.weighted:
        weight_description = f"minimum {metadata.min_weight:g}, maximum magnitude {metadata.max_magnitude:g}"
    tile_grid = f"{graph.rows.axis.bucket_count} × {graph.columns.axis.bucket_count}"
    properties = {
        "kind": graph.kind,
        "nodes": f"{row_count:,}",
        **({"targets": f"{column_count:,}"} if is_bipartite else {}),
        "edges": f"{metadata.edge_count:,}",
        "self-loops": f"{metadata.loop_count:,}",
        "repeats merged": f"{metadata.duplicate_count:,}",
        "mean degree": f"{metadata.degree_sum / row_count:.4g}",
        "weights": weight_description,
        "ids": str(graph.rows.ids.schema.field("node").type).removeprefix("large_"),
        "tiles": f"{tile_grid}, {format_bytes(metadata.stored_bytes)}",
        **({"placement": f"by {graph.reordering.method}"} if graph.reordering else {}),
    }
    if include_components:
        components = find_components(graph, two_sided=is_bipartite)
        properties["components"] = f"{components.count:,}, the largest of {components.largest_size:,} nodes"
    return properties
