"""The subgraph interface that splits and stopping rules use, with an in-memory and a distributed implementation."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from ..._typing import Array
from ...engine import BlockRows, LocalMatrix, MappedTiles, Session, Tall, Tiles, fold_tiles, multiply_tiles, sum_columns
from ...graph.components import ConnectedComponents, find_block_components
from ...kernels import spmm
from ...kernels.buffers import empty
from ...kernels.dense import generate_random_block
from ...kernels.tile_block import TileBlock
from ...linalg.eigen.block_lanczos import RitzPairs, Which, compute_eigenpairs
from ...linalg.eigen.local_lanczos import StopCallback, compute_two_eigenpairs
from ...linalg.operators import SparseOperator, SymmetricOperator, build_constant_column
from ...linalg.reordering import Reordering
from ...linalg.svd import FLOAT32_MIN_TOL
from ...runtime.partitioning import RowRange
from ...runtime.threads import run_parallel
from .induced_tiles import compute_row_sums

SMALL_SUBGRAPH_MAX_NODES = 5000  # the active node count up to which the extra cost of float64 is negligible
_FLOAT32_MAX_ROW_ENTRIES = 50_000  # the entry limit per row, which bounds the error of an uncompensated float32 sum


class ComponentLabels(NamedTuple):
    """The connected components of a subgraph. Isolated nodes do not count as components."""

    labels: Tall  # meaningful only if `component_count` exceeds 1
    component_count: int
    largest_size: int


@dataclass(frozen=True)
class EigenProblem:
    """A request for two eigenpairs of diag(scale) (A + offset) diag(scale). `scale` is 0 for isolated nodes."""

    scale: Tall
    tol: float
    max_passes: int
    seed: int
    which: Which = "magnitude"
    offset: float = 0.0  # a constant that is added to every entry of A
    stop_callback: StopCallback | None = None


class Subgraph(ABC):
    """A symmetric adjacency matrix A. Rows of positive degree are *active*; every computation ignores the others.

    Its tall matrices may be `LocalMatrix` objects, so callers use only their `map` and `reduce`.
    """

    def __init__(self, size: int, degrees: Tall, weighted: bool, is_float32_safe: bool) -> None:
        self.size = size
        self.degrees = degrees
        self.weighted = weighted
        self.is_float32_safe = is_float32_safe
        active_count, self.degree_sum, self.squared_degree_sum = degrees.reduce(_sum_degree_powers).tolist()
        self.active_count = int(active_count)

    @property
    def mean_degree(self) -> float:
        """The mean degree of the active nodes."""
        return float(self.degree_sum / self.active_count)

    @property
    def pattern(self) -> Subgraph:
        """The sparsity pattern: this subgraph with every weight set to 1."""
        return self._unweighted_subgraph if self.weighted else self

    @functools.cached_property
    def _unweighted_subgraph(self) -> Subgraph:
        return self.map_tiles(_drop_weights, weighted=False)

    def choose_dtype(self, tol: float) -> Any:
        """Return float32 above `SMALL_SUBGRAPH_MAX_NODES` active nodes if it can reach `tol`, and otherwise float64."""
        exceeds_node_limit = self.active_count > SMALL_SUBGRAPH_MAX_NODES
        return np.float32 if self.is_float32_safe and exceeds_node_limit and tol >= FLOAT32_MIN_TOL else np.float64

    def _build_start_vectors(self, problem: EigenProblem, dtype: Any) -> Tall:
        """Return two start vectors for `problem`: an estimate of the leading eigenvector, and a random vector."""
        return self.degrees.map(
            _build_start_block, problem.scale, BlockRows, problem.seed, self.degree_sum, dtype, width=2, dtype=dtype
        )

    @abstractmethod
    def map_tiles(self, function: Callable[..., TileBlock], *arguments: Any, weighted: bool) -> Subgraph:
        """Return the subgraph on the same nodes whose tiles are `function(tiles, *arguments)`."""

    @abstractmethod
    def solve_eigenproblem(self, problem: EigenProblem) -> RitzPairs:
        """Compute the two eigenpairs that `problem` requests."""

    @abstractmethod
    def multiply_vector(self, vector: Tall) -> Tall:
        """Return A @ vector, for a `vector` of one column."""

    @abstractmethod
    def collect_from_tiles(self, function: Callable[..., Any], values: Tall, *arguments: Any) -> list[Any]:
        """Return the results of `function(tiles, columns, column_values, row_values, *arguments)` for all blocks.

        `column_values` and `row_values` are the rows of `values` for the block's `columns` and for its rows. The
        results are gathered in the memory of the calling process.
        """

    @abstractmethod
    def find_components(self) -> ComponentLabels:
        """Label the connected components of the active nodes."""


class LocalSubgraph(Subgraph):
    """A subgraph whose tiles are in the memory of this process."""

    def __init__(
        self, tiles: TileBlock, is_float32_safe: bool, thread_count: int = 1, is_connected: bool = False
    ) -> None:
        self.tiles = tiles
        # The entry count that each solve or product has processed. Subgraphs from `map_tiles` share this list.
        self.processed_entry_counts: list[int] = []
        self._thread_count = thread_count
        self._is_connected = is_connected
        degrees = self._wrap_array(compute_row_sums(tiles)[:, None])
        super().__init__(tiles.rows.size, degrees, tiles.weights is not None, is_float32_safe)

    def map_tiles(self, function: Callable[..., TileBlock], *arguments: Any, weighted: bool) -> Subgraph:
        subgraph = LocalSubgraph(function(self.tiles, *arguments), self.is_float32_safe, self._thread_count)
        subgraph.processed_entry_counts = self.processed_entry_counts
        return subgraph

    def choose_dtype(self, tol: float) -> Any:
        """Return the base class's dtype for `tol`, or float64 if a row exceeds `_FLOAT32_MAX_ROW_ENTRIES` entries."""
        if super().choose_dtype(tol) is np.float32 and self.pattern.degrees.reduce(np.max) <= _FLOAT32_MAX_ROW_ENTRIES:
            return np.float32
        return np.float64

    def solve_eigenproblem(self, problem: EigenProblem) -> RitzPairs:
        pairs = compute_two_eigenpairs(
            self.tiles,
            get_local_array(problem.scale),
            get_local_array(self._build_start_vectors(problem, self.choose_dtype(problem.tol))),
            offset=problem.offset,
            which=problem.which,
            tol=problem.tol,
            max_passes=problem.max_passes,
            stop_callback=problem.stop_callback,
            thread_count=self._thread_count,
        )
        self.processed_entry_counts.append(pairs.pass_count * len(self.tiles.entries))
        return RitzPairs(pairs.values, pairs.residual_norms, self._wrap_array(pairs.vectors), pairs.converged)

    def multiply_vector(self, vector: Tall) -> Tall:
        column = get_local_array(vector)  # a single column needs no packing
        product = empty(column.shape, column.dtype)
        spmm.multiply_into(product, self.tiles, column, self._thread_count)
        self.processed_entry_counts.append(len(self.tiles.entries))
        return self._wrap_array(product)

    def collect_from_tiles(self, function: Callable[..., Any], values: Tall, *arguments: Any) -> list[Any]:
        array = get_local_array(values)

        def apply_to_block(block: TileBlock) -> Any:
            """Call `function` on `block`, with the rows of `values` for its columns and for its rows."""
            return function(block, self.tiles.rows, array, array[block.rows.start : block.rows.stop], *arguments)

        return run_parallel(self._thread_count, apply_to_block, self.tiles.split(self._thread_count))

    def find_components(self) -> ComponentLabels:
        if self._is_connected:
            return ComponentLabels(self.degrees, 1, self.active_count)
        labels, component_count, largest_size = find_block_components(self.tiles)
        isolated_count = self.size - self.active_count
        return ComponentLabels(self._wrap_array(labels[:, None]), component_count - isolated_count, largest_size)

    def _wrap_array(self, array: Array) -> Tall:
        """Wrap `array` in a `LocalMatrix`, typed as the `Tall` that it substitutes for."""
        return cast(Tall, LocalMatrix(array, self.tiles.rows))


