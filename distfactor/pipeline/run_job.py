"""Runs a job, from reading its input to replacing the `latest.json` pointer.

Runs take no lock. Each writes a new directory, and then replaces the pointer by compare-and-swap. If a concurrent run
has published in the meantime, the results are aligned with that run, the gates are evaluated again, and the swap is
retried.
"""

import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from .. import __version__
from ..errors import DistfactorError, GateError, MissingInputError, ResourceError, StoreError
from ..graph.graph import Graph
from ..graph.incremental.cached_load import CachedLoader
from ..results.published_run import CHANGES_FILENAME, METRICS_FILENAME, REPORT_FILENAME, RUN_FORMAT, Run
from ..results.result import RESULT_FORMAT, summarize_graph
from ..runtime.progress import log, record_timing, track_progress
from ..runtime.stages import Stage
from ..storage.filesystems.store_errors import redact_urls
from ..storage.location import Location
from .continuity.change_tables import write_events
from .gates import evaluate_gates, measure_graph_change, measure_step_change
from .job_file.inputs import resolve_input
from .job_file.job import Job
from .job_placement import place_job_graph
from .job_plan import JobPlan
from .logs import format_utc_time
from .metrics import write_metrics
from .publishing.checksums import checksum_and_sync_files
from .publishing.edge_caches import prune_edge_caches
from .publishing.history import RunHistory
from .publishing.latest_pointer import fsync_path
from .publishing.pending_runs import begin_run, discard_run, is_pending
from .publishing.retention import apply_retention, remove_abandoned_runs
from .steps import StepOutput, StepWriter

_RECORDED_LIBRARIES = ("dask", "distributed", "fsspec", "numba", "numpy", "pyarrow", "scipy")
_MAX_PUBLISH_ATTEMPTS = 100


@dataclass(frozen=True)
class JobOutcome:
    """The run that holds a job's results, and whether this invocation published it."""

    run: Run
    is_new: bool  # false if the same results were already published


