"""The adjacency plot: a two-dimensional histogram of the reordered matrix's entries, computed in one pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._typing import Array
from ...engine import Session, Tall, compute, fold_tiles
from ...errors import InputError
from ...factors.vsp_result import VSPResult
from ...graph.alignment import join_to_graph
from ...graph.axis import GraphAxis
from ...graph.read_graph import as_graph
from ...hierarchy.result import HVSPResult
from ...kernels.buffers import as_read_only
from ...kernels.jit import jit_kernel
from ...kernels.tile_block import TileBlock
from ...kernels.tile_encoding import decode_column, decode_row
from ...options import check_integer
from ...runtime.partitioning import RowRange
from ..style import GRAY, check_result_type, format_log_axis, open_figure
from .node_order import NodeOrder, build_node_orders

_DEFAULT_BIN_COUNT = 160
_MAX_BINS = 2000  # the maximum number of bins on each axis


@dataclass(frozen=True)
class _AxisBins:
    """The non-empty bins of one axis of the histogram."""

    node_counts: Array
    group_indices: Array

    @property
    def boundaries(self) -> Array:
        """The cumulative node counts, starting with 0."""
        return np.append(0, np.cumsum(self.node_counts))


@dataclass(frozen=True)
class EdgeHistogram:
    """The number of entries of a graph in each pair of non-empty bins, with its nodes in the order of a result."""

    counts: Array
    row_bins: _AxisBins
    column_bins: _AxisBins
    row_order: NodeOrder
    column_order: NodeOrder
    is_undirected: bool

    def sum_groups(self) -> Array | None:
        """Return the counts by pair of groups, the last of which is no group. Returns None if bins span groups."""
        if not self.row_order.has_group_outlines:
            return None
        sums = np.zeros((len(self.row_order.group_names) + 1,) * 2, np.int64)
        np.add.at(sums, np.ix_(self.row_bins.group_indices, self.column_bins.group_indices), self.counts)
        return sums


def adjacency(result: Any, graph: Any, *, bins: int = _DEFAULT_BIN_COUNT, figure: Any = None) -> Any:
    """Plot the adjacency matrix of `graph` as a density map, with its nodes ordered by the groups of `result`.

    The density of edges between groups, each labelled by number or top node. Dark diagonal blocks are communities.

    Args:
        result: A result of `vsp` or `hvsp`. Within a group, nodes are ordered by decreasing loading or importance.
        graph: The graph, or any input of `read_graph`. Nodes are matched by id.
        bins: The approximate number of bins on each axis.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, (VSPResult, HVSPResult), "adjacency", "vsp or hvsp")
    check_integer("bins", bins, maximum=_MAX_BINS)
    # The report passes the histogram from which it has computed other figures.
    histogram = graph if isinstance(graph, EdgeHistogram) else compute_edge_histogram(result, graph, bins)
    counts, row_bins, column_bins = histogram.counts, histogram.row_bins, histogram.column_bins
    row_order, column_order = histogram.row_order, histogram.column_order
    areas = np.outer(row_bins.node_counts, column_bins.node_counts)
    density = np.ma.masked_equal(counts, 0) / areas
    # The quantiles are weighted by area, so that the dense bins of hubs do not determine the colour scale.
    low_density, high_density = np.quantile(
        density.compressed(), [0.03, 0.995], weights=areas[counts > 0], method="inverted_cdf"
    )
    row_count = row_bins.boundaries[-1]
    column_count = column_bins.boundaries[-1]
    row_title = "nodes, by factor" if isinstance(result, VSPResult) else "nodes, by community"
    column_title = "nodes" if histogram.is_undirected else "targets"
    with open_figure(figure, 5.8 + 0.06 * max(map(len, row_order.group_names)), 5.0, "Reordered adjacency") as figure:
        from matplotlib import colormaps
        from matplotlib.colors import LogNorm

        axes = figure.subplots()
        mesh = axes.pcolormesh(
            column_bins.boundaries,
            row_bins.boundaries,
            density,
            norm=LogNorm(min(low_density / 1.5, high_density / 4), high_density),
            cmap=colormaps["YlGnBu"].with_extremes(bad="white"),
            rasterized=True,
        )
        colorbar = figure.colorbar(mesh, ax=axes, shrink=0.6, label="edges per pair of nodes")
        colorbar.outline.set_visible(False)
        format_log_axis(colorbar.ax.yaxis)
        _annotate_groups(axes.yaxis, axes.hlines, column_count, row_order, row_bins, row_title)
        _annotate_groups(axes.xaxis, axes.vlines, row_count, column_order, column_bins, column_title)
        axes.set(xlim=(0, column_count), ylim=(row_count, 0))
        axes.spines[:].set_visible(True)
    return figure


