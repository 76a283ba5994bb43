"""Executes one step of a run: computes or reuses a result, aligns it with the previous run, and writes it."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import DamagedFileError, InputError
from ..factors.svd import SpectralResult
from ..graph.axis import GraphAxis
from ..graph.graph import Graph
from ..hierarchy.result import HVSPResult
from ..options import get_options
from ..results.load import load
from ..results.published_run import NODE_CHANGES_DIRECTORY, Run
from ..results.result import Result
from ..runtime.progress import log, record_timing
from ..storage.location import Location
from .continuity.change_tables import NODE_CHANGE_KINDS, ChangeEvent, write_node_changes
from .continuity.community_ids import assign_community_ids
from .continuity.factor_alignment import align_factors
from .job_file.inputs import redact_options
from .job_file.job import JobStep

_FRESH_OPTION_HINT = "To ignore all earlier runs, pass --fresh."


@dataclass(frozen=True)
class StepOutput:
    """The entries that one step adds to the run's manifest and change table."""

    record: dict[str, Any]  # the step's entry in the manifest
    events: list[ChangeEvent]
    next_id: int | None  # the first unused community id, if the step has communities


@dataclass(frozen=True)
class StepWriter:
    """Writes the result of `step` into `run_directory`, aligned with the same step of `previous_run`."""

    step: JobStep
    key: str  # the step's fingerprint
    graph: Graph
    run_directory: Location
    previous_run: Run | None
    next_id: int  # the first unused community id

    def write_step(self, reusable_directories: Sequence[Location]) -> StepOutput:
        """Write the first readable result in `reusable_directories`, or compute the result if there is none."""
        start_time = time.perf_counter()
        previous_result = self._load_previous_result()
        for directory in reusable_directories:
            try:
                output = self._align_and_write_result(load(directory), previous_result, start_time, is_reused=True)
            except DamagedFileError, InputError, FileNotFoundError:  # the result is damaged or was deleted
                (self.run_directory / self.step.name).remove()
            else:
                log.info("Reusing step %s from run %s.", self.step.name, directory.parent.name)
                return output
        is_warm_start = (
            previous_result is not None
            and "start" in get_options(self.step.function)
            and "start" not in self.step.options
        )
        start_option = {"start": previous_result} if is_warm_start else {}
        with self._annotate_damaged_run_error():
            result = self.step.function(self.graph, **self.step.options, **start_option)
            return self._align_and_write_result(result, previous_result, start_time, is_warm_start=is_warm_start)

    def _load_previous_result(self) -> Result | None:
        """Load this step's result from the previous run, or return None if there is none to align with."""
        run = self.previous_run
        if run is None or run.manifest["steps"].get(self.step.name, {}).get("method") != self.step.method:
            return None
        with self._annotate_damaged_run_error():
            result = run[self.step.name]
            if run.manifest["graph"]["kind"] != self.graph.kind or not isinstance(result, SpectralResult | HVSPResult):
                return None
            for table_name, axis in _get_node_axes(result, self.graph).items():
                id_type = axis.ids.schema.field("node").type
                previous_id_type = result.tables[table_name].schema.field("node").type
                if pa.types.is_integer(id_type) != pa.types.is_integer(previous_id_type):
                    raise InputError(
                        f"The node ids are of type {id_type}, but were {previous_id_type} in run {run.name}, so nodes "
                        f"cannot be matched. Check the input. {_FRESH_OPTION_HINT}"
                    )
        return result

    def _align_and_write_result(
        self,
        result: Result,
        previous_result: Result | None,
        start_time: float,
        *,
        is_warm_start: bool = False,
        is_reused: bool = False,
    ) -> StepOutput:
        """Align `result` with `previous_result`, write it, and return the step's manifest record and change events."""
        timings: dict[str, float] = {}
        events: list[ChangeEvent] = []
        next_id = None
        with record_timing(timings, "align"):
            if isinstance(result, SpectralResult) and isinstance(previous_result, SpectralResult):
                result, events = align_factors(result, previous_result)
            elif isinstance(result, HVSPResult) and isinstance(previous_result, HVSPResult | None):
                result, events, next_id = assign_community_ids(result, previous_result, self.next_id)

        directory = self.run_directory / self.step.name
        result.write_files(directory.make_directory())
        result = load(directory)

        change = None
        if previous_result is not None:
            with record_timing(timings, "compare"):
                node_counts = self._write_and_count_node_changes(result, previous_result)
            change = _summarize_step_change(node_counts, events, has_communities=next_id is not None)
            node_events = [
                ChangeEvent(f"nodes_{kind}", node_count=node_counts[kind])
                for kind in NODE_CHANGE_KINDS
                if node_counts[kind] is not None
            ]
            events = node_events + events

        summary = result.summary
        timings = summary["timings"] | timings
        record = {
            "method": self.step.method,
            "options": redact_options(summary.get("options", {}) | self.step.options),
            "key": self.key,
            "seconds": round(time.perf_counter() - start_time, 3),
            "timings": {stage: seconds for stage, seconds in timings.items() if stage not in self.graph.timings},
            "passes": summary.get("passes"),
            "residuals": summary.get("residuals"),
            "warm": is_warm_start and summary.get("warm", True),  # hvsp reports whether it used its start
            "reused": is_reused,
            "change": change,
        }
        return StepOutput(record, events, next_id)

    def _write_and_count_node_changes(self, result: Result, previous_result: Result) -> dict[str, Any]:
        """Write the nodes that differ between `result` and `previous_result`, and return the count of each kind.

        The count of moved nodes is None if `result` has no label column.
        """
        column_names = result.tables["nodes"].schema.names
        label_column = next((name for name in ("community_id", "factor") if name in column_names), None)
        node_counts: Counter[str] = Counter()
        for table_name in _get_node_axes(result, self.graph):
            suffix = ".targets.parquet" if table_name == "targets" else ".parquet"
            directory = self.run_directory / NODE_CHANGES_DIRECTORY / f"{self.step.name}{suffix}"
            node_counts += write_node_changes(
                directory, result.tables[table_name], previous_result.tables[table_name], label_column
            )
        moved_count = node_counts["moved"] if label_column else None
        return {
            "kept": node_counts["kept"],
            "added": node_counts["added"],
            "gone": node_counts["gone"],
            "moved": moved_count,
        }

    @contextmanager
    def _annotate_damaged_run_error(self) -> Iterator[None]:
        """Add a note with recovery instructions to a `DamagedFileError` that names a file of the previous run."""
        try:
            yield
        except DamagedFileError as error:
            if self.previous_run and repr(self.previous_run.folder) in str(error):
                error.add_note(f"Delete that run to continue from its predecessor. {_FRESH_OPTION_HINT}")
            raise


def _get_node_axes(result: Result, graph: Graph) -> dict[str, GraphAxis]:
    """Return the axis of `graph` for each table of `result` that has a distinct node set, by table name."""
    if graph.kind == "bipartite" and "targets" in result.tables:
        return {"nodes": graph.rows, "targets": graph.columns}
    return {"nodes": graph.rows}


def _summarize_step_change(
    node_counts: dict[str, Any], events: list[ChangeEvent], has_communities: bool
) -> dict[str, Any]:
    """Return a step's `change` entry for the manifest, from its `node_counts` and its alignment `events`."""
    event_counts = Counter(event.kind for event in events)
    community_counts = {kind: event_counts[f"community_{kind}"] for kind in ("born", "ended", "split", "merged")}
    drifts = [event.drift for event in events if event.kind in ("factor_kept", "factor_born")]
    return {"nodes": node_counts, "drift": drifts or None, "communities": community_counts if has_communities else None}
