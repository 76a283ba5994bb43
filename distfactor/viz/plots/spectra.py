"""Plots of the spectrum and the factors of `svd` and `vsp` results."""

from statistics import NormalDist
from typing import Any

import numpy as np

from ..._typing import Array
from ...errors import InputError
from ...factors.rank_selection import RankChoice
from ...factors.svd import SpectralResult
from ...factors.vsp_result import VSPResult
from ...storage.arrow import restore_uuids
from ..labels import format_node_labels
from ..style import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    RED,
    check_result_type,
    format_integer_axis,
    format_log_axis,
    get_color,
    open_figure,
)

_MAX_LABELED_RANK = 32  # the maximum rank at which `mixing` labels each factor with its top node
_MAX_ANNOTATED_RANK = 10  # the maximum rank at which `mixing` prints the value in each cell


def scree(result: SpectralResult, *, figure: Any = None) -> Any:
    """Plot the singular values of `result` in decreasing order.

    The singular values. A sharp drop suggests a rank. Include all of a group of nearly equal values, or none.

    Args:
        result: A result of `svd` or `vsp`.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, SpectralResult, "scree", "svd or vsp")
    values = result.singular_values
    components = np.arange(1, result.rank + 1)
    is_negative = np.array(result.summary["eigenvalue_signs"] or np.ones(result.rank)) < 0
    with open_figure(figure, 5.2, 3.3, "Singular values") as figure:
        axes = figure.subplots()
        axes.plot(components, values, "o-", color=BLUE, linewidth=1, markersize=5 if result.rank < 50 else 2)
        if is_negative.any():
            axes.plot(components[is_negative], values[is_negative], "s", color=RED, label="of a negative eigenvalue")
            axes.legend()
        axes.set(xlabel="component", ylabel="singular value", ylim=(0, 1.08 * values[0] or 1))
        format_integer_axis(axes.xaxis)
    return figure


def cross_validation(choice: RankChoice | VSPResult, *, alpha: float = 0.05, figure: Any = None) -> Any:
    """Plot the cross-validated z score of each component in `choice`.

    The significance of each component on held-out edges. The rank is the number of leading components above the line.

    Args:
        choice: The return value of `choose_rank`, or a result of `vsp` with rank auto.
        alpha: The significance level at which the line is drawn.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(choice, (RankChoice, VSPResult), "cross_validation", "choose_rank or vsp")
    record = choice.to_json() if isinstance(choice, RankChoice) else choice.summary["rank_choice"]
    if record is None:
        raise InputError(
            "The rank of this result was not cross-validated. Pass rank='auto' to vsp, or plot choose_rank(graph)."
        )
    z_scores = np.array(record["z"])
    rank = record["rank"]
    components = np.arange(1, len(z_scores) + 1)
    with open_figure(figure, 5.2, 3.3, f"Cross-validated eigenvalues: {rank} confirmed") as figure:
        axes = figure.subplots()
        axes.axhline(NormalDist().inv_cdf(1 - alpha), color=RED, linewidth=1, linestyle="--", label=f"p = {alpha:g}")
        axes.plot(components, z_scores, color=LIGHT_GRAY)
        axes.plot(components[:rank], z_scores[:rank], "o", color=BLUE, label="confirmed")
        axes.plot(components[rank:], z_scores[rank:], "o", color=GRAY, markerfacecolor="white", label="not confirmed")
        axes.set_yscale("symlog", linthresh=2, linscale=0.5)
        ticks = np.array([-2, 0, 2, 5, *(mantissa * 10**exponent for exponent in range(1, 7) for mantissa in (1, 3))])
        axes.set_yticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set(xlabel="component", ylabel="z score on held-out edges")
        axes.set_ylim(min(z_scores.min(), 0) - 1, 1.5 * max(z_scores.max(), 2))
        format_integer_axis(axes.xaxis)
        axes.legend()
    return figure


