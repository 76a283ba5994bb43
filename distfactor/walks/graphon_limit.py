"""The limit of the hitting times on samples of a graphon, as the number of nodes grows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._typing import Array
from ..errors import InputError
from ..graph.generators.graphon import Graphon, compute_midpoints
from ..options import check_integer, validate_options
from .hitting_times import hitting_times

_MAX_POINTS = 8192  # the maximum number of midpoints, which is the order of a dense matrix
_MAX_BATCH_VALUES = 1 << 22  # the maximum number of graphon evaluations per batch of positions


@dataclass(frozen=True, eq=False)
class GraphonLimit:
    """The limiting hitting time as a function. Call it with positions in [0, 1]."""

    graphon: Graphon
    goal: Array  # one row (start, stop) per interval
    positions: Array  # the midpoints at which the equation was solved
    times: Array  # the solution at `positions`
    error_bound: float  # the error bound of the linear solve, excluding the discretization error of the midpoint rule

    def in_goal(self, x: Any) -> Array:
        """Return whether each position in `x` lies in the goal."""
        return _is_in_intervals(self.goal, np.asarray(x))

    def __call__(self, x: Any) -> Any:
        """Return the limiting hitting time at each position in `x`, which is 0 in the goal."""
        points = np.asarray(x, np.float64)
        is_valid = (points >= 0) & (points <= 1)
        if not is_valid.all():
            raise InputError(f"Positions x on a graphon must be from 0 to 1, not {points[~is_valid][0]:g}.")
        batches = np.array_split(points.ravel(), points.size * len(self.positions) // _MAX_BATCH_VALUES + 1)
        times = np.concatenate([self._interpolate_times(batch) for batch in batches]).reshape(points.shape)
        return np.where(self.in_goal(points), 0.0, times)[()]

    def _interpolate_times(self, x: Array) -> Array:
        """Return 1 plus the mean time after one step from each position in `x` (Nyström interpolation)."""
        weights = self.graphon(x[:, None], self.positions)
        is_finite = np.isfinite(self.times)
        degrees = weights.sum(axis=1)
        has_finite_mean = (degrees > 0) & ~weights[:, ~is_finite].any(axis=1)
        weighted_sums = weights[:, is_finite] @ self.times[is_finite]
        return np.divide(weighted_sums, degrees, out=np.full(len(x), np.inf), where=has_finite_mean) + 1


@validate_options
def graphon_hitting_times(graphon: Any, goal: Any, *, points: int = 2000) -> GraphonLimit:
    """Solve η(x) = 1 + ∫ W(x, y) η(y) dy / ∫ W(x, y) dy, with η = 0 in the goal, by the midpoint rule.

    Args:
        graphon: W: a function of arrays x and y, a formula in them such as 'x * y', or a square table of equal blocks.
        goal: The positions of the seeds: an interval (start, stop) within [0, 1], or a list of intervals.
        points: The number of midpoints.
    """
    check_integer("points", points, minimum=2, maximum=_MAX_POINTS)
    graphon = Graphon.from_spec(graphon)
    intervals = _parse_intervals(goal)
    positions = compute_midpoints(points)
    seeds = np.flatnonzero(_is_in_intervals(intervals, positions))
    if not len(seeds):
        raise InputError(f"goal={goal!r} contains none of the {points:,} midpoints. Widen goal, or increase points.")
    # The upper triangle is mirrored, because W(x, y) and W(y, x) may round differently.
    upper_weights = np.triu(graphon.evaluate_on_grid(points))
    result = hitting_times(upper_weights + np.triu(upper_weights, 1).T, seeds.tolist())
    times = result.tables["nodes"].read_matrix(0, points, ["hitting_time"])[:, 0]
    return GraphonLimit(graphon, intervals, positions, times, result.error_bound)


def _parse_intervals(goal: Any) -> Array:
    """Convert `goal` to an array with one row (start, stop) per interval, or raise `InputError`."""
    try:
        intervals = np.atleast_2d(np.asarray(goal, np.float64))
        start, stop = intervals.T
        if intervals.ndim == 2 and ((start >= 0) & (start < stop) & (stop <= 1)).all():
            return intervals
    except TypeError, ValueError:
        pass
    raise InputError(f"goal must be (start, stop) with 0 ≤ start < stop ≤ 1, or a list of those, not {goal!r}.")


def _is_in_intervals(intervals: Array, x: Array) -> Array:
    """Return whether each position in `x` lies in one of `intervals`, which are right-open unless they end at 1."""
    start, stop = intervals.T
    return ((start <= x[..., None]) & ((x[..., None] < stop) | (stop == 1))).any(axis=-1)