def run_job(
    job: Job,
    *,
    force: bool = False,
    fresh: bool = False,
    enforce_gates: bool = True,
    open_cluster: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> JobOutcome:
    """Compute and publish the steps of `job`, unless they are already published, and then apply retention.

    Args:
        job: The job to run.
        force: Compute every step, even if an earlier run has its result.
        fresh: Compute every step, without the edge cache, a warm start or alignment with the previous run.
        enforce_gates: Whether a failed gate raises `GateError`. Otherwise it logs a warning.
        open_cluster: Returns the context in which the steps execute. Not called if the results are already published.
    """
    plan = JobPlan.from_job(job)
    history = plan.history
    previous_run = history.find_previous_run(job.date)
    if previous_run and not (force or fresh) and plan.is_satisfied_by(previous_run, history):
        latest_run = history.find_latest_run()
        if latest_run and latest_run.name != history.pointer.run_name:  # the pointer was deleted
            history.publish_run(latest_run)
        outcome = JobOutcome(previous_run, is_new=False)
    else:
        remove_abandoned_runs(history, plan.step_keys.values())
        step_stages = [Stage(step.name, 4) for step in job.steps]
        stages = [Stage("load", 3), *step_stages, Stage("report", 1 * job.output.includes_report)]
        with open_cluster(), track_progress("job", *stages):
            outcome = _RunPublisher(plan, force or fresh, fresh, enforce_gates).publish_run(history, previous_run)
    try:
        # A backfill is likely to be the oldest run, so retention would delete it immediately.
        retained_run_count = None if history.is_backfill(job.date) else job.output.retained_run_count
        apply_retention(job.output.directory, retained_run_count)
        # The default directory may have a cache from before `output.cache` was set.
        for cache_directory in {job.output.cache_directory, replace(job.output, cache=True).cache_directory}:
            prune_edge_caches(cache_directory, job.output.directory)
    except (OSError, DistfactorError) as error:
        log.warning("Could not apply the retention policy: %s", redact_urls(str(error)))
    return outcome


@dataclass
class _RunPublisher:
    """Writes and publishes a run for `plan`, and rewrites the run if a concurrent publication invalidates it."""

    plan: JobPlan
    force: bool
    fresh: bool
    enforce_gates: bool
    staged_directories: list[Location] = field(default_factory=list)  # the unpublished runs, oldest first
    timings: dict[str, float] = field(default_factory=dict)
    start_time: float = field(default_factory=time.time)
    graph: Graph | None = None  # the cached input graph, which retries reuse
    cache_record: dict[str, int] | None = None  # the files that were read, and reused from the edge cache

    def publish_run(self, history: RunHistory, previous_run: Run | None) -> JobOutcome:
        """Publish a run that continues `previous_run`, and discard the staged runs that a rerun could not reuse."""
        is_resumable = False
        try:
            outcome = self._publish_run_with_retry(history, previous_run)
            self.staged_directories = [
                staged_directory
                for staged_directory in self.staged_directories
                if staged_directory != outcome.run.folder
            ]
            return outcome
        except BaseException as error:
            is_resumable = not isinstance(error, GateError)
            raise
        finally:
            for directory in self.staged_directories:
                with suppress(OSError, StoreError):
                    if not (is_resumable and self._has_complete_step(directory)):
                        discard_run(history.directory, directory.name)

    def _has_complete_step(self, run_directory: Location) -> bool:
        """Return whether `run_directory` contains the complete result of at least one step."""
        return any(RESULT_FORMAT.matches_directory(run_directory / step_name) for step_name in self.plan.step_keys)

    def _publish_run_with_retry(self, history: RunHistory, previous_run: Run | None) -> JobOutcome:
        """Write a run and swap the pointer, until the swap succeeds or a concurrent run publishes the same results."""
        run = None
        history_state_at_write = None
        for _ in range(_MAX_PUBLISH_ATTEMPTS):
            history_state = (previous_run and previous_run.name, history.get_next_ids())
            if run is None or history_state != history_state_at_write:
                history_state_at_write = history_state
                run = self._write_run(history, previous_run)
            # If the response to a conditional write is lost, its retry fails although the pointer was replaced.
            if history.publish_run(run) or not is_pending(history.directory, run.name):
                return JobOutcome(run, is_new=True)
            log.info("Another run was published concurrently.", extra={"event": "overtaken"})
            history = RunHistory.from_directory(history.directory)
            previous_run = history.find_previous_run(self.plan.job.date)
            if previous_run and not self.force and self.plan.is_satisfied_by(previous_run, history):
                return JobOutcome(previous_run, is_new=False)
        raise ResourceError(
            f"The compare-and-swap of latest.json in {history.directory} failed {_MAX_PUBLISH_ATTEMPTS} times. "
            "Reduce the number of concurrent runs."
        )

    def _write_run(self, history: RunHistory, previous_run: Run | None) -> Run:
        """Write every step into a new run directory, and evaluate the gates against `previous_run`."""
        job = self.plan.job
        run_directory = begin_run(history.directory, job.date, self.plan.step_keys, previous_run)
        self.staged_directories.append(run_directory)
        log.info("Writing run %s.", run_directory.name, extra={"event": "started", "run": run_directory.name})

        graph = self.graph = self.graph or self._read_graph(run_directory.name, history.is_backfill(job.date))
        previous_summary = previous_run.manifest["graph"] if previous_run else None
        measurements = measure_graph_change(summarize_graph(graph), previous_summary)
        gate_records = evaluate_gates(job.gates, measurements, self.enforce_gates)

        continued_run = None if self.fresh else previous_run
        if continued_run:
            previous_keys = {name: record["key"] for name, record in continued_run.manifest["steps"].items()}
            names = [name for name, key in self.plan.step_keys.items() if self.force or key != previous_keys.get(name)]
            with record_timing(self.timings, "place"):
                graph = self.graph = place_job_graph(graph, continued_run, names)
        step_outputs = {}
        for step in job.steps:
            next_id = history.get_next_ids().get(step.name, 1)
            writer = StepWriter(step, self.plan.step_keys[step.name], graph, run_directory, continued_run, next_id)
            stages = [Stage(step.method, 6), Stage("align", 1), Stage("write", 1), Stage("compare", 1)]
            with record_timing(self.timings, "steps"), track_progress(step.name, *stages):
                step_output = writer.write_step(self._find_reusable_results(step.name, history, previous_run))
            step_outputs[step.name] = step_output
            log_fields = {"event": "step", "run": run_directory.name, "step": step.name}
            log.info("Step %s took %.1f s.", step.name, step_output.record["seconds"], extra=log_fields)
            if change := step_output.record["change"]:
                gate_records += evaluate_gates(job.gates, measure_step_change(step.name, change), self.enforce_gates)
        return self._finalize_run(run_directory, graph, continued_run, step_outputs, gate_records)

    def _read_graph(self, run_name: str, is_backfill: bool) -> Graph:
        """Read the job's graph, and raise `MissingInputError` if the input files changed during the read."""
        job = self.plan.job
        resolved_input = self.plan.input
        with record_timing(self.timings, "read"):
            if job.output.cache and resolved_input.can_reuse_files:
                graph = self._read_with_cache(run_name, is_backfill)
            else:
                graph = resolved_input.load_graph()
        input_record = resolved_input.record
        # A table's snapshot never changes, and a later commit must not fail the run.
        if "snapshot" not in input_record and resolve_input(job).record != input_record:
            raise MissingInputError(
                f"The input {input_record['path']} changed while it was being read. Run again when it is complete."
            )
        return graph

    def _read_with_cache(self, run_name: str, is_backfill: bool) -> Graph:
        """Read the files that the newest edge cache lacks, and replace that cache unless the run is a backfill."""
        output = self.plan.job.output
        previous_cache = prune_edge_caches(output.cache_directory, output.directory)
        next_cache = None if is_backfill else output.cache_directory / run_name
        loader = CachedLoader(None if self.fresh else previous_cache, next_cache, self.plan.input.row_options)
        try:
            graph = self.plan.input.load_graph(loader.build_store)
        except BaseException:
            if next_cache:
                with suppress(OSError, StoreError):
                    next_cache.remove()
            raise
        self.cache_record = loader.record or None
        prune_edge_caches(output.cache_directory, output.directory)
        return graph

    def _find_reusable_results(self, step_name: str, history: RunHistory, previous_run: Run | None) -> list[Location]:
        """Return the directories that may already hold the result of step `step_name`, in order of preference."""
        directories = [staged_directory / step_name for staged_directory in reversed(self.staged_directories[:-1])]
        if self.force:
            return directories
        step_key = self.plan.step_keys[step_name]
        if previous_run and previous_run.manifest["steps"].get(step_name, {}).get("key") == step_key:
            directories.append(previous_run.folder / step_name)
        return directories + history.find_pending_results(step_name, step_key)

    def _finalize_run(
        self,
        directory: Location,
        graph: Graph,
        previous_run: Run | None,
        step_outputs: dict[str, StepOutput],
        gate_records: list[dict[str, Any]],
    ) -> Run:
        """Write the change table, the report, the metrics and, last, the manifest into the run `directory`."""
        job = self.plan.job
        step_events = {name: output.events for name, output in step_outputs.items()}
        manifest = {
            "run": directory.name,
            "job": job.name,
            "date": job.date.isoformat(),
            "started": format_utc_time(self.start_time),
            "finished": format_utc_time(time.time()),
            "previous": previous_run and previous_run.name,
            "key": self.plan.key,
            "input": self.plan.input.record,
            "cache": self.cache_record,
            "graph": summarize_graph(graph),
            "placement": graph.reordering and graph.reordering.method,
            "steps": {name: output.record for name, output in step_outputs.items()},
            "gates": gate_records,
            "changes": write_events(directory / CHANGES_FILENAME, step_events),
            "next_ids": {name: output.next_id for name, output in step_outputs.items() if output.next_id},
            "timings": self.timings,
            "versions": _get_software_versions(),
        }
        if job.output.includes_report:
            with record_timing(self.timings, "report"):
                _write_report(Run(directory, manifest), graph)
        write_metrics(directory / METRICS_FILENAME, job.metrics_label, manifest)
        with record_timing(self.timings, "checksums"):
            manifest["checksums"] = checksum_and_sync_files(directory)
        if not is_pending(job.output.directory, directory.name):
            raise ResourceError(f"{directory} was removed while it was being written. Run again.")
        RUN_FORMAT.write_manifest(directory, manifest)
        for location in (directory / RUN_FORMAT.manifest_name, directory, directory.parent):
            fsync_path(location)
        return Run(directory, RUN_FORMAT.read_manifest(directory))


def _write_report(run: Run, graph: Graph) -> None:
    """Write the HTML report of `run` into its directory."""
    from ..viz.html.page import report  # imports Matplotlib, which a job without a report does not need

    report(run, run.folder / REPORT_FILENAME, graph=graph)


def _get_software_versions() -> dict[str, str]:
    """Return the versions of Python, distfactor and `_RECORDED_LIBRARIES`, by name."""
    library_versions = {name: metadata.version(name) for name in _RECORDED_LIBRARIES}
    return {"python": platform.python_version(), "distfactor": __version__, **library_versions}
