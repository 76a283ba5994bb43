"""A random walk on a graph within a session, and the graph searches that determine which nodes can reach a seed.

Tall matrices in this module have one column per seed set.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._typing import Array
from ..engine import BlockRows, Checkpoints, Reduction, Session, Tall, fold_tiles
from ..errors import InputError
from ..graph.graph import Graph
from ..graph.placement.selection import find_reordering
from ..kernels import spmm
from ..kernels.buffers import zeros
from ..kernels.cg_updates import SUPPORTED_WIDTHS
from ..kernels.tile_block import TileBlock
from ..linalg.linear_systems.dirichlet_system import TransitionOperator, multiply_compensated
from ..linalg.linear_systems.iterative_refinement import GMRES_RESTART
from ..linalg.operators import build_constant_column
from ..runtime.partitioning import RowRange
from ..runtime.progress import Progress
from ..storage.fingerprint import compute_fingerprint
from .node_lookup import bipartite_to_undirected

DEFAULT_MAX_PASSES = 200_000
_CG_VECTOR_COUNT = 9  # the number of vectors that one iteration of conjugate gradients uses


@dataclass(frozen=True, eq=False)
class RandomWalk:
    """The transition operator of `graph` in an open `session`, and the limits of its solvers."""

    graph: Graph
    session: Session
    transitions: TransitionOperator
    panel_width: int  # the maximum number of columns per pass that fits the workers' memory
    max_passes: int  # the maximum number of passes per solve

    @property
    def degrees(self) -> Tall:
        return self.transitions.degrees

    @functools.cached_property
    def max_degree(self) -> float:
        return float(self.degrees.reduce(np.max, merge=max))

    @functools.cached_property
    def _component_labels(self) -> Tall:
        return self.graph.components.rows.open(self.session)

    def compute_checkpoint_key(self, *parameters: Any) -> str:
        """Return the checkpoint key of the computation on this graph that `parameters` define."""
        return compute_fingerprint(self.graph.facts.fingerprint, _to_nested_lists(parameters))

    def build_indicators(self, row_sets: Sequence[Array], values: Sequence[Array] | None = None) -> Tall:
        """Return a matrix whose column j is `values[j]`, by default True, at `row_sets[j]`, and zero elsewhere."""
        dtype: DTypeLike = bool if values is None else np.float64
        axis = self.graph.rows.axis
        return Tall.build(
            self.session, axis, _build_indicator_block, list(row_sets), values, dtype, width=len(row_sets), dtype=dtype
        )

    def find_reaching_nodes(self, seed_sets: Sequence[Array]) -> Tall:
        """Return a mask whose column j selects the nodes with a path to one of `seed_sets[j]`."""
        if self.graph.kind == "directed":
            checkpoint_key = self.compute_checkpoint_key("reaching", seed_sets)
            return self.find_ancestor_nodes(self.build_indicators(seed_sets), None, checkpoint_key)
        labels = self._component_labels
        seed_labels = [np.unique(values) for values in gather_values(labels, seed_sets)]
        return labels.map(_match_labels, seed_labels, width=len(seed_sets), dtype=bool)

    def find_ancestor_nodes(self, goal_mask: Tall, blocked_mask: Tall | None, checkpoint_key: str) -> Tall:
        """Return the mask of nodes with a path to `goal_mask` that uses no out-edge of a node in `blocked_mask`.

        This is a breadth-first search with one pass per level.
        """
        progress = Progress(self.session.name)
        with Checkpoints(self.session, _BackwardSearchState, checkpoint_key) as checkpoints:
            state = checkpoints.resume() or _BackwardSearchState(goal_mask, goal_mask.reduce(np.count_nonzero))
            while True:
                indicators = state.visited.map(_to_row_major_float32, dtype=np.float32)
                neighbor_counts = fold_tiles(
                    self.graph.rows.tiles, _count_neighbors, [indicators], width=goal_mask.width, dtype=np.float32
                )
                visited = state.visited.map(_expand_visited_mask, neighbor_counts, blocked_mask)
                del indicators, neighbor_counts
                visited_count = visited.reduce(np.count_nonzero)
                if visited_count == state.visited_count:
                    return visited
                progress.update(f"breadth-first search, {visited_count:,} nodes visited")
                state = _BackwardSearchState(visited, visited_count)
                checkpoints.offer(state)

    def restrict_transitions(self, node_mask: Tall) -> TransitionOperator:
        """Return the transitions of walks that ignore the edges to nodes outside `node_mask`."""
        tiles = self.graph.rows.tiles
        degrees = multiply_compensated(tiles, node_mask.map(np.asarray, float, dtype=float))
        return TransitionOperator.from_tiles(
            tiles, degrees, is_reversible=False, entry_count=self.graph.facts.entry_count
        )


@contextmanager
def open_random_walk(
    graph: Graph, name: str, max_width: int, max_passes: int, min_width: int = 1
) -> Iterator[RandomWalk]:
    """Yield a walk in a session `name` that solves `min_width` to `max_width` systems per pass, as memory allows."""
    if graph.facts.min_weight < 0:
        raise InputError(
            f"A random walk needs weights of at least 0, but the minimum weight is {graph.facts.min_weight:g}. "
            "Remove the negative edges, or pass --no-weight."
        )
    graph = bipartite_to_undirected(graph) if graph.kind == "bipartite" else graph
    vector_count = _CG_VECTOR_COUNT if graph.kind == "undirected" else _CG_VECTOR_COUNT + GMRES_RESTART
    column_bytes = 8 * vector_count
    panel_width = _choose_panel_width(graph, column_bytes, min_width, max_width)
    with graph.session(name, panel_width * column_bytes) as session:
        facts = graph.facts
        tiles = graph.rows.tiles
        if facts.has_integer_weights and facts.degree_sum < 2**53:  # the stored degrees are exact
            degrees = graph.rows.load_degrees(session).map(_append_zero_compensation, width=2)
        else:
            degrees = multiply_compensated(tiles, build_constant_column(session, tiles.columns, 1.0))
        reordering = find_reordering(graph, session.placement)
        transitions = TransitionOperator.from_tiles(
            tiles, degrees, graph.kind == "undirected", facts.entry_count, reordering
        )
        yield RandomWalk(graph, session, transitions, panel_width, max_passes)


def pad_to_supported_width[Item](items: Sequence[Item]) -> list[Item]:
    """Repeat the last of `items` until their number is a column count that the kernels support."""
    padding_count = _round_up_width(len(items)) - len(items)
    return [*items, *[items[-1]] * padding_count]


def gather_values(matrix: Tall, row_sets: Sequence[Array]) -> list[Array]:
    """Return the values at each `row_sets[j]` in column j of `matrix`, or in its only column."""
    values = matrix.reduce(_gather_block_values, BlockRows, list(row_sets))
    return np.split(values, np.cumsum([len(rows) for rows in row_sets])[:-1])


def defer_true_counts(mask: Tall) -> Reduction:
    """Return the lazy count of the True values in each column of `mask`."""
    return mask.defer_reduce(_count_true_by_column)


@dataclass
class _BackwardSearchState:
    visited: Tall
    visited_count: int


def _choose_panel_width(graph: Graph, column_bytes: int, min_width: int, max_width: int) -> int:
    """Return the largest supported width, from `min_width` to `max_width`, at which a bucket fits a thread's memory."""
    block_bytes = graph.create_executor().resources.block_bytes
    min_supported_width = _round_up_width(min_width)
    max_supported_width = _round_up_width(min(max_width, SUPPORTED_WIDTHS[-1]))
    widths = [width for width in SUPPORTED_WIDTHS if min_supported_width <= width <= max_supported_width]
    fitting_widths = [width for width in widths if graph.estimate_bucket_bytes(width * column_bytes) <= block_bytes]
    return max(fitting_widths, default=widths[0])