class DistributedSubgraph(Subgraph):
    """A subgraph in a session. It may be one component of `tiles`, in which case the other rows have degree 0."""

    def __init__(
        self,
        tiles: Tiles,
        size: int,
        degrees: Tall,
        weighted: bool,
        is_float32_safe: bool,
        load_components: Callable[[], ConnectedComponents] | None,
        reordering: Reordering | None = None,
    ) -> None:
        self.tiles = tiles
        self._reordering = reordering  # if any, the eigensolver iterates on its tiles
        self._load_components = load_components  # None if the subgraph is known to be connected
        super().__init__(size, degrees, weighted, is_float32_safe)

    @property
    def session(self) -> Session:
        return self.degrees.session

    def map_tiles(self, function: Callable[..., TileBlock], *arguments: Any, weighted: bool) -> Subgraph:
        tiles = MappedTiles(self.tiles, function, arguments)
        degrees = multiply_tiles(tiles, build_constant_column(self.session, tiles.rows, 1)) * self.degrees.map(np.sign)
        return DistributedSubgraph(tiles, self.size, degrees, weighted, self.is_float32_safe, None)

    def solve_eigenproblem(self, problem: EigenProblem) -> RitzPairs:
        operator = SparseOperator(self.session, self.tiles, self.tiles, problem.scale, problem.scale)
        dtype = self.choose_dtype(problem.tol)
        start = self._build_start_vectors(problem, dtype)
        if reordering := self._reordering:
            operator, start = reordering.permute_operator(operator), reordering.permute_rows(start)
        assert operator.row_scale is not None
        pairs = compute_eigenpairs(
            _OffsetOperator(operator, operator.row_scale, problem.offset) if problem.offset else operator,
            2,
            tol=problem.tol,
            max_passes=problem.max_passes,
            which=problem.which,
            dtype=dtype,
            start=start,
            seed=problem.seed,
            stop_callback=_bind_pass_counter(problem.stop_callback) if problem.stop_callback else None,
            reordering=reordering,
        )
        return replace(pairs, vectors=reordering.restore_rows(pairs.vectors)) if reordering else pairs

    def multiply_vector(self, vector: Tall) -> Tall:
        return multiply_tiles(self.tiles, vector)

    def collect_from_tiles(self, function: Callable[..., Any], values: Tall, *arguments: Any) -> list[Any]:
        fold = functools.partial(_append_result, function)
        return fold_tiles(
            self.tiles, fold, [values], values, *arguments, merge=list.__add__, width=1, dtype=object
        ).reduce(list)

    def find_components(self) -> ComponentLabels:
        if self._load_components is None:
            return ComponentLabels(self.degrees, 1, self.active_count)
        components = self._load_components()
        component_count = components.count - (self.size - self.active_count)
        return ComponentLabels(components.rows.open(self.session), component_count, components.largest_size)


