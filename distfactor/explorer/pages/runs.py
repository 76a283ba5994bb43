"""The pages that span a job's runs: the list of runs, and a community with its history."""

import functools
from typing import Any

from ...errors import InputError
from ...results.published_run import Run
from ..history import EVENT_TEXTS, find_run_record, link_event, open_run_table, read_events
from ..maps import lay_out_columns
from ..model import Column, Community, Link, Listing, Record, build_static_listing, to_records
from .community import build_community_page
from .page import Arguments, Page, Scope

_MAX_HISTORY_RUNS = 30
_HISTORY_COLUMNS = {
    "hvsp": [Column("size", "Nodes"), Column("conductance", "Conductance", is_secondary=True)],
    "vsp": [Column("size", "Nodes"), Column("drift", "Drift", is_secondary=True)],
    "svd": [Column("singular_value", "Singular value"), Column("drift", "Drift", is_secondary=True)],
}


def build_community_history_page(scope: Scope, arguments: Arguments) -> Page:
    """Return the page of the community `id`, by default the overview, with its history if the result is a job's."""
    view = scope.view
    key = arguments.get("id", view.root_key)
    if scope.run and view.result.method == "hvsp" and key.isascii() and key.isdecimal() and len(key) < 19:
        key = _read_run_record(scope, scope.run, int(key))["path"] or key
        if key.isdecimal():
            raise InputError(f"The run of {scope.run.date} has no community #{key}. It may be in another run.")
    community = view.get_community(key) if key else Community("", "")
    page = build_community_page(scope, community)
    if scope.run and key != view.root_key and (history_id := view.get_history_id(community)) is not None:
        columns = [
            Column("date", "Run", "text"),
            *_HISTORY_COLUMNS[view.result.method],
            Column("event", "Change", "text"),
        ]
        read_history = functools.cache(lambda: _read_history(scope, history_id))
        listing = Listing("history", "History", columns, lambda count: read_history()[::-1][:count], page_size=7)
        page.listings.append(listing)
        page.values |= {
            "history_id": history_id,
            "read_history": read_history,
            "history_column": columns[1],
            "lay_out_columns": lay_out_columns,
        }
    return page


def build_runs_page(scope: Scope, arguments: Arguments) -> Page:
    """Return the page of all runs, and of the changes in the selected run."""
    run, step = scope.run, scope.step
    if run is None or step is None:
        raise InputError("This is a single result, which has no runs. Pass a job's output directory to see them.")
    records = []
    for other in reversed(scope.source.runs.values()):
        graph = other.manifest.get("graph") or {}
        node_counts = (other.manifest["steps"].get(step, {}).get("change") or {}).get("nodes", {})
        link = Link(str(other.date), "runs", {"run": other.name})
        records.append(
            {"run": link, "nodes": graph.get("shape", [None])[0], "edges": graph.get("edges"), **node_counts}
        )
    columns = [
        Column("run", "Run", "text"),
        Column("nodes", "Nodes"),
        Column("edges", "Edges", is_secondary=True),
        *(Column(key, key.capitalize()) for key in ("added", "gone", "moved")),
    ]
    description = "Nodes are compared with the previous run."
    runs = build_static_listing("runs", "Published runs", columns, records, description=description)
    columns = [Column("subject", scope.view.noun, "text"), Column("event", "Change", "text")]
    columns.append(Column("nodes", "Nodes") if scope.view.result.method == "hvsp" else Column("drift", "Drift"))
    changes = Listing("changes", f"Changes on {run.date}", columns, functools.partial(_read_changes, run, step))
    return Page("page.html", "Runs", listings=[runs, changes])


def _read_changes(run: Run, step: str, count: int | None) -> list[Record]:
    """Return the first `count` events of the communities of `step` in `run`, those with the most nodes first."""
    events = read_events(run, step)
    events = events.filter(events["id"].is_valid()).sort_by([("nodes", "descending"), ("id", "ascending")])
    records = to_records(events[:count])
    for record in records:
        is_previous = record["event"].endswith(("_split", "_ended"))
        arguments = {"id": record["id"], "run": run.manifest["previous"] if is_previous else run.name}
        record["subject"] = Link(f"#{record['id']}", "community", arguments)
        record["event"] = link_event(EVENT_TEXTS[record["event"]][0], record["others"], run)
    return records


def _read_history(scope: Scope, history_id: int) -> list[Record]:
    """Return a record of the community `history_id` for each of the runs nearest to the selected one, oldest first."""
    assert scope.run
    method = scope.run.manifest["steps"][scope.step]["method"]
    runs = [
        run for run in scope.source.runs.values() if run.manifest["steps"].get(scope.step, {}).get("method") == method
    ]
    position = sum(run.date <= scope.run.date for run in runs)
    records: list[Record] = []
    for run in runs[: max(position + _MAX_HISTORY_RUNS // 2, _MAX_HISTORY_RUNS)][-_MAX_HISTORY_RUNS:]:
        record = _read_run_record(scope, run, history_id)
        exists = record["size"] is not None or record["singular_value"] is not None
        date: Any = Link(str(run.date), "community", {"id": history_id, "run": run.name}) if exists else str(run.date)
        event = link_event(record["event"], record["others"], run)
        if not event and not run.manifest["steps"][scope.step].get("change"):
            event = ["Not compared" if records else "First run"] if exists else []
        records.append(
            record | {"date": [date], "day": run.date, "event": event, "is_selected": run.name == scope.run.name}
        )
    return records


def _read_run_record(scope: Scope, run: Run, history_id: int) -> Record:
    """Return the row of `history_id` for the selected step of `run`, or raise `PendingError`."""
    task = functools.partial(open_run_table, scope.source.history_indexes, run, str(scope.step))
    table = scope.source.context.index_tasks.get_result((run.name, scope.step), f"Reading the run of {run.date}", task)
    return find_run_record(table, history_id)