def mixing(result: VSPResult, *, figure: Any = None) -> Any:
    """Plot the B matrix of `result` as a heat map, relative to its largest entry.

    The B matrix: the edge weight between each pair of factors. A dominant diagonal means separate
    communities.

    Args:
        result: A result of `vsp`.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, VSPResult, "mixing", "vsp")
    rank = result.rank
    normalized_b = result.B / np.abs(result.B).max()
    height = min(3.2 + 0.2 * rank, 5.1)
    with open_figure(figure, height + 1.9, height, "Links between factors (B)") as figure:
        axes = figure.subplots()
        extent = (0.5, rank + 0.5, rank + 0.5, 0.5)
        image = axes.imshow(normalized_b, cmap="RdBu", vmin=-1, vmax=1, aspect="auto", extent=extent)
        figure.colorbar(image, ax=axes, shrink=0.6, label="fraction of the largest entry").outline.set_visible(False)
        axes.set(xlabel="factor of the targets (Y)", ylabel="factor of the nodes (Z)")
        if rank <= _MAX_LABELED_RANK:
            axes.set_xticks(range(1, rank + 1))
            axes.set_yticks(range(1, rank + 1), _format_factor_labels(result))
            axes.set_ylabel("top node · factor (Z)")
            axes.tick_params(labelsize=9 if rank <= 16 else 7)
        if rank <= _MAX_ANNOTATED_RANK:
            for (row, column), value in np.ndenumerate(normalized_b):
                if abs(value) >= 0.005:
                    color = "white" if abs(value) > 0.6 else "black"
                    axes.text(column + 1, row + 1, f"{value:.2f}", ha="center", va="center", size=7.5, color=color)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, left=False, bottom=False)
    return figure


def localization(result: Any, *, figure: Any = None) -> Any:
    """Plot the effective node count, 1 / IPR, of each singular vector of `result`.

    The number of nodes over which each singular vector is spread. A localised vector is near zero outside those
    nodes, so it does not describe the rest of the graph.

    Args:
        result: A result of `svd` or `vsp`, or the DataFrame that `localization_sweep` returns.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    from ...factors.localization import compute_localization

    is_sweep = "tau" in getattr(result, "columns", ())
    if not is_sweep:
        check_result_type(result, SpectralResult, "localization", "svd, vsp or localization_sweep")
        statistics = compute_localization(result)
    with open_figure(figure, 5.2, 3.3, "Localisation") as figure:
        axes = figure.subplots()
        if is_sweep:
            _draw_localization_sweep(axes, result)
        else:
            _draw_localization(axes, result, statistics)
        axes.set(yscale="log", ylabel="effective nodes (1 / IPR)")
        format_log_axis(axes.yaxis)
        if len(axes.lines) <= 10:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.2)
    return figure


def _draw_localization_sweep(axes: Any, sweep: Any) -> None:
    """Draw the effective node count against τ, with a line for each vector in the DataFrame `sweep`."""
    for component, rows in sweep.groupby("vector"):
        axes.plot(rows["tau"], 1 / rows["ipr_u"], color=get_color(component - 1), label=f"u{component}")
    axes.set(xscale="log", xlabel="regulariser τ")
    format_log_axis(axes.xaxis)


def _draw_localization(axes: Any, result: SpectralResult, statistics: Any) -> None:
    """Draw the effective node count of each singular vector of `result`, from its localisation `statistics`."""
    components = np.arange(1, result.rank + 1)
    node_count = max(result.summary["graph"]["shape"])
    axes.axhline(node_count, color=GRAY, linewidth=1, linestyle="--", label="uniform vector")
    axes.plot(components, _compute_reciprocals(statistics.ipr_u), "o", color=BLUE, label="u")
    if result.summary["eigenvalue_signs"] is None:  # otherwise the matrix is symmetric, and v equals ±u
        axes.plot(components, _compute_reciprocals(statistics.ipr_v), "x", color=RED, label="v")
    axes.set(xlabel="singular vector", ylim=(0.8, 2 * node_count))
    format_integer_axis(axes.xaxis)


def _format_factor_labels(result: VSPResult) -> list[str]:
    """Return the label "top node · number" for each factor of `result`."""
    top_nodes = format_node_labels(restore_uuids(result.get_hub_table(1)).to_pydict(), 22)
    return [f"{name} · {factor}" for factor, name in enumerate(top_nodes, 1)]


def _compute_reciprocals(values: Array) -> Array:
    """Return 1 / `values` where `values` is positive, and NaN elsewhere."""
    return 1 / np.where(values > 0, values, np.nan)