def get_local_array(matrix: Tall) -> Array:
    """Return the NumPy array of `matrix`, which must belong to a `LocalSubgraph`."""
    return cast(LocalMatrix, matrix).array


@dataclass(frozen=True, eq=False)
class _OffsetOperator(SymmetricOperator):
    """The operator base + offset · scale scaleᵀ, which adds `offset` to every entry of the unscaled matrix."""

    scale: Tall
    offset: float

    def __matmul__(self, x: Tall) -> Tall:
        return self.base @ x + self.scale @ (self.offset * (x * self.scale).reduce(sum_columns)[None])


def _bind_pass_counter(stop_callback: StopCallback) -> Callable[[Array, Array], bool]:
    """Adapt `stop_callback` to the block solver, which does not report passes, by counting its calls."""
    pass_counter = itertools.count(1)
    return lambda values, residual_norms: stop_callback(values, residual_norms, next(pass_counter))


def _sum_degree_powers(degrees: Array) -> Array:
    """Return the number of nonzero `degrees`, their sum, and the sum of their squares."""
    column = degrees.ravel()
    with np.errstate(over="ignore"):  # the squares are used only for unweighted subgraphs
        return np.array([np.count_nonzero(column), column.sum(), column @ column])


def _build_start_block(degrees: Array, scale: Array, rows: RowRange, seed: int, degree_sum: float, dtype: Any) -> Array:
    """Return `rows` of two start vectors: an estimate of the leading eigenvector from `degrees`, and a random one."""
    block = generate_random_block(rows.start, rows.stop, 2, seed, dtype)
    block[:, :1] = degrees * scale * (rows.axis.size / degree_sum) ** 0.5
    block[:, 1:] *= degrees > 0
    return block


def _drop_weights(tiles: TileBlock) -> TileBlock:
    return tiles._replace(weights=None)


def _append_result(function: Callable[..., Any], results: list[Any] | None, *arguments: Any) -> list[Any]:
    """Return `results` followed by `function(*arguments)`, as a step of `fold_tiles`."""
    return [*(results or ()), function(*arguments)]