def _round_up_width(column_count: int) -> int:
    """Return the minimum element of `SUPPORTED_WIDTHS` that is at least `column_count`."""
    return min(width for width in SUPPORTED_WIDTHS if width >= column_count)


def _to_nested_lists(value: Any) -> Any:
    """Convert the arrays in `value` to lists, because the `repr` of a long array omits its middle."""
    if isinstance(value, list | tuple):
        return [_to_nested_lists(item) for item in value]
    return np.asarray(value).tolist()


def _append_zero_compensation(degrees: Array) -> Array:
    """Return exact `degrees` in the two-column form (sum, error term) of a compensated sum."""
    compensated = zeros((len(degrees), 2))
    compensated[:, :1] = degrees
    return compensated


def _build_indicator_block(
    block_rows: RowRange, row_sets: list[Array], values: Sequence[Array] | None, dtype: DTypeLike
) -> Array:
    """Return `block_rows` of the matrix whose column j is `values[j]`, or True, at `row_sets[j]`, and 0 elsewhere."""
    block = np.zeros((block_rows.size, len(row_sets)), dtype)
    for column, rows in enumerate(row_sets):
        is_in_block = (block_rows.start <= rows) & (rows < block_rows.stop)
        block[rows[is_in_block] - block_rows.start, column] = True if values is None else values[column][is_in_block]
    return block


def _gather_block_values(block: Array, block_rows: RowRange, row_sets: list[Array]) -> Array:
    """Return the values at all `row_sets`, with 0 for rows outside `block`, so that blocks merge by summation."""
    rows = np.concatenate(row_sets) - block_rows.start
    columns = np.repeat(np.arange(len(row_sets)) % block.shape[1], [len(row_set) for row_set in row_sets])
    is_in_block = (rows >= 0) & (rows < block_rows.size)
    values = np.zeros(len(rows), block.dtype)
    values[is_in_block] = block[rows[is_in_block], columns[is_in_block]]
    return values


def _match_labels(labels: Array, label_sets: list[Array]) -> Array:
    """Return a mask whose column j selects the `labels` that are in `label_sets[j]`."""
    if all(np.array_equal(label_set, label_sets[0]) for label_set in label_sets):
        return np.isin(labels, label_sets[0], kind="sort").repeat(len(label_sets), axis=1)
    return np.hstack([np.isin(labels, label_set, kind="sort") for label_set in label_sets])


def _count_true_by_column(mask: Array) -> Array:
    return np.einsum("ij->j", mask.view(np.uint8), dtype=np.int64)


def _to_row_major_float32(mask: Array) -> Array:
    return np.ascontiguousarray(mask, np.float32)


def _count_neighbors(counts: Array | None, tiles: TileBlock, columns: RowRange, indicators: Array) -> Array:
    """Add to `counts` each row's number of out-neighbours in `indicators`, ignoring the weights."""
    return spmm.accumulate_product(counts, tiles._replace(weights=None), columns, indicators)


def _expand_visited_mask(visited: Array, neighbor_counts: Array, blocked_mask: Array | None) -> Array:
    """Add to `visited` the nodes outside `blocked_mask` that have a visited out-neighbour."""
    return visited | (neighbor_counts > 0 if blocked_mask is None else (neighbor_counts > 0) & ~blocked_mask)
