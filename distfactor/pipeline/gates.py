"""Quality gates: limits on the change from the previous run, which a run must satisfy to be published."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from ..errors import GateError, InputError
from ..options import check_positive
from ..runtime.progress import log
from .job_settings import SettingsTable

GateLimit = float | Literal[False]  # False disables a gate

# The gates whose limit may exceed 1.
_UNBOUNDED_GATES = ("min_edges", "max_edge_growth", "max_node_growth")


@dataclass(frozen=True)
class Gates(SettingsTable):
    """The `[gates]` table. Every limit except `min_edge_count` is relative to the previous run."""

    # The keys are also the gates' names in manifests and metrics.
    FIELD_BY_KEY: ClassVar = {
        "min_edges": "min_edge_count",
        "max_edge_drop": "max_edge_drop",
        "max_edge_growth": "max_edge_growth",
        "max_node_drop": "max_node_drop",
        "max_node_growth": "max_node_growth",
        "max_nodes_gone": "max_removed_node_fraction",
        "max_nodes_moved": "max_moved_node_fraction",
        "max_drift": "max_factor_drift",
    }

    min_edge_count: int = 1
    max_edge_drop: GateLimit = 0.25
    max_edge_growth: GateLimit = 0.75  # detects an upstream load that ran twice, which doubles the edge count
    max_node_drop: GateLimit = 0.25
    max_node_growth: GateLimit = 0.75
    max_removed_node_fraction: GateLimit = 0.5  # detects rehashed ids, which leave every count unchanged
    max_moved_node_fraction: GateLimit = False
    max_factor_drift: GateLimit = False

    def __post_init__(self) -> None:
        for gate, limit in self.to_json().items():
            if gate in _UNBOUNDED_GATES:
                check_positive(gate, limit)
            elif not 0 <= limit <= 1:
                raise InputError(f"{gate} must be a fraction from 0 to 1, or false, not {limit}.")


class GateMeasurement(NamedTuple):
    """A value to compare with the limit of one gate."""

    gate: str
    step: str | None  # None for a measurement of the graph
    value: float
    message: str  # the description of `value` in errors and warnings


def measure_graph_change(summary: dict[str, Any], previous_summary: dict[str, Any] | None) -> Iterator[GateMeasurement]:
    """Yield the edge count in a graph's `summary`, and the relative change of its size since `previous_summary`."""
    yield GateMeasurement("min_edges", None, summary["edges"], f"the graph has {summary['edges']:,} edges")
    if previous_summary is None:
        return
    for element, previous_count, count in [
        ("edge", previous_summary["edges"], summary["edges"]),
        ("node", count_nodes(previous_summary), count_nodes(summary)),
    ]:
        relative_change = (count - previous_count) / max(previous_count, 1)
        message = f"the {element} count changed from {previous_count:,} to {count:,} ({relative_change:+.1%})"
        yield GateMeasurement(f"max_{element}_drop", None, max(0, -relative_change), message)
        yield GateMeasurement(f"max_{element}_growth", None, max(0, relative_change), message)


def measure_step_change(step: str, change: dict[str, Any]) -> Iterator[GateMeasurement]:
    """Yield the fractions of removed and moved nodes, and the largest factor drift, from the `change` of a `step`."""
    node_counts = change["nodes"]
    removed_fraction = node_counts["gone"] / max(node_counts["gone"] + node_counts["kept"], 1)
    message = f"{removed_fraction:.1%} of the nodes of step {step} were removed"
    yield GateMeasurement("max_nodes_gone", step, removed_fraction, message)
    if node_counts["moved"] is not None:
        moved_fraction = node_counts["moved"] / max(node_counts["kept"], 1)
        message = f"{moved_fraction:.1%} of the nodes of step {step} changed their label"
        yield GateMeasurement("max_nodes_moved", step, moved_fraction, message)
    if change["drift"]:
        max_drift = max(1.0 if drift is None else drift for drift in change["drift"])  # None marks a new factor
        yield GateMeasurement("max_drift", step, max_drift, f"a factor of step {step} drifted by {max_drift:.3g}")


def count_nodes(graph_summary: dict[str, Any]) -> int:
    """Return the node count in `graph_summary`, which includes the targets of a bipartite graph."""
    row_count, column_count = graph_summary["shape"]
    return int(row_count + column_count if graph_summary["kind"] == "bipartite" else row_count)


def evaluate_gates(gates: Gates, measurements: Iterable[GateMeasurement], enforce: bool) -> list[dict[str, Any]]:
    """Compare `measurements` with the enabled `gates`, and return a manifest record for each comparison.

    A failed gate raises `GateError` if `enforce` is true, and logs a warning otherwise.
    """
    limits = gates.to_json()
    records = []
    failure_messages = []
    for gate, step, value, message in measurements:
        limit = limits[gate]
        if limit is False:
            continue
        has_passed = value >= limit if gate.startswith("min") else value <= limit
        records.append({"gate": gate, "step": step, "value": value, "limit": limit, "passed": has_passed})
        if not has_passed:
            failure_messages.append(f"{message}, and gates.{gate} is {limit}")
    if failure_messages and enforce:
        raise GateError(
            f"Nothing was published: {'; '.join(failure_messages)}. Check the input, and if it is correct, "
            "run once with --ignore-gates."
        )
    for failure_message in failure_messages:
        log.warning("Ignoring a failed gate: %s.", failure_message)
    return records
