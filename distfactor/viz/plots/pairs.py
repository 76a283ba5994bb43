"""The pairs plot: a scatter matrix of sampled nodes, before and after the varimax rotation."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...errors import InputError
from ...factors.labels import get_labels
from ...factors.svd import SpectralResult
from ...factors.vsp_result import VSPResult
from ...kernels.dense import combine_columns
from ...options import check_integer
from ...tables.partitioned_table import PartitionedTable, append_matrix
from ..sampling import sample_rows
from ..style import BLUE, LIGHT_GRAY, check_result_type, get_color, open_figure

_UNSELECTED_COLOR = "#aab2bb"  # the colour of nodes whose factor is not plotted
_CELL_MARGIN = 0.06  # the margin around the points of one scatter plot, as a fraction of its width


def pairs(result: SpectralResult, factors: Any = None, *, points: int = 1000, figure: Any = None) -> Any:
    """Plot a sample of the nodes of `result` in each pair of the dimensions `factors`.

    Nodes in pairs of dimensions, coloured by factor. Radial streaks are groups, and varimax aligns them with
    the axes.

    Args:
        result: A result of `vsp`, which is drawn before and after rotation, or of `svd`.
        factors: The one-based numbers of the dimensions to draw. By default the first five.
        points: The number of nodes to draw. They are sampled in proportion to their squared norm in these dimensions.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, SpectralResult, "pairs", "svd or vsp")
    factors = list(range(1, min(result.rank, 5) + 1) if factors is None else factors)
    if len(set(factors)) < 2 or not set(factors) <= set(range(1, result.rank + 1)):
        raise InputError(f"factors must contain two or more of the numbers 1 to {result.rank}, not {factors}.")
    check_integer("points", points)
    factor_indices = np.subtract(factors, 1)
    rotation = np.array(result.summary["rows"]["rotation"]) if isinstance(result, VSPResult) else np.eye(result.rank)
    directions = np.hstack([np.eye(result.rank)[:, factor_indices], rotation[:, factor_indices]])
    vectors, labels = _sample_vectors(result, directions, points)
    if labels is None:
        panels = [("", "u", vectors)]
        colors = np.full(len(vectors), BLUE)
    else:
        panels = [("before rotation", "u", vectors), ("after rotation", "z", vectors @ rotation)]
        colors = np.where(np.isin(labels, factors), [get_color(label - 1) for label in labels], _UNSELECTED_COLOR)
    panel_size = min(5.2, 2.2 + 0.8 * len(factors))
    title = f"Pairs of dimensions: {len(vectors):,} nodes"
    with open_figure(figure, panel_size * len(panels), panel_size + 0.4, title) as figure:
        axes_row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (panel_title, prefix, coordinates) in zip(axes_row, panels, strict=True):
            axes.set_title(panel_title, loc="center")
            _draw_scatter_matrix(
                axes, coordinates[:, factor_indices], [f"{prefix}{factor}" for factor in factors], colors
            )
    return figure


def _sample_vectors(result: SpectralResult, directions: Array, sample_size: int) -> tuple[Array, Array | None]:
    """Sample `sample_size` rows of U in proportion to the squared norm of their projection onto `directions`.

    Returns those rows, and their factor labels, which are None unless `result` is a `VSPResult`.
    """
    table, columns, transform = result.get_stored_vectors(left=True)  # U is `columns` of `table` times `transform`
    if isinstance(result, VSPResult):
        # The label is sampled as an extra column, which a zero row of `transform` excludes from the projection.
        reader = functools.partial(_read_rows_with_labels, table, columns, result.get_axis_table(left=True))
        table = PartitionedTable(reader, table.lengths)
        columns = [*columns, "factor"]
        transform = np.pad(transform, ((0, 1), (0, 0)))
    rows = sample_rows(table, columns, sample_size, functools.partial(_compute_squared_norms, transform @ directions))
    return rows @ transform, rows[:, -1].astype(int) if isinstance(result, VSPResult) else None


def _read_rows_with_labels(
    table: PartitionedTable, columns: list[str], label_table: PartitionedTable, start: int, stop: int, _columns: Any
) -> pa.Table:
    """Read `columns` of `table` and the `factor` of `label_table`, for the rows from `start` to `stop`."""
    labels = get_labels(label_table.read_rows(start, stop, ["factor"]))
    return append_matrix(table.read_rows(start, stop, columns), ["factor"], labels[:, None])


def _compute_squared_norms(directions: Array, columns: list[Array]) -> Array:
    """Return the squared norm of each row of the matrix `columns` times `directions`."""
    projections = combine_columns([column[:, None] for column in columns], directions)
    return np.einsum("ij,ij->i", projections, projections)


def _draw_scatter_matrix(axes: Any, coordinates: Array, names: list[str], colors: Array) -> None:
    """Draw a lower-triangular grid of scatter plots, with a unit cell for each pair of columns of `coordinates`.

    All cells share `axes`, because creating an Axes for each cell is slow.
    """
    from matplotlib.collections import LineCollection, PolyCollection

    points = np.vstack([np.zeros(len(names)), coordinates])  # the first row is the origin
    value_ranges = np.maximum(np.ptp(points, axis=0), 1e-300)
    scaled_points = _CELL_MARGIN + (1 - 2 * _CELL_MARGIN) * (points - points.min(axis=0)) / value_ranges
    y_dimensions, x_dimensions = np.tril_indices(len(names), -1)
    cell_lefts = x_dimensions
    cell_bottoms = len(names) - 1 - y_dimensions
    x = cell_lefts + scaled_points[:, x_dimensions]
    y = cell_bottoms + scaled_points[:, y_dimensions]

    frame_min = _CELL_MARGIN / 3
    frame_max = 1 - _CELL_MARGIN / 3
    corner_offsets = [(frame_min, frame_min), (frame_max, frame_min), (frame_max, frame_max), (frame_min, frame_max)]
    corners = np.column_stack([cell_lefts, cell_bottoms])[:, None] + corner_offsets
    # The coordinate axes of a cell are its bottom and left edges, translated to pass through the origin.
    horizontal_lines = corners[:, [0, 1]]
    horizontal_lines[:, :, 1] = y[0, :, None]
    vertical_lines = corners[:, [0, 3]]
    vertical_lines[:, :, 0] = x[0, :, None]
    axes.add_collection(PolyCollection(list(corners), facecolors="#f6f7f9", zorder=0))
    axes.add_collection(
        LineCollection([*horizontal_lines, *vertical_lines], colors=LIGHT_GRAY, linewidths=0.7, zorder=0)
    )

    # One `plot` call for each colour is faster than `scatter`. Unselected nodes are drawn first.
    for color in sorted(set(colors), key=lambda color: (color != _UNSELECTED_COLOR, color)):
        rows = 1 + np.flatnonzero(colors == color)
        axes.plot(x[rows].ravel(), y[rows].ravel(), ".", color=color, ms=5, mew=0, alpha=0.65, rasterized=True)
    cell_centers = np.arange(len(names) - 1) + 0.5
    axes.set_xticks(cell_centers, names[:-1])
    axes.set_yticks(cell_centers, names[:0:-1], rotation=90, va="center")
    axes.set(xlim=(0, len(cell_centers)), ylim=(0, len(cell_centers)))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
