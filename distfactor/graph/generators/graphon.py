"""Graphons, and sparse random graphs sampled from them tile by tile."""

import math
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement, islice
from typing import Any, Literal

import numpy as np

from ..._typing import Array
from ...errors import InputError
from ...limits import MAX_EDGES, MAX_NODES
from ...options import check_fraction, check_integer, validate_options
from .formula import Formula

Positions = Literal["midpoints", "uniform"]

_GRID_POINTS_PER_AXIS = 1000  # the grid resolution of the symmetry check and of `Graphon.compute_mean`
_CANDIDATES_PER_TILE = 1 << 20
_MIN_TILES_PER_AXIS = 8
_MAX_IN_MEMORY_EDGES = 200_000_000
_SPLITMIX64_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def compute_midpoints(interval_count: int) -> Array:
    """Return the midpoints of `interval_count` equal subintervals of [0, 1]."""
    return (np.arange(interval_count) + 0.5) / interval_count


@dataclass(frozen=True, eq=False)
class Graphon:
    """A symmetric function from the unit square to [0, 1], defined by either `function` or `table`."""

    function: Callable[[Array, Array], Any] | None
    table: Array | None  # the values of a step function on equal blocks

    @classmethod
    def from_spec(cls, spec: Any) -> Graphon:
        """Build a graphon from `spec`: a function of two arrays, the text of a formula, or a square table."""
        if isinstance(spec, str):
            graphon = cls(Formula(spec), None)
        elif callable(spec):
            graphon = cls(spec, None)
        else:
            graphon = cls(None, _to_square_table(spec))
        values = graphon.evaluate_on_grid(_GRID_POINTS_PER_AXIS if graphon.table is None else len(graphon.table))
        if not np.allclose(values, values.T, rtol=1e-9, atol=0):
            max_asymmetry_indices = np.unravel_index(np.abs(values - values.T).argmax(), values.shape)
            x, y = compute_midpoints(len(values))[list(max_asymmetry_indices)]
            raise InputError(f"A graphon must be symmetric, but it differs at ({x:g}, {y:g}) and ({y:g}, {x:g}).")
        return graphon

    def __call__(self, x: Array, y: Array) -> Array:
        """Evaluate the graphon at the broadcast positions `x` and `y`, and check that its values lie in [0, 1]."""
        x, y = np.broadcast_arrays(x, y)
        if self.table is not None:
            values = self.table[self._find_blocks(x), self._find_blocks(y)]
        else:
            try:
                values = np.broadcast_to(np.asarray(self.function(x, y), np.float64), x.shape)  # type: ignore[misc]
            except InputError:
                raise
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"The graphon fails on arrays x and y: {error}. "
                    "Use np.where for conditionals, or wrap the function in np.vectorize."
                ) from None
        is_invalid = ~((values >= 0) & (values <= 1))
        if is_invalid.any():
            point = f"({x[is_invalid][0]:g}, {y[is_invalid][0]:g})"
            raise InputError(f"A graphon's values must be from 0 to 1, not {values[is_invalid][0]:g} at {point}.")
        return values

    def evaluate_on_grid(self, points_per_axis: int) -> Array:
        """Evaluate the graphon at the midpoints of a `points_per_axis` × `points_per_axis` grid."""
        return self(compute_midpoints(points_per_axis)[:, None], compute_midpoints(points_per_axis))

    def compute_mean(self) -> float:
        """Return the graphon's mean over the unit square: exact for `table`, a grid estimate for `function`."""
        return float((self.evaluate_on_grid(_GRID_POINTS_PER_AXIS) if self.table is None else self.table).mean())

    def compute_upper_bound(self, x_interval: Array, y_interval: Array) -> float:
        """Bound the graphon above on `x_interval` × `y_interval`: by its maximum for a table, and otherwise by 1."""
        if self.table is None:
            return 1.0
        first_row, last_row = self._find_blocks(x_interval)
        first_column, last_column = self._find_blocks(y_interval)
        return float(self.table[first_row : last_row + 1, first_column : last_column + 1].max())

    def _find_blocks(self, positions: Array) -> Array:
        """Return the index of the block of `table` that contains each of `positions`."""
        block_count = len(self.table)  # type: ignore[arg-type]
        return np.minimum((positions * block_count).astype(np.int64), block_count - 1)


