"""The dendrogram of a community tree."""

import functools
from collections.abc import Callable
from typing import Any

from ...hierarchy.result import HVSPResult
from ...hierarchy.tree import Tree, Vertex
from ..labels import format_vertex_label
from ..style import GRAY, PALETTE, check_result_type, open_figure
from ..tree_cuts import cut_tree, get_ancestor_paths

_COLORED_CLADE_COUNT = 8  # the number of coloured clades if there are more communities than colours in `PALETTE`


def dendrogram(result: HVSPResult | Tree, *, communities: int = 24, top: int = 3, figure: Any = None) -> Any:
    """Plot the community tree of `result` as a dendrogram, with a bar for the size of each community.

    The tree of communities, each with its size and its label or top-ranked nodes. A triangle marks a collapsed
    subtree.

    Args:
        result: A result of `hvsp`, or its tree.
        communities: The maximum number of communities to draw. The splits with the largest modularity gain are kept.
        top: The number of nodes to name for each community.
        figure: A Matplotlib figure or subfigure to draw on. By default a new one.
    """
    check_result_type(result, (HVSPResult, Tree), "dendrogram", "hvsp")
    tree = result.tree if isinstance(result, HVSPResult) else result
    cut = cut_tree(tree, communities)
    clades = cut_tree(tree, len(cut) if len(cut) <= len(PALETTE) else _COLORED_CLADE_COUNT)
    get_path_color = functools.partial(_get_clade_color, clades)
    title = f"Tree of communities: {len(cut)}"
    if len(cut) < len(tree.leaves):
        title += f" of {len(tree.leaves):,}"
    with open_figure(figure, 9, 0.8 + 0.24 * len(cut), title) as figure:
        tree_axes, size_axes = figure.subplots(1, 2, sharey=True, width_ratios=[1.8, 1])
        _draw_branches(tree_axes, tree, cut, get_path_color)
        _draw_size_bars(size_axes, cut, get_path_color)
        tree_axes.set_yticks(range(len(cut)), [format_vertex_label(vertex, top, 60) for vertex in cut])
        tree_axes.tick_params(labelleft=False, labelright=True, pad=8)
        for axes in (tree_axes, size_axes):
            axes.set_xticks([])
            axes.spines[:].set_visible(False)
            axes.tick_params(length=0)
    return figure


def _get_clade_color(clades: list[Vertex], path: str) -> str:
    """Return the colour of the clade in `clades` that contains the vertex `path`, or `GRAY` if none does."""
    return next((PALETTE[index] for index, clade in enumerate(clades) if path.startswith(clade.path)), GRAY)


def _draw_branches(axes: Any, tree: Tree, cut: list[Vertex], get_path_color: Callable[[str], str]) -> None:
    """Draw the edges of `tree` from its root to the vertices of `cut`, which are aligned on the right."""
    y_positions: dict[str, float] = {vertex.path: index for index, vertex in enumerate(cut)}
    max_x = max(len(vertex.path) for vertex in cut)
    for path in sorted(get_ancestor_paths(cut), reverse=True):  # children before their parents
        y_positions[path] = (y_positions[path + "0"] + y_positions[path + "1"]) / 2
        for child in tree[path].children:
            child_x = len(child) if child + "0" in y_positions else max_x
            x = [len(path), len(path), child_x]
            y = [y_positions[path], y_positions[child], y_positions[child]]
            axes.plot(x, y, color=get_path_color(child), linewidth=1.3)
    for index, vertex in enumerate(cut):
        axes.plot(max_x, index, "o" if vertex.is_leaf else "<", color=get_path_color(vertex.path), clip_on=False)


def _draw_size_bars(axes: Any, cut: list[Vertex], get_path_color: Callable[[str], str]) -> None:
    """Draw a bar for the node count of each vertex of `cut`, followed by its path."""
    sizes = [vertex.size for vertex in cut]
    max_x = 2 * max(sizes)
    bars = axes.barh(range(len(cut)), sizes, 0.6, color=[get_path_color(vertex.path) for vertex in cut])
    axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    for index, vertex in enumerate(cut):
        path = vertex.path if len(vertex.path) <= 16 else f"r…{vertex.path[-14:]}"
        axes.text(max_x, index, path, va="center", size=8, family="monospace", color=GRAY)
    axes.set(xlim=(0, max_x), ylim=(len(cut) - 0.4, -0.6), title="nodes")
