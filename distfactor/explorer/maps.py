"""The geometry of the treemap, the link map and the history chart, in percent of their width and height."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import squarify

from .._typing import Array
from .model import Community

# The aspect ratios of the treemap on a wide and on a narrow screen, as in explorer.css.
_ASPECT_RATIOS = (2.5, 0.6)
_MAX_INNER_CELLS = 6
_INNER_CELL_WIDENING = 3  # the aspect ratio that inner cells aim for, since wide cells have room for text
_MIN_CELL_FRACTION = 0.002  # a smaller community is drawn at this fraction of the area, so that it can be clicked
_LINKS_PER_COMMUNITY = 3
_RING_RADIUS = 21  # horizontal, which leaves the rest of the width to the labels


class Rectangle(NamedTuple):
    left: float
    top: float
    width: float
    height: float


class Cell(NamedTuple):
    """A community in the treemap."""

    community: Community
    rectangles: list[Rectangle]  # within its parent, on a wide and on a narrow screen
    children: list[Cell]


class Point(NamedTuple):
    """A community in the link map, or a run in the history chart."""

    x: float
    y: float
    scale: float = 1.0  # of its diameter


class Curve(NamedTuple):
    """The link between the communities with the indices `first` and `second`."""

    first: int
    second: int
    path: str  # in the syntax of SVG
    strength: float  # relative to the heaviest link
    is_major: bool  # whether it is among the heaviest links of one of its communities


class LinkMap(NamedTuple):
    communities: list[Community]
    points: list[Point]
    curves: list[Curve]


def lay_out_treemap(parts: Sequence[Community], split_part: Callable[[Community, int], list[Community]]) -> list[Cell]:
    """Return a cell for each of `parts`, which contains the cells of `split_part(part, maximum count)`."""
    cells = []
    total_size = sum(part.size or 0 for part in parts)
    for cell in _lay_out_cells(parts, _ASPECT_RATIOS):
        ratios = [ratio * box.width / box.height for ratio, box in zip(_ASPECT_RATIOS, cell.rectangles, strict=True)]
        child_count = min(_MAX_INNER_CELLS, round(48 * (cell.community.size or 0) / total_size))
        children = split_part(cell.community, child_count) if child_count > 1 else []
        cells.append(
            cell._replace(children=_lay_out_cells(children, [ratio / _INNER_CELL_WIDENING for ratio in ratios]))
        )
    return cells


def _lay_out_cells(communities: Sequence[Community], aspect_ratios: Sequence[float]) -> list[Cell]:
    """Return the cells of the non-empty `communities`, with a rectangle for each of `aspect_ratios`."""
    communities = sorted((community for community in communities if community.size), key=lambda item: -(item.size or 0))
    if not communities:
        return []
    sizes = np.array([community.size for community in communities], float)
    sizes = np.maximum(sizes / sizes.sum(), _MIN_CELL_FRACTION)
    layouts = [
        [
            Rectangle(box["x"] / ratio, box["y"], box["dx"] / ratio, box["dy"])
            for box in squarify.squarify(squarify.normalize_sizes(sizes, 100 * ratio, 100), 0, 0, 100 * ratio, 100)
        ]
        for ratio in aspect_ratios
    ]
    return [Cell(community, list(boxes), []) for community, *boxes in zip(communities, *layouts, strict=True)]


def lay_out_links(communities: list[Community], weights: Array) -> LinkMap:
    """Return the map of `communities`, clockwise on a ring, and of the symmetric `weights` between them."""
    right_count = -(-len(communities) // 2)
    max_size = max(community.size or 1 for community in communities)
    points = []
    for index, community in enumerate(communities):
        # Equal vertical steps keep the labels apart.
        is_right = index < right_count
        side_index, side_count = (index, right_count) if is_right else (index - right_count, len(communities) // 2)
        height = (2 * side_index + 1) / side_count - 1
        direction = 1 if is_right else -1
        x = 50 + direction * _RING_RADIUS * math.sqrt(1 - height**2)
        points.append(Point(x, 50 + direction * 50 * height, math.sqrt((community.size or 0) / max_size)))
    magnitudes = np.abs(weights)
    is_major = (-magnitudes).argsort(kind="stable").argsort() < _LINKS_PER_COMMUNITY
    curves = []
    for first, second in itertools.combinations(range(len(points)), 2):
        if magnitudes[first, second]:
            start, end = points[first], points[second]
            control = f"{(start.x + end.x) / 8 + 37.5:.2f} {(start.y + end.y) / 4 + 25:.2f}"
            path = f"M{start.x:.2f} {start.y:.2f} Q{control} {end.x:.2f} {end.y:.2f}"
            strength = magnitudes[first, second] / magnitudes.max()
            curves.append(Curve(first, second, path, strength, is_major[first, second] or is_major[second, first]))
    return LinkMap(communities, points, sorted(curves, key=lambda curve: curve.strength))


def lay_out_columns(values: Sequence[float | None]) -> list[Point]:
    """Return the centre and the height of a column for each of `values`."""
    max_value = max((value or 0 for value in values), default=0) or 1
    return [
        Point(100 * (index + 0.5) / len(values), 100 * (value or 0) / max_value) for index, value in enumerate(values)
    ]
