"""Dispatch from an object's type to its view builder, and the views of a graph and of a job's run."""

from functools import partial, singledispatch
from typing import Any

from ...errors import InputError
from ...graph.graph import Graph
from ...io.input_record import InputRecord, get_input_name
from ...results.published_run import Run
from ...results.result import summarize_graph
from ...storage.arrow import restore_uuids
from .. import plot
from ..labels import format_node_labels
from . import result_views
from .content import (
    MAX_NAME_LENGTH,
    QualityFigure,
    View,
    ViewLimits,
    ViewTable,
    build_chips,
    build_graph_statistics,
    build_title,
    describe_input,
)
from .tree_view import build_tree_view, build_vertex_view

_STEP_KEYS = ("method", "seconds", "passes", "warm", "reused")
_INPUT_KEYS = ("files", "bytes", "fingerprint", "options")


@singledispatch
def build_view(subject: Any, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of `subject` within `limits`. Plots that need the edges are included only if `graph` is given."""
    raise InputError(f"result must be a result, a job's run or the directory of one, not a {type(subject).__name__}.")


build_view.register(build_tree_view)
build_view.register(build_vertex_view)
build_view.register(result_views.build_result_view)
build_view.register(result_views.build_svd_view)
build_view.register(result_views.build_vsp_view)
build_view.register(result_views.build_hvsp_view)
build_view.register(result_views.build_sparse_pca_view)
build_view.register(result_views.build_walk_view)


@build_view.register
def _build_graph_view(subject: Graph, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of the graph `subject`, with its size, its origin and its first nodes."""
    facts = subject.facts
    ids = subject.rows.ids
    statistics = build_graph_statistics(summarize_graph(subject)) | {
        "mean degree": round(facts.degree_sum / len(ids), 1),
        "loops": facts.loop_count or None,
        "duplicates merged": facts.duplicate_count or None,
    }
    first_rows = ids.read_rows(0, min(limits.top_count, len(ids)))
    first_nodes = build_chips(format_node_labels(restore_uuids(first_rows).to_pydict(), MAX_NAME_LENGTH))
    table = ViewTable("", (), [("source", facts.origin), ("first nodes", first_nodes)])
    title = build_title("Graph", facts.input_record)
    return View(title, statistics, describe_input(facts.input_record), tables=[table], timings=subject.timings)


@build_view.register
def _build_run_view(run: Run, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of `run`, with its steps, its changes since the previous run, its gates and its input."""
    manifest = run.manifest
    steps = manifest["steps"]
    input_record = manifest["graph"].get("input")
    input_record = input_record or InputRecord(name=get_input_name(manifest["input"]["path"]), modified=None)
    title = f"{manifest['job'] or build_title('Run', input_record)}, {run.date}"
    view = View(
        title, build_graph_statistics(manifest["graph"]), describe_input(input_record), timings=manifest["timings"]
    )
    if gates := manifest["gates"]:
        failed_names = ", ".join(dict.fromkeys(gate["gate"] for gate in gates if not gate["passed"]))
        explanation = f"Published despite {failed_names}." if failed_names else "The checks before a run is published."
        passed_count = sum(gate["passed"] for gate in gates)
        view.quality.append(QualityFigure("gates passed", f"{passed_count} of {len(gates)}", explanation))
    for name, step in steps.items():
        if (node_counts := (step.get("change") or {}).get("nodes")) and node_counts["moved"] is not None:
            moved_fraction = node_counts["moved"] / max(node_counts["kept"], 1)
            explanation = "The share of the previous run's remaining nodes whose factor or community has changed."
            view.quality.append(QualityFigure(f"moved in {name}", f"{moved_fraction:.1%}", explanation))
    view.statistics["compared with"] = (manifest["previous"] or "")[:10] or None  # a run's name starts with its date
    step_records = [{"step": name} | {key: step.get(key) for key in _STEP_KEYS} for name, step in steps.items()]
    view.tables.append(ViewTable.from_records("Steps", step_records))
    if manifest["changes"] and (event_records := _build_event_records(run.changes)):
        view.tables.append(ViewTable.from_records("Events", event_records))
    view.plots = [partial(plot.change, run, name) for name, step in steps.items() if step.get("change")]
    input_details = {"run": run.name, "started": manifest["started"], "input": manifest["input"]["path"]}
    input_details |= {key: manifest["input"].get(key) for key in _INPUT_KEYS}
    view.diagnostics = [
        ViewTable.from_records("Gates", manifest["gates"]),
        ViewTable.from_mapping("Input", input_details),
        ViewTable.from_mapping("Versions", manifest["versions"]),
    ]
    return view


def _build_event_records(changes: Any) -> list[dict[str, Any]]:
    """Return the community and factor events in the DataFrame `changes`, by decreasing node count.

    Ids are converted to strings, so that they are not formatted as numbers.
    """
    events = changes[changes["event"].str.fullmatch("community_.*|factor_born|factor_ended")]
    return [
        {
            "step": event["step"],
            "event": event["event"].replace("_", " "),
            "id": str(event["id"]),
            "with": None if event["others"] is None else ", ".join(map(str, event["others"])) or None,
            "nodes": event["nodes"],
        }
        for event in events.sort_values("nodes", ascending=False, kind="stable").to_dict("records")
    ]