def compute_edge_histogram(
    result: VSPResult | HVSPResult, graph: Any, bin_count: int = _DEFAULT_BIN_COUNT
) -> EdgeHistogram:
    """Count the entries of `graph` in about `bin_count` bins on each axis, in the order of the groups of `result`."""
    row_order, column_order = build_node_orders(result)
    graph = as_graph(graph, default_kind=result.summary["graph"]["kind"])
    row_starts = row_order.compute_bin_starts(bin_count)
    column_starts = row_starts if column_order is row_order else column_order.compute_bin_starts(bin_count)
    shape = len(row_starts), len(column_starts)
    with graph.session("density-map", 64) as session:
        row_bins = _assign_bins(row_order, row_starts, graph.rows, session)
        is_symmetric = column_order is row_order and graph.columns is graph.rows
        column_bins = row_bins if is_symmetric else _assign_bins(column_order, column_starts, graph.columns, session)
        partial_counts = fold_tiles(
            graph.rows.tiles, _accumulate_tile_counts, [column_bins], row_bins, shape, width=shape[1], dtype=np.int64
        )
        counts, row_sizes, column_sizes = compute(
            partial_counts.defer_reduce(np.asarray),
            row_bins.defer_reduce(_count_nodes_per_bin, shape[0]),
            column_bins.defer_reduce(_count_nodes_per_bin, shape[1]),
        )
    if not counts.any() or row_sizes[-1] == row_sizes.sum():  # the last bin has the nodes that are not in the result
        raise InputError("graph has no edges among the result's nodes. Pass the graph from which it was computed.")
    row_mask = row_sizes > 0
    column_mask = column_sizes > 0
    return EdgeHistogram(
        counts[np.ix_(row_mask, column_mask)],
        _AxisBins(row_sizes[row_mask], row_starts[row_mask].astype(int)),
        _AxisBins(column_sizes[column_mask], column_starts[column_mask].astype(int)),
        row_order,
        column_order,
        is_undirected=graph.kind == "undirected",
    )


def _assign_bins(order: NodeOrder, bin_starts: Array, axis: GraphAxis, session: Session) -> Tall:
    """Return the bin index of each node of `axis`, from its key in `order`."""
    return join_to_graph(order.keys, ["key"], axis, session, "The graph").map(
        _find_bin_indices, bin_starts, width=1, dtype=np.int32
    )


def _find_bin_indices(joined: Array, bin_starts: Array) -> Array:
    """Return the bin index of each key in `joined`. Unmatched ids, with 0 in the second column, get the last bin."""
    keys = np.where(joined[:, 1:] > 0, joined[:, :1], np.inf)
    return (np.searchsorted(bin_starts, keys, side="right") - 1).astype(np.int32)


def _count_nodes_per_bin(bin_indices: Array, bin_count: int) -> Array:
    return np.bincount(bin_indices[:, 0], minlength=bin_count)


def _accumulate_tile_counts(
    counts: Array | None,
    tiles: TileBlock,
    columns: RowRange,
    column_bins: Array,
    row_bins: Array,
    shape: tuple[int, int],
) -> Array:
    """Add the entries of `tiles` within `columns` to the histogram `counts`, which is None on the first call."""
    counts = np.zeros(shape, np.int64) if counts is None else counts
    arrays = (tiles.get_offsets(columns), tiles.entries, row_bins[:, 0], column_bins[:, 0])
    _count_entries_per_bin(*map(as_read_only, arrays), tiles.rows.axis.bucket_rows, columns.axis.bucket_rows, counts)
    return counts


@jit_kernel
def _count_entries_per_bin(
    offsets: Array,
    entries: Array,
    row_bins: Array,
    column_bins: Array,
    tile_height: int,
    tile_width: int,
    counts: Array,
) -> None:
    """Increment `counts[row_bins[row], column_bins[column]]` for the row and column of each of `entries`."""
    for bucket in range(len(offsets)):
        for tile in range(offsets.shape[1] - 1):
            tile_row_bins = row_bins[bucket * tile_height :]
            tile_column_bins = column_bins[tile * tile_width :]
            for entry in entries[offsets[bucket, tile] : offsets[bucket, tile + 1]]:
                # Unsigned indices avoid Numba's wraparound for negative ones.
                row_bin = np.uint32(tile_row_bins[np.uint16(decode_row(entry))])
                column_bin = np.uint32(tile_column_bins[np.uint16(decode_column(entry))])
                counts[row_bin, column_bin] += 1


def _annotate_groups(
    axis: Any, draw_lines: Any, line_length: int, order: NodeOrder, bins: _AxisBins, title: str
) -> None:
    """Label `axis` with `title` and each group of `order` with over 1/36 of the nodes, and draw the boundaries."""
    node_count = bins.boundaries[-1]
    group_indices, first_bins = np.unique(bins.group_indices, return_index=True)
    boundaries = np.append(bins.boundaries[first_bins], node_count)
    # Names of over two characters would overlap on the x axis, and the y axis already shows them.
    has_overlapping_names = axis.axis_name == "x" and any(len(name) > 2 for name in order.group_names)
    if order.has_group_outlines and not has_overlapping_names:
        labeled_indices = np.flatnonzero(np.diff(boundaries) > node_count / 36)
    else:
        labeled_indices = np.empty(0, int)
    names = [[*order.group_names, "none"][group_index] for group_index in group_indices[labeled_indices]]
    axis.set_ticks((boundaries[labeled_indices] + boundaries[labeled_indices + 1]) / 2, names, fontsize=8)
    axis.set_tick_params(length=0)
    axis.set_label_text(f"{node_count:,} {title}")
    if order.has_group_outlines:
        draw_lines(boundaries[1:-1], 0, line_length, color=GRAY, linewidth=0.3)
