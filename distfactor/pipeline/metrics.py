"""Metrics of runs and attempts, in the Prometheus text format."""

import datetime
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from ..storage.location import Location
from .gates import count_nodes

MetricSample = tuple[str, dict[str, Any], Any]  # name, labels and value; a value of None is not written

_DESCRIPTIONS = {
    "attempt_exit_code": "Exit code of the last attempt; 0 if it published a run or nothing had changed.",
    "attempt_published": "Whether the last attempt published a run.",
    "attempt_duration_seconds": "Duration of the last attempt.",
    "attempt_timestamp_seconds": "Time at which the last attempt ended.",
    "run_timestamp_seconds": "Time at which the run finished.",
    "run_date_timestamp_seconds": "Date of the run, at midnight UTC.",
    "input_bytes": "Total size of the input files.",
    "nodes": "Number of nodes in the graph.",
    "edges": "Number of edges in the graph.",
    "step_duration_seconds": "Duration of a step.",
    "step_passes": "Number of passes that a step made over the edges.",
    "step_residual": "Largest relative residual of a step.",
    "changed_nodes": "Number of nodes that changed since the previous run.",
    "changed_communities": "Number of communities that changed since the previous run.",
    "factor_drift": "One minus the cosine with the previous run's factor; 1 for a new factor.",
    "gate_value": "Value that a gate measured.",
    "gate_limit": "Limit of a gate.",
}


def write_metrics(file: Location, job_name: str, manifest: dict[str, Any] | None, **attempt_metrics: float) -> None:
    """Write `attempt_metrics`, and the metrics of the run that `manifest` describes, if any, to `file`.

    The file is replaced atomically, as Prometheus textfile collectors require.
    """
    samples: list[MetricSample] = [(f"attempt_{name}", {}, value) for name, value in attempt_metrics.items()]
    if manifest:
        samples += _iter_run_samples(manifest)
    registry = CollectorRegistry()
    gauges = {}
    for name, labels, value in samples:
        if value is None:
            continue
        if name not in gauges:
            gauges[name] = Gauge(f"distfactor_{name}", _DESCRIPTIONS[name], ["job_name", *labels], registry=registry)
        gauges[name].labels(job_name=job_name, **labels).set(value)
    file.write_bytes(generate_latest(registry))


def _iter_run_samples(manifest: dict[str, Any]) -> Iterator[MetricSample]:
    """Yield the metrics of the run that `manifest` describes."""
    for name, iso_time in [("run", manifest["finished"]), ("run_date", f"{manifest['date']}T00:00Z")]:
        yield f"{name}_timestamp_seconds", {}, datetime.datetime.fromisoformat(iso_time).timestamp()
    yield "input_bytes", {}, manifest["input"]["bytes"]
    yield "nodes", {}, count_nodes(manifest["graph"])
    yield "edges", {}, manifest["graph"]["edges"]
    for step, record in manifest["steps"].items():
        yield from _iter_step_samples(step, record)
    for record in manifest["gates"]:
        for key in ("value", "limit"):
            yield f"gate_{key}", {"gate": record["gate"], "step": record["step"] or ""}, record[key]


def _iter_step_samples(step: str, record: dict[str, Any]) -> Iterator[MetricSample]:
    """Yield the metrics of `step` from its manifest `record`."""
    yield "step_duration_seconds", {"step": step}, record["seconds"]
    yield "step_passes", {"step": step}, record["passes"]
    yield "step_residual", {"step": step}, max(record["residuals"] or (), default=None)
    change = record["change"] or {}
    for element_type in ("nodes", "communities"):
        for change_kind, count in (change.get(element_type) or {}).items():
            if change_kind != "kept":
                yield f"changed_{element_type}", {"step": step, "change": change_kind}, count
    for factor_number, drift in enumerate(change.get("drift") or (), 1):
        yield "factor_drift", {"step": step, "factor": factor_number}, 1 if drift is None else drift