@dataclass(frozen=True)
class GraphonSampler:
    """A random graph in which each pair of nodes is an edge independently, with probability `density` × graphon."""

    graphon: Graphon
    node_count: int
    density: float
    positions: Positions
    random_state: int

    def __post_init__(self) -> None:
        check_integer("nodes", self.node_count, 2, MAX_NODES)
        check_integer("random_state", self.random_state, 0)
        check_fraction("density", self.density, allow_one=True)
        if self.density * math.comb(self.node_count, 2) > MAX_EDGES:
            raise InputError(
                f"With nodes={self.node_count:,} and density={self.density:g}, the sampler would draw more than "
                f"{MAX_EDGES:,} candidate pairs. Decrease density."
            )

    @classmethod
    def from_options(
        cls,
        graphon: Graphon,
        node_count: int,
        edge_count: int,
        density: float | None,
        positions: Positions,
        random_state: int,
    ) -> GraphonSampler:
        """Build a sampler with `density` or, if that is None, the density that gives `edge_count` expected edges."""
        max_edge_count = graphon.compute_mean() * math.comb(max(node_count, 2), 2)
        if density is None:
            if edge_count > max_edge_count:
                raise InputError(
                    f"On {node_count:,} nodes this graphon gives at most about {max_edge_count:,.0f} edges, not "
                    f"{edge_count:,}. Decrease --edges, or pass --density."
                )
            density = edge_count / max_edge_count
        return cls(graphon, node_count, density, positions, random_state)

    def estimate_edge_count(self) -> int:
        """Return the expected number of edges, rounded up."""
        return math.ceil(self.density * self.graphon.compute_mean() * math.comb(self.node_count, 2))

    def compute_positions(self, node_indices: Array) -> Array:
        """Return the latent position in [0, 1] of each of `node_indices`."""
        if self.positions == "midpoints":
            return (node_indices + 0.5) / self.node_count
        from ...kernels.hashing import splitmix64  # only this branch needs to import Numba

        # SplitMix64 is counter-based, so any task can compute any position. `py_func` applies it without compiling.
        initial_state = np.random.SeedSequence(self.random_state).generate_state(1, np.uint64)
        states = node_indices.astype(np.uint64) * _SPLITMIX64_INCREMENT + initial_state
        bits = splitmix64.py_func(states)  # type: ignore[attr-defined]
        return (bits >> np.uint64(11)) / 2**53

    def iter_edge_batches(self, part_index: int = 0, part_count: int = 1) -> Iterator[tuple[Array, Array]]:
        """Yield the sources and targets of every `part_count`-th tile, starting at tile `part_index`.

        The union of all parts is the same graph for every `part_count`.
        """
        node_count = self.node_count
        tile_size = min(int(math.sqrt(_CANDIDATES_PER_TILE / self.density)), -(-node_count // _MIN_TILES_PER_AXIS))
        tile_origins = combinations_with_replacement(range(0, node_count, tile_size), 2)
        for first_row, first_column in islice(tile_origins, part_index, None, part_count):
            rows = range(first_row, min(first_row + tile_size, node_count))
            columns = range(first_column, min(first_column + tile_size, node_count))
            yield self._sample_tile(rows, columns)

    def _sample_tile(self, rows: range, columns: range) -> tuple[Array, Array]:
        """Sample the edges in `rows` × `columns`, by thinning candidates drawn at the tile's largest probability."""
        rng = np.random.default_rng([self.random_state, rows.start, columns.start])
        pair_count = len(rows) * len(columns)
        upper_bound = self.graphon.compute_upper_bound(
            self._compute_position_bounds(rows), self._compute_position_bounds(columns)
        )
        candidate_count = rng.binomial(pair_count, self.density * upper_bound)
        candidates = rng.choice(pair_count, candidate_count, replace=False, shuffle=False)
        source = rows.start + candidates // len(columns)
        target = columns.start + candidates % len(columns)
        graphon_values = (
            self.graphon(self.compute_positions(source), self.compute_positions(target)) if candidate_count else 0
        )
        is_accepted = (source < target) & (rng.random(len(candidates)) * upper_bound < graphon_values)
        return source[is_accepted], target[is_accepted]

    def _compute_position_bounds(self, node_indices: range) -> Array:
        """Return the endpoints of an interval that contains the positions of `node_indices`."""
        if self.positions == "midpoints":
            return self.compute_positions(np.array([node_indices[0], node_indices[-1]]))
        return np.array([0, 1])


@validate_options
def sample_graphon(
    graphon: Any, nodes: int, *, density: float = 1.0, positions: Positions = "midpoints", random_state: int = 0
) -> tuple[Any, Array]:
    """Sample a graphon, and return a SciPy matrix and the nodes' positions. `generate` writes larger samples to files.

    Args:
        graphon: A function of arrays x and y, a formula in them such as 'x * y', or a square table of equal blocks.
        nodes: The number of nodes.
        density: The factor that converts the graphon's values to edge probabilities.
        positions: Whether the nodes are evenly spaced in [0, 1], or independent and uniform.
        random_state: The random seed.
    """
    import scipy.sparse

    sampler = GraphonSampler(Graphon.from_spec(graphon), nodes, density, positions, random_state)
    edge_count = sampler.estimate_edge_count()
    if edge_count > _MAX_IN_MEMORY_EDGES:
        raise InputError(
            f"The sample would have about {edge_count:,} edges, above the in-memory limit of "
            f"{_MAX_IN_MEMORY_EDGES:,}. Decrease density, or use distfactor.generate."
        )
    source, target = map(np.concatenate, zip(*sampler.iter_edge_batches(), strict=True))
    upper_triangle = scipy.sparse.coo_array((np.ones(len(source)), (source, target)), (nodes, nodes)).tocsr()
    return upper_triangle + upper_triangle.T, sampler.compute_positions(np.arange(nodes))


def _to_square_table(spec: Any) -> Array:
    """Convert `spec` to a non-empty square float64 array, or raise `InputError`."""
    try:
        table = np.atleast_2d(np.asarray(spec, np.float64))
        if table.size and table.shape == (len(table), len(table)):
            return table
    except TypeError, ValueError:
        pass
    raise InputError(
        "graphon must be a function of x and y, the text of a formula, or a square table of numbers, "
        f"not {reprlib.repr(spec)}."
    )
