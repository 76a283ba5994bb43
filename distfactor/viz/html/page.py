"""HTML rendering of notebook views and of the report. Neither contains a script or references an external resource."""

import base64
import datetime
import functools
import os
from typing import Any, NamedTuple

from ... import __version__
from ...errors import InputError
from ...factors.vsp_result import VSPResult
from ...graph.read_graph import as_graph
from ...hierarchy.result import HVSPResult
from ...options import parse_docstring, validate_options
from ...results.load import load
from ...results.published_run import Run
from ...runtime.progress import enter_stage, iter_stage_parts, plan_stages, track_progress
from ...runtime.stages import Stage
from ...runtime.threads import run_parallel
from ...storage.location import Location, PathLike
from ..labels import format_label
from ..style import render_svg
from .content import ChipList, Label, ViewLimits, format_value
from .views import build_view

_GENERATOR_TAG = b'<meta name="generator" content="distfactor">'
_NOTEBOOK_LIMITS = ViewLimits(top_count=5, max_communities=32, largest_community_count=0)
_REPORT_LIMITS = ViewLimits(top_count=10, max_communities=500, largest_community_count=10)
_PIXELS_PER_INCH = 105
_WIDE_FIGURE_INCHES = 7  # the width in inches above which a figure spans all columns of the page


class _RenderedFigure(NamedTuple):
    """A plot as an image in the report."""

    data_url: str
    title: str
    caption: str
    width: int  # in pixels
    is_wide: bool


@track_progress("report")
@validate_options
def report(
    result: Any,
    output: PathLike | Location,
    *,
    title: str | None = None,
    graph: Any = None,
    features: Any = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write one HTML page with the quality, top nodes, plots and timings of a result or of a job's run.

    Args:
        result: A result or a run, or its directory. A job's output directory selects its latest run.
        output: The file to write. An existing file is replaced only if it is an earlier report.
        title: The page's title. By default it names the kind of result and its input, or the job and its date.
        graph: The graph, or any input of `read_graph`. It adds the plot of the reordered adjacency matrix, and for
            `vsp` the share of the edges that are within a factor.
        features: A bipartite graph from nodes to features, or any input of `read_graph`. The page labels each factor
            or community with its best features, instead of any labels that the result has.
        storage_options: Options for the fsspec file system.
    """
    file = Location.from_url(output, storage_options)
    file.check_writable()
    if file.fs.isdir(file.path) or (file.exists() and not _is_report(file)):
        raise InputError(f"{file} exists, and is not an earlier report. Pass a new file name, such as report.html.")
    is_path = isinstance(result, str | os.PathLike | Location)
    page = render_report(load(result, storage_options=storage_options) if is_path else result, graph, title, features)
    file.parent.make_directory()
    file.write_bytes(page.encode())


def render_report(subject: Any, graph: Any = None, title: str | None = None, features: Any = None) -> str:
    """Return the HTML report of `subject`, with its tables and figures. A `Run` also has a section for each step."""
    step_names = subject.steps if isinstance(subject, Run) else []
    subjects = [subject, *(subject[step] for step in step_names)]
    if features is not None and not any(isinstance(item, VSPResult | HVSPResult) for item in subjects):
        raise InputError("features labels the groups of vsp or hvsp, and this result has neither. Omit features.")
    plan_stages(Stage("load", 4), Stage("features", 2 * (features is not None)), Stage("tables", 1), Stage("plots", 3))
    if graph is not None:
        metadata = subject.manifest if isinstance(subject, Run) else getattr(subject, "summary", {})
        graph = as_graph(graph, default_kind=metadata.get("graph", {}).get("kind"))
    if features is not None:
        enter_stage("features")
        features = as_graph(features, default_kind="bipartite")
        subjects = [item.labelled(features) if isinstance(item, VSPResult | HVSPResult) else item for item in subjects]
    enter_stage("tables")
    views = [build_view(item, _REPORT_LIMITS, graph) for item in iter_stage_parts(subjects)]
    if title and title.strip():
        views[0].title = format_label(title, len(title))
    for step, result, view in zip(step_names, subjects[1:], views[1:], strict=True):
        view.title = step if step == result.method else f"{step} ({result.method})"
        view.details = {}  # the run's section states the input
    enter_stage("plots")
    # Two threads overlap the table reads of one plot with the drawing of another.
    sections = [(view, run_parallel(2, _render_figure, view.plots)) for view in iter_stage_parts(views)]
    date = datetime.datetime.now(datetime.UTC).date()
    return str(_load_template("report.html").render(sections=sections, version=__version__, date=date))


def html_view(subject: Any) -> str:
    """Return the HTML that a notebook shows for a graph, a result, a tree, a vertex or a run. Plots are only named."""
    view = build_view(subject, _NOTEBOOK_LIMITS, ...)  # no plot is drawn, so a placeholder suffices for the graph
    plot_names = dict.fromkeys(plot.func.__name__ for plot in view.plots)
    return str(_load_template("view.html").render(view=view, plot_names=plot_names))


def _is_report(file: Location) -> bool:
    """Return whether the first 512 bytes of `file` contain `_GENERATOR_TAG`, which identifies a report."""
    return _GENERATOR_TAG in file.fs.cat_file(file.path, start=0, end=512)


def _render_figure(plot: functools.partial[Any]) -> _RenderedFigure:
    """Call `plot` and encode its figure as SVG. The caption is the second paragraph of the function's docstring."""
    figure = plot()
    # Inside an <img> element, an SVG can neither run a script nor restyle the page.
    data_url = f"data:image/svg+xml;base64,{base64.b64encode(render_svg(figure)).decode()}"
    description, _ = parse_docstring(plot.func)
    width_inches = figure.get_figwidth()
    return _RenderedFigure(
        data_url,
        title=figure.get_suptitle(),
        caption=description.partition("\n\n")[2],
        width=round(_PIXELS_PER_INCH * width_inches),
        is_wide=width_inches > _WIDE_FIGURE_INCHES,
    )


@functools.cache
def _load_template(name: str) -> Any:
    """Return the Jinja template `name`, with autoescaping and the filter and the tests that the templates use."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_value"] = format_value
    environment.tests["chip_list"] = lambda value: isinstance(value, ChipList)
    environment.tests["label"] = lambda value: isinstance(value, Label)
    return environment.get_template(name)
