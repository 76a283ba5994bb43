"""The plot of sparse principal components."""

import math
from typing import Any

import numpy as np

from ...options import check_integer
from ...spca.result import SparseComponents
from ..labels import format_label
from ..style import BLUE, GRAY, RED, check_result_type, open_figure

_MAX_PLOTTED_COMPONENTS = 12


def loadings(result: SparseComponents, *, features: int = 12, figure: Any = None) -> Any:
    """Plot the largest loadings of each component of `result` as bars.

    The features that each component uses, by decreasing magnitude. All other loadings are exactly zero.

    Args:
        result: A result of `sparse_pca`, `euspca` or `fantope_pca`. Its first 12 components are drawn.
        features: The maximum number of features to draw for each component.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, SparseComponents, "loadings", "sparse_pca or euspca")
    check_integer("features", features)
    table = result.table
    nonzero_counts = result.summary["nonzeros"]
    component_count = min(result.rank, _MAX_PLOTTED_COMPONENTS)
    grid_column_count = 2 if component_count == 4 else min(component_count, 3)
    grid_row_count = math.ceil(component_count / grid_column_count)
    bar_count = max(1, min(features, max(nonzero_counts)))
    x_max = 1.05 * table["loading"].abs().max()
    x_min = -x_max if (table["loading"] < 0).any() else 0
    title = "Sparse loadings"
    if component_count < result.rank:
        title += f": {component_count} of {result.rank} components"
    with open_figure(
        figure, 1.0 + 3.1 * grid_column_count, 0.4 + grid_row_count * (0.9 + 0.2 * bar_count), title
    ) as figure:
        for index in range(component_count):
            rows = table[table["component"] == index + 1].head(bar_count)
            axes = figure.add_subplot(grid_row_count, grid_column_count, index + 1)
            axes.barh(range(len(rows)), rows["loading"], 0.7, color=np.where(rows["loading"] > 0, BLUE, RED))
            axes.axvline(0, color=GRAY, linewidth=0.7)
            axes.set_yticks(range(len(rows)), [format_label(feature, 24) for feature in rows["feature"]])
            axes.set(xlim=(x_min, x_max), ylim=(bar_count - 0.4, -0.6))
            axes.set_title(f"{index + 1}: {result.explained_variance_ratio[index]:.1%} of the variance")
            is_truncated = nonzero_counts[index] > len(rows)
            axes.set_xlabel(
                f"loading (largest {len(rows)} of {nonzero_counts[index]:,})" if is_truncated else "loading"
            )
            axes.spines["left"].set_visible(False)
            axes.tick_params(axis="y", length=0)
    return figure
