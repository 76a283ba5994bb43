"""Plots of `hitting_times` and `local_community` results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...storage.arrow import to_arrow, to_numpy
from ...walks.community.result import LocalCommunityResult
from ...walks.hitting_times import HittingTimesResult
from ..labels import format_label
from ..sampling import sample_rows
from ..style import BLUE, check_result_type, format_integer_axis, format_log_axis, get_color, open_figure
from ..walk_queries import compute_query_mask, compute_reachable_mask, get_value_column, select_query_records

_SAMPLE_SIZE = 50_000  # the maximum number of nodes sampled for the histogram of each query


def sweep(result: LocalCommunityResult, queries: Sequence[Any] | None = None, *, figure: Any = None) -> Any:
    """Plot the sweep-cut conductance of the `queries` of `result` against the size of the cut.

    The conductance of each prefix of the ranking. A deep local minimum marks the boundary of a community.

    Args:
        result: A result of `local_community`.
        queries: The names of the queries to draw. By default the first six.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, LocalCommunityResult, "sweep", "local_community")
    records = select_query_records(result, queries)
    curves = result.sweep
    with open_figure(figure, 5.8, 3.5, "Sweep-cut conductance") as figure:
        axes = figure.subplots()
        markers = []
        for index, record in enumerate(records):
            query = record["query"]
            color = get_color(index)
            curve = curves if query is None else curves[curves["query"] == query]
            axes.plot(curve["size"], curve["conductance"], color=color, linewidth=1.3)
            label = f"{'chosen' if query is None else format_label(query, 20)}: {record['size']:,} nodes"
            markers += axes.plot(
                record["size"], record["conductance"], "o", color=color, mec="white", ms=8, label=label
            )
        axes.set(xscale="log", xlabel="nodes in the prefix of the ranking", ylabel="conductance", ylim=(-0.02, 1.05))
        format_log_axis(axes.xaxis)
        _add_legend(axes, markers, "best")
    return figure


def times(result: HittingTimesResult, queries: Sequence[Any] | None = None, *, figure: Any = None) -> Any:
    """Plot a histogram of the hitting times of the `queries` of `result`.

    The hitting times, without the seeds and the extreme tails. A separate mode nearer the seeds is their community.

    Args:
        result: A result of `hitting_times`. At most 50,000 nodes are sampled for each query.
        queries: The names of the queries to draw. By default the first.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, HittingTimesResult, "times", "hitting_times")
    records = select_query_records(result, queries)
    if queries is None:
        records = records[:1]
    column = get_value_column(result)
    samples = [_sample_query_values(result, record["query"], column) for record in records]
    pooled_values = np.concatenate(samples)
    with open_figure(figure, 5.8, 3.5, "Hitting times") as figure:
        axes = figure.subplots()
        if len(pooled_values):
            # Nodes adjacent to the seeds form a long left tail, which would compress all other nodes into one bin.
            bin_edges = np.histogram_bin_edges(pooled_values, 60, tuple(np.quantile(pooled_values, [0.005, 0.999])))
            opacity = 0.85 / len(records) ** 0.5
            for index, (record, sample) in enumerate(zip(records, samples, strict=True)):
                weights = np.full(len(sample), 1 / max(len(sample), 1))
                label = format_label(record["query"], 20)
                axes.hist(sample, bin_edges, weights=weights, color=get_color(index), alpha=opacity, label=label)
            if records[0]["query"] is not None:
                _add_legend(axes, [bars[0] for bars in axes.containers], "upper left")
        else:
            axes.text(0.5, 0.5, "No other node reaches the seeds.", ha="center", color=BLUE, transform=axes.transAxes)
        axes.set(xlabel="mean steps to a seed" if column == "hitting_time" else "mean discounted payoff")
        axes.set_ylabel("fraction of the nodes that reach a seed")
        axes.yaxis.set_major_formatter("{x:.1%}")
        axes.ticklabel_format(axis="x", useOffset=False)
        if len(pooled_values) and np.ptp(axes.get_xlim()) > 10:
            format_integer_axis(axes.xaxis)
    return figure


def _add_legend(axes: Any, handles: list[Any], location: str) -> None:
    """Add a legend for `handles` to `axes`.

    The texts are set afterwards, because Matplotlib omits a label that starts with an underscore.
    """
    legend = axes.legend(handles, ["-"] * len(handles), loc=location)
    for text, handle in zip(legend.texts, handles, strict=True):
        text.set_text(handle.get_label())


def _sample_query_values(result: HittingTimesResult, query: Any, column: str) -> Array:
    """Return a uniform sample of `column` over the non-seed nodes that can reach a seed of `query`."""
    table = result.tables["nodes"].map_rows(_mask_excluded_values, query, column)
    return sample_rows(table, [column], _SAMPLE_SIZE, _compute_non_nan_mask)[:, 0]


def _mask_excluded_values(rows: pa.Table, query: Any, column: str) -> pa.Table:
    """Return `column` of `rows`, with NaN for seeds, unreachable nodes and the rows of queries other than `query`."""
    is_included = compute_query_mask(rows, query) & compute_reachable_mask(rows, column)
    return pa.Table.from_arrays([to_arrow(np.where(is_included, to_numpy(rows[column]), np.nan))], [column])


def _compute_non_nan_mask(columns: list[Array]) -> Array:
    """Return a mask of the rows in which the first of `columns` is not NaN."""
    return ~np.isnan(columns[0])
