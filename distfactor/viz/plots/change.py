"""The plot of the differences between consecutive runs of a job."""

from typing import Any

from ...errors import InputError
from ...results.published_run import Run
from ..labels import format_label
from ..style import BLUE, GREEN, LIGHT_GRAY, PALETTE, RED, check_result_type, format_integer_axis, open_figure

_EVENT_COLORS = {"stayed": LIGHT_GRAY, "added": GREEN, "born": GREEN, "gone": RED, "ended": RED, "moved": PALETTE[4]}


def change(run: Run, step: str | None = None, *, figure: Any = None) -> Any:
    """Plot the changes in one `step` between the previous run and `run`.

    The differences from the previous run. A node has moved if its factor or community has changed.

    Args:
        run: The return value of `load` for a job's output directory.
        step: The name of the step. By default the first step that was compared with the previous run.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(run, Run, "change", "a job")
    changes = {name: record["change"] for name, record in run.manifest["steps"].items() if record.get("change")}
    if not changes:
        raise InputError(f"Run {run.name} has no previous run to compare with. Run the job for another date first.")
    step = step or next(iter(changes))
    if step not in changes:
        raise InputError(f"step={step!r} was not compared with a previous run. Pass one of: {', '.join(changes)}.")
    panels = {name: values for name in ("nodes", "communities", "drift") if (values := changes[step].get(name))}
    title = f"Change in {format_label(step)}, {run.manifest['previous'][:10]} to {run.date}"
    with open_figure(figure, 1.5 + 3.4 * len(panels), 2.8, title) as figure:
        axes_row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (name, values) in zip(axes_row, panels.items(), strict=True):
            if name == "drift":
                _draw_drift(axes, values)
            else:
                _draw_event_counts(axes, _get_event_counts(values))
                axes.set_title(name)
    return figure


def _get_event_counts(record: dict[str, Any]) -> dict[str, int]:
    """Return the non-null counts in the manifest's `record`, with "kept" replaced by "stayed": kept and not moved."""
    counts = {"stayed": record["kept"] - (record["moved"] or 0)} if "kept" in record else {}
    return counts | {event: count for event, count in record.items() if event != "kept" and count is not None}


def _draw_event_counts(axes: Any, counts: dict[str, int]) -> None:
    """Draw a horizontal bar for each event in `counts`."""
    colors = [_EVENT_COLORS.get(event, BLUE) for event in counts]
    bars = axes.barh(list(counts), list(counts.values()), 0.6, color=colors)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(xlim=(0, 1.25 * max(1, *counts.values())), xticks=[])
    axes.invert_yaxis()
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)


def _draw_drift(axes: Any, drifts: list[float | None]) -> None:
    """Draw a bar for the drift of each factor. A None in `drifts` marks a new factor."""
    axes.bar(range(1, len(drifts) + 1), [drift or 0 for drift in drifts], 0.7, color=BLUE)
    for factor, drift in enumerate(drifts, 1):
        if drift is None:
            axes.text(factor, 0, " new", rotation=90, ha="center", va="bottom", color=GREEN, fontweight="bold")
    axes.set(
        title="drift of each factor",
        xlabel="factor",
        ylabel="1 − cosine with the previous run",
        xlim=(0.4, len(drifts) + 0.6),
    )
    axes.set_ylim(0, max(0.01, *(1.1 * (drift or 0) for drift in drifts)))
    format_integer_axis(axes.xaxis)
